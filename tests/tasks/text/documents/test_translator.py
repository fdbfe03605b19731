"""`DocumentTranslator`, with functions in place of a model."""

import itertools
import random
import re
from typing import NamedTuple
from xml.etree import ElementTree

import pytest
import sentencex

from seq2seq_jax.tasks.text.documents.translator import (
    MAX_SEGMENT_MARKUP,
    DocumentOptions,
    DocumentTranslator,
    MarkupError,
)

DICTIONARY = {"the": "le", "red": "rouge", "cat": "chat", "sees": "voit", "a": "un", "dog": "chien"}
PLACEHOLDERS = [
    *("{name}", "{0}", "{}", "{0:.2f}", "{{x}}", "{{ user.name }}", "${x}", "%{x}", "$HOME"),
    *("%d", "%s", "%5.2f", "%(name)s", "%1$s", "%@", "%d%%", "<file>", "`ls -l. Now`"),
    *("https://example.com/a_(b)?c=1&d=%20", "www.example.com", "<https://example.com>"),
    *("first.last+tag@example.co.uk", "<code>x = 1</code>"),
]


class FakeOutput(NamedTuple):
    text: str
    score: float = 0.0


class FakeModel:
    """Applies `function` to each text, and records the texts of each search in `batches`."""

    def __init__(self, function=str.upper):
        self.function = function
        self.batches = []
        self.notices = {}

    def search(self, queries, is_first_pass):
        self.batches.append([query.text for query in queries])
        results = [self.function(query.text) for query in queries]
        return [[FakeOutput(result)] if isinstance(result, str) else result for result in results]

    def translate_n_best(self, lines, n_best=1, prefix="", **options):
        defaults = DocumentOptions(True, None, True, reads_prompts=False, max_unsplit_length=6)
        translator = DocumentTranslator(
            defaults._replace(**options),
            self.search,
            count_tokens=lambda text: len(text.split()),
            is_in_lexicon=lambda query: False,
        )
        self.notices = translator.notices
        results = translator.translate(lines, n_best, prefix)
        return [[translation.text for translation in translations] for translations in results]

    def translate(self, line, **options):
        return self.translate_n_best([line], **options)[0][0]


def translate_backwards(text):
    """Translates word by word, and reverses the order."""
    return " ".join(DICTIONARY.get(word, word) for word in reversed(text.split()))


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Smith paid $3.50.", "Was it enough?", "Yes!"],
        ["a man walks .", "he &apos;s late .", "the end ."],
        ["Am 3. Mai kam er usw. nach Hause.", "Gut."],
        ["She is 12.", "2. Next item."],
        ["Он жил в г. Москва.", "Да."],
        ["यह एक है।", "वह दो है।"],
        ["Call System.Out now.", 'He said "Go. Now."', "Then he left."],
        ['"This quotation is long.', "It has three sentences.", 'Each is translated."'],
    ],
)
def test_sentences_are_searched_separately_in_one_batch(sentences):
    model = FakeModel()
    line = " ".join(sentences)

    assert model.translate_n_best([line, "Other."]) == [[line.upper()], ["OTHER."]]
    assert model.batches == [[*sentences, "Other."]]


@pytest.mark.parametrize(
    ("line", "output", "expected"),
    [
        ("One.  Two.", "Eins.", "Eins.  Eins."),
        ("One. Two.", "好。", "好。好。"),
        ("One. <b>Two.</b>", "はい.", "はい.<b>はい.</b>"),
        ("One. Two.", "좋다.", "좋다. 좋다."),
        ("你好。再见。", "Hi.", "Hi. Hi."),
        ("<b>你好。</b><i>再见。</i>", "Hi.", "<b>Hi.</b> <i>Hi.</i>"),
    ],
)
def test_space_between_sentences_depends_on_the_output_script(line, output, expected):
    assert FakeModel(lambda text: output).translate(line) == expected


def test_automatic_splitting_starts_above_the_length_limit():
    model = FakeModel()
    lines = ["Aa bb cc. Dd ee ff.", "Aa bb cc. Dd ee ff gg."]

    model.translate_n_best(lines, split_sentences=None)
    assert model.batches == [[lines[0], "Aa bb cc.", "Dd ee ff gg."]]
    assert list(model.notices) == ["split"]
    assert model.notices["split"].startswith("input 2 has over 6 tokens")

    for options in ({"split_sentences": False}, {"split_sentences": None, "is_translation": False}):
        model.translate_n_best(lines, **options)
        assert model.batches[-1] == lines
        assert not model.notices


