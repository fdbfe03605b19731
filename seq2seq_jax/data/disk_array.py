"""Writes and reads arrays that may be larger than memory, through memory-mapped files."""

import mmap
import tempfile
import weakref
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from seq2seq_jax.errors import UserError

MAX_MEMORY_BYTES = 2**26

# NumPy copies an index array to 64 bits, so a slice is small.
_SLICE_LENGTH = 2**14
_SLICES_PER_RELEASE = 2**8


class ArrayWriter:
    """Concatenates one-dimensional arrays, in an unnamed temporary file if the result is large.

    Args:
        dtype: The dtype of the result.
        always_on_disk: Whether a result below `MAX_MEMORY_BYTES` is written to the file too.

    Attributes:
        length: The number of elements so far.
    """

    def __init__(self, dtype: DTypeLike, always_on_disk: bool = False) -> None:
        self.length = 0
        self._dtype = np.dtype(dtype)
        self._max_memory_bytes = 0 if always_on_disk else MAX_MEMORY_BYTES
        self._buffer = bytearray()
        self._file: BinaryIO | None = None

    def append(self, values: np.ndarray) -> None:
        """Appends a copy of `values`."""
        self.length += len(values)
        self._buffer += np.ascontiguousarray(values, self._dtype).data
        if self._file or len(self._buffer) > self._max_memory_bytes:
            self._flush_buffer()

    def finish(self) -> np.ndarray:
        """Returns the result. It is read-only if it is memory-mapped."""
        if self._file is None:
            return np.frombuffer(self._buffer, self._dtype)
        with self._file:  # The mapping keeps the file alive.
            return np.asarray(np.memmap(self._file, self._dtype, mode="r"))

    def _flush_buffer(self) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            while self._buffer:
                del self._buffer[: self._file.write(self._buffer)]
        except OSError as error:
            raise UserError(
                f"cannot write to {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to a "
                "directory with free space for the data"
            ) from None


def release_pages(array: np.ndarray) -> None:
    """Removes a read-only mapping's pages from this process's resident memory. They stay readable.

    It has no effect on an array that is in memory.
    """
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)


def iterate_slices(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yields all of `array` in slices, so that little of a memory-mapped one is resident."""
    for number, start in enumerate(range(0, len(array), _SLICE_LENGTH), start=1):
        yield array[start : start + _SLICE_LENGTH]
        if number % _SLICES_PER_RELEASE == 0:
            release_pages(array)
