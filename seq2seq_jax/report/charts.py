"""Layout of the report's line charts and attention heatmaps.

This module only computes coordinates. page.html renders them as SVG, so that labels are escaped and
use the browser's fonts.
"""

import dataclasses
import math
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from seq2seq_jax.data.tokenizer_runtime import SPACE_MARKER
from seq2seq_jax.log import escape_control_characters
from seq2seq_jax.tasks.base import ChartLine

# Sizes are in SVG user units.
CHART_WIDTH = 270
CHART_HEIGHT = 130
MAX_POINTS_PER_LINE = 400
MAX_TICK_INTERVALS = 5
TICK_TOLERANCE = 1e-6  # A value within this fraction of a step of a tick is on that tick.

CELL_SIZE = 20
MAX_HEATMAP_LENGTH = 120  # In cells, along each axis.
MAX_LABEL_LENGTH = 20  # In characters.
MIN_VISIBLE_WEIGHT = 0.01
# Upper bounds for any font, since the browser chooses it.
CHARACTER_WIDTH = 10
WIDE_CHARACTER_WIDTH = 14


class Tick(NamedTuple):
    coordinate: float
    label: str


class Polyline(NamedTuple):
    """The SVG coordinates of one line. `color_index` is an index into `Chart.legend`."""

    color_index: int
    points: list[tuple[float, float]]


@dataclasses.dataclass(frozen=True)
class _Axis:
    """A linear map from the range `min_value` to `max_value` onto the range `start` to `end`."""

    min_value: float
    max_value: float
    tick_step: float
    start: float
    end: float

    @classmethod
    def from_values(cls, values: Sequence[float], start: float, end: float) -> Self:
        min_value = float(np.nanmin(values))
        max_value = float(np.nanmax(values))
        is_constant = max_value - min_value <= 1e-9 * abs(max_value)
        if is_constant:
            min_value = min(min_value, 0)
            max_value = max(max_value, 0) or 1

        value_range = max_value - min_value
        magnitude = 10 ** math.floor(math.log10(value_range / MAX_TICK_INTERVALS))
        round_steps = [factor * magnitude for factor in (1, 2, 5, 10)]
        tick_step = next(step for step in round_steps if value_range / step <= MAX_TICK_INTERVALS)
        return cls(min_value, max_value, tick_step, start, end)

    def extend_to_ticks(self) -> Self:
        """Returns an axis that starts and ends on a tick."""
        first_tick = math.floor(self.min_value / self.tick_step + TICK_TOLERANCE)
        last_tick = math.ceil(self.max_value / self.tick_step - TICK_TOLERANCE)
        return dataclasses.replace(
            self, min_value=first_tick * self.tick_step, max_value=last_tick * self.tick_step
        )

    def compute_coordinate(self, value: float) -> float:
        fraction = (value - self.min_value) / (self.max_value - self.min_value)
        return round(float(self.start + fraction * (self.end - self.start)), 1)

    def list_ticks(self) -> list[Tick]:
        first_tick = math.ceil(self.min_value / self.tick_step - TICK_TOLERANCE)
        last_tick = math.floor(self.max_value / self.tick_step + TICK_TOLERANCE)
        values = [index * self.tick_step for index in range(first_tick, last_tick + 1)]
        return [Tick(self.compute_coordinate(value), f"{value:,g}") for value in values]