def test_short_line_that_loses_a_sentence_is_reported():
    model = FakeModel(lambda text: text.partition(". ")[0])

    model.translate_n_best(["One.", "One. Two."], split_sentences=None)

    assert model.notices["missing"].startswith("input 2 has several sentences")


@pytest.mark.parametrize("prompt", [">>fra<< ", "translate English to German: "])
def test_typed_prompt_precedes_each_sentence(prompt):
    model = FakeModel(lambda text: text.removeprefix(prompt))
    text = "Aa bb cc dd. Ee {x} gg."
    options = {"split_sentences": None, "is_translation": False, "reads_prompts": True}

    assert model.translate(prompt + text, **options) == text
    assert model.batches == [[f"{prompt}Aa bb cc dd.", f"{prompt}Ee X gg."]]


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        *(("  ", " "), ("\t\t", "\t"), ("\xa0", ""), ("- ", ""), ("  12. ", ""), ("(a) ", "")),
        *(("> - [x] ", "  "), ("## ", ""), ("<li><b>", "</b></li>"), ("<b>", ""), ("", "<br/>")),
    ],
)
def test_text_around_a_sentence_bypasses_the_model(opening, closing):
    model = FakeModel()

    assert model.translate(f"{opening}the cat{closing}") == f"{opening}THE CAT{closing}"
    assert model.batches == [["the cat"]]


@pytest.mark.parametrize("line", ["", " \t", "---", "```python", "{a}: %s", "</td>", "- www.a.org"])
def test_line_without_text_is_copied(line):
    assert FakeModel(lambda text: text and "invented").translate(line) == line


def test_line_breaks_do_not_reach_the_output():
    assert FakeModel().translate("a\nb\u2028c\r\n") == "A B C"


@pytest.mark.parametrize(
    "text",
    [
        *("50% off", "50%off", "100% sure", "a < b and c > d", "if a<b and c>d", "x <3 y", "2**3"),
        *("it &apos;s &quot; ok &quot; &amp; &lt; b &gt;", "-5 degrees", "$5 or US$", "a [1] (b)"),
    ],
)
def test_ordinary_symbols_are_not_markup(text):
    model = FakeModel()

    assert model.translate(text) == text.upper()
    assert model.batches == [[text]]


@pytest.mark.parametrize("placeholder", PLACEHOLDERS)
def test_placeholder_follows_its_stand_in(placeholder):
    model = FakeModel(translate_backwards)

    assert model.translate(f"the cat sees {placeholder} ,") == f", {placeholder} voit chat le"
    [[source]] = model.batches
    assert re.fullmatch(r"the cat sees \w+ ,", source)


def test_placeholder_stays_attached_to_its_word():
    assert FakeModel().translate("the {n}th file{0}.") == "THE {n}TH FILE{0}."
    assert FakeModel(lambda text: "X is here.").translate("{name}님 왔다.") == "{name} is here."


def test_stand_in_is_not_confused_with_a_word_in_another_case():
    assert FakeModel(lambda text: "X y Y.").translate("{a} and {b}.") == "{a} y {b}."
    assert FakeModel(str.lower).translate("Hello {a} and {b}.") == "hello {a} and {b}."


def test_stand_in_differs_from_the_words_of_the_source():
    assert FakeModel(translate_backwards).translate("x 12 {a} %d") == "%d {a} 12 x"


def test_only_sentences_with_a_lost_stand_in_are_searched_again():
    model = FakeModel(lambda text: translate_backwards(text).replace("X", "it"))

    outputs = model.translate_n_best(["the cat", "{name} sees a dog"])

    assert outputs == [["chat le"], ["chien un voit {name}"]]
    assert [len(batch) for batch in model.batches] == [2, 1]


