"""Run directories on gs://. No request is sent: the bucket is a local directory.

A fake store replaces gcsfs, and Orbax gets paths in that directory in place of gs:// URLs.
"""

import io
import itertools
import os
import re
import shutil
import sys
import types
from collections.abc import MutableMapping

import fsspec
import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.runs import remote, staging
from seq2seq_jax.runs.checkpoints import CheckpointManager
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.metadata import read_metadata
from seq2seq_jax.runs.remote import ARRAYS_PREFIX, CHECKPOINT_COMMIT_FILE, Lease
from seq2seq_jax.runs.results import read_metrics_log
from tests.support import assert_close
from tests.training.support import list_checkpoint_steps, train_tiny_run

pytestmark = pytest.mark.slow

RUN_PREFIX = "bucket/my run"
URL = f"gs://{RUN_PREFIX}"
LEASE_NAME = f"{RUN_PREFIX}/.lease"


class DirectoryObjects(MutableMapping):
    """The content of each object, by name, as files below `root`."""

    def __init__(self, root):
        self.root = root

    def __getitem__(self, name):
        try:
            return self._get_path(name).read_bytes()
        except FileNotFoundError:
            raise KeyError(name) from None

    def __setitem__(self, name, content):
        self._get_path(name).parent.mkdir(parents=True, exist_ok=True)
        self._get_path(name).write_bytes(content)

    def __delitem__(self, name):
        self._get_path(name).unlink()

    def __iter__(self):
        for directory, _, names in os.walk(self.root):
            prefix = directory.removeprefix(f"{self.root}/").replace("%2E", ".")
            yield from (f"{prefix}/{name}" for name in names)

    def __len__(self):
        return len(list(iter(self)))

    def _get_path(self, name):
        return self.root / name.replace("..", "%2E%2E")


class FakeStore:
    """A `remote.ObjectStore`, with the preconditions of gcsfs.

    Attributes:
        objects: The content of each object, by name.
        failing_suffix: A write to a name with this suffix raises `ConnectionError`.
        before_write: Is called with the name before each write.
        transferred_names: The objects that were uploaded from, or downloaded to, a local file.
    """

    def __init__(self, root):
        self.objects = DirectoryObjects(root)
        self.transferred_names = set()
        self.failing_suffix = None
        self.before_write = lambda name: None
        self._generations = {}
        self._generation_counter = itertools.count(2)

    def find(self, root, detail):
        return {name: self.info(name) for name in list(self.objects) if name.startswith(root)}

    def info(self, name):
        self.cat_file(name)
        return {"generation": str(self._generations.get(name, 1))}

    def cat_file(self, name):
        if name not in self.objects:
            raise FileNotFoundError(name)
        return self.objects[name]

    def open(self, name, mode):
        return io.BytesIO(self.cat_file(name))

    def cp_file(self, source_name, name):
        self.before_write(name)
        self.write_unconditionally(name, self.cat_file(source_name))

    def get_file(self, name, local_path):
        self.transferred_names.add(name)
        with open(local_path, "wb") as file:
            file.write(self.cat_file(name))

    def pipe_file(self, name, content, if_generation_match):
        self.before_write(name)
        if self.failing_suffix and name.endswith(self.failing_suffix):
            raise ConnectionError("no route")
        if remote.read_generation(self, name) != if_generation_match:
            raise OSError("the generation differs") if if_generation_match else FileExistsError()
        self.write_unconditionally(name, content)

    def put_file(self, local_path, name, if_generation_match):
        self.transferred_names.add(name)
        with open(local_path, "rb") as file:
            self.pipe_file(name, file.read(), if_generation_match)

    def rm_file(self, name):
        self.cat_file(name)
        del self.objects[name]

    def write_unconditionally(self, name, content):
        self.objects[name] = content
        self._generations[name] = next(self._generation_counter)

    def replace_objects(self, objects):
        shutil.rmtree(self.objects.root, ignore_errors=True)
        self.objects.update(objects)

    def list_checkpoint_names(self):
        return {name.split("/")[3] for name in self.objects if "/checkpoints/" in name}


def delete_local_copies():
    """Simulates moving to another machine."""
    remote._get_temporary_directory.cache_clear()
    remote._sync_records.clear()


