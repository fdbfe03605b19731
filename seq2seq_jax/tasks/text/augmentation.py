"""Per-epoch data augmentation: of texts and audio by `Augmenter`, and then of token ids."""

import functools
import random
from collections.abc import Callable, Sequence

import numpy as np

from seq2seq_jax.config import DataSettings, Settings
from seq2seq_jax.data import casing, stems, validation
from seq2seq_jax.data.batching import SourcesAndTargets
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.media.features import FeatureStore
from seq2seq_jax.data.sequences import Sequences
from seq2seq_jax.data.token_augmentation import SubwordSplits, sample_subwords, swap_sides
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import SourceTokenizer, TokenizedExamples, TokenizerPair
from seq2seq_jax.data.tokenizer_runtime import load_sentencepiece
from seq2seq_jax.errors import require
from seq2seq_jax.experiment import Experiment
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.tasks.text.corpus import TextCorpus
from seq2seq_jax.tasks.text.formats import PairFormat
from seq2seq_jax.tasks.text.modality import EpochEncoder
from seq2seq_jax.user_code import bind_accepted_kwargs, call_user_function

type DataHook = Callable[..., object]

# Distinguishes the random numbers of token augmentation from those that shuffle an epoch.
TOKEN_RNG_STREAM = 7


def has_data_hooks(experiment: Experiment) -> bool:
    """Returns whether the experiment defines an `augment` or a `generate` function."""
    return bool(experiment.augment or experiment.generate)


def add_token_augmentation(
    encode_epoch: EpochEncoder | None,
    train_ids: SourcesAndTargets,
    tokenizers: TokenizerPair,
    settings: Settings,
    epoch_count: float,
) -> EpochEncoder | None:
    """Returns `encode_epoch` followed by `train.subword_dropout` and `train.both_directions`.

    Args:
        encode_epoch: Returns the ids of an epoch. None means that every epoch has `train_ids`.
        train_ids: The ids of the train split.
        tokenizers: The tokenizers of those ids.
        settings: The settings of the run.
        epoch_count: The number of epochs in the schedule.
    """
    train = settings.train
    if not (train.subword_dropout or train.both_directions):
        return encode_epoch
    for name in ("subword_dropout", "both_directions"):
        # An imported model's ids may include prompts, and pieces that do not spell their text.
        is_usable = not (getattr(train, name) and tokenizers.target.imported)
        require(is_usable, f"train.{name}", "a model that was not imported")
    source_splits = _find_subword_splits(tokenizers.source)
    target_splits = _find_subword_splits(tokenizers.target)

    def augment_epoch(epoch_index: int) -> SourcesAndTargets:
        sources, targets = encode_epoch(epoch_index) if encode_epoch else train_ids
        assert isinstance(sources, Sequences) and isinstance(targets, Sequences)
        rng = np.random.RandomState([settings.data.seed, epoch_index, TOKEN_RNG_STREAM])
        if train.subword_dropout:
            max_length = settings.data.max_length + 1  # With the EOS.
            sources = sample_subwords(
                sources, source_splits, train.subword_dropout, max_length, rng
            )
            targets = sample_subwords(
                targets, target_splits, train.subword_dropout, max_length, rng
            )
        # The epoch in which bidirectional training ends gets its fraction of exchanged pairs.
        bidirectional_fraction = min(train.both_directions * epoch_count - epoch_index, 1)
        if bidirectional_fraction > 0:
            return swap_sides(sources, targets, bidirectional_fraction / 2, rng)
        return sources, targets

    return augment_epoch


def _find_subword_splits(tokenizer: SourceTokenizer) -> SubwordSplits:
    assert isinstance(tokenizer, Tokenizer)
    piece_ids = {}
    if tokenizer.unit == "subword":
        model = load_sentencepiece(tokenizer.pieces)
        for index in range(len(model)):
            if not (model.is_byte(index) or model.is_unknown(index)):
                piece = model.id_to_piece(index)
                piece_ids[piece] = tokenizer.ids[piece]
    return SubwordSplits.from_pieces(piece_ids, len(tokenizer), tokenizer.backwards)


