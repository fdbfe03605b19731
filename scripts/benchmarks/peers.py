"""The virtual environment of the peer toolkits, and their configurations."""

import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

type Config = dict[str, Any]

# The arguments of successive `pip install` commands. yoyodyne also lists torchaudio and
# torchvision, which it does not use and which pin another torch. JoeyNMT pins a protobuf that is
# too old for wandb, so the two cannot be resolved together.
PIP_ARGUMENTS = (
    "torch==2.16.0 joeynmt==2.3.0 importlib_metadata transformers==5.27.1 ctranslate2==4.9.6",
    "--no-deps --ignore-requires-python yoyodyne==0.5.27",
    "jsonargparse[signatures]<5 lightning<3 maxwell omegaconf rich wandb",
)
# yoyodyne spends seconds importing Transformers if it can, so that is kept off the default path.
TRANSFORMERS_DIRECTORY = "transformers_only"
T5_NAME = "google-t5/t5-small"


def install_peers(venv_directory: Path) -> Path:
    """Creates the peers' environment unless it is up to date, and returns its Python."""
    python = venv_directory / "bin/python"
    stamp_file = venv_directory / "installed"
    stamp = str((PIP_ARGUMENTS, TRANSFORMERS_DIRECTORY))
    if stamp_file.exists() and stamp_file.read_text() == stamp:
        return python
    shutil.rmtree(venv_directory, ignore_errors=True)
    subprocess.run([sys.executable, "-m", "venv", venv_directory], check=True)
    for arguments in PIP_ARGUMENTS:
        subprocess.run([python, "-m", "pip", "install", "-q", *arguments.split()], check=True)
    (venv_directory / TRANSFORMERS_DIRECTORY).mkdir()
    for package in venv_directory.glob("lib/*/site-packages/transformers*"):
        package.move_into(venv_directory / TRANSFORMERS_DIRECTORY)
    stamp_file.write_text(stamp)
    return python


def build_worker_command(python: Path | str, module: str, arguments: Sequence[object]) -> list[str]:
    """Returns the command that runs a module of this package, in any environment."""
    statements = [
        "import runpy, sys",
        f"sys.path.append({str(Path(__file__).resolve().parents[1])!r})",
        f"sys.path.append(sys.prefix + '/{TRANSFORMERS_DIRECTORY}')",
        f"runpy.run_module('benchmarks.{module}', run_name='__main__', alter_sys=True)",
    ]
    return [str(python), "-c", "; ".join(statements), *map(str, arguments)]


def build_joeynmt_reverse_config(seed: int) -> Config:
    """Returns the configuration of JoeyNMT's tutorial on the reverse task."""
    vocabulary = {"max_length": 25, "level": "word", "voc_limit": 100, "voc_min_freq": 0}
    rnn = {
        "type": "recurrent",
        "rnn_type": "lstm",
        "hidden_size": 64,
        "dropout": 0.1,
        "embeddings": {"embedding_dim": 16},
    }
    special_tokens = {"unk": "<unk>", "pad": "<pad>", "bos": "<s>", "eos": "</s>"}
    return {
        "name": "reverse",
        "joeynmt_version": "2.3.0",
        "model_dir": "run",
        "use_cuda": True,  # If there is a GPU.
        "random_seed": seed,
        "data": {
            **{split: f"../{split}" for split in ("train", "dev", "test")},
            **{side: vocabulary | {"lang": side} for side in ("src", "trg")},
            "dataset_type": "plain",
            "special_symbols": {
                **{f"{name}_token": token for name, token in special_tokens.items()},
                **{f"{name}_id": token_id for token_id, name in enumerate(special_tokens)},
            },
        },
        "testing": {
            "beam_size": 1,
            "eval_metrics": ["bleu"],
            "max_output_length": 31,
            "batch_size": 100,
        },
        "training": {
            "optimizer": "adam",
            "learning_rate": 0.001,
            "learning_rate_min": 0.0002,
            "clip_grad_norm": 1.0,
            "batch_size": 10,
            "scheduling": "exponential",
            "decrease_factor": 0.99,
            "early_stopping_metric": "bleu",
            "epochs": 1,
            "validation_freq": 1_000,
            "logging_freq": 1_000,
            "keep_best_ckpts": 1,
        },
        "model": {
            "initializer": "xavier_uniform",
            "embed_initializer": "normal",
            "embed_init_weight": 0.1,
            "lstm_forget_gate": 0.0,
            "encoder": rnn | {"bidirectional": True},
            "decoder": rnn | {"hidden_dropout": 0.1, "init_hidden": "zero", "attention": "luong"},
        },
    }


def build_yoyodyne_g2p_config(split_files: Mapping[str, Path], seed: int) -> Config:
    """Returns an attention LSTM of 0.94 million parameters, trained for 20 epochs."""
    return _build_yoyodyne_config(
        "SoftAttentionLSTMModel",
        model={"decoder_hidden_size": 256, "label_smoothing": 0.1, "max_target_length": 40},
        data={"target_sep": " ", "batch_size": 100, "max_target_length": 40},
        trainer={"max_epochs": 20},
        split_files=split_files,
        seed=seed,
    )


def build_yoyodyne_inflection_config(
    is_transducer: bool, split_files: Mapping[str, Path], seed: int
) -> Config:
    """Returns yoyodyne's transducer or its hard attention model, trained for 20 epochs."""
    model: Config = {
        "decoder_hidden_size": 128,
        "max_target_length": 64,
        "features_encoder": _describe_class(
            "models.modules.LinearEncoder", embedding_size=64, output_size=64
        ),
    }
    if is_transducer:
        class_name = "TransducerLSTMModel"
        model["sed_path"] = "../sed.pkl"
    else:
        class_name = "HardAttentionLSTMModel"
        model["enforce_monotonic"] = True
    return _build_yoyodyne_config(
        class_name,
        model=model,
        data={"features_col": 3, "max_target_length": 64, "batch_size": 20},
        trainer={"max_epochs": 20, "check_val_every_n_epoch": 5},  # Its decoding is slow.
        split_files=split_files,
        seed=seed,
    )


def _build_yoyodyne_config(
    class_name: str,
    model: Config,
    data: Config,
    trainer: Config,
    split_files: Mapping[str, Path],
    seed: int,
) -> Config:
    return {
        "seed_everything": seed,
        "model": _describe_class(
            f"models.{class_name}",
            embedding_size=64,
            decoder_dropout=0.2,
            source_encoder=_describe_class(
                "models.modules.LSTMEncoder", embedding_size=64, hidden_size=128, dropout=0.2
            ),
            optimizer=_describe_class("optimizers.Adam", lr=0.003),
            **model,
        ),
        "data": {
            "model_dir": "run",
            "train": str(split_files["train"]),
            "val": str(split_files["dev"]),
            "predict": str(split_files["test"]),
            **data,
        },
        "checkpoint": {
            "monitor": "val_accuracy",
            "mode": "max",
            "dirpath": "run",
            "filename": "best",
        },
        "trainer": {"enable_progress_bar": False, "gradient_clip_val": 1, **trainer},
    }


def _describe_class(path: str, **init_args: object) -> Config:
    """Returns a yoyodyne class with its arguments, as jsonargparse reads it."""
    return {"class_path": f"yoyodyne.{path}", "init_args": init_args}
