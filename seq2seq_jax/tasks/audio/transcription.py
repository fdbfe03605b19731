"""Transcribes speech: a clip at once, and a long recording in windows or chunks."""

import math
from collections.abc import Sequence

import numpy as np
import regex

from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.media.paths import annotate_errors, append_fragment, split_fragment
from seq2seq_jax.data.segmentation import UNSPACED_CHARACTER
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.tasks.audio.reader import FRAMES_PER_SECOND, AudioReader
from seq2seq_jax.tasks.audio.transcripts import (
    TIME_DECIMALS,
    Transcript,
    TranscriptSegment,
    add_word_timestamps,
)
from seq2seq_jax.tasks.audio.whisper_features import WhisperAudioReader
from seq2seq_jax.tasks.audio.whisper_transcriber import get_transcriber
from seq2seq_jax.tasks.text.decode_request import DecodeRequest
from seq2seq_jax.tasks.text.run import Run
from seq2seq_jax.tasks.text.text_decoder import UNKNOWN_TEXT, Output

# The maximum length of a chunk is that of the longest training recording, clamped to this range.
_MIN_CHUNK_SECONDS = 2
_MAX_CHUNK_SECONDS = 30
# The text of a stationary chunk is kept only if the model gives it at least this log-probability.
_MIN_STATIONARY_LOG_PROB = math.log(0.9)
_UNSPACED_BOUNDARY = regex.compile(
    rf"(?<={UNSPACED_CHARACTER}[\p{{M}}\p{{P}}]*)\n(?={UNSPACED_CHARACTER})"
)


def transcribe_queries(
    run: Run, queries: TokenizedExamples, request: DecodeRequest, seed: int, unknown_text: str
) -> list[list[Output]]:
    """Returns the n-best list of each query. That of a long recording has a single output.

    Args:
        run: A speech run.
        queries: The recordings, each with the prefix of its output as its target.
        request: The search to run.
        seed: The seed for sampling.
        unknown_text: The text of the unknown token.
    """
    max_frames = min(2 * _get_max_training_seconds(run) * FRAMES_PER_SECOND, run.source.max_length)
    is_long = queries.source.text_lengths > max_frames
    long_rows: list[int] = np.flatnonzero(is_long).tolist()
    for row in long_rows:
        query = queries.pairs[row]
        if query.target:
            raise UserError(f"{query.source} is transcribed in chunks, so it accepts no prefix")
    if long_rows:
        log.info(f"transcribing {pluralize(len(long_rows), 'long recording')} in chunks")

    short_rows = np.flatnonzero(~is_long)
    short_outputs = _decode_clips(run, queries.take(short_rows), request, seed, unknown_text)
    outputs_by_row = dict(zip(short_rows.tolist(), short_outputs, strict=True))
    for row in long_rows:
        row_seed = (seed + row) % 2**32  # Samples of a repeated recording must differ.
        source = queries.pairs[row].source
        transcript = transcribe_recording(run, source, request, row_seed, unknown_text)
        outputs_by_row[row] = [transcript.output]
    return [outputs_by_row[row] for row in range(len(queries.pairs))]


def transcribe_recording(
    run: Run, source: str, request: DecodeRequest, seed: int = 0, unknown_text: str = UNKNOWN_TEXT
) -> Transcript:
    """Returns the text and the timed segments of a recording of any length.

    Args:
        run: A speech run.
        source: The recording's path, optionally with a `#t=start,end` fragment.
        request: The search to run on each window or chunk.
        seed: The seed for sampling.
        unknown_text: The text of the unknown token.
    """
    # Fine-tuning has no timestamps in its targets, so afterwards they are unreliable.
    if isinstance(run.source, WhisperAudioReader) and run.metadata.is_imported:
        transcriber = get_transcriber(run)
        if transcriber.has_timestamp_tokens:
            return transcriber.transcribe_recording(
                run.variables, source, request, seed, unknown_text
            )
    return _transcribe_chunks(run, source, request, seed, unknown_text)


def _get_max_training_seconds(run: Run) -> float:
    seconds: float = run.metadata.output_limit.longest_source / FRAMES_PER_SECOND
    return max(seconds, _MIN_CHUNK_SECONDS)


