import importlib.util
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

# Set before JAX is imported. Child processes inherit them, and so share the compilation cache.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="seq2seq_tests_")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name + "/compiled")
    os.environ["XDG_CACHE_HOME"] = _cache.name
os.environ["MALLOC_TOP_PAD_"] = str(2**26)  # Avoids page faults in short compilations.
# Tiny models spend their time in the compiler, so its optimizations are turned down.
if importlib.util.find_spec("jax_plugins"):
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"
    os.environ["XLA_FLAGS"] += " --xla_gpu_enable_triton_gemm=false"
else:
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
# By default, accelerators compute float32 matmuls too imprecisely for the tolerances.
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import hypothesis

import seq2seq_jax
from seq2seq_jax.cli.process import clamp_hub_timeout, reduce_tracing_overhead
from tests.support import PAIRS, TINY_SETTINGS

assert seq2seq_jax.train  # Triggers the lazy imports before `gc.freeze`.
reduce_tracing_overhead()
clamp_hub_timeout()
# A shell's background job ignores Ctrl-C, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, max_examples=60, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEQ2SEQ_DATA", str(tmp_path / "public"))


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    """A small run, partly trained to reverse strings. A test that changes it uses `copied_run`."""
    return seq2seq_jax.train(
        train=PAIRS, workdir=tmp_path_factory.mktemp("trained"), settings=TINY_SETTINGS
    )


@pytest.fixture(scope="session")
def multi_seed_run(tmp_path_factory):
    """Like `trained_run`, with three seeds."""
    workdir = tmp_path_factory.mktemp("multi_seed")
    return seq2seq_jax.train(train=PAIRS, workdir=workdir, settings=TINY_SETTINGS, seeds=3)


@pytest.fixture
def copied_run(trained_run):
    """Copies `trained_run` to the directory `run`."""
    shutil.copytree(trained_run.directory.path, "run")


@pytest.fixture
def public_data():
    data_directory = Path(__file__).parents[2] / "shared" / "data"
    if not data_directory.is_dir():
        pytest.skip("requires the public datasets in ../shared/data")
    return data_directory
