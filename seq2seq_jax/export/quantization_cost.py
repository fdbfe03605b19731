"""Measures on dev how int8 quantization changes an export's outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from seq2seq_jax.data.examples import group_references
from seq2seq_jax.export.predict import Model
from seq2seq_jax.log import log, mute_logs, pluralize
from seq2seq_jax.metrics.example_results import ExampleResults, ScoredExample
from seq2seq_jax.metrics.summary import TEXT_METRICS, format_metric
from seq2seq_jax.runs.base import RawSplit
from seq2seq_jax.runs.metadata import find_split_file
from seq2seq_jax.tasks.text.run import Run

type DevExamples = list[tuple[str, list[str]]]  # Each source, with its references.


def read_dev_examples(run: Run, dev: RawSplit | None, layout: Mapping[str, Any]) -> DevExamples:
    """Returns the examples of `dev`, read with `layout`, or by default of the run's dev split."""
    if dev is None:
        dev = find_split_file(run.directory, "dev")
        layout = {}
    if dev is None:
        log.warning(
            f"{run.directory} has no dev split; set --dev to measure the cost of --quantize"
        )
        return []
    return group_references(run.read_split(dev, **layout).pairs, run.settings.data.alternatives)


def log_quantization_cost(
    run: Run, model: Model, dev_examples: DevExamples, search_options: Mapping[str, Any]
) -> None:
    """Logs how many outputs differ between a run and its quantized export, and their metrics.

    Args:
        run: The run that was exported.
        model: Its export.
        dev_examples: The examples to compare them on.
        search_options: The options of `Run.search` that the export has fixed.
    """
    sources = [source for source, _ in dev_examples]
    with mute_logs():
        original_outputs = run.predict(sources, **search_options)
    quantized_outputs = model.predict(sources)

    metrics = [name for name in run.metadata.metrics if name in TEXT_METRICS] or ["exact_match"]
    metric_changes = []
    for metric in metrics:
        original_value = _evaluate_outputs(run, metric, dev_examples, original_outputs)
        quantized_value = _evaluate_outputs(run, metric, dev_examples, quantized_outputs)
        metric_changes.append(f"{metric} from {original_value} to {quantized_value}")
    changed_count = sum(
        original != quantized
        for original, quantized in zip(original_outputs, quantized_outputs, strict=True)
    )
    log.info(
        f"on dev, int8 changes {pluralize(changed_count, 'output')} of {len(dev_examples):,}: "
        f"{', '.join(metric_changes)}"
    )


def _evaluate_outputs(
    run: Run, metric: str, dev_examples: DevExamples, outputs: Sequence[str]
) -> str:
    """Returns the formatted value of `metric` for `outputs`."""
    examples = [
        ScoredExample(source, references, output)
        for (source, references), output in zip(dev_examples, outputs, strict=True)
    ]
    results = ExampleResults(examples, {})
    statistics = results.compute_statistics(metric, run.metadata.metric_tokenizer)
    return format_metric(metric, statistics.total)
