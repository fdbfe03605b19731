"""The `compare` function and subcommand."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.main import run_command
from seq2seq_jax.runs.results import read_test_outputs
from tests.support import PAIRS, assert_close, write_table


@contextlib.contextmanager
def edit_json(path):
    content = json.loads(Path(path).read_text())
    yield content
    Path(path).write_text(json.dumps(content))


@pytest.fixture
def run_with_other_test_data(copied_run):
    with edit_json("run/settings.json") as metadata:
        metadata["data"]["test"] = "0"
    return "run"


def test_compare_rows_match_saved_results(trained_run, multi_seed_run, capsys):
    workdirs = [str(trained_run.directory), str(multi_seed_run.directory)]
    assert run_command(["compare", *workdirs, "--format=jsonl"]) == 0
    single_seed_row, multi_seed_row = map(json.loads, capsys.readouterr().out.splitlines())

    assert single_seed_row["values"].items() <= trained_run.results.items()
    assert single_seed_row["difference"] is None

    over_seeds = multi_seed_run.results["over_seeds"]["exact_match"]
    assert multi_seed_row["seeds"] == 3
    assert multi_seed_row["ensemble"] == multi_seed_run.results["exact_match"]
    assert_close(multi_seed_row["values"]["exact_match"], over_seeds["mean"])
    assert_close(multi_seed_row["interval"], over_seeds["interval"])
    expected_difference = over_seeds["mean"] - trained_run.results["exact_match"]
    assert_close(multi_seed_row["difference"]["value"], expected_difference)


def test_compare_reports_requested_metric(trained_run):
    (row,) = seq2seq_jax.compare([trained_run.directory.path], metric="perplexity").rows
    assert_close(row.values["perplexity"], trained_run.results["perplexity"])


def test_compare_rejects_different_test_data(trained_run, run_with_other_test_data):
    with pytest.raises(UserError, match="tested on different data"):
        seq2seq_jax.compare([trained_run.directory.path, run_with_other_test_data])


def test_compare_evaluates_all_runs_on_test_file(trained_run, run_with_other_test_data):
    test_file = write_table("test.tsv", PAIRS[:9])
    workdirs = [trained_run.directory.path, run_with_other_test_data]
    _, row = seq2seq_jax.compare(workdirs, test=test_file).rows
    assert row.values.items() <= trained_run.evaluate(PAIRS[:9]).items()
    assert row.difference.p == 1


def test_compare_rejects_perplexity_with_different_vocabularies(trained_run, copied_run):
    with edit_json("run/vocabularies.json") as vocabularies:
        vocabularies["target"]["vocabulary"].pop()
    with pytest.raises(UserError, match="different vocabularies"):
        seq2seq_jax.compare([trained_run.directory.path, "run"], metric="perplexity")


def test_compare_reevaluates_run_without_saved_outputs(trained_run, copied_run):
    Path("run/outputs.jsonl").unlink()
    Path("run/counts.json").unlink()
    saved_row, reevaluated_row = seq2seq_jax.compare([trained_run.directory.path, "run"]).rows
    assert reevaluated_row.values == saved_row.values


def test_compare_tests_named_output_file_against_run(trained_run):
    shutil.copytree(trained_run.directory.path, "a=b")  # A path, although it looks like NAME=PATH.
    examples = read_test_outputs(trained_run.directory).examples
    write_table("gold.tsv", [(example.source, example.references[0]) for example in examples[::-1]])

    comparison = seq2seq_jax.compare(["a=b", "Gold & co=gold.tsv"])
    run_row, file_row = comparison.rows
    assert run_row.run == "a=b"
    assert file_row.run == "Gold & co"
    assert file_row.values["exact_match"] == 100
    assert file_row.difference.value == pytest.approx(100 - trained_run.results["exact_match"])
    latex = comparison.table("latex")
    for expected in ("Exact match", r"Gold \& co", r"\textbf{100.00}", r"\textbf{0.00}"):
        assert expected in latex
