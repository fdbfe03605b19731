"""`Evaluator`: a run's loss and metrics on examples, with baselines and overlap with train."""

import contextlib
import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from seq2seq_jax.data import validation
from seq2seq_jax.data.examples import Example, collect_references
from seq2seq_jax.data.splits import Hashes
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples
from seq2seq_jax.data.tokenizer_runtime import strip_features
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.metrics import custom, rewards, summary
from seq2seq_jax.metrics.calibration import compute_calibration_error
from seq2seq_jax.metrics.example_results import UNSEEN_PERPLEXITY, ExampleResults, ScoredExample
from seq2seq_jax.metrics.sequence import count_exact_matches, select_applicable_metrics
from seq2seq_jax.metrics.statistics import MetricStatistics
from seq2seq_jax.runs import migrations
from seq2seq_jax.runs.base import BaseRun
from seq2seq_jax.runs.metadata import read_metadata, read_training_hashes
from seq2seq_jax.runs.results import Results
from seq2seq_jax.tasks.text.baselines import Baselines, select_baseline_metric
from seq2seq_jax.tasks.text.decode_request import DecodeRequest
from seq2seq_jax.tasks.text.dev_calibration import DevCalibration
from seq2seq_jax.tasks.text.metadata import TextMetadata
from seq2seq_jax.tasks.text.modality import Modality
from seq2seq_jax.tasks.text.overlap import OverlapDetector
from seq2seq_jax.tasks.text.predictor import Predictor, warn_if_unknown_banned, warn_if_unproven
from seq2seq_jax.tasks.text.scorer import Losses, Scorer
from seq2seq_jax.tasks.text.text_decoder import UNMATCHABLE_UNKNOWN_TEXT, Output, TextDecoder

ExampleMask = Bool[np.ndarray, "examples"]

_PRECOMPILE_EXAMPLES = 32  # Enough to fill the most common batch shape.
_MIN_PRECOMPILE_RATIO = 8  # Precompiling pays only if dev is this many times larger than that.


