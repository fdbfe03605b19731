"""Decodes an audio file, or a segment of one, with PyAV. Truncated and damaged files are rejected.

FFmpeg decodes whatever part of a file it can, and reports no error for the rest. So the decoded
length is compared with the length that the container declares.
"""

import contextlib
import functools
import itertools
import os
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Float

from seq2seq_jax.data.media.paths import FileVersion, Segment, get_file_version
from seq2seq_jax.errors import UserError, require_extra
from seq2seq_jax.input_limits import MAX_AUDIO_SECONDS
from seq2seq_jax.tasks.audio import containers

if TYPE_CHECKING:
    import av

Samples = Float[np.ndarray, "samples channels"]

# The FFmpeg demuxers that may open a file. Playlists and concatenation scripts are left out,
# because they make FFmpeg open the files and URLs that they list.
_ALLOWED_FORMATS = (
    *("wav", "w64", "aiff", "au", "nistsphere", "caf", "flac", "ogg", "mp3", "aac", "amr", "wv"),
    *("mov", "matroska", "avi", "asf", "flv"),
    *("avr", "epaf", "iff", "ircam", "pvf", "voc"),
)
_OPEN_OPTIONS = {
    "format_whitelist": ",".join(_ALLOWED_FORMATS),
    # FFmpeg reads through a Python file object, so it needs none of its own protocols.
    "protocol_whitelist": "none",
    # Otherwise FFmpeg searches each 16-bit WAV for a compressed stream, which takes 4 ms.
    "max_probe_packets": "1",
}
# Their headers declare the exact number of samples.
_EXACT_LENGTH_FORMATS = ("wav", "aiff", "au", "nistsphere", "flac")
# Their timestamps come from byte offsets, which is exact only for uncompressed samples.
_PCM_FORMATS = ("wav", "w64", "aiff", "au", "nistsphere", "voc", "iff")
# The compressed codecs that are read from those formats. FFmpeg decodes others, such as G.721, to
# noise without an error.
_PCM_FORMAT_CODECS = ("adpcm_ima_wav", "adpcm_ima_qt", "adpcm_ms", "gsm_ms", "mp3", "mp3float")
# They number their blocks, so a gap in the timestamps is a lost block, and never a pause.
_GAPLESS_FORMATS = ("flac", "ogg")

# The seconds by which a segment's end may exceed its file: by rounding, and by counting a lossy
# encoder's padding.
END_TOLERANCE_SECONDS = 0.05
CODEC_PADDING_SECONDS = 0.15
# After a seek, the output of a lossy decoder is wrong until it has refilled its buffers.
_PREROLL_SAMPLES = 2**15
_MP3_FRAME_SAMPLES = 1_152
# Timestamps that differ by less are contiguous. Matroska rounds them, and Vorbis shifts them.
_MAX_JITTER_SECONDS = 0.05
_OPUS_SAMPLE_RATES = (8_000, 12_000, 16_000, 24_000, 48_000)

_TRUNCATED_MESSAGE = (
    "the file is truncated or damaged: it has less audio than its container declares"
)
_DAMAGED_MESSAGE = "the file is truncated or damaged: some of its audio cannot be decoded"
_UNSUPPORTED_CODEC_MESSAGE = "its audio codec is not supported; convert it to FLAC or PCM WAV"
_CONCATENATED_MESSAGE = "the file is a concatenation of several files; convert it to FLAC or WAV"


class AudioInfo(NamedTuple):
    """The properties of a file's audio stream.

    Attributes:
        sample_rate: The rate of the decoded samples, in Hz.
        nominal_rate: The rate that was encoded. It differs from `sample_rate` only for Opus, which
            FFmpeg always decodes at 48 kHz.
        sample_count: The number of decoded samples in each channel.
        format_name: The name of FFmpeg's demuxer, such as "wav".
    """

    sample_rate: int
    nominal_rate: int
    sample_count: int
    format_name: str

    @property
    def duration(self) -> float:
        """The length in seconds."""
        return self.sample_count / self.sample_rate


