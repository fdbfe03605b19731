"""The known accelerators, and the devices that a train step is compiled for, present or not."""

import math
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

import jax
from jax.experimental import topologies

from seq2seq_jax.errors import UserError, build_choice_error, describe_error

GIB = 2**30
GPUS_PER_HOST = 8
# By default, JAX allocates at most this fraction of a GPU's memory.
DEFAULT_GPU_MEMORY_FRACTION = 0.75
GPU_MEMORY_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


class GpuArchitecture(NamedTuple):
    """What XLA must know to compile for a GPU that is not present. Sizes are in bytes."""

    compute_capability: int
    core_count: int
    fpus_per_core: int
    shared_memory_per_core: int
    l2_cache_size: int
    memory_bandwidth: int
    clock_rate_ghz: float


class Accelerator(NamedTuple):
    """One chip, by its vendor's datasheet.

    Attributes:
        device_kinds: A regular expression for the whole of `jax.Device.device_kind`.
        memory_bytes: The high-bandwidth memory.
        peak_flops: The peak FLOP/s of dense bfloat16 matmuls.
        gpu: The architecture of a GPU, or None for a TPU.
    """

    device_kinds: str
    memory_bytes: int
    peak_flops: float
    gpu: GpuArchitecture | None = None


_AMPERE = GpuArchitecture(8, 108, 64, 164 * 2**10, 40 * 2**20, 2_039 * 10**9, 1.41)
_HOPPER = GpuArchitecture(9, 132, 128, 228 * 2**10, 50 * 2**20, 3_352 * 10**9, 1.98)

# From NVIDIA's A100, H100 and H200 Tensor Core GPU datasheets (SXM, without sparsity), and the
# specifications at docs.cloud.google.com/tpu/docs/v4, v5e, v5p and v6e.
ACCELERATORS: Mapping[str, Accelerator] = {
    "a100": Accelerator(r"NVIDIA A100.*80GB.*", 80 * GIB, 312e12, _AMPERE),
    "a100_40gb": Accelerator(
        r"NVIDIA A100.*40GB", 40 * GIB, 312e12, _AMPERE._replace(memory_bandwidth=1_555 * 10**9)
    ),
    "h100": Accelerator(r"NVIDIA H100 80GB HBM3", 80 * GIB, 989e12, _HOPPER),
    "h200": Accelerator(
        r"NVIDIA H200", 141 * GIB, 989e12, _HOPPER._replace(memory_bandwidth=4_800 * 10**9)
    ),
    "v4": Accelerator(r"TPU v4", 32 * GIB, 275e12),
    "v5e": Accelerator(r"TPU v5( lite|e)", 16 * GIB, 197e12),
    "v5p": Accelerator(r"TPU v5p?", 95 * GIB, 459e12),
    "v6e": Accelerator(r"TPU v6( lite|e)", 32 * GIB, 918e12),
}


class Hardware(NamedTuple):
    """The devices of all hosts.

    Attributes:
        devices: The devices, host by host.
        platform: `"cpu"`, `"gpu"` or `"tpu"`.
        host_count: The number of hosts, which have equally many devices.
        memory_limit: The bytes that JAX may allocate on one device. It is infinite for a CPU.
        accelerator: The datasheet of the devices, if they are in `ACCELERATORS`.
        is_compile_only: Whether no program will run, so that one that does not fit is no error.
    """

    devices: tuple[jax.Device, ...]
    platform: str
    host_count: int = 1
    memory_limit: float = math.inf
    accelerator: Accelerator | None = None
    is_compile_only: bool = False

    @property
    def devices_per_host(self) -> int:
        return len(self.devices) // self.host_count


def find_accelerator(device_kind: str) -> Accelerator | None:
    """Returns the entry of `ACCELERATORS` for a `jax.Device.device_kind`, if there is one."""
    for accelerator in ACCELERATORS.values():
        if re.fullmatch(accelerator.device_kinds, device_kind):
            return accelerator
    return None


