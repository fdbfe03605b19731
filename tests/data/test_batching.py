import itertools

import numpy as np
import pytest

from seq2seq_jax.data.batching import (
    BatchConfig,
    InferenceLimits,
    TrainingBatches,
    make_scoring_buckets,
    make_search_buckets,
)
from seq2seq_jax.data.sequences import Sequences

LENGTHS = np.random.RandomState(0).randint(1, 201, 500)


def make_training_batches(lengths=LENGTHS, **config_fields):
    """Returns batches in which example `i` consists of the id `i + 1`, repeated."""
    ids = Sequences.from_ids([index + 1] * length for index, length in enumerate(lengths))
    config = BatchConfig(batch_size=16, max_buckets=4, total_steps=10_000, **config_fields)
    return TrainingBatches(ids, ids, config)


def take_sources(batch_source, start_step, step_count):
    sources = (
        group.batches.source.values[index]
        for group in batch_source.iterate_groups(start_step)
        for index in range(group.start, group.stop)
    )
    return list(itertools.islice(sources, step_count))


def list_example_rows(sources):
    return [row for source in sources for row in source if row[0]]


def list_example_indices(sources):
    return [row[0] - 1 for row in list_example_rows(sources)]


def list_shapes(sources):
    return [source.shape for source in sources]


def test_each_epoch_is_a_new_permutation_of_the_examples():
    batch_source = make_training_batches()
    step_count = batch_source.steps_per_epoch
    first_order = list_example_indices(take_sources(batch_source, 0, step_count))
    second_order = list_example_indices(take_sources(batch_source, step_count, step_count))
    assert sorted(first_order) == sorted(second_order) == list(range(500))
    assert first_order != second_order


def test_epoch_has_untruncated_examples_in_max_buckets_shapes():
    batch_source = make_training_batches()
    sources = take_sources(batch_source, 0, batch_source.steps_per_epoch)
    assert all((row > 0).sum() == LENGTHS[row[0] - 1] for row in list_example_rows(sources))
    assert len(set(list_shapes(sources))) == 4


@pytest.mark.parametrize("start_step", [1, 8, 13, 45])
def test_resumed_order_matches_uninterrupted_order(start_step):
    resumed = take_sources(make_training_batches(), start_step, 40)
    uninterrupted = take_sources(make_training_batches(), 0, start_step + 40)
    assert list_example_indices(resumed) == list_example_indices(uninterrupted[start_step:])


def test_seed_shuffles_examples_and_data_seed_shuffles_buckets():
    baseline = take_sources(make_training_batches(), 0, 60)
    with_other_seed = take_sources(make_training_batches(seed=1), 0, 60)
    with_other_data_seed = take_sources(make_training_batches(data_seed=1), 0, 60)
    assert list_example_indices(baseline) != list_example_indices(with_other_seed)
    assert list_shapes(baseline) == list_shapes(with_other_seed)
    assert list_shapes(baseline) != list_shapes(with_other_data_seed)


def test_bucket_is_split_into_equal_batches():
    batch_source = make_training_batches(np.array([5] * 18))
    assert list_shapes(take_sources(batch_source, 0, 2)) == [(9, 5), (9, 5)]
    assert batch_source.steps_per_epoch == 2
    assert batch_source.get_examples_per_step(exact=True) == 9
    assert batch_source.get_examples_per_step(exact=False) == 16


def test_long_examples_keep_the_requested_batch_size():
    buckets = make_training_batches(np.array([5] * 208 + [3_000] * 32)).buckets
    shapes = {(bucket.batch_size, bucket.source_length) for bucket in buckets}
    assert shapes == {(16, 5), (16, 3_000)}


def test_long_examples_shrink_search_batches():
    lengths = np.array([5] * 200 + [3_000] * 3)
    buckets = make_search_buckets(lengths, lengths, InferenceLimits(), beam_size=2)
    shapes = {(bucket.batch_size, bucket.source_length) for bucket in buckets}
    assert shapes == {(128, 32), (3, 4_096)}
    buckets = make_search_buckets(lengths, lengths, InferenceLimits(has_quadratic_memory=True))
    assert {bucket.batch_size for bucket in buckets} == {128, 2}


@pytest.mark.parametrize("accumulation_steps", [1, 4])
def test_batch_tokens_sets_the_tokens_in_each_microbatch(accumulation_steps):
    batch_source = make_training_batches(
        np.array([5] * 400 + [50] * 400), batch_tokens=500, accumulation_steps=accumulation_steps
    )
    token_counts = {(source > 0).sum() for source in take_sources(batch_source, 0, 50)}
    assert token_counts == {500 * accumulation_steps}


def test_scoring_pads_source_and_target_independently():
    (bucket,) = make_scoring_buckets(np.array([400, 300]), np.array([20, 9]), InferenceLimits())
    assert (bucket.source_length, bucket.target_length) == (512, 32)


def test_scoring_pads_to_max_train_lengths_if_examples_fit():
    limits = InferenceLimits(max_train_lengths=(21, 19))
    (bucket,) = make_scoring_buckets(np.array([9, 4]), np.array([3, 20]), limits)
    assert (bucket.source_length, bucket.target_length) == (21, 32)


def test_search_pads_an_output_limit_of_zero_to_the_minimum_length():
    (bucket,) = make_search_buckets(np.array([1]), np.array([0]), InferenceLimits())
    assert bucket.target_length == 32


def test_search_uses_four_shapes_for_200_lengths():
    buckets = make_search_buckets(np.arange(1, 201), np.arange(11, 211), InferenceLimits())
    batches = [batch for bucket in buckets for batch in bucket.split_into_batches()]
    assert sorted(np.concatenate([batch.example_indices for batch in batches])) == list(range(200))
    assert all(batch.example_indices.max() + 1 <= batch.source_length for batch in batches)
    shapes = {(batch.batch_size, batch.source_length, batch.target_length) for batch in batches}
    assert len(shapes) == 4
