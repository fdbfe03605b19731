"""The rows and tables that every reader produces."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from seq2seq_jax.errors import UserError

# The group of a row whose cell in the group column is empty.
BLANK_GROUP = "(blank)"


class EmptyTableError(UserError):
    """A file has no rows of data, which is acceptable for one shard of several."""


class NonTextCell(NamedTuple):
    """A cell with no reliable text, such as a spreadsheet date. It is an error only if used.

    Attributes:
        reason: Completes an error message that starts "the source".
        value: The value that the file stores.
    """

    reason: str
    value: Any = None


# A tuple is a list of texts, as JSON can hold.
TableCell = str | tuple[str, ...] | NonTextCell


def format_cell(cell: TableCell) -> str:
    """Returns the text of a cell that is only a label, so that its exact form does not matter."""
    value = cell.value if isinstance(cell, NonTextCell) else cell
    return "" if value is None else str(value).strip()


def join_cell(cell: TableCell) -> str:
    """Returns the text of a cell, with the items of a list joined by spaces."""
    return cell if isinstance(cell, str) else " ".join(cell)


class CsvRecord(NamedTuple):
    """The unparsed text of a row that was read with CSV quoting rules."""

    text: str
    delimiter: str


class RowOrigin(NamedTuple):
    """The table row that some cells were selected from.

    Attributes:
        row: The complete row.
        columns: The column index of each role.
        header: The table's header, if it has one.
    """

    row: Row
    columns: Mapping[str, int]
    header: Row | None


class Row(NamedTuple):
    """One row of a table.

    Attributes:
        line_number: The line of the file on which the row starts, counting from 1.
        cells: All its cells or, after column selection, one for each role.
        origin: After column selection, the complete row.
        record: Its unparsed text, if it was read as CSV.
    """

    line_number: int
    cells: list[TableCell]
    origin: RowOrigin | None = None
    record: CsvRecord | None = None

    @property
    def group(self) -> str:
        """The row's value in the group column, or "" if the table has no such column."""
        if self.origin is None or "group" not in self.origin.columns:
            return ""
        return format_cell(self.origin.row.get_cell(self.origin.columns["group"])) or BLANK_GROUP

    def get_role_text(self, role: str) -> str | None:
        """Returns the text in the column of `role`, or None if the table has no such column."""
        if self.origin is None or role not in self.origin.columns:
            return None
        cell = self.origin.row.get_cell(self.origin.columns[role])
        return "" if isinstance(cell, NonTextCell) else join_cell(cell)

    def get_cell(self, index: int) -> TableCell:
        """Returns the cell at `index`, or "" if the row has no such column."""
        return self.cells[index] if 0 <= index < len(self.cells) else ""

    def is_blank(self) -> bool:
        """Returns whether every cell is empty or whitespace."""
        for cell in self.cells:  # noqa: SIM110  (This runs for each row, and `all` is slower.)
            if not isinstance(cell, str) or cell.strip():
                return False
        return True

    def find_filled_columns(self) -> list[int]:
        """Returns the indices of the cells that are not blank."""
        return [
            index
            for index, cell in enumerate(self.cells)
            if not isinstance(cell, str) or cell.strip()
        ]


class Table(NamedTuple):
    """A table that is read lazily.

    Attributes:
        name: Its name in messages.
        head_rows: The first rows, from which its header and columns are inferred.
        remaining_rows: The other rows, which can be iterated only once.
        has_key_header: Whether the first row is known to be a header, made from record keys.
        separator: The delimiter, if it was read as CSV.
        has_conll_signature: Whether its first line was a CoNLL document marker or metadata.
        row_noun: What `Row.line_number` counts, for messages.
        nested_names: The path of each nested field, such as "translation.de".
        project_remaining_rows: For a columnar file, returns `remaining_rows` in which only the
            columns at the given indices are read.
    """

    name: str
    head_rows: list[Row]
    remaining_rows: Iterable[Row] = ()
    has_key_header: bool = False
    separator: str = ""
    has_conll_signature: bool = False
    row_noun: str = "line"
    nested_names: Sequence[str] = ()
    project_remaining_rows: Callable[[Collection[int]], Iterable[Row]] | None = None
