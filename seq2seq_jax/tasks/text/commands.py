"""The subcommands `predict`, `sample` and `score`, for a run whose outputs are text.

Each takes its flags as keyword arguments, and yields what to print as soon as it is ready.
"""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from seq2seq_jax.data import disk_sequence
from seq2seq_jax.data.disk_sequence import iterate_chunks
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.readers import conll, pipes
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.readers.rows import Row
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import mute_logs
from seq2seq_jax.tasks.base import CommandInput
from seq2seq_jax.tasks.text import table_output
from seq2seq_jax.tasks.text.dev_calibration import Lexicon
from seq2seq_jax.tasks.text.glossary import select_layout
from seq2seq_jax.tasks.text.run import Run, plot_attention, selects_sampling, validate_can_plot
from seq2seq_jax.tasks.text.text_decoder import Output

# `Run.search`, with the options of the command line bound.
SearchFunction = Callable[..., list[list[Output]]]

_ATTENTION_DECIMALS = 4


def predict(
    run: Run,
    command_input: CommandInput,
    seed: int | None = None,
    prefix: str = "",
    format: str = "",
    plot: str = "",
    lexicon: str | None = None,
    each_word: bool = False,
    glossary: str | None = None,
    **options: Any,
) -> Iterator[str]:
    """Yields the output lines for each chunk of the input.

    Args:
        run: The model.
        command_input: The input file, pipe or terminal.
        seed: The seed for sampling.
        prefix: Text that every output is forced to start with.
        format: "jsonl", "edits", "table", or "" for plain text.
        plot: A path to write an attention plot to: of the first input or, at a terminal, of each.
        lexicon: The path of a lexicon that takes precedence over the model.
        each_word: Whether to predict each word of an input separately.
        glossary: The path of a table of terms, and translations that outputs must contain.
        **options: The other keyword arguments of `Run.search`.
    """
    has_n_best = "n_best" in options
    if has_n_best and format not in ("", "jsonl"):
        raise UserError(f"--n_best prints JSON, and cannot be combined with --format={format}")
    run.modality.format.validate_layout(ReadOptions(**command_input.layout))
    if glossary is not None:
        options["glossary"] = run.read_glossary(glossary, **select_layout(command_input.layout))
    search: Callable[..., list[list[Output]]] = functools.partial(
        run.search,
        prefix=prefix,
        seed=seed,
        lexicon=_read_lexicon(run, command_input, lexicon, format),
        each_word=each_word,
        **options,
    )
    # Calls without inputs validate the options before the command waits for its input.
    search([])
    if plot:
        if each_word or format == "table":
            raise UserError("--plot cannot be combined with --each_word or --format=table")
        validate_can_plot(run)
    if format == "edits":
        run.align([], [])
    if format == "table":
        yield from _predict_table(run, command_input, search)
        return

    use_json = has_n_best or format == "jsonl"
    use_times = use_json and run.word_timing_run is not None
    first_number = 1
    has_plotted = False
    for lines in _read_input_chunks(run, command_input):
        if plot and run.metadata.reader:
            _validate_plot_is_not_input(plot, lines)
        n_best_lists = search(lines, first=first_number, attention=use_json, times=use_times)
        first_number += len(lines)
        output_lines = [outputs[0].text for outputs in n_best_lists]
        if use_json:
            output_lines = [
                _format_json(run, line, outputs, include_n_best=has_n_best)
                for line, outputs in zip(lines, n_best_lists, strict=True)
            ]
        elif format == "edits":
            output_lines = _format_edits(run, lines, output_lines)
        yield "\n".join(output_lines)

        first_source = next((line for line in lines if line.strip()), None)
        if plot and first_source and (command_input.terminal_lines or not has_plotted):
            plot_attention(run, first_source, plot, prefix=prefix, seed=seed, **options)
            has_plotted = True
    if plot and not has_plotted:
        raise UserError(f"--plot={plot} was not written, since no input line has text")


def sample(
    run: Run,
    command_input: CommandInput,
    n: int = 1,
    seed: int | None = None,
    format: str = "",
    **options: Any,
) -> Iterator[str]:
    """Yields the sampled lines for each chunk of the input. A language model needs no input.

    Args:
        run: The model.
        command_input: The input file, pipe or terminal.
        n: The number of samples for each input.
        seed: The seed of the first chunk.
        format: "jsonl", or "" for plain text.
        **options: The other keyword arguments of `Run.sample`.
    """
    use_json = format == "jsonl"
    options["attention"] = use_json
    read_options = ReadOptions(**command_input.layout)
    run.modality.format.validate_layout(read_options)
    run.draw([], n, seed=seed, **options)  # Validates the options before waiting for input.

    chunks: Iterable[list[str]]
    if run.model.encoder is None and command_input.file is None:
        read_options.validate_no_file_flags("samples that have no --input")
        chunks = [[""]]
    else:
        if command_input.terminal_lines:
            read_options.validate_no_file_flags("typed lines", allow_media_dir=True)
        # Each chunk has its own seed, so its size must not depend on when a pipe's writer pauses.
        chunks = _read_input_chunks(run, command_input, use_fixed_chunks=True)

    first_number = 1
    for chunk_index, lines in enumerate(chunks):
        chunk_seed = (seed or 0) + chunk_index if selects_sampling(options) else seed
        sample_lists = run.draw(lines, n, seed=chunk_seed, first=first_number, **options)
        first_number += len(lines)
        output_lines = []
        for line, outputs in zip(lines, sample_lists, strict=True):
            for output in outputs:
                output_lines.append(_format_json(run, line, [output]) if use_json else output.text)
        yield "\n".join(output_lines)