def read_audio_info(path: str) -> AudioInfo:
    """Returns the properties of an audio file. They are cached until the file changes.

    Raises:
        UserError: If the file has no audio, or is truncated or concatenated.
    """
    return _read_audio_info(os.path.abspath(path), get_file_version(path))


def read_audio(path: str, segment: Segment | None) -> tuple[Samples, int]:
    """Returns the float32 samples of a file or of its `segment`, and their sample rate.

    Of a long file, little more than the segment is decoded.

    Raises:
        UserError: If the file is invalid, or the segment is outside it, empty or too long.
    """
    info = read_audio_info(path)
    start, end = _convert_to_sample_range(segment, info)
    validate_duration((end - start) / info.sample_rate)
    with open(path, "rb") as file, _open_decoder(file) as decoder:
        samples = decoder.read_samples(start, end)
    if not np.isfinite(samples).all():
        raise UserError("some of its samples are not finite")
    return samples, info.sample_rate


def resolve_segment(path: str, segment: Segment | None) -> Segment:
    """Returns the segment that `read_audio` would decode, rounded to whole samples."""
    info = read_audio_info(path)
    start, end = _convert_to_sample_range(segment, info)
    return Segment(start / info.sample_rate, end / info.sample_rate)


def validate_duration(seconds: float, max_seconds: float = MAX_AUDIO_SECONDS) -> None:
    """Raises `UserError` if audio is empty, or too long for a model to read at once."""
    if not seconds:
        raise UserError("it has no samples")
    if seconds > max_seconds:
        raise UserError(
            f"its duration is {seconds:,.2f} seconds, and the limit is {max_seconds:g}, except for "
            "transcription; give each segment its own row, with a start and an end"
        )


def get_library_versions() -> list[str]:
    """Returns the versions of PyAV and FFmpeg, on which the decoded samples depend."""
    pyav = _import_pyav()
    return [pyav.__version__, pyav.ffmpeg_version_info]


def _convert_to_sample_range(segment: Segment | None, info: AudioInfo) -> tuple[int, int]:
    """Returns the index of the first sample of `segment`, and the index after its last."""
    if segment is None:
        return 0, info.sample_count
    start = round(segment.start * info.sample_rate)
    end = round(segment.end * info.sample_rate)
    tolerance = END_TOLERANCE_SECONDS
    if info.format_name in ("mp3", "aac", "mov", "matroska"):
        tolerance += CODEC_PADDING_SECONDS
    if start >= info.sample_count or segment.end > info.duration + tolerance:
        raise UserError(
            f"the segment is outside the file, whose duration is {info.duration:g} seconds; "
            "times are in seconds, unless their column has a name such as start_ms or start_sample"
        )
    if end <= start:
        raise UserError(
            f"the segment's end, {segment.end:g}, is not after its start, {segment.start:g}"
        )
    return start, min(end, info.sample_count)


@functools.lru_cache(maxsize=2**20)
def _read_audio_info(path: str, version: FileVersion) -> AudioInfo:
    del version  # It is only part of the cache key.
    with open(path, "rb") as file:
        if containers.is_truncated(file):
            raise UserError(_TRUNCATED_MESSAGE)
        if containers.is_concatenated(file):
            raise UserError(_CONCATENATED_MESSAGE)
        with _open_decoder(file) as decoder:
            return decoder.read_info()


@contextlib.contextmanager
def _open_decoder(file: BinaryIO) -> Iterator[_Decoder]:
    """Opens the first audio stream of `file`.

    FFmpeg never gets a path, which it would interpret as a URL if it began like one.
    """
    pyav = _import_pyav()
    is_big_endian_wav = containers.is_big_endian_wav(file)
    file.seek(0)
    try:
        container = pyav.open(file, container_options=_OPEN_OPTIONS)
    except pyav.FFmpegError, OSError:
        raise UserError("the file is damaged, or its audio format is not recognized") from None
    with container:
        try:
            yield _Decoder(container, is_big_endian_wav)
        except pyav.FFmpegError:
            raise UserError(_DAMAGED_MESSAGE) from None


