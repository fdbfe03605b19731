"""The task for each `data.form`, and `load`, which opens a saved run of any task."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import cast

import jax

from seq2seq_jax.config import Settings, restore_custom_settings
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import Experiment, ExperimentLike, find_experiment
from seq2seq_jax.metrics.custom import is_lower_better
from seq2seq_jax.ops import xla_options
from seq2seq_jax.runs.base import BaseRun
from seq2seq_jax.runs.directory import LOOK_UP_FILE, RunDirectory
from seq2seq_jax.runs.fingerprint import has_code_changed
from seq2seq_jax.runs.metadata import RunMetadata, read_metadata
from seq2seq_jax.runs.results import read_results
from seq2seq_jax.tasks.audio.task import AUDIO_TASK
from seq2seq_jax.tasks.base import Task
from seq2seq_jax.tasks.image.task import IMAGE_TASK
from seq2seq_jax.tasks.series.task import SERIES_TASK
from seq2seq_jax.tasks.text.run import Run
from seq2seq_jax.tasks.text.task import PAIRS_TASK, RUNNING_TEXT_TASK

TASKS = {
    "pairs": PAIRS_TASK,
    "text": RUNNING_TEXT_TASK,
    "audio": AUDIO_TASK,
    "image": IMAGE_TASK,
    "series": SERIES_TASK,
}
# The type of a run is known only at runtime. Type checkers assume this one unless `kind` is passed.
DefaultRun = Run


def get_task(settings: Settings) -> Task:
    """Returns the task that `data.form` selects."""
    return TASKS[settings.data.form]


def find_inapplicable_settings(settings: Settings) -> dict[str, str]:
    """Returns the paths of the settings that only other tasks use, each with its requirement."""
    applicable_paths = get_task(settings).setting_paths
    forms_by_path: dict[str, list[str]] = {}
    for form, task in TASKS.items():
        for path in task.setting_paths:
            if path not in applicable_paths:
                forms_by_path.setdefault(path, []).append(form)
    return {path: f"data.form={' or '.join(forms)}" for path, forms in forms_by_path.items()}


def validate_task_flags(settings: Settings, flag_names: Iterable[str]) -> None:
    """Raises `UserError` if any of `flag_names` applies only to other tasks."""
    task = get_task(settings)
    task_specific_flags = {name for other_task in TASKS.values() for name in other_task.flag_names}
    for name in flag_names:
        if name in task_specific_flags and name not in task.flag_names:
            raise UserError(f"--{name} does not apply to a run that {task.purpose}")


def validate_run_type(run: BaseRun, kind: type[BaseRun] | None) -> None:
    """Raises `UserError` if `kind` is a type of which `run` is not an instance."""
    if kind is not None and not isinstance(run, kind):
        raise UserError(
            f"the run in {run.directory} is a {type(run).__name__}, not a {kind.__name__}"
        )


def read_task_metadata(directory: RunDirectory) -> RunMetadata:
    """Reads the metadata of a run, including the fields that are specific to its task."""
    return read_metadata(directory, lambda settings: get_task(settings).metadata_type)


def create_untrained_run(
    directory: RunDirectory, metadata: RunMetadata, experiment: Experiment
) -> BaseRun:
    """Returns the run that `metadata` describes, with a member per seed, but without variables."""
    settings = metadata.settings
    if settings.model.dtype == "float64" and not jax.config.values["jax_enable_x64"]:
        raise UserError("model.dtype=float64 requires JAX_ENABLE_X64=1 in the environment")
    task = get_task(settings)
    experiment = experiment.bind_custom_settings(settings.own)
    run = task.create_run(directory, metadata, experiment)
    if metadata.seeds:
        # Copies of one run share its compiled programs.
        template = task.create_run(directory, metadata.replace_seed(metadata.seeds[0]), experiment)
        run.members = [
            template.copy_with(directory.get_seed_directory(seed), metadata.replace_seed(seed))
            for seed in metadata.seeds
        ]
    return run


def create_ensemble_run(run: BaseRun, members: Sequence[BaseRun]) -> BaseRun:
    """Returns the heterogeneous ensemble of the trained `members`, described by `run`."""
    create_ensemble = get_task(run.settings).create_ensemble
    assert create_ensemble is not None
    return create_ensemble(run.directory, run.metadata, run.experiment, members)


def load[RunType: BaseRun = DefaultRun](
    workdir: str | os.PathLike[str],
    experiment: ExperimentLike = None,
    kind: type[RunType] | None = None,
) -> RunType:
    """Opens a saved run.

    Args:
        workdir: The run directory.
        experiment: The experiment that the run was trained with, or its name or path. It is
            required only if the model has custom components. A custom metric or reward is computed
            only if it is passed.
        kind: `Run` or `Forecaster`. It sets the return type for type checkers, and a run of the
            other type is rejected.

    Returns:
        The run with its best checkpoint or, if it has several seeds or members, their ensemble. It
        is a `Forecaster` for a time series, and otherwise a `Run`.

    Raises:
        UserError: If `workdir` contains no intact run, if the run is not a `kind`, or if the code
            of a custom component is missing or has changed since training.
    """
    directory = RunDirectory(workdir)
    _, resolved_experiment = find_experiment(experiment)
    # A trainer may replace the run while it is being read. Retry in that case, so that the
    # parameters and the calibration come from the same version.
    while True:
        version = directory.read_version()
        try:
            run = _load_run(directory, resolved_experiment, kind)
        except UserError:
            if directory.read_version() == version:
                raise
        else:
            if directory.read_version() == version:
                return cast(RunType, run)


def _load_run(
    directory: RunDirectory, experiment: Experiment, kind: type[BaseRun] | None
) -> BaseRun:
    saved_metadata = read_task_metadata(directory)
    run_experiment = _select_custom_components(experiment, saved_metadata, directory)
    metric_directions = {name: is_lower_better(fn) for name, fn in experiment.metrics.items()}
    metadata = dataclasses.replace(
        saved_metadata,
        settings=restore_custom_settings(saved_metadata.settings, experiment.settings),
        own_metrics=saved_metadata.own_metrics | metric_directions,
    )
    run = create_untrained_run(directory, metadata, run_experiment)
    validate_run_type(run, kind)

    if metadata.members:
        run = create_ensemble_run(run, _load_members(directory.list_members(metadata), experiment))
    else:
        _validate_component_code(run)
        run.restore_best_checkpoint()
        for seed_run in run.members:
            seed_run.results = read_results(seed_run.directory)
    run.results = read_results(directory)

    if isinstance(run, Run) and (directory.path / LOOK_UP_FILE).exists():
        # Read the lazily loaded lookup table now, since a later commit may replace its file.
        _ = run.dev_calibration
    return run


def _load_members(directories: Sequence[RunDirectory], experiment: Experiment) -> list[BaseRun]:
    """Loads ensemble members onto the devices in round-robin order, to decode concurrently."""
    members: list[BaseRun] = []
    for directory, device in zip(directories, itertools.cycle(xla_options.get_devices())):
        with jax.default_device(device):
            members.append(load(directory.name, experiment))
    return members


def _select_custom_components(
    experiment: Experiment, metadata: RunMetadata, directory: RunDirectory
) -> Experiment:
    """Returns `experiment` with only the custom components that the run was trained with.

    Any other component could shadow a built-in one of the same name that the run uses.
    """
    factories = {}
    for component_type, name in metadata.own_parts.items():
        if name not in experiment.parts.get(component_type, {}):
            raise UserError(
                f"the run in {directory} uses the custom {component_type} {name!r}; pass the file "
                "that defines it as --experiment"
            )
        factories[component_type] = {name: experiment.parts[component_type][name]}
    return dataclasses.replace(experiment, parts=factories)


def _validate_component_code(run: BaseRun) -> None:
    """Raises `UserError` if the custom components compute something else than during training."""
    custom_components = run.metadata.own_parts
    saved_fingerprint = run.metadata.probe
    if not custom_components or not saved_fingerprint:
        return
    if has_code_changed(saved_fingerprint, run.compute_code_fingerprint(include_training=False)):
        names = " or ".join(
            f"{component_type} {name!r}" for component_type, name in custom_components.items()
        )
        raise UserError(
            f"the code of the custom {names} has changed since the run in {run.directory} was "
            "trained; pass the original code as --experiment, or train again in a new directory"
        )
