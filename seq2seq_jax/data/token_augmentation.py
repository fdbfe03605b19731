"""Augmentation of token ids: subword sampling, and training in both directions.

Both are vectorized over the corpus, so a new epoch costs far less than tokenizing it again.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int

from seq2seq_jax.data.disk_array import ArrayWriter
from seq2seq_jax.data.sequences import Indices, Sequences

# The sequences that are processed at once, which bounds the temporary arrays.
_CHUNK_ROWS = 2**15


class SubwordSplits(NamedTuple):
    """The ways to write each subword as two shorter ones.

    Attributes:
        parts: The two ids of each split, in the model's order. A token's splits are consecutive.
        starts: The index in `parts` of each token's first split.
        counts: The number of splits of each token.
    """

    parts: Int[np.ndarray, "splits 2"]
    starts: Int[np.ndarray, "vocabulary"]
    counts: Int[np.ndarray, "vocabulary"]

    @classmethod
    def from_pieces(
        cls, piece_ids: Mapping[str, int], vocabulary_size: int, backwards: bool = False
    ) -> Self:
        """Finds the splits among `piece_ids`, whose keys must be the text that each id spells."""
        counts = np.zeros(vocabulary_size, int)
        parts = []
        for piece in sorted(piece_ids, key=piece_ids.__getitem__):
            for offset in range(1, len(piece)):
                if piece[:offset] in piece_ids and piece[offset:] in piece_ids:
                    parts.append((piece_ids[piece[:offset]], piece_ids[piece[offset:]]))
                    counts[piece_ids[piece]] += 1
        part_ids = np.array(parts, int).reshape(-1, 2)
        return cls(part_ids[:, ::-1] if backwards else part_ids, counts.cumsum() - counts, counts)


def sample_subwords(
    sequences: Sequences,
    splits: SubwordSplits,
    rate: float,
    max_length: int,
    rng: np.random.RandomState,
) -> Sequences:
    """Returns another segmentation of the same texts, in the manner of BPE-dropout.

    Each token is split in two with probability `rate`, and so, in turn, is each part. A sequence
    that would then have over `max_length` ids is left unchanged.
    """

    def sample_chunk(chunk: Sequences) -> Sequences:
        sampled = _split_tokens(chunk, splits, rate, rng)
        return _select_sequences(sampled.lengths <= max_length, sampled, chunk)

    chunks = map(sequences.take, _split_rows(len(sequences.lengths)))
    return _concatenate(map(sample_chunk, chunks))


def swap_sides(
    sources: Sequences, targets: Sequences, rate: float, rng: np.random.RandomState
) -> tuple[Sequences, Sequences]:
    """Returns the pairs, each with its source and target exchanged with probability `rate`."""
    is_swapped = rng.random_sample(len(sources.lengths)) < rate

    def mix_side(side: Sequences, opposite_side: Sequences) -> Sequences:
        return _concatenate(
            _select_sequences(is_swapped[rows], opposite_side.take(rows), side.take(rows))
            for rows in _split_rows(len(is_swapped))
        )

    return mix_side(sources, targets), mix_side(targets, sources)


def _split_rows(row_count: int) -> list[Indices]:
    return np.array_split(np.arange(row_count), math.ceil(row_count / _CHUNK_ROWS))


def _select_sequences(
    condition: Bool[np.ndarray, "count"], if_true: Sequences, if_false: Sequences
) -> Sequences:
    """Returns `np.where` for sequences: each comes from `if_true` or from `if_false`."""
    row_count = len(condition)
    rows = np.arange(row_count) + np.where(condition, 0, row_count)
    return _concatenate([if_true, if_false]).take(rows)


def _split_tokens(
    sequences: Sequences, splits: SubwordSplits, rate: float, rng: np.random.RandomState
) -> Sequences:
    ids = sequences.steps
    rows = np.repeat(np.arange(len(sequences.lengths)), sequences.lengths)
    candidates = np.arange(len(ids))
    while candidates.size:
        candidates = candidates[splits.counts[ids[candidates]] > 0]
        indices = candidates[rng.random_sample(len(candidates)) < rate]
        tokens = ids[indices]
        left_ids, right_ids = splits.parts[
            splits.starts[tokens] + rng.randint(splits.counts[tokens])
        ].T
        ids = np.insert(ids, indices, left_ids)
        rows = np.insert(rows, indices, rows[indices])
        left_indices = indices + np.arange(len(indices))
        ids[left_indices + 1] = right_ids
        candidates = np.stack([left_indices, left_indices + 1], axis=1).ravel()
    return Sequences(ids, np.bincount(rows, minlength=len(sequences.lengths)))


def _concatenate(parts: Iterable[Sequences]) -> Sequences:
    """Joins contiguous sequences, on disk if the result is large."""
    writer = ArrayWriter(np.int32)
    lengths = []
    for part in parts:
        writer.append(part.steps)
        lengths.append(part.lengths)
    return Sequences(writer.finish(), np.concatenate(lengths))