class Evaluator:
    """Evaluates a run with its current variables.

    Attributes:
        run: The run.
        overlap: Finds the examples that the run was trained on.
        metric_names: The run's metrics, without any custom one whose code is not available.
    """

    def __init__(
        self,
        run: BaseRun,
        modality: Modality,
        text_decoder: TextDecoder,
        scorer: Scorer,
        predictor: Predictor,
    ) -> None:
        assert isinstance(run.metadata, TextMetadata)
        self.run = run
        self._metadata = run.metadata
        self._modality = modality
        self._text_decoder = text_decoder
        self._scorer = scorer
        self._predictor = predictor
        self._tokenizers = run.metadata.tokenizers
        self._split_symbols = run.metadata.metric_tokenizer
        self._custom_metrics = run.experiment.metrics
        self.overlap = OverlapDetector(run.settings, modality, self._tokenizers)

        available_names = [*summary.TEXT_METRICS] if modality.has_source else []
        available_names += [*self._custom_metrics, "perplexity"]
        if run.settings.risk.reward in (*rewards.BUILT_IN_REWARDS, *run.experiment.rewards):
            available_names.append("reward")
        self._available_metric_names = available_names
        metric_names = tuple(name for name in run.metadata.metrics if name in available_names)
        self.metric_names = metric_names or ("exact_match",)

    def evaluate(
        self,
        examples: TokenizedExamples,
        errors: bool = False,
        metrics: str | Sequence[str] | None = None,
        **options: Any,
    ) -> tuple[Results, ExampleResults]:
        """Validates a user's examples, and returns their full results.

        Args:
            examples: The test examples.
            errors: Whether to separate search errors from model errors, by exact search.
            metrics: The metrics to compute in place of the run's.
            **options: The search options, as for `TextDecoder.make_request`.
        """
        metric_names = self.metric_names
        missing_names = [name for name in self._metadata.metrics if name not in metric_names]
        if metrics is not None:
            metric_names = summary.parse_metric_names(metrics, self._available_metric_names)
        elif missing_names:
            log.warning(
                f"to compute the custom metric {', '.join(missing_names)}, pass the run's "
                "--experiment"
            )
        exact_request = None
        if errors:
            request, exact_request = self._make_error_analysis_requests(options)
            metric_names = tuple(dict.fromkeys([*metric_names, "exact_match"]))
        else:
            request = self._text_decoder.make_request(**options)

        if request.glossary is not None and not _needs_decoding(metric_names):
            raise UserError("a glossary requires a metric of the outputs, as in --metrics=bleu")

        if not examples.pairs:
            raise UserError("nothing to evaluate: there are no examples")
        # A long recording is transcribed in segments, but has no perplexity.
        whole_examples = examples
        if _needs_decoding(metric_names):
            whole_examples = _drop_examples(examples, self._find_long_recordings(examples))
        self._modality.batcher.validate_lengths(whole_examples)
        targets = (example.target for example in examples.pairs)
        metric_names = select_applicable_metrics(metric_names, targets, self._split_symbols)
        describe_pair = validation.make_pair_describer(examples.pairs)
        validation.validate_label_counts(
            examples, self.run.model.decoder.output_length, describe_pair
        )
        validation.report_unknown_tokens(examples, self._tokenizers)

        results, example_results = self.compute_metrics(examples, request, metric_names)
        self.log_overlap(results)
        if exact_request:
            results["errors"] = self._count_search_errors(examples, exact_request, example_results)
        return results, example_results

    def evaluate_checkpoint(self, dev: TokenizedExamples) -> dict[str, float]:
        """Returns the loss and the metrics that compare checkpoints, by greedy search."""
        metric_names = self.metric_names
        if metric_names[0] == "perplexity":  # The first metric decides, and it needs no decoding.
            metric_names = metric_names[:1]
        request = self._text_decoder.make_request(beam=1)
        results, _ = self.compute_metrics(dev, request, metric_names, with_details=False)
        return {name: results[name] for name in (*metric_names, "loss", "perplexity")}

    def evaluate_briefly(self, examples: TokenizedExamples) -> dict[str, float]:
        """Returns only the values of the metrics and the loss, by the run's own search."""
        request = self._text_decoder.make_request()
        results, _ = self.compute_metrics(examples, request, self.metric_names, with_details=False)
        return {name: results[name] for name in (*self.metric_names, "loss")}

    def precompile(self, examples: TokenizedExamples) -> None:
        """Compiles the programs that `evaluate_checkpoint` calls for examples of these shapes."""
        metric_names = () if self._metadata.metrics[0] == "perplexity" else ("exact_match",)
        request = self._text_decoder.make_request(beam=1)
        self.compute_metrics(examples, request, metric_names, with_details=False)

    def fit_calibration(
        self, dev: TokenizedExamples, train: Sequence[Example]
    ) -> tuple[DevCalibration, dict[str, float]]:
        """Returns the calibration for `dev`, and the metrics on `dev` by the run's own search.

        Args:
            dev: The examples to calibrate on.
            train: The examples that the run may look up.
        """
        request = self._text_decoder.make_request()
        outputs = self._predict(dev, request) if _needs_decoding(self.metric_names) else {}
        results, example_results = self._summarize(
            dev, outputs, request, self.metric_names, with_details=False
        )
        dev_metrics = {name: results[name] for name in (*self.metric_names, "loss", "perplexity")}
        if not outputs:
            return DevCalibration(), dev_metrics

        train_hashes = read_training_hashes(self.run.directory)
        shares_sources = self.overlap.find_seen_sources(dev.pairs, train_hashes).any()
        calibration = DevCalibration.fit(
            example_results.examples,
            log_probs=[outputs[example.source].log_prob for example in example_results.examples],
            train=train if shares_sources else (),
            get_key=self.overlap.normalize_source,
            split_symbols=example_results.fit_splitter(self._split_symbols),
        )
        return calibration, dev_metrics

    def compute_metrics(
        self,
        examples: TokenizedExamples,
        request: DecodeRequest,
        metric_names: Sequence[str],
        with_details: bool = True,
    ) -> tuple[Results, ExampleResults]:
        """Returns the results in total, and for each example.

        Args:
            examples: Validated examples.
            request: The search. It is run only if a metric needs outputs.
            metric_names: The metrics to compute, besides the loss and the perplexity.
            with_details: Whether to add confidence intervals, baselines, groups and overlap.
        """
        outputs = self._predict(examples, request) if _needs_decoding(metric_names) else {}
        return self._summarize(examples, outputs, request, metric_names, with_details)

    def log_overlap(self, results: Results) -> None:
        """Reports any overlap between the evaluated examples and the training data."""
        names = (*self.metric_names, *self._available_metric_names)
        metric = next(name for name in names if name in results)
        message = summary.describe_overlap(results, metric)
        if not message:
            return
        overlap = results.get("overlap")
        # Short lines of running text recur naturally.
        if overlap and not self._modality.has_source and overlap["seen"] < overlap["of"] / 2:
            log.info(message)
        else:
            log.warning(message)

    def _predict(self, examples: TokenizedExamples, request: DecodeRequest) -> dict[str, Output]:
        """Returns the best output for each distinct source."""
        index_by_source = {example.source: index for index, example in enumerate(examples.pairs)}
        queries = examples.take(np.array(list(index_by_source.values()), int))
        queries = queries._replace(
            pairs=[Example.from_source(source) for source in index_by_source]
        )
        n_best_lists = self._predictor.predict(
            queries, request, unknown_text=UNMATCHABLE_UNKNOWN_TEXT
        )
        best_outputs = [outputs[0] for outputs in n_best_lists]
        warn_if_unproven(best_outputs, request.decode.budget)
        warn_if_unknown_banned(best_outputs)
        return dict(zip(index_by_source, best_outputs, strict=True))

    def _summarize(
        self,
        examples: TokenizedExamples,
        output_by_source: dict[str, Output],
        request: DecodeRequest,
        metric_names: Sequence[str],
        with_details: bool,
    ) -> tuple[Results, ExampleResults]:
        """Returns `compute_metrics` for these outputs, which are empty if nothing was decoded."""
        losses = self._compute_losses(examples)
        nll, token_count = losses.sum(axis=0)
        results: Results = {"count": int(token_count), "loss": float(nll / max(token_count, 1))}
        counts = {"perplexity": losses.tolist()}

        train_hashes = np.zeros(0, "<u8")
        if with_details and self._metadata.is_record_complete:
            train_hashes = read_training_hashes(self.run.directory)
        is_seen = np.zeros(len(examples.pairs), bool)
        if train_hashes.size:
            is_seen = self.overlap.find_seen_sources(examples.pairs, train_hashes)
            unseen_losses = self._compute_unseen_losses(examples, losses, is_seen)
            counts[UNSEEN_PERPLEXITY] = unseen_losses.tolist()

        scored_examples = self._attach_outputs(examples, output_by_source, is_seen)
        counts |= self._compute_custom_counts(scored_examples, metric_names, with_details)
        example_results = ExampleResults(scored_examples, counts)
        split_symbols = example_results.fit_splitter(self._split_symbols)
        metric_statistics = {
            name: example_results.compute_statistics(name, split_symbols)
            for name in (*metric_names, "perplexity")
        }
        if output_by_source and self._find_long_recordings(examples).all():
            del results["loss"], metric_statistics["perplexity"], counts["perplexity"]
        results |= summary.summarize_metrics(metric_statistics, with_intervals=with_details)

        outputs = [output_by_source[example.source] for example in scored_examples]
        if outputs:
            results |= self._summarize_search(example_results, outputs, request, metric_statistics)
        if outputs and with_details:
            results["baselines"] = self._evaluate_baselines(
                scored_examples, list(metric_statistics), train_hashes
            )
            results |= self._summarize_confidence(example_results, outputs)
            results |= self._summarize_groups(scored_examples, metric_statistics)
        if with_details:
            results["overlap"] = None
            if train_hashes.size:
                results["overlap"] = self._summarize_overlap(
                    example_results, is_seen, list(metric_statistics)
                )
            if self._metadata.unknown_pretraining:
                results["unknown_pretraining"] = self._metadata.unknown_pretraining
        return results, example_results

    # Losses.

    def _find_long_recordings(self, examples: TokenizedExamples) -> ExampleMask:
        """Returns which sources are too long to be encoded whole, but can be transcribed."""
        if self._metadata.is_transcription:
            return np.asarray(examples.source.text_lengths > examples.source.max_length)
        return np.zeros(len(examples.pairs), bool)

    def _compute_losses(self, examples: TokenizedExamples) -> Losses:
        """Returns the loss and the token count of each row. Both are 0 for a long recording."""
        variables = self.run.variables
        is_long = self._find_long_recordings(examples)
        if not is_long.any():
            make_batches = self._modality.batcher.make_scoring_batches
            return self._scorer.compute_losses(variables, examples, make_batches)
        log.info(f"the loss leaves out {pluralize(int(is_long.sum()), 'long recording')}")
        losses = np.zeros((len(is_long), 2))
        losses[~is_long] = self._scorer.compute_losses(variables, _drop_examples(examples, is_long))
        return losses

    def _compute_unseen_losses(
        self, examples: TokenizedExamples, losses: Losses, is_seen: ExampleMask
    ) -> Losses:
        """Returns the part of `losses` that is due to examples that are not in train."""
        if self._modality.has_source:
            return losses[~is_seen]
        if not is_seen.any():
            return losses
        make_batches = self._modality.batcher.make_scoring_batches
        return self._scorer.compute_masked_losses(
            self.run.variables, examples, make_batches, is_counted=~is_seen
        )

    # Per-example results.

    def _attach_outputs(
        self, examples: TokenizedExamples, output_by_source: dict[str, Output], is_seen: ExampleMask
    ) -> list[ScoredExample]:
        """Returns each example with its references and its output; none if nothing was decoded."""
        if not output_by_source:
            return []
        seen_sources = {example.source for example in itertools.compress(examples.pairs, is_seen)}
        reference_sets = collect_references(examples.pairs, self.run.settings.data.alternatives)
        return [
            ScoredExample(
                source=str(source),  # The path of a media file is a subclass of `str`.
                references=references,
                output=output_by_source[source].text,
                seen=source in seen_sources,
                group=group,
            )
            for source, references, group in reference_sets
        ]

    def _compute_custom_counts(
        self, examples: Sequence[ScoredExample], metric_names: Sequence[str], with_details: bool
    ) -> dict[str, list[list[float]]]:
        """Returns the sufficient statistics of the reward and of custom metrics, by name."""
        counts = {}
        if "reward" in metric_names:
            reward_fn = rewards.get_reward(
                self.run.settings.risk.reward,
                self._tokenizers.target.split_scoring_units,
                self.run.experiment.rewards,
            )
            counts["reward"] = [
                [
                    rewards.compute_best_reward(
                        reward_fn, example.output, example.references, example.source
                    ),
                    1,
                ]
                for example in examples
            ]
        block_count = custom.JACKKNIFE_BLOCKS if with_details else 1
        for name, metric_fn in self._custom_metrics.items():
            if name in metric_names:
                outputs, references = _get_custom_metric_arguments(examples)
                counts[name] = custom.compute_jackknife_counts(
                    name, metric_fn, outputs, references, block_count
                )
        return counts

    # Sections of the results.

    def _summarize_search(
        self,
        example_results: ExampleResults,
        outputs: Sequence[Output],
        request: DecodeRequest,
        metric_statistics: dict[str, MetricStatistics],
    ) -> Results:
        """Returns the search's settings and counts, and the first text metric by source length."""
        text_metrics = (name for name in metric_statistics if name in summary.TEXT_METRICS)
        metric = next(text_metrics, "exact_match")
        statistics_by_example = metric_statistics.get(metric) or example_results.compute_statistics(
            metric, self._split_symbols
        )
        source_lengths = [
            self._tokenizers.source.measure_length(strip_features(example.source))
            for example in example_results.examples
        ]
        results: Results = {
            "count": len(outputs),
            "by_length": summary.summarize_by_length(
                metric, statistics_by_example, np.array(source_lengths)
            ),
            "counted_by": "source" if self.run.settings.data.alternatives else "row",
            "unended": sum(not output.ended for output in outputs),
            "beam": request.decode.beam,
        }
        if request.glossary is not None:
            results["glossary"] = request.glossary.count_terms(
                (strip_features(example.source), example.output)
                for example in example_results.examples
            )
        if request.decode.search != "beam":
            results["search"] = request.decode.search
        if request.decode.search == "exact":
            results["unproven"] = sum(output.proven is False for output in outputs)
        return results

    def _evaluate_baselines(
        self, examples: Sequence[ScoredExample], metric_names: Sequence[str], train_hashes: Hashes
    ) -> dict[str, dict[str, float]]:
        baselines = self._metadata.baselines or Baselines()
        return baselines.evaluate(
            examples,
            select_baseline_metric(metric_names),
            self._tokenizers,
            functools.partial(self.overlap.find_most_frequent_pairs, train_hashes=train_hashes),
            self._split_symbols,
        )

    def _summarize_confidence(
        self, example_results: ExampleResults, outputs: Sequence[Output]
    ) -> Results:
        """Returns the mean confidence and its calibration error, if every output has one."""
        confidences = [output.confidence for output in outputs if output.confidence is not None]
        if len(confidences) < len(outputs):
            return {}
        split_symbols = example_results.fit_splitter(self._split_symbols)
        is_correct = [
            count_exact_matches(example.output, example.references, split_symbols)[0]
            for example in example_results.examples
        ]
        return {
            "confidence": statistics.fmean(confidences),
            "calibration_error": compute_calibration_error(confidences, is_correct),
        }

    def _summarize_groups(
        self, examples: Sequence[ScoredExample], metric_statistics: dict[str, MetricStatistics]
    ) -> Results:
        # Perplexity has a row for each pair, and a custom metric one for each block of examples.
        excluded_names = {"perplexity", *self._custom_metrics}
        statistics_by_example = {
            name: values for name, values in metric_statistics.items() if name not in excluded_names
        }
        group_names = [example.group for example in examples]
        return summary.summarize_by_group(statistics_by_example, group_names)

    def _summarize_overlap(
        self, example_results: ExampleResults, is_seen: ExampleMask, metric_names: Sequence[str]
    ) -> Results:
        """Returns how many examples are in train, and the metrics with and without them."""
        examples = example_results.examples
        seen_flags = [example.seen for example in examples] or is_seen.tolist()
        if not self._modality.has_source:
            compared_unit = "lines"
        elif migrations.lacks_source_hashes(read_metadata(self.run.directory)):
            compared_unit = "pairs"
        else:
            compared_unit = "sources"

        compute_subset_metrics = functools.partial(
            example_results.compute_subset_metrics, metric_names, self._split_symbols
        )
        unseen_metrics = compute_subset_metrics(in_train=False)
        unseen_examples = [example for example in examples if not example.seen]
        for name, metric_fn in self._custom_metrics.items():
            if unseen_examples and name in metric_names:
                outputs, references = _get_custom_metric_arguments(unseen_examples)
                with contextlib.suppress(UserError):  # It may be undefined on so few examples.
                    unseen_metrics[name] = custom.compute_custom_metric(
                        name, metric_fn, outputs, references
                    )
        return {
            "compared": compared_unit,
            "seen": sum(seen_flags),
            "of": len(seen_flags),
            "unseen": unseen_metrics,
            "on_seen": compute_subset_metrics(in_train=True),
        }

    # Search errors and model errors.

    def _make_error_analysis_requests(
        self, options: dict[str, Any]
    ) -> tuple[DecodeRequest, DecodeRequest]:
        """Returns the request for `options`, and the exact search to compare its outputs with."""
        if not self._modality.has_source:
            raise UserError(
                "errors=True separates search errors from model errors, which requires sources to "
                "decode"
            )
        if options.get("glossary") is not None:
            raise UserError("errors=True uses exact search, which takes no glossary")
        budget = options.get("budget", self.run.settings.decode.budget)
        if options.get("search") != "exact":  # The budget is for the second search alone.
            options = {name: value for name, value in options.items() if name != "budget"}
        request = self._text_decoder.make_request(**options)
        # Exact search must use the same score and constraints as the search that it is judging.
        exact_options = dataclasses.asdict(request.decode)
        exact_options.update(search="exact", budget=budget)
        for name in ("beam", "samples", "utility"):
            del exact_options[name]
        return request, self._text_decoder.make_request(**exact_options)

    def _count_search_errors(
        self,
        examples: TokenizedExamples,
        exact_request: DecodeRequest,
        example_results: ExampleResults,
    ) -> dict[str, int]:
        output_by_source = self._predict(examples, exact_request)
        outputs = [output_by_source[example.source] for example in example_results.examples]
        exact_outputs = [(output.text, output.proven is not False) for output in outputs]
        return example_results.count_search_errors(exact_outputs, self._split_symbols)


def select_precompile_subset(dev: TokenizedExamples) -> TokenizedExamples | None:
    """Returns a few evenly spaced examples, or None if `dev` is too small to gain from that."""
    example_count = len(dev.pairs)
    indices = np.arange(0, example_count, math.ceil(example_count / _PRECOMPILE_EXAMPLES))
    if example_count <= _MIN_PRECOMPILE_RATIO * len(indices):
        return None
    return dev.take(indices)


def _needs_decoding(metric_names: Sequence[str]) -> bool:
    return any(name != "perplexity" for name in metric_names)


def _drop_examples(examples: TokenizedExamples, is_dropped: ExampleMask) -> TokenizedExamples:
    return examples.take(np.flatnonzero(~is_dropped)) if is_dropped.any() else examples


def _get_custom_metric_arguments(
    examples: Sequence[ScoredExample],
) -> tuple[list[str], list[custom.Reference]]:
    """Returns the outputs and the references, as a custom metric receives them."""
    outputs = [
        example.output.replace(UNMATCHABLE_UNKNOWN_TEXT, "\N{REPLACEMENT CHARACTER}")
        for example in examples
    ]
    return outputs, [custom.Reference.from_references(example.references) for example in examples]
