"""A glob or a directory is one corpus, whose shards must be complete, of one split, and alike."""

import gzip
from pathlib import Path

import pytest

from seq2seq_jax import UserError, read_pairs
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.readers.shards import get_corpus_name, list_files, validate_disjoint_shards
from seq2seq_jax.tasks.media.formats import MediaFormat
from seq2seq_jax.tasks.text.formats import PairFormat, RunningTextFormat
from tests.data.support import read_sources, write_file

EXPECTED = [("a", "x"), ("b", "y")]


def write_files(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_file(name, content)


def touch_files(*names):
    write_files(dict.fromkeys(names, ""))


@pytest.mark.parametrize("argument", ["d", "d/", "d/*", "d/part-*.tsv*", "**/part*", Path("d")])
def test_shards_are_read_in_natural_order_without_metadata(argument):
    metadata_names = ["README.md", ".gitattributes", "_SUCCESS", "dataset_info.json", "a.tsv.md5"]
    write_files({f"d/{name}": "not\tdata\n" for name in metadata_names})
    write_files({"d/part-10.tsv": "b\ty\n", "d/part-9.tsv.gz": gzip.compress(b"a\tx")})
    assert read_pairs(argument) == EXPECTED


def test_existing_path_is_not_a_glob():
    write_files({"a[1].tsv": "a\tx\n", "a1.tsv": "c\tz\n", "d[1]/0.tsv": "b\ty\n", "d1/0.tsv": ""})
    assert read_pairs("a[1].tsv") == [("a", "x")]
    assert read_pairs("a[12].tsv") == [("c", "z")]
    assert read_pairs("d[1]") == read_pairs("d[1]/*.tsv") == [("b", "y")]


@pytest.mark.parametrize(
    ("names", "argument", "message"),
    [
        (["d/a.tsv"], "d/*.csv", r"no data file matches d/\*\.csv"),
        (["d/README.md"], "d", "directory d has no data file"),
        (["d/a.en", "d/a.de"], "d", r"several types \('\.de', '\.en'\).*SOURCES,TARGETS"),
        (["d/a.tsv", "d/e/b-1.tsv"], "d", r"subdirectories.*'d/e/b-\*\.tsv'"),
        (["d/README.md", "d/e/b-1.tsv"], "d", r"subdirectories.*'d/e/b-\*\.tsv'"),
        (["d/a.tsv", "d/a.tsv.xz"], "d", "would be read twice"),
        (["d/part-0.tsv", "d/dev.tsv"], "d/*.tsv", "different splits"),
        (["d/train/0.tsv", "d/test/0.tsv"], "d/*/*", r"different splits.*'d/train/\*\.tsv'"),
        (["0.en", "1.en", "0.de"], "*.en,*.de", r"\*\.en has 2 files but \*\.de has 1"),
        (["0.en", "1.en", "0.de", "2.de"], "*.en,*.de", r"1\.en would be aligned with 2\.de"),
        (["a.en", "b.en", "a.de", "c.de"], "*.en,*.de", r"b\.en would be aligned with c\.de"),
        ([], "gs://bucket/*.tsv", "must be in local files"),
    ],
)
def test_files_that_are_not_one_corpus_are_rejected(names, argument, message):
    touch_files(*names)
    with pytest.raises(UserError, match=message):
        list_files(argument)


def test_error_about_mixed_splits_gives_a_glob_for_each():
    train_names = [f"d/train-0000{index}-of-00002-{index}f3a.tsv.bz2" for index in range(2)]
    touch_files(*train_names, "d/validation-00000-of-00001-9c.tsv.bz2")
    with pytest.raises(UserError, match=r"'d/train-\*\.tsv\.bz2', 'd/validation-\*\.tsv\.bz2'"):
        list_files("d")
    assert list_files("d/train-*.tsv.bz2") == list(map(Path, train_names))


def test_split_names_count_only_as_whole_words_that_differ():
    touch_files("test/contest.tsv", "test/train.tsv")
    assert len(list_files("test")) == 2


def test_training_glob_must_not_include_a_held_out_file():
    touch_files("d/0.tsv", "d/1.tsv", "2.tsv")
    validate_disjoint_shards("d", "2.tsv", None)
    with pytest.raises(UserError, match=r"d includes the held-out file d/1\.tsv"):
        validate_disjoint_shards("d", None, "./d/1.tsv")


@pytest.mark.parametrize(
    "names",
    [
        ("s/9.en", "s/10.en", "t/09.de", "t/10.de"),
        ("s/srcaa", "s/srcab", "t/tgtaa", "t/tgtab"),
        ("s/europarl-en-v7", "s/news-en", "t/europarl-de-v7", "t/news-de"),
    ],
)
def test_line_aligned_shards_are_paired_in_order(names):
    write_files(dict(zip(names, "abxy", strict=True)))
    assert read_pairs("s/*,t/*") == read_pairs(("s", "t")) == EXPECTED


def test_line_counts_are_checked_for_each_pair_of_shards():
    write_files({"0.en": "a\nb\n", "1.en": "c\n", "0.de": "x\n", "1.de": "y\nz\n"})
    with pytest.raises(UserError, match=r"0\.en has 2 lines but 0\.de has 1"):
        read_pairs("*.en,*.de")


@pytest.mark.parametrize(
    ("first_shard", "second_shard", "options"),
    [
        ("source\ttarget\na\tx\n", "tgt\tsrc\ny\tb\n", {}),
        ("source\ttarget\na\tx\n", "b\ty\t\n", {}),
        ("en\tde\na\tx\n", "en\tde\nb\ty\n", {"header": True}),
        ("en\tde\na\tx\n", "url\tde\ten\nu\ty\tb\n", {"columns": "source:en,target:de"}),
    ],
)
def test_each_shard_has_its_own_header(first_shard, second_shard, options):
    write_files({"0.tsv": first_shard, "1.tsv": second_shard})
    assert read_pairs("*.tsv", ReadOptions(**options)) == EXPECTED


@pytest.mark.parametrize(
    ("suffix", "first_shard", "second_shard", "options", "message"),
    [
        ("tsv", "target\tsource\nx\ta\n", "y\tb\n", {}, "give every shard a header"),
        ("tsv", "en\tde\na\tx\n", "b\ty\nc\tz\n", {"header": True}, "every shard must have one"),
        ("tsv", "en\tde\na\tx\n", "de\ten\ny\tb\n", {}, "both start with.*--header"),
        ("tsv", "a\tx\n", "b\ty\nc\n", {}, "line 2: 1 column"),
        ("tsv", "a\tx\n", "url\tb\ty\n", {}, "line 1: 3 columns, but 0.tsv has 2"),
        ("jsonl", '{"en":"a","de":"x"}', '{"de":"y","en":"b"}', {}, "source is column 'de', but"),
    ],
)
def test_shard_with_other_columns_is_named(suffix, first_shard, second_shard, options, message):
    write_files({f"0.{suffix}": first_shard, f"1.{suffix}": second_shard})
    with pytest.raises(UserError, match=f"1.{suffix}.*{message}"):
        read_pairs(f"*.{suffix}", ReadOptions(**options))


def test_empty_and_missing_shards_are_reported(capsys):
    write_files({"0-of-4.tsv": "", "1-of-4.tsv": "a\tx\n", "2-of-4.tsv": "source\ttarget\n"})
    assert read_pairs("*.tsv") == [("a", "x")]
    log_text = capsys.readouterr().err
    assert "skipping 0-of-4.tsv" in log_text
    assert "skipping 2-of-4.tsv" in log_text
    assert "one of 4 shards, but only 3" in log_text
    with pytest.raises(UserError, match=r"no shard .* has rows of data"):
        read_pairs("[02]*.tsv")


def test_inputs_and_running_text_keep_the_blank_lines_of_each_shard():
    write_files({"d/0.txt": "a\n\n", "d/1.txt": "\nb"})
    assert read_sources("d") == ["a", "", "", "b"]
    examples = RunningTextFormat().read_pairs("d/*.txt", ReadOptions())
    assert [example.target for example in examples] == ["a", "", "", "b"]


def test_table_output_rejects_shards():
    write_files({"d/0.csv": "source\na\n"})
    with pytest.raises(UserError, match="copies one file"):
        PairFormat().read_input_rows("d", ReadOptions(copies_all_columns=True))


def test_media_paths_are_relative_to_their_own_shard():
    touch_files("0/a.npy", "1/a.npy")
    write_files(dict.fromkeys(["0/list.csv", "1/list.csv"], "path,text\na.npy,x\n"))
    examples = MediaFormat().read_pairs("*/list.csv", ReadOptions())
    inputs = MediaFormat().read_inputs("*/list.csv", ReadOptions())
    for sources in ([example.source for example in examples], inputs):
        assert [Path(source).parent.name for source in sources] == ["0", "1"]


@pytest.mark.parametrize(
    ("argument", "expected"),
    [("d/a.tsv.xz", "a"), ("d/train-*.parquet", "train"), ("wmt/*.en,wmt/*.de", "wmt")],
)
def test_corpus_name_has_no_wildcard_or_suffix(argument, expected):
    assert get_corpus_name(argument) == expected
