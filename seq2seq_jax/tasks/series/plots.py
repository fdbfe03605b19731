"""Plots of forecasts with their prediction intervals."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.errors import UserError, build_choice_error
from seq2seq_jax.log import escape_control_characters, log
from seq2seq_jax.tasks.plotting import open_figure
from seq2seq_jax.tasks.series.forecast import Forecast, ForecastValues
from seq2seq_jax.tasks.series.time_series import normalize_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_SUBPLOT_COUNT = 8
_MAX_SUBPLOT_COUNT = 24
_FIGURE_WIDTH_INCHES = 9
_SUBPLOT_HEIGHT_INCHES = 2.2
_FORECAST_COLOR = "#1f6fb2"
_OBSERVED_COLOR = "0.2"


def plot_forecast(
    forecast: Forecast | Mapping[str, Forecast],
    file: PathLike,
    actual: ForecastValues | Mapping[str, ForecastValues] | None = None,
    show: Sequence[str] | str | None = None,
) -> None:
    """Plots a forecast after its history, with one subplot for each series and target.

    Args:
        forecast: The result of `Forecaster.predict`.
        file: The output path, which ends in `.png`, `.svg` or `.pdf`.
        actual: The observed values, shaped as the forecast's `values`. For many series, a
            dictionary of such arrays by id.
        show: The ids or the targets to plot, as a list or a comma-separated string. The default
            is the first eight subplots.

    Raises:
        UserError: If `show` or `actual` does not match the forecast, or if `show` has more than
            24 names.
    """
    is_panel = isinstance(forecast, Mapping)
    actual_by_id: Mapping[str, Any]
    if isinstance(forecast, Mapping):
        forecast_by_id = _normalize_keys(forecast)
        actual_by_id = _get_actual_by_id(actual, forecast_by_id)
    else:
        forecast_by_id = {"": forecast}
        actual_by_id = {"": actual}
    targets = next(iter(forecast_by_id.values())).history.names.targets
    subplots = _select_subplots(list(forecast_by_id), targets, show)
    total_count = len(forecast_by_id) * len(targets)

    height = 1 + _SUBPLOT_HEIGHT_INCHES * len(subplots)
    with open_figure(file, _FIGURE_WIDTH_INCHES, height) as figure:
        all_axes = figure.subplots(len(subplots), sharex=not is_panel, squeeze=False)[:, 0]
        for (series_id, target), axes in zip(subplots, all_axes, strict=True):
            target_index = targets.index(target)
            _plot_target(axes, forecast_by_id[series_id], target_index, actual_by_id.get(series_id))
            axes.set_ylabel(escape_control_characters(target))
            axes.set_title(escape_control_characters(series_id), loc="left")
        handles, labels = all_axes[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside upper left", ncols=4)
        if len(subplots) < total_count:
            caption = f"{len(subplots)} of {total_count:,} series are shown"
            figure.supxlabel(caption, fontsize="medium")
    if len(subplots) < total_count and not show:
        log.info(f"the plot shows {len(subplots)} of {total_count:,} series; select with --show")


def _normalize_keys[Value](value_by_id: Mapping[str, Value]) -> dict[str, Value]:
    return {normalize_name(series_id): value for series_id, value in value_by_id.items()}


def _get_actual_by_id(
    actual: ForecastValues | Mapping[str, ForecastValues] | None,
    forecast_by_id: Mapping[str, Forecast],
) -> dict[str, ForecastValues]:
    """Validates the `actual` argument for many series, and normalizes its keys."""
    if actual is None:
        return {}
    if not isinstance(actual, Mapping):
        raise UserError(
            f"for many series, actual must be a dictionary by id, not {type(actual).__name__}"
        )
    actual_by_id = _normalize_keys(actual)
    if actual_by_id and actual_by_id.keys().isdisjoint(forecast_by_id):
        raise UserError("no key of actual is the id of a series in the forecast")
    return actual_by_id


def _select_subplots(
    ids: Sequence[str], targets: Sequence[str], show: Sequence[str] | str | None
) -> list[tuple[str, str]]:
    """Returns the series id and the target of each subplot."""
    valid_names = {*ids, *targets} - {""}
    if isinstance(show, str) and normalize_name(show) in valid_names:
        show = [show]  # The name itself may contain a comma.
    elif isinstance(show, str):
        show = [name.strip() for name in show.split(",")]
    requested_names = [normalize_name(name) for name in show or ()]

    unknown_names = [name for name in requested_names if name not in valid_names]
    if unknown_names:
        raise build_choice_error("series to show", unknown_names[0], sorted(valid_names))
    if len(requested_names) > _MAX_SUBPLOT_COUNT:
        raise UserError(
            f"show has {len(requested_names):,} names, but the maximum is {_MAX_SUBPLOT_COUNT}"
        )

    selected_ids = [name for name in requested_names if name in ids] or ids
    selected_targets = [name for name in requested_names if name in targets] or targets
    subplot_count = max(len(requested_names), _DEFAULT_SUBPLOT_COUNT)
    return list(itertools.islice(itertools.product(selected_ids, selected_targets), subplot_count))


def _plot_target(
    axes: Axes, forecast: Forecast, target_index: int, actual: ForecastValues | None
) -> None:
    history = forecast.history
    history_times = history.convert_to_local(history.times)
    times = history.convert_to_local(forecast.times)
    axes.plot(
        history_times, history.values[:, target_index], color=_OBSERVED_COLOR, label="history"
    )
    axes.plot(
        times, forecast.values[:, target_index], ".-", color=_FORECAST_COLOR, label="forecast"
    )
    if forecast.interval and forecast.low is not None and forecast.high is not None:
        axes.fill_between(
            times,
            forecast.low[:, target_index],
            forecast.high[:, target_index],
            color=_FORECAST_COLOR,
            alpha=0.2,
            linewidth=0,
            label=f"{100 * forecast.interval:g}% interval",
        )
    if actual is not None:
        axes.plot(times, actual[:, target_index], ":", color=_OBSERVED_COLOR, label="actual")
    axes.spines[["top", "right"]].set_visible(False)
