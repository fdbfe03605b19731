import dataclasses
import random
import tracemalloc

import numpy as np
import pytest

from seq2seq_jax.data.disk_sequence import DiskSequence
from seq2seq_jax.data.examples import Example
from tests.support import PAIRS, build_dataset, write_table

EXAMPLES = [Example(source, target) for source, target in PAIRS]


def test_disk_sequence_supports_concurrent_iterators(small_chunks):
    sequence = DiskSequence(EXAMPLES)
    assert list(zip(sequence, sequence, strict=True)) == list(zip(EXAMPLES, EXAMPLES, strict=True))


def test_disk_sequence_supports_indices_and_slices(small_chunks):
    sequence = DiskSequence(EXAMPLES)
    assert len(sequence) == 120
    for index in (25, -1, slice(None, None, 50), slice(110, 115)):
        assert sequence[index] == EXAMPLES[index]


def test_selection_of_a_selection_has_the_right_indices(small_chunks):
    # The first selection leaves several chunks empty.
    sequence = DiskSequence(EXAMPLES).select(np.arange(120) >= 30).select(np.arange(90) % 7 == 1)
    assert [sequence[index] for index in range(len(sequence))] == EXAMPLES[31::7]
    assert list(sequence) == EXAMPLES[31::7]


def test_disk_sequence_keeps_a_subclass_of_str_and_a_lone_surrogate(small_chunks):
    annotated = Example("a", "b", group="eng").to_pair().target
    sequence = DiskSequence([Example("a", annotated), *EXAMPLES, Example("\ud800", "b")])
    assert sequence[0].target.group == "eng"
    assert list(sequence)[1:] == [*EXAMPLES, Example("\ud800", "b")]


def test_disk_sequence_keeps_every_field():
    example = Example("go", "went", features="V", group="eng", is_alternative=True)
    assert dataclasses.asdict(DiskSequence([example])[0]) == dataclasses.asdict(example)


@pytest.mark.slow
def test_dataset_memory_grows_by_less_than_three_times_the_ids(monkeypatch):
    monkeypatch.setattr("seq2seq_jax.data.disk_sequence.CHUNK_SIZE", 200)
    monkeypatch.setattr("seq2seq_jax.data.readers.text.BUFFER_SIZE", 1_000)
    monkeypatch.setattr("seq2seq_jax.data.splits.MAX_HELD_OUT", 10)
    rng = random.Random(0)

    def measure_peak_bytes(example_count):
        texts = ("".join(rng.choices("abcdef", k=9)) for _ in range(example_count))
        path = write_table("a.tsv", ((text, text) for text in texts))
        tracemalloc.start()
        build_dataset({"train": path})
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    small_peak = measure_peak_bytes(4_000)
    large_peak = measure_peak_bytes(12_000)
    id_bytes_per_example = 20 * 4  # Two sides of nine characters and EOS, as int32.
    assert large_peak - small_peak < 3 * 8_000 * id_bytes_per_example
