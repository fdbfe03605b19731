"""Atomic writes, checked in every state that a kill could leave."""

import os
from pathlib import Path

import pytest

from seq2seq_jax import atomic
from tests.kill_points import read_state, record_kill_states, restore_state

OLD_FILES = {"model.onnx": b"old model", "script": b"old script", "vocabulary": b"old vocabulary"}
NEW_FILES = {"model.jax": b"new model", "script": b"new script", "vocabulary": b"new vocabulary"}
USER_FILES = {"notes.txt": b"notes", "data": None, "data/input.txt": b"input"}


def read_visible_state(directory):
    state = read_state(directory)
    return {name: content for name, content in state.items() if not name.startswith(".")}


def replace_old_files(directory):
    atomic.replace_files(directory, NEW_FILES, obsolete_names=OLD_FILES)


@pytest.fixture
def directory():
    files = OLD_FILES | USER_FILES
    return restore_state({f"out/{name}": content for name, content in files.items()}) / "out"


def test_record_kill_states_detects_non_atomic_write(directory):
    with record_kill_states(directory) as states:
        (directory / "script").write_bytes(b"new")
    assert {state["script"] for state in states} == {b"old script", b"", b"new"}


def test_write_file_leaves_old_or_new_content(directory):
    with record_kill_states(directory) as states:
        atomic.write_file(directory / "script", "new")
    assert {state["script"] for state in states} == {b"old script", b"new"}


def test_open_file_keeps_old_content_if_block_raises(directory):
    with pytest.raises(RuntimeError), atomic.open_file(directory / "script") as file:
        file.write(b"partial")
        raise RuntimeError
    assert read_state(directory) == OLD_FILES | USER_FILES


def test_open_file_allows_concurrent_writers_of_shared_file(directory):
    path = directory / "script"
    with atomic.open_file(path, is_shared=True) as outer_file:
        outer_file.write(b"outer")
        with atomic.open_file(path, is_shared=True) as inner_file:
            inner_file.write(b"inner")
        assert path.read_bytes() == b"inner"
    assert read_state(directory) == OLD_FILES | USER_FILES | {"script": b"outer"}


def test_replace_files_leaves_old_or_new_files(directory):
    Path("first").mkdir()
    Path("second").mkdir()
    if not atomic._exchange_directories(Path("first"), Path("second")):
        pytest.skip("this filesystem cannot exchange directories")
    inode = directory.stat().st_ino
    with record_kill_states(directory.parent) as states:
        replace_old_files(directory)
    assert directory.stat().st_ino == inode
    for state in states:
        killed_path = restore_state(state) / "out"
        assert read_visible_state(killed_path) in (OLD_FILES | USER_FILES, NEW_FILES | USER_FILES)
        replace_old_files(killed_path)
        assert read_state(killed_path) == NEW_FILES | USER_FILES
        assert os.listdir(killed_path.parent) == ["out"]


def test_replace_files_creates_complete_directory_or_none():
    with record_kill_states(".") as states:
        replace_old_files(Path("out"))
    for state in states:
        killed_path = restore_state(state) / "out"
        assert not killed_path.exists() or read_state(killed_path) == NEW_FILES
        replace_old_files(killed_path)
        assert os.listdir(killed_path.parent) == ["out"]


def test_replace_files_without_exchange_never_mixes_files(directory, monkeypatch):
    monkeypatch.setattr(atomic, "_exchange_directories", lambda *_: False)
    with record_kill_states(directory.parent) as states:
        replace_old_files(directory)
    for state in states:
        killed_path = restore_state(state) / "out"
        if (killed_path / "vocabulary").exists():
            assert read_visible_state(killed_path) in (
                OLD_FILES | USER_FILES,
                NEW_FILES | USER_FILES,
            )
        else:
            assert atomic.is_replacement_interrupted(killed_path)
        replace_old_files(killed_path)
        assert read_state(killed_path) == NEW_FILES | USER_FILES


def test_replace_files_changes_nothing_on_full_disk(directory, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        replace_old_files(directory)
    assert read_state(directory) == OLD_FILES | USER_FILES


def test_link_file_copies_without_hard_links(directory, monkeypatch):
    def raise_unsupported(*arguments):
        raise OSError(95, "Operation not supported")

    monkeypatch.setattr(os, "link", raise_unsupported)
    atomic.link_file(directory / "script", directory / "new/script")
    assert (directory / "new/script").read_bytes() == b"old script"
