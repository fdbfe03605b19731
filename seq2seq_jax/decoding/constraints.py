"""Constraints on the output. Each wraps a step function, so it works with every search.

No constraint renormalizes, so an output's total is still the model's log-probability.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.decoding.base import NO_TOKEN, SpecialTokenIds, StepFunction, TokenHistory
from seq2seq_jax.marks import END, START
from seq2seq_jax.ops.sharding_types import use_auto_axes, vary_like


class ConstrainedState(NamedTuple):
    """The state of a `constrained` step function. It has a `history` only to block n-grams."""

    model_state: PyTree
    step_count: Int[Array, "batch"]
    history: TokenHistory | None


def constrained(
    step: StepFunction,
    state: PyTree,
    prefix: Int[Array, "batch length"],
    *,
    min_length: int = 0,
    no_repeat: int = 0,
    end: int | None = None,
    pad: int | None = None,
    banned: Sequence[int] | None = None,
) -> tuple[StepFunction, PyTree]:
    """Wraps a step function with a forced prefix, a minimum length and n-gram blocking.

    If `min_length` and `no_repeat` would mask every token at a step, they are ignored for that
    step. The log-probabilities of the remaining tokens are not renormalized.

    Args:
        step: The step function to wrap, as for `greedy_search`.
        state: The initial state for `step`.
        prefix: The tokens that each example's output must start with, even if another constraint
            forbids them. Pad shorter prefixes with `pad`, or with -1 if you pass only `end`. For
            no prefix, pass an array of length 0.
        min_length: The minimum number of tokens before EOS.
        no_repeat: If not 0, no n-gram of this size may occur twice in an output.
        end: The EOS token id. The default is `marks.END`, 3.
        pad: The padding token id. The default is 0.
        banned: Token ids that are never generated, except in a prefix. The default is as for
            `greedy_search`.

    Returns:
        The wrapped step function and its initial state. Pass `banned=()` to the search, because
        the wrapped function already bans tokens and must be free to generate the prefix.

    Example:
        `step, state = constrained(step, state, prefix, no_repeat=3)`
        `greedy_search(step, state, first, 20, banned=())`
    """
    token_ids = SpecialTokenIds.from_arguments(end, pad, banned)
    prefix = jnp.asarray(prefix, "int32")
    # With a custom `end` and no `pad`, 0 may be an ordinary token, so it cannot pad the prefix.
    prefix_pad_id = NO_TOKEN if pad is None and end is not None else token_ids.pad_id

    def constrained_step(
        state: ConstrainedState, previous_tokens: Int[Array, "batch"]
    ) -> tuple[ConstrainedState, Float[Array, "batch vocabulary"], PyTree]:
        model_state, log_probs, attention = step(state.model_state, previous_tokens)
        scores, history = apply_constraints(
            log_probs, previous_tokens, prefix, state.step_count, state.history
        )
        return ConstrainedState(model_state, state.step_count + 1, history), scores, attention

    @use_auto_axes
    def apply_constraints(
        log_probs: Float[Array, "batch vocabulary"],
        previous_tokens: Int[Array, "batch"],
        prefix: Int[Array, "batch length"],
        step_count: Int[Array, "batch"],
        history: TokenHistory | None,
    ) -> tuple[Float[Array, "batch vocabulary"], TokenHistory | None]:
        vocabulary_size = log_probs.shape[-1]
        vocabulary = jnp.arange(vocabulary_size)[None]
        scores = token_ids.mask_banned(log_probs)

        is_masked = token_ids.is_eos(vocabulary) & (step_count < min_length)[:, None]
        if history is not None:
            # The input of the first step is the start token, which is not part of the output.
            last_tokens = jnp.where(step_count > 0, previous_tokens, NO_TOKEN)[:, None]
            history = TokenHistory(jnp.concatenate([history.tokens[:, 1:], last_tokens], axis=1))
            is_masked |= find_repeating_tokens(history.tokens, no_repeat, vocabulary_size)
        if min_length or no_repeat:
            scores = mask_unless_exhausted(scores, is_masked, is_banned=scores == -jnp.inf)

        forced_tokens = get_prefix_tokens(prefix, step_count, prefix_pad_id)
        scores = force_tokens(scores, forced_tokens, forced_tokens != prefix_pad_id, log_probs)
        return scores, history

    return constrained_step, _create_constrained_state(state, prefix, no_repeat)


@use_auto_axes
def _create_constrained_state(
    model_state: PyTree, prefix: Int[Array, "batch length"], no_repeat: int
) -> ConstrainedState:
    batch_size, prefix_length = prefix.shape
    history = None
    if no_repeat:
        history = TokenHistory(jnp.full((batch_size, prefix_length + no_repeat), NO_TOKEN))
    step_count, history = vary_like((jnp.zeros(batch_size, int), history), (model_state, prefix))
    return ConstrainedState(model_state, step_count, history)


def end_after_lines(
    step_fn: StepFunction, model_state: PyTree, line_counts: Int[Array, "batch"]
) -> tuple[StepFunction, PyTree]:
    """Wraps a language model's step function so that each output ends after some lines.

    Running text has no EOS token, so the last line break is turned into one.

    Args:
        step_fn: The step function to wrap. Its line break is the token `START`.
        model_state: The initial state for `step_fn`.
        line_counts: The number of lines in each output.

    Returns:
        The wrapped step function and its initial state.
    """

    def counting_step(
        state: tuple[PyTree, Int[Array, "batch"]], previous_tokens: Int[Array, "batch"]
    ) -> tuple[PyTree, Float[Array, "batch vocabulary"], PyTree]:
        model_state, remaining_lines = state
        # The input of the first step is also `START`, and begins the first line.
        remaining_lines = jnp.where(previous_tokens == START, remaining_lines - 1, remaining_lines)
        model_state, log_probs, attention = step_fn(model_state, previous_tokens)
        is_last_line = remaining_lines <= 0
        line_break_log_probs = log_probs[:, START]
        eos_scores = jnp.where(is_last_line, line_break_log_probs, -jnp.inf)
        line_break_scores = jnp.where(is_last_line, -jnp.inf, line_break_log_probs)
        log_probs = log_probs.at[:, END].set(eos_scores).at[:, START].set(line_break_scores)
        return (model_state, remaining_lines), log_probs, attention

    return counting_step, (model_state, line_counts)


def get_prefix_tokens(
    prefix: Int[Array, "batch length"], time_index: Int[Array, "batch"], pad_id: int
) -> Int[Array, "batch"]:
    """Returns each example's prefix token at `time_index`, or `pad_id` past the prefix's end."""
    prefix = jnp.pad(prefix, ((0, 0), (0, 1)), constant_values=pad_id)
    return jnp.take_along_axis(prefix, time_index[:, None], axis=1, mode="clip")[:, 0]


def force_tokens(
    scores: Float[Array, "batch vocabulary"],
    tokens: Int[Array, "batch"],
    is_forced: Bool[Array, "batch"],
    forced_scores: Float[Array, "batch vocabulary"] | float,
) -> Float[Array, "batch vocabulary"]:
    """Returns `scores`, with only one token possible for the examples where `is_forced`.

    Args:
        scores: The scores of the examples that are not forced.
        tokens: The token to force for each example.
        is_forced: Which examples to force.
        forced_scores: Where a forced token takes its score from.
    """
    is_forced_token = jnp.arange(scores.shape[-1])[None] == tokens[:, None]
    forced_scores = jnp.where(is_forced_token, forced_scores, -jnp.inf)
    return jnp.where(is_forced[:, None], forced_scores, scores)


def mask_unless_exhausted(
    scores: Float[Array, "batch vocabulary"],
    is_masked: Bool[Array, "batch vocabulary"],
    is_banned: Bool[Array, "#batch vocabulary"],
) -> Float[Array, "batch vocabulary"]:
    """Sets masked scores to -inf, except for an example whose every token is masked or banned."""
    is_exhausted = (is_masked | is_banned).all(axis=-1, keepdims=True)
    return jnp.where(is_masked & ~is_exhausted, -jnp.inf, scores)


def find_repeating_tokens(
    history: Int[Array, "batch time"], ngram_size: int, vocabulary_size: int
) -> Bool[Array, "batch vocabulary"]:
    """Returns which next tokens would repeat an n-gram of a left-padded `history`."""
    batch_size, history_length = history.shape
    ngram_count = history_length - ngram_size + 1
    ngrams = history[:, jnp.arange(ngram_count)[:, None] + jnp.arange(ngram_size)[None]]
    current_context = history[:, None, ngram_count:]
    has_same_context = (ngrams[..., :-1] == current_context).all(axis=-1)
    is_repeat = has_same_context & (ngrams[..., 0] >= 0)
    rows = jnp.arange(batch_size)[:, None]
    return jnp.zeros((batch_size, vocabulary_size), bool).at[rows, ngrams[..., -1]].max(is_repeat)
