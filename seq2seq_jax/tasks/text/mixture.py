"""The corpora of a train split, and the proportions in which training samples them.

A corpus is a group of examples: a `Corpus`, a match of `{}`, a value of the group column, or the
synthetic pairs of back-translation.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np
from tabulate import tabulate

from seq2seq_jax.config import DataSettings, format_setting
from seq2seq_jax.data.batching import SourcesAndTargets
from seq2seq_jax.data.corpus_sampling import (
    CorpusCounts,
    CorpusSampler,
    compute_quotas,
    space_evenly,
    view_rows,
)
from seq2seq_jax.data.disk_sequence import select_examples
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.groups import SYNTHETIC_GROUP
from seq2seq_jax.data.sequences import Indices, Sequences
from seq2seq_jax.data.split_corpus import GroupLabels
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.tasks.text.modality import EpochEncoder

# What messages call the examples that have no group.
_UNNAMED_CORPUS = "train"


class Mixture:
    """Applies `data.corpus_weights` and `data.corpus_temperature` to a train split.

    Args:
        labels: The group of each example.
        listed_names: The corpora that the user listed, in order.
        data: The settings of the run.

    Attributes:
        names: The corpora in the order of their weights: those that the user listed, any others in
            sorted order, and the synthetic pairs.
    """

    def __init__(
        self, labels: GroupLabels, listed_names: Sequence[str], data: DataSettings
    ) -> None:
        self._data = data
        self.names = order_corpora(labels.names, listed_names)
        validate_sampling(self.names, data)
        self._labels = labels
        self._has_corpora = len(listed_names) > 1 or SYNTHETIC_GROUP in labels.names

    @functools.cached_property
    def _corpus_indices(self) -> Indices:
        """Each example's index in `names`."""
        index_by_name = {name: index for index, name in enumerate(self.names)}
        indices = [index_by_name[name] for name in self._labels.names]
        return np.array(indices, np.min_scalar_type(len(self.names)))[self._labels.indices]

    def extend_fingerprint(self, train_fingerprint: str) -> str:
        """Returns a hash that also covers each example's corpus, if sampling depends on it."""
        if not self._data.has_corpus_sampling:
            return train_fingerprint
        return hashlib.sha256(
            train_fingerprint.encode() + self._corpus_indices.tobytes()
        ).hexdigest()

    def sample_examples(self, examples: Sequence[Example], max_count: int) -> Sequence[Example]:
        """Returns about `max_count` of `examples` at most, in the proportions of training."""
        if not self._data.has_corpus_sampling:
            return examples[:: math.ceil(len(examples) / max_count)]
        total = min(len(self._corpus_indices), max_count)
        copy_counts = np.zeros(len(self._corpus_indices), np.int32)
        for corpus_index, quota in enumerate(self._compute_quotas(total).tolist()):
            rows = np.flatnonzero(self._corpus_indices == corpus_index)
            np.add.at(copy_counts, rows[space_evenly(len(rows), quota)], 1)
        is_sampled = copy_counts > 0
        counts = copy_counts[is_sampled].tolist()
        copies = map(itertools.repeat, select_examples(examples, is_sampled), counts, strict=True)
        return list(itertools.chain.from_iterable(copies))

    def add_sampling(
        self, encode_epoch: EpochEncoder | None, train_ids: SourcesAndTargets
    ) -> EpochEncoder | None:
        """Returns `encode_epoch`, or else `train_ids`, followed by the sampling of the corpora."""
        if not self._data.has_corpus_sampling:
            return encode_epoch
        lengths = np.maximum(*(side.lengths for side in train_ids))
        sampler = CorpusSampler(self._corpus_indices, lengths, self._compute_quotas(len(lengths)))

        def sample_epoch(epoch_index: int) -> SourcesAndTargets:
            sources, targets = encode_epoch(epoch_index) if encode_epoch else train_ids
            assert isinstance(sources, Sequences) and isinstance(targets, Sequences)
            rows = sampler.select_rows(epoch_index)
            return view_rows(sources, rows), view_rows(targets, rows)

        return sample_epoch

    def log_summary(self) -> None:
        """Logs each corpus's size, its fraction of the batches, and its repeats in an epoch."""
        if not (self._has_corpora or self._data.has_corpus_sampling):
            return
        sizes = self._count_examples()
        quotas = self._compute_quotas(int(sizes.sum())) if self._data.has_corpus_sampling else sizes
        rows = [
            [
                name or _UNNAMED_CORPUS,
                f"{size:,}",
                f"{quota / quotas.sum():.1%}",
                f"{quota / max(size, 1):.2f}",
            ]
            for name, size, quota in zip(self.names, sizes, quotas, strict=True)
        ]
        header = ["corpus", "pairs", "sampled", "passes per epoch"]
        alignment = ("left", "right", "right", "right")
        log.info(tabulate(rows, header, disable_numparse=True, colalign=alignment))

    def _count_examples(self) -> CorpusCounts:
        return np.bincount(self._corpus_indices, minlength=len(self.names))

    def _compute_quotas(self, total: int) -> CorpusCounts:
        sizes = self._count_examples()
        if not sizes.all():
            name = self.names[sizes.argmin()] or _UNNAMED_CORPUS
            raise UserError(f"the corpus {name} has no trainable pair left to sample; remove it")
        data = self._data
        return compute_quotas(sizes, data.corpus_weights, data.corpus_temperature, total)


def order_corpora(group_names: Collection[str], listed_names: Sequence[str]) -> list[str]:
    """Returns `listed_names`, the other `group_names` in sorted order, and any synthetic pairs."""
    sorted_names = sorted(group_names, key=lambda name: (name == SYNTHETIC_GROUP, name))
    return list(dict.fromkeys([*listed_names, *sorted_names]))


def validate_sampling(names: Sequence[str], data: DataSettings) -> None:
    """Raises `UserError` unless the settings of corpus sampling suit the corpora `names`."""
    if data.has_corpus_sampling and len(names) == 1:
        setting = "corpus_weights" if data.corpus_weights else "corpus_temperature"
        raise UserError(
            f"data.{setting} has no effect without several corpora, as in --train=A --train=B; "
            "remove it"
        )
    if data.corpus_weights and len(data.corpus_weights) != len(names):
        raise UserError(
            f"data.corpus_weights={format_setting(data.corpus_weights)} has "
            f"{pluralize(len(data.corpus_weights), 'value')}, but there are {len(names)} corpora: "
            f"{', '.join(name or _UNNAMED_CORPUS for name in names)}"
        )
