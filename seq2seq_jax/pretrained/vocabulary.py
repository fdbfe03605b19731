"""Renumbers a checkpoint's tokens: our special ids come first, and then the rest in their order."""

import dataclasses
from typing import NamedTuple

from seq2seq_jax.data.tokenizer import PretrainedOptions, Tokenizer
from seq2seq_jax.errors import UserError
from seq2seq_jax.input_limits import MAX_TOKENS
from seq2seq_jax.marks import END, NUM_SPECIAL_TOKENS, PAD, START, UNKNOWN
from seq2seq_jax.pretrained.checkpoint import Checkpoint
from seq2seq_jax.pretrained.generation import GenerationSpec
from seq2seq_jax.pretrained.tokenizer_files import CheckpointTokenizer, Side, read_tokenizer


class Vocabulary(NamedTuple):
    """One side's tokenizer, and how its ids relate to the checkpoint's.

    Attributes:
        tokenizer: The run's tokenizer.
        checkpoint_ids: For each of the run's ids, its row in the checkpoint's embedding.
        duplicate_ids: The special ids that share another id's row, and must never be predicted.
    """

    tokenizer: Tokenizer
    checkpoint_ids: list[int]
    duplicate_ids: list[int]


class _IdMapping(NamedTuple):
    """`checkpoint_ids` and `duplicate_ids` are as in `Vocabulary`. `run_ids` is the inverse."""

    checkpoint_ids: list[int]
    duplicate_ids: list[int]
    run_ids: dict[int, int]


def build_vocabulary(
    checkpoint: Checkpoint,
    generation: GenerationSpec,
    side: Side,
    embedding_count: int,
    position_count: int | None,
) -> Vocabulary:
    """Returns the vocabulary of the checkpoint's sources or targets.

    Args:
        checkpoint: The checkpoint.
        generation: Its generation config.
        side: Which side to build.
        embedding_count: The number of rows in that side's embedding. Added tokens with a higher id
            are unknown.
        position_count: The number of learned positions, or None if there is no limit.
    """
    saved_tokenizer = read_tokenizer(checkpoint, side)
    end_id = generation.end_ids[0] if saved_tokenizer.end_id is None else saved_tokenizer.end_id
    _validate_embedding_count(checkpoint, saved_tokenizer, generation, end_id, embedding_count)

    token_by_id = {token_id: token for token, token_id in saved_tokenizer.token_ids.items()}
    tokens = [token_by_id.get(row, f"<unused {row}>") for row in range(embedding_count)]
    start_id = generation.decoder_inputs[-1][0]
    mapping = _map_ids(saved_tokenizer, start_id, end_id, embedding_count)
    vocabulary = tuple(tokens[row] for row in mapping.checkpoint_ids[NUM_SPECIAL_TOKENS:])
    for token in (*saved_tokenizer.options.opening, *saved_tokenizer.options.closing):
        if token not in vocabulary:
            raise UserError(
                f"the post-processor of {checkpoint.name} is not supported: it adds {token!r}, "
                "which has no embedding or is also the padding, unknown or EOS token"
            )

    options = PretrainedOptions(**vars(saved_tokenizer.options))
    if side == "target":
        unnamed_tokens = [
            tokens[row]
            for row in mapping.checkpoint_ids[NUM_SPECIAL_TOKENS:]
            if row not in token_by_id
        ]
        options = _add_target_options(options, generation, mapping, tokens, unnamed_tokens)

    has_end = side == "target" or saved_tokenizer.appends_end
    max_length = MAX_TOKENS
    if position_count is not None:
        max_length = position_count - len(options.prompt) - (1 if has_end else 0)
    tokenizer = Tokenizer(
        "subword",
        end="mark" if has_end else "none",
        vocabulary=vocabulary,
        pieces=saved_tokenizer.model,
        imported=dataclasses.replace(options, limit=max_length),
    )
    return Vocabulary(tokenizer, mapping.checkpoint_ids, mapping.duplicate_ids)


