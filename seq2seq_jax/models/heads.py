"""Heads: all that a model knows about its type of output.

A head computes a prediction from the decoder's features, scores a target against it, chooses an
output from it, and embeds that output for the next step. No other component assumes that outputs
are tokens.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.input_limits import MAX_TOKENS
from seq2seq_jax.marks import END, NUM_SPECIAL_TOKENS, START, UNKNOWN
from seq2seq_jax.models.base import BaseModule, Memory, Reading, cast_floats, promote_to_float32
from seq2seq_jax.models.layers import Dropout
from seq2seq_jax.models.losses import cross_entropy, softmax_cross_entropy
from seq2seq_jax.ops.sharding_types import vary_like

Prediction = PyTree  # Log-probabilities over tokens, or a `Normal` over real values.
Outputs = Shaped[Array, "batch ..."]  # Token ids or real values, for one step or for all steps.
Source = Shaped[Array, "batch source ..."]
TargetMask = Bool[Array, "batch time"]
Embedded = Float[Array, "*leading embedding"]
LogProbs = Float[Array, "*leading vocabulary"]
Tokens = Int[Array, "*leading"]
Values = Float[Array, "*leading outputs"]

IMPOSSIBLE_LOG_PROB = -1e4  # Finite, so that a search can still force the token.
MIN_PROB = 1e-30  # Keeps a log, and its gradient, finite.
MIN_SCALE = 0.01  # Keeps the Gaussian loss finite on a constant series.


class Head(BaseModule):
    """The base class of heads. By default, outputs are tokens and predictions log-probabilities.

    A subclass has the attribute `outputs`, the size of a prediction, and defines `embed` and
    `read`. It may also override:

    - `start`, to read the memory or the source.
    - `feed` or `step`, to keep a state. It is then trained step by step.
    - `loss` or `sequence_loss`, to train with another loss.

    The attributes below are class attributes, by which a head declares its capabilities.

    Attributes:
        autoregressive: Whether each prediction is a distribution that a search can explore.
        stateful: Whether the model calls `feed` and `step` instead of `embed` and `read`. It
            defaults to true in a subclass that overrides either.
        reads_memory: Whether the head reads the encoder's output itself. It defaults to true in a
            subclass that overrides `start`.
        has_per_step_loss: Whether `sequence_loss` is the sum of `loss` over the steps. It defaults
            to false in a subclass that overrides `sequence_loss`.
        loss_needs_state: If false, `sequence_loss` receives the predictions of `embed` and `read`,
            so a stateful head can be trained on all steps in parallel.
        supports_packing: Whether a prediction depends only on its step's features, so that a row
            may hold several examples. It defaults to false in a subclass that overrides `start`,
            `embed`, `read` or `sequence_loss`.
        max_source_length: The maximum number of tokens in a source. A longer source is an error.
    """

    autoregressive: ClassVar[bool] = True
    stateful: ClassVar[bool] = False
    reads_memory: ClassVar[bool] = False
    has_per_step_loss: ClassVar[bool] = True
    loss_needs_state: ClassVar[bool] = True
    supports_packing: ClassVar[bool] = False
    max_source_length: ClassVar[int] = MAX_TOKENS
    _capability_defaults: ClassVar = {
        "start": {"reads_memory": True, "supports_packing": False},
        "embed": {"supports_packing": False},
        "read": {"supports_packing": False},
        "feed": {"stateful": True},
        "step": {"stateful": True},
        "sequence_loss": {"has_per_step_loss": False, "supports_packing": False},
    }

    if TYPE_CHECKING:  # A subclass defines it as a field or as a property.

        @property
        def outputs(self) -> int: ...

    @property
    def is_normalized(self) -> bool:
        """Whether the probabilities of each step sum to 1."""
        return self.autoregressive

    @property
    def attends(self) -> bool:
        """Whether `attention` returns the head's own alignment."""
        return False

    def start(self, memory: Memory, source: Source, train: bool = False) -> tuple[PyTree, PyTree]:
        """Prepares to decode a batch.

        Args:
            memory: The encoder's output.
            source: The model's input, such as token ids.
            train: Whether to apply dropout.

        Returns:
            The constants for `read`, `feed` and `step`, and the initial state. Both are pytrees of
            batch-first arrays. By default, the constants are `source`.
        """
        return source, ()

    @nn.nowrap
    def first(self, batch: int) -> Outputs:
        """Returns the input of the first step, for `batch` examples. The default is BOS."""
        return jnp.full(batch, START, jnp.int32)

    def embed(self, previous: Outputs, train: bool = False) -> Embedded:
        """Returns the decoder's input for the `previous` output, for one step or for all steps."""
        raise NotImplementedError

    def read(self, reading: Reading, constants: PyTree, train: bool = False) -> Prediction:
        """Returns the prediction, for one step or for all steps.

        Args:
            reading: The decoder's output.
            constants: The constants from `start`.
            train: Whether to apply dropout.
        """
        raise NotImplementedError

    def feed(
        self, constants: PyTree, state: PyTree, previous: Outputs, train: bool = False
    ) -> tuple[PyTree, Embedded]:
        """The stateful form of `embed`, for one step. Returns the new state and the embedding."""
        return state, self.embed(previous, train)

    def step(
        self, constants: PyTree, state: PyTree, reading: Reading, train: bool = False
    ) -> tuple[PyTree, Prediction]:
        """The stateful form of `read`, for one step. Returns the new state and the prediction."""
        return state, self.read(reading, constants, train)

    @nn.nowrap
    def attention(self, state: PyTree, reading: Reading) -> Float[Array, "batch source"] | None:
        """Returns a step's attention weights, from the `state` after it. Default: the decoder's."""
        return reading.attention

    @nn.nowrap
    def loss(
        self, prediction: Prediction, target: Outputs, smoothing: float = 0.0
    ) -> Float[Array, "*leading"]:
        """Returns the loss of each step: by default, cross-entropy with label `smoothing`."""
        return cross_entropy(prediction, target, smoothing)

    def sequence_loss(
        self,
        memory: Memory,
        prediction: Prediction,
        target: Outputs,
        mask: TargetMask,
        smoothing: float = 0.0,
    ) -> Float[Array, "batch"]:
        """Returns the loss of each example, which training minimizes and `score` negates.

        Args:
            memory: The encoder's output.
            prediction: The predictions of all steps, or None if the head is not `autoregressive`.
            target: The target, `[batch, time, ...]`.
            mask: False at the target's padding.
            smoothing: The label smoothing.
        """
        return jnp.where(mask, self.loss(prediction, target, smoothing), 0).sum(axis=1)

    @nn.nowrap
    def choose(self, prediction: Prediction, key: PRNGKeyArray | None = None) -> Outputs:
        """Returns the most probable token or, if `key` is set, a sample."""
        if key is None:
            return jnp.argmax(prediction, axis=-1).astype(jnp.int32)
        return jax.random.categorical(vary_like(key, prediction), prediction).astype(jnp.int32)

    @nn.nowrap
    def average(self, predictions: Prediction) -> Prediction:
        """Returns an ensemble's prediction: the mean of the probabilities over axis 0."""
        return nn.logsumexp(predictions, axis=0) - math.log(predictions.shape[0])


