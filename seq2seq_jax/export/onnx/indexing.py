"""Translates JAX's gather and scatter, which move windows, to ONNX's, which index elements."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from seq2seq_jax.export.onnx.graph import Dimension, GraphBuilder, Operand, Tensor, Value

# The name of the rule that reads an embedding table. It is no JAX primitive: `int8` replaces it.
GATHER_ND_RULE = "gather_nd"


@dataclasses.dataclass(frozen=True)
class WindowSpec:
    """The windows of a gather or scatter, in the terms of `jax.lax.gather`.

    Attributes:
        operand_shape: The shape of the indexed array.
        slice_sizes: The size of a window along each axis of that array.
        start_index_map: The axis that each component of a start index refers to.
        batching_axes: For each batched axis of the array, the matching axis of the start indices.
        collapsed_axes: The axes of size 1 that a window omits.
    """

    operand_shape: tuple[Dimension, ...]
    slice_sizes: Sequence[Dimension]
    start_index_map: Sequence[int]
    batching_axes: Mapping[int, int]
    collapsed_axes: Sequence[int]

    @property
    def index_depth(self) -> int:
        """The number of leading axes that need an index. Windows span all the other axes."""
        sliced_axes = [
            axis for axis, size in enumerate(self.operand_shape) if self.slice_sizes[axis] != size
        ]
        indexed_axes = [*self.start_index_map, *self.batching_axes, *self.collapsed_axes]
        return 1 + max([0, *sliced_axes, *indexed_axes])

    def compute_indices(
        self, start_indices: Int[Array, "*batch components"]
    ) -> tuple[Int[Array, "*batch window index_depth"], Bool[Array, "*batch window"]]:
        """Returns each element's index, clipped to the array, and whether it was in bounds."""
        dropped_axes = (*self.collapsed_axes, *self.batching_axes)
        window_axes = [axis for axis in range(self.index_depth) if axis not in dropped_axes]
        batch_rank = start_indices.ndim - 1
        shape = (*start_indices.shape[:-1], *(self.slice_sizes[axis] for axis in window_axes))
        indices = []
        is_in_bounds = jnp.ones(shape, bool)
        for axis in range(self.index_depth):
            if axis in window_axes:
                index = lax.broadcasted_iota(int, shape, batch_rank + window_axes.index(axis))
            elif axis in self.batching_axes:
                index = lax.broadcasted_iota(int, shape, self.batching_axes[axis])
            else:
                index = jnp.zeros(shape, int)
            if axis in self.start_index_map:
                component = self.start_index_map.index(axis)
                start = lax.index_in_dim(start_indices, component, axis=-1, keepdims=False)
                start = lax.broadcast_in_dim(start.astype(int), shape, range(batch_rank))
                clipped_start = jnp.clip(
                    start, 0, self.operand_shape[axis] - self.slice_sizes[axis]
                )
                index += clipped_start
                is_in_bounds &= clipped_start == start
            indices.append(index)
        return jnp.stack(indices, axis=-1), is_in_bounds


def convert_gather(
    builder: GraphBuilder,
    operand: Operand,
    start_indices: Operand,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[Dimension],
    mode: lax.GatherScatterMode,
    fill_value: float | None,
    **_: object,
) -> Value:
    batching_axes = zip(
        dimension_numbers.operand_batching_dims,
        dimension_numbers.start_indices_batching_dims,
        strict=True,
    )
    windows = WindowSpec(
        operand_shape=operand.shape,
        slice_sizes=slice_sizes,
        start_index_map=dimension_numbers.start_index_map,
        batching_axes=dict(batching_axes),
        collapsed_axes=dimension_numbers.collapsed_slice_dims,
    )
    indices, is_in_bounds = builder.trace(windows.compute_indices, start_indices)
    gather_nd = builder.rules[GATHER_ND_RULE]
    name = gather_nd(builder, operand, builder.cast(indices, np.int64), windows.index_depth)
    shape = (*is_in_bounds.shape, *operand.shape[windows.index_depth :])

    def fill_and_transpose(gathered: Array, is_in_bounds: Array) -> Array:
        if mode == lax.GatherScatterMode.FILL_OR_DROP:
            is_in_bounds = jnp.expand_dims(is_in_bounds, range(is_in_bounds.ndim, gathered.ndim))
            gathered = jnp.where(is_in_bounds, gathered, np.array(fill_value, gathered.dtype))
        window_axes = range(start_indices.ndim - 1, gathered.ndim)
        return jnp.moveaxis(gathered, window_axes, dimension_numbers.offset_dims)

    return builder.trace(fill_and_transpose, Tensor(name, shape, operand.dtype), is_in_bounds)


