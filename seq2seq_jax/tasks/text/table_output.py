"""`predict --format=table`: the input's rows with a column of outputs, as for a shared task."""

import csv
import dataclasses
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from seq2seq_jax.data.disk_sequence import take_chunk
from seq2seq_jax.data.readers import text
from seq2seq_jax.data.readers.formulas import escape_formula
from seq2seq_jax.data.readers.options import ROLE_NAMES, ReadOptions
from seq2seq_jax.data.readers.rows import NonTextCell, Row, RowOrigin, TableCell
from seq2seq_jax.data.readers.tables import get_file_type
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log

# All are names of the target role, so `evaluate --outputs` finds the column by any of them.
_OUTPUT_COLUMN_NAMES = ("target", "output", "trg", "tgt")


@dataclasses.dataclass(frozen=True)
class OutputColumn:
    """Where the outputs go.

    Attributes:
        index: The index of the column in the written table.
        is_inserted: Whether it is a new column, as opposed to one of the input's.
        may_overwrite: Whether the input's column may hold text, which the outputs replace.
    """

    index: int
    is_inserted: bool = False
    may_overwrite: bool = False


def format_table(
    path: Path, options: ReadOptions, predictions: Iterable[tuple[Row, str]]
) -> Iterator[str]:
    """Yields the lines of the table. CSV and workbooks give CSV, and other inputs give TSV.

    Args:
        path: The input, whose name decides the format.
        options: The flags that it was read with.
        predictions: Each row of the input, with the model's output for it.
    """
    suffix = get_file_type(path)
    if suffix in (".json", ".jsonl", ".ndjson"):
        raise UserError("--format=table cannot copy a JSON input; use --format=jsonl")
    first_predictions, other_predictions = take_chunk(predictions)
    if not first_predictions:
        return
    first_rows = [row for row, _ in first_predictions]
    column = _choose_output_column(text.describe_path(path), first_rows, options)
    origin = first_rows[0].origin
    header_record = origin.header.record if origin and origin.header else None
    is_csv = suffix in (".csv", ".xlsx") or bool(header_record and header_record.delimiter != "\t")
    header_cells = _get_cells(origin.header, suffix) if origin and origin.header else []
    if origin and origin.header:
        yield _format_row(_name_output_column(header_cells, column), origin.header, is_csv)

    for row, output in itertools.chain(first_predictions, other_predictions):
        input_row = row.origin.row if row.origin else row
        if not input_row.find_filled_columns():
            yield ""
            continue
        cells = _get_cells(input_row, suffix)
        min_width = column.index if column.is_inserted else column.index + 1
        width = max(len(header_cells), min_width)
        cells += [""] * (width - len(cells))
        if column.is_inserted:
            cells.insert(column.index, "")
        if cells[column.index].strip() and not column.may_overwrite:
            raise UserError(
                f"{text.describe_path(path)}, line {row.line_number}: column {column.index + 1} is "
                "for the outputs but is not empty; to replace it, pass "
                f"--columns=target:{column.index + 1}"
            )
        cells[column.index] = escape_formula(output, keep_words=not is_csv)
        yield _format_row(cells, input_row, is_csv)


def _choose_output_column(name: str, rows: Sequence[Row], options: ReadOptions) -> OutputColumn:
    """Uses the target's column if it is empty or certainly holds targets, else adds a column."""
    origins = [row.origin for row in rows if row.origin]
    if not origins:
        return OutputColumn(index=1, is_inserted=True)
    _, roles, header = origins[0]
    used_columns = {index for origin in origins for index in origin.row.find_filled_columns()}
    width = max(len(origin.row.cells) for origin in origins)
    target_index = roles.get("target")
    if target_index is None and not header and "source" not in options.columns:
        # Without names, training would find the target in the first column that has no role.
        target_index = min(set(range(width)) - set(roles.values()), default=None)

    if target_index is not None:
        if target_index in (roles["source"], roles.get("features")):
            raise UserError(
                f"{name}: the outputs would replace column {target_index + 1}, an input"
            )
        if target_index not in used_columns:
            return OutputColumn(target_index, may_overwrite="target" in options.columns)
        if _holds_targets(target_index, origins[0], used_columns, options):
            if "target" not in options.columns:
                log.info(
                    f"{name}: the outputs replace the targets in column {target_index + 1}; to "
                    f"keep both, pass --columns=source:{roles['source'] + 1}"
                )
            return OutputColumn(target_index, may_overwrite=True)
    index = roles["source"] + 1
    if used_columns - set(roles.values()) or target_index is not None:
        log.info(f"{name}: the outputs are in a new column {index + 1}")
    return OutputColumn(index, is_inserted=True)


def _holds_targets(
    index: int, origin: RowOrigin, used_columns: set[int], options: ReadOptions
) -> bool:
    """Returns whether a column is named the target, or completes the columns of a training file."""
    if options.columns.keys() & {"source", "target"}:
        return "target" in options.columns
    has_only_training_columns = used_columns <= {index, *origin.columns.values()}
    if not origin.header:
        return has_only_training_columns
    header_cells = origin.header.cells
    column_name = (
        options.canonicalize_name(header_cells[index]) if index < len(header_cells) else ""
    )
    certain_names, likely_names, _ = ROLE_NAMES["target"]
    return column_name in certain_names or (
        column_name in likely_names and has_only_training_columns
    )


def _name_output_column(header_cells: list[str], column: OutputColumn) -> list[str]:
    """Returns the header, with a name for the output column if it has none."""
    cells = header_cells + [""] * (column.index - len(header_cells))
    if column.is_inserted or column.index == len(cells):
        existing_names = {cell.strip().casefold() for cell in cells}
        unused_names = (name for name in _OUTPUT_COLUMN_NAMES if name not in existing_names)
        cells.insert(column.index, next(unused_names, "prediction"))
    return cells


def _get_cells(row: Row, suffix: str) -> list[str]:
    """Returns the row's cells as the input has them."""
    if suffix == ".xlsx":
        return list(map(_format_workbook_cell, row.cells))
    cells = [cell for cell in row.cells if isinstance(cell, str)]
    if len(cells) < len(row.cells):
        raise UserError(
            f"line {row.line_number}: --format=table cannot copy a JSON value that is not text"
        )
    if row.record is None:
        return cells
    # Reading skips the spaces after a delimiter. They belong to the cell, unless a quote follows.
    raw_cells = next(csv.reader([row.record.text], delimiter=row.record.delimiter), [])
    if [cell.lstrip(" ") for cell in raw_cells] == [cell.lstrip(" ") for cell in cells]:
        return raw_cells
    return cells


def _format_workbook_cell(cell: TableCell) -> str:
    """A workbook types its cells and CSV does not, so text needs escaping to remain text."""
    if not isinstance(cell, NonTextCell):
        return escape_formula(str(cell))
    if isinstance(cell.value, bool):
        return str(cell.value).upper()
    return str(cell.value).removesuffix(" 00:00:00")


def _format_row(cells: Sequence[str], input_row: Row, is_csv: bool) -> str:
    """TSV has quotes only if the input had, since scoring scripts split it at tabs."""
    if not is_csv and input_row.record is None:
        return "\t".join(cell.replace("\t", " ") for cell in cells)
    line = io.StringIO()
    csv.writer(line, delimiter="," if is_csv else "\t").writerow(cells)
    return line.getvalue().removesuffix("\r\n")
