"""Whisper's log-mel features (Radford et al. 2023), for a clip or for a window of a recording."""

import functools
import math
from typing import ClassVar

import msgspec
import numpy as np
from jaxtyping import Float

from seq2seq_jax.data.media.paths import Segment, append_fragment, split_fragment
from seq2seq_jax.tasks.audio import audio_io, pauses
from seq2seq_jax.tasks.audio.pauses import Frames
from seq2seq_jax.tasks.audio.reader import (
    FRAMES_PER_SECOND,
    SPEECH_SAMPLE_RATE,
    AudioReader,
    Waveform,
    compute_log_mel,
)

# In samples at 16 kHz.
WINDOW_LENGTH = 400
HOP_LENGTH = 160
# In base-10 logs of power. A feature is `(log_power + _LOG_SCALE) / _LOG_SCALE`.
_MIN_LOG_POWER = -10
_DYNAMIC_RANGE = 8
_LOG_SCALE = 4
# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_LOG_REGION_FREQUENCY = 1_000
_LOG_REGION_MEL = 15
_LOG_STEP = np.log(6.4) / 27


class WhisperAudioReader(AudioReader, frozen=True, tag="whispersound"):
    """Reads audio as Whisper's features, which keep its pauses and its gain.

    Attributes:
        max_frames: The number of frames that the model has positions for.
        min_frames: The number of frames to which a shorter clip is padded with silence.
        max_initial_timestamp: The generation config's `max_initial_timestamp_index`.
    """

    max_frames: int = msgspec.field(default=30 * FRAMES_PER_SECOND, name="frames")
    min_frames: int = 0
    max_initial_timestamp: int | None = 50
    dtype: ClassVar[type[np.generic]] = np.float32
    frontend_name: ClassVar[str] = "whisper"

    @property
    def min_length(self) -> int:
        return min(self.min_frames, self.max_frames)

    @property
    def max_length(self) -> int:
        return self.max_frames

    def compute_features(self, source: str) -> Frames:
        waveform, _ = self.read_resampled(*split_fragment(source))
        # The windows that overlap the clip's end are not silent. Keep as many of them as fit.
        padding = np.clip(self.max_frames * HOP_LENGTH - len(waveform), 0, WINDOW_LENGTH)
        log_power = _compute_log_power(np.pad(waveform, (0, padding)), self.mel_count)
        return _normalize_log_power(log_power, peak=log_power.max())

    def get_fill_value(self, features: Frames) -> float:
        """Returns the feature value of digital silence, which is floored relative to the peak."""
        floor = float(features.max()) - _DYNAMIC_RANGE / _LOG_SCALE
        return max(floor, (_MIN_LOG_POWER + _LOG_SCALE) / _LOG_SCALE)

    def is_stationary(self, source: str) -> bool:
        # Unlike `read_waveform`, this accepts audio whose energy is all above 8 kHz.
        waveform, _ = self.read_resampled(*split_fragment(source))
        frames = compute_log_mel(waveform, self.sample_rate, self.mel_count)
        return not pauses.find_transients(frames).any()