def _transcribe_chunks(
    run: Run, source: str, request: DecodeRequest, seed: int, unknown_text: str
) -> Transcript:
    """Splits a recording at its quietest points, and decodes every chunk."""
    reader = run.source
    assert isinstance(reader, AudioReader)
    # One frame is spare, since the boundaries are rounded to samples.
    max_model_seconds = (reader.max_length - 1) / FRAMES_PER_SECOND
    max_seconds = min(_get_max_training_seconds(run), _MAX_CHUNK_SECONDS, max_model_seconds)
    with annotate_errors(source):
        chunks = list(reader.split_at_pauses(source, max_seconds))
    path, _ = split_fragment(source)
    chunk_sources = [append_fragment(path, chunk) for chunk in chunks]
    queries = run.tokenizers.tokenize([Example(chunk_source, "") for chunk_source in chunk_sources])
    n_best_lists = _decode_clips(
        run, queries, request._replace(attention=False), seed, unknown_text
    )

    outputs = [n_best_list[0] for n_best_list in n_best_lists]
    if not isinstance(reader, WhisperAudioReader):  # Whisper detects silence itself.
        outputs = _clear_hallucinations(reader, chunk_sources, outputs)
    segments = [
        TranscriptSegment(
            round(chunk.start, TIME_DECIMALS), round(chunk.end, TIME_DECIMALS), output.text
        )
        for chunk, output in zip(chunks, outputs, strict=True)
        if output.text
    ]
    text = _join_texts(run.target, [segment.text for segment in segments])
    # The probability of a rejected text says nothing about the rest of the transcript.
    speech_outputs = [output for output in outputs if output.text]
    joined_output = Output.concatenate(speech_outputs or outputs, text)
    if request.times:
        words = [word for output in outputs for word in output.words or ()]
        joined_output = joined_output._replace(words=words)
    return Transcript(joined_output, segments)


def _clear_hallucinations(
    reader: AudioReader, chunk_sources: Sequence[str], outputs: Sequence[Output]
) -> list[Output]:
    """Returns `outputs` without the improbable texts of chunks whose spectrum is constant.

    A model that was trained only on speech emits arbitrary tokens for a chunk that has none.
    """
    cleared_outputs = list(outputs)
    cleared_sources = []
    for index, (source, output) in enumerate(zip(chunk_sources, outputs, strict=True)):
        is_improbable = output.log_prob < _MIN_STATIONARY_LOG_PROB
        if output.text and is_improbable and reader.is_stationary(source):
            cleared_outputs[index] = output._replace(text="", tokens=[], words=None, ended=True)
            cleared_sources.append(source)
    if cleared_sources:
        log.info(
            f"only silence or stationary noise in {pluralize(len(cleared_sources), 'chunk')}, "
            f"first in {cleared_sources[0]}"
        )
    return cleared_outputs


def _join_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> str:
    """Joins `texts` with spaces, except in a script or a character vocabulary that has none."""
    if tokenizer.unit == "char" and " " not in tokenizer.ids:
        return "".join(texts)
    if tokenizer.unit == "subword":
        return _UNSPACED_BOUNDARY.sub("", "\n".join(texts)).replace("\n", " ")
    # A chunk that ends in a pause may already have the space between two words.
    stripped_texts = [text.strip(" ") for text in texts]
    return " ".join(text for text in stripped_texts if text)


def _decode_clips(
    run: Run, queries: TokenizedExamples, request: DecodeRequest, seed: int, unknown_text: str
) -> list[list[Output]]:
    """Returns the n-best lists of queries that the model can read at once."""
    n_best_lists = run.text_decoder.decode(
        run.variables, queries, request._replace(times=False), seed, unknown_text
    )
    if request.times:
        assert run.word_timing_run is not None
        return add_word_timestamps(run.word_timing_run, queries, n_best_lists)
    if not isinstance(run.source, WhisperAudioReader):
        return n_best_lists

    single_run = run.members[0] if run.members else run
    transcriber = get_transcriber(single_run)
    for row, query in enumerate(queries.pairs):
        if query.source and not query.target:
            empty_output = transcriber.detect_hallucination(
                single_run.variables, queries, row, output=n_best_lists[row][0]
            )
            if empty_output is not None:
                n_best_lists[row] = [empty_output]
    return n_best_lists
