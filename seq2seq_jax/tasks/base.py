"""The interface of a task. Training, the subcommands and the reports use nothing else of it.

A task provides a `Dataset`, a subclass of `RunMetadata`, a subclass of `BaseRun`, and the functions
that are listed in `Task`.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from seq2seq_jax.config import Settings
from seq2seq_jax.data.batching import BatchConfig, BatchSource, DatasetSize
from seq2seq_jax.data.profile import DataProfile
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.data.splits import Hashes
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import Experiment
from seq2seq_jax.log import log
from seq2seq_jax.metrics.custom import MetricInput
from seq2seq_jax.metrics.error_analysis import AlignedError, Confusion
from seq2seq_jax.metrics.example_results import ExampleResults, ScoredExample
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.runs.base import BaseRun, RawSplit, Split
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.fingerprint import CodeFingerprint
from seq2seq_jax.runs.metadata import RunMetadata
from seq2seq_jax.runs.results import Results

# The data as the user passes it, by split name: "train", and optionally "dev" and "test".
type RawSplits = Mapping[str, RawSplit]

# Each task uses its own subclass for these, and receives back only what it created.
type TaskRun = Any
type TaskMetadata = Any


class ReverseTranslator(Protocol):
    """What back-translation requires of the command that trains the forward run."""

    @property
    def directory(self) -> RunDirectory:
        """Where the translations are saved."""

    def load_run(self) -> TaskRun:
        """Returns the run that translates targets to sources, and trains it first if necessary."""

    def validate_can_translate(self) -> None:
        """Raises `UserError` if the forward run is resumed, so that its data must not change."""


class Dataset(Protocol):
    """The training data of one task.

    The constructor reads the raw splits and holds out dev and test. Training then calls these
    methods, in this order:

    1. `add_teacher_outputs`, for knowledge distillation, or `add_back_translations`.
    2. `compute_profile`, if the experiment chooses its model from the data.
    3. `prepare`, which sets the attributes below.
    4. `build_metadata` and, when resuming, `compute_fingerprints`.
    5. `restore_preprocessing`, and finally `make_batches`.

    Attributes:
        held_out: The dev split and any test split, in the form that the task's run evaluates.
        metrics: The metrics in `train.metrics` that apply to this data.
        train_hashes: Sorted hashes of the training data, to detect overlap with a test set.
        size: The size of the train split, from which the default number of steps is derived.
    """

    held_out: dict[str, Split]
    metrics: tuple[str, ...]
    train_hashes: Hashes
    size: DatasetSize

    def add_teacher_outputs(
        self, teacher: TaskRun, unlabelled_sources: RawSplit | None, options: ReadOptions
    ) -> None:
        """Extends the train split with the predictions of `teacher`.

        Args:
            teacher: The run to distill.
            unlabelled_sources: The sources to predict. If None, they are derived from train.
            options: How to read `unlabelled_sources`.
        """
        raise UserError("--teacher requires examples with a source and a text target")

    def add_back_translations(
        self, monolingual: RawSplit, options: ReadOptions, translator: ReverseTranslator
    ) -> None:
        """Extends the train split with a synthetic source for each line of `monolingual`."""
        raise NotImplementedError

    def write_reversed_splits(self, directory: Path) -> dict[str, Path]:
        """Writes each split with its sources and targets swapped, and returns the files by name."""
        raise NotImplementedError

    def compute_profile(self) -> DataProfile:
        """Returns the statistics of the train split from which an experiment chooses its model."""

    def prepare(self, settings: Settings, model: Seq2Seq) -> None:
        """Fits the preprocessing, such as vocabularies or scaling, and encodes data for `model`."""

    def build_metadata(self, **common_fields: Any) -> RunMetadata:
        """Returns the metadata of a new run: the fitted preprocessing, plus `common_fields`."""

    def compute_fingerprints(self, saved_metadata: TaskMetadata) -> dict[str, str]:
        """Returns a hash of each split, as the run with `saved_metadata` would have read it."""

    def restore_preprocessing(self, saved_metadata: TaskMetadata) -> None:
        """Switches to the vocabularies or scaling on which a saved run's parameters depend."""

    def make_batches(self, batch_config: BatchConfig) -> BatchSource:
        """Returns the training batches."""

    def serialize_split(self, split_name: str) -> tuple[str, str]:
        """Returns the file name and the content under which a held-out split is saved."""

    def get_lookup_examples(self) -> Sequence[Any]:
        """Returns the examples for a lookup table, which a run keeps if it improves on dev."""
        return ()

    def make_dummy_outputs(self) -> tuple[MetricInput, MetricInput]:
        """Returns deterministic outputs and references, on which to fingerprint a custom metric."""

    def fingerprint_user_code(self) -> CodeFingerprint:
        """Returns a fingerprint of the user's reward and augmentation functions on this data."""
        return {}

    def compute_reward(self, example_index: int, token_ids: Sequence[int]) -> float:
        """Returns the reward of a sampled output for a training example, for minimum risk."""
        raise NotImplementedError

    def log_summary(self) -> None:
        """Logs how the data was read, so that a misread file is noticed before training starts."""


def count_steps_per_epoch(batches: BatchSource, size: DatasetSize) -> int:
    """Returns the number of steps in one pass of `batches` over a train split of that `size`."""
    return round(size.example_count / batches.get_examples_per_step(exact=True))


