"""Reads files and in-memory data as examples: pairs of texts, or lines of running text."""

import dataclasses
import itertools
import json
import math
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from seq2seq_jax.data import groups
from seq2seq_jax.data.disk_sequence import iterate_chunks, spill_to_disk
from seq2seq_jax.data.examples import Example, clean_pairs, clean_source, collect_references
from seq2seq_jax.data.media.paths import ListedPath, media_file_exists
from seq2seq_jax.data.readers import lexicons, pairs, records, text
from seq2seq_jax.data.readers.inputs import read_source_rows
from seq2seq_jax.data.readers.options import DataKind, ReadOptions
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.data.readers.rows import Row, Table
from seq2seq_jax.data.readers.shards import expand_path
from seq2seq_jax.data.readers.tables import TABLE_READERS, get_file_type
from seq2seq_jax.data.tokenizer_runtime import replace_line_breaks, split_lines
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log
from seq2seq_jax.runs.base import RawSplit


@dataclasses.dataclass(frozen=True)
class PairFormat:
    """The file format of pairs of texts. Subclasses read running text and paths of media files.

    An input for prediction is one string: the text and, if `has_features`, a tab and the features.

    Attributes:
        has_feature_column: Whether each source has features, such as morphological tags.
        kind: What the data is, which determines the additional formats that are accepted, such as
            CoNLL columns for tags.
        is_joint: Whether one model is trained on all groups. The group of an example is then
            appended to its features.
        suffix: The file suffix for the result of `serialize_pairs`.
    """

    has_feature_column: bool = False
    kind: DataKind = "texts"
    is_joint: bool = False
    suffix: ClassVar[str] = ".jsonl"

    @property
    def has_features(self) -> bool:
        return self.has_feature_column or self.is_joint

    @property
    def is_lexicon(self) -> bool:
        return self.kind in ("lexicon", "spellings")

    def validate_layout(self, options: ReadOptions) -> None:
        """Raises `UserError` if `options` has a flag or a column role that this format lacks."""
        options.validate_for_pairs()
        if not self.is_joint:
            options.validate_no_language()
        elif options.language and "group" in options.columns:
            raise UserError("--language and --columns=group:NAME both give the group; remove one")

    def read_pairs(
        self, file: PathLike | Table, options: ReadOptions, keep_blank_rows: bool = False
    ) -> Sequence[Example]:
        """Returns the result of `stream_pairs` as a sequence, which is on disk if it is large."""
        return spill_to_disk(self.stream_pairs(file, options, keep_blank_rows))

    def stream_pairs(
        self, file: PathLike | Table, options: ReadOptions, keep_blank_rows: bool = False
    ) -> Iterable[Example]:
        """Reads examples lazily.

        Args:
            file: A path, a pattern in which {} matches the name of each group, or a parsed table.
            options: The columns, header and encoding.
            keep_blank_rows: Whether a blank row yields a blank example, to stay aligned with the
                file.
        """
        self.validate_layout(options)
        examples: Iterable[Example]
        if not isinstance(file, Table) and groups.is_pattern(file):
            file_format = dataclasses.replace(self, is_joint=False)
            if options.language:
                raise UserError(f"--language and {file} both give the group; remove one")

            def read_group(group: str, group_file: str) -> Iterable[Example]:
                columns = groups.fill_columns(options.columns, group)
                group_options = dataclasses.replace(options, columns=columns)
                group_examples = file_format.read_file(group_file, group_options, keep_blank_rows)
                return groups.assign_group(group_examples, group)

            group_files = groups.find_group_files(file).items()
            examples = itertools.chain.from_iterable(itertools.starmap(read_group, group_files))
        else:
            examples = self._get_file_format(options).read_file(file, options, keep_blank_rows)
            if options.language:
                examples = groups.assign_group(examples, options.language)
        return map(groups.add_group_feature, examples) if self.is_joint else examples

    def read_file(
        self, file: PathLike | Table, options: ReadOptions, keep_blank_rows: bool
    ) -> Iterable[Example]:
        """Reads the examples of a table or of two line-aligned files, or of their shards."""
        options = dataclasses.replace(options, kind=self.kind)
        return pairs.stream_pairs(file, options, keep_blank_rows, has_features=self.has_features)

    def read_inputs(self, file: PathLike | Table, options: ReadOptions) -> Iterable[str]:
        """Reads one input for prediction from each row, including blank rows."""
        return (source for _, source in self.read_input_rows(file, options))

    def read_input_rows(
        self, file: PathLike | Table, options: ReadOptions
    ) -> Iterator[tuple[Row, str]]:
        """Reads each row, including blank rows, together with its input for prediction."""
        self.validate_layout(options)
        rows = read_source_rows(
            file,
            dataclasses.replace(options, kind=self.kind),
            has_features=self._get_file_format(options).has_features,
        )
        return ((row, self._format_input(row, options)) for row in rows)

    def clean_pairs(self, items: Iterable[Any]) -> list[Example]:
        """Validates and normalizes in-memory pairs, which may have features as a third string."""
        examples = clean_pairs(items, has_features=self.has_features)
        return list(lexicons.strip_variant_numbers(examples, self.kind))

    def make_query(self, raw_input: str, prefix: str) -> Example:
        """Returns an example whose source is the normalized input and whose target is `prefix`."""
        _validate_string_input(raw_input)
        source = clean_source(raw_input, has_features=self.has_features)
        if self.is_lexicon:
            source = lexicons.strip_variant_number(source)
        prefix = replace_line_breaks(unicodedata.normalize("NFC", prefix))
        return Example.from_source(source, prefix)

    def serialize_pairs(self, examples: Sequence[Example]) -> str:
        """Returns the content of a file from which `read_pairs` reads back `examples`."""
        lines = []
        for source, references, group in collect_references(examples, merge_alternatives=False):
            source_text, separator, features = source.partition("\t")
            record: dict[str, str | list[str]] = {"source": source_text}
            if separator:
                record["features"] = features
            record["target"] = references
            if group:
                record["in_group"] = group
            lines.append(json.dumps(record, ensure_ascii=False) + "\n")
        return "".join(lines)

    def _get_file_format(self, options: ReadOptions) -> Self:
        """Returns the format of the file itself, before any group is appended to the features.

        Without a group column or a language, a joint run's features must already include the group.
        """
        if "group" in options.columns or options.language:
            return dataclasses.replace(self, is_joint=False)
        return self

    def _format_input(self, row: Row, options: ReadOptions) -> str:
        source = pairs.format_source(*row.cells)
        group = options.language or row.group
        return groups.append_group_feature(source, group) if self.is_joint else source