class Chart(NamedTuple):
    """A line chart in SVG coordinates. Lines with the same name share an entry of `legend`."""

    title: str
    x_label: str
    legend: list[str]
    polylines: list[Polyline]
    x_ticks: list[Tick]
    y_ticks: list[Tick]

    @classmethod
    def from_lines(
        cls,
        title: str,
        lines: Sequence[ChartLine],
        x_label: str = "step",
        y_range: Sequence[float] = (),
    ) -> Self:
        """Lays out a chart.

        Args:
            title: The caption.
            lines: The data. Empty lines and non-finite values are skipped.
            x_label: The label of the x axis.
            y_range: Values that the y axis must include in addition to the data.
        """
        lines = [line for line in lines if len(line.xs)]
        x_values = [x for line in lines for x in line.xs]
        y_values = [y for line in lines for y in line.ys]
        x_axis = _Axis.from_values(x_values, start=0, end=CHART_WIDTH)
        y_axis = _Axis.from_values([*y_range, *y_values], start=CHART_HEIGHT, end=0)
        y_axis = y_axis.extend_to_ticks()

        legend = list(dict.fromkeys(line.name for line in lines))
        polylines = []
        for name, xs, ys in lines:
            indices = np.unique(
                np.linspace(0, len(xs) - 1, MAX_POINTS_PER_LINE).round().astype(int)
            )
            points = [
                (x_axis.compute_coordinate(xs[index]), y_axis.compute_coordinate(ys[index]))
                for index in indices
                if math.isfinite(ys[index])
            ]
            polylines.append(Polyline(legend.index(name), points))
        return cls(title, x_label, legend, polylines, x_axis.list_ticks(), y_axis.list_ticks())


class HeatmapCell(NamedTuple):
    column: int
    row: int
    weight: float


class Heatmap(NamedTuple):
    """An attention matrix, with one row per output step and one column per source position.

    Attributes:
        column_labels: The source tokens.
        row_labels: The output tokens.
        cells: The weights that are large enough to be visible.
        has_rotated_labels: Whether the column labels are wider than a cell, and therefore vertical.
        left_margin: The width of the row labels.
        top_margin: The height of the column labels.
        is_truncated: Whether the matrix was cropped to `MAX_HEATMAP_LENGTH`.
    """

    column_labels: list[str]
    row_labels: list[str]
    cells: list[HeatmapCell]
    has_rotated_labels: bool
    left_margin: int
    top_margin: int
    is_truncated: bool

    @classmethod
    def from_weights(
        cls,
        weights: Float[np.ndarray, "output source"],
        output_labels: Sequence[str],
        source_labels: Sequence[str],
    ) -> Self:
        cropped = weights[:MAX_HEATMAP_LENGTH, :MAX_HEATMAP_LENGTH]
        row_count, column_count = cropped.shape
        row_labels = _format_labels(output_labels[:row_count])
        column_labels = _format_labels(source_labels[:column_count])
        cells = [
            HeatmapCell(int(column), int(row), round(float(cropped[row, column]), 2))
            for row, column in np.argwhere(cropped > MIN_VISIBLE_WEIGHT)
        ]
        # The last column is the EOS token, whose label always fits.
        has_rotated_labels = _estimate_max_width(column_labels[:-1]) > CELL_SIZE
        return cls(
            column_labels=column_labels,
            row_labels=row_labels,
            cells=cells,
            has_rotated_labels=has_rotated_labels,
            left_margin=_estimate_max_width(row_labels) + 8,
            top_margin=_estimate_max_width(column_labels) + 6 if has_rotated_labels else CELL_SIZE,
            is_truncated=cropped.shape != weights.shape,
        )


def format_token(token: str) -> str:
    """Returns `token` with visible forms of spaces, control characters and combining marks."""
    token = token.removeprefix(SPACE_MARKER) or token  # Most subwords start with the marker.
    token = token.replace(" ", "\N{OPEN BOX}").replace("\0", "<unk>")
    token = escape_control_characters(token).replace("\t", r"\t").replace("\n", r"\n")
    if token and unicodedata.category(token[0]).startswith("M"):
        return "\N{DOTTED CIRCLE}" + token
    return token


def _format_labels(tokens: Sequence[str]) -> list[str]:
    return [format_token(token)[:MAX_LABEL_LENGTH] for token in tokens]


def _estimate_max_width(labels: Sequence[str]) -> int:
    return max((sum(map(_estimate_character_width, label)) for label in labels), default=0)


def _estimate_character_width(character: str) -> int:
    if unicodedata.combining(character):
        return 0
    if unicodedata.east_asian_width(character) in ("W", "F") or character in "MWmw@%":
        return WIDE_CHARACTER_WIDTH
    return CHARACTER_WIDTH
