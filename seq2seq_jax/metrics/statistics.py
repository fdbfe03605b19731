"""Sufficient statistics of a metric, and the confidence intervals that follow from them.

Every metric is a function of counts that are summed over the examples. Values on subsets, bootstrap
intervals and significance tests therefore need only the per-example counts.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

Counts = Float[np.ndarray, "examples statistics"]
SummedCounts = Float[np.ndarray, "statistics"]
ValueFunction = Callable[[SummedCounts], float]
Interval = tuple[float, float]
IntervalFunction = Callable[[Counts, ValueFunction], Interval]
# Splits a text into the symbols that metrics compare: characters, words or labels.
SymbolSplitter = Callable[[str], list[str]]
# Maps an output, its references and a splitter to the counts of one example.
CountFunction = Callable[[str, Sequence[str], SymbolSplitter], Sequence[float]]

BOOTSTRAP_RESAMPLES = 1_000
Z_SCORE_95 = 1.959964  # The 0.975 quantile of the standard normal distribution.


class ScoredTexts(NamedTuple):
    """The input of a text metric.

    Attributes:
        outputs: The output for each example.
        references: One or more references for each example.
        split_symbols: Splits an output or a reference into symbols.
    """

    outputs: Sequence[str]
    references: Sequence[Sequence[str]]
    split_symbols: SymbolSplitter

    def compute_counts(self, count_fn: CountFunction) -> Counts:
        """Returns the result of `count_fn` for each example."""
        rows = [
            count_fn(output, references, self.split_symbols)
            for output, references in zip(self.outputs, self.references, strict=True)
        ]
        return np.array(rows, dtype=float)


def compute_percentage(summed_counts: SummedCounts) -> float:
    """Returns the first count as a percentage of the second."""
    numerator, denominator = summed_counts
    return float(100 * numerator / max(denominator, 1))


def compute_wilson_interval(
    counts: Counts, value_fn: ValueFunction = compute_percentage
) -> Interval:
    """Returns the 95% Wilson (1927) score interval of a proportion, in percent.

    Unlike a bootstrap interval, it has a nonzero width at 0% and at 100%.

    Args:
        counts: The successes and the trials of each example.
        value_fn: Unused. It is part of the signature of an `IntervalFunction`.
    """
    successes, trials = map(int, counts.sum(axis=0))
    z_squared = Z_SCORE_95**2
    center = successes + z_squared / 2
    half_width = Z_SCORE_95 * (successes * (trials - successes) / trials + z_squared / 4) ** 0.5
    low = 100 * (center - half_width) / (trials + z_squared)
    high = 100 * (center + half_width) / (trials + z_squared)
    return max(0.0, low), min(100.0, high)


def compute_bootstrap_interval(
    counts: Counts, value_fn: ValueFunction = compute_percentage
) -> Interval:
    """Returns the 95% percentile bootstrap interval of `value_fn` over the examples."""
    # Resampling the distinct rows from a multinomial is equivalent, and much faster.
    distinct_rows, frequencies = np.unique(counts, axis=0, return_counts=True)
    probabilities = frequencies / len(counts)
    rng = np.random.RandomState(0)
    values = [
        value_fn(rng.multinomial(len(counts), probabilities) @ distinct_rows)
        for _ in range(BOOTSTRAP_RESAMPLES)
    ]
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)


class MetricStatistics(NamedTuple):
    """The sufficient statistics of one metric on one test set.

    Attributes:
        counts: One row of counts per example.
        value_fn: Maps the sum of any rows to the value of the metric.
        interval_fn: Computes the confidence interval. None if the metric has no valid interval.
        signature: The configuration of the scorer, such as a sacreBLEU signature.
        decimals: The number of decimals to which a reported interval is rounded.
    """

    counts: Counts
    value_fn: ValueFunction = compute_percentage
    interval_fn: IntervalFunction | None = compute_bootstrap_interval
    signature: str | None = None
    decimals: int = 2

    @property
    def total(self) -> float:
        """The value of the metric on all examples."""
        return self.value_fn(self.counts.sum(axis=0))

    def compute_subset_value(self, mask: Bool[np.ndarray, "examples"]) -> float:
        """Returns the value of the metric on the examples that `mask` selects."""
        return self.value_fn(self.counts[mask].sum(axis=0))

    def compute_interval(self) -> Interval | None:
        """Returns the 95% confidence interval of `total`, or None if the metric has none."""
        if self.interval_fn is None:
            return None
        return self.interval_fn(self.counts, self.value_fn)

    def average_over_groups(self, groups: Sequence[str]) -> Self:
        """Returns the statistics of the macro average, given the group of each example."""
        group_names, group_indices = np.unique(groups, return_inverse=True)
        # Each group gets its own columns, so that a sum over examples keeps the groups separate.
        membership = np.eye(len(group_names))[group_indices]
        grouped_counts = membership[:, :, None] * self.counts[:, None]

        def compute_macro_average(summed_counts: SummedCounts) -> float:
            group_sums = summed_counts.reshape(len(group_names), -1)
            # A bootstrap resample may contain no example of a group.
            return float(np.mean([self.value_fn(sums) for sums in group_sums if sums.any()]))

        return self._replace(
            counts=grouped_counts.reshape(len(grouped_counts), -1),
            value_fn=compute_macro_average,
            interval_fn=compute_bootstrap_interval if self.interval_fn else None,
        )
