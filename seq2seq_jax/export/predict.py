"""Runs the model that was exported into this directory.

    python predict.py < sources.txt
    python predict.py --format=jsonl < sources.txt

From Python, call `Model().predict(["a source"])`, or `Model().search(["a source"])` for the n best
outputs with their scores. An .onnx file requires onnxruntime, and a .jax file requires jax and
flatbuffers. A subword model also requires sentencepiece or, if it was imported with a
tokenizer.json, tokenizers. Splitting sentences, as a translation model does, requires sentencex.
"""

import argparse
import codecs
import importlib
import io
import json
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

# Exporting replaces each import from the library with the source of that module.
from seq2seq_jax.data.tokenizer_runtime import (
    PAD,
    BaseTokenizer,
    TextCodec,
    normalize_text,
    split_features,
    split_words,
)
from seq2seq_jax.decoding.prediction_runtime import (
    WordParts,
    compute_confidence,
    join_words,
    look_up_targets,
    merge_candidates,
    rank_candidates,
    split_punctuation,
)
from seq2seq_jax.tasks.text.documents.translator import (
    DocumentOptions,
    DocumentTranslator,
    LineTranslation,
    SegmentQuery,
    restore_outer_whitespace,
)

METADATA_FILE = "vocabulary.json"
WEIGHTS_SUFFIX = ".weights"
GLOSSARY_ERROR = "an export cannot apply a glossary; use the library's predict --glossary"

_TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
_MAX_BATCH_TOKENS = 4_096
_MIN_PADDED_LENGTH = 32
_SEARCH_INPUT_COUNT = 3  # `source`, `limits` and `prefix`. Any further arguments are weights.
_READ_SIZE = 2**20
# A shell reports death by a signal as 128 plus the signal's number.
_SIGINT_EXIT_STATUS = 130
_SIGPIPE_EXIT_STATUS = 141

# Maps the arrays `source`, `limits` and `prefix` to the search's outputs, by name.
SearchFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], dict[str, np.ndarray]]


class Source(NamedTuple):
    """A normalized input. `features` is None if the input has no tab."""

    line_number: int
    text: str
    features: str | None = None

    @property
    def line(self) -> str:
        return self.text if self.features is None else f"{self.text}\t{self.features}"


class Output(NamedTuple):
    """One output for a source.

    Attributes:
        text: The detokenized output.
        log_prob: The model's log-probability of it.
        score: What the search ranked it by: `log_prob` after any length penalty.
        ended: False if it reached the length limit.
        proven: For exact search, whether no better output exists.
        confidence: For the best output, the calibrated probability that it is correct.
        looked_up: Whether it came from a lexicon.
        length: Its number of tokens, including EOS.
        unknown_banned: Whether the ban on the unknown token may have changed it.
    """

    text: str
    log_prob: float
    score: float = 0.0
    ended: bool = True
    proven: bool | None = None
    confidence: float | None = None
    looked_up: bool = False
    length: int = 0
    unknown_banned: bool = False


EMPTY_OUTPUT = Output("", 0.0)


def concatenate_outputs(outputs: Sequence[Output], text: str) -> Output:
    """Returns the output, with `text`, for a source whose parts were searched independently."""
    confidences = [output.confidence for output in outputs if output.confidence is not None]
    return Output(
        text=text,
        log_prob=math.fsum(output.log_prob for output in outputs),
        score=math.fsum(output.score for output in outputs),
        ended=all(output.ended for output in outputs),
        confidence=math.prod(confidences) if len(confidences) == len(outputs) else None,
        length=sum(output.length for output in outputs),
        unknown_banned=any(output.unknown_banned for output in outputs),
    )


# Loading a serialized search.


