"""Beam search, on tables of probabilities whose best outputs are known."""

import jax.numpy as jnp
import numpy as np
import pytest

from seq2seq_jax import UserError, average_penalty, beam_search, greedy_search, wu_penalty
from seq2seq_jax.decoding.base import SpecialTokenIds, run_search
from seq2seq_jax.decoding.beam import BeamSearch
from seq2seq_jax.marks import END, PAD, START
from tests.decoding.support import (
    PENALTIES,
    RANDOM_TABLES,
    SPECIAL_IDS,
    A,
    B,
    C,
    make_bigram_table,
    pad_tokens,
    rank_outputs,
    search_tables,
)
from tests.support import assert_close


def make_search_function(**fields):
    """Returns a function like `beam_search` that runs a `BeamSearch` with these fields."""

    def search(step, state, first, max_len):
        token_ids = SpecialTokenIds(banned_ids=SPECIAL_IDS)
        beam = BeamSearch(step, max_len, token_ids, length_penalty=wu_penalty(0.0), **fields)
        return run_search(beam, beam.init_state(state, first, jnp.full(len(first), max_len)))

    return search


@pytest.mark.parametrize("n_best", [1, 10])
@pytest.mark.parametrize(("penalty", "formula"), PENALTIES.values(), ids=PENALTIES)
def test_exhaustive_beam_matches_enumeration(penalty, formula, n_best):
    limits = np.array([4, 4, 3] * 4)
    hypotheses = search_tables(
        beam_search,
        RANDOM_TABLES,
        beam=4 * 27,
        n_best=n_best,
        penalty=penalty,
        limits=limits,
        banned=SPECIAL_IDS,
    )
    for row, limit in enumerate(limits):
        expected_outputs = rank_outputs(RANDOM_TABLES[row], limit, formula)[:n_best]
        for rank, (tokens, log_prob) in enumerate(expected_outputs):
            assert hypotheses.tokens[row, rank].tolist() == pad_tokens(tokens, 4)
            assert hypotheses.lengths[row, rank] == len(tokens)
            assert hypotheses.ended[row, rank] == (tokens[-1] == END)
            assert_close(hypotheses.log_probs[row, rank], log_prob)
            assert_close(hypotheses.scores[row, rank], log_prob / formula(len(tokens)))


@pytest.mark.parametrize("penalty", [None, average_penalty(2.0)])
def test_beam_size_one_matches_greedy_search(penalty):
    beam = search_tables(beam_search, RANDOM_TABLES, max_len=8, beam=1, penalty=penalty)
    greedy = search_tables(greedy_search, RANDOM_TABLES, max_len=8)
    assert_close(beam._replace(scores=None), greedy._replace(scores=None))
    assert greedy.ended.any()
    assert not greedy.ended.all()


def test_beam_search_finds_output_that_greedy_search_misses():
    table = make_bigram_table(start={A: 0.6, B: 0.4}, a={END: 0.4, A: 0.3, B: 0.3}, b={END: 1.0})
    assert search_tables(greedy_search, [table]).tokens[0, 0].tolist() == [A, END, PAD, PAD]
    hypotheses = search_tables(beam_search, [table], beam=2, n_best=2)
    assert hypotheses.tokens[0].tolist() == [[B, END, PAD, PAD], [A, END, PAD, PAD]]
    assert_close(np.exp(hypotheses.log_probs[0]), np.array([0.4, 0.24]))


def test_finished_hypothesis_is_neither_dropped_nor_extended():
    table = make_bigram_table(start={END: 0.6, A: 0.4}, a={A: 0.7, END: 0.3})
    hypotheses = search_tables(beam_search, [table], max_len=20, beam=3, n_best=3)
    assert hypotheses.tokens[0, :, :3].tolist() == [[END, PAD, PAD], [A, END, PAD], [A, A, END]]
    assert_close(np.exp(hypotheses.log_probs[0]), np.array([0.6, 0.4 * 0.3, 0.4 * 0.7 * 0.3]))


