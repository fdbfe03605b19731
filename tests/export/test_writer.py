"""An export gives the library's outputs, in a process that cannot import the library."""

import ast
import json
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.export.onnx import int8
from seq2seq_jax.export.predict import Model, Source
from seq2seq_jax.export.script import build_script
from seq2seq_jax.main import run_command
from tests.support import HAS_ONNX, PAIRS, WORDS, create_random_run, requires_onnx, run_python

pytestmark = pytest.mark.slow

# Takes one more module to block, and then the script to run.
RUN_WITHOUT_LIBRARY = """
import runpy, sys
for name in ("seq2seq_jax", "flax", "optax", "orbax", "sentencepiece", "onnx", sys.argv.pop(1)):
    sys.modules[name] = None
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
TEXTS = [
    "Élan vital",
    "e\u0301a 한국 中",
    " a\u2028b\xa0c ",
    "",
    "a▁b <unk> Zed Zed",
    "ab00",
    "vital(2)",
    "b " * 20,
]
WORD_TOKENS = {"data.source_tokens": "word", "data.target_tokens": "word"}
# The settings of a run, and the options of its search.
CASES = {
    "copying with features": (
        {"model.copy": True, "data.features": True, "model.attention": "coverage"},
        {"beam": 2, "no_repeat": 2, "length_penalty": 1},
    ),
    "words": (
        WORD_TOKENS
        | {"data.lowercase": True, "model.attention": "convolutional", "data.target_vocabulary": 2},
        {"unknown": "replace", "min_length": 3},
    ),
    "subwords": (
        {
            "data.source_tokens": "subword",
            "data.target_tokens": "subword",
            "model.encoder": "transformer",
            "model.decoder": "transformer",
            "model.positions": "rotary",
        },
        {"max_length": 20, "no_repeat": 1, "beam": 2},
    ),
    "padding": (
        {
            "data.padding": "0",
            "model.attention": "location",
            "model.encoder_layers": 2,
            "model.pyramid": 1,
        },
        {"search": "exact", "budget": 30, "min_length": 2},
    ),
    "lexicon": ({"data.target_tokens": "word", "data.lexicon": True}, {"min_length": 4}),
    "backward edits": (
        {
            "model.head": "edit",
            "model.decoder": "context",
            "model.backwards": True,
            "model.copy": True,
            "data.decompose_case": True,
        },
        {"each_word": True, "lexicon": {"vital": "listed", "Zed": "Z"}},
    ),
    "CTC": ({"model.head": "ctc", "model.decoder": "none"}, {"beam": 2}),
    "convolutions": (
        {"model.head": "ctc", "model.decoder": "none", "model.encoder": "convolutional"},
        {"beam": 2},
    ),
    "tags": (WORD_TOKENS | {"model.decoder": "tagger"}, {}),
}


def count_initializer_bytes(export_directory):
    model = onnx.load(f"{export_directory}/search.onnx")
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer)


def test_inlined_modules_define_distinct_names():
    names = Counter()
    for statement in ast.parse(build_script()).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names[statement.name] += 1
        elif isinstance(statement, ast.Assign):
            names.update(ast.unparse(target) for target in statement.targets)
    assert {"BaseTokenizer", "rank_candidates", "Model"} <= names.keys()
    assert [name for name, count in names.items() if count > 1] == []


def test_script_uses_only_python_3_11_syntax():
    ast.parse(build_script(), feature_version=(3, 11))


def test_script_has_no_annotation_that_needs_lazy_evaluation():
    def list_annotations(node):
        for field in ("annotation", "returns"):
            annotation = getattr(node, field, None)
            if annotation:
                yield from ast.walk(annotation)

    undefined_classes = set()
    for statement in reversed(ast.parse(build_script()).body):
        if isinstance(statement, ast.ClassDef):
            undefined_classes.add(statement.name)
        for node in ast.walk(statement):
            names = {name.id for name in list_annotations(node) if isinstance(name, ast.Name)}
            assert names.isdisjoint(undefined_classes)


def test_multi_seed_export_runs_with_only_jax(multi_seed_run):
    flags = [f"--workdir={multi_seed_run.directory}", "--output=out", "--beam=3"]
    assert run_command(["export", *flags]) == 0
    lines = [*WORDS, "", "abcabcx" * 6]

    process = run_python(
        "-c", RUN_WITHOUT_LIBRARY, "onnxruntime", "out/predict.py", stdin="\r\n".join(lines)
    )

    assert process.stdout.split("\n")[:-1] == multi_seed_run.predict(lines, beam=3), process.stderr
    exported = jax.export.deserialize(bytearray(Path("out/search.jax").read_bytes()))
    assert exported.platforms == ("cpu", "cuda", "tpu")
    metadata = json.loads(Path("out/vocabulary.json").read_text())
    assert metadata["target"]["vocabulary"] == ["a", "b", "c"]


@pytest.mark.parametrize(("settings", "options"), CASES.values(), ids=CASES)
def test_export_matches_predict_for_each_tokenizer_and_search(settings, options):
    """Random weights give outputs that use the entire vocabulary and often reach the limit."""
    features = "\tN;PL" if settings.get("data.features") else ""
    pairs = [(text + features, text) for text in ("élan a", "a b vital", "한 b a")]
    run = create_random_run(settings, pairs)
    lines = [text + features if text else "" for text in TEXTS]
    expected = run.predict(lines, **options)
    assert len(set(expected)) > 3

    for export_format in ("jax", "onnx") if HAS_ONNX else ("jax",):
        model = Model(seq2seq_jax.export_run(run, format=export_format, **options))
        assert model.predict(lines) == expected
        assert model.predict(lines[:1]) == expected[:1]

    assert Path("run/export/search.jax").exists() != HAS_ONNX
    exported_ids = []
    for line in lines:
        exported_ids += model.searchers[0].build_query(model.parse_line(line)).source_ids
    ids, mask = run.to_arrays(lines).source
    np.testing.assert_array_equal(exported_ids, ids[mask])


@requires_onnx
def test_onnx_export_returns_n_best_with_confidence_without_jax(trained_run):
    options = {"n_best": 3, "length_penalty": 1, "lexicon": [("ab", "x"), ("ab", "y")]}
    seq2seq_jax.export_run(trained_run, "out", format="onnx", **options)
    lines = ["ab", "abc", "c", "abcabcx" * 6]

    process = run_python("-c", RUN_WITHOUT_LIBRARY, "jax", "out/predict.py", stdin="\n".join(lines))

    n_best_lists = [json.loads(line)["n_best"] for line in process.stdout.splitlines()]
    assert [len(records) for records in n_best_lists] == [2, 3, 3, 3], process.stderr
    for records, outputs in zip(n_best_lists, trained_run.search(lines, **options), strict=True):
        for record, output in zip(records, outputs, strict=True):
            assert record.pop("output") == output.text
            expected = {name: getattr(output, name) for name in record}
            assert record == pytest.approx(expected, abs=1e-4)
        assert records[0]["confidence"] is not None


@requires_onnx
@pytest.mark.parametrize("case", ["backward edits", "subwords"])
def test_int8_export_approximates_scores(case, monkeypatch):
    monkeypatch.setattr(int8, "MIN_QUANTIZED_SIZE", 16)
    monkeypatch.setattr(int8, "BLOCK_SIZE", 16)
    settings, _ = CASES[case]
    run = create_random_run(settings, [(text, text) for text in ("élan a", "a b vital")])

    model = Model(seq2seq_jax.export_run(run, format="onnx", quantize=True))

    log_probs = model.searchers[0].score([Source(1, "a b"), Source(2, "vital")], ["a", "vital"])
    assert log_probs == pytest.approx(run.score(["a b", "vital"], ["a", "vital"]), rel=0.05)
    assert "MatMulNBits" in str(onnx.load("run/export/search.onnx"))


@requires_onnx
def test_int8_export_trades_precision_for_size_and_logs_the_cost(trained_run, capsys, monkeypatch):
    monkeypatch.setattr(int8, "MIN_QUANTIZED_SIZE", 32)
    monkeypatch.setattr(int8, "BLOCK_SIZE", 16)
    float_model = Model(seq2seq_jax.export_run(trained_run, "float32", format="onnx"))
    int8_model = Model(
        seq2seq_jax.export_run(trained_run, "int8", format="onnx", quantize=True, dev=PAIRS)
    )

    float_log_probs = np.array([output.log_prob for (output,) in float_model.search(WORDS)])
    int8_outputs = [output for (output,) in int8_model.search(WORDS)]

    int8_log_probs = np.array([output.log_prob for output in int8_outputs])
    assert 1e-5 < np.median(abs(float_log_probs - int8_log_probs)) < 0.02
    ((unbatched_output,),) = int8_model.search([WORDS[7]])
    assert unbatched_output.log_prob == pytest.approx(int8_log_probs[7], abs=1e-5)
    is_correct = [
        output.text == word[::-1] for output, word in zip(int8_outputs, WORDS, strict=True)
    ]
    assert f"to {100 * np.mean(is_correct):.2f}, symbol_error_rate" in capsys.readouterr().err
    assert count_initializer_bytes("int8") < 0.6 * count_initializer_bytes("float32")


def test_export_rejects_sampling(trained_run):
    with pytest.raises(UserError, match="beam or exact"):
        seq2seq_jax.export_run(trained_run, "out", search="mbr")
    assert not Path("out").exists()
