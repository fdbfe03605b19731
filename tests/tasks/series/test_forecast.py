"""Forecasts as CSV and as plots."""

from pathlib import Path

import numpy as np
import pytest

from seq2seq_jax import UserError
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.tasks.series.forecast import Forecast
from seq2seq_jax.tasks.series.plots import plot_forecast
from seq2seq_jax.tasks.series.readers.loading import read_series
from tests.tasks.series.support import (
    decompose,
    make_dummy_forecasts,
    make_panel,
    read_csv_text,
    read_single_series,
)


@pytest.fixture
def forecasts():
    panel = make_panel({"café": (0, 9), "7": (0, 9)})
    return make_dummy_forecasts(read_series(panel, ReadOptions()))


def test_csv_escapes_a_column_name_that_is_a_formula():
    series = read_csv_text('t,=1+1,"a,b"\n1,2,3\n2,3,4')
    values = np.array([[1.5, 2.0]])
    forecast = Forecast(series, np.array([3]), values, 0.9, low=values - 1, high=values + 1)
    assert forecast.csv() == (
        't,\'=1+1,"a,b",\'=1+1_low,\'=1+1_high,"a,b_low","a,b_high"\n3,1.5,2,0.5,2.5,1,3\n'
    )


@pytest.mark.parametrize("series_id", ["-1e-3", "-5%", "-north", "+44", "@home"])
def test_csv_keeps_an_id_that_is_not_a_formula(series_id):
    series = read_single_series(make_panel({series_id: (0, 9)}))
    forecast = make_dummy_forecasts([series])[series_id]
    assert forecast.csv() == f"unique_id,ds,y\n{series_id},2023-01-10,1\n"


def test_csv_keeps_small_changes_of_a_large_value():
    series = read_csv_text("t,x\n1,1000000000000.25\n2,1000000000000.75")
    forecast = Forecast(series, np.array([3]), np.array([[1e12 + 0.5]]))
    assert forecast.csv() == "t,x\n3,1000000000000.5\n"


def test_forecasts_normalize_their_keys(forecasts):
    decomposed_id = decompose("café")
    assert decomposed_id in forecasts
    assert forecasts[decomposed_id] is forecasts["café"]
    assert forecasts.get(decomposed_id) is forecasts["café"]
    assert forecasts[7].history.id == "7"


def test_plot_normalizes_ids(forecasts):
    decomposed_id = decompose("café")
    plot_forecast(forecasts, "a.svg", actual={decomposed_id: np.ones((1, 1))}, show=decomposed_id)
    assert "actual" in Path("a.svg").read_text()


def test_plot_rejects_actual_values_with_no_matching_id(forecasts):
    with pytest.raises(UserError, match="no key of actual is the id of a series"):
        plot_forecast(forecasts, "a.svg", actual={"other": np.ones((1, 1))})
