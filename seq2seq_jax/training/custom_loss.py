"""Adapts `Experiment.loss`, the user's training loss, to the train step."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from seq2seq_jax.array_types import Variables
from seq2seq_jax.config import Settings
from seq2seq_jax.data.batching import Batch
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import Experiment
from seq2seq_jax.models.losses import LOSSES_COLLECTION
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.ops.target import compile_for, get_compile_target
from seq2seq_jax.runs import fingerprint
from seq2seq_jax.training import losses
from seq2seq_jax.training.train_step import LossContext, LossOutput, TrainStep
from seq2seq_jax.user_code import bind_accepted_kwargs, call_user_function, declares_parameter

# Has the signature of `losses.RewardCallback.compute_rewards`.
type RewardFn = Callable[..., Float[Array, "batch samples"]]

FINGERPRINT_STEP = 7
FINGERPRINT_STEPS_PER_EPOCH = 3
# The initial variables of a fingerprint differ from the current ones by this factor.
FINGERPRINT_INITIAL_SCALE = 0.5


@dataclasses.dataclass(frozen=True)
class CustomLoss:
    """The `LossFn` that calls `experiment.loss`.

    Attributes:
        experiment: An experiment with a `loss`, whose `own` parameter is bound.
        model: The model that the loss receives.
        steps_per_epoch: The number of steps in one pass over the train split.
        reward_fn: Computes `risk.reward`, if that is set.
    """

    experiment: Experiment
    model: Seq2Seq
    steps_per_epoch: int
    reward_fn: RewardFn | None = None

    def count_terms(self, batch: Batch) -> Int[Array, ""]:
        """Returns the number of terms that the user's loss is a mean of."""
        if self.experiment.loss_average == "example":
            return losses.count_examples(batch)
        return losses.count_target_tokens(batch)

    def __call__(self, variables: Variables, batch: Batch, context: LossContext) -> LossOutput:
        """Returns the loss and the metrics as sums, so that those of microbatches add up."""
        assert self.experiment.loss
        term_count = self.count_terms(batch)
        # A microbatch may be all padding, and the user's mean is then 0 / 0. Unlike a product with
        # 0, `where` discards a NaN: here in the gradients, and below in the values.
        params = jax.tree.map(
            lambda param: jnp.where(term_count > 0, param, jax.lax.stop_gradient(param)),
            variables["params"],
        )

        def convert_to_sum(mean: Float[Array, ""]) -> Float[Array, ""]:
            return jnp.where(term_count > 0, term_count * jnp.asarray(mean, jnp.float32), 0)

        loss_fn = bind_accepted_kwargs(
            self.experiment.loss,
            step=context.step,
            epoch=context.step // self.steps_per_epoch,
            initial_variables=context.initial_variables,
            reward=functools.partial(self._compute_rewards, batch),
        )
        with compile_for(get_compile_target()._replace(allows_cudnn=False)):  # It may use `vmap`.
            result = call_user_function(
                loss_fn, self.model, {**variables, "params": params}, batch, context.rng
            )
        loss, metrics, collections = _unpack_result(result)
        return LossOutput(
            loss=convert_to_sum(loss),
            metrics={name: convert_to_sum(value) for name, value in metrics.items()},
            collections={
                name: collections[name]
                for name in variables
                if name in collections and name != "params"
            },
        )

    def _compute_rewards(
        self, batch: Batch, tokens: Int[Array, "batch *samples time"]
    ) -> Float[Array, "batch *samples"]:
        assert self.reward_fn
        row_count = len(batch.target.mask)
        is_token_array = tokens.ndim >= 2 and jnp.issubdtype(tokens.dtype, jnp.integer)
        if not is_token_array or len(tokens) != row_count:
            raise UserError(
                f"reward requires token ids of shape ({row_count}, ..., time), not {tokens.dtype} "
                f"of shape {tokens.shape}"
            )
        samples = tokens.reshape(row_count, -1, tokens.shape[-1])
        has_eos = self.model.decoder.output_length(1) is None
        mask_samples = functools.partial(losses.mask_sample, batch=batch, has_eos=has_eos)
        mask = jax.vmap(mask_samples, in_axes=1, out_axes=1)(samples)
        return self.reward_fn(batch, samples, mask, has_eos=has_eos).reshape(tokens.shape[:-1])


