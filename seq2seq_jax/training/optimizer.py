"""The optax optimizer, its learning rate schedule, and frozen parameters."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, ArrayLike, Float

from seq2seq_jax.array_types import Params, PyTree
from seq2seq_jax.config import Settings, TrainSettings
from seq2seq_jax.errors import UserError, build_choice_error
from seq2seq_jax.models.lora import LORA_MODULE_NAME
from seq2seq_jax.user_code import call_user_function

# `Experiment.optimizer`. It is called with the settings and the learning rate schedule.
type OptimizerFactory = Callable[..., optax.GradientTransformation]
# Returns whether a variable is frozen, given its path within its collection.
type FreezeFilter = Callable[[tuple[str, ...]], bool]

# A decaying schedule ends at this fraction of its peak, not at 0, so that a run can be extended.
FINAL_LEARNING_RATE_FRACTION = 0.02
# `global_norm` concatenates arrays of fewer elements, since each would compile to its own kernel.
SMALL_ARRAY_SIZE = 2**16


def create_muon(settings: TrainSettings) -> optax.GradientTransformation:
    """Returns Muon: orthogonalized momentum for hidden layers' kernels (Jordan et al. 2024).

    Embeddings, the head and vectors use Adam. Both updates have about the same RMS (Liu et al.
    2025), so that they can share one learning rate.
    """

    def get_matrix_axes(
        path: tuple[object, ...], param: Array
    ) -> optax.contrib.MuonDimensionNumbers | None:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        is_hidden_kernel = name.endswith("/kernel") and not name.startswith("head/")
        if is_hidden_kernel and param.ndim == 2:
            return optax.contrib.MuonDimensionNumbers()
        return None

    return optax.contrib.muon(
        learning_rate=-1.0,  # Optax negates it, which leaves the unscaled update direction.
        adam_b1=settings.beta1,
        adam_b2=settings.beta2,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(
            get_matrix_axes, params
        ),
    )


# Each gives the update direction, before weight decay and the learning rate.
OPTIMIZERS: dict[str, Callable[[TrainSettings], optax.GradientTransformation]] = {
    "adam": lambda settings: optax.scale_by_adam(b1=settings.beta1, b2=settings.beta2),
    "muon": create_muon,
    "sgd": lambda _: optax.trace(decay=0.9),
    "rmsprop": lambda _: optax.scale_by_rms(),
    "adagrad": lambda _: optax.scale_by_rss(),
    "adadelta": lambda _: optax.scale_by_adadelta(),
}


def create_optimizer(
    settings: Settings, schedule: optax.Schedule, factory: OptimizerFactory | None = None
) -> optax.GradientTransformationExtraArgs:
    """Returns the optimizer. Its weight decay is decoupled (Loshchilov and Hutter 2019).

    Args:
        settings: The settings of the run.
        schedule: The learning rate schedule.
        factory: Builds a custom optimizer, which replaces the whole chain.
    """
    if factory:
        optimizer = call_user_function(factory, settings, schedule)
        if not hasattr(optimizer, "update"):
            raise UserError(
                f"Experiment.optimizer must return an optax transformation, not {optimizer!r:.60}"
            )
        return optax.with_extra_args_support(optimizer)
    train = settings.train
    # The optimizer state in saved checkpoints depends on this order.
    return optax.chain(
        clip_by_global_norm(train.clip) if train.clip else optax.identity(),
        OPTIMIZERS[train.optimizer](train),
        optax.add_decayed_weights(train.weight_decay or 0.0),
        optax.scale_by_learning_rate(schedule),
    )


def create_learning_rate_schedule(settings: TrainSettings) -> optax.Schedule:
    """Returns a linear warmup to `settings.learning_rate`, followed by `settings.schedule`."""
    assert settings.horizon is not None and settings.warmup is not None
    peak = settings.learning_rate
    final = peak * FINAL_LEARNING_RATE_FRACTION
    warmup_steps = max(settings.warmup, 1)
    decay_steps = max(settings.horizon - settings.warmup, 1)

    def warm_up(step: ArrayLike) -> ArrayLike:
        return peak * (step + 1) / warmup_steps

    def decay_by_inverse_sqrt(step: ArrayLike) -> ArrayLike:
        return peak / jnp.sqrt(1 + jnp.maximum(step, 0) / warmup_steps)

    decay_schedules = {
        "cosine": optax.cosine_decay_schedule(
            peak, decay_steps, alpha=FINAL_LEARNING_RATE_FRACTION
        ),
        "linear": optax.linear_schedule(peak, final, decay_steps),
        "exponential": optax.exponential_decay(
            peak, decay_steps, decay_rate=FINAL_LEARNING_RATE_FRACTION, end_value=final
        ),
        "inverse_sqrt": decay_by_inverse_sqrt,
        "constant": optax.constant_schedule(peak),
    }
    return optax.join_schedules(
        [warm_up, decay_schedules[settings.schedule]], boundaries=[settings.warmup]
    )


def global_norm(grads: Params) -> Float[Array, ""]:
    """Returns `optax.tree.norm(grads)`, computed with fewer kernels."""
    leaves = jax.tree.leaves(grads)
    small_arrays = [leaf.ravel() for leaf in leaves if leaf.size < SMALL_ARRAY_SIZE]
    arrays = [leaf for leaf in leaves if leaf.size >= SMALL_ARRAY_SIZE]
    if small_arrays:
        arrays.insert(0, jnp.concatenate(small_arrays))
    norm: Array = optax.tree.norm(arrays)
    return norm


def clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """Returns `optax.clip_by_global_norm` as one multiplication, which XLA can fuse."""

    def clip_gradients(grads: Params, params: Params) -> Params:
        return optax.tree.scale(max_norm / jnp.maximum(global_norm(grads), max_norm), grads)

    return optax.stateless(clip_gradients)


def create_freeze_filter(settings: Settings) -> FreezeFilter | None:
    """Returns the filter for `train.freeze` and LoRA, or None if everything is trained."""
    frozen_paths = set(settings.train.freeze)
    use_lora = bool(settings.model.adapters)
    if not (frozen_paths or use_lora):
        return None

    def is_frozen(path: tuple[str, ...]) -> bool:
        if use_lora and LORA_MODULE_NAME not in path:
            return True
        return not frozen_paths.isdisjoint(_list_path_prefixes(path))

    return is_frozen


def validate_frozen_params(params: Params, settings: Settings) -> None:
    """Raises `UserError` unless `train.freeze` and `model.adapters` match `params`."""
    is_frozen = create_freeze_filter(settings)
    if is_frozen is None:
        return
    param_paths = list(flatten_dict(params))
    valid_paths = {prefix for path in param_paths for prefix in _list_path_prefixes(path)}
    unknown_paths = set(settings.train.freeze) - valid_paths
    if unknown_paths:
        unknown_path = min(unknown_paths)
        max_depth = max(unknown_path.count("/"), 1)
        suggestions = sorted(path for path in valid_paths if path.count("/") <= max_depth)
        raise build_choice_error("path in train.freeze", unknown_path, suggestions)
    if settings.model.adapters and not any(LORA_MODULE_NAME in path for path in param_paths):
        raise UserError(
            f"model.adapters={settings.model.adapters} requires a Transformer that is built with "
            "TransformerOptions(adapters=settings.adapters), but the model has no LoRA parameters"
        )
    if all(is_frozen(path) for path in param_paths):
        raise UserError(
            f"train.freeze={','.join(settings.train.freeze)} leaves no trainable parameters"
        )


def split_frozen(collection: PyTree, is_frozen: FreezeFilter | None) -> tuple[PyTree, PyTree]:
    """Returns the trainable and the frozen variables of `collection`, as two nested dicts."""
    if is_frozen is None:
        return collection, {}
    variables = flatten_dict(collection)
    frozen = {path: value for path, value in variables.items() if is_frozen(path)}
    trainable = {path: value for path, value in variables.items() if path not in frozen}
    return unflatten_dict(trainable), unflatten_dict(frozen)


def merge_frozen(collection: PyTree, frozen: PyTree) -> PyTree:
    """Returns `collection` with the variables of `frozen` added or replaced."""
    if not frozen:
        return collection
    return unflatten_dict(flatten_dict(collection) | flatten_dict(frozen))


def _list_path_prefixes(path: tuple[str, ...]) -> list[str]:
    return ["/".join(path[:length]) for length in range(1, len(path) + 1)]
