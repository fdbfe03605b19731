"""A table column as text cells, and the parsing of numbers in regional and accounting formats."""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar, overload

import numpy as np
from jaxtyping import Float

from seq2seq_jax.data.readers.rows import NonTextCell, TableCell
from seq2seq_jax.data.sequences import Indices
from seq2seq_jax.errors import UserError

_MISSING_MARKERS = {
    *("", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "..", "...", ":", "?"),
    *("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nd", "null", "none", "\\n"),
}
_BOOLEAN_VALUES = {"true": 1, "yes": 1, "false": 0, "no": 0}
# Larger values would overflow when errors are squared and summed.
_MAX_MAGNITUDE = 1e100
_MAX_QUOTED_CHARACTERS = 40

# For each decimal separator, the one that groups thousands. Spaces and apostrophes may too.
_THOUSANDS_SEPARATORS = {".": ",", ",": "."}
_DIGIT_SPACERS = "' \xa0\u202f"
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[-+]?(\d{{1,3}}(?<!\b0)([{thousands}{_DIGIT_SPACERS}]\d{{3}})+|\d+|(?=[{decimal}]\d))"
        rf"([{decimal}]\d*)?([eE][-+]?\d+)?"
    )
    for decimal, thousands in _THOUSANDS_SEPARATORS.items()
}
# An empty cell, or a number that `float` reads and that cannot exceed `_MAX_MAGNITUDE`.
_PLAIN_NUMBER_PATTERN = re.compile(r"(?:-?\d{1,30}(?:\.\d+)?(?:e-\d+)?)?")
_UNIT_SYMBOLS = "$€£¥%"
_UNIT_PATTERN = re.compile(rf"\s?[{_UNIT_SYMBOLS}]\s?")
_ACCOUNTING_NEGATIVE_PATTERN = re.compile(r"^(?:\((.+)\)|(.+)-)$")  # (12) or 12- for -12.

_CELL_SEPARATOR = "\0"


# Declared explicitly, since mypy infers that a generic named tuple is invariant.
Cells_co = TypeVar("Cells_co", bound=Sequence[str], covariant=True)


class Column(NamedTuple, Generic[Cells_co]):  # noqa: UP046
    """The cells of one column, with their source locations for error messages."""

    table_name: str
    name: str
    line_numbers: Sequence[int] | Indices
    cells: Cells_co

    def make_error(self, row: int, problem: str) -> UserError:
        """Returns an error that quotes the cell at `row`, followed by `problem`."""
        cell = self.cells[row][:_MAX_QUOTED_CHARACTERS]
        return UserError(
            f"{self.table_name}, line {self.line_numbers[row]}: {cell!r} in {self.name!r} {problem}"
        )

    def replace_cells(self, cells: Sequence[str]) -> TextColumn:
        """Returns a column of other `cells` on the same lines."""
        return Column(self.table_name, self.name, self.line_numbers, cells)


class PackedCells(Sequence[str]):
    """A column's cells in about as much memory as they take in the file.

    Each chunk of cells is joined into one string, since a Python string costs some 50 bytes. Cells
    pass through `clean_cell` only when they are read. Iteration is fast, and indexing is slow.
    """

    def __init__(self) -> None:
        self._chunks: list[str] = []
        self._chunk_starts = [0]

    def append_chunk(self, cells: Sequence[TableCell]) -> None:
        """Appends one or more cells."""
        texts: Sequence[str] = cells  # type: ignore[assignment]
        if set(map(type, cells)) != {str} or _CELL_SEPARATOR in "".join(texts):
            texts = [_convert_to_text(cell) for cell in cells]
        self._chunks.append(_CELL_SEPARATOR.join(texts))
        self._chunk_starts.append(len(self) + len(cells))

    def __len__(self) -> int:
        return self._chunk_starts[-1]

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(map(_unpack_chunk, self._chunks))

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return list(itertools.islice(self, *index.indices(len(self))))
        row = range(len(self))[index]
        chunk_index = bisect.bisect(self._chunk_starts, row) - 1
        return _unpack_chunk(self._chunks[chunk_index])[row - self._chunk_starts[chunk_index]]

    def iterate_raw_cells(self) -> Iterator[str]:
        """Returns the cells stripped but not cleaned. In an id such as "$5", "$" is no unit."""
        cell_lists = (chunk.split(_CELL_SEPARATOR) for chunk in self._chunks)
        return map(str.strip, itertools.chain.from_iterable(cell_lists))

    def select_rows(self, rows: Indices) -> PackedCells:
        """Returns the cells at the ascending `rows`. It unpacks only the chunks that hold any."""
        selected = PackedCells()
        rows_by_chunk = np.split(rows, np.searchsorted(rows, self._chunk_starts[1:-1]))
        for chunk, start, chunk_rows in zip(
            self._chunks, self._chunk_starts, rows_by_chunk, strict=False
        ):
            if len(chunk_rows) > 0:
                cells = np.array(chunk.split(_CELL_SEPARATOR), object)
                selected.append_chunk(cells[chunk_rows - start].tolist())
        return selected


TextColumn = Column[Sequence[str]]
PackedColumn = Column[PackedCells]


def select_rows(column: PackedColumn, rows: Indices) -> PackedColumn:
    """Returns the cells and line numbers of `column` at the ascending `rows`."""
    line_numbers = np.asarray(column.line_numbers)[rows]
    return column._replace(line_numbers=line_numbers, cells=column.cells.select_rows(rows))


