"""Runs that earlier releases saved, and scripts/save_runs.py archived, behave as they did."""

import json
import tarfile
from pathlib import Path
from typing import NamedTuple

import pytest

import seq2seq_jax
from tests.support import ROOT, assert_close, read_logged_metrics

pytestmark = pytest.mark.slow

RESUMED_STEPS = 45


class SavedRun(NamedTuple):
    archive_path: Path
    workdir: str
    expected: dict


def list_saved_runs():
    saved_runs = {}
    for archive_path in sorted(ROOT.glob("tests/saved/*.tar.xz")):
        release = archive_path.name.removesuffix(".tar.xz")
        with tarfile.open(archive_path) as archive:
            expected_by_workdir = json.load(archive.extractfile("./answers.json"))
        for workdir, expected in expected_by_workdir.items():
            saved_runs[f"{release}/{workdir}"] = SavedRun(archive_path, workdir, expected)
    return saved_runs


SAVED_RUNS = list_saved_runs()
RESUMED_RUN_NAMES = [
    name for name, saved_run in SAVED_RUNS.items() if "resumed_dev_losses" in saved_run.expected
]


def extract_run(name):
    """Extracts the archive into the working directory, and returns the workdir and its record."""
    saved_run = SAVED_RUNS[name]
    with tarfile.open(saved_run.archive_path) as archive:
        archive.extractall(filter="data")
    return saved_run.workdir, saved_run.expected


def resume_run(workdir, command):
    settings = command["settings"] | {"train.steps": RESUMED_STEPS}
    return seq2seq_jax.train(**command | {"settings": settings}, workdir=workdir)


@pytest.mark.parametrize("name", SAVED_RUNS)
def test_saved_run_predicts_as_in_its_release(name):
    workdir, expected = extract_run(name)
    run = seq2seq_jax.load(workdir)
    if "command" in expected:
        assert run.results == json.loads(Path(workdir, "results.json").read_text())
    else:  # An imported run has no results.
        assert run.results == {}
    if "texts" not in expected:
        forecasts = run.predict(expected["input"])
        if isinstance(forecasts, dict):
            values = {series: forecast.values.tolist() for series, forecast in forecasts.items()}
        else:
            values = forecasts.values.tolist()
        assert_close(values, expected["numbers"], 1e-3)
        return
    best_outputs = [outputs[0] for outputs in run.search(expected["input"])]
    assert [output.text for output in best_outputs] == expected["texts"]
    assert_close([output.log_prob for output in best_outputs], expected["numbers"], 1e-3)
    if "confidences" in expected:
        assert_close([output.confidence for output in best_outputs], expected["confidences"], 1e-3)


@pytest.mark.parametrize("name", RESUMED_RUN_NAMES)
def test_resumed_run_reaches_loss_of_its_release(name):
    workdir, expected = extract_run(name)
    run = resume_run(workdir, expected["command"])
    last_rows = [read_logged_metrics(member.directory.path)[-1] for member in run.members or [run]]
    assert [row["step"] for row in last_rows] == [RESUMED_STEPS] * len(last_rows)
    assert_close([row["loss"] for row in last_rows], expected["resumed_dev_losses"], 2e-3)


@pytest.mark.parametrize("name", ["0.1.0/attention", "0.1.0/language", "0.1.0+2284f28/forecast"])
def test_resumed_run_extends_its_log_and_lowers_its_loss(name, capsys):
    workdir, expected = extract_run(name)
    saved_rows = read_logged_metrics(workdir)

    assert resume_run(workdir, expected["command"]).results["steps"] == RESUMED_STEPS

    assert "resuming from step 30" in capsys.readouterr().err
    *earlier_rows, train_row, _ = read_logged_metrics(workdir)
    assert earlier_rows == saved_rows
    assert train_row["loss"] < saved_rows[-2]["loss"]


def test_saved_run_keeps_its_counting_until_its_command_is_repeated():
    workdir, expected = extract_run("0.1.0+2284f28/attention")
    pairs = seq2seq_jax.read_pairs("words.tsv")
    rows = [*pairs, *((source, "other") for source, _ in pairs)]

    results = seq2seq_jax.load(workdir).evaluate(rows)
    assert (results["counted_by"], results["count"]) == ("source", 36)
    assert (results["overlap"]["compared"], results["overlap"]["seen"]) == ("pairs", 30)
    assert seq2seq_jax.compare([workdir]).rows[0].seen is None

    run = seq2seq_jax.train(**expected["command"], workdir=workdir)
    assert (run.results["counted_by"], run.results["overlap"]["seen"]) == ("row", 0)
    overlap = run.evaluate(rows)["overlap"]
    assert (overlap["compared"], overlap["seen"], overlap["of"]) == ("sources", 60, 72)
