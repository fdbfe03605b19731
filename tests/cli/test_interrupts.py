import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support import ROOT, run_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("delay_seconds", [0, 0.8])
def test_sigint_during_imports_exits_without_traceback(delay_seconds):
    command = [sys.executable, "-X", "importtime", "-m", "seq2seq_jax.main", "--experiment=reverse"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        # Wait until JAX is being imported.
        next(line for line in process.stderr if "jax." in line and "seq2seq" not in line)
        time.sleep(delay_seconds)
        process.send_signal(signal.SIGINT)
        stderr = process.stderr.read()
    assert process.returncode == 130
    assert "stopped" in stderr
    assert "Traceback" not in stderr


@pytest.mark.parametrize(
    "suppressing_code",
    [
        "class Garbage:\n        def __del__(self): interrupt()\n    Garbage()",
        "try: interrupt()\n    except KeyboardInterrupt: raise ImportError",
    ],
    ids=["in a finalizer", "as another error"],
)
def test_sigint_suppressed_by_library_still_exits(suppressing_code):
    program = f"""
import signal
from seq2seq_jax.cli import interrupts, process
process.silence_library_noise()
interrupt = lambda: signal.raise_signal(signal.SIGINT)
with interrupts.raise_on_stop_signal():
    {suppressing_code}
"""
    process = run_python("-c", program)
    assert (process.returncode, process.stderr) == (130, "stopped\n")
