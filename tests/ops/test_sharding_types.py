"""Modules and searches work under explicit mesh axes and under `jax.shard_map`.

Sharding types are checked while tracing, so most tests use an abstract mesh and compile nothing.
"""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import seq2seq_jax as s2s
from seq2seq_jax.marks import END, PAD, START
from seq2seq_jax.ops import beam_reorder
from tests.models.support import build_token_model
from tests.models.test_invariants import MODELS, build_named_model
from tests.support import assert_close, randomize_tree, run_python

# Rows are not sharded over "model", so under `shard_map` no output may vary over it.
MESH = AbstractMesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
ROWS = P("data")
MAX_LEN = 5
IDS = np.int32([[4, 5, 6, 7, END], [8, END, 0, 0, 0], [5, 5, END, 0, 0], [7, 6, 4, END, 0]])
MASK = IDS != PAD
COPY_SOURCE = np.stack([IDS, IDS], axis=-1)
FRAMES = np.random.RandomState(0).randn(4, 5, 3).astype("float32")
# The other models have all of their classes.
REDUNDANT_MODELS = ("scaled dot", "joint CTC", "transformer", "rnn language model")
TINY_RNN = build_token_model(
    s2s.RNNEncoder(4, s2s.RNNCell, direction="forward"),
    s2s.AttentionDecoder(4, s2s.RNNCell, attention=s2s.DotAttention()),
)

both_modes = pytest.mark.parametrize("mode", ["explicit", "shard_map"])


def get_fsdp_spec(param):
    """Shards the first axis that divides, whatever its meaning."""
    axis = next((axis for axis, size in enumerate(param.shape) if size % 4 == 0), None)
    return P() if axis is None else P(*[None] * axis, "data")


def assert_traces_by_row(mode, function, variables, *batch):
    """Traces `function(variables, *batch)`, which returns (batch-first arrays, gradients)."""

    def describe_array(array, spec):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(MESH, spec))

    get_param_spec = get_fsdp_spec if mode == "explicit" else lambda _: P()
    variables = jax.tree.map(lambda param: describe_array(param, get_param_spec(param)), variables)
    batch = jax.tree.map(lambda array: describe_array(array, ROWS), batch)
    if mode == "shard_map":
        function = jax.shard_map(function, out_specs=(ROWS, P()))
    with jax.sharding.use_abstract_mesh(MESH):
        outputs, gradients = jax.eval_shape(function, variables, *batch)
    for output in jax.tree.leaves(outputs):
        assert output.sharding.spec == P("data", *[None] * (output.ndim - 1))
    if gradients:
        for gradient, param in zip(*map(jax.tree.leaves, (gradients, variables)), strict=True):
            assert gradient.sharding.is_equivalent_to(param.sharding, param.ndim)


def get_variable_shapes(module, *args, **kwargs):
    return jax.eval_shape(lambda: module.init(jax.random.key(0), *args, **kwargs))


def compute_losses_and_gradients(model, variables, source, mask, target, forcing=None):
    def compute_loss(variables):
        losses, output = model.apply(
            variables, source, mask, target, mask, forcing, True, method="loss", rngs=dropout_key
        )
        return losses.sum(), (losses, output.prediction)

    dropout_key = jax.random.key(1)
    gradients, outputs = jax.grad(compute_loss, has_aux=True)(variables)
    return outputs, gradients


def start_decoding(model, variables, source, mask):
    constants, state = model.apply(variables, source, mask, MAX_LEN, method="start")
    step = functools.partial(model.apply, variables, constants, method="step")
    return step, state, model.head.first(len(source))


def run_sampling(step, state, first, prefix, keys):
    choose = s2s.sampler(keys, s2s.Sampling(temperature=0.9, top_k=4, top_p=0.9))
    return s2s.greedy_search(step, state, first, MAX_LEN, choose=choose)


def run_constrained(step, state, first, prefix, keys):
    step, state = s2s.constrained(step, state, prefix, min_length=2, no_repeat=2)
    return s2s.beam_search(step, state, first, MAX_LEN, beam=2, banned=())


