"""The part of a checkpoint's generation config that has no `decode` setting."""

import dataclasses

from seq2seq_jax.marks import END, PAD, START


@dataclasses.dataclass(frozen=True)
class GenerationRules:
    """How Transformers' `generate` searches with a checkpoint. All ids are the run's.

    Attributes:
        context_ids: The decoder's inputs before its first output, which n-gram and repetition
            rules also see.
        forced_length: How many of `context_ids` count as generated in the length penalty.
        end_ids: The tokens that end an output.
        forced_end_id: The token that replaces the last one of an output at the length limit.
        suppressed_ids: Special ids that are never generated. The tokenizer bans the others.
        begin_suppressed_ids: Tokens that cannot start an output.
        banned_sequences: `bad_words_ids` of more than one token.
        sequence_biases: `sequence_bias`: each sequence, and what is added to its last token.
        repetition_penalty: Scales the score of each token that the decoder has read.
        renormalizes: `renormalize_logits`.
        stops_when_full: `early_stopping=True`: stops once as many outputs as the beam have ended.
        sampling: With `do_sample`, the temperature, top-k and top-p.
    """

    context_ids: tuple[int, ...] = ()
    forced_length: int = 0
    end_ids: tuple[int, ...] = (END,)
    forced_end_id: int | None = None
    suppressed_ids: tuple[int, ...] = (PAD, START)
    begin_suppressed_ids: tuple[int, ...] = ()
    banned_sequences: tuple[tuple[int, ...], ...] = ()
    sequence_biases: tuple[tuple[tuple[int, ...], float], ...] = ()
    repetition_penalty: float = 1.0
    renormalizes: bool = False
    stops_when_full: bool = False
    sampling: tuple[float, int, float] | None = None

    def reset_for_finetuning(self) -> GenerationRules:
        """Returns only the beam search rules. The others could forbid the new training targets."""
        return GenerationRules(
            context_ids=self.context_ids,
            forced_length=self.forced_length,
            stops_when_full=self.stops_when_full,
        )
