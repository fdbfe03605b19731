"""`Experiment`, which bundles settings, default data and custom code, and its lookup by name."""

import dataclasses
import hashlib
import importlib.util
import os
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from seq2seq_jax.config import Settings
from seq2seq_jax.data import cache, downloads
from seq2seq_jax.data.readers.options import ROLE_NAMES
from seq2seq_jax.data.splits import Splits
from seq2seq_jax.errors import UserError, build_choice_error, require
from seq2seq_jax.presets import edits_for, members_for
from seq2seq_jax.user_code import bind_accepted_kwargs, build_user_code_error, call_user_function

# A wheel has the bundled experiments inside the package, and a checkout has them beside it.
_WHEEL_DIRECTORY = Path(__file__).parent / "experiments"
_CHECKOUT_DIRECTORY = Path(__file__).parents[1] / "experiments"
EXPERIMENTS_DIRECTORY = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else _CHECKOUT_DIRECTORY

GENERATED_EXAMPLE_COUNT = 10_000
LOSS_AVERAGES = ("token", "example")
_SYNTHETIC_DATA_CACHE = "made"  # Saved splits have paths with this name.
# `choose` and `members` are absent: they are bound when they are called.
_FUNCTION_FIELDS = (
    *("data", "parts", "rewards", "optimizer"),
    *("metrics", "augment", "generate", "callbacks", "loss"),
)


