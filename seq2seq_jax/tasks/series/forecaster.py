"""`Forecaster`: the public API of a trained forecasting run."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from seq2seq_jax.config import DecodeSettings, override_settings
from seq2seq_jax.data.batching import BatchConfig, BatchSource
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.sequences import Padded
from seq2seq_jax.errors import UserError, build_choice_error
from seq2seq_jax.experiment import Experiment
from seq2seq_jax.input_limits import MAX_SAMPLE_PATHS
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.metrics.example_results import ExampleResults
from seq2seq_jax.metrics.summary import parse_metric_names
from seq2seq_jax.models.factory import build_model
from seq2seq_jax.runs.base import BaseRun
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.results import Results
from seq2seq_jax.tasks.series import scaling
from seq2seq_jax.tasks.series.evaluation import Evaluator
from seq2seq_jax.tasks.series.forecast import Forecast, Forecasts
from seq2seq_jax.tasks.series.metadata import SeriesMetadata
from seq2seq_jax.tasks.series.predictor import (
    Calibration,
    WindowPredictor,
    compute_quantiles,
    get_interval_levels,
    has_fixed_source_length,
)
from seq2seq_jax.tasks.series.readers.loading import read_series
from seq2seq_jax.tasks.series.readers.sentinels import SentinelPolicy
from seq2seq_jax.tasks.series.readers.table import TableSource
from seq2seq_jax.tasks.series.time_series import (
    Series,
    format_ids,
    get_longest_series,
    log_skipped_series,
)
from seq2seq_jax.tasks.series.windows import Windows

# A table, or the series that `Forecaster.read` returned for one.
SeriesSource = TableSource | Sequence[Series]

_READ_OPTION_NAMES = ("columns", "header", "encoding", "media_dir")
# Dev is evaluated many times, so it is subsampled. A sample is one target of one window.
_MAX_DEV_SAMPLES = 50_000
_MIN_DEV_WINDOWS = 256
# With fewer paths outside the interval, its ends would only be the extremes of the sample.
_MIN_PATHS_OUTSIDE_INTERVAL = 5


class Forecaster(BaseRun):
    """A trained model of time series. `load` and `train` return one for `data.form=series`.

    Its methods take a table: a path, a pandas DataFrame or Series, a list of dictionaries, a
    dictionary of columns, or rows below a header. The table must have the columns of the training
    data, unless `columns` names others for their roles.

    Like a `Run`, it has `model`, `variables`, `weights`, `results`, `members`, `batches` and
    `save`.

    Example:
        `print(seq2seq_jax.load("runs/forecast").predict("history.csv").csv())`
    """

    metadata: SeriesMetadata

    def __init__(
        self, directory: RunDirectory, metadata: SeriesMetadata, experiment: Experiment
    ) -> None:
        self.window_config = metadata.window_config
        source_length, feature_count = self.window_config.source_shape
        model = build_model(
            metadata.settings.model,
            input_size=feature_count,
            output_size=self.window_config.target_count,
            custom_factories=experiment.parts,
            frontend="frame",
            head="real",
            horizon=self.window_config.horizon,
        )
        self.has_fixed_source_length = has_fixed_source_length(model)
        dummy_shape = (1, source_length if self.has_fixed_source_length else 1)
        dummy_source = Padded(
            values=np.zeros((*dummy_shape, feature_count), np.float32),
            mask=np.ones(dummy_shape, bool),
        )
        super().__init__(directory, metadata, experiment, model, dummy_source)
        self._predictor = WindowPredictor(self.inference, metadata)

    @property
    def widening(self) -> float:
        """The calibration factor that gives the prediction interval its nominal coverage on dev."""
        return self._calibration.widening

    def predict(
        self,
        history: SeriesSource,
        paths: int | None = None,
        interval: float | None = None,
        seed: int = 0,
        **layout: Any,
    ) -> Any:
        """Forecasts the `data.horizon` times after the last row that has a target value.

        Args:
            history: A table with at least `data.history` rows. A run with future covariates
                (`known` columns) needs `data.horizon` more rows, whose targets are empty.
            paths: The number of sample paths from which the prediction interval is estimated.
            interval: The interval's nominal coverage. The default is `decode.interval`.
            seed: The seed of the sample paths.
            **layout: How to read a table: `columns`, `header` and `encoding`.

        Returns:
            A forecast with the arrays `times`, `values`, `low`, `high` and `paths`, and the method
            `csv`. If the table has ids, a dictionary of forecasts by id, which has `csv` too; those
            keep their `paths` only if that argument is given.

        Raises:
            UserError: If the table does not match the run, no series has enough rows, or a
                sampling argument is given to a run with `model.output=point`.
        """
        sampling = self._resolve_sampling(paths, interval, seed)
        series_list = self.read(history, last=self.window_config.history, **layout)
        series_list = self._select_forecastable(series_list)
        forecasts = self._iterate_forecasts(series_list, sampling, seed)
        if not series_list[0].id:
            return next(forecasts)
        if not paths:  # The paths of thousands of series would fill the memory.
            forecasts = (forecast._replace(paths=None) for forecast in forecasts)
        return Forecasts({forecast.history.id: forecast for forecast in forecasts})

    def sample(self, history: SeriesSource, n: int = 1, seed: int = 0, **layout: Any) -> Any:
        """Draws sample paths of the future.

        Args:
            history: A table, as for `predict`.
            n: The number of paths for each series.
            seed: The seed of the paths.
            **layout: How to read a table: `columns`, `header` and `encoding`.

        Returns:
            What `predict` returns, with `paths` shaped `(n, horizon, targets)`. The method
            `paths_csv` formats them.

        Raises:
            UserError: If the run has `model.output=point`, or `n` is out of range.
        """
        self._validate_distribution("sample")
        if not 1 <= n <= MAX_SAMPLE_PATHS:
            raise UserError(f"n must be from 1 to {MAX_SAMPLE_PATHS:,}, not {n}")
        return self.predict(history, paths=n, seed=seed, **layout)

    def score(self, series: SeriesSource, **layout: Any) -> list[float]:
        """Returns the log density of each window's horizon given its history.

        Args:
            series: A table with at least one window of rows.
            **layout: How to read a table: `columns`, `header` and `encoding`.

        Returns:
            The log densities in the original units, by series and then by time. They are those of
            the model's distribution before widening and before the lower bound at 0.

        Raises:
            UserError: If the run has `model.output=point`, or the table has no window.
        """
        self._validate_distribution("score")
        windows = self._make_scoring_windows(self.read(series, **layout))
        _log_unscored_series(windows)
        correction = self._calibration.correction
        return self._predictor.compute_log_densities(self.variables, windows, correction)

    def evaluate(
        self, series: SeriesSource, interval: float | None = None, **layout: Any
    ) -> dict[str, Any]:
        """Returns the metrics of the model and of the baselines over the windows of a table.

        Windows from the period of train and dev are excluded, unless the table has no others.

        Args:
            series: A table with at least one window of rows.
            interval: The nominal coverage of the interval. The default is `decode.interval`.
            **layout: How to read a table: `columns`, `header` and `encoding`.

        Raises:
            UserError: If the table does not match the run, or has no window.
        """
        results, _ = self.evaluate_file(series, interval=interval, **layout)
        return results

    def read(self, table: SeriesSource, last: int | None = None, **layout: Any) -> list[Series]:
        """Returns the series of a table, aligned to the run's frequency.

        Args:
            table: The table to read.
            last: If given, only this many of each series' latest values are parsed.
            **layout: How to read a table: `columns`, `header` and `encoding`.

        Raises:
            UserError: If the table is invalid, or does not match the run.
        """
        unknown_names = [name for name in layout if name not in _READ_OPTION_NAMES]
        if unknown_names:
            raise build_choice_error("option for a forecast", unknown_names[0], _READ_OPTION_NAMES)
        if isinstance(table, list) and table and isinstance(table[0], Series):
            return table

        config = self.window_config
        sentinels = SentinelPolicy(
            missing=self.settings.data.missing,
            real=self.settings.data.real,
            train_ranges=config.ranges,
            # Without the ranges, a value from the training data could be taken for a sentinel.
            reject_outliers=bool(config.ranges),
        )
        return read_series(
            table,
            ReadOptions(**layout),
            config.frequency,
            sentinels,
            train_names=config.names,
            last_row_count=last,
        )

    # The interface of `BaseRun`, which documents these methods.

    def read_split(self, raw_split: SeriesSource, **layout: Any) -> list[Series]:
        return self.read(raw_split, **layout)

    def make_training_batches(
        self, split: list[Series], batch_config: BatchConfig
    ) -> tuple[int, BatchSource]:
        windows = Windows.for_training(split, self.window_config)
        self._validate_windows(windows)
        batches = scaling.make_training_batches(windows, lambda: self.metadata, batch_config)
        return len(windows), batches

    def evaluate_dev(self, split: list[Series]) -> dict[str, float]:
        return self._evaluate_dev_windows(self._make_dev_windows(split), Calibration())

    def evaluate_test(
        self, split: list[Series], dev: list[Series], lookup_examples: Sequence[Any] = ()
    ) -> tuple[Results, ExampleResults]:
        sampling = self._resolve_sampling()
        dev_windows = self._make_dev_windows(dev)
        calibration = self._evaluator.fit_calibration(dev_windows, sampling)
        windows = self._make_scoring_windows(split)
        results, example_results = self._evaluator.evaluate_windows(windows, sampling, calibration)
        results["dev"] = self._evaluate_dev_windows(dev_windows, calibration)
        return results, example_results

    def evaluate_file(
        self,
        file: SeriesSource,
        interval: float | None = None,
        metrics: str | Sequence[str] | None = None,
        **layout: Any,
    ) -> tuple[Results, ExampleResults]:
        sampling = self._resolve_sampling(interval=interval)
        series_list = self.read(file, **layout)
        windows = self._make_scoring_windows(series_list)
        _log_unscored_series(windows)

        seen_until = np.array(
            [self.metadata.get_last_seen_time(series.id) for series in series_list]
        )
        is_unseen = windows.origin_times.astype(np.int64) > seen_until[windows.series_indices]
        seen_count = int((~is_unseen).sum())
        is_all_seen = seen_count == len(windows)
        if is_all_seen:
            log.warning("the model was trained on these times, so the metrics may be optimistic")
        elif seen_count > 0:
            log.info(f"skipping {pluralize(seen_count, 'window')} in the period of train and dev")
            windows = windows.select(is_unseen)

        results, example_results = self._evaluator.evaluate_windows(
            windows, sampling, self._calibration
        )
        if metrics is not None:  # A forecast's results have every metric that applies to it.
            parse_metric_names(metrics, example_results.metric_names)
        if is_all_seen:
            results["overlap"] = {
                "compared": "windows",
                "seen": seen_count,
                "of": seen_count,
                "unseen": {},
            }
        return results, example_results

    # Internals.

    @property
    def _calibration(self) -> Calibration:
        return Calibration(
            correction=self.results.get("correction", 1), widening=self.results.get("widening", 1)
        )

    @property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self._predictor, self.variables, self.experiment.metrics)

    def _evaluate_dev_windows(self, windows: Windows, calibration: Calibration) -> dict[str, float]:
        metric_names = (*self.metadata.metrics, "loss")
        sampling = self._resolve_sampling() if "quantile_loss" in metric_names else None
        results, _ = self._evaluator.evaluate_windows(
            windows, sampling, calibration, is_full_report=False
        )
        return {name: results[name] for name in metric_names if name in results}

    def _iterate_forecasts(
        self, series_list: list[Series], sampling: DecodeSettings | None, seed: int
    ) -> Iterator[Forecast]:
        windows = Windows.for_forecasting(series_list, self.window_config)
        calibration = self._calibration
        for batch in self._predictor.iterate_batches(windows, sampling.paths if sampling else 1):
            if sampling:
                paths, means = self._predictor.sample_paths(
                    self.variables, batch, sampling.paths, seed
                )
                paths = batch.unscale_values(calibration.adjust_paths(paths, means))
                low, high = compute_quantiles(paths, get_interval_levels(sampling.interval))
            else:
                means = self._predictor.predict_means(self.variables, batch)
            values = batch.unscale_values(calibration.correction * means)

            window_batch = batch.window_batch
            for row, series_index in enumerate(window_batch.series_indices[window_batch.is_real]):
                times = windows.series[series_index].times[-self.window_config.horizon :]
                forecast = Forecast(series_list[series_index], times, values[row])
                if sampling:
                    forecast = forecast._replace(
                        interval=sampling.interval,
                        low=low[row],
                        high=high[row],
                        paths=paths[:, row],
                    )
                yield forecast

    def _select_forecastable(self, series_list: list[Series]) -> list[Series]:
        """Returns the last `history` rows of each usable series, and logs the rest."""
        history = self.window_config.history
        histories = [series.slice_rows(-history) for series in series_list]
        problem_by_id = {}
        for series in histories:
            problem = self._find_history_problem(series)
            if problem:
                problem_by_id[series.id] = problem
        if len(problem_by_id) == len(histories):
            self._validate_length(histories, self.window_config.sizes.min_history)
            raise UserError(f"cannot forecast a series with {problem_by_id[histories[0].id]}")
        log_skipped_series(problem_by_id)

        histories = [series for series in histories if series.id not in problem_by_id]
        short_ids = [series.id for series in histories if series.row_count < history]
        if short_ids:
            log.info(f"forecasting from fewer than {history:,} rows: {format_ids(short_ids)}")
        return histories

    def _find_history_problem(self, series: Series) -> str | None:
        """Returns why `series` cannot be forecast, as a phrase after "a series with", or None."""
        sizes = self.window_config.sizes
        if series.row_count < sizes.min_history:
            return f"fewer than {sizes.min_history:,} rows"
        is_empty = np.isnan(series.values).all(axis=0)
        if is_empty.any():
            name = series.names.value_columns[is_empty.argmax()]
            return f"no value of {name!r} in the last {sizes.history:,} rows"
        if series.names.known:
            future_values = series.append_future_rows(sizes.horizon).known_values[-sizes.horizon :]
            if np.isnan(future_values).any():
                return (
                    f"no {' or '.join(map(repr, series.names.known))} for some of the next "
                    f"{sizes.horizon:,} times (add a row with an empty target for each)"
                )
        return None

    def _make_scoring_windows(self, series_list: list[Series]) -> Windows:
        windows = Windows.for_scoring(series_list, self.window_config)
        self._validate_windows(windows)
        return windows

    def _make_dev_windows(self, series_list: list[Series]) -> Windows:
        max_count = max(_MAX_DEV_SAMPLES // self.window_config.target_count, _MIN_DEV_WINDOWS)
        return self._make_scoring_windows(series_list).subsample(max_count)

    def _resolve_sampling(
        self, paths: int | None = None, interval: float | None = None, seed: int = 0
    ) -> DecodeSettings | None:
        """Returns the validated settings for sampling paths, or None for a point forecast."""
        overrides: dict[str, float] = {}
        if interval is not None:
            self._validate_distribution(f"interval={interval}")
            overrides["decode.interval"] = interval
        if paths is not None:
            self._validate_distribution(f"paths={paths}")
            overrides["decode.paths"] = paths
        if seed:
            self._validate_distribution(f"seed={seed}")
            overrides["seed"] = seed
        sampling = override_settings(self.settings, overrides).decode
        if not self.model.head.gaussian:
            return None
        min_path_count = round(_MIN_PATHS_OUTSIDE_INTERVAL / (1 - sampling.interval))
        return dataclasses.replace(sampling, paths=paths or max(sampling.paths, min_path_count))

    def _validate_distribution(self, subject: str) -> None:
        if not self.model.head.gaussian:
            raise UserError(f"{subject} requires a run trained with model.output=gaussian")

    def _validate_windows(self, windows: Windows) -> None:
        self._validate_length(windows.series, self.window_config.sizes.min_window_length)
        if len(windows) == 0:
            raise UserError("no window has both a history and a value of every target to score")

    def _validate_length(self, series_list: Sequence[Series], min_row_count: int) -> None:
        row_count = get_longest_series(series_list).row_count
        if row_count < min_row_count:
            subject = "the longest series" if len(series_list) > 1 else "the series"
            raise UserError(
                f"{subject} has {pluralize(row_count, 'row')}, but {min_row_count:,} are required "
                f"for data.history={self.window_config.history} and "
                f"data.horizon={self.window_config.horizon}"
            )


def _log_unscored_series(windows: Windows) -> None:
    unscored_indices = np.setdiff1d(np.arange(len(windows.series)), windows.series_indices)
    unscored_ids = [windows.series[index].id for index in unscored_indices]
    log_skipped_series(dict.fromkeys(unscored_ids, "too few rows to score"))
