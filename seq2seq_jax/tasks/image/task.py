"""The task `data.form=image`, whose sources are images, videos or feature arrays."""

import dataclasses
import math
from collections.abc import Sequence

from seq2seq_jax.config import DataSettings, ModelSettings
from seq2seq_jax.data.lengths import Lengths
from seq2seq_jax.data.media.features import MediaReader
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.data.tokenizer_pair import SourceTokenizer
from seq2seq_jax.tasks.image import plots
from seq2seq_jax.tasks.image.readers import ImageReader, VideoReader, fit_image_reader
from seq2seq_jax.tasks.media.modality import MediaModality, validate_media_settings
from seq2seq_jax.tasks.text.plots import AttentionMap
from seq2seq_jax.tasks.text.run import Run
from seq2seq_jax.tasks.text.task import make_text_task
from seq2seq_jax.tasks.text.text_decoder import Output


@dataclasses.dataclass(frozen=True)
class ImageModality(MediaModality):
    """The modality of images, videos or arrays with their captions or labels."""

    def create_reader(self, sources: Sequence[str], data: DataSettings) -> MediaReader:
        return fit_image_reader(sources, data.height)

    def compute_memory_lengths(
        self, source: SourceTokenizer, lengths: Lengths, model: ModelSettings
    ) -> Lengths:
        if isinstance(source, ImageReader):
            # The frontend flattens the output grid of its convolutions.
            cell_size = _compute_cell_size(model)
            grid_widths = (lengths + cell_size - 1) // cell_size
            lengths = grid_widths * math.ceil(source.height / cell_size)
        return super().compute_memory_lengths(source, lengths, model)

    def plot_attention(self, output: Output, source: str, run: Run, file: PathLike) -> None:
        assert isinstance(run.source, MediaReader)
        features = run.source.load_features(source)
        attention = AttentionMap.from_output(output, source, run)
        stride = 2**run.settings.model.pyramid
        if isinstance(run.source, ImageReader):
            cell_size = _compute_cell_size(run.settings.model)
            plots.plot_image_attention(file, output.text, attention, features, cell_size, stride)
        elif isinstance(run.source, VideoReader):
            plots.plot_video_attention(file, output.text, attention, features, stride)
        else:
            plots.plot_array_attention(file, output.text, attention, features, stride)


def _compute_cell_size(model: ModelSettings) -> int:
    """Returns the total stride of the convolutions, each of which halves the image."""
    return 1 << len(model.channels)


_SETTING_PATHS = ("data.height", "model.channels", "model.masking")
IMAGE_TASK = make_text_task(ImageModality, validate_media_settings, _SETTING_PATHS)
