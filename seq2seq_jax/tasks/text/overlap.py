"""Finds the held-out examples that a run was trained on, by hash, so that no text is stored."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from seq2seq_jax.config import Settings
from seq2seq_jax.data.example_hashes import ExampleHasher, ExampleHashes, is_in_sorted
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.splits import Hashes, KeyFunction
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizerPair
from seq2seq_jax.runs import migrations
from seq2seq_jax.tasks.text.modality import Modality

ExampleMask = Bool[np.ndarray, "examples"]


class OverlapDetector:
    """Compares sources as a model with these settings reads them or, in running text, lines.

    `train_hashes` is always the result of `compute_train_hashes`.

    Attributes:
        modality: The kind of data.
        normalize_source: Maps the sources that have the same tokens to the same string.
    """

    def __init__(
        self, settings: Settings, modality: Modality, tokenizers: TokenizerPair | None = None
    ) -> None:
        data = settings.data
        self.modality = modality
        self.normalize_source: KeyFunction = str
        if data.form == "pairs":
            # A run also lowercases its sources if train had no capitals.
            source = tokenizers.source if tokenizers else None
            lowercase = data.lowercase or (isinstance(source, Tokenizer) and source.lowercase)
            tokenizer = Tokenizer(data.source_tokens, padding=data.padding, lowercase=lowercase)
            self.normalize_source = tokenizer.normalize_source
        self._hasher = ExampleHasher(
            modality.holdout.get_source_key,
            self.normalize_source,
            compares_words=data.form == "text" and data.target_tokens == "word",
        )

    def get_source_key(self, source: str) -> str:
        """Returns the string that is equal for two sources if the model cannot tell them apart."""
        return self.normalize_source(self.modality.holdout.get_source_key(source))

    def hash_examples(self, examples: Sequence[Example]) -> ExampleHashes:
        """Returns the hash of each pair and of each source, as the model reads them."""
        return self._hasher.hash_examples(examples)

    def compute_train_hashes(self, hashes: ExampleHashes) -> Hashes:
        """Returns the sorted hashes that a run stores, given `hash_examples` of its training data.

        They are the hash of each pair, the hash of each source, and the bitwise complement of the
        hash of each pair that is not the most frequent one for its source.
        """
        if not self.modality.has_source:
            return np.sort(hashes.pairs)
        train_hashes = np.concatenate([*hashes, ~hashes.find_less_frequent_pairs()])
        train_hashes.sort()
        return train_hashes

    def find_most_frequent_pairs(
        self, examples: Sequence[Example], train_hashes: Hashes
    ) -> list[bool]:
        """Returns whether each example has the most frequent target for its source in train."""
        hashes = self.hash_examples(examples).pairs
        return list(is_in_sorted(hashes, train_hashes) & ~is_in_sorted(~hashes, train_hashes))

    def find_seen_pairs(self, examples: Sequence[Example], train_hashes: Hashes) -> ExampleMask:
        """Returns whether each example is in train, with the same source and the same target."""
        key_functions = migrations.list_pair_hash_keys(
            self.get_source_key, self.modality.holdout.get_source_key
        )
        is_seen = np.zeros(len(examples), bool)
        for get_key in key_functions:
            hasher = self._hasher._replace(get_key=get_key, normalize=str)
            is_seen |= is_in_sorted(hasher.hash_examples(examples).pairs, train_hashes)
        return is_seen

    def find_seen_sources(self, examples: Sequence[Example], train_hashes: Hashes) -> ExampleMask:
        """Returns whether each example's source is in train, with any target.

        In running text it compares lines, and a blank line never counts.
        """
        is_seen = self.find_seen_pairs(examples, train_hashes)
        if not self.modality.has_source:
            return is_seen & np.array([bool(example.target.strip()) for example in examples])
        is_seen |= is_in_sorted(self.hash_examples(examples).sources, train_hashes)
        seen_sources = {example.source for example in itertools.compress(examples, is_seen)}
        return np.array([example.source in seen_sources for example in examples])
