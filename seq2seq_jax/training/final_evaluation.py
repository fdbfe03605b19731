"""Evaluates the best checkpoint of each seed on the test split, and then their ensemble."""

import contextlib
import functools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from tempfile import TemporaryDirectory

import jax
import numpy as np

from seq2seq_jax.log import log, mute_logs
from seq2seq_jax.metrics.example_results import ExampleResults
from seq2seq_jax.metrics.significance import SeedSummary
from seq2seq_jax.metrics.summary import format_metric
from seq2seq_jax.runs import directory as layout
from seq2seq_jax.runs.base import BaseRun, Split
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.results import INITIAL_WEIGHTS, Results, read_results, read_test_outputs
from seq2seq_jax.training import multihost
from seq2seq_jax.training.initialization import init_variables, jit_initializer
from seq2seq_jax.training.state_io import restore_best_variables
from seq2seq_jax.training.trainer import Trainer

type HeldOutSplits = Mapping[str, Split]  # `Dataset.held_out`: "dev", and "test" if there is one.
type Metrics = dict[str, float]

# The files of a run directory that its evaluation reads.
EVALUATION_FILES = (
    layout.SETTINGS_FILE,
    layout.VOCABULARIES_FILE,
    layout.TRAINING_HASHES_FILE,
    layout.RESULTS_FILE,
    layout.OUTPUTS_FILE,
    layout.COUNTS_FILE,
)


def evaluate_warm_starts(
    run: BaseRun, trainers: Sequence[Trainer], held_out: HeldOutSplits
) -> list[Metrics]:
    """Returns the test metrics of each seed's warm start, which are fine-tuning's baseline.

    They are empty for a seed without one. Call this before training, which frees the warm starts.
    """
    metrics_by_id: dict[int, Metrics] = {}  # Seeds often share one warm start.
    baselines: list[Metrics] = []
    for seed_run, trainer in zip(run.members or [run], trainers, strict=True):
        if trainer.warm_start is None:
            baselines.append({})
            continue
        warm_start_id = id(trainer.warm_start)
        saved_results = multihost.run_on_coordinator(
            functools.partial(read_results, seed_run.directory), Results
        )
        saved_baseline = saved_results.get("baselines", {}).get(INITIAL_WEIGHTS, {})
        # A finished run that is not being staged keeps its results as they are.
        if saved_baseline or (saved_results and not seed_run.directory.staging_root):
            metrics_by_id[warm_start_id] = saved_baseline
        elif warm_start_id not in metrics_by_id:
            metrics_by_id[warm_start_id] = _evaluate_warm_start(seed_run, trainer, held_out)
        baselines.append(metrics_by_id[warm_start_id])
    return baselines


def evaluate_best_checkpoints(
    run: BaseRun,
    trainers: Sequence[Trainer],
    baselines: Sequence[Metrics],
    held_out: HeldOutSplits,
    lookup_examples: Sequence[object],
) -> ExampleResults:
    """Loads the best variables into `run` and its seeds, and sets and saves their `results`.

    Args:
        run: The run that `trainers` have trained.
        trainers: One for each seed.
        baselines: From `evaluate_warm_starts`.
        held_out: The dev split and any test split.
        lookup_examples: Training examples that the run may look up, if that is better on dev.

    Returns:
        The results for each test example.
    """
    seed_runs = run.members or [run]
    if jax.process_count() == 1:
        run.restore_best_checkpoint()
    else:
        shapes = run.get_variable_shapes()
        run.set_variables(
            [restore_best_variables(trainer.checkpoints, shapes) for trainer in trainers]
        )
    for seed_run, trainer, baseline in zip(seed_runs, trainers, baselines, strict=True):
        training_results = {
            "steps": trainer.progress.step,
            "best_step": trainer.progress.best_step,
            "dev": trainer.progress.get_best_metrics(),
        }
        example_results = _evaluate_unless_saved(
            seed_run, held_out, lookup_examples, training_results, baseline
        )
    if run.members:
        mean_baseline = _average_metrics(baselines) if all(baselines) else {}
        example_results = _evaluate_unless_saved(
            run, held_out, lookup_examples, _summarize_seeds(run), mean_baseline
        )
    return example_results


