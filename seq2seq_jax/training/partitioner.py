"""Lays out the state and the batches on the mesh, and compiles and runs the train step there."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.data.batching import BatchGroup
from seq2seq_jax.data.sequences import Indices
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log
from seq2seq_jax.ops import xla_options
from seq2seq_jax.ops.accelerators import Hardware
from seq2seq_jax.ops.target import compile_for
from seq2seq_jax.runs import memory
from seq2seq_jax.training import logical_axes, sharding
from seq2seq_jax.training.compiled_step import (
    MAX_MEMORY_FRACTION,
    CompiledStep,
    get_mesh_target,
    partition_steps_fn,
)
from seq2seq_jax.training.sharding import DATA_AXIS, MESH_AXES, MODEL_AXIS, SEED_AXIS
from seq2seq_jax.training.train_step import StepLayout, TrainState, TrainStep

# A batch group's structure and shapes, as `ShapeDtypeStruct`s. It is hashable.
type GroupShape = tuple[int, jax.tree_util.PyTreeDef, tuple[jax.ShapeDtypeStruct, ...]]

DEVICE_MEMORY_ADVICE = "try train.shard, train.tensor_parallel, a smaller model or shorter examples"


class Partitioner:
    """Compiles the train step for a mesh, and transfers arrays to and from that mesh.

    With several seeds, the step's arrays have a leading seed axis. With one, they have none.

    Args:
        train_step: The step of one seed.
        hardware: The devices.
        mesh: From `create_mesh`.
        abstract_state: The shapes and dtypes of one seed's state.
        seed_count: The number of seeds that train together.
        shard_state: Whether to shard the state along `DATA_AXIS` (FSDP), and not replicate it.
        cpu_options: Additional XLA options for the CPU backend.
    """

    def __init__(
        self,
        train_step: TrainStep,
        hardware: Hardware,
        mesh: Mesh,
        abstract_state: TrainState,
        *,
        seed_count: int = 1,
        shard_state: bool = False,
        cpu_options: Mapping[str, object] | None = None,
    ) -> None:
        self.train_step = train_step
        self.hardware = hardware
        self.mesh = mesh
        self.abstract_state = abstract_state
        self.seed_count = seed_count
        self.shard_state = shard_state and mesh.shape[DATA_AXIS] > 1
        self._steps: dict[GroupShape, Future[CompiledStep]] = {}
        self._cpu_options = dict(cpu_options or {})
        if mesh.size > mesh.shape[SEED_AXIS]:
            self._cpu_options |= xla_options.SERIAL_LOOP_OPTIONS

        self._seed_shape = (seed_count,) if seed_count > 1 else ()
        seed_axes = (SEED_AXIS,) if seed_count > 1 else ()
        self.seed_sharding = NamedSharding(mesh, P(*seed_axes))
        # The unsharded axis is that of the steps in a batch group.
        self.batch_sharding = NamedSharding(mesh, P(*seed_axes, None, DATA_AXIS))
        self._state_specs = logical_axes.get_state_specs(
            abstract_state, mesh, use_fsdp=self.shard_state
        )
        self.state_shardings = jax.tree.map(
            lambda spec: NamedSharding(mesh, P(*seed_axes, *spec)), self._state_specs
        )

    @property
    def peak_flops(self) -> float | None:
        """The peak bfloat16 FLOP/s of the whole mesh, or None on unknown hardware."""
        accelerator = self.hardware.accelerator
        return accelerator.peak_flops * self.mesh.size if accelerator else None

    def log_devices(self) -> None:
        """Logs the number of devices, if there are several."""
        if self.mesh.size == 1:
            return
        message = f"training on {self.mesh.size} {self.hardware.platform.upper()} devices"
        if self.shard_state:
            message += ", with sharded parameters"
        if self.mesh.shape[MODEL_AXIS] > 1:
            message += f", in tensor-parallel groups of {self.mesh.shape[MODEL_AXIS]}"
        log.info(message)

    # The state.

    def get_abstract_seed_state(self, seed_index: int = 0) -> TrainState:
        """Returns the shapes, dtypes and shardings of one seed's state, on that seed's devices."""
        seed_mesh = self._get_seed_mesh(seed_index)
        abstract_state: TrainState = jax.tree.map(
            lambda array, spec: jax.ShapeDtypeStruct(
                array.shape, array.dtype, sharding=NamedSharding(seed_mesh, spec)
            ),
            self.abstract_state,
            self._state_specs,
        )
        return abstract_state

    def count_state_bytes(self) -> int:
        """Returns the size of the state on one device."""
        return self._seeds_per_device * memory.count_shard_bytes(self.get_abstract_seed_state())

    def validate_memory(self) -> None:
        """Raises `UserError` unless this host's share of the state fits in memory."""
        param_count = sum(param.size for param in jax.tree.leaves(self.abstract_state.params))
        # A checkpoint copies the host's shards to its memory, and evaluation copies the EMA.
        checkpoint_bytes = memory.count_bytes(self.abstract_state)
        if self.shard_state:
            checkpoint_bytes //= self.hardware.host_count
        ema_bytes = memory.count_bytes(self.abstract_state.ema_params)
        memory.validate_free_memory(
            f"training {self.seed_count * param_count:,} parameters",
            host_bytes=self.seed_count * (checkpoint_bytes + ema_bytes),
            device_bytes=self.count_state_bytes() * len(self.mesh.local_devices),
            device_count=len(self.mesh.local_devices),
        )

    def stack_seeds(self, per_seed_states: Iterable[TrainState]) -> TrainState:
        """Returns the state that `run_steps` takes, with no traffic between hosts.

        Args:
            per_seed_states: Each has NumPy arrays, or is sharded as `get_abstract_seed_state`
                gives for any seed. A generator lets each be freed once it has moved.
        """
        if self.seed_count == 1:
            (state,) = per_seed_states
            return copy_to_shardings(state, self.state_shardings)

        abstract_arrays = jax.tree.leaves(self.abstract_state)
        shards_by_array: list[dict[jax.Device, list[Array]]] = [{} for _ in abstract_arrays]
        for seed_index, state in enumerate(per_seed_states):
            shardings = get_shardings(self.get_abstract_seed_state(seed_index))
            arrays = jax.tree.leaves(copy_to_shardings(state, shardings))
            for array, shards_by_device in zip(arrays, shards_by_array, strict=True):
                for shard in array.addressable_shards:
                    shards_by_device.setdefault(shard.device, []).append(shard.data)

        def stack_next_array(array: jax.ShapeDtypeStruct, stacked_sharding: NamedSharding) -> Array:
            # A CPU device's memory is the host's, and NumPy needs no compilation.
            stacked_shards = [
                jax.device_put((np if device.platform == "cpu" else jnp).stack(shards), device)
                for device, shards in shards_by_array.pop(0).items()
            ]
            return jax.make_array_from_single_device_arrays(
                (self.seed_count, *array.shape), stacked_sharding, stacked_shards
            )

        state = jax.tree.map(stack_next_array, self.abstract_state, self.state_shardings)
        return state

    def unstack_seeds(self, tree: PyTree) -> list[PyTree]:
        """Returns each seed's part of the state, or of a subtree, on that seed's devices."""
        if self.seed_count == 1:
            return [tree]

        def select_seed(seed_index: int, array: Array) -> Array:
            seed_mesh = self._get_seed_mesh(seed_index)
            local_index = seed_index % self._seeds_per_device
            shards = []
            for shard in array.addressable_shards:
                if shard.device in seed_mesh.local_devices:
                    if shard.device.platform == "cpu":  # NumPy needs no compilation.
                        selected = np.asarray(shard.data)[local_index, ...].copy()
                        shards.append(jax.device_put(selected, shard.device))
                    else:
                        shards.append(shard.data[local_index])
            assert isinstance(array.sharding, NamedSharding)
            seed_sharding = NamedSharding(seed_mesh, P(*array.sharding.spec[1:]))
            return jax.make_array_from_single_device_arrays(array.shape[1:], seed_sharding, shards)

        return [
            jax.tree.map(functools.partial(select_seed, seed_index), tree)
            for seed_index in range(self.seed_count)
        ]

    @property
    def _seeds_per_device(self) -> int:
        return self.seed_count // int(self.mesh.shape[SEED_AXIS])

    def _get_seed_mesh(self, seed_index: int) -> Mesh:
        return Mesh(self.mesh.devices[seed_index // self._seeds_per_device][None], MESH_AXES)

    # Batches and metrics.

    def get_host_rows(self, row_count: int) -> Indices:
        """Returns the rows of a batch that this host reads.

        The last row is repeated until the rows divide evenly among the devices.
        """
        rows_per_host = self.round_up_rows(row_count) // jax.process_count()
        rows = rows_per_host * jax.process_index() + np.arange(rows_per_host)
        return np.minimum(rows, row_count - 1)

    def copy_to_devices(self, per_seed_trees: list[PyTree], target: NamedSharding) -> PyTree:
        """Copies this host's part of each seed's pytree, stacked if there are several seeds."""

        def copy_array(*per_seed_arrays: ArrayLike) -> Array:
            stacked = np.stack(per_seed_arrays)
            local_data = stacked if self.seed_count > 1 else stacked[0, ...]
            return jax.make_array_from_process_local_data(target, local_data)

        return jax.tree.map(copy_array, *per_seed_trees)

    def copy_group_to_devices(self, per_seed_groups: list[BatchGroup]) -> BatchGroup:
        """Copies each seed's batch group to the devices. Their shapes and bounds must agree."""
        per_seed_batches = [batch_group.batches for batch_group in per_seed_groups]
        batches = self.copy_to_devices(per_seed_batches, self.batch_sharding)
        return per_seed_groups[0]._replace(batches=batches)

    def copy_to_host(self, tree: PyTree) -> list[PyTree]:
        """Returns one pytree of NumPy arrays for each seed, with no traffic between hosts."""
        tree = jax.tree.map(_gather_local_shards, tree)
        if self.seed_count == 1:
            return [tree]
        return [
            jax.tree.map(lambda array, index=index: array[index, ...], tree)
            for index in range(self.seed_count)
        ]

    def round_up_rows(self, row_count: int) -> int:
        """Returns the number of rows that a batch of `row_count` rows has on the devices."""
        device_count: int = self.mesh.shape[DATA_AXIS]
        return math.ceil(row_count / device_count) * device_count

    # The compiled step.

    def precompile(self, batch_group: BatchGroup, executor: Executor) -> None:
        """Traces the train step for batch groups of this shape, and compiles it on `executor`."""
        self._submit(self._get_group_shape(batch_group), executor)

    def wait_for_compilation(self) -> None:
        """Waits for `precompile`, and adds microbatches to any step that does not fit."""
        self._fit_microbatches(list(self._steps))

    def get_compiled_step(self, batch_group: BatchGroup) -> CompiledStep:
        """Returns the step for batch groups of this shape, and compiles it if necessary."""
        group_shape = self._get_group_shape(batch_group)
        if group_shape not in self._steps:  # Augmented examples may outgrow their bucket.
            with ThreadPoolExecutor(max_workers=1) as executor:
                self._submit(group_shape, executor)
        self._fit_microbatches([group_shape])
        return self._steps[group_shape].result()

    def get_step_flops(self, batch_group: BatchGroup) -> int:
        """Returns the model FLOPs of one step of this shape, for all devices and seeds."""
        return self.get_compiled_step(batch_group).flops

    def run_steps(
        self, state: PyTree, batch_group: BatchGroup, seeds: Array
    ) -> tuple[PyTree, PyTree]:
        """Dispatches `batch_group`, and returns the new state and metrics. Donates `state`."""
        executable = self.get_compiled_step(batch_group).executable
        assert executable
        state, metrics = executable(state, batch_group._replace(global_batch_size=None), seeds)
        return state, metrics

    def _get_group_shape(self, batch_group: BatchGroup) -> GroupShape:
        """Returns the row count, and the structure and the global shapes of the batches."""
        arrays, structure = jax.tree.flatten(batch_group.batches)
        row_axis = len(self._seed_shape) + 1
        row_count = batch_group.global_batch_size or arrays[0].shape[row_axis]
        leading_shape = (*arrays[0].shape[:row_axis], self.round_up_rows(row_count))
        abstract_arrays = tuple(
            jax.ShapeDtypeStruct(
                (*leading_shape, *array.shape[row_axis + 1 :]),
                jax.dtypes.canonicalize_dtype(array.dtype),
                sharding=self.batch_sharding,
            )
            for array in arrays
        )
        return row_count, structure, abstract_arrays

    def _fit_microbatches(self, group_shapes: list[GroupShape]) -> None:
        """Recompiles these steps with more microbatches, until each fits in a device's memory.

        The limit decides, and not the free memory, so that all hosts compile the same program. On
        a CPU, `StepConfig.count_microbatches` alone decides.
        """
        limit = math.inf if self.hardware.platform == "cpu" else self.hardware.memory_limit
        while True:
            proposed_counts = {}
            for group_shape in group_shapes:
                step = self._steps[group_shape].result()
                if step.fits_in(limit):
                    continue
                count = step.propose_microbatch_count(limit)
                if count and self.train_step.config.allows_padding_rows:
                    proposed_counts[group_shape] = count
                elif not self.hardware.is_compile_only:
                    raise _build_memory_error(step, limit)
            if not proposed_counts:
                return
            with ThreadPoolExecutor() as executor:
                for group_shape, count in proposed_counts.items():
                    log.info(
                        f"a batch of {group_shape[0]:,} rows exceeds a device's memory limit of "
                        f"{limit / 1e9:,.1f} GB; compiling it with {count} microbatches"
                    )
                    self._submit(group_shape, executor, min_microbatch_count=count)

    def _submit(
        self, group_shape: GroupShape, executor: Executor, min_microbatch_count: int = 1
    ) -> None:
        """Traces on this thread, whose JAX configuration applies, and compiles on `executor`."""
        row_count, structure, abstract_arrays = group_shape
        platform = self.hardware.platform
        layout = self._create_layout(min_microbatch_count)
        train_step = dataclasses.replace(self.train_step, layout=layout)
        steps_fn = partition_steps_fn(
            train_step, self.mesh, platform, seed_count=self.seed_count, row_count=row_count
        )
        jitted = jax.jit(
            xla_options.disable_incomplete_flags(steps_fn),
            donate_argnums=0,
            out_shardings=(self.state_shardings, self.seed_sharding),
            compiler_options=xla_options.get_compiler_options(platform, **self._cpu_options),
        )
        state = jax.tree.map(
            lambda array, state_sharding: jax.ShapeDtypeStruct(
                (*self._seed_shape, *array.shape), array.dtype, sharding=state_sharding
            ),
            self.abstract_state,
            self.state_shardings,
        )
        batches = jax.tree.unflatten(structure, abstract_arrays)
        seeds = jax.ShapeDtypeStruct(self._seed_shape, np.uint32, sharding=self.seed_sharding)
        traced = jitted.trace(state, BatchGroup(batches, start=0, stop=0), seeds)

        row_axis = len(self._seed_shape) + 1
        batch = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(
                (row_count, *array.shape[row_axis + 1 :]), array.dtype
            ),
            batches,
        )
        with compile_for(get_mesh_target(self.mesh, platform)):
            microbatch_count = train_step.count_microbatches(batch)
        rows_per_device = math.ceil(row_count / self.mesh.shape[DATA_AXIS])
        step = CompiledStep(None, traced.jaxpr, rows_per_device, microbatch_count)
        self._steps[group_shape] = executor.submit(self._compile, step, traced.lower())

    def _create_layout(self, min_microbatch_count: int) -> StepLayout:
        if self.mesh.size == self.mesh.shape[SEED_AXIS]:
            return StepLayout(min_microbatch_count)
        param_specs = logical_axes.get_param_specs(
            self.abstract_state.params, self.mesh, use_fsdp=False
        )
        fsdp_specs = self._state_specs.params if self.shard_state else None
        return StepLayout(min_microbatch_count, param_specs, fsdp_specs)

    def _compile(self, step: CompiledStep, lowered: jax.stages.Lowered) -> CompiledStep:
        try:
            step = dataclasses.replace(step, executable=lowered.compile())
        except jax.errors.JaxRuntimeError as error:
            # A TPU's compiler rejects a program that exceeds the device's memory.
            if self.hardware.platform == "cpu" or "RESOURCE_EXHAUSTED" not in str(error):
                raise
        if self.hardware.platform == "cpu" and not self.hardware.is_compile_only:
            temporary_bytes = step.temporary_bytes * len(self.mesh.local_devices)
            memory.validate_free_memory("a train step", device_bytes=temporary_bytes)
        return step


def create_partitioner(
    train_step: TrainStep,
    abstract_state: TrainState,
    example_groups: Iterable[BatchGroup],
    *,
    hardware: Hardware | None = None,
    seed_count: int = 1,
    total_seed_count: int = 1,
    shard_setting: bool | None = None,
    tensor_parallel: int = 1,
    cpu_options: Mapping[str, object] | None = None,
) -> Partitioner:
    """Chooses the mesh, and whether to shard the state. It compiles and allocates nothing.

    Args:
        train_step: The step of one seed.
        abstract_state: The shapes and dtypes of one seed's state.
        example_groups: A batch group of each batch shape.
        hardware: The devices. The default is those that are present.
        seed_count: The number of seeds that train together.
        total_seed_count: The number of seeds in the run, including any that have finished.
        shard_setting: `train.shard`. None shards a state that would fill over half a device.
        tensor_parallel: `train.tensor_parallel`.
        cpu_options: Additional XLA options for the CPU backend.
    """
    devices = hardware or sharding.detect_hardware()

    def create(shard_state: bool) -> Partitioner:
        max_data_parallelism = None
        if devices.platform == "cpu" and devices.host_count == 1 and not shard_state:
            max_data_parallelism = max(
                sharding.count_data_parallel_devices(abstract_state.params, batch_group)
                for batch_group in example_groups
            )
        mesh = sharding.create_mesh(
            devices,
            seed_count=seed_count,
            total_seed_count=total_seed_count,
            max_data_parallelism=max_data_parallelism,
            tensor_parallel=tensor_parallel,
        )
        return Partitioner(
            train_step,
            devices,
            mesh,
            abstract_state,
            seed_count=seed_count,
            shard_state=shard_state,
            cpu_options=cpu_options,
        )

    partitioner = create(shard_state=bool(shard_setting))
    if shard_setting is None and 2 * partitioner.count_state_bytes() > devices.memory_limit:
        return create(shard_state=True)
    return partitioner


def get_shardings(tree: PyTree) -> PyTree:
    """Returns the sharding of each array, or of each `jax.ShapeDtypeStruct`, in `tree`."""
    return jax.tree.map(lambda array: array.sharding, tree)


def copy_to_shardings(tree: PyTree, shardings: PyTree) -> PyTree:
    """Returns `tree` with `shardings`, with no traffic between hosts.

    Each array must be whole on this host, or have the same shards on other devices of this host.
    """

    def copy_array(array: ArrayLike, target: NamedSharding) -> Array:
        if not isinstance(array, jax.Array):  # The step must not donate NumPy's own buffer.
            return jax.make_array_from_callback(
                np.shape(array), target, lambda index: np.array(np.asarray(array)[index])
            )
        if array.sharding == target:
            return array
        if target.is_fully_addressable:
            copy: Array = jax.device_put(array, target)
            return copy
        if array.is_fully_addressable:
            return jax.make_array_from_callback(array.shape, target, array.__getitem__)
        shards = {str(shard.index): shard.data for shard in array.addressable_shards}
        return jax.make_array_from_callback(array.shape, target, lambda index: shards[str(index)])

    return jax.tree.map(copy_array, tree, shardings)


def _gather_local_shards(array: Array) -> np.ndarray:
    """Returns an array that is sharded at most by seed across hosts, from this host's shards."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    return np.concatenate([shards[first_seed] for first_seed in sorted(shards)])


def _build_memory_error(step: CompiledStep, memory_limit: float) -> UserError:
    required = f"{step.memory_bytes / 1e9:,.1f} GB" if step.executable else "more"
    return UserError(
        f"a train step may use {MAX_MEMORY_FRACTION * memory_limit / 1e9:,.1f} GB of a device's "
        f"memory, and needs {required} with a microbatch size of {step.microbatch_size}; "
        f"{DEVICE_MEMORY_ADVICE}"
    )
