"""Samples several corpora in given proportions, as a pure function of the epoch.

Each corpus has a fixed quota of every epoch. It fills the quota with evenly spaced pairs in order
of length, and each epoch advances them all by one pair. A corpus that is sampled down is therefore
covered in `ceil(size / quota)` epochs, and every epoch has nearly the same lengths, so that the
batch shapes stay the same.
"""

import copy
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from seq2seq_jax.data.lengths import Lengths
from seq2seq_jax.data.sequences import Indices, Sequences

type CorpusCounts = Int[np.ndarray, "corpora"]


def compute_quotas(
    sizes: CorpusCounts, weights: Sequence[float], temperature: float | None, total: int
) -> CorpusCounts:
    """Divides about `total` examples in proportion to `weight * size ** (1 / temperature)`.

    Args:
        sizes: The number of examples in each corpus. None may be 0.
        weights: The weight of each corpus. If it is empty, all are 1.
        temperature: As in Arivazhagan et al. (2019). If it is None, only `weights` count.
        total: The sum of the quotas, before each is rounded to a positive integer.
    """
    log_scores: Float[np.ndarray, "corpora"] = np.zeros(len(sizes))
    if weights:
        log_scores += np.log(weights)
    if temperature:
        log_scores += np.log(sizes / sizes.max()) / temperature
    scores = np.exp(log_scores - log_scores.max())
    return np.maximum(np.rint(total * scores / scores.sum()), 1).astype(np.int64)


def space_evenly(size: int, count: int) -> Indices:
    """Returns `count` evenly spaced indices below `size`, which repeat if `count` is larger.

    Each is the last that its interval allows, so the first epoch has the longest pairs of any.
    """
    return (np.arange(1, count + 1, dtype=np.int64) * size - 1) // count


class CorpusSampler:
    """Selects the pairs of each epoch.

    Args:
        corpus_indices: The corpus of each pair.
        lengths: The length of each pair's longer side.
        quotas: The number of pairs that an epoch takes from each corpus.
    """

    def __init__(self, corpus_indices: Indices, lengths: Lengths, quotas: CorpusCounts) -> None:
        order = np.lexsort((lengths, corpus_indices))
        self._rows_by_corpus = np.split(order, np.bincount(corpus_indices).cumsum()[:-1])
        self._quotas = quotas

    def select_rows(self, epoch_index: int) -> Indices:
        """Returns the index of each pair in an epoch. The batches shuffle them."""
        return np.concatenate(
            [
                rows[(space_evenly(len(rows), quota) + epoch_index) % len(rows)]
                for rows, quota in zip(self._rows_by_corpus, self._quotas.tolist(), strict=True)
            ]
        )


def view_rows(sequences: Sequences, rows: Indices) -> Sequences:
    """Returns the sequences at `rows`. The result shares `steps`, where they are not contiguous."""
    view = copy.copy(sequences)
    view.lengths = sequences.lengths[rows]
    view.starts = sequences.starts[rows]
    return view
