"""Reads a list of `Corpus` as one split, in which each example's group is its corpus's name."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

from seq2seq_jax.data import groups
from seq2seq_jax.data.corpora import Corpus, list_corpus_names
from seq2seq_jax.data.disk_sequence import spill_to_disk
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.readers.options import ReadOptions, parse_columns
from seq2seq_jax.errors import UserError
from seq2seq_jax.tasks.text.formats import PairFormat, read_examples


def read_corpora(
    data_format: PairFormat, corpora: Sequence[Corpus], options: ReadOptions
) -> Sequence[Example]:
    """Returns the examples of all `corpora`. A group column takes precedence over their names."""
    if options.language:
        raise UserError("--language and the names of the corpora both give the group; remove one")
    names = list_corpus_names(corpora)
    return spill_to_disk(
        itertools.chain.from_iterable(
            _read_corpus(data_format, corpus, name, options)
            for corpus, name in zip(corpora, names, strict=True)
        )
    )


def _read_corpus(
    data_format: PairFormat, corpus: Corpus, name: str, options: ReadOptions
) -> Iterator[Example]:
    ReadOptions(parse_columns(corpus.columns)).validate_for_lists(corpus.data)
    columns = groups.fill_columns({**options.columns, **parse_columns(corpus.columns)}, name)
    options = dataclasses.replace(options, columns=columns)
    if "group" in columns:
        examples = _stream_examples(data_format, corpus, options)
    elif data_format.is_joint and not corpus.name:
        raise UserError(
            f"a joint run requires a name for the corpus {name}, as its language tag: give it as "
            "NAME=FILE"
        )
    else:
        file_format = dataclasses.replace(data_format, is_joint=False)
        examples = groups.assign_group(_stream_examples(file_format, corpus, options), name)
        if data_format.is_joint:
            examples = map(groups.add_group_feature, examples)

    is_empty = True
    for example in examples:
        is_empty = is_empty and not (example.text or example.target)
        yield example
    if is_empty:
        raise UserError(f"the corpus {name} is empty")


def _stream_examples(
    data_format: PairFormat, corpus: Corpus, options: ReadOptions
) -> Iterable[Example]:
    if isinstance(corpus.data, str | os.PathLike):  # `read_examples` would copy it to the disk.
        return data_format.stream_pairs(corpus.data, options)
    return read_examples(data_format, corpus.data, options)
