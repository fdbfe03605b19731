"""Compares the Transformer with its equations, written in NumPy for one unpadded example."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

from seq2seq_jax import Memory, TransformerDecoder, TransformerEncoder
from seq2seq_jax.models.positions import DEFAULT_LEARNED_POSITIONS, PositionEmbedding
from tests.models import support
from tests.models.support import apply_dense, apply_layer_norm
from tests.support import assert_close, create_random_variables, randomize_tree

VECTORS, XS = randomize_tree((np.zeros((1, 3, 8)), np.zeros((1, 5, 8))), seed=1, scale=1)
MEMORY = Memory(VECTORS, np.ones((1, 3), bool), VECTORS[:, 0])
HEAD_SLICES = (slice(0, 4), slice(4, 8))


def rotate_head(x):
    """Applies RoPE to a head of dimension 4, as a multiplication of complex numbers."""
    angles = np.outer(np.arange(len(x)), [1, 0.01])
    rotated = (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * angles)
    return np.hstack([rotated.real, rotated.imag])


def apply_attention(params, x, memory, mask=True, use_rotary=False):
    heads = []
    for head in HEAD_SLICES:
        queries = apply_dense(params["query"], x)[:, head]
        keys = apply_dense(params["key"], memory)[:, head]
        values = apply_dense(params["value"], memory)[:, head]
        if use_rotary:
            queries = rotate_head(queries)
            keys = rotate_head(keys)
        scores = np.where(mask, queries @ keys.T / np.sqrt(4), -np.inf)
        heads.append(softmax(scores, axis=-1) @ values)
    return apply_dense(params["output"], np.hstack(heads))


def apply_transformer(params, x, positions, mask=True, memory=None):
    if positions == "sinusoidal":
        angles = np.outer(np.arange(len(x)), [1, 0.1, 0.01, 0.001])
        x = x + np.hstack([np.sin(angles), np.cos(angles)])
    elif positions == "learned":
        x = x + params["position_embedding"]["table"]["embedding"][: len(x)]
    for layer in (params["stack_0"], params["stack_1"]):
        y = apply_layer_norm(layer["norms_0"], x)
        x = x + apply_attention(layer["self_attention"], y, y, mask, positions == "rotary")
        if memory is not None:
            y = apply_layer_norm(layer["norms_1"], x)
            x = x + apply_attention(layer["cross_attention"], y, memory)
        y = apply_layer_norm(layer["norms_2"], x)
        x = x + apply_dense(layer["mlp_out"], np.maximum(apply_dense(layer["mlp_in"], y), 0))
    return apply_layer_norm(params["norm"], x)


@pytest.mark.parametrize("positions", ["sinusoidal", "learned", "rotary"])
def test_encoder_matches_its_equations(positions):
    encoder = TransformerEncoder(8, layers=2, heads=2, positions=positions)
    mask = np.ones((1, 5), bool)
    variables = create_random_variables(encoder, XS, mask)
    memory = jax.jit(encoder.apply)(variables, XS, mask)
    expected = apply_transformer(variables["params"], XS[0], positions)
    assert_close(memory.vectors[0], expected)
    assert_close(memory.context[0], expected.mean(axis=0))


def test_streaming_encoder_attends_to_earlier_chunks():
    # With one layer, the first chunk's keys and values do not depend on the second chunk.
    encoder = TransformerEncoder(8, layers=1, heads=2)
    xs = support.XS
    mask = support.MASK
    variables = create_random_variables(encoder, xs, mask)
    encode = jax.jit(encoder.apply)
    first_chunk = encode(variables, xs[:, :3], mask[:, :3])
    second_chunk = encode(variables, xs[:, 3:], mask[:, 3:], state=first_chunk.state)
    assert_close(second_chunk.vectors, encode(variables, xs, mask).vectors[:, 3:])


@pytest.mark.parametrize(
    ("positions", "span"), [("sinusoidal", None), ("learned", None), ("rotary", 2)]
)
def test_decoder_matches_its_equations_in_parallel_and_with_kv_cache(positions, span):
    decoder = TransformerDecoder(8, layers=2, heads=2, positions=positions, span=span)
    variables = create_random_variables(decoder, MEMORY, XS)
    mask = np.tri(5, dtype=bool)
    if span:
        mask = np.triu(mask, -span)
    expected = apply_transformer(variables["params"], XS[0], positions, mask, VECTORS[0])
    assert_close(jax.jit(decoder.apply)(variables, MEMORY, XS).features[0], expected)

    constants, state = decoder.apply(variables, MEMORY, 5, method="start")
    step = jax.jit(lambda state, x: decoder.apply(variables, constants, state, x, method="recur"))
    for t in range(5):
        state, reading = step(state, XS[:, t])
        assert_close(reading.features[0], expected[t])


def test_positions_beyond_the_learned_table_share_its_last_row():
    embedding = PositionEmbedding("learned")
    positions = DEFAULT_LEARNED_POSITIONS + np.array([[-1, 0, 5_000]])
    variables = create_random_variables(embedding, VECTORS, positions)
    (vectors,) = embedding.apply(variables, np.zeros_like(VECTORS), positions)
    assert vectors[0].any()
    assert (vectors == vectors[0]).all()
