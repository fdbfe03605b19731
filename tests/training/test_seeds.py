"""Several seeds in one compiled program, and their ensemble."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.training.trainer import Trainer
from tests.support import (
    PAIRS,
    TINY_SETTINGS,
    assert_close,
    read_logged_metrics,
    snapshot_directory,
)
from tests.training.support import interrupt_before_save, read_numeric_metrics, train_tiny_run

pytestmark = pytest.mark.slow


def test_each_seed_matches_its_separate_run(multi_seed_run, trained_run):
    separate_runs = (trained_run, train_tiny_run(seed=1))
    for member, separate_run in zip(multi_seed_run.members[:2], separate_runs, strict=True):
        assert_close(member.weights, separate_run.weights, 2e-3)
        assert_close(
            read_numeric_metrics(member.directory.path),
            read_numeric_metrics(separate_run.directory.path),
            2e-3,
        )
        assert member.results["best_step"] == separate_run.results["best_step"]
        assert_close(seq2seq_jax.load(member.directory.path).weights, member.weights, 0)
    assert len({member.results["loss"] for member in multi_seed_run.members}) == 3


@pytest.fixture(scope="module")
def loaded_ensemble(multi_seed_run):
    return seq2seq_jax.load(multi_seed_run.directory.path)


def test_results_have_confidence_interval_over_seeds(multi_seed_run, loaded_ensemble):
    losses = [member.results["loss"] for member in loaded_ensemble.members]
    summary = loaded_ensemble.results["over_seeds"]["loss"]
    assert summary["each"] == losses
    assert loaded_ensemble.results == multi_seed_run.results
    expected_interval = scipy.stats.ttest_1samp(losses, 0).confidence_interval()
    assert_close(summary["interval"], list(expected_interval))


def test_seed_ensemble_averages_probabilities(loaded_ensemble):
    # An empty target is one decoder step, so its probability is the mean of the members'.
    member_scores = [member.score(["abc"], [""]) for member in loaded_ensemble.members]
    assert_close(np.exp(loaded_ensemble.score(["abc"], [""])), np.exp(member_scores).mean(axis=0))


def test_seed_ensemble_search_matches_its_score(loaded_ensemble):
    (best,) = loaded_ensemble.search(["abc"], beam=3)[0]
    assert_close(best.log_prob, loaded_ensemble.score(["abc"], [best.text])[0])


def test_seed_ensemble_concatenates_encodings(loaded_ensemble):
    assert loaded_ensemble.encode(["abc"]).shape == (1, 3 * TINY_SETTINGS["model.hidden"])


def test_early_stopped_seed_is_unchanged_while_others_continue(monkeypatch):
    run_evaluation = Trainer.run_evaluation

    def evaluate_and_stop_seed_1(trainer, state):
        metrics = run_evaluation(trainer, state)
        trainer.progress.evaluations_since_best = 99 if trainer.seed == 1 else 0
        return metrics

    monkeypatch.setattr(Trainer, "run_evaluation", evaluate_and_stop_seed_1)
    run = train_tiny_run(seeds=3)
    assert [member.results["steps"] for member in run.members] == [60, 20, 60]
    assert read_logged_metrics("run/seed_1")[-1]["step"] == 20


def test_run_interrupted_between_seeds_checkpoints_resumes(multi_seed_run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_before_save(patch, lambda step, name: (step, name) == (40, "seed_1"))
        train_tiny_run(seeds=3)
    assert_close(train_tiny_run(seeds=3).weights, multi_seed_run.weights, 2e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "a run with --seeds=3"),
        ({"seeds": 3, "workdir": "single"}, "a run with one seed"),
        ({"seeds": 3, "seed": 5}, r"seed=0 \(not 5\)"),
        ({"seeds": 3, "train": PAIRS[1:]}, "other train data"),
        ({"seeds": 0}, "from 1 to 100"),
    ],
)
def test_mismatched_seeds_cannot_continue_run(multi_seed_run, trained_run, arguments, message):
    shutil.copytree(multi_seed_run.directory.path, "run")
    shutil.copytree(trained_run.directory.path, "single")
    Path("run/report.html").write_text("still valid")
    snapshot = snapshot_directory(".")
    with pytest.raises(UserError, match=message):
        train_tiny_run(**arguments)
    assert snapshot_directory(".") == snapshot


def test_finished_seeds_are_unchanged_by_repeating_or_adding_seed(multi_seed_run):
    shutil.copytree(multi_seed_run.directory.path, "run")
    Path("run/report.html").write_text("still valid")
    snapshot = snapshot_directory(".")
    assert train_tiny_run(seeds=3).results == multi_seed_run.results
    assert snapshot_directory(".") == snapshot

    first_seed_snapshot = snapshot_directory("run/seed_0")
    assert train_tiny_run(seeds=4).results["seeds"] == [0, 1, 2, 3]
    assert snapshot_directory("run/seed_0") == first_seed_snapshot


def test_extending_one_seed_invalidates_ensemble_results(multi_seed_run, capsys):
    shutil.copytree(multi_seed_run.directory.path, "run")
    train_tiny_run({"train.steps": 70}, seed=1, workdir="run/seed_1")
    assert not seq2seq_jax.load("run").results
    assert train_tiny_run(seeds=3).results["steps"] == 70
    assert "trained unequally" in capsys.readouterr().err
