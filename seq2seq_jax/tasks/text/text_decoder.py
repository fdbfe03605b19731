"""`TextDecoder`: from tokenized queries to output texts, by the model alone."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from seq2seq_jax.array_types import Variables
from seq2seq_jax.config import DecodeSettings, Settings
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.lengths import Lengths, OutputLimit
from seq2seq_jax.data.sequences import Sequences
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples, TokenizerPair
from seq2seq_jax.decoding.mbr import rank_by_expected_utility
from seq2seq_jax.errors import UserError
from seq2seq_jax.input_limits import MAX_EXACT_SEARCH_LENGTH, MAX_OUTPUT_TOKENS
from seq2seq_jax.log import log
from seq2seq_jax.marks import END, PAD
from seq2seq_jax.metrics.pairwise import PAIRWISE_UTILITIES
from seq2seq_jax.runs.inference import Inference
from seq2seq_jax.tasks.text.batch_decoder import BatchDecoder, Queries
from seq2seq_jax.tasks.text.decode_request import (
    DecodeRequest,
    build_decode_request,
    validate_glossary_model,
    validate_glossary_search,
)
from seq2seq_jax.tasks.text.glossary import Glossary, RawGlossary
from seq2seq_jax.tasks.text.model_search import DecodeResult
from seq2seq_jax.tasks.text.phrase_encoding import count_phrase_steps

UNKNOWN_TEXT = "<unk>"
# How evaluation writes the unknown token. No file has a NUL, so it matches no reference.
UNMATCHABLE_UNKNOWN_TEXT = "\0"

_MAX_MBR_SAMPLES_IN_MEMORY = 8_192
# Constrained search divides its beam among hypotheses with few and with many of the phrases.
_MIN_GLOSSARY_BEAM_SIZE = 10
_PREVIEW_LENGTH = 40  # How many characters of a source a warning quotes.

Attention = Float[np.ndarray, "output source"]


class Word(NamedTuple):
    """A word of a transcript, with its times in seconds from the start of the file."""

    word: str
    start: float
    end: float


class Output(NamedTuple):
    """One output for one input.

    Attributes:
        text: The output.
        tokens: Its tokens, without EOS.
        log_prob: The natural log of its probability.
        score: What the search ranked by: `log_prob` divided by the length penalty or, for minimum
            Bayes risk, the mean utility against the samples.
        ended: False if the length limit truncated the output.
        attention: A row for each of `tokens` and a column for each source token, with each side's
            EOS last. For a media file, the columns are the positions of the encoder's memory. It
            is None unless requested, and for a model without attention.
        proven: From exact search: False if its budget ran out, so that a better output may exist.
        confidence: For the best output of a search, the probability that it is correct, as
            calibrated on dev.
        looked_up: Whether it comes from a lexicon or the training pairs. It then has no attention,
            and its `log_prob` is 0.
        words: With `times=True`, each word with its `start` and `end`.
        unknown_banned: For an imported model's best output, whether the search would have returned
            another one with `unknown="allow"`.
    """

    text: str
    tokens: list[str]
    log_prob: float
    score: float
    ended: bool
    attention: Attention | None
    proven: bool | None = None
    confidence: float | None = None
    looked_up: bool = False
    words: list[Word] | None = None
    unknown_banned: bool = False

    @classmethod
    def concatenate(cls, segments: Sequence[Output], text: str) -> Output:
        """Returns the output, with `text`, for a source that was decoded in `segments`."""
        confidences = [output.confidence for output in segments if output.confidence is not None]
        return cls(
            text=text,
            tokens=[token for output in segments for token in output.tokens],
            log_prob=math.fsum(output.log_prob for output in segments),
            score=math.fsum(output.score for output in segments),
            ended=all(output.ended for output in segments),
            attention=None,
            confidence=math.prod(confidences) if len(confidences) == len(segments) else None,
            unknown_banned=any(output.unknown_banned for output in segments),
        )


class TextDecoder:
    """Encodes queries, runs a search, and detokenizes its hypotheses.

    It holds the compiled searches of one model. Its methods take the `variables` to use.

    Attributes:
        settings: The run's settings.
        tokenizers: The source and target tokenizers.
        inference: The model and its devices.
        output_limit: The default maximum output length, as a function of the source length.
        batch_decoder: Runs the search on token ids.
        has_fixed_length: Whether the source determines the output's length, as for a tagger.
    """

    def __init__(
        self,
        settings: Settings,
        tokenizers: TokenizerPair,
        inference: Inference,
        output_limit: OutputLimit,
    ) -> None:
        self.settings = settings
        self.tokenizers = tokenizers
        self.inference = inference
        self.output_limit = output_limit
        self.batch_decoder = BatchDecoder(inference, tokenizers.target)
        self.has_fixed_length = inference.model.decoder.output_length(1) is not None

    def make_request(
        self,
        n_best: int = 1,
        attention: bool = False,
        glossary: RawGlossary | None = None,
        **options: Any,
    ) -> DecodeRequest:
        """Returns the validated request for these options. See `build_decode_request`."""
        request = build_decode_request(
            self.settings,
            self.inference.model,
            self.tokenizers.target.generation,
            n_best=n_best,
            attention=attention,
            options=options,
        )
        if glossary is None:
            return request
        validate_glossary_model(self.settings, self.inference.model)
        validate_glossary_search(request)
        return request._replace(glossary=self.read_glossary(glossary))

    def read_glossary(self, raw_glossary: RawGlossary, **layout: Any) -> Glossary:
        """Returns a glossary whose translations the model can generate. See `Run.read_glossary`."""
        if isinstance(raw_glossary, Glossary):
            return raw_glossary
        validate_glossary_model(self.settings, self.inference.model)
        glossary = Glossary.read(raw_glossary, **layout)
        self.batch_decoder.phrase_encoder.validate(glossary.translations.values())
        return glossary

    def decode(
        self,
        variables: Variables,
        queries: TokenizedExamples,
        request: DecodeRequest,
        seed: int = 0,
        unknown_text: str = UNKNOWN_TEXT,
    ) -> list[list[Output]]:
        """Returns the n-best list of each query.

        Args:
            variables: The model's variables.
            queries: Each is a source and, as its target, a prefix that the output must start with.
            request: The search to run.
            seed: The seed for sampling.
            unknown_text: How to write the unknown token.
        """
        if request.glossary is not None:
            return self._decode_with_glossary(variables, queries, request, unknown_text)
        if request.decode.search == "mbr":
            return self._decode_mbr(variables, queries, request, seed, unknown_text)
        n_best_lists = self.search(variables, queries, request, seed, unknown_text)
        if request.decode.beam > 1:
            self._verify_unknown_bans(variables, queries, request, n_best_lists)
        return n_best_lists

    def search(
        self,
        variables: Variables,
        queries: TokenizedExamples,
        request: DecodeRequest,
        seed: int = 0,
        unknown_text: str = UNKNOWN_TEXT,
        key_period: int | None = None,
    ) -> list[list[Output]]:
        """Runs one search for each query. For MBR, that draws one sample.

        The arguments are those of `decode`. With a `key_period`, the PRNG keys repeat after that
        many queries, so that an input's samples do not depend on its position. With a glossary, the
        beam size must be above 1, and a query for which no output satisfies it gets an empty list.
        """
        sources = self.tokenizers.encode_sources(queries)
        prefixes = self._encode_prefixes(queries.pairs)
        forced_lengths = prefixes.lengths
        phrases = None
        if request.glossary is not None:
            encode = self.batch_decoder.phrase_encoder.encode
            phrases = [encode(request.glossary.count_required(pair.text)) for pair in queries.pairs]
            forced_lengths = forced_lengths + np.array(list(map(count_phrase_steps, phrases)), int)
        max_lengths = self.compute_max_lengths(
            queries.source.text_lengths, sources.lengths, forced_lengths, request.decode
        )
        if request.decode.search == "exact":
            _validate_exact_search_lengths(max_lengths)
        query_indices = np.arange(len(queries.pairs))
        if key_period:
            key_indices = query_indices % key_period
        else:
            key_indices = request.first_key_index + query_indices

        encoded_queries = Queries(sources, prefixes, max_lengths, key_indices, phrases)
        n_best_lists: list[list[Output]] = [[] for _ in query_indices]
        for index, result in self.batch_decoder.decode(variables, encoded_queries, request, seed):
            scores = result.hypotheses.scores
            output_count = int(np.count_nonzero(scores != -np.inf))  # Empty entries score -inf.
            if phrases is None:  # Every query gets an output, even one of probability 0.
                output_count = max(output_count, 1)
            n_best_lists[index] = [
                self._build_output(result, rank, queries.pairs[index], request, unknown_text)
                for rank in range(output_count)
            ]
        return n_best_lists

    def compute_max_lengths(
        self,
        text_lengths: Lengths,
        source_lengths: Lengths,
        prefix_lengths: Lengths,
        decode: DecodeSettings,
    ) -> Lengths:
        """Returns each query's maximum output length, which does not depend on the other queries.

        Args:
            text_lengths: The source lengths without features or EOS, which a tagger's output has.
            source_lengths: The lengths of the encoded sources.
            prefix_lengths: The lengths of forced prefixes and phrases, which extend the limit.
            decode: The settings of the search.
        """
        if self.has_fixed_length:
            get_output_length = self.inference.model.decoder.output_length
            return np.array([get_output_length(length) or 1 for length in text_lengths], int)
        if decode.max_length:
            max_lengths = prefix_lengths + decode.max_length
        else:
            default_lengths = decode.lines * self.output_limit(source_lengths)
            default_lengths = np.minimum(default_lengths, MAX_OUTPUT_TOKENS)
            max_lengths = prefix_lengths + np.maximum(default_lengths, 2 * decode.min_length)
        if self.tokenizers.target.imported:
            return np.minimum(max_lengths, self.tokenizers.target.max_length + 1)
        return max_lengths

    def count_text_positions(self, source: str) -> int | None:
        """Returns the attention columns of a source's text, or None if sources are media files.

        Columns for any features, and for EOS, follow those of the text.
        """
        if not isinstance(self.tokenizers.source, Tokenizer):
            return None
        return len(self.tokenizers.source.tokenize_text(source)) // 2**self.settings.model.pyramid

    def _decode_with_glossary(
        self,
        variables: Variables,
        queries: TokenizedExamples,
        request: DecodeRequest,
        unknown_text: str,
    ) -> list[list[Output]]:
        """Decodes as usual, and again under constraints where an output lacks a translation.

        An output that needs no constraint is therefore unchanged, whatever its tokenization.
        """
        unconstrained_request = request._replace(glossary=None)
        n_best_lists = self.decode(variables, queries, unconstrained_request, 0, unknown_text)
        is_rejected = [
            not all(request.accepts_output(query.text, output.text) for output in outputs)
            for query, outputs in zip(queries.pairs, n_best_lists, strict=True)
        ]
        indices = np.flatnonzero(is_rejected)
        beam_size = max(request.decode.beam, _MIN_GLOSSARY_BEAM_SIZE)
        request = request._replace(decode=dataclasses.replace(request.decode, beam=beam_size))
        constrained_lists = self.search(variables, queries.take(indices), request, 0, unknown_text)
        for index, outputs in zip(indices.tolist(), constrained_lists, strict=True):
            # The ban on the unknown token can be tracked only in a beam of the best scores.
            outputs = [output._replace(unknown_banned=False) for output in outputs]
            n_best_lists[index] = _select_accepted_outputs(
                [*n_best_lists[index], *outputs], queries.pairs[index].text, request
            )
        return n_best_lists

    def _decode_mbr(
        self,
        variables: Variables,
        queries: TokenizedExamples,
        request: DecodeRequest,
        seed: int,
        unknown_text: str,
    ) -> list[list[Output]]:
        """Samples outputs for each query, and ranks them by minimum Bayes risk."""
        sample_count = request.decode.samples
        chunk_size = max(_MAX_MBR_SAMPLES_IN_MEMORY // sample_count, 1)
        query_indices = np.arange(len(queries.pairs))
        n_best_lists = []
        for chunk_start in range(0, len(query_indices), chunk_size):
            chunk_indices = query_indices[chunk_start : chunk_start + chunk_size]
            repeated_queries = queries.take(chunk_indices.repeat(sample_count))
            sample_lists = self.search(
                variables, repeated_queries, request, seed, unknown_text, key_period=sample_count
            )
            samples = [outputs[0] for outputs in sample_lists]
            for query_samples in itertools.batched(samples, sample_count, strict=True):
                ranked_samples = self._rank_samples(query_samples, request.decode.utility)
                n_best_lists.append(ranked_samples[: request.n_best])
        return n_best_lists

    def _rank_samples(self, samples: Sequence[Output], utility_name: str) -> list[Output]:
        """Returns the distinct samples, best first, with the expected utility as their score."""
        pairwise_utility = PAIRWISE_UTILITIES[utility_name]
        ranking = rank_by_expected_utility(
            texts=[sample.text for sample in samples],
            log_probs=[sample.log_prob for sample in samples],
            utility_fn=lambda texts: pairwise_utility(
                texts, self.tokenizers.target.split_scoring_units
            ),
        )
        return [samples[index]._replace(score=utility) for index, utility in ranking]

    def _verify_unknown_bans(
        self,
        variables: Variables,
        queries: TokenizedExamples,
        request: DecodeRequest,
        n_best_lists: list[list[Output]],
    ) -> None:
        """Clears `unknown_banned` in place, where the ban changed the beam but not its best."""
        indices = np.flatnonzero([outputs[0].unknown_banned for outputs in n_best_lists])
        if not len(indices):
            return
        request = request._replace(decode=dataclasses.replace(request.decode, unknown="allow"))
        unbanned_lists = self.search(variables, queries.take(indices), request)
        for index, unbanned_outputs in zip(indices, unbanned_lists, strict=True):
            best_output = n_best_lists[index][0]
            is_changed = best_output.tokens != unbanned_outputs[0].tokens
            n_best_lists[index][0] = best_output._replace(unknown_banned=is_changed)

    def _encode_prefixes(self, queries: Sequence[Example]) -> Sequences:
        if self.tokenizers.target.backwards and any(query.target for query in queries):
            raise UserError("a model or ensemble member with model.backwards=true takes no prefix")
        has_encoder = self.inference.model.encoder is not None
        prefixes = []
        for query in queries:
            prefix_ids = self.tokenizers.encode_prefix(query)
            # Training never sees an empty source, so its output is forced to be empty too.
            if has_encoder and not query.text:
                prefix_ids = [*prefix_ids, END]
            prefixes.append(prefix_ids)
        return Sequences.from_ids(prefixes)

    def _build_output(
        self,
        result: DecodeResult,
        rank: int,
        query: Example,
        request: DecodeRequest,
        unknown_text: str,
    ) -> Output:
        """Detokenizes the hypothesis at index `rank` of one query's n-best list."""
        target = self.tokenizers.target
        hypotheses = result.hypotheses
        length = hypotheses.lengths[rank]
        token_ids = np.asarray(hypotheses.tokens[rank, :length])
        ended = bool(hypotheses.ended[rank])
        attention = None
        if hypotheses.attention is not None:
            attention = np.array(hypotheses.attention[rank, :length, : result.memory_lengths])

        replacement_attention = attention if request.decode.unknown == "replace" else None
        tokens = self.tokenizers.decode_tokens(
            query, token_ids.tolist(), unknown_text, replacement_attention
        )
        if attention is not None and target.generation:
            attention = _select_token_rows(attention, token_ids, ended)
        if attention is not None and target.backwards:
            attention = self._reverse_attention(attention, len(tokens), query)
        return Output(
            text=self.tokenizers.detokenize(query, tokens),
            tokens=target.reverse_if_backwards(tokens),
            log_prob=float(hypotheses.log_probs[rank]),
            score=float(hypotheses.scores[rank]),
            ended=ended or target.end == "none",
            attention=attention if request.attention else None,
            proven=None if result.proven is None else bool(result.proven),
            unknown_banned=rank == 0 and bool(result.unknown_banned),
        )

    def _reverse_attention(
        self, attention: Attention, token_count: int, query: Example
    ) -> Attention:
        """Puts a backward model's attention in reading order. EOS and features stay last."""
        rows = np.arange(attention.shape[0])
        rows[:token_count] = rows[:token_count][::-1]
        columns = np.arange(attention.shape[1])
        text_length = self.count_text_positions(query.source) or 0
        columns[:text_length] = columns[:text_length][::-1]
        return attention[np.ix_(rows, columns)]


