"""Beam search, with n-best lists and a length penalty.

For each example, the search holds `beam_size` live hypotheses and an n-best list of finished ones.
Each step runs the decoder on every live hypothesis, and then:

1. takes the highest-scoring one-token extensions of the live hypotheses as candidates;
2. merges the candidates that generated EOS, or reached the length limit, into the n-best list;
3. keeps the best of the other candidates as the live hypotheses;
4. stops the example if no live hypothesis can still enter its n-best list.

`BeamSearch.extend` has these four steps. The beam search of Transformers' `generate`, which
imported models use, is this class with more candidates and another stopping rule. Lexically
constrained search is this class with another step 1, from required_phrases.py.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.decoding.base import (
    LOG_PROB_TOLERANCE,
    Hypotheses,
    LogitsProcessor,
    Prediction,
    SpecialTokenIds,
    StepFunction,
    allocate_buffer,
    apply_mask,
    resize_token_histories,
    resolve_max_lengths,
    run_search,
    write_buffer,
)
from seq2seq_jax.decoding.length_penalty import LengthPenalty, wu_penalty
from seq2seq_jax.errors import UserError
from seq2seq_jax.ops.beam_reorder import BeamMajorState, reorder_beam_state
from seq2seq_jax.ops.sharding_types import use_auto_axes

# With more tokens per candidate than this, a top-k within each hypothesis first saves time.
_TWO_STAGE_TOP_K_RATIO = 64


@use_auto_axes
def beam_search(
    step: StepFunction,
    state: PyTree,
    first: Int[Array, "batch"],
    max_len: int,
    *,
    beam: int,
    n_best: int = 1,
    penalty: LengthPenalty | None = None,
    patience: int | None = None,
    limits: Int[Array, "batch"] | None = None,
    end: int | None = None,
    pad: int | None = None,
    banned: Sequence[int] | None = None,
) -> Hypotheses:
    """Returns the `n_best` outputs that beam search finds for each example.

    Each step keeps the `beam` most probable extensions, and moves those that end to the n-best
    list. The search stops once no live hypothesis can still enter that list.

    Args:
        step: The decoder step, `(state, previous_tokens) -> (state, log_probs, attention)`, as for
            `greedy_search`.
        state: The initial state for `step`. The batch is the first axis of each of its arrays.
        first: The start (BOS) token of each example, which is the input of the first step.
        max_len: The maximum output length, including EOS. It must be static.
        beam: The beam size. A beam of 1 is greedy search.
        n_best: The number of outputs to return for each example, from 1 to `beam`.
        penalty: A length penalty, such as `wu_penalty(0.6)`. Outputs are ranked by their
            log-probability divided by it. It must be positive, and must not decrease with the
            length. By default there is none.
        patience: Early stopping: once this many hypotheses of an example have finished, it
            continues only if a live one could enter the n-best list at the next step. With a
            penalty this saves many steps, but can miss a much longer output. Without a penalty it
            has no effect.
        limits: The maximum output length of each example, where that is less than `max_len`.
        end: The EOS token id. The default is `marks.END`, 3.
        pad: The token id that fills the result after an output ends. The default is 0.
        banned: Token ids that are never generated. The default is as for `greedy_search`.

    Returns:
        `Hypotheses`, best first, whose `tokens` have shape (batch, n_best, max_len). If an example
        has fewer than `n_best` outputs, the remaining entries have a score of -inf.

    Raises:
        UserError: If `n_best` is not from 1 to `beam`.

    Example:
        `beam_search(step, state, first, 20, beam=4, n_best=2).tokens`
    """
    if not 1 <= n_best <= beam:
        raise UserError(f"n_best must be from 1 to beam={beam}, not {n_best}")
    search = BeamSearch(
        step_fn=step,
        max_len=max_len,
        token_ids=SpecialTokenIds.from_arguments(end, pad, banned),
        beam_size=beam,
        n_best=n_best,
        length_penalty=penalty or wu_penalty(0.0),
        should_continue=functools.partial(can_improve_n_best, min_finished=patience),
    )
    max_lengths = resolve_max_lengths(limits, first.shape[0], max_len)
    return run_search(search, search.init_state(state, first, max_lengths))


class BeamHypotheses(NamedTuple):
    """`n` hypotheses for each example. An empty entry has a score of -inf.

    Attributes:
        tokens: The generated tokens, then padding.
        beam_indices: For each token, the index in the beam of the hypothesis that it extended.
        lengths: The number of generated tokens.
        log_probs: The sum of the model's log-probabilities of the tokens.
        scores: That sum after any logits processor. For a finished hypothesis, it is divided by
            the length penalty.
        ended: Whether the last token is EOS.
    """

    tokens: Int[Array, "batch n time"]
    beam_indices: Int[Array, "batch n time"]
    lengths: Int[Array, "batch n"]
    log_probs: Float[Array, "batch n"]
    scores: Float[Array, "batch n"]
    ended: Bool[Array, "batch n"]


class BeamState(NamedTuple):
    """The loop state of `BeamSearch`.

    Attributes:
        step_count: The steps taken, which is the length of the live hypotheses.
        max_lengths: The maximum output length of each example.
        model_state: The decoder state of each live hypothesis.
        previous_tokens: The last token of each live hypothesis.
        live: The hypotheses that the next step extends.
        selector_state: What the `CandidateSelector` tracks for each live hypothesis, if anything.
        finished: The n-best list, best first.
        attention: The attention at each step and beam index. `finalize` gathers each output's.
        finished_count: How many hypotheses have finished, whether or not they are in `finished`.
        saw_positive_score: Whether a token has had a score above 0, as unnormalized logits can.
        cutoff_scores: The score that a candidate needed to enter the beam at the last step. Only
            tracked_ban.py reads it.
    """

    step_count: Int[Array, "batch"]
    max_lengths: Int[Array, "batch"]
    model_state: BeamMajorState
    previous_tokens: Int[Array, "batch beam"]
    live: BeamHypotheses
    selector_state: PyTree
    finished: BeamHypotheses
    attention: Float[Array, "batch time beam source"] | None
    finished_count: Int[Array, "batch"]
    saw_positive_score: Bool[Array, "batch"]
    cutoff_scores: Float[Array, "batch"]


class Candidates(NamedTuple):
    """One-token extensions of the live hypotheses. An empty entry has a score of -inf.

    Attributes:
        scores: The total score of each.
        parents: The beam index of the hypothesis that it extends.
        tokens: Its new token.
        selector_state: Its `BeamState.selector_state`.
    """

    scores: Float[Array, "batch n"]
    parents: Int[Array, "batch n"]
    tokens: Int[Array, "batch n"]
    selector_state: PyTree


class CandidateSelector(Protocol):
    """Step 1 of the search: chooses which extensions of the live hypotheses are considered."""

    def init_state(self, beam_size: int) -> PyTree:
        """Returns the state of the empty hypotheses, with the leading axes (batch, beam)."""

    def select(
        self, state: BeamState, token_scores: Float[Array, "batch beam vocabulary"], count: int
    ) -> Candidates:
        """Returns `count` candidates, in order of priority."""


class TopScoreSelector:
    """The default `CandidateSelector`, which takes the highest-scoring extensions."""

    def init_state(self, beam_size: int) -> None:
        return None

    def select(
        self, state: BeamState, token_scores: Float[Array, "batch beam vocabulary"], count: int
    ) -> Candidates:
        scores, parents, tokens = select_top_extensions(state.live.scores, token_scores, count)
        return Candidates(scores, parents, tokens, selector_state=None)


# (state after a step, length penalty) -> whether each example continues.
StoppingRule = Callable[[BeamState, LengthPenalty], Bool[Array, "batch"]]


def can_improve_n_best(
    state: BeamState, length_penalty: LengthPenalty, min_finished: int | None = None
) -> Bool[Array, "batch"]:
    """Returns whether a live hypothesis can still enter each example's n-best list.

    Log-probabilities never increase with length and `length_penalty` never decreases, so
    `live_score / length_penalty(max_length)` is an upper bound on the final score.

    Args:
        state: The state after a step.
        length_penalty: The search's length penalty.
        min_finished: Early stopping: after this many hypotheses, bound only the next step.
    """
    bound_lengths = state.max_lengths
    if min_finished:
        has_enough = state.finished_count >= min_finished
        bound_lengths = jnp.where(has_enough, state.step_count + 1, state.max_lengths)
    best_live_scores = state.live.scores.max(axis=1) / length_penalty(bound_lengths)
    worst_finished_scores = state.finished.scores[:, -1]
    # A positive score invalidates the bound.
    return state.saw_positive_score | (best_live_scores > worst_finished_scores)


@dataclasses.dataclass(frozen=True, eq=False)
class BeamSearch:
    """Beam search. It implements the `Search` protocol of base.py, which `run_search` loops over.

    Attributes:
        step_fn: The decoder step.
        max_len: The size of the time axis of the result.
        token_ids: The EOS, padding and banned token ids.
        beam_size: The number of live hypotheses for each example.
        n_best: The size of the n-best list.
        length_penalty: Divides the score of a finished hypothesis.
        should_continue: The stopping rule.
        extra_candidates: How many candidates to take besides `beam_size`. They refill the beam
            when better candidates finish, and never enter the n-best list.
        logits_processor: Turns the model's log-probabilities into the scores to rank by.
        selector: Chooses the candidates.
    """

    step_fn: StepFunction
    max_len: int
    token_ids: SpecialTokenIds
    beam_size: int
    n_best: int
    length_penalty: LengthPenalty
    should_continue: StoppingRule = can_improve_n_best
    extra_candidates: int = 0
    logits_processor: LogitsProcessor | None = None
    selector: CandidateSelector = dataclasses.field(default_factory=TopScoreSelector)

    def init_state(
        self,
        model_state: PyTree,
        start_tokens: Int[Array, "batch"],
        max_lengths: Int[Array, "batch"],
    ) -> BeamState:
        batch_size = start_tokens.shape[0]
        start_tokens = jnp.asarray(start_tokens, "int32")
        model_state = resize_token_histories(model_state, self.max_len)
        # All hypotheses start equal. If more than one were live, duplicates would fill the beam.
        is_live = (jnp.arange(self.beam_size) == 0)[None] & (max_lengths > 0)[:, None]
        live_scores = jnp.where(is_live, 0.0, -jnp.inf)
        live = self._create_empty_hypotheses(batch_size, self.beam_size)
        state = BeamState(
            step_count=jnp.zeros(batch_size, int),
            max_lengths=max_lengths,
            model_state=BeamMajorState.from_batch(model_state, self.beam_size),
            previous_tokens=jnp.repeat(start_tokens[:, None], self.beam_size, axis=1),
            live=live._replace(log_probs=live_scores, scores=live_scores),
            selector_state=self.selector.init_state(self.beam_size),
            finished=self._create_empty_hypotheses(batch_size, self.n_best),
            attention=None,
            finished_count=jnp.zeros(batch_size, int),
            saw_positive_score=jnp.zeros(batch_size, bool),
            cutoff_scores=jnp.full((batch_size,), -jnp.inf),
        )
        attention_shape = jax.eval_shape(self.predict, state).attention
        return state._replace(attention=allocate_buffer(attention_shape, self.max_len))

    def is_active(self, state: BeamState) -> Bool[Array, "batch"]:
        return (state.live.scores > -jnp.inf).any(axis=1)

    def step(self, state: BeamState) -> BeamState:
        return self.extend(state, self.predict(state))

    def predict(self, state: BeamState) -> Prediction:
        """Runs one decoder step on every live hypothesis."""
        # With vmap, the beam shares the arrays that `step_fn` closes over, such as the memory.
        step_beam = jax.vmap(self.step_fn, in_axes=(0, 1), out_axes=(0, 1, 1))
        model_state, log_probs, attention = step_beam(state.model_state.tree, state.previous_tokens)
        log_probs = self.token_ids.mask_banned(log_probs)
        scores = log_probs
        if self.logits_processor:
            process_beam = jax.vmap(self.logits_processor, in_axes=(1, 1, None), out_axes=1)
            scores = process_beam(log_probs, state.live.tokens, state.step_count)
        return Prediction(model_state, log_probs, scores, attention)

    def extend(self, state: BeamState, prediction: Prediction) -> BeamState:
        """Extends the live hypotheses by one token, and updates the n-best list."""
        lengths = state.step_count + 1

        # 1. By default, the candidates are the best extensions, best first.
        candidate_count = self.beam_size + self.extra_candidates
        scores, parents, tokens, selector_state = self.selector.select(
            state, prediction.scores, candidate_count
        )
        candidates = self._append_tokens(state, prediction, parents, tokens, scores)
        is_final = candidates.ended | (lengths >= state.max_lengths)[:, None]

        # 2. Final candidates compete for the n-best list, unless they are extra candidates.
        is_finishing = is_final & (jnp.arange(scores.shape[1]) < self.beam_size)[None]
        penalized_scores = scores / self.length_penalty(lengths)[:, None]
        final_scores = jnp.where(is_finishing, penalized_scores, -jnp.inf)
        finished = _merge_n_best(state.finished, candidates._replace(scores=final_scores))

        # 3. The best of the other candidates stay live, each with its parent's decoder state.
        candidates = candidates._replace(scores=jnp.where(is_final, -jnp.inf, scores))
        live_scores, live_indices = jax.lax.top_k(candidates.scores, self.beam_size)
        is_live = live_scores > -jnp.inf
        model_state, beam_order = reorder_beam_state(
            BeamMajorState(prediction.model_state), gather_beams(parents, live_indices), is_live
        )
        # The beam is permuted so that few decoder states have to be copied.
        live_indices = gather_beams(live_indices, beam_order)

        has_increased = scores > gather_beams(state.live.scores, parents) + LOG_PROB_TOLERANCE
        state = BeamState(
            step_count=lengths,
            max_lengths=state.max_lengths,
            model_state=model_state,
            previous_tokens=gather_beams(tokens, live_indices),
            live=gather_beams(candidates, live_indices),
            selector_state=gather_beams(selector_state, live_indices),
            finished=finished,
            attention=write_buffer(state.attention, state.step_count, prediction.attention),
            finished_count=state.finished_count + (final_scores > -jnp.inf).sum(axis=1),
            saw_positive_score=state.saw_positive_score | has_increased.any(axis=1),
            cutoff_scores=jnp.where(
                is_live[:, -1], live_scores[:, -1], scores[:, self.beam_size - 1]
            ),
        )

        # 4. An example stops by emptying its beam.
        should_continue = self.should_continue(state, self.length_penalty)
        live_scores = jnp.where(should_continue[:, None], state.live.scores, -jnp.inf)
        return state._replace(live=state.live._replace(scores=live_scores))

    def finalize(self, state: BeamState) -> Hypotheses:
        finished = state.finished
        rows = jnp.arange(finished.lengths.shape[0])[:, None, None]
        times = jnp.arange(self.max_len)[None, None]
        attention = jax.tree.map(
            lambda buffer: buffer[rows, times, finished.beam_indices], state.attention
        )
        return Hypotheses(
            tokens=finished.tokens,
            lengths=finished.lengths,
            log_probs=finished.log_probs,
            scores=finished.scores,
            ended=finished.ended,
            attention=apply_mask(times < finished.lengths[..., None], attention),
        )

    def _create_empty_hypotheses(self, batch_size: int, count: int) -> BeamHypotheses:
        shape = (batch_size, count)
        return BeamHypotheses(
            tokens=jnp.full((*shape, self.max_len), self.token_ids.pad_id, "int32"),
            beam_indices=jnp.zeros((*shape, self.max_len), "int32"),
            lengths=jnp.zeros(shape, int),
            log_probs=jnp.full(shape, -jnp.inf),
            scores=jnp.full(shape, -jnp.inf),
            ended=jnp.zeros(shape, bool),
        )

    def _append_tokens(
        self,
        state: BeamState,
        prediction: Prediction,
        parents: Int[Array, "batch n"],
        tokens: Int[Array, "batch n"],
        scores: Float[Array, "batch n"],
    ) -> BeamHypotheses:
        """Returns the live hypotheses at `parents`, extended by `tokens`, with total `scores`."""
        prefixes = gather_beams(state.live, parents)
        log_probs = scores
        if self.logits_processor:
            rows = jnp.arange(parents.shape[0])[:, None]
            log_probs = prefixes.log_probs + prediction.log_probs[rows, parents, tokens]
        is_current_step = jnp.arange(self.max_len)[None, None] == state.step_count[:, None, None]
        return BeamHypotheses(
            tokens=jnp.where(is_current_step, tokens[..., None], prefixes.tokens),
            beam_indices=jnp.where(is_current_step, parents[..., None], prefixes.beam_indices),
            lengths=prefixes.lengths + 1,
            log_probs=log_probs,
            scores=scores,
            ended=self.token_ids.is_eos(tokens),
        )


def select_top_extensions(
    live_scores: Float[Array, "batch beam"],
    token_scores: Float[Array, "batch beam vocabulary"],
    count: int,
) -> tuple[Float[Array, "batch n"], Int[Array, "batch n"], Int[Array, "batch n"]]:
    """Returns the total score, parent beam index and token of the best extensions, best first.

    Args:
        live_scores: The score of each live hypothesis, or -inf if the entry is empty.
        token_scores: The score of each next token of each hypothesis.
        count: How many extensions to return, if there are that many.
    """
    batch_size, beam_size, vocabulary_size = token_scores.shape
    token_ids = None
    if not jax.export.is_symbolic_dim(vocabulary_size):
        count = min(count, beam_size * vocabulary_size)
        if vocabulary_size > _TWO_STAGE_TOP_K_RATIO * count:
            # `vmap` computed the scores beam-major, so these swaps cancel its transpose.
            token_scores, token_ids = jax.lax.top_k(token_scores.swapaxes(0, 1), count)
            token_scores = token_scores.swapaxes(0, 1)
            token_ids = token_ids.swapaxes(0, 1)

    # An empty entry has a stale decoder state, so its token scores may be anything, even NaN.
    is_empty = live_scores[..., None] == -jnp.inf
    total_scores = jnp.where(is_empty, -jnp.inf, live_scores[..., None] + token_scores)
    top_scores, flat_indices = jax.lax.top_k(total_scores.reshape(batch_size, -1), count)
    parents, tokens = jnp.divmod(flat_indices, token_scores.shape[-1])
    if token_ids is not None:
        tokens = gather_beams(token_ids.reshape(batch_size, -1), flat_indices)
    return top_scores, parents, tokens


def gather_beams[Tree](tree: Tree, indices: Int[Array, "batch n"]) -> Tree:
    """Returns the entries at `indices` along axis 1 of every array in `tree`."""
    gather_rows = jax.vmap(lambda row, row_indices: row[row_indices])
    gathered: Tree = jax.tree.map(lambda array: gather_rows(array, indices), tree)
    return gathered


def _merge_n_best(n_best: BeamHypotheses, candidates: BeamHypotheses) -> BeamHypotheses:
    """Returns the best of both, as many as `n_best` has. A tie keeps the earlier hypothesis."""
    merged: BeamHypotheses = jax.tree.map(
        lambda old, new: jnp.concatenate([old, new], axis=1), n_best, candidates
    )
    _, indices = jax.lax.top_k(merged.scores, n_best.scores.shape[1])
    return gather_beams(merged, indices)
