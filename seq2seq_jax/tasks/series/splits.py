"""Chronological train, dev and test splits. Dev and test each start with rows of history."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from seq2seq_jax.data.splits import MAX_HELD_OUT
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log
from seq2seq_jax.tasks.series.time_series import (
    Series,
    SeriesSplits,
    get_longest_series,
    get_median_length,
)
from seq2seq_jax.tasks.series.window_config import WindowSizes

# "time" splits all series at the same times. "series" splits each one at its own end.
SplitBy = Literal["time", "series"]


def split_series(
    user_splits: SeriesSplits, sizes: WindowSizes, split_by: SplitBy | None
) -> tuple[SeriesSplits, SplitBy]:
    """Makes the train, dev and any test split.

    Args:
        user_splits: The series of each file. Without a dev file, the latest rows of train become
            dev and, if there is no test file either, test.
        sizes: The window sizes.
        split_by: The value of `data.split_by`. None means "time", unless the rows are undated or
            a split would then have no window.

    Returns:
        The splits, and the method that was used.
    """
    if any(series.is_undated for series in user_splits["train"]):
        if split_by == "time":
            raise UserError("data.split_by=time requires a table with a time column")
        split_by = "series"
    if split_by is not None:
        return _make_splits(user_splits, sizes, split_by), split_by
    try:
        return _make_splits(user_splits, sizes, "time"), "time"
    except UserError:
        # For example, the test file holds other series over the period of train.
        return _make_splits(user_splits, sizes, "series"), "series"


def _make_splits(user_splits: SeriesSplits, sizes: WindowSizes, split_by: SplitBy) -> SeriesSplits:
    disjoint_splits = user_splits
    if "dev" not in user_splits:
        disjoint_splits = _hold_out_latest_rows(user_splits, sizes, split_by)
    train = disjoint_splits["train"]
    if get_longest_series(train).row_count < sizes.min_window_length:
        raise _make_length_error(user_splits, sizes)

    splits = {"train": train}
    earlier_by_id = {series.id: series for series in train}
    for name in ("dev", "test"):
        if name in disjoint_splits:
            split = disjoint_splits[name]
            splits[name] = _select_later_rows(split, name, earlier_by_id, sizes, split_by)
            earlier_by_id |= {series.id: series for series in splits[name]}
    return splits


def _hold_out_latest_rows(
    user_splits: SeriesSplits, sizes: WindowSizes, split_by: SplitBy
) -> SeriesSplits:
    """Moves about a tenth of train to test, if there is no test split, and a tenth to dev."""
    splits = dict(user_splits)
    train = user_splits["train"]
    max_row_count = MAX_HELD_OUT // len(train) + sizes.horizon - 1
    row_count = max(min(get_median_length(train) // 10, max_row_count), sizes.horizon)
    split_names = ("dev",) if "test" in user_splits else ("test", "dev")
    for name in split_names:
        if get_longest_series(train).row_count < sizes.min_window_length + row_count:
            raise _make_length_error(user_splits, sizes)
        if split_by == "time":
            start_time = _find_start_time(train, row_count, sizes)
            start_rows = [int(np.searchsorted(series.times, start_time)) for series in train]
        else:
            start_rows = [max(series.row_count - row_count, 0) for series in train]

        splits[name] = []
        remaining_train = []
        for series, start_row in zip(train, start_rows, strict=True):
            if start_row < series.row_count:
                splits[name].append(series.slice_rows(start_row))
            if start_row > 0:
                remaining_train.append(series.slice_rows(0, start_row))
        train = remaining_train
    splits["train"] = train
    return splits


def _make_length_error(user_splits: SeriesSplits, sizes: WindowSizes) -> UserError:
    held_out_note = "" if "dev" in user_splits else ", after rows are held out"
    row_count = get_longest_series(user_splits["train"]).row_count
    return UserError(
        f"{row_count:,} rows are too few for data.history={sizes.history} and "
        f"data.horizon={sizes.horizon}{held_out_note}; add rows, or reduce those settings"
    )


def _find_start_time(train: Sequence[Series], row_count: int, sizes: WindowSizes) -> np.generic:
    """Returns the time from which every series is held out.

    It yields as many windows as the last `row_count` rows of each series would. If the series end
    together, it holds out exactly those rows. Counting windows instead of elapsed time prevents
    one series that ends a little later than the rest from being the entire split.
    """
    origin_times = [
        series.times[sizes.min_history : max(series.row_count - sizes.horizon + 1, 0)]
        for series in train
    ]
    windows_per_series = row_count - sizes.horizon + 1
    window_count = sum(min(len(times), windows_per_series) for times in origin_times)
    partitioned_times = np.partition(np.concatenate(origin_times), -window_count)
    start_time: np.generic = partitioned_times[-window_count]
    return start_time


def _select_later_rows(
    split: Sequence[Series],
    split_name: str,
    earlier_by_id: Mapping[str, Series],
    sizes: WindowSizes,
    split_by: SplitBy,
) -> list[Series]:
    """Returns the rows of `split` that follow the earlier splits, each series after its history.

    Args:
        split: The series of dev or test.
        split_name: "dev" or "test", for messages.
        earlier_by_id: Each series as it is in the latest earlier split that has it.
        sizes: The window sizes.
        split_by: Whether rows must follow all earlier rows, or only those of their own series.
    """
    last_to_end = max(earlier_by_id.values(), key=lambda series: series.end_time)
    # With fewer rows than a horizon, a panel's window would reach back into the previous split.
    min_row_count = sizes.horizon if sizes.is_panel else 1
    selected = []
    overlap_end = ""
    for series in split:
        earlier = earlier_by_id.get(series.id)
        if earlier is not None and series.is_undated and series.times[0] == 1:
            # Each undated file numbers its rows from 1, so continue the earlier numbering.
            series = series._replace(times=series.times + earlier.times[-1])
        preceding = last_to_end if split_by == "time" else earlier
        later_count = series.row_count
        if preceding is not None:
            later_count = int((series.times > preceding.times[-1]).sum())
            if later_count < series.row_count and not overlap_end:
                overlap_end = preceding.format_times(preceding.times[-1:])[0]
        if later_count >= min_row_count:
            with_history = _prepend_earlier_rows(earlier, series)
            selected.append(with_history.slice_rows(-later_count - sizes.history))

    if not selected and overlap_end:
        raise UserError(
            f"the {split_name} split must come after the previous split, which ends at "
            f"{overlap_end}"
        )
    if not selected:
        raise UserError(
            f"no series in the {split_name} split has data.horizon={sizes.horizon} rows; add rows, "
            "or reduce that setting"
        )
    if overlap_end:
        log.info(
            f"the {split_name} split is scored only after {overlap_end}, the end of the previous "
            "split"
        )
    return selected


def _prepend_earlier_rows(earlier: Series | None, series: Series) -> Series:
    """Returns `series` after its `earlier` rows, unless there are none or a gap follows them."""
    if earlier is None:
        return series
    series = series.slice_rows(int(np.searchsorted(series.times, earlier.times[-1], side="right")))
    next_time = series.frequency.get_next_times(earlier.times, 1)
    boundary_times = np.concatenate([next_time, series.times[:1]])
    expected_time, first_time = series.frequency.snap_to_grid(boundary_times)
    if first_time > expected_time:
        return series
    return series.prepend_rows(earlier)
