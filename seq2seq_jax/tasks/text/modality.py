"""What differs between the kinds of data that have text as their output.

Pairs of texts, running text, audio and images share `TextDataset` and `Run`. A `Modality` adapts
them to one kind of data. It consists of a file format, a holdout policy and a batcher.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from seq2seq_jax.config import DataSettings, ModelSettings, Settings
from seq2seq_jax.data import batching, running_text, splits, validation
from seq2seq_jax.data.batching import (
    Batch,
    BatchConfig,
    BatchSource,
    DatasetSize,
    InferenceLimits,
    SourcesAndTargets,
)
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.lengths import Lengths
from seq2seq_jax.data.media.features import MediaReader
from seq2seq_jax.data.packing import PackedBatches
from seq2seq_jax.data.readers.options import DataKind
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.data.sequences import Paddable, Sequences
from seq2seq_jax.data.splits import KeyFunction, SplitsByName
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import SourceTokenizer, TokenizedExamples
from seq2seq_jax.tasks.text.decode_request import DecodeRequest
from seq2seq_jax.tasks.text.formats import PairFormat, RunningTextFormat
from seq2seq_jax.tasks.text.plots import plot_text_attention
from seq2seq_jax.tasks.text.text_decoder import UNKNOWN_TEXT, Output

if TYPE_CHECKING:
    from seq2seq_jax.tasks.text.run import Run

# Maps the index of an epoch to its augmented training data.
type EpochEncoder = Callable[[int], SourcesAndTargets]


@dataclasses.dataclass(frozen=True)
class HoldoutPolicy:
    """Holds out dev and test from train, so that no source occurs in two splits."""

    @property
    def get_source_key(self) -> KeyFunction:
        """Maps identical sources to the same key, such as a hash of a file's content.

        It is not a method, since a worker process that unpickled one would import JAX.
        """
        return str

    def get_split_key(self, train: Sequence[Example]) -> KeyFunction:
        """Returns a key function for sources. Sources with equal keys go into the same fold."""
        return self.get_source_key

    def hold_out(
        self, input_splits: SplitsByName, seed: int, normalize: KeyFunction
    ) -> SplitsByName:
        """Returns `input_splits`, with a dev and a test split taken from train if dev is missing.

        Args:
            input_splits: The splits that the user passed.
            seed: The value of `data.seed`.
            normalize: Maps a source to the form that the model reads, such as lowercase.
        """
        return splits.hold_out(input_splits, seed, self.get_source_key, normalize)


@dataclasses.dataclass(frozen=True)
class RunningTextHoldout(HoldoutPolicy):
    """Holds out dev and test as contiguous blocks at the end of the text."""

    def hold_out(
        self, input_splits: SplitsByName, seed: int, normalize: KeyFunction
    ) -> SplitsByName:
        return splits.hold_out_end(input_splits)


@dataclasses.dataclass(frozen=True)
class PairBatcher:
    """Batches independent examples, one per row, in buckets of similar length."""

    def validate_lengths(self, examples: TokenizedExamples, split_prefix: str = "") -> None:
        """Raises `UserError` if an example is too long to evaluate.

        Args:
            examples: The examples to evaluate.
            split_prefix: The name of their split for the error message, as in "dev ".
        """
        validation.validate_token_counts(examples, split_prefix)

    def select_trainable(
        self, examples: TokenizedExamples, max_length: int
    ) -> validation.ExampleMask:
        """Returns a mask of the examples that are neither empty nor longer than `max_length`."""
        return validation.select_trainable(examples, max_length)

    def compute_size(self, sources: Paddable, targets: Sequences) -> DatasetSize:
        """Returns the number of batch rows in one epoch, and their mean length."""
        return DatasetSize.from_lengths(sources.lengths, targets.lengths)

    def make_training_batches(
        self,
        sources: Paddable,
        targets: Sequences,
        batch_config: BatchConfig,
        encode_epoch: EpochEncoder | None = None,
    ) -> BatchSource:
        """Returns shuffled batches. With augmentation, `encode_epoch` supplies each epoch."""
        if batch_config.use_packing:
            assert isinstance(sources, Sequences)
            return PackedBatches(sources, targets, batch_config, encode_epoch)
        return batching.TrainingBatches(sources, targets, batch_config, encode_epoch)

    def make_scoring_batches(
        self, sources: Paddable, targets: Sequences, limits: InferenceLimits
    ) -> Iterator[Batch]:
        """Returns batches that contain each target token exactly once, to compute the loss."""
        return batching.make_scoring_batches(sources, targets, limits)


@dataclasses.dataclass(frozen=True)
class WindowBatcher(PairBatcher):
    """Batches running text as consecutive windows of `window` tokens, for truncated BPTT."""

    window: int

    def validate_lengths(self, examples: TokenizedExamples, split_prefix: str = "") -> None:
        """Accepts any length, since a line can span several windows."""

    def select_trainable(
        self, examples: TokenizedExamples, max_length: int
    ) -> validation.ExampleMask:
        return np.ones(len(examples.pairs), dtype=bool)

    def compute_size(self, sources: Paddable, targets: Sequences) -> DatasetSize:
        window_count = math.ceil(len(targets.steps) / self.window)
        return DatasetSize(example_count=window_count, mean_length=self.window)

    def make_training_batches(
        self,
        sources: Paddable,
        targets: Sequences,
        batch_config: BatchConfig,
        encode_epoch: EpochEncoder | None = None,
    ) -> BatchSource:
        batch_size = batch_config.count_examples(self.compute_size(sources, targets))
        return running_text.TrainingWindows(
            targets.steps, batch_size=batch_size, window_length=self.window, seed=batch_config.seed
        )

    def make_scoring_batches(
        self, sources: Paddable, targets: Sequences, limits: InferenceLimits
    ) -> Iterator[Batch]:
        return running_text.make_scoring_windows(targets.steps, self.window)


@dataclasses.dataclass(frozen=True)
class Modality:
    """The modality of pairs of texts, and the base class of the others.

    Attributes:
        format: Reads files and in-memory data.
        holdout: Splits off dev and test.
        batcher: Turns encoded examples into batches.
        has_source: Whether examples have a source. It is False for running text.
    """

    format: PairFormat = dataclasses.field(default_factory=PairFormat)
    holdout: HoldoutPolicy = dataclasses.field(default_factory=HoldoutPolicy)
    batcher: PairBatcher = dataclasses.field(default_factory=PairBatcher)
    has_source: ClassVar[bool] = True

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Returns the modality for `settings`."""
        pair_format = PairFormat(
            has_feature_column=settings.data.features,
            kind=_infer_data_kind(settings),
            is_joint=settings.data.joint,
        )
        return cls(format=pair_format)

    def fit_reader(self, examples: Sequence[Example], data: DataSettings) -> MediaReader | None:
        """Returns a reader for the source files of `examples`, or None if the sources are text."""
        return None

    def get_frontend(self, source: SourceTokenizer) -> tuple[str, int]:
        """Returns the name of the default frontend, and its vocabulary size or input dimension."""
        assert isinstance(source, Tokenizer)
        return "token", len(source)

    def compute_memory_lengths(
        self, source: SourceTokenizer, lengths: Lengths, model: ModelSettings
    ) -> Lengths:
        """Returns the number of encoder outputs for sources of the given `lengths`."""
        stride = 2**model.pyramid
        return np.asarray((lengths + stride - 1) // stride)

    def decode(
        self,
        run: Run,
        queries: TokenizedExamples,
        request: DecodeRequest,
        seed: int = 0,
        unknown_text: str = UNKNOWN_TEXT,
    ) -> list[list[Output]]:
        """Returns each query's n-best list. The arguments are those of `TextDecoder.decode`."""
        return run.text_decoder.decode(run.variables, queries, request, seed, unknown_text)

    def plot_attention(self, output: Output, source: str, run: Run, file: PathLike) -> None:
        """Plots the attention of `output` over `source`, and saves it as `file`."""
        plot_text_attention(output, source, run, file)


@dataclasses.dataclass(frozen=True)
class RunningTextModality(Modality):
    """The modality of a language model, which reads one long text."""

    has_source: ClassVar[bool] = False

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(
            format=RunningTextFormat(),
            holdout=RunningTextHoldout(),
            batcher=WindowBatcher(settings.data.window),
        )


def _infer_data_kind(settings: Settings) -> DataKind:
    data = settings.data
    if data.lexicon:
        return "lexicon" if data.target_tokens == "word" else "spellings"
    # Only the settings decide, since output files are scored without the user's code.
    predicts_tags = settings.model.decoder == "tagger" or "span_f1" in settings.train.metrics
    if data.source_tokens == data.target_tokens == "word" and predicts_tags:
        return "tags"
    if data.target_tokens == "whole":
        return "labels"
    return "sentences" if data.source_tokens in ("word", "subword") else "texts"
