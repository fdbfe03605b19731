"""Morphological inflection: a lemma and its tags to a form. The columns are lemma, form, tags."""

import dataclasses

from seq2seq_jax import (
    DataContext,
    DataSettings,
    Experiment,
    ModelSettings,
    Settings,
    Splits,
    TrainSettings,
    edits_for,
    members_for,
    read_pairs,
)

HIGH_RESOURCE_LANGUAGES = ("english", "finnish", "german", "turkish")
LANGUAGES = (*HIGH_RESOURCE_LANGUAGES, "georgian", "hebrew", "irish", "polish")

SETTINGS = Settings(
    data=DataSettings(features=True),
    model=ModelSettings(hidden=224, input_feeding=False, copy=True, dropout=0.1),
    train=TrainSettings(
        effort=0.9,
        batch_size=96,
        max_buckets=3,
        optimizer="muon",
        learning_rate=0.01,
        weight_decay=0.1,
        label_smoothing=0.03,
        metrics=("exact_match", "symbol_error_rate"),
    ),
)


def make_conll2017_experiment(language: str, size: str) -> Experiment:
    """Returns the experiment for one language of the CoNLL-SIGMORPHON 2017 shared task.

    Args:
        language: One of `LANGUAGES`.
        size: "high" (10,000 training examples), "medium" (1,000) or "low" (100).
    """

    def make_data(context: DataContext) -> Splits:
        splits = []
        for split_name in (f"train-{size}", "dev", "uncovered-test"):
            path = context.fetch(f"conll2017_inflection/{language}-{split_name}")
            splits.append(read_pairs(path, features=True))
        return Splits(*splits)

    return Experiment(
        SETTINGS,
        data=make_data,
        summary="inflect a word, German by default: Haus N;DAT;PL -> Häusern",
        # On a small data set, train an edit transducer and augment with synthetic stems.
        choose=lambda profile: edits_for(profile, new_stems=True),
        members=lambda profile: members_for(profile, new_stems=True),
    )


def get_experiment() -> Experiment:
    variants = {}
    for language in HIGH_RESOURCE_LANGUAGES:
        variants[language] = make_conll2017_experiment(language, "high")
    for size in ("medium", "low"):
        for language in LANGUAGES:
            variants[f"{language}_{size}"] = make_conll2017_experiment(language, size)
    return dataclasses.replace(variants["german"], variants=variants)
