"""The `Example` dataclass, and its conversion from and to the plain pairs that users handle."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, Sized
from typing import NamedTuple, Self

from seq2seq_jax.data.tokenizer_runtime import normalize_text
from seq2seq_jax.data.tokenizer_runtime import strip_features as strip_features
from seq2seq_jax.errors import UserError


class Pair(NamedTuple):
    """An example as `read_pairs` returns it and as an experiment's hooks receive it.

    Attributes:
        source: The source text, followed by a tab and its features if it has any.
        target: The target text.
    """

    source: str
    target: str

    @property
    def text(self) -> str:
        """The source without its features."""
        return strip_features(self.source)

    @property
    def features(self) -> str:
        """The features, or an empty string."""
        return self.source.partition("\t")[2]

    @property
    def group(self) -> str:
        """The group, such as a language, or an empty string."""
        return self.target.group if isinstance(self.target, _AnnotatedTarget) else ""


class _AnnotatedTarget(str):
    """The target of a `Pair` whose example has a group or is an alternative.

    A pair is a tuple of two strings by contract, so this is the only way for that metadata to get
    from `read_pairs` through the user's code to `Splits`. `clean_pairs` converts it back.
    """

    group: str
    is_alternative: bool


# `frozen=True` would triple the cost of construction, which each pass over a `DiskSequence` pays.
@dataclasses.dataclass(slots=True, unsafe_hash=True)
class Example:
    """One source with one target. It unpacks as `source, target`, and must not be mutated.

    Attributes:
        text: The source text, or the path of an audio or image file. Empty for running text.
        target: The target text.
        features: The source's features, such as "N;PL", or None if the data has no features.
        group: The group, such as a language, for which metrics are also reported. Equality
            ignores it.
        is_alternative: Whether `target` is a further reference for the previous example, as in a
            JSON list of targets. Equality ignores it.
        columns: The cell of each of `Experiment.columns`, or None where the table has no such
            column. Equality ignores them.
    """

    text: str
    target: str
    features: str | None = None
    group: str = dataclasses.field(default="", compare=False)
    is_alternative: bool = dataclasses.field(default=False, compare=False)
    columns: tuple[str | None, ...] = dataclasses.field(default=(), compare=False)

    @classmethod
    def from_source(
        cls, source: str, target: str = "", group: str = "", is_alternative: bool = False
    ) -> Self:
        """Returns the example of a serialized `source`, in which any features follow a tab."""
        if "\t" not in source:
            return cls(source, target, None, group, is_alternative)
        text, _, features = source.partition("\t")
        return cls(text, target, features, group, is_alternative)

    @property
    def source(self) -> str:
        """The text, followed by a tab and the features if there are any.

        This is the form of a line of input, and the form that is hashed and saved.
        """
        return self.text if self.features is None else f"{self.text}\t{self.features}"

    @property
    def has_empty_side(self) -> bool:
        """Whether `source` or `target` is empty."""
        return not self.target or (not self.text and self.features is None)

    def __iter__(self) -> Iterator[str]:
        return iter((self.source, self.target))

    def to_pair(self) -> Pair:
        """Returns the tuple to give to user code."""
        if not (self.group or self.is_alternative):
            return Pair(self.source, self.target)
        target = _AnnotatedTarget(self.target)
        target.group = self.group
        target.is_alternative = self.is_alternative
        return Pair(self.source, target)


class ReferenceSet(NamedTuple):
    """A source with all the targets that count as correct for it."""

    source: str
    references: list[str]
    group: str


def join_source(text: str, features: str) -> str:
    """Normalizes `text` and `features` and joins them with a tab. Returns "" if both are blank."""
    text = normalize_text(text)
    features = normalize_text(features)
    return f"{text}\t{features}" if text or features else ""


def clean_source(source: str, has_features: bool = False) -> str:
    """Normalizes a source from user code, keeping the tab before its features.

    Raises:
        UserError: `has_features` is set, and a non-blank `source` does not have exactly one tab
            after its indentation.
    """
    if not has_features or not source.strip():
        return normalize_text(source)
    text, tab, features = source.rpartition("\t")
    if not tab or "\t" in text.lstrip():
        raise UserError(
            f"expected a source, a tab and its features, but got {source[:60]!r}; for a joint run, "
            "--language can give the group"
        )
    return f"{normalize_text(text)}\t{normalize_text(features)}"


def clean_pairs(
    pairs: Iterable[Sequence[str] | Example], has_features: bool = False
) -> list[Example]:
    """Validates and normalizes pairs from user code.

    Args:
        pairs: Examples, or tuples of (source, target). With `has_features`, the features follow a
            tab in the source or are a third item.
        has_features: Whether every source has features.

    Raises:
        UserError: An item is not such a tuple of strings.
    """
    examples: list[Example] = []
    group = ""
    for item in pairs:
        pair = item.to_pair() if isinstance(item, Example) else item
        _validate_pair(pair, has_features)
        if len(pair) == 3:
            source = join_source(pair[0], pair[2])
        else:
            source = clean_source(pair[0], has_features)
        target = pair[1]
        is_alternative = isinstance(target, _AnnotatedTarget) and target.is_alternative
        if not is_alternative:  # An alternative belongs to the group of the previous example.
            group = target.group if isinstance(target, _AnnotatedTarget) else ""
        examples.append(Example.from_source(source, normalize_text(target), group, is_alternative))
    return examples


def _validate_pair(pair: Sequence[str], has_features: bool) -> None:
    is_sequence = isinstance(pair, Sized) and not isinstance(pair, str | Mapping | Set)
    valid_lengths = (2, 3) if has_features else (2,)
    if is_sequence and len(pair) in valid_lengths and all(isinstance(item, str) for item in pair):
        return
    raise UserError(
        "a pair must be two strings (source, target), or three with data.features=true, but got "
        f"{pair!r}"
    )


def list_references(pairs: Iterable[Example], merge_alternatives: bool) -> list[list[str]]:
    """Returns, for each example, all the targets that count as correct.

    Args:
        pairs: The examples.
        merge_alternatives: Whether all the examples with the same source and group share their
            references. Otherwise only those that came from one row do.

    Returns:
        A list for each example. Examples that share their references share one list object.
    """
    latest_references: dict[tuple[str, str], list[str]] = {}
    all_references = []
    for example in pairs:
        key = (example.source, example.group)
        if key not in latest_references or not (merge_alternatives or example.is_alternative):
            latest_references[key] = []
        latest_references[key].append(str(example.target))
        all_references.append(latest_references[key])
    return all_references


def collect_references(pairs: Sequence[Example], merge_alternatives: bool) -> list[ReferenceSet]:
    """Merges the examples that share their `list_references`, in order of first appearance."""
    reference_sets = {}
    for example, references in zip(pairs, list_references(pairs, merge_alternatives), strict=True):
        reference_sets[id(references)] = ReferenceSet(example.source, references, example.group)
    return list(reference_sets.values())


def group_references(
    pairs: Sequence[Example], merge_alternatives: bool
) -> list[tuple[str, list[str]]]:
    """Returns the source and references of each result of `collect_references`."""
    reference_sets = collect_references(pairs, merge_alternatives)
    return [(source, references) for source, references, _ in reference_sets]
