"""Several runs from one command: a hyperparameter sweep, cross-validation, or one run per group.

Each is an ordinary run in its own subdirectory, so repeating the command resumes it.
"""

import dataclasses
import functools
import itertools
import math
import os
import shlex
import statistics
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from tabulate import tabulate

from seq2seq_jax.config import flatten_settings, format_setting
from seq2seq_jax.data import groups
from seq2seq_jax.data.readers.options import parse_columns
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import ExperimentLike
from seq2seq_jax.input_limits import MAX_RUNS
from seq2seq_jax.key_values import parse_key_values
from seq2seq_jax.log import PROGRAM, log, pluralize
from seq2seq_jax.metrics import summary
from seq2seq_jax.metrics.example_results import ExampleResults
from seq2seq_jax.metrics.significance import SeedSummary
from seq2seq_jax.runs import staging
from seq2seq_jax.runs.base import BaseRun
from seq2seq_jax.runs.directory import GROUPS_FILE, RunDirectory
from seq2seq_jax.runs.metadata import RunMetadata, read_metadata
from seq2seq_jax.runs.results import Results, read_results, read_test_outputs
from seq2seq_jax.tasks.registry import read_task_metadata
from seq2seq_jax.training import api
from seq2seq_jax.training.api import TrainArguments, validate_training
from seq2seq_jax.training.resume import (
    RESUMABLE_TRAIN_PATHS,
    RunMismatchError,
    attribute_mismatch_to,
    describe_difference,
)
from seq2seq_jax.training.settings_validation import allow_unused_settings
from seq2seq_jax.training.spec import Overrides, TrainSpec
from seq2seq_jax.training.trainer import DivergedError
from seq2seq_jax.training.workers import run_concurrently, run_with_prefix

# Resuming may change these, but a run that did would not be comparable with one that starts anew.
SCHEDULE_PATHS = sorted({"train.horizon", *RESUMABLE_TRAIN_PATHS} - {"train.save_minutes"})


def sweep(
    experiment: ExperimentLike = None,
    *,
    grid: Mapping[str, Sequence[Any]],
    folds: int | None = None,
    workdir: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    **arguments: Any,
) -> list[Results]:
    """Runs a grid search: trains a run for each combination of the values of some settings.

    Args:
        experiment: As for `train`.
        grid: The values to try for each setting, by its path.
        folds: Cross-validates each combination with this many folds.
        workdir: The directory that contains the run directories.
        settings: Overrides that all the runs share.
        **arguments: Any other arguments of `train`.

    Returns:
        Each run's results, with its `settings` and `workdir`, best on dev first. A run that
        diverged has only those two keys, and comes last.

    Raises:
        UserError: Any combination is invalid, which is checked before training; or all diverged.

    Example:
        `sweep("g2p", grid={"model.hidden": [64, 128], "model.dropout": [0.1, 0.3]})`
    """
    shared_overrides = parse_key_values("settings", settings, "=")
    base_arguments = _create_reusable_arguments(experiment, arguments)
    points = _expand_grid(grid, shared_overrides)
    fold_overrides = {} if folds is None else {"data.folds": folds}
    specs = [
        _create_spec_without_variables(
            dataclasses.replace(base_arguments, settings=shared_overrides | point | fold_overrides)
        )
        for point in points
    ]
    if len({spec.settings.train.metrics[0] for spec in specs}) > 1:
        raise UserError("--sweep ranks runs by the first of train.metrics, so that must not vary")
    # The names use parsed values, so that .1 and 0.1 are the same point.
    parsed_points = [
        {path: flatten_settings(spec.settings)[path] for path in grid} for spec in specs
    ]
    names = [_format_point_name(point) for point in parsed_points]
    if len(set(names)) < len(names):
        raise UserError("--sweep lists one value twice")
    directory = _open_parent_directory(
        specs[0].get_default_workdir("sweep") if workdir is None else workdir
    )
    if not base_arguments.overwrite:
        _validate_same_schedule(directory, dict(zip(names, specs, strict=True)))

    per_run_arguments = [
        dataclasses.replace(
            base_arguments,
            workdir=directory.get_subdirectory(name).name,
            settings=shared_overrides | point,
        )
        for name, point in zip(names, points, strict=True)
    ]
    used_paths = {
        path for spec in specs for path in spec.overrides if path not in spec.unused_settings
    }
    all_results: list[Results] = []
    with attribute_mismatch_to(directory), allow_unused_settings(used_paths):
        for run_arguments in per_run_arguments:
            validate_training(_select_fold(run_arguments, 1, folds) if folds else run_arguments)
        with staging.defer_commits():
            for index, run_arguments in enumerate(per_run_arguments):
                log.info(f"\nsweep {index + 1} of {len(points)}: {names[index]}")
                results = _train_sweep_point(run_arguments, folds)
                all_results.append(
                    {"settings": parsed_points[index], "workdir": run_arguments.workdir, **results}
                )
            if not any("dev" in results for results in all_results):
                raise UserError("every run of the sweep diverged; lower train.learning_rate")
    has_same_reward = len({spec.settings.risk.reward for spec in specs}) == 1
    return _rank_sweep(all_results, directory, has_same_reward)


