import io

import pytest

from seq2seq_jax import UserError
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.main import run_command
from tests.data.support import SAMPLE_CSV, SAMPLE_JSONL, SAMPLE_TSV, read_sources, write_file
from tests.support import WORDS


def test_each_line_is_one_source():
    path = write_file("a.txt", '\ufeffa\r\n\n   \nb\u2028c\n"d\ne\tf\x0cg\nlast')
    assert read_sources(path) == ["a", "", "", "b c", '"d', "e f g", "last"]


def test_table_gives_its_source_column():
    path = write_file("a.tsv", SAMPLE_TSV.replace("\n", "\n\n", 1))
    assert read_sources(path) == ["été", "", "007", "#x"]
    assert read_sources(path, ReadOptions({"source": 2})) == ["e t e", "", "null", "ʃ a"]
    assert read_sources(write_file("a.csv", "source,target\n" + SAMPLE_CSV)) == ["été", "007", "#x"]
    assert read_sources(write_file("a.jsonl", SAMPLE_JSONL)) == ["été", "007", "#x"]


@pytest.mark.parametrize(
    ("content", "message"), [("go\nsee\n", "line 1.*source, features"), ("go\tV\nsee\n", "line 2")]
)
def test_line_without_features_is_rejected(content, message):
    with pytest.raises(UserError, match=message):
        read_sources(write_file("a.txt", content), features=True)


class ShortReadStream(io.BytesIO):
    """Returns at most 64 bytes per read, as a slow pipe does."""

    def readinto(self, buffer):
        return super().readinto(memoryview(buffer)[:64])


def test_predict_prints_outputs_before_reading_all_input(
    trained_run, small_chunks, monkeypatch, capsys
):
    lines = [*WORDS[:30], "a" * 10_001, *WORDS * 100]
    stdin = io.TextIOWrapper(ShortReadStream("\n".join(lines).encode()))
    monkeypatch.setattr("sys.stdin", stdin)
    assert run_command(["predict", f"--workdir={trained_run.directory}"]) == 2
    output = capsys.readouterr()
    assert output.out.splitlines() == trained_run.predict(WORDS[:24])
    assert "source 31 has 10,001 tokens" in output.err
    assert stdin.buffer.tell() < 11_000


def test_tab_indentation_does_not_make_a_table():
    assert read_sources(write_file("a.txt", "\tOne.\n\tTwo.\n")) == ["One.", "Two."]
