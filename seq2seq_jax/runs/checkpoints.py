"""Saves checkpoints atomically, and verifies their checksums before restoring them.

This module never communicates with other hosts. `training/state_io.py` coordinates them.
"""

import contextlib
import hashlib
import itertools
import json
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import numpy as np
from etils import epath

from seq2seq_jax import atomic
from seq2seq_jax.array_types import PyTree, Variables
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log
from seq2seq_jax.runs import array_io, migrations
from seq2seq_jax.runs.directory import CHECKPOINTS_DIRECTORY, DAMAGED_DIRECTORY, RunDirectory
from seq2seq_jax.runs.remote import ARRAYS_PREFIX, CHECKPOINT_COMMIT_FILE
from seq2seq_jax.runs.results import read_results

# Orbax detects a truncated file, but would read a corrupted byte as a different parameter value.
CHECKSUMS_FILE = "checksums.json"
# In the checksums of a checkpoint that was saved to gs://, the subdirectory with its array items.
_ARRAYS_KEY = "arrays"

# The items of a checkpoint, each in a subdirectory of that name.
_PARAMS_ITEM = "weights"
_COLLECTIONS_ITEM = "collections"
_TRAINING_ITEM = "training"
_PROGRESS_ITEM = "progress"
_INFERENCE_ITEMS = (_PARAMS_ITEM, _COLLECTIONS_ITEM)
_ALL_ITEMS = (*_INFERENCE_ITEMS, _TRAINING_ITEM, _PROGRESS_ITEM)
_PROGRESS_FILE = CHECKPOINT_COMMIT_FILE

_KEPT_LATEST_COUNT = 2  # The older one is the fallback if the newest is damaged.
_ABSENT_ITEM_CHECKSUM = hashlib.sha256().hexdigest()

# The SHA-256 of some files of a checkpoint, by a path that starts with the name of their item.
type FileDigests = dict[str, bytes]


