"""Rejects combinations of settings that do not work for a task whose outputs are text."""

from seq2seq_jax.config import DecodeSettings, Settings
from seq2seq_jax.data.generation_rules import GenerationRules
from seq2seq_jax.errors import UserError, require
from seq2seq_jax.experiment import Experiment
from seq2seq_jax.marks import END
from seq2seq_jax.metrics.forecasts import FORECAST_METRICS
from seq2seq_jax.models.ctc import CTCHead
from seq2seq_jax.models.edit_transducer import EditHead
from seq2seq_jax.models.ensemble import Ensemble
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.models.tide import DenseEncoder, DirectDecoder
from seq2seq_jax.models.transformer import TransformerDecoder
from seq2seq_jax.tasks.validation import (
    has_fixed_output_length,
    is_tagger,
    validate_continuous_data,
)


def validate_pair_settings(settings: Settings, model: Seq2Seq, experiment: Experiment) -> None:
    """Raises `UserError` unless the settings, the model and the experiment suit text outputs."""
    for name in settings.train.metrics:
        require(name not in FORECAST_METRICS, f"the metric {name}", "data.form=series")
    _validate_model(settings, model)
    is_augmented = experiment.augment or experiment.generate or settings.data.new_stems
    if settings.risk.reward and is_augmented:
        raise UserError(
            f"risk.reward={settings.risk.reward} requires fixed training pairs, so it cannot be "
            "combined with augment, generate or data.new_stems"
        )
    if settings.data.has_corpus_sampling:  # Both find an example's data by its index in train.
        require(
            not (settings.risk.reward or experiment.columns),
            "data.corpus_weights or data.corpus_temperature",
            "a run without risk.reward or Experiment.columns",
        )
    _validate_regularization(settings, model, experiment)
    validate_decode_settings(settings, settings.decode, model)


def validate_running_text_settings(
    settings: Settings, model: Seq2Seq, experiment: Experiment
) -> None:
    """Raises `UserError` unless the settings, the model and the experiment suit running text."""
    data = settings.data
    if model.encoder is not None or data.features or data.joint:
        raise UserError(
            "data.form=text requires model.encoder=none and no features; see --experiment=lm"
        )
    if settings.train.metrics != ("perplexity",) or experiment.metrics:
        raise UserError("data.form=text requires train.metrics=perplexity, and no custom metric")
    if settings.model.backwards:
        raise UserError("model.backwards requires independent examples, not data.form=text")
    if data.target_tokens == "whole":
        raise UserError(
            "data.form=text requires data.target_tokens=char, word or subword, not whole"
        )

    decoder = model.decoder
    if isinstance(decoder, TransformerDecoder):
        # The KV cache is carried across windows, so it must slide and use relative positions.
        require(
            decoder.span and decoder.positions == "rotary",
            "a Transformer decoder for running text",
            "model.positions=rotary and a model.span above 0",
        )
    validate_continuous_data(settings, experiment)
    validate_pair_settings(settings, model, experiment)


def validate_decode_settings(
    settings: Settings, decode: DecodeSettings, model: Seq2Seq | Ensemble
) -> None:
    """Raises `UserError` unless the model supports the decoding options.

    Args:
        settings: The settings of the run.
        decode: `settings.decode`, with any overrides from flags or arguments.
        model: The model of the run.
    """
    if decode.unknown == "replace":
        require(model.attends, "unknown=replace", "a decoder with attention")
        has_token_positions = settings.data.form == "pairs" and not settings.model.pyramid
        require(
            has_token_positions, "unknown=replace", "sources that are text, and model.pyramid=0"
        )

    if decode.lines != 1 and settings.data.form != "text":
        raise UserError(f"lines={decode.lines} requires a model of running text (data.form=text)")

    if decode.min_length or decode.max_length or decode.no_repeat:
        require(
            model.head.autoregressive and not has_fixed_output_length(model),
            "min_length, max_length or no_repeat",
            "an autoregressive model that chooses the length of its output",
        )
    if decode.max_length and decode.min_length > decode.max_length:
        raise UserError(
            f"min_length={decode.min_length} must not exceed max_length={decode.max_length}"
        )

    is_greedy = decode.search == "beam" and decode.beam == 1
    if not is_greedy and not model.head.autoregressive:
        raise UserError(
            f"search={decode.search} with beam={decode.beam} requires an autoregressive head; "
            f"{type(model.head).__name__} supports only greedy search"
        )


