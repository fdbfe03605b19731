"""Continuous batching: a search over a queue, in which a finished example frees its decode slot.

A static batch waits for its longest output, and so spends a third or more of its steps on padding.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.decoding.base import Search, SearchState
from seq2seq_jax.ops.beam_reorder import BeamMajorState

# Slots are refilled an eighth at a time, so that the encoder still runs on a batch.
_REFILLS_PER_BATCH = 8


class _Slots(NamedTuple):
    """The examples that are being decoded.

    Attributes:
        constants: The inputs of the search that no step changes, such as the encoder's memory.
        search_state: The loop state of the search.
        example_indices: The index in the queue of each slot's example.
        is_occupied: Whether the slot's example needs more steps.
        has_overflowed: Whether the slot's example reached `max_steps` before it finished.
    """

    constants: PyTree
    search_state: PyTree
    example_indices: Int[Array, "slots"]
    is_occupied: Bool[Array, "slots"]
    has_overflowed: Bool[Array, "slots"]


class _QueueState(NamedTuple):
    next_index: Int[Array, ""]
    slots: _Slots
    results: PyTree
    has_overflowed: Bool[Array, "queue"]


def run_continuous_batching[State: SearchState, Result](
    prefill: Callable[[Int[Array, "examples"]], tuple[PyTree, State]],
    make_search: Callable[[PyTree], Search[State, Result]],
    is_real: Bool[Array, "queue"],
    slot_count: int,
    max_steps: int,
) -> tuple[Result, Bool[Array, "queue"]]:
    """Decodes a queue of examples, `slot_count` at a time.

    Args:
        prefill: Returns the batch-first constants and the initial search state of the examples at
            some indices of the queue.
        make_search: Returns the search for a batch of such constants.
        is_real: Which entries of the queue are examples. They come first. Padding costs no steps.
        slot_count: The number of examples that are decoded at once.
        max_steps: The number of steps that a search state has capacity for.

    Returns:
        The result for each entry of the queue, and whether it overflowed: it needed more than
        `max_steps`, so its result is invalid.
    """
    queue_size = len(is_real)
    example_count = is_real.sum()
    refill_count = max(slot_count // _REFILLS_PER_BATCH, 1)

    def refill_slots(slots: _Slots, next_index: Int[Array, ""]) -> _Slots:
        example_indices = next_index + jnp.arange(refill_count)
        constants, search_state = prefill(jnp.minimum(example_indices, queue_size - 1))
        new_slots = _Slots(
            constants=constants,
            search_state=search_state,
            example_indices=example_indices,
            is_occupied=example_indices < example_count,
            has_overflowed=jnp.zeros(refill_count, bool),
        )
        free_slots = jnp.argsort(slots.is_occupied)[:refill_count]
        return _scatter_examples(slots, free_slots, new_slots)

    def step_slots(slots: _Slots) -> _Slots:
        search = make_search(slots.constants)
        search_state = search.step(slots.search_state)
        is_unfinished = slots.is_occupied & search.is_active(search_state)
        is_full = search_state.step_count >= max_steps
        return slots._replace(
            search_state=search_state,
            is_occupied=is_unfinished & ~is_full,
            has_overflowed=slots.has_overflowed | (is_unfinished & is_full),
        )

    def refill_and_decode(state: _QueueState) -> _QueueState:
        slots = refill_slots(state.slots, state.next_index)
        next_index = state.next_index + refill_count
        # An idle slot's result goes to an index past the end of the queue, and is dropped.
        result_indices = jnp.where(slots.is_occupied, slots.example_indices, queue_size)

        # Decode until the next refill fits or, if the queue is empty, until all have finished.
        max_occupied = jnp.where(next_index < example_count, slot_count - refill_count, 0)
        slots = jax.lax.while_loop(
            lambda slots: slots.is_occupied.sum() > max_occupied, step_slots, slots
        )
        slot_results = make_search(slots.constants).finalize(slots.search_state)
        return _QueueState(
            next_index=next_index,
            slots=slots,
            results=_scatter_examples(state.results, result_indices, slot_results),
            has_overflowed=_scatter_examples(
                state.has_overflowed, result_indices, slots.has_overflowed
            ),
        )

    constant_shapes, state_shapes = jax.eval_shape(prefill, jnp.arange(refill_count))
    result_shapes = jax.eval_shape(
        lambda constants, state: make_search(constants).finalize(state),
        constant_shapes,
        state_shapes,
    )
    initial_state = _QueueState(
        next_index=jnp.array(0),
        slots=_Slots(
            constants=_allocate_examples(constant_shapes, slot_count),
            search_state=_allocate_examples(state_shapes, slot_count),
            example_indices=jnp.zeros(slot_count, int),
            is_occupied=jnp.zeros(slot_count, bool),
            has_overflowed=jnp.zeros(slot_count, bool),
        ),
        results=_allocate_examples(result_shapes, queue_size),
        has_overflowed=jnp.zeros(queue_size, bool),
    )
    final_state = jax.lax.while_loop(
        lambda state: state.next_index < example_count, refill_and_decode, initial_state
    )
    return final_state.results, final_state.has_overflowed


def _scatter_examples[Tree](tree: Tree, indices: Int[Array, "examples"], updates: Tree) -> Tree:
    """Writes `updates` at `indices` of each batch axis. An index past the end is dropped."""

    def scatter_array(array: Array, update: Array, batch_axis: int) -> Array:
        if batch_axis == 0:
            return array.at[indices].set(update, mode="drop")
        return array.at[jnp.arange(len(array))[:, None], indices[None]].set(update, mode="drop")

    updated: Tree = jax.tree.map(scatter_array, tree, updates, _get_batch_axes(tree))
    return updated


def _allocate_examples(shapes: PyTree, example_count: int) -> PyTree:
    """Returns zeros like `shapes`, with `example_count` entries on each batch axis."""

    def allocate_array(template: jax.ShapeDtypeStruct, batch_axis: int) -> Array:
        shape = list(template.shape)
        shape[batch_axis] = example_count
        return jnp.zeros(shape, template.dtype)

    return jax.tree.map(allocate_array, shapes, _get_batch_axes(shapes))


def _get_batch_axes(tree: PyTree) -> PyTree:
    """Returns the batch axis of each array: 1 inside a `BeamMajorState`, and otherwise 0."""

    def get_node_axes(node: PyTree) -> PyTree:
        return jax.tree.map(lambda _: 1, node) if isinstance(node, BeamMajorState) else 0

    return jax.tree.map(get_node_axes, tree, is_leaf=lambda node: isinstance(node, BeamMajorState))