SEARCHES = {
    "greedy": lambda step, state, first, *_: s2s.greedy_search(step, state, first, MAX_LEN),
    "beam": lambda step, state, first, *_: s2s.beam_search(
        step, state, first, MAX_LEN, beam=3, n_best=2, penalty=s2s.wu_penalty(0.6), patience=2
    ),
    "exact": lambda step, state, first, *_: s2s.exact_search(step, state, first, MAX_LEN, n_best=2),
    "sampling": run_sampling,
    "constrained": run_constrained,
}


@functools.cache
def get_model_and_shapes(name):
    model = build_named_model(name)
    return model, get_variable_shapes(model, COPY_SOURCE, MASK, IDS, MASK, method="loss")


@both_modes
@pytest.mark.parametrize("name", [name for name in MODELS if name not in REDUNDANT_MODELS])
def test_token_model_traces_gradient_and_search(name, mode):
    model, shapes = get_model_and_shapes(name)

    def train_and_decode(variables, source, mask, target):
        outputs, gradients = compute_losses_and_gradients(model, variables, source, mask, target)
        hypotheses = SEARCHES["greedy"](*start_decoding(model, variables, source, mask))
        return (outputs, hypotheses), gradients

    assert_traces_by_row(mode, train_and_decode, shapes, COPY_SOURCE, MASK, IDS)


@both_modes
@pytest.mark.parametrize("search_name", SEARCHES)
def test_search_traces(search_name, mode, monkeypatch):
    monkeypatch.setattr(beam_reorder, "MIN_IN_PLACE_SIZE", 4)
    model = TINY_RNN
    shapes = get_variable_shapes(model, IDS, MASK, IDS)

    def decode(variables, source, mask, prefix, keys):
        decoder = start_decoding(model, variables, source, mask)
        return SEARCHES[search_name](*decoder, prefix, keys), None

    keys = jax.random.split(jax.random.key(0), len(IDS))
    assert_traces_by_row(mode, decode, shapes, COPY_SOURCE, MASK, IDS[:, :1], keys)


@both_modes
def test_forecaster_traces_scheduled_sampling_and_generate(mode):
    model = s2s.Seq2Seq(
        s2s.FrameFrontend(4, masking=0.2),
        s2s.DenseEncoder(4, horizon=MAX_LEN),
        s2s.RNNDecoder(4, cell=nn.GRUCell),
        s2s.RealHead(3, 4),
    )

    def train_and_generate(variables, frames, mask):
        forcing = s2s.draw_forcing(jax.random.key(0), 0.5, mask.shape, feed="sample")
        outputs, gradients = compute_losses_and_gradients(
            model, variables, frames, mask, frames, forcing
        )
        forecast = model.apply(variables, frames, mask, 3, jax.random.key(0), method="generate")
        return (outputs, forecast), gradients

    shapes = get_variable_shapes(model, FRAMES, MASK, FRAMES)
    assert_traces_by_row(mode, train_and_generate, shapes, FRAMES, MASK)


MEMORY = s2s.Memory(FRAMES, MASK, FRAMES[:, 0])
COMPONENTS = {
    "tokens": (s2s.TokenFrontend(nn.Embed(9, 4)), IDS, MASK),
    "features": (s2s.FeatureFrontend(nn.Embed(9, 4)), COPY_SOURCE, MASK),
    "whisper": (s2s.WhisperFrontend(4, positions=3), FRAMES, MASK),
    "image": (s2s.ImageFrontend(4), np.zeros((4, 5, 8, 1), "float32"), MASK),
    "video": (s2s.VideoFrontend(4), np.zeros((4, 5, 8, 8, 1), "float32"), MASK),
    "pyramid": (s2s.RNNEncoder(4, pyramid=1), FRAMES, MASK),
    "cell": (s2s.GRUCell(3), (FRAMES[:, 0],), FRAMES[:, 0]),
    "attention": (s2s.CoverageAttention(4), FRAMES, MASK, FRAMES[:, 0]),
    "direct decoder": (s2s.DirectDecoder(MAX_LEN), MEMORY, FRAMES),
    "head": (s2s.TokenHead(nn.Embed(9, 4), tied=True), FRAMES),
}


