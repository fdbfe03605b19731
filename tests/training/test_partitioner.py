"""The step on a mesh: the layout changes no result, and a device's work does not grow with it."""

import json
import math
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from seq2seq_jax import UserError
from seq2seq_jax.data.batching import STEPS_PER_CALL, BatchGroup
from seq2seq_jax.ops import fused_attention
from seq2seq_jax.ops.accelerators import Hardware
from seq2seq_jax.ops.hlo_counts import count_operations
from seq2seq_jax.runs import memory
from seq2seq_jax.training.losses import create_train_step
from seq2seq_jax.training.partitioner import create_partitioner
from seq2seq_jax.training.train_step import LossOutput, StepConfig, TrainStep
from tests.support import (
    PAIRS,
    TINY_SETTINGS,
    assert_close,
    build_set_flags,
    randomize_tree,
    requires_cpu,
    run_python,
    write_table,
)
from tests.training.support import create_tiny_model, make_copy_batch, train_tiny_run

TRANSFORMER = {
    "model.encoder": "transformer",
    "model.decoder": "transformer",
    "model.embedding": 16,
    "model.kv_heads": 2,
    "model.dropout": 0,
    "train.optimizer": "sgd",  # Adam would amplify the rounding errors of tiny gradients.
    "train.clip": 0,
}


def create_hardware(device_count, memory_limit=math.inf):
    """Returns CPU devices that the partitioner treats as accelerators."""
    return Hardware(tuple(jax.devices()[:device_count]), "tpu", memory_limit=memory_limit)


def run_one_step(train_step, variables, batch, hardware, **options):
    """Returns the compiled step, and the new state and the loss of one seed."""
    state = jax.device_get(train_step.init_state(variables))
    row_count = len(jax.tree.leaves(batch)[0])
    partitioner = create_partitioner(train_step, state, [], hardware=hardware, **options)
    rows = partitioner.get_host_rows(row_count)
    batches = jax.tree.map(lambda array: np.stack([array[rows]] * STEPS_PER_CALL), batch)
    seed_count = partitioner.seed_count
    group = partitioner.copy_group_to_devices([BatchGroup(batches, 0, 1, row_count)] * seed_count)
    seeds = partitioner.copy_to_devices([np.uint32(0)] * seed_count, partitioner.seed_sharding)
    state, metrics = partitioner.run_steps(
        partitioner.stack_seeds([state] * seed_count), group, seeds
    )
    step = partitioner.get_compiled_step(group)
    return step, partitioner.unstack_seeds(state)[-1], np.asarray(metrics.loss)[..., 0].max()


def describe_transformer_step(device_count, row_count, microbatch_count, **options):
    settings, model, variables = create_tiny_model(
        TRANSFORMER | {"train.accumulate": microbatch_count}
    )
    step, state, loss = run_one_step(
        create_train_step(model, settings),
        variables,
        make_copy_batch(np.random.RandomState(0).randint(3, size=row_count)),
        create_hardware(device_count),
        **options,
    )
    momentum = jax.tree.leaves(state.opt_state[1])  # After one step, it is the gradient.
    return {
        **count_operations(step.executable.as_text())._asdict(),
        "microbatches": step.microbatch_count,
        "flops": step.flops / device_count,
        "values": [float(loss), *np.concatenate([np.ravel(array) for array in momentum]).tolist()],
        "state_fraction": memory.count_shard_bytes(state) / memory.count_bytes(state),
    }


def describe_step_with_mock_cudnn(*args, **options):
    """Takes the path of a GPU with cuDNN, up to the kernel, and records the kernel's operands."""
    attend = jax.nn.dot_product_attention
    operand_shapes = set()

    def attend_by_xla(queries, keys, values, bias, mask, scale, implementation):
        if implementation == "cudnn":
            operand_shapes.add((queries.shape, keys.shape, mask.shape))
        return attend(queries, keys, values, bias, mask, scale=scale)

    with (
        mock.patch.object(fused_attention, "_has_cudnn_device", return_value=True),
        mock.patch.object(fused_attention, "_fits_cudnn", return_value=True),
        mock.patch.object(jax.nn, "dot_product_attention", attend_by_xla),
    ):
        return describe_transformer_step(*args, **options) | {"attention": list(operand_shapes)}


class NamedMLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        init = nn.initializers.normal()
        x = nn.Dense(256, kernel_init=nn.with_logical_partitioning(init, ("embed", "mlp")))(x)
        x = nn.with_logical_constraint(nn.tanh(x), ("batch", "mlp"))
        return nn.Dense(1, kernel_init=nn.with_partitioning(init, ("mlp", None)))(x)[:, 0]


def run_mlp_step(hardware, is_sum=True, **options):
    def compute_loss(variables, batch, context):
        losses = batch["mask"] * NamedMLP().apply(variables, batch["x"]) ** 2
        return LossOutput(losses.sum() if is_sum else losses.mean())

    batch = {"x": np.random.RandomState(0).randn(509, 2).astype("f"), "mask": np.ones(509, "f")}
    variables = randomize_tree(jax.eval_shape(NamedMLP().init, jax.random.key(0), batch["x"]))
    config = StepConfig(count_targets=lambda batch: batch["mask"].sum()) if is_sum else StepConfig()
    train_step = TrainStep(compute_loss, optax.sgd(0.01), config)
    return run_one_step(train_step, variables, batch, hardware, **options)


def describe_mlp_step(device_count, **options):
    _, state, loss = run_mlp_step(create_hardware(device_count), **options)
    params = jax.tree.leaves(state.params)
    return {
        "values": [float(loss), *np.concatenate([np.ravel(param) for param in params]).tolist()],
        "shard_shapes": [param.addressable_data(0).shape for param in params if param.ndim == 2],
    }


def print_steps():
    both = {"shard_setting": True, "tensor_parallel": 2}
    steps = {
        "one device": describe_transformer_step(1, 30, 1),
        "4 rows on one device": describe_transformer_step(1, 4, 2),
        "32 rows on 8 devices": describe_transformer_step(8, 32, 2),
        "microbatches": describe_step_with_mock_cudnn(8, 30, 2),
        "fsdp and tensor parallel": describe_step_with_mock_cudnn(8, 30, 2, **both),
        "mlp": describe_mlp_step(1),
        "sharded mlp": describe_mlp_step(8, seed_count=2, total_seed_count=2, **both),
    }
    print(json.dumps(steps))


@pytest.fixture(scope="module")
def steps():
    program = f"from {__name__} import print_steps; print_steps()"
    process = run_python("-c", program, JAX_NUM_CPU_DEVICES="8", JAX_PLATFORMS="cpu")
    assert process.returncode == 0, process.stderr
    assert "SPMD" not in process.stderr
    return json.loads(process.stdout)


@pytest.mark.slow
def test_cudnn_gets_the_rows_and_heads_of_one_device(steps):
    expected_shapes = [[4, 5, 2, 4], [4, 5, 1, 4], [4, 1, 5, 5]]
    assert steps["fsdp and tensor parallel"]["attention"] == [expected_shapes]


@pytest.mark.slow
def test_cudnn_is_not_used_under_the_vmap_over_shards(steps):
    assert steps["microbatches"]["attention"] == []


@pytest.mark.slow
def test_work_per_device_does_not_grow_with_device_count(steps):
    single_device = steps["4 rows on one device"]
    data_parallel = steps["32 rows on 8 devices"]
    assert data_parallel["microbatches"] == single_device["microbatches"] == 2
    assert data_parallel["flops"] == pytest.approx(single_device["flops"], rel=0.01)
    assert data_parallel["kernels"] <= 1.1 * single_device["kernels"]
    # The counts of targets and examples, and the gradients. Each gradient is reduced once.
    assert data_parallel["collectives"] <= 3
    gradient_bytes = 4 * len(data_parallel["values"])
    assert gradient_bytes <= data_parallel["collective_bytes"] < 1.01 * gradient_bytes


@pytest.mark.slow
def test_uneven_rows_add_no_collectives(steps):
    assert steps["microbatches"]["collectives"] == steps["32 rows on 8 devices"]["collectives"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["microbatches", "fsdp and tensor parallel"])
