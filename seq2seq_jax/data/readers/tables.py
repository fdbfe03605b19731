"""Parses TSV and CSV, and selects the reader of a table by its suffix."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from seq2seq_jax.data import disk_sequence
from seq2seq_jax.data.disk_sequence import iterate_chunks, take_chunk
from seq2seq_jax.data.readers import json_records, parquet, text, workbooks
from seq2seq_jax.data.readers.column_inference import is_majority
from seq2seq_jax.data.readers.decompression import strip_compression_suffix
from seq2seq_jax.data.readers.rows import CsvRecord, Row, Table
from seq2seq_jax.errors import UserError

# Each description completes "cannot read", and says how to convert the file.
PO_DESCRIPTION = "a gettext PO file; convert it to .csv, as with po2csv from translate-toolkit"
TMX_DESCRIPTION = (
    "a TMX translation memory; in your translation tool, export its texts as two columns of a "
    ".tsv, .csv or .xlsx file"
)
XLIFF_DESCRIPTION = (
    "an XLIFF file; convert it to .csv, as with xliff2po and po2csv from translate-toolkit"
)
# `markup` recognizes further unsupported formats by their content.
_UNSUPPORTED_SUFFIXES = {
    **dict.fromkeys((".po", ".pot"), PO_DESCRIPTION),
    **dict.fromkeys((".xlf", ".xliff", ".sdlxliff", ".mxliff"), XLIFF_DESCRIPTION),
    ".tmx": TMX_DESCRIPTION,
    ".mo": "a compiled gettext file; convert it to .csv, as with msgunfmt and po2csv",
    **{
        suffix: f"{suffix} files; save it as .xlsx, .csv or .tsv"
        for suffix in (".xls", ".ods", ".numbers", ".zip")
    },
    **dict.fromkeys(
        (".arrow", ".feather"), "an Arrow file; convert it to .parquet, as with Dataset.to_parquet"
    ),
    **dict.fromkeys((".tar", ".tgz"), "a tar archive; extract its files"),
}

_CSV_SEPARATORS = (",", ";", "\t")
_SEPARATOR_SAMPLE_SIZE = 200
# The first line with which Excel declares a separator.
_SEPARATOR_DECLARATION = re.compile(r"sep=(.)[\r\n]+")
_JSON_OBJECT_START = re.compile(r'\s*\{\s*"')
# A TSV cell that is entirely in quotes. The last one in a sample may lack its closing quote.
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"((?:[^"]++|"")*+)(?:"(?![^\t\n])|\Z)')
# Fewer quoted cells than this may all contain a comma by chance.
_MIN_EXCEL_QUOTED_CELLS = 5


def get_file_type(path: Path) -> str:
    """Returns the lowercase suffix of `path`, ignoring that of a compression format."""
    return strip_compression_suffix(path).suffix.lower()


def validate_file_type(path: Path) -> None:
    """Raises a `UserError` that names the format, if the suffix of `path` is unsupported."""
    description = _UNSUPPORTED_SUFFIXES.get(get_file_type(path))
    if description:
        raise UserError(f"{text.describe_path(path)}: cannot read {description}")


def read_tables(path: Path, encoding: str, default_to_tsv: bool = True) -> list[Table]:
    """Returns a table for each sheet of a workbook, or for each separator that parses a file.

    Args:
        path: The file, whose suffix selects one of `TABLE_READERS`.
        encoding: The encoding of a file that has no byte-order mark.
        default_to_tsv: Whether a file with any other suffix is read as TSV, or else as CSV.
    """
    validate_file_type(path)
    default_reader = _read_tsv if default_to_tsv else _read_csv
    return TABLE_READERS.get(get_file_type(path), default_reader)(path, encoding)


def list_column_names(first_line: str) -> list[str]:
    """Returns the column names that a line would give as JSON Lines or as a CSV header."""
    if _JSON_OBJECT_START.match(first_line):
        with contextlib.suppress(msgspec.DecodeError):
            return list(msgspec.json.decode(first_line, type=dict[str, Any]))
        return []
    return [name.strip(' "') for name in first_line.split(_get_header_separator(first_line))]


def parse_records(name: str, first_line: str, lines: Iterable[str]) -> Table:
    """Parses `lines` as the JSON Lines or CSV that `list_column_names` found in `first_line`."""
    if _JSON_OBJECT_START.match(first_line):
        return json_records.parse_jsonl(name, lines)
    terminated_lines = (f"{line}\n" for line in lines)
    return _parse_csv(name, terminated_lines, _get_header_separator(first_line))


def _get_header_separator(header: str) -> str:
    return max(",;", key=header.count)


def parse_tsv(name: str, lines: Iterable[str]) -> Table:
    """Parses tab-separated `lines`. Quotes are literal, unless a CSV writer added them."""
    head_rows, remaining_rows = take_chunk(_parse_tsv_rows(name, iter(lines)))
    return Table(name, head_rows, remaining_rows)


def _parse_tsv_rows(name: str, lines: Iterator[str]) -> Iterator[Row]:
    """Splits lines at tabs. The first chunk with a quote decides whether quotes are CSV syntax."""
    line_count = 0
    first_chunk: list[str] = []
    has_literal_quotes = False
    for chunk in iterate_chunks(lines):
        if not has_literal_quotes and any('"' in line for line in chunk):
            if len(chunk) == disk_sequence.CHUNK_SIZE:
                # The first quote may be at the very end of its chunk.
                chunk += take_chunk(lines, line_count + len(chunk))[0]
            if _has_csv_quoting("\n".join(first_chunk + chunk)):
                terminated_lines = (f"{line}\n" for line in itertools.chain(chunk, lines))
                yield from _parse_csv_rows(name, terminated_lines, "\t", line_count + 1)
                return
            has_literal_quotes = True
        for line_number, line in enumerate(chunk, line_count + 1):
            yield Row(line_number, line.split("\t"))  # type: ignore[arg-type]
        line_count += len(chunk)
        first_chunk = first_chunk or chunk


def _has_csv_quoting(content: str) -> bool:
    """Returns whether quotes in a TSV only wrap entire cells, as pandas, R or Excel adds them."""
    unquoted_content = _QUOTED_CELL.sub("\0", content)
    if '"' in unquoted_content:
        return False
    quoted_cells = _QUOTED_CELL.findall(content)
    simple_cells = [cell for cell in quoted_cells if "\t" not in cell and "\n" not in cell]
    if any('""' in cell for cell in simple_cells):  # pandas and the csv module double quotes.
        return True
    if len(simple_cells) < len(quoted_cells):
        # Two literal quotes can enclose entire rows by chance, but those rows are already regular.
        return _count_ragged_rows(unquoted_content) < _count_ragged_rows(content)
    # R quotes everything but numbers, and Excel quotes the cells that contain a comma.
    is_from_r = not re.search(r"[^\s\0\d.-]", unquoted_content)
    is_from_excel = (
        len(quoted_cells) >= _MIN_EXCEL_QUOTED_CELLS
        and "," not in unquoted_content
        and all("," in cell for cell in quoted_cells)
    )
    return is_from_r or is_from_excel


def _count_ragged_rows(content: str) -> int:
    """Returns how many non-blank lines lack the most frequent nonzero number of tabs."""
    tab_counts = Counter(line.count("\t") for line in content.split("\n") if line.strip())
    regular_count = max((count for tabs, count in tab_counts.items() if tabs), default=0)
    return tab_counts.total() - regular_count


def _read_tsv(path: Path, encoding: str) -> list[Table]:
    return [parse_tsv(text.describe_path(path), text.read_lines(path, encoding))]


def _read_csv(path: Path, encoding: str) -> list[Table]:
    name = text.describe_path(path)
    first_lines, other_lines = take_chunk(text.read_raw_lines(path, encoding, is_csv=True))
    first_line = first_lines[0] if first_lines else ""
    # A pipe has no suffix to show that it holds JSON Lines.
    if get_file_type(path) not in TABLE_READERS and _JSON_OBJECT_START.match(first_line):
        return [json_records.parse_jsonl(name, itertools.chain(first_lines, other_lines))]
    declaration = _SEPARATOR_DECLARATION.fullmatch(first_line)
    if declaration:
        lines = itertools.chain(["\n"], first_lines[1:], other_lines)
        return [_parse_csv(name, lines, separator=declaration[1])]

    def splits_most_rows(separator: str) -> bool:
        rows = _parse_csv_rows(name, first_lines, separator, strict=False)
        sample = itertools.islice(rows, _SEPARATOR_SAMPLE_SIZE)
        return is_majority(len(row.cells) > 1 for row in sample if not row.is_blank())

    separators = list(filter(splits_most_rows, _CSV_SEPARATORS)) or [","]
    line_copies = itertools.tee(other_lines, len(separators))
    tables = []
    error_messages = []
    for separator, line_copy in zip(separators, line_copies, strict=True):
        try:
            table = _parse_csv(name, itertools.chain(first_lines, line_copy), separator)
        except UserError as error:
            error_messages.append(str(error))
            continue
        if separator != ",":
            table = table._replace(name=f"{name} (split at {separator!r})")
        tables.append(table)
    if not tables:
        raise UserError(error_messages[0])
    return tables


def _parse_csv(name: str, lines: Iterable[str], separator: str) -> Table:
    head_rows, remaining_rows = take_chunk(_parse_csv_rows(name, lines, separator))
    return Table(name, head_rows, remaining_rows, separator=separator)


def _parse_csv_rows(
    name: str, lines: Iterable[str], separator: str, first_line_number: int = 1, strict: bool = True
) -> Iterator[Row]:
    parsed_lines, raw_lines = itertools.tee(lines)
    reader = csv.reader(parsed_lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line_count = 0
    try:
        for cells in reader:
            raw_text = "".join(itertools.islice(raw_lines, reader.line_num - line_count))
            yield Row(
                first_line_number + line_count, [*cells], None, CsvRecord(raw_text, separator)
            )
            line_count = reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{name}, line {first_line_number + line_count}: not valid CSV ({error}); look for an "
            "unpaired quote"
        ) from None


def _read_json(path: Path, encoding: str) -> list[Table]:
    return [json_records.read_json(path, encoding)]


def _read_jsonl(path: Path, encoding: str) -> list[Table]:
    return [json_records.read_jsonl(path, encoding)]


def _read_parquet(path: Path, encoding: str) -> list[Table]:
    return [parquet.read_table(path)]  # Its texts are always UTF-8.


def _read_workbook(path: Path, encoding: str) -> list[Table]:
    return workbooks.read_sheets(path)  # A workbook declares its own encoding.


TABLE_READERS: dict[str, Callable[[Path, str], list[Table]]] = {
    ".csv": _read_csv,
    ".json": _read_json,
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".parquet": _read_parquet,
    ".xlsx": _read_workbook,
}
