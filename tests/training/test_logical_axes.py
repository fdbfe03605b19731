"""The mesh, and how the logical axis names map the state to it."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from jax.sharding import PartitionSpec as P

from seq2seq_jax.ops.accelerators import Hardware
from seq2seq_jax.training import sharding
from seq2seq_jax.training.logical_axes import get_state_specs
from seq2seq_jax.training.losses import create_train_step
from tests.training.support import create_tiny_model

MESH = jax.sharding.AbstractMesh((1, 4, 2), sharding.MESH_AXES)


@pytest.fixture(scope="module")
def state():
    overrides = {
        "model.encoder": "transformer",
        "model.decoder": "transformer",
        "model.adapters": 4,
        "model.gated": True,
        "train.optimizer": "muon",
    }
    settings, model, variables = create_tiny_model(overrides)
    return jax.eval_shape(create_train_step(model, settings).init_state, variables)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("encoder/stack_0/self_attention/query/kernel", P("data", "model")),
        ("decoder/stack_0/cross_attention/value/kernel", P("data", "model")),
        ("decoder/stack_0/cross_attention/output/kernel", P("model", "data")),
        ("decoder/stack_0/gate/kernel", P("data", "model")),
        ("decoder/stack_0/mlp_in/bias", P("model")),
        ("decoder/stack_0/mlp_in/adapter/down/kernel", P("data", None)),
        ("decoder/stack_0/mlp_in/adapter/up/kernel", P("data", "model")),
        ("decoder/stack_0/mlp_out/kernel", P("model", "data")),
        ("decoder/stack_0/mlp_out/bias", P("data")),
        ("frontend/embedding/embedding", P("model", "data")),
    ],
)
def test_transformer_parameters_have_megatron_and_fsdp_specs(state, path, expected):
    specs = get_state_specs(state, MESH, use_fsdp=True)
    assert flatten_dict(specs.params, sep="/")[path] == expected
    specs = get_state_specs(state, MESH, use_fsdp=False)
    without_fsdp = P(*(None if axis == "data" else axis for axis in expected))
    assert flatten_dict(specs.params, sep="/")[path] == without_fsdp


def test_ema_and_optimizer_state_follow_their_parameter(state):
    specs = get_state_specs(state, MESH, use_fsdp=True)
    assert specs.ema_params == specs.params
    moment_specs = [
        spec
        for path, spec in jax.tree.leaves_with_path(specs.opt_state)
        if jax.tree_util.keystr(path, simple=True, separator="/").endswith(
            "decoder/stack_0/mlp_out/adapter/down/kernel"
        )
    ]
    assert moment_specs == [P("model", "data")]


def test_tensor_parallel_groups_share_a_host_and_seeds_span_all_hosts(monkeypatch):
    monkeypatch.setattr(sharding, "Mesh", lambda devices, axis_names: devices)
    hardware = Hardware(tuple(range(16)), "gpu", host_count=2)
    grid = sharding.create_mesh(hardware, seed_count=2, total_seed_count=2, tensor_parallel=2)
    expected = [[[0, 1], [2, 3], [8, 9], [10, 11]], [[4, 5], [6, 7], [12, 13], [14, 15]]]
    np.testing.assert_array_equal(grid, expected)
