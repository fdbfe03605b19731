"""Compares the convolutional encoder with Flax's convolution."""

import flax.linen as nn
import jax
import numpy as np

from seq2seq_jax import ConvolutionalEncoder
from tests.support import assert_close


def test_encoder_is_a_convolution_that_divides_by_distance():
    encoder = ConvolutionalEncoder(4)
    xs = np.random.RandomState(0).standard_normal((1, 9, 3)).astype("float32")
    mask = np.arange(9)[None] < 6
    variables = encoder.init(jax.random.key(0), xs, mask)
    params = variables["params"]["layer_0"]
    kernel = params["kernel"].reshape(5, 3, 4) / np.array([2, 1, 1, 1, 2])[:, None, None]
    expected = nn.relu(nn.Conv(4, 5).apply({"params": params | {"kernel": kernel}}, xs[:, :6]))

    memory = encoder.apply(variables, xs, mask)
    assert_close(memory.vectors, np.pad(expected, ((0, 0), (0, 3), (0, 0))), tolerance=1e-5)
    assert_close(memory.context, expected.mean(axis=1), tolerance=1e-5)
