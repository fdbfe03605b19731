"""Aligns the rows of each series to a regular grid of times. No row's own time is changed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from seq2seq_jax.data.sequences import Indices
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.tasks.series.calendars import DAY, ONE_MICROSECOND, Times, floor_to_day, is_holiday
from seq2seq_jax.tasks.series.frequency import Frequency, compute_mode, has_dates, infer_frequency
from seq2seq_jax.tasks.series.readers.columns import Column, TextColumn, factorize_cells
from seq2seq_jax.tasks.series.readers.time_parsing import (
    ISO_DATE_ADVICE,
    TimeCandidate,
    parse_times,
)
from seq2seq_jax.tasks.series.timezones import UtcOffsets, detect_dst

# In a panel, a series with at most this many rows is skipped if it is irregular, not rejected.
_MAX_SKIPPED_ROW_COUNT = 5
# The most grid times for each row.
_MAX_GRID_RATIO = 2
# A looser bound, checked before the grid is allocated: a mistyped year can make it enormous.
_MAX_ESTIMATED_GRID_RATIO = 8


class Alignment(NamedTuple):
    """The grid of one series, and the position of each of its rows on that grid.

    Attributes:
        frequency: The frequency of the grid.
        times: The times of the rows, and the grid times that have no row, in order.
        grid_indices: Each row's index in `times`. It is empty for a series that is skipped.
        utc_offsets: The UTC offsets that the rows state, if any.
        messages: What to log if this alignment is selected.
    """

    frequency: Frequency
    times: Times
    grid_indices: Indices
    utc_offsets: UtcOffsets | None
    messages: list[str]


def align_series(
    time_column: TextColumn, rows_by_series: Sequence[Indices], run_frequency: Frequency | None
) -> list[Alignment]:
    """Parses the times and aligns each series. The longest one decides the time format.

    Args:
        time_column: The times of all rows.
        rows_by_series: The row indices of each series.
        run_frequency: The frequency that all series must have. If it is None, it is inferred from
            the longest series.

    Raises:
        UserError: If the times are invalid, ambiguous, duplicated or irregular.
    """
    # Series share most of their times, so each distinct cell is parsed once.
    distinct_cells, cell_indices = factorize_cells(time_column.cells)
    cell_array = np.array(distinct_cells, object)
    line_numbers = np.asarray(time_column.line_numbers)
    _, first_rows = np.unique(cell_indices, return_index=True)
    distinct_column = time_column._replace(
        line_numbers=line_numbers[first_rows], cells=distinct_cells
    )
    integers_are_counts = run_frequency is not None and run_frequency.unit == "number"
    candidates = parse_times(distinct_column, integers_are_counts)

    def get_series_column(rows: Indices) -> TextColumn:
        cells = cell_array[cell_indices[rows]].tolist()
        return Column(time_column.table_name, time_column.name, line_numbers[rows], cells)

    longest_rows = max(rows_by_series, key=len)
    candidate_index, longest_alignment = _select_candidate(
        get_series_column(longest_rows),
        [candidate.select_rows(cell_indices[longest_rows]) for candidate in candidates],
        run_frequency,
    )

    def align_other_series(rows: Indices) -> Alignment:
        candidate = candidates[candidate_index].select_rows(cell_indices[rows])
        try:
            return _align_rows(get_series_column(rows), candidate, longest_alignment.frequency)
        except UserError:
            if len(rows) > _MAX_SKIPPED_ROW_COUNT:
                raise
            return longest_alignment._replace(
                times=longest_alignment.times[:0], grid_indices=rows[:0]
            )

    alignment_by_times = {cell_indices[longest_rows].tobytes(): longest_alignment}
    alignments = []
    for rows in rows_by_series:
        times_key = cell_indices[rows].tobytes()
        if times_key not in alignment_by_times:
            alignment_by_times[times_key] = align_other_series(rows)
        alignments.append(alignment_by_times[times_key])
    for message in longest_alignment.messages:
        log.info(f"{time_column.table_name}: {message}")
    return alignments


def _select_candidate(
    column: TextColumn, candidates: Sequence[TimeCandidate], run_frequency: Frequency | None
) -> tuple[int, Alignment]:
    """Returns the index of the parse whose times are regular, and its alignment."""
    alignments = {}
    errors = []
    for index, candidate in enumerate(candidates):
        try:
            alignments[index] = _align_rows(column, candidate, run_frequency)
        except UserError as error:
            errors.append(error)
    if not alignments:
        raise errors[0]

    if len(alignments) > 1 and not candidates[0].is_ranked:
        first, second, *_ = alignments.values()
        is_different = first.times[first.grid_indices] != second.times[second.grid_indices]
        raise column.make_error(
            int(is_different.argmax()),
            f"is ambiguous: it may have the day or the month first; {ISO_DATE_ADVICE}",
        )

    # Under a wrong parse of 202304, 202401, most of each year is either missing or a holiday.
    def get_cost(index: int) -> tuple[bool, int]:
        return bool(alignments[index].frequency.holidays), len(alignments[index].times)

    best_index = min(alignments, key=get_cost)
    return best_index, alignments[best_index]


def _align_rows(
    column: TextColumn, candidate: TimeCandidate, run_frequency: Frequency | None
) -> Alignment:
    """Aligns the rows of one series under one parse, or raises `UserError`."""
    is_inferred = run_frequency is None
    frequency = _resolve_frequency(column, candidate.times, run_frequency)
    frequency, times, utc_offsets = _apply_utc_offsets(candidate, frequency, is_inferred)
    snapped_times = frequency.snap_to_grid(times)
    messages = []

    dst_shifts = times - times  # Zeros, as durations or as integers.
    if frequency.unit == "microsecond" and not frequency.weekly_slots and utc_offsets is None:
        dst = detect_dst(times, frequency.size, frequency.dst_schedule, is_inferred)
        if dst is not None:
            frequency = frequency._replace(dst_schedule=dst.schedule, holidays=())
            dst_shifts = dst.shifts * ONE_MICROSECOND
            snapped_times = snapped_times + dst_shifts
            transition_count = np.count_nonzero(np.diff(dst.shifts[np.argsort(snapped_times)]))
            hours = pluralize(int(transition_count), "hour")
            messages.append(
                f"reading local times, with {hours} repeated or skipped by daylight saving time"
            )

    try:
        open_times = _make_validated_grid(column, snapped_times, frequency)
    except UserError:
        if run_frequency is not None:
            _validate_same_frequency(column, times, run_frequency)
        raise

    grid = np.union1d(open_times, snapped_times)
    grid_indices = np.searchsorted(grid, snapped_times)
    row_order = np.argsort(grid_indices)
    sorted_indices = grid_indices[row_order]
    if run_frequency is not None and len(times) > 1 and compute_mode(np.diff(sorted_indices)) > 1:
        _validate_same_frequency(column, times, run_frequency)
    if len(grid) > _MAX_GRID_RATIO * len(times):
        raise _make_gap_error(column, snapped_times, frequency)
    if len(grid) > len(open_times):
        line_number = column.line_numbers[int(np.isin(snapped_times, open_times).argmin())]
        rows = pluralize(len(grid) - len(open_times), "row")
        messages.append(f"keeping {rows} at normally closed times, first on line {line_number}")

    # A grid time with no row takes its time of day and its DST shift from the previous row.
    previous_rows = row_order[np.searchsorted(sorted_indices, np.arange(len(grid)), "right") - 1]
    grid = frequency.restore_time_of_day(grid, times[previous_rows]) - dst_shifts[previous_rows]
    grid[grid_indices] = times
    return Alignment(frequency, grid, grid_indices, utc_offsets, messages)


def _resolve_frequency(
    column: TextColumn, times: Times, run_frequency: Frequency | None
) -> Frequency:
    """Returns the run's frequency, adapted to `times`, or infers one if the run has none."""
    frequency = run_frequency
    if frequency is None:
        if (times == times[0]).all():
            _validate_unique_times(column, times)
            raise column.make_error(0, "is the only time; a series requires at least two")
        frequency = infer_frequency(times)
    table_name = column.table_name
    if frequency.unit == "number" and has_dates(times):
        raise UserError(f"{table_name}: the times are dates, but this run's are plain numbers")
    if frequency.unit != "number" and not has_dates(times):
        raise UserError(f"{table_name}: the times are plain numbers, but this run's are dates")
    return frequency.adapt_month_day(times)


