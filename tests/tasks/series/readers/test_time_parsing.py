"""Times that are written as codes or split over columns. pandas generates the expected times."""

from pathlib import Path

import pandas as pd
import pytest

from seq2seq_jax import UserError
from tests.tasks.series.support import (
    assert_series_continues,
    format_next_times,
    read_matching_series,
    read_times,
)


def get_serial_day(time):
    return (time - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)


def get_decimal_year(time):
    day_count = 366 if time.is_leap_year else 365
    return round(time.year + (time.day_of_year - 1) / day_count, 4)


def format_hour_ending(time):
    """Returns a date and an hour from 1 to 24, as electricity markets write them."""
    start_time = time - pd.offsets.Hour()
    return f"{start_time.date()},{start_time.hour + 1}"


@pytest.mark.parametrize(
    ("freq", "header", "time_format"),
    [
        *(("MS", "time", code) for code in ("%Y%m", "%Y%m.0", "%Y.%m", "%Y/%m")),
        *(("D", "time", code) for code in ("%Y%m%d", "%y%m%d", "%Y%j", "%Y-%j", "%d%m%Y")),
        *(("h", "time", code) for code in ("%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S")),
        ("h", "time", "%Y%m%dT%H%M"),
        *(("W-MON", "time", code) for code in ("%G-W%V", "%GW%V", "%G%V", "%G-%V", "W%V %G")),
        ("W-MON", "time", "%G-W%V-1"),
        ("MS", "YearMonth", "%Y%m"),
        ("QS", "time", lambda time: f"{time.year}{time.quarter}"),
        ("QS", "time", lambda time: f"{time.year}0{time.quarter}"),
        ("QS", "time", lambda time: f"{time.year}.{time.quarter}"),
        ("QS", "time", lambda time: time.year + (time.quarter - 1) / 4),
        ("2QS-JUL", "time", lambda time: f"{time.year}H{time.month // 6 + 1}"),
        ("2QS-JUL", "time", lambda time: f"{time.year}{time.month // 6 + 1}"),
        ("YS", "time", lambda time: f"{time.year}/{(time.year + 1) % 100:02}"),
        ("MS", "time", lambda time: round(time.year + (time.month - 1) / 12, 2)),
        ("MS", "time", lambda time: round(time.year + (time.month - 0.5) / 12, 4)),
        ("D", "time", get_decimal_year),
        ("h", "time", lambda time: int(time.timestamp())),
        ("D", "ts", lambda time: int(time.timestamp()) * 1_000),
        ("D", "date", lambda time: int(get_serial_day(time))),
        ("B", "time", lambda time: int(get_serial_day(time))),
        ("h", "time", lambda time: round(get_serial_day(time), 5)),
        ("MS", "year,month", "%Y,%m"),
        ("MS", "Month,Year", "%B,%Y"),
        ("QS", "year,quarter", lambda time: f"{time.year},Q{time.quarter}"),
        ("W-MON", "year,week", "%G,%V"),
        ("D", "YEAR,DOY", "%Y,%j"),
        ("D", "year,month,day", lambda time: f"{time.year},{time.month},{time.day}"),
        (
            "h",
            "year,month,day,hour",
            lambda time: f"{time.year},{time.month},{time.day},{time.hour}",
        ),
        ("h", "year,doy,hour", "%Y,%j,%H"),
        ("h", "date,time", "%Y-%m-%d,%H:%M"),
        ("h", "date,hour", format_hour_ending),
        ("h", "YYYYMMDD,hour", lambda time: f"{time:%Y%m%d},{time.hour}"),
    ],
)
def test_time_codes_continue_across_a_year_boundary(freq, header, time_format):
    times = pd.date_range(end="2021-01-03" if freq == "h" else "2021-02-01", periods=90, freq=freq)
    if callable(time_format):
        cells = [time_format(time) for time in times[:-3]]
    else:
        cells = times[:-3].strftime(time_format)
    series = read_times(cells, header)
    assert_series_continues(series, times, future_count=3)

    Path("saved.jsonl").write_text(series.to_jsonl())
    restored = read_matching_series("saved.jsonl", series)
    assert restored.compute_fingerprint() == series.compute_fingerprint()


def test_week_numbers_that_stop_at_52_have_no_gap_in_a_53_week_year():
    series = read_times([100 * year + week for year in (2020, 2021) for week in range(1, 53)])
    assert series.values[:, 0].tolist() == list(range(104))
    assert format_next_times(series, 1) == ["2022-01-03"]


def test_run_frequency_disambiguates_a_short_history_of_codes():
    weekly = read_times([202351, 202352, 202401]).frequency
    assert format_next_times(read_times([202402, 202403], frequency=weekly), 1) == ["2024-01-22"]
    assert format_next_times(read_times([202402, 202403]), 1) == ["2024-04-01"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*range(2301, 2353), 2401, 2402], "line 54: '2401' .* start a new year"),
        ([*range(201401, 201454), 201501], "line 54: '201453' .* is not a time"),
        ([20240227, 20240228, 20240230, 20240301], "line 4: '20240230' .* is not a time"),
        ([2023364, 2023365, 2023366, 2024001], "line 4: '2023366' .* is not a time"),
        (["2023-W51", "2023-W52", "2023-W53"], "line 4: '2023-W53' .* is not a time"),
        (
            [*pd.date_range("2024", periods=30, freq="W-FRI").date, "2024-08-01"],
            "line 32: .* off the grid",
        ),
        (
            [f"2024-01-01 0{hour}:00-0{hour + 1}:00" for hour in range(6)],
            "line 2: .* keep only its start",
        ),
        ([0.5, 1.5, 2.5], "line 2: '0.5' .* is not a time; write dates as"),
        (["2024-01-01 01:00 IST", "2024-01-01 02:00 IST"], "line 2: .* is not a time"),
        (["2024-01-01 01:00Z", "2024-01-01 02:00"], "line 3: .* in the format of the other rows"),
        (
            ["2024-06-09 01:00", "2024-06-09 02:00", "2024-06-09 02:00"],
            "line 4: .* duplicates the time on line 3;",
        ),
    ],
)
def test_invalid_time_is_rejected(cells, message):
    with pytest.raises(UserError, match=message):
        read_times(cells)
