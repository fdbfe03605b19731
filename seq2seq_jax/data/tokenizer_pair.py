"""Converts many examples at once to the id arrays that a model reads.

Each text is tokenized once. Its length, the vocabulary and its ids are all derived from the result.
"""

import array
import copy
import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from seq2seq_jax.data import disk_sequence
from seq2seq_jax.data.disk_array import ArrayWriter, iterate_slices
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.lengths import Lengths
from seq2seq_jax.data.media.features import FeatureStore, MediaReader
from seq2seq_jax.data.sequences import Indices, Paddable, Sequences
from seq2seq_jax.data.subword_batches import can_segment_by_word, segment_texts
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_runtime import TextCodec
from seq2seq_jax.marks import END

SourceTokenizer = Tokenizer | MediaReader

_END_INDEX = 0


class TokenizedTexts(NamedTuple):
    """Tokenized texts that do not depend on a vocabulary yet.

    Attributes:
        types: The distinct tokens. Index 0 stands for the tokenizer's `end_ids`.
        indices: The tokens of each text as indices into `types`.
        lengths: The number of tokens in each text, including features and excluding `end_ids`.
        text_lengths: The same, excluding features.
        feature_tokens: The members of `types` that are features.
        max_length: The tokenizer's limit on `lengths`.
    """

    types: list[str]
    indices: Sequences
    lengths: Lengths
    text_lengths: Lengths
    feature_tokens: set[str]
    max_length: int

    @classmethod
    def from_texts(cls, tokenizer: Tokenizer, texts: Iterable[str]) -> Self:
        """Tokenizes `texts`, each of which may have features after a tab."""
        type_indices = _create_type_indices()
        text_lengths = array.array("i")
        all_feature_tokens: set[str] = set()
        end_indices = [_END_INDEX] * len(tokenizer.end_ids)

        def index_tokens(text: str) -> list[int]:
            tokens = tokenizer.tokenize_text(text)
            feature_tokens = tokenizer.tokenize_features(text)
            text_lengths.append(len(tokens))
            all_feature_tokens.update(feature_tokens)
            return [*map(type_indices.__getitem__, tokens + feature_tokens), *end_indices]

        indices = Sequences.from_ids(map(index_tokens, texts))
        return cls(
            types=["", *type_indices],
            indices=indices,
            lengths=(indices.lengths - len(end_indices)).astype(np.int32),
            text_lengths=np.asarray(text_lengths),
            feature_tokens=all_feature_tokens,
            max_length=tokenizer.max_length,
        )

    @classmethod
    def from_chunk(cls, tokenizer: Tokenizer, texts: Iterable[str]) -> Self:
        """Returns the same tokens as `from_texts`, and is faster on thousands of texts."""
        if not can_segment_by_word(tokenizer):
            return cls.from_texts(tokenizer, texts)
        types, indices, feature_counts, feature_tokens = segment_texts(tokenizer, texts)
        lengths = indices.lengths - len(tokenizer.end_ids)
        text_lengths = lengths - feature_counts
        return cls(types, indices, lengths, text_lengths, feature_tokens, tokenizer.max_length)

    def take(self, rows: Indices) -> Self:
        """Returns the texts at `rows`."""
        return self._replace(
            indices=self.indices.take(rows),
            lengths=self.lengths[rows],
            text_lengths=self.text_lengths[rows],
        )

    def encode(self, tokenizer: Tokenizer) -> Sequences:
        """Returns each text's ids in the vocabulary of `tokenizer`, followed by its `end_ids`."""
        end_id = tokenizer.end_ids[0] if tokenizer.end_ids else 0
        type_ids = np.array([end_id, *tokenizer.numbered(self.types[1:])], np.int32)
        writer = ArrayWriter(np.int32)
        for indices in iterate_slices(self.indices.steps):
            writer.append(type_ids[indices])
        ids = copy.copy(self.indices)  # Shares the arrays of lengths and starts.
        ids.steps = writer.finish()
        return ids

    def count_tokens(self) -> Counter[str]:
        """Returns the frequency of each token that occurs."""
        counts = np.zeros(len(self.types), int)
        for indices in iterate_slices(self.indices.steps):
            np.add.at(counts, indices, 1)
        token_counts = zip(self.types[1:], counts[1:].tolist(), strict=True)
        return Counter({token: count for token, count in token_counts if count})

    def iterate_tokens(self) -> Iterator[list[str]]:
        """Yields the tokens of each text, without its features."""
        for start, length in zip(self.indices.starts, self.text_lengths, strict=True):
            indices = self.indices.steps[start : start + length].tolist()
            yield [self.types[index] for index in indices]


