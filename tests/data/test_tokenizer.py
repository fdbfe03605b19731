import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.tokenizer import Tokenizer, list_pieces, train_sentencepiece
from seq2seq_jax.data.tokenizer_pair import TokenizedTexts, TokenizerPair
from seq2seq_jax.data.tokenizer_runtime import normalize_text
from seq2seq_jax.marks import END, NUM_SPECIAL_TOKENS, START, UNKNOWN
from tests.data.support import fit_tokenizer
from tests.support import build_dataset

# Words that other toolkits treat as special tokens, missing values, comments or whitespace.
RESERVED_WORDS = ["<pad>", "</s>", "<unk>", "null", "nan", "007", "#x", "a\xa0b", "\xa0", "<0x41>"]
RESERVED_TEXT = " ".join(RESERVED_WORDS)
SUBWORD_MODEL = train_sentencepiece(
    ["the cat sat on the mat", "他们，很高兴！", RESERVED_TEXT] * 5, vocabulary_size=60
)


def encode_text(tokenizer, text):
    return TokenizedTexts.from_texts(tokenizer, [text]).encode(tokenizer).steps.tolist()


TEXT_FRAGMENTS = [
    " ",
    "  ",
    "\t",
    "\u2581",
    "\r",
    ">>",
    "<<",
    "the",
    "Cat",
    "ΑΣ",
    "很",
    *RESERVED_WORDS,
]
CHUNK_TEXTS = st.lists(st.sampled_from(TEXT_FRAGMENTS) | st.text(max_size=3), max_size=8).map(
    "".join
)
# The trainer would learn pieces of several spaces from these, if it could.
SPACED_MODEL = train_sentencepiece(["the   cat  ", "  >><< the cat"] * 20, vocabulary_size=60)


@pytest.mark.parametrize(
    "fields", [{}, {"lowercase": True, "prefix": "To German:"}, {"cut": 3, "backwards": True}]
)
@given(st.sampled_from([SUBWORD_MODEL, SPACED_MODEL]), st.lists(CHUNK_TEXTS, min_size=1))
@example(SPACED_MODEL, ["", " ", "\tA", "the   cat  ", ">><<the", "the >><<the\tA;B", "a\u2581b"])
def test_chunk_has_the_ids_of_each_text_alone(fields, model, texts):
    tokenizer = fit_tokenizer([], unit="subword", pieces=model, **fields)
    tokenizer = tokenizer.extend_vocabulary(["<A>", "<B>"])
    chunk = TokenizedTexts.from_chunk(tokenizer, texts)

    rows = [[*tokenizer.numbered(tokenizer.tokenize(text)), END] for text in texts]
    ids = chunk.encode(tokenizer)
    assert ids.steps.tolist() == [token_id for row in rows for token_id in row]
    assert ids.lengths.tolist() == list(map(len, rows))
    assert list(chunk.iterate_tokens()) == list(map(tokenizer.tokenize_text, texts))


def round_trip(tokenizer, text):
    """Converts `text` to ids and back, which loses any token outside the vocabulary."""
    tokenizers = TokenizerPair(tokenizer, tokenizer)
    tokens = tokenizers.decode_tokens(Example("", ""), encode_text(tokenizer, text), "?")
    return tokenizer.detokenize(tokens)


def save_and_load(tokenizer):
    return msgspec.convert(msgspec.json.decode(msgspec.json.encode(tokenizer)), Tokenizer)


def test_reserved_looking_words_are_ordinary_tokens_after_saving():
    tokenizer = save_and_load(fit_tokenizer([RESERVED_TEXT], unit="word"))
    word_ids = range(NUM_SPECIAL_TOKENS, NUM_SPECIAL_TOKENS + len(RESERVED_WORDS))
    assert sorted(encode_text(tokenizer, RESERVED_TEXT)) == [END, *word_ids]
    assert round_trip(tokenizer, RESERVED_TEXT) == RESERVED_TEXT


@pytest.mark.parametrize("decompose", [False, True])
@given(text=st.text().map(normalize_text))
def test_characters_round_trip(decompose, text):
    assert round_trip(fit_tokenizer([text], decompose=decompose), text) == text


