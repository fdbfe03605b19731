"""Imported models against what Transformers computed with the same checkpoints."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from seq2seq_jax import marks
from seq2seq_jax.models.positions import compute_relative_position_bias
from tests.support import assert_close

CHECKPOINT_NAMES = ("t5", "flan", "mt5", "byt5", "bart", "marian", "whisper")
# How many tokens Transformers' output has before the first generated one. The default is 1.
PROMPT_LENGTHS = {"whisper": 0, "bart": 2}


def load_recording(checkpoints, name):
    """Returns the arrays that scripts/tiny_checkpoints.py recorded, and their sources."""
    expected = np.load(checkpoints / name / "expected.npz")
    if name == "whisper":
        return expected, [str(checkpoints / f"{index}.wav") for index in range(3)]
    return expected, expected["sources"].tolist()


def get_end_token(name):
    return "<|endoftext|>" if name == "whisper" else "</s>"


def get_run_ids(run, name):
    """Returns the run's id for each token, as Transformers spells it."""
    run_ids = run.target.ids
    if name == "byt5":
        run_ids = {chr(byte): run_ids[f"<0x{byte:02X}>"] for byte in range(1, 256)}
    return run_ids | {get_end_token(name): marks.END}


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_log_probs_match_transformers(checkpoints, imported, name):
    expected, sources = load_recording(checkpoints, name)
    run = imported(name)
    batch = run.to_arrays(sources, expected["targets"].tolist())
    # The batch must have padding. Whisper pads its source with silence, which is not masked.
    assert not batch.target.mask.all()
    assert name == "whisper" or not batch.source.mask.all()
    forward = jax.jit(run.model.apply)
    log_probs = forward(run.variables, *batch.source, batch.target.values).prediction
    expected_log_probs = log_softmax(expected["logits"], axis=-1)[:, : log_probs.shape[1]]

    run_ids = get_run_ids(run, name)
    tokens = expected["tokens"].tolist()
    checkpoint_columns = [index for index, token in enumerate(tokens) if token in run_ids]
    run_columns = [run_ids[tokens[index]] for index in checkpoint_columns]
    assert len(checkpoint_columns) > 0.8 * expected_log_probs.shape[-1]
    errors = abs(log_probs[..., run_columns] - expected_log_probs[..., checkpoint_columns])
    assert errors[batch.target.mask].max() < 1e-4


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_greedy_outputs_match_transformers(checkpoints, imported, name):
    expected, sources = load_recording(checkpoints, name)
    run = imported(name)
    run_ids = get_run_ids(run, name)
    n_best_lists = run.search(sources, max_length=10, unknown="allow")
    for (output,), tokens in zip(n_best_lists, expected["outputs"].tolist(), strict=True):
        tokens = tokens[PROMPT_LENGTHS.get(name, 1) :]
        if get_end_token(name) in tokens:
            tokens = tokens[: tokens.index(get_end_token(name))]
        expected_ids = [
            run_ids.get(token, marks.UNKNOWN) for token in tokens if token not in ("", "<pad>")
        ]
        # Transformers' tokenizer has no names for the embedding's spare rows.
        named_tokens = [
            token for token in output.tokens if not token.startswith(("<unused", "<extra_id"))
        ]
        assert run.target.numbered(named_tokens) == expected_ids


def test_whisper_features_match_its_feature_extractor(checkpoints, imported):
    expected, sources = load_recording(checkpoints, "whisper")
    features = imported("whisper").to_arrays(sources).source.values
    assert_close(features, expected["features"].swapaxes(1, 2), 1e-4)


def test_relative_position_buckets_match_t5():
    # The sizes are those of the T5 paper. The first distance of each bucket is from Transformers.
    distances = np.arange(-200, 200)[None, None]
    bucket_ids = np.arange(32, dtype="float32")[:, None]
    bidirectional = compute_relative_position_bias(bucket_ids, 128, True, distances)[0, 0, 0]
    causal = compute_relative_position_bias(bucket_ids, 128, False, distances)[0, 0, 0]

    def list_bucket_starts(buckets):
        return (np.flatnonzero(np.diff(buckets[200:])) + 1).tolist()

    assert list_bucket_starts(bidirectional) == [*range(1, 9), 12, 16, 23, 32, 46, 64, 91]
    assert (bidirectional[199:0:-1] == bidirectional[201:] + 16).all()
    logarithmic_starts = [19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]
    assert list_bucket_starts(causal) == [*range(1, 17), *logarithmic_starts]
