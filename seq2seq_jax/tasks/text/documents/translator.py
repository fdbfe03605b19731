"""`DocumentTranslator`: from lines to the segments that a model translates, and back."""

import heapq
import re
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from seq2seq_jax.data.tokenizer_runtime import normalize_text, replace_line_breaks
from seq2seq_jax.tasks.text.documents.markup import ParsedLine, parse_markup, split_list_markers
from seq2seq_jax.tasks.text.documents.segments import SegmentedLine, segment_line
from seq2seq_jax.tasks.text.documents.sentences import SentenceSplitter, find_sentences
from seq2seq_jax.tasks.text.documents.stand_ins import (
    STAND_IN_POOLS,
    choose_stand_ins,
    count_copy_errors,
    omit_uncopied,
    restore_placeholders,
    substitute_stand_ins,
)
from seq2seq_jax.tasks.text.documents.tag_projection import insert_tags, list_phrases

# Restoring markup takes time in proportion to this, times the length of the sentence.
MAX_SEGMENT_MARKUP = 200

# Marian's target language code, and T5's task prefix, when they are typed in a line.
_LANGUAGE_CODE = re.compile(r">>\w+<< *")
_TRANSLATION_PROMPT = re.compile(r"translate (?:from )?\w+ (?:in)?to \w+: *", re.IGNORECASE)


class DocumentOptions(NamedTuple):
    """How a run treats the lines of a document. An export stores these fields.

    Attributes:
        split_sentences: Whether to translate each sentence separately. If None, a translation's
            source is split if it has over `max_unsplit_length` tokens.
        keep_markup: Whether to keep spacing and markup from the model, and copy them to the
            output. If None, that is done for a translation, and with `split_sentences=True`.
        is_translation: Whether the run is a translation run.
        reads_prompts: Whether a line that starts with "translate X to Y:" is a translation.
        max_unsplit_length: The number of source tokens above which a source is unusually long.
    """

    split_sentences: bool | None
    keep_markup: bool | None
    is_translation: bool
    reads_prompts: bool
    max_unsplit_length: int

    @property
    def is_enabled(self) -> bool:
        """Whether any line may be treated as more than one plain source."""
        if self.split_sentences or self.keep_markup:
            return True
        is_automatic = self.split_sentences is None or self.keep_markup is None
        return is_automatic and (self.is_translation or self.reads_prompts)


class SegmentQuery(NamedTuple):
    """A text for the model.

    Attributes:
        line_index: The index of the line that it comes from.
        text: The text, without the line's features.
        starts_line: Whether its output starts that of the line, and so takes any forced prefix.
    """

    line_index: int
    text: str
    starts_line: bool = False


class _SearchOutput(Protocol):
    @property
    def text(self) -> str: ...

    @property
    def score(self) -> float: ...

    @property
    def proven(self) -> bool | None: ...

    @property
    def looked_up(self) -> bool: ...


_Output = TypeVar("_Output", bound=_SearchOutput)


class LineTranslation(NamedTuple, Generic[_Output]):  # noqa: UP046
    """One translation of a line.

    Attributes:
        text: The translation, with the line's spacing and markup.
        outputs: The model's output for each segment.
        is_plain: Whether the model read the whole line as it is, apart from its outer whitespace.
    """

    text: str
    outputs: list[_Output]
    is_plain: bool

    def combine_flags(self) -> dict[str, Any]:
        """Returns `proven` and `looked_up` for the line, which hold if they do for each segment."""
        proofs = [output.proven for output in self.outputs if output.proven is not None]
        return {
            "proven": all(proofs) if proofs else None,
            "looked_up": all(output.looked_up for output in self.outputs),
        }


class _Line(NamedTuple):
    """A segmented line, with the `prompt` that the model reads before each segment."""

    parts: SegmentedLine
    prompt: str
    is_plain: bool
    has_several_sentences: bool = False


