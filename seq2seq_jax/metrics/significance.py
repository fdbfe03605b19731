"""Significance tests that account for the variance over both seeds and test examples."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from seq2seq_jax.metrics.statistics import Interval, MetricStatistics
from seq2seq_jax.metrics.summary import get_metric_range

SIGNIFICANCE_LEVEL = 0.05
MIN_P_VALUE = 1e-12


class SeedSummary(NamedTuple):
    """A metric over several seeds. The fields are the keys under `over_seeds` in the results.

    Attributes:
        mean: The mean over the seeds.
        interval: The 95% confidence interval of `mean`, from Student's t distribution.
        each: The value of each seed.
    """

    mean: float
    interval: Interval
    each: list[float]

    @classmethod
    def from_values(cls, metric_name: str, values: Sequence[float]) -> Self:
        """Summarizes two or more `values`, and clips the interval to the range of the metric."""
        mean = float(np.mean(values))
        t_quantile = _compute_t_quantile(len(values) - 1, 1 - SIGNIFICANCE_LEVEL / 2)
        half_width = float(t_quantile * np.std(values, ddof=1) / len(values) ** 0.5)
        min_value, max_value = get_metric_range(metric_name)
        interval = (max(mean - half_width, min_value), min(mean + half_width, max_value))
        return cls(mean, interval, list(values))


class Difference(NamedTuple):
    """The difference between two systems in one metric.

    Attributes:
        value: The system's value minus the baseline's.
        interval: The 95% confidence interval of `value`. None if no test was possible.
        p: The two-sided p-value for the null hypothesis of no difference, or None likewise.
    """

    value: float
    interval: Interval | None = None
    p: float | None = None


class _VarianceEstimate(NamedTuple):
    variance: float
    degrees_of_freedom: float


def run_paired_test(
    baseline: Sequence[MetricStatistics], system: Sequence[MetricStatistics]
) -> Difference:
    """Tests the difference between the mean of `system` and the mean of `baseline`.

    The error has two components: other seeds would train other models, and another test set would
    contain other examples. Each component is weighted by the t quantile for its own degrees of
    freedom (Banerjee 1961), so a variance that is estimated from few seeds widens the interval.

    Args:
        baseline: The statistics of each seed of the baseline.
        system: The statistics of each seed of the other system, on the same examples.

    Returns:
        The difference. It has no interval or p-value if the examples cannot be paired.
    """
    from scipy.optimize import brentq  # Slow to import.

    baseline_values = np.array([statistics.total for statistics in baseline])
    system_values = np.array([statistics.total for statistics in system])
    # Round, so that floating-point error does not turn a tie into a difference.
    difference = round(float(system_values.mean() - baseline_values.mean()), 10)

    example_count = len(baseline[0].counts)
    is_paired = all(
        statistics.interval_fn and len(statistics.counts) == example_count
        for statistics in (*baseline, *system)
    )
    if example_count < 2 or not is_paired:
        return Difference(difference)

    baseline_influence = np.stack([_compute_influence(statistics) for statistics in baseline])
    system_influence = np.stack([_compute_influence(statistics) for statistics in system])
    paired_influence = system_influence.mean(axis=0) - baseline_influence.mean(axis=0)
    differing_count = _count_differing_examples(baseline, system)
    over_examples = _VarianceEstimate(
        variance=paired_influence.var(ddof=1) / example_count,
        degrees_of_freedom=max(differing_count - 1, 1),
    )
    over_seeds = _estimate_seed_variance(baseline_values, system_values)
    # Seeds that disagree on individual examples contribute to both components. Count that once.
    interaction = _estimate_seed_variance(baseline_influence, system_influence)
    interaction_variance = interaction.variance / example_count / (example_count - 1)
    example_only_variance = max(over_examples.variance - interaction_variance, 0)

    def compute_half_width(alpha: float) -> float:
        """Returns half the width of the confidence interval at the level `1 - alpha`."""
        seed_weight = _compute_t_quantile(over_seeds.degrees_of_freedom, alpha / 2) ** 2
        example_weight = _compute_t_quantile(over_examples.degrees_of_freedom, alpha / 2) ** 2
        combined = seed_weight * over_seeds.variance + example_weight * example_only_variance
        return float(max(combined, example_weight * over_examples.variance) ** 0.5)

    half_width = compute_half_width(SIGNIFICANCE_LEVEL)
    interval = (difference - half_width, difference + half_width)
    if not difference:
        return Difference(difference, interval, p=1.0)

    # The p-value is at least that of a sign test in which every differing example agrees.
    p_value = min(max(0.5 ** (differing_count - 1), MIN_P_VALUE), 1.0)
    if compute_half_width(p_value) > abs(difference):
        p_value = brentq(lambda alpha: compute_half_width(alpha) - abs(difference), p_value, 1)
    return Difference(difference, interval, p=float(p_value))


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Returns `p_values` corrected for multiple comparisons by Holm's (1979) method."""
    order = np.argsort(p_values)
    scaled = np.array(p_values)[order] * np.arange(len(p_values), 0, -1)
    adjusted = np.minimum(np.maximum.accumulate(scaled), 1)
    return [float(p_value) for p_value in adjusted[np.argsort(order)]]


