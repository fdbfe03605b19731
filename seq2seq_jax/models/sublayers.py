"""The three sublayers of a Transformer layer. Each can be replaced by another `Sublayer`."""

import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.models.base import BaseModule, Memory
from seq2seq_jax.models.kv_cache import CacheSpec, KVCache
from seq2seq_jax.models.lora import LoRADense
from seq2seq_jax.models.multi_head import AttentionPositions, MultiHeadAttention
from seq2seq_jax.models.transformer_options import Activation, TransformerOptions

Hidden = Float[Array, "batch time features"]
CrossAttentionWeights = Float[Array, "batch time source"]


@jax.custom_jvp
def apply_relu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns `nn.relu(x)`. Its derivative reads the output, so a GPU's matmul can apply it."""
    return jnp.maximum(x, 0)


apply_relu.defjvps(lambda tangent, output, _: jnp.where(output > 0, tangent, 0))

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "relu": apply_relu,
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_tanh": nn.gelu,
    "silu": nn.silu,
}
DEFAULT_MLP_RATIO = 4  # The feed-forward hidden size, relative to `features`.


class SublayerInputs(NamedTuple):
    """What every sublayer receives besides its input vectors and its cache.

    Attributes:
        mask: False at padding, `[batch, time]`.
        attention_mask: True where a step may attend to a key, `[batch, time or 1, keys]`. The keys
            are those of any `KVCache`, including the new steps. It excludes padding, later steps in
            a decoder, and the other examples in a packed row.
        positions: The positions of the `queries` and of the `keys`, for relative encodings.
        is_causal: Whether this is a decoder, in which no step may depend on a later one.
        train: Whether to apply dropout.
        source: For cross-attention, the result of its `project_memory`.
        source_mask: True where a step may attend to the memory, `[batch, time or 1, source]`.
    """

    mask: Bool[Array, "batch time"]
    attention_mask: Bool[Array, "batch #time keys"]
    positions: AttentionPositions | None = None
    is_causal: bool = False
    train: bool = False
    source: PyTree = None
    source_mask: Bool[Array, "batch #time source"] | None = None


class Sublayer(BaseModule):
    """The base class of a Transformer's self-attention, cross-attention and feed-forward block.

    A subclass defines `__call__`. The layer adds the normalization, the dropout and the residual
    connection. A decoder calls it with all steps in training, and with one step at a time in
    decoding, so one that reads earlier steps keeps them in a cache, and defines `init_cache`. A
    cross-attention also defines `project_memory` and `compute_weights`.

    Attributes:
        supports_packing: A class attribute: whether steps interact only as the masks in
            `SublayerInputs` allow, so that a row may hold several examples. It defaults to false in
            a subclass that overrides `__call__`.
    """

    supports_packing: ClassVar[bool] = False
    _capability_defaults: ClassVar = {"__call__": {"supports_packing": False}}

    def __call__(self, x: Hidden, inputs: SublayerInputs, cache: PyTree) -> tuple[Hidden, PyTree]:
        """Applies the sublayer to one or more new steps.

        Args:
            x: The input vectors, `[batch, time, features]`.
            inputs: The masks, the positions and the training mode.
            cache: The result of `init_cache`, or of the call for the previous steps.

        Returns:
            The output vectors, shaped like `x`, and the cache including the new steps.
        """
        raise NotImplementedError

    def init_cache(self, spec: CacheSpec) -> PyTree:
        """Returns the cache before the first step: batch-first arrays, whose shapes stay fixed.

        `spec` has the `batch_size`, the `dtype` and the `length` of a KV cache. The default cache
        is empty.
        """
        return ()

    def project_memory(self, memory: Memory) -> PyTree:
        """Returns `SublayerInputs.source`: batch-first arrays that all decoding steps share."""
        return memory.vectors

    def compute_weights(
        self, x: Hidden, inputs: SublayerInputs, cache: PyTree
    ) -> CrossAttentionWeights:
        """Returns a cross-attention's weights over the source, `[batch, time, source]`.

        Plots, copying and the coverage loss use those of the last layer.
        """
        raise NotImplementedError(f"{type(self).__name__} must define compute_weights")


