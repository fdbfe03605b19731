"""What can be tested of GPUs and TPUs without one: lowering, XLA options and scripts/tpu."""

import functools
import os
import re
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from seq2seq_jax import DecodeSettings, Settings, testing
from seq2seq_jax.config import override_settings
from seq2seq_jax.data.batching import STEPS_PER_CALL, Batch, BatchGroup, CarryInput, InferenceLimits
from seq2seq_jax.data.sequences import Padded
from seq2seq_jax.data.tokenizer import EMPTY_TOKENIZER
from seq2seq_jax.decoding.sampling import Sampling
from seq2seq_jax.ops import xla_options
from seq2seq_jax.ops.target import CompileTarget, compile_for
from seq2seq_jax.runs.inference import Inference
from seq2seq_jax.tasks.text.batch_decoder import BatchDecoder
from seq2seq_jax.tasks.text.decode_request import DecodeRequest
from seq2seq_jax.tasks.text.model_search import QueryBatch
from seq2seq_jax.training.losses import create_train_step
from seq2seq_jax.training.train_step import LossContext
from tests.models import test_invariants, test_modalities
from tests.support import ROOT
from tests.training.support import create_step_and_state

MODEL_NAMES = [
    "luong",
    "cho",
    "repeat",
    "location",
    "pointer-generator",
    "transformer",
    "tagger",
    "classifier",
    "rnn language model",
    "transformer language model",
    "speech",
    "image",
    "video",
    "series",
]
BEAM_REQUEST = DecodeRequest(DecodeSettings(beam=2, no_repeat=2), attention=True)
OTHER_REQUESTS = [
    DecodeRequest(DecodeSettings()),
    DecodeRequest(DecodeSettings(search="exact")),
    DecodeRequest(DecodeSettings(), sampling=Sampling(top_k=2, top_p=0.9)),
]


def assert_lowers_for_tpu_and_cuda(function, *args):
    flat_function = jax.jit(lambda *args: jax.tree.leaves(function(*args)))
    exported = jax.export.export(flat_function, platforms=("tpu", "cuda"))(*args)
    assert "stablehlo.dot_general" in exported.mlir_module()
    # JAX 0.11 crashes if an empty constant or argument is sharded across devices.
    assert "dense<>" not in exported.mlir_module()
    assert all(aval.size for aval in exported.in_avals)


@functools.cache
def build_model_and_inputs(name):
    """Returns a model, its variables or their shapes, a source and a target."""
    if name in test_modalities.MODELS:
        model, variables, values, target, _ = test_modalities.build_model_and_batch(name)
        return model, {"params": variables["params"]}, Padded(values, test_modalities.MASK), target
    model = test_invariants.build_named_model(name)
    source = Padded(testing.ModelUnderTest(model).source, testing.SOURCE_MASK)
    if name == "tagger":
        target = source.values[..., 0]
    else:
        target = np.full((len(source.mask), 3), 4)[:, : model.decoder.output_length(3)]
    variables = jax.eval_shape(model.init, jax.random.key(0), *source, target)
    return model, {"params": variables["params"]}, source, target


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_train_step_lowers_for_tpu_and_cuda(name):
    model, variables, source, target = build_model_and_inputs(name)
    overrides = {"train.precision": "bfloat16", "train.horizon": 9, "train.warmup": 1}
    if name in ("location", "series"):
        overrides["forcing.ratio"] = 0.5
    train_step = create_train_step(model, override_settings(Settings(), overrides))
    carry_input = None
    if "language model" in name:
        carry_input = CarryInput(target[:, 0], np.ones(len(target), bool))
    batch = Batch(source, Padded(target, np.ones(target.shape[:2], bool)), carry_input)

    def run_steps(variables, stop):
        carry = None
        if carry_input:
            carry = Inference(model, InferenceLimits()).create_zero_state(variables, source)
        state = train_step.init_state(variables, carry)
        batches = jax.tree.map(lambda array: jnp.stack([array] * STEPS_PER_CALL), batch)
        return train_step.run_steps(state, BatchGroup(batches, 0, stop), seed=0)

    assert_lowers_for_tpu_and_cuda(run_steps, variables, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_decoding_lowers_for_tpu_and_cuda(name):
    model, variables, source, target = build_model_and_inputs(name)
    if name == "series":
        assert_lowers_for_tpu_and_cuda(
            lambda variables: model.apply(variables, *source, 4, method="generate"), variables
        )
        return
    row_count = len(target)
    queries = QueryBatch(
        source, np.zeros((row_count, 6), int), np.full(row_count, 6), np.arange(row_count)
    )

    def decode(request, variables):
        decoder = BatchDecoder(Inference(model, InferenceLimits()), EMPTY_TOKENIZER)
        return decoder.decode_batch(variables, queries, request.get_dynamic_params(), request)

    requests = [BEAM_REQUEST, *OTHER_REQUESTS] if name == "luong" else [BEAM_REQUEST]
    for request in requests:
        assert_lowers_for_tpu_and_cuda(functools.partial(decode, request), variables)


@pytest.mark.parametrize(
    ("platform", "horizon", "factor"), [("gpu", 10_000, 4), ("gpu", 9_999, 1), ("cpu", 10_000, 1)]
)
def test_only_a_long_run_on_a_gpu_unrolls_its_scans(platform, horizon, factor):
    train_step, state = create_step_and_state({"train.horizon": horizon})
    padded = Padded(np.full((2, 8), 4), np.ones((2, 8), bool))
    with compile_for(CompileTarget(platform)):
        jaxpr = jax.make_jaxpr(train_step.loss_fn)(
            state.eval_variables, Batch(padded, padded), LossContext(jax.random.key(0), 0)
        )
    assert set(re.findall(r"unroll=(\d+)", str(jaxpr))) == {str(factor)}


@pytest.mark.parametrize(
    ("backend", "options", "user_flag"),
    [
        ("cpu", xla_options.CPU_OPTIONS, "xla_cpu_prefer_vector_width"),
        ("gpu", xla_options.GPU_OPTIONS, "xla_gpu_autotune_level"),
    ],
)
def test_xla_flags_override_valid_default_options(monkeypatch, backend, options, user_flag):
    assert jax.jit(abs, compiler_options=options)(-1) == 1
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setenv("XLA_FLAGS", f"--{user_flag}=1")
    assert options.keys() - xla_options.get_compiler_options().keys() == {user_flag}


@pytest.mark.slow
def test_tpu_script_installs_once_and_forwards_flags(tmp_path):
    for directory in ("scripts", ".venv", ".venv_tools/bin", "bin"):
        Path(directory).mkdir(parents=True)
    Path("scripts/tpu").write_bytes((ROOT / "scripts/tpu").read_bytes())
    for stub in (".venv_tools/bin/uv", "bin/python3", "bin/sudo"):  # Each prints its arguments.
        Path(stub).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        Path(stub).chmod(0o755)

    def run_script():
        command = ["bash", "scripts/tpu", "--train=a $b.tsv"]
        environment = {"PATH": f"{tmp_path}/bin:{os.defpath}"}
        return subprocess.check_output(command, env=environment, text=True)

    assert "jax[tpu]" in run_script()
    second_output = run_script()
    assert "jax[tpu]" not in second_output
    assert second_output.splitlines()[-2:] == ["seq2seq_jax.main", "--train=a $$b.tsv"]
