"""The readers of images, of videos that are directories of frames, and of feature arrays."""

import math
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import msgspec
import numpy as np
from jaxtyping import Float, UInt8

from seq2seq_jax.data.media.features import MediaReader, validate_step_count
from seq2seq_jax.data.media.paths import annotate_errors, list_video_frames
from seq2seq_jax.errors import UserError
from seq2seq_jax.tasks.image import image_io
from seq2seq_jax.tasks.image.image_io import DEFAULT_INTENSITY_RANGE, IntensityRange

MAX_VIDEO_FRAMES = 32
_MAX_DEFAULT_HEIGHT = 64
# A sample of this many training files is enough to find their typical size and intensity range.
_MAX_SAMPLED_FILES = 200
# A larger value is a sentinel for missing data. It would flatten its feature in all other frames.
_MAX_ARRAY_VALUE = 1e30


class ImageReader(MediaReader, frozen=True, tag="picture"):
    """Reads an image as a sequence of pixel columns, so that a wider image is a longer sequence.

    Attributes:
        height: The height to which each image is resized, keeping its aspect ratio.
        intensity_range: The values that are black and white in images of more than 8 bits.
    """

    height: int
    intensity_range: IntensityRange = msgspec.field(default=DEFAULT_INTENSITY_RANGE, name="levels")
    dtype: ClassVar[type[np.generic]] = np.uint8
    frontend_name: ClassVar[str] = "image"

    @classmethod
    def fit(cls, sources: Sequence[str], height: int | None) -> Self:
        """Returns the reader for the training `sources`. They also determine a missing `height`."""
        geometry = _measure_images(sources, height)
        return cls(geometry.height, geometry.intensity_range)

    def __str__(self) -> str:
        return f"columns of {self.height} pixels"

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.height, 3)

    def compute_features(self, source: str) -> UInt8[np.ndarray, "width height 3"]:
        if os.path.isdir(source) or _is_array_path(source):
            raise UserError("this run reads single images")
        image = image_io.read_rgb_image(source, self.intensity_range)
        width = max(round(image.width * self.height / image.height), 1)
        validate_step_count(width, f"columns at a height of {self.height}")
        return np.asarray(image.resize((width, self.height))).swapaxes(0, 1)

    def get_library_versions(self) -> list[str]:
        return [image_io.import_pillow().__version__]


class VideoReader(MediaReader, frozen=True, tag="clip"):
    """Reads a directory of images as up to `MAX_VIDEO_FRAMES` evenly spaced frames.

    Attributes:
        height, width: The size to which each frame is resized and then padded with black.
        intensity_range: The values that are black and white in images of more than 8 bits.
    """

    height: int
    width: int
    intensity_range: IntensityRange = msgspec.field(default=DEFAULT_INTENSITY_RANGE, name="levels")
    dtype: ClassVar[type[np.generic]] = np.uint8
    frontend_name: ClassVar[str] = "video"

    @classmethod
    def fit(cls, sources: Sequence[str], height: int | None) -> Self:
        """Returns the reader for the training `sources`. They also determine a missing `height`."""
        geometry = _measure_images(sources, height)
        return cls(geometry.height, geometry.width, geometry.intensity_range)

    def __str__(self) -> str:
        return f"frames of {self.width} by {self.height} pixels"

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width, self.height, 3)

    def compute_features(self, source: str) -> UInt8[np.ndarray, "frames width height 3"]:
        if not os.path.isdir(source):
            raise UserError("this run reads directories of frames")
        frame_paths = list_video_frames(source)
        frame_count = min(len(frame_paths), MAX_VIDEO_FRAMES)
        indices = np.linspace(0, len(frame_paths) - 1, frame_count).round().astype(int)
        return np.stack([self._read_frame(frame_paths[index]) for index in indices])

    def get_library_versions(self) -> list[str]:
        return [image_io.import_pillow().__version__]

    def _read_frame(self, path: Path) -> UInt8[np.ndarray, "width height 3"]:
        with annotate_errors(path.name):
            image = image_io.read_rgb_image(path, self.intensity_range)
        padded_image = image_io.import_pillow().ImageOps.pad(image, (self.width, self.height))
        return np.asarray(padded_image).swapaxes(0, 1)


