import pytest

from seq2seq_jax import UserError, read_pairs
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.tasks.text.formats import PairFormat
from tests.data.support import (
    read_experiment_pairs,
    read_experiment_sources,
    write_file,
    write_tsv,
)

SENTENCES = [("# in New York", "O O B-LOC I-LOC"), ('" Oslo "', "O B-LOC O"), ("#go", "O")]
CONLL_U_ROW = "{0}\t{1}\t_\t{2}\tXX\t_\t0\tdep\t_\t_"
XPOS_ONLY_ROW = "{0}\t{1}\t_\t_\t{2}\t_\t0\tdep\t_\t_"


def format_conll(row_template, preamble="", separator="\n"):
    """Returns `SENTENCES` as CoNLL, with the token number as {0}, token as {1} and tag as {2}."""
    blocks = []
    for sentence, tags in SENTENCES:
        block = preamble
        for number, (token, tag) in enumerate(zip(sentence.split(), tags.split(), strict=True), 1):
            block += row_template.format(number, token, tag) + "\n"
        blocks.append(block)
    return separator.join(blocks)


@pytest.mark.parametrize(
    "content",
    [
        format_conll("{1}\t{2}"),
        format_conll("{1} {2}", separator="\n\n"),
        format_conll("{1}\t{2}", separator="\t\n"),
        format_conll("{2}\t{1}"),
        "word\tpos\ttag\n" + format_conll("{1}\tNN\t{2}"),
        "-DOCSTART- -X- -X- O\n\n"
        + format_conll("{1} NN B-NP {2}", separator="\n-DOCSTART- -X- O O\n\n"),
        format_conll("{1} _ _ {2}", preamble="# id 1a domain=en\n"),
        format_conll("{0}\t{1}\t{2}\tO", preamble="#\tnews\n"),
        format_conll(
            CONLL_U_ROW, preamble='# sent_id = 1\n# text = "a\n1-2\tab' + "\t_" * 8 + "\n"
        ),
    ],
)
def test_each_conll_format_gives_the_same_sentences(content):
    path = write_file("train.txt", content)
    assert read_experiment_pairs("tag", path) == SENTENCES
    # For an input, spaces alone do not indicate columns, since sentences have spaces too.
    has_only_spaces = "\t" not in content and not content.startswith(("-DOCSTART-", "# id"))
    input_path = write_file("test.conll", content) if has_only_spaces else path
    assert read_experiment_sources("tag", input_path) == [source for source, _ in SENTENCES]


def test_suffix_declares_conll():
    assert read_pairs(write_file("a.conllu", format_conll(CONLL_U_ROW))) == SENTENCES
    assert read_experiment_sources("tag", write_file("a.conll", "a\nb\n\nc\n")) == ["a b", "c"]


@pytest.mark.parametrize("signature", ["# sent_id = 1\n", "-DOCSTART-\tO\n\n"])
def test_first_line_declares_conll_with_a_single_sentence(signature):
    path = write_file("a.txt", f"{signature}to\tO\nOslo\tB-LOC\n\n")
    assert read_experiment_sources("tag", path) == ["to Oslo"]


def test_columns_flag_selects_the_tag_column():
    path = write_file("a.conllu", format_conll(CONLL_U_ROW))
    assert read_experiment_pairs("tag", path, columns={"target": 5})[1] == ('" Oslo "', "XX XX XX")


def test_columns_flag_declares_space_separated_conll(capsys):
    pair_format = PairFormat(kind="tags")
    path = write_file("test.txt", "to O\nOslo B-LOC\n\ngo O\n")
    assert list(pair_format.read_inputs(path, ReadOptions())) == ["to O", "Oslo B-LOC", "", "go O"]
    assert "--columns=source:1" in capsys.readouterr().err
    assert list(pair_format.read_inputs(path, ReadOptions("source:1"))) == ["to Oslo", "go"]


def test_csv_token_with_a_space_stays_one_word():
    path = write_file("a.csv", "a,O\nb c,X\n,\nd,O\n")
    assert read_experiment_pairs("tag", path) == [("a b\xa0c", "O X"), ("d", "O")]


@pytest.mark.parametrize("row", ["c", "c\t", "\tO"])
def test_row_without_token_or_tag_is_rejected(row):
    with pytest.raises(UserError, match=r"a\.txt, line 5"):
        read_experiment_pairs("tag", write_file("a.txt", f"a\tO\nb\tO\n\nb\tO\n{row}\n"))


def test_blank_rows_alone_do_not_indicate_conll():
    path = write_tsv([SENTENCES[0], (), SENTENCES[1], (), SENTENCES[2]])
    assert read_experiment_pairs("tag", path) == SENTENCES
    path = write_tsv([("a", "b"), ("c", "d"), (), ("e", "f")])
    assert read_experiment_pairs("", path)[0] == ("a", "b")
    lines = ["fly to Oslo", "go to Rio", "", "fly to Lima"]
    assert read_experiment_sources("tag", write_file("a.txt", "\n".join(lines))) == lines


@pytest.mark.parametrize(
    ("name", "row_template"), [("a.conllu", XPOS_ONLY_ROW), ("a.conll", XPOS_ONLY_ROW + "\t_" * 4)]
)
def test_column_of_underscores_is_not_the_tag_column(name, row_template):
    assert read_experiment_pairs("tag", write_file(name, format_conll(row_template))) == SENTENCES


def test_file_without_tags_is_rejected():
    path = write_file("a.conllu", format_conll(XPOS_ONLY_ROW.replace("{2}", "_")))
    with pytest.raises(UserError, match="every tag is _"):
        read_experiment_pairs("tag", path)
