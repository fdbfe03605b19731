"""LoRA, or low-rank adaptation (Hu et al. 2022): a trainable update to a frozen layer."""

import flax.linen as nn
from jaxtyping import Array, Float

from seq2seq_jax.models.base import BaseModule
from seq2seq_jax.models.layers import Dense

LORA_MODULE_NAME = "adapter"  # The path component above every LoRA parameter.
LORA_ALPHA = 16


class LoRA(BaseModule):
    """The update `(alpha / rank) B A x`. It is initially zero, because `B` is.

    The scale lets one learning rate serve every rank.
    """

    features: int
    rank: int

    @nn.compact
    def __call__(self, x: Float[Array, "*leading input"]) -> Float[Array, "*leading features"]:
        down = self.make_dense(self.rank, use_bias=False, name="down")
        up = self.make_dense(
            self.features, use_bias=False, kernel_init=nn.initializers.zeros, name="up"
        )
        return up(down(x) * (LORA_ALPHA / self.rank))


class LoRADense(Dense):
    """A `Dense` layer, with the same parameter paths, plus a LoRA update if `rank` is not 0."""

    rank: int = 0

    @nn.compact
    def __call__(self, inputs: Float[Array, "*leading input"]) -> Float[Array, "*leading features"]:
        outputs = super().__call__(inputs)
        if not self.rank:
            return outputs
        lora = LoRA(
            self.features,
            self.rank,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            name=LORA_MODULE_NAME,
        )
        return outputs + lora(inputs)
