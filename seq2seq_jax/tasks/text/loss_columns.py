"""Validates and encodes `Experiment.columns`, the further columns that a custom loss reads."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from seq2seq_jax.data.column_batches import Column
from seq2seq_jax.data.disk_sequence import spill_to_disk
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples, TokenizerPair
from seq2seq_jax.data.validation import ExampleMask, find_untrainable
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log, pluralize

# `str` or `float`, by the name of the column, in the order of `Example.columns`.
type ColumnTypes = Mapping[str, type]


def validate_columns_present(train: Sequence[Example], column_types: ColumnTypes) -> None:
    """Raises `UserError` unless each example came from a table that has all the columns."""
    for index, name in enumerate(column_types):
        if any(not example.columns or example.columns[index] is None for example in train):
            raise UserError(
                f"Experiment.columns has {name!r}, but the train split has no such column; give a "
                f"table, a DataFrame or dictionaries with it, or pass --columns={name}:NAME"
            )


def tokenize_text_columns(
    examples: Sequence[Example], column_types: ColumnTypes, tokenizers: TokenizerPair
) -> dict[str, TokenizedExamples]:
    """Returns, for each text column, `examples` with that column in place of the target."""
    return {
        name: tokenizers.tokenize(
            spill_to_disk(
                dataclasses.replace(example, target=example.columns[index] or "")
                for example in examples
            )
        )
        for index, (name, column_type) in enumerate(column_types.items())
        if column_type is str
    }


def select_valid_cells(
    is_kept: ExampleMask, name: str, column: TokenizedExamples, max_length: int
) -> ExampleMask:
    """Returns `is_kept` without the examples whose text in the column `name` is empty or long."""
    is_valid = ~np.any([*find_untrainable(column, max_length).values()], axis=0)
    problem = f"whose {name!r} is empty or too long (data.max_length={max_length})"
    if not (is_kept & is_valid).any():
        raise UserError(f"nothing is left to train on, without the pairs {problem}")
    skipped_count = int((is_kept & ~is_valid).sum())
    if skipped_count:
        log.warning(f"not training on {pluralize(skipped_count, 'pair')} {problem}")
    return np.asarray(is_kept & is_valid)


def encode_columns(
    examples: Sequence[Example],
    column_types: ColumnTypes,
    tokenizers: TokenizerPair,
    describe_example: Callable[[Example], str],
) -> dict[str, Column]:
    """Returns each column of `examples`, as target token ids or as float32 numbers.

    Args:
        examples: The training examples.
        column_types: The value of `Experiment.columns`.
        tokenizers: The fitted tokenizers.
        describe_example: Returns the position of an example in the user's data.

    Raises:
        UserError: A cell of a `float` column is not a finite number.
    """

    def parse_number(example: Example, index: int, name: str) -> float:
        cell = example.columns[index] or ""
        try:
            number = float(cell)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise UserError(
                f"{describe_example(example)}: the column {name!r} must be a finite number, not "
                f"{cell!r:.60}"
            )
        return number

    columns: dict[str, Column] = {
        name: tokenizers.encode_targets(tokenized)
        for name, tokenized in tokenize_text_columns(examples, column_types, tokenizers).items()
    }
    for index, (name, column_type) in enumerate(column_types.items()):
        if column_type is float:
            numbers = [parse_number(example, index, name) for example in examples]
            columns[name] = np.array(numbers, np.float32)
    return columns
