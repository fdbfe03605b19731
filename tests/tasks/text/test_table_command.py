"""`predict --format=table`, which copies the rows of the input and adds the outputs."""

from pathlib import Path

import pytest

import seq2seq_jax
from seq2seq_jax.main import run_command
from tests.support import write_table


@pytest.fixture
def predict_table(trained_run, capsys):
    """Returns a function that runs the subcommand with further flags, and returns its output."""

    def run_predict(*flags):
        workdir_flag = f"--workdir={trained_run.directory}"
        assert run_command(["predict", workdir_flag, "--format=table", *flags]) == 0
        return capsys.readouterr().out

    return run_predict


@pytest.mark.parametrize(
    ("file_name", "content", "expected"),
    [
        ("in.txt", "ab\n\nca\n", "ab\tX\n\nca\t'=Y\n"),
        ("in.tsv", "ab\told\tnote\n\nca\t\tz\n", "ab\tX\told\tnote\n\nca\t'=Y\t\tz\n"),
        ("in.tsv", "id\tword\tcount\n1\tab\t7\n", "id\tword\ttarget\tcount\n1\tab\tX\t7\n"),
        ("in.csv", 'target;source\n"a;b";ab\n;ca\n', "target,source\nX,ab\n'=Y,ca\n"),
    ],
)
def test_table_output_preserves_input_rows(predict_table, file_name, content, expected):
    Path(file_name).write_text(content, "utf-8")
    lexicon_file = write_table("lexicon.tsv", [("ab", "X"), ("ca", "=Y")])
    assert predict_table(f"--input={file_name}", f"--lexicon={lexicon_file}") == expected


def test_table_output_keeps_ignored_column_and_can_be_scored(predict_table):
    Path("in.csv").write_text("17,-ab\n")
    lexicon_file = write_table("lexicon.tsv", [("-ab", "-ba")])
    table = predict_table("--input=in.csv", f"--lexicon={lexicon_file}", "--columns=source:2")
    assert table == "17,-ab,'-ba\n"

    Path("out.csv").write_text(table.removeprefix("17,"))
    assert seq2seq_jax.evaluate_outputs("out.csv", lexicon_file)["exact_match"] == 100
