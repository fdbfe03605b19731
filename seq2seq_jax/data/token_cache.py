"""Keeps the results of preparing a large corpus, for later commands and for other hosts.

A result is one immutable file, named by a hash of all that it depends on. It appears atomically and
has a checksum, so writers need no lock: concurrent ones write the same content.
"""

import contextlib
import os
import re
import shutil
import tempfile
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, Protocol, Self

from etils import epath

from seq2seq_jax import atomic
from seq2seq_jax.data import cache
from seq2seq_jax.data.cache_entry import Entry, read_entry, write_entry
from seq2seq_jax.errors import UserError, describe_error, require_extra
from seq2seq_jax.log import log, record_logs

# Without `--cache_dir`, a smaller train split is not cached.
MIN_CACHED_EXAMPLES = 100_000
# For each kind of result, in the user's cache directory. Nothing is evicted from `--cache_dir`.
MAX_CACHE_ENTRIES = 4
ENTRY_FILE = "entry.bin"

_BUCKET_PREFIX = "gs://"
_TRANSFER_BYTES = 2**24


class Cacheable(Protocol):
    """A result that `TokenCache` can keep."""

    @property
    def example_count(self) -> int:
        """The size of the train split."""

    def to_entry(self) -> Entry | None:
        """Returns the content to save, or None if this result cannot be saved."""

    @classmethod
    def from_entry(cls, entry: Entry) -> Self:
        """Returns the result whose `to_entry` was saved."""


class TokenCache:
    """The cache of examples and token ids.

    Args:
        directory: The value of `--cache_dir`: a local path, or a gs:// URL whose entries are copied
            to the user's cache directory. If None, only the user's cache directory is used.

    Raises:
        UserError: `directory` is neither.
    """

    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        self._name = None if directory is None else os.fspath(directory)
        self._local_root: Path | None = None
        self._bucket_root: epath.Path | None = None
        if self._name is None:
            return
        if self._name.startswith(_BUCKET_PREFIX) and self._name[len(_BUCKET_PREFIX) :].strip("/"):
            self._bucket_root = open_bucket(self._name)
        elif not self._name or "://" in self._name:
            raise UserError(
                f"--cache_dir must be a directory or gs://BUCKET/DIRECTORY, not {self._name!r}"
            )
        else:
            self._local_root = Path(self._name).expanduser().absolute()

    def load_or_compute[Result: Cacheable](
        self,
        name: str,
        result_type: type[Result],
        dependencies: object,
        compute: Callable[[], Result],
        paths: tuple[str, ...] = (),
    ) -> Result:
        """Returns the cached result of `compute` and repeats its log, or calls it and caches that.

        Args:
            name: A plural noun for the result, which also names its subdirectory.
            result_type: The class of the result.
            dependencies: All the data and settings that it depends on, serializable as JSON.
            compute: Computes it.
            paths: The input files. A repeated log names these, and not those of the first command.

        Raises:
            UserError: `--cache_dir` cannot be accessed, or lacks the result and is not writable.
        """
        key = cache.compute_key([dependencies, unicodedata.unidata_version])
        entry = self._read_entry(name, key)
        if entry:
            log.info(f"the {name} are cached in {self._name or cache.get_directory(name)}")
            _repeat_log(entry, paths)
            return result_type.from_entry(entry)

        self._validate_writable()
        with record_logs() as records:
            result = compute()
        is_worth_caching = self._name is not None or result.example_count >= MIN_CACHED_EXAMPLES
        entry = result.to_entry() if is_worth_caching else None
        if entry:
            fields = {**entry.fields, "log": records, "paths": paths}
            entry = self._write_entry(name, key, entry._replace(fields=fields))
        # The mapping of the entry replaces any temporary files.
        return result_type.from_entry(entry) if entry else result

    def _read_entry(self, name: str, key: str) -> Entry | None:
        path = self._get_path(name, key)
        entry = read_entry(path, key)
        if self._bucket_root is not None:
            bucket_path = self._bucket_root / name / key / ENTRY_FILE
            with self._report_access_errors():
                is_in_bucket = bucket_path.exists()
                if is_in_bucket and not entry:
                    with bucket_path.open("rb") as source, self._create_file(name, key) as file:
                        shutil.copyfileobj(source, file, _TRANSFER_BYTES)
                    entry = read_entry(path, key)
                elif is_in_bucket and entry:  # An interrupted upload may have been finalized.
                    is_in_bucket = bucket_path.stat().length == path.stat().st_size
            if entry and not is_in_bucket:
                self._upload_entry(name, key)
        if entry and self._local_root is None:
            cache.mark_used(name, key)
        return entry

    def _write_entry(self, name: str, key: str, entry: Entry) -> Entry | None:
        """Returns the entry as it is read back, or None after a warning."""
        path = self._get_path(name, key)
        problem = "the file cannot be read back"
        try:
            with self._create_file(name, key) as file:
                write_entry(file, key, entry)
        except OSError as error:  # A concurrent writer may have finished first.
            problem = describe_error(error)
        saved_entry = read_entry(path, key)
        if not saved_entry:
            log.warning(f"cannot cache the {name} in {path.parents[1]}: {problem}")
        elif self._bucket_root is not None:
            self._upload_entry(name, key)
        return saved_entry

    def _upload_entry(self, name: str, key: str) -> None:
        assert self._bucket_root is not None
        bucket_path = self._bucket_root / name / key / ENTRY_FILE
        try:
            with self._get_path(name, key).open("rb") as source, bucket_path.open("wb") as file:
                shutil.copyfileobj(source, file, _TRANSFER_BYTES)
        except Exception as error:  # gcsfs and its dependencies have no common base class.
            log.warning(f"cannot cache the {name} in {self._name}: {describe_error(error)}")

    def _get_path(self, name: str, key: str) -> Path:
        directory = self._local_root / name if self._local_root else cache.get_directory(name)
        return directory / key / ENTRY_FILE

    @contextlib.contextmanager
    def _create_file(self, name: str, key: str) -> Iterator[BinaryIO]:
        """Yields the local file of an entry to write. It replaces any earlier one atomically."""
        path = self._get_path(name, key)
        if self._local_root is None:
            path.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
            cache.evict_entries(name, key, MAX_CACHE_ENTRIES)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.open_file(path, is_shared=True) as file:
            yield file
        # These are from killed writers, or from concurrent ones, which then use this entry.
        for partial_path in path.parent.glob(f".*{atomic.TEMPORARY_SUFFIX}"):
            partial_path.unlink(missing_ok=True)

    def _validate_writable(self) -> None:
        if self._local_root is not None:
            with self._report_access_errors():
                self._local_root.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self._local_root).close()

    @contextlib.contextmanager
    def _report_access_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # gcsfs and its dependencies have no common base class.
            raise UserError(
                f"cannot use --cache_dir={self._name}: {describe_error(error)}"
            ) from None


def open_bucket(url: str) -> epath.Path:
    """Returns the path of a gs:// URL. It sends no request."""
    with require_extra("gcsfs"):
        import gcsfs  # noqa: F401
    return epath.Path(url)


def _repeat_log(entry: Entry, paths: tuple[str, ...]) -> None:
    """Logs the saved messages, with `paths` in place of the files that they were about."""
    new_paths = dict(zip(entry.fields["paths"], paths, strict=True))
    old_paths = "|".join(map(re.escape, new_paths))
    pattern = re.compile(rf"(?<!\S)(?:{old_paths})(?![^\s:,;])")
    for level, message in entry.fields["log"]:
        log.log(level, pattern.sub(lambda match: new_paths.get(match[0], ""), message))
