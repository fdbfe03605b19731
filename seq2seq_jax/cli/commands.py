"""The subcommands. Each makes one library call, and prints its results on standard output."""

import contextlib
import json
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from seq2seq_jax.cli import distributed
from seq2seq_jax.cli.flags import DOCUMENT_FLAGS, SEARCH_FLAGS, ParsedFlags
from seq2seq_jax.data.corpora import is_corpus_list
from seq2seq_jax.data.groups import is_pattern
from seq2seq_jax.data.readers.options import ReadOptions, parse_columns
from seq2seq_jax.errors import UserError
from seq2seq_jax.export.writer import export_run
from seq2seq_jax.key_values import parse_key_values
from seq2seq_jax.log import PROGRAM, log
from seq2seq_jax.pretrained.importer import import_run
from seq2seq_jax.report.comparison import compare
from seq2seq_jax.report.evaluation import evaluate_outputs
from seq2seq_jax.report.page import write_report
from seq2seq_jax.runs.base import BaseRun
from seq2seq_jax.runs.memory import OUT_OF_MEMORY_ADVICE
from seq2seq_jax.runs.metadata import find_split_file
from seq2seq_jax.tasks.base import CommandInput
from seq2seq_jax.tasks.plotting import validate_plot_path
from seq2seq_jax.tasks.registry import get_task, load, validate_task_flags
from seq2seq_jax.training import multihost
from seq2seq_jax.training.api import train
from seq2seq_jax.training.dry_run import dry_run
from seq2seq_jax.training.multi_run import cross_validate, sweep, train_groups
from seq2seq_jax.training.resume import RunMismatchError

# A comma inside brackets belongs to one value, as in model.deep_output=[64],[64,32].
SWEEP_VALUE_SEPARATOR = re.compile(r"\s*,\s*(?![^\[]*\])")


def run_subcommand(flags: ParsedFlags, arguments: Sequence[str]) -> None:
    """Runs `flags.subcommand`, and raises `UserError` for any failure that the user can fix.

    Args:
        flags: The parsed command line.
        arguments: The same command line unparsed, from which an error may suggest another.
    """
    try:
        if flags.distributed:
            distributed.initialize_distributed()
        _HANDLERS[flags.subcommand](flags)
    except RunMismatchError as error:
        command = shlex.join(
            [*_remove_workdir_flag(arguments), f"--workdir={error.unused_workdir}"]
        )
        raise UserError(
            f"{error.summary}; --overwrite replaces it; "
            f"for a new directory, run: {PROGRAM} {command}"
        ) from None
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
        raise UserError(f"out of memory; {OUT_OF_MEMORY_ADVICE}") from None


def run_train(flags: ParsedFlags) -> None:
    train_kwargs: dict[str, Any] = {
        **flags.get_present("experiment", "workdir", "train", "dev", "test", "data_dir"),
        **flags.get_present("seed", "seeds", "folds", "ensemble", "joint", "cache_dir"),
        **flags.get_present("init_from", "teacher", "unlabelled", "overwrite", "profile"),
        **flags.get_present("monolingual", "reverse"),
        "settings": parse_key_values("--set", flags.set, "="),
        "tokens": flags.tokens,
        **_get_read_options(flags),
    }
    has_groups = is_pattern(flags.train) and not flags.joint
    if flags.dry_run:
        if flags.sweep or flags.folds is not None or has_groups:
            raise UserError("--dry_run describes one run; remove --sweep, --folds and any groups")
        all_results = [dry_run(accelerator=flags.accelerator, **train_kwargs)]
    elif flags.sweep:
        swept_values = parse_key_values("--sweep", flags.sweep, "=")
        grid = {path: SWEEP_VALUE_SEPARATOR.split(text) for path, text in swept_values.items()}
        all_results = sweep(grid=grid, **train_kwargs)
    elif has_groups and not flags.folds:
        all_results = [train_groups(**train_kwargs)]
    elif flags.folds is not None:
        all_results = [cross_validate(**train_kwargs)]
    else:
        all_results = [train(**train_kwargs).results]

    if multihost.is_coordinator():
        for results in all_results:
            print(json.dumps(results))


def run_predict(flags: ParsedFlags) -> None:
    if flags.plot:
        validate_plot_path(flags.plot)
    options = flags.get_present(
        *SEARCH_FLAGS,
        *DOCUMENT_FLAGS,
        *("n_best", "lines", "prefix", "seed", "format"),
        *("interval", "plot", "show", "lexicon", "glossary", "each_word"),
    )
    run = _load_run(flags, options)
    for text in get_task(run.settings).predict(run, _get_input(flags), **options):
        print(text, flush=True)


def run_sample(flags: ParsedFlags) -> None:
    options = flags.get_present(
        *SEARCH_FLAGS,
        *DOCUMENT_FLAGS,
        *("n", "lines", "prefix", "seed", "format", "temperature", "top_k", "top_p"),
    )
    run = _load_run(flags, options)
    for text in get_task(run.settings).sample(run, _get_input(flags), **options):
        print(text, flush=True)


