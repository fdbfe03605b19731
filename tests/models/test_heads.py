"""Compares the heads with their formulas."""

import flax.linen as nn
import jax
import numpy as np
import scipy.stats
from scipy.special import expit, log_softmax, softmax

from seq2seq_jax import CopyHead, Reading, RealHead, TokenHead
from seq2seq_jax.marks import END, UNKNOWN
from seq2seq_jax.models.heads import Normal
from tests.models.support import apply_dense
from tests.support import assert_close, create_random_variables, randomize_tree

FEATURES = randomize_tree(np.zeros((5, 4)), seed=1, scale=1)
NORMAL = Normal(mean=np.float32([[1, -2]]), scale=np.float32([[0.5, 3]]))


def test_token_head_applies_deep_output_and_tied_embedding():
    head = TokenHead(nn.Embed(7, 4), deep_output=(5, 3), tied=True)
    variables = create_random_variables(head, FEATURES)
    params = variables["params"]
    hidden = np.tanh(apply_dense(params["hidden_0"], FEATURES))
    hidden = np.tanh(apply_dense(params["hidden_1"], hidden))
    logits = apply_dense(params["output"], hidden) @ params["embedding"]["embedding"].T / np.sqrt(4)
    assert_close(head.apply(variables, FEATURES), log_softmax(logits, axis=-1))


def test_copy_head_mixes_vocabulary_and_attention():
    head = CopyHead(nn.Embed(6, 3))
    # An out-of-vocabulary token, token 4, the first token again, and EOS.
    source = np.array([[[UNKNOWN, 6], [4, 4], [UNKNOWN, 6], [END, END]]])
    reading = Reading(FEATURES[:1], attention=np.float32([[0.1, 0.2, 0.3, 0.4]]))
    variables = randomize_tree(head.init(jax.random.key(0), reading, source, method="read"))
    params = variables["params"]

    p_gen = expit(apply_dense(params["gate"], FEATURES[0]))
    expected = np.pad(p_gen * softmax(apply_dense(params["output"], FEATURES[0])), (0, 4))
    expected[[6, 4, END]] += (1 - p_gen) * np.array([0.1 + 0.3, 0.2, 0.4])
    log_probs = head.apply(variables, reading, source, method="read")
    assert_close(np.exp(log_probs[0]), expected)


def test_copy_head_embeds_a_copy_id_as_unknown():
    embedding_table = np.arange(18.0).reshape(6, 3)
    variables = {"params": {"embedding": {"embedding": embedding_table}}}
    embeddings = CopyHead(nn.Embed(6, 3)).apply(variables, np.array([5, 6]), method="embed")
    assert embeddings.tolist() == embedding_table[[5, UNKNOWN]].tolist()


def test_real_head_loss_is_gaussian_nll_or_squared_error():
    target = np.array([[2.0, 4.0]])  # Each value is two standard deviations from its mean.
    expected_nll = (4 + 4) / 2 + np.log(2 * np.pi * 1.5)
    assert_close(RealHead(2, 4).loss(NORMAL, target), [expected_nll])
    assert_close(RealHead(2, 4, gaussian=False).loss(NORMAL, target), [1 + 36])


def test_real_head_samples_are_normally_distributed():
    prediction = NORMAL._replace(mean=NORMAL.mean.repeat(4_000, axis=0))
    samples = RealHead(2, 4).choose(prediction, jax.random.key(0))
    z_scores = np.ravel((samples - NORMAL.mean) / NORMAL.scale)
    assert scipy.stats.kstest(z_scores, "norm").pvalue > 0.01
