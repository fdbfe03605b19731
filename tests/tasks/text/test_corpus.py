"""What counts as one example, and what is held out from train."""

import json
from pathlib import Path

import pytest

import seq2seq_jax
from seq2seq_jax import UserError
from tests.support import WORDS, build_dataset, write_table
from tests.training.support import train_tiny_run


def test_rows_with_same_source_are_merged_only_with_alternatives(trained_run, copied_run):
    (prediction,) = trained_run.predict(["ab"])
    rows = [("ab", "cccc")] * 9 + [("ab", prediction)]

    by_row = trained_run.evaluate(rows)
    assert by_row["counted_by"] == "row"
    assert by_row["count"] == 10
    assert by_row["exact_match"] == 10

    merging_run = train_tiny_run({"data.alternatives": True})
    assert merging_run.results["counted_by"] == "source"
    by_source = merging_run.evaluate(rows)
    assert by_source["count"] == 1
    assert by_source["exact_match"] == 100

    with pytest.raises(UserError, match="one counts rows with the same source as one example"):
        seq2seq_jax.compare([trained_run.directory.path, "run"], test=write_table("test.tsv", rows))


def test_list_of_targets_counts_as_one_row(trained_run):
    (prediction,) = trained_run.predict(["ab"])
    rows = [{"source": "ab", "target": ["cccc", prediction]}, {"source": "ab", "target": "cccc"}]
    Path("test.jsonl").write_text("\n".join(map(json.dumps, rows)))

    file_results, _ = trained_run.evaluate_file("test.jsonl")
    pair_results = trained_run.evaluate(seq2seq_jax.read_pairs("test.jsonl"))
    for results in (file_results, pair_results):
        assert results["count"] == 2
        assert results["exact_match"] == 50


@pytest.mark.parametrize("fold_count", [0, 3])
@pytest.mark.parametrize(
    ("settings", "make_variant"),
    [
        pytest.param({"data.lowercase": True}, str.upper, id="case"),
        pytest.param({"data.padding": "0"}, lambda source: source + "00", id="padding"),
        pytest.param(
            {"data.source_tokens": "word"}, lambda source: source.replace(" ", "  "), id="spaces"
        ),
    ],
)
def test_splits_are_disjoint_after_tokenization(settings, make_variant, fold_count):
    sources = [f"{word} x" for word in WORDS]
    pairs = [(variant, "y") for source in sources for variant in (source, make_variant(source))]
    dataset = build_dataset({"train": pairs}, settings=settings | {"data.folds": fold_count})

    def tokenize_sources(split_name):
        tokenize = dataset.tokenizers.source.tokenize
        return {tuple(tokenize(example.source)) for example in dataset.splits[split_name]}

    train, dev, test = map(tokenize_sources, ("train", "dev", "test"))
    assert len(train | dev | test) == len(WORDS)
    assert len(train) + len(dev) + len(test) == len(WORDS)
