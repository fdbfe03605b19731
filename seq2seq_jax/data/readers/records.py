"""Converts DataFrames, dictionaries, named tuples and JSON objects to tables."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from seq2seq_jax.data.disk_sequence import take_chunk
from seq2seq_jax.data.examples import Pair
from seq2seq_jax.data.readers.rows import NonTextCell, Row, Table, TableCell
from seq2seq_jax.errors import UserError

if TYPE_CHECKING:
    import pandas

MISSING_CELL = NonTextCell("is missing")
_DICTIONARIES_NAME = "the dictionaries"


def convert_records(records: Any) -> Table | Iterable[Any]:
    """Returns a table for a DataFrame or for records with keys, and otherwise the items themselves.

    Raises:
        UserError: `records` is unordered, or iterating over it would give its keys or columns.
    """
    if isinstance(records, Table):
        return records
    if hasattr(records, "itertuples"):
        return _convert_data_frame(records) if len(records) else []
    if isinstance(records, Mapping):
        raise UserError(
            "a single dictionary is ambiguous; give a list, such as list(d.items()) for sources "
            "and targets or [d] for one row, or pandas.DataFrame(d) for columns"
        )
    if isinstance(records, set | frozenset):
        raise UserError("a set has no order; give a list, such as sorted(...) of it")
    if hasattr(records, "columns") or isinstance(records, bytes) or not np.iterable(records):
        raise UserError(f"give a list or a pandas DataFrame, not this {type(records).__name__}")

    iterator = iter(records)
    first_items = list(itertools.islice(iterator, 1))
    items = itertools.chain(first_items, iterator)
    if not first_items:
        return items
    if isinstance(first_items[0], Mapping):
        return build_record_table(_DICTIONARIES_NAME, _number_dictionaries(items), convert_value)
    field_names = _get_field_names(first_items[0])
    if field_names and field_names != Pair._fields:
        dictionaries = (dict(zip(field_names, item, strict=True)) for item in items)
        return build_record_table("the records", enumerate(dictionaries, 1), convert_value)
    return items


def build_record_table(
    name: str, records: Iterable[tuple[int, Mapping[Any, Any]]], convert: Callable[[Any], TableCell]
) -> Table:
    """Returns a table whose header has the keys in the first chunk of `records`.

    Args:
        name: The table's name in messages.
        records: Each record's line number and dictionary.
        convert: Converts a value that is not a string to a cell.
    """
    first_records, other_records = take_chunk(records)
    keys = list(dict.fromkeys(key for _, record in first_records for key in record))

    def make_row(line_number: int, record: Mapping[Any, Any]) -> Row:
        cells: list[TableCell] = []
        for key in keys:
            value = record.get(key, MISSING_CELL)
            cells.append(value if type(value) is str or value is MISSING_CELL else convert(value))
        return Row(line_number, cells)

    header = Row(1, [str(key) for key in keys])
    head_rows = [header, *itertools.starmap(make_row, first_records)]
    return Table(name, head_rows, itertools.starmap(make_row, other_records), has_key_header=True)


def _number_dictionaries(items: Iterable[object]) -> Iterator[tuple[int, Mapping[Any, Any]]]:
    for number, item in enumerate(items, 1):
        if not isinstance(item, Mapping):
            raise UserError(
                f"{_DICTIONARIES_NAME}, line {number}: {item!r:.60} is not a dictionary"
            )
        yield number, item


def _get_field_names(item: object) -> Sequence[str]:
    """Returns the field names of a named tuple or a NumPy record, and otherwise ()."""
    dtype = getattr(item, "dtype", None)
    return getattr(item, "_fields", None) or getattr(dtype, "names", None) or ()


def _convert_data_frame(frame: pandas.DataFrame) -> Table:
    # A named index level was made from a column.
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    rows = (
        Row(row_number, [convert_value(value) for value in values])
        for row_number, values in enumerate(frame.itertuples(index=False, name=None), 1)
    )
    head_rows, remaining_rows = take_chunk(rows)
    header = Row(0, [str(column) for column in frame.columns])
    return Table("the DataFrame", [header, *head_rows], remaining_rows, has_key_header=True)


def convert_json_value(value: object) -> TableCell:
    """Converts a decoded JSON value, in which floats are already strings, to a cell."""
    # Exact types, because `bool` is a subclass of `int`.
    if type(value) in (str, int):
        return str(value)
    if isinstance(value, list) and all(type(item) in (str, int) for item in value):
        return tuple(map(str, value))
    if value is None:
        return ""
    return NonTextCell("is neither a text nor a list of texts", value)


def convert_value(value: object) -> TableCell:
    """Converts a Python, NumPy or pandas value to a cell. A dictionary keeps its fields."""
    if isinstance(value, str | int | np.integer | np.bool_):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, float | np.floating):
        # pandas converts an integer column to floats if it has a missing value.
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        items = [convert_value(item) for item in value]
        if all(isinstance(item, str) for item in items):
            return tuple(map(str, items))
    reason = f"is neither a text nor a list of texts, but of type {type(value).__name__}"
    return NonTextCell(reason, value if isinstance(value, Mapping) else None)
