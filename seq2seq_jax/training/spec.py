"""Resolves an experiment and the user's arguments into validated settings, before reading data."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from seq2seq_jax.config import Settings, format_setting, override_settings
from seq2seq_jax.data import groups
from seq2seq_jax.data.corpora import is_corpus_list, list_corpus_data
from seq2seq_jax.data.profile import DataProfile
from seq2seq_jax.data.readers.options import ColumnSpec, parse_columns
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.data.readers.shards import get_corpus_name
from seq2seq_jax.errors import UserError, build_choice_error
from seq2seq_jax.experiment import Experiment, ExperimentLike, find_experiment
from seq2seq_jax.input_limits import MAX_SEEDS
from seq2seq_jax.key_values import parse_key_values
from seq2seq_jax.metrics import rewards
from seq2seq_jax.models.capabilities import ModelCost
from seq2seq_jax.models.edit_transducer import EditHead
from seq2seq_jax.models.factory import build_placeholder_model, estimate_model_cost
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.pretrained.importer import load_pretrained_run
from seq2seq_jax.runs.base import BaseRun, RawSplit
from seq2seq_jax.tasks.registry import get_task
from seq2seq_jax.training import finetuning, settings_validation
from seq2seq_jax.user_code import bind_accepted_kwargs, call_user_function

# Values of settings by path, such as {"train.steps": 500}.
type Overrides = Mapping[str, Any]

SEED_LIMIT = 2**32  # Seeds are uint32.
SIDES = ("source", "target")
# A user who overrides one of these has chosen the architecture, so the experiment does not.
ARCHITECTURE_PATHS = frozenset(
    {
        "model.frontend",
        "model.encoder",
        "model.decoder",
        "model.attention",
        "model.head",
        "model.copy",
        "model.input_feeding",
        "model.pyramid",
        "model.bridge",
        "model.deep_output",
        "model.share_embeddings",
        "model.tie_output",
        "train.coverage",
        "decode.unknown",
        "data.target_tokens",
    }
)
# The members of an ensemble share one dataset, so they may differ only in these settings.
PER_MEMBER_PREFIXES = ("model.", "train.", "forcing.", "own.", "data.new_stems", "data.match_case")


class AutoConfig(NamedTuple):
    """What `Experiment.choose` and `Experiment.members` selected for the data.

    Attributes:
        overrides: The selected settings. For an ensemble, they are those of its first member.
        reason: A sentence about the selection, for the summary.
        member_overrides: The settings of each member of an ensemble, including its seed.
    """

    overrides: dict[str, Any]
    reason: str = ""
    member_overrides: tuple[dict[str, Any], ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainSpec:
    """Everything that determines a run, except its data.

    Attributes:
        name_parts: The names of the experiment and the training file, for the default workdir.
        experiment: The experiment, with any custom components and hooks.
        base_settings: The experiment's settings, adapted to `init_run` if there is one.
        overrides: The user's overrides.
        settings: `base_settings` with `overrides`. Automatic values are still None.
        model: The model that `settings` build, with placeholder vocabulary sizes.
        seeds: The seeds to train.
        ensemble_size: The number of members of a heterogeneous ensemble, or 0.
        init_run: The run to fine-tune.
    """

    name_parts: tuple[str, ...]
    experiment: Experiment
    base_settings: Settings
    overrides: Overrides
    settings: Settings
    model: Seq2Seq
    seeds: tuple[int, ...]
    ensemble_size: int
    init_run: BaseRun | None

    @classmethod
    def from_arguments(
        cls,
        experiment: ExperimentLike = None,
        *,
        train: RawSplit | None = None,
        settings: Overrides | None = None,
        seed: int | None = None,
        seeds: int | None = None,
        ensemble: int | None = None,
        joint: bool = False,
        teacher: PathLike | None = None,
        init_from: PathLike | None = None,
        tokens: Mapping[str, str] | str | None = None,
        columns: ColumnSpec | str | None = None,
    ) -> Self:
        """Validates these arguments of `train`, and loads any run to fine-tune."""
        experiment_names, loaded_experiment = find_experiment(experiment)
        name_parts = [*experiment_names, *_get_file_name_parts(train, joint)]
        if teacher and name_parts:
            name_parts.append("distilled")
        if experiment is None and train is None:
            raise UserError(
                "pass --experiment=NAME (such as reverse; the list subcommand shows all) or "
                "--train=FILE"
            )

        data_settings = loaded_experiment.data_settings if train is None else {}
        base_settings = override_settings(loaded_experiment.settings, data_settings)
        overrides = _collect_overrides(settings, seed, tokens, columns)
        if joint:
            has_groups = groups.is_pattern(train) or is_corpus_list(train)
            if not (has_groups or "group" in parse_columns(columns)):
                raise UserError(
                    "--joint requires groups: {} in the name of --train, --train=NAME=FILE for "
                    "each, or --columns=group:NAME"
                )
            overrides["data.joint"] = True
        run_settings = _apply_overrides(base_settings, overrides)

        init_run = None
        if init_from is not None:
            init_run = finetuning.load_or_import_run("--init_from", init_from, experiment)
        elif loaded_experiment.pretrained:
            init_run = load_pretrained_run(loaded_experiment.pretrained)
        if init_run:
            named_experiment = None if experiment is None else loaded_experiment
            base_settings = finetuning.derive_finetune_settings(
                init_run.metadata, named_experiment, base_settings, run_settings
            )
            run_settings = _apply_overrides(base_settings, overrides)
            finetuning.validate_same_architecture(run_settings, init_run)

        if loaded_experiment.generate and (train is not None or teacher):
            flag = "--train" if train is not None else "--teacher"
            raise UserError(
                f"Experiment.generate replaces every training pair, so those of {flag} would "
                f"never be trained on; remove {flag} or generate, or use augment"
            )
        run_settings, model = _build_validated_model(
            run_settings,
            loaded_experiment,
            is_feature_set_fixed=init_run is not None or "model.feature_set" in overrides,
        )
        _validate_finetune_settings(run_settings, loaded_experiment, init_run)
        _validate_run_counts(run_settings, seeds, ensemble, init_run)
        return cls(
            name_parts=tuple(name_parts),
            experiment=loaded_experiment,
            base_settings=base_settings,
            overrides=overrides,
            settings=run_settings,
            model=model,
            seeds=tuple(range(run_settings.seed, run_settings.seed + (seeds or 1))),
            ensemble_size=ensemble or 0,
            init_run=init_run,
        )

    @functools.cached_property
    def cost(self) -> ModelCost:
        return estimate_model_cost(self.model, self.settings.model)

    @functools.cached_property
    def unused_settings(self) -> dict[str, str]:
        """The user's overrides that have no effect, each with what it requires to have one."""
        requirements = settings_validation.find_unused_settings(
            self.settings,
            self.model,
            self.experiment.bind_custom_settings(self.settings.own),
            is_pretrained=bool(self.init_run and self.init_run.metadata.pretrained),
        )
        return {
            path: requirement
            for path, requirement in requirements.items()
            if self.overrides.get(path) is not None
        }

    def validate_settings_used(
        self, auto_config: AutoConfig, saved_settings: Settings | None
    ) -> None:
        """Raises `UserError` if the user changed a setting that no model would read.

        Args:
            auto_config: What the experiment selected for the data.
            saved_settings: The settings of the run that is resumed, if any.
        """
        specs = [self.create_member_spec(overrides) for overrides in auto_config.member_overrides]
        specs = specs or [self.apply_auto_overrides(auto_config.overrides)]
        requirements = {
            path: requirement
            for path, requirement in specs[0].unused_settings.items()
            if all(path in spec.unused_settings for spec in specs)
        }
        settings_validation.validate_unchanged(
            requirements, self.settings, saved_settings or self.base_settings
        )

    def choose_auto_overrides(self, profile: DataProfile | None) -> dict[str, Any]:
        """Returns what `Experiment.choose` selects for data with this `profile`.

        It selects nothing if the user has chosen the architecture, or if its selection would leave
        one of the user's overrides without effect.
        """
        selection = self._call_selection_hook(self.experiment.choose, profile) or {}
        auto_overrides = self._drop_user_overrides(selection)
        auto_spec = self.apply_auto_overrides(auto_overrides)
        if auto_spec.unused_settings.keys() - self.unused_settings.keys():
            return {}
        return auto_overrides

    def choose_member_overrides(self, profile: DataProfile | None) -> tuple[dict[str, Any], ...]:
        """Returns the overrides of each member of the ensemble, including its seed.

        Members cycle through `Experiment.members`, and each cycle flips `model.backwards`.
        """
        selections = self._call_selection_hook(self.experiment.members, profile)
        forward_variants = list(selections or [self.choose_auto_overrides(profile)])
        variants = list(forward_variants)
        for variant in forward_variants:
            is_backwards = variant.get("model.backwards", self.settings.model.backwards)
            variants.append({**variant, "model.backwards": not is_backwards})

        for path in sorted({path for variant in variants for path in variant}):
            values = {format_setting(variant.get(path)) for variant in variants}
            if len(values) > 1 and not path.startswith(PER_MEMBER_PREFIXES):
                raise UserError(f"--ensemble requires the same {path} in all of its members")

        seeds = range(self.settings.seed, self.settings.seed + self.ensemble_size)
        return tuple(
            self._drop_user_overrides(variant) | {"seed": seed % SEED_LIMIT}
            for seed, variant in zip(seeds, itertools.cycle(variants))
        )

    def create_member_spec(self, member_overrides: Overrides) -> Self:
        """Returns the spec of one member of the ensemble, as an ordinary run."""
        seed = member_overrides["seed"]
        spec = dataclasses.replace(
            self, ensemble_size=0, seeds=(seed,), overrides={**self.overrides, "seed": seed}
        )
        return spec.apply_auto_overrides(member_overrides)

    def apply_auto_overrides(self, auto_overrides: Overrides) -> Self:
        """Returns this spec with `auto_overrides`. The user's overrides take precedence."""
        if not auto_overrides:
            return self
        settings, model = _build_validated_model(
            _apply_overrides(override_settings(self.base_settings, auto_overrides), self.overrides),
            self.experiment,
            is_feature_set_fixed="model.feature_set" in self.overrides,
        )
        return dataclasses.replace(self, settings=settings, model=model)

    def release_init_variables(self) -> None:
        """Frees the variables of `init_run`, for a spec that is only inspected."""
        if self.init_run:
            for run in (self.init_run, *self.init_run.members):
                run.variables = None

    def get_default_workdir(self, suffix: str | None = None) -> Path:
        """Returns a path in runs/ that is named for the experiment, the data and the job's type."""
        if not self.name_parts:
            raise UserError("workdir is required if neither the experiment nor train has a name")
        name_parts = list(self.name_parts)
        if self.init_run:
            is_default_init = self.experiment.pretrained and self.init_run.metadata.is_imported
            if not is_default_init:
                name_parts.append("risk" if self.settings.risk.reward else "tuned")
        if len(self.seeds) > 1:
            name_parts.append("seeds")
        if self.ensemble_size:
            name_parts.append("ensemble")
        if suffix:
            name_parts.append(suffix)
        return Path("runs") / "_".join(name_parts)

    def _call_selection_hook[Selection](
        self, hook: Callable[..., Selection] | None, profile: DataProfile | None
    ) -> Selection | None:
        """Returns `hook(profile)`, or None if the architecture is already determined."""
        has_architecture = self.init_run or not ARCHITECTURE_PATHS.isdisjoint(self.overrides)
        if hook is None or profile is None or has_architecture:
            return None
        bound_hook = bind_accepted_kwargs(hook, own=self.settings.own)
        selection: Selection = call_user_function(bound_hook, profile)
        return selection

    def _drop_user_overrides(self, auto_overrides: Overrides) -> dict[str, Any]:
        user_paths = set(self.overrides)
        if "train.effort" in user_paths:  # It has an effect only if train.steps is automatic.
            user_paths.add("train.steps")
        return {path: value for path, value in auto_overrides.items() if path not in user_paths}


