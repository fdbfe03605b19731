"""Synthetic speech, in which each of two tones stands for a word."""

import numpy as np
import soundfile

from tests.tasks.media.support import generate_tone

SAMPLE_RATE = 8_000
WORD_FREQUENCIES = {"a": 400, "b": 1_500}
WORD_SAMPLES = SAMPLE_RATE // 10


def write_tone_words(path, words, pauses):
    """Writes `words`, each after its pause in seconds, and returns the start time of each."""
    parts = []
    word_starts = []
    sample_count = 0
    for word, pause in zip(words, pauses, strict=True):
        silence = np.zeros(round(pause * SAMPLE_RATE))
        parts += [silence, generate_tone(WORD_FREQUENCIES[word], WORD_SAMPLES, SAMPLE_RATE) / 2]
        word_starts.append((sample_count + len(silence)) / SAMPLE_RATE)
        sample_count += len(silence) + WORD_SAMPLES
    waveform = np.concatenate([*parts, np.zeros(WORD_SAMPLES)])
    noise = 0.003 * np.random.RandomState(0).randn(len(waveform))
    soundfile.write(path, waveform + noise, SAMPLE_RATE)
    return np.array(word_starts)