class CheckpointManager:
    """The checkpoints of one run: the two latest, and the best at the time of each of those.

    A checkpoint has the variables used for inference, the rest of the training state, and the
    trainer's progress. That is a JSON object with the keys `best`, `best_step` and `stale`.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.path = directory.path / CHECKPOINTS_DIRECTORY

    @property
    def is_in_bucket(self) -> bool:
        """Whether Orbax accesses the arrays at a gs:// URL, which all hosts share."""
        return self.directory.get_url(self.path) is not None

    def list_steps(self) -> list[int]:
        paths = [path for path in self.path.glob("*") if path.name.isdecimal()]
        return sorted(int(path.name) for path in paths if not _is_uncommitted(path))

    def get_path(self, step: int) -> Path:
        return self.path / str(step)

    # Saving.

    def save(
        self,
        step: int,
        progress: Mapping[str, Any],
        variables: Variables,
        training_state: PyTree = None,
    ) -> None:
        """Writes a checkpoint from this host alone, and waits until it is committed.

        Args:
            step: The number of training steps so far.
            progress: The trainer's progress; empty for weights that were not trained here.
            variables: The collections used for inference.
            training_state: All else that resuming needs.
        """
        write = CheckpointWrite(self, step, self.create_temporary_directory(step))
        # On a thread, since the caller may be inside an event loop, as in a notebook.
        with ThreadPoolExecutor(max_workers=1) as executor:
            arrays = jax.tree.map(np.asarray, (variables, training_state))
            executor.submit(write.start, *arrays).result()
        write.commit(progress, write.wait_until_written())

    def create_temporary_directory(self, step: int) -> str:
        """Creates the directory of a new write, deletes those of earlier ones, and returns its id.

        The id is random, so no other trainer's write ever shares a file with this one.
        """
        write_id = uuid.uuid4().hex
        with self.directory.annotate_write_errors(_get_name(step)):
            self.delete_temporary_directories()
            self.get_temporary_path(write_id).mkdir(parents=True)
        return write_id

    def get_temporary_path(self, write_id: str) -> Path:
        return self.path / f".{write_id}{atomic.TEMPORARY_SUFFIX}"

    def delete_temporary_directories(self) -> None:
        for path in self.path.glob("*"):
            if path.name.endswith(atomic.TEMPORARY_SUFFIX) or _is_uncommitted(path):
                shutil.rmtree(path, ignore_errors=True)

    def delete_old_checkpoints(self) -> None:
        steps = self.list_steps()
        latest_steps = steps[-_KEPT_LATEST_COUNT:]
        best_steps = [self._read_best_step(step) for step in latest_steps]
        for step in set(steps) - {*latest_steps, *best_steps}:
            # Renamed first, so that no reader finds a partly deleted checkpoint.
            self.get_path(step).rename(self.get_temporary_path(str(step)))
        self.delete_temporary_directories()

    def _delete_unused_arrays(self, step: int) -> None:
        """Deletes what a trainer that had lost its lease wrote beside the arrays of `step`."""
        arrays_path = self._get_arrays_path(step)
        if arrays_path.name.startswith(ARRAYS_PREFIX) and arrays_path.is_dir():
            for path in set(self.get_path(step).glob(f"{ARRAYS_PREFIX}*")) - {arrays_path}:
                shutil.rmtree(path, ignore_errors=True)

    # Restoring.

    def read_latest_progress(self) -> dict[str, Any] | None:
        """Returns the latest intact progress, if any. It reads no arrays and changes no file."""
        for step in reversed(self.list_steps()):
            if self._has_intact_items(step, [_PROGRESS_ITEM]):
                return self._read_progress(step)
        return None

    def recover_progress(self) -> dict[str, Any] | None:
        """Quarantines damaged checkpoints, and returns the progress to resume from, if any."""
        for step in reversed(self.list_steps()):
            if self._has_intact_items(step, _ALL_ITEMS):
                break
            self._quarantine(step, consequence="falling back to the previous checkpoint")
        else:
            return None
        for kept_step in self.list_steps():
            self._delete_unused_arrays(kept_step)
        progress = self._read_progress(step)
        best_step = self._read_best_step(step)
        if not self._has_intact_items(best_step, _INFERENCE_ITEMS):
            self._quarantine(best_step, consequence="the best checkpoint will be selected again")
            progress |= {"best": None, "stale": 0}
        return progress

    def restore_training_state(self, step: int, template: PyTree) -> PyTree:
        """Returns the `training_state` of a checkpoint, as `array_io.read_tree` does."""
        with self._open_item(step, _TRAINING_ITEM) as item_path:
            is_incompatible = migrations.has_flattened_v1_state(template, item_path)
        if is_incompatible:
            raise UserError(
                f"cannot resume {self.directory}: its custom optimizer's flattened state predates "
                "the renaming of the Transformer's parameters; continue in a new --workdir with "
                f"--init_from={self.directory}"
            )
        return self._restore_item(step, _TRAINING_ITEM, template)

    def restore_variables(self, step: int, template: Variables) -> dict[str, PyTree]:
        """Returns the variables of a checkpoint, as `array_io.read_tree` does."""
        variables = {"params": self._restore_item(step, _PARAMS_ITEM, template["params"])}
        other_collections = _drop_params(template)
        if other_collections:
            variables |= self._restore_item(step, _COLLECTIONS_ITEM, other_collections)
        return variables

    def restore_best_variables(self, template: Variables) -> dict[str, PyTree]:
        """Returns the best variables in NumPy, even while a trainer is saving new checkpoints."""
        template = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), template)
        while True:
            steps = self.list_steps()
            try:
                return self.restore_variables(self.find_best_step(), template)
            except UserError:
                # If the steps have changed, a trainer has deleted the checkpoint, so retry.
                self.directory.download()
                if self.list_steps() == steps:
                    raise

    def find_best_step(self) -> int:
        """Returns the step of the best checkpoint, after verifying its variables."""
        steps = self.list_steps()
        if not steps:
            raise UserError(
                f"the run in {self.directory} has no checkpoint yet; train saves one at each "
                "evaluation"
            )
        self.validate_best_checkpoint()
        self._validate_items(steps[-1], [_PROGRESS_ITEM])
        best_step = self._read_best_step(steps[-1])
        self._validate_items(best_step, _INFERENCE_ITEMS)
        return best_step

    def _restore_item(self, step: int, item: str, template: PyTree) -> PyTree:
        with self._open_item(step, item) as item_path:
            saved_template, rename_to_current = migrations.adapt_template(template, item_path)
            return rename_to_current(array_io.read_tree(item_path, saved_template))

    @contextlib.contextmanager
    def _open_item(self, step: int, item: str) -> Iterator[epath.Path]:
        """Yields the path at which Orbax reads an item, and annotates the block's errors."""
        with (
            self.directory.annotate_read_errors(_get_name(step)),
            _locate_arrays(self.directory, self.get_path(step)) as path,
        ):
            yield path / _read_arrays_name(path) / item

    def _get_arrays_path(self, step: int) -> Path:
        """Returns the directory that contains the array items of a checkpoint."""
        path = self.get_path(step)
        return path / _read_arrays_name(path)

    def _read_progress(self, step: int) -> dict[str, Any]:
        with self.directory.annotate_read_errors(_get_name(step)):
            return dict(json.loads((self.get_path(step) / _PROGRESS_FILE).read_bytes()))

    def _read_best_step(self, step: int) -> int:
        """Returns the step that was best at `step`. Before any evaluation, that is `step`."""
        if not self._has_intact_items(step, [_PROGRESS_ITEM]):
            return step
        progress = self._read_progress(step)
        return int(progress["best_step"]) if progress.get("best") else step

    # Integrity.

    def is_intact(self) -> bool:
        """Returns whether the latest and the best checkpoint exist and match their checksums."""
        steps = self.list_steps()
        if not steps or not self._has_intact_items(steps[-1], _ALL_ITEMS):
            return False
        return self._has_intact_items(self._read_best_step(steps[-1]), _INFERENCE_ITEMS)

    def validate_best_checkpoint(self) -> None:
        """Raises `UserError` if the checkpoint that results.json describes is missing.

        A partial copy of a run would otherwise predict with an earlier checkpoint.
        """
        best_step = read_results(self.directory).get("best_step")
        if best_step is not None and best_step not in self.list_steps():
            raise UserError(
                f"{_get_name(best_step)} is missing from {self.directory}, but its results are for "
                "that checkpoint; copy the entire directory, or run its training command again"
            )

    def _has_intact_items(self, step: int, items: Sequence[str]) -> bool:
        path = self.get_path(step)
        if migrations.lacks_checksums(path):
            return all((path / item).is_dir() for item in items if item != _COLLECTIONS_ITEM)
        with self.directory.annotate_read_errors(_get_name(step)):
            try:
                checksums = json.loads((path / CHECKSUMS_FILE).read_bytes())
                arrays_path = self._get_arrays_path(step)
                for item in items:
                    parent = path if item == _PROGRESS_ITEM else arrays_path
                    checksum = _compute_checksum(self.directory, parent, item, known_digests={})
                    if checksum != checksums.get(item, _ABSENT_ITEM_CHECKSUM):
                        return False
                return True
            except FileNotFoundError, NotADirectoryError, ValueError, AttributeError:
                return False

    def _validate_items(self, step: int, items: Sequence[str]) -> None:
        if not self._has_intact_items(step, items):
            raise UserError(
                f"{_get_name(step)} in {self.directory} is damaged; run its training command "
                "again to resume from an intact checkpoint"
            )

    def _quarantine(self, step: int, consequence: str) -> None:
        """Moves a checkpoint into damaged/, if it exists, and logs a warning."""
        if not self.get_path(step).exists():
            log.warning(f"{_get_name(step)} in {self.directory} is missing; {consequence}")
            return
        run_path = self.directory.path
        names = (f"{DAMAGED_DIRECTORY}/{step}_{number}" for number in itertools.count(1))
        new_name = next(name for name in names if not (run_path / name).exists())
        with self.directory.annotate_write_errors(new_name):
            (run_path / DAMAGED_DIRECTORY).mkdir(exist_ok=True)
            self.get_path(step).rename(run_path / new_name)
        log.warning(
            f"{_get_name(step)} in {self.directory} is damaged, and is now {new_name}; "
            f"{consequence}"
        )


