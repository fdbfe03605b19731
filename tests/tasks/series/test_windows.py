"""Windows over missing values, and the lower bound of a forecast."""

import numpy as np

from seq2seq_jax.tasks.series.window_config import WindowConfig
from seq2seq_jax.tasks.series.windows import WindowBatch, Windows
from tests.tasks.series.support import fit_window_config, read_csv_text


def test_missing_values_are_forward_filled_and_not_scored():
    series = read_csv_text("t,x,y\n1,1,0\n2,,0\n4,4,\n5,NA,0\n6,6,0\n7,7,0\n", {"target": "x"})
    np.testing.assert_array_equal(series.values[:, 0], [1, np.nan, np.nan, 4, np.nan, 6, 7])
    config = WindowConfig(
        series.names,
        series.frequency,
        history=2,
        horizon=2,
        cycles=(),
        mean=(0,),
        std=(1,),
        change_scale=(1,),
    )
    windows = Windows.for_scoring([series], config)
    assert windows.origins.tolist() == [2, 4, 5]  # The history of origin 3 has no value.
    batch = next(windows.iterate_batches(3))
    assert batch.past_targets[..., 0].tolist() == [[1, 1], [4, 4], [4, 4]]
    assert batch.filled_targets[..., 0].tolist() == [[1, 4], [4, 6], [6, 7]]
    assert batch.score_mask.tolist() == [[False, True], [False, True], [True, True]]


def test_lower_bound_applies_only_to_a_target_that_was_never_negative():
    series = read_csv_text("t,a,b,c\n1,0,-1,1\n2,1,1,2\n3,2,2,3\n4,3,3,-1\n5,4,4,1")
    config = fit_window_config(series.slice_rows(0, 3), history=2, horizon=1)
    batch = WindowBatch(Windows.for_scoring([series], config), np.array([1, 2]))
    assert batch.lower_bound[:, 0].tolist() == [[0, -np.inf, 0], [0, -np.inf, -np.inf]]
