"""Runs the benchmarks, and writes their rows into docs/performance.md."""

import argparse
import functools
import platform
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from markdown_tables import update_row
from timing import format_duration, time_command

from benchmarks import comparisons, inference, peers, scaling
from benchmarks.comparisons import Measurement, Round, RoundContext, RoundsByPeer
from seq2seq_jax.cli.process import clamp_hub_timeout

PAGE = Path(__file__).parents[2] / "docs/performance.md"
COMPARISONS: dict[str, Callable[[RoundContext], RoundsByPeer]] = {
    "reverse": comparisons.compare_reverse,
    "french": comparisons.compare_french_g2p,
    "inflection": comparisons.compare_german_inflection,
    "t5_greedy": functools.partial(comparisons.compare_t5_decoding, 1),
    "t5_beam": functools.partial(comparisons.compare_t5_decoding, 4),
    "first_answer": functools.partial(comparisons.compare_first_prediction, None),
    "first_onnx": functools.partial(comparisons.compare_first_prediction, "onnx"),
    **{
        shape: functools.partial(comparisons.compare_train_step, shape, "float32")
        for shape in ("tiny", "g2p", "nmt", "t5")
    },
}
# Few CPUs have bfloat16 instructions, so these run only on request.
BFLOAT16_COMPARISONS = {
    f"{shape}_bfloat16": functools.partial(comparisons.compare_train_step, shape, "bfloat16")
    for shape in ("g2p", "nmt")
}
DEFAULT_ROWS = (*COMPARISONS, *inference.CASES, "stalls")
OPTIONAL_ROWS = (*BFLOAT16_COMPARISONS, *scaling.BENCHMARKS)

MATMUL_PROGRAM = """
import jax, timeit
size = 2048 if jax.default_backend() == "cpu" else 16384
x = jax.random.normal(jax.random.key(0), (size, size), "{dtype}")
matmul = jax.jit(lambda x: jax.numpy.dot(x, x, preferred_element_type="float32"))
print(2 * size**3 / min(timeit.repeat(lambda: matmul(x).block_until_ready(), number=1, repeat=15)))
"""


@functools.cache
def measure_peak_flops(dtype: str, directory: Path) -> float:
    """Returns the floating-point operations per second of one large matmul."""
    time_command([sys.executable, "-c", MATMUL_PROGRAM.format(dtype=dtype)], directory)
    flops_per_second = float((directory / "out.txt").read_text())
    print(f"a large {dtype} matmul runs at {flops_per_second / 1e9:.0f} GFLOP/s")
    return flops_per_second


def format_measurements(measurements: Sequence[Measurement]) -> str:
    """Formats one side's median time and memory over the rounds, and its range of accuracy."""
    seconds = statistics.median(measurement.cost.seconds for measurement in measurements)
    gigabytes = statistics.median(measurement.cost.gigabytes for measurement in measurements)
    text = f"{format_duration(seconds)}, {gigabytes:.1f} GB"
    accuracies = [accuracy for _, accuracy in measurements if accuracy is not None]
    if accuracies:
        extremes = sorted({min(accuracies), max(accuracies)})
        text += f", {' to '.join(f'{accuracy:.4g}' for accuracy in extremes)}% exact"
    return text


def format_comparison(row_name: str, rounds: Sequence[Round], runs_directory: Path) -> list[str]:
    """Returns three table cells: the speedup, our measurements, and the peer's."""
    speedups = [result.peer.cost.seconds / result.ours.cost.seconds for result in rounds]
    spread = f"{min(speedups):.2f} to {max(speedups):.2f}" if len(rounds) > 1 else "one round"
    our_cell = format_measurements([result.ours for result in rounds])
    peer_cell = format_measurements([result.peer for result in rounds])
    if rounds[0].flops:
        dtype = "bfloat16" if row_name in BFLOAT16_COMPARISONS else "float32"
        step_seconds = statistics.median(result.ours.cost.seconds for result in rounds)
        utilization = rounds[0].flops / step_seconds / measure_peak_flops(dtype, runs_directory)
        our_cell += f"; {utilization:.0%} of peak"
    if rounds[0].agreement is not None:
        peer_cell += f"; {rounds[0].agreement:.1f}% identical outputs"
    return [f"**{statistics.median(speedups):.2f}** ({spread})", our_cell, peer_cell]


def run_benchmark(row_name: str, runs_directory: Path, round_count: int) -> dict[str, list[str]]:
    """Returns the last cells of each table row, by the peer's name, or by "" without a peer."""
    directory = runs_directory / row_name
    directory.mkdir(parents=True, exist_ok=True)
    if row_name in inference.CASES:
        return {"": inference.measure_case(inference.CASES[row_name], directory)}
    if row_name == "stalls":
        return {"": [inference.measure_onnx_stalls(directory)]}
    if row_name in scaling.BENCHMARKS:
        return {"": [scaling.BENCHMARKS[row_name](directory)]}

    run_round = (COMPARISONS | BFLOAT16_COMPARISONS)[row_name]
    peer_python = peers.install_peers(runs_directory / "peers")
    results = [run_round(RoundContext(directory, peer_python, seed)) for seed in range(round_count)]
    return {
        peer: format_comparison(row_name, [rounds[peer] for rounds in results], runs_directory)
        for peer in results[0]
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Times this library and its peers side by side.",
        epilog="For the rows that need a GPU, see: scripts/benchmark accelerator --help. For "
        "preparing a large corpus, see: scripts/benchmark prepare --help",
    )
    rows_help = f"by default {' '.join(DEFAULT_ROWS)}; also {' '.join(OPTIONAL_ROWS)}"
    parser.add_argument("rows", nargs="*", help=rows_help)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--write", action="store_true", help=f"updates the rows of {PAGE.name}")
    arguments = parser.parse_args()
    unknown_rows = set(arguments.rows) - {*DEFAULT_ROWS, *OPTIONAL_ROWS}
    if unknown_rows:
        parser.error(f"no row {min(unknown_rows)}")

    clamp_hub_timeout()
    print(platform.platform())
    for row_name in arguments.rows or DEFAULT_ROWS:
        cells_by_peer = run_benchmark(row_name, arguments.runs.resolve(), arguments.rounds)
        for peer, cells in cells_by_peer.items():
            print(*filter(None, [row_name, peer]), *cells, sep=" | ", flush=True)
            if arguments.write and row_name in DEFAULT_ROWS:
                section = "Comparison with other toolkits" if peer else "Inference latency"
                page = update_row(PAGE.read_text("utf-8"), section, row_name, cells, peer)
                PAGE.write_text(page, "utf-8")
