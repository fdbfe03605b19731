"""Per-example counts of metrics on symbol sequences: exact match, edits, accuracy and span F1.

Each `count_*` function is a `CountFunction`, and returns a numerator and a denominator.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log
from seq2seq_jax.metrics.statistics import SymbolSplitter

# The prefixes of BIO, IOE, BIOES, BILOU and BMES, mapped to their BIOES equivalents.
_BIOES_PREFIXES = {"B": "B", "I": "I", "E": "E", "S": "S", "M": "I", "L": "E", "U": "S", "W": "S"}
# A position marker of an unsupported scheme, as in X-PER, PER-B and begin_PER.
_POSITION_MARKER = r"(.|[A-Z]\d|beg(in)?|start|in(side)?|mid(dle)?|cont|end|last|single|unit)"
_UNSUPPORTED_TAG = re.compile(
    rf"{_POSITION_MARKER}[-_:./].+|.+[-_:./]{_POSITION_MARKER}", re.IGNORECASE
)


class Span(NamedTuple):
    """The tokens from `start` up to but excluding `stop`, with their entity type."""

    label: str
    start: int
    stop: int


class _ParsedTag(NamedTuple):
    """A tag's BIOES prefix and entity type. `prefix` is "" for a tag that has none, such as LOC."""

    prefix: str
    label: str


def encode_symbols(sequences: Iterable[Sequence[str]]) -> list[list[int]]:
    """Returns `sequences` with one id per distinct symbol, since rapidfuzz would compare hashes."""
    symbol_ids: dict[str, int] = {}
    return [
        [symbol_ids.setdefault(symbol, len(symbol_ids)) for symbol in sequence]
        for sequence in sequences
    ]


def count_exact_matches(
    output: str, references: Sequence[str], split_symbols: SymbolSplitter
) -> tuple[int, int]:
    """Returns (1, 1) if `output` has the same symbols as any reference, and (0, 1) otherwise."""
    is_match = split_symbols(output) in map(split_symbols, references)
    return int(is_match), 1


def count_edits(
    output: str, references: Sequence[str], split_symbols: SymbolSplitter
) -> tuple[int, int]:
    """Returns the edit distance to the nearest reference, and the length of that reference.

    Ties go to the longest reference.
    """
    output_ids, *reference_ids = encode_symbols(map(split_symbols, (output, *references)))
    candidates = [(Levenshtein.distance(output_ids, ids), len(ids)) for ids in reference_ids]
    min_distance = min(distance for distance, _ in candidates)
    return min_distance, max(length for distance, length in candidates if distance == min_distance)


def count_correct_positions(
    output: str, references: Sequence[str], split_symbols: SymbolSplitter
) -> tuple[int, int]:
    """Returns the positions that agree with the best reference, and the longer of both lengths."""
    output_symbols = split_symbols(output)
    candidates = []
    for reference_symbols in map(split_symbols, references):
        aligned_symbols = zip(output_symbols, reference_symbols, strict=False)
        correct_count = sum(actual == expected for actual, expected in aligned_symbols)
        candidates.append((correct_count, max(len(output_symbols), len(reference_symbols))))
    return max(candidates)


def count_matching_spans(
    output: str, references: Sequence[str], split_symbols: SymbolSplitter
) -> tuple[int, int]:
    """Returns twice the number of matching spans, and the number of spans on both sides.

    The ratio of these counts, summed over the examples, is the micro-averaged F1. The reference
    with the fewest unmatched spans is used, and ties go to the one with the most matches.
    """
    output_spans = extract_spans(split_symbols(output))
    reference_spans = min(
        (extract_spans(split_symbols(reference)) for reference in references),
        key=lambda spans: (len(spans ^ output_spans), -len(spans & output_spans)),
    )
    return 2 * len(output_spans & reference_spans), len(output_spans) + len(reference_spans)


def extract_spans(tags: Sequence[str]) -> set[Span]:
    """Returns the spans that `tags` mark in the BIO, IOE, BIOES, BILOU or BMES scheme.

    As in the CoNLL scorer, an I tag that continues no span starts one. So does an unprefixed tag.
    """
    spans: list[Span] = []
    open_label = None
    for index, (prefix, label) in enumerate(map(_parse_tag, tags)):
        if label == open_label and prefix in ("I", "E", ""):
            spans[-1] = spans[-1]._replace(stop=index + 1)
        elif prefix != "O":
            spans.append(Span(label, start=index, stop=index + 1))
        open_label = label if prefix in ("B", "I", "") else None
    return set(spans)


def select_applicable_metrics(
    metric_names: Sequence[str], targets: Iterable[str], split_symbols: SymbolSplitter
) -> tuple[str, ...]:
    """Returns `metric_names`, without `span_f1` if the tags mark no spans, as parts of speech do.

    Args:
        metric_names: The requested metrics.
        targets: The reference tag sequences. They are read only if `span_f1` is requested.
        split_symbols: Splits a target into tags.

    Raises:
        UserError: If the tags use a span scheme that `extract_spans` would misread, or if they mark
            no spans and `span_f1` is the only metric.
    """
    if "span_f1" not in metric_names:
        return tuple(metric_names)

    tags = {tag for target in targets for tag in split_symbols(target)}
    parsed_tags = {tag: _parse_tag(tag) for tag in tags}
    unprefixed_tags = sorted(tag for tag in tags if not parsed_tags[tag].prefix)
    unsupported_tags = [tag for tag in unprefixed_tags if _has_unsupported_scheme(tag, tags)]
    # Unprefixed tags mark spans only if the only other tag is O, as in LOC LOC O.
    is_io_scheme = {parsed.prefix for parsed in parsed_tags.values()} == {"", "O"}
    if not unsupported_tags and (is_io_scheme or not unprefixed_tags):
        return tuple(metric_names)

    prefixed_count = sum(bool(parsed.prefix and parsed.label) for parsed in parsed_tags.values())
    span_like_count = prefixed_count + len(unsupported_tags)
    if 2 * span_like_count < len(unprefixed_tags) and len(metric_names) > 1:
        log.info("skipping span_f1, since the tags mark no spans")
        return tuple(name for name in metric_names if name != "span_f1")

    example_tag = (unsupported_tags or unprefixed_tags)[0]
    raise UserError(
        f"span_f1 cannot find spans in tags such as {example_tag!r}; use the BIO, BIOES, BILOU or "
        "BMES scheme (O, B-PER, I-PER), or score each tag with --set train.metrics=symbol_accuracy"
    )


def _has_unsupported_scheme(tag: str, all_tags: set[str]) -> bool:
    lacks_separator = tag.startswith("I") and f"B{tag[1:]}" in all_tags  # As in BPER and IPER.
    return lacks_separator or _UNSUPPORTED_TAG.fullmatch(tag) is not None


@functools.lru_cache(maxsize=4096)
def _parse_tag(tag: str) -> _ParsedTag:
    if tag in ("O", "o"):
        return _ParsedTag(prefix="O", label="")
    prefix = _BIOES_PREFIXES.get(tag[0].upper())
    separator = tag[1:2]
    if prefix and separator in ("-", "_", ""):
        return _ParsedTag(prefix, label=tag[2:])
    return _ParsedTag(prefix="", label=tag)
