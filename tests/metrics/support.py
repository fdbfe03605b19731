"""Helpers that compute a built-in text metric on lists of outputs and references."""

from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.metrics.statistics import ScoredTexts
from seq2seq_jax.metrics.summary import TEXT_METRICS, summarize_metrics


def compute_statistics(name, outputs, references, unit="word"):
    return TEXT_METRICS[name](ScoredTexts(outputs, references, Tokenizer(unit).split_symbols))


def compute_metric(name, outputs, references, unit="word"):
    statistics = compute_statistics(name, outputs, references, unit)
    return summarize_metrics({name: statistics}, with_intervals=False)[name]
