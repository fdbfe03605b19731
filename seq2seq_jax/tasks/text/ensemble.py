"""An ensemble of heterogeneous models: each generates candidates, and all rescore each one."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from seq2seq_jax.array_types import Variables
from seq2seq_jax.data.batching import make_scoring_batches
from seq2seq_jax.data.examples import Example, group_references
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples
from seq2seq_jax.data.tokenizer_runtime import strip_features
from seq2seq_jax.decoding.prediction_runtime import (
    average_member_log_probs,
    clip_member_log_probs,
    merge_candidates,
    rank_candidates,
)
from seq2seq_jax.decoding.rescoring import fit_interpolation_weights
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import Experiment
from seq2seq_jax.metrics.example_results import ExampleResults
from seq2seq_jax.metrics.sequence import count_exact_matches
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.results import Results, read_results
from seq2seq_jax.tasks.text.decode_request import DecodeRequest, validate_glossary_model
from seq2seq_jax.tasks.text.glossary import RawGlossary
from seq2seq_jax.tasks.text.inputs import Inputs, pop_layout
from seq2seq_jax.tasks.text.metadata import TextMetadata
from seq2seq_jax.tasks.text.modality import Modality
from seq2seq_jax.tasks.text.run import Run
from seq2seq_jax.tasks.text.scorer import BatchFunction, Losses, Scorer
from seq2seq_jax.tasks.text.text_decoder import (
    UNKNOWN_TEXT,
    UNMATCHABLE_UNKNOWN_TEXT,
    Output,
    TextDecoder,
)

_MIN_MEMBER_BEAM_SIZE = 3


class Candidates(NamedTuple):
    """The distinct outputs of all members for one query, and every member's score for each."""

    outputs: list[Output]
    log_probs: Float[np.ndarray, "members candidates"]


class EnsembleRun(Run):
    """The run that `--ensemble` trains.

    Its `model` has the structure of the first member's. The trained models are in `members`.
    """

    text_decoder: RescoringDecoder

    def __init__(
        self,
        modality_type: type[Modality],
        directory: RunDirectory,
        metadata: TextMetadata,
        experiment: Experiment,
        members: Sequence[Any],
    ) -> None:
        super().__init__(modality_type, directory, metadata, experiment)
        self.members = members
        self.text_decoder = RescoringDecoder(self.text_decoder, members)
        self.scorer = EnsembleScorer(self.tokenizers, self.inference, members)
        self.variables = {
            "params": {member.directory.path.name: member.weights for member in members}
        }
        saved_weights = read_results(directory).get("tuning", {}).get("mix")
        if saved_weights:
            self.text_decoder.interpolation_weights = np.array(saved_weights)

    @property
    def attends(self) -> bool:
        return all(member.attends for member in self.members)

    def get_attended_tokens(self, source: str) -> list[str] | None:
        return super().get_attended_tokens(strip_features(source))

    def encode(self, inputs: Inputs, **layout: Any) -> Float[np.ndarray, "sources hidden"]:
        """Returns the concatenation of the members' context vectors for each input."""
        lines = self.input_reader.read_inputs(inputs, pop_layout(layout))
        return np.concatenate([member.encode(lines) for member in self.members], axis=1)

    def evaluate_test(
        self, split: TokenizedExamples, dev: TokenizedExamples, lookup_examples: Sequence[Example]
    ) -> tuple[Results, ExampleResults]:
        """Fits the interpolation weights on `dev`, and then evaluates as any run does."""
        reference_sets = group_references(dev.pairs, self.settings.data.alternatives)
        queries = [Example.from_source(source) for source, _ in reference_sets]
        with self.text_decoder.cache_candidates(queries) as candidates_per_query:
            is_correct = [
                [self._is_correct(output, references) for output in candidates.outputs]
                for candidates, (_, references) in zip(
                    candidates_per_query, reference_sets, strict=True
                )
            ]
            log_probs = [
                clip_member_log_probs(candidates.log_probs) for candidates in candidates_per_query
            ]
            weights = fit_interpolation_weights(log_probs, is_correct)
            self.text_decoder.interpolation_weights = weights
            results, example_results = super().evaluate_test(split, dev, lookup_examples)
        results["tuning"]["mix"] = weights.tolist()
        return results, example_results

    def _is_correct(self, output: Output, references: Sequence[str]) -> int:
        match_count, _ = count_exact_matches(output.text, references, self.target.split_symbols)
        return match_count


