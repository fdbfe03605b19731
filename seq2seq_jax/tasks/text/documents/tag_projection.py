"""Puts a segment's tags into its translation, which the model made without them.

The text in each element is also translated alone. The element then encloses the span of the whole
translation that shares the most character trigrams with that, near the same relative position.
This needs no attention weights, so it works with every model, and in an export.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from seq2seq_jax.tasks.text.documents.markup import PLACEHOLDER_MASK, ParsedLine
from seq2seq_jax.tasks.text.documents.stand_ins import (
    Unit,
    compute_relative_positions,
    measure_unit,
    split_units,
)

# The weights of a span's penalties, relative to its F-score. They were chosen on Multi30k's dev.
_POSITION_WEIGHT = 0.3
_LENGTH_WEIGHT = 0.3
# Enclosing the right placeholders outweighs all else.
_PLACEHOLDER_WEIGHT = 10.0
# The furthest that a tag moves from its relative position, in units. It bounds the search.
_MAX_SHIFT = 60


@dataclasses.dataclass
class Element:
    """A span of the source, and the tags around it.

    Attributes:
        opening: The opening tag. If it is empty, the element began in an earlier segment.
        closing: The closing tag. If it is empty, the element continues into a later segment. It is
            None for a tag that encloses nothing, such as <img/>.
        start, end: The offsets of the span in the segment's text.
        children: The elements directly inside it.
    """

    opening: str
    closing: str | None
    start: int
    end: int
    children: list["Element"] = dataclasses.field(default_factory=list)


def build_elements(segment: ParsedLine) -> list[Element]:
    """Returns the outermost elements of `segment`."""
    root = Element("", "", 0, len(segment.text))
    stack = [(-1, root)]
    for index, tag in enumerate(segment.tags):
        _, parent = stack[-1]
        if tag.kind == "opening":
            parent.children.append(Element(tag.text, "", tag.offset, len(segment.text)))
            stack.append((index, parent.children[-1]))
        elif tag.kind != "closing":
            parent.children.append(Element(tag.text, None, tag.offset, tag.offset))
        elif tag.partner is None:
            parent.children = [Element("", tag.text, parent.start, tag.offset, parent.children)]
        else:
            while stack[-1][0] >= tag.partner:
                _, element = stack.pop()
                element.end = tag.offset
            element.closing = tag.text
    return root.children


def list_phrases(segment: ParsedLine) -> list[str]:
    """Returns the texts whose translations `insert_tags` needs."""
    phrases = []
    elements = build_elements(segment)
    while elements:
        element = elements.pop()
        elements += element.children
        phrases.append(_get_phrase(segment, element))
    return [phrase for phrase in phrases if any(map(str.isalpha, phrase))]


def insert_tags(
    units: Sequence[Unit], segment: ParsedLine, phrase_translations: Mapping[str, str]
) -> str:
    """Returns the text of `units` with the tags of `segment`, nested as they are in the source."""
    projector = _Projector(units, segment, phrase_translations)
    left_tags = [""] * (len(units) + 1)  # Those before the space that precedes each unit.
    right_tags = [""] * (len(units) + 1)
    for index, tag, is_left in projector.project(build_elements(segment), 0, len(units)):
        if is_left and not right_tags[index]:
            left_tags[index] += tag
        else:
            right_tags[index] += tag
    return "".join(
        left + unit.space + right + unit.text
        for left, right, unit in zip(left_tags, right_tags, [*units, Unit("", "")], strict=True)
    )


def _get_phrase(segment: ParsedLine, element: Element) -> str:
    """Returns the text in `element`, without its placeholders."""
    parts = []
    position = element.start
    for placeholder in segment.placeholders:
        if element.start <= placeholder.offset < element.end:
            parts.append(segment.text[position : placeholder.offset])
            position = placeholder.offset + len(PLACEHOLDER_MASK)
    return " ".join(" ".join([*parts, segment.text[position : element.end]]).split())


def _list_trigrams(word: str) -> list[str]:
    padded_word = f" {word.casefold()} "
    return [padded_word[index : index + 3] for index in range(len(padded_word) - 2)]


class _Projector:
    """Finds the span of a translation's `units` that corresponds to each element."""

    def __init__(
        self, units: Sequence[Unit], segment: ParsedLine, phrase_translations: Mapping[str, str]
    ) -> None:
        self._units = units
        self._segment = segment
        self._phrase_translations = phrase_translations
        self._positions = compute_relative_positions(units)
        self._offsets = list(itertools.accumulate(map(measure_unit, units), initial=0))

    def project(
        self, elements: Sequence[Element], start: int, end: int
    ) -> Iterator[tuple[int, str, bool]]:
        """Yields each tag of sibling `elements` in output order, between units `start` and `end`.

        Each comes with the index of the unit after it, and whether it attaches to the one before.
        """
        free_ranges = [(start, end)]
        spans = {}
        # Those that must reach an end of the range choose first, and empty ones last.
        priorities = [
            (element.closing is None, bool(element.opening), bool(element.closing))
            for element in elements
        ]
        for index in sorted(range(len(elements)), key=priorities.__getitem__):
            element = elements[index]
            range_index, first, last = self._choose_span(element, free_ranges)
            low, high = free_ranges[range_index]
            # Where an element continues into another segment, nothing can be beside it.
            left_ranges = [(low, first)] if element.opening else []
            right_ranges = [] if element.closing == "" else [(last, high)]
            free_ranges[range_index : range_index + 1] = left_ranges + right_ranges
            spans[index] = (first, last)

        for index in sorted(spans, key=lambda index: (spans[index], index)):
            element = elements[index]
            first, last = spans[index]
            if element.closing is None:
                yield first, *self._format_empty_tag(element, first)
                continue
            if element.opening:
                yield first, element.opening, False
            yield from self.project(element.children, first, last)
            yield last, element.closing, True

    def _format_empty_tag(self, element: Element, unit_index: int) -> tuple[str, bool]:
        """Returns the tag with the source's spacing, and whether it attaches to the left."""
        text = self._segment.text
        has_space_before = text[element.start - 1 : element.start] == " "
        has_space_after = text[element.start : element.start + 1] == " "
        if has_space_before and has_space_after and unit_index:
            return f" {element.opening}", True
        return element.opening, not has_space_before

    def _choose_span(
        self, element: Element, free_ranges: Sequence[tuple[int, int]]
    ) -> tuple[int, int, int]:
        """Returns the index of a free range, and the best span of units in it for `element`."""
        source_length = len(self._segment.text)
        expected_start = element.start / source_length
        expected_end = element.end / source_length
        is_empty = not self._segment.text[element.start : element.end].strip()
        matched_lengths, phrase_length = self._match_phrase(element)
        placeholder_scores = self._score_placeholders(element)

        def score_span(candidate: tuple[int, int, int]) -> float:
            _, first, last = candidate
            start_shift = self._positions[first] - expected_start
            end_shift = self._positions[last] - expected_end
            if first == last:
                return -abs(start_shift) if is_empty else -_PLACEHOLDER_WEIGHT - abs(start_shift)
            if is_empty:
                return -_PLACEHOLDER_WEIGHT
            matched_length = min(matched_lengths[last] - matched_lengths[first], phrase_length)
            span_length = self._offsets[last] - self._offsets[first]
            return (
                2 * matched_length / (span_length + phrase_length)
                - _POSITION_WEIGHT * abs(start_shift + end_shift) / 2
                - _LENGTH_WEIGHT
                * abs(end_shift - start_shift)
                / (self._positions[last] - self._positions[first] + expected_end - expected_start)
                + _PLACEHOLDER_WEIGHT * (placeholder_scores[last] - placeholder_scores[first])
            )

        return max(self._list_spans(element, free_ranges), key=score_span)

    def _list_spans(
        self, element: Element, free_ranges: Sequence[tuple[int, int]]
    ) -> Iterator[tuple[int, int, int]]:
        """Yields the candidates of `_choose_span`. There is always at least an empty one."""

        def list_indices(offset: int, low: int, high: int) -> range:
            index = len(self._units) * offset // len(self._segment.text)
            return range(
                max(low, min(index - _MAX_SHIFT, high)), min(high, max(index + _MAX_SHIFT, low)) + 1
            )

        if not element.opening:
            low, high = free_ranges[0]
            yield from ((0, low, last) for last in list_indices(element.end, low, high))
        elif element.closing == "":
            low, high = free_ranges[-1]
            range_index = len(free_ranges) - 1
            firsts = list_indices(element.start, low, high)
            yield from ((range_index, first, high) for first in firsts)
        else:
            for range_index, (low, high) in enumerate(free_ranges):
                for first in list_indices(element.start, low, high):
                    lasts = list_indices(element.end, first, high)
                    yield from ((range_index, first, last) for last in {first, *lasts})

    def _match_phrase(self, element: Element) -> tuple[list[float], int]:
        """Returns the cumulative matched length of the units, and the translated phrase's length.

        A unit matches by the fraction of its trigrams that the phrase or its translation has.
        """
        phrase = _get_phrase(self._segment, element)
        translation = self._phrase_translations.get(phrase, phrase)
        if phrase[-1:].isalnum():  # A model tends to end even a phrase as a sentence.
            translation = translation.rstrip(" .!?。")
        translation_units = split_units(translation)
        trigrams = set()
        for unit in [*translation_units, *split_units(phrase)]:
            trigrams.update(_list_trigrams(unit.text))
        matched_lengths = [0.0]
        for unit in self._units:
            unit_trigrams = _list_trigrams(unit.text) if unit.placeholder_index is None else []
            matched_lengths.append(
                matched_lengths[-1] + sum(trigram in trigrams for trigram in unit_trigrams)
            )
        return matched_lengths, sum(map(measure_unit, translation_units))

    def _score_placeholders(self, element: Element) -> list[int]:
        """Returns the cumulative count of the placeholders in `element`, minus the others."""
        scores = [0]
        for unit in self._units:
            score = 0
            if unit.placeholder_index is not None:
                offset = self._segment.placeholders[unit.placeholder_index].offset
                score = 1 if element.start <= offset < element.end else -1
            scores.append(scores[-1] + score)
        return scores
