"""A training command that is rejected or killed leaves the saved run predicting as before."""

import hashlib
import itertools
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax import Experiment, UserError
from seq2seq_jax.runs import base, staging
from seq2seq_jax.runs.checkpoints import CheckpointManager
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.results import read_metrics_log
from seq2seq_jax.training.state_io import AsyncSaver
from tests.kill_points import read_state, record_kill_states, restore_state
from tests.support import (
    PAIRS,
    TINY_SETTINGS,
    WORDS,
    requires_determinism,
    snapshot_directory,
    write_table,
)

pytestmark = pytest.mark.slow

# A few steps cannot learn these targets, and dev repeats train, so dev chooses look-up.
LEXICON = list(zip(WORDS[12:36], WORDS[35:11:-1], strict=True))
SPLITS = {"train": LEXICON, "dev": LEXICON[:8], "test": PAIRS[:8]}
SHORT_SETTINGS = TINY_SETTINGS | {"model.cell": "rnn", "train.steps": 2, "train.eval_every": 2}
OVERSIZED_MODEL = {"model.hidden": 12_800, "model.cell": "lstm", "model.encoder_layers": 8}
SOURCES = [LEXICON[0][0], "abca"]


def train_run(overrides=None, **arguments):
    settings = SHORT_SETTINGS | (overrides or {})
    return seq2seq_jax.train(**SPLITS | {"workdir": "run", "settings": settings} | arguments)


def describe_predictor(workdir):
    """Returns all that a prediction depends on, which is quicker than compiling a search."""
    run = seq2seq_jax.load(workdir)
    weights = b"".join(np.asarray(array).tobytes() for array in jax.tree.leaves(run.variables))
    interpolation_weights = list(getattr(run.text_decoder, "interpolation_weights", ()))
    weights_hash = hashlib.sha256(weights).hexdigest()
    return weights_hash, run.settings, run.tokenizers, run.dev_calibration, interpolation_weights


def interrupt_after_save(monkeypatch, workdir=None):
    """Raises `KeyboardInterrupt` after the first checkpoint of `workdir`, or of any run."""
    save = AsyncSaver.save

    def save_and_interrupt(saver, requests):
        save(saver, requests)
        if workdir in (None, *(manager.directory.name for manager, _, _ in requests)):
            raise KeyboardInterrupt

    monkeypatch.setattr(AsyncSaver, "save", save_and_interrupt)


def select_distinct_states(states):
    """Drops states that differ from the previous one only in the body of a checkpoint item."""

    def summarize_state(state):
        return {
            "/".join(name.split("/")[:3]): content if name.count("/") < 3 else None
            for name, content in state.items()
            if not name.endswith(".partial") and "tensorboard" not in name
        }

    return [next(group) for _, group in itertools.groupby(states, summarize_state)]


@pytest.fixture(scope="module")
def look_up_run(tmp_path_factory):
    run = train_run(workdir=tmp_path_factory.mktemp("look_up"))
    assert run.dev_calibration.look_up and run.dev_calibration.calibration
    return run


@pytest.fixture
def saved_predictor(look_up_run):
    """Copies the run to "run" with a user's file, and returns `describe_predictor` of it."""
    shutil.copytree(look_up_run.directory.path, "run")
    Path("run/notes.txt").write_text("mine")
    return describe_predictor("run")


@pytest.mark.parametrize(
    "arguments",
    [{"overwrite": True, "seed": 1, "train": LEXICON[:-1]}, {"overrides": {"train.steps": 4}}],
    ids=["overwrite", "more steps"],
)
def test_kill_at_each_write_leaves_old_or_new_run(saved_predictor, arguments):
    with record_kill_states("run") as states:
        train_run(**arguments)
    final_predictor = describe_predictor("run")
    final_state = read_state("run")
    assert final_predictor != saved_predictor and not Path("run/.pending").exists()
    is_final = []
    for state in select_distinct_states(states):
        killed_path = restore_state(state)
        predictor = describe_predictor(killed_path)
        assert predictor in (saved_predictor, final_predictor) and state["notes.txt"] == b"mine"
        is_final.append(predictor == final_predictor)
        if predictor == final_predictor:  # The next writer completes the commit.
            staging.complete_commit(RunDirectory(killed_path))
            assert read_state(killed_path) == final_state
    assert is_final == sorted(is_final) and 5 < sum(is_final) < len(is_final) - 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(OVERSIZED_MODEL, "out of memory"), ({"train.learning_rate": 1e9}, "diverged")],
)
def test_failed_overwrite_changes_no_file(saved_predictor, overrides, message):
    initial_files = snapshot_directory("run")
    with pytest.raises(UserError, match=message):
        train_run(overrides, overwrite=True)
    assert snapshot_directory("run") == initial_files


