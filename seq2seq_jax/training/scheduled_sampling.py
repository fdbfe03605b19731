"""Scheduled teacher forcing, also called scheduled sampling (Bengio et al. 2015).

With teacher forcing, the decoder's input at each position is the previous target token. In
prediction it is the model's own previous output, so the model meets inputs that it was never
trained on. Scheduled sampling mixes the two during training:

1. `compute_forcing_ratio` gives the probability of a target token at the current train step. It
   usually starts at 1 and decays.
2. `draw_forcing` draws a Bernoulli mask over the target positions with that probability.
3. `Seq2Seq._scan_steps`, in models/seq2seq.py, feeds the target token where the mask is true, and
   the model's own output elsewhere.

The loss is still the cross-entropy of the targets: `compute_cross_entropy_loss` in
training/losses.py.
"""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from seq2seq_jax.errors import UserError, validate_choice
from seq2seq_jax.models.seq2seq import Forcing

Granularity = Literal["token", "example", "batch"]
FeedMode = Literal["argmax", "sample"]

# Decreasing functions on [0, 1]. Only their shape matters, since their range is rescaled.
DECAY_CURVES: dict[str, Callable[[ArrayLike], Array]] = {
    "linear": lambda progress: -jnp.asarray(progress),
    "exponential": lambda progress: jnp.exp(-5 * progress),
    "inverse_sigmoid": lambda progress: jax.nn.sigmoid(5 - 10 * progress),
}


def compute_forcing_ratio(
    schedule: str, initial_ratio: float, final_ratio: float, progress: ArrayLike
) -> Float[Array, "..."]:
    """Returns the probability of feeding the target token.

    Args:
        schedule: "constant", or a key of `DECAY_CURVES`.
        initial_ratio: The ratio at `progress` 0, and throughout a constant schedule.
        final_ratio: The ratio from `progress` 1 on.
        progress: The step number divided by the length of the schedule.
    """
    if schedule == "constant":
        return jnp.full(jnp.shape(progress), initial_ratio, dtype=float)
    curve = DECAY_CURVES[schedule]
    progress = jnp.minimum(progress, 1.0)
    remaining_fraction = (curve(progress) - curve(1.0)) / (curve(0.0) - curve(1.0))
    return final_ratio + (initial_ratio - final_ratio) * remaining_fraction


def draw_forcing(
    key: PRNGKeyArray,
    ratio: ArrayLike,
    shape: tuple[int, int],
    per: Granularity = "token",
    feed: FeedMode = "argmax",
) -> Forcing:
    """Draws the teacher forcing mask for scheduled sampling (Bengio et al. 2015).

    Args:
        key: The PRNG key.
        ratio: The teacher forcing ratio: the probability of feeding the target token.
        shape: The shape of the targets, `(batch, time)`.
        per: Whether to make one draw for each `"token"`, each `"example"` or the whole `"batch"`.
        feed: What the decoder is fed where the mask is false: the `"argmax"` of its previous
            prediction, or a `"sample"` from it.

    Returns:
        The `forcing` argument of `Seq2Seq`.

    Raises:
        UserError: `ratio` is outside [0, 1], or `per` or `feed` is unknown.
    """
    validate_choice("per", per, Granularity)
    validate_choice("feed", feed, FeedMode)
    if isinstance(ratio, int | float) and not 0 <= ratio <= 1:
        raise UserError(f"ratio={ratio} must be a probability, from 0 to 1")
    mask_key, sample_key = jax.random.split(key)
    batch_size, _ = shape
    draw_shape = {"token": shape, "example": (batch_size, 1), "batch": (1, 1)}[per]
    # `bernoulli` rejects an integer probability, such as 0 or 1.
    use_teacher_token = jax.random.bernoulli(mask_key, 1.0 * ratio, draw_shape)
    use_teacher_token = jnp.broadcast_to(use_teacher_token, shape)
    return Forcing(use_teacher_token, sample_key if feed == "sample" else None)
