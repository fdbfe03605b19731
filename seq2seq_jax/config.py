"""Every setting, as frozen dataclasses. `--set model.hidden=128` overrides one by its path.

None is written `auto`, and means that training chooses the value from the data. A run directory
stores every setting, so a new field needs a default that leaves older runs unchanged.

The `Attributes` of each docstring are also the text of `seq2seq list` and of docs/settings.md.
"""

import ast
import contextlib
import dataclasses
import functools
import json
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_type_hints

import docstring_parser
import msgspec
from msgspec import Meta

from seq2seq_jax.errors import UserError, build_choice_error
from seq2seq_jax.input_limits import (
    MAX_BEAM_SIZE,
    MAX_RUNS,
    MAX_SAMPLE_PATHS,
    MAX_TOKENS,
    MAX_VOCABULARY_SIZE,
    MAX_WINDOW_ROWS,
)
from seq2seq_jax.setting_keywords import SETTING_KEYWORDS
from seq2seq_jax.suggestions import build_unknown_name_error

PositiveInt = Annotated[int, Meta(ge=1, le=10**9)]
NonNegativeInt = Annotated[int, Meta(ge=0, le=10**9)]
Dimension = Annotated[int, Meta(ge=1, le=16_384)]
VocabularySize = Annotated[int, Meta(ge=1, le=MAX_VOCABULARY_SIZE)]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
PositiveFloat = Annotated[float, Meta(gt=0)]
NonNegativeFloat = Annotated[float, Meta(ge=0)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
TokenCount = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
ComponentName = Annotated[str, Meta(pattern=r"^[^\W\d]")]  # It cannot be taken for a number.
TokenUnit = Literal["char", "word", "subword", "whole"]

# The `decode` settings that only one search reads.
SEARCH_OPTIONS = {"beam": ("beam",), "exact": ("budget",), "mbr": ("samples", "utility")}


class _SettingsGroup:
    def __repr__(self) -> str:
        """Shows only the fields that differ from their defaults."""
        assert dataclasses.is_dataclass(self)
        changed_fields = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        ]
        return f"{type(self).__name__}({', '.join(changed_fields)})"


