"""Reverses a string of digits. Trained on up to 20 digits, the model generalizes to 1,000."""

import dataclasses
import functools
from collections.abc import Callable

from seq2seq_jax import (
    DataContext,
    DataSettings,
    Experiment,
    ModelSettings,
    Settings,
    Splits,
    TrainSettings,
)


def reverse_digits(digits: str) -> str:
    return digits[::-1]


def copy_digits(digits: str) -> str:
    return digits


def make_data(context: DataContext, target_fn: Callable[[str], str] = reverse_digits) -> Splits:
    def sample_digits() -> str:
        length = context.random.randint(1, 20)
        return "".join(context.random.choices("123456789", k=length))

    return Splits.drawn(sample_digits, target_fn, train=25_600, dev=500, test=2_000)


def get_experiment() -> Experiment:
    settings = Settings(
        # The digit 0 is the padding character: 246910000 maps to 196420000.
        data=DataSettings(padding="0", decompose=False),
        # Location attention learns the alignment, so the model can be small and compile quickly.
        model=ModelSettings(
            cell="gru",
            attention="location",
            embedding=8,
            hidden=64,
            bidirectional=False,
            layer_norm=False,
            dropout=0.0,
        ),
        train=TrainSettings(
            epochs=1,
            batch_size=32,
            max_buckets=1,  # Compiling a second bucket would cost more time than it saves.
            learning_rate=0.02,
            warmup=25,
            eval_every=50,
            weight_decay=0.0,
            label_smoothing=0.0,
            metrics=("exact_match", "symbol_error_rate"),
        ),
    )
    reversal = Experiment(
        settings, data=make_data, summary="reverse digits, with location attention: 24691 -> 19642"
    )
    make_copy_data = functools.partial(make_data, target_fn=copy_digits)
    variants = {"copy": dataclasses.replace(reversal, data=make_copy_data)}
    return dataclasses.replace(reversal, variants=variants)