def test_predictions_are_unchanged_during_more_steps(look_up_run, saved_predictor):
    expected = look_up_run.search(SOURCES)
    observed = []

    def record_predictions(row, workdir):
        if row["step"] == 6 and row["split"] == "dev":  # After the checkpoint of step 4.
            observed.append(seq2seq_jax.load(workdir).search(SOURCES))

    train_run({"train.steps": 6}, experiment=Experiment(callbacks=[record_predictions]))
    assert observed == [expected] and expected[0][0].text == LEXICON[0][1]


@requires_determinism
@pytest.mark.parametrize("repeats_flag", [True, False])
def test_interrupted_overwrite_resumes(saved_predictor, monkeypatch, capsys, repeats_flag):
    arguments = {"overrides": {"train.steps": 4}, "seed": 1}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_save(patch)
        train_run(**arguments, overwrite=True)
    initial_files = snapshot_directory("run")
    train_run()  # The saved run's own command has nothing to do.
    with pytest.raises(UserError, match="out of memory"):
        train_run(OVERSIZED_MODEL, overwrite=True)
    assert (
        snapshot_directory("run") == initial_files and describe_predictor("run") == saved_predictor
    )
    capsys.readouterr()
    train_run(**arguments, overwrite=repeats_flag)
    assert "resuming from step 2" in capsys.readouterr().err
    train_run(**arguments, workdir="uninterrupted")
    assert describe_predictor("run") == describe_predictor("uninterrupted")


