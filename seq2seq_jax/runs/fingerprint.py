"""Detects a change to the user's components and functions, although a run stores no code.

A model's fingerprint has a hash of the program that it traces to. So a new comment or name changes
nothing, and an edit counts wherever it is, even in another file. Another version of a library may
trace a different program, so the fingerprint also has the model's outputs for synthetic variables
and inputs.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import flax
import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import optax
from jaxtyping import Array, Float

from seq2seq_jax.array_types import Params, PyTree, Variables
from seq2seq_jax.data import cache
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.sequences import Padded
from seq2seq_jax.marks import NUM_SPECIAL_TOKENS
from seq2seq_jax.metrics import rewards
from seq2seq_jax.models.losses import LOSSES_COLLECTION, sown_losses
from seq2seq_jax.models.scan import drop_sown_collections, get_state_collections
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.ops import xla_options
from seq2seq_jax.runs import memory, migrations

# Lists of numbers that the user's code computed, by name. Saved runs store these, so the synthetic
# inputs and the order of the numbers are part of the format.
CodeFingerprint = dict[str, list[float]]

# Over many more steps, a cell with random weights would amplify rounding errors.
_SEQUENCE_LENGTH = 7
_BATCH_SIZE = 2
_TOLERANCE = 1e-4  # Other devices and library versions round differently.
_REWARD_EXAMPLE_COUNT = 10
_OPTIMIZER_GRADIENT_SCALES = (1, -3, 0.1)
_PROGRAM_HASH_BYTES = 8


class _SyntheticBatch(NamedTuple):
    source: np.ndarray
    source_mask: np.ndarray
    target: np.ndarray
    target_mask: np.ndarray


def has_code_changed(
    saved: Mapping[str, Sequence[float]], current: Mapping[str, Sequence[float]]
) -> bool:
    """Returns whether two fingerprints differ in any entry that both have."""
    saved = migrations.migrate_code_fingerprint(saved, current)
    for name in saved.keys() & current.keys():
        if len(saved[name]) != len(current[name]):
            return True
        if not np.allclose(saved[name], current[name], rtol=_TOLERANCE, atol=_TOLERANCE):
            return True
    return False


def hash_variables(variables: Variables | None) -> str:
    """Returns the SHA-256 of the arrays in `variables`, or "" for None."""
    if variables is None:
        return ""
    digest = hashlib.sha256()
    for array in _list_leaves(variables):
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()


def create_random_variables(shapes: Variables) -> dict[str, PyTree]:
    """Returns parameters with no zeros or symmetries to hide a fault. Other variables are ones."""
    variables = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), dict(shapes))
    return {**variables, "params": _create_random_params(shapes["params"])}


def compute_model_fingerprint(
    model: Seq2Seq, dummy_source: Padded, max_lengths: tuple[int, int], include_training: bool
) -> CodeFingerprint:
    """Returns the fingerprint of a model that has custom components.

    Args:
        model: The model of one seed.
        dummy_source: A source with the model's dtype and feature axes.
        max_lengths: The longest source and target in training. The hashed program is traced at
            these lengths, since a component may take another code path for long inputs.
        include_training: Whether to cover the initial variables, and the gradients with dropout.
    """
    rng = jax.random.key(0)

    def init_variables(batch: _SyntheticBatch) -> Variables:
        return drop_sown_collections(model.init(rng, *batch, train=True, method="loss"))

    def compute_inference_outputs(
        variables: Variables, batch: _SyntheticBatch
    ) -> dict[str, PyTree]:
        (nll, output), sown = model.apply(variables, *batch, train=False, method="loss", mutable=[])
        if not model.head.autoregressive:  # Its loss does not compute its outputs.
            output = model.apply(variables, batch.source, batch.source_mask, batch.target)
        token_losses = model.head.loss(output.prediction, jnp.asarray(batch.target))
        extra_losses = sown_losses(sown, jnp.asarray(batch.target_mask))
        return {"predictions": (nll, token_losses, output.attention, extra_losses)}

    def compute_training_outputs(variables: Variables, batch: _SyntheticBatch) -> dict[str, PyTree]:
        def compute_loss(params: Params) -> Float[Array, ""]:
            (nll, _), sown = model.apply(
                {**variables, "params": params},
                *batch,
                train=True,
                method="loss",
                # Flax derives any stream that it is not given from "params".
                rngs={"dropout": rng, "params": rng},
                mutable=[LOSSES_COLLECTION, *get_state_collections(variables)],
            )
            extra_losses = sown_losses(sown, jnp.asarray(batch.target_mask))
            return nll.sum() + sum(extra_losses.values(), start=jnp.zeros(()))

        arrays = {
            "gradients": jax.grad(compute_loss)(variables["params"]),
            "initial_variables": init_variables(batch),
        }
        return jax.tree.map(lambda array: abs(array).mean(), arrays)

    # A dummy source of several positions means that the model accepts only that length.
    dummy_length = dummy_source.mask.shape[1]
    source_length = dummy_length if dummy_length > 1 else _SEQUENCE_LENGTH
    short_batch = _create_batch(model, dummy_source, source_length, _SEQUENCE_LENGTH)
    longest_batch = _create_batch(model, dummy_source, *max_lengths)
    shapes = jax.eval_shape(init_variables, short_batch)
    required_bytes = 2 * memory.count_bytes(shapes)  # The variables and their gradients.
    memory.validate_free_memory("this model", required_bytes, required_bytes)
    variables = create_random_variables(shapes)

    programs: dict[str, Callable[[Variables, _SyntheticBatch], dict[str, PyTree]]]
    programs = {"inference": compute_inference_outputs}
    if include_training:
        programs["training"] = compute_training_outputs
    # Each program runs once, so optimizing it would take longer than it saves.
    compiler_options = xla_options.get_compiler_options(xla_backend_optimization_level=0)
    fingerprint: CodeFingerprint = {}
    for program_name, function in programs.items():
        with jax.default_matmul_precision("highest"):
            program = jax.jit(
                xla_options.disable_incomplete_flags(function), compiler_options=compiler_options
            )
            outputs = program(variables, short_batch)
            program_text = program.lower(shapes, longest_batch).as_text()
        fingerprint |= {name: _flatten_values(tree) for name, tree in outputs.items()}
        fingerprint |= _hash_program(program_name, program_text)
    return fingerprint


def compute_loss_fingerprint(
    loss_fn: Callable[[Variables, PyTree], Float[Array, ""]], shapes: Variables, batch: PyTree
) -> CodeFingerprint:
    """Returns a loss on `batch` for synthetic variables, and a hash of its gradient's program."""
    required_bytes = memory.count_bytes(shapes)
    memory.validate_free_memory("this model", required_bytes, required_bytes)
    compiler_options = xla_options.get_compiler_options(xla_backend_optimization_level=0)
    with jax.default_matmul_precision("highest"):
        program = jax.jit(
            xla_options.disable_incomplete_flags(loss_fn), compiler_options=compiler_options
        )
        loss = program(create_random_variables(shapes), batch)
        # Only this program shows where the loss has a `stop_gradient`. It is never compiled.
        gradient_program = jax.jit(jax.value_and_grad(loss_fn, allow_int=True))
        program_text = gradient_program.lower(shapes, batch).as_text()
    return {"loss": _flatten_values(loss)} | _hash_program("loss", program_text)


