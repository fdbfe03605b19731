"""Tokenizes, validates and encodes the train split, with a cache for large corpora."""

import dataclasses
import hashlib
import itertools
from collections.abc import Sequence
from importlib.metadata import distributions, version

import numpy as np

from seq2seq_jax.config import Settings
from seq2seq_jax.data import validation
from seq2seq_jax.data.disk_sequence import select_examples
from seq2seq_jax.data.encoded_split import EncodedSplit
from seq2seq_jax.data.example_hashes import mask_first_occurrences
from seq2seq_jax.data.filters import PairFilter
from seq2seq_jax.data.media.features import MediaReader
from seq2seq_jax.data.token_cache import TokenCache
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples, TokenizerPair
from seq2seq_jax.data.tokenizer_runtime import is_json_model
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.tasks.text import vocabularies
from seq2seq_jax.tasks.text.augmentation import Augmenter
from seq2seq_jax.tasks.text.corpus import TextCorpus
from seq2seq_jax.tasks.text.loss_columns import (
    ColumnTypes,
    select_valid_cells,
    tokenize_text_columns,
)
from seq2seq_jax.tasks.text.mixture import Mixture
from seq2seq_jax.tasks.text.modality import Modality
from seq2seq_jax.tasks.text.overlap import OverlapDetector
from seq2seq_jax.tasks.validation import has_fixed_output_length

CACHE_NAME = "tokens"


