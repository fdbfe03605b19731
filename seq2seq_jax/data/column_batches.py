"""Adds further columns of the data to training batches, for a custom loss."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
from jaxtyping import Float

from seq2seq_jax.data.batching import BatchGroup, ShardRows, TrainingBatches
from seq2seq_jax.data.sequences import PADDING_INDEX, Sequences

# The value of each training example: token ids, or a number.
type Column = Sequences | Float[np.ndarray, "examples"]


class ColumnBatches:
    """A `BatchSource` that sets `Batch.columns` in those of `batches`, whose data is fixed."""

    def __init__(self, batches: TrainingBatches, columns: Mapping[str, Column]) -> None:
        self._batches = batches
        self._columns = columns
        # A text column has one padded length for each batch shape, so it adds no compilation.
        self._lengths: dict[tuple[str, int, int], int] = defaultdict(int)
        for bucket in batches.buckets:
            for name, column in columns.items():
                if isinstance(column, Sequences):
                    key = (name, bucket.source_length, bucket.target_length)
                    max_length = int(column.lengths[bucket.example_indices].max())
                    self._lengths[key] = max(self._lengths[key], max_length)

    def get_examples_per_step(self, exact: bool) -> float:
        return self._batches.get_examples_per_step(exact)

    def iterate_groups(
        self, start_step: int, shard_rows: ShardRows = np.arange
    ) -> Iterator[BatchGroup]:
        return map(self._add_columns, self._batches.iterate_groups(start_step, shard_rows))

    def iterate_shapes(self, start_step: int, shard_rows: ShardRows) -> Iterator[BatchGroup]:
        return map(self._add_columns, self._batches.iterate_shapes(start_step, shard_rows))

    def _add_columns(self, group: BatchGroup) -> BatchGroup:
        batches = group.batches
        indices = batches.example_indices
        assert indices is not None
        padded_columns: dict[str, object] = {}
        for name, column in self._columns.items():
            if isinstance(column, Sequences):
                key = (name, batches.source.mask.shape[-1], batches.target.mask.shape[-1])
                padded_columns[name] = column.pad_batch(indices, self._lengths[key])
            else:
                padded_columns[name] = np.where(indices == PADDING_INDEX, 0, column[indices])
        return group._replace(batches=batches._replace(columns=padded_columns))
