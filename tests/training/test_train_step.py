"""The train step: normalization, randomness, EMA and gradient accumulation."""

import jax
import numpy as np
import pytest

from seq2seq_jax.data.batching import STEPS_PER_CALL, Batch, BatchGroup
from seq2seq_jax.data.sequences import PADDING_INDEX, Padded
from seq2seq_jax.ops.target import CompileTarget, compile_for
from tests.support import IS_DETERMINISTIC, assert_close
from tests.training.support import create_step_and_state, make_copy_batch

KEY = jax.random.key(0)
NO_DROPOUT = {"model.dropout": 0}


def test_loss_is_mean_over_unpadded_tokens():
    train_step, state = create_step_and_state(NO_DROPOUT)

    @jax.jit
    def compute_loss(batch):
        output, _ = train_step.compute_gradients(state, batch, KEY)
        return output.loss

    padding = [PADDING_INDEX] * 3
    example_losses = [compute_loss(make_copy_batch([index, *padding])) for index in range(3)]
    expected = np.average(example_losses, weights=[2, 5, 3])
    assert_close(compute_loss(make_copy_batch([0, 1, 2, PADDING_INDEX])), expected)


@pytest.mark.parametrize(
    ("overrides", "is_random"),
    [
        (NO_DROPOUT, False),
        ({"model.dropout": 0.3}, True),
        (NO_DROPOUT | {"forcing.ratio": 0.5}, True),
    ],
)
def test_dropout_and_forcing_differ_between_steps(overrides, is_random):
    train_step, state = create_step_and_state(overrides)

    @jax.jit
    def compute_loss(step):
        _, metrics = train_step(state._replace(step=step), make_copy_batch([0, 1, 2] * 4), KEY)
        return metrics.loss

    assert (compute_loss(0) != compute_loss(1)) == is_random


@pytest.fixture(scope="module")
def stepwise_and_grouped_states():
    """The states from running a batch group one step per call, and the state from one call."""
    train_step, state = create_step_and_state({"forcing.schedule": "linear", "train.average": 0.3})
    batches = make_copy_batch(np.random.RandomState(0).randint(3, size=(STEPS_PER_CALL, 4)))
    run_steps = jax.jit(train_step.run_steps)
    grouped_state, _ = run_steps(state, BatchGroup(batches, 0, STEPS_PER_CALL), 0)
    states = [state]
    for step in range(STEPS_PER_CALL):
        state, _ = run_steps(state, BatchGroup(batches, step, step + 1), 0)
        states.append(jax.device_get(state))
    return states, grouped_state


def test_run_steps_does_not_depend_on_group_boundaries(stepwise_and_grouped_states):
    states, grouped_state = stepwise_and_grouped_states
    assert_close(states[-1], grouped_state, 0 if IS_DETERMINISTIC else 1e-4)


@pytest.mark.parametrize("step", range(STEPS_PER_CALL))
def test_ema_follows_warmed_up_decay(stepwise_and_grouped_states, step):
    states, _ = stepwise_and_grouped_states
    decay = min(0.3, step / (step + 10))
    expected = jax.tree.map(
        lambda ema, params: decay * ema + (1 - decay) * params,
        states[step].ema_params,
        states[step + 1].params,
    )
    assert_close(states[step + 1].ema_params, expected)


def test_uneven_microbatches_give_gradients_of_whole_batch():
    def compute_gradients(microbatch_count):
        overrides = NO_DROPOUT | {"train.accumulate": microbatch_count}
        train_step, state = create_step_and_state(overrides)
        batch = make_copy_batch([1, 1, 0, 2, PADDING_INDEX, PADDING_INDEX])
        return jax.jit(train_step.compute_gradients)(state, batch, KEY)

    assert_close(compute_gradients(3), compute_gradients(1))


def test_logit_limit_splits_batch_into_microbatches_with_same_gradients(monkeypatch):
    def compute_gradients_and_jaxpr():
        train_step, state = create_step_and_state(NO_DROPOUT)
        inputs = (state, make_copy_batch([1, 1, 0, 2, 2, 0, 1]), KEY)
        jitted = jax.jit(train_step.compute_gradients)
        return jitted(*inputs), str(jitted.trace(*inputs).jaxpr)

    expected, whole_jaxpr = compute_gradients_and_jaxpr()
    monkeypatch.setattr("seq2seq_jax.training.losses.MAX_LOGITS", 3 * 5 * 8)
    actual, microbatched_jaxpr = compute_gradients_and_jaxpr()
    assert_close(actual, expected)
    assert "f32[7,5,8]" in whole_jaxpr
    assert "f32[7,5,8]" not in microbatched_jaxpr
    assert "f32[3,5,8]" in microbatched_jaxpr


@pytest.mark.parametrize(
    ("target", "expected"),
    # A CPU device takes 2**20 / 512**2 = 4 rows at a time.
    [(CompileTarget("cpu"), 16), (CompileTarget("cpu", 8), 2), (CompileTarget("gpu", 8), 1)],
)
def test_long_rnn_batch_is_split_by_the_limits_of_each_device(target, expected):
    train_step, _ = create_step_and_state({})
    padded = Padded(np.full((64, 512), 4), np.ones((64, 512), bool))
    with compile_for(target):
        assert train_step.count_microbatches(Batch(padded, padded)) == expected
