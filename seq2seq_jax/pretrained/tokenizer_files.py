"""Builds the tokenizer that Transformers' `AutoTokenizer` would build from a checkpoint.

The tokenizer class determines the pipeline. The T5, RoBERTa and Whisper classes take only the
vocabulary and any normalization table from a tokenizer.json; other classes use all of it.
"""

import base64
import dataclasses
import json
from typing import Literal, NamedTuple

from seq2seq_jax.data.tokenizer_runtime import (
    BYTE_TOKEN_FORMAT,
    SPACE_MARKER,
    PipelineOptions,
    compile_tokenizer,
    load_sentencepiece,
    reserve_tokens,
)
from seq2seq_jax.errors import UserError, require_extra
from seq2seq_jax.pretrained.checkpoint import Checkpoint, JsonObject

Side = Literal["source", "target"]

_BYTE_TOKENS = [BYTE_TOKEN_FORMAT.format(byte) for byte in range(256)]
# The roles of special tokens. tokenizer_config.json names each token as "ROLE_token".
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_SENTENCEPIECE_ROLES = {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}
# By tokenizer class, without the suffix "Tokenizer".
_DEFAULT_ROLES = {
    "T5": _SENTENCEPIECE_ROLES,
    "ByT5": _SENTENCEPIECE_ROLES,
    "Marian": _SENTENCEPIECE_ROLES,
    "Roberta": _SENTENCEPIECE_ROLES | {"bos": "<s>", "cls": "<s>", "sep": "</s>", "mask": "<mask>"},
    "Whisper": dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>"),
    "Bert": {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
}
_CLASS_ALIASES = {"MT5": "T5", "Bart": "Roberta"}
_CLASS_BY_MODEL_TYPE = {
    "t5": "T5",
    "mt5": "T5",
    "bart": "Roberta",
    "marian": "Marian",
    "whisper": "Whisper",
}
_DEFAULT_SENTINEL_COUNTS = {"T5": 100, "ByT5": 125}
_FORCE_BPE_CLEAN_UP_FIELD = (
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
)


class CheckpointTokenizer(NamedTuple):
    """One side's tokenizer, in terms of the checkpoint's ids.

    Attributes:
        model: The serialized subword model, for `SubwordTokenizer`.
        options: The rest of the pipeline.
        token_ids: The id of each token, including added tokens.
        required_size: The number of embeddings that it needs. Added tokens may lack one.
        pad_id, unknown_id, end_id: The ids of the special tokens, where it has them.
        appends_end: Whether the post-processor ends each text with `end_id`.
    """

    model: bytes
    options: PipelineOptions
    token_ids: dict[str, int]
    required_size: int
    pad_id: int | None
    unknown_id: int | None
    end_id: int | None
    appends_end: bool


class _Pipeline(NamedTuple):
    """A tokenizer in the format of tokenizer.json, and the tokens before and after each text."""

    spec: JsonObject
    opening: list[str]
    closing: list[str]


class _TokenizerConfig:
    """The class, special tokens and added tokens that a checkpoint's tokenizer files declare.

    Attributes:
        fields: The content of tokenizer_config.json.
        saved_spec: The content of tokenizer.json, which is empty if there is none.
        class_name: The tokenizer class that is implemented, such as "T5".
        declared_class: The class as the checkpoint names it, for messages.
        roles: The special token of each role that has one.
        special_tokens: All special tokens, each as a string or as an object with a "content".
        added_tokens: The added tokens, by their declared id.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.fields = checkpoint.read_json("tokenizer_config.json")
        self.saved_spec = checkpoint.read_json("tokenizer.json")
        if "added_tokens_decoder" not in self.fields:
            self.fields |= checkpoint.read_json("special_tokens_map.json")
        class_name = self.fields.get("tokenizer_class") or checkpoint.config.get("tokenizer_class")
        if class_name:
            self.declared_class = class_name
            short_name = class_name.removesuffix("Fast").removesuffix("Tokenizer")
            self.class_name = _CLASS_ALIASES.get(short_name, short_name)
        else:
            self.class_name = _CLASS_BY_MODEL_TYPE[checkpoint.config["model_type"]]
            self.declared_class = f"{self.class_name}Tokenizer"

        default_roles = _DEFAULT_ROLES.get(self.class_name, {})
        self.roles: dict[str, str] = {}
        self.special_tokens: list[str | JsonObject] = []
        for role in _ROLES:
            token = self.fields.get(f"{role}_token", default_roles.get(role))
            if token:
                self.roles[role] = _get_content(token)
                self.special_tokens.append(token)
        self.special_tokens += self._list_extra_tokens() or self.list_sentinels()
        self.added_tokens = self._read_added_tokens(checkpoint)

    def list_sentinels(self) -> list[str]:
        """Returns T5's span corruption tokens. Other classes have none."""
        if self.class_name not in _DEFAULT_SENTINEL_COUNTS:
            return []
        count = self.fields.get("extra_ids", _DEFAULT_SENTINEL_COUNTS[self.class_name])
        return [f"<extra_id_{index}>" for index in range(count)]

    def _list_extra_tokens(self) -> list[str | JsonObject]:
        for name in ("extra_special_tokens", "additional_special_tokens"):
            tokens = self.fields.get(name)
            if tokens:
                return list(tokens.values() if isinstance(tokens, dict) else tokens)
        return []

    def _read_added_tokens(self, checkpoint: Checkpoint) -> dict[int, JsonObject]:
        spec_tokens = {token["id"]: token for token in self.saved_spec.get("added_tokens") or ()}
        if "added_tokens_decoder" in self.fields:
            config_tokens = {
                int(token_id): token
                for token_id, token in self.fields["added_tokens_decoder"].items()
            }
            # These classes rebuild their pipeline, and ignore the tokens in tokenizer.json.
            if self.class_name in _DEFAULT_ROLES:
                return config_tokens
            return spec_tokens | config_tokens
        special_contents = {_get_content(token) for token in self.special_tokens}
        legacy_tokens = {
            token_id: {"content": content, "special": content in special_contents}
            for content, token_id in checkpoint.read_json("added_tokens.json").items()
        }
        return legacy_tokens | spec_tokens


def read_tokenizer(checkpoint: Checkpoint, side: Side) -> CheckpointTokenizer:
    """Returns the tokenizer of the checkpoint's sources or targets."""
    with checkpoint.annotate_errors("the tokenizer"):
        config = _TokenizerConfig(checkpoint)
        _validate_config(checkpoint, config)
        if config.class_name == "Marian":
            return _read_marian_tokenizer(checkpoint, config, side)
        with require_extra("tokenizers protobuf"):
            return _read_json_tokenizer(checkpoint, config)


def _validate_config(checkpoint: Checkpoint, config: _TokenizerConfig) -> None:
    if config.fields.get("auto_map"):
        raise UserError(
            f"the tokenizer of {checkpoint.name} is custom code (auto_map in "
            "tokenizer_config.json), which is never run"
        )
    if config.class_name == "Marian" and config.fields.get("sp_model_kwargs"):
        raise UserError(
            f"the tokenizer of {checkpoint.name} sets sp_model_kwargs, which is not supported"
        )


def _read_marian_tokenizer(
    checkpoint: Checkpoint, config: _TokenizerConfig, side: Side
) -> CheckpointTokenizer:
    """Returns Marian's tokenizer, whose SentencePiece pieces get their ids from a JSON file."""
    has_target_vocabulary = side == "target" and config.fields.get("separate_vocabs")
    vocabulary_file = "target_vocab.json" if has_target_vocabulary else "vocab.json"
    for file_name in (f"{side}.spm", vocabulary_file):
        if not checkpoint.has_file(file_name):
            raise _build_missing_file_error(checkpoint, file_name)
    model = checkpoint.read_bytes(f"{side}.spm")
    load_sentencepiece(model)  # It raises if the file is damaged.
    token_ids = checkpoint.read_json(vocabulary_file)
    added_tokens = _add_tokens(config, token_ids, len(token_ids))
    reserved_tokens = _list_reserved_tokens(config, [config.roles["eos"]])
    options = PipelineOptions(
        has_language_codes=True,
        clean_up_spaces=bool(config.fields.get("clean_up_tokenization_spaces")),
        added_tokens=tuple(
            (token["content"], token["lstrip"], token["rstrip"])
            for token in added_tokens
            if token["content"] not in reserved_tokens
        ),
    )
    return _assemble_tokenizer(config, model, options, token_ids, [config.roles["eos"]])


def _read_json_tokenizer(checkpoint: Checkpoint, config: _TokenizerConfig) -> CheckpointTokenizer:
    spec, opening, closing = _build_pipeline(checkpoint, config)
    model = spec["model"]
    if isinstance(model["vocab"], dict):
        token_ids = dict(model["vocab"])
    else:
        token_ids = {token: token_id for token_id, (token, _) in enumerate(model["vocab"])}
    added_tokens = _add_tokens(config, token_ids, len(model["vocab"]))
    spec |= {"version": "1.0", "added_tokens": added_tokens}
    spec |= {"truncation": None, "padding": None, "post_processor": None}
    is_unigram = model.get("unk_id") is not None
    if is_unigram and not model.get("byte_fallback") and _BYTE_TOKENS[0] not in token_ids:
        _add_byte_fallback(spec)
    reserve_tokens(spec, _list_reserved_tokens(config, closing))
    compile_tokenizer(spec)  # It raises if a component is invalid.

    is_byt5 = config.class_name == "ByT5"
    clean_up_spaces = bool(config.fields.get("clean_up_tokenization_spaces"))
    is_bpe = "merges" in model and not is_byt5
    if is_bpe and not config.fields.get(_FORCE_BPE_CLEAN_UP_FIELD):
        clean_up_spaces = False
    options = PipelineOptions(
        opening=tuple(opening), clean_up_spaces=clean_up_spaces, drops_invalid_bytes=is_byt5
    )
    serialized = json.dumps(spec, ensure_ascii=False).encode()
    return _assemble_tokenizer(config, serialized, options, token_ids, closing)


def _assemble_tokenizer(
    config: _TokenizerConfig,
    model: bytes,
    options: PipelineOptions,
    token_ids: dict[str, int],
    closing: list[str],
) -> CheckpointTokenizer:
    """Returns the tokenizer, with its special tokens resolved to ids.

    Args:
        config: The tokenizer's config.
        model: The serialized subword model.
        options: The pipeline's options, without `closing` and `silent`.
        token_ids: The id of each token.
        closing: The tokens after each text. The last one is the EOS token.
    """
    # These have a role, but no special id in a run. They are left out of an output's text.
    silent_tokens = {*config.roles.values(), *options.opening, *closing}
    silent_tokens -= _list_reserved_tokens(config, closing)
    added_contents = {
        _get_content(token) for token in (*config.special_tokens, *config.added_tokens.values())
    }
    max_base_id = max(
        token_id for token, token_id in token_ids.items() if token not in added_contents
    )
    end_token = _get_end_token(config, closing)
    return CheckpointTokenizer(
        model=model,
        options=dataclasses.replace(
            options, closing=tuple(closing[:-1]), silent=tuple(sorted(silent_tokens))
        ),
        token_ids=token_ids,
        required_size=max_base_id + 1,
        pad_id=token_ids[config.roles["pad"]] if "pad" in config.roles else None,
        unknown_id=token_ids[config.roles["unk"]] if "unk" in config.roles else None,
        end_id=None if end_token is None else token_ids[end_token],
        appends_end=bool(closing),
    )


def _get_end_token(config: _TokenizerConfig, closing: list[str]) -> str | None:
    return closing[-1] if closing else config.roles.get("eos")


def _list_reserved_tokens(config: _TokenizerConfig, closing: list[str]) -> set[str]:
    """Returns the tokens that become PAD, UNKNOWN and END. In an input they are ordinary text."""
    tokens = (config.roles.get("pad"), config.roles.get("unk"), _get_end_token(config, closing))
    return {token for token in tokens if token}


def _add_tokens(
    config: _TokenizerConfig, token_ids: dict[str, int], base_size: int
) -> list[JsonObject]:
    """Assigns an id to each added or special token that the base vocabulary lacks.

    Args:
        config: The tokenizer's config.
        token_ids: The id of each token. It is updated in place.
        base_size: The size of the base vocabulary, which is the first new id.

    Returns:
        The tokens that are matched in a text before the subword model runs.
    """
    tokens = [token for _, token in sorted(config.added_tokens.items())]
    for token in config.special_tokens:
        fields = token if isinstance(token, dict) else {"content": token}
        tokens.append(fields | {"special": True})
    added_tokens: dict[str, JsonObject] = {}
    next_id = base_size
    for token in tokens:
        content = token["content"]
        if not content or content in added_tokens:
            continue
        if content not in token_ids:
            token_ids[content] = next_id
            next_id += 1
        is_special = bool(token.get("special")) or content in config.roles.values()
        added_tokens[content] = {
            "id": token_ids[content],
            "content": content,
            "special": is_special,
            "normalized": bool(token.get("normalized", not is_special)),
            **{name: bool(token.get(name)) for name in ("single_word", "lstrip", "rstrip")},
        }
    if config.fields.get("split_special_tokens"):
        return [token for token in added_tokens.values() if not token["special"]]
    return list(added_tokens.values())


def _build_pipeline(checkpoint: Checkpoint, config: _TokenizerConfig) -> _Pipeline:
    """Returns the pipeline that the tokenizer class builds."""
    roles = config.roles
    match config.class_name:
        case "T5":
            spec = _build_t5_spec(checkpoint, config)
        case "ByT5":
            spec = _build_byt5_spec(config)
        case "Whisper":
            # It encodes only targets, and the model starts each transcript with a space.
            spec = _build_byte_level_spec(checkpoint, config, add_prefix_space=True)
        case "Roberta":
            add_prefix_space = bool(config.fields.get("add_prefix_space"))
            spec = _build_byte_level_spec(checkpoint, config, add_prefix_space)
            return _Pipeline(spec, opening=[roles["cls"]], closing=[roles["sep"]])
        case _ if config.saved_spec:
            return _read_saved_pipeline(config.saved_spec)
        case _:
            raise _build_missing_file_error(
                checkpoint, f"tokenizer.json for {config.declared_class}"
            )
    return _Pipeline(spec, opening=[], closing=[roles["eos"]])


def _build_byt5_spec(config: _TokenizerConfig) -> JsonObject:
    tokens = [config.roles["pad"], config.roles["eos"], config.roles["unk"], *_BYTE_TOKENS]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    return {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
        "decoder": {"type": "ByteFallback"},
    }


def _build_t5_spec(checkpoint: Checkpoint, config: _TokenizerConfig) -> JsonObject:
    if checkpoint.has_file("tokenizer.json"):
        vocabulary = config.saved_spec["model"]["vocab"]
        normalizer = config.saved_spec.get("normalizer") or {}
        steps = normalizer.get("normalizers", [normalizer])
        tables = [step for step in steps if step.get("type") == "Precompiled"]
        normalizer = tables[0] if tables else None
    elif checkpoint.has_file("spiece.model"):
        from sentencepiece import sentencepiece_model_pb2

        proto_class = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
        proto = proto_class.FromString(checkpoint.read_bytes("spiece.model"))
        vocabulary = [[piece.piece, piece.score] for piece in proto.pieces]
        vocabulary += [[token, 0.0] for token in reversed(config.list_sentinels())]
        table = base64.b64encode(proto.normalizer_spec.precompiled_charsmap).decode()
        normalizer = {"type": "Precompiled", "precompiled_charsmap": table} if table else None
    else:
        raise _build_missing_file_error(checkpoint, "tokenizer.json or spiece.model")
    metaspace = {
        "type": "Metaspace",
        "replacement": SPACE_MARKER,
        "prepend_scheme": "always",
        "split": True,
    }
    return {
        "model": {"type": "Unigram", "vocab": vocabulary, "unk_id": 2, "byte_fallback": False},
        "normalizer": normalizer,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace],
        },
        "decoder": metaspace,
    }


