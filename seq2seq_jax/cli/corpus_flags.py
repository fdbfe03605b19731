"""Converts repeated `--train`, `--dev`, `--test` and `--columns` flags to lists of `Corpus`."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from seq2seq_jax.data.corpora import Corpus, list_corpus_names
from seq2seq_jax.data.groups import GROUP_PLACEHOLDER
from seq2seq_jax.errors import UserError, build_choice_error

SPLIT_FLAGS = ("train", "dev", "test")

# A role in --columns is followed by a colon, which a name does not contain.
_NAMED_VALUE = re.compile(r"(?P<name>[\w.-]+)=(?P<value>.+)")


def parse_corpus_flags(values: Mapping[str, Sequence[str] | None]) -> dict[str, Any]:
    """Returns the values of `SPLIT_FLAGS` and `columns`, given all their occurrences.

    A split that is given once, without a name, stays a string. `columns` is the value that names no
    corpus.
    """
    columns_by_name: dict[str, str] = {}
    for text in values["columns"] or ():
        name, columns = _split_name(text)
        if name in columns_by_name:
            raise UserError(f"--columns is given twice for {name or 'all the corpora'}")
        columns_by_name[name] = columns

    flags: dict[str, Any] = {"columns": columns_by_name.pop("", None)}
    corpus_names = set()
    for flag in SPLIT_FLAGS:
        named_paths = [_parse_path(text) for text in values[flag] or ()]
        if len(named_paths) < 2 and not any(name for name, _ in named_paths):
            flags[flag] = named_paths[0][1] if named_paths else None
            continue
        names = list_corpus_names([Corpus(path, name) for name, path in named_paths])
        corpus_names.update(names)
        flags[flag] = [
            Corpus(path, given_name, columns_by_name.get(name))
            for (given_name, path), name in zip(named_paths, names, strict=True)
        ]

    for name in columns_by_name.keys() - corpus_names:
        if not corpus_names:
            raise UserError(f"--columns={name}=... requires a corpus, such as --train={name}=FILE")
        raise build_choice_error("corpus in --columns", name, sorted(corpus_names))
    return flags


def _split_name(text: str) -> tuple[str, str]:
    match = _NAMED_VALUE.fullmatch(text)
    return (match["name"], match["value"]) if match else ("", text)


def _parse_path(text: str) -> tuple[str, str]:
    """Splits NAME=PATH, unless `text` is itself a path, such as lang=de/train.parquet."""
    first_component = re.split("[/,]", text)[0]
    if os.path.lexists(text) or glob.glob(first_component.replace(GROUP_PLACEHOLDER, "*")):
        return "", text
    return _split_name(text)
