"""Attention: `start` projects the memory once, and `step` attends to it with each query.

In the equations, `q` is the query and `m_j` is the memory vector at source position `j`.
"""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.models.base import BaseModule, cast_floats, cast_like, promote_to_float32
from seq2seq_jax.ops.patches import extract_patches_1d

MemoryVectors = Float[Array, "batch source memory"]
SourceMask = Bool[Array, "batch source"]
Keys = Float[Array, "batch source key"]
Values = Float[Array, "batch source value"]
Query = Float[Array, "batch query"]
Context = Float[Array, "batch value"]
Scores = Float[Array, "batch source"]
Weights = Float[Array, "batch source"]

LOCATION_PRIOR_EPSILON = 1e-6  # Keeps the log of the prior finite.


class KeysAndValues(NamedTuple):
    """The projected memory. It is constant during decoding, so beam search never copies it."""

    keys: Keys
    values: Values
    mask: SourceMask


class Attention(BaseModule):
    """The base class of attention mechanisms.

    ```text
    weights = softmax(score(keys(memory), state, q))
    context = sum_j weights_j values(memory)_j
    ```

    A subclass defines `score`. It may also override `keys` and `values` and, to keep a state
    between steps, `first_state` and `next_state`.
    """

    def keys(self, memory: MemoryVectors) -> Keys:
        """Returns the part of the score that is independent of the query. It is computed once."""
        return memory

    def values(self, memory: MemoryVectors) -> Values:
        """Returns the vectors that the attention weights average. They are computed once."""
        return memory

    def first_state(self, mask: SourceMask) -> PyTree:
        """Returns the initial state, a pytree of batch-first arrays. The default is empty."""
        return ()

    def next_state(self, state: PyTree, weights: Weights) -> PyTree:
        """Returns the state after a step whose attention weights were `weights`."""
        return state

    def score(self, source: KeysAndValues, state: PyTree, query: Query) -> Scores:
        """Returns the attention logits, `[batch, source]`, before masking and the softmax.

        Args:
            source: The `keys`, `values` and `mask` of the memory.
            state: The result of `first_state` or `next_state`.
            query: The query vectors, `[batch, features]`.
        """
        raise NotImplementedError

    def start(self, memory: MemoryVectors, mask: SourceMask) -> tuple[KeysAndValues, PyTree]:
        """Returns the keys and values of `memory`, and the initial state."""
        dtype = self.get_compute_dtype(memory)
        keys = cast_floats(self.keys(memory), dtype)
        values = cast_floats(self.values(memory), dtype)
        return KeysAndValues(keys, values, mask), cast_floats(self.first_state(mask), dtype)

    def step(
        self, source: KeysAndValues, state: PyTree, query: Query
    ) -> tuple[PyTree, Context, Weights]:
        """Attends with one query per example. The arguments are those of `score`.

        Returns:
            The new state, the context vector and the attention weights.
        """
        weights = masked_softmax(self.score(source, state, query), source.mask)
        context = jnp.einsum("bs,bsv->bv", weights.astype(source.values.dtype), source.values)
        return cast_like(self.next_state(state, weights), state), context, weights

    def __call__(
        self, memory: MemoryVectors, mask: SourceMask, query: Query
    ) -> tuple[Context, Weights]:
        """Attends once, from the initial state.

        Args:
            memory: The vectors to attend to, `[batch, source, features]`.
            mask: False at padding, `[batch, source]`.
            query: The query vectors, `[batch, features]`.

        Returns:
            The context vector and the attention weights.
        """
        source, state = self.start(memory, mask)
        _, context, weights = self.step(source, state, query)
        return context, weights


class DotAttention(Attention):
    """Dot-product attention (Luong et al. 2015): `score_j = q . m_j`.

    The query and the memory must have the same dimension.

    Attributes:
        scaled: Whether to divide the scores by the square root of that dimension (Vaswani et al.
            2017).
    """

    scaled: bool = False

    def score(self, source: KeysAndValues, state: PyTree, query: Query) -> Scores:
        scores = compute_dot_scores(source.keys, query)
        return scores * query.shape[-1] ** -0.5 if self.scaled else scores


class GeneralAttention(Attention):
    """Bilinear attention (Luong et al. 2015): `score_j = q . W m_j`.

    Attributes:
        features: The dimension of the query.
    """

    features: int

    def setup(self) -> None:
        self.key = self.make_dense(self.features, use_bias=False)

    def keys(self, memory: MemoryVectors) -> Keys:
        return self.key(memory)

    def score(self, source: KeysAndValues, state: PyTree, query: Query) -> Scores:
        return compute_dot_scores(source.keys, query)


