"""The Python arguments of `train` accept the syntax of the corresponding flags."""

import pytest

from seq2seq_jax import Settings, UserError
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.training.spec import TrainSpec


def test_tokens_and_columns_accept_key_value_strings():
    spec = TrainSpec.from_arguments("g2p", tokens="source:word, target:char", columns="features:3")
    data = spec.settings.data
    assert (data.source_tokens, data.target_tokens, data.features) == ("word", "char", True)


@pytest.mark.parametrize("settings", ["train.steps=7", ["train.steps=7"]])
def test_settings_accept_assignment_strings(settings):
    assert TrainSpec.from_arguments("g2p", settings=settings).settings.train.steps == 7


def test_repeated_column_role_becomes_a_list():
    columns = ReadOptions("target:a,target:b,time:1").columns
    assert columns == {"target": ["a", "b"], "time": "1"}


@pytest.mark.parametrize(
    "arguments", [{"tokens": "word"}, {"columns": ["a", "b"]}, {"settings": Settings()}]
)
def test_argument_without_keys_is_rejected(arguments):
    with pytest.raises(UserError, match=r"takes .*KEY.VALUE"):
        TrainSpec.from_arguments("g2p", **arguments)
