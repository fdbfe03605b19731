"""Installs handlers for the signals that stop a command. The command line imports it before JAX."""

import signal
import threading
from collections.abc import Callable
from types import FrameType

# Ctrl-C, shutdown by a scheduler or the system, and a closed terminal (which Windows lacks).
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
)

type SignalHandler = Callable[[int, FrameType | None], object] | int


def set_stop_handler(handler: SignalHandler) -> dict[int, SignalHandler]:
    """Installs `handler` for each of `STOP_SIGNALS`, and returns the handlers that it replaced.

    It skips a signal that is ignored, as under nohup, or whose handler was not set from Python and
    so could not be restored. Outside the main thread, which alone may set handlers, it skips all.
    """
    previous_handlers: dict[int, SignalHandler] = {}
    if threading.current_thread() is not threading.main_thread():
        return previous_handlers
    for signal_number in STOP_SIGNALS:
        previous_handler = signal.getsignal(signal_number)
        if previous_handler is not None and previous_handler != signal.SIG_IGN:
            previous_handlers[signal_number] = previous_handler
            signal.signal(signal_number, handler)
    return previous_handlers
