import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import seq2seq_jax


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A directory with the checkpoints of scripts/tiny_checkpoints.py, and Whisper's inputs."""
    directory = tmp_path_factory.mktemp("checkpoints")
    shutil.unpack_archive(Path(__file__).with_name("checkpoints.zip"), directory)
    for index, waveform in enumerate(np.load(directory / "whisper/sounds.npz").values()):
        soundfile.write(directory / f"{index}.wav", waveform, 16_000, "FLOAT")
    return directory


@pytest.fixture(scope="session")
def imported(checkpoints, tmp_path_factory):
    """A function that returns the run of a tiny checkpoint. Each is imported only once."""
    runs_directory = tmp_path_factory.mktemp("imported")

    @functools.cache
    def import_checkpoint(name):
        return seq2seq_jax.import_run(checkpoints / name, runs_directory / name)

    return import_checkpoint
