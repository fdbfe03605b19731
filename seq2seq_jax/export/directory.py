"""Writes an export's files atomically, and never overwrites a file of the user's."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from seq2seq_jax import atomic
from seq2seq_jax.errors import UserError, describe_error
from seq2seq_jax.export.predict import METADATA_FILE
from seq2seq_jax.export.script import SCRIPT_FILE
from seq2seq_jax.runs import migrations


def build_files(files: Mapping[str, bytes], metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """Returns `files`, followed by vocabulary.json with `metadata` and their checksums."""
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    metadata_json = json.dumps({**metadata, "files": checksums}, ensure_ascii=False)
    # It must be last: `atomic.replace_files` never leaves the last file beside mismatched others.
    return {**files, METADATA_FILE: metadata_json.encode()}


def validate_directory(directory: Path, names: Iterable[str]) -> None:
    """Raises `UserError` if `directory` is not writable, or one of `names` is a user's file."""
    absolute_path = directory.absolute()
    existing_path = next(filter(os.path.exists, (absolute_path, *absolute_path.parents)))
    if not existing_path.is_dir():
        raise UserError(f"cannot write to {directory}: {existing_path} is a file; see --output")
    if not os.access(existing_path, os.W_OK | os.X_OK):
        raise UserError(f"cannot write to {directory}: Permission denied; see --output")
    if atomic.is_replacement_interrupted(directory) and not (directory / METADATA_FILE).exists():
        return  # The killed export had passed this check, and its checksums are gone.
    exported_names = _find_exported_names(directory)
    for name in names:
        if name not in exported_names and os.path.lexists(directory / name):
            raise UserError(
                f"{directory / name} was not written by export, or has been edited; move it, or "
                "choose another --output"
            )


def write_export(directory: Path, files: Mapping[str, bytes]) -> None:
    """Replaces any export in `directory` with `files`, which `build_files` returned."""
    validate_directory(directory, files)
    exported_names = _find_exported_names(directory)
    try:
        atomic.replace_files(directory, files, obsolete_names=exported_names)
    except OSError as error:
        raise UserError(
            f"cannot write to {directory}: {describe_error(error)}; see --output"
        ) from None


def _find_exported_names(directory: Path) -> set[str]:
    """Returns the files in `directory` that an export wrote and that have not been edited."""
    metadata = _read_metadata(directory)
    if metadata is None:
        return set()
    if "files" in metadata:
        checksums = metadata["files"]
        unedited_names = {
            path.name
            for path in directory.iterdir()
            if path.name in checksums and _hash_file(path) == checksums[path.name]
        }
        return unedited_names | {METADATA_FILE}
    model_names = migrations.list_legacy_export_models(metadata)
    if not all((directory / name).is_file() for name in model_names):
        return set()
    return model_names | {SCRIPT_FILE, METADATA_FILE}


def _read_metadata(directory: Path) -> dict[str, Any] | None:
    """Returns the content of vocabulary.json, or None if it is missing or another program's."""
    try:
        metadata = msgspec.json.decode((directory / METADATA_FILE).read_bytes(), type=dict)
    except OSError, msgspec.DecodeError:
        return None
    # A tokenizer's own vocabulary may have these keys, but its values are numbers.
    has_our_keys = {"copy", "labels", "limits"} <= metadata.keys()
    return metadata if has_our_keys and isinstance(metadata.get("source"), dict) else None


def _hash_file(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
