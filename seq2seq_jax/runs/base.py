"""`BaseRun`: a model with its variables and its run directory, whatever its task."""

import abc
import copy
import dataclasses
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import flax.errors
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from seq2seq_jax.array_types import Params, Variables
from seq2seq_jax.data.batching import (
    MAX_POSITIONS,
    Batch,
    BatchConfig,
    BatchSource,
    InferenceLimits,
)
from seq2seq_jax.data.sequences import Padded
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import Experiment
from seq2seq_jax.log import pluralize
from seq2seq_jax.metrics.example_results import ExampleResults
from seq2seq_jax.metrics.summary import format_metric
from seq2seq_jax.models import factory
from seq2seq_jax.models.base import cast_floats
from seq2seq_jax.models.ensemble import Ensemble
from seq2seq_jax.models.scan import drop_sown_collections
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.ops import xla_options
from seq2seq_jax.runs import fingerprint, memory, staging
from seq2seq_jax.runs.checkpoints import CheckpointManager
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.inference import Inference
from seq2seq_jax.runs.metadata import (
    HELD_OUT_SPLITS,
    RunMetadata,
    find_split_file,
    read_training_hashes,
    write_metadata,
)
from seq2seq_jax.runs.results import INITIAL_WEIGHTS, Results, read_results, write_results

# A split as the user gives it: a path, a table, or examples in memory.
type RawSplit = str | os.PathLike[str] | Iterable[Any]
# A split after `BaseRun.read_split`. Its type depends on the task.
type Split = Any

# From this output size on, decoding steps cost more than compiling continuous batching does.
_MIN_CONTINUOUS_BATCHING_OUTPUTS = 2_000
# The memory of one inference batch at a CPU's limits: mostly its logits and attention scores.
_MIN_BATCH_BYTES = 2**30
_MAX_CAPACITY_UNITS = 8  # A batch waits for its longest output, so its size is bounded.


