"""Decoding of intact, truncated and damaged audio files. libsndfile is the oracle."""

import io
import tracemalloc
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
import soundfile

from seq2seq_jax import UserError
from seq2seq_jax.data.media.paths import Segment
from seq2seq_jax.tasks.audio.audio_io import read_audio
from seq2seq_jax.tasks.audio.reader import AudioReader
from tests.tasks.media.support import generate_noise

SAMPLE_RATE = 16_000
READER = AudioReader(SAMPLE_RATE, mel_count=20)
NOISE = generate_noise(2 * SAMPLE_RATE)
ID3V1_TAG = b"TAG" + bytes(125)


def generate_sweep(seconds, sample_rate=SAMPLE_RATE):
    times = np.arange(seconds * sample_rate) / sample_rate
    return 0.3 * np.sin(2 * np.pi * (200 * times + 50 * times**2))


def encode_audio(encoding, samples=NOISE, sample_rate=SAMPLE_RATE):
    """Returns a file's content. `encoding` is a format of soundfile, or "FORMAT:SUBTYPE"."""
    file_format, _, subtype = encoding.partition(":")
    soundfile.write("encoded", samples, sample_rate, subtype or None, format=file_format)
    return Path("encoded").read_bytes()


def encode_with_ffmpeg(container_format, codec, samples, has_video=False, **muxer_options):
    """Returns the content of a file with 48 kHz audio. Any video lasts longer than the audio."""
    with av.open(Path("encoded"), "w", format=container_format, options=muxer_options) as container:
        audio = container.add_stream(codec, rate=48_000, layout="mono")
        if has_video:
            video = container.add_stream("mpeg4", rate=1, width=16, height=16)
            for _ in range(10):
                image = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), format="rgb24")
                container.mux(video.encode(image))
            container.mux(video.encode())
        frame = av.AudioFrame.from_ndarray(np.float32([samples]), format="fltp", layout="mono")
        frame.sample_rate = 48_000
        frame.pts = 0
        container.mux([*audio.encode(frame), *audio.encode()])
    return Path("encoded").read_bytes()


def decode_audio(content):
    """Saves `content` as a file without a suffix, and returns its waveform."""
    Path("a").write_bytes(content)
    return READER.read_waveform("a")


def replace_bytes(content, offset, replacement):
    return content[:offset] + replacement + content[offset + len(replacement) :]


@pytest.mark.parametrize(
    "encoding",
    [
        *("WAV:PCM_U8", "WAV:PCM_16", "WAV:PCM_24", "WAV:PCM_32", "WAV:FLOAT", "WAV:ULAW"),
        *("WAV:IMA_ADPCM", "AIFF", "AU", "NIST", "FLAC", "FLAC:PCM_24", "MP3", "OGG"),
        "CAF:ALAC_16",
    ],
)
def test_samples_match_libsndfile(encoding):
    content = encode_audio(encoding, np.outer(generate_sweep(seconds=7), [1, -0.5]))
    expected, _ = soundfile.read(io.BytesIO(content), dtype="float32")
    tolerance = 1e-5 if encoding in ("MP3", "OGG") else 0
    samples, sample_rate = read_audio("encoded", None)
    assert sample_rate == SAMPLE_RATE
    np.testing.assert_allclose(samples, expected, rtol=0, atol=tolerance)
    samples, _ = read_audio("encoded", Segment(5.5, 6))
    np.testing.assert_allclose(samples, expected[88_000:96_000], rtol=0, atol=tolerance)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_big_endian_wav_matches_libsndfile(subtype):
    channels = np.outer(generate_sweep(seconds=7), [1, -0.5])
    soundfile.write("a.wav", channels, SAMPLE_RATE, subtype, endian="BIG")
    expected, _ = soundfile.read("a.wav", dtype="float32")
    samples, _ = read_audio("a.wav", None)
    np.testing.assert_array_equal(samples, expected)
    samples, _ = read_audio("a.wav", Segment(5.5, 6))
    np.testing.assert_array_equal(samples, expected[88_000:96_000])


@pytest.mark.parametrize(
    "encoding", ["AU:G721_32", "AU:G723_40", "WAV:G721_32", "WAV:NMS_ADPCM_16"]
)
def test_codec_that_ffmpeg_misreads_is_refused(encoding):
    content = encode_audio(encoding)
    with pytest.raises(UserError, match="codec is not supported"):
        decode_audio(content)
    with pytest.raises(UserError, match=r"codec is not supported|truncated"):
        decode_audio(content[: int(0.6 * len(content))])