def evaluate_ensemble(
    run: BaseRun, held_out: HeldOutSplits, lookup_examples: Sequence[object]
) -> ExampleResults:
    """Sets and saves the `results` of a heterogeneous ensemble whose members have theirs."""
    metric = run.metadata.metrics[0]
    training_results = {
        "steps": max(member.results["steps"] for member in run.members),
        "members": [
            {"dev": member.results["dev"][metric], metric: member.results[metric]}
            for member in run.members
        ],
    }
    return _evaluate_unless_saved(run, held_out, lookup_examples, training_results, baseline={})


def _evaluate_warm_start(run: BaseRun, trainer: Trainer, held_out: HeldOutSplits) -> Metrics:
    """Evaluates `trainer.warm_start` with the vocabulary and the decoding settings of `run`."""
    log.info(f"{trainer.message_prefix}testing the initial weights, as a baseline")
    warm_start = trainer.warm_start
    if jax.tree.map(np.shape, warm_start) == jax.tree.map(np.shape, run.get_variable_shapes()):
        run.variables = jax.device_put(warm_start)
    else:
        initialize = jit_initializer(functools.partial(init_variables, run.init_variables))
        run.variables = initialize(np.uint32(trainer.seed), warm_start)
    dev_split = held_out["dev"]
    with mute_logs(), _evaluate_on_all_hosts(run):
        metrics = run.evaluate_without_lookup(held_out.get("test", dev_split), dev_split)
    run.variables = None
    return metrics


def _summarize_seeds(run: BaseRun) -> Results:
    """Logs the mean and confidence interval of each metric over the seeds, and returns them."""
    per_seed_results = [member.results for member in run.members]
    step_counts = {results["steps"] for results in per_seed_results}
    max_steps = max(step_counts)
    if len(step_counts) > 1 and max_steps > (run.settings.train.steps or 0):
        log.warning(f"the seeds were trained unequally, some for up to {max_steps:,} steps")

    summaries = {}
    for name in dict.fromkeys([*run.metadata.metrics, "loss"]):
        values = [results[name] for results in per_seed_results]
        summary = SeedSummary.from_values(name, values)
        lower, upper = (format_metric(name, bound) for bound in summary.interval)
        log.info(
            f"{name} over {len(values)} seeds: mean {format_metric(name, summary.mean)}, "
            f"95% interval {lower} to {upper}; "
            f"per seed {' '.join(format_metric(name, value) for value in values)}"
        )
        summaries[name] = summary._asdict()
    return {
        "steps": max_steps,
        "dev": _average_metrics([results["dev"] for results in per_seed_results]),
        "seeds": list(run.metadata.seeds),
        "over_seeds": summaries,
    }


def _average_metrics(per_seed_metrics: Sequence[Metrics]) -> Metrics:
    """Returns the mean of each metric that every seed has."""
    return {
        name: statistics.mean(metrics[name] for metrics in per_seed_metrics)
        for name in per_seed_metrics[0]
        if all(name in metrics for metrics in per_seed_metrics)
    }


def _evaluate_unless_saved(
    run: BaseRun,
    held_out: HeldOutSplits,
    lookup_examples: Sequence[object],
    training_results: Results,
    baseline: Metrics,
) -> ExampleResults:
    with _evaluate_on_all_hosts(run):
        # Training deletes a run's results, so any that remain are still valid.
        run.results = read_results(run.directory)
        example_results = read_test_outputs(run.directory) or run.evaluate_and_save(
            held_out, lookup_examples, baseline, **training_results
        )
    run.results = multihost.run_on_coordinator(lambda: run.results, Results)
    return example_results


@contextlib.contextmanager
def _evaluate_on_all_hosts(run: BaseRun) -> Iterator[None]:
    """Divides the block's batches among the hosts. Only the coordinator's writes are kept.

    The hosts must make the same calls, and those depend on the run's files. So the other hosts
    work in a temporary copy of them.
    """
    directory = run.directory
    with contextlib.ExitStack() as exit_stack:
        if jax.process_count() > 1:
            files = multihost.run_on_coordinator(
                lambda: {name: directory.read_optional_file(name) for name in EVALUATION_FILES},
                dict[str, bytes],
            )
            if not multihost.is_coordinator():
                exit_stack.callback(setattr, run, "directory", directory)
                run.directory = RunDirectory(exit_stack.enter_context(TemporaryDirectory()))
                for name, content in files.items():
                    if content:
                        run.directory.write_file(name, content)
        with multihost.share_evaluation():
            yield
