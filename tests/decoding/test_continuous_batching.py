"""Continuous batching gives the same outputs as one static batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from seq2seq_jax import average_penalty
from seq2seq_jax.decoding.base import SpecialTokenIds, run_search
from seq2seq_jax.decoding.beam import BeamSearch, can_improve_n_best
from seq2seq_jax.decoding.continuous_batching import run_continuous_batching
from seq2seq_jax.decoding.greedy import GreedySearch
from seq2seq_jax.marks import PAD, START
from tests.decoding.support import RANDOM_TABLES, make_table_step
from tests.support import assert_close

CAPACITY = 6
SEARCH_TYPES = {
    "greedy": GreedySearch,
    "beam": functools.partial(
        BeamSearch,
        beam_size=3,
        n_best=2,
        length_penalty=average_penalty(1.0),
        should_continue=functools.partial(can_improve_n_best, min_finished=3),
    ),
}


@pytest.mark.parametrize("search_type", SEARCH_TYPES.values(), ids=SEARCH_TYPES)
def test_queue_matches_static_batch_except_for_reported_overflows(search_type):
    max_lengths = jnp.array([9, 9, 2, 9, 9, 6, 9, 1, 9, 9, 9, 0])

    def make_search(tables, max_len=CAPACITY):
        token_ids = SpecialTokenIds(banned_ids=(PAD, START))
        return search_type(make_table_step(tables), max_len, token_ids)

    def prefill(indices, max_len=CAPACITY):
        tables = jnp.asarray(RANDOM_TABLES, "float32")[indices]
        start_tokens = jnp.full(len(indices), START)
        search = make_search(tables, max_len)
        return tables, search.init_state(start_tokens, start_tokens, max_lengths[indices])

    @jax.jit
    def decode_queue():
        return run_continuous_batching(
            prefill, make_search, is_real=max_lengths > 0, slot_count=3, max_steps=CAPACITY
        )

    @jax.jit
    def decode_static_batch():
        tables, state = prefill(jnp.arange(12), max_len=9)
        return run_search(make_search(tables, max_len=9), state)

    actual, has_overflowed = jax.device_get(decode_queue())
    expected = jax.device_get(decode_static_batch())
    assert has_overflowed[(expected.lengths > CAPACITY).any(axis=1)].all()
    assert 0 < has_overflowed.sum() < 8

    expected = expected._replace(
        tokens=expected.tokens[:, :, :CAPACITY], attention=expected.attention[:, :, :CAPACITY]
    )
    rows = np.flatnonzero(~has_overflowed & (max_lengths > 0))
    for actual_field, expected_field in zip(actual, expected, strict=True):
        assert_close(actual_field[rows], expected_field[rows])
