"""Log-linear interpolation weights for several models that rescore the same candidates."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

# The L2 penalty on the distance from uniform weights. A small dev split is weak evidence.
_UNIFORM_PRIOR_STRENGTH = 30.0
_MIN_WEIGHT = 1e-6


def fit_interpolation_weights(
    log_probs: Sequence[Float[np.ndarray, "members candidates"]],
    is_correct: Sequence[Sequence[int]],
) -> Float[np.ndarray, "members"]:
    """Returns the weights, which sum to 1, that maximize the likelihood of the correct candidates.

    Args:
        log_probs: For each example, every member's finite log-probability of each candidate.
        is_correct: For each example, whether each candidate matches a reference.
    """
    from scipy.optimize import minimize  # Slow to import.

    member_count = len(log_probs[0])
    uniform_weights = np.full(member_count, 1 / member_count)
    # An example whose candidates are all correct, or all incorrect, has no gradient.
    indices = [index for index, labels in enumerate(is_correct) if any(labels) and not all(labels)]
    if not indices:
        return uniform_weights
    features = np.concatenate([log_probs[index] for index in indices], axis=1)
    labels = np.concatenate([is_correct[index] for index in indices]).astype(bool)
    example_offsets = np.cumsum([0, *(len(is_correct[index]) for index in indices[:-1])])

    def compute_loss(weights: Float[np.ndarray, "members"]) -> float:
        scores = weights @ features
        log_normalizers = np.logaddexp.reduceat(scores, example_offsets)
        correct_scores = np.logaddexp.reduceat(np.where(labels, scores, -np.inf), example_offsets)
        squared_distance = ((weights / weights.sum() - uniform_weights) ** 2).sum()
        nll = (log_normalizers - correct_scores).sum()
        return float(nll + _UNIFORM_PRIOR_STRENGTH * squared_distance)

    weights = minimize(compute_loss, uniform_weights, bounds=[(_MIN_WEIGHT, None)] * member_count).x
    return np.asarray(weights / weights.sum())