def create_absent_hardware(description: str) -> Hardware:
    """Returns compile-only devices for `--accelerator`, such as `"h100:8"` or `"v5e:4x4"`.

    Raises:
        UserError: `description` is invalid, or JAX's plugin for the devices is not installed.
    """
    name, _, topology = description.lower().partition(":")
    if name not in ACCELERATORS:
        raise build_choice_error("accelerator in --accelerator", name, ACCELERATORS)
    accelerator = ACCELERATORS[name]
    if accelerator.gpu is None:
        devices = _create_tpu_devices(name, topology)
        host_count = len({device.process_index for device in devices})
        return Hardware(
            devices, "tpu", host_count, accelerator.memory_bytes, accelerator, is_compile_only=True
        )
    device_count = int(topology) if topology.isdecimal() else 0
    if device_count == 0 or (device_count > GPUS_PER_HOST and device_count % GPUS_PER_HOST):
        raise UserError(
            f"--accelerator={description} must end in a GPU count, as in {name}:8, that is from 1 "
            f"to {GPUS_PER_HOST} or a multiple of {GPUS_PER_HOST}"
        )
    host_count = math.ceil(device_count / GPUS_PER_HOST)
    devices = _create_gpu_devices(accelerator, f"1x{host_count}x{device_count // host_count}")
    memory_limit = _get_gpu_memory_fraction() * accelerator.memory_bytes
    return Hardware(devices, "gpu", host_count, memory_limit, accelerator, is_compile_only=True)


def _get_gpu_memory_fraction() -> float:
    for variable in GPU_MEMORY_FRACTION_VARIABLES:
        if os.environ.get(variable):
            return float(os.environ[variable])
    return DEFAULT_GPU_MEMORY_FRACTION


def _create_gpu_devices(accelerator: Accelerator, topology: str) -> tuple[jax.Device, ...]:
    """Returns the devices of `topology`, which is partitions x hosts x devices per host."""
    assert accelerator.gpu
    fields = accelerator.gpu._asdict()
    major_version = fields.pop("compute_capability")
    # The limits that all these architectures share, from the CUDA programming guide.
    fields |= {
        "device_memory_size": accelerator.memory_bytes,
        "shared_memory_per_block": 48 * 2**10,
        "shared_memory_per_block_optin": accelerator.gpu.shared_memory_per_core - 2**10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1_024,
        "threads_per_core_limit": 2_048,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "thread_dim_limit_x": 1_024,
        "thread_dim_limit_y": 1_024,
        "thread_dim_limit_z": 64,
    }
    device_info = " ".join(f"{name}: {value}" for name, value in fields.items())
    extension = "feature_extension: ACCELERATED_FEATURES" if major_version >= 9 else ""
    # XLA's `GpuTargetConfigProto`, in the text format.
    target_config = (
        f"gpu_device_info {{{device_info} "
        f"cuda_compute_capability {{major: {major_version} {extension}}}}} "
        'platform_name: "CUDA" dnn_version_info {major: 9 minor: 10}'
    )
    try:
        description = topologies.get_topology_desc(
            platform="cuda", target_config=target_config, topology=topology
        )
    except NotImplementedError:
        raise UserError(
            "--accelerator requires JAX's CUDA plugin, but no GPU: run pip install 'jax[cuda13]'. "
            "From Python on a machine without a GPU, also set JAX_PLATFORMS=cpu"
        ) from None
    return tuple(description.devices)


def _create_tpu_devices(name: str, topology: str) -> tuple[jax.Device, ...]:
    if not re.fullmatch(r"\d+(x\d+){1,2}", topology):
        raise UserError(
            f"--accelerator={name}:{topology} must end in a TPU topology, as in v5e:4x4 or "
            "v5p:2x2x4"
        )
    # One device for each chip, as on a TPU VM, although a v4 or v5p chip has two cores.
    options = {"chip_config_name": "megacore"} if name in ("v4", "v5p") else {}
    try:
        description = topologies.get_topology_desc(f"{name}:{topology}", "tpu", **options)
    except jax.errors.JaxRuntimeError as error:
        raise UserError(
            f"libtpu rejects --accelerator={name}:{topology}: {describe_error(error)}"
        ) from None
    except RuntimeError:
        raise UserError(
            "--accelerator requires JAX's TPU plugin, but no TPU: run pip install 'jax[tpu]'"
        ) from None
    return tuple(sorted(description.devices, key=lambda device: device.process_index))