class BaseRun(abc.ABC):
    """The base class of `Run` and `Forecaster`.

    Args:
        directory: Where the run is saved.
        metadata: Its settings, and what was fitted to its data.
        experiment: The user's code, as far as it is available.
        model: The model of one seed.
        dummy_source: A source with the model's dtype and feature axes, for initialization.

    Attributes:
        settings: Every setting, as resolved.
        model: A plain Flax module; with several seeds, their `Ensemble`.
        variables: What `model.apply` takes: the parameters as "params", and any other collections.
        members: The run of each seed or ensemble member, if there are several.
        results: The content of results.json.
    """

    def __init__(
        self,
        directory: RunDirectory,
        metadata: RunMetadata,
        experiment: Experiment,
        model: Seq2Seq,
        dummy_source: Padded,
    ) -> None:
        self.directory = directory
        self.metadata = metadata
        self.settings = metadata.settings
        self.experiment = experiment
        self._member_model = model
        self._dummy_source = dummy_source
        model = factory.apply_precision(model, self.settings)
        self.model = Ensemble(model) if metadata.seeds else model
        self.cost = factory.estimate_model_cost(model, self.settings.model)
        # A custom component may compute in float32, whatever the precision of the rest.
        matrix_dtype = None if metadata.own_parts else model.dtype
        self.inference = Inference(self.model, self._choose_inference_limits(), matrix_dtype)
        self.members: Sequence[Self] = ()
        self.variables: Any = None  # `Variables`, once they are restored or trained.
        self.results: Results = {}

    def _choose_inference_limits(self) -> InferenceLimits:
        metadata = self.metadata
        is_cpu = jax.default_backend() == "cpu"
        output_size = self._member_model.head.outputs * max(len(metadata.seeds), 1)
        # CPU devices share the cores, and each would need its own copy of a large model.
        device_count = 1 if self.cost.is_large and is_cpu else len(xla_options.get_devices())
        # Continuous batching needs a queue of token ids, which is small, and batch-first decoder
        # constants, which only a single model of built-in components is known to have.
        has_token_source = self._dummy_source.values.dtype.kind == "i"
        supports_queue = has_token_source and not (metadata.seeds or metadata.own_parts)
        is_queue_faster = is_cpu and output_size >= _MIN_CONTINUOUS_BATCHING_OUTPUTS
        output_limit = metadata.output_limit
        return InferenceLimits(
            has_quadratic_memory=self.cost.has_self_attention,
            output_size=output_size,
            device_count=device_count,
            max_train_lengths=(output_limit.longest_source, output_limit.longest_target),
            is_large_model=self.cost.is_large,
            use_continuous_batching=supports_queue and is_queue_faster,
            capacity=1 if is_cpu else device_count * self._count_capacity_units(),
        )

    def _count_capacity_units(self) -> int:
        """Returns how many of a CPU's largest batches fit on one accelerator, as a power of two."""
        settings = self.settings.model
        # The KV cache of such a batch, in float32 keys and values, and its reordered copy.
        cache_bytes = 2 * 2 * 4 * MAX_POSITIONS * settings.hidden * settings.decoder_layers
        batch_bytes = max(cache_bytes * max(len(self.metadata.seeds), 1), _MIN_BATCH_BYTES)
        # Most of the memory is left for the training state, which stays there during evaluation.
        unit_count = min(memory.get_device_memory_limit() / 4 / batch_bytes, _MAX_CAPACITY_UNITS)
        return 1 << max(int(unit_count).bit_length() - 1, 0)

    def __repr__(self) -> str:
        details = [repr(self.directory.name), pluralize(self._count_parameters(), "weight")]
        if self.members:
            details.append(
                pluralize(len(self.members), "seed" if self.metadata.seeds else "member")
            )
        metric = self.metadata.metrics[0]
        if metric in self.results:
            value = format_metric(metric, self.results[metric])
            details.append(f"{self.results['split']} {metric} {value}")
        return f"<{type(self).__name__} {', '.join(details)}>"

    @property
    def weights(self) -> Params:
        """The model's parameters: `variables["params"]`."""
        return self.variables["params"]

    @weights.setter
    def weights(self, params: Params) -> None:
        self.variables = {**self.variables, "params": params}

    @property
    def checkpoint_label(self) -> str:
        """A phrase for messages that says which weights `results` describes."""
        return "the ensemble" if self.members else f"step {self.results['best_step']}"

    def copy_with(self, directory: RunDirectory, metadata: RunMetadata) -> Self:
        """Returns a shallow copy for another directory, which shares the compiled programs."""
        run = copy.copy(self)
        run.directory = directory
        run.metadata = metadata
        run.settings = metadata.settings
        return run

    def move_to(self, directory: RunDirectory) -> None:
        """Points this run and its members at `directory`, into which their files were committed."""
        self.directory = directory
        for member in self.members:
            member.move_to(directory.get_subdirectory(member.directory.location.name))

    # Variables.

    def init_variables(self, key: PRNGKeyArray) -> Variables:
        """Returns newly initialized variables for one seed."""
        model = self._member_model
        target = model.head.first(1)[:, None]
        target_mask = np.ones((1, 1), bool)
        # A custom component may create variables that only training reads.
        train = bool(self.metadata.own_parts)
        variables = drop_sown_collections(
            model.init(key, *self._dummy_source, target, target_mask, train=train, method="loss")
        )
        if self.settings.model.dtype == "float64":
            return cast_floats(variables, "float64")
        return variables

    def get_variable_shapes(self) -> Variables:
        """Returns the shapes of one seed's variables, without compiling or allocating anything."""
        return jax.eval_shape(lambda: self.init_variables(jax.random.key(0)))

    def set_variables(self, variables_per_member: Sequence[Variables]) -> None:
        """Puts the variables of each member or, if there are none, of this run on the device."""
        runs: Sequence[BaseRun] = self.members or (self,)
        for run, variables in zip(runs, variables_per_member, strict=True):
            run.variables = jax.device_put(variables)
        if self.members:
            stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *variables_per_member)
            self.variables = jax.device_put(stacked)

    def restore_best_checkpoint(self) -> None:
        """Sets the variables to those of the best checkpoint, or of each member's."""
        runs: Sequence[BaseRun] = self.members or (self,)
        managers = [CheckpointManager(run.directory) for run in runs]
        template = self.get_variable_shapes()
        size = len(managers) * memory.count_bytes(template)
        memory.validate_free_memory(
            f"the run in {self.directory}", host_bytes=size, device_bytes=size
        )
        self.set_variables([manager.restore_best_variables(template) for manager in managers])

    def compute_code_fingerprint(self, include_training: bool) -> fingerprint.CodeFingerprint:
        """Returns the fingerprint of the model: see `fingerprint.compute_model_fingerprint`."""
        try:
            return fingerprint.compute_model_fingerprint(
                self._member_model,
                self._dummy_source,
                self.inference.limits.max_train_lengths,
                include_training,
            )
        except flax.errors.InvalidRngError as error:
            message, _, _ = str(error).partition(" (http")  # Drops Flax's documentation link.
            raise UserError(
                f"{message}, but a component may draw random numbers only in training"
            ) from None

    def _count_parameters(self) -> int:
        if not self.variables:
            return 0
        return sum(array.size for array in jax.tree.leaves(self.weights))

    # What each task implements.

    @abc.abstractmethod
    def read_split(self, raw_split: RawSplit, **layout: Any) -> Split:
        """Reads a file, or data in memory, into the form of the task's `Dataset.held_out`."""

    @abc.abstractmethod
    def evaluate_dev(self, split: Split) -> dict[str, float]:
        """Returns the loss and the metrics that compare checkpoints. Greedy search is enough."""

    @abc.abstractmethod
    def evaluate_test(
        self, split: Split, dev: Split, lookup_examples: Sequence[Any]
    ) -> tuple[Results, ExampleResults]:
        """Calibrates the run on `dev`, and returns the results for `split` and for each example.

        If calibration evaluated `dev` with the run's own search, the results have that as "dev".
        """

    @abc.abstractmethod
    def evaluate_file(self, file: RawSplit, **options: Any) -> tuple[Results, ExampleResults]:
        """Reads, validates and evaluates `file`. The options are the flags of `evaluate`."""

    @abc.abstractmethod
    def make_training_batches(
        self, split: Split, batch_config: BatchConfig
    ) -> tuple[int, BatchSource]:
        """Returns the number of examples in `split`, and its training batches."""

    def precompile_dev_evaluation(self, variables: Variables, split: Split) -> None:  # noqa: B027
        """Compiles the programs that `evaluate_dev` will call. By default it does nothing."""

    def count_distinct_sources(self, split: Split) -> int:
        """Returns the number of distinct sources in `split`, or 0 if the task has no sources."""
        return 0

    # Evaluation.

    def evaluate_without_lookup(self, split: Split, dev: Split) -> dict[str, float]:
        """Returns the metrics of `split` for the current variables, with no lookup table."""
        results, _ = self.evaluate_test(split, dev, ())
        names = [*self.metadata.metrics, "loss"]
        for baseline_metrics in results.get("baselines", {}).values():
            names += baseline_metrics
        return {name: results[name] for name in names if name in results}

    def evaluate_and_save(
        self,
        held_out: Mapping[str, Split],
        lookup_examples: Sequence[Any] = (),
        initial_results: Mapping[str, float] | None = None,
        **extra_results: Any,
    ) -> ExampleResults:
        """Evaluates the test split, or else dev, and writes the results to the run directory.

        Args:
            held_out: Dev and any test split, by name.
            lookup_examples: The training examples that the run may look up.
            initial_results: The metrics of the weights that fine-tuning started from.
            **extra_results: Further entries of results.json.
        """
        split_name = "test" if "test" in held_out else "dev"
        dev = held_out["dev"]
        results, example_results = self.evaluate_test(held_out[split_name], dev, lookup_examples)
        # The dev metrics from training used greedy search, so those of the run's own replace them.
        if "dev" in results and not extra_results.get("seeds"):
            extra_results["dev"] = results["dev"]
        if "dev" not in extra_results:
            extra_results["dev"] = self.evaluate_dev(dev)
        if initial_results:
            baselines = results.get("baselines", {})
            extra_results["baselines"] = baselines | {INITIAL_WEIGHTS: initial_results}
        extra_results["parameters"] = self._count_parameters()
        all_results = {"split": split_name, **results, **extra_results}
        write_results(self.directory, all_results, example_results)
        self.results = read_results(self.directory)
        return example_results

    # Custom training loops.

    def batches(
        self, examples: RawSplit, size: int = 32, epochs: float = 1, seed: int = 0, **layout: Any
    ) -> Iterator[Batch]:
        """Returns the trainer's batches for a custom loop: shuffled, and padded to a few shapes.

        Args:
            examples: A file, or anything else that `train` accepts as a split.
            size: The maximum batch size.
            epochs: The number of epochs, which may be fractional.
            seed: The seed of the shuffle.
            **layout: How to read a table: `columns`, `header` and `encoding`.

        Returns:
            An iterator of batches whose `source` and `target` each unpack as `values, mask`. A row
            that only pads a batch has a mask that is all false.

        Raises:
            UserError: `size` or `epochs` is not positive, or `examples` cannot be read.
        """
        if size < 1:
            raise UserError(f"size={size} must be at least 1")
        if epochs <= 0:
            raise UserError(f"epochs={epochs} must be greater than 0")
        batch_config = BatchConfig(
            batch_size=size,
            batch_tokens=None,
            accumulation_steps=1,
            max_buckets=self.settings.train.max_buckets,
            total_steps=self.settings.train.horizon or 1,
            data_seed=seed,
            seed=seed,
        )
        split = self.read_split(examples, **layout)
        example_count, batch_source = self.make_training_batches(split, batch_config)
        steps = epochs * example_count / batch_source.get_examples_per_step(exact=True)
        step_count = math.ceil(round(steps, 6))  # Rounding errors must not add a step.
        batches = (
            group.get_batch(index)
            for group in batch_source.iterate_groups(0)
            for index in range(group.start, group.stop)
        )
        return itertools.islice(batches, step_count)

    def save(
        self, workdir: str | os.PathLike[str], variables: Variables | Params | None = None
    ) -> Self:
        """Saves modified weights as a new run, which every subcommand and `init_from` can use.

        The new run is evaluated at once, if this run's directory holds its dev and test splits.

        Args:
            workdir: A new or empty directory.
            variables: A pytree shaped like `run.variables` or like `run.weights`. By default, the
                run's current variables.

        Returns:
            The new run.

        Raises:
            UserError: `workdir` is in use, this run is an ensemble, or `variables` has other
                shapes or non-finite values.
        """
        if variables is None:
            variables = self.variables
        if "params" not in variables:
            variables = {**self.variables, "params": variables}
        directory = RunDirectory(workdir)
        directory.validate_workdir()
        with directory.lock():
            if directory.has_checkpoint():
                raise UserError(f"{directory} already holds a run; save into a new directory")
            with staging.replace_run(directory) as pending:
                self._validate_saved_variables(variables)
                run = self._write_copy(pending, variables)
                run._evaluate_saved_splits()
        run.move_to(directory)
        return run

    def _validate_saved_variables(self, variables: Variables) -> None:
        if self.members:
            raise UserError("an ensemble has no weights of its own; save each of its members")
        if jax.tree.map(np.shape, variables) != jax.tree.map(np.shape, self.variables):
            raise UserError("variables must have the same names and shapes as run.variables")
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(variables)):
            raise UserError("variables has values that are not finite")

    def _write_copy(self, directory: RunDirectory, variables: Variables) -> Self:
        """Writes this run's metadata and splits with `variables`, and returns the new run."""
        metadata = dataclasses.replace(self.metadata, edited=True, changes=(), files={})
        run = self.copy_with(directory, metadata)
        run.results = {}
        variables = jax.tree.map(
            lambda array, original: np.asarray(array, original.dtype), variables, self.variables
        )
        run.set_variables([variables])
        split_files = [find_split_file(self.directory, name) for name in HELD_OUT_SPLITS]
        splits = {file.name: file.read_bytes().decode() for file in split_files if file}
        write_metadata(directory, metadata, splits, read_training_hashes(self.directory))
        CheckpointManager(directory).save(step=0, progress={}, variables=run.variables)
        return run

    def _evaluate_saved_splits(self) -> None:
        """Writes the results of an untrained copy, if its directory has every held-out split."""
        names = self.metadata.data.keys() - {"train"}
        files = {name: find_split_file(self.directory, name) for name in names}
        if files and all(files.values()):
            held_out = {name: self.read_split(file) for name, file in files.items() if file}
            self.evaluate_and_save(held_out, steps=0, best_step=0)
