"""How the paths in a table are resolved, and how an invalid file is reported."""

import unicodedata
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from seq2seq_jax import UserError
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.tasks.audio.reader import AudioReader
from seq2seq_jax.tasks.image.readers import ArrayReader, ImageReader, VideoReader
from seq2seq_jax.tasks.media.formats import MediaFormat
from tests.tasks.media.support import generate_chirp, truncate_file

DECOMPOSED_NAME = unicodedata.normalize("NFD", "é 1.wav")
NOISE = np.random.RandomState(0).rand(80, 100) / 2
# By file name. A name without a suffix is a video.
READERS = {
    "a.wav": AudioReader(sample_rate=8_000, mel_count=20),
    "a.png": ImageReader(height=8),
    "image.npy": ImageReader(height=8),
    "a": VideoReader(height=8, width=8),
    "a.npy": ArrayReader(mean=(0, 0), std=(1, 1)),
}


@pytest.fixture
def clip_path():
    """Writes a table whose file is in a subdirectory, as in Common Voice."""
    path = Path("voice/clips/c0.mp3").absolute()
    path.parent.mkdir(parents=True)
    path.touch()
    Path("voice/t.tsv").write_text("client_id\tpath\tsentence\ns0\tc0.mp3\tlow\n")
    return str(path)


@pytest.mark.parametrize(
    ("table_name", "content"),
    [
        ("t.tsv", "clips/é 1.wav\thello"),
        ("t.tsv", f"Audio\tTranscript\r\n clips\\{DECOMPOSED_NAME} \thello\r\n"),
        ("t.tsv", "client_id\tpath\tsentence\n7\tclips/é 1.wav\thello"),
        ("t.csv", "text;file_name\nhello;clips/é 1.wav"),
        ("t.jsonl", '{"duration": 1, "text": "hello", "audio_filepath": "clips/é 1.wav"}'),
    ],
)
def test_path_is_relative_to_its_table(table_name, content):
    audio_path = Path("data/clips", DECOMPOSED_NAME).absolute()
    audio_path.parent.mkdir(parents=True)
    soundfile.write(audio_path, generate_chirp(8_000), 8_000)
    Path("data", table_name).write_text(content, "utf-8")
    (example,) = MediaFormat().read_pairs(f"data/{table_name}", ReadOptions())
    assert audio_path.samefile(example.source)
    assert example.target == "hello"
    assert list(MediaFormat().read_inputs(f"data/{table_name}", ReadOptions())) == [example.source]


@pytest.mark.usefixtures("clip_path")
def test_missing_file_error_suggests_media_dir():
    with pytest.raises(UserError, match=r"t.tsv, line 2: .*voice/c0.mp3: No such .*--media_dir"):
        MediaFormat().read_pairs("voice/t.tsv", ReadOptions())


def test_media_dir_applies_to_pairs(clip_path):
    examples = MediaFormat().read_pairs("voice/t.tsv", ReadOptions(media_dir="voice/clips"))
    assert [example.to_pair() for example in examples] == [(clip_path, "low")]


@pytest.mark.parametrize("input_path", ["voice/t.tsv", "c0.mp3", "voice/clips/c0.mp3"])
def test_media_dir_applies_to_inputs(clip_path, input_path):
    options = ReadOptions(media_dir="voice/clips")
    assert list(MediaFormat().read_inputs(input_path, options)) == [clip_path]


def write_truncated_wav(path):
    soundfile.write(path, NOISE.ravel(), 8_000)
    truncate_file(path)


def write_truncated_png(path):
    Image.fromarray(NOISE > 0.2).save(path)
    truncate_file(path)


def write_video_with_empty_frame(path):
    path.mkdir()
    (path / "7.png").touch()


@pytest.mark.parametrize(
    ("file_name", "write_file", "message"),
    [
        ("a.wav", lambda path: None, "No such file"),
        ("a.wav", lambda path: path.write_text("hello"), "not recognized"),
        ("a.wav", write_truncated_wav, "truncated"),
        ("a.wav", lambda path: soundfile.write(path, [0.5, -0.5] * 9_999, 48_000), "above 4,000"),
        ("a.wav", lambda path: soundfile.write(path, [], 8_000), "has no samples"),
        ("a.wav", lambda path: soundfile.write(path, [np.nan], 8_000, "FLOAT"), "not finite"),
        ("a.png", lambda path: path.write_text("hello"), "not an image"),
        ("a.png", write_truncated_png, "truncated"),
        ("a.png", lambda path: Image.new("1", (2_000, 1)).save(path), "16,000 columns"),
        ("image.npy", lambda path: np.save(path, [1]), "reads single images"),
        ("a", Path.mkdir, "no PNG or JPEG frames"),
        ("a", write_video_with_empty_frame, "7.png"),
        ("a.npy", lambda path: np.save(path, np.ones((2, 3))), "3 features, but other .* have 2"),
        ("a.npy", lambda path: np.save(path, np.ones((2, 2, 2))), r"shape \(frames, features\)"),
        ("a.npy", lambda path: np.save(path, [[1, np.inf]]), "not finite"),
        ("a.npy", lambda path: np.save(path, [[1, -3e38]]), r"exceed 1e\+30"),
        ("a.npy", lambda path: np.save(path, np.array([{}, {}])), "objects"),
    ],
)
def test_invalid_file_error_names_its_row(file_name, write_file, message):
    write_file(Path(file_name))
    Path("list.tsv").write_text(f"path\ttext\n\n{file_name}\thello\n")
    pattern = rf"^list.tsv, line 3: cannot use /\S*{file_name}: .*{message}"
    with pytest.raises(UserError, match=pattern):
        examples = MediaFormat().read_pairs("list.tsv", ReadOptions())
        READERS[file_name].cache_features(example.source for example in examples)
