"""The run directory: its layout, its lock, and atomic access to its files.

`metadata.py`, `checkpoints.py` and `results.py` define the content of the files.
"""

import contextlib
import copy
import io
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import msgspec

from seq2seq_jax import atomic
from seq2seq_jax.errors import UserError, describe_error
from seq2seq_jax.runs.remote import BucketMirror
from seq2seq_jax.sorting import get_natural_sort_key

if TYPE_CHECKING:
    from seq2seq_jax.runs.metadata import RunMetadata

FORMAT_NAME = "seq2seq_jax"
FORMAT_VERSION = 2  # `migrations.py` reads the earlier versions.

SETTINGS_FILE = "settings.json"
VOCABULARIES_FILE = "vocabularies.json"
METRICS_FILE = "metrics.jsonl"
RESULTS_FILE = "results.json"
OUTPUTS_FILE = "outputs.jsonl"
COUNTS_FILE = "counts.json"
REPORT_FILE = "report.html"
TRAINING_HASHES_FILE = "trained_on.bin"
LOOK_UP_FILE = "look_up.json"
GROUPS_FILE = "groups.json"
LOCK_FILE = ".lock"

BACK_TRANSLATION_DIRECTORY = "back_translation"
CHECKPOINTS_DIRECTORY = "checkpoints"
DAMAGED_DIRECTORY = "damaged"
EXPORT_DIRECTORY = "export"
SPLITS_DIRECTORY = "splits"
TENSORBOARD_DIRECTORY = "tensorboard"
MEMBER_PREFIXES = ("seed_", "member_")

# The staging subdirectory and its markers: see `staging.py`.
PENDING_DIRECTORY = ".pending"
RESUMABLE_MARKER = ".resumable"
COMMITTED_MARKER = ".committed"

# All writes share one temporary name, so that a killed write leaves a recognizable file.
_TEMPORARY_FILE = atomic.TEMPORARY_SUFFIX


