"""Finds where a table's data starts: in which sheet, and below which title and header rows."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from seq2seq_jax.data.readers.options import ReadOptions, fold_name
from seq2seq_jax.data.readers.rows import Row, Table, TableCell
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log, pluralize

# A first row that consists of these names is a header.
LANGUAGE_NAMES = frozenset({
    "arabic", "bengali", "bulgarian", "cantonese", "catalan", "chinese", "czech", "danish",
    "deutsch", "dutch", "english", "español", "finnish", "français", "french", "german", "greek",
    "hebrew", "hindi", "hungarian", "indonesian", "italian", "japanese", "korean", "latin",
    "mandarin", "norwegian", "persian", "pinyin", "polish", "portuguese", "romanian", "russian",
    "spanish", "swahili", "swedish", "tamil", "thai", "turkish", "ukrainian", "urdu", "vietnamese",
    "中文", "英文",
})  # fmt: skip
MAX_TITLE_ROWS = 10

# With fewer rows of data, any row may have letters that no other has.
_MIN_ROWS_FOR_OUTLIER_TEST = 20
_COLUMN_NAME = re.compile(r" *[^\W\d]\w{1,24}( \w{1,24})? *")


def select_table(tables: Sequence[Table], options: ReadOptions, column_count: int) -> Table:
    """Chooses among a workbook's sheets, or among a CSV file's possible separators.

    Args:
        tables: The candidates.
        options: The names that identify a header.
        column_count: The number of columns that the data needs.

    Returns:
        The first table with a header, or else the only one with enough columns.

    Raises:
        UserError: Several tables have enough columns, and none has a header.
    """

    def is_wide(row: Row) -> bool:
        return len(row.find_filled_columns()) >= column_count

    def has_header(table: Table) -> bool:
        return any(is_wide(row) and is_header(row, options) for row in _get_top_rows(table))

    wide_tables = [table for table in tables if any(map(is_wide, table.head_rows))]
    tables_with_header = list(filter(has_header, wide_tables))
    if len(wide_tables) > 1 and not tables_with_header:
        raise UserError(
            f"cannot tell whether to read {wide_tables[0].name} or {wide_tables[1].name}; put the "
            "column names source and target in a row above the data"
        )
    if len(tables_with_header) > 1:
        log.info(f"reading only {tables_with_header[0].name}")
    return (tables_with_header or wide_tables or tables)[0]


def is_header(row: Row, options: ReadOptions) -> bool:
    """Returns whether `row` has the names in `options.columns`, or else known column names."""
    if options.requested_names:
        return options.requested_names <= set(map(fold_name, row.cells))
    known_names = options.known_column_names & set(map(options.canonicalize_name, row.cells))
    # One known name is weak evidence, since "word" is also a word, unless it is the only cell.
    return bool(row.cells) and len(known_names) >= min(2, len(row.cells))


def are_column_names(cells: Iterable[TableCell]) -> bool:
    """Returns whether each of `cells` is one or two short words, as a header's are."""
    return all(_COLUMN_NAME.fullmatch(str(cell)) for cell in cells)


def split_header(
    table: Table, options: ReadOptions, keep_blank_rows: bool
) -> tuple[Row | None, list[Row]]:
    """Separates the header from the rest of `table.head_rows`, and skips any title.

    Args:
        table: The table.
        options: The user's `header` and `columns`, and the known column names.
        keep_blank_rows: Whether every row of data needs an output. Rows are then skipped as a title
            only if they are above a header.

    Returns:
        The header or None, and the rows of data.

    Raises:
        UserError: It is ambiguous where the data starts, or the requested names are missing.
    """
    if table.has_key_header:
        return table.head_rows[0], table.head_rows[1:]
    top_rows = _get_top_rows(table)
    widths = [len(row.find_filled_columns()) for row in top_rows]
    if not any(widths):
        return None, table.head_rows
    # A title row has one cell, so it can be recognized only above several columns.
    min_width = min(max(widths), 2)
    first_index = next(index for index, width in enumerate(widths) if width >= min_width)

    header_index = _find_header(table, widths, first_index, options, keep_blank_rows)
    if header_index is None and options.requested_names:
        names = ", ".join(map(repr, sorted(options.requested_names)))
        raise UserError(
            f"{table.name}: --columns names {names}, but the first row is "
            f"{top_rows[first_index].cells}"
        )
    if header_index is None and options.header:
        header_index = first_index

    if header_index is not None:
        if header_index > first_index and widths[header_index - 1] >= widths[header_index]:
            raise UserError(
                f"{table.name}, line {top_rows[header_index].line_number}: looks like a header, "
                "but has rows above it; remove those, or pass --noheader if this line is data"
            )
        header, *rows = drop_title_rows(table, header_index)
        if options.is_lookup_table:
            log.warning(
                f"{table.name}, line {header.line_number}: {header.cells} is read as a "
                "header; if it is an entry, pass --noheader"
            )
        return header, rows
    if keep_blank_rows:
        return None, table.head_rows
    if first_index > 0 and widths[first_index - 1]:
        # No blank row follows the apparent title, so it may be a row with a missing separator.
        raise UserError(
            f"{table.name}, line {top_rows[first_index - 1].line_number}: one column where the "
            "rows below have more; complete it, or remove it if it is a title"
        )
    return None, drop_title_rows(table, first_index)


