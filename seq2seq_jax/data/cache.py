"""The user's cache directory, for results that can be recomputed.

Each cache has a `name`, and holds one subdirectory for each `key`.
"""

import contextlib
import hashlib
import os
import shutil
from pathlib import Path

import msgspec
import numpy as np
import platformdirs

from seq2seq_jax import atomic
from seq2seq_jax.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# Computed at import, because a file that is edited later is not the code that this process runs.
_SOURCE_DIGESTS = {
    path.relative_to(_PACKAGE_DIRECTORY).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
    for path in sorted(_PACKAGE_DIRECTORY.rglob("[!.]*.py"))
}
_KEY_LENGTH = 32


def get_directory(name: str) -> Path:
    """Returns the directory of the cache `name`."""
    return platformdirs.user_cache_path("seq2seq_jax") / name


def compute_key(dependencies: object, source_prefix: str | tuple[str, ...] = "") -> str:
    """Returns a key that changes whenever the cached result could.

    Args:
        dependencies: The inputs of the computation, including the versions of any other libraries
            that it uses. They must be serializable as JSON.
        source_prefix: The path prefixes of the package's source files that the result depends on.
    """
    digests = [digest for path, digest in _SOURCE_DIGESTS.items() if path.startswith(source_prefix)]
    serialized = msgspec.json.encode([dependencies, digests], order="deterministic")
    return hashlib.sha256(serialized).hexdigest()[:_KEY_LENGTH]


def mark_used(name: str, key: str) -> None:
    """Makes `key` the most recently used entry of the cache `name`."""
    with contextlib.suppress(OSError):
        os.utime(get_directory(name) / key)


def evict_entries(name: str, key: str, max_entries: int) -> None:
    """Deletes the least recently used entries, so that at most `max_entries` remain with `key`."""
    with contextlib.suppress(OSError):
        other_entries = [entry for entry in get_directory(name).iterdir() if entry.name != key]
        other_entries.sort(key=lambda entry: entry.stat().st_mtime, reverse=True)
        for entry in other_entries[max_entries - 1 :]:
            shutil.rmtree(entry, ignore_errors=True)


def write_file(name: str, file: str, content: bytes | np.ndarray) -> None:
    """Writes a file atomically.

    Args:
        name: The cache. Only the user can read its directory, since it derives from their data.
        file: The path relative to that directory.
        content: Raw bytes, or an array to save in .npy format.

    Raises:
        UserError: The file cannot be written.
    """
    directory = get_directory(name)
    path = directory / file
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.open_file(path, is_shared=True) as output_file:
            if isinstance(content, bytes):
                output_file.write(content)
            else:
                np.save(output_file, content)
    except OSError as error:
        raise UserError(
            f"cannot write to the cache, {directory}: {error.strerror}; set XDG_CACHE_HOME to a "
            "writable directory with free space"
        ) from None


def read_array(name: str, file: str) -> np.ndarray | None:
    """Memory-maps a cached array. Returns None if the file is missing or truncated."""
    try:
        return np.asarray(np.load(get_directory(name) / file, mmap_mode="r"))
    except OSError, ValueError, EOFError:
        return None
