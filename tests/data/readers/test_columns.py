import pytest

from seq2seq_jax import UserError, read_pairs
from seq2seq_jax.data.readers.options import ReadOptions
from tests.data.support import SAMPLE_PAIRS, format_sample, read_sources, write_file


@pytest.fixture
def three_column_file():
    return write_file("a.tsv", format_sample("V\t{1}\t{0}", header="Tags\tB\tA\n"))


def test_columns_are_selected_by_name_and_others_are_logged(three_column_file, capsys):
    options = ReadOptions({"source": "a", "target": "b"})
    assert read_pairs(three_column_file, options) == SAMPLE_PAIRS
    assert "ignoring 'tags'" in capsys.readouterr().err


def test_columns_are_selected_by_number(three_column_file):
    options = ReadOptions({"source": 3, "target": "2"}, header=True)
    assert read_pairs(three_column_file, options) == SAMPLE_PAIRS
    assert read_pairs(three_column_file, ReadOptions({"source": 3, "target": 2}))[0] == ("A", "B")


@pytest.mark.parametrize(
    ("column", "message"), [("c", "names 'c'"), (4, "column 4"), (0, "column 0")]
)
def test_nonexistent_column_is_rejected(three_column_file, column, message):
    with pytest.raises(UserError, match=message):
        read_pairs(three_column_file, ReadOptions({"source": column}))


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.tsv", "go\twent\tV;PST\n", {}),
        ("a.tsv", "Tags\tForm\tLemma\nV;PST\twent\tgo\n", {}),
        ("a.tsv", "V;PST\tgo\twent\n", {"features": 1}),
        ("a.csv", "lemma,form,tags\ngo,went,V;PST\n", {}),
        ("a.jsonl", '{"features": "V;PST", "source": "go", "target": ["went"]}', {}),
    ],
)
def test_features_column_is_appended_to_the_source(name, content, columns):
    options = ReadOptions(columns)
    assert read_pairs(write_file(name, content), options, features=True) == [("go\tV;PST", "went")]
    assert read_sources(name, options, features=True) == ["go\tV;PST"]


def test_tags_column_is_the_target_if_a_language_column_has_the_features():
    path = write_file("a.tsv", "tokens\ttags\tlang\nhi\tO\ten\n")
    assert read_pairs(path, features=True) == [("hi\ten", "O")]
