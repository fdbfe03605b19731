"""Features of audio, image and array files: computed once, cached on disk, and memory-mapped."""

import copy
import functools
from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple, Self

import msgspec
import numpy as np
from jaxtyping import Shaped
from tqdm import tqdm

from seq2seq_jax.data import cache
from seq2seq_jax.data.media.paths import annotate_errors, hash_source
from seq2seq_jax.data.sequences import PADDING_INDEX, Indices, Padded, Sequences
from seq2seq_jax.errors import UserError
from seq2seq_jax.input_limits import MAX_TOKENS
from seq2seq_jax.log import pluralize

Features = Shaped[np.ndarray, "time ..."]

CACHE_NAME = "features"
# An entry is a directory with all the features that one reader has computed.
MAX_CACHE_ENTRIES = 8


class MediaReader(msgspec.Struct, frozen=True, tag_field="kind"):
    """Converts a file into a sequence of feature steps, as a `Tokenizer` converts a text to ids.

    A subclass implements `shape` and `compute_features`. Its msgspec tag and its fields are saved
    in the run's vocabularies.json, and are part of the key of the feature cache.

    Attributes:
        dtype: The dtype in which features are cached and batched.
        frontend_name: The default frontend for these features.
    """

    dtype: ClassVar[type[np.generic]]
    frontend_name: ClassVar[str] = "frame"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one step."""
        raise NotImplementedError

    @property
    def min_length(self) -> int:
        """The number of steps to which a shorter source is extended, by `get_fill_value`."""
        return 0

    @property
    def max_length(self) -> int:
        """The maximum number of steps that the model reads at once."""
        return MAX_TOKENS

    def compute_features(self, source: str) -> Features:
        """Reads a file and returns its features, without using the cache."""
        raise NotImplementedError

    def get_fill_value(self, features: Features) -> float:
        """Returns the value with which `features` are extended to `min_length`."""
        return 0

    def get_library_versions(self) -> list[str]:
        """Returns the versions of the libraries that `compute_features` uses, except NumPy."""
        return []

    def estimate_oversized_length(self, source: str) -> int | None:
        """Returns the length of a source that is too long to compute, or None for any other."""
        return None

    def format_length(self, length: int) -> str:
        """Returns a number of steps as text, for messages."""
        return pluralize(length, "step")

    def copy_with_speed(self, speed: float) -> Self:
        """Returns the reader for speed perturbation by `speed`. It affects only audio."""
        return self

    def load_features(self, source: str) -> Features:
        """Returns a source's features, from the cache if possible, without writing to it."""
        return _FeatureFile.from_source(self, source).load()

    def measure_length(self, source: str) -> int:
        """Returns the number of steps in a source, which is 0 for an empty one."""
        if not source:
            return 0
        return _measure_length(_FeatureFile.from_source(self, source))

    def cache_features(self, sources: Iterable[str]) -> None:
        """Validates every source, and writes its features to the cache.

        Only training calls this, so that prediction leaves no files behind.
        """
        cache.evict_entries(CACHE_NAME, _compute_cache_key(self), MAX_CACHE_ENTRIES)
        distinct_sources = dict.fromkeys(source for source in sources if source)
        for source in tqdm(distinct_sources, "reading", unit=" files", leave=False, disable=None):
            file = _FeatureFile.from_source(self, source)
            if file.read_cached() is None and self.estimate_oversized_length(source) is None:
                cache.write_file(CACHE_NAME, file.cache_path, file.load())


def validate_step_count(step_count: int, unit: str) -> None:
    """Raises `UserError` if a file has no steps or too many. `unit` names the steps."""
    if not 0 < step_count <= MAX_TOKENS:
        raise UserError(f"it has {step_count:,} {unit}, but must have from 1 to {MAX_TOKENS:,}")


class _FeatureFile(NamedTuple):
    """The features that `reader` computes from `source`, whose content has the hash `digest`."""

    reader: MediaReader
    source: str
    digest: str

    @classmethod
    def from_source(cls, reader: MediaReader, source: str) -> Self:
        return cls(reader, source, hash_source(source))

    @property
    def cache_path(self) -> str:
        return f"{_compute_cache_key(self.reader)}/{self.digest[:2]}/{self.digest}.npy"

    def read_cached(self) -> Features | None:
        # Marking the entry keeps concurrent training runs from evicting it.
        cache.mark_used(CACHE_NAME, _compute_cache_key(self.reader))
        return cache.read_array(CACHE_NAME, self.cache_path)

    def load(self) -> Features:
        """Returns the features. An empty source has one step of zeros."""
        if not self.source:
            return np.zeros((1, *self.reader.shape), self.reader.dtype)
        cached_features = self.read_cached()
        if cached_features is not None:
            return cached_features
        with annotate_errors(self.source):
            return self.reader.compute_features(self.source).astype(self.reader.dtype)


