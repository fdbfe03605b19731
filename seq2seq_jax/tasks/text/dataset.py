"""The `Dataset` of the tasks whose outputs are text."""

import functools
import itertools
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seq2seq_jax.config import Settings
from seq2seq_jax.data import validation
from seq2seq_jax.data.batching import (
    BatchConfig,
    BatchSource,
    SourcesAndTargets,
    TrainingBatches,
    count_sample_epochs,
)
from seq2seq_jax.data.column_batches import Column, ColumnBatches
from seq2seq_jax.data.disk_sequence import select_examples
from seq2seq_jax.data.examples import Example, list_references
from seq2seq_jax.data.groups import SYNTHETIC_GROUP
from seq2seq_jax.data.lengths import OutputLimit
from seq2seq_jax.data.media.features import FeatureStore, MediaReader
from seq2seq_jax.data.profile import DataProfile
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.data.sequences import Paddable, Sequences
from seq2seq_jax.data.splits import SplitsByName
from seq2seq_jax.data.token_cache import TokenCache
from seq2seq_jax.data.tokenizer_pair import SourceTokenizer, TokenizedExamples, TokenizerPair
from seq2seq_jax.errors import UserError, require
from seq2seq_jax.experiment import Experiment
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.metrics import rewards
from seq2seq_jax.metrics.custom import Reference
from seq2seq_jax.metrics.sequence import select_applicable_metrics
from seq2seq_jax.models.ctc import CTCHead
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.runs.base import RawSplit
from seq2seq_jax.runs.directory import TRAINING_HASHES_FILE
from seq2seq_jax.runs.fingerprint import CodeFingerprint, compute_reward_fingerprint
from seq2seq_jax.runs.metadata import describe_unknown_pretraining
from seq2seq_jax.tasks.base import Dataset, RawSplits, ReverseTranslator, count_steps_per_epoch
from seq2seq_jax.tasks.text import back_translation, distillation, loss_columns
from seq2seq_jax.tasks.text.augmentation import Augmenter, add_token_augmentation, has_data_hooks
from seq2seq_jax.tasks.text.baselines import Baselines
from seq2seq_jax.tasks.text.corpus import TextCorpus
from seq2seq_jax.tasks.text.encoding import TrainSplitEncoder, cache_media_features
from seq2seq_jax.tasks.text.formats import read_sources
from seq2seq_jax.tasks.text.inputs import validate_source_lengths
from seq2seq_jax.tasks.text.metadata import TextMetadata
from seq2seq_jax.tasks.text.mixture import Mixture, order_corpora, validate_sampling
from seq2seq_jax.tasks.text.modality import EpochEncoder, Modality
from seq2seq_jax.tasks.text.overlap import OverlapDetector
from seq2seq_jax.tasks.text.run import Run
from seq2seq_jax.tasks.text.vocabularies import log_new_symbols
from seq2seq_jax.user_code import declares_parameter

# Saved code fingerprints depend on these three sizes.
DUMMY_OUTPUT_COUNT = 20
FINGERPRINT_EXAMPLE_COUNT = 1_000
FINGERPRINT_BYTE_COUNT = 8

# A lookup table is held in memory and saved as JSON, so a larger train split has none.
MAX_LOOKUP_EXAMPLES = 2_000_000

MAX_PREVIEW_CANDIDATES = 99
MAX_PREVIEW_TOKENS = 20


