"""Parsing of a time column. All its cells must have one format.

A column can be valid in several formats, as 01/02/2024 is. This module returns every valid parse,
and `alignment.py` selects the one whose times are regular.
"""

import contextlib
import datetime
import itertools
import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from seq2seq_jax.data.readers.options import fold_name
from seq2seq_jax.data.sequences import Indices
from seq2seq_jax.tasks.series import timezones
from seq2seq_jax.tasks.series.calendars import ONE_DAY, Times
from seq2seq_jax.tasks.series.frequency import has_dates
from seq2seq_jax.tasks.series.readers import numeric_times
from seq2seq_jax.tasks.series.readers.columns import TextColumn

MONTH_ABBREVIATIONS = (
    *("jan", "feb", "mar", "apr", "may", "jun"),
    *("jul", "aug", "sep", "oct", "nov", "dec"),
)
ISO_DATE_ADVICE = "write dates as 2024-12-31"

_MONTH = f"({'|'.join(MONTH_ABBREVIATIONS)})[a-z]*"
_DATE_PATTERN = re.compile(
    "|".join(
        [
            r"\d{1,4}([-/.]) ?\d\d?\1 ?\d{1,4}([ T,/].*)?",  # 2024-12-31, 31.12.24 23:00
            r"\d{8}[ T]\d.*",  # 20241231T2300
            r"\d\d?/\d{4}",  # 12/2024
            r"\d{4}-W\d\d-\d",  # 2024-W05-1
            rf"\d\d?{_MONTH}\d{{2,4}}",  # 31DEC2024
            rf"(\w+, |[a-z]{{3}} )?(\d+[-/. ]+)?{_MONTH}[-/., ]+\d.*",  # Tue, 31 Dec 2024
            rf"\d{{4}}[- ]{_MONTH}",  # 2024-Dec
        ]
    ),
    re.IGNORECASE,
)
# Q1 2024, 2024-W05, 2024M01, or 2024-05 with no letter to name the period.
_PERIOD_PATTERN = re.compile(
    r"(?:(?P<prefix>[QW]\d\d?)[-/ ]?)?(?P<year>\d{4})"
    r"(?(prefix)|(?:[-/ ]?(?P<suffix>[QMWH]\d\d?)|(?P<unnamed>[-/]\d{1,3})))",
    re.IGNORECASE,
)
# The integer part fits in int64. The second alternative is Unix time in nanoseconds.
_NUMBER_PATTERN = re.compile(r"-?\d{1,18}([.,]\d+)?|1\d{18}")
_FRACTION_PATTERN = re.compile(r"[.,]0*[^0]")
_SERIAL_DAY_NAME_PATTERN = re.compile("dat[eu]|stamp|serial|^ds$")
_PANDAS_WEEK_PATTERN = re.compile(r"[-\d]{10}/[-\d]{10}")  # 2024-01-01/2024-01-07

# The formats that pandas may not guess. Each may be followed by any of `_TIME_OF_DAY_FORMATS`.
_FALLBACK_DATE_FORMATS = (
    *("%d/%m/%y", "%d.%m.%y", "%d-%m-%y", "%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y"),
    *("%m/%d/%y", "%m.%d.%y", "%m-%d-%y", "%m/%d/%Y", "%m.%d.%Y", "%m-%d-%Y"),
    *("%d-%b-%y", "%d%b%Y", "%d%b%y", "%b-%y", "%b %Y", "%B %Y", "%m/%Y", "%Y-%b", "%Y %b"),
    *("%Y%m%d", "%Y-%j", "%G-W%V-%u"),
)
_TIME_OF_DAY_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
# A later year is a placeholder, such as 9999-12-31.
_MAX_YEAR = 9000
_SAMPLED_CELL_COUNT = 100
_FORMAT_MISMATCH = "is not a time in the format of the other rows"


class TimeCandidate(NamedTuple):
    """One parse of a time column.

    Attributes:
        times: The local times as written, with NaT for a cell that does not parse.
        utc_offsets: Each row's UTC offset in microseconds, if the column states any.
        is_ranked: Whether the column's candidates are in order of likelihood. If they are not,
            more than one regular candidate makes the column ambiguous.
    """

    times: Times
    utc_offsets: timezones.Microseconds | None = None
    is_ranked: bool = False

    @property
    def is_unparsed(self) -> np.ndarray:
        """Whether each time is NaT."""
        return np.isnat(self.times) if has_dates(self.times) else np.zeros(len(self.times), bool)

    def select_rows(self, rows: Indices) -> TimeCandidate:
        """Returns the times and offsets at `rows`."""
        utc_offsets = None if self.utc_offsets is None else self.utc_offsets[rows]
        return self._replace(times=self.times[rows], utc_offsets=utc_offsets)


