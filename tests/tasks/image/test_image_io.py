"""Images whose content a plain conversion to RGB would lose."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from seq2seq_jax import UserError
from seq2seq_jax.tasks.image.readers import ImageReader

RAMP = np.tile(np.arange(256), (8, 1))
PIXELS = np.random.RandomState(0).randint(256, size=(6, 10, 3)).astype(np.uint8)
EXIF_ORIENTATION_TAG = 0x0112
# The pixels that a file stores for `PIXELS` under each orientation, by the EXIF standard.
STORED_PIXELS = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


def write_image(path, values, dtype):
    Image.fromarray(np.asarray(values, dtype)).save(path)
    return path


def read_rgb_pixels(path, reader=None):
    """Returns an array of height by width by 3. By default the reader is fitted to the file."""
    reader = reader or ImageReader.fit([path], height=None)
    return reader.load_features(path).swapaxes(0, 1).astype(int)


def read_gray_pixels(path, reader=None):
    return read_rgb_pixels(path, reader)[..., 0]


def encode_16_bit_color_png(pixels):
    """Pillow cannot write this format."""

    def encode_chunk(chunk_type, body):
        checksum = zlib.crc32(chunk_type + body)
        return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", checksum)

    height, width, _ = pixels.shape
    scanlines = b"".join(b"\0" + row.tobytes() for row in pixels.astype(">u2"))
    return (
        b"\x89PNG\r\n\x1a\n"
        + encode_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0))
        + encode_chunk(b"IDAT", zlib.compress(scanlines))
        + encode_chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("orientation", STORED_PIXELS)
def test_exif_orientation_is_applied(orientation):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = orientation
    # Blocks of 16 pixels survive JPEG compression.
    enlarged = STORED_PIXELS[orientation].repeat(16, axis=0).repeat(16, axis=1)
    Image.fromarray(enlarged).save("a.jpg", exif=exif, quality=100)
    assert ImageReader.fit(["a.jpg"], height=None) == ImageReader(height=64)
    block_centers = read_rgb_pixels("a.jpg", ImageReader(height=96))[8::16, 8::16]
    assert np.abs(block_centers - PIXELS).max() < 4


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "1", "ink"])
def test_every_color_mode_gives_same_pixels(mode):
    gray = PIXELS[..., 0]
    if mode == "1":
        gray = np.where(gray > 127, 255, 0).astype(np.uint8)
    if mode == "I;16":
        image = Image.fromarray(gray.astype(np.uint16) * 257)
    elif mode == "ink":  # Black strokes on a transparent background.
        image = Image.fromarray(np.stack([np.zeros_like(gray), 255 - gray], axis=-1))
    else:
        image = Image.fromarray(gray).convert(mode)
    path = "a.jpg" if mode == "CMYK" else "a.png"
    image.save(path, quality=100)
    assert np.abs(read_rgb_pixels(path, ImageReader(height=6)) - gray[..., None]).max() <= 2


@pytest.mark.parametrize(
    ("path", "values", "dtype"),
    [
        ("a.png", RAMP * 257, "uint16"),
        ("a.pgm", RAMP * 257, "int32"),
        ("a.tif", RAMP * 257, ">u2"),
        ("a.tif", RAMP * 257, "int32"),
        ("a.png", RAMP * 16, "uint16"),
        ("a.png", RAMP * 4, "uint16"),
        ("a.tif", RAMP, "int32"),
        ("a.tif", RAMP * 2**23, "int32"),
        ("a.tif", RAMP * 8 - 1_024, "int32"),
        ("a.tif", RAMP / 255, "float32"),
        ("a.tif", RAMP, "float32"),
        ("a.tif", RAMP / 250, "float32"),
        ("a.tif", RAMP / 1e6, "float32"),
        ("a.tif", RAMP / 10 + 280, "float32"),
    ],
)
def test_high_bit_depth_ramp_is_scaled_to_8_bits(path, values, dtype):
    np.testing.assert_array_equal(read_gray_pixels(write_image(path, values, dtype)), RAMP)


def test_unsigned_32_bit_values_do_not_wrap():
    write_image("a.tif", (RAMP * 2**24).astype("uint32").view("int32"), "int32")
    # Change the SampleFormat tag from signed to unsigned.
    signed_tag = struct.pack("<HHIH", 339, 3, 1, 2)
    unsigned_tag = struct.pack("<HHIH", 339, 3, 1, 1)
    Path("a.tif").write_bytes(Path("a.tif").read_bytes().replace(signed_tag, unsigned_tag))
    np.testing.assert_array_equal(read_gray_pixels("a.tif"), RAMP)


@pytest.mark.parametrize("values", [RAMP * 16, RAMP / 255], ids=["12 bits", "0 to 1"])
@pytest.mark.parametrize("intensity_range", [(0, 65_535), (0, 0.5)])
def test_image_outside_fitted_range_is_neither_black_nor_clipped(values, intensity_range):
    write_image("a.tif", values, "float32")
    np.testing.assert_array_equal(read_gray_pixels("a.tif", ImageReader(8, intensity_range)), RAMP)


@pytest.mark.parametrize("scale", [257, 16])
def test_dark_image_stays_darker_than_light_image(scale):
    write_image("light.png", RAMP * scale, "uint16")
    write_image("dark.png", RAMP // 4 * scale, "uint16")
    reader = ImageReader.fit(["light.png", "dark.png"], height=None)
    np.testing.assert_array_equal(read_gray_pixels("dark.png", reader), RAMP // 4)


@pytest.mark.parametrize("scale", [257, 16])
def test_16_bit_color_is_scaled_to_8_bits(scale):
    expected = np.stack([RAMP, 255 - RAMP, RAMP // 2], axis=-1)
    Path("a.png").write_bytes(encode_16_bit_color_png(expected * scale))
    np.testing.assert_array_equal(read_rgb_pixels("a.png"), expected)


@pytest.mark.parametrize(("sentinel", "message"), [(np.nan, "not finite"), (-9_999, "-9999 to 1,")])
def test_missing_value_sentinel_is_refused(sentinel, message):
    write_image("a.tif", np.where(RAMP == 7, sentinel, RAMP / 255), "float32")
    with pytest.raises(UserError, match=message):
        read_gray_pixels("a.tif")


@pytest.mark.parametrize("stroke_width", [3, 200])
def test_white_strokes_on_transparency_are_composited_on_black(stroke_width):
    alpha = np.where(stroke_width > RAMP, 255, 0)
    write_image("a.png", np.stack([np.full_like(RAMP, 255), alpha], axis=-1), "uint8")
    np.testing.assert_array_equal(read_gray_pixels("a.png"), alpha)


def test_empty_alpha_channel_is_ignored():
    write_image("a.png", np.stack([RAMP, np.zeros_like(RAMP)], axis=-1), "uint8")
    np.testing.assert_array_equal(read_gray_pixels("a.png"), RAMP)


@pytest.mark.parametrize("path", ["a.gif", "a.tif", "a.png", "a.webp"])
def test_image_with_several_frames_is_refused(path):
    first_frame, *other_frames = (Image.new("L", (8, 8), level) for level in (0, 100, 200))
    first_frame.save(path, save_all=True, append_images=other_frames)
    with pytest.raises(UserError, match="has 3 frames or pages"):
        read_gray_pixels(path)


def test_camera_preview_is_not_a_second_frame():
    preview = Image.new("RGB", (4, 4))
    Image.new("RGB", (8, 8), "white").save("a.jpg", "MPO", save_all=True, append_images=[preview])
    np.testing.assert_array_equal(read_gray_pixels("a.jpg"), np.full((8, 8), 255))