class Augmenter:
    """Derives the training examples of each epoch from the train split.

    An epoch is a pure function of `data.seed` and its index, so resuming needs no RNG state. It has
    as many examples as the train split: if an augmented example is empty, too long, or has a source
    that is in dev or test, the original example is used instead.
    """

    def __init__(
        self,
        experiment: Experiment,
        data_settings: DataSettings,
        data_format: PairFormat,
        corpus: TextCorpus,
    ) -> None:
        self._experiment = experiment
        self._data_settings = data_settings
        self._format = data_format
        self._corpus = corpus
        self._held_out_keys = corpus.collect_held_out_keys()
        self._log_once = functools.cache(log.info)

    def make_epoch(
        self,
        examples: Sequence[Example],
        tokenizers: TokenizerPair,
        epoch_index: int,
        step: int = 0,
    ) -> TokenizedExamples:
        """Returns the augmented `examples` for the epoch `epoch_index`, which starts at `step`."""
        # Saved runs depend on this seed string to resume with the same data.
        rng = random.Random(f"{self._data_settings.seed} pass {epoch_index}")
        if self._data_settings.match_case:
            examples = casing.match_case(examples, self._data_settings.match_case, rng)
        if has_data_hooks(self._experiment) or self._data_settings.new_stems:
            epoch = self._augment_texts(examples, tokenizers, epoch_index, step, rng)
        else:
            epoch = tokenizers.tokenize(examples)

        if self._data_settings.speeds and isinstance(epoch.source, FeatureStore):
            speeds = rng.choices(self._data_settings.speeds, k=len(examples))
            return epoch._replace(source=epoch.source.copy_with_speeds(speeds))
        return epoch

    def _augment_texts(
        self,
        originals: Sequence[Example],
        tokenizers: TokenizerPair,
        epoch_index: int,
        step: int,
        rng: random.Random,
    ) -> TokenizedExamples:
        generate, augment = (
            bind_accepted_kwargs(hook, epoch=epoch_index, step=step) if hook else None
            for hook in (self._experiment.generate, self._experiment.augment)
        )
        augmented = self._format.clean_pairs(
            [self._apply_hooks(example, rng, generate, augment) for example in originals]
        )
        if self._data_settings.new_stems:
            augmented = stems.replace_stems(augmented, self._data_settings.new_stems, rng)
        tokenized = tokenizers.tokenize(augmented)

        leaks_held_out = [
            self._corpus.get_source_key(example) in self._held_out_keys and example != original
            for example, original in zip(augmented, originals, strict=True)
        ]
        untrainable_masks = validation.find_untrainable(tokenized, self._data_settings.max_length)
        is_rejected = np.any([np.array(leaks_held_out), *untrainable_masks.values()], axis=0)
        if not is_rejected.any():
            return tokenized

        if epoch_index == 0:
            rejected_pairs = pluralize(int(is_rejected.sum()), "augmented pair")
            self._log_once(
                f"skipping {rejected_pairs} of the first epoch: empty, too long, or with "
                "a source that is in dev or test"
            )
        examples = [
            original if use_original else example
            for example, original, use_original in zip(
                augmented, originals, is_rejected.tolist(), strict=True
            )
        ]
        return tokenizers.tokenize(examples)

    def _apply_hooks(
        self,
        example: Example,
        rng: random.Random,
        generate: DataHook | None,
        augment: DataHook | None,
    ) -> object:
        """Returns the unvalidated result of `generate` and then `augment`, if they are defined."""
        pair: object
        if generate:
            pair = call_user_function(generate, rng)
        elif self._format.has_features:
            pair = (example.text, example.target, example.features or "")
        else:
            pair = example.to_pair()
        if augment:
            return call_user_function(augment, pair, rng)
        return pair
