"""`Experiment.loss`, its further columns, and the arguments that hooks may declare."""

import dataclasses
import functools
import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seq2seq_jax as s2s
from seq2seq_jax import Experiment, Settings, UserError
from seq2seq_jax.data.batching import BatchConfig
from seq2seq_jax.data.sequences import PADDING_INDEX
from seq2seq_jax.marks import END
from seq2seq_jax.training.custom_loss import CustomLoss, create_custom_train_step
from seq2seq_jax.training.losses import create_train_step
from tests.support import (
    PAIRS,
    TINY_SETTINGS,
    assert_close,
    build_dataset,
    read_logged_metrics,
    requires_determinism,
)
from tests.training.support import create_tiny_model, make_copy_batch, train_tiny_run

SHORT_RUN = {
    "model.cell": "rnn",
    "train.batch_size": 32,
    "train.max_buckets": 1,
    "train.steps": 6,
    "train.eval_every": 3,
    "train.log_every": 1,
    "decode.beam": 1,
}
RECORDS = [
    {"source": "a", "target": "x", "worse": "zzz", "weight": 0.5},
    {"source": "b", "target": "xy", "worse": "y", "weight": -2},
    {"source": "c", "target": "y", "worse": "", "weight": 3},
]


def compute_nll(model, variables, batch):
    return model.apply(variables, *batch.source, *batch.target, method="loss")[0]


def compute_token_loss(model, variables, batch, key):
    loss = compute_nll(model, variables, batch).sum() / batch.target.mask.sum()
    return loss, {"double": 2 * loss}


def compute_example_loss(model, variables, batch, key):
    loss = compute_nll(model, variables, batch).sum() / batch.target.mask[:, 0].sum()
    return loss, {"double": 2 * loss}


def sum_params(variables):
    return sum(param.sum() for param in jax.tree.leaves(variables["params"]))


def create_custom_step(experiment, overrides, batch, model=None):
    settings, tiny_model, variables = create_tiny_model({"model.dropout": 0} | overrides)
    if model:
        tiny_model = model(tiny_model)
        variables = jax.eval_shape(
            functools.partial(tiny_model.init, method="loss"),
            jax.random.key(0),
            *batch.source,
            *batch.target,
        )
        del variables["losses"]
    custom_loss = CustomLoss(experiment, tiny_model, steps_per_epoch=1)
    return create_custom_train_step(custom_loss, settings, variables, batch), variables


def compute_gradients(train_step, variables, batch):
    state = train_step.init_state(variables)
    return jax.jit(train_step.compute_gradients)(state, batch, jax.random.key(0))


@pytest.fixture(scope="module")
def uneven_batch():
    """Its three microbatches have 2, 1 and 0 examples, and 7, 3 and 0 target tokens."""
    return make_copy_batch([0, 2, PADDING_INDEX, 1, PADDING_INDEX, PADDING_INDEX])


@pytest.fixture(scope="module")
def built_in_gradients(uneven_batch):
    settings, model, variables = create_tiny_model({"model.dropout": 0, "train.label_smoothing": 0})
    return compute_gradients(create_train_step(model, settings), variables, uneven_batch)


@pytest.mark.parametrize(
    ("loss_fn", "loss_average", "scale"),
    [(compute_token_loss, "token", 1), (compute_example_loss, "example", 10 / 3)],
)
def test_microbatches_add_up_to_the_mean_of_the_batch(
    loss_fn, loss_average, scale, uneven_batch, built_in_gradients
):
    experiment = Experiment(loss=loss_fn, loss_average=loss_average)
    train_step, variables = create_custom_step(experiment, {"train.accumulate": 3}, uneven_batch)
    output, grads = compute_gradients(train_step, variables, uneven_batch)
    expected_output, expected_grads = built_in_gradients
    assert_close(output.loss, scale * expected_output.loss)
    assert_close(output.aux_losses, {"double": 2 * scale * expected_output.loss})
    assert_close(grads, jax.tree.map(lambda grad: scale * grad, expected_grads))


def test_initial_variables_store_only_trainable_parameters(uneven_batch):
    def compute_drift(model, variables, batch, key, initial_variables):
        return sum_params(variables) - sum_params(initial_variables), {}

    experiment = Experiment(loss=compute_drift)
    train_step, variables = create_custom_step(
        experiment, {"train.freeze": "encoder"}, uneven_batch
    )
    state = train_step.init_state(variables)
    assert state.initial_variables["params"].keys() == variables["params"].keys() - {"encoder"}
    shifted_head = jax.tree.map(lambda param: param + 1, state.params["head"])
    state = state._replace(params=state.params | {"head": shifted_head})
    output, _ = jax.jit(train_step.compute_gradients)(state, uneven_batch, jax.random.key(0))
    expected_drift = sum(param.size for param in jax.tree.leaves(shifted_head))
    assert_close(output.loss, expected_drift)


