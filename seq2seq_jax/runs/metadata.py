"""What a run directory records about its run: data and the names of components, never code."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from seq2seq_jax.config import Settings
from seq2seq_jax.data.lengths import OutputLimit
from seq2seq_jax.data.splits import Hashes
from seq2seq_jax.data.tokenizer_runtime import split_words
from seq2seq_jax.errors import UserError
from seq2seq_jax.metrics.statistics import SymbolSplitter
from seq2seq_jax.metrics.summary import LOWER_IS_BETTER
from seq2seq_jax.runs import migrations
from seq2seq_jax.runs.directory import (
    FORMAT_NAME,
    FORMAT_VERSION,
    SETTINGS_FILE,
    SPLITS_DIRECTORY,
    TRAINING_HASHES_FILE,
    VOCABULARIES_FILE,
    RunDirectory,
)

HELD_OUT_SPLITS = ("dev", "test")

# These fields of a task's metadata are large, so they go in vocabularies.json.
_VOCABULARY_FIELDS = ("source", "target", "reader", "baselines")
_HASH_DTYPE = "<u8"


class SettingChange(msgspec.Struct, frozen=True):
    """A setting that had the value `previous` up to `step`, and has `current` after it."""

    step: int
    setting: str
    previous: str = msgspec.field(name="was")
    current: str = msgspec.field(name="now")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunMetadata:
    """Everything that defines a run, apart from its variables.

    The field names are keys of settings.json. Each task's subclass adds what it fits to the data.

    Attributes:
        settings: Every setting, as resolved.
        data: The fingerprint of each split.
        output_limit: The length statistics from which an output's maximum length follows.
        choice: The settings that the experiment chose for this data.
        reason: A sentence that explains `choice`.
        own_parts: The name of each custom component, by component type.
        default_metrics: `train.metrics` before the user's overrides, which indicates the task.
        own_metrics: For each custom metric, whether lower is better.
        hooks: Which of the user's `optimizer`, `augment` and `generate` training used.
        probe: The fingerprint of the user's code: see `fingerprint.py`.
        seeds: The seeds of a multi-seed run. Such a run has no checkpoints of its own.
        members: For a heterogeneous ensemble, each member's `choice`, with its seed.
        groups: The names of the groups that the examples belong to.
        origin: The hash of the variables that fine-tuning started from.
        pretrained: The checkpoint that the run was imported or descends from, as NAME@REVISION.
        teacher_pretrained: The checkpoints that its teachers, or its initial run's, descend from.
        is_record_complete: Whether trained_on.bin covers all its training data, pretraining aside.
            It does not if the run of `--init_from` or `--teacher` had no such file. The overlap
            with a test is then unknown.
        edited: Whether its weights came from `Run.save`, and not from training with `settings`.
        changes: The settings that were changed on resuming. `settings` has their latest values.
        files: The SHA-256 of each saved split and of trained_on.bin.
    """

    settings: Settings
    data: dict[str, str]
    output_limit: OutputLimit
    choice: dict[str, Any] = dataclasses.field(default_factory=dict)
    reason: str = ""
    own_parts: dict[str, str] = dataclasses.field(default_factory=dict)
    default_metrics: tuple[str, ...] = ()
    own_metrics: dict[str, bool] = dataclasses.field(default_factory=dict)
    hooks: tuple[str, ...] = ()
    probe: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    seeds: tuple[int, ...] = ()
    members: tuple[dict[str, Any], ...] = ()
    groups: tuple[str, ...] = ()
    origin: str = ""
    pretrained: str = ""
    teacher_pretrained: tuple[str, ...] = ()
    is_record_complete: bool = True
    edited: bool = False
    changes: tuple[SettingChange, ...] = ()
    files: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of the metrics to report. The first selects the best checkpoint."""
        names = [*self.settings.train.metrics, *self.own_metrics]
        if self.settings.risk.reward:
            names.insert(0, "reward")
        return tuple(dict.fromkeys(names))

    @property
    def is_imported(self) -> bool:
        """Whether the run is a pretrained checkpoint that has not been fine-tuned."""
        return bool(self.pretrained and not self.origin)

    @property
    def unknown_pretraining(self) -> list[str]:
        """The pretrained checkpoints that the run learned from, whose training data is unknown."""
        return sorted({self.pretrained, *self.teacher_pretrained} - {""})

    @property
    def metric_tokenizer(self) -> SymbolSplitter:
        """The function with which metrics split an output into symbols."""
        return split_words

    def is_lower_better(self, metric: str) -> bool:
        return self.own_metrics.get(metric, metric in LOWER_IS_BETTER)

    def get_metric_unit(self, metric: str) -> Hashable:
        """Returns a value that must be equal for two runs' values of `metric` to be comparable."""
        return self.settings.risk.reward if metric == "reward" else None

    def get_overlap(self, results: Mapping[str, Any]) -> dict[str, Any] | None:
        """Returns the overlap of the test with train from `results`, or None if it is unknown."""
        return results.get("overlap") if self.is_record_complete else None

    def replace_seed(self, seed: int) -> Self:
        """Returns the metadata of one seed of this multi-seed run."""
        settings = dataclasses.replace(self.settings, seed=seed)
        return dataclasses.replace(self, settings=settings, seeds=())


