"""Finds what must not be translated in a line: list markers, placeholders, URLs, code and tags."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

# Scripts that have no spaces between words or sentences: Han and kana, with their punctuation.
CJK_RANGES = "\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff"
# A placeholder's text in `ParsedLine.text`. The sentence splitter reads it as a proper noun.
PLACEHOLDER_MASK = "Name"

# Bullets, enumerators, and Markdown's headings, block quotes and checkboxes.
_LIST_MARKERS = re.compile(
    r"(?:(?:[-*+•◦▪‣–—]|#{1,6}|>+|\[[ xX]\]|\d{1,3}(?:\.\d{1,3}){0,5}[.)]"
    r"|\(?(?:[a-zA-Z]|[ivx]{2,4})\)|\(\d{1,3}\)) +)*"
)
# Each repetition is bounded, or excludes the character that starts it, so a search is linear.
# No group is possessive, since Python before 3.11.5 matches those incorrectly.
_URL_CHARACTER = rf"[^\s<>\"`(){CJK_RANGES}]"
_URL_PART = rf"(?:{_URL_CHARACTER}|\({_URL_CHARACTER}*+\))"
_EMAIL = r"[A-Za-z0-9_][A-Za-z0-9_.+%'-]{0,63}@[A-Za-z0-9-]{1,63}(?:\.[A-Za-z0-9-]{1,63})+"
_PRINTF_OPTIONS = r"(?:\d{1,2}\$|\([\w.]++\))?[-+#0]{0,3}(?:\d{1,3}|\*)?(?:\.(?:\d{1,3}|\*))?"
_PLACEHOLDER_PATTERNS = (
    r"^(?:```|~~~)[^`]*+$",  # A code fence.
    r"```[^`]++```|``(?:[^`]|`(?!`)){1,500}``|(?<!`)`[^`]++`(?!`)",
    r"<(?P<code>code|kbd|samp)(?: [^<>]*+)?>[^<]*+</(?P=code)>",
    rf"<(?:[a-z]{{2,8}}://[^\s<>]++|{_EMAIL})>",
    rf"(?<![A-Za-z])(?:[a-z]{{2,8}}://|www\.|mailto:){_URL_PART}+(?<![.,;:!?'*\]’”»])",
    _EMAIL,
    r"[$#%]?\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*\})*\}",
    r"\$[A-Za-z_][A-Za-z0-9_]++",
    # There is no space flag, and no digit before it, so "50% off" and "50%off" are text.
    rf"(?<!\d)%(?:[ds]|{_PRINTF_OPTIONS}(?:hh?|ll?|z)?[diouxXeEfFgGcrs@](?![A-Za-z]))",
    r"%\([\w.]++\)[ds]|%\d{1,2}\$[ds]|%%",
)
_TAG_NAME = r"(?:[A-Za-z][\w:.-]*+|\d++)"
_ATTRIBUTE_NAME = r" +[A-Za-z_:@][\w:.-]*+"
_ATTRIBUTE_VALUE = r""" ?= ?(?:"[^"]*+"|'[^']*+'|[^\s"'<>]++)"""
_LINK_TARGET = r"\]\((?:[^()]|\([^()]*+\))*\)"
_TAG_PATTERNS = (
    # Directly after a word, attributes need values, so "a<b and c>d" is text.
    rf"(?!(?<=\w)<{_TAG_NAME}(?:{_ATTRIBUTE_NAME})+>)"
    rf"<(?P<opening>{_TAG_NAME})(?:{_ATTRIBUTE_NAME}(?:{_ATTRIBUTE_VALUE})?){{0,50}} ?/?>",
    rf"</(?P<closing>{_TAG_NAME}) ?>",
    r"(?P<comment><!--[^<>]*+>)",
    rf"(?P<link_start>!?\[)(?=[^\[\]]*+{_LINK_TARGET})|(?P<link_end>{_LINK_TARGET})",
    r"(?P<bold_start>(?<![A-Za-z0-9])\*\*)(?=[^*\s][^*]*+\*\*)|(?P<bold_end>\*\*)",
)
_MARKUP = re.compile(
    f"(?P<placeholder>(?:{'|'.join(_PLACEHOLDER_PATTERNS)}){{1,20}})|{'|'.join(_TAG_PATTERNS)}"
)
_BLOCK_ELEMENTS = frozenset(
    {"p", "br", "hr", "div", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "title", "option"}
    | {"ul", "ol", "li", "dl", "dt", "dd", "table", "thead", "tbody", "tr", "th", "td"}
)
_VOID_ELEMENTS = frozenset({"img", "input", "wbr"})
# An unpaired opening tag with another name and no attributes, such as <file>, is a placeholder.
_INLINE_ELEMENTS = frozenset({"a", "b", "i", "u", "em", "strong", "span", "sub", "sup", "code"})


