"""Assigns the columns of a table to the roles time, target, input, known and id."""

import array
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from seq2seq_jax.data.readers.columns import ROW_NUMBER_NAMES
from seq2seq_jax.data.readers.options import ColumnSpec, fold_name
from seq2seq_jax.data.sequences import Indices
from seq2seq_jax.errors import UserError, build_choice_error
from seq2seq_jax.log import log
from seq2seq_jax.tasks.series.readers import time_columns
from seq2seq_jax.tasks.series.readers.columns import (
    Column,
    PackedCells,
    PackedColumn,
    TextColumn,
    factorize_cells,
    is_missing,
    is_number,
    select_rows,
)
from seq2seq_jax.tasks.series.readers.table import ColumnTable
from seq2seq_jax.tasks.series.readers.time_columns import NAME_SEPARATOR, UNNAMED_PREFIX
from seq2seq_jax.tasks.series.readers.time_parsing import is_date
from seq2seq_jax.tasks.series.time_series import ColumnNames, normalize_name

ROLES = ("time", "target", "input", "known", "id")
# The id column in the long format of Nixtla's libraries: unique_id, ds, y.
DEFAULT_ID_NAME = "unique_id"
# The column names of an M4 file, after it has been converted to the long format.
M4_COLUMN_NAMES = {"id": "id", "time": "step", "target": "value"}

# Names that mark row numbers only if the cells count from 1: "NO" is also nitric oxide.
_AMBIGUOUS_ROW_NUMBER_NAMES = ("no", "nr", "#", "row")
_SAMPLED_CELL_COUNT = 100


class RoleColumns(NamedTuple):
    """The columns of each role, as in `ColumnNames`.

    `is_undated` is true for a table with no times, whose `time` counts each series' rows from 1.
    """

    time: TextColumn
    targets: list[PackedColumn]
    inputs: list[PackedColumn]
    known: list[PackedColumn]
    id: PackedColumn | None
    is_undated: bool = False

    @property
    def names(self) -> ColumnNames:
        """The names of the columns."""
        return ColumnNames(
            time=self.time.name,
            targets=tuple(column.name for column in self.targets),
            inputs=tuple(column.name for column in self.inputs),
            known=tuple(column.name for column in self.known),
            id=self.id.name if self.id else "",
        )


def assign_roles(table: ColumnTable, column_spec: ColumnSpec, default_id_name: str) -> RoleColumns:
    """Assigns the roles that `column_spec` names, and infers the time and targets if it omits them.

    Args:
        table: The columns to assign.
        column_spec: The value of `--columns`.
        default_id_name: The id column to use, if it exists and `column_spec` names none.

    Raises:
        UserError: If a column is unknown or ambiguous, or there is no time or no target.
    """
    columns = table.columns
    if _is_m4_table(columns):
        return _melt_m4_table(columns)

    table_name = columns[0].table_name
    time_indices = _find_role_columns(columns, column_spec, "time")
    target_indices = _find_role_columns(columns, column_spec, "target")
    input_indices = _find_role_columns(columns, column_spec, "input")
    known_indices = _find_role_columns(columns, column_spec, "known")
    assigned_indices = time_indices + target_indices + input_indices + known_indices
    id_indices = _find_id_columns(columns, column_spec, default_id_name, assigned_indices)
    id_column = columns[id_indices[0]] if id_indices else None
    assigned_indices += id_indices
    free_indices = [index for index in range(len(columns)) if index not in assigned_indices]

    time_indices = time_indices or _infer_time_columns(columns, free_indices, id_column)
    if not time_indices:
        raise UserError(f"{table_name}: found no time column; name it, as in --columns=time:1")

    unused_indices = [
        index for index in free_indices if index not in time_indices and _has_data(table, index)
    ]
    target_indices = target_indices or _infer_target_columns(columns, unused_indices, id_column)
    if not target_indices:
        raise UserError(f"{table_name}: found no numeric column to forecast")

    if len(set(assigned_indices)) < len(assigned_indices):
        raise UserError("--columns names one column twice; a target is always an input too")
    for index in target_indices + input_indices + known_indices + id_indices:
        # A run finds its columns in later files by name.
        _validate_unique_name(columns, columns[index].name)
    ignored_names = [columns[index].name for index in unused_indices if index not in target_indices]
    if ignored_names:
        log.info(f"{table_name}: ignoring {', '.join(map(repr, ignored_names))} (see --columns)")

    return RoleColumns(
        time=time_columns.join_time_columns([columns[index] for index in time_indices]),
        targets=[columns[index] for index in target_indices],
        inputs=[columns[index] for index in input_indices],
        known=[columns[index] for index in known_indices],
        id=id_column,
    )


def factorize_ids(column: PackedColumn, normalize: bool = True) -> tuple[list[str], Indices]:
    """Returns the distinct ids in order of appearance, and each row's index among them.

    Args:
        column: The id column.
        normalize: Whether ids that differ only in their Unicode normal form are merged.
    """
    raw_ids, raw_indices = factorize_cells(column.cells.iterate_raw_cells())
    if not normalize:
        return raw_ids, raw_indices
    ids, id_indices = factorize_cells(map(normalize_name, raw_ids))
    return ids, id_indices[raw_indices]


def _list_folded_names(columns: Sequence[PackedColumn]) -> list[str]:
    return [fold_name(column.name) for column in columns]


def _validate_unique_name(columns: Sequence[PackedColumn], name: str | int) -> None:
    if _list_folded_names(columns).count(fold_name(name)) > 1:
        raise UserError(f"{columns[0].table_name}: two columns are named {name!r}; rename one")


