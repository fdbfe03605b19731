"""Checkpoints are written while training continues. test_multihost.py has several hosts."""

import dataclasses
import threading

import jax
import pytest

from seq2seq_jax import UserError
from seq2seq_jax.runs import array_io
from seq2seq_jax.training.trainer import Trainer
from tests.support import assert_close
from tests.training.regression import create_regression_trainer
from tests.training.support import list_checkpoint_steps

TIMEOUT_SECONDS = 60


def test_delayed_write_saves_state_from_before_later_steps(monkeypatch):
    has_trained_further = threading.Event()
    start_write = array_io.start_write
    write_train_metrics = Trainer.write_train_metrics

    def start_delayed_write(path, tree):
        def write_after_further_steps():
            assert has_trained_further.wait(TIMEOUT_SECONDS)
            start_write(path, tree)()

        return write_after_further_steps

    def write_and_notify(trainer):
        if trainer.progress.step == 4:
            has_trained_further.set()
        return write_train_metrics(trainer)

    monkeypatch.setattr(array_io, "start_write", start_delayed_write)
    monkeypatch.setattr(Trainer, "write_train_metrics", write_and_notify)
    trainer = create_regression_trainer("run", steps=4)
    trainer.config = dataclasses.replace(trainer.config, eval_every=2)
    evaluated_variables = []  # They must also survive the donation of the state.
    trainer.evaluate = lambda variables: evaluated_variables.append(variables) or {"loss": 1.0}
    trainer.train()

    for step, variables in zip((2, 4), evaluated_variables, strict=True):
        assert_close(trainer.checkpoints.restore_variables(step, variables), variables, 0)
    first, second = jax.device_get(evaluated_variables)
    assert (first["params"]["kernel"] != second["params"]["kernel"]).all()


def test_failed_background_write_stops_training_and_leaves_no_file(monkeypatch):
    def raise_no_space(path):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(array_io, "finalize_write", raise_no_space)
    trainer = create_regression_trainer("run", steps=90)
    with pytest.raises(UserError, match="cannot write checkpoints/30 in run: No space left"):
        trainer.train()
    assert trainer.progress.step <= 60
    assert list_checkpoint_steps() == []