def validate_exact_search(rules: GenerationRules) -> None:
    """Raises `UserError` if an imported model has a generation rule that exact search lacks."""
    is_set = {
        "repetition_penalty": rules.repetition_penalty != 1,
        "sequence_bias": bool(rules.sequence_biases),
        "bad_words_ids": bool(rules.banned_sequences),
        "begin_suppress_tokens": bool(rules.begin_suppressed_ids),
        "eos_token_id": rules.end_ids != (END,),
    }
    unsupported_rules = [name for name in is_set if is_set[name]]
    if unsupported_rules:
        raise UserError(
            f"exact search cannot follow the checkpoint's {', '.join(unsupported_rules)}; use beam "
            "search"
        )


def _validate_regularization(settings: Settings, model: Seq2Seq, experiment: Experiment) -> None:
    data = settings.data
    train = settings.train
    if train.consistency:
        is_pure_ctc = isinstance(model.head, CTCHead) and model.head.weight == 1
        require(
            model.head.autoregressive and not is_pure_ctc,
            "train.consistency",
            "a decoder that predicts each token",
        )

    for name in ("subword_dropout", "both_directions"):
        if getattr(train, name):
            require(
                data.form == "pairs"
                and not (settings.model.has_copy_outputs or has_fixed_output_length(model)),
                f"train.{name}",
                "pairs of texts, and a model that neither copies nor predicts labels",
            )
            require(
                not experiment.columns, f"train.{name}", "fixed pairs, without Experiment.columns"
            )
    if train.subword_dropout:
        has_subwords = "subword" in (data.source_tokens, data.target_tokens)
        require(has_subwords, "train.subword_dropout", "a side that is tokenized by subword")
    if train.both_directions:
        require(
            settings.model.share_embeddings and data.source_tokens == data.target_tokens,
            "train.both_directions",
            "model.share_embeddings=true and the same token unit on both sides",
        )
        require(
            not (data.features or data.joint or data.source_prefix or settings.risk.reward),
            "train.both_directions",
            "a run without features, --joint, data.source_prefix or risk.reward",
        )


def _validate_model(settings: Settings, model: Seq2Seq) -> None:
    data = settings.data
    if settings.model.pyramid and (settings.model.has_copy_outputs or is_tagger(model)):
        raise UserError(
            "copying or tagging requires one encoder output per token, and so model.pyramid=0, not "
            f"{settings.model.pyramid}"
        )
    if isinstance(model.encoder, DenseEncoder) or isinstance(model.decoder, DirectDecoder):
        raise UserError("a dense encoder or a direct decoder requires data.form=series")

    if settings.model.copy:
        require(model.attends, "model.copy", "a decoder with attention")
        if data.source_tokens != data.target_tokens:
            raise UserError(
                f"model.copy requires the same token unit on both sides, but data.source_tokens="
                f"{data.source_tokens} and data.target_tokens={data.target_tokens}"
            )

    is_transducer = model.encoder is not None and not has_fixed_output_length(model)
    if isinstance(model.head, EditHead):
        require(is_transducer, "model.head=edit", "an encoder, and no tagger or classifier")
    if isinstance(model.head, CTCHead):
        require(
            is_transducer and not settings.model.copy,
            "model.head=ctc",
            "an encoder, no model.copy, and no tagger or classifier",
        )
        if settings.train.coverage:
            require(model.decoder.attends, "train.coverage", "a decoder with attention")
