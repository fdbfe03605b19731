"""Everything that a run directory records is true of its checkpoint."""

import json
import os
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import seq2seq_jax
from seq2seq_jax import DotAttention, Experiment, UserError
from seq2seq_jax.main import run_command
from seq2seq_jax.runs.checkpoints import CheckpointManager
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.metadata import SettingChange
from seq2seq_jax.runs.results import read_test_outputs
from tests.support import assert_close, run_python, snapshot_directory
from tests.training.support import train_tiny_run

pytestmark = pytest.mark.slow


def truncate_lines(path):
    """Deletes the second half of the lines of a file."""
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[: len(lines) // 2]))


def truncate_bytes(path):
    path.write_bytes(path.read_bytes()[:80])


@pytest.mark.parametrize(
    "overrides", [{"train.learning_rate": 0.5}, {"train.precision": "bfloat16"}]
)
def test_finished_run_rejects_setting_that_no_step_would_use(copied_run, overrides):
    snapshot = snapshot_directory("run")
    with pytest.raises(UserError, match="no steps remaining; use a new workdir"):
        train_tiny_run(overrides)
    assert snapshot_directory("run") == snapshot


def test_finished_run_does_not_record_fewer_steps(copied_run):
    snapshot = snapshot_directory("run")
    run = train_tiny_run({"train.steps": 20, "train.patience": 1})
    assert run.settings.train.steps == 60
    assert snapshot_directory("run") == snapshot


def test_continued_training_records_changes_and_archives_export(copied_run):
    export_directory = seq2seq_jax.export_run(seq2seq_jax.load("run"))
    export_metadata = json.loads((export_directory / "vocabulary.json").read_text())
    assert export_metadata["jax"] == jax.__version__
    assert export_metadata["steps"] == [60]
    train_tiny_run()
    assert export_directory.exists()

    run = train_tiny_run({"train.steps": 80, "train.learning_rate": 0.3})
    assert run.results["best_step"] == 80
    assert not export_directory.exists()
    assert seq2seq_jax.load("run").metadata.changes == (
        SettingChange(step=60, setting="train.steps", previous="60", current="80"),
        SettingChange(step=60, setting="train.learning_rate", previous="0.03", current="0.3"),
    )

    # The archived export still runs, and reports that a newer JAX wrote it.
    newer_metadata = export_metadata | {"jax": "9.10.1"}
    Path("run/old_export_1/vocabulary.json").write_text(json.dumps(newer_metadata))
    stderr = run_python("run/old_export_1/predict.py", stdin="ab\n").stderr
    assert stderr.count("\n") == 1
    assert "pip install jax==9.10.1" in stderr


@pytest.mark.parametrize(
    "arguments", [["evaluate", "--workdir=run"], ["report", "--workdir=run"], ["compare", "run"]]
)
def test_subcommand_rejects_run_without_best_checkpoint(copied_run, trained_run, capsys, arguments):
    shutil.rmtree(f"run/checkpoints/{trained_run.results['best_step']}")
    assert run_command(arguments) == 2
    assert "checkpoints/60 is missing from run" in capsys.readouterr().err


def test_compare_warns_about_run_without_checkpoints(copied_run, capsys):
    shutil.rmtree("run/checkpoints")
    assert run_command(["compare", "run"]) == 0
    assert "has no checkpoint" in capsys.readouterr().err


@pytest.mark.parametrize("file_name", ["outputs.jsonl", "counts.json"])
def test_truncated_outputs_are_recomputed(copied_run, trained_run, file_name, capsys):
    truncate_lines(Path("run", file_name))
    intact_row, recomputed_row = seq2seq_jax.compare([trained_run.directory.path, "run"]).rows
    assert recomputed_row.values == intact_row.values
    assert "is incomplete" in capsys.readouterr().err

    train_tiny_run()
    expected_examples = read_test_outputs(trained_run.directory).examples
    assert read_test_outputs(RunDirectory("run")).examples == expected_examples


@pytest.mark.parametrize(
    ("file_name", "truncate_file"),
    [("splits/test.jsonl", truncate_lines), ("trained_on.bin", truncate_bytes)],
)
def test_evaluate_rejects_truncated_data_file(copied_run, file_name, truncate_file, capsys):
    truncate_file(Path("run", file_name))
    assert run_command(["evaluate", "--workdir=run"]) == 2
    assert f"{file_name} in run does not match its checksum" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["runs\\one", "thesis [2]", "a.__lock", os.fsdecode(b"caf\xe9")])
def test_checkpoint_round_trips_under_any_directory_name(name, trained_run):
    Path(name).mkdir()
    checkpoints = CheckpointManager(RunDirectory(name))
    checkpoints.save(1, {}, trained_run.variables, training_state={"step": 1.0})
    restored_variables = checkpoints.restore_best_variables(trained_run.variables)
    assert_close(restored_variables, trained_run.variables, tolerance=0)
    assert os.listdir() == [name]


def make_attention_experiment(
    scale=1.0, initial_gain=1.0, transform_query=lambda query: query, max_position=50
):
    """Returns an experiment with a custom attention module, whose code the arguments vary."""

    class GainAttention(DotAttention):
        def setup(self):
            self.gain = self.param("gain", nn.initializers.constant(initial_gain), ())

        def score(self, source, state, query):
            scores = scale * self.gain * super().score(source, state, transform_query(query))
            return jnp.where(jnp.arange(source.mask.shape[1]) < max_position, scores, 0)

    return Experiment(parts={"attention": {"gain": lambda settings: GainAttention()}})


def test_changed_custom_component_is_rejected(monkeypatch):
    settings = {"model.attention": "gain", "model.cell": "rnn", "train.steps": 2}
    results = train_tiny_run(settings, experiment=make_attention_experiment()).results
    assert train_tiny_run(settings, experiment=make_attention_experiment()).results == results
    with pytest.raises(UserError, match="the code of the custom attention 'gain' has changed"):
        seq2seq_jax.load("run", make_attention_experiment(max_position=60))

    # After a library upgrade, every traced program differs, so only numerical results can tell.
    monkeypatch.setattr("seq2seq_jax.runs.fingerprint._hash_environment", lambda: "newer")
    edits = [{"scale": 1.1}, {"initial_gain": 2.0}, {"transform_query": jax.lax.stop_gradient}]
    for edit in edits:
        with pytest.raises(UserError, match="holds a run with other code in its custom components"):
            train_tiny_run(settings, experiment=make_attention_experiment(**edit))
    # Initialization does not affect inference.
    assert seq2seq_jax.load("run", make_attention_experiment(initial_gain=2.0)).results == results


def test_changed_custom_reward_is_rejected(trained_run):
    def finetune_with_reward(reward):
        return train_tiny_run(
            {"risk.reward": "length", "train.steps": 1},
            experiment=Experiment(rewards={"length": reward}),
            init_from=trained_run.directory.path,
        )

    finetune_with_reward(lambda output, reference: -len(output))
    with pytest.raises(UserError, match="other code in its custom components or functions"):
        finetune_with_reward(lambda output, reference: len(output))
