"""The XLA options and the devices of the library's compiled programs.

Options are passed to each `jax.jit`, so they affect no other program in the process.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from platform import machine
from typing import Any

import jax
from jax._src import config as jax_config

from seq2seq_jax.errors import describe_error
from seq2seq_jax.log import log

CompilerOptions = dict[str, Any]

CPU_OPTIONS: CompilerOptions = {
    # Higher levels take longer to compile, and the code is no faster.
    "xla_backend_optimization_level": 1,
    # It applies where the CPU has AVX-512. XLA's default is 256.
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
# For inference on a CPU. By default, XLA fuses a matmul with a following reduction, such as a
# softmax. A Transformer's search then takes ten times as long, and gigabytes of memory. Training is
# faster with that fusion.
UNFUSED_MATMUL_OPTIONS: CompilerOptions = {
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    )
}
# For training an RNN in float32 on x86. These options disable XLA's default matmuls, YNNPACK's,
# whose setup is slow for a recurrent step. XLA then uses oneDNN, which saves about 15% of a step of
# the `translate` experiment.
ONEDNN_MATMUL_OPTIONS: CompilerOptions = {
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    )
}
IS_X86 = machine().lower() in ("x86_64", "amd64")
# For several CPU devices. They already occupy the cores, so splitting each loop only adds overhead.
SERIAL_LOOP_OPTIONS: CompilerOptions = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}

GPU_OPTIONS: CompilerOptions = {
    # Autotuning the matmuls takes minutes of CPU time, and cuBLAS's defaults are nearly as fast.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    # The kernels of a step are too small to fill a GPU, so independent ones run concurrently.
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
}

# Previews of future defaults. In JAX 0.12, the new `scan` ignores `reverse=True` and supports
# neither `grad` nor `vmap`, and the new `remat` has no transpose rule.
INCOMPLETE_JAX_FLAGS = ("jax_scan3", "jax_remat3")


def get_devices(all_hosts: bool = False) -> list[jax.Device]:
    """Returns the devices to use. On one host, `jax.default_device` restricts them to that one."""
    default_device = jax.config.values["jax_default_device"]
    if isinstance(default_device, jax.Device) and jax.process_count() == 1:
        return [default_device]
    return list(jax.devices() if all_hosts else jax.local_devices())


def get_compiler_options(platform: str | None = None, /, **cpu_options: Any) -> CompilerOptions:
    """Returns the `compiler_options` for `jax.jit`.

    Options that the user has set in XLA_FLAGS, and options that XLA rejects, are omitted.

    Args:
        platform: The platform to compile for. The default is that of the default backend.
        **cpu_options: Options to add to, or override in, `CPU_OPTIONS`.
    """
    if len(get_devices()) < jax.local_device_count():  # Other threads occupy the other cores.
        cpu_options["xla_cpu_parallel_codegen_split_count"] = 1
    options_by_backend = {"cpu": CPU_OPTIONS | cpu_options, "gpu": GPU_OPTIONS}
    defaults = options_by_backend.get(platform or jax.default_backend(), {})
    user_flags = os.environ.get("XLA_FLAGS", "")
    options = {name: value for name, value in defaults.items() if name not in user_flags}
    if _find_compile_error(tuple(options.items())) is None:
        return options
    return {name: value for name, value in options.items() if _check_option(name, value)}


def jit_inference(function: Callable[..., Any], **jit_kwargs: Any) -> Any:
    """Returns `jax.jit(function, **jit_kwargs)`, with the compiler options for inference."""
    options = get_compiler_options(**UNFUSED_MATMUL_OPTIONS)
    return jax.jit(disable_incomplete_flags(function), compiler_options=options, **jit_kwargs)


def disable_incomplete_flags[**Params, Result](
    function: Callable[Params, Result],
) -> Callable[Params, Result]:
    """Returns `function`, wrapped so that it is traced with `INCOMPLETE_JAX_FLAGS` off.

    The override is thread-local, and lasts only for the call.
    """
    enabled_flags = [name for name in INCOMPLETE_JAX_FLAGS if jax.config.values.get(name)]
    if not enabled_flags:
        return function

    @functools.wraps(function)
    def call_with_flags_off(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        with contextlib.ExitStack() as stack:
            for name in enabled_flags:
                # JAX has no public context manager for these flags.
                override_flag = getattr(jax_config, name.removeprefix("jax_"))
                stack.enter_context(override_flag(False))
            return function(*args, **kwargs)

    return call_with_flags_off


@functools.cache
def _find_compile_error(compiler_options: tuple[tuple[str, Any], ...]) -> str | None:
    """Compiles an empty program, which takes under 10 ms, and returns any error message."""
    try:
        jax.jit(lambda: None, compiler_options=dict(compiler_options)).lower().compile()
    except (jax.errors.JaxRuntimeError, TypeError, ValueError) as error:
        return describe_error(error)
    return None


@functools.cache
def _check_option(name: str, value: Any) -> bool:
    """Returns whether XLA accepts the option, and logs one warning if it does not."""
    error = _find_compile_error(((name, value),))
    if error is not None:
        log.warning(
            f"JAX {jax.__version__} rejects the XLA option {name}={value}, so programs are "
            f"compiled without it and may be slower ({error})"
        )
    return error is None
