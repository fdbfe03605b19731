"""Patch extraction (im2col): a `Dense` layer applied to these patches is a convolution.

On a CPU, XLA's own convolution trains 25 times slower inside a loop, and the trainer runs its
steps in one.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float


def extract_patches_1d(
    x: Float[Array, "batch length channels"], radius: int, stride: int = 1
) -> Float[Array, "batch strided_length patch"]:
    """Returns the concatenated `2 * radius + 1` vectors around every `stride`-th position.

    Positions outside the sequence are zeros.
    """
    length = x.shape[1]
    padded = jnp.pad(x, ((0, 0), (radius, radius), (0, 0)))
    shifted = [padded[:, offset : offset + length : stride] for offset in range(2 * radius + 1)]
    return jnp.concatenate(shifted, axis=-1)


def extract_patches_2d(
    x: Float[Array, "batch width height channels"],
) -> Float[Array, "batch half_width half_height patch"]:
    """Returns the concatenated 3x3 patches with stride 2. Pixels outside the image are zeros."""
    _, width, height, _ = x.shape
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifted = [
        padded[:, column : column + width : 2, row : row + height : 2]
        for column in range(3)
        for row in range(3)
    ]
    return jnp.concatenate(shifted, axis=-1)
