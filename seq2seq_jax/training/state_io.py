"""Saves a `TrainState` in the background, and restores it into any sharding, on all hosts together.

Where the hosts share the run's storage, each writes and reads only its own shards. Where they do
not, the arrays pass through the coordinator.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import msgspec

from seq2seq_jax.array_types import PyTree, Variables
from seq2seq_jax.runs.checkpoints import CheckpointManager, CheckpointWrite, FileDigests
from seq2seq_jax.runs.directory import RESUMABLE_MARKER
from seq2seq_jax.runs.results import archive_export
from seq2seq_jax.training import multihost
from seq2seq_jax.training.checkpointing import Progress
from seq2seq_jax.training.train_step import TrainState


class _PendingSave(NamedTuple):
    write: CheckpointWrite
    progress: dict[str, Any]
    is_best: bool


class AsyncSaver:
    """Writes checkpoints on a thread while training continues.

    Each host writes its files and computes their digests. When all have finished, the coordinator
    commits. Only the training thread may communicate, so on several hosts that happens in `poll`.
    All hosts must call the same methods in the same order.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="checkpoint")
        self._saves: list[_PendingSave] = []  # Those that are not yet submitted for their commit.
        self._digests: Future[list[FileDigests]] | None = None
        self._commit: Future[None] | None = None

    def save(self, requests: Sequence[tuple[CheckpointManager, TrainState, Progress]]) -> None:
        """Starts a checkpoint for each seed. The states may be donated once this returns."""
        self.wait()
        saves = [self._start_save(*request) for request in requests]
        digests = self._submit(lambda: [save.write.wait_until_written() for save in saves])
        if jax.process_count() == 1:
            self._commit = self._submit(lambda: _commit_saves(saves, [digests.result()]))
        else:
            self._saves = saves
            self._digests = digests

    def poll(self) -> None:
        """Advances the save in progress without waiting for it, and raises its error, if any."""
        if self._digests and all(multihost.all_gather(self._digests.done(), bool)):
            self._submit_commit(self._digests)
        if self._commit and self._commit.done():
            self._wait_for_commit(self._commit)

    def wait(self) -> None:
        """Waits until the save in progress is committed, and raises its error on every host."""
        with multihost.share_errors():
            # If a host has failed to start its write, the others abandon theirs.
            if all(multihost.all_gather(self._digests is not None, bool)) and self._digests:
                self._submit_commit(self._digests)
            if self._commit:
                self._wait_for_commit(self._commit)

    def close(self) -> None:
        """Ends the thread without waiting. A commit that has not started is abandoned."""
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _start_save(
        self, checkpoints: CheckpointManager, state: TrainState, progress: Progress
    ) -> _PendingSave:
        write_id = multihost.run_on_coordinator(
            functools.partial(checkpoints.create_temporary_directory, progress.step), str
        )
        write = CheckpointWrite(checkpoints, progress.step, write_id)
        is_shared = all(multihost.all_gather(write.is_accessible(), bool))
        # Orbax ties a global array to its devices, so one host saves NumPy arrays, as it has all.
        is_distributed = is_shared and jax.process_count() > 1
        if not is_distributed:
            state = multihost.gather_on_coordinator(state)
        if is_distributed or multihost.is_coordinator():
            start = functools.partial(write.start, state.eval_variables, _get_training_item(state))
            self._submit(start).result()
        is_best = progress.best_step == progress.step
        return _PendingSave(write, msgspec.to_builtins(progress), is_best)

    def _submit_commit(self, digests: Future[list[FileDigests]]) -> None:
        saves = self._saves
        self._digests = None
        per_host_digests = multihost.all_gather(digests.result(), list[FileDigests])
        if multihost.is_coordinator():
            self._commit = self._submit(lambda: _commit_saves(saves, per_host_digests))

    def _wait_for_commit(self, commit: Future[None]) -> None:
        self._commit = None  # An error is raised only once.
        commit.result()

    def _submit[Result](self, function: Callable[[], Result]) -> Future[Result]:
        return self._executor.submit(contextvars.copy_context().run, function)


def _commit_saves(
    saves: Sequence[_PendingSave], per_host_digests: Sequence[Sequence[FileDigests]]
) -> None:
    for index, save in enumerate(saves):
        directory = save.write.checkpoints.directory
        digests: FileDigests = {}
        for host_digests in per_host_digests:
            digests |= host_digests[index]
        if save.is_best:
            archive_export(directory)
        save.write.commit(save.progress, digests)
        if directory.staging_root:
            directory.staging_root.write_marker(RESUMABLE_MARKER)


def restore_train_state(
    checkpoints: CheckpointManager, step: int, abstract_state: TrainState
) -> TrainState:
    """Returns the state saved at `step`, as global arrays sharded like `abstract_state`."""

    def read_state(template: TrainState) -> TrainState:
        training_item = checkpoints.restore_training_state(step, _get_training_item(template))
        collections = checkpoints.restore_variables(step, template.eval_variables)
        ema_params = collections.pop("params")
        return TrainState(
            step=training_item["step"],
            params=training_item["weights"],
            ema_params=ema_params,
            opt_state=training_item["optimizer"],
            collections=collections,
            carry=training_item["carry"],
            initial_variables=training_item.get("initial_variables"),
        )

    state: TrainState = _read_on_all_hosts(checkpoints, step, read_state, abstract_state)
    return state


def restore_best_variables(checkpoints: CheckpointManager, template: Variables) -> Variables:
    """Returns the variables of the best checkpoint on every host, as NumPy arrays."""
    step = multihost.run_on_coordinator(checkpoints.find_best_step, int)
    read_variables = functools.partial(checkpoints.restore_variables, step)
    variables: Variables = _read_on_all_hosts(
        checkpoints, step, read_variables, _drop_shardings(template)
    )
    return variables


def _read_on_all_hosts(
    checkpoints: CheckpointManager, step: int, read_fn: Callable[[Any], PyTree], template: PyTree
) -> PyTree:
    """Returns `read_fn(template)`. Only the coordinator reads, unless all hosts share the files."""
    with multihost.share_errors():
        if checkpoints.is_in_bucket or _is_storage_shared(checkpoints, step):
            return read_fn(template)
        tree = read_fn(_drop_shardings(template)) if multihost.is_coordinator() else None
        return multihost.broadcast_arrays(tree, template)


def _is_storage_shared(checkpoints: CheckpointManager, step: int) -> bool:
    """Returns whether every host finds a directory that the coordinator has just created."""
    if jax.process_count() == 1:
        return True
    write_id = multihost.run_on_coordinator(
        functools.partial(checkpoints.create_temporary_directory, step), str
    )
    is_shared = all(multihost.all_gather(checkpoints.get_temporary_path(write_id).is_dir(), bool))
    if multihost.is_coordinator():
        checkpoints.delete_temporary_directories()
    return is_shared


def _drop_shardings(template: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), template)


def _get_training_item(state: TrainState) -> dict[str, PyTree]:
    """Returns what only resuming needs, under the keys of the checkpoint format."""
    item = {
        "step": state.step,
        "weights": state.params,
        "optimizer": state.opt_state,
        "average": None,  # The EMA is saved with the variables that predict.
        "carry": state.carry,
    }
    if state.initial_variables is not None:  # Other checkpoints have no such key.
        item["initial_variables"] = state.initial_variables
    return item
