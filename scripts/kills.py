"""Kills training at random times, and checks that each resumed run equals an uninterrupted one.

    python scripts/kills.py --kills=50

It prints the table of docs/reliability.md, and fails if any run differs by one bit.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import orbax.checkpoint as ocp
from tabulate import tabulate
from timing import MAIN_COMMAND

STEP_COUNT = 400
SAVE_COUNT = 5
SETTINGS = {
    "model.hidden": 16,
    "model.embedding": 8,
    "model.dropout": 0.1,
    "train.steps": STEP_COUNT,
    "train.patience": 0,
    "train.eval_every": STEP_COUNT // SAVE_COUNT,
    "train.log_every": 30,
    "train.learning_rate": 0.02,
}
JOB_FLAGS = (
    ("--set=forcing.schedule=linear", "--set=forcing.feed=sample"),
    ("--seeds=2",),
    ("--experiment=lm", "--set=data.window=8", "--set=train.batch_size=8"),
)
SIGNALS = (signal.SIGKILL, signal.SIGTERM)
BEFORE_SAVES = "before the first save"
DURING_SAVE = "during a save"
BETWEEN_SAVES = "between saves"
AFTER_SAVES = "after the last save"
TARGET_PHASES = (BEFORE_SAVES, DURING_SAVE, BETWEEN_SAVES)


class ReferenceRun(NamedTuple):
    """An uninterrupted run's final state, and its seconds until the first save and the exit."""

    final_state: dict[str, object]
    first_save_seconds: float
    total_seconds: float


class KillResult(NamedTuple):
    signal_name: str
    phase: str
    is_identical: bool


class TrainingProcess:
    """A `train` command that runs in `directory`, and starts when the object is created."""

    def __init__(self, flags: Sequence[str], directory: Path) -> None:
        directory.mkdir(exist_ok=True)
        self.workdir = directory / "run"
        self.log_file = directory / "log.txt"
        self.start_time = time.monotonic()
        command = [*MAIN_COMMAND, "--train=../pairs.tsv", "--workdir=run", *flags]
        command += [f"--set={path}={value}" for path, value in SETTINGS.items()]
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)

    def wait_until(self, condition: Callable[[], bool]) -> float:
        """Waits for `condition` or the exit, and returns the seconds since the start."""
        while self.process.poll() is None and not condition():
            time.sleep(0.002)
        return time.monotonic() - self.start_time

    def list_checkpoint_names(self) -> list[str]:
        paths = *self.workdir.glob("checkpoints/*"), *self.workdir.glob("seed_*/checkpoints/*")
        return [path.name for path in paths]

    def get_saved_step(self) -> int:
        steps = [int(name) for name in self.list_checkpoint_names() if name.isdecimal()]
        return max(steps, default=0)

    def is_saving(self) -> bool:
        return any(not name.isdecimal() for name in self.list_checkpoint_names())

    def get_phase(self) -> str:
        if self.is_saving():
            return DURING_SAVE
        if self.get_saved_step() == 0:
            return BEFORE_SAVES
        return AFTER_SAVES if self.get_saved_step() == STEP_COUNT else BETWEEN_SAVES

    def kill(self, signal_number: int) -> str | None:
        """Sends the signal, and returns the phase that it hit, or None if the run had finished."""
        self.process.send_signal(signal.SIGSTOP)  # So that the phase cannot change meanwhile.
        phase = self.get_phase()
        self.process.send_signal(signal_number)
        self.process.send_signal(signal.SIGCONT)
        status = self.process.wait(timeout=120)
        if status not in (0, -signal_number, 128 + signal_number):
            sys.exit(f"training exited with status {status}:\n{self.log_file.read_text()}")
        return phase if status else None

    def read_final_state(self) -> dict[str, object]:
        """Waits for the exit, and returns the logs, results, outputs and last checkpoint."""
        if self.process.wait():
            sys.exit(f"training failed:\n{self.log_file.read_text()}")
        files = *self.workdir.rglob("*.jsonl"), *self.workdir.rglob("results.json")
        contents: dict[Path, object] = {file: file.read_bytes() for file in files}
        for checkpoint in self.workdir.glob(f"**/checkpoints/{STEP_COUNT}"):
            contents[checkpoint] = (checkpoint / "progress/metadata").read_bytes()
            for item in (checkpoint / "weights", checkpoint / "training"):
                arrays = jax.tree.leaves(ocp.StandardCheckpointer().restore(item))
                contents[item] = [array.tobytes() for array in arrays]
        return {str(path.relative_to(self.workdir)): value for path, value in contents.items()}


