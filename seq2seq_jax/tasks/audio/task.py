"""The task `data.form=audio`: its reader, holdout, length checks, decoding and plot."""

import dataclasses
from collections.abc import Sequence
from typing import Self

from seq2seq_jax.config import DataSettings, Settings
from seq2seq_jax.data.media.paths import annotate_errors
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.data.splits import KeyFunction, SplitsByName
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples
from seq2seq_jax.input_limits import MAX_AUDIO_SECONDS
from seq2seq_jax.models.frontends import WhisperFrontend
from seq2seq_jax.tasks.audio.audio_io import validate_duration
from seq2seq_jax.tasks.audio.reader import FRAMES_PER_SECOND, AudioReader, read_duration
from seq2seq_jax.tasks.audio.transcription import transcribe_queries
from seq2seq_jax.tasks.audio.whisper_features import WhisperAudioReader
from seq2seq_jax.tasks.media.modality import MediaModality, SpeakerHoldout, validate_media_settings
from seq2seq_jax.tasks.media.plots import draw_features, open_timeline_figure
from seq2seq_jax.tasks.text.decode_request import DecodeRequest
from seq2seq_jax.tasks.text.modality import PairBatcher
from seq2seq_jax.tasks.text.plots import AttentionMap
from seq2seq_jax.tasks.text.run import Run
from seq2seq_jax.tasks.text.task import make_text_task
from seq2seq_jax.tasks.text.text_decoder import UNKNOWN_TEXT, Output


@dataclasses.dataclass(frozen=True)
class AudioHoldout(SpeakerHoldout):
    """Holds out only recordings of at most `max_seconds`, which the model can score.

    A longer one stays in the train split, whose length filter drops it and logs the count.
    """

    max_seconds: float = MAX_AUDIO_SECONDS

    def hold_out(
        self, input_splits: SplitsByName, seed: int, normalize: KeyFunction
    ) -> SplitsByName:
        if "dev" in input_splits:
            return input_splits
        short_examples = []
        long_examples = []
        for example in input_splits["train"]:
            if read_duration(example.source) > self.max_seconds:
                long_examples.append(example)
            else:
                short_examples.append(example)
        output_splits = super().hold_out({**input_splits, "train": short_examples}, seed, normalize)
        return {**output_splits, "train": [*output_splits["train"], *long_examples]}


@dataclasses.dataclass(frozen=True)
class AudioBatcher(PairBatcher):
    """For scoring, also rejects a recording that the model cannot read at once."""

    def validate_lengths(self, examples: TokenizedExamples, split_prefix: str = "") -> None:
        super().validate_lengths(examples, split_prefix)
        max_frames = examples.source.max_length
        for example, frame_count in zip(examples.pairs, examples.source.text_lengths, strict=True):
            if frame_count > max_frames:
                with annotate_errors(example.source):
                    validate_duration(
                        frame_count / FRAMES_PER_SECOND, max_seconds=max_frames / FRAMES_PER_SECOND
                    )


@dataclasses.dataclass(frozen=True)
class AudioModality(MediaModality):
    """The modality of recordings with their transcripts or labels."""

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        max_seconds: float = MAX_AUDIO_SECONDS
        if settings.data.min_seconds is not None:  # Only Whisper has that setting.
            source_positions, _ = settings.model.learned_positions
            max_seconds = WhisperFrontend.stride * source_positions / FRAMES_PER_SECOND
        return cls(holdout=AudioHoldout(max_seconds), batcher=AudioBatcher())

    def create_reader(self, sources: Sequence[str], data: DataSettings) -> AudioReader:
        return AudioReader.fit(sources, data.sample_rate, data.mels)

    def decode(
        self,
        run: Run,
        queries: TokenizedExamples,
        request: DecodeRequest,
        seed: int = 0,
        unknown_text: str = UNKNOWN_TEXT,
    ) -> list[list[Output]]:
        is_classifier = run.text_decoder.has_fixed_length or run.target.unit == "whole"
        if is_classifier:  # The labels of a recording's chunks could not be joined.
            return super().decode(run, queries, request, seed, unknown_text)
        return transcribe_queries(run, queries, request, seed, unknown_text)

    def plot_attention(self, output: Output, source: str, run: Run, file: PathLike) -> None:
        assert isinstance(run.source, AudioReader)
        frames = run.source.load_features(source)
        duration = len(frames) / FRAMES_PER_SECOND
        frames_per_position = 2**run.settings.model.pyramid
        if isinstance(run.source, WhisperAudioReader):
            frames_per_position *= WhisperFrontend.stride
        with open_timeline_figure(
            file,
            title=output.text,
            attention=AttentionMap.from_output(output, source, run),
            duration=duration,
            position_duration=frames_per_position / FRAMES_PER_SECOND,
        ) as (source_axes, attention_axes):
            draw_features(source_axes, frames, duration, label="log-mel")
            attention_axes.set_xlabel("seconds")


_SETTING_PATHS = (
    "data.sample_rate",
    "data.mels",
    "data.speeds",
    "data.min_seconds",
    "data.language",
    "model.masking",
)
_WHISPER_SETTINGS = dict.fromkeys(("data.min_seconds", "data.language"), "an imported Whisper")
AUDIO_TASK = make_text_task(
    AudioModality,
    validate_media_settings,
    _SETTING_PATHS,
    pretrained_only_settings=_WHISPER_SETTINGS,
)
