"""The library's tokenizer, and how its vocabulary and subword model are built.

The conversion between text and ids is in `tokenizer_runtime`, which exports share.
"""

import dataclasses
import io
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

import regex

from seq2seq_jax.data.generation_rules import GenerationRules
from seq2seq_jax.data.segmentation import split_words_or_characters
from seq2seq_jax.data.tokenizer_runtime import (
    CAPITAL_TOKEN,
    BaseTokenizer,
    PipelineOptions,
    SubwordTokenizer,
    is_json_model,
    load_sentencepiece,
)
from seq2seq_jax.errors import build_choice_error, require, require_extra
from seq2seq_jax.input_limits import MAX_TOKENS
from seq2seq_jax.marks import END

MAX_SUBWORD_TRAINING_TEXTS = 1_000_000
# SentencePiece's trainer aborts the process on a very long word.
_MAX_SUBWORD_TRAINING_LENGTH = 4_000
_MAX_DEFAULT_SUBWORD_COUNT = 32_000
_BYTE_TOKEN_COUNT = 256
_MAX_BYTES_PER_CHARACTER = 4


@dataclasses.dataclass(frozen=True)
class PretrainedOptions(PipelineOptions):
    """What a pretrained model requires of its source or target tokens.

    Attributes:
        prompt: The decoder's inputs before the target. Each step lists the tokens allowed there.
        banned: Tokens that are never generated, unless fine-tuning data contains them.
        limit: The maximum number of tokens that the model has positions for.
        generation: The checkpoint's generation config. If None, the library's own searches apply.
    """

    prompt: tuple[tuple[str, ...], ...] = ()
    banned: tuple[str, ...] = ()
    limit: int = MAX_TOKENS
    generation: GenerationRules | None = None


@dataclasses.dataclass(frozen=True)
class Tokenizer(BaseTokenizer):
    """A `BaseTokenizer` with the methods that training, evaluation and plots need."""

    imported: PretrainedOptions | None = None

    @property
    def max_length(self) -> int:
        """The maximum number of tokens in a text."""
        return self.imported.limit if self.imported else MAX_TOKENS

    @property
    def banned_ids(self) -> list[int]:
        """The ids that a pretrained model never generates."""
        return self.numbered(self.imported.banned if self.imported else ())

    @property
    def generation(self) -> GenerationRules | None:
        """A pretrained model's generation config."""
        return self.imported.generation if self.imported else None

    def encode_prompt(self, language: str) -> tuple[tuple[int, ...], ...]:
        """Returns the ids that `Seq2Seq.prompt` allows at each step.

        Args:
            language: A language code that fixes Whisper's language step, or "" to detect it.

        Raises:
            UserError: The model does not support `language`.
        """
        steps = self.imported.prompt if self.imported else ()
        language_tokens = {}
        for choices in steps:
            if len(choices) > 1:
                language_tokens.update({token.strip("<|>"): token for token in choices})
        if language and language_tokens:
            if language not in language_tokens:
                raise build_choice_error("data.language", language, language_tokens)
            language_step = (language_tokens[language],)
            steps = tuple(language_step if len(choices) > 1 else choices for choices in steps)
        elif language:
            is_english_only = len(steps) == 1
            is_supported = (f"<|{language}|>",) in steps or (language == "en" and is_english_only)
            require(is_supported, f"data.language={language}", "a multilingual Whisper")
        return tuple(tuple(self.ids.get(token, END) for token in choices) for choices in steps)

    def extend_vocabulary(self, tokens: Iterable[str]) -> Self:
        """Returns a copy whose vocabulary includes `tokens`, none of which is banned.

        New tokens are appended in sorted order, so existing ids do not change.
        """
        token_set = set(tokens)
        imported = self.imported
        if imported:
            banned = tuple(token for token in imported.banned if token not in token_set)
            imported = dataclasses.replace(imported, banned=banned)
        vocabulary = (*self.vocabulary, *sorted(token_set.difference(self.vocabulary)))
        return dataclasses.replace(self, vocabulary=vocabulary, imported=imported)

    def select_vocabulary(
        self, counts: Counter[str], size: int | None = None, min_count: int = 1
    ) -> list[str]:
        """Returns the most frequent tokens, or every piece of a subword model that was trained.

        Args:
            counts: The frequency of each token. Ties are broken in sorted order.
            size: The maximum number of tokens.
            min_count: The minimum frequency.
        """
        if self.unit == "subword" and not self.imported:
            return list_pieces(self.pieces)
        tokens = (token for token, count in counts.items() if count >= min_count)
        return sorted(tokens, key=lambda token: (-counts[token], token))[:size]

    def measure_length(self, text: str) -> int:
        """Returns the number of symbols in `text`."""
        return len(self.split_symbols(text))

    def split_scoring_units(self, text: str) -> list[str]:
        """Returns the units in which one output is compared with its reference.

        These are its symbols, except that with subwords a script without spaces is split into
        characters. Otherwise an entire sentence would be one unit.
        """
        if self.unit == "subword":
            return split_words_or_characters(text)
        return self.split_symbols(text)

    def merge_graphemes(self, tokens: Sequence[str]) -> tuple[list[str], list[int]]:
        """Merges decomposed tokens into displayable units.

        Args:
            tokens: Tokens in reading order.

        Returns:
            The units, and the index of the first token of each.
        """
        if is_json_model(self.pieces):
            # These tokens may be byte-level, and so unreadable until decoded.
            labels = [self._subwords.decode([token]) or " " for token in tokens]
            return labels, list(range(len(tokens)))
        graphemes: list[str] = []
        start_indices = []
        for index, token in enumerate(tokens):
            if index and self.decompose_case and tokens[index - 1] == CAPITAL_TOKEN:
                graphemes[-1] = token.upper()
            elif index and self.unit == "char" and _is_one_grapheme(graphemes[-1] + token):
                graphemes[-1] = unicodedata.normalize("NFC", graphemes[-1] + token)
            else:
                graphemes.append(token)
                start_indices.append(index)
        return graphemes, start_indices

    def _load_subwords(self) -> SubwordTokenizer:
        with require_extra("tokenizers" if is_json_model(self.pieces) else "sentencepiece"):
            return super()._load_subwords()


