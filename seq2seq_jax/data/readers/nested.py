"""The nested fields of records, which `--columns` names by a path such as `translation.de`.

A nested field is never assigned a role by its position, since the order of keys means nothing.
"""

import dataclasses
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from seq2seq_jax.data.readers import records
from seq2seq_jax.data.readers.options import ReadOptions, fold_name
from seq2seq_jax.data.readers.rows import NonTextCell, Row, Table, TableCell
from seq2seq_jax.errors import UserError

# In the corpora of dataset hubs, this column maps each language code to a text.
_TRANSLATION_COLUMN = "translation"
_MAX_LISTED_FIELDS = 10

# The index of a top-level column, and the keys that lead from its value to a field.
_FieldPath = tuple[int, tuple[Any, ...]]


def resolve_fields(table: Table, options: ReadOptions) -> tuple[Table, ReadOptions]:
    """Makes the nested fields that `options` names into columns.

    Returns:
        The table with its `nested_names`, and the options. If those name one language of a
        translation that has two, they gain the other.
    """
    if not table.has_key_header:
        return table, options
    if table.nested_names:  # Parquet already has a column for each.
        return table, _add_other_language(options, table.nested_names)

    header, *rows = table.head_rows
    paths: dict[str, _FieldPath] = {}
    for row in rows:
        for index, cell in enumerate(row.cells):
            for keys in _list_keys(cell.value) if isinstance(cell, NonTextCell) else ():
                paths.setdefault(".".join(map(str, [header.cells[index], *keys])), (index, keys))
    for name in header.cells:  # A top-level key may itself contain a dot.
        paths.pop(str(name), None)
    table = table._replace(nested_names=list(paths))
    options = _add_other_language(options, table.nested_names)
    requested_names = options.requested_names | set(map(fold_name, options.loss_columns.values()))
    requested_paths = {name: paths[name] for name in paths if fold_name(name) in requested_names}
    return _append_fields(table, requested_paths) if requested_paths else table, options


def find_field_columns(table: Table) -> set[int]:
    """Returns the indices of the columns that are nested fields."""
    if not table.nested_names:
        return set()
    nested_names = set(table.nested_names)
    return {index for index, name in enumerate(table.head_rows[0].cells) if name in nested_names}


def find_parent_columns(table: Table, indices: Collection[int]) -> set[int]:
    """Returns the indices of the top-level columns that contain the fields at `indices`."""
    field_indices = find_field_columns(table).intersection(indices)
    names = table.head_rows[0].cells
    return {
        index
        for field_index in field_indices
        for index, name in enumerate(names)
        if str(names[field_index]).startswith(f"{name}.")
    }


def describe_fields(table: Table) -> str:
    """Returns the end of an error message, which lists any nested fields of `table`."""
    names = ", ".join(table.nested_names[:_MAX_LISTED_FIELDS])
    return f"; --columns can name the nested fields {names}" if names else ""


def validate_direction(table: Table, columns: Mapping[str, int], roles: Sequence[str]) -> None:
    """Raises `UserError` if a role would be a translation that has several languages.

    Args:
        table: A result of `resolve_fields`.
        columns: The index of each role that a name or `--columns` identifies.
        roles: The roles that must have a column.
    """
    languages = _select_languages(table.nested_names)
    if len(languages) < 2:
        return
    text_roles = [role for role in roles if role in ("source", "target")]
    header = table.head_rows[0]
    names = [fold_name(header.get_cell(columns[role])) for role in text_roles if role in columns]
    if len(names) == len(text_roles) and _TRANSLATION_COLUMN not in names:
        return

    def format_flag(field_names: Sequence[str]) -> str:
        items = (f"{role}:{name}" for role, name in zip(text_roles, field_names, strict=False))
        return shlex.quote(f"--columns={','.join(items)}")

    codes = ", ".join(name.partition(".")[2] for name in languages[:_MAX_LISTED_FIELDS])
    if len(languages) == 2:
        flags = f"{format_flag(languages)} or {format_flag(languages[::-1])}"
    else:
        flags = f"a flag such as {format_flag(languages)}"
    raise UserError(
        f"{table.name}: the translation column has the languages {codes}; choose the direction "
        f"with {flags}"
    )


def _select_languages(nested_names: Sequence[str]) -> list[str]:
    return [name for name in nested_names if fold_name(name).startswith(f"{_TRANSLATION_COLUMN}.")]


def _add_other_language(options: ReadOptions, nested_names: Sequence[str]) -> ReadOptions:
    languages = list(map(fold_name, _select_languages(nested_names)))
    if len(languages) != 2:
        return options
    for role, other_role in (("source", "target"), ("target", "source")):
        name = fold_name(options.columns.get(role, ""))
        if name in languages and other_role not in options.columns:
            other_name = languages[1 - languages.index(name)]
            return dataclasses.replace(options, columns={**options.columns, other_role: other_name})
    return options


def _list_keys(value: object) -> Iterator[tuple[Any, ...]]:
    """Yields the keys that lead to each field of a dictionary that is not itself a dictionary."""
    for key, child in value.items() if isinstance(value, Mapping) else ():
        if isinstance(child, Mapping):
            yield from ((key, *keys) for keys in _list_keys(child))
        else:
            yield (key,)


def _append_fields(table: Table, paths: Mapping[str, _FieldPath]) -> Table:
    def append_cells(row: Row) -> Row:
        for index, keys in paths.values():
            row.cells.append(_get_field(row.cells[index], keys))
        return row

    header, *rows = table.head_rows
    # The head rows are copied, since a table in memory may be read again with other options.
    head_rows = [append_cells(row._replace(cells=[*row.cells])) for row in rows]
    return table._replace(
        head_rows=[header._replace(cells=[*header.cells, *paths]), *head_rows],
        remaining_rows=map(append_cells, table.remaining_rows),
    )


def _get_field(cell: TableCell, keys: Sequence[Any]) -> TableCell:
    if not isinstance(cell, NonTextCell):
        return records.MISSING_CELL if cell else ""
    value = cell.value
    try:
        for key in keys:
            value = value[key]
            if value is None:
                break
    except LookupError, TypeError:
        return records.MISSING_CELL
    return value if type(value) is str else records.convert_value(value)
