"""Converts text to token ids and back.

An export includes this file, so it imports nothing from the package and runs on Python 3.11.
Subword tokenizers import `sentencepiece` or `tokenizers` on first use. Both `tokenizers` 1.x and
the 0.x releases that Transformers requires are supported.

A `source` is a text, followed by a tab and its features if it has any.
"""

import base64
import dataclasses
import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, Literal, Self

# The ids of `seq2seq_jax.marks`.
PAD = 0
UNKNOWN = 1
START = 2
END = 3
NUM_SPECIAL_TOKENS = 4

LINE_BREAK = "\n"
# Precedes the lowercase form of a capital letter. It cannot collide with a one-character token.
CAPITAL_TOKEN = "cap"
BYTE_TOKEN_FORMAT = "<0x{:02X}>"
SPACE_MARKER = "\u2581"
# A token that starts with this cannot match typed text, because no input contains a NUL.
RESERVED_PREFIX = "\0"

# Tabs, and every character that some program treats as a line break.
_LINE_BREAKS = re.compile("\r\n|[\t\n\v\f\r\x1c-\x1e\x85\u2028\u2029]")
# No-break spaces do not separate words.
_WORD = re.compile("[\\S\xa0\u2007\u202f]+")
_FEATURE = re.compile(r"[^\s;|]+")
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# Subword models write a space as `SPACE_MARKER`, so a typed one is replaced by a character that no
# line contains. For an imported model, which may generate "\r", that is a Unicode noncharacter.
_TRAINED_MARKER_ESCAPE = "\r"
_IMPORTED_MARKER_ESCAPE = "\ufdd0"
# A serialized `ModelProto` that clears `precompiled_charsmap` and `remove_extra_whitespaces`.
# Protobuf merges concatenated messages, so appending it to a model disables normalization.
_IDENTITY_NORMALIZER_PROTO = b"\x1a\x04\x12\x00\x20\x00"
# The substrings whose spaces Transformers' `clean_up_tokenization` removes, in its order.
_CLEAN_UP_PATTERNS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def normalize_text(text: str) -> str:
    """Returns `text` in NFC, with tabs and line breaks as spaces, and without outer spaces."""
    return replace_line_breaks(unicodedata.normalize("NFC", text)).strip(" ")


def replace_line_breaks(text: str) -> str:
    """Replaces each tab and line break in `text` with a space."""
    return text if text.isprintable() else _LINE_BREAKS.sub(" ", text)


def split_lines(text: str) -> list[str]:
    """Splits `text` at LF or CRLF. A lone CR ends a line only if `text` has no LF."""
    lines = text.split("\n" if "\n" in text else "\r")
    if not lines[-1]:
        lines.pop()
    return [line.rstrip("\r").replace("\r", " ") for line in lines]


def split_words(text: str) -> list[str]:
    """Splits `text` at whitespace other than no-break spaces."""
    # `str.split` is faster, and printable text has no no-break spaces.
    return text.split() if text.isprintable() else _WORD.findall(text)


def split_features(features: str) -> list[str]:
    """Returns the names in a feature string such as "N;PL"."""
    return _FEATURE.findall(features)


def strip_features(source: str) -> str:
    """Returns the text of `source`."""
    return source.partition("\t")[0]


def split_case(character: str) -> tuple[str, ...]:
    """Splits a capital letter into `CAPITAL_TOKEN` and its lowercase form.

    A letter is not split if uppercasing would not restore it, as for ẞ.
    """
    lowercase = character.lower()
    if lowercase != character and len(lowercase) == 1 and lowercase.upper() == character:
        return CAPITAL_TOKEN, lowercase
    return (character,)


