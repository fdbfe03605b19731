"""Losses over padded batches, and the auxiliary losses that modules sow."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Bool, Float, Int, Shaped

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.errors import UserError
from seq2seq_jax.ops.sharding_types import use_auto_axes

LOSSES_COLLECTION = "losses"  # The Flax collection into which modules sow auxiliary losses.


def cross_entropy(
    log_probs: Float[Array, "*leading vocabulary"],
    targets: Int[Array, "*leading"],
    smoothing: float = 0.0,
) -> Float[Array, "*leading"]:
    """Returns the cross-entropy of each target, in nats.

    Args:
        log_probs: Log-probabilities, as `TokenHead` predicts them, `[..., vocabulary]`.
        targets: Token ids. An id outside the vocabulary gives NaN, which `masked_mean` can mask.
        smoothing: The label smoothing (Szegedy et al. 2016): the fraction of each target's
            probability that is spread uniformly over the vocabulary.
    """
    vocabulary_size = log_probs.shape[-1]
    is_target = jax.nn.one_hot(targets, vocabulary_size, dtype=bool)
    nll = -jnp.where(is_target, log_probs, 0).sum(axis=-1)
    nll = jnp.where((targets >= 0) & (targets < vocabulary_size), nll, jnp.nan)
    if not smoothing:
        return nll
    return (1 - smoothing) * nll - smoothing * log_probs.mean(axis=-1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def softmax_cross_entropy(
    logits: Float[Array, "*leading vocabulary"],
    targets: Int[Array, "*leading"],
    smoothing: float = 0.0,
) -> Float[Array, "*leading"]:
    """Returns `cross_entropy` of unnormalized `logits`, computed in at least float32.

    Both passes read `logits` inside fused reductions. So 16-bit logits, which are the largest array
    of a train step, are never stored in float32, and neither are the log-probabilities.
    """
    loss, _ = _compute_loss_and_log_normalizer(logits, targets, smoothing)
    return loss


@softmax_cross_entropy.defjvp
def _differentiate_cross_entropy(
    smoothing: float, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    logits, targets = primals
    logits_tangent, _ = tangents
    vocabulary_size = logits.shape[-1]
    loss, log_normalizer = _compute_loss_and_log_normalizer(logits, targets, smoothing)
    one_hot_targets = jax.nn.one_hot(targets, vocabulary_size, dtype=loss.dtype)
    target_probs = (1 - smoothing) * one_hot_targets + smoothing / vocabulary_size
    gradient = jnp.exp(logits.astype(loss.dtype) - log_normalizer[..., None]) - target_probs
    return loss, (gradient * logits_tangent.astype(loss.dtype)).sum(axis=-1)


def _compute_loss_and_log_normalizer(
    logits: Float[Array, "*leading vocabulary"], targets: Int[Array, "*leading"], smoothing: float
) -> tuple[Float[Array, "*leading"], Float[Array, "*leading"]]:
    dtype = jnp.promote_types(logits.dtype, jnp.float32)
    target_logits = jnp.take_along_axis(
        logits, targets[..., None], axis=-1, wrap_negative_indices=False
    )[..., 0].astype(dtype)
    if smoothing:
        mean_logits = logits.mean(axis=-1, dtype=dtype)
        target_logits = (1 - smoothing) * target_logits + smoothing * mean_logits
    log_normalizer = jax.nn.logsumexp(logits.astype(dtype), axis=-1)
    return log_normalizer - target_logits, log_normalizer


def symmetric_kl(
    logits: Float[Array, "*leading vocabulary"], other_logits: Float[Array, "*leading vocabulary"]
) -> Float[Array, "*leading"]:
    """Returns the mean of `KL(p || q)` and `KL(q || p)`, in at least float32.

    Args:
        logits: The logits or log-probabilities of `p`.
        other_logits: Those of `q`. An output may be impossible (-inf) only in both.
    """
    dtype = jnp.promote_types(logits.dtype, jnp.float32)
    logits = jnp.asarray(logits, dtype)
    other_logits = jnp.asarray(other_logits, dtype)
    # The normalizers cancel, since the differences of the probabilities sum to 0.
    log_ratios = jnp.where(jnp.isneginf(logits), 0, logits - other_logits)
    prob_differences = jax.nn.softmax(logits) - jax.nn.softmax(other_logits)
    return (prob_differences * log_ratios).sum(axis=-1) / 2


def coverage_loss(attention: Float[Array, "batch time source"]) -> Float[Array, "batch time"]:
    """Returns the overlap of each step's attention with that of earlier steps (See et al. 2017)."""
    coverage = attention.cumsum(axis=1) - attention
    return jnp.minimum(attention, coverage).sum(axis=-1)


