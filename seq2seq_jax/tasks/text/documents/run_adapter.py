"""Connects `DocumentTranslator` to a run: which runs translate, and their `Output`s."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples
from seq2seq_jax.data.validation import report_unknown_tokens
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log
from seq2seq_jax.tasks.text.decode_request import DecodeRequest
from seq2seq_jax.tasks.text.documents.translator import (
    DocumentOptions,
    DocumentTranslator,
    LineTranslation,
    MarkupError,
    SegmentQuery,
    restore_outer_whitespace,
)
from seq2seq_jax.tasks.text.inputs import InputReader
from seq2seq_jax.tasks.text.metadata import TextMetadata
from seq2seq_jax.tasks.text.predictor import Predictor
from seq2seq_jax.tasks.text.text_decoder import Output

# Summarization, data-to-text and dialogue may report BLEU too, but beside these.
_GENERATION_METRICS = ("rouge", "distinct")
_TRANSLATION_METRICS = ("bleu", "chrf", "ter")


def is_translation_run(metadata: TextMetadata) -> bool:
    """Returns whether a run with text sources translates, by its prompt or else by its metrics.

    The experiment's metrics are tried first, so `--set train.metrics` does not change its task.
    """
    if metadata.settings.data.source_prefix.strip().lower().startswith("translate"):
        return True
    for metrics in (metadata.default_metrics, metadata.settings.train.metrics):
        if any(name.startswith(_GENERATION_METRICS) for name in metrics):
            return False
        # Every imported model reports chrF, beside exact_match.
        if any(name.startswith("bleu") for name in metrics):
            return True
        if metrics and all(name.startswith(_TRANSLATION_METRICS) for name in metrics):
            return True
    return False


def resolve_document_options(
    metadata: TextMetadata,
    has_fixed_length: bool,
    split_sentences: bool | None,
    keep_markup: bool | None,
    each_word: bool,
) -> DocumentOptions:
    """Returns how a run treats its inputs, given these arguments of `Run.search`.

    Raises:
        UserError: If an argument is not a boolean, or is true and cannot apply.
    """
    data_settings = metadata.settings.data
    conflict = ""
    if data_settings.form != "pairs":
        conflict = f"requires a run whose sources are text, not data.form={data_settings.form}"
    elif has_fixed_length:
        conflict = "requires a model that generates text, not a tagger or a classifier"
    elif each_word:
        conflict = "cannot be combined with each_word"
    for name, value in (("split_sentences", split_sentences), ("keep_markup", keep_markup)):
        if value not in (True, False, None):
            raise UserError(f"{name} must be True, False or None, not {value!r}")
        if value and conflict:
            raise UserError(f"{name} {conflict}")

    max_length = metadata.usual_source_length or metadata.output_limit.longest_source
    if data_settings.cut_source:  # A source that reaches this length may have been truncated.
        max_length = min(max_length, data_settings.cut_source - 1)
    return DocumentOptions(
        split_sentences=split_sentences,
        keep_markup=keep_markup,
        is_translation=not conflict and is_translation_run(metadata),
        reads_prompts=not conflict and bool(metadata.pretrained) and not metadata.source.prefix,
        max_unsplit_length=max_length,
    )


@dataclasses.dataclass(frozen=True)
class DocumentPredictor:
    """Predicts the lines of one call to `Run.search` as parts of a document.

    Attributes:
        predictor: Predicts the segments.
        reader: Tokenizes and validates them.
        options: What to do with a line.
        logged_notices: The names of the notices that this run has logged. Each is logged once.
    """

    predictor: Predictor
    reader: InputReader
    options: DocumentOptions
    logged_notices: set[str]

    def predict(
        self,
        lines: Sequence[str],
        queries: Sequence[Example],
        request: DecodeRequest,
        seed: int,
        first_number: int,
    ) -> list[list[Output]]:
        """Returns the n-best list of each line.

        Args:
            lines: The inputs, with their outer whitespace.
            queries: Each input after cleaning, with any prefix as its target.
            request: The search to run on each segment.
            seed: The seed for sampling.
            first_number: The number that messages give the first line.
        """
        source_tokenizer = self.predictor.tokenizers.source
        assert isinstance(source_tokenizer, Tokenizer)
        prefix = queries[0].target if queries else ""

        def make_example(segment: SegmentQuery) -> Example:
            target = prefix if segment.starts_line else ""
            return Example(segment.text, target, queries[segment.line_index].features)

        def search(segments: list[SegmentQuery], is_first_pass: bool) -> list[list[Output]]:
            numbers = [first_number + segment.line_index for segment in segments]
            examples = self._tokenize(list(map(make_example, segments)), numbers, is_first_pass)
            return self.predictor.predict(examples, request, seed)

        def is_in_lexicon(segment: SegmentQuery) -> bool:
            if prefix or request.returns_samples:
                return False
            return bool(self.predictor.look_up(make_example(segment), request))

        translator = DocumentTranslator(
            self.options,
            search,
            count_tokens=lambda text: len(source_tokenizer.tokenize_text(text)),
            is_in_lexicon=is_in_lexicon,
            first_line_number=first_number,
        )
        texts = [
            restore_outer_whitespace(query.text, line, has_features=query.features is not None)
            for line, query in zip(lines, queries, strict=True)
        ]
        try:
            n_best_lists = translator.translate(texts, request.n_best, prefix)
        except MarkupError as error:
            raise UserError(str(error)) from None
        for name, message in translator.notices.items():
            if name not in self.logged_notices:
                self.logged_notices.add(name)
                log.warning(message)
        return [list(map(_convert_to_output, translations)) for translations in n_best_lists]

    def _tokenize(
        self, examples: list[Example], input_numbers: list[int], report_unknown: bool
    ) -> TokenizedExamples:
        """Tokenizes segments. An error has the number of the input, and not of the segment."""
        tokenized = self.reader.tokenize(examples)
        max_length = min(tokenized.source.max_length, self.reader.max_source_length)
        is_too_long = tokenized.source.lengths > max_length
        is_too_long |= tokenized.target.lengths > tokenized.target.max_length
        for index in np.flatnonzero(is_too_long):
            self.reader.tokenize_and_validate([examples[index]], input_numbers[index], "prefix")
        if report_unknown:
            report_unknown_tokens(tokenized, self.predictor.tokenizers, target_name="prefix")
        return tokenized


def _convert_to_output(translation: LineTranslation[Output]) -> Output:
    outputs = translation.outputs
    if translation.is_plain:
        return outputs[0]._replace(text=translation.text)
    return Output.concatenate(outputs, translation.text)._replace(**translation.combine_flags())
