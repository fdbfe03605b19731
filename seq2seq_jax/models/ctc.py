"""Connectionist temporal classification (Graves et al. 2006), alone or jointly with a decoder.

The probability that the output starts with a prefix, summed over all alignments, gives an exact
distribution over the next token. The ordinary beam search is therefore CTC prefix search and, with
the decoder's scores added, the joint CTC/attention decoding of Watanabe et al. (2017).
"""

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.marks import END, PAD, START
from seq2seq_jax.models.base import Memory, Reading, promote_to_float32, select_tree
from seq2seq_jax.models.heads import (
    IMPOSSIBLE_LOG_PROB,
    MIN_PROB,
    Embedded,
    LogProbs,
    Source,
    TargetMask,
    TokenHead,
    Tokens,
)
from seq2seq_jax.ops.sharding_types import vary_like

BLANK = PAD
CTC_LOG_ZERO = -1e5  # The default `log_epsilon` of `optax.ctc_loss`.
UNALIGNABLE_TOKEN_LOSS = 40.0  # The loss per required frame of a target that has too few frames.

FrameScores = Float[Array, "batch frames vocabulary"]
ForwardVariables = Float[Array, "batch frames_plus_1"]


class FramePosteriors(NamedTuple):
    """Each frame's distribution over the tokens and the blank. A padding frame is always blank."""

    log_probs: FrameScores
    probs: FrameScores
    source_mask: Bool[Array, "batch source"]


class PrefixState(NamedTuple):
    """The state of CTC prefix search for the output so far.

    Attributes:
        log_alpha_blank: At index `t`, the log-probability that the first `t` frames emit the prefix
            and end in a blank, minus a constant.
        log_alpha_token: The same for alignments that end in the prefix's last token.
        last_token: The prefix's last token.
        alignment: The probability that the next token starts at each position of the memory.
    """

    log_alpha_blank: ForwardVariables
    log_alpha_token: ForwardVariables
    last_token: Int[Array, "batch"]
    alignment: Float[Array, "batch source"]


