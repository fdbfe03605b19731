"""A matmul whose backward pass has the layouts that a CPU is fastest at.

JAX derives a gradient by transposing the JVP. The matmuls that it would emit contract over axes
that are slow on a CPU, so the JVP uses a primitive with a custom transpose rule. Unlike a custom
VJP, that keeps forward-mode and higher-order derivatives working. It saves about a tenth of the
time of the `g2p` experiment.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

Inputs = Float[Array, "*leading input"]
Outputs = Float[Array, "*leading output"]
Kernel = Float[Array, "input output"]
TransposedKernel = Float[Array, "output input"]


def standard_matmul(x: Inputs, kernel: Kernel) -> Outputs:
    """Returns `x @ kernel`, with the kernel cast to the dtype of `x`."""
    return jnp.dot(x, kernel.astype(x.dtype))


@jax.custom_jvp
def matmul(
    x: Inputs,
    kernel: Kernel,
    transposed_kernel: TransposedKernel | None = None,
    perturbation: Outputs | None = None,
) -> Outputs:
    """Returns `standard_matmul(x, kernel)`, with a faster backward pass.

    Args:
        x: The inputs.
        kernel: The weight matrix.
        transposed_kernel: `kernel.T`, if it was computed once outside a scan.
        perturbation: Zeros that are treated as added to the result, so that their gradient is the
            result's. `deferred_gradient.py` uses them.
    """
    return standard_matmul(x, kernel)


@functools.partial(matmul.defjvp, symbolic_zeros=True)
def _differentiate_matmul(
    primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Outputs, Outputs]:
    x, kernel, transposed_kernel, perturbation = primals
    x_tangent, kernel_tangent, _, perturbation_tangent = tangents
    y = matmul(x, kernel, transposed_kernel, perturbation)
    terms = []
    if is_nonzero_tangent(perturbation_tangent):
        terms.append(perturbation_tangent.astype(y.dtype))
    if is_nonzero_tangent(x_tangent):
        terms.append(tangent_matmul(x_tangent, kernel, transposed_kernel))
    if is_nonzero_tangent(kernel_tangent):
        terms.append(tangent_matmul(x, kernel_tangent))
    return y, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(y)


def is_nonzero_tangent(tangent: Array | SymbolicZero | None) -> bool:
    """Returns whether a tangent of a JVP rule with `symbolic_zeros=True` may be nonzero."""
    if tangent is None or isinstance(tangent, SymbolicZero):
        return False
    return bool(tangent.dtype != jax.dtypes.float0)


def tangent_matmul(
    x: Inputs,
    kernel: Kernel,
    transposed_kernel: TransposedKernel | None = None,
) -> Outputs:
    """Returns `x @ kernel`, of which one is a tangent, by the primitive that transposes quickly."""
    optional_operands = () if transposed_kernel is None else (transposed_kernel,)
    y: Outputs = _tangent_matmul_p.bind(x, kernel, *optional_operands)
    return y


# The rules of the primitive. Only the transpose rule reads the optional transposed kernel.


def _evaluate(
    x: Inputs,
    kernel: Kernel,
    transposed_kernel: TransposedKernel | None = None,
) -> Outputs:
    return standard_matmul(x, kernel)


def _infer_shape(
    x: jax.core.ShapedArray, kernel: jax.core.ShapedArray, *_: object
) -> jax.core.ShapedArray:
    output: jax.core.ShapedArray = x.update(shape=(*x.shape[:-1], kernel.shape[1]))
    return output


def _transpose(
    cotangent: Outputs, x: Any, kernel: Any, *optional_operands: Array
) -> list[Array | None]:
    """Returns the cotangent of whichever of `x` and `kernel` is the linear operand."""
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(x):
        transposed_kernel = optional_operands[0] if optional_operands else kernel.T
        x_cotangent = standard_matmul(cotangent, transposed_kernel)
        return [x_cotangent, None, *(None for _ in optional_operands)]
    # With mixed precision, the result has the kernel's dtype and is not rounded to 16 bits.
    # The leading axes stay separate. Merging them would gather a sharded batch on every device.
    kernel_cotangent = jnp.tensordot(
        jnp.moveaxis(x, -1, 0),
        cotangent,
        axes=x.ndim - 1,
        preferred_element_type=kernel.aval.dtype,
    )
    return [None, kernel_cotangent]


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Outputs, Outputs]:
    x, kernel, *_ = primals
    x_tangent, kernel_tangent, *_ = tangents
    y, y_tangent = jax.jvp(
        standard_matmul,
        (x, kernel),
        (ad.instantiate_zeros(x_tangent), ad.instantiate_zeros(kernel_tangent)),
    )
    return y, y_tangent


def _batch(
    axis_data: object,
    operands: Sequence[Array],
    batch_axes: Sequence[int | None],
) -> tuple[Outputs, int | None]:
    """Returns the batched matmul and its batch axis. JAX also calls this on unbatched operands."""
    if all(axis is None for axis in batch_axes):
        return _tangent_matmul_p.bind(*operands), None
    return jax.vmap(_evaluate, in_axes=tuple(batch_axes))(*operands), 0


_tangent_matmul_p = Primitive("seq2seq_matmul")
_tangent_matmul_p.def_impl(_evaluate)
_tangent_matmul_p.def_abstract_eval(_infer_shape)
mlir.register_lowering(_tangent_matmul_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_transposes[_tangent_matmul_p] = _transpose
ad.primitive_jvps[_tangent_matmul_p] = _differentiate
batching.fancy_primitive_batchers[_tangent_matmul_p] = _batch
