"""Reruns rows of docs/results.md, and writes their metrics, times, samples and plots.

    python scripts/reproduce.py tag classify
    python scripts/reproduce.py all

Each job is a new process with an empty compilation cache. After an interruption, the same command
resumes from the last checkpoint, and skips the jobs that have finished.
"""

import argparse
import json
import re
import shutil
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from markdown_tables import update_row
from result_rows import TrainingJob, format_result, list_jobs
from timing import MAIN_COMMAND, time_command

import seq2seq_jax
from seq2seq_jax import Forecaster, Run
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.runs.metadata import find_split_file

PAGE = Path(__file__).parents[1] / "docs/results.md"
ROW_NAME = re.compile(r"^\| `([\w:]+)` \|", re.MULTILINE)
MAX_CELL_LENGTH = 250


class FinishedJob(NamedTuple):
    run: Run
    seconds: float | None  # None if the job was interrupted.


def run_job(job: TrainingJob, runs_directory: Path) -> FinishedJob:
    """Trains or resumes `job` in a subdirectory of `runs_directory`."""
    directory = runs_directory.resolve() / job.directory_name
    is_first_attempt = not (directory / "run/checkpoints").exists()
    print(f"training {job.directory_name}; its log is {directory / 'log.txt'}", file=sys.stderr)
    shutil.rmtree(directory / "cache", ignore_errors=True)
    cost = time_command([*MAIN_COMMAND, *job.flags, "--workdir=run"], directory)

    seconds_file = directory / "seconds.json"
    if is_first_attempt or not seconds_file.exists():
        seconds_file.write_text(json.dumps(cost.seconds if is_first_attempt else None))
    return FinishedJob(seq2seq_jax.load(directory / "run"), json.loads(seconds_file.read_text()))


def get_middle_example(run: Run) -> tuple[str, str]:
    """Returns the middle test source and its first reference, so that no one picks the sample."""
    test_file = str(find_split_file(run.directory, "test"))
    first_references: dict[str, str] = {}
    for example in run.modality.format.read_pairs(test_file, ReadOptions()):
        first_references.setdefault(example.source, example.target)
    return list(first_references.items())[len(first_references) // 2]


def format_sample(run: Run) -> list[str]:
    """Returns the input, output and reference cells of a row of the samples table."""
    if run.modality.has_source:
        source, reference = get_middle_example(run)
        (output,) = run.predict([source])
    else:
        source = "ROMEO:"
        reference = ""
        (output,) = run.sample(prefix=source, lines=4, temperature=0.8)
    return [escape_cell(text) for text in (source, output, reference)]


def plot_middle_example(run: Run | Forecaster, image_file: Path) -> None:
    if isinstance(run, Run):
        source, _ = get_middle_example(run)
        seq2seq_jax.plot_attention(run, source, image_file)
        return
    (series,) = run.read(str(find_split_file(run.directory, "test")))
    origin = (len(series.times) + run.window_config.history) // 2
    actual_values = series.values[origin : origin + run.window_config.horizon]
    forecast = run.predict([series.slice_rows(0, origin)])
    seq2seq_jax.plot_forecast(forecast, image_file, actual_values)


def escape_cell(text: str) -> str:
    if len(text) > MAX_CELL_LENGTH:
        text = f"{text[:MAX_CELL_LENGTH]}..."
    return re.sub(r"([\\`*_<>\[\]|&~])", r"\\\1", text).replace("\n", "<br>").replace("\t", " ")


def format_minutes(jobs: list[FinishedJob]) -> str:
    minutes = [job.seconds / 60 for job in jobs if job.seconds is not None]
    if not minutes:
        return "resumed"
    if len(minutes) == 1:
        return f"{minutes[0]:.1f}"
    return f"{statistics.median(minutes):.1f} each, at most {max(minutes):.1f}"


def reproduce_row(row_name: str, runs_directory: Path) -> None:
    jobs = [run_job(job, runs_directory) for job in list_jobs(row_name, runs_directory)]
    runs = [job.run for job in jobs]
    cells = [format_result(row_name, runs), format_minutes(jobs)]

    page = PAGE.read_text("utf-8")
    text_above_row, _, _ = page.partition(f"| `{row_name}` |")
    section = re.findall("(?m)^## (.*)", text_above_row)[-1]
    page = update_row(page, section, row_name, cells)
    _, _, samples_section = page.partition("## Samples\n")
    if f"| `{row_name}` |" in samples_section:
        page = update_row(page, "Samples", row_name, format_sample(runs[0]))
    image_path = f"images/{row_name.replace(':', '_')}.png"
    if f"({image_path})" in page:
        plot_middle_example(runs[0], PAGE.parent / image_path)
    PAGE.write_text(page, "utf-8")
    print(row_name, *cells, sep=" | ", flush=True)


def main() -> None:
    row_names = list(dict.fromkeys(ROW_NAME.findall(PAGE.read_text("utf-8"))))
    parser = argparse.ArgumentParser(description="Reruns rows of docs/results.md.")
    parser.add_argument("rows", nargs="+", choices=[*row_names, "all"])
    parser.add_argument("--runs", type=Path, default=Path("runs/reproduce"))
    arguments = parser.parse_args()
    for row_name in row_names if "all" in arguments.rows else arguments.rows:
        reproduce_row(row_name, arguments.runs)


if __name__ == "__main__":
    main()
