"""Table rows that refer to a segment of a recording."""

import datetime
import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas
import pytest
import soundfile

from seq2seq_jax import UserError
from seq2seq_jax.data.media.paths import hash_source
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.tasks.audio.reader import AudioReader
from seq2seq_jax.tasks.media.formats import MediaFormat
from seq2seq_jax.tasks.media.modality import SpeakerHoldout
from seq2seq_jax.tasks.text.formats import list_inputs, read_examples
from tests.tasks.media.support import generate_noise

SAMPLE_RATE = 16_000
READER = AudioReader(SAMPLE_RATE, mel_count=20)
NOISE = generate_noise(2 * SAMPLE_RATE)


@pytest.fixture(autouse=True)
def write_recording(tmp_path):
    soundfile.write(tmp_path / "a.wav", NOISE, SAMPLE_RATE)


def read_sources(table_name, **option_values):
    """Returns a table's sources, and checks that training and prediction read the same ones."""
    options = ReadOptions(**option_values)
    sources = [example.source for example in MediaFormat().read_pairs(table_name, options)]
    assert list(MediaFormat().read_inputs(table_name, options)) == sources
    return sources


@pytest.fixture
def overlapping_sources():
    """The first second twice, the last second, and the whole file twice."""
    rows = [
        {"duration": 1},
        {"offset": "0.0", "duration": "1.00"},
        {"offset": 1, "duration": 1.04},
        {"offset": 0, "duration": 2},
        {},
    ]
    lines = [json.dumps({"path": "a.wav", **row, "text": "x"}) + "\n" for row in rows]
    Path("t.jsonl").write_text("".join(lines))
    return read_sources("t.jsonl")


@pytest.mark.parametrize(
    "times",
    [
        {"offset": 0.5, "duration": 0.75},
        {"start": 0.5, "end": 1.25},
        {"Begin Time (s)": "0,5", "End Time (s)": "1,25"},
        {"startTime": "00:00:00.500", "stopTime": "0:01,250"},
        {"segment_start": 0.5, "segment_end": 1.25, "duration": 2},
        {"start_ms": 500, "duration_ms": 750},
        {"start_sample": 8_000, "end_sample": 20_000},
        {"end": 1.25, "duration": 0.75},
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("table_name", ["t.jsonl", "t.tsv"])
def test_time_columns_select_segment(table_name, times):
    row = {"audio_filepath": "a.wav", **times, "text": "hello"}
    if table_name == "t.tsv":
        Path(table_name).write_text("\t".join(row) + "\n" + "\t".join(map(str, row.values())))
    else:
        Path(table_name).write_text(json.dumps(row))
    (source,) = read_sources(table_name)
    np.testing.assert_array_equal(READER.read_waveform(source), NOISE[8_000:20_000])


def test_sample_columns_of_opus_count_at_its_encoded_rate():
    soundfile.write("a.opus", NOISE, SAMPLE_RATE, "OPUS", format="OGG")
    Path("t.csv").write_text("path,start_sample,end_sample,text\na.opus,8000,20000,hello")
    assert read_sources("t.csv") == [f"{Path.cwd()}/a.opus#t=0.5,1.25"]


def test_spreadsheet_time_cells_select_segment():
    workbook = openpyxl.Workbook()
    workbook.active.append(["path", "start", "end", "text"])
    workbook.active.append(["a.wav", datetime.time(0, 0, 1), 1.5, "hello"])
    workbook.active["C2"].number_format = "0.00"
    workbook.save("t.xlsx")
    assert read_sources("t.xlsx") == [f"{Path.cwd()}/a.wav#t=1,1.5"]


def test_columns_option_names_time_columns():
    Path("t.tsv").write_text("a.wav\t1\t1.5\thello")
    columns = {"source": 1, "start": 2, "end": 3, "target": 4}
    assert read_sources("t.tsv", columns=columns) == [f"{Path.cwd()}/a.wav#t=1,1.5"]


def test_dataframe_selects_segments():
    frame = pandas.DataFrame({"path": "a.wav", "start": [0, 1], "end": [1, 1.5], "text": "x"})
    expected = [f"{Path.cwd()}/a.wav#t=0,1", f"{Path.cwd()}/a.wav#t=1,1.5"]
    examples = read_examples(MediaFormat(), frame, ReadOptions())
    assert [example.source for example in examples] == expected
    assert list_inputs(MediaFormat(), frame, ReadOptions()) == expected


def test_source_keys_are_equal_only_for_same_audio(overlapping_sources):
    keys = [SpeakerHoldout().get_source_key(source) for source in overlapping_sources]
    assert [keys.index(key) for key in keys] == [0, 0, 2, 3, 3]
    assert keys[3] == hash_source("a.wav")
    durations = [len(READER.read_waveform(source)) / SAMPLE_RATE for source in overlapping_sources]
    assert durations == [1, 1, 1, 2, 2]


def test_segments_survive_serialization(overlapping_sources):
    examples = MediaFormat().read_pairs("t.jsonl", ReadOptions())
    Path("saved.jsonl").write_text(MediaFormat().serialize_pairs(examples))
    assert read_sources("saved.jsonl") == overlapping_sources


def test_path_with_fragment_is_a_single_input(overlapping_sources):
    assert MediaFormat().read_inputs("a.wav#t=0,1", ReadOptions()) == overlapping_sources[:1]


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("offset,duration", "a.wav,1.5,0.6", "outside the file, whose duration is 2 seconds"),
        ("start,stop", "a.wav,8000,16000", "start_ms or start_sample"),
        ("start", "a.wav,3", "outside the file"),
        ("start,end", "a.wav,1,0.5", "end, 0.5, is not after its start, 1"),
        ("start,end", "a.wav,-1,0.5", "its start, '-1', is not a time"),
        ("start,end", "a.wav,0,soon", "its end, 'soon', is not a time"),
        ("duration", "a.wav,0.5", "has 2 seconds, but its row's duration is 0.5"),
        ("start,end", "a.png,0,1", "only an audio file can have"),
    ],
)
def test_invalid_segment_error_names_its_row(header, row, message):
    Path("a.png").touch()
    Path("t.csv").write_text(f"path,{header},text\n{row},hello")
    with pytest.raises(UserError, match=f"^t.csv, line 2: cannot use .*{message}"):
        READER.cache_features(read_sources("t.csv"))
