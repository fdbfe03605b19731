"""Checks that work fits in memory before any of it is allocated.

A system that runs out of memory may kill this process, or another one, with no message.
"""

import contextlib
import ctypes
import math
import platform
from pathlib import Path

import jax
import psutil

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.errors import UserError

# A container's memory limit, under cgroup v2 and v1.
CGROUP_LIMIT_FILES = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
OUT_OF_MEMORY_ADVICE = "lower the model's size, train.batch_size, --seeds or --beam"


def count_bytes(tree: PyTree) -> int:
    """Returns the total size of a pytree of arrays or of `jax.ShapeDtypeStruct`."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def count_shard_bytes(tree: PyTree) -> int:
    """Returns the size on one device of a pytree of sharded arrays, which may be abstract."""
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )


def validate_free_memory(
    subject: str, host_bytes: float = 0, device_bytes: float = 0, device_count: int = 1
) -> None:
    """Raises `UserError` unless the memory that is still to be allocated is free.

    Args:
        subject: What needs the memory, for the message.
        host_bytes: What NumPy will allocate.
        device_bytes: What `device_count` local devices will allocate together.
        device_count: The number of devices that share `device_bytes` equally.
    """
    device_stats = jax.local_devices()[0].memory_stats()
    if device_stats:
        free_per_device = device_stats["bytes_limit"] - device_stats["bytes_in_use"]
        free_bytes = free_per_device * device_count
        _validate_size(subject, device_bytes, free_bytes, f"{jax.default_backend().upper()} memory")
    else:  # CPU devices report no statistics, since they use the host's memory.
        host_bytes += device_bytes
    _validate_size(subject, host_bytes, get_free_host_memory(), "memory")


def trim_heap(min_resident_bytes: int = 2**31) -> None:
    """Returns freed heap memory to the system, if the process exceeds `min_resident_bytes`.

    glibc keeps what compilation and decoding have freed: a gigabyte, for a model such as T5.
    Allocating it again takes time, so a small process keeps it.
    """
    is_glibc = platform.libc_ver()[0] == "glibc"
    if is_glibc and psutil.Process().memory_info().rss > min_resident_bytes:
        ctypes.CDLL(None).malloc_trim(0)


def get_device_memory_limit() -> float:
    """Returns the memory of one device in bytes, or infinity for a CPU device."""
    device_stats = jax.local_devices()[0].memory_stats() or {}
    return float(device_stats.get("bytes_limit", math.inf))


def get_free_host_memory() -> int:
    """Returns the bytes that this process can still allocate, under cgroup and `ulimit` limits."""
    process = psutil.Process()
    usage = process.memory_info()
    upper_bounds = [psutil.virtual_memory().available]
    for file in CGROUP_LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):  # The file is missing, or contains "max".
            upper_bounds.append(int(file.read_text()) - usage.rss)
    if psutil.LINUX:
        usage_by_resource = {psutil.RLIMIT_AS: usage.vms, psutil.RLIMIT_DATA: usage.data}
        for resource, used_bytes in usage_by_resource.items():
            soft_limit, _ = process.rlimit(resource)
            if soft_limit != psutil.RLIM_INFINITY:
                upper_bounds.append(soft_limit - used_bytes)
    return max(int(min(upper_bounds)), 0)


def _validate_size(subject: str, required_bytes: float, free_bytes: int, memory_name: str) -> None:
    if required_bytes > free_bytes:
        raise UserError(
            f"{subject} would run out of {memory_name}: it needs about {required_bytes / 1e9:,.1f} "
            f"GB, and {free_bytes / 1e9:,.1f} GB is free; {OUT_OF_MEMORY_ADVICE}"
        )
