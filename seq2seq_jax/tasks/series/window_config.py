"""The window sizes and scaling statistics that a run fits to its training rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import msgspec
import numpy as np
from jaxtyping import Float

from seq2seq_jax.errors import UserError
from seq2seq_jax.tasks.series.frequency import CYCLE_DURATIONS, Frequency
from seq2seq_jax.tasks.series.seasonality import MAX_SEASON, detect_season
from seq2seq_jax.tasks.series.time_series import (
    ColumnNames,
    Series,
    SeriesSplits,
    ValueRanges,
    compute_value_ranges,
    forward_fill,
    get_longest_series,
    get_median_length,
)

_DEFAULT_HISTORY = 96
_MAX_DEFAULT_PANEL_HISTORY = 512
_MIN_PANEL_HISTORY = 6
_NONSEASONAL_HORIZON = 10
_MAX_DEFAULT_HORIZON = 24
# The square of a smaller standard deviation is near the underflow limit of float64.
_MIN_STD = 1e-150
# Bounds the cost of estimating `WindowConfig.change_scale`.
_MAX_SAMPLED_SERIES = 200


class WindowSizes(NamedTuple):
    """The lengths of a window's history and horizon, and of a season, in rows.

    `is_panel` is true for a model of many series, which also accepts shorter histories.
    """

    history: int
    horizon: int
    season: int = 1
    is_panel: bool = False

    @property
    def min_history(self) -> int:
        """The fewest rows from which to forecast."""
        if self.is_panel:
            return min(self.history, max(self.horizon, _MIN_PANEL_HISTORY))
        return self.history

    @property
    def min_window_length(self) -> int:
        """The fewest rows that make one window to train on or to score."""
        return self.min_history + self.horizon


class WindowConfig(msgspec.Struct, frozen=True):
    """All that converts a series to model inputs. It is fitted on the training rows alone.

    The model reads each target as its change from the last observed value, divided by the
    standard deviation of that window's history (instance normalization, Kim et al. 2022). It
    therefore generalizes to levels and amplitudes outside the training data.

    Attributes:
        names: The column names.
        frequency: The grid that every later file is aligned to.
        history: The number of rows that the model reads.
        horizon: The number of rows that the model forecasts.
        cycles: The keys of `CYCLE_DURATIONS` whose phases are input features.
        mean: Each value column's mean, which standardizes the covariates.
        std: Each value column's standard deviation, likewise.
        change_scale: Each target's root mean square change within a horizon, in the median series.
        ranges: Each value column's minimum and maximum.
        season: The seasonal period in rows, or 1.
        is_panel: Whether the model serves series of any scale, so each window sets its own.
        is_residual: Whether the model reads the linear baseline's forecast and predicts its error.
    """

    names: ColumnNames
    frequency: Frequency = msgspec.field(name="step")
    history: int
    horizon: int
    cycles: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...] = msgspec.field(name="deviation")
    change_scale: tuple[float, ...] = msgspec.field(name="unit")
    ranges: ValueRanges = ()
    season: int = 1
    is_panel: bool = msgspec.field(default=False, name="many")
    is_residual: bool = msgspec.field(default=False, name="corrects")

    @classmethod
    def fit(cls, train: Sequence[Series], sizes: WindowSizes, is_residual: bool = False) -> Self:
        """Computes the statistics of `train`.

        Args:
            train: The training series.
            sizes: The window sizes.
            is_residual: Whether the model requires the linear baseline. A panel or a future
                covariate turns it on regardless.

        Raises:
            UserError: If a column has no values, or if its values are too small to scale.
        """
        longest_series = get_longest_series(train)
        names = longest_series.names
        values = np.concatenate([series.values for series in train])
        is_empty = np.isnan(values).all(axis=0)
        if is_empty.any():
            name = names.value_columns[is_empty.argmax()]
            raise UserError(f"column {name!r} has no value in the train split")
        std = compute_std(values)
        if (std < _MIN_STD).any():
            name = names.value_columns[(std < _MIN_STD).argmax()]
            raise UserError(f"the values of column {name!r} are too small to scale; multiply them")

        # With fewer than two full cycles, the phase would only identify a position in the data.
        cycles = tuple(
            name
            for name, duration in CYCLE_DURATIONS.items()
            if 2
            <= duration / longest_series.frequency.mean_duration
            <= longest_series.row_count / 2
        )
        long_series = [series for series in train if series.row_count > sizes.horizon]
        stride = math.ceil(len(long_series) / _MAX_SAMPLED_SERIES)
        change_scales = [
            _compute_change_scale(series.target_values, sizes.horizon)
            for series in long_series[::stride]
        ]
        return cls(
            names=names,
            frequency=longest_series.frequency,
            history=sizes.history,
            horizon=sizes.horizon,
            cycles=cycles,
            mean=tuple(np.nanmean(values, axis=0).tolist()),
            std=tuple(std.tolist()),
            change_scale=tuple(np.median(change_scales, axis=0).tolist()),
            ranges=compute_value_ranges(train),
            season=sizes.season,
            is_panel=sizes.is_panel,
            is_residual=is_residual or sizes.is_panel or bool(names.known),
        )

    @property
    def sizes(self) -> WindowSizes:
        """The window sizes."""
        return WindowSizes(self.history, self.horizon, self.season, self.is_panel)

    @property
    def target_count(self) -> int:
        """The number of columns to forecast."""
        return len(self.change_scale)

    @property
    def target_stds(self) -> tuple[float, ...]:
        """The standard deviations of the target columns."""
        return self.std[: self.target_count]

    @property
    def source_length(self) -> int:
        """The number of rows in the model's source. A residual model also reads the horizon."""
        return self.history + self.horizon if self.is_residual else self.history

    @property
    def source_shape(self) -> tuple[int, int]:
        """The rows and features of the model's source, as `ScaledBatch.source` builds it."""
        feature_count = len(self.mean) + 2 * len(self.cycles)
        if self.is_residual:
            feature_count += 2 * self.target_count + 1
        if self.is_panel:
            feature_count += len(self.mean)
        return self.source_length, feature_count


