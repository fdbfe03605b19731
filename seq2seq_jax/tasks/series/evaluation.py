"""The metrics of a model and its baselines over windows, and calibration on dev."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from seq2seq_jax.array_types import Variables
from seq2seq_jax.config import DecodeSettings
from seq2seq_jax.metrics import custom, forecasts, summary
from seq2seq_jax.metrics.example_results import ExampleResults
from seq2seq_jax.metrics.statistics import Counts
from seq2seq_jax.runs.inference import map_batches
from seq2seq_jax.tasks.series.metadata import SeriesMetadata
from seq2seq_jax.tasks.series.predictor import (
    Calibration,
    WindowPredictor,
    compute_quantiles,
    get_interval_levels,
)
from seq2seq_jax.tasks.series.scaling import ScaledBatch
from seq2seq_jax.tasks.series.windows import HorizonValues, WindowBatch, Windows

CustomMetrics = Mapping[str, custom.CustomMetric]

_CORRECTION_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)
# Sampling paths is slow, so it is done for a subsample. A sample is one target of one window.
_MAX_CALIBRATION_SAMPLES = 512
_MIN_CALIBRATION_WINDOWS = 32
_MAX_COVERAGE_SAMPLES = 4_096
_MIN_COVERAGE_WINDOWS = 64


class ErrorAccumulator:
    """Accumulates one method's errors over a set of windows, one batch at a time, in order."""

    def __init__(
        self, windows: Windows, scales: MetricScales, custom_metrics: CustomMetrics
    ) -> None:
        self._windows = windows
        self._scales = scales
        self._custom_metrics = custom_metrics
        self._window_counts: dict[str, list[Counts]] = defaultdict(list)
        self._forecasts: list[HorizonValues] = []
        self._actuals: list[HorizonValues] = []

    def add_forecast(self, batch: WindowBatch, forecast: HorizonValues) -> None:
        """Adds the errors of a point forecast, in the original units, under every metric."""
        scored = forecasts.ScoredForecast(
            forecast=forecast,
            actual=batch.filled_targets,
            std=self._scales.stds[batch.series_indices],
            naive_error=self._scales.naive_errors[batch.series_indices],
        )
        for name, compute_errors in forecasts.FORECAST_METRICS.items():
            self.add_errors(name, batch, compute_errors(scored))
        if self._custom_metrics:
            self._forecasts.append(forecast[batch.is_real])
            self._actuals.append(batch.actual_targets[batch.is_real])

    def add_errors(self, metric_name: str, batch: WindowBatch, errors: HorizonValues) -> None:
        """Adds the pointwise values of one metric."""
        window_counts = forecasts.sum_window_errors(errors, batch.score_mask)
        self._window_counts[metric_name].append(window_counts[batch.is_real])

    def compute_block_counts(self, jackknife_custom_metrics: bool = False) -> dict[str, Counts]:
        """Returns the counts of each block of windows, for each metric that has a value.

        Args:
            jackknife_custom_metrics: Whether custom metrics get several blocks too. That takes one
                call of the metric for each block, and is needed for a confidence interval.
        """
        series_indices = self._windows.series_indices
        horizon = self._windows.config.horizon
        counts_by_metric = {
            name: forecasts.sum_blocks(np.concatenate(window_counts), series_indices, horizon)
            for name, window_counts in self._window_counts.items()
        }
        if self._forecasts:
            block_count = 1
            if jackknife_custom_metrics:
                block_count = min(len(counts_by_metric["mse"]), custom.JACKKNIFE_BLOCKS)
            for name, metric in self._custom_metrics.items():
                outputs = np.concatenate(self._forecasts)
                actuals = np.concatenate(self._actuals)
                counts_by_metric[name] = np.array(
                    custom.compute_jackknife_counts(name, metric, outputs, actuals, block_count)
                )
        return {name: counts for name, counts in counts_by_metric.items() if len(counts) > 0}


class MetricScales:
    """The scales of the metrics for each series of some windows, shaped (series, 1, targets)."""

    def __init__(self, windows: Windows, metadata: SeriesMetadata) -> None:
        shape = (len(windows.series), 1, windows.config.target_count)
        self.stds = np.ones(shape)
        self.naive_errors = np.ones(shape)
        series_indices, first_windows = np.unique(windows.series_indices, return_index=True)
        first_origins = windows.origins[first_windows] - windows.series_starts[series_indices]
        for index, first_origin in zip(series_indices, first_origins, strict=True):
            record = metadata.get_metric_scales(windows.series[index], first_origin)
            self.stds[index] = record.std
            self.naive_errors[index] = record.naive_error


