"""Platt scaling of output probabilities, and the expected calibration error."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

BIN_COUNT = 10
FIT_ITERATIONS = 500


class Calibration(NamedTuple):
    """An affine map from the log-odds of an output to those of its being correct (Platt 1999)."""

    slope: float = 1.0
    intercept: float = 0.0

    @classmethod
    def fit(cls, log_probs: Sequence[float], is_correct: Sequence[int]) -> Self:
        """Fits the map by logistic regression.

        A unit Gaussian prior centered on the identity map keeps the coefficients finite when all
        outputs are correct, or none is.

        Args:
            log_probs: The log-probability of each output under the model.
            is_correct: Whether each output matches a reference.
        """
        features = np.column_stack([_compute_log_odds(log_probs), np.ones(len(is_correct))])
        labels = np.array(is_correct, dtype=float)
        prior_mean = np.array(cls())
        # This matrix bounds the Hessian, so every step lowers the loss (Böhning and Lindsay 1988).
        hessian_bound = features.T @ features / 4 + np.eye(2)
        preconditioner = np.linalg.inv(hessian_bound)

        coefficients = prior_mean
        for _ in range(FIT_ITERATIONS):
            residuals = labels - _sigmoid(features @ coefficients)
            gradient = features.T @ residuals + prior_mean - coefficients
            coefficients = coefficients + preconditioner @ gradient
        return cls(*coefficients.tolist())


def compute_calibration_error(confidences: Sequence[float], is_correct: Sequence[int]) -> float:
    """Returns the expected calibration error over `BIN_COUNT` bins (Guo et al. 2017)."""
    bin_indices = np.minimum(np.multiply(confidences, BIN_COUNT).astype(int), BIN_COUNT - 1)
    bin_gaps = np.bincount(bin_indices, weights=np.subtract(confidences, is_correct))
    return float(np.abs(bin_gaps).sum() / len(bin_indices))


def _compute_log_odds(log_probs: Sequence[float]) -> Float[np.ndarray, "outputs"]:
    # Probabilities of exactly 0 and 1 have infinite log-odds.
    clipped = np.clip(log_probs, -1e4, -1e-6)
    return np.asarray(clipped - np.log(-np.expm1(clipped)))


def _sigmoid(logits: Float[np.ndarray, "outputs"]) -> Float[np.ndarray, "outputs"]:
    # Unlike 1 / (1 + exp(-x)), this form cannot overflow.
    return np.asarray((1 + np.tanh(logits / 2)) / 2)