def choose_window_sizes(
    splits: SeriesSplits,
    *,
    history: int | None,
    horizon: int | None,
    season: int | None,
    is_panel: bool,
) -> WindowSizes:
    """Fills in the sizes that are None.

    As far as the rows allow, the horizon is one season and the history is at least two.

    Args:
        splits: The series of each file that the user gave.
        history: The value of `data.history`.
        horizon: The value of `data.horizon`.
        season: The value of `data.season`.
        is_panel: Whether the model is for many series.

    Raises:
        UserError: If `season` exceeds the history.
    """
    train = splits["train"]
    row_count = get_median_length(train)
    frequency = get_longest_series(train).frequency
    period = season or frequency.get_season(MAX_SEASON)

    test = splits.get("test")
    if not horizon and test and test[0].is_undated:
        horizon = get_median_length(test)  # An M4 test file holds exactly one horizon.
    if not horizon:
        horizon = period if period > 1 else _NONSEASONAL_HORIZON
        horizon = max(min(horizon, _MAX_DEFAULT_HORIZON, row_count // 10), 1)

    if not season and frequency.unit == "number":
        period = detect_season(train)
    history = history or _choose_history(row_count, horizon, period, is_panel)

    if season and season > history:
        raise UserError(f"data.season={season} must not exceed data.history={history}")
    if not season and frequency.unit != "number":
        period = frequency.get_season(history)
    return WindowSizes(history, horizon, period if period <= history else 1, is_panel)


def compute_std(values: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "columns"]:
    """Returns each column's standard deviation, ignoring NaN.

    A constant column's would be rounding error, so its magnitude is returned instead, or 1 for 0.
    """
    values = np.where(np.isnan(values).all(axis=0), 0, values)
    is_constant = np.nanmax(values, axis=0) == np.nanmin(values, axis=0)
    magnitudes = np.abs(np.nanmean(values, axis=0))
    constant_scales = np.where(magnitudes == 0, 1, magnitudes)
    return np.where(is_constant, constant_scales, np.nanstd(values, axis=0))


def _choose_history(row_count: int, horizon: int, season: int, is_panel: bool) -> int:
    history = max(_DEFAULT_HISTORY, 2 * season, horizon)
    if not is_panel:
        return max(min(history, row_count // 5), 1)
    # Many series give enough windows to learn from a longer history.
    history = max(history, min(7 * horizon, _MAX_DEFAULT_PANEL_HISTORY))
    return min(history, max(row_count // 2, horizon))


def _compute_change_scale(
    targets: Float[np.ndarray, "rows targets"], horizon: int
) -> Float[np.ndarray, "targets"]:
    """Returns each target's root mean square change, over lags from 1 to `horizon`."""
    targets = forward_fill(targets)
    mean_squares = [
        ((targets[lag:] - targets[:-lag]) ** 2).mean(axis=0) for lag in range(1, horizon + 1)
    ]
    scale = np.sqrt(np.mean(mean_squares, axis=0))
    return np.where(scale > 0, scale, compute_std(targets))
