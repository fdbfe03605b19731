"""Error analysis: aligns each incorrect output with its nearest reference."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Hamming, Levenshtein

from seq2seq_jax.metrics.example_results import ScoredExample
from seq2seq_jax.metrics.sequence import encode_symbols
from seq2seq_jax.metrics.statistics import SymbolSplitter


class AlignedSymbol(NamedTuple):
    """A symbol of a text, with the whitespace before it and whether an edit changes it."""

    leading_space: str
    symbol: str
    is_error: bool


class Confusion(NamedTuple):
    """One edit. `expected` is "" for an insertion, and `actual` is "" for a deletion."""

    expected: str
    actual: str


class AlignedError(NamedTuple):
    """An output aligned with a reference, and the edits that turn the reference into the output."""

    source: str
    reference: list[AlignedSymbol]
    output: list[AlignedSymbol]
    confusions: list[Confusion]

    @property
    def edit_count(self) -> int:
        return len(self.confusions)

    @property
    def error_rate(self) -> float:
        """The number of edits per reference symbol."""
        return self.edit_count / max(len(self.reference), 1)


def rank_errors(
    examples: Iterable[ScoredExample], split_symbols: SymbolSplitter, by_position: bool
) -> list[AlignedError]:
    """Returns the incorrect outputs, by descending error rate and then by descending edit count.

    Args:
        examples: The outputs with their references.
        split_symbols: Splits a text into the symbols to align.
        by_position: Whether to compare symbols position by position, as for tags, instead of by
            minimum edit distance.
    """
    errors = []
    for example in examples:
        alignments = [
            _align_output(example, reference, split_symbols, by_position)
            for reference in example.references
        ]
        nearest = min(alignments, key=lambda error: (error.edit_count, error.error_rate))
        if nearest.confusions:
            errors.append(nearest)
    return sorted(errors, key=lambda error: (error.error_rate, error.edit_count), reverse=True)


def count_confusions(errors: Iterable[AlignedError], max_count: int) -> list[tuple[Confusion, int]]:
    """Returns the `max_count` most frequent confusions, each with its frequency."""
    frequencies = Counter(confusion for error in errors for confusion in error.confusions)
    return frequencies.most_common(max_count)


def _align_output(
    example: ScoredExample, reference: str, split_symbols: SymbolSplitter, by_position: bool
) -> AlignedError:
    reference_symbols = split_symbols(reference)
    output_symbols = split_symbols(example.output)
    reference_ids, output_ids = encode_symbols([reference_symbols, output_symbols])
    distance = Hamming if by_position else Levenshtein

    confusions = []
    reference_errors = set()
    output_errors = set()
    for edit in distance.editops(reference_ids, output_ids):
        expected = ""
        actual = ""
        if edit.tag != "insert":
            expected = reference_symbols[edit.src_pos]
            reference_errors.add(edit.src_pos)
        if edit.tag != "delete":
            actual = output_symbols[edit.dest_pos]
            output_errors.add(edit.dest_pos)
        confusions.append(Confusion(expected, actual))

    return AlignedError(
        source=example.source,
        reference=_mark_errors(reference, reference_symbols, reference_errors),
        output=_mark_errors(example.output, output_symbols, output_errors),
        confusions=confusions,
    )


def _mark_errors(text: str, symbols: Sequence[str], error_indices: set[int]) -> list[AlignedSymbol]:
    aligned_symbols = []
    remaining_text = text
    for index, symbol in enumerate(symbols):
        leading_space, _, remaining_text = remaining_text.partition(symbol)
        aligned_symbols.append(AlignedSymbol(leading_space, symbol, index in error_indices))
    return aligned_symbols
