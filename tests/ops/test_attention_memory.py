"""Attention in chunks of queries gives the same results in less memory."""

import jax
import numpy as np

from seq2seq_jax import MultiHeadAttention
from seq2seq_jax.ops import attention_memory
from tests.support import assert_close, create_random_variables

ATTENTION = MultiHeadAttention(8, heads=4, rotary=True)
XS = np.random.RandomState(0).randn(2, 7, 8).astype("float32")
CAUSAL_MASK = np.tri(7, dtype=bool)[None]
VARIABLES = create_random_variables(ATTENTION, XS, CAUSAL_MASK[:, -1], XS[:, 0])


def compute_loss(variables, xs, mask):
    heads = ATTENTION.split_heads(xs)
    queries = ATTENTION.apply(variables, xs, method="project_queries")
    context = ATTENTION.apply(variables, queries, heads, heads, mask, method="attend")
    weights = ATTENTION.apply(variables, queries, heads, mask, method="compute_weights")
    return (context**2).sum(), (context, weights)


def test_memory_of_long_attention_is_not_quadratic():
    length = 10_000
    xs = np.zeros((1, length, 8), "float32")
    mask = np.ones((1, 1, length), bool)
    program = jax.jit(lambda *inputs: compute_loss(*inputs)[0]).lower(VARIABLES, xs, mask).compile()
    bytes_of_one_head = 4 * length**2
    assert program.memory_analysis().temp_size_in_bytes < bytes_of_one_head


def test_query_chunks_leave_outputs_and_gradients_unchanged(monkeypatch):
    def compute_results():
        compute_grads = jax.jit(jax.grad(compute_loss, has_aux=True))
        masks = (CAUSAL_MASK, CAUSAL_MASK[:, 3:4])  # The second is broadcast over the queries.
        return [compute_grads(VARIABLES, XS, mask) for mask in masks]

    expected = compute_results()
    monkeypatch.setattr(attention_memory, "MAX_UNCHUNKED_SCORES", 21)
    monkeypatch.setattr(attention_memory, "QUERY_CHUNK_SIZE", 3)
    assert_close(compute_results(), expected)
