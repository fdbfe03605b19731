"""`Predictor`: lexicon lookup, then the model's search, with a calibrated confidence."""

import dataclasses
import itertools
import numbers
from collections.abc import Callable, Sequence

import numpy as np

from seq2seq_jax.data import disk_sequence
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples, TokenizerPair
from seq2seq_jax.data.tokenizer_runtime import split_words
from seq2seq_jax.decoding.prediction_runtime import (
    WordParts,
    compute_confidence,
    join_words,
    look_up_targets,
    split_punctuation,
)
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.tasks.text.decode_request import DecodeRequest
from seq2seq_jax.tasks.text.dev_calibration import DevCalibration, Lexicon
from seq2seq_jax.tasks.text.text_decoder import UNKNOWN_TEXT, Output

# (queries, request, seed, unknown text) -> the model's n-best list for each query.
DecodeFunction = Callable[[TokenizedExamples, DecodeRequest, int, str], list[list[Output]]]

_MAX_SEED = 2**32 - 1
_MAX_LISTED_INPUTS = 5


@dataclasses.dataclass(frozen=True)
class Predictor:
    """Predicts from the user's lexicon, else from any lookup table, else from the model.

    Attributes:
        decode_fn: Runs the model's search.
        tokenizers: The source and target tokenizers.
        dev_calibration: The confidence calibration and any lookup table, as fitted on dev.
        lexicon: The user's lexicon.
    """

    decode_fn: DecodeFunction
    tokenizers: TokenizerPair
    dev_calibration: DevCalibration
    lexicon: Lexicon | None = None

    def predict(
        self,
        queries: TokenizedExamples,
        request: DecodeRequest,
        seed: int = 0,
        unknown_text: str = UNKNOWN_TEXT,
    ) -> list[list[Output]]:
        """Returns the n-best list of each query. The arguments are those of `TextDecoder.decode`.

        A sample, or an output with a forced prefix, is never looked up and has no confidence.
        """
        is_unconstrained = [not (request.returns_samples or pair.target) for pair in queries.pairs]
        n_best_lists: list[list[Output]] = [[] for _ in queries.pairs]
        for index, query in enumerate(queries.pairs):
            if is_unconstrained[index]:
                n_best_lists[index] = self.look_up(query, request)[: request.n_best]

        missing_indices = np.flatnonzero([not outputs for outputs in n_best_lists])
        decoded_lists = self.decode_fn(queries.take(missing_indices), request, seed, unknown_text)
        calibration = self.dev_calibration.calibration
        for index, (best, *alternatives) in zip(
            missing_indices.tolist(), decoded_lists, strict=True
        ):
            if calibration and is_unconstrained[index]:
                best = best._replace(confidence=compute_confidence(best.log_prob, *calibration))
            n_best_lists[index] = [best, *alternatives]
        return n_best_lists

    def predict_each_word(
        self,
        sentences: Sequence[Example],
        request: DecodeRequest,
        seed: int,
        tokenize: Callable[[list[Example]], TokenizedExamples],
    ) -> list[list[Output]]:
        """Predicts each word of a sentence separately, with that sentence's features.

        Args:
            sentences: The queries.
            request: The search to run on each word.
            seed: The seed for sampling.
            tokenize: Tokenizes and validates the words' queries.
        """
        if request.n_best != 1 or any(sentence.target for sentence in sentences):
            raise UserError(
                "each_word requires one output for each input (n_best=1), and no prefix"
            )
        split_sentences = [self._split_sentence(sentence) for sentence in sentences]
        all_words = (parts.word for sentence in split_sentences for parts in sentence)
        words = [word for word in dict.fromkeys(all_words) if word]
        word_queries = tokenize([Example.from_source(word) for word in words])
        n_best_lists = self.predict(word_queries, request, seed)
        output_by_word = {
            word: outputs[0] for word, outputs in zip(words, n_best_lists, strict=True)
        }
        return [[self._join_outputs(sentence, output_by_word)] for sentence in split_sentences]

    def look_up(self, query: Example, request: DecodeRequest) -> list[Output]:
        """Returns the lexicon's outputs for `query` that satisfy any glossary, best first."""
        outputs = self._look_up_source(query.source)
        return [output for output in outputs if request.accepts_output(query.text, output.text)]

    def _split_sentence(self, sentence: Example) -> list[WordParts]:
        """Returns each word, followed by the sentence's features, with its punctuation."""
        assert isinstance(self.tokenizers.source, Tokenizer)
        feature_suffix = sentence.source.removeprefix(sentence.text)
        words = []
        for substring in split_words(sentence.text):
            parts = split_punctuation(
                substring,
                vocabulary=self.tokenizers.source.ids,
                is_in_lexicon=lambda word: self._look_up_source(word + feature_suffix),
            )
            words.append(parts._replace(word=parts.word + feature_suffix) if parts.word else parts)
        return words

    def _join_outputs(self, words: list[WordParts], output_by_word: dict[str, Output]) -> Output:
        outputs = []
        output_parts = []
        for parts in words:
            if parts.word:
                outputs.append(output_by_word[parts.word])
                parts = parts._replace(word=outputs[-1].text)
            output_parts.append(parts)
        return Output.concatenate(outputs, join_words(output_parts, self.tokenizers.target.unit))

    def _look_up_source(self, source: str) -> list[Output]:
        """Returns the outputs for `source` in the lexicon or the lookup table, best first."""
        look_up_table = self.dev_calibration.look_up
        if not (self.lexicon or look_up_table) or not isinstance(self.tokenizers.source, Tokenizer):
            return []
        lexicons = [(self.lexicon, 1.0), (look_up_table, self.dev_calibration.look_up_confidence)]
        match = look_up_targets(lexicons, source, self.tokenizers.source.normalize_source(source))
        if match is None:
            return []
        return [
            Output(
                text=target,
                tokens=self.tokenizers.target.split_symbols(target),
                log_prob=0.0,
                score=0.0,
                ended=True,
                attention=None,
                confidence=match.confidence,
                looked_up=True,
            )
            for target in match.targets
        ]


