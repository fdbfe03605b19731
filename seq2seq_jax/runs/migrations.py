"""Reads what earlier releases saved. All code for older formats is in this module.

Every migration happens in memory, so opening a run never writes to it. Resuming rewrites
settings.json in the current format, and leaves the existing checkpoints as they are.

Format version 2 renamed the Transformer's parameters (`RENAMED_MODULES`). The names are part of
each checkpoint, of `train.freeze`, and, through the order of a pytree's leaves, of stored hashes.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from seq2seq_jax.array_types import PyTree, Variables
from seq2seq_jax.config import Settings, override_settings
from seq2seq_jax.models.transformer import LayerCache
from seq2seq_jax.runs.directory import TRAINING_HASHES_FILE

if TYPE_CHECKING:
    from seq2seq_jax.runs.metadata import RunMetadata

# From the name in format version 1 to the current name.
_RENAMED_IN_LAYER = {
    "to_self": "self_attention",
    "to_memory": "cross_attention",
    "widen": "mlp_in",
    "narrow": "mlp_out",
}
_RENAMED_IN_STACK = {"place": "position_embedding", "distances": "relative_position_bias"}
RENAMED_MODULES = _RENAMED_IN_LAYER | _RENAMED_IN_STACK

_V1_NAMES = {current_name: v1_name for v1_name, current_name in RENAMED_MODULES.items()}
_LAYER_NAME = re.compile(r"stack_\d+")
# Every `TransformerLayer` has these children. A user's own block may have some of the same names.
_LAYER_SIGNATURE = {"self_attention", "mlp_in", "mlp_out", "norms_0", "norms_2"}

KeyPath = tuple[str, ...]
# Returns a key's name in version 1, given the path of its dictionary and all the keys there.
_RenameKey = Callable[[str, KeyPath, Collection[str]], str]


# settings.json and vocabularies.json.


def migrate_metadata(fields: dict[str, Any]) -> None:
    """Updates the merged content of settings.json and vocabularies.json in place."""
    # A run from before this setting was not packed, which `auto` would not say.
    fields["settings"].setdefault("train", {}).setdefault("pack", False)
    if fields.get("data"):  # An imported model has no training data.
        # In Multi30k and IWSLT14, 95% of the sources have under about half of the longest's tokens.
        _, longest_source, _ = fields["output_limit"]
        fields.setdefault("usual_source_length", max(longest_source // 2, 1))
    if fields["format_version"] > 1:
        return
    data_settings = fields["settings"]["data"]
    # Before this setting existed, rows with the same source were always alternatives.
    data_settings.setdefault("alternatives", data_settings["form"] not in ("text", "series"))

    baselines = fields.get("baselines") or {}
    if data_settings["form"] == "series":
        fields["split_by"] = fields.get("split_by") or "series"
        fields["mase_season"] = fields.get("mase_season") or baselines["season"]
    elif fields.get("origin") and not fields.get("pretrained") and baselines.get("look_up"):
        # Fine-tuning enabled the lookup baseline only if the initial run had no training hashes.
        fields["is_record_complete"] = False


def lacks_source_hashes(metadata: RunMetadata) -> bool:
    """Returns whether trained_on.bin predates the hashes of sources, and has only entire pairs."""
    return TRAINING_HASHES_FILE not in metadata.files


def list_pair_hash_keys[Key](normalize_source: Key, get_typed_source: Key) -> set[Key]:
    """Returns the key functions under which trained_on.bin may have hashed a pair's source.

    Earlier releases hashed the source as it was typed, and not as the model reads it.
    """
    return {normalize_source, get_typed_source}


# Checkpoints.


def lacks_checksums(checkpoint_path: Path) -> bool:
    """Returns whether a checkpoint was saved by 0.1.0, which had a `metrics` item instead."""
    return (checkpoint_path / "metrics").is_dir()


def adapt_template(template: PyTree, item_path: Path) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Gives `template` the parameter names that one item of a checkpoint was saved with.

    A key is renamed only if the item lacks it and has its old name, and the template does not. So
    a user's module keeps its name, whatever that is, and each checkpoint may have either format.

    Args:
        template: Any pytree that contains parameter dictionaries, such as an optimizer's state.
        item_path: The Orbax directory to restore it from.

    Returns:
        The template to restore with, and a function that converts the restored pytree to the
        structure of `template`.
    """
    saved_paths = _read_saved_paths(item_path)

    def get_saved_name(key: str, path: KeyPath, siblings: Collection[str]) -> str:
        v1_name = _V1_NAMES.get(key)
        if v1_name is None or v1_name in siblings or (*path, key) in saved_paths:
            return key
        return v1_name if (*path, v1_name) in saved_paths else key

    # A Transformer language model's carry once had only the self-attention cache of each layer.
    has_layer_caches = any(
        path[0] == "carry" and not set(LayerCache._fields).isdisjoint(path) for path in saved_paths
    )
    structure = jax.tree.structure(template)
    if not has_layer_caches:
        template = jax.tree.map(
            lambda node: node.self_attention if isinstance(node, LayerCache) else node,
            template,
            is_leaf=lambda node: isinstance(node, LayerCache),
        )
    saved_template, restore_names = _rename_reversibly(template, get_saved_name)

    def restore_structure(tree: PyTree) -> PyTree:
        return jax.tree.unflatten(structure, jax.tree.leaves(restore_names(tree)))

    return saved_template, restore_structure


