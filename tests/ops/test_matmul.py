"""Mixed precision, and the matmul primitive."""

import jax
import jax.numpy as jnp
import numpy as np

from seq2seq_jax import Dense
from seq2seq_jax.ops.matmul import tangent_matmul
from tests.support import assert_close, create_random_variables


def test_bfloat16_dense_accumulates_its_kernel_gradient_in_float32():
    x = np.ones((257, 1), "float32")  # bfloat16 would round 257 to 256.
    dense = Dense(1, dtype=jnp.bfloat16)
    variables = create_random_variables(dense, x)
    assert dense.apply(variables, x).dtype == jnp.bfloat16
    grads = jax.grad(lambda variables: dense.apply(variables, x).sum())(variables)
    assert grads["params"]["kernel"].item() == 257


def test_primitive_supports_vmap_with_and_without_batched_operands():
    x = np.arange(12, dtype="float32").reshape(2, 3, 2)
    kernel = np.float32([[1, 2], [3, 4]])

    def multiply(matrix):
        return tangent_matmul(matrix, kernel) + tangent_matmul(x[0], kernel)

    assert_close(jax.vmap(multiply)(x), (x + x[0]) @ kernel)
