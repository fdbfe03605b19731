"""A file of JSON fields and arrays, which is verified by a checksum and then memory-mapped.

The layout is the header's size, the JSON header, each array at an aligned offset, and the CRC-32 of
all that. Reading one executes no code, unlike reading a pickle.
"""

import mmap
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np

from seq2seq_jax.data.disk_array import iterate_slices

_ALIGNMENT = 64
_INTEGER_BYTES = 8
_READ_BYTES = 2**22


class Entry(NamedTuple):
    """The content of a file.

    Attributes:
        fields: Values that msgspec can encode. They are read back as plain JSON values.
        arrays: Numeric arrays, by name. They are read back read-only.
    """

    fields: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray]


class _Header(msgspec.Struct):
    """`key` identifies the content, and `layouts` has the dtype and the shape of each array."""

    key: str
    fields: dict[str, Any]
    layouts: dict[str, tuple[str, tuple[int, ...]]]


def write_entry(file: BinaryIO, key: str, entry: Entry) -> None:
    """Writes `entry` to the empty `file`, in bounded memory."""
    checksum = 0
    for block in _serialize_entry(key, entry):
        file.write(block)
        checksum = zlib.crc32(block, checksum)
    file.write(checksum.to_bytes(_INTEGER_BYTES))


def read_entry(path: Path, key: str) -> Entry | None:
    """Returns the entry in `path`, or None if it is missing, is damaged, or has another key."""
    try:
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if not _has_valid_checksum(file, len(content) - _INTEGER_BYTES):
                return None
        offset = _INTEGER_BYTES + int.from_bytes(content[:_INTEGER_BYTES])
        header = msgspec.json.decode(content[_INTEGER_BYTES:offset], type=_Header)
        arrays = {}
        for name, (dtype, shape) in header.layouts.items():
            offset += -offset % _ALIGNMENT
            if np.dtype(dtype).hasobject:
                return None
            arrays[name] = np.ndarray(shape, dtype, buffer=content, offset=offset)
            offset += arrays[name].nbytes
    except OSError, ValueError, TypeError, msgspec.DecodeError:
        return None
    return Entry(header.fields, arrays) if header.key == key else None


def _serialize_entry(key: str, entry: Entry) -> Iterator[bytes]:
    layouts = {name: (array.dtype.str, array.shape) for name, array in entry.arrays.items()}
    header = msgspec.json.encode(_Header(key, dict(entry.fields), layouts))
    yield len(header).to_bytes(_INTEGER_BYTES) + header
    offset = _INTEGER_BYTES + len(header)
    for array in entry.arrays.values():
        padding = bytes(-offset % _ALIGNMENT)
        yield padding
        for array_slice in iterate_slices(array):
            yield array_slice.tobytes()
        offset += len(padding) + array.nbytes


def _has_valid_checksum(file: BinaryIO, content_size: int) -> bool:
    """Reads `file` and not its mapping, whose pages would count as resident memory."""
    checksum = 0
    for start in range(0, content_size, _READ_BYTES):
        checksum = zlib.crc32(file.read(min(_READ_BYTES, content_size - start)), checksum)
    return file.read() == checksum.to_bytes(_INTEGER_BYTES)
