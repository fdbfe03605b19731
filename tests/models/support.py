"""Helpers that several model test files use."""

import flax.linen as nn
import numpy as np

from seq2seq_jax import Seq2Seq, TokenFrontend, TokenHead
from seq2seq_jax.marks import PAD

# A batch of three examples, as vectors and as token ids.
MASK = np.arange(6) < np.array([[6], [4], [1]])
XS = np.random.RandomState(0).randn(3, 6, 5).astype("float32")
IDS = np.where(MASK, np.random.RandomState(0).randint(4, 9, MASK.shape), PAD)


def apply_dense(params, x):
    """A dense layer in NumPy."""
    return x @ params["kernel"] + params.get("bias", 0)


def apply_layer_norm(params, x):
    """A layer normalization in NumPy."""
    standardized = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(
        x.var(axis=-1, keepdims=True) + 1e-6
    )
    return standardized * params["scale"] + params["bias"]


def build_token_model(encoder, decoder, make_head=TokenHead, **head_options):
    """Returns a model with a shared embedding of 9 tokens, in the dtypes of `head_options`."""
    dtypes = {name: value for name, value in head_options.items() if name.endswith("dtype")}
    embedding = nn.Embed(9, 4, **dtypes)
    return Seq2Seq(TokenFrontend(embedding), encoder, decoder, make_head(embedding, **head_options))
