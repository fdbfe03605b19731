"""The loss functions of a `Seq2Seq` model, and the `TrainStep` that the settings describe."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, Self

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from seq2seq_jax.array_types import PyTree, Variables
from seq2seq_jax.config import Settings
from seq2seq_jax.data.batching import MAX_LOGITS, Batch, limit_batch_size
from seq2seq_jax.data.sequences import PADDING_INDEX
from seq2seq_jax.errors import UserError
from seq2seq_jax.marks import END, NUM_SPECIAL_TOKENS, UNKNOWN
from seq2seq_jax.models.factory import apply_precision, estimate_model_cost
from seq2seq_jax.models.heads import Prediction, TokenHead
from seq2seq_jax.models.losses import (
    LOSSES_COLLECTION,
    coverage_loss,
    expected_risk,
    sown_losses,
    symmetric_kl,
)
from seq2seq_jax.models.seq2seq import CarryInput, Seq2Seq
from seq2seq_jax.ops.scan_unrolling import unroll_scans_for
from seq2seq_jax.ops.target import get_compile_target
from seq2seq_jax.training.optimizer import (
    OptimizerFactory,
    create_freeze_filter,
    create_learning_rate_schedule,
    create_optimizer,
)
from seq2seq_jax.training.scheduled_sampling import compute_forcing_ratio, draw_forcing
from seq2seq_jax.training.sharding import replicate_batch
from seq2seq_jax.training.train_step import LossContext, LossFn, LossOutput, StepConfig, TrainStep


@dataclasses.dataclass(frozen=True)
class TrainingModel:
    """A model with what it needs to be applied in training mode.

    Attributes:
        module: The Flax module.
        total_steps: The length of training, which decides how much compile time is worthwhile.
        rng_streams: The streams that custom modules draw from, besides "dropout".
        mutable: The collections that the forward pass may update.
        aux_loss_names: The names of the losses that custom modules sow.
    """

    module: Seq2Seq
    total_steps: int = 1
    rng_streams: tuple[str, ...] = ()
    mutable: tuple[str, ...] = ()
    aux_loss_names: tuple[str, ...] = ()

    @classmethod
    def from_module(cls, module: Seq2Seq, settings: Settings) -> Self:
        """Wraps a model that uses only dropout, and has no collection but its parameters."""
        # The loss normalizes a plain head's logits itself. Other heads may need probabilities.
        if type(module.head) is TokenHead:
            module = module.clone(head=module.head.clone(logits=True))
        return cls(apply_precision(module, settings), settings.train.horizon or 1)

    def apply(
        self, variables: Variables, method: Callable[[Seq2Seq], PyTree], rng: PRNGKeyArray
    ) -> tuple[PyTree, dict[str, Any]]:
        """Returns `method(module)`, and the collections that it updated."""
        rngs = {name: jax.random.fold_in(rng, index) for index, name in enumerate(self.rng_streams)}
        with unroll_scans_for(self.total_steps):
            output, collections = self.module.apply(
                variables, method=method, rngs=rngs | {"dropout": rng}, mutable=self.mutable
            )
        return output, dict(collections)


def compute_cross_entropy_loss(
    variables: Variables,
    batch: Batch,
    context: LossContext,
    *,
    model: TrainingModel,
    settings: Settings,
) -> LossOutput:
    """Returns the negative log-likelihood of the targets, summed over the tokens of `batch`.

    It includes label smoothing and the coverage loss. A head of real values, or a CTC head,
    supplies its own likelihood.
    """
    output, _ = _run_forward_pass(variables, batch, context, model, settings)
    return output


def compute_consistency_loss(
    variables: Variables,
    batch: Batch,
    context: LossContext,
    *,
    model: TrainingModel,
    settings: Settings,
) -> LossOutput:
    """Returns R-Drop's loss (Liang et al. 2021), summed over the tokens of `batch`.

    Each row is run twice, with independent dropout. The loss is the mean of the two
    cross-entropies, plus `train.consistency` times the symmetric KL divergence of the predictions.
    """
    # The copies are adjacent, so that both are on the same device.
    doubled_batch, doubled_carry = jax.tree.map(
        lambda rows: jnp.repeat(rows, 2, axis=0), (batch, context.carry)
    )
    output, prediction = _run_forward_pass(
        variables, doubled_batch, context._replace(carry=doubled_carry), model, settings
    )
    first, second = jnp.unstack(prediction.reshape(-1, 2, *prediction.shape[1:]), axis=1)
    divergence = jnp.where(batch.target.mask, symmetric_kl(first, second), 0).sum()
    return output._replace(
        loss=output.loss / 2 + settings.train.consistency * divergence,
        carry=jax.tree.map(lambda rows: rows[::2], output.carry),
    )


def _run_forward_pass(
    variables: Variables,
    batch: Batch,
    context: LossContext,
    model: TrainingModel,
    settings: Settings,
) -> tuple[LossOutput, Prediction]:
    """Returns the cross-entropy loss, and the head's prediction for each target step."""
    train = settings.train
    target_mask = batch.target.mask
    model_rng, forcing_rng = jax.random.split(context.rng)

    # Pure teacher forcing needs no mask, which lets the decoder process all positions at once.
    forcing = None
    if settings.forcing.schedule != "constant" or settings.forcing.ratio != 1:
        forcing = draw_forcing(
            forcing_rng,
            ratio=get_forcing_ratio(settings, context.step),
            shape=target_mask.shape,
            per=settings.forcing.per,
            feed=settings.forcing.feed,
        )

    packing_args: dict[str, Any] = {"segments": batch.segments} if batch.segments else {}

    def compute_example_losses(module: Seq2Seq) -> PyTree:
        return module.loss(
            *batch.source,
            *batch.target,
            forcing,
            train=True,
            carried=CarryInput(*batch.carry_input, context.carry) if batch.carry_input else None,
            smoothing=train.label_smoothing,
            **packing_args,
        )

    (example_losses, output), collections = model.apply(
        variables, compute_example_losses, model_rng
    )
    if train.coverage:
        token_coverage = jnp.where(target_mask, coverage_loss(output.attention), 0)
        example_losses += train.coverage * token_coverage.sum(axis=1)
    aux_losses = sown_losses(
        {LOSSES_COLLECTION: collections.pop(LOSSES_COLLECTION, {})}, target_mask
    )
    loss_output = LossOutput(
        loss=example_losses.sum(),
        aux_losses=aux_losses,
        collections=collections,
        carry=output.state if batch.carry_input else None,
    )
    return loss_output, output.prediction


