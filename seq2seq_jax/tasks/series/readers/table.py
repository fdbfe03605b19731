"""Loads a file or in-memory data as text columns, without its titles, units and footnotes.

`data/readers/headers.py` recognizes a header by its names. A series can have any name, so here the
header is located from the first row that has the cell types of data.
"""

import array
import csv
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from seq2seq_jax.data.disk_sequence import CHUNK_SIZE, iterate_chunks
from seq2seq_jax.data.readers.headers import drop_title_rows
from seq2seq_jax.data.readers.options import ReadOptions, fold_name
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.data.readers.rows import Row, Table
from seq2seq_jax.data.readers.shards import expand_path
from seq2seq_jax.data.readers.tables import read_tables
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.tasks.series.readers.columns import (
    Column,
    PackedCells,
    PackedColumn,
    clean_cell,
    is_missing,
    is_number,
)
from seq2seq_jax.tasks.series.readers.time_columns import TIME_COLUMN_NAMES, UNNAMED_PREFIX
from seq2seq_jax.tasks.series.readers.time_parsing import is_date
from seq2seq_jax.tasks.series.time_series import normalize_name

if TYPE_CHECKING:
    import pandas as pd

# A path, a pandas DataFrame or Series, rows below a header, records, or a dictionary of columns.
TableSource = PathLike | Iterable[Sequence[Any]] | Iterable[Mapping[str, Any]] | Mapping[Any, Any]

# How many rows after the first data row are examined to locate the header.
_LOOKAHEAD_ROW_COUNT = 20
_PROGRESS_LOG_ROW_COUNT = 500_000


class ColumnTable(NamedTuple):
    """The data rows of a table, by column.

    Attributes:
        columns: The columns, in file order.
        header: The cells of the header row, or an empty list if there is none.
        default_decimal: The decimal separator that is usual with the file's field separator.
    """

    columns: list[PackedColumn]
    header: list[str]
    default_decimal: str


class _CleanRow(NamedTuple):
    """The cleaned cells of a row, with the tests that classify it."""

    cells: list[str]

    @classmethod
    def from_row(cls, row: Row) -> Self:
        return cls([clean_cell(cell) for cell in row.cells])

    @property
    def has_value(self) -> bool:
        """Whether any cell is a date or a number."""
        return any(map(is_date, self.cells)) or any(map(is_number, self.cells))

    @property
    def is_data(self) -> bool:
        """Whether it has two values, unlike a title such as "Exported,2024-01-01"."""
        date_count = sum(map(is_date, self.cells))
        number_count = sum(map(is_number, self.cells))
        if number_count > 1 or (date_count > 0 and number_count > 0):
            return True
        missing_count = sum(map(is_missing, self.cells))
        return (
            date_count > 0 and len(self.cells) > 1 and date_count + missing_count == len(self.cells)
        )

    @property
    def is_text_header(self) -> bool:
        """Whether it has no date, and a word after its first cell."""
        has_word = any(cell and not is_number(cell) for cell in self.cells[1:])
        return has_word and not any(map(is_date, self.cells))

    @property
    def is_numeric_header(self) -> bool:
        """Whether it names its series by integers, as in "date,101,102"."""
        first_name = fold_name(self.cells[0])
        is_time_name = first_name == "" or first_name in TIME_COLUMN_NAMES
        return is_time_name and "".join(self.cells[1:]).isdecimal()

    @property
    def header_score(self) -> tuple[int, bool]:
        """A title or a row of units has no more cells than the header, and names no time."""
        filled_count = sum(1 for cell in self.cells if cell)
        has_time_name = not TIME_COLUMN_NAMES.isdisjoint(map(fold_name, self.cells))
        return filled_count, has_time_name


