"""Reads the inputs of `predict` and `sample`, which are plain lines or a table.

An input is a table only if a flag, its file name or its first line says so. Nothing else is
inferred, so a line means the same in a file, a pipe, a Python list and an export.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from seq2seq_jax.data.disk_sequence import take_chunk
from seq2seq_jax.data.readers import conll, lexicons, markup, tables, text
from seq2seq_jax.data.readers.column_inference import is_majority
from seq2seq_jax.data.readers.columns import select_columns
from seq2seq_jax.data.readers.formats import parse_lines, select_rows
from seq2seq_jax.data.readers.headers import is_header
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.readers.rows import Row, Table
from seq2seq_jax.data.readers.shard_rows import read_shards
from seq2seq_jax.data.readers.shards import PathLike, Shard, expand_path
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log, pluralize


def read_source_rows(
    file: PathLike | Table, options: ReadOptions, has_features: bool = False
) -> Iterator[Row]:
    """Returns the rows of all the shards of `read_source_shards`."""
    shard_rows = read_source_shards(file, options, has_features)
    return itertools.chain.from_iterable(rows for _, rows in shard_rows)


def read_source_shards(
    file: PathLike | Table, options: ReadOptions, has_features: bool = False
) -> Iterator[tuple[Path, Iterator[Row]]]:
    """Reads the inputs of a model, keeping blank ones.

    Args:
        file: A file, a glob, a directory, standard input, or a table in memory.
        options: How to read it.
        has_features: Whether each source has features.

    Returns:
        The path of each shard and its rows. Each line, table row, segment or CoNLL sentence gives
        a row of a source and any features.
    """
    roles = ("source", "features") if has_features else ("source",)
    if isinstance(file, Table):
        rows = select_columns([file], options, roles, keep_blank_rows=True)
        return iter([(Path(file.name), rows)])
    paths = expand_path(file)
    if options.copies_all_columns:
        if paths != [Path(file).expanduser()]:
            raise UserError(f"--format=table copies one file, but {file} is a glob or a directory")
        if tables.get_file_type(paths[0]) == ".parquet":
            raise UserError("--format=table cannot copy a Parquet input; use --format=jsonl")

    def read_shard(shard: Shard, options: ReadOptions) -> Iterator[Row]:
        return _read_file(shard[0], options, roles)

    return read_shards([(path,) for path in paths], read_shard, options)


def _read_file(path: Path, options: ReadOptions, roles: Sequence[str]) -> Iterator[Row]:
    has_features = "features" in roles
    suffix = tables.get_file_type(path)
    if suffix in tables.TABLE_READERS:
        candidates = tables.read_tables(path, options.encoding)
        return select_rows(path, candidates, options, roles, keep_blank_rows=True)

    name = text.describe_path(path)
    document = markup.read_document(path, options.encoding)
    first_lines, other_lines = take_chunk(markup.get_texts(document))
    lines = itertools.chain(first_lines, other_lines)
    if _is_table(first_lines, suffix, options, has_features):
        table = parse_lines(path, lines, options, has_targets=False)
        return select_rows(path, [table], options, roles, keep_blank_rows=True)
    if options.kind == "tags" and conll.has_span_tag_column(first_lines):
        log.warning(
            f"{name}: each line is read as a sentence; to read CoNLL columns, end the file name in "
            ".conll or pass --columns=source:1"
        )
    _warn_about_column_names(name, first_lines, options)
    return _parse_lines_with_features(name, lines) if has_features else _wrap_lines(name, lines)


def are_tab_separated(inputs: Iterable[object]) -> bool:
    """Returns whether the first non-blank string has a tab, and most have one after some text."""
    lines = [line for line in inputs if isinstance(line, str) and line.strip()]
    # A leading tab may be a document's indentation.
    return is_majority("\t" in line.lstrip() for line in lines) and "\t" in lines[0]


def _is_table(
    first_lines: Sequence[str], suffix: str, options: ReadOptions, has_features: bool
) -> bool:
    """Returns whether an input is a table, as opposed to one input on each line.

    Args:
        first_lines: The start of the input.
        suffix: The file type, which is empty for standard input.
        options: The user's flags, and the kind of data that the run reads.
        has_features: Whether a plain line is a source, a tab and its features.
    """
    if options.columns or options.header or suffix in conll.SUFFIXES:
        return True
    if options.kind == "lexicon" and suffix in lexicons.SUFFIXES:
        return True
    lines = [line for line in first_lines if line.strip()]
    if not lines:
        return False
    if suffix == ".tsv" and is_majority("\t" in line for line in lines):
        return True
    if has_features:
        first_row = Row(1, [cell.strip('"') for cell in lines[0].split("\t")])
        if len(first_row.cells) == 2:
            return options.header is None and is_header(first_row, options)
        return len(first_row.cells) > 2
    if options.kind == "tags" and conll.has_signature(lines[0]):
        return True
    return are_tab_separated(lines)


def _warn_about_column_names(name: str, first_lines: Sequence[str], options: ReadOptions) -> None:
    """Warns if plain lines start like JSON Lines or a CSV file with a source column."""
    first_line = next(filter(str.strip, first_lines), "")
    column_names = tables.list_column_names(first_line)
    if column_names == [first_line.strip(' "')]:
        return
    source_names = set().union(*options.roles["source"])
    for column_name in column_names:
        if options.canonicalize_name(column_name) in source_names:
            log.warning(
                f"{name}: each line is read as one source; if the input is CSV or JSON Lines, pass "
                f"--columns=source:{column_name}"
            )
            return


def _parse_lines_with_features(name: str, lines: Iterable[str]) -> Iterator[Row]:
    for line_number, line in enumerate(lines, 1):
        cells = line.split("\t") if line.strip() else ["", ""]
        if len(cells) != 2:
            raise UserError(
                f"{name}, line {line_number}: {pluralize(len(cells), 'column')}, where 2 are "
                "needed (source, features), with one tab between them; for a joint run, --language "
                "can give the group"
            )
        yield Row(line_number, [*cells])


def _wrap_lines(name: str, lines: Iterable[str]) -> Iterator[Row]:
    """Yields a row of one cell for each line."""
    has_warned = False
    for line_number, line in enumerate(lines, 1):
        if not has_warned and "\t" in line.strip():
            has_warned = True
            log.warning(
                f"{name}, line {line_number}: tabs are read as spaces; if the input is a table, "
                "pass --columns"
            )
        yield Row(line_number, [line])
