"""Several corpora: their sampling, their held-out splits, and one model for several languages."""

import itertools
import json
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax import Corpus, UserError
from seq2seq_jax.data.batching import BatchConfig
from seq2seq_jax.data.file_digests import FileDigests
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.main import run_command
from seq2seq_jax.tasks.text.formats import PairFormat
from tests.support import TINY_SETTINGS, WORDS, build_dataset, build_set_flags, write_table

# A target's first letter tells its corpus.
LARGE_PAIRS = [(word, f"L{word}") for word in WORDS[:108]]
SMALL_PAIRS = [(word, f"S{word}") for word in WORDS[108:]]
CORPORA = [Corpus(SMALL_PAIRS, "small"), Corpus(LARGE_PAIRS, "large")]
RAW_SPLITS = {"train": CORPORA, "dev": [("cccca", "Lc")]}
SHARED_TRANSFORMER = {
    "model.encoder": "transformer",
    "model.decoder": "transformer",
    "model.share_embeddings": True,
}


def build_mixed_dataset(**settings):
    return build_dataset(RAW_SPLITS, settings=SHARED_TRANSFORMER | settings)


def iterate_steps(batches, start_step=0, **options):
    for group in batches.iterate_groups(start_step, **options):
        yield from map(group.get_batch, range(group.start, group.stop))


def count_texts(dataset, batches, epoch_count):
    """Counts each source and each target in the batches of whole epochs."""
    step_count = round(epoch_count * len(WORDS) / batches.get_examples_per_step(exact=True))
    vocabulary = np.array(["", "", "", " ", *dataset.tokenizers.target.vocabulary])
    counts = Counter()
    for batch in itertools.islice(iterate_steps(batches), step_count):
        for ids, mask in (batch.source, batch.target):
            counts.update("".join(vocabulary[ids[mask]]).split())
    return counts


@pytest.mark.parametrize("use_packing", [False, True])
@pytest.mark.parametrize(
    ("settings", "small_copies", "large_copies"),
    [
        # In 18 epochs of 120 pairs, the 12 small pairs get 3/4 of the draws, and the 108 large 1/4.
        ({"data.corpus_weights": "3,1"}, 135, 5),
        ({"data.corpus_weights": "3,1", "train.both_directions": 1}, 135, 5),
        # The square roots of the sizes are in the ratio 1 to 3.
        ({"data.corpus_temperature": 2}, 45, 15),
        ({}, 18, 18),
    ],
)
def test_batches_sample_each_pair_in_its_corpus_proportion(
    settings, small_copies, large_copies, use_packing
):
    dataset = build_mixed_dataset(**settings)
    config = BatchConfig(10, max_buckets=3, total_steps=10**6, use_packing=use_packing)
    counts = count_texts(dataset, dataset.make_batches(config), epoch_count=18)
    assert {counts[target] for _, target in SMALL_PAIRS} == {small_copies}
    assert {counts[target] for _, target in LARGE_PAIRS} == {large_copies}


@pytest.mark.parametrize("use_packing", [False, True])
def test_resumed_host_reads_its_rows_of_uninterrupted_batches(use_packing):
    config = BatchConfig(40, use_packing=use_packing)
    uninterrupted, resumed = (
        build_mixed_dataset(**{"data.corpus_temperature": 5}).make_batches(config) for _ in range(2)
    )
    expected_batches = itertools.islice(iterate_steps(uninterrupted), 7, 14)
    host_batches = iterate_steps(resumed, 7, shard_rows=lambda size: np.arange(1, size, 2))
    for expected, actual in zip(expected_batches, host_batches, strict=False):
        np.testing.assert_equal(actual, jax.tree.map(lambda array: array[1::2], expected))


def test_summary_logs_size_and_sampled_fraction(capsys):
    dataset = build_mixed_dataset(**{"data.corpus_weights": "3,1"})
    dataset.log_summary()
    rows = [line.split() for line in capsys.readouterr().err.splitlines()]
    assert ["small", "12", "75.0%", "7.50"] in rows
    assert ["large", "108", "25.0%", "0.28"] in rows


def test_weights_apply_to_groups_in_sorted_order():
    write_table("b.tsv", SMALL_PAIRS)
    write_table("a.tsv", LARGE_PAIRS)
    dataset = build_dataset(
        RAW_SPLITS | {"train": "{}.tsv", "dev": [Corpus([("cccca", "Lc")], "a")]},
        joint=True,
        settings=SHARED_TRANSFORMER | {"data.corpus_weights": "1,3"},
    )
    counts = count_texts(dataset, dataset.make_batches(BatchConfig(10)), epoch_count=2)
    assert {counts[target] for _, target in SMALL_PAIRS} == {15}


def test_group_pattern_reads_shards_with_group_in_column_name():
    for language, shard in itertools.product(("de", "fr"), range(2)):
        Path(language).mkdir(exist_ok=True)
        row = {"en": f"en{shard}", language: f"{language}{shard}"}
        Path(language, f"train-{shard}.jsonl").write_text(json.dumps(row) + "\n")
    examples = PairFormat().read_pairs("{}/train-*.jsonl", ReadOptions("source:en,target:{}"))
    assert [(example.group, example.target) for example in examples] == [
        ("de", "de0"),
        ("de", "de1"),
        ("fr", "fr0"),
        ("fr", "fr1"),
    ]