class RescoringDecoder(TextDecoder):
    """Decodes with each member, and ranks all their outputs by a log-linear combination.

    An output's `score` is the weighted sum of the members' clipped log-probabilities. Its
    `log_prob` is the log of the mean of their probabilities, which is the distribution of samples.
    Each member has its own variables, so the `variables` argument of a method is ignored.

    Attributes:
        interpolation_weights: The weight of each member. They sum to 1.
    """

    def __init__(self, template: TextDecoder, members: Sequence[Run]) -> None:
        super().__init__(
            template.settings, template.tokenizers, template.inference, template.output_limit
        )
        self.interpolation_weights = np.full(len(members), 1 / len(members))
        self._members = members
        self._cached_candidates: dict[Example, Candidates] = {}

    def make_request(
        self,
        n_best: int = 1,
        attention: bool = False,
        glossary: RawGlossary | None = None,
        **options: Any,
    ) -> DecodeRequest:
        request = super().make_request(n_best, attention, glossary, **options)
        if glossary is not None:
            for member in self._members:
                validate_glossary_model(member.settings, member.model)
        if request.decode.search == "exact":
            raise UserError("exact search requires one model, or seeds of one, not an --ensemble")
        return request

    def make_member_request(self, member: Run, request: DecodeRequest) -> DecodeRequest:
        """Returns the search by which `member` generates its candidates for `request`."""
        beam_size = 1
        if member.model.head.autoregressive:
            beam_size = max(request.decode.beam, _MIN_MEMBER_BEAM_SIZE)
        decode = dataclasses.replace(request.decode, beam=beam_size)
        return request._replace(decode=decode, n_best=beam_size)

    def search(
        self,
        variables: Variables,
        queries: TokenizedExamples,
        request: DecodeRequest,
        seed: int = 0,
        unknown_text: str = UNKNOWN_TEXT,
        key_period: int | None = None,
    ) -> list[list[Output]]:
        if request.sampling:
            return self._sample(queries.pairs, request, seed, unknown_text, key_period)
        candidates_by_query = self._generate_candidates(queries.pairs, request, unknown_text)
        return [self._rank(candidates_by_query[query], request) for query in queries.pairs]

    @contextlib.contextmanager
    def cache_candidates(self, queries: Sequence[Example]) -> Iterator[list[Candidates]]:
        """Yields the candidates of the run's own search, and reuses them within the context."""
        self._cached_candidates = self._generate_candidates(
            queries, self.make_request(), UNMATCHABLE_UNKNOWN_TEXT
        )
        try:
            yield [self._cached_candidates[query] for query in queries]
        finally:
            self._cached_candidates = {}

    def _generate_candidates(
        self, queries: Sequence[Example], request: DecodeRequest, unknown_text: str
    ) -> dict[Example, Candidates]:
        """Returns the rescored candidates of at least these queries."""
        candidates_by_query = dict(self._cached_candidates)
        queries = [query for query in dict.fromkeys(queries) if query not in candidates_by_query]
        if not queries:
            return candidates_by_query

        def search_member(member: Run) -> list[list[Output]]:
            member_request = self.make_member_request(member, request)
            return _search_member(member, queries, member_request, 0, unknown_text)

        lists_per_member = _map_members(search_member, self._members)
        outputs_per_query = [
            merge_candidates(query_lists) for query_lists in zip(*lists_per_member, strict=True)
        ]
        examples = [
            Example.from_source(query.source, output.text)
            for query, outputs in zip(queries, outputs_per_query, strict=True)
            for output in outputs
        ]
        log_probs = _score_with_members(self._members, examples)
        start = 0
        for query, outputs in zip(queries, outputs_per_query, strict=True):
            stop = start + len(outputs)
            candidates_by_query[query] = Candidates(outputs, log_probs[:, start:stop])
            start = stop
        return candidates_by_query

    def _rank(self, candidates: Candidates, request: DecodeRequest) -> list[Output]:
        outputs = candidates.outputs
        if not outputs:  # No member could satisfy the glossary.
            return []
        ended = [output.ended for output in outputs]
        lengths: Any = np.array([len(output.tokens) for output in outputs]) + np.array(ended, int)
        length_penalties = request.make_length_penalty()(lengths)
        ranking = rank_candidates(
            candidates.log_probs, self.interpolation_weights, length_penalties, ended
        )
        return [
            outputs[index]._replace(log_prob=log_prob, score=score)
            for index, log_prob, score in ranking[: request.n_best]
        ]

    def _sample(
        self,
        queries: Sequence[Example],
        request: DecodeRequest,
        seed: int,
        unknown_text: str,
        key_period: int | None,
    ) -> list[list[Output]]:
        """Samples from the uniform mixture: each output is the sample of a random member."""

        def sample_member(member: Run) -> list[list[Output]]:
            return _search_member(member, queries, request, seed, unknown_text, key_period)

        lists_per_member = _map_members(sample_member, self._members)
        rng = np.random.default_rng(seed)
        member_indices = rng.integers(len(self._members), size=key_period or len(queries))
        samples = []
        examples = []
        for query_index, query in enumerate(queries):
            member_index = member_indices[query_index % len(member_indices)]
            [sample] = lists_per_member[member_index][query_index]
            samples.append(sample)
            examples.append(Example.from_source(query.source, sample.text))
        log_probs = average_member_log_probs(_score_with_members(self._members, examples))
        return [
            [sample._replace(log_prob=log_prob, score=log_prob)]
            for sample, log_prob in zip(samples, log_probs.tolist(), strict=True)
        ]


