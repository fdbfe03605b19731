"""Exact search, against enumeration."""

import numpy as np
import pytest

from seq2seq_jax import exact_search, greedy_search
from seq2seq_jax.marks import END, PAD, START
from tests.decoding.support import (
    PENALTIES,
    RANDOM_TABLES,
    SPECIAL_IDS,
    A,
    B,
    make_bigram_table,
    pad_tokens,
    rank_outputs,
    search_tables,
)
from tests.support import assert_close


@pytest.mark.parametrize("n_best", [1, 10])
@pytest.mark.parametrize(("penalty", "formula"), PENALTIES.values(), ids=PENALTIES)
def test_exact_search_matches_enumeration(penalty, formula, n_best):
    limits = np.array([5, 4, 3, 1] * 3)
    hypotheses, is_proven = search_tables(
        exact_search,
        RANDOM_TABLES,
        max_len=5,
        budget=1 + 3 + 9 + 27 + 81,  # The number of prefixes.
        n_best=n_best,
        penalty=penalty,
        limits=limits,
        banned=SPECIAL_IDS,
    )
    assert is_proven.all()
    for row, limit in enumerate(limits):
        expected_outputs = rank_outputs(RANDOM_TABLES[row], limit, formula)
        assert np.isneginf(hypotheses.scores[row, len(expected_outputs) :]).all()
        for rank, (tokens, log_prob) in enumerate(expected_outputs[:n_best]):
            assert hypotheses.tokens[row, rank].tolist() == pad_tokens(tokens, 5)
            assert hypotheses.lengths[row, rank] == len(tokens)
            assert hypotheses.ended[row, rank] == (tokens[-1] == END)
            assert_close(hypotheses.log_probs[row, rank], log_prob)
            assert_close(hypotheses.scores[row, rank], log_prob / formula(len(tokens)))
            step_inputs = hypotheses.attention[row, rank, : len(tokens), 1]
            assert step_inputs.tolist() == [START, *tokens[:-1]]


def test_exact_search_beats_greedy_search_and_prunes_other_prefixes():
    table = make_bigram_table(start={A: 0.6, B: 0.4}, a={A: 0.3, B: 0.3, END: 0.4}, b={END: 1})
    assert search_tables(greedy_search, [table]).tokens[0, 0, :2].tolist() == [A, END]
    # It expands the empty prefix, A and B. With `max_len=3`, it is allowed no further step.
    hypotheses, is_proven = search_tables(exact_search, [table], max_len=3, budget=1)
    assert hypotheses.tokens[0, 0].tolist() == [B, END, PAD]
    assert is_proven.all()


def test_exhausted_budget_is_reported_and_no_worse_than_greedy():
    # The last example is padding.
    options = {"max_len": 6, "limits": np.array([6] * 11 + [0]), "banned": (*SPECIAL_IDS, END)}
    greedy = search_tables(greedy_search, RANDOM_TABLES, **options)
    optimal, _ = search_tables(exact_search, RANDOM_TABLES, budget=1_000, **options)
    for budget in (1, 12):
        hypotheses, is_proven = search_tables(exact_search, RANDOM_TABLES, budget=budget, **options)
        log_probs = hypotheses.log_probs[:11, 0]
        is_suboptimal = log_probs < optimal.log_probs[:11, 0] - 1e-5
        assert (log_probs >= greedy.log_probs[:11, 0] - 1e-5).all()
        assert is_suboptimal.any()
        assert not is_proven[:11][is_suboptimal].any()
        assert is_proven[11]
        assert hypotheses.lengths[11, 0] == 0