def cross_validate(
    experiment: ExperimentLike = None,
    *,
    folds: int,
    workdir: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    **arguments: Any,
) -> Results:
    """Runs k-fold cross-validation: each fold of the training data is the test split in turn.

    Each run holds out its own dev split from the remaining folds.

    Args:
        experiment: As for `train`.
        folds: The number of folds, at least 2.
        workdir: The directory that contains the folds' run directories.
        settings: As for `train`.
        **arguments: Any other arguments of `train`.

    Returns:
        The metrics over the examples of all folds and, under `"each_fold"`, those of each fold.
    """
    base_arguments = dataclasses.replace(
        _create_reusable_arguments(experiment, arguments),
        workdir=workdir,
        settings=parse_key_values("settings", settings, "="),
    )
    return _cross_validate(base_arguments, folds)


def train_groups(
    experiment: ExperimentLike = None,
    *,
    train: PathLike,
    workdir: PathLike | None = None,
    **arguments: Any,
) -> Results:
    """Trains one model for each group, such as a language: each match of `{}` in `train`.

    Args:
        experiment: As for `train`.
        train: A file name pattern, such as `"data/{}_train.tsv"`.
        workdir: The directory that contains each group's run, under the group's name.
        **arguments: Any other arguments of `train`. In a path, `{}` stands for the group's name.

    Returns:
        The metrics of each group under `"by_group"`, and their mean under `"group_mean"`.

    Example:
        `train_groups("g2p", train="{}_train.tsv", dev="{}_dev.tsv", test="{}_test.tsv")`
    """
    placeholder = groups.GROUP_PLACEHOLDER
    if not groups.is_pattern(train):
        raise UserError(f"train={train} must contain {placeholder}, which stands for the group")
    if groups.is_pattern(workdir):
        raise UserError(
            f"--workdir={workdir} must not contain {placeholder}: each group gets a subdirectory"
        )
    base_arguments = _create_reusable_arguments(experiment, {**arguments, "train": train})
    groups.validate_disjoint_files(train, base_arguments.dev, base_arguments.test)
    names = list(groups.find_group_files(train))
    _validate_group_files(base_arguments, names)

    spec = _create_spec_without_variables(
        dataclasses.replace(
            _select_group(base_arguments, names[0]), train=groups.fill_pattern(train, "each")
        )
    )
    if spec.settings.train.tensor_parallel > 1:
        raise UserError(
            "train.tensor_parallel cannot be combined with one model per group; pass --joint"
        )
    directory = _open_parent_directory(spec.get_default_workdir() if workdir is None else workdir)
    arguments_by_group = {
        name: dataclasses.replace(
            _select_group(base_arguments, name), workdir=directory.get_subdirectory(name).name
        )
        for name in names
    }

    def train_group(name: str) -> tuple[Results, tuple[str, ...]]:
        run = api.train(**vars(arguments_by_group[name]))
        return run.results, run.metadata.metrics  # Not the run, so that its variables are freed.

    with attribute_mismatch_to(directory):
        for name in names:
            run_with_prefix(name, functools.partial(validate_training, arguments_by_group[name]))
        with directory.lock():
            # Keep any earlier list of groups until training has succeeded.
            directory.write_json(GROUPS_FILE, directory.read_group_names() or names)
            with staging.defer_commits():
                jobs = {name: functools.partial(train_group, name) for name in names}
                outputs = run_concurrently(jobs, directory)
            directory.write_json(GROUPS_FILE, names)

    _, metric_names = outputs[names[0]]
    results_by_group = {name: results for name, (results, _) in outputs.items()}
    results = _summarize_groups(results_by_group, metric_names)
    log.info(f"\n{summary.format_group_table(results)}")
    log.info(f"try next: {PROGRAM} compare {shlex.quote(directory.name)} --format=latex")
    return results


