"""Trigram models, as tables of log-probabilities, whose best outputs are known by enumeration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax

from seq2seq_jax import average_penalty, wu_penalty
from seq2seq_jax.marks import END, PAD, START, UNKNOWN

A = 4
B = 5
C = 6
VOCABULARY_SIZE = 7
SPECIAL_IDS = (PAD, UNKNOWN, START)

# For each example: [token before last, last token, next token].
RANDOM_TABLES = log_softmax(2 * np.random.RandomState(0).randn(12, 7, 7, 7), axis=-1)

# Each length penalty, with an independent formula for it.
PENALTIES = {
    "none": (None, lambda length: 1),
    "wu": (wu_penalty(0.6), lambda length: ((5 + length) / 6) ** 0.6),
    "strong wu": (wu_penalty(4.0), lambda length: ((5 + length) / 6) ** 4),
    "average": (average_penalty(1.0), lambda length: length),
}


def make_table_step(tables):
    """Returns the step function in which example `i` follows `tables[i]`.

    Its state is the token before last, so a wrong reordering of a beam changes the result. Its
    "attention" is the two tokens that the step was conditioned on.
    """

    def step(earlier_tokens, previous_tokens):
        rows = jnp.arange(len(tables))
        log_probs = jnp.asarray(tables, "float32")[rows, earlier_tokens, previous_tokens]
        attention = jnp.stack([earlier_tokens, previous_tokens], axis=-1).astype(float)
        return previous_tokens, log_probs, attention

    return step


def search_tables(search, tables, max_len=4, **options):
    """Returns the result of a compiled `search` with one example for each table."""
    step = make_table_step(tables)
    start_tokens = jnp.full(len(tables), START)
    compiled = jax.jit(lambda: search(step, start_tokens, start_tokens, max_len, **options))
    return jax.device_get(compiled())


def make_bigram_table(start, a=None, b=None):
    """Returns a table from the probabilities of the tokens that follow `START`, `A` and `B`."""
    probabilities = np.full((VOCABULARY_SIZE,) * 3, 1e-9)
    for previous_token, distribution in {START: start, A: a or {}, B: b or {}}.items():
        for token, probability in distribution.items():
            probabilities[:, previous_token, token] = probability
    return np.log(probabilities)


def enumerate_outputs(table, max_length):
    """Yields the tokens and log-probability of every output, whether it ends or is truncated."""
    outputs = []
    for length in range(max_length):
        outputs += [(*tokens, END) for tokens in itertools.product((A, B, C), repeat=length)]
    outputs += itertools.product((A, B, C), repeat=max_length)
    for tokens in outputs:
        padded_tokens = (START, START, *tokens)
        trigrams = [padded_tokens[index : index + 3] for index in range(len(tokens))]
        yield tokens, sum(table[trigram] for trigram in trigrams)


def rank_outputs(table, max_length, penalty_formula):
    """Returns the result of `enumerate_outputs`, by decreasing length-penalized score."""

    def compute_cost(output):
        tokens, log_prob = output
        return -log_prob / penalty_formula(len(tokens))

    return sorted(enumerate_outputs(table, max_length), key=compute_cost)


def pad_tokens(tokens, length):
    return [*tokens, *[PAD] * (length - len(tokens))]
