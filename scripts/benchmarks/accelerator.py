"""Runs the accelerator rows of the benchmark, and prints each result as a line of JSON.

The workers of all the timed rows start together, so they must fit on the device together. A
speedup is the time of the fastest peer divided by ours.
"""

import argparse
import itertools
import json
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import peers
from benchmarks.interleaving import (
    Worker,
    compute_loss_difference,
    print_json,
    time_interleaved,
    wait_for_reports,
)
from benchmarks.workloads import LSTM_SHAPES

OUR_NAME = "seq2seq_jax"
# On a GPU, float32 matmuls are TensorFloat-32.
LOSS_TOLERANCES = {"float32": 5e-3, "bfloat16": 2e-2}


class Row(NamedTuple):
    """A comparison. Each worker is a module of this package, followed by its arguments.

    Attributes:
        our_worker: This library's side.
        peer_workers: Each peer, by name.
        precision: The default precision of all its workers.
        compares_losses: Whether the workers compute the same losses.
    """

    our_worker: str
    peer_workers: dict[str, str]
    precision: str = "bfloat16"
    compares_losses: bool = False


TIMED_ROWS = {
    "transformer": Row(
        "jax_train_step transformer",
        {
            f"torch.compile {mode}": f"torch_train_step transformer --compile={mode}"
            for mode in ("default", "reduce-overhead")
        },
    ),
    **{
        shape: Row(
            f"jax_train_step {shape}",
            {"PyTorch CUDA graph": f"torch_train_step {shape} --graph"},
            precision="float32",
            compares_losses=True,
        )
        for shape in LSTM_SHAPES
    },
    "search": Row(
        f"random_t5_search {OUR_NAME}", {"Transformers": "random_t5_search Transformers"}
    ),
}
ROWS = {
    **TIMED_ROWS,
    "bleu": Row(f"time_to_bleu {OUR_NAME}", {"PyTorch": "time_to_bleu PyTorch"}),
    "counts": Row("compiled_counts", {}),
}


def build_command(python: str, worker: str) -> list[str]:
    """Returns the command for `worker`, which is `[VARIABLE=VALUE ...] MODULE [ARGUMENT ...]`."""
    words = shlex.split(worker)
    variables = list(itertools.takewhile(lambda word: "=" in word, words))
    module, *module_arguments = words[len(variables) :]
    return ["env", *variables, *peers.build_worker_command(python, module, module_arguments)]


def build_row_commands(row: Row, arguments: argparse.Namespace) -> dict[str, list[str]]:
    """Returns the command of each worker, by name. Our workers' names start with `OUR_NAME`."""
    shared_flags = f"--precision={arguments.precision or row.precision} {arguments.flags}"
    commands = {}
    if arguments.side != "peer":
        for variant in arguments.ours or [""]:
            words = shlex.split(variant)
            variables = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
            worker = f"{shlex.join(variables)} {row.our_worker} {shared_flags}"
            command = build_command(sys.executable, worker) + words[len(variables) :]
            commands[f"{OUR_NAME} {variant}".strip()] = command
    if arguments.side != "ours":
        for name, worker in row.peer_workers.items():
            command = build_command(arguments.peer_python, f"{worker} {shared_flags}")
            commands[name] = command + shlex.split(arguments.peer_flags)
    return commands


def describe_worker(worker: Worker) -> dict[str, object]:
    """Returns the worker's report and its milliseconds per step, or per sentence."""
    fields = {key: value for key, value in worker.report.items() if not isinstance(value, list)}
    if "losses" in worker.report:
        losses = worker.report["losses"]
        fields["first_and_last_loss"] = [round(losses[0], 4), round(losses[-1], 4)]
    if worker.error:
        fields["error"] = worker.error
    if worker.times:
        median_times = worker.median_times
        best_times = worker.times[min(median_times, key=median_times.__getitem__)]
        fields["ms"] = {name: round(1e3 * seconds, 4) for name, seconds in median_times.items()}
        fields["range_ms"] = [round(1e3 * min(best_times), 4), round(1e3 * max(best_times), 4)]
    return fields


def compare_workers(ours: Worker, peer: Worker, loss_tolerance: float | None) -> dict[str, object]:
    fields: dict[str, object] = {"speedup": round(peer.best_time / ours.best_time, 3)}
    if loss_tolerance is not None:
        difference = compute_loss_difference(ours, peer)
        fields["loss_difference"] = round(difference, 6)
        fields["losses_agree"] = difference <= loss_tolerance
    if "outputs" in ours.report:
        pairs = list(zip(ours.report["outputs"], peer.report["outputs"], strict=False))
        fields["identical_outputs"] = f"{sum(a == b for a, b in pairs)} of {len(pairs)}"
    return fields


def print_speedups(row_name: str, workers: Sequence[Worker], precision: str | None) -> bool:
    """Compares each of our workers with the fastest peer. Returns false if their losses differ."""
    row = ROWS[row_name]
    timed_workers = [worker for worker in workers if worker.times]
    peer_workers = [worker for worker in timed_workers if worker.name in row.peer_workers]
    if not peer_workers:
        return True
    peer = min(peer_workers, key=lambda worker: worker.best_time)
    tolerance = LOSS_TOLERANCES[precision or row.precision] if row.compares_losses else None
    losses_agree = True
    for worker in timed_workers:
        if worker not in peer_workers:
            fields = compare_workers(worker, peer, tolerance)
            print_json({"row": row_name, "ours": worker.name, "peer": peer.name, **fields})
            losses_agree &= bool(fields.get("losses_agree", True))
    return losses_agree


