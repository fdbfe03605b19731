"""Masks and positions for packed rows, in which each example is a run of one segment id."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

SegmentIds = Int[Array, "batch length"]  # From 1. Padding has 0.


def find_segment_starts(segment_ids: SegmentIds) -> Bool[Array, "batch length"]:
    """Returns True at the first position of each example."""
    return segment_ids != jnp.pad(segment_ids[:, :-1], ((0, 0), (1, 0)), constant_values=-1)


def compute_segment_positions(segment_ids: SegmentIds) -> Int[Array, "batch length"]:
    """Returns the index of each position within its example."""
    indices = jnp.arange(segment_ids.shape[1])[None]
    return indices - jax.lax.cummax(jnp.where(find_segment_starts(segment_ids), indices, 0), axis=1)


def match_segments(query_ids: SegmentIds, key_ids: SegmentIds) -> Bool[Array, "batch queries keys"]:
    """Returns True where a query and a key belong to the same example."""
    return query_ids[:, :, None] == key_ids[:, None]
