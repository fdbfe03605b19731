"""Training depends on what a component does, and not on its name."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import seq2seq_jax as s2s
from seq2seq_jax.models.factory import BUILTIN_FACTORIES
from seq2seq_jax.training.spec import TrainSpec
from tests.support import PAIRS, TINY_SETTINGS, requires_determinism

TRANSFORMER = {"model.encoder": "transformer", "model.decoder": "transformer"}
# 12 * 512**2 parameters in each of four layers, against the 5 million of a small model.
LARGE = {"model.hidden": 512, "model.encoder_layers": 2, "model.decoder_layers": 2}
LARGE_RELATIVE_TIME = 12 * 512**2 * 4 / 5e6
RENAMED = s2s.Experiment(
    parts={
        component_type: {f"my_{name}": factory for name, factory in factories.items()}
        for component_type, factories in BUILTIN_FACTORIES.items()
    }
)


def rename_components(settings):
    component_paths = {f"model.{component_type}" for component_type in BUILTIN_FACTORIES}
    return {
        path: f"my_{value}" if path in component_paths else value
        for path, value in settings.items()
    }


class Wrapper(nn.Module):
    inner: nn.Module

    def __call__(self, vectors, mask, train):
        return self.inner(vectors, mask, train)


class DeclaredEncoder(nn.Module):
    has_self_attention = True


@pytest.mark.parametrize(
    ("factory", "settings"),
    [
        (BUILTIN_FACTORIES["encoder"]["transformer"], LARGE),
        (lambda settings, parts: Wrapper(parts["encoder"]["transformer"](settings, parts)), LARGE),
        (lambda settings, parts: s2s.TransformerEncoder(512, layers=3), {}),
        (lambda settings, parts: DeclaredEncoder(), LARGE),
    ],
    ids=["renamed", "wrapped", "fixed_size", "declared"],
)
def test_cost_follows_modules(factory, settings):
    experiment = s2s.Experiment(parts={"encoder": {"custom": factory}})
    spec = TrainSpec.from_arguments(
        experiment, train=PAIRS, settings=settings | {"model.encoder": "custom"}
    )
    assert spec.cost == (True, pytest.approx(LARGE_RELATIVE_TIME))


def test_cost_ignores_rnn_named_transformer():
    experiment = s2s.Experiment(
        parts={"encoder": {"transformer": BUILTIN_FACTORIES["encoder"]["rnn"]}}
    )
    spec = TrainSpec.from_arguments(
        experiment, train=PAIRS, settings=LARGE | {"model.encoder": "transformer"}
    )
    assert spec.cost == (False, 1)


@requires_determinism
@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        TRANSFORMER,
        {"model.head": "edit", "model.decoder": "context"},
        {"model.head": "ctc", "model.decoder": "none"},
    ],
    ids=["transformer", "edit", "ctc"],
)
def test_renamed_components_train_same_parameters(settings):
    settings = TINY_SETTINGS | {"train.steps": 4} | settings
    expected = s2s.train(s2s.Experiment(), train=PAIRS, settings=settings, workdir="builtin")
    actual = s2s.train(RENAMED, train=PAIRS, settings=rename_components(settings), workdir="custom")
    jax.tree.map(np.testing.assert_array_equal, actual.weights, expected.weights)
    assert s2s.load("custom", RENAMED).predict(["abc"]) == expected.predict(["abc"])


@pytest.mark.slow
def test_renamed_transformer_trains_only_lora():
    settings = TINY_SETTINGS | {"train.steps": 4} | rename_components(TRANSFORMER)
    base = s2s.train(RENAMED, train=PAIRS, settings=settings, workdir="base")
    lora_settings = {"model.adapters": 2, "train.steps": 4}
    tuned = s2s.train(RENAMED, train=PAIRS, init_from="base", settings=lora_settings, workdir="new")
    base_layer = base.weights["encoder"]["stack_0"]["mlp_in"]
    tuned_layer = tuned.weights["encoder"]["stack_0"]["mlp_in"]
    np.testing.assert_array_equal(tuned_layer["kernel"], base_layer["kernel"])
    assert tuned_layer["adapter"]["down"]["kernel"].shape == (16, 2)


def test_copy_head_without_copy_ids_is_rejected():
    def build_copy_head(settings, outputs):
        return s2s.CopyHead(nn.Embed(outputs, 8))

    experiment = s2s.Experiment(parts={"head": {"pointer": build_copy_head}})
    with pytest.raises(s2s.UserError, match=r"model\.copy=true"):
        TrainSpec.from_arguments(experiment, train=PAIRS, settings={"model.head": "pointer"})
