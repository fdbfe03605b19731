"""The tasks for pairs of texts and for running text."""

import functools
from collections.abc import Mapping

from seq2seq_jax.tasks.base import SettingsValidator, Task
from seq2seq_jax.tasks.text import commands, summary
from seq2seq_jax.tasks.text.dataset import TextDataset
from seq2seq_jax.tasks.text.ensemble import EnsembleRun
from seq2seq_jax.tasks.text.external_outputs import read_external_outputs
from seq2seq_jax.tasks.text.metadata import TextMetadata
from seq2seq_jax.tasks.text.modality import Modality, RunningTextModality
from seq2seq_jax.tasks.text.run import Run
from seq2seq_jax.tasks.text.validation import validate_pair_settings, validate_running_text_settings

_TEXT_OUTPUT_SETTINGS = (
    "data.alternatives",
    "data.decompose",
    "data.decompose_case",
    "data.lexicon",
    "data.max_length",
    "data.padding",
    "data.target_min_count",
    "data.target_tokens",
    "data.target_vocabulary",
    "model.backwards",
    "model.ctc_weight",
    "model.deep_output",
    "model.scale_embeddings",
    "model.tie_output",
    "model.upsample",
    "train.consistency",
    "train.label_smoothing",
    "train.subword_dropout",
    "decode.beam",
    "decode.budget",
    "decode.early_stop",
    "decode.length_penalty",
    "decode.lines",
    "decode.max_length",
    "decode.min_length",
    "decode.no_repeat",
    "decode.penalty_form",
    "decode.samples",
    "decode.search",
    "decode.unknown",
    "decode.utility",
)
_TEXT_SOURCE_SETTINGS = (
    "data.corpus_temperature",
    "data.corpus_weights",
    "data.cut_source",
    "data.deduplicate",
    "data.lowercase",
    "data.max_length_ratio",
    "data.match_case",
    "data.new_stems",
    "data.source_min_count",
    "data.source_prefix",
    "data.source_tokens",
    "data.source_vocabulary",
    "model.masking",
    "train.both_directions",
)
_TEXT_OUTPUT_FLAGS = (
    "beam",
    "budget",
    "each_word",
    "errors",
    "format",
    "glossary",
    "keep_markup",
    "length_penalty",
    "lexicon",
    "lines",
    "max_length",
    "min_length",
    "n_best",
    "no_repeat",
    "prefix",
    "samples",
    "search",
    "split_sentences",
    "temperature",
    "top_k",
    "top_p",
    "unknown",
    "utility",
)


def make_text_task(
    modality_type: type[Modality],
    validate_settings: SettingsValidator,
    setting_paths: tuple[str, ...],
    pretrained_only_settings: Mapping[str, str] | None = None,
) -> Task:
    """Returns a task whose outputs are text.

    Args:
        modality_type: Reads, splits and batches the task's data.
        validate_settings: As for `Task`.
        setting_paths: The task-specific settings, in addition to those of all text outputs.
        pretrained_only_settings: As for `Task`.
    """
    create_ensemble = functools.partial(EnsembleRun, modality_type)
    return Task(
        purpose="generates text",
        setting_paths=_TEXT_OUTPUT_SETTINGS + setting_paths,
        flag_names=_TEXT_OUTPUT_FLAGS,
        pretrained_only_settings=pretrained_only_settings or {},
        metadata_type=TextMetadata,
        validate_settings=validate_settings,
        read_dataset=functools.partial(TextDataset, modality_type),
        create_run=functools.partial(Run, modality_type),
        create_ensemble=create_ensemble if modality_type.has_source else None,
        predict=commands.predict,
        sample=commands.sample,
        score=commands.score,
        log_summary=summary.log_summary,
        build_report_sections=summary.build_report_sections,
        read_external_outputs=functools.partial(read_external_outputs, modality_type),
    )


PAIRS_TASK = make_text_task(Modality, validate_pair_settings, _TEXT_SOURCE_SETTINGS)
RUNNING_TEXT_TASK = make_text_task(
    RunningTextModality, validate_running_text_settings, ("data.window",)
)
