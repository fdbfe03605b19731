import pytest

from seq2seq_jax import read_pairs
from seq2seq_jax.data.readers.options import ReadOptions
from tests.data.support import SAMPLE_PAIRS, SAMPLE_TSV, read_sources, write_file


def test_one_known_name_is_not_a_header():
    assert read_pairs(write_file("a.tsv", "word\tw ɜ d\n" + SAMPLE_TSV))[0] == ("word", "w ɜ d")


def test_noheader_reads_known_names_as_data():
    path = write_file("a.tsv", "input\toutput\n" + SAMPLE_TSV)
    assert read_pairs(path, ReadOptions(header=False))[0] == ("input", "output")


def test_plain_input_lines_have_no_header():
    assert read_sources(write_file("a.txt", "word\nsource\n")) == ["word", "source"]


def test_known_names_below_a_row_are_data_if_every_row_is_kept():
    path = write_file("a.tsv", "ab\tx\nquestion\tanswer\n")
    assert read_pairs(path, every_row=True) == [("ab", "x"), ("question", "answer")]


def test_header_flag_resolves_an_ambiguous_first_row():
    path = write_file("a.tsv", "Wort\tAussprache\n" + SAMPLE_TSV * 9)
    assert read_pairs(path, ReadOptions(header=True)) == SAMPLE_PAIRS * 9
    assert read_pairs(path, ReadOptions(header=False))[0] == ("Wort", "Aussprache")


def test_one_language_name_is_not_a_header():
    assert read_pairs(write_file("a.tsv", "French\tfrançais x\n" + SAMPLE_TSV))[0][0] == "French"


@pytest.mark.parametrize(
    ("content", "row_count"),
    [
        pytest.param("DVD\tDVDs\n" + "dove\tdoves\n" * 27, 28, id="acronym"),
        pytest.param("Wo\tul\n" + SAMPLE_TSV * 9 + "Zug\tul\n", 29, id="second outlier"),
    ],
)
def test_unusual_first_row_can_be_data(content, row_count):
    assert len(read_pairs(write_file("a.tsv", content))) == row_count
