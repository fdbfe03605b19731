"""Plots attention over a source that is a sequence in time: audio, a video or an array."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.log import escape_control_characters
from seq2seq_jax.tasks.plotting import open_figure
from seq2seq_jax.tasks.text.plots import AttentionMap, format_token_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# In inches.
_FIGURE_WIDTH = 8
_SOURCE_PANEL_HEIGHT = 1.6
_MAX_ATTENTION_PANEL_HEIGHT = 24
_TOKEN_ROW_HEIGHT = 0.16


@contextlib.contextmanager
def open_timeline_figure(
    file: PathLike, title: str, attention: AttentionMap, duration: float, position_duration: float
) -> Iterator[tuple[Axes, Axes]]:
    """Draws an attention matrix below an empty panel, in which the caller draws the source.

    Args:
        file: Where the figure is saved on exit.
        title: The output's text.
        attention: The output's tokens and their attention weights.
        duration: The length of the source, in the unit of the shared x-axis.
        position_duration: The length of one memory position, in the same unit.

    Yields:
        The source panel and the attention panel.
    """
    row_count, position_count = attention.weights.shape
    attention_height = min(0.6 + _TOKEN_ROW_HEIGHT * row_count, _MAX_ATTENTION_PANEL_HEIGHT)
    heights = (_SOURCE_PANEL_HEIGHT, attention_height)
    with open_figure(file, _FIGURE_WIDTH, 0.8 + sum(heights)) as figure:
        figure.suptitle(escape_control_characters(title), wrap=True)
        source_axes, attention_axes = figure.subplots(2, sharex=True, height_ratios=heights)
        extent = (0, position_count * position_duration, row_count - 0.5, -0.5)
        heatmap = attention_axes.imshow(
            attention.weights, cmap="Blues", vmin=0, extent=extent, aspect="auto"
        )
        figure.colorbar(heatmap, label="attention")
        # An output that reached its length limit has no row for EOS.
        labels = [*format_token_labels(attention.rows), "end"][:row_count]
        attention_axes.set_yticks(range(row_count), labels, fontsize=8)
        yield source_axes, attention_axes
        source_axes.set_yticks([])
        attention_axes.set_xlim(0, duration)


def draw_features(
    axes: Axes, features: Float[np.ndarray, "frames features"], duration: float, label: str
) -> None:
    """Draws `features` as a heatmap, with time from 0 to `duration` on the x-axis."""
    axes.imshow(features.T, cmap="magma", origin="lower", extent=(0, duration, 0, 1), aspect="auto")
    axes.set_ylabel(label)