class CTCHead(TokenHead):
    """CTC: each frame emits a token or a blank. Repeats are merged, and then blanks are removed.

    It suits monotonic tasks, such as speech and handwriting recognition. A target needs one frame
    per token, and one more between equal tokens. The options of `TokenHead` configure the decoder's
    term. These are added.

    Attributes:
        weight: The weight of CTC's log-probability. The decoder's has `1 - weight`. At 1, no
            decoder is needed. Below 1, the probabilities of all outputs sum to less than 1.
        upsample: The number of frames per position of the memory.
        backwards: Whether to reverse the frames, for a reversed target.
    """

    weight: float = 1.0
    upsample: int = 1
    backwards: bool = False
    stateful: ClassVar[bool] = True
    reads_memory: ClassVar[bool] = True
    has_per_step_loss: ClassVar[bool] = True  # The prefix probabilities multiply to CTC's.
    loss_needs_state: ClassVar[bool] = False
    _capability_defaults: ClassVar = {}  # The declarations above also hold for its subclasses.

    def setup(self) -> None:
        super().setup()
        self.frame = self.make_dense(self.upsample * self.outputs)

    @property
    def is_ctc_only(self) -> bool:
        """Whether the decoder has no term in the scores."""
        return self.weight == 1

    @property
    def attends(self) -> bool:
        return self.is_ctc_only

    @property
    def is_normalized(self) -> bool:
        return self.is_ctc_only

    def compute_frame_log_probs(self, memory: Memory) -> FrameScores:
        """Returns each frame's log-probabilities, in source order. The blank has the id `PAD`."""
        batch_size = memory.mask.shape[0]
        logits = self.frame(memory.vectors).reshape(batch_size, -1, self.outputs)
        ids = jnp.arange(self.outputs)[None, None]
        frame_mask = memory.mask.repeat(self.upsample, axis=1)
        is_allowed = (ids == BLANK) | (frame_mask[..., None] & (ids != START) & (ids != END))
        logits = jnp.where(is_allowed, promote_to_float32(logits), IMPOSSIBLE_LOG_PROB)
        return nn.log_softmax(logits)

    def read(self, reading: Reading, constants: PyTree, train: bool = False) -> LogProbs:
        """Returns the decoder's log-probabilities alone, or zeros if `weight` is 1."""
        if self.is_ctc_only:
            return jnp.zeros((*reading.features.shape[:-1], self.outputs))
        return super().read(reading, constants, train)

    def sequence_loss(
        self,
        memory: Memory,
        prediction: LogProbs,
        target: Tokens,
        mask: TargetMask,
        smoothing: float = 0.0,
    ) -> Float[Array, "batch"]:
        """Returns the weighted sum of the CTC loss and the decoder's, which alone is smoothed."""
        token_mask = mask & (target != END)
        log_probs = self._reorder_frames(self.compute_frame_log_probs(memory))
        ctc_loss = optax.ctc_loss(
            log_probs,
            logit_paddings=jnp.zeros(log_probs.shape[:2]),
            labels=target,
            label_paddings=1.0 - token_mask,
            blank_id=BLANK,
            # Optax builds the initial carry of its scan from this value.
            log_epsilon=vary_like(CTC_LOG_ZERO, (log_probs, token_mask)),
        )
        is_repeat = token_mask[:, 1:] & (target[:, 1:] == target[:, :-1])
        required_frames = token_mask.sum(axis=1) + is_repeat.sum(axis=1)
        is_alignable = required_frames <= self.upsample * memory.mask.sum(axis=1)
        ctc_loss = jnp.where(is_alignable, ctc_loss, UNALIGNABLE_TOKEN_LOSS * required_frames)
        ctc_loss = jnp.where(mask.any(axis=1), ctc_loss, 0)
        if self.is_ctc_only:
            return ctc_loss
        decoder_loss = super().sequence_loss(memory, prediction, target, mask, smoothing)
        return self.weight * ctc_loss + (1 - self.weight) * decoder_loss

    def start(
        self, memory: Memory, source: Source, train: bool = False
    ) -> tuple[FramePosteriors, PrefixState]:
        log_probs = self._reorder_frames(self.compute_frame_log_probs(memory))
        # Only blanks emit the empty prefix.
        log_alpha_blank = jnp.pad(log_probs[..., BLANK].cumsum(axis=1), ((0, 0), (1, 0)))
        empty_prefix = PrefixState(
            log_alpha_blank=log_alpha_blank,
            log_alpha_token=jnp.full_like(log_alpha_blank, IMPOSSIBLE_LOG_PROB),
            last_token=self.first(memory.mask.shape[0]),
            alignment=jnp.zeros_like(memory.mask, log_probs.dtype),
        )
        return FramePosteriors(log_probs, jnp.exp(log_probs), memory.mask), empty_prefix

    def feed(
        self, constants: FramePosteriors, state: PrefixState, previous: Tokens, train: bool = False
    ) -> tuple[PrefixState, Embedded]:
        extended_state = _extend_prefix(state, constants.log_probs, previous)
        state = select_tree(previous == START, state, extended_state)
        if self.is_ctc_only:
            return state, jnp.zeros((previous.shape[0], 0))
        return state, self.embed(previous, train)

    def step(
        self, constants: FramePosteriors, state: PrefixState, reading: Reading, train: bool = False
    ) -> tuple[PrefixState, LogProbs]:
        log_alpha = jnp.logaddexp(state.log_alpha_blank, state.log_alpha_token)
        # At frame t: the probability that the earlier frames have emitted exactly the prefix.
        prefix_probs = jnp.exp(log_alpha[:, :-1])
        # The last token can be emitted again only after a blank.
        last_token_probs = _gather_token_scores(constants.probs, state.last_token)
        repeat_probs = jnp.exp(state.log_alpha_blank[:, :-1]) * last_token_probs
        end_log_prob = log_alpha[:, -1:]

        ids = jnp.arange(self.outputs)[None]
        next_probs = jnp.einsum("bt,btv->bv", prefix_probs, constants.probs, precision="highest")
        is_repeat = ids == state.last_token[:, None]
        next_probs = jnp.where(is_repeat, repeat_probs.sum(axis=1, keepdims=True), next_probs)
        next_probs = jnp.where(ids == BLANK, 0, next_probs)
        logits = jnp.where(ids == END, end_log_prob, jnp.log(next_probs + MIN_PROB))
        log_probs = nn.log_softmax(logits)
        if not self.is_ctc_only:
            decoder_log_probs = self.read(reading, constants, train)
            return state, self.weight * log_probs + (1 - self.weight) * decoder_log_probs

        other_token_probs = jnp.maximum(1 - constants.probs[..., BLANK] - last_token_probs, 0)
        start_probs = prefix_probs * other_token_probs + repeat_probs
        alignment = self._compute_alignment(start_probs, end_log_prob, constants.source_mask)
        return state._replace(alignment=alignment), log_probs

    @nn.nowrap
    def attention(self, state: PyTree, reading: Reading) -> Float[Array, "batch source"] | None:
        # The state is empty when `Seq2Seq.loss` runs the decoder alone.
        return state.alignment if state and self.attends else reading.attention

    @nn.nowrap
    def _compute_alignment(
        self,
        start_probs: Float[Array, "batch frames"],
        end_log_prob: Float[Array, "batch 1"],
        source_mask: Bool[Array, "batch source"],
    ) -> Float[Array, "batch source"]:
        """Returns where in the memory the next token starts. EOS is at the last position."""
        start_probs = self._reorder_frames(start_probs)
        probs = start_probs.reshape(*source_mask.shape, self.upsample).sum(axis=-1)
        last_position = source_mask.sum(axis=1, keepdims=True) - 1
        is_last_position = jnp.arange(probs.shape[1])[None] == last_position
        probs += jnp.where(is_last_position, jnp.exp(end_log_prob) + MIN_PROB, 0)
        return probs / jnp.maximum(probs.sum(axis=1, keepdims=True), MIN_PROB)

    @nn.nowrap
    def _reorder_frames(self, frames: Float[Array, "batch frames ..."]) -> Array:
        """Converts between source order and output order."""
        return frames[:, ::-1] if self.backwards else frames