ENCODINGS = (
    *("WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "NIST", "CAF"),
    *("FLAC", "MP3", "OGG", "OGG:OPUS", "WAV:GSM610"),
)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_intact_file_is_read_in_full(encoding):
    extra_samples = len(decode_audio(encode_audio(encoding))) - len(NOISE)
    assert 0 <= extra_samples <= 320  # GSM pads its last block.


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("fraction", [0.6, 0.9])
def test_truncated_file_is_refused(encoding, fraction):
    content = encode_audio(encoding)
    with pytest.raises(UserError, match="truncated"):
        decode_audio(content[: int(fraction * len(content))])


def test_ogg_truncated_between_pages_is_refused():
    content = encode_audio("OGG", np.tile(NOISE, 3))
    with pytest.raises(UserError, match="truncated"):
        decode_audio(content[: content.rindex(b"OggS")])


def test_truncated_mp3_with_long_tag_is_refused():
    id3v2_tag = b"ID3\3\0\0\0\0\x20\0" + bytes(4_096)
    with pytest.raises(UserError, match="truncated"):
        decode_audio(id3v2_tag + encode_audio("MP3")[:-2_000])


def test_wav_with_many_chunks_and_one_missing_sample_is_refused():
    content = encode_audio("WAV")
    junk_chunks = b"JUNK\3\0\0\0abc\0" * 300
    with pytest.raises(UserError, match="truncated"):
        decode_audio(content[:36] + junk_chunks + content[36:-2])


@pytest.mark.parametrize("encoding", ["FLAC", "OGG", "OGG:OPUS"])
def test_file_with_damaged_block_is_refused(encoding):
    content = encode_audio(encoding, np.tile(NOISE, 5))
    with pytest.raises(UserError, match="damaged"):
        decode_audio(replace_bytes(content, len(content) // 2, bytes(20)))


@pytest.mark.parametrize(
    ("encoding", "edit"),
    [
        ("WAV", lambda content: replace_bytes(content, 40, b"\xff" * 4)),
        ("WAV", lambda content: replace_bytes(content, 40, len(content).to_bytes(4, "little"))),
        ("WAV", lambda content: replace_bytes(content, 4, len(content).to_bytes(4, "little"))),
        ("FLAC", lambda content: replace_bytes(content, 22, bytes(4))),
        ("AIFF", lambda content: replace_bytes(content, 22, (0x7F00_0000 // 2).to_bytes(4))),
        ("OGG", lambda content: content + ID3V1_TAG),
        ("MP3", lambda content: content + ID3V1_TAG),
    ],
    ids=[
        "streamed WAV",
        "file size as data size",
        "file size as RIFF size",
        "streamed FLAC",
        "streamed AIFF",
        "tag after Ogg",
        "tag after MP3",
    ],
)
def test_file_with_missing_or_sloppy_length_is_read_in_full(encoding, edit):
    content = encode_audio(encoding)
    np.testing.assert_array_equal(decode_audio(edit(content)), decode_audio(content))


@pytest.mark.parametrize("encoding", ["OGG", "WAV", "AIFF"])
def test_concatenated_files_are_refused(encoding):
    with pytest.raises(UserError, match="concatenation"):
        decode_audio(encode_audio(encoding) + encode_audio(encoding))


def test_concatenated_mp3_files_are_read_in_full():
    waveform = decode_audio(encode_audio("MP3") + encode_audio("MP3"))
    assert 0 <= len(waveform) - 2 * len(NOISE) < 4_608  # The encoder's padding remains.


def test_concatenated_mp3_files_with_different_rates_are_refused():
    with pytest.raises(UserError, match="concatenation"):
        decode_audio(encode_audio("MP3") + encode_audio("MP3", sample_rate=8_000))


@pytest.mark.parametrize(
    "samples",
    [
        np.concatenate([np.zeros(4 * SAMPLE_RATE), NOISE]),
        np.concatenate([20 * NOISE[:2_000], np.zeros(36 * SAMPLE_RATE)]),
    ],
    ids=["rising bit rate", "falling bit rate"],
)
def test_mp3_without_xing_header_is_read_in_full(samples):
    content = encode_audio("MP3", samples)
    assert content[2] >> 4 == 8  # 64 kbit/s, so the Xing frame has 72 * 64 / 16 bytes.
    assert 0 <= len(decode_audio(content[288:])) - len(samples) < 2_304


@pytest.mark.parametrize("encoding", ["FLAC", "MP3", "OGG", "OGG:OPUS"])
def test_segment_matches_slice_of_whole_file(encoding):
    Path("a").write_bytes(encode_audio(encoding, generate_sweep(seconds=20)))
    samples, sample_rate = read_audio("a", None)
    for start in (0, 1, 5, 12, 17, 19):
        segment_samples, _ = read_audio("a", Segment(start, start + 1))
        expected = samples[start * sample_rate : (start + 1) * sample_rate]
        np.testing.assert_allclose(segment_samples, expected, atol=2e-3)


def test_segment_of_long_file_is_read_in_bounded_memory():
    soundfile.write("a.wav", np.tile(NOISE, 100), SAMPLE_RATE)  # 13 MB as float32.
    READER.read_waveform("a.wav#t=0,1")  # This imports the libraries.
    tracemalloc.start()
    waveform = READER.read_waveform("a.wav#t=150,152")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2_000_000
    np.testing.assert_array_equal(waveform, NOISE)


def test_segment_over_duration_limit_is_refused():
    soundfile.write("a.wav", np.tile(NOISE, 100), SAMPLE_RATE)
    with pytest.raises(UserError, match=r"its duration is 100\.01 seconds"):
        READER.read_waveform("a.wav#t=50,150.01")


@pytest.mark.parametrize(
    ("container_format", "codec", "has_video"),
    [
        ("ipod", "aac", False),
        ("webm", "libopus", False),
        ("mp4", "aac", True),
        ("matroska", "libopus", True),
    ],
    ids=["m4a", "webm", "mp4 video", "mkv video"],
)
def test_audio_track_of_container_is_read(container_format, codec, has_video):
    expected = generate_sweep(seconds=4, sample_rate=48_000)
    encode_with_ffmpeg(container_format, codec, expected, has_video)
    samples, sample_rate = read_audio("encoded", None)
    assert sample_rate == 48_000
    assert abs(len(samples) - len(expected)) <= 48  # Matroska's timestamps are in milliseconds.
    assert np.corrcoef(samples[:190_000, 0], expected[:190_000])[0, 1] > 0.99
    # The sweep is at 500 Hz after 3 seconds, and at 600 Hz after 4.
    segment_samples, _ = read_audio("encoded", Segment(3, 4))
    assert 500 < np.abs(np.fft.rfft(segment_samples[:, 0], n=48_000)).argmax() < 600


@pytest.mark.parametrize(
    ("container_format", "codec", "muxer_options"),
    [("ipod", "aac", {"movflags": "faststart"}), ("webm", "libopus", {})],
    ids=["m4a", "webm"],
)
def test_truncated_container_is_refused(container_format, codec, muxer_options):
    samples = generate_sweep(seconds=4, sample_rate=48_000)
    content = encode_with_ffmpeg(container_format, codec, samples, **muxer_options)
    with pytest.raises(UserError, match="truncated"):
        decode_audio(content[: len(content) * 2 // 3])


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nb.wav\n#EXT-X-ENDLIST\n"),
        ("list.wav", "ffconcat version 1.0\nfile b.wav\n"),
    ],
)
def test_playlist_is_refused(file_name, content):
    soundfile.write("b.wav", NOISE, SAMPLE_RATE)
    Path(file_name).write_text(content)
    with pytest.raises(UserError, match="format is not recognized"):
        read_audio(file_name, None)


def test_path_with_protocol_prefix_is_a_file_name():
    soundfile.write("b.wav", NOISE, SAMPLE_RATE)
    with pytest.raises(FileNotFoundError):
        read_audio("file:b.wav", None)
    Path("file:b.wav").write_bytes(encode_audio("WAV", NOISE[:100]))
    samples, _ = read_audio("file:b.wav", None)
    assert len(samples) == 100


def test_no_file_stays_open_after_read_or_error(tmp_path):
    content = encode_audio("FLAC")
    decode_audio(content)
    with pytest.raises(UserError) as error_info:  # It keeps the frames of the traceback alive.
        decode_audio(content[:-1_000])
    open_paths = [Path(file.path) for file in psutil.Process().open_files()]
    assert not [path for path in open_paths if path.is_relative_to(tmp_path)], error_info
