"""Batches running text for language models. Each row continues its window of the previous batch."""

import itertools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int

from seq2seq_jax.data.batching import STEPS_PER_CALL, Batch, BatchGroup, CarryInput, ShardRows
from seq2seq_jax.data.sequences import Indices, Padded
from seq2seq_jax.marks import END

TokenIds = Int[np.ndarray, "tokens"]

# A row resets its state after this many windows, so that the model learns to start without one.
STATE_RESET_INTERVAL = 32
# For scoring, a long text is split into rows of at least this many tokens.
MIN_SCORING_ROW_LENGTH = 4_096
MAX_SCORING_ROWS = 32


class TrainingWindows:
    """A `BatchSource` whose rows are evenly spaced through a text, and wrap around at its end.

    Args:
        ids: The entire text.
        batch_size: The number of rows.
        window_length: The tokens in one row of a batch.
        seed: Chooses the offset of the first row.
    """

    def __init__(self, ids: TokenIds, *, batch_size: int, window_length: int, seed: int) -> None:
        self.ids = ids
        self.batch_size = batch_size
        self.window_length = window_length
        first_offset = np.random.RandomState(seed).randint(len(ids))
        self.row_offsets = first_offset + np.arange(batch_size) * len(ids) // batch_size

    def get_examples_per_step(self, exact: bool) -> float:
        return self.batch_size

    def iterate_groups(
        self, start_step: int, shard_rows: ShardRows = np.arange
    ) -> Iterator[BatchGroup]:
        rows = shard_rows(self.batch_size)
        for first_step in itertools.count(start_step, STEPS_PER_CALL):
            steps = np.arange(first_step, first_step + STEPS_PER_CALL)[:, None]
            starts = self.row_offsets[rows] + steps * self.window_length
            # Rows reset at different steps.
            keep_state = ((steps + rows) % STATE_RESET_INTERVAL != 0) & (steps > 0)
            stops = starts + self.window_length
            batches = _make_batch(self.ids, starts, stops, self.window_length, keep_state)
            yield BatchGroup(
                batches, start=0, stop=STEPS_PER_CALL, global_batch_size=self.batch_size
            )

    def iterate_shapes(self, start_step: int, shard_rows: ShardRows) -> Iterator[BatchGroup]:
        yield next(self.iterate_groups(start_step, shard_rows))


def make_scoring_windows(ids: TokenIds, window_length: int) -> Iterator[Batch]:
    """Yields batches that hold each token once. Each row starts without a state."""
    row_count = min(max(len(ids) // MIN_SCORING_ROW_LENGTH, 1), MAX_SCORING_ROWS)
    boundaries = np.arange(row_count + 1) * len(ids) // row_count
    for offset in range(0, np.diff(boundaries).max(), window_length):
        keep_state = np.full(row_count, offset > 0)
        yield _make_batch(ids, boundaries[:-1] + offset, boundaries[1:], window_length, keep_state)


def _make_batch(
    ids: TokenIds,
    starts: Indices,
    stops: Indices,
    window_length: int,
    keep_state: Bool[np.ndarray, "..."],
) -> Batch:
    """Returns the windows at `starts`, masked from `stops` on.

    The text is circular, so its last token, a line break, precedes its first.
    """
    positions = starts[..., None] + np.arange(window_length)
    empty_source = np.full((*starts.shape, 1), END, ids.dtype)
    return Batch(
        source=Padded(empty_source, np.ones_like(empty_source, bool)),
        target=Padded(ids[positions % len(ids)], positions < stops[..., None]),
        carry_input=CarryInput(ids[(starts - 1) % len(ids)], keep_state),
    )
