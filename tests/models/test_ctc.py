"""Compares CTC with an enumeration of all alignment paths."""

import functools
import itertools
from collections import defaultdict

import jax
import numpy as np
import pytest

import seq2seq_jax as s2s
from seq2seq_jax.decoding.alignment import find_token_frames
from seq2seq_jax.marks import END, PAD, START, UNKNOWN
from seq2seq_jax.models.factory import build_model
from tests.support import assert_close, randomize_tree

FRAME_LABELS = (PAD, UNKNOWN, 4, 5)
SOURCE = np.array([[4, 5, PAD]])
SOURCE_MASK = SOURCE != PAD
FRAME_COUNT = 4  # Two per unpadded position.
JOINT_CTC_WEIGHT = 0.3

ctc_only_and_joint = pytest.mark.parametrize(
    ("decoder", "backwards"), [("none", True), ("attention", False)]
)


def collapse_path(path):
    """Merges repeats and removes blanks."""
    return tuple(token for token, _ in itertools.groupby(path) if token != PAD)


@functools.cache
def build_ctc_model(decoder, backwards):
    """Returns a model, its variables, and the CTC probability of every possible output."""
    settings = s2s.ModelSettings(
        head="ctc", decoder=decoder, cell="rnn", embedding=3, hidden=4, ctc_weight=JOINT_CTC_WEIGHT
    )
    model = build_model(settings, 6, 6, {})
    model = model.clone(head=model.head.clone(backwards=backwards))
    batch = (SOURCE, SOURCE_MASK, SOURCE, SOURCE_MASK)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), *batch, method="loss"))
    variables = randomize_tree(shapes, scale=0.8)

    def compute_frame_log_probs(model):
        return model.head.compute_frame_log_probs(model.encode(SOURCE, SOURCE_MASK))

    (log_probs,) = np.asarray(model.apply(variables, method=compute_frame_log_probs))
    output_probs = defaultdict(float)
    for path in itertools.product(FRAME_LABELS, repeat=FRAME_COUNT):
        output = collapse_path(path[::-1] if backwards else path)
        output_probs[output] += np.exp(log_probs[range(FRAME_COUNT), path].sum())
    return model, variables, dict(output_probs)


def score_outputs(model, variables, outputs):
    """Returns the log-probabilities of `outputs` by the loss, by the steps and by the decoder."""
    target = np.array([[*output, END] + [PAD] * (FRAME_COUNT - len(output)) for output in outputs])
    target_mask = target != PAD
    source = SOURCE.repeat(len(outputs), axis=0)

    def sum_log_probs(prediction):
        return -(s2s.cross_entropy(prediction, target) * target_mask).sum(axis=1)

    def compute_scores(model):
        losses, decoder_output = model.loss(source, source != PAD, target, target_mask)
        return {
            "loss": -losses,
            "steps": sum_log_probs(model(source, source != PAD, target).prediction),
            "decoder": sum_log_probs(decoder_output.prediction),
        }

    return jax.jit(functools.partial(model.apply, method=compute_scores))(variables)


@functools.cache
def run_searches(decoder, backwards):
    """Returns the results of a beam that is wider than the output space, and of greedy search."""
    model, variables, _ = build_ctc_model(decoder, backwards)

    @jax.jit
    def search(variables):
        constants, state = model.apply(variables, SOURCE, SOURCE_MASK, 5, method="start")
        step = functools.partial(model.apply, variables, constants, method="step")
        start_tokens = np.array([START])
        return (
            s2s.beam_search(step, state, start_tokens, 5, beam=128, n_best=5),
            s2s.greedy_search(step, state, start_tokens, 5),
        )

    return jax.device_get(search(variables))


@ctc_only_and_joint
def test_loss_and_steps_sum_over_all_paths(decoder, backwards):
    model, variables, output_probs = build_ctc_model(decoder, backwards)
    assert_close(sum(output_probs.values()), 1)
    scores = score_outputs(model, variables, list(output_probs))
    weight = 1 if decoder == "none" else JOINT_CTC_WEIGHT
    expected = weight * np.log(list(output_probs.values())) + (1 - weight) * scores["decoder"]
    assert_close(scores["loss"], expected, tolerance=1e-4)
    assert_close(scores["steps"], expected, tolerance=1e-4)


@ctc_only_and_joint
def test_wide_beam_matches_enumeration(decoder, backwards):
    model, variables, output_probs = build_ctc_model(decoder, backwards)
    scores = score_outputs(model, variables, list(output_probs))["loss"].tolist()
    ranking = sorted(zip(scores, output_probs, strict=True), reverse=True)
    beam, _ = run_searches(decoder, backwards)
    n_best = [
        tuple(tokens[: length - 1])
        for tokens, length in zip(beam.tokens[0], beam.lengths[0], strict=True)
    ]
    assert n_best == [output for _, output in ranking[:5]]


def test_greedy_search_extends_the_most_probable_prefix():
    _, _, output_probs = build_ctc_model("none", True)
    prefix = ()
    while END not in prefix:
        extension_probs = defaultdict(float)
        for output, prob in output_probs.items():
            if output[: len(prefix)] == prefix:
                extension_probs[(*output, END)[: len(prefix) + 1]] += prob
        prefix = max(extension_probs, key=extension_probs.get)
    _, greedy = run_searches("none", True)
    assert tuple(greedy.tokens[0, 0, : greedy.lengths[0, 0]]) == prefix


def test_target_with_too_few_frames_has_a_large_finite_loss():
    model, variables, output_probs = build_ctc_model("none", True)
    target = (4, 4, 4)  # With the blanks between its tokens, it needs 5 frames.
    assert target not in output_probs
    scores = score_outputs(model, variables, [target] * len(output_probs))
    assert_close(scores["loss"][0], -200)


@pytest.mark.parametrize("seed", range(3))
def test_forced_alignment_is_the_most_probable_path(seed):
    log_probs = np.random.RandomState(seed).randn(5, 3)
    paths = itertools.product(range(3), repeat=5)
    ascending_paths = sorted(paths, key=lambda path: log_probs[range(5), path].sum())
    best_paths = {collapse_path(path): path for path in ascending_paths}
    for output, path in best_paths.items():
        runs = itertools.groupby(range(5), key=path.__getitem__)
        token_frames = [list(frames) for token, frames in runs if token != PAD]
        expected_spans = [[frames[0], frames[-1] + 1] for frames in token_frames]
        assert find_token_frames(log_probs, output, PAD).tolist() == expected_spans