def test_more_steps_continue_saved_run_not_interrupted_overwrite(saved_predictor, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_save(patch)
        train_run({"train.steps": 6, "train.learning_rate": 0.5}, overwrite=True)
    first_rows = read_metrics_log(RunDirectory("run"))
    run = train_run({"train.steps": 4})
    assert read_metrics_log(run.directory)[: len(first_rows)] == first_rows


def test_interrupted_retest_keeps_dev_calibration(saved_predictor, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    initial_files = snapshot_directory("run")
    monkeypatch.setattr(base, "write_results", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_run({"data.alternatives": True})
    assert snapshot_directory("run") == initial_files


@pytest.mark.parametrize("flag", ["seeds", "ensemble"])
def test_interrupted_new_member_keeps_ensemble(flag, monkeypatch):
    train_run(**{flag: 2})
    expected = describe_predictor("run")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_save(patch)
        train_run(**{flag: 3})
    assert describe_predictor("run") == expected
    assert len(train_run(**{flag: 3}).members) == len(seq2seq_jax.load("run").members) == 3
    Path("run/seed_0" if flag == "seeds" else "run/member_1", "notes.txt").write_text("mine")
    train_run(overwrite=True)
    (member_path,) = Path("run").glob("[sm]e*_*")
    assert [path.name for path in member_path.iterdir()] == ["notes.txt"]


def test_overwrite_of_groups_changes_all_or_none(look_up_run, monkeypatch):
    for name in ("a", "b"):
        shutil.copytree(look_up_run.directory.path, f"groups/{name}")
        write_table(f"{name}.tsv", LEXICON)
    RunDirectory("groups").write_json("groups.json", ["a", "b"])
    initial_files = snapshot_directory("groups")
    arguments = {
        "train": "{}.tsv",
        "workdir": "groups",
        "settings": SHORT_SETTINGS,
        "overwrite": True,
    }

    write_table("b.tsv", [*LEXICON, ("no target",)])
    with pytest.raises(UserError, match=r"b: .*line 25"):
        seq2seq_jax.train_groups(**arguments)
    assert snapshot_directory("groups") == initial_files

    write_table("b.tsv", LEXICON)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_save(patch, workdir="groups/b")
        seq2seq_jax.train_groups(**arguments)
    assert initial_files.items() <= snapshot_directory("groups").items()
    seq2seq_jax.train_groups(**arguments)
    assert not list(Path("groups").glob("*/.pending"))
    assert all(seq2seq_jax.load(f"groups/{name}").results["count"] < 8 for name in ("a", "b"))


def test_sweep_rejects_last_point_before_overwriting_first(look_up_run):
    shutil.copytree(look_up_run.directory.path, "sweep/model.hidden=16")
    initial_files = snapshot_directory("sweep")
    settings = {"train.steps": 2, "model.encoder_layers": 8}
    with pytest.raises(UserError, match="out of memory"):
        seq2seq_jax.sweep(
            grid={"model.hidden": [16, 12_800]},
            settings=settings,
            workdir="sweep",
            overwrite=True,
            **SPLITS,
        )
    assert snapshot_directory("sweep") == initial_files


def test_load_retries_if_run_is_replaced_concurrently(saved_predictor, trained_run, monkeypatch):
    restore_best_variables = CheckpointManager.restore_best_variables

    def replace_after_reading(manager, template):
        variables = restore_best_variables(manager, template)
        monkeypatch.setattr(CheckpointManager, "restore_best_variables", restore_best_variables)
        with staging.replace_run(RunDirectory("run")) as pending:
            shutil.copytree(trained_run.directory.path, pending.path, dirs_exist_ok=True)
        return variables

    monkeypatch.setattr(CheckpointManager, "restore_best_variables", replace_after_reading)
    assert describe_predictor("run") == describe_predictor(trained_run.directory.path)


def test_replacement_deletes_nothing_through_symbolic_link(saved_predictor, trained_run):
    Path("run/tensorboard").rename("shared_logs")
    Path("run/tensorboard").symlink_to("../shared_logs")
    initial_files = snapshot_directory("shared_logs")
    with staging.replace_run(RunDirectory("run")) as pending:
        shutil.copytree(trained_run.directory.path, pending.path, dirs_exist_ok=True)
    assert initial_files and snapshot_directory("shared_logs") == initial_files


def test_replacement_keeps_users_copies_and_traces(saved_predictor, trained_run):
    user_paths = ["run/seed_best", "run/checkpoints/2_backup", "run/tensorboard/plugins"]
    for path in user_paths:
        shutil.copytree(trained_run.directory.path, path)
    expected = list(map(snapshot_directory, user_paths))
    with staging.replace_run(RunDirectory("run")) as pending:
        shutil.copytree(trained_run.directory.path, pending.path, dirs_exist_ok=True)
    assert list(map(snapshot_directory, user_paths)) == expected
    assert describe_predictor("run") == describe_predictor(trained_run.directory.path)


def test_more_steps_save_through_linked_checkpoint_directory(saved_predictor):
    Path("run/checkpoints").rename("large_disk")
    Path("run/checkpoints").symlink_to("../large_disk")
    train_run({"train.steps": 4})
    assert Path("run/checkpoints").is_symlink()
    assert Path("large_disk/4/checksums.json").is_file()


def test_overwrite_rejects_saved_split_as_input(saved_predictor):
    Path("run/splits").mkdir(exist_ok=True)
    test_file = write_table("run/splits/test.tsv", PAIRS[:8])
    with pytest.raises(UserError, match="--overwrite would delete --test=run/splits"):
        train_run(overwrite=True, test=test_file)


def test_export_into_pending_run_is_rejected(saved_predictor):
    with staging.open_pending(RunDirectory("run")), pytest.raises(UserError, match="--output"):
        seq2seq_jax.export_run(seq2seq_jax.load("run/.pending"))


def test_killed_save_never_blocks_rerun(look_up_run):
    with record_kill_states("copy") as states:
        look_up_run.save("copy")
    for state in states:
        directory = RunDirectory(restore_state(state))
        directory.validate_workdir()
        assert directory.has_checkpoint() == directory.has_run()
