"""How time and memory scale with the dataset size, the sequence length and the input size."""

import random
import shutil
import string
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event
from timing import MAIN_COMMAND, time_command

SMALL_MODEL = {"model.hidden": 32, "model.embedding": 16, "train.max_buckets": 1}
DEEP_TRANSFORMER = {
    "model.encoder": "transformer",
    "model.decoder": "transformer",
    "model.encoder_layers": 3,
    "model.decoder_layers": 3,
}
# The sequence length and the settings of each case.
LONG_SEQUENCE_CASES: dict[str, tuple[int, Mapping[str, object]]] = {
    "additive attention": (2_000, {"model.attention": "additive"}),
    "Transformer of 3 + 3 layers": (2_000, DEEP_TRANSFORMER),
    "batches of 128 at length 100": (100, {"train.batch_size": 128}),
}


def measure_dataset_size(directory: Path) -> str:
    """Reports the step time, from the run's own event log after compilation, and peak memory."""
    rng = random.Random(0)
    reports = []
    for pair_count in (300_000, 3_000_000):
        case_directory = directory / str(pair_count)
        shutil.rmtree(case_directory, ignore_errors=True)
        texts = (_draw_text(rng, min_length=10, max_length=30) for _ in range(pair_count))
        pairs_file = case_directory / "pairs.tsv"
        _write_lines(pairs_file, (f"{text}\t{text[::-1]}" for text in texts))
        set_flags = _build_set_flags(SMALL_MODEL | {"train.steps": 600, "train.eval_every": 100})
        command = [*MAIN_COMMAND, "--train=pairs.tsv", "--workdir=run", *set_flags]
        cost = time_command(["env", f"XDG_CACHE_HOME={case_directory}", *command], case_directory)

        wall_times = _read_wall_times(case_directory / "run/tensorboard")
        step_seconds = (wall_times[600] - wall_times[200]) / 400
        # Each byte of the file is one int32 token id: a tab or a newline stands for EOS.
        id_gigabytes = 4 * pairs_file.stat().st_size / 1e9
        reports.append(
            f"{pair_count:,} pairs, with {id_gigabytes:.2f} GB of ids: "
            f"{1000 * step_seconds:.1f} ms per step, {cost.gigabytes:.2f} GB"
        )
    return "; ".join(reports)


def measure_sequence_length(directory: Path) -> str:
    """Reports the peak memory of training on long sequences, with a vocabulary of 50,000."""
    rng = random.Random(0)
    words = [f"w{index}" for index in range(50_000)]
    reports = []
    for name, (length, overrides) in LONG_SEQUENCE_CASES.items():
        shutil.rmtree(directory / "run", ignore_errors=True)
        rng.shuffle(words)
        texts = [" ".join(words[start : start + length]) for start in range(0, len(words), length)]
        _write_lines(directory / "train.tsv", (f"{text}\t{text}" for text in texts))
        _write_lines(directory / "dev.tsv", [f"{texts[0]}\t{texts[0]}"])
        settings = {"data.max_length": 2_000, "train.steps": 2, "train.metrics": "perplexity"}
        flags = ["--train=train.tsv", "--dev=dev.tsv", "--tokens=source:word,target:word"]
        flags += _build_set_flags({**settings, **overrides})
        cost = time_command([*MAIN_COMMAND, "--workdir=run", *flags], directory)
        reports.append(f"{name}: {cost.gigabytes:.1f} GB")
    return "; ".join(reports)


def measure_input_size(directory: Path) -> str:
    """Reports the peak memory of `predict` on 100,000 and on a million lines."""
    rng = random.Random(0)

    def draw_words(count: int) -> Iterable[str]:
        return (_draw_text(rng, min_length=2, max_length=6) for _ in range(count))

    _write_lines(directory / "pairs.tsv", (f"{word}\t{word}" for word in draw_words(999)))
    set_flags = _build_set_flags(SMALL_MODEL | {"train.steps": 300})
    time_command([*MAIN_COMMAND, "--train=pairs.tsv", "--workdir=run", *set_flags], directory)
    reports = []
    for line_count in (100_000, 1_000_000):
        _write_lines(directory / "lines.txt", draw_words(line_count))
        command = [*MAIN_COMMAND, "predict", "--workdir=run", "--input=lines.txt"]
        cost = time_command(command, directory)
        with (directory / "out.txt").open() as output_file:
            reports.append(f"{sum(1 for _ in output_file):,} lines: {cost.gigabytes:.2f} GB")
    return "; ".join(reports)


def _build_set_flags(settings: Mapping[str, object]) -> list[str]:
    return [f"--set={path}={value}" for path, value in settings.items()]


def _draw_text(rng: random.Random, min_length: int, max_length: int) -> str:
    return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(min_length, max_length)))


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        file.writelines(line + "\n" for line in lines)


def _read_wall_times(event_directory: Path) -> dict[int, float]:
    """Returns the time at which each step was first logged to TensorBoard."""
    content = next(event_directory.iterdir()).read_bytes()
    wall_times: dict[int, float] = {}
    while content:
        # A TFRecord is an 8-byte length, a 4-byte checksum, the data and another checksum.
        length = int.from_bytes(content[:8], "little")
        event = Event.FromString(content[12 : 12 + length])
        wall_times.setdefault(event.step, event.wall_time)
        content = content[16 + length :]
    return wall_times


BENCHMARKS: dict[str, Callable[[Path], str]] = {
    "pairs": measure_dataset_size,
    "long": measure_sequence_length,
    "stream": measure_input_size,
}