EMPTY_TOKENIZER = Tokenizer()


def _is_one_grapheme(text: str) -> bool:
    return len(regex.findall(r"\X", text)) == 1


def train_sentencepiece(texts: Sequence[str], vocabulary_size: int | None) -> bytes:
    """Trains a lossless BPE model with SentencePiece (Kudo and Richardson 2018).

    Args:
        texts: The training texts. A large corpus is subsampled evenly.
        vocabulary_size: The approximate number of pieces. The model has fewer if the texts run out
            of merges, and more if their characters need it. By default it grows with the square
            root of the number of characters.

    Returns:
        The serialized model.
    """
    import sentencepiece  # Only subword experiments need it.

    stride = math.ceil(len(texts) / MAX_SUBWORD_TRAINING_TEXTS)
    sample = [text[:_MAX_SUBWORD_TRAINING_LENGTH] for text in texts[::stride]]
    alphabet_size = len(set().union(*sample))
    if not vocabulary_size:
        default_size = min(round(3 * sum(map(len, sample)) ** 0.5), _MAX_DEFAULT_SUBWORD_COUNT)
        # Chinese characters alone could fill the default size, leaving no room for merges.
        vocabulary_size = max(default_size, alphabet_size + default_size * 3 // 4)
    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*sample, "a"]),  # Training fails if every text is blank.
        model_writer=model_file,
        model_type="bpe",
        # The trainer also needs room for "a", the space marker, the bytes and its unknown piece.
        vocab_size=max(vocabulary_size, alphabet_size + 3) + _BYTE_TOKEN_COUNT + 1,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        max_sentence_length=_MAX_BYTES_PER_CHARACTER * _MAX_SUBWORD_TRAINING_LENGTH,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    return model_file.getvalue()


def list_pieces(model: bytes) -> list[str]:
    """Returns the pieces of a serialized SentencePiece model, except its unknown piece."""
    processor = load_sentencepiece(model)
    piece_ids = (index for index in range(len(processor)) if not processor.is_unknown(index))
    return [processor.id_to_piece(piece_id) for piece_id in piece_ids]
