"""Processes large inputs in chunks, and keeps large lists of examples on disk."""

import bisect
import copy
import dataclasses
import functools
import itertools
import operator
import os
import pickle
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self, overload

import msgspec
import numpy as np
from jaxtyping import Bool

from seq2seq_jax.data.disk_array import ArrayWriter, release_pages
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.readers import pipes
from seq2seq_jax.data.worker_processes import map_in_processes

# The items that are held in memory at once. The first chunk of a file also decides its format.
CHUNK_SIZE = 20_000
# Starting a worker takes about as long as hashing this many examples.
MIN_EXAMPLES_PER_WORKER = 100_000
# This bounds their memory. One process sends all the chunks and receives all the results.
MAX_WORKERS = 32

_FIELD_GETTERS = [operator.attrgetter(field.name) for field in dataclasses.fields(Example)]
_COLUMN_TYPES = tuple(types.GenericAlias(list, field.type) for field in dataclasses.fields(Example))
_COLUMN_DECODER = msgspec.msgpack.Decoder(types.GenericAlias(tuple, _COLUMN_TYPES))


def take_chunk[Item](
    items: Iterable[Item], consumed_count: int = 0
) -> tuple[list[Item], Iterator[Item]]:
    """Returns the first `CHUNK_SIZE` items, and an iterator over the rest.

    Args:
        items: Any iterable. Inside `pipes.read_pipe_batches`, it must have an item for each line
            of the pipe, and the chunk ends early instead of waiting for more lines.
        consumed_count: The number of the pipe's lines before `items`.
    """
    iterator = iter(items)
    pipe = pipes.redirected_stdin.get()
    if not isinstance(pipe, pipes.PipeReader):
        return list(itertools.islice(iterator, CHUNK_SIZE)), iterator
    chunk = []
    for item in itertools.islice(iterator, CHUNK_SIZE):
        chunk.append(item)
        if pipe.is_drained(consumed_count + len(chunk)):
            break
    return chunk, iterator


def iterate_chunks[Item](items: Iterable[Item]) -> Iterator[list[Item]]:
    """Yields all of `items` as chunks from `take_chunk`."""
    iterator = iter(items)
    consumed_count = 0
    while chunk := take_chunk(iterator, consumed_count)[0]:
        consumed_count += len(chunk)
        yield chunk


def spill_to_disk(items: Iterable[Example]) -> Sequence[Example]:
    """Returns `items` as a list or, if they fill a chunk, as a `DiskSequence`."""
    first_chunk, remaining_items = take_chunk(items)
    if len(first_chunk) < CHUNK_SIZE:
        return first_chunk
    return DiskSequence(itertools.chain(first_chunk, remaining_items))


def select_examples(
    examples: Sequence[Example], mask: Bool[np.ndarray, "examples"]
) -> Sequence[Example]:
    """Returns the examples at which `mask` is true. A `DiskSequence` is not copied."""
    if mask.all():
        return examples
    if isinstance(examples, DiskSequence):
        return examples.select(mask)
    return list(itertools.compress(examples, mask))


def map_chunks[Result](
    function: Callable[[Sequence[Example]], Result], examples: Sequence[Example]
) -> Iterator[Result]:
    """Yields `function` of consecutive chunks of `examples`, on all cores if there are many.

    Args:
        function: It must be picklable. Each worker imports its module, which should not import JAX.
        examples: All the examples.
    """
    worker_count = min(
        os.process_cpu_count() or 1, MAX_WORKERS, len(examples) // MIN_EXAMPLES_PER_WORKER
    )
    if worker_count > 1:
        stored = examples if isinstance(examples, DiskSequence) else DiskSequence(examples)
        if stored.is_plain:  # The content hashes of media files are memoized in this process.
            process_chunk = functools.partial(_process_chunk, function)
            return map_in_processes(process_chunk, stored.iterate_stored_chunks(), worker_count)
    return map(function, itertools.batched(examples, CHUNK_SIZE, strict=False))


class StoredChunk(NamedTuple):
    """A chunk of a `DiskSequence`, as it is on disk.

    Attributes:
        content: A list for each field of `Example`, which is several times faster than objects.
        is_pickled: Whether `content` is a pickle, and not MessagePack.
        mask: Which of the chunk's examples belong to the sequence.
    """

    content: bytes
    is_pickled: bool
    mask: Bool[np.ndarray, "examples"]

    def decode_examples(self) -> Iterator[Example]:
        decode = pickle.loads if self.is_pickled else _COLUMN_DECODER.decode
        examples = map(Example, *decode(self.content), strict=True)
        return itertools.compress(examples, self.mask.tobytes())


