"""Reads CoNLL files, which have one token on each row and a blank row after each sentence."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from seq2seq_jax.data.disk_sequence import take_chunk
from seq2seq_jax.data.readers.column_inference import are_span_tags, are_tags, is_majority
from seq2seq_jax.data.readers.columns import select_columns
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.readers.rows import Row, Table
from seq2seq_jax.data.tokenizer_runtime import split_words
from seq2seq_jax.errors import UserError

SUFFIXES = (".conll", ".conllu", ".conllx", ".iob", ".iob2", ".bio", ".bmes")
DOCUMENT_START = "-DOCSTART-"

_SAMPLE_SIZE = 1_000
# In space-separated columns, at least this fraction of the rows have the same width.
_MIN_UNIFORM_FRACTION = 0.8
# Tags contain no spaces, so at most one row in this many may end in a cell that does.
_ROWS_PER_SPACED_TAG = 50
_CONLL_U_WIDTH = 10
_MIN_CONLL_2009_WIDTH = 14

_METADATA = re.compile(r"# ([\w.]+( id)? ?[=:] |id )")
_SIGNATURE = re.compile(rf"{DOCUMENT_START}|# (newdoc|newpar|[\w.]+ = |id \S+\sdomain=)")
_TOKEN_NUMBER = re.compile(r"\d+([-.]\d+)?")
# In CoNLL-U, the number of a multiword token or of an empty node.
_NON_WORD_NUMBER = re.compile(r"\d+[-.]\d+")


class _DefaultColumns(NamedTuple):
    """The indices of a format's token and tag columns, and whether token numbers come first."""

    indices: dict[str, int]
    is_numbered: bool


def has_signature(first_line: str) -> bool:
    """Returns whether a line is a document marker or CoNLL metadata, such as `# sent_id = 1`."""
    return bool(_SIGNATURE.match(first_line))


def awaits_first_sentence(start: str) -> bool:
    """Returns whether the `start` of an input may be CoNLL whose first sentence has not ended."""
    first_line, _, other_lines = start.partition("\n")
    if "\t" not in first_line and not has_signature(first_line):
        return False
    sentences = other_lines.lstrip() if first_line.startswith(DOCUMENT_START) else start
    return not re.search(r"\n\s*\n", sentences)


def has_span_tag_column(lines: Sequence[str]) -> bool:
    """Returns whether all `lines` have equally many words, and end in tags such as B-PER."""
    rows = [split_words(line) for line in lines[:_SAMPLE_SIZE] if line.strip()]
    widths = set(map(len, rows))
    tags = [row[-1] for row in rows if len(row) > 1]
    return len(widths) == 1 and "O" in tags and are_span_tags(tags)


def convert_to_tsv(
    first_lines: Sequence[str], lines: Iterable[str], has_conll_suffix: bool, has_tags: bool
) -> Iterable[str] | None:
    """Returns `lines` with tabs between columns and with comments blanked, or None if not CoNLL.

    Args:
        first_lines: The start of `lines`, from which the format is inferred.
        lines: All the lines.
        has_conll_suffix: Whether the file name declares the format. Otherwise, space-separated
            lines must end in tags, since sentences have spaces too.
        has_tags: Whether the file must have tags. Otherwise only span tags are evidence, since a
            sentence can also end in an uppercase word.
    """
    sample = [
        line for line in first_lines[:_SAMPLE_SIZE] if line.strip() and not line.startswith("#")
    ]
    has_tabs = is_majority("\t" in line for line in sample)
    rows = [_split_cells(line, has_tabs) for line in sample]
    if not rows or not _has_one_token_per_row(rows):
        return None
    ((width, width_count),) = Counter(map(len, rows)).most_common(1)
    if not has_tabs:
        last_cells = [row[-1] for row in rows]
        has_sentences = _has_interior_blank(not line.strip() for line in first_lines)
        ends_in_tags = are_span_tags(last_cells) or (
            has_tags and has_sentences and are_tags(last_cells)
        )
        is_uniform = width_count >= _MIN_UNIFORM_FRACTION * len(rows)
        if not is_uniform or not (has_conll_suffix or (width > 1 and ends_in_tags)):
            return None
    return _normalize_lines(lines, has_tabs, width)


def has_token_rows(table: Table, has_conll_suffix: bool) -> bool:
    """Returns whether each row of `table` is one token, as opposed to one sentence.

    Unless its suffix or first line declares CoNLL, this requires I- tags or several sentences.
    """
    rows = _sample_cells(table)
    if table.has_key_header or not rows or not _has_one_token_per_row(rows):
        return False
    has_inside_tags = any(cell.startswith(("I-", "I_")) for row in rows for cell in row[1:])
    return (
        has_conll_suffix
        or table.has_conll_signature
        or has_inside_tags
        or _has_interior_blank(row.is_blank() for row in table.head_rows[1:])
    )