def _validate_embedding_count(
    checkpoint: Checkpoint,
    saved_tokenizer: CheckpointTokenizer,
    generation: GenerationSpec,
    end_id: int,
    embedding_count: int,
) -> None:
    if saved_tokenizer.required_size > embedding_count:
        raise UserError(
            f"{checkpoint.name} has {saved_tokenizer.required_size:,} tokens, but only "
            f"{embedding_count:,} embeddings"
        )
    max_id = max(end_id, *(max(choices) for choices in generation.decoder_inputs))
    if max_id >= embedding_count:
        raise UserError(
            f"{checkpoint.name} starts or ends an output with token id {max_id}, but has only "
            f"{embedding_count:,} embeddings"
        )


def _map_ids(
    saved_tokenizer: CheckpointTokenizer, start_id: int, end_id: int, embedding_count: int
) -> _IdMapping:
    """Assigns a run id to each embedding row. `start_id` and `end_id` are the checkpoint's."""
    special_rows = {START: start_id, END: end_id}
    run_ids = {end_id: END}
    # START is always a duplicate, since checkpoints start with a token that has another use.
    duplicate_ids = [START]
    for run_id, row in ((UNKNOWN, saved_tokenizer.unknown_id), (PAD, saved_tokenizer.pad_id)):
        if row is None or row >= embedding_count or row in run_ids:
            special_rows[run_id] = end_id
            duplicate_ids.append(run_id)
        else:
            special_rows[run_id] = row
            run_ids[row] = run_id

    ordinary_rows = [row for row in range(embedding_count) if row not in run_ids]
    for run_id, row in enumerate(ordinary_rows, start=NUM_SPECIAL_TOKENS):
        run_ids[row] = run_id
    checkpoint_ids = [special_rows[run_id] for run_id in range(NUM_SPECIAL_TOKENS)] + ordinary_rows
    return _IdMapping(checkpoint_ids, duplicate_ids, run_ids)


def _add_target_options(
    options: PretrainedOptions,
    generation: GenerationSpec,
    mapping: _IdMapping,
    tokens: list[str],
    unnamed_tokens: list[str],
) -> PretrainedOptions:
    """Returns `options` with the decoder's prompt, banned tokens and generation rules.

    Args:
        options: The tokenizer's options for a source.
        generation: The generation config.
        mapping: The run's ids.
        tokens: The token of each embedding row.
        unnamed_tokens: The placeholder tokens of the rows that the tokenizer does not have.
    """
    banned_ids = {
        mapping.run_ids[row] for row in generation.list_banned_ids() if row in mapping.run_ids
    }
    banned_special_ids = [run_id for run_id in banned_ids if run_id < NUM_SPECIAL_TOKENS]
    banned_tokens = {
        tokens[mapping.checkpoint_ids[run_id]]
        for run_id in banned_ids
        if run_id >= NUM_SPECIAL_TOKENS
    }
    vocabulary = [tokens[row] for row in mapping.checkpoint_ids[NUM_SPECIAL_TOKENS:]]
    if generation.is_whisper:
        # Language, task and timestamp tokens are not part of a transcript's text.
        banned_tokens.update(
            token for token in vocabulary if token.startswith("<|") and token.endswith("|>")
        )
        banned_tokens.update(unnamed_tokens)

    *prompt, start_choices = (
        tuple(tokens[row] for row in choices) for choices in generation.decoder_inputs
    )
    opening = options.opening
    if opening[:1] == start_choices:  # The decoder is fed this token, and does not generate it.
        opening = opening[1:]
    return dataclasses.replace(
        options,
        opening=opening,
        closing=(),
        silent=(*options.silent, *unnamed_tokens),
        prompt=tuple(prompt),
        banned=tuple(token for token in vocabulary if token in banned_tokens),
        generation=generation.build_rules(
            mapping.run_ids, suppressed_special_ids=[*mapping.duplicate_ids, *banned_special_ids]
        ),
    )
