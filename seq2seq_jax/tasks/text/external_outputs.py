"""Matches the output file of an external system with the examples of a test set."""

import dataclasses
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from seq2seq_jax.config import Settings
from seq2seq_jax.data import groups
from seq2seq_jax.data.examples import Example, collect_references
from seq2seq_jax.data.lengths import OutputLimit
from seq2seq_jax.data.media.paths import is_audio_path
from seq2seq_jax.data.readers import markup, text
from seq2seq_jax.data.readers.column_inference import is_majority
from seq2seq_jax.data.readers.formulas import unescape_formula
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.data.readers.rows import Table
from seq2seq_jax.data.readers.shards import list_shards
from seq2seq_jax.data.readers.tables import TABLE_READERS, get_file_type, parse_tsv
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_runtime import normalize_text, strip_features
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import pluralize
from seq2seq_jax.metrics.example_results import ExampleResults, ScoredExample
from seq2seq_jax.tasks.text.formats import PairFormat
from seq2seq_jax.tasks.text.metadata import TextMetadata
from seq2seq_jax.tasks.text.modality import Modality

# If more outputs than this start with their source, the file is a table with another delimiter.
MAX_SOURCE_PREFIX_FRACTION = 0.8


class _TestSet(NamedTuple):
    """The test data for one output file.

    Attributes:
        examples: The examples to score.
        rows: The rows of the test file, including blank ones. Empty if there is no test file.
        file: The test file, or None if the examples come from a run.
    """

    examples: list[ScoredExample]
    rows: Sequence[Example]
    file: PathLike | None


class _MatchKey(NamedTuple):
    source: str
    group: str


def read_external_outputs(
    modality_type: type[Modality],
    settings: Settings,
    outputs_file: PathLike,
    test_data: PathLike | list[ScoredExample],
    layout: Mapping[str, Any],
) -> tuple[TextMetadata, ExampleResults]:
    """Reads the outputs of an external system, and pairs each with its references.

    Args:
        modality_type: The kind of data.
        settings: The settings that select the file format and the token units.
        outputs_file: A file with one line per test row, or a table of sources and outputs. It may
            be a pattern in which {} matches the name of each group.
        test_data: The test file, or the test examples of a run.
        layout: The flags that describe how to read both files.

    Returns:
        Metadata whose `metric_tokenizer` splits the texts for scoring, and the matched examples.

    Raises:
        UserError: If the outputs cannot be matched with the examples unambiguously.
    """
    modality = modality_type.from_settings(settings)
    if not modality.has_source:
        raise UserError("an output file requires examples with sources, not data.form=text")
    options = ReadOptions(**layout)
    modality.format.validate_layout(options)
    test_set = _read_test_set(modality.format, test_data, options, settings.data.alternatives)

    is_pattern = groups.is_pattern(outputs_file)
    indices_by_group = defaultdict(list)
    for index, example in enumerate(test_set.examples):
        indices_by_group[example.group if is_pattern else ""].append(index)

    scored_examples = list(test_set.examples)
    for group, indices in indices_by_group.items():
        if is_pattern and not group:
            raise UserError(f"{outputs_file} is a pattern of groups, but the test data has none")
        group_test_set = _TestSet(
            examples=[test_set.examples[index] for index in indices],
            rows=[row for row in test_set.rows if not group or row.group == group],
            file=groups.fill_pattern(test_set.file, group) if test_set.file else None,
        )
        path = Path(groups.fill_pattern(outputs_file, group)).expanduser()
        outputs = _read_outputs(modality.format, path, group_test_set, options)
        for index, output in zip(indices, outputs, strict=True):
            scored_examples[index] = dataclasses.replace(scored_examples[index], output=output)
    return _build_metadata(settings, scored_examples), ExampleResults(scored_examples, counts={})


def _read_test_set(
    data_format: PairFormat,
    test_data: PathLike | list[ScoredExample],
    options: ReadOptions,
    merge_alternatives: bool,
) -> _TestSet:
    if isinstance(test_data, list):
        # `seen` describes the training data of the run, not that of the external system.
        examples = [dataclasses.replace(example, seen=False) for example in test_data]
        return _TestSet(examples, rows=[], file=None)
    rows = data_format.read_pairs(test_data, options, keep_blank_rows=True)
    examples = [
        ScoredExample(str(source), references, output="", group=group)
        for source, references, group in collect_references(_drop_blank(rows), merge_alternatives)
    ]
    return _TestSet(examples, rows, file=test_data)


def _drop_blank(rows: Sequence[Example]) -> list[Example]:
    return [row for row in rows if row.source or row.target]


def _build_metadata(settings: Settings, examples: Sequence[ScoredExample]) -> TextMetadata:
    data = settings.data
    if all(is_audio_path(example.source) for example in examples):
        # Transcripts are normalized for scoring, regardless of the experiment that read them.
        settings = dataclasses.replace(settings, data=dataclasses.replace(data, form="audio"))
    dummy_lengths = np.ones(1, dtype=int)
    return TextMetadata(
        settings=settings,
        data={},
        output_limit=OutputLimit.fit(dummy_lengths, dummy_lengths),
        target=Tokenizer(data.target_tokens, padding=data.padding),
    )


def _read_outputs(
    data_format: PairFormat, path: Path, test_set: _TestSet, options: ReadOptions
) -> list[str]:
    """Returns the output in the file at `path` for each example of `test_set`."""
    content = _read_lines_or_table(path, test_set.file, options)
    if isinstance(content, list):
        outputs = _match_lines(path, content, test_set, options.header)
    else:
        outputs = _match_table_rows(data_format, path, content, test_set.examples, options)
    _validate_delimiter(path, test_set.examples, outputs)
    return outputs


