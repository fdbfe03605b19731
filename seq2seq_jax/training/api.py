"""The `train` function: it validates its arguments, reads the data, and runs a `Job`."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import msgspec

from seq2seq_jax.config import DataSettings, format_setting
from seq2seq_jax.data import groups
from seq2seq_jax.data.corpora import is_corpus_list, list_corpus_data, validate_known_languages
from seq2seq_jax.data.profile import DataProfile
from seq2seq_jax.data.readers.options import ColumnSpec, ReadOptions, parse_columns
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import ExperimentLike
from seq2seq_jax.key_values import parse_key_values
from seq2seq_jax.log import log, mute_logs
from seq2seq_jax.runs import staging
from seq2seq_jax.runs.base import BaseRun, RawSplit
from seq2seq_jax.runs.directory import SPLITS_DIRECTORY, RunDirectory
from seq2seq_jax.runs.metadata import read_metadata
from seq2seq_jax.tasks.base import Dataset, RawSplits
from seq2seq_jax.tasks.registry import DefaultRun, get_task, validate_run_type
from seq2seq_jax.training import multihost
from seq2seq_jax.training.finetuning import load_or_import_run
from seq2seq_jax.training.job import Job
from seq2seq_jax.training.reverse_run import ReverseRunProvider, validate_back_translation
from seq2seq_jax.training.spec import AutoConfig, TrainSpec


def train[RunType: BaseRun = DefaultRun](
    experiment: ExperimentLike = None,
    *,
    workdir: PathLike | None = None,
    train: RawSplit | None = None,
    dev: RawSplit | None = None,
    test: RawSplit | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int | None = None,
    seeds: int | None = None,
    ensemble: int | None = None,
    joint: bool = False,
    teacher: PathLike | None = None,
    unlabelled: RawSplit | None = None,
    monolingual: RawSplit | None = None,
    reverse: PathLike | None = None,
    init_from: PathLike | None = None,
    overwrite: bool = False,
    tokens: Mapping[str, str] | str | None = None,
    columns: ColumnSpec | str | None = None,
    header: bool | None = None,
    encoding: str = "utf-8",
    media_dir: PathLike | None = None,
    data_dir: PathLike | None = None,
    cache_dir: PathLike | None = None,
    profile: PathLike | None = None,
    kind: type[RunType] | None = None,
) -> RunType:
    """Trains a model and evaluates it on the test split. It resumes a run that `workdir` holds.

    Args:
        experiment: A name such as `"g2p"`, the path of an experiment file, or an `Experiment`.
            The default is a general-purpose experiment.
        workdir: The run directory. The default is in `runs/`, named for the experiment and data.
        train: The training split, which replaces the experiment's data: a file, a list as in
            `Splits`, a DataFrame, a list of dictionaries, or a list of `Corpus`.
        dev: The validation split, which selects the best checkpoint. By default it is held out
            from `train`.
        test: The split to evaluate after training. By default it is held out too, if `dev` is.
        settings: Overrides of the experiment's settings, such as `{"train.steps": 500}`.
        seed: Seeds the initial parameters, dropout, scheduled sampling and the order of examples.
        seeds: Trains this many seeds at once, for a confidence interval and an ensemble.
        ensemble: Trains a heterogeneous ensemble of this size, and tunes its weights on dev.
        joint: Trains one model on several groups, with the group as an input feature. The groups
            are the names of the corpora, the matches of `{}` in the file names, or the column that
            `columns` calls `"group"`.
        teacher: A run or an ensemble to distill. Its predictions are added to the training data.
        unlabelled: The sources for `teacher` to label, as a file or a list. By default they are
            synthesized from the training words or, for longer texts, are the training sources.
        monolingual: Text in the target language, as a file or a list, for tagged back-translation.
            A reverse model translates it, and the synthetic pairs are added to the training data.
        reverse: The run or pretrained checkpoint that translates `monolingual`. By default one is
            trained first, on the swapped pairs, in a subdirectory of `workdir`.
        init_from: A run to fine-tune, or a pretrained checkpoint's hub name or directory.
        overwrite: Trains from scratch even if `workdir` holds a run, and replaces that run once
            the new one has finished.
        tokens: How to tokenize each side, such as `{"source": "char", "target": "word"}`.
        columns: The table column for each role, such as `{"source": "lemma"}`.
        header: Whether a table's first row names its columns. By default that is detected.
        encoding: The encoding of files that have no byte-order mark.
        media_dir: The directory of a table's audio or image files. The default is the table's.
        data_dir: The directory in which public datasets are cached.
        cache_dir: A directory or a gs:// URL that keeps the examples and their token ids, for later
            commands and other hosts. By default, a large corpus is kept in the user's cache.
        profile: A directory for a profiler trace of some early steps.
        kind: The expected return type, `Run` or `Forecaster`. It informs a type checker, and the
            other type raises an error.

    Returns:
        The best checkpoint with its `results`, or the ensemble of several seeds or members. That
        is a `Run` or, for time series, a `Forecaster`.

    Raises:
        UserError: An argument, a setting or a file is invalid; `workdir` holds a run with other
            data or settings; or training diverged.

    Example:
        `train("g2p", train="lexicon.tsv", seeds=3).predict(["chat"])`
    """
    arguments = TrainArguments(
        experiment=experiment,
        workdir=workdir,
        train=train,
        dev=dev,
        test=test,
        settings=settings,
        seed=seed,
        seeds=seeds,
        ensemble=ensemble,
        joint=joint,
        teacher=teacher,
        unlabelled=unlabelled,
        monolingual=monolingual,
        reverse=reverse,
        init_from=init_from,
        overwrite=overwrite,
        tokens=tokens,
        columns=columns,
        header=header,
        encoding=encoding,
        media_dir=media_dir,
        data_dir=data_dir,
        cache_dir=cache_dir,
    )
    with multihost.share_errors():
        job = create_job(arguments)
        validate_run_type(job.untrained_run, kind)
        run, example_results = job.train(overwrite=overwrite, profile_directory=profile)
    if multihost.is_coordinator():
        load_flags = [f"--workdir={job.directory}"]
        if run.metadata.own_parts and isinstance(experiment, str | os.PathLike):
            load_flags.append(f"--experiment={experiment}")
        test_split = job.dataset.held_out[run.results["split"]]
        get_task(run.settings).log_summary(run, test_split, example_results, load_flags)
    return cast(RunType, run)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainArguments:
    """The arguments of `train`, which documents them."""

    experiment: ExperimentLike = None
    workdir: PathLike | None = None
    train: RawSplit | None = None
    dev: RawSplit | None = None
    test: RawSplit | None = None
    settings: Mapping[str, Any] | None = None
    seed: int | None = None
    seeds: int | None = None
    ensemble: int | None = None
    joint: bool = False
    teacher: PathLike | None = None
    unlabelled: RawSplit | None = None
    monolingual: RawSplit | None = None
    reverse: PathLike | None = None
    init_from: PathLike | None = None
    overwrite: bool = False
    tokens: Mapping[str, str] | str | None = None
    columns: ColumnSpec | str | None = None
    header: bool | None = None
    encoding: str = "utf-8"
    media_dir: PathLike | None = None
    data_dir: PathLike | None = None
    cache_dir: PathLike | None = None
    profile: PathLike | None = None
    kind: type[BaseRun] | None = None

    @property
    def raw_splits(self) -> RawSplits:
        """The splits that the user passed, by name."""
        raw_splits = {"train": self.train, "dev": self.dev, "test": self.test}
        return {name: raw_split for name, raw_split in raw_splits.items() if raw_split is not None}

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(parse_columns(self.columns), self.header, self.encoding, self.media_dir)

    def create_spec(self) -> TrainSpec:
        return TrainSpec.from_arguments(
            self.experiment,
            train=self.train,
            settings=self.settings,
            seed=self.seed,
            seeds=self.seeds,
            ensemble=self.ensemble,
            joint=self.joint,
            teacher=self.teacher,
            init_from=self.init_from,
            tokens=self.tokens,
            columns=self.columns,
        )


def validate_training(arguments: TrainArguments) -> None:
    """Raises what `train` would raise before its first step. It writes and logs nothing.

    A command that trains several runs calls this for each before it trains any.
    """
    if arguments.teacher:
        # Labeling by the teacher is too slow to do twice, so the saved run is not compared.
        arguments = dataclasses.replace(arguments, teacher=None, unlabelled=None, overwrite=True)
    if arguments.monolingual is not None:  # The same holds for back-translation.
        validate_back_translation(arguments, arguments.create_spec())
        settings = parse_key_values("settings", arguments.settings, "=")
        # The corpus weights include that of the synthetic pairs.
        settings |= {"data.corpus_weights": (), "data.corpus_temperature": None}
        arguments = dataclasses.replace(
            arguments, monolingual=None, reverse=None, overwrite=True, settings=settings
        )
    with mute_logs():
        create_job(arguments).validate(arguments.overwrite)


def create_job(arguments: TrainArguments) -> Job:
    """Validates the settings, reads the data, and lets the experiment choose its model."""
    spec = arguments.create_spec()
    if arguments.unlabelled is not None and not arguments.teacher:
        raise UserError("--unlabelled requires --teacher")
    validate_back_translation(arguments, spec)
    suffix = None if arguments.monolingual is None else "backtranslated"
    workdir = spec.get_default_workdir(suffix) if arguments.workdir is None else arguments.workdir
    multihost.run_on_coordinator(lambda: RunDirectory(workdir).validate_workdir(), None)
    directory = RunDirectory(workdir, download=False)

    teacher = None
    if arguments.teacher:
        teacher = load_or_import_run("--teacher", arguments.teacher, arguments.experiment)
    _validate_corpora(arguments, spec.settings.data)
    if arguments.overwrite:
        input_runs = [run for run in (spec.init_run, teacher) if run]
        _validate_inputs_survive(input_runs, arguments.raw_splits, directory)
    dataset = _read_dataset(arguments, spec, teacher)
    if arguments.monolingual is not None:
        translator = ReverseRunProvider(arguments, spec, dataset, directory, create_job)
        dataset.add_back_translations(arguments.monolingual, arguments.read_options, translator)

    def configure_run() -> AutoConfig:
        is_resumed = not arguments.overwrite and directory.has_checkpoint()
        auto_config = _select_auto_config(spec, dataset, directory if is_resumed else None)
        saved_settings = read_metadata(directory).settings if is_resumed else None
        spec.validate_settings_used(auto_config, saved_settings)
        return auto_config

    auto_config = multihost.run_on_coordinator(configure_run, AutoConfig)
    return Job(spec, auto_config, dataset, directory, user_split_names=set(arguments.raw_splits))


def _validate_corpora(arguments: TrainArguments, data: DataSettings) -> None:
    if data.form != "pairs" and any(map(is_corpus_list, arguments.raw_splits.values())):
        raise UserError(f"named or several corpora require data.form=pairs, not {data.form}")
    if data.joint and arguments.init_from is None:
        validate_known_languages(arguments.raw_splits)
    for train_data in list_corpus_data(arguments.train):
        groups.validate_disjoint_files(train_data, *list_corpus_data(arguments.dev, arguments.test))


def _validate_inputs_survive(
    input_runs: list[BaseRun], raw_splits: RawSplits, directory: RunDirectory
) -> None:
    """Raises `UserError` if overwriting `directory` would delete one of the command's inputs."""
    for run in input_runs:
        if run.directory.location.is_relative_to(directory.location):
            raise UserError(f"--overwrite would delete {run.directory}; choose another --workdir")
    named_data = [
        (name, data) for name, split in raw_splits.items() for data in list_corpus_data(split)
    ]
    for name, raw_split in named_data:
        if not isinstance(raw_split, str | os.PathLike):
            continue
        path = Path(raw_split).expanduser().resolve()
        is_saved_split = SPLITS_DIRECTORY in (path.name, path.parent.name)
        if is_saved_split and path.is_relative_to(directory.location):
            raise UserError(
                f"--overwrite would delete --{name}={raw_split}; copy it out of {directory}"
            )


