"""Trains one run directory: it connects a task's dataset and model to a `Trainer` for each seed."""

import contextlib
import copy
import dataclasses
import functools
import os
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from seq2seq_jax.array_types import PyTree, Variables
from seq2seq_jax.config import Settings, TrainSettings, override_settings, restore_custom_settings
from seq2seq_jax.data.batching import Batch, BatchConfig, BatchSource
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.log import log, mute_logs
from seq2seq_jax.metrics import custom
from seq2seq_jax.metrics.example_results import ExampleResults
from seq2seq_jax.models.capabilities import ModelCost
from seq2seq_jax.models.factory import get_custom_components
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.ops import xla_options
from seq2seq_jax.runs import fingerprint, migrations, staging
from seq2seq_jax.runs.base import BaseRun, Split
from seq2seq_jax.runs.checkpoints import CheckpointManager
from seq2seq_jax.runs.directory import PENDING_DIRECTORY, RunDirectory
from seq2seq_jax.runs.metadata import RunMetadata, write_metadata
from seq2seq_jax.runs.results import delete_results
from seq2seq_jax.tasks.base import Dataset, count_steps_per_epoch
from seq2seq_jax.tasks.registry import create_ensemble_run, create_untrained_run, read_task_metadata
from seq2seq_jax.training import custom_loss, final_evaluation, losses, multihost, optimizer, resume
from seq2seq_jax.training.defaults import resolve_packing, resolve_settings
from seq2seq_jax.training.finetuning import select_warm_starts
from seq2seq_jax.training.metric_writers import RunMetricWriter
from seq2seq_jax.training.resume import Continuation, Destination
from seq2seq_jax.training.settings_validation import find_packing_conflict
from seq2seq_jax.training.sharding import detect_hardware, validate_tensor_parallel
from seq2seq_jax.training.spec import AutoConfig, TrainSpec
from seq2seq_jax.training.train_step import TrainStep
from seq2seq_jax.training.trainer import Trainer, TrainerConfig, train_seeds
from seq2seq_jax.training.workers import run_concurrently
from seq2seq_jax.user_code import call_user_function

# A smaller dev split may be predicted perfectly by chance, which must not stop training.
MIN_PERFECT_DEV_SOURCES = 300
# The hooks of `Experiment` that a run cannot be resumed without.
TRAINING_HOOKS = ("optimizer", "augment", "generate", "loss")
FINGERPRINT_BATCH_SIZE = 4
# A custom optimizer is fingerprinted with these settings, since resuming may change the real ones.
FINGERPRINT_LEARNING_RATE = 0.01
FINGERPRINT_OVERRIDES = {
    "train.learning_rate": FINGERPRINT_LEARNING_RATE,
    "train.steps": 1_000,
    "train.horizon": 1_000,
    "train.warmup": 0,
    "train.weight_decay": 0.1,
}


