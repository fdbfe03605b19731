"""The times in a transcript: those of its segments, and those of its words from a CTC alignment."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from seq2seq_jax.data.tokenizer_pair import TokenizedExamples
from seq2seq_jax.data.tokenizer_runtime import split_words
from seq2seq_jax.decoding.alignment import find_token_frames
from seq2seq_jax.models.ctc import BLANK
from seq2seq_jax.tasks.audio.reader import FRAMES_PER_SECOND, AudioReader
from seq2seq_jax.tasks.text.run import Run
from seq2seq_jax.tasks.text.text_decoder import Output, Word

# Times are rounded to hundredths of a second, which is one frame.
TIME_DECIMALS = 2


class TranscriptSegment(NamedTuple):
    """A part of a transcript, with its times in seconds from the start of the file."""

    start: float
    end: float
    text: str


class Transcript(NamedTuple):
    """The output for a whole recording, and its non-empty segments in order."""

    output: Output
    segments: list[TranscriptSegment]


def add_word_timestamps(
    run: Run, queries: TokenizedExamples, n_best_lists: Sequence[list[Output]]
) -> list[list[Output]]:
    """Returns `n_best_lists` with the `words` of each output set.

    Args:
        run: A single speech model with a CTC head.
        queries: The recordings.
        n_best_lists: The outputs for each recording, which may come from another model.
    """
    assert isinstance(run.source, AudioReader)
    timed_lists = list(n_best_lists)
    sources = run.tokenizers.encode_sources(queries)
    for row, log_probs in run.inference.compute_frame_log_probs(run.variables, sources):
        source = queries.pairs[row].source
        if not source:
            continue
        frame_times = run.source.compute_frame_times(source)
        timed_lists[row] = [
            output._replace(words=_align_words(run, output.tokens, log_probs, frame_times))
            for output in n_best_lists[row]
        ]
    return timed_lists


def _align_words(
    run: Run,
    tokens: list[str],
    log_probs: Float[np.ndarray, "ctc_frames vocabulary"],
    frame_times: Float[np.ndarray, "frames"],
) -> list[Word]:
    """Returns the words of `tokens`, timed by their most probable CTC alignment.

    Args:
        run: The model that computed `log_probs`.
        tokens: The output's tokens, in reading order.
        log_probs: The CTC head's prediction.
        frame_times: The start of each input frame. They are uneven where pauses were shortened.
    """
    tokenizer = dataclasses.replace(run.target, backwards=False)
    model = run.settings.model
    ctc_spans = find_token_frames(log_probs, tokenizer.numbered(tokens), BLANK)
    start_frames, stop_frames = (ctc_spans * 2**model.pyramid // model.upsample).T
    start_times = frame_times.take(start_frames, mode="clip")
    end_times = frame_times.take(stop_frames - 1, mode="clip") + 1 / FRAMES_PER_SECOND

    # A token belongs to the word that it extends or starts. A space belongs to none.
    token_indices_by_word = defaultdict(list)
    words: list[str] = []
    for token_index in range(len(tokens)):
        previous_words = words
        words = split_words(tokenizer.detokenize(tokens[: token_index + 1]))
        if words != previous_words:
            token_indices_by_word[len(words) - 1].append(token_index)

    timed_words = []
    for word_index, word in enumerate(words):
        token_indices = token_indices_by_word[word_index]
        start = round(float(start_times[token_indices].min()), TIME_DECIMALS)
        end = round(float(end_times[token_indices].max()), TIME_DECIMALS)
        timed_words.append(Word(word, start, end))
    return timed_words
