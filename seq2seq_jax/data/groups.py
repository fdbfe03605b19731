"""Groups of examples, such as languages. Each match of `{}` in a file name is one group."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.readers.options import ColumnSpec
from seq2seq_jax.data.readers.shards import validate_disjoint_shards
from seq2seq_jax.data.tokenizer_runtime import split_features
from seq2seq_jax.errors import UserError

GROUP_PLACEHOLDER = "{}"
# The group of the pairs that back-translation adds.
SYNTHETIC_GROUP = "synthetic"

# A group name is one path component, and not that of a hidden file.
_GROUP_NAME_PATTERN = r"([^/\\.][^/\\]*)"
_FEATURE_SEPARATORS = re.compile(r"[\s;|]+")


def is_pattern(path: object) -> bool:
    """Returns whether `path` contains `{}` and is not the name of an existing file."""
    return (
        isinstance(path, str | os.PathLike)
        and GROUP_PLACEHOLDER in os.fspath(path)
        and not os.path.exists(path)
    )


def find_group_files(pattern: str | os.PathLike[str]) -> dict[str, str]:
    """Returns each group's name and its path or pair of paths, sorted by name.

    Raises:
        UserError: No file matches `pattern`.
    """
    pattern = os.fspath(pattern)
    # For two line-aligned files, the source files decide which groups exist.
    names = _find_group_names(pattern) or _find_group_names(pattern.partition(",")[0])
    if not names:
        raise UserError(
            f"no file matches {pattern}, where {GROUP_PLACEHOLDER} stands for the name of a group"
        )
    return {name: fill_pattern(pattern, name) for name in sorted(names)}


def _find_group_names(pattern: str) -> list[str]:
    prefix, *suffixes = os.path.expanduser(pattern).split(GROUP_PLACEHOLDER)
    if not suffixes:
        return []
    # Only * is a wildcard here, so that each group can have shards.
    literals = [part.split("*") for part in (prefix, *suffixes)]
    paths = glob.glob("*".join(glob.escape(text) for texts in literals for text in texts))
    prefix_regex, *suffix_regexes = ("[^/]*".join(map(re.escape, texts)) for texts in literals)
    # Every further placeholder must match the same name as the first.
    path_regex = prefix_regex + _GROUP_NAME_PATTERN + r"(?:\1)".join(suffix_regexes)
    matches = (re.fullmatch(path_regex, path) for path in paths)
    return [match[1] for match in matches if match]


def fill_pattern[Value](path: Value, group: str) -> Value | str:
    """Returns the file of `group` if `path` is a pattern, and otherwise `path` unchanged."""
    if isinstance(path, str | os.PathLike) and is_pattern(path):
        return str(path).replace(GROUP_PLACEHOLDER, group)
    return path


def fill_columns(columns: ColumnSpec, group: str) -> ColumnSpec:
    """Returns `columns` with `group` for `{}` and, as in en-de, its halves for {source}, {target}.

    Raises:
        UserError: A column has {source} or {target}, and `group` does not have exactly one hyphen.
    """

    def fill_column(column: str) -> str:
        if "{source}" in column or "{target}" in column:
            if group.count("-") != 1:
                raise UserError(
                    f"the column {column} requires names of the form SOURCE-TARGET, such as en-de, "
                    f"not {group}"
                )
            source, target = group.split("-")
            column = column.replace("{source}", source).replace("{target}", target)
        return column.replace(GROUP_PLACEHOLDER, group)

    return {
        role: fill_column(column) if isinstance(column, str) else column
        for role, column in columns.items()
    }


def validate_disjoint_files(train: object, *held_out: object) -> None:
    """Raises `UserError` if `train`, such as {}.tsv or *.tsv, also matches a held-out file."""
    if not (isinstance(train, str | os.PathLike) and is_pattern(train)):
        validate_disjoint_shards(train, *(split for split in held_out if not is_pattern(split)))
        return
    held_out_paths: set[str] = set()
    for split in held_out:
        if isinstance(split, str | os.PathLike):
            paths = find_group_files(split).values() if is_pattern(split) else [os.fspath(split)]
            held_out_paths.update(map(os.path.abspath, paths))
    for name, path in find_group_files(train).items():
        if os.path.abspath(path) in held_out_paths:
            raise UserError(f"{train} also matches the held-out file {path}, as the group {name}")


def format_group_feature(group: str) -> str:
    """Returns the name of `group` as a single feature."""
    return _FEATURE_SEPARATORS.sub("_", group)


def add_group_feature(example: Example) -> Example:
    """Returns `example` with its group as its last feature, as a joint run reads it."""
    if not (example.source and example.group):
        return example
    features = [feature for feature in (example.features or "").split(";") if feature]
    group_feature = format_group_feature(example.group)
    if group_feature not in features:
        features.append(group_feature)
    return dataclasses.replace(example, features=";".join(features))


def assign_group(examples: Iterable[Example], group: str) -> Iterator[Example]:
    """Yields each of `examples` as a member of `group`."""
    for example in examples:
        # This is several times faster than `dataclasses.replace`, and runs for every pair.
        yield Example(
            example.text,
            example.target,
            example.features,
            group,
            example.is_alternative,
            example.columns,
        )


def append_group_feature(source: str, group: str) -> str:
    """Applies `add_group_feature` to a serialized source."""
    return add_group_feature(Example.from_source(source, group=group)).source


def validate_group_features(sources: Iterable[str], group_names: Sequence[str]) -> None:
    """Raises `UserError` if a non-blank source has none of `group_names` among its features.

    A joint model would otherwise silently predict for an arbitrary group.
    """
    group_features = set(map(format_group_feature, group_names))
    for source in filter(None, sources):
        if group_features.isdisjoint(split_features(source.partition("\t")[2])):
            raise UserError(
                f"a joint run needs the group of {source[:60]!r} to be one of "
                f"{', '.join(sorted(group_features))}: give it with --language, as the last "
                f"feature, with --columns=group:NAME, or with {GROUP_PLACEHOLDER} in the file name"
            )
