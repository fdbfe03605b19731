"""An ensemble of heterogeneous members, against those members; and distillation."""

import itertools
import json
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax import Experiment, UserError
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.export.predict import Model
from seq2seq_jax.marks import END
from seq2seq_jax.tasks.text import distillation
from seq2seq_jax.training.spec import TrainSpec
from tests.support import (
    PAIRS,
    TINY_SETTINGS,
    WORDS,
    build_dataset,
    build_set_flags,
    requires_onnx,
    run_python,
    snapshot_directory,
    write_table,
)

pytestmark = pytest.mark.slow

SOURCES = WORDS[5::9]
FIRST_TOKEN_ID = END + 1

PREEMPTING_EXPERIMENT = f"""
import os
from pathlib import Path

import seq2seq_jax


def send_signal_once(metrics):
    if metrics["step"] == 30 and not Path("signal_sent").exists():
        Path("signal_sent").touch()
        os.kill(os.getpid(), {signal.SIGTERM:d})


def get_experiment():
    return seq2seq_jax.Experiment(callbacks=[send_signal_once])
"""


@pytest.fixture(scope="module")
def ensemble(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("ensemble")
    return seq2seq_jax.train(train=PAIRS, workdir=workdir, settings=TINY_SETTINGS, ensemble=2)


def get_member_settings(member_overrides):
    """Returns the settings of three members of an experiment that lists `member_overrides`."""
    experiment = Experiment(members=lambda _: member_overrides)
    spec = TrainSpec.from_arguments(
        experiment, train=PAIRS, ensemble=3, seed=7, settings={"train.steps": 9}
    )
    profile = seq2seq_jax.DataProfile.from_pairs([Example("a", "b")])
    return [
        spec.create_member_spec(overrides).settings
        for overrides in spec.choose_member_overrides(profile)
    ]


def test_first_member_is_plain_run_and_second_is_backward(ensemble, trained_run):
    first_member, second_member = ensemble.members
    assert first_member.results["loss"] == pytest.approx(trained_run.results["loss"])
    assert second_member.settings.model.backwards


def test_output_is_candidate_with_best_interpolated_score(ensemble):
    loaded_run = seq2seq_jax.load(ensemble.directory.path)
    weights = np.array(ensemble.results["tuning"]["mix"])
    lists_per_member = [member.search(SOURCES, n_best=3) for member in ensemble.members]
    for index, [output] in enumerate(loaded_run.search(SOURCES)):
        candidates = itertools.chain.from_iterable(lists[index] for lists in lists_per_member)
        texts = sorted({candidate.text for candidate in candidates})
        sources = [SOURCES[index]] * len(texts)
        log_probs = np.array([member.score(sources, texts) for member in ensemble.members])
        scores = weights @ log_probs
        best_index = np.argmax(scores)
        assert output.text == texts[best_index]
        assert output.score == pytest.approx(scores[best_index], abs=1e-4)
        mean_probability = np.exp(log_probs[:, best_index]).mean()
        assert output.log_prob == pytest.approx(np.log(mean_probability), abs=1e-4)
        [log_prob] = loaded_run.score([SOURCES[index]], [output.text])
        assert log_prob == pytest.approx(output.log_prob, abs=1e-4)


def test_backward_model_returns_tokens_and_attention_in_reading_order(ensemble):
    member = ensemble.members[1]
    [[output]] = member.search(["abcc"], attention=True)
    batch = member.to_arrays(["abcc"], [output.text])
    source_ids = batch.source.values[0, :4]
    source_tokens = [member.source.vocabulary[token_id - FIRST_TOKEN_ID] for token_id in source_ids]
    assert source_tokens == list("ccba")
    assert "".join(output.tokens) == output.text

    forced_output = member.model.apply(member.variables, *batch.source, batch.target.values)
    rows = [*reversed(range(len(output.tokens))), -1]
    expected_attention = np.array(forced_output.attention[0])[rows][:, [3, 2, 1, 0, 4]]
    np.testing.assert_allclose(output.attention, expected_attention, atol=1e-5)


def test_backward_model_rejects_prefix(ensemble):
    for run in (ensemble.members[1], ensemble):
        with pytest.raises(UserError, match="takes no prefix"):
            run.predict(["ab"], prefix="b")


def test_training_finished_ensemble_again_changes_nothing(ensemble):
    shutil.copytree(ensemble.directory.path, "run")
    snapshot = snapshot_directory("run")
    run = seq2seq_jax.train(train=PAIRS, workdir="run", settings=TINY_SETTINGS, ensemble=2)
    assert run.results == ensemble.results
    assert snapshot_directory("run") == snapshot


def test_compare_and_report_accept_ensemble(ensemble, trained_run):
    shutil.copytree(ensemble.directory.path, "run")
    row = seq2seq_jax.compare([trained_run.directory.path, "run"]).rows[1]
    assert row.seeds == 1
    assert row.values["exact_match"] == ensemble.results["exact_match"]
    assert "the ensemble of 2 members" in seq2seq_jax.write_report("run").read_text("utf-8")


def test_ensemble_cannot_be_resumed_or_fine_tuned_as_one_model(ensemble):
    shutil.copytree(ensemble.directory.path, "run")
    with pytest.raises(UserError, match="holds a run with --ensemble=2"):
        seq2seq_jax.train(train=PAIRS, workdir="run", settings=TINY_SETTINGS)
    with pytest.raises(UserError, match="is a heterogeneous ensemble"):
        seq2seq_jax.train(train=PAIRS, workdir="tuned", init_from="run")


@requires_onnx
@pytest.mark.parametrize("format", ["jax", "onnx"])
def test_exported_ensemble_matches_run(ensemble, format):
    expected_lists = ensemble.search(WORDS, length_penalty=1, n_best=2)
    export_path = seq2seq_jax.export_run(ensemble, format=format, length_penalty=1, n_best=2)
    empty_source_outputs, *actual_lists = Model(export_path).search(["", *WORDS])
    assert empty_source_outputs[0].text == ""
    for actual_outputs, expected_outputs in zip(actual_lists, expected_lists, strict=True):
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            assert actual.text == expected.text
            assert actual.log_prob == pytest.approx(expected.log_prob, abs=1e-4)
            assert actual.score == pytest.approx(expected.score, abs=1e-4)


def test_sample_log_probs_match_score(ensemble):
    [samples] = ensemble.draw(["abc"], 8)
    expected_log_probs = ensemble.score(["abc"] * 8, [sample.text for sample in samples])
    assert [sample.log_prob for sample in samples] == pytest.approx(expected_log_probs, abs=1e-4)


def test_user_settings_override_member_settings():
    member_settings = get_member_settings(
        [{"model.hidden": 8, "train.steps": 5}, {"model.cell": "gru"}]
    )
    assert [
        (settings.seed, settings.model.hidden, settings.model.cell, settings.train.steps)
        for settings in member_settings
    ] == [(7, 8, "lstm", 9), (8, 192, "gru", 9), (9, 8, "lstm", 9)]


def test_members_must_share_data_settings():
    with pytest.raises(UserError, match=r"the same data\.lowercase"):
        get_member_settings([{}, {"data.lowercase": True}])


def test_parallel_members_stop_on_signal_and_resume_to_same_result(ensemble):
    Path("preempting.py").write_text(PREEMPTING_EXPERIMENT)
    arguments = [
        "-m",
        "seq2seq_jax.main",
        "--experiment=preempting.py",
        f"--train={write_table('pairs.tsv', PAIRS)}",
        "--ensemble=2",
        "--workdir=run",
        *build_set_flags(TINY_SETTINGS),
    ]
    stopped = run_python(*arguments, JAX_NUM_CPU_DEVICES="2")
    assert stopped.returncode == 128 + signal.SIGTERM
    assert "saved a checkpoint" in stopped.stderr
    resumed = run_python(*arguments, JAX_NUM_CPU_DEVICES="2")
    assert ": resuming from step" in resumed.stderr
    assert json.loads(resumed.stdout)["loss"] == pytest.approx(ensemble.results["loss"], 1e-3)


def test_student_gets_teacher_outputs_and_held_out_data_unseen_by_both(trained_run):
    spec = TrainSpec.from_arguments(train=PAIRS, settings={"data.seed": 1})
    dataset = build_dataset({"train": PAIRS}, settings={"data.seed": 1})
    new_sources = ["aabca", "ccccb", "babab"]
    dataset.add_teacher_outputs(trained_run, [*WORDS, *new_sources, ""], ReadOptions())
    dataset.prepare(spec.settings, spec.model)

    train_pairs = [example.to_pair() for example in dataset.pairs]
    pseudo_labeled_pairs = [pair for pair in train_pairs if pair not in PAIRS]
    teacher_outputs = trained_run.predict(new_sources)
    assert pseudo_labeled_pairs == list(zip(new_sources, teacher_outputs, strict=True))
    assert {example.to_pair() for example in dataset.get_lookup_examples()} <= set(PAIRS)
    held_out = [example for split in dataset.held_out.values() for example in split.pairs]
    assert not trained_run.evaluate(held_out)["overlap"]["seen"]


def test_spliced_sources_are_new_and_take_features_of_their_suffix():
    examples = [Example("walked", "", features="V"), Example("chalks", "", features="N")]
    sources = distillation.splice_sources(examples, random.Random(0))
    assert sorted(sources) == ["walks\tN"]  # The other splice, "chalked", is longer than any word.


def test_ensemble_follows_glossary(ensemble):
    # The vocabulary has no space, so a translation is a whole word only as the entire output.
    glossary = {"ab": "cc", "c": "cc", "ba": "aa"}
    outputs = ensemble.predict(["ab", "abc", "c ba"], glossary=glossary)
    assert outputs == ["cc", *ensemble.predict(["abc", "c ba"])]