def has_flattened_v1_state(template: PyTree, item_path: Path) -> bool:
    """Returns whether a saved optimizer state depends on the order of renamed parameters.

    State that is not keyed by parameter name, as under `optax.flatten`, would be restored onto the
    wrong parameters. It is told from counters and random keys by its size.

    Args:
        template: The training state to restore, with the keys "weights" and "optimizer".
        item_path: The Orbax directory that holds it.
    """
    if not (isinstance(template, Mapping) and template.keys() >= {"weights", "optimizer"}):
        return False
    saved_template, _ = adapt_template(template, item_path)
    params = dict(jax.tree.leaves_with_path(template["weights"]))
    saved_params = dict(jax.tree.leaves_with_path(saved_template["weights"]))
    renamed_sizes = [array.size for path, array in params.items() if path not in saved_params]
    if not renamed_sizes:
        return False
    array_names = {path[-1] for path in params}  # Such as "kernel" and "bias".
    unkeyed_size = sum(
        array.size
        for path, array in jax.tree.leaves_with_path(template["optimizer"])
        if array.ndim > 0 and array_names.isdisjoint(path)
    )
    return bool(unkeyed_size >= min(renamed_sizes))


def _read_saved_paths(item_path: Path) -> set[KeyPath]:
    """Returns the path of every node in an Orbax item, without opening its arrays."""
    try:
        leaves = json.loads((item_path / "_METADATA").read_bytes())["tree_metadata"]
    except FileNotFoundError, KeyError:  # Every checkpoint of format version 1 has this layout.
        return set()
    paths: set[KeyPath] = set()
    for leaf in leaves.values():
        keys = tuple(str(entry["key"]) for entry in leaf["key_metadata"])
        paths.update(keys[:depth] for depth in range(1, len(keys) + 1))
    return paths


# `train.freeze`.


def migrate_freeze_paths(settings: Settings, get_shapes: Callable[[], Variables]) -> Settings:
    """Returns `settings` with the current parameter names in `train.freeze`.

    Args:
        settings: Those of a saved run, or of a command that may repeat them.
        get_shapes: Returns the model's variables. It is called only if a path has an old name.
    """
    paths = [path.split("/") for path in settings.train.freeze]
    if not any(name in RENAMED_MODULES for path in paths for name in path):
        return settings
    params = get_shapes()["params"]
    migrated_paths = tuple("/".join(_migrate_path(path, params)) for path in paths)
    return override_settings(settings, {"train.freeze": migrated_paths})


def _migrate_path(path: Sequence[str], params: PyTree) -> Sequence[str]:
    """Returns `path` with current names, or unchanged if it matches nothing in `params`."""
    migrated_path = []
    node = params
    for name in path:
        if not isinstance(node, Mapping):
            return path
        current_name = name if name in node else RENAMED_MODULES.get(name, name)
        if current_name not in node:
            return path
        migrated_path.append(current_name)
        node = node[current_name]
    return migrated_path


# Fingerprints.


