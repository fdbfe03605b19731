"""Sliding windows over series: a history and the horizon after it, in the original units."""

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from seq2seq_jax.data.sequences import PADDING_INDEX, Indices
from seq2seq_jax.tasks.series.time_series import Series, forward_fill
from seq2seq_jax.tasks.series.window_config import WindowConfig

HorizonValues = Float[np.ndarray, "*batch horizon targets"]
TargetScales = Float[np.ndarray, "*batch 1 targets"]

# The regularizer of a history's standard deviation, as a fraction of `WindowConfig.change_scale`.
_MIN_STD_FRACTION = 0.25
# For a constant, nonzero history in a panel, the same as a fraction of its value.
_CONSTANT_STD_FRACTION = 0.1


class Windows:
    """A set of windows, as indices into the concatenated rows of some series.

    Attributes:
        series: The series that the windows are from.
        config: The window sizes and scaling statistics.
        is_scored: Whether the horizons are observed rows, and not future ones.
        times: The concatenated times of `series`.
        values: The concatenated values of `series`.
        series_starts: The first row of each series, followed by the total row count.
        origins: Each window's forecast origin: the first row of its horizon.
        has_missing_values: Whether `values` contains NaN.
    """

    def __init__(
        self,
        series: Sequence[Series],
        config: WindowConfig,
        first_origins: Sequence[int],
        is_scored: bool = True,
    ) -> None:
        """Makes each window whose origin is at or after its series' row in `first_origins`."""
        self.series = series
        self.config = config
        self.is_scored = is_scored
        self.times = np.concatenate([member.times for member in series])
        self.values = np.concatenate([member.values for member in series])
        self.series_starts = np.cumsum([0, *(member.row_count for member in series)])
        self.has_missing_values = bool(np.isnan(self.values).any())
        starts = self.series_starts[:-1] + first_origins
        stops = self.series_starts[1:] - config.horizon + 1
        self.origins: Indices = np.concatenate(
            [np.arange(start, stop) for start, stop in zip(starts, stops, strict=True)]
        )

    @classmethod
    def for_training(cls, series: Sequence[Series], config: WindowConfig) -> Self:
        """Returns every scorable window, including a panel's windows with a short history."""
        first_origins = [config.sizes.min_history] * len(series)
        return cls(series, config, first_origins)._select_scorable()

    @classmethod
    def for_scoring(cls, series: Sequence[Series], config: WindowConfig) -> Self:
        """Returns the scorable windows that have a full history, or a short series' last one."""
        last_origins = np.array([member.row_count for member in series]) - config.horizon
        first_origins = last_origins.clip(config.sizes.min_history, config.history)
        return cls(series, config, first_origins.tolist())._select_scorable()

    @classmethod
    def for_forecasting(cls, series: Sequence[Series], config: WindowConfig) -> Self:
        """Returns one window for each series, whose horizon follows its last row."""
        extended_series = [member.append_future_rows(config.horizon) for member in series]
        first_origins = [member.row_count for member in series]
        return cls(extended_series, config, first_origins, is_scored=False)

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def series_indices(self) -> Indices:
        """The index in `series` of each window."""
        return self.find_series_indices(self.origins)

    @property
    def origin_times(self) -> np.ndarray:
        """The first forecast time of each window."""
        return np.asarray(self.times[self.origins])

    def find_series_indices(self, rows: Indices) -> Indices:
        """Returns the index in `series` of each of the concatenated `rows`."""
        return np.asarray(np.searchsorted(self.series_starts, rows, side="right") - 1)

    def select(self, indices: Indices | Bool[np.ndarray, "windows"]) -> Self:
        """Returns the windows at `indices`. They share this object's rows."""
        subset = copy.copy(self)
        subset.origins = self.origins[indices]
        return subset

    def subsample(self, max_count: int) -> Self:
        """Returns a fixed random subset, in order. A regular stride could alias with a season."""
        if len(self) <= max_count:
            return self
        return self.select(np.sort(np.random.RandomState(0).permutation(len(self))[:max_count]))

    def iterate_batches(self, batch_size: int) -> Iterator[WindowBatch]:
        """Yields each window once, in order. The last batch is padded to `batch_size`."""
        for start in range(0, len(self), batch_size):
            indices = np.arange(start, start + batch_size)
            yield WindowBatch(self, np.where(indices < len(self), indices, PADDING_INDEX))

    def _select_scorable(self) -> Self:
        """Keeps the windows with a value of each column in the history, and a row to score."""
        if not self.has_missing_values:
            return self
        config = self.config
        is_present = ~np.isnan(self.values)
        history_starts = np.maximum(
            self.origins - config.history, self.series_starts[self.series_indices]
        )
        has_history = _has_true_in_range(is_present, history_starts, self.origins).all(axis=1)
        has_all_targets = is_present[:, : config.target_count].all(axis=1)
        has_scored_row = _has_true_in_range(
            has_all_targets, self.origins, self.origins + config.horizon
        )
        return self.select(has_history & has_scored_row)