class WindowReader:
    """Reads windows of a long recording's features, with memory for only one window.

    The values equal those of the features of the whole recording. Their floor depends on its peak,
    which the constructor finds in a first pass.

    Attributes:
        frame_count: The length of the recording.
    """

    def __init__(self, reader: WhisperAudioReader, source: str) -> None:
        self._reader = reader
        self._path, segment = split_fragment(source)
        self._start_time, self._end_time = audio_io.resolve_segment(self._path, segment)
        file_rate = audio_io.read_audio_info(self._path).sample_rate
        file_samples = round((self._end_time - self._start_time) * file_rate)
        self.frame_count = math.ceil(file_samples * reader.sample_rate / file_rate) // HOP_LENGTH
        self._peak = max(
            self._read_log_power(start_frame).max()
            for start_frame in range(0, self.frame_count, reader.max_frames)
        )

    def read_window(self, start_frame: int) -> Frames:
        """Returns a whole window. Frames past the recording's end are 0, as in Transformers."""
        frames = _normalize_log_power(self._read_log_power(start_frame), self._peak)
        padding = self._reader.max_frames - len(frames)
        return np.pad(frames, ((0, padding), (0, 0))).astype(self._reader.dtype)

    def get_frame_time(self, frame: int) -> float:
        """Returns the time of a frame, in seconds from the start of the file."""
        return self._start_time + frame / FRAMES_PER_SECOND

    def get_window_source(self, start_frame: int) -> str:
        """Returns the path of the window's audio, with a `#t=start,end` fragment."""
        start = self.get_frame_time(start_frame)
        end = min(start + self._reader.max_frames / FRAMES_PER_SECOND, self._end_time)
        return append_fragment(self._path, Segment(start, end))

    def _read_log_power(self, start_frame: int) -> Frames:
        end_frame = min(start_frame + self._reader.max_frames, self.frame_count)
        # A margin keeps the edge effects of resampling and of the STFT out of the window. It
        # starts at a whole second, where the samples of any two rates are aligned.
        first_second = max(start_frame // FRAMES_PER_SECOND - 1, 0)
        last_second = end_frame // FRAMES_PER_SECOND + 2
        segment = Segment(
            start=self._start_time + first_second,
            end=min(self._start_time + last_second, self._end_time),
        )
        waveform, _ = self._reader.read_resampled(self._path, segment)
        log_power = _compute_log_power(waveform, self._reader.mel_count)
        first_frame = first_second * FRAMES_PER_SECOND
        return log_power[start_frame - first_frame : end_frame - first_frame]


def _compute_log_power(waveform: Waveform, mel_count: int) -> Frames:
    """Returns the base-10 log-mel spectrogram, with frame t centered on sample `t * HOP_LENGTH`."""
    padded = np.pad(waveform, WINDOW_LENGTH // 2, mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, WINDOW_LENGTH)[::HOP_LENGTH][:-1]
    periodic_hann = np.hanning(WINDOW_LENGTH + 1)[:-1]
    power = np.abs(np.fft.rfft(windows * periodic_hann)) ** 2
    mel_power = power @ _compute_mel_filters(mel_count)
    return np.asarray(np.log10(np.maximum(mel_power, 10.0**_MIN_LOG_POWER)))


def _normalize_log_power(log_power: Frames, peak: float) -> Frames:
    floored = np.maximum(log_power, peak - _DYNAMIC_RANGE)
    return np.asarray((floored + _LOG_SCALE) / _LOG_SCALE)


@functools.cache
def _compute_mel_filters(mel_count: int) -> Float[np.ndarray, "frequencies mels"]:
    """Returns triangular filters of equal area, evenly spaced on Slaney's mel scale."""
    max_mel = _LOG_REGION_MEL + np.log(SPEECH_SAMPLE_RATE / 2 / _LOG_REGION_FREQUENCY) / _LOG_STEP
    edge_mels = np.linspace(0, max_mel, mel_count + 2)
    edges = np.where(
        edge_mels < _LOG_REGION_MEL,
        edge_mels * _LOG_REGION_FREQUENCY / _LOG_REGION_MEL,
        _LOG_REGION_FREQUENCY * np.exp(_LOG_STEP * (edge_mels - _LOG_REGION_MEL)),
    )
    lower_edges = edges[:-2]
    centers = edges[1:-1]
    upper_edges = edges[2:]
    frequencies = np.fft.rfftfreq(WINDOW_LENGTH, d=1 / SPEECH_SAMPLE_RATE)[:, None]
    rising_slopes = (frequencies - lower_edges) / (centers - lower_edges)
    falling_slopes = (upper_edges - frequencies) / (upper_edges - centers)
    triangles = np.maximum(np.minimum(rising_slopes, falling_slopes), 0)
    return np.asarray(triangles * 2 / (upper_edges - lower_edges))
