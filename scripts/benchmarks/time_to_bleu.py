"""Trains German to English until a dev BLEU, in this library or in PyTorch, and prints the curve.

The clock starts before either library is imported, so it includes reading the data, training the
subword model, compilation and evaluation. BLEU is computed on the files' tokens, by greedy search.
"""

import argparse
import dataclasses
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.interleaving import print_json
from benchmarks.jax_process import add_override_flags, configure_worker
from benchmarks.workloads import TransformerShape

type Pairs = list[tuple[str, str]]

IWSLT14_SHAPE = TransformerShape(
    head_count=4, feed_forward_size=1_024, vocabulary_size=10_000, dropout=0.3
)
LANGUAGES = ("de", "en")
METRIC = "bleu_tokenized"


class BleuCurve:
    """Prints each evaluation, and ends the process at `target_bleu` or after `timeout_seconds`.

    Attributes:
        directory: A temporary directory, which is deleted at the end.
    """

    def __init__(self, side: str, target_bleu: float, timeout_seconds: float) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="time_to_bleu_"))
        self._side = side
        self._target_bleu = target_bleu
        self._best_bleu = 0.0
        self._start_time = time.monotonic()
        self._lock = threading.RLock()
        timer = threading.Timer(timeout_seconds, self.exit_process)
        timer.daemon = True
        timer.start()

    def print_event(self, **fields: object) -> float:
        """Prints `fields` with the seconds since the start, and returns those."""
        seconds = round(time.monotonic() - self._start_time, 1)
        with self._lock:
            print_json({"side": self._side, "seconds": seconds, **fields})
        return seconds

    def record_evaluation(self, step: int, bleu: float) -> None:
        self._best_bleu = max(self._best_bleu, bleu)
        seconds = self.print_event(step=step, bleu=round(bleu, 2))
        if bleu >= self._target_bleu:
            self.exit_process(seconds_to_target=seconds)

    def exit_process(self, seconds_to_target: float | None = None) -> None:
        """Prints the result, and exits without waiting for a compilation or a checkpoint."""
        with self._lock:
            self.print_event(
                best_bleu=round(self._best_bleu, 2),
                target_bleu=self._target_bleu,
                seconds_to_target=seconds_to_target,
            )
            shutil.rmtree(self.directory, ignore_errors=True)
            os._exit(0)


def read_split(directory: Path, name: str) -> Pairs:
    sources, targets = (
        (directory / f"{name}.{language}").read_text("utf-8").removesuffix("\n").split("\n")
        for language in LANGUAGES
    )
    return list(zip(sources, targets, strict=True))


def train_seq2seq_jax(
    arguments: argparse.Namespace, shape: TransformerShape, dev: Pairs, curve: BleuCurve
) -> None:
    # The tokenized corpus is cached there, and a second run would otherwise start warm.
    os.environ["XDG_CACHE_HOME"] = str(arguments.cache_directory or curve.directory)
    configure_worker(arguments)

    import jax

    import seq2seq_jax
    from seq2seq_jax.cli import process
    from seq2seq_jax.experiment import find_experiment

    process.import_tensorboard_without_torch()
    process.enable_compilation_cache()
    curve.print_event(device=jax.devices()[0].device_kind)

    def record_row(row: Mapping[str, Any], settings: seq2seq_jax.Settings) -> None:
        if row["split"] == "dev":
            curve.record_evaluation(row["step"], row[METRIC])
        elif row["step"] <= 2 * settings.train.log_every:  # These give the startup and step times.
            curve.print_event(step=row["step"], loss=round(row["loss"], 3))

    _, experiment = find_experiment("translate:base")
    settings = {
        **shape.build_settings(),
        "train.batch_tokens": arguments.batch_tokens,
        "train.eval_every": arguments.eval_every,
        "train.precision": arguments.precision,
        "train.metrics": [METRIC],
        "train.patience": 0,
        "decode.beam": 1,
        **dict(arguments.set),
    }
    seq2seq_jax.train(
        dataclasses.replace(experiment, callbacks=[record_row]),
        train=",".join(str(arguments.data / f"train.{language}") for language in LANGUAGES),
        dev=dev,
        settings=settings,
        workdir=curve.directory / "run",
    )


def train_pytorch(
    arguments: argparse.Namespace, shape: TransformerShape, dev: Pairs, curve: BleuCurve
) -> None:
    from benchmarks import torch_translation

    torch_translation.train_model(arguments, shape, read_split(arguments.data, "train"), dev, curve)


def parse_arguments() -> argparse.Namespace:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--data", type=Path, required=True, help="has {train,valid}.{de,en}")
    shared.add_argument("--target_bleu", type=float, default=30)
    shared.add_argument("--timeout", type=float, default=240, help="in seconds")
    shared.add_argument("--dev_size", type=int, default=1_000, help="evenly spaced pairs of valid")
    shared.add_argument("--eval_every", type=int, default=250)
    shared.add_argument("--batch_tokens", type=int, default=16_000)
    shared.add_argument("--precision", choices=["float32", "bfloat16"], default="bfloat16")
    workloads.add_assignment_flag(shared, "--size", "a field of TransformerShape")

    parser = argparse.ArgumentParser(description=__doc__)
    sides = parser.add_subparsers(dest="side", required=True)
    ours = sides.add_parser("seq2seq_jax", parents=[shared])
    ours.set_defaults(train=train_seq2seq_jax)
    add_override_flags(ours)
    ours.add_argument("--cache_directory", type=Path, help="keeps tokens and programs between runs")
    peer = sides.add_parser("PyTorch", parents=[shared])
    peer.set_defaults(train=train_pytorch)
    peer.add_argument("--learning_rate", type=float, default=1.5e-3)
    peer.add_argument("--warmup", type=int, default=1_000)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    shape = workloads.resize_shape(IWSLT14_SHAPE, arguments.size)
    valid = read_split(arguments.data, "valid")
    dev = valid[:: max(len(valid) // arguments.dev_size, 1)][: arguments.dev_size]
    curve = BleuCurve(arguments.side, arguments.target_bleu, arguments.timeout)
    try:
        arguments.train(arguments, shape, dev, curve)
    finally:
        shutil.rmtree(curve.directory, ignore_errors=True)
    curve.exit_process()


if __name__ == "__main__":
    main()
