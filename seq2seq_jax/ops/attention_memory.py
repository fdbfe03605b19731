"""Bounds the memory of attention, which is otherwise quadratic in the sequence length."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from seq2seq_jax.ops.target import get_compile_target

# A device with more attention scores (per head and layer) recomputes them in the backward pass.
MAX_SAVED_SCORES = 2**19
ACCELERATOR_MAX_SAVED_SCORES = 2**25
# An example with more attention scores (per head) has its queries processed in chunks.
MAX_UNCHUNKED_SCORES = 2**22
QUERY_CHUNK_SIZE = 256


def should_rematerialize(batch_size: int, query_length: int, key_length: int) -> bool:
    """Returns whether the backward pass should recompute attention instead of saving it."""
    score_count = batch_size * query_length * key_length
    if jax.export.is_symbolic_dim(score_count):
        return False
    target = get_compile_target()
    limit = MAX_SAVED_SCORES if target.platform == "cpu" else ACCELERATOR_MAX_SAVED_SCORES
    return score_count > limit * target.row_shard_count


def fits_in_one_chunk(query_length: int, key_length: int) -> bool:
    """Returns whether `map_query_chunks` processes all queries in a single call.

    In an export, either length may be a symbolic dimension.
    """
    if not jax.export.is_symbolic_dim(query_length) and query_length <= QUERY_CHUNK_SIZE:
        return True
    score_count = query_length * key_length
    return not jax.export.is_symbolic_dim(score_count) and score_count <= MAX_UNCHUNKED_SCORES


def map_query_chunks[Outputs](
    attend: Callable[..., Outputs], inputs: tuple[Array, ...], key_length: int
) -> Outputs:
    """Returns `attend(*inputs)`, computed for `QUERY_CHUNK_SIZE` queries at a time if necessary.

    Args:
        attend: Must treat each query independently. Its outputs have the queries on axis 1.
        inputs: Arrays with the queries on axis 1. Except in the first, that axis may have size 1.
        key_length: The number of keys that each query attends to.
    """
    query_length = inputs[0].shape[1]
    if fits_in_one_chunk(query_length, key_length):
        return attend(*inputs)
    chunk_size = jax.core.min_dim(query_length, QUERY_CHUNK_SIZE)
    chunk_count = (query_length + QUERY_CHUNK_SIZE - 1) // QUERY_CHUNK_SIZE

    @jax.checkpoint
    def attend_chunk(chunk_index: Int[Array, ""]) -> Outputs:
        indices = chunk_index * chunk_size + jnp.arange(chunk_size)
        return attend(*(jnp.take(array, indices, axis=1, mode="clip") for array in inputs))

    chunks = jax.lax.map(attend_chunk, jnp.arange(chunk_count))
    chunk_indices, offsets = jnp.divmod(jnp.arange(query_length), QUERY_CHUNK_SIZE)
    outputs: Outputs = jax.tree.map(lambda x: x[chunk_indices, :, offsets].swapaxes(0, 1), chunks)
    return outputs
