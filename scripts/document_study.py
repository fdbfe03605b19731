"""Measures sentence splitting and markup handling, for an English to German run.

    python scripts/document_study.py WORKDIR

Markup is inserted into Multi30k's dev sentences wherever a phrase and its translation each occur
once, and paragraphs are its short sentences joined. Decoding is greedy.
"""

import itertools
import re
import sys
from collections.abc import Mapping, Sequence

import sacrebleu

import seq2seq_jax
from seq2seq_jax.data.downloads import fetch

type Pairs = Sequence[tuple[str, str]]

# Each maps a pattern of English to one of German.
NOUN_PHRASES = {
    "(?:[Aa]|[Tt]he) man": "(?:[Ee]in|[Dd]er|[Ee]ine[mn]) Mann",
    "(?:[Aa]|[Tt]he) woman": "(?:[Ee]iner?|[Dd]ie) Frau",
    "(?:[Aa]|[Tt]he) dog": "(?:[Ee]in|[Dd]er|[Ee]ine[mn]) Hund",
    "(?:a|the) street": "(?:einer?|der|die) Straße",
    "(?:a|the) beach": "(?:einem|den|dem) Strand",
    "(?:a|the) table": "(?:einem|den|dem) Tisch",
    "(?:a|the) camera": "(?:einer?|der|die) Kamera",
    "(?:a|the) building": "(?:einem|dem|eines) Gebäudes?",
    "(?:a|the) ball": "(?:eine[mn]|den|dem) Ball",
}
NUMBERS = {"[Tt]wo": "[Zz]wei", "[Tt]hree": "[Dd]rei", "[Ff]our": "[Vv]ier"}
TAGGED_PHRASES = {
    "red shirt": "rote[mn]? (?:Hemd|Oberteil)",
    "blue shirt": "blaue[mn]? (?:Hemd|Oberteil)",
    "black dog": "schwarze[rn]? Hund",
    "little girl": "kleine[sn]? Mädchen",
    "young boy": "(?:kleine|junge)[rn]? Junge",
    "in the snow": "im Schnee",
    "on the beach": "am Strand",
    "on a bench": "auf einer Bank",
    "street": "Straße",
    "water": "Wasser",
    "woman": "Frau",
    "children": "Kinder",
    "sitting": "sitz(?:t|en)",
    "playing": "spiel(?:t|en)",
    "holding": "(?:hält|halten)",
    "guitar": "Gitarre",
    "hat": "Hut",
    "glasses": "Brille",
    "building": "Gebäude",
    "group of people": "Gruppe (?:von )?(?:Menschen|Personen|Leuten)",
    "white": "weiße[mnrs]?",
    "jumping": "spring(?:t|en)",
    "in front of": "vor",
    "outside": "(?:im Freien|draußen)",
}
MARKUP = re.compile(r"\{name\}|%d|</?b>")
MAX_MARKUP_SOURCE_LENGTH = 100
MAX_PARAGRAPH_SENTENCE_LENGTH = 75
PARAGRAPH_SENTENCE_COUNT = 60


def insert_markup(pairs: Pairs, phrases: Mapping[str, str], template: str, count: int) -> Pairs:
    """Returns up to `count` pairs for each phrase, with the phrase replaced by `template`."""
    marked_pairs = []
    for source_pattern, target_pattern in phrases.items():
        matching_pairs = []
        for source, target in pairs:
            marked_source, source_count = re.subn(rf"\b{source_pattern}\b", template, source)
            marked_target, target_count = re.subn(rf"\b{target_pattern}\b", template, target)
            if source_count == target_count == 1 and len(source) < MAX_MARKUP_SOURCE_LENGTH:
                matching_pairs.append((marked_source, marked_target))
        marked_pairs += matching_pairs[:count]
    return marked_pairs


def join_paragraphs(pairs: Pairs, sentence_count: int) -> Pairs:
    short_pairs = [
        (source, target)
        for source, target in pairs
        if source.endswith(".") and len(source) < MAX_PARAGRAPH_SENTENCE_LENGTH
    ]
    batches = itertools.batched(short_pairs[:PARAGRAPH_SENTENCE_COUNT], sentence_count, strict=True)
    return [
        (" ".join(source for source, _ in batch), " ".join(target for _, target in batch))
        for batch in batches
    ]


def print_comparison(run: seq2seq_jax.Run, name: str, pairs: Pairs) -> None:
    """Prints chrF, and the lines whose markup is intact, without and with both options."""
    sources = [source for source, _ in pairs]
    references = [target for _, target in pairs]
    for is_enabled in (False, True):
        outputs = run.predict(sources, beam=1, split_sentences=is_enabled, keep_markup=is_enabled)
        intact_count = sum(
            MARKUP.findall(source) == MARKUP.findall(output)
            for source, output in zip(sources, outputs, strict=True)
        )
        chrf = sacrebleu.corpus_chrf(outputs, [references]).score
        print(f"{name}, {is_enabled=}: chrF {chrf:.1f}, {intact_count} of {len(pairs)} intact")


def main() -> None:
    run = seq2seq_jax.load(sys.argv[1])
    assert isinstance(run, seq2seq_jax.Run)
    files = (fetch("multi30k/raw/val.en.gz"), fetch("multi30k/raw/val.de.gz"))
    pairs = [(source, target) for source, target in seq2seq_jax.read_pairs(files)]
    placeholder_pairs = [
        *insert_markup(pairs, NOUN_PHRASES, "{name}", count=4),
        *insert_markup(pairs, NUMBERS, "%d", count=4),
    ]
    print_comparison(run, "placeholders", placeholder_pairs)
    print_comparison(run, "tags", insert_markup(pairs, TAGGED_PHRASES, r"<b>\g<0></b>", count=5))
    for sentence_count in (2, 4, 10):
        print_comparison(run, f"{sentence_count} sentences", join_paragraphs(pairs, sentence_count))


if __name__ == "__main__":
    main()
