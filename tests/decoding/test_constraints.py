"""Constrained decoding, against enumeration."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from seq2seq_jax import beam_search, constrained, greedy_search
from seq2seq_jax.decoding.constraints import end_after_lines
from seq2seq_jax.marks import END, START
from tests.decoding.support import (
    RANDOM_TABLES,
    SPECIAL_IDS,
    A,
    B,
    C,
    enumerate_outputs,
    make_bigram_table,
    pad_tokens,
    search_tables,
)
from tests.support import assert_close


def constrain_search(search, prefix=(), **constraints):
    def constrained_search(step, state, first, max_len):
        prefixes = jnp.tile(jnp.array(pad_tokens(prefix, max_len)), (len(first), 1))
        step, state = constrained(step, state, prefixes, banned=SPECIAL_IDS, **constraints)
        return search(step, state, first, max_len, banned=())

    return constrained_search


def has_repeated_ngram(tokens, ngram_size):
    starts = range(len(tokens) - ngram_size + 1)
    ngrams = [tokens[start : start + ngram_size] for start in starts]
    return len(set(ngrams)) < len(ngrams)


CONSTRAINT_CASES = {
    "prefix": ({"prefix": (B, A)}, lambda tokens: tokens[:2] == (B, A)),
    "min_length": ({"min_length": 3}, lambda tokens: END not in tokens[:3]),
    "no repeated token": ({"no_repeat": 1}, lambda tokens: not has_repeated_ngram(tokens, 1)),
    "no repeated bigram": (
        {"no_repeat": 2, "min_length": 4},
        lambda tokens: not has_repeated_ngram(tokens, 2) and END not in tokens[:4],
    ),
    "trigram in prefix": (
        {"no_repeat": 3, "prefix": (A, A, A)},
        lambda tokens: not has_repeated_ngram(tokens, 3) and tokens[:3] == (A, A, A),
    ),
}


@pytest.mark.parametrize(
    ("constraints", "is_allowed"), CONSTRAINT_CASES.values(), ids=CONSTRAINT_CASES
)
def test_constrained_exhaustive_beam_matches_enumeration(constraints, is_allowed):
    search = constrain_search(functools.partial(beam_search, beam=400, n_best=5), **constraints)
    hypotheses = search_tables(search, RANDOM_TABLES[:4], max_len=5)
    for row, table in enumerate(RANDOM_TABLES[:4]):
        log_prob_by_output = dict(enumerate_outputs(table, 5))
        allowed_outputs = filter(is_allowed, log_prob_by_output)
        best_outputs = sorted(allowed_outputs, key=log_prob_by_output.get, reverse=True)[:5]
        expected_log_probs = np.array([log_prob_by_output[output] for output in best_outputs])
        assert_close(hypotheses.log_probs[row], expected_log_probs)
        assert tuple(hypotheses.tokens[row, 0, : hypotheses.lengths[row, 0]]) == best_outputs[0]


def test_constraints_are_ignored_at_step_where_they_mask_every_token():
    search = constrain_search(greedy_search, no_repeat=1, min_length=9)
    for tokens in search_tables(search, RANDOM_TABLES, max_len=4).tokens[:, 0]:
        assert sorted(tokens[:3]) == [A, B, C]
        assert tokens[3] in (A, B, C, END)


def test_end_after_lines_turns_last_line_break_into_eos():
    def search_lines(step, state, first, max_len):
        step, state = end_after_lines(step, state, line_counts=jnp.array([1, 3]))
        return greedy_search(step, state, first, max_len, banned=())

    table = make_bigram_table(start={A: 0.9}, a={START: 0.5, B: 0.4})
    hypotheses = search_tables(search_lines, [table, table], max_len=7)
    assert hypotheses.tokens[0, 0].tolist() == pad_tokens([A, END], 7)
    assert hypotheses.tokens[1, 0].tolist() == pad_tokens([A, START, A, START, A, END], 7)
    assert_close(hypotheses.log_probs[:, 0], np.log(0.45) * np.array([1, 3]))
