"""An export's tokenizer, which is loaded from JSON, agrees with the library's batch encoding."""

import msgspec
import numpy as np
import pytest

from seq2seq_jax import marks
from seq2seq_jax.data import tokenizer_runtime
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.tokenizer import train_sentencepiece
from seq2seq_jax.data.tokenizer_pair import TokenizerPair
from seq2seq_jax.data.tokenizer_runtime import BaseTokenizer, TextCodec
from tests.data.support import fit_tokenizer

TRAINING_TEXTS = ["the Cat sat\tN", "été 100"]
EXAMPLES = [
    Example("the Zork sat", "Zork sat", features="N;PL"),
    Example("Été 100", "the cat"),
    Example("", ""),
]
TOKENIZER_FIELDS = {
    "decomposed": {"decompose": True, "decompose_case": True},
    "backwards": {"backwards": True, "padding": "0"},
    "words": {"unit": "word", "lowercase": True, "prefix": "say:", "cut": 3},
    "subwords": {"unit": "subword", "pieces": train_sentencepiece(["the cat sat"], 20)},
}


@pytest.mark.parametrize("name", ["PAD", "UNKNOWN", "START", "END", "NUM_SPECIAL_TOKENS"])
def test_special_token_ids_match_the_library(name):
    assert getattr(tokenizer_runtime, name) == getattr(marks, name)


@pytest.mark.parametrize("use_copy", [False, True])
@pytest.mark.parametrize("name", TOKENIZER_FIELDS)
def test_text_codec_from_json_matches_batch_encoding(name, use_copy):
    tokenizer = fit_tokenizer(TRAINING_TEXTS, **TOKENIZER_FIELDS[name])
    tokenizers = TokenizerPair(tokenizer, tokenizer, use_copy)
    loaded_tokenizer = BaseTokenizer.from_dict(msgspec.to_builtins(tokenizer))
    codec = TextCodec(loaded_tokenizer, loaded_tokenizer, use_copy)
    for example in EXAMPLES:
        tokenized = tokenizers.tokenize([example])
        expected_source = tokenizers.encode_sources(tokenized).steps
        expected_target = tokenizers.encode_targets(tokenized).steps
        np.testing.assert_array_equal(codec.encode_source(example.source), expected_source)
        np.testing.assert_array_equal(codec.encode_target(*example), expected_target)