class ArrayReader(MediaReader, frozen=True, tag="vectors"):
    """Reads a .npy file of frames by features, such as the output of a pretrained image model.

    Attributes:
        mean, std: The statistics of each feature in the training files, which standardize it.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...] = msgspec.field(name="deviation")
    dtype: ClassVar[type[np.generic]] = np.float32

    @classmethod
    def fit(cls, sources: Sequence[str]) -> Self:
        """Returns the reader for the training `sources`, which it reads one at a time."""
        # Shifting by one of the frames avoids cancellation in the variance.
        with annotate_errors(sources[0]):
            shift = _read_array(sources[0])[0]
        frame_count = 0
        total = np.zeros_like(shift)
        total_of_squares = np.zeros_like(shift)
        for source in sources:
            with annotate_errors(source):
                frames = _read_array(source, feature_count=len(shift)) - shift
            frame_count += len(frames)
            total += frames.sum(axis=0)
            total_of_squares += (frames**2).sum(axis=0)

        shifted_mean = total / frame_count
        std = np.sqrt(np.maximum(total_of_squares / frame_count - shifted_mean**2, 0))
        std[std == 0] = 1
        return cls(mean=tuple((shift + shifted_mean).tolist()), std=tuple(std.tolist()))

    def __str__(self) -> str:
        return f"frames of {len(self.mean):,} features"

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.mean),)

    def compute_features(self, source: str) -> Float[np.ndarray, "frames features"]:
        frames = _read_array(source, feature_count=len(self.mean))
        return np.asarray((frames - self.mean) / self.std)


def fit_image_reader(
    sources: Sequence[str], height: int | None
) -> ImageReader | VideoReader | ArrayReader:
    """Returns the reader for the training `sources`, whose kind is that of the first one."""
    if os.path.isdir(sources[0]):
        return VideoReader.fit(sources, height)
    if _is_array_path(sources[0]):
        return ArrayReader.fit(sources)
    return ImageReader.fit(sources, height)


class _ImageGeometry(NamedTuple):
    height: int
    width: int
    intensity_range: IntensityRange


def _measure_images(sources: Sequence[str], height: int | None) -> _ImageGeometry:
    """Returns the size and intensity range that suit a sample of images or videos.

    Args:
        sources: The training files or directories.
        height: The requested height. If None, the median height, up to `_MAX_DEFAULT_HEIGHT`.
    """
    heights = []
    aspect_ratios = []
    extreme_values = []
    for source in sources[:: math.ceil(len(sources) / _MAX_SAMPLED_FILES)]:
        with annotate_errors(source):
            path = list_video_frames(source)[0] if os.path.isdir(source) else source
            image, high_depth_pixels = image_io.decode_image(path)
        heights.append(image.height)
        aspect_ratios.append(image.width / image.height)
        if high_depth_pixels is not None:
            extreme_values += [float(high_depth_pixels.min()), float(high_depth_pixels.max())]

    if height is None:
        height = min(statistics.median_low(heights), _MAX_DEFAULT_HEIGHT)
    width = max(round(height * statistics.median(aspect_ratios)), 1)
    intensity_range = DEFAULT_INTENSITY_RANGE
    if extreme_values:
        intensity_range = image_io.choose_intensity_range(min(extreme_values), max(extreme_values))
    return _ImageGeometry(height, width, intensity_range)


def _is_array_path(path: str) -> bool:
    return path.lower().endswith(".npy")


def _read_array(
    path: str, feature_count: int | None = None
) -> Float[np.ndarray, "frames features"]:
    """Returns a validated .npy file. It must have `feature_count` features, if that is given."""
    if not _is_array_path(path):
        raise UserError("this run reads .npy files")
    # Unlike `np.load`, this never unpickles. It reads only the header until the array is valid.
    array = np.atleast_2d(np.lib.format.open_memmap(path, mode="r"))
    is_numeric = array.dtype.kind in "biuf"
    if array.ndim > 2 or not is_numeric or not array.shape[1]:
        raise UserError(
            f"the array has dtype {array.dtype} and shape {array.shape}, but must be numeric with "
            "shape (frames, features)"
        )
    if feature_count is not None and array.shape[1] != feature_count:
        raise UserError(
            f"its frames have {array.shape[1]} features, but other files have {feature_count}"
        )
    validate_step_count(len(array), "frames")
    frames = np.array(array, float)
    if not (np.abs(frames) < _MAX_ARRAY_VALUE).all():
        raise UserError(f"some of its values are not finite, or exceed {_MAX_ARRAY_VALUE:g}")
    return frames
