"""Helpers for the tests of time series."""

import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd

from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.tasks.series.dataset import SeriesDataset
from seq2seq_jax.tasks.series.forecast import Forecast, Forecasts
from seq2seq_jax.tasks.series.readers.loading import read_series
from seq2seq_jax.tasks.series.splits import split_series
from seq2seq_jax.tasks.series.window_config import WindowConfig, WindowSizes
from seq2seq_jax.training.spec import TrainSpec

FIRST_DAY = np.datetime64("2023-01-01")
ONE_DAY = np.timedelta64(1, "D")
WINDOW_SETTINGS = {"data.history": 14, "data.horizon": 3}
# The start and stop day of series that overlap only in part.
STAGGERED_DAY_RANGES = {
    "early": (0, 100),
    "long": (0, 200),
    "late": (150, 200),
    "middle": (20, 185),
}


def decompose(text):
    return unicodedata.normalize("NFD", text)


def read_single_series(source, columns=None, **kwargs):
    """Returns the only series in `source`. `kwargs` go to `read_series`."""
    (series,) = read_series(source, ReadOptions(columns), **kwargs)
    return series


def read_matching_series(source, train_series):
    """Reads `source` as a run that was trained on `train_series` would."""
    return read_single_series(
        source, frequency=train_series.frequency, train_names=train_series.names
    )


def read_csv_text(text, columns=None, file_name="a.csv"):
    """Writes `text` to a file, and returns its only series."""
    Path(file_name).write_text(text, "utf-8")
    return read_single_series(file_name, columns)


def read_times(time_cells, header="time", frequency=None):
    """Returns a series with these times, whose values are the row indices.

    Commas in `header` and in the cells split the time over several columns.
    """
    rows = [(*str(cell).split(","), index) for index, cell in enumerate(time_cells)]
    return read_single_series([(*header.split(","), "x"), *rows], frequency=frequency)


def format_next_times(series, count):
    return series.format_times(series.frequency.get_next_times(series.times, count))


def assert_series_continues(series, times, future_count):
    """Asserts that `series` has no gap, and that it and its next times together equal `times`."""
    expected_times = times.to_numpy("datetime64[us]")
    row_indices = np.arange(len(times) - future_count)
    next_times = series.frequency.get_next_times(series.times, future_count)
    np.testing.assert_array_equal(series.times, expected_times[:-future_count])
    np.testing.assert_array_equal(series.values, row_indices[:, None])
    np.testing.assert_array_equal(next_times, expected_times[-future_count:])


def make_open_days(weekmask):
    """Returns 60 days that follow `weekmask`, which has a digit for each day from Monday."""
    return pd.date_range("2023-01-01", periods=60, freq=pd.offsets.CDay(weekmask=weekmask))


def make_open_times(freq, count, is_open):
    """Returns those of `count` regular times, from a Monday, for which `is_open` is true."""
    times = pd.date_range("2023-03-06", periods=count, freq=freq)
    return times[is_open(times)]


def make_shop_hours():
    """Returns hourly times from 08:00 to 15:00, Monday to Saturday."""
    return make_open_times("h", 900, lambda times: (times.hour // 8 == 1) & (times.day_of_week < 6))


def make_random_walk():
    """Returns 200 hourly rows of two targets and an input, with a tenth of the values missing."""
    rng = np.random.RandomState(0)
    is_missing = rng.rand(200, 3) < 0.1
    values = np.where(is_missing, np.nan, rng.randn(200, 3).cumsum(axis=0))
    values[[0, -1]] = 1
    times = pd.date_range("2024-01-01", periods=200, freq="h")
    frame = pd.DataFrame(values, index=times, columns=["a", "b", "c"])
    return read_single_series(frame, {"target": ["a", "b"], "input": "c"})


def make_panel(day_ranges):
    """Returns a long table of daily noise. `day_ranges` maps each id to its start and stop day."""
    rng = np.random.RandomState(0)
    frames = [
        pd.DataFrame(
            {
                "unique_id": series_id,
                "ds": FIRST_DAY + np.arange(start, stop) * ONE_DAY,
                "y": (5 + rng.rand(stop - start)).round(3),
            }
        )
        for series_id, (start, stop) in day_ranges.items()
    ]
    return pd.concat(frames, ignore_index=True)


def make_shop_panel(row_counts):
    """Returns a long table of series that end together, each at ten times the previous scale."""
    rng = np.random.RandomState(0)
    frames = [
        pd.DataFrame(
            {
                "unique_id": series_id,
                "ds": pd.date_range(end="2024-06-30", periods=row_count),
                "y": 10**index * (5 + rng.rand(row_count)).round(3),
                "rain": rng.rand(row_count).round(2),
                "price": rng.rand(row_count).round(2),
            }
        )
        for index, (series_id, row_count) in enumerate(row_counts.items())
    ]
    return pd.concat(frames, ignore_index=True)


def make_m4_rows(id_letter):
    """Returns two series of different lengths in M4's format, with a season of 5 rows."""
    values = [(step % 5) ** 2 + step / 50 for step in range(150)]
    header = [f"V{number}" for number in range(1, 152)]
    return [header, [f"{id_letter}1", *values], [f"{id_letter}2", *values[:90]]]


def make_dummy_forecasts(series_list):
    """Returns a forecast of 1 for the next time of each series."""
    forecasts = Forecasts()
    for series in series_list:
        next_times = series.frequency.get_next_times(series.times, 1)
        forecasts[series.id] = Forecast(series, next_times, np.ones((1, 1)))
    return forecasts


def fit_window_config(series, history, horizon, season=1):
    return WindowConfig.fit([series], WindowSizes(history, horizon, season))


def prepare_dataset(raw_splits, settings=WINDOW_SETTINGS, **columns):
    """Returns the dataset for `raw_splits`, and the metadata of a new run on it."""
    spec = TrainSpec.from_arguments("forecast", settings=settings)
    dataset = SeriesDataset(raw_splits, ReadOptions(columns), spec.settings, spec.experiment)
    dataset.prepare(spec.settings, spec.model)
    return dataset, dataset.build_metadata(settings=spec.settings)


def split_single_series(history, horizon, **series_by_split):
    """Returns each split's series, for splits that hold one series each."""
    user_splits = {name: [series] for name, series in series_by_split.items()}
    splits, _ = split_series(user_splits, WindowSizes(history, horizon), split_by=None)
    return {name: series for name, (series,) in splits.items()}


def get_horizon_days(windows):
    """Returns the first and the last day that any window forecasts, counted from `FIRST_DAY`."""
    days = (windows.times - FIRST_DAY) // ONE_DAY
    last_rows = windows.origins + windows.config.horizon - 1
    return days[windows.origins].min(), days[last_rows].max()
