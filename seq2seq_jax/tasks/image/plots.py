"""Plots attention over an image, a video or an array."""

import math

import numpy as np
from jaxtyping import Float, UInt8

from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.log import escape_control_characters
from seq2seq_jax.tasks.media.plots import draw_features, open_timeline_figure
from seq2seq_jax.tasks.plotting import open_figure
from seq2seq_jax.tasks.text.plots import AttentionMap, format_token_labels

_MAX_PLOTTED_TOKENS = 24
# In inches.
_MAX_FIGURE_WIDTH = 7
_MAX_PANEL_HEIGHT = 3
_TITLE_HEIGHT = 0.3
_OVERLAY_COLOR = (1, 0.35, 0)
_MAX_OVERLAY_ALPHA = 0.75


def plot_image_attention(
    file: PathLike,
    title: str,
    attention: AttentionMap,
    columns: UInt8[np.ndarray, "width height 3"],
    cell_size: int,
    cells_per_position: int,
) -> None:
    """Saves a figure with the image, and with a copy of it under each token's attention.

    Args:
        file: Where to save the figure.
        title: The output's text.
        attention: The output's tokens and their attention weights.
        columns: The image, as `ImageReader` returns it.
        cell_size: The side of a cell of the convolutions' output grid, in pixels.
        cells_per_position: The number of cells that the encoder merges into one memory position.
    """
    image = columns.swapaxes(0, 1)
    grid_height = math.ceil(image.shape[0] / cell_size)
    grid_width = math.ceil(image.shape[1] / cell_size)
    aspect_ratio = grid_width / grid_height
    labels = format_token_labels(attention.rows)[:_MAX_PLOTTED_TOKENS]
    panel_count = len(labels) + 1
    column_count = max(min(round(_MAX_FIGURE_WIDTH / aspect_ratio), panel_count), 1)
    row_count = math.ceil(panel_count / column_count)
    panel_width = min(_MAX_FIGURE_WIDTH / column_count, _MAX_PANEL_HEIGHT * aspect_ratio)
    figure_height = _TITLE_HEIGHT + row_count * (panel_width / aspect_ratio + _TITLE_HEIGHT)
    # A cell's receptive field is centered on its first pixel. That shifts the grid by half a cell,
    # so it needs one more row and column to cover the image.
    extent = np.array([0, grid_width + 1, grid_height + 1, 0]) * cell_size - cell_size / 2

    with open_figure(file, panel_width * column_count, figure_height) as figure:
        figure.suptitle(escape_control_characters(title), wrap=True)
        panels = figure.subplots(row_count, column_count, squeeze=False).ravel()
        for axes in panels:
            axes.set_axis_off()
        panels[0].imshow(image)
        for axes, label, weights in zip(panels[1:], labels, attention.weights, strict=False):
            cell_weights = np.repeat(weights, cells_per_position)[: grid_width * grid_height]
            grid = np.pad(cell_weights.reshape(grid_width, grid_height).T, (0, 1), mode="edge")
            alpha = _MAX_OVERLAY_ALPHA * grid / grid.max()
            overlay = np.stack(np.broadcast_arrays(*_OVERLAY_COLOR, alpha), axis=-1)
            axes.imshow(image)
            image_limits = {"xlim": axes.get_xlim(), "ylim": axes.get_ylim()}
            axes.imshow(overlay, extent=tuple(extent), interpolation="bicubic")
            axes.set(title=label, **image_limits)


def plot_video_attention(
    file: PathLike,
    title: str,
    attention: AttentionMap,
    frames: UInt8[np.ndarray, "frames width height 3"],
    frames_per_position: int,
) -> None:
    """Saves a figure with the video's frames in a row, above the attention matrix."""
    frame_count = len(frames)
    timeline = open_timeline_figure(file, title, attention, frame_count, frames_per_position)
    with timeline as (source_axes, attention_axes):
        filmstrip = np.concatenate(frames).swapaxes(0, 1)
        source_axes.imshow(filmstrip, extent=(0, frame_count, 0, 1), aspect="auto")
        source_axes.vlines(range(1, frame_count), ymin=0, ymax=1, color="white")
        attention_axes.locator_params("x", integer=True)
        attention_axes.set_xlabel("frames")


def plot_array_attention(
    file: PathLike,
    title: str,
    attention: AttentionMap,
    frames: Float[np.ndarray, "frames features"],
    frames_per_position: int,
) -> None:
    """Saves a figure with a heatmap of the array, above the attention matrix."""
    timeline = open_timeline_figure(file, title, attention, len(frames), frames_per_position)
    with timeline as (source_axes, attention_axes):
        draw_features(source_axes, frames, len(frames), label="features")
        attention_axes.set_xlabel("frames")
