"""Glossaries: reading them, finding their terms, and the outputs of runs under them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from seq2seq_jax import UserError
from seq2seq_jax.main import run_command
from seq2seq_jax.marks import END
from seq2seq_jax.tasks.text.glossary import Glossary
from tests.support import assert_close, create_random_run, write_table

TERMS = {
    "dog": "Hund",
    "hot dog": "Hotdog",
    "dog food bowl": "Napf",
    "big dog": "großer Hund",
    "US": "USA",
    "apple": "pomme",
    "Apple": "Pomme",
    "C++": "C++",
    "driver's seat": "Fahrersitz",
    "电脑": "computer",
    "笔记本电脑": "laptop",
    "phone": "手机",
}
# The runs have random parameters, so no output has a translation unless the search requires it.
TRAINING_PAIRS = [("ab ba", "ab, ba"), ("cab", "Bac (cab)"), ("a cc", "abba cc.")]
RUN_TERMS = {"ab": "abba", "ba": "cab ba", "cc": "cc"}
EXPECTED_COUNTS = {
    "ab": {"abba": 1},
    "ab, ab": {"abba": 2},
    "cc BA ab": {"cc": 1, "cab ba": 1, "abba": 1},
}


def assert_contains_translations(outputs, sources=EXPECTED_COUNTS):
    for source, output in zip(sources, outputs, strict=True):
        for translation, count in EXPECTED_COUNTS[source].items():
            pattern = rf"\b{translation}\b|^{translation.capitalize()}\b"
            assert len(re.findall(pattern, output)) >= count, output


@pytest.mark.parametrize(
    ("source", "expected_translations"),
    [
        ("Dog bites DOG, (dog).", ["Hund"] * 3),
        ("dogs, underdog, dog_id, dog2, dog\u0331", []),
        ("a hot\xa0 dog", ["Hotdog"]),
        ("hot dog food bowl", ["Napf"]),
        ("dog food", ["Hund"]),
        ("Us, us and the US", ["USA"]),
        ("apple, Apple", ["pomme", "Pomme"]),
        ("C, C+ and C++.", ["C++"]),
        ("the driver\u2019s seat", ["Fahrersitz"]),
        ("我的笔记本电脑和电脑的phone", ["laptop", "computer", "手机"]),
    ],
)
def test_terms_match_whole_words_longest_first(source, expected_translations):
    assert sorted(Glossary.read(TERMS).find_translations(source)) == sorted(expected_translations)


@pytest.mark.parametrize(
    ("source", "output", "expected_missing"),
    [
        ("dog", "ein „Hund“.", []),
        ("dog", "Hunde, hund, SchäferHund", ["Hund"]),
        ("dog and dog", "ein Hund", ["Hund"]),
        ("big dog and dog", "ein großer Hund", ["Hund"]),
        ("big dog and dog", "Großer Hund und Hund", []),
        ("apple apple", "Pomme. Pomme", []),
        ("apple", "une Pomme", ["pomme"]),
        ("apple and Apple", "la pomme et Pomme", []),
        ("phone", "我的手机坏了", []),
    ],
)
def test_translation_must_be_whole_words(source, output, expected_missing):
    assert Glossary.read(TERMS).find_missing(source, output) == expected_missing


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "dog\tHund\n\ncafé\tKaffee, Tee\ndog\tHund\n"),
        ("a.csv", 'Translation;Term;Note\nHund;dog;noun\n"Kaffee, Tee"; cafe\u0301 ;\n'),
        ("a.csv", 'English,German\ndog,Hund\ncafé,"Kaffee, Tee"\n'),
    ],
)
def test_glossary_is_read_from_table(name, content):
    Path(name).write_text(content, encoding="utf-8")
    assert Glossary.read(name).translations == {"dog": "Hund", "café": "Kaffee, Tee"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("dog\tHund\ndog\tKöter\n", "line 2: the term 'dog' has two translations, 'Hund' and 'Kö"),
        ("dog\tHund\ncat\t\n", "line 2: expected a term and its translation"),
    ],
)
def test_invalid_entry_is_rejected_with_its_line(content, message):
    Path("a.tsv").write_text(content, encoding="utf-8")
    with pytest.raises(UserError, match=message):
        Glossary.read("a.tsv")


@pytest.fixture(scope="module")
def random_run():
    run = create_random_run({}, TRAINING_PAIRS)
    run.weights["head"]["output"]["bias"] += 3 * (np.arange(len(run.target)) == END)
    return run


def test_outputs_contain_translations_and_have_the_model_log_prob(random_run):
    sources = list(EXPECTED_COUNTS)
    outputs = [output for [output] in random_run.search(sources, glossary=RUN_TERMS)]
    texts = [output.text for output in outputs]
    assert_contains_translations(texts)
    ended_outputs = [
        (source, output) for source, output in zip(sources, outputs, strict=True) if output.ended
    ]
    assert ended_outputs
    for source, output in ended_outputs:
        assert_close(output.log_prob, random_run.score([source], [output.text])[0])


def test_length_limit_grows_to_fit_translations(random_run):
    outputs = random_run.predict(list(EXPECTED_COUNTS), glossary=RUN_TERMS, max_length=1)
    assert_contains_translations(outputs)


def test_output_is_unchanged_if_source_has_no_term(random_run):
    outputs = random_run.search(["abc", "", "ab"], glossary=RUN_TERMS)
    assert outputs[:2] == random_run.search(["abc", "", "ab"])[:2]


def test_output_is_independent_of_batch_and_compiles_are_bounded(random_run):
    sources = list(EXPECTED_COUNTS)
    expected_outputs = random_run.predict(sources, glossary=RUN_TERMS)
    compiled_decode = random_run.text_decoder.batch_decoder._compiled_decode
    compile_count = compiled_decode._cache_size()
    for source, expected_output in zip(sources, expected_outputs, strict=True):
        glossary = RUN_TERMS | {f"unused {source}": "a"}
        assert random_run.predict([source], glossary=glossary) == [expected_output]
    assert compiled_decode._cache_size() == compile_count


def test_lexicon_entry_is_used_only_if_it_has_the_translations(random_run):
    lexicon = {"ab": "c abba", "ab, ab": "abba"}
    [[first], [second]] = random_run.search(list(lexicon), glossary=RUN_TERMS, lexicon=lexicon)
    assert first.text == "c abba"
    assert not second.looked_up
    assert_contains_translations([second.text], ["ab, ab"])


@pytest.mark.slow
def test_translation_that_another_constraint_rules_out_is_reported(random_run, capsys):
    outputs = random_run.predict(["ab, ab"], glossary=RUN_TERMS, no_repeat=3, max_length=2)
    assert "'ab, ab' lacks the glossary's 'abba'" in capsys.readouterr().err
    assert outputs == random_run.predict(["ab, ab"], no_repeat=3, max_length=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"model.backwards": True, "data.target_tokens": "subword"},
        {"model.copy": True, "data.decompose_case": True},
    ],
    ids=["backwards_subwords", "copy"],
)
def test_outputs_contain_translations_with_other_tokenizations(settings):
    run = create_random_run(settings, TRAINING_PAIRS)
    assert_contains_translations(run.predict(list(EXPECTED_COUNTS), glossary=RUN_TERMS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 1.0}, "not sampling"),
        ({"search": "exact"}, "not search=exact"),
        ({"search": "mbr"}, "not search=mbr"),
        ({"each_word": True}, "cannot be combined with each_word"),
        (
            {"glossary": {"x": "ab", "y": "abz"}},
            "cannot spell 1 translation in the glossary: 'abz'",
        ),
        ({"glossary": ["ab"]}, "a path or a mapping, not a list"),
    ],
)
def test_unsupported_request_is_rejected_before_decoding(random_run, options, message):
    with pytest.raises(UserError, match=message):
        random_run.predict([], **{"glossary": RUN_TERMS} | options)


def test_tagger_rejects_glossary():
    run = create_random_run({"model.decoder": "tagger"}, [("ab", "ba")])
    with pytest.raises(UserError, match="chooses the length of its output"):
        run.predict([], glossary={"a": "b"})


def test_predict_and_evaluate_read_the_glossary_flag(trained_run, capsys):
    flags = [
        f"--workdir={trained_run.directory}",
        "--glossary",
        write_table("g.tsv", [("ab", "cc")]),
    ]
    Path("input.txt").write_text("ab\nabc\n")
    assert run_command(["predict", "--input=input.txt", *flags]) == 0
    # The vocabulary has no space, so "cc" can be a whole word only as the entire output.
    assert capsys.readouterr().out.splitlines() == ["cc", *trained_run.predict(["abc"])]

    test_file = write_table("test.tsv", [("ab", "cc"), ("ab", "ba"), ("abc", "c")])
    assert run_command(["evaluate", "--test", test_file, *flags]) == 0
    assert json.loads(capsys.readouterr().out)["glossary"] == {"found": 2, "produced": 2}
