"""The ONNX translation of each JAX primitive.

A rule takes the `GraphBuilder`, the equation's operands, and its parameters under JAX's names. A
primitive that ONNX lacks is decomposed in JAX into those that it has.
"""

import functools
import math
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from seq2seq_jax.export.onnx import indexing
from seq2seq_jax.export.onnx.graph import (
    Dimension,
    GraphBuilder,
    Jaxpr,
    Operand,
    Rule,
    Tensor,
    Value,
    build_unsupported_error,
)

# The name of the rule that multiplies by a weight matrix. It is no primitive: `int8` replaces it.
MATMUL_RULE = "matmul"

# The first two inputs of the body of an ONNX Loop.
_LOOP_COUNTER = Tensor("", (), np.dtype("int64"))
_LOOP_CONDITION = Tensor("", (), np.dtype(bool))
_MIN_INT64 = -(2**63)

_ELEMENTWISE_OPS = {
    "abs": "Abs",
    "add": "Add",
    "add_any": "Add",
    "ceil": "Ceil",
    "cos": "Cos",
    "div": "Div",
    "eq": "Equal",
    "exp": "Exp",
    "floor": "Floor",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "mul": "Mul",
    "neg": "Neg",
    "pow": "Pow",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
}
_LOGICAL_OPS = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not"}
_REDUCE_OPS = {
    "reduce_sum": "ReduceSum",
    "reduce_prod": "ReduceProd",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "reduce_or": "ReduceMax",
    "reduce_and": "ReduceMin",
}
_SCATTER_REDUCTIONS = {"scatter": "none", "scatter-add": "add", "scatter-max": "max"}
_CALL_PRIMITIVES = (
    "jit",
    "closed_call",
    "eval_jaxpr",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
)
_IDENTITY_PRIMITIVES = ("stop_gradient", "copy", "name")


# Primitives that are decomposed in JAX.


def _compute_integer_pow(x: Array, y: int) -> Array:
    if y < 0:
        return 1 / x**-y
    return math.prod([x] * y, start=jnp.ones((), x.dtype))


def _stack_arrays(*arrays: Array, axis: int) -> Array:
    return jnp.concatenate([jnp.expand_dims(array, axis) for array in arrays], axis=axis)


_DECOMPOSITIONS: dict[str, Callable[..., Array]] = {
    "ne": lambda x, y: ~(x == y),
    "square": lambda x: x * x,
    "integer_pow": _compute_integer_pow,
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "log1p": lambda x, **_: jnp.log(1 + x),
    "expm1": lambda x, **_: jnp.exp(x) - 1,
    "erfc": lambda x, **_: 1 - jax.lax.erf(x),
    "is_finite": lambda x: abs(x) < jnp.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "stack": _stack_arrays,
    "dynamic_update_slice": indexing.scatter_slice,
}


def _convert_by_decomposition(
    function: Callable[..., Array], builder: GraphBuilder, *operands: Operand, **params: object
) -> Value:
    return builder.trace(functools.partial(function, **params), *operands)


# Elementwise operations.


def _convert_elementwise(
    op_type: str, builder: GraphBuilder, *operands: Operand, **_: object
) -> Value:
    return builder.add_node(op_type, *operands)


def _convert_logical(op_type: str, builder: GraphBuilder, *operands: Operand) -> Value:
    is_boolean = operands[0].dtype == bool
    return builder.add_node(op_type if is_boolean else f"Bitwise{op_type}", *operands)


def _add_numeric_node(
    op_type: str, builder: GraphBuilder, *inputs: Value, **attributes: Any
) -> str:
    """Adds an operator that rejects booleans, by computing on them as int32.

    An input that is given by name is not converted.
    """
    has_boolean = False
    numeric_inputs = []
    for value in inputs:
        is_boolean = not isinstance(value, str) and value.dtype == bool
        numeric_inputs.append(builder.cast(value, np.int32) if is_boolean else value)
        has_boolean |= is_boolean
    output = builder.add_node(op_type, *numeric_inputs, **attributes)
    return builder.cast(output, bool) if has_boolean else output


