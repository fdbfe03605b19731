"""Automatic settings, and the number of steps in an epoch."""

import itertools
import sys

import pytest

import seq2seq_jax
from seq2seq_jax import Settings, TrainSettings
from seq2seq_jax.data.batching import DatasetSize
from seq2seq_jax.training.defaults import resolve_settings
from tests.support import PAIRS
from tests.training.support import train_tiny_run


def test_defaults_scale_with_dataset_size():
    small = resolve_settings(Settings(), DatasetSize(500, 10))
    large = resolve_settings(Settings(), DatasetSize(500_000, 10))
    assert (small.train.batch_size, large.train.batch_size) == (16, 128)
    assert 1_000 < small.train.steps < large.train.steps
    assert 3 < large.train.steps * 128 / 500_000 < 10
    assert small.model.dropout > large.model.dropout
    assert small.train.weight_decay > large.train.weight_decay


def test_resolved_settings_do_not_change():
    settings = resolve_settings(Settings(), DatasetSize(500, 10))
    assert resolve_settings(settings, DatasetSize(10**6, 10)) == settings


@pytest.mark.parametrize(
    "batch_settings",
    [{"batch_size": 50}, {"batch_tokens": 500}, {"batch_size": 10, "accumulate": 5}],
)
def test_epochs_give_same_steps_for_equivalent_batch_settings(batch_settings):
    settings = Settings(train=TrainSettings(epochs=3, **batch_settings))
    assert resolve_settings(settings, DatasetSize(1_000, 10)).train.steps == 60


@pytest.mark.slow
def test_long_pairs_do_not_shrink_the_batch(monkeypatch):
    # A microbatch holds four pairs of five source and five target positions.
    monkeypatch.setattr("seq2seq_jax.data.batching.MAX_POSITIONS", 40)
    overrides = {"train.steps": None, "train.epochs": 2, "train.max_buckets": 1}
    run = train_tiny_run(overrides | {"train.batch_size": 20}, dev=PAIRS[:3])
    assert run.results["steps"] == 2 * len(PAIRS) / 20


@pytest.mark.slow
def test_epochs_are_exact_when_they_add_bucket(monkeypatch):
    monkeypatch.setattr(
        "seq2seq_jax.training.job.train_seeds", lambda trainers, _: sys.exit(trainers[0])
    )
    words = ["".join(letters) for letters in itertools.product("abcd", repeat=4)]
    long_words = [word + "a" * 15 for word in words[:35]]
    with pytest.raises(SystemExit) as exit_info:
        seq2seq_jax.train(
            train=[(word, word) for word in words[:65] + long_words],
            dev=[("dd", "d")],
            test=[("d", "d")],
            settings={"train.epochs": 90, "train.batch_size": 32},
            workdir="run",
        )
    trainer = exit_info.value.code
    assert len(trainer.batches.buckets) == 2
    assert trainer.config.steps == 90 * (3 + 2)


@pytest.mark.slow
def test_epochs_are_exact_when_batch_size_does_not_divide_dataset():
    run = train_tiny_run({"train.steps": None, "train.epochs": 7, "train.batch_size": 19})
    assert run.results["steps"] == 7 * 6  # Five batches of 19 hold only 95 of the 96 pairs.
