"""A run on many series that an earlier release saved.

The archive holds `panel.csv`, the `run` that commit 7037caa trained on it with `TRAIN_ARGUMENTS`,
and that run's predictions and metrics. The series end at different times. The target's name and
the id "thé" have decomposed accents, and so does one row of the id "café".
"""

import json
import tarfile
from pathlib import Path

import pandas as pd
import pytest

import seq2seq_jax
from tests.support import assert_close
from tests.tasks.series.support import WINDOW_SETTINGS

pytestmark = pytest.mark.slow

SETTINGS = WINDOW_SETTINGS | {"model.hidden": 4, "train.steps": 8, "train.horizon": 16}
TRAIN_ARGUMENTS = {
    "train": "panel.csv",
    "workdir": "run",
    "columns": "id:unique_id",
    "settings": SETTINGS,
}


@pytest.fixture
def recorded_outputs():
    """Extracts the archive into the working directory, and returns the recorded outputs."""
    with tarfile.open(Path(__file__).with_name("many_series_7037caa.tar.xz")) as archive:
        archive.extractall(filter="data")
    return json.loads(Path("answers.json").read_text())


def read_test_rows():
    return pd.read_json("run/splits/test.jsonl", lines=True).values.tolist()


def test_saved_run_reproduces_its_predictions_and_metrics(recorded_outputs):
    run = seq2seq_jax.load("run", kind=seq2seq_jax.Forecaster)
    composed_panel = pd.read_csv("panel.csv").rename(columns={"quantite\u0301": "quantité"})
    composed_panel["unique_id"] = composed_panel.unique_id.str.normalize("NFC")
    for table in ("panel.csv", composed_panel):
        forecasts = run.predict(table)
        assert sorted(forecasts) == ["bar", "café", "thé"]
        for series_id, expected_values in recorded_outputs["values"].items():
            assert_close(forecasts[series_id].values.tolist(), expected_values, 1e-3)
    results = run.evaluate("run/splits/test.jsonl")
    assert results["mase_season"] == 7
    assert_close(results["mase"], recorded_outputs["mase"], 1e-3)


def test_saved_run_resumes_with_its_own_splits(recorded_outputs, capsys):
    expected_test_rows = read_test_rows()
    arguments = TRAIN_ARGUMENTS | {"settings": SETTINGS | {"train.steps": 16}}
    run = seq2seq_jax.train("forecast", **arguments)
    log_text = capsys.readouterr().err
    assert "resuming from step 8" in log_text
    assert "overlap in time with dev windows" in log_text
    assert run.results["steps"] == 16
    assert run.results["count"] == recorded_outputs["count"]
    assert read_test_rows() == expected_test_rows