class WindowBatch:
    """The values of some windows. A window's scale depends only on its own history.

    Attributes:
        windows: The set that the batch is from.
        config: The window sizes and scaling statistics.
        indices: The index of each window in `windows`, or `PADDING_INDEX`.
        is_real: False for a window that only pads the batch.
        series_indices: The index of each window's series.
        rows: Each window's rows in `windows.values`: the history, then the horizon.
        is_observed: False where a history starts before its series. Such a row repeats the one
            that is a whole number of seasons later or, within the first season, the first row.
        history_values: All value columns over the history, forward filled.
        past_targets: The target columns of `history_values`.
        last_targets: The last row of `past_targets`.
    """

    def __init__(self, windows: Windows, indices: Indices) -> None:
        config = windows.config
        self.windows = windows
        self.config = config
        self.indices = indices
        self.is_real = indices != PADDING_INDEX
        self.series_indices = windows.find_series_indices(windows.origins[indices])

        origins = windows.origins[indices][..., None]
        series_starts = windows.series_starts[self.series_indices][..., None]
        rows = origins + np.arange(-config.history, config.horizon)
        self.is_observed: Bool[np.ndarray, "*batch time"] = rows >= series_starts
        has_full_season = origins - series_starts >= config.season
        season_offsets = np.where(has_full_season, (rows - series_starts) % config.season, 0)
        self.rows: Int[np.ndarray, "*batch time"] = np.where(
            self.is_observed, rows, series_starts + season_offsets
        )

        self.history_values = self._fill_missing(windows.values[self.rows[..., : config.history]])
        self.past_targets = self.history_values[..., : config.target_count]
        self.last_targets: TargetScales = self.past_targets[..., -1:, :]

    @functools.cached_property
    def actual_targets(self) -> HorizonValues:
        """The targets over the horizon, with NaN for a missing value."""
        return self.windows.values[self._horizon_rows, : self.config.target_count]

    @property
    def filled_targets(self) -> HorizonValues:
        """`actual_targets`, forward filled from the history."""
        targets = np.concatenate([self.last_targets, self.actual_targets], axis=-2)
        return self._fill_missing(targets)[..., 1:, :]

    @property
    def score_mask(self) -> Bool[np.ndarray, "*batch horizon"]:
        """True for each step of a real window at which every target has a value."""
        return np.asarray(~np.isnan(self.actual_targets).any(axis=-1) & self.is_real[..., None])

    @property
    def covariates(self) -> Float[np.ndarray, "*batch time covariates"]:
        """The other columns over the window. Past covariates are constant over the horizon."""
        past_values = self.history_values[..., self.config.target_count :]
        horizon_values = np.repeat(past_values[..., -1:, :], self.config.horizon, axis=-2)
        known_count = len(self.config.names.known)
        if known_count > 0:
            known_values = self.windows.values[self._horizon_rows, -known_count:]
            horizon_values[..., -known_count:] = known_values
        return self._fill_missing(np.concatenate([past_values, horizon_values], axis=-2))

    @functools.cached_property
    def min_std(self) -> TargetScales:
        """A lower bound that keeps `history_std` positive for a constant history."""
        default_std = _MIN_STD_FRACTION * np.array(self.config.change_scale)
        if not self.config.is_panel:
            return default_std
        # A panel has no common scale, so only constant histories get a bound.
        is_constant = (self.past_targets == self.last_targets).all(axis=-2, keepdims=True)
        relative_std = _CONSTANT_STD_FRACTION * np.abs(self.last_targets)
        constant_std = np.where(self.last_targets == 0, default_std, relative_std)
        return np.where(is_constant, constant_std, 0)

    @functools.cached_property
    def history_std(self) -> TargetScales:
        """Each target's standard deviation over the history, regularized by `min_std`."""
        return np.asarray(np.hypot(self.past_targets.std(axis=-2, keepdims=True), self.min_std))

    @functools.cached_property
    def lower_bound(self) -> TargetScales:
        """The minimum forecast: 0 for a target never negative in train or history, else -inf."""
        target_ranges = self.config.ranges[: self.config.target_count]
        train_minimums = [minimum for minimum, _ in target_ranges] or -np.inf
        minimums = np.minimum(self.past_targets.min(axis=-2, keepdims=True), train_minimums)
        return np.where(minimums >= 0, 0, -np.inf)

    @property
    def _horizon_rows(self) -> Int[np.ndarray, "*batch horizon"]:
        return self.rows[..., self.config.history :]

    def _fill_missing(
        self, values: Float[np.ndarray, "*batch time columns"]
    ) -> Float[np.ndarray, "*batch time columns"]:
        return forward_fill(values) if self.windows.has_missing_values else values


def _has_true_in_range(
    flags: Bool[np.ndarray, "rows ..."], starts: Indices, stops: Indices
) -> Bool[np.ndarray, "ranges ..."]:
    """Returns `flags[start:stop].any(axis=0)` for each range, from one cumulative sum."""
    prefix_counts = np.insert(flags.cumsum(axis=0, dtype="int32"), 0, 0, axis=0)
    return np.asarray(prefix_counts[stops] > prefix_counts[starts])
