"""The training dataset for forecasting: the user's tables, split and sliced into windows."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from seq2seq_jax.config import Settings
from seq2seq_jax.data.batching import BatchConfig, BatchSource, DatasetSize
from seq2seq_jax.data.lengths import OutputLimit
from seq2seq_jax.data.profile import DataProfile
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.errors import UserError, require
from seq2seq_jax.experiment import Experiment
from seq2seq_jax.log import log, mute_logs, pluralize
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.tasks.base import Dataset, RawSplits
from seq2seq_jax.tasks.series import scaling
from seq2seq_jax.tasks.series.baselines import Baselines
from seq2seq_jax.tasks.series.forecaster import Forecaster
from seq2seq_jax.tasks.series.frequency import Frequency
from seq2seq_jax.tasks.series.metadata import MIN_TIME, SeriesMetadata, SeriesRecord
from seq2seq_jax.tasks.series.predictor import reads_horizon_rows
from seq2seq_jax.tasks.series.readers.loading import read_series
from seq2seq_jax.tasks.series.readers.sentinels import SentinelPolicy
from seq2seq_jax.tasks.series.seasonality import get_mase_season
from seq2seq_jax.tasks.series.splits import SplitBy, split_series
from seq2seq_jax.tasks.series.time_series import (
    compute_split_fingerprint,
    compute_value_ranges,
    format_ids,
    get_longest_series,
    log_skipped_series,
    normalize_name,
)
from seq2seq_jax.tasks.series.window_config import WindowConfig, WindowSizes, choose_window_sizes
from seq2seq_jax.tasks.series.windows import HorizonValues, WindowBatch, Windows

_DUMMY_WINDOW_COUNT = 20
_MAX_LOGGED_COLUMNS = 8


class SeriesDataset(Dataset):
    """The `Dataset` of the forecasting task.

    Attributes:
        splits: The series of train, dev and any test split, sorted by id.
        window_config: The window sizes and scaling statistics, once `prepare` has run.
        windows: The windows of each split, likewise.
    """

    # Overlap with a test is detected by time, so no examples are hashed.
    train_hashes = np.zeros(0, np.uint64)

    def __init__(
        self,
        raw_splits: RawSplits,
        layout: ReadOptions,
        settings: Settings,
        experiment: Experiment,
        init_run: Forecaster | None = None,
        cache_dir: PathLike | None = None,
    ) -> None:
        require(cache_dir is None, "--cache_dir", "text data, not data.form=series")
        # Iterators are materialized, because `compute_fingerprints` may read the data again.
        self._raw_splits = {
            name: list(source) if isinstance(source, Iterator) else source
            for name, source in raw_splits.items()
        }
        self._layout = layout
        self._settings = settings
        self._init_run = init_run
        self.metrics = settings.train.metrics
        self._read_tables(frequency=None)
        self._split_tables(settings.data.split_by)

    def compute_profile(self) -> DataProfile:
        train = self.splits["train"]
        return DataProfile(
            examples=sum(series.row_count for series in train),
            length=len(train[0].names.value_columns),
            what=f"rows of {len(train):,} series",
        )

    def prepare(self, settings: Settings, model: Seq2Seq) -> None:
        self._settings = settings
        is_residual = settings.model.linear_path or reads_horizon_rows(model)
        if self._init_run is None:
            self._make_windows(WindowConfig.fit(self.splits["train"], self._sizes, is_residual))
            return

        init_config = self._init_run.window_config
        is_residual = is_residual or init_config.is_residual
        config = WindowConfig.fit(self.splits["train"], self._sizes, is_residual)
        if _has_same_step(init_config, config):
            # The initial weights need their cycles, even if this series is too short to have them.
            config = msgspec.structs.replace(config, cycles=init_config.cycles)
        _validate_same_features(init_config, config)
        self._make_windows(config)

    def build_metadata(self, **common: Any) -> SeriesMetadata:
        config = self.window_config
        mase_season = self._settings.data.season
        mase_season = mase_season or get_mase_season(self.splits["train"], config.season)
        records = self._make_records(mase_season)
        seen_until = max(series.end_time for series in self.splits["dev"])
        if self._init_run is not None and _has_same_series(self._init_run.window_config, config):
            init_metadata = self._init_run.metadata
            records = self._merge_init_records(init_metadata, records, seen_until, mase_season)
            seen_until = max(seen_until, init_metadata.seen_until)

        has_naive_error = any(any(record.naive_error) for record in records.values())
        if "mase" in self.metrics and not has_naive_error:
            raise UserError(
                f"mase is undefined, because every value equals the one at lag {mase_season}; use "
                "mae in train.metrics"
            )

        windows = self.windows
        self._metadata = SeriesMetadata(
            data=self._fingerprints,
            output_limit=OutputLimit.fit(
                np.array([config.source_length]), np.array([config.horizon])
            ),
            framing=config,
            baselines=Baselines.fit(windows["train"], windows["dev"], windows.get("test")),
            seen_until=seen_until,
            end=max(series.end_time for split in self.splits.values() for series in split),
            records=records,
            split_by=self._split_by,
            mase_season=mase_season,
            **common,
        )
        return self._metadata

    def compute_fingerprints(self, saved_metadata: SeriesMetadata) -> dict[str, str]:
        """Reads and splits the data by the saved run's frequency and method, and hashes it."""
        frequency: Frequency | None = saved_metadata.window_config.frequency
        if frequency == get_longest_series(self.splits["train"]).frequency:
            frequency = None
        # After an error, the fingerprints differ from the saved ones, which the caller reports.
        with contextlib.suppress(UserError), mute_logs():
            if frequency is not None:
                self._read_tables(frequency)
            self._split_tables(saved_metadata.split_by)
            if self._fingerprints != saved_metadata.data and saved_metadata.split_by == "series":
                # The run may date from before ids were normalized.
                self._read_tables(frequency, normalize_ids=False)
                self._split_tables(saved_metadata.split_by)
            if self._fingerprints == saved_metadata.data:
                self._make_windows(saved_metadata.window_config)
        return self._fingerprints

    def restore_preprocessing(self, saved_metadata: SeriesMetadata) -> None:
        self._metadata = saved_metadata
        if saved_metadata.window_config != self.window_config:
            self._make_windows(saved_metadata.window_config)

    def make_batches(self, batch_config: BatchConfig) -> BatchSource:
        windows = self.windows["train"]
        return scaling.make_training_batches(windows, lambda: self._metadata, batch_config)

    def serialize_split(self, split_name: str) -> tuple[str, str]:
        content = "".join(series.to_jsonl() for series in self.splits[split_name])
        return f"{split_name}.jsonl", content

    def make_dummy_outputs(self) -> tuple[HorizonValues, HorizonValues]:
        dev = self.windows["dev"]
        actual = WindowBatch(dev, np.arange(min(len(dev), _DUMMY_WINDOW_COUNT))).actual_targets
        return np.nan_to_num(actual[::-1]), actual

    def log_summary(self) -> None:
        used_ids: set[str] = set()
        for name, windows in self.windows.items():
            ids = {windows.series[index].id for index in np.unique(windows.series_indices)}
            used_ids |= ids
            period = np.array([windows.origin_times.min(), windows.times.max()])
            start, end = get_longest_series(windows.series).format_times(period)
            counts = pluralize(len(windows), "window")
            if self.window_config.names.id:
                counts += f" of {len(ids):,} series"
            log.info(f"{name}: {counts}, forecasting {start} to {end}")

        all_ids = {series.id for split in self._user_splits.values() for series in split}
        log_skipped_series(dict.fromkeys(sorted(all_ids - used_ids), "too few rows"))
        if self._split_by == "time":
            self._log_unscored_series(used_ids)
        elif self._settings.data.split_by is None and not self.splits["train"][0].is_undated:
            self._log_overlapping_splits()
        self._log_window_config()

    def _read_tables(self, frequency: Frequency | None, normalize_ids: bool = True) -> None:
        """Reads train, then the other files by train's columns and frequency."""
        data_settings = self._settings.data
        read = functools.partial(read_series, normalize_ids=normalize_ids)
        sentinels = SentinelPolicy(data_settings.missing, data_settings.real)
        train = read(self._raw_splits["train"], self._layout, frequency, sentinels)

        reference = get_longest_series(train)
        sentinels = sentinels._replace(train_ranges=compute_value_ranges(train))
        layout = dataclasses.replace(self._layout, columns={})
        user_splits = {}
        for name, source in self._raw_splits.items():
            split = train
            if name != "train":
                split = read(
                    source, layout, reference.frequency, sentinels, train_names=reference.names
                )
            user_splits[name] = sorted(split, key=lambda series: series.id)
        self._user_splits = user_splits
        self._sizes = self._choose_sizes()

    def _choose_sizes(self) -> WindowSizes:
        data_settings = self._settings.data
        history = data_settings.history
        horizon = data_settings.horizon
        is_panel = len(self._user_splits["train"]) > 1
        if self._init_run is not None:
            init_config = self._init_run.window_config
            is_panel = is_panel or init_config.is_panel
            if self._init_run.has_fixed_source_length:
                _validate_init_size("data.history", history, init_config.history)
                _validate_init_size("data.horizon", horizon, init_config.horizon)
                history = init_config.history
                horizon = init_config.horizon
        return choose_window_sizes(
            self._user_splits,
            history=history,
            horizon=horizon,
            season=data_settings.season,
            is_panel=is_panel,
        )

    def _split_tables(self, split_by: SplitBy | None) -> None:
        self.splits, self._split_by = split_series(self._user_splits, self._sizes, split_by)
        self.held_out = {name: split for name, split in self.splits.items() if name != "train"}
        self._fingerprints = {
            name: compute_split_fingerprint(split) for name, split in self.splits.items()
        }

    def _make_windows(self, config: WindowConfig) -> None:
        self.window_config = config
        self.windows: dict[str, Windows] = {}
        for name, split in self.splits.items():
            make_windows = Windows.for_training if name == "train" else Windows.for_scoring
            self.windows[name] = make_windows(split, config)
            if len(self.windows[name]) == 0:
                raise UserError(
                    f"the {name} split has no window to score with data.history={config.history} "
                    f"and data.horizon={config.horizon}; add rows, or reduce those settings"
                )
        sequence_length = max(config.source_length, config.horizon)
        self.size = DatasetSize(len(self.windows["train"]), sequence_length)

    def _make_records(self, mase_season: int) -> dict[str, SeriesRecord]:
        """Returns the record of each series in train or dev, from its rows in both."""
        series_by_id = {series.id: series for series in self.splits["train"]}
        for series in self.splits["dev"]:
            earlier = series_by_id.get(series.id)
            series_by_id[series.id] = series if earlier is None else series.prepend_rows(earlier)
        test_ends = {series.id: series.end_time for series in self.splits.get("test", ())}
        return {
            series_id: SeriesRecord.from_series(
                series, mase_season, test_end_time=test_ends.get(series_id, MIN_TIME)
            )
            for series_id, series in series_by_id.items()
        }

    def _merge_init_records(
        self,
        init_metadata: SeriesMetadata,
        records: Mapping[str, SeriesRecord],
        seen_until: int,
        mase_season: int,
    ) -> dict[str, SeriesRecord]:
        """Adds what the `--init_from` run has seen, and warns if that overlaps the test.

        Args:
            init_metadata: The metadata of the run to fine-tune.
            records: This run's records, by id.
            seen_until: The last time in this run's dev split.
            mase_season: The lag of this run's naive errors.
        """
        merged = dict(init_metadata.normalized_records)
        if init_metadata.mase_season != mase_season:
            merged = {key: record._replace(naive_error=()) for key, record in merged.items()}
        for series_id, record in records.items():
            last_seen_time = max(record.seen_until, init_metadata.get_last_seen_time(series_id))
            merged[series_id] = record._replace(seen_until=last_seen_time)

        if self._split_by == "time":
            overlaps_test = init_metadata.seen_until > seen_until
        else:
            overlaps_test = any(merged[key].seen_until > records[key].seen_until for key in records)
        if overlaps_test:
            log.warning(
                "the --init_from run was trained on later times, so the test metrics may be "
                "optimistic"
            )
        return merged

    def _log_unscored_series(self, used_ids: set[str]) -> None:
        """Names the series that have no window in the last split, after a split by time."""
        name = list(self.splits)[-1]
        candidates = self._user_splits.get(name, self._user_splits["train"])
        candidate_ids = {series.id for series in candidates} & used_ids
        unscored_ids = sorted(candidate_ids - {series.id for series in self.splits[name]})
        if unscored_ids:
            log.log(
                logging.WARNING if name in self._user_splits else logging.INFO,
                f"{name} scores no window of {len(unscored_ids):,} series with too few rows in its "
                f"period: {format_ids(unscored_ids)}; data.split_by=series splits each series at "
                "its own end",
            )

    def _log_overlapping_splits(self) -> None:
        for earlier_name, later_name in itertools.pairwise(self.splits):
            earlier_end = max(series.end_time for series in self.splits[earlier_name])
            later_start = self.windows[later_name].origin_times.min().astype(np.int64)
            if earlier_end >= later_start:
                log.warning(
                    f"{earlier_name} rows of some series overlap in time with {later_name} windows "
                    "of others, so the metrics may be optimistic"
                )

    def _log_window_config(self) -> None:
        config = self.window_config
        if config.frequency.unit == "number":
            if not self.splits["train"][0].is_undated:
                log.warning("the times are plain numbers; if they encode dates, write 2024-12-31")
            if not self._settings.data.season:
                season = f"a season of {config.season} rows" if config.season > 1 else "no season"
                log.info(f"detected {season} in the values (see data.season)")
        if config.frequency.holidays:
            log.info("some days have no rows in any year; forecasts skip them as holidays")

        inputs = ", ".join([_format_columns(config.names.value_columns), *_name_phases(config)])
        outputs = _format_columns(config.names.targets)
        if config.names.known:
            outputs += f", given the future {_format_columns(config.names.known)}"
        log.info(
            f"rows are {config.frequency} apart; from {config.history} rows of {inputs}, the model "
            f"forecasts {config.horizon} of {outputs}"
        )


