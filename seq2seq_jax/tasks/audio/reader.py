"""Converts audio to log-mel frames: a 25 ms window every 10 ms."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

import msgspec
import numpy as np
from jaxtyping import Float

from seq2seq_jax.data.media.features import MediaReader
from seq2seq_jax.data.media.paths import ListedPath, Segment, annotate_errors, split_fragment
from seq2seq_jax.errors import UserError
from seq2seq_jax.input_limits import MAX_AUDIO_SECONDS
from seq2seq_jax.tasks.audio import audio_io, pauses
from seq2seq_jax.tasks.audio.pauses import Frames

Waveform = Float[np.ndarray, "samples"]

FRAMES_PER_SECOND = 100
SPEECH_SAMPLE_RATE = 16_000
_WINDOW_MILLISECONDS = 25
_MIN_FREQUENCY = 20  # In Hz, as in Kaldi.
# The features are divided by this, which brings them to about unit variance.
_FEATURE_SCALE = pauses.DYNAMIC_RANGE / 5
# A pause between words lasts this many frames. The closure before a "p" or a "t" is shorter.
_WORD_PAUSE_FRAMES = 20
# If resampling divides the variance by more than this, it has removed the signal.
_MAX_RESAMPLING_LOSS = 1_000
# The standard deviations, in log power, below which audio is a steady tone: its strongest band is
# steadier than any noise, and no band varies more than noise does.
_MAX_TONE_STD = 0.1
_MAX_NOISE_STD = 2


class AudioReader(MediaReader, frozen=True, tag="sound"):
    """Reads audio as normalized log-mel frames, with its pauses shortened.

    Attributes:
        sample_rate: The rate in Hz to which every file is resampled, after it is mixed to mono.
        mel_count: The number of mel bands.
        keeps_tones: Whether a steady tone keeps its pitch. `fit` sets it. A run that was saved
            without it was trained on tones whose pitch was normalized away.
        speed: The factor of speed perturbation, which changes both tempo and pitch.
    """

    sample_rate: int = msgspec.field(name="rate")
    mel_count: int = msgspec.field(name="mels")
    keeps_tones: bool = False
    speed: float = 1.0
    dtype: ClassVar[type[np.generic]] = np.float16

    @classmethod
    def fit(cls, sources: Sequence[str], sample_rate: int | None, mel_count: int) -> Self:
        """Returns the reader for a training set.

        Args:
            sources: The training files.
            sample_rate: If None, the files' median rate, up to 16 kHz. A higher rate would add
                bands that are empty in training but not in prediction.
            mel_count: The number of mel bands.
        """
        if sample_rate is None:
            median_rate = statistics.median_low(map(_read_nominal_rate, sources))
            sample_rate = min(median_rate, SPEECH_SAMPLE_RATE)
        return cls(sample_rate, mel_count, keeps_tones=True)

    def __str__(self) -> str:
        return (
            f"{FRAMES_PER_SECOND} frames a second, of {self.mel_count} mel bands, "
            f"at {self.sample_rate:,} Hz"
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.mel_count,)

    def compute_features(self, source: str) -> Frames:
        """Returns the frames, normalized for the recording's gain and its microphone's response."""
        selection = pauses.shorten_pauses(self._read_log_mel(source))
        reference_frames = selection.floored[selection.is_reference]
        if self.keeps_tones and _is_steady_tone(reference_frames):
            mean = reference_frames.mean()  # Subtracting each band's mean would leave zeros.
        else:
            mean = reference_frames.mean(axis=0)
        return np.asarray((selection.floored[selection.is_kept] - mean) / _FEATURE_SCALE)

    def get_library_versions(self) -> list[str]:
        import scipy

        return [scipy.__version__, *audio_io.get_library_versions()]

    def estimate_oversized_length(self, source: str) -> int | None:
        duration = read_duration(source)
        if duration <= MAX_AUDIO_SECONDS:
            return None
        return math.ceil(duration * FRAMES_PER_SECOND)

    def format_length(self, length: int) -> str:
        return f"{length / FRAMES_PER_SECOND:g} seconds"

    def copy_with_speed(self, speed: float) -> Self:
        return msgspec.structs.replace(self, speed=speed)

    def compute_frame_times(self, source: str) -> Float[np.ndarray, "frames"]:
        """Returns the start of each frame of `compute_features`, in seconds into the file."""
        selection = pauses.shorten_pauses(self._read_log_mel(source))
        hop_seconds = _get_hop_length(self.sample_rate) / self.sample_rate
        segment = audio_io.resolve_segment(*split_fragment(source))
        return segment.start + np.flatnonzero(selection.is_kept) * hop_seconds

    def split_at_pauses(self, source: str, max_seconds: float) -> Iterator[Segment]:
        """Yields consecutive segments of at most `max_seconds` that cover the whole recording.

        Each ends at the quietest point of its last two thirds.
        """
        path, segment = split_fragment(source)
        start, end = audio_io.resolve_segment(path, segment)
        while end - start > max_seconds:
            channels, file_rate = audio_io.read_audio(path, Segment(start, start + max_seconds))
            frames = compute_log_mel(_mix_to_mono(channels), file_rate, self.mel_count)
            # Unlike the total power, the mean of the logs is not dominated by a hum.
            levels = np.convolve(frames.mean(axis=1), np.ones(_WORD_PAUSE_FRAMES), "valid")
            earliest_frame = len(levels) // 3
            pause_start = earliest_frame + int(levels[earliest_frame:].argmin())
            boundary_frame = pause_start + _WORD_PAUSE_FRAMES // 2
            boundary = start + boundary_frame * _get_hop_length(file_rate) / file_rate
            yield Segment(start, boundary)
            start = boundary
        yield Segment(start, end)

    def is_stationary(self, source: str) -> bool:
        """Returns whether the audio has a constant spectrum, as silence, hiss and hum have."""
        return not pauses.find_transients(self._read_log_mel(source)).any()

    def read_waveform(self, source: str) -> Waveform:
        """Returns the mono samples at `sample_rate`.

        Raises:
            UserError: If resampling removes the whole signal.
        """
        path, segment = split_fragment(source)
        waveform, original_variance = self.read_resampled(path, segment)
        # A chunk from `split_at_pauses` may have nothing but a high-pitched noise between words.
        is_chunk = segment is not None and not isinstance(source, ListedPath)
        if is_chunk or len(waveform) < 2:
            return waveform
        if waveform.var() < original_variance / _MAX_RESAMPLING_LOSS:
            nominal_rate = audio_io.read_audio_info(path).nominal_rate
            raise UserError(
                f"all its energy is above {self.sample_rate // 2:,} Hz, half of this run's sample "
                f"rate; train with --set data.sample_rate={nominal_rate}"
            )
        return waveform

    def read_resampled(self, path: str, segment: Segment | None) -> tuple[Waveform, float]:
        """Returns the mono samples at `sample_rate`, and their variance before resampling."""
        from scipy.signal import resample_poly  # It is slow to import.

        channels, file_rate = audio_io.read_audio(path, segment)
        waveform = _mix_to_mono(channels)
        resampled = resample_poly(waveform, up=self.sample_rate, down=round(file_rate * self.speed))
        return np.asarray(resampled), float(waveform.var())

    def _read_log_mel(self, source: str) -> Frames:
        return compute_log_mel(self.read_waveform(source), self.sample_rate, self.mel_count)


def read_duration(source: str) -> float:
    """Returns a source's length in seconds, without decoding all of it. It is 0 if it is empty."""
    if not source:
        return 0
    with annotate_errors(source):
        segment = audio_io.resolve_segment(*split_fragment(source))
    return segment.end - segment.start


