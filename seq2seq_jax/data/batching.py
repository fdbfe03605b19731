"""Groups examples into batches of a few fixed shapes, because each shape costs a compilation."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Bool, Int

from seq2seq_jax.data.lengths import Lengths, group_by_length
from seq2seq_jax.data.sequences import PADDING_INDEX, Indices, Paddable, Padded

# The training steps in one call of the compiled program.
STEPS_PER_CALL = 8

# Limits on what one CPU device computes at once, which bound memory: a batch in inference, and a
# microbatch in training. `InferenceLimits.capacity` scales them for accelerators.
MAX_POSITIONS = 32_768  # Source positions plus target positions.
MAX_ATTENTION_WEIGHTS = 1_048_576  # Source positions times target positions.
MAX_LOGITS = 2**27  # Target positions times the output size.
MAX_INFERENCE_BATCH_SIZE = 128

# Up to this many examples get a small batch shape of their own, for lower latency.
SMALL_BATCH_SIZE = 8
# From this source length, a padding row costs more than compiling another shape.
LONG_SOURCE_LENGTH = 256

_MIN_PADDED_LENGTH = 32
# For a large model, padded lengths above this also include 192, 384 and so on.
_MAX_COARSE_LENGTH = 128
# For a large model, targets that are longer than this are batched separately from shorter ones.
_MAX_SHORT_TARGET_LENGTH = 64
# A softmax and its loss hold this many copies of the logits.
_LOGIT_COPIES = 4

# How much regenerated data is inspected to estimate its maximum lengths.
_SAMPLE_EXAMPLE_COUNT = 3_000
_MAX_SAMPLE_EPOCHS = 30

# Maps a global batch size to the indices of the rows that this process reads.
ShardRows = Callable[[int], Indices]
SourcesAndTargets = tuple[Paddable, Paddable]


class CarryInput(NamedTuple):
    """Connects each row of running text to the previous batch, for truncated BPTT.

    Attributes:
        previous_token: The token before the row's first.
        keep_state: Whether the row continues from the decoder state of the previous batch.
    """

    previous_token: Int[Any, "batch"]
    keep_state: Bool[Any, "batch"]


class Segments(NamedTuple):
    """For packed rows: the number of the example at each position, from 1. Padding has 0."""

    source: Int[Any, "batch source"]
    target: Int[Any, "batch time"]


class Batch(NamedTuple):
    """The padded arrays of one step.

    Attributes:
        source: Unpacks as `values, mask`.
        target: Unpacks as `values, mask`.
        carry_input: For running text, the connection to the previous batch.
        example_indices: The example in each row, or `PADDING_INDEX`. None for running text, and for
            packed rows.
        segments: For packed rows, the example that each position belongs to.
        columns: Further columns of the data, by name, for a custom loss.
    """

    source: Padded
    target: Padded
    carry_input: CarryInput | None = None
    example_indices: Int[Any, "batch"] | None = None
    segments: Segments | None = None
    columns: Mapping[str, Any] | None = None


class BatchGroup(NamedTuple):
    """The input of one call of the compiled training program.

    Attributes:
        batches: `STEPS_PER_CALL` batches of one shape, stacked on a new leading axis.
        start: The index of the first batch to train on.
        stop: The index after the last batch to train on.
        global_batch_size: The rows across all processes. `batches` may hold only one's shard.
    """

    batches: Batch
    start: int
    stop: int
    global_batch_size: int | None = None

    def get_batch(self, index: int) -> Batch:
        """Returns the batch at `index` of the leading axis."""
        batch: Batch = _index_arrays(self.batches, index)
        return batch


def _index_arrays(node: Any, index: int) -> Any:
    """Indexes each array in nested named tuples and mappings. This package imports no JAX."""
    if isinstance(node, tuple):
        return type(node)(*(_index_arrays(child, index) for child in node))
    if isinstance(node, Mapping):
        return {name: _index_arrays(child, index) for name, child in node.items()}
    return None if node is None else node[index]


class BatchSource(Protocol):
    """Training batches, as a pure function of the seeds and the step."""

    def get_examples_per_step(self, exact: bool) -> float:
        """Returns the mean number of examples in a batch.

        Args:
            exact: Whether to account for buckets that do not divide into full batches.
        """

    def iterate_groups(
        self, start_step: int, shard_rows: ShardRows = np.arange
    ) -> Iterator[BatchGroup]:
        """Yields batch groups indefinitely, starting after `start_step` completed steps."""

    def iterate_shapes(self, start_step: int, shard_rows: ShardRows) -> Iterator[BatchGroup]:
        """Yields one group of each shape, roughly in order of first use, for precompilation."""


class Bucket(NamedTuple):
    """Examples that are padded to the same shape."""

    example_indices: Indices
    batch_size: int
    source_length: int
    target_length: int

    @property
    def batch_count(self) -> int:
        return math.ceil(len(self.example_indices) / self.batch_size)

    def split_into_batches(self, device_count: int = 1) -> Iterator[Self]:
        """Yields a bucket for each batch, with a size that is a multiple of `device_count`."""
        example_count = len(self.example_indices)
        batch_size = self.batch_size
        if example_count <= SMALL_BATCH_SIZE:
            batch_size = min(batch_size, SMALL_BATCH_SIZE)
        if self.source_length >= LONG_SOURCE_LENGTH:
            next_power_of_two = 1 << (example_count - 1).bit_length()
            batch_size = min(batch_size, next_power_of_two)
        batch_size = max(batch_size // device_count, 1) * device_count
        for start in range(0, example_count, batch_size):
            example_indices = self.example_indices[start : start + batch_size]
            yield self._replace(example_indices=example_indices, batch_size=batch_size)

    def pad_indices(self) -> Indices:
        """Returns `example_indices`, padded to `batch_size` with `PADDING_INDEX`."""
        padding_count = self.batch_size - len(self.example_indices)
        return np.pad(self.example_indices, (0, padding_count), constant_values=PADDING_INDEX)

    def make_batch(self, sources: Paddable, targets: Paddable, example_indices: Indices) -> Batch:
        """Returns the examples at `example_indices`, padded to this bucket's lengths."""
        return Batch(
            source=sources.pad_batch(example_indices, self.source_length),
            target=targets.pad_batch(example_indices, self.target_length),
            example_indices=example_indices,
        )


