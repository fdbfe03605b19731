"""Recurrent cells: Elman, GRU, minimal GRU and LSTM.

The gates of a cell are fused. `W x + b` is one matmul for all gates and `U h` is another, and the
results are split. In the equations, `*` is the elementwise product.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Initializer
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.models.base import BaseModule, cast_floats, cast_like, select_tree
from seq2seq_jax.models.scan import scan_time
from seq2seq_jax.ops.deferred_gradient import broadcast_param
from seq2seq_jax.ops.rematerialization import rematerialize_in_scan

# The arrays that a cell carries between steps. The last one is its output, h.
CellState = tuple[Float[Array, "batch hidden"], ...]
Gates = Float[Array, "*leading gates"]
CellFactory = Callable[[int], nn.RNNCellBase]


class Cell(BaseModule, nn.RNNCellBase):
    """The base class of recurrent cells. Every cell also works in `nn.RNN`.

    A step is `recur(state, project(x))`. `project` does not depend on the state, so encoders and
    decoders apply it to a whole sequence in one matmul, outside the scan.

    A subclass sets `gates` and `state_arrays`, and defines `recur`. It can call `self.recurrent`,
    the `Dense` layer that computes `U h` for all gates. If it can compute all steps in parallel,
    it also defines `unroll`, as `MinGRUCell` does.

    Attributes:
        features: The hidden size.
        recurrent_kernel_init: The initializer of `U`. It defaults to `kernel_init`.
        gates: A class attribute: the number of fused gates, each of size `features`.
        state_arrays: A class attribute: the number of arrays in the state. The last is the output.
        parallel: A class attribute: whether `unroll` needs no scan. It defaults to true in a
            subclass that overrides `unroll`.
    """

    features: int
    recurrent_kernel_init: Initializer | None = dataclasses.field(default=None, kw_only=True)
    gates: ClassVar[int] = 1
    state_arrays: ClassVar[int] = 1
    parallel: ClassVar[bool] = False
    _capability_defaults: ClassVar = {"unroll": {"parallel": True}}

    def setup(self) -> None:
        self.input = self.make_dense(self.gates * self.features)
        self.recurrent = self.make_dense(
            self.gates * self.features,
            use_bias=False,
            kernel_init=self.recurrent_kernel_init or self.kernel_init,
        )

    def project(self, x: Float[Array, "*leading input"]) -> Gates:
        """Returns `W x + b`, the input's term in the pre-activations of all gates."""
        return self.input(x)

    def recur(self, state: CellState, projected: Gates) -> CellState:
        """Returns the state after one step, whose input `x` gave `projected = project(x)`."""
        raise NotImplementedError

    def __call__(
        self, state: CellState, x: Float[Array, "*batch input"]
    ) -> tuple[CellState, Float[Array, "*batch hidden"]]:
        """Returns the new state and the output of one step on the input `x`."""
        state = self.recur(state, self.project(x))
        return state, state[-1]

    def unroll(
        self, state: CellState, projected: Gates, mask: Bool[Array, "batch time"]
    ) -> tuple[CellState, Float[Array, "batch time hidden"]]:
        """Runs the cell over a sequence.

        Args:
            state: The initial state.
            projected: The result of `project` for all inputs, `[batch, time, gates * features]`.
            mask: False at padding, which leaves the state unchanged.

        Returns:
            The state after the last unpadded step, and the outputs of all steps.
        """

        def run_step(
            cell: Cell, state: CellState, inputs: tuple[Gates, Bool[Array, "batch"]]
        ) -> tuple[CellState, Array]:
            projected_t, mask_t = inputs
            new_state = cast_like(cell.recur(state, projected_t), state)
            state = select_tree(mask_t, new_state, state)
            return state, state[-1]

        return scan_time(run_step, self, state, (projected, mask), mask=mask)

    @nn.nowrap
    def zero_state(self, batch: int) -> CellState:
        """Returns a state of zeros for `batch` examples."""
        zeros = jnp.zeros((batch, self.features), self.dtype or self.param_dtype)
        return (zeros,) * self.state_arrays

    @nn.nowrap
    def merge_inputs(self, projected: Gates, extra_input: Gates) -> Gates:
        """Returns `projected` merged with a second projected input, as input feeding needs."""
        return projected + extra_input

    @nn.nowrap
    def initialize_carry(self, rng: PRNGKeyArray, input_shape: tuple[int, ...]) -> CellState:
        """Returns a state of zeros for inputs of `input_shape`. `nn.RNN` calls this."""
        batch_shape = input_shape[:-1]
        return tuple(
            jnp.broadcast_to(zeros[0], (*batch_shape, zeros.shape[1]))
            for zeros in self.zero_state(1)
        )

    @property
    def num_feature_axes(self) -> int:
        """The number of feature axes of an input, for `nn.RNN`."""
        return 1


