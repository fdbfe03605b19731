"""A tracked ban reports exactly the examples in which the token would have been selected."""

import jax.numpy as jnp
import pytest

from seq2seq_jax import wu_penalty
from seq2seq_jax.decoding.base import SpecialTokenIds, run_search
from seq2seq_jax.decoding.beam import BeamSearch
from seq2seq_jax.decoding.greedy import GreedySearch
from seq2seq_jax.decoding.tracked_ban import TrackedBan
from seq2seq_jax.marks import END, PAD
from tests.decoding.support import A, B, C, make_bigram_table, search_tables


@pytest.mark.parametrize(
    ("beam_size", "expected"), [(1, [True, False, False]), (2, [True, True, False])]
)
def test_ban_is_reported_where_token_would_enter_beam(beam_size, expected):
    def search_without_c(step, state, first, max_len):
        search = GreedySearch(step, max_len, SpecialTokenIds())
        if beam_size > 1:
            search = BeamSearch(step, max_len, SpecialTokenIds(), beam_size, 1, wu_penalty(0.0))
        search = TrackedBan(search, token_id=C, prefix=jnp.full((len(first), max_len), PAD))
        return run_search(search, search.init_state(state, first, jnp.full(len(first), max_len)))

    # C is first, second and third.
    tables = [
        make_bigram_table(start={A: 0.3, B: 0.1, C: probability}, a={END: 1.0}, b={END: 1.0})
        for probability in (0.6, 0.2, 0.05)
    ]
    result = search_tables(search_without_c, tables, max_len=2)
    assert result.hypotheses.tokens[:, 0].tolist() == [[A, END]] * 3
    assert result.was_ban_applied.tolist() == expected