def get_forcing_ratio(settings: Settings, step: ArrayLike) -> Float[Array, ""]:
    """Returns the teacher forcing ratio after `step` steps."""
    assert settings.train.horizon is not None
    return compute_forcing_ratio(
        settings.forcing.schedule,
        initial_ratio=settings.forcing.ratio,
        final_ratio=settings.forcing.final,
        progress=step / settings.train.horizon,
    )


class RewardCallback:
    """Computes the rewards of samples on the host, for a compiled loss.

    Attributes:
        reward_fn: Returns the reward of token ids, given the index of the training example.
        error: The first error of `reward_fn`. A compiled program cannot raise it, so the rewards
            become NaN, and the caller of the trainer raises this.
    """

    def __init__(self, reward_fn: Callable[[int, Sequence[int]], float]) -> None:
        self.reward_fn = reward_fn
        self.error: UserError | None = None

    def __call__(
        self,
        example_indices: Int[ArrayLike, "batch"],
        tokens: Int[ArrayLike, "batch samples time"],
        mask: Bool[ArrayLike, "batch samples time"],
        *,
        has_eos: bool,
    ) -> Float[np.ndarray, "batch samples"]:
        example_indices = np.asarray(example_indices)
        tokens = np.asarray(tokens)
        mask = np.asarray(mask)
        # Unlike a search, sampling may output a special token. It must count as a wrong token.
        is_special = tokens < NUM_SPECIAL_TOKENS
        if has_eos:
            is_special &= tokens != END
        tokens = np.where(is_special, UNKNOWN, tokens)

        rewards = np.zeros(tokens.shape[:2], np.float32)
        try:
            for row in np.flatnonzero(example_indices != PADDING_INDEX):
                samples = [
                    tuple(sample_tokens[sample_mask].tolist())
                    for sample_tokens, sample_mask in zip(tokens[row], mask[row], strict=True)
                ]
                reward_by_sample = {
                    sample: self.reward_fn(example_indices[row], sample) for sample in set(samples)
                }
                rewards[row] = [reward_by_sample[sample] for sample in samples]
        except UserError as error:
            self.error = self.error or error
            rewards[:] = np.nan
        return rewards

    def compute_rewards(
        self,
        batch: Batch,
        tokens: Int[Array, "batch samples time"],
        mask: Bool[Array, "batch samples time"],
        *,
        has_eos: bool,
    ) -> Float[Array, "batch samples"]:
        """Calls back to the host from a compiled program, for the samples of each row."""
        rewards = jax.pure_callback(
            functools.partial(self, has_eos=has_eos),
            jax.ShapeDtypeStruct(tokens.shape[:2], jnp.float32),
            *replicate_batch((batch.example_indices, tokens, mask)),
            vmap_method="sequential",
        )
        # One device makes the callback. The barriers keep XLA from sharding its result prematurely.
        rewards = jax.lax.optimization_barrier(rewards)
        replicated_rewards: Array = jax.lax.optimization_barrier(replicate_batch(rewards))
        return replicated_rewards


