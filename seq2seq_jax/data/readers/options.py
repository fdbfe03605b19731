"""`ReadOptions`, which describes how to read the user's files, and the known column names."""

import dataclasses
import functools
import os
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from seq2seq_jax.data.examples import Example
from seq2seq_jax.errors import UserError, build_choice_error
from seq2seq_jax.key_values import parse_key_values

# For each role, the column names that indicate it, in tiers of decreasing certainty.
ROLE_NAMES = {
    "source": (
        {"source", "src", "input"},
        {"word", "grapheme", "spelling", "orthography", "lemma", "mr", "token"}
        | {"text", "sentence", "question", "prompt", "utterance", "review", "tweet"}
        | {"article", "abstract", "document"},
    ),
    "features": ({"feature"}, {"msd", "lang", "language"}, {"tag"}),
    "target": (
        {"target", "tgt", "trg", "output"},
        {"pronunciation", "pron", "phoneme", "phone", "ipa", "transcription", "transliteration"}
        | {"form", "translation", "reference", "ref", "label", "summary"}
        | {"answer", "response", "completion", "reply"},
        {"tag", "slot", "intent", "sentiment", "class", "category"},
    ),
    # A run's saved splits use this name. Any other group column must be named by --columns.
    "group": ({"in_group"},),
}

# For each role, a header name or a column number from 1. A time series may list several.
ColumnSpec = Mapping[str, str | int | Sequence[str | int]]

# What an experiment expects of its data:
#   texts      any pairs of texts
#   sentences  sources that are sentences
#   lexicon    words with their space-separated phones
#   spellings  a lexicon whose pronunciations have no spaces
#   tags       sentences with a tag for each word
#   labels     texts with one label
DataKind = Literal["texts", "sentences", "lexicon", "spellings", "tags", "labels"]
LEXICON_KINDS = ("lexicon", "spellings")

