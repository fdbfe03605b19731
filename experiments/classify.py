"""Text classification: one label per text. The default data is SNIPS intent detection."""

from seq2seq_jax import (
    DataContext,
    DataSettings,
    Experiment,
    ModelSettings,
    Settings,
    Splits,
    TrainSettings,
    read_pairs,
)


def make_data(context: DataContext) -> Splits:
    splits = []
    for split_name in ("train", "valid", "test"):
        text_path = context.fetch(f"snips/{split_name}/seq.in")
        label_path = context.fetch(f"snips/{split_name}/label")
        splits.append(read_pairs((text_path, label_path)))
    return Splits(*splits)


def get_experiment() -> Experiment:
    settings = Settings(
        data=DataSettings(source_tokens="subword", target_tokens="whole", lowercase=True),
        model=ModelSettings(decoder="classifier", hidden=128, scale_embeddings=True),
        train=TrainSettings(max_buckets=3, learning_rate=0.003, metrics=("exact_match",)),
    )
    return Experiment(
        settings, data=make_data, summary="classify a text: will it rain in Oslo -> GetWeather"
    )
