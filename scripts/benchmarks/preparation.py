"""The time and memory of preparing a large translation corpus, without and with the token cache."""

import argparse
import contextlib
import itertools
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil

# It ends when the first batch exists. Compiling the model, which no corpus affects, is left out.
PROGRAM = """
import sys
from seq2seq_jax.training.api import TrainArguments, create_job
job = create_job(TrainArguments(experiment="translate:base", train=sys.argv[1], workdir="run"))
job.dataset.log_summary()
job.create_untrained_trainers()
"""
WORD_COUNT = 500_000
CHUNK_PAIR_COUNT = 10_000
POLL_SECONDS = 0.2


def write_corpus(path: Path, pair_count: int) -> None:
    """Writes distinct pairs of sentences, with 23 words on average from Zipf's distribution."""
    rng = np.random.RandomState(0)
    source_words = _create_words("bcdfghklmnprstvw", "aeiouy")
    target_words = _create_words("bdfghklmnrstwzß", "aeiouäöü")
    with path.open("w", encoding="utf-8") as file:
        for first_index in range(0, pair_count, CHUNK_PAIR_COUNT):
            chunk_size = min(CHUNK_PAIR_COUNT, pair_count - first_index)
            lengths = rng.lognormal(3, 0.5, chunk_size).clip(6, 90).astype(int)
            ranks = (WORD_COUNT ** rng.random_sample(lengths.sum())).astype(int) - 1
            sources = source_words[ranks].tolist()
            targets = target_words[ranks].tolist()
            for start, stop in itertools.pairwise([0, *lengths.cumsum().tolist()]):
                source = " ".join(sources[start:stop])
                target = " ".join(targets[start:stop])
                file.write(f"The {source}.\tDie {target}.\n")


def _create_words(consonants: str, vowels: str) -> np.ndarray:
    """Returns words in order of decreasing frequency. The rarer ones have more syllables."""
    rng = random.Random(consonants)
    syllables = list(map("".join, itertools.product(consonants, vowels, ("", "n", "r"))))
    syllable_counts = (len(str(rank)) // 3 + rng.choice((1, 1, 2)) for rank in range(WORD_COUNT))
    return np.array(["".join(rng.choices(syllables, k=count)) for count in syllable_counts], object)


def measure_preparation(corpus: Path) -> str:
    """Returns the wall time, CPU time and peak memory of a new process and its workers."""
    environment = os.environ | {"XDG_CACHE_HOME": str(corpus.parent / "cache")}
    start_time = time.monotonic()
    start_times = os.times()
    peak_bytes = 0
    command = [sys.executable, "-c", PROGRAM, corpus.name]
    with psutil.Popen(command, cwd=corpus.parent, env=environment) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                processes = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
            time.sleep(POLL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, "the preparation")
    end_times = os.times()
    cpu_seconds = end_times.children_user - start_times.children_user
    cpu_seconds += end_times.children_system - start_times.children_system
    seconds = time.monotonic() - start_time
    return f"{seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {peak_bytes / 1e9:.2f} GB"


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark prepare", description=__doc__)
    parser.add_argument("--pairs", type=int, default=5_000_000)
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmark"))
    arguments = parser.parse_args(argv)

    directory = arguments.runs.resolve() / "prepare"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    corpus = directory / "pairs.tsv"
    write_corpus(corpus, arguments.pairs)
    print(f"{arguments.pairs:,} pairs, {corpus.stat().st_size / 1e9:.2f} GB", flush=True)
    for name in ("cold", "warm"):
        print(f"{name}: {measure_preparation(corpus)}", flush=True)
