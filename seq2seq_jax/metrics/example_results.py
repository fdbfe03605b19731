"""Per-example results of a model on a test set: all that comparisons and reports need."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np

from seq2seq_jax.metrics import forecasts, summary
from seq2seq_jax.metrics.sequence import count_exact_matches
from seq2seq_jax.metrics.statistics import MetricStatistics, ScoredTexts, SymbolSplitter
from seq2seq_jax.metrics.transcripts import TranscriptSplitter, choose_normalizer

# The key in `ExampleResults.counts` of the perplexity on the examples that are not in train.
UNSEEN_PERPLEXITY = "unseen_perplexity"


@dataclasses.dataclass(frozen=True)
class ScoredExample:
    """A test example with the model's output. The fields are the keys of outputs.jsonl.

    Attributes:
        source: The source, followed by a tab and its features if it has any.
        references: The targets that count as correct.
        output: The decoded text. An unknown token is a NUL, so it never matches a reference.
        seen: Whether the source is also in the training data.
        group: The example's group, such as its language, or "".
    """

    source: str
    references: list[str]
    output: str
    seen: bool = False
    group: str = ""


@dataclasses.dataclass(frozen=True)
class ExampleResults:
    """The data from which every metric of a test can be recomputed without the model.

    Attributes:
        examples: The decoded examples. It is empty if nothing was decoded.
        counts: For each metric that cannot be computed from `examples`, such as perplexity, rows of
            a sum and the number of terms in that sum.
    """

    examples: list[ScoredExample]
    counts: dict[str, list[list[float]]]

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Returns the results on the union of several test sets, such as the folds of a run."""
        examples = [example for part in parts for example in part.examples]
        counts = {
            name: [row for part in parts for row in part.counts.get(name, ())]
            for name in parts[0].counts
        }
        return cls(examples, counts)

    @property
    def metric_names(self) -> list[str]:
        """The metrics that `compute_statistics` accepts."""
        text_metrics = list(summary.TEXT_METRICS) if self.examples else []
        return text_metrics + sorted(self.counts.keys() - {UNSEEN_PERPLEXITY})

    def fit_splitter(self, split_symbols: SymbolSplitter) -> SymbolSplitter:
        """Returns `split_symbols`, with a normalizer for these examples if they are transcripts."""
        outputs = [example.output for example in self.examples]
        references = [example.references for example in self.examples]
        return choose_normalizer(split_symbols, outputs, references)

    def normalize_examples(self, split_symbols: SymbolSplitter) -> list[ScoredExample]:
        """Returns the examples, with their texts normalized as `split_symbols` compares them."""
        splitter = self.fit_splitter(split_symbols)
        if not isinstance(splitter, TranscriptSplitter) or splitter.unit == "verbatim":
            return self.examples
        return [
            dataclasses.replace(
                example,
                output=splitter.normalize(example.output),
                references=[splitter.normalize(text) for text in example.references],
            )
            for example in self.examples
        ]

    def compute_statistics(self, name: str, split_symbols: SymbolSplitter) -> MetricStatistics:
        """Returns the sufficient statistics of the metric `name`."""
        if name in self.counts:
            counts = np.array(self.counts[name])
            if name == "perplexity":
                return summary.make_perplexity_statistics(counts)
            return forecasts.make_mean_statistics(counts)
        texts = ScoredTexts(
            outputs=[example.output for example in self.examples],
            references=[example.references for example in self.examples],
            split_symbols=self.fit_splitter(split_symbols),
        )
        return summary.TEXT_METRICS[name](texts)

    def compute_subset_metrics(
        self, names: Sequence[str], split_symbols: SymbolSplitter, in_train: bool
    ) -> dict[str, float]:
        """Returns metrics on the examples whose source is, or is not, in the training data.

        Args:
            names: The metrics to compute. Those that have no value on the subset are omitted.
            split_symbols: Splits a text into symbols.
            in_train: Whether to select the seen examples instead of the unseen ones.
        """
        # Choose the normalizer on the entire test set, so that both subsets use the same one.
        split_symbols = self.fit_splitter(split_symbols)
        is_selected = [example.seen == in_train for example in self.examples]
        counts = {
            "perplexity": [] if in_train else self.counts.get(UNSEEN_PERPLEXITY, []),
            "reward": list(itertools.compress(self.counts.get("reward", ()), is_selected)),
        }
        subset = ExampleResults(
            examples=list(itertools.compress(self.examples, is_selected)),
            counts={name: rows for name, rows in counts.items() if any(size for _, size in rows)},
        )
        return {
            name: subset.compute_statistics(name, split_symbols).total
            for name in names
            if name in subset.metric_names
        }

    def count_search_errors(
        self, exact_outputs: Sequence[tuple[str, bool]], split_symbols: SymbolSplitter
    ) -> dict[str, int]:
        """Attributes each incorrect output to the search or to the model.

        Args:
            exact_outputs: For each example, the output of exact search, and whether that output was
                proven to be the most probable.
            split_symbols: Splits a text into symbols.

        Returns:
            Five counts. An incorrect output is a `search` error if the most probable output is
            correct, a `model` error if that is incorrect too, and `undecided` without a proof.
            `missed` counts all outputs that are not the most probable, and `lucky` counts those
            that are correct although the most probable output is not.
        """
        split_symbols = self.fit_splitter(split_symbols)
        error_counts = dict.fromkeys(("search", "model", "undecided", "missed", "lucky"), 0)
        for example, (best_output, is_proven) in zip(self.examples, exact_outputs, strict=True):
            is_correct, _ = count_exact_matches(example.output, example.references, split_symbols)
            if not is_proven:
                if not is_correct:
                    error_counts["undecided"] += 1
                continue
            is_best_correct, _ = count_exact_matches(best_output, example.references, split_symbols)
            if not is_correct:
                error_counts["search" if is_best_correct else "model"] += 1
            elif not is_best_correct:
                error_counts["lucky"] += 1
            if best_output != example.output:
                error_counts["missed"] += 1
        return error_counts
