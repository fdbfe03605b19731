"""Calls user-defined functions, and reports their exceptions with a file and line number."""

import functools
import inspect
import traceback
from collections.abc import Callable, Collection

from seq2seq_jax.errors import UserError


def bind_accepted_kwargs[Result](
    function: Callable[..., Result], **kwargs: object
) -> Callable[..., Result]:
    """Returns `function` with those of `kwargs` bound that it declares as parameters.

    Raises:
        UserError: If `function` is not callable.
    """
    if not callable(function):
        raise UserError(f"an experiment requires a function in place of {function!r:.60}")
    parameters = _get_parameter_names(function)
    accepted_kwargs = {name: value for name, value in kwargs.items() if name in parameters}
    if not accepted_kwargs:
        return function
    return functools.partial(function, **accepted_kwargs)


def declares_parameter(function: Callable[..., object] | None, name: str) -> bool:
    """Returns whether `function` is callable and has a parameter called `name`."""
    return callable(function) and name in _get_parameter_names(function)


def _get_parameter_names(function: Callable[..., object]) -> Collection[str]:
    try:
        return inspect.signature(function).parameters.keys()
    except ValueError:  # Some built-in functions have no signature.
        return ()


def call_user_function[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Returns `function(*arguments)`, and converts its exceptions into `UserError`."""
    try:
        return function(*arguments)
    except UserError:
        raise
    except Exception as error:
        raise build_user_code_error(error, file=None) from error


def build_user_code_error(error: Exception, file: str | None) -> UserError:
    """Returns a one-line error that locates `error` in the user's code.

    Args:
        error: An exception with its traceback.
        file: The user's source file. Defaults to the file of the first frame below the caller.
    """
    frames = traceback.extract_tb(error.__traceback__)
    file = file or frames[min(1, len(frames) - 1)].filename
    line_numbers = [frame.lineno for frame in frames if frame.filename == file]
    location = f"{file}, line {line_numbers[-1]}" if line_numbers else file
    message = " ".join(str(error).split())
    return UserError(f"{location}: {type(error).__name__}: {message}")
