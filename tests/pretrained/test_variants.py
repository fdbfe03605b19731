"""Edited checkpoints against what Transformers did with the same directories.

scripts/tiny_variants.py defines the edits and records the expected results.
"""

import json
import shutil
import zipfile
from pathlib import Path
from unittest import mock

import pytest

from seq2seq_jax import export_run, import_run, load, marks
from seq2seq_jax.decoding.continuous_batching import run_continuous_batching
from seq2seq_jax.pretrained.checkpoint import Checkpoint
from seq2seq_jax.pretrained.generation import GenerationSpec
from seq2seq_jax.pretrained.importer import load_pretrained_run
from seq2seq_jax.pretrained.vocabulary import build_vocabulary
from tests.support import requires_onnx, run_python

ARCHIVE = zipfile.Path(Path(__file__).with_name("variants.zip"))


def list_variants(kind):
    return sorted(directory.name for directory in (ARCHIVE / kind).iterdir())


def write_variant(checkpoints, kind, name):
    """Writes the edited checkpoint to ./edited, and returns the expected results."""
    expected = json.loads((ARCHIVE / kind / name / "expected.json").read_text())
    ignore = shutil.ignore_patterns(*expected["removed"])
    shutil.copytree(checkpoints / expected["base"], "edited", ignore=ignore)
    for file in (ARCHIVE / kind / name).iterdir():
        Path("edited", file.name).write_bytes(file.read_bytes())
    return expected


@pytest.mark.parametrize("name", list_variants("tokenizer"))
def test_tokenizer_matches_transformers(checkpoints, name):
    expected = write_variant(checkpoints, "tokenizer", name)
    checkpoint = Checkpoint("edited")
    generation = GenerationSpec(checkpoint, {})
    vocabulary = build_vocabulary(checkpoint, generation, "source", expected["size"], None)
    tokenizer = vocabulary.tokenizer
    for text, expected_ids, expected_text in zip(
        expected["texts"], expected["ids"], expected["decoded"], strict=True
    ):
        run_ids = tokenizer.numbered(tokenizer.tokenize(text)) + tokenizer.end_ids
        assert [vocabulary.checkpoint_ids[run_id] for run_id in run_ids] == expected_ids, text
        ordinary_tokens = [
            tokenizer.vocabulary[run_id - marks.NUM_SPECIAL_TOKENS]
            for run_id in run_ids
            if run_id >= marks.NUM_SPECIAL_TOKENS
        ]
        assert tokenizer.detokenize(ordinary_tokens) == expected_text


@pytest.mark.slow
@pytest.mark.parametrize("name", list_variants("generation"))
def test_search_matches_transformers(checkpoints, name):
    expected = write_variant(checkpoints, "generation", name)
    import_run("edited", "run")
    results = load("run").search(expected["sources"], unknown="allow")
    assert [outputs[0].tokens for outputs in results] == expected["outputs"]
    if expected["scores"]:
        scores = [outputs[0].score for outputs in results]
        assert scores == pytest.approx(expected["scores"], abs=1e-4)


@pytest.mark.parametrize("name", list_variants("weights"))
def test_log_prob_matches_transformers(checkpoints, name):
    expected = write_variant(checkpoints, "weights", name)
    (log_prob,) = load_pretrained_run("edited").score([expected["source"]], [expected["target"]])
    assert log_prob == pytest.approx(expected["log_prob"], abs=1e-3)


def test_blank_source_is_scored_without_closing_token(checkpoints):
    write_variant(checkpoints, "tokenizer", "no_closing")
    run = load_pretrained_run("edited")
    source = run.to_arrays(["a", "", "the"]).source
    assert source.mask.sum(axis=1).tolist() == [2, 1, 2]


@pytest.mark.parametrize("name", list_variants("prompt"))
def test_whisper_prompt_matches_transformers(checkpoints, name):
    expected = write_variant(checkpoints, "prompt", name)
    checkpoint = Checkpoint("edited")
    generation = GenerationSpec(checkpoint, {})
    vocabulary_size = checkpoint.config["vocab_size"]
    tokenizer, checkpoint_ids, _ = build_vocabulary(
        checkpoint, generation, "target", vocabulary_size, None
    )
    *expected_prompt, expected_start = expected["prompt"]
    expected_steps = [(tokenizer.ids[token],) for token in expected_prompt]
    if name in ("detected", "no_task", "forced_in_config"):
        expected_steps[1] = (tokenizer.ids["<|en|>"], tokenizer.ids["<|de|>"])
    assert list(tokenizer.encode_prompt(generation.language)) == expected_steps
    assert checkpoint_ids[marks.START] == checkpoint_ids[tokenizer.ids[expected_start]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "export_format"),
    [
        pytest.param("generation", "bans", "onnx", marks=requires_onnx),
        pytest.param("generation", "penalty_greedy", "onnx", marks=requires_onnx),
        ("tokenizer", "no_closing", "jax"),
    ],
)
def test_export_follows_checkpoint_rules(checkpoints, kind, name, export_format):
    write_variant(checkpoints, kind, name)
    run = import_run("edited", settings={"decode.max_length": 8})
    sources = ["the cat sat on the mat", "a <0x41> dog", "", "so"]
    script = export_run(run, format=export_format) / "predict.py"
    process = run_python(script, stdin="\n".join(sources) + "\n")
    assert process.stdout.split("\n")[:-1] == run.predict(sources), process.stderr


@pytest.mark.slow
def test_continuous_batching_matches_transformers(checkpoints, monkeypatch):
    expected = write_variant(checkpoints, "generation", "stop_heuristic")
    run = load_pretrained_run("edited")
    run.inference.limits = run.inference.limits._replace(
        use_continuous_batching=True, device_count=1
    )
    spy = mock.Mock(wraps=run_continuous_batching)
    monkeypatch.setattr("seq2seq_jax.tasks.text.model_search.run_continuous_batching", spy)
    results = run.search(expected["sources"] * 30, unknown="allow")
    assert spy.called
    assert [outputs[0].tokens for outputs in results] == expected["outputs"] * 30
