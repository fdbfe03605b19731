"""Which files of a checkpoint are read: shards, adapters and conversions on the hub."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from seq2seq_jax import UserError, import_run
from seq2seq_jax.pretrained import hub
from seq2seq_jax.pretrained.checkpoint import Checkpoint
from tests.pretrained.support import copy_checkpoint
from tests.support import assert_close


@pytest.fixture
def directory(checkpoints):
    return copy_checkpoint(checkpoints, "t5")


def write_index(directory, shard):
    index = {"weight_map": {"shared.weight": shard}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))


def test_single_weights_file_wins_over_shards(directory):
    expected = load_file(directory / "model.safetensors")
    shard = "model-00001-of-00001.safetensors"
    save_file({name: array + 1 for name, array in expected.items()}, directory / shard)
    write_index(directory, shard)
    assert_close(Checkpoint("edited").read_weights(), expected)


def test_bfloat16_shards_are_read(checkpoints, imported):
    directory = copy_checkpoint(checkpoints, "flan")
    tensors = load_file(directory / "model.safetensors")
    (directory / "model.safetensors").unlink()
    weight_map = {}
    for shard_index in range(2):
        shard_file = f"part{shard_index}.safetensors"
        names = list(tensors)[shard_index::2]
        shard = {name: tensors[name].astype(ml_dtypes.bfloat16) for name in names}
        save_file(shard, directory / shard_file)
        weight_map |= dict.fromkeys(names, shard_file)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (directory / "model-00001-of-00001.safetensors").write_bytes(b"not in the index")
    assert_close(import_run(directory).weights, imported("flan").weights, 0.01)


@pytest.mark.parametrize(
    ("shard", "message"),
    [("absent.safetensors", "has no absent.safetensors"), ("../a", "outside its directory")],
)
def test_invalid_shard_index_is_rejected(directory, shard, message):
    (directory / "model.safetensors").unlink()
    write_index(directory, shard)
    with pytest.raises(UserError, match=message):
        Checkpoint("edited").read_weights()


@pytest.mark.parametrize(
    ("config", "tensor_name", "message"),
    [
        ({"peft_type": "IA3"}, "q.ia3_l", "peft_type is 'IA3'"),
        ({"use_dora": True}, "q.lora_A.weight", "use_dora=True"),
        ({"init_lora_weights": "pissa"}, "q.lora_A.weight", "init_lora_weights='pissa'"),
        ({}, "shared.lora_embedding_A", "shared.lora_embedding_A is not"),
        ({}, "shared.weight", "replaces the embedding"),
        ({}, "absent.lora_A.weight", "no weight absent.weight"),
        ({}, None, "no adapter_model.safetensors"),
    ],
)
def test_unsupported_adapter_is_rejected_by_name(directory, config, tensor_name, message):
    (directory / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config))
    if tensor_name:
        tensors = {f"base_model.model.{tensor_name}": np.ones((2, 2), "float32")}
        save_file(tensors, directory / "adapter_model.safetensors")
    with pytest.raises(UserError, match=message):
        import_run("edited", "run")
    assert not Path("run").exists()


@pytest.fixture
def mock_hub(checkpoints, monkeypatch):
    """Serves a Marian whose main branch has only a pickle, and returns the hub's mutable state."""
    hub_client = pytest.importorskip("huggingface_hub")
    pull_request = SimpleNamespace(
        title=hub.CONVERSION_TITLE, author="SFconvertbot", git_reference="refs/pr/7"
    )
    state = SimpleNamespace(pull_request=pull_request, parent="main0", blobs={"main0": "a"})

    def snapshot_download(repository, revision, allow_patterns, ignore_patterns):
        snapshot = Path("snapshots", revision or "main0")
        snapshot.mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for file in (checkpoints / "marian").glob(pattern):
                if file.suffix != ".safetensors" or revision == "converted":
                    shutil.copy(file, snapshot)
        return snapshot

    api = SimpleNamespace(
        model_info=lambda repository: SimpleNamespace(private=False),
        get_repo_discussions=lambda repository, **filters: [pull_request],
        list_repo_commits=lambda repository, revision: [
            SimpleNamespace(commit_id=commit) for commit in ("converted", state.parent)
        ],
        list_repo_tree=lambda repository, revision: [
            SimpleNamespace(path="pytorch_model.bin", blob_id=state.blobs[revision])
        ],
    )
    monkeypatch.setattr(hub_client, "snapshot_download", snapshot_download)
    monkeypatch.setattr(hub_client, "HfApi", lambda: api)
    return state


@pytest.mark.parametrize("parent", ["main0", "before_readme_edit"])
def test_weights_come_from_conversion_pull_request(mock_hub, checkpoints, parent):
    mock_hub.parent = parent
    mock_hub.blobs[parent] = "a"
    checkpoint = Checkpoint("org/opus")
    assert checkpoint.name == "org/opus@main0"
    assert_close(checkpoint.read_weights(), Checkpoint(str(checkpoints / "marian")).read_weights())


def test_conversion_by_another_author_is_ignored(mock_hub):
    mock_hub.pull_request.author = "someone"
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        Checkpoint("org/opus").read_weights()


def test_conversion_of_older_weights_is_ignored(mock_hub):
    mock_hub.parent = "older"
    mock_hub.blobs["older"] = "b"
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        Checkpoint("org/opus").read_weights()
