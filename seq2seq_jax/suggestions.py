"""Finds the setting or flag that an unknown name means, by its spelling or by its description."""

import difflib
import math
import re
from collections.abc import Mapping

from seq2seq_jax.errors import UserError

MIN_TYPO_SIMILARITY = 0.8
# They add nothing to a name: num_beams, use_bias.
FILLER_WORDS = {"num", "n", "number", "of", "use", "do", "enable", "per", "device", "train"}
ABBREVIATIONS = {"src": "source", "tgt": "target", "trg": "target", "dimension": "dim"}


def build_unknown_name_error(
    kind: str, name: str, descriptions: Mapping[str, str], advice: str
) -> UserError:
    """Returns the error for an unknown `name`, with the known name that it most probably means.

    Args:
        kind: "setting" or "flag".
        name: As the user typed it.
        descriptions: The description of each known name. It may be empty.
        advice: Ends the message if no known name is close.
    """
    suggestion = suggest_name(name, descriptions)
    if suggestion is None:
        return UserError(f"unknown {kind} {name!r}; {advice}")
    message = f"unknown {kind} {name!r}; did you mean {suggestion!r}?"
    if descriptions[suggestion]:
        message += f" It is: {descriptions[suggestion]}"
    return UserError(message)


def suggest_name(name: str, descriptions: Mapping[str, str]) -> str | None:
    """Returns the key of `descriptions` that `name` most probably means, or None.

    The same name in another group comes first, then a name whose description has all the words
    of `name`, then a misspelling, then a description that has most of the words. Among equals,
    the group of `name` wins, and then the earlier key.
    """
    group = name.rpartition(".")[0]
    candidates = sorted(descriptions, key=lambda known: known.rpartition(".")[0] != group)
    leaves = [_get_leaf(candidate) for candidate in candidates]
    if _get_leaf(name) in leaves:
        return candidates[leaves.index(_get_leaf(name))]

    documents = {known: _split_words(f"{known} {descriptions[known]}") for known in candidates}
    query = _split_words(_get_leaf(name))
    coverages = _compute_coverages(query, documents)

    def rank(candidate: str) -> tuple[float, bool, bool, bool]:
        is_listed_synonym = "_" in name and _get_leaf(name) in descriptions[candidate]
        has_phrase = f" {' '.join(query)} " in f" {' '.join(documents[candidate])} "
        is_named_by_query = set(_split_words(_get_leaf(candidate))) <= set(query)
        return coverages[candidate], is_listed_synonym, has_phrase, is_named_by_query

    best_match = max(candidates, key=rank)
    if coverages[best_match] == 1:
        return best_match
    typos = difflib.get_close_matches(_get_leaf(name), leaves, n=1, cutoff=MIN_TYPO_SIMILARITY)
    if typos:
        return candidates[leaves.index(typos[0])]
    return best_match if coverages[best_match] > 0.4 else None


def _compute_coverages(query: list[str], documents: Mapping[str, list[str]]) -> dict[str, float]:
    """Returns the fraction of `query` in each document, weighting words by their rarity (IDF)."""
    weights = {}
    for word in query:
        document_count = sum(word in document for document in documents.values())
        weights[word] = math.log(1 + len(documents) / max(document_count, 1))
    total_weight = sum(weights.values()) or 1
    return {
        name: sum(weight for word, weight in weights.items() if word in document) / total_weight
        for name, document in documents.items()
    }


def _get_leaf(name: str) -> str:
    """Returns `name` without its group or its dashes."""
    return name.rpartition(".")[2].lstrip("-").replace("-", "_").lower()


def _split_words(text: str) -> list[str]:
    words = (ABBREVIATIONS.get(word, word) for word in re.findall(r"[a-z0-9]+", text.lower()))
    return [word.removesuffix("s") for word in words if word not in FILLER_WORDS]
