"""The RNN encoder and decoders.

| Class              | Paper                   | The decoder receives the source through   |
|--------------------|-------------------------|-------------------------------------------|
| `RNNDecoder`       | Sutskever et al. (2014) | its initial state                         |
| `ContextDecoder`   | Cho et al. (2014)       | the context vector, at every step         |
| `RepeatDecoder`    |                         | the context vector, as its only input     |
| `AttentionDecoder` | Luong et al. (2015)     | attention over the memory, at every step  |

In the equations, `x_t` is the embedding of the previous output, `c` is `Memory.context`, `RNN` is
the stack of cells (`cells.py`), and `[a; b]` is a concatenation. A decoder's `recur` is its
equations for one step. `scan_time`, which is `nn.scan` over the time axis, repeats that step.
It returns a `Reading`: the output features, and any attention weights.

A GRU decoder is any of these classes with `cell=GRUCell`.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.errors import UserError, validate_choice
from seq2seq_jax.models.attention import Attention
from seq2seq_jax.models.base import (
    BaseModule,
    Decoder,
    Memory,
    ProjectedSequence,
    ProjectedStep,
    Reading,
    cast_like,
    zero_padding,
)
from seq2seq_jax.models.cells import (
    Cell,
    CellFactory,
    CellState,
    LSTMCell,
    init_cell_state,
    make_cell,
)
from seq2seq_jax.models.layers import Dropout, ScanLayerNorm
from seq2seq_jax.models.scan import map_time, scan_time
from seq2seq_jax.ops.attention_memory import should_rematerialize

Direction = Literal["both", "forward", "backward"]
EncoderState = tuple[tuple[CellState, ...], ...]  # Indexed by layer, then by direction.
StackState = tuple[CellState, ...]  # Indexed by layer.


class RNNEncoder(BaseModule):
    """A stack of recurrent layers, which are bidirectional by default.

    ```text
    forward_t  = cell(forward_{t-1}, x_t)
    backward_t = cell(backward_{t+1}, x_t)
    memory_t   = [forward_t; backward_t]
    c          = [forward_T; backward_1]
    ```

    Attributes:
        features: The size of the memory vectors. In a bidirectional encoder, each direction has
            half of it.
        cell: Creates a cell from its hidden size: `GRUCell`, for example, or Flax's `nn.GRUCell`.
        layers: The number of layers.
        direction: `"both"`, `"forward"` or `"backward"`, which is the source reversal of Sutskever
            et al. (2014). The memory is always in source order.
        dropout: The dropout rate of each layer's input and of the memory.
        residual: Whether each layer but the first has a residual connection.
        layer_norm: Whether to normalize each layer's output. The context vector is not normalized.
        pyramid: The number of top layers that halve the length by concatenating adjacent steps
            (Chan et al. 2016). They have no residual connection.
    """

    features: int
    cell: CellFactory = LSTMCell
    layers: int = 1
    direction: Direction = "both"
    dropout: float = 0.0
    residual: bool = False
    layer_norm: bool = False
    pyramid: int = 0

    def __post_init__(self) -> None:
        validate_choice("direction", self.direction, Direction)
        if self.direction == "both" and self.features % 2:
            raise UserError(f"direction='both' requires even features, not {self.features}")
        if not 0 <= self.pyramid <= self.layers:
            raise UserError(f"pyramid must be from 0 to layers={self.layers}, not {self.pyramid}")
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        xs: Float[Array, "batch source input"],
        mask: Bool[Array, "batch source"],
        train: bool = False,
        state: EncoderState | None = None,
    ) -> Memory:
        """Encodes a batch.

        Args:
            xs: The input vectors, `[batch, source, features]`.
            mask: False at padding, `[batch, source]`.
            train: Whether to apply dropout.
            state: The `Memory.state` of the previous chunk, indexed `[layer][direction]`. With
                `direction="forward"`, encoding a sequence in chunks equals encoding it at once.

        Returns:
            The memory.
        """
        dropout = Dropout(self.dropout, deterministic=not train)
        final_states = []
        for layer in range(self.layers):
            is_pyramid_layer = layer >= self.layers - self.pyramid
            if is_pyramid_layer:
                xs, mask = concatenate_adjacent_steps(xs, mask)
            initial_states = None if state is None else state[layer]
            layer_states, outputs = self._run_layer(layer, dropout(xs), mask, initial_states)
            final_states.append(layer_states)
            has_residual = self.residual and layer > 0 and not is_pyramid_layer
            xs = xs + outputs if has_residual else outputs
            if self.layer_norm:
                xs = self.make_layer_norm(f"norm_{layer}")(xs)
        context = jnp.concatenate([h for *_, h in final_states[-1]], axis=-1)
        return Memory(zero_padding(dropout(xs), mask), mask, context, tuple(final_states))

    @nn.nowrap
    def _run_layer(
        self,
        layer: int,
        xs: Float[Array, "batch source input"],
        mask: Bool[Array, "batch source"],
        initial_states: tuple[CellState, ...] | None,
    ) -> tuple[tuple[CellState, ...], Float[Array, "batch source features"]]:
        """Returns the final state of each direction, and their concatenated outputs."""
        directions = ("forward", "backward") if self.direction == "both" else (self.direction,)
        hidden_size = self.features // len(directions)
        final_states = []
        outputs = []
        for index, direction in enumerate(directions):
            cell = make_cell(self.cell, hidden_size, self, parent=self, name=f"{direction}_{layer}")
            # The backward pass is the same scan on flipped inputs. Padding leaves the state
            # unchanged, so that pass effectively starts at the last unpadded position.
            order = slice(None, None, -1 if direction == "backward" else 1)
            projected = cell.project(xs[:, order])
            state = initial_states[index] if initial_states else init_cell_state(cell, projected)
            state, hidden = cell.unroll(state, projected, mask[:, order])
            final_states.append(state)
            outputs.append(hidden[:, order])
        return tuple(final_states), jnp.concatenate(outputs, axis=-1)


class RNNDecoder(Decoder):
    """A stack of cells whose initial state summarizes the source (Sutskever et al. 2014).

    ```text
    s_0      = tanh(W c + b)
    s_t, h_t = RNN(s_{t-1}, x_t)
    output_t = h_t
    ```

    Attributes:
        features: The hidden size of each layer.
        cell: Creates a cell from its hidden size: `GRUCell`, for example, or Flax's `nn.GRUCell`.
        layers: The number of layers.
        dropout: The dropout rate between layers. All steps of a sequence share one mask (Gal and
            Ghahramani 2016), so the scan generates no random numbers.
        residual: Whether each layer but the first has a residual connection.
        layer_norm: Whether to normalize each layer's output.
        bridge: How the initial state is computed. `True` learns it from the context vector,
            `"copy"` takes the final state of the encoder's top layers, and `False` uses zeros.
    """

    features: int
    cell: CellFactory = LSTMCell
    layers: int = 1
    dropout: float = 0.0
    residual: bool = False
    layer_norm: bool = False
    bridge: bool | Literal["copy"] = True

    # Whether `unroll` may compute the steps of `recur` in a faster order, without calling it.
    can_bypass_recur: ClassVar[bool] = True
    # A subclass that overrides one of these methods gets these values, unless it declares its own.
    _capability_defaults: ClassVar = {
        "recur": {"can_bypass_recur": False},
        "start": {"reads_memory": True},
    }

    def __post_init__(self) -> None:
        if self.bridge not in (True, False, "copy"):
            raise UserError(f"bridge must be True, False or 'copy', not {self.bridge!r}")
        super().__post_init__()

    @property
    def reads_memory(self) -> bool:
        return bool(self.bridge)

    def setup(self) -> None:
        self.cells = [make_cell(self.cell, self.features, self) for _ in range(self.layers)]
        self.norms = [ScanLayerNorm(param_dtype=self.param_dtype) for _ in range(self.layers)]
        self.first_state = Bridge(**self.get_layer_options())  # Computes the initial state.
        self.drop = Dropout(self.dropout)

    def start(self, memory: Memory, max_len: int, train: bool = False) -> tuple[PyTree, PyTree]:
        """Returns the constants, which are the dropout masks, and the initial state."""
        state = tuple(init_cell_state(cell, memory.context) for cell in self.cells)
        ones = jnp.ones_like(state[0][-1])
        dropout_masks = tuple(self.drop(ones, deterministic=not train) for _ in self.cells[1:])
        if self.bridge == "copy":
            state = copy_encoder_state(memory, state)
        elif self.bridge:
            state = self.first_state(memory.context, state)
        return dropout_masks, state

    def project(self, x: Float[Array, "*leading input"]) -> Float[Array, "*leading gates"]:
        return self.cells[0].project(x)

    def recur(
        self, constants: PyTree, state: PyTree, projected: ProjectedStep
    ) -> tuple[PyTree, Reading]:
        dropout_masks = constants
        state, h = self._step_rnn(dropout_masks, state, projected)
        return state, Reading(h)

    def unroll(
        self, constants: PyTree, state: PyTree, projected: ProjectedSequence, train: bool = False
    ) -> tuple[PyTree, Reading]:
        if not self.can_bypass_recur:
            return super().unroll(constants, state, projected, train)
        dropout_masks = constants
        state, hidden = self._unroll_rnn(dropout_masks, state, projected)
        return state, Reading(hidden)

    @nn.nowrap
    def _step_rnn(
        self, dropout_masks: Sequence[Array], state: StackState, projected: ProjectedStep
    ) -> tuple[StackState, Float[Array, "batch hidden"]]:
        """Computes `s_t, h_t = RNN(s_{t-1}, x_t)`."""

        def step_cell(cell: Cell, state: CellState, projected: Array) -> tuple[CellState, Array]:
            state = cast_like(cell.recur(state, projected), state)
            return state, state[-1]

        return self._run_layers(step_cell, dropout_masks, state, projected)

    @nn.nowrap
    def _unroll_rnn(
        self, dropout_masks: Sequence[Array], state: StackState, projected: ProjectedSequence
    ) -> tuple[StackState, Float[Array, "batch time hidden"]]:
        """Computes `_step_rnn` for all steps: in one scan or, with parallel cells, by layer."""

        def run_step(decoder: RNNDecoder, state: StackState, x: Array) -> tuple[StackState, Array]:
            return decoder._step_rnn(dropout_masks, state, x)

        def unroll_cell(cell: Cell, state: CellState, projected: Array) -> tuple[CellState, Array]:
            return cell.unroll(state, projected, jnp.ones(projected.shape[:2], bool))

        if not self.cells[0].parallel:
            return scan_time(run_step, self, state, projected)
        sequence_masks = [dropout_mask[:, None] for dropout_mask in dropout_masks]
        return self._run_layers(unroll_cell, sequence_masks, state, projected)

    @nn.nowrap
    def _run_layers(
        self,
        run_cell: Callable[[Cell, CellState, Array], tuple[CellState, Array]],
        dropout_masks: Sequence[Array],
        state: StackState,
        projected: Array,
    ) -> tuple[StackState, Array]:
        """Applies `run_cell` to each layer, and returns the new state and the top output."""
        new_state = []
        x = projected
        for layer, cell in enumerate(self.cells):
            if layer > 0:
                projected = cell.project(x * dropout_masks[layer - 1])
            cell_state, h = run_cell(cell, state[layer], projected)
            new_state.append(cell_state)
            x = x + h if self.residual and layer > 0 else h
            if self.layer_norm:
                x = self.norms[layer](x)
        return tuple(new_state), x


class ContextDecoder(RNNDecoder):
    """Passes the context vector to the RNN and to the head at every step (Cho et al. 2014).

    ```text
    s_t, h_t = RNN(s_{t-1}, [x_t; c])
    output_t = [h_t; c]
    ```

    Its options are those of `RNNDecoder`.
    """

    can_bypass_recur: ClassVar[bool] = False
    reads_memory: ClassVar[bool] = True

    def setup(self) -> None:
        super().setup()
        # Projects the second input of the RNN onto the first cell's gates.
        self.feed = self.make_dense(self.cells[0].gates * self.features, use_bias=False)

    def start(self, memory: Memory, max_len: int, train: bool = False) -> tuple[PyTree, PyTree]:
        dropout_masks, state = super().start(memory, max_len, train)
        return (dropout_masks, memory.context, self.feed(memory.context)), state

    def recur(
        self, constants: PyTree, state: PyTree, projected: ProjectedStep
    ) -> tuple[PyTree, Reading]:
        dropout_masks, context, projected_context = constants
        projected = self.cells[0].merge_inputs(projected, projected_context)
        state, (h, _) = super().recur(dropout_masks, state, projected)
        return state, Reading(jnp.concatenate([h, context], axis=-1))


class RepeatDecoder(RNNDecoder):
    """Uses the context vector as the only input at every step. Outputs are never fed back.

    ```text
    s_t, h_t = RNN(s_{t-1}, c)
    output_t = h_t
    ```

    Its options are those of `RNNDecoder`.
    """

    feedback: ClassVar[bool] = False
    can_bypass_recur: ClassVar[bool] = False
    reads_memory: ClassVar[bool] = True

    def start(self, memory: Memory, max_len: int, train: bool = False) -> tuple[PyTree, PyTree]:
        dropout_masks, state = super().start(memory, max_len, train)
        return (dropout_masks, super().project(memory.context)), state

    def project(self, x: Float[Array, "*leading 0"]) -> Float[Array, "*leading 0"]:
        """Without feedback, the input has no features to project."""
        return x

    def recur(
        self, constants: PyTree, state: PyTree, projected: ProjectedStep
    ) -> tuple[PyTree, Reading]:
        dropout_masks, projected_context = constants
        return super().recur(dropout_masks, state, projected_context)


class AttentionDecoder(RNNDecoder, kw_only=True):
    """Attends to the memory at every step (Luong et al. 2015).

    ```text
    s_t, h_t  = RNN(s_{t-1}, [x_t; output_{t-1}])     output_{t-1} only with input feeding
    a_t       = softmax(score(h_t, memory))
    context_t = sum_j a_tj memory_j
    output_t  = tanh(W [h_t; context_t] + b)          the attentional vector
    ```

    It has the options of `RNNDecoder`, and these keyword-only ones.

    Attributes:
        attention: The `Attention` that defines `score`.
        input_feeding: Whether the previous attentional vector is an input of the RNN, which informs
            it of past alignments.
    """

    attention: Attention
    input_feeding: bool = True
    can_bypass_recur: ClassVar[bool] = True
    reads_memory: ClassVar[bool] = True

    @property
    def attends(self) -> bool:
        return True

    def setup(self) -> None:
        super().setup()
        # Projects the second input of the RNN onto the first cell's gates.
        self.feed = self.make_dense(self.cells[0].gates * self.features, use_bias=False)
        self.combine = self.make_dense(self.features)

    def start(self, memory: Memory, max_len: int, train: bool = False) -> tuple[PyTree, PyTree]:
        dropout_masks, rnn_state = super().start(memory, max_len, train)
        source, attention_state = self.attention.start(memory.vectors, memory.mask)
        output = jnp.zeros_like(rnn_state[-1][-1])
        return (dropout_masks, source), (rnn_state, attention_state, output)

    def recur(
        self, constants: PyTree, state: PyTree, projected: ProjectedStep
    ) -> tuple[PyTree, Reading]:
        dropout_masks, source = constants
        rnn_state, attention_state, previous_output = state
        if self.input_feeding:
            projected = self.cells[0].merge_inputs(projected, self.feed(previous_output))
        rnn_state, (h, _) = super().recur(dropout_masks, rnn_state, projected)
        attention_state, context, weights = self.attention.step(source, attention_state, h)
        output = cast_like(self._compute_output(h, context), previous_output)
        return (rnn_state, attention_state, output), Reading(output, weights)

    def unroll(
        self, constants: PyTree, state: PyTree, projected: ProjectedSequence, train: bool = False
    ) -> tuple[PyTree, Reading]:
        dropout_masks, source = constants
        rnn_state, attention_state, _ = state
        batch_size, step_count = projected.shape[:2]
        rematerialize = should_rematerialize(batch_size, step_count, source.mask.shape[1])
        is_attention_recurrent = self.input_feeding or bool(jax.tree.leaves(attention_state))

        def run_step(decoder: AttentionDecoder, state: PyTree, x: Array) -> tuple[PyTree, Reading]:
            return decoder.recur(constants, state, x)

        if is_attention_recurrent or rematerialize or not self.can_bypass_recur:
            return scan_time(run_step, self, state, projected, rematerialize=rematerialize)

        # No step depends on an earlier step's attention, so only the RNN needs the scan.
        def attend(decoder: AttentionDecoder, h: Array) -> tuple[Array, Array]:
            _, context, weights = decoder.attention.step(source, attention_state, h)
            return context, weights

        rnn_state, hidden = self._unroll_rnn(dropout_masks, rnn_state, projected)
        contexts, weights = map_time(attend, self, hidden)
        outputs = self._compute_output(hidden, contexts)
        return (rnn_state, attention_state, outputs[:, -1]), Reading(outputs, weights)

    def _compute_output(
        self, h: Float[Array, "*leading hidden"], context: Float[Array, "*leading memory"]
    ) -> Float[Array, "*leading hidden"]:
        return jnp.tanh(self.combine(jnp.concatenate([h, context], axis=-1)))


class Bridge(BaseModule):
    """Computes each array of a decoder's initial state as `tanh(W c + b)` (Cho et al. 2014)."""

    @nn.compact
    def __call__(self, context: Float[Array, "batch memory"], template: StackState) -> StackState:
        state = []
        for layer, cell_template in enumerate(template):
            cell_state = []
            for index, array in enumerate(cell_template):
                dense = self.make_dense(array.shape[-1], name=f"state_{layer}_{index}")
                cell_state.append(jnp.tanh(dense(context)))
            state.append(tuple(cell_state))
        return tuple(state)


