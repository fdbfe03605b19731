"""`read_pairs` gives the same pairs however a file was saved, or an error that names the cause."""

import datetime
import gzip
import unicodedata

import pytest

from seq2seq_jax import UserError, read_pairs
from tests.data.support import (
    SAMPLE_CSV,
    SAMPLE_JSONL,
    SAMPLE_PAIRS,
    SAMPLE_TSV,
    build_workbook,
    format_sample,
    write_file,
)

SAMPLE_ARRAY = "[\n" + ",\n".join(SAMPLE_JSONL.splitlines()) + "\n]\n"

VALID_FILES = {
    "plain.tsv": SAMPLE_TSV,
    "no extension": SAMPLE_TSV,
    "a, b.tsv": SAMPLE_TSV,
    "crlf.tsv": SAMPLE_TSV.replace("\n", "\r\n"),
    "cr.tsv": SAMPLE_TSV.replace("\n", "\r"),
    "no final newline.tsv": SAMPLE_TSV.rstrip(),
    "byte-order mark.tsv": SAMPLE_TSV.encode("utf-8-sig"),
    "utf-16.txt": SAMPLE_TSV.encode("utf-16"),
    "decomposed.tsv": unicodedata.normalize("NFD", SAMPLE_TSV),
    "blank rows.tsv": "\n" + SAMPLE_TSV.replace("\n", "\n\t\n  \n"),
    "trailing.tsv": format_sample(" {} \t{} \t"),
    "quoted.tsv": format_sample('"{}"\t"{}"'),
    "extra column.tsv": format_sample("{}\t{}\tnote"),
    "header.tsv": "Word \tPRONUNCIATION\n" + SAMPLE_TSV,
    "languages.tsv": "French\tENGLISH\n" + SAMPLE_TSV,
    "other order.tsv": format_sample("{1}\t{0}", "target\tsource\n"),
    "title.tsv": "My lexicon\n\n" + SAMPLE_TSV,
    "title and header.tsv": "My lexicon\t\nsource\ttarget\n" + SAMPLE_TSV,
    "export details.tsv": "by\tme\non\tMonday\n\nsource\ttarget\n" + SAMPLE_TSV,
    "compressed.tsv.gz": gzip.compress(SAMPLE_TSV.encode()),
    "plain.CSV": SAMPLE_CSV,
    "compressed.csv.gz": gzip.compress(SAMPLE_CSV.encode()),
    "semicolons.csv": format_sample("{};{}"),
    "tabs.csv": SAMPLE_TSV,
    "declared.csv": format_sample("{}|{}", "sep=|\r\n"),
    "spaced.csv": format_sample('"{}", "{}"'),
    "quoted semicolons.csv": format_sample('"{}";"{}"'),
    "row numbers.csv": format_sample("1,{},{}", ",input,output\n"),
    "tags.csv": format_sample("{},{},V;PST", "lemma,form,tags\n"),
    "plain.jsonl": SAMPLE_JSONL,
    "other keys.jsonl": SAMPLE_JSONL.replace('"source"', '"id": 1.5, "more": {}, "Input"') + "\n",
    "lines.json": "\n" + SAMPLE_JSONL,
    "plain.ndjson": SAMPLE_JSONL,
    "array.json": SAMPLE_ARRAY,
    "one-line array.json": SAMPLE_ARRAY.replace("\n", "").encode("utf-16"),
    "plain.xlsx": build_workbook(SAMPLE_PAIRS),
    "offset.xlsx": build_workbook([[], *[(None, *pair) for pair in SAMPLE_PAIRS]]),
    "after notes.xlsx": build_workbook([("about", "this")], [("Source", "Target"), *SAMPLE_PAIRS]),
}

# The content of each file, and a pattern of its error message.
INVALID_FILES = {
    "empty.tsv": ("", "no rows of data"),
    "header only.tsv": ("source\ttarget\n", "no rows of data"),
    "commas.tsv": (SAMPLE_CSV, "no target column.*\\.csv"),
    "tab missing.tsv": (SAMPLE_TSV + "chat ʃ a\n", "line 4: 1 column"),
    "tab missing first.tsv": ("chat ʃ a\n" + SAMPLE_TSV, "line 1: one column"),
    "tab in text.tsv": (SAMPLE_TSV + "a\tb\tc\n", "line 4: 3 columns"),
    "two headers.tsv": (
        "left\tright\nsource\ttarget\n" + SAMPLE_TSV,
        "line 2: looks like a header",
    ),
    "unknown header.tsv": (
        "Wort\tAussprache\n" + SAMPLE_TSV * 9,
        "line 1: 'Wort' is unlike.*--header",
    ),
    "empty column.tsv": (
        format_sample("\t{1}", "source\ttarget\n"),
        "the source, is missing or empty",
    ),
    "legacy.tsv": (b"a\tb\n\xe9\tc\n", "line 2: not utf-8.*--encoding"),
    "no byte-order mark.tsv": ("a\tb\n".encode("utf-16-le"), "line 1: contains a NUL"),
    "truncated.tsv.gz": (gzip.compress(SAMPLE_TSV.encode())[:-9], "cannot read"),
    "quote.csv": (SAMPLE_CSV + '"a,b\nc,d\n', "line 4: not valid CSV"),
    "ambiguous.csv": ("1,5;2,5\n3,5;4,5\n", "cannot tell"),
    "array.jsonl": ("[\n" + SAMPLE_JSONL, "line 1: each line must be one JSON object"),
    "key missing.jsonl": (SAMPLE_JSONL + '{"source": "a"}', "line 4: the target is missing"),
    "nested.jsonl": ('{"source": "a", "target": {"b": 1}}', "line 1: the target is neither"),
    "empty array.json": ("[]", "no rows of data"),
    "truncated array.json": (SAMPLE_ARRAY[:-9], "line 4: not a valid JSON array"),
    "comma missing.json": (SAMPLE_ARRAY.replace("},", "}"), "line 3: not a valid JSON array"),
    "array of texts.json": ('["a", "b"]', "item 1: each item must be a JSON object"),
    "key missing.json": ('[{"source": "a", "target": "b"}, {}]', "item 2: the source is missing"),
    "pointer.tsv": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
    "compressed.parquet.gz": ("", "decompress the file"),
    "date.xlsx": (
        build_workbook([("a", "b"), ("c", datetime.date(2020, 3, 1))]),
        "line 2: the target was stored",
    ),
    "two sheets.xlsx": (build_workbook(SAMPLE_PAIRS, SAMPLE_PAIRS), "cannot tell.*page0.*page1"),
    "text.xlsx": (SAMPLE_TSV, "not a readable"),
    "old.xls": ("", "save it as"),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_valid_file_gives_the_sample_pairs(name):
    assert read_pairs(write_file(name, VALID_FILES[name])) == SAMPLE_PAIRS


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_raises_a_one_line_error_with_its_name_and_cause(name):
    content, message = INVALID_FILES[name]
    with pytest.raises(UserError, match=message) as error:
        read_pairs(write_file(name, content))
    assert name in str(error.value)
    assert "\n" not in str(error.value)


def test_every_row_keeps_blank_rows_and_empty_targets():
    pairs = read_pairs(write_file("a.tsv", "a\t\n\nb\tc\n"), every_row=True)
    assert pairs == [("a", ""), ("", ""), ("b", "c")]
    assert read_pairs(write_file("b.tsv", "a\t\n"), every_row=True) == [("a", "")]
