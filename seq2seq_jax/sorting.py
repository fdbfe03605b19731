"""Natural sort order, in which `frame_9` precedes `frame_10`."""

import re

_INTEGER = re.compile(r"(\d+)")
_DECIMAL = re.compile(r"(\d+(?:\.\d+)?)")


def get_natural_sort_key(name: str, parse_decimals: bool = False) -> list[str | float]:
    """Returns a sort key that compares the numbers in `name` by value.

    Args:
        name: A file or directory name.
        parse_decimals: Whether "0.05" is one number, and not two integers around a dot.
    """
    pattern = _DECIMAL if parse_decimals else _INTEGER
    parse_number = float if parse_decimals else int
    # Splitting on a capture group puts the numbers at the odd indices.
    segments = pattern.split(name)
    return [parse_number(text) if index % 2 else text for index, text in enumerate(segments)]
