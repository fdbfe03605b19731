"""Times that are written as numbers, such as 202405, 2024.25 or 1704067200.

Such a number has several interpretations. Each `list_*` function returns all that apply, most
likely first, with NaT for each number that is invalid under that interpretation.
"""

import datetime
import re
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Int, Real

from seq2seq_jax.tasks.series.calendars import Times

Integers = Int[np.ndarray, "rows"]
Numbers = Real[np.ndarray, "rows"]

NOT_A_TIME = np.datetime64("NaT", "us")

# The field that each letter of a layout stands for.
FIELD_NAMES = {
    "Y": "year",
    "y": "short_year",
    "H": "half",
    "Q": "quarter",
    "M": "month",
    "W": "week",
    "D": "day",
    "J": "day_of_year",
    "h": "hour",
    "m": "minute",
    "s": "second",
}
# The layouts for each number of digits, most likely first.
_DIGIT_LAYOUTS = {
    4: ("YYYY",),
    5: ("YYYYQ", "YYYYH"),
    6: ("YYYYMM", "YYYYWW", "YYYYQQ", "YYYYHH", "yyMMDD"),
    7: ("YYYYJJJ", "DMMYYYY", "MDDYYYY"),
    8: ("YYYYMMDD", "DDMMYYYY", "MMDDYYYY"),
    10: ("YYYYMMDDhh",),
    12: ("YYYYMMDDhhmm",),
    14: ("YYYYMMDDhhmmss",),
}
# Column names that make a layout the most likely one.
_LAYOUT_HINTS = {"YYYYWW": "week|wk", "YYYYQ": "quarter|qtr", "YYYYQQ": "quarter|qtr"}
# Inclusive bounds. Hour 24 is the end of a day.
_FIELD_RANGES = {
    "year": (1700, 2300),
    "half": (1, 2),
    "quarter": (1, 4),
    "month": (1, 12),
    "week": (1, 53),
    "day": (1, 31),
    "day_of_year": (1, 366),
    "hour": (0, 24),
    "minute": (0, 59),
    "second": (0, 59),
}
_MAX_START_YEAR = 2099
_UNIX_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_UNIX_MEDIAN_RANGE = (1e8, 4.1e9)  # In seconds: 1973 to 2099.
_MAX_UNIX_SECONDS = 1e10
_SERIAL_DAY_RANGE = (10_000, 73_000)  # 1927 to 2099.
_SERIAL_DAY_ORIGIN = "1899-12-30"


def get_max_two_digit_year() -> int:
    """Returns the latest year that two digits can mean. A series is past data, so 49 is 1949."""
    return datetime.date.today().year + 1


