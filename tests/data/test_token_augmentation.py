from collections import Counter

import numpy as np
import pytest

from seq2seq_jax.data import token_augmentation
from seq2seq_jax.data.sequences import Sequences
from seq2seq_jax.data.token_augmentation import SubwordSplits, sample_subwords, swap_sides

PIECES = ["", "a", "b", "c", "ab", "bc", "abc", "cab"]  # Id 0 stands for a special token.
PIECE_IDS = {piece: index for index, piece in enumerate(PIECES) if piece}


def list_rows(sequences):
    return [row.tolist() for row in np.split(sequences.steps, sequences.starts[1:])]


def sample_rows(rows, rate, backwards=False):
    splits = SubwordSplits.from_pieces(PIECE_IDS, len(PIECES), backwards)
    rng = np.random.RandomState(0)
    return list_rows(sample_subwords(Sequences.from_ids(rows), splits, rate, 8, rng))


def test_sample_subwords_follows_the_recursive_distribution():
    rows = sample_rows([[PIECE_IDS["abc"]]] * 20_000, rate=0.4)
    counts = Counter("|".join(PIECES[token] for token in row) for row in rows)
    expected = {"abc": 0.6, "a|bc": 0.2 * 0.6, "ab|c": 0.2 * 0.6, "a|b|c": 0.4 * 0.4}
    fractions = {name: count / len(rows) for name, count in counts.items()}
    assert fractions == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("backwards", [False, True])
def test_sample_subwords_keeps_each_text_within_max_length(backwards, monkeypatch):
    monkeypatch.setattr(token_augmentation, "_CHUNK_ROWS", 64)
    rng = np.random.RandomState(1)
    rows = [rng.randint(len(PIECES), size=rng.randint(9)).tolist() for _ in range(300)]
    sampled_rows = sample_rows(rows, rate=0.5, backwards=backwards)

    def decode_row(row):
        return "".join(PIECES[token] or "#" for token in (row[::-1] if backwards else row))

    assert list(map(decode_row, sampled_rows)) == list(map(decode_row, rows))
    assert sum(map(len, sampled_rows)) > 1.1 * sum(map(len, rows))
    assert max(map(len, sampled_rows)) == 8


def test_swap_sides_exchanges_the_requested_fraction_of_pairs():
    pairs = [([index], [-index, 0]) for index in range(1, 5_001)]
    sources, targets = map(Sequences.from_ids, zip(*pairs, strict=True))
    new_sides = swap_sides(sources, targets, 0.3, np.random.RandomState(0))
    new_pairs = list(zip(*map(list_rows, new_sides), strict=True))
    kinds = Counter(
        (new == old, new == old[::-1]) for new, old in zip(new_pairs, pairs, strict=True)
    )
    assert kinds.keys() == {(True, False), (False, True)}
    assert kinds[False, True] / len(pairs) == pytest.approx(0.3, abs=0.02)
