"""Data, settings and helpers that several test modules share."""

import dataclasses
import importlib.util
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from seq2seq_jax import Experiment, Settings
from seq2seq_jax.config import override_settings
from seq2seq_jax.data.lengths import OutputLimit
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.tasks.registry import create_untrained_run, get_task
from seq2seq_jax.training.spec import TrainSpec

ROOT = Path(__file__).parents[1]

WORDS = [
    "".join(letters)
    for length in (1, 2, 3, 4)
    for letters in itertools.product("abc", repeat=length)
]
PAIRS = [(word, word[::-1]) for word in WORDS]
TINY_SETTINGS = {
    "model.embedding": 8,
    "model.hidden": 16,
    "model.dropout": 0.1,
    "train.steps": 60,
    "train.horizon": 60,
    "train.learning_rate": 0.03,
    "train.eval_every": 20,
    "train.log_every": 10,
}

IS_CPU = jax.default_backend() == "cpu"
IS_DETERMINISTIC = IS_CPU or "--xla_gpu_deterministic_ops=true" in os.environ["XLA_FLAGS"]
HAS_ONNX = bool(importlib.util.find_spec("onnxruntime"))
requires_cpu = pytest.mark.skipif(not IS_CPU, reason="requires the CPU backend")
requires_onnx = pytest.mark.skipif(not HAS_ONNX, reason="onnxruntime has no build for this Python")
requires_determinism = pytest.mark.skipif(
    not IS_DETERMINISTIC, reason="GPU reductions are not deterministic by default"
)


def build_set_flags(settings):
    return [f"--set={path}={value}" for path, value in settings.items()]


def write_table(path, pairs):
    Path(path).write_text("".join("\t".join(pair) + "\n" for pair in pairs), "utf-8")
    return str(path)


def run_subprocess(command, stdin="", **environment):
    """Runs `command` as a user would, with this Python and this checkout on the paths."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": search_path, "PYTHONPATH": str(ROOT)} | environment
    return subprocess.run(command, input=stdin, env=env, capture_output=True, encoding="utf-8")


def run_python(*arguments, stdin="", **environment):
    return run_subprocess([sys.executable, *map(str, arguments)], stdin=stdin, **environment)


def read_logged_metrics(workdir):
    return [json.loads(line) for line in Path(workdir, "metrics.jsonl").read_text().splitlines()]


def snapshot_directory(directory):
    """Returns the bytes of every file by its path, except the lock file, which has no data."""
    return {
        path: path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def randomize_tree(tree, seed=0, scale=0.4):
    """Returns random arrays of the same shapes. Zeros and symmetries could hide a bug."""
    rng = np.random.RandomState(seed)
    return jax.tree.map(lambda leaf: np.array(scale * rng.randn(*leaf.shape), "float32"), tree)


def create_random_variables(module, *inputs, seed=0):
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), *inputs))
    return randomize_tree(shapes, seed)


def assert_close(actual, expected, tolerance=2e-5):
    def assert_leaf_close(actual_leaf, expected_leaf):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=tolerance, atol=tolerance)

    jax.tree.map(assert_leaf_close, actual, expected)


def approximate_on_accelerator(results):
    """Returns `results`, with approximate floats if the backend is not deterministic."""
    if IS_DETERMINISTIC:
        return results
    return jax.tree.map(
        lambda leaf: pytest.approx(leaf, rel=1e-4) if type(leaf) is float else leaf, results
    )


def assert_contains_items(expected, results):
    assert {name: results[name] for name in expected} == approximate_on_accelerator(expected)


def build_dataset(raw_splits, init_from=None, cache_dir=None, **train_kwargs):
    """Reads and prepares `raw_splits` as `train` does."""
    spec = TrainSpec.from_arguments(train=raw_splits["train"], init_from=init_from, **train_kwargs)
    dataset = get_task(spec.settings).read_dataset(
        raw_splits, ReadOptions(), spec.settings, spec.experiment, spec.init_run, cache_dir
    )
    dataset.prepare(spec.settings, spec.model)
    return dataset


def create_random_run(overrides, pairs):
    """Returns a tiny run with random parameters, a vocabulary from `pairs`, and short outputs."""
    tiny_model = {"model.hidden": 8, "model.embedding": 4, "model.cell": "rnn"}
    dataset = build_dataset({"train": pairs, "dev": pairs}, settings=overrides)
    settings = override_settings(Settings(), tiny_model | overrides)
    metadata = dataclasses.replace(
        dataset.build_metadata(settings=settings), output_limit=OutputLimit(0.5, 9, 5)
    )
    run = create_untrained_run(RunDirectory("run"), metadata, Experiment())
    run.variables = randomize_tree(run.get_variable_shapes(), scale=1)
    return run
