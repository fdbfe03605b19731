"""The steps of prediction around the search: lexicon lookup, confidence and ensemble rescoring.

An export copies this file, so it imports only the standard library and NumPy, and must run on
Python 3.11.
"""

import math
import unicodedata
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

# An ensemble member's log-probabilities are clipped to this many nats below its best one.
MAX_LOG_PROB_GAP = 20.0
# These bounds keep log-odds and differences finite.
_MIN_LOG_PROB = -1e4
_MAX_LOG_PROB = -1e-6

MemberLogProbs = NDArray[np.floating]  # Shape: (members, candidates).


def compute_confidence(log_prob: float, slope: float, intercept: float) -> float:
    """Returns the probability that an output is correct, by Platt scaling of its log-odds.

    Args:
        log_prob: The model's log-probability of the output.
        slope, intercept: The calibration that was fitted on dev.
    """
    log_prob = min(max(log_prob, _MIN_LOG_PROB), _MAX_LOG_PROB)
    log_odds = log_prob - math.log(-math.expm1(log_prob))
    # This form of the sigmoid cannot overflow.
    return (1 + math.tanh((slope * log_odds + intercept) / 2)) / 2


class LexiconMatch(NamedTuple):
    """The targets of a source in a lexicon, best first, and the confidence of that lexicon."""

    targets: Sequence[str]
    confidence: float | None


def look_up_targets(
    lexicons: Iterable[tuple[Mapping[str, Sequence[str]] | None, float | None]],
    source: str,
    normalized_source: str,
) -> LexiconMatch | None:
    """Returns the entry for a source in the first lexicon that has one.

    Args:
        lexicons: Each lexicon, or None, with its confidence, in order of precedence.
        source: The source as it was typed, with any features.
        normalized_source: The key that all the sources with the same tokens share.
    """
    for lexicon, confidence in lexicons:
        if lexicon:
            targets = lexicon.get(source) or lexicon.get(normalized_source)
            if targets:
                return LexiconMatch(targets, confidence)
    return None


class WordParts(NamedTuple):
    """A word, or its output, with the punctuation around it that bypasses the model."""

    prefix: str
    word: str
    suffix: str


def split_punctuation(
    word: str, vocabulary: Container[str], is_in_lexicon: Callable[[str], object]
) -> WordParts:
    """Separates leading and trailing punctuation from `word`, for `--each_word`.

    Args:
        word: A substring between spaces. If it is all punctuation, it becomes the prefix.
        vocabulary: The source tokens. Punctuation among them stays in the word.
        is_in_lexicon: Whether a word has a lexicon entry. Such a word is not split.
    """
    if is_in_lexicon(word):
        return WordParts("", word, "")
    unknown_punctuation = "".join(
        character
        for character in word
        if unicodedata.category(character).startswith("P") and character not in vocabulary
    )
    stripped_word = word.strip(unknown_punctuation)
    if not stripped_word:
        return WordParts(word, "", "")
    return WordParts(*word.partition(stripped_word))


def join_words(parts: Iterable[tuple[str, str, str]], unit: str) -> str:
    """Joins the outputs for the words of a sentence.

    Args:
        parts: Each word's prefix, output and suffix.
        unit: The target's token unit. Outputs made of "word" tokens, such as phones, contain
            spaces, so they are separated by a bar and lose their punctuation.
    """
    if unit == "word":
        return " | ".join(output for _, output, _ in parts if output)
    return " ".join(prefix + output + suffix for prefix, output, suffix in parts)


class _HasText(Protocol):
    @property
    def text(self) -> str: ...


_Candidate = TypeVar("_Candidate", bound=_HasText)


class RankedCandidate(NamedTuple):
    """A candidate output after all the members of an ensemble have scored it.

    Attributes:
        candidate_index: Its column in the members' log-probabilities.
        log_prob: The log of the mean of the members' probabilities.
        score: The weighted sum of their clipped log-probabilities, over the length penalty.
    """

    candidate_index: int
    log_prob: float
    score: float


def merge_candidates(  # noqa: UP047
    outputs_per_member: Sequence[Iterable[_Candidate]],
) -> list[_Candidate]:
    """Returns the distinct outputs for one source. Of equal texts, the first member's is kept."""
    candidates = {}
    for outputs in reversed(outputs_per_member):
        for output in outputs:
            candidates[output.text] = output
    return list(candidates.values())


def clip_member_log_probs(log_probs: MemberLogProbs) -> MemberLogProbs:
    """Raises each log-probability to at least `MAX_LOG_PROB_GAP` below its member's best.

    A member may be unable to produce the correct output, as CTC is with too few frames. Without
    clipping, its -inf would overrule all the other members.
    """
    best_log_probs = np.maximum(np.max(log_probs, axis=1, keepdims=True), _MIN_LOG_PROB)
    return np.asarray(np.maximum(log_probs, best_log_probs - MAX_LOG_PROB_GAP))


def average_member_log_probs(log_probs: MemberLogProbs) -> NDArray[np.floating]:
    """Returns the log of the mean of the members' probabilities, for each candidate."""
    return np.asarray(np.logaddexp.reduce(log_probs, axis=0) - np.log(len(log_probs)))


def rank_candidates(
    log_probs: MemberLogProbs,
    weights: ArrayLike,
    length_penalties: ArrayLike,
    ended: Sequence[bool],
) -> list[RankedCandidate]:
    """Ranks the candidates for one source by score, with any unfinished ones last.

    Args:
        log_probs: Each member's log-probability of each candidate.
        weights: Each member's interpolation weight.
        length_penalties: The divisor of each candidate's score.
        ended: Whether each candidate ended before the length limit.
    """
    scores = np.asarray(weights) @ clip_member_log_probs(log_probs) / np.asarray(length_penalties)
    mean_log_probs = average_member_log_probs(log_probs)
    order = sorted(range(len(scores)), key=lambda index: (not ended[index], -scores[index]))
    return [
        RankedCandidate(index, float(mean_log_probs[index]), float(scores[index]))
        for index in order
    ]
