"""Times each way to use a trained model, on one example and on many.

The models are those that the peer comparisons train. No setting was tuned on these examples.
"""

import dataclasses
import functools
import gzip
import runpy
import sys
import timeit
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from timing import MAIN_COMMAND, format_duration, time_command

import seq2seq_jax
from seq2seq_jax.data.downloads import fetch

type Pairs = Sequence[tuple[str, str]]


class TrainedModel(NamedTuple):
    """The comparison that trains a model, its workdir there, and examples that it has not seen."""

    comparison_name: str
    workdir: str
    load_pairs: Callable[[], Pairs]


def _load_dutch_pronunciations() -> Pairs:
    return seq2seq_jax.read_pairs(fetch("sigmorphon2020_g2p/dut_train.tsv"))


def _load_unseen_inflections() -> Pairs:
    pairs = seq2seq_jax.read_pairs(fetch("conll2017_inflection/german-train-high"), features=True)
    return pairs[1_000:]  # The model was trained on the first 1,000.


def _load_translation_prompts() -> Pairs:
    lines = gzip.decompress(fetch("multi30k/raw/val.en.gz").read_bytes()).decode().splitlines()
    return [(f"translate English to French: {line}", "") for line in lines]


G2P_MODEL = TrainedModel("french", "ours/run", _load_dutch_pronunciations)
EDIT_MODEL = TrainedModel("inflection", "ours/run", _load_unseen_inflections)
T5_MODEL = TrainedModel("t5_greedy", "run", _load_translation_prompts)


@dataclasses.dataclass(frozen=True)
class InferenceCase:
    """A subcommand with its options. A `Path` among the options names a public data file."""

    subcommand: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    large_input_size: int = 3_600
    model: TrainedModel = G2P_MODEL


CASES = {
    "predict": InferenceCase("predict"),
    "beam_5": InferenceCase("predict", {"beam": 5}),
    "exact": InferenceCase("predict", {"search": "exact"}),
    "mbr": InferenceCase("predict", {"search": "mbr", "samples": 1_000}, large_input_size=10),
    "sample": InferenceCase("sample", {"top_p": 0.9}),
    "score": InferenceCase("score"),
    "evaluate": InferenceCase("evaluate"),
    "lexicon": InferenceCase(
        "predict", {"lexicon": Path("sigmorphon2020_g2p/fre_train.tsv"), "each_word": True}
    ),
    "report": InferenceCase("report"),
    "edits": InferenceCase("predict", model=EDIT_MODEL),
    "pretrained": InferenceCase(
        "predict", {"beam": 1, "max_length": 64}, large_input_size=200, model=T5_MODEL
    ),
    "jax": InferenceCase("export", {"format": "jax"}),
    "onnx": InferenceCase("export", {"format": "onnx"}),
    "onnx_int8": InferenceCase("export", {"format": "onnx", "quantize": True}),
}


def measure_case(case: InferenceCase, directory: Path) -> list[str]:
    """Returns two table cells: the warm times on the command line, and those in Python."""
    workdir = _find_workdir(case.model, directory)
    options: dict[str, Any] = {
        name: fetch(str(value)).resolve() if isinstance(value, Path) else value
        for name, value in case.options.items()
    }
    run = seq2seq_jax.load(workdir)
    command = [*MAIN_COMMAND, case.subcommand, f"--workdir={workdir}"]
    command += [f"--{name}={value}" for name, value in options.items()]
    if case.subcommand in ("evaluate", "report"):
        command.append("--test=in.txt")

    python_calls: dict[str, Callable[[list[str], Pairs], object]] = {
        "predict": lambda sources, _: run.predict(sources, **options),
        "sample": lambda sources, _: run.sample(sources, **options),
        "score": lambda _, pairs: run.score(pairs),
        "evaluate": lambda _, pairs: run.evaluate(pairs),
        "report": lambda *_: seq2seq_jax.write_report(workdir, test=directory / "in.txt"),
    }
    if case.subcommand == "export":
        export_directory = seq2seq_jax.export_run(run, directory / "export", **options)
        command = [sys.executable, str(export_directory / "predict.py")]
        predict = _load_exported_predictor(export_directory)
        python_calls["export"] = lambda sources, _: predict(sources)

    all_pairs = case.model.load_pairs()
    reads_targets = case.subcommand in ("score", "evaluate", "report")
    command_times = []
    python_times = []
    for pairs in (all_pairs[:1], all_pairs[: case.large_input_size]):
        sources = [source for source, _ in pairs]
        lines = ["\t".join(pair) for pair in pairs] if reads_targets else sources
        stdin = "".join(f"{line}\n" for line in lines)
        _, seconds = _time_twice(functools.partial(time_command, command, directory, stdin))
        command_times.append(format_duration(seconds))
        _, seconds = _time_twice(functools.partial(python_calls[case.subcommand], sources, pairs))
        python_times.append(format_duration(seconds))
    return ["; ".join(command_times), "; ".join(python_times)]


def measure_onnx_stalls(directory: Path) -> str:
    """Reports the worst ratio of an ONNX export's time for a new shape to that for a repeat."""
    run = seq2seq_jax.load(_find_workdir(G2P_MODEL, directory))
    export_directory = seq2seq_jax.export_run(run, directory / "export", format="onnx")
    predict = _load_exported_predictor(export_directory)
    words = [source for source, _ in G2P_MODEL.load_pairs()]
    ratios = []
    for batch_size in (1, 2, 7, 50, 300):
        for repeat_count in (1, 2, 5, 12):
            sources = [word * repeat_count for word in words[:batch_size]]
            first_seconds, second_seconds = _time_twice(functools.partial(predict, sources))
            ratios.append(first_seconds / second_seconds)
    return f"{max(ratios):.1f} times, in {len(ratios)} shapes"


def _find_workdir(model: TrainedModel, directory: Path) -> Path:
    workdir = directory.parent / model.comparison_name / model.workdir
    if not workdir.exists():
        sys.exit(f"run the row {model.comparison_name} first")
    return workdir


def _load_exported_predictor(export_directory: Path) -> Callable[[list[str]], list[str]]:
    model_class = runpy.run_path(str(export_directory / "predict.py"))["Model"]
    return model_class(export_directory).predict


def _time_twice(function: Callable[[], object]) -> list[float]:
    """Returns the seconds of a first call and of a second, with garbage collection on."""
    return timeit.repeat(function, setup="import gc; gc.enable()", repeat=2, number=1)
