"""Reads a pipe on standard input incrementally, so that a program can write a line and wait.

A batch ends when the pipe is empty and its last line is complete.

The ordinary readers run in a thread, and their lookahead stops at the end of a batch. They may
therefore infer a table's format from fewer rows than a file would give them, so the result is
verified once more rows have arrived.
"""

import io
import itertools
import os
import queue
import select
import sys
import threading
from collections.abc import Buffer, Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar

from seq2seq_jax.errors import UserError
from seq2seq_jax.log import mute_logs

_READ_SIZE = 2**20
# How long to wait for further rows before inferring the format, so that a table that is written
# line by line is read as a file would be. Only the first response is delayed.
_FORMAT_TIMEOUT_SECONDS = 0.2
_LINE_ENDINGS = (b"\n", "\n".encode("utf-16-le"))

# What the readers in this thread read in place of `sys.stdin.buffer`.
redirected_stdin: ContextVar[PipeReader | io.BytesIO | None] = ContextVar(
    "redirected_stdin", default=None
)


def is_stdin_pipe() -> bool:
    """Returns whether standard input is a stream that `select` can poll, and not a file."""
    return os.name == "posix" and not sys.stdin.seekable()


class PipeReader(io.RawIOBase):
    """Standard input as a raw stream that counts its lines and records its start.

    Args:
        end_batch: Called before a read that may wait for the writer's next line.
        needs_more_text: As for `read_pipe_batches`.
        max_recorded_lines: Recording stops after the read that exceeds this count.
    """

    def __init__(
        self,
        end_batch: Callable[[], None],
        needs_more_text: Callable[[str], bool] | None,
        max_recorded_lines: int,
    ) -> None:
        self.recording = bytearray()
        self.has_stopped_lookahead = False
        self._descriptor = sys.stdin.fileno()
        self._end_batch = end_batch
        self._needs_more_text = needs_more_text
        self._max_recorded_lines = max_recorded_lines
        self._line_count = 0
        self._is_at_line_end = False
        self._unread = io.BytesIO()

    @property
    def is_recording(self) -> bool:
        return self._line_count <= self._max_recorded_lines

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        return self._unread.readinto(buffer) or self._receive().readinto(buffer)

    def is_drained(self, consumed_count: int) -> bool:
        """Returns whether lookahead must stop after `consumed_count` lines, to avoid blocking."""
        timeout = 0 if self.has_stopped_lookahead else _FORMAT_TIMEOUT_SECONDS
        if consumed_count < self._line_count or not self._is_at_batch_end(timeout):
            return False
        if not self.has_stopped_lookahead:
            self.has_stopped_lookahead = self._can_decide_format()
        return self.has_stopped_lookahead

    def _is_at_batch_end(self, timeout: float = 0) -> bool:
        return self._is_at_line_end and not select.select([self._descriptor], [], [], timeout)[0]

    def _receive(self) -> io.BytesIO:
        if self._is_at_batch_end():
            self._end_batch()
        # `sys.stdin.buffer` has a lock, which a daemon thread must not hold at shutdown.
        content = chunk = os.read(self._descriptor, _READ_SIZE)
        # The encoding and the line endings are inferred from the first read, so it needs a line.
        while chunk and not self.recording and b"\n" not in chunk and len(content) < _READ_SIZE:
            chunk = os.read(self._descriptor, _READ_SIZE)
            content += chunk
        if self.is_recording:
            self.recording += content
        self._line_count += content.count(b"\n")
        self._is_at_line_end = content.endswith(_LINE_ENDINGS)
        self._unread = io.BytesIO(content)
        return self._unread

    def _can_decide_format(self) -> bool:
        text = self.recording.decode("utf-8-sig", errors="replace").lstrip()
        return bool(text) and not (self._needs_more_text and self._needs_more_text(text))


def read_pipe_batches[Item](
    read: Callable[[], Iterable[Item]],
    max_batch_size: int,
    needs_more_text: Callable[[str], bool] | None = None,
    verify: bool = True,
) -> Iterator[list[Item]]:
    """Yields the items that `read` parses from standard input, in batches of the waiting lines.

    Args:
        read: Parses standard input from its start.
        max_batch_size: The maximum batch size, and the number of lines that decide a file's format.
        needs_more_text: Returns whether the text so far is too short to decide the format.
        verify: Whether to parse those lines again once they have all arrived.

    Raises:
        UserError: A file with the same content would be rejected, or would give other items.
    """
    # Each message is a batch, an exception, or None at the end.
    messages = queue.Queue[list[Item] | BaseException | None](maxsize=1)
    batch: list[Item] = []

    def end_batch() -> None:
        if batch:
            messages.put(batch.copy())
            batch.clear()

    def parse_pipe() -> None:
        # With twice the lines that decide the format, a replay never needs lines past its end.
        pipe = PipeReader(end_batch, needs_more_text, max_recorded_lines=2 * max_batch_size)
        redirected_stdin.set(pipe)
        items = iter(read())
        first_items: list[Item] = []
        for item in items:
            add_item(item)
            if not pipe.is_recording:
                break
            first_items.append(item)
        if verify and pipe.has_stopped_lookahead:
            _verify_items(first_items[:max_batch_size], read, pipe)
        for item in items:
            add_item(item)
        end_batch()

    def add_item(item: Item) -> None:
        batch.append(item)
        if len(batch) == max_batch_size:
            end_batch()

    def run_parser() -> None:
        try:
            parse_pipe()
        except BaseException as error:
            messages.put(error)
        else:
            messages.put(None)

    threading.Thread(target=run_parser, daemon=True).start()
    while (message := messages.get()) is not None:
        if isinstance(message, BaseException):
            raise message
        yield message


def _verify_items[Item](
    items: Sequence[Item], read: Callable[[], Iterable[Item]], pipe: PipeReader
) -> None:
    """Raises `UserError` unless `read` gives the same `items` from the recording of `pipe`."""
    recording = pipe.recording
    if not pipe.is_recording:
        recording = recording[: recording.rindex(b"\n") + 1]
    with redirected_stdin.set(io.BytesIO(recording)), mute_logs():
        expected_items = list(itertools.islice(read(), len(items)))
    for number, (item, expected) in enumerate(zip(items, expected_items, strict=False), 1):
        if item != expected:
            raise UserError(
                f"standard input: input {number} was read as {item!r:.60} before the later lines "
                f"arrived, and with them it is {expected!r:.60}; name the columns with --columns, "
                "or pass a file as --input"
            )
