"""`train --dry_run`, and its descriptions of hardware that is not present."""

import importlib.util
import json
import types

import jax
import pytest
from jax.experimental import topologies

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.main import run_command
from seq2seq_jax.ops import accelerators
from tests.support import build_set_flags, requires_cpu, write_table

# With EOS, each source has 3 tokens, and the targets have 2 and 4 by turns.
PAIRS = [("ab", "a"), ("ba", "bab")] * 4
SETTINGS = {
    "model.cell": "rnn",
    "model.embedding": 4,
    "model.hidden": 8,
    "train.batch_size": 8,
    "train.accumulate": 2,
    "train.max_buckets": 1,
    "train.steps": 3,
}


@requires_cpu
def test_dry_run_prints_one_json_object_and_writes_nothing(tmp_path, capsys):
    table = write_table("pairs.tsv", PAIRS)
    dev_table = write_table("dev.tsv", [("aa", "b")])
    flags = ["--dry_run", f"--train={table}", f"--dev={dev_table}", "--workdir=run"]
    assert run_command(["train", *flags, *build_set_flags(SETTINGS)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dev.tsv", "pairs.tsv"]
    assert report["batch_shapes"] == [{"rows": 8, "source_length": 3, "target_length": 4}]
    assert report["target_tokens_per_step"] == 4 * 2 + 4 * 4
    assert report["padding_fraction"] == pytest.approx(4 * 2 / (8 * 7), abs=1e-4)
    assert (report["devices"], report["microbatches"], report["collectives"]) == (1, 2, 0)
    # The parameters, their EMA and Adam's two moments are float32.
    assert report["memory_bytes"] > 16 * report["parameters"] > 0
    assert report["fits"] is True


@requires_cpu
def test_dry_run_reports_that_step_exceeds_mock_tpu(monkeypatch):
    requests = []

    def get_topology_desc(*args, **kwargs):
        requests.append(args)
        return types.SimpleNamespace(devices=jax.devices()[:1])

    monkeypatch.setattr(topologies, "get_topology_desc", get_topology_desc)
    small_chip = accelerators.ACCELERATORS["v5e"]._replace(memory_bytes=1_000)
    monkeypatch.setitem(accelerators.ACCELERATORS, "v5e", small_chip)
    report = seq2seq_jax.dry_run(
        train=PAIRS, dev=[("aa", "b")], settings=SETTINGS, accelerator="v5e:1x1"
    )
    assert requests == [("v5e:1x1", "tpu")]
    assert report["memory_bytes"] > report["device_memory_bytes"] == 1_000
    assert report["fits"] is False


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--accelerator=h100:8", "--accelerator requires --dry_run"),
        ("--dry_run --accelerator=h300:8", "did you mean 'h200'"),
        ("--dry_run --accelerator=h100", "must end in a GPU count"),
        ("--dry_run --accelerator=h100:12", "a multiple of 8"),
        ("--dry_run --accelerator=v5e:16", "must end in a TPU topology"),
        ("--dry_run --ensemble=2", "cannot be combined with --ensemble"),
        ("--dry_run --folds=2", "describes one run"),
    ],
)
def test_invalid_dry_run_flags_are_rejected(capsys, flags, message):
    assert run_command(["--experiment=reverse", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.skipif(
    any(map(importlib.util.find_spec, ["jax_plugins", "libtpu"])), reason="a plugin is installed"
)
@pytest.mark.parametrize(("accelerator", "extra"), [("h100:8", "cuda13"), ("v6e:4x4", "tpu")])
def test_missing_plugin_error_names_package(accelerator, extra):
    with pytest.raises(UserError, match=rf"pip install 'jax\[{extra}\]'"):
        seq2seq_jax.dry_run("reverse", accelerator=accelerator)


@pytest.mark.parametrize(
    ("device_kind", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", None),  # Its peak is lower.
        ("NVIDIA A100-SXM4-40GB", "a100_40gb"),
        ("TPU v5", "v5p"),
        ("TPU v5 lite", "v5e"),
        ("cpu", None),
    ],
)
def test_device_kind_selects_datasheet(device_kind, name):
    assert accelerators.find_accelerator(device_kind) is accelerators.ACCELERATORS.get(name)
