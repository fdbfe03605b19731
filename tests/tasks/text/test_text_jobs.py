"""End-to-end tests of each text experiment, from a user's file to the subcommands."""

import io
import json
import random
import sys

import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.main import run_command
from seq2seq_jax.marks import END, UNKNOWN
from tests.support import (
    TINY_SETTINGS,
    WORDS,
    assert_close,
    assert_contains_items,
    requires_determinism,
    write_table,
)

pytestmark = pytest.mark.slow

SHORT_TRAINING = TINY_SETTINGS | {
    "train.epochs": None,
    "train.batch_size": 16,
    "train.eval_every": 60,
}
LONG_TRAINING = SHORT_TRAINING | {
    "train.steps": 200,
    "train.horizon": 200,
    "train.eval_every": 200,
    "model.hidden": 32,
}
LM_TRAINING = SHORT_TRAINING | {
    "data.window": 4,
    "train.steps": 200,
    "train.horizon": 200,
    "train.eval_every": 100,
}
TRANSFORMER_LM = {
    "model.decoder": "transformer",
    "model.positions": "rotary",
    "model.span": 6,
    "train.accumulate": 2,
}

COLORS = ["red", "green", "blue"]
NAMES = [f"N{index}" for index in range(2_000)]
LM_TEXT = "one\n\ttwo\n\nthree\n" * 100


