"""Times the same work in several processes in alternation, so that noise affects all alike.

The workers start and compile concurrently. Each prints a JSON report when it is warm, and is then
timed while all the others are idle.
"""

import json
import select
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from timing import wait_for_peak_memory

TURN_TIMEOUT_SECONDS = 120.0


def serve_timings(variants: Mapping[str, Callable[[], int]], report: Mapping[str, object]) -> None:
    """The worker's side: prints `report`, then times each variant for each line of the input.

    Args:
        variants: Warm functions, such as one for each batch size. Each runs to completion, and
            returns the number of items that it processed, such as steps or sentences.
        report: What the driver compares or prints besides the times.
    """
    print_json(report)
    for line in sys.stdin:  # The minimum duration of each measurement, in seconds.
        seconds_per_item = {}
        for name, process_items in variants.items():
            start_time = time.perf_counter()
            item_count = process_items()
            while time.perf_counter() - start_time < float(line):
                item_count += process_items()
            seconds_per_item[name] = (time.perf_counter() - start_time) / item_count
        print_json(seconds_per_item)


def serve_step_timings(run_steps: Callable[[], list[float]], **report: object) -> None:
    """Serves `run_steps`, which returns the loss of each step. The first losses are reported."""
    serve_timings({"step": lambda: len(run_steps())}, {"losses": run_steps(), **report})


def print_json(fields: Mapping[str, object]) -> None:
    print(json.dumps(fields), flush=True)


class Worker:
    """A process that calls `serve_timings`. The constructor starts it, and does not wait.

    Attributes:
        report: What it printed when it was warm.
        startup_seconds: The time until then.
        times: For each variant, the seconds per item in each turn.
        error: Why it was stopped early, or None.
        gigabytes: Its peak resident memory, once it has stopped.
    """

    def __init__(self, name: str, command: Sequence[object]) -> None:
        self.name = name
        self.report: dict[str, Any] = {}
        self.startup_seconds = 0.0
        self.times: dict[str, list[float]] = {}
        self.error: str | None = None
        self.gigabytes = 0.0
        self._start_time = time.monotonic()
        # Without a buffer, `select` sees every unread line.
        self._process = subprocess.Popen(
            [str(argument) for argument in command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        assert self._process.stdin and self._process.stdout
        self._stdin = self._process.stdin
        self._stdout = self._process.stdout

    @property
    def median_times(self) -> dict[str, float]:
        return {variant: statistics.median(times) for variant, times in self.times.items()}

    @property
    def best_time(self) -> float:
        """The median seconds per item of the fastest variant."""
        return min(self.median_times.values())

    def fileno(self) -> int:
        return self._stdout.fileno()

    def read_report(self) -> None:
        """Reads one line of output, which sets `report` unless a library printed it."""
        self.report = self._read_line(timeout_seconds=0)
        self.startup_seconds = time.monotonic() - self._start_time

    def run_turn(self, seconds: float) -> None:
        """Adds one measurement of each variant to `times`, or else sets `error`."""
        try:
            self._stdin.write(f"{seconds}\n".encode())
        except BrokenPipeError:
            self.stop("exited")
        reply: dict[str, float] = {}
        while not (reply or self.error):
            reply = self._read_line(TURN_TIMEOUT_SECONDS)
        for variant, seconds_per_item in reply.items():
            self.times.setdefault(variant, []).append(seconds_per_item)

    def stop(self, error: str | None = None) -> None:
        """Ends the process unless it has ended. With an `error`, the process is killed."""
        if self._process.returncode is not None:
            return
        self._stdin.close()
        if error:
            self._process.kill()
            self.error = f"{error}, with exit status {self._process.wait()}"
        else:
            self.gigabytes = wait_for_peak_memory(self._process)

    def _read_line(self, timeout_seconds: float) -> dict[str, Any]:
        """Returns the next line's JSON object, which is empty after other output or an error."""
        is_readable = select.select([self], [], [], timeout_seconds)[0]
        line = self._stdout.readline().decode() if is_readable else ""
        if line.startswith('{"'):
            fields: dict[str, Any] = json.loads(line)
            return fields
        if line:
            sys.stderr.write(line)
        else:
            self.stop("exited" if is_readable else f"did not reply in {timeout_seconds:g} s")
        return {}


def wait_for_reports(workers: Sequence[Worker], timeout_seconds: float) -> Iterator[Worker]:
    """Yields each of `workers` as soon as it has a `report` or an `error`."""
    deadline = time.monotonic() + timeout_seconds
    pending_workers = list(workers)
    while pending_workers:
        remaining_seconds = max(deadline - time.monotonic(), 0)
        readable_workers = select.select(pending_workers, [], [], remaining_seconds)[0]
        for worker in readable_workers or list(pending_workers):
            if readable_workers:
                worker.read_report()
            else:
                worker.stop(f"was not warm after {timeout_seconds:g} s")
            if worker.report or worker.error:
                pending_workers.remove(worker)
                yield worker


def time_interleaved(workers: Sequence[Worker], turn_count: int, turn_seconds: float) -> None:
    """Times those of the warm `workers` that have no `error`, in turn."""
    for _ in range(turn_count):
        for worker in workers:
            if not worker.error:
                worker.run_turn(turn_seconds)


def compute_loss_difference(first: Worker, second: Worker) -> float:
    """Returns the largest difference between the losses that two workers reported."""
    differences = np.subtract(first.report["losses"], second.report["losses"])
    return float(np.abs(differences).max())
