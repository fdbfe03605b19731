"""The scaling statistics that a run fits and stores."""

import msgspec
import pytest

from seq2seq_jax import UserError
from tests.support import assert_close
from tests.tasks.series.support import fit_window_config, make_random_walk, read_csv_text


def test_constant_column_is_scaled_by_its_magnitude():
    rows = "".join(f"{step},{step % 3},19.99,0\n" for step in range(40))
    config = fit_window_config(read_csv_text("t,a,b,c\n" + rows), history=4, horizon=2)
    assert_close(config.std[1:], (19.99, 1))
    assert_close(config.change_scale[1:], (19.99, 1))


def test_values_whose_squares_underflow_are_rejected():
    with pytest.raises(UserError, match="'x' are too small"):
        fit_window_config(read_csv_text("t,x\n1,1e-200\n2,2e-200"), history=1, horizon=1)


def test_stored_keys_match_saved_runs():
    config = fit_window_config(make_random_walk(), history=8, horizon=4)
    assert list(msgspec.to_builtins(config)) == [
        *("names", "step", "history", "horizon", "cycles", "mean", "deviation", "unit"),
        *("ranges", "season", "many", "corrects"),
    ]
