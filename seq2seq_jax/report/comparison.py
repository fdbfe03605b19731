"""`compare`: the metrics of several systems, with a significance test against the first."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from statistics import mean
from typing import Any

import numpy as np

from seq2seq_jax import config
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.data.tokenizer_runtime import strip_features
from seq2seq_jax.errors import UserError, build_choice_error
from seq2seq_jax.experiment import ExperimentLike
from seq2seq_jax.metrics.example_results import ExampleResults
from seq2seq_jax.metrics.significance import (
    Difference,
    SeedSummary,
    adjust_p_values,
    run_paired_test,
)
from seq2seq_jax.metrics.statistics import MetricStatistics, SymbolSplitter
from seq2seq_jax.metrics.summary import TEXT_METRICS
from seq2seq_jax.report.evaluation import EvaluationRequest
from seq2seq_jax.report.systems import System, load_systems
from seq2seq_jax.report.tables import Comparison, ComparisonRow, InputDifference

# Each of these settings extends, truncates or rewrites a source before the model reads it. Settings
# that only select its representation, such as the token unit, are part of the model.
INPUT_SETTINGS = (
    "data.source_prefix",
    "data.cut_source",
    "data.language",
    "data.lowercase",
    "data.padding",
    "data.features",
    "data.min_seconds",
    "data.history",
    "data.missing",
)


def compare(
    workdirs: Iterable[PathLike] | Mapping[str, PathLike],
    *,
    metric: str | None = None,
    test: PathLike | None = None,
    layout: dict[str, Any] | None = None,
    experiment: ExperimentLike = None,
    **options: Any,
) -> Comparison:
    """Compares finished runs, and tests the significance of each difference from the first.

    Args:
        workdirs: The run directories. A directory of runs, such as a sweep, expands to all of its
            runs. A file is read as the outputs of an external system, as in `evaluate_outputs`. To
            name the systems, pass a dictionary, or strings of the form "NAME=PATH".
        metric: The metric to test. By default, the first metric of the first run.
        test: A file on which to evaluate all systems. Without it, the runs must have the same test
            split.
        layout: How to read that file: `columns`, `header`, `encoding` and `media_dir`.
        experiment: The experiment that defines any custom code, as for `load`.
        **options: The options of `Run.evaluate`, such as `beam=5`.

    Returns:
        A comparison. Its `rows` hold the numbers, and its `table(style)` formats them as "text",
        "markdown" or "latex".

    Raises:
        UserError: If a run has not finished, or if the metric is not comparable between the
            systems, for example because their test data differs.

    Example:
        `print(compare(["runs/lstm", "runs/gru"]).table())`
    """
    if isinstance(workdirs, str):
        raise UserError(f"workdirs must be a list, such as [{workdirs!r}], not one string")
    request = EvaluationRequest(test, layout or {}, options, experiment)
    systems = load_systems(workdirs, request)
    if not systems:
        raise UserError("pass the run directories to compare, as in: compare runs/lstm runs/gru")
    if not test:
        if all(system.is_run for system in systems):
            ReadOptions(**request.layout).validate_no_file_flags("the runs' saved test splits")
        _validate_same_test_data(systems)
    metric_names = _select_metrics(systems, metric)
    _validate_same_example_count(systems)

    scorer = _Scorer.from_systems(systems, metric_names)
    rows = _build_rows(systems, scorer)
    rows = _annotate_inputs(rows, systems)
    rows = _adjust_for_multiple_tests(rows)
    minimized_metrics = frozenset(filter(systems[0].metadata.is_lower_better, scorer.metric_names))
    return Comparison(
        metrics=scorer.metric_names,
        rows=rows,
        lower_is_better=scorer.primary_metric in minimized_metrics,
        minimized_metrics=minimized_metrics,
    )


@dataclasses.dataclass(frozen=True)
class _Scorer:
    """Computes metrics in the same way for all systems.

    Attributes:
        metric_names: The metrics to report, starting with the one to test.
        split_symbols: The splitter of the first system, with one normalizer for all transcripts.
        example_groups: The group of each test example, or an empty list if there are no groups.
    """

    metric_names: list[str]
    split_symbols: SymbolSplitter
    example_groups: list[str]

    @classmethod
    def from_systems(cls, systems: Sequence[System], metric_names: list[str]) -> "_Scorer":
        all_results = ExampleResults.concatenate([system.example_results for system in systems])
        split_symbols = all_results.fit_splitter(systems[0].metadata.metric_tokenizer)
        if metric_names[0] in TEXT_METRICS:
            # If any system knows the groups of the examples, they apply to all systems.
            for system in systems:
                groups = [example.group for example in system.example_results.examples]
                if groups and all(groups):
                    text_metrics = [name for name in metric_names if name in TEXT_METRICS]
                    return cls(text_metrics, split_symbols, example_groups=groups)
        return cls(metric_names, split_symbols, example_groups=[])

    @property
    def primary_metric(self) -> str:
        return self.metric_names[0]

    def compute_statistics(self, example_results: ExampleResults, name: str) -> MetricStatistics:
        """Returns the statistics of a metric or, with groups, of its macro average."""
        statistics = example_results.compute_statistics(name, self.split_symbols)
        if self.example_groups:
            return statistics.average_over_groups(self.example_groups)
        return statistics

    def compute_seed_statistics(self, system: System, name: str) -> list[MetricStatistics]:
        return [self.compute_statistics(results, name) for results in system.seed_results]

    def compute_unseen_value(self, system: System) -> float | None:
        """Returns the primary metric on the examples that are not in train, if it has a value."""
        if system.seen_count is None:
            return None
        values = []
        for results in system.seed_results:
            metrics = results.compute_subset_metrics(
                [self.primary_metric], self.split_symbols, in_train=False
            )
            if not metrics:
                return None
            values.append(metrics[self.primary_metric])
        return mean(values)

    def compute_group_values(self, system: System) -> dict[str, float] | None:
        """Returns the primary metric in each group, or None if there are no groups."""
        if not self.example_groups:
            return None
        seed_statistics = [
            results.compute_statistics(self.primary_metric, self.split_symbols)
            for results in system.seed_results
        ]
        values = {}
        for group in sorted(set(self.example_groups)):
            in_group = np.equal(self.example_groups, group)
            values[group] = mean(seed.compute_subset_value(in_group) for seed in seed_statistics)
        return values


def _build_rows(systems: Sequence[System], scorer: _Scorer) -> list[ComparisonRow]:
    rows = []
    baseline_statistics = None
    for system in systems:
        seed_count = len(system.seed_results)
        statistics_by_metric = {
            name: scorer.compute_seed_statistics(system, name) for name in scorer.metric_names
        }
        values = {
            name: sum(seed.total for seed in seed_statistics) / seed_count
            for name, seed_statistics in statistics_by_metric.items()
        }

        primary_statistics = statistics_by_metric[scorer.primary_metric]
        if seed_count == 1:
            interval = primary_statistics[0].compute_interval()
            ensemble_value = None
        else:
            seed_values = [seed.total for seed in primary_statistics]
            interval = SeedSummary.from_values(scorer.primary_metric, seed_values).interval
            ensemble = scorer.compute_statistics(system.example_results, scorer.primary_metric)
            ensemble_value = ensemble.total

        if baseline_statistics is None:
            baseline_statistics = primary_statistics
            difference = None
        else:
            difference = run_paired_test(baseline_statistics, primary_statistics)

        row = ComparisonRow(
            run=system.name,
            seeds=seed_count,
            values=values,
            interval=interval,
            difference=difference,
            ensemble=ensemble_value,
            seen=system.seen_count,
            unseen=scorer.compute_unseen_value(system),
            groups=scorer.compute_group_values(system),
        )
        rows.append(row)
    return rows


def _annotate_inputs(rows: list[ComparisonRow], systems: Sequence[System]) -> list[ComparisonRow]:
    """Adds how each run's inputs differ from those of the first run, and any unknown pretraining.

    A trained run is tested on the kind of inputs that it was trained on, so their effect is part of
    the system. An imported model may merely lack the right ones, so its difference gets no test.
    """
    reference = next((system for system in systems if system.is_run), None)
    annotated_rows = []
    for row, system in zip(rows, systems, strict=True):
        if reference and system.is_run:
            row = row._replace(
                input_differences=_find_input_differences(system, reference),
                unknown_pretraining=tuple(system.metadata.unknown_pretraining),
            )
            has_import = system.metadata.is_imported or reference.metadata.is_imported
            is_confounded = row.input_differences and has_import and reference is systems[0]
            if is_confounded and row.difference:
                row = row._replace(difference=Difference(row.difference.value), is_confounded=True)
        annotated_rows.append(row)
    return annotated_rows


def _find_input_differences(system: System, reference: System) -> tuple[InputDifference, ...]:
    values = _format_input_settings(system.metadata.settings)
    reference_values = _format_input_settings(reference.metadata.settings)
    return tuple(
        InputDifference(
            setting=path,
            value=values[path],
            reference_run=reference.name,
            reference_value=reference_values[path],
        )
        for path in INPUT_SETTINGS
        if values[path] != reference_values[path]
    )


def _format_input_settings(settings: config.Settings) -> dict[str, str]:
    values = config.flatten_settings(settings)
    # Normalize the values that have the same effect.
    values["data.min_seconds"] = settings.data.min_seconds or 0.0
    values["data.source_prefix"] = settings.data.source_prefix.strip()
    return {
        path: f'"{value}"' if isinstance(value, str) else config.format_setting(value)
        for path, value in values.items()
        if path in INPUT_SETTINGS
    }


def _adjust_for_multiple_tests(rows: list[ComparisonRow]) -> list[ComparisonRow]:
    p_values = [row.difference.p for row in rows if row.difference and row.difference.p]
    adjusted_p_values = iter(adjust_p_values(p_values))
    adjusted_rows = []
    for row in rows:
        if row.difference and row.difference.p:
            row = row._replace(difference=row.difference._replace(p=next(adjusted_p_values)))
        adjusted_rows.append(row)
    return adjusted_rows


def _select_metrics(systems: Sequence[System], requested_metric: str | None) -> list[str]:
    """Returns the metric to test, then the first system's other metrics that are comparable."""
    baseline = systems[0]
    available_metrics = baseline.example_results.metric_names
    if requested_metric and requested_metric not in available_metrics:
        raise build_choice_error("metric", requested_metric, available_metrics)
    names = [name for name in baseline.metadata.metrics if name != "reward"]
    if requested_metric:
        names = list(dict.fromkeys([requested_metric, *names]))

    primary_metric = names[0]
    for system in systems:
        if primary_metric not in system.example_results.metric_names:
            raise UserError(f"{system.name} has no {primary_metric}; choose another --metric")
        if not _is_comparable(primary_metric, system, baseline):
            causes = {"perplexity": "vocabularies", "reward": "rewards"}
            forecast_cause = "windows or scales (each run is standardized by its training data)"
            raise UserError(
                f"the {primary_metric} of {baseline.name} and of {system.name} are not comparable: "
                f"they use different {causes.get(primary_metric, forecast_cause)}"
            )
    return [
        name for name in names if all(_is_comparable(name, system, baseline) for system in systems)
    ]


