"""Viterbi alignments of an output with its source: for the edit decoder, and for CTC."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

INSERT = "insert"
REPLACE = "replace"
COPY = "copy"
DELETE = "delete"
EDIT_KINDS = (INSERT, REPLACE, COPY, DELETE)  # In the order of the edit decoder's outputs.


class AlignedEdit(NamedTuple):
    """One of `EDIT_KINDS`, with the positions in the source and the output at which it starts."""

    kind: str
    source_index: int
    output_index: int


def find_best_edits(
    edit_log_probs: Float[np.ndarray, "time source 4"],
    symbol_log_probs: Float[np.ndarray, "time source"],
    can_copy: Bool[np.ndarray, "time source"],
) -> tuple[float, list[AlignedEdit]]:
    """Returns the log-probability of the most probable edit sequence, and that sequence.

    The source and the output both include EOS, and the last edit inserts it.

    Args:
        edit_log_probs: The log-probability of each edit kind, at each step and source position.
        symbol_log_probs: The log-probability of the step's symbol, as an insertion or replacement.
        can_copy: Whether the source has the step's symbol at that position.
    """
    step_count, source_length = can_copy.shape
    insert, replace, copy, delete = np.moveaxis(edit_log_probs.astype(np.float64), -1, 0)
    # The index in `EDIT_KINDS` of the last edit on the best path to each step and position.
    backpointers = np.zeros((step_count + 1, source_length), np.int8)
    scores = np.where(np.arange(source_length) == 0, 0.0, -np.inf)
    for step in range(step_count):
        # A run of deletions costs a difference of prefix sums, so a running maximum finds the best.
        deleted_before = np.r_[0.0, np.cumsum(delete[step, :-1])]
        run_starts = scores - deleted_before
        best_run_starts = np.maximum.accumulate(run_starts)
        backpointers[step, best_run_starts > run_starts] = EDIT_KINDS.index(DELETE)
        scores = best_run_starts + deleted_before

        candidates = np.full((3, source_length), -np.inf)
        candidates[0] = scores + insert[step] + symbol_log_probs[step]
        candidates[1, 1:] = (scores + replace[step] + symbol_log_probs[step])[:-1]
        candidates[2, 1:] = np.where(can_copy[step], scores + copy[step], -np.inf)[:-1]
        backpointers[step + 1] = candidates.argmax(axis=0)
        scores = candidates.max(axis=0)
    # Only an insertion generates EOS, even if the output is impossible.
    backpointers[-1, -1] = EDIT_KINDS.index(INSERT)
    return float(scores[-1]), _trace_edits(backpointers)


def _trace_edits(backpointers: Int[np.ndarray, "time_plus_1 source"]) -> list[AlignedEdit]:
    """Returns the edits on the best path, by following `backpointers` from the last cell."""
    step = backpointers.shape[0] - 1
    position = backpointers.shape[1] - 1
    path = []
    while step or position:
        kind = EDIT_KINDS[backpointers[step, position]]
        if kind != DELETE:
            step -= 1
        if kind != INSERT:
            position -= 1
        path.append(AlignedEdit(kind, position, step))
    return path[::-1]


def find_token_frames(
    log_probs: Float[np.ndarray, "frames vocabulary"], tokens: Sequence[int], blank: int
) -> Int[np.ndarray, "tokens 2"]:
    """Returns each token's start frame and exclusive end frame, by CTC forced alignment.

    Args:
        log_probs: The CTC head's distribution at each frame.
        tokens: The output to align.
        blank: The id of the CTC blank.
    """
    state_count = 2 * len(tokens) + 1
    state_labels = np.full(state_count, blank)  # There is a blank on each side of every token.
    state_labels[1::2] = tokens
    # A path stays in its state, advances by one or, between different tokens, skips the blank.
    can_skip = np.r_[False, False, state_labels[2:] != state_labels[:-2]][:state_count]
    scores = np.where(np.arange(state_count) == 0, 0, -np.inf)
    strides = []
    for frame_log_probs in log_probs:
        padded_scores = np.r_[-np.inf, -np.inf, scores]
        advance_scores = padded_scores[1:-1]
        skip_scores = np.where(can_skip, padded_scores[:-2], -np.inf)
        candidates = np.stack([scores, advance_scores, skip_scores])
        scores = candidates.max(axis=0) + frame_log_probs[state_labels]
        strides.append(candidates.argmax(axis=0))

    # The path ends in the last blank or in the last token.
    state = state_count - 1 - int(scores[::-1][:2].argmax())
    reversed_path = [state]
    for frame_strides in reversed(strides[1:]):
        state -= frame_strides[state]
        reversed_path.append(state)
    token_states = np.arange(1, state_count, 2)
    return np.asarray(np.searchsorted(reversed_path[::-1], np.c_[token_states, token_states + 1]))
