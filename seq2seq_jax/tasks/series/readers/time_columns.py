"""Finds the columns that hold the time, and joins a time that is split into components."""

import re
from collections.abc import Collection, Mapping, Sequence

from seq2seq_jax.data.readers.options import fold_name
from seq2seq_jax.tasks.series.readers.columns import Column, TextColumn
from seq2seq_jax.tasks.series.readers.time_parsing import MONTH_ABBREVIATIONS

# Separates the names of the components in the name of a joined column.
NAME_SEPARATOR = " + "
# The prefix of the name of a column that has no header cell, as in "column 1".
UNNAMED_PREFIX = "column "
TIME_COLUMN_NAMES = {
    *("time", "timestamp", "datetime", "date", "step", "t", "period"),
    *("year", "quarter", "month", "week", "day", "hour"),
}

# Names such as "YearMonth" or "unix_ts". They count only in the first named column.
_TIME_LIKE_NAME_PATTERN = re.compile(
    r"dat[eu]|time|year|month|week|quarter|period|epoch|unix|yy|^(ds|ts|yr)$"
)
_COMPONENT_NAME_PATTERNS = {
    "year": "year|yr|yyyy",
    "quarter": "quarter|qtr",
    "month": "month|mo|mm",
    "week": "week|wk",
    "day": "day|dy|dd|doy|day.?of.?year",
    "period": "period",
    "hour": "hour|hr|hh",
    "minute": "minute",
    "second": "second",
}
_COMPONENT_CELL_PATTERN = re.compile(
    rf"[QMW]?(?P<number>\d{{1,4}})(?:\.0)?|(?P<month>{'|'.join(MONTH_ABBREVIATIONS)})[a-z]*\.?",
    re.IGNORECASE,
)
_TIME_OF_DAY_PATTERN = re.compile(r"\d\d?:\d\d")

# The first template whose components are all present is used.
_DATE_TEMPLATES = {
    ("year", "month", "day"): "{year}-{month}-{day}",
    ("year", "week"): "{year}-W{week}",
    ("year", "month"): "{year}-{month}-1",
    ("year", "day"): "{year}-{day:0>3}",
    ("year", "quarter"): "{year}-Q{quarter}",
    ("year", "period"): "{year}-{period}",
}
_TIME_OF_DAY_TEMPLATES = {
    ("hour", "minute", "second"): "{hour:0>2}:{minute:0>2}:{second:0>2}",
    ("hour", "minute"): "{hour:0>2}:{minute:0>2}",
    ("hour",): "{hour:0>2}:00",
}


def find_time_columns(columns: Mapping[int, TextColumn], date_indices: Sequence[int]) -> list[int]:
    """Returns the indices of the columns that together give the time, or an empty list.

    Args:
        columns: The candidate columns by index, restricted to the rows of one series.
        date_indices: The indices of the columns whose cells look like dates.
    """
    time_index = _find_main_time_column(columns, date_indices)
    if time_index is None:
        return []

    index_by_component: dict[str, int] = {}
    for index, column in columns.items():
        index_by_component.setdefault(_get_component(column), index)
    date_components = _match_components(_DATE_TEMPLATES, index_by_component)
    date_columns = [index_by_component[component] for component in date_components]

    main_component = _get_component(columns[time_index])
    cells = columns[time_index].cells
    if len(set(cells)) == len(cells):
        # Beside years that never repeat, a column named "day" holds values.
        if date_columns and main_component not in ("", "year"):
            return date_columns
        return [time_index]

    clock_components = _match_components(_TIME_OF_DAY_TEMPLATES, index_by_component)
    clock_columns = [index_by_component[component] for component in clock_components]
    if not clock_columns:
        clock_columns = [
            index
            for index, column in columns.items()
            if _TIME_OF_DAY_PATTERN.match(column.cells[0])
        ][:1]
    if not (date_columns and main_component):
        date_columns = [time_index]
    return list(dict.fromkeys(date_columns + clock_columns))


