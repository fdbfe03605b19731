"""User code in training: settings, sown losses, collections, optimizers, metrics and data hooks."""

import dataclasses
import json
import random
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import seq2seq_jax as s2s
from seq2seq_jax import Experiment, Settings, UserError
from seq2seq_jax.config import flatten_settings, override_settings
from seq2seq_jax.data.batching import BatchConfig
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.metrics import custom
from seq2seq_jax.training.train_step import split_seed
from tests.support import (
    PAIRS,
    WORDS,
    assert_close,
    build_dataset,
    read_logged_metrics,
    requires_determinism,
    snapshot_directory,
)
from tests.training.support import train_tiny_run


@dataclasses.dataclass(frozen=True)
class CustomSettings:
    penalty: float = 0.25
    widths: tuple[int, ...] = (1, 2)
    name: str = "none"


class NoisyCell(s2s.RNNCell):
    """Sows a loss, updates two collections and draws from its own RNG stream, inside a scan."""

    penalty: float = 0.0

    def setup(self):
        super().setup()
        self.norm = nn.BatchNorm()
        self.steps = self.variable("counts", "steps", lambda: np.int32(0))

    def recur(self, state, projected):
        is_training = self.has_rng("dropout")
        if is_training:
            projected += 0.1 * jax.random.normal(self.make_rng("noise"), projected.shape)
            self.steps.value += 1
        self.sow("losses", "penalty", self.penalty)
        return super().recur(state, self.norm(projected, use_running_average=not is_training))


def compute_too_short_rate(outputs, references):
    pairs = zip(outputs, references, strict=True)
    return np.mean([len(output) < len(reference) for output, reference in pairs])


def insert_random_symbol(pair, rng):
    source, target = pair
    return (source + "x", "x" + target) if rng.random() < 0.5 else pair


def create_experiment_with_hooks(**replaced_hooks):
    hooks = {
        "parts": {"cell": {"noisy": lambda width, own: NoisyCell(width, own.penalty)}},
        "optimizer": lambda settings, rate: optax.adamw(rate, weight_decay=0.5),
        "metrics": {"too_short": s2s.lower_is_better(compute_too_short_rate)},
        "augment": insert_random_symbol,
    }
    return Experiment(Settings(own=CustomSettings()), **hooks | replaced_hooks)


def train_with_hooks(experiment, workdir, overrides=None):
    hook_settings = {
        "model.cell": "noisy",
        "model.bidirectional": False,
        "model.decoder": "plain",
        "train.metrics": "too_short,exact_match",
        "train.freeze": "encoder",
        "train.accumulate": 2,
        "own.penalty": 0.5,
    }
    return train_tiny_run(
        hook_settings | (overrides or {}), experiment=experiment, workdir=workdir, seeds=2
    )


@pytest.fixture(scope="module")
def callback_rows():
    return []


@pytest.fixture(scope="module")
def hooked_run(tmp_path_factory, callback_rows):
    experiment = create_experiment_with_hooks(callbacks=[callback_rows.append])
    return train_with_hooks(experiment, tmp_path_factory.mktemp("hooked"))


def read_split_rows(run, split):
    return [row for row in read_logged_metrics(run.directory.path) if row["split"] == split]


def test_callback_gets_every_row_with_its_seed(hooked_run, callback_rows):
    for seed, member in enumerate(hooked_run.members):
        expected = [row | {"seed": seed} for row in read_logged_metrics(member.directory.path)]
        assert [row for row in callback_rows if row["seed"] == seed] == expected


def test_sown_loss_is_added_and_logged(hooked_run):
    for member in hooked_run.members:
        rows = read_split_rows(member, "train")
        # The encoder's cell and the decoder's each sow 0.5.
        assert_close([row["penalty"] for row in rows], [1.0] * 6)
        assert min(row["loss"] for row in rows) > 1


def test_custom_metric_selects_best_checkpoint(hooked_run):
    for member in hooked_run.members:
        rows = read_split_rows(member, "dev")
        assert list(rows[0]) == ["step", "split", "too_short", "exact_match", "loss", "perplexity"]
        best_row = min(rows, key=lambda row: (row["too_short"], row["loss"]))
        assert member.results["best_step"] == best_row["step"]


