"""Checks that examples suit the tokenizers and the model, and reports those that do not.

A `split_prefix` names a split in messages. It is empty or ends in a space, as "dev " does.
"""

import array
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jaxtyping import Bool

from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.lengths import Lengths
from seq2seq_jax.data.media.features import FeatureStore
from seq2seq_jax.data.media.paths import MEDIA_SUFFIXES
from seq2seq_jax.data.sequences import Sequences
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples, TokenizedTexts, TokenizerPair
from seq2seq_jax.data.tokenizer_runtime import split_words, strip_features
from seq2seq_jax.errors import UserError
from seq2seq_jax.input_limits import MAX_TOKENS
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.marks import END, UNKNOWN

ExampleMask = Bool[np.ndarray, "pairs"]

# The characters of a text that a message quotes.
_EXCERPT_LENGTH = 30
_PATH_SAMPLE_SIZE = 1_000
_LISTED_UNKNOWN_COUNT = 5
# A small dataset may have this many labels that occur once, or distinct one-word texts.
_MAX_SINGLETON_LABELS = 20
_MAX_DISTINCT_SINGLE_WORDS = 3
# Above this fraction of one-word texts, a side is considered to have no spaces.
_SINGLE_WORD_FRACTION = 0.8
# Above this fraction of targets that CTC cannot align, a model with no other loss is rejected.
_MAX_UNALIGNABLE_FRACTION = 0.1


def validate_token_counts(
    examples: TokenizedExamples,
    split_prefix: str = "",
    first_number: int = 1,
    target_name: str = "target",
) -> None:
    """Raises `UserError` if a text exceeds its tokenizer's `max_length`.

    Audio and image readers enforce their own limits.

    Args:
        examples: The examples to check.
        split_prefix: The name of their split.
        first_number: The number that the message gives the first example.
        target_name: What the message calls a target.
    """
    for side_name, texts in (("source", examples.source), (target_name, examples.target)):
        if not isinstance(texts, TokenizedTexts):
            continue
        too_long_indices = np.flatnonzero(texts.lengths > texts.max_length)
        if not too_long_indices.size:
            continue
        index = too_long_indices[0]
        message = (
            f"{split_prefix}{side_name} {index + first_number} has {texts.lengths[index]:,} "
            f"tokens; the limit is {texts.max_length:,}"
        )
        if side_name == "source" and texts.max_length < MAX_TOKENS:
            message += (
                f"; to truncate sources, train or import with "
                f"--set data.cut_source={texts.max_length}"
            )
        raise UserError(message)


def validate_token_unit(texts: Iterable[str], tokenizer: Tokenizer, side: str) -> None:
    """Raises `UserError` if a model could learn nothing from `texts` with this tokenizer.

    Args:
        texts: One side of all the distinct training examples. A sample would underestimate how
            often texts repeat.
        tokenizer: The tokenizer of that side.
        side: "source" or "target".
    """
    texts = map(strip_features, texts)
    sample = list(itertools.islice(texts, _PATH_SAMPLE_SIZE))
    if side == "source" and all(text.lower().endswith(tuple(MEDIA_SUFFIXES)) for text in sample):
        log.warning(
            "this experiment reads paths as text; to read their files, use --experiment=speech "
            "or --experiment=caption"
        )
    padding = tokenizer.padding
    unit = tokenizer.unit
    if not padding and unit not in ("whole", "word"):
        return

    text_count = 0
    single_token_hashes = array.array("q")
    excerpt = ""
    for text in itertools.chain(sample, texts):
        if padding and padding in text.rstrip(padding):
            raise UserError(
                f"data.padding={padding!r} may only end a text, but the {side} "
                f"{text[:_EXCERPT_LENGTH]!r} contains it; to make it an ordinary symbol, pass "
                "--set data.padding="
            )
        text_count += 1
        if unit == "whole" or (unit == "word" and len(split_words(text)) == 1):
            single_token_hashes.append(hash(text))
            excerpt = excerpt or text[:_EXCERPT_LENGTH]

    _, frequencies = np.unique(single_token_hashes, return_counts=True)
    if unit == "whole" and (frequencies == 1).sum() > max(text_count / 2, _MAX_SINGLETON_LABELS):
        raise UserError(
            f"most {side}s, such as {excerpt!r}, occur once, so they are not labels; check "
            "the order of the columns, or choose them with --columns"
        )
    has_no_spaces = len(single_token_hashes) > _SINGLE_WORD_FRACTION * text_count
    rarely_repeats = len(frequencies) > max(text_count / 2, _MAX_DISTINCT_SINGLE_WORDS)
    if unit == "word" and has_no_spaces and rarely_repeats:
        raise UserError(
            f"the {side}s, such as {excerpt!r}, have no spaces, so each would be a single rare "
            f"token; split them with --tokens={side}:char"
        )