def _process_chunk[Result](
    function: Callable[[Sequence[Example]], Result], chunk: StoredChunk
) -> Result:
    return function(list(chunk.decode_examples()))


class DiskSequence(Sequence[Example]):
    """Examples in a memory-mapped file: an unnamed temporary one, or an entry of the cache.

    Iteration is fast, but each indexing operation reads an entire chunk.
    """

    def __init__(self, items: Iterable[Example]) -> None:
        writer = ArrayWriter(np.uint8, always_on_disk=True)
        byte_offsets = [0]
        row_offsets = [0]
        self._pickled_chunks: set[int] = set()
        for chunk_index, chunk in enumerate(iterate_chunks(items)):
            columns = [list(map(get_field, chunk)) for get_field in _FIELD_GETTERS]
            try:
                content = msgspec.msgpack.encode(columns)
            except TypeError, UnicodeEncodeError:  # A subclass of `str`, or a lone surrogate.
                content = pickle.dumps(columns)
                self._pickled_chunks.add(chunk_index)
            writer.append(np.frombuffer(content, np.uint8))
            byte_offsets.append(writer.length)
            row_offsets.append(row_offsets[-1] + len(chunk))
        self._content = writer.finish()
        self._byte_offsets = np.array(byte_offsets)
        self._row_offsets = np.array(row_offsets)
        self._set_mask(np.ones(row_offsets[-1], bool))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Returns the sequence of the result of `to_arrays`. It never unpickles them."""
        sequence = cls(())
        sequence._content = arrays["content"]
        sequence._byte_offsets = arrays["byte_offsets"]
        sequence._row_offsets = arrays["row_offsets"]
        sequence._set_mask(arrays["mask"])
        return sequence

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the content of a sequence that `is_plain`."""
        assert self.is_plain
        return {
            "content": self._content,
            "byte_offsets": self._byte_offsets,
            "row_offsets": self._row_offsets,
            "mask": self._mask,
        }

    @property
    def is_plain(self) -> bool:
        """Whether all the examples are plain text, so that none had to be pickled."""
        return not self._pickled_chunks

    def select(self, mask: Bool[np.ndarray, "examples"]) -> Self:
        """Returns the examples at which `mask` is true, as a view of the same file."""
        stored_mask = self._mask.copy()
        stored_mask[self._mask] = mask
        view = copy.copy(self)
        view._set_mask(stored_mask)
        return view

    def iterate_stored_chunks(self) -> Iterator[StoredChunk]:
        return map(self._read_chunk, range(len(self._row_offsets) - 1))

    def __len__(self) -> int:
        return self._first_indices[-1]

    def __iter__(self) -> Iterator[Example]:
        chunks = map(StoredChunk.decode_examples, self.iterate_stored_chunks())
        return itertools.chain.from_iterable(chunks)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...

    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        positions = range(len(self))[index]
        if isinstance(positions, range):
            return list(itertools.islice(self, positions.start, positions.stop, positions.step))
        chunk_index = bisect.bisect_right(self._first_indices, positions) - 1
        examples = list(self._read_chunk(chunk_index).decode_examples())
        return examples[positions - self._first_indices[chunk_index]]

    def _set_mask(self, mask: Bool[np.ndarray, "stored"]) -> None:
        """Sets which stored examples are in the sequence, and the first index in each chunk."""
        self._mask = mask
        row_ranges = itertools.pairwise(self._row_offsets)
        counts = (int(np.count_nonzero(mask[start:stop])) for start, stop in row_ranges)
        self._first_indices = [0, *itertools.accumulate(counts)]

    def _read_chunk(self, chunk_index: int) -> StoredChunk:
        byte_slice = slice(*self._byte_offsets[chunk_index : chunk_index + 2])
        row_slice = slice(*self._row_offsets[chunk_index : chunk_index + 2])
        content = self._content[byte_slice].tobytes()
        release_pages(self._content)
        return StoredChunk(content, chunk_index in self._pickled_chunks, self._mask[row_slice])
