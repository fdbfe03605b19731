"""Frequency inference, with closed times and holidays. pandas generates the expected times."""

import msgspec
import numpy as np
import pandas as pd
import pytest
from pandas.tseries import holiday

from seq2seq_jax import UserError
from seq2seq_jax.tasks.series.frequency import Frequency
from tests.tasks.series.support import (
    assert_series_continues,
    format_next_times,
    make_open_days,
    make_open_times,
    make_shop_hours,
    read_csv_text,
    read_times,
)


class ExchangeCalendar(holiday.AbstractHolidayCalendar):
    rules = (
        holiday.GoodFriday,
        holiday.USMemorialDay,
        holiday.USThanksgivingDay,
        holiday.Holiday("Independence Day", month=7, day=4, observance=holiday.sunday_to_monday),
        holiday.Holiday("Christmas", month=12, day=25, observance=holiday.sunday_to_monday),
        holiday.Holiday("New Year", month=1, day=1, observance=holiday.sunday_to_monday),
    )


def make_offset_times(freq, count=40):
    return pd.date_range("2021-01-01", periods=count, freq=freq)


def is_open_with_lunch_break(times):
    is_morning = times.hour.isin([9, 10, 11]) & (times.day_of_week < 6)
    is_afternoon = times.hour.isin([13, 14]) & (times.day_of_week < 5)
    return is_morning | is_afternoon


