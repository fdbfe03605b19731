"""Whisper's no-speech rule, and long-form transcription with a real checkpoint."""

import itertools
import math

import numpy as np
import pytest
import soundfile

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.metrics.example_results import ExampleResults, ScoredExample
from seq2seq_jax.pretrained.checkpoint import Checkpoint
from seq2seq_jax.tasks.audio.transcription import transcribe_recording
from seq2seq_jax.tasks.audio.whisper_transcriber import get_no_speech_threshold
from seq2seq_jax.tasks.text.text_decoder import Output
from tests.support import ROOT

SHARED_DIRECTORY = ROOT.parent / "shared"
SAMPLE_RATE = 16_000


@pytest.mark.parametrize(
    ("no_speech_probability", "token_probability", "is_stationary", "is_rejected"),
    [
        (0.68, 0.45, False, False),  # These are whisper-tiny's values for a spoken digit,
        (0.68, 0.65, False, False),  # 30 seconds of AN4,
        (0.76, 0.36, False, True),  # clicks,
        (0.84, 0.43, False, True),  # the noise of a room,
        (0.47, 0.83, True, True),  # and a repetition loop on white noise.
        (0.10, 0.20, False, False),
        (0.10, 0.20, True, False),
    ],
)
def test_no_speech_threshold_separates_speech_from_noise(
    no_speech_probability, token_probability, is_stationary, is_rejected
):
    log_prob = 3 * math.log(token_probability)  # Two tokens and EOS.
    output = Output("a b", ["a", "b"], log_prob, score=0.0, ended=True, attention=None)
    threshold = get_no_speech_threshold(output, is_stationary)
    assert (threshold is not None and no_speech_probability > threshold) == is_rejected


@pytest.fixture(scope="module")
def whisper_tiny(tmp_path_factory):
    try:
        Checkpoint("openai/whisper-tiny")
    except UserError as error:
        pytest.skip(f"needs to download openai/whisper-tiny: {error}")
    return seq2seq_jax.import_run("openai/whisper-tiny", tmp_path_factory.mktemp("whisper") / "run")


@pytest.mark.slow
def test_whisper_tiny_transcribes_long_speech_over_hum(whisper_tiny):
    recording = SHARED_DIRECTORY / "cases/hum/meeting.flac"
    if not recording.exists():
        pytest.skip(f"needs {recording}")
    transcript = transcribe_recording(
        whisper_tiny, str(recording), whisper_tiny.text_decoder.make_request()
    )
    # The segments of Transformers 5.27, with `return_timestamps=True`.
    boundaries = [0, 4.56, 8.28, 11.24, 14.24, 18, 20.96, 24.2, 26.84, 29.6, 32.6, 34.6]
    times = [(segment.start, segment.end) for segment in transcript.segments]
    assert times == list(itertools.pairwise(boundaries))
    assert transcript.segments[-1].text == "Thank you all for coming today."
    assert transcript.output.text == " ".join(segment.text for segment in transcript.segments)

    # jiwer counts 9 errors in Transformers' transcript, after Whisper's English normalizer.
    example = ScoredExample("", [recording.with_suffix(".txt").read_text()], transcript.output.text)
    statistics = ExampleResults([example], {}).compute_statistics(
        "word_error_rate", whisper_tiny.metadata.metric_tokenizer
    )
    assert statistics.total == pytest.approx(100 * 9 / 93)


@pytest.mark.slow
def test_whisper_tiny_returns_empty_text_without_speech(whisper_tiny):
    soundfile.write("zeros.wav", np.zeros(3 * SAMPLE_RATE), SAMPLE_RATE)
    soundfile.write(
        "noise.wav", 0.01 * np.random.RandomState(0).randn(8 * SAMPLE_RATE), SAMPLE_RATE
    )
    [zeros], [noise] = whisper_tiny.search(["zeros.wav", "noise.wav"], max_length=30)
    assert zeros.text == ""
    assert noise.text == ""
    assert math.exp(zeros.log_prob) == pytest.approx(0.9355, abs=1e-3)  # As in Transformers.
    assert zeros.confidence is None
