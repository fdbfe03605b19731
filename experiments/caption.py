"""Captioning of images, videos or feature arrays. An example is a path and a caption."""

import functools
import io
import random
from collections.abc import Callable

import numpy as np
from jaxtyping import UInt8

from seq2seq_jax import (
    DataContext,
    DataSettings,
    Experiment,
    ModelSettings,
    Settings,
    Splits,
    TrainSettings,
)
from seq2seq_jax.errors import require_extra

SETTINGS = Settings(
    data=DataSettings(form="image", max_length=2_000, alternatives=True),
    model=ModelSettings(embedding=96, hidden=128, attention="additive", dropout=0.1),
    train=TrainSettings(effort=0.4, batch_size=32, max_buckets=3, optimizer="muon"),
)

Pixels = UInt8[np.ndarray, "height width"]
# Returns a random MNIST digit and its label.
DigitSampler = Callable[[], tuple[Pixels, int]]
# Saves a generated source, and returns its path and its caption.
ExampleGenerator = Callable[[DataContext, DigitSampler], tuple[str, str]]

DIGIT_SIZE = 28
MAX_JITTER = 4
# A video has this many frames, in each of which the digit moves by `STEP_SIZE` pixels.
FRAME_COUNT = 4
STEP_SIZE = 2
FRAME_PADDING = 12
# As (vertical, horizontal) steps.
DIRECTIONS = {
    (-1, -1): "up and left",
    (-1, 0): "up",
    (-1, 1): "up and right",
    (0, -1): "left",
    (0, 1): "right",
    (1, -1): "down and left",
    (1, 0): "down",
    (1, 1): "down and right",
}


def encode_png(pixels: Pixels) -> bytes:
    with require_extra("pillow"):
        from PIL import Image

    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()


def generate_digit_strip(context: DataContext, sample_digit: DigitSampler) -> tuple[str, str]:
    """Generates an image of 3 to 5 digits in a row, each shifted by up to `MAX_JITTER` pixels."""
    rng = context.random
    digit_count = rng.randint(3, 5)
    image = np.zeros((DIGIT_SIZE + MAX_JITTER, DIGIT_SIZE * digit_count + MAX_JITTER), np.uint8)
    caption = ""
    for index in range(digit_count):
        pixels, label = sample_digit()
        top = rng.randint(0, MAX_JITTER)
        left = DIGIT_SIZE * index + rng.randint(0, MAX_JITTER)
        region = image[top : top + DIGIT_SIZE, left : left + DIGIT_SIZE]
        region[:] = np.maximum(region, pixels)
        caption += str(label)
    return context.save("strip.png", encode_png(image)), caption


def sample_start_offset(rng: random.Random, direction: int) -> int:
    """Returns an offset from which a digit can move in `direction` without leaving the frame."""
    distance = STEP_SIZE * (FRAME_COUNT - 1)
    min_offset = distance if direction < 0 else 0
    max_offset = FRAME_PADDING - distance if direction > 0 else FRAME_PADDING
    return rng.randint(min_offset, max_offset)


def generate_moving_digit(context: DataContext, sample_digit: DigitSampler) -> tuple[str, str]:
    """Generates a video of a digit that moves in one of 8 directions, which no one frame shows."""
    rng = context.random
    pixels, label = sample_digit()
    vertical, horizontal = rng.choice(list(DIRECTIONS))
    top = sample_start_offset(rng, vertical)
    left = sample_start_offset(rng, horizontal)
    frames = {}
    for index in range(FRAME_COUNT):
        padding = ((top, FRAME_PADDING - top), (left, FRAME_PADDING - left))
        frames[f"{index}.png"] = encode_png(np.pad(pixels, padding))
        top += STEP_SIZE * vertical
        left += STEP_SIZE * horizontal
    return context.save("frames", frames), f"{label} moves {DIRECTIONS[vertical, horizontal]}"


def generate_splits(
    generate_example: ExampleGenerator, train_size: int, context: DataContext
) -> Splits:
    """Generates examples from 5,000 MNIST digits, none of which is used in two splits."""
    rows = list(np.loadtxt(context.fetch("mnist_5k/mnist_5k.csv.gz"), np.uint8, delimiter=","))
    context.random.shuffle(rows)

    def generate_split(row_indices: range, count: int) -> list[tuple[str, str]]:
        def sample_digit() -> tuple[Pixels, int]:
            row = rows[context.random.choice(row_indices)]  # The pixels, and then the label.
            return row[:-1].reshape(DIGIT_SIZE, DIGIT_SIZE), int(row[-1])

        return [generate_example(context, sample_digit) for _ in range(count)]

    return Splits(
        train=generate_split(range(4_000), count=train_size),
        dev=generate_split(range(4_000, 4_500), count=500),
        test=generate_split(range(4_500, 5_000), count=1_000),
    )


def get_experiment() -> Experiment:
    video = Experiment(
        SETTINGS,
        functools.partial(generate_splits, generate_moving_digit, 8_000),
        data_settings={"data.target_tokens": "word"},
    )
    return Experiment(
        SETTINGS,
        functools.partial(generate_splits, generate_digit_strip, 12_000),
        "caption images or videos; by default, read strips of handwritten digits",
        variants={"video": video},
    )