class CheckpointWrite:
    """One host's part in writing a checkpoint, which counts only after `commit`.

    On a disk, the checkpoint is a temporary directory until `commit` renames it. A bucket has no
    renames, so there the arrays go straight to `STEP/arrays_ID`, and `commit` uploads the small
    files that refer to them.

    Args:
        checkpoints: This host's manager.
        step: The number of training steps so far.
        write_id: From `CheckpointManager.create_temporary_directory`, on process 0.
    """

    def __init__(self, checkpoints: CheckpointManager, step: int, write_id: str) -> None:
        self.checkpoints = checkpoints
        self.step = step
        self._directory = checkpoints.directory
        self._temporary_path = checkpoints.get_temporary_path(write_id)
        self._arrays_path = self._temporary_path
        if self.checkpoints.is_in_bucket:
            self._arrays_path = checkpoints.get_path(step) / f"{ARRAYS_PREFIX}{write_id}"
        self._items: list[str] = []
        self._wait_fns: list[Callable[[], None]] = []
        self._exit_stack = contextlib.ExitStack()

    def is_accessible(self) -> bool:
        """Returns whether this host shares the storage of process 0."""
        return self.checkpoints.is_in_bucket or self._temporary_path.is_dir()

    def start(self, variables: Variables, training_state: PyTree) -> None:
        """Calls `array_io.start_write` for each item that is not empty."""
        items = {
            _PARAMS_ITEM: variables["params"],
            _COLLECTIONS_ITEM: _drop_params(variables),
            _TRAINING_ITEM: training_state,
        }
        with self._handle_errors():
            path = self._exit_stack.enter_context(
                _locate_arrays(self._directory, self._arrays_path)
            )
            for item, tree in items.items():
                if tree:
                    self._items.append(item)
                    self._wait_fns.append(array_io.start_write(path / item, tree))

    def wait_until_written(self) -> FileDigests:
        """Waits for this host's files, and returns their digests."""
        digests: FileDigests = {}
        with self._handle_errors(), self._exit_stack:
            while self._wait_fns:
                self._wait_fns.pop()()  # Removing it frees the item's arrays.
            for item in self._items:
                subdirectory = f"{item}/{array_io.get_host_directory_name()}"
                digests |= _compute_digests(self._directory, self._arrays_path, subdirectory, {})
        return digests

    def commit(self, progress: Mapping[str, Any], digests: FileDigests) -> None:
        """Completes the checkpoint, and deletes older ones. Only process 0 calls it.

        Args:
            progress: The trainer's progress.
            digests: What `wait_until_written` returned on all the hosts.
        """
        directory = self._directory
        temporary_path = self._temporary_path
        with self._handle_errors():
            missing_files = digests.keys() - directory.list_files(self._arrays_path)
            if missing_files:  # Orbax would omit those shards from its index, with no error.
                raise OSError(f"process 0 cannot find {min(missing_files)}")
            checksums = dict.fromkeys(_ALL_ITEMS, _ABSENT_ITEM_CHECKSUM)
            with _locate_arrays(directory, self._arrays_path) as path:
                for item in self._items:
                    array_io.finalize_write(path / item)
                    checksums[item] = _compute_checksum(directory, self._arrays_path, item, digests)
            (temporary_path / _PROGRESS_ITEM).mkdir()
            atomic.write_file(temporary_path / _PROGRESS_FILE, json.dumps(progress))
            checksums[_PROGRESS_ITEM] = _compute_checksum(
                directory, temporary_path, _PROGRESS_ITEM, known_digests={}
            )
            if self.checkpoints.is_in_bucket:
                checksums[_ARRAYS_KEY] = self._arrays_path.name
            atomic.write_file(temporary_path / CHECKSUMS_FILE, json.dumps(checksums))
            temporary_path.rename(self.checkpoints.get_path(self.step))
            directory.track_arrays(self._arrays_path)
            self.checkpoints.delete_old_checkpoints()
        directory.upload()

    @contextlib.contextmanager
    def _handle_errors(self) -> Iterator[None]:
        """Names the checkpoint in the block's errors, and frees the space of a failed write."""
        with self._directory.annotate_write_errors(_get_name(self.step)):
            try:
                yield
            except Exception:
                # Other hosts may still be writing there, and would report the wrong cause.
                if jax.process_count() == 1:
                    shutil.rmtree(self._temporary_path, ignore_errors=True)
                raise