def compute_log_mel(waveform: Waveform, sample_rate: int, mel_count: int) -> Frames:
    """Returns Kaldi's log-mel filter bank features (Povey et al. 2011).

    The window is a Hann window, and there is no dither or pre-emphasis.
    """
    window_length = sample_rate * _WINDOW_MILLISECONDS // 1000
    fft_size = 1 << (window_length - 1).bit_length()
    waveform = np.pad(waveform, (0, max(window_length - len(waveform), 0)))
    windows = np.lib.stride_tricks.sliding_window_view(waveform, window_length)
    windows = windows[:: _get_hop_length(sample_rate)]
    windows = (windows - windows.mean(axis=1, keepdims=True)) * np.hanning(window_length)
    power = np.abs(np.fft.rfft(windows, n=fft_size)) ** 2

    # The filters are triangles, evenly spaced in mels, each reaching to its neighbors' centers.
    min_mel = _convert_to_mel(_MIN_FREQUENCY)
    max_mel = _convert_to_mel(sample_rate / 2)
    edges, spacing = np.linspace(min_mel, max_mel, mel_count + 2, retstep=True)
    bin_mels = _convert_to_mel(np.fft.rfftfreq(fft_size, d=1 / sample_rate))
    filters = np.maximum(1 - np.abs(bin_mels[:, None] - edges[1:-1]) / spacing, 0)
    return np.asarray(np.log(np.maximum(power @ filters, pauses.MIN_POWER)))


def _convert_to_mel(frequency: float | Float[np.ndarray, "bins"]) -> Float[np.ndarray, "*bins"]:
    return np.asarray(1127 * np.log1p(frequency / 700))


def _get_hop_length(sample_rate: int) -> int:
    return sample_rate // FRAMES_PER_SECOND


def _read_nominal_rate(source: str) -> int:
    path, _ = split_fragment(source)
    with annotate_errors(source):
        return audio_io.read_audio_info(path).nominal_rate


def _mix_to_mono(channels: audio_io.Samples) -> Waveform:
    """Returns the mean of the channels, after inverting any that would cancel the loudest."""
    mono = channels.mean(axis=1)
    variances = channels.var(axis=0)
    uncorrelated_variance = variances.mean() / len(variances)
    if mono.var() < uncorrelated_variance / 2:
        loudest_channel = channels[:, variances.argmax()]
        is_opposite_phase = (loudest_channel - loudest_channel.mean()) @ channels < 0
        mono = np.where(is_opposite_phase, -channels, channels).mean(axis=1)
    return np.asarray(mono)


def _is_steady_tone(frames: Frames) -> bool:
    if len(frames) <= pauses.MARGIN_FRAMES:
        return False
    band_stds = frames.std(axis=0)
    strongest_band = frames.mean(axis=0).argmax()
    return bool(band_stds[strongest_band] < _MAX_TONE_STD and band_stds.max() < _MAX_NOISE_STD)