class Job:
    """The training of one run directory. The constructor validates, and writes nothing.

    Args:
        spec: What to train.
        auto_config: What the experiment selected for the data.
        dataset: The data. The constructor prepares it for the model.
        directory: The run directory.
        user_split_names: The splits that the user passed, which need not be saved with the run.

    Attributes:
        untrained_run: The run that the command requests, as if `directory` were empty.
    """

    def __init__(
        self,
        spec: TrainSpec,
        auto_config: AutoConfig,
        dataset: Dataset,
        directory: RunDirectory,
        user_split_names: Collection[str],
    ) -> None:
        self.dataset = dataset
        self.directory = directory
        self.user_split_names = user_split_names
        self.member_specs = [
            spec.create_member_spec(overrides) for overrides in auto_config.member_overrides
        ]
        self.warm_starts = select_warm_starts(spec.init_run, spec.seeds)

        spec = spec.apply_auto_overrides(auto_config.overrides)
        dataset.prepare(spec.settings, spec.model)
        spec = _override_spec(spec, {"train.metrics": dataset.metrics})
        metadata = _create_metadata(spec, auto_config, dataset, self.warm_starts[0])
        run = create_untrained_run(directory, metadata, spec.experiment)

        settings = migrations.migrate_freeze_paths(metadata.settings, run.get_variable_shapes)
        if settings.train.freeze != metadata.settings.train.freeze:
            spec = _override_spec(spec, {"train.freeze": settings.train.freeze})
            metadata = dataclasses.replace(metadata, settings=settings)
            run = create_untrained_run(directory, metadata, spec.experiment)

        self.spec = spec
        metadata = dataclasses.replace(metadata, probe=_fingerprint_user_code(run, dataset))
        self.untrained_run = run.copy_with(directory, metadata)

        multihost.validate_same_on_all_hosts(metadata.data, "data")
        multihost.validate_same_on_all_hosts((spec.settings, spec.seeds), "settings")
        multihost.validate_same_on_all_hosts(metadata.origin, "initial weights")

    def validate(self, overwrite: bool) -> None:
        """Raises what `train` would raise before its first step, and writes nothing."""
        self._select_destination(overwrite)
        self._validate_model()

    def train(
        self,
        *,
        overwrite: bool = False,
        profile_directory: PathLike | None = None,
        is_member: bool = False,
    ) -> tuple[BaseRun, ExampleResults]:
        """Trains and evaluates the run. A saved run that this changes is replaced only at the end.

        Args:
            overwrite: Starts from scratch, even if the directory holds a run.
            profile_directory: Where to write a profiler trace.
            is_member: Whether this is a member of an ensemble, whose job does any staging.

        Returns:
            The run with its best variables, and its results for each test example.
        """
        dataset = self.dataset
        validate_tensor_parallel(self.spec.settings.train.tensor_parallel, detect_hardware())
        if self.member_specs:  # A later member must not be rejected after the others have trained.
            self._validate_model()

        with self._open_run(overwrite, is_member) as run:
            if not is_member:
                dataset.log_summary()
            if self.member_specs:
                run = create_ensemble_run(run, self._train_members(run, profile_directory))
                example_results = final_evaluation.evaluate_ensemble(
                    run, dataset.held_out, dataset.get_lookup_examples()
                )
            else:
                with self._open_reward_callback(run.settings) as reward_callback:
                    trainers = self._create_trainers(run, reward_callback)
                    baselines = final_evaluation.evaluate_warm_starts(
                        run, trainers, dataset.held_out
                    )
                    train_seeds(trainers, profile_directory)
                lookup_examples = () if is_member else dataset.get_lookup_examples()
                example_results = final_evaluation.evaluate_best_checkpoints(
                    run, trainers, baselines, dataset.held_out, lookup_examples
                )

        multihost.synchronize()  # The coordinator has committed any staged run by then.
        is_committed = run.directory.staging_root and not run.directory.location.exists()
        if is_committed:
            run.move_to(self.directory)
        return run, example_results

    def create_untrained_trainers(self) -> list[Trainer]:
        """Returns a trainer for each seed of `untrained_run`, to inspect and not to run."""
        with self._open_reward_callback(self.untrained_run.settings) as reward_callback:
            return self._create_trainers(self.untrained_run, reward_callback)

    def _create_trainers(
        self, run: BaseRun, reward_callback: losses.RewardCallback | None
    ) -> list[Trainer]:
        """Returns a trainer for each seed of `run`."""
        seed_runs = run.members or [run]
        batch_sources = [
            _create_batches(seed_run.settings, self.dataset, run.cost) for seed_run in seed_runs
        ]
        first_batch = next(batch_sources[0].iterate_groups(0)).get_batch(0)
        steps_per_epoch = count_steps_per_epoch(batch_sources[0], self.dataset.size)
        train_step = _create_train_step(seed_runs[0], first_batch, steps_per_epoch, reward_callback)
        dev_split = self.dataset.held_out["dev"]
        return [
            Trainer(
                init_fn=functools.partial(_init_validated_variables, seed_run),
                loss_fn=train_step.loss_fn,
                optimizer=train_step.optimizer,
                batches=batches,
                evaluate=functools.partial(_evaluate_dev, seed_run, dev_split),
                checkpoints=CheckpointManager(seed_run.directory),
                config=_create_trainer_config(seed_run),
                step_config=train_step.config,
                seed=seed_run.settings.seed,
                warm_start=warm_start,
                init_carry=functools.partial(_init_carry, seed_run, first_batch),
                writer=RunMetricWriter(
                    seed_run.directory,
                    seed_run.settings,
                    seed_run.experiment.callbacks,
                    include_seed=bool(run.members),
                ),
                is_perfect=functools.partial(_is_dev_perfect, seed_run, dev_split),
                precompile_evaluation=functools.partial(_precompile_dev, seed_run, dev_split),
                message_prefix=f"seed {seed_run.settings.seed}: " if run.members else "",
            )
            for seed_run, batches, warm_start in zip(
                seed_runs, batch_sources, self.warm_starts, strict=True
            )
        ]

    @contextlib.contextmanager
    def _open_reward_callback(self, settings: Settings) -> Iterator[losses.RewardCallback | None]:
        """Yields the reward for minimum risk, if any, and raises its error when the block ends."""
        if not settings.risk.reward:
            yield None
            return
        reward_callback = losses.RewardCallback(self.dataset.compute_reward)
        try:
            yield reward_callback
        finally:
            # The trainer sees only a NaN loss, so this replaces its `DivergedError`.
            if reward_callback.error:
                raise reward_callback.error

    def _validate_model(self) -> None:
        """Raises unless the model, or each member, can be initialized and fits in memory."""
        run = self.untrained_run
        if self.member_specs:
            # Validate the members as new runs, since saved ones may be about to be overwritten.
            directories = self.directory.get_pending().list_members(run.metadata)
            for index, overrides in enumerate(run.metadata.members):
                self._create_member_job(index, directories[index], overrides)._validate_model()
            return
        trainers = self.create_untrained_trainers()
        trainers[0].validate(seed_count=len(trainers))

    def _create_member_job(
        self, index: int, directory: RunDirectory, overrides: dict[str, Any]
    ) -> Job:
        directory.validate_workdir()
        with mute_logs():
            return Job(
                self.member_specs[index],
                AutoConfig(overrides),
                copy.copy(self.dataset),
                directory,
                self.user_split_names,
            )

    def _train_members(self, run: BaseRun, profile_directory: PathLike | None) -> list[BaseRun]:
        """Trains each member as an ordinary run in a subdirectory, and profiles the first."""
        directories = run.directory.list_members(run.metadata)

        def train_member(index: int) -> BaseRun:
            job = self._create_member_job(index, directories[index], run.metadata.members[index])
            member, _ = job.train(
                profile_directory=profile_directory if index == 0 else None, is_member=True
            )
            return member

        jobs = {
            f"member {index + 1}": functools.partial(train_member, index)
            for index in range(len(directories))
        }
        return list(run_concurrently(jobs, run.directory).values())

    @contextlib.contextmanager
    def _open_run(self, overwrite: bool, is_member: bool) -> Iterator[BaseRun]:
        """Locks the directory and yields the run to train. A staged run is committed on exit."""
        directory = self.directory
        with contextlib.ExitStack() as exit_stack:

            def open_on_coordinator() -> tuple[RunMetadata, bool]:
                nonlocal directory
                exit_stack.enter_context(self.directory.lock())
                staging.complete_commit(self.directory)
                if not is_member:
                    directory = exit_stack.enter_context(self._open_destination(overwrite))
                return self._write_metadata(directory, exit_stack), directory is not self.directory

            metadata_type = type(self.untrained_run.metadata)
            metadata, is_staged = multihost.run_on_coordinator(
                open_on_coordinator, types.GenericAlias(tuple, (metadata_type, bool))
            )
            if is_staged and not multihost.is_coordinator():
                directory = directory.get_pending()
            settings = restore_custom_settings(metadata.settings, self.spec.settings)
            metadata = dataclasses.replace(metadata, settings=settings)
            self.dataset.restore_preprocessing(metadata)
            yield create_untrained_run(directory, metadata, self.spec.experiment)

    def _select_destination(self, overwrite: bool) -> Destination:
        # `Dataset.compute_fingerprints` may split the data again, so each candidate gets a copy.
        def plan_continuation(directory: RunDirectory) -> Continuation | None:
            return self._plan_continuation(directory, copy.copy(self.dataset))

        return resume.select_destination(self.directory, overwrite, plan_continuation)

    def _open_destination(self, overwrite: bool) -> contextlib.AbstractContextManager[RunDirectory]:
        """Returns a context for the directory to train in: the run's own, or its pending run."""
        directory = self.directory
        destination = self._select_destination(overwrite)
        pending_name = os.path.join(directory.name, PENDING_DIRECTORY)
        if destination is Destination.IN_PLACE:
            if directory.has_run() and not directory.has_checkpoint():
                staging.delete_run(directory)
            if staging.is_resumable(directory):
                log.info(f"{pending_name} keeps the unfinished training of another command")
            return contextlib.nullcontext(directory)

        resumes_pending = destination is Destination.SAVED_PENDING
        if staging.is_resumable(directory) and not resumes_pending:
            self._validate_model()
            log.warning(f"discarding the unfinished training of another command in {pending_name}")
        log.info(f"training in {pending_name}; {directory} is unchanged until that has finished")
        return staging.open_pending(
            directory, overwrite=destination is Destination.NEW_REPLACEMENT, resume=resumes_pending
        )

    def _read_saved_metadata(self, directory: RunDirectory) -> RunMetadata | None:
        """Returns the metadata of the run in `directory`, or None if that has no checkpoint."""
        if not directory.has_checkpoint():
            return None
        saved = read_task_metadata(directory)
        settings = restore_custom_settings(saved.settings, self.untrained_run.settings)
        settings = migrations.migrate_freeze_paths(settings, self.untrained_run.get_variable_shapes)
        return dataclasses.replace(saved, settings=settings)

    def _plan_continuation(self, directory: RunDirectory, dataset: Dataset) -> Continuation | None:
        """Returns how the command would continue the run in `directory`, if there is one."""
        saved = self._read_saved_metadata(directory)
        if saved is None:
            return None
        requested = self.untrained_run.metadata
        if type(saved) is type(requested):
            requested = dataclasses.replace(requested, data=dataset.compute_fingerprints(saved))
        settings = _resolve_run_settings(self.spec, dataset, saved.settings.train)
        requested = dataclasses.replace(requested, settings=settings)
        effective = resume.merge_metadata(directory, saved, requested)
        return Continuation(
            saved=saved,
            requested=requested,
            effective=effective,
            has_stale_results=_has_stale_results(saved, effective, dataset),
        )

    def _write_metadata(self, directory: RunDirectory, locks: contextlib.ExitStack) -> RunMetadata:
        """Writes the metadata of the run and of its seeds, whose locks it adds to `locks`.

        Raises:
            RunMismatchError: A saved run cannot be continued. Nothing has been written then.
        """
        dataset = self.dataset
        continuation = self._plan_continuation(directory, dataset)
        metadata = continuation.effective if continuation else self.untrained_run.metadata

        metadata_by_directory = {directory: metadata}
        # A run with one seed lists none, and has no subdirectory for it.
        for seed, warm_start in zip(metadata.seeds, self.warm_starts, strict=False):
            seed_directory = directory.get_seed_directory(seed)
            seed_directory.validate_workdir()
            locks.enter_context(seed_directory.lock())
            seed_metadata = dataclasses.replace(
                metadata.replace_seed(seed),
                origin=fingerprint.hash_variables(warm_start),
                changes=(),
                files={},
            )
            saved = self._read_saved_metadata(seed_directory)
            if saved:
                seed_metadata = resume.merge_metadata(seed_directory, saved, seed_metadata)
            metadata_by_directory[seed_directory] = seed_metadata

        if continuation:
            saved = continuation.saved
            if saved.seeds != metadata.seeds or saved.members != metadata.members:
                delete_results(directory)
        # The splits that were held out exist nowhere else. Resuming writes them again, since the
        # media files that they list may have moved.
        split_names = dataset.held_out.keys() - set(self.user_split_names)
        split_files = dict(dataset.serialize_split(name) for name in split_names)
        for run_directory, run_metadata in metadata_by_directory.items():
            saved = self._read_saved_metadata(run_directory)
            if saved and _has_stale_results(saved, run_metadata, dataset):
                delete_results(run_directory)
            write_metadata(run_directory, run_metadata, split_files, dataset.train_hashes)
        directory.upload()
        return metadata


