"""The progress log."""

import contextlib
import re
import types

import pytest

from seq2seq_jax.training import metric_writers
from seq2seq_jax.training.metric_writers import ProgressBar, ThroughputMeter


def test_time_remaining_uses_mean_speed_since_first_line(monkeypatch, capsys):
    # Slow compilation, then a second per step. The last five steps include a 20-second evaluation.
    timeline = [(100, 500), (395, 795), (400, 820)]
    throughput = ThroughputMeter("tokens", peak_flops=None)
    with contextlib.closing(ProgressBar(0, 1_000, throughput)) as progress_bar:
        for step, seconds in timeline:
            with monkeypatch.context() as patch:
                patch.setattr("time.monotonic", lambda seconds=seconds: seconds)
                progress_bar.log_line(step, "message")
    assert re.findall(r"(\S+) left", capsys.readouterr().err) == ["10:05", "10:40"]


@pytest.mark.parametrize(
    ("peak_flops", "expected_text"), [(None, "1.50k tokens/s"), (1e3, "1.50k tokens/s  MFU 25.0%")]
)
def test_throughput_excludes_paused_time(monkeypatch, peak_flops, expected_text):
    clock = types.SimpleNamespace(seconds=0)
    clock.perf_counter = lambda: clock.seconds
    monkeypatch.setattr(metric_writers, "time", clock)
    meter = ThroughputMeter("tokens", peak_flops)
    assert meter.format_rates() == ""
    for seconds, target_count in ((1, 1_000), (3, 5_000)):
        with meter.pause():
            clock.seconds += 100
        clock.seconds += seconds
        meter.record_call(target_count, flops=500)
    assert meter.format_rates() == expected_text
