"""Span F1 reads every common tagging scheme, and applies only to tags that mark spans."""

import pytest

from seq2seq_jax import UserError
from seq2seq_jax.metrics.sequence import extract_spans, select_applicable_metrics


def select_metrics(metric_names, tags):
    return select_applicable_metrics(metric_names, [tags], str.split)


@pytest.mark.parametrize(
    "tags",
    [
        "O B-a I-a I-a B-a O",
        "O B-a M-a E-a S-a O",
        "O B-a M-a E-a W-a O",
        "O B-a I-a L-a U-a O",
        "O I-a I-a E-a I-a O",
        "o B_a I_a I_a B_a o",
        "o b-a i-a i-a b-a o",
    ],
)
def test_every_scheme_gives_the_same_spans(tags):
    assert select_metrics(["span_f1"], tags) == ("span_f1",)
    assert extract_spans(tags.split()) == {("a", 1, 4), ("a", 4, 5)}


@pytest.mark.parametrize(
    ("tags", "span_type"), [("creative-work creative-work O", "creative-work"), ("B E", "")]
)
def test_tags_with_only_a_type_or_only_a_position_mark_spans(tags, span_type):
    assert select_metrics(["span_f1"], tags) == ("span_f1",)
    assert extract_spans(tags.split()) == {(span_type, 0, 2)}


@pytest.mark.parametrize(
    "tags", ["O B-a X-a", "O PER-B PER-I", "O begin-a inside-a", "O Ba Ia", "0 B-a", "a-B a-I"]
)
def test_unknown_scheme_is_rejected_only_for_span_f1(tags):
    assert select_metrics(["symbol_accuracy"], tags) == ("symbol_accuracy",)
    with pytest.raises(UserError, match=r"cannot find spans.*symbol_accuracy"):
        select_metrics(["exact_match", "span_f1"], tags)


@pytest.mark.parametrize("tags", ["DET NOUN X", "DT NN -LRB- NN-T", "n v a o m s b e u d p", "0 1"])
def test_span_f1_is_dropped_for_part_of_speech_tags(tags):
    assert select_metrics(["span_f1", "symbol_accuracy"], tags) == ("symbol_accuracy",)
