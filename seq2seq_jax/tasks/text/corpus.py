"""The train, dev and test splits of a text task, before tokenization."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from seq2seq_jax.config import Settings
from seq2seq_jax.data.corpora import is_corpus_list, list_corpus_data, list_corpus_names
from seq2seq_jax.data.disk_sequence import spill_to_disk
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.file_digests import FileDigests
from seq2seq_jax.data.groups import validate_group_features
from seq2seq_jax.data.readers.options import ReadOptions, parse_columns
from seq2seq_jax.data.split_corpus import GroupLabels, SplitCorpus
from seq2seq_jax.data.splits import Hashes, SplitsByName, hash_split, hold_out, take_fold
from seq2seq_jax.data.token_cache import TokenCache
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log, mute_logs, pluralize
from seq2seq_jax.runs.base import RawSplit
from seq2seq_jax.runs.metadata import read_training_hashes
from seq2seq_jax.tasks.base import RawSplits
from seq2seq_jax.tasks.text.corpus_reader import read_corpora
from seq2seq_jax.tasks.text.formats import read_examples
from seq2seq_jax.tasks.text.modality import Modality
from seq2seq_jax.tasks.text.overlap import OverlapDetector
from seq2seq_jax.tasks.text.run import Run

CACHE_NAME = "examples"
# The data settings that affect only tokenization. All the others are part of the cache key.
_ENCODING_SETTINGS = frozenset(
    {
        "corpus_temperature",
        "corpus_weights",
        "cut_source",
        "deduplicate",
        "max_length",
        "max_length_ratio",
        "source_min_count",
        "source_prefix",
        "source_vocabulary",
        "target_min_count",
        "target_vocabulary",
    }
)


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What is known about the training data of the runs that a new run learns from.

    Those are the run to fine-tune and the teacher.

    Attributes:
        train_hashes: The sorted hashes of their training data.
        pretrained_checkpoints: The checkpoints that they descend from, whose data is unknown.
        is_complete: Whether `train_hashes` covers all their training data apart from pretraining.
    """

    train_hashes: Hashes = dataclasses.field(default_factory=lambda: np.zeros(0, dtype="<u8"))
    pretrained_checkpoints: frozenset[str] = frozenset()
    is_complete: bool = True

    def add_run(self, run: Run) -> Self:
        """Returns a provenance that also covers the training data of `run`."""
        run_hashes = read_training_hashes(run.directory)
        has_hashes = run_hashes.size > 0 or run.metadata.is_imported
        return dataclasses.replace(
            self,
            train_hashes=np.sort(np.concatenate([self.train_hashes, run_hashes])),
            pretrained_checkpoints=self.pretrained_checkpoints
            | {*run.metadata.unknown_pretraining},
            is_complete=self.is_complete and has_hashes and run.metadata.is_record_complete,
        )


