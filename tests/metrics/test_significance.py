"""The paired significance test, against SciPy and in simulations with a known effect size."""

import numpy as np
import pytest
import scipy.stats

from seq2seq_jax.metrics.significance import Difference, adjust_p_values, run_paired_test
from seq2seq_jax.metrics.statistics import MetricStatistics
from tests.support import assert_close

pytestmark = pytest.mark.slow

SIMULATION_COUNT = 1_000
EXAMPLE_COUNT = 500
BASELINE_ACCURACY = 80


def make_statistics(scores):
    """Returns the statistics of the mean of per-example `scores`, in percent."""
    return MetricStatistics(np.stack([scores, np.ones(len(scores))], axis=1))


def simulate_rejection_rate(seed_counts, seed_std=2.0, gain=0.0):
    """Returns the fraction of simulated comparisons with p < 0.05.

    Args:
        seed_counts: The number of seeds of the baseline and of the other system.
        seed_std: The standard deviation of the accuracy between seeds, in percentage points.
        gain: The true improvement over the baseline, in percentage points.
    """
    rng = np.random.RandomState(0)

    def simulate_seeds(seed_count, mean_accuracy, difficulty):
        accuracies = rng.normal(mean_accuracy, seed_std, size=(seed_count, 1))
        thresholds = scipy.stats.norm.ppf(accuracies / 100)
        # The sum has unit variance, and the same examples are difficult for all seeds.
        latents = 0.9 * difficulty + 0.19**0.5 * rng.randn(seed_count, EXAMPLE_COUNT)
        return [make_statistics(is_correct) for is_correct in latents < thresholds]

    baseline_seed_count, system_seed_count = seed_counts
    rejection_count = 0
    for _ in range(SIMULATION_COUNT):
        difficulty = rng.randn(EXAMPLE_COUNT)
        baseline = simulate_seeds(baseline_seed_count, BASELINE_ACCURACY, difficulty)
        system = simulate_seeds(system_seed_count, BASELINE_ACCURACY + gain, difficulty)
        if run_paired_test(baseline, system).p < 0.05:
            rejection_count += 1
    return rejection_count / SIMULATION_COUNT


@pytest.mark.parametrize(
    ("seed_counts", "seed_std"),
    [((2, 2), 2), ((3, 3), 2), ((5, 5), 2), ((2, 5), 2), ((1, 3), 2), ((1, 1), 0)],
)
def test_paired_test_limits_false_positive_rate(seed_counts, seed_std):
    assert simulate_rejection_rate(seed_counts, seed_std) <= 0.065


@pytest.mark.parametrize(("seed_count", "min_power"), [(2, 0.1), (3, 0.45), (5, 0.85)])
def test_paired_test_detects_gain_of_six_points(seed_count, min_power):
    assert simulate_rejection_rate((seed_count, seed_count), gain=6) >= min_power


def test_paired_test_of_single_seeds_matches_paired_t_test():
    baseline_scores, system_scores = np.random.RandomState(0).rand(2, 30)
    difference = run_paired_test(
        [make_statistics(baseline_scores)], [make_statistics(system_scores)]
    )
    expected = scipy.stats.ttest_rel(system_scores, baseline_scores)
    assert_close(difference.p, expected.pvalue)
    assert_close(difference.interval, tuple(100 * np.array(expected.confidence_interval())))


def test_paired_test_of_identical_systems_has_p_value_one():
    statistics = make_statistics(np.random.RandomState(0).rand(30))
    assert run_paired_test([statistics], [statistics]) == Difference(0, interval=(0, 0), p=1)


def test_paired_test_without_example_variance_matches_welch_test():
    baseline_values = [50, 52, 54, 56, 58]
    system_values = [55, 58.5, 59, 59.5, 60]
    difference = run_paired_test(
        [make_statistics(np.full(50, value / 100)) for value in baseline_values],
        [make_statistics(np.full(50, value / 100)) for value in system_values],
    )
    expected = scipy.stats.ttest_ind(system_values, baseline_values, equal_var=False)
    assert_close(difference.p, expected.pvalue)
    assert_close(difference.interval, tuple(expected.confidence_interval()))


def test_paired_test_of_identical_seeds_keeps_example_variance():
    # The system fixes 18 examples and breaks 8.
    baseline = make_statistics(np.repeat([0, 1, 1], [18, 8, 174]))
    system = make_statistics(np.repeat([1, 0, 1], [18, 8, 174]))
    single_seed_p = run_paired_test([baseline], [system]).p
    assert_close(run_paired_test([baseline] * 5, [system] * 5).p, single_seed_p)
    assert 0.05 < single_seed_p < scipy.stats.binomtest(8, 18 + 8).pvalue


def test_paired_test_p_value_is_bounded_by_sign_test():
    difference = run_paired_test([make_statistics([0, 0, 0])], [make_statistics([1, 1, 1])])
    assert difference.p == 2 / 2**3


def test_paired_test_of_unpaired_examples_has_no_p_value():
    difference = run_paired_test([make_statistics([1, 0])], [make_statistics([1, 1, 1, 0])])
    assert difference == Difference(25, interval=None, p=None)


def test_adjust_p_values_applies_holm_correction():
    assert_close(adjust_p_values([0.04, 0.01, 0.03, 0.6]), [0.09, 0.04, 0.09, 0.6])
