"""Serialization of a series."""

from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.tasks.series.support import make_random_walk, read_matching_series


@given(st.lists(st.floats(-1e12, 1e12), min_size=2, max_size=5))
def test_jsonl_round_trip_is_exact(first_column):
    series = make_random_walk().slice_rows(0, len(first_column))
    series = series._replace(values=np.column_stack([first_column, series.values[:, 1:]]))
    Path("a.jsonl").write_text(series.to_jsonl())
    restored = read_matching_series("a.jsonl", series)
    np.testing.assert_array_equal(restored.values, series.values)
    np.testing.assert_array_equal(restored.times, series.times)
