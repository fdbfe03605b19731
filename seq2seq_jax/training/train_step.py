"""The train step: loss, gradients, optimizer update and EMA, for any loss function.

All of it is pure. Randomness depends only on the seed and the step number, so a checkpoint needs
no RNG state, and a resumed run equals an uninterrupted one.

The loss functions are in training/losses.py. Several seeds are a `vmap` of this step.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from seq2seq_jax.array_types import Params, PyTree, Variables
from seq2seq_jax.data.batching import STEPS_PER_CALL, BatchGroup
from seq2seq_jax.models.base import cast_like
from seq2seq_jax.ops.target import compile_for, get_compile_target
from seq2seq_jax.training.optimizer import FreezeFilter, global_norm, merge_frozen, split_frozen
from seq2seq_jax.training.sharding import DATA_AXIS, constrain_sharding, shard_batch

type Scalar = Float[Array, ""]

# The decay of the EMA is `min(ema_decay, step / (step + EMA_WARMUP))`.
EMA_WARMUP = 10


class TrainState(NamedTuple):
    """All the arrays of a checkpoint.

    Attributes:
        step: The number of steps completed.
        params: The parameters that the optimizer updates, and any frozen ones.
        ema_params: The exponential moving average of `params`, for evaluation and prediction.
        opt_state: The optimizer's state, for the parameters that are not frozen.
        collections: The model's other variable collections, such as `batch_stats`.
        carry: The decoder's state at the end of the previous batch, for truncated BPTT.
        initial_variables: With `StepConfig.keep_initial_variables`, the variables at step 0,
            without the frozen parameters, which `params` still has.
    """

    step: Int[Array, ""]
    params: Params
    ema_params: Params
    opt_state: optax.OptState
    collections: Variables
    carry: PyTree = None
    initial_variables: Variables | None = None

    @property
    def eval_variables(self) -> Variables:
        """The variables to evaluate and predict with."""
        return {"params": self.ema_params, **self.collections}


class LossContext(NamedTuple):
    """What a loss function gets besides the variables and the batch.

    Attributes:
        rng: A key that is unique to this step and microbatch.
        step: The number of steps completed, for schedules.
        carry: The `LossOutput.carry` of the previous step, for the rows of this batch.
        initial_variables: With `StepConfig.keep_initial_variables`, the variables at step 0.
    """

    rng: PRNGKeyArray
    step: Int[Array, ""]
    carry: PyTree = None
    initial_variables: Variables | None = None


class LossOutput(NamedTuple):
    """What a loss function returns.

    Attributes:
        loss: The loss, which the step divides by `StepConfig.count_targets(batch)`.
        aux_losses: Further terms, by name, each a mean over examples. The step adds and logs them.
        collections: The variable collections that the forward pass updated.
        carry: Batch-first state for the next step.
        metrics: Scalars that the step divides as it does `loss`, and logs with `aux_losses`.
    """

    loss: Scalar
    aux_losses: Mapping[str, Scalar] = {}
    collections: Variables = {}  # noqa: RUF012
    carry: PyTree = None
    metrics: Mapping[str, Scalar] = {}


type LossFn = Callable[[Variables, PyTree, LossContext], LossOutput]
# Maps the variable collections, a microbatch and its context to the gradients and the output.
type GradFn = Callable[[Variables, PyTree, LossContext], tuple[Params, LossOutput]]


class StepMetrics(NamedTuple):
    """The metrics of one step or, with a leading axis, of each step in a batch group.

    Attributes:
        loss: The mean loss, including the auxiliary losses.
        target_count: The denominator of that mean.
        gradient_norm: The global norm of the gradients, before clipping.
        aux_losses: Each auxiliary loss, by name.
        schedules: The value of each of `StepConfig.schedules`.
    """

    loss: Float[Array, "..."]
    target_count: Float[Array, "..."]
    gradient_norm: Float[Array, "..."]
    aux_losses: Mapping[str, Float[Array, "..."]]
    schedules: Mapping[str, Float[Array, "..."]]


def _count_one(batch: PyTree) -> int:
    return 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepConfig:
    """Options of the train step. The defaults give a plain optimizer update.

    Attributes:
        ema_decay: The decay of `TrainState.ema_params`. With 0, they equal the parameters.
        is_frozen: Returns whether the variable at a path must not change.
        count_microbatches: Returns the minimum number of microbatches to accumulate gradients over.
        count_targets: Returns the denominator of a batch's loss, such as its unpadded tokens.
            The loss function must then return a sum of that many terms, and ignore rows of zeros.
        count_examples: Returns the unpadded rows, which weight a microbatch's auxiliary losses.
        aux_loss_names: The keys of `LossOutput.aux_losses` and `LossOutput.metrics`.
        keep_initial_variables: Whether the loss function gets the variables of step 0.
        schedules: Functions of the step to log, by name, such as the learning rate.
    """

    ema_decay: float = 0.0
    is_frozen: FreezeFilter | None = None
    count_microbatches: Callable[[PyTree], int] = _count_one
    count_targets: Callable[[PyTree], ArrayLike] = _count_one
    count_examples: Callable[[PyTree], ArrayLike] = _count_one
    aux_loss_names: tuple[str, ...] = ()
    keep_initial_variables: bool = False
    schedules: Mapping[str, optax.Schedule] = dataclasses.field(default_factory=dict)

    @property
    def allows_padding_rows(self) -> bool:
        """Whether the loss is a masked sum, so that a batch may be padded and split."""
        return self.count_targets is not _count_one


class StepLayout(NamedTuple):
    """What the `Partitioner` chooses for the step. The defaults are for one device.

    Attributes:
        min_microbatch_count: The number of microbatches that a device's memory requires.
        param_specs: The `PartitionSpec` of each parameter while the loss is computed.
        fsdp_specs: With FSDP, the `PartitionSpec` of each parameter between steps.
    """

    min_microbatch_count: int = 1
    param_specs: Params | None = None
    fsdp_specs: Params | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class TrainStep:
    """Minimizes `loss_fn(variables, batch, context)` with `optimizer`, for one seed."""

    loss_fn: LossFn
    optimizer: optax.GradientTransformation
    config: StepConfig = dataclasses.field(default_factory=StepConfig)
    layout: StepLayout = dataclasses.field(default_factory=StepLayout)

    def init_state(self, variables: Variables, carry: PyTree = None) -> TrainState:
        """Returns the state at step 0."""
        collections = dict(variables)
        params = collections.pop("params")
        trainable_params, _ = split_frozen(params, self.config.is_frozen)
        initial_variables = {"params": trainable_params, **collections}
        return TrainState(
            step=jnp.zeros((), jnp.int32),
            params=params,
            ema_params=params,
            opt_state=self.optimizer.init(trainable_params),
            collections=collections,
            carry=carry,
            initial_variables=initial_variables if self.config.keep_initial_variables else None,
        )

    def __call__(
        self, state: TrainState, batch: PyTree, rng: PRNGKeyArray
    ) -> tuple[TrainState, StepMetrics]:
        """Applies one optimizer update, and updates the EMA of the parameters.

        Args:
            state: The state before the update.
            batch: A pytree of batch-first arrays.
            rng: The run's key, which is the same at every step.

        Returns:
            The new state and the metrics of this step.
        """
        config = self.config
        step_rng = jax.random.fold_in(rng, state.step)
        output, grads = self.compute_gradients(state, batch, step_rng)

        params, frozen_params = split_frozen(state.params, config.is_frozen)
        optimizer = optax.with_extra_args_support(self.optimizer)
        updates, opt_state = optimizer.update(grads, state.opt_state, params, value=output.loss)
        params = optax.apply_updates(params, updates)

        # Warm up the decay, so that the initial parameters do not dominate the EMA of a short run.
        ema_decay = jnp.minimum(config.ema_decay, state.step / (state.step + EMA_WARMUP))
        ema_params, _ = split_frozen(state.ema_params, config.is_frozen)
        ema_params = optax.incremental_update(params, ema_params, step_size=1 - ema_decay)

        collections = {}
        for name, previous in state.collections.items():
            # A frozen module also keeps its batch statistics.
            _, frozen_variables = split_frozen(previous, config.is_frozen)
            collections[name] = merge_frozen(output.collections[name], frozen_variables)

        new_state = TrainState(
            step=state.step + 1,
            params=merge_frozen(params, frozen_params),
            ema_params=merge_frozen(ema_params, frozen_params),
            opt_state=opt_state,
            collections=collections,
            carry=output.carry,
            initial_variables=state.initial_variables,
        )
        metrics = StepMetrics(
            loss=output.loss,
            target_count=jnp.asarray(config.count_targets(batch)),
            gradient_norm=global_norm(grads),
            aux_losses=output.aux_losses,
            schedules={
                name: jnp.asarray(schedule(state.step))
                for name, schedule in config.schedules.items()
            },
        )
        return cast_like(new_state, state), metrics

    def compute_gradients(
        self, state: TrainState, batch: PyTree, rng: PRNGKeyArray
    ) -> tuple[LossOutput, Params]:
        """Returns the mean loss of `batch`, and its gradients for the trainable parameters.

        The returned `loss` includes the auxiliary losses.
        """
        config = self.config
        layout = self.layout
        # With FSDP this is the all-gather, which all microbatches and time steps then share.
        all_params = constrain_sharding(state.params, layout.param_specs)
        params, frozen_params = split_frozen(all_params, config.is_frozen)
        grad_specs = layout.fsdp_specs or layout.param_specs
        if grad_specs:
            grad_specs, _ = split_frozen(grad_specs, config.is_frozen)
        # The denominators are those of the whole batch, so the microbatches' losses add up.
        target_count = config.count_targets(batch)
        example_count = config.count_examples(batch)

        def compute_loss(
            params: Params, collections: Variables, microbatch: PyTree, context: LossContext
        ) -> tuple[Scalar, LossOutput]:
            all_params = merge_frozen(params, frozen_params)
            if layout.fsdp_specs:
                all_params = jax.tree.map_with_path(
                    _constrain_embedding, all_params, layout.param_specs
                )
            if layout.param_specs:
                all_params = _unbox_params(all_params)
            variables = {"params": all_params, **collections}
            output = self.loss_fn(variables, microbatch, context)
            example_fraction = config.count_examples(microbatch) / example_count
            aux_losses = optax.tree.scale(example_fraction, output.aux_losses)
            loss = output.loss / target_count + sum(aux_losses.values())
            metrics = {name: value / target_count for name, value in output.metrics.items()}
            return loss, LossOutput(
                loss, {**aux_losses, **metrics}, {**collections, **output.collections}, output.carry
            )

        grad_fn = functools.partial(jax.grad(compute_loss, has_aux=True), params)
        context = LossContext(rng, state.step, state.carry, self._get_initial_variables(state))
        microbatch_count = self.count_microbatches(batch)
        if microbatch_count == 1:
            grads, output = grad_fn(state.collections, batch, context)
            return output, constrain_sharding(grads, grad_specs)
        return _accumulate_gradients(
            grad_fn,
            params,
            state.collections,
            batch,
            context,
            microbatch_count=microbatch_count,
            grad_specs=grad_specs,
            # FSDP has no memory for whole gradients, and batch statistics span all the devices.
            reduce_once=not (layout.fsdp_specs or state.collections),
        )

    def _get_initial_variables(self, state: TrainState) -> Variables | None:
        """Returns all the variables of step 0, sharded as the loss function's variables are."""
        if state.initial_variables is None:
            return None
        _, frozen_params = split_frozen(state.params, self.config.is_frozen)
        params = merge_frozen(state.initial_variables["params"], frozen_params)
        if self.layout.param_specs:
            params = _unbox_params(constrain_sharding(params, self.layout.param_specs))
        return {**state.initial_variables, "params": params}

    def count_microbatches(self, batch: PyTree) -> int:
        """Returns the number of microbatches for `batch`: at most the rows on one device."""
        row_count = jax.tree.leaves(batch)[0].shape[0]
        rows_per_device: int = math.ceil(row_count / get_compile_target().row_shard_count)
        count = max(self.config.count_microbatches(batch), self.layout.min_microbatch_count)
        return min(count, rows_per_device)

    def run_steps(
        self, state: TrainState, batch_group: BatchGroup, seed: ArrayLike
    ) -> tuple[TrainState, StepMetrics]:
        """Runs a step on each batch of `batch_group`, from its `start` to its `stop`.

        This is the compiled program. Several steps in one call amortize the dispatch time. The
        bounds are traced, so one program serves wherever logging or evaluation splits a group.

        Returns:
            The new state, and `STEPS_PER_CALL` values of each metric: 0 outside the bounds.
        """
        _, rng = split_seed(seed)

        def run_step(
            index: Int[Array, ""], loop_state: tuple[TrainState, StepMetrics]
        ) -> tuple[TrainState, StepMetrics]:
            state, group_metrics = loop_state
            batch = jax.tree.map(lambda batches: batches[index], batch_group.batches)
            state, metrics = self(state, batch, rng)
            group_metrics = jax.tree.map(
                lambda values, value: values.at[index].set(value.astype(values.dtype)),
                group_metrics,
                metrics,
            )
            return state, group_metrics

        zeros = jnp.zeros(STEPS_PER_CALL, jnp.float32)
        group_metrics = StepMetrics(
            loss=zeros,
            target_count=zeros,
            gradient_norm=zeros,
            aux_losses=dict.fromkeys(self.config.aux_loss_names, zeros),
            schedules=dict.fromkeys(self.config.schedules, zeros),
        )
        state, group_metrics = jax.lax.fori_loop(
            batch_group.start, batch_group.stop, run_step, (state, group_metrics)
        )
        return state, group_metrics


