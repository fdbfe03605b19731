"""Trains independent runs concurrently, such as an ensemble's members, with one device each."""

import contextvars
import math
import queue
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax

from seq2seq_jax.errors import UserError
from seq2seq_jax.log import prefix_logs
from seq2seq_jax.ops import xla_options
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.training.preemption import CheckpointTrigger


def run_concurrently[Result](
    jobs: Mapping[str, Callable[[], Result]], directory: RunDirectory
) -> dict[str, Result]:
    """Runs each job on a thread with its own device. If one fails, the others checkpoint and stop.

    Args:
        jobs: The jobs, by the name that prefixes their log lines and errors.
        directory: The directory that contains all the jobs' runs.

    Returns:
        The result of each job, by its name.
    """
    if jax.process_count() > 1:
        raise UserError("--ensemble and groups require one host; remove --distributed")
    devices = xla_options.get_devices()[: len(jobs)]
    if len(devices) == 1 or directory.is_remote:  # Uploading is not thread-safe.
        return {name: run_with_prefix(name, job) for name, job in jobs.items()}

    free_devices = queue.SimpleQueue[jax.Device]()
    for device in devices:
        free_devices.put(device)
    trigger = CheckpointTrigger(interval_minutes=math.inf)
    results: dict[str, Result] = {}
    errors: list[Exception] = []

    def run_job(name: str) -> None:
        device = free_devices.get()
        try:
            trigger.register_worker()
            with jax.default_device(device):
                results[name] = run_with_prefix(name, jobs[name])
        except Exception as error:
            errors.append(error)
            trigger.stop_workers()
        except KeyboardInterrupt:
            pass  # The job has saved a checkpoint, and `trigger` raises the signal on exit.
        finally:
            free_devices.put(device)

    context = contextvars.copy_context()  # It holds the log prefix and any deferred commits.
    with trigger:
        executor = ThreadPoolExecutor(max_workers=len(devices))
        try:
            list(executor.map(lambda name: context.copy().run(run_job, name), jobs))
        finally:
            executor.shutdown(wait=False)  # A second Ctrl-C must not wait for the jobs.
        if errors:
            raise errors[0]
    return {name: results[name] for name in jobs}


def run_with_prefix[Result](name: str, job: Callable[[], Result]) -> Result:
    """Runs `job` with `name` before each of its log lines and errors."""
    with prefix_logs(name):
        try:
            return job()
        except UserError as error:
            if type(error) is not UserError:  # Callers handle subclasses by their type.
                raise
            raise UserError(f"{name}: {error}") from error.__cause__