def load_table(source: TableSource, options: ReadOptions) -> ColumnTable:
    """Reads all the data rows of `source` into columns.

    Raises:
        UserError: If there is no data row, or a row has more cells than the header.
    """
    table = _select_table(_open_tables(source, options))
    head_rows = [_CleanRow.from_row(row) for row in table.head_rows]
    header_index = _find_header(head_rows, table.has_key_header, options.header)
    body_start = 0 if header_index is None else header_index + 1
    body_indices = range(body_start, len(head_rows))
    data_start = next((index for index in body_indices if head_rows[index].has_value), None)
    if data_start is None:
        raise UserError(f"{table.name} has no rows of data")

    if header_index is None:
        header = []
        data_rows = drop_title_rows(table, data_start)
    else:
        header = head_rows[header_index].cells
        data_rows = drop_title_rows(table, header_index)[data_start - header_index :]
        if data_start > body_start:
            unit_rows = pluralize(data_start - body_start, "row")
            log.info(f"{table.name}: skipping {unit_rows} of units below the header")

    column_names = [
        normalize_name(name) or f"{UNNAMED_PREFIX}{number}"
        for number, name in enumerate(header or [""] * len(data_rows[0].cells), start=1)
    ]
    rows = itertools.chain(data_rows, table.remaining_rows)
    columns = _read_columns(table.name, column_names, rows)
    return ColumnTable(columns, header, default_decimal="," if table.separator == ";" else ".")


def _open_tables(source: Any, options: ReadOptions) -> list[Table]:
    """Returns a file's table for each plausible separator or sheet, or the one of other data."""
    if isinstance(source, str | os.PathLike):
        path, *other_paths = expand_path(source)
        if other_paths:
            raise UserError(f"{source} has several files, but time series are read from one table")
        return read_tables(path, options.encoding, default_to_tsv=False)
    if not hasattr(source, "to_csv") and not isinstance(source, Mapping):
        source = list(source)
        has_records = any(isinstance(row, Mapping) or hasattr(row, "_fields") for row in source[:1])
        if not has_records:
            return [_convert_rows(source)]
    return [_convert_frame(_convert_to_pandas(source), options)]


def _convert_to_pandas(source: Any) -> pd.DataFrame | pd.Series:
    """Converts records, a dictionary of columns or a dictionary of values by time."""
    import pandas as pd

    if isinstance(source, Mapping) and all(map(pd.api.types.is_scalar, source.values())):
        source = pd.Series(source)
    if isinstance(source, pd.Series):
        # The index is the time, even if its cells do not look like dates.
        needs_name = source.index.dtype.kind in "if" or isinstance(source.index, pd.PeriodIndex)
        return source.rename_axis("time") if needs_name and source.index.name is None else source
    if hasattr(source, "to_csv"):
        return source
    try:
        return pd.DataFrame(source)
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"the data cannot be converted to a table: {error}") from None


def _convert_frame(frame: pd.DataFrame | pd.Series, options: ReadOptions) -> Table:
    """Returns the table that a CSV file of `frame` would give."""
    has_row_numbers = frame.ndim == 2 and frame.index.name is None and frame.index.dtype.kind == "i"
    # Row numbers are not a column of the file that a DataFrame was read from. A run that was
    # trained with them as its times asks for them by the name of an unnamed first column.
    drop_index = has_row_numbers and options.columns.get("time") != f"{UNNAMED_PREFIX}1"
    rows = csv.reader(io.StringIO(frame.to_csv(index=not drop_index)))
    # Without the empty header cell of the index, numeric names would pass for a data row.
    has_numeric_header = drop_index and all(is_number(str(name)) for name in frame.columns)
    return _convert_rows(rows)._replace(has_key_header=has_numeric_header)


def _convert_rows(rows: Iterable[Any]) -> Table:
    """Returns rows of Python values as a table of text, in which a missing value is empty."""
    import pandas as pd

    def format_cell(value: object) -> str:
        if isinstance(value, str):
            return value
        return "" if pd.isna(value) is True else str(value)

    def convert_row(line_number: int, row: Any) -> Row:
        if isinstance(row, str | bytes):
            raise UserError(
                f"row {line_number} is the text {row[:40]!r}, but must be a list of cells; pass "
                "the file's path, or csv.reader(lines)"
            )
        cells = row if isinstance(row, Iterable) else [row]
        return Row(line_number, [format_cell(cell) for cell in cells])

    return Table("the rows", [], itertools.starmap(convert_row, enumerate(rows, start=1)))


