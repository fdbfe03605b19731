"""The device mesh, and the sharding constraints that the train step applies on it.

The mesh has three axes. Seeds are independent, so devices along `SEED_AXIS` never communicate.
`DATA_AXIS` is data parallelism over the rows of a batch and, with `train.shard`, FSDP. `MODEL_AXIS`
is tensor parallelism, whose devices share a host. logical_axes.py maps parameters to these axes.
"""

import math

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from seq2seq_jax.array_types import Params, PyTree
from seq2seq_jax.data.batching import BatchGroup
from seq2seq_jax.errors import UserError
from seq2seq_jax.ops import xla_options
from seq2seq_jax.ops.accelerators import Hardware, find_accelerator
from seq2seq_jax.runs import memory
from seq2seq_jax.training import multihost

SEED_AXIS = "seeds"
DATA_AXIS = "data"
MODEL_AXIS = "model"
MESH_AXES = (SEED_AXIS, DATA_AXIS, MODEL_AXIS)

# CPU devices share the cores, and each holds and updates all the parameters. Outside these
# bounds, one device with multi-threaded matmuls is as fast as data parallelism, or faster.
MAX_CPU_PARALLEL_PARAMS = 2_000_000
MIN_ROWS_PER_CPU_DEVICE = 16
MIN_WORK_PER_CPU_DEVICE = 18_000_000  # Sequence positions times parameters.

MIB = 2**20


def detect_hardware() -> Hardware:
    """Returns the devices that are present. All hosts must call it together."""
    devices = sorted(
        xla_options.get_devices(all_hosts=True), key=lambda device: device.process_index
    )
    memory_limit = memory.get_device_memory_limit()
    if jax.process_count() > 1 and math.isfinite(memory_limit):
        # The limit decides the program, which must be the same on all hosts.
        memory_limit = MIB * int(multihost.all_gather_ints([int(memory_limit // MIB)]).min())
    return Hardware(
        devices=tuple(devices),
        platform=devices[0].platform,
        host_count=jax.process_count(),
        memory_limit=memory_limit,
        accelerator=find_accelerator(devices[0].device_kind),
    )


def count_data_parallel_devices(params: Params, batch_group: BatchGroup) -> int:
    """Returns the maximum number of one host's CPU devices that should share such batches."""
    param_count = sum(param.size for param in jax.tree.leaves(params))
    if param_count > MAX_CPU_PARALLEL_PARAMS:
        return 1
    arrays = jax.tree.leaves(batch_group.batches)  # Each is shaped (step, row, position, ...).
    row_count = arrays[0].shape[1]
    length = max((array.shape[2] for array in arrays if array.ndim > 2), default=1)
    work = param_count * row_count * length
    device_count = min(row_count // MIN_ROWS_PER_CPU_DEVICE, work // MIN_WORK_PER_CPU_DEVICE)
    return max(int(device_count), 1)


def validate_tensor_parallel(tensor_parallel: int, hardware: Hardware) -> None:
    """Raises `UserError` unless each host's devices form groups of `tensor_parallel`."""
    if hardware.devices_per_host % tensor_parallel:
        advice = "; JAX_NUM_CPU_DEVICES sets that" if hardware.platform == "cpu" else ""
        raise UserError(
            f"train.tensor_parallel={tensor_parallel} must divide the number of devices on a host, "
            f"which is {hardware.devices_per_host}{advice}"
        )


def create_mesh(
    hardware: Hardware,
    *,
    seed_count: int = 1,
    total_seed_count: int = 1,
    max_data_parallelism: int | None = None,
    tensor_parallel: int = 1,
) -> Mesh:
    """Returns a (seeds, data, model) mesh in which every host has a shard of each seed's batch.

    Args:
        hardware: The devices.
        seed_count: The number of seeds that train together.
        total_seed_count: The number of seeds in the run, including any that have finished.
        max_data_parallelism: The maximum size of `DATA_AXIS`, if there is one.
        tensor_parallel: The size of `MODEL_AXIS`.
    """
    validate_tensor_parallel(tensor_parallel, hardware)
    groups = np.array(hardware.devices).reshape(-1, tensor_parallel)
    local_count = len(groups) // hardware.host_count
    if hardware.host_count == 1 and total_seed_count % local_count == 0:
        # Prefer whole seeds on each group of devices, which need no all-reduce of gradients.
        seed_axis_size = max(size for size in range(1, local_count + 1) if seed_count % size == 0)
        return Mesh(groups[:seed_axis_size, None], MESH_AXES)
    seed_axis_size = math.gcd(seed_count, local_count)
    groups_by_host = groups.reshape(hardware.host_count, seed_axis_size, -1, tensor_parallel)
    grid = groups_by_host.swapaxes(0, 1).reshape(seed_axis_size, -1, tensor_parallel)
    return Mesh(grid[:, :max_data_parallelism], MESH_AXES)


def shard_batch(batch: PyTree) -> PyTree:
    """Constrains batch-first arrays, inside the train step, to be sharded by row."""
    return constrain_sharding(batch, P(DATA_AXIS))


def replicate_batch(batch: PyTree) -> PyTree:
    """Constrains arrays, inside the train step, to be replicated on the data-parallel devices."""
    return constrain_sharding(batch, P())


def constrain_sharding(tree: PyTree, specs: PyTree) -> PyTree:
    """Applies `specs`, a prefix of `tree`, if several devices share the seed that is traced."""
    mesh_shape = jax.sharding.get_abstract_mesh().shape
    if specs is None or mesh_shape.get(DATA_AXIS, 1) * mesh_shape.get(MODEL_AXIS, 1) == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, specs)