def _gather_token_scores(
    scores: FrameScores, tokens: Int[Array, "batch"]
) -> Float[Array, "batch frames"]:
    return jnp.take_along_axis(scores, tokens[:, None, None], axis=2, mode="clip")[..., 0]


def _extend_prefix(
    prefix: PrefixState, log_probs: FrameScores, token: Int[Array, "batch"]
) -> PrefixState:
    """Returns the state of `prefix` followed by `token`, by the forward algorithm."""

    def advance_frame(
        carry: tuple[Array, Array], frame: tuple[Array, Array, Array], /
    ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        log_alpha_blank, log_alpha_token = carry
        prefix_log_prob, blank_log_prob, token_log_prob = frame
        new_log_alphas = (
            jnp.logaddexp(log_alpha_blank, log_alpha_token) + blank_log_prob,
            jnp.logaddexp(log_alpha_token, prefix_log_prob) + token_log_prob,
        )
        return new_log_alphas, new_log_alphas

    is_repeat = token == prefix.last_token
    log_alpha = jnp.logaddexp(prefix.log_alpha_blank, prefix.log_alpha_token)
    prefix_log_probs = jnp.where(is_repeat[:, None], prefix.log_alpha_blank, log_alpha)[:, :-1]
    frames = (prefix_log_probs.T, log_probs[..., BLANK].T, _gather_token_scores(log_probs, token).T)
    impossible = jnp.full_like(log_alpha[:, 0], IMPOSSIBLE_LOG_PROB)
    _, log_alphas = jax.lax.scan(advance_frame, (impossible, impossible), frames)
    blank_by_frame, token_by_frame = log_alphas
    log_alpha_blank = jnp.concatenate([impossible[:, None], blank_by_frame.T], axis=1)
    log_alpha_token = jnp.concatenate([impossible[:, None], token_by_frame.T], axis=1)
    # Rescaling keeps the probabilities of a long prefix from underflowing in `step`.
    max_log_alpha = jnp.maximum(log_alpha_blank, log_alpha_token).max(axis=1, keepdims=True)
    return prefix._replace(
        log_alpha_blank=log_alpha_blank - max_log_alpha,
        log_alpha_token=log_alpha_token - max_log_alpha,
        last_token=token,
    )
