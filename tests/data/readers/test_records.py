"""DataFrames and dictionaries are read as a file of the same table would be."""

from pathlib import Path

import numpy as np
import pandas
import pytest

from seq2seq_jax import UserError
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.tasks.media.formats import MediaFormat
from seq2seq_jax.tasks.text.formats import PairFormat, RunningTextFormat, list_inputs, read_examples
from tests.data.support import to_pairs

PAIRS = [("one", "1"), ("two", ""), ("", "3")]
RECORDS = [
    {"Label": 1, "text": "one"},
    {"text": "two", "Label": None},
    {"text": np.nan, "Label": 3},
]
FRAME = pandas.DataFrame(RECORDS)
TABLE_FACTORIES = {
    "dictionaries": lambda: RECORDS,
    "iterator": lambda: iter(RECORDS),
    "DataFrame": lambda: FRAME,
    "nullable DataFrame": lambda: FRAME.convert_dtypes(),
    "nullable dictionaries": lambda: [dict(row) for _, row in FRAME.convert_dtypes().iterrows()],
    "named index": lambda: FRAME.set_index("text"),
    "unnamed columns": lambda: pandas.DataFrame(PAIRS, index=[7, 5, 6]),
}


def read_record_pairs(records, file_format=None, columns=None):
    return to_pairs(read_examples(file_format or PairFormat(), records, ReadOptions(columns)))


def read_record_sources(records):
    return list_inputs(PairFormat(), records, ReadOptions())


@pytest.mark.parametrize("name", TABLE_FACTORIES)
def test_table_gives_its_cells_and_not_its_column_names(name):
    make_table = TABLE_FACTORIES[name]
    assert read_record_pairs(make_table()) == PAIRS
    assert read_record_sources(make_table()) == ["one", "two", ""]


@pytest.mark.parametrize("make_table", [list, pandas.DataFrame])
def test_selected_columns_can_hold_features_and_lists(make_table):
    table = make_table([{"a": "V", "b": np.array(["go", "on"]), "c": ["x", "y"]}])
    columns = {"source": "b", "target": 3, "features": "a"}
    pairs = read_record_pairs(table, PairFormat(has_feature_column=True), columns)
    assert pairs == [("go on\tV", "x"), ("go on\tV", "y")]


def test_text_column_is_read_as_running_text():
    frame = pandas.DataFrame({"year": [1, 2], "text": [" a\nb", "c"]})
    assert [line for _, line in read_record_pairs(frame, RunningTextFormat())] == [" a", "b", "c"]


def test_path_objects_are_read_as_media_sources():
    Path("a.npy").touch()
    ((path, target),) = read_record_pairs([{"text": "hi", "path": Path("a.npy")}], MediaFormat())
    assert Path(path).samefile("a.npy")
    assert target == "hi"


def test_other_iterables_give_their_items():
    assert read_record_pairs(dict(PAIRS).items()) == PAIRS
    assert read_record_sources(pandas.Series(["a", "b"], index=["x", "y"])) == ["a", "b"]
    assert read_record_sources(FRAME[:0]) == []


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ({"source": ["a", "b"], "target": ["c", "d"]}, "pandas.DataFrame"),
        ({"ab": "cd"}, r"d\.items"),
        ({("a", "b")}, "no order"),
        ([{"a", "b"}], "must be two strings"),
        ([("a", "b"), {"source": "a", "target": "b"}], "must be two strings"),
        ([{"source": "a", "target": "b"}, ("a", "b")], "line 2: .* not a dictionary"),
        ([{"source": "a", "target": "b"}, {"source": "a"}], "line 2: the target is missing"),
        (pandas.DataFrame({"a": ["x"], "b": [pandas.Timestamp(0)]}), "target is neither"),
        ([{"text": "a"}], r"no target among the columns \['text'\]"),
        (7, "give a list"),
    ],
)
def test_ambiguous_or_malformed_records_are_rejected(records, message):
    with pytest.raises(UserError, match=message):
        read_record_pairs(records)
