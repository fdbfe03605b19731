"""Estimates a model's cost from what its modules declare, and never from a component's name."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import flax.linen as nn

from seq2seq_jax.models.base import list_modules
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.models.transformer import TransformerStack

SMALL_MODEL_PARAMETERS = 5_000_000
# A Transformer layer has 4 square attention matrices, and a feed-forward block as large as 8.
SQUARE_MATRICES_PER_LAYER = 12


class ModelCost(NamedTuple):
    """How a model's memory and time scale, which decides how its batches are formed.

    Attributes:
        has_self_attention: Whether memory grows with the square of each side's length.
        relative_time: The time of one position, relative to a small model. It is at least 1.
    """

    has_self_attention: bool
    relative_time: float

    @property
    def is_large(self) -> bool:
        return self.relative_time > 1


def iterate_modules(module: nn.Module | None) -> Iterator[nn.Module]:
    """Yields `module`, then the modules that its constructor was given, recursively."""
    if module is None:
        return
    yield module
    for field in dataclasses.fields(module):
        if field.name == "parent":
            continue
        for submodule in list_modules(getattr(module, field.name)):
            yield from iterate_modules(submodule)


def estimate_cost(model: Seq2Seq, hidden_size: int, layer_counts: tuple[int, int]) -> ModelCost:
    """Returns the cost of `model`.

    Args:
        model: Any of its modules may declare `has_self_attention = True`.
        hidden_size: The hidden size, for a model that contains no `TransformerStack`.
        layer_counts: The layers of the encoder and of the decoder, for a side without a stack.
    """
    modules = iterate_modules(model)
    if not any(getattr(module, "has_self_attention", False) for module in modules):
        return ModelCost(has_self_attention=False, relative_time=1)

    total_layers = 0
    stack_sizes = []
    for side, layer_count in zip((model.encoder, model.decoder), layer_counts, strict=True):
        stacks = [
            module for module in iterate_modules(side) if isinstance(module, TransformerStack)
        ]
        total_layers += sum(stack.layers for stack in stacks) or layer_count
        stack_sizes += [stack.features for stack in stacks]
    model_dim = max(stack_sizes, default=hidden_size)
    parameter_count = SQUARE_MATRICES_PER_LAYER * model_dim**2 * total_layers
    relative_time = max(parameter_count / SMALL_MODEL_PARAMETERS, 1)
    return ModelCost(has_self_attention=True, relative_time=relative_time)
