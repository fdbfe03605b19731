"""Machine translation of raw or tokenized text, with a joint subword vocabulary."""

import dataclasses
import functools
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
    read_pairs,
)

SETTINGS = Settings(
    data=DataSettings(source_tokens="subword", target_tokens="subword", max_length=100),
    model=ModelSettings(
        embedding=256, hidden=256, share_embeddings=True, tie_output=True, scale_embeddings=True
    ),
    train=TrainSettings(batch_tokens=1_000, learning_rate=0.003, metrics=("bleu", "chrf")),
    decode=DecodeSettings(beam=5, length_penalty=1.0, penalty_form="average"),
)


# The sizes are those that Wu et al. (2021) found best for 29,000 pairs.
TRANSFORMER_SETTINGS = dataclasses.replace(
    SETTINGS,
    model=ModelSettings(
        encoder="transformer",
        decoder="transformer",
        encoder_layers=4,
        decoder_layers=4,
        embedding=128,
        hidden=128,
        feed_forward=256,
        share_embeddings=True,
        tie_output="scaled",
        scale_embeddings=True,
        dropout=0.2,
    ),
    train=dataclasses.replace(
        SETTINGS.train,
        effort=2,
        batch_tokens=2_000,
        max_buckets=4,
        optimizer="muon",
        learning_rate=0.005,
        weight_decay=0.1,
        eval_every=1_000,
    ),
)


# Transformer base (Vaswani et al. 2017), with pre-norm, for millions of pairs on accelerators. The
# batch has the paper's 25,000 tokens twice over, and so fills eight devices or more.
BASE_SETTINGS = Settings(
    data=DataSettings(
        source_tokens="subword",
        target_tokens="subword",
        target_vocabulary=32_000,
        max_length=127,  # With its EOS, the longest sentence fills a packed row of 128.
    ),
    model=ModelSettings(
        encoder="transformer",
        decoder="transformer",
        encoder_layers=6,
        decoder_layers=6,
        embedding=512,
        hidden=512,
        heads=8,
        share_embeddings=True,
        tie_output="scaled",
        scale_embeddings=True,
    ),
    train=TrainSettings(
        batch_tokens=50_000,
        effort=4,
        precision="bfloat16",
        learning_rate=0.001,
        beta2=0.98,
        metrics=("bleu", "chrf"),
    ),
    decode=DecodeSettings(beam=4, length_penalty=1.0, penalty_form="average", early_stop=True),
)


# Sized for two CPU cores and 160,000 pairs. In only four epochs, so small a model is unlikely to
# overfit, so it has no regularization.
IWSLT14_SETTINGS = Settings(
    data=dataclasses.replace(BASE_SETTINGS.data, target_vocabulary=5_000),
    model=dataclasses.replace(
        TRANSFORMER_SETTINGS.model,
        decoder_layers=2,
        embedding=160,
        hidden=160,
        activation="silu",
        gated=True,
        positions="rotary",
        dropout=0.0,
    ),
    train=dataclasses.replace(
        TRANSFORMER_SETTINGS.train,
        effort=0.48,
        batch_tokens=3_000,
        learning_rate=0.004,
        schedule="linear",
    ),
    decode=SETTINGS.decode,
)


# For one accelerator: the model of Liang et al. (2021), with their consistency loss, and the
# bidirectional start of Gao et al. (2022).
IWSLT14_LARGE_SETTINGS = Settings(
    data=dataclasses.replace(BASE_SETTINGS.data, target_vocabulary=10_000),
    model=dataclasses.replace(
        BASE_SETTINGS.model, heads=4, feed_forward=1_024, positions="rotary", dropout=0.2
    ),
    train=dataclasses.replace(
        IWSLT14_SETTINGS.train,
        effort=4,
        batch_tokens=16_000,
        precision="bfloat16",
        learning_rate=0.003,
        consistency=2.0,
        both_directions=0.3,
        eval_every=2_000,
    ),
    decode=SETTINGS.decode,
)


def make_multi30k_data(context: DataContext, path_template: str) -> Splits:
    """Reads English-German Multi30k. `path_template` has the fields `split` and `language`."""
    splits = []
    for split_name in ("train", "val", "test_2016_flickr"):
        source_path = context.fetch(path_template.format(split=split_name, language="en"))
        target_path = context.fetch(path_template.format(split=split_name, language="de"))
        splits.append(read_pairs((source_path, target_path)))
    return Splits(*splits)


def make_tokenized_data(context: DataContext) -> Splits:
    return make_multi30k_data(context, "multi30k/tok/{split}.lc.norm.tok.{language}")


def make_raw_data(context: DataContext) -> Splits:
    return make_multi30k_data(context, "multi30k/raw/{split}.{language}.gz")


def make_iwslt14_data(context: DataContext) -> Splits:
    """Reads the German-English TED talks of IWSLT 2014, lowercased and tokenized."""
    splits = []
    for split_name in ("train", "valid", "test"):
        source_path = context.fetch(f"iwslt14/{split_name}.de")
        target_path = context.fetch(f"iwslt14/{split_name}.en")
        splits.append(read_pairs((source_path, target_path)))
    return Splits(*splits)


def make_tatoeba_data(context: DataContext, archive_name: str, member_name: str) -> Splits:
    """Reads the first two columns of a Tatoeba export. Dev and test are held out from train."""
    archive = context.fetch(f"tatoeba/{archive_name}")
    lines = zipfile.Path(archive, member_name).read_text("utf-8").split("\n")
    return Splits(train=[line.split("\t")[:2] for line in lines if line])


def get_experiment() -> Experiment:
    tokenized = Experiment(
        SETTINGS,
        data=make_tokenized_data,
        summary="translate; by default Multi30k, English to German",
        # Published results score the lowercased, tokenized files without further tokenization.
        data_settings={"train.metrics": ("bleu_tokenized", "chrf")},
    )
    # In Tatoeba, an English sentence has one row per translation.
    tatoeba_overrides = {"data.alternatives": True}
    mandarin = Experiment(
        SETTINGS,
        data=functools.partial(
            make_tatoeba_data, archive_name="cmn-eng.zip", member_name="cmn-eng/cmn.txt"
        ),
        data_settings=tatoeba_overrides,
    )
    french = Experiment(
        SETTINGS,
        data=functools.partial(
            make_tatoeba_data, archive_name="fra-eng.zip", member_name="fra.txt"
        ),
        # Three epochs instead of nine, to limit the training time.
        data_settings=tatoeba_overrides | {"train.effort": 0.35},
    )
    return dataclasses.replace(
        tokenized,
        variants={
            "transformer": dataclasses.replace(tokenized, settings=TRANSFORMER_SETTINGS),
            "base": Experiment(
                BASE_SETTINGS, summary="Transformer base, for a large corpus of your own"
            ),
            "iwslt14": dataclasses.replace(
                tokenized,
                settings=IWSLT14_SETTINGS,
                data=make_iwslt14_data,
                summary="IWSLT14 German to English, at a size for a CPU",
            ),
            "iwslt14_large": dataclasses.replace(
                tokenized,
                settings=IWSLT14_LARGE_SETTINGS,
                data=make_iwslt14_data,
                summary="IWSLT14 German to English, at a size for an accelerator",
            ),
            "raw": dataclasses.replace(tokenized, data=make_raw_data, data_settings={}),
            "cmn": mandarin,
            "fra": french,
        },
    )