def is_office_hour(times):
    return (times.hour // 8 == 1) & (times.day_of_week < 5)


# For each calendar, its times and the rows in its season.
CALENDARS = {
    "closed on Sundays": (make_open_days("1111110"), 6),
    "Sunday to Thursday": (make_open_days("1111001") + pd.Timedelta("17h"), 5),
    "three days a week": (make_open_days("1010100"), 3),
    "weekends": (make_open_days("0000011"), 2),
    "opening hours": (make_shop_hours(), 8),
    "closed at night": (make_open_times("h", 200, lambda times: times.hour >= 6), 18),
    "lunch break and short Saturday": (
        make_open_times("30min", 1_500, is_open_with_lunch_break),
        5 * 10 + 6,
    ),
    "three times a day": (make_open_times("h", 900, lambda times: times.hour.isin([7, 14, 21])), 3),
    "trading days": (
        pd.date_range(
            "2020-01-02", "2024-04-10", freq=pd.offsets.CDay(calendar=ExchangeCalendar())
        ),
        5,
    ),
    "summer months": (make_open_times("MS", 70, lambda times: times.month.isin(range(4, 11))), 7),
    "ten-day periods": (make_open_times("D", 500, lambda times: times.day.isin([1, 11, 21])), 36),
    "5th and 20th": (make_open_times("D", 700, lambda times: times.day.isin([5, 20])), 24),
    "two Tuesdays a month": (
        make_offset_times("WOM-1TUE").union(make_offset_times("WOM-3TUE")),
        24,
    ),
    "paydays": (make_offset_times("SME", 80).map(pd.offsets.BDay().rollback), 24),
    "third business day": (make_offset_times("BMS") + pd.offsets.BDay(2), 12),
    "office hours for ten days": (make_open_times("h", 320, is_office_hour), 8),
    **{freq: (make_offset_times(freq), 24) for freq in ("SMS", "SME")},
    **{
        freq: (make_offset_times(freq), 12) for freq in ("ME", "BMS", "BME", "WOM-3FRI", "LWOM-THU")
    },
    **{freq: (make_offset_times(freq), 4) for freq in ("QE", "BQE", "QS-FEB")},
    **{freq: (make_offset_times(freq), 1) for freq in ("YE", "BYE", "YS-JUL")},
}


@pytest.mark.parametrize(
    ("times", "expected_step", "expected_next_times"),
    [
        (["2023-10", "2023-11", "2023-12"], "1 month", ["2024-01-01", "2024-02-01"]),
        (["Mar-23", "Apr-23", "May-23"], "1 month", ["2023-06-01", "2023-07-01"]),
        (["2023-09-30", "2023-10-31", "2023-12-31"], "1 month", ["2024-01-31", "2024-02-29"]),
        (["2023-10-30", "2023-11-30", "2023-12-30"], "1 month", ["2024-01-30", "2024-02-29"]),
        (["01/11/2023", "01/12/2023", "01/01/2024"], "1 month", ["2024-02-01", "2024-03-01"]),
        (["2023Q2", "2023Q3", "2023Q4"], "3 months", ["2024-01-01", "2024-04-01"]),
        (["2019", "2020", "2021"], "12 months", ["2022-01-01", "2023-01-01"]),
        (["2024-01-07", "2024-01-14", "2024-01-21"], "1 week", ["2024-01-28", "2024-02-04"]),
        (["2024-01-01", "2024-01-29", "2024-02-26"], "4 weeks", ["2024-03-25", "2024-04-22"]),
        (
            [f"2024-01-{day:02}" for day in (3, 4, 5, 8, 9, 10, 11)],
            "1 weekday",
            ["2024-01-12", "2024-01-15"],
        ),
        (
            ["2024-10-27T01:00+02:00", "2024-10-27T02:00+02:00", "2024-10-27T02:00+01:00"],
            "1 hour",
            ["2024-10-27 03:00:00+01:00", "2024-10-27 04:00:00+01:00"],
        ),
        (["1949M10", "1949M11", "1949M12"], "1 month", ["1950-01-01", "1950-02-01"]),
        (["Q2-2023", "Q3-2023", "Q4-2023"], "3 months", ["2024-01-01", "2024-04-01"]),
        (["Nov-68", "Dec-68", "Jan-69"], "1 month", ["1969-02-01", "1969-03-01"]),
        (
            ["2024-10-27T00:00+02:00", "2024-10-28T00:00+01:00"],
            "1 day",
            ["2024-10-29", "2024-10-30"],
        ),
        (["30DEC2015", "31DEC2015", "01JAN2016"], "1 day", ["2016-01-02", "2016-01-03"]),
        (
            [f"2024-01-{day:02}" for day in (1, 3, 5, 9, 11, 15, 17, 19, 23)],
            "2 weekdays",
            ["2024-01-25", "2024-01-29"],
        ),
        (["5", "10", "20"], "5", ["25", "30"]),
    ],
)
def test_frequency_is_inferred_from_a_few_rows(times, expected_step, expected_next_times):
    series = read_csv_text("time,x\n" + "".join(f"{time},1\n" for time in times))
    assert str(series.frequency) == expected_step
    assert format_next_times(series, 2) == expected_next_times


@pytest.mark.parametrize("name", CALENDARS)
def test_calendar_has_no_gaps_and_continues_after_serialization(name):
    times, expected_season = CALENDARS[name]
    series = read_times(times[:-15])
    assert_series_continues(series, times, future_count=15)
    assert series.frequency.get_season(100) == expected_season

    restored = msgspec.json.decode(msgspec.json.encode(series.frequency), type=Frequency)
    short_series = read_times(times[-18:-15], frequency=restored)
    assert_series_continues(short_series, times[-18:], future_count=15)


@pytest.mark.parametrize("name", ["closed on Sundays", "opening hours", "BME", "SMS"])
def test_outage_in_a_calendar_gives_missing_values(name):
    times, _ = CALENDARS[name]
    series = read_times(times.delete(range(10, 15)))
    assert series.times.tolist() == list(times)
    assert np.flatnonzero(np.isnan(series.values)).tolist() == list(range(10, 15))


@pytest.mark.parametrize(("freq", "count"), [("h", 60), ("h", 400), ("D", 30), ("D", 800)])
def test_randomly_missing_rows_are_not_closed_times(freq, count):
    times = pd.date_range("2022-01-01", periods=count, freq=freq)
    for seed in range(10):
        rng = np.random.RandomState(seed)
        missing_rows = rng.choice(range(1, count - 1), count // 10, replace=False)
        assert read_times(times.delete(missing_rows)).times.tolist() == list(times)


def test_row_on_a_closed_day_keeps_its_time():
    times = make_open_days("1111110").union([pd.Timestamp("2023-02-05")])
    assert read_times(times).times.tolist() == list(times)


def test_row_on_another_day_of_the_month_keeps_its_time():
    times = list(make_offset_times("BME"))
    times[0] -= pd.Timedelta(days=1)
    assert read_times(times).times.tolist() == times


def test_history_with_another_calendar_is_rejected():
    frequency = read_times(make_open_days("1111110")).frequency
    with pytest.raises(UserError, match=r"is 1 day, but this run's is 1 open day \(Mon .* Sat\)"):
        read_times(pd.date_range("2024-01-01", periods=30), frequency=frequency)
