"""Builds a run from a Hugging Face checkpoint: its settings, tokenizers and parameters."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from seq2seq_jax.config import ModelSettings, Settings, override_settings
from seq2seq_jax.data.lengths import OutputLimit
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import Experiment
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.models.frontends import WhisperFrontend
from seq2seq_jax.pretrained import weights
from seq2seq_jax.pretrained.checkpoint import Checkpoint, Tensors
from seq2seq_jax.pretrained.families import Family, get_family
from seq2seq_jax.pretrained.generation import GenerationSpec
from seq2seq_jax.pretrained.lora import merge_adapter
from seq2seq_jax.pretrained.tokenizer_files import Side
from seq2seq_jax.pretrained.vocabulary import Vocabulary, build_vocabulary
from seq2seq_jax.runs import staging
from seq2seq_jax.runs.checkpoints import CheckpointManager
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.metadata import write_metadata
from seq2seq_jax.tasks.audio import whisper_features
from seq2seq_jax.tasks.audio.reader import FRAMES_PER_SECOND, SPEECH_SAMPLE_RATE
from seq2seq_jax.tasks.registry import create_untrained_run
from seq2seq_jax.tasks.text.metadata import TextMetadata
from seq2seq_jax.tasks.text.run import Run
from seq2seq_jax.tasks.text.vocabularies import apply_source_settings

# The settings that a user may override in an import: these paths, and all paths in these groups.
_OVERRIDABLE_PATHS = ("data.source_prefix", "data.cut_source", "data.language")
_OVERRIDABLE_GROUPS = ("decode.", "train.")
_COMMON_SETTINGS = {
    "model.encoder": "transformer",
    "model.decoder": "transformer",
    "model.share_embeddings": True,
    "data.source_tokens": "subword",
    "data.target_tokens": "subword",
    "data.decompose": False,
    # Fine-tuning takes three epochs of 2,000 pairs, with small batches.
    "train.effort": 0.1,
    "train.min_steps": 200,
    "train.batch_size": 8,
    "train.max_buckets": 3,
    "train.weight_decay": 0.01,
    "train.label_smoothing": 0,
    "train.eval_every": 250,
}
_MAX_TEXT_LENGTH = 1_023  # With EOS, this fills BART's 1,024 positions.
# Unless the checkpoint sets a length, an output may have 64 tokens, or 1.7 per source token.
_TEXT_OUTPUT_LIMIT = OutputLimit(ratio=36, longest_source=32, longest_target=36)
# The only values of Whisper's feature extractor that `WhisperAudioReader` implements.
_FEATURE_EXTRACTOR_FIELDS = {
    "sampling_rate": SPEECH_SAMPLE_RATE,
    "n_fft": whisper_features.WINDOW_LENGTH,
    "hop_length": whisper_features.HOP_LENGTH,
    "dither": 0,
    "padding_value": 0,
    "padding_side": "right",
}


def import_run(
    checkpoint: PathLike, workdir: PathLike | None = None, settings: Mapping[str, Any] | None = None
) -> Run:
    """Converts a pretrained T5, BART, Marian or Whisper from Hugging Face into a saved run.

    Args:
        checkpoint: A model on the Hugging Face hub, as `NAME` or `NAME@REVISION`, or a directory
            that Transformers saved. Its weights must be in safetensors. A PEFT LoRA adapter in the
            same directory is merged into them.
        workdir: The run directory, which must not hold a run. By default it is in `runs/`, and
            named after the checkpoint.
        settings: Overrides by path: `data.source_prefix`, `data.cut_source`, `data.language`, any
            `decode` setting, and any `train` setting, which becomes a default for fine-tuning.

    Returns:
        The run. Every subcommand accepts its directory, and `init_from` fine-tunes it.

    Raises:
        UserError: If the checkpoint is missing, invalid or unsupported. Nothing is written then.

    Example:
        `import_run("google-t5/t5-small").predict(["translate English to German: Good day."])`
    """
    location = os.fspath(checkpoint)
    if workdir is None:
        name_without_revision, _, _ = location.partition("@")
        workdir = Path("runs", Path(name_without_revision).resolve().name)
    run_directory = RunDirectory(workdir)
    run_directory.validate_workdir()
    _validate_no_run(run_directory)
    _validate_overrides(settings or {})

    run = load_pretrained_run(location, settings, run_directory)
    with run_directory.lock():
        _validate_no_run(run_directory)  # Another process may have saved one during the download.
        with staging.replace_run(run_directory) as staged_directory:
            no_hashes = np.zeros(0, "<u8")
            write_metadata(staged_directory, run.metadata, splits={}, training_hashes=no_hashes)
            CheckpointManager(staged_directory).save(step=0, progress={}, variables=run.variables)
    parameter_count = sum(array.size for array in jax.tree.leaves(run.weights))
    log.info(f"imported {run.metadata.pretrained}, with {pluralize(parameter_count, 'parameter')}")
    return run


def load_pretrained_run(
    checkpoint_name: str,
    overrides: Mapping[str, Any] | None = None,
    run_directory: RunDirectory | None = None,
) -> Run:
    """Returns a checkpoint as a run in memory, and writes nothing.

    Args:
        checkpoint_name: A directory, or NAME or NAME@REVISION on the hub.
        overrides: The user's settings, by path.
        run_directory: The directory that the run refers to; by default the checkpoint's.
    """
    checkpoint = Checkpoint(checkpoint_name)
    family = get_family(checkpoint.config)
    overrides = dict(overrides or {})
    generation = GenerationSpec(checkpoint, overrides)
    if generation.language:  # The user may have given its name in place of its code.
        overrides["data.language"] = generation.language
    settings = override_settings(_build_settings(checkpoint, family, generation), overrides)

    tensors = checkpoint.read_weights()
    merge_adapter(checkpoint, tensors)
    declared_model = settings.model
    has_text_source = not checkpoint.is_whisper
    model = _untie_embeddings(declared_model, tensors, has_text_source)
    settings = dataclasses.replace(settings, model=model)

    target = _read_vocabulary(checkpoint, generation, "target", tensors, model)
    source = None
    if has_text_source:
        source = _read_vocabulary(checkpoint, generation, "source", tensors, model)
    metadata = _build_metadata(checkpoint, generation, settings, source, target)
    run_directory = run_directory or RunDirectory(checkpoint.directory)
    run = create_untrained_run(run_directory, metadata, Experiment())
    assert isinstance(run, Run)
    run.text_decoder.make_request()  # It raises if the `decode` settings conflict.

    param_shapes = run.get_variable_shapes()["params"]
    token_params = weights.extract_token_params(tensors, source, target, declared_model)
    params = weights.convert_weights(tensors, token_params, param_shapes, family, model.gated)
    run.variables = {"params": params}
    return run


def _validate_no_run(run_directory: RunDirectory) -> None:
    if run_directory.has_checkpoint():
        raise UserError(f"{run_directory} already holds a run; import into a new directory")


def _validate_overrides(overrides: Mapping[str, Any]) -> None:
    allowed_prefixes = (*_OVERRIDABLE_GROUPS, *_OVERRIDABLE_PATHS)
    forbidden_paths = sorted(path for path in overrides if not path.startswith(allowed_prefixes))
    if forbidden_paths:
        allowed = [*(f"{group}*" for group in _OVERRIDABLE_GROUPS), *_OVERRIDABLE_PATHS]
        raise UserError(
            f"an import cannot set {forbidden_paths[0]}; it accepts {', '.join(allowed)}"
        )


def _build_settings(checkpoint: Checkpoint, family: Family, generation: GenerationSpec) -> Settings:
    """Returns the settings that the checkpoint's configs imply."""
    config = checkpoint.config
    values: dict[str, Any] = {
        **_COMMON_SETTINGS,
        "model.embedding": config["d_model"],
        "model.hidden": config["d_model"],
        "train.learning_rate": family.learning_rate,
        "train.metrics": family.metrics,
    }
    for name, value in family.convert_config(config).items():
        values[f"model.{name}"] = value
    if checkpoint.is_whisper:
        _validate_feature_extractor(checkpoint)
        max_frames = WhisperFrontend.stride * config["max_source_positions"]
        values |= {
            "data.form": "audio",
            "data.sample_rate": SPEECH_SAMPLE_RATE,
            "data.mels": config["num_mel_bins"],
            "data.max_length": max_frames,
            "data.min_seconds": max_frames / FRAMES_PER_SECOND,
        }
    else:
        values["data.max_length"] = _MAX_TEXT_LENGTH
        values["data.source_prefix"] = (config.get("prefix") or "").strip()
    return override_settings(Settings(), values | generation.build_decode_settings())