@dataclasses.dataclass(frozen=True, repr=False)
class DataSettings(_SettingsGroup):
    """How the data is read, tokenized and split.

    Attributes:
        form: The modality: `pairs` of texts, running `text`, `audio`, `image` (also video and
            arrays) or time `series`.
        features: Reads a third column of features, such as morphological tags.
            `--columns=features:...` sets it.
        joint: Appends each source's group, such as its language, as a last feature. `--joint` sets
            it.
        alternatives: Treats rows with the same source as one example with several references, as in
            a lexicon.
        lexicon: Reads pronunciation dictionaries, in which `word(2)` is another pronunciation of
            `word`.
        source_tokens: The source tokenizer: `char`, `word`, `subword` (SentencePiece) or `whole`
            (one token per text). `--tokens` sets it.
        target_tokens: The target tokenizer, with the same choices.
        source_vocabulary: The source vocabulary size. By default every token is kept. For subwords,
            the default is 3 times the square root of the corpus's character count, and more for a
            script such as Chinese.
        target_vocabulary: The target vocabulary size, and the size of a subword vocabulary that
            both sides share.
        source_min_count: A source token that occurs fewer times than this becomes the unknown
            token.
        target_min_count: The same threshold for target tokens.
        source_prefix: A prompt that is prepended to each source with a space, such as `summarize:`
            for T5.
        cut_source: Truncates each source to this many tokens; 0 disables truncation.
        lowercase: Converts sources to lower case; a copied word keeps its case. If the training
            sources have no capitals, inputs are converted anyway, unless the model copies
            characters.
        new_stems: The fraction of pairs whose stem is replaced by a synthetic one in each epoch
            (data hallucination).
        match_case: In each epoch, the probability that a target loses its initial capital if its
            source has none. The model then keeps a source's case, and guesses fewer capitals.
        decompose: Splits characters into base letters and accents, and Hangul into jamo (NFD),
            inside the tokenizer.
        decompose_case: Splits a capital into the token `cap` and its lower-case letter, on each
            side that has character tokens.
        padding: A character that is padding when it ends a text, as `0` is in `reverse`.
        max_length: Training pairs with more tokens, frames or image columns on either side are
            skipped, and counted in the log.
        max_length_ratio: Training pairs with more than this many times as many tokens on one side
            as on the other are skipped, and counted in the log. By default none is.
        deduplicate: Skips each training pair that repeats an earlier one, and counts them in the
            log.
        corpus_weights: The relative number of pairs that training samples from each corpus,
            whatever its size, such as `3,1`. They are in the order of the `--train` flags.
        corpus_temperature: Samples a corpus of n pairs in proportion to n ** (1 / T), times any
            weight. A value of 5 favors small corpora. Without this and `data.corpus_weights`, each
            epoch has every pair once.
        window: The context length of a language model: tokens in one batch row. Backpropagation is
            truncated at its boundary.
        sample_rate: Audio is resampled to this rate. The default is the median of the training
            files, up to 16,000 Hz.
        mels: The number of mel bins in an audio frame.
        speeds: Speed perturbation factors, such as `0.9,1,1.1`; each epoch uses one for each
            training recording. At most five, from 0.5 to 2.
        min_seconds: For Whisper: audio is padded with silence to this duration. The default is 30.
        language: For Whisper: the language code, such as `de`. By default it is detected for each
            recording.
        height: Images are resized to this height. The default is the median of the training files,
            up to 64.
        history: The number of past rows that a forecast reads (lookback). The default is 96 or two
            seasons, but at most a fifth of the rows. For many series it is also seven horizons, up
            to 512, but at most half of a typical series.
        horizon: The number of rows to forecast. The default is one season, or 10 without a season,
            but at most 24 or a tenth of the rows.
        season: The seasonal period in rows, for `seasonal_naive` and the model. By default it is
            inferred from the calendar or, without one, from the values. If set, it is also the lag
            of `mase`.
        split_by: How many series are split: `time`, at times common to all, or `series`, each from
            its own end. The default is `time`, unless the rows have no timestamps.
        missing: Sentinel values that mean a missing value in a series, such as -9999.
        real: Outliers in a series that are real values, and not sentinels.
        seed: Seeds synthetic data, the held-out splits and the order of the length buckets.
        folds: If not 0, the training data is divided into this many folds, and one is the test
            split. `--folds` sets it.
        fold: The fold that is the test split, counted from 1.
    """

    form: Literal["pairs", "text", "audio", "image", "series"] = "pairs"
    features: bool = False
    joint: bool = False
    alternatives: bool = False
    lexicon: bool = False
    source_tokens: TokenUnit = "char"
    target_tokens: TokenUnit = "char"
    source_vocabulary: VocabularySize | None = None
    target_vocabulary: VocabularySize | None = None
    source_min_count: PositiveInt = 1
    target_min_count: PositiveInt = 1
    source_prefix: str = ""
    cut_source: TokenCount = 0
    lowercase: bool = False
    new_stems: Probability = 0.0
    match_case: Probability = 0.0
    decompose: bool = True
    decompose_case: bool = False
    padding: Annotated[str, Meta(max_length=1)] = ""
    max_length: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] = 500
    max_length_ratio: Annotated[float, Meta(ge=1, le=MAX_TOKENS)] | None = None
    deduplicate: bool = False
    corpus_weights: tuple[PositiveFloat, ...] = ()
    corpus_temperature: PositiveFloat | None = None
    window: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] = 64
    sample_rate: Annotated[int, Meta(ge=1_000, le=192_000)] | None = None
    mels: Annotated[int, Meta(ge=1, le=256)] = 40
    speeds: Annotated[tuple[Annotated[float, Meta(ge=0.5, le=2)], ...], Meta(max_length=5)] = ()
    min_seconds: Annotated[float, Meta(ge=0, le=30)] | None = None
    language: str = ""
    height: Annotated[int, Meta(ge=1, le=1_024)] | None = None
    history: Annotated[int, Meta(ge=1, le=MAX_WINDOW_ROWS)] | None = None
    horizon: Annotated[int, Meta(ge=1, le=MAX_WINDOW_ROWS)] | None = None
    season: Annotated[int, Meta(ge=1, le=MAX_WINDOW_ROWS)] | None = None
    split_by: Literal["time", "series"] | None = None
    missing: tuple[float, ...] = ()
    real: tuple[float, ...] = ()
    seed: Seed = 0
    folds: Annotated[int, Meta(ge=0, le=MAX_RUNS)] = 0
    fold: PositiveInt = 1

    @property
    def has_corpus_sampling(self) -> bool:
        """Whether training samples the corpora in other proportions than their sizes."""
        return bool(self.corpus_weights or self.corpus_temperature)

    @property
    def augments_texts(self) -> bool:
        """Whether a built-in augmentation changes the training texts in each epoch."""
        return bool(self.new_stems or self.match_case)


