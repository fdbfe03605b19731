"""`Scorer`: the model's log-probability of given targets, by teacher forcing."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Bool, Float

from seq2seq_jax.array_types import Variables
from seq2seq_jax.data.batching import Batch, InferenceLimits, make_scoring_batches
from seq2seq_jax.data.sequences import Paddable, Padded, Sequences
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples, TokenizerPair
from seq2seq_jax.runs.inference import Inference

# The negative log-likelihood and the token count of each row.
Losses = Float[np.ndarray, "rows 2"]
# (sources, targets, limits) -> batches that hold each target token once.
BatchFunction = Callable[[Paddable, Sequences, InferenceLimits], Iterator[Batch]]


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Scores tokenized examples with one model, or with the ensemble of several seeds."""

    tokenizers: TokenizerPair
    inference: Inference

    def compute_log_probs(
        self, variables: Variables, examples: TokenizedExamples
    ) -> Float[np.ndarray, "examples"]:
        """Returns the log-probability of each example's target, including its EOS."""
        nll, _ = self.compute_losses(variables, examples).T
        return np.asarray(-nll)

    def compute_losses(
        self,
        variables: Variables,
        examples: TokenizedExamples,
        make_batches: BatchFunction = make_scoring_batches,
    ) -> Losses:
        """Returns the loss of each row of the batches. By default, a row is one example."""
        sources = self.tokenizers.encode_sources(examples)
        targets = self.tokenizers.encode_targets(examples)
        batches = make_batches(sources, targets, self.inference.limits)
        return self.inference.compute_losses(variables, batches)

    def compute_masked_losses(
        self,
        variables: Variables,
        examples: TokenizedExamples,
        make_batches: BatchFunction,
        is_counted: Bool[np.ndarray, "examples"],
    ) -> Losses:
        """Returns `compute_losses`, with only the tokens of some examples counted.

        This is for running text, where a row is a window that spans several examples. The others
        are still the context of those that count.
        """
        sources = self.tokenizers.encode_sources(examples)
        targets = self.tokenizers.encode_targets(examples)
        token_flags = Sequences(np.repeat(is_counted, targets.lengths), targets.lengths)

        def iterate_masked_batches() -> Iterator[Batch]:
            # Batching the flags like the tokens puts each flag at its token's position.
            batches = make_batches(sources, targets, self.inference.limits)
            flag_batches = make_batches(sources, token_flags, self.inference.limits)
            for batch, flag_batch in zip(batches, flag_batches, strict=True):
                mask = np.logical_and(flag_batch.target.values, flag_batch.target.mask)
                yield batch._replace(target=Padded(batch.target.values, mask))

        return self.inference.compute_losses(variables, iterate_masked_batches())