def join_time_columns(columns: Sequence[TextColumn]) -> TextColumn:
    """Joins components, such as a date and an hour, into one column that `parse_times` reads."""
    if len(columns) == 1:
        return columns[0]

    components = _assign_components(columns)
    index_by_component = {component: index for index, component in enumerate(components)}
    date_components = _match_components(_DATE_TEMPLATES, index_by_component)
    clock_components = _match_components(_TIME_OF_DAY_TEMPLATES, index_by_component)
    used_components = date_components + clock_components

    # Any other column, such as one of full dates, is copied as a positional field.
    template_parts = [
        f"{{{index}}}"
        for index, component in enumerate(components)
        if component not in used_components
    ]
    if date_components:
        template_parts.insert(0, _DATE_TEMPLATES[date_components])
    if clock_components:
        template_parts.append(_TIME_OF_DAY_TEMPLATES[clock_components])
    template = " ".join(template_parts)

    cells = []
    for row in zip(*(column.cells for column in columns), strict=True):
        fields = {name: _extract_number(row[index_by_component[name]]) for name in used_components}
        cells.append(template.format(*row, **fields))
    name = NAME_SEPARATOR.join(column.name for column in columns)
    return Column(columns[0].table_name, name, columns[0].line_numbers, cells)


def _find_main_time_column(
    columns: Mapping[int, TextColumn], date_indices: Sequence[int]
) -> int | None:
    """Returns the first column of dates or, if there is none, one that is named as a time."""
    names = {index: fold_name(column.name) for index, column in columns.items()}
    named_indices = [index for index, name in names.items() if not name.startswith(UNNAMED_PREFIX)]
    exact_matches = [index for index, name in names.items() if name in TIME_COLUMN_NAMES]
    # "YYYYMMDD" takes precedence over "hour", but "wait_time" does not over "t".
    ranked_indices = [
        *date_indices,
        *(index for index in exact_matches if names[index] != "hour"),
        *(index for index in named_indices[:1] if _TIME_LIKE_NAME_PATTERN.search(names[index])),
        *exact_matches,
    ]
    return ranked_indices[0] if ranked_indices else None


def _get_component(column: TextColumn) -> str:
    """Returns the component that the column's name denotes, or "" if it has none."""
    # A column named "day" may hold full dates.
    if not _COMPONENT_CELL_PATTERN.fullmatch(column.cells[0]):
        return ""
    for component, name_pattern in _COMPONENT_NAME_PATTERNS.items():
        if re.fullmatch(name_pattern, fold_name(column.name)):
            return component
    return ""


def _assign_components(columns: Sequence[TextColumn]) -> list[str]:
    """Returns each column's component by its name or, for other integers, by its position."""
    if not re.fullmatch(r"\d{4}", columns[0].cells[0]):
        positional_components = ["", "hour", "minute"]
    elif len(columns) == 2:
        positional_components = ["year", "period"]
    else:
        positional_components = ["year", "month", "day", "hour", "minute"]

    components = [_get_component(column) for column in columns]
    for index, component in enumerate(positional_components[: len(columns)]):
        is_unassigned = not components[index] and component not in components
        if is_unassigned and columns[index].cells[0].isdecimal():
            components[index] = component
    return components


def _match_components(
    templates: Collection[tuple[str, ...]], components: Collection[str]
) -> tuple[str, ...]:
    """Returns the first key of `templates` that is a subset of `components`, or else ()."""
    return next((key for key in templates if set(key).issubset(components)), ())


def _extract_number(cell: str) -> str:
    """Returns the digits of a component: "3" for "Q3", "3.0" or "March"."""
    match = None if cell.isdecimal() else _COMPONENT_CELL_PATTERN.fullmatch(cell)
    if match is None:
        return cell
    return match["number"] or str(MONTH_ABBREVIATIONS.index(match["month"].lower()) + 1)
