"""Changes a saved run in one atomic step, so a rejected or killed command changes nothing.

The new content is a complete run in the subdirectory `.pending`. Three empty marker files there
give its state. They are files, not renames, so that the protocol also works in an object store.

- `.replacement`: it started from scratch. Otherwise it started as hard links to the saved run.
- `.resumable`: it has progress to keep. Without this marker, the next writer deletes it.
- `.committed`: the commit point. Readers use `.pending` from then on (`RunDirectory.path`), while
  its files are linked into the run directory. After an interruption, the next writer finishes.
"""

import contextlib
import shutil
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from seq2seq_jax import atomic
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log
from seq2seq_jax.runs import directory as layout
from seq2seq_jax.runs.checkpoints import CHECKSUMS_FILE
from seq2seq_jax.runs.directory import (
    COMMITTED_MARKER,
    PENDING_DIRECTORY,
    RESUMABLE_MARKER,
    RunDirectory,
)
from seq2seq_jax.runs.metadata import read_metadata
from seq2seq_jax.runs.results import archive_export, delete_results, read_results

_REPLACEMENT_MARKER = ".replacement"
# These and the checkpoints are all that the library writes. Other entries are the user's, and stay.
_RUN_FILE_PATTERNS = (
    layout.SETTINGS_FILE,
    layout.VOCABULARIES_FILE,
    layout.METRICS_FILE,
    layout.RESULTS_FILE,
    layout.OUTPUTS_FILE,
    layout.COUNTS_FILE,
    layout.REPORT_FILE,
    layout.TRAINING_HASHES_FILE,
    layout.LOOK_UP_FILE,
    f"{layout.SPLITS_DIRECTORY}/dev.*",
    f"{layout.SPLITS_DIRECTORY}/test.*",
    f"{layout.TENSORBOARD_DIRECTORY}/events.out.tfevents.*",
    f"{layout.DAMAGED_DIRECTORY}/**/*",
)
_RUN_SUBDIRECTORIES = (
    layout.SPLITS_DIRECTORY,
    layout.CHECKPOINTS_DIRECTORY,
    layout.TENSORBOARD_DIRECTORY,
    layout.DAMAGED_DIRECTORY,
)

_deferred_commits: ContextVar[list[RunDirectory] | None] = ContextVar("deferred", default=None)


@contextlib.contextmanager
def replace_run(directory: RunDirectory) -> Iterator[RunDirectory]:
    """Yields an empty directory whose content replaces the run in the locked `directory`."""
    with open_pending(directory, overwrite=True) as pending:
        yield pending


@contextlib.contextmanager
def open_pending(
    directory: RunDirectory, *, overwrite: bool = False, resume: bool = False
) -> Iterator[RunDirectory]:
    """Yields the pending run of `directory`, and commits it unless the block raises.

    Args:
        directory: A run directory whose lock the caller holds.
        overwrite: Starts from an empty directory, not from the files of the saved run.
        resume: Keeps the pending run that an earlier command left.
    """
    complete_commit(directory)
    pending = directory.get_pending()
    with contextlib.ExitStack() as locks:
        for member_path in _list_member_paths(directory.location):
            locks.enter_context(directory.get_subdirectory(member_path.name).lock())
        try:
            if not resume:
                _create_pending(directory, overwrite)
            yield pending
        except BaseException:
            if not is_resumable(directory):
                with contextlib.suppress(UserError):  # The store may be unreachable.
                    _delete_pending(directory)
            raise
    deferred = _deferred_commits.get()
    if deferred is None:
        pending.write_marker(COMMITTED_MARKER)
        complete_commit(directory)
    else:
        pending.write_marker(RESUMABLE_MARKER)
        deferred.append(directory)


@contextlib.contextmanager
def defer_commits() -> Iterator[None]:
    """Commits the runs that the block stages only after all have finished, unless it raises."""
    outer_directories = _deferred_commits.get()
    directories: list[RunDirectory] = []
    token = _deferred_commits.set(directories)
    try:
        yield
    finally:
        _deferred_commits.reset(token)
    if outer_directories is not None:
        outer_directories.extend(directories)
        return
    # All the commit points come first, since installing takes longer.
    for directory in directories:
        with directory.lock():
            if not (is_resumable(directory) and read_results(directory.get_pending())):
                raise UserError(f"another process has changed the run in {directory}")
            directory.get_pending().write_marker(COMMITTED_MARKER)
    for directory in directories:
        with directory.lock():
            complete_commit(directory)


def is_resumable(directory: RunDirectory) -> bool:
    """Returns whether `directory` has an uncommitted pending run with progress to keep."""
    return (
        directory.location / PENDING_DIRECTORY / RESUMABLE_MARKER
    ).exists() and not _is_committed(directory)


def is_replacement(directory: RunDirectory) -> bool:
    """Returns whether the pending run of `directory` started from scratch."""
    return (directory.location / PENDING_DIRECTORY / _REPLACEMENT_MARKER).exists()


def complete_commit(directory: RunDirectory) -> None:
    """Installs a committed pending run, or deletes a pending run that has no progress.

    It is idempotent. The caller must hold the lock of `directory`.
    """
    members = [
        directory.get_subdirectory(path.name) for path in _list_member_paths(directory.location)
    ]
    for related_run in [directory.find_ensemble(), *members]:
        if related_run and _is_committed(related_run):
            with related_run.lock():
                _install_pending(related_run)
    if _is_committed(directory):
        _install_pending(directory)
    elif not is_resumable(directory):
        _delete_pending(directory)