@dataclasses.dataclass(frozen=True, repr=False)
class ModelSettings(_SettingsGroup):
    """The model's components, by name, and their sizes.

    Attributes:
        cell: The RNN cell: `rnn`, `gru`, `min_gru` or `lstm`.
        encoder: `rnn`, `transformer`, `convolutional` (kernel size 5) or `none`; for forecasts,
            also `dense`.
        decoder: `plain` (Sutskever), `context` (Cho), `repeat`, `attention` (Luong), `transformer`,
            `tagger` or `classifier`; for forecasts, also `direct`. Use `none` with CTC or a custom
            `SequenceHead`.
        attention: The RNN decoder's attention: `additive` (Bahdanau), `convolutional`
            (location-aware, for speech), `coverage`, `dot`, `scaled_dot`, `general`, `location` or
            `multi_head`.
        frontend: The name of a custom component that embeds the source. The default is the built-in
            one for the modality.
        head: The output layer: `edit` (the edit transducer), `ctc`, or the name of a custom
            component. The default is the built-in one for the modality.
        feature_set: Encodes the source for an edit head: features as a set, and copy ids. It is set
            automatically for an `EditHead` that is registered under another name.
        dtype: The dtype of the parameters and of all computation: `float32` or `float64`. `float64`
            requires `JAX_ENABLE_X64=1`.
        embedding: The embedding dimension, or the output dimension of any other front end.
        hidden: The hidden size (`d_model`) of the decoder and of the encoder's outputs. Each
            direction of a bidirectional encoder has half.
        encoder_layers: The number of encoder layers.
        decoder_layers: The number of decoder layers.
        pyramid: The number of final RNN encoder layers that each halve the sequence length.
        bidirectional: Makes the RNN encoder bidirectional.
        reverse_source: A unidirectional encoder reads the source in reverse.
        backwards: Reads and generates right to left. Outputs and attention weights are still
            returned left to right.
        bridge: The decoder's initial state. `true` projects it from the context vector, and `false`
            uses zeros. `copy` uses the encoder's final state, which requires an RNN encoder with
            the decoder's cell and hidden size, and at least as many layers.
        input_feeding: Feeds the attentional vector into the next decoder step (Luong et al. 2015).
        residual: Adds residual connections to RNN layers, from the second layer on.
        layer_norm: Applies layer normalization to each RNN layer's output.
        heads: The number of attention heads, in a Transformer and in `multi_head` attention.
        kv_heads: Grouped-query attention: the number of key and value heads in a Transformer, which
            must divide `model.heads`. The KV cache shrinks in proportion. The default is
            `model.heads`.
        feed_forward: The hidden size (`d_ff`) of a Transformer's MLP, or the name of a custom
            component that replaces the MLP. The default is 4 times `model.hidden`.
        self_attention: The name of a custom component that replaces a Transformer's self-attention.
        cross_attention: The name of a custom component that replaces a Transformer decoder's
            cross-attention.
        positions: A Transformer's position encoding: `sinusoidal`, `rotary` (RoPE), `learned`, or
            `relative` (T5's bias).
        learned_positions: The number of learned position embeddings in the encoder and in the
            decoder. Later positions share the last embedding.
        relative_buckets: The number of distance buckets in the relative position bias.
        relative_reach: The maximum distance of the relative position bias. Larger distances share
            one bias.
        norm: A Transformer's normalization: `layer` (LayerNorm) or `rms` (RMSNorm).
        norm_epsilon: The epsilon that is added to the variance in that normalization.
        norm_first: Pre-norm: normalizes each block's input and the final output. `false` is
            post-norm, after each residual sum.
        norm_input: Also normalizes the embeddings before the first layer.
        activation: The activation of a Transformer's MLP: `relu`, `gelu`, `gelu_tanh` or `silu`.
        gated: Uses a gated MLP, such as SwiGLU or GeGLU.
        biases: Whether a Transformer's linear layers have biases.
        head_width: The head dimension. The default is `model.hidden` divided by `model.heads`.
        scale_attention: Divides attention logits by the square root of the head dimension.
        adapters: The LoRA rank. If it is not 0, fine-tuning trains only the LoRA parameters.
        span: The sliding window size of a Transformer decoder's self-attention; 0 is unlimited.
        copy: Uses a pointer-generator head, which can copy source tokens that are outside the
            vocabulary.
        ctc_weight: The weight of CTC in joint CTC and attention, when there is also a decoder.
        upsample: The number of CTC frames for each encoder position, up to 16.
        deep_output: The sizes of tanh layers before the softmax, such as `256,128`.
        share_embeddings: Shares one embedding between source and target, over the union of their
            vocabularies.
        tie_output: Weight tying: the target embedding is also the output matrix. `true` projects to
            the embedding dimension first. `scaled` has no projection, and `plain` also omits the
            division by the square root of the dimension.
        scale_embeddings: Makes embeddings learn faster, by a factor of the square root of their
            dimension. It is meant for large vocabularies.
        channels: For images: the number of channels of each convolution. Each convolution halves
            the width and the height.
        output: For forecasts: a `gaussian` distribution, or a `point` forecast trained by squared
            error.
        linear_path: The model forecasts the residual of the linear baseline. This is always so with
            a dense or direct component, many series, or known inputs.
        dropout: The dropout rate. The default is 0.3 below 20,000 pairs, 0.2 below 200,000, and 0.1
            otherwise.
        attention_dropout: The dropout rate of a Transformer's attention weights.
        masking: For audio and other real-valued frames, SpecAugment: training masks two time spans
            and two frequency bands, each up to this fraction of its axis, and a span at most 40
            frames. For the edit transducer: the fraction of tokens that training replaces by the
            unknown token.
    """

    cell: str = "lstm"
    encoder: str = "rnn"
    decoder: str = "attention"
    attention: str = "scaled_dot"
    frontend: str | None = None
    head: str | None = None
    feature_set: bool = False
    dtype: Literal["float32", "float64"] = "float32"
    embedding: Dimension = 64
    hidden: Dimension = 192
    encoder_layers: Annotated[int, Meta(ge=1, le=64)] = 1
    decoder_layers: Annotated[int, Meta(ge=1, le=64)] = 1
    pyramid: Annotated[int, Meta(ge=0, le=64)] = 0
    bidirectional: bool = True
    reverse_source: bool = False
    backwards: bool = False
    bridge: bool | Literal["copy"] = True
    input_feeding: bool = True
    residual: bool = False
    layer_norm: bool = True
    heads: Dimension = 4
    kv_heads: Dimension | None = None
    feed_forward: Dimension | ComponentName | None = None
    self_attention: str | None = None
    cross_attention: str | None = None
    positions: Literal["sinusoidal", "learned", "rotary", "relative"] = "sinusoidal"
    learned_positions: tuple[Dimension, Dimension] = (1_024, 1_024)
    relative_buckets: Annotated[int, Meta(ge=4, le=1_024)] = 32
    relative_reach: Dimension = 128
    norm: Literal["layer", "rms"] = "layer"
    norm_epsilon: PositiveFloat = 1e-6
    norm_first: bool = True
    norm_input: bool = False
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"] = "relu"
    gated: bool = False
    biases: bool = True
    head_width: Dimension | None = None
    scale_attention: bool = True
    adapters: Annotated[int, Meta(ge=0, le=1_024)] = 0
    span: TokenCount = 0
    copy: bool = False
    ctc_weight: Annotated[float, Meta(gt=0, lt=1)] = 0.5
    upsample: Annotated[int, Meta(ge=1, le=16)] = 2
    deep_output: tuple[Dimension, ...] = ()
    share_embeddings: bool = False
    tie_output: bool | Literal["scaled", "plain"] = False
    scale_embeddings: bool = False
    channels: Annotated[tuple[Dimension, ...], Meta(min_length=1)] = (32, 64, 128)
    output: Literal["gaussian", "point"] = "gaussian"
    linear_path: bool = False
    dropout: Fraction | None = None
    attention_dropout: Fraction = 0.0
    masking: Fraction = 0.0

    @property
    def has_copy_outputs(self) -> bool:
        """Whether the model's output ids include source positions, after the vocabulary."""
        return self.copy or self.feature_set or self.head == "edit"

    @property
    def display_name(self) -> str:
        """The architecture as log lines name it, such as "the edit decoder, backwards"."""
        if self.head != "ctc":
            name = f"the {self.head or self.decoder} decoder"
        elif self.decoder == "none":
            name = "CTC"
        else:
            name = f"the {self.decoder} decoder with CTC"
        if self.backwards:
            name += ", backwards"
        if self.linear_path:
            name += ", a linear path"
        return name