def copy_encoder_state(memory: Memory, template: StackState) -> StackState:
    """Returns the final state of the encoder's top layers, with its directions concatenated.

    Raises:
        UserError: If that state does not have the shapes of `template`.
    """
    # Another encoder's state is None or, in a Transformer, a NamedTuple.
    is_rnn_state = type(memory.state) is tuple
    top_layers = memory.state[-len(template) :] if is_rnn_state else ()
    state = tuple(
        jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=-1), *direction_states)
        for direction_states in top_layers
    )
    if jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, template):
        raise UserError(
            "bridge=copy requires an RNN encoder with the decoder's cell and hidden size, and at "
            f"least as many layers ({len(template)})"
        )
    return cast_like(state, template)


def concatenate_adjacent_steps(
    xs: Float[Array, "batch time features"], mask: Bool[Array, "batch time"]
) -> tuple[Float[Array, "batch half_time double_features"], Bool[Array, "batch half_time"]]:
    """Halves the length of `xs` and `mask`. An unpaired last step is concatenated with zeros."""
    batch_size, length, features = xs.shape
    half_length = (length + 1) // 2
    padding = (0, 2 * half_length - length)
    xs = jnp.pad(zero_padding(xs, mask), ((0, 0), padding, (0, 0)))
    mask = jnp.pad(mask, ((0, 0), padding)).reshape(batch_size, half_length, 2)
    return xs.reshape(batch_size, half_length, 2 * features), mask[..., 0]
