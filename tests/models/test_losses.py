"""Compares the losses with values computed by arithmetic."""

import jax
import numpy as np
import pytest

from seq2seq_jax import cross_entropy, masked_mean
from seq2seq_jax.models.losses import coverage_loss, softmax_cross_entropy
from tests.support import assert_close

LOG_PROBS = np.log([[[0.5, 0.25, 0.25], [0.125, 0.125, 0.75]]] * 2)
TARGETS = np.array([[0, 0], [1, 2]])


def test_masked_cross_entropy_is_the_mean_over_unpadded_tokens():
    mask = np.array([[True, True], [True, False]])
    expected_bits = (1 + 3 + 2) / 3
    assert_close(masked_mean(cross_entropy(LOG_PROBS, TARGETS), mask), np.log(2) * expected_bits)


@pytest.mark.parametrize("loss_fn", [cross_entropy, softmax_cross_entropy])
def test_label_smoothing_spreads_probability_over_the_vocabulary(loss_fn):
    expected_bits = 0.8 * 1 + 0.1 * 2 + 0.1 * 2
    assert_close(loss_fn(LOG_PROBS, TARGETS, 0.3)[0, 0], np.log(2) * expected_bits)


@pytest.mark.parametrize("loss_fn", [cross_entropy, softmax_cross_entropy])
def test_out_of_range_target_is_nan_and_can_be_masked(loss_fn):
    log_probs = np.log(np.full((4, 2), [0.25, 0.75]))
    targets = np.array([0, 2, -1, -100])
    assert_close(loss_fn(log_probs, targets, 0.0), np.array([np.log(4), np.nan, np.nan, np.nan]))

    def compute_masked_loss(log_probs):
        return masked_mean(loss_fn(log_probs, targets, 0.0), targets == 0)

    loss, grads = jax.value_and_grad(compute_masked_loss)(log_probs)
    assert_close(loss, np.log(4))
    assert not grads[1:].any()


def test_masked_mean_of_nothing_is_zero():
    assert masked_mean(LOG_PROBS[..., 0], np.zeros((2, 2), bool)) == 0


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ([[True], [False]], 2),
        ([True, False, True], (1 + 3 + 4 + 6) / 4),
        ([[0.25, 0, 0], [0, 0, 0.25]], 3.5),
        ([[3, 0, 0], [0, 1, 0]], (3 * 1 + 5) / 4),
        ([[0.0] * 3] * 2, 0),
    ],
)
def test_masked_mean_broadcasts_the_mask_and_accepts_weights(mask, expected):
    assert_close(masked_mean(np.array([[1.0, 2, 3], [4, 5, 6]]), np.array(mask)), expected)


def test_coverage_loss_is_the_overlap_with_earlier_attention():
    attention = np.array([[[0.7, 0.3, 0], [0.2, 0.6, 0.2], [0, 0.5, 0.5]]])
    assert_close(coverage_loss(attention), np.array([[0, 0.2 + 0.3, 0.5 + 0.2]]))