class TokenHead(Head):
    """Predicts log-probabilities over a vocabulary.

    Attributes:
        embedding: The embedding of the target's tokens. Its size is the vocabulary size.
        deep_output: The sizes of tanh layers before the softmax (Pascanu et al. 2014).
        tied: Whether the output matrix is the embedding matrix (Press and Wolf 2017). `True` first
            projects the features to the embedding dimension. `"scaled"` and `"plain"` have no
            projection, but a bias per token. `True` and `"scaled"` divide the features by the
            square root of their dimension.
        dropout: The dropout rate of the embeddings and of the decoder's features.
        logits: Whether to predict logits in the compute dtype, which `loss` normalizes. That is
            faster and has the same parameters, but the public searches need log-probabilities.
    """

    embedding: nn.Embed
    deep_output: Sequence[int] = ()
    tied: bool | Literal["scaled", "plain"] = False
    dropout: float = 0.0
    logits: bool = False
    supports_packing: ClassVar[bool] = True

    def setup(self) -> None:
        self.hidden = [self.make_dense(features) for features in self.deep_output]
        self.output = self.make_dense(
            self.embedding.features if self.tied else self.embedding.num_embeddings
        )
        self.drop = Dropout(self.dropout)
        if self.tied in ("scaled", "plain"):
            self.bias = self.param("bias", self.bias_init, (self.outputs,), self.param_dtype)

    @property
    def outputs(self) -> int:
        """The vocabulary size."""
        return self.embedding.num_embeddings

    def embed(self, previous: Tokens, train: bool = False) -> Embedded:
        return self.drop(self.embedding(previous), deterministic=not train)

    def read(self, reading: Reading, constants: PyTree, train: bool = False) -> LogProbs:
        return self(reading.features, train)

    def __call__(
        self, features: Float[Array, "*leading features"], train: bool = False
    ) -> LogProbs:
        """Returns the log-probabilities, or the logits, for the decoder's `features`."""
        x = self.drop(features, deterministic=not train)
        for layer in self.hidden:
            x = jnp.tanh(layer(x))
        logits = self._compute_logits(x)
        # A search sums many log-probabilities, so they need at least float32.
        return logits if self.logits else nn.log_softmax(promote_to_float32(logits))

    @nn.nowrap
    def loss(
        self, prediction: LogProbs, target: Tokens, smoothing: float = 0.0
    ) -> Float[Array, "*leading"]:
        if self.logits:
            return softmax_cross_entropy(prediction, target, smoothing)
        return cross_entropy(prediction, target, smoothing)

    @nn.nowrap
    def _compute_logits(self, x: Float[Array, "*leading features"]) -> LogProbs:
        if not self.tied:
            return self.output(x)
        if self.tied not in ("scaled", "plain"):
            x = self.output(x)
            return self.embedding.attend(x * x.shape[-1] ** -0.5)
        if self.tied == "scaled":
            x = x * x.shape[-1] ** -0.5
        logits = self.embedding.attend(x)
        bias = cast_floats(self.bias, logits.dtype)
        return logits + jnp.expand_dims(bias, range(logits.ndim - 1))


