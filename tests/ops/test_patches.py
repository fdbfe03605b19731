"""Compares a matmul on extracted patches with Flax's convolution."""

import flax.linen as nn
import numpy as np
import pytest

from seq2seq_jax.ops.patches import extract_patches_1d, extract_patches_2d
from tests.support import assert_close, create_random_variables


def assert_matches_convolution(patches, convolution, x):
    variables = create_random_variables(convolution, x)
    params = variables["params"]
    kernel = params["kernel"].reshape(-1, convolution.features)
    assert_close(np.asarray(patches) @ kernel + params["bias"], convolution.apply(variables, x))


@pytest.mark.parametrize("image_size", [(5, 6), (6, 1)])
def test_2d_patches_give_a_strided_convolution(image_size):
    x = np.random.RandomState(0).randn(2, *image_size, 3)
    assert_matches_convolution(extract_patches_2d(x), nn.Conv(4, (3, 3), strides=2, padding=1), x)


def test_1d_patches_give_a_strided_convolution():
    x = np.random.RandomState(0).randn(2, 7, 3)
    patches = extract_patches_1d(x, radius=2, stride=2)
    assert_matches_convolution(patches, nn.Conv(4, 5, strides=2, padding=2), x)
