"""Documents through a run with random parameters: in Python, on the command line, and exported."""

import dataclasses
import io
import json
import math
from pathlib import Path

import pytest

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.config import override_settings
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.experiment import find_experiment
from seq2seq_jax.export.predict import Model, predict_stream
from seq2seq_jax.main import run_command
from seq2seq_jax.runs.migrations import migrate_metadata
from seq2seq_jax.tasks.base import CommandInput
from seq2seq_jax.tasks.text import commands
from seq2seq_jax.tasks.text.documents.run_adapter import is_translation_run
from tests.support import HAS_ONNX, create_random_run, run_python

SETTINGS = {
    "data.source_tokens": "word",
    "data.target_tokens": "word",
    "train.metrics": ("bleu", "chrf"),
    "decode.min_length": 2,
}
SENTENCES = ["Aa bb cc.", "Dd ee!", "Ff aa bb cc?"]
# The outlier is under 5% of the sources, so the usual length is 4.
PAIRS = [(text, text.lower()) for text in SENTENCES * 20] + [("aa " * 30, "aa")]
PARAGRAPH = " ".join(SENTENCES)
DOCUMENT = [f"\t{PARAGRAPH} ", "", "  ", "  - Aa {name} <b>bb</b> cc.", "\tAa. Dd ee!"]


@pytest.fixture(scope="module")
def shared_run():
    return create_random_run(SETTINGS, PAIRS)


@pytest.fixture
def run(shared_run):
    shared_run._logged_notices.clear()
    return shared_run


def run_predict_command(run, name, content, **options):
    Path(name).write_text(content)
    layout = dataclasses.asdict(ReadOptions())
    layout = {key: layout[key] for key in ("columns", "header", "encoding", "media_dir")}
    return "\n".join(commands.predict(run, CommandInput(name, layout, None), **options))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((f"translate{variant}", True) for variant in ("", ":transformer", ":base", ":cmn")),
        *((name, False) for name in ("summarize", "summarize:t5", "chat", "e2e", "g2p", "reverse")),
    ],
)
def test_only_translate_experiments_are_translation_runs(shared_run, name, expected):
    _, experiment = find_experiment(name)
    metadata = dataclasses.replace(shared_run.metadata, settings=experiment.settings)

    assert is_translation_run(metadata) == expected


@pytest.mark.parametrize(
    ("default_metrics", "metrics", "prefix", "expected"),
    [
        (("bleu", "chrf"), ("exact_match",), "", True),
        (("bleu_uncased", "rouge_l"), ("bleu",), "", False),
        (("exact_match",), ("chrf++",), "", True),
        ((), ("chrf", "exact_match"), "translate English to German:", True),
        ((), ("chrf", "exact_match"), "summarize:", False),
    ],
)
def test_task_follows_the_prompt_and_then_the_default_metrics(
    shared_run, default_metrics, metrics, prefix, expected
):
    overrides = {"train.metrics": metrics, "data.source_prefix": prefix}
    settings = override_settings(shared_run.settings, overrides)
    metadata = dataclasses.replace(
        shared_run.metadata, settings=settings, default_metrics=default_metrics
    )

    assert is_translation_run(metadata) == expected


def test_usual_length_of_an_older_run_is_half_its_longest():
    fields = {"settings": {}, "format_version": 2, "data": {"train": "hash"}}
    fields["output_limit"] = [2.0, 50, 60]

    migrate_metadata(fields)

    assert fields["usual_source_length"] == 25


def test_long_line_combines_the_outputs_of_its_sentences(run, capsys):
    sentence_outputs = [outputs[0] for outputs in run.search(SENTENCES)]

    [[output]] = run.search([PARAGRAPH])
    run.search([PARAGRAPH])

    assert output.text == " ".join(sentence.text for sentence in sentence_outputs)
    assert output.tokens == [token for sentence in sentence_outputs for token in sentence.tokens]
    expected_log_prob = math.fsum(sentence.log_prob for sentence in sentence_outputs)
    assert output.log_prob == pytest.approx(expected_log_prob)
    assert capsys.readouterr().err.count("input 1 has over 4 tokens") == 1


def test_evaluate_neither_splits_nor_restores_markup(run):
    line = f"- {PARAGRAPH} {{name}}"
    [plain_output] = run.predict([line], split_sentences=False, keep_markup=False)

    results = run.evaluate([(line, plain_output)], metrics=["exact_match"])

    assert results["exact_match"] == 100
    assert run.predict([line]) != [plain_output]


