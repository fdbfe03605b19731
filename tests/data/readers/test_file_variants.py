"""Every reader gives the clean file's result for every applicable way of saving that file."""

import csv
import dataclasses
import gzip
import io
import json
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from seq2seq_jax import UserError
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.tasks.media.formats import MediaFormat
from seq2seq_jax.tasks.series.readers import loading
from seq2seq_jax.tasks.text.formats import PairFormat, RunningTextFormat
from tests.data.readers.test_pairs import INVALID_FILES, VALID_FILES
from tests.data.support import read_sources, to_pairs
from tests.support import ROOT

PAIRS = [("été", "e t e"), ("007", "null"), ("中文", "zhong, wen"), ("l'eau", "l o")]
SOURCES = [source for source, _ in PAIRS]
MEDIA_PAIRS = [("é.npy", "été"), ("中 文.npy", "中文, 好")]
DATES = [f"2024-01-{day:02}" for day in range(1, 20)]
VALUES = [day + 0.5 for day in range(1, 20)]

TABLE_ROWS = [("source", "target"), *PAIRS]
LINE_ROWS = [(source,) for source in SOURCES]
JSON_ROWS = [
    (json.dumps({"source": source, "target": target}, ensure_ascii=False),)
    for source, target in PAIRS
]
MEDIA_ROWS = [("path", "text"), *MEDIA_PAIRS]
SERIES_ROWS = [("date", "été 中文"), *zip(DATES, map(str, VALUES), strict=True)]


def read_pair_file(path, options):
    return to_pairs(PairFormat().read_pairs(path, options))


def read_aligned_files(path, options):
    return read_pair_file(f"{path},{path}", options)


def read_running_text(path, options):
    return [line for _, line in RunningTextFormat().read_pairs(path, options)]


def read_media_table(path, options):
    for name, _ in MEDIA_PAIRS:
        Path(path).with_name(name).touch()
    examples = MediaFormat().read_pairs(path, options)
    return [(Path(source).name, target) for source, target in examples]


def read_time_series(path, options):
    (series,) = loading.read_series(path, options)
    return [str(time)[:10] for time in series.times], series.values[:, 0].tolist()


class Reader(NamedTuple):
    """A function that reads a file, with the rows of a clean file and the expected result.

    Attributes:
        separator: The file's separator, or "" if it is not a table.
        keeps_blank_rows: Whether a blank row changes the result.
    """

    read: Callable
    rows: list
    expected: object
    suffix: str
    separator: str = ""
    keeps_blank_rows: bool = False


READERS = {
    "tsv": Reader(read_pair_file, TABLE_ROWS, PAIRS, ".tsv", "\t"),
    "csv": Reader(read_pair_file, TABLE_ROWS, PAIRS, ".csv", ","),
    "jsonl": Reader(read_pair_file, JSON_ROWS, PAIRS, ".jsonl"),
    "aligned": Reader(read_aligned_files, LINE_ROWS, [(text, text) for text in SOURCES], ".en"),
    "inputs": Reader(read_sources, LINE_ROWS, SOURCES, ".txt", keeps_blank_rows=True),
    "input table": Reader(read_sources, TABLE_ROWS, SOURCES, ".csv", ",", keeps_blank_rows=True),
    "running text": Reader(read_running_text, LINE_ROWS, SOURCES, ".txt", keeps_blank_rows=True),
    "media": Reader(read_media_table, MEDIA_ROWS, MEDIA_PAIRS, ".csv", ","),
    "series": Reader(read_time_series, SERIES_ROWS, (DATES, VALUES), ".csv", ","),
}

# Variants that change the rows come first, in an order in which they can be combined.
VARIANTS = [
    *("header in capitals", "extra column", "trailing spaces", "trailing separators"),
    *("blank rows", "title row", "semicolons", "tabs in a CSV", "quoted cells"),
    *("byte-order mark", "UTF-16", "legacy encoding", "CRLF", "CR", "no final line break"),
    *("decomposed accents", "gzip", "path with spaces and commas"),
]


@dataclasses.dataclass
class SampleFile:
    """The rows of a file, and how they are saved."""

    name: str
    rows: list
    separator: str
    quoting: int = csv.QUOTE_MINIMAL
    line_suffix: str = ""
    line_ending: str = "\n"
    has_final_line_ending: bool = True
    normalization: str = "NFC"
    encoding: str = "utf-8"
    declared_encoding: str = "utf-8"
    is_gzipped: bool = False

    @property
    def path(self):
        return f"{self.name}.gz" if self.is_gzipped else self.name

    def serialize(self):
        file = io.StringIO()
        if self.separator:
            writer = csv.writer(
                file,
                delimiter=self.separator,
                quoting=self.quoting,
                lineterminator=self.line_ending,
            )
            writer.writerows(self.rows)
        else:
            file.writelines("".join(row) + self.line_suffix + self.line_ending for row in self.rows)
        text = file.getvalue()
        if not self.has_final_line_ending:
            text = text.removesuffix(self.line_ending)
        content = unicodedata.normalize(self.normalization, text).encode(self.encoding)
        return gzip.compress(content) if self.is_gzipped else content


