import io
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from seq2seq_jax import UserError, read_pairs
from seq2seq_jax.data.readers import text
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.tokenizer_runtime import split_lines
from seq2seq_jax.tasks.text.formats import RunningTextFormat
from tests.data.support import SAMPLE_CSV, SAMPLE_TSV, read_sources, to_pairs, write_file

# `io.TextIOWrapper` decodes this many bytes at a time.
DECODER_CHUNK_SIZE = 8_192


def read_running_text(path):
    return to_pairs(RunningTextFormat().read_pairs(path, ReadOptions()))


@pytest.mark.parametrize(
    ("declared_encoding", "actual_encoding", "word"),
    [
        ("windows-1252", "cp1252", "œuf"),
        ("latin-1", "latin-1", "été"),
        ("latin_1", "cp1252", "œuf"),
        *((name, "cp932", "①髙") for name in ("cp932", "shift_jis", "sjis")),
        *((name, "cp949", "똠") for name in ("cp949", "euc-kr", "euc_kr")),
        ("cp437", "cp437", "é░"),
        ("iso-2022-kr", "iso2022_kr", "한"),
        ("utf-8-sig", "utf-8", "é"),
        ("utf-8-sig", "utf-8-sig", "é"),
        ("latin-1", "utf-8-sig", "中"),
        ("cp932", "utf-16", "é"),
    ],
)
def test_encoding_is_a_web_or_python_name_unless_there_is_a_bom(
    declared_encoding, actual_encoding, word
):
    path = write_file("a.tsv", f"{word}\tx\n".encode(actual_encoding))
    assert read_pairs(path, ReadOptions(encoding=declared_encoding)) == [(word, "x")]


@pytest.mark.parametrize(
    "encoding", ["latin-99", "hex", "rot13", "replacement", "x-user-defined", ""]
)
def test_name_that_is_no_text_encoding_is_rejected(encoding):
    with pytest.raises(UserError, match="unknown --encoding"):
        read_pairs(write_file("a.tsv", SAMPLE_TSV), ReadOptions(encoding=encoding))


@pytest.mark.parametrize("line_ending", [b"\n", b"\r\n", b"\r"])
def test_decoding_error_names_its_line_beyond_the_first_chunk(line_ending):
    path = write_file("a.txt", (b"abcd" + line_ending) * 5_000 + b"\xff")
    with pytest.raises(UserError, match="line 5001: not utf-8"):
        list(text.read_lines(Path(path)))


def test_lone_cr_ends_a_line_only_in_a_file_without_lf():
    expected = [("a b", "c"), ("d", "e f")]
    write_file("a.en", "a\rb\nd\n")
    write_file("a.de", "c\ne\rf\n")
    assert read_pairs("a.en,a.de") == expected
    assert read_pairs(write_file("a.tsv", "a\rb\tc\r\r\nd\te\rf")) == expected
    assert read_pairs(write_file("a.csv", 'a\rb,"c"\r\r\nd,e\rf\n')) == expected
    assert read_pairs(write_file("mac.csv", '"a\nb",c\rd,"e\nf"\r')) == expected
    assert read_sources("a.en") == ["a b", "d"]
    assert read_running_text("a.en") == [("", "a b"), ("", "d")]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    ending=st.text("aé字\r\n\u2028", max_size=30),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    boundary_offset=st.integers(0, 10),
)
def test_read_lines_matches_split_lines_across_a_chunk_boundary(ending, encoding, boundary_offset):
    filler_length = DECODER_CHUNK_SIZE // (2 if encoding == "utf-16" else 1) - boundary_offset
    for content in (ending, "a" * filler_length + ending):
        path = write_file("a.txt", content.encode(encoding))
        assert list(text.read_lines(Path(path))) == split_lines(content)


def test_reading_leaves_standard_input_open(monkeypatch):
    stdin = io.TextIOWrapper(io.BytesIO(b"a\nb\n"))
    monkeypatch.setattr("sys.stdin", stdin)
    assert list(text.read_lines(text.STANDARD_INPUT)) == ["a", "b"]
    assert not stdin.closed


def test_running_text_keeps_its_whitespace_and_blank_lines():
    path = write_file("a.md", "\ufeff  e\u0301\tb \r\n\r\nc")
    assert read_running_text(path) == [("", "  é\tb "), ("", ""), ("", "c")]


def test_running_text_rejects_a_table():
    with pytest.raises(UserError, match="not a table"):
        read_running_text(write_file("a.csv", SAMPLE_CSV))