class _Attempt(NamedTuple, Generic[_Output]):  # noqa: UP046
    """The n-best list for a segment with these `stand_ins`."""

    stand_ins: list[str]
    outputs: list[_Output]

    @property
    def error_count(self) -> int:
        return count_copy_errors(self.outputs[0].text, self.stand_ins)


class MarkupError(ValueError):
    """The markup of a line cannot be kept."""


def _split_outer_whitespace(line: str) -> tuple[str, str, str]:
    """Returns the indentation of `line`, its normalized text, and its trailing whitespace."""
    line = "\t".join(map(replace_line_breaks, line.strip("\r\n").split("\t")))
    text = line.strip()
    indentation = line[: len(line) - len(line.lstrip())]
    return indentation, normalize_text(text), line[len(indentation) + len(text) :]


def restore_outer_whitespace(text: str, raw_line: str, has_features: bool = False) -> str:
    """Returns a cleaned `text` with the outer whitespace that it had in `raw_line`."""
    raw_text = raw_line.rpartition("\t")[0] if has_features else raw_line
    indentation, _, trailing_space = _split_outer_whitespace(raw_text)
    return indentation + text.strip() + trailing_space


class DocumentTranslator(Generic[_Output]):  # noqa: UP046
    """Translates one batch of lines. The segments of all of them are decoded together.

    Args:
        options: What to do with a line.
        search: Returns the n-best list for each query. Its second argument says whether this is
            the first pass, which is the only one that should warn about its inputs.
        count_tokens: Returns the number of source tokens in a text.
        is_in_lexicon: Whether a query has a lexicon entry. Such a line is not divided.
        first_line_number: The number that messages give the first line.

    Attributes:
        notices: Messages about the batch, by a name under which a caller shows each only once.
    """

    def __init__(
        self,
        options: DocumentOptions,
        search: Callable[[list[SegmentQuery], bool], list[list[_Output]]],
        count_tokens: Callable[[str], int],
        is_in_lexicon: Callable[[SegmentQuery], object],
        first_line_number: int = 1,
    ) -> None:
        self._options = options
        self._search = search
        self._count_tokens = count_tokens
        self._is_in_lexicon = is_in_lexicon
        self._first_line_number = first_line_number
        self.notices: dict[str, str] = {}

    def translate(
        self, texts: Sequence[str], n_best: int = 1, prefix: str = ""
    ) -> list[list[LineTranslation[_Output]]]:
        """Returns up to `n_best` translations of each text, best first.

        Args:
            texts: The lines, with their outer whitespace and without their features.
            n_best: The number of outputs that `search` returns.
            prefix: The text that `search` forces at the start of each line's output.

        Raises:
            MarkupError: A sentence has too much markup, or `prefix` has some of a line's.
        """
        lines = [self._parse_line(text, index) for index, text in enumerate(texts)]
        for index, line in enumerate(lines):
            self._validate_markup(line.parts, index, prefix)
        attempts = self._search_segments(lines, prefix)
        phrase_translations = self._translate_phrases(lines)
        results = []
        for index, line in enumerate(lines):
            line_attempts = [attempts[index, number] for number in range(len(line.parts.segments))]
            translations = _join_segments(line, line_attempts, phrase_translations[index], n_best)
            if line.has_several_sentences:
                self._detect_missing_sentences(translations[0].outputs[0].text, index)
            results.append(translations)
        return results

    def _parse_line(self, raw_text: str, index: int) -> _Line:
        options = self._options
        indentation, text, trailing_space = _split_outer_whitespace(raw_text)
        prompt_match = _LANGUAGE_CODE.match(text)
        if options.reads_prompts:
            prompt_match = prompt_match or _TRANSLATION_PROMPT.match(text)
        prompt = prompt_match[0] if prompt_match else ""
        is_translation = options.is_translation or bool(prompt and options.reads_prompts)
        keeps_markup = options.keep_markup
        if keeps_markup is None:
            keeps_markup = is_translation or bool(options.split_sentences)
        if not keeps_markup:
            indentation, text, trailing_space = "", normalize_text(raw_text), ""
        whole_line = SegmentedLine(indentation, [ParsedLine(text, [], [])], [], trailing_space)
        is_plain = text == normalize_text(raw_text)
        if self._is_in_lexicon(SegmentQuery(index, text)):
            return _Line(whole_line, "", is_plain)

        markers = ""
        parsed_line = ParsedLine(text.removeprefix(prompt), [], [])
        if keeps_markup:
            markers, unmarked_text = split_list_markers(parsed_line.text)
            parsed_line = parse_markup(unmarked_text)
        is_automatic = options.split_sentences is None and is_translation
        splitter = SentenceSplitter(
            is_long=lambda text: self._count_tokens(prompt + text) > options.max_unsplit_length,
            split_long=bool(options.split_sentences) or is_automatic,
            split_short=bool(options.split_sentences),
        )
        parts = segment_line(parsed_line, splitter.find_spans)
        if is_automatic and splitter.has_split:
            self._add_notice(
                "split",
                index,
                f"has over {options.max_unsplit_length} tokens, more than is usual for this model, "
                "so such inputs are translated a sentence at a time; --nosplit_sentences disables "
                "that",
            )
        has_several_sentences = splitter.has_kept_together and len(parts.segments) == 1
        is_undivided = parts.segments == [parsed_line] or (
            not keeps_markup and not parts.separators
        )
        if is_undivided and not (markers or parsed_line.placeholders or parsed_line.tags):
            return _Line(whole_line, "", is_plain, has_several_sentences)
        parts = parts._replace(
            opening=indentation + markers + parts.opening, closing=parts.closing + trailing_space
        )
        return _Line(parts, prompt, False, has_several_sentences)

    def _validate_markup(self, parts: SegmentedLine, index: int, prefix: str) -> None:
        for segment in parts.segments:
            markup_texts = [markup.text for markup in [*segment.placeholders, *segment.tags]]
            if len(markup_texts) > MAX_SEGMENT_MARKUP:
                raise MarkupError(
                    f"input {self._first_line_number + index} has {len(markup_texts):,} "
                    f"placeholders and tags in one sentence; the limit is {MAX_SEGMENT_MARKUP}"
                )
            if any(text in prefix for text in markup_texts):
                raise MarkupError(
                    f"the prefix has markup of input {self._first_line_number + index}, which "
                    "requires --nokeep_markup"
                )

    def _detect_missing_sentences(self, output: str, index: int) -> None:
        if len(find_sentences(output, is_long=lambda text: True)) == 1:
            self._add_notice(
                "missing",
                index,
                "has several sentences, but its output has one; --split_sentences translates each "
                "separately",
            )

    def _add_notice(self, name: str, index: int, predicate: str) -> None:
        self.notices.setdefault(name, f"input {self._first_line_number + index} {predicate}")

    def _search_segments(
        self, lines: Sequence[_Line], prefix: str
    ) -> dict[tuple[int, int], _Attempt[_Output]]:
        """Returns the best attempt for each segment, by the index of its line and its own index.

        A segment is searched again with other stand-ins until the model has copied each once.
        The last attempt omits those that it never did, since it would write other words for them.
        """
        pending_keys = [
            (line_index, segment_index)
            for line_index, line in enumerate(lines)
            for segment_index in range(len(line.parts.segments))
        ]
        best_attempts: dict[tuple[int, int], _Attempt[_Output]] = {}
        for attempt_index in range(len(STAND_IN_POOLS) + 1):
            queries = []
            stand_in_lists = []
            for line_index, segment_index in pending_keys:
                line = lines[line_index]
                segment = line.parts.segments[segment_index]
                if attempt_index < len(STAND_IN_POOLS):
                    stand_ins = choose_stand_ins(segment, attempt_index, prefix)
                else:
                    stand_ins, outputs = best_attempts[line_index, segment_index]
                    stand_ins = omit_uncopied(outputs[0].text, stand_ins)
                stand_in_lists.append(stand_ins)
                text = substitute_stand_ins(segment, stand_ins)
                queries.append(
                    SegmentQuery(line_index, text and line.prompt + text, segment_index == 0)
                )
            n_best_lists = self._search(queries, attempt_index == 0)
            for key, stand_ins, outputs in zip(
                pending_keys, stand_in_lists, n_best_lists, strict=True
            ):
                attempt = _Attempt(stand_ins, outputs)
                if key not in best_attempts or attempt.error_count < best_attempts[key].error_count:
                    best_attempts[key] = attempt
            pending_keys = [key for key in pending_keys if best_attempts[key].error_count]
            if not pending_keys:
                break
        return best_attempts

    def _translate_phrases(self, lines: Sequence[_Line]) -> list[dict[str, str]]:
        """Returns for each line the translation of the text in each of its elements."""
        keys = dict.fromkeys(
            (index, phrase)
            for index, line in enumerate(lines)
            for segment in line.parts.segments
            for phrase in list_phrases(segment)
        )
        translations: list[dict[str, str]] = [{} for _ in lines]
        if keys:
            queries = [SegmentQuery(index, lines[index].prompt + phrase) for index, phrase in keys]
            for (index, phrase), outputs in zip(keys, self._search(queries, False), strict=True):
                translations[index][phrase] = outputs[0].text
        return translations


