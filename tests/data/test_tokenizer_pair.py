import numpy as np

from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.tokenizer_pair import TokenizerPair
from seq2seq_jax.marks import END, UNKNOWN
from tests.data.support import fit_tokenizer


def test_copied_word_keeps_its_case_with_a_lowercased_source():
    tokenizers = TokenizerPair(
        source=fit_tokenizer(["a"], unit="word", lowercase=True),
        target=fit_tokenizer(["a"], unit="word"),
        use_copy=True,
    )
    ids = tokenizers.encode_targets(tokenizers.tokenize([Example("A Zork", "Zork")])).steps.tolist()
    assert ids == [len(tokenizers.target) + 1, END]
    assert tokenizers.decode_tokens(Example("A Zork", ""), ids, "?") == ["Zork"]


def test_unknown_token_is_copied_from_its_first_source_position():
    tokenizer = fit_tokenizer(["a b"], unit="word")
    tokenizers = TokenizerPair(tokenizer, tokenizer, use_copy=True)
    examples = tokenizers.tokenize([Example("a X b X Y", "Y b X Z <F>", features="F")])
    copy_ids = tokenizers.encode_sources(examples).steps[:, 1].tolist()
    assert copy_ids == [4, 7, 5, 7, 10, UNKNOWN, END]
    target_ids = tokenizers.encode_targets(examples).steps.tolist()
    assert target_ids == [10, 5, 7, UNKNOWN, UNKNOWN, END]
    query = Example("a X b X Y", "", features="F")
    assert tokenizers.decode_tokens(query, target_ids, "?") == ["Y", "b", "X", "?", "?"]


def test_unknown_output_is_replaced_by_the_most_attended_token_other_than_eos():
    tokenizer = fit_tokenizer(["a"], unit="word")
    attention = np.array([[0.1, 0.2, 0.7], [1, 0, 0], [0.9, 0, 0.1]])
    tokens = TokenizerPair(tokenizer, tokenizer).decode_tokens(
        Example("X Y", ""), [UNKNOWN, 4, UNKNOWN], "?", attention
    )
    assert tokens == ["Y", "a", "X"]
