"""A corpus after dev and test are held out, in a form that the token cache can keep."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int

from seq2seq_jax.data import disk_sequence
from seq2seq_jax.data.cache_entry import Entry
from seq2seq_jax.data.disk_sequence import DiskSequence
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.splits import SplitsByName


class GroupLabels(NamedTuple):
    """The group of each example.

    Attributes:
        names: The groups in order of first occurrence. An example without a group has the name "".
        indices: Each example's index in `names`.
    """

    names: tuple[str, ...]
    indices: Int[np.ndarray, "examples"]

    @classmethod
    def from_examples(cls, examples: Sequence[Example]) -> Self:
        """Collects the groups of `examples`."""
        name_indices: dict[str, int] = defaultdict(itertools.count().__next__)
        indices = np.fromiter((name_indices[example.group] for example in examples), np.int32)
        return cls(tuple(name_indices), indices.astype(np.min_scalar_type(len(name_indices))))

    def select(self, mask: Bool[np.ndarray, "examples"]) -> Self:
        """Returns the labels of the examples at which `mask` is true, with the same `names`."""
        return self._replace(indices=self.indices[mask])


@dataclasses.dataclass(frozen=True)
class SplitCorpus:
    """The splits, and all that takes a pass over them to compute.

    Attributes:
        splits: The examples of each split.
        fingerprints: A hash of the content of each split.
        group_names: The sorted names of the groups in all splits.
        train_groups: The group of each training example.
        is_cacheable: False if a file changed between computing the cache key and reading it.
    """

    splits: SplitsByName
    fingerprints: dict[str, str]
    group_names: tuple[str, ...]
    train_groups: GroupLabels
    is_cacheable: bool = True

    @property
    def example_count(self) -> int:
        return len(self.splits["train"])

    def to_entry(self) -> Entry | None:
        if not self.is_cacheable:
            return None
        arrays = {"train_groups": self.train_groups.indices}
        for split_name, examples in self.splits.items():
            stored = examples if isinstance(examples, DiskSequence) else DiskSequence(examples)
            if not stored.is_plain:
                return None
            arrays |= {f"{split_name}/{name}": array for name, array in stored.to_arrays().items()}
        fields = {
            "split_names": list(self.splits),
            "fingerprints": self.fingerprints,
            "group_names": self.group_names,
            "train_groups": self.train_groups.names,
        }
        return Entry(fields, arrays)

    @classmethod
    def from_entry(cls, entry: Entry) -> Self:
        splits: SplitsByName = {}
        for split_name in entry.fields["split_names"]:
            arrays = {
                name.removeprefix(f"{split_name}/"): array for name, array in entry.arrays.items()
            }
            stored = DiskSequence.from_arrays(arrays)
            splits[split_name] = list(stored) if len(stored) < disk_sequence.CHUNK_SIZE else stored
        train_groups = GroupLabels(
            tuple(entry.fields["train_groups"]), entry.arrays["train_groups"]
        )
        return cls(
            splits, entry.fields["fingerprints"], tuple(entry.fields["group_names"]), train_groups
        )
