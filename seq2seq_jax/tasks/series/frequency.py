"""The frequency of a series: its regular grid of times, and how that is inferred from the rows."""

from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from seq2seq_jax.log import pluralize
from seq2seq_jax.tasks.series import calendars
from seq2seq_jax.tasks.series.calendars import (
    DAY,
    HOUR,
    MINUTE,
    ONE_MICROSECOND,
    ONE_MONTH,
    REFERENCE_MONDAY,
    SECOND,
    WEEK,
    WEEK_53,
    YEAR,
    Times,
    floor_to_day,
    floor_to_month,
)
from seq2seq_jax.tasks.series.timezones import DstSchedule

CYCLE_DURATIONS = {"day": DAY, "week": WEEK, "year": YEAR}

_UNIT_DURATIONS = {"week": WEEK, "day": DAY, "hour": HOUR, "minute": MINUTE, "second": SECOND}
_SATURDAY_START = 5 * DAY
_BUSINESS_DAY_SLOTS = tuple(range(0, _SATURDAY_START, DAY))
# The shortest gap between monthly rows: February, less a shift over a weekend.
_MIN_MONTHLY_GAP = 26 * DAY
# How far a weekend or a holiday can move a row from its day of the month.
_MAX_DAY_SHIFT = np.timedelta64(4, "D")


