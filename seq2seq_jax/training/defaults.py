"""Resolves the settings whose value is automatic (None) from the size of the training data."""

import dataclasses
import math

from seq2seq_jax.config import Settings, TrainSettings
from seq2seq_jax.data.batching import BatchConfig, DatasetSize

MIN_BATCH_SIZE = 16
MAX_BATCH_SIZE = 128
MAX_WARMUP_STEPS = 1_000
MAX_EVAL_INTERVAL = 2_000
MAX_WEIGHT_DECAY = 0.3
# A minimum-risk step draws several samples, so such runs are shorter and evaluate more often.
MIN_RISK_STEPS = 200
MIN_RISK_EVAL_INTERVAL = 25
MIN_EVAL_INTERVAL = 100
# From this many pairs, a Transformer's batches are packed by default.
MIN_PACKED_EXAMPLES = 100_000


def resolve_settings(
    settings: Settings,
    dataset_size: DatasetSize,
    saved_horizon: int | None = None,
    examples_per_step: float | None = None,
) -> Settings:
    """Returns `settings` with a value for the batch size, the schedule and the regularization.

    Args:
        settings: Values that are not None are kept.
        dataset_size: The size of the training split.
        saved_horizon: The length of the schedule of the run that is resumed, which it keeps.
        examples_per_step: The mean number of examples that fit in a batch, once that is known.
    """
    train = settings.train
    example_count = dataset_size.example_count

    batch_size = None
    if not train.batch_tokens:
        batch_size = train.batch_size or _choose_batch_size(example_count)
    if not examples_per_step:
        batch_config = BatchConfig(batch_size, train.batch_tokens, train.accumulate)
        examples_per_step = batch_config.count_examples(dataset_size)

    steps = train.steps or _choose_steps(settings, example_count, examples_per_step)
    horizon = train.horizon or saved_horizon or steps
    warmup = train.warmup
    if warmup is None:
        warmup = min(horizon // 20, MAX_WARMUP_STEPS)
    weight_decay = train.weight_decay
    if weight_decay is None:
        weight_decay = _choose_weight_decay(settings, horizon)
    dropout = settings.model.dropout
    if dropout is None:
        dropout = _choose_dropout(example_count)

    train = dataclasses.replace(
        train,
        batch_size=batch_size,
        steps=steps,
        horizon=horizon,
        warmup=warmup,
        weight_decay=weight_decay,
        eval_every=train.eval_every or _choose_eval_interval(settings, horizon),
    )
    model = dataclasses.replace(settings.model, dropout=dropout)
    return dataclasses.replace(settings, train=train, model=model)


def resolve_packing(
    settings: Settings, dataset_size: DatasetSize, can_pack: bool, saved: TrainSettings | None
) -> Settings:
    """Returns `settings` with a value for `train.pack`.

    Args:
        settings: A value that is not None is kept.
        dataset_size: The size of the training split.
        can_pack: Whether the model, the loss and the data allow packing.
        saved: The settings of the run that is resumed, whose value is kept.
    """
    train = settings.train
    if train.pack is not None:
        return settings
    if saved is not None:
        use_packing = bool(saved.pack)
    else:
        # Packed batches hold a varying number of pairs, so they would not honor a batch size.
        has_fixed_pair_count = bool(train.batch_size and not train.batch_tokens)
        is_large = dataset_size.example_count >= MIN_PACKED_EXAMPLES
        use_packing = can_pack and is_large and not has_fixed_pair_count
    return dataclasses.replace(settings, train=dataclasses.replace(train, pack=use_packing))


def _choose_batch_size(example_count: int) -> int:
    """Returns the power of two nearest to half the square root of `example_count`, clipped."""
    batch_size: int = 2 ** round(math.log2(example_count**0.5 / 2))
    return min(max(batch_size, MIN_BATCH_SIZE), MAX_BATCH_SIZE)


def _choose_steps(settings: Settings, example_count: int, examples_per_step: float) -> int:
    train = settings.train
    # Small datasets need many epochs and large ones few: 46 for 500 examples, 6 for 500,000.
    epochs = train.epochs or train.effort * 300 * example_count**-0.3
    # Round first, so that floating-point error cannot add a step.
    steps: int = math.ceil(round(epochs * example_count / examples_per_step, 6))
    if train.epochs:
        return max(steps, 1)
    if settings.risk.reward:
        return max(steps, min(train.min_steps, MIN_RISK_STEPS))
    return max(steps, train.min_steps)


def _choose_weight_decay(settings: Settings, horizon: int) -> float:
    # Only Adam's and Muon's updates have a known scale to balance the decay against.
    if settings.train.optimizer not in ("adam", "muon"):
        return 0.0
    # Once all its samples agree, minimum risk has no gradient to counteract the decay.
    if settings.risk.reward:
        return 0.0
    # The decay is applied at every step, so a longer run needs less.
    return round(min(MAX_WEIGHT_DECAY, 600 / horizon), 4)


def _choose_eval_interval(settings: Settings, horizon: int) -> int:
    """Returns an interval that gives about 20 evaluations, rounded down to a multiple of 100."""
    min_interval = MIN_RISK_EVAL_INTERVAL if settings.risk.reward else MIN_EVAL_INTERVAL
    interval = horizon // 20 // 100 * 100
    return min(max(interval, min_interval), MAX_EVAL_INTERVAL)


def _choose_dropout(example_count: int) -> float:
    if example_count < 20_000:
        return 0.3
    if example_count < 200_000:
        return 0.2
    return 0.1