def _validate_feature_extractor(checkpoint: Checkpoint) -> None:
    """Raises `UserError` if Whisper's feature extractor computes other features than ours."""
    fields = checkpoint.read_json("processor_config.json").get("feature_extractor")
    fields = fields or checkpoint.read_json("preprocessor_config.json")
    for name, supported_value in _FEATURE_EXTRACTOR_FIELDS.items():
        if fields.get(name, supported_value) != supported_value:
            raise UserError(
                f"the feature extractor of {checkpoint.name} has {name}={fields[name]!r}; only "
                f"{supported_value!r} is supported"
            )


def _untie_embeddings(
    model: ModelSettings, tensors: Tensors, has_text_source: bool
) -> ModelSettings:
    """Returns `model` with matrices tied only if they are equal, whatever the config declares."""
    target_embedding = weights.get_tensor(tensors, weights.TARGET_EMBEDDING_NAMES)
    if not weights.are_tied(target_embedding, weights.get_output_matrix(tensors)):
        model = dataclasses.replace(model, tie_output=False)
    source_embedding = weights.get_tensor(tensors, weights.SOURCE_EMBEDDING_NAMES)
    if has_text_source and not weights.are_tied(target_embedding, source_embedding):
        model = dataclasses.replace(model, share_embeddings=False)
    return model


