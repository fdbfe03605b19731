"""Normalizes speech transcripts for scoring, as in Radford et al. (2023, appendix C)."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Literal

import regex

from seq2seq_jax.data.segmentation import UNSPACED_CHARACTER
from seq2seq_jax.data.tokenizer_runtime import split_words
from seq2seq_jax.errors import require_extra
from seq2seq_jax.metrics.statistics import SymbolSplitter

NormalizerName = Literal["basic", "english"]

# Words that are frequent in English and rare in other languages.
ENGLISH_FUNCTION_WORDS = frozenset(
    {"the", "and", "of", "that", "with", "you", "your", "this", "it", "they", "she", "his", "what"}
    | {"there", "from", "were", "would", "have", "not", "be", "but", "which", "their", "been"}
)
ENGLISH_NUMBER_WORDS = frozenset(
    {"zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"}
    | {"eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"}
    | {"nineteen", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"}
    | {"hundred", "thousand", "million"}
)
MIN_WORD_FRACTION = 0.05

_UNSPACED_CHARACTER = (
    f"(?:{UNSPACED_CHARACTER}|ー)"  # The long vowel mark of kana belongs to no script.
)
_UNSPACED_SPLIT = regex.compile(f"({_UNSPACED_CHARACTER})")
_UNSPACED_GAP = regex.compile(f"(?<={_UNSPACED_CHARACTER}) | (?={_UNSPACED_CHARACTER})")
_FORMAT_CHARACTER = regex.compile(r"\p{Cf}")  # Such as a zero-width space or a direction mark.


@dataclasses.dataclass(frozen=True)
class TranscriptSplitter:
    """A `SymbolSplitter` that normalizes a transcript first.

    Attributes:
        unit: What a call returns: normalized characters, normalized words, or tokens as written.
        normalizer: None until `choose_normalizer` has chosen one. None acts as "basic".
    """

    unit: Literal["char", "word", "verbatim"]
    normalizer: NormalizerName | None = None

    def __call__(self, text: str) -> list[str]:
        if self.unit == "verbatim":
            return split_words(text)
        if self.unit == "word":
            return self.split_words(text)
        return list(_UNSPACED_GAP.sub("", self.normalize(text)))

    def split_words(self, text: str) -> list[str]:
        """Returns the normalized words, with one for each character of a script without spaces."""
        return str(_UNSPACED_SPLIT.sub(r" \1 ", self.normalize(text))).split()

    def normalize(self, text: str) -> str:
        """Returns the text in lowercase, without punctuation, and with single spaces."""
        return _normalize_text(text, self.normalizer or "basic")


def choose_normalizer(
    splitter: SymbolSplitter, outputs: Sequence[str], references: Sequence[Sequence[str]]
) -> SymbolSplitter:
    """Returns `splitter` with its normalizer chosen, if it is a `TranscriptSplitter` without one.

    The choice depends only on the texts, so every command reports the same error rate for them.

    Args:
        splitter: How the run splits a text.
        outputs: The outputs to be scored.
        references: The references of each output.
    """
    if not isinstance(splitter, TranscriptSplitter) or splitter.normalizer:
        return splitter
    reference_texts = list(itertools.chain.from_iterable(references))
    is_english = _is_frequent(ENGLISH_FUNCTION_WORDS.__contains__, reference_texts)
    # The English normalizer turns "one two three" into the single word "123". Corpora of digits
    # and commands are scored word by word, unless the other side often has numerals to match.
    for spelled_texts, other_texts in ((reference_texts, outputs), (outputs, reference_texts)):
        if _is_frequent(_has_digit, other_texts):
            is_english |= _is_frequent(ENGLISH_NUMBER_WORDS.__contains__, spelled_texts)
    return dataclasses.replace(splitter, normalizer="english" if is_english else "basic")


def _has_digit(word: str) -> bool:
    return re.search(r"\d", word) is not None


def _is_frequent(predicate: Callable[[str], bool], texts: Sequence[str]) -> bool:
    """Returns whether `predicate` holds for over `MIN_WORD_FRACTION` of the words of `texts`."""
    split_words = TranscriptSplitter("word").split_words
    tokens = [token for text in texts for token in split_words(text)]
    return sum(map(predicate, tokens)) > MIN_WORD_FRACTION * len(tokens)


@functools.lru_cache(maxsize=2**16)
def _normalize_text(text: str, normalizer: NormalizerName) -> str:
    text = _FORMAT_CHARACTER.sub("", text).replace("’", "'")
    return " ".join(_load_normalizer(normalizer)(text).split())


@functools.cache
def _load_normalizer(name: NormalizerName) -> Callable[[str], str]:
    with require_extra("whisper-normalizer"):
        from whisper_normalizer.basic import BasicTextNormalizer
        from whisper_normalizer.english import EnglishTextNormalizer

    if name == "english":
        return EnglishTextNormalizer(compat="whisper")
    # By default it would delete the vowel signs of Indic scripts and Thai, and split their words.
    return BasicTextNormalizer(preserve_marks=True)