@functools.cache
def _compute_cache_key(reader: MediaReader) -> str:
    """Returns a key that changes with the reader's fields, its libraries and its source code.

    The source code is that of each package that defines the reader's class or one of its bases.
    """
    source_directories = []
    for reader_class in type(reader).__mro__:
        if issubclass(reader_class, MediaReader):
            _, *subpackages, _ = reader_class.__module__.split(".")
            source_directories.append("/".join(subpackages) + "/")
    dependencies = [reader, np.__version__, reader.get_library_versions()]
    return cache.compute_key(dependencies, source_prefix=tuple(source_directories))


@functools.lru_cache(maxsize=2**20)
def _measure_length(file: _FeatureFile) -> int:
    return file.reader.estimate_oversized_length(file.source) or len(file.load())


class FeatureStore:
    """The features of several sources, which stay on disk until a batch needs them.

    Attributes:
        reader: The reader of the sources, without speed perturbation.
        lengths: The number of steps that the model reads for each source.
        text_lengths: The number of steps in each source itself: it leaves out the extension to
            `reader.min_length`, and is 0 for an empty source.
    """

    def __init__(self, reader: MediaReader, files: Sequence[_FeatureFile]) -> None:
        self.reader = reader
        self._files = files
        step_counts = np.array([_measure_length(file) for file in files], np.int64)
        is_empty = np.array([not file.source for file in files], bool)
        self.lengths = np.maximum(step_counts, reader.min_length)
        self.text_lengths = np.where(is_empty, 0, step_counts)

    @classmethod
    def from_paths(cls, reader: MediaReader, paths: Iterable[str]) -> FeatureStore:
        return FeatureStore(reader, [_FeatureFile.from_source(reader, path) for path in paths])

    @property
    def max_length(self) -> int:
        """The maximum number of steps that the model reads at once."""
        return self.reader.max_length

    def take(self, rows: Indices) -> FeatureStore:
        """Returns the sources at the indices `rows`."""
        return FeatureStore(self.reader, [self._files[row] for row in rows])

    def copy_with_speeds(self, speeds: Iterable[float]) -> FeatureStore:
        """Returns the same sources, each perturbed by its factor in `speeds`."""
        files = [
            file._replace(reader=self.reader.copy_with_speed(speed))
            for file, speed in zip(self._files, speeds, strict=True)
        ]
        return FeatureStore(self.reader, files)

    def pad_batch(self, indices: Indices, length: int) -> Padded:
        """Returns the sources at `indices`, zero-padded to `length` steps.

        Args:
            indices: An array of any shape. `PADDING_INDEX` gives a row of only padding.
            length: The size of the time axis.
        """
        mask = np.zeros((*indices.shape, length), bool)
        values = np.zeros((*mask.shape, *self.reader.shape), self.reader.dtype)
        for row, index in np.ndenumerate(indices):
            if index == PADDING_INDEX:
                continue
            features = self._files[index].load()
            extended_length = self.lengths[index]
            values[row][: len(features)] = features
            values[row][len(features) : extended_length] = self.reader.get_fill_value(features)
            mask[row][:extended_length] = True
        return Padded(values, mask)


class InMemorySource(FeatureStore):
    """A single source whose features are already computed, such as a window of a recording."""

    def __init__(self, reader: MediaReader, features: Features) -> None:
        self.reader = reader
        self.lengths = np.array([len(features)])
        self.text_lengths = self.lengths
        self._sequences = Sequences(features, self.lengths)

    def take(self, rows: Indices) -> FeatureStore:
        """Returns the source repeated once for each of `rows`, which must all be 0."""
        repeated = copy.copy(self)
        repeated.lengths = self.lengths[rows]
        repeated.text_lengths = repeated.lengths
        return repeated

    def pad_batch(self, indices: Indices, length: int) -> Padded:
        source_indices = np.where(indices == PADDING_INDEX, PADDING_INDEX, 0)
        return self._sequences.pad_batch(source_indices, length)
