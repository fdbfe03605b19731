"""The model: front end -> encoder -> decoder -> head."""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.errors import UserError
from seq2seq_jax.marks import PAD
from seq2seq_jax.models.base import Decoder, Memory, cast_like, select_tree
from seq2seq_jax.models.heads import Head, Prediction
from seq2seq_jax.models.scan import call_without_side_effects, scan_time
from seq2seq_jax.models.segments import SegmentIds, find_segment_starts
from seq2seq_jax.ops.attention_memory import should_rematerialize
from seq2seq_jax.ops.sharding_types import MeshAwareModule

Source = Shaped[Array, "batch source ..."]
Mask = Bool[Array, "batch source"]
Target = Shaped[Array, "batch time ..."]
StepOutput = Shaped[Array, "batch ..."]


class Forcing(NamedTuple):
    """The decisions of scheduled sampling for one batch.

    Attributes:
        use_teacher_token: Whether the input of step `t` is the target of step `t - 1`, instead of
            the model's output at that step.
        key: If set, the model's outputs are sampled with it. Otherwise they are the argmax.
    """

    use_teacher_token: Bool[Array, "batch time"]
    key: PRNGKeyArray | None = None


class CarryInput(NamedTuple):
    """Where the previous window of a text ended, for truncated backpropagation through time.

    Attributes:
        previous: The previous window's last target, which is this window's first input.
        keep: False for the examples that discard `state` and start from the initial state.
        state: The previous window's `ForwardOutput.state`.
    """

    previous: StepOutput
    keep: Bool[Array, "batch"]
    state: PyTree


class ForwardOutput(NamedTuple):
    """The result of a forward pass over a target.

    Attributes:
        prediction: The head's prediction for each step, such as log-probabilities.
        attention: The attention weights of each step, or None for a model without attention.
        decoder_inputs: The input of each step: a target or, with scheduled sampling, an output.
        state: The state after the last step.
    """

    prediction: Prediction
    attention: Float[Array, "batch time source"] | None
    decoder_inputs: Target
    state: PyTree = None


class _TargetLayout(NamedTuple):
    """The keyword arguments of `unroll`, for a decoder that `accepts_segments`."""

    mask: Bool[Array, "batch time"] | None
    segments: tuple[SegmentIds, SegmentIds] | None = None


