"""The flags of `predict`, `sample`, `score` and `evaluate` are used or rejected, never ignored."""

import io
import json
from pathlib import Path

import pandas
import pytest

import seq2seq_jax
from seq2seq_jax import UserError, main
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.runs.results import read_test_outputs
from seq2seq_jax.tasks.base import CommandInput
from seq2seq_jax.tasks.media.formats import MediaFormat
from seq2seq_jax.tasks.text import commands, formats
from tests.support import WORDS, create_random_run, write_table

LEXICON = [("question", "answer"), ("ab", "X")]


@pytest.fixture
def run_command(trained_run, capsys, monkeypatch):
    """Returns a function that runs a subcommand, and returns its output lines and its log."""

    def run(subcommand, *flags, stdin="", expected_status=0):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capsys.readouterr()
        assert (
            main.run_command([subcommand, f"--workdir={trained_run.directory}", *flags])
            == expected_status
        )
        captured = capsys.readouterr()
        return captured.out.splitlines(), captured.err

    return run


def make_input(file=None, typed_lines=None, **layout):
    defaults = {"columns": {}, "header": None, "encoding": "utf-8", "media_dir": None}
    return CommandInput(file, defaults | layout, typed_lines and iter(typed_lines))


def test_each_word_predicts_every_word_of_lines_that_resemble_a_lexicon():
    lines = ["come si fa", "non lo so", "che ne sai", "dove si va"]
    pairs = [(word, " ".join(word.upper())) for line in lines for word in line.split()]
    run = create_random_run({"data.lexicon": True, "data.target_tokens": "word"}, pairs)
    Path("in.txt").write_text("\n".join(lines))
    lexicon_path = write_table("lexicon.tsv", pairs)
    (output,) = commands.predict(run, make_input("in.txt"), lexicon=lexicon_path, each_word=True)
    assert output.splitlines() == [
        "C O M E | S I | F A",
        "N O N | L O | S O",
        "C H E | N E | S A I",
        "D O V E | S I | V A",
    ]


def test_noheader_keeps_the_first_entry_of_a_lexicon(run_command, trained_run):
    path = write_table("lexicon.tsv", LEXICON)
    outputs, log = run_command("predict", f"--lexicon={path}", "--noheader", stdin="question\nab\n")
    assert outputs == ["answer", "X"] and "header" not in log
    for inputs in (["question"], pandas.DataFrame({"source": ["question"]})):
        assert trained_run.predict(inputs, lexicon=path, header=False) == ["answer"]


@pytest.mark.parametrize(
    ("rows", "expected_warning"),
    [(LEXICON, "['question', 'answer'] is read as"), ([("ab", "X"), ("c", "")], "('c', '')")],
)
def test_row_that_a_lexicon_drops_is_reported(trained_run, capsys, rows, expected_warning):
    assert list(trained_run.read_lexicon(write_table("lexicon.tsv", rows))) == ["ab"]
    assert expected_warning in capsys.readouterr().err


def test_lexicon_keeps_entries_that_only_resemble_a_header(trained_run):
    rows = [("Wort", "Aussprache"), ("question", "answer"), *((word, "x") for word in WORDS)]
    lexicon = trained_run.read_lexicon(write_table("lexicon.tsv", rows))
    assert all(lexicon[source] == [target] for source, target in rows)


def test_header_and_columns_of_an_input_table_do_not_apply_to_the_lexicon(run_command):
    flags = f"--lexicon={write_table('lexicon.tsv', LEXICON[1:])}", "--header", "--columns=source:2"
    outputs, log = run_command("predict", *flags, stdin="n\tw\n1\tab\n")
    assert outputs == ["X"] and "describe the input" in log


def test_read_options_describe_the_lexicon_if_no_other_file_is_read(trained_run):
    Path("lexicon.tsv").write_bytes("b\ta\né\tab\n".encode("latin-1"))
    layout = {"columns": "source:a,target:b", "encoding": "latin-1"}
    assert trained_run.predict(["ab"], lexicon="lexicon.tsv", **layout) == ["é"]
    typed_input = make_input(typed_lines=["ab"], **layout)
    assert list(commands.predict(trained_run, typed_input, lexicon="lexicon.tsv")) == ["é"]