@given(text=st.text().map(normalize_text))
@example(text=RESERVED_TEXT)
@example(text="他们，很高兴！ ﬁ  ½ the▁cat ▁")
def test_subwords_round_trip_unseen_text(text):
    tokenizer = save_and_load(fit_tokenizer([], unit="subword", pieces=SUBWORD_MODEL))
    assert round_trip(tokenizer, text) == text


def test_subwords_merge_frequent_words_and_symbols_stay_words():
    tokenizer = fit_tokenizer([], unit="subword", pieces=SUBWORD_MODEL)
    assert tokenizer.tokenize("the") == ["▁the"]
    assert tokenizer.split_symbols("the dog") == ["the", "dog"]


def test_byte_tokens_never_decode_to_a_line_break():
    tokenizer = fit_tokenizer([], unit="subword", pieces=SUBWORD_MODEL)
    assert tokenizer.detokenize(["▁the", "<0x0A>", "a", "<0x09>", "t"]) == "the a t"


@pytest.mark.parametrize(
    "text",
    ["", "a" * 100_000, "".join(map(chr, range(0x4E00, 0x5000)))],
    ids=["blank", "long", "many characters"],
)
def test_train_sentencepiece_is_deterministic_on_degenerate_text(text):
    model = train_sentencepiece([text], vocabulary_size=10)
    assert train_sentencepiece([text], vocabulary_size=10) == model
    assert len(list_pieces(model)) > 256 + len(set(text))


def test_default_subword_count_leaves_room_beside_a_large_alphabet():
    texts = [chr(0x4E00 + offset) for offset in range(2_000)] + ["the cat sat"] * 50
    tokenizer = Tokenizer("subword", pieces=train_sentencepiece(texts, vocabulary_size=None))
    assert tokenizer.tokenize("the cat") == ["▁the", "▁cat"]


def test_decomposition_affects_tokens_but_not_symbols_or_outputs():
    tokenizer = fit_tokenizer(["é한"], decompose=True)
    tokens = tokenizer.tokenize(normalize_text("e\u0301한"))
    assert tokens == ["e", "\u0301", "\u1112", "\u1161", "\u11ab"]
    assert tokenizer.split_symbols("é한") == ["é", "한"]
    assert round_trip(tokenizer, "하") == "하"  # An unseen syllable of known jamo.


def test_token_outside_the_vocabulary_is_unknown():
    tokenizer = fit_tokenizer(["a"], unit="word")
    assert encode_text(tokenizer, "b  a") == [UNKNOWN, NUM_SPECIAL_TOKENS, END]


@pytest.mark.parametrize(
    ("size", "min_count", "expected"),
    [(None, 1, "cabd"), (2, 1, "ca"), (None, 2, "cab"), (3, 3, "c")],
)
def test_select_vocabulary_limits_size_and_count(size, min_count, expected):
    counts = TokenizedTexts.from_texts(Tokenizer(), ["dbbc", "ccaa"]).count_tokens()
    assert Tokenizer().select_vocabulary(counts, size, min_count) == list(expected)


def test_trailing_padding_is_not_tokenized():
    tokenizer = fit_tokenizer(["2400"], padding="0")
    assert tokenizer.vocabulary == ("2", "4")
    assert encode_text(tokenizer, "2400") == encode_text(tokenizer, "24")
    assert tokenizer.get_trailing_padding("2400") == "00"


def test_each_feature_is_one_token_and_keeps_its_case():
    assert Tokenizer(lowercase=True).tokenize("No\tN;PL | 3") == ["n", "o", "<N>", "<PL>", "<3>"]


def test_vocabulary_limits_do_not_drop_features():
    pairs = [("aab", "a", "X"), ("aab", "a", "Y")]
    settings = {"data.features": True, "data.source_vocabulary": 1, "data.source_min_count": 2}
    dataset = build_dataset({"train": pairs, "dev": pairs}, settings=settings)
    assert dataset.tokenizers.source.vocabulary == ("<X>", "<Y>", "a")


def test_running_text_keeps_tabs_and_tokenizes_line_breaks():
    tokenizer = fit_tokenizer(["\ta b "], end="line")
    assert encode_text(tokenizer, "\ta\n\nb") == [4, 6, START, START, 7, START]
    assert round_trip(tokenizer, "\ta \n\nb") == "\ta \n\nb\n"
    word_tokenizer = fit_tokenizer(["a b"], unit="word", end="line")
    assert round_trip(word_tokenizer, "a  b\nb") == "a b\nb\n"
