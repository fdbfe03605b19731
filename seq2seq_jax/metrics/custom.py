"""User-defined metrics: arbitrary functions of all outputs and all references."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from jaxtyping import Float

from seq2seq_jax.errors import UserError
from seq2seq_jax.user_code import call_user_function

CustomMetric = Callable[..., float]
# The outputs or the references that a custom metric receives: texts, or forecast values.
MetricInput = Sequence[str] | Float[np.ndarray, "windows horizon targets"]

JACKKNIFE_BLOCKS = 25


class Reference(str):
    """The first reference of an example, as a custom metric receives it.

    Attributes:
        all: All references of the example.
    """

    all: Sequence[str]

    @classmethod
    def from_references(cls, references: Sequence[str]) -> Self:
        reference = cls(references[0])
        reference.all = references
        return reference


class _MinimizedMetric(functools.partial[float]):
    """A metric for which lower is better. It is a `partial`, so that it keeps its signature."""


def lower_is_better(metric: CustomMetric) -> CustomMetric:
    """Marks a custom metric as one to minimize.

    By default, checkpoint selection, early stopping and `compare` maximize a custom metric.

    Args:
        metric: A function of `(outputs, references)` that returns a number.

    Returns:
        An equivalent function, to pass in `Experiment(metrics=...)`.

    Example:
        `Experiment(metrics={"errors": lower_is_better(count_errors)})`
    """
    return _MinimizedMetric(metric)


def is_lower_better(metric: CustomMetric) -> bool:
    """Returns whether `metric` was wrapped in `lower_is_better`."""
    return isinstance(metric, _MinimizedMetric)


def compute_custom_metric(
    name: str, metric: CustomMetric, outputs: MetricInput, references: MetricInput
) -> float:
    """Returns `metric(outputs, references)`.

    Raises:
        UserError: If the metric raises an exception, or returns anything but a finite number.
    """
    value = call_user_function(metric, outputs, references)
    if np.ndim(value) or isinstance(value, str | dict | None) or not math.isfinite(value):
        raise UserError(f"the custom metric {name} must return a finite number, not {value!r:.60}")
    return float(value)


def compute_jackknife_counts(
    name: str,
    metric: CustomMetric,
    outputs: MetricInput,
    references: MetricInput,
    block_count: int = JACKKNIFE_BLOCKS,
) -> list[list[float]]:
    """Returns counts that represent a custom metric in intervals and significance tests.

    The counts are jackknife pseudo-values: their mean is the value of the metric, and their
    variance estimates its standard error. They are saved, so `compare` needs no user code.

    Args:
        name: The name of the metric, for error messages.
        metric: The user's function.
        outputs: The output for each example.
        references: The reference for each example.
        block_count: The maximum number of blocks of consecutive examples to leave out in turn.

    Returns:
        A row `[pseudo_value, 1]` per block, or a single row if the jackknife is not possible.
    """
    full_value = compute_custom_metric(name, metric, outputs, references)
    block_count = min(block_count, len(outputs))
    if block_count <= 1:
        return [[full_value, 1]]

    boundaries = np.linspace(0, len(outputs), block_count + 1).astype(int)
    leave_out_values = np.empty(block_count)
    for index, (start, stop) in enumerate(itertools.pairwise(boundaries)):
        remaining_outputs = _remove_block(outputs, start, stop)
        remaining_references = _remove_block(references, start, stop)
        try:
            value = compute_custom_metric(name, metric, remaining_outputs, remaining_references)
        except UserError:
            # The metric may be undefined on a subset of the examples.
            return [[full_value, 1]]
        leave_out_values[index] = value

    pseudo_values = full_value + (block_count - 1) * (leave_out_values.mean() - leave_out_values)
    return [[pseudo_value, 1] for pseudo_value in pseudo_values.tolist()]


def _remove_block(items: MetricInput, start: int, stop: int) -> MetricInput:
    if isinstance(items, np.ndarray):
        return np.concatenate([items[:start], items[stop:]])
    return [*items[:start], *items[stop:]]
