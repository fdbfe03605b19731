"""`PhraseEncoder`: from the texts that an output must contain to the patterns of the search."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.decoding.base import NO_TOKEN
from seq2seq_jax.decoding.required_phrases import (
    ANY_TOKEN,
    ENDS_AT_BOUNDARY,
    STARTS_AT_BOUNDARY,
    Phrases,
    WordBoundaries,
)
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import pluralize
from seq2seq_jax.marks import END, NUM_SPECIAL_TOKENS, START
from seq2seq_jax.tasks.text.glossary import capitalize_translation, is_word_character

# After a space; after punctuation, or in a script without spaces; and at the start of the output.
_ALTERNATIVE_COUNT = 3
# Phrases are padded to powers of two from these sizes, so that few shapes are compiled.
_MIN_PHRASE_COUNT = 4
_MIN_PATTERN_LENGTH = 16
_MAX_LISTED_TEXTS = 3


class EncodedPhrase(NamedTuple):
    """One phrase of one query, without padding. The fields are as in `Phrases`."""

    patterns: list[list[int]]
    required_count: int


class PhraseEncoder:
    """Encodes phrases in a target vocabulary, so that each matches only as whole words."""

    def __init__(self, target: Tokenizer) -> None:
        self._target = target

    def validate(self, texts: Iterable[str]) -> None:
        """Raises `UserError` unless the model can generate each of `texts`."""
        invalid_texts = [text for text in dict.fromkeys(texts) if not self._encode_phrase(text)]
        if invalid_texts:
            raise UserError(
                f"the model's target vocabulary cannot spell "
                f"{pluralize(len(invalid_texts), 'translation')} in the glossary: "
                f"{', '.join(map(repr, invalid_texts[:_MAX_LISTED_TEXTS]))}"
                f"{', ...' if len(invalid_texts) > _MAX_LISTED_TEXTS else ''}"
            )

    def encode(self, counts: Mapping[str, int]) -> list[EncodedPhrase]:
        """Returns the phrases of one query, given how often its output must contain each text."""
        self.validate(counts)
        return [EncodedPhrase(self._build_patterns(text), count) for text, count in counts.items()]

    @functools.cached_property
    def boundaries(self) -> WordBoundaries:
        """The token classes, in the order in which the model generates."""
        target = self._target
        # Only the detokenizer knows a token's text, and it drops spaces at the ends of a line.
        letters = (token for token in target.vocabulary if self._is_one_letter(token))
        letter = next(letters, "a")
        table: Any = np.zeros((len(target), 2), bool)
        table[[START, END]] = True
        for token_id, token in enumerate(target.vocabulary, NUM_SPECIAL_TOKENS):
            text = target.detokenize([letter, token, letter])[1:-1]
            if text:
                table[token_id] = _is_boundary(text[0]), _is_boundary(text[-1])
        return WordBoundaries(*target.reverse_if_backwards(list(table.T)))

    def _build_patterns(self, text: str) -> list[list[int]]:
        spellings = [self._encode_phrase(text)]
        if self._target.unit == "subword":  # Subwords depend on the preceding character.
            spellings = [
                self._encode_phrase(text, "a", " ") or spellings[0],
                self._encode_phrase(text, "("),
            ]
        patterns = [self._add_conditions(ids, text) for ids in spellings if ids]

        capitalized_text = capitalize_translation(text)
        capitalized_ids = self._encode_phrase(capitalized_text)
        if capitalized_ids and capitalized_text != text and not self._target.backwards:
            patterns.append([START, *self._add_conditions(capitalized_ids, text)[1:]])
        return patterns

    def _encode_phrase(self, text: str, context: str = "", separator: str = "") -> list[int]:
        """Returns the ids of `text` after `context`, or none if the model cannot generate them."""
        target = self._target
        context_tokens = self._tokenize(context)
        tokens = self._tokenize(context + separator + text)
        if tokens[: len(context_tokens)] != context_tokens:
            return []
        tokens = target.reverse_if_backwards(tokens[len(context_tokens) :])
        ids = target.numbered(tokens)
        is_allowed = all(token_id >= NUM_SPECIAL_TOKENS for token_id in ids)
        is_allowed &= self._banned_ids.isdisjoint(ids)
        return ids if is_allowed and target.detokenize(tokens).strip(" ") == text else []

    def _add_conditions(self, ids: list[int], text: str) -> list[int]:
        """Returns the pattern in which the tokens around `ids` do not extend a word of `text`."""
        first_character, last_character = self._target.reverse_if_backwards([text[0], text[-1]])
        before = after = ANY_TOKEN
        if is_word_character(first_character) and not self.boundaries.at_start[ids[0]]:
            before = ENDS_AT_BOUNDARY
        if is_word_character(last_character) and not self.boundaries.at_end[ids[-1]]:
            after = STARTS_AT_BOUNDARY
        return [before, *ids, after]

    def _tokenize(self, text: str) -> list[str]:
        """Returns the tokens of `text` in reading order, without any opening tokens."""
        target = self._target
        tokens = target.reverse_if_backwards(target.tokenize_text(text))
        return tokens[len(target.imported.opening) :] if target.imported else tokens

    def _is_one_letter(self, token: str) -> bool:
        text = self._target.detokenize([token, token])
        return len(text) == 2 and text.isalnum()

    @functools.cached_property
    def _banned_ids(self) -> frozenset[int]:
        rules = self._target.generation
        rule_ids = (*rules.suppressed_ids, *rules.end_ids) if rules else ()
        return frozenset([*self._target.banned_ids, *rule_ids])


def count_phrase_steps(phrases: Sequence[EncodedPhrase]) -> int:
    """Returns a number of decoding steps in which the search can always generate `phrases`."""
    return sum(len(phrase.patterns[0]) * phrase.required_count for phrase in phrases)


def pad_phrases(rows: Sequence[Sequence[EncodedPhrase]]) -> Phrases:
    """Returns the phrases of each row of a batch as arrays."""
    lengths = [len(pattern) for row in rows for phrase in row for pattern in phrase.patterns]
    length = _round_up_to_power_of_two(max([_MIN_PATTERN_LENGTH, *lengths]))
    phrase_count = _round_up_to_power_of_two(max([_MIN_PHRASE_COUNT, *map(len, rows)]))
    patterns: Any = np.full(
        (len(rows), phrase_count, _ALTERNATIVE_COUNT, length), NO_TOKEN, "int32"
    )
    counts: Any = np.zeros((len(rows), phrase_count), "int32")
    for row_index, row in enumerate(rows):
        for phrase_index, phrase in enumerate(row):
            counts[row_index, phrase_index] = phrase.required_count
            for pattern_index, pattern in enumerate(phrase.patterns):
                patterns[row_index, phrase_index, pattern_index, : len(pattern)] = pattern
    return Phrases(patterns, counts)


def _is_boundary(character: str) -> bool:
    # A byte token may be part of a letter.
    return not is_word_character(character) and character != "\N{REPLACEMENT CHARACTER}"


def _round_up_to_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
