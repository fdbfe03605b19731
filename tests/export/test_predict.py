"""An input means the same to `predict` and to an export: outputs, warnings and errors."""

import io
import json
from pathlib import Path

import pytest

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.export.predict import Model, predict_stream
from tests.support import HAS_ONNX, create_random_run

pytestmark = pytest.mark.slow

FORMAT = "onnx" if HAS_ONNX else "jax"  # Only Python code reads the inputs, and it serves both.
TEXTS = ["élan a", "a b vital", "한 b a"]
EDGE_CASE_TEXTS = [
    "Élan",
    "e\u0301lan",
    "VITAL",
    "vital(2)",
    "vital (12)",
    "  a  b ",
    "a\u2028b\rb",
    "\xa0",
    "",
    "   ",
    '"a b',
    "# a",
    "Vital, élan! ... a",
    "...",
    "ab00",
    "000",
    "<unk> </s> ▁",
    "中文",
    "a b vital " * 3,
]
LEXICON = {"vital": "listed", "Élan": "ELAN", "a b": "two words"}
WORD_TOKENS = {"data.source_tokens": "word", "data.target_tokens": "word"}
CASES = {
    "lowercase lexicon, each word": (
        {"data.lexicon": True, "data.lowercase": True, "data.target_tokens": "word"},
        {"each_word": True, "lexicon": LEXICON},
    ),
    "prefix, truncation, n best": (
        WORD_TOKENS | {"data.source_prefix": "b:", "data.cut_source": 3},
        {"n_best": 2, "lexicon": LEXICON, "length_penalty": 1},
    ),
    "exact search over its budget": (
        {"data.padding": "0"},
        {"search": "exact", "budget": 3, "min_length": 2},
    ),
}


def assert_same_results(run, model, lines, options, capsys):
    capsys.readouterr()
    expected_results = run.search(lines, **options)
    expected_warnings = capsys.readouterr().err
    results = model.search(lines)
    assert capsys.readouterr().err == expected_warnings
    for line, outputs, expected_outputs in zip(lines, results, expected_results, strict=True):
        if not line.partition("\t")[0].strip(" "):
            assert outputs[0].text == expected_outputs[0].text == ""
            continue
        for output, expected in zip(outputs, expected_outputs, strict=True):
            for name in ("text", "ended", "proven", "looked_up", "confidence", "log_prob", "score"):
                expected_value = pytest.approx(getattr(expected, name), abs=1e-3)
                assert getattr(output, name) == expected_value, (line, name)
    return expected_warnings


def assert_both_reject(run, model, lines, message):
    with pytest.raises(UserError, match=message):
        run.predict(lines)
    with pytest.raises(ValueError, match=message):
        model.predict(lines)


@pytest.mark.parametrize(("settings", "options"), CASES.values(), ids=CASES)
def test_outputs_and_warnings_match_predict(settings, options, capsys):
    run = create_random_run(settings, [(text, text) for text in TEXTS])
    model = Model(seq2seq_jax.export_run(run, format=FORMAT, **options))

    warnings = assert_same_results(run, model, [*EDGE_CASE_TEXTS, "a\tb"], options, capsys)

    assert "symbols outside the vocabulary" in warnings
    assert ("reading only the first 3 tokens" in warnings) == ("data.cut_source" in settings)
    assert ("spent its budget" in warnings) == ("budget" in options)


def test_joint_export_checks_groups_and_features_as_predict_does(capsys):
    groups = ("fre", "old norse")
    pairs = [
        Example(text, text, features=f"N;{group.replace(' ', '_')}", group=group)
        for text in TEXTS
        for group in groups
    ]
    run = create_random_run({"data.joint": True, "data.features": True}, pairs)
    assert run.metadata.groups == groups
    options = {"lexicon": [("vital", "listed", "fre")]}
    model = Model(seq2seq_jax.export_run(run, format=FORMAT, **options))

    features = ("fre", "N;old_norse", " V | fre ")
    lines = [f"{text}\t{tags}" for text in ("vital", *EDGE_CASE_TEXTS) for tags in features]
    warnings = assert_same_results(run, model, [*lines, "", "\t"], options, capsys)

    assert "'<V>'" in warnings
    for line in ("vital\tger", "vital\t", "vital\tN", "vital\tFRE", "vital\told norse", "\tN"):
        assert_both_reject(run, model, ["a\tfre", line], "a joint run needs the group")
    for line in ("vital", "vital\tN\tfre"):
        assert_both_reject(run, model, [line], "a source, a tab and its features")
    assert_both_reject(run, model, ["a" * 10_000 + "\tfre"], "has 10,001 tokens")
    assert_both_reject(run, model, "vital\tfre", "not one string")
    assert_both_reject(run, model, [None], "must be a string")
    with pytest.raises(ValueError, match="line 1 is a header"):
        list(predict_stream(model, io.BytesIO(b"Words\tfeatures\na\tfre\n"), as_json=False))


def test_edit_decoder_export_has_the_source_limit_of_its_head():
    settings = {"model.head": "edit", "model.decoder": "context", "model.copy": True}
    run = create_random_run(settings, [(text, text) for text in TEXTS])
    model = Model(seq2seq_jax.export_run(run, format=FORMAT))
    assert_both_reject(run, model, ["a" * 1_001], "1,001 tokens.* is 1,000")


@pytest.fixture(scope="module")
def exported_model(trained_run, tmp_path_factory):
    return Model(
        seq2seq_jax.export_run(trained_run, tmp_path_factory.mktemp("export"), format=FORMAT)
    )


@pytest.mark.parametrize(
    "content",
    [
        b"ab\n\n \nca",
        b"ab\r\nca\r\n",
        b"ab\rca\r",
        b"ab\nc\ra\n\r",
        b"\xef\xbb\xbfab\nca\n",
        "ab\r\nca\r\n".encode("utf-16"),
        "a\u2028b\ne\u0301\n".encode(),
        b'ab\nc\ta\n"b\n# c\n',
        b"source\nab\n",
    ],
)
def test_standard_input_is_read_as_predict_reads_a_file(trained_run, exported_model, content):
    Path("input.txt").write_bytes(content)
    data_format = trained_run.modality.format
    lines = list(data_format.read_inputs("input.txt", ReadOptions()))
    expected_sources = [data_format.make_query(line, "").source for line in lines]

    output = "".join(predict_stream(exported_model, io.BytesIO(content), as_json=True))

    records = [json.loads(line) for line in output.split("\n")[:-1]]
    assert [record["source"] for record in records] == expected_sources
    assert [record["output"] for record in records] == trained_run.predict(lines)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ab\nc\xe9\n", "line 2 is not UTF-8"),
        (b"ab\nc\0a\n", "line 2 contains a NUL"),
        (b"\nab\tba\n", "line 2 has a tab"),
    ],
)
def test_unreadable_standard_input_is_rejected_by_line_number(exported_model, content, message):
    with pytest.raises(ValueError, match=message):
        list(predict_stream(exported_model, io.BytesIO(content), as_json=False))


def test_lexicon_is_read_with_header_and_encoding_options(trained_run):
    Path("lexicon.tsv").write_bytes("question\tanswer\nab\té\n".encode("windows-1252"))
    layout = {"header": False, "encoding": "windows-1252"}
    model = Model(
        seq2seq_jax.export_run(trained_run, "out", "lexicon.tsv", format=FORMAT, **layout)
    )
    assert model.predict(["question", "ab"]) == ["answer", "é"]
    with pytest.raises(UserError, match="--header requires --lexicon or --dev"):
        seq2seq_jax.export_run(trained_run, "out", header=False)
