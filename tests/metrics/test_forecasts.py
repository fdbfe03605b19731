"""Forecast metrics, against values that are computed by hand."""

import numpy as np
import pytest

from seq2seq_jax.metrics import forecasts
from tests.support import assert_close

FORECAST = np.array([[[1.0], [0], [6]]])
ACTUAL = np.array([[[3.0], [0], [2]]])


@pytest.mark.parametrize(
    ("metric", "expected"), [("smape", [100, 0, 100]), ("mase", [1, 0, 2]), ("mse", [0.25, 0, 1])]
)
def test_pointwise_errors(metric, expected):
    history = np.array([[1.0], [5], [2], [np.nan], [5]])
    naive_error = forecasts.compute_naive_error(history, season=2)
    scored = forecasts.ScoredForecast(
        FORECAST, ACTUAL, std=np.full((1, 1, 1), 4.0), naive_error=naive_error[None, None]
    )
    assert forecasts.FORECAST_METRICS[metric](scored).ravel().tolist() == expected


def test_naive_error_of_a_series_shorter_than_its_season_has_lag_one():
    assert forecasts.compute_naive_error(np.array([[1.0], [3], [7]]), season=12).tolist() == [3]


def test_quantile_loss_of_a_point_forecast_is_the_absolute_error():
    assert_close(forecasts.compute_quantile_loss([FORECAST] * 9, ACTUAL), np.abs(FORECAST - ACTUAL))


def test_quantile_loss_is_twice_the_mean_pinball_loss():
    # For the deciles n = 1, ..., 9 and an actual value of 0, it is the mean of 2n (1 - n / 10).
    assert_close(forecasts.compute_quantile_loss(list(np.arange(1, 10)), np.array(0)), 11 / 3)


@pytest.mark.parametrize(
    ("gain", "block_count", "expected"),
    [
        # The standard error is 1 / sqrt(6) = 0.408.
        (0.81, 6, False),
        (0.82, 6, True),
        # With too few blocks, the threshold is 5% of the baseline's error of 5.
        (0.24, 4, False),
        (0.26, 4, True),
    ],
)
def test_is_significantly_better_threshold(gain, block_count, expected):
    noise = np.resize([1.0, -1.0], block_count)
    counts = np.ones(block_count)
    candidate = np.column_stack([5 - gain + noise, counts])
    baseline = np.column_stack([5 * counts, counts])
    assert forecasts.is_significantly_better(candidate, baseline) == expected
