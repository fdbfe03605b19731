"""Communication between hosts, outside the compiled train step.

Every message passes through `_exchange`, which all hosts must call in the same order, on the
training thread. A host that fails sends its error in place of its next message, so the others stop
there. For that to work, any other collective must directly follow an exchange, such as
`synchronize`: a host that has failed would never join it.

The connections between hosts have no authentication, so they carry only data, never pickles.
"""

import contextlib
import enum
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import msgspec
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Int

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.errors import UserError, describe_error
from seq2seq_jax.log import escape_control_characters
from seq2seq_jax.runs import inference

WORD_BYTES = 4  # Messages are sent as uint32 arrays.
INLINE_BYTES = 56  # Messages of up to this size take one collective for all hosts together.
SHARED_ERROR_NOTE = "Every host has stopped."


class _Status(enum.IntEnum):
    OK = 0
    FAILED = 1
    INTERRUPTED = 2


def is_coordinator() -> bool:
    """Returns whether this is JAX's process 0."""
    return jax.process_index() == 0


@contextlib.contextmanager
def share_errors() -> Iterator[None]:
    """Makes the block raise on every host if it raises on any. All hosts must enter it."""
    outer_error = sys.exception()
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if jax.process_count() > 1 and not _is_shared(error, outer_error):
            error.add_note(SHARED_ERROR_NOTE)
            status = _Status.FAILED if isinstance(error, Exception) else _Status.INTERRUPTED
            message = str(error)
            if not isinstance(error, UserError):
                message = f"{type(error).__name__}: {describe_error(error)}"
            _exchange(escape_control_characters(message).encode(), status)
        raise
    synchronize()


@contextlib.contextmanager
def share_evaluation() -> Iterator[None]:
    """Divides the batches that the block scores or decodes among the hosts, and shares errors."""
    with share_errors(), inference.share_batches(_exchange):
        yield


def synchronize() -> None:
    """Waits for all hosts, and raises the error of any that has failed."""
    _exchange(b"")


def all_gather[Value](value: Value, value_type: Any) -> list[Value]:
    """Returns every host's `value`, which msgspec transfers as a `value_type`."""
    if jax.process_count() == 1:
        return [value]
    messages = _exchange(msgspec.msgpack.encode(value))
    return [msgspec.msgpack.decode(message, type=value_type) for message in messages]


def all_gather_ints(values: list[int]) -> Int[np.ndarray, "hosts values"]:
    """Returns every host's `values`."""
    return np.array(all_gather(values, list[int]))


def run_on_coordinator[Result](function: Callable[[], Result], result_type: Any) -> Result:
    """Calls `function` on the coordinator, and returns its result on every host.

    Args:
        function: Takes no arguments, and does not communicate with other hosts.
        result_type: The type as which msgspec decodes the result on the other hosts.

    Raises:
        UserError: On the other hosts, if `function` raises.
    """
    if jax.process_count() == 1:
        return function()
    with share_errors():
        if is_coordinator():
            result = function()
            _exchange(msgspec.msgpack.encode(result))
        else:
            result = msgspec.msgpack.decode(_exchange(b"")[0], type=result_type)
    return result


def validate_same_on_all_hosts(value: object, name: str) -> None:
    """Raises `UserError` unless `repr(value)` is the same on all hosts."""
    if len(set(all_gather(zlib.crc32(repr(value).encode()), int))) > 1:
        raise UserError(f"the hosts have different {name}; use the same command and files on each")


def broadcast_arrays(tree: PyTree, abstract_tree: PyTree) -> PyTree:
    """Returns the coordinator's NumPy arrays on every host. They are sent one at a time.

    Args:
        tree: The arrays. It is ignored on the other hosts.
        abstract_tree: A `jax.ShapeDtypeStruct` for each. If it has a sharding, the result is a
            global array, and otherwise a NumPy array.
    """

    def broadcast_array(abstract: jax.ShapeDtypeStruct, array: np.ndarray) -> PyTree:
        content = _exchange(np.asarray(array).tobytes() if is_coordinator() else b"")[0]
        array = np.frombuffer(content, abstract.dtype).reshape(abstract.shape)
        if abstract.sharding is None:
            return array
        return jax.make_array_from_callback(array.shape, abstract.sharding, array.__getitem__)

    return jax.tree.map(broadcast_array, abstract_tree, tree if is_coordinator() else abstract_tree)


