"""Statistics of the training data, from which an experiment can choose its model."""

import math
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, Self

from rapidfuzz.distance import LCSseq, Levenshtein, Postfix, Prefix

from seq2seq_jax.data.examples import Example

_SAMPLE_SIZE = 5_000
# The string metrics take quadratic time, so texts are truncated.
_MAX_TEXT_LENGTH = 500

# `respelled` requires a mean edit distance below this, and shared prefixes and suffixes whose total
# lengths are within this ratio.
_MAX_RESPELLING_DISTANCE = 2.5
_MAX_RESPELLING_AFFIX_RATIO = 3
# `in_order` requires this much overlap, and this much more than with reversed targets.
_MIN_OVERLAP = 0.5
_MIN_OVERLAP_ABOVE_CHANCE = 0.25


class DataProfile(NamedTuple):
    """Statistics of the training data, which an experiment's `choose` and `members` receive.

    All but `examples` are measured on at most 5,000 pairs, lowercased and truncated to 500
    characters.

    Attributes:
        examples: The number of training examples.
        length: The characters in the longest source or target. For time series, the number of
            columns.
        kept: The fraction of target characters in the longest common subsequence with the source.
        kept_backwards: The same with each target reversed, which is the chance level of `kept`.
        suffixing: Whether sources and targets share longer prefixes than suffixes.
        unchanged: The fraction of pairs whose target equals the source.
        respelled: Whether the other pairs differ by one or two letters, and not mostly at one end.
        growth: The ratio of target characters to source characters. In a source, an accent counts
            as a character.
        what: The unit of `examples`, such as "files", "lines", or "pairs" of words. It is empty for
            pairs of character strings, and only those have the statistics from `kept` on.
        mixed_case: Whether the source of a capitalized target is capitalized only in some pairs.
            Unlike the other statistics, it is measured before lowercasing.
    """

    examples: int
    length: int = 0
    kept: float = 0.0
    kept_backwards: float = 0.0
    suffixing: bool = False
    unchanged: float = 0.0
    respelled: bool = False
    growth: float = 0.0
    what: str = ""
    mixed_case: bool = False

    @classmethod
    def from_pairs(cls, pairs: Sequence[Example]) -> Self:
        """Measures an evenly spaced sample of `pairs`, which must not be empty."""
        stride = math.ceil(len(pairs) / _SAMPLE_SIZE)
        sample = [
            (example.text.lower()[:_MAX_TEXT_LENGTH], example.target.lower()[:_MAX_TEXT_LENGTH])
            for example in pairs[::stride]
        ]
        source_size = sum(len(unicodedata.normalize("NFD", source)) for source, _ in sample)
        target_size = max(sum(len(target) for _, target in sample), 1)
        overlap = sum(LCSseq.similarity(source, target) for source, target in sample)
        reversed_overlap = sum(LCSseq.similarity(source, target[::-1]) for source, target in sample)

        changed_pairs = [(source, target) for source, target in sample if source != target]
        prefix_size = sum(Prefix.similarity(source, target) for source, target in changed_pairs)
        suffix_size = sum(Postfix.similarity(source, target) for source, target in changed_pairs)
        edit_count = sum(Levenshtein.distance(source, target) for source, target in changed_pairs)
        has_few_edits = edit_count < _MAX_RESPELLING_DISTANCE * len(changed_pairs)
        smaller_affix, larger_affix = sorted([prefix_size, suffix_size])
        has_balanced_edits = larger_affix < _MAX_RESPELLING_AFFIX_RATIO * smaller_affix
        source_cases = {
            example.text[:1].isupper()
            for example in pairs[::stride]
            if example.target[:1].isupper()
        }
        return cls(
            examples=len(pairs),
            length=max(max(len(source), len(target)) for source, target in sample),
            kept=overlap / target_size,
            kept_backwards=reversed_overlap / target_size,
            suffixing=prefix_size > suffix_size,
            unchanged=(len(sample) - len(changed_pairs)) / len(sample),
            respelled=has_few_edits and has_balanced_edits,
            growth=target_size / max(source_size, 1),
            mixed_case=len(source_cases) == 2,
        )

    @property
    def in_order(self) -> bool:
        """Whether the targets look like monotonic edits of their sources."""
        overlap_above_chance = self.kept - self.kept_backwards
        return self.kept >= _MIN_OVERLAP and overlap_above_chance >= _MIN_OVERLAP_ABOVE_CHANCE

    def __str__(self) -> str:
        if self.what:
            return f"{self.examples:,} {self.what}"
        description = f"{self.examples:,} pairs of up to {self.length} characters"
        if self.in_order:
            description += (
                f", whose targets are {self.kept:.0%} their sources' characters, in order"
            )
        return description
