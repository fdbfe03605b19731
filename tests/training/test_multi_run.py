"""Sweeps and cross-validation."""

import json
import os
import shutil
from pathlib import Path

import pytest

import seq2seq_jax
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.splits import take_fold
from seq2seq_jax.main import run_command
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.metadata import find_split_file
from seq2seq_jax.runs.results import read_test_outputs
from seq2seq_jax.training.multi_run import are_dev_metrics_comparable
from tests.support import (
    PAIRS,
    TINY_SETTINGS,
    approximate_on_accelerator,
    assert_close,
    assert_contains_items,
    build_set_flags,
    snapshot_directory,
    write_table,
)

pytestmark = pytest.mark.slow


def test_sweep_ranks_on_dev_survives_divergence_and_resumes(trained_run, capsys):
    shared_settings = dict(TINY_SETTINGS)
    del shared_settings["train.learning_rate"]
    command = [
        f"--train={write_table('my.tsv', PAIRS)}",
        "--sweep=train.learning_rate=1e9, 0.03,1e-4",
        *build_set_flags(shared_settings),
    ]
    assert run_command(command) == 0
    stdout = capsys.readouterr().out
    best, underfit, diverged = map(json.loads, stdout.splitlines())
    best_point = {
        "settings": {"train.learning_rate": 0.03},
        "workdir": "runs/my_sweep/train.learning_rate=0.03",
    }
    assert best == approximate_on_accelerator(best_point | trained_run.results)
    assert underfit["dev"]["loss"] > best["dev"]["loss"]
    assert diverged.keys() == {"settings", "workdir"}

    snapshot = snapshot_directory(best["workdir"])
    assert run_command(command) == 0
    assert capsys.readouterr().out == stdout
    assert snapshot_directory(best["workdir"]) == snapshot
    rows = seq2seq_jax.compare(["runs/my_sweep"]).rows
    assert [row.run for row in rows] == [underfit["workdir"], best["workdir"]]

    # With more steps, the diverged point would restart on another schedule than the others.
    assert run_command([flag.replace("steps=60", "steps=80") for flag in command]) == 2
    assert capsys.readouterr().err.endswith("--workdir=runs/my_sweep_2\n")


def copy_run_as_beam_sweep(run):
    """Returns the settings file of the second of two copies, which have beams of 1 and 4."""
    for name in ("decode.beam=1", "decode.beam=4"):
        shutil.copytree(run.directory.path, f"sweep/{name}", ignore=lambda *_: ["results.json"])
    settings_file = Path("sweep/decode.beam=4/settings.json")
    settings_file.write_text(settings_file.read_text().replace('"beam": 1', '"beam": 4'))
    return settings_file


def test_sweep_of_beam_size_decodes_dev_with_each_beam(trained_run):
    copy_run_as_beam_sweep(trained_run)
    all_results = seq2seq_jax.sweep(
        train=PAIRS, grid={"decode.beam": [1, 4]}, settings=TINY_SETTINGS, workdir="sweep"
    )
    dev = seq2seq_jax.read_pairs(find_split_file(trained_run.directory, "dev"))
    for results in all_results:
        expected = trained_run.evaluate(dev, beam=results["settings"]["decode.beam"])
        assert_contains_items(results["dev"], expected)
    assert all_results[0]["dev"] != all_results[1]["dev"]


def test_runs_with_different_dev_data_are_not_comparable(trained_run):
    settings_file = copy_run_as_beam_sweep(trained_run)
    assert are_dev_metrics_comparable(RunDirectory("sweep").list_runs(), "exact_match")
    dev_fingerprint = trained_run.metadata.data["dev"]
    settings_file.write_text(settings_file.read_text().replace(dev_fingerprint, "other"))
    assert not are_dev_metrics_comparable(RunDirectory("sweep").list_runs(), "exact_match")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sweep=model.hidden=8,7", "--sweep=model.deep_output=[4],[4,4]"], "must be even"),
        (["--sweep=model.hiden=8"], "did you mean 'model.hidden'"),
        (["--sweep=model.dropout=.1,0.1"], "one value twice"),
        (["--sweep=model.hidden=8", "--set=model.hidden=8"], "given twice"),
        (["--sweep=seed=" + ",".join(map(str, range(1_001)))], "1 to 1,000 runs"),
        (["--sweep=seed=1,2", "--workdir=."], "holds other files"),
        (["--folds=1"], "at least 2"),
        (["--folds=200"], "too few distinct sources"),
        (["--folds=3", "--test=my.tsv"], "leave out --test"),
        (["--folds=3", "--experiment=lm"], "with no temporal order"),
    ],
    ids=range(10),
)
def test_invalid_sweep_or_folds_are_rejected_before_any_write(flags, message, capsys):
    assert run_command([f"--train={write_table('my.tsv', PAIRS)}", *flags]) == 2
    assert message in capsys.readouterr().err
    assert os.listdir() == ["my.tsv"]


def test_folds_partition_sources_independently_of_order():
    examples = [Example(source, target, tag) for source, target in PAIRS[:31] for tag in "xy"]

    def split_fold(examples, fold):
        return take_fold({"train": examples}, fold, 4, 0, str, str)

    folds = [split_fold(examples, fold) for fold in range(1, 5)]
    tested_pairs = [example.to_pair() for splits in folds for example in splits["test"]]
    assert sorted(tested_pairs) == sorted(example.to_pair() for example in examples)
    assert [len(splits["test"]) for splits in folds] == [16, 16, 16, 14]
    for splits in folds:
        train_texts = {example.text for example in splits["train"]}
        assert train_texts.isdisjoint(example.text for example in splits["test"])
    assert split_fold(examples[::-1], 1)["test"] == folds[0]["test"][::-1]


def test_cross_validation_tests_every_example_once():
    results = seq2seq_jax.cross_validate(
        train=iter(PAIRS), folds=2, workdir="cv", settings=TINY_SETTINGS
    )
    examples = [
        example
        for fold_directory in RunDirectory("cv").list_subdirectories()
        for example in read_test_outputs(fold_directory).examples
    ]
    assert sorted((example.source, *example.references) for example in examples) == sorted(PAIRS)
    correct_count = sum(example.output == example.source[::-1] for example in examples)
    assert_close((results["count"], results["exact_match"]), (120, 100 * correct_count / 120))
    (row,) = seq2seq_jax.compare(["cv"]).rows
    assert row.values["exact_match"] == results["exact_match"]

    Path("cv/fold_2/settings.json").unlink()
    with pytest.raises(seq2seq_jax.UserError, match="has not finished"):
        seq2seq_jax.compare(["cv"])
    with pytest.raises(seq2seq_jax.UserError, match="choose one, such as cv/fold_1"):
        seq2seq_jax.load("cv")
