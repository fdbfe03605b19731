"""Ancestral sampling with temperature, top-k and top-p: `greedy_search(choose=sampler(keys))`."""

import functools
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from seq2seq_jax.decoding.greedy import TokenSelector
from seq2seq_jax.errors import UserError
from seq2seq_jax.ops.sharding_types import use_auto_axes, vary_like

_MIN_TEMPERATURE = 1e-30  # Avoids 0 / 0 for the most probable token.


class Sampling(NamedTuple):
    """How `sampler` transforms the model's distribution: temperature, then top-k, then top-p.

    `temperature` and `top_p` may be traced, so that a new value needs no recompilation.

    Attributes:
        temperature: Divides the log-probabilities. 0 always takes the most probable token, 1 keeps
            the model's distribution, and infinity makes it uniform.
        top_k: Keeps only this many of the most probable tokens (Fan et al. 2018). 0 keeps all.
        top_p: Nucleus sampling: keeps the smallest set of most probable tokens whose total
            probability is at least this (Holtzman et al. 2020). 1 keeps all.

    Example:
        `sampler(keys, Sampling(temperature=0.7, top_p=0.9))`
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def validate(self) -> None:
        """Raises `UserError` if a field that is not traced is out of range."""
        if not isinstance(self.top_k, numbers.Integral):
            raise UserError(f"top_k must be an integer, not {self.top_k!r}")
        if not _is_traced(self.temperature) and not self.temperature >= 0:
            raise UserError(f"temperature must be 0 or more, not {self.temperature}")
        if self.top_k < 0:
            raise UserError(f"top_k must be 0 or more, not {self.top_k}")
        if not _is_traced(self.top_p) and not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p}")

    def compute_logits(
        self, log_probs: Float[Array, "batch vocabulary"]
    ) -> Float[Array, "batch vocabulary"]:
        """Returns the logits of the transformed distribution, with -inf for excluded tokens."""
        shifted_log_probs = log_probs - log_probs.max(axis=-1, keepdims=True)
        logits = shifted_log_probs / jnp.maximum(self.temperature, _MIN_TEMPERATURE)
        logits = jnp.where(log_probs > -jnp.inf, logits, -jnp.inf)
        use_top_p = _is_traced(self.top_p) or self.top_p < 1
        if not self.top_k and not use_top_p:
            return logits

        # Rank by `log_probs`, because an infinite temperature makes all the logits equal.
        vocabulary_size = log_probs.shape[-1]
        _, top_ids = jax.lax.top_k(log_probs, min(self.top_k or vocabulary_size, vocabulary_size))
        top_logits = jnp.take_along_axis(logits, top_ids, axis=-1)
        if use_top_p:
            probabilities = jax.nn.softmax(top_logits)
            preceding_mass = probabilities.cumsum(axis=-1) - probabilities
            is_in_nucleus = (preceding_mass < self.top_p) | (self.top_p == 1)
            top_logits = jnp.where(is_in_nucleus, top_logits, -jnp.inf)
        excluded = jnp.full_like(logits, -jnp.inf)
        return jnp.put_along_axis(excluded, top_ids, top_logits, axis=-1, inplace=False)


def sampler(keys: Key[Array, "batch"], how: Sampling = Sampling()) -> TokenSelector:  # noqa: B008
    """Returns a function that samples each next token, for `greedy_search(choose=...)`.

    Args:
        keys: A PRNG key for each example, so that a sample does not depend on its batch.
        how: The temperature, top-k and top-p. By default the model's distribution is unchanged.

    Returns:
        A function `(step_index, log_probs) -> tokens`.

    Raises:
        UserError: If a field of `how` is out of range.

    Example:
        `keys = jax.random.split(jax.random.key(0), len(first))`
        `greedy_search(step, state, first, 20, choose=sampler(keys, Sampling(top_p=0.9)))`
    """
    how.validate()

    def sample_token(
        key: Key[Array, ""], step_index: Int[Array, ""], logits: Float[Array, "vocabulary"]
    ) -> Int[Array, ""]:
        return jax.random.categorical(jax.random.fold_in(key, step_index), logits)

    @use_auto_axes
    def sample_tokens(
        keys: Key[Array, "batch"],
        step_index: Int[Array, "*#batch"],
        log_probs: Float[Array, "batch vocabulary"],
    ) -> Int[Array, "batch"]:
        keys, log_probs = vary_like((keys, log_probs), (keys, log_probs, step_index))
        logits = how.compute_logits(log_probs)
        step_indices = jnp.broadcast_to(step_index, logits.shape[:1])
        tokens: Array = jax.lax.cond(
            how.temperature == 0,
            lambda: logits.argmax(axis=-1),
            lambda: jax.vmap(sample_token)(keys, step_indices, logits),
        )
        return tokens

    return functools.partial(sample_tokens, keys)


def _is_traced(value: float) -> bool:
    return isinstance(value, jax.core.Tracer)
