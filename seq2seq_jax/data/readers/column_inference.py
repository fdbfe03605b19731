"""Infers the order of unnamed columns from their cells.

Columns take their roles from left to right, unless the cells clearly show another order. If the
cells contradict the default order and prove no other, the table is rejected.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from seq2seq_jax.data.readers.options import DataKind
from seq2seq_jax.data.tokenizer_runtime import split_words
from seq2seq_jax.errors import UserError

Column = Sequence[str]

_ID = re.compile(r"[\w.:#-]{0,40}\d[\w-]{0,40}", re.ASCII)
_NUMBERED_ID = re.compile(r"[A-Za-z_-]*\d+")
_PROBABILITY = re.compile(r"\d+\.\d+")
_SPAN_TAG = re.compile(r"[Oo]|[BIESLUMW]([-_]\S+)?")
# Morphological features, as in V;PST, V;NOM(3,SG), V+Past+3, Case=Nom|Number=Sing, pos=V,mood=IND.
_FEATURE_BUNDLE = re.compile(r"(?=.*[;+])[A-Z].*|(N|V|ADJ|V\.\w+)|\w+=\S+")
# The kinds of data whose sources may be numbers, dates or codes.
_NUMERIC_SOURCE_KINDS = ("texts", "spellings")

_MAX_MEAN_PHONE_LENGTH = 2.5
_MIN_ID_ROWS = 3
# The fraction of distinct cells in a column of ids. An id repeats if its source has several rows,
# which is accepted if the ids are ascending numbers.
_MIN_DISTINCT_IDS = 0.9
_MIN_DISTINCT_ASCENDING_IDS = 0.2
# The fraction of distinct cells above which a column cannot be labels.
_MIN_DISTINCT_TEXTS = 0.8
# Sentences have over this many times as many distinct words as their tags.
_MIN_WORDS_PER_TAG = 3


def infer_column_order(
    table_name: str, columns: Mapping[int, Column], roles: Sequence[str], kind: DataKind
) -> list[int]:
    """Returns the column indices in the order in which they take `roles`.

    Args:
        table_name: The table's name in messages.
        columns: A sample of the cells in each unnamed column, by index. There are at least two.
        roles: The roles that have no column yet.
        kind: What the experiment expects.

    Raises:
        UserError: The order is ambiguous. The message gives the --columns for each reading.
    """
    try:
        order = _drop_id_columns(columns, roles, kind)
        if kind == "lexicon":  # Some aligners write probabilities before the phones.
            order = [index for index in order if not _all_match(_PROBABILITY, columns[index])]
        return (
            _reorder_features(columns, order, roles, kind)
            or _reorder_source_and_target(columns, order, roles, kind)
            or order
        )
    except _AmbiguousOrderError as error:
        raise UserError(
            f"{table_name}: {error.reason}; pass {_format_flag(roles, error.likely_order)} or, to "
            f"keep the order, {_format_flag(roles, columns)}"
        ) from None


class _AmbiguousOrderError(Exception):
    def __init__(self, reason: str, likely_order: Sequence[int]) -> None:
        self.reason = reason
        self.likely_order = likely_order


def _format_flag(roles: Sequence[str], order: Iterable[int]) -> str:
    items = (f"{role}:{index + 1}" for role, index in zip(roles, order, strict=False))
    return f"--columns={','.join(items)}"


def _drop_id_columns(
    columns: Mapping[int, Column], roles: Sequence[str], kind: DataKind
) -> list[int]:
    """Returns the column indices without a first column of row numbers or ids."""
    order = list(columns)
    if len(order) <= len(roles) or order[0] != 0:
        return order
    if not _starts_with_ids(list(columns.values()), kind):
        return order
    other_columns = order[1:]
    could_be_sources = kind in _NUMERIC_SOURCE_KINDS or (kind == "sentences" and len(order) == 2)
    if "source" in roles and ("features" in roles or not could_be_sources):
        if kind == "sentences" and len(other_columns) > len(roles):
            # Tatoeba numbers both sentences.
            text_columns = [
                index for index in other_columns if not all(map(str.isdecimal, columns[index]))
            ]
            if len(text_columns) >= len(roles):
                return text_columns
        return other_columns
    # The numbers are data unless the other columns could hold an entire example.
    required_count = 1 if kind == "sentences" or "source" not in roles else 2
    non_constant_count = sum(len(set(columns[index])) > 1 for index in other_columns)
    if non_constant_count >= required_count:
        raise _AmbiguousOrderError("column 1 looks like row numbers or ids", other_columns)
    return order


def _reorder_features(
    columns: Mapping[int, Column], order: list[int], roles: Sequence[str], kind: DataKind
) -> list[int] | None:
    """Returns an order that moves the features last, if they are in an earlier column."""
    if "features" not in roles or not len(order) >= len(roles) > 1:
        return None
    used_columns = order[: len(roles)]
    last_index = used_columns[-1]
    if not _are_mostly_distinct(columns[last_index]) or _are_feature_bundles(columns[last_index]):
        return None
    for candidate in used_columns[:-1]:
        new_order = [index for index in used_columns if index != candidate] + [candidate]
        if _are_feature_bundles(columns[candidate]):
            return new_order
        is_repetitive = not _are_mostly_distinct(columns[candidate])
        if is_repetitive and candidate != order[0] and kind != "labels":
            raise _AmbiguousOrderError(
                f"column {last_index + 1} is too varied to be features", new_order
            )
    return None


def _reorder_source_and_target(
    columns: Mapping[int, Column], order: list[int], roles: Sequence[str], kind: DataKind
) -> list[int] | None:
    """Returns an order with the first two columns swapped, if the target comes first."""
    if roles[0] != "source" or len(order) < 2 or roles[1:2] == ["features"]:
        return None
    first_index, second_index, *other_indices = order
    swapped_order = [second_index, first_index, *other_indices]
    first_column = columns[first_index]
    second_column = columns[second_index]
    if kind == "lexicon" and _are_phones_and_words(first_column, second_column):
        return swapped_order
    if kind == "tags" and _are_tags_and_sentences(first_column, second_column):
        return swapped_order
    if kind == "labels" and _are_labels_and_texts(first_column, second_column):
        raise _AmbiguousOrderError(
            f"the cells of column {second_index + 1} rarely repeat, so they are not labels",
            swapped_order,
        )
    return None


def is_majority(values: Iterable[object]) -> bool:
    """Returns whether more than half of `values` are true."""
    truth_values = list(map(bool, values))
    return 2 * sum(truth_values) > len(truth_values)


def are_span_tags(cells: Column) -> bool:
    """Returns whether all the words in `cells` are tags such as O and B-PER."""
    tags = set(_list_words(cells))
    return _all_match(_SPAN_TAG, tags) and any(len(tag) > 1 for tag in tags)


def are_tags(cells: Column) -> bool:
    """Returns whether `cells` are span tags, or mostly uppercase as part-of-speech tags are."""
    return are_span_tags(cells) or is_majority(map(str.isupper, _list_words(cells)))


def _list_words(cells: Column) -> list[str]:
    return [word for cell in cells for word in split_words(cell)]


def _all_match(pattern: re.Pattern[str], cells: Iterable[str]) -> bool:
    return all(map(pattern.fullmatch, cells))


def _are_phones(cells: Column) -> bool:
    """Returns whether most `cells` have several short, space-separated symbols."""
    symbols = _list_words(cells)
    are_short = sum(map(len, symbols)) < _MAX_MEAN_PHONE_LENGTH * len(symbols)
    return are_short and is_majority(len(split_words(cell)) > 1 for cell in cells)


def _are_mostly_distinct(cells: Column) -> bool:
    return len(set(cells)) > len(cells) / 2


def _are_feature_bundles(cells: Column) -> bool:
    return is_majority(map(_FEATURE_BUNDLE.fullmatch, cells))


def _starts_with_ids(columns: Sequence[Column], kind: DataKind) -> bool:
    ids, *other_columns = columns
    if kind == "lexicon" and len(other_columns) == 1 and _are_phones(other_columns[0]):
        return False  # A lexicon of numerals.
    if len(ids) < _MIN_ID_ROWS or not _all_match(_ID, ids):
        return False
    has_several_others = len(other_columns) > 1
    is_ascending = all(map(str.isdecimal, ids)) and sorted(ids, key=int) == list(ids)
    if is_ascending and has_several_others:
        min_distinct_fraction = _MIN_DISTINCT_ASCENDING_IDS
    else:
        min_distinct_fraction = _MIN_DISTINCT_IDS
    if len(set(ids)) < min_distinct_fraction * len(ids):
        return False
    if kind in _NUMERIC_SOURCE_KINDS:
        return _all_match(_NUMBERED_ID, ids)
    return any(map(_are_mostly_distinct, other_columns)) or (
        has_several_others and ids[0].isdecimal()
    )


def _are_phones_and_words(phones: Column, words: Column) -> bool:
    are_words = is_majority(len(cell) > 2 and " " not in cell for cell in words)
    return _are_phones(phones) and are_words and _are_mostly_distinct(words)


def _are_tags_and_sentences(tags: Column, sentences: Column) -> bool:
    if not are_tags(tags) or are_tags(sentences):
        return False
    if are_span_tags(tags):
        return True
    # Nucleotides and amino acids are uppercase too, but are single letters.
    tag_words = _list_words(tags)
    has_long_tags = is_majority(len(tag) > 1 for tag in tag_words)
    word_count = len(set(_list_words(sentences)))
    return has_long_tags and word_count > _MIN_WORDS_PER_TAG * len(set(tag_words))


def _are_labels_and_texts(labels: Column, texts: Column) -> bool:
    are_texts_longer = sum(map(len, texts)) > sum(map(len, labels))
    are_texts_distinct = len(set(texts)) > _MIN_DISTINCT_TEXTS * len(texts)
    return are_texts_longer and are_texts_distinct and not _are_mostly_distinct(labels)
