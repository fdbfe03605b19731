"""Decides which columns of a table hold the source, the target and the features."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from seq2seq_jax.data.readers import nested
from seq2seq_jax.data.readers.column_inference import infer_column_order
from seq2seq_jax.data.readers.headers import select_table, split_header
from seq2seq_jax.data.readers.options import ROLE_NAMES, ReadOptions, fold_name
from seq2seq_jax.data.readers.rows import EmptyTableError, NonTextCell, Row, RowOrigin, Table
from seq2seq_jax.errors import UserError, build_choice_error
from seq2seq_jax.log import log, pluralize

ROW_NUMBER_NAMES = {"", "id", "index", "unnamed: 0", "__index_level_0__"}

# The rows from which the order of unnamed columns is inferred.
_INFERENCE_SAMPLE_SIZE = 500
_NAME_TIER_COUNT = max(map(len, ROLE_NAMES.values()))
_MAX_LISTED_COLUMNS = 10


def select_columns(
    tables: Sequence[Table],
    options: ReadOptions,
    roles: Sequence[str],
    keep_blank_rows: bool = False,
    default_columns: Mapping[str, int] | None = None,
) -> Iterator[Row]:
    """Chooses a table and its columns immediately, and returns an iterator over its data.

    Args:
        tables: The sheets of a file, or its parses with different separators.
        options: The user's flags.
        roles: The roles that must have a column.
        keep_blank_rows: Whether blank rows are yielded too.
        default_columns: The format's own index for a role whose column has no name.

    Returns:
        Rows with a cell for each of `roles`. If `options.roles` has roles beyond `ROLE_NAMES`, such
        as the start time of an audio segment, those are optional and their cells follow.

    Raises:
        UserError: A column is missing or ambiguous, or a row has the wrong number of cells.
    """
    options.validate_for_pairs()
    table, options = nested.resolve_fields(select_table(tables, options, len(roles)), options)
    header, head_rows = split_header(table, options, keep_blank_rows)
    data_rows = _find_data_rows(table, head_rows)
    filled_columns = {index for row in data_rows for index in row.find_filled_columns()}
    if keep_blank_rows and len(filled_columns) < len(roles):
        filled_columns.update(range(len(roles)))  # All the targets to score may be empty.

    names = [fold_name(cell) for cell in header.cells] if header else []
    optional_roles = [role for role in options.roles if role not in ROLE_NAMES]
    columns = _assign_by_name(table, names, options, [*roles, *optional_roles])
    for role, index in (default_columns or {}).items():
        if index not in columns.values():
            columns.setdefault(role, index)
    row_number_columns = {index for index, name in enumerate(names) if name in ROW_NUMBER_NAMES}
    nested.validate_direction(table, columns, roles)
    field_columns = nested.find_field_columns(table)
    parent_columns = nested.find_parent_columns(table, columns.values())
    data_columns = filled_columns - row_number_columns - field_columns - parent_columns
    columns = _assign_by_position(table, data_rows, columns, data_columns, options, roles)
    _validate_columns_filled(table, columns, filled_columns, roles)

    typical_rows = [header] if header else data_rows
    required_width = max(columns[role] for role in roles) + 1
    selector = _CellSelector(
        table_name=table.name,
        row_noun=table.row_noun,
        nested_advice=nested.describe_fields(table),
        header=header,
        columns=columns,
        roles=roles,
        optional_roles=optional_roles,
        required_width=required_width,
        typical_width=max(_find_mode(len(row.cells) for row in typical_rows), required_width),
        typical_last_column=_find_mode(row.find_filled_columns()[-1] for row in typical_rows),
        allows_extra_cells=set(roles) <= set(options.columns),
    )
    for row in data_rows:  # A malformed row is reported before the columns are logged.
        selector.validate_width(row)

    used_columns = {
        role: columns[role]
        for role in (*roles, *optional_roles, "group", *options.loss_columns)
        if role in columns
    }
    ignored_columns = filled_columns - field_columns - parent_columns - set(used_columns.values())
    if options.logs_columns:
        _log_columns(
            table, names, used_columns, set() if options.copies_all_columns else ignored_columns
        )
    remaining_rows = table.remaining_rows
    if table.project_remaining_rows:
        remaining_rows = table.project_remaining_rows(set(used_columns.values()))
    return selector.select_cells(itertools.chain(head_rows, remaining_rows), keep_blank_rows)


@dataclasses.dataclass(frozen=True)
class _CellSelector:
    """Validates each row of a table, and extracts the cell of each role.

    Attributes:
        nested_advice: How to name a nested field, for the error about a cell that is not text.
        required_width: The number of cells that `roles` need.
        typical_width: The number of cells in the header, or else in most rows.
        typical_last_column: The last filled column of the header, or else of most rows.
        allows_extra_cells: Whether the user named every column, so that extra cells are harmless.
    """

    table_name: str
    row_noun: str
    nested_advice: str
    header: Row | None
    columns: Mapping[str, int]
    roles: Sequence[str]
    optional_roles: Sequence[str]
    required_width: int
    typical_width: int
    typical_last_column: int
    allows_extra_cells: bool

    def validate_width(self, row: Row) -> None:
        """Raises `UserError` if a missing or extra separator has shifted the cells of `row`."""
        width = len(row.cells)
        if width < self.required_width:
            problem = (
                f"where {self.required_width} are needed ({', '.join(self.roles)}); is a separator "
                "missing?"
            )
        elif (
            width > self.typical_width
            and row.find_filled_columns()[-1] > self.typical_last_column
            and not self.allows_extra_cells
        ):
            problem = (
                f"where other rows have {self.typical_width}; remove the separator inside its text "
                "or, if the extra cell is a note, name the columns with --columns"
            )
        else:
            return
        raise UserError(
            f"{self.table_name}, line {row.line_number}: {pluralize(width, 'column')}, {problem}"
        )

    def select_cells(self, rows: Iterable[Row], keep_blank_rows: bool) -> Iterator[Row]:
        """Yields each row with only the cells of `roles` and `optional_roles`."""
        indices = [self.columns[role] for role in self.roles]
        for row in rows:
            if not row.is_blank():
                if len(row.cells) != self.typical_width:
                    self.validate_width(row)
                cells = [row.cells[index] for index in indices]
            elif keep_blank_rows:
                cells = [row.get_cell(index) for index in indices]
            else:
                continue
            for cell in cells:
                if isinstance(cell, NonTextCell):
                    raise UserError(
                        f"{self.table_name}, {self.row_noun} {row.line_number}: the "
                        f"{self.roles[cells.index(cell)]} {cell.reason}{self.nested_advice}"
                    )
            for role in self.optional_roles:
                cells.append(row.get_cell(self.columns[role]) if role in self.columns else "")
            yield Row(row.line_number, cells, RowOrigin(row, self.columns, self.header))


def _find_data_rows(table: Table, head_rows: list[Row]) -> list[Row]:
    """Returns the non-blank `head_rows`. If there are none, extends that list until one arrives."""
    data_rows = [row for row in head_rows if not row.is_blank()]
    if data_rows:
        return data_rows
    # A pipe may send its header on its own.
    for row in table.remaining_rows:
        head_rows.append(row)
        if not row.is_blank():
            return [row]
    raise EmptyTableError(f"{table.name} has no rows of data")


def _assign_by_name(
    table: Table, names: list[str], options: ReadOptions, roles: Sequence[str]
) -> dict[str, int]:
    """Returns the column index of each role that --columns or else the header names."""
    columns: dict[str, int] = {}
    for role, column in {**options.columns, **options.loss_columns}.items():
        if str(column).isdecimal():
            columns[role] = int(str(column)) - 1
        elif fold_name(column) in names:
            columns[role] = names.index(fold_name(column))
        elif role not in options.loss_columns:
            choices = dict.fromkeys([*names, *map(fold_name, table.nested_names)])
            raise UserError(f"{table.name}: {build_choice_error('column', str(column), choices)}")
    if "features" in columns and "features" not in roles:
        raise UserError("--columns names features, but this run was trained without any")

    # A target column is identified even if it is not needed, so that no other role takes it.
    searched_roles = {*roles, "target", "group"}
    canonical_names = [options.canonicalize_name(name) for name in names]
    for tier in range(_NAME_TIER_COUNT):
        for role, tiers in options.roles.items():
            if role not in searched_roles or tier >= len(tiers):
                continue
            for index, name in enumerate(canonical_names):
                if name in tiers[tier] and index not in columns.values():
                    columns.setdefault(role, index)
    return columns


def _assign_by_position(
    table: Table,
    data_rows: Sequence[Row],
    named_columns: Mapping[str, int],
    data_columns: set[int],
    options: ReadOptions,
    roles: Sequence[str],
) -> dict[str, int]:
    """Returns `named_columns`, with the other `data_columns` assigned to the remaining `roles`."""
    columns = dict(named_columns)
    free_columns = sorted(data_columns - set(columns.values()))
    group_only_columns = {columns.get("group")} - {columns.get("features")}
    if "features" in roles and len(data_columns - group_only_columns) > 2:
        # `predict` also accepts a training file, and then skips its target column.
        roles = ("source", "target", "features")
    unassigned_roles = [role for role in roles if role not in columns]

    if unassigned_roles and len(free_columns) > 1:
        sample = data_rows[:: math.ceil(len(data_rows) / _INFERENCE_SAMPLE_SIZE)]
        sample_columns = {
            index: [str(row.get_cell(index)).strip() for row in sample] for index in free_columns
        }
        free_columns = infer_column_order(
            table.name, sample_columns, unassigned_roles, options.kind
        )
    if len(free_columns) < len(unassigned_roles):
        raise _build_missing_column_error(table, unassigned_roles[len(free_columns)])
    columns.update(zip(unassigned_roles, free_columns, strict=False))
    return columns


def _build_missing_column_error(table: Table, role: str) -> UserError:
    if role == "features":
        return UserError(
            f"{table.name}: found no features column; add one or, to train without features, pass "
            "--set data.features=false"
        )
    if table.has_key_header:
        names = [name for name in table.head_rows[0].cells if name not in table.nested_names]
        return UserError(
            f"{table.name}: found no {role} among the columns {names[:_MAX_LISTED_COLUMNS]}; add "
            f"one, or choose it with --columns{nested.describe_fields(table)}"
        )
    return UserError(
        f"{table.name}: found no {role} column; separate columns with tabs (commas need a name "
        "ending in .csv), or give two line-aligned files as SOURCES,TARGETS"
    )


def _validate_columns_filled(
    table: Table, columns: Mapping[str, int], filled_columns: set[int], roles: Sequence[str]
) -> None:
    for role in (*roles, "group"):
        if role in columns and columns[role] not in filled_columns:
            raise UserError(
                f"{table.name}: column {columns[role] + 1}, the {role}, is missing or empty"
            )


def _find_mode(values: Iterable[int]) -> int:
    """Returns the most frequent value. The smallest wins a tie, so two rows reveal a shift."""
    counts = Counter(values)
    return min(counts, key=lambda value: (-counts[value], value))


def _log_columns(
    table: Table, names: list[str], columns: Mapping[str, int], ignored_columns: set[int]
) -> None:
    """Logs the column of each role, unless that is obvious and no column is ignored."""

    def describe_column(index: int) -> str:
        return repr(names[index]) if index < len(names) and names[index] else str(index + 1)

    message = f"{table.name}: " + ", ".join(
        f"{role} is column {describe_column(index)}" for role, index in columns.items()
    )
    if names:
        is_obvious = all(describe_column(index) == repr(role) for role, index in columns.items())
    else:
        is_obvious = list(columns.values()) == sorted(columns.values())
    if ignored_columns:
        ignored = ", ".join(map(describe_column, sorted(ignored_columns)))
        log.info(f"{message}; ignoring {ignored} (see --columns)")
    elif not is_obvious:
        log.info(message)
