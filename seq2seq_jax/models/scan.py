"""Applies a module along the time axis, with `nn.scan` or `nn.vmap`.

All steps share the parameters, and each has its own random keys. Sown values are stacked with time
on axis 0. Any other mutable collection, such as `batch_stats`, is carried from step to step.
"""

from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.core import Scope, lift
from flax.traverse_util import flatten_dict, unflatten_dict
from flax.typing import Out
from jaxtyping import Array, Bool

from seq2seq_jax.array_types import PyTree, Variables
from seq2seq_jax.models.losses import LOSSES_COLLECTION, PerStepLoss, average_over_steps
from seq2seq_jax.ops.deferred_gradient import ByPath, DeferredKernelGradients, HoistedKernel
from seq2seq_jax.ops.scan_unrolling import get_unroll_factor
from seq2seq_jax.ops.sharding_types import vary_like

StepMask = Bool[Array, "batch time"]


def scan_time[Module: nn.Module, Carry](
    step_fn: Callable[[Module, Carry, PyTree], tuple[Carry, PyTree]],
    module: Module,
    carry: Carry,
    xs: PyTree,
    *,
    mask: StepMask | None = None,
    rematerialize: bool = False,
) -> tuple[Carry, PyTree]:
    """Runs `nn.scan` over axis 1, and computes kernel gradients once, after the scan.

    Args:
        step_fn: `step_fn(module, carry, x)` returns the new carry and the step's output.
        module: The module whose variables `step_fn` uses.
        carry: The initial carry.
        xs: The inputs, a pytree of arrays `[batch, time, ...]`.
        mask: The steps whose sown losses count. The default is the target's unpadded steps.
        rematerialize: Whether the backward pass recomputes each step from its carry.

    Returns:
        The final carry, and the outputs stacked on axis 1.
    """
    if module.is_initializing():  # Variables cannot be created inside the scan.
        step_fn(module, carry, jax.tree.map(lambda x: x[:, 0], xs))

    assert module.scope is not None
    state_collections = get_state_collections(module.scope.root.variables())
    carried_collections = [name for name in state_collections if module.is_mutable_collection(name)]
    constant_collections = [name for name in state_collections if name not in carried_collections]
    sown_collections = nn.DenyList(("params", *state_collections))
    batch_size, step_count = jax.tree.leaves(xs)[0].shape[:2]
    loop_inputs = (carry, xs, module.variables.get("params"))
    deferred_gradients = DeferredKernelGradients(module, step_count, batch_size)

    def run_scan(
        module: Module, kernels: ByPath[HoistedKernel], perturbations: ByPath[Array]
    ) -> PyTree:
        def run_step(
            module: Module, carry: Carry, x: PyTree, perturbations: ByPath[Array]
        ) -> tuple[Carry, PyTree]:
            with deferred_gradients.trace_step(module, kernels, perturbations) as matmul_inputs:
                carry, y = step_fn(module, carry, x)
            return vary_like(carry, loop_inputs), (y, matmul_inputs)

        final_carry, (ys, matmul_inputs) = nn.scan(
            nn.remat(run_step, prevent_cse=False) if rematerialize else run_step,
            variable_broadcast=["params", *constant_collections],
            variable_carry=carried_collections,
            variable_axes={sown_collections: Out(0)},
            split_rngs={True: True},
            in_axes=(1, 0),
            out_axes=(1, 0),
            unroll=get_unroll_factor(step_count),
            check_constancy_invariants=False,  # The check would trace the step twice.
        )(module, vary_like(carry, loop_inputs), xs, perturbations)
        return (final_carry, ys), matmul_inputs

    def lift_scan(scan_fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Makes `scan_fn` a pure function, which is what a custom derivative requires."""

        def run_packed(
            make_scopes: Callable[..., Scope],
            get_variables: Callable[[Scope], PyTree],
            variable_groups: PyTree,
            rng_groups: PyTree,
        ) -> PyTree:
            sown_before, other_variables = variable_groups

            def run_pure(kernels: ByPath[HoistedKernel], perturbations: ByPath[Array]) -> PyTree:
                nothing_sown: PyTree = tuple({} for _ in sown_before)
                scopes = make_scopes((nothing_sown, other_variables), rng_groups)
                outputs, matmul_inputs = scan_fn(scopes, kernels, perturbations)
                return (outputs, get_variables(scopes)), matmul_inputs

            outputs, (sown_in_scan, new_variables) = deferred_gradients.run(run_pure)
            sown = tuple(
                _append_sown(before, in_scan, mask)
                for before, in_scan in zip(sown_before, sown_in_scan, strict=True)
            )
            return outputs, (sown, new_variables)

        groups = (sown_collections, True)
        packed: Callable[..., PyTree] = lift.pack(run_packed, groups, groups, rng_filters=(True,))
        return packed

    outputs: tuple[Carry, PyTree] = nn.transforms.lift_transform(lift_scan, run_scan)(module)
    return outputs


def map_time[Module: nn.Module](
    step_fn: Callable[[Module, PyTree], PyTree], module: Module, xs: PyTree
) -> PyTree:
    """Applies `step_fn(module, x)` to each step on axis 1 of `xs`, in parallel if possible."""
    assert module.scope is not None
    if module.scope.mutable:  # Only a scan can carry a collection from step to step.
        _, ys = scan_time(lambda module, _, x: (None, step_fn(module, x)), module, None, xs)
        return ys
    return nn.vmap(
        step_fn, variable_axes={True: None}, split_rngs={True: True}, in_axes=1, out_axes=1
    )(module, xs)


def call_without_side_effects[Module: nn.Module](
    function: Callable[[Module], PyTree], module: Module
) -> PyTree:
    """Returns `function(module)`, and discards all that it sows or mutates."""
    if module.is_initializing():
        return function(module)
    return nn.map_variables(function, True, trans_out_fn=lambda _: {}, mutable=True)(module)


def drop_sown_collections(variables: Mapping[str, PyTree]) -> Variables:
    """Returns the parameters and the state collections of `variables`."""
    return {name: variables[name] for name in ("params", *get_state_collections(variables))}


def get_state_collections(variables: Mapping[str, PyTree]) -> list[str]:
    """Returns the names of the collections that hold state, such as `batch_stats`."""

    def is_sown(name: str) -> bool:
        if name in (LOSSES_COLLECTION, "intermediates"):
            return True
        return all(type(value) is tuple for value in flatten_dict(variables[name]).values())

    return [name for name in variables if name != "params" and not is_sown(name)]


def _append_sown(before: Variables, in_scan: Variables, mask: StepMask | None) -> dict[str, Any]:
    """Returns the values that a scan has sown, each after those sown earlier under its name."""

    def reduce_loss(step_values: Array) -> PerStepLoss | Array:
        return PerStepLoss(step_values) if mask is None else average_over_steps(step_values, mask)

    earlier_values = flatten_dict(before)
    merged = {}
    for path, values in flatten_dict(in_scan).items():
        if path[0] == LOSSES_COLLECTION:
            values = jax.tree.map(reduce_loss, values)
        # `sow` appends to a tuple, unless it is given a `reduce_fn`.
        if isinstance(values, tuple) and isinstance(earlier_values.get(path), tuple):
            values = earlier_values[path] + values
        merged[path] = values
    return dict(unflatten_dict(merged))
