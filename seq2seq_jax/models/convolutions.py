"""The convolutional encoder, and the convolutional front ends for images and video.

Pixel values are from 0 to 255, and an image's axes are `[width, height, channels]`.
"""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from seq2seq_jax.models.base import BaseModule, Memory, cast_floats, mean_pool, zero_padding
from seq2seq_jax.models.layers import Dropout
from seq2seq_jax.ops.patches import extract_patches_1d, extract_patches_2d

MAX_PIXEL_VALUE = 255
ROW_EMBEDDING_STDDEV = 0.3
COORDINATE_RANGE = (-2, 2)  # Uniform coordinates in this range have about unit variance.


class ConvolutionalEncoder(BaseModule):
    """A stack of 1D convolutions. Its context vector is the mean of the memory.

    Each position has a local receptive field, so from few examples the model learns rules instead
    of memorizing words.

    Attributes:
        features: The size of the memory vectors.
        layers: The number of layers.
        reach: The kernel radius. Each neighbour is divided by its distance.
        dropout: The dropout rate of each layer's input and of the memory.
    """

    features: int
    layers: int = 1
    reach: int = 2
    dropout: float = 0.0

    @nn.compact
    def __call__(
        self,
        xs: Float[Array, "batch source input"],
        mask: Bool[Array, "batch source"],
        train: bool = False,
    ) -> Memory:
        """Returns the memory of the vectors `xs`. `mask` is false at padding."""
        dropout = Dropout(self.dropout, deterministic=not train)
        distances = np.maximum(abs(np.arange(-self.reach, self.reach + 1)), 1)
        for layer in range(self.layers):
            patches = extract_patches_1d(zero_padding(dropout(xs), mask), radius=self.reach)
            patches /= distances.repeat(xs.shape[-1]).astype(patches.dtype)[None, None]
            xs = nn.relu(self.make_dense(self.features, name=f"layer_{layer}")(patches))
        return Memory(zero_padding(dropout(xs), mask), mask, context=mean_pool(xs, mask))


class Grid(BaseModule):
    """Computes a feature grid with 3x3 convolutions of stride 2. Its name is a parameter path.

    Attributes:
        channels: The number of output channels of each convolution.
    """

    channels: Sequence[int]

    @nn.compact
    def __call__(
        self, pixels: Shaped[Array, "batch width height colors"], mask: Bool[Array, "batch width"]
    ) -> tuple[Float[Array, "batch columns rows channels"], Bool[Array, "batch columns"]]:
        x = jnp.asarray(pixels, self.get_compute_dtype(pixels)) / (MAX_PIXEL_VALUE / 2) - 1
        for channels in self.channels:
            x = jnp.where(mask[..., None, None], x, 0)  # Padding must equal the zero border.
            x = self.make_dense(channels)(extract_patches_2d(x))
            x = nn.relu(self.make_layer_norm()(x))
            mask = mask[:, ::2]
        return x, mask


class ImageFrontend(BaseModule):
    """Maps an image to one vector per cell of a convolutional feature grid (Xu et al. 2015).

    The cells are in column-major order, so that padding comes last. Each has a learned embedding of
    its row. The encoder must infer the column from the order.

    Attributes:
        features: The size of the vectors.
        channels: The output channels of each convolution. Each halves the width and the height.
    """

    features: int
    channels: Sequence[int] = (32, 64, 128)

    @nn.compact
    def __call__(
        self,
        pixels: Shaped[Array, "batch width height colors"],
        mask: Bool[Array, "batch width"],
        train: bool = False,
    ) -> tuple[Float[Array, "batch cells features"], Bool[Array, "batch cells"]]:
        """Embeds a batch of images.

        Args:
            pixels: Values from 0 to 255, `[batch, width, height, channels]`.
            mask: False at padding columns, `[batch, width]`.
            train: Unused.

        Returns:
            The vectors and their mask.
        """
        grid, mask = Grid(self.channels, **self.get_layer_options())(pixels, mask)
        batch_size, _, row_count, _ = grid.shape
        row_embedding = self.param(
            "row",
            nn.initializers.normal(ROW_EMBEDDING_STDDEV),
            (1, 1, row_count, self.features),
            self.param_dtype,
        )
        cells = self.make_dense(self.features)(grid) + cast_floats(row_embedding, grid.dtype)
        return cells.reshape(batch_size, -1, self.features), jnp.repeat(mask, row_count, axis=1)


class VideoFrontend(BaseModule):
    """Maps each frame of a video to one vector, by a spatial softmax (Levine et al. 2016).

    The vector encodes each channel's expected activation and expected coordinates.

    Attributes:
        features: The size of the vectors.
        channels: The output channels of each convolution. Each halves the width and the height.
    """

    features: int
    channels: Sequence[int] = (32, 64, 128)

    @nn.compact
    def __call__(
        self,
        frames: Shaped[Array, "batch time width height colors"],
        mask: Bool[Array, "batch time"],
        train: bool = False,
    ) -> tuple[Float[Array, "batch time features"], Bool[Array, "batch time"]]:
        """Embeds a batch of videos.

        Args:
            frames: Values from 0 to 255, `[batch, time, width, height, channels]`.
            mask: False at padding frames, `[batch, time]`.
            train: Unused.

        Returns:
            The vectors and their mask.
        """
        pixels = frames.reshape(-1, *frames.shape[2:])
        column_mask = jnp.ones(pixels.shape[:2], bool)
        grid, _ = Grid(self.channels, **self.get_layer_options())(pixels, column_mask)
        _, column_count, row_count, _ = grid.shape
        weights = nn.softmax(grid, axis=(1, 2))
        x = jnp.linspace(*COORDINATE_RANGE, column_count, dtype=grid.dtype)
        y = jnp.linspace(*COORDINATE_RANGE, row_count, dtype=grid.dtype)
        expectations = [
            (weights * grid).sum(axis=(1, 2)),
            jnp.einsum("fxyc,x->fc", weights, x),
            jnp.einsum("fxyc,y->fc", weights, y),
        ]
        vectors = self.make_dense(self.features)(jnp.concatenate(expectations, axis=-1))
        return vectors.reshape(*mask.shape, -1), mask
