"""A train split as token ids, in a form that the token cache can keep."""

from typing import NamedTuple, Self

import msgspec

from seq2seq_jax.data.cache_entry import Entry
from seq2seq_jax.data.sequences import Paddable, Sequences
from seq2seq_jax.data.splits import Hashes
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizerPair
from seq2seq_jax.data.validation import ExampleMask


class EncodedSplit(NamedTuple):
    """A training split as ids.

    Attributes:
        tokenizers: The tokenizers, with the vocabularies that were fitted to the split.
        is_kept: Whether each example is trained on.
        sources: The sources of the kept examples.
        targets: Their targets.
        train_hashes: Their sorted hashes, as a run stores them.
    """

    tokenizers: TokenizerPair
    is_kept: ExampleMask
    sources: Paddable
    targets: Sequences
    train_hashes: Hashes

    @property
    def example_count(self) -> int:
        return len(self.is_kept)

    def to_entry(self) -> Entry | None:
        if not isinstance(self.sources, Sequences):  # Media features have their own cache.
            return None
        tokenizers = self.tokenizers
        arrays = {
            "is_kept": self.is_kept,
            "sources": self.sources.steps,
            "source_lengths": self.sources.lengths,
            "targets": self.targets.steps,
            "target_lengths": self.targets.lengths,
            "train_hashes": self.train_hashes,
        }
        fields = {"tokenizers": (tokenizers.source, tokenizers.target, tokenizers.use_copy)}
        return Entry(fields, arrays)

    @classmethod
    def from_entry(cls, entry: Entry) -> Self:
        tokenizers = msgspec.convert(entry.fields["tokenizers"], tuple[Tokenizer, Tokenizer, bool])
        arrays = entry.arrays
        return cls(
            tokenizers=TokenizerPair(*tokenizers),
            is_kept=arrays["is_kept"],
            sources=Sequences(arrays["sources"], arrays["source_lengths"]),
            targets=Sequences(arrays["targets"], arrays["target_lengths"]),
            train_hashes=arrays["train_hashes"],
        )
