"""The augmentation that replaces the stem of an inflection example with a random one."""

import random

from seq2seq_jax.data import stems
from seq2seq_jax.data.examples import Example


def test_replace_stems_keeps_affixes_stem_boundaries_and_features():
    regular = Example("banamachen", "gebanamacht", features="V;PTCP")
    irregular = Example("go", "went", features="V;PST")
    augmented = stems.replace_stems([regular, irregular] * 200, 0.5, random.Random(0))
    assert set(augmented[1::2]) == {irregular}
    assert 70 < sum(example != regular for example in augmented[::2]) < 130
    for example in augmented[::2]:
        stem = example.target.removeprefix("ge").removesuffix("t")
        assert (example.text, example.features) == (f"{stem}en", "V;PTCP")
        assert (stem[0], stem[-1]) == ("b", "h")


def test_find_vowels_infers_them_from_words():
    assert stems.find_vowels(["banana", "tomato", "potato", "tobot", "mamba"]) == {"a", "o"}