@dataclasses.dataclass(frozen=True)
class RunningTextFormat(PairFormat):
    """Plain text for a language model. Each line is the target of an example without a source.

    Whitespace and blank lines are preserved.
    """

    suffix: ClassVar[str] = ".txt"

    def stream_pairs(
        self, file: PathLike | Table, options: ReadOptions, keep_blank_rows: bool = False
    ) -> Iterable[Example]:
        chunks = iterate_chunks(self.read_inputs(file, options))
        return (example for lines in chunks for example in self.clean_pairs(lines))

    def read_inputs(self, file: PathLike | Table, options: ReadOptions) -> Iterable[str]:
        self.validate_layout(options)
        if isinstance(file, Table):
            return (pairs.join_cell(row.cells[0]) for row in read_source_rows(file, options))
        paths = expand_path(file)
        for path in paths:
            if options.columns or options.header or get_file_type(path) in TABLE_READERS:
                raise UserError(
                    f"{text.describe_path(path)}: data.form=text reads running text, not a table; "
                    "save only the text, in a .txt file"
                )
        return itertools.chain.from_iterable(
            text.read_lines(path, options.encoding, max_line_length=math.inf) for path in paths
        )

    def clean_pairs(self, items: Iterable[Any]) -> list[Example]:
        """Returns one example per line. Each item is a string with any number of lines."""
        lines = []
        for item in items:
            if not isinstance(item, str):
                raise UserError(f"running text must be a list of strings, but contains {item!r}")
            lines += split_lines(unicodedata.normalize("NFC", item)) or [""]
        return [Example("", line) for line in lines]

    def make_query(self, raw_input: str, prefix: str) -> Example:
        """Returns an example without a source, whose target is the prompt to continue."""
        _validate_string_input(raw_input)
        return Example("", unicodedata.normalize("NFC", prefix + raw_input))

    def serialize_pairs(self, examples: Sequence[Example]) -> str:
        return "".join(example.target + "\n" for example in examples)


