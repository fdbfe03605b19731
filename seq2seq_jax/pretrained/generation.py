"""Reads a checkpoint's generation config. Each field is applied, has no effect, or is rejected."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from seq2seq_jax.data.generation_rules import GenerationRules
from seq2seq_jax.errors import UserError, build_choice_error
from seq2seq_jax.marks import START
from seq2seq_jax.pretrained.checkpoint import CONFIG_FILE, Checkpoint, JsonObject
from seq2seq_jax.pretrained.whisper_languages import LANGUAGE_CODES

TokenId = Annotated[int, Meta(ge=0)]
TokenIds = Annotated[list[TokenId], Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0)]

_GENERATION_CONFIG_FILE = "generation_config.json"
# The fields that select a search other than greedy or beam search.
_SEARCH_FIELDS = ("do_sample", "penalty_alpha", "num_beam_groups")
# Fields that change the output and that no search here implements, with their neutral values.
_UNSUPPORTED_FIELDS: dict[str, Any] = {
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "max_time": None,
    "stop_strings": None,
    "token_healing": False,
    "watermarking_config": None,
}
_UNSUPPORTED_WHISPER_FIELDS: dict[str, Any] = {
    "compression_ratio_threshold": None,
    "condition_on_prev_tokens": False,
    "logprob_threshold": None,
    "no_speech_threshold": None,
    "return_timestamps": False,
}
_UNSUPPORTED_SAMPLING_FIELDS: dict[str, Any] = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_p": 0,
    "num_beams": 1,
    "top_h": None,
    "typical_p": 1,
}


class GenerationConfig(msgspec.Struct):
    """The fields that are applied, with Transformers' defaults. Ids are the checkpoint's."""

    eos_token_id: TokenId | TokenIds
    decoder_start_token_id: TokenId
    forced_bos_token_id: TokenId | None = None
    forced_eos_token_id: TokenId | TokenIds | None = None
    num_beams: Annotated[int, Meta(ge=1)] = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    min_length: Count = 0
    min_new_tokens: Count | None = None
    max_length: Count | None = None
    max_new_tokens: Count | None = None
    no_repeat_ngram_size: Count = 0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    renormalize_logits: bool = False
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[TokenIds] = []
    sequence_bias: list[tuple[TokenIds, float]] = []
    do_sample: bool = False
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_k: Count = 50
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0


class WhisperPromptConfig(msgspec.Struct):
    """The fields that Whisper's `generate` adds."""

    language: str | list[str] | None = None
    task: str | None = None
    forced_decoder_ids: list[tuple[int, TokenId | None]] | None = None
    lang_to_id: dict[str, TokenId] = {}
    task_to_id: dict[str, TokenId] = {}
    no_timestamps_token_id: TokenId | None = None
    max_initial_timestamp_index: Count | None = None