class TextDataset(Dataset):
    """Connects the splits (`TextCorpus`), their encoding and their augmentation to training.

    Attributes:
        modality: The kind of data.
        corpus: The splits as text.
        init_run: The run to fine-tune, if any. Its tokenizers are reused, and gain any new symbols.
        tokenizers: The fitted tokenizers. This and the following attributes are set by `prepare`.
        pairs: The examples in train that are not empty, too long or filtered out.
        sources: The token ids or the media features of the sources of `pairs`.
        targets: The token ids of the targets of `pairs`.
        mixture: The corpus of each of `pairs`, and how the corpora are sampled.
    """

    tokenizers: TokenizerPair
    pairs: Sequence[Example]
    sources: Paddable
    targets: Sequences
    mixture: Mixture

    def __init__(
        self,
        modality_type: type[Modality],
        raw_splits: RawSplits,
        options: ReadOptions,
        settings: Settings,
        experiment: Experiment,
        init_run: Run | None = None,
        cache_dir: PathLike | None = None,
    ) -> None:
        form = settings.data.form
        is_text = form in ("pairs", "text")
        require(is_text or cache_dir is None, "--cache_dir", f"text data, not data.form={form}")
        if cache_dir is not None and has_data_hooks(experiment):
            log.warning("--cache_dir keeps no token ids, since they depend on augment or generate")
        self._token_cache = TokenCache(cache_dir)
        self.settings = settings
        self.experiment = experiment
        self.init_run = init_run
        self.modality = modality_type.from_settings(settings)
        options = options.add_loss_columns(experiment.columns)
        self.corpus = TextCorpus(
            self.modality, raw_splits, options, settings, init_run, self._token_cache
        )
        loss_columns.validate_columns_present(self.splits["train"], experiment.columns)

    @property
    def splits(self) -> SplitsByName:
        return self.corpus.splits

    def add_teacher_outputs(
        self, teacher: Run, unlabelled_sources: RawSplit | None, options: ReadOptions
    ) -> None:
        if not self.modality.has_source:
            return super().add_teacher_outputs(teacher, unlabelled_sources, options)
        if self.experiment.columns:
            raise UserError("--teacher's pairs would lack Experiment.columns; remove one of them")
        distillation.validate_teacher(teacher.settings.data, self.settings.data)
        self.corpus.add_teacher(teacher)

        train = list(self.splits["train"])
        if unlabelled_sources is not None:
            train_sources = {example.source for example in train}
            all_sources = read_sources(self.modality.format, unlabelled_sources, options)
            sources = [source for source in all_sources if source not in train_sources]
        elif _has_character_sources(self.settings):
            sources = distillation.splice_sources(train, random.Random(self.settings.data.seed))
        else:
            sources = [example.source for example in train]
        new_examples = distillation.label_sources(teacher, sources, self.corpus)
        self.corpus.add_distilled_examples(new_examples)

    def add_back_translations(
        self, monolingual: RawSplit, options: ReadOptions, translator: ReverseTranslator
    ) -> None:
        corpus = self.corpus
        # A wrong number of weights must be reported before the reverse run trains.
        names = order_corpora({*corpus.train_groups.names, SYNTHETIC_GROUP}, corpus.corpus_names)
        validate_sampling(names, self.settings.data)
        corpus.add_distilled_examples(
            back_translation.create_synthetic_pairs(monolingual, options, corpus, translator)
        )

    def write_reversed_splits(self, directory: Path) -> dict[str, Path]:
        return back_translation.write_reversed_splits(self.splits, directory)

    def compute_profile(self) -> DataProfile:
        train = self.splits["train"]
        if _has_character_sources(self.settings):
            return DataProfile.from_pairs(train)
        unit = {"pairs": "pairs", "text": "lines"}.get(self.settings.data.form, "files")
        return DataProfile(len(train), what=unit)

    def prepare(self, settings: Settings, model: Seq2Seq) -> None:
        self.settings = settings
        self._model = model
        self._augmenter = None
        if has_data_hooks(self.experiment) or settings.data.augments_texts or settings.data.speeds:
            self._augmenter = Augmenter(
                self.experiment, settings.data, self.modality.format, self.corpus
            )
        # The first few epochs are read twice: to choose the length buckets, and to train.
        cache_size = count_sample_epochs(len(self.splits["train"]))
        self._encode_cached_epoch = functools.lru_cache(cache_size)(self._encode_epoch)

        inherited_tokenizers = self.init_run.tokenizers if self.init_run else None
        encoder = TrainSplitEncoder(
            self.corpus,
            self.modality,
            settings,
            model,
            inherited_tokenizers,
            self._augmenter,
            self.experiment.columns,
        )
        # The cache key cannot represent the user's code.
        if has_data_hooks(self.experiment):
            encoded = encoder.encode()
        else:
            encoded = encoder.encode_with_cache(self._token_cache)
        self.tokenizers = encoded.tokenizers
        self.pairs = select_examples(self.splits["train"], encoded.is_kept)
        self.sources = encoded.sources
        self.targets = encoded.targets
        train_groups = self.corpus.train_groups.select(encoded.is_kept)
        self.mixture = Mixture(train_groups, self.corpus.corpus_names, settings.data)
        self._columns = self._encode_columns()
        self.held_out = self._tokenize_held_out()
        self._validate_lengths()
        if inherited_tokenizers is not None:
            log_new_symbols(
                inherited_tokenizers, self.tokenizers, uses_lora=bool(settings.model.adapters)
            )

        all_targets = (example.target for example in self.corpus.iterate_examples())
        self.metrics = select_applicable_metrics(
            settings.train.metrics, all_targets, self.tokenizers.target.split_symbols
        )
        self.size = self.modality.batcher.compute_size(self.sources, self.targets)
        self.train_hashes = encoded.train_hashes
        prior_hashes = self.corpus.provenance.train_hashes
        if prior_hashes.size:
            self.train_hashes = np.sort(np.concatenate([prior_hashes, encoded.train_hashes]))

    def build_metadata(self, **common_fields: Any) -> TextMetadata:
        output_limit = _fit_output_limit(self.sources, self.targets)
        if self._augmenter:
            output_limit = output_limit.merge(_fit_output_limit(*self._encode_cached_epoch(0, 0)))

        provenance = self.corpus.provenance
        baselines = None
        if self.modality.has_source:
            # The lookup baseline is computed from the hashes, so they must be of this train split.
            has_only_own_hashes = provenance.is_complete and not provenance.train_hashes.size
            baselines = Baselines.fit(
                self.pairs, self.tokenizers.target, look_up=has_only_own_hashes
            )

        teacher_checkpoints = set(provenance.pretrained_checkpoints)
        if self.init_run:
            teacher_checkpoints.discard(self.init_run.metadata.pretrained)
        if isinstance(self.tokenizers.source, MediaReader):
            common_fields["reader"] = self.tokenizers.source
        else:
            common_fields["source"] = self.tokenizers.source
        return TextMetadata(
            data=self._compute_split_fingerprints(),
            output_limit=output_limit,
            target=self.tokenizers.target,
            groups=self.corpus.group_names,
            is_record_complete=provenance.is_complete,
            teacher_pretrained=tuple(sorted(teacher_checkpoints)),
            baselines=baselines,
            usual_source_length=_compute_usual_length(self.sources),
            **common_fields,
        )

    def compute_fingerprints(self, saved_metadata: TextMetadata) -> dict[str, str]:
        return self._compute_split_fingerprints()

    def restore_preprocessing(self, saved_metadata: TextMetadata) -> None:
        # Another version of SentencePiece may learn other subwords from the same data.
        if saved_metadata.tokenizers == self.tokenizers:
            return
        self.tokenizers = saved_metadata.tokenizers
        cache_media_features(self.tokenizers, self.corpus, self.settings.data.speeds)
        self.held_out = self._tokenize_held_out()
        tokenized = self.tokenizers.tokenize(self.pairs)
        self.sources = self.tokenizers.encode_sources(tokenized)
        self.targets = self.tokenizers.encode_targets(tokenized)
        self._columns = self._encode_columns()
        self._encode_cached_epoch.cache_clear()

    def make_batches(self, batch_config: BatchConfig) -> BatchSource:
        if self.settings.train.subword_dropout:
            # The length at a bucket's boundary would exceed the first epoch's half of the time.
            batch_config = batch_config._replace(length_margin=1)
        make_batches = functools.partial(
            self.modality.batcher.make_training_batches, self.sources, self.targets, batch_config
        )
        if self._columns:
            batches = make_batches()
            assert isinstance(batches, TrainingBatches)
            return ColumnBatches(batches, self._columns)
        encode_epoch = self._create_epoch_encoder(make_batches) if self._augmenter else None
        return make_batches(
            add_token_augmentation(
                self.mixture.add_sampling(encode_epoch, (self.sources, self.targets)),
                (self.sources, self.targets),
                self.tokenizers,
                self.settings,
                epoch_count=batch_config.count_epochs(self.size),
            )
        )

    def _create_epoch_encoder(
        self, make_batches: Callable[[EpochEncoder | None], BatchSource]
    ) -> EpochEncoder:
        steps_per_epoch = 0  # Unless a hook reads `step`, all batch sizes share the cached epochs.
        hooks = (self.experiment.generate, self.experiment.augment)
        if any(declares_parameter(hook, "step") for hook in hooks):
            # The first epoch alone decides the buckets, and so the number of steps in any epoch.
            encode_first_epoch = self.mixture.add_sampling(
                lambda _: self._encode_cached_epoch(0, 0), (self.sources, self.targets)
            )
            first_epoch_batches = make_batches(encode_first_epoch)
            steps_per_epoch = count_steps_per_epoch(first_epoch_batches, self.size)
        return lambda index: self._encode_cached_epoch(index, index * steps_per_epoch)

    def serialize_split(self, split_name: str) -> tuple[str, str]:
        data_format = self.modality.format
        return split_name + data_format.suffix, data_format.serialize_pairs(self.splits[split_name])

    def get_lookup_examples(self) -> Sequence[Example]:
        if self.settings.data.form != "pairs" or len(self.pairs) > MAX_LOOKUP_EXAMPLES:
            return ()
        if self.corpus.distilled_count:
            return self.splits["train"][: -self.corpus.distilled_count]
        return self.pairs

    def make_dummy_outputs(self) -> tuple[list[str], list[Reference]]:
        targets = [example.target for example in self.splits["dev"][:DUMMY_OUTPUT_COUNT]]
        # Outputs at even indices are correct. The others repeat the previous target.
        outputs = [targets[index - index % 2] for index in range(len(targets))]
        return outputs, [Reference.from_references([target]) for target in targets]

    def fingerprint_user_code(self) -> CodeFingerprint:
        fingerprint: CodeFingerprint = {}
        custom_reward = self.experiment.rewards.get(self.settings.risk.reward)
        if custom_reward:
            fingerprint |= compute_reward_fingerprint(custom_reward, self.pairs)
        if self._augmenter and has_data_hooks(self.experiment):
            examples = self.pairs[:FINGERPRINT_EXAMPLE_COUNT]
            epoch = self._augmenter.make_epoch(examples, self.tokenizers, epoch_index=1, step=1)
            digest = bytes.fromhex(self.corpus.compute_fingerprint(epoch.pairs))
            fingerprint["augment"] = list(digest[:FINGERPRINT_BYTE_COUNT])
        return fingerprint

    def compute_reward(self, example_index: int, token_ids: Sequence[int]) -> float:
        return self._reward_scorer.score_output(example_index, token_ids)

    def log_summary(self) -> None:
        _log_train_split(self)
        self.mixture.log_summary()
        _log_held_out_splits(self)

    @functools.cached_property
    def _reward_scorer(self) -> _RewardScorer:
        return _RewardScorer(self.pairs, self.tokenizers, self.settings, self.experiment)

    def _compute_split_fingerprints(self) -> dict[str, str]:
        fingerprints = self.corpus.fingerprints
        return fingerprints | {"train": self.mixture.extend_fingerprint(fingerprints["train"])}

    def _tokenize_held_out(self) -> dict[str, TokenizedExamples]:
        return {
            name: self.tokenizers.tokenize(list(self.splits[name]))
            for name in self.corpus.held_out_names
        }

    def _encode_columns(self) -> dict[str, Column]:
        return loss_columns.encode_columns(
            self.pairs, self.experiment.columns, self.tokenizers, self.corpus.describe_example
        )

    def _encode_epoch(self, epoch_index: int, step: int) -> SourcesAndTargets:
        assert self._augmenter is not None
        epoch = self._augmenter.make_epoch(self.pairs, self.tokenizers, epoch_index, step)
        validation.validate_label_counts(
            epoch, self._model.decoder.output_length, lambda _: "an augmented pair"
        )
        return self.tokenizers.encode_sources(epoch), self.tokenizers.encode_targets(epoch)

    def _validate_lengths(self) -> None:
        """Raises `UserError` if the model cannot process the length of an example."""
        head = self._model.head
        for name, examples in self.held_out.items():
            validation.validate_label_counts(
                examples, self._model.decoder.output_length, self.corpus.describe_example
            )
            self.modality.batcher.validate_lengths(examples, f"{name} ")
            validate_source_lengths(examples, head.max_source_length, name)
        # Compare the encoded lengths first, to avoid tokenizing the train split again.
        if self.sources.lengths.max() > head.max_source_length:
            validate_source_lengths(
                self.tokenizers.tokenize(self.pairs), head.max_source_length, "train"
            )

        if isinstance(head, CTCHead):
            memory_lengths = self.modality.compute_memory_lengths(
                self.tokenizers.source, self.sources.lengths, self.settings.model
            )
            validation.validate_ctc_lengths(
                memory_lengths * head.upsample, self.targets, is_only_loss=head.weight == 1
            )


