"""The benchmark's driver and its roofline estimate. Nothing here asserts a measured time."""

import importlib
import sys
from pathlib import Path

import pytest

SCRIPTS_DIRECTORY = Path(__file__).parents[1] / "scripts"
HLO_TEXT = """
%body (p: bf16[4096,2048]) -> bf16[4096,2048] {
  %p = bf16[4096,2048]{1,0} parameter(0)
  ROOT %negated = bf16[4096,2048]{1,0} negate(%p)
}

ENTRY %main (a: bf16[4096,2048], b: bf16[2048,8192]) -> bf16[4096,8192] {
  %a = bf16[4096,2048]{1,0} parameter(0)
  %b = bf16[2048,8192]{1,0} parameter(1)
  %loop = bf16[4096,2048]{1,0} while(%a), body=%body, config={"known_trip_count":{"n":"3"}}
  %sum = bf16[4096,2048]{1,0} all-reduce(%loop)
  ROOT %c = (bf16[4096,8192], s8[999]) custom-call(%sum, %b), {"lhs_contracting_dimensions":["1"]}
}
"""


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS_DIRECTORY)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def test_roofline_matches_arithmetic(import_benchmark):
    roofline = import_benchmark("roofline").estimate_roofline(HLO_TEXT)

    loop_bytes = 3 * 2 * (2 * 4096 * 2048)
    matmul_bytes = 2 * (4096 * 2048 + 2048 * 8192 + 4096 * 8192)
    matmul_flops = 2 * 4096 * 2048 * 8192
    assert roofline.memory_traffic_bytes == loop_bytes + matmul_bytes
    assert roofline.matmul_flops == matmul_flops
    assert roofline.seconds == pytest.approx(loop_bytes / 3e12 + matmul_flops / 790e12 + 4 * 2e-6)


def test_failing_workers_do_not_lose_the_times_of_another(import_benchmark):
    interleaving = import_benchmark("interleaving")
    report = """print('{"device": "none"}', flush=True)"""
    reply = """print('{"small": 3.0, "large": 2.0}', flush=True)"""
    programs = {
        "fails at startup": "raise SystemExit(3)",
        "fails in a turn": f"{report}; input(); raise SystemExit(4)",
        "works": f"print('a log line')\n{report}\nfor _ in open(0): {reply}",
    }
    workers = [
        interleaving.Worker(name, [sys.executable, "-c", program])
        for name, program in programs.items()
    ]

    assert set(interleaving.wait_for_reports(workers, timeout_seconds=60)) == set(workers)
    interleaving.time_interleaved(workers, turn_count=2, turn_seconds=0)
    for worker in workers:
        worker.stop()

    assert [worker.error is None for worker in workers] == [False, False, True]
    assert workers[2].times == {"small": [3.0, 3.0], "large": [2.0, 2.0]}
    assert workers[2].best_time == 2.0
