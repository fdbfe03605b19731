"""The Transformer (Vaswani et al. 2017). With its options it is also T5, BART, Marian or Whisper.

`TransformerLayer` joins the three sublayers of `sublayers.py`. `TransformerStack` adds positions
and runs the layers. The encoder and the decoder add the masks.
"""

import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.errors import UserError, validate_choice
from seq2seq_jax.models.base import (
    BaseModule,
    Decoder,
    Memory,
    ProjectedSequence,
    ProjectedStep,
    Reading,
    cast_floats,
    cast_like,
    copy_with_dtype,
    mean_pool,
    zero_padding,
)
from seq2seq_jax.models.kv_cache import CacheSpec, KVCache
from seq2seq_jax.models.layers import Dropout, Embed
from seq2seq_jax.models.multi_head import AttentionPositions
from seq2seq_jax.models.positions import (
    DEFAULT_LEARNED_POSITIONS,
    PositionEmbedding,
    PositionEncoding,
    compute_relative_position_bias,
)
from seq2seq_jax.models.segments import SegmentIds, compute_segment_positions, match_segments
from seq2seq_jax.models.sublayers import (
    CrossAttention,
    CrossAttentionWeights,
    FeedForward,
    Hidden,
    SelfAttention,
    Sublayer,
    SublayerInputs,
)
from seq2seq_jax.models.transformer_options import TransformerOptions
from seq2seq_jax.ops.attention_memory import fits_in_one_chunk, should_rematerialize

# Creates the sublayer of the layer with this index.
SublayerFactory = Callable[[int], Sublayer]


class LayerCache(NamedTuple):
    """The cache of each sublayer of one layer."""

    self_attention: PyTree
    cross_attention: PyTree
    feed_forward: PyTree


class EncoderCache(NamedTuple):
    """The state of a streaming encoder: the mask of the earlier chunks, and each layer's cache."""

    mask: Bool[Array, "batch length"]
    caches: tuple[LayerCache, ...]


class DecoderConstants(NamedTuple):
    """Each layer's projected memory, with the memory's mask."""

    sources: tuple[PyTree, ...]
    source_mask: Bool[Array, "batch source"]


class TransformerLayer(BaseModule):
    """Self-attention, any cross-attention, and a feed-forward block.

    ```text
    pre-norm:   x = x + dropout(sublayer(norm(x)))
    post-norm:  x = norm(x + dropout(sublayer(x)))
    ```

    Attributes:
        self_attention: A `Sublayer`, such as `SelfAttention`.
        feed_forward: A `Sublayer`, such as `FeedForward`.
        cross_attention: A `Sublayer`, such as `CrossAttention`, or None in an encoder.
        dropout: The dropout rate of each sublayer's output.
        options: The `TransformerOptions`, which select the normalization.
    """

    self_attention: Sublayer
    feed_forward: Sublayer
    cross_attention: Sublayer | None = None
    dropout: float = 0.0
    options: TransformerOptions = TransformerOptions()

    def setup(self) -> None:
        self.norms = [make_norm(self, self.options) for _ in range(3)]  # One per sublayer.
        self.drop = Dropout(self.dropout)
        if isinstance(self.feed_forward, FeedForward):
            nn.share_scope(self, self.feed_forward)  # Saved runs have its parameters at this level.

    def __call__(
        self,
        x: Hidden,
        inputs: SublayerInputs,
        cache: LayerCache | None = None,
        return_weights: bool = False,
    ) -> tuple[Hidden, LayerCache, CrossAttentionWeights | None]:
        """Applies the layer to one or more steps.

        Args:
            x: The inputs of the new steps, `[batch, time, features]`.
            inputs: The masks and the positions, and for cross-attention the `source`.
            cache: The cache of the earlier steps, if there are any.
            return_weights: Whether to compute the cross-attention weights.

        Returns:
            The outputs, the cache including the new steps, and the weights or None.
        """
        if cache is None:
            cache = self.init_cache(CacheSpec(x.shape[0], length=0, dtype=x.dtype))
        norm_first = self.options.norm_first
        sublayers = (self.self_attention, self.cross_attention, self.feed_forward)
        new_caches = []
        weights = None
        for sublayer, norm, sublayer_cache in zip(sublayers, self.norms, cache, strict=True):
            if sublayer is not None:
                y = norm(x) if norm_first else x
                if return_weights and sublayer is self.cross_attention:
                    weights = sublayer.compute_weights(y, inputs, sublayer_cache)
                y, sublayer_cache = sublayer(y, inputs, sublayer_cache)
                x = x + self.drop(y.astype(x.dtype), deterministic=not inputs.train)
                x = x if norm_first else norm(x)
            new_caches.append(sublayer_cache)
        return x, cast_like(LayerCache(*new_caches), cache), weights

    def init_cache(self, spec: CacheSpec) -> LayerCache:
        """Returns the cache before the first step."""
        return LayerCache(
            self.self_attention.init_cache(spec),
            () if self.cross_attention is None else self.cross_attention.init_cache(spec),
            self.feed_forward.init_cache(spec),
        )


