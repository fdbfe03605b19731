"""The training loop: it runs the train step, and logs, evaluates, checkpoints and stops.

`Trainer` holds one seed's inputs and progress. `TrainLoop.run` is the loop itself, which drives
one `Trainer`, or several in one compiled program. Neither depends on a task or a model.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import msgspec
import numpy as np
import optax

from seq2seq_jax.array_types import PyTree, Variables
from seq2seq_jax.data.batching import BatchGroup, BatchSource
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log
from seq2seq_jax.ops.accelerators import Hardware
from seq2seq_jax.runs import memory
from seq2seq_jax.runs.checkpoints import CheckpointManager
from seq2seq_jax.training import multihost, state_io
from seq2seq_jax.training.checkpointing import Progress
from seq2seq_jax.training.initialization import InitFn, StateInitializer
from seq2seq_jax.training.input_pipeline import prefetch_groups, split_groups, to_batch_source
from seq2seq_jax.training.metric_writers import (
    MetricWriter,
    Profiler,
    ProgressBar,
    ThroughputMeter,
    format_evaluation,
)
from seq2seq_jax.training.partitioner import Partitioner, create_partitioner
from seq2seq_jax.training.preemption import CheckpointTrigger
from seq2seq_jax.training.train_step import LossFn, StepConfig, StepMetrics, TrainState, TrainStep

# Saturated gates can keep the loss finite long after the parameters have diverged.
MAX_LOSS = 1e6
# The keys of a logged row, besides the schedules and the auxiliary losses.
ROW_KEYS = ("step", "split", "seed", "loss", "gradient_norm")


class DivergedError(UserError):
    """The loss or its gradient is too large or not finite. A sweep continues without this run."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """When to log, evaluate, checkpoint and stop.

    Attributes:
        steps: The number of steps to train for.
        eval_every: The steps between evaluations. Each evaluation also logs and checkpoints.
        log_every: The steps between rows of train metrics.
        save_minutes: The maximum time between checkpoints.
        best_metric: The evaluation metric that selects the best checkpoint. "loss" breaks ties.
        is_lower_better: Whether `best_metric` is minimized.
        patience: Stops after this many evaluations without improvement. 0 disables that.
        target_unit: What `StepConfig.count_targets` counts, for the logged throughput.
        shard: Whether to shard the state across devices (FSDP). None decides by its size.
        tensor_parallel: The number of devices that share each layer of a Transformer.
        cpu_options: Additional XLA options for compiling the train step on a CPU.
    """

    steps: int
    eval_every: int
    log_every: int = 100
    save_minutes: float = math.inf
    best_metric: str = "loss"
    is_lower_better: bool = True
    patience: int = 0
    target_unit: str = "targets"
    shard: bool | None = None
    tensor_parallel: int = 1
    cpu_options: Mapping[str, object] | None = None


@dataclasses.dataclass(kw_only=True, eq=False)
class Trainer:
    """Trains a model with one seed, from its latest checkpoint if there is one.

    Attributes:
        init_fn: Returns the model's initial variables, given a key.
        loss_fn: Returns a `LossOutput`, given the variables, a batch and a `LossContext`.
        optimizer: Any optax transformation.
        batches: An iterable of pytrees of batch-first arrays, in the same order on every run.
            Resuming skips the batches already trained on; a `BatchSource` can seek instead.
        evaluate: Returns the dev metrics, including "loss", given the EMA variables. Every host
            calls it, with a copy on its own devices.
        checkpoints: Saves and restores the state.
        config: When to log, evaluate, checkpoint and stop.
        step_config: EMA, frozen parameters and microbatches.
        seed: Determines the keys that `init_fn` and `loss_fn` get.
        warm_start: Variables to fine-tune. Training deletes their device buffers, to save memory.
        init_carry: Returns the first `LossContext.carry`, given the variables.
        writer: Receives the logged metrics.
        is_perfect: Returns whether dev metrics cannot improve, which stops training early.
        precompile_evaluation: Compiles what `evaluate` will need, given the variables.
        message_prefix: Precedes this trainer's log lines and errors.
        progress: The step, the best evaluation and all the logged metrics.
    """

    init_fn: InitFn
    loss_fn: LossFn
    optimizer: optax.GradientTransformation
    batches: Iterable[PyTree] | BatchSource
    evaluate: Callable[[Variables], Mapping[str, float]]
    checkpoints: CheckpointManager
    config: TrainerConfig
    step_config: StepConfig = dataclasses.field(default_factory=StepConfig)
    seed: int = 0
    warm_start: Variables | None = None
    init_carry: Callable[[Variables], PyTree] | None = None
    writer: MetricWriter | None = None
    is_perfect: Callable[[Mapping[str, float]], bool] | None = None
    precompile_evaluation: Callable[[Variables], None] | None = None
    message_prefix: str = ""
    progress: Progress = dataclasses.field(default_factory=Progress, init=False)

    def train(self) -> Variables:
        """Trains until `config.steps` or early stopping, and returns the best EMA variables."""
        train_seeds([self])
        abstract_variables = self.initializer.abstract_state.eval_variables
        return state_io.restore_best_variables(self.checkpoints, abstract_variables)

    @functools.cached_property
    def train_step(self) -> TrainStep:
        return TrainStep(self.loss_fn, self.optimizer, self.step_config)

    @functools.cached_property
    def initializer(self) -> StateInitializer:
        return StateInitializer(self.train_step, self.init_fn, self.init_carry, self.warm_start)

    @functools.cached_property
    def batch_source(self) -> BatchSource:
        return to_batch_source(self.batches)

    def create_partitioner(
        self, seed_count: int = 1, total_seed_count: int = 1, hardware: Hardware | None = None
    ) -> Partitioner:
        """Chooses the mesh for `seed_count` of a run's seeds, by default on the present devices."""
        return create_partitioner(
            self.train_step,
            self.initializer.abstract_state,
            self.batch_source.iterate_shapes(0, np.arange),
            hardware=hardware,
            seed_count=seed_count,
            total_seed_count=total_seed_count,
            shard_setting=self.config.shard,
            tensor_parallel=self.config.tensor_parallel,
            cpu_options=self.config.cpu_options,
        )

    @property
    def is_finished(self) -> bool:
        return self.progress.is_finished(self.config.steps, self.config.patience)

    def validate(self, seed_count: int = 1) -> None:
        """Raises `UserError` unless the state fits in memory and the metrics' names are unique."""
        self.create_partitioner(seed_count, seed_count).validate_memory()
        for name in self.step_config.aux_loss_names:
            if name in ROW_KEYS or name in self.step_config.schedules:
                raise UserError(
                    f"{name!r} is a logged metric; give your loss or metric another name"
                )

    def restore_progress(self) -> None:
        """Sets `progress` to that of the latest intact checkpoint, if there is one."""
        saved_progress = multihost.run_on_coordinator(
            self.checkpoints.recover_progress, dict[str, Any] | None
        )
        if saved_progress is not None:
            self.progress = msgspec.convert(saved_progress, Progress)
            log.info(f"{self.message_prefix}resuming from step {self.progress.step}")

    def record_steps(self, metrics: StepMetrics) -> None:
        """Adds the `metrics` of consecutive steps to `progress`, and raises on divergence."""
        self.progress.add_steps(metrics)
        self._validate_not_diverged(float(metrics.loss.max()), float(metrics.gradient_norm.max()))
        self._schedule_values = {
            name: float(metrics.schedules[name][-1]) for name in self.step_config.schedules
        }

    def write_train_metrics(self) -> float:
        """Logs the mean metrics of the steps since the last row, and returns the mean loss."""
        metrics = self.progress.pop_train_metrics(self._schedule_values)
        self._write_row("train", metrics)
        return metrics["loss"]

    def run_evaluation(self, state: TrainState) -> dict[str, float]:
        """Evaluates the EMA variables, updates the best step, and logs the metrics."""
        with multihost.share_evaluation():
            host_metrics = self.evaluate(multihost.replicate_locally(state.eval_variables))
        # The hosts must stop at the same step, even if a custom metric is not deterministic.
        metrics = multihost.run_on_coordinator(
            lambda: {name: float(value) for name, value in host_metrics.items()}, dict[str, float]
        )
        self._validate_not_diverged(metrics["loss"])
        self.progress.update_best(
            metrics[self.config.best_metric],
            metrics["loss"],
            is_lower_better=self.config.is_lower_better,
            is_perfect=self.is_perfect is not None and self.is_perfect(metrics),
        )
        self._write_row("dev", metrics)
        reason = self.progress.get_early_stop_reason(self.config.patience)
        if reason and self.progress.step != self.config.steps:
            log.info(f"{self.message_prefix}stopping early: {reason}")
        return metrics

    def _write_row(self, split: str, metrics: Mapping[str, float]) -> None:
        self.progress.rows.append({"step": self.progress.step, "split": split, **metrics})
        if self.writer and multihost.is_coordinator():
            self.writer.write(self.progress.rows)

    def _validate_not_diverged(self, loss: float, gradient_norm: float = 0.0) -> None:
        if not (loss < MAX_LOSS and math.isfinite(gradient_norm)):
            raise DivergedError(
                f"{self.message_prefix}training diverged by step {self.progress.step}: the loss "
                f"({loss:.3g}) or its gradient is too large or not finite; any earlier checkpoint "
                "is kept, so rerun with a lower train.learning_rate"
            )


