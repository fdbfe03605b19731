"""Reads tables and lists whose sources are the paths of audio, image or array files."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from seq2seq_jax.data.examples import Example, clean_pairs
from seq2seq_jax.data.media import paths
from seq2seq_jax.data.readers.inputs import read_source_shards
from seq2seq_jax.data.readers.options import ROLE_NAMES, ReadOptions
from seq2seq_jax.data.readers.pairs import PathLike, make_examples, read_pair_shards
from seq2seq_jax.data.readers.rows import Row, Table, TableCell, format_cell, join_cell
from seq2seq_jax.data.readers.text import describe_path
from seq2seq_jax.tasks.media import segment_columns
from seq2seq_jax.tasks.text.formats import PairFormat

_MEDIA_WORDS = ("audio", "wav", "image", "img", "video", "clip")
_PATH_WORDS = ("path", "file", "filename", "filepath", "file_name", "file_path")
_SPEAKER_WORDS = ("speaker", "spk", "talker", "writer")
_ID_SUFFIXES = ("", "id", "_id", " id")
# For each role, the column names that indicate it, in tiers of decreasing certainty. Unlike in a
# table of texts, "text" and "sentence" name the target. A row has its cells in this order.
COLUMN_NAMES = {
    "source": (
        ROLE_NAMES["source"][0],
        {*_MEDIA_WORDS, *_PATH_WORDS}
        | set(map("".join, itertools.product(_MEDIA_WORDS, ("_", " "), _PATH_WORDS))),
    ),
    "target": (
        ROLE_NAMES["target"][0],
        {"transcript", "transcription", "caption"},
        {"text", "sentence", "description", "translation", "label"},
    ),
    "group": ROLE_NAMES["group"],
    "speaker": ({"client_id", *map("".join, itertools.product(_SPEAKER_WORDS, _ID_SUFFIXES))},),
    **segment_columns.COLUMN_NAMES,
}


@dataclasses.dataclass(frozen=True)
class MediaFormat(PairFormat):
    """Pairs of a file and a text. Each source that it returns is a `ListedPath`, or is empty.

    A path in a table is relative to `media_dir`, or else to the table's directory. Any other path
    is relative to the working directory.
    """

    def validate_layout(self, options: ReadOptions) -> None:
        """Rejects only a language. Column roles are validated against `COLUMN_NAMES` when read."""
        options.validate_no_language()

    def read_file(
        self, file: PathLike | Table, options: ReadOptions, keep_blank_rows: bool
    ) -> Iterable[Example]:
        options = dataclasses.replace(options, roles=COLUMN_NAMES)
        shard_rows = read_pair_shards(file, options, keep_blank_rows)

        def parse_row(table_path: Path, row: Row) -> list[Example]:
            path_cell, target_cell, *metadata_cells = row.cells
            source = _parse_source(path_cell, metadata_cells, table_path, row.line_number, options)
            return make_examples(source, target_cell, row.group)

        return itertools.chain.from_iterable(
            parse_row(table_path, row) for table_path, rows in shard_rows for row in rows
        )

    def read_inputs(self, file: PathLike | Table, options: ReadOptions) -> Iterable[str]:
        """Returns the sources that `file` lists, or `file` itself if it is a source."""
        if isinstance(file, Table):
            return _read_listed_sources(file, options)
        path = Path(os.path.expanduser(file))
        base_directory = Path()
        if options.media_dir and not paths.media_file_exists(str(path)):
            base_directory = Path(options.media_dir).expanduser()
        is_video = (base_directory / path).is_dir()
        if not is_video and paths.get_suffix(str(path)) not in paths.MEDIA_SUFFIXES:
            return _read_listed_sources(path, options)
        options.validate_no_file_flags("a single audio or image file", allow_media_dir=True)
        return [paths.resolve_path(str(path), base_directory)]

    def clean_pairs(self, items: Iterable[Any]) -> list[Example]:
        pairs = [_convert_paths_to_strings(item) for item in items]
        examples = []
        for number, (pair, example) in enumerate(zip(pairs, clean_pairs(pairs), strict=True), 1):
            path, _ = pair  # As it was written: normalizing a path could change its file.
            source = paths.resolve_path(path, origin=f"pair {number}")
            examples.append(dataclasses.replace(example, text=source))
        return examples

    def make_query(self, raw_input: PathLike, prefix: str) -> Example:
        source = paths.resolve_path(os.fspath(raw_input))
        return dataclasses.replace(super().make_query("", prefix), text=source)


def _convert_paths_to_strings(pair: Any) -> Any:
    """Returns a user's `pair` with each `os.PathLike` as a string. It is validated later."""
    if not isinstance(pair, list | tuple):
        return pair
    return [os.fspath(value) if isinstance(value, os.PathLike) else value for value in pair]


def _read_listed_sources(file: Path | Table, options: ReadOptions) -> Iterable[str]:
    options = dataclasses.replace(options, roles=COLUMN_NAMES)

    def parse_row(table_path: Path, row: Row) -> str:
        path_cell, *metadata_cells = row.cells
        return _parse_source(path_cell, metadata_cells, table_path, row.line_number, options)

    shard_rows = read_source_shards(file, options)
    return (parse_row(table_path, row) for table_path, rows in shard_rows for row in rows)


def _parse_source(
    path_cell: TableCell,
    metadata_cells: Sequence[TableCell],
    table_path: Path,
    line_number: int,
    options: ReadOptions,
) -> str:
    """Returns the source of one row, with the fragment of its segment.

    Args:
        path_cell: The file's path.
        metadata_cells: The speaker, and then the times. A plain list of paths has none.
        table_path: The table that has the row.
        line_number: The row's line in that table.
        options: How the table is read.
    """
    origin = f"{describe_path(table_path)}, line {line_number}"
    path = paths.resolve_path(
        join_cell(path_cell),
        base_directory=Path(options.media_dir or table_path.parent).expanduser(),
        origin=origin,
        not_found_hint="; --media_dir=DIRECTORY sets the base directory of a table's paths",
    )
    if not path:
        return ""
    speaker_cell, *time_cells = metadata_cells or [""]
    segment = None
    if any(time_cells):
        with paths.annotate_errors(path):
            segment = segment_columns.parse_segment(path, time_cells)
    speaker = format_cell(speaker_cell).casefold()
    return paths.ListedPath(paths.append_fragment(path, segment), origin, speaker)
