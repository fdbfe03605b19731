"""Checks the invariants on models of audio, images, video and time series."""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np
import pytest

from seq2seq_jax import ModelSettings
from seq2seq_jax.models.factory import build_model
from seq2seq_jax.models.seq2seq import Forcing
from tests.support import assert_close, create_random_variables


class ModalityCase(NamedTuple):
    frontend: str
    step_shape: tuple[int, ...]  # The shape of one position of the source.
    overrides: dict
    head: str = "token"
    stride: int = 1  # The number of source positions per column of the memory.
    row_count: int = 1  # The number of memory positions per column.


TRANSFORMER = {"encoder": "transformer", "decoder": "transformer", "heads": 2}
PYRAMID = {"encoder_layers": 3, "pyramid": 2, "residual": True, "attention": "convolutional"}
MODELS = {
    "speech": ModalityCase("frame", (5,), PYRAMID, stride=4),
    "image": ModalityCase("image", (7, 3), {}, stride=4, row_count=2),
    "image to transformer": ModalityCase("image", (8, 3), TRANSFORMER, stride=4, row_count=2),
    "video": ModalityCase("video", (6, 5, 3), {}),
    "series": ModalityCase("frame", (6,), {}, head="real"),
    "series to transformer": ModalityCase(
        "frame", (6,), TRANSFORMER | {"output": "point"}, head="real"
    ),
}
LENGTHS = np.array([0, 1, 5, 6, 7, 8, 13])
MASK = np.arange(13) < LENGTHS[:, None]
BATCH_SIZE = len(LENGTHS)
TARGET_LENGTH = 4


def build_model_and_batch(name):
    """Returns a model, its variables, a source, a target, and the memory length of each example.

    The source's padding is noise, which must not affect any result.
    """
    case = MODELS[name]
    rng = np.random.RandomState(0)
    source = rng.randn(*MASK.shape, *case.step_shape).astype("float32")
    if case.frontend in ("image", "video"):
        source = 128 + 50 * source
    if case.head == "token":
        output_size = 9
        target = rng.randint(output_size, size=(BATCH_SIZE, TARGET_LENGTH))
    else:
        output_size = 2
        target = rng.randn(BATCH_SIZE, TARGET_LENGTH, output_size)
    settings = ModelSettings(embedding=4, hidden=8, cell="rnn", channels=(3, 4), **case.overrides)
    model = build_model(settings, case.step_shape[-1], output_size, {}, case.frontend, case.head)
    variables = create_random_variables(model, source, MASK, target)
    memory_lengths = [case.row_count * math.ceil(length / case.stride) for length in LENGTHS]
    return model, variables, source, target, memory_lengths


@pytest.mark.parametrize("name", MODELS)
def test_example_is_independent_of_its_batch_and_padding(name):
    model, variables, source, target, memory_lengths = build_model_and_batch(name)
    forward = functools.partial(jax.jit(model.apply), variables)
    batched = forward(source, MASK, target)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(batched))
    assert (batched.attention > 0).any(axis=1).sum(axis=1).tolist() == memory_lengths
    for row in (2, 3, 4):  # Their lengths leave each nonzero remainder of the stride.
        rows = slice(row, row + 1)
        unpadded = forward(source[rows, : LENGTHS[row]], MASK[rows, : LENGTHS[row]], target[rows])
        expected = jax.tree.map(lambda array, rows=rows: array[rows], batched.prediction)
        assert_close(unpadded.prediction, expected)
        assert_close(unpadded.attention[0], batched.attention[row, :, : memory_lengths[row]])


@pytest.mark.parametrize("name", MODELS)
def test_only_parameters_and_unpadded_positions_have_gradients(name):
    model, variables, source, target, _ = build_model_and_batch(name)

    def compute_loss(variables, source):
        prediction = model.apply(variables, source, MASK, target).prediction
        return model.head.loss(prediction, target).sum()

    compute_grads = jax.jit(jax.grad(compute_loss, argnums=(0, 1)))
    param_grads, source_grads = jax.device_get(compute_grads(variables, source))
    assert all(np.isfinite(grad).all() and grad.any() for grad in jax.tree.leaves(param_grads))
    np.testing.assert_array_equal(source_grads.reshape(*MASK.shape, -1).any(axis=-1), MASK)


@pytest.mark.parametrize("name", ["series", "series to transformer"])
def test_forecast_is_autoregressive_and_causal(name):
    model, variables, source, target, _ = build_model_and_batch(name)
    apply = jax.jit(model.apply)

    def predict_means(target):
        return apply(variables, source, MASK, target).prediction.mean

    forecast = jax.jit(
        lambda variables: model.apply(variables, source, MASK, TARGET_LENGTH, method="generate")
    )(variables)
    assert_close(predict_means(forecast), forecast)

    perturbed_target = target.copy()
    perturbed_target[:, 2] += 1
    is_step_changed = (predict_means(perturbed_target) != predict_means(target)).any(axis=(0, 2))
    assert is_step_changed.tolist() == [False, False, False, True]


def test_scheduled_sampling_mixes_real_targets_and_predicted_means():
    model, variables, source, target, _ = build_model_and_batch("series")
    use_teacher_token = np.broadcast_to([True, True, False, True], (BATCH_SIZE, TARGET_LENGTH))
    output = jax.jit(model.apply)(variables, source, MASK, target, Forcing(use_teacher_token))
    expected_inputs = [
        np.zeros((BATCH_SIZE, 2)),
        target[:, 0],
        output.prediction.mean[:, 1],
        target[:, 2],
    ]
    assert_close(output.decoder_inputs, np.stack(expected_inputs, axis=1))
