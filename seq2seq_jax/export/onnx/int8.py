"""Rules that quantize each large weight matrix to 8 bits, with a scale for each block of a row.

A matmul also quantizes its input, one block of one row at a time, so that no output depends on the
other rows of its batch.
"""

from typing import TypeGuard

import numpy as np
from jaxtyping import Float, UInt8

from seq2seq_jax.export.onnx import rules
from seq2seq_jax.export.onnx.graph import GraphBuilder, Operand, Rule, Value
from seq2seq_jax.export.onnx.indexing import GATHER_ND_RULE

BLOCK_SIZE = 32
MIN_QUANTIZED_SIZE = 4_096  # Smaller matrices stay in float32.
ZERO_POINT = 128
_MIN_SCALE = 1e-30  # Avoids dividing a block of zeros by zero.
_INT8_ACCURACY_LEVEL = 4  # Tells MatMulNBits to quantize its input too.


def quantize_rows(
    matrix: Float[np.ndarray, "rows columns"],
) -> tuple[UInt8[np.ndarray, "rows blocks block_size"], Float[np.ndarray, "rows blocks"]]:
    """Returns the quantized values and the scales, in the layout of onnxruntime's MatMulNBits."""
    row_count, column_count = matrix.shape
    padded_matrix = np.pad(matrix, ((0, 0), (0, -column_count % BLOCK_SIZE)))
    blocks = padded_matrix.reshape(row_count, -1, BLOCK_SIZE)
    scales = np.abs(blocks).max(axis=-1) / (ZERO_POINT - 1)
    scales = np.maximum(scales, _MIN_SCALE).astype(np.float32)
    return (np.rint(blocks / scales[..., None]) + ZERO_POINT).astype(np.uint8), scales


def _add_quantized(builder: GraphBuilder, matrix: Float[np.ndarray, "rows columns"]) -> list[str]:
    """Adds the 8-bit values and the scales of `matrix` once, and returns their names."""
    arrays = builder.memoize(matrix, "int8", quantize_rows)
    return [builder.get_name(array, keep_dtype=True) for array in arrays]


def _should_quantize(value: Value) -> TypeGuard[np.ndarray]:
    if not isinstance(value, np.ndarray):
        return False
    return value.dtype == np.float32 and value.ndim == 2 and value.size >= MIN_QUANTIZED_SIZE


def _convert_matmul(builder: GraphBuilder, inputs: Value, kernel: Value) -> Value:
    if not _should_quantize(kernel):
        return rules.RULES[rules.MATMUL_RULE](builder, inputs, kernel)
    input_size, output_size = kernel.shape
    values, scales = _add_quantized(builder, rules.transpose_constant(builder, kernel, (1, 0)))
    return builder.add_node(
        "MatMulNBits",
        inputs,
        values,
        scales,
        K=input_size,
        N=output_size,
        block_size=BLOCK_SIZE,
        bits=8,
        accuracy_level=_INT8_ACCURACY_LEVEL,
        domain="com.microsoft",
    )


def _convert_gather_nd(
    builder: GraphBuilder, table: Operand, indices: Value, index_depth: int
) -> Value:
    """Looks up the quantized rows of an embedding table, and dequantizes only those."""
    if not _should_quantize(table) or index_depth > 1 or table.shape[1] % BLOCK_SIZE:
        return rules.RULES[GATHER_ND_RULE](builder, table, indices, index_depth)
    all_values, all_scales = _add_quantized(builder, table)
    values = builder.add_node("GatherND", all_values, indices)
    scales = builder.add_node("GatherND", all_scales, indices)
    values = builder.add_node("Sub", builder.cast(values, np.float32), np.float32(ZERO_POINT))
    scales = builder.add_node("Unsqueeze", scales, builder.make_vector([-1]))
    blocks = builder.add_node("Mul", values, scales)
    batch_shape = builder.add_node("Shape", indices, end=-1)
    shape = builder.add_node("Concat", batch_shape, builder.make_vector(table.shape[1:]), axis=0)
    return builder.add_node("Reshape", blocks, shape)


RULES: dict[str, Rule] = rules.RULES | {
    rules.MATMUL_RULE: _convert_matmul,
    GATHER_ND_RULE: _convert_gather_nd,
}
