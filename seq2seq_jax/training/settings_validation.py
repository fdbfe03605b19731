"""Rejects settings that conflict with each other, and settings that a run would never read."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

from seq2seq_jax.config import (
    SEARCH_OPTIONS,
    ModelSettings,
    Settings,
    TrainSettings,
    flatten_settings,
    format_setting,
)
from seq2seq_jax.data.batching import DatasetSize
from seq2seq_jax.errors import UserError, build_choice_error, require
from seq2seq_jax.experiment import Experiment
from seq2seq_jax.metrics.summary import BUILT_IN_METRICS
from seq2seq_jax.models.capabilities import iterate_modules
from seq2seq_jax.models.classification import Classifier, NoDecoder, Tagger
from seq2seq_jax.models.convolutions import ConvolutionalEncoder
from seq2seq_jax.models.ctc import CTCHead
from seq2seq_jax.models.edit_transducer import EditHead
from seq2seq_jax.models.factory import (
    SUBLAYER_TYPES,
    build_placeholder_model,
    get_custom_components,
)
from seq2seq_jax.models.heads import CopyHead
from seq2seq_jax.models.rnn import AttentionDecoder, ContextDecoder, RNNDecoder, RNNEncoder
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.models.sublayers import DEFAULT_MLP_RATIO
from seq2seq_jax.models.tide import DenseEncoder, DirectDecoder
from seq2seq_jax.models.transformer import (
    TransformerDecoder,
    TransformerEncoder,
    TransformerStack,
)
from seq2seq_jax.models.transformer_options import TransformerOptions
from seq2seq_jax.tasks.registry import find_inapplicable_settings, get_task
from seq2seq_jax.training.defaults import resolve_settings
from seq2seq_jax.training.optimizer import OptimizerFactory, create_optimizer
from seq2seq_jax.user_code import declares_parameter

# The keys of results.json and metrics.jsonl that are not metrics. A custom metric must not use one.
RESERVED_RESULT_KEYS = frozenset(
    {
        "baselines",
        "beam",
        "best_step",
        "by_group",
        "by_length",
        "calibration_error",
        "confidence",
        "correction",
        "count",
        "counted_by",
        "coverage",
        "dev",
        "each_fold",
        "errors",
        "glossary",
        "group_mean",
        "interval",
        "intervals",
        "loss",
        "mase_season",
        "members",
        "over_seeds",
        "overlap",
        "parameters",
        "reward",
        "rmse",
        "search",
        "season",
        "seed",
        "seeds",
        "settings",
        "signatures",
        "split",
        "step",
        "steps",
        "tuning",
        "unended",
        "unknown_pretraining",
        "unproven",
        "widening",
        "workdir",
    }
)
TRANSFORMER_OPTIONS = tuple(field.name for field in dataclasses.fields(TransformerOptions))
SCHEDULE_FIELDS = ("learning_rate", "schedule", "warmup")
OPTIMIZER_FIELDS = (*SCHEDULE_FIELDS, "optimizer", "beta1", "beta2", "clip", "weight_decay")
BUILT_IN_LOSS_PATHS = (
    "train.label_smoothing",
    "train.coverage",
    "train.consistency",
    "forcing.schedule",
    "forcing.ratio",
    "risk.samples",
    "risk.likelihood",
)

_allowed_paths = ContextVar[frozenset[str]]("allowed_paths", default=frozenset())


def validate_compatibility(settings: Settings, model: Seq2Seq, experiment: Experiment) -> None:
    """Raises `UserError` for settings that are each valid, but not together.

    Args:
        settings: All the settings of the run.
        model: What `settings.model` builds.
        experiment: Supplies any custom components and metrics.
    """
    _validate_metric_names(settings, experiment)
    data = settings.data
    if data.folds == 1:
        raise UserError("data.folds=1 is invalid: cross-validation requires at least 2 folds")
    if data.fold > max(data.folds, 1):
        raise UserError(f"data.fold={data.fold} must not exceed data.folds={data.folds}")
    _validate_encoder_and_decoder(settings, model, experiment)
    _validate_head(settings, model)
    if experiment.loss:
        _validate_custom_loss(settings, experiment)
    _validate_tensor_parallel(settings, model, experiment)
    if settings.train.precision != "float32" and settings.model.dtype != "float32":
        raise UserError(
            f"train.precision={settings.train.precision} requires model.dtype=float32, not "
            f"{settings.model.dtype}"
        )
    packing_conflict = settings.train.pack and find_packing_conflict(settings, model, experiment)
    if packing_conflict:
        raise UserError(f"train.pack=true cannot be combined with {packing_conflict}")
    get_task(settings).validate_settings(settings, model, experiment)


def find_packing_conflict(settings: Settings, model: Seq2Seq, experiment: Experiment) -> str | None:
    """Returns a phrase for what requires each example to have its own row, if anything does."""
    forcing = settings.forcing
    conflicts = {
        f"data.form={settings.data.form}": settings.data.form != "pairs",
        "a model whose components do not all declare supports_packing, as a Transformer's do": (
            not model.supports_packing or settings.model.has_copy_outputs
        ),
        "scheduled sampling": forcing.schedule != "constant" or forcing.ratio != 1,
        "risk.reward": settings.risk.reward,
        "train.coverage": settings.train.coverage,
        "Experiment.loss": experiment.loss,
    }
    return next((phrase for phrase, applies in conflicts.items() if applies), None)


def _validate_custom_loss(settings: Settings, experiment: Experiment) -> None:
    """Rejects the options of the built-in losses, and data that `Experiment.loss` cannot get."""
    form = settings.data.form
    require(form != "text", "Experiment.loss", "independent examples, not data.form=text")
    if experiment.columns:
        require(form == "pairs", "Experiment.columns", f"data.form=pairs, not {form}")
        if settings.data.deduplicate:
            raise UserError(
                "data.deduplicate would drop rows that differ only in Experiment.columns; remove "
                "one of them"
            )
        require(
            not (experiment.augment or experiment.generate or settings.data.augments_texts),
            "Experiment.columns",
            "fixed training pairs, without augment, generate, data.new_stems or data.match_case",
        )

    reads_reward = declares_parameter(experiment.loss, "reward")
    if reads_reward and not settings.risk.reward:
        raise UserError("Experiment.loss has a parameter named reward; select one with risk.reward")
    if settings.risk.reward and not reads_reward:
        raise UserError(
            f"risk.reward={settings.risk.reward} has no effect on Experiment.loss; remove it, or "
            "give the loss a parameter named reward"
        )
    values = flatten_settings(settings)
    default_values = flatten_settings(Settings())
    for path in BUILT_IN_LOSS_PATHS:
        # The default label smoothing is not 0, which also describes a custom loss.
        is_no_smoothing = path == "train.label_smoothing" and values[path] == 0
        if values[path] != default_values[path] and not is_no_smoothing:
            raise UserError(
                f"{path}={format_setting(values[path])} has no effect with Experiment.loss, which "
                "replaces the built-in loss; remove it, or reset it to "
                f"{format_setting(default_values[path])}"
            )


def _validate_metric_names(settings: Settings, experiment: Experiment) -> None:
    reserved_names = experiment.metrics.keys() & {*BUILT_IN_METRICS, *RESERVED_RESULT_KEYS}
    if reserved_names:
        raise UserError(
            f"{min(reserved_names)!r} is a key of the results; give your metric another name"
        )
    valid_names = [*BUILT_IN_METRICS, *experiment.metrics]
    for name in settings.train.metrics:
        if name not in valid_names:
            raise build_choice_error("train.metrics", name, valid_names)


def _validate_encoder_and_decoder(
    settings: Settings, model: Seq2Seq, experiment: Experiment
) -> None:
    model_settings = settings.model
    if model_settings.pyramid and isinstance(
        model.encoder, TransformerEncoder | ConvolutionalEncoder
    ):
        raise UserError(f"model.pyramid={model_settings.pyramid} requires a recurrent encoder")
    if model_settings.adapters and not _may_have_transformer(model_settings, model, experiment):
        raise UserError(f"model.adapters={model_settings.adapters} requires a Transformer")
    if not (model.encoder or model.decoder.feedback):
        raise UserError(f"model.decoder={model_settings.decoder} requires an encoder")
    if settings.train.coverage and not model.attends:
        raise UserError(
            f"train.coverage={settings.train.coverage} requires a decoder with attention"
        )


def _may_have_transformer(settings: ModelSettings, model: Seq2Seq, experiment: Experiment) -> bool:
    # A custom component may build its Transformer in `setup`, where it cannot be seen yet.
    custom_components = get_custom_components(settings, experiment.parts)
    return (
        "encoder" in custom_components
        or "decoder" in custom_components
        or any(isinstance(module, TransformerStack) for module in iterate_modules(model))
    )


def _validate_tensor_parallel(settings: Settings, model: Seq2Seq, experiment: Experiment) -> None:
    shard_count = settings.train.tensor_parallel
    if shard_count > 1 and not _may_have_transformer(settings.model, model, experiment):
        raise UserError(f"train.tensor_parallel={shard_count} requires a Transformer")
    for stack in iterate_modules(model):
        if not isinstance(stack, TransformerStack):
            continue
        sizes = {"heads": stack.heads, "kv_heads": stack.family.kv_heads or stack.heads}
        if not callable(stack.feed_forward):
            sizes["feed_forward"] = stack.feed_forward or DEFAULT_MLP_RATIO * stack.features
        for name, size in sizes.items():
            if size % shard_count:
                raise UserError(
                    f"train.tensor_parallel={shard_count} must divide model.{name}={size}"
                )


def _validate_head(settings: Settings, model: Seq2Seq) -> None:
    model_settings = settings.model
    head = model.head
    if isinstance(head, CopyHead | EditHead) and not model_settings.has_copy_outputs:
        raise UserError(
            f"{type(head).__name__} requires model.copy=true, which gives it the ids to copy"
        )
    if model_settings.feature_set and not isinstance(head, EditHead):
        raise UserError("model.feature_set=true requires an EditHead")
    if model_settings.tie_output in ("scaled", "plain"):
        feature_size = (model_settings.hidden, *model_settings.deep_output)[-1]
        appends_context = (
            isinstance(model.decoder, ContextDecoder) and not model_settings.deep_output
        )
        if feature_size != model_settings.embedding or appends_context:
            raise UserError(
                f"model.tie_output={model_settings.tie_output} requires decoder features of the "
                f"same size as model.embedding={model_settings.embedding}"
            )
    if not head.autoregressive:
        if model.decoder.feedback:
            raise UserError("a SequenceHead requires model.decoder=none or tagger")
        if settings.risk.reward:
            raise UserError(
                f"risk.reward={settings.risk.reward} requires a head that predicts each token"
            )


class UsageRule(NamedTuple):
    """The settings `names` are read only if `is_met`, which `requirement` describes."""

    names: tuple[str, ...]
    requirement: str
    is_met: bool


@contextlib.contextmanager
def allow_unused_settings(paths: Iterable[str]) -> Iterator[None]:
    """Accepts `paths` even if unused. A sweep allows the settings that any of its runs uses."""
    token = _allowed_paths.set(frozenset(paths))
    try:
        yield
    finally:
        _allowed_paths.reset(token)


def validate_unchanged(
    requirements: Mapping[str, str], settings: Settings, reference: Settings
) -> None:
    """Raises `UserError` for an unused setting whose value the user has changed.

    Args:
        requirements: What each unused setting requires in order to have an effect, by its path.
        settings: The settings of the run.
        reference: The experiment's settings or, when resuming, the saved ones.
    """
    values = flatten_settings(settings)
    reference_values = flatten_settings(reference)
    for path, requirement in requirements.items():
        if values[path] != reference_values[path] and path not in _allowed_paths.get():
            raise UserError(
                f"{path}={format_setting(values[path])} has no effect without {requirement}; "
                "remove it"
            )


def find_unused_settings(
    settings: Settings, model: Seq2Seq, experiment: Experiment, is_pretrained: bool
) -> dict[str, str]:
    """Returns what each unused setting requires in order to have an effect, by its path.

    Args:
        settings: All the settings of the run.
        model: What `settings.model` builds.
        experiment: Supplies any custom components and optimizer.
        is_pretrained: Whether the run starts from an imported checkpoint.
    """
    rules_by_group: dict[str, Iterable[UsageRule]] = {
        "data": _list_data_rules(settings, model),
        "train": _list_train_rules(settings, model, experiment),
        "forcing": _list_forcing_rules(settings, model),
        "decode": _list_decode_rules(settings),
        "model": _list_model_rules(settings, model, experiment),
        "risk": [UsageRule(("samples", "likelihood"), "a risk.reward", bool(settings.risk.reward))],
    }
    unused = {
        f"{group}.{name}": rule.requirement
        for group, rules in rules_by_group.items()
        for rule in rules
        if not rule.is_met
        for name in rule.names
    }
    if not is_pretrained:
        unused |= get_task(settings).pretrained_only_settings
    return unused | find_inapplicable_settings(settings)


def _list_data_rules(settings: Settings, model: Seq2Seq) -> Iterator[UsageRule]:
    data = settings.data
    source_names = (
        "source_tokens",
        "source_vocabulary",
        "source_min_count",
        "source_prefix",
        "cut_source",
        "lowercase",
        "match_case",
    )
    yield UsageRule(source_names, "an encoder", model.encoder is not None)
    yield UsageRule(("source_min_count",), "words or characters", data.source_tokens != "subword")
    yield UsageRule(("target_min_count",), "words or characters", data.target_tokens != "subword")
    yield UsageRule(("match_case",), "data.lowercase=false", not data.lowercase)
    has_characters = "char" in (data.source_tokens, data.target_tokens)
    yield UsageRule(
        ("decompose", "decompose_case"), "a side that is tokenized by char", has_characters
    )


def _list_train_rules(
    settings: Settings, model: Seq2Seq, experiment: Experiment
) -> Iterator[UsageRule]:
    train = settings.train
    has_automatic_length = train.steps is None and train.epochs is None
    yield UsageRule(
        ("effort", "min_steps"), "automatic train.epochs and train.steps", has_automatic_length
    )
    yield UsageRule(("epochs",), "automatic train.steps", train.steps is None)
    yield UsageRule(("batch_size",), "train.batch_tokens=auto", train.batch_tokens is None)
    yield UsageRule(
        ("label_smoothing",), "a head that predicts each token", model.head.autoregressive
    )
    is_pure_ctc = isinstance(model.head, CTCHead) and model.head.weight == 1
    yield UsageRule(("label_smoothing",), "a decoder in addition to CTC", not is_pure_ctc)
    yield UsageRule(("consistency",), "cross-entropy, not a risk.reward", not settings.risk.reward)
    dropout_rates = (
        settings.model.dropout,
        settings.model.attention_dropout,
        settings.model.masking,
    )
    yield UsageRule(("consistency",), "dropout", any(rate != 0 for rate in dropout_rates))
    if experiment.optimizer is None:
        yield UsageRule(("beta1", "beta2"), "Adam or Muon", train.optimizer in ("adam", "muon"))
        return
    read_fields = _find_fields_read_by_optimizer(settings, experiment.optimizer)
    for name in OPTIMIZER_FIELDS:
        yield UsageRule((name,), "an experiment's optimizer that reads it", name in read_fields)


def _list_forcing_rules(settings: Settings, model: Seq2Seq) -> Iterator[UsageRule]:
    forcing = settings.forcing
    is_scheduled = forcing.schedule != "constant"
    yield UsageRule(("final",), "a decaying forcing.schedule", is_scheduled)
    yield UsageRule(("per", "feed"), "a forcing.ratio below 1", is_scheduled or forcing.ratio < 1)
    head = model.head
    feeds_head = head.autoregressive and head.stateful and head.loss_needs_state
    yield UsageRule(
        ("schedule", "ratio", "final", "per", "feed"),
        "a decoder that is fed its outputs",
        model.decoder.feedback or feeds_head,
    )


def _list_decode_rules(settings: Settings) -> Iterator[UsageRule]:
    for search, names in SEARCH_OPTIONS.items():
        is_chosen = settings.decode.search == search
        yield UsageRule(names, f"decode.search={search}", is_chosen)
    yield UsageRule(
        ("paths", "interval"), "model.output=gaussian", settings.model.output == "gaussian"
    )


def _list_model_rules(
    settings: Settings, model: Seq2Seq, experiment: Experiment
) -> Iterator[UsageRule]:
    has_attention = isinstance(model.decoder, AttentionDecoder)
    # The factories that were given the settings: a cell's gets only a size.
    custom_components = set(get_custom_components(settings.model, experiment.parts)) - {"cell"}
    if not has_attention:
        custom_components.discard("attention")
    if model.encoder is None:
        custom_components.discard("frontend")
    if custom_components.isdisjoint({"encoder", "decoder"}):  # Those may call a sublayer's factory.
        stacks = [
            module for module in iterate_modules(model) if isinstance(module, TransformerStack)
        ]
        yield UsageRule(SUBLAYER_TYPES, "a Transformer", bool(stacks))
        has_cross_attention = any(stack.attends for stack in stacks)
        yield UsageRule(
            ("cross_attention",), "a Transformer decoder and an encoder", has_cross_attention
        )

    rules = list(_list_builtin_model_rules(settings.model, model))
    if not custom_components:
        yield from rules
        if "data.source_tokens" not in find_inapplicable_settings(settings):  # The source is text.
            yield UsageRule(("masking",), "model.head=edit", isinstance(model.head, EditHead))
        return
    read_fields = _find_fields_read_by_model(settings.model, experiment)
    for name in {name for rule in rules for name in rule.names}:
        yield UsageRule((name,), "a component whose factory reads it", name in read_fields)


def _list_builtin_model_rules(settings: ModelSettings, model: Seq2Seq) -> Iterator[UsageRule]:
    encoder = model.encoder
    decoder = model.decoder
    rnns = [side for side in (encoder, decoder) if isinstance(side, RNNEncoder | RNNDecoder)]
    has_transformer = isinstance(encoder, TransformerStack) or isinstance(decoder, TransformerStack)
    has_attention = isinstance(decoder, AttentionDecoder)
    has_decoder_layers = not isinstance(decoder, DirectDecoder | Tagger | Classifier | NoDecoder)
    is_ctc = settings.head == "ctc"

    yield UsageRule(("frontend", "encoder_layers", "bridge"), "an encoder", encoder is not None)
    yield UsageRule(("decoder_layers",), "a recurrent or Transformer decoder", has_decoder_layers)
    yield UsageRule(
        ("residual",), "two recurrent layers or more", any(rnn.layers > 1 for rnn in rnns)
    )
    yield UsageRule(
        ("cell", "residual", "layer_norm"), "a recurrent encoder or decoder", bool(rnns)
    )
    yield UsageRule(
        ("bidirectional", "reverse_source"), "a recurrent encoder", isinstance(encoder, RNNEncoder)
    )
    yield UsageRule(("bridge",), "a recurrent decoder", isinstance(decoder, RNNDecoder))
    yield UsageRule(("attention", "input_feeding"), "model.decoder=attention", has_attention)

    yield UsageRule(
        ("feed_forward", "positions", *TRANSFORMER_OPTIONS), "a Transformer", has_transformer
    )
    yield UsageRule(
        ("learned_positions",), "model.positions=learned", settings.positions == "learned"
    )
    yield UsageRule(
        ("relative_buckets", "relative_reach"),
        "model.positions=relative",
        settings.positions == "relative",
    )
    yield UsageRule(
        ("heads",),
        "a Transformer or model.attention=multi_head",
        has_transformer or (has_attention and settings.attention == "multi_head"),
    )
    yield UsageRule(("span",), "model.decoder=transformer", isinstance(decoder, TransformerDecoder))

    # These components always correct the linear baseline, so only false would be ignored.
    is_direct = isinstance(encoder, DenseEncoder) or isinstance(decoder, DirectDecoder)
    yield UsageRule(
        ("linear_path",),
        "neither a dense encoder nor a direct decoder",
        settings.linear_path or not is_direct,
    )

    yield UsageRule(("upsample",), "model.head=ctc", is_ctc)
    yield UsageRule(("ctc_weight",), "model.head=ctc and a decoder", is_ctc and has_decoder_layers)
    yield UsageRule(
        ("deep_output", "tie_output"),
        "a head other than model.head=edit",
        not isinstance(model.head, EditHead),
    )


def _find_fields_read_by_model(settings: ModelSettings, experiment: Experiment) -> set[str]:
    """Returns the fields of `settings` that the factories of the model's components read."""
    return _find_read_fields(
        settings, lambda group: build_placeholder_model(group, experiment.parts)
    )