def _expand_grid(
    grid: Mapping[str, Sequence[Any]], shared_overrides: Overrides
) -> list[dict[str, Any]]:
    """Returns the overrides of each combination of values."""
    for path, values in grid.items():
        if path in shared_overrides:
            raise UserError(f"{path} is given twice, by --sweep and by --set")
        if isinstance(values, str) or len(values) == 0:
            raise UserError(f"the sweep of {path} requires a list of values, not {values!r}")
    run_count = math.prod(len(values) for values in grid.values()) if grid else 0
    if not 1 <= run_count <= MAX_RUNS:
        raise UserError(f"a sweep must have from 1 to {MAX_RUNS:,} runs, not {run_count:,}")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _format_point_name(point: Overrides) -> str:
    """Returns a directory name such as "model.hidden=64,model.deep_output=4+4"."""
    assignments = []
    for path, value in point.items():
        text = format_setting(value).replace(",", "+")
        assignments.append(f"{path}={urllib.parse.quote(text, safe='+')}")
    return ",".join(assignments)


def _train_sweep_point(arguments: TrainArguments, fold_count: int | None) -> Results:
    """Returns the results of one combination, which are empty if it diverged."""
    try:
        if fold_count is None:
            return _train_run(arguments).results
        return _cross_validate(arguments, fold_count)
    except DivergedError as error:
        log.warning(str(error))
        assert arguments.workdir is not None
        runs = RunDirectory(arguments.workdir, download=False).list_runs()
        if any(read_results(run) for run in runs):
            log.warning(f"{arguments.workdir} keeps the results of its earlier training")
        return {}


def _rank_sweep(
    all_results: list[Results], directory: RunDirectory, has_same_reward: bool
) -> list[Results]:
    """Returns `all_results`, best on dev first if they are comparable, and logs their table."""
    finished = [results for results in all_results if "dev" in results]
    diverged = [results for results in all_results if "dev" not in results]
    point_directories = [RunDirectory(results["workdir"]) for results in finished]
    metadata = read_metadata(point_directories[0].list_runs()[0])
    metric = metadata.metrics[0] if has_same_reward else metadata.settings.train.metrics[0]

    is_ranked = are_dev_metrics_comparable(point_directories, metric)
    if is_ranked:
        sign = 1 if metadata.is_lower_better(metric) else -1
        finished.sort(key=lambda results: (sign * results["dev"][metric], results["dev"]["loss"]))
        all_results = finished + diverged

    rows = [_format_sweep_row(results, metric) for results in all_results]
    header = ["settings", f"dev {metric}", f"{finished[0]['split']} {metric}"]
    title = pluralize(len(all_results), "run")
    log.info(f"\n{title}, best on dev first" if is_ranked else f"\n{title}")
    log.info(tabulate(rows, header, disable_numparse=True))
    if is_ranked:
        log.info(f"try next: {PROGRAM} compare {shlex.quote(directory.name)}")
    else:
        log.warning(f"the runs are not ranked: their dev {metric} differs in data, tokens or scale")
    return all_results


def are_dev_metrics_comparable(point_directories: Sequence[RunDirectory], metric: str) -> bool:
    """Returns whether all the points of a sweep measure `metric` alike, on the same dev data."""

    def describe_measurement(run_directory: RunDirectory) -> tuple[object, ...]:
        metadata = read_task_metadata(run_directory)
        # A symbol metric counts the run's own target tokens.
        token_unit = metadata.settings.data.target_tokens if metric.startswith("symbol") else None
        return metadata.data["dev"], metadata.get_metric_unit(metric), token_unit

    measurements = {
        tuple(describe_measurement(run_directory) for run_directory in directory.list_runs())
        for directory in point_directories
    }
    return len(measurements) == 1