@dataclasses.dataclass(frozen=True)
class PipelineOptions:
    """The steps of an imported tokenizer that its serialized subword model does not contain.

    Attributes:
        opening: Tokens before each text, such as BART's <s>.
        closing: Tokens after each text and before its EOS token.
        silent: Tokens that decoding omits.
        by_character: Whether text that has no piece is split into characters, which fine-tuning
            can learn. Otherwise it is one unknown token, as in Transformers.
        lossless: Whether normalization is skipped for a text that it would change.
        clean_up_spaces: Transformers' `clean_up_tokenization_spaces`.
        drops_invalid_bytes: Whether decoding omits byte tokens that are not valid UTF-8.
        has_language_codes: Whether a text may start with a Marian code such as >>fra<<.
        added_tokens: For a SentencePiece model, each added token's content, `lstrip` and `rstrip`.
    """

    opening: tuple[str, ...] = ()
    closing: tuple[str, ...] = ()
    silent: tuple[str, ...] = ()
    by_character: bool = False
    lossless: bool = False
    clean_up_spaces: bool = False
    drops_invalid_bytes: bool = False
    has_language_codes: bool = False
    added_tokens: tuple[tuple[str, bool, bool], ...] = ()

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """Returns the options in decoded JSON, ignoring any other keys."""
        return cls(**_select_fields(cls, fields))


