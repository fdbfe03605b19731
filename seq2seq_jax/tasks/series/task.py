"""The forecasting `Task`: settings validation, subcommand output, the summary and the report."""

import itertools
import logging
import os
import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from seq2seq_jax.config import Settings
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import Experiment
from seq2seq_jax.log import PROGRAM, log, pluralize
from seq2seq_jax.metrics.example_results import ExampleResults
from seq2seq_jax.metrics.forecasts import FORECAST_METRICS
from seq2seq_jax.metrics.summary import format_metric
from seq2seq_jax.models.ctc import CTCHead
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.runs.directory import SPLITS_DIRECTORY
from seq2seq_jax.runs.metadata import find_split_file
from seq2seq_jax.runs.results import Results
from seq2seq_jax.tasks.base import ChartLine, CommandInput, ReportSections, Task
from seq2seq_jax.tasks.series.dataset import SeriesDataset
from seq2seq_jax.tasks.series.forecaster import Forecaster
from seq2seq_jax.tasks.series.metadata import SeriesMetadata
from seq2seq_jax.tasks.series.plots import plot_forecast
from seq2seq_jax.tasks.series.predictor import reads_horizon_rows
from seq2seq_jax.tasks.series.readers.table import TableSource
from seq2seq_jax.tasks.series.time_series import Series
from seq2seq_jax.tasks.validation import validate_continuous_data, validate_non_text_source

_MAX_CHARTS = 4
_MAX_LOGGED_TARGETS = 8
# Coverage that falls further below the nominal level is logged as a warning.
_MAX_COVERAGE_SHORTFALL = 0.1


def _validate_settings(settings: Settings, model: Seq2Seq, experiment: Experiment) -> None:
    validate_non_text_source(settings, model)
    conflicting_values = set(settings.data.missing) & set(settings.data.real)
    if conflicting_values:
        raise UserError(f"data.real and data.missing both contain {min(conflicting_values):.15g}")
    if model.decoder.output_length(1) is not None:
        raise UserError(
            f"forecasting requires a decoder that generates, not model.decoder="
            f"{settings.model.decoder}"
        )
    if reads_horizon_rows(model) and settings.model.pyramid:
        raise UserError(f"a direct forecast requires model.pyramid=0, not {settings.model.pyramid}")
    if isinstance(model.head, CTCHead):
        raise UserError("model.head=ctc requires text outputs")
    for name in settings.train.metrics:
        if name not in FORECAST_METRICS and name not in experiment.metrics:
            raise UserError(f"train.metrics={name} requires outputs that are text")
    validate_continuous_data(settings, experiment)


def _run_predict(
    run: Forecaster,
    command_input: CommandInput,
    plot: str = "",
    show: str | None = None,
    **options: Any,
) -> Iterator[str]:
    if show and not plot:
        raise UserError("--show requires --plot")
    forecast = run.predict(command_input.get_path(), **options, **command_input.layout)
    if plot:  # Before printing, so that an invalid --show produces no output.
        plot_forecast(forecast, plot, show=show)
    yield forecast.csv().removesuffix("\n")
    _log_coverage(run.results)


def _run_sample(run: Forecaster, command_input: CommandInput, **options: Any) -> Iterator[str]:
    forecast = run.sample(command_input.get_path(), **options, **command_input.layout)
    yield forecast.paths_csv().removesuffix("\n")


def _run_score(run: Forecaster, command_input: CommandInput) -> list[float]:
    return run.score(command_input.get_path(), **command_input.layout)


def _log_summary(
    run: Forecaster, split: list[Series], example_results: ExampleResults, load_flags: list[str]
) -> None:
    results = run.results
    windows = pluralize(results["count"], f"{results['split']} window")
    log.info(
        f"{windows}, {run.checkpoint_label}; mse, mae and quantile_loss are of standardized "
        "targets:"
    )
    metrics_table = _format_metrics_table(results, [*FORECAST_METRICS, *run.experiment.metrics])
    log.info(textwrap.indent(metrics_table, "  "))

    rmse_labels = [f"{name} {value:.4g}" for name, value in results["rmse"].items()]
    if len(rmse_labels) > _MAX_LOGGED_TARGETS:
        rmse_labels = [*rmse_labels[:_MAX_LOGGED_TARGETS], "..."]
    log.info(f"root mean square error, in the original units: {', '.join(rmse_labels)}")

    correction = results.get("correction", 1)
    if correction == 0:
        log.info(
            "the network gave no significant gain on dev, so forecasts use the linear baseline"
        )
    elif correction < 1:
        log.info(
            f"dev selected {correction:.0%} of the network's correction to the linear baseline"
        )
    if "mase" in results:
        log.info(f"mase is relative to a naive forecast with lag {run.metadata.mase_season}")
    _log_coverage(results)
    _log_better_baselines(run)

    flags = [*load_flags, f"--input={_suggest_history_file(run)}", "--plot=forecast.png"]
    log.info(f"try next: {PROGRAM} predict {shlex.join(flags)}")


