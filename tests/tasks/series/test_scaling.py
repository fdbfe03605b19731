"""The model's inputs and targets: no leakage, invertibility and scale invariance."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seq2seq_jax.tasks.series.scaling import ScaledBatch
from seq2seq_jax.tasks.series.windows import WindowBatch, Windows
from tests.support import assert_close
from tests.tasks.series.support import make_shop_panel, prepare_dataset


def make_panel_with_gaps():
    panel = make_shop_panel({"a": 60, "b": 40})
    panel.loc[panel.index % 11 == 5, ["y", "rain"]] = np.nan
    return panel


@pytest.fixture(scope="module", params=["panel", "single", "single without future covariate"])
def dataset_and_metadata(request):
    table = make_panel_with_gaps()
    if request.param != "panel":
        table = table[:60].drop(columns="unique_id")
    columns = {"target": "y", "input": "rain"}
    if request.param != "single without future covariate":
        columns["known"] = "price"
    return prepare_dataset({"train": table}, **columns)


@given(window_index=st.integers(0, 1_000))
def test_source_depends_on_the_future_only_through_known_columns(
    dataset_and_metadata, window_index
):
    dataset, metadata = dataset_and_metadata
    windows = dataset.windows["train"]
    indices = np.array([window_index % len(windows)])

    def compute_source_with_changed_future(column_indices):
        changed = windows.select(indices)
        changed.values = windows.values.copy()
        changed.values[changed.origins[0] :, column_indices] = 1e3
        series_start = windows.series_starts[changed.series_indices[0]]
        changed.values[:series_start] = -1e3  # The rows of another series.
        return ScaledBatch(WindowBatch(changed, np.array([0])), metadata).source.values

    source = ScaledBatch(WindowBatch(windows, indices), metadata).source.values
    assert source.shape[1:] == dataset.window_config.source_shape
    assert np.isfinite(source).all()
    np.testing.assert_array_equal(compute_source_with_changed_future([0, 1]), source)
    if dataset.window_config.names.known:
        is_changed = compute_source_with_changed_future([2]) != source
        assert is_changed[0, -3:].any(axis=1).all()


@pytest.fixture
def scaled_batch(dataset_and_metadata):
    dataset, metadata = dataset_and_metadata
    return ScaledBatch(next(dataset.windows["dev"].iterate_batches(2)), metadata)


def test_unscale_inverts_scale(scaled_batch):
    targets = scaled_batch.window_batch.filled_targets
    assert_close(scaled_batch.unscale_values(scaled_batch.scale_values(targets)), targets)


def test_log_jacobian_matches_finite_differences(scaled_batch):
    values = scaled_batch.scale_values(scaled_batch.window_batch.filled_targets)
    differences = scaled_batch.unscale_values(values + 1e-6) - scaled_batch.unscale_values(values)
    assert_close(np.log(differences / 1e-6), scaled_batch.compute_log_jacobian(values), 1e-4)


def test_panel_source_is_invariant_to_the_scale_of_a_series():
    dataset, metadata = prepare_dataset({"train": make_panel_with_gaps()})
    series = dataset.splits["train"][0]
    large_series = series._replace(values=series.values * 1e7, id="new")
    windows = Windows.for_forecasting([series, large_series], dataset.window_config)
    source, large_source = ScaledBatch(next(windows.iterate_batches(2)), metadata).source.values
    assert_close(source, large_source, 1e-4)
