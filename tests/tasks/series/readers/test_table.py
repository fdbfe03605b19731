"""Tables in the formats that people save, and in Python containers."""

import datetime
import io
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from seq2seq_jax import UserError
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.tasks.series.readers.loading import read_series
from tests.tasks.series.support import (
    make_panel,
    read_csv_text,
    read_matching_series,
    read_single_series,
)

DAYS = [datetime.datetime(2023, 5, 1) + datetime.timedelta(days=day) for day in range(40)]
VALUES = [1200.5 - 61.25 * day for day in range(40)]
DATE_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y %H:%M", "%Y/%m/%d", "%Y%m%d"),
    *("%d-%b-%y", "%d %b %Y", "%d %B %Y", "%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %I:%M %p"),
)


def make_csv(header="date,sales\n", date="%Y-%m-%d", number=str, row="{},{}\n", order=1, footer=""):
    """Returns `DAYS` and `VALUES` as text. `date`, `number` and `row` are their formats."""
    rows = [
        row.format(day.strftime(date), number(value))
        for day, value in zip(DAYS, VALUES, strict=True)
    ]
    return header + "".join(rows[::order]) + footer


def format_german(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


def assert_expected_rows(series):
    assert series.times.tolist() == DAYS
    assert series.values[:, 0].tolist() == VALUES


def summarize_series(series_list):
    return [
        (series.id, series.names, series.times.tolist(), series.values.tolist())
        for series in series_list
    ]


@pytest.mark.parametrize(
    "csv_format",
    [
        {},
        {"header": ""},
        {"order": -1},
        {"header": "Sales by day\nExported,2024-01-01\nLatitude,52.5\n\nDATE,Sales\n,EUR\n"},
        {"header": "sep=|\ndate|sales\n", "row": "{}|{}\r\n\n"},
        {"header": "Datum;Umsatz\n", "row": "{};{}\n", "number": format_german, "date": "%d.%m.%Y"},
        {"header": "", "row": "{};{}\n", "number": lambda value: str(value).replace(".", ",")},
        {"header": "date\tsales\t\n", "row": " {} \t{}\t\n"},
        {"row": '"{}","{}"\n', "number": lambda value: f"{value:,}", "date": "%B %d, %Y"},
        {"row": '{},"{}"\n', "number": lambda value: format_german(value).replace(".", "\u202f")},
        {"number": lambda value: f"{value:+.6e}".replace("-", "\N{MINUS SIGN}")},
        {"number": lambda value: f"({-value})" if value < 0 else value},
        {"header": ",sales\n", "footer": "\nSource: the shop\n"},
        {"header": "id,shop,date,sales\n", "row": "7,Oslo,{},{}\n"},
        {"header": "date,2023\n"},
        {
            "header": "date,sales\nUTC,EUR\n",
            "number": lambda value: f"${value}".replace("$-", "-$"),
        },
        {"footer": "2023-06-10,\n2023-06-11,NA\n"},
        *({"date": date_format} for date_format in DATE_FORMATS),
    ],
)
def test_csv_variants_give_the_same_series(csv_format):
    series = read_csv_text(make_csv(**csv_format))
    assert_expected_rows(series)
    assert series.values.shape[1] == 1
    assert str(series.frequency) == "1 day"


def test_txt_file_is_read_as_csv():
    assert_expected_rows(read_csv_text(make_csv(), file_name="a.txt"))


@pytest.mark.parametrize("columns", [None, {"time": [1, 3]}])
def test_workbook_gives_the_same_series(columns):
    workbook = openpyxl.Workbook()
    workbook.active.append(("date", "sales", "clock"))
    for day, value in zip(DAYS, VALUES, strict=True):
        workbook.active.append((day, value, datetime.time(0)))
    workbook.active["B2"].number_format = "0.00"
    workbook.save("a.xlsx")
    assert_expected_rows(read_single_series("a.xlsx", columns))


def test_python_containers_give_the_same_series():
    frame = pd.DataFrame({"date": DAYS, "sales": VALUES})
    rows = [("date", "sales"), *zip(DAYS, VALUES, strict=True)]
    records = [{"date": day, "sales": value} for day, value in zip(DAYS, VALUES, strict=True)]
    records[3] = dict(reversed(records[3].items()))
    columns = {"date": np.array(DAYS, "datetime64[s]"), "sales": VALUES}
    value_by_day = dict(zip(DAYS, VALUES, strict=True))
    sources = [frame, frame.set_index("date"), rows, records, iter(records), columns]
    for source in [*sources, value_by_day, pd.Series(value_by_day)]:
        assert_expected_rows(read_single_series(source))


def test_default_index_of_pandas_series_is_the_time():
    assert read_single_series(pd.Series([5, 7, 6])).values.tolist() == [[5], [7], [6]]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("day,a,b\n2024-01-01,1,2\n2024-01-02,3,4\n", "time:1,target:2"),
        ("V1,V2,V3,V4\nH1,1,2,3\nH2,4,5,\n", None),
    ],
)
def test_dataframe_matches_its_file(text, columns):
    Path("a.csv").write_text(text)
    from_frame = read_series(pd.read_csv(io.StringIO(text)), ReadOptions(columns))
    from_file = read_series("a.csv", ReadOptions(columns))
    assert summarize_series(from_frame) == summarize_series(from_file)


