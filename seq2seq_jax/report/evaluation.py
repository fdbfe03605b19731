"""Gets the test results of a saved run or of an output file, for comparisons and reports."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from seq2seq_jax.config import Settings
from seq2seq_jax.data import groups
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import ExperimentLike, find_experiment
from seq2seq_jax.log import log
from seq2seq_jax.metrics import summary
from seq2seq_jax.metrics.example_results import ExampleResults
from seq2seq_jax.metrics.sequence import select_applicable_metrics
from seq2seq_jax.runs.checkpoints import CheckpointManager
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.metadata import RunMetadata, find_split_file, read_metadata
from seq2seq_jax.runs.results import Results, read_results, read_test_outputs
from seq2seq_jax.tasks.registry import get_task, load, validate_task_flags


class Evaluation(NamedTuple):
    """The results of one model on one test set."""

    results: Results
    example_results: ExampleResults


@dataclasses.dataclass(frozen=True)
class EvaluationRequest:
    """The test data and the options with which systems are evaluated.

    Attributes:
        test_file: The test data. If None, each run is evaluated on its own test split.
        layout: The flags that describe how to read `test_file` and any output file.
        options: The other flags of `evaluate`, such as `beam`.
        experiment: The experiment that defines any custom code of the runs.
    """

    test_file: PathLike | None = None
    layout: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    experiment: ExperimentLike = None

    def evaluate_run(self, directory: RunDirectory) -> list[Evaluation]:
        """Returns the evaluation of a run, followed by that of each of its seeds.

        The saved results are reused if they are intact and there is no `test_file` or option.

        Raises:
            UserError: If the run has no test data, or lacks its best checkpoint.
        """
        metadata = read_metadata(directory)
        validate_task_flags(metadata.settings, self.options)
        saved_results = read_results(directory)
        if not saved_results and not self.test_file:
            if metadata.is_imported:
                raise UserError(f"the run in {directory} was imported; pass --test=FILE")
            raise UserError(
                f"the run in {directory} has not finished; resume it, or pass --test=FILE"
            )

        can_reuse_results = not self.test_file and not self.options
        directories = [directory, *map(directory.get_seed_directory, metadata.seeds)]
        for model_directory in directory.list_members(metadata) or directories:
            if model_directory.has_checkpoint():
                CheckpointManager(model_directory).validate_best_checkpoint()
            elif can_reuse_results:
                log.warning(f"{model_directory} has no checkpoint; using its saved results")

        if can_reuse_results:
            saved_evaluations = list(filter(None, map(_read_saved_evaluation, directories)))
            if len(saved_evaluations) == len(directories):
                return saved_evaluations

        test_file = self.test_file or find_split_file(directory, saved_results["split"])
        if not test_file:
            raise UserError(f"the run in {directory} has no saved test split; pass --test=FILE")
        # `layout` does not describe a saved split.
        options = {**self.options, **self.layout} if self.test_file else self.options
        run = load(directory.name, self.experiment)
        runs = [run, *run.members] if metadata.seeds else [run]
        return [Evaluation(*model_run.evaluate_file(test_file, **options)) for model_run in runs]

    def evaluate_group_run(self, directory: RunDirectory, group: str) -> list[Evaluation]:
        """Returns `evaluate_run` on the test file of `group`, with the examples labeled by it."""
        request = dataclasses.replace(self, test_file=groups.fill_pattern(self.test_file, group))
        evaluations = []
        for results, example_results in request.evaluate_run(directory):
            examples = [
                dataclasses.replace(example, group=group) for example in example_results.examples
            ]
            evaluations.append(
                Evaluation(results, ExampleResults(examples, example_results.counts))
            )
        return evaluations

    def read_output_file(
        self, outputs_file: PathLike, settings: Settings, run_results: ExampleResults | None
    ) -> tuple[RunMetadata, ExampleResults]:
        """Matches the outputs of an external system with the test examples.

        Args:
            outputs_file: The file that the system wrote.
            settings: The settings that select the task, the file format and the metrics.
            run_results: A run's results, whose examples are the test if there is no `test_file`.

        Returns:
            Metadata that describes how to score the outputs, and the matched examples.
        """
        read_external_outputs = get_task(settings).read_external_outputs
        if read_external_outputs is None:
            raise UserError(
                f"cannot score {outputs_file}: an output file must contain text outputs"
            )
        run_examples = run_results.examples if run_results else None
        test_data = self.test_file or run_examples
        if not test_data:
            raise UserError(f"pass --test=FILE, with the references for {outputs_file}")
        return read_external_outputs(settings, outputs_file, test_data, self.layout)


def _read_saved_evaluation(directory: RunDirectory) -> Evaluation | None:
    example_results = read_test_outputs(directory)
    if example_results is None:
        return None
    return Evaluation(read_results(directory), example_results)


def evaluate_outputs(
    outputs: PathLike,
    test: PathLike | None = None,
    *,
    workdir: PathLike | None = None,
    experiment: ExperimentLike = None,
    layout: dict[str, Any] | None = None,
    metrics: str | Sequence[str] | None = None,
) -> Results:
    """Scores the output file of any system with the same metrics as a run.

    Args:
        outputs: A file with one line per row of the test data, or a table of sources and outputs.
        test: The file with the references. By default, the test split of the run in `workdir`.
        workdir: A run directory, whose settings select the metrics and their tokenization.
        experiment: An experiment whose settings are used instead of a run's. By default, the
            default experiment.
        layout: How to read both files: `columns`, `header` and `encoding`.
        metrics: The metrics to compute instead, such as `["bleu", "ter"]` or `"bleu,ter"`.

    Returns:
        The metrics, under the same keys as in `Run.results`.

    Raises:
        UserError: If neither `test` nor `workdir` is passed, if both `workdir` and `experiment`
            are, or if the outputs cannot be matched with the test examples.
    """
    if not test and not workdir:
        raise UserError("pass --test=FILE, with the references for --outputs")
    if workdir and experiment:
        raise UserError("--workdir and --experiment both select how to score --outputs; pass one")

    request = EvaluationRequest(test, layout or {})
    run_results = None
    if workdir:
        directory = RunDirectory(workdir)
        settings = read_metadata(directory).settings
        if not test:
            run_results = request.evaluate_run(directory)[0].example_results
    else:
        _, resolved_experiment = find_experiment(experiment)
        settings = resolved_experiment.settings
    metadata, example_results = request.read_output_file(outputs, settings, run_results)

    examples = example_results.examples
    split_symbols = metadata.metric_tokenizer
    references = (reference for example in examples for reference in example.references)
    metric_names = [name for name in metadata.metrics if name in example_results.metric_names]
    if metrics is not None:
        metric_names = list(summary.parse_metric_names(metrics, example_results.metric_names))
    statistics = {
        name: example_results.compute_statistics(name, split_symbols)
        for name in select_applicable_metrics(
            metric_names or ["exact_match"], references, split_symbols
        )
    }
    return {
        "count": len(examples),
        **summary.summarize_metrics(statistics),
        **summary.summarize_by_group(statistics, [example.group for example in examples]),
    }
