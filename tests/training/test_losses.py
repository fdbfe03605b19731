"""The coverage loss and minimum risk training."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import seq2seq_jax
from seq2seq_jax import Experiment, Settings, UserError, expected_risk
from seq2seq_jax.config import override_settings
from seq2seq_jax.data.batching import Bucket
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.sequences import PADDING_INDEX
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizerPair
from seq2seq_jax.marks import END
from seq2seq_jax.metrics.rewards import compute_best_reward
from seq2seq_jax.models.factory import build_model
from seq2seq_jax.training.losses import RewardCallback, create_train_step
from tests.support import WORDS, assert_close, create_random_variables, read_logged_metrics
from tests.training.support import create_step_and_state, make_copy_batch, train_tiny_run

# The text of each token id: "." is EOS, and "?" any other special token.
TOKEN_TEXTS = "???.ab"


def test_coverage_loss_is_added_with_its_weight():
    def compute_loss(weight):
        train_step, state = create_step_and_state({"model.dropout": 0, "train.coverage": weight})
        state = state._replace(params=jax.tree.map(np.zeros_like, state.params))
        compute_gradients = jax.jit(train_step.compute_gradients)
        output, _ = compute_gradients(state, make_copy_batch([1]), jax.random.key(0))
        return output.loss

    # Uniform attention is entirely covered already at four of the five positions.
    assert_close(compute_loss(0.5) - compute_loss(0), 0.5 * 4 / 5)


@pytest.mark.slow
@pytest.mark.parametrize("sample_count", [2, 3])
def test_expected_risk_gradient_is_unbiased(sample_count):
    logits = np.array([0.3, -1.0, 0.8, 0.1])
    risks = np.array([0.9, 0.0, 0.4, -2.0])
    probabilities = jax.nn.softmax(logits)
    all_draws = np.array(list(itertools.product(range(4), repeat=sample_count)))

    def compute_mean_estimate(logits):
        estimates = expected_risk(jax.nn.log_softmax(logits)[all_draws], risks[all_draws])
        return estimates @ probabilities[all_draws].prod(axis=1)

    mean_risk = probabilities @ risks
    expected = (mean_risk, probabilities * (risks - mean_risk))
    assert_close(jax.value_and_grad(compute_mean_estimate)(logits), expected)


def compute_toy_reward(token_ids):
    text = "".join(TOKEN_TEXTS[token_id] for token_id in token_ids).partition(".")[0]
    return max(text.count(reference) - 0.3 * len(text) for reference in "ab")


@pytest.mark.slow
@pytest.mark.parametrize("decoder", ["attention", "transformer"])
def test_minimum_risk_gradient_converges_to_exact_expectation(decoder):
    assert TOKEN_TEXTS[END] == "."
    overrides = {
        "model.hidden": 4,
        "model.embedding": 4,
        "model.cell": "rnn",
        "model.decoder": decoder,
        "model.heads": 1,
        "risk.samples": 1_000,
        "train.horizon": 1,
        "train.warmup": 0,
    }
    settings = override_settings(Settings(), overrides)
    tokenizer = Tokenizer().extend_vocabulary("ab")
    tokenizers = TokenizerPair(tokenizer, tokenizer)
    tokens = tokenizers.tokenize([Example("ab", "b"), Example("ab", "a")])
    batch = Bucket(np.arange(2), batch_size=3, source_length=3, target_length=2).make_batch(
        tokenizers.encode_sources(tokens),
        tokenizers.encode_targets(tokens),
        np.array([0, 0, PADDING_INDEX]),
    )
    model = build_model(settings.model, 6, 6, {})
    params = create_random_variables(model, *batch.source, batch.target.values)["params"]

    # All outputs of three tokens. Those after an EOS have a total probability of 1.
    outputs = np.array(list(itertools.product(range(6), repeat=3)))
    risks = np.array([1 - compute_toy_reward(token_ids) for token_ids in outputs])

    def compute_exact_risk(params):
        source = jax.tree.map(lambda array: array[:1].repeat(len(outputs), axis=0), batch.source)
        prediction = model.apply({"params": params}, *source, outputs).prediction
        return jax.numpy.exp(-model.head.loss(prediction, outputs).sum(axis=1)) @ risks

    reward_callback = RewardCallback(lambda _, token_ids: compute_toy_reward(token_ids))
    train_step = create_train_step(model, settings, reward_callback=reward_callback)

    @jax.jit
    def estimate_risk_and_gradient(params, key):
        state = train_step.init_state({"params": params})
        output, grads = train_step.compute_gradients(state, batch, key)
        return ravel_pytree((output.loss, grads))[0]

    estimates = np.array(
        [estimate_risk_and_gradient(params, jax.random.key(seed)) for seed in range(30)]
    )
    expected = np.asarray(ravel_pytree(jax.jit(jax.value_and_grad(compute_exact_risk))(params))[0])
    standard_error = estimates.std(axis=0) / len(estimates) ** 0.5
    assert (np.abs(estimates.mean(axis=0) - expected) < 5 * standard_error + 1e-6).all()
    assert np.linalg.norm(standard_error[1:]) < 0.05 * np.linalg.norm(expected[1:])


@pytest.mark.slow
def test_each_seed_learns_custom_reward(multi_seed_run):
    experiment = Experiment(rewards={"only_a": lambda output, _: float(output == "a")})
    overrides = {"risk.reward": "only_a", "train.eval_every": 60, "train.accumulate": 2}
    run = train_tiny_run(
        overrides, experiment=experiment, init_from=multi_seed_run.directory.path, seeds=2
    )
    for seed, init_run in enumerate(multi_seed_run.members[:2]):
        initial_row, *rows = read_logged_metrics(f"run/seed_{seed}")
        assert initial_row["step"] == 0
        assert_close(initial_row["loss"], init_run.results["dev"]["loss"])
        assert rows[0]["loss"] > 0.3
        assert rows[-2]["loss"] < 0.1
    # The reward selects the checkpoint, although every other metric got worse.
    assert run.predict(WORDS[-9:]) == ["a"] * 9
    assert "a" not in multi_seed_run.predict(WORDS[-9:])
    assert run.results["over_seeds"]["reward"]["each"] == [1, 1]
    assert seq2seq_jax.load("run", experiment).evaluate([("abc", "c")])["reward"] == 1


@pytest.mark.slow
def test_reward_exception_in_train_step_becomes_one_line_error(trained_run):
    def fail_on_unknown_token(output, reference):
        return 1 / ("\N{REPLACEMENT CHARACTER}" not in output)

    experiment = Experiment(rewards={"custom": fail_on_unknown_token})
    message = r"^[^\n]*test_losses.py, line \d+: ZeroDivisionError[^\n]*$"
    with pytest.raises(UserError, match=message):
        train_tiny_run(
            {"risk.reward": "custom"}, experiment=experiment, init_from=trained_run.directory.path
        )
    assert read_logged_metrics("run")[0]["step"] == 0


def test_nan_reward_is_rejected():
    with pytest.raises(UserError, match=r"the reward of output 'a' and reference 'b' is nan"):
        compute_best_reward(lambda *_: float("nan"), "a", ["b"])


@pytest.mark.slow
def test_transformer_decoder_rolls_out_with_dropout_only_in_training():
    settings = dataclasses.replace(
        Settings().model, encoder="none", decoder="transformer", hidden=4, heads=1, dropout=0.5
    )
    model = build_model(settings, 6, 6, {})
    model = model.clone(head=model.head.clone(dropout=0.0))  # Only the decoder has dropout.
    source = np.zeros((2, 1), int)
    mask = np.ones((2, 1), bool)
    variables = create_random_variables(model, source, mask, source)

    @functools.partial(jax.jit, static_argnames="train")
    def predict_first_token(train):
        rngs = {"dropout": jax.random.key(0)}
        _, prediction = model.apply(
            variables, source, mask, 1, train=train, rngs=rngs, method="roll_out"
        )
        return prediction

    first_row, second_row = predict_first_token(train=False)
    assert_close(first_row, second_row)
    first_row, second_row = predict_first_token(train=True)
    assert not np.allclose(first_row, second_row, atol=1e-3)
