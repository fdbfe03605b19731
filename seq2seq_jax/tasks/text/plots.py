"""Plots the attention of an output over a source text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.log import escape_control_characters
from seq2seq_jax.tasks.plotting import open_figure
from seq2seq_jax.tasks.text.text_decoder import Output

if TYPE_CHECKING:
    from seq2seq_jax.tasks.text.run import Run

_MAX_TICK_LABELS = 80  # A longer axis stops growing, and has numeric ticks.
_MAX_UPRIGHT_LABEL_LENGTH = 2
_CELL_INCHES = 0.24
_MARGIN_INCHES = 1.2
_COLORBAR_INCHES = 0.9


class AttentionMap(NamedTuple):
    """An attention matrix whose rows and columns are graphemes: letters with their accents.

    Attributes:
        weights: The matrix. Its last column, and its last row if the output ended, are for EOS.
        rows: The label of each row but that of EOS.
        columns: The label of each column but that of EOS.
    """

    weights: Float[np.ndarray, "output source"]
    rows: list[str]
    columns: list[str]

    @classmethod
    def from_output(cls, output: Output, source: str, run: Run) -> AttentionMap:
        """Merges tokens into graphemes, by the mean of their rows and the sum of their columns."""
        attention = output.attention
        assert attention is not None
        row_labels, row_starts = run.target.merge_graphemes(output.tokens)
        if len(attention) > len(output.tokens):
            row_starts = [*row_starts, len(output.tokens)]
        rows_per_grapheme = np.diff([*row_starts, len(attention)])
        weights = np.add.reduceat(attention, row_starts, axis=0) / rows_per_grapheme[:, None]

        source_tokens = run.get_attended_tokens(source)
        column_count = weights.shape[1] - 1
        if source_tokens is None or len(source_tokens) != column_count:
            # The columns are frames of a media file, or the positions of a pyramidal encoder.
            stride = 2**run.settings.model.pyramid
            column_labels = (source_tokens or [])[::stride][:column_count]
            column_labels += [""] * (column_count - len(column_labels))
            return cls(weights, row_labels, column_labels)
        assert isinstance(run.source, Tokenizer)
        column_labels, column_starts = run.source.merge_graphemes(source_tokens)
        weights = np.add.reduceat(weights, [*column_starts, column_count], axis=1)
        return cls(weights, row_labels, column_labels)


def plot_text_attention(output: Output, source: str, run: Run, file: PathLike) -> None:
    """Writes a heat map of the attention of `output` over the text `source` to `file`."""
    attention_map = AttentionMap.from_output(output, source, run)
    row_count, column_count = attention_map.weights.shape
    width = _MARGIN_INCHES + _CELL_INCHES * min(column_count, _MAX_TICK_LABELS) + _COLORBAR_INCHES
    height = _MARGIN_INCHES + _CELL_INCHES * min(row_count, _MAX_TICK_LABELS)
    with open_figure(file, width, height) as figure:
        axes = figure.subplots()
        image = axes.imshow(attention_map.weights, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        figure.colorbar(image, label="attention", ticks=[0, 0.5, 1])
        axes.set(xlabel="source", ylabel="output")
        if column_count <= _MAX_TICK_LABELS:
            max_label_length = max(map(len, attention_map.columns), default=1)
            rotation = 0 if max_label_length <= _MAX_UPRIGHT_LABEL_LENGTH else 90
            column_labels = [*format_token_labels(attention_map.columns), "end"]
            axes.set_xticks(range(column_count), column_labels, rotation=rotation)
        if row_count <= _MAX_TICK_LABELS:
            row_labels = [*format_token_labels(attention_map.rows), "end"]
            axes.set_yticks(range(row_count), row_labels[:row_count])


def format_token_labels(tokens: Sequence[str]) -> list[str]:
    """Returns the tokens with their spaces and control characters made visible."""
    return [escape_control_characters(token).replace(" ", "\N{OPEN BOX}") for token in tokens]
