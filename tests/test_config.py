import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seq2seq_jax import ModelSettings, Settings, TrainSettings, UserError
from seq2seq_jax.config import (
    describe_settings,
    flatten_settings,
    format_setting,
    override_settings,
)
from seq2seq_jax.setting_keywords import SETTING_KEYWORDS


@pytest.mark.parametrize(
    ("path", "raw_value", "expected"),
    [
        ("train.steps", "500", 500),
        ("train.steps", "10_000", 10_000),
        ("train.steps", "1e3", 1_000),
        ("train.steps", np.int64(5), 5),
        ("train.steps", "auto", None),
        ("train.learning_rate", "1e-3", 0.001),
        ("model.dropout", ".5", 0.5),
        ("model.residual", "True", True),
        ("model.bridge", "false", False),
        ("model.deep_output", "64,32", (64, 32)),
        ("model.deep_output", "[64]", (64,)),
        ("model.deep_output", "", ()),
        ("train.metrics", "word_error_rate", ("word_error_rate",)),
        ("data.padding", "0", "0"),
    ],
)
def test_override_parses_value_and_changes_only_that_path(path, raw_value, expected):
    assert flatten_settings(override_settings(Settings(), {path: raw_value})) == flatten_settings(
        Settings()
    ) | {path: expected}


@pytest.mark.parametrize(
    ("path", "raw_value", "expected_message"),
    [
        ("train.step", "5", "did you mean 'train.steps'"),
        ("dropout", "0.1", "did you mean 'model.dropout'"),
        ("train.steps", "many", "'many' for train.steps"),
        ("train.steps", "1.5", "train.steps"),
        ("train.steps", "0", ">= 1"),
        ("model.hidden", "auto", "model.hidden"),
        ("model.dropout", "1", "< 1"),
        ("model.residual", "maybe", "bool"),
        ("train.learning_rate", "inf", "finite"),
        ("train.learning_rate", "nan", "train.learning_rate"),
        ("forcing.schedule", "lineer", "did you mean 'linear'"),
    ],
)
def test_override_names_invalid_setting(path, raw_value, expected_message):
    with pytest.raises(UserError, match=expected_message):
        override_settings(Settings(), {path: raw_value})


def test_format_setting_round_trips_through_override():
    settings = Settings(model=ModelSettings(deep_output=(3, 4), dropout=0.25))
    assert (
        override_settings(
            Settings(),
            {path: format_setting(value) for path, value in flatten_settings(settings).items()},
        )
        == settings
    )


def test_override_validates_base_settings():
    with pytest.raises(UserError, match=r"train\.batch_size"):
        override_settings(Settings(train=TrainSettings(batch_size=-1)), {})


VALUE_TEXTS = st.one_of(st.text(max_size=8), st.integers().map(str), st.floats().map(repr))


@pytest.mark.parametrize("group", ["seed", "data", "model", "train", "forcing", "decode", "risk"])
@given(data=st.data(), value_text=VALUE_TEXTS)
def test_override_rejects_or_round_trips_arbitrary_text(group, data, value_text):
    defaults = flatten_settings(Settings())
    path = data.draw(st.sampled_from([path for path in defaults if path.startswith(group)]))
    try:
        overridden = override_settings(Settings(), {path: value_text})
    except UserError as error:
        assert path in str(error) and "\n" not in str(error)
        return
    value = flatten_settings(overridden)[path]
    assert flatten_settings(overridden) == defaults | {path: value}
    assert override_settings(Settings(), {path: format_setting(value)}) == overridden
    if type(value) in (int, float):
        assert value == float(value_text.replace("_", ""))


@pytest.mark.parametrize(
    ("typed_path", "expected_path"),
    [
        ("model.lora_rank", "model.adapters"),
        ("train.ema_decay", "train.average"),
        ("train.lr", "train.learning_rate"),
        ("train.teacher_forcing", "forcing.ratio"),
        ("train.scheduled_sampling", "forcing.schedule"),
        ("model.num_heads", "model.heads"),
        ("model.d_model", "model.hidden"),
        ("train.max_grad_norm", "train.clip"),
        ("train.gradient_accumulation_steps", "train.accumulate"),
        ("train.bf16", "train.precision"),
        ("train.early_stopping", "train.patience"),
        ("decode.early_stopping", "decode.early_stop"),
        ("decode.num_beams", "decode.beam"),
        ("data.tgt_vocab_size", "data.target_vocabulary"),
        ("train.batchsize", "train.batch_size"),
    ],
)
def test_override_suggests_setting_by_description(typed_path, expected_path):
    with pytest.raises(UserError, match=f"did you mean '{expected_path}'"):
        override_settings(Settings(), {typed_path: 1})


def test_override_suggests_nothing_for_unrelated_name():
    with pytest.raises(UserError, match=r"'train\.num_workers'; `list"):
        override_settings(Settings(), {"train.num_workers": 1})


def test_every_setting_has_keywords():
    assert list(SETTING_KEYWORDS) == list(flatten_settings(Settings()))


def test_describe_settings_describes_every_setting():
    descriptions = describe_settings(Settings())
    assert list(descriptions) == list(flatten_settings(Settings()))
    assert all(description.endswith(".") for description in descriptions.values())
    assert descriptions["model.adapters"].startswith("The LoRA rank.")


def test_describe_settings_reads_docstring_of_custom_settings():
    @dataclasses.dataclass
    class CustomSettings:
        """Settings of a VAE.

        Attributes:
            beta: The weight
                of the KL term.
        """

        beta: float = 0.1
        undocumented: int = 1

    descriptions = describe_settings(Settings(own=CustomSettings()))
    assert descriptions["own.beta"] == "The weight of the KL term."
    assert descriptions["own.undocumented"] == ""
