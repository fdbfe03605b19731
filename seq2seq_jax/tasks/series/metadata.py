"""The fitted state that a forecasting run saves."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Self

from seq2seq_jax.metrics.forecasts import compute_naive_error
from seq2seq_jax.runs.metadata import RunMetadata
from seq2seq_jax.tasks.series.baselines import Baselines
from seq2seq_jax.tasks.series.splits import SplitBy
from seq2seq_jax.tasks.series.time_series import Series, normalize_name
from seq2seq_jax.tasks.series.window_config import WindowConfig, compute_std

# Precedes every time.
MIN_TIME = -(2**63)


class SeriesRecord(NamedTuple):
    """What a run stores about one series. It is saved as a JSON array, so the order is fixed.

    Attributes:
        seen_until: The last time in train or dev, as an integer.
        end_time: The last time in any split, as an integer.
        std: Each target's standard deviation before the test, which scales MSE and MAE.
        naive_error: Each target's naive error before the test, which scales MASE. It is empty if
            the run that was fine-tuned measured it at another lag.
    """

    seen_until: int
    end_time: int
    std: tuple[float, ...]
    naive_error: tuple[float, ...]

    @classmethod
    def from_series(cls, series: Series, mase_season: int, test_end_time: int = MIN_TIME) -> Self:
        """Computes the record of `series`, which holds the rows before the test."""
        return cls(
            seen_until=series.end_time,
            end_time=max(test_end_time, series.end_time),
            std=tuple(compute_std(series.target_values).tolist()),
            naive_error=tuple(compute_naive_error(series.target_values, mase_season).tolist()),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeriesMetadata(RunMetadata):
    """The fitted state of a forecasting run. The field names are JSON keys.

    Attributes:
        framing: The stored name of `window_config`.
        baselines: The fitted baselines.
        seen_until: The last time in dev, over all series.
        end: The last time in any split, over all series.
        records: The record of each series, by id.
        split_by: How the data was split.
        mase_season: The lag of the naive forecast that scales MASE.
    """

    framing: WindowConfig
    baselines: Baselines
    seen_until: int = 0
    end: int = 0
    records: dict[str, SeriesRecord] = dataclasses.field(default_factory=dict)
    split_by: SplitBy
    mase_season: int

    @property
    def window_config(self) -> WindowConfig:
        """The window sizes and scaling statistics."""
        return self.framing

    @functools.cached_property
    def normalized_records(self) -> dict[str, SeriesRecord]:
        """The records by NFC id. If two ids collide, that of a series with a naive error wins."""
        items = sorted(self.records.items(), key=lambda item: any(item[1].naive_error))
        return {normalize_name(series_id): record for series_id, record in items}

    def get_record(self, series_id: str) -> SeriesRecord | None:
        """Returns the record of a series, or None if the run has not seen it."""
        return self.normalized_records.get(series_id) or self.records.get(series_id)

    def get_last_seen_time(self, series_id: str) -> int:
        """Returns the last time in train or dev that could leak into a test of this series."""
        has_ids = bool(series_id or self.window_config.names.id)
        if self.split_by == "time" or not has_ids:
            return self.seen_until
        record = self.get_record(series_id)
        return record.seen_until if record else MIN_TIME

    def get_refit_start(self, series_id: str, is_scored: bool) -> int:
        """Returns the time from which the linear baseline uses the weights fitted on all splits.

        Args:
            series_id: The series to forecast.
            is_scored: Whether the forecast counts in a metric. It must then follow the rows of
                every series, and not only those of its own.
        """
        record = self.get_record(series_id)
        if record is None or (is_scored and self.split_by == "time"):
            return self.end
        return record.end_time

    def get_metric_scales(self, series: Series, first_origin: int) -> SeriesRecord:
        """Returns a record with the `std` and `naive_error` that scale the metrics of `series`.

        For a series that the run has not seen, they come from its rows before `first_origin`.
        """
        record = self.get_record(series.id)
        if record is None or not record.naive_error:
            record = SeriesRecord.from_series(series.slice_rows(0, first_origin), self.mase_season)
        if self.window_config.is_panel:
            return record
        return record._replace(std=self.window_config.target_stds)

    def get_metric_unit(self, metric: str) -> Hashable:
        """Returns what must be equal for two runs' values of `metric` to be comparable."""
        mase_season = self.mase_season if metric == "mase" else None
        return self.window_config.horizon, self.window_config.target_stds, mase_season

    def get_overlap(self, results: Mapping[str, Any]) -> Any:
        """Returns the overlap in `results`. By default there is none: test follows train."""
        return results.get("overlap", {"seen": 0})
