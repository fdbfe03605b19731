"""Packed rows through the model and through `train`."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from seq2seq_jax import Settings, UserError
from seq2seq_jax.config import override_settings
from seq2seq_jax.data.batching import Batch, DatasetSize, Segments
from seq2seq_jax.data.sequences import Padded
from seq2seq_jax.training import defaults
from tests.support import assert_close, requires_determinism
from tests.training.support import create_step_and_state, make_copy_batch, train_tiny_run

TRANSFORMER = {"model.encoder": "transformer", "model.decoder": "transformer", "model.heads": 2}


@pytest.mark.parametrize("positions", ["learned", "relative", "rotary"])
def test_packing_changes_neither_loss_nor_gradients(positions):
    overrides = TRANSFORMER | {"model.dropout": 0, "model.positions": positions}
    train_step, state = create_step_and_state(overrides)
    batch = make_copy_batch([0, 1, 2])
    values, mask = batch.source
    targets = Padded(values[::-1], mask[::-1])  # The sides' segments start at different positions.

    def pack(side):
        ids = np.pad(side.values[side.mask], (0, 2))[None]
        segment_ids = np.pad(np.repeat([1, 2, 3], side.mask.sum(axis=1)), (0, 2))[None]
        return Padded(ids, segment_ids > 0), segment_ids

    packed_source, source_ids = pack(batch.source)
    packed_target, target_ids = pack(targets)
    packed = Batch(packed_source, packed_target, segments=Segments(source_ids, target_ids))
    compute_gradients = jax.jit(train_step.compute_gradients)
    expected = compute_gradients(state, batch._replace(target=targets), jax.random.key(0))
    assert_close(compute_gradients(state, packed, jax.random.key(0)), expected)


@pytest.mark.parametrize(
    ("overrides", "example_count", "can_pack", "expected"),
    [
        ({}, 100_000, True, True),
        ({}, 99_999, True, False),
        ({}, 100_000, False, False),
        ({"train.batch_size": 64}, 100_000, True, False),
        ({"train.pack": False}, 100_000, True, False),
        ({"train.pack": True}, 10, True, True),
    ],
)
def test_packing_is_automatic_on_a_large_corpus(overrides, example_count, can_pack, expected):
    settings = override_settings(Settings(), overrides)
    size = DatasetSize(example_count, mean_length=20)
    assert defaults.resolve_packing(settings, size, can_pack, saved=None).train.pack is expected


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [({}, "supports_packing"), (TRANSFORMER | {"forcing.ratio": 0.5}, "scheduled sampling")],
)
def test_requested_packing_is_rejected_where_it_would_mix_examples(overrides, cause):
    with pytest.raises(UserError, match=f"train.pack=true cannot be combined with .*{cause}"):
        train_tiny_run(overrides | {"train.pack": True})


@pytest.mark.slow
@requires_determinism
def test_packed_bfloat16_run_learns_and_resumes_exactly(monkeypatch):
    settings = TRANSFORMER | {"train.batch_tokens": 200, "train.precision": "bfloat16"}
    with monkeypatch.context() as patch:
        patch.setattr(defaults, "MIN_PACKED_EXAMPLES", 50)
        uninterrupted = train_tiny_run(settings, workdir="uninterrupted")
        train_tiny_run(settings | {"train.steps": 20})
    resumed = train_tiny_run(settings)  # It keeps its packing, whatever the default is now.
    assert resumed.settings.train.pack is True
    np.testing.assert_equal(jax.device_get(resumed.weights), jax.device_get(uninterrupted.weights))
    rows = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    dev_losses = [row["loss"] for row in rows if row["split"] == "dev"]
    assert dev_losses[-1] < dev_losses[0] < np.log(len(resumed.target))
