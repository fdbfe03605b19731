"""Compares the basic layers with Flax's."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from seq2seq_jax.models.layers import ScaledEmbed, ScanLayerNorm
from tests.support import assert_close, create_random_variables


def test_scaled_embedding_has_unit_variance_and_a_matching_attend():
    embedding = ScaledEmbed(500, 64)
    ids = np.arange(500)
    variables = embedding.init(jax.random.key(0), ids)
    vectors = embedding.apply(variables, ids)
    assert vectors.std() == pytest.approx(1, abs=0.02)
    assert_close(embedding.apply(variables, np.eye(64), method="attend"), vectors.T)


def test_scan_layer_norm_matches_flax():
    x = 3 + np.random.RandomState(0).randn(4, 6).astype("float32")
    key = jax.random.key(0)
    variables = create_random_variables(nn.LayerNorm(), x)
    assert_close(ScanLayerNorm().apply(variables, x), nn.LayerNorm().apply(variables, x))
    assert_close(ScanLayerNorm().init(key, x), nn.LayerNorm().init(key, x))
