"""Counts the kernels and the collectives of an executable, from the text of its optimized HLO."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

# These only name or reinterpret a buffer.
FREE_OPCODES = frozenset(
    {
        "after-all",
        "bitcast",
        "constant",
        "get-tuple-element",
        "opt-barrier",
        "parameter",
        "partition-id",
        "tuple",
    }
)
COLLECTIVE_PREFIXES = ("all-", "reduce-scatter", "collective-")
# These run another computation, whose instructions are counted instead.
CALL_OPCODES = ("while", "call", "async-start")

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*)$", re.MULTILINE)
_CALLEE = re.compile(r"\b(?:body|calls|to_apply)=%([\w.-]+)")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_SHAPE = re.compile(r"(\w+)\[([\d,]*)\]")


class Shape(NamedTuple):
    """An array's HLO element type, such as `"bf16"`, and its dimensions on one device."""

    dtype: str
    dimensions: tuple[int, ...]

    @property
    def byte_count(self) -> int:
        bits = re.search(r"\d+", self.dtype)  # A `pred` takes one byte.
        return math.prod(self.dimensions) * (int(bits[0]) if bits else 8) // 8


class Instruction(NamedTuple):
    """A kernel or a collective. An operand or a result has several shapes if it is a tuple.

    Attributes:
        opcode: Such as `"fusion"` or `"all-reduce-start"`.
        operands: The shapes of each operand.
        result: The shapes of the result.
        attributes: The text after the operands.
        callee: The text of the computation that it fuses or applies, or else empty.
        repeat_count: The product of the trip counts of the loops around it.
    """

    opcode: str
    operands: list[list[Shape]]
    result: list[Shape]
    attributes: str
    callee: str
    repeat_count: int

    @property
    def is_collective(self) -> bool:
        return self.opcode.startswith(COLLECTIVE_PREFIXES)


class OperationCounts(NamedTuple):
    """What one device executes. `collective_bytes` is the size of the collectives' operands."""

    kernels: int
    collectives: int
    collective_bytes: int


def iterate_instructions(hlo_text: str) -> Iterator[Instruction]:
    """Yields what one device executes, given `jax.stages.Compiled.as_text()`.

    A loop without a static trip count, such as the one over the steps of a batch group, counts
    once. An asynchronous pair counts as its start.
    """
    computations = _COMPUTATION.findall(hlo_text)
    bodies = {name: body for _, name, body in computations}

    def visit(body: str, repeat_count: int) -> Iterator[Instruction]:
        shapes_by_name: dict[str, list[Shape]] = {}
        for name, result_text, opcode, arguments in _INSTRUCTION.findall(body):
            shapes_by_name[name] = _parse_shapes(result_text)
            if opcode in FREE_OPCODES or opcode.endswith("-done"):
                continue
            operand_text, _, attributes = arguments.partition(")")
            callee_match = _CALLEE.search(attributes)
            callee = bodies[callee_match[1]] if callee_match else ""
            if opcode in CALL_OPCODES:
                trip_count = _TRIP_COUNT.search(attributes)
                yield from visit(callee, repeat_count * (int(trip_count[1]) if trip_count else 1))
                continue
            operands = [shapes_by_name[name] for name in re.findall(r"%([\w.-]+)", operand_text)]
            yield Instruction(
                opcode, operands, shapes_by_name[name], attributes, callee, repeat_count
            )

    return visit(next(body for is_entry, _, body in computations if is_entry), 1)


def count_operations(hlo_text: str) -> OperationCounts:
    """Returns the totals of `iterate_instructions`."""
    instructions = list(iterate_instructions(hlo_text))
    collectives = [instruction for instruction in instructions if instruction.is_collective]
    collective_count = sum(collective.repeat_count for collective in collectives)
    return OperationCounts(
        kernels=sum(instruction.repeat_count for instruction in instructions) - collective_count,
        collectives=collective_count,
        collective_bytes=sum(
            collective.repeat_count * shape.byte_count
            for collective in collectives
            for operand in collective.operands
            for shape in operand
        ),
    )


def _parse_shapes(text: str) -> list[Shape]:
    return [
        Shape(dtype, tuple(int(size) for size in sizes.split(",") if size))
        for dtype, sizes in _SHAPE.findall(text)
    ]
