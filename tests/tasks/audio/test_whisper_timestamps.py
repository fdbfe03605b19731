"""Whisper's timestamp rules, and the loop that moves its window."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp

from seq2seq_jax import beam_search, greedy_search
from seq2seq_jax.marks import END, START
from seq2seq_jax.tasks.audio.whisper_timestamps import (
    TimestampRules,
    apply_timestamp_rules,
    decode_windows,
    init_timestamp_state,
)

VOCABULARY_SIZE = 13
RULES = TimestampRules(
    start_id=4, first_timestamp_id=8, max_initial_timestamp=1, banned_ids=(0, 1, 2, 4)
)


def get_allowed_tokens(history, log_probs):
    """Returns the tokens that may follow `history`, by case analysis of the rules."""
    timestamp_ids = list(range(RULES.first_timestamp_id, VOCABULARY_SIZE))
    text_ids = [5, 6, 7]
    if not history:
        return timestamp_ids[:2]
    last_timestamp_id = [token for token in history if token in timestamp_ids][-1]
    allowed_timestamps = [token for token in timestamp_ids if token > last_timestamp_id]
    if history[-1] in text_ids:
        other_tokens = [*text_ids, END]
    elif len(history) == 1 or history[-2] in timestamp_ids:  # A segment has just started.
        return [*text_ids, END]
    else:  # A segment has just ended, and the next may start at the same time.
        other_tokens = [END]
        allowed_timestamps.append(last_timestamp_id)
    best_other_log_prob = log_probs[other_tokens].max()
    if allowed_timestamps and logsumexp(log_probs[allowed_timestamps]) > best_other_log_prob:
        return allowed_timestamps
    return other_tokens + allowed_timestamps


def create_scripted_model(row_count, max_length):
    """Returns log-probabilities by row, step and previous token, and their step function."""
    shape = (row_count, max_length, VOCABULARY_SIZE, VOCABULARY_SIZE)
    logits = 2 * np.random.RandomState(0).randn(*shape)
    logits[..., END] -= 2
    table = log_softmax(logits, axis=-1).astype("float32")

    def step(state, previous):
        row, index = state
        return (row, index + 1), jnp.asarray(table)[row, index, previous], None

    state = (jnp.arange(row_count), jnp.zeros(row_count, int)), init_timestamp_state(row_count)
    return table, apply_timestamp_rules(step, RULES), state


def test_greedy_search_follows_timestamp_rules():
    table, step, state = create_scripted_model(row_count=300, max_length=9)
    hypotheses = jax.device_get(greedy_search(step, state, jnp.full(300, START), 9))
    for row, row_table in enumerate(table):
        expected = []
        while len(expected) < 9 and END not in expected:
            log_probs = row_table[len(expected), [RULES.start_id, *expected][-1]]
            expected.append(max(get_allowed_tokens(expected, log_probs), key=log_probs.item))
        assert hypotheses.tokens[row, 0, : hypotheses.lengths[row, 0]].tolist() == expected


def test_wide_beam_under_timestamp_rules_matches_enumeration():
    table, step, state = create_scripted_model(row_count=8, max_length=4)

    def enumerate_outputs(row_table, history, total):
        if len(history) == 4 or END in history:
            yield total, history
            return
        log_probs = row_table[len(history), [RULES.start_id, *history][-1]]
        for token in get_allowed_tokens(history, log_probs):
            yield from enumerate_outputs(row_table, [*history, token], total + log_probs[token])

    hypotheses = jax.device_get(beam_search(step, state, jnp.full(8, START), 4, beam=64))
    for row, row_table in enumerate(table):
        log_prob, expected = max(enumerate_outputs(row_table, [], 0.0))
        assert hypotheses.tokens[row, 0, : len(expected)].tolist() == expected
        assert hypotheses.log_probs[row, 0] == pytest.approx(log_prob, abs=1e-4)


def test_decode_windows_seeks_to_last_complete_segment():
    # Token 100 + n is the timestamp of frame 2n. Windows have 100 frames.
    script = {
        0: [100, 1, 110, 112, 2, 130, 130, 3],  # Token 3 has no end, so it is decoded again.
        60: [100, 3, 4, 120, 120, 5, 140],  # A single final timestamp consumes the window.
        160: [],  # No speech.
        260: [102, 6, 7],  # No complete segment: the text spans the window.
        360: [100, 8, 105, 105],
        370: [100, 9, 145],  # A timestamp past the end of the recording.
    }
    spans = list(decode_windows(script.pop, 400, 100, first_timestamp_id=100))
    assert not script
    assert [span for span in spans if span.token_ids] == [
        (0, 20, [1]),
        (24, 60, [2]),
        (60, 100, [3, 4]),
        (100, 140, [5]),
        (260, 360, [6, 7]),
        (360, 370, [8]),
        (370, 400, [9]),
    ]
