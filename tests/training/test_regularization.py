"""The consistency loss, subword sampling and training in both directions."""

import itertools

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

from seq2seq_jax import UserError
from seq2seq_jax.data.batching import BatchConfig
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.sequences import PADDING_INDEX
from seq2seq_jax.marks import END
from seq2seq_jax.models.losses import symmetric_kl
from seq2seq_jax.tasks.registry import get_task
from seq2seq_jax.training.losses import TrainingModel, create_loss_fn
from seq2seq_jax.training.spec import TrainSpec
from seq2seq_jax.training.train_step import LossContext
from tests.support import assert_close
from tests.training.support import create_tiny_model, make_copy_batch, train_tiny_run

NOUNS = ["house", "garden", "window", "letter", "summer"]
SENTENCES = [" ".join(words) for words in itertools.product(NOUNS, repeat=3)]
PAIRS = [(sentence, sentence.upper() + " <0x41>") for sentence in SENTENCES]
SUBWORD_TRANSFORMER = {
    "data.source_tokens": "subword",
    "data.target_tokens": "subword",
    "data.target_vocabulary": 100,
    "model.encoder": "transformer",
    "model.decoder": "transformer",
    "model.share_embeddings": True,
}


def compute_mean_kl(log_probs, other_log_probs):
    p, q = np.exp(np.float64(log_probs)), np.exp(np.float64(other_log_probs))
    return (scipy.stats.entropy(p, q, axis=-1) + scipy.stats.entropy(q, p, axis=-1)) / 2


def test_symmetric_kl_matches_scipy_with_impossible_outputs():
    logits = np.random.default_rng(0).normal(size=(2, 3, 5)).astype("float32") * 3
    logits[..., -1] = -np.inf
    assert_close(symmetric_kl(*logits), compute_mean_kl(*scipy.special.log_softmax(logits, -1)))
    assert np.isfinite(jax.grad(lambda both: symmetric_kl(*both).sum())(logits)).all()


def test_consistency_loss_compares_two_dropout_masks_of_each_example():
    overrides = {"model.dropout": 0.5, "train.consistency": 3, "train.label_smoothing": 0}
    settings, module, variables = create_tiny_model(overrides)
    batch = make_copy_batch([0, 1, PADDING_INDEX])
    context = LossContext(jax.random.key(0), step=0)
    loss_fn = create_loss_fn(TrainingModel.from_module(module, settings), settings)

    @jax.jit
    def predict_twice(variables):
        doubled = make_copy_batch([0, 0, 1, 1, PADDING_INDEX, PADDING_INDEX])
        rngs = {"dropout": jax.random.split(context.rng)[0]}
        output = module.apply(
            variables, *doubled.source, doubled.target.values, train=True, rngs=rngs
        )
        return output.prediction

    log_probs = np.asarray(predict_twice(variables))
    first, second = log_probs[0::2][batch.target.mask], log_probs[1::2][batch.target.mask]
    targets = batch.target.values[batch.target.mask]
    nll = -(first + second)[np.arange(len(targets)), targets].sum() / 2
    divergence = compute_mean_kl(first, second).sum()
    assert divergence > 0.01
    assert_close(jax.jit(loss_fn)(variables, batch, context).loss, nll + 3 * divergence)


def list_epochs(overrides, use_packing):
    """Returns the tokens of the source and target of each row, for each of four epochs."""
    spec = TrainSpec.from_arguments(train=PAIRS, settings=SUBWORD_TRANSFORMER | overrides)
    splits = {"train": PAIRS, "dev": [("house", "HOUSE")]}
    dataset = get_task(spec.settings).read_dataset(
        splits, ReadOptions(), spec.settings, spec.experiment, None
    )
    dataset.prepare(spec.settings, spec.model)
    config = BatchConfig(len(PAIRS), total_steps=4, use_packing=use_packing)
    tokenizer = dataset.tokenizers.target

    def split_texts(side):
        ids = side.values[side.mask]
        texts = np.split(ids, np.flatnonzero(ids == END)[:-1] + 1)
        return [[tokenizer.vocabulary[token - 4] for token in text[:-1]] for text in texts]

    epochs = []
    for group in itertools.islice(dataset.make_batches(config).iterate_groups(0), 4):
        batch = group.get_batch(0)
        epochs.append(list(zip(split_texts(batch.source), split_texts(batch.target), strict=True)))
    return epochs, tokenizer


@pytest.mark.parametrize("use_packing", [False, True])
def test_subword_dropout_resegments_the_same_pairs_in_each_epoch(use_packing):
    epochs, tokenizer = list_epochs({"train.subword_dropout": 0.1}, use_packing)
    for epoch in epochs:
        assert sorted(tuple(map(tokenizer.detokenize, pair)) for pair in epoch) == sorted(PAIRS)
    assert all(sorted(epoch) != sorted(other) for epoch, other in itertools.pairwise(epochs))


@pytest.mark.parametrize("use_packing", [False, True])
def test_both_directions_exchanges_pairs_only_at_the_start(use_packing):
    epochs, tokenizer = list_epochs({"train.both_directions": 0.375}, use_packing)
    texts = [[tuple(map(tokenizer.detokenize, pair)) for pair in epoch] for epoch in epochs]
    swapped_fractions = [np.mean([pair[::-1] in PAIRS for pair in epoch]) for epoch in texts]
    assert swapped_fractions[:2] == pytest.approx([0.5, 0.25], abs=0.1)
    assert sorted(texts[2]) == sorted(texts[3]) == sorted(PAIRS)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.consistency": 1, "model.dropout": 0}, "no effect without dropout"),
        (
            {"train.consistency": 1, "model.head": "ctc", "model.decoder": "none"},
            "a decoder that predicts each token",
        ),
        ({"train.subword_dropout": 0.1}, "tokenized by subword"),
        ({"train.both_directions": 0.5}, "model.share_embeddings"),
        ({"train.both_directions": 0.5, "model.copy": True}, "neither copies"),
        (
            SUBWORD_TRANSFORMER | {"train.both_directions": 0.5, "data.source_prefix": "to:"},
            "data.source_prefix",
        ),
    ],
)
def test_inapplicable_regularization_is_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        train_tiny_run(overrides)
