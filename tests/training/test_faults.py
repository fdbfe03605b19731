"""Fault injection: kills, damaged checkpoints, full disks and closed pipes lose no progress."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.main import run_command
from seq2seq_jax.runs.checkpoints import CheckpointManager
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.training.trainer import Trainer
from tests.support import (
    PAIRS,
    ROOT,
    TINY_SETTINGS,
    WORDS,
    assert_close,
    build_set_flags,
    read_logged_metrics,
    requires_determinism,
    run_python,
    run_subprocess,
    snapshot_directory,
    write_table,
)
from tests.training.support import list_checkpoint_steps, train_tiny_run

pytestmark = pytest.mark.slow

MAIN_COMMAND = [sys.executable, "-m", "seq2seq_jax.main"]
requires_prlimit = pytest.mark.skipif(not shutil.which("prlimit"), reason="requires util-linux")


def build_train_flags(overrides=None):
    set_flags = build_set_flags(TINY_SETTINGS | (overrides or {}))
    return [f"--train={write_table('a.tsv', PAIRS)}", "--workdir=run", *set_flags]


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def find_largest_file(directory):
    return max(list_files(directory), key=lambda path: path.stat().st_size)


def flip_parameter_bit(checkpoint):
    path = find_largest_file(checkpoint / "weights")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate_training_state(checkpoint):
    find_largest_file(checkpoint / "training").write_bytes(b"")


def delete_progress(checkpoint):
    shutil.rmtree(checkpoint / "progress")


def truncate_all_files(checkpoint):
    for path in list_files(checkpoint):
        path.write_bytes(b"")


def delete_all_files(checkpoint):
    shutil.rmtree(checkpoint)
    checkpoint.mkdir()


def test_killed_runs_match_uninterrupted_run():
    process = run_python(ROOT / "scripts/kills.py", "--kills=2")
    assert process.returncode == 0, process.stdout + process.stderr
    assert "2 of 2 resumed runs are bit for bit identical" in process.stdout


@pytest.mark.parametrize(
    "damage_checkpoint",
    [
        flip_parameter_bit,
        truncate_training_state,
        delete_progress,
        truncate_all_files,
        delete_all_files,
    ],
)
def test_damaged_checkpoint_is_quarantined(copied_run, capsys, damage_checkpoint):
    damage_checkpoint(Path("run/checkpoints/60"))
    damaged_contents = snapshot_directory("run/checkpoints/60").values()
    assert CheckpointManager(RunDirectory("run")).recover_progress()["step"] == 40
    assert "checkpoints/60 in run is damaged, and is now damaged/60_1" in capsys.readouterr().err
    assert sorted(snapshot_directory("run/damaged/60_1").values()) == sorted(damaged_contents)


@requires_determinism
def test_damaged_parameters_fail_to_load_and_are_retrained(trained_run, copied_run):
    assert trained_run.results["best_step"] == 60
    flip_parameter_bit(Path("run/checkpoints/60"))
    with pytest.raises(UserError, match="checkpoints/60 in run is damaged; run its training"):
        seq2seq_jax.load("run")
    assert train_tiny_run().results == trained_run.results
    assert read_logged_metrics("run") == read_logged_metrics(trained_run.directory.path)
    assert_close(seq2seq_jax.load("run").weights, trained_run.weights, 0)


def test_damaged_best_checkpoint_resets_best_and_keeps_latest(capsys):
    checkpoints = CheckpointManager(RunDirectory("run"))
    for step in (1, 2, 3, 4):
        progress = {"step": step, "best": [0, 0], "best_step": 1, "stale": step - 1}
        checkpoints.save(step, progress, {"params": {"w": 1.0}}, training_state={"t": 1.0})
    assert list_checkpoint_steps() == [1, 3, 4]
    Path("run/checkpoints/1/weights/.DS_Store").write_text("left by a file browser")
    assert checkpoints.recover_progress() == progress
    flip_parameter_bit(Path("run/checkpoints/1"))
    assert checkpoints.recover_progress() == progress | {"best": None, "stale": 0}
    assert "the best checkpoint will be selected again" in capsys.readouterr().err


@requires_prlimit
@requires_determinism
def test_full_disk_is_one_line_error_and_run_resumes(trained_run):
    train_tiny_run({"train.steps": 20})
    snapshot = snapshot_directory("run/checkpoints")
    # A file size limit fails writes as a full disk does. Only a checkpoint exceeds this one.
    process = run_subprocess(["prlimit", "--fsize=6000", *MAIN_COMMAND, *build_train_flags()])
    assert process.returncode == 2, process.stderr
    assert "Traceback" not in process.stderr
    assert "error: cannot write checkpoints/40 in run: File too large." in process.stderr
    assert snapshot.items() <= snapshot_directory("run/checkpoints").items()
    assert not Path("run/checkpoints/40").exists()
    assert train_tiny_run().results == trained_run.results
    # Writes in flight may have outlived the failure, but not the next checkpoint.
    assert not list(Path("run/checkpoints").glob("*.partial"))


@pytest.mark.parametrize("file_name", ["metrics.jsonl", "results.json", "settings.json"])
def test_failed_write_keeps_previous_file(copied_run, monkeypatch, file_name):
    def raise_no_space(descriptor):
        raise OSError(28, "No space left on device")

    snapshot = snapshot_directory("run")
    monkeypatch.setattr(os, "fsync", raise_no_space)
    with pytest.raises(UserError, match=f"cannot write {file_name} in run: No space left"):
        RunDirectory("run").write_json(file_name, {})
    assert snapshot_directory("run") == snapshot


@requires_prlimit
def test_read_only_run_predicts_and_rejects_training(trained_run, copied_run):
    Path("cache").mkdir()
    subprocess.run(["chmod", "-R", "a-w", "run", "cache"], check=True)
    # Root ignores file permissions, unless it drops that capability.
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    if subprocess.run([*unprivileged, "touch", "run/x"], capture_output=True).returncode == 0:
        pytest.skip("this user can write to any directory")
    command = [*unprivileged, *MAIN_COMMAND]
    environment = {"XDG_CACHE_HOME": str(Path("cache").resolve()), "JAX_COMPILATION_CACHE_DIR": ""}

    process = run_subprocess([*command, "predict", "--workdir=run"], "ab", **environment)
    assert process.stdout == trained_run.predict(["ab"])[0] + "\n"
    assert process.stderr == ""
    process = run_subprocess([*command, *build_train_flags({"train.steps": 80})], **environment)
    assert process.returncode == 2
    assert process.stderr == "error: cannot write to run: Permission denied\n"
    subprocess.run(["chmod", "-R", "u+w", "run", "cache"], check=True)


def test_training_finishes_with_closed_output_pipe(trained_run):
    read_end, write_end = os.pipe()
    os.close(read_end)
    process = subprocess.run(
        [*MAIN_COMMAND, *build_train_flags()],
        stdout=write_end,
        stderr=write_end,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )
    os.close(write_end)
    assert process.returncode == 128 + signal.SIGPIPE
    assert_close(seq2seq_jax.load("run").results["loss"], trained_run.results["loss"])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires /dev/full")
def test_full_stdout_is_error(monkeypatch, capsys):
    with open("/dev/full", "wb", buffering=0) as full_device, monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "write", lambda text: full_device.write(text.encode()))
        assert run_command(["list"]) == 2
    assert capsys.readouterr().err == "error: cannot use the output: No space left on device\n"


def test_ctrl_c_checkpoints_and_explains_resuming(monkeypatch, capsys, request):
    # A shell's background jobs ignore SIGINT, and the test process may be one.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    write_train_metrics = Trainer.write_train_metrics

    def interrupt_and_write(trainer):
        signal.raise_signal(signal.SIGINT)
        return write_train_metrics(trainer)

    monkeypatch.setattr(Trainer, "write_train_metrics", interrupt_and_write)
    assert run_command(build_train_flags()) == 128 + signal.SIGINT
    last_lines = capsys.readouterr().err.splitlines()[-2:]
    assert last_lines == ["saved a checkpoint", "stopped; to resume, run the same command again"]
    assert 10 < list_checkpoint_steps()[-1] <= 20


def test_run_loads_and_predicts_during_training():
    overrides = {"train.steps": 40, "train.eval_every": 2, "train.patience": 0}
    training_thread = threading.Thread(target=train_tiny_run, args=[overrides])
    bias_sums = set()
    training_thread.start()
    while training_thread.is_alive():
        if RunDirectory("run").has_checkpoint():
            bias_sums.add(float(seq2seq_jax.load("run").weights["head"]["output"]["bias"].sum()))
        if len(bias_sums) == 1:
            assert len(seq2seq_jax.load("run").predict(WORDS[:2])) == 2
        training_thread.join(0.01)
    assert len(bias_sums) > 1
    assert seq2seq_jax.load("run").results["steps"] == 40


def test_load_retries_if_checkpoint_is_replaced_during_read(trained_run, copied_run, monkeypatch):
    Path("run/checkpoints/60").rename("newer")
    Path("run/results.json").unlink()  # It is absent during training.
    restore_variables = CheckpointManager.restore_variables

    def replace_and_restore(checkpoints, step, template):
        if step == 40:
            Path("newer").rename("run/checkpoints/60")
            shutil.rmtree("run/checkpoints/40")
        return restore_variables(checkpoints, step, template)

    monkeypatch.setattr(CheckpointManager, "restore_variables", replace_and_restore)
    assert_close(seq2seq_jax.load("run").weights, trained_run.weights, 0)


@pytest.mark.parametrize(
    ("edit_metadata", "message"),
    [
        (lambda saved: saved.update(format_version=99), "format version 99.*upgrade"),
        (lambda saved: saved["settings"]["model"].update(experts=8), "sets model.experts.*upgrade"),
        (
            lambda saved: saved["settings"]["model"].update(cell="planted.Cell"),
            "unknown model.cell",
        ),
        (lambda saved: saved.update(own_parts={"cell": "run/planted.py"}), "pass the file"),
        (lambda saved: saved["settings"]["risk"].update(reward="planted.reward"), None),
        (lambda saved: saved.update(experiment="run/planted.py"), None),
    ],
)
def test_load_imports_no_module_named_in_metadata(copied_run, monkeypatch, edit_metadata, message):
    for name in ("planted", "experiment", "__init__"):
        Path(f"run/{name}.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend("run")
    settings_file = Path("run/settings.json")
    saved = json.loads(settings_file.read_text())
    edit_metadata(saved)
    settings_file.write_text(json.dumps(saved))
    if message:
        with pytest.raises(UserError, match=message):
            seq2seq_jax.load("run")
    else:
        assert seq2seq_jax.load("run").results
    assert not Path("imported").exists()


def test_load_uses_no_pickle_subprocess_or_socket(trained_run):
    program = f"""
