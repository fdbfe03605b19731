"""Reorders the decoder states of a beam, so that each hypothesis gets its parent's.

The plain implementation is one gather. A Transformer's state holds its whole KV cache, which is
slow to gather on a CPU. There, the first extension of a hypothesis reuses that hypothesis's beam
index, and only the states of its other extensions are copied.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from seq2seq_jax.array_types import PyTree

# From this many elements per hypothesis, copying single entries of an array beats a gather.
MIN_IN_PLACE_SIZE = 4_096

BeamIndices = Int[Array, "batch beam"]


class BeamMajorState(NamedTuple):
    """The decoder state of each hypothesis, as a pytree of arrays shaped (beam, batch, ...).

    `vmap` puts its axis first in a matmul. In any other layout, XLA would transpose the KV cache.
    """

    tree: PyTree

    @classmethod
    def from_batch(cls, model_state: PyTree, beam_size: int) -> "BeamMajorState":
        """Returns `beam_size` copies of a batch-first state."""
        return cls(
            jax.tree.map(lambda leaf: jnp.repeat(leaf[None], beam_size, axis=0), model_state)
        )


def reorder_beam_state(
    state: BeamMajorState, parents: BeamIndices, is_live: Bool[Array, "batch beam"]
) -> tuple[BeamMajorState, BeamIndices]:
    """Gives each new hypothesis the state of its parent.

    Args:
        state: The states of the parents.
        parents: The beam index of each new hypothesis's parent.
        is_live: Which new hypotheses need a state. The others may get any.

    Returns:
        The new states, and their order: beam index `i` has the state of hypothesis `order[:, i]`.
    """
    if not any(map(_should_copy_in_place, jax.tree.leaves(state))):
        order = jnp.broadcast_to(jnp.arange(parents.shape[1])[None], parents.shape)
        return jax.tree.map(lambda leaf: _gather_parents(leaf, parents), state), order

    order = jax.vmap(assign_beam_indices)(parents)
    parents = jnp.take_along_axis(parents, order, axis=1)
    is_live = jnp.take_along_axis(is_live, order, axis=1)
    leaves, structure = jax.tree.flatten(state)
    large_leaves = list(filter(_should_copy_in_place, leaves))
    copied_leaves = iter(_copy_parents_in_place(large_leaves, parents, is_live))
    leaves = [
        next(copied_leaves) if _should_copy_in_place(leaf) else _gather_parents(leaf, parents)
        for leaf in leaves
    ]
    return jax.tree.unflatten(structure, leaves), order


def assign_beam_indices(parents: Int[Array, "beam"]) -> Int[Array, "beam"]:
    """Returns the hypothesis for each beam index, such that a parent's first child gets its index.

    The other hypotheses fill the indices of the parents that have no child.
    """
    beam_size = parents.shape[0]
    children = jnp.arange(beam_size)
    first_children = jnp.full(beam_size, beam_size).at[parents].min(children)
    is_childless = first_children == beam_size
    is_first_child = first_children[parents] == children
    later_children = jnp.argsort(is_first_child)
    return jnp.where(is_childless, later_children[is_childless.cumsum() - 1], first_children)


def _gather_parents(leaf: Array, parents: BeamIndices) -> Array:
    return leaf[parents.T, jnp.arange(parents.shape[0])[None]]


def _copy_parents_in_place(
    leaves: list[Array], parents: BeamIndices, is_live: Bool[Array, "batch beam"]
) -> list[Array]:
    """Copies one state at a time. No parent is overwritten, since its first child is in place."""
    needs_copy = is_live & (parents != jnp.arange(parents.shape[1])[None])
    rows, beam_indices = jnp.nonzero(needs_copy, size=needs_copy.size)

    def copy_state(copy_index: Int[Array, ""], leaves: list[Array]) -> list[Array]:
        row = rows[copy_index]
        beam_index = beam_indices[copy_index]
        parent = parents[row, beam_index]
        # Without the barrier, XLA would fuse the read with the write, and copy the whole array.
        entries = jax.lax.optimization_barrier([leaf[parent, row] for leaf in leaves])
        updated_leaves = []
        for leaf, entry in zip(leaves, entries, strict=True):
            start: list[Array | int] = [beam_index, row, *[0] * entry.ndim]
            updated_leaves.append(jax.lax.dynamic_update_slice(leaf, entry[None, None], start))
        return updated_leaves

    updated_leaves: list[Array] = jax.lax.fori_loop(0, needs_copy.sum(), copy_state, leaves)
    return updated_leaves


def _should_copy_in_place(leaf: Array) -> bool:
    # On an accelerator, one gather is faster than a loop. An export does not know its sizes.
    if jax.default_backend() != "cpu" or any(map(jax.export.is_symbolic_dim, leaf.shape)):
        return False
    return math.prod(leaf.shape[2:]) >= MIN_IN_PLACE_SIZE
