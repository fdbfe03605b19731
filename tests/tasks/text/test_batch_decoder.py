"""How queries are grouped into static batches and continuous-batching queues."""

import numpy as np
import pytest

from seq2seq_jax.data.batching import InferenceLimits
from seq2seq_jax.tasks.text.batch_decoder import plan_decode_calls
from tests.support import PAIRS, WORDS, assert_close, create_random_run, requires_cpu


@requires_cpu
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"model.decoder": "transformer"}, {"beam": 2, "min_length": 41, "max_length": 44}),
        ({"model.head": "ctc", "model.decoder": "none"}, {"temperature": 2.0}),
    ],
)
def test_continuous_batching_matches_static_batches(settings, options, monkeypatch):
    """The limits are those of a large Transformer, whose long outputs overflow a short cache."""
    run = create_random_run(settings, PAIRS)
    sources = [*WORDS * 2, "", "abc" * 6, "cab" * 10]
    expected_lists = run.search(sources, **options)

    monkeypatch.setattr("seq2seq_jax.ops.beam_reorder.MIN_IN_PLACE_SIZE", 64)
    run.inference.limits = run.inference.limits._replace(
        use_continuous_batching=True, is_large_model=True, has_quadratic_memory=True
    )
    actual_lists = run.search(sources, **options)
    for [actual], [expected] in zip(actual_lists, expected_lists, strict=True):
        assert actual.text == expected.text
        assert_close(actual.score, expected.score, 1e-4)


@pytest.mark.parametrize(
    ("query_count", "expected_slot_counts"),
    [(32, [None]), (34, [32]), (70, [32]), (100, [96]), (200, [96])],
)
def test_plan_for_large_model_queues_few_queries_and_decodes_each_once(
    query_count, expected_slot_counts
):
    limits = InferenceLimits(
        has_quadratic_memory=True,
        output_size=32_000,
        is_large_model=True,
        use_continuous_batching=True,
    )
    lengths = np.full(query_count, 20)
    calls = list(
        plan_decode_calls(
            np.arange(query_count),
            source_lengths=lengths,
            max_lengths=lengths,
            limits=limits,
            states_per_query=1,
            use_short_cache=True,
        )
    )
    assert [call.slot_count for call in calls] == expected_slot_counts
    indices = np.concatenate([call.bucket.example_indices for call in calls])
    assert sorted(indices) == list(range(query_count))