@both_modes
@pytest.mark.parametrize("name", COMPONENTS)
def test_component_traces_without_a_model(name, mode):
    module, *inputs = COMPONENTS[name]

    def differentiate(variables, *inputs):
        def compute_loss(variables):
            outputs = module.apply(variables, *inputs)
            return jax.tree.leaves(outputs)[0].sum(), outputs

        gradients, outputs = jax.grad(compute_loss, has_aux=True)(variables)
        return outputs, gradients

    assert_traces_by_row(mode, differentiate, get_variable_shapes(module, *inputs), *inputs)


class SowingCell(s2s.RNNCell):
    def recur(self, state, projected):
        self.sow("losses", "activity", projected**2)
        return super().recur(state, projected)


@both_modes
def test_sown_losses_and_sampling_with_a_replicated_key_trace(mode):
    model = build_token_model(None, s2s.RNNDecoder(4, SowingCell))

    def compute_loss_and_sample(variables, ids, mask):
        _, sown = model.apply(variables, ids, mask, ids, mutable="losses")
        loss = s2s.sown_losses(sown, mask)["activity"]
        samples = model.apply(variables, ids, mask, 3, jax.random.key(0), method="generate")
        keys = jax.random.split(jax.random.key(0), len(ids))
        hypotheses = run_sampling(*start_decoding(model, variables, ids, mask), None, keys)
        return (samples + loss, hypotheses), None

    shapes = {"params": get_variable_shapes(model, IDS, MASK, IDS)["params"]}
    assert_traces_by_row(mode, compute_loss_and_sample, shapes, IDS, MASK)


@both_modes
def test_constrained_step_keeps_its_state_type_in_a_custom_scan(mode):
    def force_decode(variables, ids, mask):
        step, state, _ = start_decoding(TINY_RNN, variables, ids, mask)
        step, state = s2s.constrained(step, state, ids[:, :1], no_repeat=2)
        state, _ = jax.lax.scan(lambda state, previous: step(state, previous)[:2], state, ids.T)
        return state, None

    shapes = get_variable_shapes(TINY_RNN, IDS, MASK, IDS)
    assert_traces_by_row(mode, force_decode, shapes, IDS, MASK)


def test_search_calls_the_step_function_with_explicit_axes():
    def decode(table, first):
        def step(state, previous):
            assert jax.typeof(previous).sharding.spec == ROWS
            return state, table.at[previous].get(out_sharding=P("data", None)), None

        return s2s.beam_search(step, (), first, MAX_LEN, beam=2), None

    assert_traces_by_row("explicit", decode, np.zeros((8, 8), "float32"), np.int32([START] * 4))


def test_shard_map_reduces_gradients_outside_the_scans():
    shapes = get_variable_shapes(TINY_RNN, IDS, MASK, IDS)
    differentiate = jax.shard_map(
        functools.partial(compute_losses_and_gradients, TINY_RNN),
        mesh=AbstractMesh((2,), ("data",), (AxisType.Auto,)),
        in_specs=(P(), ROWS, ROWS, ROWS),
        out_specs=(ROWS, P()),
    )
    equation = jax.make_jaxpr(differentiate)(shapes, COPY_SOURCE, MASK, IDS).eqns[-1]
    body = equation.params["jaxpr"]
    scans = [equation for equation in body.eqns if equation.primitive.name == "scan"]
    assert scans
    assert "psum" in str(body)
    assert not any("psum" in str(scan.params["jaxpr"]) for scan in scans)


