"""Detects markup documents: reads WMT's SGML, and rejects other formats by name.

Only a document's structure identifies it, so lines that merely contain tags are text.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from xml.sax.saxutils import unescape

from seq2seq_jax.data.disk_sequence import take_chunk
from seq2seq_jax.data.readers import tables, text
from seq2seq_jax.data.tokenizer_runtime import normalize_text
from seq2seq_jax.errors import UserError

_SGML_SUFFIXES = (".sgm", ".sgml")
_XML_SUFFIXES = (".xml", ".html", ".htm", ".xhtml")
_SIGNATURE_LINE_COUNT = 50
_SIGNATURE_LINE_LENGTH = 200

_PROLOG = r"(?:(?:<\?xml[^>]*>|<!DOCTYPE[^>]*>|<!--[^>]*>)\s*)*"
_SGML_ROOT = re.compile(rf"{_PROLOG}<(?:srcset|refset|tstset|mteval)[\s>][^\t]*?(?:\n|$)", re.I)
_SGML_ELEMENT = re.compile(r"<(doc|seg)(\s[^<>]*?)?(/?)>", re.I)
_SEGMENT_END = re.compile(r"</seg\s*>|(<seg[\s>])", re.I)
_ENTITIES = {"&quot;": '"', "&apos;": "'"}
_LONE_OPENING_TAG = re.compile(r"<([A-Za-z_][\w:.-]*)(?:\s[^<>]*)?(?<!/)>(?:\s*<[^<>]*>)*")

_PLAIN_TEXT_ADVICE = "save its texts as plain text, one on each line"
# The description of each format, by a pattern that matches from its first non-blank line.
_SIGNATURES = {
    r"version https://git-lfs\S+\noid ": "a Git LFS pointer; download its file with git lfs pull",
    r'(?:.*\n)*?msgid ".*"\n(?:".*"\n)*msgstr "': tables.PO_DESCRIPTION,
    rf"{_PROLOG}<tmx version": tables.TMX_DESCRIPTION,
    rf"{_PROLOG}<xliff ": tables.XLIFF_DESCRIPTION,
    rf"{_PROLOG}<dataset[^>]*>\s*<(?:collection|doc)[\s>]": (
        "a WMT XML file; convert it to plain text, as with wmt-unwrap from wmt-format-tools"
    ),
    rf"(?i:{_PROLOG}<!DOCTYPE html)[^\t\n]*(?:\n|$)": f"an HTML page; {_PLAIN_TEXT_ADVICE}",
    r"(?:<\?xml |<!DOCTYPE )[^\t\n]*(?:\n|$)": f"an XML file; {_PLAIN_TEXT_ADVICE}",
    r"WEBVTT(?:\n|$| .*\n(?:.*\n)*?.*\d --> \d)": f"WebVTT subtitles; {_PLAIN_TEXT_ADVICE}",
    r"\d+ *\n\d+:\d\d:\d\d[,.]\d+ *--> *\d": f"SRT subtitles; {_PLAIN_TEXT_ADVICE}",
    r"\[Script Info\]\n": f"SubStation Alpha subtitles; {_PLAIN_TEXT_ADVICE}",
}

SegmentId = tuple[str, str]  # The `docid` of the document, and the `id` of the segment in it.


class Segments(dict[SegmentId, str]):
    """The text of each segment of an SGML file, in the order of the file."""


def read_document(path: Path, encoding: str) -> Segments | Iterator[str]:
    """Reads a file that holds one text on each line, or in each segment.

    Args:
        path: The file, or `text.STANDARD_INPUT`.
        encoding: The encoding of a file that has no byte-order mark.

    Returns:
        The segments of a WMT SGML file, or the lines of a plain file.

    Raises:
        UserError: The file has another structured format, which the message names.
    """
    tables.validate_file_type(path)
    first_lines, other_lines = take_chunk(text.read_lines(path, encoding))
    lines = itertools.chain(first_lines, other_lines)
    top_lines = list(itertools.dropwhile(lambda line: not line.strip(), first_lines))
    signature = "\n".join(
        line[:_SIGNATURE_LINE_LENGTH] for line in top_lines[:_SIGNATURE_LINE_COUNT]
    ).lstrip()
    suffix = tables.get_file_type(path)
    if _SGML_ROOT.match(signature) or (suffix in _SGML_SUFFIXES and signature.startswith("<")):
        return _parse_segments(text.describe_path(path), "\n".join(lines))
    for pattern, description in _SIGNATURES.items():
        if re.match(pattern, signature):
            raise UserError(f"{text.describe_path(path)}: cannot read {description}")
    root = _find_root_element(top_lines, has_xml_suffix=suffix in _XML_SUFFIXES)
    if root:
        description = "an HTML page" if root.lower() == "html" else "an XML file"
        raise UserError(
            f"{text.describe_path(path)}: cannot read {description}; {_PLAIN_TEXT_ADVICE}"
        )
    return lines


def get_texts(
    document: Segments | Iterable[str], order: Segments | Iterable[str] = ()
) -> Iterable[str]:
    """Returns the texts of a result of `read_document`.

    Args:
        document: Segments or lines.
        order: The document that it is aligned with. If both have the same segment ids, the texts
            follow its order, since SGML files may list their documents in any order.
    """
    if not isinstance(document, Segments):
        return document
    if isinstance(order, Segments) and order.keys() == document.keys():
        return [document[segment_id] for segment_id in order]
    return document.values()


def _find_root_element(lines: Sequence[str], has_xml_suffix: bool) -> str | None:
    """Returns the name of an element that the first line opens and that spans all the lines."""
    match = _LONE_OPENING_TAG.fullmatch(lines[0].strip()) if lines else None
    if not match or f"</{match[1]}>" in lines[0]:
        return None
    # The end of a long file has not been read yet, so a line of the closing tag alone also counts.
    closing_tag = f"</{match[1]}>"
    last_line = next(line for line in reversed(lines) if line.strip())
    is_closed = last_line.rstrip().endswith(closing_tag) or closing_tag in map(str.strip, lines)
    return match[1] if is_closed or has_xml_suffix else None


def _parse_segments(name: str, content: str) -> Segments:
    """Extracts the <seg> elements. XML parsers fail, because WMT leaves `&` and `<` unescaped."""
    segments = Segments()
    document_id = ""
    document_count = 0
    position = 0
    while element := _SGML_ELEMENT.search(content, position):
        tag, attributes, is_empty = element.groups("")
        position = element.end()
        if tag.lower() == "doc":
            document_count += 1
            document_id = _get_attribute(attributes, "docid") or str(document_count)
            continue
        segment_text = ""
        if not is_empty:
            end = _SEGMENT_END.search(content, position)
            if not end or end[1]:
                line_number = content.count("\n", 0, position) + 1
                raise UserError(f"{name}, line {line_number}: this SGML <seg> has no </seg>")
            segment_text = content[position : end.start()]
            position = end.end()
        segment_id = (document_id, _get_attribute(attributes, "id") or str(len(segments)))
        if segment_id in segments:
            raise UserError(
                f"{name}: segment {segment_id[1]} of document {document_id!r} occurs twice; give "
                "an SGML file that holds one reference or one system"
            )
        segments[segment_id] = normalize_text(unescape(segment_text, _ENTITIES))
    if not segments:
        raise UserError(f"{name}: this SGML file has no <seg> element; {_PLAIN_TEXT_ADVICE}")
    return segments


def _get_attribute(attributes: str, name: str) -> str:
    match = re.search(rf"""\s{name}\s*=\s*("[^"]*"|'[^']*'|\S+)""", attributes, re.I)
    return match[1].strip("\"'") if match else ""
