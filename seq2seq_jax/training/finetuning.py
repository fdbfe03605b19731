"""Fine-tuning: loads the run of `--init_from`, and derives the new run's settings from it."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from seq2seq_jax.array_types import Variables
from seq2seq_jax.config import Settings, flatten_settings, format_setting, override_settings
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import Experiment, ExperimentLike
from seq2seq_jax.pretrained.importer import load_pretrained_run
from seq2seq_jax.runs.base import BaseRun
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.metadata import RunMetadata
from seq2seq_jax.tasks.registry import load

HUB_NAME_PATTERN = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*(@.+)?")

# The model and data settings that saved parameters do not depend on. All others are fixed.
TUNABLE_PATHS = frozenset(
    {
        "model.dropout",
        "model.attention_dropout",
        "model.masking",
        "model.ctc_weight",
        "data.source_vocabulary",
        "data.target_vocabulary",
        "data.source_min_count",
        "data.target_min_count",
        "data.source_prefix",
        "data.cut_source",
        "data.alternatives",
        "data.lexicon",
        "data.new_stems",
        "data.match_case",
        "data.speeds",
        "data.min_seconds",
        "data.language",
        "data.season",
        "data.missing",
        "data.real",
        "data.max_length",
        "data.max_length_ratio",
        "data.deduplicate",
        "data.corpus_weights",
        "data.corpus_temperature",
        "data.window",
        "data.history",
        "data.horizon",
        "data.seed",
        "data.folds",
        "data.fold",
    }
)
# Settings that select from the initial run's own data, and are never inherited.
DATA_SELECTION_PATHS = ("data.folds", "data.fold", "data.corpus_weights", "data.corpus_temperature")
# Settings that suited an imported checkpoint's original task, and are not inherited from it.
TASK_SPECIFIC_PATHS = ("decode.min_length", "decode.max_length", "decode.no_repeat")
# Settings that suited the initial run's dataset, and are not inherited from it.
SCHEDULE_LENGTH_PATHS = ("train.steps", "train.epochs", "train.horizon", "train.warmup")
SIZE_DEPENDENT_PATHS = (
    *SCHEDULE_LENGTH_PATHS,
    "train.batch_size",
    "train.pack",
    "train.weight_decay",
    "train.eval_every",
)


class FinetuneScale(NamedTuple):
    """Factors for the experiment's `train.learning_rate` and `train.effort` (epoch multiplier)."""

    learning_rate: float
    effort: float


CROSS_ENTROPY_SCALE = FinetuneScale(learning_rate=0.3, effort=1.0)
# Sampled gradients are noisy, and slow to compute.
MINIMUM_RISK_SCALE = FinetuneScale(learning_rate=0.05, effort=0.1)
# New LoRA parameters start from zero, so they need a higher rate than pretrained ones.
LORA_LEARNING_RATE = 0.001
# A scaled learning rate is rounded, so that settings.json shows 0.003 and not 0.0029999...
LEARNING_RATE_DIGITS = 12


def load_or_import_run(flag: str, source: PathLike, experiment: ExperimentLike) -> BaseRun:
    """Returns the run at `source`. A checkpoint is imported in memory, and nothing is written.

    Args:
        flag: The flag that gave `source`, for the error message.
        source: A run directory, a directory that Transformers saved, or OWNER/NAME on the hub.
        experiment: As for `load`.
    """
    directory = RunDirectory(source)
    if directory.list_runs():
        return load(source, experiment)
    if (directory.path / "config.json").is_file() or _is_hub_name(source):
        return load_pretrained_run(os.fspath(source))
    raise UserError(
        f"no run in {directory}; {flag} takes a run directory, a directory that Transformers "
        "saved, or a name on the Hugging Face hub such as google-t5/t5-small"
    )


def _is_hub_name(source: PathLike) -> bool:
    """Returns whether `source` is OWNER/NAME, and not a mistyped path such as runs/revers."""
    match = HUB_NAME_PATTERN.fullmatch(source) if isinstance(source, str) else None
    return match is not None and match["owner"] != "runs" and not Path(match["owner"]).exists()


def derive_finetune_settings(
    init_metadata: RunMetadata,
    experiment: Experiment | None,
    base_settings: Settings,
    requested_settings: Settings,
) -> Settings:
    """Returns the settings to fine-tune with, before the user's overrides.

    Args:
        init_metadata: The metadata of the run to start from.
        experiment: The experiment that the user named, if any.
        base_settings: The settings of that experiment, or of the default one.
        requested_settings: `base_settings` with the user's overrides.
    """
    init_settings = init_metadata.settings
    use_risk = bool(requested_settings.risk.reward)
    if init_metadata.pretrained:
        settings = _inherit_pretrained_settings(init_metadata, experiment, base_settings)
    elif experiment:
        settings = _inherit_settings(init_settings, base_settings, use_risk)
    else:
        settings = _inherit_settings(init_settings, _recover_base_settings(init_metadata), use_risk)

    has_lora = bool(init_settings.model.adapters)
    if experiment and base_settings.model.adapters and not has_lora:
        settings = override_settings(settings, {"model.adapters": base_settings.model.adapters})

    adds_lora = bool(requested_settings.model.adapters) and not has_lora
    learning_rate = LORA_LEARNING_RATE if adds_lora else settings.train.learning_rate
    effort = settings.train.effort
    # These two learning rates are for cross-entropy: `_inherit_settings` has not scaled them.
    has_pretrained_rate = init_metadata.pretrained and not init_settings.risk.reward
    if use_risk and (adds_lora or has_pretrained_rate):
        learning_rate *= MINIMUM_RISK_SCALE.learning_rate
        learning_rate /= CROSS_ENTROPY_SCALE.learning_rate
        learning_rate = round(learning_rate, LEARNING_RATE_DIGITS)
        if init_metadata.pretrained:
            effort *= MINIMUM_RISK_SCALE.effort
    return override_settings(
        settings, {"train.learning_rate": learning_rate, "train.effort": effort}
    )


