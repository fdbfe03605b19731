"""Runs of format version 1 open and resume under the Transformer's new parameter names."""

import json
import tarfile
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import seq2seq_jax
from seq2seq_jax import KVCache, Settings, TrainSettings, UserError
from seq2seq_jax.models.transformer import LayerCache
from seq2seq_jax.runs import fingerprint, migrations
from seq2seq_jax.runs.checkpoints import CheckpointManager
from seq2seq_jax.runs.directory import FORMAT_VERSION, RunDirectory
from tests.runs import custom_runs
from tests.runs.custom_runs import RESUMED_STEPS, SAVED_STEPS, build_experiment, train_run
from tests.support import assert_close, snapshot_directory

ARCHIVE = Path(__file__).with_name("custom_runs_7037caa.tar.xz")
V1_LAYER_NAMES = ("to_self", "to_memory", "widen", "narrow")
LAYER_NAMES = ("self_attention", "cross_attention", "mlp_in", "mlp_out")
FREEZE_PATHS = (
    "encoder/transformer/stack_0/mlp_in",
    "decoder/stack_0/cross_attention/key",
    "decoder/relative_position_bias",
    "encoder/widen",
)


def build_params(layer_names, stack_names):
    """Returns a Transformer inside a user's module, which has both an old and a new name."""
    arrays = (np.full(4, value, "float32") for value in range(100))
    stack = {name: {"embedding": next(arrays)} for name in (*stack_names, "norm")}
    stack["stack_0"] = {
        name: {"kernel": next(arrays)} for name in (*layer_names, "norms_0", "norms_2")
    }
    custom_modules = {name: {"kernel": next(arrays)} for name in ("widen", "mlp_out", "other")}
    return {"encoder": {"transformer": stack, **custom_modules}}


V1_PARAMS = build_params(V1_LAYER_NAMES, ("place", "distances"))
PARAMS = build_params(LAYER_NAMES, ("position_embedding", "relative_position_bias"))


def build_checkpoint_content(params, wrap_optimizer=lambda optimizer: optimizer):
    variables = {"params": params, "batch_stats": jax.tree.map(np.negative, params)}
    optimizer = wrap_optimizer(optax.chain(optax.clip(1), optax.adam(0.1)))
    _, optimizer_state = optimizer.update(params, optimizer.init(params))
    return variables, {"weights": params, "optimizer": optimizer_state, "average": None}


def test_checkpoints_of_both_formats_restore_under_current_names():
    manager = CheckpointManager(RunDirectory("run"))
    manager.save(1, {}, *build_checkpoint_content(V1_PARAMS))
    manager.save(2, {}, *build_checkpoint_content(PARAMS))
    variables, training_state = build_checkpoint_content(PARAMS)

    for step in (1, 2):
        assert_close(manager.restore_variables(step, variables), variables)
        assert_close(manager.restore_training_state(step, training_state), training_state)


def test_flattened_optimizer_state_is_rejected_only_in_v1_checkpoint():
    manager = CheckpointManager(RunDirectory("run"))
    variables, training_state = build_checkpoint_content(PARAMS, optax.flatten)
    manager.save(1, {}, *build_checkpoint_content(V1_PARAMS, optax.flatten))
    manager.save(2, {}, variables, training_state)

    with pytest.raises(UserError, match=r"flattened state .* --init_from=run"):
        manager.restore_training_state(1, training_state)
    assert_close(manager.restore_variables(1, variables), variables)
    assert_close(manager.restore_training_state(2, training_state), training_state)


def test_restore_keeps_old_names_in_users_copy_of_transformer():
    manager = CheckpointManager(RunDirectory("run"))
    manager.save(1, {}, {"params": V1_PARAMS})
    assert_close(manager.restore_variables(1, {"params": V1_PARAMS}), {"params": V1_PARAMS})


def test_v1_leaf_order_keeps_users_block_that_has_the_new_names():
    block = dict.fromkeys([*LAYER_NAMES, "norm"], 0)
    params = {"encoder": {"stack_0": block, "relative_position_bias": 0}}
    ordered_params, _ = migrations.use_v1_leaf_order(params)
    assert ordered_params == params


def test_optimizer_fingerprint_is_unchanged_by_renaming_if_all_layers_are_frozen():
    def compute_fingerprint(params):
        stack = params["encoder"]["transformer"]
        trainable_stack = {name: module for name, module in stack.items() if name != "stack_0"}
        trainable = {"encoder": {"transformer": trainable_stack}}
        # The learning rate depends on the module, so the order of the results matters.
        optimizer = optax.chain(
            optax.stateless(lambda grads, _: scale_norm_gradients(grads)), optax.sgd(0.1)
        )
        return fingerprint.compute_optimizer_fingerprint(optimizer, trainable, params)

    def scale_norm_gradients(grads):
        return jax.tree.map_with_path(
            lambda path, grad: 10 * grad if path[-2].key == "norm" else grad, grads
        )

    assert compute_fingerprint(PARAMS) == compute_fingerprint(V1_PARAMS)


