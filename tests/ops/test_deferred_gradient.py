"""The deferred kernel gradients and rematerialization give the gradients of standard autodiff."""

import contextlib
import re

import flax.linen as nn
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from seq2seq_jax import Dense, LSTMCell, RNNEncoder, draw_forcing, testing
from seq2seq_jax.models import layers
from seq2seq_jax.models.scan import scan_time
from seq2seq_jax.ops import attention_memory
from seq2seq_jax.ops.deferred_gradient import DeferredKernelGradients
from seq2seq_jax.testing import BATCH_SIZE, SOURCE_MASK, VOCABULARY_SIZE
from tests.models.test_invariants import build_named_model
from tests.support import assert_close, create_random_variables

KEY = jax.random.key(0)
TARGET = np.random.RandomState(0).randint(VOCABULARY_SIZE, size=(BATCH_SIZE, 5))
XS = np.random.RandomState(0).randn(*SOURCE_MASK.shape, 3).astype("float32")


@contextlib.contextmanager
def remove_custom_derivatives():
    """The oracle. Unlike `use_standard_autodiff`, it relies on none of the code under test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layers, "apply_kernel", lambda inputs, kernel, *_: inputs @ kernel)
        patch.setattr(DeferredKernelGradients, "run", lambda _, scan_fn: scan_fn({}, {})[0])
        yield


def compute_loss_and_grads(apply_fn, variables, context):
    """Differentiates the squared outputs of `apply_fn`, which is traced inside `context`."""

    def compute_loss(variables):
        with context:
            return (apply_fn(variables) ** 2).sum()

    return jax.jit(jax.value_and_grad(compute_loss))(variables)


def assert_matches_standard_autodiff(apply_fn, variables):
    assert_close(
        compute_loss_and_grads(apply_fn, variables, contextlib.nullcontext()),
        compute_loss_and_grads(apply_fn, variables, remove_custom_derivatives()),
    )


@pytest.mark.parametrize(
    ("name", "forcing_ratio"),
    [("luong", 1), ("bahdanau", 1), ("scaled dot", 0.5), ("transformer", 1)],
)
def test_model_gradients_match_standard_autodiff(name, forcing_ratio, monkeypatch):
    model = build_named_model(name)
    source = testing.ModelUnderTest(model).source
    variables = create_random_variables(model, source, SOURCE_MASK, TARGET)
    forcing = None if forcing_ratio == 1 else draw_forcing(KEY, forcing_ratio, TARGET.shape)

    def compute_grads_and_jaxpr(context):
        def compute_loss(variables):
            with context:
                output = model.apply(
                    variables,
                    source,
                    SOURCE_MASK,
                    TARGET,
                    forcing,
                    train=True,
                    rngs={"dropout": KEY},
                )
            return model.head.loss(output.prediction, TARGET).mean()

        traced = jax.jit(jax.grad(compute_loss)).trace(variables)
        return traced.lower().compile()(variables), str(traced.jaxpr)

    expected_grads, standard_jaxpr = compute_grads_and_jaxpr(remove_custom_derivatives())
    grads, jaxpr = compute_grads_and_jaxpr(contextlib.nullcontext())
    assert_close(grads, expected_grads)
    assert jaxpr != standard_jaxpr

    monkeypatch.setattr(attention_memory, "MAX_SAVED_SCORES", 0)
    remat_grads, remat_jaxpr = compute_grads_and_jaxpr(contextlib.nullcontext())
    assert_close(remat_grads, expected_grads)
    assert remat_jaxpr.count("prevent_cse") > jaxpr.count("prevent_cse")


class KernelReusingCell(LSTMCell):
    """Applies one layer under `vmap`, and then twice more."""

    def recur(self, state, projected):
        apply_to_each = nn.vmap(
            lambda cell, h: cell.recurrent(h),
            variable_axes={"params": None},
            split_rngs={"params": False},
        )
        extra_input = apply_to_each(self, jnp.stack(state)).prod(axis=0) + self.recurrent(state[0])
        return super().recur(state, projected + extra_input)


@pytest.mark.parametrize(
    ("precision", "min_error", "max_error"), [("float32", 0, 1e-5), ("bfloat16", 1e-4, 0.03)]
)
def test_reused_kernel_has_correct_float32_gradients(precision, min_error, max_error):
    encoder = RNNEncoder(4, KernelReusingCell, direction="forward")
    variables = create_random_variables(encoder, XS, SOURCE_MASK)

    def compute_flat_grads(encoder, context):
        _, grads = compute_loss_and_grads(
            lambda variables: encoder.apply(variables, XS, SOURCE_MASK).vectors, variables, context
        )
        flat_grads, _ = jax.flatten_util.ravel_pytree(grads)
        return flat_grads

    grads = compute_flat_grads(encoder.clone(dtype=precision), contextlib.nullcontext())
    expected = compute_flat_grads(encoder, remove_custom_derivatives())
    assert grads.dtype == "float32"
    assert min_error <= np.linalg.norm(grads - expected) / np.linalg.norm(expected) < max_error


def binarize(param):
    """The sign of `param`, with a straight-through gradient."""
    return param + jax.lax.stop_gradient(jnp.sign(param) - param)


def binary_dot_general(x, kernel, *args, **kwargs):
    return jax.lax.dot_general(x, binarize(kernel), *args, **kwargs)


def make_binarized_layer(dense_class, features):
    binarized_class = nn.map_variables(
        dense_class, "params", lambda tree: jax.tree.map(binarize, tree), mutable=True, init=True
    )
    return binarized_class(features)


MODIFIED_LAYERS = {
    "dot_general": lambda dense_class, features: dense_class(
        features, dot_general=binary_dot_general
    ),
    "WeightNorm": lambda dense_class, features: nn.WeightNorm(dense_class(features)),
    "map_variables": make_binarized_layer,
    "partitioned": lambda dense_class, features: dense_class(
        features, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, None))
    ),
}


@pytest.mark.parametrize("dense_class", [nn.Dense, Dense], ids=["flax", "seq2seq_jax"])
@pytest.mark.parametrize("modification", MODIFIED_LAYERS)
def test_modified_layer_matches_standard_autodiff(modification, dense_class):
    make_layer = MODIFIED_LAYERS[modification]

    class ModifiedCell(LSTMCell):
        def setup(self):
            self.input = make_layer(dense_class, 4 * self.features)  # Runs outside the scan.
            self.recurrent = make_layer(dense_class, 4 * self.features)

    encoder = RNNEncoder(4, ModifiedCell, direction="forward")
    xs = XS[:, :4]
    mask = SOURCE_MASK[:, :4]
    assert_matches_standard_autodiff(
        lambda variables: encoder.apply(variables, xs, mask).vectors,
        create_random_variables(encoder, xs, mask),
    )


class NestedScan(nn.Module):
    @nn.compact
    def __call__(self, xs):
        def run_inner_step(cell, state, x):
            return cell(state, x)

        def run_outer_step(cell, state, x):
            return scan_time(run_inner_step, cell, state, jnp.stack([x, -x], axis=1))

        cell = LSTMCell(4)
        _, outputs = scan_time(run_outer_step, cell, cell.zero_state(len(xs)), xs)
        return outputs


def test_nested_scan_matches_standard_autodiff():
    xs = np.random.RandomState(0).randn(2, 3, 5).astype("float32")
    assert_matches_standard_autodiff(
        lambda variables: NestedScan().apply(variables, xs),
        create_random_variables(NestedScan(), xs),
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_scan_does_not_save_a_kernel_per_step(precision):
    # These sizes make the 32 MB workspace of cuBLAS negligible.
    step_count = 1_000
    features = 128
    encoder = RNNEncoder(features, direction="forward")
    xs = np.ones((1, step_count, 1), "float32")
    mask = np.ones((1, step_count), bool)
    variables = jax.eval_shape(encoder.init, KEY, xs, mask)

    def compute_loss(variables):
        return encoder.clone(dtype=precision).apply(variables, xs, mask).context.sum()

    memory = jax.jit(jax.grad(compute_loss)).lower(variables).compile().memory_analysis()
    kernel_size = 4 * features**2
    assert memory.temp_size_in_bytes < step_count * kernel_size


def make_cubic_loss(encoder, mask):
    return lambda variables, xs: (encoder.apply(variables, xs, mask).vectors ** 3).sum()


def apply_jvp(loss_fn, variables, xs):
    _, tangent = jax.jvp(loss_fn, (variables, xs), (variables, xs))
    return tangent


def apply_jvp_of_grad(loss_fn, variables, xs):
    return apply_jvp(jax.grad(loss_fn, argnums=(0, 1)), variables, xs)


def apply_grad_of_grad(loss_fn, variables, xs):
    return jax.grad(lambda variables: optax.tree.norm(jax.grad(loss_fn)(variables, xs)))(variables)


def apply_grad_of_vmap(loss_fn, variables, xs):
    mapped_loss_fn = jax.vmap(jax.jit(loss_fn), in_axes=(None, 0))
    stacked_xs = jnp.stack([xs, xs**2])
    return jax.grad(lambda variables: mapped_loss_fn(variables, stacked_xs).prod())(variables)


def apply_vmap_of_grad(loss_fn, variables, xs):
    return jax.vmap(jax.grad(loss_fn), in_axes=(None, 0))(variables, jnp.stack([xs, xs**2]))


def apply_grad_of_checkpoint(loss_fn, variables, xs):
    return jax.grad(jax.checkpoint(loss_fn))(variables, xs)


@pytest.mark.parametrize(
    "transform",
    [
        apply_jvp,
        apply_jvp_of_grad,
        apply_grad_of_grad,
        apply_grad_of_vmap,
        apply_vmap_of_grad,
        apply_grad_of_checkpoint,
    ],
)
def test_jax_transform_matches_standard_autodiff(transform):
    encoder = RNNEncoder(3, direction="forward")
    xs = np.random.RandomState(0).randn(2, 3, 2).astype("float32")
    mask = np.arange(3) < np.array([[3], [2]])
    variables = create_random_variables(encoder, xs, mask)

    def run_transform():
        loss_fn = make_cubic_loss(encoder, mask)
        return jax.jit(lambda variables, xs: transform(loss_fn, variables, xs))(variables, xs)

    with remove_custom_derivatives():
        expected = run_transform()
    assert_close(run_transform(), expected)


def test_kernel_gradient_is_computed_outside_the_scans():
    encoder = RNNEncoder(5, direction="forward")
    xs = np.ones((2, 3, 7), "float32")
    mask = np.ones((2, 3), bool)
    variables = create_random_variables(encoder, xs, mask)
    jaxpr = jax.make_jaxpr(jax.grad(make_cubic_loss(encoder, mask)))(variables, xs)
    scan_bodies = [str(eqn.params["jaxpr"]) for eqn in jaxpr.eqns if eqn.primitive.name == "scan"]
    assert len(scan_bodies) == 2
    assert not re.search(r"f32\[(5,20|20,5)\] = dot_general", "".join(scan_bodies))
