"""Whether a command may continue the run in its directory, and where it then trains.

It trains in place only if a kill would lose nothing: the run is new or unfinished, or the command
has nothing left to do. Otherwise it trains in a pending run (see `runs/staging.py`).
"""

import contextlib
import dataclasses
import enum
import itertools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from seq2seq_jax.config import TrainSettings, flatten_settings, format_setting, override_settings
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log, mute_logs
from seq2seq_jax.runs import fingerprint, staging
from seq2seq_jax.runs.checkpoints import CheckpointManager
from seq2seq_jax.runs.directory import RESULTS_FILE, RunDirectory
from seq2seq_jax.runs.metadata import RunMetadata, SettingChange, read_metadata
from seq2seq_jax.runs.results import read_results, read_test_outputs
from seq2seq_jax.training.checkpointing import Progress, read_progress

# The training settings that may change when a run is resumed.
RESUMABLE_TRAIN_PATHS = frozenset(
    {
        "train.steps",
        "train.epochs",
        "train.effort",
        "train.patience",
        "train.learning_rate",
        "train.eval_every",
        "train.log_every",
        "train.save_minutes",
        "train.precision",
        "train.shard",
        "train.tensor_parallel",
        "train.min_steps",
        "train.max_buckets",
    }
)
# These may change even on a finished run, as long as the data's fingerprints stay the same.
RESUMABLE_DATA_PATHS = frozenset({"data.alternatives", "data.lexicon", "data.real"})
# These act only through further steps, so changing them is an error if none remain.
STEP_ONLY_PATHS = ("train.learning_rate", "train.precision")
# Settings that change the data's fingerprints. An error names the setting, which is the cause.
DATA_SELECTION_PREFIXES = ("data.seed", "data.fold", "data.corpus_", "own.")
MAX_REPORTED_DIFFERENCES = 3


class RunMismatchError(UserError):
    """The directory holds a run with other data or settings.

    Attributes:
        difference: What the saved run has, such as "other train data".
        summary: The message without its advice.
        unused_workdir: A similar directory name that does not exist yet.
    """

    def __init__(self, directory: RunDirectory, difference: str) -> None:
        name = directory.name
        stem = name.rstrip("/") if directory.is_remote else os.path.normpath(name)
        candidates = (f"{stem}_{number}" for number in itertools.count(2))
        self.difference = difference
        self.summary = f"{directory} holds a run with {difference}"
        self.unused_workdir = next(
            candidate for candidate in candidates if not RunDirectory(candidate).path.exists()
        )
        super().__init__(f"{self.summary}; use a new workdir, such as {self.unused_workdir}")


@contextlib.contextmanager
def attribute_mismatch_to(directory: RunDirectory) -> Iterator[None]:
    """Reports a run that cannot be continued as a mismatch of `directory`, the user's workdir."""
    try:
        yield
    except RunMismatchError as error:
        raise RunMismatchError(directory, error.difference) from None


class Destination(enum.Enum):
    """Where a command trains."""

    IN_PLACE = enum.auto()
    NEW_REPLACEMENT = enum.auto()  # A new pending run, from scratch.
    NEW_CONTINUATION = enum.auto()  # A new pending run, from the files of the saved run.
    SAVED_PENDING = enum.auto()  # The pending run that an interrupted command left.


class Continuation(NamedTuple):
    """How a command would continue a saved run.

    Attributes:
        saved: The run's current metadata.
        requested: The metadata that the command requests.
        effective: `saved` with those requested changes that take effect.
        has_stale_results: Whether the results must be computed again, even for the same parameters.
    """

    saved: RunMetadata
    requested: RunMetadata
    effective: RunMetadata
    has_stale_results: bool


# Returns None for a directory with no checkpoint, and raises if its run cannot be continued.
type PlanContinuation = Callable[[RunDirectory], Continuation | None]


