"""Parses JSON Lines, and JSON arrays of objects, into tables."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from seq2seq_jax.data.readers import records, text
from seq2seq_jax.data.readers.rows import Table
from seq2seq_jax.errors import UserError

# Floats stay strings, so that 1.50 keeps its digits.
_OBJECT_DECODER = msgspec.json.Decoder(dict[str, Any], float_hook=str)
_ERROR_OFFSET = re.compile(r" \(byte (\d+)\)")


def read_jsonl(path: Path, encoding: str) -> Table:
    """Reads a file that has one object on each line."""
    return parse_jsonl(str(path), text.read_lines(path, encoding))


def read_json(path: Path, encoding: str) -> Table:
    """Reads a .json file, which is one array of objects, or else JSON Lines."""
    lines = text.read_lines(path, encoding, max_line_length=math.inf)  # An array may be one line.
    first_lines = []
    for line in lines:
        first_lines.append(line)
        if line.strip():
            break
    is_array = bool(first_lines) and first_lines[-1].lstrip().startswith("[")
    parse = _parse_array if is_array else parse_jsonl
    return parse(str(path), itertools.chain(first_lines, lines))


def parse_jsonl(name: str, lines: Iterable[str]) -> Table:
    """Parses `lines`, each of which is one object or is blank. `name` is for messages."""

    def decode_records() -> Iterator[tuple[int, dict[str, Any]]]:
        for line_number, line in enumerate(lines, 1):
            try:
                yield line_number, _OBJECT_DECODER.decode(line)
            except msgspec.DecodeError as error:
                if line.strip():
                    raise UserError(
                        f"{name}, line {line_number}: each line must be one JSON object ({error})"
                    ) from None

    return records.build_record_table(name, decode_records(), records.convert_json_value)


def _parse_array(name: str, lines: Iterable[str]) -> Table:
    """Parses an array. Its text is held in memory, and each item is decoded when it is read."""
    content = bytearray()
    for line in lines:
        content += f"{line}\n".encode()
    try:
        items = msgspec.json.decode(content, type=list[msgspec.Raw])
    except msgspec.DecodeError as error:
        offset_match = _ERROR_OFFSET.search(str(error))
        offset = int(offset_match[1]) if offset_match else len(content)  # It has none if truncated.
        line_number = content.count(b"\n", 0, min(offset, len(content) - 1)) + 1
        raise UserError(
            f"{name}, line {line_number}: not a valid JSON array "
            f"({_ERROR_OFFSET.sub('', str(error))})"
        ) from None

    def decode_records() -> Iterator[tuple[int, dict[str, Any]]]:
        for item_number, item in enumerate(items, 1):
            try:
                yield item_number, _OBJECT_DECODER.decode(item)
            except msgspec.DecodeError as error:
                raise UserError(
                    f"{name}, item {item_number}: each item must be a JSON object ({error})"
                ) from None

    table = records.build_record_table(name, decode_records(), records.convert_json_value)
    return table._replace(row_noun="item")
