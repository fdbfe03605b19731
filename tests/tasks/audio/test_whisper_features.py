"""Whisper's features for the windows of a long recording."""

import tracemalloc

import numpy as np
import pytest
import soundfile

from seq2seq_jax.tasks.audio.whisper_features import WhisperAudioReader, WindowReader

SAMPLE_RATE = 16_000
WINDOW_FRAMES = 200
READER = WhisperAudioReader(SAMPLE_RATE, mel_count=20, max_frames=WINDOW_FRAMES)


@pytest.mark.parametrize(
    ("file_rate", "fragment"), [(SAMPLE_RATE, ""), (44_100, ""), (8_000, "#t=1.234,8.5")]
)
def test_window_features_equal_those_of_whole_recording(file_rate, fragment):
    waveform = np.random.RandomState(0).randn(9 * file_rate + 77) * 1e-5
    waveform[8 * file_rate : 8 * file_rate + 400] *= 2e4  # This sets the floor of every window.
    soundfile.write("a.wav", waveform, file_rate, "FLOAT")
    expected = READER.compute_features(f"a.wav{fragment}")
    windows = WindowReader(READER, f"a.wav{fragment}")
    assert windows.frame_count == len(expected)
    expected = np.pad(expected, ((0, WINDOW_FRAMES), (0, 0)))
    for start in (0, 98, 300, windows.frame_count - 50):
        np.testing.assert_allclose(
            windows.read_window(start), expected[start : start + WINDOW_FRAMES], atol=1e-4
        )


def test_window_reader_memory_is_independent_of_duration():
    def measure_peak_bytes(seconds):
        waveform = np.random.RandomState(0).randn(seconds * SAMPLE_RATE) / 9
        soundfile.write("a.wav", waveform, SAMPLE_RATE)
        tracemalloc.start()
        WindowReader(READER, "a.wav").read_window(500)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(seconds=10) > 0.9 * measure_peak_bytes(seconds=110)
