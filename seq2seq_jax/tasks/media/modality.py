"""The base of the audio and image modalities, and their speaker-disjoint holdout."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

from seq2seq_jax.config import DataSettings, Settings
from seq2seq_jax.data import splits
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.media.features import MediaReader
from seq2seq_jax.data.media.paths import ListedPath, hash_source
from seq2seq_jax.data.splits import KeyFunction, SplitsByName
from seq2seq_jax.data.tokenizer_pair import SourceTokenizer
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import Experiment
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.tasks.media.formats import MediaFormat
from seq2seq_jax.tasks.text.formats import PairFormat
from seq2seq_jax.tasks.text.modality import HoldoutPolicy, Modality
from seq2seq_jax.tasks.text.validation import validate_pair_settings
from seq2seq_jax.tasks.validation import validate_non_text_source

MIN_SPEAKERS = 3  # One for each split.


@dataclasses.dataclass(frozen=True)
class SpeakerHoldout(HoldoutPolicy):
    """Holds out whole speakers if there are enough of them, and otherwise files by content."""

    @property
    def get_source_key(self) -> KeyFunction:
        return hash_source

    def get_split_key(self, train: Sequence[Example]) -> KeyFunction:
        speaker_count = len({_get_speaker(example.source) for example in train} - {""})
        if speaker_count >= MIN_SPEAKERS:
            return _get_speaker_key
        if speaker_count:
            log.warning(
                f"with only {pluralize(speaker_count, 'speaker')}, the splits are not "
                f"speaker-disjoint; that requires {MIN_SPEAKERS}"
            )
        return hash_source

    def hold_out(
        self, input_splits: SplitsByName, seed: int, normalize: KeyFunction
    ) -> SplitsByName:
        if "dev" in input_splits:
            return input_splits
        train = input_splits["train"]
        get_key = self.get_split_key(train)
        if get_key is hash_source:
            return splits.hold_out(input_splits, seed, get_key, normalize)

        # Convert the limit on held-out files into a limit on speakers.
        speakers_per_file = len({get_key(example.source) for example in train}) / len(train)
        max_speakers = math.ceil(speakers_per_file * splits.MAX_HELD_OUT)
        output_splits = splits.hold_out(input_splits, seed, get_key, normalize, max_speakers)
        for name in sorted(output_splits.keys() - input_splits.keys()):
            speakers = {_get_speaker(example.source) for example in output_splits[name]}
            if speakers:
                log.info(f"holding out {pluralize(len(speakers), 'speaker')} for {name}")
        return output_splits


@dataclasses.dataclass(frozen=True)
class MediaModality(Modality):
    """A modality whose sources are files. A subclass implements `create_reader` and the plot."""

    format: PairFormat = dataclasses.field(default_factory=MediaFormat)
    holdout: HoldoutPolicy = dataclasses.field(default_factory=SpeakerHoldout)

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls()

    def fit_reader(self, examples: Sequence[Example], data: DataSettings) -> MediaReader:
        sources = list(dict.fromkeys(example.source for example in examples if example.source))
        if not sources:
            raise UserError("the train split lists no files")
        return self.create_reader(sources, data)

    def create_reader(self, sources: Sequence[str], data: DataSettings) -> MediaReader:
        """Returns the reader for the training `sources`, which are distinct and not empty."""
        raise NotImplementedError

    def get_frontend(self, source: SourceTokenizer) -> tuple[str, int]:
        assert isinstance(source, MediaReader)
        return source.frontend_name, source.shape[-1]


def validate_media_settings(settings: Settings, model: Seq2Seq, experiment: Experiment) -> None:
    """Raises `UserError` if the settings do not suit a source that is a file."""
    validate_non_text_source(settings, model)
    validate_pair_settings(settings, model, experiment)


def _get_speaker(source: str) -> str:
    return source.speaker if isinstance(source, ListedPath) else ""


def _get_speaker_key(source: str) -> str:
    return _get_speaker(source) or hash_source(source)
