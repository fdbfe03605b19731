"""Reads pronouncing dictionaries in the formats of CMUdict, Kaldi and HTK."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence

from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.readers.column_inference import is_majority
from seq2seq_jax.data.readers.options import LEXICON_KINDS, DataKind
from seq2seq_jax.data.tokenizer_runtime import split_words

SUFFIXES = (".dict", ".dic", ".lex")
# Marks a further pronunciation of a word, as in read(2).
VARIANT_NUMBER = re.compile(r"(?<=\S) ?\(\d\d?\)(?=\t|$)")

_SAMPLE_SIZE = 1_000
_COMMENT = re.compile(r"(;;;|#+( |$))[^\t]*$")
# What follows the word: HTK's output symbol, Kaldi's probabilities, the phones, and a comment.
_PRONUNCIATION = re.compile(r"\s*(?:\[\S*\]\s+)?(?:\d+\.\d+\s+)*(.*?)(?:\s#(?:\s.*)?)?", re.DOTALL)
_OTHER_SEPARATOR = re.compile("[,;|]")


def convert_to_tsv(first_lines: Sequence[str], lines: Iterable[str]) -> Iterable[str]:
    """Returns `lines` with a tab after each word, and with comments blanked.

    Args:
        first_lines: The start of `lines`, from which the format is inferred.
        lines: All the lines. They are returned unchanged if they are single words, or have a
            separator other than whitespace.
    """
    sample = [line for line in first_lines[:_SAMPLE_SIZE] if line.strip() and not is_comment(line)]
    uncommented_lines = ("" if is_comment(line) else line for line in lines)
    if is_majority("\t" in line for line in sample):
        return uncommented_lines
    # If two spaces follow every word, a word may itself contain a space.
    separator = "  " if all("  " in line.strip() for line in sample) else " "
    entries = [_parse_entry(line, separator) for line in sample]
    has_other_separator = is_majority(_OTHER_SEPARATOR.search(word) for word, _ in entries)
    if has_other_separator or not is_majority(phones for _, phones in entries):
        return lines
    return ("\t".join(_parse_entry(line, separator)).rstrip("\t") for line in uncommented_lines)


def is_comment(line: str) -> bool:
    """Returns whether `line` is a comment of a lexicon."""
    return bool(_COMMENT.match(line))


def strip_variant_number(source: str) -> str:
    """Removes the `VARIANT_NUMBER` from a source, so that "read(2)" becomes "read"."""
    return VARIANT_NUMBER.sub("", source, count=1) if "(" in source else source


def strip_variant_numbers(pairs: Iterable[Example], kind: DataKind) -> Iterator[Example]:
    """Applies `strip_variant_number` to every source, if `kind` is a lexicon."""
    if kind not in LEXICON_KINDS:
        return iter(pairs)
    return map(_strip_example, pairs)


def _strip_example(example: Example) -> Example:
    source = strip_variant_number(example.source)
    if source == example.source:
        return example
    stripped = Example.from_source(source)
    return dataclasses.replace(example, text=stripped.text, features=stripped.features)


def _parse_entry(line: str, separator: str) -> tuple[str, str]:
    """Returns the word and its space-separated phones."""
    line = line.strip(" \t")
    if "\t" in line:
        separator = "\t"
    elif separator not in line:
        separator = " "
    word, _, pronunciation = line.partition(separator)
    match = _PRONUNCIATION.fullmatch(pronunciation)
    return word, " ".join(split_words(match[1] if match else pronunciation))
