import csv

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from seq2seq_jax import UserError, read_pairs
from seq2seq_jax.data.tokenizer_runtime import normalize_text
from tests.data.support import build_workbook, read_sources, write_file, write_tsv
from tests.support import PAIRS

CELL_TEXTS = st.text(
    st.sampled_from("aé\u0301,;\t\n\r\"' \\\xa0\u2028中"), min_size=1, max_size=6
).filter(str.strip)


def write_with_csv_module(name, rows, separator):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    return name


def normalize_pairs(pairs):
    return [(normalize_text(source), normalize_text(target)) for source, target in pairs]


@pytest.mark.parametrize(
    "pairs",
    [
        [('"a', "b"), ('"c"', 'd"')],
        [('"Hello"', '"Hallo"'), ("a", "b")],
        [('"Go," he said.', "a"), ('"b ""c"""', "d")],
        [('"', "x"), ("a", "b"), ('"', "x")],
        [('"', '"'), ("a", "b"), ('"', '"')],
        [('"One', "a"), ('two"', "b"), ('""', "c")],
    ],
)
def test_tsv_keeps_literal_quotes(pairs):
    assert read_pairs(write_tsv(pairs)) == pairs


@pytest.mark.parametrize("quoted_text", ['say "a" now', '"', '"a"', "a\nb", "a\n\nb", "a\tb"])
@pytest.mark.parametrize("row_index", [1, 23, 40])
def test_tsv_drops_quotes_added_by_pandas(small_chunks, quoted_text, row_index):
    plain_pair = ("x", "y")
    pairs = [plain_pair] * row_index + [("z", quoted_text), *[plain_pair] * 30, (quoted_text, "z")]
    assert read_pairs(write_with_csv_module("a.tsv", pairs, "\t")) == normalize_pairs(pairs)


def test_tsv_drops_quotes_added_by_r():
    path = write_file("r.tsv", '"good"\t1\n"bad"\t-1\n')
    assert read_pairs(path) == [("good", "1"), ("bad", "-1")]


def test_tsv_drops_quotes_added_by_excel():
    assert read_pairs(write_file("excel.txt", 'a\t"b, c"\n' * 5)) == [("a", "b, c")] * 5


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    pairs=st.lists(st.tuples(CELL_TEXTS, CELL_TEXTS), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t"),
)
def test_output_of_the_csv_module_round_trips(pairs, separator):
    path = write_with_csv_module("a.csv", [("source", "target"), *pairs], separator)
    assert read_pairs(path) == normalize_pairs(pairs)


def test_line_break_in_a_csv_cell_becomes_a_space():
    assert read_pairs(write_file("a.csv", 'a,"b\r\nc"\nd,e\n')) == [("a", "b c"), ("d", "e")]


def test_numbers_keep_their_digits():
    assert read_pairs(write_file("a.jsonl", '{"source": 12, "target": 1.50}')) == [("12", "1.50")]
    assert read_pairs(write_file("a.xlsx", build_workbook([("1+2", 3)]))) == [("1+2", "3")]


@pytest.mark.parametrize("read", [read_pairs, read_sources])
@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("po", '#: a.c:1\nmsgid "a"\nmsgstr "b"\n', "gettext PO file.*po2csv"),
        ("tmx", '<?xml version="1.0"?>\n<tmx version="1.4">\n\t<body>\n', "TMX.*export"),
        ("xlf", '<xliff version="1.2">\n', "XLIFF.*xliff2po"),
    ],
)
def test_localization_format_is_rejected_by_suffix_or_content(read, suffix, content, message):
    for name in (f"de.{suffix}", "de.txt"):
        with pytest.raises(UserError, match=f"{name}: cannot read an? {message}"):
            read(write_file(name, content))


@pytest.mark.parametrize(
    ("name", "header", "row_template"),
    [
        ("a.tsv", "target\tsource\n", "{1}\t{0}"),
        ("a.tsv", "", '"{}"\t"{}"'),
        ("a.csv", "source;target\r\n", '{};"{}"\r'),
        ("a.csv", "sep=|\n", "{}|{}"),
        ("a.jsonl", "", '{{"target": "{1}", "source": "{0}"}}'),
    ],
)
def test_later_chunks_are_parsed_and_validated_like_the_first(
    small_chunks, name, header, row_template
):
    content = header + "".join(row_template.format(*pair) + "\n" for pair in PAIRS)
    assert read_pairs(write_file(name, content)) == PAIRS
    next_line_number = content.count("\n") + 1
    for invalid_line in (b"one\n", b"\xff\n", b"\0"):
        with pytest.raises(UserError, match=f"line {next_line_number}:"):
            read_pairs(write_file(name, content.encode() + invalid_line))