def _hash_program(name: str, program_text: str) -> CodeFingerprint:
    if "callback" in program_text:  # A callback's address differs in each process.
        return {}
    digest = hashlib.sha256(program_text.encode()).digest()[:_PROGRAM_HASH_BYTES]
    return {f"{name} program {_hash_environment()}": [*digest]}


def compute_reward_fingerprint(
    reward: rewards.Reward, examples: Sequence[Example]
) -> CodeFingerprint:
    """Returns the rewards of some targets' halves, their doubles, themselves and each other."""
    examples = examples[:_REWARD_EXAMPLE_COUNT]
    targets = [example.target for example in examples]
    values = []
    for source, target in examples:
        outputs = [target[: len(target) // 2 + 1], f"{target} {target}", *targets]
        values += [
            rewards.compute_best_reward(reward, output, [target], source) for output in outputs
        ]
    return {"reward": values}


def compute_optimizer_fingerprint(
    optimizer: optax.GradientTransformationExtraArgs,
    shapes: Params,
    full_shapes: Params | None = None,
) -> CodeFingerprint:
    """Returns the log size of the update to each array, after steps on synthetic gradients.

    Args:
        optimizer: The user's optimizer.
        shapes: The trainable parameters.
        full_shapes: All the parameters, if some are frozen.
    """

    def run_steps(params: Params) -> PyTree:
        state = optimizer.init(params)
        for scale in _OPTIMIZER_GRADIENT_SCALES:
            grads = optax.tree.scale(scale, params)
            updates, state = optimizer.update(grads, state, params, value=scale**2)
        return jax.tree.map(lambda update: jnp.log(abs(update).mean() + 1e-30), updates)

    update_sizes = jax.jit(run_steps)(_create_random_params(shapes, full_shapes))
    return {"optimizer": _flatten_values(update_sizes, full_shapes)}


def _create_random_params(shapes: Params, full_shapes: Params | None = None) -> Params:
    """Samples the parameters in `shapes`, which may be a subset of `full_shapes`."""
    rng = np.random.RandomState(0)

    def sample_array(template: jax.ShapeDtypeStruct) -> np.ndarray:
        # A wide layer gets smaller weights, or its units would saturate and pass no gradient.
        fan_in = np.prod(template.shape[:-1])
        scale = min(0.4, 1.5 * fan_in**-0.5)
        return (scale * rng.standard_normal(template.shape)).astype(template.dtype)

    ordered_shapes, restore_names = migrations.use_v1_leaf_order(shapes, full_shapes)
    params: Params = restore_names(jax.tree.map(sample_array, ordered_shapes))
    return params


def _create_batch(
    model: Seq2Seq, dummy_source: Padded, source_length: int, target_length: int
) -> _SyntheticBatch:
    """Returns two examples, of which the second has a padded source."""
    source_lengths = np.array([[source_length], [source_length // 2 + 1]])
    return _SyntheticBatch(
        source=_create_sequences(dummy_source.values, source_length),
        source_mask=np.arange(source_length) < source_lengths,
        target=_create_sequences(model.head.first(1)[:, None], target_length),
        target_mask=np.ones((_BATCH_SIZE, target_length), bool),
    )


def _create_sequences(template: np.ndarray | Array, length: int) -> np.ndarray:
    """Returns random floats, pixels, or ids that every vocabulary has, as `template` holds."""
    shape = (_BATCH_SIZE, length, *template.shape[2:])
    rng = np.random.RandomState(0)
    if template.dtype.kind == "f":
        return rng.standard_normal(shape).astype(template.dtype)
    value_count = 256 if template.dtype == "uint8" else NUM_SPECIAL_TOKENS
    return rng.randint(value_count, size=shape).astype(template.dtype)


def _hash_environment() -> str:
    """Returns a hash of all that a traced program depends on, apart from the user's code."""
    config = {name: jax.config.values[name] for name in ("jax_enable_x64", "jax_default_prng_impl")}
    versions = (jax.__version__, jaxlib.__version__, flax.__version__)
    return cache.compute_key([versions, jax.default_backend(), config])[:12]


def _list_leaves(tree: PyTree, full_tree: PyTree | None = None) -> list[Array]:
    ordered_tree, _ = migrations.use_v1_leaf_order(tree, full_tree)
    return jax.tree.leaves(ordered_tree)


def _flatten_values(tree: PyTree, full_tree: PyTree | None = None) -> list[float]:
    """Returns the numbers in `tree` at float32 precision, without NaN, which JSON lacks."""
    values = np.concatenate([np.ravel(leaf) for leaf in _list_leaves(tree, full_tree)])
    return [float(f"{value:.7g}") for value in np.nan_to_num(values)]
