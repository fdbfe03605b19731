"""Process-wide configuration, which only the command line applies. The library changes none."""

import contextlib
import gc
import importlib
import logging
import math
import os
import re
import sys
import warnings
from pathlib import Path

import filelock
import jax

from seq2seq_jax.cli import interrupts
from seq2seq_jax.cli.flags import ParsedFlags
from seq2seq_jax.data import cache
from seq2seq_jax.data.groups import is_pattern

CORE_COUNT = os.process_cpu_count() or 1
MAX_DEVICES_FOR_ONE_MODEL = 4
MAX_CONCURRENT_MODELS = 8  # Each has its own optimizer state in memory.
MAX_SEED_DEVICES_PER_CORE = 4
MAX_COMPILATION_CACHE_BYTES = 2**30
MAX_HUB_TIMEOUT = "999999"


def configure_process(flags: ParsedFlags) -> None:
    """Configures Python, JAX and their libraries for the command in `flags`."""
    reduce_tracing_overhead()
    silence_library_noise()
    enable_compilation_cache()
    clamp_hub_timeout()
    # JAX would reserve three quarters of the GPU's memory, and leave too little for a second run.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if flags.subcommand != "train":
        return
    import_tensorboard_without_torch()
    tensor_parallel = find_tensor_parallel(flags)
    if flags.accelerator:
        # The plugins would otherwise look for their devices, and libtpu for a cloud VM's metadata.
        jax.config.update("jax_platforms", "cpu")
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    elif not flags.distributed or tensor_parallel > 1:
        is_heterogeneous = bool(flags.ensemble) or (is_pattern(flags.train) and not flags.joint)
        configure_cpu_training(flags.seeds or 1, is_heterogeneous, tensor_parallel)


def find_tensor_parallel(flags: ParsedFlags) -> int:
    """Returns a multiple of each `train.tensor_parallel` in the flags. Validation comes later."""
    assignments = [text.partition("=") for text in (*(flags.set or ()), *(flags.sweep or ()))]
    sizes = [
        int(size)
        for path, _, values in assignments
        if path.strip() == "train.tensor_parallel"
        for size in re.findall(r"[1-9]\d{0,2}", values)
    ]
    return math.lcm(*sizes)


def configure_cpu_training(
    seed_count: int = 1, is_heterogeneous: bool = False, tensor_parallel: int = 1
) -> None:
    """Creates several CPU devices, unless the user chose their number.

    XLA keeps few cores busy with one small model, so the work is divided among devices.

    Args:
        seed_count: The number of seeds that train together. They are spread over the devices.
            A single seed shards its batches instead.
        is_heterogeneous: Whether different models train concurrently, each on one device.
        tensor_parallel: The device count is rounded up to a multiple of this.
    """
    if is_heterogeneous:
        device_count = min(CORE_COUNT, MAX_CONCURRENT_MODELS)
    elif seed_count > 1:
        candidates = range(1, MAX_SEED_DEVICES_PER_CORE * CORE_COUNT + 1)
        device_count = max(count for count in candidates if seed_count % count == 0)
    else:
        device_count = min(CORE_COUNT, MAX_DEVICES_FOR_ONE_MODEL)
    device_count += -device_count % tensor_parallel
    is_set_in_xla_flags = "device_count" in os.environ.get("XLA_FLAGS", "")
    if not is_set_in_xla_flags and jax.config.values["jax_num_cpu_devices"] <= 0:
        jax.config.update("jax_num_cpu_devices", device_count)


def reduce_tracing_overhead() -> None:
    gc.freeze()  # Imported objects are never garbage, so collections can skip them.
    gc.set_threshold(50_000)  # Tracing allocates many objects, and few become garbage.
    # Flax's call stacks are deep, and every traced operation would record many frames.
    _update_optional_config("jax_traceback_in_locations_limit", 1)


def silence_library_noise() -> None:
    """Suppresses library messages about errors that we report ourselves, or that are harmless."""
    # Orbax logs the traceback of each error that it also raises.
    for logger_name in ("absl", "asyncio"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    # A truncated or unwritable cache entry only costs a compilation.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    sys.unraisablehook = _handle_unraisable


def _handle_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    # Python would print and then discard a signal that arrives inside a finalizer.
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        interrupts.exit_immediately(interrupts.get_signal_number(unraisable.exc_value))
    # After a failed save, TensorStore's other writes report to a loop that Orbax has closed.
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def discard_unwritable_output() -> None:
    """Redirects a broken stream to the null device, or flushing it at exit prints a traceback."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def clamp_hub_timeout() -> None:
    """Some hub mirrors advise a timeout of many years, which overflows in the hub's client."""
    if len(os.environ.get("HF_HUB_ETAG_TIMEOUT", "")) > len(MAX_HUB_TIMEOUT):
        os.environ["HF_HUB_ETAG_TIMEOUT"] = MAX_HUB_TIMEOUT


def import_tensorboard_without_torch() -> None:
    """Imports tensorboardX without its optional imports, which take seconds if installed."""
    hidden_modules = {"torch", "boto3", "google.cloud.storage"} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden_modules))  # type: ignore[arg-type]
    try:
        importlib.import_module("tensorboardX")
    finally:
        for name in hidden_modules:
            del sys.modules[name]


def enable_compilation_cache() -> None:
    """Enables JAX's persistent compilation cache, in a private directory by default.

    Whoever can write to the cache can run code as this user, so a directory that cannot be made
    private is not used.
    """
    if not jax.config.values["jax_compilation_cache_dir"]:
        cache_directory = cache.get_directory("compiled")
        try:
            cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            cache_directory.chmod(0o700)
            delete_incomplete_cache_entries(cache_directory)
        except OSError:
            return
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))
        _update_optional_config("jax_compilation_cache_max_size", MAX_COMPILATION_CACHE_BYTES)
    _update_optional_config("jax_persistent_cache_min_compile_time_secs", 0.1)


def delete_incomplete_cache_entries(cache_directory: Path) -> None:
    """Deletes each entry without an access time file, which would fail all later cache writes.

    JAX writes an entry and then its access time, so a process killed in between leaves one.
    """
    lock = filelock.FileLock(cache_directory / ".lockfile", timeout=1)
    with contextlib.suppress(filelock.Timeout), lock:
        file_names = set(os.listdir(cache_directory))
        for name in file_names:
            if name.endswith("-cache") and f"{name.removesuffix('-cache')}-atime" not in file_names:
                (cache_directory / name).unlink()


def _update_optional_config(name: str, value: int | float) -> None:
    """Sets a JAX option that affects only speed or cache size, unless JAX has removed it."""
    if name in jax.config.values:
        jax.config.update(name, value)