def _create_train_step(
    run: BaseRun, batch: Batch, steps_per_epoch: int, reward_callback: losses.RewardCallback | None
) -> TrainStep:
    """Returns the train step for one seed's `run`. Custom modules are traced on `batch`."""
    assert isinstance(run.model, Seq2Seq)
    if run.experiment.loss:
        reward_fn = reward_callback.compute_rewards if reward_callback else None
        loss_fn = custom_loss.CustomLoss(run.experiment, run.model, steps_per_epoch, reward_fn)
        return custom_loss.create_custom_train_step(
            loss_fn, run.settings, run.get_variable_shapes(), batch
        )
    model = losses.TrainingModel.from_module(run.model, run.settings)
    if run.metadata.own_parts:
        variables = run.get_variable_shapes()
        carry = jax.eval_shape(functools.partial(_init_carry, run, batch), variables)
        model = losses.trace_training_model(
            run.model, run.settings, variables, batch, carry, reward_callback
        )
    return losses.create_train_step(model, run.settings, run.experiment.optimizer, reward_callback)


def _create_trainer_config(run: BaseRun) -> TrainerConfig:
    train = run.settings.train
    assert train.steps and train.eval_every
    best_metric = run.metadata.metrics[0]
    return TrainerConfig(
        steps=train.steps,
        eval_every=train.eval_every,
        log_every=train.log_every,
        save_minutes=train.save_minutes,
        best_metric=best_metric,
        is_lower_better=run.metadata.is_lower_better(best_metric),
        patience=train.patience,
        target_unit=_get_target_unit(run.settings),
        shard=train.shard,
        tensor_parallel=train.tensor_parallel,
        cpu_options=select_cpu_options(run.settings, run.cost),
    )