def _get_file_name_parts(raw_split: RawSplit | None, joint: bool) -> list[str]:
    """Returns the stem of the training file, or nothing if the data is not a file."""
    if is_corpus_list(raw_split):
        paths = [
            data for data in list_corpus_data(raw_split) if isinstance(data, str | os.PathLike)
        ]
        return [*map(get_corpus_name, paths[:1]), "mixed"] if paths else []
    if not isinstance(raw_split, str | os.PathLike):
        return []
    if groups.is_pattern(raw_split) and not joint:
        raise UserError(
            f"--train={raw_split} names several groups; pass --joint for one model or, for one "
            "model per group, remove --sweep and --folds (in Python, call train_groups)"
        )
    return [get_corpus_name(groups.fill_pattern(raw_split, "joint"))]


def _collect_overrides(
    settings: Overrides | None,
    seed: int | None,
    tokens: Mapping[str, str] | str | None,
    columns: ColumnSpec | str | None,
) -> dict[str, Any]:
    """Returns the overrides of `--set`, with those that other flags imply."""
    token_items = tokens.split(",") if isinstance(tokens, str) else tokens
    unit_by_side = parse_key_values("--tokens", token_items, ":")
    explicit_overrides = parse_key_values("settings", settings, "=")
    has_features = "features" in parse_columns(columns)

    overrides: dict[str, Any] = {}
    for side, unit in unit_by_side.items():
        if side not in SIDES:
            raise build_choice_error("side in --tokens", side, SIDES)
        overrides[f"data.{side}_tokens"] = unit
    if seed is not None:
        overrides["seed"] = seed
    if has_features:
        overrides["data.features"] = True
    duplicate_paths = overrides.keys() & explicit_overrides.keys()
    if duplicate_paths:
        raise UserError(f"{min(duplicate_paths)} is given twice, by its own flag and by --set")

    # Clear the experiment's value of an alternative setting, which would take precedence.
    if "train.epochs" in explicit_overrides:
        overrides["train.steps"] = None
    if "train.batch_size" in explicit_overrides:
        overrides["train.batch_tokens"] = None
    return overrides | explicit_overrides