def merge_metadata(
    directory: RunDirectory, saved: RunMetadata, requested: RunMetadata
) -> RunMetadata:
    """Returns the metadata with which the saved run continues. It records the effective changes.

    Raises:
        RunMismatchError: `requested` differs from `saved` in a way that resuming does not allow.
    """
    _validate_same_structure(directory, saved, requested)
    differences = _describe_setting_differences(saved, requested)
    _validate_allowed_differences(directory, saved, requested, differences)
    _validate_same_user_code(directory, saved, requested)

    settings = requested.settings
    per_run_progress = [
        read_progress(CheckpointManager(run_directory))
        for run_directory in directory.list_members(saved) or [directory]
    ]
    if _are_finished(per_run_progress, settings.train):
        for path in STEP_ONLY_PATHS:
            if path in differences:
                raise RunMismatchError(directory, f"{differences[path]}, and no steps remaining")
        if _are_finished(per_run_progress, saved.settings.train):
            ignored_paths = [path for path in differences if path not in RESUMABLE_DATA_PATHS]
            if ignored_paths:
                log.warning(f"{directory} has finished, so it keeps its {', '.join(ignored_paths)}")
            settings = dataclasses.replace(settings, train=saved.settings.train)

    # Completed steps cannot be undone by lowering train.steps.
    step = max(progress.step for progress in per_run_progress)
    completed_steps = min(step, saved.settings.train.steps or 0)
    steps = max(settings.train.steps or 0, completed_steps)
    settings = override_settings(settings, {"train.steps": steps})

    saved_values = flatten_settings(saved.settings)
    current_values = flatten_settings(settings)
    changes = list(saved.changes)
    for path in differences:
        if saved_values[path] != current_values[path]:
            previous = format_setting(saved_values[path])
            current = format_setting(current_values[path])
            log.info(f"changed {path}: {previous} -> {current}")
            changes.append(SettingChange(step, path, previous, current))
    return dataclasses.replace(
        saved,
        settings=settings,
        seeds=requested.seeds,
        groups=requested.groups,
        members=requested.members,
        own_metrics=requested.own_metrics,
        is_record_complete=requested.is_record_complete,
        teacher_pretrained=requested.teacher_pretrained,
        probe=requested.probe | saved.probe,
        changes=tuple(changes),
    )


def select_destination(
    directory: RunDirectory, overwrite: bool, plan_continuation: PlanContinuation
) -> Destination:
    """Returns where the command trains. It writes nothing.

    Raises:
        UserError: Without `overwrite`, the command continues neither the saved nor the pending run.
    """
    with mute_logs():  # The changes are logged when they are made.
        pending = _plan_pending_continuation(directory, plan_continuation)
        repeats_pending = pending is not None and _is_same_run(pending.saved, pending.requested)
        if overwrite or not directory.has_checkpoint():
            if repeats_pending and staging.is_replacement(directory):
                return Destination.SAVED_PENDING
            if (directory.path / RESULTS_FILE).exists() or directory.has_checkpoint():
                return Destination.NEW_REPLACEMENT
            return Destination.IN_PLACE
        if repeats_pending:
            return Destination.SAVED_PENDING
        try:
            continuation = plan_continuation(directory)
        except UserError:
            if pending:
                return Destination.SAVED_PENDING
            raise
        assert continuation
        if _is_safe_in_place(directory, continuation):
            return Destination.IN_PLACE
        if pending and not staging.is_replacement(directory):
            return Destination.SAVED_PENDING
        return Destination.NEW_CONTINUATION


def _validate_same_structure(
    directory: RunDirectory, saved: RunMetadata, requested: RunMetadata
) -> None:
    """Raises `RunMismatchError` unless both are the same type of run, with the same start."""
    if bool(saved.seeds) != bool(requested.seeds):
        difference = f"--seeds={len(saved.seeds)}" if saved.seeds else "one seed"
        raise RunMismatchError(directory, difference)
    if bool(saved.members) != bool(requested.members):
        difference = f"--ensemble={len(saved.members)}" if saved.members else "one model"
        raise RunMismatchError(directory, difference)
    if saved.is_imported:
        raise RunMismatchError(directory, "imported weights, which --init_from fine-tunes")
    if saved.edited:
        raise RunMismatchError(directory, "weights that were saved from Python")
    if saved.origin != requested.origin:
        difference = "another --init_from" if saved.origin else "no --init_from"
        raise RunMismatchError(directory, difference)
    if flatten_settings(saved.settings).keys() != flatten_settings(requested.settings).keys():
        raise RunMismatchError(directory, "other custom settings (own.*)")