def train_seeds(
    trainers: Sequence[Trainer], profile_directory: str | os.PathLike[str] | None = None
) -> None:
    """Trains `trainers` together, under `vmap` if there are several.

    Args:
        trainers: They must share their model, loss, optimizer and configs, and their batches must
            have the same shape at each step.
        profile_directory: Where to write a profiler trace of some early steps.
    """
    with multihost.share_errors(), contextlib.ExitStack() as exit_stack:
        trigger = exit_stack.enter_context(CheckpointTrigger(trainers[0].config.save_minutes))
        trainers[0].validate(seed_count=len(trainers))

        # Seeds are at different steps only if some were added, or the process was killed between
        # their checkpoints. Those at the same step form a cohort, and share one program.
        cohorts: dict[int, list[Trainer]] = {}
        for trainer in trainers:
            trainer.restore_progress()
            if not trainer.is_finished:
                cohorts.setdefault(trainer.progress.step, []).append(trainer)
                if trainer.writer and multihost.is_coordinator():
                    trainer.writer.open(trainer.progress.step)
                    exit_stack.callback(trainer.writer.close)
        if not cohorts:
            log.info(
                "this run has finished; to continue, raise train.steps or set train.patience=0"
            )

        profiler = exit_stack.enter_context(contextlib.closing(Profiler(profile_directory)))
        # One compilation uses little more than one core, so several run concurrently.
        executor = ThreadPoolExecutor(max_workers=os.process_cpu_count())
        exit_stack.callback(executor.shutdown, cancel_futures=True)
        while cohorts and not trigger.stop_signal:
            loop = TrainLoop(cohorts.pop(min(cohorts)), len(trainers), trigger, profiler)
            loop.set_up(trainers[0].initializer, executor)
            if not cohorts:  # Every seed has its initial state by now.
                for array in jax.tree.leaves([trainer.warm_start for trainer in trainers]):
                    if isinstance(array, jax.Array):
                        array.delete()
            loop.run()


