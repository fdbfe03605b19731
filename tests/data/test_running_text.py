import numpy as np
import pytest

from seq2seq_jax.data.running_text import TrainingWindows, make_scoring_windows

TEXT_LENGTH = 1_000


def get_batches(start_step):
    windows = TrainingWindows(np.arange(TEXT_LENGTH), batch_size=4, window_length=10, seed=0)
    return next(windows.iterate_groups(start_step)).batches


def test_training_rows_are_evenly_spaced_and_contiguous_across_steps():
    batches = get_batches(start_step=0)
    rows = batches.target.values.swapaxes(0, 1).reshape(4, -1)
    assert (np.diff(rows) % TEXT_LENGTH == 1).all()
    assert (np.diff(rows[:, 0]) % TEXT_LENGTH == 250).all()
    expected_previous = (batches.target.values[..., 0] - 1) % TEXT_LENGTH
    assert (batches.carry_input.previous_token == expected_previous).all()


def test_training_windows_resume_at_any_step():
    resumed = get_batches(start_step=3).target.values
    assert (resumed[:5] == get_batches(start_step=0).target.values[3:]).all()


def test_training_rows_reset_their_state_at_the_start_and_periodically():
    keep_state = get_batches(start_step=0).carry_input.keep_state
    assert not keep_state[0].any()
    assert keep_state[1:].all()
    is_reset = ~get_batches(start_step=28).carry_input.keep_state
    assert is_reset.sum(axis=0).tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize(("token_count", "row_count"), [(1, 1), (100, 1), (13_001, 3)])
def test_scoring_windows_hold_each_token_once(token_count, row_count):
    batches = list(make_scoring_windows(np.arange(token_count), window_length=64))
    tokens = np.concatenate([batch.target.values[batch.target.mask] for batch in batches])
    assert sorted(tokens) == list(range(token_count))
    assert sum((~batch.carry_input.keep_state).sum() for batch in batches) == row_count
