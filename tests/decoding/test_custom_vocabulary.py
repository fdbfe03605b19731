"""The searches with a caller's own token ids, prefixes and scores."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from seq2seq_jax import UserError, beam_search, constrained, exact_search, greedy_search
from tests.support import assert_close

# For one example, whose state is the index of the step.
INITIAL_STATE = np.zeros(1, int)
START_TOKENS = np.zeros(1, int)


def run_exact_search(step, state, first, max_len, **options):
    hypotheses, _ = exact_search(step, state, first, max_len, budget=1_000, **options)
    return hypotheses


SEARCHES = {
    "greedy": greedy_search,
    "beam": functools.partial(beam_search, beam=4**3),
    "exact": run_exact_search,
}
parametrize_search = pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)


def make_step(scores):
    """Returns a step function that returns the next row of `scores`, whatever its input."""

    def step(step_index, previous_tokens):
        return step_index + 1, jnp.asarray(scores, "float32")[step_index], None

    return step


def make_step_preferring(tokens, vocabulary_size=6):
    return make_step(log_softmax(5.0 * np.eye(vocabulary_size)[tokens], axis=-1))


@parametrize_search
@pytest.mark.parametrize(
    ("token_ids", "expected_padding"),
    [({"end": 1, "pad": 5}, [5, 5]), ({"end": 1, "pad": 1}, [1, 1]), ({"end": 1}, [0, 0])],
)
def test_default_special_ids_are_ordinary_tokens(search, token_ids, expected_padding):
    step = make_step_preferring([0, 3, 2, 1, 4, 4])
    hypotheses = search(step, INITIAL_STATE, START_TOKENS, 6, **token_ids)
    assert hypotheses.tokens[0, 0].tolist() == [0, 3, 2, 1, *expected_padding]
    assert hypotheses.ended[0, 0]
    assert hypotheses.lengths[0, 0] == 4


@parametrize_search
def test_custom_pad_id_is_never_generated(search):
    step = make_step(np.log([[0.1, 0.3, 0.6], [0.9, 0.05, 0.05]]))
    hypotheses = search(step, INITIAL_STATE, START_TOKENS, 2, end=0, pad=2)
    assert hypotheses.tokens[0, 0].tolist() == [1, 0]


@parametrize_search
def test_eos_id_outside_vocabulary_is_rejected(search):
    step = make_step(np.zeros((2, 3)))
    with pytest.raises(UserError, match=r"end=3, is outside the vocabulary of 3 ids; pass .* end="):
        search(step, INITIAL_STATE, START_TOKENS, 2)


@parametrize_search
def test_ngram_blocking_extends_past_unpadded_prefix(search):
    scores = np.log([[0.5, 0.25, 0.13, 0.07, 0.05, 0.0001]] * 7) * np.arange(7, 0, -1)[:, None]
    token_ids = {"end": 5, "pad": -1}
    step, state = constrained(
        make_step(scores), INITIAL_STATE, [[3, 0]], no_repeat=1, min_length=5, **token_ids
    )
    hypotheses = search(step, state, START_TOKENS, 7, **token_ids)
    assert hypotheses.tokens[0, 0].tolist() == [3, 0, 1, 2, 4, 5, -1]


def test_empty_prefix_keeps_other_constraints():
    step = make_step_preferring([3, 4, 3])
    step, state = constrained(step, INITIAL_STATE, np.zeros((1, 0)), min_length=1)
    assert greedy_search(step, state, START_TOKENS, 3).tokens[0, 0].tolist() == [1, 4, 3]


def test_prefix_may_contain_zero_without_custom_pad_id():
    step, state = constrained(make_step_preferring([3, 3, 5]), INITIAL_STATE, [[0, 1]], end=5)
    assert greedy_search(step, state, START_TOKENS, 3, end=5).tokens[0, 0].tolist() == [0, 1, 5]


UNNORMALIZED_SCORES = np.array([[1.0, 0.5, -9], [-9, -1, -9], [5, -9, -9]])


def test_positive_scores_disable_beam_stopping_bound():
    outputs = []
    for length in range(3):
        outputs += [(*tokens, 0) for tokens in itertools.product((1, 2), repeat=length)]
    expected = max(
        outputs, key=lambda tokens: UNNORMALIZED_SCORES[range(len(tokens)), tokens].sum()
    )
    step = make_step(UNNORMALIZED_SCORES)
    hypotheses = beam_search(step, INITIAL_STATE, START_TOKENS, 3, beam=9, end=0)
    assert tuple(hypotheses.tokens[0, 0].tolist()) == expected == (1, 1, 0)
    assert_close(hypotheses.log_probs[0, 0], 4.5)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [(UNNORMALIZED_SCORES, False), (log_softmax(UNNORMALIZED_SCORES, axis=-1), True)],
)
def test_exact_search_proves_only_with_log_probs(scores, expected):
    _, is_proven = exact_search(make_step(scores), INITIAL_STATE, START_TOKENS, 3, budget=99, end=0)
    assert jax.device_get(is_proven).tolist() == [expected]
