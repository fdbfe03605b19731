"""Poem generation: a Tang quatrain from two or three keywords of two characters each."""

import itertools
import json
import re
from collections import Counter

from seq2seq_jax import (
    DataContext,
    DataSettings,
    DecodeSettings,
    Experiment,
    ModelSettings,
    Settings,
    Splits,
    TrainSettings,
)

# Two couplets, with five characters in every line or seven in every line.
QUATRAIN_PATTERN = re.compile(r"(\w{5}，\w{5}。){2}|(\w{7}，\w{7}。){2}")
HELD_OUT_POEM_COUNT = 400  # For dev, and again for test.


def extract_quatrains(couplets: list[str]) -> list[str]:
    """Joins consecutive couplets in pairs, and returns those that form a regular quatrain."""
    candidates = ["".join(pair) for pair in itertools.batched(couplets, 2, strict=False)]
    return [candidate for candidate in candidates if QUATRAIN_PATTERN.fullmatch(candidate)]


def list_words_by_line(quatrain: str) -> list[list[str]]:
    """Returns, for each line, the two-character words that its meter keeps together."""
    return [[line[:2], line[-5:-3], line[-2:]] for line in re.findall(r"\w+", quatrain)]


def read_poems(context: DataContext) -> list[list[str]]:
    """Returns the quatrains of each of the first 10,000 poems in the collection."""
    poems = []
    for first_index in range(0, 10_000, 1_000):
        path = context.fetch(f"tang_poems/poet.tang.{first_index}.json")
        for poem in json.loads(path.read_bytes()):
            poems.append(extract_quatrains(poem["paragraphs"]))
    return poems


def make_data(context: DataContext) -> Splits:
    poems = read_poems(context)
    context.random.shuffle(poems)

    # Split by poem. Iterating in reverse assigns a duplicate quatrain to the first poem with it.
    poem_index_by_quatrain = {}
    for poem_index in reversed(range(len(poems))):
        for quatrain in poems[poem_index]:
            poem_index_by_quatrain[quatrain] = poem_index

    word_counts = Counter[str]()
    for quatrain in poem_index_by_quatrain:
        for line_words in list_words_by_line(quatrain):
            word_counts.update(line_words)

    def sample_keywords(quatrain: str) -> str:
        rarest_words = [
            min(line_words, key=lambda word: word_counts[word])
            for line_words in list_words_by_line(quatrain)
        ]
        keyword_count = context.random.choice([2, 3])
        return " ".join(context.random.sample(rarest_words, keyword_count))

    def make_pairs(poem_indices: range) -> list[tuple[str, str]]:
        return [
            (sample_keywords(quatrain), quatrain)
            for quatrain, poem_index in poem_index_by_quatrain.items()
            if poem_index in poem_indices
        ]

    test_start = HELD_OUT_POEM_COUNT
    train_start = 2 * HELD_OUT_POEM_COUNT
    return Splits(
        train=make_pairs(range(train_start, len(poems))),
        dev=make_pairs(range(test_start)),
        test=make_pairs(range(test_start, train_start)),
    )


def get_experiment() -> Experiment:
    settings = Settings(
        data=DataSettings(decompose=False, source_min_count=3, target_min_count=3),
        model=ModelSettings(
            attention="coverage",
            copy=True,
            embedding=128,
            share_embeddings=True,
            tie_output=True,
            scale_embeddings=True,
            dropout=0.2,
        ),
        train=TrainSettings(
            effort=0.4,
            batch_size=64,
            max_buckets=2,
            optimizer="muon",
            label_smoothing=0.0,
            eval_every=300,
            metrics=("perplexity",),
        ),
        decode=DecodeSettings(beam=4),
    )
    return Experiment(
        settings,
        data=make_data,
        summary="write a Chinese quatrain from keywords, such as 明月 故鄉",
        data_settings={
            # The length of the shortest quatrain. Beam search would otherwise often stop after
            # a couplet that covers all the keywords.
            "decode.min_length": 24,
            # Only for the default data: in an alphabetic script, character bigrams must repeat.
            "decode.no_repeat": 2,
        },
    )