def _select_accepted_outputs(
    outputs: Sequence[Output], source_text: str, request: DecodeRequest
) -> list[Output]:
    """Returns the n best that satisfy the glossary. If none does, warns and returns the first."""
    accepted_by_text: dict[str, Output] = {}
    for output in sorted(outputs, key=lambda output: -output.score):
        if request.accepts_output(source_text, output.text):
            accepted_by_text.setdefault(output.text, output)
    if accepted_by_text:
        return list(accepted_by_text.values())[: request.n_best]
    assert request.glossary is not None
    missing_translation, *_ = request.glossary.find_missing(source_text, outputs[0].text)
    log.warning(
        f"the output for {source_text[:_PREVIEW_LENGTH]!r} lacks the glossary's "
        f"{missing_translation!r}; --no_repeat, or a limit of the model, may rule it out"
    )
    return [outputs[0]]


def _select_token_rows(
    attention: Attention, token_ids: Int[np.ndarray, "output"], ended: bool
) -> Attention:
    """Returns a row for each token that appears in the text, and one for EOS if `ended`.

    An imported model may generate `PAD`, be forced to end, or end with an ordinary token.
    """
    rows = np.flatnonzero((token_ids != PAD) & (token_ids != END)).tolist()
    if ended:
        rows.append(len(token_ids) - 1)
    return attention[rows]


def _validate_exact_search_lengths(max_lengths: Lengths) -> None:
    if max_lengths.max(initial=0) > MAX_EXACT_SEARCH_LENGTH:
        raise UserError(
            f"the output for input {max_lengths.argmax() + 1} may have {max_lengths.max():,} "
            f"tokens, but exact search is limited to {MAX_EXACT_SEARCH_LENGTH:,}; pass a lower "
            "--max_length, or use beam search"
        )
