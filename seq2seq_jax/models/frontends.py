"""Front ends for tokens and frames. Those for images and video are in `convolutions.py`.

A front end maps a source to vectors. It returns their mask too, since it may change the length.
"""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from seq2seq_jax.marks import END, NUM_SPECIAL_TOKENS, UNKNOWN
from seq2seq_jax.models.base import BaseModule, zero_padding
from seq2seq_jax.ops.patches import extract_patches_1d
from seq2seq_jax.ops.sharding_types import MeshAwareModule

SPEC_AUGMENT_MASK_COUNT = 2  # Per axis.
MAX_TIME_MASK_FRAMES = 40  # A longer mask would hide whole words of a long recording.


class TokenFrontend(MeshAwareModule):
    """Embeds token ids.

    Attributes:
        embedding: The embedding. To share it with the target, pass the same module to `TokenHead`.
    """

    embedding: nn.Embed

    @property
    def supports_packing(self) -> bool:
        """Whether each vector depends only on its own token. A subclass must declare that anew."""
        return type(self) is TokenFrontend

    def __call__(
        self,
        source: Int[Array, "batch source ..."],
        mask: Bool[Array, "batch source"],
        train: bool = False,
    ) -> tuple[Float[Array, "batch source embedding"], Bool[Array, "batch source"]]:
        """Embeds a batch.

        Args:
            source: Token ids, `[batch, source]`. If each position has several ids, as for
                `CopyHead`, the first is the token's.
            mask: False at padding, `[batch, source]`.
            train: Unused.

        Returns:
            The vectors and their mask.
        """
        ids = source.reshape(*mask.shape, -1)[..., 0]
        return self.embedding(ids), mask


class FeatureFrontend(MeshAwareModule):
    """Embeds a source's feature tags, such as `<PL>`, as a set that is joined to every token.

    The embeddings of the tags are summed, so their order is irrelevant and they use no positions.

    Attributes:
        embedding: The embedding of both tokens and tags.
        masking: The probability that training replaces a token by the unknown token, which
            prepares the model for out-of-vocabulary tokens.
    """

    embedding: nn.Embed
    masking: float = 0.0

    def __call__(
        self,
        source: Int[Array, "batch source 2"],
        mask: Bool[Array, "batch source"],
        train: bool = False,
    ) -> tuple[Float[Array, "batch source double_embedding"], Bool[Array, "batch source"]]:
        """Embeds a batch.

        Args:
            source: Token ids and copy ids, as for `CopyHead`. A tag has the copy id `UNKNOWN`.
            mask: False at padding, `[batch, source]`.
            train: Whether to apply `masking`.

        Returns:
            The vectors and their mask.
        """
        ids = source[..., 0]
        is_tag = source[..., 1] == UNKNOWN
        tag_vector = zero_padding(self.embedding(ids), is_tag & (ids != UNKNOWN)).sum(axis=1)
        # The tags lie between the text and EOS, so the first tag's position becomes EOS.
        ids = jnp.where(is_tag, END, ids)
        lengths = (mask & ~is_tag).sum(axis=1, keepdims=True)
        if train and self.masking:
            ids = apply_token_dropout(self.make_rng("dropout"), ids, self.masking)
        token_vectors = self.embedding(ids)
        tag_vectors = jnp.broadcast_to(tag_vector[:, None] / 2, token_vectors.shape)
        vectors = jnp.concatenate([token_vectors, tag_vectors], axis=-1)
        return vectors, jnp.arange(ids.shape[1])[None] < lengths


class FrameFrontend(BaseModule):
    """Projects real-valued frames: audio features, a time series or precomputed features.

    Attributes:
        features: The size of the vectors.
        masking: SpecAugment (Park et al. 2019): training masks two spans of time and two bands of
            features, each covering at most this fraction of its axis. It uses the `dropout` key.
    """

    features: int
    masking: float = 0.0

    @nn.compact
    def __call__(
        self,
        frames: Float[Array, "batch time input"],
        mask: Bool[Array, "batch time"],
        train: bool = False,
    ) -> tuple[Float[Array, "batch time features"], Bool[Array, "batch time"]]:
        """Returns the projected `frames`, and their `mask`. `train` enables SpecAugment."""
        if train and self.masking:
            frames = apply_spec_augment(self.make_rng("dropout"), frames, mask, self.masking)
        return self.make_dense(self.features)(frames), mask


