"""Each supported architecture, as settings of our one Transformer and a table of weight names."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from seq2seq_jax.errors import UserError, build_choice_error
from seq2seq_jax.pretrained.checkpoint import ModelConfig

# The values of fields of `ModelSettings`, by field name.
ModelOverrides = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """What the checkpoints of one `model_type` have in common.

    Attributes:
        convert_config: Returns the model settings for a config.json.
        weight_names: The checkpoint's name for each component of our parameter paths. A component
            that is not listed keeps its name, and one that maps to "" is dropped. A name may have
            these placeholders: `{layer}` is the layer's index, `{mlp_index}` is the index of the
            MLP among its layer's sublayers, and `{gate_suffix}` is "_0" if the MLP is gated.
        unused_weights: Regular expressions for the checkpoint's weights that affect no output.
        position_offset: The row of the learned position embedding that the first token uses.
        learning_rate: The default for fine-tuning.
        metrics: The defaults for fine-tuning.
    """

    convert_config: Callable[[ModelConfig], ModelOverrides]
    weight_names: Mapping[str, str]
    unused_weights: tuple[str, ...] = ()
    position_offset: int = 0
    learning_rate: float
    metrics: tuple[str, ...] = ("chrf", "exact_match")

    def get_weight_name(self, parameter_path: str, is_gated: bool) -> str:
        """Returns the checkpoint's name for one of our parameters.

        For BART, "encoder/stack_3/mlp_in/kernel" gives "encoder.layers.3.fc1.weight".
        """
        layer_index = None
        names = []
        for component in parameter_path.split("/"):
            if match := re.fullmatch(r"stack_(\d+)", component):
                layer_index = match[1]
                names.append(self.weight_names["stack"])
            else:
                names.append(self.weight_names.get(component, component))
        template = ".".join(name for name in names if name)
        return template.format(
            layer=layer_index,
            mlp_index=2 if parameter_path.startswith("decoder") else 1,
            gate_suffix="_0" if is_gated else "",
        )

    def is_unused_weight(self, weight_name: str) -> bool:
        return any(re.fullmatch(pattern, weight_name) for pattern in self.unused_weights)


_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight"}
_T5_WEIGHT_NAMES = {
    **_LEAF_NAMES,
    "stack": "block.{layer}",
    "self_attention": "layer.0.SelfAttention",
    "cross_attention": "layer.1.EncDecAttention",
    "query": "q",
    "key": "k",
    "value": "v",
    "output": "o",
    "mlp_in": "layer.{mlp_index}.DenseReluDense.wi{gate_suffix}",
    "gate": "layer.{mlp_index}.DenseReluDense.wi_1",
    "mlp_out": "layer.{mlp_index}.DenseReluDense.wo",
    "norms_0": "layer.0.layer_norm",
    "norms_1": "layer.1.layer_norm",
    "norms_2": "layer.{mlp_index}.layer_norm",
    "norm": "final_layer_norm",
    "relative_position_bias": "block.0.layer.0.SelfAttention.relative_attention_bias",
}
# Marian and Whisper use these names too.
_BART_WEIGHT_NAMES = {
    **_LEAF_NAMES,
    "stack": "layers.{layer}",
    "self_attention": "self_attn",
    "cross_attention": "encoder_attn",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "output": "out_proj",
    "mlp_in": "fc1",
    "mlp_out": "fc2",
    "norms_0": "self_attn_layer_norm",
    "norms_1": "encoder_attn_layer_norm",
    "norms_2": "final_layer_norm",
    "norm": "layer_norm",
    "input_norm": "layernorm_embedding",
    "position_embedding": "embed_positions",
    "table": "",
    "frontend": "encoder",
}
# A key bias adds one constant to all the scores of a query, which the softmax cancels.
_KEY_BIAS = r".*k_proj\.bias"

# Our name for each of Transformers' activations.
_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_python": "gelu",
}


def _convert_t5_config(config: ModelConfig) -> ModelOverrides:
    is_mt5 = config["model_type"] == "mt5"
    mlp_type = config.get("feed_forward_proj", "gated-gelu" if is_mt5 else "relu")
    default_activation = "gelu_new" if mlp_type == "gated-gelu" else mlp_type.split("-")[-1]
    scales_output = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
    return {
        "encoder_layers": config["num_layers"],
        "decoder_layers": config.get("num_decoder_layers") or config["num_layers"],
        "heads": config["num_heads"],
        "head_width": config["d_kv"],
        "feed_forward": config["d_ff"],
        "activation": _convert_activation(config.get("dense_act_fn", default_activation)),
        "gated": config.get("is_gated_act", mlp_type.startswith("gated-")),
        "positions": "relative",
        "relative_buckets": config.get("relative_attention_num_buckets", 32),
        "relative_reach": config.get("relative_attention_max_distance", 128),
        "norm": "rms",
        "norm_epsilon": config.get("layer_norm_epsilon", 1e-6),
        "biases": False,
        "scale_attention": False,
        "tie_output": "scaled" if scales_output and not is_mt5 else "plain",
        "dropout": config.get("dropout_rate", 0.1),
    }


def _convert_bart_config(config: ModelConfig) -> ModelOverrides:
    position_count = config["max_position_embeddings"]
    return _convert_bart_fields(config) | {
        "norm_input": True,
        "learned_positions": (position_count, position_count),
    }


def _convert_marian_config(config: ModelConfig) -> ModelOverrides:
    return _convert_bart_fields(config) | {
        "positions": "sinusoidal",
        "share_embeddings": config.get("share_encoder_decoder_embeddings", True),
    }


def _convert_whisper_config(config: ModelConfig) -> ModelOverrides:
    return _convert_bart_fields(config) | {
        "norm_first": True,
        "learned_positions": (config["max_source_positions"], config["max_target_positions"]),
        "share_embeddings": False,
        # Transformers' Whisper ignores `scale_embedding`.
        "scale_embeddings": False,
        "tie_output": "plain",
    }


def _convert_bart_fields(config: ModelConfig) -> ModelOverrides:
    """Returns the settings for the fields that BART, Marian and Whisper share."""
    for name in ("attention_heads", "ffn_dim"):
        encoder_value = config[f"encoder_{name}"]
        decoder_value = config[f"decoder_{name}"]
        if encoder_value != decoder_value:
            raise UserError(
                f"the checkpoint's encoder_{name}={encoder_value} and "
                f"decoder_{name}={decoder_value} must be equal"
            )
    scales_embeddings = config.get("scale_embedding", False)
    return {
        "encoder_layers": config["encoder_layers"],
        "decoder_layers": config["decoder_layers"],
        "heads": config["encoder_attention_heads"],
        "feed_forward": config["encoder_ffn_dim"],
        "activation": _convert_activation(config.get("activation_function", "gelu")),
        "positions": "learned",
        "norm_epsilon": 1e-5,
        "norm_first": False,
        "scale_embeddings": scales_embeddings,
        # Our tied output uses the scaled embedding, so it must divide by that scale.
        "tie_output": "scaled" if scales_embeddings else "plain",
        "dropout": config.get("dropout", 0.1),
    }


def _convert_activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise build_choice_error("activation in the checkpoint", name, _ACTIVATIONS)
    return _ACTIVATIONS[name]


_T5 = Family(
    convert_config=_convert_t5_config,
    weight_names=_T5_WEIGHT_NAMES,
    unused_weights=(r".*EncDecAttention\.relative_attention_bias\.weight",),
    learning_rate=3e-4,
)
# By the `model_type` in config.json.
FAMILIES = {
    "t5": _T5,
    "mt5": _T5,
    "bart": Family(
        convert_config=_convert_bart_config,
        weight_names=_BART_WEIGHT_NAMES,
        unused_weights=(_KEY_BIAS, r"\w+\.version"),
        position_offset=2,
        learning_rate=5e-5,
    ),
    "marian": Family(
        convert_config=_convert_marian_config,
        weight_names=_BART_WEIGHT_NAMES,
        # Its saved position embeddings equal our sinusoids.
        unused_weights=(_KEY_BIAS, r".*embed_positions\.weight"),
        learning_rate=5e-5,
        metrics=("bleu", "chrf"),
    ),
    "whisper": Family(
        convert_config=_convert_whisper_config,
        weight_names=_BART_WEIGHT_NAMES,
        learning_rate=3e-5,
        metrics=("word_error_rate", "exact_match"),
    ),
}


def get_family(config: ModelConfig) -> Family:
    """Returns the family of a checkpoint, or raises `UserError` if it is not supported."""
    model_type = config.get("model_type")
    if model_type not in FAMILIES:
        raise UserError(
            f"cannot import the architecture {model_type!r}; model_type must be one of: "
            f"{', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]
