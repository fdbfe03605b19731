import random
from collections import Counter

import pytest

from seq2seq_jax.data.casing import match_case
from seq2seq_jax.data.examples import Example


def test_match_case_changes_only_the_targets_of_lowercase_sources():
    pairs = [Example("ſtucke", "Stück", "N"), Example("Vnd", "Und"), Example("", "")] * 2_000
    counts = Counter(match_case(pairs, 0.8, random.Random(0)))
    assert counts.keys() == {*pairs, Example("ſtucke", "stück", "N")}
    assert counts[Example("ſtucke", "stück", "N")] == pytest.approx(1_600, abs=60)