@dataclasses.dataclass(frozen=True)
class BaseTokenizer:
    """Splits normalized text into tokens, maps them to ids, and joins tokens back into text.

    The field names are JSON keys in saved runs and in exports.

    Attributes:
        unit: What a token is: a character, a word, a subword of `pieces`, or the entire text.
        decompose: Whether characters are split further by NFD, into base letters and accents, and
            Hangul syllables into jamo.
        padding: A character that is dropped from the end of a text.
        lowercase: Whether text is lowercased first.
        end: What follows each text: EOS ("mark"), nothing ("none"), or a line break ("line"). In
            running text, a line break is an ordinary token that has the id of BOS.
        vocabulary: The tokens in order of id, starting at id `NUM_SPECIAL_TOKENS`.
        pieces: A serialized SentencePiece model, or the content of a tokenizer.json.
        decompose_case: Whether capital letters are split by `split_case`.
        backwards: Whether the tokens of a text are reversed. Feature tokens still come last.
        prefix: Text that is prepended to each text, followed by a space.
        cut: If not 0, each text is truncated to this many tokens.
        imported: The options of a pretrained model's tokenizer.
    """

    unit: Literal["char", "word", "subword", "whole"] = "char"
    decompose: bool = False
    padding: str = ""
    lowercase: bool = False
    end: Literal["mark", "none", "line"] = "mark"
    vocabulary: tuple[str, ...] = ()
    pieces: bytes = b""
    decompose_case: bool = False
    backwards: bool = False
    prefix: str = ""
    cut: int = 0
    imported: PipelineOptions | None = None

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """Returns the tokenizer in decoded JSON, where `pieces` is base64. Ignores other keys."""
        arguments = _select_fields(cls, fields)
        arguments["vocabulary"] = tuple(fields.get("vocabulary", ()))
        arguments["pieces"] = base64.b64decode(fields.get("pieces", ""))
        if fields.get("imported") is not None:
            arguments["imported"] = PipelineOptions.from_dict(fields["imported"])
        return cls(**arguments)

    def __len__(self) -> int:
        """Returns the number of ids, including those of the special tokens."""
        return NUM_SPECIAL_TOKENS + len(self.vocabulary)

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        """The id of each token."""
        ids = {token: index for index, token in enumerate(self.vocabulary, NUM_SPECIAL_TOKENS)}
        if self.end == "line":
            ids[LINE_BREAK] = START
        return ids

    @property
    def end_ids(self) -> list[int]:
        """The ids that are appended to each text."""
        return {"mark": [END], "none": [], "line": [START]}[self.end]

    def numbered(self, tokens: Iterable[str]) -> list[int]:
        """Converts tokens to ids. A token outside the vocabulary becomes `UNKNOWN`."""
        return list(map(self.ids.get, tokens, itertools.repeat(UNKNOWN)))

    def tokenize(self, text: str) -> list[str]:
        """Returns the tokens of `text`, followed by those of any features after a tab."""
        return self.tokenize_text(text) + self.tokenize_features(text)

    def tokenize_text(self, text: str) -> list[str]:
        """Returns the tokens of `text` in the model's order, without features or `end_ids`."""
        if self.end == "line":
            first_line, *other_lines = text.split(LINE_BREAK)
            tokens = self._tokenize_line(first_line)
            for line in other_lines:
                tokens += [LINE_BREAK, *self._tokenize_line(line)]
            return tokens
        text = strip_features(text)
        if not text:
            return []
        if self.prefix:
            text = f"{self.prefix} {text}"
        return self.reverse_if_backwards(self._tokenize_line(text))

    def tokenize_features(self, text: str) -> list[str]:
        """Returns a token such as <PL> for each feature after the tab in `text`."""
        if self.end == "line" or "\t" not in text:
            return []
        return [f"<{name}>" for name in split_features(text.partition("\t")[2])]

    def split_symbols(self, text: str) -> list[str]:
        """Returns the characters or words that metrics count, without decomposition or subwords."""
        text = text.rstrip(self.padding)
        if self.unit == "whole":
            return [text] if text else []
        return list(text) if self.unit == "char" else split_words(text)

    def normalize_source(self, source: str) -> str:
        """Returns a key that is shared by all the sources that have the same tokens."""
        text, tab, _ = source.partition("\t")
        if self.lowercase:
            text = text.lower()
        text = text.rstrip(self.padding)
        if self.unit == "word":
            text = " ".join(split_words(text))
        if not tab:
            return text
        return text + tab + " ".join(self.tokenize_features(source))

    def reverse_if_backwards(self, tokens: list[Any]) -> list[Any]:
        """Converts a list from reading order to the model's order, or back."""
        return tokens[::-1] if self.backwards else tokens

    def detokenize(self, tokens: Iterable[str]) -> str:
        """Returns the NFC text of `tokens`, which are in the model's order."""
        lines: list[list[str]] = [[]]
        for token in self.reverse_if_backwards(list(tokens)):
            if token == LINE_BREAK:
                lines.append([])
            else:
                lines[-1].append(token)
        return unicodedata.normalize("NFC", LINE_BREAK.join(map(self._detokenize_line, lines)))

    def get_trailing_padding(self, text: str) -> str:
        """Returns the `padding` characters at the end of `text`."""
        return text[len(text.rstrip(self.padding)) :]

    @functools.cached_property
    def _subwords(self) -> "SubwordTokenizer":
        return self._load_subwords()

    def _load_subwords(self) -> "SubwordTokenizer":
        return SubwordTokenizer(self.pieces, self.ids, self.imported)

    def _tokenize_line(self, line: str) -> list[str]:
        if self.lowercase:
            line = line.lower()
        if self.unit == "subword":
            return self._subwords.encode(line, self.cut)
        if self.decompose and self.unit == "char":
            line = unicodedata.normalize("NFD", line)
        tokens = self.split_symbols(line)
        if self.decompose_case:
            tokens = list(itertools.chain.from_iterable(map(split_case, tokens)))
        return tokens[: self.cut] if self.cut else tokens

    def _detokenize_line(self, tokens: list[str]) -> str:
        if self.decompose_case:
            tokens = [
                token.upper() if previous_token == CAPITAL_TOKEN else token
                for previous_token, token in itertools.pairwise(["", *tokens])
                if token != CAPITAL_TOKEN
            ]
        if self.unit != "subword":
            separator = "" if self.unit == "char" else " "
            return separator.join(tokens)
        # Byte tokens can decode to line breaks, which would split one output across lines.
        line = self._subwords.decode(tokens)
        if self.imported:
            return replace_line_breaks(line).strip(" ")
        if self.end == "line":
            return "\t".join(map(replace_line_breaks, line.split("\t")))
        return replace_line_breaks(line)