def gather_on_coordinator(tree: PyTree) -> PyTree:
    """Returns global arrays in NumPy on the coordinator. They are gathered one at a time."""
    if jax.process_count() == 1:
        return jax.device_get(tree)

    def gather_array(array: jax.Array) -> np.ndarray | None:
        if not array.is_fully_replicated:
            array = _replicate(array)
        return np.asarray(array.addressable_data(0)) if is_coordinator() else None

    return jax.tree.map(gather_array, tree)


def replicate_locally(tree: PyTree) -> PyTree:
    """Returns a copy of global arrays in which each local device of their mesh has all the values.

    The values stay on the devices. Programs that use the result involve no other host.
    """

    def restrict_to_host(array: jax.Array) -> jax.Array:
        assert isinstance(array.sharding, NamedSharding)
        sharding = NamedSharding(array.sharding.mesh.local_mesh, P())
        shards = [shard.data for shard in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)

    if jax.process_count() > 1:
        return jax.tree.map(restrict_to_host, _replicate(tree))
    if all(array.is_fully_replicated for array in jax.tree.leaves(tree)):
        return jax.device_put(tree, may_alias=False)  # This compiles nothing.
    return _replicate(tree)


def _replicate(tree: PyTree) -> PyTree:
    shardings = jax.tree.map(lambda array: NamedSharding(array.sharding.mesh, P()), tree)
    synchronize()
    return jax.jit(_return_argument, out_shardings=shardings)(tree)


def _return_argument(tree: PyTree) -> PyTree:
    return tree


def _is_shared(error: BaseException | None, outer_error: BaseException | None) -> bool:
    """Returns whether the hosts have stopped for `error`, or for one since `outer_error`."""
    while error is not None and error is not outer_error:
        if SHARED_ERROR_NOTE in getattr(error, "__notes__", ()):
            return True
        error = error.__context__
    return False


def _exchange(message: bytes, status: _Status = _Status.OK) -> list[bytes]:
    """Returns every host's `message`.

    Raises:
        UserError: `status` is OK, and another host has failed.
        KeyboardInterrupt: `status` is OK, and another host was interrupted.
    """
    if jax.process_count() == 1:
        return [message]
    inline_words = _to_words(message[:INLINE_BYTES], INLINE_BYTES // WORD_BYTES)
    header = np.array([status, *divmod(len(message), 2**32), *inline_words], np.uint32)
    statuses = []
    messages = []
    for host, host_header in enumerate(np.asarray(multihost_utils.process_allgather(header))):
        host_status, size_high, size_low = host_header[:3].tolist()
        size = size_high * 2**32 + size_low
        words = host_header[3:]
        if size > INLINE_BYTES:
            is_source = host == jax.process_index()
            # Pad to a power of two, since each length compiles another program.
            words = _to_words(message if is_source else b"", 2 ** (size // WORD_BYTES).bit_length())
            words = multihost_utils.broadcast_one_to_all(words, is_source)
        statuses.append(host_status)
        messages.append(words.tobytes()[:size])

    if status == _Status.OK and any(statuses):
        host = int(np.flatnonzero(statuses)[0])
        error: BaseException = KeyboardInterrupt()
        if statuses[host] == _Status.FAILED:
            error = UserError(f"on process {host}: {messages[host].decode()}")
        error.add_note(SHARED_ERROR_NOTE)
        raise error
    return messages


def _to_words(content: bytes, word_count: int) -> np.ndarray:
    return np.frombuffer(content.ljust(word_count * WORD_BYTES, b"\0"), np.uint32)