def _format_sweep_row(results: Results, metric: str) -> list[str]:
    name = Path(results["workdir"]).name
    if "dev" not in results:
        return [name, "diverged"]
    if "over_seeds" in results:
        test_value = results["over_seeds"][metric]["mean"]
    else:
        test_value = results[metric]
    return [
        name,
        summary.format_metric(metric, results["dev"][metric]),
        summary.format_metric(metric, test_value),
    ]


def _cross_validate(arguments: TrainArguments, fold_count: int) -> Results:
    overrides = dict(arguments.settings or {})
    if "data.folds" in overrides or "data.fold" in overrides:
        raise UserError("--folds sets data.folds and data.fold, so --set must not")
    if fold_count < 2:
        raise UserError(f"--folds={fold_count} must be at least 2")
    spec = _create_spec_without_variables(
        dataclasses.replace(arguments, settings=overrides | {"data.folds": fold_count})
    )
    workdir = arguments.workdir
    directory = _open_parent_directory(
        spec.get_default_workdir("folds") if workdir is None else workdir
    )
    folds = range(1, fold_count + 1)
    if not arguments.overwrite:
        _validate_same_schedule(directory, {_format_fold_name(fold): spec for fold in folds})

    arguments = dataclasses.replace(arguments, workdir=directory.name)
    per_fold_results = []
    per_fold_outputs = []
    with attribute_mismatch_to(directory), staging.defer_commits():
        for fold in folds:
            validate_training(_select_fold(arguments, fold, fold_count))
        for fold in folds:
            log.info(f"\nfold {fold} of {fold_count}")
            run = _train_run(_select_fold(arguments, fold, fold_count))
            per_fold_results.append(run.results)
            per_fold_outputs.append(
                [read_test_outputs(tested.directory) for tested in (run, *run.members)]
            )
    return _summarize_folds(run.metadata, per_fold_results, per_fold_outputs)


def _format_fold_name(fold: int) -> str:
    return f"fold_{fold}"


def _select_fold(arguments: TrainArguments, fold: int, fold_count: int) -> TrainArguments:
    """Returns the arguments of `train` for one fold of a cross-validation."""
    assert arguments.workdir is not None
    return dataclasses.replace(
        arguments,
        workdir=os.path.join(arguments.workdir, _format_fold_name(fold)),
        settings={**(arguments.settings or {}), "data.folds": fold_count, "data.fold": fold},
    )


def _summarize_folds(
    metadata: RunMetadata,
    per_fold_results: Sequence[Results],
    per_fold_outputs: Sequence[Sequence[ExampleResults | None]],
) -> Results:
    """Pools the folds' test examples, and logs and returns their metrics.

    Args:
        metadata: That of any fold.
        per_fold_results: The results of each fold's run.
        per_fold_outputs: For each fold, the test outputs of its run and then of each member.
    """
    run_outputs, *per_member_outputs = (
        ExampleResults.concatenate([outputs for outputs in across_folds if outputs])
        for across_folds in zip(*per_fold_outputs, strict=True)
    )
    names = metadata.metrics
    tokenizer = metadata.metric_tokenizer
    results: Results = {
        "split": "folds",
        "count": sum(fold_results["count"] for fold_results in per_fold_results),
        **summary.summarize_metrics(
            {name: run_outputs.compute_statistics(name, tokenizer) for name in names}
        ),
        "dev": {
            name: statistics.mean(fold_results["dev"][name] for fold_results in per_fold_results)
            for name in per_fold_results[0]["dev"]
        },
    }
    if "counted_by" in per_fold_results[0]:
        results["counted_by"] = per_fold_results[0]["counted_by"]
    results["each_fold"] = {
        name: [fold_results[name] for fold_results in per_fold_results] for name in names
    }
    if per_member_outputs:
        results["over_seeds"] = {}
        for name in names:
            values = [
                outputs.compute_statistics(name, tokenizer).total for outputs in per_member_outputs
            ]
            results["over_seeds"][name] = SeedSummary.from_values(name, values)._asdict()

    for name, values in results["each_fold"].items():
        log.info(
            f"{name} over all folds: {summary.format_metric(name, results[name])}; "
            f"per fold {' '.join(summary.format_metric(name, value) for value in values)}"
        )
    return results