def _read_dataset(arguments: TrainArguments, spec: TrainSpec, teacher: BaseRun | None) -> Dataset:
    """Reads the user's splits, any that the experiment supplies, and the teacher's predictions."""
    raw_splits = arguments.raw_splits
    read_options = arguments.read_options
    has_file = any(
        isinstance(raw_split, str | os.PathLike)
        for raw_split in list_corpus_data(
            *raw_splits.values(), arguments.unlabelled, arguments.monolingual
        )
    )
    if "train" in raw_splits and not has_file:
        read_options.validate_no_encoding()

    settings = spec.settings
    experiment = spec.experiment.bind_custom_settings(settings.own)
    if "train" not in raw_splits:
        default_data = experiment.load_default_data(settings.data.seed, arguments.data_dir)
        if settings.data.folds:  # Each fold of train is the test split in turn.
            default_data = default_data._replace(test=None)
        raw_splits = {
            name: raw_split
            for name, raw_split in {**default_data._asdict(), **raw_splits}.items()
            if raw_split is not None
        }

    task = get_task(settings)
    dataset = task.read_dataset(
        raw_splits, read_options, settings, experiment, spec.init_run, arguments.cache_dir
    )
    if teacher:
        dataset.add_teacher_outputs(teacher, arguments.unlabelled, read_options)
    return dataset


