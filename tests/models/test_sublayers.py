"""Custom sublayers, grouped-query attention, attention dropout and mixed precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seq2seq_jax as s2s
from seq2seq_jax import ModelSettings, Settings, UserError, testing
from seq2seq_jax.config import override_settings
from seq2seq_jax.data.batching import InferenceLimits
from seq2seq_jax.models.factory import apply_precision, build_model
from seq2seq_jax.runs.inference import Inference
from seq2seq_jax.training.settings_validation import find_packing_conflict
from seq2seq_jax.training.spec import TrainSpec
from tests.models.support import IDS, MASK, XS
from tests.models.test_invariants import TRANSFORMER, build_named_model
from tests.support import PAIRS, assert_close, create_random_variables

KEY = jax.random.key(0)


class RunningSum(s2s.Sublayer):
    """Mixes each step with the sum of all steps so far, which it keeps in a cache of its own."""

    features: int

    def setup(self):
        self.mix = self.make_dense(self.features)

    def init_cache(self, spec):
        return jnp.zeros((spec.batch_size, 1, self.features), spec.dtype)

    def __call__(self, x, inputs, cache):
        sums = cache + x.cumsum(axis=1)
        return self.mix(jnp.concatenate([sums, x], axis=-1)), sums[:, -1:]


class DotCrossAttention(s2s.Sublayer):
    def compute_weights(self, x, inputs, cache):
        return jax.nn.softmax(x @ inputs.source.swapaxes(1, 2), where=inputs.source_mask)

    def __call__(self, x, inputs, cache):
        return self.compute_weights(x, inputs, cache) @ inputs.source, cache


class MaskCounter(s2s.FeedForward):
    def __call__(self, x, inputs, cache):
        self.sow("intermediates", "token_count", inputs.mask.sum())
        return super().__call__(x, inputs, cache)


def make_second_layer_a_running_sum(settings, parts, layer_index):
    if layer_index == 1:
        return RunningSum(settings.hidden)
    return parts["self_attention"]["standard"](settings)


PARTS = {
    "self_attention": {
        "running_sum": lambda settings: RunningSum(settings.hidden),
        "mixed": make_second_layer_a_running_sum,
        "invalid": lambda settings: s2s.Dense(3),
    },
    "cross_attention": {"dot": lambda settings: DotCrossAttention()},
    "feed_forward": {
        "running_sum": lambda settings: RunningSum(settings.hidden),
        "counter": lambda settings: MaskCounter(settings.hidden),
    },
}


def build_transformer(**overrides):
    settings = ModelSettings(embedding=8, hidden=8, **TRANSFORMER | overrides)
    return build_model(settings, testing.VOCABULARY_SIZE, testing.VOCABULARY_SIZE, PARTS)


def test_model_with_three_custom_sublayers_satisfies_the_invariants():
    model = build_transformer(
        self_attention="running_sum", cross_attention="dot", feed_forward="running_sum", dropout=0.3
    )
    testing.check_model(model)


def test_factory_with_layer_index_replaces_the_sublayer_of_one_layer():
    model = build_transformer(self_attention="mixed", decoder_layers=2)
    params = jax.eval_shape(model.init, KEY, IDS, MASK, IDS)["params"]["decoder"]
    assert params["stack_0"]["self_attention"].keys() == {"query", "key", "value", "output"}
    assert params["stack_1"]["self_attention"].keys() == {"mix"}


def test_sublayers_receive_the_padding_mask_of_their_side():
    model = build_transformer(feed_forward="counter")
    target = IDS[:, :3]
    variables = {"params": create_random_variables(model, IDS, MASK, target)["params"]}
    apply = jax.jit(lambda: model.apply(variables, IDS, MASK, target, mutable="intermediates")[1])
    token_counts = {side: jax.tree.leaves(sown) for side, sown in apply()["intermediates"].items()}
    assert token_counts == {"encoder": [6 + 4 + 1], "decoder": [3 + 3 + 1]}


def test_public_layer_runs_outside_a_stack():
    layer = s2s.TransformerLayer(s2s.SelfAttention(5, heads=1), s2s.FeedForward(5))
    inputs = s2s.SublayerInputs(MASK, attention_mask=MASK[:, None])
    params = create_random_variables(layer, XS, inputs)["params"]
    encoder = s2s.TransformerEncoder(
        5, heads=1, positions="rotary", self_attention=lambda _: s2s.SelfAttention(5, heads=1)
    )
    unit_norm = {"scale": np.ones(5), "bias": np.zeros(5)}
    memory = jax.jit(encoder.apply)({"params": {"stack_0": params, "norm": unit_norm}}, XS, MASK)
    outputs, _, _ = jax.jit(lambda: layer.apply({"params": params}, XS, inputs))()
    assert_close(jax.nn.standardize(outputs, epsilon=1e-6)[MASK], memory.vectors[MASK])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"self_attention": "invalid"}, "must return a seq2seq_jax.Sublayer, not Dense"),
        ({"feed_forward": "countre"}, "model.feed_forward.*counter"),
        ({"kv_heads": 3}, "model.heads=2 must be divisible by model.kv_heads=3"),
    ],
)
def test_invalid_sublayer_setting_is_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        build_transformer(**overrides)


@pytest.mark.parametrize(
    ("overrides", "unused_path"),
    [
        ({"model.self_attention": "running_sum"}, "model.self_attention"),
        ({"model.kv_heads": 1}, "model.kv_heads"),
        (
            {"model.encoder": "transformer", "model.cross_attention": "dot"},
            "model.cross_attention",
        ),
    ],
)
def test_sublayer_setting_without_such_a_sublayer_is_unused(overrides, unused_path):
    spec = TrainSpec.from_arguments(s2s.Experiment(parts=PARTS), train=PAIRS, settings=overrides)
    assert spec.unused_settings.keys() == {unused_path}


@pytest.mark.parametrize(
    ("overrides", "can_pack"),
    [
        ({}, True),
        ({"self_attention": "standard"}, True),
        ({"self_attention": "mixed", "decoder_layers": 2}, False),
        ({"feed_forward": "counter"}, False),
        ({"copy": True}, False),
        ({"span": 3}, False),
        ({"encoder": "rnn"}, False),
    ],
)
def test_packing_requires_every_component_to_declare_it(overrides, can_pack):
    conflict = find_packing_conflict(Settings(), build_transformer(**overrides), s2s.Experiment())
    assert (conflict is None) == can_pack


def test_grouped_query_attention_equals_attention_with_repeated_key_heads():
    grouped = build_transformer(heads=4, kv_heads=2, positions="rotary")
    variables = create_random_variables(grouped, IDS, MASK, IDS)

    def repeat_heads(path, param):
        if path[-2].key not in ("key", "value"):
            return param
        per_head = param.reshape(*param.shape[:-1], 2, 2)
        return per_head.repeat(2, axis=-2).reshape(*param.shape[:-1], 8)

    full = build_transformer(heads=4, positions="rotary")
    expected = jax.jit(full.apply)(jax.tree.map_with_path(repeat_heads, variables), IDS, MASK, IDS)

    @jax.jit
    def apply_in_parallel_and_with_cache():
        constants, state = grouped.apply(variables, IDS, MASK, 6, method="start")
        state, _, _ = grouped.apply(
            variables, constants, state, grouped.head.first(3), method="step"
        )
        _, second_step, _ = grouped.apply(variables, constants, state, IDS[:, 0], method="step")
        return grouped.apply(variables, IDS, MASK, IDS), second_step, state

    output, second_step, (_, caches) = apply_in_parallel_and_with_cache()
    assert_close(output[:2], expected[:2])
    assert_close(second_step, expected.prediction[:, 1])
    assert [array.shape for array in jax.tree.leaves(caches)] == [(3, 2, 6, 2)] * 2


def test_attention_dropout_drops_each_weight_in_training_only():
    # With one key, whose value is 1, the output is that key's weight.
    options = s2s.TransformerOptions(attention_dropout=0.25, biases=False)
    attention = s2s.SelfAttention(1, heads=1, options=options)
    params = {
        name: {"kernel": np.ones((1, 1), "float32")} for name in ("query", "key", "value", "output")
    }
    x = np.ones((2_000, 2, 1), "float32")
    inputs = s2s.SublayerInputs(
        np.ones((2_000, 2), bool), np.tile(np.eye(2, dtype=bool), (2_000, 1, 1))
    )
    cache = s2s.KVCache(x[:, :0], x[:, :0])

    def compute_weights(train):
        outputs, _ = attention.apply(
            {"params": params}, x, inputs._replace(train=train), cache, rngs={"dropout": KEY}
        )
        return outputs

    assert_close(jax.jit(lambda: compute_weights(train=False))(), x)
    weights = jax.jit(lambda: compute_weights(train=True))()
    assert_close(np.unique(weights), np.array([0, 4 / 3]))
    assert (weights == 0).mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    "name", ["transformer", "T5 with adapters", "pointer-generator", "edit", "joint CTC"]
)
def test_mixed_precision_has_16_bit_state_and_float32_results(name):
    model = build_named_model(name)
    mixed = apply_precision(model, override_settings(Settings(), {"train.precision": "bfloat16"}))
    case = testing.ModelUnderTest(model)
    source = (case.source, testing.SOURCE_MASK)
    target = np.full((len(case.source), 2), 5)

    def compute_results(model, variables):
        constants, state = model.apply(variables, *source, 2, method="start")
        _, log_probs, _ = model.apply(variables, constants, state, target[:, 0], method="step")
        losses, _ = model.apply(variables, *source, target, target > 0, method="loss")
        return state[0] if model.head.stateful else state, log_probs, losses

    variables = jax.eval_shape(mixed.init, KEY, *source, target)
    assert variables == jax.eval_shape(model.init, KEY, *source, target)
    state, log_probs, losses = jax.eval_shape(lambda v: compute_results(mixed, v), variables)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} - {"int32"} == {"bfloat16"}
    assert log_probs.dtype == losses.dtype == jnp.float32


def test_mixed_precision_keeps_a_shared_embedding_and_approximates_float32():
    model = build_transformer(
        share_embeddings=True, tie_output="scaled", feed_forward="running_sum"
    )
    mixed = apply_precision(model, override_settings(Settings(), {"train.precision": "bfloat16"}))
    variables = create_random_variables(model, IDS, MASK, IDS)
    actual, expected = (
        jax.jit(module.apply)(variables, IDS, MASK, IDS).prediction for module in (mixed, model)
    )
    assert 1e-4 < np.abs(actual - expected).max() < 0.05
    # A search casts the matrices beforehand, which must change nothing.
    cast_variables = Inference(mixed, InferenceLimits(), jnp.bfloat16).cast_matrices(variables)
    assert (
        cast_variables["params"]["encoder"]["stack_0"]["feed_forward"]["mix"]["kernel"].dtype
        == "bfloat16"
    )
    assert np.array_equal(jax.jit(mixed.apply)(cast_variables, IDS, MASK, IDS).prediction, actual)