def _apply_utc_offsets(
    candidate: TimeCandidate, frequency: Frequency, is_inferred: bool
) -> tuple[Frequency, Times, UtcOffsets | None]:
    """Converts the times to UTC, unless they are regular in local time.

    Across a DST transition, hourly rows are regular in UTC, but daily rows and opening hours are
    regular in local time.

    Args:
        candidate: The local times and their offsets.
        frequency: The frequency of the local times.
        is_inferred: Whether `frequency` is new, so that its `uses_wall_clock` is to be decided.
    """
    local_times = candidate.times
    if candidate.utc_offsets is None:
        return frequency, local_times, None

    utc_times = local_times - candidate.utc_offsets * ONE_MICROSECOND
    if is_inferred and (not frequency.has_fixed_step or frequency.is_off_grid(utc_times).any()):
        frequency = frequency._replace(uses_wall_clock=True)
    uses_wall_clock = frequency.uses_wall_clock
    if not uses_wall_clock and frequency.mean_duration >= DAY:
        times_of_day = local_times - floor_to_day(local_times)
        uses_wall_clock = bool((times_of_day == times_of_day[0]).all())

    times = local_times if uses_wall_clock else utc_times
    utc_offsets = UtcOffsets.from_rows(times, candidate.utc_offsets, uses_wall_clock)
    return frequency._replace(dst_schedule=None), times, utc_offsets


