"""Sequence tagging: slot filling on SNIPS, or part-of-speech tagging on ParTUT."""

import dataclasses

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

SETTINGS = Settings(
    # Words that occur once map to the unknown token, so that its embedding is trained.
    data=DataSettings(source_tokens="word", target_tokens="word", source_min_count=2),
    model=ModelSettings(decoder="tagger", encoder_layers=2, scale_embeddings=True),
    train=TrainSettings(
        effort=0.5, max_buckets=3, metrics=("span_f1", "symbol_accuracy", "exact_match")
    ),
)


def make_snips_data(context: DataContext) -> Splits:
    splits = []
    for split_name in ("train", "valid", "test"):
        text_path = context.fetch(f"snips/{split_name}/seq.in")
        tag_path = context.fetch(f"snips/{split_name}/seq.out")
        splits.append(read_pairs((text_path, tag_path)))
    return Splits(*splits)


def make_partut_data(context: DataContext) -> Splits:
    return Splits(
        train=read_pairs(context.fetch("ud_english_partut/en_partut-ud-train.conllu")),
        dev=read_pairs(context.fetch("ud_english_partut/en_partut-ud-dev.conllu")),
        test=read_pairs(context.fetch("ud_english_partut/en_partut-ud-test.conllu")),
    )


def get_experiment() -> Experiment:
    # Part-of-speech tags form no spans, so `span_f1` does not apply.
    pos_train = dataclasses.replace(SETTINGS.train, metrics=("symbol_accuracy", "exact_match"))
    pos_settings = dataclasses.replace(SETTINGS, train=pos_train)
    return Experiment(
        SETTINGS,
        data=make_snips_data,
        summary="tag each word: play some jazz -> O O B-genre",
        variants={"pos": Experiment(pos_settings, data=make_partut_data)},
    )