def _apply_overrides(base_settings: Settings, overrides: Overrides) -> Settings:
    settings = override_settings(base_settings, overrides)
    if settings.data.target_tokens == base_settings.data.target_tokens:
        return settings
    # The experiment's n-gram size is for its own tokens: banning repeated bigrams suits words, but
    # would corrupt an output of characters.
    return override_settings(settings, {"decode.no_repeat": overrides.get("decode.no_repeat", 0)})


def _build_validated_model(
    settings: Settings, experiment: Experiment, is_feature_set_fixed: bool
) -> tuple[Settings, Seq2Seq]:
    """Returns `settings`, with any that the components require, and their placeholder model.

    Args:
        settings: The experiment's settings, with the user's overrides.
        experiment: Supplies any custom components.
        is_feature_set_fixed: Whether the user, or the run to fine-tune, set `model.feature_set`.
    """
    factories = experiment.bind_custom_settings(settings.own).parts
    model = build_placeholder_model(settings.model, factories)
    is_custom_edit_head = isinstance(model.head, EditHead) and settings.model.head != "edit"
    if is_custom_edit_head and not is_feature_set_fixed:
        settings = override_settings(settings, {"model.feature_set": True})
        model = build_placeholder_model(settings.model, factories)
    settings_validation.validate_compatibility(settings, model, experiment)
    return settings, model


