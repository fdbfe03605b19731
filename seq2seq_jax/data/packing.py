"""Sequence packing: each batch row holds several pairs, so that little of it is padding.

Pairs are assigned to rows once, and each epoch shuffles the rows. Data that changes between epochs
is packed again for each. Every epoch has as many steps, so resuming can seek. The assignment is
computed on the histogram of the lengths, as by Krell et al. (2021), so its time hardly grows with
the corpus.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from seq2seq_jax.data.batching import (
    BatchConfig,
    BatchGroup,
    Bucket,
    DatasetSize,
    Segments,
    ShardRows,
    SourcesAndTargets,
    TrainingBatches,
)
from seq2seq_jax.data.lengths import Lengths
from seq2seq_jax.data.sequences import PADDING_INDEX, Indices, Padded, Sequences

# Longer rows pack more tightly, but the cost of attention grows with their length.
MIN_PAIRS_PER_ROW = 3
# The longer side of a row is a multiple of the first, and the shorter side of the second. They suit
# the tiles of attention kernels and the alignment of matmuls.
ROW_LENGTH_MULTIPLE = 64
SHORT_SIDE_MULTIPLE = 8
# Rows grow by up to this factor to hold the longest pair. Beyond it, long pairs get their own rows.
MAX_ROW_GROWTH = 2


class RowShape(NamedTuple):
    """The source and target positions in one row."""

    source_length: int
    target_length: int


class Packing(NamedTuple):
    """An assignment of pairs to rows.

    Attributes:
        example_indices: The pairs, in row order.
        pair_counts: The number of pairs in each row.
        row_shapes: The `RowShape` of each row.
    """

    example_indices: Indices
    pair_counts: Int[np.ndarray, "rows"]
    row_shapes: Int[np.ndarray, "rows 2"]


class _RowPattern(NamedTuple):
    """`row_count` rows, each of which holds one pair from each of these cells of the histogram."""

    cells: tuple[int, ...]
    row_count: int


class PackedBatches:
    """A `BatchSource` of packed rows, whose batches have `segments` and no `example_indices`.

    Args:
        sources: The token ids of the training sources.
        targets: The token ids of the training targets.
        config: As for `TrainingBatches`. A step has as many pairs on average as it requests.
        get_epoch_data: As for `TrainingBatches`.
    """

    def __init__(
        self,
        sources: Sequences,
        targets: Sequences,
        config: BatchConfig,
        get_epoch_data: Callable[[int], SourcesAndTargets] | None = None,
    ) -> None:
        if get_epoch_data:
            sources, targets = _get_token_ids(get_epoch_data(0))
        packing = pack_rows(
            sources.lengths, targets.lengths, allow_two_shapes=config.max_buckets > 1
        )
        self._pairs_per_row = len(packing.example_indices) / len(packing.pair_counts)

        size = DatasetSize.from_lengths(sources.lengths, targets.lengths)
        positions_per_pair = packing.row_shapes.max(axis=1).sum() / size.example_count
        positions_per_step = config.count_examples(size) * positions_per_pair
        row_config = config._replace(
            batch_size=None, batch_tokens=round(positions_per_step / config.accumulation_steps)
        )
        source_rows, target_rows = _create_rows(sources, targets, packing)
        self._row_batches = _RowBatches(source_rows, target_rows, row_config, get_epoch_data)

    def get_examples_per_step(self, exact: bool) -> float:
        return self._row_batches.get_examples_per_step(exact) * self._pairs_per_row

    def iterate_groups(
        self, start_step: int, shard_rows: ShardRows = np.arange
    ) -> Iterator[BatchGroup]:
        return map(_split_segments, self._row_batches.iterate_groups(start_step, shard_rows))

    def iterate_shapes(self, start_step: int, shard_rows: ShardRows) -> Iterator[BatchGroup]:
        return map(_split_segments, self._row_batches.iterate_shapes(start_step, shard_rows))


class _PackedRows:
    """One side of the packed rows, as a `Paddable` whose steps are (token id, segment id).

    Args:
        sequences: That side of each pair.
        rows: The indices of the pairs in each row.
        lengths: The number of positions in each row, including its padding.
    """

    def __init__(self, sequences: Sequences, rows: Sequences, lengths: Lengths) -> None:
        self.lengths = lengths
        self._sequences = sequences
        self._rows = rows

    def pad_batch(self, indices: Indices, length: int) -> Padded:
        row_indices = indices.ravel()
        max_pair_count = int(self._rows.lengths[row_indices].max())
        pair_indices, is_pair = self._rows.pad_batch(row_indices, max_pair_count)
        pair_lengths = np.where(is_pair, self._sequences.lengths[pair_indices], 0)
        segment_ids = np.broadcast_to(np.arange(1, max_pair_count + 1), pair_lengths.shape)

        mask = np.arange(length) < pair_lengths.sum(axis=1, keepdims=True)
        values = np.zeros((*mask.shape, 2), np.int32)
        values[mask, 0] = self._sequences.take(pair_indices[is_pair]).steps
        values[mask, 1] = np.repeat(segment_ids.ravel(), pair_lengths.ravel())
        return Padded(values.reshape(*indices.shape, length, 2), mask.reshape(*indices.shape, -1))


class _RowBatches(TrainingBatches):
    """Batches of packed rows. With `get_epoch_pairs`, each later epoch is packed anew.

    A bucket keeps its number of batches. Its shape grows only if an epoch's pairs need it.
    """

    def __init__(
        self,
        sources: _PackedRows,
        targets: _PackedRows,
        config: BatchConfig,
        get_epoch_pairs: Callable[[int], SourcesAndTargets] | None,
    ) -> None:
        super().__init__(sources, targets, config)
        self._get_epoch_pairs = get_epoch_pairs

    def _fill_buckets(self, epoch_number: int) -> tuple[SourcesAndTargets, list[Bucket]]:
        if not self._get_epoch_pairs or epoch_number == 0:
            return super()._fill_buckets(epoch_number)
        sources, targets = _get_token_ids(self._get_epoch_pairs(epoch_number))
        pair_groups = _assign_pairs(sources.lengths, targets.lengths, self.buckets)

        buckets = []
        packings = []
        row_count = 0
        for bucket, indices in zip(self.buckets, pair_groups, strict=True):
            shape = RowShape(
                _grow_length(bucket.source_length, sources.lengths[indices].max()),
                _grow_length(bucket.target_length, targets.lengths[indices].max()),
            )
            packing = _fill_rows(indices, sources.lengths, targets.lengths, shape)
            packings.append(packing)
            new_row_count = len(packing.pair_counts)
            # A batch of padding alone has no mean loss, so too few rows are repeated.
            row_indices = np.arange(max(new_row_count, bucket.batch_count)) % new_row_count
            batch_size = max(bucket.batch_size, math.ceil(len(row_indices) / bucket.batch_count))
            buckets.append(Bucket(row_count + row_indices, batch_size, *shape))
            row_count += new_row_count
        return _create_rows(sources, targets, _join_packings(packings)), buckets


def _assign_pairs(
    source_lengths: Lengths, target_lengths: Lengths, buckets: list[Bucket]
) -> list[Indices]:
    """Returns the pairs for each of one or two buckets: the first if they fit it. None is empty."""
    if len(buckets) == 1:
        return [np.arange(len(source_lengths))]
    short_bucket, _ = buckets
    fullness = np.maximum(
        source_lengths / short_bucket.source_length, target_lengths / short_bucket.target_length
    )
    short_count = np.clip((fullness <= 1).sum(), 1, len(fullness) - 1)
    return np.split(np.argsort(fullness, kind="stable"), [short_count])


def _grow_length(row_length: int, longest: int) -> int:
    return row_length if longest <= row_length else _round_up(longest, ROW_LENGTH_MULTIPLE)


def _get_token_ids(data: SourcesAndTargets) -> tuple[Sequences, Sequences]:
    sources, targets = data
    assert isinstance(sources, Sequences) and isinstance(targets, Sequences)
    return sources, targets


def _create_rows(
    sources: Sequences, targets: Sequences, packing: Packing
) -> tuple[_PackedRows, _PackedRows]:
    rows = Sequences(packing.example_indices, packing.pair_counts)
    return (
        _PackedRows(sources, rows, lengths=packing.row_shapes[:, 0]),
        _PackedRows(targets, rows, lengths=packing.row_shapes[:, 1]),
    )


def _split_segments(group: BatchGroup) -> BatchGroup:
    """Moves the segment ids of `_PackedRows` from the values to `Batch.segments`."""
    source = group.batches.source
    target = group.batches.target
    batches = group.batches._replace(
        source=Padded(source.values[..., 0], source.mask),
        target=Padded(target.values[..., 0], target.mask),
        segments=Segments(source.values[..., 1], target.values[..., 1]),
        example_indices=None,
    )
    return group._replace(batches=batches)


def pack_rows(
    source_lengths: Lengths, target_lengths: Lengths, allow_two_shapes: bool = True
) -> Packing:
    """Assigns each pair to one row.

    Args:
        source_lengths: The length of each source.
        target_lengths: The length of each target.
        allow_two_shapes: Whether unusually long pairs may have longer rows than the others.
    """
    mean_length = max(source_lengths.mean(), target_lengths.mean())
    row_length = _round_up(MIN_PAIRS_PER_ROW * mean_length, ROW_LENGTH_MULTIPLE)
    pair_lengths = np.maximum(source_lengths, target_lengths)
    is_long = pair_lengths > row_length
    if not allow_two_shapes or pair_lengths.max() <= MAX_ROW_GROWTH * row_length:
        is_long[:] = False

    packings = []
    for indices in (np.flatnonzero(~is_long), np.flatnonzero(is_long)):
        if indices.size:
            shape = _choose_row_shape(source_lengths[indices], target_lengths[indices], row_length)
            packings.append(_fill_rows(indices, source_lengths, target_lengths, shape))
    return _join_packings(packings)


def _join_packings(packings: list[Packing]) -> Packing:
    return Packing._make(map(np.concatenate, zip(*packings, strict=True)))


def _choose_row_shape(
    source_lengths: Lengths, target_lengths: Lengths, min_length: int
) -> RowShape:
    """Returns a shape that holds every pair, and whose two sides fill up at the same rate."""
    longest = max(min_length, source_lengths.max(), target_lengths.max())
    row_length = _round_up(longest, ROW_LENGTH_MULTIPLE)
    pairs_per_row = row_length / max(source_lengths.mean(), target_lengths.mean())

    def choose_length(lengths: Lengths) -> int:
        length = round(pairs_per_row * lengths.mean() / SHORT_SIDE_MULTIPLE) * SHORT_SIDE_MULTIPLE
        return _round_up(max(length, lengths.max()), SHORT_SIDE_MULTIPLE)

    return RowShape(choose_length(source_lengths), choose_length(target_lengths))


def _fill_rows(
    indices: Indices, source_lengths: Lengths, target_lengths: Lengths, shape: RowShape
) -> Packing:
    """Packs the pairs at `indices` into rows of one `shape`."""
    # A cell of the histogram holds the pairs that have the same two lengths.
    cell_keys = source_lengths[indices] * (shape.target_length + 1) + target_lengths[indices]
    cell_keys = cell_keys.astype(np.min_scalar_type(cell_keys.max()))  # 16 bits get a radix sort.
    pairs_by_cell = np.argsort(cell_keys, kind="stable")
    keys, cell_sizes = np.unique(cell_keys, return_counts=True)
    cell_starts = cell_sizes.cumsum() - cell_sizes
    patterns = _plan_rows(tuple(keys.tolist()), tuple(cell_sizes.tolist()), shape)

    blocks = []
    for cells, row_count in patterns:
        block = np.full((row_count, len(cells)), PADDING_INDEX)
        for column, cell in enumerate(cells):
            block[:, column] = pairs_by_cell[cell_starts[cell] : cell_starts[cell] + row_count]
            cell_starts[cell] += row_count
        blocks.append(block.ravel())
    pair_counts = np.repeat(
        [len(pattern.cells) for pattern in patterns], [pattern.row_count for pattern in patterns]
    )
    row_shapes = np.tile(shape, (len(pair_counts), 1))
    return Packing(indices[np.concatenate(blocks)], pair_counts, row_shapes)


# Setting up a run counts its batches several times, for up to two shapes.
@functools.lru_cache(maxsize=2)
def _plan_rows(
    cell_keys: tuple[int, ...], cell_sizes: tuple[int, ...], shape: RowShape
) -> list[_RowPattern]:
    """Packs a histogram by best fit decreasing, and repeats each row while its cells last."""
    source_lengths, target_lengths = np.divmod(cell_keys, shape.target_length + 1)
    source_fractions = source_lengths / shape.source_length
    target_fractions = target_lengths / shape.target_length
    sizes = source_fractions + target_fractions
    skews = source_fractions - target_fractions
    remaining = np.array(cell_sizes)

    patterns = []
    while remaining.any():
        available = remaining.copy()
        cells: list[int] = []
        free_source, free_target = shape
        while True:
            fits = (
                (available > 0) & (source_lengths <= free_source) & (target_lengths <= free_target)
            )
            if not fits.any():
                break
            scores = sizes
            if cells:  # Space that is free on only one side is lost, so keep the sides balanced.
                free_skew = free_source / shape.source_length - free_target / shape.target_length
                scores = sizes - 2 * abs(free_skew - skews)
            cell = int(np.where(fits, scores, -np.inf).argmax())
            cells.append(cell)
            available[cell] -= 1
            free_source -= source_lengths[cell]
            free_target -= target_lengths[cell]
        uses = Counter(cells)
        row_count = min(remaining[cell] // count for cell, count in uses.items())
        remaining -= row_count * (remaining - available)
        patterns.append(_RowPattern(tuple(cells), int(row_count)))
    return patterns


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
