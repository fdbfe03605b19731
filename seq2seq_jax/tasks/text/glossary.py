"""`Glossary`: reads terms, finds them in a source, and checks an output for their translations."""

import functools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import regex

from seq2seq_jax.data.readers import pairs
from seq2seq_jax.data.readers.options import ROLE_NAMES, ReadOptions
from seq2seq_jax.data.readers.rows import join_cell
from seq2seq_jax.data.segmentation import UNSPACED_CHARACTER
from seq2seq_jax.data.tokenizer_runtime import normalize_text, split_words
from seq2seq_jax.errors import UserError

# In a script without spaces, a word may start or end at any character.
_WORD_CHARACTER = rf"(?:\p{{M}}|(?!{UNSPACED_CHARACTER})[\p{{L}}\p{{N}}_])"
_IS_WORD_CHARACTER = regex.compile(_WORD_CHARACTER)
# Terms are compared in these units: a word, or any other character with its combining marks.
_UNIT = regex.compile(rf"{_WORD_CHARACTER}+|.\p{{M}}*")
_SENTENCE_START = r"(?<=(?:^|[.!?] )\W*)"

_CERTAIN_SOURCE_NAMES, *_OTHER_SOURCE_NAMES = ROLE_NAMES["source"]
_ROLE_NAMES = {**ROLE_NAMES, "source": (_CERTAIN_SOURCE_NAMES | {"term"}, *_OTHER_SOURCE_NAMES)}


class Entry(NamedTuple):
    """A term and its translation as the user gave them, with their `location` for messages."""

    location: str
    term: str
    translation: str


class Glossary:
    """Source terms, each with the translation that an output must contain.

    A term matches whole words. A lowercase word in a term also matches other cases. A word with
    capitals matches only as written or in all capitals, so that "US" does not match "us".

    Attributes:
        translations: The translation of each term.
    """

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.translations: dict[str, str] = {}
        for location, *cells in entries:
            if not all(isinstance(cell, str) and cell.strip() for cell in cells):
                raise UserError(f"{location}: expected a term and its translation, not {cells}")
            term = _normalize_source(cells[0])
            translation = _normalize_target(cells[1])
            if self.translations.setdefault(term, translation) != translation:
                raise UserError(
                    f"{location}: the term {term!r} has two translations, "
                    f"{self.translations[term]!r} and {translation!r}; keep one"
                )

    @classmethod
    def read(cls, table: Mapping[str, str] | pairs.PathLike, **layout: Any) -> Glossary:
        """Reads a mapping, or a file as the `ReadOptions` arguments in `layout` describe it."""
        options = ReadOptions(**layout, roles=_ROLE_NAMES, is_lookup_table=True)
        if isinstance(table, Mapping):
            options.validate_no_file_flags("a mapping")
            return cls(Entry("the glossary", *item) for item in table.items())
        if not isinstance(table, str | os.PathLike):
            raise UserError(f"a glossary is a path or a mapping, not a {type(table).__name__}")
        _, rows = pairs.read_pair_rows(table, options, keep_blank_rows=False)
        return cls(
            Entry(f"{table}, line {row.line_number}", *map(join_cell, row.cells)) for row in rows
        )

    def find_translations(self, source: str) -> list[str]:
        """Returns a translation for each occurrence of a term. The longest wins an overlap."""
        units = _split_units(source)
        matches = sorted(self._find_matches(units), key=lambda match: -len(match[0]))
        covered_indices: set[int] = set()
        translations = []
        for span, term in matches:
            if covered_indices.isdisjoint(span):
                covered_indices.update(span)
                translations.append(self.translations[term])
        return translations

    def count_required(self, source: str) -> dict[str, int]:
        """Returns how often the output for `source` must contain each translation.

        That includes its occurrences inside the others: with "Hund" and "großer Hund", the former
        must occur twice.
        """
        counts = Counter(self.find_translations(source))
        # The separator is a word, so that no translation is capitalized as a sentence's start.
        joined_translations = "".join(f"_\0{text}\0" for text in counts.elements())
        return {text: _count_occurrences(text, joined_translations) for text in counts}

    def find_missing(self, source: str, output: str) -> list[str]:
        """Returns those of `find_translations(source)` that `output` lacks."""
        counts = Counter(self.find_translations(source))
        output = _normalize_target(output)
        missing_translations = []
        for translation, required_count in self.count_required(source).items():
            missing_count = required_count - _count_occurrences(translation, output)
            missing_translations += [translation] * min(missing_count, counts[translation])
        return missing_translations

    def count_terms(self, sources_and_outputs: Iterable[tuple[str, str]]) -> dict[str, int]:
        """Returns how many terms are `found` in the sources, and `produced` in their outputs."""
        found_count = 0
        missing_count = 0
        for source, output in sources_and_outputs:
            found_count += len(self.find_translations(source))
            missing_count += len(self.find_missing(source, output))
        return {"found": found_count, "produced": found_count - missing_count}

    @functools.cached_property
    def _terms_by_key(self) -> dict[str, list[str]]:
        """The terms by their lowercase form. Each prefix of one is a key too, as in a trie."""
        terms_by_key: dict[str, list[str]] = {}
        # Of two terms that match, the one with more capitals is the more specific.
        for term in sorted(self.translations, key=lambda term: -sum(map(str.isupper, term))):
            key = ""
            for unit in _split_units(term):
                key += unit.lower()
                terms_by_key.setdefault(key, [])
            terms_by_key[key].append(term)
        return terms_by_key

    def _find_matches(self, units: Sequence[str]) -> Iterator[tuple[range, str]]:
        """Yields each span of `units` that is a term, with that term."""
        for start in range(len(units)):
            key = ""
            for end in range(start + 1, len(units) + 1):
                key += units[end - 1].lower()
                if key not in self._terms_by_key:
                    break
                for term in self._terms_by_key[key]:
                    if all(map(_matches_case, _split_units(term), units[start:end], strict=False)):
                        yield range(start, end), term
                        break


