"""Exact search: depth-first branch and bound for the best outputs (Stahlberg and Byrne 2019)."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.decoding.base import (
    LOG_PROB_TOLERANCE,
    Hypotheses,
    SpecialTokenIds,
    StepFunction,
    allocate_buffer,
    resize_token_histories,
    resolve_max_lengths,
    run_search,
    write_buffer,
)
from seq2seq_jax.decoding.greedy import GreedySearch
from seq2seq_jax.decoding.length_penalty import LengthPenalty, wu_penalty
from seq2seq_jax.ops.sharding_types import use_auto_axes, while_loop


@use_auto_axes
def exact_search(
    step: StepFunction,
    state: PyTree,
    first: Int[Array, "batch"],
    max_len: int,
    *,
    budget: int = 2_000,
    n_best: int = 1,
    penalty: LengthPenalty | None = None,
    limits: Int[Array, "batch"] | None = None,
    end: int | None = None,
    pad: int | None = None,
    banned: Sequence[int] | None = None,
) -> tuple[Hypotheses, Bool[Array, "batch"]]:
    """Returns the outputs with the provably best scores, by depth-first search within a budget.

    A log-probability never increases with length, so the search prunes any prefix that cannot beat
    the `n_best` outputs found so far. It follows the greedy path first, and completes that path
    whatever the budget.

    Args:
        step: The decoder step, `(state, previous_tokens) -> (state, log_probs, attention)`, as for
            `greedy_search`.
        state: The initial state for `step`. The batch is the first axis of each of its arrays.
        first: The start (BOS) token of each example, which is the input of the first step.
        max_len: The maximum output length, including EOS. It must be static.
        budget: The maximum number of calls of `step` to spend on searching.
        n_best: The number of outputs to return for each example.
        penalty: A length penalty, such as `wu_penalty(0.6)`. Outputs are ranked by their
            log-probability divided by it. It must be positive, and must not decrease with the
            length. By default there is none.
        limits: The maximum output length of each example, where that is less than `max_len`.
        end: The EOS token id. The default is `marks.END`, 3.
        pad: The token id that fills the result after an output ends. The default is 0.
        banned: Token ids that are never generated. The default is as for `greedy_search`.

    Returns:
        The best `Hypotheses` found, as from `beam_search`, and for each example whether they are
        proven optimal. An example is unproven if the budget ran out, or if `step` returned a score
        above 0 for it, as unnormalized logits can.

    Example:
        `hypotheses, is_proven = exact_search(step, state, first, 20, budget=2_000)`
    """
    search = ExactSearch(
        step_fn=step,
        initial_model_state=resize_token_histories(state, max_len),
        start_tokens=jnp.asarray(first, "int32"),
        max_len=max_len,
        max_lengths=resolve_max_lengths(limits, first.shape[0], max_len),
        token_ids=SpecialTokenIds.from_arguments(end, pad, banned),
        n_best=n_best,
        length_penalty=penalty or wu_penalty(0.0),
        budget=budget,
    )
    final_state = while_loop(
        lambda state: search.is_active(state).any(), search.step, search.init_state()
    )
    is_proven = final_state.is_monotonic & ~search.can_improve(final_state).any(axis=1)
    return search.finalize(final_state), is_proven


class SearchStack(NamedTuple):
    """A frame for each prefix of the current path.

    Attributes:
        untried_log_probs: The log-probability of each extension of the prefix, or -inf if that
            extension is complete or has been explored.
        best_log_probs: The maximum of `untried_log_probs`.
        model_states: The decoder state after the prefix.
    """

    untried_log_probs: Float[Array, "batch depth vocabulary"]
    best_log_probs: Float[Array, "batch depth"]
    model_states: PyTree


class ExactState(NamedTuple):
    """The loop state of `ExactSearch`.

    Attributes:
        step_count: The calls of the step function so far.
        path: The tokens of the prefix that is being explored.
        stack: The frames of `path`.
        best_tokens: The n-best list of complete outputs.
        best_scores: Their scores, best first.
        is_monotonic: Whether no token has had a score above 0, so that pruning is valid.
    """

    step_count: Int[Array, ""]
    path: Int[Array, "batch depth"]
    stack: SearchStack
    best_tokens: Int[Array, "batch n depth"]
    best_scores: Float[Array, "batch n"]
    is_monotonic: Bool[Array, "batch"]


@dataclasses.dataclass(frozen=True, eq=False)
class ExactSearch:
    """Depth-first search over one batch. Each step expands one prefix of each example.

    The attributes are the resolved arguments of `exact_search`.
    """

    step_fn: StepFunction
    initial_model_state: PyTree
    start_tokens: Int[Array, "batch"]
    max_len: int
    max_lengths: Int[Array, "batch"]
    token_ids: SpecialTokenIds
    n_best: int
    length_penalty: LengthPenalty
    budget: int

    def init_state(self) -> ExactState:
        """Returns the state after expanding the empty prefix."""
        batch_size = self.start_tokens.shape[0]
        state_shapes, log_probs_shape, _ = jax.eval_shape(
            self.step_fn, self.initial_model_state, self.start_tokens
        )
        untried_log_probs = jnp.full_like(allocate_buffer(log_probs_shape, self.max_len), -jnp.inf)
        empty_state = ExactState(
            step_count=jnp.array(0),
            path=jnp.zeros((batch_size, self.max_len), int),
            stack=SearchStack(
                untried_log_probs=untried_log_probs,
                best_log_probs=untried_log_probs[..., 0],
                model_states=allocate_buffer(state_shapes, self.max_len),
            ),
            best_tokens=jnp.zeros((batch_size, self.n_best, self.max_len), int),
            best_scores=jnp.full((batch_size, self.n_best), -jnp.inf),
            is_monotonic=jnp.ones(batch_size, bool),
        )
        return self._expand_prefix(
            empty_state,
            depth=jnp.zeros(batch_size, int),
            model_state=self.initial_model_state,
            last_tokens=self.start_tokens,
            prefix_log_probs=jnp.where(self.max_lengths > 0, 0.0, -jnp.inf),
        )

    def can_improve(self, state: ExactState) -> Bool[Array, "batch depth"]:
        """Returns which frames have an untried extension that could enter the n-best list."""
        upper_bounds = state.stack.best_log_probs / self.length_penalty(self.max_lengths)[:, None]
        return upper_bounds > state.best_scores[:, -1:]

    def is_active(self, state: ExactState) -> Bool[Array, "batch"]:
        # The greedy path is completed whatever the budget.
        has_budget = state.step_count < jnp.maximum(self.budget, self.max_lengths)
        return self.can_improve(state).any(axis=1) & has_budget

    def step(self, state: ExactState) -> ExactState:
        """Pops the best untried extension of the deepest frame that can improve, and expands it."""
        rows = jnp.arange(self.start_tokens.shape[0])
        last_depth = self.max_len - 1
        open_depths = jnp.where(self.can_improve(state), jnp.arange(self.max_len)[None], 0)
        # An inactive example stays at the last depth, which never has an untried extension.
        depth = jnp.where(self.is_active(state), open_depths.max(axis=1), last_depth)

        stack = state.stack
        frame = jax.tree.map(lambda array: array[rows, depth], stack)
        tokens = frame.untried_log_probs.argmax(axis=1)
        untried_log_probs = frame.untried_log_probs.at[rows, tokens].set(-jnp.inf)
        stack = stack._replace(
            untried_log_probs=write_buffer(stack.untried_log_probs, depth, untried_log_probs),
            best_log_probs=write_buffer(stack.best_log_probs, depth, untried_log_probs.max(axis=1)),
        )
        return self._expand_prefix(
            state._replace(stack=stack, path=write_buffer(state.path, depth, tokens)),
            depth=jnp.minimum(depth + 1, last_depth),
            model_state=frame.model_states,
            last_tokens=tokens,
            prefix_log_probs=frame.best_log_probs,
        )

    def finalize(self, state: ExactState) -> Hypotheses:
        replay_n_best = jax.vmap(self._replay_output, in_axes=1, out_axes=1)
        return replay_n_best(state.best_tokens, state.best_scores)

    def _expand_prefix(
        self,
        state: ExactState,
        depth: Int[Array, "batch"],
        model_state: PyTree,
        last_tokens: Int[Array, "batch"],
        prefix_log_probs: Float[Array, "batch"],
    ) -> ExactState:
        """Scores every extension of a prefix, and pushes its frame.

        Args:
            state: Its `path` starts with the prefix.
            depth: The length of the prefix.
            model_state: The decoder state before `last_tokens`.
            last_tokens: The last token of the prefix.
            prefix_log_probs: The log-probability of the prefix.
        """
        model_state, log_probs, _ = self.step_fn(model_state, last_tokens)
        log_probs = self.token_ids.mask_banned(log_probs)
        is_monotonic = (log_probs <= LOG_PROB_TOLERANCE).all(axis=1) | (
            prefix_log_probs == -jnp.inf
        )
        total_log_probs = prefix_log_probs[:, None] + log_probs

        is_eos = self.token_ids.is_eos(jnp.arange(log_probs.shape[1])[None])
        is_final = is_eos | (depth + 1 >= self.max_lengths)[:, None]
        penalized_scores = total_log_probs / self.length_penalty(depth + 1)[:, None]
        state = self._update_n_best(state, depth, jnp.where(is_final, penalized_scores, -jnp.inf))

        untried_log_probs = jnp.where(is_final, -jnp.inf, total_log_probs)
        frame = SearchStack(untried_log_probs, untried_log_probs.max(axis=1), model_state)
        return state._replace(
            step_count=state.step_count + 1,
            stack=write_buffer(state.stack, depth, frame),
            is_monotonic=state.is_monotonic & is_monotonic,
        )

    def _update_n_best(
        self,
        state: ExactState,
        depth: Int[Array, "batch"],
        final_scores: Float[Array, "batch vocabulary"],
    ) -> ExactState:
        """Merges into the n-best list the outputs that are `path[:depth]` plus one token."""
        # An index below `n_best` is an existing entry. Any other is `n_best` plus a token id.
        all_scores = jnp.concatenate([state.best_scores, final_scores], axis=1)
        best_scores, indices = jax.lax.top_k(all_scores, self.n_best)
        times = jnp.arange(self.max_len)[None]
        prefixes = jnp.where(times < depth[:, None], state.path, 0)[:, None]
        is_last_token = (times == depth[:, None])[:, None]
        new_tokens = jnp.where(is_last_token, indices[..., None] - self.n_best, prefixes)
        rows = jnp.arange(indices.shape[0])[:, None]
        existing_tokens = state.best_tokens[rows, jnp.minimum(indices, self.n_best - 1)]
        best_tokens = jnp.where(indices[..., None] < self.n_best, existing_tokens, new_tokens)
        return state._replace(best_tokens=best_tokens, best_scores=best_scores)

    def _replay_output(
        self, tokens: Int[Array, "batch depth"], scores: Float[Array, "batch"]
    ) -> Hypotheses:
        """Force-decodes an output for its attention, which is cheaper than keeping it in frames."""
        has_output = scores > -jnp.inf
        forced_search = GreedySearch(
            step_fn=self.step_fn,
            max_len=self.max_len,
            token_ids=self.token_ids,
            select_token=lambda step_count, _: tokens[:, step_count.max()],
        )
        max_lengths = jnp.where(has_output, self.max_lengths, 0)
        state = forced_search.init_state(self.initial_model_state, self.start_tokens, max_lengths)
        n_best_lists = run_search(forced_search, state)
        outputs: Hypotheses = jax.tree.map(lambda array: array[:, 0], n_best_lists)
        log_probs = jnp.where(has_output, outputs.log_probs, -jnp.inf)
        return outputs._replace(scores=scores, log_probs=log_probs)
