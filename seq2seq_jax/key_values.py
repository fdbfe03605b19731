"""Parses flags whose values are key-value items, such as `--set train.steps=500`."""

from collections.abc import Mapping, Sequence
from typing import Any

from seq2seq_jax.errors import UserError


def parse_key_values(
    flag_name: str, items: Mapping[str, Any] | Sequence[str] | str | None, separator: str
) -> dict[str, Any]:
    """Returns the dictionary that a flag or its Python argument specifies.

    Args:
        flag_name: The flag or parameter, for error messages.
        items: A mapping, None, or one or more strings such as "train.steps=500".
        separator: What separates the key from the value in a string.

    Raises:
        UserError: An item has no `separator`, or a key is repeated.
    """
    if items is None or isinstance(items, Mapping):
        return dict(items or {})
    values = {}
    for item in items if isinstance(items, list | tuple) else [items]:
        if not isinstance(item, str) or separator not in item:
            raise UserError(f"{flag_name} takes KEY{separator}VALUE, not {item!r:.60}")
        key, _, value = item.partition(separator)
        key = key.strip()
        if key in values:
            raise UserError(f"{flag_name} sets {key} twice")
        values[key] = value.strip()
    return values