class Seq2Seq(MeshAwareModule):
    """A sequence-to-sequence model.

    ```text
    source -> frontend -> encoder -> Memory -> decoder -> features -> head -> prediction
                                                  ^                    |
                                                  +----- embedding ----+
    ```

    Calling the model, or `loss`, is the forward pass of training. A search uses `start` and `step`.

    Attributes:
        frontend: Maps the source to vectors. It is None in a language model.
        encoder: Maps those vectors to a `Memory`. It is None in a language model, which ignores
            its source.
        decoder: Maps the memory and the previous outputs to features.
        head: Maps features to a prediction, and an output to the decoder's next input.
        prompt: The tokens that a pretrained decoder reads before its first input. Each element
            holds one token id, or several candidates of which the most probable is used, as in
            Whisper's language detection.
    """

    frontend: nn.Module | None
    encoder: nn.Module | None
    decoder: Decoder
    head: Head
    prompt: Sequence[Sequence[int]] = ()

    def __post_init__(self) -> None:
        if self.encoder is not None and not (self.decoder.reads_memory or self.head.reads_memory):
            raise UserError(
                f"this {type(self.decoder).__name__} would never see the source; give it a bridge "
                "(true or copy) or attention, or omit the encoder"
            )
        super().__post_init__()

    @property
    def attends(self) -> bool:
        """Whether the model returns attention weights over its source."""
        return self.encoder is not None and (self.decoder.attends or self.head.attends)

    @property
    def dtype(self) -> Dtype | None:
        """The dtype in which the decoder computes, or None if it follows its inputs."""
        return self.decoder.dtype

    @property
    def supports_packing(self) -> bool:
        """Whether every component keeps the examples of a packed row apart."""
        components = (self.frontend, self.encoder, self.decoder, self.head)
        return not (self.prompt or self.head.stateful) and all(
            getattr(component, "supports_packing", False) for component in components
        )

    def encode(
        self, source: Source, mask: Mask, train: bool = False, segment_ids: SegmentIds | None = None
    ) -> Memory:
        """Returns the memory of `source`. For a language model, that is zeros.

        Args:
            source: Token ids, frames or pixels, `[batch, source, ...]`.
            mask: False at padding, `[batch, source]`.
            train: Whether to apply dropout.
            segment_ids: For packed rows, the number of the example at each position.
        """
        if self.frontend is None or self.encoder is None:
            dtype = self.head.embed(self.head.first(1)).dtype
            zeros = jnp.zeros((*mask.shape, self.decoder.features), dtype)
            return Memory(zeros, mask, context=zeros[:, 0])
        vectors, mask = self.frontend(source, mask, train)
        packing_args = {} if segment_ids is None else {"segment_ids": segment_ids}
        memory: Memory = self.encoder(vectors, mask, train, **packing_args)
        return memory

    def start(
        self, source: Source, mask: Mask, max_len: int, train: bool = False
    ) -> tuple[PyTree, PyTree]:
        """Encodes a batch and prepares to decode it.

        Args:
            source: Token ids, frames or pixels, `[batch, source, ...]`.
            mask: False at padding, `[batch, source]`.
            max_len: The maximum number of calls of `step`.
            train: Whether to apply dropout.

        Returns:
            The constants and the initial state, for `step`.
        """
        memory = self.encode(source, mask, train)
        return self._start(memory, source, max_len, train, use_head_state=self.head.stateful)

    def step(
        self, constants: PyTree, state: PyTree, previous: StepOutput, train: bool = False
    ) -> tuple[PyTree, Prediction, Float[Array, "batch source"] | None]:
        """Decodes one step.

        Args:
            constants: The constants from `start`.
            state: The state from `start`, or from the previous step.
            previous: The previous output. At the first step, it is `head.first(batch_size)`.
            train: Whether to apply dropout.

        Returns:
            The new state, the head's prediction, and the attention weights or None.
        """
        return self._step(constants, state, previous, train, use_head_state=self.head.stateful)

    def __call__(
        self,
        source: Source,
        mask: Mask,
        target: Target,
        forcing: Forcing | None = None,
        train: bool = False,
        carried: CarryInput | None = None,
    ) -> ForwardOutput:
        """Predicts each step of `target`.

        Args:
            source: Token ids, frames or pixels, `[batch, source, ...]`.
            mask: False at padding, `[batch, source]`.
            target: Token ids that end with EOS, or real values, `[batch, time, ...]`.
            forcing: The result of `draw_forcing`, for scheduled sampling. None is teacher forcing.
            train: Whether to apply dropout.
            carried: The end of the previous window, if `target` continues a text.

        Returns:
            A named tuple of `prediction`, `attention`, `decoder_inputs` and the final `state`.
        """
        memory = self.encode(source, mask, train)
        has_token_ids = target.ndim == 2 and jnp.issubdtype(target.dtype, jnp.integer)
        layout = _TargetLayout(mask=target != PAD if has_token_ids else None)
        return self._decode_target(
            memory, source, target, layout, forcing, carried, train, self.head.stateful
        )

    def loss(
        self,
        source: Source,
        mask: Mask,
        target: Target,
        target_mask: Bool[Array, "batch time"],
        forcing: Forcing | None = None,
        train: bool = False,
        carried: CarryInput | None = None,
        smoothing: float = 0.0,
        segments: tuple[SegmentIds, SegmentIds] | None = None,
    ) -> tuple[Float[Array, "batch"], ForwardOutput]:
        """Computes the head's loss for each example's whole target.

        Args:
            source: Token ids, frames or pixels, `[batch, source, ...]`.
            mask: False at the source's padding.
            target: Token ids that end with EOS, or real values, `[batch, time, ...]`.
            target_mask: False at the target's padding.
            forcing: The result of `draw_forcing`, for scheduled sampling. None is teacher forcing.
            train: Whether to apply dropout.
            carried: The end of the previous window, if `target` continues a text.
            smoothing: The label smoothing.
            segments: For packed rows, the number of the example at each position of the source and
                of the target, from 1, with 0 at padding. A row's loss is then the sum of its
                examples'. It requires `supports_packing`, and teacher forcing.

        Returns:
            The losses, `[batch]`, and the output of the forward pass.
        """
        if segments and (forcing or carried or not self.decoder.accepts_segments):
            raise UserError("segments requires a Transformer, without forcing or carried")
        encode_args = {"segment_ids": segments[0]} if segments else {}
        memory = self.encode(source, mask, train, **encode_args)
        output = ForwardOutput(prediction=None, attention=None, decoder_inputs=target)
        if self.head.autoregressive:
            use_head_state = self.head.stateful and self.head.loss_needs_state
            layout = _TargetLayout(target_mask, segments)
            output = self._decode_target(
                memory, source, target, layout, forcing, carried, train, use_head_state
            )
        losses = self.head.sequence_loss(memory, output.prediction, target, target_mask, smoothing)
        return losses, output

    def generate(
        self, source: Source, mask: Mask, steps: int, key: PRNGKeyArray | None = None
    ) -> Target:
        """Generates a fixed number of outputs autoregressively, as a forecast needs.

        Real values have no EOS and no discrete alternatives, so they need no search.

        Args:
            source: Token ids, frames or pixels, `[batch, source, ...]`.
            mask: False at padding, `[batch, source]`.
            steps: The number of outputs.
            key: If set, the outputs are sampled with it. Otherwise each is the most probable one.

        Returns:
            The outputs, `[batch, steps, ...]`.
        """
        outputs, _ = self.roll_out(source, mask, steps, key)
        return outputs

    def roll_out(
        self,
        source: Source,
        mask: Mask,
        steps: int,
        key: PRNGKeyArray | None = None,
        train: bool = False,
    ) -> tuple[Target, Prediction]:
        """Returns the outputs of `generate` and the differentiable predictions behind them.

        It has the arguments of `generate`, and `train`, which applies dropout.
        """
        batch_size, source_length = mask.shape
        start_inputs = jnp.repeat(self.head.first(batch_size)[:, None], steps, axis=1)
        forcing = Forcing(use_teacher_token=jnp.zeros((batch_size, steps), bool), key=key)
        constants, state = self.start(source, mask, steps, train)
        output, last_output = self._scan_steps(
            constants, state, start_inputs, forcing, source_length, train, self.head.stateful
        )
        outputs = jnp.concatenate([output.decoder_inputs[:, 1:], last_output[:, None]], axis=1)
        return outputs, output.prediction

    # Below, `constants` is the pair (decoder constants, head constants). `state` is the pair
    # (decoder state, head state) if `use_head_state`, and otherwise the decoder's state alone.

    @nn.nowrap
    def _decode_target(
        self,
        memory: Memory,
        source: Source,
        target: Target,
        layout: _TargetLayout,
        forcing: Forcing | None,
        carried: CarryInput | None,
        train: bool,
        use_head_state: bool,
    ) -> ForwardOutput:
        """Runs the decoder and the head over `target`, in the fastest way that they support."""
        batch_size, target_length = target.shape[:2]
        is_parallel = self.decoder.parallel and not use_head_state
        max_len = 0 if is_parallel and not self.prompt else target_length
        constants, state = self._start(memory, source, max_len, train, use_head_state)
        first_input = self.head.first(batch_size)
        if carried is not None:
            first_input = carried.previous
            state = select_tree(carried.keep, cast_like(carried.state, state), state)
        teacher_inputs = shift_right(target, first_input)
        if layout.segments is not None:
            _, target_segment_ids = layout.segments
            is_start = find_segment_starts(target_segment_ids)
            teacher_inputs = jnp.where(is_start, first_input[:, None], teacher_inputs)

        if forcing is None and not use_head_state:
            return self._unroll(constants, state, teacher_inputs, train, layout)
        if forcing is not None and is_parallel:
            return self._unroll_twice(constants, state, teacher_inputs, forcing, train, layout)
        output, _ = self._scan_steps(
            constants, state, teacher_inputs, forcing, source.shape[1], train, use_head_state
        )
        return output

    @nn.nowrap
    def _unroll(
        self,
        constants: PyTree,
        state: PyTree,
        inputs: Target,
        train: bool,
        layout: _TargetLayout | None = None,
    ) -> ForwardOutput:
        """Teacher forcing: all inputs are known, so the head runs once, outside the scan."""
        decoder_constants, head_constants = constants
        if self.decoder.feedback:
            x = self.head.embed(inputs, train)
        else:
            x = jnp.zeros((*inputs.shape[:2], 0))
        projected = self.decoder.project(x)
        layout_args = layout._asdict() if layout and self.decoder.accepts_segments else {}
        state, reading = self.decoder.unroll(
            decoder_constants, state, projected, train, **layout_args
        )
        prediction = self.head.read(reading, head_constants, train)
        return ForwardOutput(prediction, reading.attention, inputs, state)

    @nn.nowrap
    def _scan_steps(
        self,
        constants: PyTree,
        state: PyTree,
        teacher_inputs: Target,
        forcing: Forcing | None,
        source_length: int,
        train: bool,
        use_head_state: bool,
    ) -> tuple[ForwardOutput, StepOutput]:
        """Scheduled sampling (Bengio et al. 2015): each input is a target or the model's output.

        Returns:
            The output of the pass and, if `forcing` is set, the model's output at the last step.
        """

        def run_step(model: Seq2Seq, carry: PyTree, inputs: PyTree) -> tuple[PyTree, ForwardOutput]:
            state, model_output, t = carry
            decoder_input, use_teacher_token = inputs
            if forcing is not None:
                decoder_input = select_tree(use_teacher_token, decoder_input, model_output)
            state, prediction, attention = model._step(
                constants, state, decoder_input, train, use_head_state
            )
            if forcing is not None:
                key = None if forcing.key is None else jax.random.fold_in(forcing.key, t)
                choice = jax.lax.stop_gradient(model.head.choose(prediction, key))
                model_output = cast_like(choice, model_output)
            return (state, model_output, t + 1), ForwardOutput(prediction, attention, decoder_input)

        batch_size, step_count = teacher_inputs.shape[:2]
        (state, last_output, _), output = scan_time(
            run_step,
            self,
            carry=(state, teacher_inputs[:, 0], 0),
            xs=(teacher_inputs, None if forcing is None else forcing.use_teacher_token),
            rematerialize=should_rematerialize(batch_size, step_count, source_length),
        )
        return output._replace(state=state), last_output

    @nn.nowrap
    def _unroll_twice(
        self,
        constants: PyTree,
        state: PyTree,
        teacher_inputs: Target,
        forcing: Forcing,
        train: bool,
        layout: _TargetLayout,
    ) -> ForwardOutput:
        """Scheduled sampling for a parallel decoder (Mihaylova and Martins 2019).

        A scan would lose the parallelism, so the model's outputs come from a first pass with
        teacher forcing. Only the second pass sows values or updates collections.
        """

        def run_first_pass(model: Seq2Seq) -> Prediction:
            return model._unroll(constants, state, teacher_inputs, train, layout).prediction

        prediction = jax.lax.stop_gradient(call_without_side_effects(run_first_pass, self))
        model_outputs = self.head.choose(prediction, forcing.key)
        model_inputs = shift_right(model_outputs, first_input=teacher_inputs[:, 0])
        inputs = select_tree(forcing.use_teacher_token, teacher_inputs, model_inputs)
        return self._unroll(constants, state, inputs, train, layout)

    @nn.nowrap
    def _start(
        self, memory: Memory, source: Source, max_len: int, train: bool, use_head_state: bool
    ) -> tuple[PyTree, PyTree]:
        decoder_constants, state = self.decoder.start(memory, len(self.prompt) + max_len, train)
        head_constants, head_state = self.head.start(memory, source, train)
        constants = (decoder_constants, head_constants)
        if self.prompt:
            state = self._prefill_prompt(constants, state, memory.mask.shape[0], train)
        return constants, (state, head_state) if use_head_state else state

    @nn.nowrap
    def _prefill_prompt(
        self, constants: PyTree, state: PyTree, batch_size: int, train: bool
    ) -> PyTree:
        """Returns the decoder's state after the prompt. Tokens between choices run in one pass."""
        pending_tokens: list[Array] = []
        for candidates in self.prompt:
            candidate_ids = jnp.array(candidates)
            choices = jnp.zeros(batch_size, jnp.int32)
            if len(candidates) > 1:
                output = self._unroll(constants, state, jnp.stack(pending_tokens, axis=1), train)
                state = output.state
                choices = output.prediction[:, -1, candidate_ids].argmax(axis=-1)
                pending_tokens = []
            pending_tokens.append(candidate_ids[choices])
        return self._unroll(constants, state, jnp.stack(pending_tokens, axis=1), train).state

    @nn.nowrap
    def _step(
        self,
        constants: PyTree,
        state: PyTree,
        previous: StepOutput,
        train: bool,
        use_head_state: bool,
    ) -> tuple[PyTree, Prediction, Float[Array, "batch source"] | None]:
        decoder_constants, head_constants = constants
        decoder_state, head_state = state if use_head_state else (state, ())

        if use_head_state:
            head_state, x = self.head.feed(head_constants, head_state, previous, train)
        elif self.decoder.feedback:
            x = self.head.embed(previous, train)
        if not self.decoder.feedback:
            x = jnp.zeros((previous.shape[0], 0))

        projected = self.decoder.project(x)
        decoder_state, reading = self.decoder.step(
            decoder_constants, decoder_state, projected, train
        )

        if use_head_state:
            head_state, prediction = self.head.step(head_constants, head_state, reading, train)
        else:
            prediction = self.head.read(reading, head_constants, train)
        new_state = (decoder_state, head_state) if use_head_state else decoder_state
        return cast_like(new_state, state), prediction, self.head.attention(head_state, reading)


def shift_right(outputs: Target, first_input: StepOutput) -> Target:
    """Returns the decoder inputs for `outputs`: `first_input`, then all outputs but the last."""
    return jnp.concatenate([first_input[:, None], outputs[:, :-1]], axis=1)