class _AttentionSublayer(Sublayer):
    """The fields and the parameters that self-attention and cross-attention have in common."""

    features: int
    heads: int = 4
    options: TransformerOptions = TransformerOptions()

    def setup(self) -> None:
        self.attention = MultiHeadAttention(
            self.features,
            heads=self.heads,
            rotary=getattr(self, "rotary", False),
            head_width=self.options.head_width,
            scaled=self.options.scale_attention,
            biases=self.options.biases,
            adapters=self.options.adapters,
            kv_heads=self.options.kv_heads,
            **self.get_layer_options(),
        )
        nn.share_scope(self, self.attention)  # It adds no level to the parameter paths.

    @nn.nowrap
    def _get_dropout_rate(self, inputs: SublayerInputs) -> float:
        return self.options.attention_dropout if inputs.train else 0.0


class SelfAttention(_AttentionSublayer):
    """Multi-head self-attention, with a KV cache.

    Attributes:
        features: The model dimension.
        heads: The number of query heads.
        options: The `TransformerOptions` of the architecture.
        rotary: Whether to apply rotary position embeddings.
    """

    rotary: bool = False
    supports_packing: ClassVar[bool] = True

    def __call__(self, x: Hidden, inputs: SublayerInputs, cache: KVCache) -> tuple[Hidden, KVCache]:
        attention = self.attention
        queries, *keys_and_values = attention.project_qkv(x)
        new_steps = KVCache(*keys_and_values)
        if cache.is_preallocated:
            assert inputs.positions is not None
            new_steps = jax.tree.map(attention.split_heads, new_steps)
            cache = cache.write(new_steps, start_indices=inputs.positions.queries[:, 0])
            keys, values = cache
        else:
            cache = cache.append(new_steps)
            keys, values = jax.tree.map(attention.split_heads, cache)
        dropout_rate = self._get_dropout_rate(inputs)
        outputs = attention.attend(
            queries, keys, values, inputs.attention_mask, inputs.positions, dropout_rate
        )
        return outputs, cache

    def init_cache(self, spec: CacheSpec) -> KVCache:
        return KVCache.create(spec, self.attention.kv_head_count, self.attention.head_dim)


class CrossAttention(_AttentionSublayer):
    """Multi-head attention over the memory.

    Attributes:
        features: The model dimension.
        heads: The number of query heads.
        options: The `TransformerOptions` of the architecture.
    """

    supports_packing: ClassVar[bool] = True

    def __call__(self, x: Hidden, inputs: SublayerInputs, cache: PyTree) -> tuple[Hidden, PyTree]:
        assert inputs.source_mask is not None
        keys, values = inputs.source
        queries = self.attention.project_queries(x)
        outputs = self.attention.attend(
            queries, keys, values, inputs.source_mask, dropout_rate=self._get_dropout_rate(inputs)
        )
        return outputs, cache

    def project_memory(self, memory: Memory) -> PyTree:
        source, _ = self.attention.start(memory.vectors, memory.mask)
        return source.keys, source.values

    def compute_weights(
        self, x: Hidden, inputs: SublayerInputs, cache: PyTree
    ) -> CrossAttentionWeights:
        assert inputs.source_mask is not None
        keys, _ = inputs.source
        queries = self.attention.project_queries(x)
        return self.attention.compute_weights(queries, keys, inputs.source_mask)


class FeedForward(Sublayer):
    """The position-wise MLP: `W_out (activation(W_in x) * W_gate x)`, whose gate is optional.

    Attributes:
        features: The model dimension.
        hidden_features: The hidden size. It defaults to `4 * features`.
        options: The `TransformerOptions` of the architecture.
    """

    features: int
    hidden_features: int | None = None
    options: TransformerOptions = TransformerOptions()
    supports_packing: ClassVar[bool] = True

    def setup(self) -> None:
        def make_projection(features: int) -> LoRADense:
            return LoRADense(
                features,
                use_bias=self.options.biases,
                rank=self.options.adapters,
                **self.get_layer_options(),
            )

        hidden_features = self.hidden_features or DEFAULT_MLP_RATIO * self.features
        self.mlp_in = make_projection(hidden_features)
        self.gate = make_projection(hidden_features)
        self.mlp_out = make_projection(self.features)

    def __call__(self, x: Hidden, inputs: SublayerInputs, cache: PyTree) -> tuple[Hidden, PyTree]:
        hidden = ACTIVATIONS[self.options.activation](self.mlp_in(x))
        if self.options.gated:
            hidden = hidden * self.gate(x)
        return self.mlp_out(hidden), cache
