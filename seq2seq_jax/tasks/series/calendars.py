"""Infers when a series has rows: its opening hours, its days of the month and its holidays.

`pandas.infer_freq` accepts only gapless times. The functions here tell a time that is closed by a
recurring rule from one that is merely missing.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Int, Shaped

if TYPE_CHECKING:
    import pandas as pd

# The dtype is datetime64[us], or an integer type for a series that is indexed by plain numbers.
Times = Shaped[np.ndarray, "*times"]
HolidayCodes = Int[np.ndarray, "days"]

# Durations in microseconds, the unit in which a saved run stores them.
SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
YEAR = round(365.2425 * DAY)

# NumPy has deprecated adding a bare integer to a datetime64.
ONE_MICROSECOND = np.timedelta64(1, "us")
ONE_DAY = np.timedelta64(1, "D")
ONE_MONTH = np.timedelta64(1, "M")

REFERENCE_MONDAY = np.datetime64("1970-01-05", "us")
WEEKDAY_NAMES = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")

# The holiday code of ISO week 53, which many week numberings omit.
WEEK_53 = 53

# A rule must explain this many times more absences than randomly missing rows would produce.
_SIGNIFICANCE_RATIO = 20
# A slot is open if it has over a fifth of the rows of the fullest slot, so a shop that opens on a
# few Sundays is still closed on Sundays.
_OPEN_SLOT_DIVISOR = 5
_MAX_BUSINESS_DAY_NUMBER = 15
# Days after Easter Sunday of the movable feasts, from Maundy Thursday to Corpus Christi.
_EASTER_FEAST_OFFSETS = (-3, -2, 0, 1, 39, 50, 60)
# For each holiday code, the weekday of the substitute day off and its distance to the holiday:
# Monday for a Sunday, Monday for a Saturday, and Friday for a Saturday.
_SUBSTITUTE_DAYS = {1: (0, -1), 2: (0, -2), 3: (4, 1)}


def floor_to_day(times: Times) -> Times:
    """Returns midnight at the start of each time's day, as datetime64[us]."""
    return np.asarray(times.astype("datetime64[D]").astype("datetime64[us]"))


def floor_to_month(times: Times) -> Times:
    """Returns the month of each time, as datetime64[M]."""
    return times.astype("datetime64[M]")


def get_weekdays(times: Times) -> Int[np.ndarray, "times"]:
    """Returns the day of the week of each time, with 0 for Monday."""
    import pandas as pd

    return np.asarray(pd.DatetimeIndex(times).day_of_week)


def detect_weekly_slots(times: Times) -> tuple[int, ...]:
    """Returns the open times of the week, in microseconds since Monday 00:00.

    The result is empty unless some time of the day or of the week is consistently absent.

    Args:
        times: Distinct times in ascending order.
    """
    elapsed = (times - REFERENCE_MONDAY).astype(np.int64)
    gaps, gap_counts = np.unique(np.diff(elapsed), return_counts=True)
    # The smallest of the frequent gaps, since the gap over a closed period is frequent too.
    step_size = gaps[2 * gap_counts >= gap_counts.max()][0]

    for period in (WEEK, DAY):
        period_count = (elapsed[-1] - elapsed[0] + step_size) // period
        slots, row_counts = np.unique(elapsed % period, return_counts=True)
        is_open = _OPEN_SLOT_DIVISOR * row_counts > row_counts.max()
        open_slots = slots[is_open]

        first_periods = (elapsed[0] - 1 - open_slots) // period
        last_periods = (elapsed[-1] - open_slots) // period
        missing_rate = 1 - row_counts[is_open].sum() / (last_periods - first_periods).sum()
        slot_count = period / step_size
        absences_to_close = period_count - period_count // _OPEN_SLOT_DIVISOR
        chance_closed_count = slot_count * missing_rate**absences_to_close
        closed_count = slot_count - len(open_slots)
        if period_count >= 2 and closed_count > _SIGNIFICANCE_RATIO * chance_closed_count:
            period_starts = np.arange(0, WEEK, period)
            return tuple(np.add.outer(period_starts, open_slots).ravel().tolist())
    return ()


