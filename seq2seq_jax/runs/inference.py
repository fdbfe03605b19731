"""Applies a model to any number of sequences, in compiled batches of a few shapes."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import Dtype
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Shaped

from seq2seq_jax.array_types import PyTree, Variables
from seq2seq_jax.data.batching import Batch, InferenceLimits, make_search_buckets
from seq2seq_jax.data.sequences import Paddable, Padded
from seq2seq_jax.models.ensemble import Ensemble
from seq2seq_jax.models.seq2seq import CarryInput, Seq2Seq
from seq2seq_jax.ops import xla_options

_BATCH_AXIS = "rows"

_Source = Shaped[Array, "batch source ..."]
_SourceMask = Bool[Array, "batch source"]

# Takes this host's message, and returns that of every host.
type AllGatherFn = Callable[[bytes], list[bytes]]

_all_gather_fn: ContextVar[AllGatherFn | None] = ContextVar("all_gather_fn", default=None)


@contextlib.contextmanager
def share_batches(all_gather_fn: AllGatherFn) -> Iterator[None]:
    """Makes `map_batches` divide its batches among the hosts. All must make the same calls."""
    with _all_gather_fn.set(all_gather_fn):
        yield


def map_batches[Input](
    dispatch_fn: Callable[[Input], PyTree], batches: Iterable[Input]
) -> Iterator[PyTree]:
    """Yields `dispatch_fn(batch)` in NumPy for each batch, in order.

    Under `share_batches`, the hosts take the batches in turn, and each yields all the results. The
    batches are those of a single host, so the results are too.

    Args:
        dispatch_fn: Starts a computation, and returns nested lists of arrays and of None.
        batches: Its inputs.
    """
    all_gather_fn = _all_gather_fn.get()
    host_count = jax.process_count()
    if all_gather_fn is None or host_count == 1:
        yield from _fetch_results(map(dispatch_fn, batches))
        return
    host_batches = itertools.islice(batches, jax.process_index(), None, host_count)
    with _all_gather_fn.set(None):  # `dispatch_fn` may call this function too.
        host_results = list(_fetch_results(map(dispatch_fn, host_batches)))
    messages = all_gather_fn(flax.serialization.msgpack_serialize(host_results))
    per_host_results = [flax.serialization.msgpack_restore(message) for message in messages]
    for index in range(sum(map(len, per_host_results))):
        position, host = divmod(index, host_count)
        yield per_host_results[host][position]


def _fetch_results(results: Iterator[PyTree]) -> Iterator[PyTree]:
    """Waits for each result only after dispatching the next, so that the devices stay busy."""
    for result, _ in itertools.pairwise(itertools.chain(results, [None])):
        yield jax.device_get(result)


class Inference:
    """Scores and encodes sequences, with the rows of each batch sharded over this host's devices.

    Attributes:
        model: One model, or the `Ensemble` of several seeds.
        limits: What decides the size of a batch.
        matrix_dtype: With mixed precision, the dtype in which all the model's matrices are read.
        mesh: The devices, along one axis named "rows".
    """

    def __init__(
        self, model: Seq2Seq | Ensemble, limits: InferenceLimits, matrix_dtype: Dtype | None = None
    ) -> None:
        self.model = model
        self.limits = limits
        self.matrix_dtype = matrix_dtype
        devices = xla_options.get_devices()[: limits.device_count]
        self.mesh = Mesh(np.array(devices), (_BATCH_AXIS,))
        self._score_batch = xla_options.jit_inference(self._compute_nll)
        self._encode_batch = xla_options.jit_inference(self._compute_context)
        self._score_frames_batch = xla_options.jit_inference(self._compute_frames)

    def apply(
        self, method: str | Callable[..., Any], variables: Variables, *args: Any, **kwargs: Any
    ) -> Any:
        """Calls one of the model's methods, by `flax.linen.Module.apply`."""
        # An ensemble takes only the name of a method.
        return self.model.apply(variables, *args, **kwargs, method=method)  # type: ignore[arg-type]

    def cast_matrices(self, variables: Variables) -> Variables:
        """Casts kernels and embeddings to `matrix_dtype`, which a search would do at every step."""

        def cast_matrix(path: tuple[object, ...], array: Array) -> Array:
            is_matrix = jax.tree_util.keystr(path[-1:], simple=True) in ("kernel", "embedding")
            return array.astype(self.matrix_dtype) if is_matrix else array

        return jax.tree.map_with_path(cast_matrix, variables) if self.matrix_dtype else variables

    def shard_inputs(self, variables: Variables, batch: PyTree) -> tuple[Variables, PyTree]:
        """Replicates `variables`, and shards `batch` by row if its rows divide evenly."""
        replicated = NamedSharding(self.mesh, P())
        is_divisible = all(len(leaf) % self.mesh.size == 0 for leaf in jax.tree.leaves(batch))
        batch_sharding = NamedSharding(self.mesh, P(_BATCH_AXIS)) if is_divisible else replicated
        variables, batch = jax.device_put((variables, batch), (replicated, batch_sharding))
        return variables, batch

    def compute_losses(
        self, variables: Variables, batches: Iterable[Batch]
    ) -> Float[np.ndarray, "rows 2"]:
        """Returns the negative log-likelihood and the token count of each row that is not padding.

        The rows are sorted by `example_indices`, if the batches have them. A batch that has a
        `carry_input` continues from the decoder state of the previous batch.
        """
        state = None

        def dispatch_batch(batch: Batch) -> list[PyTree]:
            nonlocal variables, state
            if batch.carry_input is not None and state is None:
                state = self.create_zero_state(variables, batch.source)
            variables, (sharded_batch, state) = self.shard_inputs(variables, (batch, state))
            nll, state = self._score_batch(variables, sharded_batch, state)
            is_example = batch.source.mask.any(axis=1)
            return [nll, batch.target.mask.sum(axis=1), is_example, batch.example_indices]

        batches = iter(batches)
        first_batches = list(itertools.islice(batches, 1))
        batches = itertools.chain(first_batches, batches)
        if any(batch.carry_input is not None for batch in first_batches):
            outputs = _fetch_results(map(dispatch_batch, batches))  # Each needs the previous state.
        else:
            outputs = map_batches(dispatch_batch, batches)

        batch_results = [np.zeros((0, 2))]
        example_indices: list[int] = []
        for nll, token_counts, is_example, batch_indices in outputs:
            batch_results.append(np.stack([nll, token_counts], axis=1)[is_example])
            if batch_indices is not None:
                example_indices += batch_indices[is_example].tolist()
        results = np.concatenate(batch_results)
        return results[np.argsort(example_indices)] if example_indices else results

    def create_zero_state(self, variables: Variables, source: Padded) -> PyTree:
        """Returns zeros shaped like the decoder state that is carried from batch to batch."""

        def init_state(variables: Variables) -> PyTree:
            _, state = self.apply("start", variables, source.values, source.mask, 0)
            return state

        shapes = jax.eval_shape(init_state, variables)
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)

    def compute_context_vectors(
        self, variables: Variables, sources: Paddable
    ) -> Float[np.ndarray, "sources hidden"]:
        """Returns the encoder's context vector for each source, in order."""
        vectors = dict(self._map_sources(self._encode_batch, variables, sources))
        return np.array([vectors[index] for index in range(len(vectors))])

    def compute_frame_log_probs(
        self, variables: Variables, sources: Paddable
    ) -> Iterator[tuple[int, Float[np.ndarray, "frames vocabulary"]]]:
        """Yields each source's index, with a CTC head's log-probabilities for its frames."""
        return self._map_sources(self._score_frames_batch, variables, sources)

    def _map_sources(
        self,
        batch_fn: Callable[[Variables, _Source, _SourceMask], Array],
        variables: Variables,
        sources: Paddable,
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each source's index with its row of the result of `batch_fn`."""
        for bucket in make_search_buckets(sources.lengths, sources.lengths, self.limits):
            for batch in bucket.split_into_batches(self.limits.device_count):
                source = sources.pad_batch(batch.pad_indices(), batch.source_length)
                variables, source = self.shard_inputs(variables, source)
                rows = np.asarray(batch_fn(variables, source.values, source.mask))
                yield from zip(batch.example_indices, rows, strict=False)  # Drops padding rows.

    def _compute_nll(
        self, variables: Variables, batch: Batch, state: PyTree
    ) -> tuple[Float[Array, "batch"], PyTree]:
        carried = None if batch.carry_input is None else CarryInput(*batch.carry_input, state)
        nll, output = self.apply("loss", variables, *batch.source, *batch.target, carried=carried)
        return nll, None if carried is None else output.state

    def _compute_context(
        self, variables: Variables, source: _Source, mask: _SourceMask
    ) -> Float[Array, "batch hidden"]:
        return self.apply("encode", variables, source, mask).context

    def _compute_frames(
        self, variables: Variables, source: _Source, mask: _SourceMask
    ) -> Float[Array, "batch frames vocabulary"]:
        def score_frames(model: Seq2Seq, source: _Source, mask: _SourceMask) -> Array:
            return model.head.compute_frame_log_probs(model.encode(source, mask))

        return self.apply(score_frames, variables, source, mask)