def _select_group(arguments: TrainArguments, group: str) -> TrainArguments:
    """Returns `arguments` with `group` in place of `{}` in each path and column."""
    values: dict[str, Any] = {
        name: groups.fill_pattern(value, group)
        for name, value in vars(arguments).items()
        if name != "experiment"
    }
    values["columns"] = groups.fill_columns(parse_columns(arguments.columns), group)
    return dataclasses.replace(arguments, **values)


def _validate_group_files(arguments: TrainArguments, names: Sequence[str]) -> None:
    """Raises `UserError` unless a pattern for dev or test has a file for every group."""
    for split_name, pattern in (("dev", arguments.dev), ("test", arguments.test)):
        if not (isinstance(pattern, str | os.PathLike) and groups.is_pattern(pattern)):
            continue
        missing_names = set(names) - set(groups.find_group_files(pattern))
        if missing_names:
            name = min(missing_names)
            path = groups.fill_pattern(pattern, name)
            raise UserError(f"the group {name} has no {split_name} file {path}")


def _summarize_groups(
    results_by_group: Mapping[str, Results], metric_names: Sequence[str]
) -> Results:
    """Returns the metrics that all groups have, for each group and as their mean."""
    all_results = list(results_by_group.values())
    shared_names = [
        name for name in metric_names if all(name in results for results in all_results)
    ]
    metrics_by_group = {
        group: {name: results[name] for name in ("count", *shared_names)}
        for group, results in results_by_group.items()
    }
    return {"split": all_results[0]["split"], **summary.add_group_mean(metrics_by_group)}


def _create_reusable_arguments(
    experiment: ExperimentLike, arguments: Mapping[str, Any]
) -> TrainArguments:
    """Returns `arguments` with each iterator as a list, since every run reads the splits."""
    values: dict[str, Any] = {
        name: list(value) if isinstance(value, Iterator) else value
        for name, value in arguments.items()
    }
    return TrainArguments(experiment=experiment, **values)


def _create_spec_without_variables(arguments: TrainArguments) -> TrainSpec:
    spec = arguments.create_spec()
    spec.release_init_variables()
    return spec


def _train_run(arguments: TrainArguments) -> BaseRun:
    jax.clear_caches()  # Otherwise every run's compiled programs would stay in memory.
    return api.train(**vars(arguments))


def _open_parent_directory(workdir: PathLike) -> RunDirectory:
    """Returns the directory for several runs. It must be new, empty, or hold such runs."""
    if jax.process_count() > 1:
        raise UserError("--sweep, --folds and groups require one host; remove --distributed")
    directory = RunDirectory(workdir)
    if directory.has_run():
        raise UserError(
            f"{directory} holds one run; --sweep, --folds and groups require another --workdir"
        )
    has_runs = directory.read_group_names() or any(
        subdirectory.list_runs() for subdirectory in directory.list_subdirectories()
    )
    if not has_runs:
        directory.validate_workdir()
    return directory


def _validate_same_schedule(directory: RunDirectory, specs: Mapping[str, TrainSpec]) -> None:
    """Raises `RunMismatchError` if some runs would resume with a changed schedule, and others not.

    Args:
        directory: The parent of the runs.
        specs: What the command requests, by the name of the subdirectory.
    """
    started_runs = {
        name: [run for run in directory.get_subdirectory(name).list_runs() if run.has_checkpoint()]
        for name in specs
    }
    if all(started_runs.values()):
        return
    for name, spec in specs.items():
        for run_directory in started_runs[name]:
            saved = read_metadata(run_directory)
            saved_values = flatten_settings(saved.settings)
            values = flatten_settings(spec.apply_auto_overrides(saved.choice).settings)
            values["train.horizon"] = (
                values["train.horizon"] or values["train.steps"] or saved_values["train.steps"]
            )
            for path in SCHEDULE_PATHS:
                if values[path] not in (None, saved_values[path]):
                    difference = describe_difference(path, saved_values[path], values[path])
                    raise RunMismatchError(
                        directory, f"{difference}, which new runs would not be comparable with"
                    )
