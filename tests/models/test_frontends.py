"""SpecAugment in the front end for frames."""

import functools

import jax
import numpy as np

from seq2seq_jax import FrameFrontend
from seq2seq_jax.models.frontends import MAX_TIME_MASK_FRAMES, apply_spec_augment
from tests.support import create_random_variables


def test_spec_augment_masks_spans_and_bands_of_the_requested_size():
    frames = np.ones((400, 1_000, 20), "float32")
    lengths = np.repeat([100, 1_000], 200)
    mask = np.arange(1_000) < lengths[:, None]
    is_zero = np.asarray(apply_spec_augment(jax.random.key(0), frames, mask, 0.2)) == 0
    is_masked_frame = is_zero.all(axis=2)
    assert not is_masked_frame[~mask].any()
    assert len({row.tobytes() for row in is_masked_frame}) > 390

    # There are two masks per axis. Each has half the maximum size on average, and they may overlap.
    for masked_counts, max_size in (
        (is_masked_frame[:200].sum(axis=1), 20),
        (is_masked_frame[200:].sum(axis=1), MAX_TIME_MASK_FRAMES),
        (is_zero.all(axis=1).sum(axis=1), 4),
    ):
        assert masked_counts.max() <= 2 * max_size
        assert 0.85 * max_size < masked_counts.mean() < 1.1 * max_size


def test_frame_frontend_masks_only_in_training():
    frontend = FrameFrontend(3, masking=0.5)
    frames = np.ones((2, 9, 20), "float32")
    mask = np.ones((2, 9), bool)
    variables = create_random_variables(frontend, frames, mask)
    embed = functools.partial(frontend.apply, variables, frames, mask)
    evaluation_vectors, _ = embed()
    training_vectors, _ = embed(train=True, rngs={"dropout": jax.random.key(0)})
    assert np.ptp(evaluation_vectors, axis=(0, 1)).max() < 1e-6
    assert np.ptp(training_vectors, axis=(0, 1)).all()
