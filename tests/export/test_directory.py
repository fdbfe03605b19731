"""What an export writes and leaves unchanged, and that what it writes can be loaded."""

import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax import UserError, atomic
from seq2seq_jax.export import directory, serialization
from seq2seq_jax.export.onnx import graph, rules
from seq2seq_jax.export.predict import Model, import_onnxruntime
from seq2seq_jax.tasks.text.dev_calibration import DevCalibration
from tests.kill_points import read_state, record_kill_states, restore_state
from tests.support import HAS_ONNX, WORDS, create_random_run, requires_onnx, run_python

pytestmark = pytest.mark.slow

FORMAT = "onnx" if HAS_ONNX else "jax"
USER_FILES = {"notes.txt": b"mine", "member_7.onnx": b"mine too"}
# Records the variable when onnxruntime's extension module is imported, and stops before it loads.
PRINT_TELEMETRY_VARIABLE = """
import os, runpy, sys
def check_import(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime"):
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
sys.addaudithook(check_import)
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


@pytest.fixture(scope="module")
def exported_directory(trained_run, tmp_path_factory):
    return seq2seq_jax.export_run(trained_run, tmp_path_factory.mktemp("export"), format=FORMAT)


@pytest.fixture
def earlier_export(exported_directory):
    """A copy of `trained`'s export in parent/out, with files of the user's beside it."""
    path = Path(shutil.copytree(exported_directory, "parent/out"))
    for name, content in USER_FILES.items():
        (path / name).write_bytes(content)
    return path


def read_visible_files(path):
    return {file.name: file.read_bytes() for file in path.glob("[!.]*")}


@pytest.mark.parametrize("can_exchange", [True, False], ids=["local", "NFS"])
def test_killed_export_never_mixes_old_and_new_files(earlier_export, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange_directories", lambda *paths: False)
    run = create_random_run({}, [("xy", "yx"), ("z", "z")])
    old_files = read_visible_files(earlier_export)

    with record_kill_states("parent") as states:
        seq2seq_jax.export_run(run, earlier_export, format="jax")

    new_files = read_visible_files(earlier_export)
    assert new_files.keys() == {"predict.py", "search.jax", "vocabulary.json", *USER_FILES}
    assert len(states) > 5
    exported_files = {name: new_files[name] for name in ("predict.py", "search.jax")}
    exported_files["vocabulary.json"] = new_files["vocabulary.json"]
    for state in states:
        killed_path = restore_state(state) / "out"
        files = read_visible_files(killed_path)
        assert USER_FILES.items() <= files.items()
        if can_exchange or "vocabulary.json" in files:
            assert files in (old_files, new_files)
        directory.write_export(killed_path, exported_files)
        assert new_files.items() <= read_visible_files(killed_path).items()


@pytest.mark.parametrize("directory_exists", [False, True])
def test_killed_first_export_does_not_block_its_rerun(exported_directory, directory_exists):
    files = dict(sorted(read_visible_files(exported_directory).items()))
    Path("parent/out" if directory_exists else "parent").mkdir(parents=True)

    with record_kill_states("parent") as states:
        directory.write_export(Path("parent/out"), files)

    for state in states:
        killed_path = restore_state(state) / "out"
        assert read_visible_files(killed_path) in ({}, files)
        directory.write_export(killed_path, files)
        assert read_state(killed_path) == files
        assert os.listdir(killed_path.parent) == ["out"]


def test_export_without_checksums_is_replaced_and_other_files_are_kept(earlier_export):
    metadata = json.loads((earlier_export / "vocabulary.json").read_bytes())
    del metadata["files"]
    (earlier_export / "vocabulary.json").write_text(json.dumps(metadata))
    files = directory.build_files({"predict.py": b"new", "member_1.jax": b"new"}, metadata)

    directory.write_export(earlier_export, files)

    assert read_visible_files(earlier_export) == files | USER_FILES


@pytest.mark.parametrize("vocabulary", ['["a"]', "a b", '{"source": 1, "copy": 2, "labels": 3}'])
def test_model_of_another_program_is_not_overwritten(trained_run, vocabulary):
    files = {"search.onnx": "mine", "vocabulary.json": vocabulary}
    for name, content in files.items():
        Path(name).write_text(content)
    with pytest.raises(UserError, match="was not written by export"):
        seq2seq_jax.export_run(trained_run, ".")
    assert {path.name: path.read_text() for path in Path().iterdir()} == files


@pytest.mark.parametrize("has_exported_vocabulary", [False, True])
def test_users_script_is_not_overwritten(trained_run, exported_directory, has_exported_vocabulary):
    if has_exported_vocabulary:
        shutil.copy(exported_directory / "vocabulary.json", ".")
    Path("predict.py").write_text("mine")
    with pytest.raises(UserError, match="was not written by export"):
        seq2seq_jax.export_run(trained_run, ".")
    assert Path("predict.py").read_text() == "mine"


def test_edited_script_is_not_overwritten(trained_run, earlier_export):
    with (earlier_export / "predict.py").open("a") as script:
        script.write("# My change.\n")
    state = read_state("parent")
    with pytest.raises(
        UserError, match=r"predict\.py was not written by export, or has been edited"
    ):
        seq2seq_jax.export_run(trained_run, earlier_export)
    assert read_state("parent") == state


def test_output_below_a_file_is_rejected_before_tracing(trained_run, monkeypatch):
    monkeypatch.delattr(serialization, "serialize_for_jax")
    Path("file").write_text("mine")
    with pytest.raises(UserError, match="file is a file"):
        seq2seq_jax.export_run(trained_run, "file/out")


@requires_onnx
def test_model_that_onnxruntime_cannot_load_is_rejected(trained_run, earlier_export, monkeypatch):
    # Sigmoid has no kernel for integers, as MatMul has none for bfloat16.
    def add_integer_sigmoid(builder, x, **params):
        return builder.cast(builder.add_node("Sigmoid", builder.cast(x, np.int32)), x.dtype)

    monkeypatch.setitem(rules.RULES, "tanh", add_integer_sigmoid)
    state = read_state("parent")
    with pytest.raises(UserError, match=r"onnxruntime cannot run .*Sigmoid.*--format=jax"):
        seq2seq_jax.export_run(trained_run, earlier_export, format="onnx")
    assert read_state("parent") == state


@requires_onnx
def test_invalid_dev_split_leaves_export_unchanged(trained_run, earlier_export):
    state = read_state("parent")
    with pytest.raises(UserError, match="10,001 tokens"):
        seq2seq_jax.export_run(
            trained_run, earlier_export, format="onnx", quantize=True, dev=[("a" * 10_001, "a")]
        )
    assert read_state("parent") == state


def test_training_pairs_are_exported_only_on_request(trained_run, monkeypatch, capsys):
    calibration = DevCalibration(look_up={"abcab": ["private target"]}, look_up_confidence=0.75)
    monkeypatch.setattr(type(trained_run), "dev_calibration", calibration)

    path = seq2seq_jax.export_run(trained_run, "out", format=FORMAT, look_up=True)
    assert Model(path).predict(["abcab"]) == trained_run.predict(["abcab"]) == ["private target"]
    assert "holds 1 training pair" in capsys.readouterr().err

    seq2seq_jax.export_run(trained_run, "out", format=FORMAT)
    assert "predict looks up 1 training pair that the export omits" in capsys.readouterr().err
    assert Model(path).predict(["abcab"]) == trained_run.predict(["abcab"], look_up=False)
    for content in read_state(".").values():
        assert not content or (b"abcab" not in content and b"private target" not in content)


@pytest.mark.parametrize("export_format", ["jax", pytest.param("onnx", marks=requires_onnx)])
def test_weights_over_the_size_limit_go_in_a_separate_file(trained_run, monkeypatch, export_format):
    monkeypatch.setattr(serialization, "MAX_INLINE_BYTES", 1_000)
    monkeypatch.setattr(graph, "MAX_INLINE_BYTES", 1_000)

    path = seq2seq_jax.export_run(trained_run, "out", format=export_format)

    assert Model(path).predict(WORDS[::7]) == trained_run.predict(WORDS[::7])
    largest_array = np.asarray(max(jax.tree.leaves(trained_run.variables), key=np.size))
    assert largest_array.tobytes() in (path / "search.weights").read_bytes()
    assert largest_array.tobytes() not in (path / f"search.{export_format}").read_bytes()


def test_script_exits_with_error_for_table_input(exported_directory):
    process = run_python(exported_directory / "predict.py", stdin="\nab\tba\nabc\tcba\n")
    assert process.returncode == 1
    assert "line 2 has a tab" in process.stderr


@requires_onnx
def test_script_disables_telemetry_before_it_imports_onnxruntime(exported_directory):
    result = run_python("-c", PRINT_TELEMETRY_VARIABLE, exported_directory / "predict.py")
    assert result.stdout == "1\n", result.stderr


@requires_onnx
@pytest.mark.parametrize("user_value", [None, "0"])
def test_loading_disables_telemetry_events_and_restores_the_environment(
    exported_directory, monkeypatch, user_value
):
    calls = []
    monkeypatch.setattr(import_onnxruntime(), "disable_telemetry_events", lambda: calls.append(1))
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    if user_value:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", user_value)

    Model(exported_directory)

    assert calls == [1]
    assert os.environ.get("ORT_DISABLE_TELEMETRY") == user_value