def mask_sample(
    tokens: Int[Array, "batch time"], batch: Batch, has_eos: bool
) -> Bool[Array, "batch time"]:
    """Returns a mask of each real row's tokens up to its first EOS or, without EOS, its labels."""
    if not has_eos:
        return jnp.asarray(batch.target.mask)
    is_eos = tokens == END
    is_up_to_first_eos = is_eos.cumsum(axis=1) == is_eos
    return is_up_to_first_eos & jnp.any(batch.target.mask, axis=1, keepdims=True)


def compute_minimum_risk_loss(
    variables: Variables,
    batch: Batch,
    context: LossContext,
    *,
    model: TrainingModel,
    settings: Settings,
    reward_callback: RewardCallback,
) -> LossOutput:
    """Returns 1 minus the expected reward of the model's samples, summed over the examples.

    This is minimum risk training (Shen et al. 2016). It differentiates the pass that draws the
    samples, so the probabilities are those that the samples came from, dropout included.
    """
    risk = settings.risk
    likelihood_rng, model_rng, sample_rng = jax.random.split(context.rng, 3)
    is_real_row = batch.target.mask.any(axis=1)
    has_eos = model.module.decoder.output_length(1) is None
    max_length = batch.target.mask.shape[1]
    if has_eos:  # Allow samples that are too long, so that the model learns to avoid them.
        max_length += 1 + max_length // 8

    def draw_sample(rng: PRNGKeyArray) -> tuple[PyTree, PyTree, PyTree]:
        (tokens, prediction), collections = model.apply(
            variables,
            lambda module: module.roll_out(*batch.source, max_length, rng, train=True),
            model_rng,  # The samples share their dropout, so each source is encoded once.
        )
        mask = mask_sample(tokens, batch, has_eos)
        log_probs = -jnp.where(mask, model.module.head.loss(prediction, tokens), 0).sum(axis=1)
        aux_losses = sown_losses({LOSSES_COLLECTION: collections.pop(LOSSES_COLLECTION, {})}, mask)
        return (tokens, mask, log_probs), aux_losses, collections

    sample_rngs = jax.random.split(sample_rng, risk.samples)
    samples, aux_losses, collections = jax.vmap(draw_sample, out_axes=(1, 0, 0))(sample_rngs)
    tokens, mask, log_probs = samples

    rewards = reward_callback.compute_rewards(batch, tokens, mask, has_eos=has_eos)
    loss = jnp.where(is_real_row, expected_risk(log_probs, 1 - rewards), 0).sum()
    if risk.likelihood:
        cross_entropy = compute_cross_entropy_loss(
            variables, batch, context._replace(rng=likelihood_rng), model=model, settings=settings
        ).loss
        # The step divides by the number of examples, but this term is a mean over tokens.
        token_count = jnp.maximum(count_target_tokens(batch), 1)
        loss += risk.likelihood * cross_entropy * count_examples(batch) / token_count
    return LossOutput(
        loss=loss,
        aux_losses=jax.tree.map(jnp.mean, aux_losses),
        collections=jax.tree.map(lambda per_sample: per_sample[0], collections),
        carry=context.carry,
    )


def count_target_tokens(batch: Batch) -> Int[Array, ""]:
    """Returns the number of target tokens that are not padding."""
    return jnp.sum(batch.target.mask)


def count_examples(batch: Batch) -> Int[Array, ""]:
    """Returns the number of rows that are not padding."""
    return jnp.any(batch.target.mask, axis=1).sum()