@dataclasses.dataclass(frozen=True)
class TrainSplitEncoder:
    """Fits the tokenizers to the train split, and converts that split to token ids.

    Attributes:
        corpus: The splits.
        modality: The kind of data.
        settings: The settings of the run.
        model: The model to train, whose decoder may require a fixed number of labels.
        inherited_tokenizers: The tokenizers of the run to fine-tune, if there is one.
        augmenter: If set, the vocabularies also cover the first augmented epoch.
        column_types: `Experiment.columns`. Its text columns are treated as further targets.
    """

    corpus: TextCorpus
    modality: Modality
    settings: Settings
    model: Seq2Seq
    inherited_tokenizers: TokenizerPair | None
    augmenter: Augmenter | None
    column_types: ColumnTypes

    def encode_with_cache(self, token_cache: TokenCache) -> EncodedSplit:
        """Returns the result of `encode`, from the on-disk cache if it has an entry."""
        model_settings = self.settings.model
        get_output_length = self.model.decoder.output_length
        fingerprints = self.corpus.fingerprints
        train_groups = self.corpus.train_groups
        dependencies = (
            fingerprints if self.augmenter else fingerprints["train"],
            self.corpus.corpus_names,
            train_groups.names,
            hashlib.sha256(train_groups.indices).hexdigest(),
            self._list_library_versions(),
            self.settings.data,
            model_settings.has_copy_outputs,
            model_settings.backwards,
            model_settings.share_embeddings,
            (get_output_length(1), get_output_length(2)),
            self.inherited_tokenizers,
            [column_type is str for column_type in self.column_types.values()],
        )
        return token_cache.load_or_compute(CACHE_NAME, EncodedSplit, dependencies, self.encode)

    def encode(self) -> EncodedSplit:
        """Returns the fitted tokenizers, a mask of the trainable examples, and their token ids.

        Raises:
            UserError: If the data does not suit the token units or the model.
        """
        train = self.corpus.splits["train"]
        if self.inherited_tokenizers is not None:
            tokenizers = vocabularies.inherit_tokenizers(
                self.inherited_tokenizers, train, self.settings
            )
        else:
            mixture = Mixture(
                self.corpus.train_groups, self.corpus.corpus_names, self.settings.data
            )
            tokenizers = vocabularies.create_tokenizers(
                train, self.settings, self.modality, has_fixed_output_length(self.model), mixture
            )
        cache_media_features(tokenizers, self.corpus, self.settings.data.speeds)
        overlap = OverlapDetector(self.settings, self.modality, tokenizers)
        hashes = overlap.hash_examples(train)
        is_first_occurrence = mask_first_occurrences(hashes.pairs)
        self._validate_token_units(tokenizers, is_first_occurrence)

        tokenized = tokenizers.tokenize(train)
        validation.validate_label_counts(
            tokenized, self.model.decoder.output_length, self.corpus.describe_example
        )
        validation.warn_about_truncation(tokenized, tokenizers, split_prefix="training ")
        is_kept = self.modality.batcher.select_trainable(tokenized, self.settings.data.max_length)
        text_columns = tokenize_text_columns(train, self.column_types, tokenizers)
        for name, column in text_columns.items():
            is_kept = select_valid_cells(is_kept, name, column, self.settings.data.max_length)
        is_kept = self._create_filter().select_pairs(tokenized, is_kept, is_first_occurrence)
        hashes = hashes.select(is_kept)
        train_hashes = overlap.compute_train_hashes(hashes)
        del hashes, is_first_occurrence  # Encoding has the peak of memory.
        if not is_kept.all():
            # `TokenizedExamples.take` would load a large corpus into memory.
            kept_indices = np.flatnonzero(is_kept)
            tokenized = TokenizedExamples(
                pairs=select_examples(train, is_kept),
                source=tokenized.source.take(kept_indices),
                target=tokenized.target.take(kept_indices),
            )

        vocabulary_data = [tokenized]
        for column in text_columns.values():
            no_sources = column.source.take(np.arange(0))  # They are counted only once.
            targets = column.target.take(np.flatnonzero(is_kept))
            vocabulary_data.append(TokenizedExamples([], no_sources, targets))
        if self.augmenter:
            first_epoch = self.augmenter.make_epoch(tokenized.pairs, tokenizers, epoch_index=0)
            vocabulary_data.append(first_epoch)
        tokenizers = vocabularies.fit_vocabularies(tokenizers, vocabulary_data, self.settings)
        return EncodedSplit(
            tokenizers=tokenizers,
            is_kept=is_kept,
            sources=tokenizers.encode_sources(tokenized),
            targets=tokenizers.encode_targets(tokenized),
            train_hashes=train_hashes,
        )

    def _list_library_versions(self) -> list[str]:
        """Returns the versions of the tokenizer libraries that the result depends on."""
        versions = [version("sentencepiece")]
        if self.inherited_tokenizers and is_json_model(self.inherited_tokenizers.target.pieces):
            versions += [distribution.version for distribution in distributions(name="tokenizers")]
        return versions

    def _create_filter(self) -> PairFilter:
        data = self.settings.data
        has_sentences = data.form == "pairs" and data.source_tokens in ("word", "subword")
        # Rows that differ only in a further column are no duplicates.
        is_reported = has_sentences and not self.column_types
        return PairFilter(data.deduplicate, data.max_length_ratio, is_reported)

    def _validate_token_units(
        self, tokenizers: TokenizerPair, is_first_occurrence: validation.ExampleMask
    ) -> None:
        train = self.corpus.splits["train"]
        if self.modality.has_source and isinstance(tokenizers.source, Tokenizer):
            sources = (example.source for example in itertools.compress(train, is_first_occurrence))
            validation.validate_token_unit(sources, tokenizers.source, "source")
        targets = (example.target for example in itertools.compress(train, is_first_occurrence))
        validation.validate_token_unit(targets, tokenizers.target, "target")


def cache_media_features(
    tokenizers: TokenizerPair, corpus: TextCorpus, speeds: Sequence[float]
) -> None:
    """Extracts the features of all source files, and of the training files at each of `speeds`."""
    reader = tokenizers.source
    if not isinstance(reader, MediaReader):
        return
    reader.cache_features(example.source for example in corpus.iterate_examples())
    for speed_reader in set(map(reader.copy_with_speed, speeds)) - {reader}:
        speed_reader.cache_features(example.source for example in corpus.splits["train"])
