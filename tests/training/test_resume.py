"""Resuming a run, and the changes that resuming allows."""

from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import seq2seq_jax
from seq2seq_jax import UserError
from tests.support import (
    PAIRS,
    assert_close,
    read_logged_metrics,
    requires_determinism,
    snapshot_directory,
)
from tests.training.support import interrupt_before_save, list_checkpoint_steps, train_tiny_run


def read_latest_checkpoint(workdir):
    path = Path(workdir, "checkpoints", str(list_checkpoint_steps(workdir)[-1])).resolve()
    return [ocp.StandardCheckpointer().restore(path / item) for item in ("weights", "training")]


@pytest.mark.slow
@requires_determinism
@pytest.mark.parametrize("interrupt_step", [20, 40], ids=["no checkpoint", "one checkpoint"])
def test_resumed_run_equals_uninterrupted_run(trained_run, monkeypatch, interrupt_step):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_before_save(patch, lambda step, _: step == interrupt_step)
        train_tiny_run()
    assert read_logged_metrics("run")[-1]["step"] == interrupt_step
    assert train_tiny_run().results == trained_run.results
    assert read_logged_metrics("run") == read_logged_metrics(trained_run.directory.path)
    jax.tree.map(
        np.testing.assert_array_equal,
        read_latest_checkpoint("run"),
        read_latest_checkpoint(trained_run.directory.path),
    )


def test_finished_run_is_unchanged_by_same_data_in_another_format(trained_run, copied_run, capsys):
    snapshot = snapshot_directory("run")
    rows = "".join(f"{source};{target}\r\n" for source, target in PAIRS)
    Path("other.csv").write_text("source;target\n" + rows)
    assert train_tiny_run(train="other.csv").results == trained_run.results
    assert "has finished" in capsys.readouterr().err
    assert snapshot_directory("run") == snapshot


def test_finished_run_keeps_its_max_buckets(copied_run, capsys):
    assert train_tiny_run({"train.max_buckets": 7}).results["steps"] == 60
    assert "has finished, so it keeps its train.max_buckets" in capsys.readouterr().err
    assert seq2seq_jax.load("run").settings.train.max_buckets == 6


@pytest.mark.slow
def test_extended_run_logs_changes_and_keeps_schedule_length(copied_run, capsys):
    run = train_tiny_run({"train.steps": 70, "train.horizon": None, "train.learning_rate": 0.01})
    assert "changed train.steps: 60 -> 70" in capsys.readouterr().err
    assert (run.results["steps"], run.settings.train.horizon) == (70, 60)
    assert_close(read_logged_metrics("run")[-2]["learning_rate"], 0.01 * 0.02, 1e-8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": PAIRS[1:]}, "other train data"),
        ({"seed": 1}, r"seed=0 \(not 1\).*run_2"),
        ({"overrides": {"model.hidden": 8}}, r"model.hidden=16 \(not 8\)"),
        ({"overrides": {"train.horizon": 99}}, "train.horizon=60"),
    ],
)
def test_other_data_or_settings_cannot_continue_run(copied_run, arguments, message):
    snapshot = snapshot_directory("run")
    with pytest.raises(UserError, match=message):
        train_tiny_run(**arguments)
    assert snapshot_directory("run") == snapshot
