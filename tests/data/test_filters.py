import pytest

from seq2seq_jax import UserError
from tests.support import WORDS, build_dataset

CLEAN_PAIRS = [(f"{word} a", f"{word} b") for word in WORDS[:10]]
RATIO_3_PAIR = ("a", "a b c")
RATIO_4_PAIRS = [("b", "a b c d"), ("a b c d", "c")]
# "A  a" has the tokens of "a a", since the sources are lowercased.
DUPLICATES = [("A  a", "a b"), CLEAN_PAIRS[1], CLEAN_PAIRS[1]]
NOISY_PAIRS = [*CLEAN_PAIRS, RATIO_3_PAIR, *RATIO_4_PAIRS, *DUPLICATES]
WORD_SETTINGS = {"data.source_tokens": "word", "data.target_tokens": "word", "data.lowercase": True}


def list_kept_pairs(pairs, settings):
    dataset = build_dataset({"train": pairs, "dev": pairs}, settings=settings)
    assert len(dataset.held_out["dev"].pairs) == len(pairs)
    assert len(dataset.sources.lengths) == len(dataset.pairs)
    return [example.to_pair() for example in dataset.pairs]


def test_noisy_pairs_are_counted_and_kept_by_default(capsys):
    assert list_kept_pairs(NOISY_PAIRS, WORD_SETTINGS) == NOISY_PAIRS
    assert capsys.readouterr().err.splitlines() == [
        "train has 3 duplicate pairs; to drop duplicates, set data.deduplicate=true",
        "train has 2 pairs with over 3 times as many tokens on one side; to drop such pairs, set "
        "data.max_length_ratio=3",
    ]


@pytest.mark.parametrize(
    ("settings", "expected", "message"),
    [
        ({"data.deduplicate": True}, [RATIO_3_PAIR, *RATIO_4_PAIRS], "3 duplicate pairs"),
        ({"data.max_length_ratio": 3}, [RATIO_3_PAIR, *DUPLICATES], "2 pairs with over 3 times"),
        ({"data.max_length_ratio": 2.5}, DUPLICATES, "3 pairs with over 2.5 times"),
    ],
)
def test_filter_drops_and_counts_training_pairs(capsys, settings, expected, message):
    assert list_kept_pairs(NOISY_PAIRS, WORD_SETTINGS | settings) == CLEAN_PAIRS + expected
    assert f"not training on {message}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pairs", "settings"),
    [
        pytest.param(CLEAN_PAIRS, WORD_SETTINGS, id="clean"),
        pytest.param(NOISY_PAIRS, {}, id="characters"),
        pytest.param([(f"{word} b c d", "a") for word in WORDS], WORD_SETTINGS, id="summaries"),
    ],
)
def test_counts_that_are_zero_or_meaningless_are_not_logged(capsys, pairs, settings):
    assert list_kept_pairs(pairs, settings) == pairs
    assert not capsys.readouterr().err


def test_filter_that_leaves_no_pair_is_an_error():
    with pytest.raises(UserError, match="nothing is left to train on, without 2 pairs"):
        list_kept_pairs(RATIO_4_PAIRS, WORD_SETTINGS | {"data.max_length_ratio": 2})