def use_v1_leaf_order(
    tree: PyTree, full_tree: PyTree | None = None
) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Renames the Transformer's parameters, so that they are flattened as in format version 1.

    JAX orders a dictionary's leaves by key. Stored hashes and fingerprints depend on that order,
    so they are always computed in this one.

    Args:
        tree: Variables, parameters or gradients.
        full_tree: If `tree` has only some parameters, all of them. The Transformer is recognized
            by its structure, which a subset may lack.

    Returns:
        The renamed pytree, and a function that gives such a pytree its current names again.
    """
    renamed_paths = set(_find_renamed_modules(tree if full_tree is None else full_tree))

    def get_v1_name(key: str, path: KeyPath, siblings: Collection[str]) -> str:
        return _V1_NAMES[key] if (*path, key) in renamed_paths else key

    return _rename_reversibly(tree, get_v1_name)


def _find_renamed_modules(node: PyTree, path: KeyPath = ()) -> Iterator[KeyPath]:
    """Yields the current paths of the renamed modules in each of the library's Transformers."""
    if not isinstance(node, Mapping):
        return
    first_layer = node.get("stack_0")
    if isinstance(first_layer, Mapping) and first_layer.keys() >= _LAYER_SIGNATURE:
        for name in _RENAMED_IN_STACK.values():
            yield (*path, name)
        for layer_name in filter(_LAYER_NAME.fullmatch, node):
            for name in _RENAMED_IN_LAYER.values():
                yield (*path, layer_name, name)
    for name, child in node.items():
        yield from _find_renamed_modules(child, (*path, name))


def migrate_code_fingerprint(
    saved: Mapping[str, Sequence[float]], current: Mapping[str, Sequence[float]]
) -> Mapping[str, Sequence[float]]:
    """Returns `saved` with entries that can be compared with those of `current`.

    Version 1 had one entry, "learning", with the gradients and then the initial variables. Flax
    seeds each initializer with its parameter's path, so only the gradients are still comparable.
    """
    if "learning" not in saved or "gradients" in saved or "gradients" not in current:
        return saved
    return {**saved, "gradients": saved["learning"][: len(current["gradients"])]}


# Exports.


def list_legacy_export_models(export_metadata: Mapping[str, Any]) -> set[str]:
    """Returns the model files of an export whose vocabulary.json predates the key "files"."""
    member_count = len(export_metadata.get("members", ()))
    stems = [f"member_{number}" for number in range(1, member_count + 1)] or ["search"]
    suffix = export_metadata.get("format", "jax")
    return {f"{stem}.{suffix}" for stem in stems}


# Renaming keys.


def _rename_reversibly(
    tree: PyTree, rename_key: _RenameKey
) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Returns `tree` with renamed keys, and the inverse for any pytree of that structure."""
    leaves, structure = jax.tree.flatten(tree)
    renamed_indices = _rename_keys(jax.tree.unflatten(structure, range(len(leaves))), rename_key)

    def restore_names(renamed_tree: PyTree) -> PyTree:
        indices, renamed_structure = jax.tree.flatten(renamed_indices)
        renamed_leaves = renamed_structure.flatten_up_to(renamed_tree)  # type: ignore[attr-defined]
        leaves_by_index = dict(zip(indices, renamed_leaves, strict=True))
        return jax.tree.unflatten(structure, [leaves_by_index[i] for i in range(len(leaves))])

    return jax.tree.map(lambda index: leaves[index], renamed_indices), restore_names


def _rename_keys(tree: PyTree, rename_key: _RenameKey, path: KeyPath = ()) -> PyTree:
    """Renames the string keys of every dictionary in `tree`, which is at `path`."""

    def rename_node(key_path: tuple[object, ...], node: PyTree) -> PyTree:
        if type(node) is not dict or not all(isinstance(key, str) for key in node):
            return node
        node_path = (*path, *(jax.tree_util.keystr((key,), simple=True) for key in key_path))
        renamed_node = {}
        for key, child in node.items():
            name = rename_key(key, node_path, node.keys())
            renamed_node[name] = _rename_keys(child, rename_key, (*node_path, name))
        return renamed_node

    return jax.tree.map_with_path(rename_node, tree, is_leaf=lambda node: type(node) is dict)
