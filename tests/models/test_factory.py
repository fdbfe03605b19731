"""Building a model from its settings."""

import jax
import numpy as np
import pytest

from seq2seq_jax import ModelSettings, UserError
from seq2seq_jax.models.factory import build_model
from tests.support import create_random_variables


@pytest.mark.parametrize(
    ("share_embeddings", "tie_output", "expected_count"),
    [(False, False, 3), (True, False, 2), (False, True, 2), (True, True, 1)],
)
def test_shared_and_tied_embeddings_are_one_matrix(share_embeddings, tie_output, expected_count):
    settings = ModelSettings(share_embeddings=share_embeddings, tie_output=tie_output)
    model = build_model(settings, 11, 11, {})
    ids = np.ones((1, 2), int)
    params = jax.tree.leaves(create_random_variables(model, ids, ids > 0, ids))
    assert sum(param.ndim == 2 and 11 in param.shape for param in params) == expected_count


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"hidden": 10}, "model.hidden=10 must be divisible by model.heads=4"),
        ({"hidden": 12, "positions": "rotary"}, "even head dimension, but .* = 3"),
        ({"head_width": 3, "positions": "rotary"}, "even head dimension, but model.head_width=3"),
        ({"positions": "relative", "relative_reach": 16}, "model.relative_reach=16 must exceed"),
    ],
)
def test_inconsistent_transformer_settings_are_rejected(overrides, message):
    settings = ModelSettings(encoder="transformer", heads=4, **overrides)
    with pytest.raises(UserError, match=message):
        build_model(settings, 11, 11, {})


def test_unknown_component_type_is_rejected():
    with pytest.raises(UserError, match="'encoders'; did you mean 'encoder'"):
        build_model(ModelSettings(), 11, 11, {"encoders": {}})
