"""Makes the command line exit on Ctrl-C, SIGTERM and SIGHUP with one line and no traceback."""

import contextlib
import os
import signal
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

from seq2seq_jax.signals import set_stop_handler


class StopSignal(KeyboardInterrupt):
    """Raised in the main thread for a stop signal. `args[0]` is the signal number."""


def get_signal_number(interrupt: KeyboardInterrupt) -> int:
    return int(interrupt.args[0] if isinstance(interrupt, StopSignal) else signal.SIGINT)


def exit_immediately(signal_number: int, frame: FrameType | None = None) -> NoReturn:
    """Exits without cleanup. That loses no data, because every file is written atomically."""
    with contextlib.suppress(OSError):
        os.write(2, b"stopped\n")
    os._exit(128 + signal_number)


def exit_on_stop_signals() -> None:
    set_stop_handler(exit_immediately)


@contextlib.contextmanager
def raise_on_stop_signal() -> Iterator[None]:
    """Raises `StopSignal` for the first signal, so that cleanup runs. A second one exits."""
    received_signals = []

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        received_signals.append(signal_number)
        exit_on_stop_signals()
        raise StopSignal(signal_number)

    try:
        set_stop_handler(handle_signal)
        yield
        exit_on_stop_signals()
    except KeyboardInterrupt as interrupt:
        exit_immediately(get_signal_number(interrupt))
    except Exception:
        # A library that is interrupted during its import may raise an error of its own.
        if received_signals:
            exit_immediately(received_signals[0])
        raise