@dataclasses.dataclass(frozen=True)
class DataContext:
    """The argument of an experiment's `data` function.

    Attributes:
        random: A generator seeded by `data.seed`.
        data_dir: The directory of public datasets, or None for the default.
    """

    random: random.Random
    data_dir: str | os.PathLike[str] | None = None

    def fetch(self, name: str) -> Path:
        """Returns the path of the public data file `name`, and downloads it if it is missing."""
        return downloads.fetch(name, self.data_dir)

    def save(self, name: str, content: bytes | Mapping[str, bytes]) -> str:
        """Writes a synthetic source to the cache, and returns its path.

        The path includes a hash of the content, so no other source is overwritten.

        Args:
            name: The last component of the path.
            content: The bytes of a file or, for a directory, of each file by its name.
        """
        if isinstance(content, Mapping):
            files = {f"{name}/{file_name}": data for file_name, data in content.items()}
        else:
            files = {name: content}
        digest = hashlib.sha256(msgspec.msgpack.encode(files)).hexdigest()[:20]
        directory = cache.get_directory(_SYNTHETIC_DATA_CACHE) / digest
        for relative_path, data in files.items():
            path = directory / relative_path
            if not path.is_file() or path.stat().st_size != len(data):
                cache.write_file(_SYNTHETIC_DATA_CACHE, f"{digest}/{relative_path}", data)
        return str(directory / name)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """Settings, default data and custom code. An experiment file's `get_experiment` returns one.

    Any of its functions that has a parameter named `own` receives `settings.own`. A run directory
    stores the names of these functions, and never their code.

    Attributes:
        settings: The settings, before any overrides.
        data: `f(context)` returns the default `Splits`. Without it or `generate`, `--train` is
            required.
        summary: One line for the `list` subcommand.
        variants: Related experiments, which `NAME:VARIANT` selects.
        parts: Custom components as `{component_type: {name: factory}}`, which the model settings
            select by name.
        data_settings: Overrides, by path, that suit only the default data. `--train` drops them.
        rewards: Reward functions `f(output, reference)`, by the name that `risk.reward` selects.
            One with a parameter named `source` also receives that.
        optimizer: `f(settings, rate)` returns the complete optax transformation. `rate` is the
            learning rate schedule.
        metrics: Functions `f(outputs, references)`, by the name that `train.metrics` selects.
            Higher is better, unless the function is wrapped in `lower_is_better`.
        augment: `f(pair, random)` returns the pair to train on instead, again in each epoch. Like
            `generate`, it may declare `epoch`, from 0, and `step`, at which that epoch starts.
        generate: `f(random)` returns a synthetic pair, so that each epoch has new ones. It replaces
            all training pairs, so it cannot be combined with `--train` or `--teacher`.
        callbacks: Functions `f(row)`, called with each row of metrics.jsonl. One with a parameter
            named `settings` or `workdir` also receives that of the run.
        choose: `f(profile)` returns overrides, by path, that suit data with that `DataProfile`.
            It is not called if the user selects an architecture or a run to fine-tune, and the
            user's other overrides take precedence.
        members: `f(profile)` returns such overrides for each member of an `--ensemble`, in place
            of those of `choose`. A list that is too short repeats, with the direction reversed.
        pretrained: A checkpoint to start from, as `import_run` takes it, unless `init_from` is
            given. Its architecture and tokenizer are kept, and so are its other settings, except
            those in which `settings` differs from the defaults.
        loss: `f(model, variables, batch, key)` returns the mean training loss and a dict of scalar
            metrics to log. It may declare `step`, `epoch`, `initial_variables` (those of step 0)
            and `reward`, a function from sampled token ids to their `risk.reward`.
        loss_average: Whether `loss` and its metrics are means over the batch's target tokens
            (`"token"`) or its examples (`"example"`). Microbatches are weighted by that count.
        columns: Further columns of the train split, for `loss`, as `{name: str or float}`. In
            `batch.columns`, a `str` column is tokenized and padded as the target is.

    Example:
        `Experiment(augment=lambda pair, random: (pair[0].lower(), pair[1]), callbacks=[print])`
    """

    settings: Settings = dataclasses.field(default_factory=Settings)
    data: Callable[..., Splits] | None = None
    summary: str = ""
    variants: Mapping[str, Experiment] = dataclasses.field(default_factory=dict)
    parts: Mapping[str, Mapping[str, Callable[..., Any]]] = dataclasses.field(default_factory=dict)
    data_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    rewards: Mapping[str, Callable[..., float]] = dataclasses.field(default_factory=dict)
    optimizer: Callable[..., Any] | None = None
    metrics: Mapping[str, Callable[..., float]] = dataclasses.field(default_factory=dict)
    augment: Callable[..., Any] | None = None
    generate: Callable[..., Any] | None = None
    callbacks: Sequence[Callable[..., Any]] = ()
    choose: Callable[..., Mapping[str, Any]] | None = None
    members: Callable[..., Sequence[Mapping[str, Any]]] | None = None
    pretrained: str = ""
    loss: Callable[..., Any] | None = None
    loss_average: Literal["token", "example"] = "token"
    columns: Mapping[str, type] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.loss_average not in LOSS_AVERAGES:
            raise build_choice_error("loss_average", str(self.loss_average), LOSS_AVERAGES)
        require(self.loss or self.loss_average == "token", "Experiment.loss_average", "a loss")
        require(self.loss or not self.columns, "Experiment.columns", "a loss that reads them")
        if not isinstance(self.columns, Mapping) or any(
            name in ROLE_NAMES or column_type not in (str, float)
            for name, column_type in self.columns.items()
        ):
            raise UserError(
                f"Experiment.columns must map names other than {', '.join(ROLE_NAMES)} to str or "
                f"float, but is {self.columns!r}"
            )

    def __repr__(self) -> str:
        """Shows the fields that are set, except `variants`, which can be very long."""
        shown_fields = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)
            if field.name != "variants" and getattr(self, field.name)
            if field.name != "loss_average" or self.loss
        ]
        return f"Experiment({', '.join(shown_fields)})"

    def bind_custom_settings(self, custom_settings: object) -> Experiment:
        """Returns a copy in which every parameter named `own` is bound to `custom_settings`."""

        def bind(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {name: bind(item) for name, item in value.items()}
            if isinstance(value, list | tuple):
                return [bind(item) for item in value]
            return bind_accepted_kwargs(value, own=custom_settings) if value else value

        bound_fields = {name: bind(getattr(self, name)) for name in _FUNCTION_FIELDS}
        return dataclasses.replace(self, **bound_fields)

    def load_default_data(
        self, seed: int, data_dir: str | os.PathLike[str] | None = None
    ) -> Splits:
        """Returns the splits of `data` or, without it, one epoch of pairs from `generate`.

        Args:
            seed: The value of `data.seed`.
            data_dir: The directory of public datasets, or None for the default.
        """
        context = DataContext(random=random.Random(seed), data_dir=data_dir)
        if self.data:
            splits = call_user_function(self.data, context)
        elif self.generate:
            generate = bind_accepted_kwargs(self.generate, epoch=0, step=0)
            pairs = [
                call_user_function(generate, context.random) for _ in range(GENERATED_EXAMPLE_COUNT)
            ]
            splits = Splits(pairs)
        else:
            raise UserError("this experiment has no data of its own; pass --train=FILE")
        if not isinstance(splits, Splits):
            raise UserError(
                f"an experiment's data must be a seq2seq_jax.Splits, not a {type(splits).__name__}"
            )
        return splits


# For `--train` without `--experiment`. An edit transducer suits only monotonic alignments.
DEFAULT_EXPERIMENT = Experiment(
    choose=lambda profile: edits_for(profile) if profile.in_order else {},
    members=lambda profile: members_for(profile) if profile.in_order else [],
)
ExperimentLike = Experiment | str | os.PathLike[str] | None


def list_experiments() -> list[str]:
    """Returns the names of the bundled experiments."""
    return sorted(path.stem for path in EXPERIMENTS_DIRECTORY.glob("*.py"))


def find_experiment(choice: ExperimentLike) -> tuple[list[str], Experiment]:
    """Resolves `NAME`, `NAME:VARIANT` or the path of an experiment file.

    Returns:
        The name and any variant, for the default workdir, and the experiment. The list is empty
        if `choice` is None or already an `Experiment`.
    """
    if choice is None:
        return [], DEFAULT_EXPERIMENT
    if isinstance(choice, Experiment):
        return [], choice

    name = os.fspath(choice)
    variant = ""
    if ":" in name and not name.endswith(".py"):
        name, variant = name.rsplit(":", maxsplit=1)
    if name.endswith(".py"):
        path = Path(name).expanduser()
    elif name in list_experiments():
        path = EXPERIMENTS_DIRECTORY / f"{name}.py"
    else:
        raise build_choice_error("experiment", name, list_experiments())

    experiment = _load_experiment_file(path)
    if not variant:
        return [path.stem], experiment
    if not experiment.variants:
        raise UserError(f"the experiment {name!r} has no variants")
    if variant not in experiment.variants:
        raise build_choice_error(f"variant of {name}", variant, experiment.variants)
    return [path.stem, variant], experiment.variants[variant]


def _load_experiment_file(path: Path) -> Experiment:
    if not path.is_file():
        raise UserError(f"no experiment file {path}")
    spec = importlib.util.spec_from_file_location(f"seq2seq_experiment_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    # Dataclasses, and therefore Flax modules, look up their defining module by name.
    sys.modules[spec.name] = module
    try:
        spec.loader.exec_module(module)
        experiment = module.get_experiment() if hasattr(module, "get_experiment") else None
    except Exception as error:
        raise build_user_code_error(error, spec.origin) from error
    if not isinstance(experiment, Experiment):
        raise UserError(f"{path} must define get_experiment(), returning a seq2seq_jax.Experiment")
    return experiment
