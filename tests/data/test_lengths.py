import itertools

import numpy as np
import pytest

from seq2seq_jax.data.lengths import OutputLimit, group_by_length


def test_group_by_length_adds_a_bucket_only_if_it_repays_compilation():
    lengths = np.array([5, 50] * 100)
    assert len(group_by_length(lengths, lengths, max_buckets=6, epochs=1)) == 1
    buckets = group_by_length(lengths, lengths, max_buckets=6, epochs=100)
    assert [set(lengths[indices]) for indices in buckets] == [{5}, {50}]


@pytest.mark.parametrize("seed", range(5))
def test_group_by_length_matches_exhaustive_search_for_two_buckets(seed):
    sources, targets = np.random.RandomState(seed).poisson([[9], [5]], (2, 100)) + 1

    def count_positions(source_length, target_length):
        fits = (sources <= source_length) & (targets <= target_length)
        return np.where(fits, source_length + target_length, sources.max() + targets.max()).sum()

    shapes = itertools.product(range(1, 30), repeat=2)
    min_positions = min(itertools.starmap(count_positions, shapes))
    buckets = group_by_length(sources, targets, max_buckets=2, epochs=1e9)
    positions = sum(len(rows) * (sources[rows].max() + targets[rows].max()) for rows in buckets)
    assert sorted(np.concatenate(buckets)) == list(range(100))
    assert positions <= min_positions


def test_group_by_length_moves_earlier_boundaries_for_a_new_bucket():
    # For lengths 1 to 90, the best single boundary is 45, and the best two are 30 and 60.
    lengths = np.arange(1, 91)
    buckets = group_by_length(lengths, lengths, max_buckets=3, epochs=1e9)
    assert [lengths[indices].max() for indices in buckets] == pytest.approx([30, 60, 90], abs=1)


def test_output_limit_has_headroom_and_grows_with_the_source():
    limit = OutputLimit.fit(np.array([2, 10, 20]), np.array([6, 30, 60]))
    assert limit(np.array([2, 20, 1_000])).tolist() == [19, 100, 4_510]
