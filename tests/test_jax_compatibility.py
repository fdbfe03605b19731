"""Training and exports survive rejected XLA options and JAX's future defaults."""

import jax
import pytest

import seq2seq_jax
from seq2seq_jax.export.predict import Model
from seq2seq_jax.models.cells import LSTMCell
from seq2seq_jax.ops import xla_options
from tests.support import HAS_ONNX, PAIRS, TINY_SETTINGS, WORDS, requires_cpu


@requires_cpu
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("xla_cpu_removed_option", 1),
        ("xla_cpu_scheduler_type", "REMOVED_ENUM_VALUE"),
        ("xla_cpu_prefer_vector_width", "wide"),
    ],
)
def test_rejected_xla_option_is_omitted_with_one_warning(monkeypatch, capsys, name, value):
    expected_options = xla_options.get_compiler_options()
    expected_options.pop(name, None)
    monkeypatch.setitem(xla_options.CPU_OPTIONS, name, value)

    assert xla_options.get_compiler_options() == expected_options
    assert xla_options.jit_inference(abs)(-1) == 1
    assert capsys.readouterr().err.count(f"rejects the XLA option {name}={value}") == 1


@requires_cpu
def test_installed_xla_accepts_every_option(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    for extra_options in (
        xla_options.UNFUSED_MATMUL_OPTIONS,
        xla_options.ONEDNN_MATMUL_OPTIONS,
    ):
        assert (
            xla_options.get_compiler_options(**extra_options)
            == xla_options.CPU_OPTIONS | extra_options
        )


@pytest.fixture
def enable_jax_flag():
    previous_values = {}

    def enable_flag(name):
        previous_values[name] = jax.config.values[name]
        jax.config.update(name, True)

    yield enable_flag
    for name, value in previous_values.items():
        jax.config.update(name, value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [("jax_scan3", "jax_remat3"), ("jax_custom_jvp3", "jax_custom_vjp3")], ids="+".join
)
def test_training_and_export_are_unchanged_by_future_defaults(trained_run, enable_jax_flag, flags):
    expected_outputs = trained_run.predict(WORDS[::10], beam=3)
    for name in flags:
        enable_jax_flag(name)

    # A custom component makes training also compile its fingerprint of the user's code.
    experiment = seq2seq_jax.Experiment(parts={"cell": {"custom": LSTMCell}})
    settings = TINY_SETTINGS | {"model.cell": "custom"}
    run = seq2seq_jax.train(experiment, train=PAIRS, workdir="run", settings=settings)

    assert run.results["loss"] == pytest.approx(trained_run.results["loss"], rel=1e-3)
    assert run.predict(WORDS[::10], beam=3) == expected_outputs
    for export_format in ("jax", "onnx") if HAS_ONNX else ("jax",):
        model = Model(seq2seq_jax.export_run(run, format=export_format, beam=3))
        assert model.predict(WORDS[::10]) == expected_outputs
    assert all(jax.config.values[name] for name in flags)
