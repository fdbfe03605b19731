"""Confidence intervals."""

import numpy as np
import pytest
from scipy.stats import binomtest

from seq2seq_jax.metrics.statistics import compute_bootstrap_interval, compute_wilson_interval
from tests.support import assert_close


@pytest.mark.parametrize("success_count", [0, 7, 20])
def test_wilson_interval_matches_scipy(success_count):
    counts = np.array([(index < success_count, 1) for index in range(20)], dtype=int)
    expected = binomtest(success_count, 20).proportion_ci(method="wilson")
    assert_close(compute_wilson_interval(counts), (100 * expected.low, 100 * expected.high))


def test_bootstrap_interval_approximates_normal_interval():
    # Equally many rates of 0% and 50% have a mean of 25% and a standard deviation of 25%.
    counts = np.array([(0, 4), (2, 4)] * 200)
    half_width = 1.96 * 25 / np.sqrt(len(counts))
    expected = (25 - half_width, 25 + half_width)
    assert compute_bootstrap_interval(counts) == pytest.approx(expected, abs=0.3)
