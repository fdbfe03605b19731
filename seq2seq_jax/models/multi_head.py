"""Multi-head attention, for the Transformer's sublayers and for an RNN decoder."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype
from jaxtyping import Array, Bool, Float, Int

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.errors import UserError
from seq2seq_jax.models.attention import (
    Attention,
    Context,
    Keys,
    KeysAndValues,
    MemoryVectors,
    Query,
    SourceMask,
    Values,
    Weights,
    masked_softmax,
)
from seq2seq_jax.models.base import cast_floats
from seq2seq_jax.models.layers import apply_dropout, apply_fused
from seq2seq_jax.models.lora import LoRADense
from seq2seq_jax.models.positions import apply_rotary_embedding
from seq2seq_jax.ops.attention_memory import map_query_chunks
from seq2seq_jax.ops.deferred_gradient import is_array
from seq2seq_jax.ops.fused_attention import apply_fused_attention, can_fuse_attention

Queries = Float[Array, "batch time heads head_dim"]
PerHead = Float[Array, "batch kv_heads keys head_dim"]
AttentionMask = Bool[Array, "batch #time keys"]
Bias = Float[Array, "#batch heads time keys"]


class AttentionPositions(NamedTuple):
    """The positions of the queries and the keys in self-attention. Only their differences count.

    Attributes:
        queries: The position of each query.
        keys: The position of each key.
        bias_fn: Maps `query position - key position` to a bias for each head's score.
    """

    queries: Int[Array, "#batch time"]
    keys: Int[Array, "#batch keys"]
    bias_fn: Callable[[Array], Bias] | None = None


class MultiHeadAttention(Attention):
    """Multi-head scaled dot-product attention (Vaswani et al. 2017).

    ```text
    head_i  = softmax(Q_i K_i^T / sqrt(head_dim)) V_i
    context = W_o [head_1; ...; head_n]
    ```

    The attention weights that it returns are the mean over the heads.

    Attributes:
        features: The dimension of the context vector.
        heads: The number of heads.
        rotary: Whether to apply rotary position embeddings (RoPE), for self-attention.
        head_width: The head dimension. It defaults to `features / heads`, which must then be an
            integer.
        scaled: Whether to divide the scores by the square root of the head dimension.
        biases: Whether the projections have biases. The key projection never has one, because the
            softmax would cancel it.
        adapters: The LoRA rank of each projection, or 0 for no LoRA.
        kv_heads: For grouped-query attention (Ainslie et al. 2023), the number of key and value
            heads, each of which serves `heads / kv_heads` consecutive query heads.
    """

    features: int
    heads: int = 4
    rotary: bool = False
    head_width: int | None = None
    scaled: bool = True
    biases: bool = True
    adapters: int = 0
    kv_heads: int | None = None

    def __post_init__(self) -> None:
        if self.kv_heads and self.heads % self.kv_heads:
            raise UserError(f"heads={self.heads} must be divisible by kv_heads={self.kv_heads}")
        if not self.head_width and self.features % self.heads:
            raise UserError(f"features={self.features} must be divisible by heads={self.heads}")
        super().__post_init__()

    def setup(self) -> None:
        options = self.get_layer_options()
        options["rank"] = self.adapters
        kv_features = self.kv_head_count * self.head_dim
        self.query = LoRADense(self.heads * self.head_dim, use_bias=self.biases, **options)
        self.key = LoRADense(kv_features, use_bias=False, **options)
        self.value = LoRADense(kv_features, use_bias=self.biases, **options)
        self.output = LoRADense(self.features, use_bias=self.biases, **options)

    @property
    def head_dim(self) -> int:
        return self.head_width or self.features // self.heads

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads or self.heads

    def keys(self, memory: MemoryVectors) -> Keys:
        return self.key(memory)

    def values(self, memory: MemoryVectors) -> Values:
        return self.value(memory)

    @nn.nowrap
    def split_heads(self, x: Float[Array, "batch keys kv_features"]) -> PerHead:
        """Returns keys or values in the layout `[batch, kv_heads, keys, head_dim]`."""
        return x.reshape(*x.shape[:2], self.kv_head_count, -1).swapaxes(1, 2)

    def start(self, memory: MemoryVectors, mask: SourceMask) -> tuple[KeysAndValues, PyTree]:
        # The heads are split once, so that no decoding step transposes the keys and values.
        source, state = super().start(memory, mask)
        keys = self.split_heads(source.keys)
        values = self.split_heads(source.values)
        return KeysAndValues(keys, values, mask), state

    def step(
        self, source: KeysAndValues, state: PyTree, query: Query
    ) -> tuple[PyTree, Context, Weights]:
        queries = self.project_queries(query[:, None])
        mask = source.mask[:, None]
        context = self.attend(queries, source.keys, source.values, mask)
        return state, context[:, 0], self.compute_weights(queries, source.keys, mask)[:, 0]

    def project_queries(self, x: Float[Array, "batch time input"]) -> Queries:
        """Returns the queries of each head."""
        return self.query(x).reshape(*x.shape[:2], self.heads, self.head_dim)

    def project_qkv(self, x: Float[Array, "batch time input"]) -> tuple[Queries, Keys, Values]:
        """Returns the queries, keys and values of self-attention, if possible by one matmul."""
        layers = (self.query, self.key, self.value)
        has_plain_kernels = not self.adapters and all(
            is_array(layer.get_variable("params", "kernel")) for layer in layers
        )
        # A decoding step would spend more on concatenating the kernels than it saves.
        if x.shape[1] == 1 or not has_plain_kernels:
            return self.project_queries(x), self.keys(x), self.values(x)
        queries, keys, values = apply_fused(layers, x, group_count=self.kv_head_count)
        return (
            queries.reshape(*x.shape[:2], self.heads, self.head_dim),
            keys.reshape(*x.shape[:2], -1),
            values.reshape(*x.shape[:2], -1),
        )

    def attend(
        self,
        queries: Queries,
        keys: PerHead,
        values: PerHead,
        mask: AttentionMask,
        positions: AttentionPositions | None = None,
        dropout_rate: float = 0.0,
    ) -> Float[Array, "batch time features"]:
        """Returns the context vector of each query.

        Args:
            queries: The projected queries, `[batch, time, heads, head_dim]`.
            keys: The projected keys, `[batch, kv_heads, keys, head_dim]`.
            values: The projected values, in the same layout.
            mask: True where a query may attend to a key, `[batch, time or 1, keys]`.
            positions: The positions of the queries and keys. By default, the queries are at the
                positions of the last keys.
            dropout_rate: The dropout rate of the attention weights.
        """
        queries, keys, positions = self._apply_positions(queries, keys, positions)
        rng = self.make_rng("dropout") if dropout_rate else None

        def attend_chunk(queries: Queries, mask: AttentionMask, query_positions: Array) -> Queries:
            bias = _compute_bias(positions._replace(queries=query_positions), queries.dtype)
            if rng is None and can_fuse_attention(queries):
                return apply_fused_attention(queries, keys, values, mask, bias, self._scale)
            weights = _compute_head_weights(queries, keys, mask, bias, self._scale)
            if rng is not None:
                # Each chunk of queries needs its own mask.
                chunk_rng = jax.random.fold_in(rng, query_positions[0, 0])
                weights = apply_dropout(chunk_rng, weights, dropout_rate)
            context = jnp.einsum("bkgts,bksd->btkgd", weights.astype(values.dtype), values)
            return context.reshape(queries.shape)

        context = map_query_chunks(attend_chunk, (queries, mask, positions.queries), keys.shape[2])
        return self.output(context.reshape(*context.shape[:2], -1))

    @nn.nowrap
    def compute_weights(
        self, queries: Queries, keys: PerHead, mask: AttentionMask
    ) -> Float[Array, "batch time keys"]:
        """Returns the weights of `attend`, averaged over the heads.

        They are separate, since a fused kernel never forms them. XLA drops them if they are unused.
        """
        queries, keys, _ = self._apply_positions(queries, keys, None)

        def compute_chunk(queries: Queries, mask: AttentionMask) -> Array:
            return _compute_head_weights(queries, keys, mask, None, self._scale).mean(axis=(1, 2))

        return map_query_chunks(compute_chunk, (queries, mask), keys.shape[2])

    @property
    def _scale(self) -> float:
        return self.head_dim**-0.5 if self.scaled else 1.0

    @nn.nowrap
    def _apply_positions(
        self, queries: Queries, keys: PerHead, positions: AttentionPositions | None
    ) -> tuple[Queries, PerHead, AttentionPositions]:
        """Returns the queries and keys with any rotary embedding, and their positions."""
        if positions is None:
            query_length = queries.shape[1]
            key_length = keys.shape[2]
            query_positions = jnp.arange(query_length) + key_length - query_length
            positions = AttentionPositions(query_positions[None], jnp.arange(key_length)[None])
        if self.rotary:
            queries = apply_rotary_embedding(queries, positions.queries)
            keys = apply_rotary_embedding(keys.swapaxes(1, 2), positions.keys).swapaxes(1, 2)
        return queries, keys, positions


def _compute_bias(positions: AttentionPositions, dtype: Dtype) -> Bias | None:
    if positions.bias_fn is None:
        return None
    distances = positions.queries[:, :, None] - positions.keys[:, None]
    return cast_floats(positions.bias_fn(distances), dtype)


def _compute_head_weights(
    queries: Queries, keys: PerHead, mask: AttentionMask, bias: Bias | None, scale: float
) -> Float[Array, "batch kv_heads group time keys"]:
    """Returns the attention weights of each query head, grouped by its key head."""
    batch_size, query_length, _, head_dim = queries.shape
    grouped_queries = queries.reshape(batch_size, query_length, keys.shape[1], -1, head_dim)
    scores = jnp.einsum(
        "btkgd,bksd->bkgts",
        grouped_queries * scale,
        keys,
        preferred_element_type=jnp.promote_types(queries.dtype, jnp.float32),
    )
    if bias is not None:
        scores += bias.reshape(bias.shape[0], *scores.shape[1:])
    return masked_softmax(scores, mask[:, None, None])