@dataclasses.dataclass(frozen=True)
class TextCodec:
    """Encodes one example as a model's ids, and decodes the model's output ids.

    Attributes:
        source: The source tokenizer, or None if the sources are not text.
        target: The target tokenizer.
        use_copy: Whether the model can copy source tokens. The output id `len(target) + i` then
            stands for the source token at position `i`.
    """

    source: BaseTokenizer | None
    target: BaseTokenizer
    use_copy: bool = False

    def encode_source(self, source: str) -> list[int] | list[tuple[int, int]]:
        """Returns the ids of `source`. With `use_copy`, each is paired with its copy id."""
        assert self.source is not None
        ids = self.source.numbered(self.source.tokenize(source)) + self.source.end_ids
        # An imported tokenizer may append no EOS, and an empty row would count as padding.
        ids = ids or [END]
        if not self.use_copy:
            return ids
        copy_ids = self.encode_copy_ids(self.tokenize_copyable(source), len(ids))
        return list(zip(ids, copy_ids, strict=True))

    def encode_target(self, source: str, target: str) -> list[int]:
        """Returns the output ids of a complete `target`, including `end_ids`."""
        return self._encode_output(source, self.target.tokenize_text(target)) + self.target.end_ids

    def encode_prefix(self, source: str, prefix: str) -> list[int]:
        """Returns the output ids of the start of a target."""
        return self._encode_output(source, self._tokenize_prefix(prefix))

    def encode_with_copies(
        self, copyable_tokens: Sequence[str], tokens: Iterable[str]
    ) -> list[int]:
        """Returns the output ids of `tokens`, for a model that can copy `copyable_tokens`.

        A token outside the target vocabulary is copied from its first position in the source.
        """
        copy_ids: dict[str, int] = {}
        for copy_id, token in enumerate(copyable_tokens, len(self.target)):
            copy_ids.setdefault(token, copy_id)
        return [self.target.ids.get(token) or copy_ids.get(token, UNKNOWN) for token in tokens]

    def encode_copy_ids(self, copyable_tokens: Sequence[str], source_length: int) -> list[int]:
        """Returns the output id that copying gives at each of `source_length` positions.

        The positions after `copyable_tokens` are features, which cannot be copied, and then EOS.
        """
        feature_count = source_length - len(copyable_tokens) - 1
        copy_ids = self.encode_with_copies(copyable_tokens, copyable_tokens)
        return copy_ids + [UNKNOWN] * feature_count + [END]

    def tokenize_copyable(self, source: str) -> list[str]:
        """Returns the tokens of `source` as they appear in the output when copied."""
        return [] if self.copy_tokenizer is None else self.copy_tokenizer.tokenize_text(source)

    @functools.cached_property
    def copy_tokenizer(self) -> BaseTokenizer | None:
        """The source tokenizer, except that words keep their case.

        Other units stay lowercased, because lowercasing can change their number of tokens.
        """
        if self.source is not None and self.source.lowercase and self.source.unit == "word":
            return dataclasses.replace(self.source, lowercase=False)
        return self.source

    def decode_tokens(
        self,
        source: str,
        ids: Sequence[int],
        unknown_token: str = "<unk>",
        attention: Any = None,
        prefix: str = "",
    ) -> list[str]:
        """Converts output ids to tokens, skipping PAD and EOS.

        Args:
            source: The input, from which tokens are copied.
            ids: The output, including the ids of `prefix`.
            unknown_token: What `UNKNOWN` becomes.
            attention: A NumPy array of shape [output, source]. If given, `UNKNOWN` becomes the
                source token with the highest weight instead.
            prefix: The forced start of the output. Its tokens are kept even if they are unknown.
        """
        tokens = self._tokenize_prefix(prefix)
        vocabulary_size = len(self.target)
        copyable_tokens = []
        if attention is not None or max(ids, default=0) >= vocabulary_size:
            copyable_tokens = self.tokenize_copyable(source)
        for step, token_id in itertools.islice(enumerate(ids), len(tokens), None):
            if token_id >= vocabulary_size:
                tokens.append(copyable_tokens[token_id - vocabulary_size])
            elif token_id >= NUM_SPECIAL_TOKENS:
                tokens.append(self.target.vocabulary[token_id - NUM_SPECIAL_TOKENS])
            elif token_id == START and self.target.end == "line":
                tokens.append(LINE_BREAK)
            elif token_id == UNKNOWN and attention is not None and copyable_tokens:
                tokens.append(copyable_tokens[attention[step, : len(copyable_tokens)].argmax()])
            elif token_id == UNKNOWN:
                tokens.append(unknown_token)
        return tokens

    def detokenize(self, source: str, tokens: Iterable[str]) -> str:
        """Returns the text of the output `tokens`, with any trailing padding of `source`."""
        text = self.target.detokenize(tokens)
        if self.source is None:
            return text
        return text + self.target.get_trailing_padding(strip_features(source))

    def _encode_output(self, source: str, tokens: list[str]) -> list[int]:
        if self.use_copy and tokens:
            return self.encode_with_copies(self.tokenize_copyable(source), tokens)
        return self.target.numbered(tokens)

    def _tokenize_prefix(self, prefix: str) -> list[str]:
        if self.target.unit == "subword":
            # A subword includes the space before it, so the next token supplies a trailing space.
            prefix = prefix.rstrip(" ")
        return self.target.tokenize(prefix) if prefix else []