def score(run: Run, command_input: CommandInput) -> Iterator[float]:
    """Yields the log-probability of the target of each input row."""

    def read_examples() -> Iterable[Example]:
        path = command_input.get_path()
        read_options = ReadOptions(**command_input.layout)
        return run.modality.format.stream_pairs(path, read_options, keep_blank_rows=True)

    first_number = 1
    for examples in _read_chunks(run, command_input, read_examples):
        yield from run.score_examples(examples, first_number)
        first_number += len(examples)


def _read_lexicon(
    run: Run, command_input: CommandInput, path: str | None, format: str
) -> Lexicon | None:
    """Reads `--lexicon`. The table flags describe it only if the input is typed at a terminal."""
    layout = command_input.layout
    if not command_input.terminal_lines or format == "table":
        return run.input_reader.read_lexicon_for_table(path, layout)
    if path:
        return run.input_reader.read_lexicon(path, layout)
    ReadOptions(**layout).validate_no_file_flags("typed lines", allow_media_dir=True)
    return None


def _read_input_chunks(
    run: Run, command_input: CommandInput, use_fixed_chunks: bool = False
) -> Iterable[list[str]]:
    """Returns the input lines in chunks. Each line from a terminal is its own chunk."""
    if command_input.terminal_lines:
        options = ReadOptions(**command_input.layout)
        layout = {"media_dir": options.media_dir, "language": options.language}
        read_inputs = run.input_reader.read_inputs
        return (read_inputs([line], layout) for line in command_input.terminal_lines)
    read_lines = functools.partial(
        run.input_reader.stream_inputs,
        command_input.file or "-",
        ReadOptions(**command_input.layout),
    )
    if use_fixed_chunks:
        return iterate_chunks(read_lines())
    return _read_chunks(run, command_input, read_lines)


def _read_chunks[Item](
    run: Run, command_input: CommandInput, read_items: Callable[[], Iterable[Item]]
) -> Iterator[list[Item]]:
    """Returns the items in chunks of a fixed size or, from a pipe, of as many as have arrived."""
    if command_input.file not in (None, "-") or not pipes.is_stdin_pipe():
        return iterate_chunks(read_items())
    # Verification parses earlier lines again, but a server may have deleted their media files.
    verify = run.metadata.reader is None
    needs_more_text = conll.awaits_first_sentence if run.modality.format.kind == "tags" else None
    return pipes.read_pipe_batches(read_items, disk_sequence.CHUNK_SIZE, needs_more_text, verify)


def _predict_table(run: Run, command_input: CommandInput, search: SearchFunction) -> Iterator[str]:
    """Returns chunks of the input's rows, with a column of outputs."""
    run.input_reader.validate_text_sources("--format=table")
    path = Path(command_input.get_path()).expanduser()
    read_options = ReadOptions(**command_input.layout, copies_all_columns=True)

    def predict_rows() -> Iterator[tuple[Row, str]]:
        first_number = 1
        for chunk in iterate_chunks(run.input_reader.stream_input_rows(path, read_options)):
            n_best_lists = search([source for _, source in chunk], first=first_number)
            for (row, _), outputs in zip(chunk, n_best_lists, strict=True):
                yield row, outputs[0].text
            first_number += len(chunk)

    table_lines = table_output.format_table(path, read_options, predict_rows())
    return ("\n".join(chunk) for chunk in iterate_chunks(table_lines))


def _validate_plot_is_not_input(plot: str, input_paths: Sequence[str]) -> None:
    """Rejects an input's path, and a path in a directory of frames, which would add a frame."""
    plot_path = Path(plot).expanduser().resolve()
    resolved_inputs = {Path(path).resolve() for path in input_paths if path}
    if plot_path in resolved_inputs or plot_path.parent in resolved_inputs:
        raise UserError(f"--plot={plot} would change an input; choose another path")


def _format_edits(run: Run, lines: Sequence[str], output_texts: Sequence[str]) -> list[str]:
    """Returns each output, then a tab and its edit sequence."""
    with mute_logs():  # The search has already reported any unknown tokens.
        alignments = run.align(lines, output_texts)
    return [
        f"{text}\t{' '.join(map(str, edits))}".strip("\t")
        for text, edits in zip(output_texts, alignments, strict=True)
    ]


def _format_json(
    run: Run, line: str, outputs: Sequence[Output], include_n_best: bool = False
) -> str:
    """Returns the JSON record of one input line and its n-best list."""
    source = run.modality.format.make_query(line, "").source
    record = {
        "source": source,
        "source_tokens": run.get_attended_tokens(source),
        **_to_json_fields(outputs[0]),
    }
    if include_n_best:
        record["n_best"] = [_to_json_fields(output) for output in outputs]
    return json.dumps(record, ensure_ascii=False)


def _to_json_fields(output: Output) -> dict[str, Any]:
    """Returns the fields of `output`, without the optional ones that are not set."""
    attention = None
    if output.attention is not None:
        attention = output.attention.astype(float).round(_ATTENTION_DECIMALS).tolist()
    fields: dict[str, Any] = {
        "output": output.text,
        "tokens": output.tokens,
        "log_prob": output.log_prob,
        "score": output.score,
        "ended": output.ended,
        "attention": attention,
    }
    if output.proven is not None:
        fields["proven"] = output.proven
    if output.confidence is not None:
        fields["confidence"] = output.confidence
    if output.looked_up:
        fields["looked_up"] = True
    if output.words is not None:
        fields["words"] = [word._asdict() for word in output.words]
    if output.unknown_banned:
        fields["unknown_banned"] = True
    return fields