def _get_target_unit(settings: Settings) -> str:
    """Returns what the loss counts as its targets."""
    if settings.risk.reward:
        return "examples"
    return "time steps" if settings.data.form == "series" else "tokens"


def select_cpu_options(settings: Settings, cost: ModelCost) -> Mapping[str, object]:
    """Returns the XLA options for the train step. oneDNN is faster for small float32 matmuls."""
    is_float32 = settings.model.dtype == settings.train.precision == "float32"
    if xla_options.IS_X86 and is_float32 and not cost.has_self_attention:
        return xla_options.ONEDNN_MATMUL_OPTIONS
    return {}


def _create_batches(settings: Settings, dataset: Dataset, cost: ModelCost) -> BatchSource:
    train = settings.train
    assert train.horizon
    batch_config = BatchConfig(
        batch_size=train.batch_size,
        batch_tokens=train.batch_tokens,
        accumulation_steps=train.accumulate,
        max_buckets=train.max_buckets,
        total_steps=train.horizon,
        relative_cost=cost.relative_time,
        use_packing=bool(train.pack),
        seed=settings.seed,
        data_seed=settings.data.seed,
    )
    return dataset.make_batches(batch_config)


def _init_validated_variables(run: BaseRun, rng: PRNGKeyArray) -> Variables:
    variables = run.init_variables(rng)
    optimizer.validate_frozen_params(variables["params"], run.settings)
    return variables