def _has_same_step(first: WindowConfig, second: WindowConfig) -> bool:
    has_same_unit = first.frequency.unit == second.frequency.unit
    return has_same_unit and first.frequency.size == second.frequency.size


def _has_same_series(first: WindowConfig, second: WindowConfig) -> bool:
    """Returns whether two runs have the same step and column names, and so may share series."""

    def list_names(config: WindowConfig) -> list[str]:
        names = (config.names.time, config.names.id, *config.names.value_columns)
        return [normalize_name(name) for name in names]

    return _has_same_step(first, second) and list_names(first) == list_names(second)


def _validate_init_size(setting: str, value: int | None, init_value: int) -> None:
    if value not in (None, init_value):
        raise UserError(
            f"fine-tuning a dense encoder requires the --init_from run's {setting}={init_value}, "
            f"not {value}"
        )


def _validate_same_features(init_config: WindowConfig, config: WindowConfig) -> None:
    """Fine-tuning allows other columns and scales, but requires as many features of each kind."""

    def describe_features(config: WindowConfig) -> str:
        descriptions = [config.names.describe_counts(), *_name_phases(config)]
        if config.is_panel:
            descriptions.append("for many series")
        return ", ".join(descriptions)

    if describe_features(init_config) != describe_features(config):
        raise UserError(
            f"the --init_from run reads {describe_features(init_config)}, but this data has "
            f"{describe_features(config)}"
        )


def _name_phases(config: WindowConfig) -> list[str]:
    return [f"the time of {cycle}" for cycle in config.cycles]


def _format_columns(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= _MAX_LOGGED_COLUMNS else f"{len(names):,} columns"
