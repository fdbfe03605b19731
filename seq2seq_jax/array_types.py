"""Names for the pytree types, whose structure a type checker cannot follow."""

from typing import Any

type PyTree = Any
"""Nested containers of arrays, as `jax.tree` handles them."""

type Params = dict[str, Any]
"""The `params` collection of a Flax module."""

type Variables = dict[str, Any]
"""All collections of a Flax module, as `Module.apply` takes them."""
