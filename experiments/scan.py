"""SCAN: commands to actions, a test of compositional generalization (Lake and Baroni 2018)."""

import dataclasses
from pathlib import Path

from seq2seq_jax import (
    DataContext,
    DataSettings,
    Experiment,
    ModelSettings,
    Settings,
    Splits,
    TrainSettings,
)

SETTINGS = Settings(
    data=DataSettings(source_tokens="word", target_tokens="word"),
    model=ModelSettings(embedding=32, hidden=128, dropout=0.1),
    train=TrainSettings(batch_size=32, max_buckets=3, metrics=("exact_match", "symbol_error_rate")),
)


def read_examples(path: Path) -> list[list[str]]:
    """Returns the command and the actions of each line "IN: command OUT: actions"."""
    lines = path.read_text("utf-8").splitlines()
    return [line.removeprefix("IN: ").split(" OUT: ") for line in lines]


def make_scan_experiment(split_type: str) -> Experiment:
    def make_data(context: DataContext) -> Splits:
        return Splits(
            train=read_examples(context.fetch(f"scan/tasks_train_{split_type}.txt")),
            test=read_examples(context.fetch(f"scan/tasks_test_{split_type}.txt")),
        )

    return Experiment(
        SETTINGS,
        data=make_data,
        summary="commands to actions: jump twice -> I_JUMP I_JUMP",
        data_settings={"train.epochs": 10},
    )


def get_experiment() -> Experiment:
    # In the length split, every test target is longer than every training target.
    variants = {"length": make_scan_experiment("length")}
    return dataclasses.replace(make_scan_experiment("simple"), variants=variants)
