"""The hardware that the current trace is compiled for, which need not be present."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

import jax


class CompileTarget(NamedTuple):
    """What traced code may adapt to.

    Attributes:
        platform: `"cpu"`, `"gpu"` or `"tpu"`.
        row_shard_count: The number of devices that share the rows of the traced batch.
        row_axis: The mesh axis that shards those rows, if one does.
        allows_cudnn: Whether attention is known to be outside any `vmap`. In JAX 0.12, the batching
            rule of cuDNN's attention fails on a mask that the heads share.
    """

    platform: str
    row_shard_count: int = 1
    row_axis: str | None = None
    allows_cudnn: bool = False


_target = contextvars.ContextVar[CompileTarget | None]("compile_target", default=None)


def get_compile_target() -> CompileTarget:
    """Returns the target of the enclosing `compile_for`, or else one default device."""
    return _target.get() or CompileTarget(get_default_device().platform)


def get_default_device() -> jax.Device:
    """Returns the device of `jax.default_device`, or else the first local one."""
    device = jax.config.values["jax_default_device"]
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


@contextlib.contextmanager
def compile_for(target: CompileTarget) -> Iterator[None]:
    """Sets the target of the functions that are traced inside the context."""
    with _target.set(target):
        yield
