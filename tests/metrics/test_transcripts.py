"""Error rates of speech transcripts. Each expected value is a count of edits."""

import json
from pathlib import Path

import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax.data.tokenizer_runtime import split_words
from seq2seq_jax.metrics.example_results import ExampleResults, ScoredExample
from seq2seq_jax.metrics.transcripts import TranscriptSplitter

soundfile = pytest.importorskip("soundfile")

CHINESE_REFERENCE = "今天天气很好我们一起去公园散步然后回家吧"
CHINESE_OUTPUT = "今天天汽很好，我们一起去公园散布，然后回家吧。"


def compute_metric(name, pairs, split_symbols):
    examples = [ScoredExample("", [reference], output) for reference, output in pairs]
    return ExampleResults(examples, {}).compute_statistics(name, split_symbols).total


@pytest.mark.parametrize(
    ("reference", "output", "error_count", "word_count"),
    [
        ("GO", "Go.", 0, 1),
        ("MISTER SMITH DOES NOT LIKE THE COLOUR", "Mr. Smith doesn’t like the color.", 0, 7),
        ("IT COST TWENTY FIVE DOLLARS", "It lost $25.", 1, 3),
        ("MARCH THIRD NINETEEN TWENTY EIGHT", "March 3rd, 1928.", 0, 3),
        ("21 degrees", "twenty one degrees", 0, 2),
        ("one two three four", "One, two, three, five.", 1, 4),
        ("er geht um das Haus", "Er geht das Haus!", 1, 5),  # "um" is a filler only in English.
        ("schön grün", "Schon grün.", 1, 2),
        ("मैं किताब पढ़ता हूँ", "मैं कीताब पढ़ता हूँ।", 1, 4),
        (CHINESE_REFERENCE, CHINESE_OUTPUT, 2, 20),
        ("我 喜欢 python 编程", "我喜欢Python编成。", 1, 6),
        ("コーヒーー", "コーヒー。", 1, 5),
        ("กิน\u200bข้าว", "กินขาว", 1, 7),
        ("one two", "", 2, 2),
    ],
)
def test_word_error_rate_normalizes_transcripts(reference, output, error_count, word_count):
    error_rate = compute_metric(
        "word_error_rate", [(reference, output)], TranscriptSplitter("char")
    )
    assert error_rate == pytest.approx(100 * error_count / word_count)


@pytest.mark.parametrize("unit", ["char", "word"])
def test_symbol_error_rate_of_chinese_is_character_error_rate(unit):
    pairs = [(CHINESE_REFERENCE, CHINESE_OUTPUT)]
    assert compute_metric("symbol_error_rate", pairs, TranscriptSplitter(unit)) == 10


def test_one_numeral_does_not_change_normalizer():
    pairs = [("one two three four", "one two three four")] * 24 + [("five six", "five 7")]
    word_error_rate = compute_metric("word_error_rate", pairs, TranscriptSplitter("word"))
    assert word_error_rate == pytest.approx(100 / (24 * 4 + 2))


def test_phones_are_compared_as_written():
    pairs = [("E @ t h#", "e @ t h#")]
    assert compute_metric("symbol_error_rate", pairs, TranscriptSplitter("verbatim")) == 25


def test_text_tasks_are_not_normalized():
    assert compute_metric("word_error_rate", [("GO on", "Go. on")], split_words) == 50


def test_subset_uses_normalizer_of_entire_test_set():
    examples = [
        ScoredExample("a", ["the end of the day"], "The end of the day.", seen=True),
        ScoredExample("b", ["mister grey"], "Mr. Gray"),
    ]
    unseen = ExampleResults(examples, {}).compute_subset_metrics(
        ["word_error_rate"], TranscriptSplitter("word"), in_train=False
    )
    assert unseen == {"word_error_rate": 0}


def test_distinct_bigrams_counts_characters_without_spaces():
    assert compute_metric("distinct_bigrams", [("", "你好你好吗")], split_words) == 75


@pytest.mark.parametrize("experiment", [None, "speech", "speech:whisper"])
@pytest.mark.parametrize(
    ("pairs", "error_rate"),
    [
        ([("GO", "Go."), ("ENTER FIFTY SIX", "Enter 56."), ("NO", "Now.")], 25),
        ([(CHINESE_REFERENCE, CHINESE_OUTPUT)], 10),
    ],
    ids=["english", "chinese"],
)
def test_evaluate_outputs_is_independent_of_experiment(experiment, pairs, error_rate):
    rows = []
    for index, (reference, _) in enumerate(pairs):
        soundfile.write(f"{index}.wav", np.zeros(800 + index), 16_000)
        rows.append(json.dumps({"source": f"{index}.wav", "target": reference}))
    Path("test.jsonl").write_text("\n".join(rows))
    Path("outputs.txt").write_text("\n".join(output for _, output in pairs))
    results = seq2seq_jax.evaluate_outputs("outputs.txt", "test.jsonl", experiment=experiment)
    assert results["word_error_rate"] == pytest.approx(error_rate)
