"""Matching the output file of an external system with the test examples."""

import json
from pathlib import Path

import pytest

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.main import run_command
from tests.support import write_table


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("x\nx\nno\nz\n", id="lines"),
        pytest.param("x\nx\n\nno\nz\n", id="lines_with_blank_row"),
        pytest.param("c\tz\na\tx\nb\tno\n", id="table"),
        pytest.param("source\toutput\nb\tno\nc\tz\na\tx\n", id="table_with_header"),
    ],
)
@pytest.mark.parametrize(
    ("flags", "expected_count", "expected_accuracy"),
    [
        pytest.param([], 4, 50, id="by_row"),
        pytest.param(["--experiment=g2p"], 3, pytest.approx(200 / 3), id="by_source"),
    ],
)
def test_output_file_is_counted_like_a_run(
    capsys, content, flags, expected_count, expected_accuracy
):
    Path("test.tsv").write_text("a\tx\na\ty\n\nb\ty\nc\tz\n")
    Path("outputs.txt").write_text(content)
    assert run_command(["evaluate", "--outputs=outputs.txt", "--test=test.tsv", *flags]) == 0
    results = json.loads(capsys.readouterr().out)
    assert results["count"] == expected_count
    assert results["exact_match"] == expected_accuracy


def test_empty_output_does_not_shift_later_lines():
    test_file = write_table("test.tsv", [("a", "x"), ("a", "y"), ("b", "y"), ("c", "z")])
    # If the blank line were dropped, the three remaining lines would all be correct.
    Path("outputs.txt").write_text("x\ny\n\nz\n")
    results = seq2seq_jax.evaluate_outputs("outputs.txt", test_file, experiment="g2p")
    assert results["exact_match"] == pytest.approx(200 / 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [("x\n", "has 1 line, but"), ("a\tx\n", "no row for"), ("a,x\nb,y\n", "start with their")],
)
def test_mismatched_output_file_is_rejected(content, message):
    test_file = write_table("test.tsv", [("a", "x"), ("b", "y")])
    Path("outputs.txt").write_text(content)
    with pytest.raises(UserError, match=message):
        seq2seq_jax.evaluate_outputs("outputs.txt", test_file)
