"""Greedy search and sampling: one hypothesis per example, extended by one token at each step."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.decoding.base import (
    Hypotheses,
    LogitsProcessor,
    Prediction,
    SpecialTokenIds,
    StepFunction,
    allocate_buffer,
    apply_mask,
    resize_token_histories,
    resolve_max_lengths,
    run_search,
    write_buffer,
)
from seq2seq_jax.ops.sharding_types import use_auto_axes

# (step index, scores) -> the next token of each example.
TokenSelector = Callable[
    [Int[Array, "*#batch"], Float[Array, "batch vocabulary"]], Int[Array, "batch"]
]


def select_argmax(
    step_index: Int[Array, "*#batch"], scores: Float[Array, "batch vocabulary"]
) -> Int[Array, "batch"]:
    """Returns the token with the highest score."""
    return scores.argmax(axis=-1)


@use_auto_axes
def greedy_search(
    step: StepFunction,
    state: PyTree,
    first: Int[Array, "batch"],
    max_len: int,
    *,
    limits: Int[Array, "batch"] | None = None,
    end: int | None = None,
    pad: int | None = None,
    banned: Sequence[int] | None = None,
    choose: TokenSelector = select_argmax,
) -> Hypotheses:
    """Decodes one output for each example, taking the most probable token at each step.

    The loop stops as soon as every example has generated EOS or reached its length limit.

    Args:
        step: The decoder step, `(state, previous_tokens) -> (state, log_probs, attention)`.
            `log_probs` are those of the next token, and `attention` may be None.
        state: The initial state for `step`. The batch is the first axis of each of its arrays.
        first: The start (BOS) token of each example, which is the input of the first step.
        max_len: The maximum output length, including EOS. It sets the shape of the result, so it
            must be static.
        limits: The maximum output length of each example, where that is less than `max_len`.
        end: The EOS token id. The default is `marks.END`, 3.
        pad: The token id that fills the result after an output ends. The default is 0.
        banned: Token ids that are never generated. The default is `marks.PAD` and `marks.START`.
            If you pass `end` or `pad`, the default is your `pad` alone, unless it equals `end`.
        choose: A function `(step_index, log_probs) -> tokens` that selects the next token of each
            example. The default is the argmax. Pass a `sampler` to sample.

    Returns:
        `Hypotheses` with one output for each example, so `tokens` has shape (batch, 1, max_len).

    Example:
        `greedy_search(step, state, first, 20).tokens[:, 0]`
    """
    search = GreedySearch(
        step_fn=step,
        max_len=max_len,
        token_ids=SpecialTokenIds.from_arguments(end, pad, banned),
        # All active examples have taken the same number of steps, so `choose` gets a scalar.
        select_token=lambda step_count, scores: choose(step_count.max(), scores),
    )
    max_lengths = resolve_max_lengths(limits, first.shape[0], max_len)
    return run_search(search, search.init_state(state, first, max_lengths))


class GreedyState(NamedTuple):
    """The loop state of `GreedySearch`. `step_count` is also the length of each output."""

    step_count: Int[Array, "batch"]
    max_lengths: Int[Array, "batch"]
    model_state: PyTree
    previous_tokens: Int[Array, "batch"]
    tokens: Int[Array, "batch time"]
    log_probs: Float[Array, "batch"]
    scores: Float[Array, "batch"]
    ended: Bool[Array, "batch"]
    attention: Float[Array, "batch time source"] | None


@dataclasses.dataclass(frozen=True, eq=False)
class GreedySearch:
    """Greedy search or sampling, as a `Search`.

    Attributes:
        step_fn: The decoder step.
        max_len: The size of the time axis of the result.
        token_ids: The EOS, padding and banned token ids.
        select_token: Selects the next token, given each example's step count and the scores.
        logits_processor: Turns the output of `step_fn` into the scores to select by.
        from_logits: Whether `step_fn` returns unnormalized logits, for `logits_processor` to see.
    """

    step_fn: StepFunction
    max_len: int
    token_ids: SpecialTokenIds
    select_token: TokenSelector = select_argmax
    logits_processor: LogitsProcessor | None = None
    from_logits: bool = False

    def init_state(
        self,
        model_state: PyTree,
        start_tokens: Int[Array, "batch"],
        max_lengths: Int[Array, "batch"],
    ) -> GreedyState:
        model_state = resize_token_histories(model_state, self.max_len)
        start_tokens = jnp.asarray(start_tokens, "int32")
        batch_size = start_tokens.shape[0]
        _, _, attention_shape = jax.eval_shape(self.step_fn, model_state, start_tokens)
        return GreedyState(
            step_count=jnp.zeros(batch_size, int),
            max_lengths=max_lengths,
            model_state=model_state,
            previous_tokens=start_tokens,
            tokens=jnp.full((batch_size, self.max_len), self.token_ids.pad_id, "int32"),
            log_probs=jnp.zeros(batch_size, float),
            scores=jnp.zeros(batch_size, float),
            ended=jnp.zeros(batch_size, bool),
            attention=allocate_buffer(attention_shape, self.max_len),
        )

    def is_active(self, state: GreedyState) -> Bool[Array, "batch"]:
        return ~state.ended & (state.step_count < state.max_lengths)

    def step(self, state: GreedyState) -> GreedyState:
        return self.extend(state, self.predict(state))

    def predict(self, state: GreedyState) -> Prediction:
        """Runs one decoder step."""
        model_state, outputs, attention = self.step_fn(state.model_state, state.previous_tokens)
        outputs = self.token_ids.mask_banned(outputs)
        log_probs = jax.nn.log_softmax(outputs) if self.from_logits else outputs
        scores = log_probs
        if self.logits_processor:
            scores = self.logits_processor(outputs, state.tokens, state.step_count)
        return Prediction(model_state, log_probs, scores, attention)

    def extend(self, state: GreedyState, prediction: Prediction) -> GreedyState:
        """Appends the selected token to each active example's output."""
        is_active = self.is_active(state)
        tokens = self.select_token(state.step_count, prediction.scores).astype("int32")

        def gather_selected(values: Float[Array, "batch vocabulary"]) -> Float[Array, "batch"]:
            selected = jnp.take_along_axis(values, tokens[:, None], axis=-1)[:, 0]
            return jnp.where(is_active, selected, 0)

        output_tokens = jnp.where(is_active, tokens, self.token_ids.pad_id)
        attention = apply_mask(is_active, prediction.attention)
        return GreedyState(
            step_count=state.step_count + is_active,
            max_lengths=state.max_lengths,
            model_state=prediction.model_state,
            previous_tokens=tokens,
            tokens=write_buffer(state.tokens, state.step_count, output_tokens),
            log_probs=state.log_probs + gather_selected(prediction.log_probs),
            scores=state.scores + gather_selected(prediction.scores),
            ended=state.ended | (is_active & self.token_ids.is_eos(tokens)),
            attention=write_buffer(state.attention, state.step_count, attention),
        )

    def finalize(self, state: GreedyState) -> Hypotheses:
        outputs = Hypotheses(
            tokens=state.tokens,
            lengths=state.step_count,
            log_probs=state.log_probs,
            scores=state.scores,
            ended=state.ended,
            attention=state.attention,
        )
        n_best_lists: Hypotheses = jax.tree.map(lambda array: array[:, None], outputs)
        return n_best_lists
