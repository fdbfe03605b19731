"""`UserError`, which reports invalid input as opposed to a bug, and helpers that raise it."""

import contextlib
import difflib
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from typing import get_args

MAX_CAUSE_LENGTH = 300


class UserError(ValueError):
    """An invalid file, flag, setting or argument. The message is one line, and names the cause."""


class MissingExtraError(UserError):
    """An optional dependency is not installed."""


def build_choice_error(kind: str, name: str, choices: Iterable[str]) -> UserError:
    """Returns the error for a `name` that is not in `choices`, with the closest match.

    Args:
        kind: What is being chosen, such as "experiment" or "--format".
        name: The invalid value.
        choices: The valid values.
    """
    choices = list(choices)
    close_matches = difflib.get_close_matches(name.lower(), choices, n=1)
    if close_matches:
        return UserError(f"unknown {kind} {name!r}; did you mean {close_matches[0]!r}?")
    return UserError(f"unknown {kind} {name!r}; choose from: {', '.join(choices)}")


def validate_choice(kind: str, name: object, choices: object) -> None:
    """Raises `UserError` unless `name` is a value of the `Literal` type `choices`."""
    if name not in get_args(choices):
        raise build_choice_error(kind, str(name), get_args(choices))


def require(condition: object, subject: str, requirement: str) -> None:
    """Raises `UserError("<subject> requires <requirement>")` unless `condition` is true."""
    if not condition:
        raise UserError(f"{subject} requires {requirement}")


def describe_error(error: BaseException) -> str:
    """Returns a one-line description of `error`, preferring the operating system's message."""
    message = getattr(error, "strerror", None) or " ".join(str(error).split())
    # TensorStore embeds the errno in a long status string.
    errno_match = re.search(r"os_error_code='(\d+)'", message)
    if errno_match:
        return os.strerror(int(errno_match[1]))
    return message[:MAX_CAUSE_LENGTH] or type(error).__name__


@contextlib.contextmanager
def require_extra(packages: str) -> Iterator[None]:
    """Converts a failed import into a `MissingExtraError` that gives the install command.

    Args:
        packages: The distributions to install, separated by spaces.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        command = shlex.join([sys.executable, "-m", "pip", "install", *packages.split()])
        raise MissingExtraError(
            f"this job requires {error.name}, which is not installed; run: {command}"
        ) from None
