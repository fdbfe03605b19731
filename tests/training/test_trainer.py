"""The training loop: on its own with a plain Flax model, and then through `train`."""

import itertools
import re
import signal
import sys
from unittest import mock

import jax
import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.tasks.text.evaluation import Evaluator
from seq2seq_jax.training.checkpointing import Progress
from seq2seq_jax.training.metric_writers import ProgressBar, ThroughputMeter
from seq2seq_jax.training.partitioner import Partitioner
from seq2seq_jax.training.trainer import Trainer, TrainLoop, train_seeds
from tests.support import (
    WORDS,
    assert_close,
    read_logged_metrics,
    requires_determinism,
    run_python,
)
from tests.training.regression import (
    TRUE_KERNEL,
    create_regression_trainer,
    generate_regression_batches,
)
from tests.training.support import list_checkpoint_steps, train_tiny_run


def test_trainer_fits_plain_flax_model():
    trainer = create_regression_trainer("run", steps=60)
    variables = trainer.train()
    assert_close(variables["params"]["kernel"], TRUE_KERNEL, 1e-3)
    assert [row["step"] for row in trainer.progress.rows if row["split"] == "dev"] == [30, 60]
    assert list_checkpoint_steps() == [30, 60]


@requires_determinism
def test_trainer_resumes_plain_iterator_of_varying_shapes_exactly():
    def train_until(workdir, steps):
        batches = generate_regression_batches(batch_sizes=[16] * 11 + [5] * 2)
        trainer = create_regression_trainer(workdir, steps, batches)
        return trainer.train(), trainer.progress.rows

    train_until("resumed", steps=30)
    variables, rows = train_until("resumed", steps=40)
    expected_variables, expected_rows = train_until("uninterrupted", steps=40)
    assert_close(variables, expected_variables, 0)
    assert rows == expected_rows


def test_train_seeds_matches_separate_trainers():
    trainers = [create_regression_trainer(f"seeds/{seed}", 10, seed=seed) for seed in (0, 1)]
    train_seeds(trainers)
    separate_trainer = create_regression_trainer("separate", steps=10, seed=1)
    separate_trainer.train()
    first_loss, second_loss = (trainer.progress.rows[0]["loss"] for trainer in trainers)
    assert_close(second_loss, separate_trainer.progress.rows[0]["loss"])
    assert first_loss != second_loss


@pytest.mark.parametrize(("batch_count", "message"), [(0, "is empty"), (3, "ended at step 3")])
def test_trainer_rejects_too_few_batches(batch_count, message):
    batches = list(itertools.islice(generate_regression_batches(), batch_count))
    with pytest.raises(UserError, match=f"batches {message}"):
        create_regression_trainer("run", steps=10, batches=batches).train()


def test_trainer_imports_no_task():
    program = (
        "import sys, seq2seq_jax.training.train_step, seq2seq_jax.training.trainer;"
        "print(*sys.modules)"
    )
    modules = run_python("-c", program).stdout.split()
    assert "seq2seq_jax.training.trainer" in modules
    forbidden_prefixes = ("seq2seq_jax.tasks", "seq2seq_jax.pretrained")
    assert [name for name in modules if name.startswith(forbidden_prefixes)] == []


def test_divergence_stops_training_and_keeps_last_checkpoint(trained_run, copied_run):
    with pytest.raises(UserError, match="diverged"):
        train_tiny_run({"train.steps": 100, "train.learning_rate": 1e9})
    assert list_checkpoint_steps() == list_checkpoint_steps(trained_run.directory.path)
    assert seq2seq_jax.load("run").score(["ab"], ["ba"]) == trained_run.score(["ab"], ["ba"])


def test_loss_breaks_ties_in_best_metric():
    progress = Progress()
    history = []
    for step, (accuracy, loss) in enumerate([(0, 3), (0, 2), (0, 1), (0, 1.5), (5, 9), (4, 0.1)]):
        progress.step = step
        progress.update_best(accuracy, loss, is_lower_better=False)
        history.append((progress.best_step, progress.is_finished(steps=9, patience=1)))
    assert history == [(0, False), (1, False), (2, False), (2, True), (4, False), (4, True)]


def test_early_stopped_run_predicts_with_best_and_resumes_from_latest(monkeypatch, capsys):
    error_rates = [30, 10, 20, 25]
    params_by_error_rate = {}
    evaluate_dev = seq2seq_jax.Run.evaluate_dev

    def evaluate_with_scripted_metric(run, split):
        error_rate = error_rates.pop(0)
        params_by_error_rate[error_rate] = jax.tree.map(np.array, run.weights)
        return evaluate_dev(run, split) | {"symbol_error_rate": error_rate}

    monkeypatch.setattr(seq2seq_jax.Run, "evaluate_dev", evaluate_with_scripted_metric)
    overrides = {"train.metrics": "symbol_error_rate", "train.patience": 2, "train.eval_every": 10}
    results = train_tiny_run(overrides).results
    assert (results["best_step"], results["steps"]) == (20, 40)
    assert list_checkpoint_steps() == [20, 30, 40]
    assert_close(seq2seq_jax.load("run").weights, params_by_error_rate[10], 0)

    error_rates.append(5)
    results = train_tiny_run(overrides | {"train.patience": 3, "train.steps": 50}).results
    assert results["best_step"] == 50
    assert "resuming from step 40" in capsys.readouterr().err
    assert list_checkpoint_steps() == [20, 40, 50]


