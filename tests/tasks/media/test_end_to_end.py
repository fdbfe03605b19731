"""Audio, images, videos and arrays, from a user's table to a prediction."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
from PIL import Image

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.main import run_command
from tests.support import TINY_SETTINGS, assert_close, write_table
from tests.tasks.media.support import capture_command, generate_tone

pytestmark = pytest.mark.slow

BASE_SETTINGS = TINY_SETTINGS | {
    "model.cell": "rnn",
    "train.optimizer": "adam",
    "train.eval_every": 60,
}
AUDIO_SETTINGS = BASE_SETTINGS | {"model.encoder_layers": 1, "model.pyramid": 1}
IMAGE_SETTINGS = BASE_SETTINGS | {"model.channels": "4,8"}
LOW_LABEL = "lo"
HIGH_LABEL = "$hi^$"  # Matplotlib would parse this as invalid math.


def write_audio(path, is_high, rng):
    sample_count = rng.randint(1_500, 2_500)
    tone = generate_tone(2_000 if is_high else 300, sample_count, sample_rate=8_000)
    tone[: (sample_count + 1) // 2] = 0
    soundfile.write(path, 0.5 * tone + 0.01 * rng.randn(sample_count), 8_000)


def write_image(path, is_high, rng):
    pixels = rng.randint(60, size=(16, rng.randint(16, 24))).astype(np.uint8)
    white_rows = slice(0, 6) if is_high else slice(10, 16)
    pixels[white_rows] = 255
    Image.fromarray(pixels).save(path)


def write_video(path, is_high, rng):
    path.mkdir()
    for index in range(rng.randint(2, 4)):
        write_image(path / f"{index}.png", is_high, rng)


def write_array(path, is_high, rng):
    mean = 3 if is_high else 0
    np.save(path, 1_000 * (rng.randn(rng.randint(2, 9), 3) + mean))


class SourceKind(NamedTuple):
    experiment: str
    write_source: Callable
    suffix: str
    settings: dict

    def get_source_name(self, index):
        return f"my files/{index}{self.suffix}"

    def train(self, directory):
        """Trains on the table in `directory`/data, or resumes the run in `directory`/run."""
        return seq2seq_jax.train(
            self.experiment,
            train=directory / "data/all.tsv",
            workdir=directory / "run",
            settings=self.settings,
        )


SOURCE_KINDS = {
    "audio": SourceKind("speech", write_audio, ".wav", AUDIO_SETTINGS),
    "image": SourceKind("caption", write_image, ".png", IMAGE_SETTINGS),
    "video": SourceKind("caption", write_video, "", IMAGE_SETTINGS),
    "array": SourceKind("caption", write_array, ".npy", BASE_SETTINGS),
}


class TrainedCase(NamedTuple):
    """A run, and a source of each label that is not in its table."""

    kind: SourceKind
    directory: Path
    run: seq2seq_jax.Run
    low_source: Path
    high_source: Path

    @property
    def workdir_flag(self):
        return f"--workdir={self.directory / 'run'}"


@pytest.fixture(scope="module", params=SOURCE_KINDS)
def case(request, tmp_path_factory):
    kind = SOURCE_KINDS[request.param]
    directory = tmp_path_factory.mktemp(request.param)
    (directory / "data/my files").mkdir(parents=True)
    rng = np.random.RandomState(0)
    rows = []
    for index in range(42):
        is_high = index % 2 == 1
        kind.write_source(directory / "data" / kind.get_source_name(index), is_high, rng)
        rows.append((kind.get_source_name(index), HIGH_LABEL if is_high else LOW_LABEL))
    write_table(directory / "data/all.tsv", rows[:40])
    low_source, high_source = (directory / "data" / name for name, _ in rows[40:])
    return TrainedCase(kind, directory, kind.train(directory), low_source, high_source)


def evaluate_loss(capsys, workdir_flag):
    results_line, *_ = capture_command(capsys, "evaluate", workdir_flag)
    return json.loads(results_line)["loss"]


def test_training_learns_labels(case):
    assert case.run.results["count"] == 4
    assert case.run.results["exact_match"] == 100


def test_predict_reads_list_of_paths_and_plots_attention(case, capsys):
    list_file = case.directory / "data/new.txt"
    list_file.write_text(f"{case.kind.get_source_name(41)}\n\n{case.kind.get_source_name(40)}\n")
    outputs = capture_command(
        capsys, "predict", case.workdir_flag, f"--input={list_file}", "--plot=a.png"
    )
    assert outputs == [HIGH_LABEL, "", LOW_LABEL]
    assert len(Image.open("a.png").getcolors(maxcolors=10**6)) > 50


def test_plot_does_not_overwrite_input(case):
    input_file = case.low_source / "0.png" if case.low_source.is_dir() else case.low_source
    command = ["predict", case.workdir_flag, f"--input={case.low_source}", f"--plot={input_file}"]
    assert run_command(command) == 2


def test_jsonl_record_has_attention_and_log_prob(case, capsys):
    (line,) = capture_command(
        capsys, "predict", case.workdir_flag, f"--input={case.low_source}", "--format=jsonl"
    )
    record = json.loads(line)
    assert_close(np.sum(record["attention"], axis=1), np.ones(3), 1e-3)
    log_prob, _ = case.run.score([case.low_source, case.high_source], [LOW_LABEL, LOW_LABEL])
    assert_close(log_prob, record["log_prob"], 1e-4)


def test_evaluate_reproduces_test_loss(case, capsys):
    assert evaluate_loss(capsys, case.workdir_flag) == pytest.approx(case.run.results["loss"])


def test_run_resumes_after_corpus_moves(case, tmp_path, capsys):
    shutil.copytree(case.directory / "run", "run")
    shutil.move(case.directory / "data", "data")
    try:
        assert case.kind.train(tmp_path).results == case.run.results
        assert evaluate_loss(capsys, "--workdir=run") == pytest.approx(case.run.results["loss"])
    finally:
        shutil.move("data", case.directory / "data")


def test_resume_is_refused_after_file_contents_change(case, tmp_path):
    shutil.copytree(case.directory / "run", "run")
    Path("data/my files").mkdir(parents=True)
    shutil.copy(case.directory / "data/all.tsv", "data")
    rng = np.random.RandomState(1)
    for index in range(40):
        case.kind.write_source(Path("data", case.kind.get_source_name(index)), False, rng)
    with pytest.raises(UserError, match="other train data"):
        case.kind.train(tmp_path)


def test_segments_under_media_dir_work_in_every_subcommand(capsys, caplog):
    Path("clips").mkdir()
    waveform = 0.01 * np.random.RandomState(0).randn(80_000)
    rows = [("path", "offset", "duration", "text")]
    for index, (frequency, label) in enumerate([(300, "lo"), (2_000, "hi")] * 20):
        tone = generate_tone(frequency, 2_000, sample_rate=8_000) / 2
        tone[:801] = 0
        waveform[2_000 * index : 2_000 * (index + 1)] += tone
        rows.append(("talk.wav", str(index / 4), "0.25", label))
    soundfile.write("clips/talk.wav", waveform, 8_000)
    table = write_table("all.tsv", rows)
    run = seq2seq_jax.train(
        "speech", train=table, media_dir="clips", workdir="run", settings=AUDIO_SETTINGS
    )
    assert run.results["count"] == 4
    assert run.results["exact_match"] == 100

    def run_subcommand(name, *flags):
        return capture_command(capsys, name, "--workdir=run", *flags)

    assert evaluate_loss(capsys, "--workdir=run") == pytest.approx(run.results["loss"])
    results_line, *_ = run_subcommand("evaluate", "--test=all.tsv", "--media_dir=clips")
    assert json.loads(results_line)["count"] == 40
    assert run_subcommand("predict", "--input=all.tsv", "--media_dir=clips") == ["lo", "hi"] * 20
    assert run_subcommand("predict", "--input=clips/talk.wav#t=0.25,0.5", "--plot=a.png") == ["hi"]
    run_subcommand("report")
    assert "have moved" not in caplog.text


def test_damaged_file_is_refused_before_training():
    rng = np.random.RandomState(0)
    for index in range(20):
        write_image(f"{index}.png", is_high=index % 2 == 1, rng=rng)
    Path("13.png").write_bytes(Path("13.png").read_bytes()[:100])
    table = write_table("all.tsv", [(f"{index}.png", "a") for index in range(20)])
    with pytest.raises(UserError, match=r"all.tsv, line 14: cannot use .*13.png"):
        seq2seq_jax.train("caption", train=table)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("experiment", "settings", "message"),
    [
        ("speech", {"model.copy": True}, "model.copy requires sources that are text"),
        ("speech", {"model.pyramid": 4}, "must be at most model.encoder_layers"),
        ("speech", {"decode.unknown": "replace"}, "requires sources that are text"),
        ("caption", {"model.decoder": "tagger"}, "a tagger requires sources that are text"),
        ("caption", {"train.metrics": "mse"}, "mse requires data.form=series"),
        ("forecast", {"train.metrics": "bleu"}, "bleu requires outputs that are text"),
        ("tag", {"model.pyramid": 1}, "requires one encoder output per token"),
    ],
)
def test_incompatible_settings_are_refused(experiment, settings, message):
    with pytest.raises(UserError, match=message):
        seq2seq_jax.train(experiment, settings=settings)
