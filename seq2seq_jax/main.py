"""The command line entry point: `python -m seq2seq_jax.main`, also installed as `seq2seq`.

Importing JAX takes seconds, so it is deferred until flags are parsed and signals are handled.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence

from seq2seq_jax.cli import interrupts
from seq2seq_jax.cli.flags import format_usage, parse_arguments
from seq2seq_jax.errors import UserError, describe_error
from seq2seq_jax.log import escape_control_characters, log

USER_ERROR_STATUS = 2
BROKEN_PIPE_STATUS = 141  # 128 + SIGPIPE, as a shell reports it.


def main() -> None:
    interrupts.exit_on_stop_signals()
    # Output is UTF-8 whatever the locale, as input is.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    sys.exit(run_command(sys.argv[1:], in_own_process=True))


def run_command(arguments: Sequence[str], in_own_process: bool = False) -> int:
    """Runs a command, and returns its exit status.

    Args:
        arguments: The command line, without the program's name.
        in_own_process: Whether the command may change process-wide state, such as JAX's
            configuration and the signal handlers.
    """
    if "help" in arguments[:1] or "-h" in arguments or "--help" in arguments:
        print(format_usage(arguments))
        return 0
    try:
        flags = parse_arguments(arguments)
    except UserError as error:
        return _report_error(str(error))

    if flags.subcommand == "list":
        from seq2seq_jax.cli.listing import run_list

        return _run_and_report(functools.partial(run_list, flags), is_resumable=False)

    from seq2seq_jax.cli import commands, process

    command = functools.partial(commands.run_subcommand, flags, arguments)
    is_resumable = flags.subcommand == "train"
    if not in_own_process:
        return _run_and_report(command, is_resumable)
    process.configure_process(flags)
    with interrupts.raise_on_stop_signal():
        status = _run_and_report(command, is_resumable)
    process.discard_unwritable_output()
    return status


def _run_and_report(command: Callable[[], None], is_resumable: bool) -> int:
    """Runs `command`, prints an expected failure as one line, and returns the exit status."""
    try:
        command()
        sys.stdout.flush()
    except UserError as error:
        return _report_error(str(error))
    except KeyboardInterrupt as interrupt:
        log.info("stopped; to resume, run the same command again" if is_resumable else "stopped")
        return 128 + interrupts.get_signal_number(interrupt)
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        return BROKEN_PIPE_STATUS
    except OSError as error:
        target = error.filename or "the output"
        return _report_error(f"cannot use {target}: {describe_error(error)}")
    return 0


def _report_error(message: str) -> int:
    with contextlib.suppress(OSError):
        print(f"error: {escape_control_characters(message)}", file=sys.stderr)
    return USER_ERROR_STATUS


if __name__ == "__main__":
    main()
