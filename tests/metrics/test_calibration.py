"""Platt scaling and the expected calibration error."""

import math

import numpy as np
import pytest

from seq2seq_jax.decoding.prediction_runtime import compute_confidence
from seq2seq_jax.metrics.calibration import Calibration, compute_calibration_error

TRUE_CALIBRATION = Calibration(slope=0.5, intercept=1.5)


@pytest.fixture(scope="module")
def miscalibrated_outputs():
    """Returns log-probabilities, and whether each output is correct under `TRUE_CALIBRATION`."""
    rng = np.random.default_rng(0)
    log_odds = rng.normal(0, 2, size=20_000)
    true_log_odds = TRUE_CALIBRATION.slope * log_odds + TRUE_CALIBRATION.intercept
    is_correct = rng.random(len(log_odds)) < 1 / (1 + np.exp(-true_log_odds))
    return -np.log1p(np.exp(-log_odds)), is_correct


def test_fit_recovers_known_coefficients(miscalibrated_outputs):
    assert Calibration.fit(*miscalibrated_outputs) == pytest.approx(TRUE_CALIBRATION, abs=0.05)


def test_fit_removes_calibration_error(miscalibrated_outputs):
    log_probs, is_correct = miscalibrated_outputs
    calibration = Calibration.fit(log_probs, is_correct)
    confidences = [compute_confidence(log_prob, *calibration) for log_prob in log_probs]
    assert compute_calibration_error(np.exp(log_probs), is_correct) > 0.25
    assert compute_calibration_error(confidences, is_correct) < 0.01


@pytest.mark.parametrize(
    ("log_probs", "is_correct"), [([], []), ([0.0, -math.inf], [1, 1]), ([0.0, -math.inf], [0, 0])]
)
def test_fit_is_finite_on_degenerate_data(log_probs, is_correct):
    assert 0 < compute_confidence(-1, *Calibration.fit(log_probs, is_correct)) < 1


def test_calibration_error_sums_gap_of_each_bin():
    error = compute_calibration_error(confidences=[0.95, 0.95, 0.2, 0.2], is_correct=[1, 0, 0, 0])
    assert error == pytest.approx((0.9 + 0.4) / 4)
