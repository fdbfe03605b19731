from pathlib import Path

import pytest

from seq2seq_jax import Corpus, UserError
from seq2seq_jax.cli.flags import parse_arguments
from seq2seq_jax.data.corpora import list_corpus_names


def test_repeated_flags_become_corpora_with_their_own_columns():
    flags = parse_arguments(
        [
            *("--train=news.tsv", "--train=web=crawl/*.jsonl", "--dev=web=dev.jsonl"),
            *("--test=test.tsv", "--columns=source:a=b", "--columns=web=target:text.de"),
        ]
    )
    assert flags.train == [Corpus("news.tsv"), Corpus("crawl/*.jsonl", "web", "target:text.de")]
    assert flags.dev == [Corpus("dev.jsonl", "web", "target:text.de")]
    assert (flags.test, flags.columns) == ("test.tsv", "source:a=b")


@pytest.mark.parametrize("path", ["lang=de/train.tsv", "lang=de/*.tsv", "lang={}/train.tsv"])
def test_existing_path_with_equals_sign_has_no_name(path):
    Path("lang=de").mkdir()
    assert parse_arguments([f"--train={path}"]).train == path


def test_default_names_are_stems_unless_those_repeat():
    corpora = [Corpus("a/news.tsv.gz"), Corpus("a/train.tsv"), Corpus("b/train.tsv"), Corpus([])]
    assert list_corpus_names(corpora) == ["news", "a/train.tsv", "b/train.tsv", "corpus_4"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--train=a --columns=source:1 --columns=target:2", "--columns is given twice"),
        ("--train=a --train=b --columns=c=source:1", "corpus in --columns"),
        ("--train=a --columns=a=source:1", "requires a corpus"),
        ("--train=a --train={}.tsv", "names several groups"),
        ("--train=a --train=", "--train is empty"),
        ("report --test=a --test=b", "--test is given 2 times"),
        ("predict --columns=source:1 --columns=source:2", "--columns is given 2 times"),
    ],
)
def test_invalid_corpus_flags_are_rejected(arguments, message):
    with pytest.raises(UserError, match=message):
        parse_arguments(arguments.split())