def is_date(cell: str) -> bool:
    """Returns whether `cell` looks like a date or a period. A plain number does not."""
    return bool(_DATE_PATTERN.fullmatch(cell) or _PERIOD_PATTERN.fullmatch(cell))


def parse_times(column: TextColumn, integers_are_counts: bool) -> list[TimeCandidate]:
    """Returns each distinct parse that is valid for all the cells.

    Args:
        column: The time column.
        integers_are_counts: Whether integers must stay plain numbers, even if they look like
            years, because the run was trained on plain numbers.

    Raises:
        UserError: If no format fits all the cells.
    """
    sample = column.cells[:_SAMPLED_CELL_COUNT]
    number_count = sum(1 for cell in sample if _NUMBER_PATTERN.fullmatch(cell))
    if 2 * number_count > len(sample):
        candidates = _parse_numeric_times(column, integers_are_counts)
    elif _PERIOD_PATTERN.fullmatch(column.cells[0]):
        candidates = _parse_periods(column)
    else:
        candidates = _parse_dates(column)

    valid_candidates = {
        candidate.times.tobytes(): candidate
        for candidate in candidates
        if not candidate.is_unparsed.any()
    }
    if valid_candidates:
        return list(valid_candidates.values())

    partial_parses = [
        candidate.is_unparsed for candidate in candidates if not candidate.is_unparsed.all()
    ]
    if not partial_parses:
        raise column.make_error(0, f"is not a time; {ISO_DATE_ADVICE}")
    is_unparsed = min(partial_parses, key=np.count_nonzero)
    raise column.make_error(int(is_unparsed.argmax()), _FORMAT_MISMATCH)


def _validate_format(column: TextColumn, has_format: Sequence[bool]) -> None:
    if not all(has_format):
        raise column.make_error(has_format.index(False), _FORMAT_MISMATCH)


def _rank_candidates(
    time_arrays: Sequence[Times], utc_offsets: timezones.Microseconds | None = None
) -> list[TimeCandidate]:
    return [TimeCandidate(times, utc_offsets, is_ranked=True) for times in time_arrays]


def _parse_numeric_times(column: TextColumn, integers_are_counts: bool) -> list[TimeCandidate]:
    """Parses numbers as date codes, Unix time, serial days or plain counts."""
    cells = column.cells
    _validate_format(column, [bool(_NUMBER_PATTERN.fullmatch(cell)) for cell in cells])
    column_name = fold_name(column.name)
    are_integers = not any(map(_FRACTION_PATTERN.search, cells))
    numbers: numeric_times.Numbers
    if are_integers:
        numbers = np.array([int(cell.replace(",", ".").partition(".")[0]) for cell in cells])
        if integers_are_counts:
            return [TimeCandidate(numbers)]
        date_codes = _rank_candidates(numeric_times.list_digit_times(numbers, column_name))
    else:
        numbers = np.array([float(cell.replace(",", ".")) for cell in cells])
        date_codes = []
        if np.abs(numbers).max() < 10_000:
            date_codes = _rank_candidates(numeric_times.list_decimal_year_times(numbers))

    distinct_numbers = np.unique(numbers)
    gaps = np.diff(distinct_numbers)
    is_irregular = len(np.unique(gaps)) > 1
    is_mostly_date_code = any(candidate.is_unparsed.mean() < 0.5 for candidate in date_codes)
    if is_irregular and distinct_numbers[0] >= 10_000 and is_mostly_date_code:
        return date_codes  # Only a date code jumps at the end of a year.

    zero_offsets = np.zeros(len(numbers), np.int64)
    unix_times = _rank_candidates(numeric_times.list_unix_times(numbers), zero_offsets)
    serial_days = _rank_candidates(numeric_times.list_serial_day_times(numbers))
    is_named_as_date = bool(serial_days and _SERIAL_DAY_NAME_PATTERN.search(column_name))
    if unix_times or not are_integers or is_named_as_date:
        return date_codes + unix_times + serial_days

    if is_irregular and gaps.min() == 1:
        _validate_plain_count(column, numbers, numbers_after_gaps=distinct_numbers[1:][gaps > 1])
    return date_codes + _rank_candidates([numbers]) + serial_days


def _validate_plain_count(
    column: TextColumn, numbers: numeric_times.Integers, numbers_after_gaps: numeric_times.Integers
) -> None:
    """Rejects an unknown date code, such as one that goes from week 2352 to week 2401."""
    period_starts = numbers_after_gaps[numbers_after_gaps % 100 <= 1]
    if len(period_starts) > 0 and 1 <= np.max(numbers % 100) <= 53:
        raise column.make_error(
            int((numbers == period_starts[0]).argmax()),
            f"appears to start a new year or month in an unknown date code; {ISO_DATE_ADVICE}",
        )