class WhisperFrontend(BaseModule):
    """Whisper's two convolutions of width 3, the second with stride 2 (Radford et al. 2023).

    Attributes:
        features: The size of the vectors.
        positions: The maximum number of vectors. Any frames beyond those must be padding.
        masking: SpecAugment, as in `FrameFrontend`.
    """

    features: int
    positions: int
    masking: float = 0.0
    stride: ClassVar[int] = 2

    @nn.compact
    def __call__(
        self,
        frames: Float[Array, "batch time mels"],
        mask: Bool[Array, "batch time"],
        train: bool = False,
    ) -> tuple[Float[Array, "batch half_time features"], Bool[Array, "batch half_time"]]:
        """Returns one vector per two log-mel `frames`, and the mask. `train` applies `masking`."""
        max_frames = self.stride * self.positions
        x = frames[:, :max_frames]
        mask = mask[:, :max_frames]
        if train and self.masking:
            x = apply_spec_augment(self.make_rng("dropout"), x, mask, self.masking)
        for name, stride in (("conv1", 1), ("conv2", self.stride)):
            patches = extract_patches_1d(zero_padding(x, mask), radius=1, stride=stride)
            x = nn.gelu(self.make_dense(self.features, name=name)(patches), approximate=False)
            mask = mask[:, ::stride]
        return x, mask


def apply_token_dropout(
    key: PRNGKeyArray, ids: Int[Array, "*leading"], rate: float
) -> Int[Array, "*leading"]:
    """Replaces each id that is not a special token by `UNKNOWN`, with probability `rate`."""
    is_dropped = jax.random.bernoulli(key, rate, ids.shape) & (ids >= NUM_SPECIAL_TOKENS)
    return jnp.where(is_dropped, UNKNOWN, ids)


def apply_spec_augment(
    key: PRNGKeyArray,
    frames: Float[Array, "batch time features"],
    mask: Bool[Array, "batch time"],
    max_fraction: float,
) -> Float[Array, "batch time features"]:
    """Returns `frames` with random spans of time and bands of features set to zero.

    Args:
        key: The random key.
        frames: The frames to augment.
        mask: False at padding. The spans of time lie within the unpadded frames.
        max_fraction: The maximum size of a span or band, as a fraction of its axis.
    """
    batch_size, frame_count, feature_count = frames.shape
    time_key, feature_key = jax.random.split(key)
    lengths = mask.sum(axis=1)
    max_spans = jnp.minimum(max_fraction * lengths, MAX_TIME_MASK_FRAMES)
    is_masked_frame = _sample_spans(time_key, frame_count, lengths, max_spans)
    feature_counts = jnp.full(batch_size, feature_count)
    max_bands = max_fraction * feature_counts
    is_masked_feature = _sample_spans(feature_key, feature_count, feature_counts, max_bands)
    return jnp.where(is_masked_frame[:, :, None] | is_masked_feature[:, None, :], 0, frames)


def _sample_spans(
    key: PRNGKeyArray, size: int, lengths: Int[Array, "batch"], max_spans: Float[Array, "batch"]
) -> Bool[Array, "batch size"]:
    """Returns a mask of random spans of up to `max_spans` positions, within the first `lengths`."""
    shape = (2, lengths.shape[0], SPEC_AUGMENT_MASK_COUNT, 1)
    span_fractions, start_fractions = jax.random.uniform(key, shape)
    spans = span_fractions * max_spans[:, None, None]
    starts = start_fractions * (lengths[:, None, None] - spans)
    centers = jnp.arange(size)[None, None] + 0.5
    return ((starts <= centers) & (centers < starts + spans)).any(axis=1)
