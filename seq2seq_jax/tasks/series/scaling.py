"""Conversion between a window's original units and the model's inputs and targets."""

import functools
import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

from seq2seq_jax.data.batching import Batch, BatchConfig, TrainingBatches
from seq2seq_jax.data.sequences import Indices, Padded
from seq2seq_jax.tasks.series.frequency import encode_phases
from seq2seq_jax.tasks.series.metadata import SeriesMetadata
from seq2seq_jax.tasks.series.windows import HorizonValues, TargetScales, WindowBatch, Windows

Features = Float[np.ndarray, "*batch time features"]

# The asinh transform is about linear up to this many typical errors and logarithmic beyond, so
# that one jump cannot dominate the loss of a batch.
_ASINH_SCALE = 3.0
# Keeps the inverse transform finite.
_MAX_SCALED_VALUE = 100
# Keeps the scale positive for an exactly periodic history, as a fraction of its deviation.
_MIN_RESIDUAL_SCALE_FRACTION = 0.01


class ScaledBatch:
    """A batch of windows in the model's units: `(value - location) / scale`.

    For a residual model, the location is the linear baseline's forecast, the scale is the mean
    absolute seasonal difference over the history, and an asinh transform follows. Otherwise they
    are the last observed value and the history's standard deviation.

    Attributes:
        window_batch: The windows in their original units.
    """

    def __init__(self, window_batch: WindowBatch, metadata: SeriesMetadata) -> None:
        self.window_batch = window_batch
        self._config = window_batch.config
        self._metadata = metadata
        self._location: HorizonValues = window_batch.last_targets
        self._scale: TargetScales = window_batch.history_std
        if self._config.is_residual:
            differences = self._compute_seasonal_differences(window_batch.past_targets)
            naive_error = np.abs(differences).mean(axis=-2, keepdims=True)
            min_scale = _MIN_RESIDUAL_SCALE_FRACTION * window_batch.history_std
            self._location = self.linear_forecast
            self._scale = np.hypot(np.hypot(naive_error, min_scale), window_batch.min_std)

    @functools.cached_property
    def linear_forecast(self) -> HorizonValues:
        """The linear baseline's forecast, by weights that were not fitted on its horizon."""
        batch = self.window_batch
        windows = batch.windows
        refit_starts = [
            self._metadata.get_refit_start(windows.series[index].id, windows.is_scored)
            for index in batch.series_indices.ravel()
        ]
        last_times = windows.times[batch.rows[..., self._config.history - 1]].astype(np.int64)
        use_refit = last_times >= np.reshape(refit_starts, last_times.shape)
        return self._metadata.baselines.predict_linear(batch, use_refit)

    @property
    def source(self) -> Padded:
        """The model's input, shaped as `WindowConfig.source_shape` for each window."""
        batch = self.window_batch
        config = self._config
        targets = batch.past_targets
        if config.is_residual:
            targets = np.concatenate([targets, self._location], axis=-2)
        covariates = batch.covariates[..., : config.source_length, :]
        covariate_means = np.array(config.mean[config.target_count :])
        covariate_stds = np.array(config.std[config.target_count :])
        times = batch.windows.times[batch.rows[..., : config.source_length]]

        features = [
            (targets - batch.last_targets) / batch.history_std,
            (covariates - covariate_means) / covariate_stds,
            encode_phases(times, config.cycles),
        ]
        if config.is_residual:
            features += self._make_residual_features(targets)
        if config.is_panel:
            # The level of the series, and its covariates on their own scale.
            centered = covariates - covariates.mean(axis=-2, keepdims=True)
            window_stds = np.hypot(centered.std(axis=-2, keepdims=True), 1e-6 * covariate_stds)
            features.append(np.arcsinh(batch.last_targets / batch.history_std))
            features.append(centered / window_stds)

        row_shape = targets.shape[:-1]
        features = [np.broadcast_to(array, (*row_shape, array.shape[-1])) for array in features]
        values = np.concatenate(features, axis=-1, dtype=np.float32)
        return self._mask_padding(values, batch.is_real[..., None])

    @property
    def target(self) -> Padded:
        """The scaled targets over the horizon, masked where they are not scored."""
        values = self.scale_values(self.window_batch.filled_targets).astype(np.float32)
        return self._mask_padding(values, self.window_batch.score_mask)

    def to_batch(self) -> Batch:
        """Returns the source and the target as one batch."""
        return Batch(self.source, self.target, example_indices=self.window_batch.indices)

    def scale_values(self, values: HorizonValues) -> HorizonValues:
        """Converts targets from the original units to the model's."""
        scaled_values = (values - self._location) / self._scale
        return _apply_asinh(scaled_values) if self._config.is_residual else scaled_values

    def unscale_values(self, scaled_values: HorizonValues) -> HorizonValues:
        """Inverts `scale_values`, and applies the lower bound. Extra leading axes broadcast."""
        values = np.asarray(scaled_values, float)
        if self._config.is_residual:
            values = values.clip(-_MAX_SCALED_VALUE, _MAX_SCALED_VALUE)
            values = _ASINH_SCALE * np.sinh(values / _ASINH_SCALE)
        values = self._location + self._scale * values
        return np.asarray(np.maximum(values, self.window_batch.lower_bound))

    def compute_log_jacobian(self, scaled_values: HorizonValues) -> HorizonValues:
        """Returns the log of the derivative of `unscale_values`, elementwise."""
        log_jacobian = np.broadcast_to(np.log(self._scale), scaled_values.shape)
        if self._config.is_residual:
            log_jacobian = log_jacobian + np.log(np.cosh(scaled_values / _ASINH_SCALE))
        return log_jacobian

    def _make_residual_features(self, targets: Features) -> list[Features]:
        """Returns the seasonal differences, a flag for observed rows, and the relative scale."""
        config = self._config
        differences = _apply_asinh(self._compute_seasonal_differences(targets) / self._scale)
        lag = config.source_length - differences.shape[-2]
        differences = np.concatenate([np.zeros_like(targets[..., :lag, :]), differences], axis=-2)
        is_history = np.arange(config.source_length) < config.history
        is_observed = self.window_batch.is_observed & is_history
        log_scale_ratio = np.log(self._scale / self.window_batch.history_std)
        return [differences, is_observed[..., None], log_scale_ratio]

    def _compute_seasonal_differences(self, values: Features) -> Features:
        """Returns differences at a lag of one season or, if none fits, of half a horizon."""
        config = self._config
        lag = config.season
        if not 1 < lag < config.history:
            lag = min(math.ceil(config.horizon / 2), config.history - 1)
        row_count = values.shape[-2]
        return np.asarray(np.subtract(values[..., lag:, :], values[..., : row_count - lag, :]))

    def _mask_padding(self, values: Features, mask: Bool[np.ndarray, "*batch time"]) -> Padded:
        values = np.where(self.window_batch.is_real[..., None, None], values, 0)
        return Padded(values, np.broadcast_to(mask, values.shape[:-1]))


