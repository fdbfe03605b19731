"""A run directory on gs://, accessed through a local copy and guarded by a lease.

An object store has no locks, renames or hard links. It does have preconditions: a write that names
the generation it replaces fails if another write came first. Both the lease and every upload rely
on them, so a trainer that has lost its lease cannot overwrite its successor's files.

A checkpoint's arrays bypass the local copy, which has only an empty placeholder for each object.
Orbax cannot set a precondition, so it writes them to a directory with a random name. They count
only once an upload refers to them, so a trainer without the lease can leave only unused objects,
which the next trainer deletes.
"""

import contextlib
import functools
import io
import os
import re
import tempfile
import threading
import time
import uuid
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from seq2seq_jax.atomic import TEMPORARY_SUFFIX
from seq2seq_jax.errors import UserError, describe_error, require_extra
from seq2seq_jax.log import log

LEASE_FILE = ".lease"
LEASE_RENEWAL_SECONDS = 10.0
LEASE_EXPIRY_SECONDS = 45.0
# A checkpoint counts only while it has this file, so it is uploaded last and deleted first.
CHECKPOINT_COMMIT_FILE = "progress/metadata"
ARRAYS_PREFIX = "arrays_"  # A UUID in hexadecimal follows it.

# A directory of arrays, and any path inside it. That identifies the content, which never changes.
_ARRAYS_PATH = re.compile(rf"/{ARRAYS_PREFIX}[0-9a-f]{{32}}(/.*)?$")
# Orbax parses a gs:// path as a URL, and uses it in a glob pattern.
_UNSUPPORTED_URL = re.compile(r"[#?*\[\\\t\r\n]|\.__lock|gs:/")

_SETTINGS_FILE = "settings.json"
_RESULTS_FILE = "results.json"
_EVENTS_PREFIX = "events.out.tfevents."
_DOWNLOAD_RETRIES = 3
_MISSING_GENERATION = 0  # In a precondition, this means that the object must not exist.


class ObjectStore(Protocol):
    """The methods of `gcsfs.GCSFileSystem` that this module calls."""

    def find(self, root: str, /, detail: bool) -> dict[str, dict[str, Any]]: ...
    def info(self, name: str, /) -> dict[str, Any]: ...
    def cat_file(self, name: str, /) -> bytes: ...
    def open(self, name: str, mode: str, /) -> io.BufferedIOBase: ...
    def cp_file(self, source_name: str, name: str, /) -> None: ...
    def get_file(self, name: str, local_path: str, /) -> None: ...
    def pipe_file(self, name: str, content: bytes, /, if_generation_match: int) -> None: ...
    def put_file(self, local_path: str, name: str, /, if_generation_match: int) -> None: ...
    def rm_file(self, name: str, /) -> None: ...


def read_generation(store: ObjectStore, name: str) -> int:
    """Returns the number that changes with each write to an object; 0 if there is no object."""
    try:
        return int(store.info(name).get("generation", _MISSING_GENERATION))
    except FileNotFoundError:
        return _MISSING_GENERATION


