"""The result of `compare`, and its table as plain text, Markdown or LaTeX."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from tabulate import tabulate

from seq2seq_jax.errors import build_choice_error
from seq2seq_jax.log import escape_control_characters
from seq2seq_jax.metrics.significance import Difference
from seq2seq_jax.metrics.statistics import Interval
from seq2seq_jax.metrics.summary import format_metric
from seq2seq_jax.runs.metadata import describe_unknown_pretraining

TABULATE_FORMATS = {"text": "simple", "markdown": "pipe", "latex": "latex_booktabs"}
MIN_DISPLAYED_P_VALUE = 0.001

# Two Unicode noncharacters delimit a best value until the table has been escaped. User text cannot
# contain them at that point, because `escape_control_characters` replaces them.
_BEST_VALUE_TEMPLATE = "\ufffe{}\uffff"
_BOLD_REPLACEMENTS = {"text": r"\1", "markdown": r"**\1**", "latex": r"\\textbf{\1}"}
# An underscore inside a word does not start emphasis, so it needs no escape.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*<>\[\]|&~$]|(?<![^\W_])_|_(?![^\W_])")
_IRREGULAR_HEADINGS = {
    "p": "p",
    "chrf": "chrF",
    "chrf++": "chrF++",
    "span_f1": "Span F1",
    "run": "System",
}
_LATEX_HEADER_LINE_COUNT = 4  # \begin{tabular}, \toprule, the header row and \midrule.


class InputDifference(TypedDict):
    """A `setting` that has `value` in one run, and `reference_value` in `reference_run`."""

    setting: str
    value: str
    reference_run: str
    reference_value: str


class ComparisonRow(NamedTuple):
    """One system in a comparison. The fields are the keys of `compare --format=jsonl`.

    The primary metric is the first of `Comparison.metrics`.

    Attributes:
        run: The name of the system.
        seeds: The number of seeds.
        values: The value of each metric, averaged over the seeds and over any groups.
        interval: The 95% confidence interval of the primary metric.
        difference: The difference from the first system in the primary metric.
        ensemble: With several seeds, the primary metric of their ensemble.
        seen: The number of test sources, or lines, that are in the training data. None if unknown.
        unseen: The primary metric on the remaining examples, if there are any.
        groups: The primary metric in each group, if the examples have groups.
        input_differences: The settings that give this run other inputs than the first run.
        is_confounded: Whether those settings may explain `difference`, which then has no test.
        unknown_pretraining: Pretrained checkpoints whose training data `seen` cannot count.
    """

    run: str
    seeds: int
    values: dict[str, float]
    interval: Interval | None
    difference: Difference | None
    ensemble: float | None
    seen: int | None = 0
    unseen: float | None = None
    groups: dict[str, float] | None = None
    input_differences: tuple[InputDifference, ...] = ()
    is_confounded: bool = False
    unknown_pretraining: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        metrics: The names of the metrics. The first has the intervals and the significance test.
        rows: One row per system. Its p-value is adjusted by Holm's method.
        lower_is_better: Whether lower is better for the first metric.
        minimized_metrics: All metrics for which lower is better.
    """

    metrics: list[str]
    rows: list[ComparisonRow]
    lower_is_better: bool = False
    minimized_metrics: frozenset[str] = frozenset()

    def __repr__(self) -> str:
        return self.table()

    def table(self, style: str = "text") -> str:
        """Formats the comparison as a table, followed by a caption that explains it.

        If the examples have groups, each group is a row and each system is a column.

        Args:
            style: "text", "markdown" or "latex" (for `booktabs`). Markdown and LaTeX have headings
                for a paper, and the best values in bold.

        Returns:
            The table. User text, such as the names of systems, is escaped for `style`.

        Raises:
            UserError: If `style` is unknown.
        """
        if style not in TABULATE_FORMATS:
            raise build_choice_error("format", style, TABULATE_FORMATS)
        cells = self._build_cells(style)
        caption = escape_control_characters(_write_caption(self))
        if style == "latex":
            return _render_latex(cells, caption, group_count=len(self.rows[0].groups or ()))
        # Insert the bold markup first, so that tabulate measures the final column widths.
        cells = [[_apply_bold(_escape_text(cell, style), style) for cell in row] for row in cells]
        return f"{_tabulate_cells(cells, style)}\n\n{_escape_text(caption, style)}"

    @property
    def _has_overlap(self) -> bool:
        """Whether the training data of any system overlaps with the test, or may do so."""
        return any(row.seen != 0 for row in self.rows)

    def _build_cells(self, style: str) -> list[list[str]]:
        """Returns the header row and the data rows, without the columns that are entirely empty."""
        formatted_rows = [self._format_row(row) for row in self.rows]
        columns = [name for name in formatted_rows[0] if any(row[name] for row in formatted_rows)]
        groups = self.rows[0].groups

        header = []
        for name in columns:
            heading = escape_control_characters(name if style == "text" else _format_heading(name))
            header.append(f"{heading}, mean" if groups and name in self.metrics else heading)
        cells = [header, *([row[name] for name in columns] for row in formatted_rows)]
        if not groups:
            return cells

        (_, *system_names), *summary_rows = map(list, zip(*cells, strict=True))
        return [["", *system_names], *map(self._format_group_row, groups), *summary_rows]

    def _format_value(self, metric: str, value: float, all_values: Sequence[float]) -> str:
        """Formats `value`, and marks it if it rounds to the best of several values."""
        best_value = min(all_values) if metric in self.minimized_metrics else max(all_values)
        text = format_metric(metric, value)
        if len(all_values) > 1 and text == format_metric(metric, best_value):
            return _BEST_VALUE_TEMPLATE.format(text)
        return text

    def _format_group_row(self, group: str) -> list[str]:
        values = [row.groups[group] for row in self.rows if row.groups]
        cells = [self._format_value(self.metrics[0], value, values) for value in values]
        return [escape_control_characters(group), *cells]

    def _format_row(self, row: ComparisonRow) -> dict[str, str]:
        """Returns the cells of one system by column name. A cell that does not apply is ""."""
        primary_metric = self.metrics[0]
        metric_cells = {}
        for name in self.metrics:
            all_values = [other_row.values[name] for other_row in self.rows]
            metric_cells[name] = self._format_value(name, row.values[name], all_values)

        def format_primary(value: float | None) -> str:
            return "" if value is None else format_metric(primary_metric, value)

        primary_cell = metric_cells.pop(primary_metric)
        if row.interval:
            low, high = map(format_primary, row.interval)
            primary_cell += f" ({low} to {high})"
        seen_cell = "?" if row.seen is None else f"{row.seen:,}"
        differing_settings = ", ".join(entry["setting"] for entry in row.input_differences)
        has_multiple_seeds = any(other_row.seeds > 1 for other_row in self.rows)
        return {
            "run": escape_control_characters(row.run),
            "seeds": str(row.seeds) if has_multiple_seeds else "",
            primary_metric: primary_cell,
            "difference": _format_difference(primary_metric, row.difference),
            "p": _format_p_value(row.difference),
            "other inputs": escape_control_characters(differing_settings),
            "ensemble": format_primary(row.ensemble),
            "seen": seen_cell if self._has_overlap else "",
            "unseen": format_primary(row.unseen) if self._has_overlap else "",
            **metric_cells,
        }


