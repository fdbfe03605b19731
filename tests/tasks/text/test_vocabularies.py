"""The handling of case when tokenizers are fitted."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seq2seq_jax.data.tokenizer import Tokenizer
from tests.support import PAIRS, build_dataset


def test_sources_are_lowercased_if_train_has_no_uppercase(trained_run):
    assert trained_run.score(["Abc"], ["cba"]) == trained_run.score(["abc"], ["cba"])
    uppercase_pairs = [(source.upper(), target) for source, target in PAIRS]
    assert trained_run.evaluate(uppercase_pairs)["overlap"]["seen"] > 90


@pytest.mark.parametrize("is_finetuning", [False, True])
def test_vocabulary_keeps_uppercase_if_train_has_any(trained_run, is_finetuning):
    train = [(source.title(), target) for source, target in PAIRS]
    init_from = trained_run.directory.path if is_finetuning else None
    assert "A" in build_dataset({"train": train}, init_from).tokenizers.source.vocabulary


@given(text=st.text("aAéÉßẞİıǅΣς한 1"), backwards=st.booleans())
def test_case_decomposition_and_reversal_are_lossless(text, backwards):
    tokenizer = Tokenizer(decompose=True, decompose_case=True, backwards=backwards)
    tokens = tokenizer.tokenize(text)
    assert tokenizer.detokenize(tokens) == text
    graphemes, _ = tokenizer.merge_graphemes(tokenizer.reverse_if_backwards(tokens))
    assert graphemes == list(text)