class _Decoder:
    """Decodes a container's first audio stream by sample index. It serves one read."""

    def __init__(self, container: av.container.InputContainer, is_big_endian_wav: bool) -> None:
        if not container.streams.audio:
            raise UserError("the file has no audio stream")
        self._container = container
        self._stream = container.streams.audio[0]
        self._format_name = container.format.name.partition(",")[0]
        self._codec = _configure_codec(self._stream, self._format_name, is_big_endian_wav)
        self._is_pcm = self._codec.name.startswith("pcm_")
        self._has_timestamps = self._is_pcm or self._format_name not in _PCM_FORMATS
        self._sample_rate: int = self._codec.sample_rate

    def read_info(self) -> AudioInfo:
        """Returns the stream's properties. Its length is measured by decoding its end."""
        estimated_count = self._estimate_sample_count()
        sample_count = 0
        for start, frame in self._decode_frames(estimated_count):
            sample_count = start + frame.samples

        tolerance = self._get_length_tolerance()
        if tolerance is not None and estimated_count:
            if sample_count < estimated_count - tolerance:
                raise UserError(_TRUNCATED_MESSAGE)
            # Decoders may output their last block's padding. An MP3 may have frames appended.
            if self._format_name != "mp3":
                sample_count = min(sample_count, estimated_count)
        return AudioInfo(
            self._sample_rate, self._get_nominal_rate(), sample_count, self._format_name
        )

    def read_samples(self, start: int, end: int) -> Samples:
        """Returns the samples from index `start` to `end`. Gaps in the timestamps are silent."""
        samples = np.zeros((end - start, self._codec.channels), np.float32)
        for frame_start, frame in self._decode_frames(start):
            first = max(start, frame_start)
            last = min(end, frame_start + frame.samples)
            if first < last:
                frame_samples = _convert_to_float(frame)[first - frame_start : last - frame_start]
                samples[first - start : last - start] = frame_samples
            if last == end:
                return samples
        if self._format_name in _GAPLESS_FORMATS:
            raise UserError(_DAMAGED_MESSAGE)
        return samples

    def _decode_frames(self, start: int) -> Iterator[tuple[int, av.AudioFrame]]:
        """Yields each frame with the index of its first sample, from some frame before `start`."""
        frames = self._decode_packets()
        first_frame = next(frames, None)
        if first_frame is None:
            return
        origin = first_frame.pts or 0
        samples_per_tick = self._sample_rate * (self._stream.time_base or 1)
        is_seeking = self._has_timestamps and start > 2 * _PREROLL_SAMPLES
        if is_seeking:
            timestamp = origin + int((start - _PREROLL_SAMPLES) / samples_per_tick)
            self._container.seek(timestamp, stream=self._stream)
            frames = self._decode_packets()
        else:
            frames = itertools.chain([first_frame], frames)

        max_jitter = 0 if self._format_name == "flac" else _MAX_JITTER_SECONDS * self._sample_rate
        channel_count = first_frame.layout.nb_channels
        index = 0
        for frame in frames:
            if frame.sample_rate != self._sample_rate or frame.layout.nb_channels != channel_count:
                raise UserError(_CONCATENATED_MESSAGE)
            if self._has_timestamps and frame.pts is not None:
                timestamp_index = round((frame.pts - origin) * samples_per_tick)
                if is_seeking or abs(timestamp_index - index) > max_jitter:
                    if not is_seeking and self._format_name in _GAPLESS_FORMATS:
                        raise UserError(_DAMAGED_MESSAGE)
                    index = timestamp_index
                    is_seeking = False
            yield index, frame
            index += frame.samples

    def _decode_packets(self) -> Iterator[av.AudioFrame]:
        for packet in self._container.demux(self._stream):
            # FFmpeg also sets this flag at the end of an intact WAV that declares no size.
            if packet.is_corrupt and self._format_name in ("caf", "mov", "voc"):
                raise UserError(_TRUNCATED_MESSAGE)
            try:
                yield from self._codec.decode(packet)
            except _import_pyav().InvalidDataError:
                # Tags between MP3 frames, and a padding byte after PCM samples, are not damage.
                if not (self._format_name == "mp3" or self._is_pcm):
                    raise

    def _estimate_sample_count(self) -> int:
        """Returns the length that FFmpeg read or estimated, or 0 if it is unknown."""
        if self._stream.duration and self._stream.time_base:
            seconds = float(self._stream.duration * self._stream.time_base)
        else:
            seconds = (self._container.duration or 0) / _import_pyav().time_base
        declared_size = seconds * (self._codec.bit_rate or 0) / 8
        if self._format_name == "aiff" and declared_size >= containers.UNKNOWN_SIZE:
            return 0
        return round(seconds * self._sample_rate)

    def _get_length_tolerance(self) -> int | None:
        """Returns the samples by which an intact stream may be shorter than it declares.

        It is None if the container declares no length for this stream.
        """
        if self._container.duration_estimation_method != "stream" or not self._has_timestamps:
            return None
        if self._format_name in _EXACT_LENGTH_FORMATS:
            return 0
        if self._format_name == "mp3":
            return _MP3_FRAME_SAMPLES  # Some encoders count their header as a frame.
        # Matroska declares only the length of its longest stream.
        is_audio_only_matroska = (
            self._format_name == "matroska" and not self._container.streams.video
        )
        if self._format_name in ("ogg", "mov") or is_audio_only_matroska:
            return round(CODEC_PADDING_SECONDS * self._sample_rate)
        return None

    def _get_nominal_rate(self) -> int:
        if self._codec.name != "opus" or not self._codec.extradata:
            return self._sample_rate
        input_rate = int.from_bytes(self._codec.extradata[12:16], "little")  # RFC 7845, 5.1.
        return next((rate for rate in _OPUS_SAMPLE_RATES if 0 < input_rate <= rate), 48_000)


