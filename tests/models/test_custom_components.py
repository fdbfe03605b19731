"""Components that a user defines on the public base classes, or takes from Flax."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import seq2seq_jax as s2s
from seq2seq_jax import testing
from seq2seq_jax.marks import END, PAD
from seq2seq_jax.models.ensemble import Ensemble
from tests.models.support import IDS, MASK, build_token_model
from tests.support import assert_close, create_random_variables


class CountingHead(s2s.TokenHead):
    """A stateful head, which favors the source tokens that it has not yet output."""

    def start(self, memory, source, train=False):
        one_hot_source = jax.nn.one_hot(source[..., 0], self.outputs)
        return (), (one_hot_source * memory.mask[..., None]).sum(axis=1)

    def feed(self, constants, state, previous, train=False):
        return state - jax.nn.one_hot(previous, self.outputs), self.embed(previous, train)

    def step(self, constants, state, reading, train=False):
        return state, nn.log_softmax(self(reading.features, train) + jnp.tanh(state))


class BestPathCTCHead(s2s.SequenceHead):
    def setup(self):
        self.output = s2s.Dense(self.outputs)

    def log_prob(self, memory, target, mask):
        return -optax.ctc_loss(self.output(memory.vectors), 1.0 - memory.mask, target, 1.0 - mask)

    def decode(self, memory):
        path = self.output(memory.vectors).argmax(axis=-1)
        is_repeat = path == jnp.pad(path, ((0, 0), (1, 0)))[:, :-1]
        return jnp.where(memory.mask & ~is_repeat, path, PAD)


ENCODER = s2s.RNNEncoder(4, s2s.RNNCell)
STATEFUL_HEAD_MODEL = build_token_model(ENCODER, s2s.TransformerDecoder(4, heads=1), CountingHead)
SEQUENCE_HEAD_MODEL = build_token_model(ENCODER, s2s.NoDecoder(), lambda _: BestPathCTCHead(9))
FLAX_CELL_MODEL = build_token_model(
    s2s.RNNEncoder(4, nn.GRUCell),
    s2s.AttentionDecoder(4, nn.GRUCell, attention=s2s.DotAttention(), bridge="copy"),
)


@pytest.mark.parametrize(
    "model",
    [STATEFUL_HEAD_MODEL, SEQUENCE_HEAD_MODEL, FLAX_CELL_MODEL],
    ids=["stateful_head", "sequence_head", "flax_cells"],
)
def test_custom_component_satisfies_the_invariants(model):
    testing.check_model(model)


def test_search_returns_the_output_of_a_sequence_head():
    model = SEQUENCE_HEAD_MODEL
    variables = create_random_variables(model, IDS, MASK, IDS)
    constants, state = model.apply(variables, IDS, MASK, 8, method="start")
    step = functools.partial(model.apply, variables, constants, method="step")
    tokens = np.asarray(s2s.greedy_search(step, state, model.head.first(3), 8).tokens[:, 0])

    paths = model.apply(variables, method=lambda bound: bound.head.decode(bound.encode(IDS, MASK)))
    expected = [[token for token in path if token > END] + [END] for path in paths.tolist()]
    assert len(expected[0]) > 1
    assert [row[row != PAD].tolist() for row in tokens] == expected


def test_ensemble_of_sequence_heads_averages_sequence_probabilities():
    model = SEQUENCE_HEAD_MODEL
    target = IDS[:, :2]
    member_variables = [
        create_random_variables(model, IDS, MASK, target, seed=seed) for seed in (0, 1)
    ]

    @functools.partial(jax.jit, static_argnames="is_ensemble")
    def compute_losses(variables, is_ensemble):
        apply = Ensemble(model).apply if is_ensemble else model.apply
        losses, _ = apply(variables, IDS, MASK, target, MASK[:, :2], method="loss")
        return losses

    member_losses = np.array([compute_losses(variables, False) for variables in member_variables])
    stacked_variables = jax.tree.map(lambda *arrays: np.stack(arrays), *member_variables)
    expected = -np.log(np.exp(-member_losses).mean(axis=0))
    assert_close(compute_losses(stacked_variables, True), expected)