def run_timed_rows(arguments: argparse.Namespace) -> bool:
    """Runs the timed rows and the `--worker` flags, and returns whether all succeeded."""
    commands_by_row = {
        name: build_row_commands(ROWS[name], arguments)
        for name in arguments.rows
        if name in TIMED_ROWS
    }
    commands_by_row["custom"] = {
        **{worker: build_command(sys.executable, worker) for worker in arguments.worker},
        **{
            worker: build_command(arguments.peer_python, worker) for worker in arguments.peer_worker
        },
    }
    row_names = {
        Worker(name, command): row_name
        for row_name, commands in commands_by_row.items()
        for name, command in commands.items()
    }
    for worker in wait_for_reports(list(row_names), arguments.startup_timeout):
        status: dict[str, object] = {"error": worker.error} if worker.error else {}
        startup = status or {"startup_seconds": round(worker.startup_seconds, 1)}
        print_json({"row": row_names[worker], "worker": worker.name, **startup})

    succeeded = True
    for row_name in commands_by_row:
        workers = [
            worker for worker in row_names if row_names[worker] == row_name and worker.report
        ]
        time_interleaved(workers, arguments.turns, arguments.turn_seconds)
        for worker in workers:
            print_json({"row": row_name, "worker": worker.name, **describe_worker(worker)})
        if row_name in ROWS:
            succeeded &= print_speedups(row_name, workers, arguments.precision)
        with ThreadPoolExecutor() as executor:  # This frees device memory for the later rows.
            list(executor.map(Worker.stop, workers))
    return succeeded and not any(worker.error for worker in row_names)


def run_sequential_row(row_name: str, arguments: argparse.Namespace) -> bool:
    """Runs one worker at a time, prints its output, and returns whether all succeeded."""
    succeeded = True
    times_to_target = {}
    for name, command in build_row_commands(ROWS[row_name], arguments).items():
        print_json({"row": row_name, "worker": name})
        last_fields: dict[str, Any] = {}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or ():
                print(line, end="", flush=True)
                if line.startswith('{"'):
                    last_fields = json.loads(line)
        if process.returncode:
            succeeded = False
            print_json({"row": row_name, "worker": name, "exit_status": process.returncode})
        if last_fields.get("seconds_to_target"):
            times_to_target[name] = last_fields["seconds_to_target"]

    peer_seconds = times_to_target.pop("PyTorch", None)
    if peer_seconds:
        for name, seconds in times_to_target.items():
            print_json({"row": row_name, "ours": name, "speedup": round(peer_seconds / seconds, 3)})
    return succeeded


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmark accelerator", description=__doc__)
    parser.add_argument("rows", nargs="*", help=" ".join(ROWS))
    parser.add_argument("--side", choices=["both", "ours", "peer"], default="both")
    parser.add_argument("--peer_python", help="by default, the peers get a virtual environment")
    parser.add_argument("--precision", choices=LOSS_TOLERANCES, help="replaces the row's")
    parser.add_argument("--flags", default="", help="for both sides, such as '--data=DIRECTORY'")
    parser.add_argument("--peer_flags", default="", help="for the peers")
    parser.add_argument(
        "--ours",
        action="append",
        help="a variant of our side: '[VARIABLE=VALUE ...] [FLAG ...]'; it may be repeated",
    )
    worker_help = "a further timed worker: '[VARIABLE=VALUE ...] MODULE [ARGUMENT ...]'"
    parser.add_argument("--worker", action="append", default=[], help=worker_help)
    parser.add_argument(
        "--peer_worker", action="append", default=[], help="the same, run by --peer_python"
    )
    parser.add_argument("--startup_timeout", type=float, default=240, help="in seconds")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--turn_seconds", type=float, default=0.4)
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmark"))
    arguments = parser.parse_args(argv)

    unknown_rows = set(arguments.rows) - set(ROWS)
    if unknown_rows:
        parser.error(f"no row {min(unknown_rows)}; the rows are {' '.join(ROWS)}")
    if not (arguments.rows or arguments.worker or arguments.peer_worker):
        parser.error(f"name a --worker, or some of the rows {' '.join(ROWS)}")
    return arguments


def main(argv: Sequence[str]) -> None:
    arguments = parse_arguments(argv)
    has_peers = arguments.side != "ours" and any(ROWS[name].peer_workers for name in arguments.rows)
    if (has_peers or arguments.peer_worker) and not arguments.peer_python:
        arguments.peer_python = peers.install_peers(arguments.runs.resolve() / "peers")

    succeeded = run_timed_rows(arguments)
    for row_name in arguments.rows:
        if row_name not in TIMED_ROWS:
            succeeded &= run_sequential_row(row_name, arguments)
    sys.exit(0 if succeeded else 1)
