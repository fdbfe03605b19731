"""Tagged back-translation (Caswell et al. 2019): synthetic sources for text in the target language.

`training/reverse_run.py` trains the model that translates the text.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from seq2seq_jax.data.disk_sequence import iterate_chunks, spill_to_disk
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.groups import SYNTHETIC_GROUP
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.splits import SplitsByName, hash_rows
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_runtime import RESERVED_PREFIX, normalize_text
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import log, mute_logs, pluralize
from seq2seq_jax.runs.base import RawSplit
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.fingerprint import hash_variables
from seq2seq_jax.runs.metadata import read_training_hashes
from seq2seq_jax.tasks.base import ReverseTranslator
from seq2seq_jax.tasks.text.corpus import TextCorpus
from seq2seq_jax.tasks.text.formats import PairFormat, read_sources
from seq2seq_jax.tasks.text.run import Run

# The feature of each synthetic source. Like any feature, it is one token after those of the text.
SYNTHETIC_TAG = f"{RESERVED_PREFIX}synthetic"
_FILE_KEY_LENGTH = 16
_DIRECTION_SAMPLE_SIZE = 1_000


class _SavedPair(TypedDict):
    source: str
    target: str


def write_reversed_splits(splits: SplitsByName, directory: Path) -> dict[str, Path]:
    """Writes each split with its sources and targets swapped, and returns the files by split."""
    data_format = PairFormat()
    paths = {name: directory / f"reversed_{name}{data_format.suffix}" for name in splits}
    for name, examples in splits.items():
        with paths[name].open("w", encoding="utf-8") as file:
            for chunk in iterate_chunks(_reverse_examples(examples)):
                file.write(data_format.serialize_pairs(chunk))
    return paths


def create_synthetic_pairs(
    monolingual: RawSplit, options: ReadOptions, corpus: TextCorpus, translator: ReverseTranslator
) -> Sequence[Example]:
    """Returns a tagged pair for each line of `monolingual`, which is its target.

    Args:
        monolingual: Text in the target language.
        options: How to read the training data.
        corpus: The real pairs. No synthetic pair has a text of its dev or test split.
        translator: Supplies the reverse run, and the directory of its saved translations.

    Raises:
        UserError: The reverse run has the wrong direction, or no line gives a pair.
    """
    held_out = [example for name in corpus.held_out_names for example in corpus.splits[name]]
    held_out_keys = {_get_text_key(text) for example in held_out for text in example}
    # Read all the text first, so that a bad file is reported before the reverse run trains.
    targets = _read_targets(monolingual, options, held_out_keys)

    reverse_run: Run = translator.load_run()
    _validate_training_data(reverse_run, corpus.splits["train"][:_DIRECTION_SAMPLE_SIZE], held_out)
    checkpoints = corpus.provenance.pretrained_checkpoints.union(
        reverse_run.metadata.unknown_pretraining
    )
    corpus.provenance = dataclasses.replace(corpus.provenance, pretrained_checkpoints=checkpoints)
    pairs = spill_to_disk(
        dataclasses.replace(example, features=SYNTHETIC_TAG, group=SYNTHETIC_GROUP)
        for example in _translate_with_cache(reverse_run, targets, translator)
        if not example.has_empty_side and _get_text_key(example.text) not in held_out_keys
    )
    reason = "too long, or with a translation that is empty, unterminated, or in dev or test"
    if not pairs:
        raise UserError(f"every line of --monolingual is {reason}; use a better reverse run")
    message = f"back-translation adds {pluralize(len(pairs), 'synthetic pair')}"
    if len(pairs) < len(targets):
        message += f"; dropping {pluralize(len(targets) - len(pairs), 'line')}: {reason}"
    log.info(message)
    return pairs


def _reverse_examples(examples: Iterable[Example]) -> Iterator[Example]:
    return (Example(example.target, example.text) for example in examples)


def _get_text_key(text: str) -> str:
    """Ignores case and spaces, in which a corpus often differs from a test set that it contains."""
    return "".join(text.casefold().split())


def _read_targets(
    monolingual: RawSplit, options: ReadOptions, held_out_keys: set[str]
) -> Sequence[Example]:
    """Returns an example without a source for each line that is neither blank nor held out."""
    # A table may have the training data's target column. A number would not identify it.
    target_column = str(options.columns.get("target", 0))
    columns = {} if target_column.isdecimal() else {"source": target_column}
    text_options = ReadOptions(columns, encoding=options.encoding)
    held_out_count = 0

    def iterate_targets() -> Iterator[Example]:
        nonlocal held_out_count
        for line in filter(None, read_sources(PairFormat(), monolingual, text_options)):
            if _get_text_key(line) in held_out_keys:
                held_out_count += 1
            else:
                yield Example("", line)

    targets = spill_to_disk(iterate_targets())
    if not targets:
        raise UserError("--monolingual has no line that is neither blank nor in dev or test")
    if held_out_count:
        log.info(f"--monolingual: skipping {pluralize(held_out_count, 'line')} of dev or test")
    return targets


def _validate_training_data(
    reverse_run: Run, train_sample: Sequence[Example], held_out: Sequence[Example]
) -> None:
    """Rejects a run that was trained in the forward direction, and warns if it saw `held_out`."""
    train_hashes = read_training_hashes(reverse_run.directory)

    def count_seen(examples: Iterable[Example]) -> int:
        return int(
            reverse_run.evaluator.overlap.find_seen_pairs(list(examples), train_hashes).sum()
        )

    forward_count = count_seen(train_sample)
    if forward_count > max(count_seen(_reverse_examples(train_sample)), len(train_sample) // 2):
        raise UserError(
            f"{reverse_run.directory} translates sources to targets; --reverse requires a run "
            "that translates targets to sources"
        )
    seen_count = count_seen(_reverse_examples(held_out))
    if seen_count:
        log.warning(
            f"the reverse run was trained on {pluralize(seen_count, 'pair')} of dev or test, which "
            "may inflate the metrics"
        )


def _translate_with_cache(
    reverse_run: Run, targets: Sequence[Example], translator: ReverseTranslator
) -> Iterator[Example]:
    """Yields each of `targets` with its source, which is empty if the translation failed.

    Each chunk is saved under a hash of its text and of the model, so an interrupted command
    continues with the next chunk, and no file is ever stale.
    """
    model_key = hash_variables(reverse_run.variables)
    directory = translator.directory
    directory.download()
    line_count = 0
    for index, chunk in enumerate(iterate_chunks(targets)):
        lines = [example.target for example in chunk]
        name = f"{index:05d}_{hash_rows([model_key, *lines])[:_FILE_KEY_LENGTH]}.jsonl"
        line_count += len(lines)
        if not (directory.path / name).exists():
            translator.validate_can_translate()
            log.info(f"back-translating up to line {line_count:,} of {len(targets):,}")
            _write_pairs(directory, name, _translate_lines(reverse_run, lines), lines)
        for pair in directory.read_jsonl(name, _SavedPair):
            yield Example(pair["source"], pair["target"])


def _translate_lines(reverse_run: Run, lines: Sequence[str]) -> list[str]:
    """Returns the best output for each line, or "" if the line or its output is too long."""
    tokenizer = reverse_run.source
    assert isinstance(tokenizer, Tokenizer)
    max_length = min(
        reverse_run.settings.data.max_length, reverse_run.max_source_length, tokenizer.max_length
    )
    inputs = [line if len(tokenizer.tokenize(line)) <= max_length else "" for line in lines]
    with mute_logs():  # Its warnings number the lines of a chunk, which the user never sees.
        n_best_lists = reverse_run.search(
            inputs, look_up=False, split_sentences=False, keep_markup=False
        )
    return [normalize_text(best.text) if best.ended else "" for best, *_ in n_best_lists]


def _write_pairs(
    directory: RunDirectory, name: str, sources: Sequence[str], targets: Sequence[str]
) -> None:
    pairs = zip(sources, targets, strict=True)
    with directory.lock():
        directory.write_jsonl(name, (_SavedPair(source=text, target=line) for text, line in pairs))
        directory.upload()
