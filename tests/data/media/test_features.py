"""The feature cache, and batching from it."""

import inspect
import os
import sys
import tracemalloc
from pathlib import Path

import av
import msgspec
import numpy as np
import pytest
import soundfile

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.data import cache
from seq2seq_jax.data.media import features, paths
from seq2seq_jax.data.media.features import FeatureStore
from seq2seq_jax.data.sequences import PADDING_INDEX
from seq2seq_jax.tasks.audio import audio_io, containers, pauses
from seq2seq_jax.tasks.audio.reader import AudioReader
from seq2seq_jax.tasks.audio.whisper_features import WhisperAudioReader
from seq2seq_jax.tasks.image import image_io
from seq2seq_jax.tasks.image.readers import ArrayReader, ImageReader, VideoReader
from seq2seq_jax.tasks.media.readers import AnyMediaReader
from tests.tasks.media.support import generate_chirp, truncate_file

AUDIO_READER = AudioReader(sample_rate=8_000, mel_count=20)
ARRAY_READER = ArrayReader(mean=(0, 0), std=(1, 1))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "get_directory", lambda name: tmp_path / "cache" / name)
    features._compute_cache_key.cache_clear()
    yield
    features._compute_cache_key.cache_clear()


@pytest.fixture
def computed_sources(monkeypatch):
    """Records each source whose features `ArrayReader` computes."""
    sources = []
    compute_features = ArrayReader.compute_features

    def record_and_compute(reader, source):
        sources.append(source)
        return compute_features(reader, source)

    monkeypatch.setattr(ArrayReader, "compute_features", record_and_compute)
    return sources


def simulate_source_edit(monkeypatch, definition):
    """Changes the digest of the source file that defines a module or a class."""
    source_file = Path(inspect.getfile(definition))
    key = source_file.relative_to(Path(seq2seq_jax.__file__).parent).as_posix()
    monkeypatch.setitem(cache._SOURCE_DIGESTS, key, cache._SOURCE_DIGESTS[key][::-1])
    features._compute_cache_key.cache_clear()


def cache_audio_and_list_entries():
    soundfile.write("a.wav", generate_chirp(8_000), 8_000)
    features._compute_cache_key.cache_clear()
    AUDIO_READER.cache_features(["a.wav"])
    return {entry.name for entry in Path("cache/features").iterdir()}


def test_features_are_computed_once_and_memory_mapped(computed_sources):
    np.save("a.npy", np.ones((3, 2)))
    for _ in range(2):
        ARRAY_READER.cache_features(["a.npy"])
        FeatureStore.from_paths(ARRAY_READER, ["a.npy"]).pad_batch(np.array([0]), 4)
    assert computed_sources == ["a.npy"]
    assert isinstance(ARRAY_READER.load_features("a.npy").base, np.memmap)


def test_pad_batch_masks_padding_rows_and_gives_empty_source_one_step():
    np.save("a.npy", np.ones((3, 2)))
    store = FeatureStore.from_paths(ARRAY_READER, ["a.npy", ""])
    batch = store.pad_batch(np.array([0, PADDING_INDEX, 1]), 4)
    assert batch.values.sum(axis=(1, 2)).tolist() == [6, 0, 0]
    assert batch.mask.sum(axis=1).tolist() == [3, 0, 1]


def test_truncated_cache_file_is_recomputed(computed_sources):
    np.save("a.npy", np.ones((3, 2)))
    ARRAY_READER.cache_features(["a.npy"])
    truncate_file(next(Path("cache").rglob("*.npy")))
    ARRAY_READER.cache_features(["a.npy"])
    assert ARRAY_READER.load_features("a.npy").sum() == 6
    assert len(computed_sources) == 2


def test_changed_file_is_recomputed_without_writing_to_cache():
    np.save("a.npy", np.ones((3, 2)))
    ARRAY_READER.cache_features(["a.npy"])
    np.save("a.npy", np.ones((4, 2)))
    assert ARRAY_READER.load_features("a.npy").sum() == 8
    assert len(list(Path("cache").rglob("*.npy"))) == 1


def test_cache_directory_is_private():
    cache_audio_and_list_entries()
    assert Path("cache/features").stat().st_mode & 0o077 == 0


def test_memory_is_independent_of_corpus_size():
    sources = [f"{index}.npy" for index in range(200)]
    for index, source in enumerate(sources):
        np.save(source, np.full((500, 100), index, np.float32))  # 40 MB in total.
    tracemalloc.start()
    reader = ArrayReader.fit(sources)
    reader.cache_features(sources)
    FeatureStore.from_paths(reader, sources).pad_batch(np.array([3, 150]), 500)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 4_000_000


@pytest.mark.parametrize(
    ("reader", "dependencies"),
    [
        (AUDIO_READER, [audio_io, containers, pauses]),
        (WhisperAudioReader(16_000, 80), [AudioReader, audio_io, containers]),
        (ImageReader(8), [image_io]),
        (VideoReader(8, 8), [image_io]),
        (ARRAY_READER, []),
    ],
    ids=["audio", "whisper", "image", "video", "array"],
)
def test_cache_key_changes_with_feature_code(monkeypatch, reader, dependencies):
    for definition in [type(reader), features, paths, *dependencies]:
        previous_key = features._compute_cache_key(reader)
        simulate_source_edit(monkeypatch, definition)
        assert features._compute_cache_key(reader) != previous_key, definition


def test_cache_entry_is_replaced_only_after_edit_of_feature_code(monkeypatch):
    first_entries = cache_audio_and_list_entries()
    token_cache_key = cache.compute_key("tokens")
    simulate_source_edit(monkeypatch, seq2seq_jax.marks)
    assert cache_audio_and_list_entries() == first_entries
    assert cache.compute_key("tokens") != token_cache_key
    simulate_source_edit(monkeypatch, AudioReader)
    assert len(cache_audio_and_list_entries()) == 2


def test_new_library_versions_evict_least_recently_used_entry(monkeypatch):
    (first_entry,) = cache_audio_and_list_entries()
    os.utime(Path("cache/features", first_entry), (0, 0))
    for minor_version in range(features.MAX_CACHE_ENTRIES):
        monkeypatch.setattr(av, "ffmpeg_version_info", f"99.{minor_version}")
        entries = cache_audio_and_list_entries()
    assert len(entries) == 8
    assert first_entry not in entries


@pytest.mark.parametrize(
    ("module", "reader", "package"),
    [("av", AUDIO_READER, "av"), ("PIL.Image", ImageReader(8), "pillow")],
)
def test_missing_library_error_has_install_command(monkeypatch, module, reader, package):
    Path("a").touch()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=f"^this job requires .* -m pip install {package}"):
        reader.load_features("a")


@pytest.mark.parametrize(
    ("reader", "saved_fields"),
    [
        (AUDIO_READER, {"kind": "sound", "rate": 8_000, "mels": 20}),
        (
            WhisperAudioReader(16_000, 80, max_frames=100),
            {"kind": "whispersound", "rate": 16_000, "mels": 80, "frames": 100},
        ),
        (ImageReader(8, (0, 1)), {"kind": "picture", "height": 8, "levels": (0, 1)}),
        (VideoReader(8, 6, (0, 1)), {"kind": "clip", "height": 8, "width": 6, "levels": (0, 1)}),
        (ARRAY_READER, {"kind": "vectors", "mean": (0, 0), "deviation": (1, 1)}),
    ],
)
def test_reader_keeps_its_saved_tag_and_keys(reader, saved_fields):
    assert msgspec.convert(saved_fields, AnyMediaReader) == reader
    assert saved_fields.items() <= msgspec.to_builtins(reader).items()