def validate_same_architecture(settings: Settings, init_run: BaseRun) -> None:
    """Raises `UserError` if `settings` change any that the parameters of `init_run` depend on."""
    init_values = flatten_settings(init_run.settings)
    for path, value in flatten_settings(settings).items():
        adds_lora = path == "model.adapters" and not init_values[path]
        if _is_fixed(path) and value != init_values[path] and not adds_lora:
            raise UserError(
                f"{init_run.directory} was trained with {path}={format_setting(init_values[path])}"
                f", so fine-tuning cannot use {path}={format_setting(value)}"
            )


def select_warm_starts(init_run: BaseRun | None, seeds: Sequence[int]) -> list[Variables | None]:
    """Returns the variables that each seed starts from: those of `init_run`, or of its seeds."""
    if init_run is None:
        return [None] * len(seeds)
    if not init_run.members:
        return [init_run.variables] * len(seeds)
    first_member = init_run.members[0].directory
    if init_run.metadata.members:
        raise UserError(
            f"{init_run.directory} is a heterogeneous ensemble; pass --init_from={first_member}, "
            "or distill it with --teacher"
        )
    variables_by_seed = {member.settings.seed: member.variables for member in init_run.members}
    if len(seeds) == 1 or not variables_by_seed.keys() >= set(seeds):
        raise UserError(
            f"{init_run.directory} has several seeds; pass --seed={min(variables_by_seed)} "
            f"--seeds={len(variables_by_seed)} to fine-tune each, or --init_from={first_member}"
        )
    return [variables_by_seed[seed] for seed in seeds]


def _is_fixed(path: str) -> bool:
    return path.startswith(("data.", "model.")) and path not in TUNABLE_PATHS


def _get_finetune_scale(use_risk: bool) -> FinetuneScale:
    return MINIMUM_RISK_SCALE if use_risk else CROSS_ENTROPY_SCALE


def _inherit_pretrained_settings(
    init_metadata: RunMetadata, experiment: Experiment | None, base_settings: Settings
) -> Settings:
    """Keeps a pretrained model's settings, since most experiments are tuned for random weights."""
    base_values = flatten_settings(base_settings)
    default_values = flatten_settings(Settings())
    overrides = {
        path: value
        for path, value in flatten_settings(init_metadata.settings).items()
        if path.startswith(("data.", "model.", "train.", "decode."))
    }
    if init_metadata.is_imported:
        reset_paths: tuple[str, ...] = (*TASK_SPECIFIC_PATHS, *DATA_SELECTION_PATHS)
    else:
        reset_paths = (*SCHEDULE_LENGTH_PATHS, "train.freeze", *DATA_SELECTION_PATHS)
    overrides |= {path: default_values[path] for path in reset_paths}

    experiment_paths: Sequence[str] = ()
    if experiment and experiment.pretrained:  # It is tuned for a pretrained model.
        experiment_paths = [
            path
            for path in overrides
            if base_values[path] != default_values[path] and not _is_fixed(path)
        ]
    elif experiment:
        experiment_paths = ("train.metrics", "data.alternatives", "data.lexicon")
    overrides |= {path: base_values[path] for path in experiment_paths}
    return override_settings(base_settings, overrides)


def _recover_base_settings(init_metadata: RunMetadata) -> Settings:
    """Returns a run's training settings, without fine-tuning scales or size-dependent values."""
    settings = init_metadata.settings
    scale = FinetuneScale(learning_rate=1, effort=1)
    if init_metadata.origin:  # It was itself fine-tuned.
        scale = _get_finetune_scale(use_risk=bool(settings.risk.reward))
    overrides = {
        **dict.fromkeys(SIZE_DEPENDENT_PATHS, None),
        "train.learning_rate": settings.train.learning_rate / scale.learning_rate,
        "train.effort": settings.train.effort / scale.effort,
        "train.freeze": (),
    }
    return override_settings(Settings(train=settings.train, forcing=settings.forcing), overrides)


def _inherit_settings(init_settings: Settings, base_settings: Settings, use_risk: bool) -> Settings:
    """Returns the initial run's model, data and decoding, with scaled-down training settings."""
    overrides = {
        path: value
        for path, value in flatten_settings(init_settings).items()
        if path.startswith(("data.", "model.", "decode.")) and path not in DATA_SELECTION_PATHS
    }
    if use_risk:
        overrides["data.new_stems"] = 0.0
    overrides["data.lexicon"] |= base_settings.data.lexicon

    scale = _get_finetune_scale(use_risk)
    learning_rate = scale.learning_rate * base_settings.train.learning_rate
    learning_rate = round(learning_rate, LEARNING_RATE_DIGITS)
    overrides["train.learning_rate"] = min(learning_rate, init_settings.train.learning_rate)
    overrides["train.effort"] = scale.effort * base_settings.train.effort
    overrides["train.metrics"] = init_settings.train.metrics

    if dataclasses.is_dataclass(base_settings.own) and init_settings.own:
        base_settings = dataclasses.replace(base_settings, own=init_settings.own)
    return override_settings(base_settings, overrides)
