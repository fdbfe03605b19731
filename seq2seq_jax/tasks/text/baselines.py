"""Baselines that need no model: copy the source, predict the most frequent label, or look up."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizerPair
from seq2seq_jax.data.tokenizer_runtime import strip_features
from seq2seq_jax.metrics import summary
from seq2seq_jax.metrics.example_results import ExampleResults, ScoredExample
from seq2seq_jax.metrics.statistics import ScoredTexts, SymbolSplitter

# Examples -> whether each has the target that is most frequent for its source in train.
MostFrequentFinder = Callable[[Sequence[Example]], Sequence[bool]]

_MAX_LABELS = 10_000
_MIN_EXAMPLES_PER_LABEL = 10  # Targets that repeat this often on average count as class labels.
_INCORRECT_OUTPUT = "\0"  # It matches no reference.


@dataclasses.dataclass(frozen=True)
class Baselines:
    """The statistics of train that the baselines need. The fields are stored with the run.

    Attributes:
        commonest: The most frequent tag or class label, or "" if the targets are neither.
        look_up: Whether the run's training hashes identify each source's most frequent target.
    """

    commonest: str = ""
    look_up: bool = False

    @classmethod
    def fit(cls, train: Sequence[Example], target: Tokenizer, look_up: bool) -> Baselines:
        """Counts the labels of `train`, whose targets `target` tokenizes."""
        is_tagging = target.end == "none"
        label_counts = Counter[str]()
        for example in train:
            labels = target.split_symbols(example.target) if is_tagging else [str(example.target)]
            label_counts.update(labels)
            if len(label_counts) > _MAX_LABELS:
                return cls(look_up=look_up)
        has_few_targets = _MIN_EXAMPLES_PER_LABEL * len(label_counts) <= len(train)
        if not (is_tagging or target.unit == "whole" or has_few_targets):
            return cls(look_up=look_up)
        [(most_frequent_label, _)] = label_counts.most_common(1)
        return cls(commonest=most_frequent_label, look_up=look_up)

    def evaluate(
        self,
        examples: Sequence[ScoredExample],
        metric: str,
        tokenizers: TokenizerPair,
        find_most_frequent: MostFrequentFinder,
        split_symbols: SymbolSplitter | None = None,
    ) -> dict[str, dict[str, float]]:
        """Returns the result of `evaluate_by_overlap` for each baseline that applies, by name.

        Args:
            examples: The test examples. Their outputs are ignored.
            metric: The name of a text metric.
            tokenizers: The run's tokenizers.
            find_most_frequent: Queries the training hashes, for the lookup baseline.
            split_symbols: How the metric splits a text. By default, as the target tokenizer does.
        """
        outputs_by_name = {}
        source = tokenizers.source
        target = tokenizers.target
        if isinstance(source, Tokenizer) and target.end != "none" and target.unit != "whole":
            outputs_by_name["copy"] = _copy_sources(examples, source, target)
        if self.commonest:
            outputs_by_name["commonest"] = [
                self._predict_most_frequent(example, target) for example in examples
            ]
        # Hashes show only whether a target is the lookup's, which suffices only for exact match.
        if self.look_up and metric == "exact_match" and any(example.seen for example in examples):
            fallback_outputs = (
                outputs_by_name.get("commonest")
                or outputs_by_name.get("copy")
                or [_INCORRECT_OUTPUT] * len(examples)
            )
            outputs_by_name["look_up"] = _look_up(examples, find_most_frequent, fallback_outputs)
        return {
            name: evaluate_by_overlap(
                examples, outputs, metric, split_symbols or target.split_symbols
            )
            for name, outputs in outputs_by_name.items()
        }

    def _predict_most_frequent(self, example: ScoredExample, target: Tokenizer) -> str:
        if target.end != "none":
            return self.commonest
        tag_count = len(target.split_symbols(example.references[0]))
        return target.detokenize([self.commonest] * tag_count)


def select_baseline_metric(metric_names: Sequence[str]) -> str:
    """Returns the first of `metric_names` that compares an output with its references."""
    for name in metric_names:
        if name in summary.TEXT_METRICS and name != "distinct_bigrams":
            return name
    return "exact_match"


def evaluate_by_overlap(
    examples: Sequence[ScoredExample],
    outputs: Sequence[str],
    metric: str,
    split_symbols: SymbolSplitter,
) -> dict[str, float]:
    """Returns `metric` under its name and, if there are both kinds, as "seen" and "unseen".

    Args:
        examples: The test examples, with their references and whether each is in train.
        outputs: The output to evaluate for each example.
        metric: The name of a text metric.
        split_symbols: How the metric splits a text.
    """
    split_symbols = ExampleResults(list(examples), {}).fit_splitter(split_symbols)
    references = [example.references for example in examples]
    statistics = summary.TEXT_METRICS[metric](ScoredTexts(outputs, references, split_symbols))
    values = {metric: statistics.total}
    is_seen = np.array([example.seen for example in examples])
    if is_seen.any() and not is_seen.all():
        values["seen"] = statistics.compute_subset_value(is_seen)
        values["unseen"] = statistics.compute_subset_value(~is_seen)
    return values


def _copy_sources(
    examples: Sequence[ScoredExample], source: Tokenizer, target: Tokenizer
) -> list[str]:
    texts = [strip_features(example.source) for example in examples]
    if source.unit == "char" and target.unit == "word":
        return [" ".join(text) for text in texts]  # Such targets, as phones are, have spaces.
    return texts


def _look_up(
    examples: Sequence[ScoredExample],
    find_most_frequent: MostFrequentFinder,
    fallback_outputs: Sequence[str],
) -> list[str]:
    """Returns outputs that are correct wherever looking the source up in train would be."""
    candidates = [
        Example.from_source(example.source, reference)
        for example in examples
        if example.seen
        for reference in example.references
    ]
    most_frequent_pairs = set(itertools.compress(candidates, find_most_frequent(candidates)))
    outputs = list(fallback_outputs)
    for index, example in enumerate(examples):
        if example.seen:
            matching_references = (
                reference
                for reference in example.references
                if Example.from_source(example.source, reference) in most_frequent_pairs
            )
            outputs[index] = next(matching_references, _INCORRECT_OUTPUT)
    return outputs