@pytest.fixture
def store(monkeypatch, tmp_path):
    fake_store = FakeStore(tmp_path / "buckets")
    get_url = remote.BucketMirror.get_url

    def get_local_url(mirror, path):
        url = get_url(mirror, path)
        return url and url.replace("gs://", f"{fake_store.objects.root}/")

    monkeypatch.setattr(remote.BucketMirror, "get_url", get_local_url)
    monkeypatch.setitem(sys.modules, "gcsfs", types.ModuleType("gcsfs"))
    monkeypatch.setattr(fsspec, "filesystem", lambda *args, **kwargs: fake_store)
    monkeypatch.setattr(remote, "LEASE_RENEWAL_SECONDS", 0.02)
    monkeypatch.setattr(remote, "LEASE_EXPIRY_SECONDS", 1.0)
    delete_local_copies()
    return fake_store


def test_run_resumes_on_another_machine_after_failed_upload(store, trained_run, capsys):
    store.failing_suffix = f"40/{CHECKPOINT_COMMIT_FILE}"
    with pytest.raises(UserError, match="cannot reach gs://bucket/my run: ConnectionError"):
        train_tiny_run(workdir=URL)
    assert store.list_checkpoint_names() == {"20", "40"}

    store.failing_suffix = None
    store.objects[LEASE_NAME] = b"expired token"
    store.objects["bucket/my run 2/other"] = b""
    delete_local_copies()
    assert_close(train_tiny_run(workdir=URL).results["loss"], trained_run.results["loss"])
    assert "resuming from step 20" in capsys.readouterr().err

    delete_local_copies()
    run = seq2seq_jax.load(URL)
    assert_close(run.weights, trained_run.weights)
    assert run.results
    assert read_metrics_log(run.directory)[-1]["step"] == 60
    expected_steps = list_checkpoint_steps(trained_run.directory.path)
    assert store.list_checkpoint_names() == {str(step) for step in expected_steps}
    for name in ("splits/test.jsonl", "results.json"):
        assert f"{RUN_PREFIX}/{name}" in store.objects
        assert (run.directory.path / name).exists()
    assert any("tfevents" in name for name in store.objects)
    assert LEASE_NAME not in store.objects
    assert not any(ARRAYS_PREFIX in name for name in store.transferred_names)
    with pytest.raises(UserError, match="--output must be a local path"):
        seq2seq_jax.write_report(URL)
    with pytest.raises(UserError, match="such as gs://bucket/my run_2"):
        train_tiny_run(workdir=URL, seed=1)


def test_seeds_share_lease_and_resume_on_another_machine(store, multi_seed_run):
    store.failing_suffix = f"seed_1/checkpoints/40/{CHECKPOINT_COMMIT_FILE}"
    with pytest.raises(UserError, match="cannot reach"):
        train_tiny_run(workdir=URL, seeds=3)
    store.failing_suffix = None
    delete_local_copies()
    assert seq2seq_jax.load(URL).members

    # With all the seeds at the same step, resuming compiles only one program.
    store.replace_objects(
        {name: store.objects[name] for name in store.objects if "/40/" not in name}
    )
    train_tiny_run(workdir=URL, seeds=3)

    delete_local_copies()
    assert_close(seq2seq_jax.load(f"{URL}/seed_2").weights, multi_seed_run.members[2].weights)
    assert seq2seq_jax.load(URL).results["seeds"] == [0, 1, 2]


def test_renewed_lease_excludes_second_trainer(store):
    with RunDirectory(URL).lock(), pytest.raises(UserError, match="another process is training"):
        Lease(store, RUN_PREFIX).__enter__()
    assert not store.objects


@pytest.mark.parametrize("has_expired_lease", [False, True])
def test_only_first_of_two_racing_trainers_acquires_lease(store, has_expired_lease, monkeypatch):
    monkeypatch.setattr(remote, "LEASE_EXPIRY_SECONDS", 0.05)
    store.replace_objects({LEASE_NAME: b"expired token"} if has_expired_lease else {})
    store.before_write = lambda name: store.write_unconditionally(name, b"winner")
    with pytest.raises(UserError, match="another process is training"):
        Lease(store, RUN_PREFIX).__enter__()
    assert store.objects == {LEASE_NAME: b"winner"}


