"""`InputReader`: from the arguments of `Run`'s methods to validated, tokenized examples."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeGuard, TypeIs

from seq2seq_jax.data import groups, validation
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.readers import records
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.data.readers.rows import Row, Table, join_cell
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples, TokenizedTexts
from seq2seq_jax.data.tokenizer_runtime import split_lines
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.runs.base import RawSplit
from seq2seq_jax.tasks.text import formats
from seq2seq_jax.tasks.text.dev_calibration import Lexicon, build_lexicon
from seq2seq_jax.tasks.text.documents.translator import restore_outer_whitespace
from seq2seq_jax.tasks.text.metadata import TextMetadata
from seq2seq_jax.tasks.text.modality import Modality

# Strings or paths; or a DataFrame or dictionaries, which are read like a table in a file.
Inputs = Iterable[Any]
# The keyword arguments of `ReadOptions`, such as `columns`, as a caller passed them.
Layout = Mapping[str, Any]

_PREVIEW_LENGTH = 20  # How many characters of an input an error message quotes.


@dataclasses.dataclass(frozen=True)
class InputReader:
    """Reads a caller's inputs, targets and lexicons for one run.

    Attributes:
        modality: The kind of data that the run reads.
        metadata: The run's settings, tokenizers and groups.
        max_source_length: The maximum number of source tokens that the run's head accepts.
    """

    modality: Modality
    metadata: TextMetadata
    max_source_length: int

    def read_inputs(self, inputs: Inputs, layout: Layout) -> list[str]:
        """Returns each input as one line: a source, then a tab and any features.

        A text keeps its outer whitespace, which a document's translation restores.
        """
        options = ReadOptions(**layout)
        items = _load_items(inputs, options)
        if isinstance(items, Table):
            return list(self.stream_inputs(items, options))
        lines = formats.list_inputs(self.modality.format, items, options)
        if not options.language:
            return lines
        if self.modality.format.has_feature_column:
            items = [item.rpartition("\t")[0] for item in items]
        return list(map(self._restore_whitespace, lines, items, strict=True))

    def stream_inputs(self, file: PathLike | Table, options: ReadOptions) -> Iterable[str]:
        """Lazily reads the lines of `read_inputs` from a file or a table."""
        if self.metadata.settings.data.form != "pairs":
            return self.modality.format.read_inputs(file, options)
        return (line for _, line in self.stream_input_rows(file, options))

    def stream_input_rows(
        self, file: PathLike | Table, options: ReadOptions
    ) -> Iterator[tuple[Row, str]]:
        """Lazily reads each row of a table of texts, together with its line."""
        rows = self.modality.format.read_input_rows(file, options)
        return (
            (row, self._restore_whitespace(line, join_cell(row.cells[0]))) for row, line in rows
        )

    def read_queries(self, inputs: Inputs, layout: Layout) -> list[Example]:
        """Returns each input as an example with an empty target."""
        lines = self.read_inputs(inputs, layout)
        return [self.modality.format.make_query(line, "") for line in lines]

    def read_pairs(
        self, inputs: Inputs, targets: Inputs | None, layout: Layout
    ) -> Sequence[Example]:
        """Returns an example for each input.

        Without `targets`, `inputs` is a table, a list of pairs, or lines of running text.
        """
        data_format = self.modality.format
        options = ReadOptions(**layout)
        items = _load_items(inputs, options)
        if targets is None and isinstance(items, Table) and self.modality.has_source:
            return data_format.read_pairs(items, options, keep_blank_rows=True)
        lines = formats.list_inputs(data_format, items, options)
        if targets is None:
            if any(isinstance(line, str) and len(split_lines(line)) > 1 for line in lines):
                raise UserError("score takes single lines; for the loss of a text, use evaluate")
            return data_format.clean_pairs(lines)
        validate_not_string(targets)
        target_lines = formats.list_inputs(data_format, targets, ReadOptions())
        if len(lines) != len(target_lines):
            raise UserError(
                f"got {pluralize(len(lines), 'source')} but "
                f"{pluralize(len(target_lines), 'target')}"
            )
        return data_format.clean_pairs(zip(lines, target_lines, strict=True))

    def read_examples(self, raw_split: RawSplit, options: ReadOptions) -> Sequence[Example]:
        """Returns the examples of a file, or of a split in memory."""
        if not _is_string(raw_split):
            raw_split = _load_items(raw_split, options)
        return formats.read_examples(self.modality.format, raw_split, options)

    def read_lexicon(self, raw_lexicon: RawSplit | None, layout: Layout) -> Lexicon | None:
        """Returns a read-only lexicon. None, and a lexicon that was already read, pass through."""
        if _is_read(raw_lexicon):
            return raw_lexicon
        assert raw_lexicon is not None
        self.validate_text_sources("a lexicon")
        source_tokenizer = self.metadata.tokenizers.source
        assert isinstance(source_tokenizer, Tokenizer)
        if isinstance(raw_lexicon, Mapping):
            raw_lexicon = list(raw_lexicon.items())
        entries = self.read_examples(raw_lexicon, ReadOptions(**layout, is_lookup_table=True))
        incomplete_entries = [entry for entry in entries if bool(entry.text) != bool(entry.target)]
        if incomplete_entries:
            log.warning(
                f"the lexicon has {pluralize(len(incomplete_entries), 'row')} with an empty source "
                f"or target, which cannot be looked up, such as {tuple(incomplete_entries[0])}"
            )
        normalized_entries = build_lexicon(entries, source_tokenizer.normalize_source)
        verbatim_entries = build_lexicon(entries, str)
        return MappingProxyType({**normalized_entries, **verbatim_entries})

    def read_lexicon_for_table(
        self, raw_lexicon: RawSplit | None, layout: Layout
    ) -> Lexicon | None:
        """Reads a lexicon in a call whose `columns` and `header=True` describe another input.

        Applied to the lexicon too, they would drop its first entry or swap its columns.
        """
        if not _is_string(raw_lexicon):
            return self.read_lexicon(raw_lexicon, layout={})
        options = ReadOptions(**layout)
        if options.columns or options.header:
            log.info(
                f"{raw_lexicon}: --columns and --header describe the input; the "
                "lexicon's columns are found by their names or their order"
            )
        header = False if options.header is False else None
        return self.read_lexicon(raw_lexicon, {"header": header, "encoding": options.encoding})

    def read_inputs_and_lexicon(
        self, inputs: Inputs, raw_lexicon: RawSplit | None, layout: Layout
    ) -> tuple[list[str], Lexicon | None]:
        """Returns both. `layout` describes `inputs` if they are a table, else the lexicon."""
        if _is_read(raw_lexicon):
            return self.read_inputs(inputs, layout), raw_lexicon
        validate_not_string(inputs)
        items: Any = records.convert_records(inputs)
        if not isinstance(items, Table):
            return self.read_inputs(items, layout={}), self.read_lexicon(raw_lexicon, layout)
        lexicon = self.read_lexicon_for_table(raw_lexicon, layout)
        if _is_string(raw_lexicon):  # The encoding was that of the lexicon's file.
            layout = {name: value for name, value in layout.items() if name != "encoding"}
        return self.read_inputs(items, layout), lexicon

    def tokenize(self, examples: Sequence[Example]) -> TokenizedExamples:
        """Tokenizes `examples`. In a joint run, the last feature of each must be a known group."""
        if self.modality.format.is_joint:
            sources = (example.source for example in examples)
            groups.validate_group_features(sources, self.metadata.groups)
        return self.metadata.tokenizers.tokenize(examples)

    def tokenize_and_validate(
        self, examples: Sequence[Example], first_number: int = 1, target_name: str = "target"
    ) -> TokenizedExamples:
        """Tokenizes `examples`, rejects any that are too long, and reports unknown tokens.

        Args:
            examples: Cleaned examples.
            first_number: The number that messages give the first example.
            target_name: What messages call the target, such as "prefix".
        """
        tokenized = self.tokenize(examples)
        validation.validate_token_counts(
            tokenized, first_number=first_number, target_name=target_name
        )
        validate_source_lengths(tokenized, self.max_source_length, first_number=first_number)
        validation.report_unknown_tokens(
            tokenized, self.metadata.tokenizers, target_name=target_name
        )
        return tokenized

    def validate_text_sources(self, option_name: str) -> None:
        """Raises `UserError`, naming the option that needs them, unless the sources are text."""
        form = self.metadata.settings.data.form
        if form != "pairs":
            raise UserError(
                f"{option_name} requires a run whose sources are text, not data.form={form}"
            )

    def _restore_whitespace(self, line: str, raw_text: str) -> str:
        """Returns a cleaned `line` with the outer whitespace that its text had."""
        if self.metadata.settings.data.form != "pairs":
            return line
        text, tab, features = line.partition("\t")
        text = restore_outer_whitespace(text, raw_text)
        if tab:  # A tab after the text would start the features.
            stripped_text = text.rstrip()
            text = stripped_text + text[len(stripped_text) :].replace("\t", " ")
        return text + tab + features


def pop_layout(options: dict[str, Any]) -> dict[str, Any]:
    """Removes from `options` the arguments of `ReadOptions`, and returns them."""
    names = [field.name for field in dataclasses.fields(ReadOptions)]
    return {name: options.pop(name) for name in names if name in options}


def validate_not_string(inputs: Any) -> None:
    """Raises `UserError` for one string or path, which would be iterated by character."""
    if _is_string(inputs):
        preview = os.fspath(inputs)[:_PREVIEW_LENGTH]
        raise UserError(f"expected a list, such as [{preview!r}], not one string")


def validate_source_lengths(
    examples: TokenizedExamples, max_source_length: int, split_name: str = "", first_number: int = 1
) -> None:
    """Raises `UserError` if a source text has more than `max_source_length` tokens.

    Args:
        examples: Tokenized pairs. Sources that are files have their reader's limit instead.
        max_source_length: The least `Head.max_source_length` of the models that will read them.
        split_name: Such as "dev", for the message.
        first_number: The number that the message gives the first example.
    """
    if not isinstance(examples.source, TokenizedTexts):
        return
    is_too_long = examples.source.lengths > max_source_length
    if not is_too_long.any():
        return
    index = int(is_too_long.argmax())
    source_name = f"{split_name} source {index + first_number}".lstrip()
    raise UserError(
        f"{source_name}, starting {examples.pairs[index].source[:_PREVIEW_LENGTH]!r}, has "
        f"{examples.source.lengths[index]:,} tokens, but the limit of this model's head is "
        f"{max_source_length:,}; split or remove it, or train another head (--set model.head=auto)"
    )


def _load_items(inputs: Inputs, options: ReadOptions) -> Table | list[Any]:
    """Returns a table or a list, and rejects the `options` that cannot apply to it."""
    validate_not_string(inputs)
    options.validate_no_encoding()
    items = records.convert_records(inputs)
    if isinstance(items, Table):
        return items
    items = list(items)
    options.validate_for_lists(items)
    return items


def _is_string(value: object) -> TypeIs[str | os.PathLike[str]]:
    return isinstance(value, str | os.PathLike)


def _is_read(raw_lexicon: RawSplit | None) -> TypeGuard[Lexicon | None]:
    """Returns whether `raw_lexicon` is None or a result of `read_lexicon`."""
    return raw_lexicon is None or isinstance(raw_lexicon, MappingProxyType)
