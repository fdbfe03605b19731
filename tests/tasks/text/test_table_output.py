"""`predict --format=table` keeps the user's cells, and writes outputs that remain text."""

import csv
import datetime
import io
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.data.readers.formulas import escape_formula, unescape_formula
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.tasks.text.formats import PairFormat
from seq2seq_jax.tasks.text.table_output import format_table
from tests.support import write_table


def get_table(name, content=None, columns=None, features=False, predict=str.upper):
    """Returns the table that a model would give whose output is `predict` of the source's text."""
    if content is not None:
        Path(name).write_text(content, "utf-8", newline="")
    options = ReadOptions(columns or {}, copies_all_columns=True)
    rows = PairFormat(has_feature_column=features).read_input_rows(name, options)
    predictions = ((row, predict(source.partition("\t")[0])) for row, source in rows)
    return "".join(f"{line}\n" for line in format_table(Path(name), options, predictions))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", "ab\tnote\t7\n", "ab\tAB\tnote\t7\n"),
        ("a.tsv", "ab\t\t7\n", "ab\tAB\t7\n"),
        ("a.tsv", "ab\tn\t7\n\tkept\t8\n", "ab\tAB\tn\t7\n\t\tkept\t8\n"),
        ("a.tsv", "=1+1\t a\u2028b \t-x\n", "=1+1\t'=1+1\t a\u2028b \t-x\n"),
        ("a.tsv", 'ab\t"x\ny"\t"say ""z"""\n', 'ab\tAB\t"x\ny"\t"say ""z"""\n'),
        ("a.csv", "ab,-1e-3,-5%,=A1, b,@c\n", "ab,AB,-1e-3,-5%,=A1, b,@c\n"),
        ("a.csv", "word,category\nab,noun\n", "word,target,category\nab,AB,noun\n"),
        ("a.csv", "word,phone,id\nab,+1 5,2\n", "word,target,phone,id\nab,AB,+1 5,2\n"),
        ("a.csv", "word,form,=n\nab,,2\n", "word,form,=n\nab,AB,2\n"),
    ],
)
def test_user_cells_are_unchanged(capsys, name, content, expected):
    assert get_table(name, content) == expected
    assert "ignoring" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "features", "expected", "expected_with_targets"),
    [
        ("ab\tgold\n", False, "ab\tAB\n", "ab\tAB\tgold\n"),
        ("ab\tgold\tN;PL\n", True, "ab\tAB\tN;PL\n", "ab\tAB\tgold\tN;PL\n"),
        ("word\tform\nab\tb\n", False, "word\tform\nab\tAB\n", "word\ttarget\tform\nab\tAB\tb\n"),
    ],
)
def test_shared_task_file_has_its_targets_replaced_unless_the_logged_flag_is_passed(
    capsys, content, features, expected, expected_with_targets
):
    assert get_table("a.tsv", content, features=features) == expected
    columns = capsys.readouterr().err.split("to keep both, pass --columns=")[1].strip()
    assert get_table("a.tsv", columns=columns, features=features) == expected_with_targets


def test_columns_flag_chooses_the_column_to_replace():
    assert get_table("a.tsv", "ab\tx\ty\n", "target:3") == "ab\tx\tAB\n"
    with pytest.raises(UserError, match="would replace column 1"):
        get_table("a.tsv", columns="source:1,target:1")


def test_cell_after_the_inspected_rows_is_not_overwritten(monkeypatch):
    monkeypatch.setattr("seq2seq_jax.data.disk_sequence.CHUNK_SIZE", 2)
    with pytest.raises(UserError, match="line 3: column 2 is for the outputs"):
        get_table("a.tsv", "a\t\tx\nb\t\tx\nc\tnote\tx\n")


def test_workbook_cells_keep_their_values_and_text_remains_text():
    workbook = openpyxl.Workbook()
    workbook.active.append(["ab", "=1+1", -1e-5, 0, False, datetime.date(2020, 3, 1)])
    workbook.active["B1"].data_type = "s"
    workbook.active["D1"].number_format = "0.00"
    workbook.save("a.xlsx")
    assert get_table("a.xlsx") == "ab,AB,'=1+1,-1e-05,0,FALSE,2020-03-01\n"


FORMULAS = ["=1+1", "=ka", "+1+1", "-A1", "@SUM(1)", "-2+cmd|' /c a'!A0", '"=1+1"', "'=1"]
WORDS_WITH_SIGNS = ["-s", "+PL", "@user hello", "- Hello, Ann! (He waves.)"]
PLAIN_OUTPUTS = ["-5", "-1e-3", "-5%", "-", "'tis", "a=b"]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_outputs_remain_text_and_evaluate_reads_them_back(name):
    outputs = [*FORMULAS, *WORDS_WITH_SIGNS, *PLAIN_OUTPUTS]
    targets = {f"-w{index}": output for index, output in enumerate(outputs)}
    table = get_table(name, "".join(f"{source}\n" for source in targets), predict=targets.get)
    if name == "a.csv":
        rows = list(csv.reader(io.StringIO(table)))
        escaped_outputs = [*FORMULAS, *WORDS_WITH_SIGNS]
    else:
        rows = [line.split("\t") for line in table.splitlines()]
        escaped_outputs = FORMULAS
    assert rows == [
        [source, f"'{output}" if output in escaped_outputs else output]
        for source, output in targets.items()
    ]
    Path(name).write_text(table, "utf-8")
    results = seq2seq_jax.evaluate_outputs(name, write_table("test.tsv", targets.items()))
    assert (results["count"], results["exact_match"]) == (len(outputs), 100)


@given(st.text("'\"=+-@aA1( ", max_size=5), st.booleans())
def test_escaping_is_reversible(cell, keep_words):
    assert unescape_formula(escape_formula(cell, keep_words), keep_words) == cell