@pytest.mark.parametrize("is_successor_running", [True, False])
def test_trainer_changes_no_object_after_losing_lease(store, is_successor_running, monkeypatch):
    monkeypatch.setattr(remote, "LEASE_RENEWAL_SECONDS", 60)  # The renewal thread never runs.
    directory = RunDirectory(URL)
    with pytest.raises(UserError, match="taken over"), directory.lock():
        directory.write_json("kept.json", {})
        directory.upload()
        if is_successor_running:
            store.write_unconditionally(LEASE_NAME, b"successor")
        else:
            store.rm_file(LEASE_NAME)
        expected_objects = dict(store.objects)
        (directory.path / "kept.json").unlink()
        with pytest.raises(UserError, match="taken over"):
            directory.upload()
        directory.write_json("late.json", {})
    assert store.objects == expected_objects


def test_stalled_upload_does_not_overwrite_successor(store):
    def write_as_successor(name):
        if name != LEASE_NAME:
            store.write_unconditionally(name, b"successor")

    directory = RunDirectory(URL)
    store.before_write = write_as_successor
    with pytest.raises(UserError), directory.lock():
        directory.write_json("results.json", {})
    assert store.objects[f"{RUN_PREFIX}/results.json"] == b"successor"


def test_download_retries_if_listed_object_is_deleted(store, monkeypatch):
    store.replace_objects({f"{RUN_PREFIX}/{name}": b"{}" for name in ("settings.json", "old")})
    get_file = store.get_file

    def delete_and_get_file(name, local_path):
        store.objects.pop(f"{RUN_PREFIX}/old", None)
        get_file(name, local_path)

    monkeypatch.setattr(store, "get_file", delete_and_get_file)
    assert [file.name for file in RunDirectory(URL).path.iterdir()] == ["settings.json"]


def test_objects_outside_a_run_are_neither_changed_nor_downloaded(store):
    store.replace_objects({f"{RUN_PREFIX}/checkpoints/1/other": b"x", f"{RUN_PREFIX}/../out": b"x"})
    with pytest.raises(UserError, match="holds other files"):
        train_tiny_run(workdir=URL)
    assert len(store.objects) == 2
    local_path = RunDirectory(URL).path
    assert not (local_path.parent / "out").exists()
    assert not (local_path / "checkpoints/1/other").read_bytes()


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs://", "gs://bucket/../run"])
def test_invalid_url_is_rejected(store, url):
    with pytest.raises(UserError, match="--workdir must"):
        RunDirectory(url)


