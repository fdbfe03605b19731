"""Sorts the letters of a string."""

import string

from seq2seq_jax import (
    DataContext,
    DataSettings,
    Experiment,
    ModelSettings,
    Settings,
    Splits,
    TrainSettings,
)


def sort_letters(letters: str) -> str:
    return "".join(sorted(letters))


def make_data(context: DataContext) -> Splits:
    rng = context.random

    def sample_letters() -> str:
        # Half of the strings use a reduced alphabet, so that letters repeat as they do in words.
        reduced_size = rng.randint(1, 26)
        alphabet_size = rng.choice([26, reduced_size])
        alphabet = rng.sample(string.ascii_lowercase, alphabet_size)
        length = rng.randint(1, 15)
        return "".join(rng.choices(alphabet, k=length))

    return Splits.drawn(sample_letters, sort_letters, train=200_000, dev=1_000, test=2_000)


def get_experiment() -> Experiment:
    settings = Settings(
        data=DataSettings(decompose=False),
        model=ModelSettings(embedding=32, hidden=96, dropout=0.0),
        train=TrainSettings(
            epochs=1,
            batch_size=64,
            max_buckets=2,
            learning_rate=0.01,
            weight_decay=0.05,
            label_smoothing=0.0,
            metrics=("exact_match", "symbol_error_rate"),
        ),
    )
    return Experiment(settings, data=make_data, summary="sort letters: common -> cmmnoo")
