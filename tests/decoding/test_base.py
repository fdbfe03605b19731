"""Invariants that hold for both greedy search and beam search."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from seq2seq_jax import beam_search, greedy_search
from seq2seq_jax.marks import END, PAD, START
from tests.decoding.support import RANDOM_TABLES, A, make_bigram_table, search_tables
from tests.support import assert_close

SEARCHES = {"greedy": greedy_search, "beam": functools.partial(beam_search, beam=3)}

pytestmark = pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)


def test_search_bans_special_tokens_and_reports_truncation(search):
    distribution = {PAD: 0.5, START: 0.4, A: 0.1}
    table = make_bigram_table(start=distribution, a=distribution)
    hypotheses = search_tables(search, [table, table], limits=np.array([2, 9]))
    assert hypotheses.tokens[:, 0].tolist() == [[A, A, PAD, PAD], [A] * 4]
    assert not hypotheses.ended.any()
    assert_close(hypotheses.log_probs[:, 0], np.log([0.1**2, 0.1**4]))


def test_output_is_independent_of_batch(search):
    batched = search_tables(search, RANDOM_TABLES, max_len=8)
    for rows in (slice(0, 1), slice(5, 6)):
        expected = jax.tree.map(lambda array, rows=rows: array[rows], batched)
        assert_close(search_tables(search, RANDOM_TABLES[rows], max_len=8), expected)


def test_search_stops_when_all_examples_have_ended(search):
    executed_steps = set()
    bigram_log_probs = jnp.asarray(make_bigram_table(start={A: 1.0}, a={END: 1.0})[0])

    def step(step_index, previous_tokens):
        jax.debug.callback(lambda index: executed_steps.add(int(index.max())), step_index)
        return step_index + 1, bigram_log_probs[previous_tokens], None

    jax.block_until_ready(search(step, jnp.zeros(2, int), jnp.full(2, START), 100))
    jax.effects_barrier()
    assert executed_steps == {0, 1}
