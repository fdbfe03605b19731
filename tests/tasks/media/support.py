"""Signals and file helpers that the audio and image tests share."""

from pathlib import Path

import numpy as np

from seq2seq_jax.main import run_command


def generate_chirp(sample_rate):
    """Returns half a second of a tone that rises from 200 to 3,200 Hz."""
    times = np.arange(sample_rate // 2) / sample_rate
    return 0.4 * np.sin(2 * np.pi * (200 * times + 3_000 * times**2))


def generate_tone(frequency, sample_count, sample_rate):
    return np.sin(2 * np.pi * frequency * np.arange(sample_count) / sample_rate)


def generate_noise(sample_count):
    """Returns quiet white noise whose samples 16-bit PCM stores exactly."""
    return np.random.RandomState(0).randint(-999, 999, sample_count) / 2**15


def truncate_file(path):
    """Deletes the second half of a file."""
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[: len(content) // 2])


def capture_command(capsys, *arguments):
    """Runs a subcommand that must succeed, and returns the lines of its standard output."""
    capsys.readouterr()
    assert run_command([str(argument) for argument in arguments]) == 0
    return capsys.readouterr().out.splitlines()
