"""Fits the source and target tokenizers to the train split.

This takes two steps. `create_tokenizers` or `inherit_tokenizers` determines how texts are split
into tokens, and `fit_vocabularies` then selects the tokens that get an id.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import msgspec

from seq2seq_jax.config import DataSettings, Settings, TokenUnit
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.tokenizer import MAX_SUBWORD_TRAINING_TEXTS, Tokenizer, train_sentencepiece
from seq2seq_jax.data.tokenizer_pair import (
    SourceTokenizer,
    TokenizedExamples,
    TokenizedTexts,
    TokenizerPair,
)
from seq2seq_jax.errors import UserError
from seq2seq_jax.input_limits import MAX_VOCABULARY_SIZE
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.tasks.audio.reader import FRAMES_PER_SECOND
from seq2seq_jax.tasks.audio.whisper_features import WhisperAudioReader
from seq2seq_jax.tasks.text.mixture import Mixture
from seq2seq_jax.tasks.text.modality import Modality

MAX_ROUND_TRIP_CHECKS = 1_000
MAX_LOGGED_SYMBOLS = 10


def create_tokenizers(
    examples: Sequence[Example],
    settings: Settings,
    modality: Modality,
    has_labels: bool,
    mixture: Mixture,
) -> TokenizerPair:
    """Returns tokenizers with any subword models trained, but with empty vocabularies.

    Args:
        examples: The train split.
        settings: The settings of the run.
        modality: Supplies a reader instead of the source tokenizer, if the sources are files.
        has_labels: Whether the targets are the labels of a tagger or classifier, without an EOS.
        mixture: The corpora of `examples`. Subwords are learned in the proportions of training.
    """
    data = settings.data
    source, target = _configure_tokenizers(examples, settings, modality, has_labels)

    subword_sample: Sequence[Example] = []
    if "subword" in (source.unit, target.unit):
        subword_sample = mixture.sample_examples(examples, MAX_SUBWORD_TRAINING_TEXTS)
    source_texts = [example.text for example in subword_sample]
    if data.lowercase:
        source_texts = [text.lower() for text in source_texts]
    target_texts = [example.target for example in subword_sample]

    reader = modality.fit_reader(examples, data)
    if reader is not None:
        return TokenizerPair(reader, _train_subwords(target, target_texts, data.target_vocabulary))

    shares_tokens = settings.model.share_embeddings or settings.model.has_copy_outputs
    if source.unit == target.unit == "subword" and shares_tokens:
        target = _train_subwords(target, source_texts + target_texts, data.target_vocabulary)
        source = dataclasses.replace(source, pieces=target.pieces)
    else:
        source = _train_subwords(source, source_texts, data.source_vocabulary)
        target = _train_subwords(target, target_texts, data.target_vocabulary)
    return TokenizerPair(source, target, use_copy=settings.model.has_copy_outputs)


def inherit_tokenizers(
    tokenizers: TokenizerPair, examples: Sequence[Example], settings: Settings
) -> TokenizerPair:
    """Returns the `tokenizers` of a run to fine-tune, adapted to the training `examples`."""
    source = apply_source_settings(tokenizers.source, settings.data)
    if isinstance(source, Tokenizer) and source.imported:
        pretrained_options = dataclasses.replace(source.imported, by_character=True)
        source = dataclasses.replace(source, imported=pretrained_options)
    if isinstance(source, Tokenizer) and source.lowercase:
        # A lowercased vocabulary has no uppercase symbols, so the new run is free to add them.
        source = dataclasses.replace(source, lowercase=_should_lowercase(examples, settings))
    target = _adapt_pretrained_target(tokenizers.target, examples)
    return TokenizerPair(source, target, use_copy=tokenizers.use_copy)


def apply_source_settings[T: SourceTokenizer](source: T, data: DataSettings) -> T:
    """Returns a source tokenizer or reader with the settings that no parameter depends on."""
    if isinstance(source, Tokenizer):
        return dataclasses.replace(source, prefix=data.source_prefix.strip(), cut=data.cut_source)
    if isinstance(source, WhisperAudioReader):
        min_frames = round((data.min_seconds or 0) * FRAMES_PER_SECOND)
        return msgspec.structs.replace(source, min_frames=min_frames)
    return source


def fit_vocabularies(
    tokenizers: TokenizerPair, datasets: Sequence[TokenizedExamples], settings: Settings
) -> TokenizerPair:
    """Returns `tokenizers` with their vocabularies extended by the tokens in `datasets`.

    Raises:
        UserError: If a vocabulary without a size limit would exceed `MAX_VOCABULARY_SIZE`.
    """
    data = settings.data
    target_tokens = _select_tokens(
        "target",
        tokenizers.target,
        [dataset.target for dataset in datasets],
        max_size=data.target_vocabulary,
        min_count=data.target_min_count,
    )
    if not isinstance(tokenizers.source, Tokenizer):
        return TokenizerPair(tokenizers.source, tokenizers.target.extend_vocabulary(target_tokens))

    source_tokens = _select_tokens(
        "source",
        tokenizers.source,
        [dataset.source for dataset in datasets if isinstance(dataset.source, TokenizedTexts)],
        max_size=data.source_vocabulary,
        min_count=data.source_min_count,
    )
    if settings.model.share_embeddings:
        source_tokens = source_tokens + target_tokens
        target_tokens = source_tokens
    return TokenizerPair(
        tokenizers.source.extend_vocabulary(source_tokens),
        tokenizers.target.extend_vocabulary(target_tokens),
        use_copy=tokenizers.use_copy,
    )


def log_new_symbols(previous: TokenizerPair, current: TokenizerPair, uses_lora: bool) -> None:
    """Logs the symbols that fine-tuning adds to each vocabulary."""
    sides = (
        ("source", previous.source, current.source),
        ("target", previous.target, current.target),
    )
    for side, previous_tokenizer, tokenizer in sides:
        if not (isinstance(previous_tokenizer, Tokenizer) and isinstance(tokenizer, Tokenizer)):
            continue
        new_symbols = tokenizer.vocabulary[len(previous_tokenizer.vocabulary) :]
        if not new_symbols:
            continue
        preview = " ".join(new_symbols[:MAX_LOGGED_SYMBOLS])
        if len(new_symbols) > MAX_LOGGED_SYMBOLS:
            preview += " ..."
        log.info(f"adding {pluralize(len(new_symbols), f'new {side} symbol')}: {preview}")
        if uses_lora:
            log.warning(f"model.adapters leaves the embeddings of the new {side} symbols untrained")


def _configure_tokenizers(
    examples: Sequence[Example], settings: Settings, modality: Modality, has_labels: bool
) -> tuple[Tokenizer, Tokenizer]:
    """Returns the source and the target tokenizer, without subword models or vocabularies."""
    data = settings.data

    def create_tokenizer(unit: TokenUnit) -> Tokenizer:
        # Labels correspond to the characters that the user sees, so those are not decomposed.
        return Tokenizer(
            unit=unit,
            decompose=data.decompose and not has_labels,
            padding=data.padding,
            decompose_case=data.decompose_case and unit == "char" and not has_labels,
            backwards=settings.model.backwards,
        )

    target = create_tokenizer(data.target_tokens)
    if not modality.has_source:
        return Tokenizer(), dataclasses.replace(target, end="line")
    source = apply_source_settings(create_tokenizer(data.source_tokens), data)
    source = dataclasses.replace(source, lowercase=_should_lowercase(examples, settings))
    return source, dataclasses.replace(target, end="none" if has_labels else "mark")


def _should_lowercase(examples: Sequence[Example], settings: Settings) -> bool:
    """Returns whether to lowercase sources: on request, or if train has only lowercase letters.

    In the second case, "Paris" is better read as "paris" than as an unknown token. The exception is
    a model that copies characters or subwords, which can copy the uppercase letter instead.
    """
    data = settings.data
    if data.lowercase:
        return True
    copies_characters = (
        settings.model.has_copy_outputs
        and data.source_tokens == data.target_tokens
        and data.source_tokens != "word"
    )
    if copies_characters or data.form != "pairs":
        return False
    has_lowercase = any(example.text != example.text.upper() for example in examples)
    return has_lowercase and all(example.text == example.text.lower() for example in examples)


def _train_subwords(
    tokenizer: Tokenizer, texts: Sequence[str], vocabulary_size: int | None
) -> Tokenizer:
    """Returns `tokenizer` with a SentencePiece model of `texts`, if its unit is the subword."""
    if tokenizer.unit != "subword":
        return tokenizer
    return dataclasses.replace(tokenizer, pieces=train_sentencepiece(texts, vocabulary_size))


def _adapt_pretrained_target(target: Tokenizer, examples: Sequence[Example]) -> Tokenizer:
    """Returns a pretrained tokenizer that reproduces the training targets as they are written."""
    if not target.imported:
        return target
    generation = target.imported.generation
    pretrained_options = dataclasses.replace(
        target.imported,
        by_character=True,
        lossless=True,
        clean_up_spaces=False,
        generation=generation.reset_for_finetuning() if generation else None,
    )
    target = dataclasses.replace(target, imported=pretrained_options)

    # Detokenization can be lossy too: WordPiece puts spaces around punctuation.
    for example in itertools.islice(examples, MAX_ROUND_TRIP_CHECKS):
        decoded = target.detokenize(target.tokenize(example.target))
        if decoded != example.target:
            log.warning(
                f"the checkpoint's tokenizer cannot reproduce the target {example.target!r:.60}, "
                f"and the model will learn {decoded!r:.60}"
            )
            break
    return target


def _select_tokens(
    side: Literal["source", "target"],
    tokenizer: Tokenizer,
    tokenized_texts: Sequence[TokenizedTexts],
    max_size: int | None,
    min_count: int,
) -> list[str]:
    """Returns the vocabulary of one side. Features are exempt from `max_size` and `min_count`."""
    token_counts = Counter[str]()
    feature_tokens = set[str]()
    for texts in tokenized_texts:
        token_counts += texts.count_tokens()
        feature_tokens.update(texts.feature_tokens)
    used_features = sorted(feature_tokens & token_counts.keys())
    for feature in used_features:
        del token_counts[feature]

    tokens = tokenizer.select_vocabulary(token_counts, max_size, min_count) + used_features
    if max_size is None and len(tokens) > MAX_VOCABULARY_SIZE:
        raise UserError(
            f"the {side}s have {len(tokens):,} different tokens, and the limit is "
            f"{MAX_VOCABULARY_SIZE:,}; set data.{side}_vocabulary, or --tokens={side}:subword"
        )
    return tokens