class _KeywordOnlyStackFields(BaseModule, kw_only=True):
    """Flax sets `kw_only` per class, so these fields of `TransformerStack` need their own."""

    learned_positions: int = DEFAULT_LEARNED_POSITIONS
    family: TransformerOptions = TransformerOptions()
    self_attention: SublayerFactory | None = None
    cross_attention: SublayerFactory | None = None


class TransformerStack(_KeywordOnlyStackFields):
    """The base class of the encoder and the decoder. `TransformerEncoder` documents its fields."""

    features: int
    layers: int = 1
    heads: int = 4
    feed_forward: int | SublayerFactory | None = None
    positions: PositionEncoding = "sinusoidal"
    dropout: float = 0.0
    has_self_attention: ClassVar[bool] = True
    accepts_segments: ClassVar[bool] = True

    def __post_init__(self) -> None:
        validate_choice("positions", self.positions, PositionEncoding)
        if self.cross_attention and not self.attends:
            raise UserError("cross_attention requires a TransformerDecoder that reads a memory")
        super().__post_init__()

    @property
    def attends(self) -> bool:
        """Whether the layers have cross-attention."""
        return False

    @property
    def supports_packing(self) -> bool:
        """Whether this unbound module keeps the examples of a packed row apart."""
        factories = (self.self_attention, self.cross_attention, self.feed_forward)
        return self.accepts_segments and all(
            factory(index).supports_packing
            for factory in factories
            if callable(factory)
            for index in range(self.layers)
        )

    def setup(self) -> None:
        self.input = self.make_dense(self.features)
        self.position_embedding = PositionEmbedding(
            self.positions, self.learned_positions, **self.get_layer_options()
        )
        self.relative_position_bias = Embed(
            self.family.relative_buckets, self.heads, dtype=self.dtype, param_dtype=self.param_dtype
        )
        self.input_norm = make_norm(self, self.family)
        self.stack = [self._make_layer(index) for index in range(self.layers)]
        self.norm = make_norm(self, self.family)

    def project(self, x: Float[Array, "*leading input"]) -> Float[Array, "*leading features"]:
        """Returns `x` projected to the model dimension, unless it has that dimension already."""
        if x.shape[-1] == self.features:
            return cast_floats(x, self.get_compute_dtype(x))
        return self.input(x)

    @nn.nowrap
    def _make_layer(self, index: int) -> TransformerLayer:
        options = self.get_layer_options()
        is_rotary = self.positions == "rotary"
        self_attention = self._make_custom_sublayer(self.self_attention, index) or SelfAttention(
            self.features, self.heads, self.family, rotary=is_rotary, **options
        )
        cross_attention = self._make_custom_sublayer(self.cross_attention, index)
        if self.attends and cross_attention is None:
            cross_attention = CrossAttention(self.features, self.heads, self.family, **options)
        if callable(self.feed_forward):
            feed_forward = self._make_custom_sublayer(self.feed_forward, index)
            assert feed_forward is not None
        else:
            feed_forward = FeedForward(self.features, self.feed_forward, self.family, **options)
        return TransformerLayer(
            self_attention, feed_forward, cross_attention, self.dropout, self.family, **options
        )

    @nn.nowrap
    def _make_custom_sublayer(self, factory: SublayerFactory | None, index: int) -> Sublayer | None:
        if factory is None:
            return None
        return copy_with_dtype(factory(index), self.dtype) if self.dtype else factory(index)

    @nn.nowrap
    def _add_relative_bias(
        self, positions: AttentionPositions, batch_size: int, is_bidirectional: bool
    ) -> AttentionPositions:
        """Returns `positions` with the relative position bias, if the model has one."""
        if self.positions != "relative":
            return positions
        compute_bias = functools.partial(
            compute_relative_position_bias,
            self.relative_position_bias.embedding,
            self.family.relative_reach,
            is_bidirectional,
        )
        if not fits_in_one_chunk(positions.queries.shape[1], positions.keys.shape[1]):
            return positions._replace(bias_fn=compute_bias)
        # All layers share one broadcast array, so its gradient is summed over the batch only once.
        bias = compute_bias(positions.queries[:, :, None] - positions.keys[:, None])
        bias = jnp.broadcast_to(bias, (batch_size, *bias.shape[1:]))
        return positions._replace(bias_fn=lambda _: bias)

    @nn.nowrap
    def _run_layers(
        self,
        x: Hidden,
        positions: Int[Array, "#batch time"],
        inputs: SublayerInputs,
        caches: Sequence[LayerCache | None],
        sources: Sequence[PyTree],
    ) -> tuple[Hidden, tuple[LayerCache, ...], CrossAttentionWeights | None]:
        """Returns the outputs, the new caches and the last layer's cross-attention weights."""
        masks = (inputs.attention_mask, inputs.source_mask)
        key_lengths = [mask.shape[-1] for mask in masks if mask is not None]
        batch_size, length, _ = x.shape
        rematerialize = inputs.train and should_rematerialize(batch_size, length, max(key_lengths))

        def make_layer_function(return_weights: bool) -> Callable[..., PyTree]:
            def run_layer(
                layer: TransformerLayer, x: Hidden, cache: LayerCache | None, source: PyTree
            ) -> PyTree:
                return layer(x, inputs._replace(source=source), cache, return_weights)

            return nn.remat(run_layer) if rematerialize else run_layer

        x = self.position_embedding(x, positions)
        if self.family.norm_input:
            x = self.input_norm(x)
        new_caches = []
        for layer, cache, source in zip(self.stack, caches, sources, strict=True):
            run_layer = make_layer_function(return_weights=layer is self.stack[-1])
            x, new_cache, weights = run_layer(layer, x, cache, source)
            new_caches.append(new_cache)
        if self.family.norm_first:
            x = self.norm(x)
        return x, tuple(new_caches), weights