def limit_batch_size(
    batch_size: int,
    source_length: int,
    target_length: int,
    has_quadratic_memory: bool,
    copies_per_row: int = 1,
    capacity: int = 1,
) -> int:
    """Reduces `batch_size` for long examples, so that memory stays bounded.

    Args:
        batch_size: The requested number of rows.
        source_length: The padded source length.
        target_length: The padded target length.
        has_quadratic_memory: Whether the model has self-attention.
        copies_per_row: The hypotheses or samples that the model holds for each row.
        capacity: Multiplies the limits, as `InferenceLimits.capacity` does.
    """
    if has_quadratic_memory:
        attention_size = max(source_length, target_length) ** 2
    else:
        attention_size = source_length * target_length
    max_rows = min(
        capacity * MAX_POSITIONS // (source_length + target_length),
        capacity * MAX_ATTENTION_WEIGHTS // attention_size,
    )
    return max(1, min(batch_size, max_rows // copies_per_row))


class DatasetSize(NamedTuple):
    """A number of examples and their mean length. An example's length is its longer side's."""

    example_count: int
    mean_length: float

    @classmethod
    def from_lengths(cls, source_lengths: Lengths, target_lengths: Lengths) -> Self:
        return cls(len(source_lengths), float(np.maximum(source_lengths, target_lengths).mean()))


class BatchConfig(NamedTuple):
    """How training batches are made.

    Attributes:
        batch_size: The examples in a microbatch, unless `batch_tokens` is set.
        batch_tokens: The approximate number of tokens in a microbatch.
        accumulation_steps: The microbatches in one step. They are laid out as one large batch.
        max_buckets: The maximum number of shapes.
        total_steps: The length of training, which decides how many shapes are worth compiling.
        seed: Shuffles the examples within each bucket.
        data_seed: Shuffles the order of the buckets.
        relative_cost: The time for one position, relative to a small model. It also decides the
            number of shapes.
        use_packing: Whether a row may hold several examples.
        length_margin: For data that changes between epochs, the positions that a bucket has beyond
            those that its first epochs need.
    """

    batch_size: int | None
    batch_tokens: int | None = None
    accumulation_steps: int = 1
    max_buckets: int = 1
    total_steps: int = 1
    seed: int = 0
    data_seed: int = 0
    relative_cost: float = 1
    use_packing: bool = False
    length_margin: int = 0

    def count_examples(self, dataset_size: DatasetSize) -> int:
        """Returns the requested number of examples in one step."""
        if self.batch_tokens:
            microbatch_size = max(round(self.batch_tokens / dataset_size.mean_length), 1)
        else:
            microbatch_size = self.batch_size or 1
        return min(microbatch_size * self.accumulation_steps, dataset_size.example_count)

    def count_epochs(self, dataset_size: DatasetSize) -> float:
        """Returns the approximate number of epochs in `total_steps`."""
        return self.total_steps * self.count_examples(dataset_size) / dataset_size.example_count


class _Epoch(NamedTuple):
    """The data of one epoch, and its groups in order: a bucket and its batches' example indices."""

    data: SourcesAndTargets
    groups: list[tuple[Bucket, list[Indices]]]


class TrainingBatches:
    """A `BatchSource` of shuffled examples, bucketed by length.

    Runs that differ only in `config.seed` use the same shape at every step.

    Args:
        sources: The training sources.
        targets: The training targets.
        config: The batch size, seeds and bucket limit.
        get_epoch_data: For data that is augmented or generated, maps an epoch number to its
            examples, which must always be equally many. Each bucket then keeps its number of
            examples, and its shape grows if they need it.
    """

    def __init__(
        self,
        sources: Paddable,
        targets: Paddable,
        config: BatchConfig,
        get_epoch_data: Callable[[int], SourcesAndTargets] | None = None,
    ) -> None:
        self.config = config
        self._data = (sources, targets)
        self._get_epoch_data = get_epoch_data
        self._get_epoch = functools.lru_cache(maxsize=1)(self._plan_epoch)

        first_sources, first_targets = get_epoch_data(0) if get_epoch_data else self._data
        self.buckets: list[Bucket] = []
        self._full_batch_count = 0.0
        for indices, source_length, target_length in self._choose_shapes(
            first_sources, first_targets
        ):
            bucket_size = DatasetSize.from_lengths(
                first_sources.lengths[indices], first_targets.lengths[indices]
            )
            max_batch_size = config.count_examples(bucket_size)
            self._full_batch_count += len(indices) / max_batch_size
            # Batches are equally large, or a single leftover example would weigh as much as a
            # full batch.
            batch_count = math.ceil(len(indices) / max_batch_size)
            batch_size = math.ceil(len(indices) / batch_count)
            self.buckets.append(Bucket(indices, batch_size, source_length, target_length))
        self.steps_per_epoch = sum(bucket.batch_count for bucket in self.buckets)

    def get_examples_per_step(self, exact: bool) -> float:
        example_count = len(self._data[0].lengths)
        if exact:
            return example_count / self.steps_per_epoch
        return round(example_count / self._full_batch_count, 3)

    def iterate_groups(
        self, start_step: int, shard_rows: ShardRows = np.arange
    ) -> Iterator[BatchGroup]:
        first_epoch, steps_to_skip = divmod(start_step, self.steps_per_epoch)
        for epoch in map(self._get_epoch, itertools.count(first_epoch)):
            for bucket, batches in epoch.groups:
                if steps_to_skip < len(batches):
                    group = _make_group(epoch.data, bucket, batches, shard_rows)
                    yield group._replace(start=steps_to_skip)
                steps_to_skip = max(steps_to_skip - len(batches), 0)

    def iterate_shapes(self, start_step: int, shard_rows: ShardRows) -> Iterator[BatchGroup]:
        epoch = self._get_epoch(start_step // self.steps_per_epoch)
        distinct_buckets = {id(bucket): bucket for bucket, _ in epoch.groups}
        for bucket in distinct_buckets.values():
            yield _make_group(epoch.data, bucket, [], shard_rows)

    def _choose_shapes(
        self, sources: Paddable, targets: Paddable
    ) -> Iterator[tuple[Indices, int, int]]:
        """Yields the example indices, source length and target length of each bucket."""
        config = self.config
        size = DatasetSize.from_lengths(sources.lengths, targets.lengths)
        epochs = config.count_epochs(size)
        bucket_indices = group_by_length(
            sources.lengths, targets.lengths, config.max_buckets, epochs * config.relative_cost
        )
        shapes = _compute_max_lengths((sources, targets), bucket_indices)
        if self._get_epoch_data:
            bucket_sizes = [len(indices) for indices in bucket_indices]
            bucket_indices = _split_by_length_rank((sources, targets), bucket_sizes)
            epoch_shapes = []
            for epoch_number in range(count_sample_epochs(size.example_count)):
                data = self._get_epoch_data(epoch_number)
                epoch_indices = _split_by_length_rank(data, bucket_sizes)
                epoch_shapes.append(_compute_max_lengths(data, epoch_indices))
            shapes = (np.max(epoch_shapes, axis=0) + config.length_margin).tolist()
        for indices, (source_length, target_length) in zip(bucket_indices, shapes, strict=True):
            yield indices, source_length, target_length

    def _plan_epoch(self, epoch_number: int) -> _Epoch:
        data, buckets = self._fill_buckets(epoch_number)
        # Unlike `Generator`, `RandomState` gives the same numbers in every version of NumPy.
        example_rng = np.random.RandomState([self.config.seed, epoch_number, 0])
        group_rng = np.random.RandomState([self.config.data_seed, epoch_number, 1])
        groups = []
        for bucket, first_epoch_bucket in zip(buckets, self.buckets, strict=True):
            shuffled_indices = example_rng.permutation(bucket.example_indices)
            batches = np.array_split(shuffled_indices, first_epoch_bucket.batch_count)
            for start in range(0, len(batches), STEPS_PER_CALL):
                groups.append((bucket, batches[start : start + STEPS_PER_CALL]))
        return _Epoch(data, [groups[index] for index in group_rng.permutation(len(groups))])

    def _fill_buckets(self, epoch_number: int) -> tuple[SourcesAndTargets, list[Bucket]]:
        """Returns the data of an epoch, and a counterpart for each of `self.buckets`."""
        if not self._get_epoch_data:
            return self._data, self.buckets
        data = self._get_epoch_data(epoch_number)
        bucket_sizes = [len(bucket.example_indices) for bucket in self.buckets]
        bucket_indices = _split_by_length_rank(data, bucket_sizes)
        max_lengths = _compute_max_lengths(data, bucket_indices)
        buckets = []
        for bucket, indices, (max_source_length, max_target_length) in zip(
            self.buckets, bucket_indices, max_lengths, strict=True
        ):
            source_length = bucket.source_length
            target_length = bucket.target_length
            # Shapes grow geometrically, so that few are compiled.
            while source_length < max_source_length or target_length < max_target_length:
                source_length += source_length // 2 + 1
                target_length += target_length // 2 + 1
            buckets.append(Bucket(indices, bucket.batch_size, source_length, target_length))
        return data, buckets


def count_sample_epochs(example_count: int) -> int:
    """Returns how many epochs of regenerated data are inspected to choose the bucket shapes."""
    return min(math.ceil(_SAMPLE_EXAMPLE_COUNT / example_count), _MAX_SAMPLE_EPOCHS)


def _make_group(
    data: SourcesAndTargets, bucket: Bucket, batches: list[Indices], shard_rows: ShardRows
) -> BatchGroup:
    sources, targets = data
    example_indices = np.full((STEPS_PER_CALL, bucket.batch_size), PADDING_INDEX)
    for step, batch_indices in enumerate(batches):
        example_indices[step, : len(batch_indices)] = batch_indices
    local_indices = example_indices[:, shard_rows(bucket.batch_size)]
    return BatchGroup(
        batches=bucket.make_batch(sources, targets, local_indices),
        start=0,
        stop=len(batches),
        global_batch_size=bucket.batch_size,
    )


def _split_by_length_rank(data: SourcesAndTargets, bucket_sizes: Sequence[int]) -> list[Indices]:
    """Sorts the examples by their longer side, and splits them into runs of `bucket_sizes`."""
    sources, targets = data
    order = np.argsort(np.maximum(sources.lengths, targets.lengths), kind="stable")
    return np.split(order, np.cumsum(bucket_sizes)[:-1])


def _compute_max_lengths(
    data: SourcesAndTargets, bucket_indices: Sequence[Indices]
) -> list[tuple[int, int]]:
    sources, targets = data
    return [
        (int(sources.lengths[indices].max()), int(targets.lengths[indices].max()))
        for indices in bucket_indices
    ]


class InferenceLimits(NamedTuple):
    """The properties of a model and its devices that decide batch shapes for scoring and search.

    Attributes:
        has_quadratic_memory: Whether memory grows with the square of each side's length.
        output_size: The number of logits at one step.
        device_count: The devices that a batch is sharded across.
        max_train_lengths: The longest source and target in training. Most inputs fit in them.
        is_large_model: Whether padding costs more time than compiling, so that more shapes pay.
        use_continuous_batching: Whether a search replaces finished rows with waiting ones.
        capacity: How many times the limits for one CPU device all the devices together can hold.
    """

    has_quadratic_memory: bool = False
    output_size: int = 1
    device_count: int = 1
    max_train_lengths: tuple[int, int] = (0, 0)
    is_large_model: bool = False
    use_continuous_batching: bool = False
    capacity: int = 1


def make_scoring_buckets(
    source_lengths: Lengths, target_lengths: Lengths, limits: InferenceLimits
) -> Iterator[Bucket]:
    """Yields one bucket for each scoring batch. Together they hold each example once."""
    max_train_source, max_train_target = limits.max_train_lengths
    longer_lengths = np.maximum(source_lengths, target_lengths)
    for indices in _group_by_padded_length(longer_lengths, target_lengths, limits.is_large_model):
        source_length = _choose_padded_length(source_lengths[indices], limits, max_train_source)
        target_length = _choose_padded_length(target_lengths[indices], limits, max_train_target)
        batch_size = limit_batch_size(
            _choose_max_batch_size(len(indices), limits),
            source_length,
            target_length,
            limits.has_quadratic_memory,
            capacity=limits.capacity,
        )
        logits_per_row = _LOGIT_COPIES * target_length * limits.output_size
        batch_size = min(batch_size, limits.capacity * MAX_LOGITS // logits_per_row)
        bucket = Bucket(indices, batch_size, source_length, target_length)
        yield from bucket.split_into_batches(limits.device_count)


def make_scoring_batches(
    sources: Paddable, targets: Paddable, limits: InferenceLimits
) -> Iterator[Batch]:
    """Yields padded batches that together hold each example once."""
    for bucket in make_scoring_buckets(sources.lengths, targets.lengths, limits):
        yield bucket.make_batch(sources, targets, bucket.pad_indices())


def make_search_buckets(
    source_lengths: Lengths,
    max_output_lengths: Lengths,
    limits: InferenceLimits,
    beam_size: int = 1,
) -> Iterator[Bucket]:
    """Yields a bucket for each padded length, with the largest batch size that a search can hold.

    Args:
        source_lengths: The length of each source.
        max_output_lengths: The output length limit of each source.
        limits: The properties of the model.
        beam_size: The hypotheses for each row. A search holds one step of each at a time.
    """
    limit_rows = functools.partial(limit_batch_size, capacity=limits.capacity)
    for indices in _group_by_padded_length(
        source_lengths, max_output_lengths, limits.is_large_model
    ):
        source_length = _choose_padded_length(source_lengths[indices], limits)
        output_length = _choose_padded_length(max_output_lengths[indices], limits)
        batch_size = limit_rows(
            _choose_max_batch_size(len(indices), limits),
            source_length,
            target_length=1,
            has_quadratic_memory=False,
            copies_per_row=beam_size,
        )
        # The encoder runs once for the whole beam and stores no activations for a backward pass,
        # so it can take twice the rows of training.
        max_encoder_rows = 2 * limit_rows(
            batch_size,
            source_length,
            target_length=1,
            has_quadratic_memory=limits.has_quadratic_memory,
        )
        max_logit_rows = limits.capacity * MAX_LOGITS // (beam_size * limits.output_size)
        batch_size = min(batch_size, max_encoder_rows, max_logit_rows)
        if limits.has_quadratic_memory:  # Each hypothesis has a KV cache.
            batch_size = limit_rows(
                batch_size,
                source_length=1,
                target_length=output_length,
                has_quadratic_memory=False,
                copies_per_row=beam_size,
            )
        yield Bucket(indices, batch_size, source_length, output_length)


def _choose_max_batch_size(example_count: int, limits: InferenceLimits) -> int:
    """Returns the rows that the devices can take, in one of a few sizes that suit the examples."""
    batch_size = MAX_INFERENCE_BATCH_SIZE
    while batch_size < example_count:
        batch_size *= 4  # Each size is another shape to compile.
    return min(batch_size, limits.capacity * MAX_INFERENCE_BATCH_SIZE)


def _round_up_lengths(lengths: Lengths, is_large_model: bool) -> Lengths:
    """Rounds up to 32, 64, 128 and so on or, for a large model, also to 192, 384 and so on."""
    powers = 2 ** np.ceil(np.log2(np.maximum(lengths, _MIN_PADDED_LENGTH))).astype(int)
    if not is_large_model:
        return powers
    midpoints = 3 * powers // 4
    return np.where((powers > _MAX_COARSE_LENGTH) & (lengths <= midpoints), midpoints, powers)


def _choose_padded_length(
    lengths: Lengths, limits: InferenceLimits, max_train_length: int | None = None
) -> int:
    """Returns the rounded-up maximum of `lengths`, capped at `max_train_length` if they fit it."""
    padded_length = int(_round_up_lengths(lengths, limits.is_large_model).max())
    if max_train_length is not None and lengths.max() <= max_train_length:
        return min(padded_length, max_train_length)
    return padded_length


def _group_by_padded_length(
    lengths: Lengths, target_lengths: Lengths, is_large_model: bool
) -> Iterator[Indices]:
    """Yields the indices of the examples whose `lengths` round up to the same value.

    For a large model, their `target_lengths` must also round up to the same value.
    """
    keys = [_round_up_lengths(lengths, is_large_model)]
    if is_large_model:
        clipped_lengths = np.maximum(target_lengths, _MAX_SHORT_TARGET_LENGTH)
        keys.append(_round_up_lengths(clipped_lengths, is_large_model))
    order = np.argsort(lengths, kind="stable")  # Rows of similar length finish together.
    sorted_keys = np.stack(keys, axis=1)[order]
    for key in np.unique(sorted_keys, axis=0):
        yield order[(sorted_keys == key).all(axis=1)]
