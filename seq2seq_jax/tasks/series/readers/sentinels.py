"""Detection of sentinel values: numbers such as -9999 that mark a missing value."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from seq2seq_jax.tasks.series.readers.columns import TextColumn
from seq2seq_jax.tasks.series.time_series import ValueRanges

ColumnValues = Float[np.ndarray, "rows"]

# The digits of a conventional sentinel: a run of one digit, or the limit of an integer type.
_CONVENTIONAL_DIGITS_PATTERN = re.compile(
    r"99+|999+[0-8]|8888+|7777+|3276[678]|65535|214748364[78]|4294967295"
)
# Fewer values do not show what range is normal.
_MIN_VALUE_COUNT = 10
# Several values are tested at each end of the range, so that one sentinel cannot mask another.
_EXTREME_VALUE_COUNT = 3


class SentinelPolicy(NamedTuple):
    """How to treat outliers that may be sentinel values.

    Attributes:
        missing: The value of `data.missing`: the numbers to replace by NaN.
        real: The value of `data.real`: the outliers to accept.
        train_ranges: For a file after train, each value column's range in train.
        reject_outliers: Whether a suspected sentinel that is in neither list is an error.
    """

    missing: Sequence[float] = ()
    real: Sequence[float] = ()
    train_ranges: ValueRanges = ()
    reject_outliers: bool = True

    def mask_sentinels(
        self, column: TextColumn, values: ColumnValues, column_index: int
    ) -> ColumnValues:
        """Returns `values` with NaN for each of `missing`.

        Args:
            column: The cells that `values` were parsed from, for the error message.
            values: The parsed numbers.
            column_index: The index of the column among the value columns.

        Raises:
            UserError: If another value is a suspected sentinel.
        """
        values = np.where(np.isin(values, self.missing), np.nan, values)
        if not self.reject_outliers:
            return values
        has_range = column_index < len(self.train_ranges)
        train_range = self.train_ranges[column_index] if has_range else ()
        sentinel = _find_sentinel(values, self.real, train_range)
        if sentinel is None:
            return values
        rows = np.flatnonzero(values == sentinel)
        raise column.make_error(
            int(rows[0]),
            f"is an extreme outlier, in {len(rows):,} of {len(values):,} rows; if it marks a "
            f"missing value, empty those cells or train with --set data.missing={sentinel:.15g}; "
            f"otherwise train with --set data.real={sentinel:.15g}",
        )


def _find_sentinel(
    values: ColumnValues, real_values: Sequence[float], train_range: Sequence[float]
) -> float | None:
    """Returns a suspected sentinel, or None. Zero is never one."""
    distinct_values, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if counts.sum() < _MIN_VALUE_COUNT and not train_range:
        return None
    is_undeclared = ~np.isin(distinct_values, real_values)
    distinct_values = distinct_values[is_undeclared]
    counts = counts[is_undeclared]

    indices = range(len(distinct_values))
    extreme_indices = sorted({*indices[:_EXTREME_VALUE_COUNT], *indices[-_EXTREME_VALUE_COUNT:]})
    conventional_indices = [
        index for index in extreme_indices if _is_conventional(distinct_values[index])
    ]
    for index in extreme_indices:
        value = float(distinct_values[index])
        normal_values = np.delete(distinct_values, [index, *conventional_indices])
        normal_values = np.concatenate([normal_values, train_range])
        if value == 0 or len(normal_values) == 0:
            continue
        is_conventional = index in conventional_indices
        distance = _compute_distance(value, normal_values, is_conventional)
        # A price such as 99.99 looks conventional, but may fill over a quarter of the column.
        is_common_price = value > 0 and 4 * counts[index] > counts.sum() and distance < 10
        max_distance = _get_max_distance(value, counts[index], is_conventional)
        if distance > max_distance and not is_common_price:
            return value
    return None


def _compute_distance(value: float, normal_values: ColumnValues, is_conventional: bool) -> float:
    """Returns how far `value` is outside `normal_values`, relative to their range or magnitude."""
    minimum = float(normal_values.min())
    maximum = float(normal_values.max())
    if value > 0:
        return (value - maximum) / (max(maximum - minimum, abs(maximum), abs(minimum)) or 1)

    distance = (minimum - value) / (maximum - minimum or abs(maximum) or 1)
    if minimum < 0:
        return distance
    # The only negative value in a column is more suspicious, unless it is small, as -1 is.
    if is_conventional:
        return np.inf
    if len(normal_values) > _MIN_VALUE_COUNT and value < -9:
        return 12 * distance
    return distance


def _get_max_distance(value: float, row_count: int, is_conventional: bool) -> float:
    """Returns the `_compute_distance` up to which `value` is accepted as real.

    These heuristic thresholds are lower for a value that repeats, for one that has conventional
    digits, and for a negative one, since real spikes mostly point upward.
    """
    is_positive = value > 0
    if is_conventional and abs(value) >= 900:
        return 10 if row_count == 1 else 0.25
    if is_conventional:  # Such as 99 or -99.9, which are plausible as measurements too.
        if row_count == 1:
            return np.inf
        return 1 if is_positive else 0.25
    if row_count >= 3:
        return 1_000 if is_positive else 3
    return 20 if row_count == 2 and not is_positive else 1e6


def _is_conventional(value: float) -> bool:
    digits = f"{abs(value):.15g}".replace(".", "")
    return abs(value) >= 99 and bool(_CONVENTIONAL_DIGITS_PATTERN.fullmatch(digits))
