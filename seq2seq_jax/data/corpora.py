"""`Corpus`: one of several named parts of a split. Its name is the group of its examples."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

from seq2seq_jax.data import groups
from seq2seq_jax.data.readers.options import ColumnSpec
from seq2seq_jax.data.readers.shards import get_corpus_name
from seq2seq_jax.errors import UserError, build_choice_error


@dataclasses.dataclass(frozen=True)
class Corpus:
    """One of several corpora. A list of them can be passed as `train`, `dev` or `test`.

    Attributes:
        data: A file, or anything else that `train` accepts as a split.
        name: Labels its metrics and, in a joint run, is its language tag. Corpora with the same
            name are one corpus. The default is the name of the file.
        columns: The table column for each role. They override the `columns` of the call.

    Example:
        `train("translate", train=[Corpus("news.tsv"), Corpus("crawl/*.parquet", name="web")])`
    """

    data: str | os.PathLike[str] | Iterable[Any]
    name: str = ""
    columns: ColumnSpec | str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.data, Iterator):  # Each run of a sweep reads it.
            object.__setattr__(self, "data", list(self.data))
        if groups.is_pattern(self.data):
            raise UserError(
                f"{self.data} names several groups, so it cannot be one corpus; pass it alone and "
                "without a name, or pass each of its files"
            )


def is_corpus_list(raw_split: object) -> TypeGuard[Sequence[Corpus]]:
    """Returns whether `raw_split` lists corpora, as opposed to pairs.

    Raises:
        UserError: It is a bare `Corpus`, or a list in which only some items are corpora.
    """
    if isinstance(raw_split, Corpus):
        raise UserError("a Corpus must be in a list, as in train=[Corpus(...)]")
    if not (isinstance(raw_split, list | tuple) and raw_split and isinstance(raw_split[0], Corpus)):
        return False
    for item in raw_split:
        if not isinstance(item, Corpus):
            raise UserError(f"a list of corpora must contain only Corpus objects, not {item!r:.60}")
    return True


def list_corpus_data(*raw_splits: Any) -> list[Any]:
    """Returns `raw_splits`, with each list of corpora replaced by the data of those corpora."""
    data = []
    for raw_split in raw_splits:
        data += [corpus.data for corpus in raw_split] if is_corpus_list(raw_split) else [raw_split]
    return data


def validate_known_languages(raw_splits: Mapping[str, object]) -> None:
    """Raises `UserError` if a held-out corpus has a name, its language tag, that train lacks."""
    names_by_split = {
        split_name: {corpus.name for corpus in raw_split} - {""}
        for split_name, raw_split in raw_splits.items()
        if is_corpus_list(raw_split)
    }
    train_names = names_by_split.pop("train", None)
    for split_name, names in names_by_split.items():
        if train_names and not names <= train_names:
            kind = f"corpus of --{split_name} in a joint run"
            raise build_choice_error(kind, min(names - train_names), sorted(train_names))


def list_corpus_names(corpora: Sequence[Corpus]) -> list[str]:
    """Returns each name: by default its file's stem or, if that repeats, its path."""
    short_names = [
        corpus.name or _get_default_name(corpus, number) for number, corpus in enumerate(corpora, 1)
    ]
    names = []
    for corpus, name in zip(corpora, short_names, strict=True):
        is_ambiguous = not corpus.name and short_names.count(name) > 1
        has_path = isinstance(corpus.data, str | os.PathLike)
        names.append(str(corpus.data) if is_ambiguous and has_path else name)
    return names


def _get_default_name(corpus: Corpus, number: int) -> str:
    if isinstance(corpus.data, str | os.PathLike):
        return get_corpus_name(corpus.data)
    return f"corpus_{number}"
