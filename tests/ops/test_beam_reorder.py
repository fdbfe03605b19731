"""Copying a beam's states in place gives the same result as gathering them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from seq2seq_jax import beam_search
from seq2seq_jax.marks import START
from seq2seq_jax.ops.beam_reorder import MIN_IN_PLACE_SIZE, assign_beam_indices
from tests.decoding.support import RANDOM_TABLES, make_table_step, search_tables
from tests.support import assert_close


def test_assign_beam_indices_is_permutation_that_keeps_each_parent_in_place():
    all_parents = np.array(list(itertools.product(range(4), repeat=4)))
    orders = np.asarray(jax.jit(jax.vmap(assign_beam_indices))(all_parents))
    assert (np.sort(orders) == np.arange(4)).all()
    for parents, order in zip(all_parents, orders, strict=True):
        assert (parents[order][parents] == parents).all()


def test_in_place_copy_matches_gather():
    table_step = make_table_step(RANDOM_TABLES)

    def step(state, previous_tokens):
        cache, earlier_tokens = state
        # The result is wrong unless the large and the small array were reordered alike.
        earlier_tokens = jnp.where(cache[:, -1, -1] == earlier_tokens, earlier_tokens, 0)
        _, log_probs, attention = table_step(earlier_tokens, previous_tokens)
        return (cache.at[:, -1, -1].set(previous_tokens), previous_tokens), log_probs, attention

    start_tokens = jnp.full(len(RANDOM_TABLES), START)
    state = (jnp.full((len(RANDOM_TABLES), 2, MIN_IN_PLACE_SIZE), START), start_tokens)
    hypotheses = jax.jit(lambda: beam_search(step, state, start_tokens, 7, beam=5, n_best=5))()
    expected = search_tables(beam_search, RANDOM_TABLES, max_len=7, beam=5, n_best=5)
    assert_close(hypotheses, expected)