class _RewardScorer:
    """Computes `risk.reward` for sampled token ids, against a training example's references."""

    def __init__(
        self,
        examples: Sequence[Example],
        tokenizers: TokenizerPair,
        settings: Settings,
        experiment: Experiment,
    ) -> None:
        self._tokenizers = tokenizers
        self._sources = [example.source for example in examples]
        self._references = list_references(examples, settings.data.alternatives)
        self._reward = rewards.get_reward(
            settings.risk.reward, tokenizers.target.split_scoring_units, experiment.rewards
        )

    def score_output(self, example_index: int, token_ids: Sequence[int]) -> float:
        query = Example.from_source(self._sources[example_index])
        tokens = self._tokenizers.decode_tokens(query, token_ids, unknown_token="\0")
        output = self._tokenizers.detokenize(query, tokens)
        return rewards.compute_best_reward(
            self._reward, output, self._references[example_index], query.source
        )


def _has_character_sources(settings: Settings) -> bool:
    return settings.data.form == "pairs" and settings.data.source_tokens == "char"


def _compute_usual_length(sources: Paddable) -> int:
    """Returns `TextMetadata.usual_source_length`. The maximum would depend on one outlier."""
    return max(int(np.percentile(sources.lengths, 95, method="higher")) - 1, 1)


