"""Sown values, intermediates and random streams inside the scans."""

import jax
import numpy as np
import pytest

import seq2seq_jax as s2s
from tests.models.support import IDS, MASK, build_token_model
from tests.support import assert_close, create_random_variables

KEY = jax.random.key(0)


class SowingAttention(s2s.DotAttention):
    def score(self, source, state, query):
        self.sow("debug", "query", query)
        self.sow("debug", "noise", jax.random.normal(self.make_rng("noise")))
        self.sow("losses", "first_feature", query[:, 0])
        return super().score(source, state, query)


class SowingHead(s2s.TokenHead):
    def read(self, reading, constants, train=False):
        self.sow("losses", "constant", 1.0)
        return super().read(reading, constants, train)


@pytest.fixture(
    scope="module",
    params=[(True, None), (False, None), (True, 0.5)],
    ids=["input_feeding", "no_input_feeding", "scheduled_sampling"],
)
def params_and_collections(request):
    """A model's parameters, and the collections that one forward pass over 6 steps fills."""
    input_feeding, forcing_ratio = request.param
    decoder = s2s.AttentionDecoder(
        4, s2s.RNNCell, attention=SowingAttention(), input_feeding=input_feeding
    )
    model = build_token_model(s2s.RNNEncoder(4, s2s.RNNCell), decoder)
    params = create_random_variables(model, IDS, MASK, IDS)["params"]
    forcing = None if forcing_ratio is None else s2s.draw_forcing(KEY, forcing_ratio, IDS.shape)

    @jax.jit
    def collect(params):
        _, collections = model.apply(
            {"params": params},
            IDS,
            MASK,
            IDS,
            forcing,
            rngs={"noise": KEY},
            mutable=["debug", "losses"],
            capture_intermediates=True,
        )
        return collections

    return params, collect(params)


def get_sown_value(collections, name):
    (value,) = collections["debug"]["decoder"]["attention"][name]
    return value


def test_sown_values_are_stacked_with_time_first(params_and_collections):
    _, collections = params_and_collections
    assert get_sown_value(collections, "query").shape == (6, 3, 4)


def test_each_step_has_its_own_random_key(params_and_collections):
    _, collections = params_and_collections
    assert len(set(get_sown_value(collections, "noise").tolist())) == 6


def test_intermediates_are_captured_at_every_step(params_and_collections):
    params, collections = params_and_collections
    (outputs,) = collections["intermediates"]["decoder"]["cells_0"]["recurrent"]["__call__"]
    hidden_states = get_sown_value(collections, "query")
    kernel = params["decoder"]["cells_0"]["recurrent"]["kernel"]
    assert_close(outputs[1:], hidden_states[:-1] @ kernel)


def test_sown_loss_excludes_padding(params_and_collections):
    _, collections = params_and_collections
    queries = get_sown_value(collections, "query")
    mask = MASK.copy()
    mask[2] = False
    expected = np.mean([queries[:6, 0, 0].mean(), queries[:4, 1, 0].mean()])
    assert_close(s2s.sown_losses(collections, mask), {"first_feature": expected})


def test_two_pass_scheduled_sampling_sows_once():
    decoder = s2s.TransformerDecoder(4, heads=1, reads_memory=False)
    model = build_token_model(None, decoder, SowingHead)
    variables = {"params": create_random_variables(model, IDS, MASK, IDS)["params"]}
    forcing = s2s.draw_forcing(KEY, 0.5, IDS.shape)
    _, collections = jax.jit(
        lambda variables: model.apply(variables, IDS, MASK, IDS, forcing, mutable="losses")
    )(variables)
    assert s2s.sown_losses(collections, MASK) == {"constant": 1}
