"""Decompresses the files whose suffix names a compression format."""

import importlib
import io
from collections.abc import Buffer
from pathlib import Path
from typing import BinaryIO

# The module of the standard library that opens each suffix. Each is imported on first use, since
# a build of Python may lack any of them.
COMPRESSION_MODULES = {
    ".gz": "compression.gzip",
    ".bz2": "compression.bz2",
    ".xz": "compression.lzma",
    ".zst": "compression.zstd",
}


def is_compressed(path: Path) -> bool:
    """Returns whether the suffix of `path` is in `COMPRESSION_MODULES`, in any case."""
    return path.suffix.lower() in COMPRESSION_MODULES


def strip_compression_suffix(path: Path) -> Path:
    """Returns `path` without a final suffix of `COMPRESSION_MODULES`."""
    return path.with_suffix("") if is_compressed(path) else path


class DecompressingReader(io.RawIOBase):
    """The decompressed content of a file. Invalid or truncated data raises `OSError`.

    The error is raised only after all the content before it has been read, so that the caller can
    report its line.
    """

    def __init__(self, file: BinaryIO, suffix: str) -> None:
        module_name = COMPRESSION_MODULES[suffix.lower()]
        try:
            self._stream = importlib.import_module(module_name).open(file)
        except ImportError:
            raise OSError(f"this build of Python has no {module_name}") from None
        self._file = file
        self._suffix = suffix
        self._error: Exception | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        byte_count = 0
        while byte_count < len(view) and self._error is None:
            try:
                block_size = self._stream.readinto1(view[byte_count:])
            except Exception as error:  # Each module has its own exception types.
                self._error = error
                break
            if not block_size:
                # bz2 and lzma stop without an error at a later stream that is invalid.
                if self._file.read(1):
                    self._error = OSError("invalid data after the end of a stream")
                break
            byte_count += block_size
        if self._error is not None and not byte_count:
            raise OSError(f"truncated, damaged or not a {self._suffix} file ({self._error})")
        return byte_count
