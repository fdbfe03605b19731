"""Resolves the arguments of `compare` to evaluated systems: runs, folds, groups or output files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from seq2seq_jax.data import groups
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import find_experiment
from seq2seq_jax.log import log
from seq2seq_jax.metrics.example_results import ExampleResults
from seq2seq_jax.report.evaluation import EvaluationRequest
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.metadata import RunMetadata, read_metadata
from seq2seq_jax.runs.results import read_results
from seq2seq_jax.tasks.registry import read_task_metadata


class System(NamedTuple):
    """The test results behind one row of a comparison.

    Attributes:
        name: The name of the row.
        run_metadata: The metadata of each run: one per fold or group, and otherwise only one.
        example_results: The results over all folds or groups. With seeds, those of the ensemble.
        seed_results: The same for each seed. For a single seed, it is `[example_results]`.
        seen_count: The number of test examples that are in the training data. None if unknown.
        is_run: False for an output file.
    """

    name: str
    run_metadata: list[RunMetadata]
    example_results: ExampleResults
    seed_results: list[ExampleResults]
    seen_count: int | None
    is_run: bool = True

    @property
    def metadata(self) -> RunMetadata:
        """The metadata of the first run."""
        return self.run_metadata[0]


class _SystemLocation(NamedTuple):
    """The run directories of one system, each with the name of its group or with ""."""

    name: str
    group_by_directory: dict[RunDirectory, str]


def load_systems(
    paths: Iterable[PathLike] | Mapping[str, PathLike], request: EvaluationRequest
) -> list[System]:
    """Evaluates the systems at `paths`, and returns them in that order.

    Args:
        paths: Run directories, directories of runs, or output files. Each may have a name, as its
            key in a mapping or in the form "NAME=PATH".
        request: The test data and options.
    """
    named_paths: list[tuple[str, PathLike]]
    if isinstance(paths, Mapping):
        named_paths = list(paths.items())
    else:
        named_paths = [_parse_name(path) for path in paths]

    # Load the runs first, since output files are matched with the examples of the first run.
    systems_by_index: dict[int, list[System]] = {}
    for index, (name, path) in enumerate(named_paths):
        if groups.is_pattern(path) or os.path.isfile(os.path.expanduser(path)):
            continue
        locations = list(_find_systems(RunDirectory(path), request.test_file))
        if name and len(locations) > 1:
            raise UserError(f"{path} contains several runs, so it cannot have the one name {name}")
        systems_by_index[index] = [
            _load_runs(name or location.name, location.group_by_directory, request)
            for location in locations
        ]
    run_systems = [system for systems in systems_by_index.values() for system in systems]

    all_systems = []
    for index, (name, path) in enumerate(named_paths):
        if index in systems_by_index:
            all_systems += systems_by_index[index]
        else:
            all_systems.append(
                _load_output_file(name or os.fspath(path), path, run_systems, request)
            )
    return all_systems


def _parse_name(argument: PathLike) -> tuple[str, PathLike]:
    """Splits "NAME=PATH". The name is "" if `argument` is only a path."""
    name, separator, path = os.fspath(argument).partition("=")
    # The directory names of a sweep contain "=" too.
    is_path = "/" in name or os.path.exists(os.path.expanduser(argument))
    if separator and not is_path:
        return name, path
    return "", argument


def _find_systems(
    directory: RunDirectory, test_file: PathLike | None, skip_unfinished: bool = False
) -> Iterator[_SystemLocation]:
    """Yields the system in `directory` or, if it only contains systems, each of those."""
    group_names = directory.read_group_names()
    # With a test file, folds are separate systems. So are groups, unless the file is a pattern.
    fold_count = 0 if test_file else _count_folds(directory)
    if group_names and (not test_file or groups.is_pattern(test_file)):
        group_by_directory = {directory.get_subdirectory(name): name for name in group_names}
    elif fold_count:
        fold_names = [f"fold_{fold}" for fold in range(1, fold_count + 1)]
        group_by_directory = {directory.get_subdirectory(name): "" for name in fold_names}
    else:
        children = [child for child in directory.list_subdirectories() if child.list_runs()]
        if children and not directory.has_run():
            for child in children:
                yield from _find_systems(child, test_file, skip_unfinished=True)
            return
        group_by_directory = {directory: ""}

    if skip_unfinished and not all(map(read_results, group_by_directory)):
        log.warning(f"skipping {directory}, which has not finished")
        return
    if len(group_by_directory) > 1 and not all(run.has_run() for run in group_by_directory):
        job = "training of the groups" if group_names else "cross-validation"
        raise UserError(f"the {job} in {directory} has not finished; resume it")
    yield _SystemLocation(directory.name, group_by_directory)


def _count_folds(directory: RunDirectory) -> int:
    """Returns the number of folds of the cross-validation in `directory`, or 0 if it is none."""
    runs = directory.list_runs()
    if directory.has_run() or not runs or not runs[0].location.name.startswith("fold_"):
        return 0
    return read_metadata(runs[0]).settings.data.folds


def _load_runs(
    name: str, group_by_directory: Mapping[RunDirectory, str], request: EvaluationRequest
) -> System:
    """Returns the system that pools the results of one or more runs."""
    evaluations_by_run = [
        request.evaluate_group_run(directory, group) if group else request.evaluate_run(directory)
        for directory, group in group_by_directory.items()
    ]
    run_metadata = [read_task_metadata(directory) for directory in group_by_directory]
    # Each run has its own evaluation first, and then one per seed. Pool them by position.
    example_results, *seed_results = [
        ExampleResults.concatenate([evaluation.example_results for evaluation in evaluations])
        for evaluations in zip(*evaluations_by_run, strict=False)
    ]
    overlaps = [
        run_metadata[0].get_overlap(evaluations[0].results) for evaluations in evaluations_by_run
    ]
    seen_counts = [overlap["seen"] for overlap in overlaps if overlap]
    return System(
        name=name,
        run_metadata=run_metadata,
        example_results=example_results,
        seed_results=seed_results or [example_results],
        seen_count=sum(seen_counts) if len(seen_counts) == len(overlaps) else None,
    )


def _load_output_file(
    name: str, path: PathLike, run_systems: Sequence[System], request: EvaluationRequest
) -> System:
    if run_systems:
        settings = run_systems[0].metadata.settings
        run_results = run_systems[0].example_results
    else:
        _, experiment = find_experiment(request.experiment)
        settings = experiment.settings
        run_results = None
    metadata, example_results = request.read_output_file(path, settings, run_results)
    # The system's training data is unknown. Report that only if a run needs the `seen` column.
    has_seen_column = any(system.seen_count != 0 for system in run_systems)
    return System(
        name=name,
        run_metadata=[metadata],
        example_results=example_results,
        seed_results=[example_results],
        seen_count=None if has_seen_column else 0,
        is_run=False,
    )
