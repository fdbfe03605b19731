"""UTC offsets that a file states, and daylight saving time (DST) in times that state no offset."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int

from seq2seq_jax.tasks.series.calendars import HOUR, MINUTE, ONE_MICROSECOND, Times

Microseconds = Int[np.ndarray, "rows"]

_ONE_HOUR = HOUR * ONE_MICROSECOND

# Hours east of UTC. CST and IST are omitted, because each abbreviates several zones.
_ABBREVIATION_OFFSETS = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2},
    **{"EEST": 3, "MSK": 3, "JST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
    **{"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
}
# pandas rejects most abbreviations and can invert the sign of "GMT+1", so zones are split off
# before it parses a time. The zone may be followed by a name in parentheses, and by the year.
_ZONE_PATTERN = re.compile(
    r"(?P<time>\d[:T]\d\d[:.,\d]*(?: ?[AaPp][Mm])?) ?"
    rf"(?P<zone>(?:GMT|UTC)? ?[-+]\d\d?(?::?\d\d)?|{'|'.join(_ABBREVIATION_OFFSETS)})"
    r"(?: \(.*\))?(?=( \d{4})?$)"
)
_OFFSET_PATTERN = re.compile(r"(?P<sign>[-+])(?P<hours>\d\d??):?(?P<minutes>\d\d)?$")

# One zone for each distinct schedule of DST transitions. Ties go to the earlier zone.
_DST_ZONES = (
    "Europe/Berlin",
    "America/New_York",
    "Europe/London",
    "Europe/Helsinki",
    "Europe/Moscow",
    "Australia/Sydney",
    "Pacific/Auckland",
    "America/Santiago",
    "America/Sao_Paulo",
    "America/Mexico_City",
    "Asia/Jerusalem",
    "Asia/Tehran",
    "Africa/Cairo",
)


class UtcOffsets(NamedTuple):
    """The UTC offsets that a file states, as a step function of time.

    Attributes:
        start_times: The series time from which each offset applies.
        offsets: The offsets, in microseconds.
        uses_wall_clock: Whether the series' times are local times. Otherwise they are in UTC.
    """

    start_times: Times
    offsets: Microseconds
    uses_wall_clock: bool

    @classmethod
    def from_rows(cls, times: Times, offsets: Microseconds, uses_wall_clock: bool) -> Self:
        """Keeps the rows at which the offset changes. The rows may be in any order."""
        order = np.argsort(times)
        is_change = np.r_[True, np.diff(offsets[order]) != 0]
        change_rows = order[is_change]
        return cls(times[change_rows], offsets[change_rows], uses_wall_clock)

    def convert_to_local(self, times: Times) -> Times:
        """Returns series times as local wall-clock times."""
        if self.uses_wall_clock:
            return times
        return np.asarray(times + self.offsets[self._find_indices(times)] * ONE_MICROSECOND)

    def format_offsets(self, times: Times) -> list[str]:
        """Returns the offset at each time in ISO 8601, such as "+01:00"."""
        labels = [_format_offset(offset) for offset in self.offsets.tolist()]
        return [labels[index] for index in self._find_indices(times)]

    def _find_indices(self, times: Times) -> Int[np.ndarray, "times"]:
        indices = np.searchsorted(self.start_times, times, side="right") - 1
        return np.asarray(np.maximum(indices, 0))


class DstSchedule(NamedTuple):
    """The DST transitions that local times follow. A saved run stores it as a JSON array.

    Attributes:
        zone: An IANA time zone that has these transitions.
        lag: One step, in microseconds, if rows are labelled by the end of their interval; else 0.
    """

    zone: str
    lag: int = 0

    def advance_time(self, times: Times, durations: Microseconds) -> Times:
        """Returns the local time at each of the `durations` after the last of `times`."""
        import pandas as pd

        lag = self.lag * ONE_MICROSECOND
        # In a repeated hour, the last time is in DST unless an earlier row has already reached it.
        is_dst = bool((times[:-1] < times[-1]).all())
        last_time = pd.Timestamp(times[-1] - lag).tz_localize(
            self.zone, ambiguous=is_dst, nonexistent="shift_forward"
        )
        later_times = last_time + pd.to_timedelta(durations, unit="us")
        return np.asarray(later_times.tz_localize(None).to_numpy("datetime64[us]") + lag)

    def is_repeated(self, times: Times) -> Bool[np.ndarray, "times"]:
        """Returns whether each local time occurs twice, at the end of DST."""
        import pandas as pd

        index = pd.DatetimeIndex(times - self.lag * ONE_MICROSECOND)
        localized = index.tz_localize(self.zone, ambiguous="NaT", nonexistent="shift_forward")
        return np.asarray(localized.isna())

    def is_skipped(self, times: Times) -> Bool[np.ndarray, "times"]:
        """Returns whether each local time does not occur, at the start of DST."""
        import pandas as pd

        index = pd.DatetimeIndex(times - self.lag * ONE_MICROSECOND)
        is_dst = np.ones(len(times), bool)
        localized = index.tz_localize(self.zone, ambiguous=is_dst, nonexistent="NaT")
        return np.asarray(localized.isna())


class DstMatch(NamedTuple):
    """A schedule that explains some local times, and the `shifts` that space them evenly."""

    schedule: DstSchedule
    shifts: Microseconds


def split_utc_offsets(cells: Sequence[str]) -> tuple[list[str], list[int | None]]:
    """Returns each cell without its zone, and the zone's offset in microseconds, or None."""
    offset_by_zone: dict[str, int] = {}
    local_cells = []
    offsets: list[int | None] = []
    for cell in cells:
        match = _ZONE_PATTERN.search(cell)
        if match is None:
            local_cells.append(cell)
            offsets.append(None)
            continue
        zone = match["zone"]
        if zone not in offset_by_zone:
            offset_by_zone[zone] = _parse_offset(zone)
        local_cells.append(cell[: match.end("time")] + cell[match.end() :])
        offsets.append(offset_by_zone[zone])
    return local_cells, offsets