def factorize_cells(cells: Iterable[str]) -> tuple[list[str], Indices]:
    """Returns the distinct cells in order of appearance, and each row's index among them.

    Unlike `pandas.factorize`, it streams, so it never holds one string object for each row.
    """
    index_by_cell: dict[str, int] = defaultdict(itertools.count().__next__)
    row_indices = np.fromiter(map(index_by_cell.__getitem__, cells), np.int64)
    return list(index_by_cell), row_indices


def clean_cell(cell: TableCell) -> str:
    """Strips a cell. A number also loses its currency or percent sign and accounting notation."""
    text = _convert_to_text(cell).strip().replace("\N{MINUS SIGN}", "-")
    number, substitution_count = _UNIT_PATTERN.subn("", text, count=1)
    if number.endswith((")", "-")):
        number, substitution_count = _ACCOUNTING_NEGATIVE_PATTERN.subn(r"-\1\2", number)
    return number if substitution_count > 0 and is_number(number) else text


def is_missing(cell: str) -> bool:
    """Returns whether `cell` is empty or a marker such as "NA"."""
    return cell.casefold() in _MISSING_MARKERS


def is_number(cell: str) -> bool:
    """Returns whether `cell` is a number with either decimal separator."""
    return any(pattern.fullmatch(cell) for pattern in _NUMBER_PATTERNS.values())


def parse_numbers(
    column: TextColumn, default_decimal: str, allow_booleans: bool = False
) -> Float[np.ndarray, "rows"]:
    """Parses a column with the one decimal separator that fits all its cells.

    Args:
        column: The cells to parse.
        default_decimal: The file's usual decimal separator, "." or ",". A column that fits both,
            such as one of 1,234, is accepted only if this is the separator in its cells.
        allow_booleans: Whether a column of true and false, or yes and no, is read as 1 and 0.

    Returns:
        The values, with NaN for each missing one.

    Raises:
        UserError: If a cell is no number, is ambiguous, or is too large.
    """
    cells = column.cells
    if default_decimal == "." and all(map(_PLAIN_NUMBER_PATTERN.fullmatch, cells)):
        # The common case gives the same result in far less time and memory.
        return np.fromiter((float(cell or "nan") for cell in cells), float)
    if allow_booleans and all(
        cell.casefold() in _BOOLEAN_VALUES or is_missing(cell) for cell in cells
    ):
        return np.array([_BOOLEAN_VALUES.get(cell.casefold(), np.nan) for cell in cells], float)

    cell_by_row = {row: cell for row, cell in enumerate(cells) if not is_missing(cell)}
    decimal = _detect_decimal_separator(column, cell_by_row, default_decimal)
    translation = str.maketrans(decimal, ".", _THOUSANDS_SEPARATORS[decimal] + _DIGIT_SPACERS)
    values = np.full(len(cells), np.nan)
    values[list(cell_by_row)] = [
        float(cell.translate(translation)) for cell in cell_by_row.values()
    ]
    is_too_large = np.abs(values) > _MAX_MAGNITUDE
    if is_too_large.any():
        problem = f"is too large; the maximum magnitude is {_MAX_MAGNITUDE:g}"
        raise column.make_error(int(is_too_large.argmax()), problem)
    return values


def _detect_decimal_separator(
    column: TextColumn, cell_by_row: dict[int, str], default_decimal: str
) -> str:
    """Returns the decimal separator of all the non-missing cells, or raises `UserError`."""
    invalid_rows = {
        decimal: [row for row, cell in cell_by_row.items() if not pattern.fullmatch(cell)]
        for decimal, pattern in _NUMBER_PATTERNS.items()
    }
    decimal = default_decimal
    thousands = _THOUSANDS_SEPARATORS[default_decimal]
    if len(invalid_rows[thousands]) < len(invalid_rows[decimal]):
        decimal = thousands
        thousands = default_decimal

    if invalid_rows[decimal]:
        row = invalid_rows[decimal][0]
        if is_number(cell_by_row[row]):
            raise column.make_error(row, "is not a number in the format of the other rows")
        raise column.make_error(row, "is not a number or an empty cell")

    if not invalid_rows[thousands]:
        ambiguous_rows = [row for row, cell in cell_by_row.items() if thousands in cell]
        if ambiguous_rows:
            raise column.make_error(
                ambiguous_rows[0],
                f"is ambiguous: {thousands!r} may separate decimals or thousands; save the numbers "
                "without a thousands separator, and with more or fewer than three decimals",
            )
    return decimal


def _convert_to_text(cell: TableCell) -> str:
    if isinstance(cell, NonTextCell):  # A spreadsheet's date or formatted number, or a missing key.
        return "" if cell.value is None else str(cell.value).removesuffix(" 00:00:00")
    return str(cell).replace(_CELL_SEPARATOR, "\N{REPLACEMENT CHARACTER}")


def _unpack_chunk(chunk: str) -> list[str]:
    """Splits and cleans a chunk. One scan of the string shows that most need only stripping."""
    markers = (*_UNIT_SYMBOLS, ")", "\N{MINUS SIGN}", "-" + _CELL_SEPARATOR)
    needs_cleaning = chunk.endswith("-") or any(marker in chunk for marker in markers)
    cells = chunk.split(_CELL_SEPARATOR)
    if needs_cleaning:
        return list(map(clean_cell, cells))
    return list(map(str.strip, cells))
