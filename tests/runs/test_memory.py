"""Work that cannot fit in memory is rejected before it is allocated."""

from pathlib import Path

import pytest

from seq2seq_jax import UserError
from seq2seq_jax.runs import memory
from tests.support import PAIRS, requires_cpu
from tests.training.support import train_tiny_run

pytestmark = pytest.mark.slow


def test_oversized_model_is_rejected_before_initialization(monkeypatch):
    monkeypatch.setattr(memory, "get_free_host_memory", lambda: 24 * 10**9)
    with pytest.raises(UserError, match=r"training [\d,]{13} parameters would run out of .*memory"):
        train_tiny_run({"model.hidden": 12_000})


@requires_cpu
def test_oversized_train_step_is_rejected_before_it_runs(monkeypatch):
    monkeypatch.setattr(memory, "get_free_host_memory", lambda: 2 * 10**6)
    long_pairs = [(source * 100, target * 100) for source, target in PAIRS]
    with pytest.raises(UserError, match="a train step would run out of memory"):
        train_tiny_run({"train.max_buckets": 1}, train=long_pairs)


def test_free_host_memory_respects_cgroup_limit(monkeypatch, tmp_path):
    limit_files = [tmp_path / name for name in ("missing", "unlimited", "limited")]
    monkeypatch.setattr(memory, "CGROUP_LIMIT_FILES", limit_files)
    Path("unlimited").write_text("max\n")
    assert memory.get_free_host_memory() > 0
    Path("limited").write_text("1000\n")
    assert memory.get_free_host_memory() == 0
