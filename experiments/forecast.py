"""Time series forecasting with prediction intervals, from a table of one or more series."""

import csv
import dataclasses
from collections.abc import Callable
from typing import Any

from seq2seq_jax import (
    DataContext,
    DataProfile,
    DataSettings,
    Experiment,
    ForcingSettings,
    ModelSettings,
    Settings,
    Splits,
    TrainSettings,
)

# A recurrent model with scheduled sampling. It is used if the user sets a model component or a
# forcing schedule. Otherwise `choose_model` replaces it.
SETTINGS = Settings(
    data=DataSettings(form="series"),
    model=ModelSettings(cell="gru", input_feeding=False, embedding=16, hidden=64, dropout=0.0),
    train=TrainSettings(effort=0.4, batch_size=64, learning_rate=0.003, metrics=("mse", "mae")),
    forcing=ForcingSettings(schedule="linear", final=0.0, feed="sample"),
)

HOURS_PER_MONTH = 30 * 24


def read_rows(context: DataContext, file_name: str) -> list[list[str]]:
    """Returns the rows of a public CSV file, starting with its header."""
    return list(csv.reader(context.fetch(file_name).read_text("utf-8").splitlines()))


def load_oil_temperature(context: DataContext) -> Splits:
    """Returns ETTh1's oil temperature in splits of 12, 4 and 4 months, as in Zhou et al. (2021)."""
    header, *rows = ([row[0], row[-1]] for row in read_rows(context, "ett/ETTh1.csv"))
    dev_start = 12 * HOURS_PER_MONTH
    test_start = 16 * HOURS_PER_MONTH
    test_end = 20 * HOURS_PER_MONTH
    return Splits(
        train=[header, *rows[:dev_start]],
        dev=[header, *rows[dev_start:test_start]],
        test=[header, *rows[test_start:test_end]],
    )


def load_melbourne(context: DataContext) -> Splits:
    """Returns the daily minimum temperatures in Melbourne."""
    return Splits(train=read_rows(context, "melbourne/daily-min-temperatures.csv"))


def load_m4_hourly(context: DataContext) -> Splits:
    """Returns the M4 competition's 414 hourly series, and the 48 values that follow each."""
    return Splits(
        train=read_rows(context, "m4/Hourly-train.csv"),
        test=read_rows(context, "m4/Hourly-test.csv"),
    )


def choose_model(profile: DataProfile) -> dict[str, Any]:
    """Returns the settings of a dense (TiDE) network that corrects the linear baseline."""
    column_count = profile.length
    overrides = {
        "model.encoder": "dense",
        "model.decoder": "direct",
        "model.linear_path": True,
        "model.encoder_layers": 2,
        "model.embedding": min(max(8, 2 * column_count), 32),
        "model.hidden": 256 if profile.examples > 50_000 else 64,
    }
    if column_count > 32:  # One window of so many columns costs as much as many windows.
        overrides["train.batch_size"] = 16
        overrides["train.effort"] = round(4 / column_count, 3)
    overrides["forcing.schedule"] = "constant"
    overrides["train.learning_rate"] = 0.002
    return overrides


def make_variant(
    load_data: Callable[[DataContext], Splits],
    horizon: int | None = None,
    metrics: tuple[str, ...] = SETTINGS.train.metrics,
) -> Experiment:
    """Returns the experiment for one data set. The default horizon follows from its frequency."""
    settings = dataclasses.replace(
        SETTINGS,
        data=dataclasses.replace(SETTINGS.data, horizon=horizon),
        train=dataclasses.replace(SETTINGS.train, metrics=metrics),
    )
    return Experiment(settings, load_data, choose=choose_model)


def get_experiment() -> Experiment:
    return dataclasses.replace(
        make_variant(load_oil_temperature),
        summary="forecast time series; by default a transformer's oil temperature, 24 hours ahead",
        variants={
            "48": make_variant(load_oil_temperature, horizon=48),
            "96": make_variant(load_oil_temperature, horizon=96),
            "melbourne": make_variant(load_melbourne),
            "m4": make_variant(load_m4_hourly, metrics=("mase", "smape")),
        },
    )
