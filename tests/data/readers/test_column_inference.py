import itertools

import pytest

from seq2seq_jax import UserError
from tests.data.support import (
    get_format,
    read_experiment_pairs,
    read_experiment_sources,
    to_pairs,
    write_file,
    write_tsv,
)

WORDS = ["".join(letters) for letters in itertools.product("bdg", "aiu", "kmn", "eo")]
# Typical data for each experiment. "" is the default experiment.
ROWS = {
    "inflection": [(word, word + "n", f"V;PST;{index % 3}") for index, word in enumerate(WORDS)],
    "g2p": [(word, " ".join(word.upper())) for word in WORDS],
    "tag": [(f"see {word}", "O B-X") for word in WORDS],
    "tag:pos": [(f"see {word}", "VERB NOUN") for word in WORDS],
    "classify": [(f"see {word}", word[0]) for word in WORDS],
    "translate": [(f"see {word}", f"voir {word}") for word in WORDS],
    "": [(word, word[::-1]) for word in WORDS],
}


def write_reordered(experiment, order):
    """Writes the columns 1, 2 and 3 of `ROWS` in `order`. N is a row number, and U another id."""
    rows = []
    for index, row in enumerate(ROWS[experiment]):
        cells = {"N": index, "U": f"utt_{index}"} | dict(zip("123", row, strict=False))
        rows.append([cells[column] for column in order])
    return write_tsv(rows)


@pytest.mark.parametrize(
    ("experiment", "order"),
    [
        *(("inflection", order) for order in ("132", "312", "N123", "N132")),
        *itertools.product(("g2p", "tag", "tag:pos"), ("21", "N12", "N21")),
        *itertools.product(("classify", "translate"), ("N12", "U12")),
    ],
)
def test_evident_column_order_is_inferred_and_logged(capsys, experiment, order):
    path = write_reordered(experiment, order)
    expected = to_pairs(get_format(experiment).clean_pairs(ROWS[experiment]))
    assert read_experiment_pairs(experiment, path) == expected
    assert f"target is column {order.index('2') + 1}" in capsys.readouterr().err
    assert read_experiment_sources(experiment, path) == [pair.source for pair in expected]


@pytest.mark.parametrize(
    ("experiment", "order", "source", "target"),
    [("classify", "21", 2, 1), ("classify", "N21", 3, 2), ("", "N12", 2, 3), ("", "U12", 2, 3)],
)
def test_ambiguous_column_order_is_rejected_with_a_working_flag(experiment, order, source, target):
    path = write_reordered(experiment, order)
    with pytest.raises(UserError, match=f"a.tsv: .*--columns=source:{source},target:{target} "):
        read_experiment_pairs(experiment, path)
    with pytest.raises(UserError, match=f"--columns=source:{source} "):
        read_experiment_sources(experiment, path)
    columns = {"source": source, "target": target}
    assert read_experiment_pairs(experiment, path, columns=columns) == ROWS[experiment]


def test_features_that_rarely_repeat_are_rejected():
    path = write_tsv((word, "past", word + "n") for word in WORDS)
    with pytest.raises(UserError, match="--columns=source:1,target:3,features:2 "):
        read_experiment_pairs("inflection", path)


def test_feature_bundles_with_plus_signs_are_recognized_only_in_uppercase():
    rows = [(word, f"V+Past+{index % 18}", word + "n") for index, word in enumerate(WORDS)]
    assert read_experiment_pairs("inflection", write_tsv(rows))[0] == ("bake\tV+Past+0", "baken")
    path = write_tsv((lemma, features.lower(), form) for lemma, features, form in rows)
    with pytest.raises(UserError, match="too varied to be features"):
        read_experiment_pairs("inflection", path)


def test_uppercase_sources_are_not_tags():
    rows = [("A T C", "exon exon intron"), ("G G", "utr3 utr5"), ("T A", "promoter exon")]
    assert read_experiment_pairs("tag", write_tsv(rows)) == rows
    lines = ["fly to LA", "", "go to NYC", "", "visit the USA"]
    assert read_experiment_sources("tag", write_file("a.txt", "\n".join(lines))) == lines


def test_id_columns_before_both_sentences_are_skipped():
    path = write_tsv(
        (index // 2, source, 900 + index, target)
        for index, (source, target) in enumerate(ROWS["translate"])
    )
    assert read_experiment_pairs("translate", path) == ROWS["translate"]


def test_repeated_ids_are_ambiguous_for_the_default_experiment():
    path = write_tsv((index // 2, *row) for index, row in enumerate(ROWS[""]))
    with pytest.raises(UserError, match="--columns=source:2,target:3 "):
        read_experiment_pairs("", path)


def test_numbers_can_be_sources():
    rows = [(str(index), " ".join(word)) for index, word in enumerate(WORDS)]
    path = write_tsv(rows)
    for experiment in ("", "g2p"):
        assert read_experiment_pairs(experiment, path) == rows
        assert read_experiment_sources(experiment, path) == [number for number, _ in rows]
    assert read_experiment_pairs("", write_tsv((*row, "note") for row in rows)) == rows