def build_file(reader, variants):
    """Returns the reader's file with `variants` applied, or None if one is not applicable."""
    file = SampleFile(f"a{reader.suffix}", reader.rows, reader.separator)
    is_table = bool(reader.separator)
    for variant in variants:
        match variant:
            case "header in capitals" if is_table:
                file.rows = [tuple(map(str.upper, file.rows[0])), *file.rows[1:]]
            case "extra column" if is_table:
                file.rows = [(*row, "note") for row in file.rows]
            case "trailing spaces" if reader.read is not read_running_text:
                file.rows = [(*row[:-1], row[-1] + "  ") for row in file.rows]
                file.line_suffix = "\t" if reader.read is read_pair_file else ""
            case "trailing separators" if is_table:
                file.rows = [(*row, "", "") for row in file.rows]
            case "blank rows" if not reader.keeps_blank_rows:
                file.rows = [*file.rows[:-1], (), file.rows[-1], (), ()]
            case "title row" if is_table:
                file.rows = [("My data",), (), *file.rows]
            case "semicolons" | "tabs in a CSV" if reader.separator == ",":
                file.separator = ";" if variant == "semicolons" else "\t"
            case "quoted cells" if is_table:
                file.quoting = csv.QUOTE_ALL
            case "byte-order mark":
                file.encoding = "utf-8-sig"
            case "UTF-16":
                file.encoding = "utf-16"
            case "legacy encoding":
                file.encoding = "gb18030"
                file.declared_encoding = "gb18030"
            case "CRLF" | "CR":
                file.line_ending = "\r\n" if variant == "CRLF" else "\r"
            case "no final line break":
                file.has_final_line_ending = False
            case "decomposed accents":
                file.normalization = "NFD"
            case "gzip":
                file.is_gzipped = True
            case "path with spaces and commas":
                file.name = f"my data, 2/é, {file.name}"
            case _:
                return None
    return file


def write_and_read(reader, file, content=None):
    """Writes `file`, or else `content` at its path, and returns what `reader` reads."""
    Path(file.path).parent.mkdir(exist_ok=True)
    Path(file.path).write_bytes(file.serialize() if content is None else content)
    return reader.read(file.path, ReadOptions(encoding=file.declared_encoding))


CASES = [
    (name, variant)
    for name, reader in READERS.items()
    for variant in VARIANTS
    if build_file(reader, [variant])
]
allow_shared_directory = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.mark.parametrize(("name", "variant"), CASES)
def test_single_variant_gives_the_clean_result(name, variant):
    reader = READERS[name]
    assert write_and_read(reader, build_file(reader, [variant])) == reader.expected


@pytest.mark.parametrize("name", READERS)
@allow_shared_directory
@given(selection=st.sets(st.sampled_from(VARIANTS), min_size=2))
def test_combined_variants_give_the_clean_result(name, selection):
    reader = READERS[name]
    variants = [
        variant for variant in VARIANTS if variant in selection and (name, variant) in CASES
    ]
    assert write_and_read(reader, build_file(reader, variants)) == reader.expected


@pytest.mark.parametrize("name", READERS)
def test_undeclared_encoding_is_rejected_with_file_line_and_flag(name):
    reader = READERS[name]
    file = dataclasses.replace(build_file(reader, ["legacy encoding"]), declared_encoding="utf-8")
    content = file.serialize()
    line_number = 1 + content.count(b"\n", 0, re.search(rb"[\x80-\xff]", content).start())
    message = rf"{file.path}, line {line_number}: not utf-8 text.*--encoding"
    with pytest.raises(UserError, match=message):
        write_and_read(reader, file)


@pytest.mark.parametrize("name", READERS)
@allow_shared_directory
@given(
    offset=st.integers(0, 70),
    deleted_count=st.integers(0, 30),
    insertion=st.text('\0\t\n\r,;"{}a1 ', max_size=4),
)
def test_corrupted_file_is_read_or_raises_user_error(name, offset, deleted_count, insertion):
    reader = READERS[name]
    file = build_file(reader, [])
    content = file.serialize()
    corrupted_content = content[:offset] + insertion.encode() + content[offset + deleted_count :]
    try:
        write_and_read(reader, file, corrupted_content)
    except UserError as error:
        assert file.path in str(error)
        assert "\n" not in str(error)


def test_reliability_page_states_the_case_counts():
    page = " ".join((ROOT / "docs/reliability.md").read_text("utf-8").split())
    assert f"{len(VARIANTS)} variants" in page
    assert f"{len(CASES)} combinations" in page
    assert f"{len(VALID_FILES)} more" in page
    assert f"{len(INVALID_FILES)} invalid" in page