def test_layout_changes_no_loss_or_gradient(steps, layout):
    assert_close(np.array(steps[layout]["values"]), np.array(steps["one device"]["values"]))


@pytest.mark.slow
def test_fsdp_and_tensor_parallelism_divide_state_among_all_devices(steps):
    # Data parallelism has 4 groups of 2. Normalization and some biases have only FSDP's 4 shards.
    assert 1 / 8 <= steps["fsdp and tensor parallel"]["state_fraction"] < 1.25 / 8


@pytest.mark.slow
def test_custom_axis_names_shard_each_seed_and_change_no_result(steps):
    assert steps["sharded mlp"]["shard_shapes"] == [[1, 128], [128, 1]]
    assert_close(np.array(steps["sharded mlp"]["values"]), np.array(steps["mlp"]["values"]))


@pytest.fixture(scope="module")
def unlimited_mlp_step():
    return run_mlp_step(create_hardware(1))


@requires_cpu
def test_memory_limit_adds_microbatches_with_same_result(unlimited_mlp_step):
    unlimited_step, expected_state, expected_loss = unlimited_mlp_step
    memory_limit = unlimited_step.memory_bytes / 2
    step, state, loss = run_mlp_step(create_hardware(1, memory_limit))
    assert unlimited_step.microbatch_count == 1
    assert 2 < step.microbatch_count < 10
    assert step.memory_bytes < memory_limit
    assert_close((state, loss), (expected_state, expected_loss))


@requires_cpu
def test_row_that_exceeds_memory_limit_is_rejected(unlimited_mlp_step):
    memory_limit = unlimited_mlp_step[0].resident_bytes / 0.9 + 100
    with pytest.raises(UserError, match="with a microbatch size of 1; try"):
        run_mlp_step(create_hardware(1, memory_limit))


@requires_cpu
def test_mean_loss_is_never_split_into_microbatches(unlimited_mlp_step):
    memory_limit = unlimited_mlp_step[0].memory_bytes / 2
    with pytest.raises(UserError, match="with a microbatch size of 509"):
        run_mlp_step(create_hardware(1, memory_limit), is_sum=False)


@pytest.mark.slow
@requires_cpu
def test_tensor_parallel_checkpoint_resumes_on_one_device():
    overrides = TRANSFORMER | {"train.steps": 4, "train.max_buckets": 1, "train.eval_every": 2}
    table = write_table("pairs.tsv", PAIRS)
    parallel_settings = TINY_SETTINGS | overrides | {"train.steps": 2, "train.tensor_parallel": 2}
    process = run_python(
        *("-m", "seq2seq_jax.main", f"--train={table}", "--workdir=run"),
        *build_set_flags(parallel_settings),
    )
    assert "in tensor-parallel groups of 2" in process.stderr, process.stderr
    resumed_run = train_tiny_run(overrides, train=table)
    expected_run = train_tiny_run(overrides, train=table, workdir="plain")
    assert resumed_run.results["best_step"] == 4
    assert_close(resumed_run.weights, expected_run.weights, 1e-4)


@pytest.mark.parametrize(
    ("overrides", "arguments", "message"),
    [
        ({"train.tensor_parallel": 2}, {}, "requires a Transformer"),
        (TRANSFORMER | {"train.tensor_parallel": 3}, {}, "must divide model.heads=4"),
        (TRANSFORMER | {"train.tensor_parallel": 4}, {}, "must divide model.kv_heads=2"),
        (
            TRANSFORMER | {"train.tensor_parallel": 2, "model.feed_forward": 9},
            {},
            "must divide model.feed_forward=9",
        ),
        (TRANSFORMER | {"train.tensor_parallel": 2}, {"ensemble": 2}, "use --seeds"),
        (TRANSFORMER | {"train.tensor_parallel": 2}, {}, "devices on a host, which is 1"),
    ],
)
def test_invalid_tensor_parallel_is_rejected_before_writing(
    tmp_path, overrides, arguments, message
):
    with jax.default_device(jax.devices()[0]), pytest.raises(UserError, match=message):
        train_tiny_run(overrides, **arguments)
    assert not list(tmp_path.iterdir())
