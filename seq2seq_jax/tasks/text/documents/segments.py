"""Divides a parsed line into the segments to translate, and joins their translations."""

import bisect
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from seq2seq_jax.tasks.text.documents.markup import (
    CJK_RANGES,
    PLACEHOLDER_MASK,
    Markup,
    ParsedLine,
)

_CJK_CHARACTER = re.compile(f"[{CJK_RANGES}]")


class Separator(NamedTuple):
    """The untranslated text between two segments.

    Attributes:
        spaced: With the source's spaces or, if it has none between two sentences, with one.
        unspaced: For Chinese or Japanese output.
    """

    spaced: str
    unspaced: str


class SegmentedLine(NamedTuple):
    """A line as `opening`, then `segments` with `separators` between them, then `closing`.

    Each segment has its own offsets and tag indices, and no outer spaces.
    """

    opening: str
    segments: list[ParsedLine]
    separators: list[Separator]
    closing: str

    def join(self, translations: Sequence[str]) -> str:
        """Returns the line with `translations` in place of its segments."""
        parts = [self.opening, translations[0]]
        pairs = itertools.pairwise(translations)
        for separator, (previous, following) in zip(self.separators, pairs, strict=True):
            is_unspaced = _CJK_CHARACTER.match(previous[-1:]) or (
                _CJK_CHARACTER.search(previous) and _CJK_CHARACTER.search(following)
            )
            parts += [separator.unspaced if is_unspaced else separator.spaced, following]
        return "".join([*parts, self.closing])


def segment_line(
    line: ParsedLine, find_spans: Callable[[str], Iterable[tuple[int, int]]]
) -> SegmentedLine:
    """Divides `line` at its block tags, and each block by `find_spans`.

    A span without a letter or digit outside its placeholders is not a segment, and so is copied.
    If no span is left, the line ends with an empty segment.
    """
    index = _MarkupIndex(line)
    block_offsets = [tag.offset for tag in line.tags if tag.kind == "block"]
    segments = []
    gaps = []
    position = 0
    tag_position = 0
    for block_start, block_end in itertools.pairwise([0, *block_offsets, len(line.text)]):
        for start, end in find_spans(line.text[block_start:block_end]):
            text = line.text[block_start + start : block_start + end]
            start += block_start + len(text) - len(text.lstrip())
            end = start + len(text.strip())
            mask_length = len(PLACEHOLDER_MASK) * len(index.get_placeholders(start, end))
            if sum(map(str.isalnum, text)) <= mask_length:
                continue
            first_tag, last_tag = index.find_inner_tags(start, end)
            gaps.append(index.list_pieces(position, start, line.tags[tag_position:first_tag]))
            segments.append(index.slice_line(start, end, first_tag, last_tag))
            position = end
            tag_position = last_tag
    gaps.append(index.list_pieces(position, len(line.text), line.tags[tag_position:]))
    if not segments:
        return SegmentedLine(_join_pieces(gaps[0]), [ParsedLine("", [], [])], [], "")
    separators = [_make_separator(gap) for gap in gaps[1:-1]]
    return SegmentedLine(_join_pieces(gaps[0]), segments, separators, _join_pieces(gaps[-1]))


class _MarkupIndex:
    """Finds the markup of a line by offset."""

    def __init__(self, line: ParsedLine) -> None:
        self._line = line
        self._placeholder_offsets = [placeholder.offset for placeholder in line.placeholders]
        self._tag_offsets = [tag.offset for tag in line.tags]

    def get_placeholders(self, start: int, end: int) -> list[Markup]:
        first = bisect.bisect_left(self._placeholder_offsets, start)
        last = bisect.bisect_left(self._placeholder_offsets, end)
        return self._line.placeholders[first:last]

    def find_inner_tags(self, start: int, end: int) -> tuple[int, int]:
        """Returns the index range of the tags inside a span, and of their partners at its ends."""
        tags = self._line.tags
        first = bisect.bisect_right(self._tag_offsets, start)
        last = bisect.bisect_left(self._tag_offsets, end)
        for tag in tags[first:last]:
            if tag.partner is not None and start <= tags[tag.partner].offset <= end:
                first = min(first, tag.partner)
                last = max(last, tag.partner + 1)
        return first, last

    def slice_line(self, start: int, end: int, first_tag: int, last_tag: int) -> ParsedLine:
        """Returns a span as a line. A tag whose partner is outside the span becomes unpaired."""
        placeholders = [
            dataclasses.replace(placeholder, offset=placeholder.offset - start)
            for placeholder in self.get_placeholders(start, end)
        ]
        tags = []
        for tag in self._line.tags[first_tag:last_tag]:
            partner = None
            if tag.partner is not None and first_tag <= tag.partner < last_tag:
                partner = tag.partner - first_tag
            tags.append(dataclasses.replace(tag, offset=tag.offset - start, partner=partner))
        return ParsedLine(self._line.text[start:end], placeholders, tags)

    def list_pieces(self, start: int, end: int, tags: list[Markup]) -> list[str | Markup]:
        """Returns the texts, placeholders and `tags` of a span, in order."""
        pieces: list[str | Markup] = []
        position = start
        # The sort is stable, so a tag precedes a placeholder at the same offset.
        for markup in sorted(tags + self.get_placeholders(start, end), key=attrgetter("offset")):
            pieces += [self._line.text[position : markup.offset], markup]
            position = markup.offset
            if markup.kind == "placeholder":
                position += len(PLACEHOLDER_MASK)
        return [*pieces, self._line.text[position:end]]


def _join_pieces(pieces: Iterable[str | Markup]) -> str:
    return "".join(piece if isinstance(piece, str) else piece.text for piece in pieces)


def _make_separator(pieces: list[str | Markup]) -> Separator:
    text = _join_pieces(pieces)
    tags = [piece for piece in pieces if isinstance(piece, Markup)]
    untagged_text = "".join(piece for piece in pieces if isinstance(piece, str))
    if untagged_text.strip() or any(tag.kind in ("block", "placeholder") for tag in tags):
        return Separator(text, text)
    unspaced_text = _join_pieces(tags)
    if untagged_text:
        return Separator(text, unspaced_text)
    closing_tags = itertools.takewhile(lambda tag: tag.kind == "closing", tags)
    offset = len(_join_pieces(closing_tags))
    return Separator(f"{text[:offset]} {text[offset:]}", unspaced_text)