def run_reference(flags: Sequence[str], directory: Path) -> ReferenceRun:
    # The first run only fills the compilation cache, so that the second has typical times.
    TrainingProcess(flags, directory.with_suffix(".cold")).process.wait()
    training = TrainingProcess(flags, directory)
    first_save_seconds = training.wait_until(training.is_saving)
    total_seconds = training.wait_until(lambda: False)
    return ReferenceRun(training.read_final_state(), first_save_seconds, total_seconds)


def get_job_index(trial_index: int) -> int:
    """Each job meets both signals in every target phase before the next job starts."""
    return trial_index // (len(SIGNALS) * len(TARGET_PHASES)) % len(JOB_FLAGS)


def wait_for_phase(
    training: TrainingProcess, phase: str, reference: ReferenceRun, rng: random.Random
) -> None:
    step = rng.randrange(SAVE_COUNT) * STEP_COUNT // SAVE_COUNT
    if phase == BEFORE_SAVES:
        # The square root favors later times, since the first seconds only import modules.
        deadline = training.start_time + reference.first_save_seconds * rng.random() ** 0.5
        training.wait_until(lambda: time.monotonic() > deadline or training.is_saving())
    elif phase == DURING_SAVE:
        training.wait_until(lambda: training.get_saved_step() >= step and training.is_saving())
        time.sleep(rng.uniform(0, 0.05))
    else:
        training.wait_until(lambda: training.get_saved_step() > step)
        save_interval = (reference.total_seconds - reference.first_save_seconds) / SAVE_COUNT
        time.sleep(rng.uniform(0, save_interval))


def run_trial(trial_index: int, reference: ReferenceRun, root: Path) -> KillResult:
    """Kills and resumes one run, and compares its final state with that of `reference`."""
    rng = random.Random(trial_index)
    flags = JOB_FLAGS[get_job_index(trial_index)]
    stop_signal = SIGNALS[trial_index % len(SIGNALS)]
    while True:
        directory = Path(tempfile.mkdtemp(dir=root))
        training = TrainingProcess(flags, directory)
        wait_for_phase(training, TARGET_PHASES[trial_index % len(TARGET_PHASES)], reference, rng)
        phase = training.kill(stop_signal)
        if phase is not None:
            final_state = TrainingProcess(flags, directory).read_final_state()
            return KillResult(stop_signal.name, phase, final_state == reference.final_state)


def main() -> None:
    parser = argparse.ArgumentParser(description="Kills training, and checks the resumed runs.")
    parser.add_argument("--kills", type=int, default=50)
    trial_indices = range(parser.parse_args().kills)
    os.environ["JAX_PLATFORMS"] = "cpu"  # Only a CPU is deterministic by default.

    with tempfile.TemporaryDirectory() as temporary_directory, ThreadPoolExecutor(2) as pool:
        root = Path(temporary_directory).resolve()
        rng = random.Random(0)
        words = ["".join(rng.choices("abcde", k=rng.randint(1, 6))) for _ in range(600)]
        (root / "pairs.tsv").write_text("".join(f"{word}\t{word[::-1]}\n" for word in words))
        references = {
            job_index: run_reference(JOB_FLAGS[job_index], root / f"reference_{job_index}")
            for job_index in set(map(get_job_index, trial_indices))
        }
        futures = [
            pool.submit(run_trial, index, references[get_job_index(index)], root)
            for index in trial_indices
        ]
        results = [future.result() for future in futures]

    counts = Counter((result.phase, result.signal_name) for result in results)
    signal_names = [stop_signal.name for stop_signal in SIGNALS]
    rows = [
        [phase, *(counts[phase, name] for name in signal_names)]
        for phase in (*TARGET_PHASES, AFTER_SAVES)
    ]
    print(tabulate(rows, headers=["Killed", *signal_names], tablefmt="github"))
    identical_count = sum(result.is_identical for result in results)
    print(f"\n{identical_count} of {len(results)} resumed runs are bit for bit identical")
    sys.exit(0 if identical_count == len(results) else 1)


if __name__ == "__main__":
    main()
