"""Several groups, such as languages, from one command: one model each, or a joint model."""

import json
import statistics
from pathlib import Path

import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.data import groups
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.main import run_command
from seq2seq_jax.metrics.statistics import MetricStatistics
from seq2seq_jax.tasks.text.formats import PairFormat, list_inputs
from tests.support import PAIRS, TINY_SETTINGS, WORDS, build_dataset, build_set_flags, write_table

pytestmark = pytest.mark.slow

PAIRS_BY_LANGUAGE = {"back": PAIRS, "same one": [(word, word) for word in WORDS]}
FILE_PATTERNS = {"train": "{}_train.tsv", "test": "{}_test.tsv"}


@pytest.fixture
def language_files():
    # The test splits differ in size, so that a mean over groups differs from one over examples.
    for (name, pairs), test_stride in zip(PAIRS_BY_LANGUAGE.items(), (6, 12), strict=True):
        write_table(f"{name}_train.tsv", [pair for index, pair in enumerate(pairs) if index % 6])
        write_table(f"{name}_test.tsv", pairs[::test_stride])


def test_find_group_files_matches_only_consistent_visible_names():
    for name in ("a[1]/a[1].x", "b/b.x", "b/c.x", "c/c.y", ".d/.d.x"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    assert groups.find_group_files("{}/{}.x") == {"a[1]": "a[1]/a[1].x", "b": "b/b.x"}
    assert groups.find_group_files("c/{}.y,b/{}.x") == {"c": "c/c.y,b/c.x"}
    with pytest.raises(UserError, match="no file matches"):
        groups.find_group_files("{}.z")


def test_group_mean_weights_groups_equally():
    accuracy = MetricStatistics(np.array([[1, 1], [0, 1], [0, 1], [0, 1], [1, 1]]))
    assert accuracy.total == 40
    assert accuracy.average_over_groups(["a", "a", "a", "a", "b"]).total == 62.5


def test_train_groups_rejects_missing_file_before_training(language_files):
    Path("back_test.tsv").unlink()
    with pytest.raises(UserError, match=r"the group back has no test file back_test\.tsv"):
        seq2seq_jax.train_groups(**FILE_PATTERNS)
    assert not Path("runs").exists()


def test_train_rejects_group_pattern_without_joint(language_files):
    with pytest.raises(UserError, match="names several groups"):
        seq2seq_jax.train(**FILE_PATTERNS)
    assert not Path("runs").exists()


def test_group_column_is_saved_with_held_out_split_and_is_not_input():
    rows = [
        {"source": source, "target": target, "lang": name}
        for name, pairs in PAIRS_BY_LANGUAGE.items()
        for source, target in pairs
    ]
    Path("all.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    ungrouped_dataset = build_dataset({"train": [(row["source"], row["target"]) for row in rows]})
    modality = ungrouped_dataset.modality
    examples = modality.format.read_pairs("all.jsonl", ReadOptions("group:lang"))
    test_examples = modality.holdout.hold_out({"train": examples}, 0, str)["test"]
    assert test_examples == ungrouped_dataset.splits["test"]

    Path("test.jsonl").write_text(modality.format.serialize_pairs(test_examples))
    saved_examples = modality.format.read_pairs("test.jsonl", ReadOptions())
    assert [example.group for example in saved_examples] == ["back"] * 12 + ["same one"] * 12
    assert Example("a", "b").group == ""


def test_compare_tabulates_per_group_joint_and_external_outputs(language_files, capsys):
    flags = [f"--{split}={pattern}" for split, pattern in FILE_PATTERNS.items()]
    flags += build_set_flags(TINY_SETTINGS)
    assert run_command([*flags, "--workdir=each"]) == 0
    assert run_command([*flags, "--joint", "--workdir=joint"]) == 0
    separate_results, joint_results = map(json.loads, capsys.readouterr().out.splitlines())

    expected_accuracies = {
        name: seq2seq_jax.load(f"each/{name}").results["exact_match"] for name in PAIRS_BY_LANGUAGE
    }
    accuracies = {
        name: metrics["exact_match"] for name, metrics in separate_results["by_group"].items()
    }
    assert accuracies == expected_accuracies
    assert separate_results["group_mean"]["exact_match"] == statistics.mean(accuracies.values())

    joint_run = seq2seq_jax.load("joint")
    assert joint_run.source.tokenize_features("ab\tsame_one")[0] in joint_run.source.vocabulary
    evaluated_results, _ = joint_run.evaluate_file(FILE_PATTERNS["test"])
    assert evaluated_results["by_group"] == joint_results["by_group"]
    report = seq2seq_jax.write_report("joint").read_text("utf-8")
    assert 'id="groups"' in report
    assert 'id="tags"' in report

    for name in PAIRS_BY_LANGUAGE:
        test_pairs = seq2seq_jax.read_pairs(f"{name}_test.tsv")
        write_table(f"{name}_copy.tsv", [(source, source) for source, _ in test_pairs])
    comparison = seq2seq_jax.compare({"Joint": "joint", "Each": "each", "Copy": "{}_copy.tsv"})
    joint_row, separate_row, copy_row = comparison.rows
    expected_mean = joint_results["group_mean"]["exact_match"]
    assert joint_row.values["exact_match"] == pytest.approx(expected_mean)
    assert separate_row.groups == expected_accuracies
    assert copy_row.groups["same one"] == 100
    assert copy_row.values["exact_match"] == (100 + copy_row.groups["back"]) / 2
    header, _, first_line, *_ = comparison.table().splitlines()
    assert header.split() == ["Joint", "Each", "Copy"]
    assert first_line.startswith("back")


def test_same_source_in_two_groups_is_two_examples():
    for name, reference, wrong_output in (("en", "t a", "s a"), ("fr", "s a", "t a")):
        write_table(f"{name}_test.tsv", [("chat", reference), (name, "x")])
        write_table(f"{name}_out.tsv", [(name, "x"), ("chat", wrong_output)])
    results = seq2seq_jax.evaluate_outputs("{}_out.tsv", "{}_test.tsv", experiment="g2p")
    assert (results["count"], results["exact_match"]) == (4, 50)


def test_joint_run_rejects_train_pattern_that_matches_test_file():
    for name in ("aa", "aa_test"):
        write_table(f"{name}.tsv", [("mila", "milas", "N;PL")])
    with pytest.raises(UserError, match=r"also matches the held-out file aa_test\.tsv"):
        seq2seq_jax.train(train="{}.tsv", test="{}_test.tsv", joint=True)


def test_joint_run_requires_group_of_each_source():
    pair_format = PairFormat(has_feature_column=True, is_joint=True)
    rows = [{"lemma": "mila", "msd": "N", "l": "a b"}]
    assert list_inputs(pair_format, rows, ReadOptions("group:l")) == ["mila\tN;a_b"]
    groups.validate_group_features(["mila\tN;a_b", ""], ["a b"])
    with pytest.raises(UserError, match="needs the group of"):
        groups.validate_group_features(list_inputs(pair_format, rows, ReadOptions()), ["a b"])
