import dataclasses

import pytest

from seq2seq_jax import read_pairs
from seq2seq_jax.data.examples import Example, clean_pairs, collect_references, group_references
from tests.data.support import write_file


@pytest.mark.parametrize(
    ("source", "text", "features"),
    [("go", "go", None), ("go\tV;PST", "go", "V;PST"), ("go\t", "go", ""), ("", "", None)],
)
def test_from_source_separates_features_and_round_trips(source, text, features):
    example = Example.from_source(source, "went")
    assert (example.text, example.features) == (text, features)
    assert tuple(example) == example.to_pair() == (source, "went")


def test_equality_ignores_group_and_is_alternative():
    assert len({Example("a", "b"), Example("a", "b", group="fre", is_alternative=True)}) == 1
    assert Example("a", "b") != Example("a", "b", features="")


def test_json_source_list_is_joined_and_target_list_is_one_reference_set():
    content = (
        '{"source": ["A.", "B."], "target": ["x", "y"]}\n'
        '{"source": "C.", "target": "z"}\n'
        '{"source": "A. B.", "target": "w"}'
    )
    examples = clean_pairs(read_pairs(write_file("a.jsonl", content)))
    by_row = group_references(examples, merge_alternatives=False)
    assert by_row == [("A. B.", ["x", "y"]), ("C.", ["z"]), ("A. B.", ["w"])]
    by_source = group_references(examples, merge_alternatives=True)
    assert by_source == [("A. B.", ["x", "y", "w"]), ("C.", ["z"])]


def test_groups_and_alternatives_survive_user_code_that_rebuilds_the_pairs():
    content = (
        '{"source": "A", "target": ["x", "y"], "in_group": "fre"}\n'
        '{"source": "A", "target": "z", "in_group": "ger"}'
    )
    pairs = read_pairs(write_file("a.jsonl", content))
    examples = clean_pairs([(source.lower(), target) for source, target in pairs])
    reference_sets = collect_references(examples, merge_alternatives=True)
    assert reference_sets == [("a", ["x", "y"], "fre"), ("a", ["z"], "ger")]


def test_clean_pairs_keeps_every_field_of_an_example():
    example = Example("go", "went", features="V", group="eng")
    (cleaned,) = clean_pairs([example], has_features=True)
    assert dataclasses.asdict(cleaned) == dataclasses.asdict(example)
    assert type(cleaned.target) is str


def test_pair_exposes_text_features_and_group():
    pair = Example("go", "went", features="V;PST", group="eng").to_pair()
    assert pair == ("go\tV;PST", "went")
    assert (pair.text, pair.features, pair.group) == ("go", "V;PST", "eng")