def read_examples(
    data_format: PairFormat, raw_split: RawSplit, options: ReadOptions
) -> Sequence[Example]:
    """Returns the examples in a file, a DataFrame, dictionaries, or a list of pairs or lines."""
    if isinstance(raw_split, str | os.PathLike):
        return data_format.read_pairs(raw_split, options)
    items = records.convert_records(raw_split)
    if isinstance(items, Table):
        return data_format.read_pairs(items, options)
    data_format.validate_layout(options)
    items = (_apply_media_dir(item, options) for item in items)
    if not options.language:
        return data_format.clean_pairs(items)
    examples = dataclasses.replace(data_format, is_joint=False).clean_pairs(items)
    return list(map(groups.add_group_feature, groups.assign_group(examples, options.language)))


def list_inputs(
    data_format: PairFormat, raw_inputs: Iterable[Any], options: ReadOptions
) -> list[Any]:
    """Returns an input for each row of a DataFrame, each dictionary, or each item of a list."""
    items = records.convert_records(raw_inputs)
    if isinstance(items, Table):
        return list(data_format.read_inputs(items, options))
    data_format.validate_layout(options)
    if options.language:
        file_format = dataclasses.replace(data_format, is_joint=False)
        sources = (file_format.make_query(item, "").source for item in items)
        return [groups.append_group_feature(source, options.language) for source in sources]
    return [_apply_media_dir(item, options) for item in items]


def read_sources(
    data_format: PairFormat, raw_sources: RawSplit, options: ReadOptions
) -> Iterator[str]:
    """Lazily reads the unlabeled sources that accompany the training data.

    Args:
        data_format: The format of the training data.
        raw_sources: A path, or anything that `list_inputs` accepts.
        options: The options of the training data. Their columns apply only if `raw_sources` has
            them too.
    """
    items = raw_sources
    if not isinstance(items, str | os.PathLike):
        items = records.convert_records(items)
    if isinstance(items, str | os.PathLike | Table):
        inputs = _read_unlabeled_table(data_format, items, options)
    else:
        inputs = list_inputs(data_format, items, options)
    return (data_format.make_query(raw_input, "").source for raw_input in inputs)


def _read_unlabeled_table(
    data_format: PairFormat, file: PathLike | Table, options: ReadOptions
) -> Iterable[str]:
    columns = {role: column for role, column in options.columns.items() if role != "target"}
    try:
        return data_format.read_inputs(file, dataclasses.replace(options, columns=columns))
    except UserError as error:
        # A pipe cannot be read again.
        can_reread = isinstance(file, Table) or all(map(Path.is_file, expand_path(file)))
        if not columns or not can_reread:
            raise
        log.info(f"reading the unlabelled sources without --columns, since {error}")
        return data_format.read_inputs(file, dataclasses.replace(options, columns={}))


def _apply_media_dir(item: object, options: ReadOptions) -> object:
    """Resolves a path, or the path in a pair, relative to `options.media_dir` if that is set."""
    if not options.media_dir or isinstance(item, ListedPath):
        return item
    if isinstance(item, list | tuple) and item:
        source, *other_fields = item
        return (_apply_media_dir(source, options), *other_fields)
    if not isinstance(item, str | os.PathLike) or not os.fspath(item).strip():
        return item
    resolved_path = os.path.join(os.path.expanduser(options.media_dir), os.path.expanduser(item))
    # `media_dir` may be meant for another split, while this one is an experiment's own file list.
    if media_file_exists(os.fspath(item)) and not media_file_exists(resolved_path):
        return item
    return resolved_path


def _validate_string_input(raw_input: object) -> None:
    if not isinstance(raw_input, str):
        raise UserError(f"an input must be a string, not {raw_input!r:.60}")
