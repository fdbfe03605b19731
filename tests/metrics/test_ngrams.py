"""BLEU, chrF, TER and ROUGE against their reference implementations, and distinct bigrams."""

import itertools

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from seq2seq_jax.metrics.summary import summarize_metrics
from tests.metrics.support import compute_metric, compute_statistics
from tests.support import assert_close

OUTPUTS = ["The cat, it sat on the mat.", "Dogs were running in the big park", "a b c d e"]
REFERENCES = [
    ["the cat, it sat on a mat today."],
    ["A dog runs in the big park", "Dogs ran in the park, happily", "no"],
    ["a b c d e f g h", "x"],
]


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("bleu", sacrebleu.BLEU()),
        ("bleu_tokenized", sacrebleu.BLEU(tokenize="none")),
        ("bleu_uncased", sacrebleu.BLEU(lowercase=True)),
        ("chrf", sacrebleu.CHRF()),
        ("chrf++", sacrebleu.CHRF(word_order=2)),
        ("ter", sacrebleu.TER()),
    ],
)
def test_metric_matches_sacrebleu_with_varying_reference_counts(name, oracle):
    reference_streams = list(itertools.zip_longest(*REFERENCES))
    results = summarize_metrics({name: compute_statistics(name, OUTPUTS, REFERENCES)})
    assert_close(results[name], oracle.corpus_score(OUTPUTS, reference_streams).score)
    assert results["signatures"][name] == str(oracle.get_signature())
    low, high = results["intervals"][name]
    assert low < results[name] < high


def test_ter_divides_by_mean_reference_length():
    assert_close(compute_metric("ter", ["a b x"], [["a b c", "a b c d"]]), 100 / 3.5)


def test_ter_counts_chinese_characters():
    assert_close(compute_metric("ter", ["他們幫你們"], [["他們幫我們"]]), 100 / 5)


def test_bleu_keeps_brevity_penalty_when_reference_is_missing():
    sentence = "a b c d e f g h i j k l"
    bleu = compute_metric("bleu", ["a b c d", sentence], [[sentence], [sentence, "x"]])
    assert_close(bleu, 100 * np.exp(1 - 24 / 16))


@pytest.mark.parametrize(
    ("text", "tokenizer_name"),
    [
        ("他們有時幫我們。", "zh"),
        ("彼らは時々手伝う。", "char"),
        ("พวกเขาช่วยเรา", "char"),
        ("그들은 가끔 우리를 돕는다 .", "13a"),
    ],
)
def test_bleu_and_rouge_tokenize_any_script(text, tokenizer_name):
    assert f"tok:{tokenizer_name}|" in compute_statistics("bleu", [text], [[text]]).signature
    assert_close(compute_metric("bleu", [text], [[text]]), 100)
    assert_close(compute_metric("rouge_2", [text], [[text]]), 100)


@pytest.mark.parametrize(
    ("name", "rouge_type"), [("rouge_1", "rouge1"), ("rouge_2", "rouge2"), ("rouge_l", "rougeL")]
)
def test_rouge_matches_rouge_score_on_english(name, rouge_type):
    scorer = RougeScorer([rouge_type], use_stemmer=True)
    best_scores = [
        max(scorer.score(reference, output)[rouge_type].fmeasure for reference in references)
        for output, references in zip(OUTPUTS, REFERENCES, strict=True)
    ]
    assert_close(compute_metric(name, OUTPUTS, REFERENCES), 100 * np.mean(best_scores))


def test_distinct_bigrams_counts_across_outputs():
    value = compute_metric("distinct_bigrams", ["a b a b", "a b c", "d"], [[""]] * 3)
    assert_close(value, 100 * 3 / 5)