def test_attention_follows_hypothesis_across_beam_reordering():
    hypotheses = search_tables(beam_search, RANDOM_TABLES, max_len=6, beam=4, n_best=4)
    for row, rank in np.ndindex(12, 4):
        length = hypotheses.lengths[row, rank]
        inputs = [START, START, *hypotheses.tokens[row, rank]]
        expected = [inputs[step : step + 2] if step < length else [0, 0] for step in range(6)]
        assert hypotheses.attention[row, rank].tolist() == expected


def test_unfilled_n_best_entries_score_negative_infinity():
    hypotheses = search_tables(
        beam_search, RANDOM_TABLES[:1], max_len=1, beam=6, n_best=6, banned=SPECIAL_IDS
    )
    assert sorted(hypotheses.tokens[0, :4, 0]) == [END, A, B, C]
    assert np.isneginf(hypotheses.scores[0]).tolist() == [False] * 4 + [True] * 2


def test_early_stopping_misses_much_longer_output():
    # "B A A A ..." has the best score per token, but two hypotheses finish before it leads.
    table = make_bigram_table(start={END: 0.7, B: 0.3}, b={END: 0.8, A: 0.2}, a={A: 1.0})
    options = {"max_len": 9, "beam": 2, "penalty": average_penalty(1.0)}
    assert search_tables(beam_search, [table], **options).tokens[0, 0].tolist() == [B, *[A] * 8]
    assert search_tables(beam_search, [table], patience=2, **options).tokens[0, 0, 0] == END


def test_early_stopping_has_no_effect_without_length_penalty():
    expected = search_tables(beam_search, RANDOM_TABLES, max_len=8, beam=3)
    assert_close(search_tables(beam_search, RANDOM_TABLES, max_len=8, beam=3, patience=1), expected)


def test_two_stage_top_k_matches_single_top_k():
    large_tables = np.pad(RANDOM_TABLES, [(0, 0)] * 3 + [(0, 300)], constant_values=-np.inf)
    options = {"max_len": 6, "beam": 3, "n_best": 3}
    expected = search_tables(beam_search, RANDOM_TABLES, **options)
    assert_close(search_tables(beam_search, large_tables, **options), expected)


@pytest.mark.parametrize(("extra_candidates", "expected_second"), [(0, [A, A]), (2, [B, END])])
def test_extra_candidates_refill_beam_after_eos(extra_candidates, expected_second):
    # B is third at the first step, so it enters a beam of 2 only in place of the finished EOS.
    table = make_bigram_table(
        start={END: 0.4, A: 0.35, B: 0.25}, a={A: 0.4, B: 0.3, C: 0.3}, b={END: 1.0}
    )
    search = make_search_function(beam_size=2, n_best=2, extra_candidates=extra_candidates)
    hypotheses = search_tables(search, [table], max_len=2)
    assert hypotheses.tokens[0].tolist() == [[END, PAD], expected_second]


def test_logits_processor_changes_scores_but_not_log_probs():
    def favor_b_at_first_step(log_probs, tokens, lengths):
        is_favored = (lengths == 0)[:, None] & (jnp.arange(log_probs.shape[-1]) == B)[None]
        return jnp.where(is_favored, log_probs + np.log(2), log_probs)

    table = make_bigram_table(start={A: 0.6, B: 0.4}, a={END: 1.0}, b={END: 1.0})
    search = make_search_function(beam_size=2, n_best=2, logits_processor=favor_b_at_first_step)
    hypotheses = search_tables(search, [table])
    assert hypotheses.tokens[0, :, 0].tolist() == [B, A]
    assert_close(np.exp(hypotheses.scores[0]), np.array([0.8, 0.6]))
    assert_close(np.exp(hypotheses.log_probs[0]), np.array([0.4, 0.6]))


def test_beam_search_rejects_n_best_above_beam():
    with pytest.raises(UserError, match="n_best must be from 1 to beam=2, not 3"):
        search_tables(beam_search, RANDOM_TABLES, beam=2, n_best=3)
