"""The edit transducer: it moves along the source from left to right, editing it into the output.

The alignment is marginalized (Yu et al. 2016), so training needs no aligner, and each step gives an
exact distribution over the next symbol. Every search therefore works on it unchanged.
"""

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from seq2seq_jax.input_limits import MAX_EDIT_SOURCE_TOKENS
from seq2seq_jax.marks import END, NUM_SPECIAL_TOKENS, PAD, START, UNKNOWN
from seq2seq_jax.models.base import Memory, Reading, promote_to_float32
from seq2seq_jax.models.frontends import apply_token_dropout
from seq2seq_jax.models.heads import Embedded, Head, LogProbs, Tokens, compute_output_mask
from seq2seq_jax.models.layers import Dropout

PerPosition = Float[Array, "batch source"]
EditLogProbs = Float[Array, "batch source 4"]
SymbolProbs = Float[Array, "batch source vocabulary"]

NUM_EDITS = 4
INSERT, REPLACE, COPY, DELETE = range(NUM_EDITS)
NUM_EMITTING_EDITS = 3  # All but DELETE.

PROB_FLOOR = 1e-12  # Added to each position's probability. A much smaller one gives NaN gradients.
MASKED_LOGIT = -40.0
COPY_LOGIT_BIAS = 2.0  # Makes the untrained model prefer to copy.
BLOCK_SIZE = 32  # The number of source positions whose runs of deletions one matmul sums.


class EditSource(NamedTuple):
    """The source, as the edits read it. Its last unpadded position is EOS.

    Attributes:
        keys: The projection of each position's memory vector and symbol.
        copy_ids: The output id that copying each position gives.
        is_symbol: False at EOS and at padding.
        must_copy: True at the symbols that may be neither replaced nor deleted.
        mask: False at padding.
    """

    keys: Float[Array, "batch source features"]
    copy_ids: Int[Array, "batch source"]
    is_symbol: Bool[Array, "batch source"]
    must_copy: Bool[Array, "batch source"]
    mask: Bool[Array, "batch source"]


class AlignmentPosterior(NamedTuple):
    """The distribution over the transducer's position, and over its next edit.

    Attributes:
        position_probs: The probability of each source position, given the output so far.
        emission_probs: The probability of deleting up to each position, and then inserting,
            replacing or copying there.
        edit_log_probs: The log-probability of each edit at each position.
        symbols: The distribution of the symbol that an insertion or a replacement would emit.
    """

    position_probs: PerPosition
    emission_probs: Float[Array, "batch source 3"]
    edit_log_probs: EditLogProbs
    symbols: SymbolProbs


