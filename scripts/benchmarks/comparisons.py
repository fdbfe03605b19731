"""Runs one round of each job in this library and in its peers."""

import json
import random
import shutil
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from timing import MAIN_COMMAND, Cost, time_command

from benchmarks import peers
from benchmarks.interleaving import (
    Worker,
    compute_loss_difference,
    time_interleaved,
    wait_for_reports,
)
from seq2seq_jax.data.downloads import fetch

SPLITS = ("train", "dev", "test")
STARTUP_TIMEOUT_SECONDS = 1_800
TURN_COUNT = 5
TURN_SECONDS = 1.0


class RoundContext(NamedTuple):
    directory: Path
    peer_python: Path
    seed: int


class Measurement(NamedTuple):
    cost: Cost
    exact_match: float | None = None


class Round(NamedTuple):
    """One comparison with one peer.

    Attributes:
        ours: This library's measurement.
        peer: The peer's measurement.
        flops: The floating-point operations in one train step, if a step was timed.
        agreement: The percentage of outputs that are identical, if outputs were compared.
    """

    ours: Measurement
    peer: Measurement
    flops: float | None = None
    agreement: float | None = None


type RoundsByPeer = dict[str, Round]


def compare_train_step(shape: str, precision: str, context: RoundContext) -> RoundsByPeer:
    """Times one train step, after checking that both sides compute the same first losses."""
    arguments = [shape, f"--precision={precision}"]
    eager_command = peers.build_worker_command(context.peer_python, "torch_train_step", arguments)
    if shape == "t5":
        peer_commands = {"Transformers": eager_command}
    else:
        compiled_command = [*eager_command, "--compile=reduce-overhead"]  # CUDA graphs, on a GPU.
        peer_commands = {"PyTorch": eager_command, "torch.compile": compiled_command}
    our_command = peers.build_worker_command(sys.executable, "jax_train_step", arguments)
    commands = {"seq2seq_jax": our_command, **peer_commands}
    workers = [Worker(name, command) for name, command in commands.items()]
    list(wait_for_reports(workers, STARTUP_TIMEOUT_SECONDS))
    time_interleaved(workers, TURN_COUNT, TURN_SECONDS)
    for worker in workers:
        worker.stop()
        if worker.error:
            sys.exit(f"the worker for {worker.name} {worker.error}")

    def get_measurement(worker: Worker) -> Measurement:
        return Measurement(Cost(worker.best_time, worker.gigabytes))

    ours, *peer_workers = workers
    tolerance = 1e-4 if precision == "float32" and shape != "t5" else 5e-3
    rounds = {}
    for peer in peer_workers:
        if not compute_loss_difference(ours, peer) <= tolerance:
            sys.exit(f"the losses differ from {peer.name}'s: {ours.report} and {peer.report}")
        flops = ours.report["flops"]
        rounds[peer.name] = Round(get_measurement(ours), get_measurement(peer), flops=flops)
    return rounds


def compare_reverse(context: RoundContext) -> RoundsByPeer:
    """Trains on JoeyNMT's reverse task: sequences of the numbers from 0 to 49."""
    rng = random.Random(0)
    split_shapes = {"train": (50_000, 25), "dev": (1_000, 30), "test": (1_000, 30)}
    for split, (example_count, max_length) in split_shapes.items():
        sequences = [
            [str(number) for number in rng.choices(range(50), k=rng.randint(1, max_length))]
            for _ in range(example_count)
        ]
        source_lines = [" ".join(sequence) + "\n" for sequence in sequences]
        target_lines = [" ".join(reversed(sequence)) + "\n" for sequence in sequences]
        (context.directory / f"{split}.src").write_text("".join(source_lines))
        (context.directory / f"{split}.trg").write_text("".join(target_lines))
    flags = [f"--{split}=../{split}.src,../{split}.trg" for split in SPLITS]
    flags += ["--experiment=reverse", "--tokens=source:word,target:word"]
    flags += ["--set=data.padding="]  # In these files, 0 is an ordinary token.
    ours = _train_ours(flags, context)

    config = peers.build_joeynmt_reverse_config(seed=42 + context.seed)
    peer_directory = _create_peer_directory(context.directory, config)
    command = [context.peer_python, "-m", "joeynmt", "train", "config.yaml"]
    cost = time_command(command, peer_directory)
    outputs = _read_lines(next(peer_directory.glob("run/*.hyps.test")))
    exact_match = _compute_agreement(outputs, _read_lines(context.directory / "test.trg"))
    return {"JoeyNMT": Round(ours, Measurement(cost, exact_match))}


def compare_french_g2p(context: RoundContext) -> RoundsByPeer:
    split_files = {
        split: fetch(f"sigmorphon2020_g2p/fre_{split}.tsv").resolve() for split in SPLITS
    }
    ours = _train_ours(["--experiment=g2p:fre"], context)
    config = peers.build_yoyodyne_g2p_config(split_files, seed=1 + context.seed)
    return {"yoyodyne": Round(ours, _train_yoyodyne(config, context))}