_DEFAULT_COLUMN_NUMBERS = {"source": "1", "target": "2", "features": "3"}


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How to read the user's files.

    Attributes:
        columns: The columns of each role. A string in the syntax of `--columns` is also accepted.
        header: Whether the first row is a header. If None, this is inferred from its names.
        encoding: The encoding of a file that has no byte-order mark.
        media_dir: The directory of the audio or image files that a table lists, if not its own.
        language: For a joint run, the group of every example, which the data then does not name.
        roles: The roles that a column can have, with their names as in `ROLE_NAMES`.
        kind: What the experiment expects, which decides the other formats that are accepted.
        is_lookup_table: Whether the file is a `--lexicon`. An ambiguous first row is then an entry,
            and a header is reported.
        copies_all_columns: Whether the caller writes out the columns that have no role, so that
            they are not reported as ignored.
        loss_columns: The header name or number of each of `Experiment.columns`. A table may lack
            them, since only the train split needs them.
        logs_columns: Whether to log the column of each role. Only the first of several shards does.
    """

    columns: ColumnSpec = dataclasses.field(default_factory=dict)
    header: bool | None = None
    encoding: str = "utf-8"
    media_dir: str | os.PathLike[str] | None = None
    language: str = ""
    roles: Mapping[str, Sequence[set[str]]] = dataclasses.field(default_factory=lambda: ROLE_NAMES)
    kind: DataKind = "texts"
    is_lookup_table: bool = False
    copies_all_columns: bool = False
    loss_columns: ColumnSpec = dataclasses.field(default_factory=dict)
    logs_columns: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", parse_columns(self.columns))

    @functools.cached_property
    def known_column_names(self) -> set[str]:
        """The names that indicate a header row."""
        names = {"id", *map(fold_name, self.loss_columns.values())}
        names = {name for name in names if not name.isdecimal()}
        for tiers in self.roles.values():
            names.update(*tiers)
        return names

    @functools.cached_property
    def requested_names(self) -> set[str]:
        """The folded header names in `columns`, without its column numbers."""
        columns = self.columns.values()
        return {fold_name(column) for column in columns if not str(column).isdecimal()}

    def add_loss_columns(self, names: Collection[str]) -> ReadOptions:
        """Returns options that also read the columns `names`, which `columns` may rename."""
        return dataclasses.replace(
            self,
            columns={role: column for role, column in self.columns.items() if role not in names},
            loss_columns={name: self.columns.get(name, name) for name in names},
        )

    def canonicalize_name(self, name: object) -> str:
        """Maps a header such as "Words" or "source_text" to the form in `known_column_names`."""
        stem = fold_name(name).removesuffix("_text").removesuffix(" text")
        return stem if stem in self.known_column_names else stem.removesuffix("s")

    def validate_for_lists(self, *splits: object) -> None:
        """Raises `UserError` if `columns` or `header` is set, and all `splits` are plain lists."""
        if not all(map(_is_plain_list, splits)):
            return
        for role, column in self.columns.items():
            if str(column) != _DEFAULT_COLUMN_NUMBERS.get(role):
                raise UserError(
                    "columns is for files, DataFrames and dictionaries; a list has no columns to "
                    "choose"
                )
        if self.header:
            raise UserError("header is for files; a list has no header row")

    def validate_no_language(self) -> None:
        """Raises `UserError` if `language` is set. For runs that have no language tag."""
        if self.language:
            raise UserError(f"--language={self.language} requires a run trained with --joint")

    def validate_no_encoding(self) -> None:
        """Raises `UserError` if `encoding` is set. For callers that decode no file."""
        if self.encoding != ReadOptions.encoding:
            raise UserError(f"encoding={self.encoding} is for files, and no file is read")

    def validate_no_file_flags(self, data_description: str, allow_media_dir: bool = False) -> None:
        """Raises `UserError` if any option is set. For commands that read none of the user's files.

        Args:
            data_description: What the command reads instead, for the message.
            allow_media_dir: Whether that data may hold paths, to which `media_dir` applies.
        """
        is_set = {
            "columns": bool(self.columns),
            "header": bool(self.header),
            "encoding": self.encoding != ReadOptions.encoding,
            "media_dir": bool(self.media_dir) and not allow_media_dir,
        }
        flag = next(filter(is_set.get, is_set), None)
        if flag:
            raise UserError(f"--{flag} is for a file that you give, and not for {data_description}")

    def validate_for_pairs(self) -> None:
        """Raises `UserError` if an option does not apply to pairs with these `roles`."""
        if self.media_dir and self.roles is ROLE_NAMES:
            raise UserError("--media_dir requires a run whose sources are audio or images")
        for role, column in self.columns.items():
            if role in ("time", "known"):
                raise UserError(
                    f"--columns names a {role} column, which requires --experiment=forecast"
                )
            if role not in self.roles:
                raise build_choice_error("role in --columns", role, self.roles)
            if isinstance(column, list | tuple):
                raise UserError(f"--columns sets {role} twice")


def parse_columns(columns: ColumnSpec | str | None) -> ColumnSpec:
    """Parses a string such as "source:lemma,target:2". A repeated role maps to a list."""
    if not isinstance(columns, str):
        return parse_key_values("columns", columns, ":")
    role_columns: dict[str, list[str]] = {}
    for item in columns.split(","):
        ((role, column),) = parse_key_values("--columns", item, ":").items()
        role_columns.setdefault(role, []).append(column)
    return {role: names if len(names) > 1 else names[0] for role, names in role_columns.items()}


def fold_name(name: object) -> str:
    """Returns a column name stripped, case-folded and in NFC, for comparison."""
    return unicodedata.normalize("NFC", str(name).strip().casefold())


def _is_plain_list(split: object) -> bool:
    """Returns whether `split` is a non-empty list of strings, paths or pairs."""
    if not isinstance(split, list | tuple) or not split:
        return False
    first_item = split[0]
    has_column_names = getattr(first_item, "_fields", ()) not in ((), ("source", "target"))
    is_plain_item = isinstance(first_item, str | os.PathLike | list | tuple | Example)
    return is_plain_item and not has_column_names
