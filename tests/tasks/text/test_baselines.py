"""The copy, most frequent target and lookup baselines."""

import pytest

from seq2seq_jax import Settings
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizerPair
from seq2seq_jax.metrics.example_results import ScoredExample
from seq2seq_jax.tasks.text.baselines import Baselines
from seq2seq_jax.tasks.text.modality import Modality
from seq2seq_jax.tasks.text.overlap import OverlapDetector
from tests.support import PAIRS


def test_baselines_report_seen_and_unseen_sources():
    # Each string is a source and a target of one character. Lookup maps a to its most frequent
    # target, y, and breaks the tie for b in favor of the earlier target, x.
    train_pairs = ["ax", "ay", "ay", "bx", "by", *["cx"] * 20]
    seen_pairs = ["ay", "ax", "bx", "by"]
    unseen_pairs = ["dd", "ex", "fx"]
    train = [Example(source, target) for source, target in train_pairs]
    test = [
        ScoredExample(source, [target], output="", seen=source in "abc")
        for source, target in seen_pairs + unseen_pairs
    ]
    tokenizer = Tokenizer()
    overlap = OverlapDetector(Settings(), Modality())
    train_hashes = overlap.compute_train_hashes(overlap.hash_examples(train))

    results = Baselines.fit(train, tokenizer, look_up=True).evaluate(
        test,
        "exact_match",
        TokenizerPair(tokenizer, tokenizer),
        lambda examples: overlap.find_most_frequent_pairs(examples, train_hashes),
    )

    def compute_expected(seen_correct, unseen_correct):
        return pytest.approx(
            {
                "exact_match": 100 * (seen_correct + unseen_correct) / len(test),
                "seen": 100 * seen_correct / len(seen_pairs),
                "unseen": 100 * unseen_correct / len(unseen_pairs),
            }
        )

    assert results == {
        "copy": compute_expected(seen_correct=0, unseen_correct=1),
        "commonest": compute_expected(seen_correct=2, unseen_correct=2),
        "look_up": compute_expected(seen_correct=2, unseen_correct=2),
    }


def test_baselines_store_no_training_text():
    train = [Example(source, target) for source, target in PAIRS]
    assert not Baselines.fit(train, Tokenizer(), look_up=True).commonest


def test_baselines_store_most_frequent_tag():
    tag_tokenizer = Tokenizer("word", end="none")
    assert Baselines.fit([Example("a b c", "O B O")], tag_tokenizer, look_up=True).commonest == "O"
