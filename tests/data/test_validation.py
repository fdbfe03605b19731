import itertools

import pytest

from seq2seq_jax import UserError
from seq2seq_jax.data.example_hashes import ExampleHasher, mask_first_occurrences
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.validation import validate_token_unit

LABELED_EXAMPLES = [Example(f"text{index}", f"label{index // 5}") for index in range(10_000)]


def validate_targets(examples, unit):
    distinct_examples = itertools.compress(
        examples, mask_first_occurrences(ExampleHasher().hash_examples(examples).pairs)
    )
    targets = (example.target for example in distinct_examples)
    validate_token_unit(targets, Tokenizer(unit), "target")


@pytest.mark.parametrize("unit", ["whole", "word"])
def test_validate_token_unit_accepts_many_repeated_labels(unit):
    validate_targets(LABELED_EXAMPLES, unit)


@pytest.mark.parametrize(("unit", "message"), [("whole", "not labels"), ("word", "no spaces")])
def test_validate_token_unit_rejects_targets_that_repeat_only_in_duplicates(unit, message):
    swapped_examples = [Example(label, text) for text, label in LABELED_EXAMPLES]
    with pytest.raises(UserError, match=message):
        validate_targets(swapped_examples * 3, unit)