class EditHead(Head):
    """A neural transducer that inserts a symbol, or replaces, copies or deletes the current one.

    It suits monotonic tasks, such as inflection and grapheme-to-phoneme conversion, and learns them
    from few examples (Makarov and Clematide 2018). It can copy out-of-vocabulary symbols. Its
    source and its output ids are those of `CopyHead`, and its decoder needs no attention.

    Attributes:
        embedding: The embedding of the target's tokens. Its size is the vocabulary size.
        features: The size of the layer that combines a source position with the decoder's features.
        dropout: The dropout rate of the embeddings and of the decoder's features.
        masking: The probability that training replaces an embedded token by the unknown token.
        keeps_unknown: Whether inference always copies a symbol that is in neither vocabulary.
    """

    embedding: nn.Embed
    features: int
    dropout: float = 0.0
    masking: float = 0.0
    keeps_unknown: bool = False
    stateful: ClassVar[bool] = True
    reads_memory: ClassVar[bool] = True
    max_source_length: ClassVar[int] = MAX_EDIT_SOURCE_TOKENS

    def setup(self) -> None:
        self.key = self.make_dense(self.features)
        self.query = self.make_dense(self.features, use_bias=False)
        self.output = self.make_dense(NUM_EDITS + self.outputs)
        self.drop = Dropout(self.dropout)
        self.was_copied = self.param(
            "was_copied",
            nn.initializers.normal(1.0),
            (1, self.embedding.features),
            self.param_dtype,
        )

    @property
    def outputs(self) -> int:
        """The vocabulary size."""
        return self.embedding.num_embeddings

    @property
    def attends(self) -> bool:
        return True

    def start(
        self, memory: Memory, source: Int[Array, "batch source 2"], train: bool = False
    ) -> tuple[EditSource, AlignmentPosterior]:
        batch_size, length = memory.mask.shape
        source_ids = source[..., 0]
        copy_ids = source[..., 1]
        keys = self.key(jnp.concatenate([memory.vectors, self.embed(copy_ids, train)], axis=-1))
        is_symbol = memory.mask & (copy_ids >= NUM_SPECIAL_TOKENS)
        must_copy = jnp.zeros_like(is_symbol)
        if self.keeps_unknown and not train:
            must_copy = is_symbol & (source_ids == UNKNOWN) & (copy_ids >= self.outputs)

        # The initial state is that after inserting BOS at position 0.
        dtype = jnp.promote_types(keys.dtype, jnp.float32)
        position_probs = jax.nn.one_hot(jnp.zeros(batch_size, int), length, dtype=dtype)
        insert_probs = jax.nn.one_hot(INSERT, NUM_EMITTING_EDITS, dtype=dtype)
        posterior = AlignmentPosterior(
            position_probs=position_probs,
            emission_probs=position_probs[..., None] * insert_probs[None, None],
            edit_log_probs=jnp.zeros((batch_size, length, NUM_EDITS), dtype),
            symbols=jax.nn.one_hot(
                jnp.full((batch_size, length), START), self.outputs, dtype=dtype
            ),
        )
        return EditSource(keys, copy_ids, is_symbol, must_copy, memory.mask), posterior

    def embed(self, previous: Tokens, train: bool = False) -> Embedded:
        ids = jnp.where(previous < self.outputs, previous, UNKNOWN)
        if train and self.masking:
            ids = apply_token_dropout(self.make_rng("dropout"), ids, self.masking)
        return self.drop(self.embedding(ids), deterministic=not train)

    def feed(
        self,
        constants: EditSource,
        state: AlignmentPosterior,
        previous: Tokens,
        train: bool = False,
    ) -> tuple[AlignmentPosterior, Embedded]:
        """Conditions the position on the emitted symbol `previous`, by Bayes' rule."""
        one_hot_previous = jax.nn.one_hot(previous, self.outputs, dtype=state.symbols.dtype)
        symbol_probs = (state.symbols * one_hot_previous[:, None]).sum(axis=-1)
        insert_probs = state.emission_probs[..., INSERT] * symbol_probs
        replace_probs = state.emission_probs[..., REPLACE] * symbol_probs
        copies_previous = constants.copy_ids == previous[:, None]
        copy_probs = jnp.where(copies_previous, state.emission_probs[..., COPY], 0)
        # Replacing and copying advance the position. Inserting does not.
        advance_probs = jnp.pad((replace_probs + copy_probs)[:, :-1], ((0, 0), (1, 0)))
        position_probs = insert_probs + advance_probs + jnp.where(constants.mask, PROB_FLOOR, 0)
        total_prob = jnp.maximum(position_probs.sum(axis=1, keepdims=True), PROB_FLOOR)

        # A symbol that was probably copied is embedded as "copied", so that rules transfer to any
        # stem.
        p_copied = jax.lax.stop_gradient(copy_probs.sum(axis=1, keepdims=True) / total_prob)
        x = self.embed(previous, train)
        x = (p_copied * self.was_copied + (1 - p_copied) * x).astype(x.dtype)
        return state._replace(position_probs=position_probs / total_prob), x

    def step(
        self,
        constants: EditSource,
        state: AlignmentPosterior,
        reading: Reading,
        train: bool = False,
    ) -> tuple[AlignmentPosterior, LogProbs]:
        edit_log_probs, symbol_probs = self.predict_edits(constants, reading.features, train)
        reach_probs = _apply_deletions(state.position_probs, edit_log_probs[..., DELETE])
        emission_probs = reach_probs[..., None] * jnp.exp(edit_log_probs[..., :NUM_EMITTING_EDITS])
        emission_probs = jnp.where(constants.mask[..., None], emission_probs, 0)

        generate_probs = emission_probs[..., INSERT] + emission_probs[..., REPLACE]
        output_probs = jnp.einsum("bs,bsv->bv", generate_probs, symbol_probs)
        output_probs = jnp.pad(output_probs, ((0, 0), (0, emission_probs.shape[1])))
        output_probs += jax.vmap(_sum_by_id)(
            output_probs, constants.copy_ids, emission_probs[..., COPY]
        )
        is_valid = jax.vmap(lambda ids: compute_output_mask(ids, self.outputs))(constants.copy_ids)
        log_probs = jnp.where(is_valid, jnp.log(output_probs + PROB_FLOOR), -jnp.inf)
        state = state._replace(
            emission_probs=emission_probs, edit_log_probs=edit_log_probs, symbols=symbol_probs
        )
        return state, log_probs

    def predict_edits(
        self, source: EditSource, features: Float[Array, "batch features"], train: bool = False
    ) -> tuple[EditLogProbs, SymbolProbs]:
        """Predicts the next edit at every source position.

        Args:
            source: The constants from `start`.
            features: The decoder's features for this step.
            train: Whether to apply dropout.

        Returns:
            The log-probabilities of inserting, replacing, copying and deleting, and the
            probabilities of the symbol that an insertion or a replacement would emit.
        """
        query = self.query(self.drop(features, deterministic=not train))
        logits = promote_to_float32(self.output(jnp.tanh(source.keys + query[:, None])))
        edit_logits, symbol_logits = jnp.split(logits, [NUM_EDITS], axis=-1)
        is_symbol = source.is_symbol[..., None]

        # After the last symbol, the only edit is an insertion.
        edits = jnp.arange(NUM_EDITS)[None, None]
        edit_logits += jnp.where(edits == COPY, COPY_LOGIT_BIAS, 0)
        edit_logits = jnp.where(is_symbol | (edits == INSERT), edit_logits, MASKED_LOGIT)
        if self.keeps_unknown and not train:
            # Copying receives the probability of replacing and of deleting.
            advance_logit = nn.logsumexp(edit_logits[..., REPLACE:], axis=-1, keepdims=True)
            copy_only_logits = jnp.where(edits == COPY, advance_logit, MASKED_LOGIT)
            is_overridden = source.must_copy[..., None] & (edits != INSERT)
            edit_logits = jnp.where(is_overridden, copy_only_logits, edit_logits)

        # EOS can be emitted only after the last symbol.
        ids = jnp.arange(self.outputs)[None, None]
        is_allowed = jnp.where(ids == END, ~is_symbol, (ids != PAD) & (ids != START))
        symbol_logits = jnp.where(is_allowed, symbol_logits, MASKED_LOGIT)
        return nn.log_softmax(edit_logits), nn.softmax(symbol_logits)

    @nn.nowrap
    def attention(self, state: AlignmentPosterior, reading: Reading) -> PerPosition:
        """Returns the probability that the next symbol is emitted at each source position."""
        return state.emission_probs.sum(axis=-1)

    @nn.nowrap
    def loss(
        self, prediction: LogProbs, target: Tokens, smoothing: float = 0.0
    ) -> Float[Array, "*leading"]:
        """Returns the cross-entropy. `smoothing` is ignored: it would teach random insertions."""
        return super().loss(prediction, target)


