"""Forecast metrics: pointwise errors, and their aggregation over blocks of windows.

The counts of a window or a block are a pair: the sum of its errors, and their number.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from seq2seq_jax.metrics.statistics import Counts, MetricStatistics, compute_bootstrap_interval

Values = Float[np.ndarray, "windows horizon targets"]

DECILES = tuple(tenths / 10 for tenths in range(1, 10))

# Fewer blocks give no usable estimate of the variance.
_MIN_BLOCK_COUNT = 5
_HORIZONS_PER_BLOCK = 4
_MIN_STANDARD_ERRORS = 2
_MIN_RELATIVE_GAIN = 0.05


class ScoredForecast(NamedTuple):
    """Forecasts and actual values, with the scales of each window's series.

    Attributes:
        forecast: The point forecasts.
        actual: The observed values.
        std: Each target's standard deviation before the test.
        naive_error: Each target's `compute_naive_error` before the test.
    """

    forecast: Values
    actual: Values
    std: Float[np.ndarray, "windows 1 targets"]
    naive_error: Float[np.ndarray, "windows 1 targets"]

    @property
    def absolute_error(self) -> Values:
        """The absolute error in the original units."""
        return np.asarray(np.abs(self.forecast - self.actual))


def _compute_mae(scored: ScoredForecast) -> Values:
    return np.asarray(scored.absolute_error / scored.std)


def _compute_mse(scored: ScoredForecast) -> Values:
    return np.square(_compute_mae(scored))


def _compute_smape(scored: ScoredForecast) -> Values:
    magnitudes = np.abs(scored.forecast) + np.abs(scored.actual)
    return np.asarray(200 * scored.absolute_error / np.where(magnitudes > 0, magnitudes, 1))


def _compute_mase(scored: ScoredForecast) -> Values:
    scales = np.where(scored.naive_error > 0, scored.naive_error, np.nan)
    return np.asarray(scored.absolute_error / scales)


# Each function returns pointwise errors, with NaN where the metric is undefined. sMAPE and MASE
# follow M4 (Makridakis et al. 2020).
FORECAST_METRICS: dict[str, Callable[[ScoredForecast], Values]] = {
    "mse": _compute_mse,
    "mae": _compute_mae,
    "smape": _compute_smape,
    "mase": _compute_mase,
    "quantile_loss": _compute_mae,  # All deciles of a point forecast are equal.
}


def compute_naive_error(
    history: Float[np.ndarray, "rows targets"], season: int
) -> Float[np.ndarray, "targets"]:
    """Returns the denominator of MASE: the mean absolute difference at a lag of `season`.

    A series no longer than `season` has a lag of 1, as in GluonTS. With no pair of values, the
    result is 0.
    """
    lag = season if len(history) > season else 1
    errors = np.abs(np.subtract(history[lag:], history[:-lag]))
    pair_counts = (~np.isnan(errors)).sum(axis=0)
    return np.asarray(np.nansum(errors, axis=0) / np.maximum(pair_counts, 1))


def compute_quantile_loss(deciles: Sequence[Values], actual: Values) -> Values:
    """Returns twice the mean pinball loss, which is the absolute error for a point forecast."""
    pinball_losses = [
        (actual - quantile) * np.where(actual < quantile, level - 1, level)
        for level, quantile in zip(DECILES, deciles, strict=True)
    ]
    return np.asarray(2 * np.mean(pinball_losses, axis=0))


def sum_window_errors(errors: Values, score_mask: Bool[np.ndarray, "windows horizon"]) -> Counts:
    """Returns each window's counts, averaged over targets. Masked and NaN errors are left out."""
    is_counted = score_mask[..., None] & ~np.isnan(errors)
    error_sums = np.where(is_counted, errors, 0).sum(axis=(1, 2))
    error_counts = is_counted.sum(axis=(1, 2))
    return np.asarray(np.stack([error_sums, error_counts], axis=1) / errors.shape[2])


def sum_blocks(
    window_counts: Counts, series_indices: Int[np.ndarray, "windows"], horizon: int
) -> Counts:
    """Sums consecutive windows into blocks, since overlapping windows share most of their errors.

    Args:
        window_counts: The counts of each window, in order.
        series_indices: Each window's series, in ascending order. No block spans two series.
        horizon: The number of steps in a window's horizon.

    Returns:
        The counts of each block that has a scored value, for the block bootstrap.
    """
    positions = np.arange(len(series_indices)) - np.searchsorted(series_indices, series_indices)
    block_starts = np.flatnonzero(positions % (_HORIZONS_PER_BLOCK * horizon) == 0)
    block_counts = np.add.reduceat(window_counts, block_starts)
    return np.asarray(block_counts[block_counts[:, 1] > 0])


def make_mean_statistics(block_counts: Counts) -> MetricStatistics:
    """Returns the statistics of the mean error, with a bootstrap interval given enough blocks."""

    def compute_mean(totals: Counts) -> float:
        error_sum, error_count = totals
        # Rounding hides the differences that the order of summation causes.
        return float(f"{error_sum / error_count:.13g}")

    interval_fn = compute_bootstrap_interval if len(block_counts) >= _MIN_BLOCK_COUNT else None
    return MetricStatistics(block_counts, compute_mean, interval_fn, decimals=6)


def is_significantly_better(candidate: Counts, baseline: Counts) -> bool:
    """Returns whether the mean error of `candidate` is lower by over two standard errors.

    With too few paired blocks to estimate a standard error, it must be lower by over 5%.
    """
    candidate_sums, candidate_counts = candidate.T
    baseline_sums, baseline_counts = baseline.T
    baseline_error = baseline_sums.sum() / baseline_counts.sum()
    gain = baseline_error - candidate_sums.sum() / candidate_counts.sum()
    if len(candidate) != len(baseline) or len(candidate) < _MIN_BLOCK_COUNT:
        return bool(gain > _MIN_RELATIVE_GAIN * abs(baseline_error))
    residuals = baseline_sums - candidate_sums - gain * candidate_counts
    standard_error = np.linalg.norm(residuals) / candidate_counts.sum()
    return bool(gain > _MIN_STANDARD_ERRORS * standard_error)
