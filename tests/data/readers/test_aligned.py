from pathlib import Path

import pytest

from seq2seq_jax import UserError, read_pairs
from tests.data.support import write_file


@pytest.fixture(autouse=True)
def aligned_files(use_empty_working_directory):
    write_file("a,1.en", "one\n\nthree\tx\nfour\u2028y\n\n\n")
    write_file("a.de", "eins\nzwei\ndrei\nvier")


def test_blank_lines_tabs_and_unicode_separators_keep_files_aligned():
    expected = [("one", "eins"), ("", "zwei"), ("three x", "drei"), ("four y", "vier")]
    assert read_pairs("a,1.en,a.de") == expected


def test_files_can_be_a_tuple_of_paths():
    assert read_pairs((Path("a.de"), Path("a,1.en")))[0] == ("eins", "one")


def test_unequal_files_are_rejected_with_both_line_counts():
    write_file("b.de", "1\n2\n3\n")
    with pytest.raises(UserError, match=r"a\.de has 4 lines but b\.de has 3"):
        read_pairs("a.de,b.de")


def test_missing_file_is_named():
    with pytest.raises(UserError, match=r"cannot read missing\.de"):
        read_pairs("a.de,missing.de")
