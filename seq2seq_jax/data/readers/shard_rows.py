"""Reads the shards of a corpus in turn, and checks that their columns agree.

Each shard is parsed as a file on its own would be, so it may have its own header.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from seq2seq_jax.data.readers.headers import are_column_names
from seq2seq_jax.data.readers.options import ReadOptions, fold_name
from seq2seq_jax.data.readers.rows import EmptyTableError, Row, RowOrigin
from seq2seq_jax.data.readers.shards import Shard
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log, pluralize

ShardReader = Callable[[Shard, ReadOptions], Iterator[Row]]

_DECLARED_SHARD_COUNT = re.compile(r"\d+-of-(\d+)")


def read_shards(
    shards: Sequence[Shard], read_shard: ShardReader, options: ReadOptions
) -> Iterator[tuple[Path, Iterator[Row]]]:
    """Opens the first shard immediately, and each other when the iterator reaches it.

    Args:
        shards: The result of `list_shards`.
        read_shard: Returns the rows of one shard, after column selection.
        options: How to read each shard.

    Returns:
        The path of each shard's sources, and its rows. Empty shards are skipped with a warning.

    Raises:
        UserError: A shard is invalid, two shards disagree in their columns, or all are empty.
    """
    if len(shards) == 1:  # It may be a pipe, whose first row must not be awaited here.
        return iter([(shards[0][0], read_shard(shards[0], options))])
    log.info(f"reading {len(shards):,} shards, from {shards[0][0]} to {shards[-1][0]}")
    _warn_about_missing_shards(shards)
    results = _read_matching_shards(shards, read_shard, options)
    return itertools.chain([next(results)], results)


def _read_matching_shards(
    shards: Sequence[Shard], read_shard: ShardReader, options: ReadOptions
) -> Iterator[tuple[Path, Iterator[Row]]]:
    first_path = None
    first_origin = None
    for shard in shards:
        try:
            rows = read_shard(shard, options)
            row = next(rows)
        except EmptyTableError, StopIteration:
            log.warning(f"skipping {shard[0]}, which has no rows of data")
            continue
        if first_path is None:
            first_path = shard[0]
            first_origin = row.origin
            options = dataclasses.replace(options, logs_columns=False)
        elif first_origin and row.origin:
            _validate_same_columns(first_path, first_origin, shard[0], row.origin, options)
            _validate_same_width(first_path, first_origin, shard[0], row.origin, options)
            _validate_no_repeated_header(first_path, first_origin, shard[0], row.origin, options)
        yield shard[0], itertools.chain([row], rows)
    if first_path is None:
        raise UserError(f"no shard from {shards[0][0]} to {shards[-1][0]} has rows of data")


def _validate_same_columns(
    first_path: Path, first_origin: RowOrigin, path: Path, origin: RowOrigin, options: ReadOptions
) -> None:
    """Raises `UserError` unless each role has the same name in both shards, or else index."""
    for role in ("source", "target", "features"):
        if role not in first_origin.columns or role not in origin.columns:
            continue
        first_column = _identify_column(first_origin, role)
        column = _identify_column(origin, role)
        if first_origin.header and origin.header:
            canonical_names = set(map(options.canonicalize_name, (first_column, column)))
            if first_column == column or canonical_names <= set().union(*options.roles[role]):
                continue
        elif first_origin.columns[role] == origin.columns[role]:
            continue
        if bool(first_origin.header) != bool(origin.header):
            advice = "give every shard a header"
        elif options.header:
            advice = "with --header, every shard must have one"
        else:
            advice = "choose the columns with --columns" + (", by name" if origin.header else "")
        raise UserError(
            f"{path}: the {role} is column {column!r:.60}, but in {first_path} it is column "
            f"{first_column!r:.60}; {advice}"
        )


def _identify_column(origin: RowOrigin, role: str) -> str | int:
    """Returns the name of the column of `role` or, without a header, its number from 1."""
    index = origin.columns[role]
    return fold_name(origin.header.get_cell(index)) if origin.header else index + 1


def _validate_same_width(
    first_path: Path, first_origin: RowOrigin, path: Path, origin: RowOrigin, options: ReadOptions
) -> None:
    """Raises `UserError` if an extra column may have shifted the columns that have no names."""
    rows = (first_origin.row, origin.row)
    if options.columns or (first_origin.header and origin.header) or any(map(Row.is_blank, rows)):
        return
    narrow_row, wide_row = sorted(rows, key=lambda row: len(row.cells))
    if wide_row.find_filled_columns()[-1] >= len(narrow_row.cells):
        raise UserError(
            f"{path}, line {origin.row.line_number}: {pluralize(len(origin.row.cells), 'column')}, "
            f"but {first_path} has {len(first_origin.row.cells)}; give every shard a header, or "
            "choose the columns with --columns"
        )


def _validate_no_repeated_header(
    first_path: Path, first_origin: RowOrigin, path: Path, origin: RowOrigin, options: ReadOptions
) -> None:
    """Raises `UserError` if both shards start with the same names, which were read as data."""
    if options.header is not None or first_origin.header or origin.header:
        return
    names = origin.row.cells
    has_same_names = set(map(fold_name, names)) == set(map(fold_name, first_origin.row.cells))
    if has_same_names and are_column_names(names):
        raise UserError(
            f"{first_path} and {path} both start with {names}; pass --header if that line names "
            "the columns, or --noheader if it is data"
        )


def _warn_about_missing_shards(shards: Sequence[Shard]) -> None:
    """Warns if names such as train-00000-of-00008 declare more shards than there are."""
    match = _DECLARED_SHARD_COUNT.search(shards[0][0].name)
    if match and int(match[1]) > len(shards):
        log.warning(
            f"{shards[0][0]} is one of {int(match[1]):,} shards, but only {len(shards):,} are read"
        )
