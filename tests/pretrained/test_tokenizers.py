"""Imported tokenizers on text that their pipelines would change."""

import ast
import sys
from pathlib import Path

import pytest

from seq2seq_jax.data import tokenizer_runtime
from seq2seq_jax.data.examples import Example
from seq2seq_jax.tasks.text import vocabularies

# The tiny SentencePiece models normalize A to a, as real ones normalize ² to 2.
TARGETS = [
    "A cAt",
    "10² m³",
    "你好，朋友！",
    "so , the  cat\xa0?",
    "a ▁dog",
    "<s> a <mask> <0x41>",
    ">>fra<<the dog",
]


@pytest.mark.parametrize("name", ["t5", "mt5", "byt5", "bart", "marian", "whisper"])
def test_finetuning_tokenizer_reproduces_targets(imported, name):
    run = imported(name)
    pairs = [Example("a", target) for target in TARGETS]
    target = vocabularies.inherit_tokenizers(run.tokenizers, pairs, run.settings).target
    target = target.extend_vocabulary(token for text in TARGETS for token in target.tokenize(text))
    assert [target.detokenize(target.tokenize(text)) for text in TARGETS] == TARGETS
    assert target.tokenize("the cat sat") == run.target.tokenize("the cat sat")


def test_literal_byte_token_is_ordinary_text(imported):
    tokenizer = imported("t5").source
    assert tokenizer.detokenize(tokenizer.tokenize("a <0xFF> <0x41>")) == "a <0xFF> <0x41>"


def test_consecutive_unknown_characters_are_one_token(imported):
    assert imported("t5").source.tokenize("a{€")[-1] == "{€"  # Transformers has one <unk> too.


def test_empty_token_does_not_start_a_target(imported):
    # The real Whisper's vocabulary has such a token.
    tokenizer = imported("whisper").target
    assert tokenizer.extend_vocabulary([""]).tokenize("a cat") == tokenizer.tokenize("a cat")


def test_byt5_drops_only_invalid_bytes(imported):
    tokenizer = imported("byt5").target
    assert tokenizer.detokenize(tokenizer.tokenize("café")[:-1]) == "caf"


def test_runtime_imports_only_what_an_export_has():
    modules = set()
    for node in ast.walk(ast.parse(Path(tokenizer_runtime.__file__).read_text())):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module.partition(".")[0])
    assert modules - sys.stdlib_module_names == {"sentencepiece", "tokenizers"}
