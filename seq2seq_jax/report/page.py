"""The `report` subcommand: one self-contained HTML file, without scripts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seq2seq_jax import atomic, config
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import ExperimentLike
from seq2seq_jax.log import escape_control_characters
from seq2seq_jax.metrics.significance import SeedSummary
from seq2seq_jax.metrics.summary import describe_overlap, format_metric
from seq2seq_jax.report import charts
from seq2seq_jax.report.charts import Chart
from seq2seq_jax.report.evaluation import Evaluation, EvaluationRequest
from seq2seq_jax.runs.base import BaseRun
from seq2seq_jax.runs.directory import REPORT_FILE, RunDirectory
from seq2seq_jax.runs.metadata import RunMetadata, describe_unknown_pretraining
from seq2seq_jax.runs.results import INITIAL_WEIGHTS, read_metrics_log, read_results
from seq2seq_jax.tasks.base import ChartLine
from seq2seq_jax.tasks.registry import get_task, load, read_task_metadata

# The variables of page.html, by name.
TemplateContext = dict[str, Any]


def write_report(
    workdir: PathLike,
    output: PathLike | None = None,
    *,
    test: PathLike | None = None,
    layout: dict[str, Any] | None = None,
    experiment: ExperimentLike = None,
) -> Path:
    """Writes an HTML report on a run: its metrics, training curves and error analysis.

    The report on an unfinished run has only the training curves and the settings.

    Args:
        workdir: The run directory.
        output: The file to write. By default, report.html in the run directory.
        test: A file to evaluate on, instead of the run's test split.
        layout: How to read that file: `columns`, `header`, `encoding` and `media_dir`.
        experiment: The experiment that defines any custom code, as for `load`.

    Returns:
        The path of the report.

    Raises:
        UserError: If `output` does not end in .html or .htm, or cannot be written.
    """
    request = EvaluationRequest(test, layout or {}, experiment=experiment)
    if not test:
        ReadOptions(**request.layout).validate_no_file_flags("the run's saved test split")
    directory = RunDirectory(workdir)
    metadata = read_task_metadata(directory)
    output_path = directory.resolve_output_path(REPORT_FILE, output)
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"the report path {output_path} must end in .html")

    settings = config.flatten_settings(metadata.settings)
    context: TemplateContext = {
        "run_name": directory.location.name,
        "member_count": len(metadata.members),
        "settings": {path: config.format_setting(value) for path, value in settings.items()},
        "training_charts": _build_training_charts(directory, metadata),
    }
    if test or read_results(directory):
        evaluations = request.evaluate_run(directory)
        context |= _build_test_context(load(workdir, experiment), evaluations, request)

    try:
        atomic.write_file(output_path.expanduser(), _render_page(context))
    except OSError as error:
        raise UserError(f"cannot write {output_path}: {error.strerror}; see --output") from None
    return output_path


def _render_page(context: TemplateContext) -> str:
    import jinja2  # Only this subcommand needs it.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("seq2seq_jax.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.get_template("page.html")
    html = template.render(context, charts=charts, format_metric=format_metric)
    # A NUL in an output is an unknown token.
    return escape_control_characters(html.replace("\0", "&lt;unk&gt;"))


def _build_training_charts(directory: RunDirectory, metadata: RunMetadata) -> list[Chart]:
    """Returns the training curves, with one line per seed or ensemble member."""
    metric_logs = [
        read_metrics_log(model_directory)
        for model_directory in directory.list_members(metadata) or [directory]
    ]

    def read_lines(split_name: str, metric_name: str) -> list[ChartLine]:
        lines = []
        for metric_log in metric_logs:
            rows = [row for row in metric_log if row["split"] == split_name]
            if rows:
                steps = [row["step"] for row in rows]
                lines.append(ChartLine(split_name, steps, [row[metric_name] for row in rows]))
        return lines

    training_charts = []

    def add_chart(title: str, lines: Sequence[ChartLine], y_range: Sequence[float] = ()) -> None:
        if lines:
            training_charts.append(Chart.from_lines(title, lines, y_range=y_range))

    # Minimum risk training logs the risk as its loss, and does not use teacher forcing.
    is_risk_training = bool(metadata.settings.risk.reward)
    if is_risk_training:
        add_chart("risk", read_lines("train", "loss"), y_range=[0])
    else:
        add_chart("loss", read_lines("train", "loss") + read_lines("dev", "loss"), y_range=[0])
    primary_metric = metadata.metrics[0]
    add_chart(f"dev {primary_metric}", read_lines("dev", primary_metric))
    add_chart("learning rate", read_lines("train", "learning_rate"), y_range=[0])
    if not is_risk_training:
        add_chart("teacher forcing ratio", read_lines("train", "forcing_ratio"), y_range=[0, 1])
    return training_charts


def _build_test_context(
    run: BaseRun, evaluations: Sequence[Evaluation], request: EvaluationRequest
) -> TemplateContext:
    """Returns the template variables that describe the test results."""
    (results, example_results), *seed_evaluations = evaluations
    test_file = request.test_file
    sections = get_task(run.settings).build_report_sections(
        run, results, example_results, test_file, request.layout if test_file else {}
    )

    if not run.metadata.is_record_complete:
        # Saved results may hold an overlap that was counted against incomplete training hashes.
        results = results | {"overlap": None}
    metric_names = [name for name in (*run.metadata.metrics, "loss") if name in results]
    seed_summaries = {}
    if seed_evaluations:
        for name in metric_names:
            values = [evaluation.results[name] for evaluation in seed_evaluations]
            seed_summaries[name] = SeedSummary.from_values(name, values)

    return {
        "test_name": Path(test_file).name if test_file else f"the {run.results['split']} split",
        "metric_names": metric_names,
        "results": results,
        "parameter_count": run.results.get("parameters"),
        "seed_count": len(seed_evaluations),
        "seed_summaries": seed_summaries,
        "initial_results": results.get("baselines", {}).get(INITIAL_WEIGHTS),
        "overlap_warning": describe_overlap(results, metric_names[0]),
        "pretraining_warning": describe_unknown_pretraining(run.metadata.unknown_pretraining),
        "sections": sections,
    }