class TransformerEncoder(TransformerStack):
    """A stack of bidirectional self-attention layers. Its context vector is the mean of the memory.

    Attributes:
        features: The model dimension.
        layers: The number of layers.
        heads: The number of attention heads. It must divide `features`, unless `family` sets the
            head dimension.
        feed_forward: The hidden size of each feed-forward block, which defaults to `4 * features`;
            or a function that returns a custom `Sublayer` for each layer index.
        positions: The position encoding: `"sinusoidal"`, `"learned"`, `"rotary"` or `"relative"`.
        dropout: The dropout rate of the input and of each sublayer's output.
        learned_positions: Keyword-only. The number of learned position embeddings. Later positions
            share the last one.
        family: Keyword-only. The `TransformerOptions` of the architecture.
        self_attention: Keyword-only. A function that returns a custom `Sublayer` for each layer
            index.
        cross_attention: Keyword-only. The same, for a decoder's cross-attention.
    """

    _capability_defaults: ClassVar = {"__call__": {"accepts_segments": False}}

    @nn.compact
    def __call__(
        self,
        xs: Float[Array, "batch source input"],
        mask: Bool[Array, "batch source"],
        train: bool = False,
        state: EncoderCache | None = None,
        segment_ids: SegmentIds | None = None,
    ) -> Memory:
        """Encodes a batch.

        Args:
            xs: The input vectors, `[batch, source, features]`.
            mask: False at padding, `[batch, source]`.
            train: Whether to apply dropout.
            state: The `Memory.state` of the previous chunk of a stream: the keys and values of all
                earlier chunks, which the new positions also attend to. With rotary or relative
                positions, only an example's last chunk may have padding.
            segment_ids: For packed rows, the number of the example at each position. The context
                vector is then the mean of the whole row.

        Returns:
            The memory.
        """
        xs = self.project(Dropout(self.dropout, deterministic=not train)(xs))
        positions = jnp.arange(xs.shape[1])[None]
        query_positions = positions
        key_mask = mask
        caches: Sequence[LayerCache | None] = [None] * self.layers
        if state is not None:
            # Attention counts the padding of the earlier chunks. The position embedding does not.
            query_positions = positions + state.mask.shape[1]
            positions = positions + state.mask.sum(axis=1, keepdims=True)
            key_mask = jnp.concatenate([state.mask, mask], axis=1)
            caches = state.caches
        attention_mask = key_mask[:, None]
        if segment_ids is not None:
            positions = compute_segment_positions(segment_ids)
            attention_mask &= match_segments(segment_ids, segment_ids)
        attention_positions = self._add_relative_bias(
            AttentionPositions(query_positions, keys=jnp.arange(key_mask.shape[1])[None]),
            batch_size=xs.shape[0],
            is_bidirectional=True,
        )
        inputs = SublayerInputs(mask, attention_mask, attention_positions, train=train)
        xs, new_caches, _ = self._run_layers(xs, positions, inputs, caches, [None] * self.layers)
        vectors = zero_padding(xs, mask)
        state = EncoderCache(key_mask, new_caches)
        return Memory(vectors, mask, mean_pool(vectors, mask), state)