def _describe_setting_differences(saved: RunMetadata, requested: RunMetadata) -> dict[str, str]:
    """Returns a phrase such as "seed=0 (not 1)" for each setting that differs, by its path."""
    saved_values = flatten_settings(saved.settings)
    return {
        path: describe_difference(path, saved_values[path], value)
        for path, value in flatten_settings(requested.settings).items()
        if value != saved_values[path]
    }


def describe_difference(path: str, saved_value: object, requested_value: object) -> str:
    return f"{path}={format_setting(saved_value)} (not {format_setting(requested_value)})"


def _validate_allowed_differences(
    directory: RunDirectory, saved: RunMetadata, requested: RunMetadata, differences: dict[str, str]
) -> None:
    """Raises `RunMismatchError` for other data, or a change to a setting that must stay fixed."""
    if not any(path.startswith(DATA_SELECTION_PREFIXES) for path in differences):
        for split_name in ("train", "dev", "test"):
            if saved.data.get(split_name) != requested.data.get(split_name):
                raise RunMismatchError(directory, f"other {split_name} data")
    forbidden = [
        difference
        for path, difference in differences.items()
        if path not in RESUMABLE_TRAIN_PATHS | RESUMABLE_DATA_PATHS
    ]
    if forbidden:
        raise RunMismatchError(directory, ", ".join(forbidden[:MAX_REPORTED_DIFFERENCES]))


def _validate_same_user_code(
    directory: RunDirectory, saved: RunMetadata, requested: RunMetadata
) -> None:
    if saved.own_parts != requested.own_parts:
        raise RunMismatchError(directory, f"other custom components ({saved.own_parts or 'none'})")
    changed_hooks = set(saved.hooks) ^ set(requested.hooks)
    if changed_hooks:
        hook = min(changed_hooks)
        determiner = "a custom" if hook in saved.hooks else "no"
        raise RunMismatchError(directory, f"{determiner} {hook} function")
    if fingerprint.has_code_changed(saved.probe, requested.probe):
        raise RunMismatchError(directory, "other code in its custom components or functions")


def _are_finished(per_run_progress: list[Progress], settings: TrainSettings) -> bool:
    return all(
        progress.is_finished(settings.steps, settings.patience) for progress in per_run_progress
    )


def _plan_pending_continuation(
    directory: RunDirectory, plan_continuation: PlanContinuation
) -> Continuation | None:
    if not staging.is_resumable(directory):
        return None
    try:
        return plan_continuation(directory.get_pending())
    except UserError:
        return None


def _is_same_run(first: RunMetadata, second: RunMetadata) -> bool:
    """Compares the fields that resuming may change, as JSON, in which tuples equal lists."""
    return all(
        msgspec.json.encode(getattr(first, name), order="sorted")
        == msgspec.json.encode(getattr(second, name), order="sorted")
        for name in ("settings", "seeds", "members", "own_metrics", "groups")
    )


def _is_safe_in_place(directory: RunDirectory, continuation: Continuation) -> bool:
    """Returns whether a kill at any point would leave the run predicting as it does now."""
    saved = continuation.saved
    effective = continuation.effective
    # Each member of an ensemble has its own schedule, so any requested change may affect one.
    is_same_run = _is_same_run(saved, continuation.requested if saved.members else effective)
    is_changed = continuation.has_stale_results or not is_same_run
    members = directory.list_members(saved)
    if read_results(directory):
        return (
            not is_changed
            and all(_is_intact_and_finished(run) for run in members or [directory])
            and all(read_test_outputs(run) for run in [directory, *members])
        )
    # The run cannot predict while a new member has no checkpoint.
    if saved.seeds != effective.seeds or len(saved.members) != len(effective.members):
        return False
    return not (is_changed and any(read_results(member) for member in members))


def _is_intact_and_finished(directory: RunDirectory) -> bool:
    checkpoints = CheckpointManager(directory)
    if not checkpoints.is_intact():
        return False
    return _are_finished([read_progress(checkpoints)], read_metadata(directory).settings.train)
