"""The detected season, and the lag and the values of MASE."""

import csv

import numpy as np
import pandas as pd
import pytest

from seq2seq_jax.metrics import forecasts
from seq2seq_jax.tasks.series.evaluation import ErrorAccumulator, MetricScales
from seq2seq_jax.tasks.series.seasonality import detect_season
from tests.tasks.series.support import (
    WINDOW_SETTINGS,
    make_m4_rows,
    make_panel,
    prepare_dataset,
    read_single_series,
)


def evaluate_naive_baseline(dataset, metadata, baseline_name):
    """Returns the metrics of a naive baseline on the test split."""
    windows = dataset.windows["test"]
    batch = next(windows.iterate_batches(len(windows)))
    errors = ErrorAccumulator(windows, MetricScales(windows, metadata), custom_metrics={})
    errors.add_forecast(batch, metadata.baselines.predict_naive(batch)[baseline_name])
    return {
        name: forecasts.make_mean_statistics(counts).total
        for name, counts in errors.compute_block_counts().items()
    }


def test_noise_and_random_walks_have_no_season():
    noise = np.random.RandomState(0).randn(600)
    for values in (noise, noise.cumsum(), noise.cumsum().cumsum()):
        assert detect_season([read_single_series({"t": range(600), "x": values})]) == 1


@pytest.mark.parametrize(
    ("id_letter", "expected_lag"),
    [("Y", 1), ("Q", 4), ("M", 12), ("W", 1), ("D", 1), ("H", 24), ("X", 5)],
)
def test_mase_season_of_m4_rows_follows_the_ids(id_letter, expected_lag):
    dataset, metadata = prepare_dataset({"train": make_m4_rows(id_letter)})
    assert metadata.mase_season == expected_lag
    assert dataset.window_config.season == 5


@pytest.mark.parametrize(
    ("freq", "expected_lag"),
    [
        *[("YS", 1), ("QS", 4), ("MS", 12), ("W", 1), ("D", 1), ("B", 1), ("h", 24)],  # M4.
        *[("6MS", 2), ("5MS", 1), ("3h", 8), ("5h", 1), ("15min", 96), ("30s", 120)],  # GluonTS.
        *[("SMS", 24), ("bh", 8)],
    ],
)
def test_mase_matches_the_m4_formula(freq, expected_lag):
    values = 50 + np.random.RandomState(0).randn(203).cumsum()
    series = pd.Series(values, index=pd.date_range("1801-01-05", periods=203, freq=freq))
    dataset, metadata = prepare_dataset({"train": series[:200], "test": series[200:]})
    scale = np.abs(values[expected_lag:200] - values[: 200 - expected_lag]).mean()
    expected_mase = np.abs(values[200:] - values[199]).mean() / scale
    metrics = evaluate_naive_baseline(dataset, metadata, "repeat_last")
    assert metrics["mase"] == pytest.approx(expected_mase)


def test_naive_baselines_match_the_published_m4_results(public_data):
    raw_splits = {
        name: csv.reader((public_data / f"m4/Hourly-{name}.csv").read_text().splitlines())
        for name in ("train", "test")
    }
    dataset, metadata = prepare_dataset(raw_splits, {"data.history": 24})
    published_results = {"repeat_last": (43.003, 11.608), "seasonal_naive": (13.912, 1.193)}
    for name, (expected_smape, expected_mase) in published_results.items():
        metrics = evaluate_naive_baseline(dataset, metadata, name)
        assert round(metrics["smape"], 3) == expected_smape
        assert round(metrics["mase"], 3) == expected_mase


def test_daily_data_has_mase_lag_one_unless_a_season_is_set():
    panel = make_panel({"a": (0, 200)})
    _, default_metadata = prepare_dataset({"train": panel})
    assert default_metadata.baselines.season == 7
    assert default_metadata.mase_season == 1
    _, weekly_metadata = prepare_dataset({"train": panel}, WINDOW_SETTINGS | {"data.season": 7})
    assert weekly_metadata.mase_season == 7
    assert weekly_metadata.get_metric_unit("mase") != default_metadata.get_metric_unit("mase")
