"""Counts, and on request drops, the training pairs that are duplicated or mismatched in length."""

from typing import NamedTuple

import numpy as np

from seq2seq_jax.data.tokenizer_pair import TokenizedExamples
from seq2seq_jax.data.validation import ExampleMask
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log, pluralize

# Without `max_length_ratio`, the pairs above this ratio are counted.
REPORTED_LENGTH_RATIO = 3
# The sides of translations have similar lengths. With a higher median ratio, as for summaries or
# class labels, a mismatch is no sign of noise.
_MAX_TRANSLATION_MEDIAN_RATIO = 1.75


class PairFilter(NamedTuple):
    """The optional filters of the training pairs.

    Attributes:
        deduplicate: The value of `data.deduplicate`.
        max_length_ratio: The value of `data.max_length_ratio`.
        reports_unfiltered: Whether to count what a filter that is off would drop. That suits
            sentences, and not a word list, in which a repeated row states a frequency.
    """

    deduplicate: bool
    max_length_ratio: float | None
    reports_unfiltered: bool

    def select_pairs(
        self, examples: TokenizedExamples, is_kept: ExampleMask, is_first_occurrence: ExampleMask
    ) -> ExampleMask:
        """Returns `is_kept` without the pairs that the filters drop, and logs the counts.

        Args:
            examples: The train split.
            is_kept: The examples that are neither empty nor too long.
            is_first_occurrence: The examples that repeat no earlier one.

        Raises:
            UserError: No pair remains.
        """
        is_kept = self._select_distinct(is_kept, is_first_occurrence)
        return self._select_similar_lengths(examples, is_kept)

    def _select_distinct(
        self, is_kept: ExampleMask, is_first_occurrence: ExampleMask
    ) -> ExampleMask:
        count = int((is_kept & ~is_first_occurrence).sum())
        description = pluralize(count, "duplicate pair")
        if count and self.deduplicate:
            log.info(f"not training on {description} (data.deduplicate)")
            return is_kept & is_first_occurrence
        if count and self.reports_unfiltered:
            log.info(f"train has {description}; to drop duplicates, set data.deduplicate=true")
        return is_kept

    def _select_similar_lengths(
        self, examples: TokenizedExamples, is_kept: ExampleMask
    ) -> ExampleMask:
        if not (self.max_length_ratio or self.reports_unfiltered):
            return is_kept
        source_lengths = examples.source.text_lengths
        target_lengths = examples.target.text_lengths
        shorter_lengths = np.minimum(source_lengths, target_lengths).clip(min=1)
        ratios = np.maximum(source_lengths, target_lengths) / shorter_lengths
        max_ratio = self.max_length_ratio or REPORTED_LENGTH_RATIO
        is_mismatched = is_kept & (ratios > max_ratio)
        count = int(is_mismatched.sum())
        if not count:
            return is_kept

        description = (
            f"{pluralize(count, 'pair')} with over {max_ratio:g} times as many tokens on one side"
        )
        if not self.max_length_ratio:
            if np.median(ratios[is_kept]) <= _MAX_TRANSLATION_MEDIAN_RATIO:
                log.info(
                    f"train has {description}; to drop such pairs, set "
                    f"data.max_length_ratio={max_ratio:g}"
                )
            return is_kept
        if count == is_kept.sum():
            raise UserError(
                f"nothing is left to train on, without {description} (data.max_length_ratio)"
            )
        log.info(f"not training on {description} (data.max_length_ratio)")
        return np.asarray(is_kept & ~is_mismatched)
