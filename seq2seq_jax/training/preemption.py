"""Checkpoints between evaluations: periodically, and on a stop signal such as SIGTERM."""

import signal
import time
from contextvars import ContextVar
from types import FrameType, TracebackType
from typing import Self

from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log
from seq2seq_jax.signals import SignalHandler, set_stop_handler
from seq2seq_jax.training import multihost

# In a worker thread, the main thread's trigger, which alone can receive signals.
_main_trigger: ContextVar["CheckpointTrigger | None"] = ContextVar("main_trigger", default=None)


class CheckpointTrigger:
    """Tells the trainer when to checkpoint. As a context manager, it defers stop signals.

    On exit it raises any signal that it deferred. A second Ctrl-C is not deferred.

    Attributes:
        interval_seconds: The maximum time between checkpoints.
        stop_signal: The signal that any host received, once all hosts know of it; otherwise 0.
        is_aborted: Whether a second Ctrl-C has arrived, so that nothing should be waited for.
    """

    def __init__(self, interval_minutes: float) -> None:
        self.interval_seconds = 60 * interval_minutes
        self.stop_signal = 0
        self.is_aborted = False
        self._last_checkpoint_time = time.monotonic()
        self._received_signal = 0
        self._previous_handlers: dict[int, SignalHandler] = {}

    def __enter__(self) -> Self:
        self._previous_handlers = set_stop_handler(self._defer_signal)
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)
        signal_number = self.stop_signal or self._received_signal
        if error_type or not signal_number:
            return
        if _main_trigger.get() is None:  # A worker thread leaves the signal to the main thread.
            log.info("saved a checkpoint")
            signal.raise_signal(signal_number)
        raise KeyboardInterrupt  # The caller's handler may have returned.

    def should_checkpoint(self, step: int) -> bool:
        """Returns whether to checkpoint at `step`, which the next call of the train step ends at.

        Raises:
            UserError: The hosts passed different steps, so that call would never end.
        """
        is_overdue = time.monotonic() - self._last_checkpoint_time > self.interval_seconds
        received_signal = (_main_trigger.get() or self)._received_signal
        per_host_values = multihost.all_gather_ints([step, int(received_signal), int(is_overdue)])
        if (per_host_values[:, 0] != step).any():
            raise UserError(
                f"the hosts have different batches by step {per_host_values[:, 0].max()}"
            )
        _, self.stop_signal, is_overdue = per_host_values.max(axis=0).tolist()
        return bool(self.stop_signal or is_overdue)

    def reset_timer(self) -> None:
        """Records that a checkpoint was just saved."""
        self._last_checkpoint_time = time.monotonic()

    def register_worker(self) -> None:
        """Makes the triggers of the calling worker thread follow this trigger's signals.

        Raises:
            KeyboardInterrupt: A stop was already requested, so the worker must not start.
        """
        if self._received_signal:
            raise KeyboardInterrupt
        _main_trigger.set(self)

    def stop_workers(self) -> None:
        """Makes the registered workers checkpoint and stop."""
        self._received_signal = self._received_signal or signal.SIGTERM

    def _defer_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if signal_number == self._received_signal == signal.SIGINT:
            self.is_aborted = True
            raise KeyboardInterrupt
        self._received_signal = signal_number