class TransformerDecoder(TransformerStack, Decoder):
    """A stack of causal layers. It trains on all steps in parallel, and decodes with a KV cache.

    The attention weights that it returns are the last layer's cross-attention, averaged over the
    heads. It has the options of `TransformerEncoder`, and these.

    Attributes:
        span: If set, the size of a sliding attention window: a step attends to at most this many
            earlier steps, and the state has a fixed size. With rotary positions, that state can be
            carried through a text of any length.
        reads_memory: Whether the layers have cross-attention. It is false in a language model.
    """

    span: int | None = None
    reads_memory: bool = True
    parallel: ClassVar[bool] = True
    _capability_defaults: ClassVar = {"unroll": {"accepts_segments": False}}

    @property
    def attends(self) -> bool:
        return self.reads_memory

    @property
    def supports_packing(self) -> bool:
        # A sliding window starts from a cache of earlier steps, which belong to no segment.
        return not self.span and super().supports_packing

    def start(self, memory: Memory, max_len: int, train: bool = False) -> tuple[PyTree, PyTree]:
        sources = tuple(
            layer.cross_attention.project_memory(memory) if layer.cross_attention else None
            for layer in self.stack
        )
        spec = CacheSpec(
            batch_size=memory.mask.shape[0],
            length=self.span or max_len,
            dtype=self.get_compute_dtype(memory.vectors),
            preallocate=not self.span and max_len != 0,
        )
        caches = tuple(layer.init_cache(spec) for layer in self.stack)
        step_counts = jnp.zeros(spec.batch_size, jnp.int32)
        return DecoderConstants(sources, memory.mask), (step_counts, caches)

    def recur(
        self, constants: PyTree, state: PyTree, projected: ProjectedStep
    ) -> tuple[PyTree, Reading]:
        return self._unroll_one_step(constants, state, projected)

    def unroll(
        self,
        constants: PyTree,
        state: PyTree,
        projected: ProjectedSequence,
        train: bool = False,
        *,
        mask: Bool[Array, "batch time"] | None = None,
        segments: tuple[SegmentIds, SegmentIds] | None = None,
    ) -> tuple[PyTree, Reading]:
        """Computes all steps at once. It has the arguments of `Decoder.unroll`, and these.

        Args:
            mask: False at the target's padding, for the sublayers.
            segments: For packed rows, the segment ids of the source and of the target. A step
                attends only to the steps and the memory with the same id.
        """
        step_counts, caches = state
        batch_size, query_length = projected.shape[:2]
        positions = step_counts[:, None] + jnp.arange(query_length)[None]
        attention_mask, attention_positions = self._make_causal_mask(state, query_length)
        source_mask = constants.source_mask[:, None]
        if segments is not None:
            source_ids, target_ids = segments
            positions = compute_segment_positions(target_ids)
            attention_mask &= match_segments(target_ids, target_ids)
            source_mask &= match_segments(target_ids, source_ids)
        inputs = SublayerInputs(
            mask=jnp.ones((batch_size, query_length), bool) if mask is None else mask,
            attention_mask=attention_mask,
            positions=self._add_relative_bias(
                attention_positions, batch_size, is_bidirectional=False
            ),
            is_causal=True,
            train=train,
            source_mask=source_mask if self.reads_memory else None,
        )
        outputs, caches, weights = self._run_layers(
            projected, positions, inputs, caches, constants.sources
        )

        def keep_cache_length(cache: PyTree) -> PyTree:
            is_growing = _is_kv_cache(cache) and not cache.is_preallocated
            return cache.drop_oldest(query_length) if is_growing else cache

        caches = jax.tree.map(keep_cache_length, caches, is_leaf=_is_kv_cache)
        return (step_counts + query_length, caches), Reading(outputs, weights)

    @nn.nowrap
    def _make_causal_mask(
        self, state: PyTree, query_length: int
    ) -> tuple[Bool[Array, "batch time keys"], AttentionPositions]:
        """Masks the keys that are unwritten, later than the query, or outside the window."""
        step_counts, caches = state
        # All KV caches have the same layout. Custom sublayers may have none.
        cache = next(filter(_is_kv_cache, jax.tree.leaves(caches, is_leaf=_is_kv_cache)), None)
        query_positions = jnp.arange(query_length)[None]
        if cache is None:
            key_positions = query_positions
        elif cache.is_preallocated:
            query_positions = query_positions + step_counts[:, None]
            key_positions = jnp.arange(cache.length)[None]
        else:  # Position 0 is the first new step, so the cached steps have negative positions.
            key_positions = jnp.arange(-cache.length, query_length)[None]
        distances = query_positions[:, :, None] - key_positions[:, None]
        is_written = key_positions >= -step_counts[:, None]
        mask = is_written[:, None] & (distances >= 0)
        if self.span:
            mask &= distances <= self.span
        return mask, AttentionPositions(query_positions, key_positions)


def _is_kv_cache(node: PyTree) -> bool:
    return isinstance(node, KVCache)


def make_norm(owner: BaseModule, options: TransformerOptions) -> nn.Module:
    """Returns the normalization layer that `options` selects, with the dtypes of `owner`."""
    norm_class = nn.RMSNorm if options.norm == "rms" else nn.LayerNorm
    return norm_class(options.norm_epsilon, dtype=owner.dtype, param_dtype=owner.param_dtype)
