"""Forecasts in the original units, and their serialization as CSV."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from seq2seq_jax.data.readers.formulas import escape_formula
from seq2seq_jax.errors import UserError
from seq2seq_jax.tasks.series.calendars import Times
from seq2seq_jax.tasks.series.time_series import ColumnNames, Series, normalize_name

ForecastValues = Float[np.ndarray, "horizon targets"]

_MIN_DIGITS = 10
_MAX_DIGITS = 17  # Enough for any float64.
_DIGITS_OF_VARIATION = 6


class Forecast(NamedTuple):
    """The forecast of one series. A model with `model.output=point` has no interval or paths.

    Attributes:
        history: The rows that the model read.
        times: The forecast times. NumPy holds no time zones, so intraday times with a UTC offset
            are in UTC. `csv` writes them with their offset.
        values: The point forecast, shaped `(horizon, targets)`.
        interval: The nominal coverage of the prediction interval, such as 0.9.
        low: The lower end of the prediction interval, shaped as `values`.
        high: The upper end of the prediction interval, shaped as `values`.
        paths: The sample paths, shaped `(paths, horizon, targets)`.
    """

    history: Series
    times: Times
    values: ForecastValues
    interval: float | None = None
    low: ForecastValues | None = None
    high: ForecastValues | None = None
    paths: Float[np.ndarray, "paths horizon targets"] | None = None

    def csv(self) -> str:
        """Returns CSV with any id, the time, each target's forecast, then each one's interval."""
        return Forecasts({self.history.id: self}).csv()

    def paths_csv(self) -> str:
        """Returns the sample paths as CSV: the path number, any id, the time and each target."""
        return Forecasts({self.history.id: self}).paths_csv()


class Forecasts(dict[str, Forecast]):
    """The `Forecast` of each series, by id. A key matches in any Unicode normal form."""

    def __getitem__(self, series_id: object) -> Forecast:
        return super().__getitem__(normalize_name(series_id))

    def __contains__(self, series_id: object) -> bool:
        return super().__contains__(normalize_name(series_id))

    def get(self, series_id: object, default: Any = None) -> Any:
        """Returns the forecast of a series, or `default` if there is none."""
        return super().get(normalize_name(series_id), default)

    def __repr__(self) -> str:
        return f"<Forecasts of {len(self):,} series>"

    def csv(self) -> str:
        """Returns the rows of `Forecast.csv` for each series in turn, below one header."""
        first_forecast = next(iter(self.values()))
        names = first_forecast.history.names
        header = [*_list_key_columns(names), *names.targets]
        if first_forecast.low is not None:
            for target in names.targets:
                header += [f"{target}_low", f"{target}_high"]

        rows: list[list[str]] = []
        for forecast in self.values():
            values = forecast.values
            if forecast.low is not None and forecast.high is not None:
                bounds = np.stack([forecast.low, forecast.high], axis=-1)
                values = np.hstack([values, bounds.reshape(len(values), -1)])
            rows += _format_rows(forecast, values)
        return _write_csv(header, rows)

    def paths_csv(self) -> str:
        """Returns the rows of `Forecast.paths_csv` for each series in turn, below one header.

        Raises:
            UserError: If the forecasts have no sample paths.
        """
        rows = []
        for forecast in self.values():
            if forecast.paths is None:
                raise UserError("this forecast has no paths; call sample, or pass paths to predict")
            for path_number, path in enumerate(forecast.paths, start=1):
                rows += [[str(path_number), *row] for row in _format_rows(forecast, path)]
        names = next(iter(self.values())).history.names
        return _write_csv(["path", *_list_key_columns(names), *names.targets], rows)


def _list_key_columns(names: ColumnNames) -> list[str]:
    return [names.id, names.time] if names.id else [names.time]


def _format_rows(
    forecast: Forecast, values: Float[np.ndarray, "horizon columns"]
) -> Iterator[list[str]]:
    """Yields the key cells and `values` for each of the forecast's times."""
    history = forecast.history
    digit_count = _choose_digit_count(history)
    id_cells = [_escape_name(history.id)] if history.names.id else []
    for time, row in zip(history.format_times(forecast.times), values.tolist(), strict=True):
        yield [*id_cells, time, *(f"{value:.{digit_count}g}" for value in row)]


def _choose_digit_count(history: Series) -> int:
    """Returns enough significant digits for a series that varies little relative to its level."""
    magnitudes = np.nanmax(np.abs(history.values), axis=0)
    stds = np.nanstd(history.values, axis=0)
    max_ratio = np.max(magnitudes[stds > 0] / stds[stds > 0], initial=1)
    return int(np.clip(np.log10(max_ratio) + _DIGITS_OF_VARIATION, _MIN_DIGITS, _MAX_DIGITS))


def _write_csv(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(map(_escape_name, header))
    writer.writerows(rows)
    return output.getvalue()


def _escape_name(name: str) -> str:
    """Escapes only a real formula, so that an id such as "-north" still joins with its table."""
    return escape_formula(name, keep_words=True)
