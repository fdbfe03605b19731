"""The entry point: exit statuses, standard streams, and what importing does."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from seq2seq_jax.main import run_command
from tests.support import ROOT, run_python


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("", "pass --experiment"),
        ("predikt", "did you mean 'predict'"),
        ("--experimnt=reverse", "did you mean '--experiment'"),
        ("--experiment=revers", "did you mean 'reverse'"),
        ("--experiment=g2p:kr", "did you mean 'kor'"),
        ("--experiment=missing.py", "no experiment file"),
        ("--experiment", "Missing value"),
        ("--experiment=reverse --seed=1 --seed=2", "--seed is given 2 times"),
        ("--experiment=reverse --seed=one", "--seed=one"),
        ("--experiment=reverse --seed=1 --set seed=2", "given twice"),
        ("--experiment=reverse train.steps=5", "stray argument 'train.steps=5'"),
        ("--experiment=reverse --set train.steps", "KEY=VALUE"),
        ("--experiment=reverse --set train.steps=1 --set train.steps=2", "train.steps twice"),
        ("--experiment=reverse --tokens=target:words", "did you mean 'word'"),
        ("--experiment=reverse --columns=sorce:1", "did you mean 'source'"),
        ("--experiment=reverse --beam=2", "train does not take --beam"),
        ("--experiment=reverse --train=", "--train is empty"),
        ("--train=missing.tsv", "cannot read missing.tsv"),
        ("--train=a.tsv --encoding=klingon", "unknown --encoding"),
        ("predict", "pass --workdir"),
        ("predict --workdir=nowhere", "no run in nowhere"),
    ],
)
def test_user_error_prints_one_line_and_writes_nothing(arguments, expected_message, capsys):
    assert run_command(arguments.split()) == 2
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert stderr.count("\n") == 1
    assert expected_message in stderr
    assert not list(Path().iterdir())


def test_glob_that_the_shell_expanded_gets_advice_to_quote_it(capsys):
    Path("1.tsv").touch()
    assert run_command(["--train", "0.tsv", "1.tsv"]) == 2
    assert "a glob needs quotes" in capsys.readouterr().err


def test_predict_on_terminal_responds_to_each_line(trained_run):
    keyboard_fd, terminal_fd = pty.openpty()
    command = [sys.executable, "-m", "seq2seq_jax.main", "predict"]
    command.append(f"--workdir={trained_run.directory}")
    with subprocess.Popen(
        command, stdin=terminal_fd, stdout=subprocess.PIPE, cwd=ROOT, text=True
    ) as process:
        for word in ("abc", "cb"):
            os.write(keyboard_fd, f"{word}\n".encode())
            assert process.stdout.readline() == trained_run.predict([word])[0] + "\n"
        os.write(keyboard_fd, b"\x04")  # Ctrl-D.
        assert process.wait(timeout=60) == 0
    os.close(keyboard_fd)
    os.close(terminal_fd)


@pytest.fixture(scope="module")
def fresh_cache_prediction(trained_run, tmp_path_factory):
    """Runs `predict` with an empty cache and an ASCII locale. Returns its output and the cache."""
    cache_home = tmp_path_factory.mktemp("cache")
    process = run_python(
        *("-m", "seq2seq_jax.main", "predict", "--format=jsonl"),
        f"--workdir={trained_run.directory}",
        stdin="é\n",
        JAX_COMPILATION_CACHE_DIR="",
        XDG_CACHE_HOME=str(cache_home),
        PYTHONIOENCODING="ascii",
    )
    return process.stdout, cache_home / "seq2seq_jax/compiled"


@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache through XDG_CACHE_HOME")
def test_output_is_utf8_and_compilation_cache_is_private(fresh_cache_prediction):
    stdout, cache_directory = fresh_cache_prediction
    assert json.loads(stdout)["source"] == "é"
    assert cache_directory.stat().st_mode & 0o777 == 0o700
    assert list(cache_directory.glob("*decode*"))


def test_import_has_no_global_side_effects():
    program = """
import jax
from absl import flags
from jax._src import xla_bridge
flags.DEFINE_integer("seed", 0, "the importing program's flag")
config_before = dict(jax.config.values)
import seq2seq_jax, seq2seq_jax.main
assert not set(seq2seq_jax.cli.flags.define_flags()) & set(flags.FLAGS) - {"seed"}
assert not xla_bridge.backends_are_initialized()
assert config_before.items() <= jax.config.values.items()
"""
    process = run_python("-c", program)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("command", ["--help", "train --help", "list", "list --experiment=g2p"])
def test_help_and_list_do_not_import_jax(command):
    program = "import sys; sys.modules['jax'] = None; from seq2seq_jax.main import main; main()"
    process = run_python("-c", program, *command.split())
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout
