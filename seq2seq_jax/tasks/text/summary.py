"""The summary that ends training, and the report's sections, for a run whose outputs are text."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

from seq2seq_jax.data.media.paths import media_file_exists
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples
from seq2seq_jax.log import PROGRAM, escape_control_characters, log, pluralize
from seq2seq_jax.metrics import error_analysis
from seq2seq_jax.metrics.example_results import ExampleResults, ScoredExample
from seq2seq_jax.metrics.sequence import count_exact_matches
from seq2seq_jax.metrics.summary import format_group_table, format_metric
from seq2seq_jax.runs.base import RawSplit
from seq2seq_jax.runs.directory import LOOK_UP_FILE
from seq2seq_jax.runs.results import INITIAL_WEIGHTS, Results
from seq2seq_jax.tasks.audio.reader import FRAMES_PER_SECOND, AudioReader
from seq2seq_jax.tasks.base import AttentionSection, ReportSections, TagErrors
from seq2seq_jax.tasks.text.baselines import evaluate_by_overlap
from seq2seq_jax.tasks.text.plots import AttentionMap
from seq2seq_jax.tasks.text.run import Run
from seq2seq_jax.tasks.text.text_decoder import UNKNOWN_TEXT, UNMATCHABLE_UNKNOWN_TEXT

_LOGGED_EXAMPLES = 5
_MAX_LOGGED_SOURCE_LENGTH = 200
_REPORTED_ERRORS = 20
_REPORTED_CONFUSIONS = 10
_REPORTED_TAGS = 20
_ATTENTION_MAP_QUANTILES = (0.5, 0.8, 0.95)  # Of the source length.
_EOS_LABEL = "\N{END OF PROOF}"


def log_summary(
    run: Run, split: TokenizedExamples, example_results: ExampleResults, load_flags: list[str]
) -> None:
    """Logs the run's results, some of its outputs, and a command to try next.

    Args:
        run: A run that has been evaluated.
        split: The examples that it was evaluated on.
        example_results: Its outputs for those.
        load_flags: The command-line flags that load the run.
    """
    results = run.results
    _log_metrics(run, example_results.examples)
    run.evaluator.log_overlap(results)
    _log_automatic_choices(run)
    _log_baselines(run, example_results)
    if "confidence" in results:
        log.info(
            f"confidence: mean {results['confidence']:.2f}, "
            f"calibration error {results['calibration_error']:.3f}"
        )
    if results["split"] == "dev":
        log.info("with no test split, these metrics are on dev, which also selected the model")
    if "by_group" in results:
        log.info(format_group_table(results))
    for name, signature in results.get("signatures", {}).items():
        log.info(f"{name} signature: {signature}")
    if example_results.examples:
        _log_metric_by_length(run)
        _log_example_outputs(run, example_results)

    flags = shlex.join(load_flags)
    if run.modality.has_source:
        log.info(f"try next: {_format_echo_command(run, split)} | {PROGRAM} predict {flags}")
    else:
        [sample] = run.sample(lines=5, max_length=500)
        log.info(textwrap.indent(sample, "  "))
        log.info(f"try next: {PROGRAM} sample {flags} --lines=20")


def build_report_sections(
    run: Run,
    results: Results,
    example_results: ExampleResults,
    test_file: RawSplit | None,
    layout: Mapping[str, Any],
) -> ReportSections:
    """Returns the error analysis and attention maps or, for a language model, a sample.

    The arguments are those of `Task.build_report_sections`. The last two are not needed for text.
    """
    examples = example_results.examples
    if not examples:
        if run.modality.has_source:
            return ReportSections(unit="token")
        [sample] = run.sample(lines=12, max_length=1_000)
        return ReportSections(unit="token", sample=sample)
    errors = error_analysis.rank_errors(
        example_results.normalize_examples(run.metadata.metric_tokenizer),
        run.target.split_scoring_units,
        by_position=run.text_decoder.has_fixed_length,
    )
    return ReportSections(
        unit=results.get("counted_by", "source"),
        error_count=len(errors),
        worst_errors=errors[:_REPORTED_ERRORS],
        confusions=error_analysis.count_confusions(errors, _REPORTED_CONFUSIONS),
        baselines=_build_baseline_table(run, results, example_results),
        tag_errors=_count_errors_by_tag(run, examples),
        attention_maps=_build_attention_maps(run, examples, [error.source for error in errors]),
    )


def _log_metrics(run: Run, examples: Sequence[ScoredExample]) -> None:
    results = run.results
    if not examples:
        unit = "token"
    elif len({example.source for example in examples}) == len(examples):
        unit = "source"
    else:
        unit = "row"
    split_size = pluralize(results["count"], f"{results['split']} {unit}")
    metrics = {name: results[name] for name in (*run.metadata.metrics, "loss")}
    log.info(f"{split_size}, {run.checkpoint_label}: {_format_metrics(metrics)}")
    initial_metrics = results.get("baselines", {}).get(INITIAL_WEIGHTS)
    if initial_metrics:
        log.info(f"the initial weights, on the same inputs: {_format_metrics(initial_metrics)}")
    if any(len(example.references) > 1 for example in examples):
        log.info("some sources have several references, and any of them counts as correct")


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {format_metric(name, value)}" for name, value in metrics.items())


def _log_automatic_choices(run: Run) -> None:
    """Logs why the model was chosen, an ensemble's weights, and whether lookup is used."""
    if run.metadata.reason:
        log.info(run.metadata.reason)
    metric = run.metadata.metrics[0]
    for index, weight in enumerate(run.results.get("tuning", {}).get("mix", ())):
        member = run.members[index]
        log.info(
            f"  member {index + 1} ({member.settings.model.display_name}): weight {weight:.2f}; "
            f"alone, {metric} {format_metric(metric, member.results[metric])}"
        )
    if run.dev_calibration.look_up:
        log.info(
            "on dev, looking a source up in train was more accurate than the model, so lookup "
            f"takes precedence; the run directory stores the training pairs in {LOOK_UP_FILE}"
        )


def _log_baselines(run: Run, example_results: ExampleResults) -> None:
    """Logs the baselines, and warns if the model does not beat them."""
    table = _build_baseline_table(run, run.results, example_results)
    if not table:
        return
    metric, *subset_names = table["model"]
    baseline_values = {name: values[metric] for name, values in table.items() if name != "model"}
    if subset_names:
        rows = [
            [name, *(format_metric(metric, value) for value in values.values())]
            for name, values in table.items()
        ]
        formatted_table = tabulate(
            rows,
            headers=[metric, "all", *subset_names],
            tablefmt="plain",
            colalign=["left", "right", "right", "right"],
            disable_numparse=True,
        )
        log.info(textwrap.indent(formatted_table, "  "))
    else:
        entries = [
            f"{name} {format_metric(metric, value)}" for name, value in baseline_values.items()
        ]
        log.info(f"{metric} of the baselines: {', '.join(entries)}")

    sign = -1 if run.metadata.is_lower_better(metric) else 1
    model_value = table["model"][metric]
    unbeaten_names = [
        name for name, value in baseline_values.items() if sign * value >= sign * model_value
    ]
    if unbeaten_names:
        log.warning(f"the model's {metric} is no better than that of {' or '.join(unbeaten_names)}")


def _build_baseline_table(
    run: Run, results: Results, example_results: ExampleResults
) -> dict[str, dict[str, float]]:
    """Returns the baselines' results after those of the "model", or {} if there are none."""
    baselines = dict(results.get("baselines", {}))
    baselines.pop(INITIAL_WEIGHTS, None)  # They have all the run's metrics, and their own line.
    if not baselines:
        return {}
    first_baseline = next(iter(baselines.values()))
    metric = next(iter(first_baseline))
    examples = example_results.examples
    outputs = [example.output for example in examples]
    model_values = evaluate_by_overlap(examples, outputs, metric, run.metadata.metric_tokenizer)
    return {"model": model_values, **baselines}


def _log_metric_by_length(run: Run) -> None:
    results_by_length = run.results["by_length"]
    _, metric = next(iter(results_by_length.values()))  # Each has a count, then one metric.
    is_audio = isinstance(run.source, AudioReader)
    values_by_range = {}
    for length_range, bucket_results in results_by_length.items():
        if is_audio:
            bounds = [int(frames) / FRAMES_PER_SECOND for frames in length_range.split("-")]
            length_range = "-".join(f"{seconds:.1f}" for seconds in bounds)
        values_by_range[length_range] = bucket_results[metric]
    entries = [f"{length_range}: {value:.1f}" for length_range, value in values_by_range.items()]
    log.info(f"{metric} by {'seconds' if is_audio else 'source length'}  {'  '.join(entries)}")


def _log_example_outputs(run: Run, example_results: ExampleResults) -> None:
    """Logs a few evenly spaced outputs, each with its reference if it is incorrect."""
    examples = example_results.examples
    split_symbols = example_results.fit_splitter(run.metadata.metric_tokenizer)
    stride = max(len(examples) // _LOGGED_EXAMPLES, 1)
    for example in examples[::stride][:_LOGGED_EXAMPLES]:
        source = example.source
        if len(source) > _MAX_LOGGED_SOURCE_LENGTH:
            source = f"{source[:_MAX_LOGGED_SOURCE_LENGTH]}..."
        line = f"  {source} -> {example.output}"
        is_correct, _ = count_exact_matches(example.output, example.references, split_symbols)
        if not is_correct:
            line += f"   (expected {example.references[0]})"
        log.info(line.replace(UNMATCHABLE_UNKNOWN_TEXT, UNKNOWN_TEXT))


def _format_echo_command(run: Run, split: TokenizedExamples) -> str:
    """Returns a shell command that prints a source of `split`."""
    sources = (example.source for example in split.pairs if example.source)
    printable_sources = (text for text in sources if escape_control_characters(text) == text)
    source = next(printable_sources, "...")
    if run.modality.format.has_features:  # A tab would not survive being copied from a terminal.
        return shlex.join(["printf", r"%s\t%s\n", *source.split("\t")])
    if "\\" in source or source.startswith("-"):  # The `echo` of some shells interprets these.
        return shlex.join(["printf", r"%s\n", source])
    return shlex.join(["echo", source])


def _count_errors_by_tag(run: Run, examples: Sequence[ScoredExample]) -> list[TagErrors]:
    """Returns the tags with the most errors.

    For a tagger or classifier they are the reference labels, and otherwise the sources' features.
    """
    split_symbols = run.target.split_symbols
    error_counts = Counter[str]()
    total_counts = Counter[str]()
    for example in examples:
        if run.text_decoder.has_fixed_length:
            expected_tags = split_symbols(example.references[0])
            tag_pairs = zip(expected_tags, split_symbols(example.output), strict=False)
            total_counts.update(expected_tags)
            error_counts.update(expected for expected, actual in tag_pairs if expected != actual)
        elif run.modality.format.has_features:
            feature_tokens = run.target.tokenize_features(example.source)
            features = sorted({token[1:-1] for token in feature_tokens})  # Without their brackets.
            total_counts.update(features)
            is_correct, _ = count_exact_matches(example.output, example.references, split_symbols)
            if not is_correct:
                error_counts.update(features)
    return [
        TagErrors(tag, error_count, total_counts[tag])
        for tag, error_count in error_counts.most_common(_REPORTED_TAGS)
    ]


def _build_attention_maps(
    run: Run, examples: Sequence[ScoredExample], incorrect_sources: Sequence[str]
) -> list[AttentionSection]:
    """Returns maps for correct outputs of several source lengths, then for the worst error."""
    if not run.attends:
        return []
    example_by_source = {example.source: example for example in examples if example.source}
    incorrect_source_set = set(incorrect_sources)
    correct_sources = [source for source in example_by_source if source not in incorrect_source_set]
    correct_sources.sort(key=len)
    sources = []
    if correct_sources:
        indices = [int(len(correct_sources) * quantile) for quantile in _ATTENTION_MAP_QUANTILES]
        sources = [correct_sources[index] for index in dict.fromkeys(indices)]
    if incorrect_sources and incorrect_sources[0]:
        sources.append(incorrect_sources[0])
    has_text_sources = isinstance(run.source, Tokenizer)
    if not has_text_sources and not all(map(media_file_exists, sources)):
        log.warning("the test files have moved, so the report has no attention maps; see --test")
        return []

    sections = []
    n_best_lists = run.search(
        sources, attention=True, look_up=False, split_sentences=False, keep_markup=False
    )
    for source, (output, *_) in zip(sources, n_best_lists, strict=True):
        if output.attention is None:  # A long recording is decoded in segments.
            continue
        attention_map = AttentionMap.from_output(output, source, run)
        sections.append(
            AttentionSection(
                example=example_by_source[source],
                is_correct=source not in incorrect_source_set,
                weights=attention_map.weights,
                output_labels=[*attention_map.rows, _EOS_LABEL],
                source_labels=[*attention_map.columns, _EOS_LABEL if has_text_sources else ""],
            )
        )
    return sections