@dataclasses.dataclass(frozen=True, repr=False)
class TrainSettings(_SettingsGroup):
    """The training length, the optimizer and the metrics.

    Attributes:
        steps: The number of optimizer steps. By default it follows from `train.epochs`.
        epochs: The number of epochs. The default decreases from 46 at 500 pairs to 6 at 500,000,
            but gives at least `train.min_steps` steps.
        effort: Multiplies the automatic number of epochs, so that an experiment can train longer
            and still adapt to the dataset size.
        min_steps: The lower bound of the automatic step count. With a reward it is at most 200.
        horizon: The number of steps over which schedules decay. The default is `train.steps` at the
            start of the run. The forecast horizon is `data.horizon`.
        batch_size: Pairs or windows in a batch, over all devices. The default is from 16 to 128. A
            batch that exceeds a device's memory is split into microbatches.
        batch_tokens: If set, a batch has about this many tokens, and `train.batch_size` is not
            used. A pair counts as its longer side, without padding.
        accumulate: Gradient accumulation: the number of batches in one optimizer step.
        max_buckets: The maximum number of length buckets. Each is compiled separately.
        pack: Sequence packing: each batch row holds several pairs, which avoids padding. The
            default is true for a Transformer that supports it, from 100,000 pairs, unless
            `train.batch_size` is set.
        precision: Mixed precision: `float32` or `bfloat16`, for the activations and the KV cache in
            training and decoding. Parameters, softmax, normalization and the loss stay in float32.
        shard: Shards the parameters and the optimizer state over the devices (FSDP). The default is
            true if they would take over half of one device's memory.
        tensor_parallel: Tensor parallelism: the number of devices over which each Transformer layer
            is sharded. The remaining devices are used for data parallelism.
        optimizer: `adam` (AdamW), `muon`, `sgd` (with momentum 0.9), `rmsprop`, `adagrad` or
            `adadelta`. Muon orthogonalizes the updates of hidden matrices; a step costs more and
            gains more, so it suits large batches.
        beta1: Adam's first-moment decay rate, also for the parameters that Muon leaves to Adam.
        beta2: Adam's second-moment decay rate, likewise.
        learning_rate: The peak learning rate.
        schedule: The learning rate schedule: `cosine`, `linear`, `exponential`, `inverse_sqrt` or
            `constant`. The first three end at 2% of the peak.
        warmup: The number of warmup steps. The default is a twentieth of `train.horizon`, at most
            1,000.
        weight_decay: Decoupled weight decay, as in AdamW. For Adam and Muon, the default is 600
            divided by `train.horizon`, at most 0.3. For other optimizers, or with a reward, it is
            0.
        clip: Gradient clipping: the maximum global norm; 0 disables it.
        freeze: Parameter paths, such as `encoder` or `encoder/forward_0`, that neither gradients
            nor weight decay change. Their statistics, such as BatchNorm's, are frozen too. An
            unknown path is an error.
        label_smoothing: The fraction of each target token's probability that is spread uniformly
            over the vocabulary.
        coverage: The weight of the coverage loss, which penalizes repeated attention to one
            position.
        consistency: The weight of the consistency loss (R-Drop): the symmetric KL divergence
            between two predictions with independent dropout. A step takes twice as long.
        subword_dropout: Subword sampling: in each epoch, the probability that a subword is split
            into two shorter ones, and so on recursively.
        both_directions: Bidirectional training: the fraction of the schedule, at its start, in
            which half of the pairs have their source and target exchanged. It requires
            `model.share_embeddings`.
        average: The EMA decay: evaluation and prediction use an exponential moving average of the
            parameters. 0 disables it.
        metrics: The metrics to report, which may include custom ones. The first selects the best
            checkpoint, unless there is a reward.
        patience: Early stopping: training stops after this many evaluations without improvement; 0
            disables it. It also stops once `exact_match`, if that is the first metric, has been 100
            at three consecutive evaluations on a dev split of at least 300 sources.
        eval_every: The number of steps between evaluations, each of which saves a checkpoint. By
            default a run has about 20.
        log_every: The number of steps between rows of `metrics.jsonl`.
        save_minutes: The maximum time between checkpoints, in minutes.
    """

    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    effort: PositiveFloat = 1.0
    min_steps: PositiveInt = 1_000
    horizon: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    batch_tokens: PositiveInt | None = None
    accumulate: Annotated[int, Meta(ge=1, le=1_024)] = 1
    max_buckets: PositiveInt = 6
    pack: bool | None = None
    precision: Literal["float32", "bfloat16"] = "float32"
    shard: bool | None = None
    tensor_parallel: Annotated[int, Meta(ge=1, le=1_024)] = 1
    optimizer: Literal["adam", "muon", "sgd", "rmsprop", "adagrad", "adadelta"] = "adam"
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    learning_rate: PositiveFloat = 0.006
    schedule: Literal["cosine", "linear", "exponential", "inverse_sqrt", "constant"] = "cosine"
    warmup: NonNegativeInt | None = None
    weight_decay: NonNegativeFloat | None = None
    clip: NonNegativeFloat = 1.0
    freeze: tuple[str, ...] = ()
    label_smoothing: Fraction = 0.1
    coverage: NonNegativeFloat = 0.0
    consistency: NonNegativeFloat = 0.0
    subword_dropout: Fraction = 0.0
    both_directions: Probability = 0.0
    average: Fraction = 0.999
    metrics: Annotated[tuple[str, ...], Meta(min_length=1)] = (
        "exact_match",
        "symbol_error_rate",
        "word_error_rate",
    )
    patience: NonNegativeInt = 8
    eval_every: PositiveInt | None = None
    log_every: PositiveInt = 100
    save_minutes: PositiveFloat = 5.0


