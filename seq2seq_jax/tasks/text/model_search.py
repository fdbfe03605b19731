"""Runs the search that a `DecodeRequest` selects on one padded batch. All of this is traced."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from seq2seq_jax.array_types import PyTree, Variables
from seq2seq_jax.data.sequences import Padded
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.decoding.base import Hypotheses, Search, SpecialTokenIds, StepFunction, run_search
from seq2seq_jax.decoding.beam import BeamSearch, can_improve_n_best
from seq2seq_jax.decoding.constraints import constrained, end_after_lines
from seq2seq_jax.decoding.continuous_batching import run_continuous_batching
from seq2seq_jax.decoding.exact import exact_search
from seq2seq_jax.decoding.greedy import GreedySearch, TokenSelector, select_argmax
from seq2seq_jax.decoding.required_phrases import Phrases, require_phrases
from seq2seq_jax.decoding.sampling import Sampling, sampler
from seq2seq_jax.decoding.tracked_ban import TrackedBan, TrackedBanResult
from seq2seq_jax.marks import END, PAD, START, UNKNOWN
from seq2seq_jax.models.base import promote_to_float32
from seq2seq_jax.models.ensemble import Ensemble
from seq2seq_jax.models.heads import TokenHead
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.tasks.text.decode_request import DecodeRequest, DynamicDecodeParams
from seq2seq_jax.tasks.text.phrase_encoding import PhraseEncoder
from seq2seq_jax.tasks.text.transformers_search import TransformersSearchConfig

# The special tokens that are never generated, by `Tokenizer.end`. In running text, `START` is the
# line break. Labels have a fixed length, and so no EOS.
_BANNED_SPECIAL_IDS = {"mark": (PAD, START), "none": (PAD, START, END), "line": (PAD,)}


class QueryBatch(NamedTuple):
    """A padded batch of queries.

    Attributes:
        source: The sources.
        prefix: The tokens that each output must start with. Its width is the decoder's capacity.
        max_lengths: The maximum length of each output. It is 0 in a row of padding.
        key_indices: What each row folds into the seed, to get its PRNG key.
        phrases: What each output must contain. They require a beam size above 1.
    """

    source: Padded
    prefix: Int[Array, "batch max_len"]
    max_lengths: Int[Array, "batch"]
    key_indices: Int[Array, "batch"]
    phrases: Phrases | None = None


class DecodeResult(NamedTuple):
    """The result of a search, for a batch or for one query.

    Attributes:
        hypotheses: The n best outputs.
        proven: For exact search, whether it finished within its budget.
        memory_lengths: With attention, how many of its source positions are not padding.
        has_overflowed: With continuous batching, whether the query needed more than the decoder's
            capacity, and must be decoded again.
        unknown_banned: For an imported model, whether the ban on `UNKNOWN` changed the search.
    """

    hypotheses: Hypotheses
    proven: Bool[Array, "*batch"] | None = None
    memory_lengths: Int[Array, "*batch"] | None = None
    has_overflowed: Bool[Array, "*batch"] | None = None
    unknown_banned: Bool[Array, "*batch"] | None = None


class _SearchConstants(NamedTuple):
    """The inputs of a search that no step changes. The last four are those of `QueryBatch`."""

    model_constants: PyTree
    prefix: Int[Array, "batch max_len"]
    max_lengths: Int[Array, "batch"]
    key_indices: Int[Array, "batch"]
    phrases: Phrases | None


class ModelSearch:
    """Connects a model to the searches of `seq2seq_jax.decoding`."""

    def __init__(
        self,
        model: Seq2Seq | Ensemble,
        variables: Variables,
        target: Tokenizer,
        request: DecodeRequest,
        params: DynamicDecodeParams,
        phrase_encoder: PhraseEncoder,
    ) -> None:
        self._model = model
        self._variables = variables
        self._target = target
        self._request = request
        self._params = params
        self._phrase_encoder = phrase_encoder
        self._length_penalty = request.make_length_penalty(params.length_penalty)
        self._step_model = model
        self._transformers_config = None
        rules = target.generation
        if rules and request.decode.search != "exact":
            # Without a beam, Transformers applies the repetition penalty to logits, by their sign.
            if rules.repetition_penalty != 1 and request.decode.beam == 1:
                self._step_model = _enable_logits(model)
            self._transformers_config = TransformersSearchConfig(
                rules=rules,
                request=request,
                banned_ids=target.banned_ids,
                length_penalty=self._length_penalty,
                from_logits=self._step_model is not model,
            )

    def decode(self, batch: QueryBatch, slot_count: int | None = None) -> DecodeResult:
        """Decodes `batch` all at once or, with continuous batching, `slot_count` rows at a time."""
        if self._request.decode.search == "exact":
            result = self._run_exact_search(batch)
        elif slot_count:
            result = self._run_continuous_batching(batch, slot_count)
        else:
            capacity = batch.prefix.shape[1]
            batch = batch._replace(max_lengths=jnp.minimum(batch.max_lengths, capacity))
            constants, state = self._prefill(batch)
            result = self._to_result(run_search(self._make_search(constants), state))

        hypotheses = result.hypotheses
        if self._transformers_config:
            hypotheses = self._transformers_config.postprocess(
                hypotheses, batch.prefix, batch.max_lengths
            )
        else:
            hypotheses = self._compute_scores(hypotheses, batch.source)
        memory_lengths = None
        if hypotheses.attention is not None:
            memory = self._apply_model("encode", *batch.source)
            memory_lengths = memory.mask.sum(axis=1)
        return result._replace(hypotheses=hypotheses, memory_lengths=memory_lengths)

    def _run_exact_search(self, batch: QueryBatch) -> DecodeResult:
        batch_size, max_len = batch.prefix.shape
        model_constants, model_state = self._apply_model("start", *batch.source, max_len)
        step_fn, model_state = self._constrain_step(model_constants, model_state, batch.prefix)
        hypotheses, proven = exact_search(
            step_fn,
            model_state,
            self._model.head.first(batch_size),
            max_len,
            budget=self._request.decode.budget,
            n_best=self._request.n_best,
            penalty=self._length_penalty,
            limits=batch.max_lengths,
            banned=(),
        )
        return DecodeResult(hypotheses, proven=proven)

    def _run_continuous_batching(self, queue: QueryBatch, slot_count: int) -> DecodeResult:
        outputs, has_overflowed = run_continuous_batching(
            lambda indices: self._prefill(jax.tree.map(lambda array: array[indices], queue)),
            self._make_search,
            queue.max_lengths > 0,
            slot_count,
            queue.prefix.shape[1],
        )
        return self._to_result(outputs)._replace(has_overflowed=has_overflowed)

    def _prefill(self, batch: QueryBatch) -> tuple[_SearchConstants, PyTree]:
        """Encodes the sources, and returns the constants and the initial state of their search."""
        batch_size, max_len = batch.prefix.shape
        model_constants, model_state = self._apply_model("start", *batch.source, max_len)
        if not self._transformers_config:
            _, model_state = self._constrain_step(model_constants, model_state, batch.prefix)
        constants = _SearchConstants(
            model_constants, batch.prefix, batch.max_lengths, batch.key_indices, batch.phrases
        )
        start_tokens = self._model.head.first(batch_size)
        search = self._make_search(constants)
        return constants, search.init_state(model_state, start_tokens, batch.max_lengths)

    def _make_search(self, constants: _SearchConstants) -> Search[PyTree, PyTree]:
        search = self._make_search_without_phrases(constants)
        if constants.phrases is None:
            return search
        beam_search = search.search if isinstance(search, TrackedBan) else search
        assert isinstance(beam_search, BeamSearch)
        beam_search = dataclasses.replace(beam_search, n_best=self._request.n_best)
        beam_search = require_phrases(
            beam_search, constants.phrases, self._phrase_encoder.boundaries
        )
        if isinstance(search, TrackedBan):
            return dataclasses.replace(search, search=beam_search)
        return beam_search

    def _make_search_without_phrases(
        self, constants: _SearchConstants
    ) -> GreedySearch | BeamSearch | TrackedBan:
        decode = self._request.decode
        select_token = self._make_token_selector(constants.key_indices)
        if self._transformers_config:
            return self._transformers_config.make_search(
                step_fn=self._make_step_fn(constants.model_constants),
                select_token=select_token,
                prefix=constants.prefix,
                max_lengths=constants.max_lengths,
            )

        step_fn, _ = self._constrain_step(constants.model_constants, None, constants.prefix)
        max_len = constants.prefix.shape[1]
        token_ids = SpecialTokenIds()  # `step_fn` bans tokens, except in the prefix.
        if decode.beam == 1:
            return GreedySearch(step_fn, max_len, token_ids, select_token)
        min_finished = decode.beam if decode.early_stop else None
        return BeamSearch(
            step_fn=step_fn,
            max_len=max_len,
            token_ids=token_ids,
            beam_size=decode.beam,
            n_best=self._request.n_best,
            length_penalty=self._length_penalty,
            should_continue=functools.partial(can_improve_n_best, min_finished=min_finished),
        )

    def _make_step_fn(self, model_constants: PyTree) -> StepFunction:
        def step_fn(model_state: PyTree, previous_tokens: Int[Array, "batch"]) -> PyTree:
            outputs: PyTree = self._step_model.apply(
                self._variables, model_constants, model_state, previous_tokens, method="step"
            )
            model_state, log_probs, attention = outputs
            log_probs = promote_to_float32(log_probs)  # Logits have the compute dtype.
            return model_state, log_probs, attention if self._request.needs_attention else None

        return step_fn

    def _constrain_step(
        self, model_constants: PyTree, model_state: PyTree, prefix: Int[Array, "batch max_len"]
    ) -> tuple[StepFunction, PyTree]:
        """Returns the model's step function under the request's constraints, and its state.

        The function does not depend on `model_state`, so a caller that needs no state passes None.
        """
        decode = self._request.decode
        step_fn = self._make_step_fn(model_constants)
        if self._target.end == "line":
            line_counts = decode.lines + (prefix == START).sum(axis=1)
            step_fn, model_state = end_after_lines(step_fn, model_state, line_counts)
        banned_ids = [*_BANNED_SPECIAL_IDS[self._target.end], *self._target.banned_ids]
        if decode.unknown == "reject":
            banned_ids.append(UNKNOWN)
        return constrained(
            step_fn,
            model_state,
            prefix,
            min_length=decode.min_length,
            no_repeat=decode.no_repeat,
            banned=banned_ids,
        )

    def _make_token_selector(self, key_indices: Int[Array, "batch"]) -> TokenSelector:
        if not self._request.sampling:
            return select_argmax
        params = self._params
        fold_in_indices = jax.vmap(jax.random.fold_in, in_axes=(None, 0))
        keys = fold_in_indices(jax.random.key(params.seed), key_indices)
        top_p = 1 if params.top_p is None else params.top_p
        return sampler(keys, Sampling(params.temperature, self._request.sampling.top_k, top_p))

    def _to_result(self, outputs: Hypotheses | TrackedBanResult) -> DecodeResult:
        if isinstance(outputs, Hypotheses):
            return DecodeResult(outputs)
        # The ban changes every sample's distribution, so there is nothing to report for one.
        unknown_banned = None if self._request.sampling else outputs.was_ban_applied
        return DecodeResult(outputs.hypotheses, unknown_banned=unknown_banned)

    def _compute_scores(self, hypotheses: Hypotheses, source: Padded) -> Hypotheses:
        """Sets `scores` to the length-penalized log-probabilities."""
        log_probs = hypotheses.log_probs
        if not self._model.head.autoregressive:
            # Such a head decodes in `start`, and only its loss gives the output's probability.
            tokens = hypotheses.tokens[:, 0]
            nll, _ = self._apply_model("loss", *source, tokens, tokens != PAD)
            log_probs = -nll[:, None]
        scores = log_probs / self._length_penalty(hypotheses.lengths)
        return hypotheses._replace(log_probs=log_probs, scores=scores)

    def _apply_model(self, method: str, *inputs: PyTree) -> PyTree:
        return self._model.apply(self._variables, *inputs, method=method)


def _enable_logits(model: Seq2Seq | Ensemble) -> Seq2Seq | Ensemble:
    """Returns a copy whose steps return logits, or `model` itself if it has none.

    An ensemble averages probabilities, and so has no logits.
    """
    if isinstance(model, Seq2Seq) and isinstance(model.head, TokenHead):
        return model.clone(head=model.head.clone(logits=True))
    return model
