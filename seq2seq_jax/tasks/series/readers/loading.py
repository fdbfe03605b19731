"""Reads the series of a table: one, or one for each id.

The stages are `table.py` (text columns), `roles.py` (which column is which), `alignment.py` (times
to a grid), then `columns.py` and `sentinels.py` (numbers).
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from seq2seq_jax.data.readers.options import ColumnSpec, ReadOptions, fold_name
from seq2seq_jax.data.sequences import Indices
from seq2seq_jax.errors import UserError, build_choice_error, require_extra
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.tasks.series.frequency import Frequency
from seq2seq_jax.tasks.series.readers import columns, roles
from seq2seq_jax.tasks.series.readers.alignment import Alignment, align_series
from seq2seq_jax.tasks.series.readers.sentinels import SentinelPolicy
from seq2seq_jax.tasks.series.readers.table import TableSource, load_table
from seq2seq_jax.tasks.series.time_series import ColumnNames, Series, log_skipped_series

DEFAULT_SENTINELS = SentinelPolicy()

_ROW_COUNT_FREQUENCY = Frequency("number", 1)


class _AlignedRows(NamedTuple):
    """The table rows of one series, and their alignment to its grid."""

    series_id: str
    rows: Indices
    alignment: Alignment


def read_series(
    source: TableSource,
    options: ReadOptions,
    frequency: Frequency | None = None,
    sentinels: SentinelPolicy = DEFAULT_SENTINELS,
    *,
    train_names: ColumnNames | None = None,
    last_row_count: int | None = None,
    normalize_ids: bool = True,
) -> list[Series]:
    """Returns the series in `source`, in order of first appearance.

    Args:
        source: A path, a pandas DataFrame or Series, rows below a header, records, or a
            dictionary of columns.
        options: The user's `columns`, `header` and `encoding`.
        frequency: The frequency that the rows must have. By default it is inferred.
        sentinels: How to treat outliers that may mark missing values.
        train_names: The columns that a run was trained on. They are found by name, unless
            `options.columns` gives others for a role. The id column may be absent.
        last_row_count: If given, only this many of each series' latest values are parsed.
        normalize_ids: False keeps each id as written, to resume a run that was saved that way.

    Raises:
        UserError: If the table is invalid, or does not match `frequency` or `train_names`.
    """
    with require_extra("pandas"):
        import pandas  # noqa: F401

    _validate_options(options)
    column_spec = options.columns
    default_id_name = roles.DEFAULT_ID_NAME
    if train_names is not None:
        column_spec = {**_make_column_spec(train_names), **options.columns}
        default_id_name = train_names.id

    table = load_table(source, dataclasses.replace(options, columns=column_spec))
    role_columns = roles.assign_roles(table, column_spec, default_id_name)
    if role_columns.is_undated:
        frequency = frequency or _ROW_COUNT_FREQUENCY
    aligned_series = _align_table(role_columns, frequency, normalize_ids)

    is_selected = np.ones(len(role_columns.time.line_numbers), bool)
    if last_row_count:
        is_selected = _select_latest_rows(role_columns.targets[0], aligned_series, last_row_count)
    values = _parse_values(
        role_columns, is_selected, table.default_decimal, sentinels, last_row_count
    )

    table_name = role_columns.time.table_name
    names = role_columns.names
    series_list = [
        _build_series(aligned, names, values, is_selected, role_columns.is_undated)
        for aligned in aligned_series
    ]
    empty_ids = [series.id for series in series_list if series.row_count == 0]
    log_skipped_series(dict.fromkeys(empty_ids, f"no value in {table_name}"))
    series_list = [series for series in series_list if series.row_count > 0]
    _log_missing_values(table_name, series_list)

    if role_columns.is_undated:
        _validate_m4_column_spec(options.columns)
    if train_names is not None and names.describe_counts() != train_names.describe_counts():
        raise UserError(
            f"this run reads {train_names.describe_counts()}, but --columns gives "
            f"{names.describe_counts()}"
        )
    return series_list


def _validate_options(options: ReadOptions) -> None:
    unknown_roles = [role for role in options.columns if role not in roles.ROLES]
    if unknown_roles:
        raise build_choice_error("role in --columns", unknown_roles[0], roles.ROLES)
    options.validate_no_language()
    if options.media_dir is not None:
        raise UserError("--media_dir requires a table of audio or image files")


def _make_column_spec(names: ColumnNames) -> ColumnSpec:
    return {
        "time": names.time,
        "target": names.targets,
        "input": names.inputs,
        "known": names.known,
    }


def _validate_m4_column_spec(column_spec: ColumnSpec) -> None:
    """Raises `UserError` if `--columns` would be ignored, since an M4 table's roles are fixed."""
    for role, requested in column_spec.items():
        names = [requested] if isinstance(requested, str | int) else requested
        if any(fold_name(name) != roles.M4_COLUMN_NAMES.get(role) for name in names):
            raise UserError(
                f"--columns={role}:{names[0]} cannot be used: in a table with the header V1,V2,... "
                "and no times, each row is an id followed by the values of one series"
            )