class AdditiveAttention(Attention):
    """Additive attention (Bahdanau et al. 2015): `score_j = v . tanh(W q + U m_j + b)`.

    Attributes:
        features: The size of the tanh layer.
    """

    features: int

    def setup(self) -> None:
        self.key = self.make_dense(self.features)
        self.query = self.make_dense(self.features, use_bias=False)
        self.energy = self.make_dense(1, use_bias=False)

    def keys(self, memory: MemoryVectors) -> Keys:
        return self.key(memory)

    def score(self, source: KeysAndValues, state: PyTree, query: Query) -> Scores:
        hidden = jnp.tanh(source.keys + self.query(query)[:, None])
        return self.energy(hidden)[..., 0]


class CoverageAttention(AdditiveAttention):
    """Additive attention with coverage, the sum of all earlier weights (See et al. 2017).

    ```text
    score_j = v . tanh(W q + U m_j + w coverage_j + b)
    ```

    Attributes:
        features: The size of the tanh layer.
    """

    def setup(self) -> None:
        super().setup()
        self.coverage = self.param(
            "coverage", nn.initializers.zeros, (1, 1, self.features), self.param_dtype
        )

    def first_state(self, mask: SourceMask) -> Weights:
        return jnp.zeros(mask.shape)

    def next_state(self, state: Weights, weights: Weights) -> Weights:
        return state + weights

    def score(self, source: KeysAndValues, state: Weights, query: Query) -> Scores:
        keys = source.keys + state[..., None] * self.coverage
        return super().score(source._replace(keys=keys), state, query)


class ConvolutionalAttention(AdditiveAttention):
    """Location-aware attention, which convolves the previous weights (Chorowski et al. 2015).

    ```text
    score_j = v . tanh(W q + U m_j + conv(previous_weights)_j + b)
    ```

    Unlike `LocationAttention`, it can skip positions, such as a pause in speech.

    Attributes:
        features: The size of the tanh layer.
        reach: The radius of the convolution kernel.
    """

    reach: int = 7

    def setup(self) -> None:
        super().setup()
        self.location = self.make_dense(self.features, use_bias=False)

    def first_state(self, mask: SourceMask) -> Weights:
        return jnp.zeros(mask.shape).at[:, 0].set(1)

    def next_state(self, state: Weights, weights: Weights) -> Weights:
        return weights

    def score(self, source: KeysAndValues, state: Weights, query: Query) -> Scores:
        patches = extract_patches_1d(state[..., None], radius=self.reach)
        keys = source.keys + self.location(patches)
        return super().score(source._replace(keys=keys), state, query)


class LocationAttention(GeneralAttention):
    """Shifts the previous weights by -1, 0 or +1, sharpens them, and adds a content score.

    ```text
    shift, sharpness = softmax(W_s q + b_s), 1 + softplus(w . q + b)
    prior   = conv(previous_weights, shift)
    score_j = tanh(q . W m_j / sqrt(features)) + sharpness * log(prior_j)
    ```

    The shift and the sharpening follow the Neural Turing Machine (Graves et al. 2014). A shift is
    independent of the source length, and tanh bounds the score of a distant match, so the model
    generalizes from short sources to long ones.

    Attributes:
        features: The dimension of the query.
    """

    def setup(self) -> None:
        super().setup()
        # Three shift logits and the sharpness. With random initial values, some seeds never learn
        # the correct direction.
        self.move = self.make_dense(4, kernel_init=nn.initializers.zeros)

    def first_state(self, mask: SourceMask) -> Weights:
        """Returns weights of 0.5 at both ends of the source, so that either can be the start."""
        positions = jnp.arange(mask.shape[1])[None]
        last_position = mask.sum(axis=-1, keepdims=True) - 1
        return jnp.where(positions == 0, 0.5, 0) + jnp.where(positions == last_position, 0.5, 0)

    def next_state(self, state: Weights, weights: Weights) -> Weights:
        return weights

    def score(self, source: KeysAndValues, state: Weights, query: Query) -> Scores:
        shift_logits, sharpness_logit = jnp.split(self.move(query), [3], axis=-1)
        shift_left, stay, shift_right = jnp.split(nn.softmax(shift_logits), 3, axis=-1)
        sharpness = 1 + nn.softplus(sharpness_logit)
        padded = jnp.pad(state, ((0, 0), (1, 1)))
        prior = shift_left * padded[:, 2:] + stay * state + shift_right * padded[:, :-2]
        content_scores = jnp.tanh(compute_dot_scores(source.keys, query) * self.features**-0.5)
        return content_scores + sharpness * jnp.log(prior + LOCATION_PRIOR_EPSILON)


def compute_dot_scores(keys: Keys, query: Float[Array, "batch key"]) -> Scores:
    """Returns the dot product of each example's query with each of its keys."""
    return jnp.einsum("bsk,bk->bs", keys, query)


def masked_softmax(
    scores: Float[Array, "*leading source"], mask: Bool[Array, "*#leading source"]
) -> Float[Array, "*leading source"]:
    """Returns a softmax in at least float32. It is 0 where `mask` is false, even in a whole row."""
    scores = promote_to_float32(scores)
    weights = nn.softmax(jnp.where(mask, scores, jnp.finfo(scores.dtype).min))
    return jnp.where(mask, weights, 0)
