"""Grapheme-to-phoneme conversion (G2P): a word's spelling to its space-separated phones."""

import dataclasses
from typing import Any

from seq2seq_jax import (
    DataContext,
    DataProfile,
    DataSettings,
    Experiment,
    ModelSettings,
    Settings,
    Splits,
    TrainSettings,
    read_pairs,
)

# SIGMORPHON 2020, with 3,600 training words per language.
LANGUAGES = (
    "ady", "arm", "bul", "dut", "fre", "geo", "gre", "hin",
    "hun", "ice", "jpn", "kor", "lit", "rum", "vie",
)  # fmt: skip
# SIGMORPHON 2021, with 800 training words per language.
LOW_RESOURCE_LANGUAGES = (
    "ady", "gre", "ice", "ita", "khm", "lav", "mlt_latn", "rum", "slv", "wel_sw",
)  # fmt: skip

SETTINGS = Settings(
    data=DataSettings(target_tokens="word", alternatives=True, lexicon=True),
    # Without input feeding, attention is computed outside the scan, with similar dev accuracy.
    model=ModelSettings(bridge=False, input_feeding=False),
    # In the G2P literature, WER is 100 - exact_match and PER is symbol_error_rate.
    train=TrainSettings(
        max_buckets=3, learning_rate=0.01, metrics=("exact_match", "symbol_error_rate")
    ),
)

EDIT_TRANSDUCER_OVERRIDES = {
    "model.head": "edit",
    "model.decoder": "context",
    "model.hidden": 128,
    "model.dropout": 0.3,
    "train.max_buckets": 2,
}

CTC_OVERRIDES = {
    "model.head": "ctc",
    "model.decoder": "none",
    "model.hidden": 256,
    "model.encoder_layers": 2,
    "model.upsample": 3,
    "model.dropout": 0.25,
    "train.effort": 0.45,
    "train.max_buckets": 2,
}


def choose_overrides(profile: DataProfile) -> dict[str, Any]:
    """Returns the settings that depend on the size of the lexicon, by path."""
    overrides: dict[str, Any] = {}
    if profile.examples <= 5_000:
        # On a small lexicon, more dropout makes attention lose the alignment in long words.
        overrides["model.dropout"] = 0.15
    if profile.examples <= 2_000:
        # The dev split is too small to select reliably among many checkpoints.
        overrides["train.eval_every"] = 1_000
    return overrides


def list_ensemble_members(profile: DataProfile) -> list[dict[str, Any]]:
    """Returns the overrides of each member of an `--ensemble`.

    The edit transducer is about as accurate as the attention model, and makes different errors.
    The same holds for CTC on a large enough lexicon.
    """
    base_overrides = choose_overrides(profile)
    members = [base_overrides]
    if profile.length <= 60:
        members.append(base_overrides | EDIT_TRANSDUCER_OVERRIDES)
    # CTC emits at most `model.upsample` phones per character, too few for a script like Chinese.
    if profile.examples > 2_000 and profile.growth < 5:
        members.append(base_overrides | CTC_OVERRIDES)
    return members


def make_sigmorphon_experiment(dataset_name: str, language: str) -> Experiment:
    def make_data(context: DataContext) -> Splits:
        return Splits(
            train=read_pairs(context.fetch(f"{dataset_name}/{language}_train.tsv")),
            dev=read_pairs(context.fetch(f"{dataset_name}/{language}_dev.tsv")),
            test=read_pairs(context.fetch(f"{dataset_name}/{language}_test.tsv")),
        )

    return Experiment(
        SETTINGS,
        data=make_data,
        summary="spelling to phones, French by default: chat -> ʃ a",
        choose=choose_overrides,
        members=list_ensemble_members,
    )


def get_experiment() -> Experiment:
    variants = {}
    for language in LANGUAGES:
        variants[language] = make_sigmorphon_experiment("sigmorphon2020_g2p", language)
    for language in LOW_RESOURCE_LANGUAGES:
        variants[f"{language}_low"] = make_sigmorphon_experiment("sigmorphon2021_g2p_low", language)
    return dataclasses.replace(variants["fre"], variants=variants)