def compare_german_inflection(context: RoundContext) -> RoundsByPeer:
    suffixes = {"train": "train-medium", "dev": "dev", "test": "uncovered-test"}
    split_files = {
        split: fetch(f"conll2017_inflection/german-{suffix}").resolve()
        for split, suffix in suffixes.items()
    }
    ours = _train_ours(["--experiment=inflection:german_medium"], context)

    # The transducer's expert policy needs learned edit costs, which count toward its time.
    maxwell = context.peer_python.with_name("maxwell-train")
    command = [maxwell, f"--train={split_files['train']}", "--output=sed.pkl", "--epochs=2"]
    edit_cost_seconds = time_command(command, context.directory).seconds
    rounds = {}
    for name, is_transducer in (("transducer", True), ("hard attention", False)):
        config = peers.build_yoyodyne_inflection_config(
            is_transducer, split_files, seed=1 + context.seed
        )
        cost, exact_match = _train_yoyodyne(config, context)
        if is_transducer:
            cost = cost._replace(seconds=cost.seconds + edit_cost_seconds)
        rounds[f"yoyodyne's {name}"] = Round(ours, Measurement(cost, exact_match))
    return rounds


def compare_first_prediction(export_format: str | None, context: RoundContext) -> RoundsByPeer:
    """Times one word in a new process, with `predict` or with an export, on the French models."""
    french_directory = context.directory.parent / "french"
    if not (french_directory / "peer/predicted.txt").exists():
        french_directory.mkdir(exist_ok=True)
        compare_french_g2p(context._replace(directory=french_directory))

    our_directory = french_directory / "ours"
    command = [*MAIN_COMMAND, "predict", "--workdir=run"]
    if export_format:
        export_command = [*MAIN_COMMAND, "export", "--workdir=run", f"--format={export_format}"]
        time_command(export_command, our_directory)
        command = [sys.executable, "run/export/predict.py"]
    time_command(command, our_directory, stdin="bonjour\n")  # Fills the caches.
    our_cost = time_command(command, our_directory, stdin="bonjour\n")

    input_file = french_directory / "word.tsv"
    input_file.write_text("bonjour\tb\n")  # yoyodyne requires a target column.
    peer_cost = _predict_with_yoyodyne(
        context.peer_python, french_directory / "peer", flags=[f"--data.predict={input_file}"]
    )
    return {"yoyodyne": Round(Measurement(our_cost), Measurement(peer_cost))}


def compare_t5_decoding(beam_size: int, context: RoundContext) -> RoundsByPeer:
    input_file = fetch("multi30k/raw/test_2016_flickr.en.gz").resolve()

    def decode(python: Path, engine: str) -> tuple[Measurement, list[str]]:
        command = peers.build_worker_command(python, "t5_search", [engine, input_file, beam_size])
        cost = time_command(command, context.directory)
        report = json.loads(_read_lines(context.directory / "out.txt")[-1])
        return Measurement(cost._replace(seconds=report["seconds"])), report["outputs"]

    ours, our_outputs = decode(Path(sys.executable), "seq2seq_jax")
    rounds = {}
    for name in ("CTranslate2", "Transformers"):
        peer, peer_outputs = decode(context.peer_python, name)
        rounds[name] = Round(ours, peer, agreement=_compute_agreement(our_outputs, peer_outputs))
    return rounds


def _train_ours(flags: Sequence[str], context: RoundContext) -> Measurement:
    directory = context.directory / "ours"
    shutil.rmtree(directory, ignore_errors=True)
    command = [*MAIN_COMMAND, *flags, f"--seed={context.seed}", "--workdir=run"]
    cost = time_command(command, directory)
    return Measurement(cost, json.loads((directory / "out.txt").read_text())["exact_match"])


def _train_yoyodyne(config: peers.Config, context: RoundContext) -> Measurement:
    """Times only the training, although our time includes decoding the test split."""
    directory = _create_peer_directory(context.directory, config)
    command = [context.peer_python.with_name("yoyodyne"), "fit", "-c", "config.yaml"]
    cost = time_command(command, directory)
    _predict_with_yoyodyne(context.peer_python, directory)
    targets = [line.split("\t")[1] for line in _read_lines(Path(config["data"]["predict"]))]
    return Measurement(cost, _compute_agreement(_read_lines(directory / "predicted.txt"), targets))


def _predict_with_yoyodyne(python: Path, directory: Path, flags: Sequence[str] = ()) -> Cost:
    command = [python.with_name("yoyodyne"), "predict", "-c", "config.yaml"]
    command += ["--ckpt_path=run/best.ckpt", "--prediction.path=predicted.txt", *flags]
    return time_command(command, directory)


def _create_peer_directory(parent: Path, config: peers.Config) -> Path:
    directory = parent / "peer"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    (directory / "config.yaml").write_text(json.dumps(config))
    return directory


def _read_lines(path: Path) -> list[str]:
    return path.read_text("utf-8").splitlines()


def _compute_agreement(outputs: Sequence[str], references: Sequence[str]) -> float:
    pairs = zip(outputs, references, strict=True)
    return 100 * statistics.mean(output == reference for output, reference in pairs)
