"""Compares an ensemble with its members, run one at a time."""

import functools

import jax
import numpy as np
import pytest

from seq2seq_jax import beam_search, cross_entropy
from seq2seq_jax.marks import START
from seq2seq_jax.models.ensemble import Ensemble
from seq2seq_jax.models.seq2seq import CarryInput
from seq2seq_jax.testing import BATCH_SIZE, SOURCE_MASK, TARGET, ModelUnderTest
from tests.models import test_modalities
from tests.models.test_invariants import build_named_model
from tests.support import assert_close, randomize_tree


def create_member_variables(template):
    """Returns the variables of three members, as a list and stacked."""
    member_variables = [randomize_tree(template, seed) for seed in range(3)]
    return member_variables, jax.tree.map(lambda *arrays: np.stack(arrays), *member_variables)


@pytest.mark.parametrize("name", ["location", "rnn to transformer"])
def test_forward_pass_and_beam_search_average_the_members(name):
    case = ModelUnderTest(build_named_model(name))
    ensemble = Ensemble(case.model)
    member_variables, stacked_variables = create_member_variables(case.variables)

    @jax.jit
    def search(variables):
        constants, state = ensemble.apply(variables, case.source, SOURCE_MASK, 5, method="start")
        step = functools.partial(ensemble.apply, variables, constants, method="step")
        return beam_search(step, state, np.full(BATCH_SIZE, START), 5, beam=3)

    hypotheses = search(stacked_variables)
    tokens = hypotheses.tokens[:, 0]
    token_mask = np.arange(5) < hypotheses.lengths
    apply_member = jax.jit(case.model.apply)
    member_outputs = [
        apply_member(variables, case.source, SOURCE_MASK, tokens) for variables in member_variables
    ]
    mean_probs = np.mean([np.exp(output.prediction) for output in member_outputs], axis=0)
    mean_attention = np.mean([output.attention for output in member_outputs], axis=0)

    output = jax.jit(ensemble.apply)(stacked_variables, case.source, SOURCE_MASK, tokens)
    log_probs = -(cross_entropy(output.prediction, tokens) * token_mask).sum(axis=1)
    assert_close(np.exp(output.prediction), mean_probs)
    assert_close(hypotheses.log_probs[:, 0], log_probs)
    assert_close(hypotheses.attention[:, 0], mean_attention * token_mask[..., None])


def test_language_model_ensemble_carries_the_state_of_each_member():
    case = ModelUnderTest(build_named_model("rnn language model"))
    _, stacked_variables = create_member_variables(case.variables)
    forward = functools.partial(
        jax.jit(Ensemble(case.model).apply), stacked_variables, case.source, SOURCE_MASK
    )
    carried = CarryInput(
        previous=TARGET[:, 1], keep=np.ones(BATCH_SIZE, bool), state=forward(TARGET[:, :2]).state
    )
    assert_close(forward(TARGET[:, 2:], carried).prediction, forward(TARGET).prediction[:, 2:])


def test_forecast_ensemble_feeds_back_the_mixture_mean():
    model, variables, source, _, _ = test_modalities.build_model_and_batch("series")
    mask = test_modalities.MASK
    ensemble = Ensemble(model)
    member_variables, stacked_variables = create_member_variables(variables)
    forecast = jax.jit(
        lambda variables: ensemble.apply(variables, source, mask, 4, method="generate")
    )(stacked_variables)

    apply_member = jax.jit(model.apply)
    predictions = [
        apply_member(variables, source, mask, forecast).prediction for variables in member_variables
    ]
    means, scales = np.stack(predictions, axis=1)
    mixture_mean = means.mean(axis=0)
    mixture_variance = (scales**2 + means**2).mean(axis=0) - mixture_mean**2

    prediction = jax.jit(ensemble.apply)(stacked_variables, source, mask, forecast).prediction
    assert_close(forecast, mixture_mean)
    assert_close(prediction.mean, mixture_mean)
    assert_close(prediction.scale**2, mixture_variance)