class CommandInput(NamedTuple):
    """The input of the subcommands `predict`, `sample` and `score`.

    Attributes:
        file: The value of `--input`. None means standard input.
        layout: The flags that describe how to read a table.
        terminal_lines: If standard input is a terminal, an iterator that prompts for each line.
    """

    file: str | None
    layout: dict[str, Any]
    terminal_lines: Iterator[str] | None = None

    def get_path(self) -> str:
        """Returns the path from which to read the entire input. Standard input is "-"."""
        if self.terminal_lines:
            log.info("enter lines in the format of the training file, then press Ctrl-D")
        return self.file or "-"


class ChartLine(NamedTuple):
    """One line of a chart in the report. Lines with the same `name` have the same color."""

    name: str
    xs: Sequence[float]
    ys: Sequence[float]


class TagErrors(NamedTuple):
    """The number of errors among all occurrences of a source feature or of a target label."""

    tag: str
    error_count: int
    total_count: int


class AttentionSection(NamedTuple):
    """The attention weights of one test example, with a label for each row and each column."""

    example: ScoredExample
    is_correct: bool
    weights: Float[np.ndarray, "output source"]
    output_labels: Sequence[str]
    source_labels: Sequence[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportSections:
    """The task-specific content of the HTML report. Empty sections are omitted from the page.

    Attributes:
        unit: What `results["count"]` counts, as a singular noun such as "source" or "window".
        baselines: The metrics of each method, starting with "model".
        sample: A sample from a language model.
        error_count: The number of outputs that match no reference.
        worst_errors: The outputs with the highest error rates.
        confusions: The most frequent edits, each with its frequency.
        tag_errors: The features or labels with the most errors.
        attention_maps: The attention weights of a few examples.
        forecast_charts: The lines of each forecast chart, by title.
        forecast_count: The number of forecasts, including those that have no chart.
    """

    unit: str
    baselines: Mapping[str, Mapping[str, float]] = dataclasses.field(default_factory=dict)
    sample: str = ""
    error_count: int = 0
    worst_errors: Sequence[AlignedError] = ()
    confusions: Sequence[tuple[Confusion, int]] = ()
    tag_errors: Sequence[TagErrors] = ()
    attention_maps: Sequence[AttentionSection] = ()
    forecast_charts: Mapping[str, Sequence[ChartLine]] = dataclasses.field(default_factory=dict)
    forecast_count: int = 0


type SettingsValidator = Callable[[Settings, Seq2Seq, Experiment], None]
type EnsembleFactory = Callable[
    [RunDirectory, TaskMetadata, Experiment, Sequence[TaskRun]], BaseRun
]
type ReportBuilder = Callable[
    [TaskRun, Results, ExampleResults, PathLike | None, Mapping[str, Any]], ReportSections
]
type ExternalOutputsReader = Callable[
    [Settings, PathLike, PathLike | list[ScoredExample], Mapping[str, Any]],
    tuple[RunMetadata, ExampleResults],
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """The implementation of one value of `data.form`, from its files to its predictions.

    Attributes:
        purpose: A verb phrase for error messages, as in "a run that forecasts".
        setting_paths: The settings that this task uses, among those that some task does not.
        flag_names: The same for the flags of the subcommands.
        pretrained_only_settings: The settings that apply only to a run that descends from a
            pretrained checkpoint, each with a description of that requirement.
        metadata_type: The subclass of `RunMetadata` that its run directories contain.
        validate_settings: `(settings, model, experiment)` raises `UserError` if they do not suit
            the task.
        read_dataset: `(raw_splits, read_options, settings, experiment, init_run, cache_dir)`
            returns the dataset. `init_run` is the run to fine-tune, or None.
        create_run: `(directory, metadata, experiment)` returns a run without variables.
        create_ensemble: `(directory, metadata, experiment, member_runs)` returns the run of a
            heterogeneous ensemble. None if the task does not support `--ensemble`.
        predict: `(run, command_input, **flags)` yields the text to print, as soon as it is ready.
        sample: The same for the `sample` subcommand.
        score: `(run, command_input)` yields the log-probability of each example.
        log_summary: `(run, test_split, example_results, load_flags)` logs the results after
            training. `load_flags` are the command-line flags that load the run.
        build_report_sections: `(run, results, example_results, test_file, layout)` returns the
            task's content for the HTML report. `test_file` is None for the run's own test split.
        read_external_outputs: `(settings, outputs_file, test_data, layout)` matches the outputs of
            an external system with a test file or with a run's examples. It returns them with the
            metadata by which to score them. None if the task does not support output files.
    """

    purpose: str
    setting_paths: tuple[str, ...]
    flag_names: tuple[str, ...]
    pretrained_only_settings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    metadata_type: type[RunMetadata]
    validate_settings: SettingsValidator
    read_dataset: Callable[
        [RawSplits, ReadOptions, Settings, Experiment, TaskRun, PathLike | None], Dataset
    ]
    create_run: Callable[[RunDirectory, TaskMetadata, Experiment], BaseRun]
    create_ensemble: EnsembleFactory | None = None
    predict: Callable[..., Iterable[str]]
    sample: Callable[..., Iterable[str]]
    score: Callable[[TaskRun, CommandInput], Iterable[float]]
    log_summary: Callable[[TaskRun, Split, ExampleResults, list[str]], None]
    build_report_sections: ReportBuilder
    read_external_outputs: ExternalOutputsReader | None = None
