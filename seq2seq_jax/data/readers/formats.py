"""Dispatches a file to the TSV, CSV, JSON Lines, lexicon or CoNLL reader by its content."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from seq2seq_jax.data.disk_sequence import take_chunk
from seq2seq_jax.data.readers import conll, lexicons, tables, text
from seq2seq_jax.data.readers.columns import select_columns
from seq2seq_jax.data.readers.headers import select_table
from seq2seq_jax.data.readers.options import LEXICON_KINDS, ReadOptions, fold_name
from seq2seq_jax.data.readers.rows import Row, Table
from seq2seq_jax.log import log, pluralize


def parse_lines(path: Path, lines: Iterable[str], options: ReadOptions, has_targets: bool) -> Table:
    """Parses a file whose suffix has no reader in `tables.TABLE_READERS`.

    Args:
        path: The file, for its name.
        lines: Its lines. They are split at tabs or, in a lexicon or a CoNLL file, at spaces.
        options: The user's flags, and the kind of data that the experiment expects.
        has_targets: Whether the file must have targets, unlike an input of `predict`.
    """
    first_lines, other_lines = take_chunk(lines)
    lines = itertools.chain(first_lines, other_lines)
    name = text.describe_path(path)
    suffix = tables.get_file_type(path)
    first_line = next(filter(str.strip, first_lines), "")
    if _has_requested_record_keys(first_line, options):
        return tables.parse_records(name, first_line, lines)

    if has_targets:
        is_lexicon = options.kind in LEXICON_KINDS
    else:
        is_lexicon = options.kind == "lexicon" and suffix in lexicons.SUFFIXES
    has_conll_suffix = suffix in conll.SUFFIXES
    if is_lexicon:
        comment_count = sum(map(lexicons.is_comment, first_lines))
        if comment_count and options.is_lookup_table:
            log.info(f"{name}: skipping {pluralize(comment_count, 'comment line')}")
        lines = lexicons.convert_to_tsv(first_lines, lines)
    elif options.kind == "tags" or has_conll_suffix:
        tsv_lines = conll.convert_to_tsv(first_lines, lines, has_conll_suffix, has_tags=has_targets)
        if tsv_lines is not None:
            table = tables.parse_tsv(name, tsv_lines)
            return table._replace(has_conll_signature=conll.has_signature(first_line))
    return tables.parse_tsv(name, lines)


def select_rows(
    path: Path,
    candidates: Sequence[Table],
    options: ReadOptions,
    roles: Sequence[str],
    keep_blank_rows: bool,
) -> Iterator[Row]:
    """Calls `select_columns` on the tables of `path`, or joins CoNLL rows into sentences."""
    has_conll_suffix = tables.get_file_type(path) in conll.SUFFIXES
    if (has_conll_suffix or options.kind == "tags") and "features" not in roles:
        table = select_table(candidates, options, len(roles))
        if conll.has_token_rows(table, has_conll_suffix):
            return conll.read_sentences(table, options, roles)
        candidates = [table]
    return select_columns(candidates, options, roles, keep_blank_rows)


def _has_requested_record_keys(first_line: str, options: ReadOptions) -> bool:
    """Returns whether `first_line` is a CSV header or JSON object with the names in --columns.

    This identifies the format of a pipe, which has no file name.
    """
    if not options.requested_names or "\t" in first_line:
        return False
    column_names = set(map(fold_name, tables.list_column_names(first_line)))
    is_one_plain_column = column_names == {fold_name(first_line)}
    return options.requested_names <= column_names and not is_one_plain_column
