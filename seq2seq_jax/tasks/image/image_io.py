"""Decodes an image file to 8-bit RGB, keeping what Pillow's `convert("RGB")` would lose.

That is the EXIF orientation, pixels of more than 8 bits, and white content on a transparent
background.
"""

import math
import re
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

from seq2seq_jax.errors import UserError, require_extra

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile, _Tile

# The values that are black and white in an image of high bit depth.
IntensityRange = tuple[float, float]
HighDepthPixels = Float[np.ndarray, "height width *channels"]

DEFAULT_INTENSITY_RANGE: IntensityRange = (0.0, 65_535.0)
# White in floats, and in 8, 10, 12, 14 and 16 bits.
_STANDARD_WHITE_LEVELS = (1.0, 255.0, 1_023.0, 4_095.0, 16_383.0, 65_535.0)
# Values that span less of a standard range than this are scaled by their own range.
_MIN_RANGE_FRACTION = 1 / 8
# 8-bit values below the first are nearly black, and those from the second are nearly white.
_NEARLY_BLACK = 16
_NEARLY_WHITE = 224
# Pillow's raw modes for 16-bit color, which are big-endian, little-endian or native.
_16_BIT_COLOR_MODE = re.compile(r"(?P<layout>RGB[AX]?;16)(?P<byte_order>[BLN])")

_TIFF_SAMPLE_FORMAT_TAG = 339
_TIFF_UNSIGNED_FORMAT = 1
_TIFF_SUBFILE_TYPE_TAG = 254
_TIFF_THUMBNAIL_OR_MASK = 0b101


class DecodedImage(NamedTuple):
    """An image in its file's own mode, rotated by its EXIF orientation.

    Attributes:
        image: The image as Pillow decodes it.
        high_depth_pixels: Its exact values if they have more than 8 bits, or else None.
    """

    image: Image
    high_depth_pixels: HighDepthPixels | None


def read_rgb_image(path: str | Path, intensity_range: IntensityRange) -> Image:
    """Returns an image as a viewer shows it: upright, in 8-bit RGB, on an opaque background.

    Args:
        path: The image file.
        intensity_range: The range by which to scale pixels of more than 8 bits.
    """
    image, high_depth_pixels = decode_image(path)
    if high_depth_pixels is not None:
        pixels = _scale_to_8_bits(high_depth_pixels, intensity_range)
        scaled_image = import_pillow().Image.fromarray(pixels)
        if image.mode == "RGBA":
            scaled_image.putalpha(image.getchannel("A"))
        image = scaled_image
    if image.has_transparency_data:
        image = _composite_on_background(image.convert("RGBA"))
    return image.convert("RGB")


def decode_image(path: str | Path) -> DecodedImage:
    """Decodes an image file.

    Raises:
        UserError: If the file is not an image, has several frames, or has non-finite pixels.
    """
    pillow = import_pillow()
    try:
        with pillow.Image.open(path) as file:
            _validate_single_frame(file)
            is_unsigned = _is_unsigned_tiff(file)
            tiles = list(file.tile)
            image = pillow.ImageOps.exif_transpose(file)
    except pillow.UnidentifiedImageError:
        raise UserError("the file is damaged, or is not an image") from None

    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image, float)
        if not np.isfinite(pixels).all():
            raise UserError("some of its pixels are not finite")
        if is_unsigned:
            pixels = pixels % 2**32  # Pillow reads unsigned 32-bit integers as signed.
        return DecodedImage(image, pixels)

    swapped_tiles = [_swap_byte_order(tile) for tile in tiles]
    if swapped_tiles == tiles:
        return DecodedImage(image, None)
    # Of 16-bit color, Pillow keeps the high bytes. The opposite byte order gives the low ones.
    with pillow.Image.open(path) as file:
        file.tile = swapped_tiles
        low_bytes = np.asarray(pillow.ImageOps.exif_transpose(file))
    pixels = 256 * np.asarray(image, float) + low_bytes
    return DecodedImage(image, pixels[..., :3])


def choose_intensity_range(min_value: float, max_value: float) -> IntensityRange:
    """Returns the smallest standard range that holds the values, unless they span little of it."""
    white = next((level for level in _STANDARD_WHITE_LEVELS if max_value <= level), math.inf)
    if min_value == max_value:
        return min(min_value, 0.0), white if white < math.inf else max_value
    if min_value >= 0 and max_value - min_value >= white * _MIN_RANGE_FRACTION:
        return 0.0, white
    return min_value, max_value