def _join_segments(  # noqa: UP047
    line: _Line,
    attempts: Sequence[_Attempt[_Output]],
    phrase_translations: Mapping[str, str],
    n_best: int,
) -> list[LineTranslation[_Output]]:
    """Returns the best combinations of the segments' outputs, with the markup restored."""
    texts = [
        [
            _restore_markup(output.text, segment, attempt.stand_ins, phrase_translations)
            for output in attempt.outputs
        ]
        for segment, attempt in zip(line.parts.segments, attempts, strict=True)
    ]
    scores = [[output.score for output in attempt.outputs] for attempt in attempts]
    translations = []
    for ranks in _rank_combinations(scores, n_best):
        text = line.parts.join([texts[index][rank] for index, rank in enumerate(ranks)])
        outputs = [attempts[index].outputs[rank] for index, rank in enumerate(ranks)]
        translations.append(LineTranslation(text, outputs, line.is_plain))
    return translations


def _restore_markup(
    output: str,
    segment: ParsedLine,
    stand_ins: Sequence[str],
    phrase_translations: Mapping[str, str],
) -> str:
    if not (segment.placeholders or segment.tags):
        return output
    # A model that was trained on markup may write it unprompted, which would duplicate it.
    for markup in [*segment.placeholders, *segment.tags]:
        if markup.text not in segment.text:
            output = output.replace(markup.text, "")
    units = restore_placeholders(output, segment, stand_ins)
    return insert_tags(units, segment, phrase_translations)


def _rank_combinations(scores: Sequence[Sequence[float]], n_best: int) -> list[list[int]]:
    """Returns the rank of each segment's output, in the `n_best` combinations of highest sum."""
    if len(scores) == 1:  # Its search has ranked them, and puts unfinished outputs last.
        return [[rank] for rank in range(len(scores[0]))]
    # Each is its loss against the best, and only its ranks above 0, which keeps this linear.
    combinations: list[tuple[float, dict[int, int]]] = [(0.0, {})]
    for index, (best_score, *other_scores) in enumerate(scores):
        alternatives = [
            (loss + max(best_score - score, 0.0), ranks | {index: rank})
            for loss, ranks in combinations
            for rank, score in enumerate(other_scores, start=1)
        ]
        combinations = heapq.nsmallest(n_best, combinations + alternatives, key=itemgetter(0))
    return [[ranks.get(index, 0) for index in range(len(scores))] for _, ranks in combinations]
