import hashlib
import itertools
from collections import Counter

import pytest

from seq2seq_jax import Splits, UserError
from seq2seq_jax.data.disk_sequence import DiskSequence
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.splits import hash_rows, hash_split, hold_out, hold_out_end

# 200 sources with three targets each.
EXAMPLES = [Example(f"s{index % 200}", f"t{index}") for index in range(600)]
USER_SPLIT = [Example("a", "b")]


def test_hold_out_takes_a_tenth_of_the_sources_for_each_split():
    splits = hold_out({"train": EXAMPLES}, seed=0)
    source_counts = {
        name: len({example.source for example in examples}) for name, examples in splits.items()
    }
    assert source_counts == {"train": 160, "dev": 20, "test": 20}
    assert Counter(itertools.chain(*splits.values())) == Counter(EXAMPLES)


def test_hold_out_depends_on_the_seed_and_not_on_the_order():
    test_examples = set(hold_out({"train": EXAMPLES}, seed=0)["test"])
    assert set(hold_out({"train": EXAMPLES[::-1]}, seed=0)["test"]) == test_examples
    assert set(hold_out({"train": EXAMPLES}, seed=1)["test"]) != test_examples


def test_hold_out_caps_dev_and_keeps_the_users_test():
    examples = [Example(str(index), "t") for index in range(30_000)]
    splits = hold_out({"train": examples, "test": USER_SPLIT}, seed=0)
    assert (len(splits["train"]), len(splits["dev"])) == (28_000, 2_000)
    assert splits["test"] == USER_SPLIT


def test_hold_out_does_nothing_if_there_is_a_dev_split():
    splits = hold_out({"train": EXAMPLES, "dev": USER_SPLIT}, seed=0)
    assert splits == {"train": EXAMPLES, "dev": USER_SPLIT}


def test_hold_out_rejects_too_few_sources():
    with pytest.raises(UserError, match="too few"):
        hold_out({"train": EXAMPLES[:2]}, seed=0)


def test_hold_out_keeps_all_features_of_a_text_in_one_split():
    examples = [Example(f"s{index % 20}", "t", features=f"f{index}") for index in range(100)]
    splits = hold_out({"train": examples}, seed=0)
    assert [len({example.text for example in split}) for split in splits.values()] == [16, 2, 2]


def test_hold_out_end_takes_the_last_lines():
    lines = [Example("", str(index)) for index in range(100)]
    splits = hold_out_end({"train": lines})
    assert splits == {"train": lines[:80], "dev": lines[80:90], "test": lines[90:]}
    splits = hold_out_end({"train": lines, "test": lines[:3]})
    assert splits == {"train": lines[:90], "dev": lines[90:], "test": lines[:3]}


def test_drawn_rejects_a_task_with_too_few_sources():
    with pytest.raises(UserError, match="too few"):
        Splits.drawn(lambda: "a", str.upper, train=1, dev=1, test=1)


def test_hash_rows_covers_only_the_serialized_source_and_target():
    # Saved runs store this hash, and refuse to resume if it changes.
    example = Example("é", "x", features="N", group="fre", is_alternative=True)
    assert hash_rows([example]) == hashlib.sha256(rb'["\u00e9\tN", "x"]').hexdigest()


def test_held_out_sources_are_those_with_the_lowest_hashes(small_chunks):
    sources = [str(number) for number in range(200)]
    train = DiskSequence(Example(source, "x") for source in sources * 2)
    splits = hold_out({"train": train}, seed=7, max_sources=3)

    ranked = sorted(sources, key=lambda source: hashlib.sha256(f"7:{source}".encode()).digest())
    for name, expected in [("dev", ranked[:3]), ("test", ranked[3:6]), ("train", ranked[6:])]:
        assert [example.text for example in splits[name]] == sorted(expected, key=int) * 2


def test_hash_split_is_the_hash_of_all_rows_as_json(small_chunks):
    examples = [Example("é", "x", features="N", columns=("1",))] * 30
    expected = hashlib.sha256(rb'["\u00e9\tN", "x", "1"]' * 30).hexdigest()
    assert hash_split(examples, get_key=str, with_columns=True) == expected
