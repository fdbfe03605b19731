"""Minimum Bayes risk decoding and its utilities, against arithmetic."""

import numpy as np
import pytest

from seq2seq_jax.decoding.mbr import rank_by_expected_utility
from seq2seq_jax.metrics import rewards
from seq2seq_jax.metrics.pairwise import PAIRWISE_UTILITIES
from tests.support import assert_close

SAMPLES = ["xyz", "xyz", "abc", "abd", "ebc", "aec"]


def rank_samples(utility_name):
    """Ranks `SAMPLES`, of which each is less probable than the one before."""
    log_probs = [-index for index in range(len(SAMPLES))]
    return rank_by_expected_utility(
        SAMPLES, log_probs, lambda texts: PAIRWISE_UTILITIES[utility_name](texts, list)
    )


def test_edit_distance_utility_prefers_sample_most_similar_to_others():
    ranking = rank_samples("edit_distance")
    texts = [SAMPLES[sample.sample_index] for sample in ranking]
    assert texts == ["abc", "abd", "ebc", "aec", "xyz"]
    assert_close([sample.expected_utility for sample in ranking], [3 / 6, *[7 / 18] * 3, 2 / 6])


def test_exact_match_utility_prefers_most_frequent_text_by_its_most_probable_sample():
    best_sample = rank_samples("exact_match")[0]
    assert best_sample.sample_index == 0
    assert best_sample.expected_utility == 2 / 6


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("edit_distance", 1 - 2 / 5),
        ("exact_match", 0),
        # 3 of 4 unigrams match. Longer n-grams match 1 of 3, 0 of 2 and 0 of 1, before add-one
        # smoothing.
        ("bleu", np.exp(1 - 5 / 4) * (3 / 4 * 2 / 4 * 1 / 3 * 1 / 2) ** 0.25),
    ],
)
def test_reward_matches_arithmetic(name, expected):
    reward_fn = rewards.get_reward(name, list)
    assert_close(reward_fn("a xd", "a cde"), expected)
    assert_close(reward_fn("a b", "a b"), 1)
    assert_close(reward_fn("", "ab"), 0)


@pytest.mark.parametrize("name", rewards.BUILT_IN_REWARDS)
@pytest.mark.parametrize("split_symbols", [list, str.split])
def test_pairwise_utility_matches_reward(name, split_symbols):
    """The rewards are computed by sacrebleu and rapidfuzz."""
    rng = np.random.RandomState(0)
    texts = ["", " ", *("".join(rng.choice(list("aab "), length)) for length in range(1, 20))]
    reward_fn = rewards.get_reward(name, split_symbols)
    expected = [[reward_fn(output, reference) for reference in texts] for output in texts]
    assert_close(PAIRWISE_UTILITIES[name](texts, split_symbols), np.array(expected), 1e-9)
