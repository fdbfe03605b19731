"""Compares the fused cells with Flax's cells and with their formulas."""

import functools

import flax.linen as nn
import jax
import jax.test_util
import numpy as np
import pytest
from scipy.special import expit

from seq2seq_jax import GRUCell, LSTMCell, MinGRUCell, RNNCell, RNNDecoder, RNNEncoder
from tests.models.support import IDS, MASK, XS, apply_dense, build_token_model
from tests.support import assert_close, create_random_variables, randomize_tree

FLAX_CELLS = {RNNCell: nn.SimpleCell, GRUCell: nn.GRUCell, LSTMCell: nn.LSTMCell}
# Flax's names for the gates, in the order in which they are fused.
FLAX_GATE_NAMES = {RNNCell: ("",), GRUCell: ("r", "z", "n"), LSTMCell: ("i", "f", "g", "o")}


def convert_to_flax_variables(cell_class, params):
    """Splits the fused parameters into those of the equivalent Flax cell."""
    gate_names = FLAX_GATE_NAMES[cell_class]
    input_kernels = np.split(params["input"]["kernel"], len(gate_names), axis=-1)
    recurrent_kernels = np.split(params["recurrent"]["kernel"], len(gate_names), axis=-1)
    biases = np.split(params["input"]["bias"], len(gate_names))
    bias_prefix = "h" if cell_class is LSTMCell else "i"
    flax_params = {}
    for index, gate in enumerate(gate_names):
        flax_params[f"i{gate}"] = {"kernel": input_kernels[index]}
        flax_params[f"h{gate}"] = {"kernel": recurrent_kernels[index]}
        flax_params[f"{bias_prefix}{gate}"]["bias"] = biases[index]
    if cell_class is GRUCell:
        flax_params["hn"]["bias"] = params["candidate_bias"]
    return {"params": flax_params}


def run_flax_cell(cell_class, params, xs):
    """Returns the outputs of the equivalent Flax cell for one unpadded sequence."""
    flax_cell = FLAX_CELLS[cell_class](params["recurrent"]["kernel"].shape[0])
    flax_variables = convert_to_flax_variables(cell_class, params)
    step = jax.jit(flax_cell.apply)
    carry = flax_cell.initialize_carry(jax.random.key(0), xs[0].shape)
    outputs = []
    for x in xs:
        carry, output = step(flax_variables, carry, x)
        outputs.append(output)
    return np.array(outputs)


@pytest.mark.parametrize("cell_class", FLAX_CELLS)
def test_cell_step_matches_flax(cell_class):
    cell = cell_class(5)
    state, x = randomize_tree((cell.zero_state(2), np.zeros((2, 3))), seed=1)
    variables = create_random_variables(cell, state, x)
    flax_variables = convert_to_flax_variables(cell_class, variables["params"])
    flax_carry = state if cell_class is LSTMCell else state[0]
    expected = FLAX_CELLS[cell_class](5).apply(flax_variables, flax_carry, x)
    assert_close(jax.tree.leaves(cell.apply(variables, state, x)), jax.tree.leaves(expected))


def test_lstm_derivatives_match_finite_differences():
    cell = LSTMCell(3)
    c, h, x = np.random.RandomState(0).randn(3, 2, 3).astype("float32")
    variables = create_random_variables(cell, (c, h), x)
    step = jax.jit(lambda c, h, x: cell.apply(variables, (c, h), x)[0])
    jax.test_util.check_grads(step, (c, h, x), order=2, eps=1e-2, atol=5e-3, rtol=5e-3)


def test_min_gru_matches_its_formula():
    cell = MinGRUCell(4)
    x = XS[:, 0]
    h = XS[:, 1, :4]
    variables = create_random_variables(cell, (h,), x)
    gate, candidate = np.split(apply_dense(variables["params"]["input"], x), 2, axis=-1)
    z = expit(gate)
    _, output = cell.apply(variables, (h,), x)
    assert_close(output, (1 - z) * h + z * candidate)


def test_min_gru_model_has_no_scan():
    model = build_token_model(RNNEncoder(4, MinGRUCell), RNNDecoder(4, MinGRUCell, layers=2))
    jaxpr = jax.make_jaxpr(model.init_with_output)(jax.random.key(0), IDS, MASK, IDS)
    assert " scan[" not in str(jaxpr)


@pytest.mark.parametrize(("cell_class", "max_arrays"), [(LSTMCell, 6), (GRUCell, 8)])
def test_gates_save_few_arrays_for_the_backward_pass(cell_class, max_arrays):
    features = 16
    batch_size = 1_000  # It makes the parameters negligible.
    cell = cell_class(features)
    state = cell.zero_state(batch_size)
    projected = np.zeros((batch_size, cell.gates * features), "float32")
    variables = create_random_variables(cell, state, projected)

    def get_residuals(state, projected):
        _, vjp_fn = jax.vjp(
            functools.partial(cell.apply, variables, method="recur"), state, projected
        )
        return jax.tree.leaves(vjp_fn)

    saved_size = sum(array.size for array in jax.eval_shape(get_residuals, state, projected))
    assert saved_size < max_arrays * batch_size * features
