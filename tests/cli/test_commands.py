"""The subcommands, run in this process on a small trained run."""

import io
import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import sacrebleu

from seq2seq_jax import UserError
from seq2seq_jax.main import run_command
from tests.support import (
    PAIRS,
    TINY_SETTINGS,
    assert_close,
    assert_contains_items,
    build_set_flags,
    write_table,
)


@pytest.fixture
def run_subcommand(trained_run, capsys, monkeypatch):
    """Returns a function that runs a subcommand on `trained_run`, and returns its output lines."""

    def run(subcommand, *flags, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        assert run_command([subcommand, f"--workdir={trained_run.directory}", *flags]) == 0
        return capsys.readouterr().out.split("\n")[:-1]

    return run


def test_predict_prints_one_line_per_input_line(run_subcommand, trained_run):
    lines = run_subcommand("predict", stdin='\ufeffab\r\n\n  \nc\u2028a\n"b\nabc')
    assert lines == trained_run.predict(["ab", "", "", "c a", '"b', "abc"])


def test_predict_prints_nothing_for_empty_input(run_subcommand):
    assert run_subcommand("predict", stdin="") == []


def test_predict_plots_attention_of_first_nonblank_input(run_subcommand, trained_run):
    lines = run_subcommand("predict", "--plot=a.svg", stdin="\nab$\nc\n")
    assert lines[2] == trained_run.predict(["c"])[0]

    labels = re.findall("<!-- (.*?) -->", Path("a.svg").read_text("utf-8"))
    source_axis = ["a", "b", "$", "end", "source"]
    output_axis = [*trained_run.search(["ab$"])[0][0].tokens, "end", "output"]
    color_bar = ["0.0", "0.5", "1.0", "attention"]
    assert labels == source_axis + output_axis + color_bar


def test_predict_prints_n_best_as_json(run_subcommand, trained_run):
    (record,) = map(json.loads, run_subcommand("predict", "--n_best=3", stdin="abc\n"))
    (expected_outputs,) = trained_run.search(["abc"], n_best=3)
    texts = [hypothesis["output"] for hypothesis in record["n_best"]]
    assert texts == [output.text for output in expected_outputs]
    assert record["n_best"][0].items() <= record.items()
    assert record["source_tokens"] == ["a", "b", "c"]
    assert record["ended"] is True
    attention_sums = [sum(weights) for weights in record["attention"]]
    assert attention_sums == pytest.approx([1] * (len(record["tokens"]) + 1), abs=1e-3)


def test_sample_prints_n_lines_per_input_line(run_subcommand, trained_run):
    flags = "--n=3", "--seed=4", "--top_k=2", "--prefix=c"
    samples = run_subcommand("sample", *flags, stdin="ab\nabc\n")
    assert samples == trained_run.sample(["ab", "abc"], n=3, seed=4, top_k=2, prefix="c")
    assert len(samples) == 6
    assert all(sample.startswith("c") for sample in samples)


def test_sample_with_beam_prints_n_best(run_subcommand, trained_run):
    (n_best,) = trained_run.search(["abc"], n_best=3)
    lines = run_subcommand("sample", "--n=3", "--beam=3", stdin="abc\n")
    assert lines == [output.text for output in n_best]


def test_score_prints_one_log_prob_per_line(run_subcommand, trained_run):
    lines = run_subcommand("score", "--columns=source:2,target:1", stdin="ba\tab\n\nc\tab\n")
    assert_close(list(map(float, lines)), trained_run.score(["ab", "", "ab"], ["ba", "", "c"]))


def test_evaluate_defaults_to_saved_test_split(run_subcommand, trained_run):
    assert_contains_items(json.loads(run_subcommand("evaluate")[0]), trained_run.results)


def test_evaluate_on_file_matches_python(run_subcommand, trained_run):
    (line,) = run_subcommand("evaluate", "--test", write_table("a.tsv", PAIRS), "--beam=3")
    assert json.loads(line) == trained_run.evaluate(PAIRS, beam=3)


def test_evaluate_computes_requested_metrics_for_run_and_output_file(run_subcommand, trained_run):
    sources, references = zip(*PAIRS, strict=True)
    outputs = trained_run.predict(sources)
    Path("outputs.txt").write_text("\n".join(outputs))
    flags = ["--test", write_table("a.tsv", PAIRS), "--metrics=chrf++,ter"]
    for extra_flags in ([], ["--outputs=outputs.txt"]):
        results = json.loads(run_subcommand("evaluate", *flags, *extra_flags)[0])
        assert "exact_match" not in results
        assert_close(results["ter"], sacrebleu.corpus_ter(outputs, [references]).score)
        expected_chrf = sacrebleu.corpus_chrf(outputs, [references], word_order=2)
        assert_close(results["chrf++"], expected_chrf.score)


@pytest.mark.parametrize(("metrics", "message"), [("TER", "did you mean 'ter'"), ([], "is empty")])
def test_evaluate_rejects_invalid_metrics(trained_run, metrics, message):
    with pytest.raises(UserError, match=message):
        trained_run.evaluate(PAIRS, metrics=metrics)


def test_train_with_other_settings_suggests_working_command(copied_run, capsys):
    Path("run").rename("my run")
    flags = ["--train", write_table("it's; mine.tsv", PAIRS), *build_set_flags(TINY_SETTINGS)]
    assert run_command([*flags, "--workdir", "my run", "--seed=1"]) == 2

    suggested_arguments = shlex.split(capsys.readouterr().err.split("seq2seq_jax.main ")[1])
    assert run_command(suggested_arguments) == 0
    saved_results = json.loads(Path("my run_2/results.json").read_text())
    assert json.loads(capsys.readouterr().out) == saved_results


def test_train_names_default_workdir_after_training_file(capsys):
    train_file = write_table("my words.tsv", PAIRS)
    assert run_command(["--train", train_file, *build_set_flags(TINY_SETTINGS)]) == 0
    assert "predict '--workdir=runs/my words'" in capsys.readouterr().err
    assert Path("runs/my words/results.json").exists()
