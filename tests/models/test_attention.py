"""Compares each attention mechanism with its formula, written in NumPy for one example."""

import flax.linen as nn
import numpy as np
import pytest
from scipy.special import softmax

from seq2seq_jax import (
    AdditiveAttention,
    ConvolutionalAttention,
    CoverageAttention,
    DotAttention,
    GeneralAttention,
    LocationAttention,
    MultiHeadAttention,
)
from tests.models.support import apply_dense
from tests.support import assert_close, create_random_variables, randomize_tree

MEMORY, QUERY = randomize_tree((np.zeros((2, 5, 4)), np.zeros((2, 4))), seed=1, scale=1)
MASK = np.array([[True] * 5, [True] * 3 + [False] * 2])
UNPADDED_MEMORY = MEMORY[1, :3]  # The tests check example 1, which has padding.


def compute_dot_scores(params, memory, query):
    return memory @ query


def compute_scaled_dot_scores(params, memory, query):
    return memory @ query / np.sqrt(len(query))


def compute_general_scores(params, memory, query):
    return memory @ params["key"]["kernel"] @ query


def compute_additive_scores(params, memory, query, extra_term=0):
    hidden = apply_dense(params["key"], memory) + apply_dense(params["query"], query) + extra_term
    return np.tanh(hidden) @ params["energy"]["kernel"][:, 0]


def compute_location_scores(params, memory, query, previous_weights=(0.5, 0, 0.5)):
    *shift_logits, sharpness_logit = apply_dense(params["move"], query)
    prior = np.convolve(previous_weights, softmax(shift_logits), "same")
    sharpness = 1 + np.log1p(np.exp(sharpness_logit))
    content_scores = np.tanh(compute_general_scores(params, memory, query) / 2)
    return content_scores + sharpness * np.log(prior + 1e-6)


@pytest.mark.parametrize(
    ("attention", "compute_scores"),
    [
        pytest.param(DotAttention(), compute_dot_scores, id="dot"),
        pytest.param(DotAttention(scaled=True), compute_scaled_dot_scores, id="scaled_dot"),
        pytest.param(GeneralAttention(4), compute_general_scores, id="general"),
        pytest.param(AdditiveAttention(7), compute_additive_scores, id="additive"),
        pytest.param(LocationAttention(4), compute_location_scores, id="location"),
    ],
)
def test_attention_matches_its_formula(attention, compute_scores):
    variables = create_random_variables(attention, MEMORY, MASK, QUERY)
    context, weights = attention.apply(variables, MEMORY, MASK, QUERY)
    expected_weights = softmax(compute_scores(variables.get("params"), UNPADDED_MEMORY, QUERY[1]))
    assert_close(weights[1], np.pad(expected_weights, (0, 2)))
    assert_close(context[1], expected_weights @ UNPADDED_MEMORY)


def test_location_attention_shifts_the_previous_weights():
    attention = LocationAttention(4)
    variables = create_random_variables(attention, MEMORY, MASK, QUERY)
    bound_attention = attention.bind(variables)
    source, state = bound_attention.start(MEMORY, MASK)
    state, _, first_weights = bound_attention.step(source, state, QUERY)
    _, _, second_weights = bound_attention.step(source, state, QUERY)
    expected_scores = compute_location_scores(
        variables["params"], UNPADDED_MEMORY, QUERY[1], previous_weights=first_weights[1, :3]
    )
    assert_close(second_weights[1, :3], softmax(expected_scores))


def test_coverage_attention_adds_the_sum_of_earlier_weights():
    attention = CoverageAttention(7)
    variables = create_random_variables(attention, MEMORY, MASK, QUERY)
    params = variables["params"]
    bound_attention = attention.bind(variables)
    source, state = bound_attention.start(MEMORY, MASK)
    coverage = np.zeros(3)
    for _ in range(3):
        state, _, weights = bound_attention.step(source, state, QUERY)
        coverage_term = np.outer(coverage, params["coverage"])
        scores = compute_additive_scores(params, UNPADDED_MEMORY, QUERY[1], coverage_term)
        assert_close(weights[1, :3], softmax(scores))
        coverage += softmax(scores)


def test_convolutional_attention_convolves_the_previous_weights():
    attention = ConvolutionalAttention(3, reach=1)
    rng = np.random.RandomState(0)
    memory = rng.randn(1, 5, 2).astype("float32")
    query = rng.randn(1, 2)
    mask = np.ones((1, 5), bool)
    previous_weights = rng.dirichlet([1] * 5)
    variables = create_random_variables(attention, memory, mask, query)
    params = variables["params"]

    source, _ = attention.apply(variables, memory, mask, method="start")
    state, _, _ = attention.apply(variables, source, previous_weights[None], query, method="step")

    filters = params["location"]["kernel"].T
    location_term = np.stack([np.correlate(previous_weights, f, "same") for f in filters], axis=1)
    expected_scores = compute_additive_scores(params, memory[0], query[0], location_term)
    assert_close(state[0], softmax(expected_scores))


def test_multi_head_attention_matches_flax():
    attention = MultiHeadAttention(6, heads=3)
    variables = create_random_variables(attention, MEMORY, MASK, QUERY)
    params = variables["params"]
    flax_params = {
        name: {
            "kernel": params[name]["kernel"].reshape(4, 3, 2),
            "bias": params[name].get("bias", np.zeros(6)).reshape(3, 2),
        }
        for name in ("query", "key", "value")
    }
    flax_params["out"] = params["output"] | {"kernel": params["output"]["kernel"].reshape(3, 2, 6)}
    flax_attention = nn.MultiHeadDotProductAttention(3, qkv_features=6, out_features=6)
    expected_context, collections = flax_attention.apply(
        {"params": flax_params},
        QUERY[:, None],
        MEMORY,
        mask=MASK[:, None, None],
        sow_weights=True,
        mutable="intermediates",
    )
    (head_weights,) = collections["intermediates"]["attention_weights"]

    context, weights = attention.apply(variables, MEMORY, MASK, QUERY)
    assert_close(context, expected_context[:, 0])
    assert_close(weights, head_weights.mean(axis=1)[:, 0])