def _is_comparable(metric_name: str, system: System, baseline: System) -> bool:
    return _get_metric_scale(metric_name, system) == _get_metric_scale(metric_name, baseline)


def _get_metric_scale(metric_name: str, system: System) -> tuple[float, set[object]] | None:
    """Returns the number of tokens or values that a metric averages, and the metric's units."""
    if metric_name not in system.example_results.metric_names:
        return None
    term_count = sum(size for _, size in system.example_results.counts.get(metric_name, ()))
    return term_count, {metadata.get_metric_unit(metric_name) for metadata in system.run_metadata}


def _validate_same_test_data(systems: Sequence[System]) -> None:
    # Output files have no data fingerprints, since they were matched with a run's examples.
    baseline, *other_systems = [system for system in systems if system.metadata.data]
    for system in other_systems:
        if _list_test_fingerprints(system) == _list_test_fingerprints(baseline):
            continue
        # The sources of a joint run have one more feature than those of per-group runs.
        has_groups = _has_groups(system) or _has_groups(baseline)
        if has_groups and _list_test_texts(system) == _list_test_texts(baseline):
            continue
        raise UserError(
            f"{baseline.name} and {system.name} were tested on different data, so their metrics "
            "are not comparable; pass --test=FILE with data that neither was trained on"
        )


def _list_test_fingerprints(system: System) -> list[str | None]:
    return [
        metadata.data.get("test") or metadata.data.get("dev") for metadata in system.run_metadata
    ]


def _list_test_texts(system: System) -> list[tuple[str, list[str]]]:
    examples = system.example_results.examples
    return [(strip_features(example.source), example.references) for example in examples]


def _has_groups(system: System) -> bool:
    examples = system.example_results.examples
    return bool(examples and examples[0].group)


def _validate_same_example_count(systems: Sequence[System]) -> None:
    decoded_systems = [system for system in systems if system.example_results.examples]
    for previous, current in itertools.pairwise(decoded_systems):
        previous_count = len(previous.example_results.examples)
        current_count = len(current.example_results.examples)
        if previous_count != current_count:
            raise UserError(
                f"{previous.name} has {previous_count:,} test examples and {current.name} has "
                f"{current_count:,}: one counts rows with the same source as one example; rerun "
                "its training command with the other's data.alternatives"
            )
