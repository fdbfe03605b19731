import logging
import mmap
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from etils import epath

from seq2seq_jax import UserError
from seq2seq_jax.data import cache, disk_sequence, token_cache
from seq2seq_jax.data.cache_entry import write_entry
from seq2seq_jax.log import log
from seq2seq_jax.tasks.text import corpus, encoding
from seq2seq_jax.training.api import TrainArguments, create_job
from tests.data.support import snapshot_dataset
from tests.support import PAIRS, WORDS, build_dataset, write_table


@pytest.fixture
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("seq2seq_jax.data.splits.MAX_HELD_OUT", 3)
    return cache.get_directory(encoding.CACHE_NAME)


def treat_data_as_large(monkeypatch):
    monkeypatch.setattr(disk_sequence, "CHUNK_SIZE", 12)
    monkeypatch.setattr(token_cache, "MIN_CACHED_EXAMPLES", 1)


def load_dataset(settings):
    return build_dataset({"train": write_table("a.tsv", PAIRS)}, settings=settings)


@pytest.mark.parametrize("settings", [{"data.max_length": 3}, {"model.copy": True}])
def test_cached_dataset_matches_in_memory_dataset(monkeypatch, cache_directory, settings):
    expected = snapshot_dataset(load_dataset(settings))
    assert not cache_directory.exists()
    treat_data_as_large(monkeypatch)
    assert snapshot_dataset(load_dataset(settings)) == expected

    with monkeypatch.context() as patch:
        # A cache miss would call this function.
        patch.setattr("seq2seq_jax.tasks.text.vocabularies.create_tokenizers", None)
        cached_dataset = load_dataset(settings | {"model.hidden": 8})
    assert snapshot_dataset(cached_dataset) == expected
    assert isinstance(cached_dataset.sources.steps.base, mmap.mmap)

    (entry,) = cache_directory.iterdir()
    (entry / token_cache.ENTRY_FILE).unlink()  # Truncating a memory-mapped file in place is unsafe.
    (entry / token_cache.ENTRY_FILE).write_bytes(b"")
    assert snapshot_dataset(load_dataset(settings)) == expected


def test_cache_is_keyed_by_vocabulary_size_and_keeps_four_entries(monkeypatch, cache_directory):
    treat_data_as_large(monkeypatch)
    for size in range(1, 6):
        dataset = load_dataset({"data.target_vocabulary": size})
        assert len(dataset.tokenizers.target.vocabulary) == min(size, 3)
    assert len(list(cache_directory.iterdir())) == 4


SENTENCE_ROWS = [
    ("english", "note", "german"),
    *((f"{word} x", "-", f"y {word}") for word in [*WORDS, *WORDS[:60]]),
    ("empty", "-", ""),
]


def load_sentences(
    path="a.tsv", cache_dir="shared", columns="source:english,target:german", **data
):
    settings = {"data.source_tokens": "word"} | {f"data.{name}": data[name] for name in data}
    arguments = TrainArguments(train=path, columns=columns, settings=settings, cache_dir=cache_dir)
    dataset = create_job(arguments).dataset
    dataset.log_summary()
    return dataset


@pytest.fixture
def sentence_file(cache_directory):
    return write_table("a.tsv", SENTENCE_ROWS)


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """A directory that stands for gs://bucket/cache."""
    directory = tmp_path / "bucket"

    class BucketPath(Path):
        def open(self, mode):
            self.parent.mkdir(parents=True, exist_ok=True)  # A bucket has no directories.
            return epath.Path(self).open(mode)

        def stat(self):
            return epath.Path(self).stat()

    monkeypatch.setattr(token_cache, "open_bucket", lambda url: BucketPath(directory))
    return directory


def forbid_computation(patch):
    patch.setattr("seq2seq_jax.tasks.text.corpus.read_examples", None)
    patch.setattr("seq2seq_jax.tasks.text.vocabularies.create_tokenizers", None)


def list_entries(directory):
    return sorted(Path(directory).glob(f"*/*/{token_cache.ENTRY_FILE}"))


def test_copy_of_the_data_reuses_the_cache_and_logs_the_same(sentence_file, monkeypatch, capsys):
    shutil.copy(sentence_file, "copy.tsv")
    expected = snapshot_dataset(load_sentences("copy.tsv", cache_dir=None))
    expected_lines = capsys.readouterr().err.splitlines()
    for subject in ("copy.tsv: source is", "duplicate pairs", "warning: not training on 1 pair"):
        assert any(subject in line for line in expected_lines)

    log.setLevel(logging.ERROR)  # As on all hosts but the first.
    try:
        load_sentences()
    finally:
        log.setLevel(logging.INFO)
    assert not capsys.readouterr().err

    forbid_computation(monkeypatch)
    assert snapshot_dataset(load_sentences("copy.tsv")) == expected
    lines = capsys.readouterr().err.splitlines()
    assert [line for line in lines if "are cached in shared" not in line] == expected_lines


