"""Lexically constrained beam search, against the enumeration of all outputs."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from seq2seq_jax import wu_penalty
from seq2seq_jax.decoding.base import SpecialTokenIds, run_search
from seq2seq_jax.decoding.beam import BeamSearch, can_improve_n_best
from seq2seq_jax.decoding.required_phrases import (
    ANY_TOKEN,
    ENDS_AT_BOUNDARY,
    STARTS_AT_BOUNDARY,
    WordBoundaries,
    require_phrases,
)
from seq2seq_jax.marks import END, START
from seq2seq_jax.tasks.text.phrase_encoding import EncodedPhrase, count_phrase_steps, pad_phrases
from tests.decoding.support import (
    PENALTIES,
    RANDOM_TABLES,
    SPECIAL_IDS,
    VOCABULARY_SIZE,
    A,
    B,
    C,
    make_bigram_table,
    make_table_step,
    pad_tokens,
    rank_outputs,
)
from tests.support import assert_close

# A and B are letters, and C is a space.
CHARACTERS = {A: "a", B: "b", C: " "}
IS_BOUNDARY = np.isin(np.arange(VOCABULARY_SIZE), [START, END, C])
NO_PENALTY = np.ones(21)
# For each table, how often each regular expression must match. They use only \b, ^ and |.
REQUIREMENTS = [
    {},
    {"a": 1},
    {"aab": 1},
    {"aa": 2},
    {"aba": 1, "b": 2},
    {"ab": 1, "aa": 1},
    {"ab": 1, "ba": 1, " ": 1},
    {r"\ba\b": 2},
    {r"\bab\b": 1, r"\bb\b": 1},
    {r"\bbb": 1, r"a\b": 1},
    {"bab|^a": 1, " b": 1},
    {"a": 3, "b": 1, " ": 1},
]


def build_pattern(expression):
    token_ids = {character: token_id for token_id, character in CHARACTERS.items()}
    before, text, after = re.fullmatch(r"(\\b|\^)?([ab ]+)(\\b)?", expression).groups()
    return [
        {r"\b": ENDS_AT_BOUNDARY, "^": START, None: ANY_TOKEN}[before],
        *map(token_ids.get, text),
        STARTS_AT_BOUNDARY if after else ANY_TOKEN,
    ]


PHRASES = [
    [
        EncodedPhrase(list(map(build_pattern, expression.split("|"))), count)
        for expression, count in requirement.items()
    ]
    for requirement in REQUIREMENTS
]


def satisfies_requirement(tokens, requirement):
    text = "".join(CHARACTERS.get(token, "") for token in tokens)
    return all(len(re.findall(pattern, text)) >= count for pattern, count in requirement.items())


@functools.partial(jax.jit, static_argnames=("max_len", "beam_size", "n_best", "stops_early"))
def search_phrases(tables, limits, max_len, beam_size, n_best, penalty_by_length, stops_early=True):
    token_ids = SpecialTokenIds(banned_ids=SPECIAL_IDS)
    boundaries = WordBoundaries(IS_BOUNDARY, IS_BOUNDARY)
    search = BeamSearch(
        step_fn=make_table_step(tables),
        max_len=max_len,
        token_ids=token_ids,
        beam_size=beam_size,
        n_best=n_best,
        length_penalty=lambda lengths: penalty_by_length[lengths],
    )
    search = require_phrases(search, pad_phrases(PHRASES), boundaries)
    if not stops_early:
        search = dataclasses.replace(search, should_continue=can_improve_n_best)
    start_tokens = jnp.full(len(tables), START)
    return run_search(search, search.init_state(start_tokens, start_tokens, limits))


@pytest.mark.parametrize(
    ("penalty_name", "stops_early"), [*((name, False) for name in PENALTIES), ("none", True)]
)
def test_exhaustive_beam_matches_enumeration(penalty_name, stops_early):
    penalty, formula = PENALTIES[penalty_name]
    limits = np.full(len(RANDOM_TABLES), 5)
    penalties = (penalty or wu_penalty(0.0))(jnp.arange(6))  # As an array, it compiles nothing.
    hypotheses = jax.device_get(
        search_phrases(RANDOM_TABLES, limits, 5, 4 * 27, 3, penalties, stops_early)
    )
    for row, requirement in enumerate(REQUIREMENTS):
        outputs = rank_outputs(RANDOM_TABLES[row], 5, formula)
        valid_outputs = [
            output for output in outputs if satisfies_requirement(output[0], requirement)
        ]
        assert len(valid_outputs) >= 3
        for rank, (tokens, log_prob) in enumerate(valid_outputs[:3]):
            assert hypotheses.tokens[row, rank].tolist() == pad_tokens(tokens, 5)
            assert_close(hypotheses.scores[row, rank], log_prob / formula(len(tokens)))


@pytest.mark.parametrize("beam_size", [1, 3])
def test_narrow_beam_contains_phrases_at_any_sufficient_length_limit(beam_size):
    minimum_limits = np.array([max(count_phrase_steps(row), 1) for row in PHRASES])
    for shift in range(len(RANDOM_TABLES)):
        tables = np.roll(RANDOM_TABLES, shift, axis=0)
        for extra_length in (0, 1, 5):
            limits = minimum_limits + extra_length
            hypotheses = search_phrases(tables, limits, 20, beam_size, 1, NO_PENALTY)
            assert np.isfinite(hypotheses.scores).all()
            best_outputs = hypotheses.tokens[:, 0].tolist()
            assert all(map(satisfies_requirement, best_outputs, REQUIREMENTS, strict=True))


def test_length_penalty_does_not_prolong_search_for_less_probable_outputs():
    table = make_bigram_table(start={A: 1.0}, a={END: 0.6, A: 0.4})
    tables = np.broadcast_to(table, RANDOM_TABLES.shape)
    penalties = np.arange(21.0) ** 2  # The longest output has the best penalized score.
    hypotheses = search_phrases(tables, np.full(len(tables), 20), 20, 3, 1, penalties)
    assert hypotheses.tokens[REQUIREMENTS.index({"a": 1}), 0].tolist() == pad_tokens([A, END], 20)


def test_length_limit_too_short_for_phrases_gives_no_output():
    hypotheses = search_phrases(RANDOM_TABLES, np.full(len(RANDOM_TABLES), 1), 20, 3, 1, NO_PENALTY)
    assert np.isfinite(hypotheses.scores[:, 0]).tolist() == [True, True] + [False] * 10
