"""The inputs, outputs and loop that all searches share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.errors import UserError
from seq2seq_jax.marks import END, PAD, START
from seq2seq_jax.ops.sharding_types import while_loop

# (model state, previous tokens) -> (model state, log-probabilities of the next token, attention).
# The batch is the first axis of every array in the state. The attention may be None.
StepFunction = Callable[
    [PyTree, Int[Array, "batch"]], tuple[PyTree, Float[Array, "batch vocabulary"], PyTree]
]

# (log-probabilities, the tokens generated so far, their count) -> the scores to rank by.
LogitsProcessor = Callable[
    [Float[Array, "batch vocabulary"], Int[Array, "batch time"], Int[Array, "batch"]],
    Float[Array, "batch vocabulary"],
]

LOG_PROB_TOLERANCE = 1e-4  # Rounding error can put a log-probability this far above 0.
NO_TOKEN = -1  # Pads a token history. It is not the id of any token.


class Hypotheses(NamedTuple):
    """The n best outputs for each example, best first.

    If an example has fewer than n outputs, the remaining entries have a score of -inf.

    Attributes:
        tokens: The output, then its EOS token if it has one, then padding.
        lengths: The number of tokens in each output, including EOS.
        log_probs: The model's log-probability of `tokens`.
        scores: What the search ranked by: `log_probs` divided by the length penalty.
        ended: Whether the output ends with EOS. False if the length limit truncated it.
        attention: The step function's attention at each step of the output, and zero after its end.
    """

    tokens: Int[Array, "batch n time"]
    lengths: Int[Array, "batch n"]
    log_probs: Float[Array, "batch n"]
    scores: Float[Array, "batch n"]
    ended: Bool[Array, "batch n"]
    attention: Float[Array, "batch n time source"] | None


class SpecialTokenIds(NamedTuple):
    """The token ids that a search treats specially.

    Attributes:
        eos_ids: The tokens that end an output.
        pad_id: The token that fills the result after an output ends.
        banned_ids: The tokens that are never generated.
    """

    eos_ids: Sequence[int] = (END,)
    pad_id: int = PAD
    banned_ids: Sequence[int] = ()

    @classmethod
    def from_arguments(
        cls, end: int | None, pad: int | None, banned: Sequence[int] | None
    ) -> "SpecialTokenIds":
        """Returns the ids for the `end`, `pad` and `banned` arguments of a public search function.

        A caller who passes `end` or `pad` has a custom vocabulary, in which this library's PAD and
        BOS ids may be ordinary tokens. `banned` then defaults to that caller's `pad` alone.
        """
        eos_id = END if end is None else end
        if banned is None:
            if end is None and pad is None:
                banned = (PAD, START)
            elif pad is None or pad == eos_id:
                banned = ()
            else:
                banned = (pad,)
        return cls(eos_ids=(eos_id,), pad_id=PAD if pad is None else pad, banned_ids=banned)

    def is_eos(self, tokens: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
        return jnp.stack([tokens == eos_id for eos_id in self.eos_ids]).any(axis=0)

    def mask_banned(
        self, log_probs: Float[Array, "*leading vocabulary"]
    ) -> Float[Array, "*leading vocabulary"]:
        """Sets banned tokens to -inf. It does not renormalize, so scores remain the model's."""
        vocabulary_size = log_probs.shape[-1]
        self._validate_eos_ids(vocabulary_size)
        if not len(self.banned_ids):  # On several devices, an empty constant crashes JAX 0.11.
            return log_probs
        is_banned = (
            jnp.zeros(vocabulary_size, bool)
            .at[jnp.array(self.banned_ids, int)]
            .set(True, mode="drop", wrap_negative_indices=False)
        )
        return jnp.where(jnp.broadcast_to(is_banned, log_probs.shape), -jnp.inf, log_probs)

    def _validate_eos_ids(self, vocabulary_size: int) -> None:
        if jax.export.is_symbolic_dim(vocabulary_size):
            return
        invalid_ids = [eos_id for eos_id in self.eos_ids if not 0 <= eos_id < vocabulary_size]
        if invalid_ids:
            raise UserError(
                f"the EOS id, end={invalid_ids[0]}, is outside the vocabulary of "
                f"{vocabulary_size} ids; pass your vocabulary's EOS id as end="
            )