def _find_column(columns: Sequence[PackedColumn], name_or_number: str | int) -> int:
    """Returns a column's index. A name takes precedence, since series may be named by numbers."""
    _validate_unique_name(columns, name_or_number)
    names = _list_folded_names(columns)
    if fold_name(name_or_number) in names:
        return names.index(fold_name(name_or_number))
    number = str(name_or_number).removeprefix(UNNAMED_PREFIX)
    if number.isdecimal() and 1 <= int(number) <= len(columns):
        return int(number) - 1
    error = build_choice_error("column", str(name_or_number), names)
    raise UserError(f"{columns[0].table_name}: {error} (see --columns)")


def _find_role_columns(
    columns: Sequence[PackedColumn], column_spec: ColumnSpec, role: str
) -> list[int]:
    """Returns the indices of the columns that `column_spec` gives for `role`."""
    requested = column_spec.get(role, ())
    is_time_name = role == "time" and isinstance(requested, str)
    if is_time_name and fold_name(requested) not in _list_folded_names(columns):
        # A saved split has a joined time as one column, but a user's file has its components.
        requested = str(requested).split(NAME_SEPARATOR)
    if isinstance(requested, str | int):
        requested = [requested]
    return [_find_column(columns, name_or_number) for name_or_number in requested]


def _find_id_columns(
    columns: Sequence[PackedColumn],
    column_spec: ColumnSpec,
    default_id_name: str,
    assigned_indices: Sequence[int],
) -> list[int]:
    """Returns the id column in `column_spec`, or else any unassigned ones of the default name."""
    requested = column_spec.get("id")
    if isinstance(requested, str | int):
        return [_find_column(columns, requested)]
    if requested is not None:
        raise UserError("--columns names two id columns; join them into one column")
    return [
        index
        for index, name in enumerate(_list_folded_names(columns))
        if fold_name(default_id_name) in (name, name.replace(" ", "_"))
        and index not in assigned_indices
    ]


def _infer_time_columns(
    columns: Sequence[PackedColumn], free_indices: Sequence[int], id_column: PackedColumn | None
) -> list[int]:
    candidates = {index: columns[index] for index in free_indices}
    date_indices = [index for index in free_indices if _is_mostly(is_date, columns[index])]
    if id_column is not None:
        # Repeated times indicate a missing component only within one series.
        _, series_indices = factorize_ids(id_column)
        rows = np.flatnonzero(series_indices == 0)
        candidates = {index: select_rows(column, rows) for index, column in candidates.items()}
    return time_columns.find_time_columns(candidates, date_indices)


def _infer_target_columns(
    columns: Sequence[PackedColumn], unused_indices: Sequence[int], id_column: PackedColumn | None
) -> list[int]:
    """Returns the column "y" in Nixtla's format, and otherwise all the numeric columns."""
    if id_column is not None and fold_name(id_column.name).startswith("unique"):
        y_indices = [index for index in unused_indices if fold_name(columns[index].name) == "y"]
        if y_indices:
            return y_indices
    return [index for index in unused_indices if _is_mostly(is_number, columns[index])]


def _is_mostly(has_type: Callable[[str], bool], column: PackedColumn) -> bool:
    """Returns whether most of the column's first non-missing cells satisfy `has_type`."""
    present_cells = itertools.filterfalse(is_missing, column.cells)
    sample = list(itertools.islice(present_cells, _SAMPLED_CELL_COUNT))
    return 2 * sum(map(has_type, sample)) > len(sample)


def _has_data(table: ColumnTable, index: int) -> bool:
    """Returns whether a column is neither empty nor a numbering of the rows."""
    cells = table.columns[index].cells
    if not any(cells):
        return False
    if not table.header:
        return True
    name = fold_name(table.header[index])
    if name.rstrip(".") in _AMBIGUOUS_ROW_NUMBER_NAMES:
        return any(cell != str(number) for number, cell in enumerate(cells, start=1))
    return name not in ROW_NUMBER_NAMES


def _is_m4_table(columns: Sequence[PackedColumn]) -> bool:
    """Returns whether the header is V1, V2, ..., and each row is an id followed by its values."""
    names = [
        fold_name(column.name) for column in columns if not column.name.startswith(UNNAMED_PREFIX)
    ]
    if len(names) < 3 or names != [f"v{number}" for number in range(1, len(names) + 1)]:
        return False
    ids = list(columns[0].cells)
    has_times = any(is_date(column.cells[0]) for column in columns[:2]) or is_number(ids[0])
    return not has_times and len(set(ids)) == len(ids)


def _melt_m4_table(columns: Sequence[PackedColumn]) -> RoleColumns:
    """Converts an M4 table to the long format. Trailing empty cells of a series give no rows."""
    id_column, *value_columns = columns
    line_numbers = array.array("q")
    long_columns = {
        role: Column(id_column.table_name, name, line_numbers, PackedCells())
        for role, name in M4_COLUMN_NAMES.items()
    }
    value_rows = zip(*(column.cells for column in value_columns), strict=True)
    for line_number, series_id, cells in zip(
        id_column.line_numbers, id_column.cells.iterate_raw_cells(), value_rows, strict=True
    ):
        row_count = len(cells)
        while row_count > 1 and is_missing(cells[row_count - 1]):
            row_count -= 1
        line_numbers.extend([line_number] * row_count)
        long_columns["id"].cells.append_chunk([series_id] * row_count)
        long_columns["time"].cells.append_chunk([str(step) for step in range(1, row_count + 1)])
        long_columns["target"].cells.append_chunk(cells[:row_count])
    return RoleColumns(
        time=long_columns["time"],
        targets=[long_columns["target"]],
        inputs=[],
        known=[],
        id=long_columns["id"],
        is_undated=True,
    )