def _convert_select(builder: GraphBuilder, selector: Operand, *cases: Operand) -> Value:
    output: Value = cases[0]
    for index, case in enumerate(cases[1:], start=1):
        if selector.dtype == bool:
            condition = builder.get_name(selector)
        else:
            condition = builder.add_node("Equal", selector, np.array(index, selector.dtype))
        output = _add_numeric_node("Where", builder, condition, case, output)
    return output


def _convert_element_type(
    builder: GraphBuilder, operand: Operand, new_dtype: DTypeLike, **_: object
) -> Value:
    if operand.dtype == new_dtype:
        return operand
    if isinstance(operand, np.ndarray):
        return operand.astype(new_dtype)
    return builder.cast(operand, new_dtype)


def _convert_erf(builder: GraphBuilder, operand: Operand, **_: object) -> Value:
    """Adds Erf. onnxruntime has no float64 kernel for it, so its precision is that of float32."""
    if operand.dtype != np.float64:
        return builder.add_node("Erf", operand)
    return builder.cast(builder.add_node("Erf", builder.cast(operand, np.float32)), np.float64)


# Shapes.


def _convert_broadcast(
    builder: GraphBuilder,
    operand: Operand,
    shape: tuple[Dimension, ...],
    broadcast_dimensions: Sequence[int],
    **_: object,
) -> Value:
    sizes_by_axis = dict(zip(broadcast_dimensions, operand.shape, strict=True))
    aligned_shape = tuple(sizes_by_axis.get(axis, 1) for axis in range(len(shape)))
    if aligned_shape == shape:
        return builder.reshape(operand, shape)
    needs_reshape = 0 < operand.ndim < len(shape)
    aligned = builder.reshape(operand, aligned_shape) if needs_reshape else operand
    return builder.add_node("Expand", aligned, builder.make_vector(shape))


def _convert_iota(
    builder: GraphBuilder,
    dtype: np.dtype,
    shape: tuple[Dimension, ...],
    dimension: int,
    **_: object,
) -> Value:
    size = shape[dimension]
    indices = builder.add_node("Range", np.int64(0), builder.make_scalar(size), np.int64(1))
    vector = Tensor(builder.cast(indices, dtype), (size,), dtype)
    return _convert_broadcast(builder, vector, shape, broadcast_dimensions=[dimension])


def _convert_reshape(
    builder: GraphBuilder,
    operand: Operand,
    new_sizes: Sequence[Dimension],
    dimensions: Sequence[int] | None,
    **_: object,
) -> Value:
    if dimensions is None:
        return builder.reshape(operand, new_sizes)
    return builder.reshape(_convert_transpose(builder, operand, dimensions), new_sizes)


def transpose_constant(
    builder: GraphBuilder, array: np.ndarray, permutation: Sequence[int]
) -> np.ndarray:
    """Transposes `array`. Transposing back returns the same object, so it is stored only once."""
    transposed = builder.memoize(array, tuple(permutation), lambda _: array.transpose(permutation))
    builder.memoize(transposed, tuple(np.argsort(permutation)), lambda _: array)
    return transposed


def _convert_transpose(
    builder: GraphBuilder, operand: Operand, permutation: Sequence[int]
) -> Value:
    if isinstance(operand, np.ndarray):
        return transpose_constant(builder, operand, permutation)
    return builder.add_node("Transpose", operand, perm=list(permutation))


def _convert_slice(
    builder: GraphBuilder,
    operand: Operand,
    start_indices: Sequence[Dimension],
    limit_indices: Sequence[Dimension],
    strides: Sequence[int] | None,
) -> Value:
    axes = range(operand.ndim)
    steps = strides or [1] * operand.ndim
    arguments = [
        builder.make_vector(sizes) for sizes in (start_indices, limit_indices, axes, steps)
    ]
    return builder.add_node("Slice", operand, *arguments)


def _convert_reverse(builder: GraphBuilder, operand: Value, dimensions: Sequence[int]) -> Value:
    starts = builder.make_vector([-1] * len(dimensions))
    ends = builder.make_vector([_MIN_INT64] * len(dimensions))
    steps = builder.make_vector([-1] * len(dimensions))
    return builder.add_node("Slice", operand, starts, ends, builder.make_vector(dimensions), steps)