class RunDirectory:
    """A run directory, on this machine or on gs://.

    Args:
        workdir: A local path or a gs:// URL. It need not exist.
        download: For gs://, whether to update the local copy now.

    Attributes:
        name: The workdir as the user gave it. A pending run has that of the run that it replaces.
        location: Its absolute path. For gs://, that is the local copy.
        staging_root: The pending run that this directory is, or is a member of; otherwise None.
    """

    def __init__(self, workdir: str | os.PathLike[str], download: bool = True) -> None:
        self.name = os.fspath(workdir)
        if not self.name:
            raise UserError("--workdir must be a directory, not ''")
        self.staging_root: RunDirectory | None = None
        self._follows_commits = True
        self._mirror = BucketMirror(self.name) if "://" in self.name else None
        if self._mirror is None:
            # Orbax rejects relative paths.
            self.location = Path(self.name).expanduser().resolve()
        else:
            self.location = self._mirror.local_path
        if download:
            self.download()

    def __str__(self) -> str:
        return self.name

    @property
    def is_remote(self) -> bool:
        return self._mirror is not None

    @property
    def path(self) -> Path:
        """Where the run's files are: `location`, unless a commit is still being installed there."""
        if not self._follows_commits:
            return self.location
        roots = [self.location.parent, self.location] if self._is_member else [self.location]
        for root in roots:
            if os.path.exists(root / PENDING_DIRECTORY / COMMITTED_MARKER):
                return root / PENDING_DIRECTORY / self.location.relative_to(root)
        return self.location

    @property
    def _is_member(self) -> bool:
        return self.location.name.startswith(MEMBER_PREFIXES)

    @property
    def _absolute_workdir(self) -> str:
        return self._mirror.url.rstrip("/") if self._mirror else os.fspath(self.location)

    # Related directories.

    def get_subdirectory(self, name: str) -> RunDirectory:
        subdirectory = RunDirectory(os.path.join(self._absolute_workdir, name), download=False)
        subdirectory.name = os.path.join(self.name, name)
        subdirectory.staging_root = self.staging_root
        subdirectory._follows_commits = self._follows_commits
        return subdirectory

    def get_seed_directory(self, seed: int) -> RunDirectory:
        return self.get_subdirectory(f"seed_{seed}")

    def get_pending(self) -> RunDirectory:
        """Returns the subdirectory in which a change to this run is staged. It may not exist."""
        pending = self.get_subdirectory(PENDING_DIRECTORY)
        pending.name = self.name
        pending.staging_root = pending
        return pending

    def bypass_pending(self) -> RunDirectory:
        """Returns this directory with `path` fixed at `location`, even during a commit."""
        directory = copy.copy(self)
        directory._follows_commits = False
        return directory

    def find_ensemble(self) -> RunDirectory | None:
        """Returns the run that this one is a member of, if any."""
        if not self._is_member:
            return None
        parent = RunDirectory(os.path.dirname(self._absolute_workdir), download=False)
        return parent if parent.has_run() else None

    def list_members(self, metadata: RunMetadata) -> list[RunDirectory]:
        """Returns the directories of the seeds, or of the ensemble members, in `metadata`."""
        members = [self.get_seed_directory(seed) for seed in metadata.seeds]
        for number in range(1, len(metadata.members) + 1):
            members.append(self.get_subdirectory(f"member_{number}"))
        return members

    def list_subdirectories(self) -> list[RunDirectory]:
        """Returns the visible subdirectories, such as a sweep's runs, in natural sort order."""
        if not self.path.is_dir():
            return []
        paths = [path for path in self.path.iterdir() if path.is_dir()]
        names = [path.name for path in paths if not path.name.startswith(".")]
        names.sort(key=lambda name: get_natural_sort_key(name, parse_decimals=True))
        return [self.get_subdirectory(name) for name in names]

    def list_runs(self) -> list[RunDirectory]:
        """Returns this directory if it is a run, and otherwise the runs in it, such as folds."""
        if self.has_run():
            return [self]
        return [directory for directory in self.list_subdirectories() if directory.has_run()]

    def read_group_names(self) -> list[str]:
        """Returns the names of the groups, if this directory holds a run for each group."""
        if not (self.path / GROUPS_FILE).exists():
            return []
        return self.read_json(GROUPS_FILE, list[str])

    def resolve_output_path(self, name: str, output: str | os.PathLike[str] | None) -> Path:
        """Returns where a subcommand writes: `output` or, by default, `name` in this directory."""
        if output is None and PENDING_DIRECTORY in self.location.parts:
            raise UserError(f"{self} is deleted when its training ends; set --output outside it")
        output_path = os.path.join(self.name, name) if output is None else str(output)
        if "://" in output_path:
            raise UserError(f"--output must be a local path, not {output_path}")
        return Path(output_path)

    # State of the run.

    def has_run(self) -> bool:
        return (self.path / SETTINGS_FILE).exists()

    def has_checkpoint(self) -> bool:
        """Returns whether this run, or any of its members, has a checkpoint."""
        patterns = [f"{CHECKPOINTS_DIRECTORY}/*"]
        patterns += [f"{prefix}*/{CHECKPOINTS_DIRECTORY}/*" for prefix in MEMBER_PREFIXES]
        return any(
            path.name.isdecimal() for pattern in patterns for path in self.path.glob(pattern)
        )

    def read_version(self) -> list[tuple[Path, int, int]]:
        """Returns a value that changes whenever the run is replaced, or finishes training."""
        version = []
        for file in (self.path / SETTINGS_FILE, self.path / RESULTS_FILE):
            with contextlib.suppress(OSError):
                status = file.stat()
                version.append((file, status.st_ino, status.st_mtime_ns))
        return version

    def validate_workdir(self) -> None:
        """Raises `UserError` unless this directory is new, empty, or holds a readable run."""
        path = self.path
        if not path.exists():
            return
        if not path.is_dir():
            raise UserError(f"--workdir={self} is a file, not a directory")
        if self.has_run():
            self.read_settings_file()
            return
        for entry in path.rglob("*"):
            is_pending = entry.is_relative_to(path / PENDING_DIRECTORY)
            # It is written before its run, which in a sweep is a subdirectory.
            is_back_translation = BACK_TRANSLATION_DIRECTORY in entry.relative_to(path).parts[:2]
            if is_pending or is_back_translation or entry.name in (LOCK_FILE, _TEMPORARY_FILE):
                continue
            if entry.is_symlink() or not entry.is_dir():
                raise UserError(
                    f"{self} holds other files and no run; choose a new or empty --workdir"
                )

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Creates the directory, and holds an exclusive lock that ends with the process.

        Raises:
            UserError: Another process holds the lock, or the directory is not writable.
        """
        if self._mirror:
            with self._mirror.hold_lease():
                self.location.mkdir(parents=True, exist_ok=True)
                yield
            return
        try:
            self.location.mkdir(parents=True, exist_ok=True)
            file_lock = filelock.FileLock(os.fspath(self.location / LOCK_FILE)).acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(
                f"another process is training in {self}; wait for it, or choose another --workdir"
            ) from None
        except OSError as error:
            raise UserError(f"cannot write to {self}: {error.strerror}") from None
        with file_lock:
            yield

    # File access. Each `name` is relative to `path`.

    def read_settings_file(self) -> dict[str, Any]:
        """Returns the raw content of settings.json, if this release can read its format."""
        fields = self.read_json(SETTINGS_FILE, dict[str, Any])
        if fields.get("format") != FORMAT_NAME:
            raise UserError(
                f"{SETTINGS_FILE} in {self} belongs to another program; choose another --workdir"
            )
        version = fields.get("format_version")
        if version not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"the run in {self} has format version {version}, but this seq2seq_jax reads "
                f"versions up to {FORMAT_VERSION}; upgrade it"
            )
        return fields

    def read_optional_file(self, name: str) -> bytes:
        """Returns the content of a file, which is empty if the file does not exist."""
        with self.annotate_read_errors(name):
            try:
                return (self.path / name).read_bytes()
            except FileNotFoundError:
                return b""

    def read_json(self, name: str, value_type: Any) -> Any:
        """Returns the content of a JSON file, validated and converted to `value_type`."""
        with self.annotate_read_errors(name):
            return msgspec.json.decode((self.path / name).read_bytes(), type=value_type)

    def read_jsonl(self, name: str, row_type: Any) -> list[Any]:
        """Returns each line of a JSON Lines file, validated and converted to `row_type`."""
        with self.annotate_read_errors(name):
            return msgspec.json.Decoder(row_type).decode_lines((self.path / name).read_bytes())

    def write_file(self, name: str, content: str | bytes) -> None:
        with self.annotate_write_errors(name):
            atomic.write_file(self.path / name, content, temporary_path=self.path / _TEMPORARY_FILE)

    def write_json(self, name: str, value: object) -> None:
        content = json.dumps(msgspec.to_builtins(value), indent=2, ensure_ascii=False)
        self.write_file(name, content + "\n")

    def write_jsonl(self, name: str, rows: Iterable[object]) -> None:
        self.write_file(name, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))

    def write_marker(self, name: str) -> None:
        """Creates an empty file. On gs://, it is uploaded after all the other files."""
        if (self.location / name).exists():
            return
        self.upload()
        with self.annotate_write_errors(name):
            (self.location / name).touch()
        self.upload()

    def upload(self) -> None:
        """For gs://, applies the changes in the local copy to the bucket."""
        if self._mirror:
            self._mirror.upload()

    def download(self) -> None:
        """For gs://, updates the local copy, unless this process is training there."""
        if self._mirror:
            self._mirror.download()

    # A checkpoint's arrays, which on gs:// are only in the bucket. Each `path` is absolute.

    def get_url(self, path: Path) -> str | None:
        """Returns the gs:// URL at which Orbax can access `path`, if there is one."""
        return self._mirror.get_url(path) if self._mirror else None

    def list_files(self, path: Path) -> list[str]:
        """Returns the names of all the files below `path`, relative to it."""
        if self._mirror and self._mirror.is_remote_only(path):
            return self._mirror.list_objects(path)
        return [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]

    def open_file(self, path: Path) -> io.BufferedIOBase:
        """Opens a file for reading."""
        if self._mirror and self._mirror.is_remote_only(path):
            return self._mirror.open_object(path)
        return path.open("rb")

    def track_arrays(self, path: Path) -> None:
        """For gs://, adds the objects that Orbax has written below `path` to the local copy."""
        if self._mirror and self._mirror.is_remote_only(path):
            self._mirror.create_placeholders(path)

    # Errors.

    @contextlib.contextmanager
    def annotate_read_errors(self, name: str) -> Iterator[None]:
        """Converts any exception in the block to a `UserError` about reading `name`."""
        try:
            yield
        except Exception as error:  # Orbax raises even the base class.
            raise UserError(f"cannot read {name} in {self}: {describe_error(error)}") from error

    @contextlib.contextmanager
    def annotate_write_errors(self, name: str) -> Iterator[None]:
        """Converts any exception in the block to a `UserError` about writing `name`."""
        try:
            yield
        except Exception as error:
            raise UserError(
                f"cannot write {name} in {self}: {describe_error(error)}. The saved files are "
                "intact; fix the cause, and run the same command to resume"
            ) from error