def _log_coverage(results: Results) -> None:
    coverage = results.get("coverage")
    if coverage is None:
        return
    interval = results["interval"]
    log.log(
        logging.WARNING if coverage < interval - _MAX_COVERAGE_SHORTFALL else logging.INFO,
        f"on {results['split']} data, the {100 * interval:g}% interval covered {coverage:.1%} of "
        "the values",
    )


def _log_better_baselines(run: Forecaster) -> None:
    metric = run.metadata.metrics[0]
    sign = 1 if run.metadata.is_lower_better(metric) else -1
    better_names = [
        name
        for name, baseline in run.results["baselines"].items()
        if sign * baseline[metric] < sign * run.results[metric]
    ]
    if better_names:
        log.warning(
            f"on this split, the model's {metric} is worse than that of {', '.join(better_names)}"
        )


def _suggest_history_file(run: Forecaster) -> str:
    """Returns a path for the suggested `predict` command: the saved test split, if it will do."""
    if run.window_config.names.known:
        return "history_and_future.csv"
    test_file = find_split_file(run.directory, "test")
    if test_file is None:
        return "history.csv"
    return os.path.join(run.directory.name, SPLITS_DIRECTORY, test_file.name)


def _collect_metrics(results: Results, metric_names: Sequence[str]) -> dict[str, dict[str, float]]:
    """Returns the named metrics that have a value, for the model and for each baseline."""
    metric_names = [name for name in metric_names if name in results]
    results_by_method = {"model": results, **results["baselines"]}
    return {
        method: {name: method_results[name] for name in metric_names}
        for method, method_results in results_by_method.items()
    }


def _format_metrics_table(results: Results, metric_names: Sequence[str]) -> str:
    metrics_by_method = _collect_metrics(results, metric_names)
    column_names = list(metrics_by_method["model"])
    rows = [
        [method, *(format_metric(name, value) for name, value in metrics.items())]
        for method, metrics in metrics_by_method.items()
    ]
    return tabulate(
        rows,
        headers=["", *column_names],
        tablefmt="plain",
        colalign=["left"] + ["right"] * len(column_names),
        disable_numparse=True,
    )


def _build_report_sections(
    run: Forecaster,
    results: Results,
    example_results: ExampleResults,
    test_file: TableSource | None,
    layout: Mapping[str, Any],
) -> ReportSections:
    """Returns the baselines and, if the test rows are available, charts of their last horizon."""
    baselines = _collect_metrics(results, list(FORECAST_METRICS))
    source = test_file or find_split_file(run.directory, run.results["split"])
    if not source:
        return ReportSections(unit="window", baselines=baselines)

    min_row_count = run.window_config.sizes.min_window_length
    series_list = [
        series for series in run.read(source, **layout) if series.row_count >= min_row_count
    ]
    charts = itertools.chain.from_iterable(_iterate_charts(run, series) for series in series_list)
    return ReportSections(
        unit="window",
        baselines=baselines,
        forecast_charts=dict(itertools.islice(charts, _MAX_CHARTS)),
        forecast_count=len(series_list) * run.window_config.target_count,
    )


def _iterate_charts(run: Forecaster, series: Series) -> Iterator[tuple[str, list[ChartLine]]]:
    """Forecasts the last horizon of `series`, and yields each target's chart title and lines."""
    config = run.window_config
    forecast = run.predict([series.slice_rows(0, -config.horizon)])
    if series.id:
        forecast = forecast[series.id]
    actual = series.target_values[-config.history - config.horizon :]
    # The x axis counts steps ahead, so the history ends at 0.
    actual_steps = range(config.horizon + 1 - len(actual), config.horizon + 1)
    forecast_steps = range(1, config.horizon + 1)

    for index, target in enumerate(config.names.targets):
        lines = [
            ChartLine("actual", actual_steps, list(actual[:, index])),
            ChartLine("forecast", forecast_steps, list(forecast.values[:, index])),
        ]
        if forecast.low is not None:
            lines.append(ChartLine("interval", forecast_steps, list(forecast.low[:, index])))
            lines.append(ChartLine("interval", forecast_steps, list(forecast.high[:, index])))
        yield f"{series.id} {target}".strip(), lines


SERIES_TASK = Task(
    purpose="forecasts",
    setting_paths=(
        "data.history",
        "data.horizon",
        "data.season",
        "data.split_by",
        "data.missing",
        "data.real",
        "model.output",
        "model.linear_path",
        "model.masking",
        "decode.paths",
        "decode.interval",
    ),
    flag_names=("interval", "show"),
    metadata_type=SeriesMetadata,
    validate_settings=_validate_settings,
    read_dataset=SeriesDataset,
    create_run=Forecaster,
    predict=_run_predict,
    sample=_run_sample,
    score=_run_score,
    log_summary=_log_summary,
    build_report_sections=_build_report_sections,
)
