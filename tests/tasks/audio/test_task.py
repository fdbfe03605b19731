"""Speaker-disjoint splits, speed perturbation, long recordings and word timestamps."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.main import run_command
from tests.support import TINY_SETTINGS, build_dataset
from tests.tasks.audio.support import SAMPLE_RATE, write_tone_words
from tests.tasks.media.support import capture_command, generate_tone

pytestmark = pytest.mark.slow

SETTINGS = TINY_SETTINGS | {
    "data.mels": 8,
    "model.cell": "gru",
    "model.encoder_layers": 1,
    "model.pyramid": 1,
    "model.masking": 0,
    "train.optimizer": "adam",
    "train.steps": 300,
    "train.horizon": 300,
    "train.eval_every": 300,
    "train.max_buckets": 1,
    "decode.beam": 1,
}
LONG_TRANSCRIPT = list("abbaba" * 6)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """60 recordings by 10 speakers."""
    directory = tmp_path_factory.mktemp("recordings")
    rng = np.random.RandomState(0)
    rows = []
    for index in range(60):
        words = rng.choice(["a", "b"], rng.randint(2, 5))
        path = directory / f"{index}.wav"
        write_tone_words(path, words, pauses=rng.uniform(0.05, 0.2, len(words)))
        rows.append({"path": str(path), "text": " ".join(words), "Speaker": f"s{index % 10}"})
    return rows


@pytest.fixture
def oversized_rows():
    soundfile.write("long.wav", np.zeros(101 * SAMPLE_RATE), SAMPLE_RATE)
    return [{"path": "long.wav", "text": "a", "Speaker": f"s{index}"} for index in range(10)]


@pytest.fixture(scope="module")
def ctc_run(rows, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("ctc_run")
    return seq2seq_jax.train("speech:ctc", train=rows, workdir=workdir, settings=SETTINGS)


@pytest.fixture
def word_starts():
    """Writes `LONG_TRANSCRIPT` to talk.wav, which lasts 115 seconds."""
    return write_tone_words("talk.wav", LONG_TRANSCRIPT, pauses=[9, 0.1, 0.15] * 12)


@pytest.mark.parametrize(
    ("settings", "expected_counts"), [({}, [8, 1, 1]), ({"data.folds": 5}, [7, 1, 2])]
)
def test_splits_and_folds_are_speaker_disjoint(rows, settings, expected_counts):
    dataset = build_dataset({"train": rows}, experiment="speech", settings=settings)
    speakers_by_split = [
        {example.source.speaker for example in examples} for examples in dataset.splits.values()
    ]
    assert [len(speakers) for speakers in speakers_by_split] == expected_counts
    assert len(set().union(*speakers_by_split)) == 10


def test_holdout_with_two_speakers_is_by_file_and_warns(rows, caplog):
    two_speaker_rows = [row | {"Speaker": index % 2} for index, row in enumerate(rows)]
    dataset = build_dataset({"train": two_speaker_rows}, experiment="speech")
    assert len(dataset.splits["dev"]) == 6
    assert "only 2 speakers" in caplog.text


def test_oversized_recording_is_dropped_from_train(rows, oversized_rows, caplog):
    dataset = build_dataset({"train": rows + oversized_rows}, experiment="speech")
    assert len(dataset.pairs) == 48
    assert "10 pairs longer than 30 seconds" in caplog.text


def test_oversized_recording_is_refused_in_test(rows, oversized_rows):
    with pytest.raises(UserError, match=r"long\.wav: its duration is 101\.00 seconds"):
        build_dataset({"train": rows, "test": oversized_rows}, experiment="speech")


def test_speed_perturbation_varies_by_epoch_and_skips_dev(rows):
    plain = build_dataset({"train": rows}, experiment="speech", settings={"data.speeds": ()})
    perturbed = build_dataset(
        {"train": rows}, experiment="speech", settings={"data.speeds": (0.5, 1)}
    )

    def get_source_lengths(epoch):
        sources, _ = perturbed._encode_epoch(epoch, step=0)
        return sources.lengths

    lengths = get_source_lengths(epoch=1)
    assert (lengths != get_source_lengths(epoch=2)).any()
    assert (lengths == get_source_lengths(epoch=1)).all()
    assert (lengths >= plain.sources.lengths).all()
    assert 10 < (lengths > plain.sources.lengths).sum() < 38
    assert (perturbed.held_out["dev"].source.lengths == plain.held_out["dev"].source.lengths).all()


def test_ctc_refuses_targets_with_too_few_frames(rows):
    long_target_rows = [row | {"text": "ab" * 30} for row in rows]
    with pytest.raises(UserError, match="too few frames for 48 of 48"):
        build_dataset({"train": long_target_rows}, experiment="speech:ctc")


def test_ctc_learns_to_transcribe(ctc_run):
    assert ctc_run.results["word_error_rate"] == 0


def test_long_recording_and_segment_get_word_timestamps(ctc_run, word_starts, capsys):
    Path("list.txt").write_text("talk.wav\n\ntalk.wav#t=8.5,9.8\n")
    workdir_flag = f"--workdir={ctc_run.directory.path}"
    lines = capture_command(capsys, "predict", workdir_flag, "--input=list.txt", "--format=jsonl")
    long_record, blank_record, segment_record = map(json.loads, lines)
    assert long_record["output"].split() == LONG_TRANSCRIPT
    assert blank_record["output"] == ""
    assert segment_record["output"] == "a b b"
    for words in (long_record["words"], segment_record["words"]):
        assert [word["word"] for word in words] == LONG_TRANSCRIPT[: len(words)]
        start_errors = [word["start"] for word in words] - word_starts[: len(words)]
        assert np.abs(start_errors).max() < 0.2


@pytest.mark.usefixtures("word_starts")
def test_plot_of_long_recording_is_refused(ctc_run):
    workdir_flag = f"--workdir={ctc_run.directory.path}"
    assert run_command(["predict", workdir_flag, "--input=talk.wav", "--plot=a.png"]) == 2


@pytest.mark.usefixtures("word_starts")
def test_quiet_long_recording_under_louder_hum_is_transcribed(ctc_run):
    waveform, _ = soundfile.read("talk.wav")
    hum = 0.6 * generate_tone(100, len(waveform), SAMPLE_RATE)
    soundfile.write("hum.wav", (waveform + hum) / 10, SAMPLE_RATE)
    assert ctc_run.predict(["hum.wav"]) == [" ".join(LONG_TRANSCRIPT)]


@pytest.mark.usefixtures("word_starts")
def test_evaluation_of_long_recording_has_wer_and_no_loss(ctc_run):
    reference_with_one_error = " ".join(["b", *LONG_TRANSCRIPT[1:]])
    results = ctc_run.evaluate([("talk.wav", reference_with_one_error)])
    assert results["word_error_rate"] == pytest.approx(100 / 36)
    assert "loss" not in results