def _find_header(
    table: Table, widths: list[int], first_index: int, options: ReadOptions, keep_blank_rows: bool
) -> int | None:
    """Returns the index of the top row whose names identify it as the header, if there is one.

    Args:
        table: The table.
        widths: The number of filled cells in each of its top rows.
        first_index: The first row that is neither blank nor a title.
        options: As for `split_header`.
        keep_blank_rows: As for `split_header`.
    """
    if options.header is False:
        return None
    rows = table.head_rows
    is_single_column = max(widths) == 1
    candidates = [first_index] if is_single_column else range(first_index, len(widths))
    index = next((index for index in candidates if is_header(rows[index], options)), None)
    if options.requested_names:
        return index

    if index is None and options.header is None and not is_single_column:
        first_row = rows[first_index]
        names = [fold_name(first_row.cells[column]) for column in first_row.find_filled_columns()]
        if len(LANGUAGE_NAMES.intersection(names)) == len(names):
            return first_index
        if not options.is_lookup_table:
            _validate_first_row_is_data(table, first_index)

    # Below a row of data, known names are data too, as the pair ("question", "answer") can be.
    is_below_data = index is not None and index > first_index and widths[index - 1] >= widths[index]
    if is_below_data and (keep_blank_rows or options.is_lookup_table):
        return None
    return index


def _validate_first_row_is_data(table: Table, index: int) -> None:
    """Raises `UserError` if the row at `index` may be a header of unknown names.

    That is the case if its cells look like names, and one of them has more letters that are unique
    in its column than any other cell. Few rows of data are such outliers, and hardly any is first.
    """
    first_row = table.head_rows[index]
    other_rows = [row for row in table.head_rows[index + 1 :] if not row.is_blank()]
    names = {column: first_row.cells[column] for column in first_row.find_filled_columns()}
    if len(other_rows) < _MIN_ROWS_FOR_OUTLIER_TEST or not are_column_names(names.values()):
        return
    for column, name in names.items():
        cells = [name, *(row.cells[column] for row in other_rows if column < len(row.cells))]
        letter_sets = [_collect_letters(str(cell)) for cell in cells]
        cell_counts = Counter(itertools.chain.from_iterable(letter_sets))
        unique_letters = {letter for letter, count in cell_counts.items() if count == 1}
        name_score, *other_scores = (len(letters & unique_letters) for letters in letter_sets)
        if name_score > max([1, *other_scores]):
            raise UserError(
                f"{table.name}, line {first_row.line_number}: {name!r} is unlike the rest of its "
                "column; pass --header if this line names the columns, or --noheader if it is data"
            )


def _collect_letters(cell: str) -> set[str]:
    """Returns the cased letters in `cell`."""
    # A sorted list may start with its only acronym, so only title case keeps its capitals.
    text = cell if cell.istitle() else cell.lower()
    return {character for character in set(text) if character.lower() != character.upper()}


def _get_top_rows(table: Table) -> list[Row]:
    """Returns the rows that may be a title or the header."""
    return table.head_rows[: 1 if table.has_key_header else MAX_TITLE_ROWS + 1]


def drop_title_rows(table: Table, start: int) -> list[Row]:
    """Returns `table.head_rows` from index `start`, and logs how many title rows precede it."""
    title_count = sum(1 for row in table.head_rows[:start] if not row.is_blank())
    if title_count:
        log.info(
            f"{table.name}: skipping {pluralize(title_count, 'title row')} above line "
            f"{table.head_rows[start].line_number}"
        )
    return table.head_rows[start:]