def test_frozen_module_keeps_initial_variables(hooked_run):
    def select_encoder(variables):
        return {name: collection["encoder"] for name, collection in variables.items()}

    for seed, member in enumerate(hooked_run.members):
        init_rng, _ = split_seed(seed)
        initial_variables = jax.jit(member.init_variables)(init_rng)
        assert_close(select_encoder(member.variables), select_encoder(initial_variables), 1e-6)


def test_custom_collections_are_updated_in_every_microbatch(hooked_run):
    for member in hooked_run.members:
        assert member.variables["batch_stats"]["decoder"]["cells_0"]["norm"]["mean"].all()
        # Each step has two microbatches, each padded to six positions.
        expected_count = member.results["best_step"] * 2 * 6
        assert member.variables["counts"]["decoder"]["cells_0"]["steps"] == expected_count


def test_augmented_symbols_enter_vocabulary(hooked_run):
    assert "x" in hooked_run.target.vocabulary


def test_run_with_hooks_loads_with_its_experiment(hooked_run):
    sources, targets = zip(*PAIRS, strict=True)
    saved = json.loads((hooked_run.directory.path / "settings.json").read_text())
    assert saved["settings"]["own"] == {"penalty": 0.5, "widths": [1, 2], "name": "none"}
    loaded = s2s.load(hooked_run.directory.path, create_experiment_with_hooks())
    assert loaded.settings.own == CustomSettings(penalty=0.5)
    assert loaded.score(sources, targets) == hooked_run.score(sources, targets)
    expected_rate = compute_too_short_rate(hooked_run.predict(sources), targets)
    assert loaded.evaluate(PAIRS)["too_short"] == pytest.approx(expected_rate)


def test_compare_reports_custom_metric_without_its_code(hooked_run):
    comparison = s2s.compare([member.directory.path for member in hooked_run.members])
    expected = hooked_run.results["over_seeds"]["too_short"]["each"]
    assert [row.values["too_short"] for row in comparison.rows] == pytest.approx(expected)
    assert "Lower too_short is better" in repr(comparison)


def test_run_repr_shows_custom_metric(hooked_run):
    assert repr(hooked_run).startswith(f"<Run '{hooked_run.directory}', ")
    assert "2 seeds, test too_short" in repr(hooked_run)


@pytest.mark.slow
@requires_determinism
def test_run_with_hooks_resumes_exactly(hooked_run):
    def exit_at_step_30(row):
        if row["step"] == 30:
            raise SystemExit

    with pytest.raises(SystemExit):
        train_with_hooks(create_experiment_with_hooks(callbacks=[exit_at_step_30]), "run")
    resumed_run = train_with_hooks(create_experiment_with_hooks(), "run")
    assert_close(resumed_run.variables, hooked_run.variables, 0)
    expected_rows = read_logged_metrics(hooked_run.members[1].directory.path)
    assert read_logged_metrics("run/seed_1") == expected_rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hooks", "overrides", "message"),
    [
        ({}, {"own.penalty": 1}, r"own.penalty=0.5 \(not 1.0\)"),
        ({"optimizer": lambda settings, rate: optax.adamw(rate)}, {}, "other code"),
        ({"augment": lambda pair, _: pair}, {}, "other code"),
        ({"augment": None}, {}, "a custom augment function"),
    ],
)
def test_changed_hooks_cannot_continue_run(hooked_run, hooks, overrides, message):
    shutil.copytree(hooked_run.directory.path, "run")
    snapshot = snapshot_directory("run")
    with pytest.raises(UserError, match=message):
        train_with_hooks(create_experiment_with_hooks(**hooks), "run", overrides)
    assert snapshot_directory("run") == snapshot