def test_stand_in_that_is_never_copied_leaves_no_word_in_the_output():
    def translate_known_words(text):
        return " ".join(DICTIONARY.get(word, "chose") for word in text.split())

    assert FakeModel(translate_known_words).translate("the cat sees {a}") == "le chat voit {a}"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("{a} sees the cat.", "{a} un deux trois."),
        ("the cat sees {a}.", "un deux trois {a}."),
        ("the {a} sees the dog.", "un {a} deux trois."),
    ],
)
def test_placeholder_that_is_never_copied_keeps_its_relative_position(line, expected):
    assert FakeModel(lambda text: "un deux trois.").translate(line) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("the <b>red cat</b> sees a dog", "chien un voit <b>chat rouge</b> le"),
        ("<i>the cat</i> sees <b>a dog</b>", "<b>chien un</b> voit <i>chat le</i>"),
        (
            'the <a href="a>b">red <b>cat</b></a> sees',
            'voit <a href="a>b"><b>chat</b> rouge</a> le',
        ),
        ("<b>{name}</b> sees {other}", "{other} voit <b>{name}</b>"),
        ("[the cat](a.md) sees a **dog**", "**chien** un voit [chat le](a.md)"),
        ("<td>red cat</td><td>a dog</td>", "<td>chat rouge</td><td>chien un</td>"),
        ("cat <img/> cat", "chat <img/> chat"),
    ],
)
def test_tags_enclose_the_translation_of_their_content(line, expected):
    assert FakeModel(translate_backwards).translate(line) == expected


def test_element_may_span_sentences():
    line = "One two <b>three <i>four. Five</i> six.</b> Seven."
    assert FakeModel(str).translate(line) == line


def generate_xml(rng, numbers, depth=0):
    """Returns random text with well-nested elements. Each tag and placeholder is distinct."""
    pieces = []
    for _ in range(rng.randrange(5)):
        number = next(numbers)
        choices = ["Cat", "dog", "好", ". ", "。", " ", " ", f"{{p{number}}}", f"<e{number}/>"]
        choices += [f'<br id="{number}"/>']
        if depth < 3 and rng.random() < 0.4:
            choices = [f"<e{number}>{generate_xml(rng, numbers, depth + 1)}</e{number}>"]
        pieces.append(rng.choice(choices) + rng.choice(["", " word "]))
    return "".join(pieces)


def list_parents(line):
    root = ElementTree.fromstring(f"<root>{line}</root>")
    return sorted((child.tag, parent.tag) for parent in root.iter() for child in parent)


@pytest.mark.parametrize(
    "function",
    [translate_backwards, lambda text: "", lambda text: f"{text} {text}", lambda text: "不知道。"],
    ids=["reordering", "empty", "repeating", "constant"],
)
def test_markup_survives_once_and_well_nested_for_any_model(function):
    rng = random.Random(0)
    lines = [generate_xml(rng, itertools.count()) for _ in range(150)]

    results = FakeModel(function).translate_n_best(lines)

    for line, [output] in zip(lines, results, strict=True):
        find_markup = re.compile("<.*?>|{.*?}").findall
        assert sorted(find_markup(output)) == sorted(find_markup(line)), line
        assert list_parents(output) == list_parents(line), line


def test_n_best_list_matches_enumeration():
    scores = {"A.": (-1, -2, -9), "B!": (-1, -1.3, -5.1), "C?": (0, -0.7, -1.15)}
    outputs = {
        source: [FakeOutput(f"{source[0]}{rank}", score) for rank, score in enumerate(values)]
        for source, values in scores.items()
    }
    combinations = sorted(
        itertools.product(outputs["B!"], outputs["C?"], outputs["A."]),
        key=lambda combination: -sum(output.score for output in combination),
    )
    expected = [" ".join(output.text for output in combination) for combination in combinations]

    assert FakeModel(outputs.get).translate_n_best(["B! C? A."], n_best=3) == [expected[:3]]


def test_splitter_reads_a_huge_line_in_bounded_windows(monkeypatch):
    window_lengths = []
    get_boundaries = sentencex.get_sentence_boundaries

    def record_window(language, text):
        window_lengths.append(len(text))
        return get_boundaries(language, text)

    monkeypatch.setattr(sentencex, "get_sentence_boundaries", record_window)
    sentences = ["你好吗。"] * 3_000 + ["好" * 5_000 + "。", "再见。"]
    model = FakeModel()

    model.translate("".join(sentences))

    assert model.batches == [sentences]
    assert max(window_lengths) <= 2_000
    assert sum(window_lengths) < 2 * len("".join(sentences))


def test_markup_that_cannot_be_kept_is_rejected():
    with pytest.raises(MarkupError, match="input 1 has 201 placeholders and tags"):
        FakeModel().translate("a {x} " * (MAX_SEGMENT_MARKUP + 1))
    with pytest.raises(MarkupError, match="the prefix has markup of input 1"):
        FakeModel().translate("hello {name}", prefix="hallo {name}")
