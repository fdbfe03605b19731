"""Writes and reads one pytree with Orbax, in a local directory or at a gs:// URL.

It calls Orbax's handlers, and not its checkpointers. Those wait at barriers for all hosts, so one
host's full disk would block the others until a timeout. Nothing here waits for another host.
"""

import asyncio
import contextlib
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from seq2seq_jax.array_types import PyTree

# Orbax treats a backslash as a separator and a bracket as a glob, and then cannot find its arrays.
_UNSUPPORTED_PATH = re.compile(r"[\\\[\ud800-\udfff]|\.__lock")


def start_write(path: epath.Path, tree: PyTree) -> Callable[[], None]:
    """Copies this host's shards of `tree` to host memory, and starts writing them to `path`.

    The arrays may be donated once this returns. It must not be called inside an event loop.

    Args:
        path: A new directory. All the hosts must pass the same one.
        tree: Global `jax.Array`s, or NumPy arrays, which process 0 alone writes.

    Returns:
        A function that waits until this host's files are written.
    """
    path.mkdir(parents=True, exist_ok=True)
    futures = asyncio.run(_create_save_handler().async_save(path, args=ocp.args.PyTreeSave(tree)))

    def wait_until_written() -> None:
        for future in futures:
            future.result()

    return wait_until_written


def get_host_directory_name() -> str:
    """Returns the subdirectory of a pytree's directory in which Orbax puts this host's shards."""
    return f"ocdbt.process_{jax.process_index()}"


def finalize_write(path: epath.Path) -> None:
    """Merges the indices of all the hosts' shards. Process 0 calls it after all have written."""
    _create_save_handler().finalize(path)


def read_tree(path: epath.Path, template: PyTree) -> PyTree:
    """Returns the pytree at `path`, whichever mesh it was saved from.

    Args:
        path: The directory of the pytree.
        template: Has the structure, shapes and dtypes. For a `jax.ShapeDtypeStruct` that has a
            sharding, each host reads its own shards onto its devices. Other leaves become NumPy
            arrays.
    """

    def get_target(leaf: PyTree) -> jax.ShapeDtypeStruct | np.ndarray:
        if isinstance(leaf, jax.ShapeDtypeStruct) and leaf.sharding is not None:
            return leaf
        # A broadcast scalar makes Orbax return a NumPy array, and occupies no memory.
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)

    target = jax.tree.map(get_target, template)
    tree = ocp.StandardCheckpointHandler().restore(path, args=ocp.args.StandardRestore(target))
    # Orbax checks shapes only for the arrays that it puts on devices.
    if jax.tree.map(np.shape, tree) != jax.tree.map(np.shape, target):
        raise ValueError("the shapes of its arrays do not match the model's settings")
    return tree


@contextlib.contextmanager
def get_supported_path(path: Path) -> Iterator[epath.Path]:
    """Yields `path` or, if it has characters that Orbax mishandles, a symbolic link to it."""
    if not _UNSUPPORTED_PATH.search("/".join(path.parts[1:])):
        yield epath.Path(path)
        return
    with tempfile.TemporaryDirectory(prefix="seq2seq_jax_") as temporary_directory:
        link = Path(temporary_directory, "checkpoint")
        link.symlink_to(path, target_is_directory=True)
        yield epath.Path(link)


def _create_save_handler() -> ocp.PyTreeCheckpointHandler:
    # Hosts take turns to write replicated arrays. Slicing each among them would compile programs.
    array_handler = ocp.type_handlers.ArrayHandler(
        use_replica_parallel=False, balance_arrays_across_replicas=True
    )
    # By default Orbax copies NumPy arrays, and compresses all arrays, which gains little on floats.
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
        (jax.Array, array_handler),
    )
    return ocp.PyTreeCheckpointHandler(use_compression=False, type_handler_registry=registry)
