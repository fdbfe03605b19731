"""Whole runs: what they write and log, and what they reject."""

import gzip
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from seq2seq_jax import UserError, read_pairs
from seq2seq_jax.runs.directory import RunDirectory
from tests.support import (
    IS_CPU,
    PAIRS,
    assert_contains_items,
    read_logged_metrics,
    snapshot_directory,
)
from tests.training.support import (
    train_tiny_run,
)


def test_training_logs_train_and_dev_rows(trained_run):
    path = trained_run.directory.path
    rows = read_logged_metrics(path)
    expected = [(10, "train"), (20, "train"), (20, "dev"), (30, "train")]
    assert [(row["step"], row["split"]) for row in rows[:4]] == expected
    assert b"dev/exact_match" in next((path / "tensorboard").iterdir()).read_bytes()


def test_training_lowers_dev_loss(trained_run):
    rows = read_logged_metrics(trained_run.directory.path)
    uniform_loss = np.log(4)  # Three letters and EOS.
    assert rows[-1]["loss"] < min(rows[2]["loss"], uniform_loss * 2 / 3)


def test_results_match_evaluation_of_saved_test_split(trained_run):
    metrics = trained_run.evaluate(read_pairs(trained_run.directory.path / "splits/test.jsonl"))
    assert_contains_items(metrics, trained_run.results)
    assert trained_run.results["split"] == "test"
    assert metrics["count"] == len(PAIRS) // 10


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.hiden": 8}, "did you mean 'model.hidden'"),
        ({"model.attention": "addative"}, "did you mean 'additive'"),
        ({"model.hidden": 7}, "must be even"),
        ({"model.reverse_source": True}, "requires --set model.bidirectional=false"),
        ({"model.decoder": "plain", "model.bridge": False}, "never see the source"),
        ({"model.decoder": "transformer", "model.heads": 3}, "divisible by model.heads=3"),
        ({"model.decoder": "context", "model.copy": True}, "with attention"),
        ({"model.decoder": "plain", "decode.unknown": "replace"}, "with attention"),
        ({"model.decoder": "tagger", "model.encoder": "none"}, "an encoder"),
        ({"model.decoder": "classifier"}, "has 2 labels for 2 tokens"),
        ({"data.form": "text"}, "--experiment=lm"),
        ({"data.features": True}, "a tab and its features"),
        ({"data.padding": "a"}, "data.padding='a' may only end a text"),
    ],
)
def test_invalid_setting_leaves_run_unchanged(copied_run, overrides, message):
    snapshot = snapshot_directory("run")
    with pytest.raises(UserError, match=message):
        train_tiny_run(overrides)
    assert snapshot_directory("run") == snapshot


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": {"target": "whole"}}, "not labels"),
        ({"train": "missing.tsv"}, "cannot read missing.tsv"),
        ({"tokens": {"target": "word"}}, "--tokens=target:char"),
        ({"test": [("a" * 10_001, "a")]}, "test source 1 has 10,001 tokens"),
    ],
)
def test_invalid_argument_leaves_run_unchanged(copied_run, arguments, message):
    snapshot = snapshot_directory("run")
    with pytest.raises(UserError, match=message):
        train_tiny_run(**arguments)
    assert snapshot_directory("run") == snapshot


@pytest.mark.parametrize("file_name", ["thesis.txt", "settings.json"])
def test_workdir_with_foreign_files_is_rejected(file_name):
    Path("run").mkdir()
    Path("run", file_name).write_text("{}")
    with pytest.raises(UserError, match="--workdir"):
        train_tiny_run()
    assert [path.name for path in Path("run").iterdir()] == [file_name]


def test_locked_workdir_is_rejected(copied_run):
    with RunDirectory("run").lock(), pytest.raises(UserError, match="another process is training"):
        train_tiny_run()


@pytest.mark.parametrize(("path", "value"), [("model.positions", "rotary"), ("train.epochs", 3)])
def test_unused_setting_is_rejected_before_any_write(path, value):
    with pytest.raises(UserError, match=f"{path}={value}.* has no effect without"):
        train_tiny_run({path: value})
    assert not list(Path().iterdir())


def test_train_split_without_usable_pair_is_rejected():
    with pytest.raises(UserError, match="nothing is left"):
        train_tiny_run(train=[("a", "")], dev=PAIRS)


def test_unusable_pairs_are_reported_in_train_and_kept_in_dev(capsys):
    unusable_pairs = [("a" * 9, "b"), ("b", "c" * 9), ("", "a")]
    run = train_tiny_run(
        {"data.max_length": 8, "train.steps": 1}, train=PAIRS + unusable_pairs, dev=unusable_pairs
    )
    stderr = capsys.readouterr().err
    assert "2 pairs longer than data.max_length=8" in stderr
    assert "1 pair with an empty side" in stderr
    assert (run.results["split"], run.results["count"]) == ("dev", 3)


@pytest.mark.slow
def test_shared_embeddings_use_one_vocabulary():
    pairs = [(source, target.upper()) for source, target in PAIRS]
    run = train_tiny_run({"model.share_embeddings": True, "train.steps": 1}, train=pairs)
    assert run.source.vocabulary == run.target.vocabulary == tuple("ABCabc")


@pytest.fixture(scope="module")
def profiled_bfloat16_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bfloat16")
    run = train_tiny_run(
        {"train.precision": "bfloat16"}, workdir=directory / "run", profile=directory / "trace"
    )
    return run, directory / "trace"


@pytest.mark.slow
def test_mixed_precision_keeps_float32_params_and_similar_loss(trained_run, profiled_bfloat16_run):
    run, _ = profiled_bfloat16_run
    assert {param.dtype.name for param in jax.tree.leaves(run.weights)} == {"float32"}
    assert 0 < abs(run.results["loss"] - trained_run.results["loss"]) < 0.1


@pytest.mark.slow
def test_profile_contains_train_step_kernels(profiled_bfloat16_run):
    _, trace_directory = profiled_bfloat16_run
    (trace_file,) = trace_directory.rglob("perfetto_trace.json.gz")
    kernel_name = b"dot" if IS_CPU else b"fusion"  # A GPU's matmuls have cuBLAS's names.
    assert kernel_name in gzip.decompress(trace_file.read_bytes())


def test_dataset_summary_is_logged_before_training(capsys, monkeypatch):
    monkeypatch.setattr("seq2seq_jax.training.job.train_seeds", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        train_tiny_run(
            train=[("ab", "ba"), ("abc", "c")], dev=[("ab", "b"), ("bx", "b")], test=[("c", "y")]
        )
    lines = capsys.readouterr().err.splitlines()
    assert [line for line in lines if "outside the vocabulary" not in line] == [
        "pairs: 2 train, 2 dev, 1 test",
        "source: 3 symbols by char, lengths 2 to 3, such as a|b",
        "target: 3 symbols by char, lengths 1 to 2, such as b|a",
        "dev: out of vocabulary: 25% of source tokens, 0% of target tokens",
        "warning: train also contains 1 dev source",
        "test: out of vocabulary: 0% of source tokens, 100% of target tokens; "
        "no source is also in train",
    ]