@pytest.mark.parametrize(
    ("experiment", "overrides", "message"),
    [
        (Experiment(), {"train.freeze": "encodr"}, "did you mean 'encoder'"),
        (Experiment(), {"train.freeze": "frontend,encoder,decoder,head"}, "no trainable param"),
        (Experiment(), {"train.metrics": "mine"}, "unknown train.metrics 'mine'"),
        (Experiment(), {"model.head": "real"}, "unknown model.head 'real'"),
        (Experiment(), {"model.dtype": "float64"}, "JAX_ENABLE_X64"),
        (Experiment(Settings(own=CustomSettings)), {}, "instance of a dataclass"),
        (
            Experiment(Settings(own=CustomSettings())),
            {"own.penalty": "much"},
            "invalid value 'much' for own.penalty",
        ),
        (Experiment(metrics={"loss": compute_too_short_rate}), {}, "another name"),
        (Experiment(metrics={"unknown_pretraining": compute_too_short_rate}), {}, "another name"),
        (Experiment(metrics={"mine": lambda *_: [1]}), {}, "must return a finite number"),
        (Experiment(optimizer=lambda *_: None), {}, "optax transformation"),
        (Experiment(augment=lambda pair, _: pair[0]), {}, "a pair must be two strings"),
        (Experiment(augment=lambda *_: 1 / 0), {}, r"test_hooks.py, line \d+: ZeroDivisionError"),
    ],
)
def test_invalid_experiment_is_rejected_before_any_write(experiment, overrides, message):
    with pytest.raises(UserError, match=message):
        train_tiny_run(overrides, experiment=experiment)
    assert not Path("run").exists()


def test_custom_settings_are_parsed_like_builtin_settings():
    settings = Settings(own=CustomSettings())
    settings = override_settings(settings, {"own.widths": "3,4", "own.penalty": "1e-3"})
    assert settings.own == CustomSettings(0.001, (3, 4))
    assert flatten_settings(settings)["own.name"] == "none"
    expected_repr = "Settings(own=CustomSettings(penalty=0.001, widths=(3, 4), name='none'))"
    assert repr(settings) == expected_repr

    texts = {"own.penalty": "-.5", "own.name": "1_000", "model.bridge": "False", "seed": "1_0"}
    expected = {"own.penalty": -0.5, "own.name": "1_000", "model.bridge": False, "seed": 10}
    assert flatten_settings(override_settings(settings, texts)).items() >= expected.items()


def test_augmented_epochs_differ_have_few_shapes_and_omit_held_out_sources():
    def generate_pair(rng):
        word = "".join(rng.choices("abc", k=min(int(rng.expovariate(0.2)), 40)))
        return word, word

    raw_splits = {
        "train": [generate_pair(random.Random(seed)) for seed in range(200)],
        "dev": PAIRS[:12],
    }
    experiment = Experiment(augment=lambda _, rng: generate_pair(rng))
    dataset = build_dataset(raw_splits, experiment=experiment)
    batches = dataset.make_batches(BatchConfig(64, max_buckets=2, total_steps=10**5))
    held_out_sources = set(WORDS[:12]) - {example.source for example in dataset.pairs}
    token_texts = ["", "", "", "", "a", "b", "c"]

    distinct_epochs = set()
    shapes = set()
    for epoch in range(20):
        batch_groups = batches.iterate_groups(epoch * batches.steps_per_epoch)
        sources = []
        while len(sources) < len(dataset.pairs):
            ids, mask = next(batch_groups).batches.source
            shapes.add(ids.shape)
            for row in ids[mask.any(axis=-1)]:
                sources.append("".join(token_texts[token_id] for token_id in row))
        assert len(sources) == len(dataset.pairs)
        assert "" not in sources
        assert held_out_sources.isdisjoint(sources)
        distinct_epochs.add(frozenset(sources))
    assert len(distinct_epochs) == 20
    assert len(shapes) <= 6


@pytest.mark.slow
def test_train_step_recompiles_when_augmented_pairs_outgrow_bucket(monkeypatch):
    monkeypatch.setattr("seq2seq_jax.data.batching.count_sample_epochs", lambda _: 1)
    prefix_lengths = iter([1] * 2 * 96 + [9] * 10**4)
    experiment = Experiment(augment=lambda pair, _: ("a" * next(prefix_lengths) + "cccc", "b"))
    run = train_tiny_run({"model.cell": "rnn"}, experiment=experiment)
    assert run.predict(["a" * 9 + "cccc"]) == ["b"]