def _format_difference(metric: str, difference: Difference | None) -> str:
    def format_signed(value: float) -> str:
        text = format_metric(metric, value)
        return f"+{text}" if value > 0 else text

    if difference is None:
        return ""
    if difference.interval is None:
        return format_signed(difference.value)
    low, high = map(format_signed, difference.interval)
    return f"{format_signed(difference.value)} ({low} to {high})"


def _format_p_value(difference: Difference | None) -> str:
    if difference is None or not difference.p:
        return ""
    if difference.p < MIN_DISPLAYED_P_VALUE:
        return f"< {MIN_DISPLAYED_P_VALUE}"
    return f"{difference.p:.3f}"


def _format_heading(name: str) -> str:
    """Returns the heading for a paper, such as "Exact match", "BLEU uncased" or "ROUGE-1"."""
    if name in _IRREGULAR_HEADINGS:
        return _IRREGULAR_HEADINGS[name]
    heading = re.sub(r"^rouge_(.)$", lambda match: f"ROUGE-{match[1].upper()}", name)
    heading = heading.replace("_", " ")
    heading = re.sub(r"\b(bleu|ter|mse|mae)\b", lambda match: match[1].upper(), heading)
    return heading[0].upper() + heading[1:]


def _write_caption(comparison: Comparison) -> str:
    rows = comparison.rows
    primary_metric = comparison.metrics[0]
    if all(row.seeds == 1 for row in rows):
        interval_scope = "over the examples"
    elif all(row.seeds > 1 for row in rows):
        interval_scope = "over the seeds"
    else:
        interval_scope = "over the examples for a single seed, and otherwise over the seeds"

    direction = "Lower" if comparison.lower_is_better else "Higher"
    sentences = [
        f"{direction} {primary_metric} is better.",
        f"Intervals are 95%, {interval_scope}.",
    ]
    if comparison._has_overlap:
        sentences.append(
            "Seen counts the test examples that are in a run's training data (? if unknown), and "
            f"unseen is {primary_metric} on the others."
        )
    checkpoints = sorted({name for row in rows for name in row.unknown_pretraining})
    if checkpoints:
        sentences.append(f"Note that {describe_unknown_pretraining(checkpoints)}.")
    sentences += _describe_input_differences(rows)
    sentences += _describe_significance_test(rows)
    return " ".join(sentences)


