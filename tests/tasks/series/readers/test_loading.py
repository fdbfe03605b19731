"""Tables of many series in the long format."""

from pathlib import Path

import pandas as pd
import pytest

from seq2seq_jax import UserError
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.tasks.series.readers.loading import read_series
from tests.tasks.series.support import (
    decompose,
    make_dummy_forecasts,
    make_panel,
    make_shop_panel,
    read_csv_text,
    read_matching_series,
)


@pytest.fixture
def shop_panel():
    """A long table. It is also saved as a.csv: shuffled, in German format, with other names."""
    panel = make_shop_panel({"007": 40, "$5": 25, "=north": 20})
    shuffled = panel.sample(frac=1, random_state=0).rename(columns={"unique_id": "Shop"})
    shuffled.to_csv("a.csv", sep=";", decimal=",", date_format="%d.%m.%Y", index=False)
    return panel


def test_long_table_is_independent_of_row_order_and_format(shop_panel):
    expected_values = {key: rows.y.tolist() for key, rows in shop_panel.groupby("unique_id")}
    from_frame = read_series(shop_panel, ReadOptions())
    from_file = read_series("a.csv", ReadOptions({"id": "shop", "target": "y"}))
    for series_list in (from_frame, from_file):
        values = {series.id: series.values[:, 0].tolist() for series in series_list}
        assert values == expected_values
        assert {series.names.targets for series in series_list} == {("y",)}
        assert {str(series.times[-1])[:10] for series in series_list} == {"2024-06-30"}


@pytest.mark.usefixtures("shop_panel")
def test_duplicate_times_suggest_an_id_column():
    with pytest.raises(UserError, match=r"duplicates the time on line .* --columns=id:"):
        read_series("a.csv", ReadOptions())


def test_empty_id_is_rejected(shop_panel):
    with pytest.raises(UserError, match=r"line 42: .* is not a series id"):
        read_series(shop_panel.replace("$5", ""), ReadOptions())


@pytest.mark.parametrize("missing_id", [None, float("nan"), pd.NA])
def test_missing_id_in_python_rows_is_rejected(missing_id):
    rows = [("unique_id", "ds", "y"), ("a", 1, 1), ("a", 2, 2), (missing_id, 3, 3)]
    with pytest.raises(UserError, match=r"line 4: .* is not a series id"):
        read_series(rows, ReadOptions())


def test_each_weekly_series_keeps_its_own_weekday():
    rows = [("unique_id", "ds", "y")]
    for series_id, first_day in (("=a", "2024-01-01"), ("b", "2021-01-07")):
        rows += [(series_id, day, 1) for day in pd.date_range(first_day, periods=9, freq="7D")]
    forecasts = make_dummy_forecasts(read_series(rows, ReadOptions()))
    assert forecasts.csv() == "unique_id,ds,y\n'=a,2024-03-04,1\nb,2021-03-11,1\n"


def test_last_row_count_parses_only_the_latest_values():
    panel = make_shop_panel({"a": 30, "b": 30}).astype({"y": object})[::-1]
    panel.loc[[28, 29], "y"] = None
    panel.loc[3, "y"] = "corrupt"
    series_b, series_a = read_series(panel, ReadOptions({"known": "price"}), last_row_count=5)
    future_prices = series_a.append_future_rows(2).known_values[-2:, 0]
    assert series_a.values[:, 0].tolist() == panel.y.loc[range(23, 28)].tolist()
    assert future_prices.tolist() == panel.price.loc[[28, 29]].tolist()
    assert series_b.values[:, 0].tolist() == panel.y.loc[range(55, 60)].tolist()


@pytest.mark.parametrize("container", ["csv", "jsonl", "frame", "records", "rows", "columns"])
@pytest.mark.parametrize("convert_header", [str, decompose])
@pytest.mark.parametrize("convert_option", [str, decompose])
def test_ids_and_column_names_are_normalized_to_nfc(container, convert_header, convert_option):
    panel = make_panel({"café": (0, 9), "한글": (0, 9)}).astype({"ds": str})
    expected_values = [panel.y[:9].tolist(), panel.y[9:].tolist()]
    panel.loc[[0, 12], "unique_id"] = [decompose("café"), decompose("한글")]
    panel.columns = [convert_header(name) for name in ("Magasin é", "Journée", "Quantité")]
    panel.to_csv("a.csv", index=False)
    panel.to_json("a.jsonl", orient="records", lines=True)
    sources = {
        "csv": "a.csv",
        "jsonl": "a.jsonl",
        "frame": panel,
        "records": panel.to_dict("records"),
        "rows": [list(panel), *panel.values.tolist()],
        "columns": panel.to_dict("list"),
    }
    options = ReadOptions(convert_option("id:MAGASIN É,time:journée,target:quantité"))
    series_list = read_series(sources[container], options)
    assert [series.id for series in series_list] == ["café", "한글"]
    assert [series.values[:, 0].tolist() for series in series_list] == expected_values
    assert series_list[0].names.targets == ("Quantité",)


def test_run_on_row_counts_does_not_parse_1999_as_a_year():
    train_series = read_csv_text("t,x\n1,1\n2,1")
    Path("later.csv").write_text("t,x\n1999,1\n2000,1")
    assert read_matching_series("later.csv", train_series).times.tolist() == [1999, 2000]


def test_run_on_row_counts_rejects_dates():
    train_series = read_csv_text("t,x\n1,1\n2,1")
    Path("later.csv").write_text("t,x\n2024-01-01,1\n2024-01-02,1")
    with pytest.raises(UserError, match="the times are dates, but this run's are plain numbers"):
        read_matching_series("later.csv", train_series)


def test_run_on_dates_rejects_row_counts():
    train_series = read_csv_text("t,x\n2024-01-01,1\n2024-01-02,1")
    Path("later.csv").write_text("t,x\n1,1\n2,1")
    with pytest.raises(UserError, match="the times are plain numbers, but this run's are dates"):
        read_matching_series("later.csv", train_series)