def import_pillow() -> types.ModuleType:
    """Returns the package `PIL`, with its modules `Image` and `ImageOps` imported."""
    with require_extra("pillow"):
        import PIL.Image
        import PIL.ImageOps
    return PIL


def _scale_to_8_bits(
    pixels: HighDepthPixels, intensity_range: IntensityRange
) -> UInt8[np.ndarray, "height width *channels"]:
    """Scales by `intensity_range`, unless that would clip the image or make it black.

    Sharing one range between images keeps a dark image darker than a light one.
    """
    distinct_values = np.unique(pixels)
    min_value = float(distinct_values[0])
    max_value = float(distinct_values[-1])
    black, white = intensity_range
    if min_value < black or max_value > white:
        intensity_range = choose_intensity_range(min(min_value, black), max(max_value, white))

    gray_levels = _quantize_values(distinct_values, intensity_range)
    merges_values = len(np.unique(gray_levels)) < len(distinct_values)
    if gray_levels[-1] < _NEARLY_BLACK and merges_values:
        intensity_range = choose_intensity_range(min_value, max_value)

    low_decile, high_decile = np.quantile(distinct_values, [0.1, 0.9], method="nearest")
    if 0 < high_decile - low_decile < (max_value - min_value) / 256:
        raise UserError(
            f"its values range from {min_value:g} to {max_value:g}, so most of them, from "
            f"{low_decile:g} to {high_decile:g}, would become one gray level; clip the outliers"
        )
    return _quantize_values(pixels, intensity_range)


def _quantize_values(
    values: Float[np.ndarray, "*shape"], intensity_range: IntensityRange
) -> UInt8[np.ndarray, "*shape"]:
    black, white = intensity_range
    return np.asarray(np.minimum((values - black) * 256 / (white - black), 255), np.uint8)


def _swap_byte_order(tile: _Tile) -> _Tile:
    """Returns a tile of 16-bit color with the opposite byte order, and any other unchanged."""
    decoder_arguments = tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)
    raw_mode, *other_arguments = decoder_arguments
    match = _16_BIT_COLOR_MODE.fullmatch(str(raw_mode))
    if match is None:
        return tile
    byte_order = match["byte_order"]
    is_big_endian = byte_order == "B" or (byte_order == "N" and sys.byteorder == "big")
    swapped_mode = match["layout"] + ("L" if is_big_endian else "B")
    return tile._replace(args=(swapped_mode, *other_arguments) if other_arguments else swapped_mode)


def _composite_on_background(image: Image) -> Image:
    """Composites an RGBA image on white or, if most of its content would vanish there, on black."""
    alpha = np.asarray(image.getchannel("A"))
    if not alpha.any():  # Some programs leave the alpha channel empty.
        return image
    is_white = np.asarray(image)[..., :3].min(axis=2) >= _NEARLY_WHITE
    white_fraction = alpha.sum(where=is_white) / alpha.sum()
    # In a mostly opaque image, white is more likely to be the paper than the strokes.
    is_mostly_transparent = alpha.mean() < 128
    max_white_fraction = 0.5 if is_mostly_transparent else 0.99
    color = "black" if white_fraction > max_white_fraction else "white"
    background: Image = import_pillow().Image.new("RGBA", image.size, color)
    background.alpha_composite(image)
    return background


def _validate_single_frame(file: ImageFile) -> None:
    """Raises `UserError` if an image has further frames or pages, other than previews or masks."""
    if file.format in ("MPO", "PSD"):  # Their further frames are a camera's previews, and layers.
        return
    frame_count = getattr(file, "n_frames", 1)
    for frame_index in range(1, frame_count):
        file.seek(frame_index)
        if not _get_tiff_tags(file).get(_TIFF_SUBFILE_TYPE_TAG, 0) & _TIFF_THUMBNAIL_OR_MASK:
            raise UserError(
                f"the image has {frame_count:,} frames or pages; save one of them, or save each "
                "as a file in a directory"
            )
        file.seek(0)


def _is_unsigned_tiff(file: ImageFile) -> bool:
    sample_formats = _get_tiff_tags(file).get(_TIFF_SAMPLE_FORMAT_TAG, (_TIFF_UNSIGNED_FORMAT,))
    return file.format == "TIFF" and sample_formats[0] == _TIFF_UNSIGNED_FORMAT


def _get_tiff_tags(file: ImageFile) -> Mapping[int, Any]:
    """Returns the tags of a TIFF's current frame. Other formats have none."""
    return getattr(file, "tag_v2", {})