class _TextsBuilder:
    """Concatenates the `TokenizedTexts` of chunks, with the tokens on disk if there are many."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._type_indices = _create_type_indices()
        self._indices = ArrayWriter(np.int32)
        self._lengths = ArrayWriter(np.int32)
        self._text_lengths = ArrayWriter(np.int32)
        self._feature_tokens: set[str] = set()

    def append(self, texts: TokenizedTexts) -> None:
        new_indices = np.array([_END_INDEX, *map(self._type_indices.__getitem__, texts.types[1:])])
        self._indices.append(new_indices[texts.indices.steps])
        self._lengths.append(texts.lengths)
        self._text_lengths.append(texts.text_lengths)
        self._feature_tokens |= texts.feature_tokens

    def finish(self) -> TokenizedTexts:
        lengths = self._lengths.finish()
        lengths_with_end = lengths.astype(np.int64) + len(self._tokenizer.end_ids)
        return TokenizedTexts(
            types=["", *self._type_indices],
            indices=Sequences(self._indices.finish(), lengths_with_end),
            lengths=lengths,
            text_lengths=self._text_lengths.finish(),
            feature_tokens=self._feature_tokens,
            max_length=self._tokenizer.max_length,
        )


def _create_type_indices() -> dict[str, int]:
    """Returns a mapping that gives each new token the next index."""
    return defaultdict(itertools.count(_END_INDEX + 1).__next__)


def _tokenize_chunk(
    source: Tokenizer, target: Tokenizer, examples: Sequence[Example]
) -> tuple[TokenizedTexts, TokenizedTexts]:
    return (
        TokenizedTexts.from_chunk(source, (example.source for example in examples)),
        TokenizedTexts.from_chunk(target, (example.target for example in examples)),
    )


def _tokenize_in_chunks(
    source: Tokenizer, target: Tokenizer, examples: Sequence[Example]
) -> TokenizedExamples:
    """Tokenizes a large split on all cores, in bounded memory."""
    source_builder = _TextsBuilder(source)
    target_builder = _TextsBuilder(target)
    # These copies have no loaded subword model, which may not be picklable.
    tokenize_chunk = functools.partial(
        _tokenize_chunk, dataclasses.replace(source), dataclasses.replace(target)
    )
    with tqdm(
        desc="tokenizing", total=len(examples), unit=" pairs", leave=False, disable=None, delay=2
    ) as progress_bar:
        for source_texts, target_texts in disk_sequence.map_chunks(tokenize_chunk, examples):
            source_builder.append(source_texts)
            target_builder.append(target_texts)
            progress_bar.update(len(source_texts.lengths))
    return TokenizedExamples(examples, source_builder.finish(), target_builder.finish())


class TokenizedExamples(NamedTuple):
    """Examples with their tokenized sources and targets.

    Attributes:
        pairs: The examples.
        source: Their tokenized sources or, for audio and images, their features on disk.
        target: Their tokenized targets.
    """

    pairs: Sequence[Example]
    source: TokenizedTexts | FeatureStore
    target: TokenizedTexts

    def take(self, rows: Indices) -> TokenizedExamples:
        """Returns the examples at `rows`."""
        # Random access to a `DiskSequence` is slow.
        pairs = self.pairs if isinstance(self.pairs, list) else list(self.pairs)
        return TokenizedExamples(
            [pairs[row] for row in rows], self.source.take(rows), self.target.take(rows)
        )


@dataclasses.dataclass(frozen=True)
class TokenizerPair:
    """A model's source and target tokenizers.

    A `query` is an example whose target is the forced prefix of the output.

    Attributes:
        source: The source tokenizer or, for audio and images, the reader of their files.
        target: The target tokenizer.
        use_copy: Whether ids are those of a `CopyHead`, which can also output source positions.
    """

    source: SourceTokenizer
    target: Tokenizer
    use_copy: bool = False

    def tokenize(self, pairs: Sequence[Example]) -> TokenizedExamples:
        """Tokenizes both sides of `pairs`. The tokenizers need no vocabulary yet."""
        if isinstance(self.source, Tokenizer) and len(pairs) > disk_sequence.CHUNK_SIZE:
            return _tokenize_in_chunks(self.source, self.target, pairs)
        sources = (example.source for example in pairs)
        source: TokenizedTexts | FeatureStore
        if isinstance(self.source, MediaReader):
            source = FeatureStore.from_paths(self.source, sources)
        else:
            source = TokenizedTexts.from_texts(self.source, sources)
        target = TokenizedTexts.from_texts(self.target, (example.target for example in pairs))
        return TokenizedExamples(pairs, source, target)

    def encode_sources(self, examples: TokenizedExamples) -> Paddable:
        """Returns the source ids or features. With `use_copy`, each step is (id, copy id)."""
        if isinstance(examples.source, FeatureStore):
            return examples.source
        assert isinstance(self.source, Tokenizer)
        ids = examples.source.encode(self.source)
        if self.source.imported and not ids.lengths.all():
            # This tokenizer appends no EOS, and an empty row would count as padding.
            rows = map(self.source.numbered, examples.source.iterate_tokens())
            return Sequences.from_ids(row or [END] for row in rows)
        if not self.use_copy:
            return ids
        copyable_rows = self._iterate_copyable_tokens(examples)
        copy_ids = Sequences.from_ids(
            map(self._codec.encode_copy_ids, copyable_rows, ids.lengths, strict=True)
        )
        return Sequences(np.stack([ids.steps, copy_ids.steps], axis=1), ids.lengths)

    def encode_targets(self, examples: TokenizedExamples) -> Sequences:
        """Returns the target ids, each followed by the target tokenizer's `end_ids`."""
        if not self.use_copy:
            return examples.target.encode(self.target)
        copyable_rows = self._iterate_copyable_tokens(examples)
        target_rows = examples.target.iterate_tokens()
        rows = map(self._codec.encode_with_copies, copyable_rows, target_rows, strict=True)
        return Sequences.from_ids(row + self.target.end_ids for row in rows)

    def encode_prefix(self, query: Example) -> list[int]:
        """Returns the output ids of the query's prefix."""
        return self._codec.encode_prefix(query.source, query.target)

    def decode_tokens(
        self,
        query: Example,
        ids: Sequence[int],
        unknown_token: str,
        attention: Float[np.ndarray, "output source"] | None = None,
    ) -> list[str]:
        """Converts the output `ids` for `query` to tokens, as `TextCodec.decode_tokens` does."""
        return self._codec.decode_tokens(
            query.source, ids, unknown_token, attention, prefix=query.target
        )

    def detokenize(self, query: Example, tokens: list[str]) -> str:
        """Returns the text of the output `tokens`, with any trailing padding of the source."""
        return self._codec.detokenize(query.source, tokens)

    @functools.cached_property
    def _codec(self) -> TextCodec:
        source = self.source if isinstance(self.source, Tokenizer) else None
        return TextCodec(source, self.target, self.use_copy)

    def _iterate_copyable_tokens(self, examples: TokenizedExamples) -> Iterator[list[str]]:
        is_same_tokenization = self._codec.copy_tokenizer is self.source
        if is_same_tokenization and isinstance(examples.source, TokenizedTexts):
            return examples.source.iterate_tokens()
        return (self._codec.tokenize_copyable(example.source) for example in examples.pairs)