def test_prefix_starts_only_the_first_sentence(run):
    expected_outputs = run.predict(SENTENCES[:1], prefix="ff ff") + run.predict(SENTENCES[1:])

    assert run.predict([f" {PARAGRAPH}"], prefix="ff ff") == [" " + " ".join(expected_outputs)]


def test_lexicon_has_whole_lines_or_sentences(run):
    lexicon = {"Aa {x}": "{x} listed", SENTENCES[1]: "Listed."}
    first, _, last = run.predict(SENTENCES)

    outputs = run.predict([" Aa {x}", PARAGRAPH], lexicon=lexicon)

    assert outputs == [" {x} listed", f"{first} Listed. {last}"]


def test_glossary_applies_to_each_sentence_and_not_to_placeholders(run):
    glossary = {"ee": "ff dd ff", "name": "bb ff bb"}
    first, _, last = run.predict(SENTENCES)
    [constrained_output] = run.predict(SENTENCES[1:2], glossary=glossary)

    outputs = run.predict([PARAGRAPH, "Aa {name}"], glossary=glossary)

    assert "ff dd ff" in constrained_output
    assert outputs == [f"{first} {constrained_output} {last}", *run.predict(["Aa {name}"])]


def test_each_sentence_has_the_group_of_its_line():
    pairs = [Example(*pair, features=group, group=group) for pair in PAIRS for group in "xy"]
    run = create_random_run(SETTINGS | {"data.joint": True}, pairs)
    expected_x, expected_y = (" ".join(run.predict(SENTENCES, language=group)) for group in "xy")

    assert expected_x != expected_y
    assert run.predict([f" {PARAGRAPH} \tx"]) == [f" {expected_x} "]
    assert run.predict([f"\t{PARAGRAPH}", " "], language="y") == [f"\t{expected_y}", " "]


def test_file_gives_the_same_lines_as_python(run):
    expected_lines = run.predict(DOCUMENT)
    content = "\r\n".join(DOCUMENT)

    assert run_predict_command(run, "in.txt", content).split("\n") == expected_lines
    assert expected_lines[0] == f"\t{' '.join(run.predict(SENTENCES))} "
    assert expected_lines[1:3] == ["", "  "]


def test_flag_splits_the_lines_of_any_run(trained_run, capsys):
    Path("in.txt").write_text("  ab! ca\n")
    flags = [f"--workdir={trained_run.directory}", "--input=in.txt", "--split_sentences"]
    first_output, second_output = trained_run.predict(["ab!", "ca"])
    capsys.readouterr()

    assert run_command(["predict", *flags]) == 0
    assert capsys.readouterr().out == f"  {first_output} {second_output}\n"


def test_table_and_jsonl_have_a_record_for_each_line(run):
    [expected_output] = run.predict([PARAGRAPH])
    content = f"source\n{PARAGRAPH}\n"

    table = run_predict_command(run, "in.csv", content, format="table")
    record = json.loads(run_predict_command(run, "in.csv", content, format="jsonl"))

    assert table == f"source,target\n{PARAGRAPH},{expected_output}"
    assert (record["source"], record["output"]) == (PARAGRAPH, expected_output)
    assert record["attention"] is None


def test_conflicting_arguments_are_rejected(run):
    with pytest.raises(UserError, match="split_sentences cannot be combined with each_word"):
        run.predict([], split_sentences=True, each_word=True)
    with pytest.raises(UserError, match="keep_markup must be True, False or None"):
        run.predict([], keep_markup="no")
    with pytest.raises(UserError, match="a plot shows one search"):
        seq2seq_jax.plot_attention(run, PARAGRAPH, "plot.png")
    with pytest.raises(UserError, match="source 2 has 10,001 tokens"):
        run.predict([PARAGRAPH, "aa " * 10_001])
    with pytest.raises(UserError, match="an export cannot apply a glossary"):
        seq2seq_jax.export_run(run, glossary={"aa": "bb"})


@pytest.mark.slow
def test_export_translates_a_document_as_the_run_does(run, capsys):
    directory = seq2seq_jax.export_run(run, "out", format="onnx" if HAS_ONNX else "jax")
    capsys.readouterr()
    expected_lines = run.predict(DOCUMENT)
    expected_warnings = capsys.readouterr().err

    stream = io.BytesIO("\n".join([*DOCUMENT, ""]).encode())
    assert "".join(predict_stream(Model(directory), stream, False)).splitlines() == expected_lines
    assert capsys.readouterr().err == expected_warnings

    process = run_python("out/predict.py", "--nosplit_sentences", stdin="\n".join(DOCUMENT))
    unsplit_lines = run.predict(DOCUMENT, split_sentences=False)
    assert process.stdout.splitlines() == unsplit_lines != expected_lines, process.stderr
