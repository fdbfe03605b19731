import math

import numpy as np
import pytest

from seq2seq_jax.data.corpus_sampling import CorpusSampler, compute_quotas, view_rows
from seq2seq_jax.data.sequences import Sequences


@pytest.mark.parametrize(
    ("weights", "temperature", "expected"),
    [
        ((1, 3), None, [250, 750]),
        ((), 1, [900, 100]),
        ((), 2, [750, 250]),  # The square roots of the sizes are 30 and 10.
        ((1, 9), 1, [500, 500]),
        ((1e9, 1), None, [1_000, 1]),
        ((), 1e-3, [1_000, 1]),  # The powers themselves would overflow.
    ],
)
def test_quotas_follow_weights_and_temperature(weights, temperature, expected):
    assert compute_quotas(np.array([900, 100]), weights, temperature, 1_000).tolist() == expected


@pytest.mark.parametrize("quota", [1, 7, 50, 99, 100, 101, 250])
def test_sampler_covers_corpus_evenly_within_first_epoch_lengths(quota):
    rng = np.random.default_rng(0)
    corpus_indices = rng.permutation([0] * 100 + [1] * 30)
    lengths = rng.integers(1, 40, len(corpus_indices))
    sampler = CorpusSampler(corpus_indices, lengths, np.array([quota, 45]))
    epochs = np.array([sampler.select_rows(epoch_index) for epoch_index in range(100)])

    assert all(np.bincount(corpus_indices[rows]).tolist() == [quota, 45] for rows in epochs)
    first_rows = np.flatnonzero(corpus_indices == 0)
    assert np.isin(first_rows, epochs[: math.ceil(100 / quota)]).all()
    assert (np.bincount(epochs.ravel())[first_rows] == quota).all()
    # No later epoch needs a longer batch shape.
    sorted_lengths = np.sort(lengths[epochs], axis=1)
    assert (sorted_lengths <= sorted_lengths[0]).all()


def test_view_selects_rows_without_copying_tokens():
    sequences = Sequences.from_ids([[4], [5, 6], [7, 8, 9]])
    view = view_rows(sequences, np.array([2, 0, 2]))
    assert np.shares_memory(view.steps, sequences.steps)
    assert view.pad_batch(np.arange(3), 3).values.tolist() == [[7, 8, 9], [4, 0, 0], [7, 8, 9]]
    assert view.take(np.array([1, 2])).steps.tolist() == [4, 7, 8, 9]
