"""Helpers for tests that train a tiny run, or call the train step directly."""

from pathlib import Path

import jax
import numpy as np

import seq2seq_jax
from seq2seq_jax import Settings
from seq2seq_jax.config import override_settings
from seq2seq_jax.data.batching import Batch, DatasetSize
from seq2seq_jax.data.sequences import Sequences
from seq2seq_jax.marks import END
from seq2seq_jax.models.factory import build_model
from seq2seq_jax.training.defaults import resolve_settings
from seq2seq_jax.training.losses import create_train_step
from seq2seq_jax.training.state_io import AsyncSaver
from tests.support import PAIRS, TINY_SETTINGS, create_random_variables, read_logged_metrics

VOCABULARY_SIZE = 8
MAX_LENGTH = 5
SEQUENCES = Sequences.from_ids([[4, END], [5, 6, 7, 4, END], [6, 6, END]])


def train_tiny_run(overrides=None, **arguments):
    """Trains the run of the `trained_run` fixture in ./run, with any changes."""
    defaults = {"train": PAIRS, "workdir": "run", "settings": TINY_SETTINGS | (overrides or {})}
    return seq2seq_jax.train(**defaults | arguments)


def interrupt_before_save(monkeypatch, should_interrupt):
    """Raises `KeyboardInterrupt` before a checkpoint for which `should_interrupt(step, name)`.

    `name` is that of the run directory, such as "seed_1". All earlier checkpoints are committed.
    """
    save = AsyncSaver.save

    def save_or_interrupt(saver, requests):
        for request in requests:
            checkpoints, _, progress = request
            if should_interrupt(progress.step, checkpoints.directory.location.name):
                saver.wait()
                raise KeyboardInterrupt
            save(saver, [request])

    monkeypatch.setattr(AsyncSaver, "save", save_or_interrupt)


def list_checkpoint_steps(workdir="run"):
    return sorted(int(path.name) for path in Path(workdir, "checkpoints").iterdir())


def read_numeric_metrics(workdir):
    """Returns the logged rows without their split, for `assert_close`."""
    return [
        {name: value for name, value in row.items() if name != "split"}
        for row in read_logged_metrics(workdir)
    ]


def make_copy_batch(example_indices):
    """Returns a batch whose sources and targets are both these rows of `SEQUENCES`."""
    padded = SEQUENCES.pad_batch(np.array(example_indices), MAX_LENGTH)
    return Batch(source=padded, target=padded)


def create_tiny_model(overrides):
    """Returns resolved settings, their model, and random variables in NumPy."""
    settings = override_settings(Settings(), TINY_SETTINGS | {"model.cell": "rnn"} | overrides)
    settings = resolve_settings(settings, DatasetSize(example_count=100, mean_length=MAX_LENGTH))
    model = build_model(settings.model, VOCABULARY_SIZE, VOCABULARY_SIZE, {})
    batch = make_copy_batch([0])
    params = create_random_variables(model, *batch.source, batch.target.values)["params"]
    return settings, model, {"params": params}


def create_step_and_state(overrides):
    """Returns the train step of a tiny model, and its initial state in NumPy."""
    settings, model, variables = create_tiny_model(overrides)
    train_step = create_train_step(model, settings)
    return train_step, jax.device_get(train_step.init_state(variables))