def count_microbatches(batch: Batch, *, module: Seq2Seq, settings: Settings) -> int:
    """Returns `train.accumulate`, or more if a CPU device's rows would exceed its memory limits.

    The limits are constants, so that a resumed run rounds as an uninterrupted one does. For an
    accelerator, the compiled step's memory decides instead (see `partitioner.py`).
    """
    target = get_compile_target()
    if target.platform != "cpu":
        return settings.train.accumulate
    row_count, target_length = batch.target.mask.shape
    logits_per_row = target_length * module.head.outputs
    if settings.risk.reward:
        logits_per_row *= settings.risk.samples
    elif settings.train.consistency:
        row_count *= 2
    stride = getattr(module.frontend, "stride", 1)
    max_rows = limit_batch_size(
        MAX_LOGITS // logits_per_row,
        source_length=math.ceil(batch.source.mask.shape[1] / stride),
        target_length=target_length,
        has_quadratic_memory=estimate_model_cost(module, settings.model).has_self_attention,
    )
    rows_per_device = math.ceil(row_count / target.row_shard_count)
    return max(settings.train.accumulate, math.ceil(rows_per_device / max_rows))


def create_loss_fn(
    model: TrainingModel, settings: Settings, reward_callback: RewardCallback | None = None
) -> LossFn:
    """Returns the loss that `settings` select. Minimum risk requires a `reward_callback`."""
    loss_fn: Callable[..., LossOutput] = compute_cross_entropy_loss
    if reward_callback is not None:
        loss_fn = functools.partial(compute_minimum_risk_loss, reward_callback=reward_callback)
    elif settings.train.consistency:
        loss_fn = compute_consistency_loss
    return functools.partial(loss_fn, model=model, settings=settings)


def trace_training_model(
    module: Seq2Seq,
    settings: Settings,
    variables: Variables,
    batch: Batch,
    carry: PyTree = None,
    reward_callback: RewardCallback | None = None,
) -> TrainingModel:
    """Traces the loss to find the RNG streams and the sown losses of custom modules.

    Args:
        module: The model.
        settings: The settings of the run.
        variables: The model's variables, or their shapes.
        batch: A training batch.
        carry: For truncated BPTT, the decoder's state or its shapes.
        reward_callback: For minimum risk training.
    """
    collection_names = [name for name in variables if name != "params"]
    model = TrainingModel.from_module(module, settings)
    model = dataclasses.replace(model, mutable=(LOSSES_COLLECTION, *collection_names))
    context = LossContext(jax.random.key(0), jax.ShapeDtypeStruct((), jnp.int32), carry)  # type: ignore[arg-type]
    while True:
        loss_fn = create_loss_fn(model, settings, reward_callback)
        try:
            output = jax.eval_shape(loss_fn, variables, batch, context)
        except flax.errors.InvalidRngError as error:
            # Flax gives the name of the missing stream only in its message.
            match = re.search('needs PRNG for "(.*)"', str(error))
            if not match or match[1] in model.rng_streams:
                raise
            model = dataclasses.replace(model, rng_streams=(*model.rng_streams, match[1]))
        else:
            return dataclasses.replace(model, aux_loss_names=tuple(sorted(output.aux_losses)))


def create_train_step(
    model: Seq2Seq | TrainingModel,
    settings: Settings,
    optimizer_factory: OptimizerFactory | None = None,
    reward_callback: RewardCallback | None = None,
) -> TrainStep:
    """Returns the train step that `settings` describe.

    Args:
        model: The model. One with custom modules must come from `trace_training_model`.
        settings: Settings whose `train.horizon` and `train.warmup` are resolved.
        optimizer_factory: Builds a custom optimizer.
        reward_callback: Selects the minimum-risk loss.
    """
    if not isinstance(model, TrainingModel):
        model = TrainingModel.from_module(model, settings)
    learning_rate = create_learning_rate_schedule(settings.train)
    config = StepConfig(
        ema_decay=settings.train.average,
        is_frozen=create_freeze_filter(settings),
        count_microbatches=functools.partial(
            count_microbatches, module=model.module, settings=settings
        ),
        count_targets=count_examples if reward_callback else count_target_tokens,
        count_examples=count_examples,
        aux_loss_names=model.aux_loss_names,
        schedules={
            "learning_rate": learning_rate,
            "forcing_ratio": functools.partial(get_forcing_ratio, settings),
        },
    )
    return TrainStep(
        loss_fn=create_loss_fn(model, settings, reward_callback),
        optimizer=create_optimizer(settings, learning_rate, optimizer_factory),
        config=config,
    )