def run_score(flags: ParsedFlags) -> None:
    run = _load_run(flags, options={})
    for log_prob in get_task(run.settings).score(run, _get_input(flags)):
        print(f"{log_prob:.6f}", flush=True)


def run_evaluate(flags: ParsedFlags) -> None:
    options = flags.get_present(*SEARCH_FLAGS, "interval", "errors", "metrics", "glossary")
    read_options = _get_read_options(flags)
    if flags.language and (flags.outputs or not flags.test):
        raise UserError("--language requires --test, and is not for --outputs")
    if flags.outputs:
        if is_corpus_list(flags.test):
            raise UserError("--outputs requires one --test, without a name")
        flag_name = next((name for name in options if name != "metrics"), None)
        if flag_name:
            raise UserError(f"--{flag_name} is for a run's own outputs, and not for --outputs")
        test_flags = flags.get_present("test", "workdir", "experiment", "metrics")
        results = evaluate_outputs(flags.outputs, layout=read_options, **test_flags)
    elif flags.test:
        results, _ = _load_run(flags, options).evaluate_file(flags.test, **read_options, **options)
    else:
        ReadOptions(**read_options).validate_no_file_flags("the run's own test split")
        run = _load_run(flags, options)
        test_file = find_split_file(run.directory, "test")
        if not test_file:
            raise UserError(f"pass --test=FILE; the run in {run.directory} has no saved test split")
        results, _ = run.evaluate_file(test_file, **options)
    print(json.dumps(results))


def run_compare(flags: ParsedFlags) -> None:
    options = flags.get_present("metric", "test", "experiment", *SEARCH_FLAGS)
    comparison = compare(flags.operands, layout=_get_read_options(flags), **options)
    if flags.format != "jsonl":
        print(comparison.table(flags.format or "text"))
        return
    for row in comparison.rows:
        difference = row.difference._asdict() if row.difference else None
        print(json.dumps(row._asdict() | {"difference": difference}, ensure_ascii=False))


def run_report(flags: ParsedFlags) -> None:
    options = flags.get_present("output", "test", "experiment")
    print(write_report(_get_workdir(flags), layout=_get_read_options(flags), **options))


def run_export(flags: ParsedFlags) -> None:
    options = flags.get_present(
        *SEARCH_FLAGS,
        *DOCUMENT_FLAGS,
        *("lexicon", "look_up", "each_word", "n_best", "format", "quantize"),
        *("dev", "columns", "header", "encoding"),
    )
    print(export_run(_load_run(flags, options), flags.output, **options))


def run_import(flags: ParsedFlags) -> None:
    if len(flags.operands) != 1:
        raise UserError("import takes one name or directory, such as google-t5/t5-small")
    overrides = parse_key_values("--set", flags.set, "=")
    run = import_run(flags.operands[0], flags.workdir, overrides)
    print(run.directory)


_HANDLERS: dict[str, Callable[[ParsedFlags], None]] = {
    "train": run_train,
    "predict": run_predict,
    "sample": run_sample,
    "score": run_score,
    "evaluate": run_evaluate,
    "compare": run_compare,
    "report": run_report,
    "export": run_export,
    "import": run_import,
}


def _load_run(flags: ParsedFlags, options: dict[str, Any]) -> BaseRun:
    """Loads the run in `--workdir`, and validates that its task accepts `options`."""
    run = load(_get_workdir(flags), flags.experiment)
    validate_task_flags(run.settings, options)
    return run


def _get_workdir(flags: ParsedFlags) -> str:
    if flags.workdir is None:
        raise UserError("pass --workdir, the directory of a trained run")
    return flags.workdir


def _get_read_options(flags: ParsedFlags) -> dict[str, Any]:
    return {
        "columns": parse_columns(flags.columns),
        "header": flags.header,
        "encoding": flags.encoding or "utf-8",
        "media_dir": flags.media_dir,
        **flags.get_present("language"),
    }


def _get_input(flags: ParsedFlags) -> CommandInput:
    is_interactive = flags.input is None and sys.stdin.isatty()
    terminal_lines = _prompt_for_lines() if is_interactive else None
    return CommandInput(flags.input, _get_read_options(flags), terminal_lines)


def _prompt_for_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):  # Gives `input` line editing. Windows lacks it.
        import readline  # noqa: F401
    log.info("type a line and press Enter; Ctrl-D exits")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if sys.stdout.isatty():
                yield input("> ")
            else:  # The prompt must not end up among the redirected results.
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
    print(file=sys.stderr)


def _remove_workdir_flag(arguments: Sequence[str]) -> list[str]:
    """Returns `arguments` without `--workdir=VALUE` or `--workdir VALUE`."""
    previous_arguments = ["", *arguments]
    return [
        argument
        for previous, argument in zip(previous_arguments, arguments, strict=False)
        if previous != "--workdir" and argument.partition("=")[0] != "--workdir"
    ]
