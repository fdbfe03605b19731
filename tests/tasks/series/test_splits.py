"""Chronological splits of one series and of many."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seq2seq_jax import UserError
from tests.support import assert_close
from tests.tasks.series.support import (
    FIRST_DAY,
    ONE_DAY,
    STAGGERED_DAY_RANGES,
    WINDOW_SETTINGS,
    fit_window_config,
    get_horizon_days,
    make_m4_rows,
    make_open_days,
    make_panel,
    make_random_walk,
    make_shop_panel,
    prepare_dataset,
    read_times,
    split_single_series,
)


def assert_splits_are_ordered(dataset):
    train_end = max(series.times[-1] for series in dataset.splits["train"])
    dev_start, dev_end = get_horizon_days(dataset.windows["dev"])
    test_start, _ = get_horizon_days(dataset.windows["test"])
    assert train_end < FIRST_DAY + dev_start * ONE_DAY
    assert dev_end < test_start


def test_dev_and_test_are_the_last_tenths_with_their_history():
    series = make_random_walk()
    splits = split_single_series(history=8, horizon=4, train=series)
    expected_rows = {"train": slice(0, 160), "dev": slice(152, 180), "test": slice(172, 200)}
    for name, rows in expected_rows.items():
        np.testing.assert_array_equal(splits[name].values, series.values[rows])
        np.testing.assert_array_equal(splits[name].times, series.times[rows])


def test_window_config_depends_only_on_train():
    series = make_random_walk()
    changed_values = series.values.copy()
    changed_values[160:] = 100 + np.random.RandomState(0).randn(40, 3)

    def fit_to_train(series):
        train = split_single_series(history=8, horizon=4, train=series)["train"]
        return fit_window_config(train, history=8, horizon=4)

    config = fit_to_train(series)
    assert config == fit_to_train(series._replace(values=changed_values))
    assert_close(config.std, tuple(pd.DataFrame(series.values[:160]).std(ddof=0)))
    assert config.cycles == ("day",)


def split_with_dev_rows(start, stop):
    """Returns the dev times, given the first 100 rows as train and rows `start:stop` as dev."""
    series = make_random_walk()
    train = series.slice_rows(0, 100)
    dev = series.slice_rows(start, stop)
    return split_single_series(history=8, horizon=4, train=train, dev=dev)["dev"].times.tolist()


@pytest.mark.parametrize(("dev_start", "expected_start"), [(100, 92), (0, 92), (120, 120)])
def test_dev_file_starts_one_history_before_the_end_of_train(dev_start, expected_start):
    expected_times = make_random_walk().times[expected_start:150].tolist()
    assert split_with_dev_rows(dev_start, 150) == expected_times


def test_dev_file_within_train_is_rejected():
    with pytest.raises(UserError, match=r"dev split must come after .* 2024-01-05 03:00:00"):
        split_with_dev_rows(50, 100)


def test_too_few_rows_are_rejected():
    with pytest.raises(UserError, match="200 rows are too few"):
        split_single_series(history=150, horizon=20, train=make_random_walk())


def test_split_that_starts_after_a_closed_day_gets_its_history():
    series = read_times(make_open_days("1111110"))
    splits = split_single_series(
        history=6, horizon=2, train=series.slice_rows(0, 48), dev=series.slice_rows(48)
    )
    assert splits["dev"].values[:, 0].tolist() == list(range(42, 60))


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 150), st.integers(2, 120)), min_size=1, max_size=5))
def test_splits_are_ordered_for_any_starts_and_ends(starts_and_lengths):
    day_ranges = {
        f"s{index}": (start, start + length)
        for index, (start, length) in enumerate(starts_and_lengths)
    }
    dataset, _ = prepare_dataset({"train": make_panel(day_ranges | {"long": (0, 130)})})
    assert_splits_are_ordered(dataset)


def test_short_series_are_scored_or_reported(caplog):
    panel = make_shop_panel({"a": 100, "b": 100, "c": 100, "young": 25, "tiny": 4, "once": 1})
    dataset, _ = prepare_dataset({"train": panel})
    train_times, dev_times, test_times = (
        windows.origin_times for windows in dataset.windows.values()
    )
    assert train_times.max() + 2 * ONE_DAY < dev_times.min()
    assert dev_times.max() < test_times.min()
    test_windows = dataset.windows["test"]
    assert "young" in {test_windows.series[index].id for index in test_windows.series_indices}
    dataset.log_summary()
    assert "skipping 2 series with too few rows: 'once', 'tiny'" in caplog.text


def test_series_that_end_together_hold_out_a_tenth_each():
    dataset, _ = prepare_dataset({"train": make_panel({"a": (0, 200), "b": (0, 200)})})
    assert get_horizon_days(dataset.windows["dev"]) == (160, 179)
    assert get_horizon_days(dataset.windows["test"]) == (180, 199)


def test_series_that_ends_later_is_not_the_entire_test():
    day_ranges = {f"s{index}": (0, 200) for index in range(9)} | {"later": (0, 230)}
    dataset, _ = prepare_dataset({"train": make_panel(day_ranges)})
    # The test has 10 * 18 windows: 30 after day 197, and 15 more from each series.
    assert get_horizon_days(dataset.windows["test"]) == (183, 229)
    assert len(dataset.splits["test"]) == 10


def test_test_values_affect_only_the_refit_weights():
    panel = make_panel(STAGGERED_DAY_RANGES)
    dataset, metadata = prepare_dataset({"train": panel})
    test_start, _ = get_horizon_days(dataset.windows["test"])
    is_before_test = panel.ds < FIRST_DAY + test_start * ONE_DAY
    changed_panel = panel.assign(y=panel.y.where(is_before_test, 3 * panel.y))
    _, changed_metadata = prepare_dataset({"train": changed_panel})
    assert changed_metadata.window_config == metadata.window_config
    assert changed_metadata.baselines.train_weights == metadata.baselines.train_weights
    assert changed_metadata.records == metadata.records
    assert changed_metadata.baselines.refit_weights != metadata.baselines.refit_weights


def test_test_file_is_scored_only_after_every_training_series(caplog):
    train = make_panel({"a": (0, 100), "b": (0, 120), "c": (0, 60)})
    test = make_panel({"a": (100, 140), "b": (120, 140), "c": (60, 80), "new": (50, 140)})
    dataset, metadata = prepare_dataset({"train": train, "test": test})
    assert_splits_are_ordered(dataset)
    # Days 120 to 137 start a window in each of three series, with earlier rows as its history.
    assert len(dataset.windows["test"]) == 3 * 18
    assert metadata.get_last_seen_time("c") == metadata.get_last_seen_time("b")
    assert metadata.get_last_seen_time("new") == metadata.get_last_seen_time("b")
    dataset.log_summary()
    assert "test scores no window of 1 series with too few rows in its period: 'c'" in caplog.text


def test_split_by_series_holds_out_the_end_of_each():
    overrides = WINDOW_SETTINGS | {"data.split_by": "series"}
    dataset, _ = prepare_dataset({"train": make_panel({"a": (0, 100), "b": (0, 300)})}, overrides)
    assert [series.row_count for series in dataset.splits["train"]] == [60, 260]


@pytest.fixture
def concurrent_splits():
    """A train and a test table of different series over the same days."""
    return {"train": make_panel({"a": (0, 99), "b": (0, 99)}), "test": make_panel({"c": (0, 99)})}


def test_concurrent_test_series_are_scored_with_a_warning(concurrent_splits, caplog):
    dataset, _ = prepare_dataset(concurrent_splits)
    dataset.log_summary()
    assert "dev rows of some series overlap in time with test windows" in caplog.text


def test_split_by_time_rejects_concurrent_test_series(concurrent_splits):
    with pytest.raises(UserError, match="test split must come after"):
        prepare_dataset(concurrent_splits, WINDOW_SETTINGS | {"data.split_by": "time"})


def test_undated_rows_are_split_by_series():
    dataset, _ = prepare_dataset({"train": make_m4_rows("H")})
    assert [series.row_count for series in dataset.splits["train"]] == [126, 66]


def test_split_by_time_rejects_undated_rows():
    with pytest.raises(UserError, match=r"data\.split_by=time requires"):
        prepare_dataset({"train": make_m4_rows("H")}, {"data.split_by": "time"})


def test_undated_test_file_continues_train():
    header = [f"V{number}" for number in range(1, 82)]
    values = [(step % 5) ** 2 for step in range(84)]
    train = [header, ["H1", *values[:80]], ["H2", *values[:60], *[""] * 20]]
    test = [header[:5], ["H2", *values[60:64]], ["H1", *values[80:]]]
    dataset, _ = prepare_dataset({"train": train, "test": test}, settings={})
    assert dataset.window_config.horizon == 4
    assert dataset.window_config.season == 5
    assert len(dataset.windows["test"]) == 2
    batch = next(dataset.windows["test"].iterate_batches(2))
    assert batch.actual_targets[..., 0].tolist() == [values[80:], values[60:64]]
    assert [series.end_time for series in dataset.splits["test"]] == [84, 64]