def _validate_finetune_settings(
    settings: Settings, experiment: Experiment, init_run: BaseRun | None
) -> None:
    """Raises `UserError` for an unknown reward, or for minimum risk or LoRA from scratch."""
    reward = settings.risk.reward
    if reward:
        rewards.get_reward(reward, list, experiment.rewards)
    if init_run:
        return
    if reward:
        raise UserError(f"risk.reward={reward} requires --init_from=RUN, a run to fine-tune")
    if settings.model.adapters:
        raise UserError(
            f"model.adapters={settings.model.adapters} requires --init_from=RUN, a run to fine-tune"
        )


def _validate_run_counts(
    settings: Settings, seed_count: int | None, ensemble_size: int | None, init_run: BaseRun | None
) -> None:
    """Raises `UserError` unless `--seeds` and `--ensemble` are valid."""
    if seed_count is not None and not 1 <= seed_count <= min(MAX_SEEDS, SEED_LIMIT - settings.seed):
        raise UserError(
            f"--seeds={seed_count} must be from 1 to {MAX_SEEDS}, with every seed below 2**32"
        )
    if ensemble_size is None:
        return
    if not 2 <= ensemble_size <= MAX_SEEDS:
        raise UserError(f"--ensemble={ensemble_size} must be from 2 to {MAX_SEEDS}")
    if seed_count or init_run:
        raise UserError("--ensemble cannot be combined with --seeds or --init_from")
    if settings.train.tensor_parallel > 1:
        raise UserError("--ensemble cannot be combined with train.tensor_parallel; use --seeds")
    if not get_task(settings).create_ensemble:
        raise UserError("--ensemble requires examples that are pairs; use --seeds")
