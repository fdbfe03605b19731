"""Compares the edit transducer with an enumeration of all edit sequences, and tests its limits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax import ModelSettings, Reading, UserError
from seq2seq_jax.decoding.alignment import find_best_edits
from seq2seq_jax.marks import END, PAD, START, UNKNOWN
from seq2seq_jax.models.edit_transducer import COPY, DELETE, INSERT, REPLACE, _apply_deletions
from seq2seq_jax.models.factory import build_model
from tests.support import assert_close, create_random_run, create_random_variables

VOCABULARY_SIZE = 8
# Ids 4 and 5 are letters, and 6 and 7 are feature tags. The second token is in neither vocabulary.
SOURCE = np.array(
    [[[4, 4], [UNKNOWN, 9], [5, 5], [6, UNKNOWN], [7, UNKNOWN], [END, END], [PAD, PAD]]]
)
COPY_IDS = np.array([4, 9, 5, END])  # The source without its tags.
MASK = SOURCE[..., 0] != PAD
SETTINGS = ModelSettings(cell="rnn", head="edit", decoder="context", embedding=4, hidden=6)
MODEL = build_model(SETTINGS, VOCABULARY_SIZE, VOCABULARY_SIZE, {})
VARIABLES = create_random_variables(MODEL, SOURCE, MASK, np.array([[END]]))

EDIT_SETTINGS = {"model.head": "edit", "model.decoder": "context", "model.hidden": 8}
PAIRS = [(first + second, first + second + "n") for first in "abcdef" for second in "abcdef"]
LIMIT_MESSAGE = "has 1,001 tokens, but the limit of this model's head is 1,000"


def compute_step_probs(model, target):
    """Returns, for each step, the probabilities of the edits and of the symbols by position."""
    constants, (decoder_state, posterior) = model.start(SOURCE, MASK, len(target))
    decoder_constants, source = constants
    step_probs = []
    for previous in [START, *target[:-1]]:
        posterior, x = model.head.feed(source, posterior, np.array([previous]))
        projected = model.decoder.project(x)
        decoder_state, reading = model.decoder.step(decoder_constants, decoder_state, projected)
        posterior, _ = model.head.step(source, posterior, Reading(reading.features))
        edit_log_probs, symbol_probs = model.head.predict_edits(source, reading.features)
        step_probs.append((np.exp(edit_log_probs[0]), np.asarray(symbol_probs[0])))
    return step_probs


def enumerate_alignments(step_probs, target, step=0, position=0):
    """Yields the probability and the edits of every alignment of `target[step:]`."""
    if step == len(target):
        yield 1.0, []
        return
    edit_probs, symbol_probs = (probs[position] for probs in step_probs[step])
    symbol_prob = symbol_probs[target[step]] if target[step] < VOCABULARY_SIZE else 0
    # Each edit's name, probability, next step and next position.
    edits = [("insert", edit_probs[INSERT] * symbol_prob, step + 1, position)]
    if COPY_IDS[position] != END:
        copy_prob = edit_probs[COPY] if COPY_IDS[position] == target[step] else 0
        edits += [
            ("replace", edit_probs[REPLACE] * symbol_prob, step + 1, position + 1),
            ("delete", edit_probs[DELETE], step, position + 1),
            ("copy", copy_prob, step + 1, position + 1),
        ]
    for name, edit_prob, next_step, next_position in edits:
        for prob, path in enumerate_alignments(step_probs, target, next_step, next_position):
            yield edit_prob * prob, [(name, position, step), *path]


def compute_log_prob(model, variables, target):
    target_mask = np.ones((1, len(target)), bool)
    losses, _ = model.apply(variables, SOURCE, MASK, np.array([target]), target_mask, method="loss")
    return -losses[0]


@pytest.mark.parametrize("target", [[END], [4, 9, 5, END], [5, 5, 4, 4, END], [9, 4, END]])
def test_output_probability_sums_over_all_alignments(target):
    log_prob = jax.jit(lambda variables: compute_log_prob(MODEL, variables, target))(VARIABLES)
    step_probs = MODEL.apply(VARIABLES, target, method=compute_step_probs)
    expected_prob = sum(prob for prob, _ in enumerate_alignments(step_probs, target))
    assert_close(log_prob, np.log(expected_prob))


@pytest.mark.parametrize("target", [[END], [4, 9, 5, END], [5, 5, 4, 4, END]])
def test_best_alignment_matches_enumeration(target):
    step_probs = MODEL.apply(VARIABLES, target, method=compute_step_probs)
    expected_prob, expected_path = max(enumerate_alignments(step_probs, target))
    length = len(COPY_IDS)
    edit_probs = [probs[:length] for probs, _ in step_probs]
    symbol_probs = [
        probs[:length, token] if token < VOCABULARY_SIZE else np.zeros(length)
        for (_, probs), token in zip(step_probs, target, strict=True)
    ]
    is_copyable = np.array(target)[:, None] == COPY_IDS[None]
    with np.errstate(divide="ignore"):
        log_prob, path = find_best_edits(np.log(edit_probs), np.log(symbol_probs), is_copyable)
    assert log_prob == pytest.approx(np.log(expected_prob), rel=1e-5)
    assert path == expected_path


def test_feature_tags_are_a_set_that_ignores_unknown_tags():
    @jax.jit
    def predict(source):
        mask = source[..., 0] != PAD
        return MODEL.apply(VARIABLES, source, mask, np.array([[4, END]])).prediction

    with_swapped_tags = SOURCE[:, [0, 1, 2, 4, 3, 5, 6]]
    with_unknown_tag = np.insert(SOURCE, 3, [UNKNOWN, UNKNOWN], axis=1)[:, :-1]
    without_first_tag = SOURCE[:, [0, 1, 2, 4, 5, 6, 6]]
    assert_close(predict(with_swapped_tags), predict(SOURCE))
    assert_close(predict(with_unknown_tag), predict(SOURCE))
    assert not np.allclose(predict(without_first_tag), predict(SOURCE), atol=1e-4)


def test_keeps_unknown_always_copies_an_unknown_symbol():
    model = MODEL.clone(head=MODEL.head.clone(keeps_unknown=True))
    assert np.exp(compute_log_prob(model, VARIABLES, [4, 5, END])) < 1e-9
    assert np.exp(compute_log_prob(model, VARIABLES, [4, 9, END])) > 1e-9


def test_shared_embeddings_are_one_matrix():
    settings = ModelSettings(head="edit", decoder="context", share_embeddings=True)
    model = build_model(settings, VOCABULARY_SIZE, VOCABULARY_SIZE, {})
    variables = jax.eval_shape(model.init, jax.random.key(0), SOURCE, MASK, np.array([[END]]))
    shapes = [param.shape for param in jax.tree.leaves(variables)]
    assert shapes.count((VOCABULARY_SIZE, settings.embedding)) == 1


@pytest.mark.parametrize("length", [1, 32, 33, 1_000])
@pytest.mark.parametrize("mean_log_delete", [-0.01, -10.0])
def test_apply_deletions_matches_its_recurrence(length, mean_log_delete):
    rng = np.random.RandomState(0)
    position = rng.rand(2, length)
    log_delete = 2 * mean_log_delete * rng.rand(2, length)
    expected = position.copy()
    for index in range(1, length):
        expected[:, index] += expected[:, index - 1] * np.exp(log_delete[:, index - 1])
    reached = jax.jit(_apply_deletions)(position.astype("float32"), log_delete.astype("float32"))
    np.testing.assert_allclose(reached, expected, rtol=1e-4)


def test_step_has_no_array_that_is_quadratic_in_the_source_length():
    source = jnp.full((1, 1_000, 2), 4)
    mask = jnp.ones((1, 1_000), bool)
    previous = jnp.array([START])
    variables = jax.eval_shape(MODEL.init, jax.random.key(0), source, mask, previous[None])

    def run_step(variables):
        constants, state = MODEL.apply(variables, source, mask, 1, method="start")
        return MODEL.apply(variables, constants, state, previous, method="step")

    equations = jax.make_jaxpr(run_step)(variables).eqns
    largest_size = max(output.aval.size for equation in equations for output in equation.outvars)
    assert largest_size < 50 * 1_000


@pytest.mark.parametrize("method", ["predict", "score", "align", "evaluate"])
def test_source_above_the_limit_is_rejected(method):
    run = create_random_run(EDIT_SETTINGS, PAIRS)
    sources = ["ab", "a" * 1_001]
    arguments = {"predict": [sources], "evaluate": [[(source, "abn") for source in sources]]}
    with pytest.raises(UserError, match=f"source 2, .* {LIMIT_MESSAGE}"):
        getattr(run, method)(*arguments.get(method, [sources, ["abn", "abn"]]))


@pytest.mark.parametrize("split_name", ["train", "dev", "test"])
def test_training_rejects_a_source_above_the_limit_before_it_starts(split_name, tmp_path):
    splits = {"train": PAIRS[:30], "dev": PAIRS[30:33], "test": PAIRS[33:]}
    splits[split_name] = [*splits[split_name], ("a" * 1_001, "an")]
    settings = EDIT_SETTINGS | {"data.max_length": 2_000}
    with pytest.raises(UserError, match=f"{split_name} source .* {LIMIT_MESSAGE}"):
        seq2seq_jax.train(**splits, workdir=tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()


def test_ensemble_has_the_limit_of_its_edit_member(tmp_path):
    ensemble = create_random_run({}, PAIRS)
    ensemble.members = [create_random_run({}, PAIRS), create_random_run(EDIT_SETTINGS, PAIRS)]
    with pytest.raises(UserError, match=LIMIT_MESSAGE):
        ensemble.predict(["a" * 1_001])

    # The second member of `g2p` is an edit transducer. The error must precede all training.
    lexicon = [(source, " ".join(target)) for source, target in PAIRS]
    splits = {"train": lexicon[:30], "dev": lexicon[30:], "test": [("a" * 1_001, "a n")]}
    with pytest.raises(UserError, match=f"test source 1, .* {LIMIT_MESSAGE}"):
        seq2seq_jax.train("g2p", **splits, ensemble=2, workdir=tmp_path / "ensemble")
    assert not (tmp_path / "ensemble").exists()
