"""Finds the sentences of a text with sentencex, in linear time and for any source language."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator

# sentencex takes quadratic time on Chinese, so it reads this many characters at a time.
_WINDOW_LENGTH = 2_000
# A boundary this near the end of a window is decided by the next one, which sees what follows.
_WINDOW_OVERLAP = 200
_CYRILLIC = re.compile("[\u0400-\u04ff]")
# An enumerator after a sentence, or a German ordinal, as in "am 3. Mai".
_ORDINAL_NUMBER = re.compile(
    r"(?:[.!?]|\b(?:[ai]m|vom|zu[mr]|beim|de[mnrs]|die|das)) \d{1,2}\. +$", re.IGNORECASE
)
_OPENING_QUOTES = re.compile("[“„«‘「『（(\\[]|(?<!\\S)[\"']")
_CONTEXT_LENGTH = 12


@dataclasses.dataclass
class SentenceSplitter:
    """Splits texts into sentences, depending on their length, and records what it did.

    Attributes:
        is_long: Whether a text is too long for the model.
        split_long: Whether to split long texts.
        split_short: Whether to split the other texts too.
        has_split: Whether it has split a text.
        has_kept_together: Whether it has left a short text of several sentences in one piece.
    """

    is_long: Callable[[str], bool]
    split_long: bool
    split_short: bool
    has_split: bool = False
    has_kept_together: bool = False

    def find_spans(self, text: str) -> list[tuple[int, int]]:
        """Returns the start and end of each part of `text` to translate separately."""
        spans = find_sentences(text, self.is_long) if self.split_long else []
        if len(spans) > 1 and (self.split_short or self.is_long(text)):
            self.has_split = True
            return spans
        self.has_kept_together |= len(spans) > 1
        return [(0, len(text))]


def find_sentences(text: str, is_long: Callable[[str], bool]) -> list[tuple[int, int]]:
    """Returns the start and end of each sentence of `text`. Together they cover it.

    Args:
        text: One line.
        is_long: Whether a text is too long for the model. sentencex keeps a quotation or a
            parenthesis in one piece, so one that is too long is split again without its marks.
    """
    spans: list[tuple[int, int]] = []
    for start, end in itertools.pairwise([0, *_find_boundaries(text), len(text)]):
        sentence = text[start:end]
        unquoted_sentence = _OPENING_QUOTES.sub("_", sentence).replace('"', "”")
        inner_offsets = [] if unquoted_sentence == sentence else _find_boundaries(unquoted_sentence)
        if inner_offsets and not is_long(sentence):
            inner_offsets = []
        spans += itertools.pairwise([start, *(start + offset for offset in inner_offsets), end])
    return spans


def _find_boundaries(text: str) -> list[int]:
    """Returns the offset at which each sentence after the first starts."""
    is_cased = text != text.lower()
    offsets = _list_candidate_boundaries(text)
    return [offset for offset in offsets if _is_boundary(text, offset, is_cased)]


def _list_candidate_boundaries(text: str) -> Iterator[int]:
    import sentencex

    start = 0
    while True:
        window = text[start : start + _WINDOW_LENGTH]
        is_last_window = start + len(window) == len(text)
        limit = len(window) if is_last_window else len(window) - _WINDOW_OVERLAP
        # A run does not record its source language. The English rules know every script's
        # punctuation, and have the most abbreviations.
        language = "ru" if _CYRILLIC.search(window) else "en"
        window = window.encode(errors="replace").decode()  # sentencex rejects lone surrogates.
        boundaries = sentencex.get_sentence_boundaries(language, window)
        ends = [boundary["end_index"] for boundary in boundaries if boundary["end_index"] < limit]
        yield from (start + end for end in ends if end)
        if is_last_window:
            return
        start += max(ends, default=0) or limit - _WINDOW_OVERLAP


def _is_boundary(text: str, offset: int, is_cased: bool) -> bool:
    """Rejects the boundaries that English rules find after other languages' abbreviations."""
    context = text[max(offset - _CONTEXT_LENGTH, 0) : offset]
    if context[-1].isascii() and context[-1] != " ":  # As in "System.Out".
        return not text[offset].isascii()
    if _ORDINAL_NUMBER.search(context):
        return False
    is_tokenized = context.rstrip()[-2:-1] == " "
    return not (is_cased and text[offset].islower() and not is_tokenized)