def _build_byte_level_spec(
    checkpoint: Checkpoint, config: _TokenizerConfig, add_prefix_space: bool
) -> JsonObject:
    if checkpoint.has_file("tokenizer.json"):
        vocabulary = config.saved_spec["model"]["vocab"]
        merges = config.saved_spec["model"]["merges"]
    elif checkpoint.has_file("vocab.json") and checkpoint.has_file("merges.txt"):
        vocabulary = checkpoint.read_json("vocab.json")
        lines = checkpoint.read_bytes("merges.txt").decode().splitlines()
        merges = [line for line in lines if line and not line.startswith("#version")]
    else:
        raise _build_missing_file_error(checkpoint, "tokenizer.json, or vocab.json and merges.txt")
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": True,
        "use_regex": True,
    }
    return {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
    }


def _read_saved_pipeline(spec: JsonObject) -> _Pipeline:
    """Returns a tokenizer.json's pipeline. Encoding a text reveals what its post-processor adds."""
    post_processor = spec.get("post_processor") or {}
    for step in post_processor.get("processors", [post_processor]):
        if "pair" in step:  # It is never used, and tokenizers 1.x rejects some that 0.x accepts.
            step["pair"] = [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"]
    tokenizer = compile_tokenizer(spec | {"truncation": None, "padding": None})
    plain_ids = tokenizer.encode("a", add_special_tokens=False).ids
    framed_ids = tokenizer.encode("a", add_special_tokens=True).ids
    length = len(plain_ids)
    start = next(
        index
        for index in range(len(framed_ids) + 1)
        if framed_ids[index : index + length] == plain_ids
    )
    tokens = [tokenizer.id_to_token(token_id) for token_id in framed_ids]
    return _Pipeline(spec, opening=tokens[:start], closing=tokens[start + length :])


def _add_byte_fallback(spec: JsonObject) -> None:
    """Appends byte tokens to a Unigram model, so that encoding reveals the unknown characters."""
    pieces = spec["model"]["vocab"]
    for added_token in spec["added_tokens"]:
        if added_token["id"] >= len(pieces):
            added_token["id"] += len(_BYTE_TOKENS)
    min_score = min(score for _, score in pieces)
    pieces = [*pieces, *([token, min_score] for token in _BYTE_TOKENS)]
    spec["model"] |= {"type": "Unigram", "vocab": pieces, "byte_fallback": True}


def _get_content(token: str | JsonObject) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _build_missing_file_error(checkpoint: Checkpoint, file_names: str) -> UserError:
    return UserError(
        f"{checkpoint.name} has no {file_names}; in Transformers, call the tokenizer's "
        "save_pretrained too"
    )
