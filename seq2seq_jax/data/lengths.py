"""What is derived from the training lengths: the length buckets, and the output length limit."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

from seq2seq_jax.data.sequences import Indices

Lengths = Int[np.ndarray, "count"]

# The positions that a model of a million parameters trains on in the time that one shape compiles.
COMPILE_COST = 200_000

# The quantiles of the source and target lengths that are candidates for a bucket's shape.
_QUANTILES = np.linspace(0, 1, 129)
_REFINEMENT_ROUNDS = 3
# Stands for the padded size of an example in a shape that is too small for it.
_DOES_NOT_FIT = 2**31

_LENGTH_MULTIPLIER = 1.5
_LENGTH_MARGIN = 10

# A bucket's shape, as indices into the candidate source lengths and target lengths.
_GridPoint = tuple[int, int]


class _LengthGrid:
    """A histogram of examples over the candidate (source length, target length) shapes.

    Attributes:
        example_cells: The grid coordinates of the smallest shape that holds each example.
        sizes: The source plus target length of each shape.
        counts: The number of examples in each cell.
    """

    def __init__(self, source_lengths: Lengths, target_lengths: Lengths) -> None:
        source_edges = np.unique(np.quantile(source_lengths, _QUANTILES, method="higher"))
        target_edges = np.unique(np.quantile(target_lengths, _QUANTILES, method="higher"))
        self.example_cells = (
            np.searchsorted(source_edges, source_lengths),
            np.searchsorted(target_edges, target_lengths),
        )
        self.sizes = np.add.outer(source_edges, target_edges)
        self.counts = np.zeros_like(self.sizes)
        np.add.at(self.counts, self.example_cells, 1)

    def compute_padded_sizes(
        self, shapes: list[_GridPoint]
    ) -> Int[np.ndarray, "shapes source target"]:
        """Returns the positions that an example of each cell takes in each of `shapes`."""
        rows, columns = np.indices(self.sizes.shape)
        padded_sizes = []
        for row, column in shapes:
            fits = (rows <= row) & (columns <= column)
            padded_sizes.append(np.where(fits, self.sizes[row, column], _DOES_NOT_FIT))
        return np.array(padded_sizes)

    def count_positions(self, shapes: list[_GridPoint]) -> int:
        """Returns the positions in one epoch, if each example takes its smallest shape."""
        return int((self.counts * self.compute_padded_sizes(shapes).min(axis=0)).sum())

    def find_best_addition(self, shapes: list[_GridPoint]) -> _GridPoint:
        """Returns the shape that saves the most padding when added to `shapes`."""
        current_sizes = self.compute_padded_sizes(shapes).min(axis=0)
        savings = np.zeros_like(self.sizes)
        for size in np.unique(current_sizes):
            counts = np.where(current_sizes == size, self.counts, 0)
            fitting_counts = counts.cumsum(axis=0).cumsum(axis=1)
            savings += np.maximum(size - self.sizes, 0) * fitting_counts
        return divmod(int(np.argmax(savings)), self.sizes.shape[1])


def group_by_length(
    source_lengths: Lengths, target_lengths: Lengths, max_buckets: int, epochs: float
) -> list[Indices]:
    """Assigns each example to the smallest of a few padded shapes that holds it.

    Shapes are added greedily, while the padding that one saves outweighs compiling it.

    Args:
        source_lengths: The length of each source.
        target_lengths: The length of each target.
        max_buckets: The maximum number of shapes.
        epochs: The number of epochs, times the cost of a position relative to `COMPILE_COST`'s.

    Returns:
        The example indices of each bucket, sorted by length.
    """
    grid = _LengthGrid(source_lengths, target_lengths)
    row_count, column_count = grid.sizes.shape
    shapes = [(row_count - 1, column_count - 1)]  # The first shape holds every example.
    while len(shapes) < max_buckets:
        new_shapes = [*shapes, grid.find_best_addition(shapes)]
        # Coordinate descent: each shape moves to its best position, given the others.
        for _ in range(_REFINEMENT_ROUNDS):
            for index in range(1, len(new_shapes)):
                other_shapes = new_shapes[:index] + new_shapes[index + 1 :]
                new_shapes[index] = grid.find_best_addition(other_shapes)
        saved_positions = grid.count_positions(shapes) - grid.count_positions(new_shapes)
        if saved_positions * epochs < COMPILE_COST:
            break
        shapes = new_shapes

    shorter_lengths = np.minimum(source_lengths, target_lengths)
    longer_lengths = np.maximum(source_lengths, target_lengths)
    order = np.lexsort((shorter_lengths, longer_lengths))
    cell_buckets = grid.compute_padded_sizes(sorted(shapes)).argmin(axis=0)
    example_buckets = cell_buckets[grid.example_cells][order]
    return [order[example_buckets == bucket] for bucket in np.unique(example_buckets)]


class OutputLimit(NamedTuple):
    """Maps a source length to the maximum output length. All lengths include EOS.

    Attributes:
        ratio: The highest ratio of target length to source length in training.
        longest_source: The maximum source length in training.
        longest_target: The maximum target length in training.
    """

    ratio: float
    longest_source: int
    longest_target: int

    @classmethod
    def fit(cls, source_lengths: Lengths, target_lengths: Lengths) -> Self:
        """Returns the limit for training examples with these lengths."""
        return cls(
            ratio=float((target_lengths / source_lengths).max()),
            longest_source=int(source_lengths.max()),
            longest_target=int(target_lengths.max()),
        )

    def merge(self, other: OutputLimit) -> OutputLimit:
        """Returns the limit for a model that was trained on the data of both limits."""
        return OutputLimit._make(map(max, self, other, strict=True))

    def __call__(self, source_lengths: Lengths) -> Lengths:
        """Returns 1.5 times the length that training suggests, plus 10.

        `ratio` usually comes from a very short source, and would make a model that never emits EOS
        very slow. So it is capped by `longest_target`, scaled up for sources longer than any in
        training.
        """
        scaled_longest = self.longest_target * np.maximum(1, source_lengths / self.longest_source)
        expected_lengths = np.minimum(self.ratio * source_lengths, scaled_longest)
        return np.ceil(_LENGTH_MULTIPLIER * expected_lengths).astype(int) + _LENGTH_MARGIN
