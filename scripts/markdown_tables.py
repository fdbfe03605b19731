"""Formats and updates the Markdown tables of the docs."""

import re
from collections.abc import Sequence


def format_table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(_format_row(cells) for cells in lines)


def update_row(
    page: str, section: str, row_name: str, cells: Sequence[str], second_cell: str = ""
) -> str:
    """Returns `page` with the last cells of one table row replaced.

    Args:
        page: The text of a Markdown file.
        section: The second-level heading above the table.
        row_name: The row's first cell, without its backticks.
        cells: The new values of the row's last cells.
        second_cell: The row's second cell, if `row_name` alone is ambiguous.
    """
    section_start = page.find(f"## {section}\n")
    if section_start < 0:
        raise SystemExit(f"the page has no heading {section}")
    section_end = f"{page}\n## ".index("\n## ", section_start)

    row_prefix = f"| `{row_name}` | {second_cell} |" if second_cell else f"| `{row_name}` |"
    row_pattern = re.compile(f"^{re.escape(row_prefix)}.*", re.MULTILINE)
    match = row_pattern.search(page, section_start, section_end)
    if match is None:
        raise SystemExit(f"add a row for `{row_name}` under the heading {section}")
    old_cells = [cell.strip() for cell in re.split(r"(?<!\\)\|", match[0])[1:-1]]
    new_row = _format_row([*old_cells[: -len(cells)], *cells])
    return page[: match.start()] + new_row + page[match.end() :]


def _format_row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"
