"""One-sentence summaries of abstracts, by a pointer-generator with coverage (See et al. 2017)."""

import dataclasses

from seq2seq_jax import (
    DataContext,
    DataSettings,
    DecodeSettings,
    Experiment,
    ModelSettings,
    Settings,
    Splits,
    TrainSettings,
    read_pairs,
)

SETTINGS = Settings(
    data=DataSettings(
        source_tokens="word",
        target_tokens="word",
        lowercase=True,
        source_min_count=5,
        target_min_count=5,
        max_length=1_000,
        alternatives=True,
    ),
    model=ModelSettings(
        attention="coverage",
        copy=True,
        hidden=96,
        share_embeddings=True,
        tie_output=True,
        scale_embeddings=True,
    ),
    train=TrainSettings(
        effort=0.25,
        eval_every=200,
        batch_size=16,
        max_buckets=3,
        coverage=0.5,
        metrics=("rouge_1", "rouge_2", "rouge_l"),
    ),
    decode=DecodeSettings(beam=4, length_penalty=1.0, penalty_form="average", no_repeat=2),
)


# Settings that are not listed here come from the pretrained checkpoint.
T5_SETTINGS = Settings(
    data=DataSettings(source_prefix="summarize:", cut_source=511, alternatives=True),
    train=TrainSettings(
        effort=0.033,
        batch_size=4,
        max_buckets=4,
        learning_rate=0.0004,
        eval_every=1_000,
        metrics=SETTINGS.train.metrics,
    ),
    decode=DecodeSettings(beam=2, no_repeat=3, max_length=64),
)


def make_data(context: DataContext) -> Splits:
    return Splits(
        train=read_pairs(context.fetch("scitldr/train.jsonl")),
        dev=read_pairs(context.fetch("scitldr/dev.jsonl")),
        test=read_pairs(context.fetch("scitldr/test.jsonl")),
    )


def make_subsampled_data(context: DataContext) -> Splits:
    """Subsamples dev, which would take a large model longer to decode than to train."""
    splits = make_data(context)
    dev = list(splits.dev or ())
    # An abstract has one pair per reference summary, so subsample abstracts instead of pairs.
    abstracts = list(dict.fromkeys(pair.source for pair in dev))
    selected_abstracts = set(abstracts[::3])
    subsampled_dev = [pair for pair in dev if pair.source in selected_abstracts]
    return Splits(train=splits.train, dev=subsampled_dev, test=splits.test)


def get_experiment() -> Experiment:
    # A baseline without attention: one context vector, repeated at each decoder step.
    repeat_settings = dataclasses.replace(
        SETTINGS,
        model=dataclasses.replace(SETTINGS.model, decoder="repeat", copy=False),
        train=dataclasses.replace(SETTINGS.train, coverage=0.0),
    )
    return Experiment(
        SETTINGS,
        data=make_data,
        summary="summarize an abstract in a sentence",
        variants={
            "t5": Experiment(
                T5_SETTINGS,
                data=make_subsampled_data,
                data_settings={"data.cut_source": 383},
                pretrained="google-t5/t5-small@df1b051c49625cf57a3d0d8d3863ed4d13564fe4",
            ),
            "repeat": Experiment(repeat_settings, data=make_data),
        },
    )