@dataclasses.dataclass(frozen=True)
class LossSettings:
    scale: float = 1.0


def compute_loss_with_all_arguments(
    model, variables, batch, key, step, epoch, own, initial_variables, offset=0
):
    nll, _ = model.apply(
        variables, *batch.source, *batch.target, train=True, method="loss", rngs={"dropout": key}
    )
    metrics = {
        "seen_step": step,
        "seen_epoch": epoch,
        "scale": own.scale,
        "initial_sum": sum_params(initial_variables),
        "current_sum": sum_params(variables),
    }
    return (nll * batch.columns["weight"]).sum() / batch.target.mask.sum() + offset, metrics


@pytest.mark.slow
@requires_determinism
def test_loss_gets_its_declared_arguments_and_resumes_exactly():
    def train(workdir, steps, loss=compute_loss_with_all_arguments, weight=2):
        experiment = Experiment(Settings(own=LossSettings()), loss=loss, columns={"weight": float})
        records = [{"source": source, "target": target, "w": weight} for source, target in PAIRS]
        overrides = SHORT_RUN | {"own.scale": 0.25, "train.steps": steps}
        train_tiny_run(
            overrides, experiment=experiment, train=records, workdir=workdir, columns="weight:w"
        )
        return [row for row in read_logged_metrics(workdir) if row["split"] == "train"]

    rows = train("uninterrupted", steps=6)
    assert_close([row["seen_step"] for row in rows], [0, 1, 2, 3, 4, 5])
    assert_close([row["seen_epoch"] for row in rows], [0, 0, 0, 1, 1, 1])  # 96 pairs, 32 a step.
    assert_close([row["scale"] for row in rows], [0.25] * 6)
    assert_close([row["initial_sum"] for row in rows], [rows[0]["current_sum"]] * 6)
    assert rows[-1]["current_sum"] != pytest.approx(rows[0]["current_sum"], abs=0.1)

    train("resumed", steps=3)
    with pytest.raises(UserError, match="other code in its custom components or functions"):
        train("resumed", steps=6, loss=functools.partial(compute_loss_with_all_arguments, offset=1))
    with pytest.raises(UserError, match="other train data"):
        train("resumed", steps=6, weight=3)
    resumed_rows = train("resumed", steps=6)
    for name in ("loss", "initial_sum", "current_sum"):
        assert [row[name] for row in resumed_rows] == [row[name] for row in rows]


@pytest.mark.slow
def test_reward_gets_the_source_in_the_loss_and_on_dev(trained_run):
    def score_source(output, reference, source):
        assert source == reference[::-1]
        return len(source) + 10 * (output == reference)

    def compute_target_reward(model, variables, batch, key, reward):
        samples = jnp.stack([batch.target.values, jnp.full_like(batch.target.values, END)], axis=1)
        source_lengths = batch.source.mask.sum(axis=1, keepdims=True) - 1
        bonuses = reward(samples) - source_lengths
        is_real = batch.target.mask[:, 0]
        return 0.0, {
            "target_bonus": s2s.masked_mean(bonuses[:, 0], is_real),
            "empty_bonus": s2s.masked_mean(bonuses[:, 1], is_real),
        }

    experiment = Experiment(loss=compute_target_reward, rewards={"source": score_source})
    dev = [("abc", "cba"), ("abcab", "bacba")]
    s2s.train(
        experiment,
        train=PAIRS,
        dev=dev,
        workdir="run",
        init_from=trained_run.directory.path,
        settings={"risk.reward": "source", "train.steps": 1},
    )
    first_dev_row, train_row, _ = read_logged_metrics("run")
    assert_close([train_row["target_bonus"], train_row["empty_bonus"]], [10, 0])
    assert first_dev_row["reward"] == pytest.approx(4 + first_dev_row["exact_match"] / 10)


def read_column_batch(train, **arguments):
    experiment = Experiment(loss=compute_token_loss, columns={"worse": str, "weight": float})
    raw_splits = {"train": train, "dev": [("a", "x")]}
    dataset = build_dataset(raw_splits, experiment=experiment, settings=TINY_SETTINGS, **arguments)
    return dataset, next(dataset.make_batches(BatchConfig(batch_size=2)).iterate_groups(0))