class TrainLoop:
    """Runs trainers that are at the same step in one compiled program.

    A trainer that stops early stays in the program, but is no longer logged, evaluated or saved.

    Args:
        trainers: One for each seed.
        total_seed_count: The number of seeds in the run, which determines the mesh.
        trigger: Requests checkpoints between evaluations.
        profiler: Traces the first few calls.

    Attributes:
        state: The `TrainState` on the devices, with a leading seed axis if there are several.
        step: The number of steps dispatched.
    """

    state: TrainState

    def __init__(
        self,
        trainers: Sequence[Trainer],
        total_seed_count: int,
        trigger: CheckpointTrigger,
        profiler: Profiler,
    ) -> None:
        self.trainers = trainers
        self.active_trainers = trainers
        self.trigger = trigger
        self.profiler = profiler
        self.config = trainers[0].config
        self.step = trainers[0].progress.step
        # A run that was checkpointed before its first evaluation needs one more step to have one.
        self.last_step = max(self.config.steps, self.step + 1)
        self.partitioner = trainers[0].create_partitioner(len(trainers), total_seed_count)
        self.saver = state_io.AsyncSaver()

    def set_up(self, initializer: StateInitializer, executor: Executor) -> None:
        """Starts compiling the train step on `executor`, and restores or creates the state."""
        partitioner = self.partitioner
        if not all(trainer.progress.has_checkpoint for trainer in self.trainers):
            initializer.precompile(executor, partitioner.get_abstract_seed_state())
        batch_source = self.trainers[0].batch_source
        for batch_group in batch_source.iterate_shapes(self.step, partitioner.get_host_rows):
            device_group = partitioner.copy_group_to_devices([batch_group] * len(self.trainers))
            partitioner.precompile(device_group, executor)

        def load_state(seed_index: int, trainer: Trainer) -> TrainState:
            if trainer.progress.has_checkpoint:
                abstract_state = partitioner.get_abstract_seed_state(seed_index)
                return state_io.restore_train_state(trainer.checkpoints, self.step, abstract_state)
            multihost.synchronize()
            return initializer.create_state(trainer.seed, trainer.warm_start)

        self.state = partitioner.stack_seeds(
            itertools.starmap(load_state, enumerate(self.trainers))
        )

        precompile_evaluation = self.trainers[0].precompile_evaluation
        if (os.process_cpu_count() or 1) <= 2:
            # With so few cores, more concurrent work is no faster, and takes more memory.
            partitioner.wait_for_compilation()
            memory.trim_heap(min_resident_bytes=0)
        elif precompile_evaluation and jax.process_count() == 1:
            variables = partitioner.unstack_seeds(self.state.eval_variables)[0]
            precompile_evaluation(multihost.replicate_locally(variables))
        memory.trim_heap()

    def run(self) -> None:
        """Trains until every trainer has finished, or a stop signal arrives."""
        self.partitioner.log_devices()
        throughput = ThroughputMeter(self.config.target_unit, self.partitioner.peak_flops)
        self.progress_bar = ProgressBar(self.step, self.last_step, throughput)
        with (
            contextlib.closing(self.progress_bar),
            prefetch_groups(self._iterate_groups()) as batch_groups,
            contextlib.closing(self.saver),
        ):
            try:
                with multihost.share_errors():
                    self._evaluate_warm_starts()
                    self._run_steps(batch_groups)
            finally:
                if not self.trigger.is_aborted:
                    self.saver.wait()

    def _run_steps(self, batch_groups: Iterator[BatchGroup]) -> None:
        partitioner = self.partitioner
        seeds = partitioner.copy_to_devices(
            [np.uint32(trainer.seed) for trainer in self.trainers], partitioner.seed_sharding
        )
        unread_metrics = collections.deque[tuple[BatchGroup, StepMetrics]]()

        while self.active_trainers and not self.trigger.stop_signal:
            batch_group = next(batch_groups)
            with self.progress_bar.throughput.pause():
                partitioner.get_compiled_step(batch_group)
            self.saver.poll()
            self.step += batch_group.stop - batch_group.start
            # This also synchronizes the hosts, so none enters a step that another never will.
            should_checkpoint = self.trigger.should_checkpoint(self.step)
            self.state, metrics = partitioner.run_steps(self.state, batch_group, seeds)
            should_evaluate = self.step == self.last_step or self.step % self.config.eval_every == 0
            should_log = should_evaluate or self.step % self.config.log_every == 0

            # Reading metrics waits for the device, so keep one call in flight if possible.
            unread_metrics.append((batch_group, metrics))
            max_unread = 0 if should_log or should_checkpoint else 1
            while len(unread_metrics) > max_unread:
                self._record_metrics(*unread_metrics.popleft())

            if should_log:
                losses = [trainer.write_train_metrics() for trainer in self.active_trainers]
            if should_evaluate:
                summary = self._checkpoint(self.active_trainers, evaluate=True)
                self.progress_bar.log_line(
                    self.step, f"loss {statistics.mean(losses):.3f}  {summary}"
                )
            elif should_checkpoint:
                self._checkpoint(self.active_trainers, evaluate=False)

    def _iterate_groups(self) -> Iterator[BatchGroup]:
        """Returns batch groups on the devices, split so that one ends at each logged step."""
        per_seed_iterators = [
            trainer.batch_source.iterate_groups(self.step, self.partitioner.get_host_rows)
            for trainer in self.trainers
        ]
        device_groups = (
            self.partitioner.copy_group_to_devices(list(per_seed_groups))
            for per_seed_groups in zip(*per_seed_iterators, strict=True)
        )
        intervals = (self.config.log_every, self.config.eval_every)
        return split_groups(device_groups, self.step, self.last_step, intervals)

    def _record_metrics(self, batch_group: BatchGroup, metrics: StepMetrics) -> None:
        """Waits for the `metrics` of `batch_group`, and gives each active trainer its own."""
        per_seed_metrics = jax.tree.map(
            lambda values: values[batch_group.start : batch_group.stop],
            self.partitioner.copy_to_host(metrics),
        )
        losses = []
        for trainer, seed_metrics in zip(self.trainers, per_seed_metrics, strict=True):
            if trainer in self.active_trainers:
                trainer.record_steps(seed_metrics)
                losses.append(seed_metrics.loss)

        step_flops = self.partitioner.peak_flops and self.partitioner.get_step_flops(batch_group)
        self.progress_bar.throughput.record_call(
            target_count=sum(float(metrics.target_count.sum()) for metrics in per_seed_metrics),
            flops=(step_flops or 0) * (batch_group.stop - batch_group.start),
        )
        self.progress_bar.update(self.active_trainers[0].progress.step, float(np.mean(losses)))
        self.profiler.count_call()

    def _evaluate_warm_starts(self) -> None:
        """Evaluates and saves step 0, so that fine-tuning never ends worse on dev than it began."""
        trainers = [
            trainer
            for trainer in self.trainers
            if trainer.warm_start is not None and not trainer.progress.has_checkpoint
        ]
        if trainers:
            self.progress_bar.log_line(0, self._checkpoint(trainers, evaluate=True))

    def _checkpoint(self, trainers: Sequence[Trainer], *, evaluate: bool) -> str:
        """Starts saving `trainers`, after evaluating them if `evaluate`. Returns a summary."""
        summary = ""
        with self.progress_bar.throughput.pause():
            self.saver.wait()  # A callback may load the previous checkpoint.
            states = dict(
                zip(self.trainers, self.partitioner.unstack_seeds(self.state), strict=True)
            )
            if evaluate:
                dev_metrics = [trainer.run_evaluation(states[trainer]) for trainer in trainers]
                is_best = [trainer.progress.evaluations_since_best == 0 for trainer in trainers]
                summary = format_evaluation(self.config.best_metric, dev_metrics, is_best)
            self.saver.save(
                [(trainer.checkpoints, states[trainer], trainer.progress) for trainer in trainers]
            )
            memory.trim_heap()
        self.trigger.reset_timer()
        self.active_trainers = [trainer for trainer in self.trainers if not trainer.is_finished]
        return summary