@dataclasses.dataclass(frozen=True, repr=False)
class ForcingSettings(_SettingsGroup):
    """Scheduled sampling (Bengio et al. 2015): the teacher forcing ratio and its decay.

    Attributes:
        schedule: How the teacher forcing ratio decays (scheduled sampling): `constant`, `linear`,
            `exponential` or `inverse_sigmoid`.
        ratio: The initial teacher forcing ratio: the probability of feeding the reference token to
            the decoder.
        final: The ratio at step `train.horizon`, unless the schedule is constant.
        per: Whether teacher forcing is drawn once for each `token`, `example` or `batch`.
        feed: What replaces the reference token: the model's `argmax`, or a `sample`.
    """

    schedule: Literal["constant", "linear", "exponential", "inverse_sigmoid"] = "constant"
    ratio: Probability = 1.0
    final: Probability = 0.75
    per: Literal["token", "example", "batch"] = "token"
    feed: Literal["argmax", "sample"] = "argmax"


@dataclasses.dataclass(frozen=True, repr=False)
class RiskSettings(_SettingsGroup):
    """Minimum risk training (Shen et al. 2016), which is enabled by `reward`.

    Attributes:
        reward: The reward of minimum risk training: `edit_distance`, `exact_match`, `bleu`, `chrf`,
            or one of the experiment's `rewards`.
        samples: The number of outputs sampled for each example in a step.
        likelihood: The weight of the cross-entropy loss that is added to the risk.
    """

    reward: str = ""
    samples: Annotated[int, Meta(ge=2, le=1_000)] = 8
    likelihood: NonNegativeFloat = 0.0


