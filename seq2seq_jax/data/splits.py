"""The train, dev and test splits, and how missing splits are held out from train."""

import functools
import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, UInt64

from seq2seq_jax.data.disk_sequence import map_chunks, select_examples
from seq2seq_jax.data.examples import Example
from seq2seq_jax.errors import UserError

# The maximum number of sources, or lines of running text, in a held-out split.
MAX_HELD_OUT = 2_000
# Several corpora share that maximum, but each may have this many.
MIN_HELD_OUT_PER_GROUP = 200
# A held-out split is one part in this many of the data.
_HELD_OUT_DIVISOR = 10
# `Splits.drawn` gives up after this many attempts for each held-out source.
_MAX_DRAWS_PER_SOURCE = 1_000

Hashes = UInt64[np.ndarray, "pairs"]
SplitsByName = dict[str, Sequence[Example]]
KeyFunction = Callable[[str], str]


class Splits(NamedTuple):
    """An experiment's data, divided into train, dev and test.

    Each split is a list of `(source, target)`, of `(source, target, features)`, or of lines of
    running text. A time series is a list of a header followed by its rows. A split may also be a
    pandas DataFrame or a list of dictionaries.

    Attributes:
        train: The training data.
        dev: The validation data, which selects the best checkpoint. By default it is held out from
            `train`.
        test: The data that is scored after training. If both `dev` and `test` are None, both are
            held out from `train`.

    Example:
        `Splits(train=read_pairs("train.tsv"), dev=[("cat", "cats"), ("ox", "oxen")])`
    """

    train: Iterable[Any]
    dev: Iterable[Any] | None = None
    test: Iterable[Any] | None = None

    @classmethod
    def drawn(
        cls,
        draw: Callable[[], str],
        answer: Callable[[str], str],
        *,
        train: int,
        dev: int,
        test: int,
        identity: Callable[[str], str] = str,
    ) -> Splits:
        """Generates the splits of a synthetic task, by sampling sources and computing targets.

        Sources may repeat within train. A source in dev or test occurs nowhere else in any split.

        Args:
            draw: Samples one source each time it is called.
            answer: Returns the target for a source.
            train: The number of training pairs.
            dev: The number of dev pairs.
            test: The number of test pairs.
            identity: Maps a source to a key. Sources with equal keys count as duplicates, as "1+2"
                and "2+1" might. By default the key is the source itself.

        Returns:
            `Splits` of three lists of `(source, target)`.

        Raises:
            UserError: `draw` returns too few distinct sources to fill dev and test.

        Example:
            `draw = lambda: str(random.randrange(10**6))`
            `Splits.drawn(draw, lambda digits: digits[::-1], train=5_000, dev=200, test=200)`
        """
        sources = [draw() for _ in range(train)]
        seen_keys = set(map(identity, sources))
        for _ in range(_MAX_DRAWS_PER_SOURCE * (dev + test)):
            if len(sources) == train + dev + test:
                pairs = [(source, answer(source)) for source in sources]
                return cls(pairs[:train], pairs[train : train + dev], pairs[train + dev :])
            source = draw()
            key = identity(source)
            if key not in seen_keys:
                seen_keys.add(key)
                sources.append(source)
        raise UserError(
            f"draw returns too few distinct sources to hold out dev={dev} and test={test} of them"
        )


