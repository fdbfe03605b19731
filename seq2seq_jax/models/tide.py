"""An encoder and a decoder that forecast a whole horizon at once, after TiDE (Das et al. 2023).

Their source has a fixed length. Its last `horizon` rows hold the covariates of the future steps.
"""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.models.base import (
    BaseModule,
    Decoder,
    Memory,
    ProjectedSequence,
    ProjectedStep,
    Reading,
    zero_padding,
)
from seq2seq_jax.models.layers import Dropout

STEP_FEATURES = 8  # The size of each future step's vector: TiDE's decoder output dimension.
TEMPORAL_HIDDEN_FEATURES = 32  # The hidden size of TiDE's temporal decoder.


class DenseEncoder(BaseModule):
    """A residual MLP over the flattened source. Its memory has one position per future step.

    Attributes:
        features: The hidden size.
        horizon: The number of steps to forecast, which are the source's last rows.
        layers: The number of residual blocks.
        dropout: The dropout rate inside each block.
    """

    features: int
    horizon: int
    layers: int = 1
    dropout: float = 0.0

    @nn.compact
    def __call__(
        self,
        xs: Float[Array, "batch source input"],
        mask: Bool[Array, "batch source"],
        train: bool = False,
    ) -> Memory:
        """Returns the memory of the vectors `xs`. `mask` is false at padding."""
        batch_size = xs.shape[0]
        dropout = Dropout(self.dropout, deterministic=not train)
        x = self.make_dense(self.features)(zero_padding(xs, mask).reshape(batch_size, -1))
        for _ in range(self.layers):
            hidden = nn.relu(self.make_dense(self.features)(self.make_layer_norm()(x)))
            x += self.make_dense(self.features)(dropout(hidden))
        context = self.make_layer_norm()(x)

        steps = self.make_dense(self.horizon * STEP_FEATURES)(context)
        steps = steps.reshape(batch_size, self.horizon, STEP_FEATURES)
        # Each step also receives its own covariates, so all steps share the effect of a holiday.
        steps = jnp.concatenate([steps, xs[:, -self.horizon :]], axis=-1)
        hidden = nn.relu(self.make_dense(TEMPORAL_HIDDEN_FEATURES)(steps))
        vectors = jnp.concatenate([steps, hidden], axis=-1)
        return Memory(vectors, mask[:, -self.horizon :], context)


class DirectDecoder(Decoder):
    """Passes the memory's last positions to the head, one per step. Outputs are never fed back.

    Attributes:
        horizon: The number of steps.
    """

    horizon: int
    feedback: ClassVar[bool] = False

    def start(self, memory: Memory, max_len: int, train: bool = False) -> tuple[PyTree, PyTree]:
        step_counts = jnp.zeros(memory.mask.shape[0], jnp.int32)
        return memory.vectors[:, -self.horizon :], step_counts

    def recur(
        self, constants: PyTree, state: PyTree, projected: ProjectedStep
    ) -> tuple[PyTree, Reading]:
        return self._unroll_one_step(constants, state, projected)

    def unroll(
        self, constants: PyTree, state: PyTree, projected: ProjectedSequence, train: bool = False
    ) -> tuple[PyTree, Reading]:
        step_counts = state
        length = projected.shape[1]
        positions = step_counts[:, None] + jnp.arange(length)[None]
        vectors = jnp.take_along_axis(constants, positions[..., None], axis=1, mode="clip")
        return step_counts + length, Reading(vectors)