@dataclasses.dataclass(frozen=True, repr=False)
class DecodeSettings(_SettingsGroup):
    """The decoding options that a run uses unless a call overrides them.

    Attributes:
        beam: The beam size for testing and prediction; 1 is greedy search. During training, dev is
            decoded greedily.
        length_penalty: The exponent of the length penalty; 0 disables it.
        penalty_form: The base of the length penalty: `wu` is (5 + length) / 6, and `average` is the
            length.
        early_stop: Once `decode.beam` hypotheses have finished, beam search continues only while a
            live one could win at the next step. With a length penalty, that saves steps but may
            miss a much longer output. For an imported model, true follows the checkpoint's
            `early_stopping`, and false is Transformers' `never`.
        min_length: The minimum number of output tokens.
        max_length: The maximum number of decoding steps after any prefix. By default it follows
            from the lengths in the training data.
        no_repeat: No n-gram of this size may occur twice in an output; 0 disables the constraint.
            An experiment's value is dropped if you change `data.target_tokens`.
        unknown: `reject` the unknown token, `allow` it as `<unk>`, or `replace` it by the source
            token with the highest attention weight. For an imported model, a warning names the
            outputs that `reject` changed.
        lines: The number of lines in a language model's output.
        paths: The number of sampled paths from which a forecast's prediction interval is computed.
        interval: The coverage of that prediction interval. `--interval` overrides it.
        search: `beam` (greedy at size 1), `exact`, or `mbr` for minimum Bayes risk decoding.
        budget: The maximum number of decoder steps that exact search spends on one input.
        samples: The number of samples that `mbr` draws for one input.
        utility: The utility function of `mbr`: `edit_distance`, `exact_match`, `bleu` or `chrf`.
    """

    beam: Annotated[int, Meta(ge=1, le=MAX_BEAM_SIZE)] = 1
    length_penalty: Annotated[float, Meta(ge=0, le=5)] = 0.0
    penalty_form: Literal["wu", "average"] = "wu"
    early_stop: bool = False
    min_length: TokenCount = 0
    max_length: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] | None = None
    no_repeat: Annotated[int, Meta(ge=0, le=100)] = 0
    unknown: Literal["reject", "allow", "replace"] = "reject"
    lines: Annotated[int, Meta(ge=1, le=1_000)] = 1
    paths: Annotated[int, Meta(ge=1, le=MAX_SAMPLE_PATHS)] = 200
    interval: Annotated[float, Meta(gt=0, le=0.999)] = 0.9
    search: Literal["beam", "exact", "mbr"] = "beam"
    budget: Annotated[int, Meta(ge=1, le=10**7)] = 2_000
    samples: Annotated[int, Meta(ge=1, le=MAX_BEAM_SIZE)] = 32
    utility: Literal["edit_distance", "exact_match", "bleu", "chrf"] = "edit_distance"


