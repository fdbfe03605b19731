"""`seq2seq_jax.testing` detects bugs in a custom component."""

import flax.linen as nn
import jax.numpy as jnp
import pytest

from seq2seq_jax import DotAttention, Experiment, ModelSettings, RNNDecoder, UserError, testing
from seq2seq_jax.models.factory import build_model
from seq2seq_jax.ops import deferred_gradient
from tests.models import test_modalities


class UnmaskedAttention(DotAttention):
    def step(self, source, state, query):
        return super().step(source._replace(mask=jnp.ones_like(source.mask)), state, query)


class BatchDependentAttention(DotAttention):
    def score(self, source, state, query):
        return super().score(source, state, query - query.mean(axis=0))


class ZeroDivisionAttention(DotAttention):
    def keys(self, memory):
        return memory / jnp.linalg.norm(memory, axis=-1, keepdims=True)


class ScalarStateAttention(DotAttention):
    def first_state(self, mask):
        return jnp.zeros(())


class UnusedParameterAttention(DotAttention):
    def setup(self):
        self.unused = self.param("unused", nn.initializers.ones, (3,))


class NonCausalDecoder(RNNDecoder):
    def unroll(self, constants, state, projected, train=False):
        return super().unroll(constants, state, projected + projected[:, ::-1])


class UnrollOnlyDropoutDecoder(RNNDecoder):
    def unroll(self, constants, state, projected, train=False):
        return super().unroll(constants, state, self.drop(projected, deterministic=not train))


class SourceIgnoringDecoder(RNNDecoder):
    def start(self, memory, max_len, train=False):
        return super().start(memory._replace(context=0 * memory.context), max_len, train)


@pytest.mark.parametrize(
    ("component", "check", "message"),
    [
        (UnmaskedAttention(), testing.check_masking, "padding gets attention"),
        (
            BatchDependentAttention(),
            testing.check_batch_invariance,
            "in a padded batch and alone differ",
        ),
        (ZeroDivisionAttention(), testing.check_parameter_gradients, "gradient that is not finite"),
        (ScalarStateAttention(), testing.check_search_consistency, "not batch-first"),
        (
            UnusedParameterAttention(),
            testing.check_parameter_gradients,
            "attention/unused has a gradient of zero",
        ),
        (NonCausalDecoder(8), testing.check_masking, "output 0 depends on a later input"),
        (
            NonCausalDecoder(8),
            testing.check_scheduled_sampling,
            "step-by-step decoding and teacher forcing differ",
        ),
        (
            UnrollOnlyDropoutDecoder(8, dropout=0.5),
            testing.check_step_dropout,
            "has dropout that its `step` lacks",
        ),
        (
            SourceIgnoringDecoder(8),
            testing.check_source_dependence,
            "does not depend on the source",
        ),
    ],
)
def test_check_reports_the_bug(component, check, message):
    assert check in testing.INVARIANT_CHECKS
    component_type = "decoder" if isinstance(component, RNNDecoder) else "attention"
    settings = ModelSettings(embedding=4, hidden=8, cell="rnn", **{component_type: "custom"})
    model = build_model(settings, 9, 9, {component_type: {"custom": lambda *_: component}})
    with pytest.raises(AssertionError, match=message):
        check(testing.ModelUnderTest(model))


@pytest.mark.slow
def test_check_experiment_lists_every_violation():
    experiment = Experiment(parts={"attention": {"custom": lambda settings: UnmaskedAttention()}})
    settings = {"model.attention": "custom", "model.hidden": 8, "model.cell": "rnn"}
    message = r"(?s)check_batch_invariance: .*check_masking: padding gets"
    with pytest.raises(AssertionError, match=message):
        testing.check_experiment(experiment, settings)


def test_check_trainer_gradients_detects_a_wrong_kernel_gradient(monkeypatch):
    compute_tangents = deferred_gradient.tangent_matmul
    monkeypatch.setattr(
        deferred_gradient, "tangent_matmul", lambda *args: 2 * compute_tangents(*args)
    )
    settings = ModelSettings(embedding=4, hidden=8, decoder="tagger", cell="rnn")
    case = testing.ModelUnderTest(build_model(settings, 9, 9, {}))
    with pytest.raises(AssertionError, match="the trainer's gradients and plain Flax's differ"):
        testing.check_trainer_gradients(case)


def test_check_model_rejects_a_source_that_is_not_tokens():
    model, *_ = test_modalities.build_model_and_batch("speech")
    with pytest.raises(UserError, match="tokens on both sides"):
        testing.check_model(model)
