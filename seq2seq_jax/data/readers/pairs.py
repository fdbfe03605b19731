"""Reads a file of sources and targets as examples."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from seq2seq_jax.data.examples import Example, Pair, join_source
from seq2seq_jax.data.readers import markup, tables, text
from seq2seq_jax.data.readers.aligned import read_aligned_rows
from seq2seq_jax.data.readers.columns import select_columns
from seq2seq_jax.data.readers.formats import parse_lines, select_rows
from seq2seq_jax.data.readers.lexicons import strip_variant_numbers
from seq2seq_jax.data.readers.options import DataKind, ReadOptions
from seq2seq_jax.data.readers.rows import Row, Table, TableCell, join_cell
from seq2seq_jax.data.readers.shard_rows import read_shards
from seq2seq_jax.data.readers.shards import PathLike as PathLike
from seq2seq_jax.data.readers.shards import Shard, list_shards
from seq2seq_jax.data.tokenizer_runtime import normalize_text
from seq2seq_jax.errors import UserError

DEFAULT_READ_OPTIONS = ReadOptions()


def read_pairs(
    files: PathLike | tuple[PathLike, PathLike],
    layout: ReadOptions = DEFAULT_READ_OPTIONS,
    every_row: bool = False,
    features: bool = False,
    kind: DataKind = "texts",
) -> list[Pair]:
    """Reads pairs of a source and a target from a table, or from two line-aligned files.

    Args:
        files: The path of a table, or two line-aligned files as `"SOURCES,TARGETS"` or as a tuple.
            Each path may be a glob or a directory, whose files are read in natural sort order.
        layout: The read options: columns, header and encoding. By default, the columns and the
            header are detected, and the encoding is UTF-8.
        every_row: Whether to keep blank rows, so that the pairs line up with the rows of the file.
        features: Whether to read a column of features too. Each source is then its text, a tab and
            its features.
        kind: The kind of data, which decides the other formats that are accepted. `"lexicon"` also
            reads pronouncing dictionaries, and `"tags"` reads CoNLL files with any suffix.

    Returns:
        A list of named tuples `(source, target)`, one for each row. A row with a JSON list of
        targets gives a pair for each target. Texts are normalized to NFC and stripped of spaces.

    Raises:
        UserError: A file is missing or malformed, or its columns are ambiguous.

    Example:
        `Splits(train=read_pairs("train.tsv"), test=read_pairs("test.en,test.de"))`
    """
    options = dataclasses.replace(layout, kind=kind)
    examples = stream_pairs(files, options, keep_blank_rows=every_row, has_features=features)
    return list(map(Example.to_pair, examples))


def stream_pairs(
    files: PathLike | tuple[PathLike, ...] | Table,
    options: ReadOptions,
    keep_blank_rows: bool,
    has_features: bool,
) -> Iterator[Example]:
    """Returns an iterator over the examples in the rows of `read_pair_rows`."""
    _, rows = read_pair_rows(files, options, keep_blank_rows, has_features)
    return strip_variant_numbers(_convert_rows(rows, options), options.kind)


def _convert_rows(rows: Iterable[Row], options: ReadOptions) -> Iterator[Example]:
    for row in rows:
        if len(row.cells) == 2 and not options.loss_columns:
            source, target = row.cells
            # The usual row of a large corpus skips the lists and calls below.
            if isinstance(source, str) and isinstance(target, str):
                yield Example(normalize_text(source), normalize_text(target), None, row.group)
                continue
        source_cell, target_cell, *feature_cells = row.cells
        examples = make_examples(format_source(source_cell, *feature_cells), target_cell, row.group)
        if options.loss_columns:
            cells = map(row.get_role_text, options.loss_columns)
            columns = tuple(cell and normalize_text(cell) for cell in cells)
            examples = [dataclasses.replace(example, columns=columns) for example in examples]
        yield from examples


def read_pair_shards(
    files: PathLike | tuple[PathLike, ...] | Table,
    options: ReadOptions,
    keep_blank_rows: bool,
    has_features: bool = False,
) -> Iterator[tuple[Path, Iterator[Row]]]:
    """Reads the rows of each table, or of each pair of line-aligned files.

    Args:
        files: As for `read_pairs`, or a table in memory.
        options: How to read them.
        keep_blank_rows: Whether blank rows are yielded too.
        has_features: Whether each row has features.

    Returns:
        For each shard, the file of its sources, and its rows of source, target and any features. A
        table in memory is treated as a file in the working directory.
    """
    roles = ("source", "target", "features") if has_features else ("source", "target")
    if isinstance(files, Table):
        return iter([(Path(files.name), select_columns([files], options, roles, keep_blank_rows))])

    def read_shard(shard: Shard, options: ReadOptions) -> Iterator[Row]:
        if len(shard) == 2:
            return read_aligned_rows(shard[0], shard[1], options, keep_blank_rows, has_features)
        return select_rows(
            shard[0], _parse_file(shard[0], options), options, roles, keep_blank_rows
        )

    return read_shards(list_shards(files), read_shard, options)


def read_pair_rows(
    files: PathLike | tuple[PathLike, ...] | Table,
    options: ReadOptions,
    keep_blank_rows: bool,
    has_features: bool = False,
) -> tuple[Path, Iterator[Row]]:
    """Returns the first file of `read_pair_shards`, and the rows of all the shards."""
    shard_rows = read_pair_shards(files, options, keep_blank_rows, has_features)
    path, first_rows = next(shard_rows)
    other_rows = itertools.chain.from_iterable(rows for _, rows in shard_rows)
    return path, itertools.chain(first_rows, other_rows)


def _parse_file(path: Path, options: ReadOptions) -> list[Table]:
    if tables.get_file_type(path) in tables.TABLE_READERS:
        return tables.read_tables(path, options.encoding)
    document = markup.read_document(path, options.encoding)
    if isinstance(document, markup.Segments):
        raise UserError(
            f"{text.describe_path(path)}: an SGML file holds one side of each pair; give two "
            "files as SOURCES,TARGETS"
        )
    return [parse_lines(path, document, options, has_targets=True)]


def format_source(text_cell: TableCell, features_cell: TableCell | None = None) -> str:
    """Returns the normalized source of a row, with any features after a tab."""
    if features_cell is None:
        return normalize_text(join_cell(text_cell))
    return join_source(join_cell(text_cell), join_cell(features_cell))


def make_examples(source: str, target_cell: TableCell, group: str = "") -> list[Example]:
    """Returns an example for each target in a cell. All but the first are alternatives."""
    if isinstance(target_cell, str):
        return [Example.from_source(source, normalize_text(target_cell), group)]
    return [
        Example.from_source(source, normalize_text(target), group, is_alternative=index > 0)
        for index, target in enumerate(target_cell or [""])
    ]