def apply_month_day_rule(rule: str, months: Times) -> Times:
    """Returns the day that `rule` selects in each month.

    Args:
        rule: A pandas offset alias ("BME"), a day of the month ("15"), a day that rolls off a
            weekend ("15 backward", "15 forward"), or a business day of the month ("3 business").
        months: An array of datetime64[M].
    """
    day_number, _, modifier = rule.partition(" ")
    if not day_number.isdecimal():
        import pandas as pd

        first_month = months.min()
        end_month = months.max() + ONE_MONTH
        rule_days = pd.date_range(str(first_month), str(end_month), freq=rule, unit="us")
        return np.asarray(rule_days)[(months - first_month).astype(int)]

    day_offset = int(day_number) - 1
    first_days = months.astype("datetime64[D]")
    if modifier == "business":
        return floor_to_day(np.busday_offset(first_days, day_offset, roll="forward"))

    last_days = (months + ONE_MONTH).astype("datetime64[D]") - ONE_DAY
    days = np.minimum(first_days + day_offset * ONE_DAY, last_days)
    if modifier:
        days = np.busday_offset(days, 0, roll="forward" if modifier == "forward" else "backward")
    return floor_to_day(days)


def detect_month_day_rules(times: Times, rule_count: int) -> tuple[tuple[str, ...], float]:
    """Greedily selects the rules for `apply_month_day_rule` that match the most `times`.

    Returns:
        `rule_count` rules, and the fraction of `times` that they match.
    """
    days = floor_to_day(times)
    months = floor_to_month(times)
    day_numbers = np.unique((days - months) // ONE_DAY + 1)
    weekday_name = WEEKDAY_NAMES[np.bincount(get_weekdays(days)).argmax()]
    # Ties go to the earlier candidate, so the simplest rules come first.
    candidates = [
        "ME",
        *map(str, day_numbers),
        "BMS",
        "BME",
        *(f"WOM-{week_number}{weekday_name}" for week_number in (1, 2, 3, 4)),
        f"LWOM-{weekday_name}",
        *(f"{day_number} backward" for day_number in day_numbers),
        *(f"{day_number} forward" for day_number in day_numbers),
        *(f"{day_number} business" for day_number in range(2, _MAX_BUSINESS_DAY_NUMBER + 1)),
    ]
    matches = {rule: apply_month_day_rule(rule, months) == days for rule in candidates}

    rules = []
    is_matched = np.zeros(len(days), bool)
    for _ in range(rule_count):
        best_rule = max(matches, key=lambda rule: (matches[rule] & ~is_matched).sum())
        is_matched |= matches.pop(best_rule)
        rules.append(best_rule)
    return tuple(rules), float(is_matched.mean())


def detect_holidays(expected_days: Times, times: Times) -> tuple[int, ...]:
    """Returns the codes of the days that have no row in any year, and recur at least twice.

    Args:
        expected_days: The days that would have rows if there were no holidays, in ascending order.
        times: The times of the rows.
    """
    import pandas as pd

    is_absent = ~np.isin(expected_days, floor_to_day(times))
    if is_absent.sum() < 2:
        return ()

    days = pd.DatetimeIndex(expected_days)
    fixed_holidays = _find_closed_codes(_compute_date_codes(days), is_absent, is_absent)
    holidays: list[int] = []
    is_unexplained = is_absent
    recurrence_counts = []
    for codes in _compute_holiday_codes(days, fixed_holidays):
        closed_codes = _find_closed_codes(codes, is_absent, is_unexplained)
        holidays += closed_codes
        is_unexplained = is_unexplained & ~np.isin(codes, closed_codes)
        _, code_counts = np.unique(codes[codes > 0], return_counts=True)
        recurrence_counts.append(code_counts[code_counts >= 2])

    missing_count = is_unexplained.sum()
    missing_rate = missing_count / (missing_count + (~is_absent).sum())
    chance_holiday_count = (missing_rate ** np.concatenate(recurrence_counts)).sum()
    if len(holidays) > _SIGNIFICANCE_RATIO * chance_holiday_count:
        return tuple(holidays)
    return ()


def is_holiday(times: Times, holidays: tuple[int, ...]) -> Bool[np.ndarray, "times"]:
    """Returns whether each time falls on a day that has one of the codes in `holidays`."""
    import pandas as pd

    if not holidays or len(times) == 0:
        return np.zeros(len(times), bool)
    days, day_indices = np.unique(floor_to_day(times), return_inverse=True)
    codes = np.stack(_compute_holiday_codes(pd.DatetimeIndex(days), holidays))
    return np.asarray(np.isin(codes, holidays).any(axis=0))[day_indices]


def _find_closed_codes(
    codes: HolidayCodes,
    is_absent: Bool[np.ndarray, "days"],
    is_unexplained: Bool[np.ndarray, "days"],
) -> list[int]:
    """Returns the codes whose days are all absent, at least two of them for no known reason."""
    distinct_codes, code_indices, day_counts = np.unique(
        codes, return_inverse=True, return_counts=True
    )
    is_always_absent = np.bincount(code_indices, weights=is_absent) == day_counts
    is_new = np.bincount(code_indices, weights=is_unexplained) >= 2
    return list(distinct_codes[(distinct_codes > 0) & is_always_absent & is_new].tolist())


def _compute_date_codes(days: pd.DatetimeIndex) -> HolidayCodes:
    """Returns the month and the day as one number: 1225 is December 25."""
    return np.asarray(100 * days.month + days.day, int)


def _compute_holiday_codes(days: pd.DatetimeIndex, holidays: Sequence[int]) -> list[HolidayCodes]:
    """Returns each day's code under each kind of annual recurrence, or 0 where none applies.

    Saved runs store these codes, so their values must not change.

    Args:
        days: The days to encode.
        holidays: Known holiday codes. Those of fixed dates may have a substitute day off.
    """
    import pandas as pd

    weekdays = np.asarray(days.day_of_week, int)
    code_arrays = [_compute_date_codes(days)]

    for code, (substitute_weekday, day_offset) in _SUBSTITUTE_DAYS.items():
        substituted_dates = _compute_date_codes(days + pd.Timedelta(days=day_offset))
        is_substitute = (weekdays == substitute_weekday) & np.isin(substituted_dates, holidays)
        code_arrays.append(np.where(is_substitute, code, 0))

    # The digits are 1, the month, the week of the month (9 for the last) and the weekday:
    # 11143 is the fourth Thursday of November, and 10590 is the last Monday of May.
    month_weekday_codes = 10_000 + 100 * np.asarray(days.month, int) + weekdays
    week_numbers = np.asarray((days.day + 6) // 7, int)
    is_last_week = days.day + 7 > days.days_in_month
    code_arrays.append(np.where(week_numbers <= 4, month_weekday_codes + 10 * week_numbers, 0))
    code_arrays.append(np.where(is_last_week, month_weekday_codes + 90, 0))

    # 20100 is Easter Sunday, and 20098 is Good Friday.
    year_indices, years = pd.factorize(days.year)
    easters = pd.DatetimeIndex([pd.Timestamp(year, 1, 1) + pd.offsets.Easter() for year in years])
    easter_offsets = np.asarray((days - easters[year_indices]).days, int)
    is_feast = np.isin(easter_offsets, _EASTER_FEAST_OFFSETS)
    code_arrays.append(np.where(is_feast, 20_100 + easter_offsets, 0))

    code_arrays.append(np.where(days.isocalendar().week == 53, WEEK_53, 0))
    return code_arrays
