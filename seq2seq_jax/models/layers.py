"""Flax's basic layers, adapted to the scans and the mixed precision of this library."""

from collections.abc import Sequence
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import Dtype
from jaxtyping import Array, Float, Int, PRNGKeyArray

from seq2seq_jax.errors import UserError
from seq2seq_jax.ops.deferred_gradient import apply_kernel, broadcast_param, is_array
from seq2seq_jax.ops.rematerialization import rematerialize_in_scan

LAYER_NORM_EPSILON = 1e-6  # Flax's default.


class Dense(nn.Dense):
    """`nn.Dense`, with the same arguments, parameters and results, but faster in a recurrent step.

    Inside a cell, an attention or a decoder step, its kernel's gradient is one large matmul after
    the scan, instead of a small one at each step. A layer that is given `precision`, `dot_general`
    or `dot_general_cls` behaves exactly as `nn.Dense`.
    """

    @nn.compact
    def __call__(self, inputs: Float[Array, "*leading input"]) -> Float[Array, "*leading features"]:
        """Applies the layer to the last axis of `inputs`."""
        kernel: Array = self.get_variable("params", "kernel")
        has_custom_matmul = self.precision or self.dot_general or self.dot_general_cls
        # Flax also initializes the kernel, unboxes it, and reports a wrong shape.
        if has_custom_matmul or not is_array(kernel) or kernel.shape[0] != inputs.shape[-1]:
            return super().__call__(inputs)
        outputs = apply_kernel(inputs, kernel, (*self.path, "kernel"), self.dtype)
        return outputs + broadcast_param(self, "bias", outputs) if self.use_bias else outputs


def apply_fused(
    layers: Sequence[Dense], x: Float[Array, "*leading input"], group_count: int
) -> list[Float[Array, "*leading groups features"]]:
    """Applies bound `Dense` layers to one input with a single matmul.

    The layers keep their own parameters, so checkpoints do not depend on the fusion.

    Args:
        layers: Layers whose kernels are plain arrays.
        x: The input of each layer.
        group_count: Each output is split into this many groups, such as attention heads. The fused
            kernel interleaves the layers by group, so it is sharded over devices as they are.
    """
    kernels = []
    biases = []
    for layer in layers:
        kernel: Array = layer.get_variable("params", "kernel")
        bias = layer.get_variable("params", "bias", jnp.zeros(layer.features, kernel.dtype))
        kernels.append(kernel.reshape(len(kernel), group_count, -1))
        biases.append(bias.reshape(group_count, -1))
    fused_kernel = jax.lax.collapse(jnp.concatenate(kernels, axis=-1), 1)
    outputs = apply_kernel(x, fused_kernel, (), layers[0].dtype)
    if any(layer.use_bias for layer in layers):
        fused_bias = jnp.concatenate(biases, axis=-1).ravel().astype(outputs.dtype)
        outputs += jnp.expand_dims(fused_bias, range(outputs.ndim - 1))
    boundaries = np.cumsum([kernel.shape[-1] for kernel in kernels])[:-1]
    return jnp.split(outputs.reshape(*x.shape[:-1], group_count, -1), boundaries, axis=-1)


class Embed(nn.Embed):
    """`nn.Embed`, whose gradients are summed in the table's dtype, also with mixed precision."""

    def __call__(self, inputs: Int[Array, "*leading"]) -> Float[Array, "*leading embedding"]:
        if self.dtype is None:
            return super().__call__(inputs)
        # Flax would cast the table first, and so add up a token's gradients in 16 bits.
        return jnp.take(self.embedding, inputs, axis=0).astype(self.dtype)

    def attend(self, query: Float[Array, "*leading embedding"]) -> Float[Array, "*leading tokens"]:
        return apply_kernel(query, self.embedding.T, self.path, self.dtype)


class ScaledEmbed(Embed):
    """An embedding whose vectors are multiplied by `sqrt(features)` (Vaswani et al. 2017).

    The outputs still start with unit variance, but each update moves them that much further. The
    few updates of a rare token then outweigh its random initial value.
    """

    def __call__(self, inputs: Int[Array, "*leading"]) -> Float[Array, "*leading embedding"]:
        return super().__call__(inputs) * self.features**0.5

    def attend(self, query: Float[Array, "*leading embedding"]) -> Float[Array, "*leading tokens"]:
        return super().attend(query * self.features**0.5)


class ScanLayerNorm(nn.Module):
    """`nn.LayerNorm` (Ba et al. 2016), whose gradient needs no all-reduce inside a scan."""

    param_dtype: Dtype = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "batch hidden"]) -> Float[Array, "batch hidden"]:
        self.param("scale", nn.initializers.ones, x.shape[-1:], self.param_dtype)
        self.param("bias", nn.initializers.zeros, x.shape[-1:], self.param_dtype)
        scale = broadcast_param(self, "scale", x)
        return _standardize_and_scale(x, scale) + broadcast_param(self, "bias", x)


@rematerialize_in_scan
def _standardize_and_scale(x: Float[Array, "batch hidden"], scale: Array) -> Array:
    # The variance needs at least float32.
    precise_x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return nn.standardize(precise_x, epsilon=LAYER_NORM_EPSILON).astype(x.dtype) * scale


def apply_dropout(
    rng: PRNGKeyArray, x: Float[Array, "*shape"], rate: float
) -> Float[Array, "*shape"]:
    """Returns `x` after dropout. Unlike a bound module, this may be called inside `lax.map`."""
    return cast(Array, Dropout(rate, deterministic=False, parent=None).apply({}, x, rng=rng))


class Dropout(nn.Dropout):
    """`nn.Dropout` that rejects an invalid rate, for which Flax would zero or rescale the input."""

    def __post_init__(self) -> None:
        if not 0 <= self.rate <= 1:
            raise UserError(f"dropout must be from 0 to 1, not {self.rate}")
        super().__post_init__()
