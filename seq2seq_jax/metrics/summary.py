"""The registry of built-in metrics, and their summaries: overall, by length and by group."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import mean
from typing import Any

import numpy as np
from jaxtyping import Int
from tabulate import tabulate

from seq2seq_jax.data.tokenizer_runtime import split_words
from seq2seq_jax.errors import UserError, build_choice_error
from seq2seq_jax.metrics import ngrams, sequence
from seq2seq_jax.metrics.forecasts import FORECAST_METRICS
from seq2seq_jax.metrics.statistics import (
    CountFunction,
    Counts,
    MetricStatistics,
    ScoredTexts,
    SummedCounts,
    compute_wilson_interval,
)
from seq2seq_jax.metrics.transcripts import TranscriptSplitter

MAX_MEAN_NLL = 700  # `math.exp` overflows above about 709.
MAX_LENGTH_BINS = 10


def _compute_ratio(count_fn: CountFunction, texts: ScoredTexts) -> MetricStatistics:
    return MetricStatistics(texts.compute_counts(count_fn))


def _compute_exact_match(texts: ScoredTexts) -> MetricStatistics:
    counts = texts.compute_counts(sequence.count_exact_matches)
    return MetricStatistics(counts, interval_fn=compute_wilson_interval)


def _compute_word_error_rate(texts: ScoredTexts) -> MetricStatistics:
    splitter = texts.split_symbols
    if not isinstance(splitter, TranscriptSplitter):
        return _compute_ratio(sequence.count_edits, texts._replace(split_symbols=split_words))
    word_texts = texts._replace(split_symbols=splitter.split_words)
    counts = word_texts.compute_counts(sequence.count_edits)
    return MetricStatistics(counts, signature=f"normalizer:{splitter.normalizer or 'basic'}")


# The metrics of decoded texts, in percent. Perplexity needs no decoding, and is not among them.
TEXT_METRICS: dict[str, Callable[[ScoredTexts], MetricStatistics]] = {
    "exact_match": _compute_exact_match,
    "symbol_error_rate": functools.partial(_compute_ratio, sequence.count_edits),
    "word_error_rate": _compute_word_error_rate,
    "symbol_accuracy": functools.partial(_compute_ratio, sequence.count_correct_positions),
    "span_f1": functools.partial(_compute_ratio, sequence.count_matching_spans),
    "bleu": ngrams.compute_bleu,
    "bleu_tokenized": functools.partial(ngrams.compute_bleu, tokenizer_name="none"),
    "bleu_uncased": functools.partial(ngrams.compute_bleu, lowercase=True),
    "chrf": ngrams.compute_chrf,
    "chrf++": functools.partial(ngrams.compute_chrf, word_order=2),
    "ter": ngrams.compute_ter,
    "rouge_1": functools.partial(ngrams.compute_rouge, rouge_type="rouge1"),
    "rouge_2": functools.partial(ngrams.compute_rouge, rouge_type="rouge2"),
    "rouge_l": functools.partial(ngrams.compute_rouge, rouge_type="rougeL"),
    "distinct_bigrams": ngrams.compute_distinct_bigrams,
}
LOWER_IS_BETTER = {"symbol_error_rate", "word_error_rate", "ter", "perplexity", *FORECAST_METRICS}
BUILT_IN_METRICS = (*TEXT_METRICS, "perplexity", *FORECAST_METRICS)


def parse_metric_names(
    metrics: str | Sequence[str], available_names: Collection[str]
) -> tuple[str, ...]:
    """Returns the distinct names in a list, or in a string such as "bleu,chrf".

    Raises:
        UserError: If `metrics` is empty, or has a name that is not in `available_names`.
    """
    if isinstance(metrics, str):
        metrics = [name.strip() for name in metrics.split(",")]
    if not metrics:
        raise UserError("metrics is empty")
    for name in metrics:
        if name not in available_names:
            raise build_choice_error("metric", name, available_names)
    return tuple(dict.fromkeys(metrics))


def get_metric_range(name: str) -> tuple[float, float]:
    """Returns the minimum and maximum value of a metric. A custom metric is unbounded."""
    if name == "perplexity":
        return 1.0, math.inf
    if name in LOWER_IS_BETTER:
        return 0.0, math.inf
    if name in TEXT_METRICS:
        return 0.0, 100.0
    return -math.inf, math.inf


def make_perplexity_statistics(counts: Counts) -> MetricStatistics:
    """Returns the statistics of perplexity, given rows of a summed NLL and a token count."""

    def compute_perplexity(summed_counts: SummedCounts) -> float:
        nll, token_count = summed_counts
        return math.exp(min(nll / max(token_count, 1), MAX_MEAN_NLL))

    return MetricStatistics(counts, value_fn=compute_perplexity)


def summarize_metrics(
    statistics: Mapping[str, MetricStatistics], with_intervals: bool = True
) -> dict[str, Any]:
    """Returns the value of each metric, and `intervals` and `signatures` for those that have any.

    Args:
        statistics: The statistics of each metric, by name.
        with_intervals: Whether to compute confidence intervals, which may need a bootstrap.
    """
    results: dict[str, Any] = {name: metric.total for name, metric in statistics.items()}
    for name, metric in statistics.items():
        interval = metric.compute_interval() if with_intervals else None
        if interval:
            rounded_interval = [round(bound, metric.decimals) for bound in interval]
            results.setdefault("intervals", {})[name] = rounded_interval
        if metric.signature:
            results.setdefault("signatures", {})[name] = metric.signature
    return results


def summarize_by_length(
    name: str, statistics: MetricStatistics, lengths: Int[np.ndarray, "examples"]
) -> dict[str, dict[str, float]]:
    """Returns the example count and the metric in bins of roughly equal size, by length.

    Args:
        name: The name of the metric.
        statistics: Its statistics.
        lengths: The source length of each example.

    Returns:
        `{"count": ..., name: ...}` for each bin, under a label such as "3-5" or "6".
    """
    quantiles = np.linspace(1 / MAX_LENGTH_BINS, 1, MAX_LENGTH_BINS)
    max_lengths = np.unique(np.quantile(lengths, quantiles, method="lower"))
    bin_indices = np.searchsorted(max_lengths, lengths)
    results = {}
    for bin_index, max_length in enumerate(max_lengths):
        in_bin = bin_indices == bin_index
        min_length = lengths[in_bin].min()
        label = f"{min_length}-{max_length}" if min_length < max_length else f"{max_length}"
        results[label] = {"count": int(in_bin.sum()), name: statistics.compute_subset_value(in_bin)}
    return results


def summarize_by_group(
    statistics: Mapping[str, MetricStatistics], groups: Sequence[str]
) -> dict[str, Any]:
    """Returns the metrics of each group as `by_group`, and their macro average as `group_mean`.

    Args:
        statistics: The statistics of each metric, by name.
        groups: The group of each example. If any example has none, the result is empty.
    """
    if not statistics or not all(groups):
        return {}
    group_names, group_indices = np.unique(groups, return_inverse=True)
    metrics_by_group = {}
    for group_index, group_name in enumerate(group_names):
        in_group = group_indices == group_index
        values = {
            name: metric.compute_subset_value(in_group) for name, metric in statistics.items()
        }
        metrics_by_group[str(group_name)] = {"count": int(in_group.sum()), **values}
    return add_group_mean(metrics_by_group)


def add_group_mean(metrics_by_group: Mapping[str, Mapping[str, float]]) -> dict[str, Any]:
    """Returns `metrics_by_group` as `by_group`, and their macro average as `group_mean`."""
    rows = list(metrics_by_group.values())
    means = {name: mean(row[name] for row in rows) for name in rows[0] if name != "count"}
    return {"by_group": metrics_by_group, "group_mean": means}


def format_metric(name: str, value: float) -> str:
    """Formats a percentage, a perplexity or a loss with two decimals, and others with four."""
    decimals = 2 if name in TEXT_METRICS or name in ("perplexity", "loss") else 4
    return f"{value:.{decimals}f}"


def format_group_table(results: Mapping[str, Any]) -> str:
    """Formats the `by_group` and `group_mean` entries of `results` as a plain-text table."""
    means = results["group_mean"]
    rows = []
    for group_name, metrics in results["by_group"].items():
        cells = [format_metric(name, metrics[name]) for name in means]
        rows.append([group_name, f"{metrics['count']:,}", *cells])
    rows.append(["mean", "", *(format_metric(name, value) for name, value in means.items())])
    alignments = ["left"] + ["right"] * (len(means) + 1)
    return tabulate(
        rows, headers=["group", "count", *means], disable_numparse=True, colalign=alignments
    )


def describe_overlap(results: Mapping[str, Any], metric_name: str) -> str:
    """Returns a sentence on the overlap of a test set with train, or "" if there is no overlap."""
    overlap = results.get("overlap", {})
    if overlap is None:
        return (
            "the run has no complete record of its training data, so any overlap with it is unknown"
        )
    if not overlap.get("seen"):
        return ""

    counts = f"{overlap['seen']:,} of {overlap['of']:,}"
    if overlap["compared"] == "sources" and results.get("counted_by") != "source":
        statement = f"{counts} rows have a source that is in the training data"
    else:
        statement = f"{counts} {overlap['compared']} are in the training data"
    unseen_value = overlap["unseen"].get(metric_name)
    if unseen_value is None:
        return f"{statement}, so the metrics do not measure generalization"
    return (
        f"{statement}; on the others, {metric_name} is {format_metric(metric_name, unseen_value)}"
    )
