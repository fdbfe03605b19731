"""Splitting and prefetching batch groups."""

import itertools
import threading

import pytest

from seq2seq_jax.data.batching import BatchGroup
from seq2seq_jax.training.input_pipeline import (
    PREFETCHED_GROUP_COUNT,
    prefetch_groups,
    split_groups,
)

TIMEOUT_SECONDS = 60


def test_split_groups_ends_at_intervals_and_reads_no_further_group():
    groups = iter([BatchGroup("a", 3, 8), BatchGroup("b", 0, 8), BatchGroup("c", 0, 8)])
    parts = split_groups(groups, step=3, last_step=13, intervals=(5, 6))
    expected_parts = [("a", 3, 5), ("a", 5, 6), ("a", 6, 8), ("b", 0, 2), ("b", 2, 4), ("b", 4, 5)]
    assert [part[:3] for part in parts] == expected_parts
    assert next(groups).batches == "c"


def test_prefetch_reads_ahead_on_thread_that_ends_with_block():
    threads = []
    has_read_ahead = threading.Event()

    def generate_groups():
        for index in itertools.count():
            threads.append(threading.current_thread())
            if index == PREFETCHED_GROUP_COUNT:
                has_read_ahead.set()
            yield BatchGroup(index, 0, 1)

    with prefetch_groups(generate_groups()) as groups:
        assert next(groups).batches == 0
        assert has_read_ahead.wait(TIMEOUT_SECONDS)
    assert len(threads) == 1 + PREFETCHED_GROUP_COUNT
    assert not any(thread.is_alive() for thread in threads)


def test_prefetch_raises_error_after_earlier_groups():
    def generate_groups():
        yield BatchGroup(0, 0, 1)
        raise KeyError("from the hook")

    with prefetch_groups(generate_groups()) as groups:
        assert next(groups).batches == 0
        with pytest.raises(KeyError, match="from the hook"):
            next(groups)
