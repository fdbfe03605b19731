"""The KV cache, which lets a decoding step attend to the earlier steps without repeating them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax.typing import Dtype
from jaxtyping import Array, Float, Int

from seq2seq_jax.models.base import cast_floats


class CacheSpec(NamedTuple):
    """What a sublayer needs to know to create its cache.

    Attributes:
        batch_size: The size of the first axis of every array.
        length: The number of steps that a `KVCache` holds. It is 0 with teacher forcing.
        dtype: The compute dtype.
        preallocate: Whether a `KVCache` has the preallocated layout.
    """

    batch_size: int
    length: int
    dtype: Dtype
    preallocate: bool = False


class KVCache(NamedTuple):
    """The self-attention keys and values of one layer's earlier steps, in one of two layouts.

    - Preallocated, `[batch, kv_heads, max_len, head_dim]`: decoding writes each step in place, in
      the layout that attention reads.
    - Sequential, `[batch, length, kv_heads * head_dim]`: new steps are appended. Teacher forcing, a
      sliding window and a streaming encoder use it.
    """

    keys: Float[Array, "batch ..."]
    values: Float[Array, "batch ..."]

    @classmethod
    def create(cls, spec: CacheSpec, kv_heads: int, head_dim: int) -> KVCache:
        """Returns a cache of zeros, in the layout of `spec`."""
        if spec.preallocate:
            zeros = jnp.zeros((spec.batch_size, kv_heads, spec.length, head_dim), spec.dtype)
        else:
            zeros = jnp.zeros((spec.batch_size, spec.length, kv_heads * head_dim), spec.dtype)
        return cls(zeros, zeros)

    @property
    def is_preallocated(self) -> bool:
        return self.keys.ndim == 4

    @property
    def length(self) -> int:
        """The number of steps that the arrays hold, whether or not they have been written."""
        return self.keys.shape[-2]

    def write(self, steps: KVCache, start_indices: Int[Array, "batch"]) -> KVCache:
        """Returns a preallocated cache with `steps` written at each example's start index."""
        update = jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=1))
        steps = cast_floats(steps, self.keys.dtype)
        return KVCache(
            update(self.keys, steps.keys, start_indices),
            update(self.values, steps.values, start_indices),
        )

    def append(self, steps: KVCache) -> KVCache:
        """Returns a sequential cache with `steps` added at its end."""
        if self.length == 0:
            return steps
        return KVCache(
            jnp.concatenate([self.keys, steps.keys], axis=1),
            jnp.concatenate([self.values, steps.values], axis=1),
        )

    def drop_oldest(self, step_count: int) -> KVCache:
        """Returns a sequential cache without its first `step_count` steps."""
        return KVCache(self.keys[:, step_count:], self.values[:, step_count:])
