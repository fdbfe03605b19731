"""Sentinel values and missing-value markers."""

import numpy as np
import pytest

from seq2seq_jax import UserError
from seq2seq_jax.tasks.series.readers.sentinels import SentinelPolicy
from tests.tasks.series.support import read_single_series

TEMPERATURES = list(np.linspace(-5, 30, 40).round(1))
SPARSE_COUNTS = [0, 0, 1, 0, 3, 0, 0, 2] * 5
FIRST_OUTLIER_ROW = 3


def read_with_outliers(values, outliers, **policy):
    """Returns the parsed `values`, with `outliers` written over them from `FIRST_OUTLIER_ROW`."""
    cells = list(values)
    cells[FIRST_OUTLIER_ROW : FIRST_OUTLIER_ROW + len(outliers)] = outliers
    source = {"t": range(len(cells)), "x": cells}
    return read_single_series(source, sentinels=SentinelPolicy(**policy)).values[:, 0]


def list_outlier_rows(outliers):
    return list(range(FIRST_OUTLIER_ROW, FIRST_OUTLIER_ROW + len(outliers)))


@pytest.mark.parametrize(
    ("values", "outliers"),
    [
        *(
            (TEMPERATURES, [sentinel] * 3)
            for sentinel in (-9999, 9999, 999.9, -999, -99.9, 99.9, -32768, 1e20, -200)
        ),
        (TEMPERATURES, [-9999]),
        (TEMPERATURES, [1e20]),
        (TEMPERATURES, [-1000] * 2),
        (list(range(-45, 45, 2)), [-99.9] * 5),
        (TEMPERATURES, [-9999, -999, 9999] * 2),
        (list(range(0, 80_000, 2_000)), [-999] * 2),
        (list(range(600, 2_000, 35)), [-200] * 3),
        (SPARSE_COUNTS, [9999] * 2),
        ([0] * 40, [-9999] * 2),
        (list(range(0, 6_000, 150)), [9999] * 3),
    ],
)
def test_suspected_sentinel_is_rejected_unless_declared(values, outliers):
    message = r"line 5: .* extreme outlier.* data.missing=.* data.real="
    with pytest.raises(UserError, match=message):
        read_with_outliers(values, outliers)

    rows = list_outlier_rows(outliers)
    as_missing = read_with_outliers(values, outliers, missing=outliers)
    assert np.flatnonzero(np.isnan(as_missing)).tolist() == rows
    assert read_with_outliers(values, outliers, real=outliers)[rows].tolist() == outliers


@pytest.mark.parametrize(
    ("values", "outliers"),
    [
        (SPARSE_COUNTS, [500] * 3),
        (SPARSE_COUNTS, [99]),
        (SPARSE_COUNTS, [-1] * 3),
        ([0] * 40, [120] * 3),
        (list(range(5_000, 5_040)), [0] * 5),
        (list(range(900, 940)), [999] * 3),
        (TEMPERATURES, [-12] * 3),
        ([699, 749] * 20, [999] * 15),
        ([49.99] * 40, [99.99] * 20),
    ],
)
def test_plausible_outlier_is_kept(values, outliers):
    assert read_with_outliers(values, outliers)[list_outlier_rows(outliers)].tolist() == outliers


def test_punctuation_markers_are_missing_values():
    markers = [".", "..", ":", "\N{EM DASH}"]
    assert np.isnan(read_with_outliers(TEMPERATURES, markers)).sum() == 4
