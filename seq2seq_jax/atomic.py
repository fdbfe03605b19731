"""Filesystem writes that leave either the old or the new content if the process is killed."""

import contextlib
import ctypes
import itertools
import os
import shutil
import sys
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

TEMPORARY_SUFFIX = ".partial"
_STAGING_NAME = f".seq2seq_jax{TEMPORARY_SUFFIX}"
# A directory with more entries than this, such as a home directory, is never swapped.
_MAX_SWAPPED_ENTRIES = 1_000
_AT_FDCWD = -100  # From Linux's fcntl.h.
_RENAME_EXCHANGE = 2  # From Linux's fs.h. macOS's RENAME_SWAP has the same value.


@contextlib.contextmanager
def open_file(
    path: Path, *, is_shared: bool = False, temporary_path: Path | None = None
) -> Iterator[BinaryIO]:
    """Yields a temporary file that replaces `path` atomically, unless the block raises.

    A symbolic link at `path` is replaced, not followed.

    Args:
        path: The file to create or replace. Its directory must exist.
        is_shared: Whether `path` is a cache entry, which several processes may write at once. The
            temporary file then has a unique name, and is not flushed to the disk.
        temporary_path: Where to write before the rename; by default a hidden sibling of `path`.
    """
    if temporary_path is None:
        # A fixed name lets the next writer delete what a killed one left.
        name = uuid.uuid4().hex if is_shared else path.name
        temporary_path = _get_temporary_path(path.with_name(name))
    temporary_path.unlink(missing_ok=True)
    try:
        with temporary_path.open("xb") as file:
            yield file
            if not is_shared:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes, temporary_path: Path | None = None) -> None:
    """Writes `content` through `open_file`. A string is encoded as UTF-8."""
    with open_file(path, temporary_path=temporary_path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def link_file(source: Path, destination: Path) -> None:
    """Atomically makes `destination` a hard link to `source`, or a copy if links are unsupported.

    Missing parent directories are created.
    """
    if destination.exists() and destination.samefile(source):
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _get_temporary_path(destination)
    temporary_path.unlink(missing_ok=True)
    try:
        os.link(source.resolve(), temporary_path)
    except OSError:
        shutil.copy2(source, temporary_path)
    temporary_path.replace(destination)


def replace_files(
    directory: Path, files: Mapping[str, bytes], obsolete_names: Collection[str] = ()
) -> None:
    """Replaces a set of files in `directory` in one atomic step, and keeps all its other entries.

    The files are renamed into place while an updated replica is swapped in for the directory, so
    the directory keeps its inode and permissions. That requires an atomic exchange of directories,
    which NFS, Windows and mount points lack. There, a kill during the renames leaves the last of
    `files` missing, so a reader that requires that file never sees a mix of old and new files.

    Args:
        directory: It is created if it does not exist.
        files: The content of each file, by its name in `directory`.
        obsolete_names: Files to delete, unless they are in `files`.

    Raises:
        OSError: A file cannot be written. The directory is then unchanged.
    """
    directory = directory.resolve()
    replica = directory.parent / f".{directory.name}{_STAGING_NAME}"
    shutil.rmtree(replica, ignore_errors=True)
    if not directory.exists():
        _write_directory(replica, files)
        replica.rename(directory)
        return
    for name in files:
        if (directory / name).is_dir():
            raise IsADirectoryError(0, f"{name} is a directory")
    _write_directory(directory / _STAGING_NAME, files)
    is_swapped = _swap_in_replica(directory, replica, list(files), obsolete_names)
    _install_staged_files(replica if is_swapped else directory, list(files), obsolete_names)
    if is_swapped:
        _exchange_directories(directory, replica)
    shutil.rmtree(replica, ignore_errors=True)


def is_replacement_interrupted(directory: Path) -> bool:
    """Returns whether `replace_files` was killed in `directory`, so that a file may be missing."""
    return (directory / _STAGING_NAME).is_dir()


def _get_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{TEMPORARY_SUFFIX}")


def _write_directory(directory: Path, files: Mapping[str, bytes]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    try:
        for name, content in files.items():
            write_file(directory / name, content)
    except OSError:
        shutil.rmtree(directory, ignore_errors=True)
        raise


def _swap_in_replica(
    directory: Path, replica: Path, names: list[str], obsolete_names: Collection[str]
) -> bool:
    """Exchanges `directory` with an updated tree of hard links; returns whether that worked."""
    if any(itertools.islice(directory.rglob("*"), _MAX_SWAPPED_ENTRIES, None)):
        return False
    with contextlib.suppress(OSError):
        shutil.copytree(directory, replica, symlinks=True, copy_function=os.link)
        _install_staged_files(replica, names, obsolete_names)
        return _exchange_directories(directory, replica)
    return False


def _install_staged_files(
    directory: Path, names: list[str], obsolete_names: Collection[str]
) -> None:
    staging_directory = directory / _STAGING_NAME
    for name in [names[-1], *(set(obsolete_names) - set(names))]:
        (directory / name).unlink(missing_ok=True)
    for name in names:
        (staging_directory / name).replace(directory / name)
    shutil.rmtree(staging_directory)


def _exchange_directories(first: Path, second: Path) -> bool:
    """Swaps two paths atomically; returns False if the system or the filesystem cannot."""
    if sys.platform not in ("linux", "darwin"):
        return False
    libc = ctypes.CDLL(None)
    first_path = os.fsencode(first)
    second_path = os.fsencode(second)
    status = -1
    if hasattr(libc, "renameat2"):
        status = libc.renameat2(_AT_FDCWD, first_path, _AT_FDCWD, second_path, _RENAME_EXCHANGE)
    elif hasattr(libc, "renamex_np"):
        status = libc.renamex_np(first_path, second_path, _RENAME_EXCHANGE)
    return status == 0
