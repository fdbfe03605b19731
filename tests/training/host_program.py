"""What each of two hosts runs for test_multihost.py. One process serves several tests.

`first` trains without interruption, injects errors, and is then killed while it trains again.
`resume` continues that last run. Each host writes what it observed to a JSON file.
"""

import dataclasses
import itertools
import json
import signal
from pathlib import Path
from unittest import mock

import jax

import seq2seq_jax
from seq2seq_jax.data.batching import STEPS_PER_CALL
from seq2seq_jax.runs import array_io
from seq2seq_jax.tasks.text.batch_decoder import BatchDecoder
from tests.support import PAIRS, TINY_SETTINGS
from tests.training.regression import create_regression_trainer

SETTINGS = TINY_SETTINGS | {
    "model.encoder": "transformer",
    "model.decoder": "transformer",
    "model.embedding": 16,
    "model.heads": 2,
    "train.steps": 4,
    "train.eval_every": 2,
    "train.log_every": 1,
    "train.learning_rate": 0.003,
    "train.batch_size": 16,
    "train.max_buckets": 1,
    "decode.beam": 1,
}
SHARDED_SETTINGS = SETTINGS | {"train.shard": True, "train.tensor_parallel": 2}
# More than one batch, so that each host has a share.
DEV_PAIRS = [("".join(word), "".join(word[::-1])) for word in itertools.product("abc", repeat=5)]


def train_run(workdir, settings, **arguments):
    return seq2seq_jax.train(
        train=PAIRS, dev=DEV_PAIRS, test=DEV_PAIRS, workdir=workdir, settings=settings, **arguments
    )


def train_and_count_decoded_queries():
    with mock.patch.object(
        BatchDecoder, "_dispatch", autospec=True, side_effect=BatchDecoder._dispatch
    ) as dispatch:
        run = train_run("uninterrupted", SHARDED_SETTINGS)
    query_count = sum(len(call.args[-1].bucket.example_indices) for call in dispatch.call_args_list)
    return {"query_count": query_count, "results": run.results, "output": run.predict(["abc"])}


def collect_error_messages():
    """Makes one host fail at a time, and returns the error that this host raises for each."""

    def fail_on_host(host, function):
        def call_or_fail(*args):
            if jax.process_index() == host:
                raise OSError("injected")
            return function(*args)

        return call_or_fail

    def start_failing_write(path, tree):
        return fail_on_host(1, start_write(path, tree))

    start_write = array_io.start_write
    trainers = {}
    for name in ("input", "groups", "evaluation", "start", "write", "commit"):
        trainer = create_regression_trainer(name, steps=12)
        trainer.config = dataclasses.replace(trainer.config, eval_every=2)
        trainers[name] = trainer
    trainers["input"].config = dataclasses.replace(trainers["input"].config, eval_every=8)
    if jax.process_index() == 1:
        trainers["input"].batches = itertools.islice(trainers["input"].batches, STEPS_PER_CALL)
        trainers["groups"].batches = itertools.islice(trainers["groups"].batches, 3)
    trainers["evaluation"].evaluate = fail_on_host(1, trainers["evaluation"].evaluate)
    patches = {
        "start": {"start_write": fail_on_host(1, start_write)},
        "write": {"start_write": start_failing_write},
        "commit": {"finalize_write": fail_on_host(0, array_io.finalize_write)},
    }
    messages = {}
    for name, trainer in trainers.items():
        with mock.patch.dict(vars(array_io), patches.get(name, {})):
            try:
                trainer.train()
            except (seq2seq_jax.UserError, OSError) as error:
                messages[name] = str(error)
    return messages


def kill_at_last_step(row):
    """Kills the coordinator. The previous checkpoint is committed before a dev row is logged."""
    if row["step"] == 4 and row["split"] == "dev":
        signal.raise_signal(signal.SIGKILL)


def run_phase(phase):
    if phase == "first":
        observations = train_and_count_decoded_queries() | {"errors": collect_error_messages()}
        Path(f"host_{jax.process_index()}.json").write_text(json.dumps(observations))
        experiment = seq2seq_jax.Experiment(callbacks=[kill_at_last_step])
        train_run("killed", SHARDED_SETTINGS, experiment=experiment)
    else:
        train_run("killed", SHARDED_SETTINGS)
