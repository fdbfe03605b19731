"""Word segmentation that tokenizers and metrics share."""

import regex

from seq2seq_jax.data.tokenizer_runtime import split_words as split_words

# Scripts that are written without spaces between words, as patterns for the `regex` package.
NON_HAN_UNSPACED_SCRIPTS = r"\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
UNSPACED_CHARACTER = rf"[\p{{Han}}{NON_HAN_UNSPACED_SCRIPTS}]"

_UNSPACED_WITH_MARKS = regex.compile(rf"({UNSPACED_CHARACTER}\p{{M}}*)")


def split_words_or_characters(text: str) -> list[str]:
    """Splits `text` into words, and scripts without spaces into characters."""
    units: list[str] = []
    for word in split_words(text):
        units.extend(filter(None, _UNSPACED_WITH_MARKS.split(word)))
    return units
