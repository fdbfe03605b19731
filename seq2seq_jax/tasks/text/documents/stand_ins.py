"""Replaces placeholders with words that a model copies, and finds those words in its output."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from seq2seq_jax.tasks.text.documents.markup import CJK_RANGES, PLACEHOLDER_MASK, ParsedLine

_LETTERS = ("X", "Y", "Z", "Q")
_NAMES = ("John", "Peter", "David", "Mike", "Paul", "Tom")
_NUMBERS = ("12", "20", "30", "15", "10", "50", "25", "40")
# Each attempt draws its stand-ins from the next of these.
STAND_IN_POOLS = (_LETTERS, _NUMBERS, _NAMES)
_FIRST_EXTRA_NUMBER = 101

_COUNT_PLACEHOLDER = re.compile(
    r"%[^(A-Za-z]*l*[difu]|%\(.*\)[^A-Za-z]*[dif]|\W+(?:n|\w*count|num\w*|total)\W+", re.IGNORECASE
)
_LATIN_ALPHANUMERIC = "[0-9A-Za-zÀ-ɏ]"
_SPACED_WORD = re.compile(rf"[^\W_{CJK_RANGES}]*")
_MAX_WORD_LENGTH = 40
_PUNCTUATION = r".,;:!?()\[\]\"“”„«»…"
_WORD_PART = rf"(?:&#?\w+;|[^\s{_PUNCTUATION}{CJK_RANGES}])+"
_OUTPUT_UNIT = re.compile(rf"(\s*)({_WORD_PART}(?:[.,:]{_WORD_PART})*|\S)")


class Unit(NamedTuple):
    """A word, a punctuation mark, a Chinese or Japanese character, or a placeholder.

    Attributes:
        space: The whitespace before it.
        text: The unit itself.
        placeholder_index: For a placeholder, its index in the source segment.
    """

    space: str
    text: str
    placeholder_index: int | None = None


def split_units(text: str) -> list[Unit]:
    return [Unit(space, unit) for space, unit in _OUTPUT_UNIT.findall(text.rstrip())]


def choose_stand_ins(segment: ParsedLine, attempt: int, prefix: str) -> list[str]:
    """Returns a distinct word for each placeholder, which neither `segment` nor `prefix` has."""
    context = f"{segment.text} {prefix}"
    extra_numbers = map(str, itertools.count(_FIRST_EXTRA_NUMBER))
    stand_ins: list[str] = []
    for placeholder in segment.placeholders:
        pool: Sequence[str] = STAND_IN_POOLS[attempt]
        if _COUNT_PLACEHOLDER.fullmatch(placeholder.text):  # A number gives the right plural.
            pool = STAND_IN_POOLS[(attempt + 1) % len(STAND_IN_POOLS)]
        for word in itertools.chain(pool, extra_numbers):
            if word not in stand_ins and not _find_word(word, context.lower()):
                stand_ins.append(word)
                break
    return stand_ins


def substitute_stand_ins(segment: ParsedLine, stand_ins: Sequence[str]) -> str:
    """Returns the text of `segment` for the model, with each stand-in as a separate word.

    A placeholder whose stand-in is empty is omitted.
    """
    parts = []
    position = 0
    for index, placeholder in enumerate(segment.placeholders):
        previous_word, next_word = _get_attached_words(segment, index)
        parts.append(segment.text[position : placeholder.offset])
        if not stand_ins[index]:
            parts[-1] = parts[-1].rstrip(" ")
        parts += [" " if previous_word else "", stand_ins[index], " " if next_word else ""]
        position = placeholder.offset + len(PLACEHOLDER_MASK)
    text = "".join(parts) + segment.text[position:]
    return re.sub(" {2,}", " ", text).strip(" ") if segment.placeholders or segment.tags else text


def count_copy_errors(output: str, stand_ins: Sequence[str]) -> int:
    """Returns the number of stand-ins that `output` does not have exactly once."""
    return sum(len(_find_word(word, output)) != 1 for word in stand_ins if word)


def omit_uncopied(output: str, stand_ins: Sequence[str]) -> list[str]:
    """Returns `stand_ins`, with an empty string for each that `output` lacks or repeats."""
    return ["" if count_copy_errors(output, [word]) else word for word in stand_ins]


def restore_placeholders(output: str, segment: ParsedLine, stand_ins: Sequence[str]) -> list[Unit]:
    """Returns the units of `output`, among which each placeholder occurs exactly once.

    A repeated stand-in is deleted. A placeholder whose stand-in is missing is inserted at the same
    relative position as in the source.
    """
    units: list[Unit] = []
    missing_indices = set(range(len(stand_ins)))
    position = 0
    for start, end, index in sorted(_find_stand_ins(output, stand_ins)):
        text = output[position:start]
        units += split_units(text)
        position = end
        if index in missing_indices:
            missing_indices.remove(index)
            space = text[len(text.rstrip()) :]
            units.append(Unit(space, segment.placeholders[index].text, index))
    units += split_units(output[position:])
    for index in sorted(missing_indices):
        _insert_placeholder(units, segment, index)
    return _remove_added_spaces(units, segment)


def compute_relative_positions(units: Sequence[Unit]) -> list[float]:
    """Returns the fraction of the text before each unit, and then 1."""
    lengths = (len(unit.space) + measure_unit(unit) for unit in units)
    offsets = list(itertools.accumulate(lengths, initial=0))
    return [offset / (offsets[-1] or 1) for offset in offsets]


def measure_unit(unit: Unit) -> int:
    """Returns the length of a unit. A placeholder is as long as it is in a `ParsedLine`."""
    return len(unit.text if unit.placeholder_index is None else PLACEHOLDER_MASK)


def _find_word(word: str, text: str) -> list[re.Match[str]]:
    """Returns the occurrences of a stand-in. Case matters if `text` has any, as "y" is a word."""
    if not word:
        return []
    if word.isdigit():
        return list(re.finditer(rf"(?<!\d)(?<!\d[.,])(?<!&#){word}(?![.,]?\d)", text))
    if text == text.lower():
        word = word.lower()
    return list(re.finditer(f"(?<!{_LATIN_ALPHANUMERIC}){word}(?!{_LATIN_ALPHANUMERIC})", text))


def _find_stand_ins(output: str, stand_ins: Sequence[str]) -> Iterator[tuple[int, int, int]]:
    """Yields the start and end of each occurrence of a stand-in, with the stand-in's index."""
    for index, word in enumerate(stand_ins):
        for match in _find_word(word, output):
            yield match.start(), match.end(), index