@dataclasses.dataclass(frozen=True, repr=False)
class Settings(_SettingsGroup):
    """All settings of a run. `--set` and `train(settings=...)` override one by its path.

    Attributes:
        seed: Seeds the initial parameters, dropout, teacher forcing and the order of examples.
            `--seed` sets it.
        data: How the data is read, tokenized and split.
        model: The model's components and sizes.
        train: The training length, the optimizer and the metrics.
        forcing: Scheduled sampling.
        decode: The default decoding options.
        risk: Minimum risk training.
        own: A dataclass of custom settings, whose paths start with `own.`. Its fields must be
            serializable as JSON. A run that is loaded without its experiment has a dictionary.

    Example:
        `Settings(model=ModelSettings(hidden=128), own=MySettings(beta=0.5))`
    """

    seed: Seed = 0
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    forcing: ForcingSettings = ForcingSettings()
    decode: DecodeSettings = DecodeSettings()
    risk: RiskSettings = RiskSettings()
    own: Any = None


def flatten_settings(settings: object, prefix: str = "") -> dict[str, Any]:
    """Returns the value of each setting in `settings`, or in one group of them, by its path."""
    values = settings if isinstance(settings, dict) else _get_field_values(settings)
    values_by_path: dict[str, Any] = {}
    for name, value in values.items():
        path = prefix + name
        is_saved_custom_group = path == "own" and isinstance(value, dict)
        if dataclasses.is_dataclass(value) or is_saved_custom_group:
            values_by_path |= flatten_settings(value, prefix=f"{path}.")
        elif path != "own":
            values_by_path[path] = value
    return values_by_path


def describe_settings(settings: object, prefix: str = "") -> dict[str, str]:
    """Returns each setting's description by its path, from the `Attributes` of the docstrings."""
    docstring = docstring_parser.parse(type(settings).__doc__ or "")
    attributes = {entry.arg_name: entry.description or "" for entry in docstring.params}
    descriptions: dict[str, str] = {}
    for name, value in _get_field_values(settings).items():
        path = prefix + name
        if dataclasses.is_dataclass(value):
            descriptions |= describe_settings(value, prefix=f"{path}.")
        elif path != "own":
            descriptions[path] = " ".join(attributes.get(name, "").split())
    return descriptions


def override_settings(settings: Settings, overrides: Mapping[str, object]) -> Settings:
    """Returns a copy of `settings` with `overrides` applied and every value validated.

    Args:
        settings: The base settings.
        overrides: New values by path. A value may be a string in the syntax of `--set`.

    Raises:
        UserError: If a path is unknown, or a value is invalid for its setting.
    """
    is_dataclass_instance = dataclasses.is_dataclass(settings.own) and not isinstance(
        settings.own, type
    )
    if not is_dataclass_instance and not isinstance(settings.own, dict | None):
        raise UserError(
            f"Settings.own must be an instance of a dataclass, not {settings.own!r:.60}"
        )

    known_paths = flatten_settings(settings)
    unknown_paths = [path for path in overrides if path not in known_paths]
    if unknown_paths:
        keywords = {path: SETTING_KEYWORDS.get(path, "") for path in known_paths}
        advice = "`list --experiment=NAME` shows every setting"
        raise build_unknown_name_error("setting", unknown_paths[0], keywords, advice)
    return _override_group(settings, overrides, prefix="")


