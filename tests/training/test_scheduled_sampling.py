"""The teacher forcing schedule and mask."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy.stats import chisquare

from seq2seq_jax import TokenHead, draw_forcing
from seq2seq_jax.training.scheduled_sampling import compute_forcing_ratio
from tests.support import assert_close, read_logged_metrics
from tests.training.support import (
    VOCABULARY_SIZE,
    create_tiny_model,
    make_copy_batch,
    train_tiny_run,
)

KEY = jax.random.key(0)
TARGET_TOKEN = 4


def get_decoder_inputs(model, variables, target_shape, forcing):
    source = make_copy_batch([0] * target_shape[0]).source
    target = np.full(target_shape, TARGET_TOKEN)
    return np.asarray(jax.jit(model.apply)(variables, *source, target, forcing).decoder_inputs)


@pytest.mark.parametrize(
    ("schedule", "remaining_at_quarter"),
    [
        ("linear", 0.75),
        ("exponential", (np.exp(-1.25) - np.exp(-5)) / (1 - np.exp(-5))),
        ("inverse_sigmoid", (np.tanh(1.25) / np.tanh(2.5) + 1) / 2),
    ],
)
def test_forcing_ratio_decays_to_final_ratio(schedule, remaining_at_quarter):
    ratios = compute_forcing_ratio(schedule, 0.9, 0.4, progress=np.array([0, 0.25, 1, 7]))
    assert_close(ratios, np.array([0.9, 0.4 + 0.5 * remaining_at_quarter, 0.4, 0.4]))


def test_constant_forcing_ratio_ignores_final_ratio():
    ratios = compute_forcing_ratio("constant", 0.9, 0.4, progress=np.array([0, 1.0]))
    assert_close(ratios, np.array([0.9, 0.9]))


@pytest.mark.parametrize(("ratio", "tolerance"), [(1.0, 0), (0.0, 0), (0.9, 0.015)])
def test_forcing_ratio_is_fraction_of_teacher_tokens(ratio, tolerance):
    _, model, variables = create_tiny_model({})
    predicted_token = 7
    variables["params"]["head"]["output"]["bias"][predicted_token] = 100
    shape = (400, 21)
    inputs = get_decoder_inputs(model, variables, shape, draw_forcing(KEY, ratio, shape))[:, 1:]
    assert set(np.unique(inputs)) <= {TARGET_TOKEN, predicted_token}
    assert abs(np.mean(inputs == TARGET_TOKEN) - ratio) <= tolerance


@pytest.mark.parametrize(
    ("per", "varies_within_rows", "varies_between_rows"),
    [("token", True, True), ("example", False, True), ("batch", False, False)],
)
def test_draw_forcing_varies_at_requested_granularity(per, varies_within_rows, varies_between_rows):
    def draw_mask(key):
        return draw_forcing(key, 0.5, (8, 8), per).use_teacher_token

    masks = np.asarray(jax.vmap(draw_mask)(jax.random.split(KEY, 50)))
    assert masks.std(axis=2).any() == varies_within_rows
    assert masks.std(axis=1).any() == varies_between_rows
    assert masks.std(axis=0).any()


def test_head_samples_follow_distribution():
    probabilities = np.array([0.6, 0.3, 0.1])
    samples = TokenHead(nn.Embed(3, 2)).choose(np.log(np.tile(probabilities, (6000, 1))), KEY)
    assert chisquare(np.bincount(samples), 6000 * probabilities).pvalue > 0.001


def test_sampled_inputs_are_independent_across_positions_and_rows():
    _, model, variables = create_tiny_model({})
    uniform_variables = jax.tree.map(np.zeros_like, variables)
    shape = (640, 3)
    forcing = draw_forcing(KEY, 0.0, shape, feed="sample")
    inputs = get_decoder_inputs(model, uniform_variables, shape, forcing)
    bigrams = VOCABULARY_SIZE * inputs[:, 1] + inputs[:, 2]
    assert chisquare(np.bincount(bigrams, minlength=VOCABULARY_SIZE**2)).pvalue > 0.001


def test_logged_forcing_ratio_is_that_of_last_step():
    train_tiny_run({"forcing.schedule": "linear", "forcing.final": 0.25})
    rows = [row for row in read_logged_metrics("run") if row["split"] == "train"]
    expected = [1 - 0.75 * (step - 1) / 60 for step in range(10, 61, 10)]
    assert [row["forcing_ratio"] for row in rows] == pytest.approx(expected, abs=1e-6)
