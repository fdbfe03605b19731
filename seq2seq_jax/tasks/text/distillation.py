"""Sequence-level knowledge distillation (Kim and Rush 2016): training on a teacher's outputs."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from seq2seq_jax.config import DataSettings
from seq2seq_jax.data.disk_sequence import iterate_chunks
from seq2seq_jax.data.examples import Example
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.tasks.text.corpus import TextCorpus
from seq2seq_jax.tasks.text.run import Run

SYNTHETIC_SOURCES_PER_EXAMPLE = 4
MAX_SYNTHETIC_SOURCES = 200_000
# A splice may be a duplicate or too long, so sample more splices than are needed.
ATTEMPTS_PER_SYNTHETIC_SOURCE = 4


class _BigramOccurrence(NamedTuple):
    example: Example
    offset: int


def validate_teacher(teacher_data: DataSettings, student_data: DataSettings) -> None:
    """Raises `UserError` unless the teacher reads the same kind of source as the student."""
    for name in ("form", "features", "joint"):
        teacher_value = getattr(teacher_data, name)
        student_value = getattr(student_data, name)
        if teacher_value != student_value:
            raise UserError(
                f"--teacher requires a run with the same data.{name}, but the teacher has "
                f"{teacher_value} and the student has {student_value}"
            )


def label_sources(teacher: Run, sources: Iterable[str], corpus: TextCorpus) -> list[Example]:
    """Returns new training examples with the teacher's best output as their target.

    Args:
        teacher: The run that predicts the targets.
        sources: The sources to label. Blank, repeated and held-out sources are skipped.
        corpus: The student's data.

    Returns:
        The examples, except those whose output is empty, unterminated, or already in train.
    """
    held_out_keys = corpus.collect_held_out_keys()
    distinct_sources = dict.fromkeys(source for source in sources if source)
    eligible_sources = [
        source
        for source in distinct_sources
        if corpus.get_source_key(Example.from_source(source)) not in held_out_keys
    ]
    skipped_count = len(distinct_sources) - len(eligible_sources)
    if skipped_count:
        log.info(f"skipping {pluralize(skipped_count, 'source')} of dev or test")
    log.info(f"labeling {pluralize(len(eligible_sources), 'source')} with the teacher")

    train_examples = set(corpus.splits["train"])
    new_examples = []
    for chunk in iterate_chunks(eligible_sources):
        # The labels are the model's own outputs, as `evaluate` scores them.
        n_best_lists = teacher.search(chunk, split_sentences=False, keep_markup=False)
        for source, n_best in zip(chunk, n_best_lists, strict=True):
            output = n_best[0]
            example = Example.from_source(source, output.text)
            if output.ended and output.text and example not in train_examples:
                new_examples.append(example)
    return new_examples


def splice_sources(examples: Sequence[Example], rng: random.Random) -> list[str]:
    """Returns synthetic words, each the start of one source joined to the end of another.

    Two sources are joined at a character bigram that they share. The result has the features of the
    source that supplies its end, is not in `examples`, and is no longer than their longest text.
    """
    occurrences_by_bigram = defaultdict(list)
    for example in rng.sample(list(examples), min(len(examples), MAX_SYNTHETIC_SOURCES)):
        for offset in range(len(example.text) - 1):
            bigram = example.text[offset : offset + 2]
            occurrences_by_bigram[bigram].append(_BigramOccurrence(example, offset))
    splice_points = [
        occurrences for occurrences in occurrences_by_bigram.values() if len(occurrences) > 1
    ]
    if not splice_points:
        return []

    max_count = min(SYNTHETIC_SOURCES_PER_EXAMPLE * len(examples), MAX_SYNTHETIC_SOURCES)
    max_length = max(len(example.text) for example in examples)
    used_sources = {example.source for example in examples}
    sampled_points = rng.choices(
        splice_points,
        weights=[len(occurrences) for occurrences in splice_points],
        k=ATTEMPTS_PER_SYNTHETIC_SOURCE * max_count,
    )

    synthetic_sources = []
    for occurrences in sampled_points:
        head, tail = rng.sample(occurrences, 2)
        source = head.example.text[: head.offset] + tail.example.source[tail.offset :]
        text_length = head.offset + len(tail.example.text) - tail.offset
        if source not in used_sources and text_length <= max_length:
            used_sources.add(source)
            synthetic_sources.append(source)
    return synthetic_sources[:max_count]
