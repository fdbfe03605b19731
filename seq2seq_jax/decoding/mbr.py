"""Minimum Bayes risk (MBR) decoding over samples (Eikema and Aziz 2020)."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

# Texts -> the utility of each as the hypothesis (rows), against each as the reference (columns).
PairwiseUtility = Callable[[Sequence[str]], Float[np.ndarray, "texts texts"]]


class RankedSample(NamedTuple):
    """The index of a sample, and its mean utility with every sample as the reference."""

    sample_index: int
    expected_utility: float


def rank_by_expected_utility(
    texts: Sequence[str], log_probs: Sequence[float], utility_fn: PairwiseUtility
) -> list[RankedSample]:
    """Returns one sample for each distinct text, best first. The more probable wins a tie.

    Args:
        texts: Samples from the model, for one input.
        log_probs: The model's log-probability of each sample.
        utility_fn: The similarity of two texts.
    """
    # A text can have several subword segmentations. The most probable one represents it.
    ascending_indices = sorted(range(len(texts)), key=lambda index: log_probs[index])
    index_by_text = {texts[index]: index for index in ascending_indices}
    distinct_texts = list(index_by_text)
    counts = Counter(texts)
    weighted_utilities = utility_fn(distinct_texts) * [counts[text] for text in distinct_texts]
    samples = [
        RankedSample(index, math.fsum(utilities) / len(texts))
        for index, utilities in zip(index_by_text.values(), weighted_utilities, strict=True)
    ]
    return sorted(
        samples,
        key=lambda sample: (sample.expected_utility, log_probs[sample.sample_index]),
        reverse=True,
    )