@pytest.mark.parametrize("file_name", [None, "train.jsonl", "train.tsv"])
def test_columns_are_aligned_with_their_examples(file_name, caplog):
    lines = map(json.dumps, RECORDS)
    if file_name == "train.tsv":
        rows = [RECORDS[0].keys(), *(record.values() for record in RECORDS)]
        lines = ("\t".join(map(str, row)) for row in rows)
    if file_name:
        Path(file_name).write_text("\n".join(lines))
    dataset, group = read_column_batch(file_name or RECORDS)
    assert "not training on 1 pair whose 'worse' is empty" in caplog.text

    batch = group.get_batch(0)
    order = np.argsort(batch.example_indices)
    y_id, z_id = dataset.tokenizers.target.numbered(["y", "z"])
    assert "z" in dataset.tokenizers.target.vocabulary
    assert batch.columns["worse"].values[order].tolist() == [[z_id] * 3 + [END], [y_id, END, 0, 0]]
    assert batch.columns["worse"].mask[order].sum(axis=1).tolist() == [4, 2]
    assert batch.columns["weight"][order].tolist() == [0.5, -2]
    padding_batch = group.get_batch(1)
    assert not padding_batch.columns["weight"].any()
    assert not padding_batch.columns["worse"].mask.any()


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ([("a", "x")], "has 'worse', but the train split has no such column"),
        ([{"source": "a", "target": "x", "worse": "y"}], "pass --columns=weight:NAME"),
        ([RECORDS[0], RECORDS[1] | {"weight": "heavy"}], "train pair 2: .* not 'heavy'"),
        ([RECORDS[2], RECORDS[2] | {"source": "d"}], "nothing is left to train on"),
    ],
)
def test_invalid_columns_are_rejected(train, message):
    with pytest.raises(UserError, match=message):
        read_column_batch(train)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.label_smoothing": 0.2}, "label_smoothing=0.2 has no effect with Experiment.loss"),
        ({"train.coverage": 1}, "train.coverage=1.* has no effect with Experiment.loss"),
        ({"forcing.ratio": 0.5}, "forcing.ratio=0.5 has no effect with Experiment.loss"),
        ({"risk.reward": "bleu"}, "risk.reward=bleu has no effect on Experiment.loss"),
        (
            {"train.pack": True, "model.encoder": "transformer", "model.decoder": "transformer"},
            "train.pack=true cannot be combined with Experiment.loss",
        ),
    ],
)
def test_options_of_the_built_in_loss_are_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        s2s.train(Experiment(loss=compute_token_loss), train=PAIRS, settings=overrides)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (1.0, r"must return \(loss, metrics\)"),
        ((np.ones(2), {}), r"'loss' is \(2,\)"),
        ((1.0, {"name": "text"}), "'name' is str"),
    ],
)
def test_invalid_loss_result_is_rejected(result, message, uneven_batch):
    with pytest.raises(UserError, match=message):
        create_custom_step(Experiment(loss=lambda *_: result), {}, uneven_batch)


class StatefulEncoder(nn.Module):
    """Sows a loss, and counts its calls in a collection."""

    @nn.compact
    def __call__(self, vectors, mask, train=False):
        call_count = self.variable("counts", "calls", lambda: jnp.zeros(()))
        if self.is_mutable_collection("counts"):
            call_count.value += 1
        self.sow("losses", "penalty", 1.0)
        return s2s.RNNEncoder(16, cell=s2s.RNNCell)(vectors, mask, train)


def test_loss_must_use_sown_losses_and_return_updated_collections(uneven_batch):
    def create_step(mutable, result_length):
        def compute_loss(model, variables, batch, key):
            _, collections = model.apply(variables, *batch.source, method="encode", mutable=mutable)
            return (0.0, {}, collections)[:result_length]

        return create_custom_step(
            Experiment(loss=compute_loss),
            {},
            uneven_batch,
            model=lambda model: model.clone(encoder=StatefulEncoder()),
        )

    with pytest.raises(UserError, match="sows the loss 'penalty'"):
        create_step(["counts"], result_length=3)
    with pytest.raises(UserError, match="updates the collection 'counts'"):
        create_step(["counts", "losses"], result_length=2)
    train_step, shapes = create_step(["counts", "losses"], result_length=3)
    variables = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    output, _ = compute_gradients(train_step, variables, uneven_batch)
    assert output.collections == {"counts": {"encoder": {"calls": 1}}}


@pytest.mark.parametrize("start_step", [0, 7])
def test_data_hook_gets_the_epoch_and_its_first_step(start_step):
    def augment(pair, random, epoch, step):
        return "a" * (epoch + 1), "b" * (step + 1)

    raw_splits = {"train": PAIRS[:6], "dev": [("c", "c")]}
    dataset = build_dataset(raw_splits, experiment=Experiment(augment=augment))
    groups = dataset.make_batches(BatchConfig(batch_size=2)).iterate_groups(start_step)
    for epoch in range(start_step // 3, 4):  # An epoch is one group of three steps.
        batch = next(groups).get_batch(2)
        assert batch.source.mask.sum(axis=1).tolist() == [epoch + 2] * 2
        assert batch.target.mask.sum(axis=1).tolist() == [3 * epoch + 2] * 2