def _read_lines_or_table(
    path: Path, test_file: PathLike | None, options: ReadOptions
) -> list[str] | Path | Table:
    """Returns the lines or SGML segments of an output file or, if it is a table, that table."""
    if get_file_type(path) in TABLE_READERS:
        return path
    document = markup.read_document(path, options.encoding)
    if isinstance(document, markup.Segments) and test_file is not None:
        (source_file, *target_files), *other_shards = list_shards(test_file)
        if target_files and not other_shards:
            sources = markup.read_document(source_file, options.encoding)
            return list(markup.get_texts(document, order=sources))

    lines = list(markup.get_texts(document))
    has_tabs = is_majority("\t" in line for line in lines if line.strip())
    # Without a test file, `--columns` can only describe the output file.
    if has_tabs or (options.columns and not test_file):
        # A pipe cannot be read again.
        return path if path.is_file() else parse_tsv(text.describe_path(path), lines)
    return list(map(normalize_text, lines))


def _match_table_rows(
    data_format: PairFormat,
    path: Path,
    table: Path | Table,
    examples: Sequence[ScoredExample],
    options: ReadOptions,
) -> list[str]:
    """Matches the rows of a table with `examples` by source, and by group if both have groups."""
    # A joint run's sources end with their group, which the file of a single group need not repeat.
    has_single_group = len({example.group for example in examples}) == 1
    implied_group = examples[0].group if has_single_group and data_format.is_joint else ""
    if implied_group:
        data_format = dataclasses.replace(data_format, is_joint=False)
    rows = [
        row for row in data_format.read_pairs(table, options, keep_blank_rows=True) if row.source
    ]

    file_type = get_file_type(path)
    is_csv = file_type == ".csv"
    match_groups = bool(examples[0].group) and any(row.group for row in rows)

    def make_key(source: str, group: str, group_feature: str = "") -> _MatchKey:
        # A CSV file that was exported from a workbook has its sources escaped too.
        source = unescape_formula(source) if is_csv else str(source)
        source = groups.append_group_feature(source, group_feature)
        return _MatchKey(source, group if match_groups else "")

    if file_type in TABLE_READERS and not is_csv:  # Formats with typed cells escape no formulas.
        row_outputs = [str(row.target) for row in rows]
    else:
        row_outputs = [unescape_formula(row.target, keep_words=not is_csv) for row in rows]
    row_keys = [make_key(row.source, row.group, implied_group) for row in rows]
    example_keys = [make_key(example.source, example.group) for example in examples]
    if row_keys == example_keys:
        return row_outputs
    return _look_up_outputs(path, example_keys, row_keys, row_outputs)


def _look_up_outputs(
    path: Path,
    example_keys: Sequence[_MatchKey],
    row_keys: Sequence[_MatchKey],
    row_outputs: Sequence[str],
) -> list[str]:
    """Returns the output for each example, from a table that is not in the order of the test."""
    outputs_by_key = defaultdict(list)
    for key, output in zip(row_keys, row_outputs, strict=True):
        outputs_by_key[key].append(output)
    example_counts = Counter(example_keys)

    outputs = []
    for key in example_keys:
        candidates = outputs_by_key[key] if key.source else [""]
        if not candidates:
            raise UserError(f"{path} has no row for the test source {key.source[:60]!r}")
        if example_counts[key] > 1 and len(set(candidates)) > 1:
            raise UserError(
                f"{path} has several outputs for {key.source[:60]!r}, which the test data repeats; "
                "put the rows in the same order, or name the column that distinguishes them"
            )
        outputs.append(candidates[0])
    return outputs


def _match_lines(
    path: Path, lines: list[str], test_set: _TestSet, has_header: bool | None
) -> list[str]:
    """Matches `lines` by position with the examples, or with the rows of the test file."""
    examples, rows, _ = test_set
    if has_header:
        # With a test file, `--header` may describe only that file, so the line count decides.
        valid_counts = {len(rows), len(examples)}
        has_extra_line = len(lines) not in valid_counts and len(lines) - 1 in valid_counts
        if not rows or has_extra_line:
            lines = lines[1:]
    if len(lines) == len(examples):
        return lines

    # Several rows may form one example, which then gets the line of its first row.
    for aligned_rows in (rows, _drop_blank(rows)):
        if rows and len(lines) == len(aligned_rows):
            lines_by_key: dict[_MatchKey, deque[str]] = defaultdict(deque)
            for row, line in zip(aligned_rows, lines, strict=True):
                lines_by_key[_MatchKey(row.source, row.group)].append(line)
            return [
                lines_by_key[_MatchKey(example.source, example.group)].popleft()
                for example in examples
            ]

    # Treat blank lines as separators only as a last resort, since they may be empty outputs.
    nonblank_lines = [line for line in lines if line]
    if len(nonblank_lines) == len(examples):
        return nonblank_lines
    raise UserError(
        f"{path} has {pluralize(len(lines), 'line')}, but the test data has "
        f"{pluralize(len(examples), 'example')}; write one line per row of --test, or a table of "
        "sources and outputs"
    )


def _validate_delimiter(
    path: Path, examples: Sequence[ScoredExample], outputs: Sequence[str]
) -> None:
    """Raises `UserError` if `outputs` are table rows whose delimiter was not recognized."""
    suspicious_count = 0
    for example, output in zip(examples, outputs, strict=True):
        source = strip_features(example.source)
        row_prefixes = (f"{source},", f"{source};", f"{source} ")
        if output.startswith(row_prefixes) and not example.references[0].startswith(row_prefixes):
            suspicious_count += 1
    if suspicious_count > MAX_SOURCE_PREFIX_FRACTION * len(examples):
        raise UserError(
            f"the lines of {path} start with their sources; separate the columns by tabs"
        )