@pytest.fixture
def run_subcommand(capsys, monkeypatch):
    """Returns a function that runs a subcommand on a run, and returns the printed lines."""

    def run_on_stdin(subcommand, run, *flags, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capsys.readouterr()
        assert run_command([subcommand, f"--workdir={run.directory}", *flags]) == 0
        return capsys.readouterr().out.split("\n")[:-1]

    return run_on_stdin


def train_on_table(directory, experiment, rows, settings, **train_kwargs):
    train_file = write_table(directory / "train.tsv", rows)
    return seq2seq_jax.train(
        experiment, train=train_file, workdir=directory / "run", settings=settings, **train_kwargs
    )


def train_language_model(directory, overrides, run_name="run"):
    train_file = directory / "train.txt"
    train_file.write_text(LM_TEXT)
    return seq2seq_jax.train(
        "lm", train=train_file, workdir=directory / run_name, settings=LM_TRAINING | overrides
    )


def make_name_color_pairs(pair_count):
    """Returns pairs such as ("red N7 is", "N7 RED"). Each name occurs once, so must be copied."""
    rng = random.Random(0)
    pairs = []
    for name in rng.sample(NAMES, pair_count):
        color = rng.choice(COLORS)
        source = " ".join(rng.sample([color, name, "is"], 3))
        pairs.append((source, f"{name} {color.upper()}"))
    return pairs


@pytest.fixture(scope="module")
def inflection_run(tmp_path_factory):
    """A run that outputs the first letter of the source, and a suffix that the features select."""
    rows = []
    for word in WORDS:
        rows.append((word, word[0] + "x", "N;SG"))
        rows.append((word, word[0] + "y", "N;PL"))
    return train_on_table(tmp_path_factory.mktemp("inflection"), "inflection", rows, LONG_TRAINING)


def test_inflection_evaluates_each_feature_set(inflection_run, run_subcommand):
    assert inflection_run.results["count"] == 24
    assert inflection_run.results["exact_match"] == 100
    (results_json,) = run_subcommand("evaluate", inflection_run)
    assert_contains_items(json.loads(results_json), inflection_run.results)


def test_inflection_predicts_from_features(inflection_run, run_subcommand):
    outputs = run_subcommand("predict", inflection_run, stdin="abc\tN;PL\n\nba\tN;SG\n")
    assert outputs == ["ay", "", "bx"]
    assert run_subcommand("predict", inflection_run, stdin="abc\tignored\tN;PL\n") == ["ay"]


def test_inflection_scores_depend_on_features(inflection_run, run_subcommand):
    scores = run_subcommand("score", inflection_run, stdin="abc\tay\tN;PL\nabc\tay\tN;SG\n")
    correct_score, incorrect_score = map(float, scores)
    assert correct_score > -1 > incorrect_score


def test_inflection_rejects_input_without_features(inflection_run):
    with pytest.raises(UserError, match="a tab and its features"):
        inflection_run.predict(["abc"])


def train_with_unknown_names(directory, overrides):
    small_vocabularies = {"data.source_min_count": 2, "data.target_vocabulary": 3}
    run = train_on_table(
        directory,
        experiment=None,
        rows=make_name_color_pairs(500),
        settings=LONG_TRAINING | small_vocabularies | overrides,
        tokens={"source": "word", "target": "word"},
    )
    assert run.target.vocabulary == ("BLUE", "GREEN", "RED")
    return run


def test_copy_head_copies_out_of_vocabulary_word(tmp_path):
    overrides = {"model.copy": True, "train.coverage": 0.1, "model.attention": "coverage"}
    run = train_with_unknown_names(tmp_path, overrides)
    assert run.predict(["is Ærø red", "Oslo blue is"], beam=3) == ["Ærø RED", "Oslo BLUE"]


@pytest.fixture(scope="module")
def replacing_run(tmp_path_factory):
    return train_with_unknown_names(
        tmp_path_factory.mktemp("replace"), {"decode.unknown": "replace"}
    )


def test_unknown_replace_uses_most_attended_source_word(replacing_run):
    source_words = ["is", "Ærø", "red"]
    ((output,),) = replacing_run.search([" ".join(source_words)], attention=True)
    attended_index = output.attention[0, : len(source_words)].argmax()
    assert output.tokens == [source_words[attended_index], "RED"]


def test_unknown_allow_outputs_token_that_matches_no_reference(replacing_run):
    assert replacing_run.predict(["is Ærø red"], unknown="allow") == ["<unk> RED"]
    results = replacing_run.evaluate([("is Ærø red", "<unk> RED")], unknown="allow")
    assert results["word_error_rate"] == 50


def test_unknown_reject_outputs_only_vocabulary_words(replacing_run):
    (output,) = replacing_run.predict(["is Ærø red"], unknown="reject")
    assert set(output.split()) <= set(replacing_run.target.vocabulary)


def test_transformer_translates_raw_text_with_subwords(tmp_path, run_subcommand):
    translations = {"red": "Rot", "green": "Grün", "blue": "Blau"}
    rng = random.Random(0)
    rows = []
    for index in range(400):
        first, second = rng.choices(COLORS, k=2)
        target = f"Es ist {translations[first]}, {translations[second]}!"
        rows.append((f"{first} {second} (no. {index})", target))
    overrides = {
        "model.encoder": "transformer",
        "model.decoder": "transformer",
        "model.embedding": 32,
        "train.learning_rate": 0.01,
        "train.accumulate": 2,
        "forcing.ratio": 0.9,
    }

    run = train_on_table(tmp_path, "translate", rows, LONG_TRAINING | overrides)
    assert run.results["bleu"] > 95
    assert "tok:13a" in run.results["signatures"]["bleu"]
    assert run_subcommand("predict", run, stdin="green blue (no. 7)\n") == ["Es ist Grün, Blau!"]


def tag_colors(sentence):
    return " ".join("B-color" if word in COLORS else "O" for word in sentence.split())


@pytest.fixture(scope="module")
def tagger_run(tmp_path_factory):
    rows = [(source, tag_colors(source)) for source, _ in make_name_color_pairs(200)]
    return train_on_table(tmp_path_factory.mktemp("tagger"), "tag", rows, SHORT_TRAINING)


def test_tagger_outputs_one_tag_per_word(tagger_run, run_subcommand):
    assert tagger_run.results["span_f1"] == 100
    assert tagger_run.results["unended"] == 0
    long_sentence = "is red " * 50
    outputs = run_subcommand("predict", tagger_run, stdin=f"red\n\n{long_sentence}\n")
    assert outputs == ["B-color", "", tag_colors(long_sentence)]


def test_tagger_n_best_enumerates_all_tag_sequences(tagger_run):
    (outputs,) = tagger_run.search(["red is"], n_best=9)
    assert len(outputs) == 2**2
    scores = tagger_run.score(["red is"] * len(outputs), [output.text for output in outputs])
    assert_close([output.log_prob for output in outputs], scores)


def test_tagger_never_outputs_special_tokens(tagger_run, monkeypatch):
    output_layer = tagger_run.weights["head"]["output"]
    special_token_bias = 100 * np.isin(np.arange(6), [END, UNKNOWN])
    monkeypatch.setitem(output_layer, "bias", output_layer["bias"] + special_token_bias)
    assert tagger_run.predict(["red is"]) == ["B-color O"]


def test_tagger_rejects_incorrect_label_count(tagger_run):
    with pytest.raises(UserError, match="pair 2, 'a b', has 1 label for 2 tokens"):
        tagger_run.evaluate([("a", "O"), ("a b", "O")])
    with pytest.raises(UserError, match="0 labels for 2 tokens"):
        tagger_run.score(["a b"], [""])


def test_tagger_rejects_prefix(tagger_run):
    with pytest.raises(UserError, match="a prefix requires"):
        tagger_run.predict(["a"], prefix="O O")


def test_classifier_outputs_one_entire_label(tmp_path, run_subcommand):
    rows = [
        (source, "very warm" if "red" in source else "cool")
        for source, _ in make_name_color_pairs(200)
    ]
    run = train_on_table(tmp_path, "classify", [("Text", "Sentiment"), *rows], SHORT_TRAINING)
    assert run.target.vocabulary == ("cool", "very warm")
    assert run.results["exact_match"] == 100
    assert run_subcommand("predict", run, stdin="N1 is RED\nblue is N2\n") == ["very warm", "cool"]

    source, label = rows[0]
    (log_prob,) = run.score([source], [label])
    assert_close(run.evaluate([(source, label)])["loss"], -log_prob)


@pytest.fixture(scope="module", params=[{}, TRANSFORMER_LM], ids=["lstm", "transformer"])
def language_model_run(request, tmp_path_factory):
    return train_language_model(tmp_path_factory.mktemp("lm"), request.param)


def test_language_model_carries_state_across_windows(language_model_run, run_subcommand):
    results = language_model_run.results
    assert results["count"] == len(LM_TEXT) // 10
    # A window of four characters cannot always distinguish the end of "one" from that of "three".
    assert results["perplexity"] < 1.1
    (results_json,) = run_subcommand("evaluate", language_model_run)
    assert_contains_items(json.loads(results_json), results)


def test_language_model_samples_lines(language_model_run, run_subcommand):
    flags = ["--prefix=one\n\tt", "--lines=4", "--top_k=1"]
    lines = run_subcommand("sample", language_model_run, *flags)
    assert lines == ["one", "\ttwo", "", "three", "one"]
    assert len(run_subcommand("sample", language_model_run, "--n=5")) == 5


def test_language_model_completes_lines(language_model_run, run_subcommand):
    assert run_subcommand("predict", language_model_run, stdin="thr\n\ttw\n") == ["three", "\ttwo"]


def test_language_model_scores_lines(language_model_run, run_subcommand):
    scores = run_subcommand("score", language_model_run, stdin="three\nthere\n")
    likely_score, unlikely_score = map(float, scores)
    assert likely_score > unlikely_score + 3


def test_language_model_windowed_loss_matches_single_pass(language_model_run):
    run = language_model_run
    text = LM_TEXT[:49]
    target_ids = np.array([run.target.numbered(text) + run.target.end_ids])
    dummy_source = target_ids[:, :1]
    dummy_mask = np.ones((1, 1), dtype=bool)
    output = run.model.apply({"params": run.weights}, dummy_source, dummy_mask, target_ids)
    expected_loss = run.model.head.loss(output.prediction, target_ids).mean()
    assert_close(run.evaluate([text + "\n"])["loss"], expected_loss)


@requires_determinism
def test_language_model_resumes_with_carried_state(tmp_path):
    train_language_model(tmp_path, {"train.steps": 100})
    resumed_run = train_language_model(tmp_path, {})
    uninterrupted_run = train_language_model(tmp_path, {}, run_name="uninterrupted")
    assert resumed_run.results == uninterrupted_run.results
