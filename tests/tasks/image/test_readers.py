"""The readers of images, videos and arrays."""

from pathlib import Path

import numpy as np
from PIL import Image

from seq2seq_jax.tasks.image.readers import (
    MAX_VIDEO_FRAMES,
    ArrayReader,
    ImageReader,
    VideoReader,
    fit_image_reader,
)


def test_image_keeps_its_aspect_ratio():
    Image.new("RGB", (300, 100), "red").save("a.png")
    columns = ImageReader(height=8).load_features("a.png")
    np.testing.assert_array_equal(columns, np.tile([255, 0, 0], (24, 8, 1)))


def test_video_frames_are_sampled_evenly_in_natural_order():
    Path("video").mkdir()
    for index in range(2 * MAX_VIDEO_FRAMES - 1):
        Image.new("L", (8, 4), color=index).save(f"video/frame{index}.PNG")
    for system_file in ("._frame1.PNG", "Thumbs.db"):
        Path("video", system_file).write_text("x")
    reader = fit_image_reader(["video"], height=None)
    assert reader == VideoReader(height=4, width=8)
    frame_indices = reader.load_features("video")[:, 0, 0, 0]
    assert frame_indices.tolist() == list(range(0, 2 * MAX_VIDEO_FRAMES, 2))


def test_arrays_are_standardized_by_training_statistics():
    np.save("a.npy", [[10**9 + 1, 5], [10**9 + 1, 5], [10**9 + 5, 5]])
    np.save("b.npy", np.array([10**9 + 5, 5.0]))
    reader = fit_image_reader(["a.npy", "b.npy"], height=None)
    assert reader == ArrayReader(mean=(10**9 + 3, 5), std=(2, 1))
    assert reader.load_features("a.npy").tolist() == [[-1, 0], [-1, 0], [1, 0]]
