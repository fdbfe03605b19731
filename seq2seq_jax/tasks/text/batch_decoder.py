"""Decodes any number of queries, in compiled batches of a few shapes."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Int

from seq2seq_jax.array_types import PyTree, Variables
from seq2seq_jax.data.batching import Bucket, InferenceLimits, make_search_buckets
from seq2seq_jax.data.lengths import Lengths
from seq2seq_jax.data.sequences import PADDING_INDEX, Indices, Paddable
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.decoding.base import Hypotheses
from seq2seq_jax.ops import xla_options
from seq2seq_jax.runs.inference import Inference, map_batches
from seq2seq_jax.tasks.text.decode_request import DecodeRequest, DynamicDecodeParams
from seq2seq_jax.tasks.text.model_search import DecodeResult, ModelSearch, QueryBatch
from seq2seq_jax.tasks.text.phrase_encoding import EncodedPhrase, PhraseEncoder, pad_phrases

# Continuous batching. With fewer slots the matmuls are inefficient. With more, the last queries of
# a queue leave many slots idle.
_MIN_SLOTS = 16
_MAX_SLOTS = 96
_MAX_HYPOTHESES = 192  # In all slots together.
_QUEUE_ROWS_PER_SLOT = 64
# For a large model, padding rows are expensive and a larger batch gains little.
_LARGE_MODEL_BATCH_SIZE = 32
# A Transformer's step reads its whole KV cache, including the unused part. So the first pass has
# a cache only this much longer than the source, and the few outputs that overflow it are redone.
_SHORT_CACHE_RATIO = 1.25


class Queries(NamedTuple):
    """What to decode.

    Attributes:
        sources: The encoded sources.
        prefixes: The token ids that each output must start with.
        max_lengths: The maximum length of each output.
        key_indices: Queries with the same index are sampled with the same PRNG key.
        phrases: The phrases that each output must contain.
    """

    sources: Paddable
    prefixes: Paddable
    max_lengths: Lengths
    key_indices: Int[np.ndarray, "queries"]
    phrases: Sequence[Sequence[EncodedPhrase]] | None = None


class DecodeCall(NamedTuple):
    """One call of the compiled search.

    Attributes:
        bucket: Its queries, and their padded shape.
        slot_count: With continuous batching, how many queries each device decodes at once.
    """

    bucket: Bucket
    slot_count: int | None = None


class BatchDecoder:
    """Groups queries into batches, shards them across devices, and runs the compiled search.

    Attributes:
        phrase_encoder: Encodes `Queries.phrases`.
    """

    def __init__(self, inference: Inference, target: Tokenizer) -> None:
        self._inference = inference
        self._target = target
        self.phrase_encoder = PhraseEncoder(target)
        self._compiled_decode = xla_options.jit_inference(
            self._decode_shards, static_argnames=("request", "slot_count")
        )

    def decode(
        self, variables: Variables, queries: Queries, request: DecodeRequest, seed: int = 0
    ) -> Iterator[tuple[int, DecodeResult]]:
        """Yields the index and the result of each query, in no fixed order."""
        limits = self._inference.limits
        states_per_query = request.decode.beam
        if request.decode.search == "exact":
            # Exact search keeps a state for each depth, and its rows cannot start separately.
            states_per_query = int(queries.max_lengths.max(initial=request.n_best))
            limits = limits._replace(use_continuous_batching=False)
        if request.needs_attention:  # The attention of a whole queue would take gigabytes.
            limits = limits._replace(use_continuous_batching=False)
        variables, _ = self._inference.shard_inputs(variables, ())
        dispatch_call = functools.partial(self._dispatch, variables, queries, request, seed)

        # A prefix must fit in the cache. The prefix of an empty source is one token, EOS.
        use_short_cache = bool(queries.prefixes.lengths.max(initial=0) <= 1)
        query_indices = np.arange(len(queries.max_lengths))
        while len(query_indices):
            calls = plan_decode_calls(
                query_indices,
                source_lengths=queries.sources.lengths,
                max_lengths=queries.max_lengths,
                limits=limits,
                states_per_query=states_per_query,
                use_short_cache=use_short_cache,
            )
            overflowed_indices = []
            for output in map_batches(dispatch_call, calls):
                for index, result in _unbatch(output):
                    if result.has_overflowed:
                        overflowed_indices.append(index)
                    else:
                        yield index, result
            query_indices = np.array(overflowed_indices, int)
            use_short_cache = False

    def decode_batch(
        self,
        variables: Variables,
        batch: QueryBatch,
        params: DynamicDecodeParams,
        request: DecodeRequest,
        slot_count: int | None = None,
    ) -> DecodeResult:
        """Decodes one padded batch. This is the pure function that is compiled, or exported.

        Args:
            variables: The model's variables.
            batch: The queries.
            params: The traced options.
            request: The static options.
            slot_count: With continuous batching, how many rows are decoded at once.
        """
        search = ModelSearch(
            self._inference.model, variables, self._target, request, params, self.phrase_encoder
        )
        return search.decode(batch, slot_count)

    def _decode_shards(
        self,
        variables: Variables,
        batch: QueryBatch,
        params: DynamicDecodeParams,
        request: DecodeRequest,
        slot_count: int | None,
    ) -> DecodeResult:
        """Each device decodes its own rows, so that none waits for another at each step."""
        mesh = self._inference.mesh
        row_spec = PartitionSpec(mesh.axis_names[0])
        decode_shard = jax.shard_map(
            functools.partial(self.decode_batch, request=request, slot_count=slot_count),
            mesh=mesh,
            in_specs=(PartitionSpec(), row_spec, PartitionSpec()),
            out_specs=row_spec,
            check_vma=False,  # A custom component's scan need not cast its carry to vary.
        )
        result: DecodeResult = decode_shard(self._inference.cast_matrices(variables), batch, params)
        return result

    def _dispatch(
        self,
        variables: Variables,
        queries: Queries,
        request: DecodeRequest,
        seed: int,
        call: DecodeCall,
    ) -> list[PyTree]:
        """Starts the search for `call`. Returns the rows' query indices and the result's fields."""
        bucket = call.bucket
        indices = bucket.pad_indices()
        if call.slot_count:  # Deal the queries to the devices in turn, to balance their queues.
            indices = indices.reshape(-1, self._inference.mesh.size).T.ravel()
        phrases = None
        if queries.phrases is not None:
            phrases = pad_phrases(
                [() if index == PADDING_INDEX else queries.phrases[index] for index in indices]
            )
        host_arrays: PyTree = (
            queries.sources.pad_batch(indices, bucket.source_length),
            queries.prefixes.pad_batch(indices, bucket.target_length).values,
            np.where(indices == PADDING_INDEX, 0, queries.max_lengths[indices]),
            queries.key_indices[indices],
            phrases,
        )
        _, batch = self._inference.shard_inputs({}, QueryBatch(*host_arrays))
        hypotheses, *other_fields = self._compiled_decode(
            variables,
            batch,
            request.get_dynamic_params(seed),
            request=request.get_static_request(),
            slot_count=call.slot_count,
        )
        return [indices, list(hypotheses), *other_fields]


def plan_decode_calls(
    query_indices: Indices,
    *,
    source_lengths: Lengths,
    max_lengths: Lengths,
    limits: InferenceLimits,
    states_per_query: int,
    use_short_cache: bool,
) -> Iterator[DecodeCall]:
    """Yields calls that together decode each of `query_indices` once.

    Args:
        query_indices: The queries to decode.
        source_lengths: The source length of every query.
        max_lengths: The maximum output length of every query.
        limits: The size of the model, and the devices.
        states_per_query: How many decoder states the search keeps for a query, such as the beam.
        use_short_cache: Whether a Transformer's queue may have less capacity than `max_lengths`.
    """
    device_count = limits.device_count
    buckets = make_search_buckets(
        source_lengths[query_indices], max_lengths[query_indices], limits, states_per_query
    )
    for bucket in buckets:
        bucket = bucket._replace(example_indices=query_indices[bucket.example_indices])
        slot_count = _choose_slot_count(bucket, limits, states_per_query)
        if slot_count:
            capacity = bucket.target_length
            if use_short_cache and limits.has_quadratic_memory:
                capacity = min(capacity, int(bucket.source_length * _SHORT_CACHE_RATIO))
            queue = bucket._replace(
                # The longest go first, so that none is left to finish alone.
                example_indices=bucket.example_indices[::-1],
                batch_size=_QUEUE_ROWS_PER_SLOT * slot_count * device_count,
                target_length=capacity,
            )
            yield from (DecodeCall(chunk, slot_count) for chunk in queue.split_into_batches())
        elif limits.use_continuous_batching and limits.is_large_model:
            bucket = bucket._replace(batch_size=min(bucket.batch_size, _LARGE_MODEL_BATCH_SIZE))
            for batch in bucket.split_into_batches(device_count):
                # Splitting again gives a last batch of only a few queries a smaller shape.
                yield from map(DecodeCall, batch.split_into_batches(device_count))
        else:
            yield from map(DecodeCall, bucket.split_into_batches(device_count))


def _choose_slot_count(
    bucket: Bucket, limits: InferenceLimits, states_per_query: int
) -> int | None:
    """Returns the decode slots for each device, or None if static batches suit `bucket` better."""
    if not limits.use_continuous_batching:
        return None
    query_count = len(bucket.example_indices)
    max_slots = min(_MAX_SLOTS, max(_MAX_HYPOTHESES // states_per_query, _MIN_SLOTS))
    slot_count = min(bucket.batch_size, max_slots)
    if limits.is_large_model and query_count <= slot_count * limits.device_count:
        slot_count = min(slot_count, _LARGE_MODEL_BATCH_SIZE)
    if slot_count < _MIN_SLOTS or query_count <= slot_count * limits.device_count:
        return None
    return slot_count


def _unbatch(output: list[PyTree]) -> Iterator[tuple[int, DecodeResult]]:
    """Yields the query index and the result of each row of `output`, except for the padding."""
    query_indices, hypotheses, *other_fields = output
    arrays, structure = jax.tree.flatten(DecodeResult(Hypotheses(*hypotheses), *other_fields))
    for row in np.flatnonzero(query_indices != PADDING_INDEX):
        yield query_indices[row], jax.tree.unflatten(structure, [array[row] for array in arrays])