def _make_validated_grid(column: TextColumn, snapped_times: Times, frequency: Frequency) -> Times:
    """Returns the open times from the first row to the last, if the rows follow `frequency`."""
    _validate_unique_times(column, snapped_times)
    is_off_grid = frequency.is_off_grid(snapped_times)
    if not is_off_grid.any():
        first_time = snapped_times.min()
        last_time = snapped_times.max()
        step_size = frequency.size if frequency.unit == "number" else frequency.mean_duration
        step_count = (float(last_time.astype(int)) - first_time.astype(int)) / step_size
        if step_count > _MAX_ESTIMATED_GRID_RATIO * len(snapped_times):
            raise _make_gap_error(column, snapped_times, frequency)

        open_times = frequency.make_grid(first_time, last_time)
        # Rows on holidays are kept, and so are up to a tenth of the rows at other closed times.
        is_off_grid = ~np.isin(snapped_times, open_times)
        is_off_grid &= ~is_holiday(snapped_times, frequency.holidays)
        if is_off_grid.sum() <= max(len(snapped_times) // 10, 1):
            return open_times
    raise column.make_error(
        int(is_off_grid.argmax()), f"is off the grid of the other rows, whose step is {frequency}"
    )


def _validate_unique_times(column: TextColumn, times: Times) -> None:
    order = np.argsort(times, kind="stable")
    is_duplicate = times[order[1:]] == times[order[:-1]]
    if is_duplicate.any():
        position = is_duplicate.argmax()
        raise column.make_error(
            order[position + 1],
            f"duplicates the time on line {column.line_numbers[order[position]]}; keep one row for "
            "each time, or name the column of series ids, as in --columns=id:shop "
            "(--columns=time:1,time:2 joins a date and a time of day)",
        )


def _validate_same_frequency(column: TextColumn, times: Times, run_frequency: Frequency) -> None:
    if (times == times[0]).all():
        return
    frequency = infer_frequency(times)
    if str(frequency) != str(run_frequency):
        raise UserError(
            f"{column.table_name}: the step between rows is {frequency}, but this run's is "
            f"{run_frequency}"
        )


def _make_gap_error(column: TextColumn, snapped_times: Times, frequency: Frequency) -> UserError:
    """Returns an error that points at the row after the longest gap."""
    order = np.argsort(snapped_times)
    position = np.diff(snapped_times[order]).argmax()
    return column.make_error(
        order[position + 1],
        f"follows a long gap after line {column.line_numbers[order[position]]}, and most steps of "
        f"{frequency} have no row; correct the time, or keep one side of the gap",
    )
