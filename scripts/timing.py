"""Measures the wall time and peak memory of a process."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

MAIN_COMMAND = (sys.executable, "-m", "seq2seq_jax.main")


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def time_command(command: Sequence[object], directory: Path, stdin: str = "") -> Cost:
    """Runs `command` in `directory`, and exits with its log if it fails.

    Args:
        command: The program and its arguments.
        directory: Receives in.txt, out.txt and log.txt, and holds the compilation cache.
        stdin: The text of the standard input.
    """
    directory = directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(directory / "cache")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    (directory / "in.txt").write_text(stdin, "utf-8")
    start_time = time.monotonic()
    with (
        (directory / "in.txt").open() as input_file,
        (directory / "out.txt").open("w") as output_file,
        (directory / "log.txt").open("w") as log_file,
    ):
        process = subprocess.Popen(
            [str(argument) for argument in command],
            cwd=directory,
            env=environment,
            stdin=input_file,
            stdout=output_file,
            stderr=log_file,
        )
        gigabytes = wait_for_peak_memory(process)
    if process.returncode:
        sys.exit(f"{command[0]} failed:\n{(directory / 'log.txt').read_text()}")
    return Cost(seconds=time.monotonic() - start_time, gigabytes=gigabytes)


def wait_for_peak_memory(process: subprocess.Popen[bytes]) -> float:
    """Waits for `process` to exit, and returns its peak resident memory in GB."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024  # The unit of ru_maxrss.
    return usage.ru_maxrss * bytes_per_unit / 1e9


def format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
