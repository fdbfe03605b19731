"""Checks the invariants on every built-in component. To cover a new one, add it to `MODELS`."""

import functools

import numpy as np
import pytest

from seq2seq_jax import ModelSettings, testing
from seq2seq_jax.models.factory import BUILTIN_FACTORIES, build_model
from seq2seq_jax.models.seq2seq import CarryInput
from seq2seq_jax.testing import SOURCE_MASK, VOCABULARY_SIZE
from tests.support import assert_close

FORECAST_ONLY_COMPONENTS = {"dense", "direct"}  # The tests of the series task cover these.
STACKED = {"encoder_layers": 2, "decoder_layers": 2, "residual": True}
TRANSFORMER = {"encoder": "transformer", "decoder": "transformer", "heads": 2, "feed_forward": 10}
MODELS = {
    "sutskever": {
        "decoder": "plain",
        "bidirectional": False,
        "reverse_source": True,
        "decoder_layers": 2,
    },
    "cho": {
        "decoder": "context",
        "cell": "gru",
        "deep_output": (7, 5),
        "bidirectional": False,
    },
    "bahdanau": {"attention": "additive", "cell": "rnn", "input_feeding": False},
    "dot": {"attention": "dot", "cell": "rnn", "share_embeddings": True, "bridge": False},
    "scaled dot": {"attention": "scaled_dot", "cell": "rnn", **STACKED},
    "luong": {"attention": "general", "tie_output": True, "scale_embeddings": True},
    "location": {"attention": "location", "cell": "gru", "layer_norm": False},
    "chorowski": {"attention": "convolutional", "cell": "rnn"},
    "pointer-generator": {"attention": "coverage", "cell": "rnn", "copy": True},
    "minimal GRU": {"cell": "min_gru", "input_feeding": False, "bridge": "copy", **STACKED},
    "edit": {"head": "edit", "decoder": "context", "cell": "rnn", "masking": 0.2},
    "joint CTC": {"head": "ctc", "cell": "rnn", "input_feeding": False, "upsample": 3},
    "CTC": {"head": "ctc", "decoder": "none", "cell": "rnn", "upsample": 3},
    "repeat": {"decoder": "repeat", "cell": "rnn", "encoder": "convolutional", "encoder_layers": 2},
    "transformer": {**TRANSFORMER, "decoder_layers": 2},
    "T5 with adapters": {
        **TRANSFORMER,
        "positions": "relative",
        "relative_buckets": 6,
        "relative_reach": 5,
        "head_width": 3,
        "norm": "rms",
        "norm_first": False,
        "gated": True,
        "activation": "silu",
        "adapters": 2,
    },
    "transformer to rnn": {
        "encoder": "transformer",
        "positions": "learned",
        "attention": "multi_head",
        "cell": "rnn",
    },
    "rnn to transformer": {
        **TRANSFORMER,
        "encoder": "rnn",
        "cell": "rnn",
        "positions": "rotary",
        "copy": True,
    },
    "rnn language model": {"encoder": "none", "decoder": "plain"},
    "transformer language model": {
        **TRANSFORMER,
        "encoder": "none",
        "positions": "rotary",
        "span": 4,
    },
    "tagger": {"decoder": "tagger", "cell": "rnn"},
    "classifier": {**TRANSFORMER, "decoder": "classifier", "positions": "rotary"},
}


def build_named_model(name):
    settings = ModelSettings(embedding=4, hidden=8, dropout=0.3, **MODELS[name])
    return build_model(settings, VOCABULARY_SIZE, VOCABULARY_SIZE, {})


@pytest.mark.parametrize("name", MODELS)
def test_builtin_model_satisfies_the_invariants(name):
    testing.check_model(build_named_model(name))


@pytest.mark.parametrize("component_type", ["cell", "encoder", "decoder", "attention"])
def test_models_cover_every_builtin_component(component_type):
    settings = [ModelSettings(**overrides) for overrides in MODELS.values()]
    covered_names = {getattr(model_settings, component_type) for model_settings in settings}
    assert covered_names == BUILTIN_FACTORIES[component_type].keys() - FORECAST_ONLY_COMPONENTS


@pytest.mark.parametrize("name", ["rnn language model", "transformer language model"])
def test_windows_with_carried_state_match_a_single_pass(name):
    case = testing.ModelUnderTest(build_named_model(name))
    forward = functools.partial(case.forward, case.source, SOURCE_MASK)
    text = np.random.RandomState(0).randint(VOCABULARY_SIZE, size=(4, 15))
    first_window_state = forward(text[:, :9]).state

    def predict_second_window(keep):
        carried = CarryInput(previous=text[:, 8], keep=np.array(keep), state=first_window_state)
        return forward(text[:, 9:], carried=carried).prediction

    continued = predict_second_window(keep=[True, True, True, False])
    restarted = predict_second_window(keep=[False] * 4)
    assert_close(continued[:3], forward(text).prediction[:3, 9:])
    assert_close(continued[3], restarted[3])
    assert not np.allclose(continued[0], restarted[0], atol=1e-3)
