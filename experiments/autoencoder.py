"""A sequence autoencoder: reconstructs an English word from one fixed-size context vector."""

from seq2seq_jax import DataContext, Experiment, ModelSettings, Settings, Splits, TrainSettings


def make_data(context: DataContext) -> Splits:
    words = context.fetch("google10000/google-10000-english.txt").read_text("utf-8").split()
    return Splits(train=[(word, word) for word in words])


def get_experiment() -> Experiment:
    settings = Settings(
        model=ModelSettings(decoder="context", embedding=32, hidden=256, dropout=0.1),
        train=TrainSettings(
            epochs=12,
            batch_size=64,
            metrics=("exact_match", "symbol_error_rate"),
        ),
    )
    return Experiment(
        settings,
        data=make_data,
        summary="reconstruct a word from one context vector: hello -> hello",
    )
