"""Builds a model from `ModelSettings`. Each component comes from a factory that a setting names.

An experiment's `parts` add factories to the built-in ones. Their signatures are:

| Component type                                      | Factory                |
|-----------------------------------------------------|------------------------|
| `cell`                                              | `f(hidden_size)`       |
| `attention`                                         | `f(settings)`          |
| `self_attention`, `cross_attention`, `feed_forward` | `f(settings)`          |
| `encoder`                                           | `f(settings, parts)`   |
| `decoder`                                           | `f(settings, parts)`   |
| `frontend`                                          | `f(settings, inputs)`  |
| `head`                                              | `f(settings, outputs)` |

`settings` is the `ModelSettings`, and `parts[component_type][name]` is any other factory. `inputs`
and `outputs` are a vocabulary size or, for real values, the number of features per step.

A factory that has one of these parameters also receives it: `horizon`, of a forecast (encoder and
decoder); `parts` (front end, head and sublayers); `layer_index` (sublayers); `head`, the module
(front end); and `frontend`, the name of the data's default front end (head).
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from seq2seq_jax.config import ModelSettings, Settings
from seq2seq_jax.errors import UserError, build_choice_error
from seq2seq_jax.marks import NUM_SPECIAL_TOKENS
from seq2seq_jax.models import (
    attention,
    cells,
    classification,
    frontends,
    rnn,
    sublayers,
    transformer,
)
from seq2seq_jax.models.base import copy_with_dtype
from seq2seq_jax.models.capabilities import ModelCost, estimate_cost
from seq2seq_jax.models.convolutions import ConvolutionalEncoder, ImageFrontend, VideoFrontend
from seq2seq_jax.models.ctc import CTCHead
from seq2seq_jax.models.edit_transducer import EditHead
from seq2seq_jax.models.heads import CopyHead, RealHead, TokenHead
from seq2seq_jax.models.layers import Embed, ScaledEmbed
from seq2seq_jax.models.multi_head import MultiHeadAttention
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.models.tide import DenseEncoder, DirectDecoder
from seq2seq_jax.models.transformer_options import TransformerOptions
from seq2seq_jax.user_code import bind_accepted_kwargs

Factory = Callable[..., Any]
ComponentFactories = Mapping[str, Mapping[str, Factory]]  # By component type, then by name.

# The built-in heads that `model.head` may select, by the name of the data's default head.
ALTERNATIVE_HEADS = {"token": ("edit", "ctc")}
# The component types inside a Transformer layer, and the name of each one's built-in factory.
SUBLAYER_TYPES = ("self_attention", "cross_attention", "feed_forward")
STANDARD_SUBLAYER = "standard"


def build_model(
    settings: ModelSettings,
    input_size: int,
    output_size: int,
    custom_factories: ComponentFactories,
    frontend: str = "token",
    head: str = "token",
    horizon: int = 1,
) -> Seq2Seq:
    """Returns the model that `settings` describes.

    Args:
        settings: The architecture, with the name of each component.
        input_size: The source's vocabulary size, or its number of features per step.
        output_size: The same for the target.
        custom_factories: The experiment's `parts`.
        frontend: The built-in front end for the data, unless `settings.frontend` names another.
        head: The built-in head for the data, unless `settings.head` names another.
        horizon: The number of steps in a forecast.

    Raises:
        UserError: If a name is unknown, or the settings are inconsistent.
    """
    factories = _merge_factories(custom_factories)
    selected = _select_factories(settings, factories, custom_factories, frontend, head)

    # Later factories learn from the settings that a component is absent, whatever its name was.
    encoder = bind_accepted_kwargs(selected["encoder"], horizon=horizon)(settings, factories)
    if encoder is None and settings.encoder != "none":
        settings = dataclasses.replace(settings, encoder="none")
    decoder = bind_accepted_kwargs(selected["decoder"], horizon=horizon)(settings, factories)
    if isinstance(decoder, classification.NoDecoder) and settings.decoder != "none":
        settings = dataclasses.replace(settings, decoder="none")

    build_head = bind_accepted_kwargs(selected["head"], parts=factories, frontend=frontend)
    head_module = build_head(settings, output_size)
    if encoder is None:
        return Seq2Seq(frontend=None, encoder=None, decoder=decoder, head=head_module)
    build_frontend = bind_accepted_kwargs(selected["frontend"], parts=factories, head=head_module)
    return Seq2Seq(build_frontend(settings, input_size), encoder, decoder, head_module)


def build_placeholder_model(
    settings: ModelSettings, custom_factories: ComponentFactories
) -> Seq2Seq:
    """Returns the model with tiny vocabularies, to inspect before any data has been read."""
    vocabulary_size = 2 * NUM_SPECIAL_TOKENS
    return build_model(settings, vocabulary_size, vocabulary_size, custom_factories)


def apply_precision(model: Seq2Seq, settings: Settings) -> Seq2Seq:
    """Returns `model` with the compute dtype of `train.precision`. Its parameters stay the same."""
    precision = settings.train.precision
    return model if precision == "float32" else copy_with_dtype(model, jnp.dtype(precision))


def estimate_model_cost(model: Seq2Seq, settings: ModelSettings) -> ModelCost:
    """Returns the cost of `model`, which was built from `settings`."""
    layer_counts = (settings.encoder_layers, settings.decoder_layers)
    return estimate_cost(model, settings.hidden, layer_counts)


def get_custom_components(
    settings: ModelSettings, custom_factories: ComponentFactories
) -> dict[str, str]:
    """Returns the name of each custom component that `settings` selects, by component type."""
    return {
        component_type: getattr(settings, component_type)
        for component_type, factories in custom_factories.items()
        if getattr(settings, component_type) in factories
    }


def _merge_factories(custom_factories: ComponentFactories) -> ComponentFactories:
    """Returns the built-in factories, updated with the custom ones."""
    unknown_types = sorted(custom_factories.keys() - BUILTIN_FACTORIES.keys())
    if unknown_types:
        raise build_choice_error(
            "component type in the experiment's parts", unknown_types[0], BUILTIN_FACTORIES
        )
    return {
        component_type: {**builtin_factories, **custom_factories.get(component_type, {})}
        for component_type, builtin_factories in BUILTIN_FACTORIES.items()
    }


def _select_factories(
    settings: ModelSettings,
    factories: ComponentFactories,
    custom_factories: ComponentFactories,
    default_frontend: str,
    default_head: str,
) -> dict[str, Factory]:
    """Returns the factory that `settings` selects for each component type."""
    if default_head == "token" and (settings.head == "edit" or settings.feature_set):
        default_frontend = "features"
    default_names = {"frontend": default_frontend, "head": default_head}
    # The data determines which built-in front ends and heads are valid.
    alternative_heads = {
        name: BUILTIN_FACTORIES["head"][name] for name in ALTERNATIVE_HEADS.get(default_head, ())
    }
    selectable = {
        **factories,
        "frontend": custom_factories.get("frontend", {}),
        "head": {**alternative_heads, **custom_factories.get("head", {})},
    }
    selected = {}
    for component_type, choices in selectable.items():
        name = getattr(settings, component_type)
        if component_type in SUBLAYER_TYPES and not isinstance(name, str):
            continue
        if name is None:
            name = default_names[component_type]
            selected[component_type] = BUILTIN_FACTORIES[component_type][name]
        elif name in choices:
            selected[component_type] = choices[name]
        else:
            valid_names = ["auto", *choices] if component_type in default_names else list(choices)
            raise build_choice_error(f"model.{component_type}", name, valid_names)
    return selected


# RNNs.


def _get_rnn_args(settings: ModelSettings, parts: ComponentFactories) -> dict[str, Any]:
    return {
        "features": settings.hidden,
        "cell": parts["cell"][settings.cell],
        "dropout": _get_dropout(settings),
        "residual": settings.residual,
        "layer_norm": settings.layer_norm,
    }


def _build_rnn_encoder(settings: ModelSettings, parts: ComponentFactories) -> rnn.RNNEncoder:
    if settings.bidirectional and settings.reverse_source:
        raise UserError("model.reverse_source=true requires --set model.bidirectional=false")
    if settings.bidirectional and settings.hidden % 2:
        raise UserError(f"model.hidden={settings.hidden} must be even in a bidirectional encoder")
    if settings.pyramid > settings.encoder_layers:
        raise UserError(
            f"model.pyramid={settings.pyramid} must be at most "
            f"model.encoder_layers={settings.encoder_layers}"
        )
    direction: rnn.Direction = "forward"
    if settings.bidirectional:
        direction = "both"
    elif settings.reverse_source:
        direction = "backward"
    return rnn.RNNEncoder(
        **_get_rnn_args(settings, parts),
        layers=settings.encoder_layers,
        direction=direction,
        pyramid=settings.pyramid,
    )


def _get_rnn_decoder_args(settings: ModelSettings, parts: ComponentFactories) -> dict[str, Any]:
    bridge = False if settings.encoder == "none" else settings.bridge
    return _get_rnn_args(settings, parts) | {"layers": settings.decoder_layers, "bridge": bridge}


def _make_rnn_decoder_factory(decoder_class: type[rnn.RNNDecoder]) -> Factory:
    def build_decoder(settings: ModelSettings, parts: ComponentFactories) -> rnn.RNNDecoder:
        return decoder_class(**_get_rnn_decoder_args(settings, parts))

    return build_decoder


def _build_attention_decoder(
    settings: ModelSettings, parts: ComponentFactories
) -> rnn.AttentionDecoder:
    return rnn.AttentionDecoder(
        **_get_rnn_decoder_args(settings, parts),
        attention=parts["attention"][settings.attention](settings),
        input_feeding=settings.input_feeding,
    )


def _build_multi_head_attention(settings: ModelSettings) -> MultiHeadAttention:
    _validate_head_count(settings)
    return MultiHeadAttention(settings.hidden, settings.heads)


# Transformers.


def _validate_head_count(settings: ModelSettings) -> None:
    if settings.hidden % settings.heads:
        raise UserError(
            f"model.hidden={settings.hidden} must be divisible by model.heads={settings.heads}"
        )


def _validate_transformer_settings(settings: ModelSettings) -> None:
    if settings.head_width:
        head_dim = settings.head_width
        head_dim_settings = f"model.head_width={head_dim}"
    else:
        _validate_head_count(settings)
        head_dim = settings.hidden // settings.heads
        head_dim_settings = (
            f"model.hidden={settings.hidden} / model.heads={settings.heads} = {head_dim}"
        )
    if settings.kv_heads and settings.heads % settings.kv_heads:
        raise UserError(
            f"model.heads={settings.heads} must be divisible by model.kv_heads={settings.kv_heads}"
        )
    if settings.positions == "rotary" and head_dim % 2:
        raise UserError(
            f"model.positions=rotary requires an even head dimension, but {head_dim_settings}"
        )
    is_relative = settings.positions == "relative"
    if is_relative and settings.relative_reach <= settings.relative_buckets // 2:
        raise UserError(
            f"model.relative_reach={settings.relative_reach} must exceed half of "
            f"model.relative_buckets={settings.relative_buckets}"
        )


def _get_transformer_options(settings: ModelSettings) -> TransformerOptions:
    option_fields = dataclasses.fields(TransformerOptions)
    return TransformerOptions(
        **{field.name: getattr(settings, field.name) for field in option_fields}
    )


def _get_transformer_args(settings: ModelSettings, parts: ComponentFactories) -> dict[str, Any]:
    custom_feed_forward = _bind_sublayer_factory("feed_forward", settings, parts)
    return {
        "features": settings.hidden,
        "heads": settings.heads,
        "feed_forward": custom_feed_forward or settings.feed_forward,
        "self_attention": _bind_sublayer_factory("self_attention", settings, parts),
        "positions": settings.positions,
        "dropout": _get_dropout(settings),
        "family": _get_transformer_options(settings),
    }


def _bind_sublayer_factory(
    component_type: str, settings: ModelSettings, parts: ComponentFactories
) -> transformer.SublayerFactory | None:
    """Returns the factory that a setting names, if any, as a function of the layer index."""
    name = getattr(settings, component_type)
    if not isinstance(name, str):
        return None

    def build_sublayer(settings: ModelSettings, layer_index: int) -> sublayers.Sublayer:
        factory = parts[component_type][name]
        sublayer = bind_accepted_kwargs(factory, parts=parts, layer_index=layer_index)(settings)
        if not isinstance(sublayer, sublayers.Sublayer):
            raise UserError(
                f"the factory of model.{component_type}={name} must return a "
                f"seq2seq_jax.Sublayer, not {type(sublayer).__name__}"
            )
        return sublayer

    # This call shows which settings the factory reads. Keeping `settings` itself would count as
    # reading them all (see training/settings_validation.py).
    build_sublayer(settings, layer_index=0)
    return functools.partial(build_sublayer, copy.copy(settings))


def _build_self_attention(settings: ModelSettings) -> sublayers.SelfAttention:
    options = _get_transformer_options(settings)
    is_rotary = settings.positions == "rotary"
    return sublayers.SelfAttention(settings.hidden, settings.heads, options, rotary=is_rotary)


def _build_cross_attention(settings: ModelSettings) -> sublayers.CrossAttention:
    return sublayers.CrossAttention(
        settings.hidden, settings.heads, _get_transformer_options(settings)
    )


def _build_feed_forward(settings: ModelSettings) -> sublayers.FeedForward:
    hidden_features = None if isinstance(settings.feed_forward, str) else settings.feed_forward
    return sublayers.FeedForward(
        settings.hidden, hidden_features, _get_transformer_options(settings)
    )


def _build_transformer_encoder(
    settings: ModelSettings, parts: ComponentFactories
) -> transformer.TransformerEncoder:
    _validate_transformer_settings(settings)
    source_positions, _ = settings.learned_positions
    return transformer.TransformerEncoder(
        **_get_transformer_args(settings, parts),
        layers=settings.encoder_layers,
        learned_positions=source_positions,
    )


def _build_direct_decoder(
    settings: ModelSettings, parts: ComponentFactories, horizon: int = 1
) -> DirectDecoder:
    return DirectDecoder(horizon)


def _build_transformer_decoder(
    settings: ModelSettings, parts: ComponentFactories
) -> transformer.TransformerDecoder:
    _validate_transformer_settings(settings)
    _, target_positions = settings.learned_positions
    reads_memory = settings.encoder != "none"
    return transformer.TransformerDecoder(
        **_get_transformer_args(settings, parts),
        cross_attention=_bind_sublayer_factory("cross_attention", settings, parts)
        if reads_memory
        else None,
        layers=settings.decoder_layers,
        learned_positions=target_positions,
        span=settings.span or None,
        reads_memory=reads_memory,
    )


# Other encoders and decoders.


def _build_convolutional_encoder(
    settings: ModelSettings, parts: ComponentFactories
) -> ConvolutionalEncoder:
    return ConvolutionalEncoder(
        settings.hidden, layers=settings.encoder_layers, dropout=_get_dropout(settings)
    )


def _build_dense_encoder(
    settings: ModelSettings, parts: ComponentFactories, horizon: int = 1
) -> DenseEncoder:
    return DenseEncoder(
        settings.hidden, horizon, layers=settings.encoder_layers, dropout=_get_dropout(settings)
    )


# Front ends and heads.


def _build_embedding(settings: ModelSettings, vocabulary_size: int) -> nn.Embed:
    if settings.scale_embeddings:
        return ScaledEmbed(vocabulary_size, settings.embedding)
    return Embed(vocabulary_size, settings.embedding, embedding_init=nn.initializers.normal(1.0))


def _get_source_embedding(settings: ModelSettings, size: int, head: nn.Module | None) -> nn.Embed:
    if not settings.share_embeddings:
        return _build_embedding(settings, size)
    if head is None:
        raise ValueError("with model.share_embeddings=true, a front end's factory requires head=")
    embedding: nn.Embed = head.embedding
    return embedding


def _build_token_frontend(
    settings: ModelSettings, inputs: int, head: nn.Module | None = None
) -> frontends.TokenFrontend:
    return frontends.TokenFrontend(_get_source_embedding(settings, inputs, head))


def _build_feature_frontend(
    settings: ModelSettings, inputs: int, head: nn.Module | None = None
) -> frontends.FeatureFrontend:
    embedding = _get_source_embedding(settings, inputs, head)
    return frontends.FeatureFrontend(embedding, masking=settings.masking)


def _build_frame_frontend(settings: ModelSettings, inputs: int) -> frontends.FrameFrontend:
    return frontends.FrameFrontend(settings.embedding, masking=settings.masking)


def _build_whisper_frontend(settings: ModelSettings, inputs: int) -> frontends.WhisperFrontend:
    source_positions, _ = settings.learned_positions
    return frontends.WhisperFrontend(settings.embedding, source_positions, masking=settings.masking)


def _get_token_head_args(settings: ModelSettings, vocabulary_size: int) -> dict[str, Any]:
    return {
        "embedding": _build_embedding(settings, vocabulary_size),
        "deep_output": settings.deep_output,
        "tied": settings.tie_output,
        "dropout": _get_dropout(settings),
    }


def _build_token_head(settings: ModelSettings, outputs: int) -> TokenHead:
    head_class = CopyHead if settings.copy else TokenHead
    return head_class(**_get_token_head_args(settings, outputs))


def _build_ctc_head(settings: ModelSettings, outputs: int, frontend: str = "token") -> CTCHead:
    return CTCHead(
        **_get_token_head_args(settings, outputs),
        weight=1 if settings.decoder == "none" else settings.ctc_weight,
        upsample=settings.upsample,
        backwards=settings.backwards and frontend != "token",  # The tokenizer reverses a text.
    )


def _build_edit_head(settings: ModelSettings, outputs: int) -> EditHead:
    return EditHead(
        _build_embedding(settings, outputs),
        features=settings.hidden,
        dropout=_get_dropout(settings),
        masking=settings.masking,
        keeps_unknown=settings.copy,
    )


def _build_real_head(settings: ModelSettings, outputs: int) -> RealHead:
    return RealHead(
        outputs,
        features=settings.embedding,
        gaussian=settings.output == "gaussian",
        dropout=_get_dropout(settings),
    )


def _get_dropout(settings: ModelSettings) -> float:
    """Returns the dropout rate. It is None until training has resolved `model.dropout=auto`."""
    return settings.dropout or 0.0


BUILTIN_FACTORIES: ComponentFactories = {
    "cell": {
        "rnn": cells.RNNCell,
        "gru": cells.GRUCell,
        "lstm": cells.LSTMCell,
        "min_gru": cells.MinGRUCell,
    },
    "encoder": {
        "rnn": _build_rnn_encoder,
        "convolutional": _build_convolutional_encoder,
        "transformer": _build_transformer_encoder,
        "dense": _build_dense_encoder,
        "none": lambda settings, parts: None,
    },
    "decoder": {
        "plain": _make_rnn_decoder_factory(rnn.RNNDecoder),
        "context": _make_rnn_decoder_factory(rnn.ContextDecoder),
        "repeat": _make_rnn_decoder_factory(rnn.RepeatDecoder),
        "attention": _build_attention_decoder,
        "transformer": _build_transformer_decoder,
        "direct": _build_direct_decoder,
        "tagger": lambda settings, parts: classification.Tagger(),
        "classifier": lambda settings, parts: classification.Classifier(),
        "none": lambda settings, parts: classification.NoDecoder(),
    },
    "attention": {
        "additive": lambda settings: attention.AdditiveAttention(settings.hidden),
        "convolutional": lambda settings: attention.ConvolutionalAttention(settings.hidden),
        "coverage": lambda settings: attention.CoverageAttention(settings.hidden),
        "dot": lambda settings: attention.DotAttention(),
        "scaled_dot": lambda settings: attention.DotAttention(scaled=True),
        "general": lambda settings: attention.GeneralAttention(settings.hidden),
        "location": lambda settings: attention.LocationAttention(settings.hidden),
        "multi_head": _build_multi_head_attention,
    },
    "self_attention": {STANDARD_SUBLAYER: _build_self_attention},
    "cross_attention": {STANDARD_SUBLAYER: _build_cross_attention},
    "feed_forward": {STANDARD_SUBLAYER: _build_feed_forward},
    "frontend": {
        "token": _build_token_frontend,
        "features": _build_feature_frontend,
        "frame": _build_frame_frontend,
        "whisper": _build_whisper_frontend,
        "image": lambda settings, inputs: ImageFrontend(settings.embedding, settings.channels),
        "video": lambda settings, inputs: VideoFrontend(settings.embedding, settings.channels),
    },
    "head": {
        "token": _build_token_head,
        "edit": _build_edit_head,
        "ctc": _build_ctc_head,
        "real": _build_real_head,
    },
}