def sample_in_chunks(
    search: Callable[..., list[list[Output]]],
    lines: Sequence[str],
    sample_count: int,
    seed: int,
    first_number: int,
) -> list[list[Output]]:
    """Returns `sample_count` samples for each line, the same as the command line would print.

    The command line reads its input in chunks, and gives each chunk the next seed.

    Args:
        search: `Run.search`, with its sampling options bound.
        lines: The inputs. If there are none, `search` is still called, to validate its options.
        sample_count: The number of samples for each input.
        seed: The seed of the first chunk.
        first_number: The number of the first input, from 1.
    """
    chunk_size = disk_sequence.CHUNK_SIZE
    samples = []
    for chunk_index, start in enumerate(range(0, max(len(lines), 1), chunk_size)):
        chunk = lines[start : start + chunk_size]
        repeated_lines = [line for line in chunk for _ in range(sample_count)]
        first_sample_number = (first_number - 1 + start) * sample_count + 1
        n_best_lists = search(repeated_lines, seed=seed + chunk_index, first=first_sample_number)
        samples += [outputs[0] for outputs in n_best_lists]
    return [list(batch) for batch in itertools.batched(samples, sample_count, strict=True)]


def resolve_seed(seed: object) -> int:
    """Returns `seed` as an int, or 0 for None. Raises `UserError` unless it fits in 32 bits."""
    if seed is None:
        return 0
    if not (isinstance(seed, numbers.Integral) and 0 <= int(seed) <= _MAX_SEED):
        raise UserError(f"the seed must be from 0 to {_MAX_SEED}, not {seed}")
    return int(seed)


def warn_if_truncated(outputs: Sequence[Output], first_number: int = 1) -> None:
    """Reports the outputs that reached the length limit. Inputs count from `first_number`."""
    numbered_outputs = enumerate(outputs, start=first_number)
    input_numbers = [number for number, output in numbered_outputs if not output.ended]
    if input_numbers:
        log.warning(
            f"{pluralize(len(input_numbers), 'output')} reached the length limit without ending, "
            f"first for input {input_numbers[0]}"
        )


def warn_if_unproven(outputs: Sequence[Output], budget: int, first_number: int = 1) -> None:
    """Reports the outputs for which exact search exhausted its `budget`."""
    numbered_outputs = enumerate(outputs, start=first_number)
    input_numbers = [number for number, output in numbered_outputs if output.proven is False]
    if input_numbers:
        log.warning(
            f"exact search spent its budget of {budget:,} steps on "
            f"{pluralize(len(input_numbers), 'input')}, first on input {input_numbers[0]}, so "
            "better outputs may exist; raise --budget"
        )


def warn_if_unknown_banned(outputs: Sequence[Output], first_number: int = 1) -> None:
    """Reports the outputs that differ from Transformers' because the unknown token is banned."""
    numbered_outputs = enumerate(outputs, start=first_number)
    input_numbers = [str(number) for number, output in numbered_outputs if output.unknown_banned]
    if not input_numbers:
        return
    listed_numbers = input_numbers[:_MAX_LISTED_INPUTS]
    if len(input_numbers) > _MAX_LISTED_INPUTS:
        listed_numbers.append("...")
    log.warning(
        f"the ban on the unknown token changed {pluralize(len(input_numbers), 'output')}, for "
        f"input {', '.join(listed_numbers)}; --unknown=allow writes <unk> where the vocabulary "
        "lacks a character"
    )
