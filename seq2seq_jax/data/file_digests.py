"""Identifies the files of the raw splits by their content, for a cache key."""

import hashlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

from seq2seq_jax.data import groups
from seq2seq_jax.data.corpora import is_corpus_list, list_corpus_names
from seq2seq_jax.data.readers.shards import Shard, list_shards
from seq2seq_jax.data.readers.tables import get_file_type
from seq2seq_jax.data.readers.text import STANDARD_INPUT
from seq2seq_jax.errors import UserError


class FileDigests(NamedTuple):
    """The files of some raw splits.

    Attributes:
        paths: All the files, in reading order.
        content: All that reading them depends on, as JSON values: each file's split, group, format
            and SHA-256. It has no path and no time, so a copy on another host has the same value.
        versions: The size and the modification time of each file before it was hashed.
    """

    paths: tuple[Path, ...]
    content: object
    versions: list[tuple[int, int]]

    @classmethod
    def compute(cls, raw_splits: Mapping[str, object]) -> Self | None:
        """Hashes the files. Returns None unless every split is in readable, regular files."""
        try:
            shards = {name: _list_named_shards(split) for name, split in raw_splits.items()}
            paths = tuple(path for split in shards.values() for _, shard in split for path in shard)
            if not all(shards.values()) or not all(map(_can_read_twice, paths)):
                return None
            versions = list(map(_read_version, paths))
            with ThreadPoolExecutor() as executor:
                descriptions = dict(zip(paths, executor.map(_describe_file, paths), strict=True))
        except OSError, UserError:  # Reading the split reports the error.
            return None
        content = {
            name: [(label, [descriptions[path] for path in shard]) for label, shard in split]
            for name, split in shards.items()
        }
        return cls(paths, content, versions)

    def are_current(self) -> bool:
        """Returns whether no file has changed since it was hashed."""
        try:
            return list(map(_read_version, self.paths)) == self.versions
        except OSError:
            return False


def _list_named_shards(raw_split: object) -> list[tuple[str, Shard]]:
    """Returns each shard with the name of its group. Data in memory has no shards."""
    if is_corpus_list(raw_split):
        named_shards = []
        for corpus, name in zip(raw_split, list_corpus_names(raw_split), strict=True):
            if not isinstance(corpus.data, str | os.PathLike):
                return []
            label = repr((name, corpus.name, corpus.columns))
            named_shards += [(label, shard) for shard in list_shards(corpus.data)]
        return named_shards
    if not isinstance(raw_split, str | os.PathLike):
        return []
    group_files = {"": raw_split}
    if groups.is_pattern(raw_split):
        group_files = {**groups.find_group_files(raw_split)}
    return [(name, shard) for name, files in group_files.items() for shard in list_shards(files)]


def _can_read_twice(path: Path) -> bool:
    is_stream = path in (STANDARD_INPUT, Path("/dev/stdin")) or path.is_relative_to("/dev/fd")
    return not is_stream and path.is_file()


def _read_version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _describe_file(path: Path) -> tuple[str, bool, str]:
    """Returns the suffix that selects a reader, whether another one follows it, and the digest."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    file_type = get_file_type(path)
    return file_type, file_type != path.suffix.lower(), digest
