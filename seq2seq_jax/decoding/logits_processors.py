"""The logits processors of Transformers' `generate`, as functions of the decoder's history.

A `history` holds all the decoder's inputs so far, left-padded with `NO_TOKEN`.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from seq2seq_jax.decoding.base import NO_TOKEN

Scores = Float[Array, "batch vocabulary"]
History = Int[Array, "batch history"]

_WILDCARD = -2  # Pads a pattern. It matches any token.


def build_history(
    context_ids: Sequence[int],
    tokens: Int[Array, "batch time"],
    lengths: Int[Array, "batch"],
    min_padding: int,
) -> History:
    """Returns the context and each example's generated tokens, left-padded with `NO_TOKEN`.

    Args:
        context_ids: The decoder's inputs before its first output.
        tokens: The generated tokens, right-padded.
        lengths: The number of generated tokens.
        min_padding: The least padding, at least 1, so that a pattern that long always fits.
    """
    padded_context = jnp.array([NO_TOKEN] * min_padding + list(context_ids))
    context = jnp.broadcast_to(padded_context[None], (tokens.shape[0], len(padded_context)))
    history = jnp.concatenate([context, tokens], axis=1)
    shifts = tokens.shape[1] - lengths
    indices = jnp.arange(history.shape[1])[None] - shifts[:, None]
    return jnp.take_along_axis(history, jnp.maximum(indices, 0), axis=1, mode="clip")


def add_sequence_biases(
    scores: Scores, history: History, biases: Sequence[tuple[Sequence[int], float]]
) -> Scores:
    """Adds each sequence's bias to the score of a token that would complete that sequence."""
    sequences = [sequence for sequence, _ in biases]
    values = np.array([bias for _, bias in biases], "float32")
    last_ids = np.array([sequence[-1] for sequence in sequences])
    rows = jnp.arange(history.shape[0])[:, None]
    active_biases = jnp.where(_match_sequence_prefixes(history, sequences), values[None], 0)
    return scores.at[rows, last_ids[None]].add(active_biases)


def apply_repetition_penalty(scores: Scores, history: History, penalty: float) -> Scores:
    """Scales the scores of the tokens in `history`. A `penalty` above 1 lowers them."""
    rows = jnp.arange(history.shape[0])[:, None]
    is_in_history = jnp.zeros(scores.shape, bool).at[rows, history].max(history != NO_TOKEN)
    penalized_scores = jnp.where(scores < 0, scores * penalty, scores / penalty)
    return jnp.where(is_in_history, penalized_scores, scores)


def find_completing_tokens(
    history: History, sequences: Sequence[Sequence[int]], vocabulary_size: int
) -> Bool[Array, "batch vocabulary"]:
    """Returns which next tokens would complete one of `sequences`."""
    batch_size = history.shape[0]
    rows = jnp.arange(batch_size)[:, None]
    last_ids = np.array([sequence[-1] for sequence in sequences])
    matches = _match_sequence_prefixes(history, sequences)
    return jnp.zeros((batch_size, vocabulary_size), bool).at[rows, last_ids[None]].max(matches)


def _match_sequence_prefixes(
    history: History, sequences: Sequence[Sequence[int]]
) -> Bool[Array, "batch sequences"]:
    """Returns whether each history ends with all but the last token of each sequence."""
    width = max(map(len, sequences))
    patterns = np.full((len(sequences), width), _WILDCARD)
    for index, sequence in enumerate(sequences):
        patterns[index, width - len(sequence) + 1 :] = sequence[:-1]
    recent_tokens = history[:, None, history.shape[1] - width :]
    return ((recent_tokens == patterns[None]) | (patterns == _WILDCARD)[None]).all(axis=-1)
