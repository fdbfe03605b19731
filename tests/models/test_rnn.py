"""Compares the RNN encoder with Flax's cells, and each decoder with its paper's equations."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy.special import softmax

from seq2seq_jax import (
    AttentionDecoder,
    ContextDecoder,
    DotAttention,
    GRUCell,
    LSTMCell,
    Memory,
    MinGRUCell,
    RepeatDecoder,
    RNNCell,
    RNNDecoder,
    RNNEncoder,
    UserError,
)
from seq2seq_jax.models.rnn import concatenate_adjacent_steps
from tests.models.support import IDS, MASK, XS, apply_dense, apply_layer_norm, build_token_model
from tests.models.test_cells import FLAX_CELLS, run_flax_cell
from tests.support import assert_close, create_random_variables, randomize_tree

LENGTHS = MASK.sum(axis=1)
VECTORS, CONTEXT, DECODER_INPUTS = randomize_tree(
    (np.zeros((1, 3, 4)), np.zeros((1, 4)), np.zeros((1, 5, 2))), seed=1, scale=1
)
MEMORY = Memory(VECTORS, np.ones((1, 3), bool), CONTEXT)


@pytest.mark.parametrize("cell_class", FLAX_CELLS)
def test_bidirectional_encoder_matches_flax_on_unpadded_examples(cell_class):
    encoder = RNNEncoder(10, cell_class)
    variables = create_random_variables(encoder, XS, MASK)
    params = variables["params"]
    memory = jax.device_get(jax.jit(encoder.apply)(variables, XS, MASK))
    for row, length in enumerate(LENGTHS):
        xs = XS[row, :length]
        forward = run_flax_cell(cell_class, params["forward_0"], xs)
        backward = run_flax_cell(cell_class, params["backward_0"], xs[::-1])
        assert_close(memory.vectors[row, :length], np.hstack([forward, backward[::-1]]))
        assert_close(memory.context[row], np.hstack([forward[-1], backward[-1]]))
        assert not memory.vectors[row, length:].any()


def test_backward_encoder_applies_residual_connections_and_layer_norm():
    encoder = RNNEncoder(5, GRUCell, layers=2, direction="backward", residual=True, layer_norm=True)
    variables = create_random_variables(encoder, XS, MASK)
    params = variables["params"]
    length = LENGTHS[1]
    x = run_flax_cell(GRUCell, params["backward_0"], XS[1, :length][::-1])
    x = apply_layer_norm(params["norm_0"], x)
    x = apply_layer_norm(params["norm_1"], x + run_flax_cell(GRUCell, params["backward_1"], x))
    memory = jax.jit(encoder.apply)(variables, XS, MASK)
    assert_close(memory.vectors[1, :length], x[::-1], tolerance=2e-4)


@pytest.mark.parametrize("cell_class", [LSTMCell, MinGRUCell, nn.OptimizedLSTMCell])
def test_forward_encoder_matches_flax_rnn_at_once_and_in_chunks(cell_class):
    encoder = RNNEncoder(4, cell_class, direction="forward")
    variables = create_random_variables(encoder, XS, MASK)
    encode = jax.jit(encoder.apply)
    memory = encode(variables, XS, MASK)

    params = variables["params"]["forward_0"]
    flax_variables = {"params": {"cell": params.get("cell", params)}}
    flax_rnn = nn.RNN(cell_class(4), return_carry=True)
    carry, outputs = jax.jit(flax_rnn.apply)(flax_variables, XS, seq_lengths=LENGTHS)
    assert_close(memory.vectors, outputs * MASK[..., None])
    assert_close(memory.state[0][0][: len(carry)], carry)

    first_chunk = encode(variables, XS[:, :3], MASK[:, :3])
    second_chunk = encode(variables, XS[:, 3:], MASK[:, 3:], state=first_chunk.state)
    assert_close(second_chunk.vectors, memory.vectors[:, 3:])
    assert_close(second_chunk.state, memory.state)


def test_concatenate_adjacent_steps_pairs_an_odd_step_with_zeros():
    xs = np.arange(1.0, 6).reshape(1, 5, 1)
    pairs, mask = concatenate_adjacent_steps(xs, mask=np.arange(5)[None] < 3)
    assert pairs.tolist() == [[[1, 2], [3, 0], [0, 0]]]
    assert mask.tolist() == [[True, True, False]]


# Each of these returns a decoder's hidden state and output after one step.


def step_sutskever(params, h, x, previous_output, extra_input=0):
    cell = params["cells_0"]
    h = np.tanh(apply_dense(cell["input"], x) + apply_dense(cell["recurrent"], h) + extra_input)
    return h, h


def step_cho(params, h, x, previous_output):
    h, _ = step_sutskever(params, h, x, None, apply_dense(params["feed"], CONTEXT[0]))
    return h, np.hstack([h, CONTEXT[0]])


def step_repeat(params, h, x, previous_output):
    return step_sutskever(params, h, CONTEXT[0], None)


def step_luong(params, h, x, previous_output):
    h, _ = step_sutskever(params, h, x, None, apply_dense(params["feed"], previous_output))
    context = softmax(VECTORS[0] @ h) @ VECTORS[0]
    return h, np.tanh(apply_dense(params["combine"], np.hstack([h, context])))


@pytest.mark.parametrize(
    ("decoder", "step_fn"),
    [
        pytest.param(RNNDecoder(4, RNNCell), step_sutskever, id="sutskever"),
        pytest.param(ContextDecoder(4, RNNCell), step_cho, id="cho"),
        pytest.param(RepeatDecoder(4, RNNCell), step_repeat, id="repeat"),
        pytest.param(
            AttentionDecoder(4, RNNCell, attention=DotAttention()), step_luong, id="luong"
        ),
    ],
)
def test_decoder_matches_its_equations(decoder, step_fn):
    variables = create_random_variables(decoder, MEMORY, DECODER_INPUTS)
    params = variables["params"]
    outputs = decoder.apply(variables, MEMORY, DECODER_INPUTS).features
    h = np.tanh(apply_dense(params["first_state"]["state_0_0"], CONTEXT[0]))
    expected_output = np.zeros(4)
    for x, output in zip(DECODER_INPUTS[0], outputs[0], strict=True):
        h, expected_output = step_fn(params, h, x, expected_output)
        assert_close(output, expected_output)


class NegatingDecoder(RNNDecoder):
    def recur(self, constants, state, projected):
        state, reading = super().recur(constants, state, projected)
        return state, reading._replace(features=-reading.features)


@pytest.mark.parametrize("decoder_class", [ContextDecoder, RepeatDecoder, AttentionDecoder])
def test_decoder_calls_the_recur_of_a_cooperating_base_class(decoder_class):
    class CombinedDecoder(decoder_class, NegatingDecoder):
        pass

    options = {"attention": DotAttention()} if decoder_class is AttentionDecoder else {}
    decoder = decoder_class(4, RNNCell, **options)
    variables = create_random_variables(decoder, MEMORY, DECODER_INPUTS)
    outputs = decoder.apply(variables, MEMORY, DECODER_INPUTS)
    combined_outputs = CombinedDecoder(4, RNNCell, **options).apply(
        variables, MEMORY, DECODER_INPUTS
    )
    assert not np.allclose(combined_outputs.features, outputs.features)


def test_decoder_dropout_shares_one_mask_between_steps():
    decoder = RNNDecoder(32, RNNCell, layers=2, dropout=0.5)
    variables = create_random_variables(decoder, MEMORY, DECODER_INPUTS)

    def sum_outputs(variables):
        rngs = {"dropout": jax.random.key(0)}
        outputs = decoder.apply(variables, MEMORY, DECODER_INPUTS, train=True, rngs=rngs)
        return outputs.features.sum()

    # A unit that is dropped at all 5 steps has no gradient. Independent masks would drop 1 in 32.
    grads = jax.jit(jax.grad(sum_outputs))(variables)
    has_gradient = grads["params"]["cells_1"]["input"]["kernel"].any(axis=1)
    assert 8 <= (~has_gradient).sum() <= 24


def test_copy_bridge_starts_from_the_final_encoder_state():
    encoder = RNNEncoder(4, layers=2, direction="forward")
    model = build_token_model(encoder, RNNDecoder(4, layers=2, bridge="copy"))
    variables = create_random_variables(model, IDS, MASK, IDS)
    assert "first_state" not in variables["params"]["decoder"]
    _, state = model.apply(variables, IDS, MASK, 1, method="start")
    encoder_state = model.apply(variables, IDS, MASK, method="encode").state
    assert_close(state, tuple(forward_state for (forward_state,) in encoder_state), tolerance=0)


def test_copy_bridge_rejects_another_hidden_size():
    encoder = RNNEncoder(4, layers=2, direction="forward")
    model = build_token_model(encoder, RNNDecoder(6, bridge="copy"))
    with pytest.raises(UserError, match="the decoder's cell and hidden size"):
        create_random_variables(model, IDS, MASK, IDS)


def test_model_rejects_a_decoder_that_ignores_the_encoder():
    with pytest.raises(UserError, match="would never see the source"):
        build_token_model(RNNEncoder(4), RNNDecoder(4, bridge=False))