def _describe_input_differences(rows: Sequence[ComparisonRow]) -> list[str]:
    sentences = []
    for row in rows:
        if not row.input_differences:
            continue
        settings = ", ".join(
            f"{entry['setting']}={entry['value']} (not {entry['reference_value']})"
            for entry in row.input_differences
        )
        reference_run = row.input_differences[0]["reference_run"]
        sentences.append(
            f"{row.run} reads other inputs than {reference_run}: {settings}. Its difference "
            "includes their effect."
        )
    if any(row.is_confounded for row in rows):
        sentences.append(
            "An imported model with other inputs gets no interval or p-value; to control for the "
            "inputs, import it again and --set the same values."
        )
    return sentences


def _describe_significance_test(rows: Sequence[ComparisonRow]) -> list[str]:
    p_values = [row.difference.p for row in rows if row.difference and not row.is_confounded]
    sentences = []
    if None in p_values:
        sentences.append("A difference without a p-value has too few examples that can be paired.")
    test_count = len(p_values) - p_values.count(None)
    if not test_count:
        return sentences

    method = "Differences are from the first system, by a t-test over the paired examples"
    if any(row.seeds > 1 for row in rows):
        method += " and the seeds"
    if test_count > 1:
        method += "; p is Holm-adjusted"
    sentences.append(f"{method}.")

    baseline, *other_rows = rows
    if baseline.seeds == 1 and any(row.seeds == 1 for row in other_rows):
        sentences.append(
            "Between single seeds, p does not account for the variance of training: see --seeds."
        )
    return sentences


def _escape_text(text: str, style: str) -> str:
    """Returns `text` on one line, and escaped if `style` is Markdown. tabulate escapes LaTeX."""
    text = re.sub(r"[\t\n]", " ", text)
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text) if style == "markdown" else text


def _apply_bold(text: str, style: str) -> str:
    return re.sub(_BEST_VALUE_TEMPLATE.format("(.*?)"), _BOLD_REPLACEMENTS[style], text)


def _tabulate_cells(cells: Sequence[Sequence[str]], style: str) -> str:
    alignments = ["left"] + ["right"] * (len(cells[0]) - 1)
    return tabulate(
        cells,
        headers="firstrow",
        tablefmt=TABULATE_FORMATS[style],
        disable_numparse=True,
        colalign=alignments,
    )


def _render_latex(cells: Sequence[Sequence[str]], caption: str, group_count: int) -> str:
    cells = [[_escape_text(cell, "latex") for cell in row] for row in cells]
    table = _tabulate_cells(cells, "latex")
    # LaTeX would parse a leading bracket or star as an argument of the preceding line break.
    table = re.sub(r"(?m)^ ([\[*])", r" {}\1", table)
    # In the default font encoding, a vertical bar is typeset as a dash.
    table = table.replace("|", r"\textbar{}")
    # Insert the bold markup last, since tabulate would escape it.
    lines = _apply_bold(table, "latex").split("\n")
    if group_count:
        lines.insert(_LATEX_HEADER_LINE_COUNT + group_count, r"\midrule")
    lines.append("% " + caption.replace("\n", " "))
    return "\n".join(lines)