def _init_carry(run: BaseRun, batch: Batch, variables: Variables) -> PyTree:
    """Returns a zero decoder state if each batch continues the previous one, or else None."""
    if batch.carry_input is None:
        return None
    return run.inference.create_zero_state(variables, batch.source)


def _evaluate_dev(run: BaseRun, dev_split: Split, variables: Variables) -> dict[str, float]:
    run.variables = variables
    metrics = run.evaluate_dev(dev_split)
    run.variables = None  # A live reference would keep the next step from donating the buffers.
    return metrics


def _precompile_dev(run: BaseRun, dev_split: Split, variables: Variables) -> None:
    run.precompile_dev_evaluation(variables, dev_split)


def _is_dev_perfect(run: BaseRun, dev_split: Split, metrics: Mapping[str, float]) -> bool:
    return (
        run.metadata.metrics[0] == "exact_match"
        and metrics["exact_match"] == 100
        and run.count_distinct_sources(dev_split) >= MIN_PERFECT_DEV_SOURCES
    )


def _override_spec(spec: TrainSpec, overrides: Mapping[str, object]) -> TrainSpec:
    return dataclasses.replace(spec, settings=override_settings(spec.settings, overrides))


def _resolve_run_settings(
    spec: TrainSpec, dataset: Dataset, saved: TrainSettings | None
) -> Settings:
    """Resolves the automatic settings. A resumed run keeps its `saved` horizon and packing."""
    has_epochs = bool(spec.settings.train.epochs)
    saved_horizon = saved.horizon if saved else None
    can_pack = not find_packing_conflict(spec.settings, spec.model, spec.experiment)
    requested = resolve_packing(spec.settings, dataset.size, can_pack, saved)

    def refine_settings(estimate: Settings, horizon: int | None) -> Settings:
        batches = _create_batches(estimate, dataset, spec.cost)
        examples_per_step = batches.get_examples_per_step(exact=has_epochs)
        return resolve_settings(requested, dataset.size, horizon, examples_per_step)

    settings = refine_settings(resolve_settings(requested, dataset.size), saved_horizon)
    if has_epochs:
        # That many steps may justify another bucket, which changes the steps in an epoch.
        settings = refine_settings(settings, settings.train.horizon)
    return settings


