"""Makes modules and searches work where JAX tracks sharding in types. Otherwise it does nothing.

- **Explicit mesh axes**, the default of `jax.make_mesh`, require an annotation on most gathers,
  scatters and loop carries. So the outermost call of a module or a search switches to automatic
  axes, as `jax.sharding.auto_axes` does, and returns its outputs sharded by row.
- **`jax.shard_map`** requires a loop's carry to vary over the same mesh axes before and after a
  step, which a carry of zeros does not. `vary_like` and `while_loop` cast it.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import Scope, lift
from jax.sharding import (
    AbstractMesh,
    AxisType,
    Mesh,
    NamedSharding,
    get_abstract_mesh,
    use_abstract_mesh,
)
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool

from seq2seq_jax.array_types import PyTree

REPLICATED = P()


def get_varying_axes(tree: PyTree) -> frozenset[str]:
    """Returns the axes of the enclosing `shard_map` over which any array of `tree` varies."""
    if not get_abstract_mesh().manual_axes:
        return frozenset()
    array_types = map(jax.typeof, _list_arrays(tree))
    return frozenset().union(*(array_type.manual_axis_type.varying for array_type in array_types))


def vary_like[Tree](tree: Tree, reference: PyTree) -> Tree:
    """Casts the arrays and scalars of `tree` to vary over every axis that `reference` does."""
    axes = get_varying_axes(reference)
    return _cast_to_varying(jax.tree.map(jnp.asarray, tree), axes) if axes else tree


def while_loop[State](
    should_continue: Callable[[State], Bool[Array, ""]],
    step_fn: Callable[[State], State],
    state: State,
) -> State:
    """`jax.lax.while_loop`, whose whole state varies over every axis that any part of it does."""
    axes = frozenset[str]()
    if _tracks_varying_axes():  # Only a trace reveals the arrays that are closed over.
        jaxpr = jax.make_jaxpr(lambda state: (state, should_continue(state), step_fn(state)))(state)
        axes = axes.union(*(output.manual_axis_type.varying for output in jaxpr.out_avals))
    return jax.lax.while_loop(
        should_continue,
        lambda state: _cast_to_varying(step_fn(state), axes),
        _cast_to_varying(state, axes),
    )


def use_auto_axes[**Params, Result](
    function: Callable[Params, Result],
) -> Callable[Params, Result]:
    """Makes a function of batch-first arrays run with automatic mesh axes instead of explicit ones.

    An argument that is a function, such as the decoder step of a search, is the caller's code. It
    is called with the caller's explicit axes, and with arrays that are sharded by row.
    """

    @functools.wraps(function)
    def call_function(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        switch = _AxisTypeSwitch.from_arguments((args, kwargs))
        if switch is None:
            return function(*args, **kwargs)
        wrapped_args = [switch.wrap_callback(value) for value in args]
        wrapped_kwargs = {name: switch.wrap_callback(value) for name, value in kwargs.items()}
        return switch.call(function, *wrapped_args, **wrapped_kwargs)

    return call_function


class MeshAwareModule(nn.Module):
    """A module whose public methods, including a subclass's, work under any mesh.

    Their outputs are sharded by row, or vary under `shard_map`, as their arguments do.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, method in list(vars(cls).items()):
            is_public = name == "__call__" or not (name.startswith("_") or name == "setup")
            # Flax marks the methods that it has wrapped, which excludes those with `nn.nowrap`.
            is_wrapped = inspect.isfunction(method) and hasattr(method, "method_handler_wrapped")
            if is_public and is_wrapped:
                setattr(cls, name, _wrap_method(method))


def _wrap_method(method: Callable[..., PyTree]) -> Callable[..., PyTree]:
    @functools.wraps(method)
    def call_method(module: nn.Module, /, *args: Any, **kwargs: Any) -> PyTree:
        if switch := _AxisTypeSwitch.from_arguments((args, kwargs)):
            return _call_with_converted_scope(
                lambda module: switch.call(call_method, module, *args, **kwargs),
                module,
                collections=True,
                convert_input=switch.convert_to_auto,
                convert_update=switch.replicate,
            )
        if axes := get_varying_axes((args, kwargs)):
            outputs = _call_with_varying_params(
                lambda module: method(module, *args, **kwargs), module, axes
            )
            return _cast_to_varying(outputs, axes)
        return method(module, *args, **kwargs)

    return call_method


def _call_with_varying_params(
    function: Callable[[nn.Module], PyTree], module: nn.Module, axes: frozenset[str]
) -> PyTree:
    """Casts the parameters once. JAX's own casts would all-reduce gradients in each scan step."""
    params = _list_arrays(module.variables.get("params") if module.scope else None)
    if all(axes <= get_varying_axes(param) for param in params) or module.is_initializing():
        return function(module)
    return _call_with_converted_scope(
        function,
        module,
        collections="params",
        convert_input=lambda param: _cast_to_varying(param, axes),
        convert_update=lambda param: param,
    )


