"""The 64-bit hashes of examples, by which duplicates and train-test overlap are found."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from seq2seq_jax.data.disk_sequence import map_chunks
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.sequences import Indices
from seq2seq_jax.data.splits import Hashes, KeyFunction
from seq2seq_jax.data.tokenizer_runtime import split_words


class ExampleHashes(NamedTuple):
    """The hash of each example's source and target together, and of its source alone."""

    pairs: Hashes
    sources: Hashes

    def select(self, mask: Bool[np.ndarray, "pairs"]) -> ExampleHashes:
        """Returns the hashes of the examples at which `mask` is true."""
        return ExampleHashes(self.pairs[mask], self.sources[mask])

    def find_less_frequent_pairs(self) -> Hashes:
        """Returns the hash of each distinct pair that is not the most frequent for its source."""
        indices = _find_repeated(self.sources)
        distinct_hashes, first_indices, counts = np.unique(
            self.pairs[indices], return_index=True, return_counts=True
        )
        # Sort the distinct pairs by source, then by decreasing count, then by first occurrence.
        pair_sources = self.sources[indices[first_indices]]
        order = np.lexsort((first_indices, -counts, pair_sources))
        has_previous_source = np.diff(pair_sources[order]) == 0
        return np.asarray(distinct_hashes[order[1:][has_previous_source]])


class ExampleHasher(NamedTuple):
    """Hashes examples. Saved runs depend on the values.

    Attributes:
        get_key: Maps a source to the string that stands for it.
        normalize: Is applied to that string.
        compares_words: Whether the whitespace in a target is normalized.
    """

    get_key: KeyFunction = str
    normalize: KeyFunction = str
    compares_words: bool = False

    def hash_examples(self, examples: Sequence[Example]) -> ExampleHashes:
        """Returns the hashes of `examples`, on all cores if there are many."""
        hashes = ExampleHashes(np.empty(len(examples), "<u8"), np.empty(len(examples), "<u8"))
        start = 0
        for chunk_hashes in map_chunks(self._hash_chunk, examples):
            stop = start + len(chunk_hashes.pairs)
            hashes.pairs[start:stop] = chunk_hashes.pairs
            hashes.sources[start:stop] = chunk_hashes.sources
            start = stop
        return hashes

    def _hash_chunk(self, examples: Sequence[Example]) -> ExampleHashes:
        keys = [self.normalize(self.get_key(example.source)) for example in examples]
        targets = [example.target for example in examples]
        if self.compares_words:
            targets = [" ".join(split_words(target)) for target in targets]
        pairs = (f"{key}\n{target}" for key, target in zip(keys, targets, strict=True))
        return ExampleHashes(_hash_texts(pairs), _hash_texts(keys))


def mask_first_occurrences(hashes: Hashes) -> Bool[np.ndarray, "pairs"]:
    """Returns whether each hash differs from all the earlier ones."""
    indices = _find_repeated(hashes)
    _, first_indices = np.unique(hashes[indices], return_index=True)
    is_first = np.ones(len(hashes), bool)
    is_first[indices] = False
    is_first[indices[first_indices]] = True
    return is_first


def is_in_sorted(hashes: Hashes, sorted_hashes: Hashes) -> Bool[np.ndarray, "pairs"]:
    """Returns `np.isin`, without sorting millions of hashes again."""
    if not sorted_hashes.size:
        return np.zeros(len(hashes), bool)
    nearest = sorted_hashes.take(np.searchsorted(sorted_hashes, hashes), mode="clip")
    return np.asarray(nearest == hashes)


def _find_repeated(hashes: Hashes) -> Indices:
    """Returns the indices of the hashes that occur more than once, which are usually few."""
    sorted_hashes = np.sort(hashes)
    repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    del sorted_hashes
    return np.flatnonzero(is_in_sorted(hashes, repeated_hashes))


def _hash_texts(texts: Iterable[str]) -> Hashes:
    """Returns the 64-bit BLAKE2b hash of each text."""
    digests = (
        hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest() for text in texts
    )
    return np.fromiter(digests, "S8").view("<u8")