def test_repeated_log_names_the_current_shards(cache_directory, capsys):
    Path("old").mkdir()
    for name in ("1.tsv", "2.tsv"):
        write_table(f"old/{name}", SENTENCE_ROWS)
    load_sentences("old")
    capsys.readouterr()
    load_sentences(Path("old").rename("new"))
    messages = capsys.readouterr().err
    assert "examples are cached" in messages and "from new/1.tsv to new/2.tsv" in messages


@pytest.mark.parametrize(
    "change", [{}, {"seed": 1}, {"deduplicate": True}, {"columns": "source:german,target:english"}]
)
def test_other_content_or_settings_miss_the_cache(sentence_file, change):
    original = snapshot_dataset(load_sentences())
    if not change:  # Only the content differs: the size and the modification time are the same.
        status = os.stat(sentence_file)
        Path(sentence_file).write_text(Path(sentence_file).read_text().replace("x", "z"))
        os.utime(sentence_file, ns=(status.st_atime_ns, status.st_mtime_ns))
    expected = snapshot_dataset(load_sentences(cache_dir=None, **change))
    assert snapshot_dataset(load_sentences(**change)) == expected != original


def test_file_that_changes_while_it_is_read_is_not_cached(sentence_file, monkeypatch):
    read_examples = corpus.read_examples

    def change_and_read(*arguments):
        write_table(sentence_file, SENTENCE_ROWS[:50])
        return read_examples(*arguments)

    monkeypatch.setattr(corpus, "read_examples", change_and_read)
    load_sentences()
    assert [entry.parts[1] for entry in list_entries("shared")] == [encoding.CACHE_NAME]


@pytest.mark.parametrize("damage", ["truncated", "one bit", "swapped"])
def test_damaged_entries_are_rebuilt(sentence_file, damage):
    expected = snapshot_dataset(load_sentences())
    entries = list_entries("shared")
    contents = [entry.read_bytes() for entry in entries]
    for entry, content, other_content in zip(entries, contents, contents[::-1], strict=True):
        flipped = content[:-20] + bytes([content[-20] ^ 1]) + content[-19:]
        damaged = {"truncated": content[:-1], "one bit": flipped, "swapped": other_content}[damage]
        entry.unlink()
        entry.write_bytes(damaged)
        entry.with_name(".killed.partial").write_bytes(content[:100])

    assert snapshot_dataset(load_sentences()) == expected
    assert [entry.read_bytes() for entry in entries] == contents
    assert not list(Path("shared").rglob("*.partial"))


def test_writer_that_is_overtaken_uses_the_other_entry(sentence_file, monkeypatch, capsys):
    def write_after_other_writer(*arguments):
        monkeypatch.setattr(token_cache, "write_entry", write_entry)
        snapshots.append(snapshot_dataset(load_sentences()))
        write_entry(*arguments)

    snapshots = []
    monkeypatch.setattr(token_cache, "write_entry", write_after_other_writer)
    assert [snapshot_dataset(load_sentences())] == snapshots
    assert "cannot cache" not in capsys.readouterr().err


def test_full_disk_costs_only_the_cache(sentence_file, monkeypatch, capsys):
    expected = snapshot_dataset(load_sentences(cache_dir=None))
    monkeypatch.setattr(token_cache, "write_entry", Mock(side_effect=OSError(28, "disk full")))
    assert snapshot_dataset(load_sentences()) == expected
    assert "warning: cannot cache the tokens" in capsys.readouterr().err
    assert not [path for path in Path("shared").rglob("*") if path.is_file()]


def test_other_hosts_reuse_and_repair_the_bucket(sentence_file, bucket, monkeypatch, tmp_path):
    def load_on_host(name):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        return snapshot_dataset(load_sentences(cache_dir="gs://bucket/cache"))

    expected = load_on_host("first")
    # The first host has a local copy to upload, and the second must compute one.
    for host in ("first", "second"):
        for entry in list_entries(bucket):
            entry.write_bytes(entry.read_bytes()[:100])
        assert load_on_host(host) == expected
        with monkeypatch.context() as patch:
            forbid_computation(patch)
            assert load_on_host(f"after {host}") == expected


@pytest.mark.parametrize(
    ("cache_dir", "message"),
    [
        ("s3://bucket/cache", "must be a directory or gs://"),
        ("", "must be a directory or gs://"),
        ("a.tsv/cache", "cannot use --cache_dir=a.tsv/cache: Not a directory"),
    ],
)
def test_unusable_cache_directory_is_refused(sentence_file, cache_dir, message):
    with pytest.raises(UserError, match=message):
        load_sentences(cache_dir=cache_dir)


@pytest.mark.parametrize("experiment", ["speech", "forecast"])
def test_cache_directory_is_refused_for_other_data(sentence_file, experiment):
    with pytest.raises(UserError, match="--cache_dir requires text data"):
        build_dataset({"train": sentence_file}, experiment=experiment, cache_dir="shared")