@pytest.mark.parametrize(
    ("source_count", "patience", "expected_steps"), [(300, 8, 50), (299, 8, 60), (300, 0, 60)]
)
def test_training_stops_once_large_dev_split_stays_perfect(
    monkeypatch, source_count, patience, expected_steps
):
    accuracies = iter([100, 99, 100, 100, 100, 100])
    monkeypatch.setattr(
        "seq2seq_jax.Run.evaluate_dev", lambda *_: {"exact_match": next(accuracies), "loss": 1.0}
    )
    monkeypatch.setattr("seq2seq_jax.Run.precompile_dev_evaluation", lambda *_: None)
    monkeypatch.setattr(
        "seq2seq_jax.training.final_evaluation.evaluate_best_checkpoints", lambda *_: sys.exit()
    )
    pairs = [(prefix + "abc" + suffix, prefix) for prefix in WORDS[:3] for suffix in WORDS[:100]]
    with pytest.raises(SystemExit):
        train_tiny_run(
            {"train.eval_every": 10, "train.patience": patience}, dev=pairs[:source_count] * 2
        )
    assert list_checkpoint_steps()[-1] == expected_steps


@pytest.mark.parametrize(("core_count", "expected_sizes"), [(2, []), (8, [32])])
def test_evaluation_is_precompiled_only_with_spare_cores(monkeypatch, core_count, expected_sizes):
    evaluated_sizes = []
    compute_metrics = Evaluator.compute_metrics

    def record_size(evaluator, split, *args, **kwargs):
        evaluated_sizes.append(len(split.pairs))
        return compute_metrics(evaluator, split, *args, **kwargs)

    monkeypatch.setattr("os.process_cpu_count", lambda: core_count)
    monkeypatch.setattr(Evaluator, "compute_metrics", record_size)
    monkeypatch.setattr(TrainLoop, "run", lambda _: sys.exit())
    dev = [(prefix + "abc" + suffix, prefix) for prefix in WORDS[:8] for suffix in WORDS[:40]]
    with pytest.raises(SystemExit):
        train_tiny_run(dev=dev)
    assert evaluated_sizes == expected_sizes


@pytest.mark.slow
@requires_determinism
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_stop_signal_checkpoints_between_evaluations(trained_run, monkeypatch, signal_number):
    update = ProgressBar.update
    checkpoints_at_signal = []

    def update_and_signal(progress_bar, step, loss):
        update(progress_bar, step, loss)
        if step == 20:  # An evaluation follows, so the stop comes one batch group later.
            signal.raise_signal(signal_number)

    previous_handler = signal.signal(
        signal_number, lambda *_: checkpoints_at_signal.append(list_checkpoint_steps())
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ProgressBar, "update", update_and_signal)
        train_tiny_run()
    signal.signal(signal_number, previous_handler)
    assert checkpoints_at_signal[0][0] == 20
    assert 20 < checkpoints_at_signal[0][-1] < 30
    assert train_tiny_run().results == trained_run.results
    assert read_logged_metrics("run") == read_logged_metrics(trained_run.directory.path)


@pytest.mark.slow
def test_timed_checkpoint_before_any_evaluation_can_predict_and_finish(monkeypatch):
    def interrupt(trainer, state):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "run_evaluation", interrupt)
        train_tiny_run({"train.save_minutes": 1e-9})
    last_step = list_checkpoint_steps()[-1]
    assert 10 < last_step < 20
    assert len(seq2seq_jax.load("run").predict(["ab"])) == 1
    assert train_tiny_run({"train.steps": 5}).results["best_step"] == last_step + 1


def test_log_has_throughput_and_rows_do_not(monkeypatch, capsys):
    monkeypatch.setattr(Partitioner, "peak_flops", 1e9)
    monkeypatch.setattr(Partitioner, "get_step_flops", lambda *_: 1_000)
    trainer = create_regression_trainer("run", steps=20)
    with mock.patch.object(
        ThroughputMeter, "record_call", autospec=True, side_effect=ThroughputMeter.record_call
    ) as record_call:
        trainer.train()
    calls = [call.kwargs for call in record_call.call_args_list]
    assert sum(call["flops"] for call in calls) == 20 * 1_000
    assert sum(call["target_count"] for call in calls) == 20  # The default is one for each batch.
    assert re.search(r"step 20/20 .* targets/s  MFU [\d.]+%", capsys.readouterr().err)
    assert trainer.progress.rows[0].keys() == {"step", "split", "loss", "gradient_norm"}
