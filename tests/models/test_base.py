"""The options and the capability declarations that all modules share."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import seq2seq_jax as s2s
from tests.models.support import IDS, MASK, XS, build_token_model
from tests.support import PAIRS, TINY_SETTINGS, run_python

KEY = jax.random.key(0)
STABLEHLO_DTYPES = {"bfloat16": "bf16", "float32": "f32", "float64": "f64"}


def build_rnn_model(**options):
    encoder = s2s.RNNEncoder(4, s2s.GRUCell, layer_norm=True, **options)
    attention = s2s.CoverageAttention(4, **options)
    decoder = s2s.AttentionDecoder(4, layers=2, layer_norm=True, attention=attention, **options)
    return build_token_model(encoder, decoder, **options)


def is_query_key_matmul(line):
    """Returns whether a batched StableHLO matmul contracts the last axis of both operands."""
    axes = re.search(r"contracting_dims = \[(\d+)\] x \[(\d+)\]", line)
    operand_types = re.findall(r"tensor<(\w+)>", line)[:2]
    last_axes = tuple(str(operand_type.count("x") - 1) for operand_type in operand_types)
    return "batching_dims" in line and axes is not None and axes.groups() == last_axes


def build_transformer_model(**options):
    encoder = s2s.TransformerEncoder(8, heads=2, **options)
    decoder = s2s.TransformerDecoder(8, heads=2, positions="rotary", **options)
    return build_token_model(encoder, decoder, **options)


@pytest.mark.parametrize("build_model", [build_rnn_model, build_transformer_model])
@pytest.mark.parametrize(
    ("dtype", "param_dtype"),
    [("bfloat16", "float32"), (None, "bfloat16"), (None, "float64"), (None, "float32")],
)
def test_matmuls_and_parameters_have_the_requested_dtypes(build_model, dtype, param_dtype):
    model = build_model(dtype=dtype, param_dtype=param_dtype, kernel_init=nn.initializers.ones)

    def compute_loss_and_search(variables):
        constants, state = model.apply(variables, IDS, MASK, 3, method="start")

        def step(state, previous):
            return model.apply(variables, constants, state, previous, method="step")

        start_tokens = model.head.first(3)
        hypotheses = (
            s2s.greedy_search(step, state, start_tokens, 3),
            s2s.beam_search(step, state, start_tokens, 3, beam=2),
            s2s.exact_search(step, state, start_tokens, 3, budget=9),
        )
        forcing = s2s.draw_forcing(KEY, 0.5, IDS.shape)
        losses, _ = model.apply(variables, IDS, MASK, IDS, MASK, forcing, method="loss")
        return losses.sum(), hypotheses

    with jax.enable_x64():
        variables = jax.eval_shape(model.init, KEY, IDS, MASK, IDS)
        assert {param.dtype for param in jax.tree.leaves(variables)} == {jnp.dtype(param_dtype)}
        grads, _ = jax.eval_shape(jax.grad(compute_loss_and_search, has_aux=True), variables)
        assert grads == variables
        program = jax.jit(compute_loss_and_search).lower(variables).as_text()

    matmuls = [line for line in program.splitlines() if "dot_general" in line]
    float_matmuls = [line for line in matmuls if "xi" not in line.split(" : ")[-1]]
    assert float_matmuls
    is_transformer = build_model is build_transformer_model
    for line in float_matmuls:
        # The outer product that gives the position angles is always in full precision.
        is_outer_product = "contracting_dims = [] x []" in line
        expected = STABLEHLO_DTYPES[dtype or param_dtype]
        has_expected_operands = re.search(
            rf"\(tensor<\w*x{expected}>, tensor<\w*x{expected}>\)", line
        )
        # Only a Transformer's attention scores are accumulated in float32, for the softmax.
        is_attention_scores = (
            is_transformer and is_query_key_matmul(line) and line.endswith("xf32>")
        )
        has_expected_result = line.endswith(f"x{expected}>") or is_attention_scores
        assert is_outer_product or (has_expected_operands and has_expected_result)


@pytest.mark.parametrize(
    "encoder",
    [s2s.RNNEncoder(4, s2s.GRUCell), s2s.TransformerEncoder(8)],
    ids=["rnn", "transformer"],
)
def test_initializers_apply_to_every_layer(encoder):
    encoder = encoder.clone(kernel_init=nn.initializers.ones, bias_init=nn.initializers.ones)
    params = jax.tree.leaves_with_path(jax.jit(encoder.init)(KEY, XS, MASK))
    assert all((param == 1).all() for path, param in params if "norm" not in str(path))


def test_training_under_x64_uses_the_requested_dtype():
    overrides = {"model.cell": "rnn", "train.steps": 5, "forcing.ratio": 0.9}
    code = f"""
import jax, seq2seq_jax
for dtype in "float32", "float64":
    settings = {TINY_SETTINGS | overrides} | {{"model.dtype": dtype}}
    run = seq2seq_jax.train(train={PAIRS[:30]}, workdir=dtype, settings=settings)
    print(*{{param.dtype for param in jax.tree.leaves(run.weights)}}, run.encode(["a"]).dtype)
"""
    process = run_python("-c", code, JAX_ENABLE_X64="1")
    assert process.stdout == "float32 float32\nfloat64 float64\n", process.stderr


@pytest.mark.parametrize(
    ("base_class", "method_name", "capability", "expected"),
    [
        (s2s.TokenHead, "feed", "stateful", True),
        (s2s.TokenHead, "step", "stateful", True),
        (s2s.TokenHead, "start", "reads_memory", True),
        (s2s.TokenHead, "sequence_loss", "has_per_step_loss", False),
        (s2s.GRUCell, "unroll", "parallel", True),
        (s2s.RNNDecoder, "recur", "can_bypass_recur", False),
        (s2s.AttentionDecoder, "recur", "can_bypass_recur", False),
    ],
)
def test_override_sets_a_capability_unless_it_is_declared(
    base_class, method_name, capability, expected
):
    override = {method_name: lambda self: None}
    overriding_class = type("Overriding", (base_class,), override)
    mixin_class = type("WithMixin", (type("Mixin", (), override), base_class), {})
    declaring_class = type("Declaring", (base_class,), override | {capability: not expected})

    assert getattr(type("Plain", (base_class,), {}), capability) != expected
    assert getattr(overriding_class, capability) == expected
    assert getattr(type("Derived", (overriding_class,), {}), capability) == expected
    assert getattr(mixin_class, capability) == expected
    assert getattr(declaring_class, capability) != expected


def test_decoder_that_overrides_start_needs_no_bridge():
    class CustomDecoder(s2s.RNNDecoder):
        def start(self, memory, max_len, train=False):
            constants, _ = super().start(memory, max_len, train)
            return constants, ((memory.context, memory.context),)

    assert not s2s.RNNDecoder(4, bridge=False).reads_memory
    assert CustomDecoder(4, bridge=False).reads_memory


def test_ctc_subclass_that_overrides_sequence_loss_keeps_a_per_step_loss():
    subclass = type("Overriding", (s2s.CTCHead,), {"sequence_loss": lambda self: None})
    assert subclass.has_per_step_loss
