"""A character-level or word-level language model. `--train` accepts any plain text file."""

import dataclasses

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
    data=DataSettings(form="text", decompose=False),
    model=ModelSettings(encoder="none", decoder="plain", hidden=384, dropout=0.1),
    train=TrainSettings(effort=0.4, batch_size=32, label_smoothing=0.0, metrics=("perplexity",)),
)

WORD_LEVEL_SETTINGS = Settings(
    data=DataSettings(
        form="text",
        target_tokens="word",
        target_vocabulary=10_000,
        target_min_count=3,
        window=32,
    ),
    model=dataclasses.replace(
        SETTINGS.model,
        embedding=128,
        hidden=256,
        tie_output=True,
        scale_embeddings=True,
        dropout=0.4,
    ),
    train=dataclasses.replace(SETTINGS.train, effort=0.5),
)


def find_line_start(text: str, fraction: float) -> int:
    """Returns the index of the first line that starts after `fraction` of the characters."""
    return text.index("\n", int(fraction * len(text))) + 1


def make_data(context: DataContext) -> Splits:
    text = context.fetch("tinyshakespeare/input.txt").read_text("utf-8")
    # Test is the last 10% of the characters, as in nanoGPT. Dev is the 5% before it.
    dev_start = find_line_start(text, 0.85)
    test_start = find_line_start(text, 0.9)
    return Splits(
        train=[text[:dev_start]], dev=[text[dev_start:test_start]], test=[text[test_start:]]
    )


def get_experiment() -> Experiment:
    return Experiment(
        SETTINGS,
        data=make_data,
        summary="a language model, by default of Shakespeare",
        variants={"word": Experiment(WORD_LEVEL_SETTINGS, data=make_data)},
    )
