"""The options that turn the one Transformer into T5, BART, Marian or Whisper."""

import dataclasses
from typing import Literal

from seq2seq_jax.errors import validate_choice

Norm = Literal["layer", "rms"]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]


@dataclasses.dataclass(frozen=True)
class TransformerOptions:
    """The options that distinguish Transformer architectures. Each is also a `model.` setting.

    Attributes:
        norm: `"layer"` for LayerNorm, or `"rms"` for RMSNorm (Zhang and Sennrich 2019).
        norm_epsilon: The constant that the normalization adds to the variance.
        norm_first: True for pre-norm (Xiong et al. 2020), which normalizes each sublayer's input
            and the last layer's output. False for post-norm, which normalizes each residual sum.
        norm_input: Whether to also normalize the first layer's input.
        activation: `"relu"`, `"gelu"`, `"gelu_tanh"` or `"silu"`.
        gated: Whether the feed-forward block is a gated linear unit (Shazeer 2020).
        biases: Whether the dense layers have biases.
        head_width: The head dimension. It defaults to `features / heads`.
        scale_attention: Whether to divide the scores by the square root of the head dimension.
        relative_buckets: The number of distance buckets, for relative positions.
        relative_reach: The maximum distance, for relative positions. All greater distances share
            its bucket.
        adapters: The LoRA rank of each dense layer, or 0 for no LoRA.
        kv_heads: The number of key and value heads, for grouped-query attention (Ainslie et al.
            2023). It must divide `heads`, which is the default.
        attention_dropout: The dropout rate of the attention weights.
    """

    norm: Norm = "layer"
    norm_epsilon: float = 1e-6
    norm_first: bool = True
    norm_input: bool = False
    activation: Activation = "relu"
    gated: bool = False
    biases: bool = True
    head_width: int | None = None
    scale_attention: bool = True
    relative_buckets: int = 32
    relative_reach: int = 128
    adapters: int = 0
    kv_heads: int | None = None
    attention_dropout: float = 0.0

    def __post_init__(self) -> None:
        validate_choice("norm", self.norm, Norm)
        validate_choice("activation", self.activation, Activation)