def test_cached_splits_depend_on_corpus_names_and_columns():
    write_table("a.tsv", SMALL_PAIRS)
    corpora = [Corpus("a.tsv"), Corpus("a.tsv", "b"), Corpus("a.tsv", "b", "source:2,target:1")]
    keys = [repr(FileDigests.compute({"train": [corpus]}).content) for corpus in corpora]
    assert len(set(keys)) == 3
    assert FileDigests.compute({"train": [*corpora, Corpus(SMALL_PAIRS)]}) is None


def test_each_corpus_is_held_out_and_shared_sources_stay_out_of_train():
    numbers = [(str(number), "x") for number in range(30_000)]
    corpora = [Corpus(numbers, "large"), Corpus([*numbers[:20], *SMALL_PAIRS[:10]], "small")]
    splits = build_dataset({"train": corpora}).splits
    sources = {name: {example.source for example in split} for name, split in splits.items()}
    assert sum(map(len, sources.values())) == 30_010
    for name in ("dev", "test"):
        counts = Counter(example.group for example in splits[name])
        assert counts["large"] >= 990
        assert counts["small"] >= 3


def test_temperature_gives_small_corpus_more_subwords():
    def make_corpus(letters, count):
        words = map("".join, itertools.permutations(letters, 4))
        return Corpus([(word, word) for word in itertools.islice(words, count)])

    def count_small_pieces(settings):
        raw_splits = RAW_SPLITS | {"train": [make_corpus("abcdef", 360), make_corpus("wxyz", 4)]}
        settings |= {"data.source_tokens": "subword", "data.source_vocabulary": 30}
        vocabulary = build_dataset(raw_splits, settings=settings).tokenizers.source.vocabulary
        return sum(len(piece) > 1 and "w" in piece for piece in vocabulary)

    assert count_small_pieces({}) == 0 < count_small_pieces({"data.corpus_temperature": 100})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": {"data.corpus_weights": "1,2,3"}}, "3 values, .* 2 corpora: small, large"),
        ({"settings": {"data.corpus_weights": "1,0"}}, "data.corpus_weights"),
        ({"train": LARGE_PAIRS, "settings": {"data.corpus_temperature": 5}}, "several corpora"),
        (
            {"train": CORPORA, "settings": {"data.corpus_temperature": 5, "data.max_length": 3}},
            "the corpus small has no trainable pair",
        ),
        ({"train": [*CORPORA, Corpus([], "none")]}, "the corpus none is empty"),
        ({"train": [*CORPORA, ("a", "b")]}, "only Corpus objects"),
        ({"train": [Corpus(SMALL_PAIRS, columns="source:text")]}, "a list has no columns"),
        ({"train": [Corpus(SMALL_PAIRS), Corpus(LARGE_PAIRS)], "joint": True}, "requires a name"),
        ({"dev": [Corpus(SMALL_PAIRS, "other")], "joint": True}, "corpus of --dev"),
        ({"experiment": "lm"}, "several corpora require data.form=pairs"),
    ],
)
def test_invalid_mixture_is_rejected_before_writing(arguments, message):
    with pytest.raises(UserError, match=message):
        seq2seq_jax.train(**RAW_SPLITS | arguments, workdir="run")
    assert not Path("run").exists()


@pytest.mark.slow
def test_multilingual_model_translates_plain_lines_into_selected_language(capsys):
    rows = [{"en": word, "de": "de", "fr": "fr"} for word in WORDS]
    Path("all.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("input.txt").write_text("ab\n\nca\n")
    columns = "--columns=source:{source},target:{target}"
    corpus_flags = ["--train=en-de=all.jsonl", "--train=en-fr=all.jsonl", columns, "--joint"]
    settings = TINY_SETTINGS | {"data.corpus_temperature": 5, "model.decoder": "attention"}
    assert run_command([*corpus_flags, "--workdir=run", *build_set_flags(settings)]) == 0
    expected_groups = {"en-de": 100, "en-fr": 100}

    def read_group_accuracies():
        by_group = json.loads(capsys.readouterr().out)["by_group"]
        return {name: metrics["exact_match"] for name, metrics in by_group.items()}

    assert read_group_accuracies() == expected_groups
    test_flags = ["--test=en-de=all.jsonl", "--test=en-fr=all.jsonl", columns]
    assert run_command(["evaluate", "--workdir=run", *test_flags]) == 0
    assert read_group_accuracies() == expected_groups

    predict = ["predict", "--workdir=run", "--input=input.txt"]
    assert run_command([*predict, "--language=en-fr"]) == 0
    assert capsys.readouterr().out == "fr\n\nfr\n"
    run = seq2seq_jax.load("run")
    assert run.predict(["ab"], language="en-de") == ["de"]
    assert run.evaluate([("ab", "de")], language="en-fr")["exact_match"] == 0
    with pytest.raises(UserError, match="one of en-de, en-fr"):
        run.predict(["ab"], language="es")
    with pytest.raises(UserError, match="--language"):
        run.predict(["ab"])
    assert run_command(predict) != 0
    assert "--language" in capsys.readouterr().err


def test_language_requires_joint_run(trained_run):
    with pytest.raises(UserError, match="requires a run trained with --joint"):
        trained_run.predict(["ab"], language="de")