def _convert_pad(
    builder: GraphBuilder,
    operand: Operand,
    padding_value: Operand,
    padding_config: Sequence[tuple[Dimension, Dimension, Dimension]],
) -> Value:
    low, high, interior = zip(*padding_config, strict=True)
    if any(interior):
        raise build_unsupported_error("interior padding")
    pads = builder.get_name(builder.make_vector([*low, *high]))
    return _add_numeric_node("Pad", builder, operand, pads, padding_value)


def _convert_split(
    builder: GraphBuilder, operand: Operand, sizes: Sequence[Dimension], axis: int
) -> list[str]:
    return builder.add_multi_output_node(
        "Split", operand, builder.make_vector(sizes), output_count=len(sizes), axis=axis
    )


def _convert_dim_as_value(builder: GraphBuilder, dim: Dimension) -> Value:
    return builder.cast(builder.make_scalar(dim), jnp.result_type(int))


# Reductions, sorting and matmuls.


def _convert_reduce(
    op_type: str, builder: GraphBuilder, operand: Operand, axes: Sequence[int], **_: object
) -> Value:
    return _add_numeric_node(
        op_type, builder, operand, builder.make_vector(axes), keepdims=0, noop_with_empty_axes=1
    )


def _cast_boolean(builder: GraphBuilder, operand: Operand) -> Value:
    return builder.cast(operand, np.int32) if operand.dtype == bool else operand


def _convert_index_reduce(
    op_type: str,
    builder: GraphBuilder,
    operand: Operand,
    axes: Sequence[int],
    index_dtype: DTypeLike,
) -> Value:
    indices = builder.add_node(op_type, _cast_boolean(builder, operand), axis=axes[0], keepdims=0)
    return builder.cast(indices, index_dtype)


def _convert_cumsum(builder: GraphBuilder, operand: Operand, axis: int, reverse: bool) -> Value:
    return builder.add_node("CumSum", operand, np.int64(axis), reverse=int(reverse))


def _convert_top_k(
    builder: GraphBuilder, operand: Operand, k: Dimension, axis: int, **_: object
) -> list[str]:
    values, indices = builder.add_multi_output_node(
        "TopK", operand, builder.make_vector([k]), output_count=2, axis=axis
    )
    return [values, builder.cast(indices, np.int32)]


def _convert_sort(
    builder: GraphBuilder, *operands: Operand, dimension: int, num_keys: int, **_: object
) -> list[str]:
    if num_keys > 1:
        raise build_unsupported_error("sorting by several keys")
    keys = _cast_boolean(builder, operands[0])
    size = builder.make_vector([operands[0].shape[dimension]])
    # TopK is stable, so with k equal to the size of the axis it is an argsort.
    _values, order = builder.add_multi_output_node(
        "TopK", keys, size, output_count=2, axis=dimension, largest=0
    )
    return [
        builder.add_node("GatherElements", operand, order, axis=dimension) for operand in operands
    ]