def list_digit_times(
    numbers: Integers, column_name: str, is_year_first: bool = False
) -> list[Times]:
    """Interprets the digits of each number as a year and its subdivisions.

    Args:
        numbers: Such as 202405. The digit count of their median selects the layouts.
        column_name: The case-folded column name, which may favor weeks or quarters.
        is_year_first: Whether the numbers are known to start with a four-digit year.
    """

    def is_hinted(layout: str) -> bool:
        return layout in _LAYOUT_HINTS and bool(re.search(_LAYOUT_HINTS[layout], column_name))

    digit_count = len(str(np.sort(numbers)[len(numbers) // 2]))
    layouts = sorted(_DIGIT_LAYOUTS.get(digit_count, ()), key=is_hinted, reverse=True)
    if is_year_first:
        layouts = [layout for layout in layouts if layout.startswith("YYYY")]
    return [_parse_digits(numbers, layout) for layout in layouts]


def list_decimal_year_times(numbers: Float[np.ndarray, "rows"]) -> list[Times]:
    """Interprets decimals as a period (2024.1, 2024.01) or as a fraction of the year (2024.25)."""
    import pandas as pd

    candidates = []
    for scale, layout in ((10, "YYYYQ"), (10, "YYYYH"), (100, "YYYYMM")):
        digits = np.round(numbers * scale)
        is_exact = np.abs(numbers * scale - digits) < 1e-6
        candidates.append(_parse_digits(np.where(is_exact, digits, 0).astype(np.int64), layout))

    years = np.floor(numbers).astype(np.int64)
    fractions = numbers - years
    gaps = np.diff(np.unique(numbers))
    # The mean cancels the rounding of the decimals. Longer gaps are missing rows.
    step = gaps[gaps < 1.6 * np.median(gaps)].mean() if len(gaps) > 0 else 1 / 12

    def has_period_count(periods_per_year: int) -> bool:
        return bool(abs(step * periods_per_year - 1) < 0.05)

    # A fraction marks the middle or the start of a period. The margins allow for a start that was
    # rounded down.
    for period_count in filter(has_period_count, (1, 2, 4, 12)):
        months = (fractions * period_count + 0.1).astype(int) * (12 // period_count) + 1
        candidates.append(assemble_times({"year": years, "month": months}))
    if has_period_count(365):
        is_leap_year = pd.DatetimeIndex(assemble_times({"year": years})).is_leap_year
        days = (fractions * np.where(is_leap_year, 366, 365) + 0.25).astype(int) + 1
        candidates.append(assemble_times({"year": years, "day_of_year": days}))
    return candidates


def list_unix_times(numbers: Numbers) -> list[Times]:
    """Interprets the numbers as Unix time, in the unit that gives a plausible median, if any."""
    import pandas as pd

    min_median, max_median = _UNIX_MEDIAN_RANGE
    for unit, ticks_per_second in _UNIX_TICKS_PER_SECOND.items():
        seconds = numbers / ticks_per_second
        if min_median < np.median(seconds) < max_median:
            times = pd.to_datetime(numbers, unit=unit, errors="coerce")
            if numbers.dtype.kind == "f":
                times = times.round("us")
            return [times.where(np.abs(seconds) < _MAX_UNIX_SECONDS).to_numpy("datetime64[us]")]
    return []


def list_serial_day_times(numbers: Numbers) -> list[Times]:
    """Interprets the numbers as a spreadsheet's serial days, if all of them are plausible."""
    import pandas as pd

    min_day, max_day = _SERIAL_DAY_RANGE
    if not ((min_day < numbers) & (numbers < max_day)).all():
        return []
    times = pd.to_datetime(numbers, unit="D", origin=_SERIAL_DAY_ORIGIN).round("s")
    # A day with four decimals is up to 4 seconds from the whole minute that it stands for.
    minutes = times.round("min")
    if abs(times - minutes).max() <= pd.Timedelta(seconds=4) and minutes.nunique() > 1:
        times = minutes
    return [times.to_numpy("datetime64[us]")]


def assemble_times(fields: Mapping[str, Integers]) -> Times:
    """Returns the start of the period that each row of `fields` identifies, or NaT if invalid.

    Args:
        fields: The "year", and any other keys of `_FIELD_RANGES`. Weeks are ISO weeks.
    """
    import pandas as pd

    is_valid = np.full(len(fields["year"]), fields["year"].min() <= _MAX_START_YEAR)
    for name, values in fields.items():
        min_value, max_value = _FIELD_RANGES[name]
        is_valid &= (min_value <= values) & (values <= max_value)
    frame = pd.DataFrame({name: values[is_valid] for name, values in fields.items()})

    if "week" in frame:
        mondays = (100 * frame["year"] + frame["week"]).astype(str) + "1"
        valid_times = pd.to_datetime(mondays, format="%G%V%u", errors="coerce")
    elif "day_of_year" in frame:
        year_starts = pd.to_datetime({"year": frame["year"], "month": 1, "day": 1})
        days = year_starts + pd.to_timedelta(frame["day_of_year"] - 1, unit="D")
        valid_times = days.where(days.dt.year == frame["year"])
    else:
        if "half" in frame:
            frame["month"] = 6 * frame.pop("half") - 5
        if "quarter" in frame:
            frame["month"] = 3 * frame.pop("quarter") - 2
        valid_times = pd.to_datetime({"month": 1, "day": 1, **frame}, errors="coerce")

    times = np.full(len(is_valid), NOT_A_TIME)
    times[is_valid] = valid_times.to_numpy("datetime64[us]")
    return times


def _parse_digits(numbers: Integers, layout: str) -> Times:
    """Splits each number by a `layout` such as YYYYMM. The first field takes all leading digits."""
    first_letter, *later_letters = dict.fromkeys(layout)
    fields = {}
    for letter in reversed(later_letters):
        numbers, fields[FIELD_NAMES[letter]] = np.divmod(numbers, 10 ** layout.count(letter))
    fields[FIELD_NAMES[first_letter]] = numbers

    if "short_year" in fields:
        years = 2000 + fields.pop("short_year")
        fields["year"] = np.where(years > get_max_two_digit_year(), years - 100, years)
    return assemble_times(fields)
