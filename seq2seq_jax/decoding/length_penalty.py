"""Length penalties. A search ranks outputs by their log-probability divided by the penalty."""

from collections.abc import Callable

from jaxtyping import Array, Float, Int

from seq2seq_jax.errors import UserError

# Output lengths -> penalties. A penalty must be positive, and must not decrease with the length.
LengthPenalty = Callable[[Int[Array, "*leading"]], Float[Array, "*leading"]]


def wu_penalty(alpha: float) -> LengthPenalty:
    """Returns the length penalty `((5 + length) / 6) ** alpha` (Wu et al. 2016).

    Args:
        alpha: The exponent, 0 or more. 0 is no penalty, and higher values favour longer outputs.

    Returns:
        A function from lengths to penalties, for `beam_search` or `exact_search`.

    Example:
        `beam_search(step, state, first, 20, beam=4, penalty=wu_penalty(0.6))`
    """
    _validate_alpha(alpha)
    return lambda length: ((5 + length) / 6) ** alpha


def average_penalty(alpha: float) -> LengthPenalty:
    """Returns the length penalty `length ** alpha`.

    Args:
        alpha: The exponent, 0 or more. 0 is no penalty. At 1, outputs are ranked by their mean
            log-probability per token.

    Returns:
        A function from lengths to penalties, for `beam_search` or `exact_search`.

    Example:
        `beam_search(step, state, first, 20, beam=4, penalty=average_penalty(1.0))`
    """
    _validate_alpha(alpha)
    return lambda length: length.astype(float) ** alpha


def _validate_alpha(alpha: float) -> None:
    """A penalty that decreases with the length would make a search stop too early."""
    is_concrete = isinstance(alpha, int | float)
    if is_concrete and not alpha >= 0:
        raise UserError(f"the length penalty's alpha must be 0 or more, not {alpha}")
