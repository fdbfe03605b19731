"""Counts a program's model FLOPs from its jaxpr, for model FLOPs utilization (MFU).

As in Chowdhery et al. (2022), only matmuls count, and rematerialized ones count once. XLA's cost
analysis cannot serve, because it counts a loop's body once and omits library calls.
"""

import math

from jax.extend import core
from jax.interpreters import partial_eval

FLOPS_PER_MULTIPLY_ADD = 2
# The matmuls that cuDNN's attention stands for. Each has the size of `queries @ keys.T`.
ATTENTION_MATMUL_COUNTS = {
    "dot_product_attention_fwd_wrapper": 2,
    "dot_product_attention_bwd_wrapper": 4,
}
# The name scope that `jax.checkpoint` gives the equations that it repeats.
REMATERIALIZED_SCOPE = "rematted_computation"


def count_flops(jaxpr: core.Jaxpr) -> int:
    """Returns the FLOPs on all devices together. The body of a `while_loop` counts once."""
    live_jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return FLOPS_PER_MULTIPLY_ADD * _count_multiply_adds(live_jaxpr)


def _count_multiply_adds(jaxpr: core.Jaxpr) -> int:
    return sum(
        _count_equation(equation)
        for equation in jaxpr.eqns
        if REMATERIALIZED_SCOPE not in str(equation.source_info.name_stack)
    )


def _count_equation(equation: core.JaxprEqn) -> int:
    name = equation.primitive.name
    params = equation.params
    shapes: list[tuple[int, ...]] = [
        getattr(variable.aval, "shape", ()) for variable in (*equation.invars, *equation.outvars)
    ]
    if name == "dot_general":
        (contracting_axes, _), _ = params["dimension_numbers"]
        return math.prod(shapes[-1]) * math.prod(shapes[0][axis] for axis in contracting_axes)
    if name == "conv_general_dilated":
        output_features = shapes[1][params["dimension_numbers"].rhs_spec[0]]
        return math.prod(shapes[-1]) * math.prod(shapes[1]) // output_features
    if name in ATTENTION_MATMUL_COUNTS:
        key_length = shapes[1][-3]  # Keys are shaped (..., position, head, feature).
        return ATTENTION_MATMUL_COUNTS[name] * math.prod(shapes[0]) * key_length

    counts = [_count_multiply_adds(inner) for inner in core.jaxprs_in_params(params)]
    if name == "cond":
        return max(counts)
    repeat_count: int = 1
    if name == "scan":
        repeat_count = params["length"]
    elif name == "shard_map":
        repeat_count = params["mesh"].size
    return repeat_count * sum(counts)
