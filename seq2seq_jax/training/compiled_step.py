"""The program that runs `TrainStep.run_steps` on a mesh, and what its executable needs."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.data.batching import BatchGroup
from seq2seq_jax.ops.flop_counts import count_flops
from seq2seq_jax.ops.target import CompileTarget, compile_for
from seq2seq_jax.training.logical_axes import TENSOR_PARALLEL_RULES
from seq2seq_jax.training.sharding import DATA_AXIS, MODEL_AXIS, SEED_AXIS, constrain_sharding
from seq2seq_jax.training.train_step import TrainState, TrainStep

# `TrainStep.run_steps`: maps the state, a batch group and a seed to the new state and metrics.
type StepsFn = Callable[[PyTree, BatchGroup, ArrayLike], tuple[PyTree, PyTree]]

# For a custom module's `nn.with_logical_constraint`. The step decides how the rows are sharded.
ACTIVATION_RULES: Sequence[tuple[str, Any]] = (*TENSOR_PARALLEL_RULES, ("batch", P.UNCONSTRAINED))
# A step may use this fraction of a device's limit. The rest is for prefetched batches, copies that
# are being evaluated or saved, and fragmentation.
MAX_MEMORY_FRACTION = 0.9


@dataclasses.dataclass(frozen=True)
class CompiledStep:
    """The train step for one batch shape.

    Attributes:
        executable: Takes the state, a batch group and the seeds. None if XLA ran out of memory.
        jaxpr: The traced program.
        rows_per_device: The rows of one seed's batch on one device.
        microbatch_count: The number of microbatches that those rows are split into.
    """

    executable: jax.stages.Compiled | None
    jaxpr: Jaxpr
    rows_per_device: int
    microbatch_count: int

    @property
    def microbatch_size(self) -> int:
        """The rows of a microbatch on one device."""
        return math.ceil(self.rows_per_device / self.microbatch_count)

    @functools.cached_property
    def flops(self) -> int:
        """The model FLOPs of one step, on all devices together."""
        return count_flops(self.jaxpr)

    @functools.cached_property
    def temporary_bytes(self) -> float:
        """The memory that one device needs besides the arguments and the outputs."""
        if self.executable is None:
            return math.inf
        analysis = self.executable.memory_analysis()
        return analysis.temp_size_in_bytes if analysis else 0

    @functools.cached_property
    def resident_bytes(self) -> int:
        """The memory of the arguments and the outputs on one device, which is mostly the state."""
        analysis = self.executable and self.executable.memory_analysis()
        if not analysis:
            return 0
        donated_bytes = analysis.alias_size_in_bytes
        return int(analysis.argument_size_in_bytes + analysis.output_size_in_bytes - donated_bytes)

    @property
    def memory_bytes(self) -> float:
        return self.resident_bytes + self.temporary_bytes

    def fits_in(self, memory_limit: float) -> bool:
        return self.memory_bytes <= MAX_MEMORY_FRACTION * memory_limit

    def propose_microbatch_count(self, memory_limit: float) -> int | None:
        """Returns a higher count that may fit in `memory_limit`, or None if none can."""
        microbatch_rows = self.microbatch_size
        available_bytes = MAX_MEMORY_FRACTION * memory_limit - self.resident_bytes
        if microbatch_rows == 1 or available_bytes <= 0:
            return None
        # Gradients do not shrink with the rows, so at least halve them, to bound the compilations.
        max_rows = math.ceil(microbatch_rows / 2)
        if self.executable is not None:
            max_rows = min(max_rows, int(microbatch_rows * available_bytes / self.temporary_bytes))
        return math.ceil(self.rows_per_device / max(max_rows, 1))


def get_mesh_target(mesh: Mesh, platform: str) -> CompileTarget:
    """Returns what the models may adapt to, when they are traced on a whole batch on `mesh`."""
    return CompileTarget(platform, mesh.shape[DATA_AXIS], DATA_AXIS)


def partition_steps_fn(
    train_step: TrainStep, mesh: Mesh, platform: str, *, seed_count: int, row_count: int
) -> StepsFn:
    """Returns the function to compile for `mesh`.

    Args:
        train_step: The step of one seed.
        mesh: From `create_mesh`.
        platform: The platform of its devices.
        seed_count: With several seeds, all arrays have a leading seed axis.
        row_count: The rows of a batch, before any were repeated to divide among the devices.
    """
    is_seed_sharded = mesh.shape[DATA_AXIS] * mesh.shape[MODEL_AXIS] > 1
    target = get_mesh_target(mesh, platform)._replace(allows_cudnn=seed_count == 1)

    def run_steps(
        state: TrainState, batch_group: BatchGroup, seed: ArrayLike
    ) -> tuple[PyTree, PyTree]:
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(compile_for(target))
            if mesh.shape[MODEL_AXIS] > 1:
                contexts.enter_context(nn.logical_axis_rules(ACTIVATION_RULES))
            batches = batch_group.batches
            # Unevenly sharded rows add collectives, which only a CPU's shared memory makes cheap.
            if platform != "cpu" and train_step.config.allows_padding_rows:
                batches = jax.tree.map(lambda array: _zero_rows_from(array, row_count), batches)
            else:
                batches = jax.tree.map(lambda array: array[:, :row_count], batches)
            batches = constrain_sharding(batches, P(None, DATA_AXIS))
            return train_step.run_steps(state, batch_group._replace(batches=batches), seed)

    run_seeds = _vmap_over_seeds(run_steps) if seed_count > 1 else run_steps

    def run_on_mesh(
        state: TrainState, batch_group: BatchGroup, seeds: ArrayLike
    ) -> tuple[PyTree, PyTree]:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return run_seeds(state, batch_group, seeds)

    if is_seed_sharded:
        return run_on_mesh
    if mesh.size == 1:
        return run_seeds
    by_seed = P(SEED_AXIS)
    group_specs = BatchGroup(by_seed, start=P(), stop=P())  # type: ignore[arg-type]
    return jax.shard_map(
        run_seeds,
        mesh=mesh,
        in_specs=(by_seed, group_specs, by_seed),
        out_specs=by_seed,
        check_vma=False,
    )


def _zero_rows_from(array: Array, first_row: int) -> Array:
    """Turns the repeated rows of a (step, row, ...) array into padding, whose mask is False."""
    if array.shape[1] == first_row:
        return array
    is_real_row = jax.lax.broadcasted_iota(jnp.int32, array.shape, 1) < first_row
    return jnp.where(is_real_row, array, jnp.zeros_like(array))


def _vmap_over_seeds(run_steps: StepsFn) -> StepsFn:
    """Returns `run_steps` for states, batches and seeds that have a leading seed axis."""

    def run_seeds(
        states: PyTree, batch_group: BatchGroup, seeds: ArrayLike
    ) -> tuple[PyTree, PyTree]:
        def run_seed(state: PyTree, batches: PyTree, seed: ArrayLike) -> tuple[PyTree, PyTree]:
            return run_steps(state, batch_group._replace(batches=batches), seed)

        inputs = (states, batch_group.batches, seeds)
        if np.size(seeds) > 1:
            return jax.vmap(run_seed)(*inputs)
        # Under `shard_map` a device may hold one seed, and XLA does not always simplify a batched
        # matmul of batch size 1.
        outputs = run_seed(*jax.tree.map(lambda array: array[0], inputs))
        return jax.tree.map(lambda array: array[None], outputs)

    return run_seeds