def convert_scatter(
    reduction: str,
    builder: GraphBuilder,
    operand: Operand,
    start_indices: Operand,
    updates: Operand,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: object,
) -> Value:
    """Adds a ScatterND node, whose attribute `reduction` is "none", "add" or "max"."""
    batching_axes = zip(
        dimension_numbers.operand_batching_dims,
        dimension_numbers.scatter_indices_batching_dims,
        strict=True,
    )
    unit_axes = (*dimension_numbers.inserted_window_dims, *dimension_numbers.operand_batching_dims)
    window_sizes = (updates.shape[axis] for axis in dimension_numbers.update_window_dims)
    windows = WindowSpec(
        operand_shape=operand.shape,
        slice_sizes=[
            1 if axis in unit_axes else next(window_sizes) for axis in range(operand.ndim)
        ],
        start_index_map=dimension_numbers.scatter_dims_to_operand_dims,
        batching_axes=dict(batching_axes),
        collapsed_axes=dimension_numbers.inserted_window_dims,
    )

    def flatten_updates(start_indices: Array, updates: Array) -> list[Array]:
        indices, is_in_bounds = windows.compute_indices(start_indices)
        window_axes = range(start_indices.ndim - 1, updates.ndim)
        updates = jnp.moveaxis(updates, dimension_numbers.update_window_dims, window_axes)
        # The added axis gives even a scalar update a leading axis to collapse into.
        return [
            lax.collapse(array[None], 0, is_in_bounds.ndim + 1)
            for array in (indices, updates, is_in_bounds)
        ]

    indices, flat_updates, is_in_bounds = builder.trace(flatten_updates, start_indices, updates)
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        indices = builder.add_node("Compress", indices, is_in_bounds, axis=0)
        flat_updates = builder.add_node("Compress", flat_updates, is_in_bounds, axis=0)
    if reduction == "max" and operand.dtype == bool:
        reduction = "add"  # On booleans, ONNX's "add" is a logical or.
    indices = builder.cast(indices, np.int64)
    return builder.add_node("ScatterND", operand, indices, flat_updates, reduction=reduction)


def convert_dynamic_slice(
    builder: GraphBuilder,
    operand: Operand,
    *start_indices: Operand,
    slice_sizes: Sequence[Dimension],
) -> Value:
    def compute_bounds(*start_indices: Array) -> tuple[Array, Array]:
        starts = []
        ends = []
        for start, axis_size, size in zip(start_indices, operand.shape, slice_sizes, strict=True):
            starts.append(jnp.clip(start, 0, axis_size - size))
            ends.append(starts[-1] + size)
        return jnp.stack(starts), jnp.stack(ends)

    starts, ends = builder.trace(compute_bounds, *start_indices)
    return builder.add_node("Slice", operand, starts, ends)


def scatter_slice(operand: Array, update: Array, *start_indices: Array) -> Array:
    """Computes `lax.dynamic_update_slice` as a scatter of one window."""
    all_axes = tuple(range(operand.ndim))
    dimension_numbers = lax.ScatterDimensionNumbers(
        update_window_dims=all_axes, inserted_window_dims=(), scatter_dims_to_operand_dims=all_axes
    )
    return lax.scatter(operand, jnp.stack(start_indices), update, dimension_numbers, mode="clip")