def read_sentences(table: Table, options: ReadOptions, roles: Sequence[str]) -> Iterator[Row]:
    """Yields a row for each sentence, with its tokens and, if `roles` has a target, its tags."""
    default_columns, is_numbered = _find_default_columns(_sample_cells(table))
    table = table._replace(
        head_rows=list(_drop_non_tokens(table.head_rows, is_numbered)),
        remaining_rows=_drop_non_tokens(table.remaining_rows, is_numbered),
    )
    rows = select_columns(
        [table], options, roles, keep_blank_rows=True, default_columns=default_columns
    )
    tokens: Iterator[Row] = (_parse_token(table.name, row) for row in rows)
    if "target" in roles:
        first_tokens, other_tokens = take_chunk(tokens)
        if {token.cells[1] for token in first_tokens} - {""} == {"_"}:
            raise UserError(f"{table.name}: every tag is _; choose their column with --columns")
        tokens = itertools.chain(first_tokens, other_tokens)
    for is_sentence, group in itertools.groupby(tokens, key=lambda token: all(token.cells)):
        if is_sentence:
            sentence = list(group)
            columns = zip(*(token.cells for token in sentence), strict=True)
            yield Row(sentence[0].line_number, [" ".join(column) for column in columns])


def _drop_non_tokens(rows: Iterable[Row], is_numbered: bool) -> Iterator[Row]:
    """Blanks document markers, and skips multiword tokens and empty nodes."""
    for row in rows:
        first_cell = str(row.get_cell(0))
        if first_cell == DOCUMENT_START:
            yield Row(row.line_number, [])
        elif not (is_numbered and _NON_WORD_NUMBER.fullmatch(first_cell)):
            yield row


def _parse_token(table_name: str, row: Row) -> Row:
    cell_words = [split_words(str(cell)) for cell in row.cells]
    token_words, *tags = cell_words
    is_valid = bool(token_words) and all(len(tag) == 1 for tag in tags)
    if any(cell_words) and not is_valid:
        raise UserError(
            f"{table_name}, line {row.line_number}: needs a token and one tag, as the other rows "
            "have"
        )
    # A no-break space keeps a token with spaces as one word.
    return Row(row.line_number, ["\xa0".join(words) for words in cell_words])


def _split_cells(line: str, has_tabs: bool) -> list[str]:
    return line.split("\t") if has_tabs else split_words(line)


def _normalize_lines(lines: Iterable[str], has_tabs: bool, width: int) -> Iterator[str]:
    """Yields `lines` with tabs between cells, and with comments and document markers blank."""
    is_between_sentences = True
    for line in lines:
        cells = _split_cells(line, has_tabs)
        # Unlike the token "#", a comment precedes a sentence and has another number of cells.
        has_other_width = len(cells) < width if has_tabs else len(cells) != width
        is_comment = is_between_sentences and (
            (line.startswith("#") and has_other_width) or bool(_METADATA.match(line))
        )
        is_between_sentences = is_comment or line.startswith(DOCUMENT_START) or not line.strip()
        yield "" if is_between_sentences else "\t".join(cells)


def _sample_cells(table: Table) -> list[list[str]]:
    """Returns the first non-blank rows as stripped strings, without trailing blank cells."""
    sample = []
    for row in table.head_rows[:_SAMPLE_SIZE]:
        if not row.is_blank():
            width = row.find_filled_columns()[-1] + 1
            sample.append([str(cell).strip() for cell in row.cells[:width]])
    return sample


def _has_one_token_per_row(rows: Sequence[Sequence[str]]) -> bool:
    """Returns whether few tokens contain a space, and almost no tags do."""
    rows = rows[1:] or rows  # The first row may be a title.
    has_many_spaces = is_majority(any(" " in cell.strip() for cell in row) for row in rows)
    spaced_tag_count = sum(len(row) > 1 and " " in row[-1].strip() for row in rows)
    return not has_many_spaces and spaced_tag_count <= len(rows) / _ROWS_PER_SPACED_TAG


def _has_interior_blank(is_blank_row: Iterable[bool]) -> bool:
    """Returns whether blank rows divide the others into several blocks."""
    block_count = sum(not is_blank for is_blank, _ in itertools.groupby(is_blank_row))
    return block_count > 1


def _find_default_columns(rows: list[list[str]]) -> _DefaultColumns:
    ((width, _),) = Counter(map(len, rows)).most_common(1)
    full_rows = [row for row in rows if len(row) == width]
    columns = list(zip(*(full_rows[1:] or full_rows), strict=True))  # The first may be a header.
    is_numbered = width > 2 and all(map(_TOKEN_NUMBER.fullmatch, columns[0]))
    filled_columns = [index for index in range(width) if set(columns[index]) != {"_"}]
    if is_numbered and (width == _CONLL_U_WIDTH or width >= _MIN_CONLL_2009_WIDTH):
        # CoNLL-U has UPOS at index 3 and XPOS at 4. CoNLL-2009 has its parts of speech at 4.
        has_upos = width == _CONLL_U_WIDTH and 3 in filled_columns
        return _DefaultColumns({"source": 1, "target": 3 if has_upos else 4}, is_numbered)

    span_columns = [index for index in range(width) if are_span_tags(columns[index])]
    if span_columns:
        # CoNLL-2003 has chunks and then entities. Numbered files have outer, then inner entities.
        tag_column = span_columns[0] if is_numbered else span_columns[-1]
    elif width == 2:
        return _DefaultColumns({}, is_numbered)
    else:
        tag_column = max(filled_columns, default=0) or width - 1
    candidates = range(1 if is_numbered else 0, width)
    token_column = next((index for index in candidates if index != tag_column), 0)
    if token_column == tag_column:
        return _DefaultColumns({"source": token_column}, is_numbered)
    return _DefaultColumns({"source": token_column, "target": tag_column}, is_numbered)