class Evaluator:
    """Evaluates and calibrates one set of variables."""

    def __init__(
        self, predictor: WindowPredictor, variables: Variables, custom_metrics: CustomMetrics
    ) -> None:
        self._predictor = predictor
        self._variables = variables
        self._custom_metrics = custom_metrics
        self._metadata = predictor.metadata
        self._config = predictor.metadata.window_config

    def evaluate_windows(
        self,
        windows: Windows,
        sampling: DecodeSettings | None,
        calibration: Calibration,
        is_full_report: bool = True,
    ) -> tuple[dict[str, Any], ExampleResults]:
        """Computes the metrics over `windows`.

        Args:
            windows: The windows to score.
            sampling: The interval and the number of paths, or None to sample no paths.
            calibration: The factors to apply to the model's outputs.
            is_full_report: Whether to add the baselines and confidence intervals.

        Returns:
            The results, and the block counts from which runs are compared.
        """
        scales = MetricScales(windows, self._metadata)
        model_errors = ErrorAccumulator(windows, scales, self._custom_metrics)
        baseline_errors: dict[str, ErrorAccumulator] = defaultdict(
            lambda: ErrorAccumulator(windows, scales, self._custom_metrics)
        )
        squared_errors = np.zeros(self._config.target_count)
        loss_totals = np.zeros(2)
        batches, model_inputs = itertools.tee(self._predictor.iterate_batches(windows))
        model_outputs = map_batches(self._predict_and_score, model_inputs)
        for batch, (means, losses) in zip(batches, model_outputs, strict=True):
            window_batch = batch.window_batch
            forecast = batch.unscale_values(calibration.correction * means)
            model_errors.add_forecast(window_batch, forecast)
            scored_errors = (forecast - window_batch.filled_targets)[window_batch.score_mask]
            squared_errors += np.square(scored_errors).sum(axis=0)
            loss_totals += losses.sum(axis=0)
            if is_full_report:
                baseline_forecasts = self._metadata.baselines.predict_naive(window_batch)
                baseline_forecasts["linear"] = batch.linear_forecast
                for name, values in baseline_forecasts.items():
                    bounded_values = np.maximum(values, window_batch.lower_bound)
                    baseline_errors[name].add_forecast(window_batch, bounded_values)

        block_counts = model_errors.compute_block_counts(jackknife_custom_metrics=is_full_report)
        if sampling:
            block_counts |= self._evaluate_paths(windows, scales, sampling, calibration)
        loss_sum, step_count = loss_totals
        results: dict[str, Any] = {"count": len(windows), "loss": float(loss_sum / step_count)}
        results |= _summarize_counts(block_counts, with_intervals=is_full_report)
        if sampling:
            results |= {"interval": sampling.interval, "widening": calibration.widening}
        if self._config.is_residual:
            results["correction"] = calibration.correction
        rmse = np.sqrt(squared_errors / step_count).tolist()
        results["rmse"] = dict(zip(self._config.names.targets, rmse, strict=True))
        results["baselines"] = {
            name: _summarize_counts(errors.compute_block_counts(), with_intervals=False)
            for name, errors in baseline_errors.items()
        }
        results["season"] = self._metadata.baselines.season
        results["mase_season"] = self._metadata.mase_season

        # Coverage has no better direction, so runs are not compared by it.
        block_counts.pop("coverage", None)
        saved_counts = {name: counts.tolist() for name, counts in block_counts.items()}
        return results, ExampleResults([], saved_counts)

    def fit_calibration(self, dev: Windows, sampling: DecodeSettings | None) -> Calibration:
        """Fits the correction weight of a residual model, then the widening of any paths."""
        correction = self._fit_correction(dev) if self._config.is_residual else 1.0
        widening = self._fit_widening(dev, sampling, correction) if sampling else 1
        return Calibration(correction, widening)

    def _fit_correction(self, dev: Windows) -> float:
        """Returns the best weight on dev, or 0 if its gain over the baseline is not significant."""
        scales = MetricScales(dev, self._metadata)
        errors_by_weight = {
            weight: ErrorAccumulator(dev, scales, self._custom_metrics)
            for weight in _CORRECTION_WEIGHTS
        }
        for batch in self._predictor.iterate_batches(dev):
            means = self._predictor.predict_means(self._variables, batch)
            for weight, errors in errors_by_weight.items():
                errors.add_forecast(batch.window_batch, batch.unscale_values(weight * means))

        metric_name = self._metadata.metrics[0]
        sign = 1 if self._metadata.is_lower_better(metric_name) else -1
        counts_by_weight = {}
        for weight, errors in errors_by_weight.items():
            block_counts = errors.compute_block_counts(jackknife_custom_metrics=True)
            # Negating the sums turns a score into an error.
            counts_by_weight[weight] = block_counts.get(metric_name, block_counts["mae"]) * [
                sign,
                1,
            ]
        mean_errors = [
            forecasts.make_mean_statistics(counts).total for counts in counts_by_weight.values()
        ]
        best_weight = _CORRECTION_WEIGHTS[int(np.argmin(mean_errors))]
        if forecasts.is_significantly_better(counts_by_weight[best_weight], counts_by_weight[0.0]):
            return best_weight
        return 0.0

    def _fit_widening(self, dev: Windows, sampling: DecodeSettings, correction: float) -> float:
        """Returns the factor, at least 1, at which the interval has its nominal coverage on dev.

        A model that has overfitted a short series predicts intervals that are too narrow.
        """
        window_count = _MAX_CALIBRATION_SAMPLES // self._config.target_count
        windows = dev.subsample(max(window_count, _MIN_CALIBRATION_WINDOWS))
        required_factors = []
        for batch in self._predictor.iterate_batches(windows, sampling.paths):
            paths, means = self._predictor.sample_paths(self._variables, batch, sampling.paths)
            low, high = compute_quantiles(paths - means, get_interval_levels(sampling.interval))
            actual = batch.window_batch.filled_targets
            errors = batch.scale_values(actual) - correction * means
            # A value at the lower bound is covered by any interval that reaches or passes it.
            is_covered_by_bound = (actual == batch.window_batch.lower_bound) & (errors >= 0)
            errors = np.where(is_covered_by_bound, 0, errors)
            half_widths = np.maximum(np.abs(np.where(errors > 0, high, low)), 1e-6)
            required_factors.append((np.abs(errors) / half_widths)[batch.window_batch.score_mask])
        factor = np.quantile(np.concatenate(required_factors), sampling.interval, method="weibull")
        return max(float(factor), 1.0)

    def _predict_and_score(self, batch: ScaledBatch) -> list[np.ndarray]:
        """Returns the point forecasts, and the loss and the step count of each window."""
        return [
            self._predictor.predict_means(self._variables, batch),
            self._predictor.inference.compute_losses(self._variables, [batch.to_batch()]),
        ]

    def _evaluate_paths(
        self,
        windows: Windows,
        scales: MetricScales,
        sampling: DecodeSettings,
        calibration: Calibration,
    ) -> dict[str, Counts]:
        """Returns the block counts of `coverage` and `quantile_loss`, over a subsample."""
        window_count = _MAX_COVERAGE_SAMPLES // self._config.target_count
        windows = windows.subsample(max(window_count, _MIN_COVERAGE_WINDOWS))
        errors = ErrorAccumulator(windows, scales, custom_metrics={})
        levels = [*get_interval_levels(sampling.interval), *forecasts.DECILES]
        for batch in self._predictor.iterate_batches(windows, sampling.paths):
            window_batch = batch.window_batch
            paths, means = self._predictor.sample_paths(self._variables, batch, sampling.paths)
            paths = batch.unscale_values(calibration.adjust_paths(paths, means))
            low, high, *deciles = compute_quantiles(paths, levels)
            actual = window_batch.filled_targets
            errors.add_errors("coverage", window_batch, (low <= actual) & (actual <= high))
            quantile_losses = forecasts.compute_quantile_loss(deciles, actual)
            stds = scales.stds[window_batch.series_indices]
            errors.add_errors("quantile_loss", window_batch, quantile_losses / stds)
        return errors.compute_block_counts()


def _summarize_counts(block_counts: Mapping[str, Counts], with_intervals: bool) -> dict[str, Any]:
    statistics = {
        name: forecasts.make_mean_statistics(counts) for name, counts in block_counts.items()
    }
    return summary.summarize_metrics(statistics, with_intervals=with_intervals)
