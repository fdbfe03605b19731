"""Decodes with a Whisper: long recordings by timestamp tokens, and silence as empty text."""

import dataclasses
import math
import weakref
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from seq2seq_jax.array_types import PyTree, Variables
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.media.features import InMemorySource
from seq2seq_jax.data.media.paths import annotate_errors
from seq2seq_jax.data.sequences import Paddable, Padded
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples, TokenizedTexts
from seq2seq_jax.marks import NUM_SPECIAL_TOKENS, PAD, START, UNKNOWN
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.ops import xla_options
from seq2seq_jax.runs.inference import Inference
from seq2seq_jax.tasks.audio.transcripts import TIME_DECIMALS, Transcript, TranscriptSegment
from seq2seq_jax.tasks.audio.whisper_features import WhisperAudioReader, WindowReader
from seq2seq_jax.tasks.audio.whisper_timestamps import (
    TimestampedSeq2Seq,
    TimestampRules,
    decode_windows,
)
from seq2seq_jax.tasks.text.decode_request import DecodeRequest
from seq2seq_jax.tasks.text.run import Run
from seq2seq_jax.tasks.text.text_decoder import Output, TextDecoder

# The token ids that each step of a prompt may have. A step with several detects the language.
Prompt = tuple[tuple[int, ...], ...]

_NO_TIMESTAMPS_TOKEN = "<|notimestamps|>"  # The timestamp tokens follow it in the vocabulary.
_NO_SPEECH_TOKENS = ("<|nospeech|>", "<|nocaptions|>")  # Its name before large-v3 is the second.
# The no-speech probability alone is not sufficient: that of whisper-tiny reaches 0.7 on clear
# speech. So an output is rejected only if its tokens are improbable too. Each pair is a minimum
# no-speech probability and a maximum mean token probability. The first is OpenAI's default.
_NO_SPEECH_THRESHOLDS = ((0.6, math.exp(-1)), (0.8, 0.5))
# On noise the model often loops, with confident tokens. A constant spectrum is then the evidence.
_STATIONARY_NO_SPEECH_THRESHOLD = 0.3
_MIN_PADDED_FRAMES = 256


class SpeechDetection(NamedTuple):
    """What Whisper predicts after `<|startoftranscript|>`.

    Attributes:
        no_speech_probability: The probability of the no-speech token, or 0 if there is none.
        log_probs: The log-probabilities of all tokens, among them the languages.
    """

    no_speech_probability: float
    log_probs: Float[np.ndarray, "vocabulary"]


class SpeechDetector:
    """Runs the encoder and the first decoder step on one window."""

    def __init__(self, model: Seq2Seq, tokenizer: Tokenizer) -> None:
        self._start_id = model.prompt[0][0]
        self._model = model.clone(prompt=())
        self._no_speech_ids = [
            tokenizer.ids[token] for token in _NO_SPEECH_TOKENS if token in tokenizer.ids
        ]
        self._compute_log_probs = xla_options.jit_inference(self._predict_first_token)

    def detect_speech(self, variables: Variables, sources: Paddable, row: int) -> SpeechDetection:
        """Returns the prediction for the source at index `row`."""
        # Powers of two bound the number of compilations.
        padded_length = 2 ** math.ceil(math.log2(max(sources.lengths[row], _MIN_PADDED_FRAMES)))
        source = sources.pad_batch(np.array([row]), padded_length)
        log_probs = np.asarray(self._compute_log_probs(variables, source))
        return SpeechDetection(float(np.exp(log_probs[self._no_speech_ids]).sum()), log_probs)

    def _predict_first_token(
        self, variables: Variables, source: Padded
    ) -> Float[Array, "vocabulary"]:
        constants, state = self._model.apply(
            variables, source.values, source.mask, max_len=1, method="start"
        )
        start_ids = jnp.array([self._start_id])
        step_output: PyTree = self._model.apply(
            variables, constants, state, start_ids, method="step"
        )
        _, log_probs, _ = step_output
        return log_probs[0]


def get_no_speech_threshold(output: Output, is_stationary: bool) -> float | None:
    """Returns the no-speech probability above which `output` is rejected, or None if it never is.

    Args:
        output: The best output for a window.
        is_stationary: Whether the window's audio has a constant spectrum.
    """
    if is_stationary:
        return _STATIONARY_NO_SPEECH_THRESHOLD
    token_probability = math.exp(output.log_prob / (len(output.tokens) + 1))
    for threshold, max_token_probability in _NO_SPEECH_THRESHOLDS:
        if token_probability < max_token_probability:
            return threshold
    return None


