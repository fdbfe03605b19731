"""A hook, flag or setting is used or rejected, never ignored."""

import optax
import pytest

import seq2seq_jax as s2s
from seq2seq_jax.training import finetuning
from seq2seq_jax.training.spec import AutoConfig, TrainSpec
from tests.support import PAIRS, TINY_SETTINGS

TRANSFORMER = {"model.encoder": "transformer", "model.decoder": "transformer"}


def find_unused_paths(settings, experiment=None):
    return set(TrainSpec.from_arguments(experiment, train=PAIRS, settings=settings).unused_settings)


@pytest.mark.parametrize(
    ("context", "path", "value"),
    [
        ({}, "model.positions", "rotary"),
        ({}, "model.masking", 0.1),
        ({}, "model.residual", True),
        (TRANSFORMER, "model.cell", "gru"),
        (TRANSFORMER, "model.bridge", False),
        ({"model.decoder": "tagger"}, "model.decoder_layers", 2),
        ({"model.decoder": "classifier"}, "forcing.ratio", 0.5),
        ({"model.head": "edit"}, "model.deep_output", "32"),
        ({"model.head": "ctc", "model.decoder": "none"}, "train.label_smoothing", 0.2),
        ({"data.source_tokens": "word", "data.target_tokens": "word"}, "data.decompose", False),
        ({"train.steps": 5}, "train.epochs", 3),
    ],
)
def test_spec_finds_unused_setting(context, path, value):
    assert find_unused_paths(context | {path: value}) == {path}


def build_from_heads(settings, parts):
    return s2s.ConvolutionalEncoder(settings.hidden, reach=settings.heads)


def build_without_heads(settings, parts):
    return s2s.TransformerEncoder(settings.hidden)


def build_with_late_read(settings, parts):
    return s2s.RNNEncoder(settings.hidden, cell=lambda width: s2s.GRUCell(width * settings.heads))


@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        (build_from_heads, set()),
        (build_with_late_read, set()),
        (build_without_heads, {"model.heads"}),
    ],
)
def test_custom_component_uses_settings_that_it_reads(factory, expected):
    experiment = s2s.Experiment(parts={"encoder": {"custom": factory}})
    assert find_unused_paths({"model.encoder": "custom", "model.heads": 2}, experiment) == expected


@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        (lambda settings, rate: optax.adam(rate), {"train.weight_decay"}),
        (lambda settings, rate: optax.adam(0.1), {"train.weight_decay", "train.learning_rate"}),
        (lambda settings, rate: optax.adam(rate(0)), {"train.weight_decay"}),
        (lambda settings, rate: optax.adamw(rate, weight_decay=settings.train.weight_decay), set()),
    ],
)
def test_custom_optimizer_uses_settings_that_it_reads(factory, expected):
    settings = {"train.weight_decay": 0.2, "train.learning_rate": 0.1}
    assert find_unused_paths(settings, s2s.Experiment(optimizer=factory)) == expected


@pytest.mark.parametrize("arguments", [{"train": PAIRS}, {"teacher": "teacher"}])
def test_generate_with_other_training_pairs_is_rejected(arguments):
    experiment = s2s.Experiment(generate=lambda random: ("ab", "ba"))
    (flag,) = arguments
    with pytest.raises(s2s.UserError, match=f"generate .* --{flag} would never be trained on"):
        s2s.train(experiment, workdir="run", **arguments)


@pytest.mark.parametrize("source", ["runs/revers", "typo", "./a/b", "a/b/c"])
def test_init_from_missing_path_is_rejected_without_download(source, monkeypatch):
    monkeypatch.setattr(
        finetuning, "load_pretrained_run", lambda name: pytest.fail(f"requested {name}")
    )
    with pytest.raises(s2s.UserError, match=f"no run in {source}; --init_from takes"):
        TrainSpec.from_arguments(train=PAIRS, init_from=source)


@pytest.mark.parametrize("source", ["google-t5/t5-small", "Helsinki-NLP/opus-mt-en-de@refs/pr/4"])
def test_hub_name_is_imported(source, monkeypatch):
    monkeypatch.setattr(finetuning, "load_pretrained_run", lambda name: f"run of {name}")
    assert finetuning.load_or_import_run("--init_from", source, None) == f"run of {source}"


def test_unused_setting_is_accepted_if_unchanged():
    spec = TrainSpec.from_arguments(train=PAIRS, settings=TRANSFORMER | {"model.cell": "lstm"})
    assert spec.unused_settings.keys() == {"model.cell"}
    spec.validate_settings_used(AutoConfig({}), saved_settings=None)


def test_unused_setting_is_accepted_if_resumed_run_has_it():
    spec = TrainSpec.from_arguments(train=PAIRS, settings=TRANSFORMER | {"model.cell": "gru"})
    spec.validate_settings_used(AutoConfig({}), saved_settings=spec.settings)
    with pytest.raises(s2s.UserError, match=r"model\.cell=gru has no effect without a recurrent"):
        spec.validate_settings_used(AutoConfig({}), saved_settings=None)


def test_sweep_rejects_setting_that_no_run_uses():
    grid = {"model.attention": ["scaled_dot", "additive"]}
    with pytest.raises(s2s.UserError, match=r"model\.attention=additive has no effect"):
        s2s.sweep(grid=grid, train=PAIRS, settings={"model.decoder": "plain"}, workdir="sweep")


@pytest.mark.slow
def test_sweep_accepts_setting_that_one_run_uses():
    grid = {"model.decoder": ["plain", "attention"]}
    settings = TINY_SETTINGS | {"train.steps": 1, "model.attention": "dot"}
    results = s2s.sweep(grid=grid, train=PAIRS, settings=settings, workdir="sweep")
    assert [result["steps"] for result in results] == [1, 1]
