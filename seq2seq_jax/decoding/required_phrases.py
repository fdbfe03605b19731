"""Lexically constrained beam search: every output must contain some phrases.

`PhraseSelector` replaces step 1 of beam.py by dynamic beam allocation (Post and Vilar 2018), in the
vectorized form of Hu et al. (2019). Candidates are grouped into banks by how far they are from
containing all phrases, and the beam is divided among the banks. So a hypothesis with an improbable
phrase is not displaced by those that lack it.

A phrase is matched by one or more patterns, such as its tokens with and without a leading space. A
pattern is a condition on the preceding token, the phrase's token ids, and a condition on the next
token. Each condition is a token id or one of the classes below. A hypothesis tracks every partial
match at once (the shift-and algorithm), so phrases may share prefixes and overlap themselves.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from seq2seq_jax.decoding.base import NO_TOKEN, SpecialTokenIds
from seq2seq_jax.decoding.beam import BeamSearch, BeamState, Candidates, select_top_extensions
from seq2seq_jax.decoding.length_penalty import LengthPenalty
from seq2seq_jax.marks import END, START

# The token classes of a pattern.
ANY_TOKEN = -2
STARTS_AT_BOUNDARY = -3
ENDS_AT_BOUNDARY = -4

# Each hypothesis tries only this many patterns, so that a step is linear in the number of phrases.
_MAX_PATTERN_CANDIDATES = 8


class Phrases(NamedTuple):
    """The phrases that the output of each example must contain.

    Attributes:
        patterns: The alternative patterns of each phrase, padded with `NO_TOKEN`. The first must be
            able to match at any position of the output.
        counts: How often each phrase must occur without overlapping itself. It is 0 for padding.
    """

    patterns: Int[Array, "*batch phrases alternatives length"]
    counts: Int[Array, "*batch phrases"]


class WordBoundaries(NamedTuple):
    """Which tokens are in each class. An id beyond these tables, such as a copy id, is in neither.

    Attributes:
        at_start: `STARTS_AT_BOUNDARY`: the token does not continue the preceding word.
        at_end: `ENDS_AT_BOUNDARY`: the next token cannot continue a word of this one.
    """

    at_start: Bool[Array, "vocabulary"]
    at_end: Bool[Array, "vocabulary"]


class MatchState(NamedTuple):
    """The progress of one hypothesis.

    Attributes:
        is_matched: At index `i`, whether the hypothesis ends with elements 0 to `i` of the pattern.
        missing_counts: How many more times each phrase must occur.
    """

    is_matched: Bool[Array, "*leading phrases alternatives length"]
    missing_counts: Int[Array, "*leading phrases"]


def require_phrases(search: BeamSearch, phrases: Phrases, boundaries: WordBoundaries) -> BeamSearch:
    """Returns a copy of `search` whose outputs contain `phrases`."""
    return dataclasses.replace(
        search,
        selector=PhraseSelector(phrases, boundaries, search.token_ids),
        should_continue=has_more_probable_hypothesis,
        extra_candidates=0,  # They would refill the beam by score, whatever their bank.
    )


def has_more_probable_hypothesis(
    state: BeamState, length_penalty: LengthPenalty
) -> Bool[Array, "batch"]:
    """The `StoppingRule` that compares scores before the length penalty. Without one, it is exact.

    A hypothesis that lacks a phrase cannot end. Under a length penalty it could otherwise win, by
    spreading the phrase's cost over a long, meaningless continuation.
    """
    finished = state.finished
    finished_scores = finished.scores * length_penalty(jnp.maximum(finished.lengths, 1))
    return state.live.scores.max(axis=1) > finished_scores.min(axis=1)


@dataclasses.dataclass(frozen=True, eq=False)
class PhraseSelector:
    """The `CandidateSelector` under which only hypotheses that contain all `phrases` finish.

    The most advanced bank is always kept, and advances at each step. So a beam of any size finds an
    output, if the model allows the phrases' tokens and the length limit is at least the total
    length of their first patterns.

    Attributes:
        phrases: The phrases of each example.
        boundaries: The token classes.
        token_ids: The EOS ids of the search.
    """

    phrases: Phrases
    boundaries: WordBoundaries
    token_ids: SpecialTokenIds

    def init_state(self, beam_size: int) -> MatchState:
        def init_example(phrases: Phrases) -> MatchState:
            matcher = self._make_matcher(phrases.patterns)
            state = MatchState(jnp.zeros(phrases.patterns.shape, bool), phrases.counts)
            return jax.vmap(matcher.advance, in_axes=(None, 0))(state, jnp.full(beam_size, START))

        return jax.vmap(init_example)(self.phrases)

    def select(
        self, state: BeamState, token_scores: Float[Array, "batch beam vocabulary"], count: int
    ) -> Candidates:
        is_last_step = state.step_count + 1 >= state.max_lengths
        select_for_example = functools.partial(self._select_for_example, count=count)
        return jax.vmap(select_for_example)(
            self.phrases.patterns,
            state.selector_state,
            state.live.scores,
            token_scores,
            is_last_step,
        )

    def _select_for_example(
        self,
        patterns: Int[Array, "phrases alternatives length"],
        states: MatchState,
        live_scores: Float[Array, "beam"],
        token_scores: Float[Array, "beam vocabulary"],
        is_last_step: Bool[Array, ""],
        count: int,
    ) -> Candidates:
        matcher = self._make_matcher(patterns)
        beam_size, vocabulary_size = token_scores.shape
        is_eos = self.token_ids.is_eos(jnp.arange(vocabulary_size))
        can_end = jax.vmap(matcher.can_end)(states)
        token_scores = jnp.where(is_eos[None] & ~can_end[:, None], -jnp.inf, token_scores)

        # The candidates are the best extensions overall, and those that each hypothesis proposes.
        _, top_parents, top_tokens = select_top_extensions(
            live_scores[None], token_scores[None], count
        )
        proposed_tokens = jax.vmap(matcher.propose_tokens)(states, token_scores)
        flat_indices = jnp.append(
            top_parents * vocabulary_size + top_tokens,
            jnp.arange(beam_size)[:, None] * vocabulary_size + proposed_tokens,
        )
        flat_indices = jnp.sort(flat_indices)
        is_duplicate = jnp.diff(flat_indices, prepend=-1) == 0
        parents, tokens = jnp.divmod(flat_indices, vocabulary_size)

        parent_states = jax.tree.map(lambda array: array[parents], states)
        states = jax.vmap(matcher.advance)(parent_states, jnp.where(is_eos[tokens], END, tokens))
        is_incomplete = is_last_step & ~jax.vmap(matcher.can_end)(states)
        is_invalid = is_duplicate | is_incomplete | (live_scores[parents] == -jnp.inf)
        scores = live_scores[parents] + token_scores[parents, tokens]
        scores = jnp.where(is_invalid, -jnp.inf, scores)

        banks = jax.vmap(matcher.count_remaining_steps)(states)
        selected_indices = _allocate_beam(banks, scores)[:count]
        candidates = Candidates(scores, parents, tokens, states)
        selected: Candidates = jax.tree.map(lambda array: array[selected_indices], candidates)
        return selected

    def _make_matcher(self, patterns: Int[Array, "phrases alternatives length"]) -> _Matcher:
        return _Matcher(patterns, self.boundaries)


def _allocate_beam(banks: Int[Array, "n"], scores: Float[Array, "n"]) -> Int[Array, "n"]:
    """Returns the order of the candidates: by rank, and then by bank, with the empty ones last.

    Hu et al. rank a candidate within its bank. Here the better candidates of more advanced banks
    count too, so that banks of improbable partial matches do not fill a narrow beam.
    """
    is_dominated = (banks[None] <= banks[:, None]) & (scores[None] > scores[:, None])
    return jnp.lexsort((banks, is_dominated.sum(axis=1), scores == -jnp.inf))


@dataclasses.dataclass(frozen=True, eq=False)
class _Matcher:
    """Matches one example's patterns against one hypothesis."""

    patterns: Int[Array, "phrases alternatives length"]
    boundaries: WordBoundaries

    def advance(self, state: MatchState, token: Int[Array, ""]) -> MatchState:
        """Returns the state after `token`."""
        at_start, at_end = self._get_classes(token)
        is_accepted = (
            (self.patterns == token)
            | (self.patterns == ANY_TOKEN)
            | ((self.patterns == STARTS_AT_BOUNDARY) & at_start)
            | ((self.patterns == ENDS_AT_BOUNDARY) & at_end)
        )
        is_matched = is_accepted & jnp.roll(state.is_matched, 1, axis=-1).at[..., 0].set(True)
        is_complete = (is_matched & (self._get_suffix_lengths() == 0)).any(axis=(1, 2))
        missing_counts = jnp.maximum(state.missing_counts - is_complete, 0)
        # `token` follows a complete phrase, so it may be the context or first token of the next.
        is_overlapping = is_complete[:, None, None] & (self._get_positions() > 1)
        is_needed = (missing_counts > 0)[:, None, None]
        return MatchState(is_matched & is_needed & ~is_overlapping, missing_counts)

    def can_end(self, state: MatchState) -> Bool[Array, ""]:
        """Returns whether the hypothesis contains all phrases if it ends here."""
        return self.advance(state, jnp.asarray(END)).missing_counts.sum() == 0

    def count_remaining_steps(self, state: MatchState) -> Int[Array, ""]:
        """Returns an upper bound on the tokens that complete all phrases. This is the bank."""
        total_length = (state.missing_counts * self._get_phrase_lengths()).sum()
        # Only one partial match counts, since continuing it may break the others.
        return total_length - self._count_saved_steps(state).max()

    def propose_tokens(
        self, state: MatchState, token_scores: Float[Array, "vocabulary"]
    ) -> Int[Array, "n"]:
        """Returns the best token, one that lowers the bank, and others that advance a match."""
        best_token = token_scores.argmax()
        at_start, at_end = self._get_classes(jnp.arange(len(token_scores)))
        match_lengths = jnp.where(state.is_matched, self._get_positions() + 1, 0).max(axis=-1)
        elements = jnp.take_along_axis(self.patterns, match_lengths[..., None], axis=-1)[..., 0]
        is_needed = (state.missing_counts > 0)[:, None] & (elements != NO_TOKEN)
        tokens = jnp.select(
            [elements >= 0, elements == STARTS_AT_BOUNDARY, elements == ENDS_AT_BOUNDARY],
            [
                elements,
                jnp.where(at_start, token_scores, -jnp.inf).argmax(),
                jnp.where(at_end, token_scores, -jnp.inf).argmax(),
            ],
            default=best_token,
        ).ravel()

        scores = jnp.where(is_needed.ravel(), token_scores[tokens], -jnp.inf)
        top_scores, top_indices = jax.lax.top_k(scores, min(len(scores), _MAX_PATTERN_CANDIDATES))
        top_tokens = jnp.where(top_scores > -jnp.inf, tokens[top_indices], best_token)
        closest_index = jnp.where(is_needed, self._count_saved_steps(state), -1).argmax()
        return jnp.append(jnp.stack([best_token, tokens[closest_index]]), top_tokens)

    def _count_saved_steps(self, state: MatchState) -> Int[Array, "phrases alternatives"]:
        """Returns how much shorter the rest of each pattern is than its phrase's first pattern."""
        saved_steps = self._get_phrase_lengths()[:, None, None] - self._get_suffix_lengths()
        return jnp.where(state.is_matched, jnp.maximum(saved_steps, 0), 0).max(axis=-1)

    def _get_phrase_lengths(self) -> Int[Array, "phrases"]:
        return (self.patterns[:, 0] != NO_TOKEN).sum(axis=-1)

    def _get_suffix_lengths(self) -> Int[Array, "phrases alternatives length"]:
        """Returns how many elements of its pattern follow each element."""
        return (self.patterns != NO_TOKEN).sum(axis=-1, keepdims=True) - self._get_positions() - 1

    def _get_positions(self) -> Int[Array, "1 1 length"]:
        return jnp.arange(self.patterns.shape[-1])[None, None]

    def _get_classes(self, tokens: Int[Array, "*shape"]) -> list[Bool[Array, "*shape"]]:
        return [jnp.take(table, tokens, fill_value=False) for table in self.boundaries]
