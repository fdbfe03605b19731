"""Applies a model to windows: point forecasts, sample paths and log densities."""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from seq2seq_jax.array_types import Variables
from seq2seq_jax.data.batching import limit_batch_size
from seq2seq_jax.data.sequences import Padded
from seq2seq_jax.models.capabilities import iterate_modules
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.models.tide import DenseEncoder, DirectDecoder
from seq2seq_jax.ops import xla_options
from seq2seq_jax.runs.inference import Inference
from seq2seq_jax.tasks.series.metadata import SeriesMetadata
from seq2seq_jax.tasks.series.scaling import ScaledBatch
from seq2seq_jax.tasks.series.windows import HorizonValues, Windows

SamplePaths = Float[np.ndarray, "paths *batch horizon targets"]

_MAX_BATCH_SIZE = 256
# Bounds memory: windows, times paths, times the values in a history or in a horizon.
_MAX_BATCH_ELEMENTS = 2**21


class Calibration(NamedTuple):
    """The factors that are fitted on dev after training. The field names are keys of the results.

    Attributes:
        correction: The weight of the model's correction to the linear baseline, from 0 to 1.
        widening: The factor on each path's deviation from the mean, for the interval's coverage.
    """

    correction: float = 1.0
    widening: float = 1.0

    def adjust_paths(self, paths: SamplePaths, means: HorizonValues) -> SamplePaths:
        """Applies both factors to sample paths in the model's units."""
        return np.asarray(self.correction * means + self.widening * (paths - means))


class WindowPredictor:
    """The compiled forecasting programs of one model."""

    def __init__(self, inference: Inference, metadata: SeriesMetadata) -> None:
        self.inference = inference
        self.metadata = metadata
        self._config = metadata.window_config
        self._compiled_generate = xla_options.jit_inference(self._generate)
        self._compiled_sample = xla_options.jit_inference(self._sample, static_argnums=3)

    def iterate_batches(self, windows: Windows, path_count: int = 1) -> Iterator[ScaledBatch]:
        """Yields each window once, in order, in batches that have memory for `path_count` paths."""
        config = self._config
        window_elements = max(config.source_length, config.horizon * config.target_count)
        batch_size = 1
        if len(windows) > 1:
            max_window_count = _MAX_BATCH_ELEMENTS // (path_count * window_elements)
            batch_size = min(max(max_window_count, 1), _MAX_BATCH_SIZE)
        batch_size = limit_batch_size(
            batch_size,
            source_length=config.source_length,
            target_length=config.horizon,
            has_quadratic_memory=self.inference.limits.has_quadratic_memory,
        )
        for window_batch in windows.iterate_batches(batch_size):
            yield ScaledBatch(window_batch, self.metadata)

    def predict_means(self, variables: Variables, batch: ScaledBatch) -> HorizonValues:
        """Returns the point forecasts, in the model's units."""
        variables, source = self.inference.shard_inputs(variables, batch.source)
        return np.asarray(self._compiled_generate(variables, source))

    def sample_paths(
        self, variables: Variables, batch: ScaledBatch, path_count: int, seed: int = 0
    ) -> tuple[SamplePaths, HorizonValues]:
        """Returns sample paths and the point forecasts, in the model's units.

        A window's random numbers depend on `seed` and its series id, and not on its batch.
        """
        series = batch.window_batch.windows.series
        id_hashes = [
            zlib.crc32(series[index].id.encode(errors="replace"))
            for index in batch.window_batch.series_indices
        ]
        seeds = np.array([(seed + id_hash) % 2**32 for id_hash in id_hashes], np.uint32)
        variables, (source, seeds) = self.inference.shard_inputs(variables, (batch.source, seeds))
        paths, means = jax.device_get(self._compiled_sample(variables, source, seeds, path_count))
        return paths.swapaxes(0, 1), means

    def compute_log_densities(
        self, variables: Variables, windows: Windows, correction: float
    ) -> list[float]:
        """Returns the log density of each window's horizon, in the original units."""
        log_densities = []
        for batch in self.iterate_batches(windows):
            model_batch = batch.to_batch()
            targets, score_mask = model_batch.target
            if correction != 1:
                # Calibration shifts the distribution, which equals shifting the targets back.
                shifted = targets + (1 - correction) * self.predict_means(variables, batch)
                shifted_target = Padded(shifted.astype(np.float32), score_mask)
                model_batch = model_batch._replace(target=shifted_target)
            step_log_jacobians = batch.compute_log_jacobian(targets).sum(axis=2)
            log_jacobians = np.where(score_mask, step_log_jacobians, 0).sum(axis=1)
            losses, _ = self.inference.compute_losses(variables, [model_batch]).T
            log_densities += (-losses - log_jacobians[batch.window_batch.is_real]).tolist()
        return log_densities

    def _generate(
        self, variables: Variables, source: Padded, rng: PRNGKeyArray | None = None
    ) -> Float[Array, "batch horizon targets"]:
        """Runs the model's own rollout, which feeds back means or, given `rng`, samples."""
        outputs: Array = self.inference.apply(
            "generate", variables, source.values, source.mask, self._config.horizon, rng
        )
        return outputs

    def _sample(
        self, variables: Variables, source: Padded, seeds: UInt32[Array, "batch"], path_count: int
    ) -> tuple[Float[Array, "batch paths horizon targets"], Float[Array, "batch horizon targets"]]:
        def sample_window(window: Padded, seed: Array) -> Float[Array, "paths horizon targets"]:
            fold_in_indices = jax.vmap(jax.random.fold_in, in_axes=(None, 0))
            rngs = fold_in_indices(jax.random.key(seed), np.arange(path_count))
            batch = jax.tree.map(lambda array: array[None], window)
            # Only the key is mapped, so the encoder runs once for all paths.
            return jax.vmap(lambda rng: self._generate(variables, batch, rng)[0])(rngs)

        return jax.vmap(sample_window)(source, seeds), self._generate(variables, source)


def compute_quantiles(
    paths: SamplePaths, levels: Sequence[float]
) -> Float[np.ndarray, "levels *batch horizon targets"]:
    """Returns the quantiles of `paths` at each of the `levels`."""
    # With Weibull plotting positions, a new sample falls below each quantile with the probability
    # of its level, even for few paths.
    return np.asarray(np.quantile(paths, levels, axis=0, method="weibull"))


def get_interval_levels(coverage: float) -> tuple[float, float]:
    """Returns the quantile levels that bound the central interval with this `coverage`."""
    return 0.5 - coverage / 2, 0.5 + coverage / 2


def has_fixed_source_length(model: Seq2Seq) -> bool:
    """Returns whether the shapes of the model's parameters depend on the source's length."""
    return any(isinstance(module, DenseEncoder) for module in iterate_modules(model))


def reads_horizon_rows(model: Seq2Seq) -> bool:
    """Returns whether the model expects its source to end with a row for each forecast step."""
    modules = iterate_modules(model)
    return any(isinstance(module, DenseEncoder | DirectDecoder) for module in modules)
