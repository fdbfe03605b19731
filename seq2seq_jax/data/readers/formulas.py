"""Escapes text that a spreadsheet would evaluate as a formula (CSV injection)."""

import re

# Leading apostrophes are skipped, so that escaping is reversible. A spreadsheet removes the quotes
# around a TSV cell before it evaluates the cell, so those are skipped too.
_FORMULA_START = re.compile(r"""['"]*([=+\-@\t\r].*)""", re.DOTALL)
_NUMBER = re.compile(r"[+-](?:[\d.,]+(?:[eE][+-]?\d+)?%?)?")
# A function call, a DDE command, a string operand, an external or sheet reference, or a comparison.
_FORMULA_SYNTAX = re.compile(r"""\w\(|[A-Z]\s+\(|\||&\s*"|"\s*&|\[.*\].*!|!\$?[A-Za-z]+\$?\d|=""")
# Operators between numbers and cell references, with no other words.
_ARITHMETIC = re.compile(r"(?=.*\d)(?:[\s\d.,:%$+\-*/^&<>()@]|[A-Za-z]{1,3}\$?\d)+")


def escape_formula(cell: str, keep_words: bool = False) -> str:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate. Numbers are unchanged.

    Args:
        cell: The text of one cell.
        keep_words: Leaves text that starts with `+`, `-` or `@` unchanged if it has no formula
            syntax, as the suffix `-s` has none. Scoring scripts compare such cells literally.

    Returns:
        The text to write.
    """
    match = _FORMULA_START.fullmatch(cell)
    if not match or _NUMBER.fullmatch(match[1]):
        return cell
    has_syntax = _FORMULA_SYNTAX.search(match[1]) or _ARITHMETIC.fullmatch(match[1])
    if keep_words and not has_syntax:
        return cell
    return f"'{cell}"


def unescape_formula(cell: str, keep_words: bool = False) -> str:
    """Inverts `escape_formula` with the same `keep_words`."""
    if cell.startswith("'") and escape_formula(cell[1:], keep_words) == cell:
        return cell[1:]
    return str(cell)
