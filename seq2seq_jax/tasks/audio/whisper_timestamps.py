"""Whisper's timestamp tokens: their grammar, and how they move the window over a recording.

A window decodes to `<|0.00|> text <|2.40|><|2.40|> text <|5.10|>`: each segment is enclosed by two
timestamps, and timestamps never decrease. The rules are those of Radford et al. (2023), as in
`WhisperTimeStampLogitsProcessor` of Transformers.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.decoding.base import StepFunction
from seq2seq_jax.marks import END
from seq2seq_jax.models.frontends import WhisperFrontend
from seq2seq_jax.models.seq2seq import Mask, Seq2Seq, Source

FRAMES_PER_TIMESTAMP = WhisperFrontend.stride

# The new state, the log-probabilities, and any attention weights.
type _StepOutput = tuple[
    PyTree, Float[Array, "batch vocabulary"], Float[Array, "batch source"] | None
]


@dataclasses.dataclass(frozen=True)
class TimestampRules:
    """The token ids that the rules depend on.

    Attributes:
        start_id: The last token of the prompt, which is fed at the first step.
        first_timestamp_id: The id of `<|0.00|>`. All higher ids are timestamps.
        max_initial_timestamp: The highest index of the first timestamp, or None for no limit.
        banned_ids: Tokens that are never generated.
    """

    start_id: int
    first_timestamp_id: int
    max_initial_timestamp: int | None
    banned_ids: tuple[int, ...]


class TimestampState(NamedTuple):
    """What the rules need of the tokens generated so far.

    Attributes:
        token_count: Their number, or -1 before `start_id` is fed.
        last_is_timestamp: Whether the last one is a timestamp. True if there is none.
        last_timestamp_id: The latest timestamp, or -1 if there is none.
    """

    token_count: Int[Array, "batch"]
    last_is_timestamp: Bool[Array, "batch"]
    last_timestamp_id: Int[Array, "batch"]


def init_timestamp_state(batch_size: int) -> TimestampState:
    """Returns the state before the first step."""
    return TimestampState(
        token_count=jnp.full(batch_size, -1, "int32"),
        last_is_timestamp=jnp.ones(batch_size, bool),
        last_timestamp_id=jnp.full(batch_size, -1, "int32"),
    )


def apply_timestamp_rules(step: StepFunction, rules: TimestampRules) -> StepFunction:
    """Returns a step function that assigns -inf to the tokens that `rules` forbid.

    Args:
        step: The model's step function. Its log-probabilities are not renormalized.
        rules: The token ids of the model.

    Returns:
        A step function whose state is the pair of the model's state and a `TimestampState`.
    """

    def constrained_step(
        state: tuple[PyTree, TimestampState], previous: Int[Array, "batch"]
    ) -> _StepOutput:
        model_state, history = state
        is_first_step = history.token_count < 0
        previous = jnp.where(is_first_step, rules.start_id, previous)
        model_state, log_probs, attention = step(model_state, previous)

        is_timestamp = previous >= rules.first_timestamp_id
        opened_segment = is_timestamp & history.last_is_timestamp
        closed_segment = is_timestamp & ~history.last_is_timestamp
        history = TimestampState(
            token_count=history.token_count + 1,
            last_is_timestamp=is_timestamp | is_first_step,
            last_timestamp_id=jnp.where(is_timestamp, previous, history.last_timestamp_id),
        )
        log_probs = _mask_log_probs(log_probs, rules, history, opened_segment, closed_segment)
        return (model_state, history), log_probs, attention

    return constrained_step


def _mask_log_probs(
    log_probs: Float[Array, "batch vocabulary"],
    rules: TimestampRules,
    history: TimestampState,
    opened_segment: Bool[Array, "batch"],
    closed_segment: Bool[Array, "batch"],
) -> Float[Array, "batch vocabulary"]:
    """Returns `log_probs` with -inf for each token that cannot come next.

    Args:
        log_probs: The model's prediction.
        rules: The token ids of the model.
        history: The state, including the last token.
        opened_segment: Whether the last token is a timestamp that starts a segment.
        closed_segment: Whether the last token is a timestamp that ends a segment.
    """
    token_ids = np.arange(log_probs.shape[-1])[None]
    is_timestamp = token_ids >= rules.first_timestamp_id
    is_text = ~is_timestamp & (token_ids != END)

    is_masked = opened_segment[:, None] & is_timestamp
    is_masked |= closed_segment[:, None] & is_text
    is_masked |= np.isin(token_ids, rules.banned_ids)

    # A segment may start where the previous one ended, but must have a positive duration.
    min_timestamp_id = history.last_timestamp_id + jnp.where(closed_segment, 0, 1)
    is_masked |= is_timestamp & (token_ids < min_timestamp_id[:, None])

    can_be_first = is_timestamp
    if rules.max_initial_timestamp is not None:
        max_initial_id = rules.first_timestamp_id + rules.max_initial_timestamp
        can_be_first = is_timestamp & (token_ids <= max_initial_id)
    is_masked |= (history.token_count == 0)[:, None] & ~can_be_first
    log_probs = jnp.where(is_masked, -jnp.inf, log_probs)

    # The probability of a boundary is spread over adjacent timestamps, so their sum competes.
    timestamp_log_prob = jax.nn.logsumexp(log_probs[:, rules.first_timestamp_id :], axis=-1)
    needs_timestamp = timestamp_log_prob > log_probs[:, : rules.first_timestamp_id].max(axis=-1)
    return jnp.where(needs_timestamp[:, None] & ~is_timestamp, -jnp.inf, log_probs)


class TimestampedSeq2Seq(Seq2Seq):
    """A Whisper whose `start` and `step` follow `rules`, so that every search does."""

    _: dataclasses.KW_ONLY
    rules: TimestampRules

    def start(
        self, source: Source, mask: Mask, max_len: int, train: bool = False
    ) -> tuple[PyTree, PyTree]:
        constants, state = super().start(source, mask, max_len, train)
        return constants, (state, init_timestamp_state(mask.shape[0]))

    def step(
        self, constants: PyTree, state: PyTree, previous: Int[Array, "batch"], train: bool = False
    ) -> _StepOutput:
        def model_step(state: PyTree, previous: Int[Array, "batch"]) -> _StepOutput:
            return Seq2Seq.step(self, constants, state, previous, train)

        return apply_timestamp_rules(model_step, self.rules)(state, previous)


class TokenSpan(NamedTuple):
    """The text tokens of a segment, and its frames counted from the start of the recording."""

    start_frame: int
    end_frame: int
    token_ids: list[int]


def decode_windows(
    decode_window: Callable[[int], Sequence[int]],
    frame_count: int,
    window_frames: int,
    first_timestamp_id: int,
) -> Iterator[TokenSpan]:
    """Yields the segments of a recording, by Whisper's sequential long-form algorithm.

    If a window ends inside a segment, the next window starts at the end of the last complete
    segment. Otherwise it starts at the end of this window.

    Args:
        decode_window: Returns the token ids, without EOS, of the window that starts at a frame.
            They are empty if the window has no speech.
        frame_count: The length of the recording.
        window_frames: The length of a window.
        first_timestamp_id: The id of `<|0.00|>`. All higher ids are timestamps.
    """
    start_frame = 0
    while start_frame < frame_count:
        token_ids = decode_window(start_frame)
        frames_available = min(window_frames, frame_count - start_frame)
        spans, frames_consumed = _split_window(token_ids, frames_available, first_timestamp_id)
        for span in spans:
            yield TokenSpan(
                start_frame=start_frame + min(span.start_frame, frames_available),
                end_frame=start_frame + min(span.end_frame, frames_available),
                token_ids=span.token_ids,
            )
        start_frame += frames_consumed


def _split_window(
    token_ids: Sequence[int], frames_available: int, first_timestamp_id: int
) -> tuple[list[TokenSpan], int]:
    """Returns one window's segments, relative to its start, and the number of frames consumed."""

    def get_frame(index: int) -> int:
        return (token_ids[index] - first_timestamp_id) * FRAMES_PER_TIMESTAMP

    def get_text_ids(start: int, stop: int) -> list[int]:
        return [token_id for token_id in token_ids[start:stop] if token_id < first_timestamp_id]

    is_timestamp = [token_id >= first_timestamp_id for token_id in token_ids]
    boundaries = [
        index
        for index in range(1, len(token_ids))
        if is_timestamp[index - 1] and is_timestamp[index]
    ]
    ends_with_segment = is_timestamp[-2:] == [False, True]
    if ends_with_segment:
        boundaries.append(len(token_ids))
    if not boundaries:
        return [TokenSpan(0, frames_available, get_text_ids(0, len(token_ids)))], frames_available

    spans = [
        TokenSpan(get_frame(start), get_frame(stop - 1), get_text_ids(start, stop))
        for start, stop in itertools.pairwise([0, *boundaries])
    ]
    if ends_with_segment:
        return spans, frames_available
    # The timestamp rules give each segment a positive duration, so the loop always advances.
    return spans, spans[-1].end_frame
