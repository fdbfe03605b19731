"""An input means the same in a file, in Python, and in a pipe however its writes are chunked."""

import contextlib
import itertools
import os
import random
import re
import threading
import time
import unicodedata

import pytest

from seq2seq_jax import UserError
from seq2seq_jax.data import disk_sequence
from seq2seq_jax.data.readers import conll, pipes
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.tasks.text.formats import PairFormat, RunningTextFormat, list_inputs
from tests.data.support import write_file

# Each group looks like the lines of some other format.
LINE_GROUPS = {
    "lexicon": ["come si fa", "non lo so", "che ne sai", "dove si va", "read(2)", "read  R IY D"],
    "comments": [";;; note", "# note", "#", "# id 7", "abc"],
    "conll": ["type O", "take I-95", "", "see B-52", "plan B-2", "Jackie O"],
    "headers": ["source", "word", "text", "English", "id"],
    "quotes": ['"a"', '"say ""b"""', '"open', 'closed"', '""'],
    "separators": ["source,target", "a,b", "c;d", "sep=;", "1,2"],
    "tags": ["<b>bold</b>", "<2de> hello", "<unk>", '<seg id="1">a</seg>', "a < b"],
    "spacing": ["", "  ", " a ", "e\u0301", "a\u2028b", "a\xa0b"],
}
FEATURE_LINES = [
    "C++\teng",
    "V\tN;PL",
    "english\tfrench",
    '"a"\t"N"',
    "7\tV",
    "a\t",
    "",
    "x=1\tfre",
]
DATA_KINDS = ["texts", "sentences", "lexicon", "spellings", "tags", "labels"]
TABLES = {
    "two columns": ["ab\tx", "question\tanswer", "", "cd\ty"],
    "header": ["target\tsource", "x\tab", "y\tcd"],
    "row numbers": [f"{index}\tsee w{index}\tvoir m{index}" for index in range(6)],
    "quoted by pandas": ['"a"\tx', '"say ""b"""\ty'],
    "literal quotes": ['"a"\t"x"', 'b "c" d\ty'],
    "one tab in a text": ["a\tb", "c", "d"],
}


@pytest.fixture
def read_pipe(monkeypatch):
    """Returns a function that writes chunks to standard input, and returns what `read` yields."""

    def read_chunks(chunks, read, needs_more_text=None):
        read_descriptor, write_descriptor = os.pipe()

        def write_chunks():
            with contextlib.suppress(BrokenPipeError), open(write_descriptor, "wb", 0) as pipe:
                for chunk in chunks:
                    pipe.write(chunk)
                    time.sleep(0.01)

        writer = threading.Thread(target=write_chunks)
        with open(read_descriptor) as stdin:
            monkeypatch.setattr("sys.stdin", stdin)
            writer.start()
            try:
                batches = list(
                    pipes.read_pipe_batches(read, disk_sequence.CHUNK_SIZE, needs_more_text)
                )
            finally:
                writer.join()
        return list(itertools.chain.from_iterable(batches))

    return read_chunks


def encode_lines(lines):
    return [f"{line}\n".encode() for line in lines]


def make_stdin_reader(file_format, columns=None):
    return lambda: file_format.read_inputs("-", ReadOptions(columns))


def split_chunks(lines, rng):
    """Returns the encoded lines, split after every line or at three random bytes."""
    if rng.random() < 0.5:
        return encode_lines(lines)
    content = b"".join(encode_lines(lines))
    offsets = sorted(rng.choices(range(len(content)), k=3))
    return [content[start:stop] for start, stop in itertools.pairwise([0, *offsets, None])]


def read_by_each_route(file_format, lines, rng, read_pipe):
    """Returns the inputs that a file, a pipe and a Python list give."""
    path = write_file("input.txt", b"".join(encode_lines(lines)))
    needs_more_text = conll.awaits_first_sentence if file_format.kind == "tags" else None
    return [
        list(file_format.read_inputs(path, ReadOptions())),
        read_pipe(split_chunks(lines, rng), make_stdin_reader(file_format), needs_more_text),
        list_inputs(file_format, lines, ReadOptions()),
    ]


def normalize_cell(cell):
    return re.sub("[\t\u2028]", " ", unicodedata.normalize("NFC", cell)).strip(" ")


@pytest.mark.parametrize("kind", DATA_KINDS)
def test_plain_line_does_not_depend_on_route_or_other_lines(kind, read_pipe):
    pair_format = PairFormat(kind=kind)
    rng = random.Random(kind)
    all_lines = [*itertools.chain(*LINE_GROUPS.values())]
    mixed_inputs = [["a", *rng.choices([*all_lines, *["a\tb"] * 30], k=5)] for _ in range(4)]
    shuffled_inputs = [rng.choices(group, k=4) for group in LINE_GROUPS.values()]
    for lines in [*LINE_GROUPS.values(), *shuffled_inputs, *mixed_inputs]:
        expected = [normalize_cell(line) for line in lines]
        if pair_format.is_lexicon:
            expected = [source.removesuffix("(2)") for source in expected]
        for inputs in read_by_each_route(pair_format, lines, rng, read_pipe):
            assert [pair_format.make_query(line, "").source for line in inputs] == expected