def warn_about_truncation(
    examples: TokenizedExamples, tokenizers: TokenizerPair, split_prefix: str
) -> None:
    """Logs how many sources reach the limit of `data.cut_source`."""
    if not isinstance(tokenizers.source, Tokenizer) or not tokenizers.source.cut:
        return
    max_length = tokenizers.source.cut
    truncated_count = int((examples.source.text_lengths == max_length).sum())
    if truncated_count:
        log.warning(
            f"reading only the first {max_length:,} tokens of "
            f"{pluralize(truncated_count, split_prefix + 'source')}"
        )


def report_unknown_tokens(
    examples: TokenizedExamples,
    tokenizers: TokenizerPair,
    split_prefix: str = "",
    target_name: str = "target",
) -> dict[str, float]:
    """Warns about truncated sources and out-of-vocabulary tokens.

    Args:
        examples: The examples to check.
        tokenizers: The tokenizers with their vocabularies.
        split_prefix: The name of the split.
        target_name: What the warning and the result call a target.

    Returns:
        The fraction of unknown tokens on each side that has any tokens, by its name.
    """
    warn_about_truncation(examples, tokenizers, split_prefix)
    sides = (
        ("source", examples.source, tokenizers.source),
        (target_name, examples.target, tokenizers.target),
    )
    unknown_fractions = {}
    for side_name, texts, tokenizer in sides:
        if not (isinstance(texts, TokenizedTexts) and isinstance(tokenizer, Tokenizer)):
            continue
        if not texts.lengths.any():
            continue
        token_counts = texts.count_tokens().items()
        unknown_counts = Counter(
            {token: count for token, count in token_counts if token not in tokenizer.ids}
        )
        unknown_fractions[side_name] = unknown_counts.total() / texts.lengths.sum()
        if not unknown_counts:
            continue
        ids = texts.encode(tokenizer)
        unknown_offsets = np.flatnonzero(ids.steps == UNKNOWN)
        affected_rows = np.unique(np.searchsorted(ids.starts, unknown_offsets, side="right"))
        most_frequent = unknown_counts.most_common(_LISTED_UNKNOWN_COUNT)
        log.warning(
            f"symbols outside the vocabulary, in {len(affected_rows):,} of "
            f"{pluralize(len(examples.pairs), split_prefix + side_name)}: "
            + ", ".join(repr(token) for token, _ in most_frequent)
        )
    return unknown_fractions


def make_pair_describer(
    pairs: Sequence[Example], first_number: int = 1
) -> Callable[[Example], str]:
    """Returns a function that names an example by its position in `pairs`, as in "pair 3"."""
    return lambda example: f"pair {list(pairs).index(example) + first_number}"