class Prediction(NamedTuple):
    """The result of one decoder step. In beam search, the arrays also have a beam axis.

    Attributes:
        model_state: The state after the step.
        log_probs: The model's log-probability of each next token, or -inf if it is banned.
        scores: What the search ranks by: `log_probs` after any logits processor.
        attention: The step function's attention, or None.
    """

    model_state: PyTree
    log_probs: Float[Array, "batch *beam vocabulary"]
    scores: Float[Array, "batch *beam vocabulary"]
    attention: PyTree


class SearchState(Protocol):
    """The loop state of a `Search`: a pytree of batch-first arrays, and any `BeamMajorState`."""

    @property
    def step_count(self) -> Int[Array, "batch"]:
        """The steps taken for each example. With continuous batching, these differ."""


class Search[State: SearchState, Result](Protocol):
    """A search as a state machine. `run_search` or `run_continuous_batching` drives it."""

    def init_state(
        self,
        model_state: PyTree,
        start_tokens: Int[Array, "batch"],
        max_lengths: Int[Array, "batch"],
    ) -> State:
        """Returns the state before the first step. An example with a max length of 0 is skipped."""

    def is_active(self, state: State) -> Bool[Array, "batch"]:
        """Returns which examples need another step. Further steps leave the others' results."""

    def step(self, state: State) -> State:
        """Returns the state after generating one more token."""

    def finalize(self, state: State) -> Result:
        """Returns the outputs: `Hypotheses`, or a pytree of batch-first arrays that holds them."""


def run_search[State: SearchState, Result](search: Search[State, Result], state: State) -> Result:
    """Steps `search` from `state` until no example is active, and returns its outputs."""
    state = while_loop(lambda state: search.is_active(state).any(), search.step, state)
    return search.finalize(state)


def resolve_max_lengths(
    limits: Int[Array, "batch"] | None, batch_size: int, max_len: int
) -> Int[Array, "batch"]:
    """Returns the maximum output length of each example: its limit if any, at most `max_len`."""
    if limits is None:
        return jnp.full((batch_size,), max_len)
    return jnp.minimum(limits, max_len)


class TokenHistory(NamedTuple):
    """A node of a model state that holds the generated tokens, left-padded with `NO_TOKEN`."""

    tokens: Int[Array, "batch time"]


def resize_token_histories(model_state: PyTree, max_len: int) -> PyTree:
    """Pads each `TokenHistory` to `max_len`, which is unknown when the state is created."""

    def resize_history(node: PyTree) -> PyTree:
        if not isinstance(node, TokenHistory):
            return node
        padding = max_len - node.tokens.shape[1]
        if padding <= 0:
            return node
        return TokenHistory(jnp.pad(node.tokens, ((0, 0), (padding, 0)), constant_values=NO_TOKEN))

    return jax.tree.map(
        resize_history, model_state, is_leaf=lambda node: isinstance(node, TokenHistory)
    )


def allocate_buffer(step_shapes: PyTree, max_len: int) -> PyTree:
    """Returns zeros shaped like one step's arrays, with a time axis after the batch axis."""
    return jax.tree.map(
        lambda step: jnp.zeros((step.shape[0], max_len, *step.shape[1:]), step.dtype), step_shapes
    )


def write_buffer(buffer: PyTree, time_index: Int[Array, "batch"], values: PyTree) -> PyTree:
    """Writes each example's `values` at its `time_index`. An index past the end is dropped."""
    rows = jnp.arange(time_index.shape[0])
    return jax.tree.map(
        lambda array, update: array.at[rows, time_index].set(update, mode="drop"), buffer, values
    )


def apply_mask(mask: Bool[Array, "..."], tree: PyTree) -> PyTree:
    """Zeros each array of `tree` where `mask`, which matches its leading axes, is false."""

    def mask_array(array: Array) -> Array:
        trailing_axes = tuple(range(mask.ndim, array.ndim))
        return jnp.where(jnp.expand_dims(mask, trailing_axes), array, 0)

    return jax.tree.map(mask_array, tree)