class CopyHead(TokenHead):
    """A pointer-generator (See et al. 2017), which can copy tokens from the source.

    ```text
    P(y) = p_gen * P_vocabulary(y) + (1 - p_gen) * sum of the attention on the positions of y
    ```

    Its output ids are the vocabulary's, followed by one per source position. Its source has the
    shape `[batch, source, 2]`: each token's own id, and its copy id, which is the output id that
    copying it gives. The copy id of an out-of-vocabulary token is the vocabulary size plus the
    position of its first occurrence. Its options are those of `TokenHead`.
    """

    def setup(self) -> None:
        super().setup()
        self.gate = self.make_dense(1)

    def embed(self, previous: Tokens, train: bool = False) -> Embedded:
        is_in_vocabulary = previous < self.embedding.num_embeddings
        return super().embed(jnp.where(is_in_vocabulary, previous, UNKNOWN), train)

    def read(
        self, reading: Reading, constants: Int[Array, "batch source 2"], train: bool = False
    ) -> Float[Array, "batch *leading outputs"]:
        if reading.attention is None:
            raise ValueError("CopyHead requires a decoder with attention")
        p_gen = nn.sigmoid(promote_to_float32(self.gate(reading.features)))
        generate_probs = p_gen * jnp.exp(self(reading.features, train))
        copy_probs = (1 - p_gen) * reading.attention
        copy_ids = constants[..., 1]
        return jax.vmap(_mix_copy_probs)(generate_probs, copy_probs, copy_ids)

    @nn.nowrap
    def loss(
        self, prediction: LogProbs, target: Tokens, smoothing: float = 0.0
    ) -> Float[Array, "*leading"]:
        """Smooths over the vocabulary only, since the number of copy ids depends on padding."""
        uniform_loss = -prediction[..., : self.embedding.num_embeddings].mean(axis=-1)
        return (1 - smoothing) * cross_entropy(prediction, target) + smoothing * uniform_loss


