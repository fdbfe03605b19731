"""Estimates the time of an executable on an H100 from its HLO. It is not a measurement.

Each kernel takes a launch, plus the longer of its memory traffic and its matmul. Collectives take
no time, and a fused attention kernel counts only as its memory traffic.
"""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from seq2seq_jax.ops.hlo_counts import Instruction, Shape, iterate_instructions

# The rates of a device-to-device copy and of a large matmul, which are below the datasheet's.
BYTES_PER_SECOND = 3.0e12
FLOPS_PER_SECOND = {"bf16": 790e12, "f32": 395e12}
LAUNCH_SECONDS = 2e-6
WORKSPACE_DTYPE = "s8"  # cuBLAS returns its workspace, which is not traffic.


class Roofline(NamedTuple):
    """The totals of one device."""

    memory_traffic_bytes: int
    matmul_flops: int
    seconds: float


def estimate_roofline(hlo_text: str) -> Roofline:
    total_bytes = 0
    total_flops = 0
    total_seconds = 0.0
    for kernel in iterate_instructions(hlo_text):
        if kernel.is_collective:
            continue
        byte_count = count_traffic_bytes(kernel)
        flops = count_matmul_flops(kernel)
        seconds = byte_count / BYTES_PER_SECOND
        if flops:
            seconds = max(seconds, flops / FLOPS_PER_SECOND[kernel.operands[0][0].dtype])
        total_bytes += kernel.repeat_count * byte_count
        total_flops += kernel.repeat_count * flops
        total_seconds += kernel.repeat_count * (seconds + LAUNCH_SECONDS)
    return Roofline(total_bytes, total_flops, total_seconds)


def count_traffic_bytes(kernel: Instruction) -> int:
    """Returns the bytes that `kernel` reads and writes."""
    operand_sizes = [_count_bytes(operand) for operand in kernel.operands]
    result_size = _count_bytes(kernel.result)
    operations = kernel.callee or kernel.opcode
    if "dynamic-update-slice" in operations:  # It is in place, so only the update moves.
        buffer_sizes = {_count_bytes([shape]) for shape in kernel.result}
        return 2 * sum(size for size in operand_sizes if size not in buffer_sizes)
    if "dynamic-slice" in operations or "gather" in operations:
        operand_sizes = [min(size, result_size) for size in operand_sizes]
    return sum(operand_sizes) + result_size


def count_matmul_flops(kernel: Instruction) -> int:
    """Returns the FLOPs of a cuBLAS call, or 0 for any other kernel."""
    match = re.search(r'lhs_contracting_dimensions":\[(.*?)\]', kernel.attributes)
    if not match:
        return 0
    left_dimensions = kernel.operands[0][0].dimensions
    contracted_sizes = [left_dimensions[int(axis)] for axis in re.findall(r"\d+", match[1])]
    return 2 * math.prod(kernel.result[0].dimensions) * math.prod(contracted_sizes)


def _count_bytes(shapes: Iterable[Shape]) -> int:
    return sum(shape.byte_count for shape in shapes if shape.dtype != WORKSPACE_DTYPE)
