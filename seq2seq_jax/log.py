"""The logger named "seq2seq_jax", which writes to standard error above any progress bar."""

import contextlib
import logging
import re
import sys
import textwrap
from collections.abc import Iterator
from contextvars import ContextVar

from tqdm import tqdm

PROGRAM = "python -m seq2seq_jax.main"

# Context variables, so that concurrent training threads each have their own value.
log_prefix = ContextVar("log_prefix", default="")
_is_muted = ContextVar("is_muted", default=False)
_recorded_messages = ContextVar[list[tuple[int, str]] | None]("recorded_messages", default=None)

# Control characters other than tab and line feed, bidirectional overrides, and what XML forbids.
_CONTROL_CHARACTERS = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape_control_characters(text: str) -> str:
    """Returns `text` with escapes such as \\x1b, so that no terminal or parser acts on them."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def pluralize(count: int, noun: str) -> str:
    """Returns `count` followed by the matching form of `noun`, such as "1,200 pairs"."""
    if count == 1:
        return f"1 {noun}"
    suffix = "es" if noun.endswith("x") else "s"
    return f"{count:,} {noun}{suffix}"


@contextlib.contextmanager
def prefix_logs(name: str) -> Iterator[None]:
    """Starts each line that this thread logs with `name`, after any enclosing prefix."""
    with log_prefix.set(f"{log_prefix.get()} {name}".strip()):
        yield


@contextlib.contextmanager
def mute_logs() -> Iterator[None]:
    """Discards this thread's log records, for work that would repeat earlier messages."""
    with _is_muted.set(True):
        yield


@contextlib.contextmanager
def record_logs() -> Iterator[list[tuple[int, str]]]:
    """Yields a list that collects the level and the text of this thread's infos and warnings.

    It includes those that are muted or below the logger's level, which stay hidden.
    """
    messages: list[tuple[int, str]] = []
    with _recorded_messages.set(messages):
        yield messages


def _is_enabled_or_recorded(level: int) -> bool:
    return _recorded_messages.get() is not None or logging.Logger.isEnabledFor(log, level)


def _filter_record(record: logging.LogRecord) -> bool:
    """Prefixes and escapes the message of `record`, and returns whether to emit it."""
    recorded_messages = _recorded_messages.get()
    if recorded_messages is not None and record.levelno >= logging.INFO:
        recorded_messages.append((record.levelno, record.getMessage()))
    message = str(record.msg)
    if log_prefix.get():
        message = textwrap.indent(message, f"{log_prefix.get()}: ")
    record.msg = escape_control_characters(message)
    return not _is_muted.get() and logging.Logger.isEnabledFor(log, record.levelno)


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError):  # A closed standard error must not stop training.
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


log = logging.getLogger("seq2seq_jax")
log.addHandler(_TqdmHandler())
log.addFilter(_filter_record)
log.isEnabledFor = _is_enabled_or_recorded  # type: ignore[method-assign]
log.setLevel(logging.INFO)
log.propagate = False