RawGlossary = Glossary | Mapping[str, str] | pairs.PathLike


def select_layout(layout: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the part of another file's `layout` that a glossary shares, as a lexicon does."""
    options = ReadOptions(**layout)
    return {"encoding": options.encoding, "header": False if options.header is False else None}


def is_word_character(character: str) -> bool:
    """Returns whether `character` forms one word with an adjacent letter."""
    return _IS_WORD_CHARACTER.fullmatch(character) is not None


def capitalize_translation(translation: str) -> str:
    """Returns `translation` as it starts a sentence. A first word such as "iPhone" is unchanged."""
    if not translation.partition(" ")[0].islower():
        return translation
    return translation[0].title() + translation[1:]


def _normalize_source(text: str) -> str:
    """Returns `text` in NFC, with one kind of space and of apostrophe."""
    return " ".join(normalize_text(text).split()).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def _normalize_target(text: str) -> str:
    """Returns `text` in NFC, with single spaces. It keeps no-break spaces."""
    return " ".join(split_words(normalize_text(text)))


def _split_units(text: str) -> list[str]:
    return _UNIT.findall(_normalize_source(text))


def _matches_case(term_unit: str, source_unit: str) -> bool:
    return term_unit.islower() or source_unit in (term_unit, term_unit.upper())


def _count_occurrences(translation: str, text: str) -> int:
    """Returns how often `text` has `translation` as whole words, without overlaps."""
    if translation[1:] not in text:  # Compiling a pattern is slow.
        return 0
    before = f"(?<!{_WORD_CHARACTER})" if is_word_character(translation[0]) else ""
    after = f"(?!{_WORD_CHARACTER})" if is_word_character(translation[-1]) else ""
    capitalized = _SENTENCE_START + regex.escape(capitalize_translation(translation))
    return len(regex.findall(f"{before}(?:{regex.escape(translation)}|{capitalized}){after}", text))
