"""The registry of metrics and their summaries."""

import numpy as np

from seq2seq_jax.metrics.summary import BUILT_IN_METRICS, summarize_by_length
from tests.metrics.support import compute_statistics
from tests.support import ROOT


def test_docs_list_every_built_in_metric():
    docs = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    undocumented_metrics = [name for name in BUILT_IN_METRICS if f"`{name}`" not in docs]
    assert not undocumented_metrics


def test_summarize_by_length_reports_each_bin():
    outputs = ["kitten", "a b", "x y"]
    references = [["sitting"], ["zzz", "a b"], ["x y z w", "q", "x yy"]]
    statistics = compute_statistics("exact_match", outputs, references, unit="char")
    assert summarize_by_length("accuracy", statistics, lengths=np.array([1, 5, 5])) == {
        "1": {"count": 1, "accuracy": 0},
        "5": {"count": 2, "accuracy": 50},
    }
