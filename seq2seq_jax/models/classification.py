"""Decoders that generate nothing: they pass vectors of the memory to the head, to be labelled."""

from typing import ClassVar

import jax.numpy as jnp

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.models.base import Decoder, Memory, ProjectedStep, Reading


class Tagger(Decoder):
    """Sequence tagging: one label per source token, from that token's vector. It has no options."""

    feedback: ClassVar[bool] = False

    @staticmethod
    def output_length(source_length: int) -> int:
        return source_length

    def start(self, memory: Memory, max_len: int, train: bool = False) -> tuple[PyTree, PyTree]:
        positions = jnp.zeros(memory.mask.shape[0], jnp.int32)
        return memory.vectors, positions

    def recur(
        self, constants: PyTree, state: PyTree, projected: ProjectedStep
    ) -> tuple[PyTree, Reading]:
        positions = state
        # Steps beyond the source are padding. Clipping keeps their outputs finite.
        vectors = jnp.take_along_axis(constants, positions[:, None, None], axis=1, mode="clip")
        return positions + 1, Reading(vectors[:, 0])


class Classifier(Decoder):
    """Classification: one label, from the context vector and the max-pooled memory.

    Max pooling follows Conneau et al. (2017). It has no options.
    """

    feedback: ClassVar[bool] = False

    @staticmethod
    def output_length(source_length: int) -> int:
        return 1

    def start(self, memory: Memory, max_len: int, train: bool = False) -> tuple[PyTree, PyTree]:
        # The gradient of `max` compares each value with the maximum. XLA may recompute the values
        # with other rounding, which silently drops that gradient, so select by index instead.
        masked_vectors = jnp.where(memory.mask[..., None], memory.vectors, -jnp.inf)
        max_indices = masked_vectors.argmax(axis=1, keepdims=True)
        is_max = jnp.arange(masked_vectors.shape[1])[None, :, None] == max_indices
        pooled = jnp.where(is_max, memory.vectors, 0).sum(axis=1)
        pooled = jnp.where(memory.mask.any(axis=1, keepdims=True), pooled, 0)
        return jnp.concatenate([memory.context, pooled], axis=-1), ()

    def recur(
        self, constants: PyTree, state: PyTree, projected: ProjectedStep
    ) -> tuple[PyTree, Reading]:
        return state, Reading(features=constants)


class NoDecoder(Decoder):
    """The placeholder decoder for a head that reads the memory itself. It has no options."""

    feedback: ClassVar[bool] = False

    @property
    def reads_memory(self) -> bool:
        return False

    def start(self, memory: Memory, max_len: int, train: bool = False) -> tuple[PyTree, PyTree]:
        return (), ()

    def recur(
        self, constants: PyTree, state: PyTree, projected: ProjectedStep
    ) -> tuple[PyTree, Reading]:
        return state, Reading(features=projected)
