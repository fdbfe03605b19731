"""Nested fields mean the same in JSON, in Parquet and in memory."""

import json
import re

import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seq2seq_jax import UserError
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.tasks.text.formats import PairFormat, read_examples
from tests.data.support import read_sources, to_pairs, write_file
from tests.support import PAIRS

RECORDS = [{"url": "u", "translation": {"en": en, "de": de}} for en, de in PAIRS]
REVERSED_PAIRS = [(de, en) for en, de in PAIRS]


def write_parquet(records):
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    return "a.parquet"


CONVERTERS = {
    "jsonl": lambda records: write_file("a.jsonl", "\n".join(map(json.dumps, records))),
    "json": lambda records: write_file("a.json", json.dumps(records)),
    "parquet": write_parquet,
    "dictionaries": list,
    "DataFrame": pandas.DataFrame,
}


@pytest.fixture(params=CONVERTERS)
def read_records(request, small_chunks, monkeypatch):
    monkeypatch.setattr("seq2seq_jax.data.readers.parquet.BATCH_SIZE", 7)

    def read(records, columns=None):
        split = CONVERTERS[request.param](records)
        return to_pairs(read_examples(PairFormat(), split, ReadOptions(columns)))

    return read


def test_error_without_columns_gives_a_working_flag_for_each_direction(read_records):
    with pytest.raises(UserError, match="languages en, de") as error:
        read_records(RECORDS)
    forward_columns, backward_columns = re.findall(r"--columns=(\S+)", str(error.value))
    assert read_records(RECORDS, forward_columns) == PAIRS
    assert read_records(RECORDS, backward_columns) == REVERSED_PAIRS


@pytest.mark.parametrize("columns", ["source:translation.de", "target:Translation.EN"])
def test_one_of_two_languages_implies_the_other(read_records, columns):
    assert read_records(RECORDS, columns) == REVERSED_PAIRS


def test_one_of_three_languages_implies_no_other(read_records):
    with pytest.raises(UserError, match="languages en, de, fr"):
        read_records([{"translation": {"en": "a", "de": "b", "fr": "c"}}], "source:translation.en")


def test_deep_fields_may_be_lists_numbers_or_null(read_records):
    records = [
        {"q": {"n": 1}, "a": {"b": {"texts": ["x", "y"]}}},
        {"q": {"n": None}, "a": {"b": {"texts": ["z"]}}},
        {"q": {"n": 3}, "a": None},
        {"q": {"n": 4}, "a": {"b": None}},
    ]
    expected = [("1", "x"), ("1", "y"), ("", "z"), ("3", ""), ("4", "")]
    assert read_records(records, "source:q.n,target:a.b.texts") == expected


def test_nested_field_takes_no_role_by_position(read_records):
    records = [{"meta": {"title": "a", "url": "u"}, "de": "x"}]
    assert read_records(records, "source:meta.title") == [("a", "x")]
    with pytest.raises(UserError, match=r"nested fields meta\.title, meta\.url"):
        read_records(records)


def test_misspelled_field_gets_a_suggestion(read_records):
    with pytest.raises(UserError, match=r"did you mean 'translation\.de'"):
        read_records(RECORDS, "source:translation.deu")


def test_missing_field_is_named_with_its_line():
    path = CONVERTERS["jsonl"]([RECORDS[0], {"translation": {"en": "a"}}])
    with pytest.raises(UserError, match="line 2: the source is missing"):
        read_sources(path, ReadOptions("source:translation.de"))


def test_inputs_need_only_a_source_field():
    path = write_parquet(RECORDS)
    with pytest.raises(UserError, match=r"--columns=source:translation\.en or"):
        read_sources(path)
    assert read_sources(path, ReadOptions("source:translation.de")) == [de for _, de in PAIRS]
