"""Data-to-text generation: describes a restaurant from attributes such as area[riverside]."""

import csv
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


def make_data(context: DataContext) -> Splits:
    archive = context.fetch("e2e/e2e-dataset.zip")

    def read_rows(file_stem: str) -> list[list[str]]:
        path = zipfile.Path(archive, f"e2e-dataset/{file_stem}.csv")
        with path.open(encoding="utf-8", newline="") as file:
            _header, *rows = csv.reader(file)
        return rows

    return Splits(
        train=read_rows("trainset"), dev=read_rows("devset"), test=read_rows("testset_w_refs")
    )


def get_experiment() -> Experiment:
    settings = Settings(
        data=DataSettings(
            source_tokens="subword",
            target_tokens="subword",
            target_vocabulary=800,
            alternatives=True,
        ),
        model=ModelSettings(
            copy=True, input_feeding=False, share_embeddings=True, scale_embeddings=True
        ),
        # The official scorer of the E2E challenge is case-insensitive too.
        train=TrainSettings(
            effort=0.4,
            batch_size=64,
            max_buckets=4,
            eval_every=400,
            metrics=("bleu_uncased", "rouge_l"),
        ),
        decode=DecodeSettings(beam=5, length_penalty=1.0, penalty_form="average"),
    )
    return Experiment(
        settings, data=make_data, summary="describe a restaurant from a list of facts"
    )