def _compute_t_quantile(degrees_of_freedom: float, probability: float) -> float:
    from scipy.special import stdtrit  # Slow to import.

    return float(stdtrit(degrees_of_freedom, probability))


def _compute_influence(statistics: MetricStatistics) -> Float[np.ndarray, "examples"]:
    """Returns each example's jackknife influence. For a mean, that is its deviation from it."""
    distinct_rows, row_indices = np.unique(statistics.counts, axis=0, return_inverse=True)
    leave_out_sums = statistics.counts.sum(axis=0) - distinct_rows
    distinct_values = np.array([statistics.value_fn(sums) for sums in leave_out_sums])
    leave_out_values = distinct_values[row_indices.ravel()]
    return np.asarray((len(leave_out_values) - 1) * (leave_out_values.mean() - leave_out_values))


def _count_differing_examples(
    baseline: Sequence[MetricStatistics], system: Sequence[MetricStatistics]
) -> int:
    baseline_counts = np.mean([statistics.counts for statistics in baseline], axis=0)
    system_counts = np.mean([statistics.counts for statistics in system], axis=0)
    is_equal = np.isclose(baseline_counts, system_counts, rtol=1e-9, atol=0).all(axis=1)
    return int(np.count_nonzero(~is_equal))


def _estimate_seed_variance(
    baseline_values: Float[np.ndarray, "baseline_seeds ..."],
    system_values: Float[np.ndarray, "system_seeds ..."],
) -> _VarianceEstimate:
    """Returns the variance of the difference between two means over seeds, summed over other axes.

    This is the larger of Welch's estimate and the pooled estimate. A system with few seeds, or only
    one, is thereby assumed to vary at least as much as the other.
    """
    samples = (baseline_values, system_values)
    seed_counts = np.array([len(values) for values in samples])
    sums_of_squares = np.array([((values - values.mean(axis=0)) ** 2).sum() for values in samples])

    pooled_freedom = max(int(seed_counts.sum()) - 2, 1)
    pooled_variance = sums_of_squares.sum() / pooled_freedom * (1 / seed_counts).sum()
    if seed_counts.min() == 1 or not pooled_variance:
        return _VarianceEstimate(pooled_variance, pooled_freedom)

    mean_variances = sums_of_squares / (seed_counts - 1) / seed_counts
    welch_variance = mean_variances.sum()
    welch_freedom = welch_variance**2 / (mean_variances**2 / (seed_counts - 1)).sum()
    return _VarianceEstimate(max(welch_variance, pooled_variance), welch_freedom)
