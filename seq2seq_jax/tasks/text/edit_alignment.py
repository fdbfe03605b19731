"""The most probable edit sequence by which an edit decoder turns a source into a target."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from seq2seq_jax.array_types import PyTree, Variables
from seq2seq_jax.data.batching import make_scoring_batches
from seq2seq_jax.data.sequences import Padded
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples, TokenizedTexts, TokenizerPair
from seq2seq_jax.decoding.alignment import COPY, DELETE, INSERT, REPLACE, find_best_edits
from seq2seq_jax.ops import xla_options
from seq2seq_jax.runs.inference import Inference

_EDIT_FORMATS = {
    INSERT: "+{output}",
    REPLACE: "{source}>{output}",
    COPY: "{source}",
    DELETE: "-{source}",
}


class Edit(NamedTuple):
    """One edit operation.

    Attributes:
        kind: "insert", "replace", "copy" or "delete".
        source: The source token that it consumes, or "" for an insertion.
        output: The token that it generates, or "" for a deletion.
    """

    kind: str
    source: str
    output: str

    def __str__(self) -> str:
        """Returns `a` for a copy, `a>e` for a replacement, `+n` to insert and `-t` to delete."""
        text = _EDIT_FORMATS[self.kind].format(source=self.source, output=self.output)
        return text.replace(" ", "\N{OPEN BOX}")


class _EditLattice(NamedTuple):
    """The arguments of `find_best_edits`, for a batch."""

    edit_log_probs: Float[Array, "batch time source 4"]
    symbol_log_probs: Float[Array, "batch time source"]
    can_copy: Bool[Array, "batch time source"]


class EditAligner:
    """Aligns sources with targets, for a model whose head is an `EditHead`."""

    def __init__(self, tokenizers: TokenizerPair, inference: Inference) -> None:
        self._tokenizers = tokenizers
        self._inference = inference
        self._compiled_lattice = xla_options.jit_inference(self._compute_lattice)

    def align(self, variables: Variables, examples: TokenizedExamples) -> list[list[Edit]]:
        """Returns the edits of each example, in reading order."""
        assert isinstance(examples.source, TokenizedTexts)
        source_tokens = list(examples.source.iterate_tokens())
        target_tokens = list(examples.target.iterate_tokens())
        sources = self._tokenizers.encode_sources(examples)
        targets = self._tokenizers.encode_targets(examples)
        alignments: list[list[Edit]] = [[] for _ in source_tokens]
        for batch in make_scoring_batches(sources, targets, self._inference.limits):
            assert batch.example_indices is not None
            lattice = self._compiled_lattice(variables, batch.source, batch.target.values)
            lattice = jax.device_get(lattice)
            for row in np.flatnonzero(batch.source.mask.any(axis=1)).tolist():
                index = batch.example_indices[row]
                edits = _decode_edits(lattice, row, source_tokens[index], target_tokens[index])
                alignments[index] = self._tokenizers.target.reverse_if_backwards(edits)
        return alignments

    def _compute_lattice(
        self, variables: Variables, source: Padded, targets: Int[Array, "batch time"]
    ) -> _EditLattice:
        """Runs the decoder with teacher forcing, and collects the head's state at each step."""
        inference = self._inference
        batch_size, target_length = targets.shape
        constants, initial_state = inference.apply("start", variables, *source, target_length)
        _, edit_source = constants

        def step(carry: PyTree, tokens: Int[Array, "batch"]) -> tuple[PyTree, _EditLattice]:
            state, previous_tokens = carry
            state, _, _ = inference.apply("step", variables, constants, state, previous_tokens)
            _, posterior = state
            is_target = jax.nn.one_hot(tokens, posterior.symbols.shape[-1])[:, None]
            lattice = _EditLattice(
                edit_log_probs=posterior.edit_log_probs,
                symbol_log_probs=jnp.log((posterior.symbols * is_target).sum(axis=-1)),
                can_copy=edit_source.copy_ids == tokens[:, None],
            )
            return (state, tokens), lattice

        start_tokens = inference.model.head.first(batch_size)
        _, time_major_lattice = jax.lax.scan(step, (initial_state, start_tokens), targets.T)
        return _EditLattice(*(array.swapaxes(0, 1) for array in time_major_lattice))


def _decode_edits(
    lattice: PyTree, row: int, source_tokens: Sequence[str], target_tokens: Sequence[str]
) -> list[Edit]:
    """Returns the best edits for one `row` of an `_EditLattice` on the host."""
    # Each side has an EOS after its tokens.
    cells = np.s_[row, : len(target_tokens) + 1, : len(source_tokens) + 1]
    _, path = find_best_edits(
        lattice.edit_log_probs[cells], lattice.symbol_log_probs[cells], lattice.can_copy[cells]
    )
    return [
        Edit(
            kind=edit.kind,
            source="" if edit.kind == INSERT else source_tokens[edit.source_index],
            output="" if edit.kind == DELETE else target_tokens[edit.output_index],
        )
        for edit in path[:-1]  # The last edit inserts EOS.
    ]
