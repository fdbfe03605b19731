"""The logical axis names of the parameters, and the rules that map them to mesh axes.

The built-in parameters are plain arrays, and the tables below name their axes by path. A custom
module names its own, with `nn.with_logical_partitioning` or `nn.with_partitioning`.
"""

import functools
import re

import flax.linen as nn
import jax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from seq2seq_jax.array_types import Params, PyTree
from seq2seq_jax.models.lora import LORA_MODULE_NAME
from seq2seq_jax.training.sharding import DATA_AXIS, MODEL_AXIS

type AxisNames = tuple[str | None, ...]
type AxisRules = tuple[tuple[str, str], ...]

# The input and output axes of each dense layer, by a pattern for the end of its path. They name
# the axes of its kernel, its bias and its LoRA parameters.
DENSE_LAYER_AXES = {
    r"(self|cross)_attention/query": ("embed", "heads"),
    r"(self|cross)_attention/(key|value)": ("embed", "kv_heads"),
    r"(self|cross)_attention/output": ("heads", "embed"),
    r"mlp_in|stack_\d+/gate": ("embed", "mlp"),
    r"mlp_out": ("mlp", "embed"),
    r"head/output": ("embed", "vocab"),
}
# The axes of the other parameters, likewise. Any that are not listed have no names.
PARAM_AXES = {
    r"embedding/embedding": ("vocab", "embed"),
    r"head/bias": ("vocab",),
    r"position_embedding/table/embedding": (None, "embed"),
    r"relative_position_bias/embedding": (None, "heads"),
}

# Tensor parallelism (Shoeybi et al. 2019): a sublayer's first matmuls are sharded by column and its
# last by row, so that it needs one all-reduce. A custom module may also name a mesh axis itself.
TENSOR_PARALLEL_RULES: AxisRules = (
    ("heads", MODEL_AXIS),
    ("kv_heads", MODEL_AXIS),
    ("mlp", MODEL_AXIS),
    ("vocab", MODEL_AXIS),
    (MODEL_AXIS, MODEL_AXIS),
)
FSDP_RULES: AxisRules = ((DATA_AXIS, DATA_AXIS), ("embed", DATA_AXIS))


@functools.cache
def get_axis_names(path: str, rank: int) -> AxisNames:
    """Returns the axis names of the unboxed parameter at `path`, such as `"head/output/bias"`."""
    axes_by_pattern: dict[str, AxisNames] = dict(PARAM_AXES)
    for layer, (input_axis, output_axis) in DENSE_LAYER_AXES.items():
        axes_by_pattern |= {
            f"({layer})/kernel": (input_axis, output_axis),
            f"({layer})/bias": (output_axis,),
            f"({layer})/{LORA_MODULE_NAME}/down/kernel": (input_axis, None),
            f"({layer})/{LORA_MODULE_NAME}/up/kernel": (None, output_axis),
        }
    for pattern, names in axes_by_pattern.items():
        if len(names) == rank and re.search(f"(^|/){pattern}$", path):
            return names
    return (None,) * rank


def get_param_specs(params: Params, mesh: Mesh, *, use_fsdp: bool) -> Params:
    """Returns a pytree like `params`, of the `PartitionSpec` of each array."""

    def get_spec(path: tuple[object, ...], param: PyTree) -> PyTree:
        if isinstance(param, nn.Partitioned):
            names = param.names + (None,) * (param.value.ndim - len(param.names))
            return param.replace_boxed(_apply_rules(names, param.value.shape, mesh, use_fsdp))
        names = get_axis_names(jax.tree_util.keystr(path, simple=True, separator="/"), param.ndim)
        return _apply_rules(names, param.shape, mesh, use_fsdp)

    return jax.tree.map_with_path(
        get_spec, params, is_leaf=lambda node: isinstance(node, nn.Partitioned)
    )


def get_state_specs(state: PyTree, mesh: Mesh, *, use_fsdp: bool) -> PyTree:
    """Returns the `PartitionSpec` of each array of a `TrainState`.

    An array follows a parameter if it has that parameter's shape, and its path ends in that
    parameter's, as those of the EMA and of an optimizer's moments do.
    """
    param_specs = jax.tree.leaves(get_param_specs(state.params, mesh, use_fsdp=use_fsdp))
    params = jax.tree.leaves_with_path(state.params)
    spec_by_param = {
        (path, param.shape): spec for (path, param), spec in zip(params, param_specs, strict=True)
    }

    def get_spec(path: tuple[object, ...], array: jax.ShapeDtypeStruct) -> P:
        for start in range(len(path)):
            if (path[start:], array.shape) in spec_by_param:
                spec: P = spec_by_param[path[start:], array.shape]
                return spec
        is_sharded = use_fsdp and path[0] == jax.tree_util.GetAttrKey("opt_state")
        return _apply_rules((None,) * array.ndim, array.shape, mesh, is_sharded)

    return jax.tree.map_with_path(get_spec, state)


def _apply_rules(names: AxisNames, shape: tuple[int, ...], mesh: Mesh, use_fsdp: bool) -> P:
    """Gives each mesh axis to the first of its rules' axes whose size it divides."""
    candidates = [
        (names.index(name), mesh_axis)
        for name, mesh_axis in (*TENSOR_PARALLEL_RULES, *FSDP_RULES)
        if name in names
    ]
    # The step gathers the parameters, so FSDP can fall back on any axis.
    candidates += [(axis, DATA_AXIS) for axis in range(len(shape))]
    mesh_axes = (MODEL_AXIS, DATA_AXIS) if use_fsdp else (MODEL_AXIS,)

    spec: list[str | None] = [None] * len(shape)
    for axis, mesh_axis in candidates:
        shard_count = mesh.shape[mesh_axis]
        is_free = mesh_axis in mesh_axes and mesh_axis not in spec and spec[axis] is None
        if is_free and shard_count > 1 and shape[axis] % shard_count == 0:
            spec[axis] = mesh_axis
    return P(*spec)