def _get_attached_words(segment: ParsedLine, index: int) -> tuple[str, str]:
    """Returns the letters and digits directly before a placeholder, and those directly after."""
    start = segment.placeholders[index].offset
    reversed_text = segment.text[max(start - _MAX_WORD_LENGTH, 0) : start][::-1]
    previous_match = _SPACED_WORD.match(reversed_text)
    next_match = _SPACED_WORD.match(segment.text, start + len(PLACEHOLDER_MASK))
    assert previous_match and next_match
    return previous_match[0][::-1], next_match[0]


def _insert_placeholder(units: list[Unit], segment: ParsedLine, index: int) -> None:
    placeholder = segment.placeholders[index]
    source_position = placeholder.offset / (len(segment.text) - len(PLACEHOLDER_MASK))
    positions = compute_relative_positions(units)
    last_index = len(units)
    if source_position < 1:  # It stays before the final punctuation.
        while last_index and not any(map(str.isalnum, units[last_index - 1].text)):
            last_index -= 1
    unit_index = min(range(last_index + 1), key=lambda i: abs(positions[i] - source_position))
    if unit_index < last_index and units[unit_index].text[0].isalnum():
        units[unit_index] = units[unit_index]._replace(space=" ")
    units.insert(unit_index, Unit(" ", placeholder.text, index))


def _remove_added_spaces(units: list[Unit], segment: ParsedLine) -> list[Unit]:
    """Removes any leading space, and reattaches a word that the model copied, as in "{n}th"."""
    unspaced_indices = {0}
    words = ["", *(unit.text.casefold() for unit in units), ""]
    for unit_index, unit in enumerate(units):
        if unit.placeholder_index is not None:
            previous_word, next_word = _get_attached_words(segment, unit.placeholder_index)
            if words[unit_index] == previous_word.casefold():
                unspaced_indices.add(unit_index)
            if words[unit_index + 2] == next_word.casefold():
                unspaced_indices.add(unit_index + 1)
    return [
        unit._replace(space="") if index in unspaced_indices else unit
        for index, unit in enumerate(units)
    ]