def test_overwrite_leaves_old_or_new_run_after_each_upload(store, trained_run, multi_seed_run):
    def upload_run(run):
        directory = RunDirectory(URL)
        with directory.lock(), staging.replace_run(directory) as pending:
            ignore = shutil.ignore_patterns(".lock")
            shutil.copytree(run.directory.path, pending.path, ignore=ignore, dirs_exist_ok=True)

    def read_inference_files(directory):
        files = [directory.path / "settings.json", directory.path / "results.json"]
        for member in directory.list_members(read_metadata(directory)) or [directory]:
            files += sorted(member.path.glob("checkpoints/*/weights/**/*"))
        return [file.read_bytes() for file in files if file.is_file()]

    states = []
    rm_file = store.rm_file

    def record_state(name):
        if name != LEASE_NAME:
            states.append(dict(store.objects))

    def record_state_and_remove(name):
        states.append(dict(store.objects))
        rm_file(name)

    upload_run(multi_seed_run)
    store.before_write = record_state
    store.rm_file = record_state_and_remove
    upload_run(trained_run)

    assert not any(".pending" in name or "seed_" in name for name in store.objects)
    old_files = read_inference_files(multi_seed_run.directory)
    new_files = read_inference_files(trained_run.directory)
    is_new = []
    for state in states[:: len(states) // 16]:
        store.replace_objects(state)
        delete_local_copies()
        files = read_inference_files(RunDirectory(URL))
        assert files in (old_files, new_files)
        is_new.append(files == new_files)
    assert is_new == sorted(is_new)
    assert 0 < sum(is_new) < len(is_new)


def test_more_steps_resume_on_another_machine_after_failed_upload(store, trained_run, capsys):
    train_tiny_run(workdir=URL)
    store.failing_suffix = f"100/{CHECKPOINT_COMMIT_FILE}"
    with pytest.raises(UserError, match="cannot reach"):
        train_tiny_run({"train.steps": 100}, workdir=URL)
    store.failing_suffix = None
    delete_local_copies()
    assert seq2seq_jax.load(URL).results["steps"] == 60

    train_tiny_run({"train.steps": 100}, workdir=URL)

    assert "resuming from step 80" in capsys.readouterr().err
    delete_local_copies()
    assert seq2seq_jax.load(URL).results["steps"] == 100
    assert not any(".pending" in name for name in store.objects)
    assert not any(ARRAYS_PREFIX in name for name in store.transferred_names)


def save_checkpoint(workdir, step, value):
    directory = RunDirectory(workdir)
    with directory.lock():
        directory.write_json("settings.json", {})
        checkpoints = CheckpointManager(directory)
        checkpoints.recover_progress()
        variables = {"params": {"kernel": np.full(3, value)}}
        checkpoints.save(step, {"step": step}, variables, training_state={"count": step})


def read_checkpoint_value(workdir):
    checkpoints = CheckpointManager(RunDirectory(workdir))
    variables = checkpoints.restore_best_variables({"params": {"kernel": np.zeros(3)}})
    return variables["params"]["kernel"][0]


def list_array_directories(store):
    return {"/".join(name.split("/")[3:5]) for name in store.objects if ARRAYS_PREFIX in name}


def test_checkpoint_opens_after_copy_from_bucket_to_disk_and_back(store):
    save_checkpoint(URL, step=1, value=1.0)
    store.failing_suffix = CHECKPOINT_COMMIT_FILE
    with pytest.raises(UserError, match="cannot reach"):
        save_checkpoint(URL, step=2, value=0.0)
    store.failing_suffix = None
    shutil.copytree(store.objects.root / RUN_PREFIX, "copy")
    assert read_checkpoint_value("copy") == 1
    save_checkpoint("copy", step=2, value=2.0)
    for name in ("back", "back [2]"):  # Orbax cannot read the second, so it is downloaded.
        shutil.copytree("copy", store.objects.root / "bucket" / name)
        assert read_checkpoint_value(f"gs://bucket/{name}") == 2
        save_checkpoint(f"gs://bucket/{name}", step=3, value=3.0)
        delete_local_copies()
        assert read_checkpoint_value(f"gs://bucket/{name}") == 3


def test_trainer_without_lease_leaves_only_arrays_that_successor_deletes(store, monkeypatch):
    monkeypatch.setattr(remote, "LEASE_RENEWAL_SECONDS", 60)  # The renewal thread never runs.
    save_checkpoint(URL, step=1, value=1.0)
    successor_objects = dict(store.objects)
    successor_directories = list_array_directories(store)
    for step in (1, 2):  # The step of the successor's checkpoint, and a later one.
        earlier_objects = dict(store.objects)
        store.replace_objects({})
        delete_local_copies()
        directory = RunDirectory(URL)
        with pytest.raises(UserError, match="taken over"), directory.lock():
            store.replace_objects(earlier_objects)
            CheckpointManager(directory).save(step, {}, {"params": {"kernel": np.zeros(3)}})
    assert successor_objects.items() < store.objects.items()
    assert len(list_array_directories(store)) == 3

    delete_local_copies()
    assert read_checkpoint_value(URL) == 1
    directory = RunDirectory(URL)
    with directory.lock():
        assert CheckpointManager(directory).recover_progress() == {"step": 1}
    assert list_array_directories(store) == successor_directories


def test_flipped_bit_in_bucket_is_quarantined(store):
    save_checkpoint(URL, step=1, value=1.0)
    save_checkpoint(URL, step=2, value=2.0)
    name = next(name for name in store.objects if re.search("/2/.*/weights/ocdbt.*/d/", name))
    content = store.objects[name]
    store.objects[name] = content[:-1] + bytes([content[-1] ^ 1])
    with pytest.raises(UserError, match="checkpoints/2 in gs://bucket/my run is damaged"):
        read_checkpoint_value(URL)
    directory = RunDirectory(URL)
    with directory.lock():
        assert CheckpointManager(directory).recover_progress() == {"step": 1}
    assert store.list_checkpoint_names() == {"1"}
    assert store.objects[name.replace("checkpoints/2", "damaged/2_1")][:-1] == content[:-1]


def test_load_retries_if_trainer_deletes_arrays_from_bucket(store):
    save_checkpoint(URL, step=1, value=1.0)
    checkpoints = CheckpointManager(RunDirectory(URL))
    save_checkpoint("gs://bucket/later", step=2, value=2.0)
    shutil.rmtree(store.objects.root / RUN_PREFIX)
    shutil.copytree(store.objects.root / "bucket/later", store.objects.root / RUN_PREFIX)
    variables = checkpoints.restore_best_variables({"params": {"kernel": np.zeros(3)}})
    assert variables["params"]["kernel"][0] == 2
