"""The interpolation weights of an ensemble, and the clipping of its members' scores."""

import numpy as np
import pytest

from seq2seq_jax.decoding.prediction_runtime import clip_member_log_probs
from seq2seq_jax.decoding.rescoring import fit_interpolation_weights

# Two members score three candidates, of which the first is correct.
NOISE = np.random.default_rng(0).normal(size=(3_000, 2, 3))
IS_CORRECT = [[1, 0, 0]] * 3_000


def test_weight_of_informative_member_grows_with_evidence():
    log_probs = NOISE + np.array([[1, 0, 0], [0, 0, 0]])
    assert fit_interpolation_weights(log_probs[:10], IS_CORRECT[:10])[0] < 0.65
    weights = fit_interpolation_weights(log_probs, IS_CORRECT)
    assert weights[0] > 0.9
    assert weights.sum() == pytest.approx(1)


def test_weights_stay_uniform_without_evidence():
    weights = fit_interpolation_weights(NOISE[:100], IS_CORRECT[:100])
    assert weights == pytest.approx([0.5, 0.5], abs=0.1)
    assert fit_interpolation_weights(NOISE[:1], [[0, 0, 0]]).tolist() == [0.5, 0.5]


def test_clipping_stops_impossible_output_of_one_member_from_overruling_others():
    log_probs = np.array([[-0.1, -12], [-0.2, -15], [-np.inf, -3]])
    assert clip_member_log_probs(log_probs).sum(axis=0).tolist() == pytest.approx([-23.3, -30])
