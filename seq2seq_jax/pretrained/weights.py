"""Converts a checkpoint's weights to our parameters. No weight is silently dropped."""

from collections.abc import Sequence

import jax
import numpy as np

from seq2seq_jax.array_types import Params
from seq2seq_jax.config import ModelSettings
from seq2seq_jax.errors import UserError
from seq2seq_jax.pretrained.checkpoint import Tensors
from seq2seq_jax.pretrained.families import Family
from seq2seq_jax.pretrained.vocabulary import Vocabulary

# The names of each matrix with a row per token, in order of preference. A checkpoint may store tied
# matrices under any one of their names.
SOURCE_EMBEDDING_NAMES = (
    "encoder.embed_tokens.weight",
    "shared.weight",
    "decoder.embed_tokens.weight",
)
TARGET_EMBEDDING_NAMES = tuple(reversed(SOURCE_EMBEDDING_NAMES))
OUTPUT_NAMES = ("lm_head.weight", "proj_out.weight")
_OUTPUT_BIAS_NAME = "final_logits_bias"
_TOKEN_WEIGHT_NAMES = (*SOURCE_EMBEDDING_NAMES, *OUTPUT_NAMES, _OUTPUT_BIAS_NAME)

# The output bias of a special id that duplicates another token's row. It leaves that token all of
# its probability, so the softmax equals the checkpoint's.
_DUPLICATE_BIAS = -100


def get_tensor(tensors: Tensors, names: Sequence[str]) -> np.ndarray:
    """Returns the first of `names` that is in `tensors`, or raises `UserError`."""
    for name in names:
        if name in tensors:
            return tensors[name]
    raise UserError(f"the checkpoint has no weight {names[0]}")


def get_output_matrix(tensors: Tensors) -> np.ndarray:
    """Returns the output layer's matrix, which is the target embedding if they are tied."""
    return get_tensor(tensors, (*OUTPUT_NAMES, *TARGET_EMBEDDING_NAMES))


def are_tied(first: np.ndarray, second: np.ndarray) -> bool:
    return first is second or np.array_equal(first, second)


def extract_token_params(
    tensors: Tensors, source: Vocabulary | None, target: Vocabulary, model: ModelSettings
) -> Tensors:
    """Removes the weights that have a row per token from `tensors`, and reorders their rows.

    Args:
        tensors: The checkpoint's weights.
        source: The source vocabulary, or None if the source is audio.
        target: The target vocabulary.
        model: The settings that the checkpoint's config gives, before any untying.

    Returns:
        The arrays by parameter path. A model uses those that suit its tying.
    """
    output_matrix = get_output_matrix(tensors)
    target_embedding = get_tensor(tensors, TARGET_EMBEDDING_NAMES)
    bias = tensors.get(_OUTPUT_BIAS_NAME, np.zeros(len(output_matrix), "float32"))
    bias = bias.ravel()[target.checkpoint_ids]
    bias[target.duplicate_ids] += _DUPLICATE_BIAS
    params = {
        "head/bias": bias,
        "head/output/bias": bias,
        "head/embedding/embedding": target_embedding[target.checkpoint_ids],
    }
    if not are_tied(output_matrix, target_embedding):
        # T5 scales the decoder's output. Our untied head does not, so its kernel has that scale.
        scales_output = model.tie_output == "scaled" and not model.scale_embeddings
        scale = model.hidden**-0.5 if scales_output else 1
        params["head/output/kernel"] = scale * output_matrix[target.checkpoint_ids].T
    if source is not None:
        source_embedding = get_tensor(tensors, SOURCE_EMBEDDING_NAMES)
        params["frontend/embedding/embedding"] = source_embedding[source.checkpoint_ids]
    for name in _TOKEN_WEIGHT_NAMES:
        tensors.pop(name, None)
    return params


def convert_weights(
    tensors: Tensors, token_params: Tensors, param_shapes: Params, family: Family, is_gated: bool
) -> Params:
    """Returns the model's parameters, on the default device.

    Args:
        tensors: The checkpoint's weights. Each is removed once converted, to free its memory.
        token_params: The result of `extract_token_params`.
        param_shapes: The model's parameters, as `jax.ShapeDtypeStruct`s.
        family: The checkpoint's family.
        is_gated: Whether the MLPs are gated.

    Raises:
        UserError: If a weight is missing, unexpected, not finite or of the wrong shape.
    """

    def convert_parameter(keys: tuple[object, ...], expected: jax.ShapeDtypeStruct) -> jax.Array:
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        if path in token_params:
            name = path
            array = token_params[path]
        else:
            name = family.get_weight_name(path, is_gated)
            array = _convert_layout(get_tensor(tensors, [name]), path, family)
            del tensors[name]
        if array.shape != expected.shape:
            raise UserError(
                f"the checkpoint's {name} does not match its config.json: it converts to shape "
                f"{array.shape}, and {expected.shape} is expected"
            )
        if not np.isfinite(array).all():
            raise UserError(f"the checkpoint's {name} has values that are not finite")
        return jax.device_put(array)

    params: Params = jax.tree.map_with_path(convert_parameter, param_shapes)
    unexpected_names = sorted(name for name in tensors if not family.is_unused_weight(name))
    if unexpected_names:
        message = f"the model has no parameter for the checkpoint's weight {unexpected_names[0]}"
        if len(unexpected_names) > 1:
            message += f", or for {len(unexpected_names) - 1} more"
        raise UserError(message)
    return params


def _convert_layout(array: np.ndarray, parameter_path: str, family: Family) -> np.ndarray:
    """Returns a PyTorch weight in the layout of the parameter at `parameter_path`."""
    if parameter_path.endswith("kernel"):
        # From (outputs, inputs) or (outputs, inputs, window) to (window * inputs, outputs).
        return array.T.reshape(-1, len(array))
    if "/position_embedding/" in parameter_path:
        return array[family.position_offset :]
    return array
