"""The checks of a container that FFmpeg does not make.

FFmpeg takes the length of a WAV, Wave64 or Ogg file from the bytes that are present, so it cannot
tell a truncated file from a short one.
"""

import os
from typing import BinaryIO, Literal

# A writer that streams a WAV or an AIFF cannot know its size, and declares at least this.
UNKNOWN_SIZE = 0x7F00_0000
_MAX_OGG_PAGE_SIZE = 65_307
# The layout of an Ogg page's header (RFC 3533, section 6).
_OGG_HEADER_SIZE = 27
_OGG_FLAGS_OFFSET = 5
_OGG_END_OF_STREAM = 0b100
_OGG_SERIAL_NUMBER = slice(14, 18)


def is_truncated(file: BinaryIO) -> bool:
    """Returns whether a WAV, Wave64 or Ogg file ends early. It is False for other formats."""
    header = _read_bytes(file, 0, 24)
    match header[:4]:
        case b"RIFF":
            start, length = _find_data_chunk(file, "little")
        case b"RIFX":
            start, length = _find_data_chunk(file, "big")
        case b"riff":  # Wave64's outer chunk counts its own header.
            start = 0
            length = int.from_bytes(header[16:24], "little")
        case b"OggS":
            return not _is_final_ogg_page(_read_last_ogg_page(file))
        case _:
            return False
    file_size = file.seek(0, os.SEEK_END)
    # Some writers declare the size of the file, or of its outer chunk, as that of the samples.
    is_declared = length < UNKNOWN_SIZE and length not in (file_size, file_size - 8)
    return is_declared and file_size < start + length


def is_concatenated(file: BinaryIO) -> bool:
    """Returns whether another WAV, AIFF or Ogg file follows the first.

    FFmpeg would ignore the second WAV or AIFF, and cannot seek reliably in such an Ogg file.
    """
    header = _read_bytes(file, 0, _OGG_HEADER_SIZE)
    match header[:4]:
        case b"RIFF":
            outer_size = int.from_bytes(header[4:8], "little")
        case b"FORM":
            outer_size = int.from_bytes(header[4:8], "big")
        case b"OggS":
            return _read_last_ogg_page(file)[_OGG_SERIAL_NUMBER] != header[_OGG_SERIAL_NUMBER]
        case _:
            return False
    return _read_bytes(file, 8 + outer_size, 4) == header[:4]


def is_big_endian_wav(file: BinaryIO) -> bool:
    return _read_bytes(file, 0, 4) == b"RIFX"


def _find_data_chunk(file: BinaryIO, byte_order: Literal["little", "big"]) -> tuple[int, int]:
    """Returns the offset and the declared size of a WAV's samples, or zeros if it has none."""
    offset = 12
    while len(chunk_header := _read_bytes(file, offset, 8)) == 8:
        length = int.from_bytes(chunk_header[4:], byte_order)
        if chunk_header.startswith(b"data"):
            return offset + 8, length
        offset += 8 + length + length % 2
    return 0, 0


def _read_last_ogg_page(file: BinaryIO) -> bytes:
    tail_size = 2 * _MAX_OGG_PAGE_SIZE  # Some programs append a tag after the last page.
    tail = _read_bytes(file, max(file.seek(0, os.SEEK_END) - tail_size, 0), tail_size)
    return tail[max(tail.rfind(b"OggS\0"), 0) :]


def _is_final_ogg_page(page: bytes) -> bool:
    """Returns whether `page` is complete and has the end-of-stream flag."""
    if len(page) < _OGG_HEADER_SIZE:
        return False
    body_offset = _OGG_HEADER_SIZE + page[_OGG_HEADER_SIZE - 1]
    body_size = sum(page[_OGG_HEADER_SIZE:body_offset])
    has_end_flag = bool(page[_OGG_FLAGS_OFFSET] & _OGG_END_OF_STREAM)
    return has_end_flag and len(page) >= body_offset + body_size


def _read_bytes(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)
