"""Where training reports: metrics.jsonl, TensorBoard, callbacks, the terminal and the profiler."""

import collections
import contextlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import jax
from tqdm import tqdm

from seq2seq_jax.config import Settings
from seq2seq_jax.log import escape_control_characters, log, log_prefix
from seq2seq_jax.metrics.summary import format_metric
from seq2seq_jax.runs.directory import METRICS_FILE, TENSORBOARD_DIRECTORY, RunDirectory
from seq2seq_jax.runs.results import delete_results
from seq2seq_jax.training import multihost
from seq2seq_jax.training.checkpointing import MetricRow
from seq2seq_jax.user_code import bind_accepted_kwargs, call_user_function

# Without a terminal, the progress bar is replaced by a log line at this interval.
LOG_INTERVAL_SECONDS = 30
# The time remaining is estimated only after this fraction of the steps. A few steps that happen
# to include an evaluation would give a poor estimate.
MIN_FRACTION_FOR_ETA = 1 / 25
PROFILED_CALL_COUNT = 4
# The throughput is the mean over this many of the latest calls of the train step.
THROUGHPUT_CALL_COUNT = 50


class MetricWriter(Protocol):
    """Receives the metrics of one `Trainer`, on the coordinator only."""

    def open(self, step: int) -> None:
        """Is called before training starts or resumes from `step`."""

    def write(self, rows: Sequence[MetricRow]) -> None:
        """Is called with all the rows of the run so far. The last one is new."""

    def close(self) -> None:
        """Is called when training ends or fails."""


class TensorBoardWriter:
    """Writes TensorBoard events synchronously.

    `SummaryWriter` is not used, since on a full disk its thread dies and the caller hangs.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory

    def open(self, step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter  # Slow to import.

        path = self.directory.path / TENSORBOARD_DIRECTORY
        with self.directory.annotate_write_errors(TENSORBOARD_DIRECTORY):
            path.mkdir(exist_ok=True)
            self._events_writer = EventsWriter(str(path / "events"), filename_suffix=f".{step}")
        # This hides any earlier events from after the checkpoint, which will be written again.
        self._write_event(step + 1, {"session_log": {"status": "START"}})

    def write(self, rows: Sequence[MetricRow]) -> None:
        metrics = dict(rows[-1])
        step = metrics.pop("step")
        split = metrics.pop("split")
        scalars = [
            {"tag": f"{split}/{name}", "simple_value": value} for name, value in metrics.items()
        ]
        self._write_event(step, {"summary": {"value": scalars}})

    def close(self) -> None:
        with contextlib.suppress(OSError):  # It fails only after a write that has already raised.
            self._events_writer.close()

    def _write_event(self, step: int, fields: Mapping[str, object]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with self.directory.annotate_write_errors(TENSORBOARD_DIRECTORY):
            self._events_writer.write_event(Event(wall_time=time.time(), step=step, **fields))
            self._events_writer.flush()


class RunMetricWriter:
    """Writes a run's metrics to metrics.jsonl, to TensorBoard and to `Experiment.callbacks`.

    Args:
        directory: The run directory.
        settings: The run's settings, for callbacks that declare a `settings` parameter.
        callbacks: Each is called with every new row.
        include_seed: Whether the callbacks' rows have a "seed", as they do with `--seeds`.
    """

    def __init__(
        self,
        directory: RunDirectory,
        settings: Settings,
        callbacks: Sequence[Callable[..., object]],
        include_seed: bool,
    ) -> None:
        self.directory = directory
        self.settings = settings
        self.callbacks = callbacks
        self.include_seed = include_seed
        self._tensorboard = TensorBoardWriter(directory)

    def open(self, step: int) -> None:
        delete_results(self.directory)  # They describe parameters that are about to change.
        self._tensorboard.open(step)

    def write(self, rows: Sequence[MetricRow]) -> None:
        directory = self.directory
        directory.write_jsonl(METRICS_FILE, rows)
        self._tensorboard.write(rows)
        for callback in self.callbacks:
            # A callback may write to the workdir, which a seed that is still staged lacks.
            if directory.staging_root and not directory.is_remote:
                Path(directory.name).expanduser().mkdir(exist_ok=True)
            row = dict(rows[-1])
            if self.include_seed:
                row["seed"] = self.settings.seed
            call_user_function(
                bind_accepted_kwargs(callback, settings=self.settings, workdir=directory.name), row
            )

    def close(self) -> None:
        self._tensorboard.close()


def format_evaluation(
    name: str, per_seed_metrics: Sequence[Mapping[str, float]], is_best: Sequence[bool]
) -> str:
    """Returns the mean dev loss and each seed's metric `name`. An asterisk marks a new best."""
    columns = [
        f"{format_metric(name, metrics[name]):>6}  {'*' if is_seed_best else ' '}"
        for metrics, is_seed_best in zip(per_seed_metrics, is_best, strict=True)
    ]
    if name == "loss":
        return f"dev loss {' '.join(columns)}"
    mean_loss = statistics.mean(metrics["loss"] for metrics in per_seed_metrics)
    return f"dev loss {mean_loss:.3f}  dev {name} {' '.join(columns)}"


