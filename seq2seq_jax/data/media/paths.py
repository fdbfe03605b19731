"""Resolves the paths of audio, image and array files, and identifies the files by their content.

A *source* is a path, optionally followed by a time fragment, as in `talk.wav#t=1.5,4`. An empty
source stands for a blank input line.
"""

import contextlib
import functools
import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from seq2seq_jax.errors import MissingExtraError, UserError
from seq2seq_jax.sorting import get_natural_sort_key

FRAME_SUFFIXES = (".png", ".jpg", ".jpeg")
IMAGE_SUFFIXES = (
    *FRAME_SUFFIXES,
    *(".npy", ".webp", ".tif", ".tiff", ".gif", ".bmp", ".heic", ".pgm", ".ppm"),
)
AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif", ".au", ".sph", ".m4a", ".aac"),
    *(".webm", ".mp4", ".mov", ".mkv", ".avi"),
)
# A file with one of these suffixes is itself a source, and not a list of sources.
MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES)

_FRAGMENT_PATTERN = re.compile(r"(?P<path>.+)#t=(?P<start>\d+\.?\d*),(?P<end>\d+\.?\d*)")


class Segment(NamedTuple):
    """A time range of a recording, in seconds from the start of its file."""

    start: float
    end: float


class FileVersion(NamedTuple):
    """The metadata that changes whenever a file's content does, for use as a cache key."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int


class ListedPath(str):
    """An absolute source that the user gave, with the metadata of its table row.

    Attributes:
        origin: Where it was listed, such as "train.tsv, line 3", for error messages.
        speaker: The row's speaker id, or "" if it has none.
    """

    origin: str
    speaker: str

    def __new__(cls, source: str, origin: str = "", speaker: str = "") -> Self:
        path = super().__new__(cls, source)
        path.origin = origin
        path.speaker = speaker
        return path


def split_fragment(source: str) -> tuple[str, Segment | None]:
    """Returns a source's path and its segment, if it has one.

    If a file is named with the whole of `source`, there is no segment.
    """
    match = _FRAGMENT_PATTERN.fullmatch(source)
    if match is None or os.path.exists(source):
        return source, None
    return match["path"], Segment(float(match["start"]), float(match["end"]))


def append_fragment(path: str, segment: Segment | None) -> str:
    """Returns the source for `segment` of the file at `path`. This inverts `split_fragment`."""
    return path + _format_fragment(segment)


def _format_fragment(segment: Segment | None) -> str:
    if segment is None:
        return ""
    return "#t=" + ",".join(f"{seconds:.6f}".rstrip("0").rstrip(".") for seconds in segment)


def resolve_path(
    source: str, base_directory: Path = Path(), origin: str = "", not_found_hint: str = ""
) -> str:
    """Returns `source` as an absolute `ListedPath`, or "" if it is blank.

    Args:
        source: A path as the user wrote it.
        base_directory: The directory to which a relative path refers.
        origin: Where `source` was listed.
        not_found_hint: Text to append to the error if the file does not exist.

    Raises:
        UserError: If the file does not exist.
    """
    stripped = source.strip()
    if not stripped:
        return ""
    if isinstance(source, ListedPath):
        return source

    # Windows writes backslashes, and macOS decomposes the accents in file names.
    with_slashes = stripped.replace("\\", "/")
    spellings = (
        stripped,
        unicodedata.normalize("NFC", with_slashes),
        unicodedata.normalize("NFD", with_slashes),
    )
    candidates = [str(base_directory.absolute() / os.path.expanduser(name)) for name in spellings]
    resolved = ListedPath(next(filter(media_file_exists, candidates), candidates[0]), origin)
    file_path, _ = split_fragment(resolved)
    with annotate_errors(resolved):
        try:
            os.stat(file_path)
        except FileNotFoundError as error:
            raise UserError(f"{error.strerror}{not_found_hint}") from None
    return resolved


def get_suffix(source: str) -> str:
    """Returns the lowercase suffix of a source's file, which need not exist."""
    path, _ = split_fragment(source)
    return Path(path).suffix.lower()


def is_audio_path(source: str) -> bool:
    """Returns whether `source` has the suffix of a file with audio. The file need not exist."""
    return get_suffix(source) in AUDIO_SUFFIXES


def media_file_exists(source: str) -> bool:
    """Returns whether a source's file or directory exists."""
    path, _ = split_fragment(source)
    return os.path.exists(path)


@contextlib.contextmanager
def annotate_errors(source: str) -> Iterator[None]:
    """Converts any exception into a `UserError` that names `source` and where it was listed."""
    try:
        yield
    except MissingExtraError:
        raise
    except Exception as error:  # Decoders raise many exception types for damaged input.
        description = getattr(error, "strerror", None) or str(error)
        description = " ".join(description.split()).removesuffix(".")
        message = f"cannot use {source}: {description}"
        if isinstance(source, ListedPath) and source.origin:
            message = f"{source.origin}: {message}"
        raise UserError(message) from None


def list_video_frames(directory: str) -> list[Path]:
    """Returns the images in `directory` in natural order, so that 9.png precedes 10.png."""
    frame_paths = [
        path
        for path in sorted(Path(directory).iterdir())
        if path.suffix.lower() in FRAME_SUFFIXES and not path.name.startswith(".")
    ]
    if not frame_paths:
        raise UserError("the directory has no PNG or JPEG frames")
    return sorted(frame_paths, key=lambda path: get_natural_sort_key(path.name))


def hash_source(source: str) -> str:
    """Returns a digest of a source's content and segment. It is independent of the path."""
    if not source:
        return ""
    path, segment = split_fragment(source)
    with annotate_errors(source):
        file_paths = list_video_frames(path) if os.path.isdir(path) else [path]
        file_digests = [_hash_file(file, get_file_version(file)) for file in file_paths]
    return hashlib.sha256(b"".join(file_digests) + _format_fragment(segment).encode()).hexdigest()


def get_file_version(path: str | Path) -> FileVersion:
    status = os.stat(path)
    return FileVersion(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(maxsize=2**20)
def _hash_file(path: str | Path, version: FileVersion) -> bytes:
    del version  # It is only part of the cache key.
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
