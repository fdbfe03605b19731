"""`train --dry_run`: compiles the train step, and reports what it would need and run."""

import dataclasses
import math
import tempfile
from typing import Any, NamedTuple

import jax
import numpy as np

from seq2seq_jax.data.batching import BatchGroup, BatchSource
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import ExperimentLike
from seq2seq_jax.ops.accelerators import create_absent_hardware
from seq2seq_jax.ops.hlo_counts import count_operations
from seq2seq_jax.runs import memory
from seq2seq_jax.training.api import TrainArguments, create_job
from seq2seq_jax.training.compiled_step import CompiledStep
from seq2seq_jax.training.partitioner import Partitioner
from seq2seq_jax.training.sharding import detect_hardware

# Tokens and padding are counted in the first steps of training, up to either limit.
MAX_SAMPLE_STEPS = 2_000
MAX_SAMPLE_BYTES = 2**30


class BatchShape(NamedTuple):
    """The padded size of a batch, over all devices."""

    rows: int
    source_length: int
    target_length: int

    @property
    def row_length(self) -> int:
        return self.source_length + self.target_length


def dry_run(
    experiment: ExperimentLike = None, *, accelerator: str | None = None, **arguments: Any
) -> dict[str, Any]:
    """Reads the data and compiles the train step of a new run. It trains and writes nothing.

    Args:
        experiment: As for `train`.
        accelerator: Hardware that need not be present, such as `"h100:8"` or `"v5e:4x4"`. JAX's
            plugin for it must be installed. The default is the devices that are present.
        **arguments: Any other arguments of `train`, except `ensemble`, `profile` and `monolingual`.

    Returns:
        `parameters`, `devices`, the `mesh`, whether the state is `sharded`, `steps`,
        `batch_shapes`, `target_tokens_per_step`, `padding_fraction`, and whether the job `fits`.
        For the first and largest batch shape, on one device: `microbatches`, `kernels`,
        `collectives`, `flops`, `memory_bytes`, and the `memory_limit_bytes` that JAX may allocate
        of `device_memory_bytes`.

    Raises:
        UserError: An argument, a setting or a file is invalid, or the plugin is missing.

    Example:
        `dry_run("translate:base", train="corpus.tsv", accelerator="h100:8")["fits"]`
    """
    train_arguments = TrainArguments(experiment=experiment, **arguments)
    for name in ("ensemble", "profile", "monolingual"):
        if getattr(train_arguments, name) is not None:
            raise UserError(f"--dry_run cannot be combined with --{name}")
    hardware = create_absent_hardware(accelerator) if accelerator else detect_hardware()
    hardware = hardware._replace(is_compile_only=True)

    with tempfile.TemporaryDirectory() as empty_directory:
        workdir = train_arguments.workdir or empty_directory
        job = create_job(dataclasses.replace(train_arguments, workdir=workdir))
    trainers = job.create_untrained_trainers()
    trainer = trainers[0]
    partitioner = trainer.create_partitioner(len(trainers), len(trainers), hardware)
    groups = {
        _get_batch_shape(group): group
        for group in trainer.batch_source.iterate_shapes(0, np.arange)
    }
    shapes = sorted(groups, key=lambda shape: shape.rows * shape.row_length, reverse=True)
    step = _compile_step(partitioner, groups[shapes[0]])

    if math.isfinite(hardware.memory_limit):
        memory_limit = hardware.memory_limit
    else:  # CPU devices share the host's memory.
        memory_limit = memory.get_free_host_memory() / len(partitioner.mesh.local_devices)
    fits = step.fits_in(memory_limit)
    # Any batch can be split into rows, but attention may make one long row exceed a microbatch.
    longest = max(shapes, key=lambda shape: shape.row_length)
    if fits and longest.row_length**2 > step.microbatch_size * shapes[0].row_length ** 2:
        fits = _compile_step(partitioner, groups[longest]).fits_in(memory_limit)

    # The compiler gives no executable for a step that exceeds a TPU's memory.
    counts = count_operations(step.executable.as_text() or "") if step.executable else None
    target_tokens, padding_fraction = _measure_batches(
        trainer.batch_source,
        partitioner,
        step_count=min(trainer.config.steps, MAX_SAMPLE_STEPS),
        has_source=job.spec.model.encoder is not None,
    )
    datasheet = hardware.accelerator
    return {
        "parameters": sum(
            param.size for param in jax.tree.leaves(partitioner.abstract_state.params)
        ),
        "devices": partitioner.mesh.size,
        "mesh": dict(partitioner.mesh.shape),
        "sharded": partitioner.shard_state,
        "steps": trainer.config.steps,
        "batch_shapes": [shape._asdict() for shape in shapes],
        "target_tokens_per_step": round(target_tokens, 1),
        "padding_fraction": round(padding_fraction, 4),
        "microbatches": step.microbatch_count,
        "kernels": counts.kernels if counts else None,
        "collectives": counts.collectives if counts else None,
        "flops": step.flops // partitioner.mesh.size,
        "memory_bytes": int(step.memory_bytes) if step.executable else None,
        "memory_limit_bytes": int(memory_limit),
        "device_memory_bytes": datasheet.memory_bytes if datasheet else None,
        "fits": fits,
    }


def _get_batch_shape(group: BatchGroup) -> BatchShape:
    _, row_count, source_length = group.batches.source.mask.shape
    return BatchShape(row_count, source_length, group.batches.target.mask.shape[2])


def _compile_step(partitioner: Partitioner, group: BatchGroup) -> CompiledStep:
    if partitioner.seed_count > 1:
        batches = jax.tree.map(
            lambda array: np.broadcast_to(array, (partitioner.seed_count, *array.shape)),
            group.batches,
        )
        group = group._replace(batches=batches)
    return partitioner.get_compiled_step(group)


def _measure_batches(
    batch_source: BatchSource, partitioner: Partitioner, *, step_count: int, has_source: bool
) -> tuple[float, float]:
    """Returns the mean target tokens in a step, and the fraction of positions that are padding."""
    groups = batch_source.iterate_groups(0)
    step = target_tokens = tokens = positions = byte_count = 0
    while step < step_count and byte_count < MAX_SAMPLE_BYTES:
        group = next(groups)
        stop = min(group.stop, step_count - step)
        source_mask = group.batches.source.mask[:stop]
        target_mask = group.batches.target.mask[:stop]
        for mask in (source_mask, target_mask) if has_source else (target_mask,):
            _, row_count, length = mask.shape
            tokens += int(mask.sum())
            positions += stop * partitioner.round_up_rows(row_count) * length
        target_tokens += int(target_mask.sum())
        byte_count += memory.count_bytes(group.batches)
        step += stop
    return target_tokens / step, 1 - tokens / positions
