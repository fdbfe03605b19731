"""The baselines, and which forecasts may use the linear weights that are refitted on all rows."""

import numpy as np
import pandas as pd

from seq2seq_jax.tasks.series.baselines import Baselines
from seq2seq_jax.tasks.series.scaling import ScaledBatch
from seq2seq_jax.tasks.series.windows import Windows
from tests.support import assert_close
from tests.tasks.series.support import (
    STAGGERED_DAY_RANGES,
    fit_window_config,
    make_panel,
    make_shop_panel,
    prepare_dataset,
    read_csv_text,
)


def test_baselines_on_a_seasonal_series_with_a_trend():
    def compute_value(day):  # Only the linear baseline can follow the trend.
        return (day % 7) ** 2 + 0.5 * day

    rows = "".join(f"{np.datetime64(day, 'D')},{compute_value(day)}\n" for day in range(400))
    series = read_csv_text("date,x\n" + rows)
    config = fit_window_config(series, history=14, horizon=9, season=7)
    windows = Windows.for_training([series], config)
    baselines = Baselines.fit(train=windows, dev=windows)
    batch = next(windows.iterate_batches(1))
    naive = baselines.predict_naive(batch)
    linear = baselines.predict_linear(batch, use_refit=np.array([False]))

    seasonal_days = np.array([7, 8, 9, 10, 11, 12, 13, 7, 8])
    assert_close(naive["repeat_last"][0, :, 0], np.full(9, compute_value(13)))
    assert_close(naive["seasonal_naive"][0, :, 0], compute_value(seasonal_days))
    assert_close(linear[0, :, 0], compute_value(np.arange(14, 23)), 1e-2)


def test_refit_weights_apply_only_after_the_last_row():
    steps = np.arange(400)
    # Dev and test have another period than train.
    values = np.where(steps < 320, np.sin(steps), np.sin(2.3 * steps))
    dataset, metadata = prepare_dataset({"train": {"t": steps[:397], "x": values[:397]}})
    (test,) = dataset.splits["test"]

    def compute_linear_error(history):
        windows = Windows.for_forecasting([history], dataset.window_config)
        forecast = ScaledBatch(next(windows.iterate_batches(1)), metadata).linear_forecast
        origin = history.end_time + 1
        return np.abs(forecast[0, :, 0] - values[origin : origin + 3]).mean()

    assert compute_linear_error(test) < 0.1
    assert compute_linear_error(test.slice_rows(0, -1)) > 0.3


def test_series_that_is_only_in_test_is_scored_with_train_weights():
    test = make_shop_panel({"new": 60})
    test["ds"] += pd.Timedelta(days=100)
    train = make_shop_panel({"a": 60, "b": 60})
    dataset, metadata = prepare_dataset({"train": train, "test": test})
    batch = next(dataset.windows["test"].iterate_batches(8))
    expected = metadata.baselines.predict_linear(batch, use_refit=np.zeros(8, bool))
    np.testing.assert_array_equal(ScaledBatch(batch, metadata).linear_forecast, expected)


def test_refit_on_later_rows_of_other_series_is_never_scored():
    dataset, metadata = prepare_dataset({"train": make_panel(STAGGERED_DAY_RANGES)})
    config = dataset.window_config
    (early,) = [series for series in dataset.splits["train"] if series.id == "early"]
    continued = early.append_future_rows(3)
    continued.values[-3:] = 5
    forecast_batch = next(Windows.for_forecasting([early], config).iterate_batches(1))
    scored_batch = next(Windows.for_scoring([continued.slice_rows(-17)], config).iterate_batches(1))

    train_forecast = metadata.baselines.predict_linear(scored_batch, use_refit=np.array([False]))
    refit_forecast = metadata.baselines.predict_linear(scored_batch, use_refit=np.array([True]))
    assert not np.allclose(train_forecast, refit_forecast)
    scored_forecast = ScaledBatch(scored_batch, metadata).linear_forecast
    future_forecast = ScaledBatch(forecast_batch, metadata).linear_forecast
    np.testing.assert_array_equal(scored_forecast, train_forecast)
    np.testing.assert_array_equal(future_forecast, refit_forecast)