def _get_name(step: int) -> str:
    return f"{CHECKPOINTS_DIRECTORY}/{step}"


def _is_uncommitted(path: Path) -> bool:
    """Returns whether `path` is an unfinished write to gs://, which was copied to a disk."""
    if not path.name.isdecimal() or (path / _PROGRESS_FILE).exists():
        return False
    return any(path.glob(f"{ARRAYS_PREFIX}*"))


def _drop_params(variables: Variables) -> dict[str, PyTree]:
    return {name: tree for name, tree in variables.items() if name != "params"}


def _locate_arrays(
    directory: RunDirectory, path: Path
) -> contextlib.AbstractContextManager[epath.Path]:
    """Returns a context for where Orbax accesses `path`: for gs://, in the bucket itself."""
    url = directory.get_url(path)
    return contextlib.nullcontext(epath.Path(url)) if url else array_io.get_supported_path(path)


def _read_arrays_name(checkpoint_path: Path | epath.Path) -> str:
    """Returns the subdirectory that contains a checkpoint's array items, or "" if there is none."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, AttributeError):
        name = json.loads((checkpoint_path / CHECKSUMS_FILE).read_bytes()).get(_ARRAYS_KEY, "")
        if name.startswith(ARRAYS_PREFIX) and name.isidentifier():
            return str(name)
    return ""


def _compute_digests(
    directory: RunDirectory, parent: Path, subdirectory: str, known_digests: FileDigests
) -> FileDigests:
    """Returns the digests of the files in `parent / subdirectory`, without hidden ones.

    The files in `known_digests` are not read again.
    """
    digests = {}
    for relative_name in directory.list_files(parent / subdirectory):
        name = f"{subdirectory}/{relative_name}"
        if name in known_digests:
            digests[name] = known_digests[name]
        elif not PurePosixPath(name).name.startswith("."):  # Such as .DS_Store.
            with directory.open_file(parent / name) as file:
                digests[name] = hashlib.file_digest(file, "sha256").digest()
    return digests


def _compute_checksum(
    directory: RunDirectory, parent: Path, item: str, known_digests: FileDigests
) -> str:
    """Returns the SHA-256 of the digests of an item's files."""
    digests = _compute_digests(directory, parent, item, known_digests)
    names = sorted(digests, key=lambda name: name.split("/"))
    return hashlib.sha256(b"".join(digests[name] for name in names)).hexdigest()