class GenerationSpec:
    """What Transformers' `generate` does with a checkpoint, in terms of the checkpoint's ids.

    Args:
        checkpoint: The checkpoint.
        overrides: The user's settings, by path. `data.language` acts as `generate(language=...)`.
            `decode.beam` and `decode.search` replace the checkpoint's choice of search.

    Attributes:
        config: The fields of every family.
        whisper_config: Whisper's further fields, or their defaults for another family.
        is_whisper: Whether the checkpoint is a Whisper.
        end_ids: The tokens that end an output.
        decoder_inputs: All that the decoder reads before its first output. Each step has one
            token, or several of which the model chooses one.
        language: The code of Whisper's language, or "" if the model detects it.
    """

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        self._checkpoint = checkpoint
        self.is_whisper = checkpoint.is_whisper
        has_config_file = checkpoint.has_file(_GENERATION_CONFIG_FILE)
        self._file_name = _GENERATION_CONFIG_FILE if has_config_file else CONFIG_FILE
        fields = self._read_fields()
        if "decode.beam" in overrides or "decode.search" in overrides:
            for name in _SEARCH_FIELDS:
                fields.pop(name, None)
        with checkpoint.annotate_errors(self._file_name):
            self.config = msgspec.convert(fields, GenerationConfig)
            self._validate_fields(fields)
            self._validate_search(fields, overrides)
            # Transformers drops model-specific fields from a config derived from config.json.
            is_derived = not has_config_file or fields.get("_from_model_config")
            whisper_fields = fields if self.is_whisper and not is_derived else {}
            self.whisper_config = msgspec.convert(whisper_fields, WhisperPromptConfig)

        self.end_ids = _convert_to_list(self.config.eos_token_id)
        self.decoder_inputs = [[self.config.decoder_start_token_id]]
        self.language = ""
        self._forced_length = 0
        if self.is_whisper:
            self._add_whisper_prompt(overrides.get("data.language"))
        elif self.config.forced_bos_token_id is not None:
            self.decoder_inputs.append([self.config.forced_bos_token_id])
            self._forced_length = 1

    def list_banned_ids(self) -> list[int]:
        """Returns the tokens that are never generated."""
        bad_ids = [ids[0] for ids in self.config.bad_words_ids if len(ids) == 1]
        # Transformers ignores a ban on EOS.
        bad_ids = [token_id for token_id in bad_ids if token_id not in self.end_ids]
        return [*self.config.suppress_tokens, *bad_ids]

    def build_decode_settings(self) -> dict[str, Any]:
        """Returns the run's `decode` settings by path. Their lengths exclude `decoder_inputs`."""
        config = self.config
        if config.min_new_tokens is None:
            min_length = config.min_length - len(self.decoder_inputs)
        else:
            min_length = config.min_new_tokens - self._forced_length
        max_length = self._compute_max_length()
        if max_length is not None:
            if max_length < 1:
                raise self._build_error("max_length or max_new_tokens, which allows no output")
            min_length = min(min_length, max_length)
        return {
            "decode.beam": config.num_beams,
            "decode.length_penalty": max(config.length_penalty, 0.0),
            "decode.penalty_form": "average",
            "decode.early_stop": config.early_stopping != "never",
            "decode.no_repeat": config.no_repeat_ngram_size,
            "decode.min_length": max(min_length, 0),
            "decode.max_length": max_length,
        }

    def build_rules(
        self, run_ids: Mapping[int, int], suppressed_special_ids: Sequence[int]
    ) -> GenerationRules:
        """Returns the fields that have no `decode` setting, in terms of the run's ids.

        Args:
            run_ids: The run's id for each of the checkpoint's.
            suppressed_special_ids: The run's special ids that must never be generated.
        """
        config = self.config

        def convert_ids(field_name: str, token_ids: list[int]) -> tuple[int, ...]:
            missing_ids = [token_id for token_id in token_ids if token_id not in run_ids]
            if missing_ids:
                raise self._build_error(
                    f"{field_name}, whose token {missing_ids[0]} has no embedding"
                )
            return tuple(run_ids[token_id] for token_id in token_ids)

        forced_end_id = None
        if config.forced_eos_token_id is not None:
            # Each forced token gets the same score, and the lowest id wins the tie.
            lowest_id = min(_convert_to_list(config.forced_eos_token_id))
            (forced_end_id,) = convert_ids("forced_eos_token_id", [lowest_id])

        biases = {convert_ids("sequence_bias", ids): bias for ids, bias in config.sequence_bias}
        banned_sequences = [
            convert_ids("bad_words_ids", ids) for ids in config.bad_words_ids if len(ids) > 1
        ]
        # JSON cannot store an infinite bias.
        banned_sequences += [ids for ids, bias in biases.items() if bias == -math.inf]
        sequence_biases = [
            (ids, bias) for ids, bias in biases.items() if ids not in banned_sequences
        ]
        begin_suppressed_ids = [
            run_ids[token_id] for token_id in config.begin_suppress_tokens if token_id in run_ids
        ]
        return GenerationRules(
            context_ids=tuple(run_ids[choices[0]] for choices in self.decoder_inputs),
            forced_length=self._forced_length,
            end_ids=convert_ids("eos_token_id", self.end_ids),
            forced_end_id=forced_end_id,
            suppressed_ids=tuple(sorted({START, *suppressed_special_ids})),
            begin_suppressed_ids=tuple(begin_suppressed_ids),
            banned_sequences=tuple(banned_sequences),
            sequence_biases=tuple(sequence_biases),
            repetition_penalty=config.repetition_penalty,
            renormalizes=config.renormalize_logits,
            stops_when_full=config.early_stopping is True,
            sampling=(config.temperature, config.top_k, config.top_p) if config.do_sample else None,
        )

    def _compute_max_length(self) -> int | None:
        """Returns the maximum number of tokens after `decoder_inputs`, or None if none is set."""
        if self.config.max_new_tokens is not None:
            return self.config.max_new_tokens - self._forced_length
        if self.config.max_length is None:
            return None
        if self.is_whisper:  # Its `max_length` does not count the prompt.
            position_count: int = self._checkpoint.config["max_target_positions"]
            return min(self.config.max_length, position_count - len(self.decoder_inputs))
        return self.config.max_length - len(self.decoder_inputs)

    def _read_fields(self) -> JsonObject:
        """Returns the fields that are set. generation_config.json replaces all of config.json's."""
        all_fields = self._checkpoint.read_json(self._file_name)
        fields = {name: value for name, value in all_fields.items() if value is not None}
        if "bos_token_id" in fields:
            fields.setdefault("decoder_start_token_id", fields["bos_token_id"])
            if fields.get("force_bos_token_to_be_generated"):
                fields["forced_bos_token_id"] = fields["bos_token_id"]
        if "decoder_start_token_id" not in fields:
            # Transformers cannot generate with such a file, so there is no behavior to match.
            config = self._checkpoint.config
            start_id = config.get("decoder_start_token_id", config.get("pad_token_id"))
            fields["decoder_start_token_id"] = start_id
            fields.setdefault("eos_token_id", config.get("eos_token_id"))
        return fields

    def _validate_fields(self, fields: JsonObject) -> None:
        """Raises `UserError` for a field that no search implements."""
        unsupported_names = _list_active_fields(fields, _UNSUPPORTED_FIELDS)
        if self.is_whisper:
            unsupported_names += _list_active_fields(fields, _UNSUPPORTED_WHISPER_FIELDS)
        if fields.get("cache_implementation") == "quantized":
            unsupported_names.append("cache_implementation")
        if unsupported_names:
            raise self._build_error(_format_fields(fields, unsupported_names))

    def _validate_search(self, fields: JsonObject, overrides: Mapping[str, Any]) -> None:
        """Raises `UserError` if the fields select a search that is not implemented."""
        config = self.config
        sampling_names = _list_active_fields(fields, _UNSUPPORTED_SAMPLING_FIELDS)
        unsupported_names = []
        if config.do_sample and sampling_names:
            unsupported_names = ["do_sample", *sampling_names]
        elif config.num_beams > 1:  # Diverse beam search.
            unsupported_names = _list_active_fields(fields, {"num_beam_groups": 1})
        elif not config.do_sample and config.top_k > 1:  # Contrastive search.
            unsupported_names = _list_active_fields(fields, {"penalty_alpha": 0})
        if unsupported_names:
            raise self._build_error(
                _format_fields(fields, unsupported_names),
                remedy="--set decode.beam=N imports it with greedy or beam search",
            )
        has_negative_penalty = config.num_beams > 1 and config.length_penalty < 0
        if has_negative_penalty and "decode.length_penalty" not in overrides:
            raise self._build_error(
                _format_fields(fields, ["length_penalty"]),
                remedy="--set decode.length_penalty=0 imports it with no penalty",
            )

    def _add_whisper_prompt(self, requested_language: str | None) -> None:
        """Extends `decoder_inputs`, as `WhisperGenerationMixin._retrieve_init_tokens` does."""
        config = self.whisper_config
        language = requested_language or config.language
        if requested_language and not config.lang_to_id:
            language = None  # `Tokenizer.encode_prompt` checks it against the forced tokens.
        forced_ids = [] if language or config.task else self._read_forced_ids()
        code_by_id = {token_id: token.strip("<|>") for token, token_id in config.lang_to_id.items()}
        if language:
            self.language = self._resolve_language(language)
        elif forced_ids and forced_ids[0] is not None:
            self.language = code_by_id.get(forced_ids[0], "")

        steps = [[] if token_id is None else [token_id] for token_id in forced_ids]
        # The first step offers every language, and the setting `data.language` selects one.
        if code_by_id and (self.language or not any(steps[:1])):
            steps[:1] = [sorted(code_by_id)]
        task = config.task
        if language and not task and config.task_to_id:
            task = "transcribe"
        if task:
            if task not in config.task_to_id:
                raise self._build_error(f"task={task!r}, which is not in task_to_id")
            steps.append([config.task_to_id[task]])
        no_timestamps_id = config.no_timestamps_token_id
        if no_timestamps_id is not None and steps[-1:] != [[no_timestamps_id]]:
            steps.append([no_timestamps_id])

        self.decoder_inputs += [choices for choices in steps if choices]
        if len(self.decoder_inputs) == 1 or len(self.decoder_inputs[-1]) > 1:
            raise UserError(
                f"{self._checkpoint.name} does not define Whisper's prompt; copy the "
                f"{_GENERATION_CONFIG_FILE} of its base model into its directory"
            )

    def _read_forced_ids(self) -> list[int | None]:
        """Returns the tokens of `forced_decoder_ids`. None leaves a step to the model."""
        forced_ids = self.whisper_config.forced_decoder_ids
        if forced_ids is None:
            fields = {"forced_decoder_ids": self._checkpoint.config.get("forced_decoder_ids")}
            with self._checkpoint.annotate_errors(CONFIG_FILE):
                forced_ids = msgspec.convert(fields, WhisperPromptConfig).forced_decoder_ids
        positions = [position for position, _ in forced_ids or ()]
        if not forced_ids or positions[0] != 1:
            return []
        if positions != list(range(1, len(positions) + 1)):
            raise self._build_error("forced_decoder_ids, whose positions are not consecutive")
        return [token_id for _, token_id in forced_ids]

    def _resolve_language(self, language: str | list[str]) -> str:
        """Returns the code of a language that is given as a name, a code or a token."""
        names = {language} if isinstance(language, str) else set(language)
        if len(names) > 1:
            raise self._build_error(
                f"language={language}, a language for each input",
                remedy="--set data.language=CODE selects one",
            )
        valid_codes = [token.strip("<|>") for token in self.whisper_config.lang_to_id]
        if not valid_codes:
            raise self._build_error(f"language={language!r} without lang_to_id")
        name = names.pop().lower().strip("<|>")
        code = LANGUAGE_CODES.get(name, name)
        if code not in valid_codes:
            raise build_choice_error("data.language", name, valid_codes)
        return code

    def _build_error(
        self, problem: str, remedy: str = "correct or remove it in a local copy of the checkpoint"
    ) -> UserError:
        return UserError(
            f"unsupported in {self._file_name} of {self._checkpoint.name}: {problem}; {remedy}"
        )


def _list_active_fields(fields: JsonObject, neutral_values: Mapping[str, object]) -> list[str]:
    """Returns the names in `neutral_values` that `fields` sets to another value."""
    return [name for name, value in neutral_values.items() if fields.get(name, value) != value]


def _format_fields(fields: JsonObject, names: Sequence[str]) -> str:
    return ", ".join(f"{name}={fields[name]!r:.40}" for name in names)


def _convert_to_list(token_ids: int | list[int]) -> list[int]:
    return token_ids if isinstance(token_ids, list) else [token_ids]