def make_training_batches(
    windows: Windows, get_metadata: Callable[[], SeriesMetadata], batch_config: BatchConfig
) -> TrainingBatches:
    """Returns shuffled batches of `windows`, each scaled only when it is read.

    Args:
        windows: The training windows.
        get_metadata: Returns the run's metadata. The trainer counts batches before that exists.
        batch_config: The batch size and the seeds.
    """
    latest_batch: ScaledBatch | None = None

    def get_scaled_batch(indices: Indices) -> ScaledBatch:
        # The source and the target of a batch are requested separately, with the same array.
        nonlocal latest_batch
        batch = latest_batch
        if batch is None or batch.window_batch.indices is not indices:
            batch = ScaledBatch(WindowBatch(windows, indices), get_metadata())
            latest_batch = batch
        return batch

    config = windows.config
    sources = _LazySequences(
        len(windows), config.source_length, lambda indices: get_scaled_batch(indices).source
    )
    targets = _LazySequences(
        len(windows), config.horizon, lambda indices: get_scaled_batch(indices).target
    )
    return TrainingBatches(sources, targets, batch_config)


class _LazySequences:
    """A `Paddable` of equally long sequences that are computed on demand."""

    def __init__(self, count: int, length: int, make_batch: Callable[[Indices], Padded]) -> None:
        self.lengths = np.broadcast_to(length, count)
        self._make_batch = make_batch

    def pad_batch(self, indices: Indices, length: int) -> Padded:
        return self._make_batch(indices)


def _apply_asinh(values: Features) -> Features:
    return np.asarray(_ASINH_SCALE * np.arcsinh(values / _ASINH_SCALE))