@dataclasses.dataclass(slots=True)
class Markup:
    """A placeholder or a tag.

    Attributes:
        text: As the line has it.
        kind: "placeholder", "opening", "closing", "empty" (a comment or a self-closing tag), or
            "block" (a tag such as <p> or <br>, which ends a sentence).
        name: The element's name, which pairs an opening tag with a closing tag.
        offset: Its position in `ParsedLine.text`.
        partner: For a paired tag, the index of the other one in `ParsedLine.tags`.
    """

    text: str
    kind: str
    name: str = ""
    offset: int = 0
    partner: int | None = None


class ParsedLine(NamedTuple):
    """A line without its tags, and with `PLACEHOLDER_MASK` for each placeholder."""

    text: str
    placeholders: list[Markup]
    tags: list[Markup]


def split_list_markers(line: str) -> tuple[str, str]:
    """Returns any list markers at the start of `line`, with their spaces, and the rest."""
    match = _LIST_MARKERS.match(line)
    assert match is not None
    return line[: match.end()], line[match.end() :]


def parse_markup(line: str) -> ParsedLine:
    """Separates the markup of `line` from its text. Adjacent placeholders become one."""
    text_parts = []
    text_length = 0
    placeholders = []
    tags = []
    for text, markup in _scan_markup(line):
        text_parts.append(text)
        text_length += len(text)
        if markup is None:
            continue
        markup.offset = text_length
        if markup.kind == "placeholder":
            placeholders.append(markup)
            text_parts.append(PLACEHOLDER_MASK)
            text_length += len(PLACEHOLDER_MASK)
        else:
            tags.append(markup)
    _pair_tags(tags)
    return ParsedLine("".join(text_parts), placeholders, tags)


def _scan_markup(line: str) -> Iterator[tuple[str, Markup | None]]:
    """Yields each markup with the text before it, and then the remaining text with None."""
    matches = list(_MARKUP.finditer(line))
    closed_names = {match["closing"].lower() for match in matches if match["closing"]}
    is_bold = False
    position = 0
    for match in matches:
        if match["bold_start"] or match["bold_end"]:
            if not (is_bold or match["bold_start"]):  # As in 2**3.
                continue
            is_bold = not is_bold
            markup = Markup(match[0], "opening" if is_bold else "closing", name="**")
        else:
            markup = _classify_match(match, closed_names)
        yield line[position : match.start()], markup
        position = match.end()
    yield line[position:], None


def _classify_match(match: re.Match[str], closed_names: set[str]) -> Markup:
    """Returns the markup for a match. `closed_names` are those of the line's closing tags."""
    text = match[0]
    if match["placeholder"]:
        return Markup(text, "placeholder")
    if match["link_start"] or match["link_end"]:
        return Markup(text, "opening" if match["link_start"] else "closing", name="[]")
    name = (match["opening"] or match["closing"] or "").lower()
    if name in _BLOCK_ELEMENTS:
        return Markup(text, "block")
    if match["closing"]:
        return Markup(text, "closing", name)
    if match["comment"] or text.endswith("/>") or name in _VOID_ELEMENTS:
        return Markup(text, "empty")
    if name in closed_names or name in _INLINE_ELEMENTS or "=" in text:
        return Markup(text, "opening", name)
    return Markup(text, "placeholder")


def _pair_tags(tags: list[Markup]) -> None:
    """Sets `partner` for the tags that are well nested."""
    open_indices: list[int] = []
    open_counts: Counter[str] = Counter()
    for index, tag in enumerate(tags):
        if tag.kind == "opening":
            open_indices.append(index)
            open_counts[tag.name] += 1
        while tag.kind == "closing" and tag.partner is None and open_counts[tag.name]:
            opening_index = open_indices.pop()
            opening_tag = tags[opening_index]
            open_counts[opening_tag.name] -= 1
            if opening_tag.name == tag.name:
                opening_tag.partner = index
                tag.partner = opening_index