class WhisperTranscriber:
    """Holds the compiled programs of one Whisper model. Methods take the `variables` to use."""

    def __init__(self, run: Run) -> None:
        assert isinstance(run.source, WhisperAudioReader)
        self._reader = run.source
        self._tokenizer = run.target
        assert isinstance(run.model, Seq2Seq)
        self._model = run.model
        self._text_decoder = run.text_decoder
        self._speech_detector = SpeechDetector(run.model, run.target)
        self._no_timestamps_id = run.target.ids.get(_NO_TIMESTAMPS_TOKEN, len(run.target))
        self._first_timestamp_id = self._no_timestamps_id + 1
        self._timestamp_decoders: dict[Prompt, TextDecoder] = {}

    @property
    def has_timestamp_tokens(self) -> bool:
        return self._first_timestamp_id < len(self._tokenizer)

    def detect_hallucination(
        self, variables: Variables, queries: TokenizedExamples, row: int, output: Output
    ) -> Output | None:
        """Returns an empty output to replace `output`, or None if the query at `row` has speech.

        The probability of the empty output is the no-speech probability.
        """
        is_stationary = self._reader.is_stationary(queries.pairs[row].source)
        threshold = get_no_speech_threshold(output, is_stationary)
        if threshold is None:  # This saves an encoder pass for most speech.
            return None
        sources = self._text_decoder.tokenizers.encode_sources(queries)
        detection = self._speech_detector.detect_speech(variables, sources, row)
        if detection.no_speech_probability > threshold:
            log_prob = math.log(detection.no_speech_probability)
            return Output(
                text="", tokens=[], log_prob=log_prob, score=log_prob, ended=True, attention=None
            )
        return None

    def transcribe_recording(
        self,
        variables: Variables,
        source: str,
        request: DecodeRequest,
        seed: int,
        unknown_text: str,
    ) -> Transcript:
        """Returns the transcript of a recording of any length, decoded one window at a time.

        Args:
            variables: The model's variables.
            source: The recording's path, optionally with a `#t=start,end` fragment.
            request: The search to run on each window.
            seed: The seed for sampling.
            unknown_text: The text of the unknown token.
        """
        with annotate_errors(source):
            windows = WindowReader(self._reader, source)
        request = request._replace(n_best=1, attention=False)
        prompt: Prompt = tuple(map(tuple, self._model.prompt))
        window_outputs: list[Output] = []

        def decode_window(start_frame: int) -> list[int]:
            nonlocal prompt
            with annotate_errors(source):
                query = self._read_window_query(windows, start_frame)
            window_prompt = self._resolve_language(variables, prompt, query)
            decoder = self._get_timestamp_decoder(window_prompt)
            window_seed = (seed + start_frame) % 2**32
            [[output]] = decoder.decode(variables, query, request, window_seed, unknown_text)

            empty_output = self.detect_hallucination(variables, query, row=0, output=output)
            if empty_output is not None:
                window_outputs.append(empty_output)
                return []
            # The first window with speech determines the language of the recording.
            prompt = window_prompt
            window_outputs.append(output)
            return list(self._tokenizer.numbered(output.tokens))

        spans = decode_windows(
            decode_window, windows.frame_count, self._reader.max_frames, self._first_timestamp_id
        )
        segments = []
        tokens = []
        for span in spans:
            span_tokens = [
                self._tokenizer.vocabulary[token_id - NUM_SPECIAL_TOKENS]
                for token_id in span.token_ids
                if token_id >= NUM_SPECIAL_TOKENS
            ]
            tokens += span_tokens
            text = self._tokenizer.detokenize(span_tokens)
            if text:
                start = round(windows.get_frame_time(span.start_frame), TIME_DECIMALS)
                end = round(windows.get_frame_time(span.end_frame), TIME_DECIMALS)
                segments.append(TranscriptSegment(start, end, text))
        output = Output.concatenate(window_outputs, self._tokenizer.detokenize(tokens))
        return Transcript(output._replace(tokens=tokens), segments)

    def _read_window_query(self, windows: WindowReader, start_frame: int) -> TokenizedExamples:
        return TokenizedExamples(
            pairs=[Example(windows.get_window_source(start_frame), "")],
            source=InMemorySource(self._reader, windows.read_window(start_frame)),
            target=TokenizedTexts.from_texts(self._tokenizer, [""]),
        )

    def _resolve_language(
        self, variables: Variables, prompt: Prompt, query: TokenizedExamples
    ) -> Prompt:
        """Returns `prompt` with any choice of languages replaced by the most probable one."""
        if all(len(choices) == 1 for choices in prompt):
            return prompt
        sources = self._text_decoder.tokenizers.encode_sources(query)
        log_probs = self._speech_detector.detect_speech(variables, sources, row=0).log_probs
        return tuple((max(choices, key=log_probs.item),) for choices in prompt)

    def _get_timestamp_decoder(self, prompt: Prompt) -> TextDecoder:
        if prompt not in self._timestamp_decoders:
            self._timestamp_decoders[prompt] = self._create_timestamp_decoder(prompt)
        return self._timestamp_decoders[prompt]

    def _create_timestamp_decoder(self, prompt: Prompt) -> TextDecoder:
        """Returns the run's decoder, with timestamps in place of `<|notimestamps|>`."""
        options = self._tokenizer.imported
        assert options is not None
        banned_tokens = tuple(
            token
            for token in options.banned
            if self._tokenizer.ids[token] < self._first_timestamp_id
        )
        options = dataclasses.replace(options, banned=banned_tokens)
        tokenizer = dataclasses.replace(self._tokenizer, imported=options)
        rules = TimestampRules(
            start_id=prompt[-1][0],
            first_timestamp_id=self._first_timestamp_id,
            max_initial_timestamp=self._reader.max_initial_timestamp,
            banned_ids=(PAD, UNKNOWN, START, self._no_timestamps_id, *tokenizer.banned_ids),
        )
        model = TimestampedSeq2Seq(
            frontend=self._model.frontend,
            encoder=self._model.encoder,
            decoder=self._model.decoder,
            head=self._model.head,
            prompt=prompt[:-1],
            rules=rules,
        )
        base_decoder = self._text_decoder
        # A call has one window, so it needs one device.
        inference = Inference(model, base_decoder.inference.limits._replace(device_count=1))
        tokenizers = dataclasses.replace(base_decoder.tokenizers, target=tokenizer)
        return TextDecoder(base_decoder.settings, tokenizers, inference, base_decoder.output_limit)


_TRANSCRIBER_BY_RUN = weakref.WeakKeyDictionary[Run, WhisperTranscriber]()


def get_transcriber(run: Run) -> WhisperTranscriber:
    """Returns the transcriber of a single-model run. It is cached, to compile only once."""
    if run not in _TRANSCRIBER_BY_RUN:
        _TRANSCRIBER_BY_RUN[run] = WhisperTranscriber(run)
    return _TRANSCRIBER_BY_RUN[run]