def _select_table(tables: Sequence[Table]) -> Table:
    """Returns the first table with a data row, without blank rows.

    Its `head_rows` end shortly after that row. Commas are tried last, since they also split a
    decimal number into two numbers.
    """
    for table in sorted(tables, key=lambda table: table.separator == ","):
        rows = filter(_has_content, itertools.chain(table.head_rows, table.remaining_rows))
        head_rows = []
        for row in itertools.islice(rows, CHUNK_SIZE):
            head_rows.append(row)
            if _CleanRow.from_row(row).is_data:
                head_rows += itertools.islice(rows, _LOOKAHEAD_ROW_COUNT)
                return table._replace(head_rows=head_rows, remaining_rows=rows)

    message = f"{table.name}: found no row with a time, such as 2024-12-31, and a number"
    if head_rows:
        message += f"; the last row is {_CleanRow.from_row(head_rows[-1]).cells[:3]}"
    raise UserError(message)


def _has_content(row: Row) -> bool:
    # The first cell usually decides, which saves scanning the row.
    return bool(row.cells and (str(row.cells[0]).strip() or row.find_filled_columns()))


def _find_header(
    rows: Sequence[_CleanRow], has_key_header: bool, header_flag: bool | None
) -> int | None:
    """Returns the index of the header row, or None if there is none.

    Args:
        rows: The first rows of the table, which include a data row.
        has_key_header: Whether the first row holds the keys of records.
        header_flag: True for `--header`, False for `--noheader`, and None to detect it.
    """
    if header_flag is False:
        return None
    if has_key_header:
        return 0

    first_data_index = next(index for index, row in enumerate(rows) if row.is_data)
    text_indices = [index for index in range(first_data_index) if rows[index].is_text_header]
    if text_indices:
        return max(text_indices, key=lambda index: (rows[index].header_score, index))
    for index in range(first_data_index + 1):
        if rows[index].is_numeric_header:
            return index
    return first_data_index if header_flag else None


def _read_columns(
    table_name: str, column_names: Sequence[str], rows: Iterable[Row]
) -> list[PackedColumn]:
    """Transposes `rows` into columns, one chunk at a time."""
    line_numbers = array.array("q")
    columns = [Column(table_name, name, line_numbers, PackedCells()) for name in column_names]
    for chunk in _iterate_data_chunks(table_name, rows):
        _validate_row_widths(table_name, chunk, len(columns))
        cells_by_column = itertools.zip_longest(*(row.cells for row in chunk), fillvalue="")
        for column in columns:
            column.cells.append_chunk(next(cells_by_column, [""] * len(chunk)))

        previous_count = len(line_numbers)
        line_numbers.extend(row.line_number for row in chunk)
        if len(line_numbers) // _PROGRESS_LOG_ROW_COUNT > previous_count // _PROGRESS_LOG_ROW_COUNT:
            log.info(f"{table_name}: read {len(line_numbers):,} rows so far")
    return columns


def _iterate_data_chunks(table_name: str, rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Yields non-empty chunks of `rows`, without the footnotes: final rows that have no value.

    A final row with a number, such as a total, is kept, so that its invalid time is reported.
    """
    trailing_rows: list[Row] = []
    for new_rows in iterate_chunks(rows):
        chunk = trailing_rows + new_rows
        data_count = len(chunk)
        while data_count > 0 and not _CleanRow.from_row(chunk[data_count - 1]).has_value:
            data_count -= 1
        trailing_rows = chunk[data_count:]
        if data_count > 0:
            yield chunk[:data_count]
    if trailing_rows:
        log.info(f"{table_name}: skipping {pluralize(len(trailing_rows), 'row')} of footnotes")


def _validate_row_widths(table_name: str, rows: Sequence[Row], column_count: int) -> None:
    for row in rows:
        if len(row.cells) > column_count and any(map(clean_cell, row.cells[column_count:])):
            raise UserError(
                f"{table_name}, line {row.line_number}: {pluralize(len(row.cells), 'column')}, but "
                f"the table has {column_count}; quote any number that contains a comma"
            )
