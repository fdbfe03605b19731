"""The built-in rewards for all pairs of texts at once, as utilities for minimum Bayes risk (MBR).

Element `[i, j]` of each result is the reward of text `i` with text `j` as its reference.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from seq2seq_jax.metrics.rewards import split_bleu_tokens
from seq2seq_jax.metrics.sequence import encode_symbols
from seq2seq_jax.metrics.statistics import SymbolSplitter

PairwiseMatrix = Float[np.ndarray, "outputs references"]

# The defaults of sacreBLEU.
BLEU_MAX_ORDER = 4
CHRF_MAX_ORDER = 6
CHRF_BETA = 2


class _NgramCounts(NamedTuple):
    """The clipped n-gram matches of each pair of texts, and the n-gram count of each text."""

    matches: PairwiseMatrix
    totals: Float[np.ndarray, "outputs 1"]

    @property
    def precision(self) -> PairwiseMatrix:
        return np.asarray(self.matches / np.maximum(self.totals, 1))


def _count_ngram_matches(sequences: Sequence[Sequence[str]], order: int) -> _NgramCounts:
    from scipy.sparse import coo_array  # Slow to import.

    # The k-th occurrence of an n-gram has its own column. The dot product of two indicator rows is
    # then the sum over n-grams of the smaller count, which is the clipped match count.
    column_by_occurrence: dict[tuple[tuple[str, ...], int], int] = {}
    row_indices = []
    column_indices = []
    for row_index, sequence in enumerate(sequences):
        ngrams = zip(*(sequence[offset:] for offset in range(order)), strict=False)
        for ngram, count in Counter(ngrams).items():
            for occurrence in range(count):
                new_column = len(column_by_occurrence)
                row_indices.append(row_index)
                column_indices.append(
                    column_by_occurrence.setdefault((ngram, occurrence), new_column)
                )

    coordinates = (np.array(row_indices, dtype=int), np.array(column_indices, dtype=int))
    shape = (len(sequences), max(len(column_by_occurrence), 1))
    indicators = coo_array((np.ones(len(row_indices)), coordinates), shape=shape)
    return _NgramCounts(
        matches=(indicators @ indicators.T).toarray(), totals=indicators.sum(axis=1)[:, None]
    )


def _compute_edit_similarity(texts: Sequence[str], split_symbols: SymbolSplitter) -> PairwiseMatrix:
    ids = encode_symbols(map(split_symbols, texts))
    return process.cdist(ids, ids, scorer=Levenshtein.normalized_similarity, dtype=np.float64)


def _compute_exact_match(texts: Sequence[str], split_symbols: SymbolSplitter) -> PairwiseMatrix:
    return (_compute_edit_similarity(texts, split_symbols) == 1).astype(float)


def _compute_bleu(texts: Sequence[str], split_symbols: SymbolSplitter) -> PairwiseMatrix:
    sequences = [split_bleu_tokens(text, split_symbols) for text in texts]
    unigrams = _count_ngram_matches(sequences, order=1)
    precisions = [unigrams.precision]
    for order in range(2, BLEU_MAX_ORDER + 1):
        ngrams = _count_ngram_matches(sequences, order)
        precisions.append((ngrams.matches + 1) / (ngrams.totals + 1))  # Add-one smoothing.

    length_ratio = unigrams.totals.T / np.maximum(unigrams.totals, 1)
    brevity_penalty = np.exp(np.minimum(1 - length_ratio, 0))
    return np.asarray(brevity_penalty * np.prod(precisions, axis=0) ** (1 / BLEU_MAX_ORDER))


def _compute_chrf(texts: Sequence[str], split_symbols: SymbolSplitter) -> PairwiseMatrix:
    sequences = ["".join(text.split()) for text in texts]
    counts_by_order = [
        _count_ngram_matches(sequences, order) for order in range(1, CHRF_MAX_ORDER + 1)
    ]
    # Average only over the orders of which both texts have an n-gram.
    has_ngrams = [ngrams.totals * ngrams.totals.T > 0 for ngrams in counts_by_order]
    effective_order = np.maximum(np.sum(has_ngrams, axis=0), 1)
    precision = np.sum([ngrams.precision for ngrams in counts_by_order], axis=0) / effective_order
    recall = precision.T
    denominator = np.maximum(CHRF_BETA**2 * precision + recall, np.finfo(float).tiny)
    return np.asarray((1 + CHRF_BETA**2) * precision * recall / denominator)


PAIRWISE_UTILITIES: dict[str, Callable[[Sequence[str], SymbolSplitter], PairwiseMatrix]] = {
    "edit_distance": _compute_edit_similarity,
    "exact_match": _compute_exact_match,
    "bleu": _compute_bleu,
    "chrf": _compute_chrf,
}