class Frequency(NamedTuple):
    """A regular grid of times. A saved run stores it as a JSON array, so the field order is fixed.

    Attributes:
        unit: The unit of `size`. Months and weekdays are units because their durations vary.
            "number" means that the times are plain integers.
        size: The number of units in one step.
        weekly_slots: The open times of the week, in microseconds since Monday 00:00. If it is
            empty, all times are open or, for the unit "weekday", Monday to Friday.
        month_day_rules: For the unit "month", one rule for each row in a month. See
            `calendars.apply_month_day_rule`.
        holidays: The codes of the days that have no rows. See `calendars.detect_holidays`.
        dst_schedule: The DST transitions of local times that state no UTC offset.
        uses_wall_clock: Whether times with a UTC offset are regular in local time, not in UTC.
    """

    unit: Literal["microsecond", "weekday", "month", "number"]
    size: int
    weekly_slots: tuple[int, ...] = ()
    month_day_rules: tuple[str, ...] = ()
    holidays: tuple[int, ...] = ()
    dst_schedule: DstSchedule | None = None
    uses_wall_clock: bool = False

    @property
    def has_fixed_step(self) -> bool:
        """Whether all consecutive grid times are equally far apart."""
        has_closed_times = bool(self.weekly_slots or self.holidays)
        return self.unit in ("microsecond", "number") and not has_closed_times

    @property
    def open_slots(self) -> tuple[int, ...]:
        """`weekly_slots`, with the default of the unit "weekday" filled in."""
        if self.unit == "weekday" and not self.weekly_slots:
            return _BUSINESS_DAY_SLOTS
        return self.weekly_slots

    @property
    def mean_duration(self) -> float:
        """The mean step in microseconds. It is infinite for plain numbers, which have no cycles."""
        if self.open_slots:
            return WEEK / len(self.open_slots) * self._slot_stride
        if self.unit == "month":
            return self.size * (YEAR / 12 / max(len(self.month_day_rules), 1))
        if self.unit == "number":
            return np.inf
        return self.size

    @property
    def _slot_stride(self) -> int:
        return self.size if self.unit == "weekday" else 1

    def adapt_month_day(self, times: Times) -> Frequency:
        """Returns the frequency for a file that may label its months by another day."""
        if self.unit != "month" or len(self.month_day_rules) > 1:
            return self
        if self.month_day_rules and np.mean(self.snap_to_grid(times) == floor_to_day(times)) >= 0.5:
            return self
        rules, _ = calendars.detect_month_day_rules(times, rule_count=1)
        return self._replace(month_day_rules=rules)

    def snap_to_grid(self, times: Times) -> Times:
        """Returns the grid time that each time represents. Day and month grids are at midnight."""
        if self.unit == "weekday":
            return floor_to_day(times)
        if self.unit != "month":
            return times

        months = floor_to_month(times)
        if len(self.month_day_rules) == 1:
            return calendars.apply_month_day_rule(self.month_day_rules[0], months)

        # A shifted row may lie in a month adjacent to that of its grid day.
        days = floor_to_day(times)
        candidates = np.array(
            [
                calendars.apply_month_day_rule(rule, months + month_offset * ONE_MONTH)
                for rule in self.month_day_rules
                for month_offset in (-1, 0, 1)
            ]
        )
        nearest_days = candidates[abs(candidates - days).argmin(axis=0), np.arange(len(days))]
        return np.where(abs(nearest_days - days) <= _MAX_DAY_SHIFT, nearest_days, days)

    def restore_time_of_day(self, grid_times: Times, reference_times: Times) -> Times:
        """Returns `grid_times` with the time of day that `snap_to_grid` drops from a reference."""
        if self.unit in ("weekday", "month"):
            return np.asarray(grid_times + (reference_times - floor_to_day(reference_times)))
        return grid_times

    def is_off_grid(self, snapped_times: Times) -> Bool[np.ndarray, "times"]:
        """Returns whether each time is out of phase with most others. A closed time is in phase."""
        if self.unit == "month":
            ticks = floor_to_month(snapped_times).astype(np.int64)
        elif self.unit == "weekday" and self.size > 1:
            ticks = _count_business_days(snapped_times)
        else:
            ticks = snapped_times.astype(np.int64)

        period = self.size
        if self.weekly_slots:
            period = int(np.gcd.reduce([self.size, DAY, *np.diff(self.weekly_slots)]))
        phases = ticks % period
        return np.asarray(phases != compute_mode(phases))

    def make_grid(self, first_time: Any, last_time: Any) -> Times:
        """Returns the grid from `first_time`, which must be on it, to `last_time` inclusive.

        The times are NumPy scalars: datetime64, or integers if `unit` is number.
        It runs for every series of a panel, so it uses `np.arange`: a call of `pandas.date_range`
        costs some 25 times as much.
        """
        if self.unit == "number":
            return np.arange(first_time, last_time + 1, self.size)

        stop_time = last_time + ONE_MICROSECOND
        if self.unit == "month":
            stop_month = floor_to_month(last_time) + ONE_MONTH
            first_month: Any = floor_to_month(first_time)
            months = np.arange(first_month, stop_month, self.size * ONE_MONTH)
            rules = self.month_day_rules
            grid = np.unique([calendars.apply_month_day_rule(rule, months) for rule in rules])
        elif self.open_slots:
            one_week = WEEK * ONE_MICROSECOND
            first_monday = first_time - (first_time - REFERENCE_MONDAY) % one_week
            mondays = np.arange(first_monday, stop_time, one_week)
            grid = np.add.outer(mondays, np.array(self.open_slots) * ONE_MICROSECOND).ravel()
        else:
            grid = np.arange(first_time, stop_time, self.size * ONE_MICROSECOND)

        grid = grid[(first_time <= grid) & (grid <= last_time)][:: self._slot_stride]
        return np.asarray(grid[~calendars.is_holiday(grid, self.holidays)])

    def get_next_times(self, times: Times, count: int) -> Times:
        """Returns the `count` times that follow the last of `times`."""
        durations = self.size * np.arange(1, count + 1)
        if self.unit == "number":
            return np.asarray(times[-1] + durations)
        if self.dst_schedule:
            return self.dst_schedule.advance_time(times, durations)

        last_time = self.snap_to_grid(times[-1:])[0]
        search_duration = round(count * self.mean_duration) * ONE_MICROSECOND
        while True:
            grid = self.make_grid(last_time, last_time + search_duration)
            next_times = grid[grid > last_time]
            if len(next_times) >= count:
                return self.restore_time_of_day(next_times[:count], times[-1])
            search_duration *= 2  # Closed times took up part of the interval.

    def get_season(self, max_season: int) -> int:
        """Returns the steps in a day, week, year or hour: the first in [2, max_season], else 1."""
        day_steps = round(DAY / self.mean_duration)
        week_steps = round(WEEK / self.mean_duration)
        year_steps = round(YEAR / self.mean_duration)
        hour_steps = round(HOUR / self.mean_duration)
        if self.unit == "month":
            year_steps -= len(self.holidays)

        has_equal_days = True
        if self.weekly_slots:
            _, slots_per_day = np.unique(np.array(self.weekly_slots) // DAY, return_counts=True)
            day_steps = compute_mode(slots_per_day)
            hour_steps = HOUR // self.size if self.unit == "microsecond" else 0
            has_equal_days = bool((slots_per_day == day_steps).all())

        # A short Saturday misaligns consecutive days, but not consecutive weeks.
        seasons = [day_steps, week_steps] if has_equal_days else [week_steps, day_steps]
        seasons += [year_steps, hour_steps]
        return next((season for season in seasons if 2 <= season <= max_season), 1)

    def __str__(self) -> str:
        if self.unit == "number":
            return str(self.size)
        if len(self.month_day_rules) > 1:
            return f"1/{len(self.month_day_rules)} month"
        if self.unit == "weekday" and self.weekly_slots:
            day_names = (calendars.WEEKDAY_NAMES[slot // DAY] for slot in self.weekly_slots)
            return f"1 open day ({' '.join(day_names).title()})"
        if self.unit == "microsecond":
            suffix = f" ({len(self.weekly_slots):,} times a week)" if self.weekly_slots else ""
            for unit_name, duration in _UNIT_DURATIONS.items():
                if self.size % duration == 0:
                    return pluralize(self.size // duration, unit_name) + suffix
        return pluralize(self.size, self.unit)


def infer_frequency(times: Times) -> Frequency:
    """Returns the frequency of `times`, which may have gaps. At least two must be distinct."""
    times = np.unique(times)
    gaps = np.diff(times.astype(np.int64))
    if not has_dates(times):
        return Frequency("number", compute_mode(gaps))
    frequency = _infer_monthly_frequency(times, gaps) or _infer_weekly_frequency(times, gaps)
    return frequency._replace(holidays=_infer_holidays(frequency, times))


def has_dates(times: Times) -> bool:
    """Returns whether `times` holds datetimes, as opposed to plain numbers."""
    return times.dtype.kind == "M"


def compute_mode(values: Int[np.ndarray, "count"]) -> int:
    """Returns the most frequent value. Ties go to the smallest."""
    distinct_values, counts = np.unique(values, return_counts=True)
    return int(distinct_values[counts.argmax()])


def encode_phases(times: Times, cycles: tuple[str, ...]) -> Float[np.ndarray, "*times features"]:
    """Returns the sines, then the cosines, of each time's phase in each of the named `cycles`."""
    periods = np.array([CYCLE_DURATIONS[name] for name in cycles], np.int64)
    angles = 2 * np.pi * (times.astype(np.int64)[..., None] % periods) / periods
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=-1)


def _infer_monthly_frequency(times: Times, gaps: Int[np.ndarray, "gaps"]) -> Frequency | None:
    """Returns a frequency of days of the month, or None if a weekly or fixed step fits better."""
    median_gap = float(np.median(gaps))
    if median_gap < WEEK:
        return None

    step_size = compute_mode(gaps)
    phases = times.astype(np.int64) % step_size
    fixed_step_fraction = np.mean(phases == compute_mode(phases))
    is_submonthly = median_gap < _MIN_MONTHLY_GAP
    if fixed_step_fraction == 1 and (is_submonthly or step_size % WEEK == 0):
        return None

    rows_per_month = max(round(YEAR / 12 / median_gap), 2) if is_submonthly else 1
    rules, rule_fraction = calendars.detect_month_day_rules(times, rows_per_month)
    # Weekly rows with one off-grid time would otherwise pass for four Fridays of each month.
    if rule_fraction < 1 and fixed_step_fraction > 0.8:
        return None
    if is_submonthly and rule_fraction < 0.6:
        return None

    month_gaps = np.diff(np.unique(floor_to_month(times)).astype(np.int64))
    month_count = compute_mode(month_gaps) if len(month_gaps) > 0 else 1
    return Frequency("month", month_count, month_day_rules=rules)


def _infer_weekly_frequency(times: Times, gaps: Int[np.ndarray, "gaps"]) -> Frequency:
    """Returns a fixed step, with any opening hours, or a frequency of days of the week."""
    step_size = compute_mode(gaps)
    if (gaps == step_size).all():
        return Frequency("microsecond", step_size)

    days = floor_to_day(times)
    # Unlike other days, Saturday and Sunday count as closed after a single absence.
    skips_weekends = gaps.sum() > WEEK and calendars.get_weekdays(days).max() < 5
    is_intraday = step_size < DAY or (days[1:] == days[:-1]).any()
    if is_intraday:
        slots = calendars.detect_weekly_slots(times)
        if skips_weekends:
            slots = tuple(slot for slot in slots if slot < _SATURDAY_START)
        return Frequency("microsecond", step_size, weekly_slots=slots)

    # A stride of five business days is a fixed step of one week.
    strides = np.unique(np.diff(_count_business_days(days)))
    if skips_weekends and len(strides) == 1 and strides[0] % 5 != 0 and len(days) > 5:
        return Frequency("weekday", int(strides[0]))

    slots = calendars.detect_weekly_slots(days)
    if slots == _BUSINESS_DAY_SLOTS or (not slots and step_size == DAY and skips_weekends):
        return Frequency("weekday", 1)
    if slots:
        return Frequency("weekday", 1, weekly_slots=slots)
    return Frequency("microsecond", step_size)


def _infer_holidays(frequency: Frequency, times: Times) -> tuple[int, ...]:
    """Returns the holiday codes of the sorted `times`, given a `frequency` that has none yet."""
    import pandas as pd

    snapped_times = frequency.snap_to_grid(times)
    if frequency.unit == "month":
        expected_days = frequency.make_grid(snapped_times[0], snapped_times[-1])
        return calendars.detect_holidays(expected_days, snapped_times)

    if frequency.unit == "weekday" and frequency.size > 1:
        return ()

    if frequency.unit == "weekday" or DAY % frequency.size == 0:
        days = pd.date_range(times[0], times[-1], normalize=True, unit="us")[:-1]
        if frequency.open_slots:
            days = days[days.day_of_week.isin(np.array(frequency.open_slots) // DAY)]
        return calendars.detect_holidays(days.to_numpy(), snapped_times)

    if frequency.size == WEEK and not calendars.get_weekdays(times).any():
        # Numbered weeks parse as Mondays, and many numberings stop at 52 in every year.
        mondays = frequency.make_grid(times[0], times[-1])
        week_53_mondays = mondays[calendars.is_holiday(mondays, (WEEK_53,))]
        if len(week_53_mondays) > 0 and not np.isin(week_53_mondays, times).any():
            return (WEEK_53,)
    return ()


def _count_business_days(times: Times) -> Int[np.ndarray, "times"]:
    return np.busday_count(REFERENCE_MONDAY.astype("datetime64[D]"), times.astype("datetime64[D]"))
