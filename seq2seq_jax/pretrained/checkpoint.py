"""Reads a checkpoint's files, from the hub or a directory. Nothing is unpickled or executed."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from seq2seq_jax.errors import UserError, describe_error, require_extra
from seq2seq_jax.log import log
from seq2seq_jax.pretrained import hub

JsonObject = dict[str, Any]
Tensors = dict[str, np.ndarray]

CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
# The configs and tokenizer files are downloaded first, so an unsupported checkpoint is rejected
# before its weights are downloaded.
_METADATA_PATTERNS = (
    "*config.json",
    "tokenizer.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "*vocab.json",
    "merges.txt",
    "spiece.model",
    "*.spm",
)
# In Transformers' order of preference.
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")


class ModelConfig(dict[str, Any]):
    """The content of config.json. A missing key raises `UserError`."""

    def __missing__(self, key: str) -> Any:
        raise UserError(f"the checkpoint's {CONFIG_FILE} has no {key!r}")


class Checkpoint:
    """A model that Transformers saved.

    Args:
        location: A directory, or NAME or NAME@REVISION on the hub.

    Attributes:
        name: What a run records: the directory's name, or NAME@COMMIT.
        directory: The local directory with the files.
        config: The content of config.json.
    """

    def __init__(self, location: str) -> None:
        self.directory = Path(location).expanduser()
        self._repository: str | None = None
        if self.directory.is_dir():
            self.name = self.directory.resolve().name
        elif location.startswith((".", "/", "~")) or self.directory.exists():
            raise UserError(f"{location} is not a directory; give the one that holds {CONFIG_FILE}")
        else:
            repository, _, revision = location.partition("@")
            self._repository = repository
            self.directory = hub.download_files(repository, revision or None, _METADATA_PATTERNS)
            self.name = f"{repository}@{self.directory.name}"

        if not self.has_file(CONFIG_FILE):
            if self.has_file(ADAPTER_CONFIG_FILE):
                raise UserError(
                    f"{location} is an adapter without its base model; copy the base model's files "
                    "into it, or in PEFT call merge_and_unload and then save_pretrained"
                )
            raise UserError(f"{location} has no {CONFIG_FILE}, so it is no Transformers checkpoint")
        self.config = ModelConfig(self.read_json(CONFIG_FILE))

    @property
    def is_whisper(self) -> bool:
        return bool(self.config["model_type"] == "whisper")

    def has_file(self, file_name: str) -> bool:
        """Returns whether a file is in `directory`, without downloading it."""
        return (self.directory / file_name).is_file()

    def fetch_file(self, file_name: str) -> bool:
        """Downloads a file if the checkpoint is on the hub, and returns whether it exists."""
        if self._repository and not self.has_file(file_name):
            hub.download_files(self._repository, self.directory.name, [file_name])
        return self.has_file(file_name)

    def read_bytes(self, file_name: str) -> bytes:
        with self.annotate_errors(file_name):
            return (self.directory / file_name).read_bytes()

    def read_json(self, file_name: str) -> JsonObject:
        """Returns the object in a JSON file, or an empty one if there is no such file."""
        if not self.has_file(file_name):
            return {}
        with self.annotate_errors(file_name):
            return dict(json.loads(self.read_bytes(file_name)))

    def read_safetensors(self, file_name: str) -> Tensors:
        """Returns a file's arrays in float32, by name without any "model." prefix."""
        with require_extra("safetensors"):
            from safetensors import safe_open
        with (
            self.annotate_errors(file_name),
            safe_open(self.directory / file_name, "numpy") as file,
        ):
            return {
                name.removeprefix("model."): np.asarray(file.get_tensor(name), "float32")
                for name in file.keys()  # noqa: SIM118
            }

    def read_weights(self) -> Tensors:
        """Returns the weights that Transformers would load, named as by `read_safetensors`."""
        explicit_file = self.config.get("transformers_weights")
        candidates = (explicit_file,) if explicit_file else _WEIGHT_FILES
        for file_name in candidates:
            self._validate_file_name(file_name)
            if not self.fetch_file(file_name):
                continue
            if file_name.endswith(".index.json"):
                return self._read_shards(file_name)
            return self.read_safetensors(file_name)
        return self._open_conversion(missing_file=candidates[0]).read_weights()

    @contextlib.contextmanager
    def annotate_errors(self, file_name: str) -> Iterator[None]:
        """Converts any exception into a `UserError` that names the file and the checkpoint."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # safetensors and tokenizers raise `Exception` itself.
            raise UserError(
                f"cannot read {file_name} of {self.name}: {describe_error(error)}"
            ) from None

    def _read_shards(self, index_file: str) -> Tensors:
        with self.annotate_errors(index_file):
            shard_files = sorted(set(self.read_json(index_file)["weight_map"].values()))
        tensors: Tensors = {}
        for shard_file in shard_files:
            self._validate_file_name(shard_file)
            if not self.fetch_file(shard_file):
                raise UserError(f"{self.name} has no {shard_file}, which {index_file} lists")
            tensors |= self.read_safetensors(shard_file)
        return tensors

    def _validate_file_name(self, file_name: object) -> None:
        if not isinstance(file_name, str) or Path(file_name).name != file_name:
            raise UserError(f"{self.name} names weights outside its directory: {file_name!r}")

    def _open_conversion(self, missing_file: str) -> Checkpoint:
        """Returns the revision that has this checkpoint's pickled weights as safetensors."""
        commit = self.directory.name
        conversion_commit = None
        if self._repository:
            try:
                conversion_commit = hub.find_conversion_commit(self._repository, commit)
            except Exception as error:  # The hub client's errors have no common base class.
                raise UserError(
                    f"{self.name} has no {missing_file}, and listing its pull requests, which may "
                    f"have one, failed: {describe_error(error)}"
                ) from None
        if conversion_commit is None or conversion_commit == commit:
            raise UserError(
                f"{self.name} has no {missing_file}; pickled weights can run code and are not "
                "read, so if you trust it, load it in Transformers and call save_pretrained"
            )
        log.info(
            f"reading the weights of {self.name} from its conversion to safetensors, "
            f"{conversion_commit}"
        )
        return Checkpoint(f"{self._repository}@{conversion_commit}")
