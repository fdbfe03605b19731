"""Segments many texts into subwords at once, with the results of `Tokenizer.tokenize`.

No piece of a model from `train_sentencepiece` spans a space, and it normalizes nothing. So each
distinct word is segmented once, in one call to SentencePiece, and NumPy copies its pieces.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from seq2seq_jax.data.lengths import Lengths
from seq2seq_jax.data.sequences import Sequences
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_runtime import (
    BYTE_TOKEN_FORMAT,
    SPACE_MARKER,
    load_sentencepiece,
    strip_features,
)

# A word that is still to be segmented, or tokens that are final.
type _Span = str | tuple[str, ...]


class SegmentedTexts(NamedTuple):
    """The tokens of some texts.

    Attributes:
        types: Distinct tokens, not all of which need occur. The first is "", for `end_ids`.
        indices: Each text's subwords, features and `end_ids`, as indices into `types`.
        feature_counts: The number of features of each text.
        feature_tokens: The members of `types` that are features.
    """

    types: list[str]
    indices: Sequences
    feature_counts: Lengths
    feature_tokens: set[str]


def can_segment_by_word(tokenizer: Tokenizer) -> bool:
    """Returns whether `segment_texts` supports `tokenizer`."""
    if tokenizer.unit != "subword" or tokenizer.imported:
        return False
    processor = load_sentencepiece(tokenizer.pieces)
    # Otherwise, as in some saved runs, an unknown id would not say which character it stands for.
    has_byte_fallback = processor.is_byte(processor.piece_to_id(BYTE_TOKEN_FORMAT.format(0)))
    is_plain = tokenizer.end == "mark" and not (tokenizer.cut or tokenizer.backwards)
    return is_plain and bool(has_byte_fallback)


def segment_texts(tokenizer: Tokenizer, texts: Iterable[str]) -> SegmentedTexts:
    """Tokenizes `texts`, each of which may have features after a tab."""
    span_indices: dict[_Span, int] = defaultdict(itertools.count().__next__)
    feature_counts = []
    all_feature_tokens: set[str] = set()

    def index_spans(text: str) -> list[int]:
        feature_tokens = tokenizer.tokenize_features(text)
        feature_counts.append(len(feature_tokens))
        all_feature_tokens.update(feature_tokens)
        text_spans = map(span_indices.__getitem__, _split_spans(tokenizer, text))
        return [*text_spans, span_indices[(*feature_tokens, "")]]

    spans = Sequences.from_ids(map(index_spans, texts))
    types, span_tokens = _segment_spans(tokenizer, list(span_indices))
    tokens = span_tokens.take(spans.steps)
    indices = Sequences(tokens.steps, np.add.reduceat(tokens.lengths, spans.starts))
    return SegmentedTexts(types, indices, np.array(feature_counts), all_feature_tokens)


def _split_spans(tokenizer: Tokenizer, text: str) -> Iterable[_Span]:
    """Returns the spans of `text` without its features."""
    line = strip_features(text)
    if not line:
        return []
    if tokenizer.prefix:
        line = f"{tokenizer.prefix} {line}"
    if SPACE_MARKER in line or line.startswith(">>"):  # An escape, or a language code, applies.
        return [tuple(tokenizer.tokenize_text(text))]
    return (line.lower() if tokenizer.lowercase else line).split(" ")


def _segment_spans(tokenizer: Tokenizer, spans: list[_Span]) -> tuple[list[str], Sequences]:
    """Returns the types, and the tokens of each span as indices into them."""
    processor = load_sentencepiece(tokenizer.pieces)
    # The index of a piece is its id in the model plus one.
    pieces = processor.id_to_piece(list(range(len(processor))))
    type_indices: dict[str, int] = defaultdict(itertools.count(len(pieces) + 1).__next__)
    type_indices.update(zip(["", *pieces], itertools.count()))

    words = [span if isinstance(span, str) else "" for span in spans]
    rows = processor.encode(words, num_threads=1)
    for index in [index for index, word in enumerate(words) if not word]:
        # An empty word lies between two spaces, or between a space and an end of the text.
        tokens = spans[index] or (SPACE_MARKER,)
        rows[index] = [type_indices[token] - 1 for token in tokens]
    piece_ids = Sequences.from_ids(rows)
    return list(type_indices), Sequences(piece_ids.steps + 1, piece_ids.lengths)