def _read_vocabulary(
    checkpoint: Checkpoint,
    generation: GenerationSpec,
    side: Side,
    tensors: Tensors,
    model: ModelSettings,
) -> Vocabulary:
    """Returns the vocabulary of `side`, sized by its embedding and its learned positions."""
    source_positions, target_positions = model.learned_positions
    if side == "source":
        embedding = weights.get_tensor(tensors, weights.SOURCE_EMBEDDING_NAMES)
        position_count = source_positions
    else:
        embedding = weights.get_tensor(tensors, weights.TARGET_EMBEDDING_NAMES)
        position_count = target_positions
    return build_vocabulary(
        checkpoint,
        generation,
        side,
        embedding_count=len(embedding),
        position_count=position_count if model.positions == "learned" else None,
    )


def _build_metadata(
    checkpoint: Checkpoint,
    generation: GenerationSpec,
    settings: Settings,
    source: Vocabulary | None,
    target: Vocabulary,
) -> TextMetadata:
    """Returns the run's metadata. If `source` is None, the source is audio."""
    metadata = TextMetadata(
        settings=settings,
        data={},
        output_limit=_TEXT_OUTPUT_LIMIT,
        target=target.tokenizer,
        pretrained=checkpoint.name,
    )
    if source is not None:
        source_tokenizer = apply_source_settings(source.tokenizer, settings.data)
        return dataclasses.replace(metadata, source=source_tokenizer)

    reader = whisper_features.WhisperAudioReader(
        sample_rate=SPEECH_SAMPLE_RATE,
        mel_count=settings.data.mels,
        max_frames=settings.data.max_length,
        max_initial_timestamp=generation.whisper_config.max_initial_timestamp_index,
    )
    output_limit = OutputLimit(
        ratio=1, longest_source=reader.max_frames, longest_target=target.tokenizer.max_length
    )
    return dataclasses.replace(
        metadata, reader=apply_source_settings(reader, settings.data), output_limit=output_limit
    )