@dataclasses.dataclass(frozen=True)
class EnsembleScorer(Scorer):
    """Scores each example by the mean of the members' probabilities, with their own variables."""

    members: Sequence[Run]

    def compute_losses(
        self,
        variables: Variables,
        examples: TokenizedExamples,
        make_batches: BatchFunction = make_scoring_batches,
    ) -> Losses:
        log_probs = average_member_log_probs(_score_with_members(self.members, examples.pairs))
        return np.stack([-log_probs, self.tokenizers.encode_targets(examples).lengths], axis=1)


def _search_member(
    member: Run,
    queries: Sequence[Example],
    request: DecodeRequest,
    seed: int,
    unknown_text: str,
    key_period: int | None = None,
) -> list[list[Output]]:
    """Returns one member's n-best lists, without the attention columns of any features."""
    n_best_lists = member.text_decoder.search(
        member.variables,
        member.tokenizers.tokenize(queries),
        request,
        seed,
        unknown_text,
        key_period,
    )

    def drop_feature_columns(output: Output, query: Example) -> Output:
        """Keeps the columns that all kinds of member have: those of the text, and of EOS."""
        if output.attention is None:
            return output
        text_length = member.text_decoder.count_text_positions(query.source)
        if text_length is None:
            return output
        return output._replace(attention=output.attention[:, [*range(text_length), -1]])

    return [
        [drop_feature_columns(output, query) for output in outputs]
        for outputs, query in zip(n_best_lists, queries, strict=True)
    ]


def _score_with_members(
    members: Sequence[Run], examples: Sequence[Example]
) -> Float[np.ndarray, "members examples"]:
    """Returns every member's log-probability of each example's target."""

    def score_member(member: Run) -> Float[np.ndarray, "examples"]:
        return member.scorer.compute_log_probs(
            member.variables, member.tokenizers.tokenize(examples)
        )

    return np.array(_map_members(score_member, members))


def _map_members[Result](function: Callable[[Run], Result], members: Sequence[Run]) -> list[Result]:
    """Applies `function` to each member, in parallel where they are on different devices."""
    meshes = {member.inference.mesh for member in members}
    with ThreadPoolExecutor(max_workers=len(meshes)) as executor:
        return list(executor.map(function, members))
