"""Dialogue: generates a reply to one turn of a conversation (Vinyals and Le 2015)."""

import dataclasses
import itertools
import zipfile

from seq2seq_jax import (
    DataContext,
    DataSettings,
    DecodeSettings,
    Experiment,
    ModelSettings,
    Settings,
    Splits,
    TrainSettings,
)

SETTINGS = Settings(
    data=DataSettings(
        source_tokens="subword", target_tokens="subword", target_vocabulary=2_000, max_length=64
    ),
    model=ModelSettings(
        embedding=128,
        hidden=256,
        input_feeding=False,
        share_embeddings=True,
        tie_output=True,
        scale_embeddings=True,
        dropout=0.1,
    ),
    train=TrainSettings(
        effort=0.3,
        batch_tokens=2_400,
        optimizer="muon",
        label_smoothing=0.0,
        eval_every=500,
        metrics=("perplexity", "distinct_bigrams"),
    ),
    decode=DecodeSettings(no_repeat=3),
)


# Settings that are not listed here come from the pretrained checkpoint.
FLAN_SETTINGS = Settings(
    data=DataSettings(source_prefix="Reply to this:", max_length=64),
    train=TrainSettings(
        effort=0.005,
        batch_size=16,
        max_buckets=4,
        learning_rate=0.0004,
        eval_every=1_000,
        metrics=SETTINGS.train.metrics,
    ),
    decode=DecodeSettings(no_repeat=3, max_length=32),
)


def read_turn_pairs(context: DataContext, split_name: str) -> list[tuple[str, str]]:
    """Returns each pair of consecutive turns in one split of DailyDialog."""
    archive = context.fetch(f"dailydialog/{split_name}.zip")
    text = zipfile.Path(archive, f"{split_name}/dialogues_{split_name}.txt").read_text("utf-8")
    pairs: list[tuple[str, str]] = []
    for dialogue in text.split("\n"):
        # Every turn ends with the end-of-utterance marker, including the last.
        turns = [turn.strip() for turn in dialogue.split("__eou__")[:-1]]
        pairs.extend(itertools.pairwise(turns))
    return pairs


def make_data(context: DataContext) -> Splits:
    train = read_turn_pairs(context, "train")
    dev = read_turn_pairs(context, "validation")
    test = read_turn_pairs(context, "test")
    # The published train split contains many dev and test pairs, which would inflate the metrics.
    held_out = {*dev, *test}
    return Splits(train=[pair for pair in train if pair not in held_out], dev=dev, test=test)


def make_subsampled_data(context: DataContext) -> Splits:
    """Subsamples dev and test, which would take a large model longer to decode than to train."""
    splits = make_data(context)
    dev = list(splits.dev or ())
    test = list(splits.test or ())
    return Splits(train=splits.train, dev=dev[::14], test=test[::7])


def get_experiment() -> Experiment:
    # A baseline: the same decoder, with no access to the previous turn.
    decoder_only_model = dataclasses.replace(SETTINGS.model, encoder="none")
    decoder_only_settings = dataclasses.replace(SETTINGS, model=decoder_only_model)
    return Experiment(
        SETTINGS,
        data=make_data,
        summary="reply to a line of conversation",
        variants={
            "flan": Experiment(
                FLAN_SETTINGS,
                data=make_subsampled_data,
                pretrained="google/flan-t5-small@0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab",
            ),
            "no_prompt": Experiment(decoder_only_settings, data=make_data),
        },
    )
