"""This library's side of the train step benchmark: the trainer's compiled step on random data."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from benchmarks import workloads
from benchmarks.interleaving import serve_step_timings
from benchmarks.jax_process import add_override_flags, configure_worker
from benchmarks.peers import T5_NAME
from benchmarks.workloads import LEARNING_RATES, Batches, LSTMShape, TransformerStepShape
from seq2seq_jax import Seq2Seq, Settings
from seq2seq_jax.array_types import Variables
from seq2seq_jax.cli.process import configure_cpu_training
from seq2seq_jax.config import override_settings
from seq2seq_jax.data.batching import Batch, BatchGroup, Segments
from seq2seq_jax.data.sequences import Padded
from seq2seq_jax.experiment import find_experiment
from seq2seq_jax.marks import PAD
from seq2seq_jax.models.factory import build_model, estimate_model_cost
from seq2seq_jax.ops import xla_options
from seq2seq_jax.ops.accelerators import Hardware
from seq2seq_jax.training.job import select_cpu_options
from seq2seq_jax.training.losses import create_train_step
from seq2seq_jax.training.partitioner import Partitioner, create_partitioner

type Overrides = Mapping[str, object]

LUONG_MODEL = {"model.attention": "general", "model.layer_norm": False, "model.bridge": False}
PLAIN_ADAM = {
    "train.schedule": "constant",
    "train.horizon": 100_000,  # A step is timed as a long run compiles it.
    "train.warmup": 0,
    "train.weight_decay": 0,
    "train.label_smoothing": 0,
    "model.dropout": 0,
}


class Workload(NamedTuple):
    model: Seq2Seq
    settings: Settings
    init_variables: Callable[[], Variables]
    batch_group: BatchGroup


def create_batch_group(batches: Batches, has_segments: bool = False) -> BatchGroup:
    source = Padded(batches.source, batches.source != PAD)
    target = Padded(batches.target, batches.target != PAD)
    segments = None
    if has_segments:
        segments = Segments(source.mask.astype(np.int32), target.mask.astype(np.int32))
    step_count, row_count, _ = batches.source.shape
    return BatchGroup(
        Batch(source, target, segments=segments), 0, step_count, global_batch_size=row_count
    )


def create_lstm_workload(shape: LSTMShape, overrides: Overrides) -> Workload:
    defaults = {
        "model.embedding": shape.embedding_size,
        "model.hidden": shape.hidden_size,
        "train.learning_rate": LEARNING_RATES["lstm"],
    }
    settings = override_settings(Settings(), {**LUONG_MODEL, **PLAIN_ADAM, **defaults, **overrides})
    model = build_model(settings.model, shape.vocabulary_size, shape.vocabulary_size, {})
    variables = {"params": unflatten_dict(workloads.create_lstm_params(shape), sep="/")}
    batch_group = create_batch_group(workloads.create_lstm_batches(shape))
    return Workload(model, settings, lambda: variables, batch_group)


def create_transformer_workload(shape: TransformerStepShape, overrides: Overrides) -> Workload:
    """Returns the model of `translate:base`. With `train.pack`, each row is one segment."""
    defaults = {
        **shape.build_settings(),
        "train.learning_rate": LEARNING_RATES["transformer"],
        "train.label_smoothing": workloads.LABEL_SMOOTHING,
    }
    _, experiment = find_experiment("translate:base")
    settings = override_settings(experiment.settings, {**PLAIN_ADAM, **defaults, **overrides})
    model = build_model(settings.model, shape.vocabulary_size, shape.vocabulary_size, {})
    batches = workloads.create_transformer_batches(shape)
    row = batches.source[0, :1]
    init_variables = jax.jit(
        lambda: model.init(jax.random.key(0), row, row != PAD, row),
        compiler_options=xla_options.get_compiler_options(),
    )
    batch_group = create_batch_group(batches, has_segments=bool(settings.train.pack))
    return Workload(model, settings, init_variables, batch_group)


def create_t5_workload(overrides: Overrides) -> Workload:
    from seq2seq_jax.pretrained.importer import load_pretrained_run

    run = load_pretrained_run(T5_NAME)
    defaults = {
        "train.learning_rate": LEARNING_RATES["t5"],
        "train.freeze": ["head/bias"],  # The checkpoint has no output bias to train.
    }
    settings = override_settings(run.settings, {**PLAIN_ADAM, **defaults, **overrides})
    model = build_model(settings.model, len(run.target), len(run.target), {})
    batch_group = create_batch_group(workloads.create_t5_batches())
    return Workload(model, settings, lambda: run.variables, batch_group)


def partition_workload(workload: Workload, hardware: Hardware | None = None) -> Partitioner:
    """Returns the partitioner that the trainer would create for `hardware`."""
    model, settings, init_variables, batch_group = workload
    train_step = create_train_step(model, settings)
    return create_partitioner(
        train_step,
        jax.eval_shape(train_step.init_state, jax.eval_shape(init_variables)),
        [batch_group],
        hardware=hardware,
        shard_setting=settings.train.shard,
        tensor_parallel=settings.train.tensor_parallel,
        cpu_options=select_cpu_options(settings, estimate_model_cost(model, settings.model)),
    )


def serve_workload(workload: Workload) -> None:
    """Compiles the train step as the trainer does, and times it on request."""
    partitioner = partition_workload(workload)
    host_group = workload.batch_group
    rows = partitioner.get_host_rows(host_group.batches.source.values.shape[1])
    host_batches = jax.tree.map(lambda array: array[:, rows], host_group.batches)
    # The trainer prefetches its batches, and the peer's are on the device too.
    batch_group = partitioner.copy_group_to_devices([host_group._replace(batches=host_batches)])
    seed = partitioner.copy_to_devices([np.uint32(0)], partitioner.seed_sharding)
    with ThreadPoolExecutor() as executor:
        partitioner.precompile(batch_group, executor)
        state = jax.jit(partitioner.train_step.init_state)(workload.init_variables())
        # Copying through the host gives the parameters and their EMA separate buffers to donate.
        state = jax.device_get(state)
        state = partitioner.stack_seeds([state])

    def run_steps() -> list[float]:
        nonlocal state
        state, metrics = partitioner.run_steps(state, batch_group, seed)
        losses: list[float] = np.asarray(metrics.loss)[: batch_group.stop].tolist()
        return losses

    step = partitioner.get_compiled_step(batch_group)
    serve_step_timings(
        run_steps,
        device=partitioner.hardware.devices[0].device_kind,
        device_count=partitioner.mesh.size,
        flops=step.flops,
        microbatches=step.microbatch_count,
    )


def main() -> None:
    parser = workloads.create_step_parser(__doc__)
    add_override_flags(parser)
    arguments = parser.parse_args()
    configure_worker(arguments)
    configure_cpu_training()

    overrides = {"train.precision": arguments.precision, **dict(arguments.set)}
    if arguments.workload == "t5":
        serve_workload(create_t5_workload(overrides))
    elif arguments.workload == "transformer":
        shape = workloads.resize_shape(TransformerStepShape(), arguments.size)
        serve_workload(create_transformer_workload(shape, overrides))
    else:
        lstm_shape = workloads.LSTM_SHAPES[arguments.workload]
        lstm_shape = workloads.resize_shape(lstm_shape, arguments.size)
        serve_workload(create_lstm_workload(lstm_shape, overrides))


if __name__ == "__main__":
    main()
