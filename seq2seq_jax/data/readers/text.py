"""Reads a text file, a compressed one or standard input as lines."""

import codecs
import contextlib
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import webencodings

from seq2seq_jax.data.readers import pipes
from seq2seq_jax.data.readers.decompression import DecompressingReader, is_compressed
from seq2seq_jax.errors import UserError, describe_error

STANDARD_INPUT = Path("-")
BUFFER_SIZE = 2**20
MAX_LINE_LENGTH = 10_000_000

_QUOTED_TEXT = re.compile('"[^"]*(?:"|$)')
# Labels of the WHATWG Encoding Standard that have no Python codec.
_PSEUDO_ENCODINGS = ("replacement", "x-user-defined")


class _BorrowedReader(io.BufferedReader):
    """A buffer that leaves its stream open, since that may be standard input."""

    def close(self) -> None:
        pass


def describe_path(path: Path) -> str:
    """Returns the name of `path` for messages."""
    return "standard input" if path == STANDARD_INPUT else str(path)


@contextlib.contextmanager
def open_binary(path: Path) -> Iterator[io.BufferedReader]:
    """Opens and decompresses `path`. An I/O error in the block becomes a `UserError`."""
    try:
        if path == STANDARD_INPUT:
            stream = pipes.redirected_stdin.get() or sys.stdin.buffer
            yield _BorrowedReader(stream, BUFFER_SIZE)  # type: ignore[arg-type]
        else:
            with open(path, "rb") as file:
                content = DecompressingReader(file, path.suffix) if is_compressed(path) else file
                yield _BorrowedReader(content, BUFFER_SIZE)
    except OSError as error:
        raise UserError(f"cannot read {describe_path(path)}: {describe_error(error)}") from None


def read_lines(
    path: Path, encoding: str = "utf-8", max_line_length: float = MAX_LINE_LENGTH
) -> Iterator[str]:
    """Yields the lines of `read_raw_lines` without their line breaks."""
    return (line.rstrip("\r\n") for line in read_raw_lines(path, encoding, max_line_length))


def read_raw_lines(
    path: Path, encoding: str, max_line_length: float = MAX_LINE_LENGTH, is_csv: bool = False
) -> Iterator[str]:
    """Yields each line with its line break.

    Lines end in LF or CRLF, and a lone CR is read as a space. If the first `BUFFER_SIZE` bytes have
    no LF, as in Excel's formats for the Macintosh, CR ends a line too.

    Args:
        path: A file, or `STANDARD_INPUT`.
        encoding: The encoding, unless the file has a byte-order mark.
        max_line_length: The maximum number of characters in a line. It may be infinite.
        is_csv: Whether an LF between quotes is part of a cell, and not a line ending.

    Raises:
        UserError: The file is unreadable, is not text in that encoding, or has a line too long.
    """
    name = describe_path(path)
    declared_encoding = _look_up_encoding(encoding)
    read_limit = int(min(max_line_length + len("\r\n"), sys.maxsize))
    line_number = 1
    with open_binary(path) as binary_file:
        try:
            head, file_encoding = webencodings.decode(
                binary_file.peek(), declared_encoding, "ignore"
            )
            unquoted_head = _QUOTED_TEXT.sub("", head) if is_csv else head
            has_cr_endings = "\r" in unquoted_head and "\n" not in unquoted_head
            del head, unquoted_head
            file = io.TextIOWrapper(
                binary_file, file_encoding.codec_info.name, newline="" if has_cr_endings else "\n"
            )
            line = file.readline(read_limit).removeprefix("\ufeff")
            while line:
                if "\0" in line:
                    raise UserError(
                        f"{name}, line {line_number}: contains a NUL character; the file is "
                        "damaged, is not text, or needs --encoding=utf-16"
                    )
                if len(line) > max_line_length and len(line.rstrip("\r\n")) > max_line_length:
                    raise UserError(
                        f"{name}, line {line_number}: has over {max_line_length:,} characters, "
                        "which is the limit; are its line breaks missing?"
                    )
                if "\r" in line:
                    content = line.rstrip("\r\n")
                    line = content.replace("\r", " ") + line[len(content) :]
                yield line
                line_number += 1
                line = file.readline(read_limit)
        except UnicodeDecodeError as error:
            # The decoder reads ahead, so the invalid byte may be some lines further on.
            line_number += error.object.count(b"\r" if has_cr_endings else b"\n", 0, error.start)
            raise UserError(
                f"{name}, line {line_number}: not {error.encoding.replace('charmap', encoding)} "
                "text; save the file as UTF-8, or name its encoding, such as "
                "--encoding=windows-1252"
            ) from None
        except OSError as error:
            raise UserError(
                f"cannot read {name}, line {line_number}: {describe_error(error)}"
            ) from None


def _look_up_encoding(label: str) -> webencodings.Encoding:
    """Resolves a WHATWG or Python encoding name.

    The WHATWG meaning takes precedence, because it matches real files: latin-1 is windows-1252.
    """
    labels = [label]
    python_codec = None
    with contextlib.suppress(LookupError, ValueError):
        b"a".decode(label, "ignore")  # Rejects codecs that are not for files, such as hex or idna.
        python_codec = codecs.lookup(label)
        labels += [python_codec.name, python_codec.name.replace("_", "-")]
    for web_encoding in map(webencodings.lookup, labels):
        if web_encoding and web_encoding.name not in _PSEUDO_ENCODINGS:
            return web_encoding
    if python_codec is None:
        raise UserError(
            f"unknown --encoding {label!r}; examples are windows-1252, gbk, shift_jis and euc-kr"
        )
    return webencodings.Encoding(python_codec.name, python_codec)