def test_search_loop_is_traced_once_without_check_vma():
    traced_states = []

    def step(state, previous):
        traced_states.append(state)
        return state, state, None

    def decode(log_probs, first):
        return s2s.greedy_search(step, log_probs, first, MAX_LEN)

    inputs = (np.zeros((4, 8), "float32"), IDS[:, 0])
    jax.eval_shape(decode, *inputs)
    expected_count = len(traced_states)
    traced_states.clear()
    mesh = AbstractMesh((2,), ("data",), (AxisType.Auto,))
    jax.eval_shape(
        jax.shard_map(decode, mesh=mesh, in_specs=ROWS, out_specs=ROWS, check_vma=False), *inputs
    )
    assert len(traced_states) == expected_count


def test_program_without_a_mesh_has_no_sharding_operations():
    shapes = get_variable_shapes(TINY_RNN, IDS, MASK, IDS)

    def decode(variables):
        return SEARCHES["greedy"](*start_decoding(TINY_RNN, variables, COPY_SOURCE, MASK))

    program = str(jax.make_jaxpr(decode)(shapes))
    assert "reshard" not in program
    assert "pvary" not in program


def compare_with_one_device(model, search_name, modes):
    """Requires four devices."""
    variables = randomize_tree(get_variable_shapes(model, IDS, MASK, IDS))
    batch = (IDS, MASK, IDS, jax.random.split(jax.random.key(0), len(IDS)))

    def train_and_decode(variables, source, mask, target, keys):
        outputs, gradients = compute_losses_and_gradients(model, variables, source, mask, target)
        decoder = start_decoding(model, variables, source, mask)
        return (outputs, SEARCHES[search_name](*decoder, target[:, :1], keys)), gradients

    expected = jax.device_get(jax.jit(train_and_decode)(variables, *batch))
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        batch = jax.device_put(batch, ROWS)
        for mode in modes:
            function = train_and_decode
            get_spec = get_fsdp_spec if mode == "fsdp" else lambda _: P()
            if mode == "shard_map":
                function = jax.shard_map(function, out_specs=(ROWS, P()))
            sharded_variables = jax.device_put(variables, jax.tree.map(get_spec, variables))
            outputs, gradients = jax.jit(function)(sharded_variables, *batch)
            for output in jax.tree.leaves(outputs):
                assert output.addressable_shards[0].data.shape[0] == 1
            assert_close(jax.device_get((outputs, gradients)), expected, tolerance=1e-4)


def compare_eager_calls_with_one_device():
    """Requires four devices. There is no `jax.set_mesh`, so only the arrays have the mesh."""
    head = s2s.TokenHead(nn.Embed(9, 4))

    def embed_and_decode(ids):
        vectors, _ = head.init_with_output(jax.random.key(0), ids, method="embed")
        log_probs = jax.nn.log_softmax(vectors.reshape(len(ids), -1))
        return s2s.greedy_search(lambda state, _: (state, state, None), log_probs, ids[:, 0], 2)

    expected = jax.device_get(jax.jit(embed_and_decode)(IDS))
    sharding = NamedSharding(jax.make_mesh((4,), ("data",)), ROWS)
    hypotheses = embed_and_decode(jax.device_put(IDS, sharding))
    assert jax.typeof(hypotheses.tokens).sharding.spec == P("data", None, None)
    assert_close(jax.device_get(hypotheses), expected)


def compare_all_with_one_device():
    beam_reorder.MIN_IN_PLACE_SIZE = 8
    compare_with_one_device(TINY_RNN, "sampling", ["replicated", "shard_map"])
    # `shard_map` would draw other dropout masks than one device.
    transformer = build_token_model(
        s2s.TransformerEncoder(4, heads=2, dropout=0.2), s2s.TransformerDecoder(4, heads=2)
    )
    compare_with_one_device(transformer, "beam", ["fsdp"])
    compare_eager_calls_with_one_device()


@pytest.mark.slow
def test_four_devices_compute_the_values_of_one():
    program = f"from {__name__} import *; compare_all_with_one_device()"
    process = run_python("-c", program, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")
    assert process.returncode == 0, process.stderr
