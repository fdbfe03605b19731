"""N-gram metrics: BLEU, chrF and TER from sacreBLEU, ROUGE from rouge-score, and distinct bigrams.

Those libraries are slow to import, so each function imports the one that it needs.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import regex

from seq2seq_jax.data.segmentation import (
    NON_HAN_UNSPACED_SCRIPTS,
    UNSPACED_CHARACTER,
    split_words_or_characters,
)
from seq2seq_jax.metrics.statistics import (
    MetricStatistics,
    ScoredTexts,
    SummedCounts,
    SymbolSplitter,
)

if TYPE_CHECKING:
    from sacrebleu.metrics.base import Metric

# From this fraction of characters in scripts without spaces, BLEU is computed on characters.
MIN_UNSPACED_FRACTION = 0.2
# sacreBLEU's "zh" tokenizer splits only Han characters, so kana or Thai need its "char" tokenizer.
MIN_NON_HAN_FRACTION = 0.05
MIN_STEMMED_LENGTH = 4  # As in rouge-score.

# One character of a script without spaces, or a run of other letters, marks, digits and NULs.
_ROUGE_TOKEN = rf"{UNSPACED_CHARACTER}|(?:(?!{UNSPACED_CHARACTER})[\p{{L}}\p{{M}}\p{{N}}\0])+"


def compute_bleu(
    texts: ScoredTexts, tokenizer_name: str | None = None, lowercase: bool = False
) -> MetricStatistics:
    """Returns the statistics of corpus BLEU.

    Args:
        texts: The outputs and their references.
        tokenizer_name: A sacreBLEU tokenizer. By default, the script of the references selects it.
        lowercase: Whether to ignore case.
    """
    from sacrebleu.metrics import BLEU

    if tokenizer_name is None:
        tokenizer_name = _choose_bleu_tokenizer(texts)
    metric = BLEU(lowercase=lowercase, tokenize=tokenizer_name, force=True)
    return _compute_sacrebleu_statistics(metric, texts)


def compute_chrf(texts: ScoredTexts, word_order: int = 0) -> MetricStatistics:
    """Returns the statistics of corpus chrF. With `word_order=2`, that is chrF++."""
    from sacrebleu.metrics import CHRF

    return _compute_sacrebleu_statistics(CHRF(word_order=word_order), texts)


def compute_ter(texts: ScoredTexts) -> MetricStatistics:
    """Returns the statistics of the corpus translation edit rate, which ignores case."""
    from sacrebleu.metrics import TER

    # By default, a Chinese sentence would be one word.
    is_unspaced = _choose_bleu_tokenizer(texts) != "13a"
    metric = TER(normalized=is_unspaced, asian_support=is_unspaced)
    return _compute_sacrebleu_statistics(metric, texts)


def compute_rouge(texts: ScoredTexts, rouge_type: str) -> MetricStatistics:
    """Returns the statistics of the mean ROUGE F1 against each example's best reference."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer([rouge_type], tokenizer=_MultilingualRougeTokenizer())

    def count_f1(output: str, references: Sequence[str], _: SymbolSplitter) -> tuple[float, int]:
        return scorer.score_multi(references, output)[rouge_type].fmeasure, 1

    return MetricStatistics(texts.compute_counts(count_f1))


def compute_distinct_bigrams(texts: ScoredTexts) -> MetricStatistics:
    """Returns the statistics of distinct-2: distinct bigrams over all bigrams (Li et al. 2016)."""
    bigrams_by_output = [
        list(itertools.pairwise(split_words_or_characters(output))) for output in texts.outputs
    ]
    frequencies = Counter(itertools.chain.from_iterable(bigrams_by_output))
    # The occurrences of a bigram add up to 1, so the first column sums to the distinct count.
    rows = [
        (sum(1 / frequencies[bigram] for bigram in bigrams), len(bigrams))
        for bigrams in bigrams_by_output
    ]
    # A bootstrap interval would be invalid, since resampling duplicates outputs.
    return MetricStatistics(np.array(rows, dtype=float), interval_fn=None)


def _choose_bleu_tokenizer(texts: ScoredTexts) -> str:
    """Returns a sacreBLEU tokenizer. Its default would treat a Chinese sentence as one word."""
    text = " ".join(references[0] for references in texts.references)

    def compute_fraction(pattern: str) -> float:
        return len(regex.findall(pattern, text)) / max(len(text), 1)

    if compute_fraction(UNSPACED_CHARACTER) < MIN_UNSPACED_FRACTION:
        return "13a"
    if compute_fraction(f"[{NON_HAN_UNSPACED_SCRIPTS}]") < MIN_NON_HAN_FRACTION:
        return "zh"
    return "char"


def _compute_sacrebleu_statistics(metric: "Metric", texts: ScoredTexts) -> MetricStatistics:
    # Missing references are padded with None, since "" would disable the brevity penalty.
    reference_streams = list(itertools.zip_longest(*texts.references))
    # sacreBLEU's significance tests use the same two private methods. Our tests compare the result
    # with `corpus_score`.
    rows = metric._extract_corpus_statistics(texts.outputs, reference_streams)

    def compute_score(summed_counts: SummedCounts) -> float:
        # BLEU requires integers, but TER's reference length is a mean over the references.
        counts = [int(count) if count % 1 == 0 else float(count) for count in summed_counts]
        return float(metric._compute_score_from_stats(counts).score)

    return MetricStatistics(
        np.array(rows, dtype=float), value_fn=compute_score, signature=str(metric.get_signature())
    )


class _MultilingualRougeTokenizer:
    """Equals rouge-score's stemming tokenizer on English, and keeps the scripts that it drops."""

    def __init__(self) -> None:
        from nltk.stem.porter import PorterStemmer

        self._stem_word = functools.cache(PorterStemmer().stem)

    def tokenize(self, text: str) -> list[str]:
        words = regex.findall(_ROUGE_TOKEN, text.lower())
        return [
            self._stem_word(word) if len(word) >= MIN_STEMMED_LENGTH else word for word in words
        ]
