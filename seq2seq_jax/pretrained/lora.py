"""Merges a PEFT LoRA adapter that is saved in a checkpoint's directory into its weights."""

import math
import re

import numpy as np

from seq2seq_jax.errors import UserError
from seq2seq_jax.pretrained import weights
from seq2seq_jax.pretrained.checkpoint import ADAPTER_CONFIG_FILE, Checkpoint, JsonObject, Tensors

ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
_DOWN_SUFFIX = ".lora_A.weight"
_UP_SUFFIX = ".lora_B.weight"
_DEFAULT_ALPHA = 8  # As in `peft.LoraConfig`.
# Variants whose update is not `scale * B @ A`, or that change the base model when they load.
_UNSUPPORTED_FIELDS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
_SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


def merge_adapter(checkpoint: Checkpoint, tensors: Tensors) -> None:
    """Applies the checkpoint's adapter to `tensors` in place, if it has one.

    Raises:
        UserError: If the adapter is not a LoRA of linear layers.
    """
    if not checkpoint.has_file(ADAPTER_CONFIG_FILE):
        return
    config = checkpoint.read_json(ADAPTER_CONFIG_FILE)
    _validate_config(checkpoint, config)
    if not checkpoint.fetch_file(ADAPTER_WEIGHTS_FILE):
        raise _build_adapter_error(checkpoint, f"there is no {ADAPTER_WEIGHTS_FILE}")

    lora_tensors = {}
    for peft_name, tensor in checkpoint.read_safetensors(ADAPTER_WEIGHTS_FILE).items():
        name = _convert_peft_name(peft_name)
        if ".lora_" in name:
            lora_tensors[name] = tensor
        elif name not in weights.SOURCE_EMBEDDING_NAMES:
            tensors[name] = tensor  # PEFT saves `modules_to_save` and trained biases whole.
        else:
            embedding = weights.get_tensor(tensors, (name, *weights.SOURCE_EMBEDDING_NAMES))
            if not weights.are_tied(tensor, embedding):
                raise _build_adapter_error(checkpoint, f"it replaces the embedding {name}")

    modules = [
        name.removesuffix(_DOWN_SUFFIX) for name in lora_tensors if name.endswith(_DOWN_SUFFIX)
    ]
    for module in modules:
        base = _get_base_weight(tensors, f"{module}.weight")
        with checkpoint.annotate_errors(ADAPTER_WEIGHTS_FILE):
            down = lora_tensors.pop(module + _DOWN_SUFFIX)
            up = lora_tensors.pop(module + _UP_SUFFIX)
            rank = len(down)
            scale = _compute_scale(config, module, rank)
            update = scale * up.reshape(-1, rank) @ down.reshape(rank, -1)
            tensors[f"{module}.weight"] = (base.reshape(len(base), -1) + update).reshape(base.shape)
    if lora_tensors:
        raise _build_adapter_error(
            checkpoint, f"its weight {min(lora_tensors)} is not that of a linear LoRA"
        )


def _convert_peft_name(peft_name: str) -> str:
    name = peft_name.removeprefix("base_model.model.").removeprefix("model.")
    return name.replace(".base_layer.", ".")


def _get_base_weight(tensors: Tensors, name: str) -> np.ndarray:
    if name in weights.OUTPUT_NAMES:
        # A tied output layer is saved only as the embedding, which the adapter leaves unchanged.
        return weights.get_output_matrix(tensors)
    if name not in tensors:
        raise UserError(f"the checkpoint has no weight {name}, which its adapter updates")
    return tensors[name]


def _compute_scale(config: JsonObject, module: str, rank: int) -> float:
    """Returns the factor of a module's update, from the first `alpha_pattern` that matches it."""
    alpha: float = config.get("lora_alpha", _DEFAULT_ALPHA)
    for pattern, pattern_alpha in (config.get("alpha_pattern") or {}).items():
        if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in (module, f"model.{module}")):
            alpha = pattern_alpha
            break
    if config.get("use_rslora"):
        return alpha / math.sqrt(rank)
    return alpha / rank


def _validate_config(checkpoint: Checkpoint, config: JsonObject) -> None:
    peft_type = config.get("peft_type")
    if peft_type != "LORA":
        raise _build_adapter_error(checkpoint, f"its peft_type is {peft_type!r}, not 'LORA'")
    unsupported_fields = [name for name in _UNSUPPORTED_FIELDS if config.get(name)]
    if config.get("init_lora_weights", True) not in _SUPPORTED_INITIALIZATIONS:
        unsupported_fields.append("init_lora_weights")
    if unsupported_fields:
        name = unsupported_fields[0]
        raise _build_adapter_error(checkpoint, f"it sets {name}={config[name]!r:.40}")


def _build_adapter_error(checkpoint: Checkpoint, reason: str) -> UserError:
    return UserError(
        f"cannot apply the adapter of {checkpoint.name}: {reason}; in PEFT, call "
        "merge_and_unload and then save_pretrained"
    )
