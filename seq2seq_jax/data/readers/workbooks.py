"""Reads the sheets of an .xlsx workbook as tables."""

import io
import itertools
import re
import statistics
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from seq2seq_jax.data.disk_sequence import take_chunk
from seq2seq_jax.data.readers import text
from seq2seq_jax.data.readers.rows import NonTextCell, Row, Table, TableCell
from seq2seq_jax.errors import UserError

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

# Rows are padded to a common width, but one distant cell must not widen them beyond this.
_MAX_PADDED_WIDTH = 256
# How a workbook escapes control characters, and an underscore that would start such an escape.
_ESCAPE = re.compile("_x(?!0000)(00[01][0-9A-Fa-f]|005[Ff])_")
# The number formats in which a value is displayed as Python prints it.
_PLAIN_FORMATS = {int: ("General", "@", "0"), float: ("General", "@")}
# What openpyxl raises for a damaged file.
_PARSE_ERRORS = (zipfile.BadZipFile, zlib.error, LookupError, OSError, SyntaxError, ValueError)

# The non-empty cells of a sheet, by row and column number from 1.
_SparseCells = dict[int, dict[int, TableCell]]


def read_sheets(path: Path) -> list[Table]:
    """Returns a table for each visible sheet. A formula is read as its stored result."""
    with text.open_binary(path) as file:
        content = file.read()
    tables = []
    try:
        # openpyxl warns about the styles and extensions that it skips.
        with warnings.catch_warnings(action="ignore"):
            for title, sheet in _load_sheets(content, use_formula_results=False).items():
                name = f"{path} (sheet {title!r})"
                head_rows, remaining_rows = take_chunk(
                    _make_rows(name, _read_cells(content, sheet))
                )
                tables.append(Table(name, head_rows, remaining_rows))
    except UserError:
        raise
    except _PARSE_ERRORS as error:
        raise UserError(f"{path}: not a readable .xlsx workbook ({error})") from None
    if not tables:
        raise UserError(f"{path} has no visible sheet")
    return tables


def _load_sheets(content: bytes, use_formula_results: bool) -> dict[str, ReadOnlyWorksheet]:
    import openpyxl  # It is slow to import, and rarely needed.

    workbook = openpyxl.load_workbook(
        io.BytesIO(content), data_only=use_formula_results, read_only=True
    )
    return {sheet.title: sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"}


def _iterate_stored_cells(sheet: ReadOnlyWorksheet) -> Iterator[ReadOnlyCell]:
    from openpyxl.cell.read_only import EMPTY_CELL

    sheet.reset_dimensions()  # Some programs declare too small a size, which would hide rows.
    cells = itertools.chain.from_iterable(sheet.iter_rows())
    return (cell for cell in cells if cell is not EMPTY_CELL)


def _read_cells(content: bytes, sheet: ReadOnlyWorksheet) -> _SparseCells:
    cells: _SparseCells = {}
    formula_positions = set()
    for cell in _iterate_stored_cells(sheet):
        if cell.data_type == "f":
            formula_positions.add((cell.row, cell.column))
        elif cell.value not in (None, ""):
            cells.setdefault(cell.row, {})[cell.column] = _convert_value(cell)
    if not formula_positions:
        return cells

    # A program that cannot calculate stores no result or 0, and requests a recalculation.
    workbook_xml = zipfile.ZipFile(io.BytesIO(content)).read("xl/workbook.xml")
    needs_recalculation = bool(re.search(rb'fullCalcOnLoad="(1|true)"', workbook_xml))
    # openpyxl loads either formulas or their results, so the workbook is loaded again.
    result_sheet = _load_sheets(content, use_formula_results=True)[sheet.title]
    for cell in _iterate_stored_cells(result_sheet):
        if (cell.row, cell.column) in formula_positions:
            result = _convert_formula_result(cell, needs_recalculation)
            if result:
                cells.setdefault(cell.row, {})[cell.column] = result
    return cells


def _convert_formula_result(cell: ReadOnlyCell, needs_recalculation: bool) -> TableCell:
    if cell.value is None and cell.data_type == "str" and not needs_recalculation:
        return ""
    if cell.value is None or (needs_recalculation and cell.value == 0):
        return NonTextCell(
            reason=f"is a formula with no stored result, in cell {cell.coordinate}; recalculate "
            "the workbook in a spreadsheet program, and save it",
            value=f"uncalculated formula in {cell.coordinate}",
        )
    return _convert_value(cell)


def _convert_value(cell: ReadOnlyCell) -> TableCell:
    if cell.data_type == "s":
        return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), cell.value)
    if cell.number_format in _PLAIN_FORMATS.get(type(cell.value), ()):
        return str(cell.value)
    return NonTextCell(
        reason=f"was stored by the spreadsheet as {cell.value}, not as typed; format the column "
        "as text",
        value=cell.value,
    )


def _make_rows(name: str, cells: _SparseCells) -> Iterator[Row]:
    """Yields dense rows down to the last non-empty one, and empties `cells` to free memory."""
    widths = list(map(max, cells.values())) or [0]
    padded_width = min(max(widths), max(_MAX_PADDED_WIDTH, statistics.median_low(widths)))
    for row_number in range(1, max(cells, default=0) + 1):
        row_cells = cells.pop(row_number, {})
        length = sum(len(cell) for cell in row_cells.values() if isinstance(cell, str))
        if length > text.MAX_LINE_LENGTH:
            raise UserError(
                f"{name}, line {row_number}: has over {text.MAX_LINE_LENGTH:,} characters, which "
                "is the limit"
            )
        width = max(padded_width, *row_cells) if row_cells else 0
        yield Row(row_number, [row_cells.get(column, "") for column in range(1, width + 1)])