class Lease:
    """The exclusive right to write below `root`: an object that its holder keeps rewriting.

    Entering acquires the lease if it is free or has expired. A thread renews it until the exit.
    """

    def __init__(self, store: ObjectStore, root: str) -> None:
        self._store = store
        self._object_name = f"{root}/{LEASE_FILE}"
        self._url = f"gs://{root}"
        self._token = uuid.uuid4().hex.encode()
        self._renewal_time = 0.0
        self._renewal_lock = threading.Lock()
        self._released = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_until_released, daemon=True)

    def __enter__(self) -> Self:
        generation = self._wait_until_free_or_expired()
        if generation is None or not self._write_token(generation):
            raise UserError(f"another process is training in {self._url}; choose another --workdir")
        self._renewal_thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._released.set()
        self._renewal_thread.join()
        with contextlib.suppress(Exception):  # The lease then expires by itself.
            self.validate_ownership()
            self._store.rm_file(self._object_name)

    def validate_ownership(self) -> None:
        """Renews the lease if that is due, and raises `UserError` if it is missing or taken."""
        with self._renewal_lock:
            # The wall clock, since the monotonic one stops while the machine is suspended.
            if 0 <= time.time() - self._renewal_time < LEASE_RENEWAL_SECONDS:
                is_owner = self._has_our_token()
            else:
                generation = read_generation(self._store, self._object_name)
                is_owner = self._has_our_token() and self._write_token(generation)
        if not is_owner:
            raise UserError(f"another process has taken over {self._url}; this one stops saving")

    def _wait_until_free_or_expired(self) -> int | None:
        """Returns the generation to replace, or None if another process renews the lease."""
        initial_generation = read_generation(self._store, self._object_name)
        if initial_generation != _MISSING_GENERATION:
            log.info(
                f"waiting up to {LEASE_EXPIRY_SECONDS:.0f} s for the lease on {self._url} to expire"
            )
        deadline = time.monotonic() + LEASE_EXPIRY_SECONDS
        while True:
            generation = read_generation(self._store, self._object_name)
            if generation == _MISSING_GENERATION:
                return generation
            if generation != initial_generation:
                return None
            if time.monotonic() >= deadline:
                return generation
            time.sleep(LEASE_RENEWAL_SECONDS / 5)

    def _renew_until_released(self) -> None:
        while not self._released.wait(LEASE_RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # The next upload detects and reports a failure.
                self.validate_ownership()

    def _write_token(self, replaced_generation: int) -> bool:
        """Writes the lease, and returns False if another process wrote it first."""
        start_time = time.time()
        try:
            self._store.pipe_file(
                self._object_name, self._token, if_generation_match=replaced_generation
            )
        except OSError:
            if read_generation(self._store, self._object_name) == replaced_generation:
                raise
            # The client retries after a timeout, and may then conflict with its own first write.
            if not self._has_our_token():
                return False
        self._renewal_time = start_time
        return True

    def _has_our_token(self) -> bool:
        try:
            return bytes(self._store.cat_file(self._object_name)) == self._token
        except FileNotFoundError:
            return False


class _SyncRecord(NamedTuple):
    """The versions of a local file and of its object when they last had the same content."""

    local_version: tuple[int, ...] | None = None
    remote_version: str | None = None


# These are shared by all the mirrors in the process, since their directories can be nested.
_sync_records: dict[Path, _SyncRecord] = {}
_held_leases: dict[Path, Lease] = {}


class BucketMirror:
    """Synchronizes the objects below a gs:// URL with a temporary local directory.

    Attributes:
        url: The workdir, such as `gs://bucket/run`.
        local_path: The local copy. It is deleted when the process exits.
    """

    def __init__(self, url: str) -> None:
        import fsspec  # Slow to import.

        scheme, _, address = url.partition("://")
        if scheme != "gs":
            raise UserError(f"--workdir must be a local directory or a gs:// URL, not {url!r}")
        with require_extra("gcsfs"):
            import gcsfs  # noqa: F401
        self.url = url
        self._root = address.strip("/")
        if not _is_safe_name(self._root):
            raise UserError(f"--workdir must have the form gs://BUCKET/DIRECTORY, not {url!r}")
        self._buckets_path = Path(_get_temporary_directory().name).resolve()
        self.local_path = self._buckets_path / self._root
        with self._annotate_errors():
            self._store: ObjectStore = fsspec.filesystem(scheme, use_listings_cache=False)

    def download(self) -> None:
        """Makes the local copy equal the bucket, unless this process holds the lease."""
        if self._find_lease():
            return
        with self._annotate_errors():
            for _ in range(_DOWNLOAD_RETRIES):
                # A trainer may delete an object between the listing and its download.
                with contextlib.suppress(FileNotFoundError):
                    self._download_changes()
                    return
            self._download_changes()

    def upload(self) -> None:
        """Uploads the files that have changed, and only then deletes the removed ones."""
        # The training thread may be writing a temporary file, while another thread uploads.
        files = {file for file in self._list_local_files() if file.name != TEMPORARY_SUFFIX}
        removed_files = {file for file in _sync_records if file.is_relative_to(self.local_path)}
        removed_files -= files
        with self._annotate_errors():
            for file in sorted(files, key=_get_upload_order):
                self._upload_if_changed(file)
            for file in sorted(removed_files, key=lambda path: not _is_commit_file(path)):
                self._validate_lease()
                with contextlib.suppress(FileNotFoundError):
                    self._store.rm_file(self._get_object_name(file))
                del _sync_records[file]

    @contextlib.contextmanager
    def hold_lease(self) -> Iterator[None]:
        """Excludes other trainers. It downloads first, and uploads unless the block raises."""
        if self._find_lease():  # A member shares the lease of its ensemble.
            yield
            return
        with contextlib.ExitStack() as exit_stack:
            with self._annotate_errors():
                lease = exit_stack.enter_context(Lease(self._store, self._root))
            self.download()
            _held_leases[self.local_path] = lease
            exit_stack.callback(_held_leases.pop, self.local_path)
            yield
            self.upload()

    def get_url(self, path: Path) -> str | None:
        """Returns the URL of a path in the local copy, or None if Orbax would misread that."""
        name = self._get_object_name(path)
        return None if _UNSUPPORTED_URL.search(name) else f"gs://{name}"

    def is_remote_only(self, path: Path) -> bool:
        """Returns whether the local copy has only placeholders for the files at or below `path`."""
        return _get_content_id(path) is not None and self.get_url(path) is not None

    def list_objects(self, path: Path) -> list[str]:
        """Returns the names of the objects below `path`, relative to it."""
        return [file.relative_to(path).as_posix() for file in self._list_remote_versions(path)]

    def open_object(self, path: Path) -> io.BufferedIOBase:
        return self._store.open(self._get_object_name(path), "rb")

    def create_placeholders(self, path: Path) -> None:
        """Records the objects below `path`, so that they are copied and deleted like files."""
        for file, remote_version in self._list_remote_versions(path).items():
            _create_empty_file(file)
            _sync_records[file] = _SyncRecord(_read_version(file), remote_version)

    def _download_changes(self) -> None:
        remote_versions = self._list_remote_versions(self.local_path)
        for file in _sync_records.keys() - remote_versions.keys():
            if file.is_relative_to(self.local_path):
                del _sync_records[file]
        run_paths = {file.parent for file in remote_versions if file.name == _SETTINGS_FILE}
        uncommitted_files = [
            file for file in remote_versions if _is_uncommitted(file, run_paths, remote_versions)
        ]
        for file in uncommitted_files:
            del remote_versions[file]
            _sync_records[file] = _SyncRecord()  # The next upload then deletes its object.
        self._delete_local_files(self._list_local_files() - remote_versions.keys())
        for file, remote_version in remote_versions.items():
            if file.exists() and _sync_records.get(file) == (_read_version(file), remote_version):
                continue
            _create_empty_file(file)  # For an object outside any run, only its existence matters.
            if run_paths.intersection(file.parents) and not self.is_remote_only(file):
                self._store.get_file(self._get_object_name(file), str(file))
            _sync_records[file] = _SyncRecord(_read_version(file), remote_version)

    def _upload_if_changed(self, file: Path) -> None:
        local_version = _read_version(file)
        if _sync_records.get(file, _SyncRecord()).local_version == local_version:
            return
        name = self._get_object_name(file)
        source = _find_uploaded_copy(file)
        if source is None:
            # Read before the lease is checked: if the lease is lost later, the precondition fails
            # on any object that the new holder has written.
            generation = read_generation(self._store, name)
            self._validate_lease()
            if file.name.startswith(_EVENTS_PREFIX):
                # Training may append to it meanwhile, and `put_file` requires a constant size.
                self._store.pipe_file(name, file.read_bytes(), if_generation_match=generation)
            else:
                self._store.put_file(str(file), name, if_generation_match=generation)
        elif source != file:  # A placeholder was linked or renamed, so the server copies it.
            self._validate_lease()
            self._store.cp_file(self._get_object_name(source), name)
        _sync_records[file] = _SyncRecord(local_version)

    def _list_remote_versions(self, path: Path) -> dict[Path, str]:
        """Returns a version string for each object below `path`, by the path of its local copy."""
        root = self._get_object_name(path)
        versions = {}
        for name, details in self._store.find(root, detail=True).items():
            is_below = name.startswith(f"{root}/") and _is_safe_name(name)
            if is_below and not name.endswith(LEASE_FILE):
                versions[self._buckets_path / name] = repr(details)
        return versions

    def _list_local_files(self) -> set[Path]:
        return {path for path in self.local_path.rglob("*") if path.is_file()}

    def _delete_local_files(self, files: set[Path]) -> None:
        """Deletes `files`, and every directory that is then empty."""
        for file in files:
            file.unlink()
        for directory in sorted(self.local_path.glob("**/"), reverse=True):
            if directory.is_dir() and not any(directory.iterdir()):
                directory.rmdir()

    def _get_object_name(self, file: Path) -> str:
        return file.relative_to(self._buckets_path).as_posix()

    def _find_lease(self) -> Lease | None:
        for path, lease in _held_leases.items():
            if self.local_path.is_relative_to(path):
                return lease
        return None

    def _validate_lease(self) -> None:
        lease = self._find_lease()
        if lease:
            lease.validate_ownership()

    @contextlib.contextmanager
    def _annotate_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # gcsfs and its dependencies have no common base class.
            raise UserError(
                f"cannot reach {self.url}: {type(error).__name__}: {describe_error(error)}"
            ) from error


@functools.cache
def _get_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="seq2seq_jax_")


