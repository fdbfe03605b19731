"""How the dataset is read again when a run resumes."""

import types

import msgspec
import numpy as np
import pandas as pd

from seq2seq_jax import Settings
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.tasks.series.calendars import DAY
from seq2seq_jax.tasks.series.dataset import SeriesDataset
from seq2seq_jax.tasks.series.frequency import Frequency


def test_compute_fingerprints_uses_the_saved_frequency():
    days = pd.bdate_range("2023-01-02", periods=100, freq="C", weekmask="1111110")
    rows = zip(["date", *days], ["x", *range(100)], strict=True)
    dataset = SeriesDataset({"train": rows}, ReadOptions(), Settings(), None)
    dataset.prepare(Settings(), None)

    daily = Frequency("microsecond", DAY)
    saved_config = msgspec.structs.replace(dataset.window_config, frequency=daily)
    saved_metadata = types.SimpleNamespace(window_config=saved_config, split_by="time", data={})
    dataset.compute_fingerprints(saved_metadata)

    (train,) = dataset.splits["train"]
    is_sunday = [time.weekday() == 6 for time in train.times.tolist()]
    assert np.isnan(train.values[:, 0]).tolist() == is_sunday
    assert np.isnan(train.values[6, 0])