def detect_dst(
    times: Times, step_size: int, known_schedule: DstSchedule | None, is_training_data: bool
) -> DstMatch | None:
    """Returns the DST schedule that explains a repeated or a skipped hour, if there is one.

    Only the transitions that show in `times` shift any rows. Converting to UTC would instead
    insert a missing hour into a file whose repeated hour was deduplicated.

    Args:
        times: The local time of each row, in file order.
        step_size: The microseconds between consecutive rows.
        known_schedule: The schedule of the run's frequency, which is tried first.
        is_training_data: Whether a skipped hour alone is enough evidence for a new schedule.
    """
    distinct_times, row_counts = np.unique(times, return_counts=True)
    duplicates = distinct_times[row_counts > 1]
    step = step_size * ONE_MICROSECOND
    absent_hours = distinct_times[:-1][np.diff(distinct_times) == _ONE_HOUR + step] + step
    is_mostly_duplicates = 2 * len(duplicates) > len(distinct_times) + 2
    if HOUR % step_size or is_mostly_duplicates or len(duplicates) + len(absent_hours) == 0:
        return None

    schedules = [known_schedule] if known_schedule else []
    if len(duplicates) > 0 or is_training_data:
        schedules += [DstSchedule(zone, lag) for lag in (0, step_size) for zone in _DST_ZONES]

    skipped_hours = {}
    for schedule in schedules:
        if schedule.is_repeated(duplicates).all():
            is_start_skipped = schedule.is_skipped(absent_hours)
            is_end_skipped = schedule.is_skipped(absent_hours + _ONE_HOUR - step)
            skipped_hours[schedule] = absent_hours[is_start_skipped & is_end_skipped]

    for schedule, hours in sorted(skipped_hours.items(), key=lambda item: -len(item[1])):
        # If many hours are absent, some of them coincide with a transition by chance.
        is_significant = schedule == known_schedule or 2 * len(hours) >= len(absent_hours)
        has_evidence = len(duplicates) > 0 or (len(hours) > 0 and is_significant)
        if has_evidence and not schedule.is_skipped(distinct_times).any():
            lag = schedule.lag * ONE_MICROSECOND
            repeated_hours = np.unique((duplicates - lag).astype("datetime64[h]")) + lag
            repeated_counts = _count_repeated_hours(times, repeated_hours)
            skipped_counts = np.searchsorted(hours, times)
            return DstMatch(schedule, HOUR * (repeated_counts - skipped_counts))
    return None


def _count_repeated_hours(times: Times, repeated_hours: Times) -> Int[np.ndarray, "rows"]:
    """Returns, for each row, how many of the `repeated_hours` have started their second pass."""
    counts = np.searchsorted(repeated_hours + _ONE_HOUR, times, side="right")
    is_descending = (times[1:] < times[:-1]).mean() > 0.5
    for hour_start in repeated_hours:
        rows = np.flatnonzero((hour_start <= times) & (times < hour_start + _ONE_HOUR))
        if is_descending:
            rows = rows[::-1]
        is_second_pass = times[rows[1:]] <= np.maximum.accumulate(times[rows])[:-1]
        counts[rows[1:][is_second_pass]] += 1
    return counts


def _parse_offset(zone: str) -> int:
    """Returns the UTC offset in microseconds. "GMT+1" is east of UTC, unlike in POSIX."""
    match = _OFFSET_PATTERN.search(zone)
    if match is None:
        return _ABBREVIATION_OFFSETS[zone] * HOUR
    offset = int(match["hours"]) * HOUR + int(match["minutes"] or 0) * MINUTE
    return -offset if match["sign"] == "-" else offset


def _format_offset(offset: int) -> str:
    hours, minutes = divmod(abs(offset) // MINUTE, 60)
    sign = "-" if offset < 0 else "+"
    return f"{sign}{hours:02}:{minutes:02}"
