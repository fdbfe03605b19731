"""What surrounds the model in a prediction: the lookup table, lexicons and confidences."""

from pathlib import Path

import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.data.examples import Example
from seq2seq_jax.main import run_command
from seq2seq_jax.metrics.example_results import ScoredExample
from seq2seq_jax.runs.results import read_test_outputs
from seq2seq_jax.tasks.text.dev_calibration import DevCalibration
from tests.support import PAIRS, TINY_SETTINGS, write_table


@pytest.fixture
def lexicon_file():
    return write_table(
        "lexicon.tsv", [("ab", "ONE"), ("ab", "TWO"), ("AB", "big"), ("c.c.", "etc")]
    )


@pytest.mark.parametrize(
    ("model_output", "expected_table"), [("x", None), ("?", {"a": ["x"], "c": ["z"]})]
)
def test_lookup_table_is_kept_only_if_better_on_dev(model_output, expected_table):
    train = [Example("a", "x"), Example("c", "z")]
    dev = [ScoredExample("a", ["x"], model_output), ScoredExample("c", ["z"], "?")]
    calibration = DevCalibration.fit(dev, [-1, -1], train, get_key=str, split_symbols=list)
    assert calibration.look_up == expected_table


@pytest.mark.slow
def test_lookup_table_is_saved_and_used_by_loaded_run(capsys):
    settings = TINY_SETTINGS | {"train.steps": 1}
    run = seq2seq_jax.train(train=PAIRS, dev=PAIRS[::2], workdir="run", settings=settings)
    messages = capsys.readouterr().err
    assert "looking a source up in train was more accurate" in messages
    assert "no better than that of look_up" in messages
    assert run.results["exact_match"] == 100

    loaded_run = seq2seq_jax.load("run")
    sources, targets = zip(*PAIRS[1::2], strict=True)
    model_outputs = loaded_run.predict(sources, look_up=False)
    assert loaded_run.predict(sources) == list(targets)
    assert model_outputs != list(targets)

    Path("run/look_up.json").unlink()
    assert seq2seq_jax.load("run").predict(sources) == model_outputs
    assert "has no look_up.json" in capsys.readouterr().err


def test_search_confidences_match_reported_mean(trained_run):
    sources = [example.source for example in read_test_outputs(trained_run.directory).examples]
    n_best_lists = seq2seq_jax.load(trained_run.directory.path).search(sources)
    confidences = [output.confidence for (output,) in n_best_lists]
    assert np.mean(confidences) == pytest.approx(trained_run.results["confidence"])


def test_samples_have_no_confidence(trained_run):
    ((sample,),) = trained_run.draw(["ab"])
    assert sample.confidence is None


def test_each_word_prefers_lexicon_and_keeps_punctuation(trained_run, lexicon_file, capsys):
    Path("input.txt").write_text("ab\nAB\nAb\n\n“abc,  ab” c.c. ?\n", "utf-8")
    (model_output,) = trained_run.predict(["abc"])
    flags = [f"--workdir={trained_run.directory}", f"--lexicon={lexicon_file}", "--each_word"]
    assert run_command(["predict", *flags, "--input=input.txt"]) == 0
    assert capsys.readouterr().out == f"ONE\nbig\nONE\n\n“{model_output}, ONE” etc ?\n"


def test_search_lists_lexicon_entries_as_n_best(trained_run, lexicon_file):
    (outputs,) = trained_run.search(["ab"], lexicon=lexicon_file, n_best=2)
    assert [(output.text, output.looked_up) for output in outputs] == [("ONE", True), ("TWO", True)]


def test_each_word_rejects_n_best(trained_run):
    with pytest.raises(UserError, match="each_word requires"):
        trained_run.search(["ab"], each_word=True, n_best=2)