def test_hash_variables_is_unchanged_by_renaming():
    assert fingerprint.hash_variables(PARAMS) == fingerprint.hash_variables(V1_PARAMS)


@pytest.mark.parametrize(
    ("path", "expected_path"),
    [
        ("encoder/transformer/stack_0/widen", "encoder/transformer/stack_0/mlp_in"),
        ("encoder/transformer/place/embedding", "encoder/transformer/position_embedding/embedding"),
        ("encoder/transformer/stack_0/mlp_in", "encoder/transformer/stack_0/mlp_in"),
        ("encoder/widen", "encoder/widen"),
        ("encoder/transformer/stack_0/widen/typo", "encoder/transformer/stack_0/widen/typo"),
    ],
)
def test_migrate_freeze_paths_renames_only_transformer_modules(path, expected_path):
    settings = Settings(train=TrainSettings(freeze=(path,)))
    migrated = migrations.migrate_freeze_paths(settings, lambda: {"params": PARAMS})
    assert migrated.train.freeze == (expected_path,)


@pytest.mark.parametrize(("format_version", "is_complete"), [(1, False), (FORMAT_VERSION, True)])
def test_migrate_metadata_infers_incomplete_record_of_old_fine_tuning(format_version, is_complete):
    fields = {
        "format_version": format_version,
        "settings": {"data": {"form": "pairs"}},
        "origin": "hash",
        "baselines": {"look_up": True},
    }
    migrations.migrate_metadata(fields)
    assert fields.get("is_record_complete", True) == is_complete


@pytest.fixture
def expected():
    """Extracts the runs that 7037caa saved, and returns what it recorded for them."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(filter="data")
    return json.loads(Path("expected.json").read_text())


@pytest.mark.slow
def test_load_of_v1_custom_run_predicts_the_same_and_writes_nothing(expected):
    files = snapshot_directory("custom")

    run = seq2seq_jax.load("custom", build_experiment())

    log_probs = [outputs[0].log_prob for outputs in run.search(custom_runs.SOURCES)]
    assert_close(log_probs, expected["custom"]["log_probs"], 1e-4)
    assert {"widen", "place", "mlp_out"} <= run.weights["encoder"].keys()
    assert snapshot_directory("custom") == files


@pytest.mark.slow
def test_load_of_v1_custom_run_rejects_changed_code(expected):
    with pytest.raises(UserError, match="has changed"):
        seq2seq_jax.load("custom", build_experiment(scale=2.0))


@pytest.mark.slow
def test_resume_of_v1_custom_run_rejects_changed_dropout(expected):
    with pytest.raises(UserError, match="code"):
        train_run("custom", {"train.steps": RESUMED_STEPS}, dropout=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides"),
    [("custom", {}), ("custom", {"train.freeze": FREEZE_PATHS}), ("fine_tuned", {})],
    ids=["old freeze paths", "new freeze paths", "init_from"],
)
def test_resume_of_v1_custom_run_reaches_same_loss(expected, name, overrides):
    run = train_run(name, {"train.steps": RESUMED_STEPS} | overrides)

    assert_close(custom_runs.read_last_loss(name), expected[name]["resumed_loss"], 1e-4)
    assert json.loads(Path(name, "settings.json").read_text())["format_version"] == FORMAT_VERSION
    assert run.settings.train.freeze == (FREEZE_PATHS if name == "custom" else ())
    manager = CheckpointManager(run.directory)
    for step in (SAVED_STEPS, RESUMED_STEPS):  # One checkpoint of each format.
        variables = manager.restore_variables(step, run.variables)
        assert jax.tree.structure(variables) == jax.tree.structure(run.variables)


def test_carry_of_only_kv_caches_restores_into_layer_caches():
    caches = tuple(KVCache(np.full(2, layer), np.full(2, layer + 10)) for layer in range(2))
    checkpoints = CheckpointManager(RunDirectory("run"))
    checkpoints.save(1, {}, {"params": PARAMS}, {"carry": (np.arange(2), caches)})
    expected = {"carry": (np.arange(2), tuple(LayerCache(cache, (), ()) for cache in caches))}
    restored = checkpoints.restore_training_state(1, jax.tree.map(np.zeros_like, expected))
    assert_close(restored, expected)
