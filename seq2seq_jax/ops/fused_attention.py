"""Attention by `jax.nn.dot_product_attention`, with cuDNN's flash attention where it applies."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float

from seq2seq_jax.ops.target import get_compile_target, get_default_device

Queries = Float[Array, "batch time heads head_dim"]
PerHead = Float[Array, "batch kv_heads keys head_dim"]

# The requirements of cuDNN's kernels, by `jax/_src/cudnn/fused_attention_stablehlo.py`.
CUDNN_MIN_COMPUTE_CAPABILITY = 8.0
CUDNN_MAX_HEAD_DIM = 128
CUDNN_HEAD_DIM_MULTIPLE = 8


def can_fuse_attention(queries: Queries) -> bool:
    """Returns whether `apply_fused_attention` suits `queries`.

    A single query reads the KV cache faster in the cache's own layout, and JAX's function would
    round float64 scores to float32.
    """
    return queries.shape[1] != 1 and queries.dtype != jnp.float64


def apply_fused_attention(
    queries: Queries,
    keys: PerHead,
    values: PerHead,
    mask: Bool[Array, "batch #time keys"],
    bias: Float[Array, "#batch heads time keys"] | None,
    scale: float,
) -> Queries:
    """Returns `softmax(scale * Q K^T + bias) V`, or zeros for a query whose keys are all masked."""
    has_key = mask.any(axis=-1, keepdims=True)
    # Such a query attends to every key instead, so that no kernel normalizes an empty row.
    mask = (mask | ~has_key)[:, None]
    use_cudnn = bias is None and _is_cudnn_allowed(queries) and _fits_cudnn(queries, keys)

    def attend(queries: Array, keys: Array, values: Array, mask: Array) -> Array:
        return jax.nn.dot_product_attention(
            queries,
            keys.swapaxes(1, 2),
            values.swapaxes(1, 2),
            bias,
            mask,
            scale=scale,
            implementation="cudnn" if use_cudnn else "xla",
        )

    if use_cudnn:  # It takes the mask as a bias, which it does not broadcast over the queries.
        mask = jnp.broadcast_to(mask, (len(queries), 1, queries.shape[1], keys.shape[2]))
        context = _map_over_shards(attend)(queries, keys, values, mask)
    else:
        context = attend(queries, keys, values, mask)
    return jnp.where(has_key[..., None], context, 0)


def _is_cudnn_allowed(queries: Queries) -> bool:
    target = get_compile_target()
    has_equal_shards = target.allows_cudnn and len(queries) % target.row_shard_count == 0
    return has_equal_shards and _has_cudnn_device()


def _has_cudnn_device() -> bool:
    """Returns whether the target is a suitable GPU that is present, as compiling cuDNN requires."""
    device = get_default_device()
    return (
        get_compile_target().platform == "gpu"
        and device.device_kind.startswith("NVIDIA")
        and float(device.compute_capability) >= CUDNN_MIN_COMPUTE_CAPABILITY
    )


def _fits_cudnn(queries: Queries, keys: PerHead) -> bool:
    _, query_length, _, head_dim = queries.shape
    return (
        queries.dtype in (jnp.bfloat16, jnp.float16)
        and head_dim <= CUDNN_MAX_HEAD_DIM
        and head_dim % CUDNN_HEAD_DIM_MULTIPLE == 0
        and query_length % 2 == keys.shape[2] % 2 == 0  # For the backward pass with a bias.
    )


def _map_over_shards(attend: Callable[..., Queries]) -> Callable[..., Queries]:
    """Returns `attend` for each device's rows and heads.

    JAX's partitioning rule for cuDNN does not shard the keys and the mask as it does the queries,
    so the compiler must not be left to partition it.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return attend
    row_axis = get_compile_target().row_axis
    # All other axes shard the heads, or have size 1. The backward pass would all-reduce over one
    # that is not named.
    head_axes = tuple(name for name in mesh.axis_names if name != row_axis)
    query_spec = P(row_axis, None, head_axes)
    key_spec = P(row_axis, head_axes)
    return jax.shard_map(
        attend,
        in_specs=(query_spec, key_spec, key_spec, P(row_axis)),
        out_specs=query_spec,
        check_vma=False,
    )
