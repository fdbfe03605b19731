"""How the settings select the file format."""

import pytest

from seq2seq_jax import Settings
from seq2seq_jax.config import override_settings
from seq2seq_jax.tasks.text.modality import Modality


@pytest.mark.parametrize(
    ("overrides", "expected_kind"),
    [
        ({"model.decoder": "tagger"}, "tags"),
        ({"model.decoder": "custom_tagger", "train.metrics": "span_f1"}, "tags"),
        ({"model.decoder": "attention"}, "sentences"),
    ],
)
def test_tag_format_follows_decoder_or_metric(overrides, expected_kind):
    word_tokens = {"data.source_tokens": "word", "data.target_tokens": "word"}
    settings = override_settings(Settings(), word_tokens | overrides)
    assert Modality.from_settings(settings).format.kind == expected_kind
