"""An ensemble of models that have the same architecture, run with `jax.vmap`."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from seq2seq_jax.array_types import PyTree, Variables
from seq2seq_jax.models.base import Decoder, Memory, cast_like
from seq2seq_jax.models.heads import Head, Prediction
from seq2seq_jax.models.seq2seq import (
    CarryInput,
    ForwardOutput,
    Mask,
    Seq2Seq,
    Source,
    StepOutput,
    Target,
)

STATE_MEMBER_AXIS = 1  # A state must stay batch-first. All other arrays have the members on axis 0.


@dataclasses.dataclass(frozen=True)
class Ensemble:
    """Has the inference methods of `Seq2Seq`, for the members' variables stacked on axis 0.

    At each step, the head averages the members' predictions, and all members receive the same
    output.

    Attributes:
        member: The model that all members share.
    """

    member: Seq2Seq

    @property
    def encoder(self) -> nn.Module | None:
        return self.member.encoder

    @property
    def decoder(self) -> Decoder:
        return self.member.decoder

    @property
    def head(self) -> Head:
        return self.member.head

    @property
    def attends(self) -> bool:
        return self.member.attends

    def apply(
        self, variables: Variables, *args: Any, method: str = "__call__", **kwargs: Any
    ) -> Any:
        """Calls `method`, with the signature of Flax's `Module.apply`."""
        return getattr(self, method)(variables, *args, **kwargs)

    def encode(self, variables: Variables, source: Source, mask: Mask) -> Memory:
        """Returns the members' memories, concatenated along the feature axis."""

        def encode_member(member_variables: Variables) -> PyTree:
            return self.member.apply(member_variables, source, mask, method="encode")

        memories = jax.vmap(encode_member)(variables)
        return Memory(
            vectors=jnp.concatenate(memories.vectors, axis=-1),
            mask=memories.mask[0],
            context=jnp.concatenate(memories.context, axis=-1),
        )

    def start(
        self, variables: Variables, source: Source, mask: Mask, max_len: int
    ) -> tuple[PyTree, PyTree]:
        """Returns the stacked constants and initial states of the members."""

        def start_member(member_variables: Variables) -> PyTree:
            return self.member.apply(member_variables, source, mask, max_len, method="start")

        constants, state = jax.vmap(start_member, out_axes=(0, STATE_MEMBER_AXIS))(variables)
        return constants, state

    def step(
        self, variables: Variables, constants: PyTree, state: PyTree, previous: StepOutput
    ) -> tuple[PyTree, Prediction, Array | None]:
        """Returns the new state, and the members' average prediction and attention weights."""
        step_members = jax.vmap(
            functools.partial(self.member.apply, method="step"),
            in_axes=(0, 0, STATE_MEMBER_AXIS, None),
            out_axes=(STATE_MEMBER_AXIS, 0, 0),
        )
        outputs: PyTree = step_members(variables, constants, state, previous)
        state, predictions, attention = outputs
        return state, self.head.average(predictions), _average_attention(attention)

    def __call__(
        self,
        variables: Variables,
        source: Source,
        mask: Mask,
        target: Target,
        carried: CarryInput | None = None,
    ) -> ForwardOutput:
        """Returns the average of the members' forward passes, with teacher forcing."""

        def run_member(member_variables: Variables, member_carry: CarryInput | None) -> PyTree:
            return self.member.apply(member_variables, source, mask, target, carried=member_carry)

        out_axes = ForwardOutput._make((0, 0, None, STATE_MEMBER_AXIS))
        run_members = jax.vmap(run_member, in_axes=(0, _get_carry_axes(carried)), out_axes=out_axes)
        outputs: ForwardOutput = run_members(variables, carried)
        return outputs._replace(
            prediction=self.head.average(outputs.prediction),
            attention=_average_attention(outputs.attention),
        )

    def loss(
        self,
        variables: Variables,
        source: Source,
        mask: Mask,
        target: Target,
        target_mask: Bool[Array, "batch time"],
        carried: CarryInput | None = None,
    ) -> tuple[Float[Array, "batch"], ForwardOutput]:
        """Returns the ensemble's loss for each example, and the output of its forward pass."""
        output = ForwardOutput(prediction=None, attention=None, decoder_inputs=target)
        if self.head.autoregressive:
            output = self(variables, source, mask, target, carried)
        if self.head.has_per_step_loss:
            step_losses = self.head.loss(output.prediction, target)
            return jnp.where(target_mask, step_losses, 0).sum(axis=1), output

        def compute_loss(member_variables: Variables, member_carry: CarryInput | None) -> PyTree:
            losses, _ = self.member.apply(
                member_variables,
                source,
                mask,
                target,
                target_mask,
                carried=member_carry,
                method="loss",
            )
            return losses

        # A sequence-level loss has no steps, so the sequence probabilities are averaged instead.
        losses = jax.vmap(compute_loss, in_axes=(0, _get_carry_axes(carried)))(variables, carried)
        return jnp.log(len(losses)) - nn.logsumexp(-losses, axis=0), output

    def generate(
        self,
        variables: Variables,
        source: Source,
        mask: Mask,
        steps: int,
        key: PRNGKeyArray | None = None,
    ) -> Target:
        """Returns `steps` outputs, as `Seq2Seq.generate` does."""
        constants, state = self.start(variables, source, mask, steps)

        def run_step(carry: PyTree, t: Int[Array, ""]) -> tuple[PyTree, StepOutput]:
            state, previous = carry
            state, prediction, _ = self.step(variables, constants, state, previous)
            step_key = None if key is None else jax.random.fold_in(key, t)
            output = self.head.choose(prediction, step_key)
            return cast_like((state, output), carry), output

        first_input = self.head.first(mask.shape[0])
        _, outputs = jax.lax.scan(run_step, (state, first_input), jnp.arange(steps))
        return outputs.swapaxes(0, 1)


def _get_carry_axes(carried: CarryInput | None) -> CarryInput | None:
    """Returns the `in_axes` for `carried`, in which only the state differs between members."""
    return None if carried is None else CarryInput._make((None, None, STATE_MEMBER_AXIS))


def _average_attention(attention: Array | None) -> Array | None:
    return None if attention is None else attention.mean(axis=0)