class RNNCell(Cell):
    """The vanilla RNN cell (Elman 1990). Its state is `(h,)`, and its options are those of `Cell`.

    ```text
    h' = tanh(W x + U h + b)
    ```
    """

    def recur(self, state: CellState, projected: Gates) -> CellState:
        (h,) = state
        return (jnp.tanh(projected + self.recurrent(h)),)


class GRUCell(Cell):
    """The gated recurrent unit (Cho et al. 2014).

    ```text
    r  = sigmoid(W_r x + U_r h + b_r)           reset gate
    z  = sigmoid(W_z x + U_z h + b_z)           update gate
    n  = tanh(W_n x + b_n + r * (U_n h + b_h))  candidate
    h' = z * h + (1 - z) * n
    ```

    The reset gate is applied after the matmul, as in Flax and cuDNN. The state is `(h,)`, and the
    options are those of `Cell`.
    """

    gates: ClassVar[int] = 3

    def setup(self) -> None:
        super().setup()
        self.param("candidate_bias", self.bias_init, (self.features,), self.param_dtype)

    def recur(self, state: CellState, projected: Gates) -> CellState:
        (h,) = state
        # This reads the parameter in a way that defers its gradient until after the scan.
        b_h = broadcast_param(self, "candidate_bias", h)
        return _apply_gru_gates(h, projected, self.recurrent(h), b_h)


@rematerialize_in_scan
def _apply_gru_gates(h: Array, input_term: Gates, state_term: Gates, b_h: Array) -> CellState:
    x_r, x_z, x_n = jnp.split(input_term, 3, axis=-1)
    h_r, h_z, h_n = jnp.split(state_term, 3, axis=-1)
    r = nn.sigmoid(x_r + h_r)
    z = nn.sigmoid(x_z + h_z)
    n = jnp.tanh(x_n + r * (h_n + b_h))
    return (z * h + (1 - z) * n,)


class LSTMCell(Cell):
    """The long short-term memory cell (Hochreiter and Schmidhuber 1997), with a forget gate.

    ```text
    i, f, g, o = split(W x + U h + b)           input, forget, candidate, output
    c' = sigmoid(f) * c + sigmoid(i) * tanh(g)
    h' = sigmoid(o) * tanh(c')
    ```

    The state is `(c, h)`, and the options are those of `Cell`.
    """

    gates: ClassVar[int] = 4
    state_arrays: ClassVar[int] = 2

    def recur(self, state: CellState, projected: Gates) -> CellState:
        c, h = state
        return _apply_lstm_gates(c, projected + self.recurrent(h))


@rematerialize_in_scan
def _apply_lstm_gates(c: Array, gates: Gates) -> CellState:
    i, f, g, o = jnp.split(gates, 4, axis=-1)
    c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
    h = nn.sigmoid(o) * jnp.tanh(c)
    return c, h