def test_source_and_features_do_not_depend_on_route_or_other_lines(read_pipe):
    pair_format = PairFormat(has_feature_column=True)
    rng = random.Random(0)
    single_lines = [[line] for line in FEATURE_LINES]
    for lines in [*single_lines, *(rng.choices(FEATURE_LINES, k=4) for _ in range(10))]:
        for inputs in read_by_each_route(pair_format, lines, rng, read_pipe):
            assert [pair_format.make_query(line, "").source for line in inputs] == lines


def test_running_text_does_not_depend_on_route(read_pipe):
    rng = random.Random(0)
    for lines in [*LINE_GROUPS.values(), ["a\tb", "c\td"]]:
        assert read_by_each_route(RunningTextFormat(), lines, rng, read_pipe) == [lines] * 3


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("subcommand", ["predict", "score"])
def test_table_in_a_pipe_gives_the_result_of_a_file(name, subcommand, read_pipe, monkeypatch):
    pair_format = PairFormat(kind="sentences")
    chunks = encode_lines(TABLES[name])

    def read(path="-"):
        if subcommand == "score":
            return pair_format.stream_pairs(path, ReadOptions(), keep_blank_rows=True)
        return pair_format.read_inputs(path, ReadOptions())

    if (name, subcommand) == ("one tab in a text", "score"):
        with pytest.raises(UserError, match="line 2: 1 column"):
            read_pipe(chunks, read)
        return
    expected = list(read(write_file("input.txt", b"".join(chunks))))
    assert read_pipe([b"".join(chunks)], read) == expected
    monkeypatch.setattr(pipes, "_FORMAT_TIMEOUT_SECONDS", 10)
    assert read_pipe(chunks, read) == expected

    # A writer that pauses before the format is clear gets an error, and never a wrong result.
    monkeypatch.setattr(pipes, "_FORMAT_TIMEOUT_SECONDS", 0)
    try:
        assert read_pipe(chunks, read) == expected
    except UserError as error:
        assert name not in ("two columns", "header")
        assert "name the columns with --columns" in str(error)


def test_line_endings_are_inferred_from_a_complete_first_line(read_pipe):
    chunks = [b"a\rb", b"\n", b"c\rd\n"]
    assert read_pipe(chunks, make_stdin_reader(PairFormat())) == ["a b", "c d"]


def test_last_line_without_a_line_break_also_decides_the_format(read_pipe):
    assert read_pipe([b"a\tb\nc"], make_stdin_reader(PairFormat())) == ["a b", "c"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_pipe_with_a_byte_order_mark_is_decoded(encoding, read_pipe):
    chunks = ["é\r\n中\r\n".encode(encoding)]
    assert read_pipe(chunks, make_stdin_reader(PairFormat())) == ["é", "中"]


@pytest.mark.parametrize(
    "lines",
    [
        ["-DOCSTART- -X- O", "", "to IN O", "Oslo NNP B-LOC", "", "go VB O"],
        ["# sent_id = 1", "to\tO", "Oslo\tB-LOC", "", "go\tO"],
    ],
)
def test_first_line_declares_conll_in_a_pipe(lines, read_pipe):
    read = make_stdin_reader(PairFormat(kind="tags"))
    assert read_pipe(encode_lines(lines), read, conll.awaits_first_sentence) == ["to Oslo", "go"]


def test_pipe_longer_than_its_recording_is_read_completely(monkeypatch, read_pipe):
    monkeypatch.setattr(disk_sequence, "CHUNK_SIZE", 3)
    sources = [f"w{index}" for index in range(12)]
    chunks = encode_lines(f"{source}\tx" for source in sources)
    assert read_pipe(chunks, make_stdin_reader(PairFormat())) == sources


@pytest.mark.parametrize(
    "lines",
    [
        ["id,text", '1,"a, b"', "2,c"],
        ['"id";"text"', "1;a, b", "2;c"],
        ['{"text": "a, b"}', '{"text": "c"}'],
    ],
)
def test_column_names_declare_csv_or_json_lines_in_a_pipe(lines, read_pipe, capsys):
    chunks = encode_lines(lines)
    assert read_pipe(chunks, make_stdin_reader(PairFormat())) == lines
    assert "pass --columns=source:text" in capsys.readouterr().err
    assert read_pipe(chunks, make_stdin_reader(PairFormat(), "source:text")) == ["a, b", "c"]
