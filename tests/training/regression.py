"""A trainer for linear regression, which compiles quickly."""

import itertools

import flax.linen as nn
import numpy as np
import optax

from seq2seq_jax.runs.checkpoints import CheckpointManager
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.training.train_step import LossOutput
from seq2seq_jax.training.trainer import Trainer, TrainerConfig

TRUE_KERNEL = np.array([[2.0], [-3.0]], np.float32)


def generate_regression_batches(batch_sizes=(16,)):
    random = np.random.default_rng(0)
    for batch_size in itertools.cycle(batch_sizes):
        inputs = random.normal(size=(batch_size, 2)).astype(np.float32)
        yield {"inputs": inputs, "targets": inputs @ TRUE_KERNEL}


def create_regression_trainer(workdir, steps, batches=None, seed=0):
    """Returns a trainer that uses no model, loss, data or task of this library."""
    model = nn.Dense(1)
    dev_batch = next(generate_regression_batches())

    def compute_loss(variables, batch, context):
        predictions = model.apply(variables, batch["inputs"])
        return LossOutput(optax.squared_error(predictions, batch["targets"]).mean())

    return Trainer(
        init_fn=lambda rng: model.init(rng, dev_batch["inputs"]),
        loss_fn=compute_loss,
        optimizer=optax.sgd(0.05, momentum=0.5),
        batches=generate_regression_batches() if batches is None else batches,
        evaluate=lambda variables: {"loss": compute_loss(variables, dev_batch, None).loss},
        checkpoints=CheckpointManager(RunDirectory(workdir)),
        config=TrainerConfig(steps=steps, eval_every=30, log_every=10),
        seed=seed,
    )
