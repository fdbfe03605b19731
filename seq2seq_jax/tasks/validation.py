"""Validation of settings that several tasks share."""

from seq2seq_jax.config import Settings
from seq2seq_jax.errors import require
from seq2seq_jax.experiment import Experiment
from seq2seq_jax.models.edit_transducer import EditHead
from seq2seq_jax.models.ensemble import Ensemble
from seq2seq_jax.models.seq2seq import Seq2Seq


def is_tagger(model: Seq2Seq) -> bool:
    """Returns whether the decoder declares exactly one output per source token."""
    # A source length of 2 distinguishes a tagger from a classifier, which always has one output.
    return model.decoder.output_length(2) == 2


def has_fixed_output_length(model: Seq2Seq | Ensemble) -> bool:
    """Returns whether the source determines the output length, as for a tagger or a classifier."""
    return model.decoder.output_length(1) is not None


def validate_continuous_data(settings: Settings, experiment: Experiment) -> None:
    """Raises `UserError` for options that do not apply to data that is one long sequence."""
    form = f"data.form={settings.data.form}"
    require(
        not settings.risk.reward,
        f"risk.reward={settings.risk.reward}",
        f"independent examples with text targets, not {form}",
    )
    require(
        not settings.data.folds,
        "cross-validation",
        f"independent examples with no temporal order, not {form}",
    )
    require(
        not experiment.augment and not experiment.generate,
        "an experiment's augment or generate function",
        f"independent examples, not {form}",
    )


def validate_non_text_source(settings: Settings, model: Seq2Seq) -> None:
    """Raises `UserError` for options that require source tokens, if the sources are not text."""
    form = f"data.form={settings.data.form}"
    require(model.encoder is not None, form, "an encoder")
    requirement = f"sources that are text, not {form}"
    require(not settings.data.features, "data.features", requirement)
    require(not settings.data.joint, "--joint", requirement)
    require(not settings.model.copy, "model.copy", requirement)
    require(not isinstance(model.head, EditHead), "model.head=edit", requirement)
    require(not settings.model.feature_set, "model.feature_set", requirement)
    require(not settings.model.share_embeddings, "model.share_embeddings", requirement)
    require(not is_tagger(model), "a tagger", requirement)
