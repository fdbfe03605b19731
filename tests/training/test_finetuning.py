"""Fine-tuning a saved run."""

import jax
import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.runs.metadata import find_split_file
from seq2seq_jax.training.spec import TrainSpec
from tests.support import (
    PAIRS,
    TINY_SETTINGS,
    assert_close,
    build_dataset,
    read_logged_metrics,
    snapshot_directory,
)
from tests.training.support import interrupt_before_save

pytestmark = pytest.mark.slow

PAIRS_WITH_NEW_SYMBOLS = [
    (source.replace("c", "A"), target.replace("c", "1")) for source, target in PAIRS
]
TRAIN_SETTINGS = {path: value for path, value in TINY_SETTINGS.items() if path.startswith("train.")}


def finetune_run(init_run, overrides=None, **arguments):
    defaults = {
        "train": PAIRS_WITH_NEW_SYMBOLS,
        "workdir": "run",
        "settings": TRAIN_SETTINGS | (overrides or {}),
    }
    return seq2seq_jax.train(init_from=init_run.directory.path, **defaults | arguments)


def test_finetuning_learns_new_symbols_without_changing_init_run(
    trained_run, multi_seed_run, capsys
):
    snapshot = snapshot_directory(trained_run.directory.path)
    overrides = {"train.steps": 200, "train.horizon": 200, "train.eval_every": 100}
    run = finetune_run(trained_run, overrides)
    assert "adding 1 new source symbol: A" in capsys.readouterr().err
    assert run.target.vocabulary == ("a", "b", "c", "1")
    assert run.settings.model.hidden == 16
    assert seq2seq_jax.load("run").predict(["A", "bA"]) == ["1", "1b"]
    assert snapshot_directory(trained_run.directory.path) == snapshot

    assert finetune_run(trained_run, overrides).results == run.results
    with pytest.raises(UserError, match="another --init_from"):
        finetune_run(multi_seed_run.members[1], overrides)


def test_finetuning_keeps_resized_warm_start_if_dev_gets_worse(trained_run):
    run = finetune_run(trained_run, {"train.steps": 20, "train.learning_rate": 5}, dev=PAIRS[:20])
    assert run.results["best_step"] == 0
    inherited_params = jax.tree.map(
        lambda saved, resized: resized[tuple(slice(size) for size in saved.shape)],
        trained_run.weights,
        run.weights,
    )
    assert_close(inherited_params, trained_run.weights, 0)
    assert np.shape(run.weights["head"]["output"]["kernel"]) == (16, 8)


def test_each_warm_start_is_logged_once_despite_interruptions(multi_seed_run, monkeypatch):
    for seed_name in ("seed_1", "seed_2"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt_before_save(patch, lambda _, name, seed_name=seed_name: name == seed_name)
            finetune_run(multi_seed_run, train=PAIRS, seeds=3)
    for seed in range(3):
        assert [row["step"] for row in read_logged_metrics(f"run/seed_{seed}")] == [0]


@pytest.mark.parametrize(
    ("overrides", "learning_rate", "workdir_name"),
    [({}, 0.003, "g2p_tuned"), ({"risk.reward": "bleu"}, 0.0005, "g2p_risk")],
)
def test_finetuning_scales_learning_rate_and_names_workdir(
    trained_run, overrides, learning_rate, workdir_name
):
    spec = TrainSpec.from_arguments("g2p", init_from=trained_run.directory.path, settings=overrides)
    assert spec.settings.train.learning_rate == learning_rate
    assert spec.get_default_workdir().name == workdir_name
    assert spec.settings.model == trained_run.settings.model


def test_finetuning_without_experiment_inherits_train_settings(trained_run):
    spec = TrainSpec.from_arguments(train=PAIRS, init_from=trained_run.directory.path)
    settings = spec.settings.train
    assert (settings.learning_rate, settings.log_every, settings.steps) == (0.009, 10, None)


def test_finetuning_holds_out_no_training_pair_of_init_run(trained_run, capsys):
    def split_pairs(overrides, **raw_splits):
        dataset = build_dataset(
            {"train": PAIRS, **raw_splits}, trained_run.directory.path, settings=overrides
        )
        return {
            name: [example.to_pair() for example in examples]
            for name, examples in dataset.splits.items()
        }

    splits = split_pairs({})
    fold_splits = split_pairs({"data.seed": 5, "data.folds": 2})
    assert splits["test"] == seq2seq_jax.read_pairs(find_split_file(trained_run.directory, "test"))
    assert not {*fold_splits["dev"], *fold_splits["test"]} & set(splits["train"])
    assert sorted(pair for pairs in fold_splits.values() for pair in pairs) == sorted(PAIRS)

    # A dev split that the user passes is kept, with a warning.
    assert split_pairs({}, dev=splits["train"][:3])["dev"] == splits["train"][:3]
    assert "trained on 3 dev sources, which inflates the metrics" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"overrides": {"model.hidden": 8}}, "trained with model.hidden=16"),
        ({"tokens": {"target": "word"}}, "data.target_tokens=char"),
        ({"overrides": {"risk.reward": "blue"}}, "did you mean 'bleu'"),
        ({"train": None}, "pass --experiment"),
    ],
)
def test_finetuning_rejects_invalid_arguments(trained_run, arguments, message):
    with pytest.raises(UserError, match=message):
        finetune_run(trained_run, **arguments)


def test_finetuning_into_init_run_directory_is_rejected(trained_run):
    snapshot = snapshot_directory(trained_run.directory.path)
    with pytest.raises(UserError, match="no --init_from"):
        finetune_run(trained_run, train=PAIRS, workdir=trained_run.directory.path)
    assert snapshot_directory(trained_run.directory.path) == snapshot


def test_finetuning_one_seed_from_several_is_rejected(multi_seed_run):
    with pytest.raises(UserError, match="--seeds=3 to fine-tune each"):
        finetune_run(multi_seed_run)


def test_minimum_risk_requires_init_from():
    with pytest.raises(UserError, match="requires --init_from"):
        seq2seq_jax.train(train=PAIRS, workdir="run", settings={"risk.reward": "bleu"})
