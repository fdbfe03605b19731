"""Stem hallucination (Silfverberg et al. 2017): augmentation that teaches a model to copy stems."""

import difflib
import functools
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from seq2seq_jax.data.examples import Example


def replace_stems(
    pairs: Sequence[Example], probability: float, rng: random.Random
) -> list[Example]:
    """Replaces the interior of the stem with random letters, in both source and target.

    The stem is their longest common substring. Its first letter is kept, and so is everything from
    its last vowel on, because affixes depend on those.

    Args:
        pairs: The examples, which also supply the distribution of letters.
        probability: The probability that an example is changed.
        rng: The source of randomness.
    """
    letters = [character for example in pairs for character in example.text if character.isalpha()]
    vowels = find_vowels(example.text for example in pairs)
    return [
        _replace_stem(example, letters, vowels, rng) if rng.random() < probability else example
        for example in pairs
    ]


def _replace_stem(
    example: Example, letters: Sequence[str], vowels: set[str], rng: random.Random
) -> Example:
    text_start, target_start, stem_length = _find_stem(example.text, example.target)
    stem = example.text[text_start : text_start + stem_length]
    vowel_indices = (index for index, character in enumerate(stem) if character in vowels)
    interior_end = max(vowel_indices, default=stem_length - 1)
    if interior_end < 2 or not letters:
        return example
    new_length = max(interior_end - 1 + rng.randint(-1, 1), 1)
    interior = "".join(rng.choices(letters, k=new_length))

    def substitute(word: str, stem_start: int) -> str:
        return word[: stem_start + 1] + interior + word[stem_start + interior_end :]

    return Example(
        text=substitute(example.text, text_start),
        target=substitute(example.target, target_start),
        features=example.features,
    )


def find_vowels(words: Iterable[str]) -> set[str]:
    """Identifies vowels in any alphabet by Sukhotin's algorithm: they mostly adjoin consonants."""
    neighbor_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for word in words:
        for left, right in itertools.pairwise(word):
            if left != right and (left + right).isalpha():
                neighbor_counts[left][right] += 1
                neighbor_counts[right][left] += 1
    scores = {letter: counts.total() for letter, counts in neighbor_counts.items()}
    vowels = set()
    while scores:
        vowel = max(scores, key=scores.__getitem__)
        if scores.pop(vowel) <= 0:
            break
        vowels.add(vowel)
        for letter in scores:
            scores[letter] -= 2 * neighbor_counts[letter][vowel]
    return vowels


@functools.lru_cache(maxsize=2**14)
def _find_stem(source: str, target: str) -> difflib.Match:
    return difflib.SequenceMatcher(None, source, target, autojunk=False).find_longest_match()