def _mix_copy_probs(
    generate_probs: Float[Array, "*leading vocabulary"],
    copy_probs: Float[Array, "*leading source"],
    copy_ids: Int[Array, "source"],
) -> Float[Array, "*leading outputs"]:
    """Returns one example's log-probabilities over the vocabulary and the source positions."""
    zeros = jnp.zeros_like(copy_probs, generate_probs.dtype)
    probs = jnp.concatenate([generate_probs, zeros], axis=-1).at[..., copy_ids].add(copy_probs)
    is_valid = compute_output_mask(copy_ids, vocabulary_size=generate_probs.shape[-1])
    return jnp.where(is_valid, jnp.log(jnp.maximum(probs, MIN_PROB)), -jnp.inf)


def compute_output_mask(copy_ids: Int[Array, "source"], vocabulary_size: int) -> Bool[Array, "ids"]:
    """Returns which output ids exist for one source: the vocabulary's, and the copy ids in use."""
    is_first_occurrence = copy_ids == vocabulary_size + jnp.arange(copy_ids.shape[0])
    return jnp.pad(is_first_occurrence, (vocabulary_size, 0), constant_values=True)


class SequenceHead(Head):
    """The base class of non-autoregressive heads, which score and decode a whole output, as a CRF.

    A subclass defines `log_prob` and `decode`. It needs no decoder: set `model.decoder=none` or,
    for one label per position, `model.decoder=tagger`. A search returns its single output, and an
    ensemble votes.

    Attributes:
        outputs: The target's vocabulary size.
    """

    outputs: int
    autoregressive: ClassVar[bool] = False
    stateful: ClassVar[bool] = True
    reads_memory: ClassVar[bool] = True
    has_per_step_loss: ClassVar[bool] = False

    def log_prob(self, memory: Memory, target: Tokens, mask: TargetMask) -> Float[Array, "batch"]:
        """Returns the log-probability of each example's target.

        Args:
            memory: The encoder's output.
            target: Token ids, `[batch, time]`.
            mask: False at the target's padding and at EOS.
        """
        raise NotImplementedError

    def decode(self, memory: Memory) -> Int[Array, "batch length"]:
        """Returns each example's best output. Special tokens, such as `PAD`, are skipped."""
        raise NotImplementedError

    def sequence_loss(
        self,
        memory: Memory,
        prediction: Prediction,
        target: Tokens,
        mask: TargetMask,
        smoothing: float = 0.0,
    ) -> Float[Array, "batch"]:
        nll = -self.log_prob(memory, target, mask & (target != END))
        return jnp.where(mask.any(axis=1), nll, 0)

    # `start` decodes the whole output. `feed` and `step` replay it to a search, token by token.

    def start(self, memory: Memory, source: Source, train: bool = False) -> tuple[PyTree, PyTree]:
        tokens = jnp.pad(self.decode(memory), ((0, 0), (0, 1)))  # One more position, for EOS.
        special_tokens_last = jnp.argsort(tokens < NUM_SPECIAL_TOKENS, stable=True)
        tokens = jnp.take_along_axis(tokens, special_tokens_last, axis=1)
        tokens = jnp.where(tokens >= NUM_SPECIAL_TOKENS, tokens, END)
        batch_size = tokens.shape[0]
        tokens = jnp.concatenate([self.first(batch_size)[:, None], tokens], axis=1)
        step_indices = jnp.zeros(batch_size, jnp.int32)
        matches_output = jnp.ones(batch_size, bool)
        return tokens, (step_indices, matches_output)

    def feed(
        self, constants: PyTree, state: PyTree, previous: Tokens, train: bool = False
    ) -> tuple[PyTree, Embedded]:
        step_indices, matches_output = state
        matches_output &= _gather_tokens(constants, step_indices) == previous
        return (step_indices + 1, matches_output), jnp.zeros((step_indices.shape[0], 0))

    def step(
        self, constants: PyTree, state: PyTree, reading: Reading, train: bool = False
    ) -> tuple[PyTree, LogProbs]:
        # The next token has probability 1. `sequence_loss` gives the output's real probability.
        step_indices, matches_output = state
        next_tokens = _gather_tokens(constants, step_indices)
        is_next_token = jax.nn.one_hot(next_tokens, self.outputs, dtype=bool)
        return state, jnp.where(is_next_token & matches_output[:, None], 0.0, IMPOSSIBLE_LOG_PROB)