def expected_risk(
    log_probs: Float[Array, "*leading samples"], risks: Float[Array, "*leading samples"]
) -> Float[Array, "*leading"]:
    """Returns the mean risk of two or more independent samples from a model.

    Its gradient is an unbiased estimate of the gradient of the true expectation: REINFORCE with a
    leave-one-out baseline (Kool et al. 2019).

    Args:
        log_probs: The model's log-probability of each sample, `[..., samples]`. The gradient flows
            through these.
        risks: The cost of each sample, such as `1 - reward`.
    """
    sample_count = risks.shape[-1]
    mean_risk = risks.mean(axis=-1, keepdims=True)
    # Its value is 0, and its gradient is that of `log_probs`.
    surrogate = log_probs - jax.lax.stop_gradient(log_probs)
    return mean_risk[..., 0] + ((risks - mean_risk) * surrogate).sum(axis=-1) / (sample_count - 1)


def masked_mean(
    values: Float[Array, "*leading"], mask: Shaped[Array, "*#leading"]
) -> Float[Array, ""]:
    """Returns the mean of `values` where `mask` is true, or 0 if it is false everywhere.

    Args:
        values: The values. Those that are masked out may be NaN.
        mask: Booleans, or the weights of a weighted mean. It is broadcast against `values`.
    """
    values, weights = jnp.broadcast_arrays(values, mask)
    total_weight = weights.sum()
    weighted_sum = (jnp.where(weights, values, 0) * weights).sum()
    return weighted_sum / jnp.where(total_weight, total_weight, 1)


class PerStepLoss(NamedTuple):
    """A loss that was sown inside a decoder's scan, which does not know the target's mask."""

    values: Float[Array, "time ..."]


@use_auto_axes
def sown_losses(
    variables: Mapping[str, PyTree], mask: Bool[Array, "batch time"]
) -> dict[str, Array]:
    """Reduces each auxiliary loss, sown with `self.sow("losses", name, value)`, to a scalar.

    A sown value is a scalar or a batch-first array. It is averaged over any further axes, then over
    the unpadded steps of a scan, then over the non-empty examples.

    Args:
        variables: The mutated collections that `apply(..., mutable="losses")` returns.
        mask: False at the target's padding, `[batch, time]`.

    Returns:
        The sum of the losses of each name.
    """
    totals: dict[str, Array] = {}
    for (*_, name), sown in flatten_dict(variables.get(LOSSES_COLLECTION, {})).items():
        for value in jax.tree.leaves(sown, is_leaf=lambda node: isinstance(node, PerStepLoss)):
            if isinstance(value, PerStepLoss):
                example_losses = average_over_steps(value.values, mask)
            else:
                example_losses = _average_per_example(value, batch_size=len(mask))
            totals[name] = totals.get(name, 0) + masked_mean(example_losses, mask.any(axis=1))
    return totals


def average_over_steps(
    values: Float[Array, "time ..."], mask: Bool[Array, "batch time"]
) -> Float[Array, "batch"]:
    """Returns each example's mean, over its unpadded steps, of a loss that a scan has stacked."""
    step_losses = jax.vmap(lambda x: _average_per_example(x, len(mask)), out_axes=1)(values)
    return jax.vmap(masked_mean)(step_losses, mask)


def _average_per_example(value: Float[Array, "..."], batch_size: int) -> Float[Array, "batch"]:
    shape = jnp.shape(value)
    if not shape:
        return jnp.full(batch_size, value)
    if shape[0] != batch_size:
        raise UserError(
            f"a sown loss must be a scalar or batch-first, but its shape is {shape} and the batch "
            f"size is {batch_size}"
        )
    return value.reshape(batch_size, -1).mean(axis=1)
