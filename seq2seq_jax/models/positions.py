"""Position encodings for the Transformer: sinusoidal, learned, rotary and relative."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from seq2seq_jax.models.base import BaseModule, cast_floats
from seq2seq_jax.models.layers import Embed

PositionEncoding = Literal["sinusoidal", "learned", "rotary", "relative"]

DEFAULT_LEARNED_POSITIONS = 1_024
MAX_TIMESCALE = 10_000  # Vaswani et al. (2017).
BUCKET_ROUNDING_TOLERANCE = 1e-9  # Keeps a distance on a bucket's boundary from rounding down.


class PositionEmbedding(BaseModule):
    """Adds absolute position embeddings. Rotary and relative encodings apply inside attention.

    Attributes:
        encoding: The kind of position encoding.
        learned_positions: The size of the learned table. Later positions share its last row.
    """

    encoding: PositionEncoding
    learned_positions: int = DEFAULT_LEARNED_POSITIONS

    @nn.compact
    def __call__(
        self, xs: Float[Array, "batch time features"], positions: Int[Array, "#batch time"]
    ) -> Float[Array, "batch time features"]:
        features = xs.shape[-1]
        if self.encoding == "learned":
            table = Embed(
                self.learned_positions,
                features,
                dtype=self.dtype,
                param_dtype=self.param_dtype,
                name="table",
            )
            return xs + table(jnp.minimum(positions, self.learned_positions - 1))
        if self.encoding == "sinusoidal":
            angles = compute_angles(positions, features)
            sinusoids = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
            return xs + cast_floats(sinusoids[..., :features], xs.dtype)
        return xs


def compute_angles(
    positions: Int[Array, "*leading"], features: int
) -> Float[Array, "*leading half_features"]:
    """Returns `position / 10000^(2i / features)` for each pair `i` of features."""
    frequencies = MAX_TIMESCALE ** (-jnp.arange(0, features, 2) / features)
    return jnp.einsum("...,f->...f", positions, frequencies)


def apply_rotary_embedding(
    x: Float[Array, "batch time heads head_dim"], positions: Int[Array, "#batch time"]
) -> Float[Array, "batch time heads head_dim"]:
    """Applies RoPE (Su et al. 2021), so that a dot product depends on relative positions only."""
    angles = compute_angles(positions, x.shape[-1])[:, :, None]
    cos = cast_floats(jnp.cos(angles), x.dtype)
    sin = cast_floats(jnp.sin(angles), x.dtype)
    real, imaginary = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([real * cos - imaginary * sin, real * sin + imaginary * cos], axis=-1)


def compute_relative_position_bias(
    table: Float[Array, "buckets heads"],
    max_distance: int,
    is_bidirectional: bool,
    distances: Int[Array, "#batch time keys"],
) -> Float[Array, "#batch heads time keys"]:
    """Returns T5's learned attention bias for each query and key (Raffel et al. 2020).

    Half of a direction's buckets hold one distance each. The others grow logarithmically.

    Args:
        table: The bias of each bucket and head.
        max_distance: Distances from this one on share the last bucket.
        is_bidirectional: Whether the second half of `table` is for the keys after the query.
        distances: The query's position minus the key's.
    """
    bucket_count = len(table) // 2 if is_bidirectional else len(table)
    bucket_by_distance = jnp.asarray(_assign_buckets(bucket_count, max_distance))
    buckets = bucket_by_distance[jnp.minimum(abs(distances), max_distance)]
    if is_bidirectional:
        buckets = jnp.where(distances < 0, buckets + bucket_count, buckets)
    # On a CPU, the gradient of a one-hot matmul is faster than that of a gather.
    one_hot_buckets = jax.nn.one_hot(buckets, len(table), dtype=table.dtype)
    return jnp.einsum("btsn,nh->bhts", one_hot_buckets, table, precision="highest")


def _assign_buckets(bucket_count: int, max_distance: int) -> Int[np.ndarray, "distances"]:
    """Returns the bucket of each distance from 0 to `max_distance`."""
    exact_count = bucket_count // 2
    distances = np.arange(max_distance + 1)
    log_distances = np.log(np.maximum(distances, exact_count) / exact_count)
    offsets = log_distances / np.log(max_distance / exact_count) * (bucket_count - exact_count)
    log_buckets = exact_count + (offsets + BUCKET_ROUNDING_TOLERANCE).astype(int)
    buckets: np.ndarray = np.minimum(distances, np.minimum(log_buckets, bucket_count - 1))
    return buckets