def _configure_codec(
    stream: av.AudioStream, format_name: str, is_big_endian_wav: bool
) -> av.AudioCodecContext:
    """Returns the decoder for `stream`, corrected where FFmpeg's default gives wrong samples.

    Raises:
        UserError: If the stream's codec is not supported.
    """
    codec = stream.codec_context
    if codec is None or not codec.sample_rate:
        raise UserError(_UNSUPPORTED_CODEC_MESSAGE)
    is_compressed = not codec.name.startswith("pcm_")
    if is_compressed and format_name in _PCM_FORMATS and codec.name not in _PCM_FORMAT_CODECS:
        raise UserError(_UNSUPPORTED_CODEC_MESSAGE)

    if codec.name == "flac":
        codec.options = {"err_detect": "crccheck+explode"}
    elif codec.name == "alac" and format_name == "caf":
        # FFmpeg would trim the padding from a last packet that has none.
        codec.options = {"flags2": "+skip_manual"}
    elif is_big_endian_wav and codec.name.endswith("le"):
        # FFmpeg reads the header of such a file, but selects the little-endian decoder.
        decoder_name = codec.name.removesuffix("le") + "be"
        big_endian_codec: av.AudioCodecContext = _import_pyav().CodecContext.create(
            decoder_name, "r"
        )
        big_endian_codec.sample_rate = codec.sample_rate
        big_endian_codec.layout = codec.layout
        return big_endian_codec
    return codec


def _convert_to_float(frame: av.AudioFrame) -> Samples:
    """Returns a frame's samples, with integers scaled to the range from -1 to 1."""
    array = frame.to_ndarray()
    array = array.T if frame.format.is_planar else array.reshape(frame.samples, -1)
    if array.dtype.kind == "f":
        return array
    full_scale = 2.0 ** (frame.format.bits - 1)
    if array.dtype.kind == "u":
        return array / full_scale - 1
    return array / full_scale


def _import_pyav() -> types.ModuleType:
    with require_extra("av"):
        import av
    return av