class TextCorpus:
    """Reads the raw splits, and holds out dev and test.

    A split that is held out here has no example that the run to fine-tune or the teacher was
    trained on. The splits of a large corpus in files are cached.

    Attributes:
        splits: The examples of each split.
        fingerprints: A hash of the content of each split.
        group_names: The sorted names of the groups that the examples belong to.
        train_groups: The group of each example in train.
        corpus_names: The names of the corpora, in order, if train is a list of `Corpus`.
        provenance: The training data of the run to fine-tune and of the teacher.
        distilled_count: The number of examples at the end of train that the teacher labeled.
    """

    splits: SplitsByName
    fingerprints: dict[str, str]
    train_groups: GroupLabels

    def __init__(
        self,
        modality: Modality,
        raw_splits: RawSplits,
        options: ReadOptions,
        settings: Settings,
        init_run: Run | None,
        token_cache: TokenCache,
    ) -> None:
        self._modality = modality
        self._data_settings = settings.data
        self._is_finetuning = init_run is not None
        self._overlap = OverlapDetector(settings, modality)
        self._read_splits = functools.cache(lambda: _read_splits(modality, raw_splits, options))

        self.provenance = Provenance().add_run(init_run) if init_run else Provenance()
        self.distilled_count = 0
        self.corpus_names = _list_corpus_groups(raw_splits["train"], options, settings)

        # The content of a table does not determine that of the media files that it lists.
        files = FileDigests.compute(raw_splits) if settings.data.form in ("pairs", "text") else None
        if files is None:
            corpus = self._split_corpus(init_run, files)
        else:
            corpus = token_cache.load_or_compute(
                CACHE_NAME,
                SplitCorpus,
                dependencies=[files.content, options, *self._list_dependencies(init_run)],
                compute=functools.partial(self._split_corpus, init_run, files),
                paths=tuple(map(str, files.paths)),
            )
        self.splits = corpus.splits
        self.fingerprints = corpus.fingerprints
        self.group_names = corpus.group_names
        self.train_groups = corpus.train_groups

    @property
    def held_out_names(self) -> list[str]:
        return sorted(self.splits.keys() - {"train"})

    def iterate_examples(self) -> Iterator[Example]:
        """Yields the examples of all splits."""
        return itertools.chain.from_iterable(self.splits.values())

    def get_source_key(self, example: Example) -> str:
        """Returns a key that is equal for sources whose text the model cannot distinguish."""
        return self._overlap.get_source_key(example.text)

    def collect_held_out_keys(self) -> set[str]:
        """Returns `get_source_key` of every example in dev and test."""
        return {
            self.get_source_key(example)
            for name in self.held_out_names
            for example in self.splits[name]
        }

    def compute_fingerprint(self, examples: Sequence[Example], with_columns: bool = False) -> str:
        """Returns a hash of `examples`. A source file counts by its content, not by its path."""
        return hash_split(examples, self._modality.holdout.get_source_key, with_columns)

    def describe_example(self, example: Example) -> str:
        """Returns the position of `example` in the user's data, such as "train pair 12"."""
        for name, examples in self._input_splits.items():
            for number, candidate in enumerate(examples, start=1):
                if candidate == example:
                    return f"{name} pair {number}"
        return "a pair from the teacher"

    def add_teacher(self, teacher: Run) -> None:
        """Splits the data again, so that dev and test also exclude the teacher's training data."""
        self.provenance = self.provenance.add_run(teacher)
        self._assign_splits(teacher.evaluator.overlap)

    def add_distilled_examples(self, examples: Sequence[Example]) -> None:
        """Appends the teacher's predictions to the train split."""
        train = spill_to_disk(itertools.chain(self.splits["train"], examples))
        self.splits = {**self.splits, "train": train}
        self.fingerprints["train"] = self.compute_fingerprint(train)
        self.train_groups = GroupLabels.from_examples(train)
        self.distilled_count = len(examples)

    @property
    def _input_splits(self) -> SplitsByName:
        """The splits as the user passed them. After a cache hit, they are read on first use."""
        with mute_logs():  # The cache has repeated the readers' messages.
            return self._read_splits()

    def _list_dependencies(self, init_run: Run | None) -> list[object]:
        """Returns what `_split_corpus` depends on, apart from the files and how to parse them."""
        data_settings = dataclasses.asdict(self._data_settings)
        return [
            {name: data_settings[name] for name in data_settings.keys() - _ENCODING_SETTINGS},
            self._modality.format,
            hashlib.sha256(self.provenance.train_hashes).hexdigest(),
            init_run.metadata.groups if init_run else (),
        ]

    def _split_corpus(self, init_run: Run | None, files: FileDigests | None) -> SplitCorpus:
        self._read_splits()
        is_cacheable = files is not None and files.are_current()
        self._assign_splits(self._overlap)
        group_names = self._collect_group_names(init_run)
        return SplitCorpus(
            self.splits, self.fingerprints, group_names, self.train_groups, is_cacheable
        )

    def _assign_splits(self, prior_overlap: OverlapDetector) -> None:
        """Sets `splits`, `fingerprints` and `train_groups`.

        Args:
            prior_overlap: Hashes as the earlier run did.
        """
        data = self._data_settings
        holdout = self._modality.holdout
        normalize = self._overlap.normalize_source
        splits = self._input_splits
        if data.folds:
            splits = take_fold(
                splits,
                fold=data.fold,
                fold_count=data.folds,
                seed=data.seed,
                get_key=holdout.get_split_key(splits["train"]),
                normalize=normalize,
            )
        if len(self.corpus_names) > 1:
            self.splits = hold_out(splits, data.seed, normalize=normalize, by_group=True)
        else:
            self.splits = holdout.hold_out(splits, data.seed, normalize)

        # Running text is held out as a contiguous block, from which no lines can be removed.
        if self.provenance.train_hashes.size and self._modality.has_source:
            for name in self.held_out_names:
                self._exclude_seen_sources(name, prior_overlap)
        self.fingerprints = {
            name: self.compute_fingerprint(examples, with_columns=name == "train")
            for name, examples in self.splits.items()
        }
        self.train_groups = GroupLabels.from_examples(self.splits["train"])

    def _exclude_seen_sources(self, split_name: str, prior_overlap: OverlapDetector) -> None:
        """Moves the sources that an earlier run saw to train. For a user's split, only warns."""
        examples = self.splits[split_name]
        is_seen = prior_overlap.find_seen_pairs(examples, self.provenance.train_hashes)
        seen_keys = set(map(self.get_source_key, itertools.compress(examples, is_seen)))
        if not seen_keys:
            return

        prior_run = "the run to fine-tune" if self._is_finetuning else "the teacher"
        message = f"{prior_run} was trained on {pluralize(len(seen_keys), f'{split_name} source')}"
        if split_name in self._input_splits:
            log.warning(f"{message}, which inflates the metrics")
            return

        seen_examples = []
        unseen_examples = []
        for example in examples:
            if self.get_source_key(example) in seen_keys:
                seen_examples.append(example)
            else:
                unseen_examples.append(example)
        if not unseen_examples:
            raise UserError(f"{message}, and none is left; pass new data as --dev and --test")
        self.splits[split_name] = unseen_examples
        self.splits["train"] = spill_to_disk(itertools.chain(self.splits["train"], seen_examples))
        log.info(f"{message}; moving those to train")

    def _collect_group_names(self, init_run: Run | None) -> tuple[str, ...]:
        """Returns the sorted groups. In a joint run, validates that every source has one."""
        names = {example.group for name in self.held_out_names for example in self.splits[name]}
        names = names.union(self.train_groups.names) - {""}
        if not self._modality.format.is_joint:
            return tuple(sorted(names))

        if init_run:
            names.update(init_run.metadata.groups)
        group_names = tuple(sorted(names))
        for examples in self._input_splits.values():
            validate_group_features((example.source for example in examples), group_names)
        return group_names


def _list_corpus_groups(train: RawSplit, options: ReadOptions, settings: Settings) -> list[str]:
    """Returns the distinct names in a list of corpora, unless a column gives the groups instead."""
    if not is_corpus_list(train):
        return []
    if any("group" in {**options.columns, **parse_columns(corpus.columns)} for corpus in train):
        if settings.data.corpus_weights:
            raise UserError(
                "data.corpus_weights is ambiguous with both corpora and a group column; remove one"
            )
        return []
    return list(dict.fromkeys(list_corpus_names(train)))


def _read_splits(modality: Modality, raw_splits: RawSplits, options: ReadOptions) -> SplitsByName:
    modality.format.validate_layout(options)
    options.validate_for_lists(*list_corpus_data(*raw_splits.values()))
    splits = {}
    for name, raw_split in raw_splits.items():
        if is_corpus_list(raw_split):
            examples = read_corpora(modality.format, raw_split, options)
        else:
            examples = read_examples(modality.format, raw_split, options)
        if not any(example.source or example.target for example in examples):
            raise UserError(f"the {name} split is empty")
        splits[name] = examples
    return splits