def validate_label_counts(
    examples: TokenizedExamples,
    get_label_count: Callable[[int], int | None],
    describe_pair: Callable[[Example], str],
    skip_empty: bool = True,
) -> None:
    """Raises `UserError` if a target has another length than a tagger or classifier outputs.

    Args:
        examples: The examples to check.
        get_label_count: Maps a source length to the output length, or to None if that is not fixed.
        describe_pair: Names an example in the message.
        skip_empty: Whether examples with an empty side are accepted.
    """
    if get_label_count(1) is None:
        return
    source_lengths = examples.source.text_lengths.tolist()
    label_counts = examples.target.lengths.tolist()
    for example, source_length, label_count in zip(
        examples.pairs, source_lengths, label_counts, strict=True
    ):
        expected_count = get_label_count(source_length) if source_length else 0
        if label_count == expected_count or (skip_empty and example.has_empty_side):
            continue
        raise UserError(
            f"{describe_pair(example)}, {example.source[:40]!r}, has "
            f"{pluralize(label_count, 'label')} for {pluralize(source_length, 'token')}, but this "
            f"model outputs {expected_count}; correct it, or see --tokens (in JSON, the labels "
            "are one space-separated string)"
        )


def validate_ctc_lengths(frame_counts: Lengths, targets: Sequences, is_only_loss: bool) -> None:
    """Reports the targets that CTC cannot align, and raises `UserError` if there are too many.

    CTC needs one frame for each token, and one more between equal tokens.

    Args:
        frame_counts: The number of CTC frames for each source.
        targets: The target ids, with EOS.
        is_only_loss: If false, a decoder still learns from those targets, so this only warns.
    """
    is_repeat = np.concatenate([[False], targets.steps[1:] == targets.steps[:-1]])
    is_repeat &= targets.steps != END
    repeat_counts = np.add.reduceat(is_repeat.astype(int), targets.starts)
    required_frames = targets.lengths - 1 + repeat_counts
    unalignable_count = int((required_frames > frame_counts).sum())
    if not unalignable_count:
        return
    problem = (
        f"CTC has too few frames for {unalignable_count:,} of "
        f"{pluralize(len(frame_counts), 'training target')}"
    )
    advice = "raise model.upsample, or lower model.pyramid"
    if is_only_loss and unalignable_count / len(frame_counts) > _MAX_UNALIGNABLE_FRACTION:
        raise UserError(f"{problem}; {advice}")
    log.warning(f"{problem}, and learns nothing from those; {advice}")


def find_untrainable(examples: TokenizedExamples, max_length: int) -> dict[str, ExampleMask]:
    """Returns masks of the empty and the overlong examples, keyed by the reason for a message."""
    source_lengths = examples.source.text_lengths
    target_lengths = examples.target.text_lengths
    max_source_length = min(max_length, examples.source.max_length)
    max_target_length = min(max_length, examples.target.max_length)
    is_empty = (source_lengths == 0) | (target_lengths == 0)
    is_too_long = (source_lengths > max_source_length) | (target_lengths > max_target_length)

    if max_source_length == max_length:
        limit = f"data.max_length={max_length}"
    else:
        limit = "the model's positions"
    if isinstance(examples.source, FeatureStore):
        limit = f"{examples.source.reader.format_length(max_source_length)} ({limit})"
    return {"with an empty side": is_empty, f"longer than {limit}": is_too_long & ~is_empty}


def select_trainable(examples: TokenizedExamples, max_length: int) -> ExampleMask:
    """Returns which examples are neither empty nor too long, and logs how many are skipped.

    Raises:
        UserError: No example remains.
    """
    is_trainable = np.ones(len(examples.pairs), bool)
    descriptions = []
    for reason, mask in find_untrainable(examples, max_length).items():
        if not mask.any():
            continue
        is_trainable &= ~mask
        source, target = examples.pairs[int(mask.argmax())]
        if not isinstance(examples.source, FeatureStore):  # A path is shown in full.
            source = source[:_EXCERPT_LENGTH]
        excerpt = (str(source), target[:_EXCERPT_LENGTH])
        descriptions.append(f"{pluralize(int(mask.sum()), 'pair')} {reason}, such as {excerpt}")
    if not is_trainable.any():
        raise UserError(f"nothing is left to train on: {'; '.join(descriptions)}")
    if descriptions:
        log.warning(f"not training on {'; '.join(descriptions)}")
    return is_trainable
