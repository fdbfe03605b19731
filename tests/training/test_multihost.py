"""Two processes train as one device does."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import seq2seq_jax
from seq2seq_jax.runs.checkpoints import CheckpointManager
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.results import read_test_outputs
from seq2seq_jax.training.partitioner import Partitioner
from seq2seq_jax.training.sharding import MESH_AXES
from seq2seq_jax.training.train_step import TrainState
from tests.support import (
    PAIRS,
    ROOT,
    TINY_SETTINGS,
    assert_close,
    build_set_flags,
    requires_cpu,
    write_table,
)
from tests.training import host_program
from tests.training.support import list_checkpoint_steps, read_numeric_metrics, train_tiny_run

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 240
# Importing the tests' helpers starts the backend, so the hosts must connect first.
HOST_PROGRAM = """
import sys
from seq2seq_jax.cli.distributed import initialize_distributed
initialize_distributed()
from tests.training.host_program import run_phase
run_phase(sys.argv[1])
"""


@contextlib.contextmanager
def launch_hosts(arguments, directories, device_count):
    """Yields a Python process for each of the working `directories`, and then kills them."""
    with socket.socket() as free_socket:
        free_socket.bind(("127.0.0.1", 0))
        _, port = free_socket.getsockname()
    environment = os.environ | {
        "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{port}",
        "JAX_NUM_PROCESSES": "2",
        "JAX_NUM_CPU_DEVICES": str(device_count),
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(ROOT),
    }
    hosts = [
        subprocess.Popen(
            [sys.executable, *arguments],
            cwd=directory,
            env=environment | {"JAX_PROCESS_ID": str(host)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for host, directory in enumerate(directories)
    ]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.communicate()


@pytest.fixture
def start_two_hosts():
    """Returns a function that starts training in two processes that share no directory."""

    def start(settings, second_host_pairs=PAIRS):
        directories = ["host_0", "host_1"]
        for directory, pairs in zip(directories, (PAIRS, second_host_pairs), strict=True):
            Path(directory).mkdir(exist_ok=True)
            write_table(f"{directory}/a.tsv", pairs)
        flags = ["--distributed", "--train=a.tsv", "--workdir=run", *build_set_flags(settings)]
        arguments = ["-m", "seq2seq_jax.main", *flags]
        return exit_stack.enter_context(launch_hosts(arguments, directories, device_count=1))

    with contextlib.ExitStack() as exit_stack:
        yield start


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    """The directory in which two hosts of four devices have run both phases of `host_program`."""
    directory = tmp_path_factory.mktemp("hosts")
    for phase, expected_status in (("first", -signal.SIGKILL), ("resume", 0)):
        arguments = ["-c", HOST_PROGRAM, phase]
        with launch_hosts(arguments, [directory] * 2, device_count=4) as hosts:
            _, stderr = hosts[0].communicate(timeout=TIMEOUT_SECONDS)
            assert hosts[0].returncode == expected_status, stderr
        (directory / f"{phase}.log").write_text(stderr)
        if phase == "first":
            shutil.copytree(directory / "killed", directory / "killed_copy")
    return directory


@pytest.fixture(scope="module")
def one_device_run(tmp_path_factory):
    return host_program.train_run(tmp_path_factory.mktemp("one_device"), host_program.SETTINGS)


def read_observations(directory):
    return [json.loads((directory / f"host_{host}.json").read_text()) for host in (0, 1)]


def read_checkpoint_bytes(workdir, step):
    """Returns the bytes of every array in a checkpoint, as Orbax alone reads them."""
    arrays = []
    for item in ("weights", "training"):
        path = Path(workdir, "checkpoints", str(step), item)
        checkpointer = ocp.PyTreeCheckpointer()
        restore_args = jax.tree.map(
            lambda _: ocp.RestoreArgs(restore_type=np.ndarray),
            checkpointer.metadata(path).item_metadata.tree,
        )
        arrays += jax.tree.leaves(checkpointer.restore(path, restore_args=restore_args))
    return [array.tobytes() for array in arrays]


def wait_for_checkpoint(hosts, after_step):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not any(
        path.name.isdecimal() and int(path.name) > after_step
        for path in Path("host_0/run/checkpoints").glob("*")
    ):
        assert time.monotonic() < deadline
        for host in hosts:
            assert host.poll() is None, host.communicate()[1]
        time.sleep(0.01)


@requires_cpu
def test_two_hosts_match_one_device_after_sigterm_and_kill(start_two_hosts):
    settings = TINY_SETTINGS | {
        "train.steps": 200,
        "train.learning_rate": 0.003,
        "train.patience": 0,
        "train.eval_every": 25,
        "train.log_every": 25,
        "train.batch_size": 15,
    }
    hosts = start_two_hosts(settings)
    wait_for_checkpoint(hosts, after_step=0)
    hosts[1].send_signal(signal.SIGTERM)
    stderrs = [host.communicate(timeout=120)[1] for host in hosts]
    assert [host.returncode for host in hosts] == [128 + signal.SIGTERM] * 2, stderrs
    assert "saved a checkpoint" in stderrs[0]
    assert "training on 2 CPU devices" in stderrs[0]

    hosts = start_two_hosts(settings | {"train.shard": True})  # Shards pass through process 0.
    wait_for_checkpoint(hosts, after_step=list_checkpoint_steps("host_0/run")[-1])
    for host in hosts:
        host.kill()
        host.wait()
    assert not Path("host_0/run/results.json").exists()

    coordinator, worker = start_two_hosts(settings)
    coordinator_stdout, coordinator_stderr = coordinator.communicate(timeout=TIMEOUT_SECONDS)
    worker_stdout, worker_stderr = worker.communicate(timeout=TIMEOUT_SECONDS)
    assert "resuming from step" in coordinator_stderr
    assert "step" not in worker_stderr
    assert not worker_stdout
    assert os.listdir("host_1") == ["a.tsv"]
    expected_loss = train_tiny_run(settings).results["loss"]
    assert_close(json.loads(coordinator_stdout)["loss"], expected_loss, 1e-3)
    assert_close(read_numeric_metrics("host_0/run"), read_numeric_metrics("run"), 1e-3)


@requires_cpu
def test_sharded_hosts_match_one_device(shared_directory, one_device_run):
    message = "8 CPU devices, with sharded parameters, in tensor-parallel groups of 2"
    assert message in (shared_directory / "first.log").read_text()
    workdir = shared_directory / "uninterrupted"
    expected_metrics = read_numeric_metrics(one_device_run.directory.path)
    assert_close(read_numeric_metrics(workdir), expected_metrics, 1e-3)
    for observations in read_observations(shared_directory):
        assert_close(observations["results"]["loss"], one_device_run.results["loss"], 1e-3)
        assert observations["output"] == one_device_run.predict(["abc"])


@requires_cpu
def test_each_host_writes_about_half_of_checkpoint(shared_directory):
    checkpoint = shared_directory / "uninterrupted/checkpoints/4"
    sizes = [
        sum(file.stat().st_size for file in checkpoint.glob(f"*/ocdbt.process_{host}/d/*"))
        for host in (0, 1)
    ]
    assert 1 / 3 < sizes[1] / sum(sizes) < 2 / 3


@requires_cpu
def test_hosts_divide_evaluation_and_match_one_process(shared_directory):
    query_counts = [host["query_count"] for host in read_observations(shared_directory)]
    # Dev is decoded at two checkpoints and for calibration, and the test split once.
    assert sum(query_counts) == 4 * len(host_program.DEV_PAIRS)
    assert min(query_counts) > 0

    run = seq2seq_jax.load(shared_directory / "uninterrupted")
    assert_close(run.evaluate(host_program.DEV_PAIRS)["loss"], run.results["loss"])
    examples = read_test_outputs(run.directory).examples
    outputs = run.predict([example.source for example in examples])
    assert [example.output for example in examples] == outputs


@requires_cpu
def test_killed_hosts_resume_bit_for_bit(shared_directory):
    assert "resuming from step 2" in (shared_directory / "resume.log").read_text()
    resumed = shared_directory / "killed"
    uninterrupted = shared_directory / "uninterrupted"
    assert read_checkpoint_bytes(resumed, 4) == read_checkpoint_bytes(uninterrupted, 4)
    for name in ("metrics.jsonl", "results.json", "outputs.jsonl"):
        assert (resumed / name).read_bytes() == (uninterrupted / name).read_bytes()


@requires_cpu
def test_checkpoint_of_sharded_hosts_resumes_on_one_device(
    shared_directory, one_device_run, capsys
):
    shutil.copytree(shared_directory / "killed_copy", "run")
    host_program.train_run("run", host_program.SETTINGS)
    assert "resuming from step 2" in capsys.readouterr().err
    expected_metrics = read_numeric_metrics(one_device_run.directory.path)
    assert_close(read_numeric_metrics("run"), expected_metrics, 1e-3)


@requires_cpu
@pytest.mark.parametrize(
    ("name", "failed_host", "message", "expected_steps"),
    [
        ("input", 1, "batches ended at step 8", [8]),
        ("evaluation", 1, "injected", []),
        ("start", 1, "cannot write checkpoints/2 in start: injected", []),
        ("write", 1, "cannot write checkpoints/2 in write: injected", []),
        ("commit", 0, "cannot write checkpoints/2 in commit: injected", []),
    ],
)
def test_error_on_one_host_stops_both(shared_directory, name, failed_host, message, expected_steps):
    messages = [host["errors"][name] for host in read_observations(shared_directory)]
    assert messages[failed_host].startswith(message)
    assert messages[1 - failed_host].startswith(f"on process {failed_host}: ")
    assert message in messages[1 - failed_host]
    assert CheckpointManager(RunDirectory(shared_directory / name)).list_steps() == expected_steps


@requires_cpu
def test_hosts_with_different_batch_groups_stop(shared_directory):
    for observations in read_observations(shared_directory):
        assert observations["errors"]["groups"] == "the hosts have different batches by step 4"


def test_hosts_with_different_data_are_rejected(start_two_hosts):
    for host in start_two_hosts(TINY_SETTINGS, second_host_pairs=PAIRS[1:]):
        _, stderr = host.communicate(timeout=120)
        assert "the hosts have different data" in stderr
        assert host.returncode == 2


@pytest.mark.parametrize(
    ("row_count", "expected_rows_by_host"),
    [
        (8, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (5, [[0, 1, 2, 3], [4, 4, 4, 4]]),
        (1, [[0, 0], [0, 0]]),
    ],
)
def test_each_host_reads_only_its_rows(monkeypatch, row_count, expected_rows_by_host):
    mesh = jax.sharding.AbstractMesh((1, 4, 1), MESH_AXES)
    partitioner = Partitioner(None, None, mesh, TrainState(None, {}, {}, None, {}))
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    for host, expected_rows in enumerate(expected_rows_by_host):
        monkeypatch.setattr(jax, "process_index", lambda host=host: host)
        assert partitioner.get_host_rows(row_count).tolist() == expected_rows