def _gather_tokens(
    tokens: Int[Array, "batch time"], indices: Int[Array, "batch"]
) -> Int[Array, "batch"]:
    return jnp.take_along_axis(tokens, indices[:, None], axis=1, mode="clip")[:, 0]


class Normal(NamedTuple):
    """Independent normal distributions. `scale` is the standard deviation."""

    mean: Values
    scale: Values


class RealHead(Head):
    """Predicts a vector of independent real values, as a named tuple of `mean` and `scale`.

    Attributes:
        outputs: The number of values per step.
        features: The embedding dimension of an output.
        gaussian: If true, it learns the scale too, and the loss is the negative log-likelihood
            (Salinas et al. 2020). If false, the scale is 0 and the loss is the squared error.
        dropout: The dropout rate of the decoder's features.
    """

    outputs: int
    features: int
    gaussian: bool = True
    dropout: float = 0.0

    def setup(self) -> None:
        self.input = self.make_dense(self.features)
        # With a zero kernel, the untrained head predicts no change.
        output_size = 2 * self.outputs if self.gaussian else self.outputs
        # With mixed precision, 16 bits would leave a forecast only two or three significant digits.
        self.output = self.make_dense(output_size, kernel_init=nn.initializers.zeros, dtype=None)
        self.drop = Dropout(self.dropout)

    @nn.nowrap
    def first(self, batch: int) -> Float[Array, "batch outputs"]:
        """Returns zeros, the input of the first step."""
        return jnp.zeros((batch, self.outputs), jnp.float32)

    def embed(self, previous: Values, train: bool = False) -> Embedded:
        return self.input(previous)

    def read(self, reading: Reading, constants: PyTree, train: bool = False) -> Normal:
        x = self.output(self.drop(reading.features, deterministic=not train))
        if not self.gaussian:
            return Normal(mean=x, scale=jnp.zeros_like(x))
        mean, raw_scale = jnp.split(x, 2, axis=-1)
        return Normal(mean, scale=nn.softplus(raw_scale) + MIN_SCALE)

    @nn.nowrap
    def loss(
        self, prediction: Normal, target: Values, smoothing: float = 0.0
    ) -> Float[Array, "*leading"]:
        """Returns the loss of each step, summed over its values. `smoothing` is ignored."""
        if self.gaussian:
            log_densities = jax.scipy.stats.norm.logpdf(target, prediction.mean, prediction.scale)
            return -log_densities.sum(axis=-1)
        return ((target - prediction.mean) ** 2).sum(axis=-1)

    @nn.nowrap
    def choose(self, prediction: Normal, key: PRNGKeyArray | None = None) -> Values:
        """Returns the mean or, if `key` is set, a sample."""
        mean, scale = prediction
        if key is None:
            return mean
        return mean + scale * jax.random.normal(key, mean.shape, mean.dtype)

    @nn.nowrap
    def average(self, predictions: Normal) -> Normal:
        """Returns the mean and scale of the mixture over axis 0 (Lakshminarayanan et al. 2017)."""
        means, scales = predictions
        variance = (scales**2).mean(axis=0)
        if self.gaussian:
            variance += means.var(axis=0)
        return Normal(means.mean(axis=0), jnp.sqrt(variance))