def _select_auto_config(
    spec: TrainSpec, dataset: Dataset, resumed_directory: RunDirectory | None
) -> AutoConfig:
    """Returns the experiment's selection for `dataset`, or the saved one if a run is resumed."""
    profile = dataset.compute_profile() if spec.experiment.choose or spec.ensemble_size else None
    member_overrides = spec.choose_member_overrides(profile) if spec.ensemble_size else ()

    def choose_overrides() -> dict[str, Any]:
        if member_overrides:
            return {path: value for path, value in member_overrides[0].items() if path != "seed"}
        return spec.choose_auto_overrides(profile)

    if resumed_directory is None:
        overrides = choose_overrides()
        reason = _explain_selection(spec, overrides, profile) if overrides and profile else ""
        return AutoConfig(overrides, reason, member_overrides)

    saved = read_metadata(resumed_directory)
    if staging.is_resumable(resumed_directory):  # The command may be resuming an `--overwrite`.
        pending = read_metadata(resumed_directory.get_pending())
        if msgspec.json.encode(pending.choice) == msgspec.json.encode(choose_overrides()):
            saved = pending
    all_members = (*saved.members, *member_overrides[len(saved.members) :])
    return AutoConfig(saved.choice, saved.reason, all_members[: spec.ensemble_size])


def _explain_selection(spec: TrainSpec, overrides: dict[str, Any], profile: DataProfile) -> str:
    """Logs the selected `overrides`, and returns a short sentence about them."""
    assignments = " ".join(f"{path}={format_setting(value)}" for path, value in overrides.items())
    log.info(f"for {profile}, the experiment chooses {assignments}")
    highlights = [spec.apply_auto_overrides(overrides).settings.model.display_name]
    if overrides.get("data.new_stems"):
        highlights.append("synthetic stems")
    if overrides.get("train.steps"):
        highlights.append(f"{overrides['train.steps']:,} steps")
    return f"chosen for {profile}: {', '.join(highlights)}"