def _convert_dot_general(
    builder: GraphBuilder,
    lhs: Operand,
    rhs: Operand,
    dimension_numbers: jax.lax.DotDimensionNumbers,
    preferred_element_type: DTypeLike | None,
    **_: object,
) -> Value:
    (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = dimension_numbers
    dtype = preferred_element_type or lhs.dtype
    lhs = builder.trace(lambda array: array.astype(dtype), lhs)
    rhs = builder.trace(lambda array: array.astype(dtype), rhs)

    is_matmul = rhs.ndim == 2 and not lhs_batch and tuple(lhs_contracting) == (lhs.ndim - 1,)
    if is_matmul:
        kernel = rhs if rhs_contracting[0] == 0 else _convert_transpose(builder, rhs, (1, 0))
        return builder.rules[MATMUL_RULE](builder, lhs, kernel)

    lhs_labels = list(string.ascii_lowercase[: lhs.ndim])
    rhs_labels = list(string.ascii_lowercase[lhs.ndim : lhs.ndim + rhs.ndim])
    shared_axes = zip([*lhs_contracting, *lhs_batch], [*rhs_contracting, *rhs_batch], strict=True)
    for lhs_axis, rhs_axis in shared_axes:
        rhs_labels[rhs_axis] = lhs_labels[lhs_axis]
    output_labels = [lhs_labels[axis] for axis in lhs_batch]
    output_labels += [label for label in lhs_labels if label not in rhs_labels]
    output_labels += [label for label in rhs_labels if label not in lhs_labels]
    equation = f"{''.join(lhs_labels)},{''.join(rhs_labels)}->{''.join(output_labels)}"
    return builder.add_node("Einsum", lhs, rhs, equation=equation)


# Control flow.


def _convert_call(builder: GraphBuilder, *operands: Operand, **params: Jaxpr) -> list[Operand]:
    return builder.add_jaxpr(params.get("jaxpr") or params["call_jaxpr"], *operands)


def _convert_platform_index(
    builder: GraphBuilder, platforms: Sequence[Sequence[str] | None]
) -> Value:
    """Selects the CPU branch of `lax.platform_dependent`, or else its default, which is None."""
    runs_on_cpu = [not names or "cpu" in names for names in platforms]
    return np.array(runs_on_cpu.index(True), np.int32)


def _convert_cond(
    builder: GraphBuilder,
    index: Operand,
    *operands: Operand,
    branches: Sequence[Jaxpr],
    **_: object,
) -> Sequence[Value]:
    """Adds a chain of If nodes, each of which tests for the last remaining branch."""
    if len(branches) == 1:
        return builder.add_jaxpr(branches[0], *operands)
    if isinstance(index, np.ndarray):
        return builder.add_jaxpr(branches[int(index)], *operands)
    output_avals = branches[0].out_avals

    def run_last_branch() -> list[Operand]:
        return builder.add_jaxpr(branches[-1], *operands)

    def run_other_branches() -> list[Operand]:
        outputs = _convert_cond(builder, index, *operands, branches=branches[:-1])
        return [
            Tensor(builder.get_name(output), aval.shape, aval.dtype)
            for output, aval in zip(outputs, output_avals, strict=True)
        ]

    is_last = builder.add_node("Equal", index, np.array(len(branches) - 1, index.dtype))
    return builder.add_multi_output_node(
        "If",
        is_last,
        output_count=len(output_avals),
        then_branch=builder.build_subgraph(run_last_branch),
        else_branch=builder.build_subgraph(run_other_branches),
    )


def _select_rows(is_active: Array, new_value: Array, old_value: Array) -> Array:
    """Selects along the leading axes. Transposed, those are the axes that broadcasting aligns."""
    return jnp.where(is_active.T, new_value.T, old_value.T).T


def _convert_while(
    builder: GraphBuilder,
    *operands: Operand,
    cond_jaxpr: Jaxpr,
    body_jaxpr: Jaxpr,
    cond_nconsts: int,
    body_nconsts: int,
    **_: object,
) -> list[str]:
    carry_start = cond_nconsts + body_nconsts
    cond_constants = operands[:cond_nconsts]
    body_constants = operands[cond_nconsts:carry_start]
    initial_carry = operands[carry_start:]

    def evaluate_condition(carry: Sequence[Operand]) -> Operand:
        (condition,) = builder.add_jaxpr(cond_jaxpr, *cond_constants, *carry)
        return condition

    def run_body(counter: Operand, condition: Operand, *carry: Operand) -> list[Operand]:
        new_carry = builder.add_jaxpr(body_jaxpr, *body_constants, *carry)
        if not cond_jaxpr.out_avals[0].ndim:
            return [evaluate_condition(new_carry), *new_carry]
        # Under vmap, each row has its own condition, and a finished row keeps its carry.
        is_active = evaluate_condition(carry)
        new_carry = [
            builder.trace(_select_rows, is_active, new_value, old_value)
            for new_value, old_value in zip(new_carry, carry, strict=True)
        ]
        return [builder.trace(jnp.any, evaluate_condition(new_carry)), *new_carry]

    initial_condition = builder.trace(jnp.any, evaluate_condition(initial_carry))
    body = builder.build_subgraph(run_body, _LOOP_COUNTER, _LOOP_CONDITION, *initial_carry)
    no_trip_count = ""  # ONNX's name for an omitted input.
    return builder.add_multi_output_node(
        "Loop",
        no_trip_count,
        initial_condition,
        *initial_carry,
        output_count=len(initial_carry),
        body=body,
    )


def _convert_scan(
    builder: GraphBuilder,
    *operands: Operand,
    jaxpr: Jaxpr,
    length: Dimension,
    reverse: bool,
    **params: Any,
) -> list[Value]:
    constant_count, carry_count, _ = map(len, params["ft_in"].unpack())
    sequences_start = constant_count + carry_count
    constants = operands[:constant_count]
    initial_carry = operands[constant_count:sequences_start]
    sequences = operands[sequences_start:]
    last_index = builder.make_scalar(length - 1)

    def run_body(counter: Operand, condition: Operand, *carry: Operand) -> list[Operand]:
        index = builder.add_node("Sub", last_index, counter) if reverse else counter
        step_inputs = [
            Tensor(builder.add_node("Gather", sequence, index), sequence.shape[1:], sequence.dtype)
            for sequence in sequences
        ]
        return [condition, *builder.add_jaxpr(jaxpr, *constants, *carry, *step_inputs)]

    body = builder.build_subgraph(run_body, _LOOP_COUNTER, _LOOP_CONDITION, *initial_carry)
    outputs = builder.add_multi_output_node(
        "Loop",
        builder.make_scalar(length),
        np.True_,
        *initial_carry,
        output_count=len(jaxpr.out_avals),
        body=body,
    )
    final_carry = outputs[:carry_count]
    stacked_outputs: Sequence[Value] = outputs[carry_count:]
    if reverse:
        stacked_outputs = [_convert_reverse(builder, output, [0]) for output in stacked_outputs]
    return [*final_carry, *stacked_outputs]


def _bind_rules(rule: Rule, first_arguments: Mapping[str, object]) -> dict[str, Rule]:
    """Returns a copy of `rule` for each primitive, with its first argument bound."""
    return {name: functools.partial(rule, argument) for name, argument in first_arguments.items()}


RULES: dict[str, Rule] = {
    **_bind_rules(_convert_elementwise, _ELEMENTWISE_OPS),
    **_bind_rules(_convert_logical, _LOGICAL_OPS),
    **_bind_rules(_add_numeric_node, {"max": "Max", "min": "Min"}),
    **_bind_rules(_convert_reduce, _REDUCE_OPS),
    **_bind_rules(_convert_index_reduce, {"argmax": "ArgMax", "argmin": "ArgMin"}),
    **_bind_rules(indexing.convert_scatter, _SCATTER_REDUCTIONS),
    **_bind_rules(_convert_by_decomposition, _DECOMPOSITIONS),
    **dict.fromkeys(_CALL_PRIMITIVES, _convert_call),
    **dict.fromkeys(_IDENTITY_PRIMITIVES, lambda builder, operand, **_: operand),
    "broadcast_in_dim": _convert_broadcast,
    "concatenate": lambda builder, *xs, dimension: builder.add_node("Concat", *xs, axis=dimension),
    "cond": _convert_cond,
    "convert_element_type": _convert_element_type,
    "cumsum": _convert_cumsum,
    "dim_as_value": _convert_dim_as_value,
    "dot_general": _convert_dot_general,
    "dynamic_slice": indexing.convert_dynamic_slice,
    "erf": _convert_erf,
    "gather": indexing.convert_gather,
    "iota": _convert_iota,
    "pad": _convert_pad,
    "platform_index": _convert_platform_index,
    "rem": lambda builder, x, y: builder.add_node("Mod", x, y, fmod=1),
    "reshape": _convert_reshape,
    "rev": _convert_reverse,
    "scan": _convert_scan,
    "select_n": _convert_select,
    "slice": _convert_slice,
    "sort": _convert_sort,
    "split": _convert_split,
    "squeeze": lambda builder, x, dimensions: builder.add_node(
        "Squeeze", x, builder.make_vector(dimensions)
    ),
    "tile": lambda builder, x, reps: builder.add_node("Tile", x, builder.make_vector(reps)),
    "top_k": _convert_top_k,
    "transpose": _convert_transpose,
    "while": _convert_while,
    # Only these two rules read weight matrices.
    MATMUL_RULE: lambda builder, x, kernel: builder.add_node("MatMul", x, kernel),
    indexing.GATHER_ND_RULE: lambda builder, table, indices, index_depth: builder.add_node(
        "GatherND", table, indices
    ),
}