class MinGRUCell(Cell):
    """The minimal GRU (Feng et al. 2024), whose gate and candidate depend only on the input.

    ```text
    z  = sigmoid(W_z x + b_z)
    h' = (1 - z) * h + z * (W_n x + b_n)
    ```

    A step is an affine map `h' = decay * h + update`, so a sequence is an associative scan. The
    state is `(h,)`, and the options are those of `Cell`.
    """

    gates: ClassVar[int] = 2
    parallel: ClassVar[bool] = True

    def recur(self, state: CellState, projected: Gates) -> CellState:
        (h,) = state
        decay, update = _compute_affine_map(projected)
        return (decay * h + update,)

    def unroll(
        self, state: CellState, projected: Gates, mask: Bool[Array, "batch time"]
    ) -> tuple[CellState, Float[Array, "batch time hidden"]]:
        (h,) = state
        decay, update = _compute_affine_map(projected)
        # At padding, the map is the identity.
        decay = jnp.where(mask[..., None], decay, 1)
        update = jnp.where(mask[..., None], update, 0)
        decay, update = jax.lax.associative_scan(_compose_affine_maps, (decay, update), axis=1)
        outputs = decay * h[:, None] + update
        return (outputs[:, -1],), outputs


def _compute_affine_map(projected: Gates) -> tuple[Array, Array]:
    """Returns the `decay` and the `update` of a minimal GRU's step."""
    gate, candidate = jnp.split(projected, 2, axis=-1)
    return nn.sigmoid(-gate), nn.sigmoid(gate) * candidate


def _compose_affine_maps(
    first: tuple[Array, Array], second: tuple[Array, Array]
) -> tuple[Array, Array]:
    first_decay, first_update = first
    second_decay, second_update = second
    return first_decay * second_decay, first_update * second_decay + second_update


class _FlaxCellAdapter(Cell, kw_only=True):
    """Adapts a Flax cell to `Cell`. The state is the leaves of its carry, then its output."""

    cell: nn.RNNCellBase

    def setup(self) -> None:
        """Creates no layers, since `cell` has its own."""

    def project(self, x: Float[Array, "*leading input"]) -> Gates:
        return x

    def recur(self, state: CellState, projected: Gates) -> CellState:
        *carry_leaves, _ = state
        carry = jax.tree.unflatten(jax.tree.structure(self._init_carry(1)), carry_leaves)
        carry, output = self.cell(carry, projected)
        return (*jax.tree.leaves(carry), output)

    @nn.nowrap
    def zero_state(self, batch: int) -> CellState:
        (output,) = super().zero_state(batch)
        return (*jax.tree.leaves(self._init_carry(batch)), output)

    @nn.nowrap
    def merge_inputs(self, projected: Gates, extra_input: Gates) -> Gates:
        return jnp.concatenate([projected, extra_input], axis=-1)

    @nn.nowrap
    def _init_carry(self, batch_size: int) -> PyTree:
        return self.cell.initialize_carry(jax.random.key(0), (batch_size, 1))


def make_cell(factory: CellFactory, features: int, owner: BaseModule, **module_args: Any) -> Cell:
    """Creates a cell that inherits the dtypes and initializers of `owner`.

    Args:
        factory: Returns a `Cell`, or a Flax cell, for a hidden size.
        features: The hidden size.
        owner: The encoder or decoder.
        **module_args: Flax's `parent` and `name`, which a compact module must pass.
    """
    cell = factory(features)
    options = {
        name: value for name, value in owner.get_layer_options().items() if hasattr(cell, name)
    }
    if isinstance(cell, Cell):
        return cell.clone(**options, **module_args)
    cell = cell.clone(name=None, **options)
    dtypes = {name: getattr(cell, name) for name in ("dtype", "param_dtype") if hasattr(cell, name)}
    return _FlaxCellAdapter(features, cell=cell, **dtypes, **module_args)


def init_cell_state(cell: Cell, inputs: Float[Array, "batch ..."]) -> CellState:
    """Returns the zero state of `cell`, with the batch size and compute dtype for `inputs`."""
    return cast_floats(cell.zero_state(inputs.shape[0]), cell.get_compute_dtype(inputs))
