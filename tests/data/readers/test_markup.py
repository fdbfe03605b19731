"""Markup documents are read by their segments or rejected by name, and are never read as text."""

from pathlib import Path

import pytest
import sacrebleu

import seq2seq_jax
from seq2seq_jax import UserError, read_pairs
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.tasks.text.formats import RunningTextFormat
from tests.data.support import read_sources
from tests.support import ROOT

SOURCES = {"d1": ["The bridge opens in May.", ""], "d2": ["Q&A: a < b is true today."]}
REFERENCES = {"d1": ["Die Brücke wird im Mai eröffnet.", "x"], "d2": ["F&A: a < b ist heute wahr."]}
OUTPUTS = {"d2": ["F&A: a < b ist nun wahr."], "d1": ["Die Brücke wird im Juni eröffnet.", "x"]}


def write_sgml(path, root, documents):
    lines = [f'<{root} setid="test" srclang="any">']
    for document_id, segments in documents.items():
        lines += [f'<DOC sysid="ref" docid="{document_id}">', "<p>"]
        lines += [f'<seg id="{index}">{text}</seg>' for index, text in enumerate(segments, 1)]
        lines += ["</p>", "</DOC>"]
    Path(path).write_text("\n".join([*lines, f"</{root}>\n"]), "utf-8")
    return path


def list_segments(documents):
    return [*documents["d1"], *documents["d2"]]


@pytest.mark.parametrize("suffix", ["sgm", "txt"])
def test_sgml_segments_are_aligned_by_id_and_scored_as_sacrebleu_does(suffix):
    source_path = write_sgml(f"src.{suffix}", "srcset", SOURCES)
    reference_path = write_sgml(f"ref.{suffix}", "refset", dict(reversed(REFERENCES.items())))
    test = f"{source_path},{reference_path}"
    references = list_segments(REFERENCES)
    assert read_sources(source_path) == list_segments(SOURCES)
    assert read_pairs(test) == list(zip(list_segments(SOURCES), references, strict=True))

    Path("out.de").write_text("\n".join(list_segments(OUTPUTS)), "utf-8")
    expected_bleu = sacrebleu.corpus_bleu(list_segments(OUTPUTS), [references]).score
    for output_path in ("out.de", write_sgml(f"out.{suffix}", "tstset", OUTPUTS)):
        results = seq2seq_jax.evaluate_outputs(output_path, test, experiment="translate")
        assert (results["count"], results["bleu"]) == (3, pytest.approx(expected_bleu))


def test_wmt_sample_has_six_segments():
    directory = ROOT.parent / "shared/cases/wmt-sgm"
    if not directory.is_dir():
        pytest.skip("needs ../shared/cases/wmt-sgm")
    test = f"{directory}/src.en.sgm,{directory}/ref.de.sgm"
    results = seq2seq_jax.evaluate_outputs(directory / "out.de.sgm", test, experiment="translate")
    assert (results["count"], round(results["bleu"], 1)) == (6, 19.4)


def test_mteval_xml_has_its_entities_decoded_once():
    Path("a.xml").write_text(
        '<?xml version="1.0"?>\n<mteval>\n<srcset>\n<doc docid="1">\n<title>Skipped</title>\n'
        '<seg id="1"> a &amp;lt; &quot;b&quot;\nc </seg><seg id="2"/>\n</doc>\n</srcset>\n</mteval>'
    )
    assert read_sources("a.xml") == ['a &lt; "b" c', ""]


UNSUPPORTED_DOCUMENTS = {
    "WMT XML": '<?xml version="1.0"?>\n<dataset id="t">\n<doc id="1">\n</doc>\n</dataset>\n',
    "an XML file": "<corpus>\n\t<s>a</s>\n\t<s>b</s>\n</corpus>\n",
    "XML file;": '<?xml version="1.0"?>\n<a>b</a>\n',
    "an HTML page": "<!doctype html>\n<title>a</title>\n<p>b\n",
    "HTML page;": '<html lang="en"><body>\n<p>a</p>\n</body></html>\n',
    "SRT subtitles": "1\r\n00:00:01,000 --> 00:00:02,000\r\nHello\r\n",
    "WebVTT subtitles": "WEBVTT\n\n00:01.000 --> 00:02.000\nHello\n",
    "SubStation Alpha": "[Script Info]\nTitle: a\n",
    "gettext PO": 'msgid "a"\nmsgstr "b"\n',
    "TMX": '<?xml version="1.0"?>\n<!DOCTYPE tmx SYSTEM "tmx14.dtd">\n<tmx version="1.4">\n',
    "line 2: this SGML <seg> has no </seg>": "<refset>\n<seg id=1>a\n<seg id=2>b</seg>\n</refset>",
    "occurs twice": "<refset>\n" + '<doc docid="a"><seg id="1">b</seg></doc>\n' * 2 + "</refset>",
}


@pytest.mark.parametrize("cause", UNSUPPORTED_DOCUMENTS)
def test_unsupported_document_is_rejected_by_name_wherever_lines_are_read(cause):
    content = UNSUPPORTED_DOCUMENTS[cause]
    Path("document.txt").write_text(content)
    Path("plain.txt").write_text("a\n" * len(content.splitlines()))
    calls = [
        lambda: read_sources("document.txt"),
        lambda: read_pairs("document.txt"),
        lambda: read_pairs("plain.txt,document.txt"),
        lambda: seq2seq_jax.evaluate_outputs("document.txt", "plain.txt,plain.txt"),
    ]
    for call in calls:
        with pytest.raises(UserError, match=f"document.txt.*{cause}"):
            call()
    assert (
        list(RunningTextFormat().read_inputs("document.txt", ReadOptions())) == content.splitlines()
    )


@pytest.mark.parametrize("name", ["lines.txt", "lines.html", "lines.xml"])
@pytest.mark.parametrize(
    "lines",
    [
        ["<b>a</b>", "<b>c</b>"],
        ["<2de> a", "<2fr> b"],
        ["<s> a </s>", "<s> b </s>"],
        ["<html><p>a</p></html>", "<html><p>b</p></html>"],
        ['<seg id="1">a</seg>', '<seg id="2">b</seg>'],
        ["1", "a --> b"],
    ],
)
def test_lines_that_contain_tags_are_text(name, lines):
    Path(name).write_text("\n".join(lines))
    assert read_sources(name) == lines
    assert read_pairs(f"{name},{name}") == list(zip(lines, lines, strict=True))