def _unpack_result(result: Any) -> tuple[Array, Mapping[str, Array], Variables]:
    """Returns the loss, the metrics and any updated collections that the user's loss returned."""
    is_tuple = isinstance(result, tuple) and len(result) in (2, 3)
    if not is_tuple or not all(isinstance(item, Mapping) for item in result[1:]):
        raise UserError(
            "Experiment.loss must return (loss, metrics) or (loss, metrics, collections), where "
            "metrics is a dict of scalars, which may be empty"
        )
    loss, metrics = result[:2]
    collections = result[2] if len(result) == 3 else {}
    for name, value in [("loss", loss), *metrics.items()]:
        is_scalar = isinstance(value, int | float) or getattr(value, "shape", None) == ()
        if not (is_scalar and isinstance(name, str)):
            description = getattr(value, "shape", type(value).__name__)
            raise UserError(
                f"Experiment.loss must return scalars with string names, but {name!r} is "
                f"{description}"
            )
    return loss, metrics, collections


def create_custom_train_step(
    custom_loss: CustomLoss, settings: Settings, variables: Variables, batch: Batch
) -> TrainStep:
    """Returns the train step that minimizes `custom_loss`.

    Args:
        custom_loss: The user's loss.
        settings: Settings whose `train.horizon` and `train.warmup` are resolved.
        variables: The model's variables, or their shapes.
        batch: A training batch, on which the loss is traced to find the names of its metrics.
    """
    experiment = custom_loss.experiment
    output = _trace_and_validate(custom_loss, settings, variables, batch)
    train_step = losses.create_train_step(custom_loss.model, settings, experiment.optimizer)
    config = dataclasses.replace(
        train_step.config,
        count_targets=custom_loss.count_terms,
        aux_loss_names=tuple(sorted(output.metrics)),
        keep_initial_variables=declares_parameter(experiment.loss, "initial_variables"),
        schedules={"learning_rate": train_step.config.schedules["learning_rate"]},
    )
    return dataclasses.replace(train_step, loss_fn=custom_loss, config=config)


def _trace_and_validate(
    custom_loss: CustomLoss, settings: Settings, variables: Variables, batch: Batch
) -> LossOutput:
    """Returns the shapes of the output. Raises if the loss drops what the model sows or updates."""
    state_names = variables.keys() - {"params"}
    mutated_names: set[str] = set()

    def record_mutable_collections(
        method: Callable[..., Any], args: Any, kwargs: Any, context: nn.module.InterceptorContext
    ) -> Any:
        if context.module.scope is not None:
            names = (LOSSES_COLLECTION, *state_names)
            mutated_names.update(filter(context.module.is_mutable_collection, names))
        return method(*args, **kwargs)

    context = LossContext(jax.random.key(0), jnp.int32(0), initial_variables=variables)
    with nn.intercept_methods(record_mutable_collections):
        output: LossOutput = jax.eval_shape(custom_loss.__call__, variables, batch, context)

    dropped_names = (mutated_names & state_names) - output.collections.keys()
    if dropped_names:
        raise UserError(
            f"Experiment.loss updates the collection {min(dropped_names)!r}, so it must return "
            "(loss, metrics, collections)"
        )
    if LOSSES_COLLECTION not in mutated_names:
        model = losses.trace_training_model(custom_loss.model, settings, variables, batch)
        if model.aux_loss_names:
            raise UserError(
                f"the model sows the loss {model.aux_loss_names[0]!r}, which Experiment.loss "
                'ignores; apply the model with mutable="losses", and add its sown_losses'
            )
    return output


def compute_loss_fingerprint(
    experiment: Experiment, model: Seq2Seq, variable_shapes: Variables, batch: Batch
) -> fingerprint.CodeFingerprint:
    """Returns the loss of `batch` for synthetic variables, and a hash of its gradient's program."""

    def compute_synthetic_rewards(batch: Batch, tokens: Array, mask: Array, has_eos: bool) -> Array:
        # The reward has its own fingerprint, and a program with a callback cannot be hashed.
        return jnp.sin(jnp.where(mask, tokens, 0).sum(axis=-1))

    custom_loss = CustomLoss(
        experiment, model, FINGERPRINT_STEPS_PER_EPOCH, compute_synthetic_rewards
    )

    def compute_loss(variables: Variables, batch: Batch) -> Float[Array, ""]:
        initial_params = jax.tree.map(
            lambda param: FINGERPRINT_INITIAL_SCALE * param, variables["params"]
        )
        context = LossContext(
            rng=jax.random.key(0),
            step=jnp.int32(FINGERPRINT_STEP),
            initial_variables=jax.lax.stop_gradient({**variables, "params": initial_params}),
        )
        return custom_loss(variables, batch, context).loss

    return fingerprint.compute_loss_fingerprint(compute_loss, variable_shapes, batch)