def _select_fields(dataclass_type: type[Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(dataclass_type)}
    return {name: value for name, value in fields.items() if name in names}


class SubwordTokenizer:
    """Converts between text and subword tokens.

    Args:
        model: A serialized SentencePiece model, or the JSON of a `tokenizers.Tokenizer`.
        vocabulary: The tokens that have an embedding.
        options: The options of an imported tokenizer, or None for a model that a run trained.
    """

    def __init__(
        self, model: bytes, vocabulary: Container[str], options: PipelineOptions | None = None
    ) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._is_imported = options is not None
        self._options = options or PipelineOptions()
        self._silent_tokens = frozenset(self._options.silent)
        self._backend = self._load_backend(use_normalizer=True)

    def encode(self, text: str, max_tokens: int = 0) -> list[str]:
        """Returns the tokens of `text` with any opening and closing tokens, but without EOS.

        Args:
            text: One line of text. Characters that have no piece are returned as they are.
            max_tokens: If not 0, the text is truncated so that at most this many are returned.
        """
        options = self._options
        tokens = [*options.opening, *self._split(text)]
        if max_tokens:
            tokens = tokens[: max(max_tokens - len(options.closing), 0)]
        return [*tokens, *options.closing]

    def decode(self, tokens: Iterable[str]) -> str:
        """Returns the text of `tokens`, which may have line breaks and spaces at its ends."""
        tokens = [token for token in tokens if token not in self._silent_tokens]
        if self._options.drops_invalid_bytes:
            text = b"".join(map(_convert_to_bytes, tokens)).decode(errors="ignore")
        else:
            text = self._backend.decode(tokens)
        if not self._is_imported:
            return text.replace(_TRAINED_MARKER_ESCAPE, SPACE_MARKER)
        if self._options.clean_up_spaces:
            for pattern in _CLEAN_UP_PATTERNS:
                text = text.replace(pattern, pattern.strip(" "))
        return text.replace(_IMPORTED_MARKER_ESCAPE, SPACE_MARKER)

    def _split(self, text: str) -> list[str]:
        if not self._is_imported:
            return self._backend.encode(text.replace(SPACE_MARKER, _TRAINED_MARKER_ESCAPE))
        tokens = self._backend.encode(text)
        if self._options.lossless and not self._decodes_to(tokens, text):
            escaped_text = text.replace(SPACE_MARKER, _IMPORTED_MARKER_ESCAPE)
            unnormalized_tokens = self._unnormalized_backend.encode(escaped_text)
            if self._decodes_to(unnormalized_tokens, text):
                tokens = unnormalized_tokens
        if not self._options.by_character:
            return tokens
        split_tokens = []
        for token in tokens:
            if token in self._vocabulary or token.startswith(RESERVED_PREFIX):
                split_tokens.append(token)
            else:
                split_tokens.extend(token)
        return split_tokens

    def _decodes_to(self, tokens: Sequence[str], text: str) -> bool:
        return self.decode(tokens).strip(" ") == text.strip(" ")

    @functools.cached_property
    def _unnormalized_backend(self) -> "_SentencePieceBackend | _TokenizersBackend":
        return self._load_backend(use_normalizer=False)

    def _load_backend(self, use_normalizer: bool) -> "_SentencePieceBackend | _TokenizersBackend":
        if is_json_model(self._model):
            has_byte_tokens = BYTE_TOKEN_FORMAT.format(0) in self._vocabulary
            disabled_tokens = frozenset() if use_normalizer else self._silent_tokens
            return _load_tokenizers_backend(
                self._model, has_byte_tokens, use_normalizer, disabled_tokens
            )
        if use_normalizer:
            return _SentencePieceBackend(self._model, self._vocabulary, self._options)
        added_tokens = tuple(
            (content, False, False)
            for content, _, _ in self._options.added_tokens
            if content not in self._silent_tokens
        )
        options = PipelineOptions(added_tokens=added_tokens)
        return _SentencePieceBackend(self._model + _IDENTITY_NORMALIZER_PROTO, (), options)


def is_json_model(model: bytes) -> bool:
    """Returns whether `model` is a tokenizer.json, as opposed to a SentencePiece model."""
    return model.startswith(b"{")


@functools.lru_cache(maxsize=16)
def load_sentencepiece(model: bytes) -> Any:
    """Returns the `SentencePieceProcessor` of a serialized model."""
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(model_proto=model)


def compile_tokenizer(spec: Mapping[str, Any]) -> Any:
    """Returns an object with `encode` and `decode` for the content of a tokenizer.json."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    # In 1.x, only a compiled tokenizer encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def reserve_tokens(spec: dict[str, Any], tokens: Container[str]) -> None:
    """Renames `tokens` in the content of a tokenizer.json, so that typed text never yields them."""

    def rename(token: str) -> str:
        return RESERVED_PREFIX + token if token in tokens else token

    model = spec["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {rename(token): index for token, index in model["vocab"].items()}
    else:
        model["vocab"] = [[rename(token), score] for token, score in model["vocab"]]
    if model.get("unk_token"):
        model["unk_token"] = rename(model["unk_token"])
    for added_token in spec.get("added_tokens", ()):
        added_token["content"] = rename(added_token["content"])


class _SentencePieceBackend:
    """A SentencePiece model, with added tokens and language codes as in `MarianTokenizer`."""

    def __init__(self, model: bytes, vocabulary: Container[str], options: PipelineOptions) -> None:
        self._processor = load_sentencepiece(model)
        self._vocabulary = vocabulary
        self._has_language_codes = options.has_language_codes
        alternatives = []
        longest_first = sorted(options.added_tokens, key=lambda token: -len(token[0]))
        for content, lstrip, rstrip in longest_first:
            before = r"\s*" if lstrip else ""
            after = r"\s*" if rstrip else ""
            alternatives.append(f"{before}({re.escape(content)}){after}")
        self._added_token_pattern = re.compile("|".join(alternatives)) if alternatives else None

    def encode(self, text: str) -> list[str]:
        tokens = []
        start = 0
        if self._added_token_pattern:
            for match in self._added_token_pattern.finditer(text):
                tokens += self._encode_segment(text[start : match.start()])
                tokens.append(match[match.lastindex or 0])
                start = match.end()
        return tokens + self._encode_segment(text[start:])

    def decode(self, tokens: Sequence[str]) -> str:
        pieces: list[str] = []
        for token in tokens:
            # SentencePiece would write its own unknown piece as " ⁇ ".
            pieces += token if token == "<unk>" else [token]
        text = str(self._processor.decode_pieces(pieces)) if pieces else ""
        return text.replace(SPACE_MARKER, " ")

    def _encode_segment(self, text: str) -> list[str]:
        if text.startswith(">>") and "<<" in text:
            code = text[: text.index("<<") + 2]
            if self._has_language_codes or code in self._vocabulary:
                return [code, *self._processor.encode(text[len(code) :], out_type=str)]
        return list(self._processor.encode(text, out_type=str))


class _TokenizersBackend:
    """A pipeline of Hugging Face's `tokenizers`.

    The import gives a Unigram model byte fallback, because `tokenizers` reports no offsets and so
    could not say which characters are unknown. Those byte tokens have no embedding.

    Args:
        spec: The content of a tokenizer.json.
        has_byte_tokens: Whether byte tokens are in the checkpoint's own vocabulary.
    """

    def __init__(self, spec: dict[str, Any], has_byte_tokens: bool) -> None:
        model = spec["model"]
        self._bytes_are_unknown = bool(model.get("byte_fallback")) and not has_byte_tokens
        if self._bytes_are_unknown:
            _split_typed_byte_tokens(spec)
        self._tokenizer = compile_tokenizer(spec)
        if model.get("unk_id") is not None:
            self._placeholder = model["vocab"][model["unk_id"]][0]
        else:
            self._placeholder = model.get("unk_token") or f"{RESERVED_PREFIX}<unk>"

    def encode(self, text: str) -> list[str]:
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        all_tokens = map(self._tokenizer.id_to_token, ids)
        tokens = []
        for is_unknown, group in itertools.groupby(all_tokens, self._is_unknown_byte):
            if is_unknown:
                tokens.append(b"".join(map(_convert_to_bytes, group)).decode())
            else:
                tokens.extend(group)
        return tokens

    def decode(self, tokens: Sequence[str]) -> str:
        """Decodes a token that the pipeline lacks as a placeholder, and then substitutes it."""
        placeholder_id = self._tokenizer.token_to_id(self._placeholder)
        ids = []
        literals = []
        for token in tokens:
            token_id = None if self._is_unknown_byte(token) else self._tokenizer.token_to_id(token)
            if token_id is not None and token_id != placeholder_id:
                ids.append(token_id)
            elif placeholder_id is not None:
                ids.append(placeholder_id)
                literals.append(token.removeprefix(RESERVED_PREFIX) or token)
        text = str(self._tokenizer.decode(ids, skip_special_tokens=False))
        segments = text.split(self._placeholder, len(literals))
        return "".join(itertools.chain(*itertools.zip_longest(segments, literals, fillvalue="")))

    def _is_unknown_byte(self, token: str) -> bool:
        return self._bytes_are_unknown and _BYTE_TOKEN.fullmatch(token) is not None


@functools.lru_cache(maxsize=16)
def _load_tokenizers_backend(
    model: bytes, has_byte_tokens: bool, use_normalizer: bool, disabled_tokens: frozenset[str]
) -> _TokenizersBackend:
    spec = json.loads(model)
    if not use_normalizer:
        _disable_normalization(spec)
        spec["post_processor"] = None
        reserve_tokens(spec, disabled_tokens)
    return _TokenizersBackend(spec, has_byte_tokens)


def _disable_normalization(spec: dict[str, Any]) -> None:
    """Removes the steps of a tokenizer.json that change characters or whitespace."""
    spec["normalizer"] = None
    for added_token in spec.get("added_tokens", ()):
        added_token.update(lstrip=False, rstrip=False)
    if any(step["type"] == "Metaspace" for step in _list_pre_tokenizers(spec)):
        spec["pre_tokenizer"] = {
            "type": "Metaspace",
            "replacement": SPACE_MARKER,
            "prepend_scheme": "first",
            "split": True,
        }


def _split_typed_byte_tokens(spec: dict[str, Any]) -> None:
    """Adds a boundary after the "<" of a typed <0xNN>, so that it cannot match a byte token.

    That changes no other segmentation: SentencePiece learns no piece that joins "<" to a digit.
    """
    split = {
        "type": "Split",
        "pattern": {"Regex": "<(?=0x[0-9A-F]{2}>)"},
        "behavior": "MergedWithPrevious",
        "invert": False,
    }
    steps = [*_list_pre_tokenizers(spec), split]
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}


def _list_pre_tokenizers(spec: Mapping[str, Any]) -> list[dict[str, Any]]:
    pre_tokenizer = spec.get("pre_tokenizer")
    if not pre_tokenizer:
        return []
    return list(pre_tokenizer.get("pretokenizers", [pre_tokenizer]))


def _convert_to_bytes(token: str) -> bytes:
    if _BYTE_TOKEN.fullmatch(token):
        return bytes([int(token[1:-1], 16)])
    return token.encode()