def _call_with_converted_scope(
    function: Callable[[nn.Module], PyTree],
    module: nn.Module,
    collections: bool | str,
    convert_input: Callable[[Array], Array],
    convert_update: Callable[[Array], Array],
) -> PyTree:
    """Returns `function(module)`, like `nn.map_variables`, but also converts the PRNG keys.

    Args:
        function: Receives a copy of `module` with the converted arrays.
        module: A bound or unbound module.
        collections: The Flax filter of the collections to convert.
        convert_input: Converts each variable and key before the call.
        convert_update: Converts each variable that the call sets. The others are restored.
    """
    if module.scope is None:
        return function(module)
    conversions: dict[int, tuple[Array, Array]] = {}  # Holding both arrays keeps the id unique.

    def convert_array(original: Array) -> Array:
        converted = convert_input(original)
        conversions[id(converted)] = (original, converted)
        return converted

    def restore_array(array: Array) -> Array:
        return conversions[id(array)][0] if id(array) in conversions else convert_update(array)

    def lift_function(scope_fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
        def run_packed(
            make_scopes: Callable[..., Scope],
            get_variables: Callable[[Scope], PyTree],
            variable_groups: PyTree,
            rng_groups: PyTree,
        ) -> PyTree:
            selected, unconverted = variable_groups
            selected, rng_groups = _map_arrays(convert_array, (selected, rng_groups))
            scopes = make_scopes((selected, unconverted), rng_groups)
            outputs = scope_fn(scopes)
            selected, unconverted = get_variables(scopes)
            return outputs, (_map_arrays(restore_array, selected), unconverted)

        groups = (collections, True)
        packed: Callable[..., PyTree] = lift.pack(run_packed, groups, groups, rng_filters=(True,))
        return packed

    return nn.transforms.lift_transform(lift_function, function)(module)


@dataclasses.dataclass
class _AxisTypeSwitch:
    """Moves a call from a mesh with explicit axes to the same mesh with automatic axes.

    Attributes:
        explicit_mesh: The caller's mesh.
        batch_size: The number of rows, or None if no argument is sharded by row.
        row_spec: The sharding of an array with that many rows.
    """

    explicit_mesh: Mesh | AbstractMesh
    batch_size: int | None = None
    row_spec: P = REPLICATED

    @classmethod
    def from_arguments(cls, arguments: PyTree) -> _AxisTypeSwitch | None:
        """Returns the switch for a call, or None if its mesh has no explicit axes."""
        mesh = get_abstract_mesh()
        if not (mesh.empty or mesh.explicit_axes):
            return None
        # Without `jax.set_mesh`, only the arrays have the mesh and, outside `jax.jit`, its devices.
        for array in _list_arrays(arguments):
            sharding = jax.typeof(array).sharding
            row_axes = sharding.spec.partitions[:1]
            if any(row_axes):
                if mesh.empty and not isinstance(array, jax.core.Tracer):
                    sharding = array.sharding
                return cls(sharding.mesh, array.shape[0], P(*row_axes))
        return None if mesh.empty else cls(mesh)

    @property
    def auto_mesh(self) -> AbstractMesh:
        axis_types = dict.fromkeys(self.explicit_mesh.explicit_axes, AxisType.Auto)
        return self.explicit_mesh.abstract_mesh.update_axis_types(axis_types)

    def call[Result](self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        """Returns `function(*args, **kwargs)`, computed with automatic axes and sharded by row."""
        args, kwargs = _map_arrays(self.convert_to_auto, (args, kwargs))
        with use_abstract_mesh(self.auto_mesh):
            outputs = function(*args, **kwargs)
        return _map_arrays(self.shard_rows, outputs)

    def wrap_callback(self, callback: Any) -> Any:
        """Returns the inverse of `call` for a function, and any other value unchanged."""

        def call_with_explicit_axes(*args: Any) -> PyTree:
            args = _map_arrays(self.shard_rows, args)
            with use_abstract_mesh(self.explicit_mesh.abstract_mesh):
                outputs = callback(*args)
                # A stateless step function may be the only one to hold sharded arrays.
                if self.batch_size is None and (inferred := self.from_arguments(outputs)):
                    self.batch_size = inferred.batch_size
                    self.row_spec = inferred.row_spec
            return _map_arrays(self.convert_to_auto, outputs)

        return call_with_explicit_axes if callable(callback) else callback

    def convert_to_auto(self, array: Array) -> Array:
        return _reshard(array, self.auto_mesh, REPLICATED)

    def shard_rows(self, array: Array) -> Array:
        spec = self.row_spec if array.shape[:1] == (self.batch_size,) else REPLICATED
        return _reshard(array, self.explicit_mesh, spec)

    def replicate(self, array: Array) -> Array:
        return _reshard(array, self.explicit_mesh, REPLICATED)


def _reshard(array: Array, mesh: Mesh | AbstractMesh, spec: P) -> Array:
    with use_abstract_mesh(mesh.abstract_mesh):
        resharded: Array = jax.sharding.reshard(array, NamedSharding(mesh, spec))
    return resharded


def _tracks_varying_axes() -> bool:
    """Returns whether this is inside a `shard_map` with `check_vma=True`."""
    axes = get_abstract_mesh().manual_axes
    return bool(axes and get_varying_axes(jax.lax.pcast(jnp.int32(0), axes, to="varying")))


def _cast_to_varying[Tree](tree: Tree, axes: frozenset[str]) -> Tree:
    def cast_array(array: Array) -> Array:
        missing_axes = tuple(sorted(axes - get_varying_axes(array)))
        cast: Array = jax.lax.pcast(array, missing_axes, to="varying")
        return cast

    return _map_arrays(cast_array, tree) if axes else tree


def _list_arrays(tree: PyTree) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def _map_arrays[Tree](function: Callable[[Array], Array], tree: Tree) -> Tree:
    """Applies `function` to the JAX arrays of `tree`. Other leaves, such as `train`, are static."""
    mapped: Tree = jax.tree.map(
        lambda leaf: function(leaf) if isinstance(leaf, jax.Array) else leaf, tree
    )
    return mapped
