"""Several devices train as one device does."""

import json
import re

import jax
import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax import Settings
from seq2seq_jax.config import override_settings
from seq2seq_jax.data.batching import STEPS_PER_CALL, Batch, BatchGroup
from seq2seq_jax.data.sequences import Padded
from seq2seq_jax.models.factory import build_model
from seq2seq_jax.training import sharding
from seq2seq_jax.training.losses import create_train_step
from seq2seq_jax.training.partitioner import Partitioner
from tests.support import (
    PAIRS,
    TINY_SETTINGS,
    WORDS,
    assert_close,
    create_random_variables,
    requires_cpu,
    run_python,
)
from tests.training.support import read_numeric_metrics, train_tiny_run

pytestmark = pytest.mark.slow

# Seven rows do not divide among the devices, and each row carries a decoder state.
LANGUAGE_MODEL_SETTINGS = TINY_SETTINGS | {
    "train.batch_size": 7,
    "train.steps": 20,
    "data.window": 8,
    "forcing.ratio": 0.8,
}
RISK_SETTINGS = {
    "risk.reward": "edit_distance",
    "risk.samples": 2,
    "train.steps": 2,
    "train.batch_size": 8,
}


def run_on_four_devices(call):
    """Evaluates `call`, an expression on this module's names, in a process of four CPU devices."""
    program = f"from {__name__} import *; {call}"
    process = run_python("-c", program, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")
    assert process.returncode == 0, process.stderr
    return process


def train_runs_and_print_outputs():
    sharding.MIN_ROWS_PER_CPU_DEVICE = 1
    sharding.MIN_WORK_PER_CPU_DEVICE = 1
    run = train_tiny_run({"train.steps": 40})
    seq2seq_jax.train("lm", train=WORDS, workdir="lm", settings=LANGUAGE_MODEL_SETTINGS)
    seq2seq_jax.train(train=PAIRS, init_from="run", workdir="risk", settings=RISK_SETTINGS)
    for seed_count in (2, 4):
        train_tiny_run({"train.steps": 20}, workdir=f"seeds_{seed_count}", seeds=seed_count)
    print(json.dumps([run.predict(WORDS, beam=2), run.sample(WORDS[:5]), run.score(WORDS, WORDS)]))


def test_four_devices_match_one_device(trained_run, multi_seed_run):
    process = run_on_four_devices("train_runs_and_print_outputs()")
    assert process.stderr.count("training on 4 CPU devices") == 5
    assert "SPMD" not in process.stderr

    run = seq2seq_jax.load("run")
    predictions, samples, scores = json.loads(process.stdout)
    assert predictions == run.predict(WORDS, beam=2)
    assert samples == run.sample(WORDS[:5])
    assert_close(scores, run.score(WORDS, WORDS), 1e-4)

    # One device resumes the run of four.
    assert_close(train_tiny_run().weights, trained_run.weights, 1e-3)
    expected_metrics = read_numeric_metrics(trained_run.directory.path)
    assert_close(read_numeric_metrics("run"), expected_metrics, 1e-3)

    seq2seq_jax.train("lm", train=WORDS, workdir="lm_single", settings=LANGUAGE_MODEL_SETTINGS)
    assert_close(read_numeric_metrics("lm"), read_numeric_metrics("lm_single"), 1e-3)

    for seed_count in (2, 4):  # Two devices for each seed, and then one.
        for seed, member in enumerate(multi_seed_run.members[:seed_count]):
            expected_metrics = read_numeric_metrics(member.directory.path)[:3]
            actual_metrics = read_numeric_metrics(f"seeds_{seed_count}/seed_{seed}")
            assert_close(actual_metrics, expected_metrics, 2e-3)


def print_collectives(row_count, microbatch_count):
    """Prints the dtype and the name of each collective in a data-parallel step, as JSON."""
    overrides = {
        "model.cell": "gru",
        "model.hidden": 8,
        "model.embedding": 4,
        "model.dropout": 0.1,
        "train.horizon": 9,
        "train.warmup": 1,
        "train.accumulate": microbatch_count,
    }
    settings = override_settings(Settings(), overrides)
    model = build_model(settings.model, 9, 9, {})
    train_step = create_train_step(model, settings)
    ids = np.full((STEPS_PER_CALL, row_count, 3), 4)
    params = create_random_variables(model, ids[0], ids[0] > 0, ids[0])["params"]
    abstract_state = jax.eval_shape(train_step.init_state, {"params": params})
    hardware = sharding.detect_hardware()
    partitioner = Partitioner(train_step, hardware, sharding.create_mesh(hardware), abstract_state)
    padded = Padded(ids, ids > 0)
    batch_group = BatchGroup(Batch(padded, padded), start=0, stop=1, global_batch_size=row_count)
    hlo = partitioner.get_compiled_step(batch_group).executable.as_text()
    print(json.dumps(re.findall(r"= \(?(\w+)\[.* (all-[\w-]+|collective-\w+)\(", hlo)))


def test_data_parallel_step_all_reduces_gradients_once_and_no_activations():
    process = run_on_four_devices("print_collectives(8, 1); print_collectives(20, 3)")
    lines = process.stdout.splitlines()
    assert len(lines) == 2
    for line in lines:
        assert [name for dtype, name in json.loads(line) if dtype == "f32"] == ["all-reduce"]


@requires_cpu
@pytest.mark.parametrize(
    ("param_count", "row_count", "length", "expected"),
    [
        (10**6, 64, 20, 4),
        (10**6, 31, 20, 1),
        (3 * 10**4, 64, 20, 2),
        (10**4, 64, 20, 1),
        (10**7, 64, 20, 1),
    ],
)
def test_cpu_data_parallelism_requires_small_model_and_enough_work(
    param_count, row_count, length, expected
):
    source = np.ones((STEPS_PER_CALL, row_count, length), bool)
    target = np.ones((STEPS_PER_CALL, row_count, 1), bool)
    batch_group = BatchGroup(Batch(Padded(source, source), Padded(target, target)), 0, 1)
    params = {"kernel": np.empty(param_count, "int8")}
    assert sharding.count_data_parallel_devices(params, batch_group) == expected
