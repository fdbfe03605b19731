"""Configures our searches to give the same outputs as Transformers' `generate`.

An imported model, and any run fine-tuned from one, decodes this way. It differs from the default
in three respects: the beam is refilled when a hypothesis finishes, the stopping rule is
Transformers' `early_stopping`, and the checkpoint's logits processors determine the ranking. The
reported log-probabilities are still the model's.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from seq2seq_jax.data.generation_rules import GenerationRules
from seq2seq_jax.decoding.base import Hypotheses, SpecialTokenIds, StepFunction
from seq2seq_jax.decoding.beam import BeamSearch, BeamState
from seq2seq_jax.decoding.constraints import (
    find_repeating_tokens,
    force_tokens,
    get_prefix_tokens,
    mask_unless_exhausted,
)
from seq2seq_jax.decoding.greedy import GreedySearch, TokenSelector
from seq2seq_jax.decoding.length_penalty import LengthPenalty
from seq2seq_jax.decoding.logits_processors import (
    History,
    Scores,
    add_sequence_biases,
    apply_repetition_penalty,
    build_history,
    find_completing_tokens,
)
from seq2seq_jax.decoding.tracked_ban import TrackedBan
from seq2seq_jax.marks import PAD, UNKNOWN
from seq2seq_jax.tasks.text.decode_request import DecodeRequest


@dataclasses.dataclass(frozen=True)
class TransformersSearchConfig:
    """Builds the search for a batch, and post-processes its outputs.

    Attributes:
        rules: The checkpoint's generation config.
        request: The options of this search.
        banned_ids: Tokens that are never generated, besides `rules.suppressed_ids`.
        length_penalty: The length penalty of `request`.
        from_logits: Whether the step function returns logits, and not log-probabilities.
    """

    rules: GenerationRules
    request: DecodeRequest
    banned_ids: Sequence[int]
    length_penalty: LengthPenalty
    from_logits: bool

    def make_search(
        self,
        step_fn: StepFunction,
        select_token: TokenSelector,
        prefix: Int[Array, "batch max_len"],
        max_lengths: Int[Array, "batch"],
    ) -> GreedySearch | BeamSearch | TrackedBan:
        """Returns the search for a batch.

        Args:
            step_fn: The decoder step.
            select_token: Selects each token, if the beam size is 1.
            prefix: The tokens that each output must start with, padded with `PAD`.
            max_lengths: The maximum length of each output.
        """
        decode = self.request.decode
        token_ids = SpecialTokenIds(eos_ids=self.rules.end_ids)
        logits_processor = functools.partial(
            self._process_logits, prefix=prefix, max_lengths=max_lengths
        )
        search: GreedySearch | BeamSearch
        if decode.beam == 1:
            search = GreedySearch(
                step_fn=step_fn,
                max_len=prefix.shape[1],
                token_ids=token_ids,
                select_token=select_token,
                logits_processor=logits_processor,
                from_logits=self.from_logits,
            )
        else:
            early_stopping: bool | Literal["never"] = (
                self.rules.stops_when_full if decode.early_stop else "never"
            )
            search = BeamSearch(
                step_fn=step_fn,
                max_len=prefix.shape[1],
                token_ids=token_ids,
                beam_size=decode.beam,
                n_best=decode.beam,  # The stopping rule compares with the worst of this many.
                length_penalty=self.length_penalty,
                should_continue=functools.partial(_should_continue, early_stopping=early_stopping),
                # Enough to fill the beam, even if every hypothesis is extended by every EOS token.
                extra_candidates=len(self.rules.end_ids) * decode.beam,
                logits_processor=logits_processor,
            )
        if decode.unknown == "reject":
            return TrackedBan(search, UNKNOWN, prefix)
        return search

    def postprocess(
        self,
        hypotheses: Hypotheses,
        prefix: Int[Array, "batch max_len"],
        max_lengths: Int[Array, "batch"],
    ) -> Hypotheses:
        """Returns the requested n best, with those that were forced to end marked as truncated."""
        hypotheses = jax.tree.map(lambda array: array[:, : self.request.n_best], hypotheses)
        if self.request.decode.beam == 1:
            scores = hypotheses.scores / self.length_penalty(hypotheses.lengths)
            hypotheses = hypotheses._replace(scores=scores)
        if self.rules.forced_end_id is None:
            return hypotheses
        is_last_token_free = get_prefix_tokens(prefix, jnp.maximum(max_lengths - 1, 0), PAD) == PAD
        is_truncated = (hypotheses.lengths >= max_lengths[:, None]) & is_last_token_free[:, None]
        return hypotheses._replace(ended=hypotheses.ended & ~is_truncated)

    def _process_logits(
        self,
        outputs: Scores,
        tokens: Int[Array, "batch time"],
        lengths: Int[Array, "batch"],
        *,
        prefix: Int[Array, "batch max_len"],
        max_lengths: Int[Array, "batch"],
    ) -> Scores:
        """The `LogitsProcessor`: the checkpoint's rules, then the prefix and any forced EOS."""
        scores = self._apply_rules(outputs, tokens, lengths)
        log_probs = outputs
        if self.from_logits:
            scores -= jax.nn.logsumexp(outputs, axis=-1, keepdims=True)
            log_probs = jax.nn.log_softmax(outputs)

        prefix_tokens = get_prefix_tokens(prefix, lengths, PAD)
        is_in_prefix = prefix_tokens != PAD
        scores = force_tokens(scores, prefix_tokens, is_in_prefix, forced_scores=log_probs)
        if self.rules.forced_end_id is not None:
            must_end = (lengths + 1 >= max_lengths) & ~is_in_prefix
            eos_tokens = jnp.full_like(prefix_tokens, self.rules.forced_end_id)
            scores = force_tokens(scores, eos_tokens, must_end, forced_scores=0.0)
        return scores

    def _apply_rules(
        self, scores: Scores, tokens: Int[Array, "batch time"], lengths: Int[Array, "batch"]
    ) -> Scores:
        """Applies the checkpoint's logits processors, in the order that Transformers does."""
        rules = self.rules
        vocabulary_size = scores.shape[-1]
        patterns = [*(sequence for sequence, _ in rules.sequence_biases), *rules.banned_sequences]
        max_pattern_length = max([self.request.decode.no_repeat, *map(len, patterns)])
        history = build_history(rules.context_ids, tokens, lengths, max_pattern_length + 1)

        if rules.sequence_biases:
            scores = add_sequence_biases(scores, history, rules.sequence_biases)
        if rules.repetition_penalty != 1:
            scores = apply_repetition_penalty(scores, history, rules.repetition_penalty)
        is_banned = _make_token_mask([*rules.suppressed_ids, *self.banned_ids], vocabulary_size)
        scores = jnp.where(is_banned, -jnp.inf, scores)
        masks = self._compute_masks(history, lengths, vocabulary_size)
        if masks:
            scores = mask_unless_exhausted(scores, jnp.stack(masks).any(axis=0), is_banned)
        if rules.renormalizes:
            scores = jax.nn.log_softmax(scores)
        return scores

    def _compute_masks(
        self, history: History, lengths: Int[Array, "batch"], vocabulary_size: int
    ) -> list[Bool[Array, "batch vocabulary"]]:
        """Returns the tokens that each rule which depends on the history masks at this step."""
        rules = self.rules
        decode = self.request.decode
        masks = []
        if decode.no_repeat:
            masks.append(find_repeating_tokens(history, decode.no_repeat, vocabulary_size))
        if rules.banned_sequences:
            masks.append(find_completing_tokens(history, rules.banned_sequences, vocabulary_size))
        if decode.min_length:
            is_eos = _make_token_mask(rules.end_ids, vocabulary_size)
            masks.append((lengths < decode.min_length)[:, None] & is_eos)
        if rules.begin_suppressed_ids:
            is_suppressed = _make_token_mask(rules.begin_suppressed_ids, vocabulary_size)
            masks.append((lengths == 0)[:, None] & is_suppressed)
        return masks


def _should_continue(
    state: BeamState, length_penalty: LengthPenalty, early_stopping: bool | Literal["never"]
) -> Bool[Array, "batch"]:
    """The `StoppingRule` of Transformers' `early_stopping`.

    True stops once the n-best list is full. False stops once no live hypothesis would enter it at
    the current length, and "never" once none would at the maximum length.
    """
    worst_finished_scores = state.finished.scores[:, -1]
    if early_stopping is True:
        return worst_finished_scores == -jnp.inf
    bound_lengths = state.max_lengths if early_stopping == "never" else state.step_count
    return state.live.scores.max(axis=1) / length_penalty(bound_lengths) > worst_finished_scores


def _make_token_mask(token_ids: Sequence[int], vocabulary_size: int) -> Bool[Array, "1 vocabulary"]:
    return jnp.asarray(np.isin(np.arange(vocabulary_size), token_ids)[None])
