"""The provenance in a run's metadata: its training data, initial weights and input settings."""

import json
import shutil
from pathlib import Path

import pytest

import seq2seq_jax
from seq2seq_jax.main import run_command
from seq2seq_jax.runs.metadata import find_split_file
from tests.pretrained.conftest import checkpoints, imported  # noqa: F401
from tests.support import PAIRS, TINY_SETTINGS, build_dataset, write_table

pytestmark = pytest.mark.slow

SCHEDULE = {"train.steps": 2, "train.learning_rate": 0.03}
SENTENCES = [("a cat", "a dog"), ("no cat", "no dog"), ("a dog sat", "so"), ("a dog", "no")]


@pytest.mark.parametrize("flag", ["init_from", "teacher"])
def test_missing_record_of_earlier_run_makes_overlap_unknown(trained_run, flag, capsys):
    shutil.copytree(trained_run.directory.path, "initial_run")
    Path("initial_run/trained_on.bin").unlink()
    settings = TINY_SETTINGS | SCHEDULE | {"data.seed": 5}
    run = seq2seq_jax.train(train=PAIRS, workdir="run", settings=settings, **{flag: "initial_run"})
    messages = capsys.readouterr().err
    assert "no source is also in train" not in messages and "may have been trained on" in messages
    assert run.results["overlap"] is None and run.evaluate(PAIRS[:3])["overlap"] is None
    assert '"seen"' not in Path("run/outputs.jsonl").read_text()
    assert seq2seq_jax.compare(["run"]).rows[0].seen is None
    assert "is unknown" in seq2seq_jax.write_report("run").read_text("utf-8")
    descendant_metadata = build_dataset({"train": PAIRS}, "run").build_metadata(
        settings=run.settings
    )
    assert not descendant_metadata.is_record_complete


def test_fine_tuning_reports_initial_weights_with_its_own_search(trained_run, capsys):
    settings = SCHEDULE | {"decode.beam": 3}
    run = seq2seq_jax.train(
        train=PAIRS, workdir="run", settings=settings, init_from=trained_run.directory.path
    )
    test_pairs = seq2seq_jax.read_pairs(find_split_file(run.directory, "test"))
    outputs = trained_run.predict([pair.source for pair in test_pairs], beam=3)
    correct_count = sum(
        output == pair.target for output, pair in zip(outputs, test_pairs, strict=True)
    )
    baseline = run.results["baselines"]["initial_weights"]
    assert baseline["exact_match"] == pytest.approx(100 * correct_count / len(test_pairs))
    assert baseline["loss"] == pytest.approx(trained_run.results["loss"], rel=1e-4)
    assert "the initial weights, on the same inputs: exact_match" in capsys.readouterr().err
    assert 'id="initial-weights"' in seq2seq_jax.write_report("run").read_text("utf-8")
    assert run.results["overlap"]["seen"] == 0


def test_compare_omits_p_value_for_import_with_other_prefix(checkpoints, imported, capsys):  # noqa: F811
    prefix = {"data.source_prefix": "to"}
    unprefixed_workdir = imported("t5").directory.name
    prefixed_run = seq2seq_jax.import_run(checkpoints / "t5", "prefixed", prefix)
    run = seq2seq_jax.train(
        train=SENTENCES,
        dev=SENTENCES,
        workdir="run",
        settings=SCHEDULE | prefix,
        init_from=unprefixed_workdir,
    )
    assert "the pretraining data of t5 is unknown" in capsys.readouterr().err
    assert run.results["unknown_pretraining"] == ["t5"]
    baseline = run.results["baselines"]["initial_weights"]
    assert len(run.target) == len(prefixed_run.target) and len(run.source) == len(
        prefixed_run.source
    )
    assert baseline["loss"] == pytest.approx(prefixed_run.evaluate(SENTENCES)["loss"], rel=1e-4)

    test_file = write_table("test.tsv", SENTENCES)
    comparison = seq2seq_jax.compare(
        [unprefixed_workdir, "run"], test=test_file, metric="perplexity"
    )
    assert comparison.rows[1].difference[1:] == (None, None)
    for style in ("text", "markdown", "latex"):
        table = comparison.table(style)
        assert 'data.source_prefix="to" (not "")' in table and "pretraining data" in table
    flags = [f"--test={test_file}", "--metric=perplexity", "--format=jsonl"]
    assert run_command(["compare", "prefixed", "run", unprefixed_workdir, *flags]) == 0
    _, matching_row, different_row = map(json.loads, capsys.readouterr().out.splitlines())
    assert matching_row["input_differences"] == [] and matching_row["difference"]["p"] is not None
    assert different_row["input_differences"][0]["setting"] == "data.source_prefix"
    assert different_row["is_confounded"] and different_row["difference"]["p"] is None


@pytest.mark.parametrize(("name", "value"), [("cut_source", 3), ("lowercase", True)])
def test_compare_reports_input_difference_between_trained_runs(trained_run, name, value):
    shutil.copytree(trained_run.directory.path, "run")
    fields = json.loads(Path("run/settings.json").read_text())
    fields["settings"]["data"][name] = value
    Path("run/settings.json").write_text(json.dumps(fields))
    comparison = seq2seq_jax.compare([trained_run.directory.path, "run"])
    assert f"data.{name}={json.dumps(value)} (not" in comparison.table()
    assert comparison.rows[1].difference.p == 1
