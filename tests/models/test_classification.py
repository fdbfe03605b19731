"""The decoders for tagging and classification."""

import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax import Classifier, Memory, Tagger
from tests.support import WORDS, assert_close, randomize_tree, read_logged_metrics

VECTORS, CONTEXT = randomize_tree((np.zeros((1, 3, 4)), np.zeros((1, 4))), seed=1, scale=1)


def test_tagger_outputs_the_vector_of_each_position():
    memory = Memory(VECTORS, np.ones((1, 3), bool), CONTEXT)
    assert_close(Tagger().apply({}, memory, np.zeros((1, 3, 0))).features, VECTORS)


def test_classifier_outputs_the_context_and_the_max_of_unpadded_positions():
    memory = Memory(VECTORS, np.array([[True, True, False]]), CONTEXT)
    expected = np.hstack([CONTEXT[0], VECTORS[0, :2].max(axis=0)])
    assert_close(Classifier().apply({}, memory, np.zeros((1, 1, 0))).features[0, 0], expected)


@pytest.mark.slow
def test_max_pooling_gradient_is_stable_under_rounding():
    """If the compiled step dropped gradients on a rounding mismatch, the norms would jump."""
    pairs = [(word, word[0]) for word in WORDS if len(word) in (2, 3)]
    settings = {
        "data.source_tokens": "char",
        "model.embedding": 8,
        "model.hidden": 8,
        "train.steps": 2,
        "train.horizon": 20,
        "train.warmup": 2,
        "train.log_every": 1,
    }
    gradient_norms = []
    for learning_rate in (0.02, 0.02000002):
        workdir = f"run_{learning_rate}"
        overrides = settings | {"train.learning_rate": learning_rate}
        seq2seq_jax.train("classify", train=pairs, workdir=workdir, settings=overrides)
        gradient_norms.append(read_logged_metrics(workdir)[1]["gradient_norm"])
    assert gradient_norms[0] == pytest.approx(gradient_norms[1], rel=1e-4)
