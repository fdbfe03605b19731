from pathlib import Path

import pytest

import seq2seq_jax
from seq2seq_jax.log import escape_control_characters, log, mute_logs, pluralize, prefix_logs
from seq2seq_jax.main import run_command
from seq2seq_jax.report.tables import Comparison, ComparisonRow
from tests.support import write_table

CONTROL_TEXT = "a\x1b[2J\x07\x9b\u202eb"
ESCAPED_TEXT = r"a\x1b[2J\x07\x9b\u202eb"


def test_escape_keeps_joiners_tabs_and_newlines():
    text = "می\u200cخواهم 👩\u200d🔬\té\n"
    assert escape_control_characters(text) == text


def test_error_message_escapes_control_characters(capsys):
    assert run_command(["predict", f"--workdir={CONTROL_TEXT}"]) == 2
    assert f"no run in {ESCAPED_TEXT};" in capsys.readouterr().err


def test_log_escapes_control_characters(capsys):
    log.info(CONTROL_TEXT)
    assert capsys.readouterr().err == ESCAPED_TEXT + "\n"


@pytest.mark.slow
def test_report_plot_and_table_escape_control_characters(trained_run, copied_run):
    test_file = write_table("test.tsv", [(CONTROL_TEXT, CONTROL_TEXT)])
    report = seq2seq_jax.write_report("run", test=test_file).read_text("utf-8")
    seq2seq_jax.plot_attention(trained_run, CONTROL_TEXT, "plot.svg")
    row = ComparisonRow(CONTROL_TEXT, 1, {"chrf": 1}, None, None, None)
    table = Comparison(["chrf"], [row]).table()
    for document in (report, Path("plot.svg").read_text("utf-8"), table):
        assert r"\x1b" in document
        assert not set(document) & set("\x1b\x07\x9b\u202e")


def test_prefix_and_mute_apply_only_inside_their_blocks(capsys):
    with prefix_logs("fre"), prefix_logs("seed 1"):
        log.info("first\nsecond")
        with mute_logs():
            log.warning("muted")
    log.warning("last")
    assert capsys.readouterr().err == "fre seed 1: first\nfre seed 1: second\nwarning: last\n"


@pytest.mark.parametrize(
    ("count", "noun", "expected"),
    [(1, "pair", "1 pair"), (0, "pair", "0 pairs"), (1200, "prefix", "1,200 prefixes")],
)
def test_pluralize_matches_count(count, noun, expected):
    assert pluralize(count, noun) == expected
