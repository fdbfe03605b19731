"""Exact match, error rates, accuracy and span F1."""

import pytest

from seq2seq_jax.metrics.sequence import extract_spans
from tests.metrics.support import compute_metric
from tests.support import assert_close


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("exact_match", 100 / 3),
        ("symbol_error_rate", 100 * (3 + 0 + 1) / (7 + 3 + 4)),
        ("word_error_rate", 100 * (1 + 0 + 1) / (1 + 2 + 2)),
    ],
)
def test_metric_uses_nearest_reference(name, expected):
    outputs = ["kitten", "a b", "x y"]
    references = [["sitting"], ["zzz", "a b"], ["x y z w", "q", "x yy"]]
    assert_close(compute_metric(name, outputs, references, unit="char"), expected)


@pytest.mark.parametrize(
    ("name", "expected"), [("exact_match", 50), ("symbol_error_rate", 25), ("symbol_accuracy", 75)]
)
def test_metric_compares_entire_tokens_and_ignores_spacing(name, expected):
    assert compute_metric(name, ["t͡ʃ a", "b a"], [["d͡ʒ a"], ["b  a"]]) == expected


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("O B-a I-a O B-b", {("a", 1, 3), ("b", 4, 5)}),
        ("B-a B-a I-b", {("a", 0, 1), ("a", 1, 2), ("b", 2, 3)}),
        ("I-a O I-a I-a", {("a", 0, 1), ("a", 2, 4)}),
        ("S-a B-a E-a I-a U-a", {("a", 0, 1), ("a", 1, 3), ("a", 3, 4), ("a", 4, 5)}),
        ("LOC LOC O B I", {("LOC", 0, 2), ("", 3, 5)}),
    ],
)
def test_extract_spans_supports_each_scheme(tags, expected):
    assert extract_spans(tags.split()) == expected


def test_span_f1_requires_same_label_and_boundaries():
    f1 = compute_metric("span_f1", ["B-a O B-b", "B-c O"], [["B-a O O"], ["B-c I-c"]])
    precision = 1 / 3
    recall = 1 / 2
    assert_close(f1, 100 * 2 / (1 / precision + 1 / recall))
