"""Runs that combine a Transformer with custom components, frozen parameters and fine-tuning.

Release 7037caa saved them in custom_runs_7037caa.tar.xz, by running this file as a script:

    PYTHONPATH=CHECKOUT_OF_7037caa python tests/runs/custom_runs.py ARCHIVE
"""

import contextlib
import itertools
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import flax.linen as nn
import optax

import seq2seq_jax

WORDS = ["".join(word) for length in (2, 3) for word in itertools.product("abc", repeat=length)]
PAIRS = [(word, word[::-1]) for word in WORDS]
SOURCES = ["ab", "cba"]
SAVED_STEPS = 4
RESUMED_STEPS = 6
HIDDEN_SIZE = 8

# The last path names one of the user's modules, and the others name the Transformer's.
V1_FREEZE_PATHS = (
    "encoder/transformer/stack_0/widen",
    "decoder/stack_0/to_memory/key",
    "decoder/distances",
    "encoder/widen",
)
SCHEDULE = {"train.steps": SAVED_STEPS, "train.eval_every": 2, "train.learning_rate": 0.03}
COMMANDS = {
    "custom": {
        "settings": SCHEDULE
        | {
            "model.encoder": "custom",
            "model.decoder": "transformer",
            "model.positions": "relative",
            "model.embedding": HIDDEN_SIZE,
            "model.hidden": HIDDEN_SIZE,
            "model.heads": 2,
            "model.dropout": 0.1,
            "train.freeze": V1_FREEZE_PATHS,
        }
    },
    "fine_tuned": {"settings": SCHEDULE, "init_from": "custom"},
}


class CustomEncoder(nn.Module):
    """Wraps a Transformer in modules that have the old and the new names of its parameters."""

    scale: float = 1.0
    dropout: float = 0.1

    @nn.compact
    def __call__(self, inputs, mask, train=False, state=None):
        for name in ("widen", "place", "mlp_out", "relative_position_bias"):
            inputs = self.scale * nn.Dense(HIDDEN_SIZE, name=name)(inputs)
        transformer = seq2seq_jax.TransformerEncoder(
            HIDDEN_SIZE, heads=2, positions="learned", dropout=self.dropout, name="transformer"
        )
        return transformer(inputs, mask, train)


def build_experiment(**encoder_options):
    return seq2seq_jax.Experiment(
        parts={"encoder": {"custom": lambda settings, parts: CustomEncoder(**encoder_options)}},
        optimizer=lambda settings, learning_rate: optax.lamb(learning_rate),
    )


def train_run(name, overrides=None, workdir=None, **encoder_options):
    command = COMMANDS[name]
    arguments = command | {"settings": command["settings"] | (overrides or {})}
    experiment = build_experiment(**encoder_options)
    return seq2seq_jax.train(experiment, train=PAIRS, workdir=workdir or name, **arguments)


def read_last_loss(workdir):
    return json.loads(Path(workdir, "metrics.jsonl").read_text().splitlines()[-1])["loss"]


def save_archive(archive_path):
    def remove_owner(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with (
        tarfile.open(archive_path, "x:xz") as archive,
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
    ):
        expected = {}
        for name in COMMANDS:
            run = train_run(name)
            shutil.rmtree(f"{name}/tensorboard")  # Its file names contain the host name.
            shutil.copytree(name, "resumed")
            train_run(name, {"train.steps": RESUMED_STEPS}, workdir="resumed")
            expected[name] = {
                "log_probs": [outputs[0].log_prob for outputs in run.search(SOURCES)],
                "resumed_loss": read_last_loss("resumed"),
            }
            shutil.rmtree("resumed")
        Path("expected.json").write_text(json.dumps(expected))
        archive.add(".", filter=remove_owner)


if __name__ == "__main__":
    save_archive(sys.argv[1])