import sys, seq2seq_jax
events = ("pickle.", "subprocess.", "os.system", "os.exec", "os.posix_spawn", "socket.connect")
seq2seq_jax.Run  # Finishes the lazy imports before auditing starts.
sys.addaudithook(lambda event, details: event.startswith(events) and print(event, details))
print(seq2seq_jax.load({str(trained_run.directory)!r}).results["count"])
"""
    assert run_python("-c", program).stdout == f"{trained_run.results['count']}\n"


def test_writes_do_not_follow_symlinks_in_run_directory(copied_run):
    Path("notes.txt").write_text("user's file")
    for name in ("report.html", ".partial"):
        Path("run", name).symlink_to("../notes.txt")
    RunDirectory("run").write_json("extra.json", {})
    assert "<html" in seq2seq_jax.write_report("run").read_text("utf-8")
    assert Path("notes.txt").read_text() == "user's file"


@requires_prlimit
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("yes x | tr -d '\\n' | {main} predict --workdir={run}", "over 10,000,000 characters"),
        ("seq 20000 | tr -d '\\n' | {main} predict --workdir={run}", "the limit is 10,000"),
        ("echo a | {main} predict --workdir={run} --beam=1000000000", "<= 1000"),
        ("{main} --train=many.tsv --tokens=source:word", "1,000,100 different tokens"),
    ],
    ids=["endless line", "tokens", "beam", "vocabulary"],
)
def test_oversized_input_is_rejected_within_resource_limits(trained_run, command, message):
    if "many.tsv" in command:
        starts = range(0, 1_000_100, 100)
        sources = (" ".join(map(str, range(start, start + 100))) for start in starts)
        write_table("many.tsv", ((source, "x") for source in sources))
        command += f" --dev={write_table('a.tsv', PAIRS)}"
    # The memory limit includes thread stacks, and JAX starts several threads for each core.
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    limits = f"taskset -c {cores} prlimit --data={2 * 2**30} --cpu=60"
    command = command.format(main=" ".join([limits, *MAIN_COMMAND]), run=trained_run.directory)
    process = run_subprocess(["bash", "-c", command], JAX_PLATFORMS="cpu")
    assert process.returncode == 2, process.stderr
    assert message in process.stderr