class _TimedCall(NamedTuple):
    seconds: float
    target_count: float
    flops: float


class ThroughputMeter:
    """Measures the recent targets per second and the model FLOPs utilization (MFU).

    Args:
        unit: What the loss counts as targets, in the plural.
        peak_flops: The FLOP/s of all the devices together, or None if that is unknown.
    """

    def __init__(self, unit: str, peak_flops: float | None) -> None:
        self.unit = unit
        self.peak_flops = peak_flops
        self._calls = collections.deque[_TimedCall](maxlen=THROUGHPUT_CALL_COUNT)
        self._start_time = time.perf_counter()

    def record_call(self, target_count: float, flops: float) -> None:
        """Records a call of the train step that has just finished."""
        current_time = time.perf_counter()
        self._calls.append(_TimedCall(current_time - self._start_time, target_count, flops))
        self._start_time = current_time

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Excludes the time of the block."""
        pause_time = time.perf_counter()
        yield
        self._start_time += time.perf_counter() - pause_time

    def format_rates(self) -> str:
        """Returns text such as "1.20M tokens/s  MFU 41.0%", or "" before the first call."""
        seconds = sum(call.seconds for call in self._calls)
        if not seconds:
            return ""
        target_rate = sum(call.target_count for call in self._calls) / seconds
        text = f"{tqdm.format_sizeof(target_rate)} {self.unit}/s"
        if self.peak_flops:
            flops = sum(call.flops for call in self._calls)
            text += f"  MFU {flops / seconds / self.peak_flops:.1%}"
        return text


class ProgressBar:
    """A progress bar or, if stderr is not a terminal, periodic log lines."""

    def __init__(self, step: int, total_steps: int, throughput: ThroughputMeter) -> None:
        self.total_steps = total_steps
        self.throughput = throughput
        self._bar = tqdm(
            desc=escape_control_characters(log_prefix.get()),
            total=total_steps,
            initial=step,
            unit=" steps",
            postfix="compiling",
            smoothing=0.02,
            leave=False,
            dynamic_ncols=True,
            disable=not sys.stderr.isatty() or not multihost.is_coordinator(),
        )
        self._last_line_time: float | None = None
        # The time and step of the first line. Speed is measured from there, after compilation.
        self._first_line: tuple[float, int] | None = None

    def update(self, step: int, loss: float) -> None:
        """Advances the bar to `step`."""
        if self._last_line_time is None:
            self._last_line_time = time.monotonic()
            self._bar.unpause()  # Exclude the compilation time from the bar's rate.
        if not self._bar.disable:
            postfix = f"loss {loss:.3f}  {self.throughput.format_rates()}"
            self._bar.set_postfix_str(postfix, refresh=False)
        self._bar.update(step - self._bar.n)
        if self._bar.disable and time.monotonic() - self._last_line_time > LOG_INTERVAL_SECONDS:
            self.log_line(step, f"loss {loss:.3f}")

    def log_line(self, step: int, message: str) -> None:
        """Logs `message` with the step, the throughput and, without a bar, the time left."""
        rates = self.throughput.format_rates()
        if rates:
            message += f"  {rates}"
        current_time = time.monotonic()
        self._last_line_time = current_time
        if self._first_line is None:
            self._first_line = (current_time, step)
        first_time, first_step = self._first_line
        has_estimate = step - first_step > self.total_steps * MIN_FRACTION_FOR_ETA
        if self._bar.disable and has_estimate and step < self.total_steps:
            seconds_per_step = (current_time - first_time) / (step - first_step)
            remaining_seconds = seconds_per_step * (self.total_steps - step)
            message += f"  {tqdm.format_interval(remaining_seconds)} left"
        log.info(f"step {step:>{len(str(self.total_steps))}}/{self.total_steps}  {message}")

    def close(self) -> None:
        self._bar.close()


class Profiler:
    """Traces a few calls of the compiled train step into any `output_directory`."""

    def __init__(self, output_directory: str | os.PathLike[str] | None) -> None:
        self.output_directory = output_directory
        self._call_count = 0
        self._is_tracing = False

    def count_call(self) -> None:
        """Is called after each call. The trace starts after the first, to omit compilation."""
        self._call_count += 1
        if self.output_directory and self._call_count == 1:
            path = os.path.expanduser(self.output_directory)
            jax.profiler.start_trace(path, create_perfetto_trace=True)
            self._is_tracing = True
        elif self._call_count > PROFILED_CALL_COUNT:
            self.close()

    def close(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()
            log.info(f"wrote a trace to {self.output_directory}; open it with XProf or Perfetto")