def delete_run(directory: RunDirectory) -> None:
    """Deletes what training wrote, except for the settings, which mark the directory as a run's."""
    with directory.annotate_write_errors("the run"):
        _unlink_symlinked_directories(directory.location)
        _delete_run_files(directory.location, kept_files={Path(layout.SETTINGS_FILE)})
    directory.upload()


def _is_committed(directory: RunDirectory) -> bool:
    return (directory.location / PENDING_DIRECTORY / COMMITTED_MARKER).exists()


def _create_pending(directory: RunDirectory, overwrite: bool) -> None:
    _delete_pending(directory)
    pending_path = directory.location / PENDING_DIRECTORY
    with directory.annotate_write_errors(PENDING_DIRECTORY):
        pending_path.mkdir()
        if overwrite:
            (pending_path / _REPLACEMENT_MARKER).touch()
            return
        for file in _list_run_files(directory.location):
            atomic.link_file(directory.location / file, pending_path / file)


def _delete_pending(directory: RunDirectory) -> None:
    pending_path = directory.location / PENDING_DIRECTORY
    if not pending_path.exists():
        return
    with directory.annotate_write_errors(PENDING_DIRECTORY):
        # In this order, a partly deleted directory is neither read nor resumed.
        for marker in (RESUMABLE_MARKER, COMMITTED_MARKER):
            (pending_path / marker).unlink(missing_ok=True)
            directory.get_pending().upload()
        shutil.rmtree(pending_path)
    directory.get_pending().upload()


def _install_pending(directory: RunDirectory) -> None:
    root = directory.location
    pending_path = root / PENDING_DIRECTORY
    for path in [root, *_list_member_paths(root)]:
        if _identify_weights(path) != _identify_weights(pending_path / path.relative_to(root)):
            archive_export(directory if path == root else directory.get_subdirectory(path.name))
    ensemble = directory.find_ensemble()
    if ensemble and (ensemble.location / layout.RESULTS_FILE).exists():
        delete_results(ensemble)
        log.warning(f"{ensemble} has a changed member; run its training command again to test it")
    files = _list_run_files(pending_path)
    with directory.annotate_write_errors("the run"):
        if is_replacement(directory):
            _unlink_symlinked_directories(root)
        _delete_run_files(root, kept_files=set(files))
        for file in files:
            atomic.link_file(pending_path / file, root / file)
    directory.upload()
    _delete_pending(directory)


def _identify_weights(path: Path) -> list[bytes | int | None]:
    """Returns a value that differs between two runs if they predict with different weights."""
    if (path / layout.RESULTS_FILE).exists():
        directory = RunDirectory(path).bypass_pending()
        with contextlib.suppress(UserError):  # A damaged run can still be overwritten.
            step = read_results(directory).get("best_step")
            checksums = path / layout.CHECKPOINTS_DIRECTORY / str(step) / CHECKSUMS_FILE
            identity = [step, checksums.read_bytes() if checksums.exists() else None]
            for member in directory.list_members(read_metadata(directory)):
                identity += _identify_weights(member.location)
            return identity
    return [bytes(path)]


def _list_member_paths(root: Path) -> list[Path]:
    paths = (path for prefix in layout.MEMBER_PREFIXES for path in root.glob(f"{prefix}*"))
    # A name without a number, such as seed_best, is a copy that the user made.
    numbered_paths = (path for path in paths if path.name.partition("_")[2].isdecimal())
    return sorted(path for path in numbered_paths if (path / layout.SETTINGS_FILE).exists())


def _list_run_files(root: Path) -> list[Path]:
    """Returns the library's files in a run and its members, relative to `root`.

    Each run's settings come before its other files, since they show a directory to be a run's.
    """
    files = []
    for path in [root, *_list_member_paths(root)]:
        for pattern in _RUN_FILE_PATTERNS:
            files += sorted(path.glob(pattern))
        for checkpoint in sorted((path / layout.CHECKPOINTS_DIRECTORY).glob("*")):
            if checkpoint.name.isdecimal():
                files += sorted(checkpoint.rglob("*"))
    return [file.relative_to(root) for file in files if not file.is_dir()]


def _unlink_symlinked_directories(root: Path) -> None:
    """Unlinks symlinked subdirectories, since their targets may hold another run's files."""
    subdirectories = {parent for file in _list_run_files(root) for parent in file.parents[:-1]}
    for subdirectory in sorted(subdirectories):
        if (root / subdirectory).is_symlink():
            (root / subdirectory).unlink()


def _delete_run_files(root: Path, kept_files: set[Path]) -> None:
    """Deletes the library's files that are not in `kept_files`, and directories left empty."""
    member_paths = _list_member_paths(root)
    for member_path in member_paths:
        shutil.rmtree(member_path / PENDING_DIRECTORY, ignore_errors=True)
    for file in reversed(_list_run_files(root)):
        if file not in kept_files:
            (root / file).unlink()
    for path in [root, *member_paths]:
        for name in _RUN_SUBDIRECTORIES:
            for subdirectory in sorted((path / name).glob("**/"), reverse=True):
                _delete_if_empty(subdirectory)
    for member_path in member_paths:
        if not (member_path / layout.SETTINGS_FILE).exists():
            (member_path / layout.LOCK_FILE).unlink(missing_ok=True)
            _delete_if_empty(member_path)


def _delete_if_empty(directory: Path) -> None:
    with contextlib.suppress(OSError):
        directory.rmdir()