def _fit_output_limit(sources: Paddable, targets: Paddable) -> OutputLimit:
    # Silence that pads a recording to a minimum length says nothing about its transcript's length.
    source_lengths = sources.text_lengths if isinstance(sources, FeatureStore) else sources.lengths
    return OutputLimit.fit(source_lengths, targets.lengths)


def _log_train_split(dataset: TextDataset) -> None:
    """Logs the size of each split, and how a training example of median length is tokenized."""
    splits = dataset.splits | {"train": dataset.pairs}
    sizes = ", ".join(f"{len(examples):,} {name}" for name, examples in splits.items())
    log.info(f"{'pairs' if dataset.modality.has_source else 'lines'}: {sizes}")

    nonblank_examples = (example for example in dataset.pairs if example.target)
    candidates = list(itertools.islice(nonblank_examples, MAX_PREVIEW_CANDIDATES))
    candidates.sort(key=lambda example: len(example.source or example.target))
    preview = candidates[(len(candidates) - 1) // 2] if candidates else dataset.pairs[0]
    if dataset.modality.has_source:
        log.info(
            f"source: {_describe_side(dataset.tokenizers.source, dataset.sources, preview.source)}"
        )
    log.info(
        f"target: {_describe_side(dataset.tokenizers.target, dataset.targets, preview.target)}"
    )


def _describe_side(tokenizer: SourceTokenizer, sequences: Paddable, preview_text: str) -> str:
    if isinstance(tokenizer, MediaReader):
        min_length = tokenizer.format_length(int(sequences.lengths.min()))
        max_length = tokenizer.format_length(int(sequences.lengths.max()))
        return f"{tokenizer}; lengths {min_length} to {max_length}"

    tokens = tokenizer.reverse_if_backwards(tokenizer.tokenize_text(preview_text))
    tokens = tokens + tokenizer.tokenize_features(preview_text)
    if len(tokens) > MAX_PREVIEW_TOKENS:
        tokens = [*tokens[:MAX_PREVIEW_TOKENS], "..."]
    lengths = sequences.lengths - len(tokenizer.end_ids)
    return (
        f"{pluralize(len(tokenizer.vocabulary), 'symbol')} by {tokenizer.unit}, "
        f"lengths {lengths.min()} to {lengths.max()}, such as {'|'.join(tokens)}"
    )


def _log_held_out_splits(dataset: TextDataset) -> None:
    """Logs the unknown tokens of dev and test, and their overlap with the training data."""
    provenance = dataset.corpus.provenance
    overlap = OverlapDetector(dataset.settings, dataset.modality, dataset.tokenizers)
    for name, examples in dataset.held_out.items():
        unknown_fractions = validation.report_unknown_tokens(
            examples, dataset.tokenizers, f"{name} "
        )
        percentages = ", ".join(
            f"{100 * fraction:.3g}% of {side} tokens"
            for side, fraction in unknown_fractions.items()
        )
        is_seen = overlap.find_seen_sources(examples.pairs, dataset.train_hashes)
        seen_examples = itertools.compress(examples.pairs, is_seen)
        seen_sources = {example.source for example in seen_examples} - {""}

        message = f"{name}: out of vocabulary: {percentages}"
        if dataset.modality.has_source and provenance.is_complete and not seen_sources:
            message += "; no source is also in train"
        log.info(message)
        if seen_sources:
            log.warning(f"train also contains {pluralize(len(seen_sources), f'{name} source')}")

    if not provenance.is_complete:
        log.warning(
            f"a run that this one learns from has no complete {TRAINING_HASHES_FILE}, so it "
            "may have been trained on dev and test; only new data as --test is certain to be unseen"
        )
    if provenance.pretrained_checkpoints:
        log.info(describe_unknown_pretraining(sorted(provenance.pretrained_checkpoints)))
