"""Sampling, against the distributions that it should follow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

from seq2seq_jax import Sampling, greedy_search, sampler
from seq2seq_jax.marks import END
from tests.decoding.support import A, B, make_bigram_table, search_tables
from tests.support import assert_close

SAMPLE_COUNT = 6_000
KEYS = jax.random.split(jax.random.key(0), SAMPLE_COUNT)


@pytest.mark.parametrize(
    ("sampling", "expected_odds"),
    [
        (Sampling(), [1, 6, 3]),
        (Sampling(temperature=0.5), [1, 36, 9]),
        (Sampling(temperature=0), [0, 1, 0]),
        (Sampling(temperature=np.inf), [1, 1, 1]),
        (Sampling(top_k=2), [0, 6, 3]),
        (Sampling(top_k=99), [1, 6, 3]),
        (Sampling(top_k=2, temperature=np.inf), [0, 1, 1]),
        (Sampling(top_p=0.59), [0, 1, 0]),
        (Sampling(top_p=0.61), [0, 6, 3]),
        (Sampling(top_p=0.65, top_k=2), [0, 1, 0]),
    ],
    ids=str,
)
def test_sampled_tokens_follow_transformed_distribution(sampling, expected_odds):
    log_probs = jnp.tile(jnp.log(jnp.array([0.1, 0.6, 0.3, 0])), (SAMPLE_COUNT, 1))
    counts = np.bincount(sampler(KEYS, sampling)(0, log_probs), minlength=4)
    odds = np.array([*expected_odds, 0])
    is_possible = odds > 0
    assert ((counts > 0) == is_possible).all()
    if is_possible.sum() > 1:
        expected_counts = SAMPLE_COUNT * odds[is_possible] / odds.sum()
        assert chisquare(counts[is_possible], expected_counts).pvalue > 0.001


def test_sampled_sequences_follow_model_and_report_its_log_prob():
    table = make_bigram_table(start={A: 0.5, B: 0.5}, a={END: 0.5, B: 0.5}, b={END: 0.8, A: 0.2})
    probabilities = {(A, END): 0.25, (A, B): 0.25, (B, END): 0.4, (B, A): 0.1}
    samples = search_tables(greedy_search, [table] * SAMPLE_COUNT, max_len=2, choose=sampler(KEYS))
    outputs = [tuple(tokens) for tokens in samples.tokens[:, 0]]
    counts = [outputs.count(output) for output in probabilities]
    expected_counts = SAMPLE_COUNT * np.array(list(probabilities.values()))
    assert chisquare(counts, expected_counts).pvalue > 0.001
    assert_close(samples.log_probs[:, 0], np.log([probabilities[output] for output in outputs]))