def split_seed(seed: ArrayLike) -> tuple[PRNGKeyArray, PRNGKeyArray]:
    """Returns the key for initialization and the key for training."""
    init_rng, train_rng = jax.random.split(jax.random.key(seed))
    return init_rng, train_rng


def _constrain_embedding(path: tuple[object, ...], param: Array, spec: P) -> Array:
    """Constrains an embedding table, and so its gradient, to have the gathered sharding.

    XLA would otherwise compute an FSDP shard of that gradient by resharding the activations.
    """
    is_table = jax.tree_util.DictKey("embedding") == path[-1]
    return constrain_sharding(param, spec) if is_table else param


def _unbox_params(params: Params) -> Params:
    """Removes `nn.Partitioned` boxes, whose logical axis names Flax would take for mesh axes."""
    return jax.tree.map(
        lambda node: node.value if isinstance(node, nn.Partitioned) else node,
        params,
        is_leaf=lambda node: isinstance(node, nn.Partitioned),
    )


def _accumulate_gradients(
    grad_fn: GradFn,
    params: Params,
    collections: Variables,
    batch: PyTree,
    context: LossContext,
    *,
    microbatch_count: int,
    grad_specs: Params | None,
    reduce_once: bool,
) -> tuple[LossOutput, Params]:
    """Sums the losses and gradients of the microbatches of `batch`, in a scan to save memory.

    With `reduce_once`, each data-parallel shard sums its own gradients under `vmap`, and the
    devices all-reduce them after the scan. Otherwise they reduce those of every microbatch.
    """
    row_count = len(jax.tree.leaves(batch)[0])
    target = get_compile_target()
    shard_count = target.row_shard_count
    shard_rows = math.ceil(row_count / shard_count)
    shard_shape = (shard_count,) if reduce_once and shard_count > 1 else ()
    if shard_shape:
        grad_fn = _vmap_over_shards(grad_fn)
        target = target._replace(row_shard_count=1, row_axis=None, allows_cudnn=False)
        grad_specs = jax.tree.map(lambda spec: P(DATA_AXIS, *spec), grad_specs)

    def split_rows(array: Array) -> Array:
        # Each device splits its own rows, so none moves.
        row_shape = array.shape[1:]
        array = _pad_to_multiple(array, shard_count, axis=0).reshape(shard_count, -1, *row_shape)
        array = _pad_to_multiple(array, microbatch_count, axis=1)
        array = jnp.moveaxis(array.reshape(shard_count, -1, microbatch_count, *row_shape), 2, 0)
        return array.reshape(microbatch_count, *shard_shape, -1, *row_shape)

    def merge_rows(array: Array) -> Array:
        row_shape = array.shape[2 + len(shard_shape) :]
        array = jnp.moveaxis(array.reshape(microbatch_count, shard_count, -1, *row_shape), 0, 2)
        array = jax.lax.collapse(array, 1, 3)[:, :shard_rows]
        return jax.lax.collapse(array, 0, 2)[:row_count]

    def add_microbatch(
        loop_state: tuple[Params, Variables], inputs: tuple[PyTree, PyTree, PRNGKeyArray]
    ) -> tuple[tuple[Params, Variables], LossOutput]:
        grad_sum, collections = loop_state
        microbatch, carry, rng = inputs
        microbatch, carry = shard_batch((microbatch, carry))
        with compile_for(target):
            grads, output = grad_fn(collections, microbatch, context._replace(rng=rng, carry=carry))
        grad_sum = optax.tree.add(grad_sum, constrain_sharding(grads, grad_specs))
        collections = cast_like(output.collections, collections)
        return (grad_sum, collections), output._replace(collections={})

    microbatches, carries = jax.tree.map(split_rows, (batch, context.carry))
    rngs = jax.random.split(context.rng, microbatch_count)
    zeros = jax.tree.map(lambda param: jnp.zeros(shard_shape + param.shape, param.dtype), params)
    (grads, collections), outputs = jax.lax.scan(
        add_microbatch,
        (constrain_sharding(zeros, grad_specs), collections),
        (microbatches, carries, rngs),
    )
    if shard_shape:
        grads = jax.tree.map(lambda shard_grads: shard_grads.sum(axis=0), grads)
    output = LossOutput(
        loss=outputs.loss.sum(),
        aux_losses=jax.tree.map(jnp.sum, outputs.aux_losses),
        collections=collections,
        carry=jax.tree.map(merge_rows, outputs.carry),
    )
    return output, grads


def _vmap_over_shards(grad_fn: GradFn) -> GradFn:
    """Returns `grad_fn` for a microbatch with a leading shard axis. Each shard gets its own key."""

    def compute_shard_gradients(
        collections: Variables, microbatch: PyTree, context: LossContext
    ) -> tuple[Params, LossOutput]:
        def compute_gradients(
            rows: PyTree, carry: PyTree, rng: PRNGKeyArray
        ) -> tuple[Params, LossOutput]:
            return grad_fn(collections, rows, context._replace(rng=rng, carry=carry))

        rngs = jax.random.split(context.rng, len(jax.tree.leaves(microbatch)[0]))
        return jax.vmap(compute_gradients)(microbatch, context.carry, shard_batch(rngs))

    return compute_shard_gradients


def _pad_to_multiple(array: Array, divisor: int, axis: int) -> Array:
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, -array.shape[axis] % divisor)
    return jnp.pad(array, padding)
