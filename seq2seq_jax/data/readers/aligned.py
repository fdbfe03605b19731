"""Reads two line-aligned files, one of sources and one of targets."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from seq2seq_jax.data.readers import markup
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.readers.rows import EmptyTableError, Row
from seq2seq_jax.data.tokenizer_runtime import normalize_text
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import pluralize


def read_aligned_rows(
    source_path: Path,
    target_path: Path,
    options: ReadOptions,
    keep_blank_rows: bool,
    has_features: bool,
) -> Iterator[Row]:
    """Yields a row of source, target and any features for each pair of lines.

    Args:
        source_path: The file of sources.
        target_path: The file of targets.
        options: The encoding, and whether each file starts with a header line.
        keep_blank_rows: Whether lines that are blank in both files are yielded too.
        has_features: Whether each source is followed by a tab and its features.

    Raises:
        UserError: The files have different numbers of lines or no data, or a source lacks features.
    """
    if "group" in options.columns:
        raise UserError("line-aligned files have no column of groups; name the files with {}")
    if options.columns:
        raise UserError(
            f"--columns is for tables, but {source_path} and {target_path} are line-aligned files"
        )
    has_rows = False
    line_pairs = _zip_lines(source_path, target_path, options)
    for line_number, (source, target) in enumerate(line_pairs, 2 if options.header else 1):
        if has_features and source.strip() and source.count("\t") != 1:
            raise UserError(
                f"{source_path}, line {line_number}: expected a source, a tab and its features"
            )
        if not keep_blank_rows and _is_blank(source) and _is_blank(target):
            continue
        has_rows = True
        if has_features:
            text, *features = source.split("\t")
            yield Row(line_number, [text, target, *features])
        else:
            yield Row(line_number, [source, target])
    if not has_rows:
        raise EmptyTableError(f"{source_path} and {target_path} have no lines of data")


def _zip_lines(
    source_path: Path, target_path: Path, options: ReadOptions
) -> Iterator[tuple[str, str]]:
    """Yields the pairs of lines. One file may have extra blank lines at its end."""
    source_document = markup.read_document(source_path, options.encoding)
    target_document = markup.read_document(target_path, options.encoding)
    line_pairs = itertools.zip_longest(
        markup.get_texts(source_document), markup.get_texts(target_document, order=source_document)
    )
    if options.header:
        next(line_pairs, None)

    last_source_number = 0
    last_target_number = 0
    have_equal_lengths = True
    # Blank pairs are withheld until it is known that they are not such extra lines.
    pending_pairs: list[tuple[str, str]] = []
    for line_number, (source, target) in enumerate(line_pairs, 1):
        if source and target and not (pending_pairs or source.isspace() or target.isspace()):
            last_source_number = last_target_number = line_number
            yield source, target
            continue
        if not _is_blank(source):
            last_source_number = line_number
        if not _is_blank(target):
            last_target_number = line_number
        if source is None or target is None:
            have_equal_lengths = False
            continue
        pending_pairs.append((source, target))
        if line_number in (last_source_number, last_target_number):
            yield from pending_pairs
            pending_pairs.clear()
    if have_equal_lengths:
        yield from pending_pairs
    elif last_source_number != last_target_number:
        raise UserError(
            f"{source_path} has {pluralize(last_source_number, 'line')} but {target_path} has "
            f"{last_target_number:,}; line-aligned files must have equally many"
        )


def _is_blank(line: str | None) -> bool:
    # Normalization keeps a no-break space, so a line of those is not blank.
    return not line or (line.isspace() and not normalize_text(line))