@pytest.mark.parametrize(("reduce", "scale"), [(np.mean, 1), (np.sum, 25)])
def test_jackknife_counts_give_custom_metric_and_its_standard_error(reduce, scale):
    values = np.random.RandomState(0).rand(25)
    counts = custom.compute_jackknife_counts(
        "custom", lambda outputs, _: reduce(outputs), list(values), list(values)
    )
    pseudo_values = np.array(counts)[:, 0]
    assert_close(pseudo_values.mean(), reduce(values))
    assert pseudo_values.std() == pytest.approx(scale * values.std(), rel=0.05)


@pytest.mark.parametrize("arguments", [{"workdir": "other"}, {"init_from": "run"}, {"dev": []}])
def test_rejected_overwrite_changes_nothing(copied_run, arguments):
    Path("run/notes.txt").write_text("user's file")
    Path("other/checkpoints/1").mkdir(parents=True)
    Path("other/checkpoints/1/notes.txt").write_text("user's file")
    snapshot = snapshot_directory(".")
    with pytest.raises(UserError):
        train_tiny_run(overwrite=True, **arguments)
    assert snapshot_directory(".") == snapshot


def test_overwrite_trains_from_scratch_and_keeps_user_files(copied_run):
    Path("run/notes.txt").write_text("user's file")
    run = train_tiny_run({"train.steps": 10}, seed=1, overwrite=True)
    assert [row["step"] for row in read_logged_metrics("run")] == [10, 10]
    assert run.results["steps"] == 10
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["10"]
    assert Path("run/notes.txt").read_text() == "user's file"


def test_saved_parameters_become_run_with_own_results(trained_run):
    zeros = jax.tree.map(np.zeros_like, trained_run.weights)
    saved_run = trained_run.save("run", zeros)
    loaded_run = s2s.load("run")
    assert_close(loaded_run.weights, zeros, 0)
    assert_close(loaded_run.results["loss"], np.log(7))  # Four special tokens and three letters.
    assert saved_run.results == loaded_run.results
    assert trained_run.results["loss"] < 1.5
    assert s2s.compare([trained_run.directory.path, "run"]).rows[1].values["exact_match"] == 0
    assert s2s.write_report("run").exists()
    with pytest.raises(UserError, match="saved from Python"):
        train_tiny_run()
    with pytest.raises(UserError, match="already holds a run"):
        trained_run.save("run")


def test_save_rejects_invalid_parameters(trained_run):
    with pytest.raises(UserError, match="names and shapes"):
        trained_run.save("other", {"head": trained_run.weights["head"]})
    with pytest.raises(UserError, match="not finite"):
        trained_run.save("other", jax.tree.map(lambda param: param + np.nan, trained_run.weights))


def test_texts_round_trip_through_arrays(trained_run):
    batch = trained_run.to_arrays(["ab", "c"], ["ba", ""])
    assert batch.source.values.tolist() == [[4, 5, 3], [6, 3, 0]]
    assert trained_run.to_texts(batch.target.values) == ["ba", ""]


def test_run_batches_yield_each_pair_once_per_epoch(trained_run):
    batches = trained_run.batches(PAIRS, size=7, epochs=2)
    texts = [text for batch in batches for text in trained_run.to_texts(batch.target.values)]
    assert sorted(filter(None, texts)) == sorted(2 * [target for _, target in PAIRS])


@pytest.mark.parametrize("overrides", [{}, {"model.copy": True}, {"model.decoder": "tagger"}])
def test_each_text_is_tokenized_once(overrides, monkeypatch):
    tokenized_texts = []
    tokenize_line = Tokenizer._tokenize_line

    def record_and_tokenize(tokenizer, text):
        tokenized_texts.append(text)
        return tokenize_line(tokenizer, text)

    monkeypatch.setattr(Tokenizer, "_tokenize_line", record_and_tokenize)
    pairs = [(word, word.upper()) for word in WORDS]
    build_dataset({"train": pairs}, settings=overrides)
    assert sorted(tokenized_texts) == sorted(text for pair in pairs for text in pair)
