"""Reads a Parquet file as a table, one record batch at a time."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from seq2seq_jax.data.readers import text
from seq2seq_jax.data.readers.decompression import is_compressed
from seq2seq_jax.data.readers.rows import NonTextCell, Row, Table, TableCell
from seq2seq_jax.errors import UserError, describe_error, require_extra

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

# The rows of a record batch. The columns are chosen from the first, so it alone has them all.
BATCH_SIZE = 1_000

_UNREAD_CELL = NonTextCell("was not read")


class _Column(NamedTuple):
    """A column of the file, or a field of a struct.

    Attributes:
        path: The name of the top-level column, then that of each nested field.
        type: Its Arrow type.
    """

    path: tuple[str, ...]
    type: pa.DataType

    @property
    def name(self) -> str:
        return ".".join(self.path)


def read_table(path: Path) -> Table:
    """Returns the table in a Parquet file. The fields of its structs follow its columns.

    Raises:
        UserError: pyarrow is not installed, or the file is damaged or is not Parquet.
    """
    if is_compressed(path):
        raise UserError(
            f"{path}: Parquet requires random access, and compresses its own pages; decompress "
            f"the file or, if only its pages are compressed, remove {path.suffix} from its name"
        )
    with require_extra("pyarrow"):
        import pyarrow.parquet  # noqa: F401

    with _open_file(path) as file:
        top_columns = [_Column((field.name,), field.type) for field in file.schema_arrow]
    nested_columns = [field for column in top_columns for field in _list_fields(column)]
    columns = top_columns + nested_columns
    for name, count in Counter(column.name for column in top_columns).items():
        if count > 1:
            raise UserError(f"{path}: several columns have the name {name!r}")

    all_indices = range(len(columns))
    first_rows = itertools.islice(_read_rows(path, columns, all_indices), BATCH_SIZE)
    head_rows = [Row(0, [column.name for column in columns]), *first_rows]
    read_remaining_rows = functools.partial(_read_rows, path, columns, start=len(head_rows) - 1)
    return Table(
        name=str(path),
        head_rows=head_rows,
        remaining_rows=read_remaining_rows(all_indices),
        has_key_header=True,
        row_noun="row",
        nested_names=[column.name for column in nested_columns],
        project_remaining_rows=read_remaining_rows,
    )


@contextlib.contextmanager
def _open_file(path: Path) -> Iterator[pq.ParquetFile]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with text.open_binary(path) as binary_file:
        try:
            # Without a buffer size, or with `pre_buffer`, an entire row group would be in memory.
            file = pq.ParquetFile(
                binary_file,
                buffer_size=text.BUFFER_SIZE,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(
                f"cannot read {path}: truncated, damaged or not a Parquet file "
                f"({describe_error(error)})"
            ) from None
        yield file


def _list_fields(column: _Column) -> Iterator[_Column]:
    """Yields the fields of a struct column at any depth, except those that are structs."""
    import pyarrow as pa

    for field in column.type if pa.types.is_struct(column.type) else ():
        child = _Column((*column.path, field.name), field.type)
        yield from _list_fields(child) if pa.types.is_struct(field.type) else [child]


def _read_rows(
    path: Path, columns: Sequence[_Column], indices: Collection[int], start: int = 0
) -> Iterator[Row]:
    """Yields the rows from index `start`, in which only the columns at `indices` are read."""
    import pyarrow as pa

    placeholders = {
        index: _UNREAD_CELL if _is_readable(column.type) else _make_non_text_cell(column.type)
        for index, column in enumerate(columns)
        if index not in indices or not _is_readable(column.type)
    }
    names = [column.name for index, column in enumerate(columns) if index not in placeholders]
    row_count = 0
    with _open_file(path) as file:
        try:
            for batch in file.iter_batches(BATCH_SIZE, columns=names, use_threads=False):
                first_index = max(row_count, start)
                new_rows = batch.slice(min(first_index - row_count, len(batch)))
                cell_columns = [
                    [placeholders[index]] * len(new_rows)
                    if index in placeholders
                    else _read_cells(path, new_rows, column, first_index)
                    for index, column in enumerate(columns)
                ]
                cell_lists = map(list, zip(*cell_columns, strict=True))
                yield from map(Row, itertools.count(first_index + 1), cell_lists)
                row_count += len(batch)
        except (pa.ArrowException, OSError) as error:
            raise UserError(
                f"cannot read {path}, row {row_count + 1}: damaged Parquet data at or after this "
                f"row ({describe_error(error)})"
            ) from None
        if row_count != file.metadata.num_rows:
            raise UserError(
                f"cannot read {path}, row {row_count + 1}: damaged Parquet data; the file declares "
                f"{file.metadata.num_rows:,} rows"
            )


def _read_cells(
    path: Path, batch: pa.RecordBatch, column: _Column, first_index: int
) -> list[TableCell]:
    """Returns the cells of `column` in a batch whose first row has the index `first_index`."""
    array = batch.column(column.path[0])
    for name in column.path[1:]:
        # Unlike `field`, `flatten` gives null where the struct is null.
        array = array.flatten()[array.type.get_field_index(name)]
    try:
        return _convert_array(array)
    except UnicodeDecodeError:
        for index in range(len(array)):
            try:
                _convert_array(array.slice(index, 1))
            except UnicodeDecodeError:
                raise UserError(
                    f"{path}, row {first_index + index + 1}: column {column.name!r} is not UTF-8"
                ) from None
        raise


def _convert_array(array: pa.Array) -> list[TableCell]:
    """Converts values of a type that `_is_readable`. Null and NaN are empty, as in a DataFrame."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if _is_list(array.type):
        item_lists = array.cast(pa.large_list(pa.large_string())).to_pylist()
        return [
            tuple(item for item in items if item is not None) if items else ""
            for items in item_lists
        ]
    if pa.types.is_timestamp(array.type):
        reason = _make_non_text_cell(array.type).reason
        times = array.cast(pa.timestamp("us", array.type.tz), safe=False).to_pylist()
        return ["" if time is None else NonTextCell(reason, time) for time in times]
    if pa.types.is_floating(array.type):
        array = pc.if_else(array.is_null(nan_is_null=True), None, array)
    # Arrow writes the shortest digits that identify a number, also for float32.
    return array.cast(pa.large_string()).fill_null("").to_pylist()


def _make_non_text_cell(arrow_type: pa.DataType) -> NonTextCell:
    type_name = str(arrow_type).partition("<")[0]
    return NonTextCell(f"is neither a text nor a list of texts, but of type {type_name}")


def _is_readable(arrow_type: pa.DataType) -> bool:
    """Returns whether values of `arrow_type` are texts, lists of texts, or times of a series."""
    import pyarrow as pa

    if _is_list(arrow_type):
        return _is_text(arrow_type.value_type)
    return _is_text(arrow_type) or pa.types.is_timestamp(arrow_type)


def _is_text(arrow_type: pa.DataType) -> bool:
    """Returns whether each value of `arrow_type` has one obvious text."""
    from pyarrow import types

    if types.is_dictionary(arrow_type):
        return _is_text(arrow_type.value_type)
    predicates = (
        *(types.is_string, types.is_large_string, types.is_string_view, types.is_null),
        *(types.is_integer, types.is_floating, types.is_decimal, types.is_boolean, types.is_date),
    )
    return any(predicate(arrow_type) for predicate in predicates)


def _is_list(arrow_type: pa.DataType) -> bool:
    from pyarrow import types

    predicates = (types.is_list, types.is_large_list, types.is_fixed_size_list)
    return any(predicate(arrow_type) for predicate in predicates)