@pytest.mark.parametrize("layout", [{"columns": "source:2"}, {"header": True}, {"encoding": "gbk"}])
def test_read_options_are_rejected_if_no_file_is_read(trained_run, layout):
    calls = [
        lambda: list(commands.predict(trained_run, make_input(typed_lines=["ab"], **layout))),
        lambda: list(commands.sample(trained_run, make_input(typed_lines=["ab"], **layout))),
        lambda: trained_run.predict(["ab"], **layout),
        lambda: trained_run.sample(["ab"], **layout),
        lambda: trained_run.encode(["ab"], **layout),
        lambda: trained_run.score(["ab"], ["ba"], **layout),
        lambda: trained_run.evaluate(iter([("ab", "ba")]), **layout),
        lambda: trained_run.read_lexicon({"ab": "ba"}, **layout),
    ]
    for call in calls:
        with pytest.raises(UserError, match=f"{next(iter(layout))}.* is for"):
            call()


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("predict --seed=1", "seed=1 requires sampling"),
        ("sample --beam=2 --seed=1", "seed=1 requires sampling"),
        ("predict --lexicon=a.tsv --prefix=a", "a lexicon cannot be combined with a prefix"),
        ("predict --plot=a.png", "was not written"),
        ("predict --lines=2", "running text"),
        ("predict --media_dir=.", "--media_dir requires"),
        ("sample --media_dir=.", "--media_dir requires"),
        ("score --media_dir=. --input=a.tsv,a.tsv", "--media_dir requires"),
        ("evaluate --media_dir=. --test=a.tsv", "--media_dir requires"),
        ("evaluate --media_dir=. --outputs=a.tsv", "--media_dir requires"),
        ("evaluate --outputs=a.tsv --experiment=g2p", "pass one"),
    ],
)
def test_flag_without_effect_is_rejected(run_command, command, expected_message):
    write_table("a.tsv", [("ab", "ba")])
    outputs, log = run_command(*command.split(), expected_status=2)
    assert not outputs and expected_message in log


def test_header_applies_to_a_file_of_output_lines(run_command, trained_run):
    references = [
        example.references[0] for example in read_test_outputs(trained_run.directory).examples
    ]
    Path("outputs.txt").write_text("\n".join(["hypothesis", *references]))
    (line,), _ = run_command("evaluate", "--outputs=outputs.txt", "--header")
    assert json.loads(line)["exact_match"] == 100
    test_path = write_table("test.tsv", [("a", "b"), *zip(WORDS, references, strict=False)])
    results = seq2seq_jax.evaluate_outputs("outputs.txt", test_path, layout={"header": True})
    assert results["exact_match"] == 100


@pytest.mark.parametrize(
    ("content", "layout", "expected"),
    [
        ("question\tanswer\nab\tx\n", ReadOptions(header=False), ["question", "ab"]),
        ("n\tWort\n1\tab\n", ReadOptions("source:Wort,target:IPA"), ["ab"]),
        ("ab\ncd\n", ReadOptions("source:2,target:1"), ["ab", "cd"]),
    ],
)
def test_read_options_apply_to_unlabelled_sources(content, layout, expected):
    Path("unlabelled.txt").write_text(content)
    assert list(formats.read_sources(formats.PairFormat(), "unlabelled.txt", layout)) == expected


def test_media_dir_applies_to_paths_in_a_list():
    Path("clips").mkdir()
    Path("clips/a.npy").touch()
    layout = ReadOptions(media_dir="clips")
    (source,) = formats.read_sources(MediaFormat(), ["a.npy"], layout)
    (pair,) = formats.read_examples(MediaFormat(), [(Path("a.npy"), "hi")], layout)
    assert Path(source) == Path(pair.source) == Path("clips/a.npy").absolute()


def test_samples_of_a_long_input_are_the_same_in_python(run_command, trained_run, monkeypatch):
    monkeypatch.setattr("seq2seq_jax.data.disk_sequence.CHUNK_SIZE", 4)
    outputs, _ = run_command("sample", "--n=2", "--seed=3", stdin="abca\n" * 10)
    assert outputs == trained_run.sample(["abca"] * 10, n=2, seed=3)
    assert outputs[:8] != outputs[8:16]


def test_table_of_outputs_is_read_from_standard_input(run_command):
    flags = "--outputs=-", f"--test={write_table('test.tsv', [('ab', 'x'), ('c', 'y')])}"
    (line,), _ = run_command("evaluate", *flags, stdin="c\ty\nab\tz\n")
    assert json.loads(line)["exact_match"] == 50


def test_read_options_are_rejected_for_the_saved_test_split(run_command):
    _, log = run_command("evaluate", "--header", expected_status=2)
    assert "--header is for a file that you give" in log