def restore_custom_settings(saved: Settings, template: Settings) -> Settings:
    """Converts `saved.own`, which is stored as a dictionary, to the type of `template.own`."""
    if not (dataclasses.is_dataclass(template.own) and isinstance(saved.own, dict)):
        return saved
    values = msgspec.to_builtins(template.own) | saved.own
    try:
        custom_settings = msgspec.convert(values, type(template.own))
    except msgspec.ValidationError as error:
        raise UserError(
            f"the run's saved `own` settings do not fit your dataclass: {error}"
        ) from None
    return dataclasses.replace(saved, own=custom_settings)


def format_setting(value: object) -> str:
    """Returns `value` in the syntax of `--set`."""
    value = msgspec.to_builtins(value)
    if isinstance(value, tuple | list):
        return ",".join(format_setting(item) for item in value)
    if value is None:
        return "auto"
    if isinstance(value, str):
        return value
    return json.dumps(value)


def _get_field_values(group: object) -> dict[str, Any]:
    assert dataclasses.is_dataclass(group)
    fields = dataclasses.fields(group)
    return {field.name: getattr(group, field.name) for field in fields if field.init}


@functools.cache
def _get_annotations(group_type: type) -> dict[str, Any]:
    return get_type_hints(group_type, include_extras=True)


def _override_group[Group](group: Group, overrides: Mapping[str, object], prefix: str) -> Group:
    group_type: type = type(group)
    annotations = _get_annotations(group_type)
    new_values: dict[str, object] = {}
    for name, value in _get_field_values(group).items():
        path = prefix + name
        if dataclasses.is_dataclass(value):
            new_values[name] = _override_group(value, overrides, prefix=f"{path}.")
        else:
            new_values[name] = _parse_setting(path, overrides.get(path, value), annotations[name])
    return dataclasses.replace(group, **new_values)  # type: ignore[type-var]


def _parse_setting(path: str, raw_value: object, annotation: type) -> object:
    """Returns `raw_value` converted to `annotation`, or raises a `UserError` that names `path`."""
    type_info = msgspec.inspect.type_info(annotation)
    is_sequence = isinstance(type_info, msgspec.inspect.CollectionType | msgspec.inspect.TupleType)
    for candidate in _list_parse_candidates(raw_value, is_sequence):
        try:
            value: object = msgspec.convert(
                msgspec.to_builtins(candidate), annotation, strict=False
            )
        except (msgspec.ValidationError, TypeError) as error:
            reason = str(error).replace("`", "").lower()
            continue
        items = value if isinstance(value, tuple) else (value,)
        if all(math.isfinite(item) for item in items if isinstance(item, float)):
            return value
        reason = "expected a finite number"
        break
    if isinstance(type_info, msgspec.inspect.LiteralType):
        raise build_choice_error(path, str(raw_value), map(str, type_info.values))
    raise UserError(f"invalid value {raw_value!r} for {path}: {reason}")


def _list_parse_candidates(raw_value: object, is_sequence: bool) -> list[object]:
    """Returns the values that `raw_value` may denote, in order of preference."""
    value = raw_value.item() if hasattr(raw_value, "item") else raw_value  # NumPy scalars.
    if is_sequence:
        if isinstance(value, str):
            items = re.findall(r"[^\s,()\[\]'\"]+", value)
        elif isinstance(value, list | tuple | set | frozenset):
            items = list(value)
        else:
            items = [value]
        return [items, [_parse_literal(item) for item in items]]
    if isinstance(value, str) and value.lower() in ("auto", "none"):
        return [None, value]
    return [value, _parse_literal(value)]


def _parse_literal(value: object) -> object:
    """Parses a JSON or Python literal, such as true, .5 or 1_000. Other values pass unchanged."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value.lower() if value.isalpha() else value)
    with contextlib.suppress(ValueError, SyntaxError, RecursionError):
        return ast.literal_eval(value)
    return value
