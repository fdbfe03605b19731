"""A converted function gives the same results in onnxruntime as in JAX, for any input size."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax

from seq2seq_jax import UserError
from seq2seq_jax.export.onnx import int8
from seq2seq_jax.export.onnx.graph import GraphBuilder
from seq2seq_jax.export.onnx.rules import RULES
from seq2seq_jax.export.predict import import_onnxruntime
from tests.support import assert_close, requires_cpu, requires_onnx

pytestmark = [requires_cpu, requires_onnx]

EMBEDDING_TABLE = np.random.RandomState(0).randn(70, 64).astype("float32")

# Each of these functions takes `x`, shaped (batch, time, 3), and one index for each row, which may
# be out of bounds. It returns a list of arrays.


def apply_gathers(x, indices):
    def slice_row(row, index):
        return lax.dynamic_slice(row, (index, index), (1, 2))

    return [
        *(jnp.take(x, indices, axis, mode=mode) for axis in (0, 2) for mode in ("clip", "fill")),
        jnp.take_along_axis(x > 0, indices[:, None, None], axis=1),
        jax.vmap(slice_row)(x, indices),
        lax.dynamic_slice_in_dim(x, indices[0], slice_size=2, axis=2),
    ]


def apply_scatters(x, indices):
    def update_row(row, index):
        return lax.dynamic_update_slice(row, -row[:1, :2], (index, index))

    return [
        x.at[jnp.arange(x.shape[0]), indices].set(-x[:, 0], mode="drop"),
        x.at[:, :, indices].add(1.0),
        x.at[indices].max(x, mode="clip"),
        (x > 1).at[indices].max(x < -1),
        jax.vmap(update_row)(x, indices),
        lax.dynamic_update_slice_in_dim(x, -x[..., :2], indices[0], axis=2),
    ]


def apply_control_flow(x, indices):
    def double_repeatedly(row, count):
        _, result = lax.while_loop(
            lambda carry: carry[0] < count, lambda carry: (carry[0] + 1, 2 * carry[1]), (0, row)
        )
        return result

    branches = [jnp.sin, jnp.cos, jnp.exp]
    return [
        *lax.scan(lambda total, row: (total + row * x.max(), total), x[0], x, reverse=True),
        jax.vmap(double_repeatedly)(x, indices),
        *(lax.switch(indices[0] + offset, branches, x) for offset in (-1, 0, 1)),
    ]


def apply_arithmetic(x, indices):
    return [
        indices // 3,
        indices % 3,
        x**3,
        (2 + x * x) ** -2,
        jax.nn.gelu(x, approximate=False),
        jax.nn.softplus(x),
        lax.cumsum(x, axis=1, reverse=True),
        jnp.argsort(x > 0, axis=1),
        (x > 0).argmax(axis=1),
        (x > 0).all(axis=2),
        jnp.einsum("btk,bsk->sbt", x, x),
        jnp.pad(x > 0, 1),
        jnp.tile(x, 2)[:, ::2, ::-1],
        jnp.arange((x.shape[1] + 1) // 2 + x.shape[0] ** 2),
    ]


def convert_function(function, rules=RULES):
    def name_outputs(x, indices):
        return {f"y{number:02}": output for number, output in enumerate(function(x, indices))}

    shape = jax.export.symbolic_shape("batch, time, 3")
    input_shapes = {
        "x": jax.ShapeDtypeStruct(shape, "float32"),
        "indices": jax.ShapeDtypeStruct(shape[:1], "int32"),
    }
    model = GraphBuilder(rules).build_model(name_outputs, input_shapes)
    onnx.checker.check_model(model)
    return model


def run_model(model, x, indices):
    session = import_onnxruntime().InferenceSession(model.SerializeToString())
    return session.run(None, {"x": x, "indices": indices})


@pytest.mark.parametrize(
    "function", [apply_gathers, apply_scatters, apply_control_flow, apply_arithmetic]
)
def test_converted_function_matches_jax(function):
    model = convert_function(function)
    for length, indices in ((4, np.int32([1, 0, 9, -1, -9, 3, 1])), (1, np.int32([2]))):
        x = np.random.RandomState(0).randn(len(indices), length, 3).astype("float32")
        assert_close(run_model(model, x, indices), jax.jit(function)(x, indices))


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float64", "int8", "uint8", "int16", "uint32", "int64"]
)
def test_converted_arithmetic_matches_jax_in_each_dtype(dtype):
    """The values are small integers, which every dtype represents exactly."""

    def compute_outputs(x, indices):
        y = jnp.abs(x).astype(dtype)
        outputs = [
            y @ np.eye(3, dtype=int)[::-1].astype(y.dtype),
            jnp.einsum("btk,bsk->bst", y, y),
            jnp.where(y > 1, y * y, jnp.maximum(y, 1) + y),
            y.at[:, :, indices].add(1),
            y.argmax(axis=2),
            y.max(axis=1),
            jnp.pad(y.cumsum(axis=1, dtype=y.dtype), 1),
            lax.top_k(y, 2)[0],
            lax.scan(lambda total, row: (total + row, total), y[0], y)[1],
            (257 + y.astype("int32")).astype(dtype),  # It rounds in bfloat16, and wraps in 8 bits.
        ]
        return [output.astype("float32") for output in outputs]

    x = np.random.RandomState(0).randint(4, size=(2, 4, 3)).astype("float32")
    indices = np.int32([0, 2])
    with jax.enable_x64(dtype.endswith("64")):
        outputs = run_model(convert_function(compute_outputs), x, indices)
        assert_close(outputs, jax.jit(compute_outputs)(x, indices))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.01), ("float64", 1e-6)])
def test_converted_activations_match_jax_in_other_float_dtypes(dtype, tolerance):
    activations = (jax.nn.sigmoid, jax.nn.softmax, jnp.tanh, jnp.sin, jnp.cos, lax.erf, lax.erfc)

    def compute_outputs(x, indices):
        return [activation(x.astype(dtype)).astype("float32") for activation in activations]

    x = np.random.RandomState(0).randn(2, 4, 3).astype("float32")
    indices = np.int32([0, 2])
    with jax.enable_x64(dtype == "float64"):
        outputs = run_model(convert_function(compute_outputs), x, indices)
        assert_close(outputs, jax.jit(compute_outputs)(x, indices), tolerance)


def test_int8_rules_store_tied_embedding_once():
    def embed_and_project(x, indices):
        table = jnp.asarray(EMBEDDING_TABLE)
        return table[indices], table[indices] @ table.T

    model = convert_function(embed_and_project, int8.RULES)
    embeddings, logits = run_model(model, np.zeros((2, 1, 3), "float32"), np.int32([5, 69]))

    expected_embeddings = EMBEDDING_TABLE[[5, 69]]
    assert 0 < abs(embeddings - expected_embeddings).max() <= abs(EMBEDDING_TABLE).max() / 254
    assert_close(logits, expected_embeddings @ EMBEDDING_TABLE.T, 0.3)
    stored_bytes = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    assert stored_bytes < 1.3 * EMBEDDING_TABLE.size


def test_unsupported_primitive_is_named_in_error():
    with pytest.raises(UserError, match="JAX's lgamma"):
        convert_function(lambda x, indices: [lax.lgamma(x)])
