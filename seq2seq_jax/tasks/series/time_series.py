"""A time series on a regular grid, with its column names, serialization and fingerprint."""

import hashlib
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from jaxtyping import Float

from seq2seq_jax.data.splits import hash_rows
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.tasks.series.calendars import Times
from seq2seq_jax.tasks.series.frequency import Frequency, has_dates
from seq2seq_jax.tasks.series.timezones import UtcOffsets

Values = Float[np.ndarray, "*batch rows columns"]
ValueRanges = tuple[tuple[float, float], ...]

_MAX_LOGGED_IDS = 10


class ColumnNames(NamedTuple):
    """The column names by role. A saved run stores them as a JSON array, so the order is fixed.

    Attributes:
        time: The time column. The names of a time that spans several columns are joined.
        targets: The columns to forecast.
        inputs: Past covariates, which the model reads over the history.
        known: Future covariates, which the model reads over the history and the horizon.
        id: The column of series ids, or "" for a table of one series.
    """

    time: str
    targets: tuple[str, ...]
    inputs: tuple[str, ...]
    known: tuple[str, ...] = ()
    id: str = ""

    @property
    def value_columns(self) -> tuple[str, ...]:
        """The names of the columns of `Series.values`."""
        return self.targets + self.inputs + self.known

    def describe_counts(self) -> str:
        """Returns the number of columns in each role. Saved fingerprints hash this exact text."""
        targets = pluralize(len(self.targets), "target")
        inputs = pluralize(len(self.inputs), "other input")
        known = f", with {len(self.known)} known in advance" if self.known else ""
        return f"{targets} and {inputs}{known}"


class Series(NamedTuple):
    """One multivariate time series, with a row for each grid time in ascending order.

    Attributes:
        names: The column names.
        frequency: The grid that `times` follows.
        times: The time of each row.
        values: A column for each of `names.value_columns`, with NaN for a missing value.
        utc_offsets: The UTC offsets that the file stated, if any.
        id: The series id, or "" if the table has no id column.
        future_values: Any rows after the last one. Only their future covariates are used.
        is_undated: Whether the file had no time column, so that `times` counts rows from 1.
    """

    names: ColumnNames
    frequency: Frequency
    times: Times
    values: Values
    utc_offsets: UtcOffsets | None = None
    id: str = ""
    future_values: Values = np.zeros((0, 0))
    is_undated: bool = False

    @property
    def row_count(self) -> int:
        """The number of grid times, including those whose values are missing."""
        return len(self.times)

    @property
    def target_values(self) -> Values:
        """The target columns of `values`."""
        return self.values[:, : len(self.names.targets)]

    @property
    def known_values(self) -> Values:
        """The future covariate columns of `values`."""
        return self.values[:, self.values.shape[1] - len(self.names.known) :]

    @property
    def end_time(self) -> int:
        """The last time, as an integer."""
        return int(self.times[-1].astype(np.int64))

    @property
    def _is_utc(self) -> bool:
        return self.utc_offsets is not None and not self.utc_offsets.uses_wall_clock

    def slice_rows(self, start: int | None, stop: int | None = None) -> Series:
        """Returns the rows `start:stop`. The rows from `stop` on become `future_values`."""
        return self._replace(
            times=self.times[start:stop],
            values=self.values[start:stop],
            future_values=self.future_values if stop is None else self.values[stop:],
        )

    def prepend_rows(self, earlier: Series) -> Series:
        """Returns this series after those rows of `earlier` that precede its first time."""
        row_count = np.searchsorted(earlier.times, self.times[0])
        return self._replace(
            times=np.concatenate([earlier.times[:row_count], self.times]),
            values=np.concatenate([earlier.values[:row_count], self.values]),
        )

    def append_future_rows(self, row_count: int) -> Series:
        """Returns this series with `row_count` more rows, NaN except for future covariates."""
        new_values = np.full((row_count, self.values.shape[1]), np.nan)
        future_values = self.future_values[:row_count]
        known_count = len(self.names.known)
        if known_count > 0 and len(future_values) > 0:
            new_values[: len(future_values), -known_count:] = future_values[:, -known_count:]
        new_times = self.frequency.get_next_times(self.times, row_count)
        return self._replace(
            times=np.concatenate([self.times, new_times]),
            values=np.concatenate([self.values, new_values]),
            future_values=self.future_values[row_count:],
        )

    def convert_to_local(self, times: Times) -> Times:
        """Returns `times` as wall-clock times in the file's zone."""
        if self.utc_offsets is None:
            return times
        return self.utc_offsets.convert_to_local(times)

    def format_times(self, times: Times) -> list[str]:
        """Returns `times` in ISO 8601, in the file's zone and at the precision of this series."""
        labels = self._format_iso(self.convert_to_local(times))
        if self.utc_offsets is None:
            return labels
        offsets = self.utc_offsets.format_offsets(times)
        # A date without a time of day takes no offset.
        return [
            label + offset if ":" in label else label
            for label, offset in zip(labels, offsets, strict=True)
        ]

    def compute_fingerprint(self) -> str:
        """Returns a hash of the times, the values and the number of targets."""
        suffix = "+00:00" if self._is_utc else ""
        labels = [label + suffix for label in self._format_iso(self.times)]
        return hash_rows([len(self.names.targets), *labels, *self.values.tolist()])

    def to_jsonl(self) -> str:
        """Returns the rows as JSON Lines that `read_series` reads back exactly. NaN is null."""
        id_field = {self.names.id: self.id} if self.id else {}
        keys = (self.names.time, *self.names.value_columns)
        rows = zip(self.format_times(self.times), *self.values.T.tolist(), strict=True)
        records = [id_field | dict(zip(keys, row, strict=True)) for row in rows]
        return msgspec.json.Encoder().encode_lines(records).decode()

    def _format_iso(self, times: Times) -> list[str]:
        """Formats `times` in the coarsest unit that is exact for them and for `self.times`."""
        if not has_dates(times):
            return [str(time) for time in times.tolist()]
        # UTC times keep their time of day, since a bare date would be read back as local.
        dtypes = ["datetime64[s]", "datetime64[us]"]
        if not self._is_utc:
            dtypes.insert(0, "datetime64[D]")
        all_times = np.concatenate([self.times, times])
        dtype = next(dtype for dtype in dtypes if (all_times.astype(dtype) == all_times).all())
        return [label.replace("T", " ") for label in times.astype(dtype).astype(str).tolist()]


