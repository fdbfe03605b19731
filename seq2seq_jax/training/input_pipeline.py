"""Turns batches into the batch groups that the train step consumes, and prefetches them."""

import collections
import contextlib
import contextvars
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.data.batching import STEPS_PER_CALL, BatchGroup, BatchSource, ShardRows
from seq2seq_jax.errors import UserError

PREFETCHED_GROUP_COUNT = 2


@contextlib.contextmanager
def prefetch_groups(batch_groups: Iterator[BatchGroup]) -> Iterator[Iterator[BatchGroup]]:
    """Yields an iterator of `batch_groups`, which a thread advances ahead of the caller.

    An exception is raised when the caller reaches its position. The thread ends with the block.
    """
    executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="prefetch")
    context = contextvars.copy_context()  # It holds the log prefix.

    def read_group() -> BatchGroup | None:
        return context.run(next, batch_groups, None)

    futures = collections.deque(executor.submit(read_group) for _ in range(PREFETCHED_GROUP_COUNT))

    def iterate_groups() -> Iterator[BatchGroup]:
        while (batch_group := futures.popleft().result()) is not None:
            futures.append(executor.submit(read_group))
            yield batch_group

    try:
        yield iterate_groups()
    finally:
        executor.shutdown(cancel_futures=True)


def split_groups(
    batch_groups: Iterable[BatchGroup], step: int, last_step: int, intervals: Sequence[int]
) -> Iterator[BatchGroup]:
    """Yields the batches from `step` to `last_step`, and reads no batch group beyond them.

    Args:
        batch_groups: The batches after `step`.
        step: The number of steps completed.
        last_step: The step at which training ends.
        intervals: Groups are split, so that one ends at each multiple of each of these.
    """
    for batch_group in batch_groups:
        start = batch_group.start
        while start < batch_group.stop:
            steps_to_boundaries = [interval - step % interval for interval in intervals]
            step_count = min(batch_group.stop - start, last_step - step, *steps_to_boundaries)
            yield batch_group._replace(start=start, stop=start + step_count)
            start += step_count
            step += step_count
            if step == last_step:
                return


def to_batch_source(batches: Iterable[PyTree] | BatchSource) -> BatchSource:
    """Returns `batches` itself if it already yields batch groups."""
    return IterableBatchSource(batches) if isinstance(batches, Iterable) else batches


class IterableBatchSource:
    """Groups consecutive batches of one shape into batch groups. It can be iterated once."""

    def __init__(self, batches: Iterable[PyTree]) -> None:
        iterator = iter(batches)
        self._first_batch = next(iterator, None)
        if self._first_batch is None:
            raise UserError("batches is empty")
        self._batches = itertools.chain([self._first_batch], iterator)

    def get_examples_per_step(self, exact: bool) -> float:
        return len(jax.tree.leaves(self._first_batch)[0])

    def iterate_shapes(self, start_step: int, shard_rows: ShardRows) -> Iterator[BatchGroup]:
        """Yields a batch group of the first shape. Any others are compiled when they occur."""
        yield _stack_batches([self._first_batch], shard_rows)

    def iterate_groups(
        self, start_step: int, shard_rows: ShardRows = np.arange
    ) -> Iterator[BatchGroup]:
        remaining_batches = itertools.islice(self._batches, start_step, None)
        step = start_step
        for _, same_shape_batches in itertools.groupby(remaining_batches, key=_get_shapes):
            for batches in itertools.batched(same_shape_batches, STEPS_PER_CALL, strict=False):
                yield _stack_batches(batches, shard_rows)
                step += len(batches)
        raise UserError(f"batches ended at step {step}; it must have a batch for every step")


def _get_shapes(batch: PyTree) -> list[tuple[int, ...]]:
    return [np.shape(array) for array in jax.tree.leaves(batch)]


def _stack_batches(batches: Sequence[PyTree], shard_rows: ShardRows) -> BatchGroup:
    row_count = len(jax.tree.leaves(batches[0])[0])
    host_rows = shard_rows(row_count)
    # The train step never reads the repeated batches that fill up the batch group.
    padded_batches = [*batches, *[batches[-1]] * (STEPS_PER_CALL - len(batches))]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays)[:, host_rows], *padded_batches)
    return BatchGroup(stacked, start=0, stop=len(batches), global_batch_size=row_count)
