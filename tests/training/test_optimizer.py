"""Learning rate schedules, the optax chain and Muon."""

import jax
import numpy as np
import optax
import pytest

from seq2seq_jax import Settings, TrainSettings
from seq2seq_jax.training.optimizer import (
    OPTIMIZERS,
    clip_by_global_norm,
    create_learning_rate_schedule,
    create_optimizer,
    global_norm,
)
from tests.support import assert_close


def create_constant_rate_optimizer(learning_rate=0.1, **train_settings):
    settings = Settings(train=TrainSettings(**train_settings))
    return create_optimizer(settings, lambda step: learning_rate)


def compute_first_update(params, grads, **train_settings):
    optimizer = create_constant_rate_optimizer(**train_settings)
    params = np.float32(params)
    updates, _ = optimizer.update(np.float32(grads), optimizer.init(params), params)
    return updates


@pytest.mark.parametrize(
    ("name", "fraction_at_midpoint", "fraction_after_end"),
    [
        ("cosine", 0.51, 0.02),
        ("linear", 0.51, 0.02),
        ("exponential", 0.02**0.5, 0.02),
        ("inverse_sqrt", 6**-0.5, 0.1),
        ("constant", 1, 1),
    ],
)
def test_learning_rate_warms_up_and_decays(name, fraction_at_midpoint, fraction_after_end):
    settings = TrainSettings(learning_rate=2.0, schedule=name, warmup=10, horizon=110)
    schedule = create_learning_rate_schedule(settings)
    fractions = [schedule(step) / 2 for step in (0, 4, 10, 60, 1000)]
    assert_close(fractions, [0.1, 0.5, 1, fraction_at_midpoint, fraction_after_end])


@pytest.mark.parametrize(("clip", "expected"), [(0, [-0.3, -0.4]), (1, [-0.06, -0.08])])
def test_optimizer_clips_gradient_norm(clip, expected):
    updates = compute_first_update([1, 1], [3, 4], optimizer="sgd", clip=clip)
    assert_close(updates, np.array(expected))


def test_weight_decay_is_decoupled():
    updates = compute_first_update([1, 2], [3, 4], optimizer="adam", weight_decay=0.5)
    assert_close(updates, np.array([-0.15, -0.2]))


def test_adam_uses_beta_settings():
    optimizer = create_constant_rate_optimizer(learning_rate=1, beta1=0.5, beta2=0.75, clip=0)
    _, opt_state = optimizer.update(2.0, optimizer.init(0.0), 0.0)
    update, _ = optimizer.update(4.0, opt_state, 0.0)
    first_moment = (0.5 * 2 + 4) / 1.5
    second_moment = (0.75 * 4 + 16) / 1.75
    assert_close(update, -first_moment / second_moment**0.5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_steps_against_gradient(name):
    assert np.sign(compute_first_update([0, 0], [3, -4], optimizer=name)).tolist() == [-1, 1]


def test_muon_orthogonalizes_only_hidden_kernels():
    random = np.random.default_rng(0)
    left, _ = np.linalg.qr(random.normal(size=(3, 3)))
    right, _ = np.linalg.qr(random.normal(size=(25, 3)))
    gradient = np.float32(left @ np.diag([10, 1, 0.2]) @ right.T)
    grads = {name: {"kernel": gradient, "embedding": gradient} for name in ("decoder", "head")}
    optimizer = create_constant_rate_optimizer(optimizer="muon")
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(grads), grads)

    # An RMS of 0.2 over 25 columns is a norm of 1. Five Newton-Schulz steps come within a third.
    singular_values = left.T @ np.asarray(updates["decoder"].pop("kernel")) @ right
    np.testing.assert_allclose(singular_values, -0.1 * np.eye(3), rtol=0.33, atol=1e-5)
    for update in jax.tree.leaves(updates):  # Adam's first update has one magnitude everywhere.
        np.testing.assert_allclose(update / np.sign(gradient), -np.abs(update).mean(), rtol=1e-3)


@pytest.mark.parametrize("scale", [0.0, 0.1, 10.0])
def test_clip_by_global_norm_matches_optax(scale):
    grads = {"a": scale * np.array([3.0, 0], "float32"), "b": np.float32(scale * -4)}
    clip = clip_by_global_norm(2.0)
    reference = optax.clip_by_global_norm(2.0)
    actual, _ = clip.update(grads, clip.init(grads))
    expected, _ = reference.update(grads, reference.init(grads))
    assert_close(actual, expected)
    assert clip.init(grads) == reference.init(grads)  # Saved optimizer states depend on it.


@pytest.mark.parametrize("sizes", [(3, 5), (70_000,), (3, 70_000, 5)])
def test_global_norm_counts_small_and_large_arrays_once(sizes):
    arrays = [np.full((1, size), 2.0) for size in sizes]
    assert_close(global_norm(arrays), 2 * sum(sizes) ** 0.5)