def _align_table(
    role_columns: roles.RoleColumns, frequency: Frequency | None, normalize_ids: bool
) -> list[_AlignedRows]:
    """Groups the rows by id and aligns each group. It skips short groups that are irregular."""
    ids = [""]
    id_indices = np.zeros(len(role_columns.time.line_numbers), int)
    if role_columns.id is not None:
        ids, id_indices = roles.factorize_ids(role_columns.id, normalize_ids)
        if "" in ids:
            first_row = int((id_indices == ids.index("")).argmax())
            raise role_columns.id.make_error(first_row, "is not a series id; every row needs one")

    group_ends = np.bincount(id_indices).cumsum()
    rows_by_series = np.split(np.argsort(id_indices, kind="stable"), group_ends[:-1])
    alignments = align_series(role_columns.time, rows_by_series, frequency)

    aligned_series = []
    reason_by_id = {}
    for series_id, rows, alignment in zip(ids, rows_by_series, alignments, strict=True):
        if len(alignment.grid_indices) > 0:
            aligned_series.append(_AlignedRows(series_id, rows, alignment))
        else:
            reason_by_id[series_id] = "only a few irregular rows"
    log_skipped_series(reason_by_id)
    return aligned_series


def _select_latest_rows(
    target_column: columns.PackedColumn, aligned_series: Sequence[_AlignedRows], row_count: int
) -> Bool[np.ndarray, "rows"]:
    """Marks each series' rows from its `row_count`-th last target value onward."""
    has_value = ~np.fromiter(map(columns.is_missing, target_column.cells), bool)
    is_selected = np.zeros_like(has_value)
    for _, rows, alignment in aligned_series:
        value_indices = np.sort(alignment.grid_indices[has_value[rows]])
        first_index = value_indices[-row_count] if len(value_indices) >= row_count else 0
        is_selected[rows] = alignment.grid_indices >= first_index
    return is_selected


def _parse_values(
    role_columns: roles.RoleColumns,
    is_selected: Bool[np.ndarray, "rows"],
    default_decimal: str,
    sentinels: SentinelPolicy,
    last_row_count: int | None,
) -> Float[np.ndarray, "rows columns"]:
    """Returns the value columns in table order, with NaN in the rows that are not selected."""
    value_columns = role_columns.targets + role_columns.inputs + role_columns.known
    selects_all_rows = is_selected.all()
    values = np.full((len(is_selected), len(value_columns)), np.nan)
    for index, column in enumerate(value_columns):
        if not selects_all_rows:
            column = columns.select_rows(column, np.flatnonzero(is_selected))
        is_covariate = index >= len(role_columns.targets)
        numbers = columns.parse_numbers(column, default_decimal, allow_booleans=is_covariate)
        numbers = sentinels.mask_sentinels(column, numbers, index)
        if np.isnan(numbers).all():
            scope = column.table_name if selects_all_rows else f"the last {last_row_count:,} rows"
            raise UserError(f"column {column.name!r} has no value in {scope}")
        values[is_selected, index] = numbers
    return values


def _build_series(
    aligned: _AlignedRows,
    names: ColumnNames,
    table_values: Float[np.ndarray, "rows columns"],
    is_selected: Bool[np.ndarray, "rows"],
    is_undated: bool,
) -> Series:
    """Returns the series from its first target value to its last. Later rows are its future."""
    alignment = aligned.alignment
    is_series_row_selected = is_selected[aligned.rows]
    grid_indices = alignment.grid_indices[is_series_row_selected]
    first_index = grid_indices.min()
    times = alignment.times[first_index:]
    values = np.full((len(times), table_values.shape[1]), np.nan)
    values[grid_indices - first_index] = table_values[aligned.rows[is_series_row_selected]]

    series = Series(
        names=names,
        frequency=alignment.frequency,
        times=times,
        values=values,
        utc_offsets=alignment.utc_offsets,
        id=aligned.series_id,
        is_undated=is_undated,
    )
    target_rows = np.flatnonzero(~np.isnan(series.target_values).all(axis=1))
    if len(target_rows) == 0:
        return series.slice_rows(0, 0)
    return series.slice_rows(int(target_rows[0]), int(target_rows[-1]) + 1)


def _log_missing_values(table_name: str, series_list: Sequence[Series]) -> None:
    future_row_count = sum(len(series.future_values) for series in series_list)
    if future_row_count > 0 and not series_list[0].names.known:
        rows = pluralize(future_row_count, "row")
        log.info(f"{table_name}: skipping the last {rows}, with no target value")

    missing_count = 0
    first_location = ""
    for series in series_list:
        missing_times = series.times[np.isnan(series.values).any(axis=1)]
        missing_count += len(missing_times)
        if len(missing_times) > 0 and not first_location:
            first_location = series.format_times(missing_times[:1])[0]
            if series.id:
                first_location += f" in {series.id!r}"
    if missing_count > 0:
        log.warning(
            f"{table_name}: values are missing at {pluralize(missing_count, 'time')}, first at "
            f"{first_location}; the model's inputs are forward filled"
        )
