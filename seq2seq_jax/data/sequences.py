"""Variable-length sequences that are stored without padding, and padded for each batch."""

import array
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Bool, Int, Shaped

from seq2seq_jax.data.disk_array import ArrayWriter, release_pages

Indices = Int[np.ndarray, "..."]

# The example index of a batch row that holds only padding.
PADDING_INDEX = -1

_TAKE_CHUNK_ROWS = 2**15


class Padded(NamedTuple):
    """Padded sequences: NumPy arrays on the host, and JAX arrays inside a compiled function.

    Attributes:
        values: Token ids or feature vectors, with zeros as padding.
        mask: True at the positions that are not padding.
    """

    values: Shaped[Any, "batch time ..."]
    mask: Bool[Any, "batch time"]


class Paddable(Protocol):
    """The interface that batching requires of a collection of sequences."""

    lengths: Int[np.ndarray, "count"]

    def pad_batch(self, indices: Indices, length: int) -> Padded:
        """Returns the sequences at `indices`, padded to `length`.

        `indices` may have any shape. `PADDING_INDEX` gives a row that is all padding.
        """


class Sequences:
    """Sequences that are concatenated into one array.

    Attributes:
        steps: The steps of all the sequences. A step is an id, or a vector such as an audio frame.
        lengths: The number of steps in each sequence.
        starts: The offset of each sequence in `steps`.
    """

    def __init__(
        self, steps: Shaped[np.ndarray, "total ..."], lengths: Int[np.ndarray, "count"]
    ) -> None:
        self.steps = steps
        self.lengths = lengths
        self.starts = np.cumsum(lengths) - lengths

    @classmethod
    def from_ids(cls, rows: Iterable[list[int]]) -> Self:
        """Concatenates `rows` as 32-bit ids, without holding them all as Python lists."""
        steps = array.array("i")
        lengths = array.array("q")
        for row in rows:
            steps.fromlist(row)
            lengths.append(len(row))
        return cls(np.asarray(steps), np.asarray(lengths))

    def take(self, rows: Indices) -> Sequences:
        """Returns a copy of the id sequences at `rows`, on disk if it is large."""
        lengths = self.lengths[rows]
        writer = ArrayWriter(self.steps.dtype)
        # In chunks, since the index of a step is larger than the step itself.
        for first_row in range(0, len(rows), _TAKE_CHUNK_ROWS):
            if first_row:
                release_pages(self.steps)
            chunk = slice(first_row, first_row + _TAKE_CHUNK_ROWS)
            new_starts = np.cumsum(lengths[chunk]) - lengths[chunk]
            offsets = np.repeat(self.starts[rows[chunk]] - new_starts, lengths[chunk])
            writer.append(self.steps[offsets + np.arange(len(offsets))])
        return Sequences(writer.finish(), lengths)

    def pad_batch(self, indices: Indices, length: int) -> Padded:
        """Returns the sequences at `indices`, padded to `length`."""
        positions = np.arange(length)
        is_example = indices != PADDING_INDEX
        mask = (positions < self.lengths[indices][..., None]) & is_example[..., None]
        step_indices = self.starts[indices][..., None] + positions
        values = np.zeros(mask.shape + self.steps.shape[1:], self.steps.dtype)
        values[mask] = self.steps[step_indices[mask]]
        return Padded(values, mask)
