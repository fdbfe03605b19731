from pathlib import Path

from jax._src.lru_cache import LRUCache

from seq2seq_jax.cli import process
from tests.support import run_python


def test_tensorboard_import_leaves_torch_to_the_user():
    Path("torch.py").write_text("print('imported')\nTensor = None")
    program = """
from seq2seq_jax.cli import process
process.import_tensorboard_without_torch()
import tensorboardX
print("ready")
import torch
"""
    assert run_python("-c", program).stdout == "ready\nimported\n"


def test_incomplete_cache_entry_does_not_block_later_writes(tmp_path):
    cache = LRUCache(str(tmp_path), max_size=100)
    cache.put("complete", b"1")
    Path("killed-cache").write_bytes(b"2")
    process.delete_incomplete_cache_entries(tmp_path)
    cache.put("later", b"3")
    assert [cache.get(key) for key in ("complete", "killed", "later")] == [b"1", None, b"3"]