def describe_unknown_pretraining(checkpoints: Sequence[str]) -> str:
    """Returns the caveat for a statement about overlap, or "" if there are no `checkpoints`."""
    if not checkpoints:
        return ""
    return f"the pretraining data of {', '.join(checkpoints)} is unknown, and may include the test"


def write_metadata(
    directory: RunDirectory,
    metadata: RunMetadata,
    splits: Mapping[str, str],
    training_hashes: Hashes,
) -> None:
    """Writes settings.json, vocabularies.json, the held-out splits and trained_on.bin.

    Args:
        directory: A locked run directory. If it has no checkpoint, its earlier splits are deleted.
        metadata: Its `files` are updated with the checksums of the files written here.
        splits: The content of each split to save, by file name.
        training_hashes: The sorted hashes of the training data.
    """
    files = {f"{SPLITS_DIRECTORY}/{name}": content.encode() for name, content in splits.items()}
    files[TRAINING_HASHES_FILE] = training_hashes.astype(_HASH_DTYPE).tobytes()
    checksums = metadata.files | {name: _compute_sha256(content) for name, content in files.items()}
    metadata = dataclasses.replace(metadata, files=dict(sorted(checksums.items())))

    fields = {"format": FORMAT_NAME, "format_version": FORMAT_VERSION}
    fields |= msgspec.to_builtins(metadata)
    vocabularies = {name: fields.pop(name) for name in _VOCABULARY_FIELDS if name in fields}
    directory.write_json(SETTINGS_FILE, fields)
    directory.write_json(VOCABULARIES_FILE, vocabularies)

    if not directory.has_checkpoint():
        for file in list((directory.path / SPLITS_DIRECTORY).glob("*")):
            if file.stem in HELD_OUT_SPLITS:
                file.unlink()
    for name, content in files.items():
        (directory.path / name).parent.mkdir(exist_ok=True)
        directory.write_file(name, content)


def read_metadata(
    directory: RunDirectory,
    get_metadata_type: Callable[[Settings], type[RunMetadata]] = lambda settings: RunMetadata,
) -> RunMetadata:
    """Returns the metadata of a saved run, migrated to the current format.

    Args:
        directory: The run directory.
        get_metadata_type: Returns the task's subclass. By default, its fields are omitted.

    Raises:
        UserError: The directory holds no run, a damaged one, or one from a newer release.
    """
    if not directory.has_run():
        runs = directory.list_runs()
        if runs:
            raise UserError(f"{directory} is a directory of runs; choose one, such as {runs[0]}")
        raise UserError(f"no run in {directory}; --workdir must be a directory that train wrote")
    fields = directory.read_settings_file()
    with directory.annotate_read_errors(VOCABULARIES_FILE):
        fields |= json.loads((directory.path / VOCABULARIES_FILE).read_bytes())
    with directory.annotate_read_errors(SETTINGS_FILE):
        migrations.migrate_metadata(fields)
        settings = msgspec.convert(fields["settings"], Settings)
        metadata = msgspec.convert(fields, get_metadata_type(settings))
    _validate_setting_names(directory, fields["settings"], settings)
    return metadata


def find_split_file(directory: RunDirectory, name: str) -> Path | None:
    """Returns the file of the split `name` after verifying it, or None if the run saved none."""
    file = next((directory.path / SPLITS_DIRECTORY).glob(f"{name}.*"), None)
    if file:
        _validate_checksum(directory, f"{SPLITS_DIRECTORY}/{file.name}")
    return file


def read_training_hashes(directory: RunDirectory) -> Hashes:
    """Returns the hashes of the training data; none if the user has deleted trained_on.bin."""
    if (directory.path / TRAINING_HASHES_FILE).exists():
        _validate_checksum(directory, TRAINING_HASHES_FILE)
    content = directory.read_optional_file(TRAINING_HASHES_FILE)
    with directory.annotate_read_errors(TRAINING_HASHES_FILE):
        return np.frombuffer(content, _HASH_DTYPE)


def _validate_setting_names(
    directory: RunDirectory, saved_settings: Mapping[str, Any], settings: Settings
) -> None:
    """Rejects a setting from a newer release, since ignoring it could build a different model."""
    for group, known_settings in dataclasses.asdict(settings).items():
        if not isinstance(known_settings, dict):
            continue
        for name in saved_settings.get(group, {}):
            if name not in known_settings:
                raise UserError(
                    f"the run in {directory} sets {group}.{name}, which this seq2seq_jax does not "
                    "have; upgrade it"
                )


def _validate_checksum(directory: RunDirectory, name: str) -> None:
    """Rejects a file that was partly copied, and so may still parse."""
    expected_checksum = directory.read_settings_file().get("files", {}).get(name)
    if (
        expected_checksum
        and _compute_sha256(directory.read_optional_file(name)) != expected_checksum
    ):
        raise UserError(
            f"{name} in {directory} does not match its checksum; copy the entire directory, or run "
            "its training command again"
        )


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
