import datetime
import sys
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seq2seq_jax import UserError, read_pairs
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.tasks.series.readers.loading import read_series
from tests.data.support import write_file

PAIRS = [(f"source {index}", f"target {index}") for index in range(50)]
SOURCES, TARGETS = zip(*PAIRS, strict=True)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("seq2seq_jax.data.readers.parquet.BATCH_SIZE", 10)


def write_parquet(columns, **options):
    pq.write_table(pa.table(columns), "a.parquet", **options)
    return "a.parquet"


def overwrite_column_chunk(path, row_group_index, column_index):
    chunk = pq.read_metadata(path).row_group(row_group_index).column(column_index)
    with open(path, "r+b") as file:
        file.seek(chunk.data_page_offset)
        file.write(b"\xff" * 20)


@pytest.mark.parametrize("row_group_size", [3, 10, 27, 100])
def test_every_row_is_read_once(row_group_size):
    path = write_parquet({"target": TARGETS, "source": SOURCES}, row_group_size=row_group_size)
    assert read_pairs(path) == PAIRS


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array(["a\nb", None], pa.large_string()), ["a b", ""]),
        (pa.array(["a", None], pa.string_view()), ["a", ""]),
        (pa.array(["a", None]).dictionary_encode(), ["a", ""]),
        (pa.array([2**60 + 1, None]), ["1152921504606846977", ""]),
        (pa.array([0.1, 2.0, np.nan], pa.float32()), ["0.1", "2", ""]),
        (pa.array([True, False]), ["true", "false"]),
        (pa.array([datetime.date(2020, 3, 1)]), ["2020-03-01"]),
        (pa.array([["a", None, "b"], [], None]), ["a", "b", "", ""]),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), ["1", "2"]),
    ],
)
def test_target_types_give_their_texts(array, expected):
    path = write_parquet({"source": ["s"] * len(array), "target": array})
    assert read_pairs(path) == [("s", target) for target in expected]


@pytest.mark.parametrize("value", [b"a", datetime.datetime(2020, 3, 1), [["a"]]])
def test_other_types_are_rejected_only_if_used(value):
    path = write_parquet({"source": ["a"], "target": ["b"], "other": [value]})
    assert read_pairs(path) == [("a", "b")]
    with pytest.raises(UserError, match=r"a\.parquet, row 1: the target is neither"):
        read_pairs(path, ReadOptions("target:other"))


def test_damaged_column_is_named_with_its_row_only_if_it_is_read():
    columns = {"source": SOURCES, "target": TARGETS, "note": SOURCES, "audio": [b"a"] * 50}
    path = write_parquet(columns, row_group_size=10)
    overwrite_column_chunk(path, row_group_index=3, column_index=2)
    overwrite_column_chunk(path, row_group_index=0, column_index=3)
    assert read_pairs(path) == PAIRS
    with pytest.raises(UserError, match=r"a\.parquet, row 31: damaged") as error:
        read_pairs(path, ReadOptions("source:note"))
    assert "\n" not in str(error.value)


def test_invalid_utf8_is_named_with_its_row():
    targets = pa.array([b"a"] * 23 + [b"\xff"]).view(pa.string())
    with pytest.raises(UserError, match="row 24: column 'target' is not UTF-8"):
        read_pairs(write_parquet({"source": SOURCES[:24], "target": targets}))


def test_truncated_file_is_named():
    content = Path(write_parquet({"source": SOURCES, "target": TARGETS})).read_bytes()
    for length in (0, len(content) // 2):
        with pytest.raises(UserError, match=r"b\.parquet: truncated"):
            read_pairs(write_file("b.parquet", content[:length]))


def test_missing_pyarrow_gives_the_install_command(monkeypatch):
    path = write_parquet({"source": SOURCES, "target": TARGETS})
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(UserError, match="pip install pyarrow"):
        read_pairs(path)


def test_time_series_is_read_from_timestamps_and_floats():
    times = pandas.date_range("2024-01-01", periods=30, freq="h", name="time")
    values = np.arange(30) + 0.125
    pandas.DataFrame({"load": values}, index=times).to_parquet("a.parquet")
    (series,) = read_series("a.parquet", ReadOptions())
    assert list(pandas.to_datetime(series.times)) == list(times)
    assert series.values[:, 0].tolist() == values.tolist()