def _create_metadata(
    spec: TrainSpec, auto_config: AutoConfig, dataset: Dataset, warm_start: Variables | None
) -> RunMetadata:
    """Returns the metadata of the run that the command requests, as if it were new."""
    experiment = spec.experiment
    metadata = dataset.build_metadata(
        settings=_resolve_run_settings(spec, dataset, saved=None),
        own_parts=get_custom_components(spec.settings.model, experiment.parts),
        default_metrics=spec.base_settings.train.metrics,
        own_metrics={
            name: custom.is_lower_better(metric) for name, metric in experiment.metrics.items()
        },
        hooks=tuple(name for name in TRAINING_HOOKS if getattr(experiment, name)),
        choice=auto_config.overrides,
        reason=auto_config.reason,
        members=auto_config.member_overrides,
        seeds=spec.seeds if len(spec.seeds) > 1 else (),
        origin=fingerprint.hash_variables(warm_start),
    )
    if spec.init_run is None:
        return metadata
    init_metadata = spec.init_run.metadata
    output_limit = metadata.output_limit
    if not init_metadata.is_imported:
        output_limit = output_limit.merge(init_metadata.output_limit)
    return dataclasses.replace(
        metadata, pretrained=init_metadata.pretrained, output_limit=output_limit
    )


def _fingerprint_user_code(run: BaseRun, dataset: Dataset) -> fingerprint.CodeFingerprint:
    """Returns sample outputs of the user's code, which also fails before anything is written."""
    experiment = run.experiment
    code_fingerprint = dataset.fingerprint_user_code()
    if run.metadata.own_parts:
        code_fingerprint |= run.compute_code_fingerprint(include_training=True)
    if experiment.loss:
        code_fingerprint |= _fingerprint_loss(run, dataset)
    for name, metric in experiment.metrics.items():
        outputs, references = dataset.make_dummy_outputs()
        value = custom.compute_custom_metric(name, metric, outputs, references)
        code_fingerprint[f"metric {name}"] = [value]

    if experiment.optimizer or run.settings.train.freeze:
        params = run.get_variable_shapes()["params"]
        optimizer.validate_frozen_params(params, run.settings)
    if experiment.optimizer:
        trainable_params, _ = optimizer.split_frozen(
            params, optimizer.create_freeze_filter(run.settings)
        )
        custom_optimizer = optimizer.create_optimizer(
            override_settings(run.settings, FINGERPRINT_OVERRIDES),
            schedule=lambda step: FINGERPRINT_LEARNING_RATE,
            factory=experiment.optimizer,
        )
        code_fingerprint |= call_user_function(
            fingerprint.compute_optimizer_fingerprint, custom_optimizer, trainable_params, params
        )
    return code_fingerprint


def _fingerprint_loss(run: BaseRun, dataset: Dataset) -> fingerprint.CodeFingerprint:
    """Fingerprints `Experiment.loss` on a model and a batch that no resumable setting changes."""
    settings = override_settings(run.settings, {"train.precision": "float32"})
    metadata = dataclasses.replace(run.metadata, settings=settings, seeds=(), members=())
    model = create_untrained_run(run.directory, metadata, run.experiment).model
    assert isinstance(model, Seq2Seq)
    batches = dataset.make_batches(BatchConfig(batch_size=FINGERPRINT_BATCH_SIZE))
    batch = next(batches.iterate_groups(0)).get_batch(0)
    return custom_loss.compute_loss_fingerprint(
        run.experiment, model, run.get_variable_shapes(), batch
    )


def _has_stale_results(saved: RunMetadata, current: RunMetadata, dataset: Dataset) -> bool:
    """Returns whether the saved results must be computed again, even for the same parameters."""
    gains_overlap_record = migrations.lacks_source_hashes(saved) and dataset.train_hashes.size > 0
    return (
        gains_overlap_record
        or saved.is_record_complete != current.is_record_complete
        or saved.settings.data.alternatives != current.settings.data.alternatives
        or saved.own_metrics != current.own_metrics
        or saved.groups != current.groups
    )