def _parse_periods(column: TextColumn) -> list[TimeCandidate]:
    """Parses a year with a numbered period, such as 2024Q1. `pandas.Period` lacks most formats."""
    matches = [_PERIOD_PATTERN.fullmatch(cell) for cell in column.cells]
    periods = [_get_period(match) if match else "" for match in matches]
    period_letter = periods[0][0]
    _validate_format(column, [period.startswith(period_letter) for period in periods])
    years = np.array([int(match["year"]) for match in matches if match])
    period_numbers = np.array([int(period[1:]) for period in periods])

    if period_letter != "-":
        fields = {"year": years, numeric_times.FIELD_NAMES[period_letter]: period_numbers}
        return [TimeCandidate(numeric_times.assemble_times(fields))]

    is_fiscal_year = len(np.unique(years)) > 1 and (period_numbers == (years + 1) % 100).all()
    if is_fiscal_year:  # 2023/24
        return [TimeCandidate(numeric_times.assemble_times({"year": years}))]

    is_day_of_year = any(len(period) > len("-12") for period in periods)
    numbers = years * (1_000 if is_day_of_year else 100) + period_numbers
    column_name = fold_name(column.name)
    return _rank_candidates(
        numeric_times.list_digit_times(numbers, column_name, is_year_first=True)
    )


def _get_period(match: re.Match[str]) -> str:
    """Returns the period's letter and number, such as "Q1", or "-05" if it has no letter."""
    return (match["prefix"] or match["suffix"] or match["unnamed"]).upper().replace("/", "-")


def _parse_dates(column: TextColumn) -> list[TimeCandidate]:
    """Parses the column with `pandas.to_datetime`, in each format that fits its first cell."""
    import pandas as pd

    cells, offsets = timezones.split_utc_offsets(column.cells)
    has_offsets = offsets[0] is not None
    _validate_format(column, [(offset is not None) == has_offsets for offset in offsets])
    utc_offsets = np.array(offsets) if has_offsets else None
    # The end of a range such as 01:00-02:00 looks like an offset that changes on every row.
    if utc_offsets is not None and 2 * np.count_nonzero(np.diff(utc_offsets)) > max(len(cells), 4):
        raise column.make_error(0, "appears to be a time range; keep only its start")

    if _PANDAS_WEEK_PATTERN.fullmatch(cells[0]):
        cells = [cell[: len("2024-01-01")] for cell in cells]
    # pandas rejects 24:00, which is 00:00 of the next day.
    day_end_rows = [row for row, cell in enumerate(cells) if " 24:00" in cell or "T24:00" in cell]
    for row in day_end_rows:
        cells[row] = cells[row].replace("24:00", "00:00", 1)

    candidates = []
    for time_format in _guess_formats(cells[0]):
        index = pd.to_datetime(cells, format=time_format, errors="coerce", utc=True)
        if "%y" in time_format:
            is_future = index.year > numeric_times.get_max_two_digit_year()
            index = index.where(~is_future, index - pd.DateOffset(years=100))
        times = index.tz_localize(None).to_numpy("datetime64[us]", copy=True)
        times[day_end_rows] += ONE_DAY
        times[(index.year < 1) | (index.year > _MAX_YEAR)] = numeric_times.NOT_A_TIME
        candidates.append(TimeCandidate(times, utc_offsets))
    return candidates


def _guess_formats(cell: str) -> list[str]:
    """Returns the distinct formats for `pandas.to_datetime` that may fit `cell`."""
    from pandas.tseries.api import guess_datetime_format

    formats = []
    if re.match(r"\d{4}\D\d|\d{8}T", cell):
        formats.append("ISO8601")
    # No convention orders a date as year, day, month.
    is_year_first = re.match(r"\d{4}\D\d|\d{8}", cell)
    day_first_options = (False,) if is_year_first else (False, True)
    for day_first in day_first_options:
        with warnings.catch_warnings(action="ignore"):  # The guess may contradict `dayfirst`.
            guess = guess_datetime_format(cell, dayfirst=day_first)
        # A zone that `split_utc_offsets` left in the cell is an ambiguous one.
        if guess and "%z" not in guess.lower():
            # "May" is both a month's name and its abbreviation.
            formats += [guess, guess.replace("%B", "%b"), guess.replace("%b", "%B")]

    for date_format, time_format in itertools.product(_FALLBACK_DATE_FORMATS, _TIME_OF_DAY_FORMATS):
        with contextlib.suppress(ValueError):
            datetime.datetime.strptime(cell, date_format + time_format)
            formats.append(date_format + time_format)
    return list(dict.fromkeys(formats))
