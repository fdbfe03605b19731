import itertools

import numpy as np
import pytest

from seq2seq_jax.data.batching import BatchConfig
from seq2seq_jax.data.packing import PackedBatches, pack_rows
from seq2seq_jax.data.sequences import Sequences

RNG = np.random.RandomState(0)
# Like sentences and their translations: skewed, and correlated.
SOURCE_LENGTHS = np.clip(RNG.lognormal(2.8, 0.6, 3_000).astype(int), 1, 100)
TARGET_LENGTHS = np.clip((SOURCE_LENGTHS * RNG.normal(0.8, 0.1, 3_000)).astype(int), 1, 100)


def make_pairs(source_lengths, target_lengths):
    """Returns sources and targets in which both sides of pair `i` repeat the id `i + 1`."""
    return tuple(
        Sequences(np.repeat(np.arange(len(lengths), dtype="int32") + 1, lengths), lengths)
        for lengths in (source_lengths, target_lengths)
    )


def make_packed_batches(
    source_lengths=SOURCE_LENGTHS, target_lengths=TARGET_LENGTHS, get_epoch_data=None, **config
):
    defaults = {"batch_size": None, "batch_tokens": 2_000, "max_buckets": 6, "total_steps": 10_000}
    pairs = make_pairs(source_lengths, target_lengths)
    return PackedBatches(*pairs, BatchConfig(**defaults | config), get_epoch_data)


def take_batches(batch_source, start_step, step_count):
    batches = (
        group.get_batch(index)
        for group in batch_source.iterate_groups(start_step)
        for index in range(group.start, group.stop)
    )
    return list(itertools.islice(batches, step_count))


def take_epoch(batch_source, example_count=3_000):
    step_count = round(example_count / batch_source.get_examples_per_step(exact=True))
    return take_batches(batch_source, 0, step_count)


def list_packed_pairs(batches):
    """Returns the index and the two lengths of each pair in `batches`, sorted."""
    pairs = []
    for batch in batches:
        assert np.array_equal(batch.source.mask, batch.segments.source > 0)
        assert np.array_equal(batch.target.mask, batch.segments.target > 0)
        for row, source_ids in enumerate(batch.segments.source):
            for segment_id in range(1, source_ids.max() + 1):
                source = batch.source.values[row, source_ids == segment_id]
                target = batch.target.values[row, batch.segments.target[row] == segment_id]
                (pair_id,) = {*source, *target}
                pairs.append((pair_id - 1, len(source), len(target)))
    return sorted(pairs)


def test_epoch_has_each_whole_pair_once_under_one_segment_id():
    pairs = list_packed_pairs(take_epoch(make_packed_batches()))
    assert pairs == list(zip(range(3_000), SOURCE_LENGTHS, TARGET_LENGTHS, strict=True))


@pytest.mark.parametrize("outlier_length", [100, 400])
def test_changing_epochs_are_packed_anew_in_as_many_steps(outlier_length):
    source_lengths = np.append(SOURCE_LENGTHS[:599], outlier_length)
    target_lengths = TARGET_LENGTHS[:600]
    epoch_lengths = [
        (source_lengths, target_lengths),
        (target_lengths, source_lengths),  # It outgrows the target side of the rows.
        (source_lengths * 2, target_lengths),  # It needs more rows.
        (np.ones(600, int), np.full(600, 2)),  # It has no long pair.
    ]
    batch_source = make_packed_batches(
        get_epoch_data=lambda epoch: make_pairs(*epoch_lengths[epoch]), total_steps=10**7
    )
    shape_count = len(list(batch_source.iterate_shapes(0, np.arange)))
    assert shape_count == (2 if outlier_length == 400 else 1)
    step_count = round(600 / batch_source.get_examples_per_step(exact=True))
    for epoch, lengths in enumerate(epoch_lengths):
        batches = take_batches(batch_source, epoch * step_count, step_count)
        assert list_packed_pairs(batches) == list(zip(range(600), *lengths, strict=True))
        assert all(batch.target.mask.any() for batch in batches)


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_batches_have_the_requested_tokens_and_little_padding(accumulation_steps):
    batches = take_epoch(make_packed_batches(accumulation_steps=accumulation_steps))
    tokens_per_step = np.maximum(SOURCE_LENGTHS, TARGET_LENGTHS).sum() / len(batches)
    assert tokens_per_step == pytest.approx(2_000 * accumulation_steps, rel=0.08)
    masks = [side.mask.ravel() for batch in batches for side in (batch.source, batch.target)]
    assert np.concatenate(masks).mean() > 0.92


def test_resumed_order_matches_uninterrupted_order_across_epochs():
    resumed = take_batches(make_packed_batches(), 21, 30)
    uninterrupted = take_batches(make_packed_batches(), 0, 51)[21:]
    np.testing.assert_equal(resumed, uninterrupted)


def test_hosts_read_their_own_rows_of_each_batch():
    global_group = next(make_packed_batches().iterate_groups(0))
    shard = next(make_packed_batches().iterate_groups(0, lambda count: np.arange(1, count, 2)))
    np.testing.assert_equal(
        shard.batches.segments.target, global_group.batches.segments.target[:, 1::2]
    )


def test_outliers_do_not_lengthen_the_other_rows():
    lengths = np.array([8] * 80 + [500])
    _, pair_counts, shapes = pack_rows(lengths, lengths)
    assert pair_counts.tolist() == [8] * 10 + [1]
    assert shapes.tolist() == [[64, 64]] * 10 + [[512, 512]]


def test_iwslt14_has_under_two_percent_of_padding(public_data):
    source_lengths, target_lengths = (
        np.array([line.count(b" ") + 2 for line in path.read_bytes().splitlines()])
        for path in (public_data / "iwslt14/train.de", public_data / "iwslt14/train.en")
    )
    _, _, shapes = pack_rows(source_lengths, target_lengths)
    assert (source_lengths.sum() + target_lengths.sum()) / shapes.sum() > 0.98