def hold_out(
    splits: SplitsByName,
    seed: int,
    get_key: KeyFunction = str,
    normalize: KeyFunction = str,
    max_sources: int = MAX_HELD_OUT,
    by_group: bool = False,
) -> SplitsByName:
    """If there is no dev split, holds one out from train, and a test split if that is missing too.

    Each held-out split takes a tenth of the source texts, with all their features and targets.
    Texts are chosen by hash, so the order of the examples has no effect.

    Args:
        splits: The user's splits.
        seed: Seeds the hash.
        get_key: Maps a source text to the string that is hashed.
        normalize: Keys that are equal after this function go to the same split.
        max_sources: The maximum number of source texts in a held-out split.
        by_group: Whether each group supplies its own texts, so that a small one is represented.

    Raises:
        UserError: Train has too few distinct sources.
    """
    if "dev" in splits:
        return splits
    missing_names = [name for name in ("dev", "test") if name not in splits]
    # Only the lowest hashes can be held out, so memory is bounded for any size of corpus.
    keys_by_group = _find_lowest_keys(
        splits["train"], get_key, seed, _HELD_OUT_DIVISOR * max_sources, by_group
    )
    if len(keys_by_group) > 1:
        max_sources = max(max_sources // len(keys_by_group), MIN_HELD_OUT_PER_GROUP)

    key_splits: dict[str, str] = {}
    key_count = 0
    for group_keys in keys_by_group.values():
        keys = list(dict.fromkeys(map(normalize, group_keys[: _HELD_OUT_DIVISOR * max_sources])))
        key_count = max(key_count, len(keys))
        if len(keys) > len(missing_names):
            split_size = max(len(keys) // _HELD_OUT_DIVISOR, 1)
            for index, key in enumerate(keys[: len(missing_names) * split_size]):
                key_splits.setdefault(key, missing_names[index // split_size])
    if not key_splits:
        raise UserError(
            f"too few distinct sources ({key_count}) to hold out a dev split; add data, or pass "
            "--dev"
        )

    held_out: dict[str, list[Example]] = {"dev": [], "test": list(splits.get("test", []))}
    train_masks = []
    route_chunk = functools.partial(_route_examples, key_splits, get_key, normalize)
    for is_train, routed_examples in map_chunks(route_chunk, splits["train"]):
        train_masks.append(is_train)
        for name, example in routed_examples:
            held_out[name].append(example)
    return {"train": select_examples(splits["train"], np.concatenate(train_masks)), **held_out}


def _route_examples(
    key_splits: Mapping[str, str],
    get_key: KeyFunction,
    normalize: KeyFunction,
    examples: Sequence[Example],
) -> tuple[Bool[np.ndarray, "examples"], list[tuple[str, Example]]]:
    """Returns which examples stay in train, and the others with the name of their split."""
    is_train = np.ones(len(examples), bool)
    routed_examples = []
    for index, example in enumerate(examples):
        name = None if example.has_empty_side else key_splits.get(normalize(get_key(example.text)))
        if name:
            is_train[index] = False
            routed_examples.append((name, example))
    return is_train, routed_examples


def _find_lowest_keys(
    examples: Sequence[Example], get_key: KeyFunction, seed: int, count: int, by_group: bool
) -> dict[str, list[str]]:
    """Returns the first `count` keys of each group, or of all as "", in `_sort_by_hash` order."""
    keys: dict[str, set[str]] = defaultdict(set)
    key_filter = _LowKeyFilter(get_key, seed, count, by_group)
    for candidates_by_group in map_chunks(key_filter.select_keys, examples):
        for group, candidates in candidates_by_group.items():
            keys[group].update(candidates)
            if len(keys[group]) > 2 * count:
                keys[group] = set(_sort_by_hash(keys[group], seed)[:count])
    return {group: _sort_by_hash(keys[group], seed)[:count] for group in sorted(keys)}


class _LowKeyFilter:
    """Discards each key whose hash is not among the `count` lowest that this filter has seen."""

    def __init__(self, get_key: KeyFunction, seed: int, count: int, by_group: bool) -> None:
        self._get_key = get_key
        self._seed = seed
        self._count = count
        self._by_group = by_group
        self._lowest_hashes: dict[str, Hashes] = {}

    def select_keys(self, examples: Sequence[Example]) -> dict[str, list[str]]:
        if not self._by_group:
            return {"": self._select_group_keys("", examples)}
        examples_by_group = defaultdict(list)
        for example in examples:
            examples_by_group[example.group].append(example)
        return {
            group: self._select_group_keys(group, group_examples)
            for group, group_examples in examples_by_group.items()
        }

    def _select_group_keys(self, group: str, examples: Sequence[Example]) -> list[str]:
        keys = list(_collect_keys(examples, self._get_key))
        if not keys:
            return []
        # The first eight bytes of the digests have the same order, apart from ties.
        hashes = np.fromiter((_hash_key(key, self._seed)[:8] for key in keys), "S8").view(">u8")
        lowest_hashes = np.union1d(self._lowest_hashes.get(group, hashes), hashes)[: self._count]
        self._lowest_hashes[group] = lowest_hashes
        return list(itertools.compress(keys, hashes <= lowest_hashes[-1]))


def take_fold(
    splits: SplitsByName,
    fold: int,
    fold_count: int,
    seed: int,
    get_key: KeyFunction,
    normalize: KeyFunction,
) -> SplitsByName:
    """Moves one cross-validation fold of train to the test split.

    Args:
        splits: The user's splits, without a test split.
        fold: The fold to test on, counting from 1.
        fold_count: The number of folds, which have equally many source texts.
        seed: As for `hold_out`.
        get_key: As for `hold_out`.
        normalize: As for `hold_out`.
    """
    if "test" in splits:
        raise UserError("cross-validation tests on each fold of --train in turn; leave out --test")
    keys = _sort_by_hash(_collect_keys(splits["train"], get_key), seed)
    keys = list(dict.fromkeys(map(normalize, keys)))
    if len(keys) < fold_count:
        raise UserError(f"too few distinct sources ({len(keys)}) for {fold_count} folds")
    test_keys = set(keys[fold - 1 :: fold_count])
    train_examples = []
    test_examples = []
    for example in splits["train"]:
        if not example.has_empty_side and normalize(get_key(example.text)) in test_keys:
            test_examples.append(example)
        else:
            train_examples.append(example)
    return {**splits, "train": train_examples, "test": test_examples}


def hold_out_end(splits: SplitsByName) -> SplitsByName:
    """Holds out contiguous tenths from the end of running text, where `hold_out` would sample."""
    if "dev" in splits:
        return splits
    lines = splits["train"]
    split_size = min(len(lines) // _HELD_OUT_DIVISOR, MAX_HELD_OUT)
    if not split_size:
        raise UserError(
            f"too few lines ({len(lines)}) to hold out a dev split; break the text into at least "
            f"{_HELD_OUT_DIVISOR} lines, or pass --dev"
        )
    held_out = dict(splits)
    end = len(lines)
    for name in ("test", "dev"):
        if name not in splits:
            held_out[name] = lines[end - split_size : end]
            end -= split_size
    train = select_examples(lines, np.arange(len(lines)) < end)
    return {"train": train, "dev": held_out["dev"], "test": held_out["test"]}


def hash_rows(rows: Iterable[object]) -> str:
    """Returns a SHA-256 of examples or other JSON values, independent of their file's format."""
    digest = hashlib.sha256()
    for row in rows:
        value = (row.source, row.target) if isinstance(row, Example) else row
        digest.update(json.dumps(value).encode())
    return digest.hexdigest()


def hash_split(examples: Sequence[Example], get_key: KeyFunction, with_columns: bool) -> str:
    """Returns `hash_rows` of each example's source key, target and, optionally, further columns."""
    digest = hashlib.sha256()
    for content in map_chunks(functools.partial(_serialize_rows, get_key, with_columns), examples):
        digest.update(content)
    return digest.hexdigest()


def _serialize_rows(get_key: KeyFunction, with_columns: bool, examples: Sequence[Example]) -> bytes:
    rows = (
        (get_key(example.source), example.target, *(example.columns if with_columns else ()))
        for example in examples
    )
    return "".join(map(json.dumps, rows)).encode()


def _collect_keys(examples: Iterable[Example], get_key: KeyFunction) -> set[str]:
    """Returns the keys of the examples that have no empty side."""
    return {get_key(example.text) for example in examples if not example.has_empty_side}


def _sort_by_hash(keys: set[str], seed: int) -> list[str]:
    return sorted(keys, key=lambda key: _hash_key(key, seed))


def _hash_key(key: str, seed: int) -> bytes:
    return hashlib.sha256(f"{seed}:{key}".encode()).digest()
