"""Maps a function over items in new Python processes.

`multiprocessing` either forks a process that has JAX's threads, or imports the user's script again,
which then needs a `__main__` guard. These workers import only the module of the function. They exit
when their standard input closes, so none outlives a killed parent.
"""

import collections
import contextlib
import itertools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from seq2seq_jax.log import log

_WORKER_PROGRAM = f"import {__name__} as module; module.serve_requests()"
# There is a worker for each core, so their libraries must not start thread pools.
_SINGLE_THREAD_VARIABLES = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Iterator[Result]:
    """Yields `function(item)` for each item, in order, with one item in progress for each worker.

    Args:
        function: It is pickled once for each worker, as are each item and result. If a worker
            fails, it is called in this process, which raises any exception with its traceback.
        items: The arguments, which are read lazily.
        worker_count: The number of processes.
    """
    iterator = iter(items)
    with contextlib.ExitStack() as exit_stack:
        workers = [
            exit_stack.enter_context(contextlib.closing(_Worker())) for _ in range(worker_count)
        ]
        pending: collections.deque[tuple[_Worker, Item]] = collections.deque()

        def submit_next_item(worker: _Worker) -> None:
            for item in itertools.islice(iterator, 1):
                worker.send(item)
                pending.append((worker, item))

        for worker in workers:
            worker.send(function)
            submit_next_item(worker)
        while pending:
            worker, item = pending.popleft()
            try:
                result = worker.receive()
            except OSError, EOFError, pickle.UnpicklingError:
                log.debug("a worker process failed; computing its item in the main process")
                worker.close()
                result = function(item)
            submit_next_item(worker)
            yield result


def serve_requests() -> None:
    """The main loop of a worker: reads a function and then items, and writes each result."""
    result_stream = sys.stdout.buffer
    sys.stdout = sys.stderr
    function = pickle.load(sys.stdin.buffer)
    while True:
        try:
            item = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        pickle.dump(function(item), result_stream)
        result_stream.flush()


class _Worker:
    """A process that runs `serve_requests`. If it cannot start or has failed, `receive` raises."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        python_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER_PROGRAM],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | _SINGLE_THREAD_VARIABLES | {"PYTHONPATH": python_path},
            )

    def send(self, message: object) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                pickle.dump(message, self._process.stdin)
                self._process.stdin.flush()

    def receive(self) -> Any:
        if not (self._process and self._process.stdout):
            raise EOFError
        return pickle.load(self._process.stdout)

    def close(self) -> None:
        if self._process:
            with contextlib.suppress(OSError), self._process:
                self._process.kill()
            self._process = None
