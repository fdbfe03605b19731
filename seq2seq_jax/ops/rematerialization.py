"""Reduces the memory that a scan saves for its backward pass."""

from collections.abc import Callable

import jax


def rematerialize_in_scan[**Params, Result](
    function: Callable[Params, Result],
) -> Callable[Params, Result]:
    """Makes the backward pass recompute an elementwise `function` from its arguments.

    Autodiff would otherwise save about ten intermediate arrays at every step. A scan already
    prevents common subexpression elimination, so `jax.checkpoint` need not.
    """
    return jax.checkpoint(function, prevent_cse=False)
