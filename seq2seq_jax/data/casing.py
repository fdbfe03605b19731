"""Case augmentation, for targets whose capitals their sources show only sometimes."""

import dataclasses
import random
from collections.abc import Sequence

from seq2seq_jax.data.examples import Example


def match_case(pairs: Sequence[Example], probability: float, rng: random.Random) -> list[Example]:
    """Lowercases a target's first letter if its source's is lowercase, with this `probability`.

    From few words, a model would otherwise learn to guess capitals from accidents of spelling.
    Capitalizing the source instead could turn it into a source of dev or test.
    """
    return [
        _lowercase_target(example)
        if example.text[:1].islower() and rng.random() < probability
        else example
        for example in pairs
    ]


def _lowercase_target(example: Example) -> Example:
    return dataclasses.replace(example, target=example.target[:1].lower() + example.target[1:])
