"""Sentence-level rewards for minimum risk training. The built-in ones range from 0 to 1."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from seq2seq_jax.errors import UserError, build_choice_error
from seq2seq_jax.metrics.sequence import count_edits
from seq2seq_jax.metrics.statistics import SymbolSplitter
from seq2seq_jax.user_code import bind_accepted_kwargs, build_user_code_error

if TYPE_CHECKING:
    from sacrebleu.metrics.base import Metric

# Maps an output and one reference to a number. Higher is better. It may declare `source`.
Reward = Callable[[str, str], float]


def split_bleu_tokens(text: str, split_symbols: SymbolSplitter) -> list[str]:
    """Returns the symbols of `text` as BLEU tokens, so that BLEU also applies to characters."""
    # sacreBLEU splits at whitespace, so a space inside a symbol needs a placeholder.
    symbols = [symbol.replace(" ", "\N{OPEN BOX}") for symbol in split_symbols(text)]
    return " ".join(symbols).split()


@functools.cache
def _load_sacrebleu_metric(name: str) -> "Metric":
    from sacrebleu.metrics import BLEU, CHRF

    if name == "chrf":
        return CHRF()
    # Without smoothing, a sentence with no matching 4-gram scores 0 (Lin and Och 2004).
    return BLEU(tokenize="none", smooth_method="add-k", effective_order=True, force=True)


def _score_edit_similarity(output: str, reference: str, split_symbols: SymbolSplitter) -> float:
    distance, reference_length = count_edits(output, [reference], split_symbols)
    return 1 - distance / max(reference_length, len(split_symbols(output)), 1)


def _score_exact_match(output: str, reference: str, split_symbols: SymbolSplitter) -> float:
    return float(split_symbols(output) == split_symbols(reference))


def _score_bleu(output: str, reference: str, split_symbols: SymbolSplitter) -> float:
    tokenized_output = " ".join(split_bleu_tokens(output, split_symbols))
    tokenized_reference = " ".join(split_bleu_tokens(reference, split_symbols))
    bleu = _load_sacrebleu_metric("bleu").sentence_score(tokenized_output, [tokenized_reference])
    return float(bleu.score / 100)


def _score_chrf(output: str, reference: str, split_symbols: SymbolSplitter) -> float:
    chrf = _load_sacrebleu_metric("chrf").sentence_score(output, [reference])
    return float(chrf.score / 100)


BUILT_IN_REWARDS: dict[str, Callable[[str, str, SymbolSplitter], float]] = {
    "edit_distance": _score_edit_similarity,
    "exact_match": _score_exact_match,
    "bleu": _score_bleu,
    "chrf": _score_chrf,
}


def get_reward(
    name: str, split_symbols: SymbolSplitter, custom_rewards: Mapping[str, Reward] | None = None
) -> Reward:
    """Returns the reward function called `name`.

    Args:
        name: The value of `risk.reward`.
        split_symbols: Splits a text into the symbols that a built-in reward compares.
        custom_rewards: The experiment's rewards, which take precedence over the built-in ones.

    Raises:
        UserError: If no reward has that name.
    """
    custom_rewards = custom_rewards or {}
    if name in custom_rewards:
        return custom_rewards[name]
    if name not in BUILT_IN_REWARDS:
        raise build_choice_error("reward", name, [*BUILT_IN_REWARDS, *custom_rewards])
    return lambda output, reference: BUILT_IN_REWARDS[name](output, reference, split_symbols)


def compute_best_reward(
    reward: Reward, output: str, references: Sequence[str], source: str = ""
) -> float:
    """Returns the maximum reward of `output` over `references`.

    Args:
        reward: The reward function.
        output: The decoded text. Its unknown tokens are NULs, and `reward` receives them as U+FFFD.
        references: At least one reference.
        source: The source, for a `reward` that has a parameter of this name.

    Raises:
        UserError: If `reward` raises an exception, or returns a number that is not finite.
    """
    output = output.replace("\0", "\N{REPLACEMENT CHARACTER}")
    reward = bind_accepted_kwargs(reward, source=source)
    values = []
    for reference in references:
        try:
            value = float(reward(output, reference))
        except Exception as error:
            cause = build_user_code_error(error, None)
            raise UserError(
                f"the reward failed on output {output!r} and reference {reference!r}: {cause}"
            ) from error
        if not math.isfinite(value):
            raise UserError(
                f"the reward of output {output!r} and reference {reference!r} is {value}; it must "
                "be finite"
            )
        values.append(value)
    return max(values)
