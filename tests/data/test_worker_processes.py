import functools
import operator
import os
import sys

import pytest

from seq2seq_jax.data import disk_array, disk_sequence, worker_processes
from seq2seq_jax.data.worker_processes import map_in_processes
from tests.data.support import snapshot_dataset
from tests.support import WORDS, build_dataset, write_table


def test_workers_take_turns_and_have_exited_at_the_end():
    first, second, third = map_in_processes(operator.call, [os.getpid] * 3, worker_count=2)
    assert first == third and len({first, second, os.getpid()}) == 3
    with pytest.raises(ProcessLookupError):
        os.kill(first, 0)


def test_error_in_a_worker_is_raised_by_the_caller():
    results = map_in_processes(int, ["1", "x"], worker_count=1)
    assert next(results) == 1
    with pytest.raises(ValueError, match="invalid literal"):
        next(results)


def test_items_are_computed_if_no_worker_starts(monkeypatch):
    monkeypatch.setattr(sys, "executable", "missing")
    assert list(map_in_processes(functools.partial(pow, 2), range(4), 2)) == [1, 2, 4, 8]


@pytest.mark.slow
def test_dataset_from_workers_and_disk_matches_the_one_from_memory(monkeypatch):
    rows = [(f"{word} {word[0]}", f"{word[::-1]}  x") for word in [*WORDS, *WORDS[::3]]]
    raw_splits = {"train": write_table("a.tsv", rows)}
    settings = {"data.source_tokens": "subword", "data.deduplicate": True, "data.max_length": 6}
    expected = snapshot_dataset(build_dataset(raw_splits, settings=settings))

    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    monkeypatch.setattr(disk_sequence, "CHUNK_SIZE", 12)
    monkeypatch.setattr(disk_sequence, "MIN_EXAMPLES_PER_WORKER", 40)
    monkeypatch.setattr(disk_array, "MAX_MEMORY_BYTES", 100)
    # A worker that imports JAX fails, and a failure would call `log.debug`.
    program = f"import sys; sys.modules['jax'] = None; {worker_processes._WORKER_PROGRAM}"
    monkeypatch.setattr(worker_processes, "_WORKER_PROGRAM", program)
    monkeypatch.setattr(worker_processes, "log", None)
    dataset = build_dataset(raw_splits, settings=settings)
    assert snapshot_dataset(dataset) == expected
    assert not dataset.sources.steps.flags.writeable  # It is memory-mapped.