def _find_fields_read_by_optimizer(settings: Settings, factory: OptimizerFactory) -> set[str]:
    """Returns the fields of `settings.train` that a custom optimizer's `factory` reads.

    A factory that keeps or calls the learning rate schedule reads that schedule's fields.
    """
    # In training, the factory gets resolved settings. Any dataset size will do here.
    settings = resolve_settings(settings, DatasetSize(example_count=1_000, mean_length=10))

    def build_from_settings(train: TrainSettings) -> object:
        return create_optimizer(
            dataclasses.replace(settings, train=train), lambda step: 0.01, factory
        )

    def build_from_schedule(train: TrainSettings) -> object:
        return create_optimizer(settings, lambda step: train.learning_rate, factory)

    read_fields = _find_read_fields(settings.train, build_from_settings)
    if "learning_rate" in _find_read_fields(settings.train, build_from_schedule):
        read_fields.update(SCHEDULE_FIELDS)
    return read_fields


def _find_read_fields[Group: (ModelSettings, TrainSettings)](
    group: Group, factory: Callable[[Group], object]
) -> set[str]:
    """Returns the fields of `group` that `factory(group)` reads, or that its result still could."""
    read_fields: set[str] = set()

    def record_read(self: Group, name: str) -> object:
        read_fields.add(name)
        return object.__getattribute__(self, name)

    recording_type = type(type(group).__name__, (type(group),), {"__getattribute__": record_read})
    recording_group = recording_type(**vars(group))
    reference = weakref.ref(recording_group)
    _result = factory(recording_group)
    del recording_group
    # A result that keeps the settings, as a closure does, may read any of them later.
    may_read_later = reference() is not None
    return set(vars(group)) if may_read_later else read_fields