def _sum_by_id(
    template: Float[Array, "outputs"], ids: Int[Array, "source"], values: Float[Array, "source"]
) -> Float[Array, "outputs"]:
    """Returns, for each output id, the sum of the `values` at the positions that have that id."""
    return jnp.zeros_like(template).at[ids].add(values)


def _apply_deletions(position: PerPosition, log_delete: PerPosition) -> PerPosition:
    """Returns the probability of reaching each position by any run of deletions.

    It solves `reached[k] = position[k] + reached[k - 1] * exp(log_delete[k - 1])`, first within
    blocks of `BLOCK_SIZE` positions and then between them, so it never builds a matrix of all
    pairs of positions. Unlike an associative scan, it accepts the symbolic length of an export.
    """
    batch_size, length = position.shape
    if not jax.export.is_symbolic_dim(length) and length <= BLOCK_SIZE:
        return _apply_deletions_densely(position, log_delete)
    block_count = (length + BLOCK_SIZE - 1) // BLOCK_SIZE
    padding = ((0, 0), (0, block_count * BLOCK_SIZE - length))
    block_shape = (batch_size, block_count, BLOCK_SIZE)
    position = jnp.pad(position, padding).reshape(block_shape)
    log_delete = jnp.pad(log_delete, padding).reshape(block_shape)

    from_same_block = _apply_deletions_densely(position, log_delete)
    block_outflow = from_same_block[..., -1] * jnp.exp(log_delete[..., -1])
    from_previous_block = jnp.pad(block_outflow, ((0, 0), (1, 0)))[:, :-1]
    block_inflow = _apply_deletions_densely(from_previous_block, log_delete.sum(axis=-1))
    log_delete_before = jnp.cumsum(log_delete, axis=2) - log_delete
    reached = from_same_block + block_inflow[..., None] * jnp.exp(log_delete_before)
    return reached.reshape(batch_size, block_count * BLOCK_SIZE)[:, :length]


def _apply_deletions_densely(
    position: Float[Array, "*leading source"], log_delete: Float[Array, "*leading source"]
) -> Float[Array, "*leading source"]:
    """Computes `_apply_deletions` as one matmul, whose cost is quadratic in the last axis."""
    log_delete_before = jnp.cumsum(log_delete, axis=log_delete.ndim - 1) - log_delete
    indices = jnp.arange(position.shape[-1])
    is_forward = jnp.expand_dims(indices[:, None] <= indices[None], range(position.ndim - 1))
    log_transitions = log_delete_before[..., None, :] - log_delete_before[..., :, None]
    transitions = jnp.exp(jnp.where(is_forward, log_transitions, -jnp.inf))
    return jnp.einsum("...i,...ik->...k", position, transitions)
