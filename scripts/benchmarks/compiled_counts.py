"""Compiles the Transformer's train step for absent H100s, and prints one device's counts.

It needs JAX's CUDA plugin, but no GPU. Each device has the rows of the `transformer` row.
"""

import argparse
import dataclasses
from collections.abc import Mapping

import jax

from benchmarks import workloads
from benchmarks.interleaving import print_json
from benchmarks.jax_process import add_override_flags, configure_worker
from benchmarks.jax_train_step import create_transformer_workload, partition_workload
from benchmarks.roofline import estimate_roofline
from benchmarks.workloads import TransformerStepShape
from seq2seq_jax.ops.accelerators import create_absent_hardware
from seq2seq_jax.ops.hlo_counts import count_operations


def count_compiled_step(
    shape: TransformerStepShape, overrides: Mapping[str, object], device_count: int
) -> dict[str, float]:
    global_shape = dataclasses.replace(shape, batch_size=shape.batch_size * device_count)
    workload = create_transformer_workload(global_shape, overrides)
    partitioner = partition_workload(workload, create_absent_hardware(f"h100:{device_count}"))
    step = partitioner.get_compiled_step(workload.batch_group)
    assert step.executable
    hlo_text = step.executable.as_text()
    assert hlo_text
    counts = count_operations(hlo_text)
    roofline = estimate_roofline(hlo_text)
    return {
        "microbatches": step.microbatch_count,
        "kernels": counts.kernels,
        "collectives": counts.collectives,
        "collective_gb": round(counts.collective_bytes / 1e9, 2),
        "memory_traffic_gb": round(roofline.memory_traffic_bytes / 1e9, 2),
        "matmul_tflop": round(roofline.matmul_flops / 1e12, 2),
        "temporary_gb": round(step.temporary_bytes / 1e9, 2),
        "estimated_ms": round(1e3 * roofline.seconds, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device_counts", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="bfloat16")
    workloads.add_assignment_flag(parser, "--size", "a field of TransformerStepShape")
    add_override_flags(parser)
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    configure_worker(arguments)

    shape = workloads.resize_shape(TransformerStepShape(), arguments.size)
    overrides = {"train.precision": arguments.precision, **dict(arguments.set)}
    for device_count in arguments.device_counts:
        counts = count_compiled_step(shape, overrides, device_count)
        print_json({"row": "counts", "devices": device_count, **counts})


if __name__ == "__main__":
    main()
