"""Converts between texts and the arrays of a run's Flax module."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from seq2seq_jax.data.batching import Batch
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples, TokenizerPair
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import pluralize
from seq2seq_jax.marks import END
from seq2seq_jax.tasks.text.text_decoder import UNKNOWN_TEXT


def pad_examples(tokenizers: TokenizerPair, examples: TokenizedExamples) -> Batch:
    """Returns `examples` as one batch, with each side padded to its longest sequence."""
    indices = np.arange(len(examples.pairs))
    sources = tokenizers.encode_sources(examples)
    targets = tokenizers.encode_targets(examples)
    return Batch(
        source=sources.pad_batch(indices, sources.lengths.max(initial=1)),
        target=targets.pad_batch(indices, targets.lengths.max(initial=1)),
    )


def detokenize_ids(
    tokenizers: TokenizerPair, ids: Int[np.ndarray, "batch time"], queries: Sequence[Example] | None
) -> list[str]:
    """Returns the text of each row of target ids, up to its first EOS.

    Args:
        tokenizers: The run's tokenizers.
        ids: Ids of the target vocabulary or, for a model that copies, of source positions.
        queries: The input of each row, which copied tokens come from.
    """
    if ids.ndim != 2 or ids.dtype.kind not in "iu":
        raise UserError(
            f"ids must be integers shaped (batch, time), not {ids.dtype} of shape {ids.shape}"
        )
    if ids.max(initial=0) >= len(tokenizers.target) and not (tokenizers.use_copy and queries):
        raise UserError(
            f"the id {ids.max()} is not in the vocabulary of {len(tokenizers.target):,} tokens; "
            "decoding a copied token requires inputs="
        )
    if queries is None:
        queries = [Example("", "")] * len(ids)
    if len(queries) != len(ids):
        raise UserError(
            f"got {pluralize(len(ids), 'row')} of ids but {pluralize(len(queries), 'input')}"
        )

    texts = []
    for query, row in zip(queries, ids.tolist(), strict=True):
        length = row.index(END) if END in row else len(row)
        tokens = tokenizers.decode_tokens(query, row[:length], UNKNOWN_TEXT)
        texts.append(tokenizers.detokenize(query, tokens))
    return texts
