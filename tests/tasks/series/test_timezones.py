"""UTC offsets and daylight saving time. pandas generates the expected times."""

import pandas as pd
import pytest

from tests.tasks.series.support import (
    format_next_times,
    make_shop_hours,
    read_single_series,
    read_times,
)


@pytest.mark.parametrize(
    ("zone", "expected_offset"),
    [
        *((zone, "+01:00") for zone in ("+01:00", " +0100", " GMT+0100", " UTC+1", " CET")),
        *((zone, "-03:30") for zone in (" GMT-03:30", " GMT-0330 (Newfoundland Time)")),
        *((zone, "+00:00") for zone in ("Z", " GMT")),
        (" UTC+10", "+10:00"),
    ],
)
def test_times_keep_their_utc_offset(zone, expected_offset):
    series = read_times([f"2024-01-15 {hour:02}:00:00{zone}" for hour in range(5)])
    assert format_next_times(series, 1) == [f"2024-01-15 05:00:00{expected_offset}"]
    assert series.times[0] == pd.Timestamp(f"2024-01-15 00:00{expected_offset}").to_datetime64()


def test_opening_hours_with_offsets_follow_local_time():
    times = make_shop_hours().tz_localize("Europe/Berlin")
    series = read_times(times[:-9])
    labels = series.format_times(series.times) + format_next_times(series, 9)
    assert labels == [str(time) for time in times]


@pytest.mark.parametrize(
    ("zone", "freq", "start", "end", "label_lag", "row_order"),
    [
        ("Europe/Berlin", "h", "2023-03-20", "2023-11-01", "0h", 1),
        ("Europe/London", "15min", "2023-10-27", "2023-11-01", "0h", -1),
        ("Australia/Sydney", "30min", "2023-09-28", "2023-10-03", "0h", 1),
        # Each row is labelled by the end of its hour.
        ("America/New_York", "h", "2022-11-01", "2023-03-20", "1h", 1),
    ],
)
def test_local_times_are_consecutive_across_dst(
    zone, freq, start, end, label_lag, row_order, capsys
):
    local_times = pd.date_range(start, end, freq=freq, tz=zone).tz_localize(None)
    times = local_times + pd.Timedelta(label_lag)
    series = read_single_series(pd.Series(range(len(times)), index=times)[::row_order])
    assert series.times.tolist() == list(times)
    assert series.values[:, 0].tolist() == list(range(len(times)))
    assert "skipped by daylight saving time" in capsys.readouterr().err


def test_deduplicated_dst_hour_leaves_no_gap():
    times = pd.date_range("2023-03-20", "2023-11-01", freq="h", tz="Europe/Berlin")
    local_times = times.tz_localize(None).unique()
    assert read_times(local_times).values[:, 0].tolist() == list(range(len(local_times)))


def test_next_times_omit_the_hour_that_dst_skips():
    autumn_times = pd.date_range("2023-10-28", "2023-10-30", freq="h", tz="Europe/Berlin")
    frequency = read_times(autumn_times.tz_localize(None)).frequency
    series = read_times(["2024-03-31 00:00", "2024-03-31 01:00"], frequency=frequency)
    assert format_next_times(series, 1) == ["2024-03-31 03:00:00"]
