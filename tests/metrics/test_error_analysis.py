"""The alignment and ranking of incorrect outputs."""

from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.metrics.error_analysis import count_confusions, rank_errors
from seq2seq_jax.metrics.example_results import ScoredExample

SHIFTED_EXAMPLE = ScoredExample("shifted", references=["abc"], output="bcx")
EXAMPLES = [
    ScoredExample("correct", references=["x", "ab"], output="ab"),
    ScoredExample("one edit in four", references=["zzzzzz", "abcd"], output="abxd"),
    SHIFTED_EXAMPLE,
    ScoredExample("one edit in five", references=["abcde"], output="abxde"),
]


def test_rank_errors_sorts_by_error_rate_against_nearest_reference():
    errors = rank_errors(EXAMPLES, split_symbols=list, by_position=False)
    assert [error.source for error in errors] == ["shifted", "one edit in four", "one edit in five"]
    assert errors[0].reference == [("", "a", True), ("", "b", False), ("", "c", False)]


def test_rank_errors_compares_tags_by_position():
    (error,) = rank_errors([SHIFTED_EXAMPLE], split_symbols=list, by_position=True)
    assert error.confusions == [("a", "b"), ("b", "c"), ("c", "x")]


def test_rank_errors_aligns_chinese_subwords_by_character_and_keeps_spaces():
    example = ScoredExample("", references=["Tom 不在家。"], output="Tom 不在这。")
    (error,) = rank_errors([example], Tokenizer("subword").split_scoring_units, by_position=False)
    assert error.confusions == [("家", "这")]
    assert "".join(space + symbol for space, symbol, _ in error.output) == example.output


def test_count_confusions_sorts_by_frequency():
    errors = rank_errors(EXAMPLES, split_symbols=list, by_position=False)
    assert count_confusions(errors, max_count=3) == [
        (("c", "x"), 2),
        (("a", ""), 1),
        (("", "x"), 1),
    ]
