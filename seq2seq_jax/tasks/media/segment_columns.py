"""Parses the columns of a table that give the start, end or duration of a row's segment."""

import datetime
import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal

from seq2seq_jax.data.media.paths import IMAGE_SUFFIXES, Segment, split_fragment
from seq2seq_jax.data.readers.rows import NonTextCell, TableCell
from seq2seq_jax.errors import UserError
from seq2seq_jax.tasks.audio import audio_io

# The words that a column's name may use for each time and each unit.
_TIME_WORDS = {
    "start": ("start", "offset", "begin", "onset", "from", "tmin"),
    "end": ("end", "stop", "to", "tmax"),
    "duration": ("duration", "dur"),
}
_UNIT_WORDS = {
    "": ("s", "sec", "secs", "second", "seconds"),
    "_ms": ("ms", "msec", "millis", "milliseconds"),
    "_sample": ("sample", "samples"),
}
_NAME_PREFIXES = ("", "segment", "seg", "audio", "time")
_TIME_PATTERN = re.compile(
    r"(?:(?:(?P<hours>\d+):)?(?P<minutes>\d+):)?(?P<value>\d*\.?\d+(?:[eE][-+]?\d\d?)?)"
)
_MISSING_CELL = NonTextCell("is missing")
_END_OF_FILE = ("-1", "-1.0")  # As an end time, in Kaldi's segments files.
# A segment that starts at 0 and ends this close to the end of its file is the whole file.
_WHOLE_FILE_TOLERANCE_SECONDS = 0.01


def _list_column_names(time: str, unit: str) -> set[str]:
    """Returns lowercase names such as start, segment_start, starttime and "begin time (s)"."""
    unit_suffixes = [] if unit else [""]  # A name without a unit is in seconds.
    for word in _UNIT_WORDS[unit]:
        unit_suffixes += [word, f"({word})", f"[{word}]"]
    names = set()
    for words in itertools.product(_NAME_PREFIXES, _TIME_WORDS[time], ("", "time"), unit_suffixes):
        for separator in ("_", " ", "-", ""):
            names.add(separator.join(word for word in words if word))
    return names


# The column names of each role. There is a role for each time in each unit: start, end, duration,
# start_ms and so on.
COLUMN_NAMES = {
    time + unit: (_list_column_names(time, unit),) for unit in _UNIT_WORDS for time in _TIME_WORDS
}


def parse_segment(path: str, cells: Sequence[TableCell]) -> Segment | None:
    """Returns the segment that a row refers to, or None if it refers to the whole file.

    Args:
        path: The row's file.
        cells: A cell for each role in `COLUMN_NAMES`, which is blank if there is no such column.

    Raises:
        UserError: If a time is invalid, or if the file is not audio.
    """
    cell_by_role = dict(zip(COLUMN_NAMES, cells, strict=True))
    all_texts = {role: _format_time_cell(cell) for role, cell in cell_by_role.items()}
    text_by_role = {role: text for role, text in all_texts.items() if text}
    # If only some lines of a JSONL file have an offset, the others start at 0.
    has_bounds = cell_by_role["start"] == _MISSING_CELL or any(
        not role.startswith("duration") for role in text_by_role
    )
    if not _can_have_segment(path):
        if text_by_role and has_bounds:
            raise UserError("its row has a start or an end, which only an audio file can have")
        return None

    info = audio_io.read_audio_info(path)
    if not has_bounds:
        _validate_file_duration(text_by_role.get("duration", ""), info.duration)
        return None
    segment = _resolve_bounds(_parse_times(text_by_role, info.nominal_rate), info.duration)
    if segment.start == 0 and abs(segment.end - info.duration) < _WHOLE_FILE_TOLERANCE_SECONDS:
        return None
    return segment


def _can_have_segment(path: str) -> bool:
    _, segment = split_fragment(path)
    return segment is None and not os.path.isdir(path) and not path.lower().endswith(IMAGE_SUFFIXES)


def _parse_times(text_by_role: Mapping[str, str], sample_rate: int) -> dict[str, float]:
    """Returns the "start", "end" and "duration" that a row has, in seconds."""
    units_per_second = {"": 1, "ms": 1_000, "sample": sample_rate}
    seconds: dict[str, float] = {}
    for role, text in text_by_role.items():
        time, _, unit = role.partition("_")
        if time == "end" and text in _END_OF_FILE:
            continue
        # A number of seconds may have a decimal comma.
        match = _TIME_PATTERN.fullmatch(text if unit else text.replace(",", "."))
        if match is None:
            raise UserError(
                f"its {role}, {text[:40]!r}, is not a time such as 62.5 or 0:01:02.5; if that "
                "column does not give a segment of the file, rename it"
            )
        hours = float(match["hours"] or 0)
        minutes = float(match["minutes"] or 0)
        value = 3_600 * hours + 60 * minutes + float(match["value"])
        seconds.setdefault(time, value / units_per_second[unit])
    return seconds


def _resolve_bounds(seconds: Mapping[str, float], file_duration: float) -> Segment:
    """Returns the segment, with a missing bound taken from the duration or else from the file."""
    if "start" in seconds:
        start = seconds["start"]
    else:
        start = max(seconds.get("end", 0) - seconds.get("duration", math.inf), 0)
    if "end" in seconds:
        return Segment(start, seconds["end"])
    if "duration" in seconds:
        return Segment(start, start + seconds["duration"])
    return Segment(start, file_duration)


def _validate_file_duration(duration_text: str, file_duration: float) -> None:
    """Raises `UserError` if a file is longer than its row's duration, beyond rounding.

    Without a start or an end, a duration describes the whole file. Some toolkits would truncate
    the file to it, so a shorter duration is ambiguous.
    """
    if not re.fullmatch(r"\d+\.?\d*", duration_text):
        return
    duration = Decimal(duration_text).normalize()
    last_digit_seconds = 10 ** min(int(duration.as_tuple().exponent), 0)
    max_duration = float(duration) + last_digit_seconds + audio_io.CODEC_PADDING_SECONDS
    if duration and file_duration > max_duration:
        raise UserError(
            f"the file has {file_duration:g} seconds, but its row's duration is {duration_text}; "
            "correct it, or add an offset to select a segment"
        )


def _format_time_cell(cell: TableCell) -> str:
    """Returns a cell's content as text, or "" if it is missing."""
    if not isinstance(cell, NonTextCell):
        return str(cell).strip()
    if isinstance(cell.value, datetime.timedelta):
        return str(cell.value.total_seconds())
    if cell.reason == _MISSING_CELL.reason:
        return ""
    return str(cell.reason if cell.value is None else cell.value)