SeriesSplits = dict[str, list[Series]]


def normalize_name(name: object) -> str:
    """Returns a series id or a column name as text in Unicode normal form C."""
    return unicodedata.normalize("NFC", str(name))


def get_longest_series(series_list: Sequence[Series]) -> Series:
    """Returns the series with the most rows. Its frequency is that of the whole table."""
    return max(series_list, key=lambda series: series.row_count)


def get_median_length(series_list: Sequence[Series]) -> int:
    """Returns the median number of rows."""
    return int(np.median([series.row_count for series in series_list]))


def compute_value_ranges(series_list: Sequence[Series]) -> ValueRanges:
    """Returns each value column's minimum and maximum over all the series."""
    values = np.concatenate([series.values for series in series_list])
    minimums = np.nanmin(values, axis=0).tolist()
    maximums = np.nanmax(values, axis=0).tolist()
    return tuple(zip(minimums, maximums, strict=True))


def compute_split_fingerprint(split: Sequence[Series]) -> str:
    """Returns a hash of the ids, times, values and column roles. Column names do not affect it."""
    first_series = split[0]
    if len(split) == 1 and not first_series.id and not first_series.names.known:
        return first_series.compute_fingerprint()

    # Hashing bytes is faster for many series. NaN has several bit patterns, so it is replaced.
    digests = []
    for series in split:
        time_bytes = series.times.astype("<i8").tobytes()
        value_bytes = np.nan_to_num(series.values, nan=np.inf).astype("<f8").tobytes()
        digests.append(hashlib.sha256(time_bytes + value_bytes).hexdigest())
    ids = [series.id for series in split]
    return hash_rows([first_series.names.describe_counts(), *ids, *digests])


def forward_fill(values: Values) -> Values:
    """Replaces each NaN by the previous value in its column, or if leading by the first value."""
    is_present = ~np.isnan(values)
    row_indices = np.arange(values.shape[-2])[:, None]
    first_rows = is_present.argmax(axis=-2, keepdims=True)
    source_rows = np.maximum.accumulate(np.where(is_present, row_indices, first_rows), axis=-2)
    return np.take_along_axis(values, source_rows, axis=-2)


def format_ids(ids: Sequence[str]) -> str:
    """Returns the first few `ids` in quotes, and the count of the rest, for a log line."""
    text = ", ".join(map(repr, ids[:_MAX_LOGGED_IDS]))
    if len(ids) > _MAX_LOGGED_IDS:
        text += f" and {len(ids) - _MAX_LOGGED_IDS:,} more"
    return text


def log_skipped_series(reason_by_id: Mapping[str, str]) -> None:
    """Logs one warning for each distinct reason. A reason completes "series with ..."."""
    for reason in dict.fromkeys(reason_by_id.values()):
        ids = [series_id for series_id in reason_by_id if reason_by_id[series_id] == reason]
        log.warning(f"skipping {len(ids):,} series with {reason}: {format_ids(ids)}")
