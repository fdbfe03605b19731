"""A ban on one token that reports the examples whose search it changed."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.decoding.base import Hypotheses
from seq2seq_jax.decoding.beam import BeamSearch, BeamState
from seq2seq_jax.decoding.constraints import get_prefix_tokens
from seq2seq_jax.decoding.greedy import GreedySearch, GreedyState


class TrackedBanState(NamedTuple):
    """The loop state of `TrackedBan`."""

    search_state: PyTree
    was_ban_applied: Bool[Array, "batch"]

    @property
    def step_count(self) -> Int[Array, "batch"]:
        step_count: Array = self.search_state.step_count
        return step_count


class TrackedBanResult(NamedTuple):
    """The outputs, and for each example whether the ban changed which tokens were selected."""

    hypotheses: Hypotheses
    was_ban_applied: Bool[Array, "batch"]


@dataclasses.dataclass(frozen=True, eq=False)
class TrackedBan:
    """A `Search` that bans one token, and reports where that token would have been selected.

    Attributes:
        search: The search to wrap. The ban follows its logits processor.
        token_id: The banned token.
        prefix: The forced start of each output, which may contain the token.
    """

    search: GreedySearch | BeamSearch
    token_id: int
    prefix: Int[Array, "batch time"]

    def init_state(
        self,
        model_state: PyTree,
        start_tokens: Int[Array, "batch"],
        max_lengths: Int[Array, "batch"],
    ) -> TrackedBanState:
        search_state = self.search.init_state(model_state, start_tokens, max_lengths)
        return TrackedBanState(search_state, jnp.zeros(start_tokens.shape[0], bool))

    def is_active(self, state: TrackedBanState) -> Bool[Array, "batch"]:
        return self.search.is_active(state.search_state)

    def step(self, state: TrackedBanState) -> TrackedBanState:
        previous_state = state.search_state
        prediction = self.search.predict(previous_state)
        scores = prediction.scores

        pad_id = self.search.token_ids.pad_id
        is_past_prefix = get_prefix_tokens(self.prefix, state.step_count, pad_id) == pad_id
        is_token = jnp.arange(scores.shape[-1]) == self.token_id
        is_banned = is_past_prefix[:, None] & is_token[None]
        if isinstance(self.search, BeamSearch):
            is_banned = is_banned[:, None]
        prediction = prediction._replace(scores=jnp.where(is_banned, -jnp.inf, scores))
        next_state = self.search.extend(previous_state, prediction)

        would_be_selected = _would_be_selected(
            scores[..., self.token_id], previous_state, next_state
        )
        is_ban_applied = would_be_selected & self.is_active(state)
        return TrackedBanState(next_state, state.was_ban_applied | is_ban_applied)

    def finalize(self, state: TrackedBanState) -> TrackedBanResult:
        return TrackedBanResult(self.search.finalize(state.search_state), state.was_ban_applied)


def _would_be_selected(
    token_scores: Float[Array, "batch *beam"],
    previous_state: GreedyState | BeamState,
    next_state: GreedyState | BeamState,
) -> Bool[Array, "batch"]:
    """Returns whether a token with these scores outranks an extension that the step selected."""
    if isinstance(previous_state, GreedyState):
        assert isinstance(next_state, GreedyState)
        return previous_state.scores + token_scores > next_state.scores
    assert isinstance(next_state, BeamState)
    total_scores = previous_state.live.scores + token_scores
    return (total_scores > next_state.cutoff_scores[:, None]).any(axis=1)