def test_dataframe_with_numbered_columns_keeps_its_header():
    series = read_single_series(pd.DataFrame([[10, 5], [11, 6], [12, 7]]), "time:0")
    assert series.times.tolist() == [10, 11, 12]
    assert series.values[:, 0].tolist() == [5, 6, 7]


@pytest.mark.parametrize("file_name", ["a.csv", "a.tsv", "a.jsonl"])
def test_stdin_matches_its_file(file_name, monkeypatch):
    panel = make_panel({"a": (0, 5), "b": (2, 9)}).astype({"ds": str})
    panel.to_csv("a.csv", index=False)
    panel.to_csv("a.tsv", index=False, sep="\t")
    panel.to_json("a.jsonl", orient="records", lines=True)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path(file_name).read_bytes())))
    expected = summarize_series(read_series(file_name, ReadOptions()))
    assert summarize_series(read_series("-", ReadOptions())) == expected


def test_chunk_boundaries_lose_no_row_and_keep_no_footnote(monkeypatch):
    monkeypatch.setattr("seq2seq_jax.data.disk_sequence.CHUNK_SIZE", 7)
    rows = "".join(f"{step},${step}\n" for step in range(56))
    Path("a.csv").write_text("t,x\n" + rows + "note\n" * 9)
    assert read_single_series("a.csv").values[:, 0].tolist() == list(range(56))
    latest = read_single_series("a.csv", last_row_count=9)
    assert latest.values[:, 0].tolist() == list(range(47, 56))


@pytest.mark.parametrize(
    ("header", "expected_targets"),
    [
        ("date,101,102", ("101", "102")),
        (",0,1", ("0", "1")),
        ("Shop,Oslo,\ndate,a,b\nUTC,kg,mm", ("a", "b")),
    ],
)
def test_header_row_names_the_targets(header, expected_targets):
    series = read_csv_text(make_csv(header + "\n", row="{},{},1\n"))
    assert series.names.targets == expected_targets


@pytest.mark.parametrize(("first_number", "expected_targets"), [(1, ("y",)), (7, ("No", "y"))])
def test_row_number_column_is_not_a_target(first_number, expected_targets):
    rows = "".join(f"{first_number + row},2024-01-{row + 1:02},{row % 3}\n" for row in range(20))
    assert read_csv_text("No,date,y\n" + rows).names.targets == expected_targets


def test_joined_time_columns_are_found_again_by_name():
    text = make_csv("day,hour,sales\n", row="{},00:00,{}\n")
    series = read_csv_text(text, {"time": ["day", "hour"]})
    assert_expected_rows(series)
    assert_expected_rows(read_matching_series("a.csv", series))


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("2023-05-03", "2023-05-33", "line 4: '2023-05-33' in 'date' is not a time"),
        ("2023-05-01", "yesterday", "line 2: 'yesterday' in 'date' is not a time"),
        ("2023-05-03", "03/05/2023", "line 4: .* not a time in the format of the other rows"),
        ("2023-05-03", "", "line 4: '' in 'date' is not a time"),
        ("2023-05-03", "2023-05-02", "line 4: .* duplicates the time on line 3;"),
        ("2023-05-03", "2032-05-03", "line 4: '2032-05-03' .* long gap after line 41"),
        ("2023-05-03", "2023-05-03 00:05", "line 4: .* off the grid"),
        ("1078.0", "12 kg", "line 4: '12 kg' in 'sales' is not a number"),
        ("1078.0", "inf", "line 4: 'inf' in 'sales' is not a number"),
        ("1078.0", '"1078,5"', "line 4: .* not a number in the format of the other rows"),
        ("1078.0", "1078,5", "line 4: 3 columns, but the table has 2"),
        ("-1188.25\n", "-1188.25\nTotal,245\n", "line 42: 'Total' in 'date' is not a time"),
    ],
)
def test_invalid_row_is_reported_with_its_line(old_text, new_text, message):
    with pytest.raises(UserError, match=f"^a.csv, {message}"):
        read_csv_text(make_csv().replace(old_text, new_text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t,x\n01/02/2024 01:00,1\n01/02/2024 02:00,2", "line 2: .* the day or the month first"),
        ('t,x\n2024-01-01,"1,234"\n2024-01-02,7', "line 2: .* decimals or thousands"),
        ("t;x\n2024-01-01;7\n2024-01-02;1.234", "line 3: .* decimals or thousands"),
        ("x\n1\n2", "no row with a time, .* the last row is .'2'"),
        ("x,y\n1,2\n2,3", "no time column"),
        ("t,x,X\n1,2,3\n2,3,4", "two columns are named"),
    ],
)
def test_ambiguous_table_is_rejected(text, message):
    with pytest.raises(UserError, match=message):
        read_csv_text(text)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (["t,x", "1,2", "2,3"], ReadOptions(), "row 1 is the text 't,x'"),
        ({"date": DAYS, "sales": VALUES[1:]}, ReadOptions(), "cannot be converted to a table"),
        ({"t": [1, 2], "x": [2, 3]}, ReadOptions(media_dir="clips"), "--media_dir requires"),
        (
            [["V1", "V2", "V3"], ["H1", 1, 2]],
            ReadOptions("target:V3"),
            "--columns=target:V3 cannot",
        ),
    ],
)
def test_input_that_would_be_ignored_or_misread_is_rejected(source, options, message):
    with pytest.raises(UserError, match=message):
        read_series(source, options)
