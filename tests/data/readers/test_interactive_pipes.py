"""A client can write a line to a subcommand, wait for its output, and then write the next."""

import os
import queue
import subprocess
import sys
import threading
import time

import pytest

import seq2seq_jax
from seq2seq_jax.main import run_command
from seq2seq_jax.tasks.text.batch_decoder import BatchDecoder
from tests.support import WORDS, requires_onnx

TIMEOUT_SECONDS = 60


class FlushedLines(queue.SimpleQueue):
    """A replacement for standard output that queues each line when it is flushed."""

    buffered_text = ""

    def write(self, text):
        self.buffered_text += text

    def flush(self):
        *lines, self.buffered_text = self.buffered_text.split("\n")
        for line in lines:
            self.put(line)


@pytest.fixture
def run_interactively(trained_run, monkeypatch):
    """Returns a function that runs a subcommand on a pipe, and returns its output lines.

    Each of its `requests` is a text to write, and the number of lines to wait for before the next.
    """

    def run(subcommand, requests, expected_status=0):
        read_descriptor, write_descriptor = os.pipe()
        stdout = FlushedLines()
        output_lines = []

        def write_requests():
            with open(write_descriptor, "wb", buffering=0) as pipe:
                for text, line_count in requests:
                    pipe.write(text.encode())
                    if not line_count:
                        time.sleep(0.5)  # Lets the subcommand read this text on its own.
                    for _ in range(line_count):
                        output_lines.append(stdout.get(timeout=TIMEOUT_SECONDS))

        writer = threading.Thread(target=write_requests)
        with open(read_descriptor) as stdin, monkeypatch.context() as patch:
            patch.setattr("sys.stdin", stdin)
            patch.setattr("sys.stdout", stdout)
            writer.start()
            status = run_command([subcommand, f"--workdir={trained_run.directory}"])
            assert status == expected_status
            writer.join()
        assert stdout.empty()
        return output_lines

    return run


@pytest.mark.parametrize(
    ("requests", "sources"),
    [
        ([("abc\n", 1), ("\n", 1), ("a\tb\n", 1), ("ca", 0), ("b\nb\n", 2)], "abc||a b|cab|b"),
        ([("target\tsource\nx\tabc\n", 1), ("y\tcab\n", 1), ("z\tb\n", 1)], "abc|cab|b"),
        ([("target\tsource\n", 0), ("x\tabc\n", 1), ("\n", 1), ("y\tcab\n", 1)], "abc||cab"),
        ([("a\n", 1), ("b\n", 1)], "a|b"),
        ([("id\tsource\n1\t\n2\tabc\n", 2), ("3\tcab\n", 1), ("4\t\n", 1)], "|abc|cab|"),
        ([("abc\tx\nb\ty\n", 2), ("\tz\n", 1), ('"a"\t"b"\n', 1)], 'abc|b||"a"'),
        ([("abc\tx\n", 1), ("source\ttarget\n", 1)], "abc|source"),
    ],
    ids=["plain lines", "table", "header alone", "one letter", "blanks", "quotes", "no header"],
)
def test_predict_reads_each_request_in_the_format_of_the_first(
    trained_run, run_interactively, requests, sources
):
    assert run_interactively("predict", requests) == trained_run.predict(sources.split("|"))


def test_waiting_lines_are_one_batch(run_interactively, monkeypatch):
    batch_sizes = []
    decode = BatchDecoder.decode

    def record_batch_size(self, variables, queries, *args, **kwargs):
        batch_sizes.append(len(queries.sources.lengths))
        return decode(self, variables, queries, *args, **kwargs)

    monkeypatch.setattr(BatchDecoder, "decode", record_batch_size)
    requests = [("\n".join(WORDS[:count]) + "\n", count) for count in (30, 1, 20)]
    run_interactively("predict", requests)
    assert batch_sizes[1:] == [30, 1, 20]  # The first call is empty, and validates the options.


def test_error_in_a_later_request_names_its_line(run_interactively, capsys):
    requests = [("a\tb\nc\ta\n", 2), ("b\tc\n", 1), ("a\n", 0)]
    run_interactively("score", requests, expected_status=2)
    assert "line 4: 1 column" in capsys.readouterr().err


def test_score_responds_to_each_request(trained_run, run_interactively):
    requests = [("target\tsource\n", 0), ("cba\tabc\n", 1), ("b\tab\nc\tc\n", 2), ("\n", 1)]
    scores = list(map(float, run_interactively("score", requests)))
    expected = trained_run.score(["abc", "ab", "c", ""], ["cba", "b", "c", ""])
    assert scores == pytest.approx(expected, abs=1e-5)


@requires_onnx
def test_exported_script_responds_to_each_line(trained_run):
    script = seq2seq_jax.export_run(trained_run, "out", format="onnx") / "predict.py"
    with subprocess.Popen(
        [sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        watchdog = threading.Timer(TIMEOUT_SECONDS, process.kill)
        watchdog.start()
        for word in ("abc", "cab"):
            process.stdin.write(f"{word}\n".encode())
            assert process.stdout.readline().decode() == trained_run.predict([word])[0] + "\n"
        watchdog.cancel()