def _create_empty_file(file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)  # It may be a hard link to another file.
    file.touch()


def _get_content_id(path: Path) -> str | None:
    """Returns the part of `path` from a directory of arrays on, or None if it has none."""
    match = _ARRAYS_PATH.search(path.as_posix())
    return match[0] if match else None


def _find_uploaded_copy(file: Path) -> Path | None:
    """Returns the nearest file, possibly `file` itself, whose object has the same arrays."""
    content_id = _get_content_id(file)
    if content_id is None:
        return None
    copies = [
        path
        for path, record in _sync_records.items()
        if record.local_version and path.as_posix().endswith(content_id)
    ]
    return max(copies, key=lambda path: len(os.path.commonpath([path, file])), default=None)


def _read_version(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


def _get_upload_order(file: Path) -> int:
    """Returns a sort key. Settings identify a run, and results mark it as finished."""
    if file.name == _SETTINGS_FILE:
        return 0
    if file.name == _RESULTS_FILE:
        return 3
    return 2 if _is_commit_file(file) else 1


def _is_commit_file(file: Path) -> bool:
    return file.match(CHECKPOINT_COMMIT_FILE)


def _is_uncommitted(file: Path, run_paths: Container[Path], remote_files: Container[Path]) -> bool:
    """Returns whether `file` belongs to a checkpoint that is partly uploaded or partly deleted."""
    for ancestor in file.parents:
        is_checkpoint = (
            ancestor.parent.name == "checkpoints" and ancestor.parent.parent in run_paths
        )
        if is_checkpoint and ancestor / CHECKPOINT_COMMIT_FILE not in remote_files:
            return True
    return False


def _is_safe_name(name: str) -> bool:
    """Returns whether the local copy of the object `name` would stay inside the mirror."""
    return {"", ".", ".."}.isdisjoint(name.split("/"))