def import_onnxruntime() -> ModuleType:
    """Imports onnxruntime with its telemetry disabled, and leaves `os.environ` unchanged."""
    # onnxruntime reads the variable once, during its import.
    previous_value = os.environ.get(_TELEMETRY_VARIABLE)
    os.environ[_TELEMETRY_VARIABLE] = "1"
    try:
        import onnxruntime
    finally:
        if previous_value is None:
            del os.environ[_TELEMETRY_VARIABLE]
        else:
            os.environ[_TELEMETRY_VARIABLE] = previous_value
    # The variable has no effect if the calling program has already imported onnxruntime.
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def load_onnx_search(path: Path) -> SearchFunction:
    """Loads an .onnx file. onnxruntime finds any external weights by itself."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # Errors only: its optimizer warns of each rewrite it skips.
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    output_names = [node.name for node in session.get_outputs()]

    def search(source: np.ndarray, limits: np.ndarray, prefix: np.ndarray) -> dict[str, np.ndarray]:
        outputs = session.run(None, {"source": source, "limits": limits, "prefix": prefix})
        return dict(zip(output_names, outputs, strict=True))

    return search


def load_jax_search(path: Path, config: dict[str, Any]) -> SearchFunction:
    """Loads a .jax file, and the weights beside it if its function takes them as arguments."""
    import jax

    if _parse_version(jax.__version__) < _parse_version(config["jax"]):
        raise ValueError(
            f"this model was exported with JAX {config['jax']}, which {jax.__version__} may not "
            f"read; run: pip install jax=={config['jax']}"
        )
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    call_exported = jax.jit(exported.call)
    weights_path = path.with_suffix(WEIGHTS_SUFFIX)
    weights = []
    offset = 0
    with jax.enable_x64(config["x64"]):
        for aval in exported.in_avals[_SEARCH_INPUT_COUNT:]:
            array = np.fromfile(weights_path, aval.dtype, count=aval.size, offset=offset)
            weights.append(jax.device_put(array.reshape(aval.shape)))
            offset += array.nbytes

    def search(source: np.ndarray, limits: np.ndarray, prefix: np.ndarray) -> dict[str, np.ndarray]:
        with jax.enable_x64(config["x64"]):
            return dict(jax.device_get(call_exported(source, limits, prefix, *weights)))

    return search


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


# Searching with one model.


class Query(NamedTuple):
    """One row of the search's inputs.

    Attributes:
        source: The input.
        source_ids: Its token ids. For a model that copies, each is paired with its copy id.
        max_length: The maximum number of output steps.
        prefix_ids: The ids that the output must start with.
    """

    source: Source
    source_ids: list[int] | list[tuple[int, int]]
    max_length: int
    prefix_ids: list[int]


class Searcher:
    """Batches sources for one model's serialized search, and detokenizes its outputs.

    Args:
        config: The model's entry in vocabulary.json.
        path: Its .onnx or .jax file.
    """

    def __init__(self, config: dict[str, Any], path: Path) -> None:
        self._config = config
        self._source_tokenizer = BaseTokenizer.from_dict(config["source"])
        target_tokenizer = BaseTokenizer.from_dict(config["target"])
        self._codec = TextCodec(self._source_tokenizer, target_tokenizer, config["copy"])
        self._is_jax = path.suffix == ".jax"
        self._search_fn = load_jax_search(path, config) if self._is_jax else load_onnx_search(path)

    def search(self, sources: Sequence[Source]) -> list[list[Output]]:
        """Returns the outputs for each source, best first, without scores or confidences."""
        return self._run_queries([self.build_query(source) for source in sources])

    def score(self, sources: Sequence[Source], targets: Sequence[str]) -> list[float]:
        """Returns the log-probability of each target, by forcing it as the output's prefix."""
        queries = []
        for source, target in zip(sources, targets, strict=True):
            source_ids = self._codec.encode_source(source.line)
            target_ids = self._codec.encode_target(source.line, target)
            queries.append(Query(source, source_ids, len(target_ids), target_ids))
        return [outputs[0].log_prob for outputs in self._run_queries(queries)]

    def build_query(self, source: Source) -> Query:
        """Returns the query that searches for the outputs of `source`."""
        # A tagger has one output for each token of the text, and none for the features.
        measured_text = source.text if self._config["labels"] else source.line
        max_length = self._config["limits"][len(self._source_tokenizer.tokenize(measured_text))]
        if max_length > self._config["max_steps"]:
            raise ValueError(
                f"the output for line {source.line_number} may have {max_length:,} tokens, but the "
                f"search allows {self._config['max_steps']:,}; export with --max_length"
            )
        return Query(source, self._codec.encode_source(source.line), max_length, prefix_ids=[])

    def _run_queries(self, queries: list[Query]) -> list[list[Output]]:
        """Runs the search on batches of queries that have similar lengths."""
        source_lengths = [len(query.source_ids) for query in queries]
        buckets: dict[int, list[int]] = {}
        for index in sorted(range(len(queries)), key=source_lengths.__getitem__):
            padded_length = _round_up_to_power_of_two(source_lengths[index], _MIN_PADDED_LENGTH)
            buckets.setdefault(padded_length, []).append(index)

        outputs: dict[int, list[Output]] = {}
        for padded_length, indices in buckets.items():
            max_batch_size = max(_MAX_BATCH_TOKENS // padded_length, 1)
            batch_size = min(_round_up_to_power_of_two(len(indices)), max_batch_size)
            for start in range(0, len(indices), batch_size):
                batch_indices = indices[start : start + batch_size]
                arrays = self._run_batch([queries[index] for index in batch_indices], batch_size)
                for row, index in enumerate(batch_indices):
                    n_best = {name: array[row] for name, array in arrays.items()}
                    outputs[index] = self._decode_n_best(queries[index].source, n_best)
        return [outputs[index] for index in range(len(queries))]

    def _run_batch(self, queries: list[Query], batch_size: int) -> dict[str, np.ndarray]:
        """Returns the search's outputs, whose first two axes are the batch and the n best."""
        source_length = max(len(query.source_ids) for query in queries)
        step_count = max(query.max_length for query in queries)
        if self._is_jax:  # JAX compiles for each new shape, so few shapes are used.
            source_length = _round_up_to_power_of_two(source_length, _MIN_PADDED_LENGTH)
            step_count = _round_up_to_power_of_two(step_count, _MIN_PADDED_LENGTH)
        else:
            batch_size = len(queries)
        copy_axis = (2,) if self._config["copy"] else ()
        source = np.full((batch_size, source_length, *copy_axis), PAD, np.int32)
        limits = np.zeros(batch_size, np.int32)
        prefix = np.full((batch_size, step_count), PAD, np.int32)
        for row, query in enumerate(queries):
            source[row, : len(query.source_ids)] = query.source_ids
            limits[row] = query.max_length
            prefix[row, : len(query.prefix_ids)] = query.prefix_ids
        if self._config["lists"]:
            return self._search_fn(source, limits, prefix)
        # Without an n-best axis, the third argument is `room`, of which only the length matters.
        arrays = self._search_fn(source, limits, prefix[0])
        return {name: array[:, None] for name, array in arrays.items()}

    def _decode_n_best(self, source: Source, arrays: dict[str, np.ndarray]) -> list[Output]:
        """Converts one row of the search's outputs, omitting the unused entries of its beam."""
        replaces_unknown = self._config["unknown"] == "replace"
        outputs = []
        for rank, log_prob in enumerate(arrays["log_prob"].tolist()):
            if rank > 0 and not log_prob > -math.inf:
                continue
            tokens = self._codec.decode_tokens(
                source.line,
                arrays["tokens"][rank].tolist(),
                attention=arrays["attention"][rank] if replaces_unknown else None,
            )
            has_eos = bool(arrays["ended"][rank])
            output = Output(
                text=self._codec.detokenize(source.line, tokens),
                log_prob=log_prob,
                ended=has_eos or self._config["labels"],
                proven=bool(arrays["proven"][rank]) if "proven" in arrays else None,
                length=len(tokens) + 1 if has_eos else len(tokens),
                unknown_banned="unknown_banned" in arrays and bool(arrays["unknown_banned"][rank]),
            )
            outputs.append(output)
        return outputs


def _round_up_to_power_of_two(size: int, minimum: int = 1) -> int:
    return max(1 << (size - 1).bit_length(), minimum)


# Predicting: lexicons, ensembles, confidence and warnings.


def print_warning(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


class Model:
    """An exported model. An input line is a source, then a tab and features if the model has them.

    Args:
        directory: The export's directory.
        warn: Is called with each warning. By default, warnings go to standard error.
        split_sentences: Whether to predict each sentence of a line separately. None keeps the
            export's default, by which a translation model splits only long lines.
        keep_markup: Whether to copy whitespace, placeholders and tags to the output. None keeps
            the export's default, by which a translation model does.

    Attributes:
        metadata: The content of vocabulary.json.
        searchers: The model's `Searcher`, or one for each member of an ensemble.
    """

    def __init__(
        self,
        directory: str | Path = Path(__file__).parent,
        warn: Callable[[str], None] = print_warning,
        split_sentences: bool | None = None,
        keep_markup: bool | None = None,
    ) -> None:
        self.warn = warn
        metadata_path = Path(directory, METADATA_FILE)
        metadata_json = metadata_path.read_bytes()
        self.metadata = json.loads(metadata_json)
        self._document_options = self._resolve_document_options(split_sentences, keep_markup)
        self._shown_notices: set[str] = set()
        members = enumerate(self.metadata.get("members", ()), start=1)
        configs = {f"member_{number}": config for number, config in members}
        self.searchers = [
            Searcher(config, Path(directory, f"{stem}.{self.metadata['format']}"))
            for stem, config in (configs or {"search": self.metadata}).items()
        ]
        self._tokenizer = BaseTokenizer.from_dict(self.metadata["source"])
        self._lexicons = [
            (lexicon["targets"], lexicon["confidence"]) for lexicon in self.metadata["lexicons"]
        ]
        if metadata_path.read_bytes() != metadata_json:
            raise ValueError(f"the export in {directory} was replaced while loading; load it again")

    def predict(self, lines: Iterable[str]) -> list[str]:
        """Returns the best output for each line."""
        return [outputs[0].text for outputs in self.search(lines)]

    def search(self, lines: Iterable[str], first_line_number: int = 1) -> list[list[Output]]:
        """Returns each line's n best outputs, best first.

        Args:
            lines: The inputs.
            first_line_number: The number that messages give the first input.

        Raises:
            ValueError: A line is too long, or lacks its features or its group.
        """
        if isinstance(lines, str | os.PathLike):
            raise ValueError(
                f"lines must be a list, such as [{os.fspath(lines)[:20]!r}], not one string"
            )
        lines = list(lines)
        numbered_lines = enumerate(lines, start=first_line_number)
        sources = [self.parse_line(line, line_number) for line_number, line in numbered_lines]
        if self.metadata["each_word"]:
            results = self._search_each_word(sources)
        elif self._document_options.is_enabled:
            results = self._search_document(lines, sources, first_line_number)
        else:
            results = self._search_sources(sources)
        self._warn_about_outputs([outputs[0] for outputs in results], first_line_number)
        return results

    def parse_line(self, line: str, line_number: int = 1) -> Source:
        """Returns the line's text and features in NFC, with no line breaks or outer spaces."""
        if not isinstance(line, str):
            raise ValueError(f"an input must be a string, not {line!r:.60}")
        cells = [line]
        if self.metadata["features"] and line.strip():
            cells = line.split("\t")
            if len(cells) != 2:
                raise ValueError(f"line {line_number} must be a source, a tab and its features")
        line = "\t".join(normalize_text(cell) for cell in cells)
        # A pronouncing dictionary numbers the variants of a word, as in read(2).
        line = re.sub(self.metadata["numbering"], "", line, count=1)
        return Source(line_number, *line.split("\t"))

    def _resolve_document_options(
        self, split_sentences: bool | None, keep_markup: bool | None
    ) -> DocumentOptions:
        arguments = {"split_sentences": split_sentences, "keep_markup": keep_markup}
        overrides = {name: value for name, value in arguments.items() if value is not None}
        for name, value in overrides.items():
            if value and (self.metadata["labels"] or self.metadata["each_word"]):
                raise ValueError(f"{name} is not for a tagger, a classifier or --each_word")
        options = DocumentOptions(**{**self.metadata["documents"], **overrides})
        if options.split_sentences or (options.split_sentences is None and options.is_translation):
            importlib.import_module("sentencex")  # It fails now, and not at some later line.
        return options

    def _search_document(
        self, lines: list[str], sources: list[Source], first_line_number: int
    ) -> list[list[Output]]:
        """Searches the segments of each line, with that line's features, and joins the outputs."""

        def make_source(segment: SegmentQuery) -> Source:
            return sources[segment.line_index]._replace(text=segment.text)

        def search(segments: list[SegmentQuery], is_first_pass: bool) -> list[list[Output]]:
            return self._search_sources(list(map(make_source, segments)), is_first_pass)

        def convert_to_output(translation: LineTranslation[Output]) -> Output:
            output = concatenate_outputs(translation.outputs, translation.text)
            return output._replace(**translation.combine_flags())

        translator = DocumentTranslator(
            self._document_options,
            search,
            count_tokens=lambda text: len(self._tokenizer.tokenize_text(text)),
            is_in_lexicon=lambda segment: self._look_up(make_source(segment)),
            first_line_number=first_line_number,
        )
        texts = [
            restore_outer_whitespace(source.text, line, has_features=source.features is not None)
            for line, source in zip(lines, sources, strict=True)
        ]
        n_best_lists = translator.translate(texts, self.metadata["n_best"])
        for name, message in translator.notices.items():
            if name not in self._shown_notices:
                self._shown_notices.add(name)
                self.warn(message)
        return [list(map(convert_to_output, translations)) for translations in n_best_lists]

    def _search_sources(
        self, sources: list[Source], should_warn: bool = True
    ) -> list[list[Output]]:
        """Returns each source's lexicon entries or, if it has none, the model's outputs."""
        self._validate_sources(sources)
        if should_warn:
            self._warn_about_sources(sources)
        results = [self._look_up(source) for source in sources]
        indices = [
            index for index, source in enumerate(sources) if source.text and not results[index]
        ]
        search = self._search_ensemble if len(self.searchers) > 1 else self._search_single_model
        calibration = self.metadata["calibration"]
        for index, outputs in zip(indices, search([sources[i] for i in indices]), strict=True):
            if calibration:
                confidence = compute_confidence(outputs[0].log_prob, *calibration)
                outputs[0] = outputs[0]._replace(confidence=confidence)
            results[index] = outputs
        return [outputs or [EMPTY_OUTPUT] for outputs in results]

    def _look_up(self, source: Source) -> list[Output]:
        normalized_line = self._tokenizer.normalize_source(source.line)
        match = look_up_targets(self._lexicons, source.line, normalized_line)
        if match is None:
            return []
        return [
            Output(target, log_prob=0.0, confidence=match.confidence, looked_up=True)
            for target in match.targets
        ]

    def _search_single_model(self, sources: list[Source]) -> list[list[Output]]:
        def add_score(output: Output) -> Output:
            return output._replace(score=output.log_prob / self._get_length_penalty(output))

        (searcher,) = self.searchers
        return [[add_score(output) for output in outputs] for outputs in searcher.search(sources)]

    def _search_ensemble(self, sources: list[Source]) -> list[list[Output]]:
        """Pools the outputs of all the members, and ranks them by every member's score."""
        member_outputs = [searcher.search(sources) for searcher in self.searchers]
        candidate_lists = [
            merge_candidates(outputs) for outputs in zip(*member_outputs, strict=True)
        ]
        repeated_sources = []
        texts = []
        for source, candidates in zip(sources, candidate_lists, strict=True):
            repeated_sources += [source] * len(candidates)
            texts += [candidate.text for candidate in candidates]
        log_probs = np.array(
            [searcher.score(repeated_sources, texts) for searcher in self.searchers]
        )

        results = []
        start = 0
        for candidates in candidate_lists:
            ranking = rank_candidates(
                log_probs[:, start : start + len(candidates)],
                weights=self.metadata["mix"],
                length_penalties=[self._get_length_penalty(output) for output in candidates],
                ended=[output.ended for output in candidates],
            )
            start += len(candidates)
            outputs = [
                candidates[index]._replace(log_prob=log_prob, score=score)
                for index, log_prob, score in ranking[: self.metadata["n_best"]]
            ]
            results.append(outputs)
        return results

    def _get_length_penalty(self, output: Output) -> float:
        penalties: list[float] = self.metadata["penalties"]
        return penalties[output.length] if penalties else 1.0

    def _search_each_word(self, sources: list[Source]) -> list[list[Output]]:
        """Searches each distinct word once, with its line's features, and joins the outputs."""
        sentences = [self._split_sentence(source) for source in sources]
        word_sources: dict[tuple[str, str | None], Source] = {}
        for source, sentence in zip(sources, sentences, strict=True):
            for _, word, _ in sentence:
                if word:
                    word_sources.setdefault((word, source.features), source._replace(text=word))
        n_best_lists = self._search_sources(list(word_sources.values()))
        best_outputs = {
            key: outputs[0] for key, outputs in zip(word_sources, n_best_lists, strict=True)
        }
        results = []
        for source, sentence in zip(sources, sentences, strict=True):
            word_outputs = {
                word: best_outputs[word, source.features] for _, word, _ in sentence if word
            }
            results.append([self._join_outputs(sentence, word_outputs)])
        return results

    def _split_sentence(self, source: Source) -> list[WordParts]:
        def is_in_lexicon(word: str) -> bool:
            return bool(self._look_up(source._replace(text=word)))

        return [
            split_punctuation(word, self._tokenizer.ids, is_in_lexicon)
            for word in split_words(source.text)
        ]

    def _join_outputs(self, sentence: list[WordParts], word_outputs: dict[str, Output]) -> Output:
        """Returns the output for a sentence, treating those of its words as independent."""
        output_parts = [
            (prefix, word_outputs[word].text if word else "", suffix)
            for prefix, word, suffix in sentence
        ]
        outputs = [word_outputs[parts.word] for parts in sentence if parts.word]
        text = join_words(output_parts, self.metadata["target"]["unit"])
        return concatenate_outputs(outputs, text)

    def _validate_sources(self, sources: list[Source]) -> None:
        """Raises `ValueError` if a source lacks its group or has too many tokens."""
        groups = self.metadata["groups"]
        max_tokens = len(self.metadata["limits"]) - 1
        for source in sources:
            features = set(split_features(source.features or ""))
            if groups and source.line and features.isdisjoint(groups):
                raise ValueError(
                    f"line {source.line_number}: a joint run needs the group of "
                    f"{source.line[:60]!r}, such as {groups[0]}: give it as the last feature"
                )
            token_count = len(self._tokenizer.tokenize(source.line))
            if token_count > max_tokens:
                raise ValueError(
                    f"line {source.line_number} has {token_count:,} tokens; the limit is "
                    f"{max_tokens:,}"
                )

    def _warn_about_sources(self, sources: list[Source]) -> None:
        tokenizer = self._tokenizer
        truncated_count = 0
        unknown_source_count = 0
        unknown_token_counts: Counter[str] = Counter()
        for source in sources:
            text_tokens = tokenizer.tokenize_text(source.line)
            if tokenizer.cut and len(text_tokens) == tokenizer.cut:
                truncated_count += 1
            tokens = text_tokens + tokenizer.tokenize_features(source.line)
            unknown_tokens = [token for token in tokens if token not in tokenizer.ids]
            if unknown_tokens:
                unknown_source_count += 1
                unknown_token_counts.update(unknown_tokens)
        if truncated_count:
            self.warn(
                f"reading only the first {tokenizer.cut:,} tokens of "
                f"{_pluralize(truncated_count, 'source')}"
            )
        if unknown_token_counts:
            examples = ", ".join(repr(token) for token, _ in unknown_token_counts.most_common(5))
            self.warn(
                f"symbols outside the vocabulary, in {unknown_source_count:,} of "
                f"{_pluralize(len(sources), 'source')}: {examples}"
            )

    def _warn_about_outputs(self, best_outputs: list[Output], first_line_number: int) -> None:
        numbered_outputs = list(enumerate(best_outputs, start=first_line_number))
        unfinished = [number for number, output in numbered_outputs if not output.ended]
        if unfinished:
            self.warn(
                f"{_pluralize(len(unfinished), 'output')} reached the length limit without "
                f"ending, first for input {unfinished[0]}"
            )
        unproven = [number for number, output in numbered_outputs if output.proven is False]
        if unproven:
            self.warn(
                f"exact search spent its budget of {self.metadata['budget']:,} steps on "
                f"{_pluralize(len(unproven), 'input')}, first on input {unproven[0]}, so better "
                "outputs may exist; raise --budget"
            )
        banned = [number for number, output in numbered_outputs if output.unknown_banned]
        if banned:
            # The library repeats a beam search without the ban to be certain; an export cannot.
            self.warn(
                "the ban on the unknown token may have changed "
                f"{_pluralize(len(banned), 'output')}, first for input {banned[0]}; an export "
                "with --unknown=allow writes <unk> where the vocabulary lacks a character"
            )


def _pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


# The command line.


def read_line_batches(stream: io.BufferedIOBase) -> Iterator[list[str]]:
    """Yields the complete lines that are available on `stream`, as soon as there are any.

    The encoding is UTF-8, or UTF-16 after its byte-order mark. CR ends a line only in a stream
    that has no LF.
    """
    chunk = stream.read1(_READ_SIZE)
    is_utf16 = chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    decoder = codecs.getincrementaldecoder("utf-16" if is_utf16 else "utf-8-sig")()
    line_count = 0
    pending = ""
    while True:
        try:
            pending += decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line_number = line_count + error.object[: error.start].count(b"\n") + 1
            raise ValueError(f"line {line_number} is not UTF-8 text") from None
        if "\0" in pending:
            line_number = line_count + pending.partition("\0")[0].count("\n") + 1
            raise ValueError(f"line {line_number} contains a NUL character; is it UTF-8 text?")
        if not chunk:
            break
        *lines, pending = pending.split("\n")
        if lines:
            yield [line.rstrip("\r") for line in lines]
            line_count += len(lines)
        chunk = stream.read1(_READ_SIZE)
    if pending and line_count:
        yield [pending.rstrip("\r")]
    elif pending:
        yield pending.removesuffix("\r").split("\r")


def format_json(source: Source, outputs: list[Output], has_n_best: bool) -> str:
    """Returns one line of JSON for a source's outputs."""
    records = []
    for output in outputs:
        record: dict[str, object] = {"output": output.text}
        for name in ("log_prob", "score", "ended", "confidence", "looked_up"):
            record[name] = getattr(output, name)
        if output.proven is not None:
            record["proven"] = output.proven
        records.append(record)
    best_record = {"source": source.line, **records[0]}
    if has_n_best:
        best_record["n_best"] = records
    return json.dumps(best_record, ensure_ascii=False)


def validate_first_line(model: Model, first_line: str, line_number: int) -> None:
    """Raises `ValueError` if the library would read the input as a table; this script cannot."""
    if not model.metadata["features"] and "\t" in first_line.lstrip():
        raise ValueError(f"line {line_number} has a tab; pass only the sources, e.g. with cut -f1")
    cells = (cell.strip('"').strip().casefold() for cell in first_line.split("\t"))
    column_names = set(map(model.metadata["column_names"].get, cells)) - {None}
    if len(column_names) > 1:
        raise ValueError(f"line {line_number} is a header; remove it, e.g. with tail -n +2")


def predict_stream(model: Model, stream: io.BufferedIOBase, as_json: bool) -> Iterator[str]:
    """Yields the output for each batch of lines, as text that ends with a line break."""
    has_n_best = model.metadata["n_best"] > 1
    is_first_input = True
    should_warn_about_tab = not model.metadata["features"]
    next_line_number = 1
    for lines in read_line_batches(stream):
        for line_number, line in enumerate(lines, next_line_number):
            if is_first_input and line.strip():
                validate_first_line(model, line, line_number)
                is_first_input = False
            if should_warn_about_tab and "\t" in line.strip():
                model.warn(f"line {line_number}: tabs are read as spaces")
                should_warn_about_tab = False
        output_lines = []
        for line, outputs in zip(lines, model.search(lines, next_line_number), strict=True):
            if as_json or has_n_best:
                output_lines.append(format_json(model.parse_line(line), outputs, has_n_best))
            else:
                output_lines.append(outputs[0].text)
        yield "\n".join(output_lines) + "\n"
        next_line_number += len(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description="Predicts an output for each line of stdin.")
    parser.add_argument("--format", choices=("text", "jsonl"), default="text")
    switches = {
        "split_sentences": "predict each sentence of a line separately",
        "keep_markup": "copy whitespace, placeholders and tags to the output",
    }
    for name, help_text in switches.items():
        parser.add_argument(f"--{name}", action="store_true", default=None, help=help_text)
        parser.add_argument(f"--no{name}", action="store_false", default=None, dest=name)
    parser.add_argument("--glossary", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.glossary is not None:
        sys.exit(f"error: {GLOSSARY_ERROR}")
    as_json = flags.format == "jsonl"
    try:
        model = Model(split_sentences=flags.split_sentences, keep_markup=flags.keep_markup)
        for text in predict_stream(model, sys.stdin.buffer, as_json):  # type: ignore[arg-type]
            sys.stdout.buffer.write(text.encode())
            sys.stdout.buffer.flush()
    except BrokenPipeError:
        # Python flushes standard output again at exit, which would print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_SIGPIPE_EXIT_STATUS)
    except KeyboardInterrupt:
        sys.exit(_SIGINT_EXIT_STATUS)
    except ModuleNotFoundError as error:
        sys.exit(f"error: this export requires {error.name}; run: pip install {error.name}")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
