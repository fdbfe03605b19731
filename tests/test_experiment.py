"""The bundled experiments, and loading a custom experiment file."""

import random
from pathlib import Path

import pytest

import seq2seq_jax
from seq2seq_jax import UserError, read_pairs
from seq2seq_jax.config import override_settings
from seq2seq_jax.experiment import find_experiment, list_experiments
from seq2seq_jax.models.factory import build_model
from seq2seq_jax.training.settings_validation import validate_compatibility
from tests.support import PAIRS, TINY_SETTINGS

pytestmark = pytest.mark.slow


def load_default_data(name, data_dir=None):
    _, experiment = find_experiment(name)
    return experiment.load_default_data(seed=0, data_dir=data_dir)


@pytest.mark.parametrize("name", list_experiments())
def test_experiment_and_its_variants_have_valid_settings(name):
    experiment = find_experiment(name)[1]
    for variant in (experiment, *experiment.variants.values()):
        assert override_settings(variant.settings, {}) == variant.settings
        settings = override_settings(variant.settings, variant.data_settings)
        validate_compatibility(settings, build_model(settings.model, 9, 9, {}), variant)


@pytest.mark.parametrize(
    ("name", "is_correct", "get_split_key"),
    [
        ("reverse", lambda source, target: list(target) == list(reversed(source)), str),
        ("sort", lambda source, target: list(target) == sorted(source), str),
        (
            "addition",
            lambda source, target: int(target) == sum(map(int, source.split("+"))),
            lambda source: frozenset(source.split("+")),
        ),
    ],
)
def test_synthetic_splits_are_correct_and_disjoint(name, is_correct, get_split_key):
    splits = load_default_data(name)
    assert all(is_correct(*pair) for split in splits for pair in split)
    train, dev, test = ({get_split_key(source) for source, _ in split} for split in splits)
    assert len(test) == 2_000 and not test & (train | dev) and not dev & train


def test_autoencoder_trains_on_ten_thousand_words(public_data):
    assert len(load_default_data("autoencoder", public_data).train) == 10_000


def test_g2p_variants_use_the_shared_task_splits(public_data):
    for variant in find_experiment("g2p")[1].variants:
        splits = load_default_data(f"g2p:{variant}", public_data)
        language, is_low, _ = variant.partition("_low")
        assert list(map(len, splits)) == ([800, 100, 100] if is_low else [3_600, 450, 450])
        task = "sigmorphon2021_g2p_low" if is_low else "sigmorphon2020_g2p"
        assert splits.dev == read_pairs(public_data / task / f"{language}_dev.tsv")


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("translate", [29_000, 1_014, 1_000]),
        ("translate:raw", [29_000, 1_014, 1_000]),
        ("translate:iwslt14", [160_215, 7_282, 6_750]),
        ("translate:cmn", [24_818]),
        ("translate:fra", [142_787]),
        ("inflection:finnish", [10_000, 1_000, 1_000]),
        ("inflection:turkish_medium", [1_000, 1_000, 1_000]),
        ("cmudict", [108_952, 5_447 - 721, 12_855]),
        ("scan", [16_728, 4_182]),
        ("scan:length", [16_990, 3_920]),
        ("e2e", [42_061, 4_672, 4_693]),
        ("tag", [13_084, 700, 700]),
        ("tag:pos", [1_781, 156, 153]),
        ("classify", [13_084, 700, 700]),
    ],
)
def test_public_dataset_has_published_split_sizes(public_data, name, sizes):
    assert [len(split) for split in load_default_data(name, public_data) if split] == sizes


def test_lm_splits_concatenate_to_the_corpus(public_data):
    train, dev, test = (text for (text,) in load_default_data("lm", public_data))
    corpus = (public_data / "tinyshakespeare/input.txt").read_text()
    assert train + dev + test == corpus and len(test) / len(corpus) == pytest.approx(0.1, abs=1e-4)


def test_forecast_uses_published_etth1_splits(public_data):
    splits = load_default_data("forecast", public_data)
    assert [len(rows) - 1 for rows in splits] == [8_640, 2_880, 2_880]
    assert splits.test[0] == ["date", "OT"] and splits.test[1][0] == "2017-10-24 00:00:00"


def test_data_context_saves_files_by_content():
    context = seq2seq_jax.DataContext(random.Random(0))
    first = Path(context.save("a.bin", b"1"))
    second = Path(context.save("a.bin", b"2"))
    assert (first.read_bytes(), second.read_bytes(), first.name) == (b"1", b"2", "a.bin")


def test_data_context_saves_mapping_as_directory():
    context = seq2seq_jax.DataContext(random.Random(0))
    directory = Path(context.save("clip", {"0.png": b"x", "1.png": b"y"}))
    assert [file.read_bytes() for file in sorted(directory.iterdir())] == [b"x", b"y"]


def test_poem_holds_out_poems_with_their_keywords(public_data):
    train, dev, test = load_default_data("poem", public_data)
    assert not {poem for _, poem in train} & {poem for _, poem in dev + test}
    assert all(word in poem for keywords, poem in test for word in keywords.split())


def test_chat_holds_out_exchanges(public_data):
    train, dev, test = load_default_data("chat", public_data)
    assert len(train) > 70_000 and not set(train) & {*dev, *test}


def test_train_file_replaces_default_data_and_keeps_settings():
    Path("mine.tsv").write_text(
        "".join(f"{source}\t{' '.join(target)}\n" for source, target in PAIRS)
    )
    run = seq2seq_jax.train(
        "g2p:kor", train="mine.tsv", settings=TINY_SETTINGS | {"train.steps": 1}
    )
    assert (run.target.unit, run.results["count"], run.directory.name) == (
        "word",
        12,
        "runs/g2p_kor_mine",
    )


@pytest.mark.parametrize(
    ("code", "expected_message"),
    [
        ("x = 1", "must define get_experiment"),
        ("def get_experiment(:", "SyntaxError.*line 2"),
        (
            "def get_experiment():\n    return Experiment(setings=1)",
            "mine.py, line 3: TypeError.*setings",
        ),
        ("def get_experiment():\n    return Experiment()", "no data of its own"),
        (
            "def get_experiment():\n    return Experiment(data=lambda c: open('nowhere'))",
            "mine.py, line 3: FileNotFoundError",
        ),
        (
            "def get_experiment():\n    return Experiment(data=lambda c: [])",
            "must be a seq2seq_jax.Splits",
        ),
        (
            "def get_experiment():\n    return Experiment(parts={'atention': {}})",
            "did you mean 'attention'",
        ),
    ],
)
def test_invalid_experiment_file_raises_user_error(code, expected_message):
    Path("mine.py").write_text(f"from seq2seq_jax import Experiment\n{code}\n")
    with pytest.raises(UserError, match=expected_message):
        seq2seq_jax.train("mine.py")
    assert not Path("runs").exists()


def test_run_with_custom_component_requires_its_experiment():
    class CustomCell(seq2seq_jax.RNNCell):
        pass

    experiment = seq2seq_jax.Experiment(parts={"cell": {"mine": CustomCell}})
    settings = TINY_SETTINGS | {"model.cell": "mine", "train.steps": 1}
    run = seq2seq_jax.train(experiment, train=PAIRS, workdir="run", settings=settings)
    assert "CustomCell" not in Path("run/settings.json").read_text()
    with pytest.raises(UserError, match="the custom cell 'mine'"):
        seq2seq_jax.load("run")
    assert seq2seq_jax.load("run", experiment).score(["ab"], ["ba"]) == run.score(["ab"], ["ba"])
