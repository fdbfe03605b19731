import pytest

from seq2seq_jax import UserError, read_pairs
from seq2seq_jax.config import override_settings
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.experiment import find_experiment
from seq2seq_jax.tasks.text.formats import PairFormat
from seq2seq_jax.tasks.text.modality import Modality
from tests.data.support import (
    get_format,
    read_experiment_pairs,
    read_experiment_sources,
    write_file,
    write_tsv,
)

LEXICON = [("read", "R IY D"), ("read", "R EH D"), ("#sign", "S AY N"), ("a", "AH")]


@pytest.mark.parametrize(
    "content",
    [
        "read R IY D\nread(2) R EH D # past\n#sign S AY N\na AH\n",
        ";;; CMUdict\n;;;\nread  R IY D\r\nread(1)  R EH D\n\n#sign  S AY N\na  AH",
        "# By me\nread\tR IY D\nread(2)\tR EH D\n#sign\tS AY N\na\tAH\n",
        "read 1.0 R IY D\nread 0.25 R EH D\n#sign 1.0 S AY N\na\tAH\n",
        "read   [read]  R IY D\nread   [read]  R EH D\n#sign  []      S AY N\na      [a]     AH\n",
        "read\t0.9\tR IY D\nread\t0.1\tR EH D\n#sign\t1.0\tS AY N\na\t1.0\tAH\n",
    ],
    ids=["cmudict", "cmudict 0.7", "tabs", "kaldi", "htk", "aligner"],
)
def test_each_lexicon_format_gives_the_same_entries(content):
    path = write_file("lexicon.txt", content)
    assert read_experiment_pairs("g2p", path) == read_pairs(path, kind="lexicon") == LEXICON
    sources = read_experiment_sources("g2p", write_file("lexicon.dict", content))
    assert list(filter(None, sources)) == [word for word, _ in LEXICON]


def test_variant_numbers_are_stripped_only_in_a_lexicon():
    rows = [("f(2)", "a b"), ("g", "c d"), ("g(2)", "e f")]
    path = write_tsv(rows)
    assert read_experiment_pairs("translate", path) == read_experiment_pairs("", path) == rows
    for pair_format in (get_format("g2p"), PairFormat(kind="spellings")):
        assert [example.source for example in pair_format.clean_pairs(rows)] == ["f", "g", "g"]


@pytest.mark.parametrize(
    ("experiment", "content"), [("translate", "read R IY D\n"), ("g2p", "read,R IY D\n")]
)
def test_spaces_separate_columns_only_in_a_lexicon_with_no_other_separator(experiment, content):
    with pytest.raises(UserError, match="no target column"):
        read_experiment_pairs(experiment, write_file("a.txt", content))


def test_entry_without_phones_is_rejected():
    with pytest.raises(UserError, match="line 3: 1 column"):
        read_experiment_pairs("g2p", write_file("a.txt", "be B IY\nme M IY\nwe\n"))


def test_plain_inputs_with_spaces_are_not_lexicon_entries():
    names = ["New York", "Hà Nội", "rock and roll", "# 1"]
    assert read_experiment_sources("g2p", write_file("a.txt", "\n".join(names))) == names


def test_lexicon_format_does_not_depend_on_alternatives_or_source_tokens():
    _, experiment = find_experiment("g2p")
    overrides = {"data.alternatives": False, "data.source_tokens": "subword"}
    pair_format = Modality.from_settings(override_settings(experiment.settings, overrides)).format
    examples = pair_format.read_pairs(write_file("a.txt", "be B IY\nbe(2) B EY\n"), ReadOptions())
    assert examples[1].to_pair() == ("be", "B EY")
