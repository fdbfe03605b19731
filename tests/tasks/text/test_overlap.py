"""The detection and reporting of test examples that are also in the training data."""

import json
from pathlib import Path

import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax import Settings
from seq2seq_jax.config import override_settings
from seq2seq_jax.data.examples import Example
from seq2seq_jax.main import run_command
from seq2seq_jax.runs.metadata import find_split_file
from seq2seq_jax.runs.results import read_test_outputs
from seq2seq_jax.tasks.text.modality import Modality, RunningTextModality
from seq2seq_jax.tasks.text.overlap import OverlapDetector
from tests.support import PAIRS, TINY_SETTINGS, WORDS, assert_close, write_table

INCORRECT_TARGET = "c" * 9
OVERLAP_MESSAGE = (
    "4 of 6 rows have a source that is in the training data; on the others, exact_match is 50.00"
)


@pytest.fixture(scope="module")
def unseen_pairs(trained_run):
    """Two pairs from the test split, of which the run predicts only the first."""
    first, second, *_ = read_test_outputs(trained_run.directory).examples
    (prediction,) = trained_run.predict([first.source])
    return [(first.source, prediction), (second.source, INCORRECT_TARGET)]


@pytest.fixture
def overlapping_file(trained_run, unseen_pairs):
    """A test file with four training sources, followed by `unseen_pairs`."""
    held_out_sources = set()
    for split_name in ("dev", "test"):
        pairs = seq2seq_jax.read_pairs(find_split_file(trained_run.directory, split_name))
        held_out_sources.update(pair.source for pair in pairs)
    train_sources = [source for source, _ in PAIRS if source not in held_out_sources]
    seen_pairs = [(source, INCORRECT_TARGET) for source in train_sources[:4]]
    return write_table("test.tsv", seen_pairs + unseen_pairs)


def find_seen(modality_type, overrides, train, test):
    settings = override_settings(Settings(), overrides)
    overlap = OverlapDetector(settings, modality_type.from_settings(settings))
    train_hashes = overlap.compute_train_hashes(overlap.hash_examples(train))
    return overlap.find_seen_sources(test, train_hashes).tolist()


def test_seen_source_ignores_target_but_not_features():
    is_seen = find_seen(
        Modality,
        {"data.lowercase": True, "data.features": True},
        train=[Example("paris", "a", features="N;SG")],
        test=[
            Example("Paris", "b", features="N|SG"),
            Example("paris", "b", features="N;PL"),
            Example("rome", "b", features="N;SG"),
        ],
    )
    assert is_seen == [True, False, False]


def test_seen_line_of_words_ignores_spacing():
    is_seen = find_seen(
        RunningTextModality,
        {"data.form": "text", "data.target_tokens": "word"},
        train=[Example("", "to be"), Example("", "")],
        test=[Example("", " to  be "), Example("", "to bee"), Example("", "")],
    )
    assert is_seen == [True, False, False]


def test_held_out_test_split_has_no_overlap(trained_run, unseen_pairs):
    overlap = trained_run.results["overlap"]
    assert overlap["seen"] == 0
    assert overlap["unseen"]["exact_match"] == trained_run.results["exact_match"]
    assert trained_run.evaluate(unseen_pairs)["overlap"]["seen"] == 0


def test_evaluate_reports_overlap(trained_run, copied_run, overlapping_file, unseen_pairs, capsys):
    assert run_command(["evaluate", "--workdir=run", f"--test={overlapping_file}"]) == 0
    captured = capsys.readouterr()
    overlap = json.loads(captured.out)["overlap"]
    assert overlap["seen"] == 4
    assert overlap["of"] == 6
    assert f"warning: {OVERLAP_MESSAGE}" in captured.err
    assert_close(overlap["unseen"]["perplexity"], trained_run.evaluate(unseen_pairs)["perplexity"])


def test_compare_reports_overlap(copied_run, overlapping_file):
    comparison = seq2seq_jax.compare(["run"], test=overlapping_file)
    (row,) = comparison.rows
    assert row.seen == 4
    assert row.unseen == 50
    assert "unseen" in comparison.table().splitlines()[0]


def test_html_report_shows_overlap(copied_run, overlapping_file):
    report_path = seq2seq_jax.write_report("run", test=overlapping_file)
    assert OVERLAP_MESSAGE in report_path.read_text("utf-8")


def test_overlap_is_unknown_without_training_hashes(copied_run, overlapping_file, unseen_pairs):
    Path("run/trained_on.bin").unlink()
    assert seq2seq_jax.load("run").evaluate(unseen_pairs)["overlap"] is None
    (row,) = seq2seq_jax.compare(["run"], test=overlapping_file).rows
    assert row.seen is None
    assert row.unseen is None


def test_running_text_overlap_counts_lines():
    seen_lines = WORDS[58:60]
    run = seq2seq_jax.train(
        "lm",
        train=[*WORDS[:60], ""],
        dev=["cc"],
        test=[*seen_lines, *WORDS[60:62], ""],
        workdir="run",
        settings=TINY_SETTINGS | {"train.steps": 2, "data.window": 8},
    )
    overlap = run.results["overlap"]
    assert overlap["compared"] == "lines"
    assert overlap["seen"] == 2
    assert overlap["of"] == 5

    # The test split has 21 tokens, including line breaks, and the seen lines are the first 10.
    unseen_nll = 21 * run.results["loss"] - 10 * run.evaluate(seen_lines)["loss"]
    assert_close(overlap["unseen"]["perplexity"], np.exp(unseen_nll / 11))
